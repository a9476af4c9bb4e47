"""`shiftplug demo`"""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from shiftplug._core.errors import printable
from shiftplug._reports.tables import error_tables, score_table
from shiftplug._reports.versus_source import with_versus_source
from shiftplug.cli import _arguments as arguments
from shiftplug.cli._output import console, progress_bar, show, write_results
from shiftplug.cli._overwriting import check_outputs, claim

PROVIDERS: dict[str, dict[str, Any]] = {"random": {}, "dc-fast": {"iterations": 100}}


def demo(
    *,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the pictures go.")] = Path("shiftplug-demo"),
    seed: arguments.Seed = 0,
    device: arguments.Device = None,
    json_file: arguments.Json = None,
    overwrite: arguments.Overwrite = False,
) -> None:
    """Run each job on scikit-learn's digits, with nothing to download."""
    files = [out / "drift.png", *(out / f"{name}.{ending}" for name in PROVIDERS for ending in ("png", "safetensors"))]
    check_outputs([json_file], overwrite=overwrite, results=json_file, side_files=files)
    claim(files[0])

    from shiftplug._core.runtime import choose_device
    from shiftplug._demo import compare_methods, compare_providers, deploy, digits, train_classifier

    on, screen, (train, test) = choose_device(device), console(json_file), digits(seed)

    screen.print("1. Train a classifier on clean digits, then let its input drift.\n", style="bold")
    with progress_bar("Training") as progress:
        model = train_classifier(train, seed, progress)
    reports, drift = compare_methods(model, test, out, seed, on, progress_bar)
    reports = with_versus_source(reports)
    show(screen, *error_tables(reports, screen.width))

    screen.print("2. Film the digits as the light fails, adapt without labels, and freeze the result.\n", style="bold")
    shifts, deployed = deploy(model, test, out, seed, on, progress_bar)
    for line in (*(shifts or ["no shift"]), f"Predictions, report and model: {', '.join(map(str, deployed))}"):
        screen.print(printable(line))

    screen.print(f"\n3. Reduce {len(train):,} digits to one a class, then train on those ten.\n", style="bold")
    sets, scores = compare_providers(PROVIDERS, train, test, out, seed, on, progress_bar)
    show(screen, score_table(scores))

    screen.print(printable(f"Pictures: {', '.join([str(drift), *(saved['sheet'] for saved in sets)])}"))
    write_results(json_file, evaluate=list(map(asdict, reports)), condense=sets, score=list(map(asdict, scores)))
