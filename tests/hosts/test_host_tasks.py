"""Hosts that are made for classifiers refuse the other tasks."""

import pytest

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
