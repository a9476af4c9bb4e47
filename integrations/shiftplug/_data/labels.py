"""From class names to labels. Folders, tables, arrays and Datasets all number their classes here."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

MAX_LABEL = 99_999  # a label is an index into the list of class names


class Labels(NamedTuple):
    values: Tensor  # one for each image
    classes: list[str]
    numbers: dict[str, int] | None = None  # each name's label, if we chose it; None if the data gave the labels


def no_labels(count: int) -> Labels:
    """The label 0 for every image, where none has a class."""
    return Labels(torch.zeros(count, dtype=torch.long), ["0"])


def class_name(text: str) -> str:
    return unicodedata.normalize("NFC", text)  # macOS spells accents in its own way


def is_label(name: str) -> bool:
    return name.isdecimal() and len(name) < 20 and int(name) <= MAX_LABEL


def is_wnid(name: str) -> bool:
    return name[:1] == "n" and len(name) == 9 and name[1:].isdecimal()


def number_classes(names: Iterable[str]) -> dict[str, int]:
    """The label of each class: its own number, or its place in name order."""
    ordered = sorted(set(names))
    if all(map(is_label, ordered)) and len(set(map(int, ordered))) == len(ordered):
        return {name: int(name) for name in ordered}
    return {name: label for label, name in enumerate(ordered)}


def classes_of(numbers: Mapping[str, int]) -> list[str]:
    """A name for each label up to the highest. Of two spellings, the first is shown."""
    names = {label: name for name, label in reversed(list(numbers.items()))}
    return [names.get(label, str(label)) for label in range(max(names) + 1)]


def from_names(names: Sequence[str], also: Iterable[str] = ()) -> Labels:
    """`names` has one for each image. `also` are classes that may have no image."""
    numbers = number_classes([*names, *also])
    return Labels(torch.tensor([numbers[name] for name in names]), classes_of(numbers), numbers)


def shared_numbers(sets: Iterable[Iterable[str]]) -> dict[str, int]:
    """One numbering for the classes of several sets, so that a set that lacks one keeps the labels of the others.

    `Cat` in one set and `cat` in another are one class, unless some set has both.
    """
    listed = [list(names) for names in sets]
    spellings: dict[str, list[str]] = {}
    for name in dict.fromkeys(name for names in listed for name in names):
        spellings.setdefault(name.casefold(), []).append(name)
    alike = [group for group in spellings.values() if len(group) > 1]
    alike = [group for group in alike if all(len(set(group).intersection(names)) < 2 for names in listed)]
    first = {name: group[0] for group in alike for name in group[1:]}
    numbers = number_classes(name for group in spellings.values() for name in group if name not in first)
    return numbers | {name: numbers[usual] for name, usual in first.items()}
