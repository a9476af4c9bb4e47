"""What `dc-fast`'s images start as."""

import math
import warnings

import torch
from torch import Tensor

from plugin_dc._fast.options import FastOptions
from plugin_dc._real_data import jittered
from shiftplug import ClassImages
from shiftplug.toolkit import normalize, pack

_K_MEANS_VALUES = 2**22  # of one class that k-means is given: 1,365 CIFAR images


def first_images(data: ClassImages, ipc: int, options: FastOptions) -> Tensor:
    """(classes, ipc, C, H, W), normalised, on the CPU."""
    if options.init == "noise":
        return torch.randn(len(data), ipc, *data.shape)
    count, found = 4 * ipc if options.pack else ipc, []
    for label in range(len(data)):
        size = count if options.init == "real" else max(4 * count, _K_MEANS_VALUES // math.prod(data.shape))
        images = centres(normalize(data.sample(label, size).cpu(), data.mean, data.std), count)
        found.append(pack(images) if options.pack else images)
    return jittered(torch.stack(found))


def centres(images: Tensor, count: int) -> Tensor:
    """The means of `count` clusters. Where there are too few different images, some are repeated."""
    if count == 1:
        return images.mean(0, keepdim=True)
    if count < len(images):
        from sklearn.cluster import KMeans  # slow to import
        from sklearn.exceptions import ConvergenceWarning

        # k-means++ would spend clusters on outliers.
        k_means = KMeans(count, init="random", n_init=1, max_iter=10, random_state=int(torch.randint(2**31, ())))
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            clusters = torch.from_numpy(k_means.fit_predict(images.flatten(1).numpy()))
        images = torch.stack([images[clusters == each].mean(0) for each in clusters.unique()])
    return images[torch.arange(count) % len(images)]
