"""The method and the provider. This is imported only when one of them is chosen."""

import torch
from torch import Tensor, nn

import shiftplug


class Tint(shiftplug.Method, seed_globals=False):
    def __init__(self, model: nn.Module, *, seed: int, lr: float) -> None:
        super().__init__(model, seed=seed)
        self.lr = lr

    def prepare(self, shape: tuple[int, int, int]) -> None:
        self.offset = nn.Parameter(torch.zeros(shape[0], 1, 1))
        self.optimizer = torch.optim.Adam([self.offset], self.lr)

    def classify(self, images: Tensor) -> Tensor:
        return self.model(images + self.offset)

    def step(self, images: Tensor) -> Tensor:
        logits = self.classify(images)
        self.optimizer.zero_grad()
        torch.distributions.Categorical(logits=logits).entropy().mean().backward()
        self.optimizer.step()
        return logits


def means(data: shiftplug.ClassImages, *, ipc: int, run: shiftplug.Run) -> shiftplug.CondensedSet:
    labels = [label for label in range(len(data)) for _ in range(ipc)]
    return shiftplug.CondensedSet(torch.stack([data.sample(label, 32).mean(0) for label in labels]), labels)
