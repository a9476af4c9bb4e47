"""Predictions as files: the rows, the report and the state, kept so that a run that is stopped loses nothing."""

import signal
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from torch import nn

from shiftplug._adaptation.method import Method
from shiftplug._adaptation.prediction import checkpoint, output
from shiftplug._adaptation.prediction.checkpoint import START_AGAIN, Position, checkpoint_of, hash_of
from shiftplug._adaptation.prediction.output import COCO_ENDING, STANDARD_OUTPUT, MaskFolder, RowWriter, crc_of_start
from shiftplug._adaptation.prediction.predictor import PredictOptions, Predictor
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import PathLike
from shiftplug._core.runtime import Progress, no_progress
from shiftplug._data.frames.sources import Playlist, frames_in
from shiftplug._data.frames.video import Stream
from shiftplug._models.tasks import SEGMENTATION, Task
from shiftplug._reports.drift.log import DriftLog

SAVE_SECONDS = 60.0


@contextmanager
def deferred_interrupts(stream: Stream | None) -> Iterator[list[int]]:
    """Gives a list that gains the number of the first SIGINT or SIGTERM, which ends `stream`. A second acts at once."""
    caught: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()

    def catch(number: int, _: object) -> None:
        caught.append(number)
        handlers.close()
        if stream:
            stream.stop()

    with ExitStack() as handlers:
        for number in numbers:
            if (before := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                handlers.callback(signal.signal, number, before)
                signal.signal(number, catch)
        yield caught


class PredictionJob:
    """`frames` is what `shiftplug.predict` takes, or a `Playlist`. `options` are those of `PredictOptions`.

    Making a job checks it, connects to a stream, and writes nothing. `identity` has what must be the same for a later
    job to resume this one. The caller sees to it that the outputs may be replaced. `inputs` are more files and
    folders that masks keep clear of.
    """

    def __init__(
        self,
        method: Method,
        frames: Any,
        out: Path,
        *,
        model: nn.Module | None = None,
        save_state: Path | None = None,
        name: str = "",  # of frames that are no Playlist
        overwrite: bool = False,
        identity: Mapping[str, Any] | None = None,
        inputs: Sequence[PathLike] = (),
        **options: Any,
    ) -> None:
        self.out, self.save_state, self.options = out, save_state, PredictOptions(**options)
        self.identity, self.checkpoint = None if out == STANDARD_OUTPUT else identity, checkpoint_of(out)
        playlist, is_coco = frames if isinstance(frames, Playlist) else Playlist([]), out.suffix.lower() == COCO_ENDING
        self.name, self._stream = name or playlist.name, playlist.stream
        has_rows = out.expanduser().exists()
        is_unfinished = self.checkpoint.expanduser().exists() and (has_rows or self._stream is not None)
        self.resumes = self.identity is not None and is_unfinished and not overwrite
        self._masks = self.options.masks or out.with_name(f"{out.name.replace('.', '-')}-masks")
        self._replaces, self._inputs = overwrite or self.resumes, [*playlist.paths, *inputs, *playlist.images]
        self._names = {"file": output.RelativeNames(playlist.paths), "mask_file": output.RelativeNames([self._masks])}
        every_box = is_coco and self.options.threshold is None  # mAP needs them all
        self.predictor = Predictor(
            method, model, self.options, self._outputs_for, ordered=playlist.is_ordered, every_box=every_box
        )
        if save_state is not None and not isinstance(method, Method):
            raise ShiftplugError("this method does not derive from shiftplug.Method, so its state cannot be saved")
        self._frames = islice(frames_in(frames, self.predictor.preprocessing, ahead=True), self.options.limit)
        self._count = min(filter(None, (playlist.count, self.options.limit)), default=0)
        self.is_live = bool(self._stream and self._stream.live)
        self.resumes &= has_rows or self.is_live
        if self.is_live and is_coco:
            raise ShiftplugError(f"{out} would be one list, and a live stream has no end; end it in .csv or .jsonl")
        self._coco = output.CocoResults(playlist, self.predictor.classes) if is_coco else None
        if self.identity is not None:
            own = {"masks": self.options.masks, "threshold": self.options.threshold}
            self.identity = {**self.identity, **own, "image ids": self._coco and self._coco.image_ids}
            self.identity |= {"live stream": playlist.name} if self.is_live else {}

        self.position = Position()
        if self.resumes and self.identity is not None:
            at, log, watch = checkpoint.load_checkpoint(self.checkpoint, self.identity, method)
            self.position, self.predictor.predicted = at, at.rows
            if self.is_live and not (has_rows and out.expanduser().stat().st_size):
                at.size = at.output_crc = 0  # it was moved away, as logs are
            elif crc_of_start(out, at.size) != at.output_crc:
                raise ShiftplugError(f"{out} has changed since it was written; {START_AGAIN}")
            if self.options.report is not None:
                self.predictor.log, self.predictor.watch = log or DriftLog(left_out=at.rows), watch
                self.predictor.log.pictures = self.options.report_pictures
            if self._stream and self.is_live:  # its frames do not come again, so the rows since the checkpoint stay
                at.rows = at.frames_crc = 0
                if at.size:
                    at.size, self._stream.number = output.whole_rows(out)
                    at.output_crc = crc_of_start(out, at.size)

    def _outputs_for(self, task: Task) -> MaskFolder | None:
        output.check_ending(self.out, task)
        if task != SEGMENTATION:
            return None
        if self.options.masks is None and self.out == STANDARD_OUTPUT:
            raise ShiftplugError("with --out -, a segmenter needs --masks, the folder for its masks")
        return MaskFolder(self._masks, self._inputs, replaces=self._replaces)

    def run(self, progress: Progress = no_progress) -> int | None:
        """Gives the signal that stopped it, if any. `progress` gets a total of 0 if the frames are not counted."""
        at, writer, saved = self.position, None, time.monotonic()
        stopped: list[int] = []
        with ExitStack() as stack:
            if self._stream:
                stack.callback(self._stream.close)
            taken = self._pass_earlier_frames(progress)
            for batch in self.predictor.batches(self._frames, self.options.batch_size, taken):
                is_first = not at.rows
                if writer is None:  # only now, so that frames which the model refuses replace nothing
                    stopped = stack.enter_context(deferred_interrupts(self._stream))
                    writer = stack.enter_context(closing(self._begin()))
                rows = self.predictor.predict(batch)
                for row in rows:
                    row |= {key: relative(row[key]) for key, relative in self._names.items() if key in row}
                writer.write(rows, batch.places, at.rows)
                at.pass_over(batch, [row["file"] for row in rows])
                progress(batch.taken, self._count and max(self._count, batch.taken))
                if stopped:
                    break
                if time.monotonic() - saved > SAVE_SECONDS:
                    self._save_results()
                    self._save_checkpoint(writer)
                    saved = time.monotonic()
                elif is_first:
                    self._save_checkpoint(writer)
            if not at.rows:
                raise ShiftplugError(f"{self.name or 'the stream'} has no frame that can be read")
            (writer := writer or stack.enter_context(closing(self._begin()))).sync()
            self._save_results()
            if stopped or self.is_live:  # a live stream is never finished
                self._save_checkpoint(writer)
            else:
                self._remove_checkpoint()
        return stopped[0] if stopped else None

    def _pass_earlier_frames(self, progress: Progress) -> int:
        """Read those that were predicted before, to see that they are the same. Gives the count of frames taken."""
        passed, taken = Position(), 0
        for batch in islice(self.predictor.batches(self._frames, 1), self.position.rows):
            passed.pass_over(batch, [self._names["file"](batch.places[0].file)])
            progress(taken := batch.taken, self._count)
        if passed.frames_crc != self.position.frames_crc:
            raise ShiftplugError(f"the first {self.position.rows:,} frames are not those in {self.out}; {START_AGAIN}")
        return taken

    def _begin(self) -> RowWriter:
        if not self.resumes:
            self._remove_checkpoint()
        if (masks := self.predictor.masks) and self.resumes and self.is_live:
            self.predictor.predicted = masks.next_index()
        elif masks:
            masks.resume(self.position.rows, self.position.masks_crc)
        assert self.predictor.task is not None
        return RowWriter(self.out, self.predictor.task, self._coco, self.position.size, self.position.output_crc)

    def _save_checkpoint(self, writer: RowWriter) -> None:
        writer.sync()
        at, masks = self.position, self.predictor.masks
        at.size, at.output_crc, at.masks_crc = writer.size, writer.crc, masks.crc if masks else 0
        if self.identity is not None:
            others = {"state": self.save_state, "report": Path(self.options.report) if self.options.report else None}
            at.saved |= {kind: hash_of(file) for kind, file in others.items() if file and file.expanduser().exists()}
            method, log, watch = self.predictor.method, self.predictor.log, self.predictor.watch
            checkpoint.save_checkpoint(self.checkpoint, self.identity, method, at, log, watch)

    def _remove_checkpoint(self) -> None:
        if self.identity is not None:
            self.checkpoint.expanduser().unlink(missing_ok=True)

    def _save_results(self) -> None:
        if self.save_state is not None:
            self.predictor.method.save(self.save_state)
        self.predictor.write_report(self.name, self._stream)
