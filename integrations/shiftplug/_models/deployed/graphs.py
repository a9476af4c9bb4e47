"""Tells exported, scripted and quantised PyTorch modules apart, and finds what their graphs hide."""

import hashlib
import io
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode  # where PyTorch's guide to extending it imports this from
from torch.utils.weak import WeakIdKeyDictionary

from shiftplug._core.records import fingerprint
from shiftplug._models.outputs import Ending

_QUANTISED = re.compile(r"torch\.(ao\.)?nn\.(intrinsic\.)?quantized\.(?!reference)")
_ENDINGS: dict[str, Ending] = {"softmax": "softmax", "safe_softmax": "softmax", "sigmoid": "sigmoid"}
_KEEPS_VALUES = {"view", "unsafe_view", "reshape", "squeeze", "unsqueeze", "clone", "to_copy", "alias", "detach"}
_KEEPS_VALUES |= {"cat", "stack", "select", "slice", "index", "clamp", "quantize_per_tensor", "dequantize", "to_dense"}
_KEEPS_VALUES |= {"permute", "upsample_bilinear2d", "upsample_nearest2d", "upsample_nearest_exact2d"}


def is_quantised_layer(layer: nn.Module) -> bool:
    return any(_QUANTISED.match(kind.__module__) for kind in type(layer).__mro__)


def is_dynamic_layer(layer: nn.Module) -> bool:
    """Its weights are quantised, but it takes and gives floats."""
    return is_quantised_layer(layer) and any(".quantized.dynamic" in kind.__module__ for kind in type(layer).__mro__)


def is_statically_quantised(network: nn.Module) -> bool:
    if is_dynamic_layer(network):
        return False
    nodes = network.graph.nodes if isinstance(network, torch.fx.GraphModule) else ()
    own = is_quantised_layer(network) or any(node.target is torch.quantize_per_tensor for node in nodes)
    return own or any(map(is_statically_quantised, network.children()))


def is_exported(network: nn.Module) -> bool:
    """From `ExportedProgram.module()` or `torch.export.unflatten`."""
    return any(kind.__module__.startswith("torch.export.") for kind in type(network).__mro__)


def is_fixed_script(network: nn.Module) -> bool:
    """TorchScript whose weights `state_dict` and `.to()` miss: it is quantised, or frozen, which removes its mode."""
    is_script = isinstance(network, torch.jit.ScriptModule)
    return is_script and (not network._c.hasattr("training") or has_quantised_operations(network))  # type: ignore[operator, union-attr]


def is_script_with_weights(network: nn.Module) -> bool:
    """Unlike, say, a scripted activation."""
    is_script = isinstance(network, torch.jit.ScriptModule)
    return is_script and (next(network.parameters(), None) is not None or is_fixed_script(network))


def graph_nodes(network: nn.Module) -> Iterator[torch.fx.Node]:
    for layer in network.modules():
        if isinstance(graph := getattr(layer, "graph", None), torch.fx.Graph):
            yield from graph.nodes


def has_operation(network: nn.Module, pattern: str) -> bool:
    """Whether the name of any in the graph of a scripted or exported module, such as "aten::relu", has `pattern`."""
    if isinstance(network, torch.jit.ScriptModule):
        names = re.findall(r"= (\w+::\w+)", str(network.inlined_graph if hasattr(network, "forward") else ""))
    else:
        names = [str(node.target) for node in graph_nodes(network) if node.op == "call_function"]
    return any(re.search(pattern, name, re.IGNORECASE) for name in set(names))


def has_quantised_operations(network: nn.Module) -> bool:
    return has_operation(network, "(?<!fake_)quantize")


def weights_hash(model: nn.Module, saved: str | None = None) -> str:
    """Also of those that `state_dict` misses. An older record lacks these, so a `saved` hash without them is kept."""
    if saved is not None and saved == fingerprint(_tensors(list(model.state_dict().values()))):
        return saved
    return fingerprint(_tensors([*model.state_dict().values(), *_hidden(model)]))


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value.dequantize() if value.is_quantized else value
    elif isinstance(value, torch.ScriptObject):  # packed weights
        yield from _tensors(value.__getstate__())
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors(item)


def _hidden(network: nn.Module) -> Iterator[Any]:
    if is_fixed_script(network):
        yield _script_numbers(network)
    elif is_exported(network) and isinstance(network, torch.fx.GraphModule):
        for node in network.graph.nodes:
            if node.op == "get_attr":
                yield attrgetter(str(node.target))(network)
            elif node.op == "call_function":
                yield _as_tensor(f"{node.name}{node.args}".encode())
    else:
        for child in network.children():
            yield from _hidden(child)


def _script_numbers(network: nn.Module) -> Tensor:
    """Its tensors and the floats in its code. Names are left out, since they change each time that it is traced."""
    saved, digest = io.BytesIO(), hashlib.sha256()
    with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
        torch.jit.save(network, saved)
    with zipfile.ZipFile(saved) as archive:
        for name in archive.namelist():
            if re.fullmatch(r"[^/]+/(data|constants)/\d+", name):
                digest.update(archive.read(name))
            elif name.endswith(".py"):
                digest.update(b" ".join(re.findall(rb"\b\d+\.\d+(?:e-?\d+)?", archive.read(name))))
    return _as_tensor(digest.digest())


def _as_tensor(content: bytes) -> Tensor:
    return torch.tensor(list(content), dtype=torch.uint8, device="cpu")


class _EndingTracker(TorchDispatchMode):
    """Unlike a hook, it also sees the operations of TorchScript and of quantised layers."""

    def __init__(self) -> None:
        super().__init__()
        self.endings = WeakIdKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output, name = func(*args, **kwargs or {}), func.overloadpacket.__name__.strip("_")
        if isinstance(output, Tensor):
            source = (args[0][0] if isinstance(args[0], list) else args[0]) if name in _KEEPS_VALUES else None
            self.endings[output] = _ENDINGS.get(name) if source is None else self.endings.get(source)
        return output


def output_and_ending(run: Callable[[], Any]) -> tuple[Any, Ending]:
    """What `run` gives, and the last operation that changed its values, where there is no autograd graph to read."""
    with _EndingTracker() as tracker:
        output = run()
    return output, (tracker.endings.get(output) if isinstance(output, Tensor) else None) or "logits"
