"""Tables that can go into a paper as they are."""

import os
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from exported import squeezed

from shiftplug import Method, adapt, evaluate
from shiftplug._core.paths import short_path
from shiftplug._reports.comparison import method_labels
from shiftplug._reports.error_tables import rank
from shiftplug._reports.results import export_results, read_results
from support import FIXTURES, TESTS, Net, scenes, toy_data

NAMES = ["50% fog_&_$now #1", r"\input{x} ~^<|>", "[café]", "*"]


@pytest.mark.parametrize(
    ("text", "short"),
    [
        ("/home/ann/nets.py:build", "nets.py:build"),
        ("/data/cifar10/test.npz", "cifar10/test.npz"),
        ("~/photos/val/", "photos/val"),
        (r"C:\Users\ann\photos", "photos"),
        ("hf:/models/vit", "hf:vit"),
        *((same, same) for same in ("hf:google/vit-base", "robustbench:cifar10/Standard", "photos/val", "0.1", "")),
    ],
)
def test_short_paths(text, short):
    assert short_path(text) == short


def test_no_table_names_a_folder_or_counts_threads(run, npz):
    command = f"evaluate --method source,eata -o calibrate={npz} --model {TESTS}/support.py:Net --data {npz}"
    status, out, _ = run(f"{command} --markdown a.md --latex a.tex --csv a.csv --plot a.svg --json a.json")
    assert status == 0
    for text in (out, *(Path(f"a.{ending}").read_text() for ending in ("md", "tex", "csv", "svg"))):
        assert "support.py:Net" in text
        assert ("uses clean images" in text, "calibrate=" in text) == (True, False)
        assert not any(hidden in text for hidden in (str(TESTS), str(npz.parent.parent), "thread"))
    assert [part in Path("a.json").read_text() for part in (str(npz.parent), "thread")] == [False, True]


@pytest.mark.parametrize("name", ["eata", "vdp-plus", "few-labels"])
def test_clean_images_from_memory_mark_a_row_also_after_loading(name, tmp_path):
    images, labels = scenes(48)[0], torch.arange(48) % 3
    model, options = Net().eval(), {"labelled": (images[:8], labels[:8])} if name == "few-labels" else {}
    plain, calibrated = (adapt(name, model, **options, **own) for own in ({}, {"calibrate": images[8:24]}))
    calibrated.save(tmp_path / "state")
    methods = plain, calibrated, Method.load(tmp_path / "state", model)
    records = [evaluate(method, {"day": (images[24:], labels[24:])}).provenance for method in methods]
    first, *others = method_labels([(name, record) for record in records])
    mark = "[uses 8 labels and clean images]" if options else "[uses clean images]"
    assert ("clean images" in first, "calibrate=" in first) == (False, False)
    assert [(mark in label, "calibrate" in label) for label in others] == [(True, False)] * 2


def test_rows_name_their_clean_images_only_where_these_differ():
    records = [{"options": {"calibrate": file}, "calibrated": True} for file in ("/data/a.npz", "/data/b.npz")]
    assert method_labels([("eata", each) for each in records]) == [
        "eata calibrate=a.npz [uses clean images]",
        "eata calibrate=b.npz [uses clean images]",
    ]


@pytest.fixture
def source():
    return evaluate(adapt("source", Net()), dict.fromkeys(NAMES, toy_data()), clean=toy_data())


def ranking_of(source, **methods):
    """Each method is given by its errors: for each stream and seed, those of two domains."""

    def report(name, errors):
        named = dict(zip(NAMES, errors, strict=False))
        made_by = source.provenance | {"method": name}
        return replace(source, errors=named, mean_error=sum(errors) / 2, block_errors={}, provenance=made_by)

    methods["source"] = [[(50, 50), (40, 40)], [(10, 10), (10, 10)]]
    streams = {"standard": "a", "clean": "b"}
    runs = {
        name: {stream: [report(name, errors) for errors in seeds] for stream, seeds in zip(streams, own, strict=True)}
        for name, own in methods.items()
    }
    return rank(runs, streams)


def test_a_ranking_by_hand(source):
    bold, mild = [[(10, 20), (10, 20)], [(10, 18), (10, 14)]], [[(46, 46), (36, 36)], [(10, 10), (10, 10)]]
    ranking = ranking_of(source, **{"=mild": mild, "bold": bold})
    rows = {row["method"]: row for row in ranking.records()}
    keys = "gain", "gain rank", "worst harm", "harm rank"
    assert {name: [row[key] for key in keys] for name, row in rows.items()} == {
        "bold": [13.5, 1, 6, 3],  # 30 on one stream, and -3 on the other
        "=mild": [2, 2, 0, 1],
        "source": [0, 3, 0, 1],
    }
    assert (rows["bold"]["worst harm on"], rows["bold"]["standard sd"]) == (f"clean/{NAMES[1]}", None)
    assert rows["bold"]["gain sd"] == pytest.approx(float(torch.tensor([15.5, 11.5]).std()))
    row = "| bold | **15.0** | 13.0 ± 1.4 | **+13.5** ± 2.8 | 1 | 6.0! | 3 |"
    assert row in squeezed(ranking.export("markdown"))
    assert "\n'=mild," in ranking.export("csv")


def test_the_latex_compiles(source, tmp_path):
    if shutil.which("pdflatex") is None:
        (pytest.fail if os.environ.get("SHIFTPLUG_REQUIRE_DATA") else pytest.skip)("needs pdflatex")
    worse = [[(90, 90), (80, 80)], [(10, 10), (10, 10)]]
    saved = [read_results(file) for file in sorted(FIXTURES.glob("results-v*.json"))]
    tables = [export_results("latex", reports, scores, ["all"]) for reports, scores in [([source], []), *saved]]
    tables.append(ranking_of(source, **dict.fromkeys(NAMES, worse)).export("latex", ["all"]))
    body = "\\clearpage\n".join(tables)
    (tmp_path / "paper.tex").write_text(
        "\\documentclass[twocolumn]{article}\\usepackage{booktabs,graphicx}\\begin{document}\n"
        f"Text.\n{body}\\end{{document}}\n"
    )
    flags = "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape"
    done = subprocess.run(["pdflatex", *flags, "paper.tex"], cwd=tmp_path, capture_output=True, check=False)
    assert done.returncode == 0, done.stdout[-1500:]
    assert b"Overfull" not in done.stdout
