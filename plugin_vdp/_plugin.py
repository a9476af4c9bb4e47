"""The entry point."""

from collections.abc import Callable

import shiftplug
from plugin_vdp._few_labels.options import Options as FewLabelsOptions
from plugin_vdp._plus.options import Options as PlusOptions
from plugin_vdp._published.options import Options


@shiftplug.hookimpl
def register_methods(register: Callable[..., None]) -> None:
    register("vdp", "plugin_vdp._published.method:VDP", options=Options, summary="Visual Domain Prompt, as published")
    summary = "Ours: a prompt that transforms the image, with an acceptance test and a memory of domains"
    register("vdp-plus", "plugin_vdp._plus.method:VDPPlus", options=PlusOptions, summary=summary)
    summary = "Ours: a few labelled frames correct the logits, choose a filter, and measure the gain"
    register("few-labels", "plugin_vdp._few_labels.method:FewLabels", options=FewLabelsOptions, summary=summary)
