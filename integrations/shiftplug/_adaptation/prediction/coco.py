"""COCO results: the ids by which COCO's tools know images and classes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

from shiftplug._adaptation.prediction.rows import flat_rows
from shiftplug._data.frames.frame import Place
from shiftplug._data.frames.paths import Playlist
from shiftplug._models.tasks.choice import DETECTION

_CLASSES = 80
_RESPELLED = 10  # of their names, at most: Darknet's list has "aeroplane", "sofa" and four more


class CocoResults:
    """`image_ids` says what identifies an image: its file's "name", or, if names collide, its "path"."""

    def __init__(self, playlist: Playlist, classes: Sequence[str]) -> None:
        images, self._videos = playlist.images, set(playlist.videos)
        distinct = not self._videos and len(set(map(_id_in_name, images))) == len(images)
        self._one_file = len(images) + len(self._videos) == 1
        self.image_ids, self._categories = "name" if distinct else "path", _category_ids(classes)

    def entries(self, frame: Mapping[str, Any], place: Place, index: int) -> Iterator[dict[str, Any]]:
        """`index` counts the frames that were answered before it."""
        image_id: int | str = frame["file"]
        if place.is_page or place.file in self._videos:
            image_id = place.number if self._one_file else f"{image_id}#{place.number}" if place.is_page else index
        elif self.image_ids == "name":
            image_id = _id_in_name(frame["file"])
        for row in flat_rows(frame, DETECTION.name):
            if (label := row["label"]) is not None:
                ids = {"image_id": image_id, "category_id": self._categories.get(label, label)}
                box = [row["x1"], row["y1"], round(row["x2"] - row["x1"], 2), round(row["y2"] - row["y1"], 2)]
                yield ids | {"bbox": box, "score": row["confidence"], "file": row["file"], "frame": row["frame"]}


def _id_in_name(file: str) -> int | str:
    """Both 000000000042.jpg and COCO_val2014_000000000042.jpg are 42."""
    name = re.sub(r"^COCO_[a-z-]+20\d\d_(?=\d+$)", "", PurePath(file).stem)
    return int(name) if name.isdecimal() else name


def _category_ids(classes: Sequence[str]) -> dict[int, int]:
    """For a model that has COCO's 80 classes without COCO's gaps, perhaps after a background. Otherwise it is empty."""
    if (first := len(classes) - _CLASSES) not in (0, 1):
        return {}
    from torchvision.models.detection import FasterRCNN_ResNet50_FPN_Weights  # slow to import

    names = FasterRCNN_ResNet50_FPN_Weights.COCO_V1.meta["categories"]
    ids = {name: number for number, name in enumerate(names) if number and name != "N/A"}
    own = [name.lower().replace("_", " ") for name in classes[first:]]
    if sum(name not in ids for name in own) > _RESPELLED:
        return {}
    return {
        label: ids.get(name, usual) for label, (name, usual) in enumerate(zip(own, ids.values(), strict=True), first)
    }
