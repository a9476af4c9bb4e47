"""Whether images show enough of the classes for their BatchNorm statistics to say how they look, and not what of."""

from torch import Tensor

EARLY_DEPTH = 0.55  # the images' own statistics in the layers up to here undo most of a shift, and leave the classes

_IMAGES_PER_CLASS = 3  # with fewer, the classes cannot be counted
_MAX_UNEVENNESS, _MAX_UNEVENNESS_PER_CLASS = 0.33, 0.04  # chi-squared; 0.33 is a quarter of the classes missing
_MIN_IMAGES = 32  # that show whether there are many classes
_MAX_SAME_CLASS = 0.05  # the chance that two images share a class, where there are many
_MAX_COMMON_RATIO = 1.5  # 430 classes of photographs gave 0.9 to 1.6, and ten classes 1.6 to 2.6


def covers_classes_evenly(logits: Tensor) -> bool:
    """Whether every class is predicted about as often."""
    count, classes = logits.shape
    limit = min(_MAX_UNEVENNESS, _MAX_UNEVENNESS_PER_CLASS * (classes - 1))
    return count >= _IMAGES_PER_CLASS * classes and classes * _chance_of_same_class(logits) - 1 <= limit


def may_show_many_classes(logits: Tensor) -> bool:
    """Whether there are too many classes to count, and few images share one. A confused model also looks like this."""
    count, classes = logits.shape
    return _MIN_IMAGES <= count < _IMAGES_PER_CLASS * classes and _chance_of_same_class(logits) <= _MAX_SAME_CLASS


def share_a_subject(early: Tensor, blended: Tensor) -> bool:
    """From the logits under the images' own statistics in the early layers, and under a blend in every layer.

    What the images have in common after the first is their subject, and the second would erase it.
    """
    return _common_part(early) > _MAX_COMMON_RATIO * _common_part(blended)


def centred_logits(logits: Tensor) -> Tensor:
    return logits.float() - logits.float().mean(1, keepdim=True)


def _chance_of_same_class(logits: Tensor) -> float:
    counts = logits.argmax(1).bincount()
    return float((counts * (counts - 1)).sum()) / max(len(logits) * (len(logits) - 1), 1)


def _common_part(logits: Tensor) -> float:
    """The power of the mean logits, over that of their differences between images."""
    centred = centred_logits(logits)
    return float(centred.mean(0).square().mean() / (centred.var(0).mean() + 1e-12))
