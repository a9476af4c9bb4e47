"""Moved to `table`. The commands still use these names."""
# ruff: noqa

from shiftplug._reports.table import no_formula


def _export(kind):
    def export(comparisons, scores=()):
        from shiftplug._reports.results import export_results

        return export_results(kind, [run for each in comparisons for row in each.reports for run in row], scores)

    return export, lambda ranking: ranking.export(kind)


(as_csv, ranking_csv), (as_markdown, ranking_markdown), (as_latex, ranking_latex) = map(
    _export, ["csv", "markdown", "latex"]
)
