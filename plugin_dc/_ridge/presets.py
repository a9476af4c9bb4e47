"""The two presets: from the options and the data to every setting of the recipe."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from plugin_dc._options import FastOptions, PlusOptions, RidgeInit
from shiftplug import ClassImages
from shiftplug.toolkit import may_flip

# With fewer images of a class, a network that has trained on them is a worse guide than an untrained one: its
# features depend on each image so much that the last layer's gradient misleads.
_MIN_IMAGES_FOR_POOL = 8
_TINY_SET = 20  # images
SMALL_SET = 200  # images
_REAL_IMAGES = 600  # for each network, at least. Their sampling is most of the gradient's noise.
_FEW_REAL_IMAGES = 10_000  # in all. A set overfits fewer, unless they are shifted.
_FULL_EFFORT_SIDE = 64  # pixels. Larger images get fewer iterations and real images, or a run would take hours.
_MIN_ITERATIONS_FOR_REUSE = 100  # a shorter run has too few networks as it is
BATCH_SIZE = 50

_MIN_BLANK_SHARE = 2 / 3  # of the pixels: 0.8 in MNIST, and 0.5 in Fashion-MNIST
_BLANK_SAMPLE = 100  # images
_MIN_FACING_AGREEMENT = 0.1  # see `facing_agreement`
_FACING_SAMPLE = 16  # images of each class


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Most are described in `_options.py`. The defaults turn a part of the recipe off."""

    iterations: int
    reuse: int
    real_batch: int
    init: RidgeInit
    image_lr: float
    means: float
    ridge: float
    outer: int = 1
    trained: float = 1.0
    smooth: float = 0.0
    networks: int = 0
    amp: bool = False
    whiten: bool = False
    flip: bool = False  # half the real batches are mirrored, and the last layer also trains on the mirrored set
    soft_labels: bool = False
    shift: bool = False  # each real batch is moved a little
    cutmix: bool = False  # networks train with it, and not with DSA
    own_training: bool = False  # the set is for `training_for`, and not for the paper's protocol


def fast_settings(options: FastOptions, each: int) -> Settings:
    """`each` is the images of a class, once unpacked. More of them take longer to settle."""
    iterations = min(300 * each, max(1000, 40 * each), 2000)
    reuse = 4 if each == 1 else 3  # the fewer the synthetic images, the more of the time goes to the real ones
    return _with_options(options, iterations=iterations, reuse=reuse, means=options.untrained)


def plus_settings(options: PlusOptions, data: ClassImages, each: int) -> Settings:
    """`each` is the images of a class, once unpacked."""
    images = each * len(data)
    flip = may_flip(data.classes) and not faces_one_way(data) if options.flip is None else options.flip
    networks = (4 if each >= _MIN_IMAGES_FOR_POOL else 0) if options.networks is None else options.networks
    small = images // (4 if options.pack else 1) <= SMALL_SET  # as stored. Larger sets get fewer steps, to save time.
    fitted = images * (1 + flip)  # by the regression
    blank, cost = is_mostly_blank(data), max(math.sqrt(math.prod(data.shape[1:])) / _FULL_EFFORT_SIDE, 1)
    return _with_options(
        options,
        iterations=round(((4000 if networks else 5000) if small else 2000) / cost ** (2 if networks else 1)),
        reuse=2 if networks else 3,
        real_batch=math.ceil(max(_REAL_IMAGES / cost, fitted) / len(data)),
        image_lr=0.05 if networks else 0.07,
        # Without a pool, these two keep the images from relying on small differences, which SGD would not find.
        means=0.0 if networks else 1.0,
        ridge=0.3 if networks else fitted / 100,
        networks=networks,
        whiten=not blank,
        flip=flip,
        shift=not blank and sum(data.counts) < _FEW_REAL_IMAGES,
        cutmix=not blank,
        own_training=True,
    )


def _with_options(options: FastOptions | PlusOptions, **preset: Any) -> Settings:
    """An option that has a value replaces the preset's."""
    if options.iterations is not None and options.iterations < _MIN_ITERATIONS_FOR_REUSE:
        preset["reuse"] = 1
    given = {name: value for name, value in vars(options).items() if value is not None}
    return Settings(**preset | {name: given[name] for name in given.keys() & Settings.__annotations__})


def training_for(settings: Settings, images: int, packed: bool) -> dict[str, Any]:
    """The set's own training. Strong weight decay makes a network forget its random start, which few images cannot."""
    if images < _TINY_SET:
        steps, lr, weight_decay = 400, 0.01, 0.1
    elif images <= SMALL_SET:
        steps, lr, weight_decay = 1000, 0.03, 0.005
    else:
        steps, lr, weight_decay = max(3000, 6 * images), 0.01 if packed else 0.03, 0.005
    batches = math.ceil(images / BATCH_SIZE)
    return {
        "augment": "cutmix" if settings.cutmix else "dsa",
        "flip": settings.flip,
        "epochs": math.ceil(steps / batches),
        "batch_size": math.ceil(images / batches),
        "lr": lr,
        "weight_decay": weight_decay,
        "schedule": "cosine",
        "plain_finish": 0.1 if settings.cutmix and not settings.soft_labels else 0.0,
    }


def blank_share(images: Tensor) -> float:
    """The share of the pixels of `images` (N, C, H, W) that have the median colour, as a plain background does."""
    pixels = images.transpose(0, 1).flatten(1)
    return float((pixels == pixels.median(1, keepdim=True).values).all(0).float().mean())


def is_mostly_blank(data: ClassImages) -> bool:
    """Whitening harms thin strokes on a plain background. So does CutMix, which counts an empty box by its area."""
    sample, _ = data.mixed(torch.arange(_BLANK_SAMPLE) * sum(data.counts) // _BLANK_SAMPLE)
    return blank_share(sample.cpu()) > _MIN_BLANK_SHARE


def facing_agreement(images: Tensor) -> float:
    """How alike two of `images` are in what mirroring changes: 0 if they face either way, and 1 if they are equal."""
    changes = (images - images.flip(3)).flatten(1)
    own = changes.square().sum()
    return float((changes.sum(0).square().sum() - own) / (own * (len(images) - 1)).clamp(min=1e-12))


def faces_one_way(data: ClassImages) -> bool:
    """As letters do, and shoes in a catalogue. A set would waste its few images on mirror images that never occur."""
    samples = (
        data.images(label, (torch.arange(_FACING_SAMPLE) * count // _FACING_SAMPLE).unique())
        for label, count in enumerate(data.counts)
    )
    return sum(facing_agreement(images.cpu()) for images in samples) / len(data) > _MIN_FACING_AGREEMENT
