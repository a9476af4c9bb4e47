"""`vdp-plus` in front of a black-box model, which gives nothing but its logits."""

import pytest
import torch
from torch import nn

from plugin_vdp._plus.fitting import directions
from plugin_vdp._plus.prompt.adjust import zero_theta
from shifted_scenes import error, played
from shiftplug import adapt
from support import assert_same, drifting, scenes


class BlackBox(nn.Module):
    """It has no layers to find, and passes no gradient."""

    def __init__(self):
        super().__init__()
        self.logits = drifting(1)[0].__call__

    def forward(self, images):
        with torch.no_grad():
            return self.logits(images)


def with_impulses(images):
    return torch.where(torch.rand_like(images) < 0.1, 0, images)


def errors(change, classes=range(6)):
    """Of the model alone and of the method, on the second half of a stream."""
    images, labels = scenes(2400, seed=1)
    rows = torch.isin(labels, torch.tensor(classes)).nonzero()[:400, 0]
    images, labels, method = change(images[rows]), labels[rows], adapt("vdp-plus", BlackBox())
    played(method, images[:200], 100)
    return [error(each, images[200:], labels[200:], 100) for each in (BlackBox(), method)]


def test_it_repairs_a_shift():
    before, after = errors(with_impulses)
    assert after < before / 2


@pytest.mark.parametrize("classes", [range(6), [0, 3], [4]], ids=str)
def test_it_does_no_harm_to_clean_images_whichever_classes_they_have(classes):
    before, after = errors(lambda images: images, classes)
    assert after <= before + 1


def test_the_steps_climb_to_the_prompt_that_a_model_wants():
    class LikesBright(nn.Module):
        def forward(self, images):
            size = 20 * (images.mean((1, 2, 3)) - 0.3).clamp(min=0)
            return size[:, None] * nn.functional.one_hot(images[:, 0, 0].argmax(1), 16) + images[:, 1, 8]

    images, brightness = 0.7 * scenes(200)[0], []
    for steps in (16, 0):
        (method := adapt("vdp-plus", LikesBright(), without="guard", work=40, steps=steps))(images)
        brightness.append(method.inspect(images)["prompted"].mean())
    assert brightness[0] > brightness[1] + 0.05


def test_an_ordinary_model_may_go_without_gradients_and_then_needs_no_calibration():
    model = nn.Sequential(nn.Conv2d(3, 6, 5), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    method, images, graphs = adapt("vdp-plus", model, without="gradients", steps=1, work=20), scenes(300)[0], set()
    method(images[:2])
    method.model.register_forward_hook(lambda _, given, made: graphs.add(made.requires_grad))
    method(images[2:])
    assert (method.inspect(images)["stage"], graphs) == ("settled", {False})


def test_clean_images_speak_for_a_repair_that_the_logits_do_not_show():
    class Indifferent(nn.Module):
        def forward(self, images):
            return torch.arange(6.0).expand(len(images), 6).detach()

    def prompted(**options):
        (method := adapt("vdp-plus", Indifferent(), steps=0, work=20, **options))(corrupted)
        return method.inspect(corrupted)["prompted"]

    corrupted = with_impulses(images := scenes(32, seed=1)[0])
    assert_same(prompted(), corrupted)
    assert (prompted(calibrate=scenes(32)[0]) - images).square().mean() < (corrupted - images).square().mean() / 2


@pytest.mark.parametrize("channels", [1, 3])
def test_the_directions_are_independent(channels):
    rows = directions(zero_theta(torch.zeros(1, channels, 8, 8)))
    assert torch.linalg.matrix_rank(rows) == len(rows)
