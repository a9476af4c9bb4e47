"""The value that each option takes in one run, where the user left it out."""

import os
import shutil
from dataclasses import dataclass

import torch
from torch import nn

from plugin_dc._options import Options, schedule
from shiftplug import ClassImages, ShiftplugError
from shiftplug.toolkit import Backprop, may_flip

# Compiling costs half a minute, and saves a few percent of the ConvNet's autograd pass: it pays after about 2^29
# pixels, or half a million small images. It has gained nothing on the unrolled pass or the other networks.
_COMPILE_PIXELS = 2**29


@dataclass(frozen=True, kw_only=True)
class Settings:
    outer: int
    inner: int
    flip: bool
    image_lr: float
    chunk: int
    compile: bool
    batched: bool


def settle(o: Options, data: ClassImages, ipc: int, network: nn.Module, device: torch.device) -> Settings:
    """Nothing here depends on a timing or on the steps left, so a resumed run settles as it first did."""
    if len(data) < 2:
        raise ShiftplugError(f"dc needs two classes or more; the data has only {data.classes[0]!r}")
    if o.cuda_graphs and device.type != "cuda":
        raise ShiftplugError(f"cuda_graphs needs a CUDA GPU, and the device is {device}")
    outer, inner = schedule(ipc)
    outer, inner = o.outer or outer, inner if o.inner is None else o.inner
    passes = Backprop(chunk=o.chunk, amp=o.amp)

    real = sum(min(count, o.real_batch) for count in data.counts)
    pixels = o.iterations * (outer * real + (outer - 1) * inner * ipc * len(data)) * data.shape[1] * data.shape[2]
    gains = o.arch == "convnet" and device.type == "cpu" and not passes.unrolls(network, data.shape, device)
    can_compile = shutil.which(os.environ.get("CXX", "g++")) is not None
    # `vmap` knows every layer of the paper's networks, but not every layer of anybody's.
    batches = o.cuda_graphs or (device.type == "cuda" and isinstance(o.arch, str) and ":" not in o.arch)
    return Settings(
        outer=outer,
        inner=inner,
        flip=may_flip(data.classes) if o.flip is None else o.flip,
        image_lr=o.image_lr or (0.01 if o.arch == "mlp" else 0.1),
        chunk=passes.chunk_for(network, data.shape, device),
        compile=gains and can_compile and pixels >= _COMPILE_PIXELS if o.compile is None else o.compile,
        batched=batches if o.batched is None else o.batched,
    )
