"""A condensed set as a folder of class folders of 8-bit images, as ImageFolder and timm read."""

import json
import os
import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image
from torch import Tensor

from shiftplug._condensation.sets.contents import SetContents, fields_of
from shiftplug._core.errors import ShiftplugError, check_version, refusing
from shiftplug._core.files import PathLike, atomic_folder
from shiftplug._data.layouts.listing import CLUTTER

FORMAT = "shiftplug.folder-export"
VERSION = 1
_RECORD = ".shiftplug.json"  # hidden, so that other tools pass over it
_FIELDS = ("provenance", "mean", "std")

_UNSAFE = re.compile(
    r'[\x00-\x1f\x7f-\x9f\ud800-\udfff<>:"/\\|?*]|^[. ]|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(?=\.|$)', re.I
)
_MAX_NAME_BYTES = 200  # file systems take 255


def clipped_share(images: Tensor) -> float:
    """The share of the pixel values that 8 bits cannot hold."""
    levels = (images * 255).round()
    return int(((levels < 0) | (levels > 255)).sum()) / levels.numel()


def safe_name(name: str) -> str:
    """`name` as one part of a path, which any system can hold."""
    return _UNSAFE.sub("_", _UNSAFE.sub("_", name).encode()[:_MAX_NAME_BYTES].decode(errors="ignore"))


def folder_names(classes: dict[int, str]) -> dict[int, str]:
    """A folder name for each label, such that sorting the names gives the labels' order.

    They are the classes' own if that is so of them, and any system can hold them. Otherwise the label comes first.
    """
    names = [unicodedata.normalize("NFC", name) for name in classes.values()]
    safe = list(map(safe_name, names))
    usable = safe == names and all(names) and not CLUTTER & set(names)
    if usable and names == sorted(names) and len({name.casefold() for name in names}) == len(names):
        return dict(zip(classes, names, strict=True))
    width, numbered = len(str(max(classes))), all(name == str(label) for label, name in classes.items())
    return {
        label: f"{label:0{width}}{'' if numbered else f'_{name}'}" for label, name in zip(classes, safe, strict=True)
    }


@contextmanager
def class_folders(small: SetContents, path: Path, fields: Sequence[str] = _FIELDS) -> Iterator[dict[int, Path]]:
    """A folder to fill for each label that the set has. They appear under `path` when the block ends, with `fields`."""
    present = small.labels.unique().tolist()
    names = folder_names({label: small.classes[label] for label in present})
    with atomic_folder(path) as folder:
        folders = {label: inside(folder, name) for label, name in names.items()}
        for own in folders.values():
            own.mkdir()
        record = {"format": FORMAT, "version": VERSION} | {k: v for k, v in fields_of(small).items() if k in fields}
        (folder / _RECORD).write_text(json.dumps(record), encoding="utf-8")
        yield folders
    if present != list(range(len(present))):
        warnings.warn(
            f"the set lacks some classes, so ImageFolder will number its {len(present)} folders anew", stacklevel=5
        )


def exported_fields(folder: PathLike) -> dict[str, Any]:
    """The arguments of a `CondensedSet` that an exported folder records. Any other folder has none."""
    if not (file := Path(folder).expanduser() / _RECORD).exists():
        return {}
    with refusing(f"cannot read {file}; export the set again"):
        record = json.loads(file.read_bytes())
        check_version(record["version"], VERSION)
        return {name: record[name] for name in _FIELDS if name in record}


def inside(folder: Path, name: str) -> Path:
    return folder / os.fsdecode(name.encode())  # an ASCII locale could not encode the name itself


def write_folder_export(small: SetContents, path: Path) -> None:
    if (channels := small.images.shape[1]) not in (1, 3):
        raise ShiftplugError(f"an image file has 1 or 3 channels, and this set has {channels}; export it as npz")
    kept = small.images.clamp(0, 1)
    if clipped_share(small.images) and (small.images - kept).square().mean() > 4 * kept.var(correction=0):
        span = f"{small.images.min():.3g} to {small.images.max():.3g}"
        raise ShiftplugError(f"the set's pixels span {span}, so 8 bits would lose most of it; export it as npz")
    with class_folders(small, path) as folders:
        for label, own in folders.items():
            images = (small.images[small.labels == label] * 255).round().clamp(0, 255).byte()
            for index, image in enumerate(images.permute(0, 2, 3, 1).squeeze(3)):
                Image.fromarray(image.numpy()).save(own / f"{index:0{len(str(len(images)))}}.png")
