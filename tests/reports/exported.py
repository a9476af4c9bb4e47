"""Reports in each format, without the spaces that line up the columns."""

import re

from shiftplug._reports.results import export_results


def squeezed(text):
    return re.sub(" +", " ", text)


def as_csv(reports, columns=()):
    return export_results("csv", reports, [], columns)


def as_markdown(reports, columns=()):
    return squeezed(export_results("markdown", reports, [], columns))


def as_latex(reports, columns=()):
    return squeezed(export_results("latex", reports, [], columns))
