"""Every registered method keeps every line of the contract. A new method is tested by being registered."""

import copy
import inspect
import json
from contextlib import nullcontext

import pytest
import safetensors.torch
import torch
from torch import nn

import shiftplug
from shiftplug._options import list_options
from shiftplug._registry import registry
from shiftplug.toolkit import use_batch_statistics
from support import Net, assert_same, batches, random_state, snapshot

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


BUILDERS = {name: lambda model, name=name, **given: shiftplug.adapt(name, model, **given) for name in NAMES} | {
    "vdp, shifting at each batch": lambda model, **given: shiftplug.adapt("vdp", model, threshold=0, **given),
    "vdp-plus, learning at each batch": lambda model, **given: shiftplug.adapt(
        "vdp-plus", model, window=2, steps=32, **given
    ),
    "a subclass": Trained,
}


@pytest.fixture(params=BUILDERS)
def build(request):
    return BUILDERS[request.param]


def play(method, stream):
    return [method(images) for images in stream]


def test_the_suite_covers_the_built_in_methods():
    assert {
        f"shiftplug:{name}" for name in ("source", "norm", "pseudo-label", "tent", "cotta", "roid", "vdp", "vdp-plus")
    } <= set(NAMES)


def test_is_a_module_that_returns_plain_logits(build, model, device):
    method, (images,) = build(model.to(device)), batches(1, device=device)
    given = images.clone()
    logits = method(images)
    assert isinstance(method, nn.Module)
    assert (type(logits), logits.shape, logits.requires_grad, logits.device) == (torch.Tensor, (6, 3), False, device)
    assert_same(images, given)


def test_has_no_way_to_take_labels(build, model):
    assert len(inspect.signature(build(model).forward).parameters) == 1


@pytest.mark.parametrize("host", [torch.no_grad, torch.inference_mode, nullcontext])
@pytest.mark.parametrize("training", [False, True])
def test_adapts_alike_under_any_host(build, model, host, training, device):
    free = build(model).to(device)
    expected = play(free, batches(4, device=device))
    with host():  # a host may do all of this under its own mode
        hosted = build(copy.deepcopy(model)).to(device).train(training)
        stream = batches(4, device=device)
        play(hosted, stream)
        hosted.reset()
        logits = play(hosted, stream[:2])
        hosted.load_state_dict(snapshot(hosted))
        logits += play(hosted.cpu().to(device), stream[2:])
    assert_same(logits, expected)
    assert_same(snapshot(hosted), snapshot(free))


def test_a_model_left_in_training_mode_gives_the_same(build, model):
    assert_same(play(build(copy.deepcopy(model).train()), batches(3)), play(build(model), batches(3)))


@pytest.mark.parametrize("played", [0, 2])
def test_survives_to(build, model, played, device):
    stream, still, moved = batches(4), build(model), build(model)
    expected = play(still, stream)[played:]
    play(moved, stream[:played])
    moved.to(device, torch.float64)
    logits = play(moved, [images.to(device, torch.float64) for images in stream[played:]])
    assert {(x.device, x.dtype) for x in logits} == {(device, torch.float64)}
    compared = None if device.type == "cpu" else 1  # a GPU draws other noise
    torch.testing.assert_close([x.float().cpu() for x in logits[:compared]], expected[:compared], atol=1e-3, rtol=0)
    moved.reset()
    assert moved(stream[0].to(device, torch.float64)).dtype == torch.float64


@pytest.mark.parametrize("shape", [(3, 12, 12), (1, 8, 8), (3, 9, 20), (3, 70, 70)])
def test_takes_a_batch_of_one(build, shape):
    for logits in play(build(Net(shape[0])), batches(3, size=1, shape=shape)):
        assert logits.shape == (1, 3)
        assert logits.isfinite().all()


def test_leaves_the_callers_model_as_it_was(build, model):
    model.train()
    before, untouched, (images,) = snapshot(model), copy.deepcopy(model), batches(1)
    method = build(model)
    play(method, batches(3))
    method.double().eval().reset()
    assert_same(snapshot(model), before)
    assert all(module.training for module in model.modules())
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())
    assert_same(model.eval()(images), untouched.eval()(images))


def test_leaves_the_global_random_state_as_it_was(build, model, device):
    stream, before = batches(3, device=device), random_state()
    method = build(model).to(device)
    play(method, stream)
    method.predict(stream[0])
    method.reset()
    assert random_state() == before


def test_does_not_depend_on_the_global_random_state(build, model):
    first = play(build(model, seed=5), batches(3))
    torch.manual_seed(123)
    assert_same(play(build(model, seed=5), batches(3)), first)


def test_replays_identically_after_reset(build, model, device):
    method, stream = build(model).to(device), batches(4, device=device)
    fresh, first = snapshot(method), play(method, stream)
    adapted = snapshot(method)
    for _ in range(2):
        method.reset()
        assert_same(snapshot(method), fresh)
        assert_same(play(method, stream), first)
        assert_same(snapshot(method), adapted)


@pytest.mark.parametrize("saved_after", [0, 3])
@pytest.mark.parametrize("loaded_after", [0, 2])
def test_continues_identically_after_load_state_dict(build, model, saved_after, loaded_after, device):
    stream = batches(6, device=device)
    first, second = build(model, seed=1).to(device), build(model, seed=2).to(device)
    play(first, stream[:saved_after])
    play(second, stream[:loaded_after])
    second.load_state_dict(safetensors.torch.load(safetensors.torch.save(first.state_dict())))
    assert_same(play(second, stream[saved_after:]), play(first, stream[saved_after:]))
    assert_same(snapshot(second), snapshot(first))


def test_a_loaded_state_is_not_shared_and_may_be_a_hosts(build, model):
    stream, first, second = batches(4), nn.Sequential(build(model)), nn.Sequential(build(model))
    play(first, stream[:2])
    second.load_state_dict(first.state_dict())
    assert_same(play(second, stream[2:]), play(first, stream[2:]))
    second[0].reset()
    assert_same(play(second, stream), play(build(model), stream))


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -float("inf")])
@pytest.mark.parametrize("played", [0, 2])
def test_refuses_a_non_finite_batch_and_changes_nothing(build, model, value, played):
    stream, method = batches(4), build(model)
    play(method, stream[:played])
    before, bad = snapshot(method), stream[0].clone()
    bad[1, 2, 3, 4] = value
    with pytest.raises(ValueError, match="NaN or infinity"):
        method(bad)
    assert_same(snapshot(method), before)
    assert_same(play(method, stream[played:]), play(build(model), stream)[played:])


@pytest.mark.parametrize("bad", [torch.zeros(3, 8, 8), torch.zeros(0, 3, 8, 8), torch.zeros(2, 3, 8, 8).byte(), None])
def test_refuses_what_is_not_a_float_batch(build, model, bad):
    with pytest.raises(ValueError, match="float NCHW"):
        build(model)(bad)


def test_predict_and_inspect_do_not_adapt(build, model):
    method = build(model)
    for images in batches(3):
        before = snapshot(method)
        predicted = method.predict(images)
        assert isinstance(getattr(method, "inspect", dict)(images), dict)
        assert_same(snapshot(method), before)
        assert_same(method(images), predicted)  # so the answer comes before the adaptation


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
