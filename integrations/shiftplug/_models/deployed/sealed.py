"""Wraps PyTorch modules that cannot be trained, cast or saved as usual, so that a method can still hold them.

The module is kept out of `modules()`, `parameters()` and `state_dict()`, and keeps its own precision.
"""

from collections.abc import Callable
from itertools import chain
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from shiftplug._core.errors import ShiftplugError, memory_failure
from shiftplug._core.runtime import without_autocast
from shiftplug._models.deployed import kinds
from shiftplug._models.deployed.digests import weights_hash
from shiftplug._models.deployed.exported import exported_input, move_graph, refuse_training_mode
from shiftplug._models.deployed.network import DeployedNetwork, ImageInput

_CPU = torch.device("cpu")


class SealedNetwork(DeployedNetwork):
    """A whole network that is exported, scripted or statically quantised."""

    module: nn.Module

    def __init__(self, module: nn.Module, digest: bytes | None = None) -> None:
        held = _floats(module)
        self.device = held[0].device if held else _CPU
        takes = ImageInput.of([None] * 4, held[0].dtype if held else torch.float32)
        names = kinds.operations(module)
        if kinds.is_exported(module):
            refuse_training_mode(module)
            takes, self.format, self.movable = exported_input(module), "an exported program", True
        elif isinstance(module, torch.jit.ScriptModule):
            self.format, self.movable = "TorchScript", not kinds.is_fixed_script(module)
        else:
            self.format, self.movable = "statically quantised", False
        if quantised := kinds.has_quantised_operations(module) or self.format == "statically quantised":
            self.format += "" if "quantised" in self.format else " (quantised)"
        super().__init__(takes, None, digest or bytes.fromhex(weights_hash(module)))
        self.passes_gradients = not (quantised or any("mkldnn" in name.lower() for name in names))
        self.channels = next((each.shape[1] for each in held if each.ndim == 4 and len(each) > 1), None)
        self.like = self.like.to(self.device)
        vars(self)["module"] = module

    def run(self, batch: Tensor) -> Any:
        try:
            return self.module((batch if self.passes_gradients else batch.detach()).to(self.device))
        except Exception as error:
            if memory_failure(error) or not isinstance(error, RuntimeError | AssertionError | torch.jit.Error):
                raise
            cause = str(error).strip().rpartition("\n")[2][:200]  # TorchScript puts a traceback before it
            raise ShiftplugError(
                f"the model, which is {self.format}, failed on a batch of shape {tuple(batch.shape)}; "
                f"give it images of the size and channels that it was made for ({cause})"
            ) from error

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        if self.movable and self.like.device != self.device:
            self.device = self.like.device
            move_graph(self.module.to(self.device), self.device)
        return self


class SealedLayer(nn.Module):
    """One part of a float network: a dynamically quantised layer, or a script."""

    layer: nn.Module

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.format = "TorchScript" if isinstance(layer, torch.jit.ScriptModule) else "dynamically quantised"
        self.passes_gradients = self.format == "TorchScript" and not kinds.has_quantised_operations(layer)
        vars(self)["layer"] = layer

    def forward(self, first: Any, *arguments: Any, **keywords: Any) -> Any:
        if self.passes_gradients or not isinstance(first, Tensor):
            return self.layer(first, *arguments, **keywords)
        first_float, arguments = tree_map_only(Tensor, _for_quantised_kernels, (first, arguments))
        with without_autocast(_CPU):
            output = self.layer(first_float, *arguments, **keywords)
        return tree_map_only(Tensor, lambda t: t.to(first if first.is_floating_point() else first.device), output)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if self.passes_gradients:
            self.layer._apply(fn, recurse)
        return self

    def __getattr__(self, name: str) -> Any:
        """Its parent may read, say, `in_features`."""
        if name.startswith("_") or "layer" not in vars(self):
            return super().__getattr__(name)
        return getattr(self.layer, name)


def _for_quantised_kernels(tensor: Tensor) -> Tensor:
    return tensor.detach().to(_CPU, torch.float32 if tensor.is_floating_point() else tensor.dtype)


def _floats(module: nn.Module) -> list[Tensor]:
    """Those of its weights, the layers' before any scalar."""
    held: list[Any] = list(chain(module.parameters(), module.buffers()))
    if kinds.is_fixed_script(module):
        constants = (node.output() for node in module.graph.findAllNodes("prim::Constant"))  # type: ignore[operator, union-attr]
        held += [value.toIValue() for value in constants if isinstance(value.type(), torch.TensorType)]
    return sorted((t for t in held if isinstance(t, Tensor) and t.is_floating_point()), key=lambda t: t.ndim == 0)


def trainable_graph(network: nn.Module) -> nn.Module | None:
    """The exported program in `network`, if it takes any batch as it comes. Its weights can then be trained."""
    if not (isinstance(network, SealedNetwork) and kinds.is_exported(network.module) and network.passes_gradients):
        return None
    takes = network.takes
    return network.module if takes.batch[1] is None and takes.dtype.is_floating_point and not takes.nhwc else None


def sealed(network: nn.Module) -> nn.Module:
    """`network` as a method can hold it. It is changed in place, so give a copy."""
    if isinstance(network, torch.jit.ScriptModule) or kinds.is_statically_quantised(network):
        network = SealedNetwork(network)
    return _with_sealed_layers(network)


def _with_sealed_layers(network: nn.Module) -> nn.Module:
    if isinstance(network, SealedNetwork):
        _freeze(network.module)
    elif kinds.is_dynamic_layer(network) or kinds.is_script_with_weights(network):
        return SealedLayer(_freeze(network))
    elif not isinstance(network, torch.jit.ScriptModule):
        for name, child in network._modules.items():
            network._modules[name] = child if child is None else _with_sealed_layers(child)
    return network


def _freeze(module: nn.Module) -> nn.Module:
    for weight in module.parameters():
        weight.detach_()  # a copy of a script's weight is no leaf, so `requires_grad_` fails on it
    return module
