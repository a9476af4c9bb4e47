"""The scoring of each task."""

from importlib.util import find_spec

from shiftplug._adaptation.evaluation.metrics.boxes import BoxScoring
from shiftplug._adaptation.evaluation.metrics.masks import MaskScoring
from shiftplug._adaptation.evaluation.metrics.scoring import ClassMap, Scoring, target_of
from shiftplug._adaptation.evaluation.segments import StreamDomain
from shiftplug._core.errors import ShiftplugError
from shiftplug._models.tasks.choice import DETECTION, SEGMENTATION
from shiftplug._models.tasks.task import Task

SCORINGS: dict[Task, type[Scoring]] = {SEGMENTATION: MaskScoring, DETECTION: BoxScoring}


def require_packages(task: Task) -> None:
    if missing := [name for name in SCORINGS[task].packages if find_spec(name) is None]:
        raise ShiftplugError(f'scoring {task.name} needs {" and ".join(missing)}; pip install "shiftplug[metrics]"')


def require_targets(task: Task, domain: StreamDomain) -> None:
    scoring = SCORINGS[task](ClassMap({}, {}))
    if not any(scoring.is_labelled(target_of(domain.data, row)) for row in domain.rows.tolist()):
        raise ShiftplugError(f"the frames to play of {domain.name!r} have no {scoring.unit}, so nothing can be scored")
