"""Downloads one file. A broken transfer is tried again, and continues from its last byte, in a later run too."""

import hashlib
import ssl
from http import HTTPStatus
from http.client import HTTPException, IncompleteRead
from importlib.metadata import version
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen

import tenacity
from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn

from shiftplug._core.errors import ShiftplugError, one_line
from shiftplug._core.locks import in_turn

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
