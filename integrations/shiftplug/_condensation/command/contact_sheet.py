"""The picture that goes beside a saved set. It replaces only an earlier picture of the same file."""

import tempfile
from pathlib import Path

from PIL import Image

from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._condensation.sets.paths import contact_sheet_path
from shiftplug._core.errors import ShiftplugError
from shiftplug._reports.own_files import SUBJECT_KEY, free_path, picture_text, shows
from shiftplug._reports.plots.score_plots import save_contact_sheet


def sheet_path(out: Path) -> Path:
    """Call it while `out` still holds any earlier set."""
    return free_path(contact_sheet_path(out), lambda path: shows(path, out.name) or _is_unmarked_sheet(path, out))


def draw_sheet(small: CondensedSet, path: Path, file_name: str) -> None:
    provider, slots = small.provenance.get("provider", "set"), len(small.slots) if small.packed else None
    save_contact_sheet(small.images, small.labels, small.classes, provider, slots, path, file_name)


def _is_unmarked_sheet(path: Path, out: Path) -> bool:
    """A sheet from version 0.1 has no marker. It is recognised by drawing its set again and comparing the pixels."""
    text = picture_text(path) or {}
    if SUBJECT_KEY in text or not str(text.get("Software")).startswith("Matplotlib"):
        return False
    try:
        earlier = CondensedSet.load(out, index=0)
    except ShiftplugError:
        return False
    with tempfile.TemporaryDirectory(prefix="shiftplug-") as folder:
        draw_sheet(earlier, again := Path(folder, "sheet.png"), out.name)
        try:
            with Image.open(path) as found, Image.open(again) as drawn:
                return found.size == drawn.size and found.tobytes() == drawn.tobytes()
        except OSError:  # it is cut short
            return False
