"""Finds the sets of weights in a checkpoint, and chooses one."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from shiftplug._core.errors import ShiftplugError, short_list
from shiftplug._core.files import PathLike

# What the keys of a state dict say about its entries.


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


_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net")  # the first that a file has is taken
_MAX_DEPTH = 6  # a pickled mapping may hold itself
_TOP = "top-level"


@dataclass(frozen=True, eq=False)
class WeightSet:
    """A state dict, or the part of one that is a whole copy of the network."""

    place: tuple[str, ...]  # the keys that lead to the state dict
    entries: dict[str, Any]
    whole: dict[str, Any]  # the state dict
    prefix: str = ""  # of an averaged copy that shares the state dict with the raw weights

    @property
    def name(self) -> str:
        return "/".join(filter(None, [*self.place, self.prefix.rstrip(".")])) or _TOP

    @property
    def averaged(self) -> bool:
        return names_an_average(self.name) or "n_averaged" in self.entries

    @property
    def label(self) -> str:
        return f"{self.name} ({'averaged, EMA' if self.averaged else 'raw'})"

    @property
    def tensors(self) -> dict[str, Tensor]:
        """Those of the network."""
        return _network_tensors(self.entries)


@dataclass(frozen=True)
class Choice:
    taken: WeightSet
    others: list[WeightSet]  # that could have been taken in its place
    unnamed_average: bool  # the file also has averaged weights as a bare list, which cannot be matched to layers
    is_usual: bool  # it is under a usual key, or is the only one of its kind

    def notice(self, path: PathLike) -> str | None:
        """For a user who did not choose. Where no custom decides, it is a refusal."""
        took = f"checkpoint {path} has more than one set of weights; took {self.taken.label}"
        if self.others:
            other, labels = self.others[0], short_list(each.label for each in self.others)
            if not self.is_usual:
                raise ShiftplugError(
                    f"checkpoint {path} has more than one set of weights: {self.taken.label}, {labels}; "
                    "name one with --weights, or weights= in Python, or save it alone"
                )
            word = other.name if other.averaged == self.taken.averaged else "ema" if other.averaged else "raw"
            return f"{took}, not {labels}; choose with --weights {word}, or weights={word!r} in Python"
        if self.unnamed_average:
            return f"{took}; its averaged (EMA) weights have no names, so to use them, save them as a state dict"
        return None


def find_sets(content: Any, path: PathLike) -> list[WeightSet]:
    """At least one. Those under a usual key come first, and raw ones before averaged ones."""
    found = {place: entries for place, entries in _mappings(content) if _network_tensors(entries)}
    usual = _usual_place(content)
    layered = [place for place in found if (place and place == usual) or _has_layers(found[place])]
    sets = [each for place in layered or found for each in _split(place, found[place])]
    if not sets:
        raise ShiftplugError(f"checkpoint {path} holds no state dict; save model.state_dict() with torch.save")
    return sorted(sets, key=lambda each: (each.place != usual, each.averaged))


def choose_set(content: Any, path: PathLike, wanted: str | None) -> Choice:
    """`wanted` is "raw", "ema", or the name of a set. Left out, a whole averaged copy comes first, as in timm."""
    sets = find_sets(content, path)
    taken = sets[0] if wanted is None else _named(sets, wanted, path)
    rest = [each for each in sets if each is not taken]
    is_clear = taken.name == wanted or (bool(taken.place) and taken.place == _usual_place(content))
    parts = [
        each for each in rest if each.averaged == taken.averaged and _shapes(each.entries) != _shapes(taken.entries)
    ]
    if parts and not is_clear:
        raise ShiftplugError(
            f"checkpoint {path} holds the weights of different networks, or of parts of one: "
            f"{short_list(each.name for each in [taken, *parts])}; if one is the whole model, name it with --weights"
        )
    if wanted is None and not taken.averaged:
        copies = (each for each in rest if each.averaged and _shapes(each.entries) == _shapes(taken.entries))
        taken = next((each for each in copies if len(each.tensors) >= len(taken.tensors)), taken)
    others = [each for each in sets if each.averaged != taken.averaged or _is_another_copy(each, taken)]
    unnamed = any(isinstance(entries.get("shadow_params"), list) for _, entries in _mappings(content))
    is_usual = is_clear or all(each.averaged != taken.averaged for each in others)
    return Choice(taken, others or (parts if wanted else []), unnamed, is_usual)


def _named(sets: list[WeightSet], wanted: str, path: PathLike) -> WeightSet:
    by_kind = [each for each in sets if str(wanted).lower() == ("ema" if each.averaged else "raw")]
    if found := [each for each in sets if each.name == wanted] or by_kind:
        return found[0]
    raise ShiftplugError(
        f"checkpoint {path} has no weights {wanted!r}; it has {short_list((each.label for each in sets), 10)}; "
        "give raw, ema or one of those names"
    )


def _usual_place(content: Any) -> tuple[str, ...]:
    place: tuple[str, ...] = ()
    while isinstance(content, Mapping) and len(place) < _MAX_DEPTH:
        if (key := next((key for key in _USUAL_KEYS if isinstance(content.get(key), Mapping)), None)) is None:
            break
        place, content = (*place, key), content[key]
    return place


def _mappings(content: Any) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    """Each once, shallowest first, without an optimizer's state."""
    waiting: list[tuple[tuple[str, ...], Any]] = [((), content)]
    usual, seen = _usual_place(content), set()
    for place, mapping in waiting:
        if not isinstance(mapping, Mapping) or "param_groups" in mapping or len(place) > _MAX_DEPTH:
            continue
        if id(mapping) not in seen or place == usual[: len(place)]:
            seen.add(id(mapping))
            yield place, (entries := {str(key): value for key, value in mapping.items()})
            inner = (key for key in entries if isinstance(entries[key], Mapping) and last_part(key) != "_extra_state")
            waiting += [((*place, key), entries[key]) for key in inner]


def _network_tensors(entries: Mapping[str, Any]) -> dict[str, Tensor]:
    return {k: value for k, value in entries.items() if isinstance(value, Tensor) and not is_for_training(k, value)}


def _has_layers(entries: Mapping[str, Any]) -> bool:
    """A lone `weight` of one dimension is a loss's."""
    tensors = _network_tensors(entries).items()
    return any(("." in key and value.ndim > 0) or (key == "weight" and value.ndim > 1) for key, value in tensors)


def _shapes(entries: Mapping[str, Any]) -> Counter[tuple[str, tuple[int, ...]]]:
    """Those of the layers' weights, which are the same for each copy of a network, whatever its prefix."""
    tensors = _network_tensors(entries).items()
    return Counter((last_part(key), tuple(value.shape)) for key, value in tensors if value.ndim > 1)


def _is_another_copy(one: WeightSet, other: WeightSet) -> bool:
    pairs = zip(one.tensors.values(), other.tensors.values(), strict=False)
    return _shapes(one.entries) == _shapes(other.entries) and not all(a.equal(b) for a, b in pairs)


def _split(place: tuple[str, ...], entries: dict[str, Any]) -> list[WeightSet]:
    """Keys such as `ema.*` are a set of their own if they mirror the rest. Otherwise they are a layer of that name."""
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in entries.items():
        averaged = [each for each in prefixes(key) if names_an_average(last_part(each[:-1]))]
        if not (averaged and ".online_model." in key):  # ema-pytorch's second reference to the raw weights
            groups[averaged[-1] if averaged else ""][key] = value
    sizes = {prefix: _shapes(group) for prefix, group in groups.items()}
    copies = [prefix for prefix in groups if prefix and sizes[prefix] and sizes[prefix] == sizes.get("")]
    if not copies:
        return [WeightSet(place, entries, entries)]
    raw = {key: value for prefix, group in groups.items() if prefix not in copies for key, value in group.items()}
    return [WeightSet(place, raw, entries), *(WeightSet(place, groups[each], entries, each) for each in copies)]
