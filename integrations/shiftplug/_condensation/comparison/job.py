"""One comparison: everything is checked, and then each set is made and scored."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shiftplug._condensation.comparison import providers
from shiftplug._condensation.comparison.kept_sets import KeptSets
from shiftplug._condensation.comparison.makers import SetMaker
from shiftplug._condensation.comparison.out_folder import results_path
from shiftplug._condensation.provide import check_class_sizes
from shiftplug._condensation.scoring.cautions import warn_if_near_chance
from shiftplug._condensation.scoring.pretrained.features import BackboneImages, FeatureCache
from shiftplug._condensation.scoring.pretrained.recipe import Recipe
from shiftplug._condensation.scoring.pretrained.runs import BackboneRun, Scorer, backbones_on
from shiftplug._condensation.scoring.test_set import unseen
from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._core.errors import ShiftplugError, whole_number
from shiftplug._core.files import PathLike, write_atomically
from shiftplug._core.limits import check_ipc, check_memory, check_training_shape
from shiftplug._core.paths import short_path
from shiftplug._core.plugins.registry import Entry, registry
from shiftplug._core.provenance import FULL_DATA
from shiftplug._core.runtime import Progress, ProgressBar, no_progress
from shiftplug._data.image_set import ImageSet
from shiftplug._data.layouts.holdout import hashed
from shiftplug._reports.own_files import check_outside_data
from shiftplug._reports.results import Score, results_json
from shiftplug._reports.run_cache import RunCache
from shiftplug._reports.score_groups import each_once, pooled
from shiftplug._reports.set_comparison.records import SetRow
from shiftplug._reports.set_comparison.result import SetComparison, sections
from shiftplug._reports.set_comparison.verdict import choose


@dataclass(frozen=True, kw_only=True)
class Settings:
    """`compare` explains each."""

    ipcs: Sequence[int]
    provider: Entry
    options: Mapping[str, Any]
    backbone: Any
    loading: Mapping[str, Any]  # the backbone's checkpoint, mean, std and size
    score_on: Any
    recipe: Recipe
    draws: int
    seeds: int
    keep_small_classes: bool
    limit: int | None
    seed: int
    device: str | torch.device | None
    out: PathLike | None


class ComparisonJob:
    """Whatever is wrong is refused as this is made. Every image is read for that, but none is embedded."""

    def __init__(self, train: ImageSet, test: ImageSet, settings: Settings) -> None:
        self.settings, provider = settings, settings.provider
        self.ipcs = sorted({check_ipc(ipc) for ipc in settings.ipcs})
        if not self.ipcs:
            raise ShiftplugError("ipc takes one number or more")
        seed = whole_number("seed", settings.seed, least=0)
        self.draws = range(seed, seed + whole_number("draws", settings.draws))
        self.seeds = range(seed, seed + whole_number("seeds", settings.seeds))
        central = registry().select("provider", f"{providers.OWNER}:{providers.CENTRAL}")
        self.provided = [(central, {}), (provider, providers.checked_options(provider, settings.options))]
        provider.load()
        check_class_sizes(train, self.ipcs[-1], settings.keep_small_classes)
        present, train = train.labels.unique(), hashed(train)
        test = unseen(test, [train], settings.limit, seed)
        out = None if settings.out is None else Path(settings.out).expanduser()
        if out is not None:
            check_outside_data(out, [train.origin["source"], test.origin["source"]])
            if out.exists() and not out.is_dir():
                raise ShiftplugError(f"out takes a folder, and {out} is a file")

        matched = backbones_on(settings.device, settings.backbone, settings.loading)
        if provider.owner == providers.OWNER and providers.condenses_for_backbone(provider):
            for backbone in matched:
                backbone.require_gradients(provider.name, "a --provider that selects real images")
        scored, *others = matched[:1]
        if settings.score_on is not None:
            scored, *others = backbones_on(settings.device, settings.score_on, {})
        if others:
            raise ShiftplugError("a comparison is scored on one backbone; run it again, with the same out, for another")
        self.scorer = Scorer(scored, settings.recipe, test, seed)
        self.caches = [self.scorer.cache if each is scored else FeatureCache(each) for each in matched]
        self.train = BackboneImages(train, matched)

        shape = max((3, *(each.preprocessing.size or self.train.sides)) for each in matched)
        check_training_shape(shape, train.origin["source"])
        check_memory((len(present) * self.ipcs[-1], *shape), "the largest set", "lower ipc, or give a smaller size")
        files = 2 * len(self.seeds) + len(self.draws) * (out is not None) + 3  # a checkpoint is as large as three
        self.kept = KeptSets(out, files * len(present) * sum(self.ipcs) * 4 * torch.Size(shape).numel())
        self.finished = RunCache()

        own = self.train if matched == [scored] else BackboneImages(train, [scored])
        self.whole = self.scorer.plan_on(train, own)

    def run(self, bar: ProgressBar, progress: Progress) -> SetComparison:
        """`bar` shows each piece of work, and `progress` counts the sets that have been scored."""
        maker, scores = SetMaker(self.train, self.caches, self.kept, bar), list[Score]()
        total = 1 + len(self.ipcs) * (len(self.draws) + len(self.provided) * len(self.seeds))

        def scored(run: BackboneRun, name: str) -> Tensor:
            right = self._answers(run, partial(bar, f"Scoring {name}"))
            scores.append(run.score_of(right))
            progress(len(scores), total)
            return right[0]

        scored(self.whole, "all the data")
        whole, rows, choices = self._row(scores, FULL_DATA, None), [], []
        for ipc in self.ipcs:
            makers: dict[str, Callable[[int], CondensedSet]] = {providers.RANDOM: partial(maker.drawn, ipc)}
            makers |= {entry.name: partial(maker.provided, entry, options, ipc) for entry, options in self.provided}
            shares = {}
            for name, make in makers.items():
                first, answers = len(scores), {}
                for seed in self.draws if name == providers.RANDOM else self.seeds:
                    run = self.scorer.plan(make(seed))
                    answers[run.record["sha256"]] = scored(run, f"{name}, ipc {ipc}, seed {seed}")
                rows.append(self._row(scores[first:], name, ipc))
                shares[name] = torch.stack(list(answers.values())).double().mean(0).numpy()
            choices.append(choose(ipc, shares, self.settings.provider.name))

        found = SetComparison(title=self._title(), rows=[*rows, whole], choices=choices, scores=scores)
        if self.kept.out is not None:
            write_atomically(results_path(self.kept.out, scores), results_json(**sections(found)).encode())
        return found

    def close(self) -> None:
        """The results have been given, so what was kept against an interruption can go."""
        self.kept.close()
        self.finished.close()

    def _answers(self, run: BackboneRun, bar: Callable[[], Any]) -> Tensor:
        """A fine-tune's are kept. A probe's take only a moment, once the features are cached."""
        key = run.inputs
        if (kept := self.finished.find(key)) is not None:
            return torch.tensor(kept.provenance["answers"], dtype=torch.bool)
        slow = run.is_real or self.settings.recipe.fine_tunes
        with bar() as progress:
            right = run.answers(progress if slow else no_progress)
        if self.settings.recipe.fine_tunes:
            score = run.score_of(right)
            self.finished.keep(key, replace(score, provenance=score.provenance | {"answers": right.int().tolist()}))
        return right

    def _row(self, scores: Sequence[Score], provider: str, ipc: int | None) -> SetRow:
        joined, made = pooled(each_once(scores)), [score.provenance["set"] for score in scores]
        name = "all the data" if ipc is None else f"{provider} at ipc {ipc}"
        warn_if_near_chance({"file": name}, joined.arch, joined.accuracy, self.whole.class_count, advise=False)
        return SetRow(
            provider=provider,
            ipc=ipc,
            images=made[0]["images"],
            accuracy=joined.accuracy,
            std=joined.std,
            sets=len(joined.accuracies),
            over="draws" if provider == providers.RANDOM else "seeds",
            seconds=None if ipc is None else statistics.fmean(each["seconds"] for each in made),
        )

    def _title(self) -> str:
        scorer, origin = self.scorer, self.scorer.test.source.origin
        training = f"Fine-tune ({scorer.recipe.steps} steps) of" if scorer.recipe.fine_tunes else "Linear probe on"
        matched = [cache.backbone for cache in self.caches]
        names = " and ".join(short_path(backbone.name) for backbone in matched)
        made_for = "" if matched == [scorer.backbone] else f", with sets made for {names}"
        tested = f"{len(scorer.test):,} {'held-out ' if 'holdout' in origin else ''}images"
        backbone, data = short_path(scorer.backbone.name), short_path(origin["source"])
        return f"{training} {backbone}{made_for}, tested on {tested} of {data}"
