"""Keeps two processes from writing one file. The system frees a lock when its process dies, so none goes stale."""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import PathLike


def launched_rank() -> int | None:
    """This process's rank, if `torchrun` or its like started it."""
    launched = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    return int(os.environ["RANK"]) if launched else None


@contextmanager
def claimed(path: PathLike) -> Iterator[None]:
    """Refuse if another run is writing `path`. The processes of one `torchrun` are one run, whose first holds it."""
    with ExitStack() as stack:
        if not launched_rank() and not _take(stack, path, wait=False):
            raise ShiftplugError(f"another run is writing {path}; wait for it to end, or choose another name")
        yield


@contextmanager
def in_turn(path: PathLike) -> Iterator[None]:
    """Wait until no other process is making `path`."""
    with ExitStack() as stack:
        if not _take(stack, path, wait=False):
            print(f"Waiting for another process to fetch {Path(path).name!a}", file=sys.stderr)
            _take(stack, path, wait=True)
        yield


def _take(stack: ExitStack, path: PathLike, *, wait: bool) -> bool:
    """Lock a hidden file beside `path`. `stack` then removes it, and any folder that was made only for it."""
    from filelock import FileLock, Timeout  # slow to import

    target = Path(path).expanduser().resolve()
    file = target.parent / f".shiftplug-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}.lock"
    for folder in reversed(file.parents):
        if not folder.exists():
            stack.callback(_remove, folder)
    lock = FileLock(file)
    try:
        lock.acquire(blocking=wait)
    except Timeout:
        return False
    except FileExistsError:  # where a folder was to be made
        raise ShiftplugError(f"cannot write {path}: Not a directory") from None
    except OSError as error:
        raise ShiftplugError(f"cannot write {path}: {error.strerror}") from None
    stack.callback(lock.release)
    stack.callback(_remove, file)  # while it is held: filelock starts again if the file that it waited on has gone
    return True


def _remove(path: Path) -> None:
    with suppress(OSError):  # a folder that holds something; or an open file on Windows, which filelock removes
        path.rmdir() if path.is_dir() else path.unlink()
