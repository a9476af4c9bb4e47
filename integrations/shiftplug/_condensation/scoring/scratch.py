"""Scoring from scratch: fresh networks are trained on a set, or on all the real data."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shiftplug._condensation.class_images import ClassImages, training_shape
from shiftplug._condensation.networks.architectures import Arch, check_arch, network_factory, with_three_blocks
from shiftplug._condensation.networks.augment import may_flip
from shiftplug._condensation.networks.backprop import Backprop
from shiftplug._condensation.scoring.data import (
    TestSet,
    TrainingData,
    full_data_record,
    read_like_set,
    set_record,
    unseen,
)
from shiftplug._condensation.scoring.run import ScoringRun, set_name
from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._condensation.sets.files import predates_image_hashes
from shiftplug._condensation.sets.transforms import denormalize, normalize, pack
from shiftplug._condensation.settings import ScoreSettings
from shiftplug._condensation.teacher import Teacher
from shiftplug._condensation.training import (
    Advance,
    Recipe,
    Training,
    cached_convnet,
    check_trained,
    check_training,
    recipe_for_all,
    recipe_of,
    train_on_all,
    train_step,
    with_flip,
)
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.fingerprints import content_fingerprint, key_digest
from shiftplug._core.limits import check_training_shape
from shiftplug._core.provenance import SetRecord
from shiftplug._core.random_state import seeded
from shiftplug._core.records import fingerprint, json_safe
from shiftplug._core.runtime import choose_device
from shiftplug._data.class_matching import as_outputs, has_words
from shiftplug._data.disk_array import in_pieces, piece_rows
from shiftplug._data.image_set import ImageSet, as_float
from shiftplug._models.classifier import model_fingerprint


class RandomImages:
    """Real images, treated as a set's are. What the set scores above them is the gain of its images alone."""

    def __init__(self, real: ImageSet, shape: tuple[int, ...], resized: bool) -> None:
        self.real, self.data = real, ClassImages(read_like_set(real, shape, resized, "those to draw at random"))
        self.record = real.origin | {"images": len(real), "sha256": self.data.sha256}

    def classes_of(self, small: CondensedSet) -> list[int]:
        """For each class that `small` has, its number in the real data."""
        present = small.labels.unique().tolist()
        outputs = as_outputs(self.real.labels.unique(), self.real.classes, small.classes, present).tolist()
        if missing := [small.classes[label] for place, label in enumerate(present) if place not in outputs]:
            raise ShiftplugError(f"the images to draw at random have none of the set's class {missing[0]!r}")
        return [outputs.index(place) for place in range(len(present))]

    def draw(self, small: CondensedSet, soft: bool, seed: int, index: int, device: torch.device) -> CondensedSet:
        """As many images of each class as `small` has, with its packing, whitening and settings.

        `soft` labels are the predictions of a ConvNet that is trained on all the data, as in DD-Ranking.
        """
        classes, present = self.classes_of(small), small.labels.unique()
        images = torch.empty_like(small.images)
        with seeded(seed, 2, index):
            for label, own in zip(present, classes, strict=True):
                count = int((small.labels == label).sum())
                drawn = self.data.sample(own, count)
                images[small.labels == label] = drawn[torch.arange(count) % len(drawn)]
        soft_labels = None
        if soft:
            teacher, _ = cached_convnet(self.data.to(device), recipe_for_all(self.data), seed, device, lambda _: None)
            logits = Backprop().logits(teacher, normalize(images, self.data.mean, self.data.std).to(device)).cpu()
            soft_labels = torch.zeros(len(small), len(small.classes))
            soft_labels[:, present] = logits[:, classes].softmax(1)
        slots = pack(images, sharp=small.whitening is not None) if small.packed else images
        kept = {name: getattr(small, name) for name in ("classes", "mean", "std", "provenance", "packed", "whitening")}
        return CondensedSet(slots, small.slot_labels, **kept, soft_labels=soft_labels)


class ScratchRun(ScoringRun):
    """Its steps are a set's epochs, or the batches of all the data; and then pieces of the test images."""

    kind = "arch"

    def __init__(
        self,
        data: CondensedSet | ClassImages,
        record: SetRecord,
        recipe: Recipe,
        test: TestSet,
        expected: Tensor,
        random: RandomImages | None,
        teacher: Teacher | None,
        arch: Arch,
        settings: ScoreSettings,
    ) -> None:
        self.data, self.record, self.recipe, self.test, self.expected = data, record, recipe, test, expected
        self.random, self.teacher = random, teacher
        self.arch, self.network, self.amp = arch, json_safe(arch), settings.amp
        self.networks, self.seed, self.device = settings.networks, int(settings.seed), choose_device(settings.device)
        self.protocol = recipe.record | ({"amp": True} if self.amp else {})
        if teacher:
            name = f"{teacher.record['spec']} ({key_digest([teacher.record, teacher.outputs])[:8]})"
            self.protocol |= {"soft_labels": True, "teacher": name}
        if isinstance(data, CondensedSet):
            self.class_count, steps = record["classes"], recipe.epochs
        else:
            self.class_count, steps = len(data), recipe.steps(sum(data.counts))
        channels, height, width = shape = test.stored.shape[1:]
        self.fresh = network_factory(arch, (channels, height, width), self.class_count)
        self.steps = self.networks * (2 if random else 1) * (steps + len(test.rows.split(piece_rows(shape))))

    def describe(self) -> dict[str, Any]:
        sha256 = fingerprint(chain(in_pieces(self.test.stored, self.test.rows), [self.expected]))
        record: dict[str, Any] = {
            "data": self.test.real.origin | {"images": len(self.expected), "sha256": sha256},
            "preprocessing": {"mean": self.data.mean, "std": self.data.std},
        }
        if (code := content_fingerprint(self.arch)) != self.network:  # the user's own
            record["network_code"] = code
        if self.teacher:
            record["teacher"] = {**self.teacher.record, "outputs": self.teacher.outputs}
        return record | ({"random_from": self.random.record} if self.random else {})

    @property
    def key(self) -> object:
        with seeded(0):
            network = self.fresh()
        teacher = self.teacher and model_fingerprint(self.teacher.model)
        return [self.provenance, self.arch, content_fingerprint(network), self.protocol, self.networks, teacher]

    def predictions(self, advance: Advance) -> Iterator[Tensor]:
        for index in range(self.networks):
            if isinstance(self.data, CondensedSet):
                yield self._on_set(self.data, index, advance)
            else:
                yield self._on_all(self.data.to(self.device), index, advance)
        if self.random and isinstance(self.data, CondensedSet):
            for index in range(self.networks):  # each gets its own draw, since draws differ more than networks do
                soft = self.recipe.soft_labels and not self.teacher
                drawn = self.random.draw(self.data, soft, self.seed, index, self.device)
                yield self._on_set(drawn, index, advance)

    def _on_set(self, small: CondensedSet, index: int, advance: Advance) -> Tensor:
        small, recipe, teacher = _without_absent_classes(small), self.recipe, self.teacher
        if teacher and recipe.augment == "none":  # every epoch would get the same labels
            small.soft_labels = teacher(small.images).softmax(1)
            recipe, teacher = replace(recipe, soft_labels=True), None
        training, seen = Training._with_recipe(small, recipe), 0
        with seeded(self.seed, 1, index, device=self.device):
            network = self.fresh().to(self.device).train()
            optimizer, schedule = training.optimizer(network)
            for inputs, targets in training.batches(network):
                if teacher:
                    plain = small.whitening.invert(inputs) if small.whitening and recipe.whitening else inputs
                    targets = teacher(denormalize(plain, small.mean, small.std)).softmax(1)
                train_step(network, optimizer, inputs, targets, Backprop(amp=self.amp))
                schedule.step()
                if (seen := seen + len(inputs)) % len(small) == 0:
                    advance(1)
        check_trained(network, f"{self.network} on the set")
        return self._predict(network, training.preprocess, advance)

    def _on_all(self, data: ClassImages, index: int, advance: Advance) -> Tensor:
        network: nn.Module
        if (self.arch, self.recipe.augment, self.amp, index) == ("convnet", "none", False, 0):  # as the coresets use
            network, _ = cached_convnet(data, self.recipe, self.seed, self.device, advance)
        else:
            with seeded(self.seed, 1, index):
                network = self.fresh().to(self.device)
            train_on_all(network, data, self.recipe, (self.seed, 1, index), advance, amp=self.amp)
        return self._predict(network, partial(normalize, mean=data.mean, std=data.std), advance)

    def _predict(self, network: nn.Module, preprocess: Callable[[Tensor], Tensor], advance: Advance) -> Tensor:
        predicted = []
        for piece in in_pieces(self.test.stored, self.test.rows):
            predicted.append(Backprop().logits(network.eval(), preprocess(as_float(piece.to(self.device)))).argmax(1))
            advance(1)
        return torch.cat(predicted).cpu()


def _without_absent_classes(small: CondensedSet) -> CondensedSet:
    """The network has an output only for each class that the set has images of."""
    small = copy.copy(small)
    present, small.labels = small.labels.unique(return_inverse=True)
    small.classes = [small.classes[label] for label in present]
    if small.soft_labels is not None:
        small.soft_labels = F.normalize(small.soft_labels[:, present], p=1)
    return small


def _class_names(small: CondensedSet, test: ImageSet) -> tuple[str, ...]:
    """Of the classes that it has images of. A set whose classes are only numbers stands for those of the test."""
    is_numbered = not has_words(small.classes) and has_words(test.classes) and len(small.classes) == len(test.classes)
    return tuple((test.classes if is_numbered else small.classes)[label] for label in small.labels.unique())


def plan_from_scratch(
    sets: Sequence[TrainingData], test: ImageSet, settings: ScoreSettings, random_from: ImageSet | None
) -> Iterator[ScratchRun]:
    """A run of each set on each architecture."""
    for arch in settings.arch:
        check_arch(arch)
    check_training(settings.protocol, settings.augment)
    for each in sets:
        if each.record is None:  # before every image is read
            training_shape(each.images)
    test = unseen(test, [*sets, *([] if random_from is None else [random_from])], settings.limit, settings.seed)
    decoded_test = cache(partial(TestSet, test, seed=settings.seed))
    decoded_random = None if random_from is None else cache(partial(RandomImages, random_from))
    taught = cache(partial(Teacher, settings.teacher))

    for found in (each.load(test.classes) for each in sets):
        data: CondensedSet | ClassImages
        is_old = isinstance(found, CondensedSet) and predates_image_hashes(found.provenance)
        if isinstance(found, CondensedSet):
            data, record, shape = found, set_record(found), tuple(found.images.shape[1:])
            recipe = recipe_of(found, settings.protocol, settings.augment, settings.epochs, test.origin["source"])
        else:
            data = ClassImages(found)
            record, shape = full_data_record(found, data.sha256), data.shape
            augment = with_flip(settings.augment or "none", may_flip(found.classes))
            recipe = recipe_for_all(data, settings.whole_epochs, augment)
        check_training_shape(shape, "the set")
        resized = "size" in record.get("data", {}) or "backbones" in record
        images, random, teacher = decoded_test(shape, resized), None, None
        expected = as_outputs(test.labels, test.classes, found.classes, found.labels.unique().tolist())
        if specs := [each["spec"] for each in record.get("backbones", [])]:
            warnings.warn(
                f"{set_name(record)} was made for a pretrained model, but is scored on a network trained from scratch, "
                f"which is slow and scores far lower; give --backbone {specs[0]} (backbone= in Python)",
                stacklevel=1,
            )
        if decoded_random and isinstance(found, CondensedSet):
            random = decoded_random(shape, resized)
            random.classes_of(found)
        if settings.teacher is not None:
            if isinstance(found, CondensedSet):
                teacher = taught(_class_names(found, test), shape, choose_device(settings.device))
            elif len(sets) == 1:
                raise ShiftplugError("a teacher labels a set, and a whole data set keeps its labels; give a set")
        for arch in settings.arch:
            own = with_three_blocks(arch, shape) if is_old else arch
            yield ScratchRun(data, record, recipe, images, expected, random, teacher, own, settings)
