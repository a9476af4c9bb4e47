"""What happens around each call of a method's hooks: a lock, checks of the batch, preparing, and seeding."""

import math
import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar, cast

import torch
from torch import Tensor

from shiftplug._adaptation.freezing.module import LatestStatistics
from shiftplug._adaptation.model_copy import draws_random_numbers, find_task, output_form
from shiftplug._adaptation.state import Calibration, LearnedState
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.random_state import new_generator, seeded
from shiftplug._core.runtime import gradients_enabled, without_autocast, without_autocast_cache
from shiftplug._models.batches import batch_warning, channels_last, check_scale, naming_wrong_shape
from shiftplug._models.classifier import Classifier
from shiftplug._models.passes import counting_passes
from shiftplug._models.tasks import CLASSIFICATION, TASKS

_GLOBAL_GENERATORS = threading.RLock()  # held by the one method that has seeded them


class CheckedCalls(LearnedState):
    """The private part of `Method`."""

    provenance: dict[str, Any]
    loaded_from: dict[str, Any] | None = None
    _served_tasks: ClassVar[tuple[str, ...]] = tuple(TASKS)
    _seeds_globals: ClassVar[bool] = False
    _is_live = False  # then other threads run meanwhile, so the global generators are neither locked nor seeded

    def __init__(self, model: Classifier, seed: int) -> None:
        super().__init__(model, seed)
        self._calibrations: dict[str, Calibration] = {}  # by the constant's name; not those that were loaded
        self._model_is_random: bool | None = None  # known from the first batch on
        self._warned_of_batch = False

    def prepare(self, shape: tuple[int, int, int]) -> None:
        raise NotImplementedError

    @contextmanager
    def _working_on(self, images: Tensor) -> Iterator[Tensor]:
        with self._call_lock, gradients_enabled(), without_autocast_cache(), self._own_precision():
            self._require_image_batch(images)
            first = not self._shape
            try:
                with naming_wrong_shape(images.shape, self.model) if first else nullcontext():
                    if first:
                        with counting_passes(None):  # trying the model is no cost of an image
                            self._restart(tuple(images.shape[1:]))
                    # A copy: a tensor made in inference mode cannot join a graph.
                    batch = images.detach().to(self._anchor.device, self._working_precision(), copy=True)
                    self._check_batch_values(batch)
                    with self._seeded_for(1, self.batches):
                        yield batch
            finally:
                if first and self.batches == 0:  # only a batch that was learned from fixes the shape
                    self._restart(())

    @contextmanager
    def _adapting_on(self, images: Tensor) -> Iterator[Tensor]:
        with self._working_on(images) as batch:
            with self._measuring_statistics(len(batch)):
                yield batch
            self.batches, self.loaded_from = self.batches + 1, None

    def _own_precision(self) -> AbstractContextManager[None]:
        """Autocast to one half precision fails on tensors of the other."""
        dtype, device = self._anchor.dtype, self._anchor.device
        clashes = dtype.itemsize == 2 and torch.get_autocast_dtype(device.type) != dtype
        return without_autocast(device) if clashes else nullcontext()

    def _require_image_batch(self, images: Tensor) -> None:
        if not (isinstance(images, Tensor) and images.is_floating_point() and images.ndim == 4 and images.numel()):
            got = f"{images.dtype} {tuple(images.shape)}" if isinstance(images, Tensor) else type(images).__name__
            raise ShiftplugError(
                f"a batch must be a non-empty float NCHW tensor on the [0, 1] scale, or HWC bytes in NumPy, not {got}"
            )
        if self._shape and images.shape[1] != self._shape[0]:
            other = f"the batch has {images.shape[1]} channels; earlier ones had {self._shape[0]}"
            raise ShiftplugError(channels_last(images.shape) or other)

    def _check_batch_values(self, batch: Tensor) -> None:
        low, high = torch.stack(batch.aminmax()).cpu().tolist()  # one pass, and NaN carries through it
        if not (math.isfinite(low) and math.isfinite(high)):
            raise ShiftplugError("the batch holds NaN or infinity; nothing was learned from it")
        check_scale(batch, low, high, self.model)
        if not self._warned_of_batch and (warning := batch_warning(batch.shape, low, high)):
            warnings.warn(warning, stacklevel=1)
            self._warned_of_batch = True

    def _in_models_form(self, logits: Any) -> Any:
        if not isinstance(logits, Tensor):
            return logits
        logits = output_form(self).from_logits(logits)
        return logits.to(self._anchor.dtype) if self._trains_in_half_precision() else logits

    def _prepare_with_seed(self, shape: tuple[int, int, int]) -> None:
        if self._model_is_random is None and not self._seeds_globals:
            blank = self.model.blank_images(shape) if isinstance(self.model, Classifier) else torch.zeros(2, *shape)
            self._model_is_random = draws_random_numbers(self.model, blank.to(self._anchor))
        with self._seeded_for(2):
            find_task(self, self.provenance["method"], self._served_tasks, shape)
        for name, calibration in self._calibrations.items():
            follows_stream = self.model.task == CLASSIFICATION and not self.model.preprocessing.size
            if calibration.size is None or (follows_stream and calibration.size != shape[1:]):
                self.register_buffer(name, calibration.measure(self, shape[1:]))
        with self._seeded_for(0):
            self.prepare(shape)
        if (latest := LatestStatistics.of(self)) is not None:
            self.latest_statistics = latest  # for `freeze`

    @contextmanager
    def _seeded_for(self, *keys: int) -> Iterator[None]:
        """Each value of `keys` has draws of its own, so a batch's do not depend on the batches before it."""
        if (self._seeds_globals or self._model_is_random) and not self._is_live:
            with _GLOBAL_GENERATORS, seeded(self.seed, *keys, device=self._anchor.device):
                yield
            return
        outer = vars(self).get("generator")  # `step` may call `predict`
        vars(self)["generator"] = new_generator(self.seed, *keys)
        try:
            yield
        finally:
            del vars(self)["generator"]
            if outer is not None:
                vars(self)["generator"] = outer

    def _latest_statistics(self) -> LatestStatistics | None:
        return cast(LatestStatistics | None, self._modules.get("latest_statistics"))

    def _measuring_statistics(self, images: int) -> AbstractContextManager[None]:
        latest = self._latest_statistics()
        return latest.measuring(images) if latest and latest.is_due(images, self.batches) else nullcontext()
