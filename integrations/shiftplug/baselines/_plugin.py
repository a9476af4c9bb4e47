"""The baselines register through the same hooks as everybody else."""

from shiftplug._hooks import Register, hookimpl


@hookimpl
def register_methods(register: Register) -> None:
    register("source", "shiftplug.baselines._methods:Source", summary="The model as it is")
    register("norm", "shiftplug.baselines._methods:Norm", summary="BatchNorm uses the test batch's statistics")


@hookimpl
def register_providers(register: Register) -> None:
    register("random", "shiftplug.baselines._coresets:random", summary="Real images, chosen at random")
