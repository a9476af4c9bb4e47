"""Parquet files with the images inside. The shards of a split are one set."""

import json
import re
import tempfile
import weakref
from array import array
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import numpy as np
from natsort import natsorted

from shiftplug._core.errors import ShiftplugError
from shiftplug._data.parts import Part, ReadOptions, refused
from shiftplug._data.readers.image_columns import ImageTable, file_in
from shiftplug._data.spellings import split_in
from shiftplug._data.tables.rows import open_parquet, parquet_batches

# As Hugging Face, Spark, Dask, Arrow and DuckDB name them. A plain number may be a severity, a year or an order.
_SHARD = re.compile(
    r"[-_]?\d+-of-\d+(-[0-9a-f]{8,})?$|(^|[-_.])0\d{3,}$|^0\d\d$|^[0-9a-f]{32}-\d+$"
    r"|(^|[-_.])(part|shard|chunk)[-_.]?\d+(-[0-9a-f]{8}.*)?$|^data[-_.]?\d+$"
)
_IMAGES_AT_ONCE = 16


def reads(path: Path) -> bool:
    """One with no images is a table of labels. One that cannot be opened is refused when its part is asked for."""
    if not (path.suffix.lower() == ".parquet" and path.is_file()):
        return False
    try:
        return bool(_image_columns(_schema(path)))
    except ShiftplugError:
        return bool(find_spec("pyarrow")) or not any(path.parent.glob("*/"))


def parts(paths: Sequence[Path], options: ReadOptions) -> list[Part]:
    shards, stems = defaultdict(list), {path.stem for path in paths}
    for path in natsorted(paths):
        name = _SHARD.sub("", re.sub(r"\.(snappy|gz|zstd)$", "", path.stem))
        numbered = re.fullmatch(r"([A-Za-z]+)([-_])\d+", name)  # `test-1` and `test-2` are domains, as folders are
        if numbered and (split := split_in(name)) and (split == "train" or f"{numbered[1]}{numbered[2]}0" in stems):
            name = numbered[1]
        shards[name].append(path)
    found = []
    for name, files in shards.items():
        try:
            own = list(_table(files).parts(options))
        except ShiftplugError as error:
            own = [refused(str(error))]
        found += [part.inside(name, None) if name and (len(own) == 1 or len(shards) > 1) else part for part in own]
    return found


def _schema(path: Path) -> Any:
    file = open_parquet(path)
    schema = file.schema_arrow
    file.close(force=True)
    return schema


def _image_columns(schema: Any) -> list[str]:
    return [column.name for column in schema if re.match(r"(struct<(.*, )?bytes: )?(large_)?binary", str(column.type))]


def _table(files: Sequence[Path]) -> ImageTable:
    schema = _schema(files[0])
    names = _class_names(schema)
    for other in files[1:]:
        if (own := _schema(other)).names != schema.names or _class_names(own) != names:
            raise ShiftplugError(f"{files[0]} and {other} have different columns or classes, so they are not one set")
    images = _image_columns(schema)
    values = partial(_values, files)
    return ImageTable(
        source=str(files[0]) + (f" and {len(files) - 1} more" if len(files) > 1 else ""),
        layout="images in parquet",
        length=sum(_length(file) for file in files),
        columns=schema.names,
        image_columns=images,
        class_names=names,
        values=values,
        images=partial(_Spool, files),
    )


def _length(path: Path) -> int:
    file = open_parquet(path)
    rows: int = file.metadata.num_rows
    file.close(force=True)
    return rows


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Hugging Face writes them into the file's metadata."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {name: list(map(str, kind["names"])) for name, kind in features.items() if "names" in kind}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}


def _values(files: Sequence[Path], column: str) -> list[Any]:
    return [
        value for file in files for batch in parquet_batches(file, [column], 4096) for value in batch[0].to_pylist()
    ]


class _Spool:
    """A column's images, copied to a temporary file when the first is needed: parquet cannot jump to a row."""

    def __init__(self, files: Sequence[Path], column: str) -> None:
        self.files, self.column = files, column

    def __reduce__(self) -> tuple[Any, ...]:
        return _Spool, (self.files, self.column)

    @cached_property
    def _copied(self) -> tuple[IO[bytes], Sequence[int], dict[int, Path]]:
        """The file, where each image ends in it, and the rows that only refer to a file."""
        ends, elsewhere = array("q", [0]), {}
        try:
            spool = tempfile.TemporaryFile(prefix="shiftplug-")  # noqa: SIM115 - it lasts as long as the set
            weakref.finalize(self, spool.close)
            for file in self.files:
                for batch in parquet_batches(file, [self.column], _IMAGES_AT_ONCE):
                    for image in (file_in(cell, file.parent) for cell in batch[0].to_pylist()):
                        if isinstance(image, Path):
                            elsewhere[len(ends) - 1] = image
                        ends.append(ends[-1] + (spool.write(image) if isinstance(image, bytes) else 0))
            spool.flush()
        except OSError as error:
            raise ShiftplugError(
                f"cannot keep the data in {tempfile.gettempdir()}: {error.strerror}; set TMPDIR"
            ) from None
        return spool, ends, elsewhere

    def __call__(self, row: int) -> bytes | Path:
        spool, ends, elsewhere = self._copied
        if not (size := ends[row + 1] - ends[row]):
            return elsewhere.get(row, b"")
        return np.memmap(spool, np.uint8, "r", ends[row], size).tobytes()  # a forked reader would share a `seek`
