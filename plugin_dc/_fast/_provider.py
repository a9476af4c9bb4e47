"""`dc-fast`: the loop with our own recipe."""

from typing import Any

import torch

from plugin_dc._fast._contrast import with_real_contrast
from plugin_dc._fast._options import FastOptions, iterations_for
from plugin_dc._fast._start import first_images
from plugin_dc._fast._steps import FastSteps
from plugin_dc._loop import learn
from plugin_dc._settings import check_classes
from shiftplug import ClassImages, CondensedSet, Run, ShiftplugError
from shiftplug.toolkit import check_options, denormalize, network_factory, seeded


def dc_fast(data: ClassImages, *, ipc: int, run: Run, **options: Any) -> CondensedSet:
    """Learn `ipc` images a class on which a narrow network's last layer has the real images' gradients."""
    o = check_options(FastOptions, options)
    check_classes(data)
    if o.pack and min(data.shape[1:]) < 2:
        raise ShiftplugError("pack needs images of 2 x 2 pixels or more")
    data = data.to(run.device)
    fresh = network_factory(o.arch, data.shape, len(data))
    steps = FastSteps(data, fresh, o, run)

    if run.restore():  # the loop will fill them in
        synthetic = torch.zeros(len(data), ipc, *data.shape, device=run.device)
    else:
        with seeded(run.seed, 0):
            first = first_images(data, ipc, o).to(run.device)
        synthetic = run.total(first if 0 in run.share(1) else torch.zeros_like(first))  # k-means may vary by machine
    # The terms are means, so a pixel's gradient shrinks as the set grows. Epsilon must stay well below it.
    adam = torch.optim.Adam([synthetic], betas=(0.9, 0.99), eps=min(1e-8, 5e-3 / synthetic.numel()))
    iterations = iterations_for(4 * ipc if o.pack else ipc) if o.iterations is None else o.iterations
    losses = learn(steps, synthetic, adam, iterations, o.outer, run)
    if iterations:
        with seeded(run.seed, 0):
            synthetic = with_real_contrast(synthetic, data, fresh())

    images = denormalize(synthetic.flatten(0, 1), data.mean, data.std)
    labels = torch.arange(len(data)).repeat_interleave(ipc)
    return CondensedSet(
        images, labels, packed=o.pack, provenance={"options": {"iterations": iterations}, "loss": losses}
    )
