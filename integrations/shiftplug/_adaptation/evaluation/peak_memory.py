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

_INTERVAL = 0.02  # seconds between samples


def release_memory() -> None:
    """Give back what earlier work has left, so that it does not count toward the next peak."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":  # it holds on to freed memory
        ctypes.CDLL(None).malloc_trim(0)


class PeakMemory:
    """Of tensors on a CUDA GPU. On any other device, the process's resident memory, sampled by a thread."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.on_gpu, self.megabytes = device, device.type == "cuda", 0.0
        self._process, self._done, self._sampling = psutil.Process(), threading.Event(), threading.Lock()
        self._sampler = threading.Thread(target=self._keep_sampling, daemon=True)

    def __enter__(self) -> Self:
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats(self.device)
        else:
            self._sampler.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        if not self.on_gpu:
            self._sampler.join()
        self._sample()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """What is allocated and freed within this block does not count."""
        with self._sampling:
            self._sample()
            yield
            if self.on_gpu:
                torch.cuda.reset_peak_memory_stats(self.device)

    def _sample(self) -> None:
        used = torch.cuda.max_memory_allocated(self.device) if self.on_gpu else self._process.memory_info().rss
        self.megabytes = max(self.megabytes, used / 1e6)

    def _keep_sampling(self) -> None:
        while not self._done.wait(_INTERVAL):
            with self._sampling:
                self._sample()
