"""Gives any network one interface: images on the [0, 1] scale in, a row of features for each out."""

import copy
import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from shiftplug._core.errors import ShiftplugError, describe_error, memory_failure
from shiftplug._core.paths import without_paths
from shiftplug._core.provenance import BackboneRecord, ModelSource
from shiftplug._core.random_state import new_generator
from shiftplug._core.records import json_safe
from shiftplug._core.runtime import gradients_enabled, without_autocast
from shiftplug._data.image_set import as_float
from shiftplug._data.preprocessing import GREY_WEIGHTS, Preprocessing
from shiftplug._models.batches import channels_last, input_channels
from shiftplug._models.deployed.digests import weights_hash
from shiftplug._models.deployed.opaque import opaque_format, require_gradients
from shiftplug._models.load import USUAL_SIZES

# Where a network's features are read: before its head, or at its output if it has none.


Readout = Callable[[Any, Tensor], Tensor]  # from a network and normalised images to features, (N, width)

_OUTPUT_NAMES = ("logits", "image_embeds", "pooler_output", "last_hidden_state")  # the best first
_ENDINGS: tuple[Callable[[Tensor], Tensor], ...] = (
    torch.clone,
    torch.sigmoid,
    partial(torch.softmax, dim=1),
    partial(torch.log_softmax, dim=1),
)


def is_timm_model(network: nn.Module) -> bool:
    return hasattr(network, "pretrained_cfg") and opaque_format(network) is None


def find_readout(network: nn.Module, images: Tensor) -> Readout:
    """From at most one pass on `images`."""
    if is_timm_model(network) and hasattr(network, "forward_head"):
        return _timm_features
    head = None if opaque_format(network) else _find_head(network, images)
    return _output_features if head is None else _HeadInput(head)


def _timm_features(network: Any, images: Tensor) -> Tensor:
    return _pooled(network.forward_head(network.forward_features(images), pre_logits=True), network)


def _is_from_transformers(network: nn.Module) -> bool:
    return type(network).__module__.startswith("transformers.")


def _call(network: nn.Module, images: Tensor) -> Any:
    """A Hugging Face ViT takes another size than its own only when it is told to."""
    if _is_from_transformers(network) and "interpolate_pos_encoding" in inspect.signature(network.forward).parameters:
        return network(images, interpolate_pos_encoding=True)
    return network(images)


def _output_features(network: nn.Module, images: Tensor) -> Tensor:
    output = _main_tensor(_call(network, images))
    if (
        output.ndim == 3
        and _is_from_transformers(network)
        and hasattr(getattr(network, "embeddings", None), "cls_token")
    ):
        return output[:, 0]
    return _pooled(output, network) if output.ndim > 1 else output.reshape(len(images), -1)  # after a `.squeeze()`


@dataclass(frozen=True)
class _HeadInput:
    """It holds the head's name, and not the layer, so that it also fits a copy of the network."""

    head: str

    def __call__(self, network: nn.Module, images: Tensor) -> Tensor:
        given: list[Tensor] = []
        head = network.get_submodule(self.head)
        with head.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0])):
            _call(network, images)
        return given[-1].mean((2, 3)) if isinstance(head, nn.Conv2d) else given[-1].reshape(len(images), -1)


def _main_tensor(output: Any) -> Tensor:
    if isinstance(output, Mapping) and output:
        named = (output[name] for name in _OUTPUT_NAMES if output.get(name) is not None)
        return _main_tensor(next(named, list(output.values())))
    if isinstance(output, tuple | list) and output:
        are_maps = all(isinstance(each, Tensor) and each.ndim == 4 for each in output)
        return _main_tensor(output[-1 if are_maps else 0])  # the deepest of a pyramid; logits come before extras
    if not (isinstance(output, Tensor) and output.is_floating_point() and output.ndim <= 4):
        got = f"{output.dtype} of shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        raise ShiftplugError(f"a backbone must return floats: rows, tokens or a map for each image, not {got}")
    return output


def _pooled(output: Tensor, network: nn.Module) -> Tensor:
    """The mean over tokens (N, T, C), or over a map (N, C, H, W)."""
    if output.ndim == 4:
        return output.mean((1, 2) if getattr(network, "output_fmt", None) == "NHWC" else (2, 3))  # timm says so
    return output.mean(1) if output.ndim == 3 else output


def _find_head(network: nn.Module, images: Tensor) -> str | None:
    """The linear layer, or 1 x 1 convolution, that gave the output. Its width alone would also match a layer inside."""
    results: list[tuple[str, Tensor]] = []

    def note(name: str, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if inputs and isinstance(layer, nn.Conv2d) and output.ndim == 4:  # SqueezeNet's has a ReLU before the pooling
            results.extend((name, each.mean((2, 3))) for each in (output, output.relu()))
        elif inputs and output.numel() == len(images) * output.shape[-1]:
            results.append((name, output.reshape(len(images), -1).clone()))

    with ExitStack() as hooks:
        for name, layer in network.named_modules():
            is_pointwise = isinstance(layer, nn.Conv2d) and layer.kernel_size == (1, 1) and layer.bias is not None
            if isinstance(layer, nn.Linear) or is_pointwise:
                hooks.enter_context(layer.register_forward_hook(partial(note, name)))
        output = _main_tensor(_call(network, images))
    if output.numel() != len(images) * math.prod(output.shape[1:2]):  # a map, or tokens
        return None
    output = output.reshape(len(images), -1)
    return next((name for name, logits in reversed(results) if _follows_from(output, logits)), None)


def _follows_from(output: Tensor, logits: Tensor) -> bool:
    """Whether `output` is `logits` after a usual ending, and perhaps a temperature."""
    if output.shape != logits.shape:
        return False
    direction = output / output.norm()
    return any((direction - ended / ended.norm()).norm() < 1e-3 for ended in (end(logits) for end in _ENDINGS))


_BATCH_PIXELS = 2**20  # 20 images of 224 x 224
_ACCELERATOR_BATCH_PIXELS = 2**22


class Backbone(nn.Module):
    """A frozen network that turns images into features. `load_backbone` makes it.

    Calling it takes floats (N, 1 or 3, H, W) on the [0, 1] scale and gives (N, width), differentiably. It stays in
    eval mode whatever `train` is told. To fine-tune, take a deep copy, and unfreeze that copy's `network`.

    Args:
        network: The network, which becomes the backbone's own and is frozen.
        preprocessing: Its input size, resize, crop, mean and std. Without a size, images go in at their own.
        source: Where it came from.

    Attributes:
        name: Its spec, or the name of its class.
        width: The number of features.
        record: Its spec, the hash of its weights and its preprocessing, as JSON.

    Example:
        >>> backbone = tiny_backbone()
        >>> backbone(images).shape, backbone.fit(images).shape
        (torch.Size([12, 32]), torch.Size([12, 3, 16, 16]))
    """

    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, preprocessing: Preprocessing, source: ModelSource) -> None:
        super().__init__()
        self.network, self.source, self.name = network, source, source["spec"]
        for weight in network.parameters():
            weight.requires_grad = False
        like = next((each for each in (*network.parameters(), *network.buffers()) if each.is_floating_point()), None)
        for name in ("mean", "std"):
            values = torch.tensor(getattr(preprocessing, name), device=None if like is None else like.device)
            self.register_buffer(name, values.view(-1, 1, 1), persistent=False)
        self.eval()
        self._readout, self._probe_shape, self.width = self._try_network(preprocessing)
        self.preprocessing = replace(preprocessing, channels=self._probe_shape[0])
        described = {"sha256": weights_hash(network), "preprocessing": asdict(self.preprocessing), "width": self.width}
        self.record: BackboneRecord = json_safe({**without_paths(source), **described})

    @property
    def device(self) -> torch.device:
        return self.mean.device

    @property
    def opaque(self) -> bool:
        """Whether its layers are hidden, as an ONNX file's are. Its features are then its outputs."""
        return opaque_format(self.network) is not None

    def forward(self, images: Tensor, *, fit: bool = True) -> Tensor:
        """The features of `images`. Without `fit` they go in at their own size, which not every network takes."""
        images = self.fit(images) if fit else images
        if images.shape[1] == 3 and self.preprocessing.channels == 1:
            images = (images * images.new_tensor(GREY_WEIGHTS).view(3, 1, 1)).sum(1, keepdim=True)
        images = images.expand(-1, self._probe_shape[0], -1, -1)
        try:
            return self._readout(self.network, (images - self.mean) / self.std)
        except (RuntimeError, AssertionError) as error:
            if memory_failure(error) or images.shape[1:] == self._probe_shape or images.device != self.device:
                raise
            raise self._cannot_run(images.shape[1:], error) from error

    def fit(self, images: Tensor) -> Tensor:
        """`images` after the backbone's resize and crop. Those that already have its size are returned as they are."""
        if not (isinstance(images, Tensor) and images.ndim == 4 and images.shape[1] in (1, 3)):
            shape = tuple(images.shape) if isinstance(images, Tensor) else ()
            problem = f"a backbone takes a tensor (N, 1 or 3, H, W), not {shape or type(images).__name__}"
            raise ShiftplugError(channels_last(shape) or problem)
        return self.preprocessing.resize(as_float(images))

    @torch.no_grad()
    def embed(self, images: Tensor) -> Tensor:
        """The features of any number of `images`, floats or bytes, without gradients and on the images' own device."""
        with without_autocast(self.device):
            parts = images.split(self.batch_size(images.shape[2:])) if len(images) else ()
            rows = [self(part.to(self.device)).to(images.device) for part in parts]
        features = torch.cat(rows) if rows else torch.zeros(0, self.width, device=images.device)
        if not features.isfinite().all():
            raise ShiftplugError(f"the backbone {self.name} gave features that are NaN or infinite; check its weights")
        return features

    def batch_size(self, sides: tuple[int, ...] = ()) -> int:
        """How many images of height and width `sides` go through at once without gradients, in bounded memory."""
        pixels = max(math.prod(sides), math.prod(self.preprocessing.size or ()), 32 * 32)
        return max(1, (_BATCH_PIXELS if self.device.type == "cpu" else _ACCELERATOR_BATCH_PIXELS) // pixels)

    def require_gradients(self, user: str = "this provider", instead: str = "one that selects real images") -> None:
        """Refuse if no gradient reaches the image. The message names the `user` of gradients, and advises `instead`."""
        require_gradients(self.network, user, instead)
        with gradients_enabled(), without_autocast(self.device):
            images = self._noise(self._probe_shape).requires_grad_()
            features = self(images)
            if not features.requires_grad or torch.autograd.grad(features.sum(), images, allow_unused=True)[0] is None:
                raise ShiftplugError(
                    f"{user} needs gradients, and none pass through the backbone {self.name}; "
                    f"remove no_grad or detach from its forward, or choose {instead}"
                )

    def on(self, device: torch.device) -> Self:
        """Itself if it is on `device`, or else a copy that is."""
        with torch.inference_mode(False):
            return self if torch.empty(0, device=device).device == self.device else copy.deepcopy(self).to(device)

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, for any `mode`."""
        return super().train(False)

    def _noise(self, shape: tuple[int, ...]) -> Tensor:
        return torch.rand(2, *shape, generator=new_generator(0)).to(self.device)

    @torch.no_grad()
    def _try_network(self, preprocessing: Preprocessing) -> tuple[Readout, tuple[int, ...], int]:
        """How its features are read, a shape of image that it takes, and the number of features."""
        stated = preprocessing.channels or input_channels(self.network)
        sizes = [preprocessing.size] if preprocessing.size else USUAL_SIZES
        failures = []
        for shape in ((channels, *size) for channels in ([stated] if stated in (1, 3) else (3, 1)) for size in sizes):
            try:
                with without_autocast(self.device):
                    images = (self._noise(shape) - self.mean) / self.std
                    readout = find_readout(self.network, images)
                    features = readout(self.network, images)
                if len(features) != len(images):
                    raise ShiftplugError(f"it gave {len(features)} row(s) for {len(images)} images")
                return readout, shape, features.shape[1]
            except Exception as error:  # a network may fail in any way on a shape that it was not made for
                if memory_failure(error):
                    raise
                failures.append((shape, error))
        raise self._cannot_run(*failures[0]) from failures[0][1]

    def _cannot_run(self, shape: tuple[int, ...], error: Exception) -> ShiftplugError:
        return ShiftplugError(
            f"the backbone {self.name} fails on images of {' x '.join(map(str, shape))}; if it was made for another "
            f"size, give that as backbone_size ({describe_error(error)})"
        )
