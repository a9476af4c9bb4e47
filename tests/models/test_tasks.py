"""Recognising a task, reading its output, and what a method then returns."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torchvision.ops import box_iou

import shiftplug
from dense_nets import as_torchvision, as_transformers, boxes_of, detector, scenes, segmenter
from shiftplug import ShiftplugError
from shiftplug._models.tasks import CLASSIFICATION, DETECTION, SEGMENTATION

IMAGES, MASKS = scenes(2)


@pytest.mark.parametrize("wrap", [None, as_torchvision, as_transformers, lambda logits: (logits, logits * 0)])
@pytest.mark.parametrize("stride", [1, 4])
def test_a_map_is_read_in_any_wrapping_at_its_own_resolution(wrap, stride):
    method = shiftplug.adapt("source", segmenter(wrap=wrap, stride=stride))
    assert method(IMAGES[:1]).equal(segmenter(stride=stride)(IMAGES[:1]))
    assert method.model.task == SEGMENTATION


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("wrap", [torch.sigmoid, lambda logits: logits.sigmoid().squeeze(1)])
def test_one_sigmoid_is_two_classes_inside_and_itself_outside(wrap, count):
    method = shiftplug.adapt("source", segmenter(1, wrap=wrap))
    output = method(IMAGES[:count])
    assert output.allclose(segmenter(1)(IMAGES[:count]).sigmoid(), atol=1e-5)
    assert (SEGMENTATION.predictions(method.model(IMAGES)) == (MASKS > 0)).float().mean() > 0.95


def test_a_stated_task_overrides_the_output_and_leaves_the_model_alone():
    network = segmenter(1, stride=2, wrap=lambda logits: logits[:, 0])
    with pytest.raises(ShiftplugError, match=r"not shape \(2, 16, 24\); if that is a map, give the task segmentation"):
        shiftplug.adapt("source", network)(IMAGES)
    assert shiftplug.adapt("source", network, task="segmentation")(IMAGES).shape == (2, 1, 16, 24)
    with pytest.raises(ShiftplugError, match="a detector must return"):
        shiftplug.adapt("source", network, task="detection")(IMAGES)
    with pytest.raises(ShiftplugError, match="no task 'depth'; choose among classification, segmentation, detection"):
        shiftplug.adapt("source", network, task="depth")


def test_a_map_of_one_pixel_is_a_classifier():
    network = nn.Sequential(segmenter(), nn.AdaptiveAvgPool2d(1))
    assert shiftplug.adapt("source", network)(IMAGES).equal(network(IMAGES).flatten(1))


@pytest.mark.parametrize("queries", [False, True])
def test_boxes_come_in_pixels_from_either_kind_of_detector(queries):
    for found, mask in zip(shiftplug.adapt("source", detector(queries))(IMAGES), MASKS, strict=True):
        assert found["labels"].tolist() == [1, 2]
        assert box_iou(found["boxes"], boxes_of(mask)["boxes"]).diagonal().min() > 0.8


def test_queries_without_a_class_for_no_object_are_scored_by_sigmoid():
    network = nn.Identity()
    network.config = SimpleNamespace(num_labels=2)
    boxes = torch.tensor([[[0.5, 0.5, 0.5, 0.25], [0.25, 0.25, 0.5, 0.5]]])
    output = {"logits": torch.tensor([[[-9.0, -8], [0, math.log(3)]]]), "pred_boxes": boxes}
    (found,) = DETECTION.read(output, IMAGES[:1], network)
    assert found["scores"].tolist() == pytest.approx([0.75, 0.5])
    assert found["labels"].tolist() == [1, 0]
    assert found["boxes"].tolist() == [[0, 0, 24, 16]] * 2


def test_the_masks_of_queries_are_summed_by_class():
    classes = torch.tensor([[[0.5, 0.25, 0.25], [0.1, 0.8, 0.1]]]).log()
    output = SimpleNamespace(class_queries_logits=classes, masks_queries_logits=torch.zeros(1, 2, 2, 2))
    assert SEGMENTATION.read(output, IMAGES[:1], nn.Identity()).exp()[0, :, 0, 0].tolist() == pytest.approx(
        [0.3, 0.525], abs=1e-5
    )


def test_uncertainty_by_hand():
    even, sure = [0.0, 0.0], [0.0, -math.inf]
    assert CLASSIFICATION.uncertainty(torch.tensor([even, sure])).tolist() == pytest.approx([math.log(2), 0])
    assert SEGMENTATION.uncertainty(torch.tensor([even, sure]).T[None, :, None]) == pytest.approx(math.log(2) / 2)
    found = [{"scores": torch.tensor([1.0, 0.5])}, {"scores": torch.empty(0)}]
    assert DETECTION.uncertainty(found).tolist() == pytest.approx([math.log(2) / 3, math.log(2)], abs=1e-4)


def test_a_flip_moves_masks_and_boxes():
    assert SEGMENTATION.flipped(torch.tensor([[[[1.0, 2]]]]), 2).flatten().tolist() == [2, 1]
    (found,) = DETECTION.flipped([{"boxes": torch.tensor([[1.0, 2, 4, 8]])}], 10)
    assert found["boxes"].tolist() == [[6, 2, 9, 8]]


def test_a_method_serves_only_the_tasks_that_it_declares():
    class Plain(shiftplug.Method):
        pass

    class Dense(shiftplug.Method, tasks=("segmentation",)):
        pass

    with pytest.raises(ShiftplugError, match="Plain serves classification, and this model's task is segmentation"):
        Plain(segmenter())(IMAGES)
    with pytest.raises(ShiftplugError, match="Dense serves segmentation, and this model's task is detection"):
        Dense(detector())(IMAGES)
    assert Dense(segmenter())(IMAGES).shape == (2, 3, 32, 48)


def test_a_method_may_put_its_own_head_on_a_model_that_gives_maps():
    class Pooled(shiftplug.Method):
        def classify(self, images):
            return self.model.network(images).mean((2, 3))

    assert Pooled(segmenter())(IMAGES).equal(segmenter()(IMAGES).mean((2, 3)))


def test_a_masked_class_never_wins_a_resized_map():
    logits = torch.tensor([-math.inf, 1.0]).view(1, 2, 1, 1).expand(1, 2, 2, 2)
    assert SEGMENTATION.predictions(logits, (4, 4)).unique().tolist() == [1]
