"""Freezing segmenters and detectors, and the checks of their masks and boxes."""

from pathlib import Path

import pytest
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close

import shiftplug
from dense_nets import detector, scenes, segmenter
from settled import Settled
from shiftplug import ShiftplugError
from shiftplug._adaptation.freezing import job
from shiftplug._adaptation.freezing.export import OneFrameDetector
from shiftplug._adaptation.freezing.job import write_frozen
from shiftplug._adaptation.method import served_tasks
from shiftplug._core.plugins.registry import registry
from support import FIXTURES, METHODS, taught
from videos import as_arrays

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:.*can run code")

IMAGES = 0.6 * scenes(3)[0]
NETS = """
import dense_nets, torch, torchvision
binary = lambda: dense_nets.segmenter(1, stride=2, wrap=torch.sigmoid)
queries = lambda: dense_nets.detector(queries=True)
def ssd():
    network = dense_nets.detector()
    network.transform = torchvision.models.detection.transform.GeneralizedRCNNTransform(8, 8, [0], [1])
    return network
"""


def adapted(name, spec):
    Path("nets.py").write_text(NETS)
    method = shiftplug.adapt(name, shiftplug.load_model(spec))
    method(IMAGES)
    method.save("a.state")
    return method.freeze()


SERVED = [
    (name, task)
    for name in METHODS
    if name != "tint"
    for task in served_tasks(registry().select("method", name).load())
    if task != "classification"
]


@pytest.mark.parametrize(("name", "task"), SERVED)
def test_the_module_predicts_each_frame_on_its_own_at_any_size(name, task):
    method = taught(shiftplug.adapt(name, segmenter() if task == "segmentation" else detector()), IMAGES)
    method(IMAGES)
    frozen, other = method.freeze(), scenes(2, (24, 64))[0]
    assert_close(frozen(IMAGES)[1:2], frozen(IMAGES[1:2]), atol=1e-3, rtol=1e-3)
    assert_close(frozen(other)[1:], frozen(other[1:]), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("name", "spec", "out", "printed"),
    [
        ("tent", "nets.py:binary", "a.onnx", "probabilities (N, 1, 16, 24)"),
        ("norm", "dense_nets:segmenter", "a.pt2", "logits (N, 3, 32, 48)"),
        ("source", "nets.py:queries", "a.onnx", "boxes (1, 2, 4)"),
        ("source", "dense_nets:detector", "a.pt2", "boxes (1, 2, 4)"),
    ],
)
def test_the_file_predicts_as_the_module_does(run, name, spec, out, printed):
    frozen = adapted(name, spec)
    Path("frames").mkdir()
    for number, size in enumerate([(24, 64), (40, 40)]):
        Image.fromarray(as_arrays(scenes(1, size)[0])[0]).save(f"frames/{number}.png")
    status, table, errors = run(f"freeze a.state --model {spec} --out {out} --data frames")
    assert (status, printed in table) == (0, True), errors
    model = shiftplug.load_model(out)
    assert_close(model(IMAGES), frozen(IMAGES), atol=1e-3, rtol=1e-3)
    assert (model.preprocessing.size, model.preprocessing.crop_mode) == ((32, 48), "squash")


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize("model", [segmenter, detector])
def test_a_refit_goes_into_the_file(model):
    method = Settled(model(), [(IMAGES, ()), (0.3 * IMAGES, {"refit"})])
    assert method.corrections[2].tensors
    choices = {"size": None, "data": None, "domain": None, "prompt_only": False, "note": print}
    assert write_frozen(method, Path("a.onnx"), **choices).difference < 1e-3


def test_an_onnx_segmenter_is_joined(run):
    torch.onnx.export(segmenter(stride=2), (IMAGES[:1],), "model.onnx", dynamo=False)
    frozen = adapted("source", "model.onnx")
    assert run("freeze a.state --model model.onnx --out a.onnx")[0] == 0
    assert_close(shiftplug.load_model("a.onnx")(IMAGES), frozen(IMAGES))


def test_a_torchvision_detector_is_refused_before_the_export(run):
    adapted("source", "nets.py:ssd")
    status, _, errors = run("freeze a.state --model nets.py:ssd --out a.onnx")
    assert (status, "use --prompt-only" in errors, "Exporting" in errors) == (1, True, False)


@pytest.mark.usefixtures("run")
def test_a_prompt_alone_is_written_for_a_detector_that_cannot_be():
    class Clipped(shiftplug.Method, tasks=("detection",)):
        def build_frozen(self, prompt_only=False):
            return nn.Hardtanh(0, 0.3) if prompt_only else self.model

    Path("nets.py").write_text(NETS)
    method = Clipped(shiftplug.load_model("nets.py:ssd"))
    method(IMAGES)
    write_frozen(method, Path("a.pt2"), size=None, data=None, domain=None, prompt_only=True, note=print)
    assert_close(torch.export.load("a.pt2").module()(IMAGES), IMAGES.clamp(0, 0.3))


def test_the_check_sees_other_masks_and_other_scores():
    logits = torch.zeros(2, 2, 50, 50)
    logits[:, 0] = 1e-4

    def with_other_pixels(count):
        other = logits.clone()
        other[0, 1, 0, :count] = 2e-4
        return job.mask_difference(lambda batch: other[: len(batch)], nn.Identity(), logits, "logits")

    assert with_other_pixels(2) == pytest.approx(2 / 2500)
    with pytest.raises(ShiftplugError, match=r"in 0\.12% of the pixels"):
        with_other_pixels(3)
    with pytest.raises(ShiftplugError, match=r"scores differ from the frozen module's by 0\.1 on average"):
        job.mask_difference(lambda batch: batch + 0.1, nn.Identity(), logits, "logits")


def test_the_check_lets_boxes_change_places_but_not_move():
    module = OneFrameDetector(detector())
    assert job.box_difference(lambda image: {k: v.flip(1) for k, v in module(image).items()}, module, IMAGES) == 0
    for key, step in (("boxes", 1), ("scores", 0.02), ("labels", 5)):
        with pytest.raises(ShiftplugError, match="boxes differ"):
            job.box_difference(lambda image, k=key, s=step: module(image) | {k: module(image)[k] + s}, module, IMAGES)


def test_version_2_files_open_whole():
    images = torch.tensor([0.0, 1.0]).expand(1, 1, 2, 2)
    masks, boxes = (shiftplug.load_model(FIXTURES / f"frozen-{name}-v2.onnx") for name in ("masks", "boxes"))
    assert (masks.task.name, masks.classes, boxes.task.name) == ("segmentation", ["dark", "light"], "detection")
    assert masks(images).argmax(1).tolist() == [[[0, 1], [0, 1]]]
    assert {key: value.tolist() for key, value in boxes(images)[0].items()} == {
        "boxes": [[0, 0, 2, 1]],
        "scores": [0.5],
        "labels": [1],
    }
