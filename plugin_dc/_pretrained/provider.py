"""`dc-pretrained`: the loop, on a linear head over frozen backbones.

The idea is that of Linear Gradient Matching (Cazenavette, Torralba and Sitzmann, 2025).
"""

from collections.abc import Sequence
from typing import Any

import torch

from plugin_dc._loop import learn
from plugin_dc._pretrained.optimizer import NaturalSGD
from plugin_dc._pretrained.options import PretrainedOptions, iterations_for
from plugin_dc._pretrained.real_images import RealImages
from plugin_dc._pretrained.recipe import PretrainedRecipe
from plugin_dc._pretrained.start import black_or_white, first_images
from plugin_dc._real_data import check_classes
from shiftplug import ClassImages, CondensedSet, Run
from shiftplug.toolkit import Backbone, check_options, denormalize, normalize


def dc_pretrained(
    data: ClassImages, *, ipc: int, run: Run, backbone: Sequence[Backbone], **options: Any
) -> CondensedSet:
    """Learn `ipc` images a class on which a linear head over each backbone has the real images' gradients."""
    checked = check_options(PretrainedOptions, options)
    check_classes(data)
    for each in backbone:
        each.require_gradients("dc-pretrained", "central")
    run.if_out_of_memory("lower real_images or backbone_size, or choose a smaller backbone")
    iterations = iterations_for(ipc, len(backbone)) if checked.iterations is None else checked.iterations

    real = RealImages(data, backbone, max(checked.real_images, ipc), checked.view_images, run)
    real.read(later_steps=iterations)
    first = torch.zeros(len(data), ipc, *data.shape)
    if run.restore() > len(real.steps):
        run.restore(first=first)
    else:  # k-means may vary by machine
        first = run.total(first_images(real, ipc, checked.init, run.seed) if 0 in run.share(1) else first)
    synthetic = normalize(first.flatten(0, 1), data.mean, data.std).view_as(first).to(run.device)

    bounds = normalize(torch.arange(2.0).view(2, 1, 1, 1).expand(-1, data.shape[0], 1, 1), data.mean, data.std)
    prior = (~black_or_white(first)).float(), real.colours(), real.contrast(), bounds
    sgd = NaturalSGD(synthetic, *(each.to(run.device) for each in prior))
    recipe, kept = PretrainedRecipe(real, checked, run), real.state | {"first": first}
    losses = learn(recipe, synthetic, sgd, iterations, 1, run, earlier_steps=len(real.steps), earlier_state=kept)

    images = real.as_stored(denormalize(synthetic.flatten(0, 1), data.mean, data.std).cpu())
    labels = torch.arange(len(data)).repeat_interleave(ipc)
    record = {"options": {"iterations": iterations}, "loss": losses, "loss_iterations": iterations}
    return CondensedSet(images, labels, provenance=record)
