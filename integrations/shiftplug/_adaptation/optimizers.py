"""A method's optimizers and learning-rate schedulers as named tensors, so that safetensors can hold them."""

from collections.abc import Iterator, Mapping
from types import UnionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from shiftplug._core.tensor_files import load_optimizer_state


def plain_attributes(root: nn.Module, kind: type | UnionType) -> Iterator[tuple[str, Any]]:
    """Those of `root` and of the modules in it that are of `kind`, by dotted name. PyTorch saves none of them."""
    for path, module in root.named_modules():
        yield from (
            (f"{path}.{name}".lstrip("."), each) for name, each in vars(module).items() if isinstance(each, kind)
        )


def optimizer_tensors(root: nn.Module, prefix: str) -> dict[str, Tensor]:
    """The state of each optimizer and scheduler that is an attribute of `root` or of a module in it."""
    tensors: dict[str, Tensor] = {}
    for name, optimizer in plain_attributes(root, Optimizer):
        for index, state in optimizer.state_dict()["state"].items():
            tensors |= {f"{prefix}{name}.{index}.{key}": torch.as_tensor(value) for key, value in state.items()}
    for name, scheduler in plain_attributes(root, LRScheduler):
        rates = [float(group["lr"]) for group in scheduler.optimizer.param_groups]
        for key, value in (scheduler.state_dict() | {"rates": rates}).items():
            numbers = value if isinstance(value, list) else [value]
            if all(type(number) in (int, float) for number in numbers):
                whole = all(isinstance(number, int) for number in numbers)
                tensors[f"{prefix}{name}.{key}"] = torch.tensor(value, dtype=torch.int64 if whole else torch.float64)
    return tensors


def load_optimizer_tensors(root: nn.Module, state_dict: dict[str, Tensor], prefix: str) -> None:
    """Take what `optimizer_tensors` gave out of `state_dict`, and load it."""

    def taken(name: str) -> dict[str, Tensor]:
        start = f"{prefix}{name}."
        return {key.removeprefix(start): state_dict.pop(key) for key in list(state_dict) if key.startswith(start)}

    for name, optimizer in plain_attributes(root, Optimizer):
        load_optimizer_state(optimizer, taken(name))
    for name, scheduler in plain_attributes(root, LRScheduler):
        numbers: dict[str, Any] = {key: value.tolist() for key, value in taken(name).items()}
        for group, rate in zip(scheduler.optimizer.param_groups, numbers.pop("rates", ()), strict=False):
            group["lr"] = rate
        scheduler.load_state_dict(scheduler.state_dict() | numbers)


def follow_parameters(root: nn.Module, moved: Mapping[Tensor, Tensor]) -> None:
    """After `.to()`, which may have replaced each parameter by `moved`'s, bring the optimizers along."""
    for _, optimizer in plain_attributes(root, Optimizer):
        state = optimizer.state_dict()
        for group in optimizer.param_groups:
            group["params"][:] = [moved.get(parameter, parameter) for parameter in group["params"]]
        optimizer.load_state_dict(state)  # loading casts the state to match the parameters
