"""A model file for google/vit-base-patch16-224. It needs `pip install transformers`, which shiftplug does not.

    shiftplug evaluate --method source,vdp-plus --model examples/hugging_face_vit.py:vit \\
        --size 224 --mean 0.5 --std 0.5 --data photos/ --corrupt gaussian_noise -o calibrate=clean/

The model has no BatchNorm, so `vdp-plus` takes the source data's statistics from a few clean images.
"""

from torch import nn
from transformers import ViTForImageClassification


def vit() -> nn.Module:
    return ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
