"""Every registered method keeps every line of the contract. A new method is tested by being registered."""

import copy
import functools
import json
from contextlib import nullcontext, suppress

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import shiftplug
from shiftplug._adaptation.contract import LINES, MethodUnderTest, learns, other_threads
from shiftplug._core.plugins.contract import Inconclusive
from shiftplug._core.plugins.options import list_options
from shiftplug._core.plugins.registry import registry
from shiftplug.toolkit import use_batch_statistics
from support import Net, assert_same, batches, briefly, snapshot

NAMES = [entry.full_name for entry in registry().entries if entry.kind == "method"]


class Trained(shiftplug.Method):
    """Stands for a third party's: it changes the weights, makes its optimizer at once, and draws noise."""

    def __init__(self, model, *, seed=0):
        super().__init__(model, seed=seed)
        use_batch_statistics(self.model)
        self.optimizer = torch.optim.SGD(self.model.requires_grad_().parameters(), lr=0.1, momentum=0.9)

    def step(self, images):
        logits = self.classify(images)
        self.optimizer.zero_grad()
        (logits * torch.randn(logits.shape).to(logits)).mean().backward()
        self.optimizer.step()
        return logits


def quickly(name, **options):
    options = briefly(name) | options
    return lambda model, **given: shiftplug.adapt(name, model, **options, **given)


BUILDERS = {name: quickly(name) for name in NAMES} | {
    "vdp, shifting at each batch": quickly("vdp", threshold=0, augment="noise"),
    "a subclass": Trained,
}
LEARNERS = {f"shiftplug:{name}" for name in ("pseudo-label", "tent", "cotta", "roid", "vptta", "vdp", "vdp-plus")}


@functools.cache
def under_test(name, device):
    return MethodUnderTest(BUILDERS[name], device)


@pytest.fixture(params=[*BUILDERS, "vdp-plus, learning at each batch"])
def build(request):
    return BUILDERS.get(request.param) or quickly("vdp-plus", window=2, steps=8)


def play(method, stream):
    return [method(images) for images in stream]


@pytest.mark.parametrize("line", LINES, ids=lambda line: line.__name__)
@pytest.mark.parametrize("name", BUILDERS)
def test_keeps_each_line_that_the_command_checks(name, line, device):
    """A baseline may learn nothing, and a plain subclass has the global generators seeded. Those get a note."""
    may_get_a_note = (line is learns and name not in LEARNERS) or (line is other_threads and name == "a subclass")
    with suppress(Inconclusive) if may_get_a_note else nullcontext():
        line(under_test(name, device))


def test_a_move_to_another_device_keeps_what_was_learned(build, model, device):
    stream, still, moved = batches(3), build(model), build(model)
    play(moved, stream[:2])
    torch.testing.assert_close(moved.to(device)(stream[2].to(device)).cpu(), play(still, stream)[2], atol=1e-3, rtol=0)


def test_takes_a_model_with_computed_weights(build):
    network = Net().eval()
    prune.l1_unstructured(network[0], "weight", 0.5)
    with pytest.warns(FutureWarning):
        nn.utils.weight_norm(network[-1])
    assert all(logits.isfinite().all() for logits in play(build(network), batches(2)))
    assert_same(shiftplug.adapt("source", network)(*batches(1)), network(*batches(1)))


def test_a_loaded_state_is_not_shared_and_may_be_a_hosts(build, model):
    stream, first, second = batches(4), nn.Sequential(build(model)), nn.Sequential(build(model))
    play(first, stream[:2])
    second.load_state_dict(first.state_dict())
    assert_same(play(second, stream[2:]), play(first, stream[2:]))
    second[0].reset()
    assert_same(play(second, stream), play(build(model), stream))


def test_names_what_is_wrong_with_a_non_finite_batch(build, model):
    with pytest.raises(ValueError, match="NaN or infinity"):
        build(model)(batches(1)[0] / 0)


@pytest.mark.parametrize("bad", [torch.zeros(3, 8, 8), torch.zeros(0, 3, 8, 8), torch.zeros(2, 3, 8, 8).byte(), None])
def test_refuses_what_is_not_a_float_batch(build, model, bad):
    with pytest.raises(ValueError, match="float NCHW"):
        build(model)(bad)


def test_the_answer_comes_before_the_adaptation(build, model):
    method = build(model)
    for images in batches(3):
        predicted = method.predict(images)
        assert_same(method(images), predicted)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("side", "preset"), [(32, "cifar"), (96, "imagenet")])
def test_image_size_chooses_the_preset(name, model, side, preset):
    has_preset = "preset" in list_options(registry().select("method", name).options)
    left_out = shiftplug.adapt(name, model)
    chosen = shiftplug.adapt(name, model, **({"preset": preset} if has_preset else {}))
    stream = batches(2, shape=(3, side, side))
    assert_same(play(left_out, stream), play(chosen, stream))
    assert_same(snapshot(left_out), snapshot(chosen))


@pytest.mark.parametrize("name", NAMES)
def test_options_are_keyword_only_typed_and_checked(name, model):
    options = list_options(registry().select("method", name).options)
    with pytest.raises(TypeError):
        shiftplug.adapt(name, model, 0)
    with pytest.raises(ValueError, match="unknown option 'nonsense'") as refusal:
        shiftplug.adapt(name, model, nonsense=1)
    for option in options:
        assert option in str(refusal.value)
        with pytest.raises(ValueError, match=f"option {option}="):
            shiftplug.adapt(name, model, **{option: object()})


@pytest.mark.parametrize("name", NAMES)
def test_results_record_what_made_them(name, model):
    entry = registry().select("method", name)
    domains = {"one": (batches(1)[0], [0, 1, 2, 0, 1, 2])}
    record = shiftplug.evaluate(shiftplug.adapt(name, model, seed=7), domains, batch_size=4).provenance
    assert json.loads(json.dumps(record)) == record
    assert (record["method"], record["seed"]) == (entry.name, 7)
    assert record["options"].keys() == list_options(entry.options).keys()
    assert (record["model"]["spec"], record["model"]["preprocessing"]["std"]) == ("Net", [1.0])
    assert record["data"]["one"]["kind"] == "user"
    assert (record["protocol"]["name"], record["protocol"]["batch_size"]) == ("continual", 4)
    assert torch.__version__.startswith(record["versions"]["torch"])

    hashes = [shiftplug.adapt(name, net).provenance["model"]["sha256"] for net in (copy.deepcopy(model), Net())]
    assert hashes[0] == record["model"]["sha256"] != hashes[1]


def test_which_methods_need_shuffled_batches(model):
    methods = {name.partition(":")[2]: shiftplug.adapt(name, model) for name in NAMES}
    safe = {name for name, method in methods.items() if not method.needs_shuffled_batches}
    assert safe == {"source", "lame", "rotta", "vptta", "vdp-plus"}
    assert Trained(model).needs_shuffled_batches
    assert not shiftplug.adapt("vdp", model, statistics="stored").needs_shuffled_batches
    assert not shiftplug.adapt("norm", nn.BatchNorm2d(3), task="segmentation").needs_shuffled_batches
