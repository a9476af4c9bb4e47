"""Finds the number of classes that a checkpoint was trained for, wherever the network has its heads."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from shiftplug._models.checkpoints.keys import without_wrappers


def built_for(weights: Mapping[str, Any], build: Callable[[int], nn.Module], usual: int) -> tuple[nn.Module, int]:
    """What `build` gives for the number of classes in `weights`, and that number. If they do not tell, it is `usual`.

    A head may have several rows for each class, or one more for the background. One more class shows how many.
    """
    network = build(usual)
    given = {key: weights[name] for key, name in without_wrappers(weights).items()}
    rows = {key: len(value) for key, value in network.state_dict().items() if key.endswith(".weight") and value.ndim}
    found = {key: count for key in rows if (count := rows_in(given, key)) not in (None, rows[key])}
    larger = build(usual + 1).state_dict() if found else {}
    for key, count in found.items():
        step = len(larger[key]) - rows[key]
        if count and step and (count - rows[key]) % step == 0 and (classes := usual + (count - rows[key]) // step) > 0:
            return build(classes), classes
    return network, usual


def rows_in(weights: Mapping[str, Any], key: str) -> int | None:
    """The key may have a prefix there. Of several, the shortest is the key itself."""
    name = min((name for name in weights if f".{name}".endswith(f".{key}")), key=len, default="")
    return len(value) if isinstance(value := weights.get(name), Tensor) and value.ndim else None
