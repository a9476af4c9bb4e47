"""What `dc` does at each place in the loop: match gradients on a network, and train it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from plugin_dc._published.batched import Batched
from plugin_dc._published.matching import Pair, image_gradients, matched_weights
from plugin_dc._published.options import Options, schedule
from plugin_dc._real_data import freeze_norms
from shiftplug import ClassImages, Run, ShiftplugError
from shiftplug.toolkit import Backprop, draw_dsa, may_flip, normalize, train_epoch


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The value that each of these options takes in one run."""

    outer: int
    inner: int
    flip: bool
    image_lr: float
    chunk: int
    compile: bool
    batched: bool


def resolve_settings(options: Options, data: ClassImages, ipc: int, network: nn.Module, run: Run) -> Settings:
    """Nothing here depends on a timing or on the steps left, so a resumed run gets the same values."""
    outer, inner = schedule(ipc)
    # `vmap` knows every layer of the paper's networks, but not every layer of anybody's.
    batched = run.device.type == "cuda" and isinstance(options.arch, str) and ":" not in options.arch
    return Settings(
        outer=options.outer or outer,
        inner=inner if options.inner is None else options.inner,
        flip=may_flip(data.classes) if options.flip is None else options.flip,
        image_lr=options.image_lr or (0.01 if options.arch == "mlp" else 0.1),
        chunk=Backprop(chunk=options.chunk).chunk_for(network, data.shape, run.device),
        compile=bool(options.compile),
        batched=batched if options.batched is None else options.batched,
    )


class PublishedRecipe:
    """The published recipe, for the networks of `fresh`, of which `network` is one."""

    divergence_advice = "lower image_lr or network_lr"

    def __init__(
        self,
        data: ClassImages,
        fresh: Callable[[], nn.Module],
        network: nn.Module,
        options: Options,
        settings: Settings,
        run: Run,
    ) -> None:
        if not matched_weights(network):
            raise ShiftplugError("the network has no weight of two dimensions or more, so there is nothing to match")
        self.data, self.fresh, self.run, self.options, self.settings = data, fresh, run, options, settings
        self.backprop = Backprop(chunk=settings.chunk, compile=settings.compile, amp=options.amp)
        self.shared = replace(self.backprop, shared=True)
        largest = min(options.real_batch, max(data.counts))
        self.gradients = (
            Batched(network, largest, settings.chunk, amp=options.amp)
            if settings.batched
            else partial(image_gradients, backprop=self.backprop)
        )

    def real(self, label: int, count: int) -> Tensor:
        return normalize(self.data.sample(label, count), self.data.mean, self.data.std)

    def begin(self, iteration: int) -> tuple[nn.Module, dict[str, Any]]:
        network = self.fresh().to(self.run.device)
        self.sgd = torch.optim.SGD(
            network.parameters(), lr=self.options.network_lr, momentum=self.options.network_momentum
        )
        return network, {"network": network, "network_sgd": self.sgd}

    def learning_rate(self, progress: float) -> float:
        return self.settings.image_lr

    def match(self, network: nn.Module, synthetic: Tensor) -> tuple[Tensor, Tensor]:
        """The distance summed over classes, and its gradient with respect to `synthetic`."""
        data, dsa = self.data, self.options.augment == "dsa"
        freeze_norms(network, data)

        # Every process draws for every class, so that a class's draws do not depend on who has it.
        rows = [torch.randperm(count)[: self.options.real_batch].clone() for count in data.counts]
        augment = [draw_dsa(data.shape, flip=self.settings.flip) if dsa else torch.clone for _ in rows]
        images = synthetic.detach().cpu() if dsa else synthetic.detach()  # a warp's gradient on a GPU is not repeatable
        leaves = {label: images[label].requires_grad_() for label in self.run.share(len(data))}
        seen = {label: augment[label](leaf).to(synthetic.device) for label, leaf in leaves.items()}
        real = (augment[label](normalize(data.images(label, rows[label]), data.mean, data.std)) for label in seen)
        found = self._differentiate(network, map(Pair, seen, real, seen.values()))

        distances, gradient = synthetic.new_zeros(len(data)), torch.zeros_like(synthetic)
        for label, (distance, image_gradient) in zip(seen, found, strict=True):
            distances[label], gradient[label] = (
                distance,
                torch.autograd.grad(seen[label], leaves[label], image_gradient)[0],
            )
        return self.run.total(distances).sum(), self.run.total(gradient)

    def _differentiate(self, network: nn.Module, pairs: Iterable[Pair]) -> list[tuple[Tensor, Tensor]]:
        try:
            return self.gradients(network, pairs)
        except RuntimeError as error:
            if "not implemented" not in str(error):
                raise
            raise ShiftplugError(
                f"matching needs each layer's second derivative; choose another arch ({error})"
            ) from error

    def train(self, network: nn.Module, synthetic: Tensor) -> None:
        """`inner` epochs on the synthetic set. The processes share each batch, and take the same step."""
        labels = torch.arange(len(synthetic), device=synthetic.device).repeat_interleave(synthetic.shape[1])
        augment = self._augment if self.options.augment == "dsa" else None
        for _ in range(self.settings.inner):
            train_epoch(network, self.sgd, synthetic.flatten(0, 1), labels, augment=augment, backprop=self.shared)

    def _augment(self, images: Tensor) -> Tensor:
        return draw_dsa(self.data.shape, len(images), flip=self.settings.flip)(images)
