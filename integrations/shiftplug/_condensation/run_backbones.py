"""The backbones of one run of a provider: what it is given, how its data is read, and what is recorded."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import torch
from torch import Tensor

from shiftplug._core.errors import ShiftplugError
from shiftplug._core.fingerprints import code_fingerprint, content_fingerprint, key_digest
from shiftplug._core.plugins.backbone_options import BackboneOptions
from shiftplug._core.plugins.registry import Entry
from shiftplug._core.records import json_safe
from shiftplug._data.image_set import ImageSet
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._models.backbone import Backbone, load_backbones

_OPTIONS = [field.name for field in fields(BackboneOptions)]


def code_identity(
    provider: Entry | Callable[..., Any], options: Mapping[str, Any], backbones: Sequence[Backbone] = ()
) -> str:
    """A hash of all the code that makes a set, and of the files that its options name."""
    files = {name: found for name, each in options.items() if (found := content_fingerprint(each)) != json_safe(each)}
    return key_digest([code_fingerprint(provider, *backbones, *filter(callable, options.values())), files])


@dataclass(frozen=True)
class RunBackbones:
    loaded: list[Backbone]
    managed: bool  # False if the provider's options are passed on unchanged, even one called `backbone`

    @classmethod
    def of(cls, declared: type | None, options: Mapping[str, Any], device: torch.device) -> Self:
        """`declared` is the provider's options class. A bare factory counts if it is given a `Backbone`."""
        given = options.get("backbone")
        listed = given if isinstance(given, list | tuple) else [given]
        if not (issubclass(declared, BackboneOptions) if declared else any(isinstance(b, Backbone) for b in listed)):
            return cls([], managed=False)
        keywords = {name.removeprefix("backbone_"): options.get(name) for name in _OPTIONS if name != "backbone"}
        return cls([each.on(device) for each in load_backbones(given, **keywords)], managed=True)

    def factory_options(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        if not self.managed:
            return options
        return {name: value for name, value in options.items() if name not in _OPTIONS} | {"backbone": self.loaded}

    @property
    def recorded_options(self) -> dict[str, Any]:
        """Names, since a module's own text runs to pages."""
        return {"backbone": ",".join(each.name for each in self.loaded) or None} if self.managed else {}

    def identity(self, provider: Entry | Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
        """What a set depends on, beside its data, its size, its seed and the text of its options."""
        own = {name: value for name, value in options.items() if not (self.managed and name in _OPTIONS)}
        described = [(each.record["sha256"], each.record["preprocessing"]) for each in self.loaded]
        return {"code": code_identity(provider, own, self.loaded)} | ({"backbones": described} if described else {})

    def reading(self, data: ImageSet) -> ImageSet:
        """`data` at its own size, if it has one and that is no larger than the backbone's; or else resized to that."""
        if (wanted := self._largest()).size is None:
            return data
        own = data.preprocessing.size or data.uniform_size()
        if own is not None and all(side <= most for side, most in zip(own, wanted.size, strict=True)):
            return data
        resized = data.with_preprocessing(replace(wanted, channels=data.preprocessing.channels))
        resized.origin = data.origin | {"size": list(wanted.size)}
        return resized

    def largest_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Of the images that the provider may return, from real ones of `shape`."""
        return shape[0], *(self._largest().size or shape[1:])

    def fit(self, images: Tensor, sides: Sequence[int]) -> Tensor:
        """Real `images` at the height and width of the provider's own."""
        if tuple(images.shape[2:]) == tuple(sides):
            return images
        for each in self.loaded:
            if each.preprocessing.size == tuple(sides):
                return each.fit(images)
        raise ShiftplugError(
            f"the provider made images of {sides[0]} x {sides[1]}, which is neither the data's size nor a backbone's, "
            "so the real images of a small class cannot join them"
        )

    def _largest(self) -> Preprocessing:
        every = (each.preprocessing for each in self.loaded)
        return max(every, key=lambda each: math.prod(each.size or (0,)), default=Preprocessing())
