"""Finds the sets of weights in a checkpoint, by what their keys say."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net")  # the first that a file has is taken
_MAX_DEPTH = 6  # a pickled mapping may hold itself
_AVERAGED = {"ema", "swa", "avg", "average", "averaged", "shadow"}
_LOSSES = {"loss", "losses", "criterion", "criteria", "crit", "objective", "ce", "bce", "xent", "nll"}
_METRICS = {"metric", "metrics", "acc", "accuracy", "confmat", "auroc"}
_CLASS_WEIGHTS = ("pos_weight", "class_weight", "class_weights")
_COUNTERS = ("n_averaged", "initted", "step", "num_updates", "updates", "decay")  # of a moving average

Place = tuple[str, ...]  # the keys that lead to a state dict


@dataclass(frozen=True, eq=False)
class WeightSet:
    """A state dict, or the part of one that is a whole copy of the network."""

    place: Place
    entries: dict[str, Any]
    whole: dict[str, Any]  # the state dict
    prefix: str = ""  # of an averaged copy that shares the state dict with the raw weights

    @property
    def name(self) -> str:
        return "/".join(filter(None, [*self.place, self.prefix.rstrip(".")])) or "top-level"

    @property
    def averaged(self) -> bool:
        return bool(_words(self.name) & _AVERAGED) or "n_averaged" in self.entries

    @property
    def label(self) -> str:
        return f"{self.name} ({'averaged, EMA' if self.averaged else 'raw'})"

    @property
    def tensors(self) -> dict[str, Tensor]:
        return network_tensors(self.entries)

    def same_network(self, other: "WeightSet") -> bool:
        return _shapes(self.entries) == _shapes(other.entries)

    def same_values(self, other: "WeightSet") -> bool:
        return all(a.equal(b) for a, b in zip(self.tensors.values(), other.tensors.values(), strict=False))


def find_sets(content: Any) -> list[WeightSet]:
    """Those under a usual key come first, and raw ones before averaged ones."""
    found = {place: entries for place, entries in mappings(content) if network_tensors(entries)}
    usual = usual_place(content)
    layered = [place for place in found if (place and place == usual) or _has_layers(found[place])]
    sets = [each for place in layered or found for each in _split(place, found[place])]
    return sorted(sets, key=lambda each: (each.place != usual, each.averaged))


def usual_place(content: Any) -> Place:
    place: Place = ()
    while isinstance(content, Mapping) and len(place) < _MAX_DEPTH:
        if (key := next((key for key in _USUAL_KEYS if isinstance(content.get(key), Mapping)), None)) is None:
            break
        place, content = (*place, key), content[key]
    return place


def mappings(content: Any) -> Iterator[tuple[Place, dict[str, Any]]]:
    """Each once, shallowest first, without an optimizer's state."""
    waiting: list[tuple[Place, Any]] = [((), content)]
    usual, seen = usual_place(content), set()
    for place, mapping in waiting:
        if not isinstance(mapping, Mapping) or "param_groups" in mapping or len(place) > _MAX_DEPTH:
            continue
        if id(mapping) not in seen or place == usual[: len(place)]:
            seen.add(id(mapping))
            yield place, (entries := {str(key): value for key, value in mapping.items()})
            inner = (key for key in entries if isinstance(entries[key], Mapping) and last_part(key) != "_extra_state")
            waiting += [((*place, key), entries[key]) for key in inner]


def _split(place: Place, entries: dict[str, Any]) -> list[WeightSet]:
    """Keys such as `ema.*` are a set of their own if they mirror the rest. Otherwise they are a layer of that name."""
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in entries.items():
        averaged = [each for each in prefixes(key) if _words(last_part(each[:-1])) & _AVERAGED]
        if not (averaged and ".online_model." in key):  # ema-pytorch's second reference to the raw weights
            groups[averaged[-1] if averaged else ""][key] = value
    sizes = {prefix: _shapes(group) for prefix, group in groups.items()}
    copies = [prefix for prefix in groups if prefix and sizes[prefix] and sizes[prefix] == sizes.get("")]
    if not copies:
        return [WeightSet(place, entries, entries)]
    raw = {key: value for prefix, group in groups.items() if prefix not in copies for key, value in group.items()}
    return [WeightSet(place, raw, entries), *(WeightSet(place, groups[each], entries, each) for each in copies)]


def _has_layers(entries: Mapping[str, Any]) -> bool:
    """A lone `weight` of one dimension is a loss's."""
    tensors = network_tensors(entries).items()
    return any(("." in key and value.ndim > 0) or (key == "weight" and value.ndim > 1) for key, value in tensors)


def _shapes(entries: Mapping[str, Any]) -> Counter[tuple[str, tuple[int, ...]]]:
    """Those of the layers' weights, which are the same for each copy of a network, whatever its prefix."""
    tensors = network_tensors(entries).items()
    return Counter((last_part(key), tuple(value.shape)) for key, value in tensors if value.ndim > 1)


def network_tensors(entries: Mapping[str, Any]) -> dict[str, Tensor]:
    return {k: value for k, value in entries.items() if isinstance(value, Tensor) and not is_for_training(k, value)}


def is_for_training(key: str, value: Any) -> bool:
    """Whether an entry is a counter, a note, or the buffer of a loss or a metric, and so is no part of any network."""
    if not isinstance(value, Tensor):
        return "." not in key and key not in ("weight", "bias")
    last = last_part(key)
    if last in _CLASS_WEIGHTS or (value.numel() == 1 and (last in _COUNTERS or key == "epoch")):
        return True
    of_a_layer = last in ("bias", "running_mean") or (last == "weight" and value.ndim > 1)
    return not of_a_layer and bool(_words(key) & (_LOSSES | _METRICS))


def _words(key: str) -> set[str]:
    return {word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", key)}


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
    """Each key, under its name without what DataParallel and torch.compile add; unless two would then share a name."""
    listed = list(keys)
    plain = {re.sub(r"(?<![^.])(module|_orig_mod)\.", "", key): key for key in listed}
    return plain if len(plain) == len(listed) else {key: key for key in listed}
