"""Loads a set of weights into a network: all of them, or none."""

import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from shiftplug._core.errors import ShiftplugError, one_line, short_list
from shiftplug._core.files import PathLike
from shiftplug._models.checkpoints.files import Unread, read_file
from shiftplug._models.checkpoints.weight_sets import (
    choose_set,
    find_sets,
    is_for_training,
    last_part,
    prefixes,
    without_wrappers,
)

ADAPTER = (
    "a PEFT adapter, such as LoRA; merge it into its base model with "
    "PeftModel.from_pretrained(base, FOLDER).merge_and_unload(), and save that"
)


class Checkpoint:
    """The set of weights that was chosen in a file. `chosen` names it, if there was a choice."""

    def __init__(self, path: PathLike, wanted: str | None = None) -> None:
        if Path(path, "adapter_config.json").expanduser().is_file():
            raise ShiftplugError(f"checkpoint {path} is {ADAPTER}")
        self.path = path
        self._content = read_file(path)
        self._take(wanted)

    def _take(self, wanted: str | None) -> None:
        self._wanted, self._choice = wanted, choose_set(self._content, self.path, wanted)
        self.weights = self._choice.taken.entries
        self.chosen = self._choice.taken.name if self._choice.others else None

    def prefer(self, name: str) -> None:
        """Take the set called `name`, if the file has one and the user did not choose."""
        if self._wanted is None and any(each.name == name for each in find_sets(self._content, self.path)):
            self._take(name)

    def load_into(self, network: nn.Module) -> None:
        whole = self._choice.taken.whole
        if len(whole) > len(self.weights) and self._wanted is None and _holds_all(network, whole):
            self.chosen = None  # the model itself has both copies
            _load_weights(network, whole, self.path)
        else:
            _load_weights(network, self.weights, self.path)
            self.tell_choice()

    def tell_choice(self) -> None:
        if self._wanted is None and (notice := self._choice.notice(self.path)):
            warnings.warn(notice, stacklevel=1)


def _holds_all(network: nn.Module, weights: Mapping[str, Any]) -> bool:
    own, given = without_wrappers(network.state_dict()), without_wrappers(weights)
    prefix = _best_prefix(given, own)
    return all(key.removeprefix(prefix) in own or is_for_training(key, weights[given[key]]) for key in given)


def _best_prefix(keys: Collection[str], own: Collection[str]) -> str:
    """The one under which most of the network's own keys are found."""
    found = Counter(prefix for key in keys for prefix in prefixes(key) if key[len(prefix) :] in own)
    return max(found, key=lambda prefix: (found[prefix], -len(prefix)), default="")


def _load_weights(network: nn.Module, weights: Mapping[str, Any], path: PathLike) -> None:
    state = network.state_dict()
    own, given = without_wrappers(state), without_wrappers(weights)
    prefix = _best_prefix(given, own)
    inside, outside = {}, {}
    for plain, key in given.items():
        name, value = plain.removeprefix(prefix), weights[key]
        if plain.startswith(prefix) and name in own:
            inside[own[name]] = value
        elif is_for_training(plain, value):
            continue
        elif plain.startswith(prefix):
            inside[name] = value  # a layer may know an old name for one of its weights
        else:
            outside[key] = value
    if unread := [key for key, value in inside.items() if key in state and _has_unread(value)]:
        raise ShiftplugError(f"checkpoint {path} holds pickled objects, and not tensors, as {short_list(unread, 3)}")
    try:
        result = network.load_state_dict(inside, strict=False)
    except RuntimeError as error:  # shapes
        raise ShiftplugError(f"checkpoint {path} does not fit the model: {one_line(error)}") from error
    extra = [*result.unexpected_keys, *(key for key in outside if not _is_class_weight(key, outside[key], state))]
    if any(".lora_" in key for key in extra):
        raise ShiftplugError(f"checkpoint {path} holds {ADAPTER}")
    faults = {"it lacks": result.missing_keys, "the model has no": extra}
    if found := [f"{fault} {short_list(keys, 3)}" for fault, keys in faults.items() if keys]:
        raise ShiftplugError(f"checkpoint {path} does not fit the model: {'; '.join(found)}")


def _has_unread(value: Any, depth: int = 4) -> bool:
    inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return isinstance(value, Unread) or (depth > 0 and any(_has_unread(each, depth - 1) for each in inner))


def _is_class_weight(key: str, value: Any, state: Mapping[str, Any]) -> bool:
    """A loss of any name has a `weight` with one number for each output. A layer that followed would have more."""
    layers = [each for each in state.values() if isinstance(each, Tensor) and each.ndim > 1]
    is_weight = last_part(key) == "weight" and isinstance(value, Tensor)
    return is_weight and bool(layers) and layers[-1].ndim == 2 and value.shape == layers[-1].shape[:1]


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
