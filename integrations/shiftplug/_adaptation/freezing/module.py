"""What `Method.freeze` makes of the module that a method's `build_frozen` gives."""

import inspect
from collections.abc import Collection
from typing import Self

from torch import Tensor, nn

from shiftplug._adaptation.freezing.latest_statistics import LatestStatistics
from shiftplug._adaptation.state import LearnedState
from shiftplug._core.errors import ShiftplugError
from shiftplug._models.classifier import Classifier
from shiftplug._models.copying import copy_model
from shiftplug._models.norm_layers import batch_norms, use_fixed_statistics, uses_batch_statistics
from shiftplug._models.outputs import OutputForm

_LACKS = {"domain": "has no domains to choose from", "prompt_only": "has no prompt that stands apart from the model"}


class CannotFreeze(ShiftplugError):
    """The method's class does not say how."""


class Frozen(nn.Module):
    """Returns its output in the model's own `form`, and stays in eval mode."""

    def __init__(self, module: nn.Module, form: OutputForm) -> None:
        super().__init__()
        self.module, self.form = module, form
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        return self.form.from_logits(self.module(images))

    def train(self, mode: bool = True) -> Self:
        return super().train(False)


def check_hook(kind: type, base: type, name: str, keywords: Collection[str]) -> None:
    """Refuse a class that predicts in a way that its `build_frozen` cannot know of, or lacks one of the `keywords`."""
    for ancestor in kind.__mro__:
        if "build_frozen" in vars(ancestor) or ancestor is base:
            break
        if own := next((each for each in ("classify", "predict") if each in vars(ancestor)), None):
            raise CannotFreeze(
                f"{name} cannot be frozen: {ancestor.__name__} has a {own}() of its own, so it must also override "
                "build_frozen(), to return a module that does the same"
            )
    taken = inspect.signature(vars(ancestor)["build_frozen"]).parameters
    for keyword in keywords:
        if keyword not in taken:
            raise ShiftplugError(f"{name} {_LACKS[keyword]}; leave out {keyword} (--{keyword.replace('_', '-')})")


def plain_copy(module: nn.Module, latest: LatestStatistics | None, *, adapted: bool) -> nn.Module:
    """With no gradients, and with BatchNorm fixed at the `latest` statistics."""
    if not isinstance(module, nn.Module) or any(isinstance(each, LearnedState) for each in module.modules()):
        raise ShiftplugError("build_frozen() must return an nn.Module of the method's parts, and not the method itself")
    own, measured = copy_model(module, "freezing"), {} if latest is None else latest.by_layer()
    for layer, twin in zip(batch_norms(module), batch_norms(own), strict=True):
        if uses_batch_statistics(layer):
            if adapted and (latest is None or not len(latest.moments)):
                raise ShiftplugError(
                    "this state is from a release that kept no BatchNorm statistics; adapt it on a few more images "
                    "first, by calling the method or with --load-state and --save-state"
                )
            use_fixed_statistics(twin, measured.get(layer))
        if twin.running_mean is None:
            raise ShiftplugError(
                "the model has a BatchNorm layer with no stored statistics, so a prediction would depend on its batch; "
                "freeze a method that measures them, such as norm, after a few batches"
            )
    for each in own.modules():
        if isinstance(each, Classifier):
            each.autocast_to = None
    own.zero_grad()
    for weight in own.parameters():  # a scripted module has no `requires_grad_`
        weight.requires_grad_(False)
    return own
