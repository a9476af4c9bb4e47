"""What the labels have chosen: how it is run on frames, and how it is saved."""

import threading
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from plugin_vdp._few_labels.estimate import Errors
from plugin_vdp._few_labels.features import Scaler, features_and_output, statistics_of
from plugin_vdp._few_labels.gate import Gate, joined
from plugin_vdp._few_labels.head import Head
from plugin_vdp._plus.correction import Correction
from plugin_vdp._plus.frozen import NormsByRoute, norm_tables
from plugin_vdp._plus.state import correction_from, correction_tree, flat, under
from shiftplug import ShiftplugError
from shiftplug.toolkit import without_autocast

VERSION = 1

_WATCHING_LAYERS = threading.RLock()  # a hook would also catch another thread's pass


class Pass(NamedTuple):
    output: Any
    features: Tensor
    in_reach: Tensor  # of each labelled frame
    applies: Tensor  # the choice: the frame is in reach of any, and not like the clean images


@dataclass(frozen=True)
class Choice:
    words: str  # empty for the model alone
    measure: str  # of `errors`
    shape: tuple[int, ...]  # of a labelled frame
    front: Correction
    last_layer: bool  # whether the features are its input
    scaler: Scaler
    features: Tensor  # of each view of each labelled frame, behind the front
    head: Head | None
    gate: Gate
    errors: Errors

    def run(self, model: nn.Module, images: Tensor, tables: dict[str, Tensor]) -> Pass:
        """One pass, which can be exported. `tables` is what `norm_tables` gives for no correction and the front."""
        statistics = statistics_of(images)
        in_reach = self.gate.in_reach(statistics)
        images, applies = self.fronted(images, statistics, in_reach)
        with NormsByRoute(model, tables, applies.long()) if tables else nullcontext():
            parts, output = features_and_output(model, images, statistics, self.last_layer)
        with without_autocast(images.device):
            features = self.scaler(parts)
            if self.front.is_identity:
                applies = applies & self.gate.is_shifted(joined(statistics, features))
            if self.head is not None:
                corrected = self.head(features @ self.features.to(features).T, output)
                output = torch.where(applies[:, None], corrected.to(output.dtype), output)
        return Pass(output, features, in_reach, applies)

    def fronted(self, images: Tensor, statistics: Tensor, in_reach: Tensor) -> tuple[Tensor, Tensor]:
        """The images, behind the front's prompt where it applies; and where that is."""
        applies = in_reach.any(1)
        if self.front.is_identity:
            return images, applies
        applies = applies & self.gate.is_shifted(statistics)
        return torch.where(applies.view(-1, 1, 1, 1), self.front.prompt(images), images), applies

    def as_bytes(self) -> Tensor:
        """A safetensors file, so that a method holds it as one constant. A change of any name needs a new version."""
        tree: dict[str, Any] = {"version": VERSION, "front": correction_tree(self.front)}
        tree |= {"shape": self.shape, "last_layer": self.last_layer, "features": self.features}
        tree |= {name: _bytes(getattr(self, name).encode()) for name in ("words", "measure")}
        tree |= {name: vars(part) for name in _PARTS if (part := getattr(self, name))}
        return _bytes(safetensors.torch.save(flat(tree, "")))

    @classmethod
    def from_bytes(cls, content: Tensor) -> "Choice":
        saved = safetensors.torch.load(content.cpu().numpy().tobytes())
        if (version := int(saved["version"])) > VERSION:
            raise ShiftplugError(f"its few-labels state has version {version}, and this reads up to {VERSION}; upgrade")
        values: dict[str, Any] = {name: bytes(saved[name].tolist()).decode() for name in ("words", "measure")}
        values |= {"front": correction_from(under(saved, "front")), "last_layer": bool(saved["last_layer"])}
        values |= {name: kind(**own) if (own := under(saved, name)) else None for name, kind in _PARTS.items()}
        return cls(shape=tuple(saved["shape"].tolist()), features=saved["features"], **values)


_PARTS = {"scaler": Scaler, "head": Head, "gate": Gate, "errors": Errors}


def _bytes(content: bytes) -> Tensor:
    return torch.from_numpy(np.frombuffer(content, np.uint8).copy())


class Corrected(nn.Module):
    """The module that `freeze` gives. Without a `model`, it gives the images behind the front."""

    def __init__(self, choice: Choice, model: nn.Module | None) -> None:
        super().__init__()
        self.choice, self.model = choice, model
        self.tables = {} if model is None else norm_tables(model, [Correction(), choice.front])

    def forward(self, images: Tensor) -> Any:
        if self.model is None:
            statistics = statistics_of(images)
            return self.choice.fronted(images, statistics, self.choice.gate.in_reach(statistics))[0]
        with _WATCHING_LAYERS:
            return self.choice.run(self.model, images, self.tables).output
