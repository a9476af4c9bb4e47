"""Public parts for plugins: the papers' networks, augmentation, training and norm layers."""

from shiftplug._adaptation.augment import cotta_augment
from shiftplug._adaptation.presets import choose_preset
from shiftplug._condensation.moments import denormalize, normalize
from shiftplug._condensation.networks.architectures import build_network, network_factory
from shiftplug._condensation.networks.augment import draw_dsa, may_flip
from shiftplug._condensation.networks.backprop import Backprop
from shiftplug._condensation.networks.training import train_epoch
from shiftplug._condensation.sets.packing import unpack
from shiftplug._core.plugins.options import check_options
from shiftplug._core.random_state import global_generators, seeded
from shiftplug._data.sample import sample_images
from shiftplug._models.norm_layers import batch_norms, norm_parameters, use_batch_statistics

__all__ = [
    "Backprop",
    "batch_norms",
    "build_network",
    "check_options",
    "choose_preset",
    "cotta_augment",
    "denormalize",
    "draw_dsa",
    "global_generators",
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
