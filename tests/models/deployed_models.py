"""Tiny networks in each form that deployment gives them."""

import warnings

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn
from torch.ao import quantization

IMAGES = torch.rand(5, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def network(seed=0, *ending):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3)
    return nn.Sequential(*layers, *ending).eval()


def _static(net):
    wrapped = nn.Sequential(quantization.QuantWrapper(net[:5]), *net[5:]).eval()
    wrapped[0].qconfig = quantization.get_default_qconfig(torch.backends.quantized.engine)
    prepared = quantization.prepare(wrapped)
    prepared(IMAGES)
    return quantization.convert(prepared)


def _static_fx(net):
    from torch.ao.quantization.quantize_fx import convert_fx, prepare_fx

    prepared = prepare_fx(net, quantization.get_default_qconfig_mapping(torch.backends.quantized.engine), (IMAGES,))
    prepared(IMAGES)
    return convert_fx(prepared)


def export(net, example=IMAGES, **limits):
    return torch.export.export(net, (example,), dynamic_shapes=({0: torch.export.Dim("batch", **limits)},))


FORMS = {
    "dynamic": quantization.quantize_dynamic,
    "static": _static,
    "static-fx": _static_fx,
    "scripted": torch.jit.script,
    "traced": lambda net: torch.jit.trace(net, IMAGES),
    "frozen": lambda net: torch.jit.freeze(torch.jit.script(net)),
    "traced-static": lambda net: torch.jit.trace(_static(net), IMAGES),
    "exported": lambda net: export(net).module(),
}


def deployed(form, net):
    with warnings.catch_warnings(action="ignore"):  # most of these are deprecated
        return FORMS[form](net)


def weight(seed=0):
    return np.random.default_rng(seed).normal(size=(192, 3)).astype(np.float32) / 4


def linear(images, seed=0):
    """What `write_onnx` computes."""
    return images.flatten(1) @ torch.from_numpy(weight(seed))


def write_onnx(
    path, shape=("n", 3, 8, 8), kind=TensorProto.FLOAT, *, seed=0, ending=None, name="x", metadata=None, **saving
):
    """Its first two outputs are a label and a feature map, which are not to be taken for the scores."""
    constants = {"w": weight(seed), "scale": np.float32(1 / 255 if kind == TensorProto.UINT8 else 1)}
    nodes = [
        helper.make_node("Cast", [name], ["float"], to=TensorProto.FLOAT),
        helper.make_node("Mul", ["float", "scale"], ["scaled"]),
        helper.make_node("Transpose", ["scaled"], ["map"], perm=[0, 3, 1, 2] if shape[-1] == 3 else [0, 1, 2, 3]),
        helper.make_node("Flatten", ["map"], ["flat"]),
        helper.make_node("MatMul", ["flat", "w"], ["z"]),
        helper.make_node(ending or "Identity", ["z"], ["ended"]),
        helper.make_node("Identity", ["ended"], ["y"]),
        helper.make_node("ArgMax", ["z"], ["label"], axis=1),
    ]
    outputs = [
        helper.make_tensor_value_info("label", TensorProto.INT64, [shape[0], 1]),
        helper.make_tensor_value_info("map", TensorProto.FLOAT, [shape[0], 3, 8, 8]),
        helper.make_tensor_value_info("y", TensorProto.FLOAT, [shape[0], 3]),
    ]
    tensors = [numpy_helper.from_array(np.asarray(value), key) for key, value in constants.items()]
    graph = helper.make_graph(nodes, "tiny", [helper.make_tensor_value_info(name, kind, shape)], outputs, tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    helper.set_model_props(model, metadata or {})
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path, **saving)
    return path
