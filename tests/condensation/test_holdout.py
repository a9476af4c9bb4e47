"""No score is computed on images that made the set."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

import shiftplug
from shiftplug import CondensedSet, ShiftplugError, load_data
from shiftplug._data.datasets import as_classified
from shiftplug._data.layouts.holdout import Holdout, hash_of, hashed
from support import FIXTURES, toy_data, toy_test, write_folder

HELD = 5  # of the 36 images, at a share of 0.3
QUICK = "--arch mlp --epochs 1"
BACKBONE = "--backbone shiftplug.toolkit:tiny_backbone"

pytestmark = pytest.mark.filterwarnings("ignore:.*(near chance|low score)")


@pytest.fixture(autouse=True)
def folder(run):
    return write_folder(Path("d"), *toy_data(12), "abc")


def held(data="d", share=0.3, **how):
    found = load_data(data, split="test", holdout=share, **how)
    return {Path(file).stem for file in found.files_of(torch.arange(len(found)))[1]}


@pytest.fixture
def scored(run):
    def scored(command):
        status, out, errors = run(f"score {command} --json -")
        assert status == 0, errors
        return [each["provenance"] for each in json.loads(out)["score"]]

    return scored


def test_the_hash_that_saved_sets_hold_never_changes():
    grey = np.arange(4, dtype=np.uint8).reshape(2, 2, 1)
    assert {hash_of(each) for each in (grey, grey.repeat(3, 2), np.float32(grey / 255))} == {"054edec1d021"}


def test_an_images_side_depends_on_its_pixels_alone(folder):
    before = held()
    assert len(before) == HELD
    assert held(share=0.15) < before == held(size=5)
    first, second, third = (next(folder.glob(f"*/{name}.png")) for name in sorted(before)[:3])
    Image.open(first).save("d/c/copy.bmp")
    second.rename("d/c/renamed.png")
    third.unlink()
    write_folder(folder.rename("moved") / "new", *toy_test(), "abc").rename("new")
    for file in Path("new/a").iterdir():
        file.rename(f"moved/a/new{file.name}")
    after = {name for name in held("moved") if not name.startswith("new")}
    assert after == before - {second.stem, third.stem} | {"copy", "renamed"}


def test_arrays_and_datasets_in_any_order_are_split_as_their_files_are():
    images, labels = toy_data(12)
    expected = set(hashed(load_data("d", split="test", holdout=0.3)).hashes)
    for data in ((images.flip(0), labels), (images / 255, labels), ImageFolder("d")):
        assert set(Holdout(as_classified(data), 0.3, test=True).hashes) == expected


def test_a_class_or_a_side_that_is_left_empty_is_refused_with_a_share_that_works(run):
    Path("d/rare").mkdir()
    next(Path("d").glob(f"*/{min(held())}.png")).rename("d/rare/one.png")
    command = "condense --provider random --data d --ipc 1 --out s"
    problem, _, advice = run(f"{command} --holdout 0.3")[2].splitlines()[-1].partition("or give ")
    assert "every image of class 'rare'" in problem
    assert run(f"{command} {advice}")[0] == 0
    with pytest.raises(ShiftplugError, match="none of the 36 images of d to test on; raise it"):
        held(share=1e-9)


@pytest.mark.filterwarnings("default:not tested")
@pytest.mark.parametrize(
    "command", [f"score --whole {BACKBONE}", f"compare --ipc 1 --draws 1 -o iterations=1 {BACKBONE}"]
)
def test_a_class_that_is_wholly_held_out_is_left_out_of_the_test(command, run):
    Path("d/rare").mkdir()
    next(Path("d").glob(f"*/{min(held())}.png")).rename("d/rare/one.png")
    status, _, said = run(f"{command} --data d --holdout 0.3 --json r.json")
    assert status == 0
    assert "no image of them to train on: rare" in said
    scores = json.loads(Path("r.json").read_text())["score"]
    assert {each["provenance"]["data"]["images"] for each in scores} == {HELD - 1}


@pytest.mark.parametrize("format", [None, "imagefolder", "originals", "npz", "dc"])
@pytest.mark.parametrize("how", [QUICK, BACKBONE])
def test_a_set_and_its_exports_are_tested_only_on_images_that_were_left_out(format, how, run, scored):
    for name, flags in {"all": "", "part": "--holdout 0.3"}.items():
        assert run(f"condense --provider random --data d --ipc 2 --size 6 {flags} --out {name}.set")[0] == 0
        if format:
            assert run(f"export {name}.set --format {format} --out {name}")[0] == 0
        else:
            shutil.copy(f"{name}.set", name)
    Path("d").rename("moved")
    assert scored(f"part --data moved {how}")[0]["data"]["images"] == HELD
    for flags in ("", "--holdout 0.3"):
        assert "condense again and score, both with --holdout" in run(f"score all --data moved {how} {flags}")[2]
    assert "left out, with --holdout 0.3" in run(f"score part --data moved {how} --holdout 0.7")[2]


def test_other_images_are_tested_whole_though_the_set_has_a_holdout(run, scored):
    run("condense --provider random --data d --ipc 2 --holdout 0.3 --out s")
    write_folder(Path("later"), *toy_test(), "abc")
    (record,) = scored(f"s --data later {QUICK}")
    assert (record["data"]["images"], "made_from" in record["set"]) == (9, False)


def test_all_the_data_and_random_images_are_not_tested_on_themselves(run, scored):
    CondensedSet(torch.rand(3, 3, 8, 8), range(3), "abc").save("s")
    for command in (f"--whole {QUICK}", f"--whole {BACKBONE}", f"s --random {QUICK}"):
        assert "hold some out with --holdout 0.2" in run(f"score {command} --data d")[2]
        (record,) = scored(f"{command} --data d --holdout 0.2")
        assert record.get("random_from", record["set"])["images"] + record["data"]["images"] == 36


def test_python_refuses_too_and_leaves_out_a_stray_copy():
    (images, labels), small = toy_test(4), shiftplug.provide("random", toy_data(), ipc=1)
    for given in (small, toy_data(), CondensedSet(toy_data()[0] / 255, toy_data()[1])):
        with pytest.raises(ShiftplugError, match="6 of the 6 test images"):
            shiftplug.score(given, toy_data(2))
    images[5] = toy_data()[0][17]
    with pytest.warns(UserWarning, match="1 copies of training images"):
        assert shiftplug.score(small, (images, labels), arch="mlp", epochs=1).provenance["data"]["images"] == 11


def test_a_folder_without_its_record_is_not_trusted(run):
    run("condense --provider random --data d --ipc 2 --size 6 --out s")
    run("export s --format imagefolder")
    Path("s-images/.shiftplug.json").unlink()
    for flags in ("", "--holdout 0.3"):
        assert "does not record which images made it" in run(f"score s-images --data d {flags} {QUICK}")[2]
    shutil.copytree("d", "copy/test")
    assert "6 of the 36 test images" in run(f"score s-images --data copy/test {QUICK}")[2]
    write_folder(Path("test"), *toy_test(), "abc")
    assert run(f"score s-images --data test {QUICK}")[0] == 0


def test_a_released_set_keeps_its_split_while_its_data_is_unchanged(run, scored):
    """It was made from `d` at size 6, with a holdout of 0.25: three images of each class."""
    shutil.copy(FIXTURES / "holdout-0.2.safetensors", "old")
    Path("d").rename("moved")
    of_set, of_all = scored(f"old --whole --whole-epochs 1 --data moved {QUICK}")
    assert (of_set["data"]["sha256"][:12], of_all["set"]["images"]) == ("28edf661e217", 27)
    test = load_data("moved", split="test", holdout=0.25)
    assert shiftplug.score(CondensedSet.load("old"), test, arch="mlp", epochs=1).provenance["data"] == of_set["data"]
    Image.new("RGB", (8, 8)).save("moved/a/new.png")
    for flags in ("", "--holdout 0.25"):
        assert "give that data unchanged, or condense again" in run(f"score old --data moved {flags}")[2]
