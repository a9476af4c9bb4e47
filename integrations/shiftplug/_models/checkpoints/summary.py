"""Says what a checkpoint holds, with no model to load it into."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from shiftplug._core.errors import ShiftplugError, short_list
from shiftplug._core.files import PathLike
from shiftplug._models.checkpoints.files import file_format, read_file
from shiftplug._models.checkpoints.weight_sets import WeightSet, choose_set, find_sets, last_part, shared_prefix

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def describe_checkpoint(path: PathLike) -> list[tuple[str, str]]:
    """Rows of a label and a text. The figures are those of the set of weights that `load_model` would take."""
    content, kind = read_file(path), file_format(path)
    sets = find_sets(content, path)
    rows = [("format", kind), ("weights", short_list((each.label for each in sets), 10))]
    try:
        (choice := choose_set(content, path, None)).notice(path)
    except ShiftplugError:
        rows.append(("taken", "none; choose with --weights"))
    else:
        taken = choice.taken
        rows += [("taken", f"{taken.name}; choose with --weights")] * (len(sets) > 1)
        rows += _figures(taken.tensors, ordered=kind != "safetensors")
    if beside := _other_keys(content, sets):
        rows.append(("beside them", short_list(beside, 12)))
    return [(label, "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)) for label, text in rows]


def _figures(tensors: dict[str, Tensor], *, ordered: bool) -> list[tuple[str, str]]:
    parameters = sum(value.numel() for key, value in tensors.items() if last_part(key) not in _STATISTICS)
    rows = [
        ("prefix", shared_prefix(tensors) or "none"),
        ("tensors", f"{len(tensors):,}"),
        ("parameters", f"{parameters:,}"),
        ("dtypes", ", ".join(sorted({str(value.dtype).removeprefix("torch.") for value in tensors.values()}))),
    ]
    weights = [value for key, value in tensors.items() if last_part(key) == "weight" and value.ndim > 1]
    convolutions, linear = ([each for each in weights if each.ndim == ndim] for ndim in (4, 2))
    if ordered:
        convolutions, linear = convolutions[:1], [each for each in weights[-1:] if each.ndim == 2]
    else:  # safetensors keeps no order, so a layer is known only if no other could be it
        convolutions = [each for each in convolutions if each.shape[1] == 3] or convolutions
        linear = linear if len(linear) == 1 else [tensors[key] for key in tensors if _is_head(key)]
    rows += [("input channels", str(each.shape[1])) for each in convolutions if len(convolutions) == 1]
    return rows + [("outputs", f"{len(each):,}") for each in linear if len(linear) == 1]


def _is_head(key: str) -> bool:
    return f".{key}".endswith((".fc.weight", ".head.weight", ".classifier.weight"))


def _other_keys(content: Mapping[Any, Any], sets: list[WeightSet]) -> list[str]:
    holders = {each.place[0] for each in sets if each.place}
    at_top = {key for each in sets if not each.place for key in each.tensors}
    inner = [key for key in sets[0].entries if key not in sets[0].tensors] if sets[0].place else []
    return [key for key in map(str, content) if key not in holders and key not in at_top] + inner
