"""Turns domains into the stream that a method is played, and refuses beforehand what could not be played."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shiftplug._errors import ShiftplugError, brief, whole_number
from shiftplug._limits import check_memory
from shiftplug._method import Method
from shiftplug._runtime import Progress, seeded
from shiftplug.data._preprocessing import Preprocessing
from shiftplug.data._wrap import Data, as_image_set
from shiftplug.evaluation._protocols import Domain, Stretch, arrange, check_protocol
from shiftplug.models._classifier import Classifier
from shiftplug.toolkit import choose_preset

_BATCH_SIZES = {"cifar": 200, "imagenet": 64}  # the field's


@dataclass(frozen=True)
class Stream:
    domains: Sequence[Domain]
    stretches: Sequence[Stretch]
    samples: Mapping[str, Tensor]  # one image of each shape, under the first domain that has it
    protocol: str
    batch_size: int
    limit: int | None
    views: int
    seed: int

    @property
    def batches(self) -> int:
        return sum(-(-len(stretch.rows) // self.batch_size) for stretch in self.stretches)

    @property
    def rounds(self) -> int:
        return self.stretches[-1].round + 1

    def record(self) -> dict[str, Any]:
        settings = ("rounds", "batch_size", "limit", "views", "seed")
        return {"name": self.protocol} | {name: getattr(self, name) for name in settings}

    def cache(self, progress: Progress) -> None:
        """Regenerate now what has to be, so that no method is timed beside that work."""
        waiting = [domain for domain in _played(self.stretches) if not domain.data.cached(domain.rows)]
        for done, domain in enumerate(waiting):
            progress(done, len(waiting))
            domain.data.cache(domain.rows)
            progress(done + 1, len(waiting))


def _played(stretches: Sequence[Stretch]) -> list[Domain]:
    """Each domain at each of its severities, once."""
    return list({id(domain.data): domain for stretch in stretches for domain in stretch.domains}.values())


def device_of(method: Method) -> torch.device:
    return next((t.device for t in [*method.parameters(), *method.buffers()]), torch.device("cpu"))


def inspect(method: Method, images: Tensor) -> dict[str, Any]:
    """A method need not have `inspect`."""
    return method.inspect(images.to(device_of(method))) if hasattr(method, "inspect") else {}


def open_stream(
    method: Method,
    domains: Mapping[str, Data],
    *,
    protocol: str,
    rounds: int | None,
    batch_size: int | None,
    limit: int | None,
    views: int,
    seed: int,
) -> Stream:
    """The stream for `method`, and for any other on the same model that `try_on` passes."""
    rounds = check_protocol(protocol, rounds)
    batch_size = None if batch_size is None else whole_number("batch size", batch_size)
    limit = None if limit is None else whole_number("limit", limit)
    seed = whole_number("seed", seed, least=0)
    if whole_number("views", views) > 2:
        raise ShiftplugError(f"views must be 1, or 2 to average with the mirrored image, not {views}")
    if not isinstance(domains, Mapping) or not domains:
        raise ShiftplugError("domains must be a non-empty mapping from names to Datasets; see load_domains")
    classifiers = (module for module in method.modules() if isinstance(module, Classifier))
    wanted = next((classifier.preprocessing for classifier in classifiers), Preprocessing())

    opened: list[Domain] = []
    samples: dict[str, Tensor] = {}
    outputs = 0
    for name, data in domains.items():
        with seeded(seed, 0):  # alike for each, so that a domain's images do not depend on which others are played
            images = as_image_set(data).for_model(wanted)
            rows = images.order()[:limit]
            sample = images.batch(rows[:1])
        if all(sample.shape != other.shape for other in samples.values()):
            samples[str(name)], outputs = sample, try_on(method, {str(name): sample})
        images = images.labelled_for(outputs)
        if (highest := int(images.labels.max())) >= outputs:
            raise ShiftplugError(f"{name!r} has the label {highest}, but the model has only {outputs} classes")
        opened.append(Domain(str(name), images, rows))
    if protocol == "mixed" and len(samples) > 1:
        one, other = list(samples)[:2]
        raise ShiftplugError(f"{one!r} and {other!r} differ in image shape, so they cannot be mixed; give a size")

    with seeded(seed, 2):
        stretches = arrange(protocol, opened, rounds)
        for domain in _played(stretches):
            domain.data.check(domain.rows)
    _, channels, height, width = next(iter(samples.values())).shape
    batch_size = batch_size or _BATCH_SIZES[choose_preset((channels, height, width))]
    largest = min(batch_size, max(len(stretch.rows) for stretch in stretches)), max(map(torch.numel, samples.values()))
    check_memory(largest, f"a batch of {largest[0]:,} images", "lower the batch size, or give a smaller size")
    return Stream(opened, stretches, samples, protocol, batch_size, limit, views, seed)


def try_on(method: Method, samples: Mapping[str, Tensor]) -> int:
    """Try the method on each sample, without adapting, and count its classes."""
    for domain, sample in samples.items():
        try:
            with torch.no_grad():
                outputs: int = method.predict(sample.to(device_of(method))).shape[1]
        except ShiftplugError:
            raise
        except Exception as error:
            shape = " x ".join(map(str, sample.shape[1:]))
            raise ShiftplugError(f"the model cannot take the {shape} images of {domain!r}: {brief(error)}") from error
    return outputs
