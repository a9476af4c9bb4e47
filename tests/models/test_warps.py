"""A warp of the image moves each task's output with it."""

import math

import pytest
import torch
from torch import nn

from dense_nets import boxes_of, scenes
from shiftplug._models.tasks import CLASSIFICATION, DETECTION, SEGMENTATION
from shiftplug.toolkit import Warp, cotta_augment, cotta_view

QUARTER_RIGHT = Warp(torch.tensor([[1, 0, -0.5], [0, 1, 0]]))


def drawn(seed, images):
    return cotta_view(images, torch.Generator().manual_seed(seed))


def test_a_map_by_hand():
    logits = torch.tensor([[1.0, 2, 3, 4], [-math.inf] * 4]).view(1, 2, 1, 4)
    moved, known = SEGMENTATION.warped(logits, QUARTER_RIGHT, (2, 8))  # a map at half the image's size
    assert (moved[0, 0].tolist(), known.tolist()) == ([[1, 1, 2, 3]], [[[False, True, True, True]]])
    assert moved.softmax(1)[0, 1].tolist() == [[0] * 4]
    back, known = SEGMENTATION.warped(moved, QUARTER_RIGHT.inverse(), (2, 8))
    assert back[:, 0][known].tolist() == [1, 2, 3]


def test_boxes_and_classes_by_hand():
    boxes = torch.tensor([[0.0, 1, 2, 3], [7, 0, 8, 4], [5, 0, 8, 2]])
    found = [{"boxes": boxes, "scores": torch.tensor([0.5, 0.25, 1]), "labels": torch.tensor([4, 5, 6])}]
    (moved,), known = DETECTION.warped(found, QUARTER_RIGHT, (4, 8))
    assert {key: value.tolist() for key, value in moved.items()} == {
        "boxes": [[2, 1, 4, 3], [7, 0, 8, 2]],
        "scores": [0.5, 1],
        "labels": [4, 6],
    }
    assert known.tolist() == [True]
    torch.testing.assert_close(DETECTION.warped(found, Warp.mirror(), (4, 8))[0], DETECTION.flipped(found, 8))
    nothing = [{key: value[:0] for key, value in found[0].items()}]
    assert DETECTION.warped(nothing, QUARTER_RIGHT, (4, 8))[0][0]["boxes"].shape == (0, 4)
    same, known = CLASSIFICATION.warped(boxes, QUARTER_RIGHT, (4, 8))
    assert (same is boxes, known.tolist()) == (True, [True] * 3)


@pytest.mark.parametrize("seed", range(4))
def test_an_equivariant_network_gives_the_warped_output(seed):
    images, network = scenes(2, seed=seed)[0], nn.Conv2d(3, 4, 1)
    warp = drawn(seed, images)[1]
    moved, known = SEGMENTATION.warped(network(images), warp, images.shape[2:])
    torch.testing.assert_close(moved, network(warp(images)), atol=1e-5, rtol=0)
    assert 0.5 < known.float().mean() < 1


@pytest.mark.parametrize("seed", range(6))
def test_cottas_view_tells_how_it_moved_masks_and_boxes(seed):
    mask = nn.functional.pad(scenes(1, (48, 64), seed)[1], (16,) * 4)
    images = (mask == 1).float()[:, None].repeat(1, 3, 1, 1)
    view, warp = drawn(seed, images)
    assert view.equal(cotta_augment(images, torch.Generator().manual_seed(seed)))
    bright = view[0, 0] > (view.min() + view.max()) / 2
    assert (bright != (SEGMENTATION.warped(images, warp, mask.shape[1:])[0][0, 0] > 0.5)).sum() < 0.05 * bright.sum()
    found = [boxes_of(mask[0]) | {"scores": torch.ones(2)}]
    moved = DETECTION.warped(found, warp, mask.shape[1:])[0][0]["boxes"][0]
    torch.testing.assert_close(moved, boxes_of(2 - bright.long())["boxes"][0], atol=1.6, rtol=0)
