"""A Hugging Face `Dataset` or `DatasetDict`. That library is never imported."""

from functools import partial
from pathlib import Path
from typing import Any

from shiftplug._core.errors import ShiftplugError
from shiftplug._data.parts import Part, ReadOptions
from shiftplug._data.readers.image_columns import ImageTable, file_in
from shiftplug._data.spellings import LABEL_COLUMNS, best_columns, split_in


def is_dataset(data: Any) -> bool:
    return hasattr(data, "column_names") and hasattr(data, "with_format") and hasattr(data, "__len__")


def has_stored_images(data: Any) -> bool:
    """Whether it is one Dataset whose items are its stored images, and not what a transform makes of them."""
    is_one = is_dataset(data) and not isinstance(data, dict)
    return is_one and data.format["type"] != "custom" and bool(_image_columns(data))


def label_names(data: Any) -> list[str] | None:
    """Those that a Dataset declares for its column of labels."""
    columns = best_columns(data.column_names, LABEL_COLUMNS) if is_dataset(data) else []
    return getattr(data.features[columns[0]], "names", None) if columns else None


def parts(data: Any, options: ReadOptions) -> list[Part]:
    if isinstance(data, dict):
        return [part.inside(str(name), split_in(name)) for name, each in data.items() for part in parts(each, options)]
    if not has_stored_images(data):
        raise ShiftplugError("the Dataset has a transform, or no column of the type Image; pass it on as it is")
    stored = data.with_format("arrow")
    table = ImageTable(
        source="the Dataset",
        layout="a Hugging Face Dataset",
        length=len(data),
        columns=data.column_names,
        image_columns=_image_columns(data),
        class_names={name: kind.names for name, kind in data.features.items() if hasattr(kind, "names")},
        values=lambda column: stored.select_columns([column])[:][column].to_pylist(),
        images=lambda column: partial(_image, stored.select_columns([column])),
    )
    return list(table.parts(options))


def _image_columns(data: Any) -> list[str]:
    return [name for name, kind in data.features.items() if type(kind).__name__ == "Image"]


def _image(stored: Any, row: int) -> bytes | Path:
    return file_in(stored[row][0][0].as_py(), Path())
