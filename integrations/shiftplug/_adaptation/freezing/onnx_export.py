"""A module as one ONNX model. Where it holds a user's ONNX file, that file's own graph takes its place."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import onnx.inliner
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import Tensor, nn

from shiftplug._adaptation.freezing.export import FILTER_ALONE, MARK, StandIn, exported
from shiftplug._core.errors import ShiftplugError, refusing
from shiftplug._models.deployed.onnx_file import LARGEST_FILE

_OPSET = 18  # the oldest that PyTorch's exporter writes without converting
_STANDARD = ("", "ai.onnx")


def as_onnx(module: nn.Module, images: Tensor, outputs: Sequence[str], metadata: dict[str, Any]) -> bytes:
    """It takes any number of images of the shape of `images`; but just one, if `images` are one."""
    if sum(weight.nbytes for weight in (*module.parameters(), *module.buffers())) > LARGEST_FILE:
        raise ShiftplugError("the model is over 2 GB, too large for one ONNX file; write a .pt2, or use --prompt-only")
    program, stand_in = exported(module, images)
    inner, opset = (None, _OPSET) if stand_in is None else _users_model(stand_in)
    converted: Any = torch.onnx.export(
        program, input_names=["images"], output_names=list(outputs), opset_version=opset, dynamo=True, verbose=False
    )
    _tidy((model := converted.model_proto).graph)
    if stand_in is not None:
        _join(model, inner, stand_in)
    texts = {key: each if isinstance(each, str) else json.dumps(each) for key, each in metadata.items()}
    helper.set_model_props(model, texts)
    return model.SerializeToString()


def with_buffers(content: bytes, buffers: Mapping[str, Tensor]) -> bytes:
    """The same model, with other values in those of these `buffers` that it uses."""
    model = onnx.load_from_string(content)
    for tensor in model.graph.initializer:
        if tensor.name in buffers:
            tensor.CopyFrom(numpy_helper.from_array(buffers[tensor.name].cpu().numpy(), tensor.name))
    return model.SerializeToString()


def _tidy(top: Any) -> None:
    graphs, batch = _graphs(top), top.input[0].type.tensor_type.shape.dim[0].dim_param
    used = {name for graph in graphs for node in graph.node for name in node.input}
    used |= {value.name for graph in graphs for value in graph.output}
    _move_into_branches(top)
    for graph in graphs:
        values = [*graph.input, *graph.output, *graph.value_info]
        _keep_only(graph.initializer, lambda tensor: tensor.name in used)  # ONNX Runtime warns of the others
        for part in (graph, *graph.node, *graph.initializer, *values):
            part.ClearField("metadata_props")  # a stack trace, with the paths of this machine
        for dimension in (each for value in values for each in value.type.tensor_type.shape.dim):
            if batch and dimension.dim_param == batch:
                dimension.dim_param = "batch"


def _move_into_branches(top: Any) -> None:
    """ONNX Runtime gives a convolution its fast layout only if the weights are in the convolution's own graph."""
    graphs = _graphs(top)
    inputs = [{name for node in graph.node for name in node.input} for graph in graphs]
    moved = set()
    for tensor in top.initializer:
        users = [graph for graph, names in zip(graphs, inputs, strict=True) if tensor.name in names]
        if len(users) == 1 and users[0] is not top:
            users[0].initializer.append(tensor)
            moved.add(tensor.name)
    _keep_only(top.initializer, lambda tensor: tensor.name not in moved)


def _graphs(graph: Any) -> list[Any]:
    branches = (each.g for node in graph.node for each in node.attribute if each.HasField("g"))
    return [graph, *(inner for branch in branches for inner in _graphs(branch))]


def _keep_only(repeated: Any, wanted: Any) -> None:
    for index in reversed(range(len(repeated))):
        if not wanted(repeated[index]):
            del repeated[index]


def _users_model(stand_in: StandIn) -> tuple[Any, int]:
    """The file's model and its opset. One file has one opset, so an older model is converted."""
    model = onnx.load(stand_in.network.path, format="protobuf")
    opset = next((each.version for each in model.opset_import if each.domain in _STANDARD), _OPSET)
    weights = {tensor.name for tensor in model.graph.initializer}
    _keep_only(model.graph.input, lambda value: value.name not in weights)  # as inputs, they would not be folded
    model.ir_version = max(model.ir_version, 4)  # the first in which they need not be inputs
    if opset >= _OPSET:
        return model, opset
    advice = f"export it with that one, or {FILTER_ALONE}"
    with refusing(f"the model's opset, {opset}, cannot be converted to {_OPSET}; {advice}"):
        return onnx.version_converter.convert_version(onnx.inliner.inline_local_functions(model), _OPSET), _OPSET


def _join(outer: Any, inner: Any, stand_in: StandIn) -> None:
    """Put the graph of `inner` at each place in `outer` that is marked for it."""
    nodes = []
    for index, node in enumerate(outer.graph.node):
        is_mark = (node.domain, node.op_type) == MARK
        nodes += _replacement(node, inner.graph, f"model{index}/", stand_in, outer.graph) if is_mark else [node]
    del outer.graph.node[:]
    outer.graph.node.extend(nodes)

    _keep_only(outer.opset_import, lambda opset: opset.domain != MARK[0])
    known = {*_STANDARD, *(opset.domain for opset in outer.opset_import)}
    outer.opset_import.extend(opset for opset in inner.opset_import if opset.domain not in known)
    outer.functions.extend(inner.functions)
    outer.ir_version = max(outer.ir_version, inner.ir_version)


def _replacement(mark: Any, graph: Any, prefix: str, stand_in: StandIn, outer: Any) -> list[Any]:
    """The nodes that lead from the input of `mark` to its output. What else they need is added to `outer`."""

    def constant(name: str, *values: int) -> str:
        outer.initializer.append(helper.make_tensor(f"{prefix}:{name}", TensorProto.INT64, [len(values)], values))
        return f"{prefix}:{name}"

    network: Any = stand_in.network
    graph = onnx.compose.add_prefix_graph(graph, prefix)
    taken, given, scores = prefix + network.input, prefix + network.outputs[0], f"{prefix}:scores"
    cast = helper.make_node("Cast", [given], [f"{prefix}:floats"], to=TensorProto.FLOAT)
    if network.takes.batch[1] is None:
        outer.initializer.extend(graph.initializer)
        outer.sparse_initializer.extend(graph.sparse_initializer)
        nodes, scores = [helper.make_node("Identity", mark.input, [taken]), *graph.node, cast], cast.output[0]
    else:  # it takes one image at a time
        image = helper.make_tensor_value_info(f"{prefix}:image", graph.input[0].type.tensor_type.elem_type, None)
        batch = helper.make_node("Unsqueeze", [image.name, constant("first", 0)], [taken])
        floats = helper.make_tensor_value_info(cast.output[0], TensorProto.FLOAT, None)
        body = helper.make_graph([batch, *graph.node, cast], f"{prefix}:each", [image], [floats], graph.initializer)
        body.sparse_initializer.extend(graph.sparse_initializer)
        nodes = [helper.make_node("Scan", mark.input, [scores], body=body, num_scan_inputs=1)]
    return [*nodes, helper.make_node("Reshape", [scores, constant("rows", -1, *stand_in.shape)], mark.output)]
