"""The statistics of the source data: those that BatchNorm has stored, or those of the clean images of `calibrate`."""

from typing import Any

import torch
from torch import Tensor

from plugin_vdp._plus.layers import Layers, Source, side_by_side, statistics_of
from plugin_vdp._plus.shapes import chunk_size
from shiftplug import ShiftplugError
from shiftplug.toolkit import image_statistics

CALIBRATION_IMAGES = 64  # the most that are used; the statistics hardly change with more
_SAME_DATA = 0.25  # within this distance, BatchNorm's own describe the clean images too, and come from far more


def stored_statistics(layers: Layers) -> Tensor:
    """A row of means, and one of variances. They are empty for a black-box model."""
    if layers.watched and not layers.norms:
        raise ShiftplugError(
            "vdp-plus needs the statistics of the source data, and this model has no BatchNorm to hold them; "
            "give the option calibrate a few dozen clean images, or give without=gradients"
        )
    return layers.stored() if layers.norms else torch.empty(2, 0)


def measured_statistics(model: Any, layers: Layers, clean: Tensor) -> Tensor:
    """The same rows, of `clean` images: in the layers, or for a black-box model, of the image statistics."""
    if len(clean) < 2:
        raise ShiftplugError("it has one image, and statistics need more")
    if not layers.watched:
        variance, mean = torch.var_mean(image_statistics(clean.float()), 0, correction=0)
        return torch.stack([mean, variance])
    totals = [torch.zeros(2, width, device=model.mean.device) for width in layers.widths]
    for chunk in clean.split(chunk_size(clean.shape[1:], clean.device)):
        with layers.measuring() as found:
            model(chunk.to(model.mean))
        for index, moments in found.items():
            totals[index] += side_by_side({index: moments}, len(chunk)).sum(0)
    moments = torch.cat(totals, dim=1) / len(clean)
    if layers.norms and Source(layers.stored(), layers.widths).distance(moments, range(len(totals))) < _SAME_DATA:
        return layers.stored()
    return statistics_of(moments)
