"""`shiftplug.pick`: which frames it gives, and what that costs."""

import math
import warnings

import pytest
import torch
from torch import nn

import shiftplug
from dense_nets import detector, segmenter
from dense_nets import scenes as dense_scenes
from shiftplug import ShiftplugError
from shiftplug._adaptation.labelling import pick as picking
from support import Net, assert_same, random_state, scenes
from videos import write_video


def means():
    """Its features are an image's mean colour."""
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))


def noisy(images, noise):
    return (images + noise * torch.randn(images.shape)).clamp(0, 1)


def still(count, side=64):
    return scenes(1, side=side)[0].repeat(count, 1, 1, 1)


def test_it_gives_the_middle_frame_of_each_group():
    colours = [[0.9, 0.1 * n, 0] for n in (0, 1, 2)] + [[0, 0.1 * n, 0.9] for n in (0, 1, 2, 3, 4)]
    rows = shiftplug.pick(means(), torch.tensor(colours)[..., None, None].expand(-1, -1, 4, 4), count=2)
    assert (rows.tolist(), rows.dtype) == ([5, 1], torch.int64)


def test_every_form_of_the_frames_gives_the_same_rows_and_nothing_changes(device):
    images, labels = scenes(40)
    model = Net().to(device).train()
    before, state = {key: value.clone() for key, value in model.state_dict().items()}, random_state()
    rows = shiftplug.pick(model, images, 5, 1)
    for frames in ((images, labels), iter(images), zip(images.split(7), labels.split(7), strict=True)):
        assert_same(shiftplug.pick(model, frames, 5, 1), rows)
    assert_same(shiftplug.pick(shiftplug.adapt("source", model), images, 5, 1), rows)
    assert_same(model.state_dict(), before)
    assert model.training
    assert random_state() == state


@pytest.mark.parametrize(("side", "noise", "light"), [(16, 0.02, 1), (32, 0.1, 1), (96, 0.05, 1), (64, 0.01, 0.1)])
def test_a_static_camera_gives_one_frame_of_each_scene(model, side, noise, light):
    frames = noisy(light * scenes(3, side=side)[0].repeat_interleave(torch.tensor([150, 48, 2]), dim=0), noise)
    with pytest.warns(UserWarning, match="picked 3 of the 8 frames"):
        rows = shiftplug.pick(model, frames, count=8)
    assert torch.bucketize(rows.sort().values, torch.tensor([149, 197])).tolist() == [0, 1, 2]


def test_a_small_object_before_a_fixed_camera_makes_a_frame_distinct(model):
    frames = still(140, side=128)
    for number, frame in enumerate(frames[100:]):
        frame[:, 16 * (number // 8) + 3 :, 16 * (number % 8) + 1 :][:, :5, :5] = 1
    rows = shiftplug.pick(model, noisy(frames, 0.02), count=32)
    assert (len(rows.unique()), int((rows < 100).sum())) in [(32, 0), (32, 1)]


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 2, 9), (3, 8, 8), (3, 100, 70)])
def test_random_pixels_are_content(shape):
    assert len(shiftplug.pick(Net(shape[0]), torch.rand(12, *shape), count=6).unique()) == 6


def test_a_long_stream_is_sampled_evenly_and_most_of_it_needs_no_pass(monkeypatch):
    monkeypatch.setattr(picking, "RESERVOIR", 20)
    model, passed = means(), []
    model.register_forward_pre_hook(lambda _, inputs: passed.append(len(inputs[0])))
    rows = shiftplug.pick(model, torch.rand(2000, 3, 4, 4).split(100), count=20)
    assert sum(passed) < 2 * 20 * (1 + math.log(2000 / 20))
    assert set((rows // 500).tolist()) == {0, 1, 2, 3}
    assert len(shiftplug.pick(model, iter(lambda: torch.rand(3, 4, 4), None), count=2, limit=30)) == 2


def test_an_unreadable_frame_keeps_its_index(model):
    images = scenes(3)[0]
    with pytest.warns(UserWarning, match="skipped"):
        rows = shiftplug.pick(model, [None, images[0], images[0] * math.nan, images[1], None, images[2]], count=3)
    assert sorted(rows.tolist()) == [1, 3, 5]


def test_the_frames_after_a_damaged_stretch_of_video_keep_their_numbers(model, tmp_path):
    content = bytearray(write_video(tmp_path / "a.mkv", scenes(60, side=32)[0]).read_bytes())
    middle, length = len(content) // 2, len(content) // 8
    content[middle : middle + length] = bytes(length)
    (tmp_path / "a.mkv").write_bytes(content)
    with warnings.catch_warnings(action="ignore"):
        numbers = [row["frame"] for row in shiftplug.predict(shiftplug.adapt("source", model), tmp_path / "a.mkv")]
        rows = shiftplug.pick(model, tmp_path / "a.mkv", count=60)
    assert (sorted(rows.tolist()), numbers[-1], len(numbers) < 58) == (numbers, 59, True)


def test_a_binary_black_box_is_covered_from_one_end_of_its_logit_to_the_other():
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(2), nn.Conv1d(1, 1, 1), nn.Flatten())
    model[2].load_state_dict({"weight": torch.tensor([[[8.0]]]), "bias": torch.tensor([0.0])})
    greys = torch.tensor([0.1, 0.12, 0.14, 0.5, 0.52, 0.54, 0.9, 0.92, 0.94]).view(-1, 1, 1, 1).expand(-1, 1, 4, 4)
    assert sorted(shiftplug.pick(model, greys, count=3).tolist()) == [1, 4, 7]


@pytest.mark.parametrize("build", [segmenter, detector])
def test_masks_and_boxes_tell_frames_apart(build):
    assert len(shiftplug.pick(build(), dense_scenes(10)[0], count=4).unique()) == 4


def test_boxes_are_pooled_by_class_and_by_place():
    boxes = torch.tensor([[0.0, 0, 10, 10], [60, 20, 80, 30]])
    pooled = picking._pooled_boxes(
        {"boxes": boxes, "scores": torch.tensor([0.36, 0.64]), "labels": torch.tensor([2, 2])}, 40, 80
    )
    assert {at: round(float(pooled[at]), 4) for at in pooled.nonzero()[:, 0].tolist()} == {2: 1, 128: 0.6, 139: 0.8}


@pytest.mark.parametrize(
    ("frames", "count", "message"), [([], 2, "no frame that can be read"), (still(2), 0, "count"), (3, 2, "iterable")]
)
def test_bad_input_is_refused(model, frames, count, message):
    with pytest.raises(ShiftplugError, match=message):
        shiftplug.pick(model, frames, count)
