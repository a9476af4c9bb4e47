"""torch-ttt. Importing this registers each method as an engine.

Each is there as `distribution:name`, and under its bare name unless torch-ttt has that: "tent" stays its own.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar

from torch import Tensor, nn

import shiftplug
from shiftplug._core.plugins.registry import methods
from shiftplug._models.tasks import recognise
from shiftplug.hosts._shared import extra

with extra("torch-ttt"):
    from torch_ttt.engine.base_engine import BaseEngine
    from torch_ttt.engine_registry import EngineRegistry

__all__: list[str] = []


class _Engine(BaseEngine):
    """In eval mode, where it starts, a call predicts and then adapts. In training mode it is the plain model.

    As every engine, it returns the logits and a loss. No method has a loss to train with, so that is zero.
    `optimization_parameters` and further keywords are the method's options.
    """

    name: ClassVar[str]

    def __init__(
        self,
        model: nn.Module,
        optimization_parameters: Mapping[str, Any] | None = None,
        *,
        seed: int = 0,
        **options: Any,
    ) -> None:
        super().__init__()
        self.model, self.seed, self.training = model, seed, False
        self.optimization_parameters = {**(optimization_parameters or {}), **options}
        self._begin()

    def _begin(self) -> None:
        self.method = shiftplug.adapt(self.name, self.model, seed=self.seed, **self.optimization_parameters)
        self._trained = False

    def ttt_forward(self, inputs: Tensor) -> tuple[Any, Tensor]:
        self._trained = True  # the method's copy of the model is now out of date
        output = self.model(inputs)
        return _with_no_loss(recognise(output, inputs).read(output, inputs, self.model))

    def forward(self, inputs: Tensor) -> tuple[Any, Tensor]:
        if self.training:
            return self.ttt_forward(inputs)
        if self._trained:
            self._begin()
        return _with_no_loss(self.method(inputs))

    def reset(self) -> None:
        """Forget every batch."""
        self.method.reset()


def _with_no_loss(output: Any) -> tuple[Any, Tensor]:
    return output, (output if isinstance(output, Tensor) else output[0]["scores"]).new_zeros(())


for entry, alone in methods():
    engine = type(entry.name, (_Engine,), {"name": entry.full_name, "__module__": __name__})
    for name in [entry.full_name, entry.name] if alone else [entry.full_name]:
        with suppress(ValueError):  # the name is taken
            EngineRegistry.register(name)(engine)
