"""What both contracts are written with. A line is a function, and its docstring is what it promises."""

import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from shiftplug._errors import brief


class Broken(Exception):
    """A line of the contract does not hold."""


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Broken(otherwise)


def same(actual: Any, expected: Any, otherwise: str) -> None:
    """Tensors, or lists or dicts of them, bit for bit."""
    try:
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    except AssertionError:
        raise Broken(otherwise) from None


def refused(call: Callable[[], object], what: str) -> None:
    try:
        call()
    except ValueError:
        return
    except Exception as error:
        raise Broken(f"{what} raised {brief(error)}, and not a ValueError") from error
    raise Broken(f"{what} was accepted")


def snapshot(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {key: value.clone() for key, value in module.state_dict().items()}


def random_state() -> Mapping[str, Any]:
    gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    numpy: Any = np.random.get_state()
    return {
        "torch": [state.tolist() for state in (torch.get_rng_state(), *gpus)],
        "numpy": (numpy[1].tolist(), numpy[2]),
        "random": random.getstate(),
    }


def same_random_state(before: Mapping[str, Any]) -> None:
    changed = [name for name, state in random_state().items() if state != before[name]]
    require(not changed, f"it changed the global generator of {' and '.join(changed)}")
