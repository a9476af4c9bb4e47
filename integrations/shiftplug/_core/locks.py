"""Keeps two processes from writing one file. The system frees a lock when its process dies, so none goes stale."""

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import PathLike


def launched_rank() -> int | None:
    """This process's rank, if `torchrun` or its like started it."""
    launched = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()
    return int(os.environ["RANK"]) if launched else None


def claimed(path: PathLike) -> AbstractContextManager[None]:
    """Refuse if another run is writing `path`. The processes of one `torchrun` are one run, whose first holds it."""
    return nullcontext() if launched_rank() else in_turn(path, wait=False)


@contextmanager
def in_turn(path: PathLike, *, wait: bool = True) -> Iterator[None]:
    """Lock a hidden file beside `path`. Afterwards it is removed, with any folder that was made only for it."""
    from filelock import FileLock, Timeout  # slow to import

    target = Path(path).expanduser().resolve()
    file = target.parent / f".shiftplug-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:16]}.lock"
    with ExitStack() as stack:
        for folder in reversed(file.parents):
            if not folder.exists():
                stack.callback(_remove, folder)
        try:
            stack.enter_context(FileLock(file, blocking=False))
        except Timeout:
            if not wait:
                raise ShiftplugError(f"another run is writing {path}; wait for it, or choose another name") from None
            print(f"Waiting for another process to fetch {target.name!a}", file=sys.stderr)
            stack.enter_context(FileLock(file))
        except OSError as error:
            reason = "Not a directory" if isinstance(error, FileExistsError) else error.strerror
            raise ShiftplugError(f"cannot write {path}: {reason}") from None
        stack.callback(_remove, file)  # while it is held: filelock starts again if the file that it waited on has gone
        yield


def _remove(path: Path) -> None:
    with suppress(OSError):  # a folder that holds something; or an open file on Windows, which filelock removes
        path.rmdir() if path.is_dir() else path.unlink()
