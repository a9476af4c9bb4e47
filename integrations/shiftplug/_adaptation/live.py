"""`Live`: a copy of a method answers each frame at once, while the method learns in another thread."""

import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self, cast

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shiftplug._adaptation.camera_frames import as_batch, in_frame
from shiftplug._adaptation.inference import check_not_nan, is_one_scene, refuse_ordered
from shiftplug._adaptation.method import Method, require_labels
from shiftplug._core.errors import ShiftplugError, describe_error
from shiftplug._core.files import PathLike, check_writable, claimed

_MOST_WAITING = 0.75  # of the learner's time, so that it learns even if the frames leave no gap
_LONGEST_WAIT = 0.1  # seconds. An answer may need a lock that the learner holds


class _GivingWay(TorchFunctionMode):
    """Holds this thread's next operation until `free` is set. Two threads that share Python's lock slow each other."""

    def __init__(self, free: threading.Event) -> None:
        super().__init__()
        self.free, self.began, self.waited = free, time.monotonic(), 0.0

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self.free.is_set() and self.waited < _MOST_WAITING * ((now := time.monotonic()) - self.began):
            self.free.wait(_LONGEST_WAIT)
            self.waited += time.monotonic() - now
        return func(*args, **kwargs or {})


class Live:
    """A context manager that is called like its `method`, but never waits for it to learn.

    Each call is answered with what has been learned so far. The method learns in the background, from the calls that
    arrive while it is free. An error in learning or saving gives a warning, and the answers go on. Inside the block,
    answering and learning each have half of PyTorch's threads. After it, `method` is left adapted.

    Args:
        method: What `adapt` returned.
        state: A file for what is learned. If it exists, the method goes on from it.
        save_every: The seconds between saves. It is also saved when the block ends.
        allow_ordered: Run a method that needs shuffled batches, such as `tent`, on single frames or on one scene.

    Attributes:
        frames: How many it has answered.
        learned: How many of them the method has learned from.
        errors: How often learning or saving has failed.
        error: The latest such exception, or None.

    Example:
        >>> frame = (255 * images[0]).byte().permute(1, 2, 0).numpy()
        >>> with shiftplug.Live(shiftplug.adapt("vdp-plus", model), "camera.state") as live:
        ...     live(frame, bgr=False).shape
        torch.Size([1, 3])
    """

    def __init__(
        self, method: Method, state: PathLike | None = None, *, save_every: float = 60, allow_ordered: bool = False
    ) -> None:
        if not isinstance(method, Method):
            raise ShiftplugError("Live takes a shiftplug.Method; for a plain model, use adapt('source', model)")
        if not (isinstance(save_every, int | float) and save_every >= 0):
            raise ShiftplugError(f"save_every is a number of seconds, not {save_every!r}")
        self.method, self.save_every, self.allow_ordered = method, save_every, allow_ordered
        self.state = None if state is None else Path(state).expanduser().absolute()
        self.frames = self.learned = self.errors = 0
        self.error: Exception | None = None
        self._learner: ThreadPoolExecutor | None = None
        self._job: Future[None] | None = None
        self._copy: Method | None = None  # that answers
        self._free = threading.Event()  # while no frame is being answered

    def __enter__(self) -> Self:
        if self.method._is_live:
            raise ShiftplugError("this method is already live; give each Live a method of its own")
        with ExitStack() as stack:
            if self.state is not None:
                check_writable(self.state)
                stack.enter_context(claimed(self.state))
                if self.state.exists():
                    self.method._resume_from_file(self.state)
            # With more threads than cores, each operation would wait for a thread that is not running.
            stack.callback(torch.set_num_threads, threads := torch.get_num_threads())
            torch.set_num_threads(max(threads // 2, 1))
            stack.callback(setattr, self.method, "_is_live", False)
            stack.callback(self._finish)
            self._learner = stack.enter_context(ThreadPoolExecutor(1, "shiftplug-live"))
            self.method._is_live, self._saved_at, self._is_saved = True, time.monotonic(), True
            self._close = stack.pop_all().close
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def __call__(self, images: Any, *, bgr: bool | None = None) -> Any:
        """Return the method's prediction for `images`: a float NCHW batch, or a frame of HWC bytes with `bgr`."""
        if (learner := self._learner) is None:
            raise ShiftplugError("Live answers only inside its block: with shiftplug.Live(method) as live: ...")
        self._free.clear()
        try:
            batch = as_batch(images, (self._copy or self.method).model, bgr)
            output = (self._copy or self._first_copy(batch)).predict(batch)
        finally:
            self._free.set()
        self.frames += len(batch)
        if self._job is None or self._job.done():
            self._job = learner.submit(self._learn, batch.detach().clone())  # the caller may fill its buffer again
        return in_frame(output, images, batch)

    def wait(self) -> None:
        """Return once the method has finished with the frames that it is learning from."""
        if self._job is not None:
            self._job.result()

    def _first_copy(self, batch: Tensor) -> Method:
        method = self.method
        with method._working_on(batch):
            require_labels(method, batch)
            if method.needs_shuffled_batches and not self.allow_ordered and (len(batch) == 1 or is_one_scene(batch)):
                refuse_ordered(method.provenance["method"])
            copy = method.copy_for_live(None)
        copy.predict(batch)  # a frame that the model cannot take must not fix the copy's shape
        self._copy = copy
        return copy

    # In the learner's thread.

    def _learn(self, batch: Tensor) -> None:
        try:
            with _GivingWay(self._free):
                with self.method._adapting_on(batch) as images:
                    self.method.learn_for_live(images)
                self._copy = self._next_copy(cast(Method, self._copy), batch)
            self.learned, self._is_saved = self.learned + len(batch), False
        except Exception as error:  # a plugin may fail in any way
            self._report("learn from a frame", error)
        if time.monotonic() >= self._saved_at + self.save_every:
            self._save()

    def _next_copy(self, earlier: Method, batch: Tensor) -> Method:
        """If the new one cannot answer, the method goes back to the `earlier` one's state."""
        if (copy := self.method.copy_for_live(earlier)) is not earlier:
            try:
                check_not_nan(copy.predict(batch), "after learning")
            except Exception:
                self.method.load_state_dict(earlier.state_dict())
                raise
        return copy

    def _save(self) -> None:
        if self.state is not None and not self._is_saved:
            self._saved_at = time.monotonic()
            try:
                self.method.save(self.state)
                self._is_saved = True
            except Exception as error:
                self._report("save its state", error)

    def _report(self, action: str, error: Exception) -> None:
        """The 1st, 2nd, 4th and so on: a lasting fault would otherwise fill a log."""
        self.errors, self.error = self.errors + 1, error
        if self.errors.bit_count() == 1:
            with suppress(Warning):  # under -W error
                words = f"Live could not {action}, and goes on answering (error {self.errors:,})"
                warnings.warn(f"{words}: {describe_error(error)}", stacklevel=1)

    def _finish(self) -> None:
        """After the learner's thread has ended."""
        self._learner = self._job = self._copy = None
        self._save()
