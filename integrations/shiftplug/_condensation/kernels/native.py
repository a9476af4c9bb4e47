"""The ConvNet's passes in C, which keeps each feature map in the cache from one convolution to the next.

The source, in `c/`, is compiled for this very CPU when a process first needs it. Without a compiler, `unrolled.py` and
autograd give the same values more slowly.
"""

import ctypes
import functools
import os
import shlex
import subprocess
import sys
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shiftplug._condensation.kernels.unrolled import first_map, has_whole_tiles

_SOURCE = Path(__file__).with_name("c") / "convnet.c"
_FLAGS = ("-O2", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp", "-shared", "-fPIC")
_BLOCK = 32  # channels, in two of the widest vectors
_TENSORS = "head head_bias images features kept targets logits errors feature_gradients image_gradients memory".split()  # noqa: SIM905


class _Pass(ctypes.Structure):
    """`Pass` of convnet.c."""

    _fields_ = (
        ("image", ctypes.c_long * 4),
        ("widths", ctypes.c_long * 3),
        *((name, ctypes.c_long) for name in ("classes", "count", "threads")),
        *((name, ctypes.c_void_p * 9) for name in ("layers", "layer_gradients")),
        *((name, ctypes.c_void_p) for name in _TENSORS),
    )


def compile_library(*flags: str) -> ctypes.CDLL:
    """It takes about a second, so nothing is cached that could be stale, or be for another machine's CPU."""
    with tempfile.TemporaryDirectory(prefix="shiftplug-") as folder:
        built = str(Path(folder, "convnet.so"))
        command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, *flags, str(_SOURCE), "-o", built, "-lm"]
        subprocess.run(command, check=True, capture_output=True)
        library = ctypes.CDLL(built)
    library.memory_size.restype = library.kept_offset.restype = ctypes.c_long
    return library


@functools.cache
def library() -> ctypes.CDLL | None:
    """Only on Linux does the compiler's OpenMP share PyTorch's threads."""
    if sys.platform != "linux" or os.environ.get("SHIFTPLUG_NO_C_KERNELS"):
        return None
    try:
        return compile_library()
    except (OSError, subprocess.CalledProcessError):
        return None


_per_thread = threading.local()


def _uninitialised(size: int) -> Tensor:
    """NumPy asks Linux for huge pages, which are several times quicker to touch first."""
    spare = np.empty(size + 16, dtype=np.float32)
    return torch.from_numpy(spare[-spare.ctypes.data // 4 % 16 :][:size])  # from the start of a line of the cache


def _memory(size: int) -> Tensor:
    """Kept between calls, since fresh pages cost more than a small batch does."""
    if len(getattr(_per_thread, "memory", ())) < size:
        _per_thread.memory = _uninitialised(size)
    return _per_thread.memory


class Native:
    """A ConvNet, for images of `shape`. It is called as `Unrolled` is, and its features also have a gradient."""

    in_c = True

    @staticmethod
    def fits(network: nn.Module, shape: Sequence[int], device: torch.device) -> bool:
        """C checks no bounds, so every size is checked here."""
        if not has_whole_tiles(network, shape, device):
            return False
        weights = list(network.parameters())
        widths, (_, height, width) = [len(kernel) for kernel in weights[:12:4]], first_map(network, shape)
        expected: list[tuple[int, ...]] = []
        for inputs, outputs in zip([shape[0], *widths], widths, strict=False):
            expected += [(outputs, inputs, 3, 3), *[(outputs,)] * 3]
        expected += [(len(weights[-1]), widths[2] * height * width // 64), (len(weights[-1]),)]
        return (
            [each.shape for each in weights] == expected
            and all(each.dtype == torch.float32 and each.is_cpu for each in weights)
            and not any(each % _BLOCK for each in widths)
            and library() is not None
        )

    def __init__(self, network: nn.Module, shape: Sequence[int]) -> None:
        *blocks, self.head, self.head_bias = (parameter.detach().contiguous() for parameter in network.parameters())
        self.layers = [each for place, each in enumerate(blocks) if place % 4 != 1]  # without the convolutions' biases
        self.shape, self.library = tuple(shape), library()
        self.description: dict[str, Any] = {
            "image": (*shape, first_map(network, shape)[0]),
            "widths": tuple(map(len, self.layers[::3])),
            "classes": len(self.head),
            "layers": tuple(each.data_ptr() for each in self.layers),
        }

    def run(self, count: int, layer_gradients: Sequence[Tensor] = (), **tensors: Tensor) -> None:
        """One pass over `count` images. `tensors` are contiguous float32, and named as in convnet.c."""
        assert self.library is not None
        call = _Pass(count=count, threads=min(count, torch.get_num_threads()), **self.description)
        call.layer_gradients = tuple(each.data_ptr() for each in layer_gradients)
        memory = _memory(self.library.memory_size(ctypes.byref(call)))
        for name, tensor in {"head": self.head, "head_bias": self.head_bias, "memory": memory, **tensors}.items():
            setattr(call, name, tensor.data_ptr())
        if count:
            self.library.run(ctypes.byref(call))

    def forward(self, images: Tensor, layer_gradients: Sequence[Tensor] = (), **more: Tensor) -> Tensor:
        if images.dtype != torch.float32 or not images.is_cpu or images.shape[1:] != self.shape:
            raise RuntimeError(f"expected float32 images of {self.shape}, not {images.dtype} of {images.shape[1:]}")
        features = images.new_empty(len(images), self.head.shape[1])
        self.run(len(images), layer_gradients, images=images.contiguous(), features=features, **more)
        return features

    def kept_size(self) -> int:
        """The floats of one image that its backward pass needs."""
        assert self.library is not None
        return int(self.library.kept_offset(ctypes.byref(_Pass(**self.description)), ctypes.c_long(3)))

    def features(self, images: Tensor) -> Tensor:
        """What the last layer is given. Its gradient reaches the images alone, and not the weights."""
        return (
            _Features.apply(images, self) if images.requires_grad and torch.is_grad_enabled() else self.forward(images)
        )

    @torch.no_grad()
    def gradients(self, images: Tensor, labels: Tensor, chunk: int, compiled: bool) -> tuple[list[Tensor], Tensor]:
        """Each parameter's gradient of the mean cross-entropy, and the logits. It is already chunked and compiled."""
        shape = len(images), len(self.head)
        targets = (labels if labels.is_floating_point() else F.one_hot(labels, shape[1])).to(self.head).reshape(shape)
        logits, errors = images.new_empty(shape), images.new_empty(shape)
        found = [torch.zeros_like(each) for each in self.layers]
        features = self.forward(images, found, targets=targets.contiguous(), logits=logits, errors=errors)
        gradients = []
        for kernel, scale, shift in zip(found[0::3], found[1::3], found[2::3], strict=True):
            gradients += [kernel, torch.zeros_like(shift), scale, shift]
        return [*gradients, errors.T @ features, errors.sum(0)], logits


class _Features(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, network: Native) -> Tensor:
        kept = _uninitialised(len(images) * network.kept_size())
        ctx.network = network
        ctx.save_for_backward(kept, *network.layers)  # so that autograd notices weights that have changed since
        return network.forward(images, kept=kept)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        kept, result = ctx.saved_tensors[0], gradient.new_empty(len(gradient), *ctx.network.shape)
        ctx.network.run(len(result), kept=kept, feature_gradients=gradient.contiguous(), image_gradients=result)
        return result, None
