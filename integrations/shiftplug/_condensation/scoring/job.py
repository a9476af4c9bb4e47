"""The job of `shiftplug score`: sets come from files, and a finished run is not repeated after a stop."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from shiftplug._condensation.networks.architectures import check_arch
from shiftplug._condensation.scoring.score import plan
from shiftplug._condensation.scoring.test_set import are_too_many, as_split_for, seen_in
from shiftplug._condensation.scoring.training_data import TrainingData
from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._condensation.sets.files import ChannelValues, read_sets
from shiftplug._condensation.settings import ScoreSettings
from shiftplug._core.provenance import FULL_DATA
from shiftplug._core.runtime import ProgressBar
from shiftplug._data.image_set import ImageSet
from shiftplug._data.layouts.holdout import Holdout, hashed
from shiftplug._data.load import has_test_split, load_data
from shiftplug._data.parts import ReadOptions
from shiftplug._data.readers.named import NAMED_SETS
from shiftplug._reports.results import RunCache, Score


class ScoreJob:
    """Bad input is refused as this is made. `reading` has keywords of `load_data`."""

    def __init__(
        self,
        files: Sequence[Path],
        data: str,
        reading: Mapping[str, Any],
        settings: ScoreSettings,
        *,
        set_mean: ChannelValues,
        set_std: ChannelValues,
        whole: bool,
        whole_epochs: int | None,
        random: bool,
    ) -> None:
        for arch in settings.arch:  # before any download
            check_arch(arch)
        sets = [TrainingData.of(each) for file in files for each in _sets_in(file, set_mean, set_std, data)]
        self.real = _splits(["test", "train"] if whole or random else ["test"], sets, data, **reading)
        if whole:
            sets.append(TrainingData.of(self.real["train"]))
        epochs = whole_epochs or (None if files else settings.epochs)
        self.runs = plan(sets, self.real["test"], settings, self.real["train"] if random else None, epochs)
        self.finished = RunCache()

    def run(self, bar: ProgressBar) -> Iterator[tuple[str, Score, bool]]:
        """Each run's name, its score, and whether that came from the cache."""
        if len({run.protocol.get("augment") for run in self.runs if run.record.get("provider") != FULL_DATA}) > 1:
            warnings.warn("the sets are scored with different augmentations; --augment gives them one", stacklevel=1)
        for run in self.runs:
            name, key = f"{run.record.get('file', 'the whole set')} on {run.network}", [run.provenance, run.key]
            score: Any = self.finished.find(key)
            if not (is_cached := score is not None):
                with bar(f"Scoring {name}") as progress:
                    self.finished.keep(key, score := run.score(progress))
            run.warn_if_near_chance(score)
            yield name, score, is_cached

    def close(self) -> None:
        """Call it once the results are written."""
        self.finished.close()


def _sets_in(file: Path, mean: ChannelValues, std: ChannelValues, data: str) -> Sequence[CondensedSet | Path]:
    """A set whose normalisation is neither recorded nor given gets that of the named `data`."""
    if any(file.expanduser().glob("*/")):  # how a folder's images are read depends on the network
        return [file]
    sets = read_sets(CondensedSet, file, mean, std, NAMED_SETS.get(data, (None, None, None))[1:])
    for small in sets:
        small.provenance["file"] = str(file)
    return sets


def _splits(
    names: Sequence[str], sets: Sequence[TrainingData], data: str, root: Any = None, size: Any = None, **reading: Any
) -> dict[str, ImageSet]:
    """Data that has no test split is split as it was to make the sets."""
    shares: set[Any] = {each.origin.get("holdout") for each in sets}
    options = ReadOptions(**reading)
    if options.holdout is None and shares and None not in shares and not has_test_split(data, options):
        whole = hashed(load_data(data, split="train", root=root, size=size, **reading))
        if any(are_too_many(seen_in(each, whole, whole)) for each in sets):  # or else they are other images altogether
            return {name: as_split_for(sets, Holdout(whole, min(shares), test=name == "test")) for name in names}
    return {name: as_split_for(sets, load_data(data, split=name, root=root, size=size, **reading)) for name in names}
