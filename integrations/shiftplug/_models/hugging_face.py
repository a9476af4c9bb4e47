"""`hf:NAME`: a model from the Hugging Face Hub or a folder. No code from either is ever run."""

import copy
import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from shiftplug._core.errors import ShiftplugError, memory_failure, one_line, refusing, short_list
from shiftplug._data.class_lists import NO_CLASS
from shiftplug._models.checkpoints.checkpoint import ADAPTER, built_for
from shiftplug._models.class_names import ClassNames, imagenet_names, library_names
from shiftplug._models.classifier import Built
from shiftplug._models.image_processor import Processor
from shiftplug._models.inner_resize import Sides
from shiftplug._models.tasks import CLASSIFICATION, DETECTION, SEGMENTATION, Task

with refusing('a Hugging Face model needs transformers: pip install "shiftplug[hf]"'):
    import transformers

_MIN_MATCHING_SHARE = 0.9  # lists of ImageNet's classes differ in a few words
_TASKS = {
    "ForImageClassification": CLASSIFICATION,
    "ForSemanticSegmentation": SEGMENTATION,
    "ForUniversalSegmentation": SEGMENTATION,
    "ForInstanceSegmentation": SEGMENTATION,
    "ForObjectDetection": DETECTION,
}
_MASK_CLASSIFIERS = {"mask2former": "UniversalSegmentation", "maskformer": "InstanceSegmentation"}
# These measure positions within `pixel_mask`. RT-DETR, D-FINE and the mask classifiers take one, and ignore it.
_USE_MASK = ("detr", "conditional_detr", "dab-detr", "deformable_detr", "lw_detr", "rf_detr", "table-transformer")


def build_hugging_face(
    name: str, weights: dict[str, Tensor] | None, *, needs_head: bool, size: Sides | None, task: Task | None
) -> Built:
    """With its own weights, or else shaped to take `weights`. The class that saved it tells its task, before `task`."""
    place = _place(name)
    with _reading(f"hf:{name}"):
        if transformers.utils.find_adapter_config_file(place):
            raise ShiftplugError(f"hf:{name} is {ADAPTER} and its image processor in a new folder with save_pretrained")
        config = transformers.AutoConfig.from_pretrained(place, trust_remote_code=False)
        if "/" in str(getattr(config, "_attn_implementation", "")):
            raise ShiftplugError(f"hf:{name} asks for an attention kernel from the Hub, and remote code is never run")
        saved = next((_TASKS[end] for each in config.architectures or () for end in _TASKS if end in each), None)
        if needs_head or saved == CLASSIFICATION:
            network, task = _with_head(name, config, saved or task, weights)
        else:
            network = _encoder(name, config, pretrained=weights is None)

    is_dense = task in (SEGMENTATION, DETECTION)
    with image_processor(name, network, getattr(config, "num_channels", None)) as processor:
        masked = config.model_type in _USE_MASK
        preprocessing, resize = processor.whole_frames(masked=masked) if is_dense else (processor.cropping(), None)
    if resize is not None and size is None:
        network.register_forward_pre_hook(resize)
        vars(network)["inner_resize"] = resize
    if processor.bgr:
        network.register_forward_pre_hook(_to_bgr)
    names = class_names(network.config.id2label if task else None, by_id=is_dense)
    return Built(network.float(), preprocessing, names, task if is_dense else None)


def _with_head(name: str, config: Any, task: Task | None, weights: dict[str, Tensor] | None) -> tuple[Any, Task]:
    """For `task`, or else for the first that this kind of model has a head for."""
    heads = _auto_classes(config)
    if (task := task or next(iter(heads), CLASSIFICATION)) not in heads:
        raise ShiftplugError(
            f"hf:{name} is a {config.model_type} model, which is not served for {task.name}; choose an image "
            "classifier, a segmenter such as SegFormer or Mask2Former, or a detector such as DETR or YOLOS"
        )
    if weights is not None:
        return _shaped_for(weights, heads[task], config, rename=task != CLASSIFICATION), task
    network, missing = _pretrained(heads[task], name, config)
    if missing:
        raise ShiftplugError(
            f"hf:{name} has no weights for {short_list(missing, 2)}; choose one trained for {task.name}"
        )
    return network, task


def _auto_classes(config: Any) -> dict[Task, Any]:
    """The class that builds this kind of model, for each task that it serves."""
    heads = {}
    if type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        heads[CLASSIFICATION] = transformers.AutoModelForImageClassification
    if config.model_type in _MASK_CLASSIFIERS:
        heads[SEGMENTATION] = getattr(transformers, f"AutoModelFor{_MASK_CLASSIFIERS[config.model_type]}")
    elif type(config) in transformers.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING:
        heads[SEGMENTATION] = transformers.AutoModelForSemanticSegmentation
    if type(config) in transformers.MODEL_FOR_OBJECT_DETECTION_MAPPING and not config.model_type.startswith("pp_"):
        heads[DETECTION] = transformers.AutoModelForObjectDetection
    return heads


def _encoder(name: str, config: Any, *, pretrained: bool) -> Any:
    """The model without any head. Of one that also reads text, as CLIP does, the part that reads images."""
    if hasattr(config, "mask_ratio"):  # a masked autoencoder would hide most of each image
        config.mask_ratio = 0.0
    auto = transformers.AutoModel
    if pretrained:
        network, missing = _pretrained(auto, name, config)
    else:
        network, missing = auto.from_config(config, trust_remote_code=False), []
    if unpooled := [key for key in missing if key.startswith("pooler.")]:  # a ViT is given a random one
        network.pooler = None
    if lacking := [key for key in missing if key not in unpooled and not key.endswith("mask_token")]:
        raise ShiftplugError(f"hf:{name} has no weights for {short_list(lacking, 2)}; choose a pretrained model")
    network = getattr(network, "vision_model", network)
    if "pixel_values" not in inspect.signature(network.forward).parameters:
        raise ShiftplugError(f"hf:{name} is a {config.model_type} model; choose one that takes images")
    return network


def _pretrained(auto: Any, name: str, config: Any) -> tuple[Any, list[str]]:
    """The network, and the weights that its files lack."""
    network, found = auto.from_pretrained(
        _place(name), config=config, trust_remote_code=False, weights_only=True, output_loading_info=True
    )
    return network, _weights_among(found["missing_keys"])


def _shaped_for(weights: dict[str, Tensor], auto: Any, config: Any, *, rename: bool) -> Any:
    """With the classes of `weights`. Those are renamed in place, if they are as `save_pretrained` writes them."""

    def build(classes: int) -> nn.Module:
        own = copy.deepcopy(config)
        if classes != config.num_labels:
            own.num_labels = classes
        if getattr(own, "use_pretrained_backbone", False):
            own.use_pretrained_backbone = False
        return auto.from_config(own, trust_remote_code=False)

    network: Any = built_for(weights, build, config.num_labels)[0]
    if rename and not network.state_dict().keys() <= weights.keys():
        loaded, found = type(network).from_pretrained(
            None,
            config=network.config,
            state_dict=dict(weights),
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
        if not (_weights_among([*found["missing_keys"], *found["unexpected_keys"]]) or found["mismatched_keys"]):
            weights.clear()
            weights.update(loaded.state_dict())
    return network


def _weights_among(keys: Iterable[str]) -> list[str]:
    return sorted(key for key in keys if not key.endswith("num_batches_tracked"))


@contextmanager
def image_processor(name: str, network: nn.Module, channels: int | None) -> Iterator[Processor]:
    """It also tells `network` how its masks were numbered. Published configurations have the older name for that."""
    with _reading(f"the image processor of hf:{name}"):
        processor = transformers.AutoImageProcessor.from_pretrained(_place(name), trust_remote_code=False)
        reduces = any(getattr(processor, key, False) for key in ("do_reduce_labels", "reduce_labels"))
        vars(network)["reduces_labels"] = reduces
        yield Processor(processor, channels)


def class_names(id2label: dict[Any, str] | None, *, by_id: bool = False) -> ClassNames:
    """With wnids if they are ImageNet's. `LABEL_0` and the like are what transformers makes up."""
    if not id2label or all(str(label).startswith("LABEL_") for label in id2label.values()):
        return ClassNames()
    if by_id:  # a detector's ids may have gaps
        return library_names({index: str(label).strip() or NO_CLASS for index, label in id2label.items()}, by_id=True)
    own = library_names(id2label)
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
def _reading(what: str) -> Iterator[None]:
    """transformers is quietened meanwhile: it would print a table of the keys that it did not load."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except Exception as error:
        if isinstance(error, ShiftplugError) or memory_failure(error):
            raise
        if "trust_remote_code" in str(error):
            raise ShiftplugError(
                f"{what} needs code from its repository, which is never run; if you trust it, "
                "load it in a function of your own, and give that as FILE.py:FACTORY"
            ) from error
        advice = "check its name, its files and the network"
        raise ShiftplugError(f"cannot load {what}; {advice} ({one_line(error)})") from error
    finally:
        transformers.logging.set_verbosity(verbosity)
