"""The module that `freeze` gives: the filter for the images' shape, and then the model."""

import copy
import warnings
from collections.abc import Sequence
from contextlib import nullcontext
from numbers import Integral
from typing import Any, cast

import torch
from torch import Tensor, nn

from plugin_vdp._plus.frozen.image_filter import ImageFilter
from plugin_vdp._plus.frozen.statistics import DomainStatistics, use_statistics
from plugin_vdp._plus.learning.stages import Domain
from shiftplug import ShiftplugError

Shape = tuple[int, ...]

_USUAL_SHARE = 0.1  # of the largest domain's images


class PromptedModel(nn.Module):
    """Without a `model`, it gives the images. Each of `groups` is the domains of one image shape.

    For segmentation and detection there is one group, for frames of any size. Only `frame_shape` can be exported.
    """

    def __init__(
        self,
        model: nn.Module | None,
        groups: Sequence[Sequence[Domain]],
        frame_shape: Shape | None,
        *,
        routed: bool,
        met: Sequence[Shape],
    ) -> None:
        super().__init__()
        self.model, self.met = model, [] if frame_shape else met
        self.shapes = [frame_shape or _shape(domains[0]) for domains in groups]
        self.filters = nn.ModuleList(
            ImageFilter(*each, routed=routed) for each in zip(groups, self.shapes, strict=True)
        )
        self.prompts = [domain.prompt for domains in groups for domain in domains] if frame_shape else []
        self.statistics = nn.ModuleDict()
        for index, domains in enumerate(groups):
            if model is not None and routed and any(len(domain.statistics) for domain in domains):
                own = [*(domain.statistics for domain in domains), torch.empty(0)]
                self.statistics[str(index)] = DomainStatistics(model, own)

    def forward(self, images: Tensor) -> Any:
        if (index := self._filter_for(tuple(images.shape[1:]))) is not None:
            autocasts = torch.is_autocast_enabled(images.device.type)
            with torch.autocast(images.device.type, enabled=False) if autocasts else nullcontext():
                at_own_size = self.prompts and not torch.compiler.is_compiling()
                prompted, places = (self._at_own_size if at_own_size else self.filters[index])(images.float())
            images = prompted.to(images.dtype)
            if str(index) in self.statistics:
                return self.statistics[str(index)](self.model, images, places)
        return images if self.model is None else self.model(images)

    def _at_own_size(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        places, prompts = cast(ImageFilter, self.filters[0]).places(frames), self.prompts
        if prompts[0].theta.device != frames.device:
            prompts = self.prompts = [prompt.to(frames.device) for prompt in prompts]
        pairs = zip(frames.split(1), places.tolist(), strict=True)
        return torch.cat([prompts[place](frame) if place < len(prompts) else frame for frame, place in pairs]), places

    def _filter_for(self, shape: Shape) -> int | None:
        """None if images of this shape need no prompt. A shape that was never met would bypass all that was learned."""
        if shape in self.shapes:
            return self.shapes.index(shape)
        if self.prompts and not torch.compiler.is_compiling():
            return 0
        if self.shapes and shape not in self.met:
            learned = " or ".join(map(_in_words, self.shapes))
            raise ShiftplugError(
                f"the prompt was learned on images of {learned}, not {_in_words(shape)}; use that size"
            )
        return None


def frozen(
    model: nn.Module, domains: Sequence[Domain], number: int | None, prompt_only: bool, frame_shape: Shape | None
) -> nn.Module:
    """With every domain, or with just the one that has this `number`."""
    if number is not None:
        domains = [_numbered(domains, number)]
    by_shape: dict[Shape, list[Domain]] = {}
    for domain in domains:
        by_shape.setdefault(_shape(domain), []).append(domain)

    if with_statistics := sorted(domain.number for domain in domains if len(domain.statistics)):
        if prompt_only:
            warnings.warn(
                f"the filter leaves out the BatchNorm statistics of domain {', '.join(map(str, with_statistics))}, "
                "which gave a part of the gain there; freeze the model too to keep them",
                stacklevel=1,
            )
        elif number is not None:
            use_statistics(model := _with_own_buffers(model), domains[0].statistics)

    def matters(domain: Domain) -> bool:
        return domain.prompt.changes_images or (len(domain.statistics) > 0 and not prompt_only)

    groups = [group for group in by_shape.values() if any(map(matters, group))]
    if number is None and any(all(map(matters, _usual(group))) for group in groups):
        warnings.warn(
            "every condition that vdp-plus has met needs a prompt, so clean images that look like one will get it too; "
            "if the camera gives clean images, adapt on some before you freeze",
            stacklevel=1,
        )
    return PromptedModel(None if prompt_only else model, groups, frame_shape, routed=number is None, met=[*by_shape])


def _usual(domains: Sequence[Domain]) -> list[Domain]:
    """Without those that are a few odd images beside the rest."""
    most = max(len(domain.members) for domain in domains)
    return [domain for domain in domains if len(domain.members) >= _USUAL_SHARE * most]


def _numbered(domains: Sequence[Domain], number: object) -> Domain:
    by_number = {domain.number: domain for domain in domains}
    if isinstance(number, bool) or not isinstance(number, Integral) or int(number) not in by_number:
        held = f"choose one of {', '.join(map(str, sorted(by_number)))}" if domains else "it has met no images yet"
        raise ShiftplugError(f"vdp-plus has no domain {number!r}; {held}")
    return by_number[int(number)]


def _with_own_buffers(model: nn.Module) -> nn.Module:
    held = (value for layer in model.modules() for value in vars(layer).values() if isinstance(value, Tensor))
    return copy.deepcopy(model, {id(shared): shared for shared in (*model.parameters(), *held)})


def _shape(domain: Domain) -> Shape:
    return tuple(domain.members.images.shape[1:])


def _in_words(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))
