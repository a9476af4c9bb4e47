"""Moved."""

from shiftplug._models.deployed.black_box import *  # noqa: F403
from shiftplug._models.deployed.black_box import wrap_black_boxes

sealed = wrap_black_boxes
