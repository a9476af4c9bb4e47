"""Where files are kept, and writing them so that none is ever left half-written."""

import hashlib
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from shiftplug._core.errors import ShiftplugError

PathLike = str | os.PathLike[str]


def cache_folder(root: PathLike | None = None) -> Path:
    """`root`, or else where downloads and regenerated images are kept."""
    return Path(root or os.environ.get("SHIFTPLUG_CACHE") or "~/.cache/shiftplug").expanduser()


def file_digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def check_writable(path: PathLike, room: int = 1) -> None:
    """Refuse now a path where `room` bytes could not be written after the work. Creates nothing."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise ShiftplugError(f"cannot write {path}: it is a {'folder' if target.is_dir() else 'special file'}")
    folder = next(parent for parent in target.parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
        disk = shutil.disk_usage(folder)
    except OSError as error:
        raise ShiftplugError(f"cannot write {path}: {error.strerror}") from None
    if disk.total and (free := disk.free) < room:  # a mounted bucket may report no size at all
        needs = f"has {free / 1e6:,.1f} MB free, and this needs {room / 1e6:,.1f} MB" if free else "is full"
        raise ShiftplugError(f"cannot write {path}: its disk {needs}; make room, or choose another place")


def write_atomically(path: PathLike, content: bytes | Iterable[bytes], *, private: bool = False) -> None:
    """Write beside `path`, then rename over it. Missing folders are made. Only its owner can read a `private` file."""
    check_writable(path, len(content) if isinstance(content, bytes) else 1)
    target = Path(path).expanduser().resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        partial.touch(0o600 if private else 0o666, exist_ok=False)
        with partial.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise ShiftplugError(f"cannot write {path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: PathLike) -> Iterator[Path]:
    """A folder to fill, which then becomes `path`. One that holds anything is refused: it is never replaced."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise ShiftplugError(f"cannot write the folder {path}: it exists, and is not an empty folder; choose another")
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.mkdir(parents=True)
        yield partial
        if target.exists():  # an empty one stays, since a shell may be in it
            for entry in list(partial.iterdir()):
                shutil.move(entry, target)
        else:
            partial.rename(target)
    except OSError as error:
        raise ShiftplugError(f"cannot write {path}: {error.strerror}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
