"""The record of the real images that a set selected, and the export of their files. A saved record is untrusted."""

import os
import re
import shutil
import unicodedata
from itertools import chain, count
from pathlib import Path, PurePath
from typing import Any

from torch import Tensor

from shiftplug._condensation.sets.contents import SetContents
from shiftplug._condensation.sets.folder_export import class_folders, inside, safe_name
from shiftplug._core.errors import ShiftplugError, check_version, refusing, short_list
from shiftplug._core.files import PathLike, file_digest
from shiftplug._core.provenance import Selection
from shiftplug._data.image_set import ImageSet
from shiftplug._data.spellings import IMAGE_ENDINGS, ending

VERSION = 1
_MAX_DEPTH = 4  # folders between the data and its class folders, as in data/2024/images/train
_ADVICE = "export it as imagefolder"
_is_file = os.path.isfile  # not a pipe, which might never end. `Path.is_file` raises for a name that is too long.


def describe_selection(data: ImageSet, rows: Tensor) -> Selection:
    record = Selection(version=VERSION, rows=rows.tolist())
    if (found := data.files_of(rows)) is not None:
        folder = found[0].expanduser().resolve()
        paths = [folder / file for file in found[1]]
        # Links are kept where they can be, so that a path still holds in a copy of the folder.
        paths = [path.parent.resolve() / path.name if ".." in path.parts else path for path in paths]
        top = os.path.commonpath([folder, *paths])  # a table of labels may name files outside its folder
        record["folder"] = os.path.normpath(found[0] / os.path.relpath(top, folder))
        record["files"] = [path.relative_to(top).as_posix() for path in paths]
        record["sha256"] = list(map(_sha256, paths))
    return record


def _sha256(path: Path) -> str:
    with refusing(f"cannot read {path}"):
        return file_digest(path).hex()


def copy_originals(small: SetContents, path: Path, data: PathLike | None, set_file: Path | None) -> None:
    """Nothing is written until every file is found, with the content that it had when it was selected."""
    recorded, files, hashes = _recorded_files(small)
    if data is None:
        places = [place / Path(recorded).expanduser() for place in (Path(), *(set_file.parents if set_file else ()))]
    else:
        places = _places_under(Path(data).expanduser(), recorded)
    folder = max(places, key=lambda place: sum(_is_file(place / file) for file in files))
    if missing := [file for file in files if not _is_file(folder / file)]:
        raise ShiftplugError(
            f"{folder} lacks {len(missing)} of the set's {len(files)} files: {short_list(missing, 3)}; "
            "give the folder that has them with --data (data= in Python)"
        )
    if changed := [file for file, sha256 in zip(files, hashes, strict=True) if _sha256(folder / file) != sha256]:
        raise ShiftplugError(
            f"{len(changed)} of the set's files in {folder} changed after they were selected: "
            f"{short_list(changed, 3)}; select again, or {_ADVICE}"
        )
    with class_folders(small, path, ["provenance"]) as folders:
        taken: dict[int, set[str]] = {label: set() for label in folders}
        for file, label in zip(files, small.labels.tolist(), strict=True):
            shutil.copyfile(folder / file, inside(folders[label], _new_name(file, taken[label])))


def _recorded_files(small: SetContents) -> tuple[str, list[str], list[str]]:
    """The folder, the paths from it and their hashes."""
    if (record := small.provenance.get("selected")) is None:
        raise ShiftplugError(
            f"this set does not record any original files: it is synthetic, or from an earlier release; {_ADVICE}"
        )
    damaged = ShiftplugError(f"the set's record of its original files is damaged; {_ADVICE}")
    if not (isinstance(record, dict) and isinstance(record.get("version"), int)):
        raise damaged
    with refusing("cannot read the set's record of its original files"):
        check_version(record["version"], VERSION)
    if "files" not in record:
        raise ShiftplugError(f"this set was selected from arrays or a Dataset, and not from image files; {_ADVICE}")
    folder, files, hashes = record.get("folder"), record["files"], record.get("sha256", [])
    if not (isinstance(folder, str) and all(_is_texts(each, len(small.labels)) for each in (files, hashes))):
        raise damaged
    for file in files:
        if PurePath(file).anchor or ".." in PurePath(file).parts or ending(file) not in IMAGE_ENDINGS:
            raise ShiftplugError(f"the set names {file!r}, which is not an image inside its data's folder; {_ADVICE}")
    return folder, files, hashes


def _is_texts(values: Any, length: int) -> bool:
    return isinstance(values, list) and len(values) == length and all(isinstance(each, str) for each in values)


def _places_under(data: Path, recorded: str) -> list[Path]:
    """`data` is what `condense` would be given now. The files may lie further down, as in its `train`."""
    data = data.parent if _is_file(data) else data  # a table of labels
    parts = [part for part in re.split(r"[/\\:]", recorded) if part.strip(".")][-_MAX_DEPTH:]
    return [data.joinpath(*parts[start:]) for start in range(len(parts), -1, -1)]


def _new_name(file: str, taken: set[str]) -> str:
    """The file's own name, with a number if the class already has one that a file system could confuse with it."""
    stem, _, kind = unicodedata.normalize("NFC", PurePath(file).name).rpartition(".")
    names = (f"{safe_name(stem) or '_'}{tag}.{kind}" for tag in chain([""], (f"-{n}" for n in count(2))))
    name = next(name for name in names if name.casefold() not in taken)
    taken.add(name.casefold())
    return name
