"""`timm:NAME`: a timm model, with the preprocessing of its weights."""

from torch import Tensor, nn

from shiftplug._errors import ShiftplugError, brief
from shiftplug.data._preprocessing import Preprocessing


def build_timm(name: str, weights: dict[str, Tensor] | None) -> tuple[nn.Module, Preprocessing]:
    """With timm's pretrained weights, or else shaped to take `weights`."""
    import timm  # slow to import

    if ":" not in name and not timm.is_model(name):  # "hf-hub:" and the like are timm's to judge
        raise ShiftplugError(f"timm has no model {name!r}; timm.list_models(pretrained=True) gives the names")
    try:
        network = timm.create_model(name, pretrained=weights is None)
    except Exception as error:
        raise ShiftplugError(
            f"cannot load timm:{name}; if it cannot be downloaded, fetch its weights by hand from "
            f"huggingface.co/timm and give the file as the checkpoint ({brief(error)})"
        ) from error

    # A fine-tuned checkpoint has its own number of classes.
    head = f".{network.pretrained_cfg.get('classifier')}.weight"
    for key, value in (weights or {}).items():
        if f".{key}".endswith(head) and len(value) != network.num_classes:
            network.reset_classifier(len(value))

    config = timm.data.resolve_model_data_config(network)
    channels, height, width = config["input_size"]
    return network, Preprocessing(
        size=(height, width),
        crop=config["crop_pct"],
        crop_mode=config["crop_mode"],
        interpolation=config["interpolation"],
        channels=channels,
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
    )
