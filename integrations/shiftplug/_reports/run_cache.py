"""Moved to `results`."""

from shiftplug._reports.results import RunCache

__all__ = ["RunCache"]
