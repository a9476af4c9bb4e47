"""A hash of all that a model's results depend on, for caches and for resuming."""

from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from shiftplug._core.fingerprints import code_fingerprint, content_fingerprint, key_digest
from shiftplug._core.random_state import new_generator
from shiftplug._models.classifier import Classifier, describe_model
from shiftplug._models.deployed.sessions import sessions_of
from shiftplug._models.load import USUAL_SIZES


def model_fingerprint(model: nn.Module) -> str:
    """Its weights, code, preprocessing, classes and task. It does not depend on where its files lie."""
    record = describe_model(model)
    own = model if isinstance(model, Classifier) else Classifier(model)
    folder = Path(own.source["spec"].removeprefix("hf:")).expanduser()
    configs = sorted(folder.glob("*config.json")) if own.source["spec"].startswith("hf:") else []
    outputs = own.classes, own.class_ids, own.task and own.task.name, own.reduces_labels
    held = _answer_to_noise(own) if any(map(sessions_of, model.modules())) else None
    inputs = record["preprocessing"], content_fingerprint(configs)
    return key_digest([record["sha256"], code_fingerprint(model), inputs, outputs, content_fingerprint(held)])


@torch.no_grad()
def _answer_to_noise(model: Classifier) -> object:
    """An ONNX Runtime session does not show its weights."""
    fixed = [tuple(each.get_inputs()[0].shape[2:]) for layer in model.modules() for each in sessions_of(layer)]
    for sides in (model.preprocessing.size, *fixed, *USUAL_SIZES):
        for channels in (3, 1):
            with suppress(Exception):  # a model may fail in any way on a shape that it was not made for
                return model(torch.rand(1, channels, *sides or (), generator=new_generator(0)).to(model.mean))
    return None
