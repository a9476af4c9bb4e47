"""The marks on domains where a method is worse than `source`."""

import csv
import io
import json
from dataclasses import replace
from pathlib import Path

import pytest
from exported import as_csv, as_latex, as_markdown
from scipy import stats

from shiftplug import Report, ShiftplugError, adapt, evaluate
from shiftplug._reports import versus_source
from shiftplug._reports.comparison import compare
from shiftplug._reports.error_tables import error_tables
from shiftplug._reports.table import as_text
from shiftplug._reports.versus_source import LEGEND
from support import FIXTURES, Recorder, numbered, toy_data

SOURCE = [0, 80] * 5  # its own spread is wide, and must not count


def report(method, seed=0, protocol=None, **added):
    """For each domain, the points that are added to the error of `source` on each block."""
    blocks = {name: [a + b for a, b in zip(SOURCE, more, strict=True)] for name, more in added.items()}
    errors = {name: sum(each) / 10 for name, each in blocks.items()}
    provenance = {
        "method": method,
        "seed": seed,
        "protocol": {"name": "continual", "seed": seed} | (protocol or {}),
        "data": {name: {"source": "mine", "sha256": f"{seed} {protocol}"} for name in added},
    }
    fields = {"mean_error": sum(errors.values()) / len(errors), "images": {}, "seconds": 1, "provenance": provenance}
    return Report(method=method, errors=errors, block_errors=blocks, **fields)


def source(*names, **keywords):
    return report("source", **keywords, **{name: [0] * 10 for name in names})


@pytest.mark.parametrize(
    ("added", "difference", "margin", "verdict"),
    [
        # Five of m - 3 and five of m + 3 have the deviation sqrt(90 / 9), so a standard error of 1.
        ([1, 7] * 5, 4, 2.262, "worse"),
        ([0, 6] * 5, 3, 2.262, "higher"),
        ([1] * 10, 1, 0, "higher"),
        ([0] * 10, 0, 0, "not higher"),
        ([1, -5] * 5, -2, 2.262, "not higher"),
        ([100] + [0] * 9, 10, 22.62, "higher"),  # one bad clip
    ],
)
def test_the_verdict_by_hand(added, difference, margin, verdict):
    found = report("norm", fog=added).compared_with(source("fog")).versus_source["fog"]
    assert found == {"difference": difference, "margin": pytest.approx(margin), "verdict": verdict}


def test_the_constant_fits_the_number_of_blocks():
    assert round(stats.t.ppf(0.975, versus_source.BLOCKS - 1), 3) == versus_source._T_95


def test_every_format_has_the_marks_and_the_legend():
    reports = [source("a", "b", "c"), report("norm", a=[1, 7] * 5, b=[0, 6] * 5, c=[0] * 10)]
    table, lines = reports, as_text(*error_tables(reports)).splitlines()
    assert lines[4].split()[2:5] == ["44.0!!", "43.0!", "40.0"]
    assert lines[3].index("40.0", lines[4].index("44.0") - 2) == lines[4].index("44.0")
    assert "| norm | 44.0!! | 43.0! | **40.0** |" in as_markdown(table)
    assert r"norm & 44.0!! & 43.0! & \textbf{40.0} &" in as_latex(table)
    row = list(csv.DictReader(io.StringIO(as_csv(table))))[1]
    assert [row["a"], *(row[f"{name} vs source"] for name in "abc")] == ["44", "!!", "!", ""]
    assert LEGEND in lines
    for written in (as_csv, as_markdown, as_latex):
        assert (LEGEND in written(table), "!!" in written(reports[1:])) == (True, False)


def test_seeds_do_not_shrink_the_margin():
    runs = [report("norm", seed, fog=[[0, 6], [6, 0]][seed % 2] * 5) for seed in range(4)]
    table = compare([*(source("fog", seed=seed) for seed in range(4)), *runs])[0]
    assert [row.marks for row in table.rows] == [{}, {"fog": "!"}]


def test_only_source_on_the_same_stream_counts():
    worse = report("norm", fog=[9] * 10)
    assert compare([source("fog", seed=1), worse])[0].rows[1].marks == {}
    with pytest.raises(ShiftplugError, match="another stream"):
        worse.compared_with(source("fog", seed=1))
    with pytest.raises(ShiftplugError, match="Report of the method source"):
        worse.compared_with(worse)


@pytest.mark.parametrize(
    "protocol", [{"name": "drift"}, {"name": "video", "limit": 5}, {"keep_classes": 2, "kept_labels": [0, 1]}]
)
def test_gain_needs_source_on_the_same_images(protocol):
    others = [source("fog"), source("fog", protocol={"limit": 5}), report("norm", 0, protocol, fog=[2] * 10)]
    assert compare(others)[0].rows[2].gain is None
    assert compare([*others, source("fog", protocol=protocol)])[0].rows[2].gain == -2


def test_a_block_is_a_tenth_of_a_domain_and_holds_the_same_images_in_each_round():
    domains = {"long": numbered([1, 1, 1, 0] + [0] * 14 + [0, 1]), "short": numbered([1] * 9)}
    for keywords in ({"batch_size": 3}, {"protocol": "recurring"}, {"protocol": "drift"}):
        assert evaluate(Recorder(), domains, **keywords).block_errors == {"long": [100, 50, *[0] * 7, 50], "short": []}


@pytest.mark.parametrize("protocol", ["continual", "mixed", "drift"])
def test_real_runs_are_paired_at_any_batch_size(protocol):
    class Wrong(Recorder):
        def step(self, images):
            return super().step(images).roll(1, dims=1)  # always class 1

    domains = {"zeros": numbered([0] * 20), "ones": numbered([1] * 20), "few": numbered([0] * 9)}
    right = evaluate(Recorder(), domains, protocol=protocol, batch_size=7)
    right = replace(right, provenance=right.provenance | {"method": "source"})
    found = evaluate(Wrong(), domains, protocol=protocol, batch_size=4).compared_with(right)
    assert [each["verdict"] for each in found.versus_source.values()] == ["worse", "not higher", "higher"]
    assert "100.0!!" in str(found)


def test_python_and_the_command_agree_and_the_file_keeps_the_verdicts(run, model):
    assert run("evaluate --model support:Net --data toy.npz --method norm,source --json r.json")[0] == 0
    results = json.loads(Path("r.json").read_text())
    norm, plain = (Report(**item) for item in results["evaluate"])
    assert (norm.versus_source, plain.versus_source) == (norm.compared_with(plain).versus_source, None)
    Path("alone.json").write_text(json.dumps(results | {"evaluate": results["evaluate"][:1]}))
    assert "toy vs source" in run("report alone.json --csv -")[1]

    norm, plain = (evaluate(adapt(name, model), {"toy": toy_data()}) for name in ("norm", "source"))
    assert norm.compared_with(plain).versus_source["toy"]["difference"] == norm.mean_error - plain.mean_error


def test_results_without_blocks_are_only_ever_higher():
    old = Report(**json.loads((FIXTURES / "results-v1.json").read_text())["evaluate"][0])
    bad = replace(
        old, method="bad", errors=dict.fromkeys(old.errors, 99), provenance=old.provenance | {"method": "bad"}
    )
    assert set(compare([old, bad])[0].rows[1].marks.values()) == {"!"}
    assert "median s" not in str(old)
