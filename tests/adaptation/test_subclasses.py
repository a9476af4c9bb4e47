"""A subclass of `Method` may be written as any other PyTorch module is."""

import copy
import pickle
from functools import cached_property

import pytest
import timm
import torch
from torch import nn

import plugin_vdp
from shiftplug import Method, ShiftplugError, adapt
from shiftplug._adaptation.contract import MethodUnderTest, moves, precision, reset, state
from shiftplug.toolkit import seeded
from support import assert_same, batches, random_state, snapshot


class Offset(Method):
    """Holds its attributes' places with None."""

    def __init__(self, model, *, seed=0):
        super().__init__(model, seed=seed)
        self.offset = self.optimizer = self.steps = None

    def prepare(self, shape):
        self.offset = nn.Parameter(torch.zeros(shape[0], 1, 1))
        self.optimizer = torch.optim.Adam([self.offset], 0.05)
        self.register_buffer("steps", torch.tensor(0))

    def classify(self, images):
        return self.model(images + self.offset)

    def step(self, images):
        logits = self.classify(images)
        self.optimizer.zero_grad()
        logits.softmax(1).amax(1).mean().neg().backward()
        self.optimizer.step()
        self.steps += 1
        return logits


class Scheduled(Offset):
    def prepare(self, shape):
        super().prepare(shape)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.8)

    def step(self, images):
        logits = super().step(images)
        self.schedule.step()
        return logits


class Bank(Method):
    """Its buffer of features grows from nothing."""

    def prepare(self, shape):
        self.register_buffer("features", torch.empty(0, 8))

    def classify(self, images):
        return self.model(images) + (self.features.mean() if len(self.features) else 0)

    def step(self, images):
        logits = self.classify(images)
        self.features = torch.cat([self.features, self.model.features(images)])
        return logits


class LateBank(Method):
    """Its buffers are declared in `__init__`: one as None, and one in a submodule."""

    def __init__(self, model, *, seed=0):
        super().__init__(model, seed=seed)
        self.register_buffer("last", None)
        self.bank = nn.Module()
        self.bank.register_buffer("labels", torch.empty(0, dtype=torch.long))

    def classify(self, images):
        return self.model(images) + (0 if self.last is None else self.last.mean() + self.bank.labels.sum() / 100)

    def step(self, images):
        logits = self.classify(images)
        self.last, self.bank.labels = self.model(images), torch.cat([self.bank.labels, logits.argmax(1)])
        return logits


class Cached(Offset):
    @cached_property
    def weights(self):
        return [self.offset]

    def prepare(self, shape):
        super().prepare(shape)
        self.optimizer = torch.optim.Adam(self.weights, 0.05)


@pytest.mark.parametrize("kind", [Offset, Scheduled, Bank, LateBank, Cached])
def test_ordinary_state_is_reset_saved_and_moved(kind, model, device, tmp_path):
    subject = MethodUnderTest(kind, device)
    assert subject.learns_after == 1
    for line in (reset, state, moves, precision):
        line(subject)

    method, stream = kind(model), batches(5)
    for images in stream[:3]:
        method(images)
    method.save(tmp_path / "state")
    copies = kind.load(tmp_path / "state", model), copy.deepcopy(method), pickle.loads(pickle.dumps(method))
    assert_same([[each(x) for x in stream[3:]] for each in copies], [[method(x) for x in stream[3:]]] * 3)


def test_a_reset_gives_back_what_prepare_replaced_and_keeps_a_users_setting(model):
    method = Offset(model)
    method(batches(1)[0])
    method.note = "mine"
    method.reset()
    assert (method.offset, method.optimizer, method.steps, method.note) == (None, None, None, "mine")


def test_work_that_prepare_does_only_once_is_not_repeated(model):
    class Doubled(Method):
        def __init__(self, model):
            super().__init__(model)
            self.hook = None

        def prepare(self, shape):
            self.hook = self.hook or self.model.register_forward_hook(lambda _, __, logits: 2 * logits)

    method, (images,) = Doubled(model), batches(1)
    for call in (method.predict, method, method):
        assert_same(call(images), 2 * model(images).detach())
        method.reset()


@pytest.mark.parametrize("name", ["tent", "vdp", "vdp-plus"])
def test_a_parent_may_load_only_its_own_part(name, model):
    parent, (images,) = nn.ModuleDict({"head": nn.Linear(3, 2), "method": adapt(name, model)}), batches(1, 40)
    parent.method(images)
    before, head = snapshot(parent.method), {"head.weight": torch.ones(2, 3), "head.bias": torch.ones(2)}
    result = parent.load_state_dict(head, strict=False)
    assert ("method.position" in result.missing_keys, result.unexpected_keys) == (True, [])
    assert_same([snapshot(parent.method), parent.head.bias.detach()], [before, torch.ones(2)])
    with pytest.raises(RuntimeError, match=r"Missing key.*method\.position"):
        parent.load_state_dict(head)
    with pytest.raises(ShiftplugError, match="not the state of a method"):
        parent.method.load_state_dict(model.state_dict())


def test_a_subclass_of_a_built_in_method_still_has_the_global_generators_seeded(model):
    class Noisy(plugin_vdp.VDP):
        def step(self, images):
            return super().step(images) + torch.rand(())

    answers = []
    for outside in (1, 2):
        with seeded(outside):
            method, before = Noisy(model), random_state()
            answers.append([method(images) for images in batches(2)])
            assert random_state() == before
    assert_same(*answers)


@pytest.mark.parametrize("name", ["resnet10t", "test_vit"])
def test_the_features_are_those_before_the_last_layer(name):
    network, images = timm.create_model(name, num_classes=7).eval(), torch.rand(2, 3, 160, 160)
    model = Method(network).model
    expected = network.forward_head(network.forward_features(images), pre_logits=True), network(images)
    torch.testing.assert_close(model.features_and_logits(images), expected)
    assert model.count_classes((3, 160, 160)) == 7


def test_a_model_without_a_last_linear_layer_has_no_features():
    with pytest.raises(ShiftplugError, match=r"does not end in an nn\.Linear"):
        Method(nn.Sequential(nn.Conv2d(3, 4, 12), nn.Flatten())).model.features(batches(1)[0])
