"""`torchvision:NAME[.WEIGHTS]`: a torchvision model, with the preprocessing of its weights."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shiftplug._core.errors import ShiftplugError, describe_error
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._data.readers.download import download
from shiftplug._models.checkpoints.fitting import built_for
from shiftplug._models.class_names import ClassNames, imagenet_names
from shiftplug._models.inner_resize import InnerResize, ShorterSide


def build_torchvision(
    full_name: str, weights: dict[str, Tensor] | None, *, needs_head: bool, size: tuple[int, int] | None
) -> tuple[nn.Module, Preprocessing, ClassNames, str | None]:
    """With its own weights, or else shaped to take `weights`. The last is its task, unless it is a classifier."""
    from torchvision import models  # slow to import

    name, _, tag = full_name.partition(".")
    if (task := torchvision_task(name)) is None or (task != "classification" and not needs_head):
        kinds = "classifier, segmenter or detector" if needs_head else "classifier"
        raise ShiftplugError(f"torchvision has no {kinds} {name!r}; torchvision.models.list_models() gives the names")
    known = models.get_model_weights(name).__members__
    if (chosen := known.get(tag.upper() or "DEFAULT")) is None:
        raise ShiftplugError(f"torchvision's {name} has no weights {tag!r}; it has {', '.join(known)}")
    if task == "classification":
        return *_classifier(name, full_name, chosen, weights, needs_head), None

    categories = list(chosen.meta["categories"])
    if weights is None:
        network, classes = _pretrained(name, full_name, chosen), len(categories)
    else:
        network, classes = shaped_for(weights, name, len(categories))
    is_usual = classes == len(categories)
    if task == "segmentation":  # one that was trained on other classes need not have been trained at this size
        preprocessing = segmenter_preprocessing(network, chosen.transforms(), resizes=is_usual and size is None)
    else:
        preprocessing = detector_preprocessing(network, size)
    return network, preprocessing, ClassNames(categories if is_usual else None), task


def _pretrained(name: str, full_name: str, chosen: Any) -> nn.Module:
    from torchvision import models

    try:
        _fetch(chosen.url)
        return models.get_model(name, weights=chosen)
    except Exception as error:
        raise ShiftplugError(
            f"cannot download torchvision:{full_name}; fetch {chosen.url} by hand and give the file as the "
            f"checkpoint ({describe_error(error)})"
        ) from error


def _classifier(
    name: str, full_name: str, chosen: Any, weights: dict[str, Tensor] | None, needs_head: bool
) -> tuple[nn.Module, Preprocessing, ClassNames]:
    transform = chosen.transforms()
    if weights is None:
        network = _pretrained(name, full_name, chosen)
    else:
        network = _shaped_for(weights, name, transform.crop_size[0])

    side, resized = transform.crop_size[0], transform.resize_size[0]
    preprocessing = Preprocessing(
        size=(side, side),
        crop=side / resized if int(side / (side / resized)) == resized else side / (resized + 0.5),  # timm rounds down
        interpolation=transform.interpolation.value,
        mean=tuple(transform.mean),
        std=tuple(transform.std),
    )
    if weights is not None and not needs_head and _head_in(weights, network) is None:
        parent, _, layer = _head(network).removesuffix(".weight").rpartition(".")
        setattr(network.get_submodule(parent), layer, nn.Identity())
        return network, preprocessing, ClassNames()
    categories = list(chosen.meta["categories"])
    if len(network.get_parameter(_head(network))) != len(categories):
        return network, preprocessing, ClassNames()
    return network, preprocessing, ClassNames(categories, imagenet_names(len(categories)).ids)


def _fetch(url: str) -> None:
    """Put the file where torchvision looks for it. Its own download would neither retry nor resume."""
    if not (path := Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])).is_file():
        checksum = torch.hub.HASH_REGEX.search(path.name)
        download(url, path, sha256=checksum[1] if checksum else None)


def _head(network: nn.Module) -> str:
    return [key for key in network.state_dict() if key.endswith(".weight")][-1]


def _head_in(weights: dict[str, Tensor], network: nn.Module) -> Tensor | None:
    head = _head(network)
    return next((value for key, value in weights.items() if f".{key}".endswith(f".{head}")), None)


def _shaped_for(weights: dict[str, Tensor], name: str, side: int) -> nn.Module:
    """As torchvision would build it if it loaded the weights itself, but with the classes of their own head."""
    from torchvision import models

    shape: dict[str, Any] = {"image_size": side} if name.startswith("vit_") else {}
    if name in ("googlenet", "inception_v3"):
        auxiliary = any("aux" in key.lower() for key in weights)
        shape = {"transform_input": True, "init_weights": False, "aux_logits": auxiliary}
    for key in list(weights):  # DenseNet's published files spell "norm1" as "norm.1"
        weights[re.sub(r"(denselayer\d+\.(?:norm|conv))\.", r"\1", key)] = weights.pop(key)

    network = models.get_model(name, **shape)
    given = _head_in(weights, network)
    if given is not None and len(given) != len(network.get_parameter(_head(network))):
        network = models.get_model(name, **shape, num_classes=len(given))
    return network


# `torchvision:NAME[.WEIGHTS]` for torchvision's segmenters and detectors.


# Their weights are from a time when frozen BatchNorm had no epsilon, and torchvision sets that as it loads them.
_NO_EPSILON = (
    "fasterrcnn_resnet50_fpn",
    "keypointrcnn_resnet50_fpn",
    "maskrcnn_resnet50_fpn",
    "retinanet_resnet50_fpn",
)


def torchvision_task(name: str) -> str | None:
    from torchvision import models  # slow to import

    places = {"classification": models, "segmentation": models.segmentation, "detection": models.detection}
    return next((task for task, module in places.items() if name in models.list_models(module=module)), None)


def shaped_for(weights: dict[str, Tensor], name: str, usual: int) -> tuple[nn.Module, int]:
    """As torchvision would build it if it loaded the weights itself, and their number of classes."""
    from torchvision import models

    shape: dict[str, Any] = {"weights_backbone": None}
    if torchvision_task(name) == "segmentation" and any("aux_classifier." in key for key in weights):
        shape["aux_loss"] = True
    network, classes = built_for(weights, lambda count: models.get_model(name, **shape, num_classes=count), usual)
    if torchvision_task(name) == "detection" and not any(key.endswith("num_batches_tracked") for key in weights):
        _freeze_batch_norm(network.get_submodule("backbone"), without_epsilon=name in _NO_EPSILON)
    return network, classes


def _freeze_batch_norm(backbone: nn.Module, *, without_epsilon: bool) -> None:
    """torchvision freezes them only if it loads some weights itself."""
    from torchvision.ops import FrozenBatchNorm2d

    for name, layer in list(backbone.named_modules()):
        if isinstance(layer, nn.BatchNorm2d):
            parent, _, child = name.rpartition(".")
            frozen = FrozenBatchNorm2d(layer.num_features, 0.0 if without_epsilon else layer.eps)
            setattr(backbone.get_submodule(parent), child, frozen)


def segmenter_preprocessing(network: nn.Module, transform: Any, *, resizes: bool) -> Preprocessing:
    if resizes:
        network.register_forward_pre_hook(InnerResize(ShorterSide(transform.resize_size[0])))
    return Preprocessing(mean=tuple(transform.mean), std=tuple(transform.std))


def detector_preprocessing(network: Any, size: tuple[int, int] | None) -> Preprocessing:
    """Its normalisation moves out, where `mean` and `std` can replace it. At a stated `size` it resizes no more."""
    inner = network.transform
    preprocessing = Preprocessing(mean=tuple(inner.image_mean), std=tuple(inner.image_std))
    inner.image_mean, inner.image_std = [0.0] * 3, [1.0] * 3
    if size is not None:
        inner.min_size, inner.max_size = (min(size),), max(size)
    return preprocessing
