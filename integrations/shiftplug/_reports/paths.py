"""Moved to `_core/paths.py`."""

from shiftplug._core.paths import short_path as short_path
