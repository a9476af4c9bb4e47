"""Lightning: a DataModule that condenses once, and a module that adapts as it is tested."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

import shiftplug
from shiftplug._adaptation.evaluation.matching import model_classes
from shiftplug._adaptation.evaluation.metrics import coco_metric, require_packages
from shiftplug._adaptation.method import class_scores, is_method
from shiftplug._condensation.provide import RunBackbones, providing
from shiftplug._condensation.scoring.data import TestSet, unseen
from shiftplug._condensation.sets.condensed import write_set
from shiftplug._condensation.sets.transforms import normalize
from shiftplug._core.errors import ShiftplugError, whole_number
from shiftplug._core.files import PathLike, cache_folder, check_writable
from shiftplug._core.fingerprints import key_digest
from shiftplug._core.plugins.registry import registry
from shiftplug._core.random_state import seeded
from shiftplug._data.arrays import as_names
from shiftplug._data.class_lists import IGNORED
from shiftplug._data.class_matching import DataClasses, as_outputs, has_words, match_classes
from shiftplug._data.datasets import Data, as_classified, has_test_split
from shiftplug._data.image_set import ImageSet, as_float
from shiftplug._data.preprocessing import Size
from shiftplug._models.tasks import DETECTION, SEGMENTATION
from shiftplug.hosts._shared import extra

with extra("lightning"):
    from lightning.pytorch import LightningDataModule, LightningModule
    from torchmetrics.classification import MulticlassJaccardIndex

__all__ = ["AdaptingModule", "CondensedDataModule"]


class CondensedDataModule(LightningDataModule):
    """A DataModule that trains on a condensed set, and validates and tests on real images.

    The set is made once, and kept under `root` by the hash of the images and of all that makes it. An interrupted run
    resumes. Batches are float images (N, C, H, W), and labels.

    Args:
        data: A Dataset, `(images, labels)`, or what `load_data` reads.
        provider: A registered provider's name.
        ipc: Images per class.
        keep_small_classes: A class with fewer than `ipc` images keeps them all. Left out, it is refused.
        options: The provider's options.
        seed: The provider's seed.
        device: Where the provider works.
        val: Real images, given as `data` is. Left out, the test split of `data`, if it has one.
        test: Likewise.
        root: Where named data sets and the condensed set are kept.
        size: One side, or height and width, for images that `load_data` reads.
        normalized: Give images on a network's scale, and not on the [0, 1] scale.
        transform: Augments each training image, before it is normalised.
        batch_size: Of every DataLoader.
        num_workers: Of every DataLoader.

    Example:
        >>> data = CondensedDataModule("photos/", "random", ipc=2)
        >>> data.prepare_data()  # `Trainer.fit` makes these two calls
        >>> data.setup()
        >>> next(iter(data.train_dataloader()))[0].shape
        torch.Size([6, 3, 8, 8])
    """

    def __init__(
        self,
        data: PathLike | Data,
        provider: str = "dc-fast",
        *,
        ipc: int,
        keep_small_classes: bool = False,
        options: Mapping[str, Any] | None = None,
        seed: int = 0,
        device: str | torch.device | None = None,
        val: PathLike | Data | None = None,
        test: PathLike | Data | None = None,
        root: PathLike | None = None,
        size: Size | None = None,
        normalized: bool = False,
        transform: Callable[[Tensor], Tensor] | None = None,
        batch_size: int = 256,
        num_workers: int = 0,
    ) -> None:
        super().__init__()
        self._entry, self._options = registry().select("provider", provider), dict(options or {})
        self._entry.check(self._options)
        self._ipc, self._seed = whole_number("ipc", ipc), whole_number("seed", seed, least=0)
        own = data if isinstance(data, str | os.PathLike) and has_test_split(data) else None
        self._sources = {"train": data, "val": own if val is None else val, "test": own if test is None else test}
        self._device, self._root, self._size = device, root, size
        self._normalized, self._transform, self._keep_small_classes = normalized, transform, keep_small_classes
        self.batch_size, self.num_workers = whole_number("batch_size", batch_size), num_workers

    def prepare_data(self) -> None:
        """Condense, unless that has been done. Lightning calls this in one process of each machine."""
        if not self.file.exists():
            check_writable(self.file)
            for split in ("val", "test"):  # so that a wrong path is found before the long work
                self._real(split)
            settings = self._options, self._ipc, self._seed, self._device, None, self.file.with_suffix(".checkpoint")
            with providing(
                self._entry.full_name, self._train, *settings, self._keep_small_classes, plain=True
            ) as small:
                write_set(small, self.file, private=True)

    def setup(self, stage: str | None = None) -> None:
        """Read the set into `condensed`. It is the same at every `stage`."""
        self.condensed = shiftplug.CondensedSet.load(self.file)

    @cached_property
    def file(self) -> Path:
        """Where the set is kept."""
        with seeded(self._seed, 0):  # a user's Dataset may draw random numbers
            images = shiftplug.ClassImages(self._train).identity
        data = [images, self._train.classes, self._train.labels.unique().tolist()]
        options = self._entry.check(self._options)
        backbones = RunBackbones.of(self._entry.options, options, torch.device("cpu"))
        made_by = [self._entry.full_name, options, backbones.identity(self._entry, options), self._ipc, self._seed]
        key = key_digest([data, made_by])[:16]
        return cache_folder(self._root) / "condensed" / f"{self._entry.name}-{self._ipc}ipc-{key}.safetensors"

    @cached_property
    def _train(self) -> ImageSet:
        with seeded(self._seed, 0):
            return self._read(self._sources["train"], "train")

    def _read(self, data: Any, split: str) -> ImageSet:
        if isinstance(data, str | os.PathLike):
            return shiftplug.load_data(data, split=split, root=self._root, size=self._size)
        return as_classified(data)

    def _real(self, split: str) -> ImageSet | None:
        if self._sources[split] is None:
            return None
        return unseen(self._read(self._sources[split], "test"), [self._train], None, self._seed)

    def train_dataloader(self) -> DataLoader[Any]:
        """The condensed images, shuffled."""
        small = self.condensed
        return self._loader(small.images, torch.arange(len(small)), small.labels, training=True)

    def val_dataloader(self) -> DataLoader[Any] | list[Any]:
        """The real validation images, or no loader if there are none."""
        return self._real_loader("val")

    def test_dataloader(self) -> DataLoader[Any] | list[Any]:
        """The real test images."""
        if self._sources["test"] is None:
            raise ShiftplugError("the data has no test split; give the DataModule one as test")
        return self._real_loader("test")

    def _real_loader(self, split: str) -> DataLoader[Any] | list[Any]:
        if (real := self._real(split)) is None:
            return []
        small = self.condensed
        images = TestSet(real, small.images.shape[1:], self._size is not None, self._seed)
        labels = as_outputs(real.labels, real.classes, small.classes, range(len(small.classes)))
        return self._loader(images.stored, images.rows, labels)

    def _loader(self, stored: Any, rows: Tensor, labels: Tensor, training: bool = False) -> DataLoader[Any]:
        moments = (self.condensed.mean, self.condensed.std) if self._normalized else None
        items = _Items(stored, rows, labels, self._transform if training else None, moments)
        return DataLoader(items, self.batch_size, shuffle=training, num_workers=self.num_workers)


class _Items(Dataset[tuple[Tensor, int]]):
    def __init__(
        self, stored: Any, rows: Tensor, labels: Tensor, transform: Callable[[Tensor], Tensor] | None, moments: Any
    ) -> None:
        self.stored, self.rows, self.labels, self.transform, self.moments = stored, rows, labels, transform, moments

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> tuple[Tensor, int]:
        image = as_float(self.stored[self.rows[row, None]])[0]
        image = image if self.transform is None else self.transform(image)
        return image if self.moments is None else normalize(image[None], *self.moments)[0], int(self.labels[row])


class AdaptingModule(LightningModule):
    """A module that adapts as it is tested. `Trainer.test` logs `test_error` in percent; `predict` gives logits.

    For a segmenter it logs `test_miou`, and for a detector `test_map`, over each whole DataLoader.

    Args:
        method: What `shiftplug.adapt` returned. It goes on from its present state.
        reset: Start it afresh for each DataLoader.

    Example:
        >>> module = AdaptingModule(shiftplug.adapt("tent", model))
        >>> module.predict_step((images, labels), 0).shape, module.method.batches
        (torch.Size([12, 3]), 1)
    """

    def __init__(self, method: shiftplug.Method, *, reset: bool = False) -> None:
        super().__init__()
        if not is_method(method):
            raise ShiftplugError("AdaptingModule takes a method, such as adapt('vdp', model)")
        self.method, self._resets = method, reset
        self._metrics: dict[int, Any] = {}  # by DataLoader

    def forward(self, images: Tensor | Sequence[Tensor]) -> Any:
        """Return the method's prediction for `images` (N, C, H, W), then adapt to them.

        A list of images (C, H, W), as a detector's DataLoader gives, is taken one image at a time, and gives a list.
        """
        if isinstance(images, list | tuple):
            return [self.method(image[None])[0] for image in images]
        return self.method(images)

    def predict_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        """Return the logits of `batch`. A `batch_idx` of 0 begins a DataLoader, whatever its `dataloader_idx`."""
        if self._resets and batch_idx == 0:
            self.method.reset()
        return self(batch[0] if isinstance(batch, list | tuple) else batch)

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> Any:
        """Log the error on `batch`, and return its logits. For `batch_idx` and `dataloader_idx`, see `predict_step`."""
        if not (isinstance(batch, list | tuple) and len(batch) > 1):
            raise ShiftplugError("Trainer.test needs batches of (images, labels); without labels, use predict")
        logits = self.predict_step(batch, batch_idx)
        if not isinstance(logits[0], Tensor) or logits[0].ndim == 3:
            if isinstance(batch[1], Mapping):
                raise ShiftplugError("give a target for each image: use collate_fn=lambda items: tuple(zip(*items))")
            for own, target in zip(logits, batch[1], strict=True):
                score = self._score_mask if isinstance(own, Tensor) else self._score_boxes
                score(own, target, dataloader_idx)
            return logits
        if not isinstance(logits, Tensor):
            raise ShiftplugError("Trainer.test needs a classifier's images as one tensor, and not as a list")
        labels, scores = batch[1].reshape(-1), class_scores(self.method, logits)
        if batch_idx == 0:
            self._labels = self._label_of_each_output(scores, dataloader_idx)
        wrong = (self._labels[scores.argmax(1)] != labels).float()
        self.log("test_error", 100 * wrong.mean(), batch_size=len(labels), sync_dist=True)
        return logits

    def _label_of_each_output(self, scores: Tensor, loader: int) -> Tensor:
        """If the Dataset names its classes, they are matched with the model's as in `evaluate`."""
        loaders = self.trainer.test_dataloaders
        data = getattr(loaders[loader] if isinstance(loaders, Sequence) else loaders, "dataset", None)
        names = [] if getattr(data, "target_transform", None) else as_names(getattr(data, "classes", None)) or []
        if not has_words(names):
            return torch.arange(scores.shape[1], device=scores.device)
        model = model_classes(getattr(self.method, "model", None), scores)
        model = replace(model, advice="list the outputs in the data's spelling with load_model(classes=)")
        outputs = match_classes(DataClasses(dict(enumerate(names)), lambda _: True), model)
        return torch.tensor([outputs.get(output, -1) for output in range(scores.shape[1])], device=scores.device)

    def _score_mask(self, output: Tensor, mask: Any, loader: int) -> None:
        """A pixel whose value is no class, such as 255, is ignored."""
        if not (isinstance(mask, Tensor) and mask.ndim >= 2 and mask.shape[:-2].numel() == 1):
            raise ShiftplugError("Trainer.test needs batches of (images, masks) for a segmenter, each mask (H, W)")
        scores, truth = class_scores(self.method, output[None]), mask.reshape(1, *mask.shape[-2:]).long()
        if loader not in self._metrics:
            self._metrics[loader] = MulticlassJaccardIndex(scores.shape[1], ignore_index=IGNORED).to(scores.device)
        truth = truth.where((truth >= 0) & (truth < scores.shape[1]), IGNORED)
        self._metrics[loader].update(SEGMENTATION.predictions(scores, truth.shape[1:]), truth)

    def _score_boxes(self, found: dict[str, Tensor], target: Any, loader: int) -> None:
        if not (isinstance(target, dict) and {"boxes", "labels"} <= target.keys()):
            raise ShiftplugError("Trainer.test needs a list of dicts of boxes and labels as a detector's targets")
        if loader not in self._metrics:
            require_packages(DETECTION)
            self._metrics[loader] = coco_metric().to(found["boxes"].device)
        self._metrics[loader].update([found], [target])

    def on_test_epoch_start(self) -> None:
        """Forget the masks or boxes of a test that was stopped."""
        self._metrics.clear()

    def on_test_epoch_end(self) -> None:
        """Log the mIoU or the mAP of each DataLoader, under the name that Lightning would give it."""
        for loader, metric in self._metrics.items():
            value, suffix = metric.compute(), f"/dataloader_idx_{loader}" if len(self._metrics) > 1 else ""
            name, value = ("test_miou", value) if isinstance(value, Tensor) else ("test_map", value["map"])
            self.log(name + suffix, 100 * float(value), add_dataloader_idx=False)
