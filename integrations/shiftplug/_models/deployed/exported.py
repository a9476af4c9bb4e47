"""What the graph of an exported program says of its input, its mode and its device."""

from typing import Any

import torch
from torch import Tensor, nn

from shiftplug._core.errors import ShiftplugError
from shiftplug._models.deployed.kinds import graph_nodes
from shiftplug._models.deployed.network import ImageInput


def exported_input(module: Any) -> ImageInput:
    inputs = [node.meta.get("val") for node in module.graph.nodes if node.op == "placeholder"]
    if len(inputs) != 1 or not isinstance(inputs[0], Tensor):
        raise ShiftplugError(f"the program has {len(inputs)} inputs; export it with the images as its only input")
    sizes: list[Any] = list(inputs[0].shape)
    takes = ImageInput.of([size if isinstance(size, int) else None for size in sizes], inputs[0].dtype)
    if isinstance(sizes[0], int):
        return takes
    symbol = sizes[0].node
    bounds = getattr(module, "range_constraints", {}).get(symbol.expr) or symbol.shape_env.bound_sympy(symbol.expr)
    return takes.with_batch(max(int(bounds.lower), 1), int(bounds.upper) if bounds.upper.is_Integer else None)


def refuse_training_mode(module: nn.Module) -> None:
    """Each pass would move its BatchNorm statistics, and `.eval()` cannot change a graph."""
    for node in graph_nodes(module):
        if isinstance(node.target, torch._ops.OpOverload) and "batch_norm" in node.target.name():
            given = dict(zip((each.name for each in node.target._schema.arguments), node.args, strict=False))
            if given.get("training") is True and given.get("running_mean") is not None:
                raise ShiftplugError("the program was exported in training mode; call .eval(), and export it again")


def move_graph(module: nn.Module, device: torch.device) -> None:
    """Move what `.to()` leaves behind: constants, and the device that the graph makes new tensors on."""
    if isinstance(module, torch.jit.ScriptModule):
        return
    for node in graph_nodes(module):
        node.args, node.kwargs = torch.fx.node.map_aggregate(
            (node.args, dict(node.kwargs)), lambda value: device if isinstance(value, torch.device) else value
        )
    for layer in module.modules():
        vars(layer).update({name: held.to(device) for name, held in vars(layer).items() if isinstance(held, Tensor)})
        if isinstance(layer, torch.fx.GraphModule):
            layer.recompile()
