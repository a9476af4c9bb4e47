"""Segmenters and detectors: their task, their heads, and their weights under older names."""

import copy
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from shiftplug._core.errors import ShiftplugError
from shiftplug._data.class_lists import NO_CLASS
from shiftplug._models.checkpoints.heads import built_for
from shiftplug._models.class_names import ClassNames, listed_names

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
