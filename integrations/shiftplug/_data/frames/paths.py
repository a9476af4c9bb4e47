"""The frames that a path holds: a video, an image, or a folder of either."""

import hashlib
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from natsort import natsorted, ns

from shiftplug._core.errors import ShiftplugError, short_list
from shiftplug._core.files import PathLike
from shiftplug._data.frames.frame import Frame, Pixels, Place, UnreadableFrame, pixels_of
from shiftplug._data.frames.video import Video
from shiftplug._data.layouts.listing import HARMLESS, NOT_IMAGES, Folder
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._data.readers.deep_pixels import Range, Values, deep_values, usual_range
from shiftplug._data.readers.image_files import open_image, why_unreadable
from shiftplug._data.spellings import IMAGE_ENDINGS, VIDEO_ENDINGS, ending

_RANGE_SAMPLE = 32  # images, spread over a folder, from which the pixel range is estimated


class ImageFiles:
    """`files` are paths from `folder`, which is spelled as the user gave it."""

    def __init__(self, folder: Path, files: Sequence[str], pixel_range: Range | None, first: int = 0) -> None:
        self.folder, self.files, self.pixel_range, self.first = folder, files, pixel_range, first
        self.name, self.count = str(folder / files[0] if len(files) == 1 else folder), len(files)
        self.summary = "1 image" if len(files) == 1 else f"{len(files):,} images, from {files[0]} to {files[-1]}"
        self._ranges: dict[str, Range] = {}

    def frames(self, to: Preprocessing) -> Iterator[Frame]:
        for number, file in enumerate(self.files, self.first):
            yield Frame(Place(str(self.folder / file), number), partial(self._read, file, to))

    def _read(self, file: str, to: Preprocessing) -> Pixels:
        try:
            with open_image((self.folder / file).expanduser()) as image:
                return pixels_of(image, to, self._range_of)
        except ShiftplugError as error:
            if error.__cause__ is None:  # the range of its pixels is unknown, and so is that of every other
                raise
            raise UnreadableFrame(str(error)) from error

    def _range_of(self, values: Values) -> Range:
        """One range for all the images of a type, so that a dark one stays darker than the rest."""
        if self.pixel_range is None and values.dtype.name not in self._ranges:
            self._ranges[values.dtype.name] = usual_range(self._sample(values), self.name)
        return self.pixel_range or self._ranges[values.dtype.name]

    def _sample(self, first: Values) -> Iterator[Values]:
        yield first
        for file in self.files[:: max(len(self.files) // _RANGE_SAMPLE, 1)]:
            try:
                with open_image((self.folder / file).expanduser()) as image:
                    values = deep_values(image)
            except ShiftplugError:
                continue
            if values is not None and values.dtype == first.dtype:
                yield values


class Playlist:
    """What some paths hold, in order. Each is checked now, and no frame is read."""

    def __init__(self, paths: Sequence[PathLike], pixel_range: Range | None = None) -> None:
        self.paths, self.pixel_range, self.skipped = paths, pixel_range, Counter[str]()
        self.parts = [part for path in paths for part in self._parts(str(path))]
        for reason in self.skipped.keys() - {*HARMLESS}:
            warnings.warn(f"skipped {self.skipped[reason]:,} {reason}", stacklevel=1)

    @property
    def count(self) -> int:
        """About how many frames there are, or 0 if a video does not tell."""
        return sum(part.count for part in self.parts) * all(part.count for part in self.parts)

    def frames(self, to: Preprocessing) -> Iterator[Frame]:
        for part in self.parts:
            yield from part.frames(to)

    def fingerprint(self) -> str:
        """Of the start of the first file. It tells a new recording under an old name, and lets a recording grow."""
        part = self.parts[0]
        first = part.path if isinstance(part, Video) else (part.folder / part.files[0]).expanduser()
        with suppress(OSError), first.open("rb") as file:
            return hashlib.sha256(file.read(2**16)).hexdigest()
        return ""

    def summary(self) -> list[tuple[str, str]]:
        """Rows of a label and a text."""
        rows = [("plays", f"{part.name}: {part.summary}") for part in self.parts[:8]]
        rows += [("then", short_list(part.name for part in self.parts[8:]))] * (len(self.parts) > 8)
        skipped = "; ".join(f"{count:,} {reason}" for reason, count in (+self.skipped).most_common())
        return [*rows, ("skipped", skipped or "nothing")]

    def _parts(self, name: str) -> Sequence[ImageFiles | Video]:
        given = Path(name)
        if not (name and (path := given.expanduser()).exists()):
            if "://" in name:  # the address is not repeated, since it may hold a password
                raise ShiftplugError("a URL is not a file; record or download it, or give its frames from Python")
            raise ShiftplugError(f"{name!r} does not exist; give a video, an image or a folder of them")
        if path.is_dir():
            return self._in_folder(given)
        if not path.is_file():
            raise ShiftplugError(f"{name} is a pipe or a device; record it to a file, or give its frames from Python")
        if ending(name) in ("npz", "npy", "parquet"):
            raise ShiftplugError(f"{name} holds arrays; give them from Python, or give a video or a folder of images")
        if ending(name) not in IMAGE_ENDINGS:
            return [Video(path, name)]
        if reason := why_unreadable(name):
            raise ShiftplugError(f"cannot read {name}, one of the {reason}")
        return [ImageFiles(given.parent, [given.name], self.pixel_range)]

    def _in_folder(self, given: Path) -> Sequence[ImageFiles | Video]:
        folder, skipped = Folder(given.expanduser()), Counter[str]()
        images = natsorted(folder.images(skipped), alg=ns.PATH)
        videos = natsorted((name for name in folder.entries.others if ending(name) in VIDEO_ENDINGS), alg=ns.PATH)
        skipped[NOT_IMAGES] -= len(videos)
        if images and videos:
            skipped["videos that lie among images: name them, to play them"] = len(videos)
        self.skipped += skipped
        if images:
            return [ImageFiles(given, images, self.pixel_range)]
        if not videos:
            found = "; ".join(f"{count:,} {reason}" for reason, count in (+skipped).items())
            raise ShiftplugError(f"{given} has no images or videos" + (f", only {found}" if found else ""))
        return [Video(folder.path / name, str(given / name)) for name in videos]
