"""`dc` and `dsa`: the loop with the published recipes, which match gradients on a network, and train it."""

import os
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from plugin_dc._loop import check_classes, freeze_norms, learn
from plugin_dc._published.matching import Batched, Pair, image_gradients, matched_weights
from plugin_dc._published.options import Options, schedule
from shiftplug import ClassImages, CondensedSet, Run, ShiftplugError, provide
from shiftplug.toolkit import (
    Backprop,
    check_options,
    denormalize,
    draw_dsa,
    may_flip,
    network_factory,
    normalize,
    seeded,
    train_epoch,
)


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


def dc(data: ClassImages, *, ipc: int, run: Run, **options: Any) -> CondensedSet:
    """Learn `ipc` images a class whose gradients match the real images', on many fresh networks."""
    checked = check_options(Options, options)
    check_classes(data)
    run.if_out_of_memory("lower chunk or real_batch, or choose a smaller arch")
    data, fresh = data.to(run.device), network_factory(checked.arch, data.shape, len(data))
    network = fresh().to(run.device)
    settings = resolve_settings(checked, data, ipc, network, run)
    recipe = PublishedRecipe(data, fresh, network, checked, settings, run)

    # Everything below is in normalised pixel space, and is never clamped.
    with seeded(run.seed, 0):
        if checked.init == "noise":
            synthetic = torch.randn(len(data), ipc, *data.shape).to(run.device)
        else:
            synthetic = torch.stack([recipe.real(label, ipc) for label in range(len(data))])
    losses = learn(
        recipe,
        synthetic,
        torch.optim.SGD([synthetic], momentum=checked.image_momentum),
        checked.iterations,
        settings.outer,
        run,
    )

    images = denormalize(synthetic.flatten(0, 1), data.mean, data.std)
    labels = torch.arange(len(data)).repeat_interleave(ipc)
    record = {
        "options": asdict(settings),
        "speed_options": ["chunk", "compile", "batched"],
        "training": {"flip": settings.flip} | ({"augment": "dsa"} if checked.augment == "dsa" else {}),
        "loss": losses,
        "loss_iterations": checked.iterations,
    }
    return CondensedSet(images, labels, provenance=record)


def condense(
    data: Any,
    *,
    ipc: int,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: Callable[[int, int], None] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    keep_small_classes: bool = False,
    **options: Any,
) -> CondensedSet:
    """Gradient matching (Zhao, Mopuri and Bilen, ICLR 2021). It is `shiftplug.provide("dc", ...)` without the registry.

    Args:
        data: Any Dataset of images and labels, or `(images, labels)` as arrays.
        ipc: Images per class in the result.
        seed: The same seed gives the same set.
        device: Where to work. Left out, a CUDA GPU if there is one.
        progress: Called with the steps done and the steps in all.
        checkpoint: A file for unfinished work. The same call continues from it, and deletes it at the end.
        keep_small_classes: A class with fewer than `ipc` images keeps all its real ones. Left out, it is refused.
        **options: Those of `dc`, such as `arch` and `iterations`. An unknown one is refused, with the valid names.

    Returns:
        A `CondensedSet` of (classes * ipc, C, H, W) synthetic images.

    Example:
        >>> condense(train, ipc=1, iterations=2, arch="mlp")
        CondensedSet(3 images of 3x8x8 in 3 classes)
    """
    return provide(
        dc,
        data,
        ipc=ipc,
        seed=seed,
        device=device,
        progress=progress,
        checkpoint=checkpoint,
        keep_small_classes=keep_small_classes,
        **vars(check_options(Options, options)),
    )
