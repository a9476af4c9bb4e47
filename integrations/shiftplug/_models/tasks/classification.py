"""A class for each image."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from shiftplug._models.outputs import as_logits
from shiftplug._models.tasks.task import Task, Warp, entropy, is_scores, main_output


class Classification(Task):
    """Its answer is logits (N, classes)."""

    name = "classification"

    def recognises(self, output: Any, images: Tensor) -> bool:
        logits = main_output(output, "logits")
        return isinstance(logits, Tensor) and (logits.ndim <= 2 or _is_one_pixel(logits))

    def read(self, output: Any, images: Tensor, network: nn.Module) -> Tensor:
        logits = main_output(output, "logits")
        return logits.flatten(1) if _is_one_pixel(logits) else as_logits(output, images.shape[0])

    def uncertainty(self, answer: Tensor) -> Tensor:
        return entropy(answer)

    def flipped(self, answer: Tensor, width: int) -> Tensor:
        return answer

    def warped(self, answer: Tensor, warp: Warp, size: Sequence[int]) -> tuple[Tensor, Tensor]:
        return answer, answer.new_ones(len(answer), dtype=torch.bool)

    def predictions(self, answer: Tensor, size: Sequence[int] | None = None) -> Tensor:
        return answer.argmax(dim=1)


def _is_one_pixel(logits: Any) -> bool:
    """As from a head that is a convolution after global pooling."""
    return is_scores(logits, 4) and tuple(logits.shape[2:]) == (1, 1)
