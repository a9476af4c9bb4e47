"""The two promises: a released interface keeps working, and what a release saved opens whole."""

import json
import shutil
from pathlib import Path

import griffe
import pytest
import safetensors.torch
import torch

import release_cases as cases
import shiftplug
from pin import load_packages
from support import FIXTURES, scenes

RELEASES = sorted(FIXTURES.glob("release-*"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def pinned(release, part):
    return json.loads((release / "interface.json").read_text())[part]


def python_breaks(stubs, packages):
    breaks = []
    for path, lines in stubs.items():
        old = griffe.visit(path.rpartition(".")[2], Path("released.py"), "\n".join(lines))
        breaks += [f"{path}.{name} left __all__" for name in old.members if name not in packages[path].exports]
        for change in griffe.find_breaking_changes(old, packages[path]):
            if change.kind is not griffe.BreakageKind.ATTRIBUTE_CHANGED_VALUE:  # a stub has no values
                breaks.append(f"{change.obj.name}: {change.kind.value}")
    return breaks


def flag_breaks(old, new):
    commands = {flag.partition(" -")[0].partition(" argument")[0] for flag in old}
    breaks = [f"{flag} is gone" for flag in old if flag not in new]
    for flag, now in new.items():
        was = old.get(flag, now | {"required": False})
        if now["required"] and not was["required"] and flag.partition(" -")[0].partition(" argument")[0] in commands:
            breaks.append(f"{flag} is now required")
        if was["value"] != now["value"] or was["default"] not in (None, now["default"]):
            breaks.append(f"{flag} has changed")
    return breaks


def option_breaks(old, new):
    breaks = [f"{plugin} is gone" for plugin in old if plugin not in new]
    for plugin in old.keys() & new.keys():
        breaks += [f"{plugin} lost {name}" for name in old[plugin] if name not in new[plugin]]
        for name, now in new[plugin].items():
            was = old[plugin].get(name, {"takes": [], "required": False})
            breaks += [f"{plugin}: {name} no longer takes {each}" for each in was["takes"] if each not in now["takes"]]
            breaks += [f"{plugin}: {name} is now required"] * (now["required"] and not was["required"])
    return breaks


@pytest.fixture(scope="module")
def packages():
    return load_packages()


def test_no_python_name_or_argument_has_gone(release, packages):
    assert python_breaks(pinned(release, "python"), packages) == []


def test_no_flag_or_option_has_gone(release):
    assert flag_breaks(pinned(release, "flags"), cases.flags()) == []
    assert option_breaks(pinned(release, "options"), cases.options()) == []


@pytest.mark.parametrize(
    ("released", "cause"),
    [
        ("def vanished(): ...", "shiftplug.vanished left __all__"),
        ("def load_data(data, *, colour=None): ...", "load_data: Parameter was removed"),
        ("def load_data(data, *, split='test'): ...", "load_data: Parameter default was changed"),
        ("def load_data(data, split='train'): ...", "load_data: Parameter kind was changed"),
        ("class Method:\n    def rewind(self): ...", "rewind: Public object was removed"),
        ("class Report:\n    median: object", "median: Public object was removed"),
    ],
)
def test_a_python_break_would_be_found(released, cause, packages):
    assert cause in python_breaks({"shiftplug": [released]}, packages)


def test_a_lost_flag_or_option_would_be_found():
    flag, option = {"required": False, "value": True, "default": "1"}, {"takes": ["adam", "sgd"], "required": False}
    old, new = {"x --a": flag, "x --b": flag}, {"x --b": flag | {"default": "2"}, "x --c": flag | {"required": True}}
    assert flag_breaks(old, new) == ["x --a is gone", "x --b has changed", "x --c is now required"]
    old, new = {"p": {}, "q": {"a": option, "b": option}}, {"q": {"b": option | {"takes": ["adam"]}}}
    assert option_breaks(old, new) == ["p is gone", "q lost a", "q: b no longer takes sgd"]


def following_logits(case, release):
    """The logits on the batches that follow a saved state, now and in the release."""
    method = shiftplug.Method.load(release / f"{case}.state", cases.classifier(release / "classifier.safetensors"))
    following = cases.stream()[cases.METHOD_CASES[case][2] :][: cases.FOLLOWING_BATCHES]
    expected = safetensors.torch.load_file(release / "following-logits.safetensors")[case]
    return torch.cat([method(images) for images in following]), expected


@pytest.mark.parametrize("case", [case for case, (name, *_) in cases.METHOD_CASES.items() if name != "vdp-plus"])
def test_a_saved_method_goes_on_as_it_did(case, release):
    torch.testing.assert_close(*following_logits(case, release), rtol=0, atol=2e-3)


@pytest.mark.parametrize(("case", "same"), [("vdp-plus-settled", 40), ("vdp-plus", 0)])
def test_a_saved_vdp_plus_keeps_its_settled_prompts_and_learns_the_rest_anew(case, same, release):
    """Its settled domain lasts for `same` more images. It learns otherwise than the release did, and as well."""
    logits, expected = following_logits(case, release)
    torch.testing.assert_close(logits[:same], expected[:same], rtol=0, atol=2e-3)
    labels = torch.cat([scenes(600, seed=seed)[1] for seed in (1, 2)])[20 * cases.METHOD_CASES[case][2] :]
    now, then = (int((each.argmax(1) != labels[: len(each)]).sum()) for each in (logits, expected))
    assert now <= then + 3


@pytest.mark.filterwarnings("ignore:too few images were forgotten")
@pytest.mark.parametrize("name", cases.PROVIDER_CASES)
def test_an_interrupted_provider_ends_as_it_did(name, release, tmp_path):
    path, (options, steps), seen = tmp_path / "checkpoint", cases.PROVIDER_CASES[name], []
    if name in cases.SAME_TENSORS_AS_HERDING:
        metadata = json.loads((release / f"{name}.checkpoint-metadata.json").read_text())
        safetensors.torch.save_file(safetensors.torch.load_file(release / "herding.checkpoint"), path, metadata)
    else:
        shutil.copy(release / f"{name}.checkpoint", path)
    run = {"ipc": 2, "seed": 5, "device": "cpu", "checkpoint": path, "progress": lambda done, _: seen.append(done)}
    resumed = shiftplug.provide(name, cases.provider_data(), **run, **options)
    assert seen[0] == steps + 1
    expected = shiftplug.CondensedSet.load(release / f"{name}.set")
    torch.testing.assert_close(resumed.images, expected.images, rtol=0, atol=2e-3)
