"""The methods that learn prompt tokens for a frozen ViT, to match the statistics of clean images: DPCore and FOA."""

import math
import warnings
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from shiftplug._adaptation.baselines.forward_only import Centred
from shiftplug._adaptation.baselines.options import DPCoreOptions, FOAOptions
from shiftplug._adaptation.method import Method
from shiftplug._adaptation.model_copy import find_task
from shiftplug._core.errors import ShiftplugError, Unsuitable
from shiftplug._models.copying import copy_model
from shiftplug._models.norm_layers import replace_layers
from shiftplug._models.tasks import entropy
from shiftplug._models.vit import AddTokens, class_tokens_and_logits, find_vit

_BATCH = 64  # the authors'


def statistics(features: Tensor) -> Tensor:
    """(2, width): the standard deviation and the mean over the images."""
    return torch.stack(torch.std_mean(features.flatten(1), dim=0))


def distance(one: Tensor, other: Tensor) -> Tensor:
    """DPCore's, between two `statistics`: that of the standard deviations, plus that of the means."""
    return torch.linalg.vector_norm(one - other, dim=-1).sum(dim=-1)


class TokenPrompt(Method, seed_globals=False):
    """A subclass overrides `measure` and `adapted`. One image has no statistics, and gets the latest prompt."""

    needs_shuffled_batches = True
    source: Tensor  # what `measure` gave for the clean images
    start: Tensor  # a random prompt
    prompt: Tensor  # the latest, with no tokens at first
    centre: Tensor  # it is taken from the logits

    def __init__(self, model: nn.Module, seed: int, options: DPCoreOptions | FOAOptions) -> None:
        super().__init__(model, seed=seed)
        self.name, self.tokens = type(self).__name__.lower(), options.tokens
        find_vit(self.model, self.name)
        if options.calibrate is None:
            self.register_constant("source", self._refuse)  # unless it is being loaded
        else:
            self.register_calibration("source", options.calibrate, options.clean_images, self._calibrate)

    def measure(self, tokens: Tensor, logits: Tensor) -> Tensor:
        raise NotImplementedError

    def adapted(self, images: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The logits, and the new value of each buffer. It changes no state."""
        raise NotImplementedError

    def _refuse(self) -> NoReturn:
        raise Unsuitable(f"{self.name} needs clean images, such as the model was trained on; give -o calibrate=DIR")

    @torch.no_grad()
    def _calibrate(self, clean: Tensor) -> Tensor:
        if len(clean) < 2:
            raise ShiftplugError("it needs at least 2 images")
        find_task(self, self.name, self._served_tasks, clean.shape[1:])  # so that the model gives logits
        passes = [class_tokens_and_logits(self.model, images.to(self.model.mean)) for images in clean.split(_BATCH)]
        tokens, logits = map(torch.cat, zip(*passes, strict=True))
        return self.measure(tokens, logits.to(tokens))

    def prepare(self, shape: tuple[int, int, int]) -> None:
        self.model.require_single_label(self.name)
        *_, patches = (layer.weight for layer in find_vit(self.model)[0].modules() if isinstance(layer, nn.Conv2d))
        bound = math.sqrt(6 / (patches[0].numel() + len(patches)))  # Xavier's, as in Visual Prompt Tuning
        start = torch.empty(self.tokens, len(patches)).uniform_(-bound, bound, generator=self.generator)
        self.register_buffer("start", start)
        self.register_buffer("prompt", start[:0].clone())
        self.register_buffer("centre", torch.zeros(self.model.count_classes(shape)))

    def classify(self, images: Tensor) -> Tensor:
        if len(images) > 1:
            return self.adapted(images)[0]
        return class_tokens_and_logits(self.model, images, self.prompt)[1] - self.centre

    def step(self, images: Tensor) -> Tensor:
        if len(images) == 1:
            if not len(self.prompt):
                warnings.warn(f"{self.name} learns nothing from a batch of one image; give it {_BATCH}", stacklevel=1)
            return self.classify(images)
        logits, buffers = self.adapted(images)
        if not all(buffer.isfinite().all() for buffer in buffers.values()):
            raise ShiftplugError(f"{self.name}: the features or their gradient are not finite; nothing was learned")
        self._buffers.update(buffers)
        return logits

    def build_frozen(self) -> nn.Module:
        entry = find_vit(model := copy_model(self.model, "freezing"))[1]
        replace_layers(model, {entry: nn.Sequential(AddTokens(self.prompt), entry)})
        return Centred(model, self.centre)


class DPCore(TokenPrompt, seed_globals=False):
    """Zhang, Mehra, Niu and Hamm, ICML 2025: a coreset of prompts, which grows where their mixture does not fit."""

    keys: Tensor  # the `statistics` of each prompt's domain
    prompts: Tensor

    def __init__(self, model: nn.Module, *, seed: int = 0, **options: Any) -> None:
        self.options = DPCoreOptions(**options)
        super().__init__(model, seed, self.options)
        self.model.require_gradients("dpcore", "foa")

    def measure(self, tokens: Tensor, logits: Tensor) -> Tensor:
        confident = entropy(logits) < self.options.entropy_margin * math.log(logits.shape[1])
        if confident.sum() < 2:
            raise ShiftplugError("the model is confident of fewer than 2 images; give others, or raise entropy_margin")
        return statistics(tokens[confident, -1])

    def prepare(self, shape: tuple[int, int, int]) -> None:
        super().prepare(shape)
        self.start = nn.Parameter(self.start)  # its copies are trained, so they must stay in float32
        self.register_buffer("keys", torch.empty(0, *self.source.shape))
        self.register_buffer("prompts", torch.empty(0, *self.start.shape))

    @torch.no_grad()
    def adapted(self, images: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        key = statistics(class_tokens_and_logits(self.model, images)[0][:, -1])
        if len(self.keys):
            weights = (-distance(self.keys, key) / self.options.temperature).softmax(dim=0).view(-1, 1, 1)
            logits, prompted, prompt = self._train(images, (weights * self.prompts).sum(dim=0), steps=1)
            if distance(prompted, self.source) < self.options.ratio * distance(key, self.source):
                # As in the authors' code, keys move toward the prompted statistics, and a std never falls.
                change, rates = prompted - self.keys, self.options.alpha * weights
                change[:, 0].clamp_(min=0)
                prompts = self.prompts + rates * (prompt - self.prompts)
                return logits, {"prompt": prompt, "keys": self.keys + rates * change, "prompts": prompts}
        logits, _, prompt = self._train(images, self.start, self.options.steps)
        keys, prompts = torch.cat([self.keys, key[None]]), torch.cat([self.prompts, prompt[None]])
        return logits, {"prompt": prompt, "keys": keys, "prompts": prompts}

    @torch.enable_grad()
    def _train(self, images: Tensor, start: Tensor, steps: int) -> tuple[Tensor, Tensor, Tensor]:
        """The logits and the statistics before the last step, and the prompt after it."""
        prompt = start.detach().clone().requires_grad_()
        optimizer = torch.optim.AdamW([prompt], self.options.lr)
        for _ in range(steps):
            tokens, logits = class_tokens_and_logits(self.model, images, prompt)
            distance(prompted := statistics(tokens[:, -1]), self.source).backward()
            optimizer.step()
            optimizer.zero_grad()
        return logits.detach(), prompted.detach(), prompt.detach()


class Search:
    """CMA-ES, which `cma` can save only by pickling. The seed and each generation's ranks give its state again."""

    def __init__(self, start: Tensor, population: int, seed: int) -> None:
        import cma  # slow to import

        self.random = np.random.default_rng(seed)
        options = {"popsize": population, "randn": self._draw, "seed": np.nan, "verbose": -9}
        self.strategy = cma.CMAEvolutionStrategy(np.zeros(start.numel()), 1, options)
        self.candidates = [*self.strategy.ask(), start.flatten().double().cpu().numpy()]

    def _draw(self, *shape: int) -> Any:
        """Rotated, so that a sample does not depend on the signs of the eigenvectors, which differ between machines."""
        return self.random.standard_normal(shape) @ self.strategy.sm.B

    def after(self, generations: Tensor) -> Tensor:
        """The candidates that follow these rows of ranks: new samples, and then the best of the last generation."""
        for ranks in generations[self.strategy.countiter :].tolist():
            self.strategy.tell(self.candidates, ranks)  # Eq. 6
            self.candidates = [*self.strategy.ask(), self.candidates[ranks.index(0)]]
        return torch.from_numpy(np.stack(self.candidates))


class FOA(TokenPrompt, seed_globals=False):
    """Niu, Miao, Chen, Wu and Zhao, ICML 2024: searches for a prompt with forward passes only, and shifts the features.

    The last layer is linear, so the shift is made in the logits, as in `NEO`.
    """

    ranks: Tensor  # of the candidates, for each batch so far

    def __init__(self, model: nn.Module, *, seed: int = 0, **options: Any) -> None:
        self.options = FOAOptions(**options)
        super().__init__(model, seed, self.options)

    def measure(self, tokens: Tensor, logits: Tensor) -> Tensor:
        return statistics(torch.cat([tokens.flatten(1), logits.masked_fill(logits == -math.inf, 0)], dim=1))

    def prepare(self, shape: tuple[int, int, int]) -> None:
        super().prepare(shape)
        self.search = Search(self.start, self.options.population, self.seed)
        self.register_buffer("ranks", torch.empty(0, self.options.population + 1, dtype=torch.long))

    @torch.no_grad()
    def adapted(self, images: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        prompts, classes = self.search.after(self.ranks).to(self.start).view(-1, *self.start.shape), len(self.centre)
        weight, outputs, fitness, offsets = self.options.discrepancy * len(images) / _BATCH, [], [], []
        for prompt in prompts:
            tokens, logits = class_tokens_and_logits(self.model, images, prompt)
            gap = self.measure(tokens, logits) - self.source
            fitness.append(entropy(logits.to(gap)).sum() + weight * gap[:, :-classes].square().sum())  # Eq. 5
            outputs.append(logits)
            offsets.append(gap[1, -classes:])
        order, offset = torch.stack(fitness).argsort(stable=True), torch.stack(offsets).mean(dim=0).to(self.centre)
        centre = self.centre.lerp(offset, 0.1) if len(self.ranks) else offset  # Eq. 8 and 9
        ranks, best = torch.cat([self.ranks, order.argsort()[None]]), int(order[0])
        return outputs[best] - self.centre, {"prompt": prompts[best].clone(), "centre": centre, "ranks": ranks}
