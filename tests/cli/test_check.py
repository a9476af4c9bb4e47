"""`shiftplug check`, and the example plugin. Each line of a contract has a plugin here that breaks it."""

import json
from dataclasses import replace

import pytest
import torch

import shiftplug
from shiftplug._adaptation import contract as _methods
from shiftplug._condensation import contract as _providers
from support import ROOT, batches, snippets

METHOD = """
import itertools, threading, torch
from shiftplug_example.work import Tint
calls = itertools.count()
class Mine(Tint, seed_globals=False):
    def __init__(self, model, *, seed):
        super().__init__(model, seed=seed, lr=0.1)
        self.given = [model]
    {}
@shiftplug.hookimpl
def register_methods(register):
    register("mine", Mine)
"""
METHOD_FAULTS = {
    "logits": ("def forward(self, x): return super().forward(x).argmax(1)", "the shape (16,), not (16, 3)"),
    "labels": ("def forward(self, x, y=None): return super().forward(x)", "forward takes x, y"),
    "learns": ("def step(self, x): return self.classify(x)", "could not make it learn"),
    "hosts": (
        "def forward(self, x): return super().forward(x) if torch.is_grad_enabled() else self.predict(x)",
        "differ under no_grad, after eval()",
    ),
    "moves": ("def classify(self, x): return super().classify(x).float()", "not float64"),
    "precision": ("def forward(self, x): return super().forward(x) * 1e6", "in float16, its logits are not finite"),
    "one_image": ("def classify(self, x): return super().classify(x - x[1])", ".py:10)"),
    "callers_model": ("def step(self, x): self.given[0](x); return super().step(x)", "changed the model's weights"),
    "randomness": ("def forward(self, x): torch.rand(1); return super().forward(x)", "generator of torch"),
    "other_threads": (
        "def step(self, x):\n        with shiftplug.toolkit.seeded(1): return super().step(x)",
        "during a call, it had changed",
    ),
    "threads": (
        "def step(self, x): return super().step(x * (threading.current_thread() is threading.main_thread()))",
        "otherwise than from the same calls in one thread",
    ),
    "reset": ("def reset(self): pass", "after reset()"),
    "state": (
        "def step(self, x): self.seen = getattr(self, 'seen', 0) + 1; return super().step(x) * self.seen",
        "in parameters, buffers and optimizers",
    ),
    "not_finite": ("def forward(self, x): return super().forward(x.nan_to_num(0, 0, 0))", "with nan was accepted"),
    "predict": ("def predict(self, x): return self(x)", "changed its state"),
    "freeze": (
        "def build_frozen(self): return torch.nn.Sequential(self.model, torch.nn.Softmax(dim=0))",
        "depends on the rest of its batch",
    ),
    "segmentation": (
        "def classify(self, x): return super().classify(x if len(x) > 1 else x[..., :12, :12])",
        "for one image of (3, 9, 20), it returned the shape (1, 3, 4, 6), not (1, 3, 4, 10)",
    ),
    "detection": (
        "def step(self, x): return [{'boxes': found['boxes']} for found in self.classify(x)]",
        "did not return a dict of boxes, scores and labels",
    ),
}

PROVIDER = """
import itertools, torch
calls = itertools.count()
def mine(data, *, ipc, run):
    labels = torch.arange(len(data)).repeat_interleave(ipc)
    images = torch.cat([data.sample(label, ipc) for label in range(len(data))])
    {}
    return shiftplug.CondensedSet(images, labels)
@shiftplug.hookimpl
def register_providers(register):
    register("mine", mine)
"""
PROVIDER_FAULTS = {
    "size": ("images, labels = images[1:], labels[1:]", "gave its classes [1, 2, 2] images"),
    "uneven": ("torch.stack([data.images(0), data.images(1)])", ".py:8)"),
    "scale": ("images = (images - images.mean()) / images.std()", "pixels of 0.80 to 0.81 gave"),
    "seed": ("images = images + next(calls) / 1e5", "another set"),
    "progress": ("run.progress(1, 2)", "its last report was [(1, 2)]"),
    "resumes": (
        "for n in range(run.restore(images=images), 4): images += torch.rand(()) / 1e3; "
        "run.keep(n + 1, images=images); run.progress(n + 1, 4)",
        "does run.keep have all its state",
    ),
}


def test_every_line_can_fail():
    assert [*METHOD_FAULTS, *PROVIDER_FAULTS] == [line.__name__ for line in (*_methods.LINES, *_providers.LINES)]


@pytest.mark.parametrize("line", [*METHOD_FAULTS, *PROVIDER_FAULTS])
def test_a_fault_is_reported_under_its_line(line, example, install, run, monkeypatch):
    template, faults, module = (
        (METHOD, METHOD_FAULTS, _methods) if line in METHOD_FAULTS else (PROVIDER, PROVIDER_FAULTS, _providers)
    )
    declared = f", tasks=['classification', '{line}'])" if line in ("segmentation", "detection") else ")"
    install("mine", template.replace("seed_globals=False)", f"seed_globals=False{declared}").format(faults[line][0]))
    monkeypatch.setattr(module, "LINES", [getattr(module, line)])
    status, out, _ = run("check mine")
    expected = (0, "NOTE  ") if line == "learns" else (1, "FAILED")
    assert (status, out.splitlines()[1]) == (expected[0], f"  {expected[1]}  {getattr(module, line).__doc__}")
    assert faults[line][1] in out.splitlines()[2]


@pytest.mark.parametrize(
    ("start", "cause"), [(0, "plain attribute average remembers"), (20, "the loaded method gave other logits")]
)
def test_a_moving_average_in_a_plain_attribute_is_found_even_late(start, cause, example, install, run, monkeypatch):
    monkeypatch.setattr(_methods, "LINES", [_methods.state])
    step = f"self.average += 0.1 * (x.mean() - self.average) * (self.batches >= {start})"
    use = "self.average * (self.batches > 20)"
    install("mine", METHOD.format(f"average = 0.0\n    def step(self, x): {step}; return super().step(x) + {use}"))
    status, out, _ = run("check mine")
    assert (status, cause in out.partition(_methods.state.__doc__)[2].splitlines()[1]) == (1, True)


def test_a_method_that_would_save_frames_is_found(example, install, run, monkeypatch):
    prepare = "def prepare(self, shape): super().prepare(shape); self.register_buffer('last', None)"
    step = "def step(self, x): self.last = (255 * x.clamp(0, 1)).byte(); return super().step(x)"
    install("mine", METHOD.format(f"{prepare}\n    {step}"))
    monkeypatch.setattr(_methods, "LINES", [_methods.state])
    status, out, _ = run("check mine")
    assert (status, "last holds images of the stream" in out) == (1, True)


def test_a_method_that_draws_from_the_global_generators_passes_with_a_note(example, install, run):
    noisy = "def step(self, x): return super().step(x + torch.rand(()) / 10)"
    install("mine", METHOD.replace(", seed_globals=False", "").format(noisy))
    status, out, _ = run("check mine")
    assert (status, out.count("  NOTE "), "seed_globals=False" in out) == (0, 1, True)


def test_the_example_keeps_both_contracts(example, run):
    status, out, _ = run("check shiftplug_example -o lr=0.01")
    assert (status, out.splitlines()[0], out.splitlines()[-1]) == (
        0,
        "method shiftplug-example:tint lr=0.01",
        "All 24 lines hold",
    )


def test_a_provider_is_checked_on_short_runs(run, monkeypatch):
    monkeypatch.setattr(_providers, "LINES", _providers.LINES[:1])
    status, out, _ = run("check dc-fast -o real_batch=3")
    assert (status, out.splitlines()[0]) == (0, "provider shiftplug:dc-fast real_batch=3 iterations=2 outer=2")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [("broken", "no such thing"), ("nothing", "no method, provider or distribution"), ("tint -o x=1", "tint takes lr")],
)
def test_what_cannot_be_checked_is_one_line(arguments, cause, example, run):
    status, out, errors = run(f"check {arguments}")
    assert (status, out, errors.count("\n")) == (1, "", 1)
    assert cause in errors


def test_the_examples_names_are_in_every_command(example, run, model):
    listed = json.loads(run("plugins --json")[1])
    assert {each["name"] for each in listed["plugins"] if each["owner"] == "shiftplug-example"} == {"tint", "means"}
    assert [failure["owner"] for failure in listed["failures"]] == ["broken"]
    out = run("evaluate --method tint,vdp --model support:Net --data toy.npz --json -")[1]
    assert [report["method"] for report in json.loads(out)["evaluate"]] == ["tint", "vdp"]
    assert run("condense --provider means --data toy.npz --ipc 2 --out set")[0] == 0
    assert shiftplug.CondensedSet.load("set").labels.tolist() == [0, 0, 1, 1, 2, 2]

    method, (images,) = shiftplug.adapt("tint", model, lr="0.1"), batches(1)
    assert not torch.equal(method(images), method(images))


def test_the_manuals_segmenting_method_keeps_the_contract(device):
    exec(*snippets("plugins.md", "Tasks"), made := {})
    subject = _methods.MethodUnderTest(made["Confident"], device)
    _methods.segmentation(subject)
    assert replace(subject, task="segmentation").learns_after == 1


def test_the_manual_shows_the_example_as_it_is():
    entry_point = ROOT / "examples/plugin/shiftplug_example/plugin.py"
    assert snippets("plugins.md", "Writing a plugin") == [entry_point.read_text()]
