"""Tells apart the kinds of PyTorch module that deployment makes."""

import re
from collections.abc import Iterator

import torch
from torch import nn

_QUANTISED = re.compile(r"torch\.(ao\.)?nn\.(intrinsic\.)?quantized\.(?!reference)")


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


def graph_nodes(network: nn.Module) -> Iterator[torch.fx.Node]:
    for layer in network.modules():
        if isinstance(graph := getattr(layer, "graph", None), torch.fx.Graph):
            yield from graph.nodes


def operations(network: nn.Module) -> set[str]:
    """The names of those in the graph of a scripted or exported module, such as "aten::relu"."""
    if isinstance(network, torch.jit.ScriptModule):
        graph = network.inlined_graph if hasattr(network, "forward") else ""
        return set(re.findall(r"= (\w+::\w+)", str(graph)))
    targets = (node.target for node in graph_nodes(network))
    return {target.name().partition(".")[0] for target in targets if isinstance(target, torch._ops.OpOverload)}


def has_quantised_operations(network: nn.Module) -> bool:
    return any("quantize" in name and "fake_quantize" not in name for name in operations(network))


def is_fixed_script(network: nn.Module) -> bool:
    """TorchScript whose weights `state_dict` and `.to()` miss: it is quantised, or frozen, which removes its mode."""
    is_script = isinstance(network, torch.jit.ScriptModule)
    return is_script and (not network._c.hasattr("training") or has_quantised_operations(network))  # type: ignore[operator, union-attr]


def is_script_with_weights(network: nn.Module) -> bool:
    """Unlike, say, a scripted activation."""
    is_script = isinstance(network, torch.jit.ScriptModule)
    return is_script and (next(network.parameters(), None) is not None or is_fixed_script(network))
