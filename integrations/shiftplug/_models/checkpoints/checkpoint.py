"""Finds the sets of weights in a checkpoint by their keys, chooses one, and loads all of it into a network, or none."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from shiftplug._core.errors import ShiftplugError, printable, refusing, short_list
from shiftplug._core.files import PathLike
from shiftplug._data.spellings import words
from shiftplug._models.checkpoints.files import StandIn, file_format, read_file

_USUAL_KEYS = ("state_dict", "model_state_dict", "model", "net")  # the first that a file has is taken
_MAX_DEPTH = 6  # a pickled mapping may hold itself
_AVERAGED = {"ema", "swa", "avg", "average", "averaged", "shadow"}
_LOSSES = {"loss", "losses", "criterion", "criteria", "crit", "objective", "ce", "bce", "xent", "nll"}
_METRICS = {"metric", "metrics", "acc", "accuracy", "confmat", "auroc"}
_CLASS_WEIGHTS = ("pos_weight", "class_weight", "class_weights")
_COUNTERS = ("n_averaged", "initted", "step", "num_updates", "updates", "decay")  # of a moving average

Place = tuple[str, ...]  # the keys that lead to a state dict

ADAPTER = (
    "a PEFT adapter, such as LoRA; merge it into its base model with "
    "PeftModel.from_pretrained(base, FOLDER).merge_and_unload(), and save that"
)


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
        return bool(_AVERAGED.intersection(words(self.name))) or "n_averaged" in self.entries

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
        averaged = [each for each in prefixes(key) if _AVERAGED.intersection(words(last_part(each[:-1])))]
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
    return not of_a_layer and bool((_LOSSES | _METRICS).intersection(words(key)))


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


class Checkpoint:
    """A file's `sets` of weights. After `choose`, one is `taken`, and the `others` could have been."""

    def __init__(self, path: PathLike) -> None:
        if Path(path, "adapter_config.json").expanduser().is_file():
            raise ShiftplugError(f"checkpoint {path} is {ADAPTER}")
        self.path, self.content = path, read_file(path)
        self.sets = find_sets(self.content)
        if not self.sets:
            raise ShiftplugError(f"checkpoint {path} holds no state dict; save model.state_dict() with torch.save")

    def choose(self, wanted: str | None = None) -> "Checkpoint":
        """`wanted` is "raw", "ema", or the name of a set. Left out, a whole averaged copy comes first, as in timm."""
        taken = self.sets[0] if wanted is None else self._named(wanted)
        usual = usual_place(self.content)
        self._is_clear = taken.name == wanted or (bool(usual) and taken.place == usual)
        parts = [each for each in self.sets if each.averaged == taken.averaged and not each.same_network(taken)]
        if parts and not self._is_clear:
            raise ShiftplugError(
                f"checkpoint {self.path} holds the weights of different networks, or of parts of one: "
                f"{short_list(each.name for each in [taken, *parts])}; name the whole model with --weights"
            )
        if wanted is None and not taken.averaged:
            averages = (each for each in self.sets if each.averaged and each.same_network(taken))
            taken = next((each for each in averages if len(each.tensors) >= len(taken.tensors)), taken)
        self.wanted, self.taken, self.weights = wanted, taken, taken.entries
        self.others = [
            each
            for each in self.sets
            if each.averaged != taken.averaged or (each.same_network(taken) and not each.same_values(taken))
        ] or (parts if wanted else [])
        return self

    def _named(self, wanted: str) -> WeightSet:
        by_kind = [each for each in self.sets if str(wanted).lower() == ("ema" if each.averaged else "raw")]
        if found := [each for each in self.sets if each.name == wanted] or by_kind:
            return found[0]
        labels = short_list((each.label for each in self.sets), 10)
        raise ShiftplugError(
            f"checkpoint {self.path} has no weights {wanted!r}; it has {labels}; give raw, ema or one of those names"
        )

    def report_choice(self) -> None:
        """Warn a user who did not choose. Where no convention decides, refuse."""
        if self.wanted is not None:
            return
        several, taken = f"checkpoint {self.path} has more than one set of weights", self.taken
        labels = short_list(each.label for each in self.others)
        if not self._is_clear and any(each.averaged == taken.averaged for each in self.others):
            raise ShiftplugError(
                f"{several}: {taken.label}, {labels}; name one with --weights, or weights= in Python, or save it alone"
            )
        if self.others:
            other = self.others[0]
            word = other.name if other.averaged == taken.averaged else "ema" if other.averaged else "raw"
            advice = f"choose with --weights {word}, or weights={word!r} in Python"
            warnings.warn(f"{several}; took {taken.label}, not {labels}; {advice}", stacklevel=1)
        elif any(isinstance(each.get("shadow_params"), list) for _, each in mappings(self.content)):
            advice = "its averaged (EMA) weights have no names, so to use them, save them as a state dict"
            warnings.warn(f"{several}; took {taken.label}; {advice}", stacklevel=1)

    def load_into(self, network: nn.Module) -> None:
        state, whole = network.state_dict(), self.taken.whole
        inside, outside = _matched(state, whole)
        holds_both = len(whole) > len(self.weights) and not outside and inside.keys() <= state.keys()
        if holds_both and self.wanted is None:  # the model itself has a raw and an averaged copy
            self.others = []
        else:
            inside, outside = _matched(state, self.weights)
        if foreign := [key for key, value in inside.items() if key in state and _has_stand_in(value)]:
            raise ShiftplugError(
                f"checkpoint {self.path} holds pickled objects, and not tensors, as {short_list(foreign, 3)}"
            )
        with refusing(f"checkpoint {self.path} does not fit the model"):  # shapes
            result = network.load_state_dict(inside, strict=False)
        extra = [*result.unexpected_keys, *(key for key in outside if not _is_class_weight(key, outside[key], state))]
        if any(".lora_" in key for key in extra):
            raise ShiftplugError(f"checkpoint {self.path} holds {ADAPTER}")
        faults = {"it lacks": result.missing_keys, "the model has no": extra}
        if found := [f"{fault} {short_list(keys, 3)}" for fault, keys in faults.items() if keys]:
            raise ShiftplugError(f"checkpoint {self.path} does not fit the model: {'; '.join(found)}")
        self.report_choice()


def _matched(state: Collection[str], weights: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The weights under the prefix that has most of the keys in `state`, renamed to those; and the rest."""
    own, given = without_wrappers(state), without_wrappers(weights)
    found = Counter(prefix for key in given for prefix in prefixes(key) if key[len(prefix) :] in own)
    prefix = max(found, key=lambda prefix: (found[prefix], -len(prefix)), default="")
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
    return inside, outside


def _has_stand_in(value: Any, depth: int = 4) -> bool:
    inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
    return isinstance(value, StandIn) or (depth > 0 and any(_has_stand_in(each, depth - 1) for each in inner))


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


def describe_checkpoint(path: PathLike) -> list[tuple[str, str]]:
    """Rows of a label and a text. The figures are those of the set of weights that `load_model` would take."""
    file = Checkpoint(path)
    rows = [("format", str(file_format(path))), ("weights", short_list((each.label for each in file.sets), 10))]
    try:
        with warnings.catch_warnings(action="ignore"):
            file.choose().report_choice()
    except ShiftplugError:
        rows.append(("taken", "none; choose with --weights"))
    else:
        if len(file.sets) > 1:
            rows.append(("taken", f"{file.taken.name}; choose with --weights"))
        tensors, statistics = file.taken.tensors, ("running_mean", "running_var", "num_batches_tracked")
        parameters = sum(value.numel() for key, value in tensors.items() if last_part(key) not in statistics)
        dtypes = sorted({str(value.dtype).removeprefix("torch.") for value in tensors.values()})
        rows += [("prefix", shared_prefix(tensors) or "none"), ("tensors", f"{len(tensors):,}")]
        rows += [("parameters", f"{parameters:,}"), ("dtypes", ", ".join(dtypes))]
    used = {key for each in file.sets for key in each.place[:1] or each.tensors}
    beside = [key for key in map(str, file.content) if key not in used]
    if (first := file.sets[0]).place:
        beside += sorted(first.entries.keys() - first.tensors.keys())
    if beside:
        rows.append(("beside them", short_list(beside, 12)))
    return [(label, printable(text)) for label, text in rows]
