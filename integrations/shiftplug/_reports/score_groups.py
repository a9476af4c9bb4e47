"""Scores of sets that differ only in their seed, taken together; and the table's row for each such group."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from shiftplug._core.fingerprints import key_digest
from shiftplug._core.paths import short_path, without_paths
from shiftplug._core.plugins.legacy import with_declarations
from shiftplug._core.provenance import SetRecord
from shiftplug._reports.records import OWN_TRAINING, ScoreFields

ScoreT = TypeVar("ScoreT", bound=ScoreFields)


def accuracy_statistics(accuracies: list[float], of_random: Sequence[float] = ()) -> dict[str, Any]:
    """There is a gain only if every network was also trained on random images."""
    mean, std = statistics.fmean(accuracies), statistics.stdev(accuracies) if len(accuracies) > 1 else None
    paired = list(of_random) if len(of_random) == len(accuracies) else []
    gain = mean - statistics.fmean(paired) if paired else None
    return {"accuracy": mean, "std": std, "accuracies": accuracies, "random_accuracies": paired, "gain": gain}


def sets_of(score: ScoreFields) -> list[SetRecord]:
    return score.provenance.get("sets", [score.provenance["set"]])


def training_of(score: ScoreFields) -> str:
    """One of "probe", "fine-tune" and "scratch"."""
    return score.protocol.get("training", "scratch")


def each_once(scores: Sequence[ScoreT]) -> list[ScoreT]:
    """The same set under the same seed is one measurement, however often it is given. A probe takes no seed."""

    def measurement(score: ScoreT) -> str:
        seed = None if training_of(score) == "probe" else score.provenance["seed"]
        return json.dumps([[made["sha256"] for made in sets_of(score)], seed])

    return list({measurement(score): score for score in scores}.values())


def pooled(scores: Sequence[ScoreT]) -> ScoreT:
    """One mean and deviation over the networks of all."""
    if len(scores) == 1:
        return scores[0]
    provenance = scores[0].provenance | {"sets": [made for score in scores for made in sets_of(score)]}
    accuracies = [each for score in scores for each in score.accuracies]
    of_random = [each for score in scores for each in score.random_accuracies]
    return replace(scores[0], **accuracy_statistics(accuracies, of_random), provenance=provenance)


@dataclass(frozen=True)
class ScoreRow:
    label: str  # the provider, with the options that tell it from the other rows of that provider and size
    network: str  # the architecture, with what tells a backbone from others of its name
    score: ScoreFields

    @property
    def made(self) -> SetRecord:
        return self.score.provenance["set"]

    @property
    def data(self) -> str:
        return str(self.score.provenance["data"]["source"])

    @property
    def training(self) -> str:
        steps = self.score.protocol.get("steps")
        return training_of(self.score) + (f" {steps} steps" if steps else "")

    @property
    def protocol(self) -> str:
        if training_of(self.score) != "scratch":
            return self.training
        usual = f"augmentation {self.score.protocol['augment']}, {self.score.protocol['epochs']} epochs"
        return ", ".join(filter(None, [usual, self.aids]))

    @property
    def aids(self) -> str:
        """What the training had beyond the paper's, apart from its augmentation."""
        return ", ".join(name for key, name in OWN_TRAINING.items() if key in self.score.protocol)


def _name(made: SetRecord) -> str:
    if made.get("folder"):
        return short_path(made["file"])
    return f"{made.get('provider') or 'unknown'}{' packed' if made.get('packed') else ''}"


def _recipe(made: SetRecord) -> dict[str, Any]:
    """What, besides its provider, size and seed, made a set."""
    if "provider" not in made or made.get("folder"):
        return {"file": short_path(made.get("file", made["sha256"][:8])), "hash": made["sha256"][:8]}
    speed_options = with_declarations(made)["speed_options"]
    options = {key: value for key, value in made.get("options", {}).items() if key not in speed_options}
    weights = [each.get("sha256") for each in made.get("backbones", [])]
    hashes = {"data": made.get("data", {}).get("sha256", "")[:8], "hash": key_digest([made.get("code"), weights])[:8]}
    return {**without_paths(options), **hashes}


def _backbone(score: ScoreFields) -> dict[str, Any]:
    """What, besides its name, makes a backbone's features."""
    if (record := score.provenance.get("backbone")) is None:
        return {"hash": code[:8]} if (code := score.provenance.get("network_code")) else {}
    return {"weights": record["sha256"][:8], **record["preprocessing"]}


def score_rows(scores: Sequence[ScoreFields]) -> list[ScoreRow]:
    groups: dict[str, list[ScoreFields]] = {}
    for score in scores:
        made, tested = score.provenance["set"], score.provenance["data"]["sha256"]
        alike = [_name(made), made["images"], _recipe(made), score.arch, _backbone(score), score.protocol, tested]
        groups.setdefault(json.dumps(without_paths(alike), sort_keys=True), []).append(score)
    joined = [pooled(each_once(group)) for group in groups.values()]
    return [ScoreRow(_label(score, joined), _network(score, joined), score) for score in joined]


def _told_apart(name: str, own: dict[str, Any], rivals: Sequence[dict[str, Any]]) -> str:
    """A hash is shown only where nothing else tells two rows apart."""
    twins = [other for other in rivals if other | {"hash": ""} == own | {"hash": ""}]
    shown = (key for key in own if any(other.get(key) != own[key] for other in (twins if key == "hash" else rivals)))
    return " ".join([name, *(f"{key}={own[key]}" for key in shown)])


def _network(score: ScoreFields, scores: Sequence[ScoreFields]) -> str:
    rivals = [
        _backbone(other) for other in scores if short_path(other.arch) == short_path(score.arch) and _backbone(other)
    ]
    return _told_apart(score.arch, _backbone(score), rivals)


def _label(score: ScoreFields, scores: Sequence[ScoreFields]) -> str:
    def kind(each: ScoreFields) -> tuple[Any, ...]:
        return (
            _name(each.provenance["set"]),
            each.provenance["set"]["images"],
            short_path(each.provenance["data"]["source"]),
        )

    rivals = [_recipe(other.provenance["set"]) for other in scores if kind(other) == kind(score)]
    return _told_apart(kind(score)[0], _recipe(score.provenance["set"]), rivals)


def text_columns(header: Sequence[str]) -> int:
    """How many columns of a `score_grid` come before its numbers."""
    return header.index("epochs" if "epochs" in header else "images")


def score_grid(scores: Sequence[ScoreFields], plus_minus: str | None) -> list[list[str]]:
    """The header, then the rows. Without `plus_minus`, for CSV, the deviation has a column and paths are whole."""
    header = ["provider", "data", "arch", "training", "augmentation", "with", "epochs", "images", "sets", "networks"]
    grid = [[*header, "accuracy", *([] if plus_minus else ["sd"]), "random", "gain"]]
    rows, digits = score_rows(scores), 1 if plus_minus else 4
    for row in rows:
        score, sets = row.score, len({made["sha256"] for made in sets_of(row.score)})
        if plus_minus:
            figures = [f"{score.accuracy:.1f}" + ("" if score.std is None else f" {plus_minus} {score.std:.1f}")]
        else:
            figures = [f"{score.accuracy:.4f}", "" if score.std is None else f"{score.std:.4f}"]
        gain = score.gain
        figures += ["", ""] if gain is None else [f"{score.accuracy - gain:.{digits}f}", f"{gain:.{digits}f}"]
        counts = score.protocol.get("epochs", ""), row.made["images"], sets, len(score.accuracies)
        how = row.network, row.training, score.protocol.get("augment", "none"), row.aids
        named = [row.label, row.data, *how]
        grid.append([*map(short_path, named), *map(str, counts), *figures])
    kinds = {training_of(score) for score in scores}
    unused = {"training"} if kinds <= {"scratch"} else set() if "scratch" in kinds else {"augmentation", "epochs"}
    unused |= set() if any(row.aids for row in rows) else {"with"}
    unused |= {"random", "gain"} if all(row.score.gain is None for row in rows) else set()
    return [[cell for name, cell in zip(grid[0], line, strict=True) if name not in unused] for line in grid]
