"""`dc-fast` and `dc-plus`: the loop with the ridge recipe, under each preset."""

from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from plugin_dc._loop import learn
from plugin_dc._real_data import check_classes
from plugin_dc._ridge.images import Inputs, first_images, rms, with_class_contrast
from plugin_dc._ridge.networks import Networks
from plugin_dc._ridge.options import FastOptions, PlusOptions, SharedOptions
from plugin_dc._ridge.presets import Settings, fast_settings, plus_settings, training_for
from plugin_dc._ridge.recipe import RidgeRecipe
from shiftplug import ClassImages, CondensedSet, Run, ShiftplugError
from shiftplug.toolkit import check_options, network_factory, seeded


def dc_fast(data: ClassImages, *, ipc: int, run: Run, **options: Any) -> CondensedSet:
    """Learn `ipc` images a class that teach a last layer to classify the real ones, for the paper's training."""
    checked = check_options(FastOptions, options)
    each = _images_per_class(data, ipc, checked.pack)
    return _condense(data, each, checked, fast_settings(checked, each), run)


def dc_plus(data: ClassImages, *, ipc: int, run: Run, **options: Any) -> CondensedSet:
    """As `dc_fast`, but for longer, and for a whitening and a training that the set carries."""
    checked = check_options(PlusOptions, options)
    each = _images_per_class(data, ipc, checked.pack)
    if run.plain:
        if checked.whiten or checked.soft_labels:
            raise ShiftplugError("this host trains without whitening and soft labels; leave out whiten and soft_labels")
        checked = replace(checked, whiten=False)
    return _condense(data, each, checked, plus_settings(checked, data, each), run)


def _images_per_class(data: ClassImages, ipc: int, packed: bool) -> int:
    """Once unpacked. Data that cannot be condensed so is refused."""
    check_classes(data)
    if packed and min(data.shape[1:]) < 2:
        raise ShiftplugError("pack needs images of 2 x 2 pixels or more")
    return 4 * ipc if packed else ipc


def _condense(data: ClassImages, each: int, options: SharedOptions, settings: Settings, run: Run) -> CondensedSet:
    run.if_out_of_memory("lower real_batch, or choose a smaller arch")
    data, fresh = data.to(run.device), network_factory(options.arch, data.shape, len(data))
    with seeded(run.seed, 0):
        inputs = Inputs(data, whiten=settings.whiten, packed=options.pack, as_slots=not settings.own_training)
        first = first_images(inputs, each, settings.init).to(run.device)
        networks = Networks(inputs, fresh, settings, run, bool(options.amp))
    if settings.own_training:  # so that the learning rate means the same for every image
        first = first / rms(first)
    synthetic = run.total(first if 0 in run.share(1) else torch.zeros_like(first))  # k-means may vary by machine

    recipe = RidgeRecipe(networks, synthetic)
    losses = learn(recipe, synthetic, recipe.adam, settings.iterations, settings.outer, run, lasting_state=recipe.state)

    # If the network cannot see the images' scale, nothing has held it. Networks without norm layers would hardly train.
    with seeded(run.seed, 0):
        if _is_blind_to_scale(fresh(), torch.randn(2, *data.shape)):
            if settings.own_training:
                synthetic = inputs.with_real_scale(synthetic)
            elif settings.iterations:
                synthetic = with_class_contrast(synthetic, data)

    images = inputs.stored(synthetic.flatten(0, 1))
    used = {name: value for name, value in asdict(settings).items() if hasattr(options, name)}
    record = {"options": used | {"amp": bool(options.amp)}, "loss": losses, "loss_iterations": settings.iterations}
    if settings.own_training:
        record["training"] = training_for(settings, each * len(data), options.pack)
    return CondensedSet(
        images,
        torch.arange(len(data)).repeat_interleave(len(images) // len(data)),
        provenance=record,
        packed=options.pack,
        whitening=inputs.whitening,
        soft_labels=recipe.probabilities() if settings.soft_labels else None,
    )


@torch.no_grad()
def _is_blind_to_scale(network: nn.Module, probe: Tensor) -> bool:
    """Whether scaling the input leaves the logits unchanged, as with instance norm."""
    logits = network.eval()(probe)
    return bool((network(2 * probe) - logits).norm() <= 1e-3 * logits.norm())
