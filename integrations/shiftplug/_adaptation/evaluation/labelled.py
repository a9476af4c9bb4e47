"""The few frames that are labelled for a method: reading or picking them, and leaving them out of what is scored."""

import hashlib
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from shiftplug._adaptation.corruptions.sets import CorruptedSet, Regenerated
from shiftplug._adaptation.evaluation.domains import load_domains
from shiftplug._adaptation.evaluation.matching import (
    ScoredOutputs,
    match_labels,
    match_targets,
    model_classes,
    scored_outputs,
)
from shiftplug._adaptation.evaluation.metrics import MaskScoring
from shiftplug._adaptation.evaluation.protocols import Frame, StreamDomain
from shiftplug._adaptation.evaluation.stream import Stream, StreamSettings, open_domains
from shiftplug._adaptation.inference import try_method
from shiftplug._adaptation.labelling.pick import pick
from shiftplug._adaptation.method import Method, served_tasks, task_of
from shiftplug._adaptation.model_copy import find_task
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import PathLike
from shiftplug._core.fingerprints import content_fingerprint, key_digest
from shiftplug._core.limits import check_memory
from shiftplug._core.random_state import seeded
from shiftplug._core.runtime import Progress
from shiftplug._data.class_lists import MappingLike
from shiftplug._data.class_matching import ModelClasses, NoOutput, class_spellings
from shiftplug._data.datasets import Data, as_image_set
from shiftplug._data.image_files import as_bytes
from shiftplug._data.image_set import ImageSet, as_float
from shiftplug._data.layouts.label_columns import HAS_GUESSES
from shiftplug._data.layouts.layout import read_layout
from shiftplug._data.parts import ReadOptions
from shiftplug._models.tasks import CLASSIFICATION

MAX_LABELLED = 1024
"""The most frames that may be labelled for a method.

>>> MAX_LABELLED
1024
"""


@dataclass(frozen=True)
class Labelled:
    """A few different frames with their labels, as `read_labelled` gives them.

    Attributes:
        images: A float (C, H, W) tensor on the CPU for each frame, as the model takes it. A classifier's have one size.
        labels: A classifier's right output for each frame, (N,). With masks or boxes, they are all 0.
        hashes: An int64 for each frame, (N,). `evaluate` leaves out the frames that a method's buffer
            `labelled_hashes` lists.
        measure: What `errors` gives, in a few words.
        allowed: None, unless `evaluate` scores with `score_on="present"`: then the outputs that may be predicted.

    Example:
        >>> labelled = read_labelled((images[:4], labels[:4]), shiftplug.adapt("source", model))
        >>> labelled.measure, labelled.errors(0, torch.eye(3)[labelled.labels[0]])
        ('error', 0.0)
    """

    images: list[Tensor] = field(repr=False)
    labels: Tensor
    hashes: Tensor = field(repr=False)
    measure: str
    allowed: Tensor | None = field(repr=False)
    _errors: Sequence[Callable[[Any], float]] = field(repr=False)

    def errors(self, row: int, output: Any) -> float:
        """Return the error of `output`, the logits, map of logits or boxes of the frame `row`, from 0 to 1.

        For a mask, it is 1 less the mean IoU of the classes in the label. For boxes, it is 1 less the F1 of those
        that score at least 0.5, at an IoU of 0.5.
        """
        return self._errors[row](output)


def read_labelled(data: PathLike | Data, method: Method, *, class_map: MappingLike | None = None) -> Labelled:
    """Read from 2 to 1,024 labelled frames for a method, and match their classes with its model's outputs.

    It may be called in `__init__`. Rows with no label are skipped, and a frame that comes twice is kept once.

    Args:
        data: The folder that `pick` wrote, or its table; what `load_data` reads; a Dataset; or `(images, labels)`,
            with outputs or class names for labels. For masks or boxes, what `load_domains` reads.
        method: Only its model is run. That model's `task` and `output_form` are known afterwards.
        class_map: The data's class for each of the model's outputs, as in `evaluate`.

    Returns:
        A `Labelled`.

    Example:
        >>> labelled = read_labelled((images[:3], [2, 1, 2]), shiftplug.adapt("source", model))
        >>> labelled.labels, labelled.images[0].shape
        (tensor([2, 1, 2]), torch.Size([3, 8, 8]))
    """
    alone = cast(Method, ModelAlone(method))
    opened, _, output = open_domains(alone, _sets_in(data), StreamSettings(protocol="video"))
    opened = [replace(domain, rows=domain.rows.sort().values) for domain in opened]
    task, known = task_of(method, output), model_classes(method.model, output)

    def predict(images: Tensor) -> Any:
        return try_method(alone, {opened[0].name: images})

    for domain in opened:
        if task == CLASSIFICATION and not (domain.data.preprocessing.size or domain.data.uniform_size()):
            raise ShiftplugError("the labelled frames differ in size, and the model states none; give it a size")
        domain.data.check(domain.rows)
    merged = None
    try:
        with seeded(0):
            if task != CLASSIFICATION:
                opened = match_targets(opened, task, known, predict, class_map)
            elif HAS_GUESSES in opened[0].data.findings.notes and class_map is None:
                opened, merged = _match_as_picked(opened[0], known)
            else:  # a pair's numbers are outputs; other data may count from 1, which a trial of the model shows
                opened, merged = match_labels(opened, known, None if type(data) is tuple else predict, class_map)
    except NoOutput as error:
        way_out = "correct that label" + ", or leave it empty" * (task == CLASSIFICATION)
        raise ShiftplugError(f"{error.problem}; {way_out}, or give the option class_map") from error
    except ShiftplugError as error:
        raise ShiftplugError(str(error).replace("--class-map", "the option class_map")) from error
    scored = None if merged is None else scored_outputs(opened, merged, None)
    return gather([(domain, row) for domain in opened for row in domain.rows.tolist()], scored, predict)


def frame_hash(image: Tensor) -> int:
    """Of a CHW image of bytes, or of floats rounded to bytes. It fits an int64."""
    pixels = image if image.dtype == torch.uint8 else (image.float().clamp(0, 1) * 255).round().byte()
    digest = hashlib.sha256(str(tuple(image.shape)).encode() + pixels.cpu().numpy().tobytes())
    return int.from_bytes(digest.digest()[:8], "little", signed=True)


def gather(frames: Sequence[Frame], scored: ScoredOutputs | None, predict: Callable[[Tensor], Any]) -> Labelled:
    """Read `frames`, whose classes have been matched."""
    kept: dict[int, tuple[Frame, Tensor]] = {}  # by hash
    for domain, row in frames:
        if domain.task == "segmentation" and not MaskScoring.is_labelled(domain.target(row)):
            continue
        with seeded(0):  # a user's Dataset may draw random numbers
            image = domain.data.batch(torch.tensor([row]))[0].cpu()
        check_memory((len(frames), *image.shape), "the labelled frames", "give fewer, or give the model a size")
        first, _ = kept.setdefault(frame_hash(image), ((domain, row), image))
        if first[0].data.labels[first[1]] != domain.data.labels[row]:
            found = ((each.data.files_of(torch.tensor([at])), at) for each, at in (first, (domain, row)))
            both = " and ".join(files[1][0] if files else f"image {at}" for files, at in found)
            raise ShiftplugError(f"{both} are the same frame, with different labels; correct one")
    if len(kept) < 2:
        raise ShiftplugError(f"it takes at least 2 different labelled frames, not {len(kept)}; label more, such as 32")

    labels, errors = [], list[Callable[[Any], float]]()
    for (domain, row), image in kept.values():
        label = int(domain.data.labels[row])
        if domain.scoring:
            errors.append(partial(_dense_error, domain, row, image.shape[1:]))
        else:
            errors.append(partial(_class_error, label, scored))
            outputs = [label] if scored is None else (scored.labels == label).nonzero().flatten().tolist()
            if len(outputs) > 1:  # the class has several, and the model's own choice among them is right
                label = outputs[int(predict(image[None])[0, outputs].argmax())]
        labels.append(label)
    measure = scoring.frame_measure if (scoring := frames[0][0].scoring) else "error"
    images, allowed = [image for _, image in kept.values()], scored.present if scored and scored.masked else None
    return Labelled(images, torch.tensor(labels), torch.tensor([*kept]), measure, allowed, errors)


class ModelAlone(nn.Module):
    """A method's model in the method's place, since calling the method would end its `__init__` early."""

    def __init__(self, method: Method) -> None:
        super().__init__()
        self.model = method.model
        self._find_task = partial(find_task, method, method.provenance["method"], served_tasks(method))

    def predict(self, images: Tensor) -> Any:
        self._find_task(images.shape[1:])
        return self.model(images.to(self.model.mean))


def _sets_in(data: Any) -> dict[str, ImageSet]:
    if isinstance(data, str | os.PathLike):
        layout = read_layout(data, ReadOptions(), None)
        if not layout.labelled:
            raise ShiftplugError(f"{data} has no labels, masks or boxes: {layout.parts[0].unlabelled}")
        sets = load_domains(data) if layout.task else {layout.source: layout.open_split("train")}
        _check_count(sum(map(len, sets.values())))
        return sets
    labels = data[1] if isinstance(data, tuple) and len(data) == 2 else data
    with suppress(TypeError):  # what has no length is refused below
        _check_count(len(labels))
    return {"the labelled frames": as_image_set(data)}


def _check_count(count: int) -> None:
    if count > MAX_LABELLED:
        raise ShiftplugError(f"{count:,} frames are labelled, and the limit is {MAX_LABELLED:,}; give fewer")


def _match_as_picked(domain: StreamDomain, model: ModelClasses) -> Any:
    """In the table of `pick`, even a number is a class's name."""
    data = domain.data.renumbered({domain.data.classes[label]: label for label in domain.data.labels.tolist()})
    spelled = replace(model, names=class_spellings(model.names, model.count or 0), ids=model.ids or model.names)
    return match_labels([replace(domain, data=data)], spelled, None, None)


def _class_error(label: int, scored: ScoredOutputs | None, logits: Tensor) -> float:
    return float((scored.scored(logits[None].cpu()) if scored else logits).argmax() != label)


def _dense_error(domain: StreamDomain, row: int, input_size: Sequence[int], output: Any) -> float:
    scoring: Any = domain.scoring
    target = domain.target(row)
    return float(scoring.frame_error(scoring.prediction(output, input_size, target), target))


# No frame is both labelled and scored. These find a stream's labelled frames, or pick some, and leave them out.


def known_hashes(method: object) -> set[int]:
    """Of the frames whose labels a method has."""
    return set(getattr(method, "labelled_hashes", torch.empty(0)).tolist())


def labels_wanted(method: object) -> int:
    """How many frames are to be picked and labelled for it."""
    return getattr(method, "labels_wanted", 0)


def label_record(method: object) -> dict[str, int]:
    """For the record of a run, by which a table marks it."""
    return {"labels": count} if (count := len(known_hashes(method)) or labels_wanted(method)) else {}


def without_labelled(
    stream: Stream, known: set[int], counts: set[int], model: nn.Module, device: torch.device, progress: Progress
) -> Stream:
    """`stream` without the frames that have `known` hashes, and without those that `pick` gives for each count."""
    if not (known or any(counts)):
        return stream
    stream.cache(progress)
    with seeded(stream.settings.seed, 5):  # a user's Dataset may draw random numbers
        picked = {count: _picked(stream, count, model, device) for count in sorted(counts - {0})}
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
