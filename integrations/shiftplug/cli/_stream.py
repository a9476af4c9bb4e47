"""The flags that say which images a stream has, and in what order. `evaluate` and `benchmark` share them."""

from pathlib import Path
from typing import Annotated

import typer

Domains = Annotated[
    str,
    typer.Option(
        metavar="NAME_OR_PATH", help="cifar10-c, cifar100-c, imagenet-c, a folder of domains, or one clean set."
    ),
]
Corrupt = Annotated[
    str | None, typer.Option(metavar="NAMES|all", help="Regenerate these corruptions from a clean set.")
]
Corruptions = Annotated[
    str | None, typer.Option(metavar="NAMES", help="The corruptions or domains to play, in order [all].")
]
Clean = Annotated[
    str | None,
    typer.Option(metavar="NAME_OR_PATH", help="Labelled clean images, on which forgetting is measured."),
]
ClassMap = Annotated[
    str | None,
    typer.Option(metavar="CLASSES|FILE", help="The data's class for each of the model's outputs: 3=cat,5=dog."),
]
KeepClasses = Annotated[
    str | None,
    typer.Option(
        metavar="N|NAMES", help="Play only N classes, drawn with the seed, or those with these names or labels."
    ),
]
ScoreOn = Annotated[
    str | None,
    typer.Option(metavar="all|present", help="The outputs that may win, if the data has only some classes [all]."),
]
Limit = Annotated[int | None, typer.Option(min=1, metavar="N", help="Images to play of each domain.")]
Seeds = Annotated[int, typer.Option(min=1, metavar="N", help="Run N seeds, counting up from --seed.")]
ShuffleDomains = Annotated[
    bool, typer.Option("--shuffle-domains", help="Play the domains in an order that each seed draws.")
]
Predictions = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Save every prediction here, in an .npz for each run.")
]

MAX_RUNS = 10_000
