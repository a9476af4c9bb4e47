"""`sample_images`: a few of a user's images, with or without labels, as a model takes them."""

import os
from contextlib import nullcontext, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shiftplug._core.errors import ShiftplugError, whole_number
from shiftplug._core.files import PathLike
from shiftplug._core.random_state import new_generator, seeded
from shiftplug._data.arrays import from_arrays
from shiftplug._data.datasets import as_image_set
from shiftplug._data.frames.frame import UnreadableFrame
from shiftplug._data.frames.paths import Playlist
from shiftplug._data.image_set import ImageSet, stacked
from shiftplug._data.layouts.folders import unlabelled_part
from shiftplug._data.layouts.layout import read_layout
from shiftplug._data.layouts.listing import Folder
from shiftplug._data.parts import ReadOptions
from shiftplug._data.preprocessing import Preprocessing, Size, as_size
from shiftplug._data.spellings import VIDEO_ENDINGS, ending

_MOST_FRAMES = 10_000  # of a video, that are decoded
_ALWAYS_ROOM, _MOST_VALUES = 64, 2**25


def sample_images(data: Any, model: nn.Module, count: int, *, seed: int = 0, size: Size | None = None) -> Tensor:
    """Draw a few of a user's images, with or without labels, at the size that a model takes.

    Args:
        data: A folder of images, a video, an array of images, a Dataset, or what `load_data` reads, of which the
            training split.
        model: Its `preprocessing`, if it has one, gives the size.
        count: The most images to draw. Beyond 64, it draws no more than fit in 128 MB.
        seed: The same seed gives the same images. The global generators are seeded only to read a user's Dataset.
        size: One side, or height and width, in place of the model's.

    Returns:
        Floats (N, C, H, W) on the [0, 1] scale.

    Example:
        >>> sample_images("photos/", model, 5).shape
        torch.Size([5, 3, 8, 8])
    """
    count = whole_number("count", count)
    wanted = getattr(model, "preprocessing", Preprocessing())
    wanted = replace(wanted, size=as_size(size) or wanted.size)
    if isinstance(data, str | os.PathLike) and _is_video(Path(data).expanduser()):
        return _sample_frames(data, wanted, count, new_generator(seed))
    may_draw = not isinstance(data, Tensor | np.ndarray | str | os.PathLike | tuple | ImageSet)  # a user's Dataset
    with seeded(seed) if may_draw else nullcontext():
        images = _opened(data).for_model(wanted)
        rows = torch.randperm(len(images), generator=None if may_draw else new_generator(seed))[:count]
        return images.batch(rows[: _room(images.batch(rows[:1]))] if count > _ALWAYS_ROOM else rows)


def _room(image: Tensor) -> int:
    return max(_MOST_VALUES // image.numel(), _ALWAYS_ROOM)


def _is_video(path: Path) -> bool:
    """Or a folder of videos alone."""
    if not path.is_dir():
        return ending(path.name) in VIDEO_ENDINGS
    folder = Folder(path)
    return any(ending(name) in VIDEO_ENDINGS for name in folder.entries.others) and not folder.has_images


def _sample_frames(video: PathLike, to: Preprocessing, count: int, generator: torch.Generator) -> Tensor:
    """Reservoir sampling, since a video may not tell its length."""
    drawn: dict[int, Tensor] = {}
    for number, frame in enumerate(islice(Playlist([video]).frames(to), _MOST_FRAMES)):
        place = len(drawn) if len(drawn) < count else int(torch.randint(number + 1, (), generator=generator))
        if place < count:
            with suppress(UnreadableFrame):
                drawn[place] = frame.read().image
                count = min(count, _room(drawn[place]))
    if not drawn:
        raise ShiftplugError(f"{video} has no frame that can be read")
    return stacked(list(drawn.values()), str(video))


def _opened(data: Any) -> ImageSet:
    if isinstance(data, Tensor | np.ndarray):
        return from_arrays(data, np.zeros(data.shape[:1], dtype=int), source="the images")
    if not isinstance(data, str | os.PathLike):
        return as_image_set(data)
    if data and (path := Path(data).expanduser()).is_dir() and (folder := Folder(path)).entries.images:
        return unlabelled_part(folder, "no labels", ReadOptions()).read()
    layout = read_layout(data, ReadOptions(only_images=True), None)
    layout = replace(layout, parts=[replace(part, unlabelled="") for part in layout.parts])  # none are needed
    return layout.open_split("train")
