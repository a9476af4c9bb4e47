"""A host's threads may share a method, and none of them sees it touch anything global."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from shiftplug import Method, adapt
from shiftplug._adaptation.contract_stream import classifier, drifting_stream
from shiftplug._core.plugins.contract import changes_since, global_state
from shiftplug.toolkit import seeded
from support import assert_same, batches, briefly, snapshot

NAMES = ["tent", "vdp", "vdp-plus"]


def quickly(name, model):
    return adapt(name, model, **briefly(name))


@pytest.mark.parametrize(("name", "calls"), [("tent", 64), ("vdp", 64), ("vdp-plus", 200)])
def test_eight_threads_on_one_method(name, calls, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    model, stream = classifier(3), drifting_stream()
    weights, before, method = snapshot(model), global_state(), quickly(name, model)
    statistics = {key: value for key, value in snapshot(method.model).items() if "running" in key}

    def call(number):
        work = (method, method.predict, method, method.inspect)[number % 4]
        work(stream[number * len(stream) // calls])
        return changes_since(before)

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(call, range(calls))) == {""}
    assert method.batches == calls // 2
    assert_same([snapshot(model), {key: snapshot(method.model)[key] for key in statistics}], [weights, statistics])


@pytest.mark.parametrize("name", NAMES)
def test_another_threads_random_numbers_are_those_it_would_get_alone(name):
    """That thread draws in the middle of each pass of the model."""
    model, drawn = classifier(3), []

    def draw_elsewhere(*_):
        thread = threading.Thread(target=lambda: drawn.append(torch.rand(())))
        thread.start()
        thread.join()

    model.register_forward_hook(draw_elsewhere)
    torch.manual_seed(7)
    method = quickly(name, model)
    for images in drifting_stream()[:2]:
        method(images)
    torch.manual_seed(7)
    assert_same(drawn, [torch.rand(()) for _ in range(max(len(drawn), 2))])


def test_two_methods_that_need_the_global_generators_take_turns(model):
    class Noisy(Method):
        def step(self, images):
            return torch.stack([self.model(images) + torch.rand(()) for _ in range(20)]).mean(0)

    def run(seed):
        method = Noisy(model, seed=seed)
        return [method(images) for images in stream]

    stream, before = batches(10), global_state()
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(run, range(4))), list(map(run, range(4))))
    assert not changes_since(before)


@pytest.mark.parametrize("draw", [lambda x: nn.functional.dropout(x, 0.5), lambda x: x + torch.randn_like(x)])
def test_a_model_that_draws_in_eval_mode_still_replays(draw, model):
    model.register_forward_hook(lambda _, __, logits: draw(logits))
    outputs = []
    for outside, name in itertools.product((1, 2), ("source", "tent")):
        with seeded(outside):
            before, method = global_state(), adapt(name, model)
            outputs.append([method(images) for images in batches(2)])
            assert not changes_since(before)
    assert_same(outputs[:2], outputs[2:])
