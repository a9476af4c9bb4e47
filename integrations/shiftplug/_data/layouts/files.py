"""Files that hold many images, each read by its module in `readers`."""

from importlib import import_module
from pathlib import Path
from types import ModuleType

from shiftplug._data.layouts.listing import Folder
from shiftplug._data.parts import Part, ReadOptions
from shiftplug._data.readers import READERS


def _readers() -> list[ModuleType]:
    return [import_module(f"shiftplug._data.readers.{name}") for name in READERS]


def reader_of(path: Path) -> ModuleType | None:
    return next((reader for reader in _readers() if reader.reads(path)), None)


def holds_files_of_images(folder: Folder) -> bool:
    own = any(reader_of(folder.path / name) for name in folder.entries.others)
    return own or any(map(holds_files_of_images, folder.entries.folders))


def file_parts(folder: Folder, options: ReadOptions) -> list[Part]:
    """The sets in the files that lie directly in a folder."""
    paths, found = [folder.path / name for name in folder.entries.others], []
    for reader in _readers():
        if own := list(filter(reader.reads, paths)):
            found += reader.parts(own, options)
    return found
