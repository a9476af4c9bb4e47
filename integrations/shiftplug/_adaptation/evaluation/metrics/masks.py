"""mIoU and Dice as Cityscapes scores them: from one confusion matrix over all frames, without the ignored pixels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shiftplug._adaptation.evaluation.metrics.scoring import Figures, Scoring, percent
from shiftplug._data.annotations import IGNORED
from shiftplug._models.tasks.segmentation import winners

# Three rows, of each class's pixels: those that are right, those in the truth, and those predicted.
Tally = list[list[int]]


class MaskScoring(Scoring):
    packages = ("torchmetrics",)
    unit = "labelled pixel"

    def prediction(self, answer: Tensor, played_size: Sequence[int], target: Tensor) -> Tensor:
        outputs = self.class_map.outputs
        return torch.tensor(list(outputs.values()))[winners(answer, target.shape, list(outputs)).cpu()]

    def tally(self, prediction: Tensor, target: Tensor) -> Tally:
        from torchmetrics.functional.classification import multiclass_confusion_matrix

        first, count = min(self.class_map.names), len(self.class_map.names)  # the first is 1 where 0 is unlabelled
        prediction, target = prediction - first, (target - first).clamp(min=IGNORED)
        matrix = multiclass_confusion_matrix(
            prediction[None], target[None], count, ignore_index=IGNORED, validate_args=False
        )
        return [counts.tolist() for counts in (matrix.diagonal(), matrix.sum(dim=1), matrix.sum(dim=0))]

    def figures(self, tallies: Sequence[Tally]) -> Figures:
        """A class that is neither in the truth nor predicted has no figure, and is left out of the means."""
        right, true, predicted = torch.tensor(tallies).sum(dim=0).double()
        by_class = {"IoU": right / (true + predicted - right), "Dice": 2 * right / (true + predicted)}
        overall = {"mIoU": percent(by_class["IoU"].nanmean()), "Dice": percent(by_class["Dice"].nanmean())}
        if len(right) == 2:
            overall |= {f"foreground {name}": percent(shares[1]) for name, shares in by_class.items()}
        names = self.class_map.names.values()
        return Figures(overall, {key: dict(zip(names, map(percent, by_class[key]), strict=True)) for key in by_class})

    def is_labelled(self, target: Tensor) -> bool:
        return bool((target != IGNORED).any())

    def content(self, target: Tensor) -> bytes:
        return str(tuple(target.shape)).encode() + target.int().numpy().tobytes()
