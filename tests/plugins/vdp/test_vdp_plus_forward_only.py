"""vdp-plus on a model that gives nothing but its logits."""

import pytest
import torch
from torch import nn

import shiftplug
from plugin_vdp._plus.learning.forward_only import differences, directions, least_gain
from plugin_vdp._plus.learning.guard import uncertainty
from plugin_vdp._plus.prompt.transform import Prompt
from support import assert_same, drifting, scenes


class Sealed(nn.Module):
    """It has no layers to find and passes no gradient, and it counts the images that it is given."""

    passes = 0

    def __init__(self):
        super().__init__()
        self.answer = drifting(1)[0].__call__

    def forward(self, images):
        Sealed.passes += len(images)
        with torch.no_grad():
            return self.answer(images)


def errors(change, labels_kept=range(6), **options):
    """Of the model alone and of the method, on the second half of a stream."""
    images, labels = scenes(2400, seed=1)
    rows = torch.isin(labels, torch.tensor(labels_kept)).nonzero()[:400, 0]
    images, labels, model = change(images[rows]).clamp(0, 1), labels[rows], Sealed()
    method = shiftplug.adapt("vdp-plus", model, **options)
    logits = torch.cat([method(batch) for batch in images.split(100)])
    return [int((each.argmax(1) != labels)[200:].sum()) / 2 for each in (model(images), logits)]


def test_it_repairs_a_shift():
    before, after = errors(lambda images: torch.where(torch.rand_like(images) < 0.1, 0, images))
    assert (before > 30, after < 10) == (True, True)


@pytest.mark.parametrize("classes", [range(6), [0, 3], [4]], ids=str)
def test_it_leaves_clean_images_alone_whichever_classes_they_have(classes):
    before, after = errors(lambda images: images, classes)
    assert after <= before


def test_no_frame_costs_more_than_its_work_and_a_state_dict_goes_on_alike():
    model, frames = Sealed(), (0.3 * scenes(90, seed=1)[0]).split(1)
    method = shiftplug.adapt("vdp-plus", model, window=8)
    method(frames[0])
    for frame in frames[1:70]:
        Sealed.passes = 0
        method(frame)
        assert Sealed.passes <= 7
    assert method.inspect(frame)["stage"] == "learning"
    loaded = shiftplug.adapt("vdp-plus", model, window=8)
    loaded.load_state_dict(method.state_dict())
    assert_same([loaded(frame) for frame in frames[70:]], [method(frame) for frame in frames[70:]])
    assert_same(loaded.state_dict(), method.state_dict())


def test_the_steps_climb_to_the_prompt_that_a_model_wants():
    class LikesBright(nn.Module):
        def forward(self, images):
            sureness = 20 * (images.mean((1, 2, 3)) - 0.3).clamp(min=0)
            return sureness[:, None] * nn.functional.one_hot(images[:, 0, 0].argmax(1), 16) + images[:, 1, 8]

    images = 0.7 * scenes(200)[0]
    method = shiftplug.adapt("vdp-plus", LikesBright(), without="guard", work=40)
    unlearned = shiftplug.adapt("vdp-plus", LikesBright(), without="guard", steps=0)
    method(images), unlearned(images)
    assert method.inspect(images)["prompted"].mean() > unlearned.inspect(images)["prompted"].mean() + 0.05


def test_an_ordinary_model_may_go_without_gradients_and_then_needs_no_calibration():
    model = nn.Sequential(nn.Conv2d(3, 6, 5), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    method, images, graphs = shiftplug.adapt("vdp-plus", model, without="gradients", steps=1), scenes(64)[0], []
    method(images[:2])
    method.model.register_forward_hook(lambda _, given, made: graphs.append(made.requires_grad))
    method(images), method(images.flip(3))
    assert (method.inspect(images)["stage"], set(graphs)) == ("provisional", {False})


def test_clean_images_speak_for_a_repair_that_the_logits_do_not_show():
    class Indifferent(nn.Module):
        def forward(self, images):
            return torch.arange(6.0).expand(len(images), 6).detach()

    clean, images = scenes(32, seed=2)[0], scenes(32, seed=1)[0]
    spoilt = torch.where(torch.rand_like(images) < 0.1, 0, images)

    def prompted(images, **options):
        (method := shiftplug.adapt("vdp-plus", Indifferent(), steps=0, work=20, **options))(images)
        return method.inspect(images)["prompted"]

    assert_same(prompted(spoilt), spoilt)
    assert_same(prompted(images, calibrate=clean), images)
    assert (prompted(spoilt, calibrate=clean) - images).square().mean() < (spoilt - images).square().mean() / 3


def test_the_differences_by_hand():
    logits, over = torch.tensor([[2.0, -2], [-2, 2]]), torch.tensor([[1.0, -1], [1, -1]])
    unsure = uncertainty(torch.cat([logits, over]))
    # Spreads are 4 and 0 about a mean of 2; sizes are 4 and 1 about a mean of 2.5.
    expected = 2 * 4 / 2 + 2 * 3 / 2.5 + 8 * (unsure[2:] - unsure[:2])
    torch.testing.assert_close(differences(logits, over, (logits.mean(0), over.mean(0))), expected)
    # The two gains are equal, so only the stand-in's deviation is left: sqrt(2 / 3 / 2).
    assert least_gain(logits, over, errors=1) == pytest.approx(float(expected[0]) - 3**-0.5)


@pytest.mark.parametrize("channels", [1, 3])
def test_the_directions_are_independent(channels):
    assert torch.linalg.matrix_rank(directions(Prompt.blank(torch.zeros(1, channels, 8, 8)).theta)) == 10
