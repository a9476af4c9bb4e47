"""Image files with masks or with COCO's boxes, each read at its own size."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from natsort import natsorted
from PIL import ExifTags
from torch import Tensor

from shiftplug._core.errors import ShiftplugError, one_line, short_list
from shiftplug._core.limits import check_memory
from shiftplug._data.annotations import Annotations
from shiftplug._data.annotations.boxes import Boxes, from_coco
from shiftplug._data.annotations.mapping import COLOURS
from shiftplug._data.annotations.masks import MaskOptions, Masks, Values, mask_values
from shiftplug._data.image_set import Findings, stacked
from shiftplug._data.labels import MAX_LABEL, Labels, class_name, is_label
from shiftplug._data.readers.image_files import Range, has_pages, is_grey, open_image, upright_size
from shiftplug._data.readers.pictures import FileSet
from shiftplug._data.spellings import ending

# Image files with masks or boxes, each read at its own size.


class AnnotatedFiles(FileSet):
    """`files` are in playing order."""

    annotations: Annotations

    def __init__(self, folder: Path, files: Sequence[str], annotations: Annotations, pixel_range: Range | None) -> None:
        super().__init__(folder, files, Labels(torch.zeros(len(files), dtype=torch.long), []), pixel_range)
        self.annotate(annotations)

    def read(self, rows: Tensor) -> Tensor:
        to = replace(self.preprocessing, channels=self.preprocessing.channels or self._channels)
        return stacked([self._decoded(row, to) for row in rows.tolist()], self.origin["source"])

    def check(self, rows: Tensor) -> None:
        self.annotations.check(rows)  # which decodes each PNG, to learn its rotation
        super().check(rows[torch.tensor([ending(self.files[row]) != "png" for row in rows.tolist()], dtype=torch.bool)])

    def order(self) -> Tensor:
        return torch.arange(len(self))

    def frame_order(self) -> Tensor:
        return self.order()

    @cached_property
    def _channels(self) -> int:
        for row in range(len(self)):
            with self.open(row) as image:
                if not is_grey(image):
                    return 3
        return 1


def size_and_orientation(path: Path) -> tuple[tuple[int, int], int]:
    """An image's upright height and width, and its EXIF orientation, which is 1 if it is stored upright."""
    with open_image(path) as image:
        if ending(path.name) == "png":  # its tags may follow its pixels
            image.load()
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        return upright_size(image), orientation if orientation in range(2, 9) else 1


# COCO JSON: a list of images, and the boxes of their objects.


Records = list[dict[str, Any]]

_PEEK_BYTES = 1 << 16  # bytes at each end of a file
_PARSED_BYTES = 4  # of memory, for each byte of JSON
_LISTS = re.compile(r'"(images|annotations|categories)"\s*:\s*\[\s*\{')
_KEYS = {"images": ("id", "file_name"), "categories": ("id",), "annotations": ("image_id",)}


def looks_like_coco(path: Path) -> bool:
    """By its two ends, since the whole may be hundreds of megabytes."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_PEEK_BYTES)
        file.seek(max(path.stat().st_size - _PEEK_BYTES, len(head)))
        text = (head + file.read()).replace(b"\0", b"").decode(errors="ignore").lstrip("\ufeff \t\r\n")
    has_classes = '"categories"' in text or '"category_id"' in text
    return text.startswith("{") and has_classes and _LISTS.search(text) is not None


class CocoFile:
    """Its lists, checked."""

    def __init__(self, path: Path) -> None:
        self.path = path
        check_memory([path.stat().st_size], f"reading {path}", "split it into smaller files", _PARSED_BYTES)
        try:
            content = json.loads(path.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise ShiftplugError(f"cannot read {path} as JSON; it may be cut short: {one_line(error)}") from error
        self.images, categories, self.objects = (self._records(content, key) for key in _KEYS)
        if not self.images:
            raise ShiftplugError(f"{path} lists no images")
        for kind, records in (("images", self.images), ("categories", categories)):
            if twice := [key for key, count in Counter(str(each["id"]) for each in records).items() if count > 1]:
                raise ShiftplugError(f"{path} has two {kind} with the id {twice[0]}; give each its own")
        if wrong := [each["id"] for each in categories if not is_label(str(each["id"]))]:
            raise ShiftplugError(f"{path} has the category id {wrong[0]!r}; ids are numbers from 0 to {MAX_LABEL:,}")
        self.names = {int(each["id"]): class_name(str(each.get("name") or each["id"])) for each in categories}
        is_parent = any(each.get("supercategory") == self.names.get(0, 0) and int(each["id"]) for each in categories)
        if is_parent and not any(str(each.get("category_id")) == "0" for each in self.objects):
            del self.names[0]  # Roboflow lists the parent of all the classes

    def _records(self, content: Any, key: str) -> Records:
        records = content.get(key) if isinstance(content, dict) else None
        if not isinstance(records, list):
            raise ShiftplugError(f"{self.path} has no list {key!r}; COCO JSON has images, annotations and categories")
        for place, record in enumerate(records):
            if missing := [name for name in _KEYS[key] if not isinstance(record, dict) or record.get(name) is None]:
                raise ShiftplugError(f"entry {place} of {key!r} in {self.path} has no {missing[0]!r}")
        return records

    def targets(self) -> dict[str, dict[str, Tensor]]:
        """By the id of the image, as text."""
        by_image: dict[str, Records] = defaultdict(list)
        for each in self.objects:
            by_image[str(each["image_id"])].append(each)
        if unknown := by_image.keys() - {str(image["id"]) for image in self.images}:
            raise ShiftplugError(f"{self.path} has annotations of the image id {min(unknown)}, which it does not list")
        found = {}
        for image in self.images:
            source = f"the image {image['file_name']} in {self.path}"
            found[str(image["id"])] = target = from_coco(by_image[str(image["id"])], source)
            if unlisted := set(target["labels"].tolist()) - self.names.keys():
                raise ShiftplugError(f"{source} has the category id {min(unlisted)}, which 'categories' does not list")
        return found


class _CocoBoxes(Boxes):
    def __init__(self, coco: CocoFile, images: Records, files: Sequence[Path]) -> None:
        targets = coco.targets()
        super().__init__([targets[str(image["id"])] for image in images], coco.names)
        self.path, self.files = coco.path, files
        self.stated = [(image.get("height"), image.get("width")) for image in images]
        corners = [float(each["boxes"].max()) for each in self.targets if len(each["boxes"])]
        if corners and max(corners) <= 2:
            raise ShiftplugError(f"the boxes in {coco.path} look like shares of the image's sides; give them in pixels")

    def size(self, row: int) -> tuple[int, int]:
        row %= len(self.targets)
        if row not in self.sizes:
            self.sizes[row] = self._checked_size(row, *self.stated[row])
        return self.sizes[row]

    def target(self, row: int) -> dict[str, Any]:
        self.size(row)  # which may turn the boxes
        return super().target(row)

    def _checked_size(self, row: int, height: Any, width: Any) -> tuple[int, int]:
        """Boxes may be drawn on the upright image or on the stored one. Only the stated size can tell."""
        file, target = self.files[row], self.targets[row]
        size, orientation = size_and_orientation(file)
        own = tuple(map(str, size))
        stated = tuple(str(side).removesuffix(".0") for side in (height, width)) if height and width else None
        is_told = orientation > 4 and stated is not None and size[0] != size[1]
        if is_told and stated == own[::-1]:
            top, left, bottom, right = target["boxes"].unbind(1)  # transposed, and then mirrored as the tag says
            left, right = (size[1] - right, size[1] - left) if orientation in (6, 7) else (left, right)
            top, bottom = (size[0] - bottom, size[0] - top) if orientation in (7, 8) else (top, bottom)
            target["boxes"] = torch.stack([left, top, right, bottom], dim=1)
        elif stated not in (None, own):
            raise ShiftplugError(
                f"{file} is {size[0]} x {size[1]}, but {self.path} has boxes for {height} x {width}; "
                "use the images that were annotated"
            )
        elif orientation > 1 and not is_told and len(target["boxes"]):
            raise ShiftplugError(
                f"{file} has an EXIF rotation, and its boxes may be of the upright image or of the stored one; "
                "save it the way up that it was annotated, with no orientation tag"
            )
        return size


def read_coco(path: Path, folders: Sequence[Path], pixel_range: Range | None) -> AnnotatedFiles:
    """`folders` are where the images may lie, the likeliest first."""
    coco = CocoFile(path)
    folder, files = _locate([str(image["file_name"]) for image in coco.images], folders, path)
    images: Mapping[str, dict[str, Any]] = dict(zip(files, coco.images, strict=True))
    if len(images) < len(files):
        raise ShiftplugError(f"{path} lists the file {Counter(files).most_common(1)[0][0]} twice; merge its entries")
    files = natsorted(files)
    boxes = _CocoBoxes(coco, [images[file] for file in files], [folder / file for file in files])
    found = AnnotatedFiles(folder, files, boxes, pixel_range)
    found.origin["source"], found.findings = str(path), Findings(f"COCO JSON, {path.name}")
    return found


def _locate(names: Sequence[str], folders: Sequence[Path], path: Path) -> tuple[Path, list[str]]:
    """The folder that has the images, under their listed paths or, if those are another machine's, their names."""
    paths = [name.replace("\\", "/") for name in names]
    tried = [(folder, files) for files in (paths, [PurePosixPath(each).name for each in paths]) for folder in folders]
    fewest = list(names)
    for folder, files in tried:
        if not (missing := [file for file in files if not _is_file(folder / file)]):
            return folder, files
        fewest = min(fewest, missing, key=len)
    where = "" if len(fewest) < len(names) else "; put them beside it, or in a folder images"
    raise ShiftplugError(f"{path} lists {len(fewest):,} images that were not found: {short_list(fewest, 3)}{where}")


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # such as a name that is too long
        return False


# Masks that are image files.


class MaskFiles(Masks):
    def __init__(
        self, images: Sequence[Path], masks: Sequence[Path], names: Sequence[str], options: MaskOptions
    ) -> None:
        self.images, self.masks = images, masks
        self._sizes: dict[int, tuple[int, int]] = {}
        super().__init__(len(masks), names, options)

    def name(self, row: int) -> str:
        return str(self.masks[row])

    def values(self, row: int) -> Values:
        with open_image(self.masks[row]) as mask:
            if has_pages(mask):
                raise ShiftplugError(f"the mask {self.name(row)} has several pages; save each as a mask of its own")
            by_colour = mask.mode == "P" and (self.labelmap or max(self.mapping or [0]) >= COLOURS)
            return mask_values(mask.convert("RGB") if by_colour else mask, self.name(row))

    def target(self, row: int) -> Tensor:
        self.size(row)
        return super().target(row)

    def size(self, row: int) -> tuple[int, int]:
        if row not in self._sizes:
            self._sizes[row] = _shared_size(self.images[row], self.masks[row])
        return self._sizes[row]


def _shared_size(image: Path, mask: Path) -> tuple[int, int]:
    (size, orientation), (mask_size, mask_orientation) = size_and_orientation(image), size_and_orientation(mask)
    # A mask with no tag may have been drawn on the upright image or on the stored one. Only its size can tell.
    drawn_upright = size == mask_size and size[0] != size[1] and orientation > 4 and mask_orientation == 1
    if orientation != mask_orientation and sorted(size) == sorted(mask_size) and not drawn_upright:
        raise ShiftplugError(
            f"{image} and its mask {mask} differ in EXIF rotation, so they may not line up; "
            "save both the same way up, with no orientation tag"
        )
    if size != mask_size:
        raise ShiftplugError(
            f"the mask {mask} is {mask_size[0]} x {mask_size[1]}, and its image {image} is {size[0]} x {size[1]}; "
            "give them one size, resizing masks by nearest neighbour"
        )
    return size
