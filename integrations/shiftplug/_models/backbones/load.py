"""`load_backbone`: from a spec or a module to a `Backbone`."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from shiftplug._core.errors import ShiftplugError, memory_failure, one_line
from shiftplug._core.files import PathLike
from shiftplug._core.provenance import ModelSource
from shiftplug._core.random_state import seeded
from shiftplug._core.runtime import gradients_enabled
from shiftplug._data.preprocessing import Numbers, Preprocessing, Size
from shiftplug._models.backbones.backbone import Backbone, is_timm_model
from shiftplug._models.batches import input_channels
from shiftplug._models.checkpoints.fitting import Checkpoint
from shiftplug._models.classifier import Classifier
from shiftplug._models.compiled import uncompiled_copy
from shiftplug._models.deployed.files import names_a_file
from shiftplug._models.deployed.kinds import is_exported
from shiftplug._models.deployed.opaque import opaque_format
from shiftplug._models.deployed.sealed import SealedNetwork
from shiftplug._models.load import build_model, stated_preprocessing
from shiftplug._models.normalisation import check_normalisation
from shiftplug._models.timm import timm_preprocessing

BackboneSpec = PathLike | nn.Module

_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


def load_backbone(
    spec: BackboneSpec,
    *,
    checkpoint: PathLike | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    size: Size | None = None,
) -> Backbone:
    """Load a network for its features: those that enter its head, or its pooled output if it has no head.

    Args:
        spec: Anything that `load_model` takes, with or without a head; a Hugging Face name such as
            "facebook/dinov2-small"; or a module, which is copied. A `Backbone` is returned as it is.
        checkpoint: A file of weights, in place of the library's. No code in it is run.
        mean: What the network subtracts from its input. A library's model, and any timm module, brings its own.
        std: What it then divides by.
        size: Its input size: one side, or height and width.

    Returns:
        A `Backbone`, frozen and in eval mode.

    Example:
        >>> backbone = load_backbone("nets.py:build", checkpoint="best.pt", mean=0.5, std=0.25, size=8)
        >>> backbone.name, len(backbone(images))
        ('nets.py:build', 12)
    """
    stated = stated_preprocessing(mean, std, size)
    if isinstance(spec, Backbone) and checkpoint is None and not stated:
        return spec
    with gradients_enabled(), seeded(0):
        if isinstance(spec, nn.Module):
            network, preprocessing, source = _from_module(_own_copy(spec), stated)
            if checkpoint is not None:
                Checkpoint(checkpoint).load_into(network)
                source = source | {"checkpoint": str(checkpoint)}
        elif isinstance(spec, str | os.PathLike):
            built = build_model(_whole_spec(os.fspath(spec)), checkpoint, stated, needs_head=False)
            network, preprocessing, source = built.network, built.preprocessing, built.source
            if not built.is_file and preprocessing == Preprocessing(**stated):  # a user's factory may share its result
                network, preprocessing, _ = _from_module(_own_copy(network), stated)
        else:
            raise ShiftplugError(f"a backbone is a model's spec or a torch.nn.Module, not {type(spec).__name__}")
        if "size" in stated and is_timm_model(network) and hasattr(network, "set_input_size"):
            network.set_input_size(img_size=stated["size"])  # type: ignore[operator]
        backbone = Backbone(network if opaque_format(network) else network.float(), preprocessing, source)
        if checkpoint is not None and mean is None and std is None:
            check_normalisation(network, backbone.preprocessing, backbone.name, "backbone's mean and std")
        return backbone


def load_backbones(
    specs: BackboneSpec | Sequence[BackboneSpec] | None,
    *,
    checkpoint: PathLike | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    size: Size | None = None,
) -> list[Backbone]:
    """As `load_backbone`, for a sequence of specs, text with commas between them, or None. A checkpoint needs one."""
    listed = _listed(specs)
    if not listed and any(value is not None for value in (checkpoint, mean, std, size)):
        raise ShiftplugError("a backbone's checkpoint, mean, std or size is given, but no backbone; name one")
    if checkpoint is not None and len(listed) > 1:
        raise ShiftplugError(
            f"a checkpoint fits one backbone, and {len(listed)} are given; "
            "load each in a function of your own, and give that as FILE.py:FACTORY"
        )
    return [load_backbone(spec, checkpoint=checkpoint, mean=mean, std=std, size=size) for spec in listed]


def _listed(specs: BackboneSpec | Sequence[BackboneSpec] | None) -> list[BackboneSpec]:
    if not isinstance(specs, str):
        return [] if specs is None else list(specs) if isinstance(specs, Sequence) else [specs]
    if any(os.access(Path(path), os.F_OK) for path in (specs, specs.rpartition(":")[0]) if "," in path):
        return [specs]  # the comma is part of a file's name
    if not all(names := [name.strip() for name in specs.split(",")]):
        raise ShiftplugError(f"backbone {specs!r} has an empty name; write one such as timm:resnet18.a1_in1k")
    return list(names)


def _whole_spec(spec: str) -> str:
    is_bare = ":" not in spec and not spec.endswith(".py") and not names_a_file(spec)
    return (
        f"hf:{spec}" if is_bare and (_HUB_NAME.fullmatch(spec) or os.access(f"{spec}/config.json", os.F_OK)) else spec
    )


def _own_copy(module: nn.Module) -> nn.Module:
    try:
        return uncompiled_copy(module, {})
    except (RuntimeError, TypeError) as error:
        if memory_failure(error):
            raise
        raise ShiftplugError(
            f"a backbone is copied, and {type(module).__name__} cannot be: {one_line(error)}"
        ) from error


def _from_module(module: nn.Module, stated: Mapping[str, Any]) -> tuple[nn.Module, Preprocessing, ModelSource]:
    """The network in `module`, and what the module knows of its input and its origin."""
    own, source = Preprocessing(), ModelSource(spec=type(module).__name__)
    if isinstance(module, Backbone | Classifier):
        own, source, module = module.preprocessing, module.source, module.network
    elif is_exported(module):
        module = SealedNetwork(module)
        own = module.takes.preprocessing()
    elif is_timm_model(module):
        own = _as_built(module, timm_preprocessing(module))
    if isinstance(module, SealedNetwork):
        for weight in module.module.parameters():
            weight.requires_grad = False
    return module, replace(own, **stated), source


def _as_built(network: nn.Module, own: Preprocessing) -> Preprocessing:
    """A timm model keeps its weights' config when it is built with another `img_size` or `in_chans`."""
    own = replace(own, size=getattr(getattr(network, "patch_embed", None), "img_size", None) or own.size)
    if input_channels(network) == 1:
        return replace(own, channels=1, mean=(sum(own.mean) / len(own.mean),), std=(sum(own.std) / len(own.std),))
    return own
