"""The options that several of our own recipes have. Each recipe gives its own defaults. Imports no torch."""

from typing import Annotated

from annotated_types import Ge

Pack = Annotated[bool, "Store four half-size images in each slot"]
Amp = Annotated[bool | None, "Take real features in bfloat16; left out, where that suits the CPU"]

# The arguments of `weighted_distance`.
Untrained = Annotated[float, Ge(0), "The weight of the match before the last layer is trained"]
Trained = Annotated[float, Ge(0), "The weight of the match after it is trained"]
Ridge = Annotated[float, Ge(1e-3), "The weight decay of that training"]


def check_match_weights(untrained: float, trained: float) -> None:
    if not (untrained or trained):
        raise ValueError("untrained and trained cannot both be 0, since nothing would be matched")
