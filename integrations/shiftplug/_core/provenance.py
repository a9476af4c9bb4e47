"""The records that say what made a result. They are saved as JSON, and docs/reference/formats.md explains each key."""

from typing import Any, Literal, NotRequired, TypedDict

FULL_DATA = "whole"  # the `provider` of a score that trained on all the real images
MADE_FROM = "made_from"  # of a set's record: the hash of each image that made it, with spaces between. Results omit it.
SHOWS_REAL = "shows_real_images"  # of a set's record: whether it is meant to. If False, `provide` checks it.


class DataOrigin(TypedDict, total=False):
    """Where images came from."""

    source: str
    kind: Literal["user", "official", "regenerated"]
    size: list[int]  # present if they were resized
    holdout: float  # the fraction of the training images that was held out; these are that part, or the rest
    pixel_range: list[float]
    mask_map: dict[str, int]  # each value of a mask, and its class or -1
    ignore: list[int]  # the values of a mask that were named as not scored
    corruption: str
    severity: int
    subset: str  # of ImageNet-C
    seed: int  # of a regenerated corruption
    recipe: int  # the version of the code that regenerated it
    frost: Literal["drawn"]  # present if the benchmark's photographs of frost were not installed
    images: int
    sha256: str
    set_sha256: str  # of all the labels and a sample of the images, whichever of them were evaluated


class ModelSource(TypedDict):
    spec: str
    checkpoint: NotRequired[str | None]
    weights: NotRequired[str]  # the set that was taken, if the checkpoint has several


class ModelRecord(ModelSource):
    sha256: str  # of the weights
    preprocessing: dict[str, Any]


class BackboneRecord(ModelRecord):
    width: int  # the number of features


class Selection(TypedDict):
    """The real images that a set consists of. Each list has an entry for each image, in the set's order."""

    version: int
    rows: list[int]  # in the data that was given
    folder: NotRequired[str]  # never absolute in a saved file; these three are present if the images were files
    files: NotRequired[list[str]]  # from `folder`, with "/" between the parts
    sha256: NotRequired[list[str]]


class TrainingHints(TypedDict, total=False):
    """How a provider wants networks to be trained on its set. `score` follows them unless it is told otherwise."""

    augment: str  # the name of an augmentation
    flip: bool  # whether a mirrored image keeps its class
    epochs: int
    batch_size: int
    lr: float  # these three are SGD's
    momentum: float
    weight_decay: float
    schedule: Literal["step", "cosine"]  # a tenth of the rate from half-way; or a rate that falls to zero
    plain_finish: float  # the last share of the epochs, in which `augment` only mirrors


class SetRecord(TypedDict, total=False):
    """What made a condensed set."""

    provider: str
    ipc: int
    seed: int
    options: dict[str, Any]
    data: DataOrigin
    whole_classes: list[str]  # those with fewer than `ipc` images, which are kept as they are
    backbones: list[BackboneRecord]
    selected: Selection
    likeness: float  # the highest of any synthetic image to a real one; these two are present if the set was checked
    look_alike_classes: list[str]
    code: str  # a hash of the code that made it and of the files that its options name; or of another tool's file

    # A provider may declare these.
    shows_real_images: bool
    training: TrainingHints
    speed_options: list[str]  # sets that differ only in these share a row of a table
    loss: list[float]
    loss_iterations: int  # that `loss` spans

    # `score` adds these.
    file: str
    folder: bool  # whether `file` is a folder of images
    images: int
    classes: int
    packed: bool
    sha256: str
