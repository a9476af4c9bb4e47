"""`hf:NAME`: a model from the Hugging Face Hub or a folder. No code from either is ever run."""

import copy
import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from shiftplug._core.errors import ShiftplugError, memory_failure, one_line, short_list
from shiftplug._data.class_lists import NO_CLASS
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._models.checkpoints.fitting import ADAPTER, built_for
from shiftplug._models.class_names import ClassNames, imagenet_names, listed_names
from shiftplug._models.hugging_face.processor import measure_dense_processor, measure_processor

_MIN_MATCHING_SHARE = 0.9  # lists of ImageNet's classes differ in a few words


def build_hugging_face(
    name: str, weights: dict[str, Tensor] | None, *, needs_head: bool, task: str | None, has_size: bool
) -> tuple[nn.Module, Preprocessing, ClassNames, str | None]:
    """With its own weights, or else shaped to take `weights`. The last is its task, unless it is a classifier."""
    place, pretrained = _place(name), weights is None
    with _reading(f"hf:{name}") as transformers:
        if transformers.utils.find_adapter_config_file(place):
            raise ShiftplugError(f"hf:{name} is {ADAPTER} and its image processor in a new folder with save_pretrained")
        config = transformers.AutoConfig.from_pretrained(place, trust_remote_code=False)
        if "/" in str(getattr(config, "_attn_implementation", "")):
            raise ShiftplugError(f"hf:{name} asks for an attention kernel from the Hub, and remote code is never run")
        task = task_of_config(transformers, config, task) if needs_head else None
        if task in ("segmentation", "detection"):
            return *_dense_model(transformers, name, config, task, weights, has_size=has_size), task
        is_classifier = any("ForImageClassification" in each for each in config.architectures or ())
        if needs_head or is_classifier:
            network = _classifier(transformers, name, config, pretrained)
        else:
            network = _encoder(transformers, name, config, pretrained)
    preprocessing, bgr = hugging_face_preprocessing(name, getattr(config, "num_channels", 3), network)
    if bgr:
        network.register_forward_pre_hook(_to_bgr)
    return network.float(), preprocessing, hugging_face_names(config.id2label), None


def _dense_model(
    transformers: Any, name: str, config: Any, task: str, weights: dict[str, Tensor] | None, *, has_size: bool
) -> tuple[nn.Module, Preprocessing, ClassNames]:
    auto = auto_class(transformers, name, config, task)
    if weights is None:
        network, missing = _instance(auto, name, config, pretrained=True)
        if missing:
            raise ShiftplugError(
                f"hf:{name} has no weights for {short_list(missing, 2)}; choose one trained for {task}"
            )
    else:
        network = shaped_for(weights, auto, config)
    with _image_processor(name, network) as processor:
        preprocessing, bgr, resize = measure_dense_processor(processor, getattr(config, "num_channels", None) or 3)
    if resize is not None and not has_size:
        resize = replace(resize, masked=config.model_type in USE_PIXEL_MASK)
        network.register_forward_pre_hook(resize)
        vars(network)["inner_resize"] = resize
    if bgr:
        network.register_forward_pre_hook(_to_bgr)
    return network.float(), preprocessing, names_by_id(network.config.id2label)


def _classifier(transformers: Any, name: str, config: Any, pretrained: bool) -> nn.Module:
    if type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        raise ShiftplugError(
            f"hf:{name} is a {config.model_type} model; choose an image classifier, a segmenter or a detector"
        )
    network, missing = _instance(transformers.AutoModelForImageClassification, name, config, pretrained)
    if missing:
        raise ShiftplugError(
            f"hf:{name} has no weights for {short_list(missing, 2)}; choose a fine-tuned image classifier"
        )
    return network


def _encoder(transformers: Any, name: str, config: Any, pretrained: bool) -> nn.Module:
    """The model without any head. Of one that also reads text, as CLIP does, the part that reads images."""
    if hasattr(config, "mask_ratio"):  # a masked autoencoder would hide most of each image
        config.mask_ratio = 0.0
    network, missing = _instance(transformers.AutoModel, name, config, pretrained)
    if unpooled := [key for key in missing if key.startswith("pooler.")]:  # a ViT is given a random one
        network.pooler = None
    if lacking := [key for key in missing if key not in unpooled and not key.endswith("mask_token")]:
        raise ShiftplugError(f"hf:{name} has no weights for {short_list(lacking, 2)}; choose a pretrained model")
    network = getattr(network, "vision_model", network)
    if "pixel_values" not in inspect.signature(network.forward).parameters:
        raise ShiftplugError(f"hf:{name} is a {config.model_type} model; choose one that takes images")
    return network


def _instance(auto: Any, name: str, config: Any, pretrained: bool) -> tuple[Any, list[str]]:
    """The network, and the weights that its files lack."""
    if not pretrained:
        return auto.from_config(config, trust_remote_code=False), []
    network, found = auto.from_pretrained(
        _place(name), config=config, trust_remote_code=False, weights_only=True, output_loading_info=True
    )
    return network, weights_among(found["missing_keys"])


def hugging_face_preprocessing(name: str, channels: int, network: nn.Module) -> tuple[Preprocessing, bool]:
    """That of its image processor, and whether it then puts the channels in the order BGR."""
    with _image_processor(name, network) as processor:
        return measure_processor(processor, channels)


@contextmanager
def _image_processor(name: str, network: nn.Module) -> Iterator[Any]:
    """It also tells `network` how its masks were numbered. Published configurations have the older name for that."""
    with _reading(f"the image processor of hf:{name}") as transformers:
        processor = transformers.AutoImageProcessor.from_pretrained(_place(name), trust_remote_code=False)
        reduces = any(getattr(processor, key, False) for key in ("do_reduce_labels", "reduce_labels"))
        vars(network)["reduces_labels"] = reduces
        yield processor


def hugging_face_names(id2label: dict[Any, str] | None) -> ClassNames:
    """With wnids if they are ImageNet's. `LABEL_0` and the like are what transformers makes up."""
    if not id2label or all(str(label).startswith("LABEL_") for label in id2label.values()):
        return ClassNames()
    try:
        own = listed_names(id2label, given=False)
    except ShiftplugError:  # gaps are allowed there, and the model is of use without names
        return ClassNames()
    names = own.names or []
    background = names[:1] if len(names) == 1001 else []  # as in models that came from TensorFlow
    imagenet = imagenet_names(len(names) - len(background))
    if own.ids or not (imagenet.names and imagenet.ids):
        return own
    pairs = zip(names[len(background) :], imagenet.names, strict=True)
    same = sum(name.partition(",")[0].replace("_", " ").lower() == other.lower() for name, other in pairs)
    return ClassNames(names, background + imagenet.ids) if same >= _MIN_MATCHING_SHARE * len(names) else own


def _to_bgr(network: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return inputs[0].flip(1), *inputs[1:]


def _place(name: str) -> str:
    folder = Path(name).expanduser()
    if folder.is_dir():
        return str(folder)
    if folder.exists() or name.startswith((".", "/", "~")):
        raise ShiftplugError(f"hf:{name} is not a folder; give the one that save_pretrained wrote, or a Hub name")
    return name


@contextmanager
def _reading(what: str) -> Iterator[Any]:
    """Gives transformers, quietened: it would print a table of the keys that it did not load."""
    if not find_spec("transformers"):
        raise ShiftplugError(f'{what} needs transformers: pip install "shiftplug[hf]"')
    import transformers

    log = transformers.utils.logging
    verbosity = log.get_verbosity()
    log.set_verbosity_error()
    try:
        yield transformers
    except Exception as error:
        if isinstance(error, ShiftplugError) or memory_failure(error):
            raise
        if "trust_remote_code" in str(error):
            raise ShiftplugError(
                f"{what} needs code from its repository, which is never run; if you trust it, "
                "load it in a function of your own, and give that as FILE.py:FACTORY"
            ) from error
        raise ShiftplugError(
            f"cannot load {what}; check its name, its files and the network ({one_line(error)})"
        ) from error
    finally:
        log.set_verbosity(verbosity)


# Segmenters and detectors: their task, their heads, and their weights under older names.


_TASKS = {
    "ForImageClassification": "classification",
    "ForSemanticSegmentation": "segmentation",
    "ForUniversalSegmentation": "segmentation",
    "ForInstanceSegmentation": "segmentation",
    "ForObjectDetection": "detection",
}
_MASK_CLASSIFIERS = {"mask2former": "UniversalSegmentation", "maskformer": "InstanceSegmentation"}
# These measure positions within `pixel_mask`. RT-DETR, D-FINE and the mask classifiers take one, and ignore it.
USE_PIXEL_MASK = ("detr", "conditional_detr", "dab-detr", "deformable_detr", "lw_detr", "rf_detr", "table-transformer")


def task_of_config(transformers: Any, config: Any, stated: str | None) -> str | None:
    """By the class that saved the model. Else it is the `stated` task, or the first that its kind has a head for."""
    for architecture in config.architectures or ():
        for ending, task in _TASKS.items():
            if ending in architecture:
                return task
    if stated is None and type(config) not in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        return next((task for task in ("segmentation", "detection") if _auto(transformers, config, task)), None)
    return stated


def auto_class(transformers: Any, name: str, config: Any, task: str) -> Any:
    if (auto := _auto(transformers, config, task)) is None:
        examples = "SegFormer, UperNet, DPT or Mask2Former" if task == "segmentation" else "DETR, RT-DETR or YOLOS"
        raise ShiftplugError(
            f"hf:{name} is a {config.model_type} model, which is not served for {task}; choose one such as {examples}"
        )
    return auto


def _auto(transformers: Any, config: Any, task: str) -> Any:
    if task == "segmentation" and config.model_type in _MASK_CLASSIFIERS:
        return getattr(transformers, f"AutoModelFor{_MASK_CLASSIFIERS[config.model_type]}")
    if task == "segmentation":
        known = type(config) in transformers.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING
        return transformers.AutoModelForSemanticSegmentation if known else None
    known = type(config) in transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING
    return transformers.AutoModelForObjectDetection if known and not config.model_type.startswith("pp_") else None


def shaped_for(weights: dict[str, Tensor], auto: Any, config: Any) -> Any:
    """With the classes of `weights`. Those are renamed in place, if they are as `save_pretrained` writes them."""

    def build(classes: int) -> nn.Module:
        own = copy.deepcopy(config)
        if classes != config.num_labels:
            own.num_labels = classes
        if getattr(own, "use_pretrained_backbone", False):
            own.use_pretrained_backbone = False
        return auto.from_config(own, trust_remote_code=False)

    network: Any = built_for(weights, build, config.num_labels)[0]
    if not network.state_dict().keys() <= weights.keys():
        loaded, found = type(network).from_pretrained(
            None,
            config=network.config,
            state_dict=dict(weights),
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        if not (
            weights_among(found["missing_keys"]) or weights_among(found["unexpected_keys"]) or found["mismatched_keys"]
        ):
            weights.clear()
            weights.update(loaded.state_dict())
    return network


def weights_among(keys: Iterable[str]) -> list[str]:
    return sorted(key for key in keys if not key.endswith("num_batches_tracked"))


def names_by_id(id2label: dict[Any, str] | None) -> ClassNames:
    """A detector's ids may have gaps. `LABEL_0` and the like are what transformers makes up."""
    if not id2label or all(str(label).startswith("LABEL_") for label in id2label.values()):
        return ClassNames()
    try:
        return listed_names(
            {index: str(label).strip() or NO_CLASS for index, label in id2label.items()}, given=False, by_id=True
        )
    except ShiftplugError:  # the model is of use without names
        return ClassNames()
