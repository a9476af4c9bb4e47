"""The space that `dc-plus` works in: that of the network's input, after whitening and any unpacking."""

import math

import torch
from torch import Tensor

from shiftplug import ClassImages
from shiftplug.toolkit import Whitening, denormalize, normalize, pack, unpack

_SAMPLE_VALUES = 2**24  # that the whitening is fitted to: 5,461 CIFAR images
_CACHED_VALUES = 2**28  # half a gigabyte. Larger data is whitened batch by batch.
_PIECE_VALUES = 2**20
_MIN_EXPLAINED_SHARE = 1 / 3  # of the mean colour's variance. The class explains 0.1 in CIFAR-10, and 0.5 in EuroSAT.


def explained_share(values: Tensor, labels: Tensor) -> float:
    """The share of the variance of `values` (N, width) that lies between the classes' means."""
    centred, counts = values - values.mean(0), labels.bincount()
    sums = centred.new_zeros(len(counts), values.shape[1]).index_add(0, labels, centred)
    return float((sums.square().sum(1) / counts.clamp(min=1)).sum() / centred.square().sum().clamp(min=1e-12))


class Inputs:
    """Turns real images into inputs, and learned inputs into what the set stores. It draws a sample when it is made."""

    def __init__(self, data: ClassImages, *, whiten: bool, packed: bool) -> None:
        self.data, self.packed = data, packed
        self.whitening: Whitening | None = None
        self._cache: Tensor | None = None
        count, size = sum(data.counts), math.prod(data.shape)
        sample, labels = data.mixed(torch.randperm(count)[: max(16, _SAMPLE_VALUES // size)])
        sample = normalize(sample, data.mean, data.std)
        self.rms = 1.0 if whiten else float(sample.square().mean().sqrt())  # of the real inputs
        if not whiten:
            return
        keep_mean = explained_share(sample.mean((2, 3)).cpu(), labels.cpu()) > _MIN_EXPLAINED_SHARE
        # A packed set has no fine detail. Whitening would amplify that of the test images, so it removes it instead.
        self.whitening = Whitening.fit(sample, half_size=packed, keep_mean=keep_mean)
        if count * size <= _CACHED_VALUES:
            cache = sample.new_empty(count, *data.shape, dtype=torch.float16)
            for rows in torch.arange(count).split(max(1, _PIECE_VALUES // size)):
                cache[rows] = self.real(rows).half()
            self._cache = cache

    def real(self, rows: Tensor) -> Tensor:
        """For `rows` of `data.mixed`."""
        if self._cache is not None:
            return self._cache[rows].float()
        images = normalize(self.data.mixed(rows)[0], self.data.mean, self.data.std)
        return images if self.whitening is None else self.whitening(images)

    def storable(self, inputs: Tensor) -> Tensor:
        """What is left of `inputs` (N, C, H, W) once they have been stored and read again. It is differentiable."""
        if not self.packed:
            return inputs
        if self.whitening is None:
            return unpack(pack(inputs.cpu())).to(inputs.device)  # a resize's gradient on a GPU is not repeatable
        return Whitening(self.whitening.colours, self.whitening.gains.sign())(inputs)

    def stored(self, inputs: Tensor) -> Tensor:
        """The set's images or slots, on the [0, 1] scale."""
        images = inputs.cpu() if self.whitening is None else self.whitening.invert(inputs.cpu())
        images = pack(images, sharp=self.whitening is not None) if self.packed else images
        return denormalize(images, self.data.mean, self.data.std)
