"""Scores of sets that differ only in their seed, taken together; and the table's row for each such group."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from shiftplug._core.plugins.legacy import with_declarations
from shiftplug._core.provenance import SetRecord
from shiftplug._reports.records import ScoreFields

ScoreT = TypeVar("ScoreT", bound=ScoreFields)


def accuracy_statistics(accuracies: list[float]) -> dict[str, Any]:
    std = statistics.stdev(accuracies) if len(accuracies) > 1 else None
    return {"accuracy": statistics.fmean(accuracies), "std": std, "accuracies": accuracies}


def sets_of(score: ScoreFields) -> list[SetRecord]:
    return score.provenance.get("sets", [score.provenance["set"]])


def pooled(scores: Sequence[ScoreT]) -> ScoreT:
    """One mean and deviation over the networks of all."""
    if len(scores) == 1:
        return scores[0]
    provenance = scores[0].provenance | {"sets": [made for score in scores for made in sets_of(score)]}
    return replace(
        scores[0], **accuracy_statistics([a for score in scores for a in score.accuracies]), provenance=provenance
    )


@dataclass(frozen=True)
class ScoreRow:
    label: str  # the provider, with the options that tell it from the other rows of that provider and size
    score: ScoreFields

    @property
    def made(self) -> SetRecord:
        return self.score.provenance["set"]

    @property
    def data(self) -> str:
        return str(self.score.provenance["data"]["source"])

    @property
    def protocol(self) -> str:
        return f"augmentation {self.score.protocol['augment']}, {self.score.protocol['epochs']} epochs"


def _name(made: SetRecord) -> str:
    return f"{made.get('provider') or 'unknown'}{' packed' if made.get('packed') else ''}"


def _recipe(made: SetRecord) -> dict[str, Any]:
    """What, besides its provider, size and seed, made a set."""
    if "provider" not in made:
        return {"file": made.get("file", made["sha256"][:8])}
    speed_options = with_declarations(made)["speed_options"]
    options = {key: value for key, value in made.get("options", {}).items() if key not in speed_options}
    return options | {"data": made.get("data", {}).get("sha256", "")[:8]}


def score_rows(scores: Sequence[ScoreFields]) -> list[ScoreRow]:
    groups: dict[str, dict[str, ScoreFields]] = {}
    for score in scores:
        made, tested = score.provenance["set"], score.provenance["data"]["sha256"]
        alike = [_name(made), made["images"], _recipe(made), score.arch, score.protocol, tested]
        # The same set under the same seed is one measurement, however often it is given.
        itself = json.dumps([[each["sha256"] for each in sets_of(score)], score.provenance["seed"]])
        groups.setdefault(json.dumps(alike, sort_keys=True), {})[itself] = score
    joined = [pooled(list(group.values())) for group in groups.values()]
    return [ScoreRow(_label(score, joined), score) for score in joined]


def _label(score: ScoreFields, scores: Sequence[ScoreFields]) -> str:
    def kind(each: ScoreFields) -> tuple[Any, ...]:
        return (
            _name(each.provenance["set"]),
            each.provenance["set"]["images"],
            each.provenance["data"]["source"],
        )

    recipe = _recipe(score.provenance["set"])
    rivals = [_recipe(other.provenance["set"]) for other in scores if kind(other) == kind(score)]
    differing = (f"{key}={value}" for key, value in recipe.items() if any(other.get(key) != value for other in rivals))
    return " ".join([kind(score)[0], *differing])


def score_grid(scores: Sequence[ScoreFields], plus_minus: str | None) -> list[list[str]]:
    """The header, then the rows. Without `plus_minus`, the deviation has its own."""
    header = ["provider", "data", "arch", "augmentation", "epochs", "images", "sets", "networks", "accuracy"]
    grid = [header if plus_minus else [*header, "sd"]]
    for row in score_rows(scores):
        score, sets = row.score, len({made["sha256"] for made in sets_of(row.score)})
        if plus_minus:
            figures = [f"{score.accuracy:.1f}" + ("" if score.std is None else f" {plus_minus} {score.std:.1f}")]
        else:
            figures = [f"{score.accuracy:.4f}", "" if score.std is None else f"{score.std:.4f}"]
        counts = score.protocol["epochs"], row.made["images"], sets, len(score.accuracies)
        grid.append([row.label, row.data, score.arch, score.protocol["augment"], *map(str, counts), *figures])
    return grid
