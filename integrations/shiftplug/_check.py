"""Runs a contract on a registered plugin."""

import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn

from shiftplug._adaptation import contract as method_contract
from shiftplug._adaptation.baselines.token_prompts import TokenPrompt
from shiftplug._adaptation.contract_stream import CLASSES, drifting_stream, scenes, vit
from shiftplug._adaptation.evaluation.labelled import Labelled
from shiftplug._adaptation.method import adapt
from shiftplug._condensation import contract as provider_contract
from shiftplug._condensation.provide import provide
from shiftplug._core.errors import ShiftplugError, describe_error
from shiftplug._core.plugins.contract import ContractViolation, Inconclusive
from shiftplug._core.plugins.registry import Entry
from shiftplug._core.random_state import new_generator, seeded


@dataclass(frozen=True)
class Verdict:
    line: str
    outcome: Literal["ok", "note", "failed"]  # a note: it could not be tested, or does not apply
    explanation: str = ""


def options_for(entry: Entry, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given`, with the plugin's quick options where they leave room: the checks run it dozens of times."""
    options = dict(given)
    for key, value in entry.quick_options.items():
        with suppress(ShiftplugError):
            entry.check({key: value} | options)
            options.setdefault(key, value)
    return options


def check(entry: Entry, options: Mapping[str, Any], device: torch.device) -> Iterator[Verdict]:
    """A verdict on each line of the entry's contract."""
    factory = entry.load()
    lines: Sequence[Callable[[Any], None]]
    subject: Any
    if entry.kind == "method":
        lines = method_contract.LINES
        needs_vit = isinstance(factory, type) and issubclass(factory, TokenPrompt)
        build = partial(_with_clean_images if needs_vit else _with_labels, entry.full_name, options)
        subject = method_contract.MethodUnderTest(build, device, network=vit if needs_vit else None)
    else:
        lines = provider_contract.LINES
        subject = provider_contract.ProviderUnderTest(partial(provide, entry.full_name, **options), device)
    for line in lines:
        promise = str(line.__doc__)
        verdict = Verdict(promise, "ok")
        try:
            with seeded(0, device=device), warnings.catch_warnings(action="ignore"):
                line(subject)
        except Inconclusive as error:
            verdict = Verdict(promise, "note", str(error))
        except ContractViolation as error:
            verdict = Verdict(promise, "failed", str(error))
        except Exception as error:
            verdict = Verdict(promise, "failed", describe_error(error) + _where(error, factory))
        yield verdict


def _with_clean_images(name: str, options: Mapping[str, Any], model: Any, seed: int) -> Any:
    clean = scenes(16, (model.patch_embed.proj.in_channels, 12, 12), new_generator(2))[0]
    return adapt(name, model, seed=seed, **{"calibrate": clean, **options})


def _with_labels(name: str, options: Mapping[str, Any], model: nn.Module, seed: int) -> Any:
    """A method that waits for labels gets some that go against the model, so that it has something to learn."""
    method: Any = adapt(name, model, seed=seed, **options)
    if hasattr(method, "learn_labels") and not len(method.labelled_hashes):
        method.learn_labels(contrary_labels(method.model))
    return method


@torch.no_grad()
def contrary_labels(model: Any) -> Labelled:
    """For some images of the stream, the class after the model's own. Any mask or box counts as half right."""
    images = drifting_stream()[0][:, : model.preprocessing.channels]
    output = model(images.to(model.mean))
    classifies = isinstance(output, Tensor) and output.ndim == 2
    labels = (output.argmax(1).cpu() + 1) % CLASSES if classifies else images.new_zeros(len(images), dtype=torch.long)

    def error(label: int, found: Any) -> float:
        return float(found.argmax() != label) if classifies else 0.5

    errors = [partial(error, label) for label in labels.tolist()]
    return Labelled(list(images), labels, torch.arange(len(images)), "error", None, errors)


def _where(error: Exception, factory: Any) -> str:
    """The last line of the plugin's own code that the exception came through."""
    package = sys.modules.get(getattr(factory, "__module__", "").partition(".")[0])
    homes = list(getattr(package, "__path__", None) or [getattr(package, "__file__", None)])
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if any(home and Path(frame.filename).is_relative_to(home) for home in homes)]
    return f" (at {own[-1].filename}:{own[-1].lineno})" if own else ""
