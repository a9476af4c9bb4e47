"""How vdp-plus tells domains apart, with no model."""

import io

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision.transforms.v2.functional import pil_to_tensor, to_pil_image

import shiftplug
from plugin_vdp._plus.memory import Memory
from plugin_vdp._plus.router import Batch, known_domains, route
from plugin_vdp._plus.routing.group import Group
from plugin_vdp._plus.routing.mixture import NO_DOMAIN
from plugin_vdp._plus.routing.repeats import Scenes
from plugin_vdp._plus.routing.signature import signatures_of, usual_deviations
from support import Net, assert_same, scenes

NONE = torch.empty(0)


def group_of(signatures, images=0):
    arrivals = torch.arange(len(signatures))
    return Group(arrivals, signatures, arrivals[len(arrivals) - images :].float().view(-1, 1, 1, 1))


def draws(count, seed=0):
    return torch.randn(count, 26, generator=torch.Generator().manual_seed(seed))


def played(batches, memory=None):
    memory, numbers = memory or Memory.empty(torch.zeros(40)), []
    for images in batches:
        memory, found = route(memory, Batch.of(images, signatures_of(images), memory), 1.5)
        memory = memory.bounded(32, lambda domain: 16)
        numbers.append(found)
    return memory, torch.cat(numbers)


@given(st.sampled_from([1, 2, 3, 4]), st.integers(1, 20), st.integers(1, 20))
def test_a_signature_is_finite_and_of_one_image_alone(channels, height, width):
    images = torch.rand(3, channels, height, width)
    found = signatures_of(images)
    assert found.isfinite().all()
    assert found.shape[1:] == usual_deviations(found.shape[1], found.device).shape
    torch.testing.assert_close(signatures_of(images[1:2]), found[1:2], atol=1e-3, rtol=0)


def test_the_last_feature_finds_jpeg_blocks():
    image, file = scenes(1, side=64)[0], io.BytesIO()
    to_pil_image(image[0]).save(file, "JPEG", quality=10)
    clean, blocky = signatures_of(torch.cat([image, pil_to_tensor(Image.open(file))[None] / 255]))[:, -1]
    assert abs(clean) < 0.1 < 1 < blocky


def test_the_frames_of_a_scene_count_once_even_when_cameras_take_turns(monkeypatch):
    stills = scenes(3, side=34)[0]
    frames = torch.cat([stills[..., step % 3 :, step // 3 :][..., :32, :32] for step in range(6)])
    frames += 0.02 * torch.randn_like(frames)
    signatures = signatures_of(frames)
    for chunk in (256, 4):
        monkeypatch.setattr("plugin_vdp._plus.routing.repeats._CHUNK", chunk)
        _, found, began = Scenes(NONE, NONE).matched(frames, signatures)
        assert began.tolist() == [True] * 3 + [False] * 15
        assert_same(found, signatures[:3].repeat(6, 1))


def test_the_same_scene_in_another_light_is_no_repeat():
    frames = scenes(1)[0] * torch.tensor([1, 0.2]).view(2, 1, 1, 1)
    assert Scenes(NONE, NONE).matched(frames, signatures_of(frames))[2].all()


@given(st.lists(st.booleans(), min_size=6, max_size=6), st.integers(0, 6), st.integers(0, 9))
def test_a_groups_images_stay_those_of_its_last_members(chosen, held, trimmed):
    group = group_of(draws(6), held)
    for part in (group[torch.tensor(chosen)], group + group[torch.tensor(chosen)], group.trimmed(trimmed)):
        assert part.images.flatten().tolist() == part.arrivals[len(part) - len(part.images) :].tolist()


def test_a_long_group_keeps_its_first_and_last_members():
    assert group_of(draws(500)).trimmed(0).arrivals.tolist() == [*range(256), *range(372, 500)]


@pytest.mark.parametrize("count", [32, 64, 384])
def test_one_gaussian_is_not_split_and_two_are(count):
    for seed in range(5):
        signatures = draws(count, seed)
        assert group_of(signatures).split() is None
        signatures[: count * 3 // 8, :3] += 8
        assert group_of(signatures).split().tolist() == (torch.arange(count) < count * 3 // 8).tolist()


def test_a_change_is_told_from_sampling():
    signatures = draws(200)
    assert group_of(signatures).change(8, 0.5) is None
    signatures[-32:, 4] += 3
    assert group_of(signatures).change(8, 1.5).sum() == 32
    assert group_of(signatures).change(8, 4) is None


def test_a_batch_that_mixes_cameras_is_sorted_at_once():
    clean = scenes(96)[0]
    cameras = clean[:32], 0.1 * clean[32:64] + 0.8, F.dropout(clean[64:], 0.3) * 0.7
    memory, numbers = played([torch.stack(cameras, dim=1).flatten(0, 1)])
    assert sorted(numbers.view(32, 3).unique(dim=0).flatten().tolist()) == [1, 2, 3]
    assert memory.shifts == 0


def test_a_slow_drift_becomes_a_new_domain():
    memory, numbers = played((scenes(1500)[0] * torch.linspace(1, 0.3, 1500).view(-1, 1, 1, 1)).split(50))
    assert numbers[0] != numbers[-1]
    assert 1 <= memory.shifts <= 8


def test_an_odd_image_is_no_shift_and_is_forgotten():
    memory, _ = played([scenes(64)[0]])
    odd = torch.rand(1, 3, 16, 16)
    assert known_domains(memory, odd).tolist() == [NO_DOMAIN]
    memory, numbers = played([odd, scenes(64, seed=1)[0]], memory)
    assert numbers[0] > 1
    assert (numbers[1:].mode().values, memory.shifts, len(memory.domains)) == (1, 0, 1)


def test_the_images_that_domains_hold_are_bounded_in_all(monkeypatch):
    monkeypatch.setattr("plugin_vdp._plus.memory._MAX_HELD_VALUES", 100)
    memory, _ = played([scenes(32)[0], 0.1 * scenes(32)[0]])
    assert [len(domain.members.images) for domain in memory.domains] == [16, 0]


def test_a_still_cameras_day_keeps_its_frames_once_frozen_at_night():
    method, frames = shiftplug.adapt("vdp-plus", Net(), without="guard"), shot_of([1] * 8 + [0.3] * 8)
    method(frames)
    router = method.freeze(prompt_only=True).module.filters[0].router
    assert router(frames).tolist() == [1] * 8 + [0] * 8  # the latest domain is first


def shot_of(gains):
    """One scene before a still camera, with the sensor's noise."""
    scene = scenes(1, side=32, seed=3)[0]
    return (torch.tensor(gains).view(-1, 1, 1, 1) * scene + 0.002 * torch.randn(len(gains), 3, 32, 32)).clamp(0, 1)


@pytest.mark.parametrize("size", [1, 16])
@pytest.mark.parametrize(
    ("gains", "shifts_by"),
    [
        ([1] * 20 + [0.3] * 20 + [1] * 20, [22, 42]),
        ([1] * 20 + torch.linspace(1, 0.3, 20).tolist() + [0.3] * 20, [42]),
        ([1] * 20 + [0.3] + [1] * 20 + [0.85] * 19, []),
    ],
    ids=["night and day", "dusk", "a flicker, and a cloud"],
)
def test_a_change_of_light_within_a_shot_is_one_shift(gains, shifts_by, size):
    method, found = shiftplug.adapt("vdp-plus", Net()), []
    for start, frames in zip(range(0, 60, size), shot_of(gains).split(size), strict=True):
        method(frames)
        found += [start] * (method.inspect(frames)["shifts"] - len(found))
    assert (len(found), method.inspect(frames)["domains"]) == (len(shifts_by), 1 + bool(shifts_by))
    assert all(20 - size < at <= latest for at, latest in zip(found, shifts_by, strict=True))
