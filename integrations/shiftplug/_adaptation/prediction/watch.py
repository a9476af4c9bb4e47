"""The detector of shifts that the drift report reads: the method's own if it has one, so that the two agree."""

from dataclasses import dataclass, field
from typing import cast

import torch
from torch import Tensor

from shiftplug._adaptation.method import Method
from shiftplug._data.shifts.domains import Domains
from shiftplug._data.shifts.statistics import crop_size, middle_crop


@dataclass
class Watch:
    domains: Domains = field(default_factory=Domains.empty)  # for a method that has none
    shape: list[int] = field(default_factory=list)  # that every frame is brought to for it

    def observe(self, method: Method, shifts_before: int | None, images: Tensor, dense: bool) -> tuple[Domains, int]:
        """The detector after a batch that `method` has adapted to, and the shifts that it counted.

        `shifts_before` is the method's attribute `shifts` before the batch, if it has one.
        """
        if isinstance(domains := getattr(method, "domains", None), Domains) and shifts_before is not None:
            return domains, max(cast(int, method.shifts) - shifts_before, 0)
        self.shape = self.shape or [images.shape[1], *crop_size(images.shape[2:], dense)]
        if images.shape[1] != self.shape[0]:
            images = images.mean(1, keepdim=True).expand(-1, self.shape[0], -1, -1)
        before = self.domains.shifts
        self.domains = self.domains.observe(middle_crop(images, self.shape[1:]), dense=dense)[0]
        return self.domains, self.domains.shifts - before

    def as_tensors(self) -> dict[str, Tensor]:
        return self.domains.as_tensors() | {"shape": torch.tensor(self.shape)} if self.shape else {}

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor]) -> "Watch":
        return cls(Domains.from_tensors(tensors), tensors["shape"].tolist()) if tensors else cls()
