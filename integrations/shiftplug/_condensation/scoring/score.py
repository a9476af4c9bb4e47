"""`score`, and the condensation paper's form of it: train a fresh network on the small set, and test it."""

import itertools
from collections.abc import Sequence
from typing import Any, overload

import torch

from shiftplug._condensation.networks.architectures import Arch
from shiftplug._condensation.scoring.cautions import warn_if_near_chance
from shiftplug._condensation.scoring.pretrained.recipe import recipe_for, refuse_mixed_settings
from shiftplug._condensation.scoring.pretrained.runs import BackboneRun, backbones_on, plan_on_backbones
from shiftplug._condensation.scoring.runs import ScoringRun, plan
from shiftplug._condensation.sets.condensed import CondensedSet
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.files import PathLike
from shiftplug._core.runtime import Progress, no_progress
from shiftplug._data.datasets import Data
from shiftplug._data.preprocessing import Numbers, Size
from shiftplug._models.backbones.load import BackboneSpec
from shiftplug._reports.results import Score
from shiftplug._reports.score_groups import each_once, pooled

Scored = CondensedSet | Sequence[CondensedSet] | PathLike | Data


@overload
def score(small: Scored, test: Data, *, backbone: list[Any], **settings: Any) -> list[Score]: ...
@overload
def score(small: Scored, test: Data, *, backbone: BackboneSpec | None = None, **settings: Any) -> Score: ...
def score(  # type: ignore[misc]  # the overloads leave the settings to this one
    small: Scored,
    test: Data,
    *,
    arch: Arch = "convnet",
    networks: int = 1,
    augment: str | None = None,
    epochs: int | None = None,
    protocol: str = "set",
    random_from: Data | None = None,
    amp: bool = False,
    backbone: BackboneSpec | list[Any] | None = None,
    training: str | None = None,
    steps: int | None = None,
    checkpoint: PathLike | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    size: Size | None = None,
    limit: int | None = None,
    seed: int = 0,
    device: str | torch.device | None = None,
    progress: Progress | None = None,
) -> Score | list[Score]:
    """Train fresh networks or a pretrained backbone on a condensed set, and test on real images.

    Args:
        small: A condensed set; a list of them, whose networks all count in one mean; a folder that one was exported
            to; or any other Dataset, to train on all of it.
        test: A Dataset, or `(images, labels)`.
        arch: The networks' architecture, as `toolkit.build_network` takes it.
        networks: How many to train on each set.
        augment: "none", "crop-scale-rotate", "dsa", "cutmix", or either of the last two with "-no-flip". Left out,
            what the set asks for; or else "crop-scale-rotate" for the data set named mnist, and "none" for any other,
            or for a whole data set.
        epochs: Left out, what the set asks for; or else 300, or 1,000 with an augmentation; 2 for a whole data set.
        protocol: "set" trains as the set asks. "paper" leaves out any whitening, soft labels and settings of its own.
        random_from: The real training data. Each network is then also trained on random images of it, which are
            treated as the set's are, and the result has the set's `gain` over them.
        amp: Train in bfloat16. It is quicker only on hardware that has it.
        backbone: A pretrained model to train in place of fresh networks, as `toolkit.load_backbone` takes it; or a
            list of them. It takes none of the settings above but `networks`.
        training: How the backbone is trained: "probe", the default, fits a linear head to its frozen features, and
            "fine-tune" then trains the whole network briefly.
        steps: Of the fine-tune. Left out, 40.
        checkpoint: A file of the backbone's weights.
        mean: What the backbone subtracts from its input, in place of its library's value.
        std: What it then divides by.
        size: One side, or height and width, of the backbone's input.
        limit: The most test images to use.
        seed: The same seed gives the same networks.
        device: Where to work. Left out, a CUDA GPU if there is one.
        progress: Called with the steps done and the steps in all.

    Returns:
        A `Score`, with each network's accuracy in percent. For a list of backbones, a list of them.

    Example:
        >>> shiftplug.score(small, test, arch="mlp", networks=2, epochs=30).accuracies
        [100.0, 100.0]
        >>> shiftplug.score(small, test, backbone=tiny_backbone()).protocol
        {'training': 'probe', 'C': 100.0}
    """
    several = isinstance(small, list | tuple) and all(isinstance(each, CondensedSet) for each in small)
    sets = list(small) if several else [small]  # type: ignore[arg-type]
    if not sets:
        raise ShiftplugError("score takes one set or more")
    loading: dict[str, Any] = {"checkpoint": checkpoint, "mean": mean, "std": std, "size": size}
    from_scratch: dict[str, Any] = {"arch": None if arch == "convnet" else arch, "augment": augment, "epochs": epochs}
    from_scratch |= {
        "protocol": None if protocol == "set" else protocol,
        "random_from": random_from,
        "amp": amp or None,
    }
    refuse_mixed_settings(backbone is not None, {"training": training, "steps": steps, **loading}, from_scratch)
    if backbone is None:
        how: dict[str, Any] = {"protocol": protocol, "random_from": random_from, "amp": amp}
        runs = plan([(each, epochs) for each in sets], test, [arch], networks, augment, limit, seed, device, **how)
        if len({run.config.recipe for run in runs}) > 1:
            raise ShiftplugError(
                "these sets have different protocols, so they have no common mean; choose one with augment"
            )
        return pooled(_scores(runs, progress or no_progress))
    several_backbones = isinstance(backbone, list | tuple)
    recipe, backbones = recipe_for(training, steps, networks), backbones_on(device, backbone, loading)
    if len(backbones) > 1 and not several_backbones:
        raise ShiftplugError(f"backbone {backbone!r} names several; give them as a list, for a list of scores")
    scores = _scores(plan_on_backbones(sets, test, backbones, recipe, limit, seed), progress or no_progress)
    on_each = [pooled(each_once(scores[place :: len(backbones)])) for place in range(len(backbones))]
    return on_each if several_backbones else on_each[0]


def _scores(runs: Sequence[ScoringRun | BackboneRun], progress: Progress) -> list[Score]:
    ends, scores = list(itertools.accumulate((run.steps for run in runs), initial=0)), []
    for run, before in zip(runs, ends, strict=False):
        scores.append(run.score(lambda done, _, before=before: progress(before + done, ends[-1])))  # type: ignore[misc]
        warn_if_near_chance(run.record, run.network, scores[-1].accuracy, run.class_count)
    return scores
