"""Online error: each batch is predicted once, in order, and nothing is reset between domains."""

import hashlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from shiftplug._errors import ShiftplugError, whole_number
from shiftplug._method import Method
from shiftplug._records import environment, plain
from shiftplug._runtime import Progress, choose_device, no_progress, seeded
from shiftplug.data._wrap import Data
from shiftplug.evaluation._results import Report
from shiftplug.evaluation._stream import Domain, device_of, open_stream
from shiftplug.toolkit import choose_preset

_BATCH_SIZES = {"cifar": 200, "imagenet": 64}  # the field's


def evaluate(
    method: Method,
    domains: Mapping[str, Data],
    *,
    batch_size: int | None = None,
    limit: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: Progress | None = None,
) -> Report:
    """Play `domains` to `method`, which goes on from its present state and is left adapted.

    `limit` keeps that many images of each domain, and `seed` shuffles those that need it. `batch_size` is 200
    for small images and 64 for large. The method stays on its own device unless `device` is given.
    """
    return compare([method], domains, batch_size=batch_size, limit=limit, seed=seed, device=device, progress=progress)[
        0
    ]


def compare(
    methods: Sequence[Method],
    domains: Mapping[str, Data],
    *,
    batch_size: int | None = None,
    limit: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: Progress | None = None,
) -> list[Report]:
    """`evaluate` for several methods on one model, on the same batches. All are checked before any is run."""
    batch_size = None if batch_size is None else whole_number("batch size", batch_size)
    limit = None if limit is None else whole_number("limit", limit)
    seed = whole_number("seed", seed, least=0)
    for method in methods:
        if not (isinstance(method, torch.nn.Module) and hasattr(method, "predict")):
            raise ShiftplugError("evaluate takes a method; for a plain model, use adapt('source', model)")
        if device is not None:
            method.to(choose_device(device))
    stream = open_stream(methods, domains, limit, seed)
    with seeded(seed):
        channels, height, width = stream[0].data[0][0].shape
    batch_size = batch_size or _BATCH_SIZES[choose_preset((channels, height, width))]

    total = len(methods) * sum(math.ceil(len(domain.rows) / batch_size) for domain in stream)
    done, report = itertools.count(1), progress or no_progress
    protocol = {"name": "continual", "batch_size": batch_size, "limit": limit, "seed": seed}
    return [_play(method, stream, protocol, lambda: report(next(done), total)) for method in methods]


def _play(method: Method, stream: Sequence[Domain], protocol: dict[str, Any], tick: Callable[[], None]) -> Report:
    device = device_of(method)
    protocol = protocol | {"earlier_batches": getattr(method, "batches", None)}
    errors, records, seconds = {}, {}, 0.0
    for index, domain in enumerate(stream):
        wrong, digest = 0, hashlib.sha256()
        with seeded(protocol["seed"], 1, index):  # a user's Dataset may draw random numbers
            for images, labels in domain.batches(protocol["batch_size"]):
                digest.update(images.numpy().tobytes())
                started = time.perf_counter()
                logits = method(images.to(device)).detach().cpu()
                seconds += time.perf_counter() - started
                if logits.isnan().any():
                    raise ShiftplugError(f"the model's output is NaN in {domain.name!r}; check its weights")
                wrong += int((logits.argmax(dim=1) != labels).sum())
                tick()
        digest.update(domain.data.labels[domain.rows].numpy().tobytes())
        errors[domain.name] = 100 * wrong / len(domain.rows)
        records[domain.name] = domain.data.origin | {"sha256": digest.hexdigest()}

    made_by = getattr(method, "provenance", {"method": type(method).__name__})
    return Report(
        method=made_by["method"],
        mean_error=statistics.fmean(errors.values()),
        errors=errors,
        images={domain.name: len(domain.rows) for domain in stream},
        seconds=round(seconds, 3),
        provenance=plain(made_by | {"data": records, "protocol": protocol} | environment(device)),
    )
