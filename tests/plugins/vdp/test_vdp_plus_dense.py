"""`vdp-plus` in front of segmenters and detectors."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn
from torchvision.ops import FrozenBatchNorm2d, box_iou

import shiftplug
from dense_nets import as_torchvision, boxes_of, detector, scenes, segmenter
from plugin_vdp._plus.answers import doubts
from plugin_vdp._plus.dense import views
from plugin_vdp._plus.dense.guard import FrameGuard
from plugin_vdp._plus.dense.search import suggested
from plugin_vdp._plus.dense.views import view_size, views_of
from plugin_vdp._plus.learning.guard import Trial
from plugin_vdp._plus.prompt import denoise
from plugin_vdp._plus.prompt.repair import find_lost
from plugin_vdp._plus.prompt.transform import Prompt, split
from plugin_vdp._plus.routing.group import Group
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._models.classifier import Classifier
from support import assert_same, snapshot

FRAMES, MASKS = scenes(24, seed=1)
DARK = 0.2 * FRAMES


def played(method, frames):
    return [method(frame[None])[0] for frame in frames]


def accuracy(maps, masks):
    found = [
        (each[0] > 0.5) == (mask > 0) if len(each) == 1 else each.argmax(0) == mask
        for each, mask in zip(maps, masks, strict=True)
    ]
    return sum(float(each.float().mean()) for each in found) / len(found)


@pytest.mark.parametrize("model", [lambda: segmenter(wrap=as_torchvision), lambda: segmenter(1, wrap=torch.sigmoid)])
def test_it_leaves_clean_frames_alone_and_repairs_dark_ones(model):
    method, source = (shiftplug.adapt(name, model()) for name in ("vdp-plus", "source"))
    torch.testing.assert_close(played(method, FRAMES), played(source, FRAMES), atol=1e-4, rtol=1e-4)
    assert accuracy(played(source, DARK), MASKS) < 0.8
    assert accuracy(played(method, DARK)[8:], MASKS[8:]) > 0.93
    torch.testing.assert_close(played(method, FRAMES)[4:], played(source, FRAMES)[4:], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("queries", [False, True])
def test_it_repairs_a_detector_with_frozen_batch_norm_and_no_clean_images(queries):
    def overlap(name):
        pairs = list(zip(played(shiftplug.adapt(name, network), DARK), MASKS, strict=True))[8:]
        return torch.cat([box_iou(found["boxes"], boxes_of(mask)["boxes"]).diagonal() for found, mask in pairs]).mean()

    network = detector(queries)
    assert overlap("vdp-plus") > 0.75 > 0.5 > overlap("source")
    assert any(isinstance(layer, FrozenBatchNorm2d) for layer in network.modules())


def test_a_model_without_gradients_is_searched_for():
    method = shiftplug.adapt("vdp-plus", segmenter(), without="gradients")
    assert accuracy(played(method, DARK)[8:], MASKS[8:]) > 0.9


def test_frames_of_many_sizes_share_a_domain_and_its_frozen_prompt():
    method, sizes = shiftplug.adapt("vdp-plus", segmenter(), without="statistics"), [(32, 48), (40, 36), (28, 52)] * 6
    pairs = [scenes(1, size, seed) for seed, size in enumerate(sizes)]
    maps = [method(0.2 * frame)[0] for frame, _ in pairs]
    assert accuracy(maps[9:], [mask[0] for _, mask in pairs[9:]]) > 0.93
    with pytest.warns(UserWarning, match="every condition"):
        frozen = method.freeze()
    for frame, mask in pairs[-3:]:
        assert accuracy(frozen(0.2 * frame), mask) > 0.9
        prompted = method.freeze(domain=method.inspect(0.2 * frame)["domain"], prompt_only=True)(0.2 * frame)
        torch.testing.assert_close(prompted, method.inspect(0.2 * frame)["prompted"])


@pytest.mark.filterwarnings("ignore:every condition")
@pytest.mark.parametrize("model", [segmenter, detector])
def test_a_large_frame_is_learned_from_its_middle_and_exports_whole(model, monkeypatch):
    monkeypatch.setattr(views, "_MAX_PIXELS", 32 * 32)
    monkeypatch.setattr(views, "_SIDE_MULTIPLE", 8)
    method = shiftplug.adapt("vdp-plus", model(), without="statistics")
    played(method, DARK[:12])
    assert {domain.members.images.shape[2:] for domain in method.memory.value.domains} == {(24, 32)}
    frozen = method.freeze(prompt_only=True)
    assert frozen(DARK[:2]).std() > 2 * DARK[:2].std()
    (example,) = method.frozen_examples((3, 32, 48))
    assert not frozen(example[None])[0].equal(example)
    exported = torch.export.export(frozen, (DARK[:2],)).module()
    torch.testing.assert_close(exported(DARK[:2]), frozen(DARK[:2]), atol=1e-3, rtol=0)


@pytest.mark.parametrize("model", [segmenter, detector])
def test_a_state_dict_goes_on_identically_from_any_frame(model):
    method, loaded = (shiftplug.adapt("vdp-plus", model(), steps=4) for _ in range(2))
    for frame in DARK[:14]:
        loaded.load_state_dict(method.state_dict())
        torch.testing.assert_close(loaded(frame[None]), method(frame[None]), atol=0, rtol=0)
    assert_same(snapshot(loaded), snapshot(method))


def test_a_saved_state_serves_frames_of_any_size_but_not_resized_ones(tmp_path):
    method, (frame, mask) = shiftplug.adapt("vdp-plus", segmenter(), without="statistics"), scenes(1, (40, 36))
    played(method, DARK[:10])
    method.save(tmp_path / "state")
    assert accuracy(shiftplug.Method.load(tmp_path / "state", segmenter())(0.2 * frame), mask) > 0.9
    resizing = Classifier(segmenter(), Preprocessing(size=(40, 36)))
    with pytest.raises(ValueError, match="give --size 32,48"):
        shiftplug.Method.load(tmp_path / "state", resizing)(0.2 * frame)


def test_a_batch_of_two_domains_is_answered_in_its_order():
    method = shiftplug.adapt("vdp-plus", detector(), steps=0)
    played(method, FRAMES[:10]), played(method, DARK[:14])
    domain = method.memory.value.domains[0]
    with_statistics = replace(domain, statistics=method.backbone.stored())
    method.memory.value = method.memory.value.with_domain(with_statistics)
    found = method.predict(torch.stack([FRAMES[20], DARK[21], FRAMES[22]]))
    for own, mask in zip(found, MASKS[20:23], strict=True):
        assert box_iou(own["boxes"], boxes_of(mask)["boxes"]).diagonal().min() > 0.6


def test_a_calibrated_classifier_keeps_its_frozen_layers_when_loaded(tmp_path):
    network = nn.Sequential(segmenter(norm=FrozenBatchNorm2d), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    method = shiftplug.adapt("vdp-plus", network, calibrate=FRAMES)
    method(DARK[:4])
    method.save(tmp_path / "state")
    loaded = shiftplug.Method.load(tmp_path / "state", network)
    assert not loaded.backbone.norms
    assert loaded(DARK[4:8]).equal(method(DARK[4:8]))


def test_a_view_is_cut_on_the_grid_of_blocks_or_mirrored():
    row = torch.arange(40.0).view(1, 1, 1, 40)
    assert views_of(row, (1, 4)).flatten().tolist() == [16, 17, 18, 19]
    assert views_of(row[..., :3], (2, 8))[0, 0].tolist() == [[0, 1, 2, 2, 1, 0, 0, 1]] * 2


def test_a_view_is_the_whole_frame_if_that_is_small_or_the_model_needs_it():
    def model(network):
        return shiftplug.adapt("source", network).model

    assert view_size((3, 480, 640), model(nn.Identity())) == (480, 640)
    assert view_size((3, 1024, 2048), model(nn.Identity())) == (512, 1024)
    assert view_size((3, 1024, 2048), model(nn.Linear(2048, 2))) == (1024, 2048)


def test_doubt_by_hand():
    even = doubts(torch.zeros(1, 4, 2, 2)).sum()
    assert float(even) == pytest.approx(math.log(1.001 / 1.3), abs=1e-5)
    halves = torch.tensor([[[[1.0, -1]], [[-1, 1]]]])
    assert doubts(halves).sum() < doubts(halves[..., :1]).sum() < even  # calling all one class is worse
    assert doubts(halves).allclose(doubts(100 * halves), atol=1e-5)
    boxes = doubts([{"scores": torch.full((3,), 0.5)}, {"scores": torch.empty(0)}])
    assert boxes.sum(1).tolist() == pytest.approx([0.5 * math.log(1 - 3 / 16 / 1.55), 0.2 * math.log(19)])


def test_the_guard_takes_neither_doubt_alone_nor_variety_from_statistics():
    def trial(*doubt, frames=4):
        return Trial(Prompt.blank(DARK), torch.empty(0), torch.tensor([doubt] * frames))

    guard, plain = FrameGuard("segmentation"), trial(0.0, 0.0)
    assert guard.is_clearly_better(trial(-0.1, 0), plain, nearer=0.2)
    assert not guard.is_clearly_better(trial(-0.9, 0), plain, nearer=0.1)
    assert not guard.is_clearly_better(trial(0.1, 0), plain, nearer=0.2)
    assert not guard.is_clearly_better(trial(-0.1, 0, frames=1), trial(0.0, 0.0, frames=1), nearer=0.25)
    error = math.sqrt(2 * 0.05**2 / 5 / 4)
    assert guard.statistics_gain(trial(-0.3, -0.5), plain.logits) == pytest.approx(0.3 - error - 0.2)
    assert guard.statistics_gain(trial(-0.3, 0.5), plain.logits) == pytest.approx(-0.2 - error - 0.2)


def test_two_far_images_are_a_run_but_one_is_not():
    def group(*latest):
        signatures = torch.zeros(20 + len(latest), 26)
        signatures[20:, 0] = torch.tensor(latest)
        return Group(torch.arange(len(signatures)), signatures, torch.empty(0, 3, 8, 8))

    assert group(0, 2.0).run(1.5) is None
    assert group(-2.0, 2.0).run(1.5) is None
    assert group(2.0, 2.0).run(1.5).nonzero().flatten().tolist() == [20, 21]


def test_white_impulses_are_found_beside_a_white_sky():
    frames, generator = scenes(4, (64, 64))[0], torch.Generator().manual_seed(0)
    frames[:, :, :4] = 1
    frames[torch.rand(frames.shape, generator=generator) < 0.06] = 1
    assert find_lost(frames, clipped=True)[31] > 0 == find_lost(frames)[31]


def test_each_tone_starts_from_the_repairs_alone():
    blank = Prompt.blank(DARK)
    stretched = suggested("stretch", blank, DARK, blank.theta)
    assert split(stretched.theta)["gain"].any()
    assert suggested("whiten", stretched, DARK, blank.theta).theta.equal(
        suggested("whiten", blank, DARK, blank.theta).theta
    )


@pytest.mark.parametrize("shape", [(2, 3, 70, 90), (1, 1, 33, 130)])
def test_denoising_in_strips_is_denoising(shape, monkeypatch):
    images = torch.rand(shape, generator=torch.Generator().manual_seed(0))
    whole = denoise.denoise(images)
    monkeypatch.setattr(denoise, "_IN_STRIPS_FROM", 0)
    monkeypatch.setattr(denoise, "_CHUNK", 1)
    torch.testing.assert_close(denoise.denoise(images), whole)
