"""The homeostatic term, which holds back the parameters that mattered in past domains."""

from typing import Literal

import torch
from torch import Tensor, nn


class Homeostasis(nn.Module):
    """Keeps `Lambda` and `theta*` for one parameter tensor, `theta`."""

    Lambda: Tensor  # the importance of each parameter, summed over past domains
    theta_star: Tensor  # theta at the last batch of the previous domain
    eta: Tensor  # each parameter's share of the fall in the loss, in this domain
    last_step: Tensor

    def __init__(self, theta: Tensor, *, alpha: float, xi: float, delta: Literal["domain", "step"]) -> None:
        super().__init__()
        self.alpha, self.xi, self.delta = alpha, xi, delta
        self.register_buffer("theta_star", theta.detach().clone())
        for name in ("Lambda", "eta", "last_step"):
            self.register_buffer(name, torch.zeros_like(theta))

    def penalty(self, theta: Tensor) -> Tensor:
        """L(psi) = alpha * sum(Lambda * (theta - theta*)^2)"""
        return self.alpha * (self.Lambda * (theta - self.theta_star).square()).sum()

    @torch.no_grad()
    def record(self, gradient: Tensor, step: Tensor) -> None:
        """eta = -(integral of g . d theta), one step at a time. `gradient` leaves out the penalty's."""
        self.eta -= gradient * step
        self.last_step.copy_(step)

    @torch.no_grad()
    def consolidate(self, theta: Tensor) -> None:
        """A domain has ended: Lambda += eta / (delta^2 + xi)."""
        delta = theta - self.theta_star if self.delta == "domain" else self.last_step
        self.Lambda += self.eta.clamp(min=0) / (delta.square() + self.xi)  # below 0 it would be a reward
        self.theta_star.copy_(theta)
        self.eta.zero_()
