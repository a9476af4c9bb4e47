"""What a network returns, and how that becomes one logit for each class."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from shiftplug._core.errors import ShiftplugError

Ending = Literal["logits", "softmax", "sigmoid"]

_ENDINGS: dict[str, Ending] = {"SoftmaxBackward": "softmax", "SigmoidBackward": "sigmoid"}
_KEEPS_VALUES = re.compile(
    "View|UnsafeView|Reshape|Squeeze|Unsqueeze|Clone|ToCopy|Alias|Cat|Stack|Select|Slice|Index|Clamp|Upsample"
)
_LEAST_PROBABILITY = 1e-30  # its logarithm's gradient is still finite


def part_of(output: Any, *names: str) -> Any:
    """The first of these items or attributes that `output` has, or None."""
    found = (output.get(name) if isinstance(output, Mapping) else getattr(output, name, None) for name in names)
    return next((each for each in found if each is not None), None)


def main_output(output: Any, *names: str) -> Any:
    """The first of the parts `names`, or else `output` itself. Of a tuple or list, the first: the rest is auxiliary."""
    output = output if (named := part_of(output, *names)) is None else named
    return output[0] if isinstance(output, tuple | list) and output else output


def described(output: Any) -> str:
    if isinstance(output, Tensor):
        return f"shape {tuple(output.shape)}"
    keys = f" of {', '.join(map(str, output))}" if isinstance(output, Mapping) and output else ""
    return f"a {type(output).__name__}{keys}"


def is_scores(output: Any, *dimensions: int) -> bool:
    return isinstance(output, torch.Tensor) and output.ndim in dimensions and output.is_floating_point()


def as_logits(output: Any, images: int | None = None) -> Tensor:
    """The rows in what a network returned. Given the number of `images`, what `.squeeze()` removed is put back."""
    logits = main_output(output, "logits")
    if isinstance(logits, Tensor) and logits.ndim < 2 and images in (1, logits.numel()):
        return logits.reshape(images, -1)
    if not (isinstance(logits, Tensor) and logits.ndim == 2):
        raise ShiftplugError(f"the model must return one row of logits for each image, not {described(logits)}")
    return logits


@dataclass(frozen=True)
class OutputForm:
    """A method works on one logit for each class, and returns its output in the model's own form."""

    ending: Ending = "logits"
    binary: bool = False  # it has one output, and its logit z stands for the two classes [0, z]

    @classmethod
    def of(cls, output: Tensor, stated: Ending | None = None) -> "OutputForm":
        """By the last operation in the graph of `output`. Logits too can lie between 0 and 1, so values cannot tell.

        A model without an autograd graph has its ending `stated`.
        """
        step = output.grad_fn
        while step is not None and _KEEPS_VALUES.match(step.name()):
            step = step.next_functions[0][0]
        name = "" if step is None else step.name().rstrip("0123456789")
        ending, binary = stated or _ENDINGS.get(name, "logits"), output.shape[1] == 1
        is_part = ending == "softmax" and not binary and _sums_to_less(output.detach(), may_be_bytes=bool(stated))
        return cls("logits" if is_part else ending, binary)  # another softmax would change a part of one

    def to_logits(self, output: Tensor) -> Tensor:
        if self.binary:
            if self.ending != "logits":
                output = _log(output) - _log(1 - output)
            return torch.cat([torch.zeros_like(output), output], dim=1)
        if self.ending == "softmax":
            return (logits := _log(output)) - logits.mean(1, keepdim=True)  # some methods scale logits about 0
        return output

    def from_logits(self, logits: Any) -> Any:
        """Boxes stay as they are."""
        if self.binary and logits.shape[1] == 2:
            logit = logits[:, 1:] - logits[:, :1]
            return logit if self.ending == "logits" else logit.sigmoid()
        return logits.softmax(1) if self.ending == "softmax" and not self.binary else logits


def _sums_to_less(probabilities: Tensor, *, may_be_bytes: bool) -> bool:
    """A quantised softmax rounds small probabilities to 0, so its sum tells nothing."""
    steps = (probabilities.float() * levels for levels in (255, 256))
    if may_be_bytes and any((each - each.round()).abs().max() < 1e-3 for each in steps):
        return False
    return bool((probabilities.sum(1) - 1).abs().max() > 0.02)


def _log(probabilities: Tensor) -> Tensor:
    return probabilities.float().clamp(min=_LEAST_PROBABILITY).log().to(probabilities.dtype)


def says_multi_label(network: nn.Module) -> bool:
    """As Hugging Face's models do, or by an attribute."""
    return any(
        getattr(getattr(module, "config", None), "problem_type", None) == "multi_label_classification"
        or any(getattr(module, name, None) is True for name in ("multi_label", "multilabel"))
        for module in network.modules()
    )
