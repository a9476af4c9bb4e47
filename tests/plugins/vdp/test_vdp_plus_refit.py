"""The closed forms that `vdp-plus` fits to pairs of clean and faulty images."""

import pytest
import torch
import torch.nn.functional as F
from timm.layers import Conv2dSame, StdConv2d
from torch import nn
from torch.nn.utils.parametrizations import weight_norm

from plugin_vdp._plus import refit as module
from plugin_vdp._plus.correction import Correction
from plugin_vdp._plus.prompt.repair import scale_spectrum, wiener_gains
from plugin_vdp._plus.refit import _pairs_in_a_pass, _patches, refit
from plugin_vdp._plus.rounds import finished
from shiftplug.toolkit import dct, inverse_dct
from support import assert_same

LAYERS = {
    "plain": {"kernel_size": 3},
    "grouped": {"kernel_size": 3, "groups": 2, "padding": 1},
    "depthwise": {"kernel_size": 3, "groups": 4, "padding": "valid", "bias": False},
    "dilated and strided": {"kernel_size": (3, 2), "dilation": (2, 3), "stride": (1, 2), "padding": (2, 1)},
    "reflected": {"kernel_size": 3, "padding": 2, "padding_mode": "reflect"},
    "same": {"kernel_size": (2, 3), "padding": "same", "dilation": (1, 2), "padding_mode": "circular"},
}
each_layer = pytest.mark.parametrize("options", LAYERS.values(), ids=LAYERS)

pytestmark = pytest.mark.usefixtures("_no_gradients")


@pytest.fixture
def _no_gradients():
    with torch.no_grad():
        yield


def model_of(*layers):
    model = nn.Sequential(*layers)
    model.register_buffer("mean", torch.zeros(()))
    return model


def refitted(model, clean, faulty, piece=32):
    return finished(refit(model, clean, faulty, piece, torch.Generator().manual_seed(0)))


def error_left(model, tensors, clean, faulty):
    """As a fraction of the squared error without the tensors."""
    after, before = (
        F.mse_loss(Correction(tensors=each).predict(model, faulty), model(clean)) for each in (tensors, {})
    )
    return after / before


def patches_of(layer, features):
    shape = layer(features)[:, 0].shape
    return _patches(layer, features, *torch.unravel_index(torch.arange(shape.numel()), shape))


def test_the_patches_are_those_of_unfold():
    features, options = torch.rand(2, 4, 7, 9), LAYERS["dilated and strided"]
    expected = F.unfold(features, **options).view(2, 2, 2, 6, -1)  # image, group, channel, kernel, position
    expected = expected.permute(1, 0, 4, 3, 2).reshape(2, -1, 12)
    assert_same(patches_of(nn.Conv2d(4, 4, groups=2, **options), features), expected)


@each_layer
def test_the_patches_times_the_weights_are_the_output(options):
    layer, features = nn.Conv2d(4, 8, **options | {"bias": False}), torch.rand(2, 4, 7, 9)
    weights = layer.weight.movedim(1, 3).reshape(layer.groups, 8 // layer.groups, -1)
    found = (patches_of(layer, features) @ weights.mT).transpose(0, 1).flatten(1)
    torch.testing.assert_close(found, layer(features).movedim(1, 3).flatten(0, 2))


@each_layer
def test_a_linear_fault_gets_its_inverse(options):
    model, clean = model_of(nn.Conv2d(4, 8, **options), nn.ReLU(inplace=True)), torch.rand(64, 4, 16, 16)
    gains = torch.tensor([0.5, 0.4, 0.6, 0.5])[:, None, None]
    tensors = refitted(model, clean, gains * clean)
    by_output = gains.view(model[0].groups, -1, 1, 1).repeat_interleave(8 // model[0].groups, dim=0)
    torch.testing.assert_close(tensors["0.weight"], model[0].weight / by_output, atol=0.02, rtol=0)
    assert error_left(model, tensors, clean, gains * clean) < 0.001


def test_the_ridge_solution_by_hand():
    """x is 0 or 1, with the variance 1/4, and the weight was 1."""
    model = model_of(nn.Conv2d(1, 1, 1, bias=False))
    model[0].weight.fill_(1)
    faulty = torch.tensor([0.0, 0, 1, 1] * 2).view(1, 1, 1, 8)
    clean = torch.tensor([0.0, 0, 2, 0] * 2).view_as(faulty)  # variance 3/4, and covariance 1/4
    tensors = refitted(model, clean, faulty)
    # The regression's weight is 1, which leaves a third of the variance.
    assert [float(each) for each in tensors.values()] == pytest.approx([3**0.5, 0.5 - 3**0.5 / 2], abs=1e-4)
    # With y = -x / 2, the penalty of (0.003 + 4 / 8) / 4 holds the weight near 0, and its gain stops at 2.
    assert float(refitted(model, -faulty / 2, faulty)["0.weight"]) == pytest.approx(2 * 0.003 / 1.503, abs=1e-4)


def test_a_later_layer_learns_what_the_earlier_has_left():
    """A depthwise layer cannot swap channels back. The last third of the layers stays as it is."""
    first = nn.Conv2d(2, 2, 1, groups=2)
    first.weight.fill_(1)
    model, clean = model_of(first, *(nn.Conv2d(2, 2, 1) for _ in range(3))), torch.rand(64, 2, 8, 8)
    faulty = 0.7 * clean + 0.3 * clean.flip(1)
    tensors = refitted(model, clean, faulty, piece=8)
    assert {name[0] for name in tensors} == {"0", "1", "2"}
    assert error_left(model, tensors, clean, faulty) < 0.05


def test_only_plain_convolutions_that_run_once_are_refitted():
    twice = nn.Conv2d(3, 3, 1)
    odd = [StdConv2d(3, 3, 3), Conv2dSame(3, 3, 3, 2), weight_norm(nn.Conv2d(3, 3, 1)), twice, twice]
    model, clean = model_of(*odd, *(nn.Conv2d(3, 3, 1) for _ in range(3))), torch.rand(4, 3, 8, 8)
    assert [*refitted(model, clean, clean / 2)] == ["5.weight", "5.bias"]
    assert refitted(model_of(*odd), clean, clean / 2) == {}


def test_a_layer_that_gets_other_regions_from_faulty_images_stays_as_it_is():
    class Bright(nn.Module):
        def forward(self, images):
            return images[images.mean((1, 2, 3)) > 0.4]

    model, clean = model_of(Bright(), nn.Conv2d(3, 3, 1)), torch.rand(4, 3, 16, 16)
    for pair in ((clean, clean / 2), (clean / 2, clean)):
        assert_same(refitted(model, *pair), {"1.weight": model[1].weight.data, "1.bias": model[1].bias.data})


@pytest.mark.parametrize("value", [0, 0.5, torch.nan])
def test_constant_or_broken_features_give_finite_tensors_and_leave_the_model_alone(value):
    model, clean = model_of(nn.Conv2d(3, 3, 3, bias=False)), torch.rand(4, 3, 8, 8)
    before = model(clean)
    assert all(each.isfinite().all() for each in refitted(model, clean, torch.full_like(clean, value)).values())
    assert_same(model(clean), before)
    assert model[0].bias is None


def test_wide_layers_are_left_out_and_wide_networks_take_fewer_pairs_at_once(monkeypatch):
    clean = torch.rand(2, 3, 3, 3)
    layers = [nn.Conv2d(3, 200, 1), nn.Conv2d(200, 200, 3, padding=1, groups=20), nn.Conv2d(200, 8, 3)]
    model = model_of(*layers)
    assert {name[0] for name in refitted(model, clean, clean / 2)} == {"0", "1"}  # the last has 1,800 inputs
    monkeypatch.setattr(module, "_MAX_VALUES", 20 * 90**2)
    assert {name[0] for name in refitted(model, clean, clean / 2)} == {"0"}
    # 128 pairs have 256 positions each, and 2**25 values hold 59 x 256 x (400 outputs + 1,800 inputs).
    assert [_pairs_in_a_pass(layers[:count], 128, piece) for count, piece in ((2, 999), (1, 999), (1, 3))] == [
        59,
        64,
        1,
    ]


def test_wieners_gain_is_the_signals_share_of_the_power_over_the_faults_gain():
    """The noise is the same in size as the signal, and has no correlation with it in these two images."""
    signal, response = torch.ones(2, 1, 4, 4), torch.linspace(0.5, 2, 16).view(4, 4)
    clean, noise = inverse_dct(signal), inverse_dct(signal * torch.tensor([1, -1]).view(2, 1, 1, 1))
    blurred = inverse_dct(response * dct(clean))
    torch.testing.assert_close(scale_spectrum(blurred, wiener_gains(clean, blurred)), clean, atol=1e-3, rtol=0)
    torch.testing.assert_close(wiener_gains(clean, blurred + noise)[0], response / (response**2 + 1), atol=1e-3, rtol=0)
    assert_same(wiener_gains(clean, 0 * clean), torch.ones(1, 4, 4))
