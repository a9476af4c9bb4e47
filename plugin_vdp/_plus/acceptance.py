"""The acceptance test: a candidate must beat a simpler one, image by image, beyond sampling error."""

import torch
from torch import Tensor

_ALIGNMENT_WEIGHT = 0.7  # beside confidence; their sum then follows the true error best
_USUAL_STD, _USUAL_IMAGES = 0.15, 2  # of an image's gain. It counts as this many images, so a few can be judged

# Each row weighs the gains in alignment, confidence and information, and ends with the margin that they must exceed.
# A repair undoes a fault that was measured in the images. A filter also changes colour and tone, which tell classes
# apart, so it needs more. A fitted candidate can raise one score at the cost of another, so each must rise.
REPAIR = ((_ALIGNMENT_WEIGHT, 1.0, 0.0, 0.06),)
FILTER = ((_ALIGNMENT_WEIGHT, 1.0, 0.0, 0.12),)
FITTED = ((1.0, 0.0, 0.0, 0.13), (0.0, 1.0, 0.0, 0.0), (0.0, 0.0, 1.0, 0.0))

Margins = tuple[tuple[float, float, float, float], ...]


def surplus(gains: Tensor, margins: Margins, standard_errors: float = 1) -> float:
    """The least of the lower confidence bounds, less its margin. A candidate is accepted if this is positive.

    `gains` (N, 3) are its scores less its rival's. With negative `standard_errors`, the bounds are upper ones.
    """
    table = gains.new_tensor(margins)
    weighted, count = gains @ table[:, :3].T, len(gains)
    squares = (weighted - weighted.mean(0)).square().sum(0) + _USUAL_IMAGES * _USUAL_STD**2
    standard_error = torch.sqrt(squares / (count - 1 + _USUAL_IMAGES) / count)
    return float((weighted.mean(0) - standard_errors * standard_error - table[:, 3]).nan_to_num(-1).min())
