"""A sweep that is run in parts gives the table of the whole, and a table that cannot be trusted is not ranked."""

import csv
import io
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from exported import as_csv, as_latex, as_markdown
from rich.console import Console
from test_reports import report

from shiftplug._reports.comparison import compare
from shiftplug._reports.error_tables import error_tables
from support import PAGES

SWEEP = "evaluate --model support:Net --data toy.npz --batch-size 6 --corrupt contrast,gaussian_noise --seeds 2"
SWEEP += " --method source,norm,tent -o lr=0.1,1"
COLUMNS = "--columns domains,mean,gain,rank,seeds"


def ranks(reports):
    return [row.get("rank", "") for row in csv.DictReader(io.StringIO(as_csv(reports)))]


def test_parts_join_to_the_table_of_the_whole_sweep(run):
    def tables(command):
        status, out, said = run(f"{command} {COLUMNS} --markdown t.md --latex t.tex --csv t.csv --overwrite")
        assert status == 0, said
        return [out, *(Path(name).read_text() for name in ("t.md", "t.tex", "t.csv"))]

    whole = tables(SWEEP)
    assert ("**" in whole[1], r"\textbf" in whole[2], "*" in whole[3]) == (True, True, False)
    for part in (3, 1, 2):
        assert run(f"{SWEEP} --part {part} --parts 3 --json {part}.json")[0] == 0
    saved = [json.loads(Path(f"{part}.json").read_text()) for part in (1, 2, 3)]
    assert [len(each["evaluate"]) for each in saved] == [3, 3, 2]
    for files in ("1.json 2.json 3.json", "3.json 2.json 1.json", "2.json 1.json 2.json 3.json 2.json"):
        assert tables(f"report {files}") == whole

    Path("killed.json").write_text(json.dumps(saved[1] | {"evaluate": saved[1]["evaluate"][:-1]}))
    assert run(f"{SWEEP} --seed 1 --part 2 --parts 3 --json other.json")[0] == 0
    for files, lacking in [
        ("1.json", "2, 3"),  # whose rows have the same seed, and would look whole
        ("1.json 1.json 3.json", "2"),
        ("1.json killed.json 3.json", "2"),
        ("1.json other.json 3.json", "2"),
    ]:
        for text in tables(f"report {files}"):
            assert f"NOT RANKED: the sweep lacks runs of part {lacking} of 3" in " ".join(text.split())
            assert ("**" in text, r"\textbf" in text) == (False, False)


def test_the_manuals_array_job_runs(run):
    page = PAGES["evaluate.md"].read_text().replace("\\\n", "")
    job, join = re.findall(r"```bash\n(?:#.*\n)*shiftplug (.*)", page)
    job = job.replace("nets.py:build --checkpoint best.pt", "support:Net").replace("val/", "toy.npz")
    for task in "123456":
        assert run(job.replace("$SLURM_ARRAY_TASK_ID", task).replace("--corrupt all", "--corrupt contrast"))[0] == 0
    assert run(join.replace("parts/*.json", " ".join(map(str, Path("parts").glob("*.json")))))[0] == 0
    assert ("**" in (text := Path("table.md").read_text()), "rank" in text, text.count("tent lr")) == (True, True, 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--part 0 --parts 2 --json a.json", "from 1"),
        ("--part 3 --parts 2 --json a.json", "at most --parts 2"),
        ("--part 2 --json a.json", "at most --parts 1"),
        ("--part 1 --parts 9 --json a.json", "the 8 runs"),
        ("--part 1 --parts 2", "needs --json"),
        ("--part 1 --parts 2 --json a.json --prompt-plot a.png", "cannot draw"),
    ],
)
def test_bad_parts_are_refused(flags, message, run):
    status, _, said = run(f"{SWEEP} {flags}")
    assert (status > 0, message in said, Path("a.json").exists()) == (True, True, False)


def test_the_best_of_each_column_is_bold_by_hand():
    reports = [report("a", [10, 50]), report("b", [30, 20.01]), report("c", [40, 19.99])]
    assert ranks(reports) == ["2", "1", "2"]
    assert "| a | **10.0** | 50.0 | 30.0 |" in as_markdown(reports)
    assert r"b & 30.0 & \textbf{20.0} & \textbf{25.0} &" in as_latex(reports)
    segments = Console(width=100).render(error_tables(reports)[0])
    bold = [
        each.text.strip() for each in segments if each.style and each.style.bold and each.text.strip()[:1].isdigit()
    ]
    assert bold == ["10.0", "25.0", "20.0", "20.0"]


def test_the_highest_metric_is_best():
    def dense(name, miou):
        metrics = {"metrics": {"mIoU": {"fog": miou, "snow": miou}}, "mean_metrics": {"mIoU": miou}}
        return report(name, [100 - miou] * 2, **metrics)

    assert "| b | **60.0** | **60.0** | **60.0** |" in as_markdown([dense("a", 40), dense("b", 60)])


def test_only_rows_on_one_stream_and_without_labels_are_rivals():
    labelled = report("few", [1, 1])
    reports = [report("a", [30, 30]), report("b", [20, 20]), report("a", [5, 5], views=2)]
    reports += [replace(labelled, provenance=labelled.provenance | {"labels": 8})]
    assert ranks(reports) == ["2", "1", "", ""]
    assert ranks([*reports, report("b", [9, 9], views=2)]) == ["2", "1", "1", "", "2"]


def test_rows_with_different_seeds_are_not_ranked():
    reports = [report("a", [30, 30], 0), report("a", [10, 10], 1), report("b", [15, 15], 1)]
    assert ranks(reports) == ["", ""]
    assert compare(reports)[0].caption.endswith("NOT RANKED: the rows have different seeds")
    assert ranks([*reports, report("b", [35, 35], 0)]) == ["1", "2"]
