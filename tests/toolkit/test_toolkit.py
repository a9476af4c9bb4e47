import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import shiftplug
from shiftplug import toolkit
from shiftplug._condensation.networks.augment import crop_scale_rotate
from shiftplug._data.transforms import warp
from support import assert_same, batches, snapshot


def test_norm_is_batchnorm_in_training_mode_without_its_updates(model):
    method, plain = shiftplug.adapt("norm", model), copy.deepcopy(model)
    plain[1].train(), plain[7].train()
    stored = snapshot(method.model)
    for images in batches(2):
        assert_same(method(images), plain(images).detach())
    assert_same(snapshot(method.model), stored)


def test_a_single_value_falls_back_on_stored_statistics():
    layer = nn.BatchNorm1d(1, eps=1e-12).eval()
    layer.running_mean += 1
    layer.running_var *= 4
    toolkit.use_batch_statistics(layer)
    assert layer(torch.tensor([[5.0]])).item() == pytest.approx(2)
    assert layer(torch.tensor([[5.0], [9.0]])).flatten().tolist() == pytest.approx([-1, 1])


def test_norm_refuses_a_model_without_batchnorm():
    with pytest.raises(ValueError, match="norm needs BatchNorm"):
        shiftplug.adapt("norm", nn.Linear(2, 2))


def test_warp_by_hand():
    image, none, one = torch.rand(1, 1, 6, 10), torch.zeros(1, 2), torch.ones(1, 2)
    moved = warp(image, torch.zeros(1), one, torch.tensor([[2.0, 1.0]]), "zeros")
    torch.testing.assert_close(moved, F.pad(image, (2, -2, 1, -1)))
    turned = warp(image, torch.tensor([90.0]), one, none, "zeros")
    torch.testing.assert_close(turned[..., 2:8], image[..., 2:8].rot90(1, (2, 3)))
    ramp = torch.arange(10.0).expand(1, 1, 6, 10) - 4.5
    torch.testing.assert_close(warp(ramp, torch.zeros(1), 2 * one, none, "zeros"), ramp / 2)


@given(st.sampled_from([1, 2, 3]), st.integers(4, 20), st.integers(0, 2**31))
def test_augmentations_keep_shape_and_range(channels, side, seed):
    torch.manual_seed(seed)
    images = torch.rand(6, channels, side, side + 3)
    for augment in (toolkit.cotta_augment, crop_scale_rotate):
        changed = augment(images)
        assert changed.shape == images.shape
        assert 0 <= changed.min() <= changed.max() <= 1
        assert not torch.allclose(changed, images, atol=1e-3)


def test_normalisation_by_hand():
    images = torch.tensor([0.5, 1.0]).view(1, 2, 1, 1)
    normal = toolkit.normalize(images, (0.25, 0.5), (0.5, 0.25))
    assert normal.flatten().tolist() == [0.5, 2.0]
    assert_same(toolkit.denormalize(normal, (0.25, 0.5), (0.5, 0.25)), images)


def test_seeded_streams_are_repeatable_and_distinct():
    def draw(*key):
        with toolkit.seeded(*key):
            return torch.rand(()).item()

    assert draw(1, 2) == draw(1, 2)
    assert len({draw(*key) for key in [(1,), (1, 0), (1, 0, 0), (0, 1), (1, 2), (2, 1), (2**32 + 1,)]}) == 7
