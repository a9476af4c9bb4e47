"""A domain, and the stages of its life. Each stage holds just what is needed to go on from any frame.

Collecting <-> Searching -> Learning -> Comparing -> Measuring -> Provisional, and the second time -> Settled
"""

from dataclasses import dataclass, replace

from torch import Tensor

from plugin_vdp._plus.learning.descent import Descent
from plugin_vdp._plus.learning.guard import Trial
from plugin_vdp._plus.prompt.transform import Prompt
from plugin_vdp._plus.routing.group import MAX_MEMBERS, Group


@dataclass(frozen=True)
class Collecting:
    """Waiting until the domain has `needed` distinct images."""

    needed: int
    rival: Prompt  # that the next search must beat: the last one's, or that of the domain which this one came from


@dataclass(frozen=True)
class Searching:
    """Trying each part that the images suggest, and keeping those that help. This takes no gradient."""

    images: Tensor
    rival: Prompt
    parts_tried: int
    trials: tuple[Trial, ...]  # the plain input, then each improvement on the one before; the last may be unfinished


@dataclass(frozen=True)
class Learning:
    descent: Descent


@dataclass(frozen=True)
class Comparing:
    """Judging the learned prompt, and the one that it began from, against the plain input."""

    images: Tensor
    trials: tuple[Trial, ...]  # the plain input is first, and the learned prompt last


@dataclass(frozen=True)
class Measuring:
    """Finding whether the domain's own BatchNorm statistics add to the prompt."""

    images: Tensor
    logits_to_beat: Tensor
    blended: Trial  # under a blend of those and the stored ones
    early: Trial  # under those alone, in the early layers. It is run only if the classes were not plainly even


@dataclass(frozen=True)
class Provisional:
    """It has been through the stages once. If it lasts, it learns once more on later images, which may show more."""


@dataclass(frozen=True)
class Settled:
    """Nothing more is learned, and an image costs one pass."""


Stage = Collecting | Searching | Learning | Comparing | Measuring | Provisional | Settled


@dataclass(frozen=True)
class Domain:
    """Its images are answered with `prompt` and `statistics`, which change only when the guard allows."""

    number: int  # from 1, in the order met
    members: Group
    share: float  # of the latest images
    prompt: Prompt
    statistics: Tensor  # for BatchNorm; empty for the model's own
    stage: Stage
    rounds: int = 0  # of learning, that it has finished

    @classmethod
    def new(cls, number: int, members: Group, share: float, rival: Prompt | None) -> "Domain":
        """It answers as the model alone would."""
        blank = Prompt.blank(members.images)
        return cls(number, members, share, blank, blank.theta.new_empty(0), Collecting(1, rival or blank))

    def fits(self, images: Tensor) -> bool:
        return self.members.images.shape[1:] == images.shape[1:]

    def without_frames(self, window: int) -> "Domain":
        """Its work waits for a `window` of new images, or for as many as it had: one or two would judge badly."""
        members, stage = self.members.trimmed(0), self.stage
        if isinstance(stage, Settled):
            return replace(self, members=members)
        awaited = min(len(members), window, MAX_MEMBERS // 2)
        room = MAX_MEMBERS - awaited  # a full group's count rises no further
        members = Group(members.arrivals[:room], members.signatures[:room], members.images)
        if not isinstance(stage, Provisional):
            needed = max(len(members) + awaited, stage.needed if isinstance(stage, Collecting) else 0)
            stage = Collecting(needed, stage.rival if isinstance(stage, Collecting | Searching) else self.prompt)
        return replace(self, members=members, stage=stage)
