"""`shiftplug evaluate`"""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

import shiftplug
from shiftplug._registry import registry
from shiftplug.cli import _arguments as arguments
from shiftplug.cli._output import console, progress_bar, show, write_results
from shiftplug.evaluation._tables import error_tables


def evaluate(
    *,
    method: Annotated[str, typer.Option(metavar="NAMES", help="Methods to compare, such as source,norm,vdp.")],
    model: Annotated[str, typer.Option(metavar="SPEC", help="timm:NAME, FILE.py:FACTORY or MODULE:FACTORY.")],
    checkpoint: Annotated[Path | None, typer.Option(metavar="FILE", help="The model's weights.")] = None,
    mean: Annotated[str | None, typer.Option(metavar="R,G,B", help="The mean that the model expects.")] = None,
    std: Annotated[str | None, typer.Option(metavar="R,G,B", help="The deviation that it expects.")] = None,
    size: arguments.Size = None,
    data: arguments.Data,
    root: arguments.Root = None,
    batch_size: Annotated[int | None, typer.Option(min=1, metavar="N", help="[200; 64 for large images]")] = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Images to play of each domain.")] = None,
    option: arguments.Options = None,
    seed: arguments.Seed = 0,
    device: arguments.Device = None,
    json_file: arguments.Json = None,
) -> None:
    """Measure each method's online error on a stream of domains."""
    names = arguments.names("--method", method)
    options = arguments.share_options([registry().select("method", name) for name in names], option)
    preprocessing = {
        "mean": arguments.numbers("--mean", mean, float),
        "std": arguments.numbers("--std", std, float),
        "size": arguments.numbers("--size", size, int),
    }
    arguments.check_outputs([json_file], inputs=[checkpoint, data, model.rpartition(":")[0]])

    from shiftplug._runtime import choose_device
    from shiftplug.evaluation._online import play
    from shiftplug.evaluation._stream import open_stream

    on = choose_device(device)
    domains = shiftplug.load_domains(data, root=root)
    classifier = shiftplug.load_model(model, checkpoint=checkpoint, **preprocessing)
    methods = [
        shiftplug.adapt(name, classifier, seed=seed, **own).to(on) for name, own in zip(names, options, strict=True)
    ]
    stream = open_stream(methods, domains, batch_size=batch_size, limit=limit, seed=seed)

    typer.echo(f"Domains, in order: {', '.join(domains)}", err=True)
    reports = []
    for name, each in zip(names, methods, strict=True):
        with progress_bar(name.ljust(max(map(len, names)))) as progress:
            reports.append(replace(play(each, stream, progress), method=name))  # as spelt, with any owner

    out = console(json_file)
    show(out, *error_tables(reports, out.width))
    write_results(json_file, evaluate=list(map(asdict, reports)))
