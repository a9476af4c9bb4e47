"""VPTTA, against the paper's steps written out with an FFT and a list."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

from dense_nets import scenes, segmenter
from shiftplug import ShiftplugError, adapt
from shiftplug._adaptation.baselines.vptta import LowFrequencies, MemoryBank, warmed_up
from support import assert_same, snapshot


def by_fft(images, prompt):
    """The prompted images, and the amplitudes under the prompt."""
    spectrum = torch.fft.fftshift(torch.fft.fft2(images), (2, 3))
    sides = zip(images.shape[2:], prompt.shape[-2:], strict=True)
    band = (..., *(slice((side - count) // 2, (side - count) // 2 + count) for side, count in sides))
    gains = torch.ones_like(images)
    gains[band] = prompt
    return torch.fft.ifft2(torch.fft.ifftshift(spectrum * gains, (2, 3))).real, spectrum.abs()[band].flatten(1)


def plain_pass(network, x, share):
    distances = []
    for layer in network.body:
        if isinstance(layer, nn.BatchNorm2d):
            variance, mean = torch.var_mean(x, (0, 2, 3))
            mixed_mean, mixed = (
                layer.running_mean.lerp(mean.detach(), share),
                layer.running_var.lerp(variance.detach(), share),
            )
            distances.append(F.l1_loss(mean, mixed_mean) + F.l1_loss(x.std((0, 2, 3)), mixed.sqrt()))
            x = F.batch_norm(x, mixed_mean, mixed, layer.weight, layer.bias)
        else:
            x = layer(x)
    return network.head(x), sum(distances) / len(distances)


def test_written_out():
    network, frames = segmenter().double(), scenes(7, (16, 21))[0].double()
    method = adapt("vptta", network, alpha=0.2, memory=3, neighbours=2)
    prompt, kept = torch.ones(3, 3, 4, dtype=torch.float64, requires_grad=True), []
    adam = torch.optim.Adam([prompt], 0.05, (0.9, 0.99))
    for number, frame in enumerate(frames.split(1), 1):
        key, share = by_fft(frame, prompt)[1], 1 / (math.sqrt(number) / 5 + 1)
        prompt.data.fill_(1)
        if len(kept) >= 2:
            near = sorted(((float(F.cosine_similarity(key, k)), p) for k, p in kept[-3:]), key=lambda x: x[0])[-2:]
            prompt.data = sum(math.exp(5 * s) * p for s, p in near) / sum(math.exp(5 * s) for s, _ in near)
        adam.zero_grad()
        plain_pass(network, by_fft(frame, prompt)[0], share)[1].backward()
        adam.step()
        kept.append((key, prompt.detach().clone()))
        torch.testing.assert_close(method(frame), plain_pass(network, by_fft(frame, prompt)[0], share)[0])


@pytest.mark.parametrize("seed", range(8))
def test_the_waves_give_what_an_fft_does(seed):
    torch.manual_seed(seed)
    height, width = torch.randint(1, 20, (2,)).tolist()
    images, band = torch.rand(2, 3, height, width).double(), LowFrequencies(height, width, (seed + 1) / 8)
    prompts = torch.randn(2, 3, *band.size).double()
    prompted, amplitudes = by_fft(images, prompts)
    torch.testing.assert_close((band.scaled(images, prompts), band.keys(images)), (prompted, F.normalize(amplitudes)))


def test_the_parts_by_hand():
    doubled = LowFrequencies(3, 3, 0.01).scaled(torch.eye(3)[None, None], torch.full((1, 1, 1, 1), 2.0))
    torch.testing.assert_close(doubled[0, 0], torch.eye(3) + 1 / 3)  # the one frequency is the mean

    bank = MemoryBank((1, 1, 2), capacity=3, neighbours=2)
    bank.push(
        torch.tensor([[1.0, 0], [1, 0], [0.8, 0.6], [0, 1]]),
        torch.tensor([9.0, 1, 2, 9]).view(4, 1, 1, 1).repeat(1, 1, 1, 2),
    )
    assert bank.recall(torch.tensor([[1.0, 0]])).flatten().tolist() == pytest.approx([(math.e + 2) / (math.e + 1)] * 2)

    layer = nn.BatchNorm1d(1, eps=1e-12).eval()  # mean 0 and variance 1, against the image's 4 and 49
    given, distance = warmed_up(layer, torch.tensor([[[-3.0, 4, 11]]]), 0.5)
    assert layer(given).flatten().tolist() == pytest.approx([-1, 0.4, 1.8])  # by a mean of 2 and a variance of 25
    assert float(distance) == pytest.approx((4 - 2) + (7 - 5))


def test_a_batch_is_its_images_in_turn_until_the_bank_is_used():
    frames, together, alone = scenes(4)[0].double(), *(adapt("vptta", segmenter().double(), alpha=0.1) for _ in "12")
    torch.testing.assert_close(together(frames), torch.cat([alone(frame) for frame in frames.split(1)]))
    torch.testing.assert_close(together.bank.prompts, alone.bank.prompts)


def test_frozen_batch_norm_is_treated_alike():
    frames = scenes(2)[0].double()
    torch.testing.assert_close(
        *(adapt("vptta", segmenter(norm=norm).double())(frames) for norm in (nn.BatchNorm2d, FrozenBatchNorm2d))
    )


def test_frozen_it_is_the_next_image_without_a_step_and_can_be_exported():
    frames, method = scenes(5)[0], adapt("vptta", segmenter(), alpha=0.1, neighbours=2)
    method(frames[:4])
    frozen, still = method.freeze(), copy.deepcopy(method)
    still.optimizer.param_groups[0]["lr"] = 0
    torch.testing.assert_close(frozen(frames[4:]), still.predict(frames[4:]), atol=1e-4, rtol=0)
    torch.testing.assert_close(method.freeze(prompt_only=True)(frames), still.inspect(frames)["prompted"])
    assert not method.freeze(prompt_only=True)(frames).allclose(frames, atol=1e-3)
    torch.testing.assert_close(torch.export.export(frozen, (frames,)).module()(frames), frozen(frames))


def test_a_black_frame_spoils_nothing():
    method = adapt("vptta", segmenter(), neighbours=1)
    assert all(method(frame).isfinite().all() for frame in [torch.zeros(1, 3, 32, 48)] * 2 + [scenes(1)[0]])


def test_a_gradient_that_is_not_finite_changes_nothing():
    method, frames = adapt("vptta", segmenter()), scenes(2)[0]
    method(frames)
    before = snapshot(method)
    method.model.network.body[0].register_forward_hook(lambda _, given, made: made * math.inf)
    with pytest.raises(ShiftplugError, match="not finite"):
        method(frames)
    assert_same(snapshot(method), before)


def test_what_it_cannot_work_with_is_refused():
    with pytest.raises(ShiftplugError, match="needs BatchNorm layers"):
        adapt("vptta", nn.Conv2d(3, 2, 1))
    with pytest.raises(ShiftplugError, match="on a map of features"):
        adapt("vptta", nn.Sequential(nn.Flatten(), nn.BatchNorm1d(12)))(torch.rand(2, 3, 2, 2))
    with pytest.raises(ShiftplugError, match="neighbours cannot be more than memory"):
        adapt("vptta", segmenter(), memory=4)
