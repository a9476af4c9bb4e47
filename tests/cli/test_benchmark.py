"""`shiftplug benchmark`."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import dense_nets
import shiftplug
from annotated import save
from shiftplug._adaptation.evaluation import sweep
from shiftplug._core.plugins.registry import registry
from support import TESTS, Net, toy_data

MODEL = "--model support:Net --checkpoint net.pt"
SHORT = f"benchmark {MODEL} --data toy.npz --corruptions fog,contrast --batch-size 6 --seeds 2"
OUT = Path("shiftplug-benchmark")

FAILING = """
class Failing(shiftplug.Method):
    def step(self, images):
        raise KeyError("lost")

@shiftplug.hookimpl
def register_methods(register):
    register("failing", Failing, summary="")
"""


@pytest.fixture(autouse=True)
def _weights(run):
    torch.save(Net().state_dict(), "net.pt")


@pytest.fixture
def evaluated(monkeypatch):
    calls, real = [], sweep.run_stream
    monkeypatch.setattr(sweep, "run_stream", lambda method, *rest: calls.append(method) or real(method, *rest))
    return calls


def results(out=OUT):
    saved = json.loads((out / "results.json").read_text())
    return {row["method"]: row for row in saved["benchmark"][0]["rows"]}, saved["evaluate"]


def test_each_run_is_one_of_evaluate_and_the_table_is_their_means(run):
    status, out, _ = run(f"{SHORT} --method tent")
    rows, runs = results()
    assert (status, len(runs), sorted(rows)) == (0, 20, ["source", "tent"])
    model, clean = shiftplug.load_model("support:Net", checkpoint="net.pt"), shiftplug.load_data("toy.npz")
    protocols = {
        "standard": "continual",
        "mixed": "mixed",
        "skewed": "dirichlet",
        "video": "clips",
        "clean": "continual",
    }
    gains, harms = [], [0]
    for stream, protocol in protocols.items():
        errors = {"source": [], "tent": []}
        for name, seed in [(name, seed) for name in errors for seed in (0, 1)]:
            domains = shiftplug.load_domains("toy.npz", corrupt="fog,contrast", seed=seed)
            domains = {"clean": clean} if stream == "clean" else domains
            settings = {"protocol": protocol, "batch_size": 6, "shuffle": True, "seed": seed}
            errors[name].append(
                [*shiftplug.evaluate(shiftplug.adapt(name, model), domains, **settings).errors.values()]
            )
        assert rows["tent"][stream] == pytest.approx(np.mean(errors["tent"]))
        gains.append(np.mean(errors["source"]) - np.mean(errors["tent"]))
        harms += list(np.mean(errors["tent"], 0) - np.mean(errors["source"], 0))
    assert (rows["tent"]["gain"], rows["tent"]["worst harm"]) == pytest.approx((np.mean(gains), max(harms)), abs=1e-5)
    assert (rows["source"]["forgetting"], rows["tent"]["backward"], rows["source"]["clean sd"]) == (0, 1, None)
    assert "not an official benchmark" in " ".join(out.split())
    with (OUT / "table.csv").open() as file:
        assert [row["method"] for row in csv.DictReader(file)] == list(rows)
    assert run(f"report {OUT}/results.json")[0] == 0


def test_finished_runs_are_kept_until_their_images_change(run, evaluated):
    command = f"{SHORT} --streams standard,clean --method norm"
    first = run(command)[1]
    assert (run(command)[1], len(evaluated)) == (first, 8)
    assert "of which 8 are finished" in run(f"{command},neo")[2]
    assert len(evaluated) == 12
    run(f"{command} --predictions saved")
    run(f"{command} --predictions saved")
    assert (len(evaluated), len(list(Path("saved").glob("*.npz")))) == (20, 8)
    images, labels = toy_data()
    np.savez("toy.npz", images=images.flip(3).numpy(), labels=labels.numpy(), classes=["ant", "bee", "cat"])
    run(command)
    assert len(evaluated) == 28


def test_tables_with_other_columns_are_replaced_until_they_are_edited(run):
    command = f"{SHORT} --streams clean --method source --columns gain,ECE"
    assert [run(command)[0] for _ in range(2)] == [0, 0]
    assert ("ECE" in (text := (OUT / "table.md").read_text()), "harm rank" in text) == (True, False)
    (OUT / "table.md").write_text("My own table")
    assert "table.md exists" in run(command)[2]


def test_what_does_not_suit_is_left_out_with_its_reason(run):
    Path("nets.py").write_text("from torch import nn\nplain = lambda: nn.Sequential(nn.Flatten(), nn.Linear(192, 3))")
    torch.save(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 3)).state_dict(), "plain.pt")
    command = (
        "benchmark --model nets.py:plain --checkpoint plain.pt --data toy.npz --corruptions fog --seeds 1 --limit 2"
    )
    status, _, errors = run(command)
    left_out = {line.split()[2].rstrip(":") for line in errors.splitlines() if line.startswith("Left out")}
    assert (status, "Left out the mixed stream: there is only one domain" in errors) == (0, True)
    assert {"norm", "tent", "sar"} <= left_out
    assert (
        {"lame", "neo"} <= results()[0].keys() == {e.name for e in registry().entries if e.kind == "method"} - left_out
    )
    for meant, cause in [
        ("--method tent", "nothing to train"),
        ("-o tent.lr=1", "nothing to"),
        ("--streams mixed", "only one"),
    ]:
        status, _, errors = run(f"{command} {meant}")
        assert (status, cause in errors.splitlines()[-1]) == (1, True)


def test_an_option_of_several_methods_does_not_insist_on_those_that_need_a_vit(run):
    status, _, errors = run(f"{SHORT} --streams clean --limit 2 -o temperature=0.5")  # of roid and dpcore
    assert (status, "Left out dpcore: " in errors, "Left out foa: " in errors) == (0, True, True), errors
    status, _, errors = run(f"{SHORT} --streams clean --method foa -o calibrate=toy.npz")
    assert (status, "foa needs a timm or Hugging Face ViT" in errors) == (1, True)


def test_clean_images_do_not_insist_on_a_method_that_needs_labels(run):
    status, _, errors = run(f"{SHORT} --streams clean --limit 2 -o calibrate=toy.npz")
    assert (status, "Left out few-labels: " in errors, "Left out eata" in errors) == (0, True, False), errors


def test_a_method_that_fails_is_not_ranked_and_does_not_stop_the_others(run, install):
    install("failing", FAILING)
    status, _, errors = run(f"{SHORT} --streams clean --method failing,norm")
    assert (status, sorted(results()[0])) == (1, ["norm", "source"])
    assert "failing is not ranked, since it failed: failing on clean, seed 0: KeyError: 'lost'" in errors


def test_recorded_video_keeps_its_order_in_small_batches(run):
    Path("drift").mkdir()
    for name in ("day", "night"):
        Path(f"drift/{name}.npz").write_bytes(Path("toy.npz").read_bytes())
    status, _, errors = run(f"benchmark {MODEL} --data drift --video toy.npz --method source --seeds 1")
    protocols = [each["provenance"]["protocol"] for each in results()[1]]
    assert (status, "Left out the clean stream" in errors) == (0, True)
    assert [(each["name"], each["batch_size"], "shuffle" in each) for each in protocols[2:]] == [
        ("dirichlet", 200, True),
        ("video", 8, False),
    ]


def test_a_segmenter_is_ranked_by_its_own_metric(run):
    for number, (frame, mask) in enumerate(zip(*dense_nets.scenes(2), strict=True)):
        save(f"street/images/{number}.png", (255 * frame).byte().permute(1, 2, 0).numpy())
        save(f"street/masks/{number}.png", mask.byte().numpy())
    status, out, errors = run(
        "benchmark --model dense_nets:segmenter --data street --corrupt contrast --seeds 1 --method source"
    )
    assert (status, out.startswith("Online mIoU (%), higher is better")) == (0, True), errors
    assert results()[0]["source"]["clean"] > 80
    assert not {"skewed", "video", "ECE"} & results()[0]["source"].keys()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--streams fast", "unknown stream 'fast'"),
        ("--concentration 0", "concentration must be"),
        ("--seeds 999", "more than 10,000 runs"),
        ("--out toy.npz", "cannot write"),
        ("--clean . --out results", "lies in the data"),
        ("--clean missing", "missing"),
    ],
)
def test_bad_input_is_refused_before_any_run(flags, cause, run, evaluated):
    status, _, errors = run(f"{SHORT} {flags}")
    assert (status, cause in errors.splitlines()[-1], evaluated, OUT.exists()) == (1, True, [], False)


@pytest.mark.parametrize(
    ("name", "text"), [("table.tex", "My own table"), ("results.json", '{"format": "shiftplug.results"}')]
)
def test_another_file_in_the_folder_is_not_replaced(name, text, run, evaluated):
    Path(name).write_text(text)
    status, _, errors = run(f"{SHORT} --out .")
    assert (status, evaluated, Path(name).read_text()) == (1, [], text)
    assert f"{name} exists; choose another name, or add --overwrite" in errors


def test_processes_with_folders_of_their_own_share_the_runs(run, evaluated):
    """As on two machines. The second has finished some runs before."""
    command = f"{SHORT} --streams standard,skewed --method norm,neo"
    run(f"{command} --out alone")
    run(f"{command} --out rank1 --seeds 1")
    Path("launch.py").write_text(
        f"import os, sys; sys.path.append({str(TESTS)!r}); from shiftplug.cli._app import main\n"
        "sys.exit(main([*sys.argv[1:], '--out', 'rank' + os.environ['RANK']]))"
    )
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", "launch.py"]
    done = subprocess.run([*launcher, *command.split()], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout.count("Online error")) == (0, 1), done.stderr
    assert "of which 6 are finished" in done.stderr
    assert sorted(done.stderr.count(f"({place} of 6)") for place in range(1, 7)) == [1] * 6
    assert results(Path("rank0"))[0].keys() == results(Path("alone"))[0].keys()
    for method, row in results(Path("alone"))[0].items():
        assert results(Path("rank0"))[0][method] == pytest.approx(row, abs=1e-3)
    evaluated.clear()
    assert (run(f"{command} --out rank0")[0], evaluated) == (0, [])
