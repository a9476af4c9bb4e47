"""`shiftplug.predict`"""

import copy
import itertools
from pathlib import Path

import pytest
import torch
from torch import nn

import shiftplug
from shiftplug import ShiftplugError
from support import METHODS, Net, drifting, scenes, taught
from videos import camera

pytestmark = pytest.mark.usefixtures("here")


def column(rows, name):
    return [row[name] for row in rows]


@pytest.mark.parametrize("name", [name for name in METHODS if name != "tint"])
def test_labels_are_the_methods_and_source_labels_the_untouched_models(name):
    model, domains = drifting(16)
    images = domains["dim"][0]
    method = taught(shiftplug.adapt(name, model, **{"lr": 0.1} if name == "tent" else {}), domains["noisy"][0])
    method(domains["noisy"][0])  # so its own copy of the model has changed
    twin = copy.deepcopy(method)
    rows = list(shiftplug.predict(method, images, batch_size=8, report="drift.html"))
    confidences, labels = torch.cat([twin(batch) for batch in images.split(8)]).softmax(1).max(1)
    assert list(rows[0]) == ["file", "frame", "label", "class", "confidence", "source_label", "domain", "time"]
    assert column(rows, "label") == labels.tolist()
    assert column(rows, "confidence") == pytest.approx(confidences.tolist(), abs=1e-4)
    assert column(rows, "source_label") == model(images).argmax(1).tolist()
    assert any(column(rows, "domain")) == (name == "vdp-plus")
    assert f"<b>{name}</b>" in Path("drift.html").read_text()


def test_source_makes_one_pass_over_each_frame(model):
    seen = []
    model.register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
    list(shiftplug.predict(shiftplug.adapt("source", model), scenes(14)[0], batch_size=7))
    assert seen.count(7) == 2


def test_a_method_that_rebuilt_its_model_needs_the_untouched_one(model):
    class Rebuilt(shiftplug.Method):
        def __init__(self, model):
            super().__init__(model)
            self.model.network[1] = nn.GroupNorm(1, 8)

    images = scenes(4)[0]
    with pytest.raises(ShiftplugError, match="give it as model="):
        shiftplug.predict(Rebuilt(model), images)
    with pytest.raises(ShiftplugError, match="other weights"):
        shiftplug.predict(Rebuilt(model), images, model=Net())
    rows = shiftplug.predict(Rebuilt(model), images, model=model)
    assert column(rows, "source_label") == model(images).argmax(1).tolist()


@pytest.mark.parametrize("name", ["source", "tent"])
@pytest.mark.parametrize(("outputs", "ending"), [(1, nn.Identity()), (1, nn.Sigmoid()), (3, nn.Softmax(1))])
def test_binary_and_softmax_models_give_true_probabilities(name, outputs, ending):
    plain, images = Net(classes=outputs).eval(), scenes(8)[0]
    logits = shiftplug.adapt(name, plain)(images)
    chances = logits.softmax(1) if outputs > 1 else torch.cat([1 - logits.sigmoid(), logits.sigmoid()], 1)
    rows = list(shiftplug.predict(shiftplug.adapt(name, nn.Sequential(plain, ending)), images))
    assert column(rows, "label") == chances.argmax(1).tolist()
    assert column(rows, "confidence") == pytest.approx(chances.amax(1).tolist(), abs=1e-4)


def test_an_endless_camera_is_read_no_further_than_needed_and_is_reported_on(model):
    taken = itertools.count()
    frames = (torch.rand(3, 8, 8) for _ in taken)
    for row in shiftplug.predict(shiftplug.adapt("norm", model), frames, batch_size=2, report="drift.html"):
        if row["frame"] == 4:
            break
    assert next(taken) == 6
    assert "6 frames" in Path("drift.html").read_text()
    assert len(list(shiftplug.predict(shiftplug.adapt("norm", model), frames, limit=5))) == 5


def test_a_camera_on_one_scene_is_refused_to_batch_statistics_unless_the_caller_insists(model):
    method = shiftplug.adapt("tent", model)
    with pytest.raises(ShiftplugError, match="tent needs shuffled batches"):
        list(shiftplug.predict(method, iter(camera(8))))
    assert method.batches == 0
    assert len(list(shiftplug.predict(method, iter(camera(8)), allow_ordered=True))) == 8


def test_a_broken_camera_does_not_fill_the_log(model):
    with pytest.warns(UserWarning, match="skipped") as caught:
        assert list(shiftplug.predict(shiftplug.adapt("source", model), [None] * 50)) == []
    assert (len(caught), str(caught[-1].message)) == (21, "skipped 50 unreadable frames in all")


def test_bad_input_is_refused_before_the_loop(model):
    method = shiftplug.adapt("source", model)
    for given, keywords, why in [
        ((model, []), {}, "takes a method"),
        ((method, "absent"), {}, "does not exist"),
        ((method, []), {"batch_size": 0}, "batch size"),
        ((method, []), {"report": "."}, "is a folder"),
        ((method, []), {"report": "cam.mp4"}, "end cam.mp4 in .html"),
    ]:
        with pytest.raises(ShiftplugError, match=why):
            shiftplug.predict(*given, **keywords)
