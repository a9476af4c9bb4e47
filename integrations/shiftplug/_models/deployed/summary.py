"""What a deployed model's file holds, without running any of it."""

import json
import zipfile
from pathlib import Path
from typing import Any

from shiftplug._core.errors import ShiftplugError, short_list
from shiftplug._models.deployed.files import loader_of
from shiftplug._models.deployed.onnx_file import load_onnx, read_onnx
from shiftplug._models.deployed.torch_files import load_exported


def describe_model_file(path: Path) -> list[tuple[str, str]] | None:
    """Rows of a label and a text, or None for a file of another kind."""
    try:
        loader = loader_of(path)
    except ShiftplugError:
        return None
    if loader is None:
        return None
    if loader is load_onnx:
        model = read_onnx(path)
        rows = [
            ("format", "ONNX"),
            ("input", _names_and_shapes(model.graph.input)),
            ("output", _names_and_shapes(model.graph.output)),
        ]
        return rows + _frozen({entry.key: entry.value for entry in model.metadata_props})
    kind = "an exported program" if loader is load_exported else "TorchScript"
    with zipfile.ZipFile(path) as archive:
        own = [json.loads(archive.read(name)) for name in archive.namelist() if name.endswith("/shiftplug.json")]
    return [("format", f"{kind}, which can run code and was not loaded"), *(_frozen(own[0]) if own else [])]


def _names_and_shapes(values: Any) -> str:
    shapes = (", ".join(str(side.dim_value or "any") for side in each.type.tensor_type.shape.dim) for each in values)
    return short_list(f"{each.name} ({shape})" for each, shape in zip(values, shapes, strict=True))


def _frozen(metadata: dict[str, Any]) -> list[tuple[str, str]]:
    return [("frozen from", str(metadata.get("method")))] if metadata.get("format") == "shiftplug.frozen" else []
