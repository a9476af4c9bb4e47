"""The flags that say how a pretrained backbone is trained. `score` and `compare` share them."""

from pathlib import Path
from typing import Annotated

import typer

from shiftplug._condensation.scoring.pretrained.recipe import STEPS

Training = Annotated[
    str | None, typer.Option(metavar="NAME", help="How the backbone is trained: probe or fine-tune [probe].")
]
Steps = Annotated[int | None, typer.Option(min=1, metavar="N", help=f"Of the fine-tune [{STEPS}].")]
Checkpoint = Annotated[Path | None, typer.Option(metavar="FILE", help="The backbone's weights.")]
