"""Peak memory over a block."""

import ctypes
import gc
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import psutil
import torch

_INTERVAL = 0.02  # seconds between looks


def release_memory() -> None:
    """Give back what earlier work has left, so that it does not count toward the next peak."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":  # it holds on to freed memory
        ctypes.CDLL(None).malloc_trim(0)


class PeakMemory:
    """Of tensors on a CUDA GPU. On any other device, the process's resident memory, sampled by a thread."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.megabytes, self._process = device, 0.0, psutil.Process()
        self._done, self._looking = threading.Event(), threading.Lock()
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self.device)
            return self
        self._watcher.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self.device.type == "cuda":
            self._look()
        else:
            self._done.set()
            self._watcher.join()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """What is allocated and freed within this block does not count."""
        with self._looking:
            self._look()
            yield
            if self.device.type == "cuda":
                torch.cuda.reset_peak_memory_stats(self.device)

    def _look(self) -> None:
        on_gpu = self.device.type == "cuda"
        used = torch.cuda.max_memory_allocated(self.device) if on_gpu else self._process.memory_info().rss
        self.megabytes = max(self.megabytes, used / 1e6)

    def _watch(self) -> None:
        last = False
        while not last:
            last = self._done.wait(_INTERVAL)
            with self._looking:
                self._look()
