"""The baselines register through the same hook as everybody else."""

from typing import Any

from shiftplug._adaptation.baselines import options
from shiftplug._core.plugins.hooks import Register, hookimpl


@hookimpl
def register_methods(register: Register) -> None:
    def add(name: str, factory: str, declared: type | None, summary: str, **quick_options: Any) -> None:
        register(name, f"{__package__}.{factory}", options=declared, summary=summary, quick_options=quick_options)

    add("source", "source:Source", None, "The model as it is")
    add("grey-world", "source:GreyWorld", None, "Scales each channel of an image to a usual photograph's mean")
    add("auto-contrast", "source:AutoContrast", None, "Stretches each channel of an image from black to white")
    add("gamma", "source:Gamma", None, "Takes an image's mean value to mid-grey, by a power")
    add("clahe", "source:CLAHE", None, "Equalises the histogram of an image's brightness, tile by tile")
    add("norm", "source:Norm", None, "BatchNorm uses the test batch's statistics")
    add("pseudo-label", "tent:PseudoLabel", options.GradientOptions, "Trains the norm layers on its own hard labels")
    add("tent", "tent:Tent", options.GradientOptions, "Trains the norm layers on prediction entropy")
    summary = "Trains all weights against a mean teacher"
    add("cotta", "mean_teacher:CoTTA", options.CoTTAOptions, summary, augmentations=2)
    add("roid", "tent:ROID", options.ROIDOptions, "Trains the norm layers on certain and diverse predictions")
    add("eata", "reliable:EATA", options.EATAOptions, "Trains the norm layers on reliable and non-redundant images")
    add("rdumb", "reliable:RDumb", options.RDumbOptions, "The same, with a reset at fixed intervals")
    summary = "Trains the norm layers toward flat minima of reliable entropy"
    add("sar", "reliable:SAR", options.SAROptions, summary, reset_below=0.0)
    summary = "Trains the norm layers on images whose prediction rests on shape"
    add("deyo", "reliable:DeYO", options.DeYOOptions, summary)
    summary = "Trains a mean teacher on a memory that is balanced over the classes"
    add("rotta", "mean_teacher:RoTTA", options.RoTTAOptions, summary, memory=16, update_every=16)
    add("lame", "forward_only:LAME", options.LAMEOptions, "Gives similar predictions to similar images of a batch")
    add("neo", "forward_only:NEO", options.NEOOptions, "Re-centres the features, with forward passes only")
    add("vptta", "vptta:VPTTA", options.VPTTAOptions, "Trains a low-frequency prompt for each image to align BatchNorm")
    summary = "Trains a coreset of prompt tokens for a ViT, to match clean images' features"
    add("dpcore", "token_prompts:DPCore", options.DPCoreOptions, summary, steps=2, entropy_margin=1.0)
    summary = "Searches for prompt tokens for a ViT, with forward passes only"
    add("foa", "token_prompts:FOA", options.FOAOptions, summary, population=6)
