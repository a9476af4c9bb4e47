"""What was understood of some data, in a few lines."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from shiftplug._core.errors import short_list
from shiftplug._data.annotations.summary import summarize_annotations
from shiftplug._data.image_set import ImageSet
from shiftplug._data.layouts.layout import Layout

_SAMPLE = 32  # images of a set, for the pixel range
_SAMPLED_SETS = 4


def summarize(sets: Mapping[str, ImageSet], unlabelled: Mapping[str, ImageSet] | None = None) -> list[tuple[str, str]]:
    """Rows of a label and a text. The labels of `unlabelled` sets are not looked at."""
    everything = {**sets, **(unlabelled or {})}
    findings = [data.findings for data in everything.values()]
    shown = {each.part for each in findings}
    unused = dict.fromkeys(
        name for each in findings for name in each.others if name.removesuffix(" (no labels)") not in shown
    )
    counts = [f"{name} {len(data):,}" + " (no labels)" * (name not in sets) for name, data in everything.items()]
    skipped = sum({id(each.skipped): each.skipped for each in findings}.values(), Counter[str]())
    rows = [
        ("layout", "; ".join(dict.fromkeys(each.layout for each in findings))),
        ("images", short_list(counts, 20)),
        ("not used", short_list(unused, 10)),
        *(_classes(list(sets.values())) if sets else [("classes", "none: there are no labels")]),
        ("pixels", _pixels(list(everything.values())[:_SAMPLED_SETS])),
        ("skipped", "; ".join(f"{count:,} {reason}" for reason, count in skipped.most_common()) or "nothing"),
        *(("note", note) for note in dict.fromkeys(note for each in findings for note in each.notes)),
    ]
    return [(label, text) for label, text in rows if text]


def summarize_layout(layout: Layout) -> list[tuple[str, str]]:
    """Of all its parts, with what each command would use."""
    if layout.options.holdout is not None:
        return summarize({split: layout.open_split(split) for split in ("train", "test")})
    opened = [(part, layout.open(part)) for part in layout.parts]
    rows = summarize(
        {part.name: data for part, data in opened if not part.unlabelled},
        {part.name: data for part, data in opened if part.unlabelled},
    )
    if layout.task is not None:
        for _, data in opened:
            if data.annotations is not None:
                data.annotations.check(_spread(data))
        if len(layout.parts) > 1:
            rows.insert(2, ("played", short_list((part.name for part in layout.played(None)), 20)))
    elif any(part.split for part in layout.parts):
        train, test = (short_list(part.name for part in layout.of_split(split)) for split in ("train", "test"))
        rows.insert(2, ("splits", f"trains on {train or 'nothing'}; tests on {test or 'nothing without --holdout'}"))
    elif len(layout.parts) > 1:
        rows.insert(2, ("domains", f"{len(layout.parts):,}, played in that order"))
    why = dict.fromkeys(part.unlabelled for part in layout.parts if part.unlabelled)
    return rows + [("note", note) for note in list(why)[:3]]


def _classes(sets: Sequence[ImageSet]) -> list[tuple[str, str]]:
    if annotated := [(data.annotations, len(data)) for data in sets if data.annotations is not None]:
        return summarize_annotations(annotated)
    names = {label: data.classes[label] for data in reversed(sets) for label in data.labels.unique().tolist()}
    counts = torch.cat([data.labels.unique(return_counts=True)[1] for data in sets])
    fewest, most = int(counts.min()), int(counts.max())
    listed = (str(label) if name == str(label) else f"{label}={name}" for label, name in sorted(names.items()))
    each = f"{fewest:,}" if fewest == most else f"{fewest:,} to {most:,}"
    return [
        ("classes", f"{len(names):,}: {short_list(listed, 12)}"),
        ("per class", f"{each} image{'s' * (most > 1)}" + " in each set" * (len(sets) > 1)),
    ]


def _spread(data: ImageSet) -> Tensor:
    return torch.linspace(0, len(data) - 1, min(len(data), _SAMPLE)).round().long()


def _pixels(sets: Sequence[ImageSet]) -> str:
    ranges: dict[str, list[float]] = {}
    shapes: Counter[str] = Counter()
    for data in sets:
        for image in data.stored_images(_spread(data)):
            finite = image[np.isfinite(image)]
            ranges.setdefault(image.dtype.name, []).extend([finite.min(), finite.max()] if finite.size else [0])
            shapes[" x ".join(map(str, (image.shape[2], *image.shape[:2])))] += 1
    values = ", ".join(f"{kind} from {min(ends):.6g} to {max(ends):.6g}" for kind, ends in ranges.items())
    sizes = shapes.most_common(1)[0][0] + " and other shapes" * (len(shapes) > 1)
    sample = f", in a sample of {shapes.total()}" if shapes.total() < sum(map(len, sets)) else ""
    size = sets[0].preprocessing.size
    return f"{sizes}, {values}{sample}" + (f"; read at {size[0]} x {size[1]}" if size else "")
