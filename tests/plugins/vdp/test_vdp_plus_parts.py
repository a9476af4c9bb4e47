"""The parts of vdp-plus: each formula by hand, each fast path against a plain one, each repair on its fault."""

import copy
import math
from dataclasses import replace

import pytest
import scipy.fft
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from plugin_vdp._plus import denoise as _denoise
from plugin_vdp._plus import guard as _guard
from plugin_vdp._plus import prompt as _prompt
from plugin_vdp._plus import repair as _repair
from plugin_vdp._plus.backbone import Backbone, distance, moments
from plugin_vdp._plus.fit import AdamState
from plugin_vdp._plus.memory import Memory
from plugin_vdp._plus.prompt import Prompt, split
from plugin_vdp._plus.signature import Signature
from plugin_vdp._plus.spectrum import bands, dct, inverse_dct
from shiftplug import Method
from shiftplug.toolkit import use_batch_statistics
from support import assert_same, batches, scenes, snapshot

shapes = st.tuples(st.integers(1, 3), st.sampled_from([1, 3]), st.integers(4, 70), st.integers(4, 70))


def rms(values):
    return float(values.square().mean().sqrt())


@given(shapes)
def test_waves_are_the_dct_and_give_the_image_back(shape):
    images = torch.rand(shape)
    expected = torch.from_numpy(scipy.fft.dctn(images.numpy(), axes=(1, 2, 3), norm="ortho"))
    torch.testing.assert_close(dct(images), expected, atol=2e-4, rtol=0)
    torch.testing.assert_close(inverse_dct(expected), images, atol=2e-4, rtol=0)
    shares = bands(images).sum(2).flatten()
    torch.testing.assert_close(shares, torch.tensor([0.0] + [1.0] * (len(shares) - 1)))


@given(shapes)
def test_a_prompt_at_zero_changes_nothing_and_any_prompt_keeps_the_shape(shape):
    images, none = torch.rand(shape), Prompt.blank(torch.rand(shape))
    torch.testing.assert_close(none.adjust(images, none.theta), images, atol=2e-4, rtol=0)
    found = _repair.find_lost(images), _repair.find_pattern(images), _repair.find_peaks(images)
    prompted = Prompt(*found, True, torch.randn_like(none.theta), none.mean)(images)
    assert prompted.shape == images.shape
    assert prompted.isfinite().all()


@pytest.mark.parametrize(
    ("name", "value", "centre", "corner"),
    [
        ("gain", 2 * math.log(2), 0.3, 0.3),  # 0.5 + 2 * (0.4 - 0.5)
        ("offset", 0.5, 0.5, 0.5),
        ("contrast", 1.0, 0.4, 0.4),  # a flat image has none
        ("curve", 1.0, *[0.4 + 0.951057 / 5 + 0.587785 / 10 - 0.587785 / 15] * 2),
        ("frame", -0.25, 0.4, 0.1),
    ],
)
def test_each_number_does_what_it_says_to_a_flat_grey(name, value, centre, corner):
    prompt = Prompt.blank(torch.full((1, 1, 8, 8), 0.5))
    split(prompt.theta)[name].fill_(value)
    prompted = prompt(torch.full((1, 1, 8, 8), 0.4))[0, 0]
    assert (prompted[4, 4].item(), prompted[0, 0].item()) == pytest.approx((centre, corner), abs=1e-5)


def test_stretching_and_whitening_undo_a_loss_of_contrast():
    images = scenes(32)[0]
    hazy = 0.2 * images + 0.6
    prompt = Prompt.blank(hazy)
    stretched = replace(prompt, theta=_prompt.stretching(hazy, prompt.theta))(hazy)
    assert [float((stretched == end).float().mean()) for end in (0, 1)] == pytest.approx([0.01, 0.01], abs=0.006)
    gains = [split(_prompt.whitening(each, prompt.theta))["contrast"].exp().item() for each in (hazy, images)]
    assert gains[0] / gains[1] == pytest.approx(5, rel=0.05)


def test_chunks_change_nothing(monkeypatch):
    images = torch.rand(5, 3, 16, 16)
    prompt = replace(Prompt.blank(images), denoise=True, theta=0.1 * torch.randn(40))
    whole = prompt(images)
    monkeypatch.setattr(_prompt, "_CHUNK", 2000)
    monkeypatch.setattr(_denoise, "_CHUNK", 1)
    torch.testing.assert_close(prompt(images), whole, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("channels", "side"), [(1, 28), (3, 32), (3, 131)])
def test_denoising_finds_each_images_noise_and_spares_a_clean_one(channels, side):
    clean, deviations = scenes(3, channels, side)[0], torch.tensor([0, 0.05, 0.2]).view(3, 1, 1, 1)
    noisy = clean + deviations * torch.randn_like(clean)
    assert _denoise.noise_level(noisy).mean((1, 2, 3)).tolist() == pytest.approx([0, 0.05, 0.2], abs=0.025)
    left = [rms(each) for each in _denoise.denoise(noisy) - clean]
    assert left[0] < 0.01
    assert left[1] < 0.035
    assert left[2] < 0.1


@pytest.mark.parametrize("value", [0.0, 0.95, 1.0])
def test_lost_pixels_are_filled_whatever_their_value(value):
    clean = scenes(16)[0].clamp(0.05, 0.9)
    holed = clean.where(torch.rand(16, 1, 16, 16) > 0.2, value)
    assert rms(_repair.fill_lost(holed, _repair.find_lost(holed)) - clean) < rms(holed - clean) / 4
    assert_same(_repair.fill_lost(clean, _repair.find_lost(clean)), clean)


def test_a_fixed_pattern_is_removed_but_only_where_it_is():
    clean, pattern = scenes(64)[0], 0.1 * torch.randn(1, 3, 16, 16)
    found = _repair.find_pattern(clean + pattern)
    assert rms(_repair.remove_pattern(clean + pattern, found) - clean) < 0.05
    assert rms(_repair.remove_pattern(clean, found) - clean) < 0.01
    assert not _repair.find_pattern(clean + 0.1 * torch.randn_like(clean)).any()


def test_interference_is_damped():
    clean = 0.5 + 0.03 * torch.randn(64, 1, 32, 32)
    wave = 0.2 * (1.3 * torch.arange(32) + 7 * torch.rand(64, 1, 1, 1)).sin()
    damped = _repair.damp_peaks(clean + wave, _repair.find_peaks(clean + wave))
    assert rms(damped - clean) < rms(wave) / 5


@pytest.mark.parametrize("shape", [(5, 3), (4, 3, 6), (2, 3, 5, 4)])
def test_moments_are_var_mean_in_both_passes(shape, device):
    features, weights = (1 + torch.randn(shape, device=device)).requires_grad_(), torch.randn(2, 3, device=device)
    plain = torch.stack(torch.var_mean(features.transpose(0, 1).flatten(1), dim=1, correction=0)[::-1])
    torch.testing.assert_close(moments(features), plain)
    torch.testing.assert_close(*(torch.autograd.grad(each, features, weights) for each in (moments(features), plain)))


def test_the_distance_by_hand():
    # The floor is 0.04. One channel is a deviation away; the other is twice as wide.
    found, target = torch.tensor([[1 + 4.04**0.5, 0], [4, 16.12]]), torch.tensor([[1.0, 0], [4, 4]])
    assert distance(found, target).item() == pytest.approx((1 + math.log(2)) / 2)


def test_the_shares_0_and_1_are_source_and_norm_and_leave_no_trace(model, device):
    wrapped, (images,) = Method(model).to(device).model, batches(1, device=device)
    backbone, before, norm = Backbone(wrapped), snapshot(wrapped), copy.deepcopy(wrapped)
    use_batch_statistics(norm)
    source = wrapped(images)
    torch.testing.assert_close(backbone.blended(images, 0)[0], source)
    torch.testing.assert_close(backbone.blended(images, 1)[0], norm(images), atol=2e-3, rtol=0)
    torch.testing.assert_close(backbone.aligned(images, backbone.stored(), lambda depth: 1)[0], norm(images))
    logits, statistics = backbone.blended(images, 0.5)
    torch.testing.assert_close(statistics[:, :8], (moments(wrapped.network[0](images)) + backbone.stored()[:, :8]) / 2)
    torch.testing.assert_close(backbone.run_with_statistics(images[:1], statistics), logits[:1])
    assert_same(snapshot(wrapped), before)
    assert_same(wrapped(images), source)


def test_calibration_in_chunks_is_that_of_all_the_images():
    network, images = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Linear(6, 5), nn.Flatten()), torch.rand(37, 3, 8, 8)
    rows = network[0](images).transpose(0, 1).flatten(1), network[:2](images).flatten(0, 2).T
    plain = torch.cat([torch.stack(torch.var_mean(each, dim=1, correction=0)[::-1]) for each in rows], dim=1)
    torch.testing.assert_close(Backbone(Method(network).model).calibrated(images), plain)


def test_the_guards_score_by_hand():
    sure = torch.tensor([[1.0, -1], [-1, 1]])
    p = 1 / (1 + math.exp(-5))
    assert _guard.information(sure).item() == pytest.approx(math.log(2) + p * math.log(p) + (1 - p) * math.log(1 - p))
    assert _guard.information(sure[[0, 0]]).item() == pytest.approx(0, abs=1e-6)
    assert _guard.information(torch.cat([sure, 0.1 * sure])) < _guard.information(sure)


@given(st.integers(2, 30), st.floats(0.1, 10), st.floats(-5, 5))
def test_larger_logits_do_not_fool_the_guard(classes, scale, offset):
    logits = torch.randn(20, classes)
    assert _guard.information(scale * logits + offset).item() == pytest.approx(
        _guard.information(logits).item(), abs=1e-4
    )


def test_a_candidate_is_out_once_it_trails_by_more_than_the_noise():
    def compare(count):  # the margin is 0.1 * log(4) / sqrt(count): 0.035, then 0.014
        even, none = torch.full((4,), 0.25), torch.empty(0)
        entrants = [_guard.Candidate(None, 0, count, none, even, entropy) for entropy in (0.52, 0.5, 0.6)]
        return [each.entropy for each in _guard.survivors(entrants)]

    assert (compare(16), compare(100)) == ([0.5, 0.52], [0.5])


def test_the_descent_is_adam():
    theta = torch.randn(5, requires_grad=True)
    adam, adam_state = torch.optim.Adam([theta], 0.1, (0.7, 0.99), eps=0.02), AdamState.at(theta.detach().clone())
    for theta.grad in torch.randn(4, 5):
        adam.step()
        adam_state = adam_state.stepped(theta.grad, 0.1)
    torch.testing.assert_close(adam_state.theta, theta.detach())


def test_the_agnostic_prompt_keeps_what_domains_agree_on():
    memory = Memory.empty(torch.zeros(2))
    for change in ([0.4, 1.0], [0.4, -1.0], [0.4, 0.0]):
        memory = memory.with_change(torch.tensor(change))
    assert memory.agnostic.tolist() == pytest.approx([0.3**3 / 0.12, 0])


def test_signatures_add_up_and_tell_shifts_from_sampling():
    images = scenes(400)[0]
    whole, joined = Signature.of(images), Signature.of(images[:30]).joined(Signature.of(images[30:]))
    torch.testing.assert_close(vars(joined), vars(whole), atol=1e-4, rtol=0)
    assert max(whole.distance(Signature.of(part)) for part in scenes(320, seed=1)[0].split(32)) < 0.5
    for shifted in (images / 2, images + 0.03 * torch.randn_like(images), F.avg_pool2d(images, (1, 5), 1, (0, 2))):
        assert whole.distance(Signature.of(shifted[:32])) > 0.5
