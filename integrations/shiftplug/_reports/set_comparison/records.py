"""The plain records of a comparison. They are saved as JSON, and docs/reference/formats.md explains each key."""

from typing import TypedDict


class SetRow(TypedDict):
    """The sets of one provider and size; or all the training images."""

    provider: str
    ipc: int | None  # None for all the images
    images: int
    accuracy: float
    std: float | None  # None if there is only one different set
    sets: int  # the different ones
    over: str  # what the sets differ in: "draws" or "seeds"
    seconds: float | None  # to make one


class Choice(TypedDict):
    """Which provider to use at one size."""

    ipc: int
    use: str
    condensed: str
    cheaper: str  # the better of those that pick real images
    difference: float  # in points, positive if `condensed` is ahead of `cheaper`
    margin: float  # the most that the test set's noise explains, at 95%


def row_of(rows: list[SetRow], provider: str, ipc: int | None) -> SetRow:
    return next(row for row in rows if (row["provider"], row["ipc"]) == (provider, ipc))
