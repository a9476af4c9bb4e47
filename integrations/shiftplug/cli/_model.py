"""The flags that name a model and say how it is fed. Every command that loads one shares them."""

from pathlib import Path
from typing import Annotated, Any

import typer

from shiftplug.cli._arguments import numbers

Model = Annotated[
    str,
    typer.Option(
        metavar="SPEC",
        help="An ONNX, .pt2 or TorchScript file, hf:NAME, robustbench:DATASET/NAME, timm:NAME, torchvision:NAME, "
        "FILE.py:FACTORY or MODULE:FACTORY.",
    ),
]
Checkpoint = Annotated[Path | None, typer.Option(metavar="FILE", help="The model's weights.")]
Weights = Annotated[
    str | None, typer.Option(metavar="NAME", help="Which of a checkpoint's sets of weights, such as ema.")
]
Classes = Annotated[
    Path | None, typer.Option(metavar="FILE", help="The model's classes, one a line, in its outputs' order.")
]
Task = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="classification, segmentation or detection [what the model's output shows]."),
]
Mean = Annotated[str | None, typer.Option(metavar="R,G,B", help="The mean that the model expects.")]
Std = Annotated[str | None, typer.Option(metavar="R,G,B", help="The deviation that it expects.")]
LoadState = Annotated[Path | None, typer.Option(metavar="FILE", help="Continue the method that --save-state saved.")]
SaveState = Annotated[Path | None, typer.Option(metavar="FILE", help="Save the adapted method.")]


def preprocessing(mean: str | None, std: str | None, size: str | None) -> dict[str, Any]:
    """Those keywords of `load_model`."""
    return {
        "mean": numbers("--mean", mean, float),
        "std": numbers("--std", std, float),
        "size": numbers("--size", size, int),
    }
