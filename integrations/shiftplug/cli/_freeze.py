"""`shiftplug freeze`"""

from pathlib import Path
from typing import Annotated, Any

import typer

import shiftplug
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.extras import can_write_onnx
from shiftplug._reports.tables import table
from shiftplug.cli import _arguments as arguments
from shiftplug.cli import _model
from shiftplug.cli._output import console, note, show
from shiftplug.cli._overwriting import check_outputs


def _text(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


def freeze(
    state: Annotated[Path, typer.Argument(metavar="STATE", help="What --save-state or method.save wrote.")],
    *,
    model: _model.Model,
    checkpoint: _model.Checkpoint = None,
    weights: _model.Weights = None,
    classes: _model.Classes = None,
    task: _model.Task = None,
    mean: _model.Mean = None,
    std: _model.Std = None,
    size: Annotated[str | None, _text("N|H,W", "The size of the file's images [that of the state's].")] = None,
    root: arguments.Root = None,
    out: Annotated[Path, _text("FILE", "The .onnx or .pt2 file to write.")],
    domain: Annotated[int | None, _text("N", "Treat every image as of this domain [each image's own].")] = None,
    prompt_only: Annotated[bool, typer.Option("--prompt-only", help="Write just the image filter.")] = False,
    data: Annotated[
        str | None, _text("NAME_OR_PATH", "Also check the file on a few of these images or frames.")
    ] = None,
    overwrite: arguments.Overwrite = False,
) -> None:
    """Write an adapted method as one ONNX or .pt2 file. The file learns no more, and runs without shiftplug."""
    if out.suffix.lower() not in (".onnx", ".pt2"):
        raise ShiftplugError(f"--out takes a name that ends in .onnx or .pt2, not {str(out)!r}")
    if out.suffix.lower() == ".onnx" and not can_write_onnx():
        raise ShiftplugError('writing ONNX needs an extra: pip install "shiftplug[onnx]"')
    preprocessing = _model.preprocessing(mean, std, size)
    check_outputs([out], [state, data, model, checkpoint, classes], overwrite=overwrite)

    from shiftplug._adaptation.freezing.job import write_frozen

    classifier = shiftplug.load_model(
        model, checkpoint=checkpoint, weights=weights, classes=classes, root=root, task=task, **preprocessing
    )
    method = shiftplug.Method.load(state, classifier)
    sides = None if size is None else classifier.preprocessing.size
    written = write_frozen(method, out, size=sides, data=data, domain=domain, prompt_only=prompt_only, note=note)

    row = [
        out,
        method.provenance["method"] + ("" if domain is None else f", domain {domain}"),
        f"images {_batch_of(written.shape, written.batch)}",
        ", ".join(f"{name} {_batch_of(shape, written.batch)}" for name, shape in written.outputs.items()),
        f"{written.size / 1e6:.1f}",
        f"{written.difference:.0e}",
    ]
    show(console(), table("Frozen model", ["file", "method", "input", "output", "MB", "checked to"], [row], left=4))


def _batch_of(shape: tuple[int, ...], batch: int | None) -> str:
    return f"({', '.join(map(str, (batch or 'N', *shape)))})"
