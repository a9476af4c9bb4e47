"""The options of a provider that works in a pretrained network's features. Imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Protocol, runtime_checkable

from pydantic import BeforeValidator

from shiftplug._core.plugins.registry import Entry


@runtime_checkable
class Module(Protocol):
    """A `torch.nn.Module`, recognised without importing torch."""

    def named_modules(self) -> Any: ...


def _split(value: Any) -> Any:
    """`str` is among such an option's types so that the command line leaves its commas to this."""
    return value.split(",") if isinstance(value, str) else value


_Numbers = Annotated[float | tuple[float, ...] | str | None, BeforeValidator(_split)]
_Sides = Annotated[int | tuple[int, ...] | str | None, BeforeValidator(_split)]


@dataclass(frozen=True, kw_only=True)
class BackboneOptions:
    """Derive a provider's options from this, and `provide` loads the backbones for it.

    The factory is given `backbone`, a list of `toolkit.Backbone` on the run's device, and none of the other four. To
    give `backbone` a default, declare it again with the type `BackboneOptions.Specs`.

    Args:
        backbone: One or several of what `toolkit.load_backbone` takes. In text, commas separate them.
        backbone_checkpoint: A file of weights, for a single backbone.
        backbone_mean: What each backbone subtracts from its input, in place of its own.
        backbone_std: What it then divides by.
        backbone_size: Its input size, in place of its own.

    Example:
        >>> @dataclass(frozen=True, kw_only=True)
        ... class Options(shiftplug.BackboneOptions):
        ...     backbone: shiftplug.BackboneOptions.Specs = "timm:resnet18.a1_in1k"
        >>> check_options(Options, {"backbone_mean": "0.5,0.4,0.3"}).backbone_mean
        (0.5, 0.4, 0.3)
    """

    Specs = Annotated[
        str | Path | Module | Sequence[str | Path | Module] | None,
        "Pretrained networks, with commas between them, such as timm:resnet18.a1_in1k",
    ]

    backbone: Specs = None
    backbone_checkpoint: Annotated[str | Path | None, "A file of weights for the backbone"] = None
    backbone_mean: Annotated[_Numbers, "What the backbone subtracts from its input; none takes its own"] = None
    backbone_std: Annotated[_Numbers, "What it then divides by; none takes its own"] = None
    backbone_size: Annotated[_Sides, "The backbone's input size; none takes its own"] = None


def takes_backbone(entry: Entry) -> bool:
    return issubclass(entry.options, BackboneOptions)
