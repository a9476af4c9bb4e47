"""The baselines register through the same hooks as everybody else."""

from shiftplug._hooks import Register, hookimpl
from shiftplug.baselines._options import CoresetOptions, CottaOptions, RoidOptions, TentOptions


@hookimpl
def register_methods(register: Register) -> None:
    register("source", "shiftplug.baselines._methods:Source", summary="The model as it is")
    register("norm", "shiftplug.baselines._methods:Norm", summary="BatchNorm uses the test batch's statistics")
    for name, factory, options, summary in (
        ("pseudo-label", "_tent:PseudoLabel", TentOptions, "Trains the norm layers on its own hard labels"),
        ("tent", "_tent:Tent", TentOptions, "Trains the norm layers on prediction entropy"),
        ("cotta", "_cotta:CoTTA", CottaOptions, "Trains all weights against a mean teacher"),
        ("roid", "_roid:ROID", RoidOptions, "Trains the norm layers on certain and diverse predictions"),
    ):
        register(name, f"shiftplug.baselines.{factory}", options=options, summary=summary)


@hookimpl
def register_providers(register: Register) -> None:
    register("random", "shiftplug.baselines._coresets:random", summary="Real images, chosen at random")
    for name, factory, summary in (
        ("herding", "herding", "Real images whose features have the class's mean"),
        ("k-center", "k_center", "Real images whose features lie far apart"),
        ("forgetting", "forgetting", "Real images that training most often forgets"),
    ):
        register(name, f"shiftplug.baselines._coresets:{factory}", options=CoresetOptions, summary=summary)
