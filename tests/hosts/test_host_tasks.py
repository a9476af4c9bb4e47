"""Hosts that are made for classifiers refuse the other tasks, and the others score them as `evaluate` does."""

import pytest
import torch
from shiftplug.hosts._dense_metrics import BoxMetric

from dense_nets import scenes, segmenter
from shiftplug import ShiftplugError, adapt, load_model
from shiftplug.hosts._shared import require_classifier


def test_a_task_is_refused_once_it_is_stated_or_seen(model):
    require_classifier(adapt("source", model, task="classification"), "the host")
    with pytest.raises(ShiftplugError, match="the host is for classifiers, and this model's task is detection"):
        require_classifier(load_model("dense_nets:detector", task="detection"), "the host")
    method = adapt("source", segmenter())
    method(scenes(1)[0])
    with pytest.raises(ShiftplugError, match="task is segmentation"):
        require_classifier(method, "the host")


def test_the_boxes_that_a_host_logs_are_scored_at_cocos_own_recalls():
    """Six of ten objects reach 61 of its 101 recalls. In float32, 0.6 would fall short of the last."""
    boxes, labels = torch.tensor([[20.0 * i, 0, 20 * i + 10, 10] for i in range(10)]), torch.ones(10).long()
    found = [{"boxes": boxes[:6], "scores": torch.linspace(0.9, 0.5, 6), "labels": labels[:6]}]
    metric = BoxMetric(found)
    metric.update(found, [{"boxes": boxes, "labels": labels}])
    assert metric.percent() == pytest.approx(100 * 61 / 101)
