"""A table fits 100 columns, and `--columns` chooses what it shows."""

import csv
import io
import re

import pytest
from exported import as_csv, as_latex, as_markdown

from shiftplug import Report, ShiftplugError
from shiftplug._reports.error_tables import ERROR_COLUMNS, error_tables
from shiftplug._reports.table import as_text, parse_columns, table

DOMAINS = [f"elastic_transform_{number}" for number in range(15)]


def report(method):
    errors = {name: 10.5 + number for number, name in enumerate(DOMAINS)}
    provenance = {"method": method, "model": {"spec": "a long name " * 20}}
    measured = {"calibration_errors": dict.fromkeys(DOMAINS, 3.5), "peak_memory_mb": 700}
    return Report(
        method=method, mean_error=17.5, errors=errors, images={}, seconds=1, provenance=provenance, **measured
    )


@pytest.mark.parametrize("method", ["tent", "tent " + "option=value " * 12, "x" * 300])
@pytest.mark.parametrize("columns", [[], ["all"]])
def test_fifteen_domains_fit_and_lose_no_figure(method, columns):
    text = as_text(*error_tables([report(method)], columns))
    assert max(map(len, text.splitlines())) <= 100
    assert {f"{10.5 + number}" for number in range(15)} | set(DOMAINS) <= set(text.split())


def test_long_text_is_wrapped_and_is_never_markup():
    text = as_text(table("[bold]", ["name", "text"], [["[/red]\x1b", "word " * 50]], left=2))
    assert (max(map(len, text.splitlines())) <= 100, text.count("word")) == (True, 50)
    assert ("[bold]" in text, r"[/red]\x1b" in text) == (True, True)


def test_only_csv_has_everything_by_default():
    reports = [report("tent")]
    texts = [str(reports[0]), as_markdown(reports), as_latex(reports), as_csv(reports)]
    assert ["ECE" in text for text in texts] == [False, False, False, True]


def test_chosen_columns_come_in_their_order_in_each_format():
    reports, columns = [report("tent")], parse_columns("peak-mb, ece,mean", ERROR_COLUMNS)
    assert re.search("method +peak MB +ECE +mean\n", as_text(*error_tables(reports, columns)))
    assert "| tent | 700 | 3.5 | 17.5 |" in as_markdown(reports, columns)
    assert r"tent & 700 & 3.5 & 17.5 \\" in as_latex(reports, columns)
    assert next(csv.reader(io.StringIO(as_csv(reports, columns)))) == ["method", "peak MB", "ECE", "mean", "setting"]


def test_default_and_all_stand_for_several_and_leave_out_empty_columns():
    def header(*columns):
        return [column.name for column in error_tables([report("tent")], columns)[0].columns]

    assert header("default", "ECE", "mean") == ["mean", *DOMAINS, "ECE"]
    assert (header("all")[15:], header("NLL")) == (["mean", "ECE", "peak MB"], ["NLL"])


@pytest.mark.parametrize("text", ["mean,speed", "", "mean,"])
def test_an_unknown_column_is_refused_with_the_valid_ones(text):
    with pytest.raises(ShiftplugError, match=r"unknown column .*; valid columns: method, mean, .* peak-MB, .* all"):
        parse_columns(text, ERROR_COLUMNS)
