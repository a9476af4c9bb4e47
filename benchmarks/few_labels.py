"""Labels a few frames from one half of a stream, and scores `few-labels` on the other half. A seed sets the halves."""

import copy
import json
import time
from collections.abc import Callable, Iterator
from itertools import product
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import shiftplug
from benchmarks import streams

EPOCHS, BATCH = 10, 8  # of fine-tuning


@torch.no_grad()
def predictions(model: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    return torch.cat([model(batch).argmax(1) for batch in images.split(25)])


def percent(flags: Tensor) -> float:
    return 100 * float(flags.float().mean())


def fine_tuned(model: nn.Module, images: Tensor, labels: Tensor, lr: float, seed: int) -> nn.Module:
    """Every weight, by Adam. BatchNorm keeps its statistics, which so few images would spoil."""
    model, generator = copy.deepcopy(model).eval().requires_grad_(), torch.Generator().manual_seed(seed)
    adam = torch.optim.Adam(model.parameters(), lr, fused=True)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(images), generator=generator).split(BATCH):
            F.cross_entropy(model(images[rows]), labels[rows]).backward()
            adam.step()
            adam.zero_grad()
    return model


def trial(model: Any, data: Any, count: int, way: str, seed: int, lr: float, front: str) -> dict[str, Any]:
    images, labels, source, clean = data
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    pool, scored = order[: len(order) // 2], order[len(order) // 2 :]
    count, started = min(count, len(pool)), time.process_time()
    rows = pool[:count] if way == "random" else pool[shiftplug.pick(model, images[pool], count, seed)]
    if way == "fine-tuned":
        method: Any = fine_tuned(model, images[rows], labels[rows], lr, seed)
    else:
        options = {"front": front, "calibrate": None if clean is None else clean[::2]}
        method = shiftplug.adapt("few-labels", model, labelled=(images[rows], labels[rows]), seed=seed, **options)
    result: dict[str, Any] = {"passes": (time.process_time() - started) / len(pool) / source["seconds"]}
    result["source"] = percent(source["predictions"][scored] != labels[scored])
    result["error"] = percent(predictions(method, images[scored]) != labels[scored])
    if way != "fine-tuned":
        result["gain"] = vars(method.gain)
    if clean is not None:
        result["stay"] = percent(predictions(method.predict, clean[1::2]) == source["clean"])
    return result


def domains(args: streams.Choice, name: str) -> Iterator[tuple[str, Any, Any]]:
    """Each one's title, model and data."""
    stream = args.stream(name)[0]
    model, clean = streams.load_model(args.root, stream.model), None
    if args.calibrate:
        own = shiftplug.load_data(args.root / stream.clean).for_model(model.preprocessing)
        clean = own.batch(torch.randperm(len(own), generator=torch.Generator().manual_seed(0))[:256])
    found = streams.load_domains(args.root, stream)
    for domain, (images, labels) in found.items():
        images, started = images / 255 if images.dtype == torch.uint8 else images, time.process_time()
        source = {"predictions": predictions(model, images), "seconds": (time.process_time() - started) / len(images)}
        source["clean"] = None if clean is None else predictions(model, clean[1::2])
        yield name if len(found) == 1 else f"{name} {domain}", model, (images, labels, source, clean)


def row(title: str, count: int, way: str, trials: list[dict[str, Any]]) -> str:
    """An interval is checked only where the labels changed something: elsewhere it is exact."""
    changed = [each for each in trials if each.get("gain", {}).get("choice")]
    holds = sum(each["gain"]["low"] <= each["source"] - each["error"] <= each["gain"]["high"] for each in changed)
    cells = [f"{fmean(each[key] for each in trials):.1f}" for key in ("source", "error")]
    cells += [f"{max(each['error'] - each['source'] for each in trials):+.1f}", f"{holds} of {len(changed)}"]
    cells += [f"{min(each['stay'] for each in trials):.1f}" if "stay" in trials[0] else ""]
    return f"| {title} | {count} | {way} | {' | '.join(cells)} | {fmean(each['passes'] for each in trials):.1f} |"


def main(
    args: streams.Choice, *, labels: str = "32", ways: str = "picked", front: str = "auto", lr: float = 1e-4
) -> None:
    """The error of `few-labels`. --ways are among picked, random and fine-tuned; --lr is that of fine-tuning.

    With --calibrate, it gets 128 clean images, and is checked on 128 others. After a change of code, give a new --out.
    """
    print("| Stream | Labels | Way | `source` | Error | Worst harm | Interval holds | Least that stay | Time |")
    print("|---|--:|---|--:|--:|--:|--:|--:|--:|")
    args.out.mkdir(parents=True, exist_ok=True)
    every: dict[tuple[int, str], list[dict[str, Any]]] = {}
    counts = [int(count) for count in labels.split(",")]
    for name in args.names("real"):
        for (title, model, data), count, way in product(domains(args, name), counts, ways.split(",")):
            trials = []
            for seed in args.seed_list:
                setting = lr if way == "fine-tuned" else f"{front} {args.calibrate}"
                file = args.out / f"{title} {args.tuning} {args.limit} {count} {way} {setting} {seed}.json"
                if not file.exists():
                    file.write_text(json.dumps(trial(model, data, count, way, seed, lr, front)))
                trials.append(json.loads(file.read_text()))
            every.setdefault((count, way), []).extend(trials)
            print(row(title, count, way, trials), flush=True)
    for (count, way), trials in every.items():
        print(row("**All**", count, way, trials))
    print("\nThe time is that of picking and learning, over that of passing the first half through the model.")
