"""`timm:NAME`: a timm model, with the preprocessing of its weights."""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

import huggingface_hub as hub
import timm
from huggingface_hub.errors import HfHubHTTPError
from torch import Tensor, nn

from shiftplug._core.errors import ShiftplugError, refusing
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._models.batches import input_channels
from shiftplug._models.checkpoints.checkpoint import rows_in
from shiftplug._models.class_names import ClassNames, imagenet_names, library_names
from shiftplug._models.classifier import NO_HEAD, Built

_CLIP_WIDTHS = (512, 640, 768, 1024, 1280)


def build_timm(name: str, weights: dict[str, Tensor] | None, *, needs_head: bool) -> Built:
    """With timm's pretrained weights, or else shaped to take `weights`."""
    is_own = ":" not in name  # "hf-hub:" and the like are timm's to judge
    if is_own and not timm.is_model(name):
        raise ShiftplugError(f"timm has no model {name!r}; timm.list_models(pretrained=True) gives the names")
    by_hand = "fetch its weights by hand from huggingface.co/timm and give the file as the checkpoint"
    fault = f"cannot load timm:{name}; if it cannot be downloaded, {by_hand}"
    with refusing(fault):
        config = timm.get_pretrained_cfg(name) if is_own and weights is None else None
    # The head of a CLIP model that was not fine-tuned gives an embedding.
    if needs_head and config and (config.num_classes == 0 or ("clip" in name and config.num_classes in _CLIP_WIDTHS)):
        raise ShiftplugError(f"timm:{name} {NO_HEAD}")
    with refusing(fault):
        _reach_hub(config and config.hf_hub_id)
        network = timm.create_model(name, pretrained=weights is None)

    # A fine-tuned checkpoint has its own number of classes.
    pretrained_outputs, heads = network.num_classes, network.pretrained_cfg.get("classifier")
    if weights is not None and heads:
        head = heads if isinstance(heads, str) else heads[0]  # a distilled model has two
        outputs = rows_in(weights, f"{head}.weight") or (pretrained_outputs if needs_head else 0)
        if outputs != pretrained_outputs:
            network = timm.create_model(name, num_classes=outputs)
    names = _names(network) if network.num_classes == pretrained_outputs else ClassNames()
    return Built(network, _preprocessing(network), names)


def _preprocessing(network: nn.Module) -> Preprocessing:
    config = timm.data.resolve_model_data_config(network)
    channels, height, width = config["input_size"]
    return Preprocessing(
        size=(height, width),
        crop=config["crop_pct"],
        crop_mode=config["crop_mode"],
        interpolation=config["interpolation"],
        channels=channels,
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
    )


def preprocessing_as_built(network: nn.Module) -> Preprocessing:
    """A timm model keeps its weights' config when a user builds it with another `img_size` or `in_chans`."""
    own = _preprocessing(network)
    own = replace(own, size=getattr(getattr(network, "patch_embed", None), "img_size", None) or own.size)
    if input_channels(network) == 1:
        return replace(own, channels=1, mean=(sum(own.mean) / len(own.mean),), std=(sum(own.std) / len(own.std),))
    return own


def _names(network: Any) -> ClassNames:
    config = network.pretrained_cfg
    if not (labels := config.get("label_names")):
        return imagenet_names(network.num_classes)
    found = library_names(labels)
    if found.ids and (described := config.get("label_descriptions")):
        found = replace(found, names=[described.get(wnid, wnid).partition(",")[0] for wnid in found.ids])
    return found if len(found.names or ()) == network.num_classes else ClassNames()


def _reach_hub(repository: str | None) -> None:
    """Fail now if weights that are not cached cannot be fetched. The download itself would retry for a minute."""
    files = ("model.safetensors", "pytorch_model.bin")
    if not repository or os.environ.get("TIMM_USE_OLD_CACHE"):
        return
    if not any(isinstance(hub.try_to_load_from_cache(repository, file), str) for file in files):
        with suppress(HfHubHTTPError):  # it replied, and the rest is timm's to judge
            hub.get_hf_file_metadata(hub.hf_hub_url(repository, files[0]))
