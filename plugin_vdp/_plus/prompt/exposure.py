"""Two filters that set each image's exposure as a camera does, with one gain for all channels, so hues are kept."""

from torch import Tensor

_USUAL_MEAN = 0.45  # of a photograph
_MIN_RANGE = 0.02  # less than this is not amplified further, so a black frame stays black


def brighten(images: Tensor) -> Tensor:
    """Scale each dark image up to a usual photograph's mean."""
    gain = _USUAL_MEAN / images.mean((1, 2, 3), keepdim=True).clamp(_MIN_RANGE, _USUAL_MEAN)
    return (images * gain).clamp(0, 1)


def stretch_levels(images: Tensor) -> Tensor:
    """Take each image's darkest and brightest hundredth to black and white."""
    low, high = (each.view(-1, 1, 1, 1) for each in extremes(images.flatten(1), most=2**11))
    return ((images - low) / (high - low).clamp(min=_MIN_RANGE)).clamp(0, 1)


def extremes(values: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """The 1st and 99th percentile of each row, from about `most` of its values."""
    stride = values.shape[1] // most
    values = values[:, :: 6 * (stride // 6) + 1]  # no multiple of 2 or 3, so that it seldom divides the width
    count = values.shape[1] // 100 + 1
    return values.topk(count, largest=False).values[:, -1], values.topk(count).values[:, -1]
