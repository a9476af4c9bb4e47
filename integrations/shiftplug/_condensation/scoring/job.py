"""The job of `shiftplug score`: sets come from files, and a finished run is not repeated after a stop."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from shiftplug._condensation.scoring.cautions import warn_if_near_chance
from shiftplug._condensation.scoring.pretrained.runs import BackboneRun
from shiftplug._condensation.scoring.runs import ScoringRun, SetTrainer
from shiftplug._condensation.scoring.test_set import Trained, are_too_many, as_split_for
from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._condensation.sets.files import ChannelValues, read_sets
from shiftplug._core.runtime import ProgressBar
from shiftplug._data.image_set import ImageSet
from shiftplug._data.layouts.holdout import Holdout, hashed
from shiftplug._data.load import has_test_split, load_data
from shiftplug._data.parts import ReadOptions
from shiftplug._data.readers.named import NAMED_SETS
from shiftplug._reports.results import Score
from shiftplug._reports.run_cache import RunCache


def sets_in(files: Sequence[Path], mean: ChannelValues, std: ChannelValues, data: str) -> Iterator[CondensedSet | Path]:
    """Every set in `files`. One whose normalisation is neither recorded nor given gets that of the named `data`.

    A folder of class folders is given as it is, since how its images are read depends on the network.
    """
    for file in files:
        if any(file.expanduser().glob("*/")):
            yield file
            continue
        for small in read_sets(CondensedSet, file, mean, std, NAMED_SETS.get(data, (None, None, None))[1:]):
            small.provenance["file"] = str(file)
            yield small


def real_images(
    sets: Sequence[CondensedSet | Path], data: str, reading: Mapping[str, Any], loading: Mapping[str, Any], train: bool
) -> dict[str, ImageSet]:
    """The test split, and the training split if `train`. Data that has none is split as it was to make the sets."""
    splits, trained = ("test", "train")[: 1 + train], list(map(Trained.of, sets))
    shares: set[Any] = {each.origin.get("holdout") for each in trained}
    if (
        reading["holdout"] is None
        and shares
        and None not in shares
        and not has_test_split(data, ReadOptions(**reading))
    ):
        whole = hashed(load_data(data, split="train", **reading, **loading))
        if any(are_too_many(each.seen(whole, whole)) for each in trained):  # or else they are other images altogether
            return {split: as_split_for(sets, Holdout(whole, min(shares), test=split == "test")) for split in splits}
    return {split: as_split_for(sets, load_data(data, split=split, **reading, **loading)) for split in splits}


def run_all(
    runs: Sequence[ScoringRun | BackboneRun], finished: RunCache, bar: ProgressBar
) -> Iterator[tuple[str, Score, bool]]:
    """Each run's name, its score, and whether that came from the cache."""
    on_sets = (run for run in runs if isinstance(run, ScoringRun) and isinstance(run.trainer, SetTrainer))
    if len({run.config.recipe.augment for run in on_sets}) > 1:
        warnings.warn("the sets are scored with different augmentations; --augment gives them one", stacklevel=1)
    for run in runs:
        name = f"{run.record.get('file', 'the whole set')} on {run.network}"
        if (score := (cached := finished.find(run.key))) is None:
            with bar(f"Scoring {name}") as progress:
                finished.keep(run.key, score := run.score(progress))
        warn_if_near_chance(run.record, run.network, score.accuracy, run.class_count)
        yield name, score, cached is not None
