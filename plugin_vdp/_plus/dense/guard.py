"""The guard for masks and boxes. A trial holds each frame's `doubts` in place of its logits."""

from dataclasses import dataclass

from torch import Tensor

from plugin_vdp._plus.learning.guard import Trial, lower_bound

_MARGIN, _MARGIN_ERROR = 0.2, 0.15  # the gain that leaves the plain input; the second is divided by the frames
_MIN_NEARER = 0.15  # of that gain, from the layers: on clean frames of a few things, doubt can fall by the margin
_MARGIN_IN_DOUBT_ALONE = 0.3  # where there are neither layers nor clean images to go by
_MIN_LEARNED_GAIN = 0.05  # in doubt, since the steps lower the distance whether or not they help
_MIN_STATISTICS_GAIN, _MIN_PLAIN_GAIN = 0.1, 0.2  # behind a prompt; and without one, where the frames may be clean
_USUAL_DEVIATIONS = {"segmentation": 0.05, "detection": 0.15}  # of a frame's change in doubt


@dataclass(frozen=True)
class FrameGuard:
    """`nearer` is how much nearer a prompt brings the frames to the source data, or None if that cannot be told."""

    task: str

    def gain(self, trial: Trial, over: Trial, nearer: float | None) -> float:
        return (nearer or 0) + self._lower_bound((over.logits - trial.logits).sum(1), errors=0.5)

    def is_clearly_better(self, trial: Trial, plain: Trial, nearer: float | None) -> bool:
        surer = self._lower_bound((plain.logits - trial.logits).sum(1))
        if nearer is None:
            return surer > _MARGIN_IN_DOUBT_ALONE
        return nearer > _MIN_NEARER and nearer + surer > _MARGIN + _MARGIN_ERROR / len(trial.logits)

    def has_learned(self, learned: Trial, searched: Trial, nearer: float | None) -> bool:
        return self._lower_bound((searched.logits - learned.logits).sum(1)) > _MIN_LEARNED_GAIN and (nearer or 0) > 0

    def statistics_gain(self, trial: Trial, before: Tensor) -> float:
        """Beyond what is needed. Variety earns nothing here: statistics scatter one subject over many classes."""
        falls = before - trial.logits
        needed = _MIN_STATISTICS_GAIN if trial.prompt.changes_images else _MIN_PLAIN_GAIN
        return self._lower_bound(falls[:, 0] + falls[:, 1].clamp(max=0)) - needed

    def _lower_bound(self, gains: Tensor, errors: float = 1) -> float:
        return lower_bound(gains, errors, _USUAL_DEVIATIONS[self.task])
