"""The providers' options. Imports no torch.

`dc`, `dsa`, `dm` and `rded` have the published defaults. The others' were chosen on held-out training images.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from annotated_types import Ge, Gt, Interval

from shiftplug import BackboneOptions

Momentum = Annotated[float, Interval(ge=0, lt=1)]
Init = Annotated[Literal["noise", "real"], "What the synthetic images start as"]
Augment = Annotated[Literal["none", "dsa"], "How real and synthetic images are augmented, alike"]
Arch = Annotated[str | Callable[..., Any], "The network to learn on: a name, timm:NAME or FILE.py:FACTORY"]
RidgeInit = Literal["centres", "real", "noise"]
Untrained = Annotated[float, Ge(0), "The weight of the distance between each class's mean features"]
Trained = Annotated[float, Ge(0), "The weight of the real loss of a last layer that is trained on the set"]
Ridge = Annotated[float, Ge(1e-3), "The weight decay of that training"]


def check_match_weights(untrained: float, trained: float) -> None:
    if not (untrained or trained):
        raise ValueError("untrained and trained cannot both be 0, since nothing would be matched")


@dataclass(frozen=True, kw_only=True)
class Options:
    arch: Annotated[str | Callable[..., Any], "One of the paper's networks, timm:NAME or FILE.py:FACTORY"] = "convnet"
    iterations: Annotated[int, Ge(0), "Freshly initialised networks to match on"] = 1000
    outer: Annotated[int | None, Gt(0), "Image steps on each network; left out, ipc chooses"] = None
    inner: Annotated[int | None, Ge(0), "Epochs of network training between them; left out, ipc chooses"] = None
    real_batch: Annotated[int, Gt(0), "Real images of a class in each gradient"] = 256
    init: Init = "noise"
    augment: Augment = "none"
    flip: Annotated[bool | None, "Let dsa mirror images; left out, unless the classes are called 0 to 9"] = None
    image_lr: Annotated[float | None, Gt(0), "SGD's rate for the images; left out, 0.1, or 0.01 for mlp"] = None
    image_momentum: Annotated[Momentum, "SGD's momentum for the images"] = 0.5
    network_lr: Annotated[float, Gt(0), "SGD's rate for the network"] = 0.01
    network_momentum: Annotated[Momentum, "0.5 at publication; 0 in the authors' later code"] = 0.5
    chunk: Annotated[int | None, Gt(0), "Real images in one pass; left out, what fits the CPU's cache or the GPU"] = (
        None
    )
    compile: Annotated[bool | None, "Use torch.compile; left out, off"] = None
    batched: Annotated[bool | None, "Match several classes in one pass; left out, on a GPU"] = None
    amp: Annotated[bool, "Take real gradients and train in bfloat16"] = False


@dataclass(frozen=True, kw_only=True)
class DSAOptions(Options):
    init: Init = "real"
    augment: Augment = "dsa"


@dataclass(frozen=True, kw_only=True)
class DMOptions:
    arch: Arch = "convnet"
    iterations: Annotated[int, Ge(0), "Freshly initialised networks to match on"] = 20_000
    real_batch: Annotated[int, Gt(0), "Real images of a class in each mean"] = 256
    init: Init = "real"
    augment: Augment = "dsa"
    flip: Annotated[bool | None, "Let dsa mirror images; left out, unless the classes are called 0 to 9"] = None
    image_lr: Annotated[float | None, Gt(0), "SGD's rate for the images; left out, 1, or less for tiny ones"] = None
    image_momentum: Annotated[Momentum, "SGD's momentum for the images"] = 0.5
    amp: Annotated[bool, "Take the real images' features in bfloat16"] = False


@dataclass(frozen=True, kw_only=True)
class RDEDOptions:
    observer: Annotated[str | Path | Callable[..., Any] | None, "A trained classifier; left out, a ConvNet"] = None
    epochs: Annotated[int | None, Gt(0), "Of that ConvNet's training; left out, 2, or enough for 300 steps"] = None
    real_images: Annotated[int, Gt(0), "Of a class, that are cropped"] = 300
    crops: Annotated[int, Gt(0), "Of each of them, for the observer to choose from"] = 5
    factor: Annotated[int | None, Gt(0), "Crops along each side of an image; left out, 2, or 1 up to 64 pixels"] = None


@dataclass(frozen=True, kw_only=True)
class SharedOptions:
    iterations: Annotated[int | None, Ge(0), "Trades time for accuracy; left out, by the size of the set"] = None
    pack: Annotated[bool, "Store four half-size images in each slot"] = False
    arch: Arch = "convnet-narrow"
    reuse: Annotated[int | None, Gt(0), "Iterations for each new network and real batch; left out, 1 to 4"] = None
    init: Annotated[RidgeInit, "What the synthetic images start as; real ones stay visible"] = "centres"
    amp: Annotated[bool | None, "Run the networks in bfloat16; left out, off"] = None


@dataclass(frozen=True, kw_only=True)
class FastOptions(SharedOptions):
    outer: Annotated[int, Gt(0), "Image steps in an iteration"] = 2
    real_batch: Annotated[int, Gt(0), "Real images of a class, for each network"] = 32
    image_lr: Annotated[float, Gt(0), "Adam's first learning rate for the images"] = 0.03
    untrained: Untrained = 1.0
    trained: Trained = 1.0
    ridge: Ridge = 0.3
    smooth: Annotated[float, Ge(0), "The weight of the images' total variation"] = 1.0

    def __post_init__(self) -> None:
        check_match_weights(self.untrained, self.trained)


@dataclass(frozen=True, kw_only=True)
class PlusOptions(SharedOptions):
    arch: Arch = "convnet-slim"
    soft_labels: Annotated[bool, "Learn each image's label too"] = False
    whiten: Annotated[bool | None, "Make the set for whitened input; left out, unless images are mostly blank"] = None
    flip: Annotated[bool | None, "A mirrored image keeps its class; left out, unless classes face one way"] = None
    networks: Annotated[int | None, Ge(0), "That train on the set as it changes; with 0, each is untrained"] = None
    real_batch: Annotated[int | None, Gt(0), "Real images of a class, for each network; left out, by classes"] = None
    image_lr: Annotated[float | None, Gt(0), "Adam's first learning rate for the images; left out, by networks"] = None
    means: Annotated[float | None, Ge(0), "The weight of the distance between mean features; left out, 0 or 1"] = None
    ridge: Annotated[float | None, Ge(1e-3), "The weight decay of the last layer; left out, by networks"] = None


@dataclass(frozen=True, kw_only=True)
class PretrainedOptions(BackboneOptions):
    backbone: BackboneOptions.Specs = "timm:resnet18.a1_in1k"
    iterations: Annotated[int | None, Ge(0), "Steps of the images; left out, by ipc, init and the backbones"] = None
    real_images: Annotated[int, Gt(0), "The most real images of a class that are used"] = 256
    view_images: Annotated[int, Ge(0), "Those of them that are also give the views and the layer statistics"] = 32
    init: Annotated[Literal["auto", "mosaic", "central"], "The start: noise, or real images that stay visible"] = "auto"
    image_lr: Annotated[float, Gt(0), "The first step is 5 times this share of the contrast; 2 if not from noise"] = (
        0.03
    )
    untrained: Untrained = 0.3
    trained: Trained = 1.0
    ridge: Ridge = 0.3

    def __post_init__(self) -> None:
        if not self.backbone:
            raise ValueError("backbone cannot be empty; to condense for training from scratch, choose dc-fast")
        check_match_weights(self.untrained, self.trained)
