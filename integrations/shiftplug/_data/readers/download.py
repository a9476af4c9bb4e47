"""Downloads and unpacks files, so that a half-written one is never taken for data."""

import hashlib
import shutil
import tarfile
import tempfile
import time
from dataclasses import dataclass
from http import HTTPStatus
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import Progress

from shiftplug._core.errors import ShiftplugError, describe_error, one_line
from shiftplug._core.files import in_turn

_TIMEOUT = 15  # seconds of silence
_TRIES = 5  # in a row that get no further
_BACKOFF = 0.5  # seconds; it doubles with each try
_BUSY = (408, 429, 500, 502, 503, 504)


def download(url: str, path: Path, md5: str | None = None, *, sha256: str | None = None) -> None:
    """Make `path` hold the file at `url`, unless it does. `sha256` may be the first digits only, as PyTorch gives it.

    A `ShiftplugError` gives the cause alone, for the caller to add the way out.
    """
    checksums = {name: value for name, value in (("md5", md5), ("sha256", sha256)) if value}
    unfinished = partial_path(path)
    with in_turn(path):
        while not path.is_file() or _mismatch(path, **checksums):
            resumed = unfinished.exists()
            try:
                _fetch(url, unfinished, path.name)
            except OSError as error:
                kept = f"; a new try continues from byte {size:,}" if (size := _size(unfinished)) else ""
                raise ShiftplugError(f"{one_line(error)}{kept}") from error
            if not (wrong := _mismatch(unfinished, **checksums)):
                unfinished.replace(path)
                return
            unfinished.unlink()
            if not resumed:  # or else the fault may lie in what an earlier run left
                raise ShiftplugError(f"the download {wrong}")


def _fetch(url: str, file: Path, name: str) -> None:
    """Append what `file` lacks, and continue after a break. A server that has never responded is tried once."""
    import requests  # slow to import
    import urllib3

    retry = urllib3.Retry(_TRIES - 1, connect=0, read=0, status_forcelist=_BUSY, backoff_factor=_BACKOFF)
    responded, farthest, failures = False, _size(file), 0
    with requests.Session() as session:
        session.headers.update({"User-Agent": f"shiftplug/{version('shiftplug')}", "Accept-Encoding": "identity"})
        for scheme in ("http://", "https://"):
            session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))
        while True:
            rest = {"Range": f"bytes={size}-"} if (size := _size(file)) else {}
            try:
                with session.get(url, headers=rest, stream=True, timeout=_TIMEOUT) as response:
                    responded = True
                    if not (rest and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE):
                        response.raise_for_status()
                        _save(response.raw, file, name)
                    return
            except (requests.ConnectionError, requests.Timeout, urllib3.exceptions.HTTPError) as error:
                failures = 1 if _size(file) > farthest else failures + 1
                farthest = max(farthest, _size(file))
                if failures == _TRIES or not responded:
                    raise ConnectionError(error) from error
            time.sleep(_BACKOFF * 2 ** (failures - 1))


def _save(body: Any, file: Path, name: str) -> None:
    """A server that ignores Range sends the whole file."""
    bar = Progress(console=Console(stderr=True), redirect_stdout=False)
    with bar, file.open("ab" if body.status == HTTPStatus.PARTIAL_CONTENT else "wb") as output:
        total = body.length_remaining and output.tell() + body.length_remaining
        task = bar.add_task(f"Downloading {name}", completed=output.tell(), total=total)
        while piece := body.read1(2**20):  # `read` would lose the piece in which it breaks
            bar.advance(task, output.write(piece))


def partial_path(path: Path) -> Path:
    """Where an unfinished download of `path` is kept."""
    return path.with_name(f".{path.name}.shiftplug-partial")


def _mismatch(path: Path, **checksums: str) -> str:
    """How the file differs from its checksums; empty if it does not."""
    for name, expected in checksums.items():
        with path.open("rb") as file:
            found = hashlib.file_digest(file, lambda: hashlib.new(name, usedforsecurity=False)).hexdigest()  # noqa: B023
        if not found.startswith(expected):
            return f"has the {name.upper()} {found}, not {expected}"
    return ""


def _size(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0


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
            elif wrong := _mismatch(by_hand, md5=archive.md5):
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
    if shutil.disk_usage(fetched.parent).free + _size(fetched) + _size(partial_path(fetched)) < 2e9 * archive.gigabytes:
        raise ShiftplugError(f"fetching and unpacking it needs {2 * archive.gigabytes:.0f} GB of free disk")


def _unpack(file: Path, folder: Path) -> None:
    """Plain files only, and none outside `folder`. Python 3.11.2 has no `filter="data"` to see to that."""
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".unpacking-") as scratch, tarfile.open(file) as tar:
        unpacked = Path(scratch).resolve()
        for member in tar:
            target = (unpacked / member.name).resolve()
            if not (target.is_relative_to(unpacked) and (member.isfile() or member.isdir())):
                raise ValueError(f"its entry {member.name!r} is a link or a special file, or lies outside it")
            if (source := tar.extractfile(member)) is not None:
                target.parent.mkdir(parents=True, exist_ok=True)
                with target.open("wb") as copy:
                    shutil.copyfileobj(source, copy)
        folder.mkdir(exist_ok=True)
        for path in (unpacked / folder.name if (unpacked / folder.name).is_dir() else unpacked).iterdir():
            if not (folder / path.name).exists():
                path.rename(folder / path.name)
