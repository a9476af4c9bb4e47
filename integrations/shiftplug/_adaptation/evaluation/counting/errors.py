"""Counts a classifier's errors."""

import statistics
from collections import Counter as Tally
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shiftplug._adaptation.evaluation.counting.calibration import Calibration, judged
from shiftplug._adaptation.evaluation.counting.counter import Counter, blocks_of
from shiftplug._adaptation.evaluation.segments import Segment
from shiftplug._adaptation.evaluation.stream import Stream
from shiftplug._reports.versus_source import BLOCKS


class ErrorCounter(Counter):
    def __init__(self, stream: Stream, *, keeps_logits: bool = False) -> None:
        super().__init__(stream)
        self.wrong: Tally[tuple[str, int]] = Tally()  # by domain and round
        self.blocks = {name: torch.zeros(2, BLOCKS, dtype=torch.long) for name in self.digests}  # wrong, and played
        self.calibrations = {name: Calibration() for name in self.digests}
        self.logits: list[Tensor] | None = [] if keeps_logits else None
        self.labels = torch.zeros(0, dtype=torch.long)  # of this segment, as the next two are
        self.predictions: list[Tensor] = []
        self.judged: list[Tensor] = []

    def start(self, segment: Segment) -> None:
        super().start(segment)
        self.labels, self.predictions, self.judged = segment.labels(), [], []

    def count(self, segment: Segment, images: Tensor, answer: Tensor | None) -> None:
        """`answer` is logits."""
        if answer is None:
            return
        logits = self.stream.outputs.scored(answer) if self.stream.outputs else answer
        start = len(self.predictions) * self.batch_size
        self.predictions.append(logits.argmax(dim=1))
        self.judged.append(judged(logits, self.labels[start : start + len(logits)]))
        if self.logits is not None:
            self.logits.append(logits.float())

    def finish(self, segment: Segment) -> None:
        for owner, domain in enumerate(segment.domains):
            self.digests[domain.name].update(domain.data.labels[segment.rows[segment.owners == owner]].numpy().data)
        if not self.predictions:
            return
        wrong, (confidence, losses) = (torch.cat(self.predictions) != self.labels).long(), torch.cat(self.judged, dim=1)
        for owner, domain in enumerate(segment.domains):
            own = segment.owners == owner
            self.wrong[domain.name, segment.round] += int(wrong[own].sum())
            self.calibrations[domain.name].add(confidence[own], losses[own], 1 - wrong[own])
            blocks = blocks_of(int(own.sum()))
            self.blocks[domain.name].index_add_(1, blocks, torch.stack([wrong[own], torch.ones_like(blocks)]))
        self.batch_errors += [round(100 * int(batch.sum()) / len(batch), 2) for batch in wrong.split(self.batch_size)]

    def figures(self) -> dict[str, Any]:
        rounds = range(self.stream.rounds)
        return {
            "errors": self._errors(rounds),
            "calibration_errors": {name: each.error for name, each in self.calibrations.items()},
            "log_losses": {name: each.mean_loss for name, each in self.calibrations.items()},
            "round_errors": [statistics.fmean(self._errors([index]).values()) for index in rounds],
            "block_errors": {  # a domain with fewer images than blocks has none
                name: (100 * wrong.double() / played).round(decimals=4).tolist() if played.all() else []
                for name, (wrong, played) in self.blocks.items()
            },
        }

    def _errors(self, rounds: Sequence[int]) -> dict[str, float]:
        played = {name: self.played[name] // self.stream.rounds * len(rounds) for name in self.digests}
        return {name: 100 * sum(self.wrong[name, index] for index in rounds) / played[name] for name in played}
