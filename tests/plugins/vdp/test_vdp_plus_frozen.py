"""The frozen `vdp-plus`, against the prompts and the routing of the live one."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shiftplug
from plugin_vdp._plus import prompt
from plugin_vdp._plus.frozen import frozen
from settled import PARTS, Settled
from shiftplug import ShiftplugError
from shiftplug._adaptation.contract_stream import classifier, drifting_stream, scenes
from shiftplug._adaptation.freezing.export import exported
from support import assert_same, snapshot


def near(actual, expected, atol=1e-4):
    torch.testing.assert_close(actual, expected, rtol=0, atol=atol)


def conditions(shape=(3, 16, 16), count=20):
    """Day, night, noise, and a fourth that is like none of them."""
    generator = torch.Generator().manual_seed(0)
    day, night, noisy, other = scenes(4 * count, shape, generator)[0].chunk(4)
    noisy = (noisy + 0.2 * torch.randn(noisy.shape, generator=generator)).clamp(0, 1)
    return day.clamp(0, 1), 0.1 * night, noisy, (other > 0.5).float()


@pytest.fixture
def camera(model):
    day, night, noisy, _ = conditions()
    return Settled(model, [(day, ()), (night, {"exposure", "theta", "statistics"}), (noisy, {"denoise", "theta"})])


@pytest.mark.filterwarnings("ignore:every condition")
def test_a_chosen_domain_treats_every_image_and_other_sizes_have_their_own(camera, model):
    day, larger = conditions()[0], conditions((3, 20, 16))[1]
    near(camera.freeze(domain=3)(day), model(camera.corrections[3].prompt(day)))
    assert_same(Settled(model, [(day, {"levels"}), (larger, ())]).freeze()(larger), model(larger))
    for number in (None, 3):
        with pytest.raises(ShiftplugError, match="learned on images of 3 x 16 x 16, not 3 x 20 x 16"):
            camera.freeze(domain=number)(larger)
    for method, number in itertools.product([camera, shiftplug.adapt("vdp-plus", model)], [0, 4, True]):
        with pytest.raises(ShiftplugError, match=r"choose one of 1, 2, 3|met no images"):
            method.freeze(domain=number)
    both = Settled(model, [(day, {"levels"}), (larger, {"exposure"})])
    for number, images in ((1, day), (2, larger)):
        near(both.freeze(prompt_only=True)(images), both.corrections[number].prompt(images))


def test_each_image_has_its_own_domain_and_a_stranger_is_untouched(camera, model):
    day, night, noisy, strange = (images[:4] for images in conditions())
    before, module = snapshot(camera), camera.freeze()
    corrected = [camera.corrections[number].run(camera.model, images) for number, images in ((2, night), (3, noisy))]
    expected, mixed = torch.cat([model(day), *corrected, model(strange)]), torch.cat([day, night, noisy, strange])
    near(module(mixed), expected)
    with ThreadPoolExecutor(4) as pool:
        near(torch.cat(list(pool.map(module, mixed.repeat(4, 1, 1, 1).split(1)))), expected.repeat(4, 1))
    near(camera.freeze(domain=2)(night), expected[4:8])
    with pytest.warns(UserWarning, match="leaves out the BatchNorm statistics or refitted convolutions of domain 2"):
        prompted = camera.freeze(prompt_only=True)(mixed)
    assert_same((prompted[:4], prompted[12:], snapshot(camera)), (day, strange, before))
    assert (expected[4:12] - model(mixed[4:12])).abs().amax(1).min() > 1e-3


def test_clean_images_that_it_never_met_are_left_alone(model):
    day, night, noisy, _ = conditions()
    with pytest.warns(UserWarning, match="every condition that vdp-plus has met needs a prompt"):
        module = Settled(model, [(night, {"exposure"}), (noisy, {"denoise"})]).freeze(prompt_only=True)
    assert_same(module(day), day)


def test_a_batch_pays_only_for_the_steps_that_it_needs(camera, monkeypatch):
    module, sizes = camera.freeze(), []
    monkeypatch.setitem(prompt.STEPS, "denoise", (lambda images: sizes.append(len(images)) or images, ""))
    day, night, noisy, _ = conditions()
    module(torch.cat([day, night]))
    module(torch.cat([day, noisy[:2]]))
    assert sizes == [2]


def test_the_prompt_stays_in_float32_under_autocast_and_in_a_half_precision_module(model):
    day, _, noisy, _ = conditions()
    module, noisy = Settled(model, [(day, ()), (noisy, PARTS)]).freeze(prompt_only=True), noisy.half()
    expected = module(noisy.float())
    with torch.autocast("cpu"):
        assert_same(module(noisy.float()), expected)
    assert_same(module.half()(noisy), expected.half())
    assert not expected.half().equal(noisy)


def test_frames_of_any_size_are_routed_by_their_middles_and_one_size_is_exported(model):
    day, night, *_ = conditions((3, 32, 48))
    method = Settled(model, [(day[..., 8:24, 16:32], ()), (night[..., 8:24, 16:32], {"exposure", "theta"})])
    module = frozen(method.model, method.memory, prompt_only=True, frame_shape=(3, 32, 48))
    for frames in (night[:3, :, :, 8:40], night[:3]):
        near(module(frames), method.corrections[2].prompt(frames))
    mixed = torch.cat([day[:2], night[:2]])
    near(exported(module, mixed[:2])[0].module()(mixed), module(mixed))
    with pytest.raises(ShiftplugError, match="learned on images of 3 x 32 x 48"):
        exported(module, mixed[..., 8:40])


class Halves(torch.nn.Module):
    """It puts the halves of each image in the batch. One convolution has groups and no bias, and one has no layer."""

    def __init__(self):
        super().__init__()
        self.whole = torch.nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect")
        self.half_image = torch.nn.Conv2d(4, 4, 3, stride=2, groups=2, bias=False)

    def forward(self, images):
        halves = self.whole(images).relu().unflatten(2, (2, 8)).transpose(1, 2).flatten(0, 1)
        features = torch.nn.functional.conv2d(self.half_image(halves), weight=images.new_ones(3, 4, 1, 1).tril())
        return features.mean((2, 3)).view(-1, 2, 3).sum(1)


@pytest.mark.parametrize(("dtype", "atol"), [(torch.float32, 1e-5), (torch.float16, 5e-3)])
def test_an_exported_refit_gives_each_image_its_own_convolutions(dtype, atol):
    day, night, noisy, strange = conditions()
    method = Settled(model := Halves().eval(), [(day, ()), (night, {"refit"}), (noisy, {"refit", "wiener"})])
    for key in ("weight", "bias"):  # so the two routes refit different layers
        del method.corrections[2].tensors[f"network.whole.{key}"]
    mixed = torch.stack([noisy[0], day[0], night[0], strange[0], noisy[1], night[1]])
    corrections = [method.corrections[number] for number in (3, 1, 2, 1, 3, 2)]
    expected = torch.cat([each.run(method.model, row[None]) for each, row in zip(corrections, mixed, strict=True)])
    assert ((expected - model(mixed)).abs().amax(1) > 0.02).tolist() == [True, False, True, False, True, True]
    program = exported(method.freeze().to(dtype), mixed[:2].to(dtype))[0].module()
    near(program(mixed.to(dtype)).float(), expected, atol)
    near(torch.cat([program(image) for image in mixed.to(dtype).split(1)]).float(), expected, atol)
    one = exported(method.freeze(domain=3).to(dtype), mixed[:2].to(dtype))[0].module()
    near(one(mixed.to(dtype)).float(), method.corrections[3].run(method.model, mixed), atol)


@pytest.mark.filterwarnings("ignore:every condition")
def test_what_it_learned_from_a_stream_gives_what_predict_does():
    method, stream = shiftplug.adapt("vdp-plus", model := classifier(3), steps=2), drifting_stream()[:8]
    for images in stream:
        method(images)
    near(method.freeze()(stream[0]), method.predict(stream[0]))
    assert (method.freeze()(stream[0]) - model(stream[0])).abs().max() > 1
