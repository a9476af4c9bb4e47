"""RDumb (Press, Schneider, Kümmerer and Bethge, NeurIPS 2023): EATA's selection, and a reset at fixed intervals."""

from dataclasses import dataclass
from typing import Annotated

from annotated_types import Gt
from torch import Tensor

from shiftplug._adaptation.baselines.eata import ETA
from shiftplug._adaptation.baselines.options import ETAOptions


@dataclass(frozen=True, kw_only=True)
class Options(ETAOptions):
    reset_every: Annotated[int, Gt(0), "The batches after which it goes back to the source's weights"] = 1000


class RDumb(ETA[Options], seed_globals=False):
    options_type = Options

    def step(self, images: Tensor) -> Tensor:
        logits = super().step(images)
        if (self.batches + 1) % self.options.reset_every == 0:
            self.recover()
            self.average = None
        return logits
