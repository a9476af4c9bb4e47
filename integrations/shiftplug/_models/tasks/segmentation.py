"""Moved."""

from shiftplug._models.tasks import *  # noqa: F403
