"""The flags that say how a pretrained backbone is trained. `score` and `compare` share them."""

from pathlib import Path
from typing import Annotated

import typer

from shiftplug._condensation.scoring.pretrained.recipe import STEPS
from shiftplug.cli import _model

Training = Annotated[
    str | None, typer.Option(metavar="NAME", help="How the backbone is trained: probe or fine-tune [probe].")
]
Steps = Annotated[int | None, typer.Option(min=1, metavar="N", help=f"Of the fine-tune [{STEPS}].")]
Checkpoint = Annotated[Path | None, typer.Option(metavar="FILE", help="The backbone's weights.")]


def files(specs: str | None, checkpoint: Path | None) -> list[str | Path | None]:
    """What the backbones may be read from, and so no output may replace."""
    return [file for spec in (specs or "").split(",") for file in _model.files(spec.strip(), checkpoint, None)]
