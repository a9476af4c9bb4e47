"""The stages for segmentation and detection.

One frame has many pixels, so it says much, and a domain may last for only a few dozen. So the first frame is searched.
Steps and the domain's own statistics wait for a window of frames: one scene's statistics erase what it shows.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

from torch import Tensor

from plugin_vdp._plus.dense.guard import FrameGuard
from plugin_vdp._plus.dense.search import PARTS, suggested
from plugin_vdp._plus.learning.guard import Trial
from plugin_vdp._plus.learning.learner import Learner, Progress
from plugin_vdp._plus.learning.look import look_gain, look_of
from plugin_vdp._plus.learning.stages import Collecting, Comparing, Domain, Measuring, Searching, Settled
from plugin_vdp._plus.prompt.transform import Prompt, split
from plugin_vdp._plus.routing.group import MAX_MEMBERS

_EARLY_DEPTH = 0.25  # the layers that a detector's training leaves frozen
# Whitening in full makes a detector surer of blurred frames than half of it does, but less often right.
_SHARPENING = {"segmentation": 1.0, "detection": 0.5}
# A detector's statistics are mostly its pretraining's. Even clean frames are far from them, so a repair shows less.
_DISTANCE_WEIGHTS = {"segmentation": 1.0, "detection": 2.0}
_SECOND_ROUND = 64  # further distinct frames


@dataclass(frozen=True, kw_only=True)
class DenseLearner(Learner):
    guard: FrameGuard

    piece_cost = 0  # a frame is a batch's worth of work by itself
    min_depth = 0.0
    parts = PARTS

    def _uncertainty(self, logits: Tensor) -> Tensor:
        return logits.sum(1)

    def _free(self, theta: Tensor) -> Tensor:
        """What lies at the border is predicted too, so it is not darkened."""
        free = super()._free(theta)
        split(free)["frame"].zero_()
        return free

    def _measured(self, images: Tensor) -> tuple[Tensor, Tensor]:
        doubts, statistics = super()._measured(images)
        return doubts, statistics if self.backbone.layers else look_of(images)

    def _nearer(self, trial: Trial, over: Trial) -> float | None:
        """The logarithm of the factor by which the layers are nearer to the source data's; or else the look."""
        if self.backbone.layers:
            own, other = (self.alignment.distances(each.statistics) @ self.alignment.middle for each in (trial, over))
            return _DISTANCE_WEIGHTS[self.guard.task] * math.log((float(other) + 1e-6) / (float(own) + 1e-6))
        return look_gain(trial, over, self.reference)

    def _gain(self, trial: Trial, over: Trial) -> float:
        return self.guard.gain(trial, over, self._nearer(trial, over))

    def _is_clearly_better(self, trial: Trial, plain: Trial) -> bool:
        return self.guard.is_clearly_better(trial, plain, self._nearer(trial, plain))

    def _has_learned(self, learned: Trial, searched: Trial) -> bool:
        return self.guard.has_learned(learned, searched, self._nearer(learned, searched))

    def _suggested(self, part: str, prompt: Prompt, sample: Tensor) -> Prompt | None:
        return suggested(part, prompt, sample, self.agnostic, _SHARPENING[self.guard.task])

    def _after_search(self, domain: Domain, stage: Searching) -> Domain:
        """Frames that need no repair get no steps: on clean ones, those make the model surer and no better.

        Nor does a detector: most hold the statistics of their pretraining, and steps towards those do not help.
        """
        winner = self._winner(stage.trials)
        can_learn = self.options.steps and self.backbone.layers and self.guard.task == "segmentation"
        if can_learn and winner.prompt.changes_images and self._is_whole_round(domain, stage.images):
            return self._start_round(self._with_interim_prompt(domain, winner), winner.prompt)
        return self._before_statistics(domain, stage.images, winner)

    def _after_comparing(self, domain: Domain, stage: Comparing, winner: Trial) -> Domain:
        return self._before_statistics(domain, stage.images, winner)

    def _with_interim_prompt(self, domain: Domain, winner: Trial) -> Domain:
        """Statistics suit the prompt that they were measured behind, so the two stay until both can be replaced."""
        return domain if len(domain.statistics) else self._answering_with(domain, winner)

    def _before_statistics(self, domain: Domain, images: Tensor, winner: Trial) -> Domain:
        if not (self.backbone.norms and self._is_whole_round(domain, images)) or self.options.without == "statistics":
            return self._after_statistics(self._answering_with(domain, winner), images)
        fresh = Trial.of(winner.prompt)
        return replace(self._with_interim_prompt(domain, winner), stage=Measuring(images, winner.logits, fresh, fresh))

    def _measure(self, domain: Domain, stage: Measuring, budget: int) -> Progress:
        """In the early layers; and in all of them, if the frames needed a prompt. Late ones can erase a subject."""
        share = self._statistics_share
        if len(stage.early.logits) < len(stage.images):
            early, cost = self._continued_blend(stage.early, stage.images, budget, share, _EARLY_DEPTH)
            return replace(domain, stage=replace(stage, early=early)), cost
        if stage.blended.prompt.changes_images and len(stage.blended.logits) < len(stage.images):
            blended, cost = self._continued_blend(stage.blended, stage.images, budget, share, depth=1)
            return replace(domain, stage=replace(stage, blended=blended)), cost

        gain = partial(self.guard.statistics_gain, before=stage.logits_to_beat)
        best = max((trial for trial in (stage.early, stage.blended) if len(trial.logits)), key=gain)
        domain = self._answering_with(domain, best)
        if self.options.without == "guard" or gain(best) > 0:
            domain = replace(domain, statistics=self.backbone.stored().lerp(best.statistics, share))
        return self._after_statistics(domain, stage.images), 0

    def _is_whole_round(self, domain: Domain, judged: Tensor) -> bool:
        window = self.preset.window
        return len(domain.members) >= window and len(judged) >= min(window, self.preset.search)

    def _after_statistics(self, domain: Domain, judged: Tensor) -> Domain:
        """It begins again at a window of frames, and once more when it has many."""
        if not self._is_whole_round(domain, judged):
            return replace(domain, stage=Collecting(max(self.preset.window, len(judged) + 1), domain.prompt))
        later = Collecting(min(len(domain.members) + _SECOND_ROUND, MAX_MEMBERS), domain.prompt)
        return replace(domain, stage=Settled() if domain.rounds else later, rounds=domain.rounds + 1)
