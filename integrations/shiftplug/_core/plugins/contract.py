"""Assertions for the method and provider contracts. Each line of a contract is a function; its docstring states it."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


class ContractViolation(Exception):
    """A line of the contract does not hold."""


class Inconclusive(Exception):
    """A line could not be tested, or the plugin has declared that it does not apply. The message says which."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise ContractViolation(otherwise)


def require_same(actual: Any, expected: Any, otherwise: str) -> None:
    """Tensors, or lists or dicts of them, bit for bit."""
    try:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    except AssertionError:
        raise ContractViolation(otherwise) from None


def snapshot(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {key: value.clone() for key, value in module.state_dict().items()}


def global_state() -> Mapping[str, Any]:
    """What a plugin must leave alone."""
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    numpy: Any = np.random.get_state()
    return {
        "the global generator of torch": [state.numpy().tobytes() for state in (torch.get_rng_state(), *gpus)],
        "the global generator of numpy": (numpy[1].tobytes(), numpy[2]),
        "the global generator of random": random.getstate(),
        "cuDNN's flags": (torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark),
        "torch's flags": (torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()),
    }


def changes_since(before: Mapping[str, Any]) -> str:
    """The parts of `global_state` that differ from `before`; empty if none does."""
    return " and ".join(name for name, state in global_state().items() if state != before[name])
