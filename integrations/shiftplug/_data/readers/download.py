"""Fetches an archive, checks it, and unpacks it so that no half-written file is ever taken for data."""

import shutil
import sys
import tarfile
import tempfile
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console
from rich.progress import wrap_file

from shiftplug._core.errors import ShiftplugError, one_line

_TIMEOUT = 15  # seconds of silence


@dataclass(frozen=True)
class RemoteArchive:
    url: str
    md5: str  # the checksum that its host publishes
    gigabytes: float


def fetch_archive(archive: RemoteArchive, folder: Path, *, lacking: str) -> None:
    """Fill `folder` from the archive: from a copy in or beside the folder if there is one, or else its URL."""
    from torchvision.datasets.utils import calculate_md5  # slow to import

    name = archive.url.rpartition("/")[2]
    by_hand = next((path for path in (folder.parent / name, folder / name) if path.is_file()), None)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".unpacking-") as scratch:
            file = by_hand or _download(archive, Path(scratch, name))
            if (md5 := calculate_md5(file)) != archive.md5:
                raise ValueError(f"{by_hand or 'the download'} has the MD5 {md5}, not {archive.md5}")
            unpacked = Path(scratch, "unpacked")
            _extract(file, unpacked)
            folder.mkdir(exist_ok=True)
            for path in (unpacked / folder.name if (unpacked / folder.name).is_dir() else unpacked).iterdir():
                if not (folder / path.name).exists():
                    path.rename(folder / path.name)
    except Exception as error:  # the network, the disk and tarfile each have their own
        raise ShiftplugError(
            f"{folder} lacks {lacking}, and it could not be fetched; download {archive.url} by hand and put it in "
            f"{folder.parent}, or give another root ({one_line(error)})"
        ) from error


def _download(archive: RemoteArchive, path: Path) -> Path:
    with urllib.request.urlopen(archive.url, timeout=_TIMEOUT) as response:
        if shutil.disk_usage(path.parent).free < 2e9 * archive.gigabytes:
            raise OSError(f"fetching and unpacking it needs {2 * archive.gigabytes:.0f} GB of free disk")
        print(f"Downloading {archive.url} ({archive.gigabytes} GB)", file=sys.stderr)
        total = int(1e9 * archive.gigabytes)
        with (
            wrap_file(response, total, description=path.name, console=Console(stderr=True)) as source,
            path.open("wb") as file,
        ):
            shutil.copyfileobj(source, file)
    return path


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
