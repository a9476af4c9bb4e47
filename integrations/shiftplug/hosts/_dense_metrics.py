"""The torchmetrics that Lightning's test logs for a segmenter or a detector."""

from importlib.util import find_spec
from typing import Any

from torch import Tensor

from shiftplug._adaptation.evaluation.metrics import coco_metric
from shiftplug._core.errors import ShiftplugError
from shiftplug._data.annotations import IGNORED
from shiftplug._models.tasks.choice import SEGMENTATION


class MaskMetric:
    name = "test_miou"

    def __init__(self, scores: Tensor) -> None:
        from torchmetrics.classification import MulticlassJaccardIndex

        self.metric = MulticlassJaccardIndex(scores.shape[1], ignore_index=IGNORED).to(scores.device)

    def update(self, scores: Tensor, masks: Any) -> None:
        """A pixel whose value is no class, such as 255, is ignored."""
        for own, mask in zip(scores, masks, strict=True):
            if not (isinstance(mask, Tensor) and mask.ndim >= 2 and mask.shape[:-2].numel() == 1):
                raise ShiftplugError("Trainer.test needs batches of (images, masks) for a segmenter, each mask (H, W)")
            truth = mask.reshape(1, *mask.shape[-2:]).long()
            truth = truth.where((truth >= 0) & (truth < len(own)), IGNORED)
            self.metric.update(SEGMENTATION.predictions(own[None], truth.shape[1:]), truth)

    def percent(self) -> float:
        return 100 * float(self.metric.compute())


class BoxMetric:
    name = "test_map"

    def __init__(self, found: Any) -> None:
        if not find_spec("faster_coco_eval"):
            raise ShiftplugError('scoring detection needs faster_coco_eval; pip install "shiftplug[metrics]"')
        self.metric = coco_metric().to(found[0]["boxes"].device)

    def update(self, found: Any, targets: Any) -> None:
        if not all(isinstance(each, dict) and {"boxes", "labels"} <= each.keys() for each in targets):
            raise ShiftplugError("Trainer.test needs a list of dicts of boxes and labels as a detector's targets")
        self.metric.update(found, list(targets))

    def percent(self) -> float:
        return 100 * float(self.metric.compute()["map"])
