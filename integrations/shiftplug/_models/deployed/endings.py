"""Finds a final softmax or sigmoid in a model that has no autograd graph to read."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from shiftplug._models.deployed.network import DeployedNetwork
from shiftplug._models.outputs import Ending

_ENDINGS: dict[str, Ending] = {"softmax": "softmax", "safe_softmax": "softmax", "sigmoid": "sigmoid"}
_KEEPS_VALUES = {"view", "unsafe_view", "reshape", "squeeze", "unsqueeze", "clone", "to_copy", "alias", "detach"}
_KEEPS_VALUES |= {"cat", "stack", "select", "slice", "index", "clamp", "quantize_per_tensor", "dequantize", "to_dense"}
_KEEPS_VALUES |= {"permute", "upsample_bilinear2d", "upsample_nearest2d", "upsample_nearest_exact2d"}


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


def output_and_ending(network: nn.Module, run: Callable[[], Any]) -> tuple[Any, Ending]:
    """What `run`, a pass through `network`, gives, and the last operation that changed its values."""
    if isinstance(network, DeployedNetwork) and network.ending is not None:
        return run(), network.ending
    with _EndingTracker() as tracker:
        output = run()
    return output, (tracker.endings.get(output) if isinstance(output, Tensor) else None) or "logits"
