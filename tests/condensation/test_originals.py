"""A selected set's record of what it took, and the export that copies those files."""

import os
import shutil
from pathlib import Path

import pytest
import torch

import shiftplug
from shiftplug import CondensedSet, ShiftplugError
from support import FIXTURES, assert_same, briefly, toy_data, write_folder

pytestmark = pytest.mark.usefixtures("here")


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("[!.]*.*")}


@pytest.fixture
def small(here):
    for split in ("train", "val"):
        write_folder(Path("photos", split), *toy_data(4 if split == "train" else 1), ["ant", "bee", "cat"])
    return shiftplug.provide("random", shiftplug.load_data("photos"), ipc=2)


@pytest.mark.filterwarnings("ignore:too few images were forgotten")
@pytest.mark.parametrize("name", ["random", "central", "herding", "k-center", "forgetting"])
def test_the_recorded_rows_are_the_sets_images_with_gaps_and_small_classes(name):
    images, labels = (each[:8] for each in toy_data())
    chosen = shiftplug.provide(name, (images, 2 * labels + 1), ipc=3, keep_small_classes=True, **briefly(name))
    rows = chosen.provenance["selected"]["rows"]
    assert (sorted(rows), "class_rows" in chosen.provenance) == (list(range(8)), False)
    assert_same([chosen.images, chosen.labels], [images[rows] / 255, 2 * labels[rows] + 1])


@pytest.mark.parametrize("rows", [[0, 0], [0, 0, 6], [0, -1, 0], "abc"])
def test_a_provider_that_declares_wrong_rows_is_refused(rows):
    def wrong(data, *, ipc, run):
        return CondensedSet(torch.rand(3, 3, 8, 8), range(3), provenance={"class_rows": rows})

    with pytest.raises(ShiftplugError, match="wrong must give, as class_rows"):
        shiftplug.provide(wrong, toy_data(), ipc=1)


@pytest.mark.usefixtures("small")
def test_the_command_copies_the_files_byte_for_byte_from_any_folder(run, monkeypatch):
    assert run("condense --provider random --data photos/train --holdout 0.25 --size 4 --ipc 2 --out s")[0] == 0
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert run("export ../s --format originals")[0] == 0
    copied, chosen = contents("../s-originals"), CondensedSet.load("../s")
    assert copied.items() <= contents("../photos/train").items()
    again = shiftplug.load_data("../s-originals", size=4)
    order = [again.files.index(file) for file in chosen.provenance["selected"]["files"]]
    assert_same(again.batch(torch.tensor(order)), chosen.images)

    status, _, errors = run("export ../s --format originals")
    assert (status, "is not an empty folder" in errors, contents("../s-originals")) == (1, True, copied)


@pytest.mark.parametrize("data", ["moved", "moved/train"])
def test_data_finds_a_folder_that_has_moved(small, data, run):
    small.save("s")
    Path("photos").rename("moved")
    status, _, errors = run("export s --format originals")
    assert (status, "lacks 6 of the set's 6 files" in errors, "--data" in errors) == (1, True, True)
    assert run(f"export s --format originals --data {data}")[0] == 0
    assert sorted(contents("s-originals")) == sorted(small.provenance["selected"]["files"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (Path.unlink, "lacks 1 of"),
        (lambda file: file.write_bytes(file.read_bytes() + b" "), "1 of the set's files .* changed"),
        (lambda file: file.unlink() or os.mkfifo(file), "lacks 1 of"),
    ],
)
def test_a_file_that_has_changed_or_gone_is_named_and_nothing_is_written(small, change, cause):
    change(Path("photos/train", last := small.provenance["selected"]["files"][-1]))
    with pytest.raises(ShiftplugError, match=f"{cause}.*{last}"):
        small.export("out", "originals")
    assert os.listdir() == ["photos"]  # noqa: PTH208


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"files": ["../val/ant/000.png"] * 6}, "not an image inside"),
        ({"files": ["/photos/val/ant/000.png"] * 6}, "not an image inside"),
        ({"files": ["notes.txt"] * 6}, "not an image inside"),
        ({"files": ["a\0.png"] * 6}, "lacks 6"),
        ({"files": ["ant/000.png"]}, "damaged"),
        ({"sha256": None}, "damaged"),
        ({"folder": 3}, "damaged"),
        ({"version": 2}, "version is 2"),
    ],
)
def test_a_record_that_cannot_be_trusted_is_refused(small, change, cause):
    small.provenance["selected"] |= change
    with pytest.raises(ShiftplugError, match=cause):
        small.export("out", "originals")
    assert not Path("out").exists()


def test_a_set_without_files_says_why(small):
    with pytest.raises(ShiftplugError, match="not from image files"):
        shiftplug.provide("random", toy_data(), ipc=1).export("out", "originals")
    with pytest.raises(ShiftplugError, match="it is synthetic"):
        CondensedSet(small.images, small.labels).export("out", "originals")
    with pytest.raises(ShiftplugError, match="only for the format originals"):
        small.export("out", "npz", data="photos")


def test_equal_names_and_files_outside_a_tables_folder_are_all_copied():
    write_folder(Path("all"), *toy_data(1), ["x", "y", "z"])
    Path("all/y/001.png").rename("all/y/000.PNG")
    shutil.move("all/z", "outside")
    Path("all/labels.csv").write_text("file,label\nx/000.png,a/b\ny/000.PNG,a/b\n../outside/002.png,c\n")
    chosen = shiftplug.provide("random", shiftplug.load_data("all", layout="table"), ipc=3, keep_small_classes=True)
    chosen.export("out", "originals")
    sources = {"0_a_b/000.png": "all/x/000.png", "0_a_b/000-2.PNG": "all/y/000.PNG", "1_c/002.png": "outside/002.png"}
    assert contents("out") == {name: Path(source).read_bytes() for name, source in sources.items()}


def test_a_version_1_selection_opens_whole():
    chosen = CondensedSet.load(FIXTURES / "selection-v1" / "set.safetensors")
    chosen.export("out", "originals", data=FIXTURES / "selection-v1")
    assert chosen.provenance["selected"]["rows"] == [0, 1]
    assert contents("out") == contents(FIXTURES / "selection-v1" / "photos")
