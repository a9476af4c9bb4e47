"""The names of a model's outputs, as the libraries know them."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from shiftplug._core.errors import ShiftplugError
from shiftplug._data.class_lists import ClassList, read_class_list

_CIFAR = {
    "cifar10": "airplane automobile bird cat deer dog frog horse ship truck",
    "cifar100": """
        apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly camel can
        castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile cup dinosaur dolphin
        elephant flatfish forest fox girl hamster house kangaroo keyboard lamp lawn_mower leopard lion lizard lobster
        man maple_tree motorcycle mountain mouse mushroom oak_tree orange orchid otter palm_tree pear pickup_truck
        pine_tree plain plate poppy porcupine possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk
        skyscraper snail snake spider squirrel streetcar sunflower sweet_pepper table tank telephone television tiger
        tractor train trout tulip turtle wardrobe whale willow_tree wolf woman worm""",
}


@dataclass(frozen=True)
class ClassNames:
    names: list[str] | None = None
    ids: list[str] | None = None  # wnids
    given: bool = False  # by the user


def listed_names(classes: ClassList, *, given: bool, by_id: bool = False) -> ClassNames:
    """Bare wnids get WordNet's words as their names."""
    names, ids = read_class_list(classes, by_id=by_id)
    return ClassNames(_words(names) if names == ids else names, ids, given)


def library_names(labels: ClassList, *, by_id: bool = False) -> ClassNames:
    """None if they are faulty: libraries allow gaps, and the model is of use without names."""
    with suppress(ShiftplugError):
        return listed_names(labels, given=False, by_id=by_id)
    return ClassNames()


def imagenet_names(outputs: int) -> ClassNames:
    """Those of the part of ImageNet that has this many classes, if there is one."""
    from timm.data import infer_imagenet_subset  # slow to import

    if (subset := infer_imagenet_subset({"num_classes": outputs})) is None:
        return ClassNames()
    ids = list(_imagenet(subset).label_names())
    return ClassNames(_words(ids, subset), ids)


def data_set_names(name: str) -> ClassNames:
    """Those of one of RobustBench's data sets."""
    return ClassNames(_CIFAR[name].split()) if name in _CIFAR else imagenet_names(1000)


@functools.lru_cache(maxsize=1)
def _imagenet(subset: str) -> Any:
    from timm.data import ImageNetInfo

    return ImageNetInfo(subset)


def _words(ids: Sequence[str], subset: str = "imagenet-1k") -> list[str]:
    """Each wnid's first synonym. timm has those of all ImageNet, whichever the subset."""
    info, words = _imagenet(subset), list(ids)
    for index, wnid in enumerate(ids):
        with suppress(KeyError):
            words[index] = info.label_name_to_description(wnid).partition(",")[0]
    return words
