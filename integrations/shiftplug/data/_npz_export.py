"""A condensed set as an `.npz` of plain arrays."""

import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from shiftplug._errors import check_version
from shiftplug._files import write_whole
from shiftplug._records import plain

if TYPE_CHECKING:
    from shiftplug.data._condensed import CondensedSet

FORMAT = "shiftplug.npz-export"
VERSION = 1


def write_npz_export(small: "CondensedSet", path: Path) -> None:
    arrays: dict[str, Any] = small._fields | {"provenance": json.dumps(plain(small.provenance))}
    buffer = io.BytesIO()
    np.savez(buffer, images=small.images.numpy(), labels=small.labels.numpy(), format=FORMAT, version=VERSION, **arrays)
    write_whole(path, buffer.getvalue())


def is_npz_export(archive: Mapping[str, Any]) -> bool:
    return "format" in archive and str(archive["format"]) == FORMAT


def read_npz_export(archive: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a `CondensedSet`."""
    check_version(int(archive["version"]), VERSION)
    lists = {key: archive[key].tolist() for key in ("labels", "classes", "mean", "std")}
    return lists | {"images": torch.from_numpy(archive["images"]), "provenance": json.loads(str(archive["provenance"]))}
