"""A module as a `.pt2` program or as one ONNX model."""

import io
import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from shiftplug._core.errors import ShiftplugError, one_line
from shiftplug._models.classifier import Classifier
from shiftplug._models.deployed.kinds import is_exported
from shiftplug._models.deployed.network import BOX_OUTPUTS, DeployedNetwork, answer_in
from shiftplug._models.deployed.onnx_file import OnnxNetwork
from shiftplug._models.deployed.opaque import opaque_format
from shiftplug._models.deployed.sealed import SealedLayer, SealedNetwork
from shiftplug._models.outputs import as_logits

# What takes the place of a deployed model while the module around it is exported.


MARK = "shiftplug", "Model"  # the domain and the name of the node that an ONNX file's graph replaces
FILTER_ALONE = "use --prompt-only, and run that filter in front of the model"


class StandIn(nn.Module):
    """Gives the `network` its own layout and type, in one batch of any length."""

    def __init__(self, network: DeployedNetwork, path: Path, images: Tensor) -> None:
        super().__init__()
        self.network, self.path = network, path
        answer = network(images)
        self.gives_map, self.shape = answer.ndim == 4, tuple(answer.shape[1:])  # of the graph's output, for one image
        if self.gives_map and isinstance(network, OnnxNetwork):
            self.shape = tuple(network.run(self._as_it_takes(images[:1]).contiguous()).shape[1:])
        self.program = network.module if isinstance(network, SealedNetwork) else None  # so that its weights are seen

    def _as_it_takes(self, images: Tensor) -> Tensor:
        takes = self.network.takes
        batch = images.permute(0, 2, 3, 1) if takes.nhwc else images
        return ((batch * 255).round().clamp(0, 255) if takes.dtype == torch.uint8 else batch).to(takes.dtype)

    def forward(self, images: Tensor) -> Any:
        count = images.shape[0]
        batch = self._as_it_takes(images.flip(1) if getattr(self.network, "bgr", False) else images)
        if isinstance(self.network, OnnxNetwork):
            shape = (count, *self.shape)
            output = torch.onnx.ops.symbolic("::".join(MARK), [batch], dtype=torch.float32, shape=shape, version=1)
            return answer_in(output, images, nhwc=self.network.takes.nhwc) if self.gives_map else output
        output = self.network.run(batch)
        if self.gives_map:
            return cast(Tensor, answer_in(output, images, nhwc=self.network.takes.nhwc)).float()
        return as_logits(output.reshape(count, -1) if isinstance(output, Tensor) else output).float()


def check_exportable(module: nn.Module, suffix: str) -> None:
    """Refuse a model that cannot go into a file of this kind."""
    for layer in module.modules():
        if isinstance(layer, OnnxNetwork) and suffix != ".onnx":
            raise ShiftplugError(f"an ONNX model cannot go into a {suffix} file; write an .onnx, or {FILTER_ALONE}")
        if isinstance(layer, SealedLayer) or (isinstance(layer, SealedNetwork) and not is_exported(layer.module)):
            raise ShiftplugError(
                f"this model is {layer.format}, which PyTorch cannot export; give it as ONNX, or {FILTER_ALONE}"
            )
        if isinstance(layer, DeployedNetwork):
            (fewest, most), in_turn = layer.takes.batch, isinstance(layer, OnnxNetwork)
            if fewest == most and not (in_turn and most == 1):
                raise ShiftplugError(
                    f"the model takes batches of exactly {most}; export it with a free batch size, or {FILTER_ALONE}"
                )


@contextmanager
def standing_in(module: nn.Module, images: Tensor) -> Iterator[StandIn | None]:
    """Gives the stand-in of the module's ONNX file, if it has one."""
    with ExitStack() as stack:
        of_onnx = None
        for model in [each for each in module.modules() if isinstance(each, Classifier)]:
            if isinstance(network := model.network, DeployedNetwork):
                stack.callback(setattr, model, "network", network)
                model.network = StandIn(network, Path(model.source["spec"]).expanduser(), images)
                of_onnx = model.network if isinstance(network, OnnxNetwork) else of_onnx
        yield of_onnx


INPUT = "images"
METADATA_FILE = "shiftplug.json"


def exported(module: nn.Module, images: Tensor) -> torch.export.ExportedProgram:
    """The batch size is free if `images` are two or more, and else fixed at one."""
    batch = {0: torch.export.Dim.DYNAMIC} if len(images) > 1 else None
    return torch.export.export(module, (images,), dynamic_shapes=(batch,), strict=False)


def as_pt2(module: nn.Module, images: Tensor, metadata: dict[str, object]) -> bytes:
    with standing_in(module, images):
        program, file = exported(module, images), io.BytesIO()
    program.example_inputs = None  # they may be the user's images
    for graph in program.graph_module.modules():
        for node in graph.graph.nodes if isinstance(graph, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # it has the paths of this machine
    torch.export.save(program, file, extra_files={METADATA_FILE: json.dumps(metadata)})
    return file.getvalue()


@contextmanager
def quietly() -> Iterator[None]:
    """The exporters print, log and warn of their own insides. This is for a command: it affects every thread."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


# Puts the graph of a user's ONNX file in the place that is marked for it. Models are `onnx`'s protocol buffers.


_STANDARD = ("", "ai.onnx")


def users_model(stand_in: StandIn, least_opset: int) -> tuple[Any, int]:
    """The file's model and its opset. One file has one opset, so an older model is converted."""
    import onnx.inliner

    model = onnx.load(stand_in.path, format="protobuf")
    opset = next((each.version for each in model.opset_import if each.domain in _STANDARD), least_opset)
    weights = {tensor.name for tensor in model.graph.initializer}
    keep_only(model.graph.input, lambda value: value.name not in weights)  # as inputs, they would not be folded
    model.ir_version = max(model.ir_version, 4)  # the first in which they need not be inputs
    if opset >= least_opset:
        return model, opset
    try:
        return onnx.version_converter.convert_version(
            onnx.inliner.inline_local_functions(model), least_opset
        ), least_opset
    except Exception as error:
        raise ShiftplugError(
            f"the model's opset, {opset}, cannot be converted to {least_opset}; export it with that one, or "
            f"{FILTER_ALONE} ({one_line(error)})"
        ) from error


def joined(outer: Any, inner: Any, stand_in: StandIn) -> Any:
    """`outer`, changed in place."""
    import onnx

    nodes = []
    for index, node in enumerate(outer.graph.node):
        if (node.domain, node.op_type) == MARK:
            prefix = f"model{index}/"
            graph = onnx.compose.add_prefix_graph(inner.graph, prefix)
            nodes += _replacement(node, graph, prefix, stand_in, outer.graph)
        else:
            nodes.append(node)
    del outer.graph.node[:]
    outer.graph.node.extend(nodes)

    keep_only(outer.opset_import, lambda opset: opset.domain != MARK[0])
    known = {*_STANDARD, *(opset.domain for opset in outer.opset_import)}
    outer.opset_import.extend(opset for opset in inner.opset_import if opset.domain not in known)
    outer.functions.extend(inner.functions)
    outer.ir_version = max(outer.ir_version, inner.ir_version)
    return outer


def _replacement(mark: Any, graph: Any, prefix: str, stand_in: StandIn, outer: Any) -> list[Any]:
    """The nodes that lead from the input of `mark` to its output. What else they need is added to `outer`."""
    from onnx import TensorProto, helper

    def constant(name: str, *values: int) -> str:
        outer.initializer.append(helper.make_tensor(f"{prefix}:{name}", TensorProto.INT64, [len(values)], values))
        return f"{prefix}:{name}"

    network: Any = stand_in.network
    taken, given, scores = prefix + network.input, prefix + network.output, f"{prefix}:scores"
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


def keep_only(repeated: Any, wanted: Any) -> None:
    for index in reversed(range(len(repeated))):
        if not wanted(repeated[index]):
            del repeated[index]


class OneFrameDetector(nn.Module):
    """Gives `boxes` (1, B, 4), `scores` (1, B) and `labels` (1, B). A list for each image fixes the batch size."""

    def __init__(self, frozen: nn.Module) -> None:
        super().__init__()
        self.frozen = frozen
        self.eval()

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        (found,) = self.frozen(images)
        return {key: found[key][None] for key in BOX_OUTPUTS}


def check_exportable_detector(frozen: nn.Module) -> None:
    if name := opaque_format(frozen):
        raise ShiftplugError(f"this detector is {name}, which cannot be joined to a prompt; {FILTER_ALONE}")
    if any(type(layer).__module__.startswith("torchvision.models.detection.") for layer in frozen.modules()):
        raise ShiftplugError(
            "torchvision's detectors choose their number of boxes by the image, which export cannot follow; "
            f"{FILTER_ALONE}, or keep the module of method.freeze() in Python"
        )


# A module as one ONNX model. Where it holds an ONNX file, that file's own graph takes its place.


OPSET = 18  # the oldest that PyTorch's exporter writes without converting
_LARGEST = 2**31 - 2**24  # a protocol buffer holds less than 2 GiB


def as_onnx(module: nn.Module, images: Tensor, outputs: Sequence[str], metadata: dict[str, str]) -> bytes:
    """It takes any number of images of the shape of `images`; but just one, if `images` are one."""
    import onnx

    if sum(weight.nbytes for weight in (*module.parameters(), *module.buffers())) > _LARGEST:
        raise ShiftplugError(
            "the model is over 2 GB, which one ONNX file cannot hold; write a .pt2, or use --prompt-only"
        )
    with standing_in(module, images) as stand_in:
        inner, opset = (None, OPSET) if stand_in is None else users_model(stand_in, OPSET)
        program: Any = torch.onnx.export(
            exported(module, images),
            input_names=[INPUT],
            output_names=list(outputs),
            opset_version=opset,
            dynamo=True,
            verbose=False,
        )
    model = program.model_proto
    _forget_source(model.graph)
    _name_batch(model.graph)
    _drop_unused(model.graph)
    if stand_in is not None:
        model = joined(model, inner, stand_in)
    onnx.helper.set_model_props(model, metadata)
    return model.SerializeToString()


def _graphs(graph: Any) -> list[Any]:
    branches = (each.g for node in graph.node for each in node.attribute if each.HasField("g"))
    return [graph, *(inner for branch in branches for inner in _graphs(branch))]


def _forget_source(graph: Any) -> None:
    """The exporter notes a stack trace on each node, with the paths of this machine."""
    for each in _graphs(graph):
        for part in (each, *each.node, *each.input, *each.output, *each.value_info, *each.initializer):
            part.ClearField("metadata_props")


def _drop_unused(graph: Any) -> None:
    """ONNX Runtime warns of each constant that nothing reads."""
    used = {name for each in _graphs(graph) for node in each.node for name in node.input}
    used |= {value.name for each in _graphs(graph) for value in each.output}
    for each in _graphs(graph):
        keep_only(each.initializer, lambda tensor: tensor.name in used)


def _name_batch(graph: Any) -> None:
    symbol = graph.input[0].type.tensor_type.shape.dim[0].dim_param
    for value in (value for each in _graphs(graph) for value in (*each.input, *each.output, *each.value_info)):
        for dimension in value.type.tensor_type.shape.dim:
            if symbol and dimension.dim_param == symbol:
                dimension.dim_param = "batch"
