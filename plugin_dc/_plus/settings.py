"""What follows from the size of the set: the options that were left out, and how the set is to be trained on."""

import math
from dataclasses import dataclass
from typing import Any

from plugin_dc._plus.image_statistics import faces_one_way, is_mostly_blank
from plugin_dc._plus.options import PlusOptions
from shiftplug import ClassImages
from shiftplug.toolkit import may_flip

# With fewer images of a class, a network that has trained on them is a worse guide than an untrained one: its
# features depend on each image so much that the last layer's gradient misleads.
_MIN_IMAGES_FOR_POOL = 8
_TINY_SET = 20  # images. With fewer, mirroring and CutMix gain nothing.
_SMALL_SET = 200  # images
_REAL_IMAGES = 600  # in a step, at least. Their sampling is most of the gradient's noise.
BATCH_SIZE = 50


@dataclass(frozen=True, kw_only=True)
class Settings:
    iterations: int
    whiten: bool
    flip: bool
    networks: int
    real_batch: int
    image_lr: float
    means: float
    ridge: float
    mirrored: bool  # whether the last layer also trains on the mirrored images
    cutmix: bool  # whether networks train with it, or with DSA


def resolve_settings(options: PlusOptions, data: ClassImages, each: int) -> Settings:
    """`each` is the images of a class, once unpacked."""
    images = each * len(data)
    flip = may_flip(data.classes) and not faces_one_way(data) if options.flip is None else options.flip
    networks = (4 if each >= _MIN_IMAGES_FOR_POOL else 0) if options.networks is None else options.networks
    small = images // (4 if options.pack else 1) <= _SMALL_SET  # as stored. Larger sets get fewer steps, to save time.
    mirrored = flip and small and images >= _TINY_SET
    fitted = images * (1 + mirrored)  # by the regression
    if networks:
        usual: dict[str, Any] = {"image_lr": 0.05, "means": 0.0, "ridge": 0.3}
    else:  # both terms then keep the images from relying on small differences, which SGD would not find
        usual = {"image_lr": 0.07, "means": 1.0, "ridge": fitted / 100}
    usual |= {"iterations": 4000 if small else 2000, "real_batch": math.ceil(max(_REAL_IMAGES, fitted) / len(data))}
    blank = is_mostly_blank(data)
    usual |= {"whiten": not blank, "cutmix": not blank and images >= _TINY_SET}
    chosen = {name: value for name, value in vars(options).items() if name in usual and value is not None}
    return Settings(flip=flip, networks=networks, mirrored=mirrored, **usual | chosen)


def training_steps(images: int) -> int:
    """Of a network of the pool, in its turn."""
    return 2 if images <= _SMALL_SET else 4


def training_for(settings: Settings, images: int, packed: bool) -> dict[str, Any]:
    """The set's own training. Strong weight decay makes a network forget its random start, which few images cannot."""
    if images < _TINY_SET:
        steps, lr, weight_decay = 400, 0.004, 0.05
    elif images <= _SMALL_SET:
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
    }
