"""`shiftplug demo`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

import shiftplug
from shiftplug.cli import _arguments as arguments
from shiftplug.cli._condense import save
from shiftplug.cli._output import console, progress_bar, show, write_results
from shiftplug.evaluation._tables import error_tables, score_table

# Chosen with their owner, so that another plugin's use of a name cannot stop the demo.
_METHODS = ("source", "norm", "vdp", "vdp-plus")
_PROVIDERS: dict[str, dict[str, Any]] = {"random": {}, "dc-fast": {"iterations": 100}}


def demo(
    *,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the pictures go.")] = Path("shiftplug-demo"),
    seed: arguments.Seed = 0,
    device: arguments.Device = None,
    json_file: arguments.Json = None,
) -> None:
    """Run both jobs on scikit-learn's digits, with nothing to download."""
    pictures = [out / f"{name}.png" for name in ("drift", *_PROVIDERS)]
    arguments.check_outputs([*pictures, *(out / f"{name}.safetensors" for name in _PROVIDERS), json_file])

    from shiftplug._runtime import choose_device
    from shiftplug.evaluation._demo import digits, drifting, train_classifier
    from shiftplug.evaluation._pictures import save_stream_picture

    common: dict[str, Any] = {"seed": seed, "device": choose_device(device)}
    screen = console(json_file)
    train, test = digits(seed)

    screen.print("1. Train a classifier on clean digits, then let its input drift.\n", style="bold")
    with progress_bar("Training") as progress:
        model = train_classifier(train, seed, progress)
    domains = drifting(test, seed)
    reports = []
    for name in _METHODS:
        with progress_bar(f"Playing to {name}") as progress:
            method = shiftplug.adapt(f"shiftplug:{name}", model, seed=seed)
            reports.append(shiftplug.evaluate(method, domains, batch_size=50, progress=progress, **common))
    save_stream_picture(reports, {name: domain.images[:3] for name, domain in domains.items()}, pictures[0])
    show(screen, *error_tables(reports, screen.width))

    screen.print(f"2. Reduce {len(train):,} digits to one a class, then train on those ten.\n", style="bold")
    sets, scores = [], []
    for name, options in _PROVIDERS.items():
        with progress_bar(f"Making {name}'s set") as progress:
            small = shiftplug.provide(f"shiftplug:{name}", train, ipc=1, progress=progress, **common, **options)
        sets.append(save(small, out / f"{name}.safetensors"))
        with progress_bar(f"Scoring {name}'s set") as progress:
            scores.append(shiftplug.score(small, test, progress=progress, **common))
    show(screen, score_table(scores))

    screen.print(f"Pictures: {', '.join(map(str, pictures))}")
    write_results(json_file, evaluate=list(map(asdict, reports)), condense=sets, score=list(map(asdict, scores)))
