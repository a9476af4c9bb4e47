"""A condensed set, and its file format."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import safetensors
import safetensors.torch
import torch
from torch import Tensor
from torch.utils.data import Dataset

from shiftplug._errors import ShiftplugError, brief
from shiftplug._files import PathLike, write_whole
from shiftplug._records import plain
from shiftplug.data._arrays import as_labels, class_names
from shiftplug.data._sets import channel_moments

FORMAT = "shiftplug.condensed-set"
VERSION = 1
_JSON_FIELDS = ("classes", "mean", "std", "provenance")


class CondensedSet(Dataset[tuple[Tensor, int]]):
    """A few images that stand for a data set.

    `images` is float32 NCHW on the [0, 1] scale, unclipped. `labels` index `classes`. `mean` and `std` are the
    real data's, by which a network's input is normalised; left out, they are those of `images`. `provenance`
    records what made the set.
    """

    def __init__(
        self,
        images: Tensor,
        labels: Tensor | Sequence[int],
        classes: Sequence[str] | None = None,
        *,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        provenance: dict[str, Any] | None = None,
    ) -> None:
        if not (isinstance(images, Tensor) and images.is_floating_point() and images.ndim == 4 and images.numel()):
            raise ShiftplugError("a condensed set's images must be a non-empty float NCHW tensor")
        self.images = images.detach().to("cpu", torch.float32, memory_format=torch.contiguous_format, copy=True)
        if not self.images.isfinite().all():
            raise ShiftplugError("the condensed set has pixels that are NaN or infinite")
        self.labels = as_labels(labels, "the condensed set")
        if len(self.labels) != len(images):
            raise ShiftplugError(f"the condensed set has {len(images)} images but {len(self.labels)} labels")
        self.classes = class_names(classes, self.labels, "the condensed set")
        own_mean, own_std = channel_moments([self.images])
        self.mean = own_mean if mean is None else tuple(map(float, mean))
        self.std = own_std if std is None else tuple(map(float, std))
        finite = all(map(math.isfinite, self.mean + self.std))
        if not (len(self.mean) == len(self.std) == images.shape[1] and finite and min(self.std) > 0):
            raise ShiftplugError("a condensed set needs a finite mean and a positive std for each channel")
        self.provenance = dict(provenance or {})

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        return self.images[row], int(self.labels[row])

    def __repr__(self) -> str:
        shape = "x".join(map(str, self.images.shape[1:]))
        return f"CondensedSet({len(self)} images of {shape} in {len(self.labels.unique())} classes)"

    def save(self, path: PathLike) -> None:
        """Write a safetensors file. An existing one is replaced only once the new one is whole."""
        metadata = {"format": FORMAT, "version": str(VERSION)}
        metadata |= {name: json.dumps(plain(getattr(self, name))) for name in _JSON_FIELDS}
        tensors = {"images": self.images.contiguous(), "labels": self.labels.contiguous()}
        write_whole(path, safetensors.torch.save(tensors, metadata))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a file that `save` wrote."""
        try:
            with safetensors.safe_open(Path(path).expanduser(), framework="pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != FORMAT:
                    raise ShiftplugError("it holds other tensors")
                if (version := int(metadata["version"])) > VERSION:
                    raise ShiftplugError(
                        f"its format version is {version}, and this shiftplug reads up to {VERSION}; upgrade it"
                    )
                fields = {name: json.loads(metadata[name]) for name in _JSON_FIELDS}
                return cls(file.get_tensor("images"), file.get_tensor("labels"), **fields)
        except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            reason = error if isinstance(error, ShiftplugError) else brief(error)
            raise ShiftplugError(f"cannot read {path} as a condensed set: {reason}") from error
