"""What a method keeps of its accuracy when it is deployed: behind `Live`, and frozen."""

import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

import shiftplug
from benchmarks.few_labels import percent, predictions
from benchmarks.streams import STREAMS, load_domains, load_model


def frames_of(root: Path, name: str, limit: int | None, passes: int) -> tuple[list[Tensor], Tensor, Tensor]:
    """Batches of one, their labels, and which of them are in the second half of a domain."""
    frames, labels, settled = [], [], []
    for images, truth in load_domains(root, replace(STREAMS[name], limit=limit or STREAMS[name].limit)).values():
        frames += (images / 255 if images.dtype == torch.uint8 else images).split(1) * passes
        labels.append(truth.repeat(passes))
        settled.append(torch.arange(passes * len(truth)) >= passes * len(truth) // 2)
    return frames, torch.cat(labels), torch.cat(settled)


@torch.no_grad()
def paced(answer: Callable[[Tensor], Tensor], frames: Sequence[Tensor], period: float) -> tuple[Tensor, Tensor]:
    """Each frame's seconds and prediction."""
    seconds, labels = [], []
    for frame in frames:
        started = time.perf_counter()
        logits = answer(frame)
        seconds.append(time.perf_counter() - started)
        labels.append(int(logits.argmax()))
        time.sleep(max(period - seconds[-1], 0))
    return torch.tensor(seconds), torch.tensor(labels)


def live(root: Path, name: str, *, limit: int | None = None, passes: int = 1, load: float = 0.25) -> None:
    """`Live` beside the plain model and the ordinary `vdp-plus`, on a classifier's stream of single frames.

    Their rate keeps the plain model busy for --load of the time. Errors are of each domain's second half.
    """
    model = load_model(root, STREAMS[name].model)
    frames, labels, settled = frames_of(root, name, limit, passes)
    period = float(paced(model, frames[:50], 0)[0].median()) / load
    plain = paced(model, frames[:200], period)[0].median()
    runs = {"ordinary": paced(shiftplug.adapt("vdp-plus", model), frames, 0)}
    method = shiftplug.adapt("vdp-plus", model)
    with tempfile.TemporaryDirectory() as folder, shiftplug.Live(method, Path(folder, "s"), save_every=10) as served:
        runs["Live"] = paced(served, frames, period)
    source = predictions(model, torch.cat(frames)[settled])
    print(
        f"{name}: {len(frames):,} frames at {1 / period:.0f} a second; the model takes {1000 * plain:.2f} ms, and errs "
        f"on {(source != labels[settled]).float().mean():.1%}; Live learned from {served.learned / served.frames:.0%}"
    )
    for label, (seconds, predicted) in runs.items():
        median, p99, worst = (seconds[1:] / plain).quantile(torch.tensor([0.5, 0.99, 1])).tolist()
        error = (predicted != labels)[settled].float().mean()
        print(f"  {label}: median {median:.2f}, p99 {p99:.2f}, worst {worst:.1f} times that; settled error {error:.1%}")


def frozen(root: Path) -> None:
    """The error of `vdp-plus`, live and frozen, on 400 new images of each reference domain after it has met 600."""
    model, domains = load_model(root, "resnet20"), load_domains(root, replace(STREAMS["reference"], limit=1000))
    method, live_errors = shiftplug.adapt("vdp-plus", model), {}
    for name, (images, labels) in domains.items():
        for batch in images[:600].split(200):
            method(batch)
        live_errors[name] = percent(predictions(method.predict, images[600:]) != labels[600:])
    module = method.freeze()
    for name, (images, labels) in domains.items():
        error = percent(predictions(module, images[600:]) != labels[600:])
        print(f"{name:22} live {live_errors[name]:5.1f}  frozen {error:5.1f}")
    data = shiftplug.load_data(root / "cifar10", split="test")
    images, labels = data.batch(last := torch.arange(len(data))[-2000:]), data.labels[last]
    before, after = (percent(predictions(each, images) != labels) for each in (model, module))
    print(f"{'clean':22} model {before:4.1f}  frozen {after:5.1f}")
