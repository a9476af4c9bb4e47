"""What follows from the size of the set: the options that were left out, and how the set is to be trained on."""

import math
from dataclasses import dataclass
from typing import Any

from plugin_dc._plus.options import PlusOptions
from shiftplug import ClassImages
from shiftplug.toolkit import may_flip

# With fewer images of a class, a network that has trained on them is a worse guide than an untrained one: its
# features depend on each image so much that the last layer's gradient misleads.
_ENOUGH_TO_TRAIN = 8
_TINY_SET = 20  # images. With fewer, mirroring and CutMix gain nothing.
_SMALL_SET = 200  # images
_REAL_IMAGES = 600  # in a step. Their sampling is most of the gradient's noise.
BATCH_SIZE = 50


@dataclass(frozen=True, kw_only=True)
class Settings:
    iterations: int
    flip: bool
    networks: int
    real_batch: int
    image_lr: float
    means: float
    ridge: float
    mirrored: bool  # whether the last layer also trains on the mirrored images


def resolve_settings(options: PlusOptions, data: ClassImages, each: int) -> Settings:
    """`each` is the images of a class, once unpacked."""
    images, flip = each * len(data), may_flip(data.classes) if options.flip is None else options.flip
    networks = (4 if each >= _ENOUGH_TO_TRAIN else 0) if options.networks is None else options.networks
    mirrored = flip and _TINY_SET <= images <= _SMALL_SET  # a large set gains more from twice the steps
    if networks:
        usual: dict[str, Any] = {"image_lr": 0.05, "means": 0.0, "ridge": 0.3}
    else:  # both terms then keep the images from relying on small differences, which SGD would not find
        usual = {"image_lr": 0.07, "means": 1.0, "ridge": images * (1 + mirrored) / 100}
    usual |= {"iterations": 4000 if images <= _SMALL_SET else 2000, "real_batch": math.ceil(_REAL_IMAGES / len(data))}
    chosen = {name: value for name, value in vars(options).items() if name in usual and value is not None}
    return Settings(flip=flip, networks=networks, mirrored=mirrored, **usual | chosen)


def training_steps(images: int) -> int:
    """Of a network of the pool, in its turn."""
    return 2 if images <= _SMALL_SET else 4


def training_for(settings: Settings, classes: int, each: int) -> dict[str, Any]:
    """The set's own training. Strong weight decay makes a network forget its random start, which few images cannot."""
    images = classes * each
    if images < _TINY_SET:
        augment, steps, lr, weight_decay = "dsa", 400, 0.004, 0.05
    else:
        augment, steps, lr, weight_decay = (
            "cutmix",
            1000 if images <= _SMALL_SET else max(3000, 6 * images),
            0.03,
            0.005,
        )
    batches = math.ceil(images / BATCH_SIZE)
    return {
        "augment": augment,
        "flip": settings.flip,
        "epochs": math.ceil(steps / batches),
        "batch_size": math.ceil(images / batches),
        "lr": lr,
        "weight_decay": weight_decay,
        "schedule": "cosine",
    }
