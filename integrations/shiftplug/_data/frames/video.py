"""The frames of a video file, or of a URL, a camera, a pipe or standard input, through PyAV."""

import heapq
import math
import os
import queue
import re
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from shiftplug._core.errors import ShiftplugError
from shiftplug._core.paths import short_path
from shiftplug._data.frames.frame import RANGE_SAMPLE, Frame, Pixels, Place, pixels_of, unreadable
from shiftplug._data.image_files import Ranges, as_eight_bits
from shiftplug._data.preprocessing import Preprocessing, Range, Values

if TYPE_CHECKING:
    from av import Packet, VideoFrame, VideoStream
    from av.container import InputContainer

_MISSING_SECONDS = 1.0  # a whole file may end this much before its stated length
_SUSPECT_FRAMES = 32  # after a sign of damage, a gap among this many is a loss; decoders hold back up to 16
# These demuxers pass over damaged bytes without an error. Each has its most bytes of headers for one packet.
_HEADERS = {"matroska,webm": 64, "flv": 64, "mpegts": 1500, "asf": 6400}
_HDR_TRANSFERS, _BT709 = (16, 18), 1  # PQ and HLG, as ITU-T H.273 numbers them

_TIMEOUT = 10.0  # seconds of silence that end a connection
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 8.0  # seconds before connecting again; it doubles with each failure
_QUEUED = 16  # frames, which ride out a network's bursts
_STALE = 0.1  # seconds that a live frame may wait, if there is a newer one
_POLL = 0.05  # seconds

_URL = re.compile(r"(?P<scheme>\w+://)(?:[^/?#]*@)?(?P<host>(?:\[[\w:.%]*\]|[\w.-]*)(?::\d+(?![^/?#]))?)(?P<rest>.*)")
_DEVICE = re.compile(r"(v4l2|avfoundation|dshow):(.+)")
_SEGMENTED = ("hls", "dash")  # their size is only their playlist's
# A download resumes where it broke, and RTSP over UDP would lose packets whenever the reader is late.
_URL_OPTIONS = {"reconnect": "1", "rtsp_flags": "prefer_tcp"}


def _import_av(name: str) -> ModuleType:
    try:
        import av
    except ModuleNotFoundError:
        raise ShiftplugError(f'reading {name} as a video needs PyAV; pip install "shiftplug[video]"') from None
    # Each option here is for some formats, and the format is known only once the file is open.
    warnings.filterwarnings("ignore", category=av.UnusedOptionWarning, module=__name__)
    return av


class Video:
    """It is opened once to be checked, and again each time that it is read."""

    def __init__(self, path: Path, name: str, pixel_range: Range | None = None) -> None:
        self.path, self.name, self._ranges = path, name, Ranges(pixel_range, name, self._first_values)
        with self._opened() as (container, stream):
            seconds = max(_stated_end(container, stream) - _seconds(stream.start_time, stream), 0)
            rate = float(stream.average_rate or stream.guessed_rate or 0)
            self.count = stream.frames or round(seconds * rate)  # 0 if the file does not tell
            self.has_16_bits = stream.cctx.format is not None and stream.cctx.format.components[0].bits == 16
            self.summary = _kind(stream) + (f", {seconds:,.1f} s, about {self.count:,} frames" if seconds else "")

    def _open(self) -> "InputContainer":
        av = _import_av(self.name)
        try:
            # FFmpeg would take a name with a colon for an address, and would follow those in a playlist.
            local = {"protocol_whitelist": "file", "resync_size": str(2**31 - 1)}  # a TS would end at 64 KB of damage
            return av.open(f"file:{self.path.absolute()}", container_options=local)
        except av.FFmpegError as error:
            raise ShiftplugError(
                f"cannot read {self.name} as a video ({error.strerror}); give a video, an image or a folder of them. "
                "An MP4 whose recording was cut off has no index: record to .mkv or .ts"
            ) from error

    @contextmanager
    def _opened(self) -> Iterator[tuple["InputContainer", "VideoStream"]]:
        with self._open() as container:
            covers = _import_av(self.name).stream.Disposition.attached_pic
            streams = [stream for stream in container.streams.video if not stream.disposition & covers]
            if not streams or container.format.name == "tty":  # FFmpeg can draw a text file
                raise ShiftplugError(f"{self.name} has no video stream; give a video, an image or a folder of them")
            if streams[0].cctx is None:
                raise ShiftplugError(f"PyAV has no decoder for the video in {self.name}; convert it to H.264")
            yield container, streams[0]

    def frames(self, to: Preprocessing) -> Iterator[Frame]:
        with self._opened() as (container, stream):
            yield from self._decoded(container, stream, to)

    def _decoded(self, container: "InputContainer", stream: "VideoStream", to: Preprocessing) -> Iterator[Frame]:
        convert, decoder = self._converter(stream, to), Decoder(container, stream)
        interval = decoder.interval
        number, seconds, start, gap = 0, -interval, stream.start_time, (0.0, 0.0)
        for frame, lost in decoder.frames():
            before, start = seconds, frame.pts if start is None else start
            seconds = before + interval if frame.pts is None else _seconds(frame.pts - (start or 0), stream)
            if decoder.suspect and gap[0] < seconds <= min(before, gap[1]):
                seconds = before  # the decoder held it back, and it has been counted as lost
                continue
            if lost is None:
                mean = before / (number - 1) if number > 1 and before > 0 else interval
                steady = math.isclose(mean, interval, rel_tol=0.1)  # the stated rate is the more exact
                lost = round((seconds - before) / (interval if steady else mean)) - 1
            if lost > 0:
                yield self._lost(number, lost)
                number, gap = number + lost, (gap[0] if before <= gap[1] else before, seconds)
            yield Frame(Place(self.name, number, seconds), partial(convert, frame))
            number += 1
        offset, stated = _seconds(start, stream), _stated_end(container, stream)
        if max(offset + seconds + interval, decoder.end) < stated - _MISSING_SECONDS:  # its sound may be longer
            lengths = f"{seconds + interval:,.1f} s of the {stated - offset:,.1f} s"
            why = f"{self.name} ends at {lengths} that it states; it may be cut"
            yield unreadable(self.name, number, why, max(self.count - number, 1))
        elif decoder.suspect and (lost := max(decoder.failed, len(decoder.unshown))):
            yield self._lost(number, lost)

    def _converter(self, stream: "VideoStream", to: Preprocessing) -> Callable[["VideoFrame"], Pixels]:
        from av.video.reformatter import VideoReformatter

        reformatter, aspect = VideoReformatter(), float(stream.sample_aspect_ratio or 1)

        def pixels(frame: "VideoFrame") -> Pixels:
            """As a player shows it: with square pixels, in standard dynamic range, and upright."""
            convert = partial(reformatter.reformat, frame, width=round(frame.width * aspect), threads=1)
            if frame.color_trc in _HDR_TRANSFERS:
                convert = partial(convert, dst_color_trc=_BT709, dst_color_primaries=_BT709)
            bits, given = frame.format.components[0].bits, self._ranges.given
            if bits == 16 or (bits > 8 and given):  # 16 bits may hold fewer
                values = convert(format="gray16le" if len(frame.format.components) == 1 else "rgb48le").to_ndarray()
                black, white = (end * 65535 / (2**bits - 1) for end in self._ranges(values))
                image = as_eight_bits(values, (black, white)).convert("RGB")
            else:
                image = Image.fromarray(convert(format="rgb24").to_ndarray())
            return pixels_of(_upright(image, frame), to, self._ranges)

        return pixels

    def _lost(self, first: int, count: int) -> Frame:
        which = f"frame {first}" if count == 1 else f"frames {first} to {first + count - 1}"
        return unreadable(self.name, first, f"cannot read {which} of {self.name}: it is damaged there", count)

    def _first_values(self) -> Iterator[Values]:
        with self._opened() as (container, stream):
            for frame, _ in islice(Decoder(container, stream).frames(), RANGE_SAMPLE):
                yield frame.to_ndarray(format="rgb48le")


class Decoder:
    """Decodes what it can, and tells a gap that damage left from a pause in a variable frame rate."""

    def __init__(self, container: "InputContainer", stream: "VideoStream") -> None:
        self.container, self.stream = container, stream
        self.interval = 1 / float(stream.guessed_rate or 25)  # seconds between frames
        self.end = 0.0  # in seconds, of what has been read of any stream
        self.unshown: list[int] = []  # a heap of the timestamps of packets that have given no frame yet
        self.failed = 0  # packets, since the last frame
        self.suspect = 0  # frames to come

    def frames(self) -> Iterator[tuple["VideoFrame", int | None]]:
        """Each good frame, and how many were lost just before it; or None, if only its timestamp can tell."""
        from av import FFmpegError  # by name, since a generator may be closed as Python exits and clears the module

        for packet in chain(self._packets(), [None]):  # None empties the decoder
            try:
                frames: Sequence[VideoFrame | None] = self.stream.decode(packet)
            except FFmpegError:
                frames = [None]
            for frame in frames:
                if frame is None or frame.is_corrupt:
                    self.failed, self.suspect = self.failed + 1, _SUSPECT_FRAMES
                else:
                    yield frame, self.failed if frame.pts is None else self._lost_before(frame.pts)
                    self.failed, self.suspect = 0, max(self.suspect - 1, 0)

    def _lost_before(self, stamp: int) -> int | None:
        passed = 0
        while self.unshown and self.unshown[0] <= stamp:
            passed += heapq.heappop(self.unshown) < stamp
        if passed and self.container.format.name in _HEADERS:  # the decoder dropped them without an error
            self.suspect = _SUSPECT_FRAMES
        if not self.suspect:
            return 0
        return passed if "mp4" in self.container.format.name else None  # an MP4's index has every packet

    def _packets(self) -> Iterator["Packet[Any]"]:
        from av import FFmpegError

        kind, position, sizes = self.container.format.name, None, list[int]()
        header = _HEADERS.get(kind, sys.maxsize)
        if kind == "mpegts" and len(self.container.streams) > 1:
            header *= 12  # its sound comes out of turn, in bursts
        try:
            for packet in filter(lambda each: each.size, self._demuxed()):
                self.end = max(self.end, _seconds((packet.pts or 0) + (packet.duration or 0), packet.stream))
                if packet.stream_index == self.stream.index:
                    unread = 0 if position is None or packet.pos is None else packet.pos - position - sum(sizes)
                    if packet.is_corrupt or abs(unread) > header * len(sizes) + sum(sizes) / 32:
                        self.suspect = _SUSPECT_FRAMES
                    if packet.pts is not None and not packet.is_discard:
                        heapq.heappush(self.unshown, packet.pts)
                    position, sizes = packet.pos, []
                    yield packet
                sizes.append(packet.size + sum(each.data_size for each in packet.iter_sidedata()))
        except FFmpegError:  # a demuxer cannot go on
            self.suspect = _SUSPECT_FRAMES
            heapq.heappush(self.unshown, sys.maxsize)  # so at least one frame is lost

    def _demuxed(self) -> Iterator["Packet[Any]"]:
        while True:
            try:
                yield from self.container.demux()
                return
            except BlockingIOError:  # a camera on macOS says so until it has a frame
                time.sleep(0.005)


def _kind(stream: "VideoStream") -> str:
    return f"{stream.cctx.name} video, {stream.cctx.width} x {stream.cctx.height}"


def _seconds(stamp: int | None, stream: Any) -> float:
    return float((stamp or 0) * (stream.time_base or 0))


def _stated_end(container: "InputContainer", stream: "VideoStream") -> float:
    """In seconds, or 0. Matroska states only the whole file's, from the time 0."""
    if container.format.name == "avi":  # FFmpeg scales its duration by the file's size
        return _seconds(stream.frames % 2**30, stream)  # one that was written to a pipe states 2**30
    if stream.duration:
        return _seconds((stream.start_time or 0) + stream.duration, stream)
    return (container.duration or 0) / 1e6


def _upright(image: Image.Image, frame: "VideoFrame") -> Image.Image:
    """Apply the display matrix: any mirror, and then the turn."""
    from av.sidedata.sidedata import SideDataContainer, Type  # `frame.side_data` would tie the frame into a cycle

    matrix = SideDataContainer(frame).get(Type.DISPLAYMATRIX)  # type: ignore[call-arg]
    if matrix is None:
        return image
    (a, b, _), (c, d, _), _ = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3).tolist()
    if a * d < b * c:
        image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return image.rotate(frame.rotation, expand=True)


def is_stream(name: str) -> bool:
    path = Path(os.path.expanduser(name))  # noqa: PTH111 - `Path` raises for an unknown ~user
    return bool(name == "-" or _URL.match(name) or _DEVICE.match(name)) or path.is_fifo() or path.is_char_device()


class Stream(Video):
    """A URL, a camera, a pipe or standard input. A thread reads it, so that no wait holds up a stop.

    A `live` one drops the frames that are not taken in time, and connects again. Any other is read whole, once.
    Left as None, `live` is settled on connecting: a pipe is not live, nor is whatever states its length.
    """

    def __init__(self, address: str, pixel_range: Range | None = None, live: bool | None = None) -> None:
        self.name, self.live, self.count = short_path(address), live, 0
        self.number = self.dropped = self.reconnections = 0  # `number` is the next frame's, if it is live
        self._format, self._options, self._is_pipe = None, dict[str, str](), False
        if url := _URL.match(address):
            if "@" in url["rest"]:  # FFmpeg might take a part of the password for the host, and look it up
                raise ShiftplugError(
                    "cannot tell the URL's host; write / ? # in a password as %2F %3F %23, and @ after the host as %40"
                )
            self.name = url["scheme"] + url["host"]  # a path or a query may hold a password too, under any name
            self._address, self._options = address, _URL_OPTIONS
        elif device := _DEVICE.match(address):
            self._format, self._address = device.groups()
            self._options = {"framerate": "30"} if self._format == "avfoundation" else {}  # few offer its 29.97
        elif address == "-":
            if os.isatty(0):
                raise ShiftplugError("- is standard input, and that is a terminal; pipe a video into the command")
            self.name, self._address, self._is_pipe = "stdin", "pipe:0", True
        elif (path := Path(address).expanduser()).is_fifo():
            self._address, self._is_pipe = f"file:{path}", True
        else:
            self._format, self._address = "v4l2", str(path)
        self._ranges = Ranges(pixel_range, self.name, list)  # judged on the first frame alone
        self._queue, self._stopped = queue.Queue[tuple[float, Frame]](_QUEUED), threading.Event()
        self._error: Exception | None = None

    @property
    def losses(self) -> str | None:
        """In words, if it is live."""
        dropped = f"Frames dropped to keep up: {self.dropped:,} in this run. Reconnections: {self.reconnections:,}."
        return dropped if self.live else None

    def frames(self, to: Preprocessing) -> Iterator[Frame]:
        """It connects now, and waits for the first frame. Only one call is possible."""
        self._reader = threading.Thread(target=self._read, args=(to,), name="shiftplug-stream", daemon=True)
        self._reader.start()
        self.close = weakref.finalize(frames := self._taken(), self._close)  # also if nobody calls it
        while self._queue.empty() and self._reader.is_alive():
            self._reader.join(_POLL / 10)
        if self._queue.empty():
            raise self._error or ShiftplugError(f"{self.name} gave no frame that can be read")
        return frames

    def stop(self) -> None:
        """End the frames. A signal's handler may call it."""
        self._stopped.set()

    def _close(self) -> None:
        """A reader that waits on a silent source is left to its timeout."""
        self.stop()
        if self._reader is not threading.current_thread():
            self._reader.join(1)

    def _taken(self) -> Iterator[Frame]:
        expected = 0
        while not self._stopped.is_set() and (self._reader.is_alive() or not self._queue.empty()):
            try:
                arrived, frame = self._queue.get(timeout=_POLL)
            except queue.Empty:
                continue
            if not self.live:
                yield replace(frame, ends_batch=True)
            elif (is_newest := self._queue.empty()) or time.monotonic() - arrived < _STALE:
                passed, expected = frame.place.number - expected, frame.place.number + frame.count
                place = replace(frame.place, number=self.number + passed)
                self.number, self.dropped = place.number + frame.count, self.dropped + passed
                yield replace(frame, place=place, ends_batch=True, is_newest=is_newest)
        if self._error is not None:
            raise self._error

    def _read(self, to: Preprocessing) -> None:
        """The thread's work."""
        try:
            with _import_av(self.name).logging.Capture() as log:  # if a host has turned it on, it would show the URL
                for frame in self._connections(to):
                    log.clear()
                    if self.live and self._queue.full():
                        with suppress(queue.Empty):
                            self._queue.get_nowait()
                    while not self._stopped.is_set():
                        with suppress(queue.Full):
                            self._queue.put((time.monotonic(), frame), timeout=_POLL)
                            break
                    else:
                        return
        except Exception as error:
            self._error = error

    def _connections(self, to: Preprocessing) -> Iterator[Frame]:
        number, pause, said = 0, _FIRST_PAUSE, ""
        while True:
            first, why = number, f"lost {self.name}"
            try:
                with self._opened() as (container, stream):
                    if self.live is None:
                        has_size = container.size and container.format.name not in _SEGMENTED
                        self.live = not (self._is_pipe or has_size or container.duration)
                    how = "live: frames may be dropped" if self.live else "not live: every frame is predicted"
                    self.summary = f"{_kind(stream)}; {how}"
                    if not self.live:
                        yield from self._decoded(container, stream, to)
                        return
                    for frame in self._arriving(Decoder(container, stream), to, first):
                        self.reconnections += number == first > 0
                        number, pause, said = number + frame.count, _FIRST_PAUSE, ""
                        yield frame
            except ShiftplugError as error:
                if not number:
                    raise
                why = str(error)
            if self._is_pipe or not number or self._stopped.is_set():
                return
            if why != said:
                warnings.warn(f"{time.strftime('%X')}: {why}; connecting again", stacklevel=1)
            if self._stopped.wait(pause):
                return
            pause, said = min(2 * pause, _LONGEST_PAUSE), why

    def _arriving(self, decoder: Decoder, to: Preprocessing, first: int) -> Iterator[Frame]:
        """Each is numbered and timed as it arrives, since a camera's timestamps may jump, or be made up."""
        convert, number, due = self._converter(decoder.stream, to), first, 0.0
        for frame, _ in decoder.frames():
            if decoder.failed and number > first:  # those before the first key frame are no loss
                yield unreadable(self.name, number, f"a damaged frame came from {self.name}", decoder.failed)
                number += decoder.failed
            if decoder.container.format.name in _SEGMENTED:  # it comes seconds at a time, and would mostly be dropped
                self._stopped.wait(due - time.monotonic())
                due = max(due, time.monotonic() - _STALE) + decoder.interval
            yield Frame(Place(self.name, number, time.time()), partial(convert, frame))
            number += 1

    def _open(self) -> "InputContainer":
        av, timeout = _import_av(self.name), None if self._is_pipe else _TIMEOUT  # a pipe's writer may take its time
        try:
            return av.open(self._address, "r", self._format, self._options, timeout=timeout)
        except av.ExitError:
            why = f"no answer in {_TIMEOUT:g} s"
        except (av.FFmpegError, ValueError) as error:
            why = getattr(error, "strerror", f"this PyAV has no {self._format}")
        raise ShiftplugError(f"cannot read {self.name} ({why})")  # here, it has no context that shows the address
