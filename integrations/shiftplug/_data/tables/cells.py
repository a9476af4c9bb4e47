"""What a table's cells mean: labels, and image files."""

import os
import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from shiftplug._core.errors import ShiftplugError, short_list
from shiftplug._data.labels import Labels, class_name, from_names, is_label, is_wnid
from shiftplug._data.spellings import IMAGE_ENDINGS, ending, normalised_text

NO_LABEL = "rows with no label"
SPREADSHEET_ERROR = re.compile(r"#(N/A|[^\W\d_][\w/]*[!?])|Err:\d+")  # such as #REF! and #DIV/0!
_MISSING = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>", "?", "-", "\\N"}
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
    missing = _MISSING if set(cleaned.values()) - _MISSING == {"-1", "1"} else _MISSING | {"-1"}
    labelled = {cell: text for cell, text in cleaned.items() if text not in missing}
    stray = _stray_words(counts, labelled)
    for cell, text in labelled.items():
        if SPREADSHEET_ERROR.fullmatch(text):
            problem = "is a spreadsheet's error"
        elif _SEVERAL.fullmatch(text):
            problem = "holds several labels"
        elif _FRACTION.fullmatch(text):
            problem = "is not a whole number"
        elif cell in stray:
            problem = "is not a class's number, as the others are"
        else:
            continue
        raise ShiftplugError(
            f"{where(cells.index(cell))}: the label {cell[:40]!r} {problem}; correct it, leave it empty to skip the "
            "image, or choose another column with --label-column"
        )
    usual = _usual_spellings(labelled[cell] for cell, _ in counts.most_common() if cell in labelled)
    final = {cell: usual[text] for cell, text in labelled.items()}
    return [final.get(cell) for cell in cells]


def _stray_words(counts: Counter[str], cleaned: Mapping[str, str]) -> Collection[str]:
    """Among numbers or wnids, one word would make every label a name, and so renumber them all.

    Three or more words that each recur are classes, as in playing cards or the characters 0 to 9 and A to F.
    """
    words = {cell for cell, text in cleaned.items() if not (is_label(text) or is_wnid(text) or text == "-1")}
    if 2 * sum(counts[cell] for cell in words) >= sum(counts[cell] for cell in cleaned):
        return ()
    return words if len(words) < 3 else {cell for cell in words if counts[cell] == 1}


def plain_label(cell: str) -> str:
    """A whole number in one spelling, or else a name."""
    cell = cell.strip("\0").strip()
    if _EXPONENT.fullmatch(cell) and float(cell).is_integer():
        return str(int(float(cell)))
    whole = _WHOLE.fullmatch(cell)
    return str(int(whole[1])) if whole and len(cell) < 40 else class_name(cell)


def is_plain_name(name: str) -> bool:
    """Whether a class's name stays what it is, in a spreadsheet and in `clean_labels`."""
    starts_with_a_word = re.match(r"[^\W\d_]|\d+[ -]?[^\W\d_]{2}", name) and not SPREADSHEET_ERROR.fullmatch(name)
    return bool(starts_with_a_word) and name.isprintable() and name not in _MISSING


def _usual_spellings(commonest_first: Iterable[str]) -> dict[str, str]:
    """`Cat` and `cat` are one class. Single letters are not, since `A` and `a` are classes of handwriting."""
    first: dict[str, str] = {}
    usual = {text: first.setdefault(normalised_text(text), text) if len(text) > 1 else text for text in commonest_first}
    if merged := [f"{text!r} as {other!r}" for text, other in usual.items() if text != other]:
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


SEVERAL = ""  # what is found where more than one image fits


def _loose(path: str) -> str:
    """Without case, the ending, or the zeros that a spreadsheet drops before a number or adds after it."""
    folder, slash, name = class_name(path).casefold().rpartition("/")
    name = name.rpartition(".")[0] if ending(name) in IMAGE_ENDINGS else name
    number = name.removesuffix(".0")
    return folder + slash + (number.lstrip("0") or "0" if number.isdecimal() else name)


def _tail(path: str, depth: int) -> str:
    return "/".join(path.rsplit("/", depth)[-depth:])


class ImageIndex:
    """`files` are paths from `root`. A look-up takes constant time, once its kind of key has been listed."""

    def __init__(self, root: Path, files: Iterable[str]) -> None:
        self.root, self.files = root, list(files)
        self._known = set(self.files)
        self._by_tail: dict[tuple[Callable[[str], str], int], dict[str, str]] = {}

    def find(self, cell: str) -> str | None:
        """The file, `SEVERAL`, or None.

        A cell may lack its first folders or its ending, or begin with folders of the machine that it was written on.
        """
        if cell in self._known:
            return cell
        path = cell.replace("\\", "/").removeprefix("./")
        if path in self._known:
            return path
        if "/" in path and ending(path) in IMAGE_ENDINGS and os.path.isfile(self.root / path):  # noqa: PTH113
            return os.path.relpath(self.root / path, self.root).replace(os.sep, "/")
        folders = path.split("/")[:-1]
        for depth in range(len(folders) + 1, 0, -1):
            for spelling in (str, _loose) if depth <= self._depth else ():
                if (found := self._tails(spelling, depth).get(spelling(_tail(path, depth)))) is not None:
                    return found
            if depth > 1 and folders[-depth + 1].casefold() in self._folders and depth <= self._depth:
                return None  # `test/1.png` is missing, and is not `train/1.png`
        return None

    @cached_property
    def _depth(self) -> int:
        return max((file.count("/") + 1 for file in self.files), default=0)

    @cached_property
    def _folders(self) -> set[str]:
        parents = {file.rpartition("/")[0] for file in self.files}
        return {name.casefold() for parent in parents if parent for name in parent.split("/")}

    def _tails(self, spelling: Callable[[str], str], depth: int) -> dict[str, str]:
        if (spelling, depth) not in self._by_tail:
            found = self._by_tail[spelling, depth] = {}
            for file in self.files:
                key = spelling(_tail(file, depth))
                found[key] = SEVERAL if key in found else file
        return self._by_tail[spelling, depth]
