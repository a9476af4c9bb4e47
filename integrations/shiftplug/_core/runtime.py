"""The conditions that work runs under: its device, autograd, autocast, and progress reports."""

import functools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TypeVar

import torch

from shiftplug._core.errors import ShiftplugError, memory_failure, one_line

Item = TypeVar("Item")
Progress = Callable[[int, int], None]  # steps done, steps in all
ProgressBar = Callable[[str], AbstractContextManager[Progress]]  # shows the progress of the work that it is told of

_UNKNOWN_DEVICE_MEMORY = 4 * 2**30


class OutOfMemory(ShiftplugError, torch.OutOfMemoryError, MemoryError):
    """It is caught by whatever would have caught the error that it explains."""


@contextmanager
def explain_out_of_memory(advice: str | Callable[[], str]) -> Iterator[None]:
    """If memory runs out in the block, say so in one line, with `advice`, such as "lower batch_size"."""
    try:
        yield
    except Exception as error:
        if (failure := memory_failure(error)) is None or isinstance(failure, OutOfMemory):
            raise
        advice = advice if isinstance(advice, str) else advice()
        raise OutOfMemory(f"the device ran out of memory; {advice} ({one_line(failure)})") from error


def no_progress(done: int, total: int) -> None:
    """The progress callback of a caller who gave none."""


def read_ahead(items: Iterator[Item], count: int) -> Iterator[Item]:
    """The same items, none of them None, taken by a thread up to `count` early. An error is raised in its turn."""
    thread = ThreadPoolExecutor(1, "shiftplug-reader")
    try:
        coming = deque(thread.submit(next, items, None) for _ in range(count))
        while (item := coming.popleft().result()) is not None:
            coming.append(thread.submit(next, items, None))
            yield item
    finally:
        thread.shutdown(wait=False, cancel_futures=True)


def choose_device(device: str | torch.device | None) -> torch.device:
    """The device asked for, once it is known to work. `None` is a CUDA GPU if there is one, or the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        probe = torch.zeros(1, device=device)
        probe.item()
    except Exception as error:  # each backend has its own way to fail
        raise ShiftplugError(f"device {str(device)!r} is not available here; try 'cpu'") from error
    return probe.device


@functools.cache
def _keep_heap() -> None:
    """Stop glibc from handing each pass's activations back to the system, only to fault them in again.

    It trims its heap above twice the largest block freed so far, counting blocks up to 32 MiB (see
    M_MMAP_THRESHOLD in mallopt(3)). This block is never touched, so it costs nothing under any allocator.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


@contextmanager
def gradients_enabled() -> Iterator[None]:
    """Allow gradients, even inside a host's `no_grad` or `inference_mode`."""
    _keep_heap()
    with torch.inference_mode(False), torch.enable_grad():
        yield


@contextmanager
def without_autocast(device: torch.device) -> Iterator[None]:
    """Switch off a host's autocast, on the CPU and on `device`.

    Returns:
        A context manager.

    Example:
        >>> with torch.autocast("cpu"), without_autocast(images.device):
        ...     (images @ images).dtype
        torch.float32
    """
    with ExitStack() as stack:
        for kind in {"cpu", device.type}:
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield


def total_memory(device: torch.device) -> int:
    """An accelerator's memory in bytes. The free part would make results depend on what else is running."""
    backend = getattr(torch, device.type, None)
    if backend is not None and hasattr(backend, "mem_get_info"):
        return backend.mem_get_info(device)[1]
    return torch.mps.recommended_max_memory() if device.type == "mps" else _UNKNOWN_DEVICE_MEMORY


@contextmanager
def without_autocast_cache() -> Iterator[None]:
    """Autocast keeps its cast of each weight until its block ends, and does not notice a step that changes the weight.

    The setting belongs to this thread alone.
    """
    enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(enabled)
