"""No frame is both labelled and scored. This finds a stream's labelled frames, or picks some, and leaves them out."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from shiftplug._adaptation.corruptions.formulas import CorruptedSet
from shiftplug._adaptation.corruptions.regenerated import Regenerated
from shiftplug._adaptation.evaluation.labelled import MAX_LABELLED, ModelAlone, frame_hash, gather
from shiftplug._adaptation.evaluation.protocols import Frame, StreamDomain
from shiftplug._adaptation.evaluation.stream import Stream
from shiftplug._adaptation.inference import try_method
from shiftplug._adaptation.labelling.pick import pick
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.fingerprints import content_fingerprint, key_digest
from shiftplug._core.random_state import seeded
from shiftplug._data.image_set import ImageSet, as_float
from shiftplug._data.readers.image_files import as_bytes


def known_hashes(method: object) -> set[int]:
    """Of the frames whose labels a method has."""
    return set(getattr(method, "labelled_hashes", torch.empty(0)).tolist())


def labels_wanted(method: object) -> int:
    """How many frames are to be picked and labelled for it."""
    return getattr(method, "labels_wanted", 0)


def label_record(method: object) -> dict[str, int]:
    """For the record of a run, by which a table marks it."""
    return {"labels": count} if (count := len(known_hashes(method)) or labels_wanted(method)) else {}


def require_labels(method: Any, stream: Stream) -> None:
    """A method that waits for labels refuses a batch in its own words. This gives it one, so use it for no run."""
    if hasattr(method, "labelled_hashes") and not label_record(method):
        method(next(iter(stream.samples.values())).to(method.labelled_hashes.device))


def without_labelled(
    stream: Stream, known: Collection[int], counts: Iterable[int], model: nn.Module, device: torch.device
) -> Stream:
    """`stream` without the frames that have `known` hashes, and without those that `pick` gives for each count."""
    with seeded(stream.settings.seed, 5):  # a user's Dataset may draw random numbers
        picked = {count: _picked(stream, count, model, device) for count in sorted(set(counts) - {0})}
        rows = _labelled_rows(stream, known, [frame for frames in picked.values() for frame in frames])
    return replace(stream.without(rows), picked=picked)


def reveal_labels(method: Any, stream: Stream) -> None:
    """Give a method that wants labels those of the frames that were picked for it, and no others."""
    if count := labels_wanted(method):
        alone: Any = ModelAlone(method)
        method.learn_labels(gather(stream.picked[count], stream.outputs, lambda each: try_method(alone, {"": each})))


def picked_digest(stream: Stream) -> str:
    """Of the picked frames and their labels, which are in no other record of a run's images."""
    with seeded(0):
        items = (domain.data[row] for frames in stream.picked.values() for domain, row in frames)
        return key_digest([[frame_hash(image), content_fingerprint(label)] for image, label in items])


def _picked(stream: Stream, count: int, model: nn.Module, device: torch.device) -> Sequence[Frame]:
    """From all the domains together, each in the order of its rows, so that every protocol gives the same."""
    domains = [(domain, domain.rows.sort().values) for domain in stream.domains]
    frames = [(domain, row) for domain, rows in domains for row in rows.tolist()]
    if count > MAX_LABELLED:
        raise ShiftplugError(f"{count:,} labels are asked for, and the limit is {MAX_LABELLED:,}; ask for fewer")
    if count >= len(frames):
        raise ShiftplugError(
            f"{count:,} labels would leave none of the stream's {len(frames):,} images to score; ask for fewer"
        )
    batches = (domain.data.batch(part) for domain, rows in domains for part in rows.split(stream.batch_size))
    places = pick(model, batches, count, stream.settings.seed, batch_size=stream.batch_size, device=device)
    return [frames[place] for place in places.tolist()]


def _labelled_rows(stream: Stream, known: Collection[int], picked: Sequence[Frame]) -> list[set[int]]:
    """For each domain, and then for any clean set.

    A copy of a labelled frame has its label too, and so do its clean original and every corruption of that.
    """
    domains, clean = stream.domains, stream.clean.domains if stream.clean else ()
    hashes = {*known, *(frame_hash(domain.data[row][0]) for domain, row in picked)}
    search = partial(_rows_with, hashes, size=stream.batch_size, resized_elsewhere=bool(known))
    found: list[set[int]] = []  # domains that have the same originals share one
    firsts = []  # the domains that share none with an earlier one
    for domain in (*domains, *clean):
        pairs = zip(domains, found, strict=False)
        shared = next((rows for earlier, rows in pairs if _same_originals(earlier, domain, stream)), None)
        found.append(set() if shared is None else shared)
        firsts += [(domain, found[-1])] * (shared is None)
    for domain, rows in zip(domains, found, strict=False):
        rows.update(search(domain.data, domain.rows), (row for own, row in picked if own is domain))
    for domain, rows in firsts:
        if isinstance(domain.data, Regenerated):
            originals = domain.data.clean.with_preprocessing(domain.data.preprocessing)
            hashes.update(frame_hash(originals[row][0]) for row in rows)
            rows.update(search(originals, domain.rows))
    for domain in clean:
        found[-1].update(search(domain.data, domain.rows))
    return found


def _same_originals(earlier: StreamDomain, later: StreamDomain, stream: Stream) -> bool:
    """A stored benchmark does not name its originals, so equal labels must show it. A false match costs a few rows."""
    is_clean = stream.clean is not None and later is stream.clean.domains[0]
    may_be = isinstance(earlier.data, CorruptedSet) and (is_clean or isinstance(later.data, CorruptedSet))
    return may_be and earlier.data.labels.equal(later.data.labels)


def _rows_with(hashes: set[int], data: ImageSet, rows: Tensor, size: int, *, resized_elsewhere: bool) -> list[int]:
    found = []
    for part in rows.split(size):
        for row, image in zip(part.tolist(), data.read(part), strict=True):
            others = _resized_otherwise(data, row, image) if resized_elsewhere else ()
            if frame_hash(image) in hashes or not hashes.isdisjoint(map(frame_hash, others)):
                found.append(row)
    return found


def _resized_otherwise(data: ImageSet, row: int, image: Tensor) -> Iterator[Tensor]:
    """Pillow resizes a file, and PyTorch an array. A frame may be labelled as one, and scored as the other."""
    if isinstance(data, Regenerated) or not (data.preprocessing.size or data.fits_any_shape):
        return
    (values,) = data.stored_images(torch.tensor([row]))
    if values.shape[:2] == image.shape[1:] or values.dtype not in (np.uint8, np.float32):
        return
    stored = as_float(torch.tensor(values).permute(2, 0, 1).contiguous())
    if data.fits_any_shape:
        yield data.resized(stored[None])[0]
    pixels = (stored.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).squeeze(2)
    yield as_bytes(Image.fromarray(pixels.numpy()), data.preprocessing)
