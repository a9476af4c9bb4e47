"""The plain records that every table and plot is drawn from."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

# Of a report. Classification's are written without them.
DENSE_FIELDS = ("task", "metrics", "mean_metrics", "class_metrics", "round_metrics")
# Of a score. One that was not compared with random images is written without them.
GAIN_FIELDS = ("random_accuracies", "gain")
# Keys of a score's protocol that the paper's has not, and what a table calls them
OWN_TRAINING = {"whitening": "whitening", "soft_labels": "soft labels", "schedule": "own rate", "amp": "bfloat16"}


@dataclass(frozen=True, kw_only=True)
class ReportFields:
    method: str
    mean_error: float
    errors: dict[str, float]  # by domain
    images: dict[str, int]
    seconds: float  # inside the method: reading the images is left out
    provenance: dict[str, Any]
    peak_memory_mb: float | None = None  # of tensors on a CUDA GPU; elsewhere, resident in the whole process
    round_errors: list[float] = field(default_factory=list)  # the mean error of each round
    batch_errors: list[float | None] = field(default_factory=list, repr=False)
    starts: list[list[Any]] = field(default_factory=list, repr=False)  # each segment's name and first batch
    shifts: list[int] | None = field(default=None, repr=False)  # the batches at which the method detected one
    median_batch_seconds: float | None = None
    p99_batch_seconds: float | None = None
    worst_batch_seconds: float | None = None
    batch_seconds: list[float] = field(default_factory=list, repr=False)
    block_errors: dict[str, list[float]] = field(default_factory=dict, repr=False)  # of each tenth of each domain
    versus_source: dict[str, dict[str, Any]] | None = field(default=None, repr=False)  # by domain
    calibration_errors: dict[str, float] = field(default_factory=dict, repr=False)  # by domain, as the next is
    log_losses: dict[str, float] = field(default_factory=dict, repr=False)
    forward_passes: float | None = None  # of the model, for each image
    backward_passes: float | None = None
    clean_errors: list[list[Any]] = field(default_factory=list, repr=False)  # each after a domain, and the first before
    task: str = "classification"
    metrics: dict[str, dict[str, float | None]] = field(default_factory=dict)  # errors are 100 less the first
    mean_metrics: dict[str, float | None] = field(default_factory=dict)
    class_metrics: dict[str, dict[str, dict[str, float | None]]] = field(default_factory=dict, repr=False)
    round_metrics: dict[str, list[dict[str, float | None]]] = field(default_factory=dict, repr=False)

    @property
    def measure(self) -> str:
        """The name of what is reported first."""
        return next(iter(self.metrics), "error")

    def shown(self, error: float) -> float:
        """An error as it is reported: as the first of `metrics`, if there are any."""
        return 100 - error if self.metrics else error

    @property
    def calibration_error(self) -> float | None:
        """The mean of `calibration_errors`."""
        return mean_of_known(self.calibration_errors.values())

    @property
    def log_loss(self) -> float | None:
        """The mean of `log_losses`."""
        return mean_of_known(self.log_losses.values())

    @property
    def forgetting(self) -> float | None:
        """The points by which the last of `clean_errors` is above the first."""
        return self.clean_errors[-1][1] - self.clean_errors[0][1] if self.clean_errors else None

    @property
    def seconds_per_batch(self) -> float | None:
        return self.seconds / len(self.batch_errors) if self.batch_errors else None


def all_alike(reports: Sequence[ReportFields]) -> bool:
    """Whether runs gave the same error on every domain. They are then one run repeated, with no spread."""
    return all(report.errors == reports[0].errors for report in reports)


def mean_of_known(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def batch_times(seconds: Sequence[float]) -> tuple[float | None, float | None, float | None]:
    """The median, the 99th percentile and the worst. Percentiles are interpolated linearly, as NumPy's are."""
    if not seconds:
        return None, None, None
    p99 = statistics.quantiles(seconds, n=100, method="inclusive")[-1] if len(seconds) > 1 else seconds[0]
    return round(statistics.median(seconds), 6), round(p99, 6), max(seconds)


@dataclass(frozen=True, kw_only=True)
class ScoreFields:
    arch: str
    accuracy: float  # the mean of `accuracies`
    std: float | None  # their sample standard deviation; None for one network
    accuracies: list[float]
    protocol: dict[str, Any]
    provenance: dict[str, Any]
    random_accuracies: list[float] = field(default_factory=list)  # of the same networks, trained on random images
    gain: float | None = None  # `accuracy` less their mean
