"""What the keys of a state dict say about its entries."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor

_WRAPPERS = ("module", "_orig_mod")  # left at any depth by DataParallel and torch.compile
_AVERAGED = {"ema", "swa", "avg", "average", "averaged", "shadow"}
_LOSSES = {"loss", "losses", "criterion", "criteria", "crit", "objective", "ce", "bce", "xent", "nll"}
_METRICS = {"metric", "metrics", "acc", "accuracy", "confmat", "auroc"}
_CLASS_WEIGHTS = ("pos_weight", "class_weight", "class_weights")
_COUNTERS = ("n_averaged", "initted", "step", "num_updates", "updates", "decay")  # of a moving average


def _words(key: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", key)}


def names_an_average(key: str) -> bool:
    return bool(_words(key) & _AVERAGED)


def last_part(key: str) -> str:
    return key.rpartition(".")[2]


def prefixes(key: str) -> Iterator[str]:
    """Of "a.b.c", they are "", "a." and "a.b."."""
    yield ""
    yield from (key[: dot.end()] for dot in re.finditer(r"\.", key))


def shared_prefix(tensors: Mapping[str, Tensor]) -> str:
    """What the keys of all the layers begin with."""
    layers = [key for key, value in tensors.items() if value.ndim > 1] or list(tensors)
    shared = (each for each in prefixes(layers[0]) if all(key.startswith(each) for key in layers))
    *shorter, prefix = shared
    has_one_layer = len({key.rpartition(".")[0] for key in layers}) == 1
    return shorter[-1] if shorter and has_one_layer else prefix


def without_wrappers(keys: Iterable[str]) -> dict[str, str]:
    """Each key, under the name that it has when no module is wrapped. They stay as they are if two would share one."""
    listed = list(keys)
    plain = {re.sub(rf"(?<![^.])({'|'.join(_WRAPPERS)})\.", "", key): key for key in listed}
    return plain if len(plain) == len(listed) else {key: key for key in listed}


def is_for_training(key: str, value: Any) -> bool:
    """Whether an entry is a counter, a note, or the buffer of a loss or a metric, and so is no part of any network."""
    if not isinstance(value, Tensor):
        return "." not in key and key not in ("weight", "bias")
    last = last_part(key)
    if last in _CLASS_WEIGHTS or (value.numel() == 1 and (last in _COUNTERS or key == "epoch")):
        return True
    of_a_layer = last in ("bias", "running_mean") or (last == "weight" and value.ndim > 1)
    return not of_a_layer and bool(_words(key) & (_LOSSES | _METRICS))
