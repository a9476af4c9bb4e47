"""CUDA graphs: a function's kernels are recorded once, then replayed with a single launch."""

from collections.abc import Callable

import torch
from torch import Tensor

_WARM_UPS = 3  # cuDNN and the allocator must have settled before a recording


class Graphed:
    """`function`, which must be pure and stay on the GPU, with a graph for each set of shapes that it is given."""

    def __init__(self, function: Callable[..., tuple[Tensor, ...]]) -> None:
        self.function = function
        self.graphs: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, list[Tensor], tuple[Tensor, ...]]] = {}

    def __call__(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        shapes = tuple(tensor.shape for tensor in tensors)
        with torch.cuda.device(tensors[0].device):
            if shapes not in self.graphs:
                self.graphs[shapes] = self._record([tensor.clone() for tensor in tensors])
            graph, inputs, outputs = self.graphs[shapes]
            for place, tensor in zip(inputs, tensors, strict=True):
                place.copy_(tensor)
            graph.replay()
            return tuple(output.clone() for output in outputs)  # the next replay overwrites them

    def _record(self, inputs: list[Tensor]) -> tuple[torch.cuda.CUDAGraph, list[Tensor], tuple[Tensor, ...]]:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UPS):
                self.function(*inputs)
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            outputs = self.function(*inputs)
        return graph, inputs, outputs
