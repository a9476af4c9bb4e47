"""For the tests of `vdp-plus`: a classifier of `scenes` with fixed weights, shifts of them, and a count of passes."""

import torch
from torch import nn

from release.release_cases import classifier
from shiftplug.toolkit import seeded
from support import FIXTURES, scenes


def oversharpened(images):
    blurred = nn.functional.avg_pool2d(nn.functional.pad(images, (1,) * 4, mode="reflect"), 3, 1)
    return (12 * images - 11 * blurred).clamp(0, 1)


SHIFTS = {
    "sharp": oversharpened,
    "clean": lambda images: images,
    "holes": lambda images: images * (torch.rand_like(images[:, :1]) > 0.3),
    "haze": lambda images: 0.1 * images + 0.8,
    "noise": lambda images: (images + 0.25 * torch.randn_like(images)).clamp(0, 1),
}


def network():
    return classifier(FIXTURES / "release-33397c6/classifier.safetensors")


def without_batch_norm():
    layers = network()
    for index in range(0, 9, 3):
        layers[index], layers[index + 1] = nn.utils.fuse_conv_bn_eval(*layers[index : index + 2]), nn.Identity()
    return layers


def domain(name, count=400, seed=0):
    images, labels = scenes(count, seed=seed)
    with seeded(seed):
        return SHIFTS[name](images), labels


def played(method, images, size=50):
    with torch.no_grad():
        return torch.cat([method(batch) for batch in images.split(size)])


def error(method, images, labels, size=50):
    """In percent. `method` may be a plain model."""
    return 100 * float((played(method, images, size).argmax(1).cpu() != labels).float().mean())


def details(method, name):
    return method.inspect(domain(name, 8, seed=7)[0])


def passes_of(method):
    """A list that gets the images of each later pass of the model, counted twice if it takes a gradient."""
    counts = []
    method.model.register_forward_pre_hook(lambda _, given: counts.append(len(given[0]) * (1 + given[0].requires_grad)))
    return counts
