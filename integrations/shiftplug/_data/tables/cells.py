"""From a column of cells to labels: numbers, names, and the ways of writing "no label"."""

import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from shiftplug._core.errors import ShiftplugError, short_list
from shiftplug._data.labels import Labels, class_name, from_names, is_label
from shiftplug._data.spellings import normalised_text

NO_LABEL = "rows with no label"
_MISSING = {"", "-1", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "?", "-", "\\N"}
# A column with a gap is saved as floats, and NumPy saves exponents. 1.000 may be one or a thousand, and is refused.
_WHOLE = re.compile(r"\+?(-?\d+)(?:[.,](?:00?|0{4,}))?")
_EXPONENT = re.compile(r"-?\d(?:\.\d+)?[eE][+-]\d\d?")
_FRACTION = re.compile(r"[+-]?\d*[.,]\d+(?:[eE][+-]?\d+)?")
_SEVERAL = re.compile(r"\[.*,.*\]|\d+(?: \d+)+")


def as_cell(value: Any) -> str:
    """A list of one value is that value. A longer one keeps its brackets, and is refused as a label."""
    if isinstance(value, list) and len(value) < 2:
        return as_cell(value[0]) if value else ""
    if isinstance(value, dict) and "path" in value:  # how Hugging Face refers to an image
        return as_cell(value["path"])
    return "" if value is None else str(value)


def clean_labels(cells: Sequence[str], where: Callable[[int], str]) -> list[str | None]:
    """Each cell in one spelling, or None if it has no label. `where` names a cell's place by its index."""
    counts = Counter(cells)
    cleaned = {cell: plain_label(cell) for cell in counts}
    for cell, text in cleaned.items():
        problem = "is not a whole number" if _FRACTION.fullmatch(text) else ""
        problem = "holds several labels" if _SEVERAL.fullmatch(text) else problem
        problem = "runs over several lines, as after an unclosed quote" if re.search("[\r\n]", text) else problem
        if problem:
            raise ShiftplugError(
                f"{where(cells.index(cell))}: the label {cell[:40]!r} {problem}; give one class name or number for "
                "each image, or choose another column with --label-column"
            )
    missing = _MISSING - {"-1"} if set(cleaned.values()) - {""} == {"-1", "1"} else _MISSING
    usual = _usual_spellings(cleaned[cell] for cell, _ in counts.most_common())
    final = {cell: None if text in missing else usual[text] for cell, text in cleaned.items()}
    return [final[cell] for cell in cells]


def plain_label(cell: str) -> str:
    cell = cell.strip("\0").strip()
    if _EXPONENT.fullmatch(cell) and float(cell).is_integer():
        return str(int(float(cell)))
    whole = _WHOLE.fullmatch(cell)
    return str(int(whole[1])) if whole and len(cell) < 40 else class_name(cell)


def _usual_spellings(commonest_first: Iterable[str]) -> dict[str, str]:
    """`Cat` and `cat` are one class. Single letters are not, since `A` and `a` are classes of handwriting."""
    first: dict[str, str] = {}
    usual = {text: first.setdefault(normalised_text(text), text) if len(text) > 1 else text for text in commonest_first}
    if merged := [f"{text!r} as {other!r}" for text, other in usual.items() if text != other and text not in _MISSING]:
        warnings.warn(
            f"labels that differ only in case, spaces or a full stop are read alike: {short_list(merged)}", stacklevel=1
        )
    return usual


def to_labels(texts: Sequence[str], names: Mapping[str, str]) -> Labels:
    """Numbers are labels, which `names` may name. Anything else is numbered as class folders are."""
    if not all(map(is_label, distinct := set(texts))):
        return from_names(texts)
    highest = max(int(text) for text in (*distinct, *filter(is_label, names)))
    return Labels(torch.tensor(list(map(int, texts))), [names.get(str(n), str(n)) for n in range(highest + 1)])
