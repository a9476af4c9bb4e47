"""The files that go beside a condensed set. This imports no torch, so that a command can check them at once."""

from pathlib import Path


def base_name(file: Path) -> str:
    """Its name without the extension. In `run0.5`, the ".5" is not an extension."""
    return file.stem if file.suffix[1:].isalpha() else file.name


def contact_sheet_path(out: Path) -> Path:
    """Where the sheet goes, unless another file has that name."""
    return out.with_name(f"{base_name(out)}.png")


def labels_path(images: Path) -> Path | None:
    name = images.name.replace("images", "labels", 1)
    return None if name == images.name else images.with_name(name)


def checkpoint_path(out: Path) -> Path:
    return out.with_name(f"{out.name}.checkpoint")
