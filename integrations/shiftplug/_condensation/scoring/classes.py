"""Pairs the classes of the test images with those of the images that were trained on."""

from shiftplug._data.class_matching import as_outputs

__all__ = ["as_outputs"]
