"""Moved up."""

from shiftplug._reports.set_comparison import *  # noqa: F403
