"""The prompt of vdp-plus: each formula by hand, each fast path against a plain one, each repair on its fault."""

import math
from itertools import product

import pytest
import scipy.fft
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from plugin_vdp._plus import prompt as _prompt
from plugin_vdp._plus.correction import Correction, prompt_each, run_each
from plugin_vdp._plus.prompt import Prompt
from plugin_vdp._plus.prompt import repair as _repair
from plugin_vdp._plus.prompt.adjust import adjust, split, zero_theta
from plugin_vdp._plus.prompt.repair import brighten, stretch_levels
from settled import PARTS, prompt_with
from shiftplug import ShiftplugError
from shiftplug.toolkit import dct, inverse_dct
from support import assert_same, scenes

shapes = st.tuples(st.integers(1, 3), st.sampled_from([1, 3]), st.integers(4, 70), st.integers(4, 70))


def rms(values):
    return float(values.square().mean().sqrt())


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
    prompt = Prompt(theta=torch.zeros(36), mean=torch.full((1, 1, 1, 1), 0.5))
    split(prompt.theta)[name].fill_(value)
    prompted = prompt(torch.full((1, 1, 8, 8), 0.4))[0, 0]
    assert (prompted[4, 4].item(), prompted[0, 0].item()) == pytest.approx((centre, corner), abs=1e-5)


@pytest.mark.parametrize(("channels", "side"), [(1, 28), (3, 32), (3, 131)])
def test_denoising_finds_each_images_noise_and_spares_a_clean_one(channels, side):
    clean, deviations = scenes(3, channels, side)[0], torch.tensor([0, 0.05, 0.2]).view(3, 1, 1, 1)
    noisy = clean + deviations * torch.randn_like(clean)
    assert _repair.noise_level(noisy).mean((1, 2, 3)).tolist() == pytest.approx([0, 0.05, 0.2], abs=0.025)
    left = [rms(each) for each in _repair.denoise(noisy) - clean]
    assert left[0] < 0.01
    assert left[1] < 0.035
    assert left[2] < 0.1


@pytest.mark.parametrize("value", [0.0, 0.95, 1.0])
def test_impulse_noise_is_filled_whatever_its_value(value):
    clean = scenes(16)[0].clamp(0.05, 0.9)
    holed = clean.where(torch.rand(16, 1, 16, 16) > 0.2, value)
    assert rms(_repair.fill_impulses(holed, _repair.find_impulses(holed)) - clean) < rms(holed - clean) / 4
    assert_same(_repair.fill_impulses(clean, _repair.find_impulses(clean)), clean)


def test_a_fixed_pattern_is_removed_but_only_where_it_is():
    clean, pattern = scenes(64)[0], 0.1 * torch.randn(1, 3, 16, 16)
    found = _repair.find_pattern(clean + pattern)
    assert rms(_repair.remove_pattern(clean + pattern, found) - clean) < 0.05
    assert rms(_repair.remove_pattern(clean, found) - clean) < 0.01
    assert not _repair.find_pattern(clean + 0.1 * torch.randn_like(clean)).any()


def test_interference_is_damped():
    clean = 0.5 + 0.03 * torch.randn(64, 1, 32, 32)
    wave = 0.2 * (1.3 * torch.arange(32) + 7 * torch.rand(64, 1, 1, 1)).sin()
    damped = _repair.scale_spectrum(clean + wave, _repair.find_peaks(clean + wave))
    assert rms(damped - clean) < rms(wave) / 5


def test_exposure_and_levels_by_hand():
    ramp = torch.linspace(0, 0.2, 300).view(1, 3, 10, 10)
    torch.testing.assert_close(brighten(ramp), 4.5 * ramp)
    assert_same(brighten(ramp + 0.5), ramp + 0.5)
    low, high = ramp.flatten()[[3, -4]]
    torch.testing.assert_close(stretch_levels(ramp), ((ramp - low) / (high - low)).clamp(0, 1))
    assert_same([brighten(0 * ramp), stretch_levels(0 * ramp)], [0 * ramp] * 2)


def test_shrinkage_is_that_of_each_patch_in_turn(monkeypatch):
    monkeypatch.setattr(_repair, "_mean", lambda planes: torch.zeros(1))  # so that no threshold follows brightness
    image = torch.rand(1, 1, 7, 9)
    padded, total = F.pad(image, (3,) * 4, mode="reflect")[0, 0], torch.zeros(13, 15)
    threshold = 2.7 * _repair.noise_level(image).item()
    for row, column in product(range(10), range(12)):
        coefficients = scipy.fft.dctn(padded[row : row + 4, column : column + 4].numpy(), norm="ortho")
        kept = coefficients**4 / (coefficients**4 + threshold**4)
        kept[0, 0] = 1
        patch = torch.from_numpy(scipy.fft.idctn(kept * coefficients, norm="ortho"))
        total[row : row + 4, column : column + 4] += patch / 16
    torch.testing.assert_close(_repair.denoise(image)[0, 0], total[3:-3, 3:-3], atol=1e-5, rtol=0)


@given(shapes)
def test_theta_at_zero_changes_nothing_and_any_prompt_keeps_the_shape(shape):
    images = torch.rand(shape)
    theta, mean = zero_theta(images), images.mean((0, 2, 3), keepdim=True)
    torch.testing.assert_close(adjust(images, theta[None], mean), images, atol=2e-4, rtol=0)
    assert Prompt(theta=theta, mean=mean).is_identity
    assert Prompt()(images) is images
    found = _repair.find_impulses(images), _repair.find_pattern(images), _repair.find_peaks(images)
    prompt = Prompt(*found, denoise=True, filter="levels", theta=torch.randn_like(theta), mean=mean)
    for each in (images, images[..., :2, :1]):  # the second is too small for any repair
        assert prompt(each).shape == each.shape
        assert prompt(each).isfinite().all()
    torch.testing.assert_close(prompt(images), adjust(prompt.repair(images), prompt.theta[None], mean))


@pytest.mark.parametrize(
    ("name", "channel", "log_gain"),
    [("contrast", 0, 0.1), ("bands", 0, 0.1), ("saturation", 0, 0), ("colour bands", 1, 0.1), ("grid", 0, 0.125)],
)
def test_each_number_of_the_spectrum_scales_a_dct_coefficient(name, channel, log_gain):
    """The coefficient's radial frequency is 5/8, and the grid counts twice that."""
    coefficients, theta = torch.zeros(1, 3, 8, 8), torch.zeros(40)
    coefficients[0, channel, 3, 4] = 1
    split(theta)[name].fill_(0.1)
    adjusted = adjust(0.5 + inverse_dct(coefficients), theta[None], torch.full((1, 3, 1, 1), 0.5))
    torch.testing.assert_close(dct(adjusted - 0.5), math.exp(log_gain) * coefficients, atol=1e-5, rtol=0)


def test_chunks_and_strips_change_nothing(monkeypatch):
    images = torch.rand(5, 3, 40, 16)
    prompt = prompt_with(PARTS, images)
    whole = prompt(images)
    monkeypatch.setattr(_prompt, "_CPU_CHUNK", 4000)
    monkeypatch.setattr(_repair, "_STRIP_VALUES", 1)
    torch.testing.assert_close(prompt(images), whole, atol=1e-5, rtol=0)


@pytest.mark.parametrize("count", [1, 100, 4001])
def test_the_median_of_a_small_plane_is_exact(count):
    values = torch.randn(5, count, generator=torch.Generator().manual_seed(0)).abs()
    values[1], values[2], values[3], values[4] = values[1].round(), values[2] * (values[2] > 1), 0, 0.3
    assert torch.equal(_repair._median(values[None, :, None]).flatten(), values.median(1).values)


@pytest.mark.parametrize("size", [(67, 68), (224, 224), (131, 259), (1080, 1920)])
def test_a_sample_of_a_large_frame_gives_its_noise_level(size):
    noise = 0.1 * torch.randn(1, 3, *size, generator=torch.Generator().manual_seed(0))
    noise[..., : size[0] // 10, :] = 0  # a clipped sky, which moves the median from 0.674 to about 0.59 deviations
    assert _repair.noise_level(noise).mean().item() == pytest.approx(0.088, abs=0.007)


def test_a_row_of_theta_for_each_image_is_that_images_own_prompt_and_has_its_gradient():
    images, thetas, mean = torch.rand(3, 3, 9, 12), 0.3 * torch.randn(3, 40), torch.rand(1, 3, 1, 1)
    each = torch.cat([Prompt(theta=theta, mean=mean)(image[None]) for theta, image in zip(thetas, images, strict=True)])
    adjusted = adjust(images, thetas.requires_grad_(), mean)
    torch.testing.assert_close(adjusted, each, atol=1e-5, rtol=0)
    adjusted[1].square().sum().backward()
    assert thetas.grad.any(1).tolist() == [False, True, False]


@pytest.mark.parametrize("parts", [(), {"gamma"}, PARTS], ids=len)
def test_a_prompt_is_saved_whole(parts):
    images = torch.rand(2, 3, 8, 8)
    prompt = prompt_with(parts, images)
    assert_same(Prompt.from_tensors(prompt.tensors())(images), prompt(images))


def test_a_saved_filter_that_is_unknown_is_refused():
    with pytest.raises(ShiftplugError, match="the filter 'retinex'"):
        Prompt.from_tensors(Prompt(filter="retinex").tensors())


def test_the_summary_is_in_plain_words():
    theta, mean = torch.zeros(40), torch.full((1, 3, 1, 1), 9 / 255)
    split(theta)["offset"].fill_(5 * 130 / 255)
    split(theta)["contrast"].fill_(-math.log(2))
    summary = Prompt(denoise=True, filter="clahe", theta=theta, mean=mean).summary()
    assert summary == "denoises; applies clahe; brightens 14 times; lowers contrast 2 times"
    assert Prompt().summary() == "no prompt"


@pytest.mark.parametrize("as_list", [False, True])
def test_each_image_gets_its_own_correction_in_one_pass(as_list):
    model, sizes = nn.Sequential(nn.BatchNorm2d(1, eps=1, affine=False)).eval(), []
    model[0].running_var.zero_()
    model.register_forward_hook(lambda _, __, output: sizes.append(len(output)) or (list(output) if as_list else None))
    corrections = {
        1: Correction(Prompt(filter="grey-world")),
        2: Correction(Prompt(filter="gamma"), {"0.running_mean": torch.tensor([2.0], dtype=torch.float64)}),
        3: Correction(),
    }
    images, numbers = torch.tensor([0.1, 0.2, 0.3, 0.4, 0.6]).view(5, 1, 1, 1), torch.tensor([2, -1, 1, 2, 3])
    assert prompt_each(images, numbers, corrections).flatten().tolist() == pytest.approx([0.5, 0.2, 0.43, 0.5, 0.6])
    outputs = run_each(model, images, numbers, corrections)
    assert [float(each) for each in outputs] == pytest.approx([-1.5, 0.2, 0.43, -1.5, 0.6])
    assert (sizes, float(model[0].running_mean), isinstance(outputs, list)) == ([2, 3], 0, as_list)
