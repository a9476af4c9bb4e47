"""Plugins arrive through real entry points, and each of pluggy's traps is handled."""

import json
import subprocess
import sys
from dataclasses import dataclass, field
from typing import Annotated, Literal

import numpy as np
import pytest
import torch
from annotated_types import Gt

import shiftplug
from shiftplug._core.plugins.registry import registry
from shiftplug.cli._app import main
from shiftplug.toolkit import check_options
from support import toy_data


def plugin(*calls, hook="register_methods(register)"):
    return f"@shiftplug.hookimpl\ndef {hook}:\n" + "".join(f"    {call}\n" for call in calls)


def registers(name):
    return f"register({name!r}, 'shiftplug:Method')"


def test_listing_plugins_imports_no_torch():
    code = "import sys; from shiftplug.cli._app import main; main(['plugins']); assert 'torch' not in sys.modules"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stderr
    assert "real_batch" in run.stdout


def test_the_listing_gives_kind_owner_and_options(capsys):
    assert main(["plugins", "--json"]) == 0
    listed = {plugin["name"]: plugin for plugin in json.loads(capsys.readouterr().out)["plugins"]}
    assert [listed[name]["kind"] for name in ("vdp", "dc")] == ["method", "provider"]
    assert listed["vdp"]["owner"] == "shiftplug"
    defaults = {option["name"]: option["default"] for option in listed["dc"]["options"]}
    assert defaults.items() >= {"iterations": 1000, "outer": None, "inner": None, "real_batch": 256}.items()


def test_a_third_party_gets_its_factories_called_as_documented(install, model, tmp_path):
    source = """
import dataclasses, torch

@dataclasses.dataclass(frozen=True)
class Options:
    gain: float = 2.0

class Scaled(shiftplug.Method):
    def __init__(self, model, *, seed, gain):
        super().__init__(model, seed=seed)
        self.gain = gain

    def classify(self, images):
        return self.gain * self.model(images)

def means(data, *, ipc, run, gain):
    images = gain * torch.stack([data.images(label).mean(0) for label in range(len(data))])
    return shiftplug.CondensedSet(images, range(len(data)), provenance={"saw": [run.seed, run.checkpoint.name]})
"""
    source += plugin("register('scaled', Scaled, options=Options)")
    install("mine", source + plugin("register('means', means, options=Options)", hook="register_providers(register)"))

    images, labels = toy_data()
    torch.testing.assert_close(shiftplug.adapt("scaled", model, gain=3)(images / 255), 3 * model(images / 255))
    small = shiftplug.provide("means", (images, labels), ipc=1, seed=5, checkpoint=tmp_path / "state")
    torch.testing.assert_close(small.images[1], 2 * (images[labels == 1] / 255).mean(0))
    assert (small.provenance["saw"], small.provenance["owner"]) == ([5, "state"], "mine 1.0")


FAULTS = {
    "raises on import": ("raise RuntimeError('no licence key')", "no licence key"),
    "exits on import": ("raise SystemExit(3)", "SystemExit"),
    "raises after registering": (plugin(registers("half"), "1 / 0"), "ZeroDivisionError"),
    "fails validation": (
        plugin(registers("half")) + plugin("pass", hook="register_providers(register, extra)"),
        "extra",
    ),
    "misspells a hook": (
        plugin(registers("half")) + plugin("pass", hook="register_provider(register)"),
        "unknown hook",
    ),
    "gives a hook a default": (plugin(registers("half"), hook="register_methods(register=None)"), "has a default"),
    "forgets the decorator": ("def register_methods(register): pass", "registers nothing"),
    "repeats a name": (plugin(registers("half"), registers("half")), "twice"),
    "has an unusable name": (plugin(registers("half"), registers("a,b")), "'a,b'"),
    "has other options": (plugin("register('half', print, options={})"), "not a dataclass"),
    "has a reserved option": (
        "import dataclasses\n"
        + plugin("register('half', print, options=dataclasses.make_dataclass('O', [('seed', int)]))"),
        "reserved name 'seed'",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_broken_plugin_is_reported_keeps_nothing_and_stops_nothing(fault, install, model, capsys):
    source, reason = FAULTS[fault]
    install("broken", source)
    install("sound", plugin(registers("fine")))
    assert {entry.name for entry in registry().entries} >= {"vdp", "dc", "fine"}
    with pytest.raises(shiftplug.ShiftplugError, match=f"unknown method 'half'.*of broken failed.*{reason}"):
        shiftplug.adapt("half", model)
    assert main(["plugins"]) == 0
    assert reason in capsys.readouterr().out


def test_a_contested_name_needs_its_owner(install, model):
    install("Their_Tools", plugin(registers("vdp")), entry_point="vdp")  # the entry point's name is ours too
    with pytest.raises(shiftplug.ShiftplugError, match="shiftplug:vdp or their-tools:vdp"):
        shiftplug.adapt("vdp", model)
    assert type(shiftplug.adapt("shiftplug:vdp", model)).__name__ == "VDP"
    assert type(shiftplug.adapt("their_tools:vdp", model)) is shiftplug.Method


def test_a_bad_factory_is_blamed_when_it_is_chosen(install, model):
    install("lazy", plugin("register('gone', 'no_such_module:Thing')", "register('odd', lambda model, seed: 1)"))
    with pytest.raises(shiftplug.ShiftplugError, match=r"lazy:gone cannot be loaded.*no_such_module"):
        shiftplug.adapt("gone", model)
    with pytest.raises(shiftplug.ShiftplugError, match="lazy:odd did not return"):
        shiftplug.adapt("odd", model)


def test_a_name_of_the_other_kind_is_explained(model):
    with pytest.raises(shiftplug.ShiftplugError, match="'dc' is a provider, not a method; methods: "):
        shiftplug.adapt("dc", model)


@dataclass(frozen=True)
class Options:
    count: Annotated[int | None, Gt(0), "help"] = 1
    rate: float = 0.5
    flag: bool = False
    mode: Literal["none", "some"] | None = None
    views: Literal[1, 2] = 1
    tensor: torch.Tensor | None = None
    many: list[int] = field(default_factory=list)


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("count", "3", 3),
        ("count", np.int64(3), 3),
        ("count", "none", None),
        ("rate", "1e-3", 0.001),
        ("rate", 2, 2.0),
        ("flag", "false", False),
        ("flag", "True", True),
        ("mode", "none", "none"),
        ("views", "2", 2),
    ],
)
def test_options_become_their_declared_type(name, given, expected):
    value = getattr(check_options(Options, {name: given}), name)
    assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("count", 0),
        ("count", 1.5),
        ("count", True),
        ("rate", "nan"),
        ("rate", "fast"),
        ("flag", "maybe"),
        ("mode", "x"),
    ],
)
def test_wrong_option_values_are_refused(name, given):
    with pytest.raises(shiftplug.ShiftplugError, match=f"option {name}="):
        check_options(Options, {name: given})
