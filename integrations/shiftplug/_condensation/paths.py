"""The files that go beside a condensed set. This imports no torch, so that a command can check them at once."""

from pathlib import Path


def contact_sheet_path(out: Path) -> Path:
    return out.with_suffix(".png")


def checkpoint_path(out: Path) -> Path:
    return out.with_name(f"{out.name}.checkpoint")
