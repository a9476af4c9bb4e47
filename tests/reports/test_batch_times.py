"""The median, 99th-percentile and worst time of a batch, on a clock that only the method moves."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from exported import as_csv, as_latex, as_markdown

from shiftplug import evaluate
from shiftplug._reports.error_tables import error_tables
from shiftplug._reports.records import batch_times
from shiftplug._reports.table import as_text
from support import Recorder, numbered


@pytest.fixture
def report(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr("shiftplug._adaptation.inference.time", clock)

    class Slow(Recorder):
        def step(self, images):
            clock.now += [3, 1, 9, 2, 4][len(self.seen)]
            return super().step(images)

        def describe(self, images):
            clock.now += 1000  # is not the method's time
            return {"shifts": 0}

    return evaluate(Slow(), {"one": numbered([0] * 5)}, batch_size=1)


def test_the_times_by_hand(report):
    # The 99th percentile of five lies 0.99 * 4 = 3.96 places along: 4 + 0.96 * (9 - 4).
    assert (report.median_batch_seconds, report.p99_batch_seconds, report.worst_batch_seconds) == (3, 8.8, 9)
    assert (report.batch_seconds, report.seconds, report.shifts) == ([3, 1, 9, 2, 4], 19, [])
    assert batch_times([2.0]) == (2, 2, 2)


def test_every_format_has_them(report):
    table, times = [report], ["s/batch", "median s", "p99 s", "worst s"]
    assert "3.800 3.0000 8.8000 9.0000" in " ".join(as_text(*error_tables(table, times)).split())
    assert "| 3.800 | 3.0000 | 8.8000 | 9.0000 |" in as_markdown(table, times)
    assert "& 3.800 & 3.0000 & 8.8000 & 9.0000" in as_latex(table, times)
    assert all(part in as_csv(table) for part in (",median s,p99 s,worst s,", ",3,8.8,9,"))


def test_the_batches_of_all_seeds_are_pooled(report):
    other = replace(report, batch_seconds=[19.0], provenance=report.provenance | {"seed": 1})
    assert ",3.5,18.5,19," in as_csv([report, other])
