"""Every registered method keeps the lines of the contract that its own code could break. `Method` keeps the rest."""

import copy
import functools
import json

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import shiftplug
from shiftplug._adaptation import contract
from shiftplug._adaptation.method import served_tasks
from shiftplug._check import _with_labels
from shiftplug._core.plugins.contract import Inconclusive
from shiftplug._core.plugins.options import list_options
from shiftplug._core.plugins.registry import registry
from shiftplug.toolkit import use_batch_statistics
from support import BUILT_IN, Net, assert_same, batches, briefly, snapshot, taught

ENTRIES = {entry.name: entry for entry in registry().entries if entry.kind == "method" and entry.name in BUILT_IN}
WITH_PRESETS = [name for name, entry in ENTRIES.items() if "preset" in list_options(entry.options)]
STATELESS = ["source", "norm", "lame", *shiftplug.toolkit.FILTERS]

BASE_LINES = ["labels", "hosts", "callers_model", "threads", "not_finite"]
OWN_LINES = ["logits", "moves", "precision", "randomness", "reset", "state", "predict", "freeze"]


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
    return lambda model, **given: taught(shiftplug.adapt(name, model, **options, **given), *batches(1))


BUILDERS = {name: quickly(name) for name in ENTRIES} | {
    "vdp, shifting at each batch": quickly("vdp", threshold=0, augment="noise"),
    "a subclass": Trained,
}
CASES = [
    *((name, "classification", line) for name in BUILDERS for line in OWN_LINES),
    *((name, "classification", line) for name in ENTRIES for line in ("one_image", "other_threads")),
    *((name, "classification", line) for name in ("a subclass", "tent", "vdp-plus") for line in BASE_LINES),
    *(
        (name, task, line)
        for name, entry in ENTRIES.items()
        for task in served_tasks(entry.load())
        for line in (*OWN_LINES, "changing_size")
        if task != "classification"
    ),
]


@functools.cache
def under_test(name, device, task="classification"):
    build = functools.partial(_with_labels, name, {}) if name == "few-labels" else BUILDERS[name]  # as `check` does
    return contract.MethodUnderTest(build, device, task)


@pytest.fixture(params=[*BUILDERS, "vdp-plus, learning at each batch"])
def build(request):
    return BUILDERS.get(request.param) or quickly("vdp-plus", window=2, steps=8)


def outputs(method, stream):
    return [method(images) for images in stream]


def test_no_line_is_left_out():
    others = {"learns", "segmentation", "detection", "changing_size"}
    assert {line for *_, line in CASES} | others == {line.__name__ for line in contract.LINES} | others


@pytest.mark.parametrize(("name", "task", "line"), CASES)
def test_keeps_the_line(name, task, line, device):
    getattr(contract, line)(under_test(name, device, task))


@pytest.mark.parametrize("name", [name for name in BUILDERS if name not in STATELESS])
def test_it_learns_from_the_stream_of_the_check(name, device):
    contract.learns(under_test(name, device))


@pytest.mark.parametrize("name", STATELESS)
def test_a_stateless_method_gets_a_note(name, device):
    with pytest.raises(Inconclusive, match="576 shifted images"):
        contract.learns(under_test(name, device))


@pytest.mark.cuda
def test_a_move_to_a_gpu_keeps_what_was_learned(build, model):
    stream, still, moved = batches(3), build(model), build(model)
    outputs(moved, stream[:2])
    torch.testing.assert_close(moved.cuda()(stream[2].cuda()).cpu(), outputs(still, stream)[2], atol=1e-3, rtol=0)


def test_takes_a_model_with_computed_weights(build):
    network = Net().eval()
    prune.l1_unstructured(network[0], "weight", 0.5)
    with pytest.warns(FutureWarning):
        nn.utils.weight_norm(network[-1])
    assert all(logits.isfinite().all() for logits in outputs(build(network), batches(2)))
    assert_same(shiftplug.adapt("source", network)(*batches(1)), network(*batches(1)))


@pytest.mark.parametrize("name", ["a subclass", "rotta", "vdp", "vdp-plus"])
def test_a_loaded_state_is_not_shared_and_may_be_a_hosts(name, model):
    build = BUILDERS[name]
    stream, first, second = batches(4), nn.Sequential(build(model)), nn.Sequential(build(model))
    outputs(first, stream[:2])
    second.load_state_dict(first.state_dict())
    assert_same(outputs(second, stream[2:]), outputs(first, stream[2:]))
    second[0].reset()
    assert_same(outputs(second, stream), outputs(build(model), stream))


def test_names_what_is_wrong_with_a_non_finite_batch(model):
    with pytest.raises(ValueError, match="NaN or infinity"):
        Trained(model)(batches(1)[0] / 0)


@pytest.mark.parametrize("bad", [torch.zeros(3, 8, 8), torch.zeros(0, 3, 8, 8), torch.zeros(2, 3, 8, 8).byte(), None])
def test_refuses_what_is_not_a_float_batch(model, bad):
    with pytest.raises(ValueError, match="float NCHW"):
        Trained(model)(bad)


def test_the_prediction_comes_before_the_adaptation(build, model):
    method = build(model)
    for images in batches(3):
        predicted = method.predict(images)
        assert_same(method(images), predicted)


@pytest.mark.parametrize("name", WITH_PRESETS)
@pytest.mark.parametrize(("side", "preset", "other"), [(64, "cifar", "imagenet"), (65, "imagenet", "cifar")])
def test_image_size_chooses_the_preset_unless_it_is_given(name, model, side, preset, other):
    left_out, same, overruled = (quickly(name, preset=each)(model) for each in (None, preset, other))
    for method in (left_out, same, overruled):
        method(*batches(1, 2, (3, side, side)))
    assert (left_out.provenance["options"]["preset"], overruled.provenance["options"]["preset"]) == (preset, other)
    assert left_out.provenance["options"] == same.provenance["options"]
    assert_same(snapshot(left_out), snapshot(same))


@pytest.mark.parametrize("name", ENTRIES)
def test_options_are_keyword_only_typed_and_checked(name, model):
    options = list_options(ENTRIES[name].options)
    with pytest.raises(TypeError):
        shiftplug.adapt(name, model, 0)
    with pytest.raises(ValueError, match="unknown option 'nonsense'") as refusal:
        shiftplug.adapt(name, model, nonsense=1)
    for option in options:
        assert option in str(refusal.value)
        with pytest.raises(ValueError, match=f"option {option}="):
            shiftplug.adapt(name, model, **{option: object()})


@pytest.mark.parametrize("name", ENTRIES)
def test_results_record_what_made_them(name, model):
    entry = ENTRIES[name]
    domains = {"one": (batches(1)[0], [0, 1, 2, 0, 1, 2])}
    method = taught(shiftplug.adapt(name, model, seed=7), *batches(1))
    record = shiftplug.evaluate(method, domains, batch_size=4).provenance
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
    methods = {name: shiftplug.adapt(name, model) for name in ENTRIES}
    safe = {name for name, method in methods.items() if not method.needs_shuffled_batches}
    assert safe == {"source", "lame", "rotta", "vptta", "vdp-plus", "few-labels", *shiftplug.toolkit.FILTERS}
    assert Trained(model).needs_shuffled_batches
    assert not shiftplug.adapt("vdp", model, statistics="stored").needs_shuffled_batches
    assert not shiftplug.adapt("norm", nn.BatchNorm2d(3), task="segmentation").needs_shuffled_batches
