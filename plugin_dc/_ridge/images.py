"""The synthetic images outside the loop: the space that they are learned in, their start, and their final contrast."""

import math
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from plugin_dc._loop import sample_rows
from plugin_dc._options import RidgeInit
from shiftplug import ClassImages
from shiftplug.toolkit import Whitening, denormalize, normalize, pack, unpack

_SAMPLE_VALUES = 2**24  # that the whitening is fitted to: 5,461 CIFAR images
_CACHED_VALUES = 2**28  # half a gigabyte. Larger data is whitened batch by batch.
_PIECE_VALUES = 2**20
_MIN_EXPLAINED_SHARE = 1 / 3  # of the mean colour's variance. The class explains 0.1 in CIFAR-10, and 0.5 in EuroSAT.

_K_MEANS_VALUES = 2**22  # of one class that k-means is given: 1,365 CIFAR images
_MIN_AVERAGED, _COARSE_SIDE = 16, 3  # images, below which a mean shows them; and the pixels of a smaller class's start
SMALL_SIDE = 32  # pixels. A larger image has detail, such as a fence, that outlasts both a mean and the learning.
_JITTER = 0.01  # equal images would get equal gradients, and stay equal

_CONTRAST_SAMPLE = 64  # real images of each class
_MAX_BRIGHTNESS_STD = 0.125  # between classes, in normalised pixels; below it, brightness says little about the class


class Inputs:
    """Converts real and learned images to a network's inputs: normalised, and perhaps whitened.

    A packed set is learned as whole images, of which only what a slot can hold is used; or with `as_slots`, as slots.
    With `whiten`, it draws a sample when it is made.
    """

    def __init__(self, data: ClassImages, *, whiten: bool, packed: bool, as_slots: bool = False) -> None:
        self.data, self.packed, self.as_slots = data, packed, packed and as_slots
        self.whitening: Whitening | None = None
        self._cache: Tensor | None = None
        if not whiten:
            return
        sample, labels = self._sample()
        keep_mean = explained_share(sample.mean((2, 3)).cpu(), labels.cpu()) > _MIN_EXPLAINED_SHARE
        # A packed set has no fine detail. Whitening would amplify that of the test images, so it removes it instead.
        self.whitening = Whitening.fit(sample, half_size=packed, keep_mean=keep_mean)
        count, size = sum(data.counts), math.prod(data.shape)
        if count * size <= _CACHED_VALUES:
            cache = sample.new_empty(count, *data.shape, dtype=torch.float16)
            for rows in torch.arange(count).split(max(1, _PIECE_VALUES // size)):
                cache[rows] = self.real(rows).half()
            self._cache = cache

    def _sample(self) -> tuple[Tensor, Tensor]:
        data = self.data
        images, labels = data.mixed(
            torch.randperm(sum(data.counts))[: max(16, _SAMPLE_VALUES // math.prod(data.shape))]
        )
        return normalize(images, data.mean, data.std), labels

    def real(self, rows: Tensor) -> Tensor:
        """For `rows` of `data.mixed`."""
        if self._cache is not None:
            return self._cache[rows].float()
        images = normalize(self.data.mixed(rows)[0], self.data.mean, self.data.std)
        return images if self.whitening is None else self.whitening(images)

    def synthetic(self, learned: Tensor) -> Tensor:
        """What a network gets from `learned` (N, C, H, W) once it is stored and read again. It is differentiable."""
        if not self.packed:
            return learned
        if self.whitening is not None:
            return Whitening(self.whitening.colours, self.whitening.gains.sign())(learned)
        images = learned.cpu()  # a resize's gradient on a GPU is not repeatable
        return unpack(images if self.as_slots else pack(images)).to(learned.device)

    def stored(self, learned: Tensor) -> Tensor:
        """The set's images or slots, on the [0, 1] scale."""
        images = learned.cpu() if self.whitening is None else self.whitening.invert(learned.cpu())
        if self.packed and not self.as_slots:
            images = pack(images, sharp=self.whitening is not None)
        return denormalize(images, self.data.mean, self.data.std)

    def with_real_scale(self, learned: Tensor) -> Tensor:
        """`learned` (classes, n, C, H, W) times one factor, which gives the whole set the real inputs' RMS."""
        real = self._sample()[0].square().mean().sqrt() if self.whitening is None else 1.0
        return real * learned / self.synthetic(learned.flatten(0, 1)).square().mean().sqrt().clamp(min=1e-6)


def explained_share(values: Tensor, labels: Tensor) -> float:
    """The share of the variance of `values` (N, width) that lies between the classes' means."""
    centred, counts = values - values.mean(0), labels.bincount()
    sums = centred.new_zeros(len(counts), values.shape[1]).index_add(0, labels, centred)
    return float((sums.square().sum(1) / counts.clamp(min=1)).sum() / centred.square().sum().clamp(min=1e-12))


def first_images(inputs: Inputs, each: int, init: RidgeInit) -> Tensor:
    """`each` images of every class, or their slots: (classes, n, C, H, W), on the CPU."""
    data = inputs.data
    if init == "noise":
        return torch.randn(len(data), each // 4 if inputs.as_slots else each, *data.shape)
    size = each if init == "real" else max(4 * each, 4 * _MIN_AVERAGED, _K_MEANS_VALUES // math.prod(data.shape))
    samples = (inputs.real(rows).cpu() for rows in sample_rows(data, size))
    found = [own[torch.arange(each) % len(own)] if init == "real" else centres(own, each) for own in samples]
    images = torch.stack([pack(own) for own in found] if inputs.as_slots else found)
    return images + _JITTER * torch.randn(images.shape)


def centres(images: Tensor, count: int) -> Tensor:
    """The means of `count` clusters. So that none shows an image, a small cluster takes in those nearest to it."""
    if len(images) < _MIN_AVERAGED:  # all their mean can give away is then its colours
        return coarsened(images.mean(0, keepdim=True), _COARSE_SIDE).expand(count, -1, -1, -1)
    rows = images.flatten(1)
    clusters = torch.arange(len(rows)) % count
    if 1 < count < len(rows):
        from sklearn.cluster import KMeans  # slow to import
        from sklearn.exceptions import ConvergenceWarning

        # k-means++ would spend clusters on outliers.
        k_means = KMeans(count, init="random", n_init=1, max_iter=10, random_state=int(torch.randint(2**31, ())))
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            clusters = torch.from_numpy(k_means.fit_predict(rows.numpy()))
    means = []
    for cluster in clusters.unique():
        if len(members := images[clusters == cluster]) < _MIN_AVERAGED:
            members = images[(rows - members.mean(0).flatten()).norm(dim=1).argsort()[:_MIN_AVERAGED]]
        means.append(members.mean(0))
    found = torch.stack(means)[torch.arange(count) % len(means)]
    return found if max(images.shape[2:]) <= SMALL_SIDE else coarsened(found, SMALL_SIDE // 2)


def coarsened(images: Tensor, side: int) -> Tensor:
    """With no more detail than `side` x `side` pixels hold."""
    coarse = F.adaptive_avg_pool2d(images, (min(side, images.shape[2]), min(side, images.shape[3])))
    return F.interpolate(coarse, images.shape[2:], mode="bilinear")


def with_class_contrast(synthetic: Tensor, data: ClassImages) -> Tensor:
    """Scale each normalised image to the mean RMS of its class's real ones.

    With one image a class, its brightness alone gives the class away under any augmentation, and an MLP learns little
    else. So where the real classes are about equally bright, the images are made exactly so, within the real range.
    """
    real = (normalize(data.sample(label, _CONTRAST_SAMPLE), data.mean, data.std) for label in range(len(data)))
    contrast, brightness, low, high = torch.stack(
        [torch.stack([rms(each).mean(), each.mean(), each.min(), each.max()]) for each in real], dim=1
    )
    synthetic = synthetic * contrast.view(-1, 1, 1, 1, 1) / rms(synthetic).clamp(min=1e-6)
    if synthetic.shape[1] == 1 and brightness.std() < _MAX_BRIGHTNESS_STD:
        synthetic = synthetic.clamp(low.min(), high.max())
        synthetic = synthetic - synthetic.mean((2, 3, 4), keepdim=True) + brightness.mean()
    return synthetic


def rms(images: Tensor) -> Tensor:
    return images.square().mean((-3, -2, -1), keepdim=True).sqrt()
