"""An ONNX file, run by ONNX Runtime on the CPU."""

import hashlib
import threading
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from shiftplug._core.errors import ShiftplugError, memory_failure, one_line, short_list
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._models.class_names import ClassNames
from shiftplug._models.deployed.network import DeployedNetwork
from shiftplug._models.deployed.onnx_graph import ending_of, image_input, scores_output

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

    def __init__(self, graph: Any, model: bytes | str, digest: bytes) -> None:
        (self.input, takes), self.output = image_input(graph), scores_output(graph)
        super().__init__(takes, ending_of(graph, self.output))
        self.runtime = _Runtime(model)
        self.register_buffer("digest", torch.tensor(list(digest), dtype=torch.uint8))  # stands for the weights
        self.register_buffer("like", torch.empty(0), persistent=False)  # shows where `.to()` has put the model

    def run(self, batch: Tensor) -> Tensor:
        values = batch.detach().cpu().numpy()
        try:
            return torch.from_numpy(self.runtime.session().run([self.output], {self.input: values})[0])
        except Exception as error:
            if memory_failure(error) or "Failed to allocate memory" in str(error):
                raise MemoryError(str(error)) from error
            raise ShiftplugError(
                f"ONNX Runtime failed on a batch of shape {values.shape}; the graph may need another image size or "
                f"batch size than its input states ({one_line(error)})"
            ) from error


def load_onnx(path: Path) -> tuple[OnnxNetwork, Preprocessing, ClassNames]:
    if not (find_spec("onnx") and find_spec("onnxruntime")):
        raise ShiftplugError('an ONNX model needs ONNX Runtime: pip install "shiftplug[onnx]"')
    import onnx

    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except Exception as error:
        raise ShiftplugError(
            f"it is cut short, or is not ONNX; fetch or export it again ({one_line(error)})"
        ) from error
    network = OnnxNetwork(model.graph, *_with_weights(model, path))
    try:
        network.runtime.session()
    except Exception as error:
        raise ShiftplugError(f"ONNX Runtime refuses it; upgrade that, or export again ({one_line(error)})") from error
    return network, network.takes.preprocessing(), ClassNames()


def _with_weights(model: Any, path: Path) -> tuple[bytes | str, bytes]:
    """What a session starts from, and its hash. Bytes where they fit, since the files may be replaced later."""
    from onnx.external_data_helper import load_external_data_for_model

    entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
    files = sorted({path.parent / entry.value for entry in entries if entry.key == "location"})
    if missing := [file.name for file in files if not file.is_file()]:
        raise ShiftplugError(f"its weights are in {short_list(missing, 3)}; put that beside it")
    if sum(file.stat().st_size for file in (path, *files)) < _LARGEST_IN_MEMORY:
        load_external_data_for_model(model, str(path.parent))
        content = model.SerializeToString()
        return content, hashlib.sha256(content).digest()
    digest = hashlib.sha256()
    for file in (path, *files):
        with file.open("rb") as opened:
            digest.update(hashlib.file_digest(opened, "sha256").digest())
    return str(path.absolute()), digest.digest()
