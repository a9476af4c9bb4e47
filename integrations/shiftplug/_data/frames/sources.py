"""The frames in whatever a caller passes: a video, an image, a folder of them, or an iterable of images or batches."""

import os
import random
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice, repeat
from numbers import Number
from os.path import dirname
from pathlib import Path
from typing import Any

import numpy as np
import torch
from natsort import natsorted, ns
from PIL import Image
from torch import Tensor

from shiftplug._core.errors import ShiftplugError, one_line, short_list
from shiftplug._core.files import PathLike
from shiftplug._core.paths import short_path
from shiftplug._data.arrays import as_images
from shiftplug._data.frames.frame import (
    RANGE_SAMPLE,
    Frame,
    Pixels,
    Place,
    UnreadableFrame,
    decoded_ahead,
    pixels_of,
    unreadable,
)
from shiftplug._data.frames.video import Stream, Video, is_stream
from shiftplug._data.image_files import Ranges, as_eight_bits, deep_values, has_pages, open_image, pages, why_unreadable
from shiftplug._data.image_set import as_float
from shiftplug._data.layouts.listing import HARMLESS, NOT_IMAGES, Folder, list_skipped
from shiftplug._data.preprocessing import GREY_WEIGHTS, Preprocessing, Range, Values, array_as_image, to_numpy
from shiftplug._data.spellings import COLUMNS, IMAGE_ENDINGS, VIDEO_ENDINGS, best_columns, ending

_IMAGE_KEYS = ({"pixelvalues"}, COLUMNS["file"][1], {"frame", "frames"}, COLUMNS["file"][0])
_ARRAYS = (Tensor, np.ndarray)


def frames_in_image(file: str, number: int, to: Preprocessing, ranges: Ranges) -> Iterator[Frame]:
    """A still image has `number`. The frames of an animation, and the pages of a TIFF, count from 0."""
    try:
        with open_image(Path(file).expanduser(), file) as image:
            if not has_pages(image):
                yield Frame(Place(file, number), partial(Pixels, *pixels_of(image, to, ranges)))
                return
            seconds = 0.0
            for number, page in enumerate(pages(image)):
                place = Place(file, number, None if page.format == "TIFF" else seconds, is_page=True)
                yield Frame(place, partial(Pixels, *pixels_of(page, to, ranges)))
                seconds += page.info.get("duration", 0) / 1000
    except ShiftplugError as error:
        if error.__cause__ is None:  # the range of its pixels is unknown, and so is that of every other
            raise
        yield unreadable(file, number, str(error))


def ranges_of(name: str, files: Sequence[str], pixel_range: Range | None) -> Ranges:
    def sample() -> Iterator[Values | None]:
        for file in random.Random(0).sample(files, min(len(files), RANGE_SAMPLE)):
            with suppress(ShiftplugError), open_image(Path(file).expanduser()) as image:
                yield from map(deep_values, pages(image) if has_pages(image) else [image])

    return Ranges(pixel_range, name, lambda: islice(sample(), RANGE_SAMPLE))


class ImageFiles:
    """`files` begin with `name`, which is spelled as the user gave it."""

    def __init__(self, name: str, files: Sequence[str], ranges: Ranges) -> None:
        self.name, self.files, self.ranges, self.count = name, files, ranges, len(files)
        self.summary = f"{len(files):,} images, from {Path(files[0]).name} to {Path(files[-1]).name}"
        if len(files) == 1:
            with suppress(ShiftplugError), open_image(Path(files[0]).expanduser()) as image:
                self.count = getattr(image, "n_frames", 1) if has_pages(image) else 1
            self.summary = "1 image" if self.count == 1 else f"{self.count:,} frames"

    def frames(self, to: Preprocessing) -> Iterator[Frame]:
        for number, file in enumerate(self.files):
            yield from frames_in_image(file, number, to, self.ranges)


class Playlist:
    """What some paths hold, in order. Each is checked now, and no frame is read.

    With `streams`, it may be one `Stream` instead. Its address is then not among `paths`, since it may hold a password.
    """

    def __init__(
        self,
        paths: Sequence[PathLike],
        pixel_range: Range | None = None,
        *,
        streams: bool = False,
        live: bool | None = None,
    ) -> None:
        self.stream = None
        if any(is_stream(str(path)) for path in paths):
            if not streams or len(paths) > 1:
                raise ShiftplugError("only predict reads a URL, a camera or a pipe, and only alone; record it first")
            self.stream, paths = Stream(str(paths[0]), pixel_range, live), []
        elif live:
            raise ShiftplugError("only a URL, a camera or a pipe can be live; leave out live (--live)")
        self.name = self.stream.name if self.stream else short_list(short_path(str(path)) for path in paths)
        self.paths, self.pixel_range, self.skipped = paths, pixel_range, Counter[str]()
        self._named_images: list[str] = []  # they share their ranges, as those of a folder do
        self._named_ranges = ranges_of(short_list(map(str, paths)), self._named_images, pixel_range)
        self.parts = [self.stream] if self.stream else [part for path in paths for part in self._parts(str(path))]
        for reason in self.skipped.keys() - {*HARMLESS}:
            warnings.warn(f"skipped {self.skipped[reason]:,} {reason}", stacklevel=1)

    @property
    def count(self) -> int:
        """About how many frames there are, or 0 if a video does not tell."""
        return sum(part.count for part in self.parts) * all(part.count for part in self.parts)

    @property
    def images(self) -> list[str]:
        return [file for part in self.parts if isinstance(part, ImageFiles) for file in part.files]

    @property
    def videos(self) -> list[str]:
        return [part.name for part in self.parts if isinstance(part, Video)]

    @property
    def is_ordered(self) -> bool:
        """Whether it has a video, or reads a folder's subfolders in turn, as those of classes or of cameras."""
        return any(isinstance(part, Video) or len({*map(dirname, part.files)}) > 1 for part in self.parts)

    def frames(self, to: Preprocessing) -> Iterator[Frame]:
        """A later part's first frame is read now, so that pixels of an unknown range are refused before the work."""
        if self.stream:
            return self.stream.frames(to)
        later = (part for part in self.parts[1:] if isinstance(part, ImageFiles) or part.has_16_bits)
        for frame in chain.from_iterable(islice(part.frames(to), 1) for part in later):
            with suppress(UnreadableFrame):
                frame.read()
        return chain.from_iterable(part.frames(to) for part in self.parts)

    def frames_at(self, places: Collection[Place], to: Preprocessing) -> Iterator[Frame]:
        """Read some frames again. No other file is opened, and no video is decoded beyond the last of them."""
        counts = Counter(place.file for place in places)
        for part in self.parts:
            for number, file in enumerate([part.name] if isinstance(part, Video) else part.files):
                frames = part.frames(to) if isinstance(part, Video) else frames_in_image(file, number, to, part.ranges)
                yield from islice((frame for frame in frames if frame.place in places), counts[file])

    def summary(self) -> list[tuple[str, str]]:
        """Rows of a label and a text."""
        rows = [("reads", f"{part.name}: {part.summary}") for part in self.parts[:8]]
        rows += [("then", short_list(part.name for part in self.parts[8:]))] * (len(self.parts) > 8)
        return [*rows, ("skipped", list_skipped(self.skipped) or "nothing")]

    def _parts(self, name: str) -> Sequence[ImageFiles | Video]:
        given = Path(name)
        if not (name and (path := given.expanduser()).exists()):
            raise ShiftplugError(f"{name!r} does not exist; give a video, an image or a folder of them")
        if path.is_dir():
            return self._in_folder(given)
        if ending(name) in ("npz", "npy", "parquet"):
            raise ShiftplugError(f"{name} holds arrays; give them from Python, or give a video or a folder of images")
        if ending(name) not in IMAGE_ENDINGS:
            return [Video(path, name, self.pixel_range)]
        if reason := why_unreadable(name):
            raise ShiftplugError(f"cannot read {name}, one of the {reason}")
        self._named_images.append(str(given))
        return [ImageFiles(str(given), [str(given)], self._named_ranges)]

    def _in_folder(self, given: Path) -> Sequence[ImageFiles | Video]:
        folder, skipped = Folder(given.expanduser()), Counter[str]()
        images = natsorted(folder.images(skipped), alg=ns.PATH)
        videos = natsorted((name for name in folder.entries.others if ending(name) in VIDEO_ENDINGS), alg=ns.PATH)
        skipped[NOT_IMAGES] -= len(videos)
        if images and videos:
            skipped["videos that lie among images: name them, to read them"] = len(videos)
        self.skipped += skipped
        if images:
            files = [str(given / name) for name in images]
            return [ImageFiles(str(given), files, ranges_of(str(given), files, self.pixel_range))]
        if not videos:
            found = list_skipped(skipped)
            raise ShiftplugError(f"{given} has no images or videos" + (f", only {found}" if found else ""))
        return [Video(folder.path / name, str(given / name), self.pixel_range) for name in videos]


# The frames in whatever a caller passes: a path, or an iterable of images, batches, pairs or dicts.


def frames_in(
    given: Any, to: Preprocessing, pixel_range: Range | None = None, *, bgr: bool = False, ahead: bool = False
) -> Iterator[Frame]:
    """A path is checked now. Nothing is taken from an iterable before it is needed. `bgr` is said of arrays alone.

    With `ahead`, files are decoded in a thread, while the caller works on earlier frames.
    """
    if isinstance(given, str | os.PathLike):
        given = Playlist([given], pixel_range)
    if isinstance(given, Playlist):
        return decoded_ahead(given.frames(to), to) if ahead and not given.stream else given.frames(to)
    if isinstance(given, tuple) and len(given) == 2 and _is_batch(given[0]) and not _is_image(given[1]):
        given = given[0]  # (images, labels)
    if isinstance(given, Image.Image) and given.tell() == 0 and has_pages(given):
        given = pages(given)
    if isinstance(given, Image.Image) or (isinstance(given, _ARRAYS) and _is_image(given) and not _is_batch(given)):
        given = [given]
    if isinstance(given, Mapping) or not (isinstance(given, Iterable) or hasattr(given, "__getitem__")):
        raise ShiftplugError(f"frames must be a path or an iterable of images, not a {type(given).__name__}")
    return _frames(given, to, pixel_range, bgr)


def _frames(items: Any, to: Preprocessing, pixel_range: Range | None, bgr: bool) -> Iterator[Frame]:
    if not isinstance(items, Iterable) and hasattr(items, "__len__"):  # a Dataset need not raise IndexError
        items = map(items.__getitem__, range(len(items)))
    number = 0
    ranges = Ranges(pixel_range, "the stream", lambda: repeat(None, min(number, RANGE_SAMPLE)))  # the frames so far
    if isinstance(items, list | tuple) and all(isinstance(item, str | os.PathLike) for item in items):
        ranges = ranges_of("the list of files", list(map(str, items)), pixel_range)
    for item in items:
        images, batched = _images_in(item)
        for place, image in enumerate(images, start=1):
            for frame in _frames_of(image, number, to, ranges, bgr):
                yield replace(frame, ends_batch=place == len(images)) if batched else frame
            number += 1


def _frames_of(image: Any, number: int, to: Preprocessing, ranges: Ranges, bgr: bool) -> Iterable[Frame]:
    if _is_empty(image):
        return [unreadable(None, number, f"cannot read frame {number}: it is empty")]
    if not isinstance(image, str | os.PathLike):
        return [Frame(Place(None, number), partial(_pixels, image, f"frame {number}", to, ranges, bgr))]
    if ending(Path(image).name) in IMAGE_ENDINGS and "://" not in str(image):
        return frames_in_image(str(Path(image)), number, to, ranges)
    return Playlist([image], ranges.given).frames(to)


def _is_empty(item: Any) -> bool:
    """As a camera's driver gives for a frame that it lost."""
    sides = item.size if isinstance(item, Image.Image) else item.shape if isinstance(item, _ARRAYS) else ()
    return item is None or 0 in sides


def _is_batch(item: Any) -> bool:
    if not isinstance(item, _ARRAYS):
        return False
    return item.ndim == 4 or (item.ndim == 3 and item.shape[0] not in (1, 3) and item.shape[2] not in (1, 3, 4))


def _is_image(item: Any) -> bool:
    """Or a batch of them. Text counts only if it names an image file, since a label may be text too."""
    if isinstance(item, str):
        return ending(item) in IMAGE_ENDINGS
    return isinstance(item, Image.Image | os.PathLike) or (isinstance(item, _ARRAYS) and item.ndim >= 2)


def _images_in(item: Any) -> tuple[Any, bool]:
    """The images of one item, and whether they are a batch. Labels are dropped here."""
    if isinstance(item, Mapping):
        keys = [str(key) for key, value in item.items() if not isinstance(value, Number)]
        if len(found := best_columns(keys, _IMAGE_KEYS)) != 1:
            raise ShiftplugError(f"a frame has the keys {short_list(map(str, item))}; call its image 'image'")
        return _images_in(item[found[0]])
    if isinstance(item, tuple | list) and item:
        axes = {getattr(each, "ndim", None) for each in item}
        if all(_is_image(each) and not _is_batch(each) for each in item) and len(axes) == 1:
            return item, len(item) > 1
        return _images_in(item[0])
    if _is_batch(item) and len(item):
        return item, True
    if _is_empty(item) or isinstance(item, str) or _is_image(item):
        return [item], False
    got = f"has the shape {tuple(item.shape)}" if isinstance(item, _ARRAYS) else f"is a {type(item).__name__}"
    raise ShiftplugError(f"a frame {got}; give a path, a PIL image, an RGB array, a CHW tensor, or a batch of them")


def _pixels(image: Any, name: str, to: Preprocessing, ranges: Ranges, bgr: bool) -> Pixels:
    if isinstance(image, _ARRAYS):
        is_chw = image.ndim == 3 and image.shape[0] in (1, 3) and (isinstance(image, Tensor) or image.shape[2] > 4)
        values = to_numpy(image).transpose(1, 2, 0) if is_chw else to_numpy(image)
        values = values[..., 0] if values.shape[2:] == (1,) else values
        if ranges.given is not None and values.dtype != np.uint8:
            values = np.asarray(as_eight_bits(values, ranges.given))
        if values.dtype != np.uint8:
            return _from_numbers(values, name, to, bgr)
        image = array_as_image(values, bgr=bgr)
    try:
        return pixels_of(image, to, ranges)
    except OSError as error:  # Pillow decodes a file only now
        raise UnreadableFrame(f"cannot read {name}: {one_line(error)}") from error


def _from_numbers(values: Values, name: str, to: Preprocessing, bgr: bool) -> Pixels:
    """Floats are not rounded to bytes."""
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        raise UnreadableFrame(f"cannot read {name}: it has pixels that are NaN or infinite")
    own = as_float(as_images(values[None], name))
    images, size = to.resize(own.flip(1) if bgr else own), (own.shape[2], own.shape[3])
    if to.channels == 1 and images.shape[1] == 3:
        return Pixels(torch.tensordot(torch.tensor(GREY_WEIGHTS), images[0], 1)[None], size)
    return Pixels(images[0].expand(to.channels or -1, -1, -1).clone(), size)  # the caller may fill its buffer again
