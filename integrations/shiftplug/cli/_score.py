"""`shiftplug score`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import shiftplug
from shiftplug.cli import _arguments as arguments
from shiftplug.cli._output import console, progress_bar, show, write_results
from shiftplug.evaluation._tables import score_table


def score(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A set that `condense` saved.")],
    *,
    data: arguments.Data,
    root: arguments.Root = None,
    arch: Annotated[str, typer.Option(metavar="NAMES", help="Architectures to train.")] = "convnet",
    networks: Annotated[int, typer.Option(min=1, metavar="N", help="Networks to train of each.")] = 1,
    augment: Annotated[
        str | None, typer.Option(metavar="NAME", help="none or crop-scale-rotate [the second for mnist only].")
    ] = None,
    epochs: Annotated[int | None, typer.Option(min=1, metavar="N", help="[300; 1000 with augmentation]")] = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Test images to use.")] = None,
    seed: arguments.Seed = 0,
    device: arguments.Device = None,
    json_file: arguments.Json = None,
) -> None:
    """Train fresh networks on a condensed set, and test them on real images."""
    arguments.check_outputs([json_file], inputs=[file, data])

    from shiftplug.toolkit._networks import check_arch

    names = arguments.names("--arch", arch)
    for name in names:
        check_arch(name)
    small = shiftplug.CondensedSet.load(file)
    test = shiftplug.load_data(data, split="test", root=root)
    settings: dict[str, Any] = {"networks": networks, "augment": augment, "epochs": epochs, "limit": limit}
    scores = []
    for name in names:
        with progress_bar(f"Scoring on {name}") as progress:
            scores.append(
                shiftplug.score(small, test, arch=name, seed=seed, device=device, progress=progress, **settings)
            )

    show(console(json_file), score_table(scores))
    write_results(json_file, score=list(map(asdict, scores)))
