"""What the frozen parts share: constants that stay in float32, and a loop that an exported graph can hold."""

from collections.abc import Callable
from typing import Self

import torch
from torch import Tensor, nn
from torch._higher_order_ops.scan import scan

_CPU_CHUNK, _GPU_CHUNK = 2**19, 2**24  # values at once, outside a graph
MIN_SCAN_VALUES = 2**14  # in one item. For fewer, a runtime takes longer to start each operation than to do it


class Tables(nn.Module):
    """Its buffers follow the module's device but not its precision: a prompt's arithmetic needs float32."""

    def __init__(self, **tables: Tensor) -> None:
        super().__init__()
        for name, table in tables.items():
            self.register_buffer(name, table.detach().clone(memory_format=torch.contiguous_format))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        return super()._apply(lambda tensor: tensor.to(fn(tensor).device), recurse)


def map_in_chunks(function: Callable[..., tuple[Tensor, ...]], *batches: Tensor) -> tuple[Tensor, ...]:
    """`function(*batches)`. A graph takes large items one at a time, so that each stays in a CPU's cache."""
    values = batches[0].shape[1:].numel()
    if not torch.compiler.is_compiling():
        size = max((_CPU_CHUNK if batches[0].is_cpu else _GPU_CHUNK) // values, 1)
        answers = map(function, *(batch.split(size) for batch in batches))
        return tuple(map(torch.cat, zip(*answers, strict=True)))
    if values < MIN_SCAN_VALUES:
        return function(*batches)

    def body(unused: Tensor, items: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
        return unused.clone(), tuple(each.squeeze(0) for each in function(*(item[None] for item in items)))

    return scan(body, batches[0].new_zeros(1), batches)[1]
