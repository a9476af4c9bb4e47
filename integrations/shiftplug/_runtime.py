"""The conditions that work runs under: its device, its random state, and autograd."""

import functools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from shiftplug._errors import ShiftplugError

Progress = Callable[[int, int], None]  # steps done, steps in all


def no_progress(done: int, total: int) -> None:
    """The progress callback of a caller who gave none."""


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


@contextmanager
def seeded(seed: int, *keys: int, device: torch.device | None = None) -> Iterator[None]:
    """Make a block repeatable, and put the caller's random state back afterwards.

    Seeds PyTorch (the CPU, and `device` if it is a CUDA GPU), NumPy and `random`. Each value of `keys`, such
    as a step number, gives an independent stream, so a step's draws do not depend on the steps before it.
    """
    value = int(np.random.SeedSequence(seed, spawn_key=keys).generate_state(1)[0])
    generators = [torch.default_generator]
    if device is not None and device.type == "cuda":
        index = torch.empty(0, device=device).device.index  # this also starts CUDA, which makes its generators
        generators.append(torch.cuda.default_generators[index])
    cudnn = torch.backends.cudnn
    states = [generator.get_state() for generator in generators]
    python, numpy, flags = random.getstate(), np.random.get_state(), (cudnn.deterministic, cudnn.benchmark)
    try:
        for generator in generators:  # `torch.manual_seed` would reseed every GPU
            generator.manual_seed(value)
        random.seed(value)
        np.random.seed(value)
        cudnn.deterministic, cudnn.benchmark = True, False
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        random.setstate(python)
        np.random.set_state(numpy)
        cudnn.deterministic, cudnn.benchmark = flags


@functools.cache
def _keep_heap() -> None:
    """Stop glibc from handing each pass's activations back to the system, only to fault them in again.

    It trims its heap above twice the largest block freed so far, counting blocks up to 32 MiB (see
    M_MMAP_THRESHOLD in mallopt(3)). This block is never touched, so it costs nothing under any allocator.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


@contextmanager
def learning() -> Iterator[None]:
    """Allow gradients, even inside a host's `no_grad` or `inference_mode`."""
    _keep_heap()
    with torch.inference_mode(False), torch.enable_grad():
        yield
