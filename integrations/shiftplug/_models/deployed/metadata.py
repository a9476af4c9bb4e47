"""Class names and preprocessing that an exporter wrote into a model's file."""

import ast
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from PIL import Image

from shiftplug._core.errors import describe_error
from shiftplug._data.preprocessing import Preprocessing, as_size, per_channel
from shiftplug._models.class_names import ClassNames, listed_names

_CLASS_KEYS = ("classes", "class_names", "labels", "names", "id2label")
_RESIZING = ("size", "crop", "crop_mode", "interpolation")


def read_metadata(
    texts: Mapping[str, str], own: Preprocessing, faults: dict[str, str]
) -> tuple[Preprocessing, ClassNames]:
    """`own` is what the graph itself demands. Each fault goes into `faults`, under the keyword that settles it."""
    values, names = {key.lower(): _parsed(text) for key, text in texts.items()}, ClassNames()
    if isinstance(config := values.get("config"), dict):
        values = config | values
    if isinstance(ours := values.get("shiftplug"), dict):  # such a graph normalises its own input
        values |= {key: ours[key] for key in ("classes", "class_ids", "preprocessing") if key in ours}
    with _noting(faults, "size"):
        own = _resizing(values, own)
    with _noting(faults, "std"):
        if "mean" in values and "std" in values:
            own = replace(own, mean=per_channel("mean", values["mean"]), std=per_channel("std", values["std"]))
    with _noting(faults, "classes"):
        names = _names(values)
    return own, names


@contextmanager
def _noting(faults: dict[str, str], key: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        faults[key] = describe_error(error)


def _parsed(text: str) -> Any:
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    return text.strip().split("\n" if "\n" in text.strip() else ",")


def _names(values: Mapping[str, Any]) -> ClassNames:
    listed = next((values[key] for key in _CLASS_KEYS if isinstance(values.get(key), list | tuple | dict)), None)
    if not listed:
        return ClassNames()
    names, ids = listed_names(listed, given=False), values.get("class_ids")
    return replace(names, ids=list(map(str, ids))) if isinstance(ids, list) and len(ids) == len(listed) else names


def _resizing(values: Mapping[str, Any], own: Preprocessing) -> Preprocessing:
    stated = values.get("preprocessing")
    resizing = {key: stated[key] for key in _RESIZING if key in stated} if isinstance(stated, dict) else {}
    size = own.size or as_size(resizing.get("size") or values.get("imgsz"))
    found = replace(replace(own, **resizing), size=size)
    if resizing and size:
        found.resize(Image.new("RGB", (size[1] + 1, size[0])))  # fails now, if it ever would
    return found
