"""`timm:NAME`: a timm model, with the preprocessing of its weights."""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from shiftplug._core.errors import ShiftplugError, one_line
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._models.checkpoints.fitting import rows_in
from shiftplug._models.class_names import ClassNames, imagenet_names, listed_names
from shiftplug._models.classifier import NO_HEAD

_CLIP_WIDTHS = (512, 640, 768, 1024, 1280)


def build_timm(
    name: str, weights: dict[str, Tensor] | None, needs_head: bool = True
) -> tuple[nn.Module, Preprocessing, ClassNames]:
    """With timm's pretrained weights, or else shaped to take `weights`."""
    import timm  # slow to import

    if ":" not in name and not timm.is_model(name):  # "hf-hub:" and the like are timm's to judge
        raise ShiftplugError(f"timm has no model {name!r}; timm.list_models(pretrained=True) gives the names")
    if needs_head and weights is None and ":" not in name and _is_backbone(name):
        raise ShiftplugError(f"timm:{name} {NO_HEAD}")
    try:
        if weights is None and ":" not in name:
            _reach_hub(getattr(timm.get_pretrained_cfg(name), "hf_hub_id", None))
        network = timm.create_model(name, pretrained=weights is None)
    except Exception as error:
        raise ShiftplugError(
            f"cannot load timm:{name}; if it cannot be downloaded, fetch its weights by hand from "
            f"huggingface.co/timm and give the file as the checkpoint ({one_line(error)})"
        ) from error

    # A fine-tuned checkpoint has its own number of classes.
    pretrained_outputs, heads = network.num_classes, network.pretrained_cfg.get("classifier")
    if weights is not None and heads:
        head = heads if isinstance(heads, str) else heads[0]  # a distilled model has two
        outputs = rows_in(weights, f"{head}.weight") or (pretrained_outputs if needs_head else 0)
        if outputs != pretrained_outputs:
            network = timm.create_model(name, num_classes=outputs)
    names = _names(network) if network.num_classes == pretrained_outputs else ClassNames()
    return network, timm_preprocessing(network), names


def timm_preprocessing(network: nn.Module) -> Preprocessing:
    """That of the network's pretrained weights."""
    import timm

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


def _is_backbone(name: str) -> bool:
    """Known before the download. The head of a CLIP model that was not fine-tuned gives an embedding."""
    import timm

    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError:  # an unknown tag, which loading reports
        return False
    outputs = getattr(config, "num_classes", None)
    return outputs == 0 or ("clip" in name and outputs in _CLIP_WIDTHS)


def _names(network: Any) -> ClassNames:
    config = network.pretrained_cfg
    if not (labels := config.get("label_names")):
        return imagenet_names(network.num_classes)
    try:
        found = listed_names(labels, given=False)
    except ShiftplugError:  # timm allows gaps, and the model is of use without names
        return ClassNames()
    if found.ids and (described := config.get("label_descriptions")):
        found = replace(found, names=[described.get(wnid, wnid).partition(",")[0] for wnid in found.ids])
    return found if len(found.names or ()) == network.num_classes else ClassNames()


def _reach_hub(repository: str | None) -> None:
    """Fail now if weights that are not cached cannot be fetched. The download itself would retry for a minute."""
    import huggingface_hub as hub
    from huggingface_hub.errors import HfHubHTTPError

    files = ("model.safetensors", "pytorch_model.bin")
    if not repository or os.environ.get("TIMM_USE_OLD_CACHE"):
        return
    if not any(isinstance(hub.try_to_load_from_cache(repository, file), str) for file in files):
        with suppress(HfHubHTTPError):  # it answered, and the rest is timm's to judge
            hub.get_hf_file_metadata(hub.hf_hub_url(repository, files[0]))
