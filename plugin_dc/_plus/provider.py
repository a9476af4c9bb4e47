"""`dc-plus`: the loop with our recipe that puts accuracy first."""

from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from plugin_dc._loop import learn
from plugin_dc._plus.inputs import Inputs
from plugin_dc._plus.options import PlusOptions
from plugin_dc._plus.recipe import PlusRecipe
from plugin_dc._plus.settings import resolve_settings, training_for
from plugin_dc._real_data import check_classes, check_packable, is_blind_to_scale, jittered, sample_rows
from shiftplug import ClassImages, CondensedSet, Run, ShiftplugError
from shiftplug.toolkit import check_options, network_factory, seeded


def dc_plus(data: ClassImages, *, ipc: int, run: Run, **options: Any) -> CondensedSet:
    """Learn `ipc` images a class that teach a last layer to classify the real ones, and say how to train on them."""
    checked = check_options(PlusOptions, options)
    check_classes(data)
    if run.plain and (checked.whiten or checked.soft_labels):
        raise ShiftplugError("this host trains without whitening and soft labels; leave out whiten and soft_labels")
    checked = replace(checked, whiten=False) if run.plain else checked
    if checked.pack:
        check_packable(data)
    run.if_out_of_memory("lower real_batch, or choose a smaller arch")
    data, each = data.to(run.device), 4 * ipc if checked.pack else ipc
    fresh, settings = network_factory(checked.arch, data.shape, len(data)), resolve_settings(checked, data, each)

    with seeded(run.seed, 0):
        inputs = Inputs(data, whiten=settings.whiten, packed=checked.pack)
        synthetic = _first_images(inputs, each)
        recipe = PlusRecipe(inputs, synthetic, fresh, checked, settings, run)
    losses = learn(recipe, synthetic, recipe.adam, settings.iterations, 1, run, lasting_state=recipe.state)

    images = synthetic.flatten(0, 1)
    with seeded(run.seed, 0):
        if is_blind_to_scale(fresh(), data.shape):  # then nothing has held the scale, which other networks do see
            images = inputs.rms * images / inputs.storable(images).square().mean().sqrt().clamp(min=1e-6)
    record = {
        "options": asdict(settings) | {"amp": recipe.features.amp},
        "training": training_for(settings, len(images), checked.pack),
        "loss": losses,
        "loss_iterations": settings.iterations,
    }
    return CondensedSet(
        inputs.stored(images),
        torch.arange(len(data)).repeat_interleave(ipc),
        provenance=record,
        packed=checked.pack,
        whitening=inputs.whitening,
        soft_labels=recipe.probabilities() if checked.soft_labels else None,
    )


def _first_images(inputs: Inputs, each: int) -> Tensor:
    """Random real ones, each with a mean square of 1, so that the rate means the same for all."""
    rows = torch.stack([of_class[torch.arange(each) % len(of_class)] for of_class in sample_rows(inputs.data, each)])
    images = jittered(inputs.real(rows.flatten()))
    return (images / images.square().mean((1, 2, 3), keepdim=True).sqrt()).unflatten(0, rows.shape)
