"""`Method.freeze`, and the statistics that it fixes BatchNorm at. The contract has a line on it for every method."""

import copy
import doctest
import pickle

import pytest
import timm
import torch
from torch import nn

import shiftplug
from shiftplug import Method, ShiftplugError, adapt
from shiftplug._adaptation.freezing.module import WINDOW
from shiftplug.toolkit import FILTERS, batch_norms, use_batch_statistics
from support import BUILT_IN, Net, assert_same, batches, briefly, snapshot, taught

NAMES = BUILT_IN


def adapted(name, model, stream, **options):
    method = taught(adapt(name, model, **briefly(name) | options), stream[0])
    for images in stream:
        method(images)
    return method


def near(actual, expected, atol=1e-4):
    torch.testing.assert_close(actual, expected, rtol=0, atol=atol)


@pytest.mark.parametrize("name", NAMES)
def test_it_is_a_plain_module_and_begins_as_the_model(name, model):
    first, second = batches(2)
    assert_same(adapt(name, model).freeze()(first), model(FILTERS[name](first) if name in FILTERS else first))
    frozen = adapted(name, model, [first]).freeze().train()
    assert not any(
        isinstance(m, Method) or m.training or m._forward_hooks or m._forward_pre_hooks for m in frozen.modules()
    )
    assert not any(weight.requires_grad for weight in frozen.parameters())
    before, output = snapshot(frozen), frozen(second)
    assert_same((snapshot(frozen), pickle.loads(pickle.dumps(frozen))(second)), (before, output))
    halved = adapted(name, model, [first]).half().freeze()(second.half())
    assert halved.dtype == torch.float16
    near(halved.float(), output, atol=0.5 if name == "few-labels" else 0.1)  # it magnifies these nearly equal features


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("norm", {}),
        ("tent", {"lr": 0}),
        ("roid", {"lr": 0, "prior_correction": False}),
        ("cotta", {"confidence": 0, "ema": 1}),
        ("vdp", {"ema": 1, "lr": 0.1}),
        ("vdp", {"lr": 0, "predictor": "student"}),
    ],
)
def test_it_has_the_statistics_of_the_pass_that_predicted(name, options, model):
    earlier, latest = batches(2, WINDOW)
    method = adapted(name, model, [0.3 * earlier], **options)
    logits = method(latest)
    method.predict(earlier), method.inspect(earlier)
    near(method.freeze()(latest[:1]), logits[:1])


@pytest.mark.parametrize(
    ("name", "options"), [("tent", {}), ("cotta", {"ema": 0.5, "confidence": 0}), ("vdp", {"ema": 0.5})]
)
def test_it_has_what_was_learned(name, options):
    model, (*stream, images) = Net().eval(), batches(4)
    model[1], model[7] = nn.GroupNorm(2, 8), nn.LayerNorm(8)
    method = adapted(name, model, stream, lr=0.1, **options)
    near(method.freeze()(images), method.predict(images), atol=1e-6)
    assert (method.freeze()(images) - model(images)).abs().max() > 1e-3


def test_small_batches_are_pooled_and_a_layer_that_cannot_measure_keeps_its_own(model):
    images = batches(1, 12)[0] * torch.linspace(0.1, 1, 12).view(-1, 1, 1, 1)
    first, last = batch_norms(adapted("norm", model, images.split(1)).freeze())
    variance, mean = torch.var_mean(model[0](images).detach(), (0, 2, 3), correction=0)
    near((first.running_mean, first.running_var), (mean, variance), atol=1e-5)
    assert_same(last.running_var, model[7].running_var)


def test_a_long_stream_of_single_frames_is_measured_now_and_then(model):
    method, (frame,) = adapted("norm", model, batches(WINDOW, 1)), batches(1, 1)
    means = set()
    for _ in range(14):
        means.add(float(method.latest_statistics.moments[0].sum()))
        method(0.1 * frame)
    assert len(means) == 3


def test_measuring_changes_no_logit_and_no_stored_statistic():
    model, images = timm.create_model("test_efficientnet").eval(), batches(1, 4, (3, 32, 32))[0]  # BatchNormAct2d
    method = adapt("norm", model)
    assert_same(method(images), copy.deepcopy(model).train()(images))
    assert_same(method.model.network.state_dict(), model.state_dict())
    near(method.freeze()(images), method.predict(images), atol=1e-3)


def test_a_step_that_fails_keeps_nothing_and_a_graph_may_outlast_its_batch(model):
    class Lagging(Method):
        def __init__(self, model):
            super().__init__(model)
            use_batch_statistics(self.model.requires_grad_())
            self.losses = []

        def step(self, images):
            self.losses.append((logits := self.model(images)).sum())
            if len(self.losses) == 2:
                sum(self.losses).backward()
                raise KeyError
            return logits

    method, (first, second) = Lagging(model), batches(2)
    method(first)
    before = snapshot(method)
    with pytest.raises(KeyError):
        method(second)
    assert_same(snapshot(method), before)


def test_the_statistics_are_saved_and_a_released_state_is_told_how_to_get_them(model, tmp_path):
    earlier, images = batches(2)
    method = adapted("tent", model, [earlier])
    method.load_state_dict({key: value for key, value in snapshot(method).items() if "latest" not in key})
    with pytest.raises(ShiftplugError, match="adapt it on a few more images"):
        method.freeze()
    method(images)
    method.save(tmp_path / "state")
    assert_same(Method.load(tmp_path / "state", model).freeze()(images), method.freeze()(images))


@pytest.mark.parametrize("ending", [nn.Softmax(1), nn.Sigmoid()])
def test_it_predicts_in_the_models_own_form(ending):
    model, (images,) = nn.Sequential(Net(classes=3 if isinstance(ending, nn.Softmax) else 1), ending), batches(1)
    method = adapt("norm", model)
    output = method(images)
    near(method.freeze()(images), output)


def test_a_subclass_that_predicts_in_its_own_way_is_told_what_to_override(model):
    class Mirrored(Method):
        def classify(self, images):
            return self.model(images.flip(3))

    class Scaled(type(adapt("vdp", model))):
        def classify(self, images):
            return 2 * super().classify(images)

    class Itself(Mirrored):
        def build_frozen(self):
            return self

    class Clipped(Mirrored):
        def build_frozen(self):
            return nn.Sequential(nn.Hardtanh(0, 0.5), self.model)

    for kind, cause in [
        (Mirrored, "override build_frozen"),
        (Scaled, "override build_frozen"),
        (Itself, "not the method"),
    ]:
        with pytest.raises(ShiftplugError, match=cause):
            kind(model).freeze()
    (images,) = batches(1)
    assert_same(Clipped(model).freeze()(images), model(images.clamp(max=0.5)))


def test_what_cannot_be_frozen_is_refused(model):
    for keywords, cause in [({"domain": 1}, "tent has no domains"), ({"prompt_only": True}, "tent has no prompt")]:
        with pytest.raises(ShiftplugError, match=cause):
            adapt("tent", model).freeze(**keywords)
    model[1], stream = nn.BatchNorm2d(8, track_running_stats=False), batches(1)
    with pytest.raises(ShiftplugError, match="such as norm"):
        adapted("source", model, stream).freeze()
    method = adapted("norm", model, stream)
    near(method.freeze()(stream[0][:1]), method.predict(stream[0])[:1])


@pytest.mark.parametrize("placement", ["random", "bottom-right"])
def test_the_prompt_of_vdp_alone(placement, model):
    *stream, images = batches(3)
    with pytest.raises(ShiftplugError, match="statistics=stored"):
        adapted("vdp", model, stream).freeze(prompt_only=True)
    method = adapted("vdp", model, stream, placement=placement, size=4, lr=0.1, ema=0.5, statistics="stored")
    prompt = method.freeze(prompt_only=True)
    assert_same(prompt(images), method.inspect(images)["prompted"])
    assert prompt(0 * images[:1, :, :4, :4]).count_nonzero() > 40


def test_the_example_in_its_docstring(model):
    scope = {"shiftplug": shiftplug, "model": model, "images": batches(1)[0]}
    example = doctest.DocTestParser().get_doctest(Method.freeze.__doc__, scope, "freeze", None, 0)
    assert tuple(doctest.DocTestRunner().run(example)) == (0, 3)
