"""`dc-fast`: the loop with our own recipe."""

from typing import Any

import torch

from plugin_dc._fast.contrast import with_real_contrast
from plugin_dc._fast.options import FastOptions, iterations_for
from plugin_dc._fast.recipe import FastRecipe
from plugin_dc._fast.start import first_images
from plugin_dc._loop import learn
from plugin_dc._real_data import check_classes, check_packable
from shiftplug import ClassImages, CondensedSet, Run
from shiftplug.toolkit import check_options, denormalize, network_factory, seeded


def dc_fast(data: ClassImages, *, ipc: int, run: Run, **options: Any) -> CondensedSet:
    """Learn `ipc` images a class on which a narrow network's last layer has the real images' gradients."""
    checked = check_options(FastOptions, options)
    check_classes(data)
    if checked.pack:
        check_packable(data)
    run.if_out_of_memory("lower real_batch, or choose a smaller arch")
    data = data.to(run.device)
    fresh = network_factory(checked.arch, data.shape, len(data))
    recipe = FastRecipe(data, fresh, checked, run)

    if run.restore():  # the loop will fill them in
        synthetic = torch.zeros(len(data), ipc, *data.shape, device=run.device)
    else:
        with seeded(run.seed, 0):
            first = first_images(data, ipc, checked).to(run.device)
        synthetic = run.total(first if 0 in run.share(1) else torch.zeros_like(first))  # k-means may vary by machine
    # The terms are means, so a pixel's gradient shrinks as the set grows. Epsilon must stay well below it.
    adam = torch.optim.Adam([synthetic], betas=(0.9, 0.99), eps=min(1e-8, 5e-3 / synthetic.numel()))
    iterations = iterations_for(4 * ipc if checked.pack else ipc) if checked.iterations is None else checked.iterations
    losses = learn(recipe, synthetic, adam, iterations, checked.outer, run)
    if iterations:
        with seeded(run.seed, 0):
            synthetic = with_real_contrast(synthetic, data, fresh())

    images = denormalize(synthetic.flatten(0, 1), data.mean, data.std)
    labels = torch.arange(len(data)).repeat_interleave(ipc)
    record: dict[str, Any] = {"options": {"iterations": iterations, "amp": recipe.features.amp}}
    record |= {"loss": losses, "loss_iterations": iterations}
    return CondensedSet(images, labels, packed=checked.pack, provenance=record)
