"""What a method has gained over the model alone, as a few labelled frames measure it."""

from dataclasses import dataclass

_MANY = 0.1


@dataclass(frozen=True)
class Gain:
    """The error before and after adapting, from labelled frames. `str` gives it in words.

    A method puts one under "gain" in what `describe` returns. `predict` then prints it, and the drift report shows it.

    Args:
        labels: How many frames were labelled.
        before: The error of the model alone, in percent.
        after: The method's, on frames that it was not fitted to.
        low: The lower end of a 90% interval for the gain, `before - after`.
        high: Its upper end.
        more_labels: About how many more would take the interval clear of zero. It is 0 if the interval is clear, or if
            nothing was changed; and None if the gain is too small to show.
        choice: What the labels chose, such as "gamma, and a corrected last layer". Empty for the model alone.
        measure: What `before` and `after` are.
        unlike: The fraction of the stream that got the model alone, since it was unlike any labelled frame, or like
            the clean images. It gained nothing.

    Example:
        >>> print(Gain(32, before=40.0, after=25.0, low=-2.0, high=31.0, more_labels=8, choice="gamma"))
        32 labels chose gamma.
        Cross-validated error on them: 40% before, 25% after. Gain: +15 points (90% interval: -2 to +31).
        About 8 more labels would settle whether it helps.
    """

    labels: int
    before: float
    after: float
    low: float
    high: float
    more_labels: int | None
    choice: str
    measure: str = "error"
    unlike: float = 0.0

    def __str__(self) -> str:
        if self.unlike < _MANY:
            return self._figures()
        return (
            f"{self._figures()}\n{self.unlike:.0%} of the frames got the model alone, "
            "since they were unlike any labelled one, or like the clean images."
        )

    def _figures(self) -> str:
        if not self.choice:
            return (
                f"{self.labels} labels found nothing clearly better than the model alone, so it is unchanged.\n"
                f"Its {self.measure} on them: {self.before:.0f}%. More labels may find a smaller gain."
            )
        if self.more_labels == 0:
            verdict = "It helps" if self.low > 0 else "It does harm"
            verdict += "." if self.unlike < _MANY else " on frames like the labelled ones."
        elif self.more_labels is None:
            verdict = "The gain is too small for a few more labels to show."
        else:
            verdict = f"About {self.more_labels} more labels would settle whether it helps."
        return (
            f"{self.labels} labels chose {self.choice}.\n"
            f"Cross-validated {self.measure} on them: {self.before:.0f}% before, {self.after:.0f}% after. "
            f"Gain: {self.before - self.after:+z.0f} points (90% interval: {self.low:+z.0f} to {self.high:+z.0f}).\n"
            f"{verdict}"
        )
