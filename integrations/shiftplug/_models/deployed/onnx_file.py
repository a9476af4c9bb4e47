"""An ONNX file, run by ONNX Runtime on the CPU."""

import hashlib
import json
import threading
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from shiftplug._core.errors import ShiftplugError, memory_failure, one_line, short_list
from shiftplug._core.files import file_digest
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._models.class_names import ClassNames
from shiftplug._models.deployed.metadata import read_metadata
from shiftplug._models.deployed.network import BEFORE_ARGMAX, BOX_OUTPUTS, DeployedNetwork, ImageInput
from shiftplug._models.hugging_face.load import hugging_face_names, hugging_face_preprocessing
from shiftplug._models.outputs import Ending

# What an ONNX graph says of its input and its outputs. These functions take `onnx`'s protocol buffers.


_TYPES = {"float": torch.float32, "float16": torch.float16, "double": torch.float64, "uint8": torch.uint8}
_ENDINGS: dict[str, Ending] = {
    "Softmax": "softmax",
    "QLinearSoftmax": "softmax",
    "Sigmoid": "sigmoid",
    "QLinearSigmoid": "sigmoid",
}
_KEEPS_VALUES = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Clip", "Dropout"}
_KEEPS_VALUES |= {"Concat", "Slice", "Gather", "QuantizeLinear", "DequantizeLinear", "Resize", "Upsample"}
_SCORE_NAMES = ("logits", "logit", "scores", "probabilities", "probs", "predictions")


def _type(value: Any) -> str:
    from onnx import TensorProto

    return TensorProto.DataType.Name(value.type.tensor_type.elem_type).lower()


def _shape(value: Any) -> list[int | None] | None:
    tensor = value.type.tensor_type
    return (
        [each.dim_value if each.dim_value > 0 else None for each in tensor.shape.dim]
        if tensor.HasField("shape")
        else None
    )


def image_input(graph: Any) -> tuple[str, ImageInput]:
    """Its name, and what it takes."""
    weights = {tensor.name for tensor in graph.initializer}  # older exporters list them as inputs too
    inputs = [value for value in graph.input if value.name not in weights]
    if len(inputs) != 1:
        names = short_list(value.name for value in inputs)
        raise ShiftplugError(f"it has {len(inputs)} inputs ({names}); export it with the images as its only input")
    if (kind := _type(inputs[0])) not in _TYPES:
        raise ShiftplugError(f"its input is {kind}; export it with a float or uint8 input")
    shape = _shape(inputs[0])
    return inputs[0].name, ImageInput.of([None] * 4 if shape is None else shape, _TYPES[kind])


def scores_output(graph: Any, *, dense: bool = False) -> str:
    """Of the float outputs with a row for each image: one with a usual name, or one after a softmax, or the first.

    If there are no rows, or if the task is `dense`, it is chosen among the maps.
    """
    floats = [value for value in graph.output if _type(value) in ("float", "float16", "double")]
    if any(value.name in ("boxes", "pred_boxes") for value in floats):
        raise ShiftplugError(
            f"it is a detector, whose outputs must be {', '.join(BOX_OUTPUTS)}, each with a row for each image; "
            "export it so, or load the PyTorch model"
        )
    rows, maps = ([value.name for value in floats if fits(value)] for fits in (_is_rows, _is_map))
    if not (rows := (maps or rows) if dense else (rows or maps)):
        found = short_list(f"{value.name} ({_type(value)} {_shape(value)})" for value in graph.output)
        raise ShiftplugError(
            f"no output has a row of float scores for each image, or a map of them: it has {found}; {BEFORE_ARGMAX}"
        )
    named = (row for name in _SCORE_NAMES for row in rows if row.lower() == name)
    return next(named, None) or next((row for row in rows if ending_of(graph, row) == "softmax"), rows[0])


def gives_boxes(graph: Any) -> bool:
    shapes = {value.name: _shape(value) for value in graph.output}
    return shapes.keys() >= {*BOX_OUTPUTS} and len(shapes["boxes"] or ()) == 3


def _is_map(value: Any) -> bool:
    return len(_shape(value) or ()) in (3, 4) and not _is_rows(value)


def _is_rows(value: Any) -> bool:
    shape = _shape(value)
    return shape is None or sum(size != 1 for size in shape[1:]) <= 1


def ending_of(graph: Any, output: str) -> Ending:
    """By the last operation that changes the values of `output`."""
    makers = {name: node for node in graph.node for name in node.output}
    while (node := makers.pop(output, None)) is not None and node.op_type in _KEEPS_VALUES:
        output = node.input[0]
    return "logits" if node is None else _ENDINGS.get(node.op_type, "logits")


_LARGEST_IN_MEMORY = 2**31 - 2**24  # a protocol buffer holds less than 2 GiB


class _Runtime:
    """The session of one model, given by its bytes or its path. All copies of the network share it."""

    def __init__(self, model: bytes | str) -> None:
        self._model, self._lock = model, threading.Lock()
        self._sessions: dict[int, Any] = {}

    def session(self) -> Any:
        """With as many threads as PyTorch has now."""
        threads = torch.get_num_threads()
        with self._lock:
            if threads not in self._sessions:
                self._sessions = dict(list(self._sessions.items())[-1:])  # two threads may differ in their count
                self._sessions[threads] = self._start(threads)
            return self._sessions[threads]

    def _start(self, threads: int) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # PyTorch needs the cores in between
        options.log_severity_level = 4  # a failure is raised, and need not be printed too
        return onnxruntime.InferenceSession(self._model, options, providers=["CPUExecutionProvider"])

    def __deepcopy__(self, copies: dict[int, Any]) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._model,)


class OnnxNetwork(DeployedNetwork):
    format = "an ONNX file"
    bgr = False

    def __init__(self, graph: Any, model: bytes | str, digest: bytes, *, dense: bool = False) -> None:
        (self.input, takes), self.gives_boxes = image_input(graph), gives_boxes(graph)
        self.output = "boxes" if self.gives_boxes else scores_output(graph, dense=dense)
        super().__init__(takes, ending_of(graph, self.output), digest)
        self.runtime = _Runtime(model)

    def run(self, batch: Tensor) -> Any:
        batch = batch.flip(3 if self.takes.nhwc else 1) if self.bgr else batch
        values = batch.detach().cpu().numpy()
        names = list(BOX_OUTPUTS) if self.gives_boxes else [self.output]
        try:
            outputs = list(map(torch.from_numpy, self.runtime.session().run(names, {self.input: values})))
        except Exception as error:
            if memory_failure(error) or "Failed to allocate memory" in str(error):
                raise MemoryError(str(error)) from error
            raise ShiftplugError(
                f"ONNX Runtime failed on a batch of shape {values.shape}; the graph may need another image size or "
                f"batch size than its input states ({one_line(error)})"
            ) from error
        return dict(zip(names, outputs, strict=True)) if self.gives_boxes else outputs[0]


def read_onnx(path: Path) -> Any:
    """The graph and the metadata, without any external weights."""
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise ShiftplugError('an ONNX model needs ONNX Runtime: pip install "shiftplug[onnx]"')
    import onnx

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception as error:
        raise ShiftplugError(
            f"it is cut short, or is not ONNX; fetch or export it again ({one_line(error)})"
        ) from error
    if not model.graph.node:
        raise ShiftplugError("it is empty, or is not ONNX; fetch or export it again")
    return model


def load_onnx(path: Path, *, dense: bool = False) -> tuple[OnnxNetwork, Preprocessing, ClassNames]:
    model = read_onnx(path)
    network = OnnxNetwork(model.graph, *_with_weights(model, path), dense=dense)
    try:
        network.runtime.session()
    except Exception as error:
        raise ShiftplugError(f"ONNX Runtime refuses it; upgrade that, or export again ({one_line(error)})") from error
    texts = {entry.key: entry.value for entry in model.metadata_props}
    own, names = read_metadata(texts, network.takes.preprocessing(), network.faults)
    if network.input == "pixel_values" and own.std == Preprocessing().std:
        own, names = _from_files_beside(path, network, own, names)
    return network, own, names


def _from_files_beside(
    path: Path, network: OnnxNetwork, own: Preprocessing, names: ClassNames
) -> tuple[Preprocessing, ClassNames]:
    """An export of a Hugging Face model leaves its preprocessing and its classes in the model's folder."""
    folders = [path.parent, *([path.parent.parent] if path.parent.name == "onnx" else [])]
    folder = next((each for each in folders if (each / "preprocessor_config.json").is_file()), None)
    if folder is None or network.takes.dtype == torch.uint8:
        return own, names
    found, network.bgr = hugging_face_preprocessing(str(folder), network.takes.channels or 3, network)
    with suppress(OSError, ValueError, AttributeError):
        names = hugging_face_names(json.loads((folder / "config.json").read_bytes()).get("id2label"))
    return replace(found, size=own.size or found.size), names


def _with_weights(model: Any, path: Path) -> tuple[bytes | str, bytes]:
    """What a session starts from, and its hash. Bytes where they fit, since the files may be replaced later."""
    from onnx.external_data_helper import load_external_data_for_model

    entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
    files = sorted({path.parent / entry.value for entry in entries if entry.key == "location"})
    if missing := [file.name for file in files if not file.is_file()]:
        raise ShiftplugError(f"its weights are in {short_list(missing, 3)}; put that beside it")
    if sum(file.stat().st_size for file in (path, *files)) < _LARGEST_IN_MEMORY:
        try:
            load_external_data_for_model(model, str(path.parent))
        except Exception as error:
            raise ShiftplugError(f"its file of weights cannot be read; copy it again ({one_line(error)})") from error
        content = model.SerializeToString()
        return content, hashlib.sha256(content).digest()
    digest = hashlib.sha256()
    for file in (path, *files):
        digest.update(file_digest(file))
    return str(path.absolute()), digest.digest()
