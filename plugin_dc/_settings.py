"""The value that each option takes in one run, where the user left it out."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from plugin_dc._options import Options, schedule
from shiftplug import ClassImages, Run, ShiftplugError
from shiftplug.toolkit import Backprop, may_flip

# Compiling costs up to a minute, and saves about a tenth of the ConvNet's pass on a CPU. That has paid by 2^29 pixels,
# or half a million small images. The paper's other networks gain nothing.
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


def check_classes(data: ClassImages) -> None:
    if len(data) < 2:
        raise ShiftplugError(f"gradient matching needs two classes or more; the data has only {data.classes[0]!r}")


def settle(o: Options, data: ClassImages, ipc: int, network: nn.Module, run: Run) -> Settings:
    """Nothing here depends on a timing or on the steps left, so a resumed run settles as it first did."""
    device = run.device
    check_classes(data)
    if o.cuda_graphs and device.type != "cuda":
        raise ShiftplugError(f"cuda_graphs needs a CUDA GPU, and the device is {device}")
    outer, inner = schedule(ipc)
    outer, inner = o.outer or outer, inner if o.inner is None else o.inner
    chunk = Backprop(chunk=o.chunk, amp=o.amp).chunk_for(network, data.shape, device)

    real = sum(min(count, o.real_batch) for count in data.counts)
    pixels = o.iterations * (outer * real + (outer - 1) * inner * ipc * len(data)) * data.shape[1] * data.shape[2]
    compiles = bool(o.compile)
    if o.compile is None and o.arch == "convnet" and device.type == "cpu" and pixels >= _COMPILE_PIXELS:
        run.progress(run.restore(), o.iterations * outer)  # a checkpoint of another run is refused before the wait
        compiles = _can_compile(network, torch.zeros(chunk, *data.shape), o.amp)
    # `vmap` knows every layer of the paper's networks, but not every layer of anybody's.
    batches = o.cuda_graphs or (device.type == "cuda" and isinstance(o.arch, str) and ":" not in o.arch)
    return Settings(
        outer=outer,
        inner=inner,
        flip=may_flip(data.classes) if o.flip is None else o.flip,
        image_lr=o.image_lr or (0.01 if o.arch == "mlp" else 0.1),
        chunk=chunk,
        compile=compiles,
        batched=batches if o.batched is None else o.batched,
    )


def _can_compile(network: nn.Module, images: Tensor, amp: bool) -> bool:
    """Nobody asked for it, so a machine without a working compiler just goes on."""
    try:
        labels = torch.zeros(len(images), dtype=torch.long)
        Backprop(chunk=len(images), compile=True, amp=amp).gradients(network, images, labels)
    except ShiftplugError as error:
        warnings.warn(f"going on a little slower: {error}", stacklevel=1)
        return False
    return True
