"""Public parts for plugins: the papers' networks, augmentation, training and norm layers."""

from shiftplug._options import check_options
from shiftplug._runtime import seeded
from shiftplug.data._packing import unpack
from shiftplug.data._sample import sample_images
from shiftplug.toolkit._architectures import build_network, network_factory
from shiftplug.toolkit._augment import cotta_augment
from shiftplug.toolkit._backprop import Backprop
from shiftplug.toolkit._dsa import draw_dsa, may_flip
from shiftplug.toolkit._norm import batch_norms, norm_parameters, use_batch_statistics
from shiftplug.toolkit._presets import choose_preset
from shiftplug.toolkit._training import denormalize, normalize, train_epoch

__all__ = [
    "Backprop",
    "batch_norms",
    "build_network",
    "check_options",
    "choose_preset",
    "cotta_augment",
    "denormalize",
    "draw_dsa",
    "may_flip",
    "network_factory",
    "norm_parameters",
    "normalize",
    "sample_images",
    "seeded",
    "train_epoch",
    "unpack",
    "use_batch_statistics",
]
