"""Fetches an archive, checks it, and unpacks it so that no half-written file is ever taken for data."""

import hashlib
import shutil
import ssl
import tarfile
import tempfile
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPException, IncompleteRead
from importlib.metadata import version
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

import tenacity
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from shiftplug._core.errors import ShiftplugError, describe_error, one_line
from shiftplug._core.locks import in_turn

# Downloads one file. A broken transfer is tried again, and continues from its last byte, in a later run too.


_TIMEOUT = 15  # seconds of silence
_TRIES = 5  # in a row that get no further
_WAIT = 0.5  # seconds before the second of them; it doubles for each later one
_RETRY_STATUSES = (408, 429, 500, 502, 503, 504)


def download(url: str, path: Path, md5: str | None = None, *, sha256: str | None = None) -> None:
    """Make `path` hold the file at `url`, unless it does. `sha256` may be the first digits only, as PyTorch gives it.

    A `ShiftplugError` gives the cause alone, for the caller to add the way out.
    """
    checksums = {name: value for name, value in (("md5", md5), ("sha256", sha256)) if value}
    if path.is_file() and not mismatch(path, **checksums):
        return
    with in_turn(path):
        if path.is_file() and not mismatch(path, **checksums):  # another process has fetched it
            return
        partial = partial_path(path)
        try:
            for resumed in (True, False) if partial.exists() else (False,):
                _Transfer(url, partial, path.name).finish()
                if not (wrong := mismatch(partial, **checksums)):
                    partial.replace(path)
                    return
                partial.unlink()
                if not resumed:  # or else the fault may lie in what an earlier run left
                    raise ShiftplugError(f"the download {wrong}")
        except (OSError, HTTPException) as error:
            kept = f"; a new try continues from byte {size:,}" if (size := _size(partial)) else ""
            raise ShiftplugError(f"{one_line(error)}{kept}") from error


def partial_path(path: Path) -> Path:
    """Where an unfinished download of `path` is kept."""
    return path.with_name(f".{path.name}.shiftplug-partial")


def mismatch(path: Path, **checksums: str) -> str:
    """How the file differs from its checksums; empty if it does not."""
    for name, expected in checksums.items():
        with path.open("rb") as file:
            found = hashlib.file_digest(file, lambda: hashlib.new(name, usedforsecurity=False)).hexdigest()  # noqa: B023
        if not found.startswith(expected):
            return f"has the {name.upper()} {found}, not {expected}"
    return ""


def _size(file: Path) -> int:
    return file.stat().st_size if file.exists() else 0


class _Transfer:
    def __init__(self, url: str, file: Path, name: str) -> None:
        self.url, self.file = url, file
        self.answered, self.farthest, self.failures = False, _size(file), 0
        columns = TextColumn("{task.description}", markup=False), BarColumn(), DownloadColumn(), TimeRemainingColumn()
        self.bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
        self.task = self.bar.add_task(f"Downloading {name}", total=None)

    def finish(self) -> None:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(self._is_transient),
            after=self._count_failure,
            stop=lambda _: self.failures >= _TRIES,
            wait=lambda _: _WAIT * 2 ** (self.failures - 1),
            reraise=True,
        )
        try:
            retrying(self._fetch_rest)
        finally:
            if self.bar.live.is_started:
                self.bar.stop()

    def _is_transient(self, error: BaseException) -> bool:
        """A host that has never answered is given up at once."""
        if isinstance(error, HTTPError):
            return error.code in _RETRY_STATUSES
        if isinstance(error, URLError | TimeoutError):
            return self.answered
        return isinstance(error, HTTPException | ConnectionError | ssl.SSLError)

    def _count_failure(self, _: object) -> None:
        size = _size(self.file)
        self.failures, self.farthest = 1 if size > self.farthest else self.failures + 1, max(size, self.farthest)

    def _fetch_rest(self) -> None:
        start = _size(self.file)
        headers = {"User-Agent": f"shiftplug/{version('shiftplug')}"} | ({"Range": f"bytes={start}-"} if start else {})
        try:
            response = urlopen(Request(self.url, headers=headers), timeout=_TIMEOUT)
        except HTTPError as error:
            error.close()
            if not start or error.code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                raise
            if error.headers.get("Content-Range") != f"bytes */{start}":  # it has more bytes than the host's file
                self.file.unlink()
                self._fetch_rest()
            return
        with response:
            self.answered, total = True, response.headers.get("Content-Length", "")
            if response.status == HTTPStatus.PARTIAL_CONTENT:
                sent, _, total = response.headers.get("Content-Range", "").partition("/")
                if not sent.startswith(f"bytes {start}-"):
                    self.file.unlink(missing_ok=True)
                    raise HTTPException(f"the host sent {sent!r}, when asked for the bytes from {start}")
            else:  # a host that ignores Range sends it all
                start = 0
            self.bar.update(self.task, completed=start, total=int(total) if total.isdecimal() else None)
            self.bar.start()
            with self.file.open("ab" if start else "wb") as file:
                while piece := response.read1(2**20):  # `read` would lose the piece in which it breaks
                    self.bar.advance(self.task, file.write(piece))
        if total.isdecimal() and (lacking := int(total) - _size(self.file)) > 0:
            raise IncompleteRead(b"", lacking)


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
