"""Knows a labelled frame again by its pixels, so that it is never scored."""

import hashlib

import torch
from torch import Tensor


def frame_hash(image: Tensor) -> int:
    """Of a CHW image of bytes, or of floats rounded to bytes. It fits an int64."""
    pixels = image if image.dtype == torch.uint8 else (image.clamp(0, 1) * 255).round().byte()
    digest = hashlib.sha256(str(tuple(image.shape)).encode() + pixels.cpu().numpy().tobytes())
    return int.from_bytes(digest.digest()[:8], "little", signed=True)
