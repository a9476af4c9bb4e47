"""The job of `shiftplug score`: sets come from files, and a finished run is not repeated after a stop."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from shiftplug._condensation.scoring.cautions import warn_if_near_chance
from shiftplug._condensation.scoring.pretrained.runs import BackboneRun
from shiftplug._condensation.scoring.runs import ScoringRun
from shiftplug._condensation.scoring.trainers import SetTrainer
from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._condensation.sets.files import ChannelValues, read_sets
from shiftplug._core.runtime import ProgressBar
from shiftplug._data.load import has_test_split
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


def holdout_of(sets: Sequence[CondensedSet | Path], data: str, options: Mapping[str, Any]) -> float | None:
    """The share that the sets left out of `data`, if it has no test split of its own. A folder does not say."""
    origins = [small.provenance.get("data", {}) for small in sets if isinstance(small, CondensedSet)]
    shares = {origin.get("holdout") for origin in origins}
    place = Path(data).expanduser().resolve()
    if len(shares) != 1 or None in shares or has_test_split(data, ReadOptions(**options)):
        return None
    return shares.pop() if all(Path(each["source"]).resolve().is_relative_to(place) for each in origins) else None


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
