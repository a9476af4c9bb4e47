"""What a row or a table is called. Two that are unlike never have one name."""

import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shiftplug._core.paths import without_paths

Record = Mapping[str, Any]

_USES = {"labels": "{} labels", "calibrated": "clean images"}  # what a run had beside the stream, by its key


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
