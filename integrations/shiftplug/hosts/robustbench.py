"""RobustBench. After this import, `import robustbench` works, and its `clean_accuracy` takes any method."""

from collections.abc import Sequence
from enum import Enum
from typing import Any

import torch
from torch import nn

import shiftplug
from shiftplug._adaptation.corruptions.official import BENCHMARK_FOLDERS
from shiftplug._adaptation.method import is_method
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import PathLike
from shiftplug._models.robustbench import import_robustbench

__all__ = ["benchmark"]

try:
    import_robustbench()
except ShiftplugError as error:
    raise ImportError(str(error)) from error


def benchmark(
    model: nn.Module,
    n_examples: int | None = None,
    dataset: str | Enum = "cifar10",
    *,
    data_dir: PathLike = "./data",
    device: str | torch.device | None = None,
    batch_size: int | None = None,
    severity: int = 5,
    corruptions: Sequence[str] | None = None,
) -> shiftplug.Report:
    """The continual protocol: one reset, then the first `n_examples` images of each corruption in turn.

    `model` is a method, or a plain model, which does not adapt. The arguments are named as in RobustBench's own
    `benchmark`, and `data_dir` has its layout. The report gives errors in percent, where that gives accuracies.
    """
    name = dataset.value if isinstance(dataset, Enum) else dataset
    if f"{name}-c" not in BENCHMARK_FOLDERS:
        known = ", ".join(each.removesuffix("-c") for each in BENCHMARK_FOLDERS)
        raise ShiftplugError(f"unknown dataset {name!r}; datasets: {known}")
    method: Any = model if is_method(model) else shiftplug.adapt("source", model)
    domains = shiftplug.load_domains(f"{name}-c", root=data_dir, corruptions=corruptions, severity=severity)
    method.reset()
    return shiftplug.evaluate(method, domains, batch_size=batch_size, limit=n_examples, device=device)
