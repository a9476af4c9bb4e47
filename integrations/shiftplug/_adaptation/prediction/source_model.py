"""The untouched model that a method is compared with."""

import copy

from torch import nn

from shiftplug._adaptation.baselines.source import Source
from shiftplug._adaptation.evaluation.stream import device_of
from shiftplug._adaptation.method import Method
from shiftplug._core.errors import ShiftplugError
from shiftplug._models.classifier import describe_model
from shiftplug._models.norm_layers import batch_norms, choose_statistics


def source_of(method: Method, model: nn.Module | None) -> Method | None:
    """The method `source` on the model that `method` began with; or None if `method` is just that."""
    if type(method) in (Source, Method):
        return None
    began_with = getattr(method, "provenance", {}).get("model", {}).get("sha256")
    if model is not None:
        if began_with not in (None, describe_model(model)["sha256"]):
            raise ShiftplugError(
                "the method began with other weights than model has; give the model that it was made of"
            )
        return Source(model).to(device_of(method))
    if isinstance(method, Method) and (restored := _as_it_began(method)) is not None:
        source = Source(restored)
        if source.provenance["model"]["sha256"] == began_with:
            return source
    raise ShiftplugError("source_label needs the untouched model, and this method no longer has it; give it as model=")


def _as_it_began(method: Method) -> nn.Module | None:
    """The method's copy of the model, with its first weights and its stored statistics."""
    model = copy.deepcopy(method.model)
    for layer in batch_norms(model):
        for key in [key for key, hook in layer._forward_pre_hooks.items() if hook is choose_statistics]:
            del layer._forward_pre_hooks[key]
    first = method._initial or method.state_dict()
    try:
        model.load_state_dict({key.removeprefix("model."): first[key] for key in first if key.startswith("model.")})
    except RuntimeError:  # it has gained or lost layers
        return None
    return model
