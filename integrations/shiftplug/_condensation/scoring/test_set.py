"""The real images that a trained network is tested on."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

import torch
from torch import Tensor, nn

from shiftplug._condensation.networks.backprop import Backprop
from shiftplug._condensation.stored_images import decode_rows
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.provenance import DataOrigin
from shiftplug._core.random_state import seeded
from shiftplug._core.records import fingerprint
from shiftplug._data.class_matching import as_outputs
from shiftplug._data.disk_array import in_pieces, piece_rows
from shiftplug._data.image_set import ImageSet, as_float


def read_like_set(real: ImageSet, shape: Sequence[int], resized: bool) -> ImageSet:
    """Image files are read at `shape` (C, H, W). Arrays are resized only if the set's own data was `resized`."""
    if real.fits_any_shape or resized:
        return real.with_preprocessing(replace(real.preprocessing, size=(shape[1], shape[2]), channels=shape[0]))
    return real


def check_same_shape(of_set: Sequence[int], of_real: Sequence[int], real_images: str) -> None:
    if tuple(of_set) != tuple(of_real):
        ours, theirs = (" x ".join(map(str, each)) for each in (of_set, of_real))
        raise ShiftplugError(f"the set's images are {ours}, but {real_images} are {theirs}")


class TestSet:
    """The images of `real`, for networks that take `shape` (C, H, W)."""

    def __init__(self, real: ImageSet, shape: Sequence[int], resized: bool, seed: int) -> None:
        real = read_like_set(real, shape, resized)
        with seeded(seed, 0):  # a user's Dataset may draw random numbers
            self.stored, self.rows = decode_rows(real, torch.arange(len(real)))
        self.classes, self.labels, self.origin = real.classes, real.labels, real.origin
        check_same_shape(shape, self.stored.shape[1:], f"those of {real.origin['source']}")
        self.pieces = len(self.rows.split(piece_rows(shape)))

    def outputs(self, classes: Sequence[str], present: Sequence[int]) -> Tensor:
        """The test labels as outputs of a network that has one for each `present` label of `classes`."""
        return as_outputs(self.labels, self.classes, classes, present)

    def record(self, outputs: Tensor) -> DataOrigin:
        sha256 = fingerprint(chain(in_pieces(self.stored, self.rows), [outputs]))
        return self.origin | {"images": len(self.rows), "sha256": sha256}

    def accuracy(
        self, network: nn.Module, outputs: Tensor, preprocess: Callable[[Tensor], Tensor], tick: Callable[[], None]
    ) -> float:
        device, predicted = next(network.parameters()).device, []
        for piece in in_pieces(self.stored, self.rows):
            images = preprocess(as_float(piece.to(device)))
            predicted.append(Backprop().logits(network.eval(), images).argmax(1))
            tick()
        return 100 * int((torch.cat(predicted).cpu() == outputs).sum()) / len(outputs)
