"""What `evaluate`, `score` and `compare` return, and the JSON format that holds results."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypedDict

import numpy as np
from numpy.typing import ArrayLike
from pydantic import TypeAdapter

from shiftplug._core.cache import Cache
from shiftplug._core.errors import ShiftplugError, check_version, describe_error, in_words, printable
from shiftplug._core.files import PathLike, write_atomically
from shiftplug._core.fingerprints import key_digest
from shiftplug._core.paths import without_paths
from shiftplug._core.provenance import FULL_DATA
from shiftplug._core.records import json_safe
from shiftplug._reports.error_tables import error_csv, error_tables
from shiftplug._reports.records import DENSE_FIELDS, GAIN_FIELDS, OWN_TRAINING, ReportFields, ScoreFields
from shiftplug._reports.score_groups import score_csv, score_table
from shiftplug._reports.table import WRITERS, Table, as_text, table
from shiftplug._reports.versus_source import compared, is_source, stream_key

FORMAT = "shiftplug.results"
# 2 has scores on backbones, 3 segmentation or detection, and 4 a set's own training or its gain over random images.
# A file is written in the oldest version that can hold it.
VERSION = 4

_KINDS = "give a .json file that evaluate or score wrote with --json"


@dataclass(frozen=True, kw_only=True)
class Report(ReportFields):
    """What `evaluate` returns: a method's online error on a stream. It prints as a table.

    Segmentation and detection are measured by `metrics`, where higher is better. Each "error" is then 100 less the
    first of them, mIoU or mAP.

    Attributes:
        method: The method's name.
        mean_error: The mean of `errors`, in which each domain counts once.
        errors: The error in percent on each domain, in the order that they were given.
        images: The number of images of each domain.
        seconds: The time inside the method. Reading the images is left out.
        provenance: What made the result: the method, model, data, protocol and versions.
        peak_memory_mb: Of tensors on a CUDA GPU. On other devices, of the whole process.
        round_errors: The mean error of each round of the protocol "recurring".
        batch_errors: The error of each batch; None for one that has no labelled pixel or object.
        starts: Each domain's name, and the number of its first batch.
        shifts: The batches at which the method detected a shift, or None if it does not look for them.
        median_batch_seconds: The median time of a batch.
        p99_batch_seconds: Its 99th percentile.
        worst_batch_seconds: The time of the slowest batch.
        batch_seconds: The time of each batch.
        block_errors: The error on each tenth of each domain, in stream order. Sampling error is judged from these.
            For mIoU and mAP, which are not means over images, they are the jackknife's pseudo-values.
        versus_source: None until `compared_with` gives it. For each domain: the `difference` from the error of
            "source" in points, its 95% `margin`, and the `verdict`: "worse", "higher" or "not higher". With
            `metrics`, the difference is in the first of them, and the verdict is "worse", "lower" or "not lower".
        calibration_errors: A classifier's expected calibration error (ECE) on each domain, in percent, over 15 bins.
            `calibration_error` is their mean.
        log_losses: Its negative log-likelihood (NLL) on each domain, in nats. `log_loss` is their mean.
        forward_passes: The images that went through the model, for each one in the stream. None if the method does
            not derive from `Method`, and does not call a model from `load_model`.
        backward_passes: Those of them that a gradient then went back through.
        clean_errors: With `clean`, pairs of a domain and the error on the clean images after it. The first pair has no
            name, and is from before the stream. `forgetting` is the last error less the first.
        task: "classification", "segmentation" or "detection".
        metrics: In percent, by name and domain, as in `metrics["mIoU"]["day"]`; empty for classification. A figure
            is None where it is not defined, as "mAP small" is without small objects.
        mean_metrics: Each metric's mean over the domains.
        class_metrics: By name, domain and class, as in `class_metrics["IoU"]["day"]["road"]`.
        round_metrics: By name, round and domain, as in `round_metrics["mIoU"][0]["day"]`.

    Example:
        >>> report = shiftplug.evaluate(shiftplug.adapt("source", model), {"day": (images, labels)})
        >>> report.images
        {'day': 12}
    """

    @property
    def figures(self) -> dict[str, float]:
        """For a logger: each domain's error or metrics, as in "error/fog", and the whole run's, as in "mean_error"."""
        metrics: Mapping[str, Mapping[str, float | None]] = self.metrics or {"error": self.errors}
        found = {f"{name}/{domain}": value for name in metrics for domain, value in metrics[name].items()}
        found |= {f"mean_{name}": value for name, value in self.mean_metrics.items()} or {"mean_error": self.mean_error}
        found |= {name: getattr(self, name) for name in ("calibration_error", "log_loss", "forgetting", "seconds")}
        return {name: value for name, value in found.items() if value is not None}

    def compared_with(self, source: "Report") -> "Report":
        """Return a copy that has `versus_source`, and whose table marks the domains where it is worse than `source`.

        `source` is the report of the method "source", with the same model on the same stream.
        """
        if not (isinstance(source, Report) and is_source(source)):
            raise ShiftplugError("compared_with takes the Report of the method source")
        if stream_key(source) != stream_key(self):
            raise ShiftplugError(
                "source ran on another stream or model; give both the same domains, protocol, classes, limit, views "
                "and seed, and give source leave_out=method if the method uses labels"
            )
        return compared(self, source)

    def __str__(self) -> str:
        return as_text(*error_tables([self]))


@dataclass(frozen=True, kw_only=True)
class Score(ScoreFields):
    """What `score` returns: the test accuracy of networks trained on a set. It prints as a table.

    Attributes:
        arch: The networks' architecture, or the pretrained backbone's name.
        accuracy: The mean of `accuracies`.
        std: Their sample standard deviation, or None for one network.
        accuracies: Each network's accuracy in percent.
        protocol: How they were trained: the augmentation, epochs, batch size and SGD's settings, and any
            `whitening`, `soft_labels` or `amp`. For a backbone, its `training`, "probe" or "fine-tune", with that
            recipe's settings.
        provenance: What made the result: the set, the test data, any backbone, the seed and versions.
        random_accuracies: With `random_from`, each network's accuracy when it is trained on random images instead.
        gain: `accuracy` less their mean, in points; or None.

    Example:
        >>> result = shiftplug.score(small, test, arch="mlp", epochs=5)
        >>> result.std is None, result.protocol["epochs"]
        (True, 5)
    """

    def __str__(self) -> str:
        return as_text(score_table([self]))


def results_json(**sections: Sequence[Mapping[str, Any]]) -> str:
    """A results file. Each section is a list, under the name of the command that makes its items."""
    saved = {name: list(map(_without_paths, items)) for name, items in sections.items()}
    reports, scores = saved.get("evaluate", []), saved.get("score", [])
    for items, needed, optional in ((reports, "metrics", DENSE_FIELDS), (scores, "random_accuracies", GAIN_FIELDS)):
        items[:] = [{key: item[key] for key in item if item.get(needed) or key not in optional} for item in items]
    version = 2 if any("backbone" in item["provenance"] for item in scores) else 1
    if any("metrics" in item for item in reports):
        version = 3
    if any("gain" in item or item["protocol"].keys() & OWN_TRAINING for item in scores):
        version = 4
    return json.dumps({"format": FORMAT, "version": version, **json_safe(saved)}, indent=2) + "\n"


def export_results(kind: str, reports: Sequence[Report], scores: Sequence[Score], columns: Sequence[str] = ()) -> str:
    """The tables as "csv", "markdown" or "latex"."""
    if kind == "csv":
        parts = error_csv(reports, columns) if reports else "", score_csv(scores, columns) if scores else ""
        return "\r\n".join(filter(None, parts))
    tables = error_tables(reports, columns, paper=True)
    return WRITERS[kind](*tables, *([score_table(scores, columns)] if scores else []))


def _without_paths(item: Mapping[str, Any]) -> dict[str, Any]:
    """Released results know their data only by its path, so a hash of that takes its place."""
    shared = {**item} | without_paths(
        {key: item[key] for key in ("provenance", "arch", "file", "sheet") if key in item}
    )
    for name, origin in item["provenance"].get("data", {}).items() if "errors" in item else ():
        if (own := shared["provenance"]["data"][name])["source"] != origin["source"]:
            own.setdefault("set_sha256", key_digest(origin["source"]))
    return shared


def read_results(path: Path) -> tuple[list[Report], list[Score]]:
    """What `evaluate` and `score` left in a results file."""
    try:
        if (file := path.expanduser()).is_dir():
            raise ShiftplugError(f"it is a folder; {_KINDS}")
        try:
            results = json.loads(file.read_bytes())
        except (ValueError, RecursionError):
            raise ShiftplugError(f"it is not JSON, or is cut short; {_KINDS}") from None
        if not (isinstance(results, dict) and results.get("format") == FORMAT):
            raise ShiftplugError(f"it holds something else; {_KINDS}")
        check_version(results["version"], VERSION)
        reports = TypeAdapter(list[Report]).validate_python(results.get("evaluate", []))
        scores = TypeAdapter(list[Score]).validate_python(results.get("score", []))
        if not (reports or scores):
            raise ShiftplugError(f"it has none from evaluate or score; {_KINDS}")
        error_tables(reports)  # these two read the provenance, and every metric
        score_table(scores)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ShiftplugError(f"cannot read {path} as results: {describe_error(error)}") from error
    return reports, scores


class RunCache(Cache[Any]):
    """The finished runs of a command, so that it does not repeat them after a stop. Each is a `Report` or a `Score`."""

    suffix = ".json"

    def __init__(self, folder: Path | None = None) -> None:
        super().__init__("unfinished", folder)

    def read(self, path: Path) -> Report | Score:
        reports, scores = read_results(path)
        return reports[0] if reports else scores[0]

    def write(self, path: Path, item: Report | Score) -> None:
        section = "evaluate" if isinstance(item, Report) else "score"
        write_atomically(path, results_json(**{section: [asdict(item)]}).encode(), private=self.private)


class SetRow(TypedDict):
    """The sets of one provider and size; or all the training images."""

    provider: str
    ipc: int | None  # None for all the images
    images: int
    accuracy: float
    std: float | None  # None if there is only one different set
    sets: int  # the different ones
    over: str  # what the sets differ in: "draws" or "seeds"
    seconds: float | None  # to make one


class Choice(TypedDict):
    """Which provider to use at one size."""

    ipc: int
    use: str
    condensed: str
    cheaper: str  # the better of those that pick real images
    difference: float  # in points, positive if `condensed` is ahead of `cheaper`
    margin: float  # the most that the test set's noise explains, at 95%


def row_of(rows: list[SetRow], provider: str, ipc: int | None) -> SetRow:
    return next(row for row in rows if (row["provider"], row["ipc"]) == (provider, ipc))


@dataclass(frozen=True, kw_only=True)
class SetComparison:
    """What `compare` returns. It prints as a table, and a sentence that says which set to use.

    Attributes:
        title: The training, the backbones and the test images.
        rows: For each provider and size, and for the provider "whole": its `provider`, `ipc`, `images`, `accuracy` in
            percent, `std` over its different `sets` or None, and the `seconds` that one took to make.
        choices: For each `ipc`: the provider to `use`, the `cheaper` pick, the condensed set's `difference` from that
            in points, and the 95% `margin` of the test set's noise.
        scores: The `Score` of each set.

    Example:
        >>> found = shiftplug.compare(train, test, ipc=1, backbone=tiny_backbone(), provider="herding", draws=2)
        >>> [row["provider"] for row in found.rows], found.verdict.startswith("Use ")
        (['random', 'central', 'herding', 'whole'], True)
    """

    title: str
    rows: list[SetRow]
    choices: list[Choice]
    scores: list[Score] = field(repr=False)

    @property
    def verdict(self) -> str:
        """One sentence: which set to use at each size, and how far it is from training on everything."""
        return sentence(self.rows, self.choices)

    def save_plot(self, path: PathLike) -> None:
        """Draw accuracy against images per class in `path`, a .png, .pdf or .svg."""
        from shiftplug._reports.plots import save_comparison_plot  # slow to import

        save_comparison_plot(self.rows, self.title, self.verdict, path)

    def __str__(self) -> str:
        return f"{printable(self.title)}\n\n{as_text(comparison_table(self))}\n\n{printable(self.verdict)}"


def comparison_table(found: SetComparison) -> Table:
    whole, lines = row_of(found.rows, FULL_DATA, None), []
    for row in found.rows:
        spread = ("", "") if row["std"] is None else (f"{row['std']:.1f}", f"{row['sets']} {row['over']}")
        gap = "" if row is whole else f"{row['accuracy'] - whole['accuracy']:+z.1f}"
        seconds = "" if row["seconds"] is None else f"{row['seconds']:,.0f}"
        name = "all the data" if row is whole else row["provider"]
        lines.append([name, row["ipc"] or "", f"{row['images']:,}", f"{row['accuracy']:.1f}", *spread, gap, seconds])
    header = ["set", "ipc", "images", "accuracy", "sd", "over", "vs all", "seconds to make"]
    return table("Test accuracy (%)", header, lines)


def sections(found: SetComparison) -> dict[str, list[dict[str, Any]]]:
    """Those of a results file."""
    summary = {"title": found.title, "rows": found.rows, "choices": found.choices, "verdict": found.verdict}
    return {"compare": [summary], "score": list(map(asdict, found.scores))}


def paired_difference(ours: ArrayLike, theirs: ArrayLike) -> tuple[float, float]:
    """The difference in accuracy and its 95% margin, in points. Each has every image's mean correctness.

    It is the t-test on each image's difference, with one win added for each side. Without those, a few images that
    all fall one way would have no variance, and would pass for proof.
    """
    from scipy.stats import t  # slow to import

    differences = np.asarray(ours, float) - np.asarray(theirs, float)
    count, padded = len(differences), np.append(differences, [1, -1])
    noise = t.ppf(0.975, max(count - 1, 1)) * padded.std() * np.sqrt(count + 2)  # of the differences' sum
    return float(100 * differences.mean()), float(100 * noise / count)


def choose(ipc: int, right: Mapping[str, ArrayLike], condensed: str) -> Choice:
    """`right` has each provider's mean correctness on every image. Of equal picks, the first is the cheaper."""
    picks = [name for name in right if name != condensed]
    cheaper = max(picks, key=lambda name: round(float(np.asarray(right[name], float).mean()), 6))
    difference, margin = paired_difference(right[condensed], right[cheaper])
    use = condensed if difference > margin else cheaper
    return Choice(ipc=ipc, use=use, condensed=condensed, cheaper=cheaper, difference=difference, margin=margin)


def sentence(rows: list[SetRow], choices: list[Choice]) -> str:
    whole = row_of(rows, FULL_DATA, None)
    advice = [f"{choice['use']} at ipc {choice['ipc']} ({_reason(choice)})" for choice in choices]
    gaps = [round(whole["accuracy"] - row_of(rows, each["use"], each["ipc"])["accuracy"], 1) for each in choices]
    if min(gaps) > 0:
        distance = f"{in_words([f'{gap:.1f}' for gap in gaps])} points higher"
    else:
        distance = in_words([f"{abs(gap):.1f} points {'lower' if gap < 0 else 'higher'}" for gap in gaps])
    return f"Use {in_words(advice)}; training on all {whole['images']:,} images scores {distance}."


def _reason(choice: Choice) -> str:
    if abs(choice["difference"]) < min(0.05, choice["margin"]):
        return f"{choice['condensed']} scores the same"
    size, beyond = f"{abs(choice['difference']):.1f} points", abs(choice["difference"]) > choice["margin"]
    noise = f"{'beyond' if beyond else 'within'} the test set's noise of {choice['margin']:.1f}"
    if choice["use"] == choice["condensed"]:
        return f"{size} above {choice['cheaper']}, {noise}"
    return f"{choice['condensed']} is {size} {'below' if choice['difference'] < 0 else 'above'} it, {noise}"
