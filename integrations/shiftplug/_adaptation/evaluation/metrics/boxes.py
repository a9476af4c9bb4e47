"""COCO's mAP, over the IoU thresholds from 0.5 to 0.95, with up to 100 boxes of a class in an image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shiftplug._adaptation.evaluation.metrics.scoring import Figures, Scoring, percent
from shiftplug._models.tasks.task import DETECTION_KEYS

Boxes = dict[str, Any]
Tally = tuple[dict[str, list[Any]], dict[str, list[Any]]]  # a frame's boxes, and its truth

_NAMES = {"mAP": "map", "mAP50": "map_50", "mAP75": "map_75"}
_NAMES |= {f"mAP {area}": f"map_{area}" for area in ("small", "medium", "large")}
_TRUTH = ("boxes", "labels", "iscrowd", "area")


class BoxScoring(Scoring):
    packages = ("torchmetrics", "faster_coco_eval")
    unit = "object"

    def prediction(self, answer: Boxes, played_size: Sequence[int], target: Boxes) -> Boxes:
        boxes, scores, labels = (answer[key].detach().cpu() for key in DETECTION_KEYS)
        down, across = (int(own) / played for own, played in zip(target["size"], played_size, strict=True))
        boxes = boxes.double() * torch.tensor([across, down, across, down], dtype=torch.float64)
        labels = torch.tensor([self.class_map.outputs.get(label, -1) for label in labels.tolist()], dtype=torch.long)
        kept = labels >= 0
        return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]}

    def tally(self, prediction: Boxes, target: Boxes) -> Tally:
        return {key: prediction[key].tolist() for key in prediction}, {key: target[key].tolist() for key in _TRUTH}

    def figures(self, tallies: Sequence[Tally]) -> Figures:
        """A class without an object in the truth has no figure, and is left out of the means."""
        found = _evaluate(tallies, by_class=True)
        precision = _known(found["precision"][..., 0, -1])  # by threshold, recall and class; any area, 100 boxes
        places = {label: place for place, label in enumerate(found["classes"].reshape(-1).tolist())}
        by_class = {
            metric: {
                name: percent(own[..., places[label]].mean()) if label in places else None
                for label, name in self.class_map.names.items()
            }
            for metric, own in (("AP", precision), ("AP50", precision[0]))
        }
        return Figures({name: percent(_known(found[key])) for name, key in _NAMES.items()}, by_class)

    def main(self, tallies: Sequence[Tally]) -> float | None:
        if not any(self.is_labelled(truth) for _, truth in tallies):
            return None
        return percent(_known(_evaluate(tallies, by_class=False)["map"]))

    def is_labelled(self, target: Boxes) -> bool:
        return not all(target["iscrowd"])

    def content(self, target: Boxes) -> bytes:
        return str([*map(int, target["size"]), *(target[key].tolist() for key in _TRUTH)]).encode()


def coco_metric(**settings: Any) -> Any:
    """The `MeanAveragePrecision` of torchmetrics, with COCO's thresholds and any further `settings`."""
    from torchmetrics.detection import MeanAveragePrecision

    metric = MeanAveragePrecision(
        # COCO's own. torchmetrics' defaults are float32, where a recall of exactly 0.6 falls short of its threshold.
        iou_thresholds=np.linspace(0.5, 0.95, 10).tolist(),
        rec_thresholds=np.linspace(0, 1, 101).tolist(),
        backend="faster_coco_eval",
        **settings,
    )
    metric.warn_on_many_detections = False
    return metric


def _evaluate(tallies: Sequence[Tally], *, by_class: bool) -> dict[str, Tensor]:
    # No synchronising: a host's other processes have their own streams.
    metric = coco_metric(extended_summary=by_class, sync_on_compute=False)
    # Boxes of a class that no frame has count toward nothing, and most of a detector's unsure boxes are such.
    present = {label for _, truth in tallies for label in truth["labels"]}
    metric.update([_tensors(found, present) for found, _ in tallies], [_tensors(own, present) for _, own in tallies])
    return metric.compute()


def _tensors(boxes: dict[str, list[Any]], labels: set[int]) -> Boxes:
    """Those that have one of `labels`."""
    kept = [index for index, label in enumerate(boxes["labels"]) if label in labels]
    kinds = {key: torch.long if key in ("labels", "iscrowd") else torch.float64 for key in boxes}
    return {key: torch.tensor([values[index] for index in kept], dtype=kinds[key]) for key, values in boxes.items()}


def _known(shares: Tensor) -> Tensor:
    """COCO writes -1 for a figure that is not defined."""
    return shares.masked_fill(shares < 0, torch.nan)
