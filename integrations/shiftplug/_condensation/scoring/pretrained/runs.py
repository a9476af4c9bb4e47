"""The scoring of one set on one backbone, and the checks that come before it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from shiftplug._condensation.networks.augment import may_flip
from shiftplug._condensation.scoring.cautions import warn_unless_made_for_backbone
from shiftplug._condensation.scoring.pretrained.features import (
    Advance,
    BackboneImages,
    FeatureCache,
    counting,
    embedded,
    read_for,
)
from shiftplug._condensation.scoring.pretrained.recipe import Recipe
from shiftplug._condensation.scoring.pretrained.training import BATCH_SIZE, LEARNING_RATE, PROBE, fine_tune, fit_probe
from shiftplug._condensation.scoring.test_set import as_split_for, unseen
from shiftplug._condensation.scoring.training_sets import full_data_record, set_record, training_set
from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._core.errors import ShiftplugError, whole_number
from shiftplug._core.limits import check_memory
from shiftplug._core.provenance import SetRecord
from shiftplug._core.random_state import seeded
from shiftplug._core.records import environment, fingerprint, json_safe
from shiftplug._core.runtime import Progress, choose_device, explain_out_of_memory, gradients_enabled, without_autocast
from shiftplug._data.class_matching import as_outputs
from shiftplug._data.datasets import Data, as_classified
from shiftplug._data.image_set import ImageSet
from shiftplug._models.backbones.backbone import Backbone
from shiftplug._models.backbones.load import load_backbones
from shiftplug._reports.results import Score
from shiftplug._reports.score_groups import accuracy_statistics

LESS_MEMORY = "choose a smaller backbone or size, or another device"


class Scorer:
    """A backbone, on its device, with the recipe that it is trained by and the images that it is tested on."""

    def __init__(self, backbone: Backbone, recipe: Recipe, test: ImageSet, seed: int) -> None:
        self.backbone, self.recipe, self.seed = backbone, recipe, whole_number("seed", seed, least=0)
        if recipe.fine_tunes:
            backbone.require_gradients("a fine-tune", "the probe")
        self.cache = FeatureCache(backbone)
        self.test = BackboneImages(test, [backbone], self.seed)

    @property
    def protocol(self) -> dict[str, Any]:
        if not self.recipe.fine_tunes:
            return {"training": "probe", **PROBE}
        augment = "crop-flip" if may_flip(self.test.classes) else "crop"
        steps = {"steps": self.recipe.steps, "batch_size": BATCH_SIZE, "optimizer": "adam", "lr": LEARNING_RATE}
        return {"training": "fine-tune", **PROBE, "augment": augment, **steps}

    def plan(self, given: object) -> "BackboneRun":
        """`given` is a condensed set, a folder that one was exported to, or real data. Every image is read."""
        found = training_set(given, partial(read_for, [self.backbone]), self.test.classes)
        return self.plan_on(found, BackboneImages(as_classified(found), [self.backbone]))

    def plan_on(self, found: CondensedSet | ImageSet, images: BackboneImages) -> "BackboneRun":
        """`images` are those of `found`."""
        check_memory((len(images) + len(self.test), self.backbone.width), "the features", "use fewer images")
        present, outputs = images.labels.unique(return_inverse=True)
        if len(present) < 2:
            raise ShiftplugError("a probe needs two classes or more, and the set has one")
        expected = as_outputs(self.test.labels, self.test.classes, images.classes, present.tolist())
        if isinstance(found, CondensedSet):
            record = set_record(found)
            warn_unless_made_for_backbone(found, record, self.test.sides, self.backbone)
        else:
            record = full_data_record(images.source, images.sha256)
        return BackboneRun(self, record, images, outputs, expected, is_real=not isinstance(found, CondensedSet))


@dataclass(frozen=True)
class BackboneRun:
    """One set on one backbone, checked and ready to run. Its steps are images."""

    scorer: Scorer
    record: SetRecord
    images: BackboneImages
    outputs: Tensor  # the head's output for each of `images`
    expected: Tensor  # and for each test image
    is_real: bool  # the features of real data are cached

    @property
    def network(self) -> str:
        return self.scorer.backbone.name

    @property
    def class_count(self) -> int:
        return int(self.outputs.max()) + 1

    @property
    def steps(self) -> int:
        recipe = self.scorer.recipe
        return len(self.images) + recipe.networks * (recipe.steps * BATCH_SIZE + len(self.scorer.test))

    @cached_property
    def provenance(self) -> dict[str, Any]:
        scorer, test = self.scorer, self.scorer.test
        sha256 = fingerprint([torch.tensor(list(test.sha256.encode())), test.labels])
        data = test.source.origin | {"images": len(test), "sha256": sha256}
        record = {"set": self.record, "data": data, "backbone": scorer.backbone.record, "seed": scorer.seed}
        return json_safe(record | environment(scorer.backbone.device))

    @property
    def inputs(self) -> object:
        """All that the answers depend on."""
        scorer, labels = self.scorer, fingerprint([self.outputs, self.expected])
        how = [scorer.cache.identity, scorer.protocol, scorer.recipe.networks, scorer.seed]
        return [self.images.entry_hashes, scorer.test.entry_hashes, labels, how]

    @property
    def key(self) -> object:
        """All that the score depends on."""
        return [self.provenance, self.inputs]

    def score(self, progress: Progress) -> Score:
        return self.score_of(self.answers(progress))

    def score_of(self, right: Tensor) -> Score:
        """From what `answers` gave."""
        accuracies = [100 * int(row.sum()) / len(row) for row in right]
        return Score(
            arch=self.network,
            **accuracy_statistics(accuracies),
            protocol=self.scorer.protocol,
            provenance=self.provenance,
        )

    def answers(self, progress: Progress) -> Tensor:
        """Whether each network is right on each test image: (networks, images)."""
        advance = counting(progress, self.steps)
        with explain_out_of_memory(LESS_MEMORY), gradients_enabled(), without_autocast(self.scorer.backbone.device):
            return torch.stack([logits.argmax(1) == self.expected for logits in self._logits(advance)])

    def _logits(self, advance: Advance) -> list[Tensor]:
        scorer, backbone, recipe = self.scorer, self.scorer.backbone, self.scorer.recipe
        if self.is_real:
            features = scorer.cache.features(self.images, advance)
        else:
            features = embedded(backbone, self.images, torch.arange(len(self.images)), advance)
        probe = fit_probe(features, self.outputs)
        if not recipe.fine_tunes:
            return [probe(scorer.cache.features(scorer.test, advance)).detach()]
        found, flip = [], may_flip(scorer.test.classes)
        for index in range(recipe.networks):
            with seeded(scorer.seed, 1, index, device=backbone.device):
                tuned, head = fine_tune(backbone, probe, self.images, self.outputs, recipe.steps, flip, advance)
                entries = (embedded(tuned, scorer.test, places, advance) for places in scorer.test.entries)
                found.append(torch.cat([head(entry).detach() for entry in entries]))
        return found


def backbones_on(device: str | torch.device | None, specs: Any, loading: Mapping[str, Any]) -> list[Backbone]:
    """`loading` has the keywords of `load_backbones`."""
    on = choose_device(device)
    with explain_out_of_memory(LESS_MEMORY), without_autocast(on):
        if not (loaded := load_backbones(specs, **loading)):
            raise ShiftplugError("give one backbone or more, such as timm:resnet18.a1_in1k")
        return [backbone.on(on) for backbone in loaded]


def plan_on_backbones(
    sets: Sequence[object], test: Data, backbones: Sequence[Backbone], recipe: Recipe, limit: int | None, seed: int
) -> list[BackboneRun]:
    """A run of each set on each backbone. Whatever is wrong with any is refused here."""
    with explain_out_of_memory(LESS_MEMORY), seeded(whole_number("seed", seed, least=0), 0):
        real = unseen(as_classified(test), sets, limit, seed)  # a user's Dataset may draw random numbers
        scorers = [Scorer(backbone, recipe, real, seed) for backbone in backbones]
        return [scorer.plan(as_split_for(sets, given)) for given in sets for scorer in scorers]
