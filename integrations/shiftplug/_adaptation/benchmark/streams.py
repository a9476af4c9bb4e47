"""The benchmark's five streams, made from whatever data was given."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shiftplug._adaptation.corruptions.formulas import CorruptedSet
from shiftplug._adaptation.corruptions.official import BENCHMARK_FOLDERS
from shiftplug._adaptation.evaluation.domains import load_domains
from shiftplug._adaptation.evaluation.job import domain_loader, load_clean, shared_options
from shiftplug._adaptation.evaluation.protocols import CLIP_FRAMES
from shiftplug._adaptation.evaluation.stream import Stream, open_stream
from shiftplug._adaptation.method import Method
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.paths import short_path
from shiftplug._data.image_set import ImageSet
from shiftplug._data.readers.named import NAMED_SETS

Domains = Mapping[str, ImageSet]

_PROTOCOLS = {"standard": "continual", "mixed": "mixed", "skewed": "dirichlet", "video": "clips", "clean": "continual"}
STREAMS = tuple(_PROTOCOLS)
_VIDEO_BATCH = 8  # a camera cannot wait for hundreds of frames


@dataclass(frozen=True)
class BenchmarkData:
    shifted: Callable[[int], Domains]  # for a seed
    clean: ImageSet | None
    video: Domains | None  # recorded; without it, video is simulated


def load_benchmark_data(
    data: str,
    *,
    root: Path | None,
    corrupt: str | None,
    corruptions: str | None,
    severity: int | None,
    clean: str | None,
    video: str | None,
    options: Mapping[str, Any],
) -> BenchmarkData:
    """One set is taken for clean images, and is corrupted, unless others are named and no corruptions are."""
    if data in BENCHMARK_FOLDERS:
        clean = clean or (data.removesuffix("-c") if data.removesuffix("-c") in NAMED_SETS else None)
    elif corrupt is None and (clean is None or corruptions is not None):
        first, *others = load_domains(data, root=root, **options).values()
        corrupt = None if others or isinstance(first, CorruptedSet) else "all"
    load = domain_loader(data, root, corrupt, corruptions, options)
    load(severity, 0)  # so that its faults are the first to be reported
    clean = clean or (data if corrupt else None)
    return BenchmarkData(
        lambda seed: load(severity, seed),
        None if clean is None else load_clean(clean, data, root, options),
        None if video is None else load_domains(video, **shared_options(options)),
    )


def check_streams(names: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in STREAMS]:
        raise ShiftplugError(f"unknown stream {unknown[0]!r}; streams: {', '.join(STREAMS)}")


def why_not(name: str, data: BenchmarkData, seed: int) -> str | None:
    """Why this data cannot give that stream, or None if it can."""
    domains = data.shifted(seed)
    is_dense = next(iter(domains.values())).annotations is not None
    if name == "mixed" and len(domains) == 1:
        return "there is only one domain"
    if name == "skewed" and is_dense:
        return "it needs one class for each image"
    if name == "video" and is_dense and data.video is None:
        return "masks and boxes need recorded frames; give them with --video"
    if name == "clean" and data.clean is None:
        return "no clean images are known; give them with --clean"
    return None


def open_streams(
    name: str, source: Method, data: BenchmarkData, seeds: Sequence[int], settings: Mapping[str, Any]
) -> list[Stream]:
    """One for each seed. `settings` are keywords of `open_stream`."""
    recorded = name == "video" and data.video is not None
    own: dict[str, Any] = {"protocol": "video" if recorded else _PROTOCOLS[name], "shuffle": not recorded}
    own |= {"rounds": None, "views": 1, "clean": data.clean if name == "standard" else None}
    own |= {} if name == "skewed" else {"concentration": None}
    fixed: Any = data.video if recorded else {"clean": data.clean} if name == "clean" else None
    streams = [open_stream(source, fixed or data.shifted(seed), seed=seed, **{**settings, **own}) for seed in seeds]
    if name == "video":
        return [replace(stream, batch_size=min(stream.batch_size, _VIDEO_BATCH)) for stream in streams]
    return streams


def describe(stream: Stream) -> str:
    """For the table's caption."""
    first, count = stream.domains[0], len(stream.domains)
    origin = first.data.origin
    words = {
        "continual": f"{count} domain{'s' * (count > 1)}",
        "mixed": "those shuffled together",
        "dirichlet": f"Dirichlet {stream.concentration} over {len(first.data.labels[first.rows].unique())} classes",
        "clips": f"simulated clips of {CLIP_FRAMES} frames",
        "video": f"recorded, {count} domain{'s' * (count > 1)}",
    }[stream.protocol]
    if stream.protocol == "continual" and "severity" in origin:
        words += f" at severity {origin['severity']}"
    elif count == 1 and stream.protocol in ("continual", "video"):
        words = short_path(origin["source"])
    return f"{words}, {stream.images:,} images in batches of {stream.batch_size}"
