"""The frozen `vdp-plus`, against the prompts and the routing of the live one."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import shiftplug
from frozen_prompt import PARTS, method_with, prompt_with
from plugin_vdp._plus.frozen.median import median
from plugin_vdp._plus.frozen.waves import Waves
from plugin_vdp._plus.prompt.spectrum import dct
from shiftplug import ShiftplugError
from shiftplug._adaptation.contract_stream import classifier, drifting_stream, scenes
from support import Net, assert_same, snapshot

SHAPES = [(3, 16, 16), (1, 4, 7), (3, 67, 131), (1, 72, 520)]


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
    return method_with(
        model, [(day, ()), (night, {"exposure", "numbers", "statistics"}), (noisy, {"denoise", "numbers"})]
    )


@pytest.mark.parametrize("shape", SHAPES)
def test_each_part_gives_what_the_prompt_does(shape):
    images = 0.6 * conditions(shape, 2)[2]
    kinds = [{part} for part in PARTS] + [set(PARTS)]
    method = method_with(Net(shape[0]).eval(), [(images, parts) for parts in kinds])
    for number, parts in enumerate(kinds, start=1):
        expected = prompt_with(parts, images, number)(images)
        near(method.freeze(domain=number, prompt_only=True)(images), expected, atol=3e-4)
        assert not expected.equal(images)


@pytest.mark.parametrize("shape", [(3, 5, 1), (1, 64, 67), (3, 75, 224), (1, 74, 600)])
def test_the_transform_in_two_steps_is_the_dct(shape):
    images, waves = torch.randn(2, *shape), Waves(shape, torch.device("cpu"))
    near(waves(images), waves.arranged(dct(images)), atol=5e-4)
    near(waves.scaled(images, torch.ones(1)), images, atol=1e-5)


@pytest.mark.parametrize("count", [1, 100, 10_000, 10_001])
def test_the_median_by_counting(count):
    sizes = torch.randn(5, count).abs()
    sizes[1], sizes[2], sizes[3], sizes[4] = sizes[1].round(), sizes[2] * (sizes[2] > 1), 0, 0.3
    assert ((median(sizes)[:, 0] - sizes.median(1).values).abs() <= sizes.mean(1) / 8000).all()


def test_each_image_has_its_own_domain_and_a_stranger_is_untouched(camera, model):
    day, night, noisy, strange = (images[:4] for images in conditions())
    before, frozen = snapshot(camera), camera.freeze()
    expected = torch.cat([model(day), camera.predict(night), camera.predict(noisy), model(strange)])
    mixed = torch.cat([day, night, noisy, strange])
    near(frozen(mixed), expected)
    with ThreadPoolExecutor(4) as pool:
        near(torch.cat(list(pool.map(frozen, mixed.split(1)))), expected)
    near(camera.freeze(domain=2)(night), expected[4:8])
    with pytest.warns(UserWarning, match="leaves out the BatchNorm statistics of domain 2"):
        prompted = camera.freeze(prompt_only=True)(mixed)
    assert_same((prompted[:4], prompted[12:], snapshot(camera)), (day, strange, before))
    assert (expected[4:12] - model(mixed[4:12])).abs().amax(1).min() > 1e-3


def test_a_batch_pays_only_for_the_parts_that_it_needs(camera):
    frozen, ran = camera.freeze(), []
    for needed in frozen.module.filters[0].parts:
        needed.part.register_forward_hook(lambda part, given, _: ran.append((type(part).__name__, len(given[0]))))
    day, _, noisy, _ = conditions()
    frozen(day)
    frozen(torch.cat([day, noisy[:2]]))
    assert ran == [("Denoiser", 2), ("Adjust", 2)]


def test_what_it_learned_from_a_stream_gives_what_predict_does():
    method, stream = shiftplug.adapt("vdp-plus", model := classifier(3), steps=2), drifting_stream()[:8]
    for images in stream:
        method(images)
    near(method.freeze()(stream[0]), method.predict(stream[0]))
    assert (method.freeze()(stream[0]) - model(stream[0])).abs().max() > 1


def test_a_chosen_domain_treats_every_image_and_other_sizes_have_their_own(camera, model):
    day, larger = conditions()[0], conditions((3, 20, 16))[1]
    near(camera.freeze(domain=3)(day), model(camera.memory.value.domains[2].prompt(day)))
    assert_same(method_with(model, [(day, {"levels"}), (larger, ())]).freeze()(larger), model(larger))
    for number in (None, 3):
        with pytest.raises(ShiftplugError, match="learned on images of 3 x 16 x 16, not 3 x 20 x 16"):
            camera.freeze(domain=number)(larger)
    for method, number in itertools.product([camera, shiftplug.adapt("vdp-plus", model)], [0, 4, True]):
        with pytest.raises(ShiftplugError, match=r"choose one of 1, 2, 3|met no images"):
            method.freeze(domain=number)
    both = method_with(model, [(day, {"levels"}), (larger, {"exposure"})])
    for images in (day, larger):
        near(both.freeze(prompt_only=True)(images), both.inspect(images)["prompted"])


def test_the_prompt_stays_in_float32_under_autocast(camera):
    noisy, prompt = conditions()[2], camera.freeze(domain=3, prompt_only=True)
    with torch.autocast("cpu"):
        prompted = prompt(noisy)
    assert_same(prompted, prompt(noisy))


def test_freezing_warns_if_no_usual_condition_goes_without_a_prompt():
    _, night, *_ = conditions((3, 12, 12))
    with pytest.warns(UserWarning, match="every condition that vdp-plus has met needs a prompt"):
        method_with(Net(), [(night, {"exposure"})]).freeze()


@pytest.mark.parametrize("shape", [(3, 16, 16), (1, 9, 20)])
def test_a_made_up_image_reaches_each_prompt(shape):
    day, *others = conditions(shape)
    others += [day * (torch.rand(day.shape, generator=torch.Generator().manual_seed(1)) > 0.3), 0.9 * others[1]]
    method = method_with(Net(shape[0]).eval(), [(day, ()), *((images, {"levels"}) for images in others)])
    assert method.freeze().module.filters[0].places(torch.stack(method.frozen_examples(shape))).tolist() == [
        1,
        2,
        3,
        4,
        5,
    ]
