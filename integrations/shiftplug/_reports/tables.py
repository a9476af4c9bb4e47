"""Moved to `table`. The commands still use these names."""
# ruff: noqa

from shiftplug._reports import error_tables as errors
from shiftplug._reports.score_groups import score_table
from shiftplug._reports.table import as_text, table

UNLIMITED = 10_000
error_tables = lambda reports, width=None: errors.error_tables(reports)
ranking_tables = lambda ranking, width=None: ranking.tables()
