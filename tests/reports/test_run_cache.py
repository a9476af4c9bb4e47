"""An `evaluate` or a `score` that stops keeps its finished runs, and does not repeat them."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import make_dataclass
from pathlib import Path

import numpy as np
import pytest

from shiftplug import Report
from shiftplug._adaptation.evaluation import sweep as _sweep
from shiftplug._condensation.scoring import score as _score
from support import TESTS, toy_data

NET = "from support import Net\nclass Mine(Net): ...\n"
EVALUATE = "evaluate --method source,tent,vdp --model net.py:Mine --data toy.npz --batch-size 4"


def counted(monkeypatch, owner, name, stop_at):
    """The calls of a function, of which one is interrupted."""
    calls, real = [], getattr(owner, name)

    def counting(*arguments):
        calls.append(arguments)
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(owner, name, counting)
    return calls


def errors(out):
    return [(each["method"], each["batch_errors"], each["provenance"]) for each in json.loads(out)["evaluate"]]


@pytest.fixture
def stopped(run, monkeypatch):
    """Ctrl-C in the third run. Gives the runs that start afterwards."""
    Path("net.py").write_text(NET)
    calls = counted(monkeypatch, _sweep, "run_stream", 3)
    assert run(EVALUATE)[0] == 130
    return lambda: [method.provenance["method"] for method, *_ in calls[3:]]


def test_the_same_command_goes_on_and_then_leaves_nothing(stopped, run, cache):
    status, out, said = run(f"{EVALUATE} --json -")
    assert (status, stopped(), said.count("kept from")) == (0, ["vdp"], 2)
    assert not list((cache / "unfinished").iterdir())
    assert errors(run(f"{EVALUATE} --json -")[1]) == errors(out)
    assert stopped() == ["vdp", "source", "tent", "vdp"]


def other_data(part):
    images, labels = toy_data()
    np.savez("toy.npz", images=images + (part == "images"), labels=labels.roll(int(part == "labels")))


@pytest.mark.parametrize(
    ("change", "flags", "kept"),
    [
        (None, "-o tent.lr=0.5", ["source"]),
        (None, "--seed 1", []),
        (None, "--batch-size 5", []),
        (None, "--mean 0.5", []),
        (None, "--keep-classes 2", []),
        (lambda: other_data("images"), "", []),
        (lambda: other_data("labels"), "", []),
        (lambda: other_data("neither"), "", ["source", "tent"]),
        (
            lambda: Path("net.py").write_text(NET.replace("...", "\n def forward(s, x): return -super().forward(x)")),
            "",
            [],
        ),
        (lambda: [file.write_text("{") for file in Path(os.environ["SHIFTPLUG_CACHE"]).rglob("*.json")], "", []),
    ],
)
def test_a_run_is_repeated_if_anything_behind_it_differs(change, flags, kept, stopped, run):
    if change:
        change()
    assert run(f"{EVALUATE} {flags}")[0] == 0
    assert stopped() == [name for name in ("source", "tent", "vdp") if name not in kept]


def test_a_run_that_was_kept_with_fewer_figures_is_repeated(stopped, run, monkeypatch):
    monkeypatch.setattr(_sweep, "Report", make_dataclass("Later", [("more", int, 0)], bases=(Report,), frozen=True))
    assert (run(EVALUATE)[0], stopped()) == (0, ["source", "tent", "vdp"])


def test_after_kill_9(run):
    Path("net.py").write_text(NET)
    code = "import os, plugin_vdp, shiftplug.cli._app as app; plugin_vdp.VDP.step = lambda *_: os.kill(os.getpid(), 9)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(TESTS), *sys.path])}
    command = [sys.executable, "-c", f"{code}; app.main()", *shlex.split(EVALUATE)]
    assert subprocess.run(command, env=environment, capture_output=True, check=False).returncode == -9
    assert run(EVALUATE)[2].count("kept from") == 2


@pytest.mark.usefixtures("other_npz")
def test_score_goes_on_too(run, monkeypatch):
    run("condense --provider random --data toy.npz --ipc 1 --out set")
    calls, command = (
        counted(monkeypatch, _score.ScoringRun, "score", 2),
        "score set --data other.npz --arch mlp,lenet --epochs 2",
    )
    assert run(command)[0] == 130
    resumed = run(f"{command} --json -")[1]
    assert [trial.arch for trial, _ in calls] == ["mlp", "lenet", "lenet"]
    assert resumed == run(f"{command} --json -")[1]
