"""`compare`: is condensing worth it, on this data and for this backbone?"""

import os
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import torch

from shiftplug._condensation.comparison.job import ComparisonJob, Settings
from shiftplug._condensation.comparison.providers import DEFAULT_BACKBONE, provider_to_compare
from shiftplug._condensation.comparison.splits import train_and_test
from shiftplug._condensation.scoring.pretrained.recipe import recipe_for
from shiftplug._core.files import PathLike
from shiftplug._core.runtime import Progress, no_progress
from shiftplug._data.datasets import Data
from shiftplug._data.preprocessing import Numbers, Size
from shiftplug._models.backbones.load import BackboneSpec
from shiftplug._reports.own_files import check_outside_data
from shiftplug._reports.set_comparison.result import SetComparison


def compare(
    data: Data | PathLike,
    test: Data | None = None,
    *,
    ipc: int | Iterable[int] = (1, 10),
    provider: str | None = None,
    options: Mapping[str, Any] | None = None,
    backbone: BackboneSpec | list[Any] = DEFAULT_BACKBONE,
    checkpoint: PathLike | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    size: Size | None = None,
    score_on: BackboneSpec | None = None,
    training: str = "probe",
    steps: int | None = None,
    draws: int = 5,
    seeds: int = 1,
    holdout: float | None = None,
    keep_small_classes: bool = False,
    limit: int | None = None,
    out: PathLike | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: Progress | None = None,
) -> SetComparison:
    """Make and score random sets, the most central images and a condensed set, beside training on all the data.

    After an interruption, the same call goes on from the sets that it had made.

    Args:
        data: A name or a path, as `load_data` takes it; a Dataset; or `(images, labels)`.
        test: A Dataset, or `(images, labels)`. Left out, the test split of `data`, or else images that are held out.
        ipc: Images per class: one number, or several.
        provider: The registered name of the one to compare. Left out, that which condenses for a backbone.
        options: The provider's own.
        backbone: The pretrained model that sets are made for, as `toolkit.load_backbone` takes it; or a list of them.
        checkpoint: A file of its weights.
        mean: What it subtracts from its input, in place of its library's value.
        std: What it then divides by.
        size: One side, or height and width, of its input.
        score_on: The pretrained model that is trained on each set. Left out, the first `backbone`.
        training: "probe" or "fine-tune", as in `score`.
        steps: Of the fine-tune. Left out, 40.
        draws: How many random sets to score at each size.
        seeds: How many sets each other provider makes at each size.
        holdout: The share of the images to hold out and test on. Left out, 0.2 if there are no test images.
        keep_small_classes: A class with fewer than `ipc` images keeps all its real ones. Left out, it is refused.
        limit: The most test images to use.
        out: A folder to keep the sets and `results.json` in. A later call uses the sets that it finds there.
        seed: The first seed. The same one gives the same result.
        device: Where to work. Left out, a CUDA GPU if there is one.
        progress: Called with the sets scored and the sets in all.

    Returns:
        A `SetComparison`, which prints as a table and a sentence that says which set to use.

    Example:
        >>> found = shiftplug.compare(train, test, ipc=[1, 2], backbone=tiny_backbone(), provider="herding", draws=2)
        >>> [(choice["ipc"], choice["use"]) for choice in found.choices]
        [(1, 'random'), (2, 'random')]
    """
    settings = Settings(
        ipcs=list(ipc) if isinstance(ipc, Iterable) else [ipc],
        provider=provider_to_compare(provider),
        options=options or {},
        backbone=backbone,
        loading={"checkpoint": checkpoint, "mean": mean, "std": std, "size": size},
        score_on=score_on,
        recipe=recipe_for(training, steps, 1),
        draws=draws,
        seeds=seeds,
        keep_small_classes=keep_small_classes,
        limit=limit,
        seed=seed,
        device=device,
        out=out,
    )
    if out is not None and isinstance(data, str | os.PathLike):
        check_outside_data(out, [data])
    job = ComparisonJob(*train_and_test(data, test, {"holdout": holdout}), settings)
    found = job.run(lambda _: nullcontext(no_progress), progress or no_progress)
    job.close()
    return found
