"""Online error: each batch is predicted once, in order, and nothing is reset between domains."""

import hashlib
import itertools
import statistics
import time
from collections.abc import Mapping

import torch

from shiftplug._errors import ShiftplugError
from shiftplug._method import Method
from shiftplug._records import environment, plain
from shiftplug._runtime import Progress, choose_device, no_progress, seeded
from shiftplug.data._wrap import Data
from shiftplug.evaluation._results import Report
from shiftplug.evaluation._stream import Stream, device_of, open_stream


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
    if not (isinstance(method, torch.nn.Module) and hasattr(method, "predict")):
        raise ShiftplugError("evaluate takes a method; for a plain model, use adapt('source', model)")
    if device is not None:
        method.to(choose_device(device))
    stream = open_stream([method], domains, batch_size=batch_size, limit=limit, seed=seed)
    return play(method, stream, progress or no_progress)


def play(method: Method, stream: Stream, progress: Progress) -> Report:
    device = device_of(method)
    protocol = {"name": "continual", "batch_size": stream.batch_size, "limit": stream.limit, "seed": stream.seed}
    protocol["earlier_batches"] = getattr(method, "batches", None)
    done, total = itertools.count(1), sum(len(domain.batches) for domain in stream.domains)
    errors, counts, records, seconds = {}, {}, {}, 0.0
    for index, domain in enumerate(stream.domains):
        predictions, digest = [], hashlib.sha256()
        with seeded(stream.seed, 1, index):  # a user's Dataset may draw random numbers
            for rows in domain.batches:
                images = domain.data.batch(rows)
                digest.update(images.numpy().tobytes())
                started = time.perf_counter()
                logits = method(images.to(device)).detach().cpu()
                seconds += time.perf_counter() - started
                if logits.isnan().any():
                    raise ShiftplugError(f"the model's output is NaN in {domain.name!r}; check its weights")
                predictions.append(logits.argmax(dim=1))
                progress(next(done), total)
        labels = domain.data.labels[torch.cat(list(domain.batches))]
        digest.update(labels.numpy().tobytes())
        errors[domain.name] = 100 * int((torch.cat(predictions) != labels).sum()) / len(labels)
        counts[domain.name] = len(labels)
        records[domain.name] = domain.data.origin | {"sha256": digest.hexdigest()}

    made_by = getattr(method, "provenance", {"method": type(method).__name__})
    return Report(
        method=made_by["method"],
        mean_error=statistics.fmean(errors.values()),
        errors=errors,
        images=counts,
        seconds=round(seconds, 3),
        provenance=plain(made_by | {"data": records, "protocol": protocol} | environment(device)),
    )
