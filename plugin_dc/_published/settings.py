"""The value that each option takes in one run, where the user left it out."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from plugin_dc._published.options import Options, schedule
from plugin_dc._real_data import check_classes
from shiftplug import ClassImages, Run, ShiftplugError
from shiftplug.toolkit import Backprop, may_flip

# Compiling costs up to a minute, and saves about a tenth of the ConvNet's pass on a CPU. It pays off from 2^29 pixels,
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


def resolve_settings(options: Options, data: ClassImages, ipc: int, network: nn.Module, run: Run) -> Settings:
    """Nothing here depends on a timing or on the steps left, so a resumed run gets the same values."""
    device = run.device
    check_classes(data)
    outer, inner = schedule(ipc)
    outer, inner = options.outer or outer, inner if options.inner is None else options.inner
    chunk = Backprop(chunk=options.chunk, amp=options.amp).chunk_for(network, data.shape, device)

    real = sum(min(count, options.real_batch) for count in data.counts)
    pixels = options.iterations * (outer * real + (outer - 1) * inner * ipc * len(data)) * data.shape[1] * data.shape[2]
    compiles = bool(options.compile)
    gains = options.arch == "convnet" and device.type == "cpu" and pixels >= _COMPILE_PIXELS
    if options.compile is None and gains:
        # Restoring first refuses another run's checkpoint before the slow compilation.
        run.progress(run.restore(), options.iterations * outer)
        compiles = _can_compile(network, torch.zeros(chunk, *data.shape), options.amp)
    # `vmap` knows every layer of the paper's networks, but not every layer of anybody's.
    batches = device.type == "cuda" and isinstance(options.arch, str) and ":" not in options.arch
    return Settings(
        outer=outer,
        inner=inner,
        flip=may_flip(data.classes) if options.flip is None else options.flip,
        image_lr=options.image_lr or (0.01 if options.arch == "mlp" else 0.1),
        chunk=chunk,
        compile=compiles,
        batched=batches if options.batched is None else options.batched,
    )


def _can_compile(network: nn.Module, images: Tensor, amp: bool) -> bool:
    """The user did not ask to compile, so a failure is only a warning."""
    try:
        labels = torch.zeros(len(images), dtype=torch.long)
        Backprop(chunk=len(images), compile=True, amp=amp).gradients(network, images, labels)
    except ShiftplugError as error:
        warnings.warn(f"going on a little slower: {error}", stacklevel=1)
        return False
    return True
