"""Parquet files with the images inside. The shards of a split are one set."""

import json
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from natsort import natsorted

from shiftplug._core.errors import ShiftplugError
from shiftplug._data.disk_array import TemporaryBytes
from shiftplug._data.parts import Part, ReadOptions, refused
from shiftplug._data.readers.hugging_face import ImageTable, file_in
from shiftplug._data.spellings import split_in
from shiftplug._data.tables.rows import open_parquet

# As Hugging Face, Spark, Dask, Arrow and DuckDB name them. A plain number may be a severity, a year or an order.
_SHARD = re.compile(
    r"[-_]?\d+-of-\d+(-[0-9a-f]{8,})?$|(^|[-_.])0\d{3,}$|^0\d\d$|^[0-9a-f]{32}-\d+$"
    r"|(^|[-_.])(part|shard|chunk)[-_.]?\d+(-[0-9a-f]{8}.*)?$|^data[-_.]?\d+$"
)
_BINARY = re.compile(r"(struct<(.*, )?bytes: )?(large_)?binary")  # the type of a column of images


def reads(path: Path) -> bool:
    """One with no images is a table of labels. One that cannot be opened is refused when its part is asked for."""
    if not (path.suffix.lower() == ".parquet" and path.is_file()):
        return False
    try:
        return bool(_table([path]).image_columns)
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


def _table(files: Sequence[Path]) -> ImageTable:
    layouts, length = [], 0
    for path in files:
        with open_parquet(path) as file:
            schema, length = file.schema_arrow, length + file.metadata.num_rows
        layouts.append((schema.names, _class_names(schema)))
        if layouts[-1] != layouts[0]:
            raise ShiftplugError(f"{files[0]} and {path} have different columns or classes, so they are not one set")
    return ImageTable(
        source=str(files[0]) + (f" and {len(files) - 1} more" if len(files) > 1 else ""),
        layout="images in parquet",
        length=length,
        columns=schema.names,
        image_columns=[column.name for column in schema if _BINARY.match(str(column.type))],
        class_names=_class_names(schema),
        values=lambda column: (cell for path in files for batch in _batches(path, column, 4096) for cell in batch),
        images=partial(_Spool, files),
    )


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Hugging Face writes them into the file's metadata."""
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {name: list(map(str, kind["names"])) for name, kind in features.items() if "names" in kind}
    except (KeyError, TypeError, ValueError, AttributeError):
        return {}


def _batches(path: Path, column: str, size: int) -> Iterator[list[Any]]:
    with open_parquet(path) as file:
        yield from (batch[0].to_pylist() for batch in file.iter_batches(size, columns=[column], use_threads=False))


class _Spool:
    """A column's images, copied to a temporary file when the first is needed: parquet cannot jump to a row."""

    def __init__(self, files: Sequence[Path], column: str) -> None:
        self.files, self.column = files, column

    def __reduce__(self) -> tuple[Any, ...]:
        return _Spool, (self.files, self.column)

    @cached_property
    def _copied(self) -> tuple[TemporaryBytes, Sequence[int], dict[int, Path]]:
        """The file, where each image ends in it, and the rows that only refer to a file."""
        ends, elsewhere = array("q", [0]), {}

        def encoded() -> Iterator[bytes]:
            for path in self.files:
                folder = path.parent
                for batch in _batches(path, self.column, 16):
                    images = [file_in(cell, folder) for cell in batch]
                    for image in images:
                        if isinstance(image, Path):
                            elsewhere[len(ends) - 1] = image
                        ends.append(ends[-1] + (len(image) if isinstance(image, bytes) else 0))
                    yield b"".join(image for image in images if isinstance(image, bytes))

        return TemporaryBytes(encoded()), ends, elsewhere

    def __call__(self, row: int) -> bytes | Path:
        spool, ends, elsewhere = self._copied
        if image := bytearray(ends[row + 1] - ends[row]):
            spool.read_into(memoryview(image), ends[row])
        return elsewhere.get(row) or bytes(image)
