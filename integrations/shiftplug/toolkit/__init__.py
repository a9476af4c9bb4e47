"""Public parts for plugins: the papers' networks, augmentation, training and norm layers."""

from shiftplug._options import check_options
from shiftplug._runtime import seeded
from shiftplug.data._sample import sample_images
from shiftplug.toolkit._augment import cotta_augment, crop_scale_rotate
from shiftplug.toolkit._networks import build_network
from shiftplug.toolkit._norm import norm_parameters, use_batch_statistics
from shiftplug.toolkit._presets import choose_preset
from shiftplug.toolkit._training import denormalize, normalize, train_epoch

__all__ = [
    "build_network",
    "check_options",
    "choose_preset",
    "cotta_augment",
    "crop_scale_rotate",
    "denormalize",
    "norm_parameters",
    "normalize",
    "sample_images",
    "seeded",
    "train_epoch",
    "use_batch_statistics",
]
