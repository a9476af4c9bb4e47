"""A condensed set as an `.npz` of plain arrays."""

import io
import json
from pathlib import Path
from typing import Any

import numpy as np

from shiftplug._condensation.sets.contents import SetContents, fields_of, has_own_training
from shiftplug._core.errors import printable
from shiftplug._core.files import write_atomically
from shiftplug._data.readers.npz import EXPORT_FORMAT, EXPORT_VERSION


def write_npz_export(small: SetContents, path: Path) -> None:
    arrays: dict[str, Any] = fields_of(small)
    arrays["provenance"] = json.dumps(arrays["provenance"])
    # NumPy would drop a NUL from the end of a name.
    arrays["classes"] = [printable(name) if name.endswith("\0") else name for name in small.classes]
    buffer = io.BytesIO()
    np.savez(
        buffer,
        images=small.images.numpy(),
        labels=small.labels.numpy(),
        format=EXPORT_FORMAT,
        version=EXPORT_VERSION if has_own_training(small) else 1,
        **arrays,
    )
    write_atomically(path, buffer.getvalue())
