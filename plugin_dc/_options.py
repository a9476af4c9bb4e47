"""The weights of `head_loss`, as options of several providers. Each gives its own defaults. Imports no torch."""

from typing import Annotated

from annotated_types import Ge

Untrained = Annotated[float, Ge(0), "The weight of the distance between each class's mean features"]
Trained = Annotated[float, Ge(0), "The weight of the real loss of a last layer that is trained on the set"]
Ridge = Annotated[float, Ge(1e-3), "The weight decay of that training"]


def check_match_weights(untrained: float, trained: float) -> None:
    if not (untrained or trained):
        raise ValueError("untrained and trained cannot both be 0, since nothing would be matched")
