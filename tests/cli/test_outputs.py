"""What a command writes never costs the user a file, and two runs never write the same one."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image

import shiftplug
from shiftplug import CondensedSet, ShiftplugError, _demo
from shiftplug._core.locks import claimed, in_turn
from shiftplug._reports.own_files import picture_text
from shiftplug.cli._demo import PROVIDERS
from support import toy_data, write_folder

CONDENSE = "condense --provider random --data toy.npz --ipc 1 --out"
EVALUATE = "evaluate --model support:Net --method source --data"


def photograph(name):
    Image.new("RGB", (4, 4), "red").save(name)
    return Path(name).read_bytes()


def listing():
    return sorted(path.name for path in Path().iterdir() if path.name != "toy.npz")


def everything():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def test_a_sheet_gives_way_to_a_photograph_and_replaces_only_itself(run):
    before = photograph("cat.png")
    for seed in (0, 1):
        status, out, err = run(f"{CONDENSE} cat.safetensors --seed {seed} --json -")
        assert (status, json.loads(out)["condense"][0]["sheet"]) == (0, "cat.2.png")
        assert "warning: cat.png holds something else" in err
    assert (listing(), Path("cat.png").read_bytes()) == (["cat.2.png", "cat.png", "cat.safetensors"], before)


def test_sets_of_like_names_keep_a_sheet_each(run):
    for name in ("run0.1", "run0.5", "small.safetensors", "small"):
        assert run(f"{CONDENSE} {name}")[0] == 0
    sheets = {path.name: picture_text(path)["shiftplug"].strip("'") for path in Path().glob("*.png")}
    assert sheets == {
        "run0.1.png": "run0.1",
        "run0.5.png": "run0.5",
        "small.png": "small.safetensors",
        "small.2.png": "small",
    }
    assert [run(f"export {name} --format npz")[0] for name in ("run0.1", "run0.5", "run0.5")] == [0, 0, 1]
    assert sorted(map(str, Path().glob("run*.npz"))) == ["run0.1.npz", "run0.5.npz"]


@pytest.mark.parametrize(("drawn_with", "sheets"), [(0, ["set.png"]), (1, ["set.2.png", "set.png"])])
def test_an_unmarked_sheet_is_replaced_only_if_it_shows_the_set_beside_it(drawn_with, sheets, run, monkeypatch):
    with monkeypatch.context() as released:
        released.setattr("shiftplug._reports.plots.pictures.SUBJECT_KEY", "Comment")
        run(f"{CONDENSE} set.safetensors --seed {drawn_with}")
    shiftplug.provide("random", shiftplug.load_data("toy.npz"), ipc=1).save("set.safetensors")
    run(f"{CONDENSE} set.safetensors --seed 2")
    assert listing() == [*sheets, "set.safetensors"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"{CONDENSE} holiday.jpg", "an image that shiftplug did not draw"),
        ("export set --format npz --out holiday.jpg", "an image that shiftplug did not draw"),
        (f"{EVALUATE} pets --plot pets/a/000.png", "an image that shiftplug did not draw"),
        (f"{EVALUATE} pets --csv pets/labels.csv", "a file of the data"),
        (f"{CONDENSE} pets/labels.csv --data pets", "a file of the data"),
        (f"{CONDENSE} pets/a/set.safetensors --data pets", "among the data's images"),
    ],
)
def test_an_output_that_is_a_photograph_or_a_part_of_the_data_is_refused(command, cause, run):
    photograph("holiday.jpg")
    (write_folder(Path("pets"), *toy_data(), "abc") / "labels.csv").write_text("file,label\n")
    shiftplug.provide("random", toy_data(), ipc=1).save("set")
    before = everything()
    status, _, err = run(command)
    assert (status, cause in err, everything()) == (1, True, before)


def test_our_own_files_inside_the_data_folder_are_replaced(run):
    write_folder(Path("pets"), *toy_data(), "abc")
    outputs = "--json pets/r.json --csv pets/r.csv --markdown pets/r.md --latex pets/r.tex --plot pets/r.svg"
    assert [run(f"{EVALUATE} pets {outputs}")[0] for _ in range(2)] == [0, 0]


def test_the_demo_keeps_the_files_that_it_finds(run, monkeypatch):
    monkeypatch.setattr(_demo, "METHODS", ["source"])
    monkeypatch.setattr(_demo, "_EPOCHS", 0)
    monkeypatch.setattr(_demo, "score", lambda small, test, **_: shiftplug.score(small, test, arch="mlp", epochs=1))
    monkeypatch.setattr(_demo, "_FILMED_DIGITS", 2)
    monkeypatch.setattr(_demo, "write_frozen", lambda method, path, **_: path.touch())
    monkeypatch.delitem(PROVIDERS, "dc-fast")
    photograph("drift.png")
    Path("camera").mkdir()
    Path("camera/predictions.csv").write_text("mine")
    run(f"{CONDENSE} random.safetensors")
    before = everything()
    for _ in range(2):
        assert "Pictures: drift.2.png, random.2.png" in run("demo --out .")[1]
    assert everything().items() > before.items()
    assert {path.name for path in everything().keys() - before} == {
        *("camera.2", "predictions.csv", "drift.html", "frozen.onnx"),
        "drift.2.png",
        "random.2.png",
        "random.2.safetensors",
    }


@pytest.mark.parametrize(
    "second", [f"{CONDENSE} new/set", f"{CONDENSE} new/../new/set --seed 1", f"{EVALUATE} toy.npz --json new/set"]
)
def test_a_second_run_with_the_same_output_is_refused(second, run, monkeypatch):
    said = []

    def meanwhile(data, *, ipc, run, _command=run):
        said.append(_command(second))
        return CondensedSet(data.images(0)[:1], [0])

    monkeypatch.setattr("shiftplug._condensation.coresets.random", meanwhile)
    assert run(f"{CONDENSE} new/set")[0] == 0
    ((status, _, err),) = said
    assert (status, err.startswith("error: another run is writing new/")) == (1, True)
    assert sorted(path.name for path in Path("new").iterdir()) == ["set", "set.png"]


def test_a_second_call_with_the_same_checkpoint_is_refused_unless_it_is_another_rank(tmp_path, monkeypatch):
    def call(**more):
        return shiftplug.provide("random", toy_data(), ipc=1, checkpoint=tmp_path / "c", **more)

    with pytest.raises(ShiftplugError, match="another run is writing"):
        call(progress=lambda *_: call())
    with claimed(tmp_path / "c"):
        for key, value in {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}.items():
            monkeypatch.setenv(key, value)
        assert len(call()) == 3
    assert list(tmp_path.iterdir()) == []


def test_a_killed_run_leaves_no_stale_lock(run):
    holder = "from shiftplug._core.locks import claimed\nwith claimed('set'): print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", holder], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        assert run(f"{CONDENSE} set")[0] == 1
        first.kill()
    assert (run(f"{CONDENSE} set")[0], listing()) == (0, ["set", "set.png"])


def test_removing_a_locks_file_never_lets_two_in(tmp_path):
    (count := tmp_path / "count").write_text("0")

    def add(_):
        with in_turn(count):
            count.write_text(str(int(count.read_text()) + 1))

    with ThreadPoolExecutor(4) as workers:
        list(workers.map(add, range(200)))
    assert (count.read_text(), list(tmp_path.iterdir())) == ("200", [count])
