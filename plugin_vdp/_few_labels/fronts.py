"""What may stand in front of the model: a one-line filter, `vdp-plus`'s correction, or BatchNorm statistics."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from plugin_vdp._plus.correction import Correction
from plugin_vdp._plus.fitting import Fitter
from plugin_vdp._plus.layers import Layers
from plugin_vdp._plus.method import VDPPlus
from plugin_vdp._plus.options import FOR_FRAMES, PRESETS
from plugin_vdp._plus.prompt import Prompt
from plugin_vdp._plus.rounds import finished
from plugin_vdp._plus.scores import Scorer
from plugin_vdp._plus.shapes import chunk_size, crop_for
from shiftplug.toolkit import FILTERS, middle_crop

_MAX_FRAMES = 96  # that a front is found from


def fronts(model: Any, frames: list[Tensor], wanted: str, seed: int) -> Iterator[tuple[str, Correction]]:
    """Each with its name in words, the simplest first. `wanted` is the option `front`. None is fitted to a label."""
    for name in FILTERS:
        if wanted in ("auto", name):
            yield f"the filter {name}", Correction(Prompt(filter=name))
    if wanted not in ("auto", "vdp-plus", "statistics"):
        return
    layers, dense = Layers(model, black_box=model.opaque), model.task.name != "classification"
    size = crop_for(model, frames[0].shape, dense=dense, black_box=model.opaque) or frames[0].shape[1:]
    images = torch.cat([middle_crop(frame[None], size) for frame in frames[:_MAX_FRAMES]]).to(model.mean.device)
    if wanted != "statistics" and not (found := _of_vdp_plus(model, images, bool(layers.norms), seed)).is_identity:
        yield f"vdp-plus's correction ({found.summary()})", found
    if wanted != "vdp-plus" and layers.norms:
        settings = replace(FOR_FRAMES if dense else PRESETS["cifar"], test_images=len(images))
        scorer = Scorer(model, layers, layers.stored(), model.task.name)
        fitter = Fitter(scorer, settings, images, chunk_size(images.shape[1:], images.device), torch.Generator())
        yield "BatchNorm statistics", Correction(tensors=finished(fitter.statistics(Prompt())))


def _of_vdp_plus(model: Any, images: Tensor, has_norms: bool, seed: int) -> Correction:
    """That of the commonest domain which gets one, with no limit on the work."""
    options = {} if has_norms else {"without": "gradients"}
    method = VDPPlus(model, seed=seed, window=min(len(images), 32), work=1000, **options)
    method(images)
    (memory,) = method.memory.by_shape.values()
    found = (memory.corrections.get(number) for number, _ in Counter(method.image_domains).most_common() if number)
    return next((each for each in found if each and not each.is_identity), Correction())
