"""Writing files so that none is ever left half-written."""

import os
import tempfile
import uuid
from pathlib import Path

from shiftplug._errors import ShiftplugError

PathLike = str | os.PathLike[str]


def check_writable(path: PathLike) -> None:
    """Refuse now a path that could not be written after the work. Creates nothing."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise ShiftplugError(f"cannot write {path}: it is a {'folder' if target.is_dir() else 'special file'}")
    folder = next(parent for parent in target.parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ShiftplugError(f"cannot write {path}: {error.strerror}") from None


def write_whole(path: PathLike, content: bytes) -> None:
    """Write beside `path`, then rename over it. Missing folders are made."""
    check_writable(path)
    target = Path(path).expanduser().resolve()
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise ShiftplugError(f"cannot write {path}: {error.strerror}") from None
    finally:
        partial.unlink(missing_ok=True)
