"""Moved."""

from shiftplug._models.backbone import *  # noqa: F403
