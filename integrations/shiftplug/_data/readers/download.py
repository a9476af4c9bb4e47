"""Fetches an archive, checks it, and unpacks it so that no half-written file is ever taken for data."""

import shutil
import tarfile
import tempfile
from dataclasses import dataclass
from pathlib import Path

from shiftplug._core.errors import ShiftplugError, describe_error
from shiftplug._core.locks import in_turn
from shiftplug._data.readers.transfer import download, mismatch, partial_path


@dataclass(frozen=True)
class RemoteArchive:
    url: str
    md5: str  # the checksum that its host publishes
    gigabytes: float


def fetch_archive(archive: RemoteArchive, folder: Path, *, lacking: str) -> None:
    """Fill `folder` from the archive: from a copy in or beside the folder if there is one, or else its URL."""
    name = archive.url.rpartition("/")[2]
    by_hand = next((path for path in (folder.parent / name, folder / name) if path.is_file()), None)
    fetched = folder.with_name(f".shiftplug-{name}")
    try:
        with in_turn(folder):
            if _has(folder, lacking):  # another process has fetched it
                return
            if by_hand is None:
                _check_room(archive, fetched)
                download(archive.url, fetched, archive.md5)
            elif wrong := mismatch(by_hand, md5=archive.md5):
                raise ShiftplugError(f"{by_hand} {wrong}")
            _unpack(by_hand or fetched, folder)
            fetched.unlink(missing_ok=True)
    except Exception as error:  # the disk and tarfile each have their own
        raise ShiftplugError(
            f"{folder} lacks {lacking}, and it could not be fetched; download {archive.url} by hand and put it in "
            f"{folder.parent}, or give another root ({describe_error(error)})"
        ) from error


def _has(folder: Path, name: str) -> bool:
    """As an array beside its labels, or as a folder."""
    return all((folder / f"{each}.npy").is_file() for each in (name, "labels")) or any(folder.glob(f"{name}/*/*"))


def _check_room(archive: RemoteArchive, fetched: Path) -> None:
    held = sum(file.stat().st_size for file in (fetched, partial_path(fetched)) if file.exists())
    if shutil.disk_usage(fetched.parent).free + held < 2e9 * archive.gigabytes:
        raise ShiftplugError(f"fetching and unpacking it needs {2 * archive.gigabytes:.0f} GB of free disk")


def _unpack(file: Path, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".unpacking-") as scratch:
        unpacked = Path(scratch, "unpacked")
        _extract(file, unpacked)
        folder.mkdir(exist_ok=True)
        for path in (unpacked / folder.name if (unpacked / folder.name).is_dir() else unpacked).iterdir():
            if not (folder / path.name).exists():
                path.rename(folder / path.name)


def _extract(file: Path, folder: Path) -> None:
    """Plain files only, and none outside `folder`. Python 3.11.2 has no `filter="data"` to see to that."""
    with tarfile.open(file) as tar:
        for member in tar:
            target = (folder / member.name).resolve()
            if not (target.is_relative_to(folder.resolve()) and (member.isfile() or member.isdir())):
                raise ValueError(f"its entry {member.name!r} is a link or a special file, or lies outside it")
            if (source := tar.extractfile(member)) is not None:
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as copy:
                    shutil.copyfileobj(source, copy)
