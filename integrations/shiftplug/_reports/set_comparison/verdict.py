"""Which set to use, by a paired test on the test images, and the sentence that says so."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from shiftplug._core.provenance import FULL_DATA
from shiftplug._reports.set_comparison.records import Choice, SetRow, row_of


def paired_difference(ours: ArrayLike, theirs: ArrayLike) -> tuple[float, float]:
    """The difference in accuracy and its 95% margin, in points. Each has, for every image, its share of right answers.

    It is the t-test on each image's difference, with one win added for each side. Without those, a few images that
    all fall one way would have no variance, and would pass for proof.
    """
    from scipy.stats import t  # slow to import

    differences = np.asarray(ours, float) - np.asarray(theirs, float)
    count, padded = len(differences), np.append(differences, [1, -1])
    noise = t.ppf(0.975, max(count - 1, 1)) * padded.std() * np.sqrt(count + 2)  # of the differences' sum
    return float(100 * differences.mean()), float(100 * noise / count)


def choose(ipc: int, right: Mapping[str, ArrayLike], condensed: str) -> Choice:
    """`right` has each provider's share of right answers on every image. Of equal picks, the first is the cheaper."""
    picks = [name for name in right if name != condensed]
    cheaper = max(picks, key=lambda name: round(float(np.asarray(right[name], float).mean()), 6))
    difference, margin = paired_difference(right[condensed], right[cheaper])
    use = condensed if difference > margin else cheaper
    return Choice(ipc=ipc, use=use, condensed=condensed, cheaper=cheaper, difference=difference, margin=margin)


def sentence(rows: list[SetRow], choices: list[Choice]) -> str:
    whole = row_of(rows, FULL_DATA, None)
    advice = [f"{choice['use']} at ipc {choice['ipc']} ({_reason(choice)})" for choice in choices]
    gaps = [round(whole["accuracy"] - row_of(rows, each["use"], each["ipc"])["accuracy"], 1) for each in choices]
    if min(gaps) > 0:
        distance = f"{_listed([f'{gap:.1f}' for gap in gaps])} points higher"
    else:
        distance = _listed([f"{abs(gap):.1f} points {'lower' if gap < 0 else 'higher'}" for gap in gaps])
    return f"Use {_listed(advice)}; training on all {whole['images']:,} images scores {distance}."


def _reason(choice: Choice) -> str:
    if abs(choice["difference"]) < min(0.05, choice["margin"]):
        return f"{choice['condensed']} scores the same"
    size, beyond = f"{abs(choice['difference']):.1f} points", abs(choice["difference"]) > choice["margin"]
    noise = f"{'beyond' if beyond else 'within'} the test set's noise of {choice['margin']:.1f}"
    if choice["use"] == choice["condensed"]:
        return f"{size} above {choice['cheaper']}, {noise}"
    return f"{choice['condensed']} is {size} {'below' if choice['difference'] < 0 else 'above'} it, {noise}"


def _listed(parts: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))
