"""The picture that goes beside a saved set. It replaces only an earlier picture of the same file."""

from pathlib import Path

from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._condensation.sets.paths import contact_sheet_path
from shiftplug._reports.own_files import free_path, shows
from shiftplug._reports.plots.score_plots import save_contact_sheet


def sheet_path(out: Path) -> Path:
    return free_path(contact_sheet_path(out), lambda path: shows(path, out.name))


def draw_sheet(small: CondensedSet, path: Path, file_name: str) -> None:
    provider, slots = small.provenance.get("provider", "set"), len(small.slots) if small.packed else None
    save_contact_sheet(small.images, small.labels, small.classes, provider, slots, path, file_name)
