"""Tables in each format, plots, sweeps, and the paper's recipes."""

import csv
import io
import json
import runpy
import shlex
from pathlib import Path

import pytest
import torch
from exported import as_csv, as_latex, as_markdown
from PIL import Image

import shiftplug
from shiftplug._adaptation.evaluation.sweep import preview_prompt
from shiftplug._reports import plots
from shiftplug._reports.comparison import compare
from support import ROOT, assert_same, batches

EVALUATE = "evaluate --model support:Net --data toy.npz --batch-size 6 --method"


def report(method, errors, seed=0, views=1, names=("fog", "snow"), kind="user", **fields):
    provenance = {
        "method": method,
        "seed": seed,
        "protocol": {"name": "continual", "views": views, "seed": seed},
        "data": {name: {"source": "mine", "kind": kind} for name in names},
    }
    return shiftplug.Report(
        method=method,
        mean_error=sum(errors) / 2,
        errors=dict(zip(names, errors, strict=True)),
        images={},
        seconds=3,
        provenance=provenance,
        batch_errors=errors,
        starts=[[name, index] for index, name in enumerate(names)],
        **fields,
    )


def rows(text):
    return list(csv.DictReader(io.StringIO(text)))


def test_the_table_by_hand():
    reports = [report("source", [40, 60], seed) for seed in (0, 1)]
    reports += [report("vdp", [10, 30], 0, peak_memory_mb=100), report("vdp", [20, 40], 1, peak_memory_mb=200)]
    table = [*reports, reports[-1]]  # a run that is given twice counts once
    expected = {"fog": "15", "mean": "25", "mean sd": "7.0711", "gain": "25", "s/batch": "1.5", "peak MB": "150"}
    assert rows(as_csv(table))[1].items() >= expected.items()
    assert "| vdp | **15.0** | **35.0** | **25.0** ± 7.1 | +25.0 | 1.500 | 2 |" in as_markdown(table)
    assert r"vdp & \textbf{15.0} & \textbf{35.0} & \textbf{25.0} $\pm$ 7.1 & +25.0 & 1.500 & 2 \\" in as_latex(table)


def test_gain_is_over_source_with_the_same_views():
    reports = [report("source", [50, 50]), report("norm", [30, 30]), report("norm", [20, 20], views=2)]
    assert [row.gain for row in compare(reports)[0].rows] == [0, 20, None]
    assert compare([*reports, report("source", [45, 45], views=2)])[0].rows[2].gain == 25


def test_other_data_gets_its_own_table_and_regenerated_data_says_so():
    tables = [report("norm", [1, 2]), report("norm", [1, 2], kind="regenerated")]
    assert len(compare(tables)) == 2
    for written in (as_csv, as_markdown, as_latex):
        assert ["regenerated" in written([table]) for table in tables] == [False, True]


def test_users_names_stay_text(tmp_path):
    table = [report("norm", [1, 2], names=("=1+1", "a|b_ $\\x$ <i>50%\n&"))]
    assert list(rows(as_csv(table))[0])[1:3] == ["'=1+1", "a|b_ $\\x$ <i>50%\n&"]
    assert r"| =1+1 | a\|b\_ \$\\x\$ \<i\>50% \& |" in as_markdown(table)
    assert r"a\textbar{}b\_ \$\textbackslash{}x\$ \textless{}i\textgreater{}50\% \& &" in as_latex(table)
    plots.save_error_plot(compare(table), tmp_path / "plot.svg")  # as mathematics, \x would fail
    assert "=1+1" in (tmp_path / "plot.svg").read_text()


def test_the_plot_draws_the_mean_over_seeds_and_marks_shifts(monkeypatch):
    figures = []
    monkeypatch.setattr("shiftplug._reports.plots.save_figure", lambda figure, *_: figures.append(figure))
    plots.save_error_plot(compare([report("vdp", [10, 30], 0, shifts=[1]), report("vdp", [20, 40], 1)]), "unused")
    line, marks = figures[0].axes[0].lines
    assert (line.get_xydata().tolist(), marks.get_xydata().tolist()) == ([[0.5, 15], [1.5, 35]], [[1.5, 35]])


def test_a_glimpse_has_the_confidence_without_and_with_the_prompt(model, device):
    method, stream = shiftplug.adapt("vdp", model, lr=0.5, ema=0).to(device), batches(2, device=device)
    method(stream[0])
    seen = preview_prompt(method, stream[1])
    without = shiftplug.adapt("norm", model).to(device)(stream[1])
    torch.testing.assert_close(seen.probabilities, torch.stack([without[0], method(stream[1])[0]]).softmax(1).cpu())
    assert_same(seen.images[0], stream[1][0].cpu())
    assert (seen.images[1] - seen.images[0]).abs().max() > 0.4


def test_a_sweep_gives_a_row_for_each_value_and_every_format(run, npz):
    outputs = "--json r.json --csv r.csv --markdown r.md --latex r.tex --plot r.png --prompt-plot p.png"
    status, out, _ = run(f"{EVALUATE} source,tent,vdp -o lr=0.1,1e-1,1 -o vdp.lr=0.5 --seed 3 --seeds 2 {outputs}")
    assert status == 0
    table = rows(Path("r.csv").read_text())
    assert [(row["method"], row["seeds"]) for row in table] == [
        (label, "2") for label in ("source", "tent lr=0.1", "tent lr=1.0", "vdp lr=0.5")
    ]
    assert all("tent lr=1.0" in text for text in (out, Path("r.md").read_text(), Path("r.tex").read_text()))
    for name in ("r.png", "p.png"):
        Image.open(name).verify()

    last = json.loads(Path("r.json").read_text())["evaluate"][-1]  # as if nothing had run before it
    method = shiftplug.adapt("vdp", shiftplug.load_model("support:Net"), seed=4, lr=0.5)
    alone = shiftplug.evaluate(method, shiftplug.load_domains(npz.name), batch_size=6, seed=4)
    assert (last["batch_errors"], last["provenance"]) == (alone.batch_errors, alone.provenance)
    assert rows(run("report r.json --csv -")[1]) == table


def test_the_conditions_sweep_too(run):
    _, out, _ = run(f"{EVALUATE} norm --corrupt fog --severity 1,3 --protocol reset,recurring --rounds 2 --csv -")
    assert [row["method"] for row in rows(out)] == [
        "norm protocol=reset severity=1",
        "norm protocol=recurring severity=1 rounds=2",
        "norm protocol=reset severity=3",
        "norm protocol=recurring severity=3 rounds=2",
    ]


def test_finished_runs_outlive_a_failure(run, monkeypatch):
    def fails(*_):
        raise shiftplug.ShiftplugError("half-way")

    monkeypatch.setattr("plugin_vdp.VDP.step", fails)
    assert run(f"{EVALUATE} norm,vdp --json r.json")[0] == 1
    assert [each["method"] for each in json.loads(Path("r.json").read_text())["evaluate"]] == ["norm"]


@pytest.fixture
def recipes():
    return runpy.run_path(str(ROOT / "examples/vdp_paper.py"))


@pytest.mark.parametrize(
    ("recipe", "count", "row"),
    [
        pytest.param("table2", 8, "roid protocol=continual", marks=pytest.mark.slow),
        pytest.param("table3", 8, "tent protocol=reset", marks=pytest.mark.slow),
        ("table7", 12, "vdp update=prompts specific=false agnostic=true threshold=0.02"),
        pytest.param(
            "figure4 --benchmark cifar10", 19, "vdp size=3 placement=random distance=-6", marks=pytest.mark.slow
        ),
    ],
)
def test_each_recipe_runs_to_its_table(recipe, count, row, recipes, run, monkeypatch, capsys):
    def in_process(*arguments, quiet=False):
        assert run(shlex.join(map(str, arguments)))[0] == 0

    flags = "--model support:Net --data toy.npz --size 16 --limit 4 --corruptions fog,snow --out made"
    monkeypatch.setattr("sys.argv", ["vdp_paper.py", *recipe.split(), *flags.split()])
    monkeypatch.setitem(recipes["main"].__globals__, "shiftplug", in_process)
    recipes["main"]()
    made = {path.suffix: path for path in Path("made").iterdir()}
    table = {each["method"]: each for each in rows(made[".csv"].read_text())}
    assert (sorted(made), len(table)) == ([".csv", ".json", ".md", ".png", ".tex"], count)
    assert "regenerated" in table[row]["setting"]
    assert ("Reported by the paper" in capsys.readouterr().out) == recipe.startswith("table")


def test_a_recipe_prefers_official_data(recipes, tmp_path):
    assert recipes["data_flags"]("cifar10", None, tmp_path)[1::4] == ["cifar10", "all"]
    (tmp_path / "CIFAR-10-C").mkdir()
    assert recipes["data_flags"]("cifar10", None, tmp_path) == ["--data", "cifar10-c", "--root", str(tmp_path)]
    with pytest.raises(SystemExit, match="or clean images"):
        recipes["data_flags"]("imagenet", None, tmp_path)
