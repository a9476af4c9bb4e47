"""Which of a model's outputs each class of the data is. Where that is a guess, a warning says so."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from natsort import natsorted

from shiftplug._core.errors import ShiftplugError, short_list
from shiftplug._data.image_set import ImageSet
from shiftplug._data.labels import classes_of, imagenet_indices, is_label, is_wnid, shared_numbers

_WAY_OUT = "give the model's own list with --classes"


@dataclass(frozen=True)
class ModelClasses:
    count: int
    names: Sequence[str] | None = None
    ids: Sequence[str] | None = None  # wnids
    given: bool = False  # by the user, and not by the model's library


def labelled_for(sets: Sequence[ImageSet], model: ModelClasses) -> list[ImageSet]:
    """The same sets, with the model's outputs for labels. A class that has only a number gets the model's name."""
    numberings = list({tuple(data.numbers.items()): data.numbers for data in sets if data.numbers}.values())
    words = [numbers for numbers in numberings if not all(map(is_label, numbers))]
    if len(words) > 1 and len(set((shared := shared_numbers(words)).values())) <= model.count:
        sets = [data.renumbered(shared) if data.numbers in words else data for data in sets]  # each was opened alone

    outputs: dict[tuple[str, ...], dict[str, int]] = {}  # so that each warning comes once
    found = []
    for data in sets:
        if data.numbers is not None:
            if (key := tuple(data.numbers)) not in outputs:
                outputs[key] = _outputs_of(data.numbers, model)
            data = data.renumbered(outputs[key])
        elif model.given:
            own = [data.classes[label] for label in data.labels.unique().tolist()]
            data = _by_given_names(data, own, model)
        found.append(data.with_names(model.names) if model.names else data)
    return found


def _by_given_names(data: ImageSet, names: Sequence[str], model: ModelClasses) -> ImageSet:
    """Data that has labels of its own keeps them, unless the user's list has its names."""
    found = _by_name(names, model)
    if found and len(found) < len(set(names)) and not all(map(is_label, names)):
        raise _not_listed([name for name in names if name not in found], model)
    return data.renumbered(found) if len(found) == len(names) else data


def _not_listed(names: Sequence[str], model: ModelClasses) -> ShiftplugError:
    return ShiftplugError(
        f"the model's list of classes lacks {short_list(map(repr, names))}, or has it twice; it has "
        f"{short_list(model.names or ())}. Correct the list, or give --layout if these are not the classes"
    )


def _outputs_of(numbers: dict[str, int], model: ModelClasses) -> dict[str, int]:
    found = _by_name(list(numbers), model)
    if len(found) == len(numbers):
        return found
    labels, plain_numbers = sorted(set(numbers.values())), all(map(is_label, numbers))
    if model.given and not plain_numbers:
        raise _not_listed([name for name in numbers if name not in found], model)
    if all(map(is_wnid, numbers)) and len(labels) != model.count:
        return _by_wnid(numbers, model)
    if plain_numbers and model.names and labels[-1] < model.count:
        return numbers
    if len(labels) == model.count:  # it was trained on just these, as 0, 1, 2, ...
        places = {label: place for place, label in enumerate(labels)}
        numbers = {name: places[label] for name, label in numbers.items()}
        _warn_of_other_orders(numbers)
    elif len(labels) < model.count and not plain_numbers:
        warnings.warn(
            f"the model has {model.count} classes but the data has {len(labels)} class folders or names, which are "
            f"labelled from 0 in name order; if that is wrong, {_WAY_OUT}",
            stacklevel=1,
        )
    return numbers


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", name.casefold()).strip()


def _by_name(names: Sequence[str], model: ModelClasses) -> dict[str, int]:
    """The output of each name that fits exactly one: as it is spelt, or else apart from case and underscores."""
    exact: dict[str, set[int]] = {}
    loose: dict[str, set[int]] = {}
    for listed in (model.ids or (), model.names or ()):
        for output, name in enumerate(listed):
            exact.setdefault(name, set()).add(output)
            for synonym in {name, *name.split(", ")}:  # as in "tench, Tinca tinca"
                loose.setdefault(_plain(synonym), set()).add(output)
    fits = {name: exact.get(name) or loose.get(_plain(name), set()) for name in names}
    return {name: min(outputs) for name, outputs in fits.items() if len(outputs) == 1}


def _by_wnid(numbers: dict[str, int], model: ModelClasses) -> dict[str, int]:
    from timm.data import infer_imagenet_subset  # slow to import

    subset = infer_imagenet_subset({"num_classes": model.count})
    if subset is None and not model.ids:
        way = "their ImageNet-1k indices" if imagenet_indices().keys() >= numbers.keys() else "their places in order"
        warnings.warn(
            f"the model has {model.count} outputs, which no ImageNet head has, and wnids are labelled by {way}; "
            f"if that is wrong, {_WAY_OUT}",
            stacklevel=1,
        )
        return numbers
    indices = {wnid: index for index, wnid in enumerate(model.ids)} if model.ids else imagenet_indices(subset)
    if unknown := [name for name in numbers if name not in indices]:
        raise ShiftplugError(f"the model's {model.count} classes do not include {short_list(unknown)}; remove those")
    if subset != "imagenet-1k":
        warnings.warn(f"the model's {model.count} classes are taken for {subset}'s; if not, {_WAY_OUT}", stacklevel=1)
    return {name: indices[name] for name in numbers}


def _warn_of_other_orders(numbers: dict[str, int]) -> None:
    """A model's outputs are in the class order of the library that listed its training folders."""
    ours = classes_of(numbers)
    orders = {"torchvision's ImageFolder": sorted(ours), "timm": natsorted(ours, key=str.lower)}
    if not (others := {library: order for library, order in orders.items() if order != ours}):
        return
    differs = min(place for order in others.values() for place, name in enumerate(order) if name != ours[place])
    start = max(differs - 1, 0)

    def shown(order: Sequence[str]) -> str:
        return ", ".join(["..."] * bool(start) + list(order[start : start + 4]) + ["..."] * (start + 4 < len(order)))

    used = "plain numbers and timm" if all(map(is_label, ours)) else "torchvision's ImageFolder"
    theirs = " and ".join(f"{library} would give ({shown(order)})" for library, order in others.items())
    warnings.warn(
        f"the classes are in the order of {used} ({shown(ours)}), but {theirs}; "
        f"if the model was trained in that order, {_WAY_OUT}",
        stacklevel=1,
    )
