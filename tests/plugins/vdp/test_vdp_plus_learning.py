"""How vdp-plus measures, judges and steps: each formula by hand, and each fast path against a plain one."""

import copy
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from plugin_vdp._plus.backbone import Backbone, moments, pooled
from plugin_vdp._plus.learning import classes
from plugin_vdp._plus.learning import guard as _guard
from plugin_vdp._plus.learning.alignment import Alignment
from plugin_vdp._plus.learning.descent import Descent
from plugin_vdp._plus.learning.stages import Domain
from plugin_vdp._plus.memory import Memory
from plugin_vdp._plus.prompt.transform import Prompt
from plugin_vdp._plus.routing.group import Group
from shiftplug import Method
from shiftplug.toolkit import use_batch_statistics
from support import assert_same, batches, snapshot

NONE = torch.empty(0)


@pytest.mark.parametrize("shape", [(5, 3), (4, 3, 6), (2, 3, 5, 4)])
def test_moments_are_var_mean_in_both_passes(shape, device):
    features, weights = (1 + torch.randn(shape, device=device)).requires_grad_(), torch.randn(2, 3, device=device)
    plain = torch.stack(torch.var_mean(features.transpose(0, 1).flatten(1), dim=1, correction=0)[::-1])
    torch.testing.assert_close(moments(features), plain)
    torch.testing.assert_close(*(torch.autograd.grad(each, features, weights) for each in (moments(features), plain)))


@given(st.integers(1, 9), st.integers(1, 9))
def test_pooled_statistics_are_those_of_all_the_images(first, second):
    features = torch.randn(first + second, 3, 4) + torch.arange(first + second).view(-1, 1, 1)
    found = pooled(moments(features[:first]), moments(features[first:]), second / (first + second))
    torch.testing.assert_close(found, moments(features), atol=1e-4, rtol=1e-4)


def two_channels():
    return Alignment.of(Backbone(nn.BatchNorm2d(2)), torch.tensor([[1.0, 0], [4, 4]]))


def test_the_distance_by_hand():
    # The floor is 0.04. One channel is a deviation away; the other is twice as wide.
    found = torch.tensor([[1 + 4.04**0.5, 0], [4, 16.12]])
    assert two_channels().distances(found).tolist() == pytest.approx([1, math.log(2)])


def test_each_layer_of_a_range_weighs_the_same_however_wide():
    backbone = Backbone(nn.Sequential(*map(nn.BatchNorm2d, (1, 1, 2, 1))))
    alignment = Alignment.of(backbone, backbone.stored())
    assert alignment.late.tolist() == pytest.approx([0, 1 / 3, 1 / 6, 1 / 6, 1 / 3])
    assert alignment.middle.tolist() == [0, 0.5, 0.25, 0.25, 0]


def test_the_shares_0_and_1_are_source_and_norm_and_leave_no_trace(model, device, monkeypatch):
    wrapped, (images,) = Method(model).to(device).model, batches(1, device=device)
    backbone, before, norm = Backbone(wrapped), snapshot(wrapped), copy.deepcopy(wrapped)
    use_batch_statistics(norm)
    source, stored = wrapped(images), backbone.stored()
    torch.testing.assert_close(backbone.blend(images, stored, 1, 0)[0], source)
    torch.testing.assert_close(backbone.blend(images, stored, 1, 1)[0], norm(images), atol=2e-3, rtol=0)
    logits, own = backbone.blend(images, stored, 1, 0.5)
    torch.testing.assert_close(own[:, :8], moments(wrapped.network[0](images)))
    monkeypatch.setattr("plugin_vdp._plus.backbone._CPU_CHUNK", 1)
    torch.testing.assert_close(backbone.logits(images, (stored + own) / 2), logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(backbone.logits(images, NONE), source)
    assert_same(snapshot(wrapped), before)
    assert_same(wrapped(images), source)


def test_calibration_in_chunks_is_that_of_all_the_images(monkeypatch):
    monkeypatch.setattr("plugin_vdp._plus.backbone._CPU_CHUNK", 16 * 3 * 8 * 8)
    network, images = nn.Sequential(nn.Conv2d(3, 2, 3), nn.Linear(6, 5), nn.Flatten()), torch.rand(37, 3, 8, 8)
    rows = network[0](images).transpose(0, 1).flatten(1), network[:2](images).flatten(0, 2).T
    plain = torch.cat([torch.stack(torch.var_mean(each, dim=1, correction=0)[::-1]) for each in rows], dim=1)
    torch.testing.assert_close(Backbone(Method(network).model).calibrated(images), plain)


def test_information_by_hand():
    sure = torch.tensor([[1.0, -1], [-1, 1]])
    p = 1 / (1 + math.exp(-5))
    assert _guard.information(sure).item() == pytest.approx(math.log(2) + p * math.log(p) + (1 - p) * math.log(1 - p))
    assert _guard.information(sure[[0, 0]]).item() == pytest.approx(0, abs=1e-6)
    assert _guard.information(torch.cat([sure, 0.1 * sure])) < _guard.information(sure)


@given(st.integers(2, 30), st.floats(0.1, 10), st.floats(-5, 5))
def test_larger_logits_do_not_fool_the_guard(count, scale, offset):
    logits = torch.randn(20, count)
    assert _guard.information(scale * logits + offset).item() == pytest.approx(
        _guard.information(logits).item(), abs=1e-4
    )


def test_the_gain_by_hand():
    # Half the distance, and logits twice as large: four times the spread, and just as sure. Three images: half trust.
    logits, shift = torch.tensor([[1.0, -1], [-1, 1], [2, -2]]), torch.tensor([[1.0, 1], [0, 0]])
    alignment = two_channels()
    near, far = (_guard.Trial(None, alignment.reference + k * shift, 2 / k * logits) for k in (1, 2))
    assert _guard.gain(near, far, alignment) == pytest.approx(math.log(2) + 0.8 * math.log(4) / 2, abs=1e-4)
    assert _guard.is_clearly_better(near, far, alignment)
    assert not _guard.is_clearly_better(replace(near, logits=far.logits), far, alignment)  # 0.69, and 0.74 is needed


def test_surer_answers_alone_do_not_carry_a_prompt_where_classes_are_uneven():
    alignment, one_class = two_channels(), torch.eye(6)[[0] * 60]
    plain = _guard.Trial(None, alignment.reference + 1, one_class + 0.4 * torch.randn(60, 6))
    surer = replace(plain, logits=20 * one_class + torch.randn(60, 6))
    assert _guard.gain(surer, plain, alignment) > 1
    assert not _guard.is_clearly_better(surer, plain, alignment)
    assert _guard.is_clearly_better(replace(surer, statistics=alignment.reference + 0.5), plain, alignment)


@pytest.mark.parametrize(
    ("counts", "even"),
    [([7] * 10, True), ([2] * 10, False), ([14] * 5 + [0] * 5, False), ([32, 32], True), ([48, 16], False)],
)
def test_even_classes(counts, even):
    logits = torch.eye(len(counts)).repeat_interleave(torch.tensor(counts), dim=0)
    assert classes.covers_classes_evenly(logits) == even


def test_many_classes_and_a_shared_subject():
    assert [classes.may_cover_the_classes(torch.eye(100)[torch.arange(40) % n]) for n in (20, 10)] == [True, False]
    assert not classes.may_cover_the_classes(torch.eye(100)[:31])
    own, common = torch.randn(64, 100), torch.randn(100)
    assert [classes.cover_the_classes(own + k * common, own + 0.3 * common) for k in (0.3, 0.6)] == [True, False]


def test_scattering_one_class_over_all_of_them_is_no_better():
    one_class, scattered = torch.eye(6)[[0] * 60], torch.eye(6).repeat(10, 1)[:, [0, 1, 2, 3, 4, 4]]
    assert not _guard.predicts_better(scattered, one_class)
    assert _guard.predicts_better(one_class, one_class + 0.4 * torch.randn(60, 6))


def test_the_images_gradients_add_up_to_that_of_the_loss(model):
    wrapped, (images,) = Method(model).model, batches(1)
    backbone, start = Backbone(wrapped), replace(Prompt.blank(images), theta=0.1 * torch.randn(40))
    alignment, theta = Alignment.of(backbone, backbone.stored()), start.theta.clone().requires_grad_()
    logits, statistics = backbone.measure(replace(start, theta=theta)(images), alignment.reference)
    (alignment.distances(statistics) @ alignment.late + 0.55 * _guard.uncertainty(logits).mean()).backward()
    found = Descent.at(start).with_gradients(images, len(images), backbone, alignment).pending
    torch.testing.assert_close(found.mean(0), theta.grad, atol=1e-5, rtol=1e-3)


def test_a_step_by_hand():
    # The third gradient is cut to twice the median length. The second number is not free.
    start = replace(Prompt.blank(torch.empty(1, 1, 4, 4)), theta=torch.zeros(2))
    descent = replace(Descent.at(start), pending=torch.tensor([[1.0, 5], [1, 5], [9, 5]]))
    stepped = descent.stepped(0.2, 1, torch.tensor([1.0, 0]))
    assert stepped.prompt.theta.tolist() == pytest.approx([-5.5 * 0.2 * (4 / 3) / (2**0.5 + 1.5 * 1), 0])


def test_the_agnostic_prompt_keeps_what_domains_agree_on():
    memory, domain = Memory.empty(torch.zeros(2)), Domain.new(1, Group(NONE, NONE, torch.empty(0, 1, 4, 4)), 1, None)
    for theta in ([0.4, 1.0], [0.4, -1.0], [0.4, 0.0]):
        prompt = replace(domain.prompt, theta=torch.tensor(theta))
        memory = memory.with_progress(replace(domain, prompt=prompt, rounds=1))
    assert memory.agnostic.tolist() == pytest.approx([0.3**3 / 0.12, 0])
