"""Groups reports as a paper would: a table for each model and stream, and a row for each method over its seeds."""

import json
import re
import statistics
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PureWindowsPath
from typing import Any

from shiftplug._core.errors import short_list
from shiftplug._core.paths import short_path, without_paths
from shiftplug._core.provenance import DataOrigin
from shiftplug._reports.records import ReportFields, all_alike
from shiftplug._reports.versus_source import LEGEND, METRIC_LEGEND, is_source, marks, model_identity, with_versus_source

_USUAL = {"rounds": 1, "limit": None, "views": 1, "earlier_batches": 0, "severity": None}  # a caption omits these
_OPTIONAL = {"rounds", "keep_classes", "earlier_batches", "concentration", "shuffle", "shuffle_domains"}
_OPTIONAL |= {"without_labelled"}

Record = Mapping[str, Any]

_USES = {"labels": "{} labels", "calibrated": "clean images"}  # what a run had beside the stream, by its key
_PER_RUN = ("sha256", "set_sha256", "seed", "severity", "source")  # of a domain's origin


@dataclass(frozen=True)
class Row:
    label: str  # the method, and whatever sets this row apart from the others
    reports: Sequence[ReportFields]  # one for each seed
    gain: float | None  # points better than `source`, on the same images with the same views
    marks: Mapping[str, str]  # by domain, "" unless it is worse than `source`; empty if that did not run on this stream

    @property
    def is_repeated(self) -> bool:
        return len(self.reports) > 1 and all_alike(self.reports)


@dataclass(frozen=True)
class Comparison:
    caption: str  # what all rows share
    rows: Sequence[Row]
    rivals: Sequence[Sequence[int]]  # the rows that are ranked against each other, for each stream

    @property
    def reports(self) -> list[Sequence[ReportFields]]:
        return [row.reports for row in self.rows]

    @property
    def first(self) -> ReportFields:
        return self.rows[0].reports[0]

    @property
    def domains(self) -> list[str]:
        return list(self.first.errors)

    @property
    def metrics(self) -> list[str]:
        """The main one first. Classification has none, but an error."""
        return list(self.first.metrics)

    @property
    def legend(self) -> str:
        return legend_of(self.first, (mark for row in self.rows for mark in row.marks.values()))


def title_of(report: ReportFields) -> str:
    return f"Online {report.measure} (%)" + (", higher is better" if report.metrics else "")


def legend_of(report: ReportFields, shown: Iterable[str]) -> str:
    """What the marks mean, if any are `shown`."""
    return (METRIC_LEGEND if report.metrics else LEGEND) if any(shown) else ""


def compare(reports: Iterable[ReportFields]) -> list[Comparison]:
    listed = sorted(with_versus_source(reports), key=lambda each: each.provenance.get("sweep", {}).get("run", -1))
    subjects, missing = _grouped(listed, _subject), _missing_parts(listed)
    groups = [group for subject in subjects for group in _on_the_same_images(subject)]
    tables = [_comparison(group, missing) for group in groups]
    captions = told_apart([table.caption for table in tables], [_subject(group[0]) for group in groups])
    captions = told_apart(captions, [{"images": _origins(group[0])} for group in groups])
    return [replace(table, caption=caption) for table, caption in zip(tables, captions, strict=True)]


def part_of(run: int, sweep: Record) -> int:
    """Consecutive runs share a part, since they share a stream."""
    return run * sweep["parts"] // sweep["runs"] + 1


def _missing_parts(reports: Sequence[ReportFields]) -> str:
    """In words, those of the first sweep that lacks any run."""
    records = [report.provenance["sweep"] for report in reports if "sweep" in report.provenance]
    for sweep in {each["sha256"]: each for each in records}.values():
        done = {each["run"] for each in records if each["sha256"] == sweep["sha256"]}
        if lacking := sorted({part_of(run, sweep) for run in range(sweep["runs"]) if run not in done}):
            return f"the sweep lacks runs of part {short_list(map(str, lacking))} of {sweep['parts']}"
    return ""


def _grouped(reports: Iterable[ReportFields], key: Callable[[ReportFields], Any]) -> list[list[ReportFields]]:
    groups: dict[str, list[ReportFields]] = {}
    for report in reports:
        groups.setdefault(json.dumps(key(report), sort_keys=True), []).append(report)
    return list(groups.values())


def _origins(report: ReportFields) -> list[DataOrigin]:
    return list(report.provenance.get("data", {}).values())


def _subject(report: ReportFields) -> dict[str, Any]:
    """What the runs of one table share."""
    protocol = report.provenance.get("protocol", {})
    scoring = protocol.get("score_on", "all"), protocol.get("class_map"), list(report.metrics)
    data = [list(report.errors), *map(_set_identity, _origins(report))]
    return model_identity(report) | {"data": data, "scoring": scoring}


def _set_identity(origin: DataOrigin) -> Any:
    """An older record has only a path to be known by. The severities of a stored set have images of their own."""
    has_severities = "severity" in origin and origin.get("kind") != "regenerated"
    known_by = [PureWindowsPath(origin["source"]).name, None if has_severities else origin.get("set_sha256")]
    rest = {key: value for key, value in origin.items() if key not in _PER_RUN}
    return known_by if "set_sha256" in origin else origin["source"], rest


def _on_the_same_images(reports: list[ReportFields]) -> list[list[ReportFields]]:
    """One group, unless a severity has two sets, or a stream was run twice and its images were not the same."""
    for stream, name in ((_severity, "set_sha256"), (lambda each: (_conditions(each), _stream_seeds(each)), "sha256")):
        images = partial(_of_each_domain, name=name)
        if any(len(_grouped(same, images)) > 1 for same in _grouped(reports, stream)):
            return [part for group in _grouped(reports, images) for part in _on_the_same_images(group)]
    return [reports]


def _of_each_domain(report: ReportFields, name: str) -> list[object]:
    return [origin.get(name) for origin in _origins(report)]


def _scored_on(report: ReportFields) -> str | None:
    """For data that has only some of the model's classes."""
    protocol = report.provenance.get("protocol", {})
    if "outputs" not in protocol:
        return None
    present, count = protocol["outputs"]
    if protocol["score_on"] == "present":
        return f"scored on the {present} present classes of {count} outputs"
    return f"scored on all {count} outputs, with {present} classes present"


def _severity(report: ReportFields) -> str | None:
    return "/".join(dict.fromkeys(str(each["severity"]) for each in _origins(report) if "severity" in each)) or None


def _conditions(report: ReportFields) -> dict[str, Any]:
    protocol = report.provenance.get("protocol", {})
    kept = protocol.get("keep_classes")
    return {
        "protocol": protocol.get("name"),
        "concentration": protocol.get("concentration"),
        "shuffle": protocol.get("shuffle"),
        "shuffle_domains": "domain_order" in protocol or None,
        "severity": _severity(report),
        **{name: protocol.get(name, _USUAL.get(name)) for name in ("rounds", "batch_size", "limit", "views")},
        "keep_classes": f"[{','.join(kept)}]" if isinstance(kept, list) else kept,
        "without_labelled": "left_out" in protocol or None,
        "earlier_batches": protocol.get("earlier_batches") or 0,
        "hardware": report.provenance.get("hardware"),
    }


def _stream_seeds(report: ReportFields) -> Any:
    return report.provenance.get("protocol", {}).get("seed"), _of_each_domain(report, "seed")


def _run(report: ReportFields) -> Any:
    """Tells the runs of a row apart, so that one that is given twice does not pass for two seeds."""
    return report.provenance.get("seed"), _stream_seeds(report)


def _images_seen(report: ReportFields) -> Any:
    """All that the error of `source` depends on, within a table."""
    conditions = _conditions(report)
    protocol, limit = conditions["protocol"], conditions["limit"]
    own_images = protocol in ("gradual", "drift", "clips") or (protocol == "video" and limit is not None)
    labels, order = (report.provenance.get("protocol", {}).get(name) for name in ("kept_labels", "domain_order"))
    shuffled = conditions["shuffle"] if limit is not None or own_images else None
    return (
        conditions["severity"],
        limit,
        conditions["views"],
        (protocol, order if protocol == "drift" else None) if own_images else None,
        labels,
        shuffled,
        report.provenance.get("protocol", {}).get("left_out_sha256"),
    )


def _gain(group: Sequence[ReportFields], sources: Sequence[ReportFields]) -> float | None:
    """Seeds that draw classes or pick frames see different images, so `source` must have run on each draw."""
    seen, seeds = [_images_seen(report) for report in group], [_stream_seeds(report) for report in group]
    alike = [source for source in sources if _images_seen(source) in seen]
    if not all(each in map(_images_seen, alike) for each in seen):
        return None
    alike = [source for source in alike if _stream_seeds(source) in seeds] or alike
    return statistics.fmean(run.mean_error for run in alike) - statistics.fmean(run.mean_error for run in group)


def _comparison(reports: Sequence[ReportFields], unranked: str) -> Comparison:
    groups = _grouped(reports, lambda each: (each.method, method_identity(each.provenance), _conditions(each)))
    groups = [[same[-1] for same in _grouped(group, _run)] for group in groups]
    sources = [report for group in groups for report in group if is_source(report)]
    differing = varying([_conditions(report) for report in reports])

    firsts, labels = [group[0] for group in groups], []
    for first in firsts:
        conditions, namesakes = _conditions(first), [each.provenance for each in firsts if each.method == first.method]
        unused = {name for name in _OPTIONAL if conditions[name] == _USUAL.get(name)}
        own = as_settings(conditions, (name for name in conditions if name in {*differing, "earlier_batches"} - unused))
        labels.append(" ".join([method_label(first.method, first.provenance, namesakes), *own]))
    labels = told_apart(labels, [method_identity(first.provenance) for first in firsts])
    rows = [Row(label, group, _gain(group, sources), marks(group)) for label, group in zip(labels, groups, strict=True)]

    streams: dict[str, list[int]] = {}  # a method that uses labels is no rival of those that do not
    for row, first in enumerate(firsts):
        if "labels" not in first.provenance:
            streams.setdefault(repr(_conditions(first) | {"hardware": None}), []).append(row)
    seeds = [frozenset(repr(_stream_seeds(report)) for report in group) for group in groups]
    if not unranked and any(len({seeds[row] for row in same}) > 1 for same in streams.values()):
        unranked = "the rows have different seeds"
    rivals = [same for same in streams.values() if len(same) > 1 and not unranked]

    first = reports[0]
    shared = {name: value for name, value in _conditions(first).items() if value not in (None, _USUAL.get(name))}
    settings = as_settings(shared, (name for name in shared if name not in (*differing, "hardware", "earlier_batches")))
    hardware = "" if "hardware" in differing else re.sub(r", \d+ threads?$", "", shared.get("hardware", ""))
    caption = subject_of(first), " ".join(settings), hardware, unranked and f"NOT RANKED: {unranked}"
    return Comparison("; ".join(filter(None, caption)), rows, rivals)


def is_regenerated(report: ReportFields) -> bool:
    return any(origin.get("kind") == "regenerated" for origin in _origins(report))


def subject_of(report: ReportFields) -> str:
    """The model and the data, as a caption begins."""
    model = short_path(report.provenance.get("model", {}).get("spec") or "")
    return "; ".join(filter(None, [model, _data(_origins(report), is_regenerated(report)), _scored_on(report)]))


def _data(origins: Sequence[DataOrigin], regenerated: bool) -> str:
    sources = list(dict.fromkeys(str(origin["source"]) for origin in origins))
    folders = {PureWindowsPath(source).parent for source in sources}
    named = short_path(sources[0]) if len(sources) == 1 else f"{len(sources)} sets" if sources else ""
    if len(sources) > 1 and len(folders) == 1 and (folder := folders.pop().name):
        named += f" in {folder}"
    if origins and "holdout" in origins[0]:
        named = f"the held-out {origins[0]['holdout']:.0%} of {named}"
    if regenerated:
        drawn = ", with drawn frost" if any("frost" in origin for origin in origins) else ""
        return f"shifts regenerated from {named}{drawn}, not an official benchmark"
    return f"official {named}" if origins and all(origin.get("kind") == "official" for origin in origins) else named


# What a row or a table is called. Two that are unlike never have one name.


def method_labels(methods: Sequence[tuple[str, Record]]) -> list[str]:
    """For each name and provenance, `method_label`, with whatever else tells two of them apart."""
    labels = [method_label(name, own, [each for other, each in methods if other == name]) for name, own in methods]
    return told_apart(labels, [method_identity(own) for _, own in methods])


def method_label(name: str, own: Record, namesakes: Sequence[Record]) -> str:
    """With what differs from the published method, the options in which its `namesakes` differ, and what it used."""
    options, nondefault = own.get("options", {}), own.get("nondefault", {})
    shown = {key: options.get(key) for key in varying([each.get("options", {}) for each in namesakes])} | nondefault
    sources = {str(source) for each in namesakes if (source := each.get("options", {}).get("calibrate"))}
    if shown.get("calibrate") is None or (own.get("calibrated") and len(sources) <= 1):
        shown.pop("calibrate", None)  # the mark says as much
    variant = [f"({own['variant']})"] if own.get("variant") else []
    used = " and ".join(words.format(own[key]) for key, words in _USES.items() if own.get(key))
    return " ".join([name, *as_settings(shown, shown), *variant, *[f"[uses {used}]"] * bool(used)])


def method_identity(provenance: Record) -> dict[str, Any]:
    """What must be equal for two runs of a method to be seeds of one row, by the word that a label has for it."""
    hashes = provenance.get("hashes", {})
    return {
        "code": [hashes.get("code"), provenance.get("owner")],
        "files": hashes.get("files"),
        "state": hashes.get("state"),
        "versions": provenance.get("versions"),
        "clean images": [origin.get("set_sha256", origin["source"]) for origin in provenance.get("clean", {}).values()],
        "calibrated": provenance.get("calibrated", False),
        "options": [provenance.get(key) for key in ("options", "nondefault", "variant")],
    }


def told_apart(labels: Sequence[str], identities: Sequence[Record]) -> list[str]:
    """Labels that are equal gain a short hash of what differs, as in `tent [code 3fa1c20b]`."""
    alike: dict[str, list[Record]] = {}
    for label, identity in zip(labels, identities, strict=True):
        alike.setdefault(label, []).append(identity)
    differing = {label: varying(records) for label, records in alike.items()}
    return [
        label
        + "".join(
            f" [{name} {zlib.crc32(json.dumps(own[name], sort_keys=True).encode()):08x}]" for name in differing[label]
        )
        for label, own in zip(labels, identities, strict=True)
    ]


def varying(records: Sequence[Record]) -> list[str]:
    names = dict.fromkeys(name for record in records for name in record)
    return [name for name in names if any(record.get(name) != records[0].get(name) for record in records)]


def as_settings(record: Record, names: Iterable[str]) -> list[str]:
    values = without_paths({name: record.get(name) for name in names})
    return [
        f"{name}={str(value).lower() if isinstance(value, bool | None) else value}" for name, value in values.items()
    ]
