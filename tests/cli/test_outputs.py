"""What a command writes never costs the user a file, and two runs never write the same one."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from PIL import Image

import shiftplug
from shiftplug import CondensedSet, ShiftplugError, _demo
from shiftplug._core.files import claimed, in_turn, write_atomically
from shiftplug.cli._tools import DEMO_PROVIDERS
from support import FIXTURES, Net, toy_data, write_folder

CONDENSE = "condense --provider random --data toy.npz --ipc 1 --out"
EVALUATE = "evaluate --model support:Net --method source --data"
PREDICT = "predict --model support:Net --method source --data pets/a"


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
        status, out, err = run(f"{CONDENSE} cat.safetensors --seed {seed} --json - --overwrite")
        assert (status, json.loads(out)["condense"][0]["sheet"]) == (0, "cat.2.png")
        assert "warning: cat.png holds something else" in err
    assert (listing(), Path("cat.png").read_bytes()) == (["cat.2.png", "cat.png", "cat.safetensors"], before)


def test_sets_of_like_names_keep_a_sheet_each(run):
    for name in ("run0.1", "run0.5", "small.safetensors", "small"):
        assert run(f"{CONDENSE} {name}")[0] == 0
    sheets = {path.name: Image.open(path).info["shiftplug"].strip("'") for path in Path().glob("*.png")}
    assert sheets == {
        "run0.1.png": "run0.1",
        "run0.5.png": "run0.5",
        "small.png": "small.safetensors",
        "small.2.png": "small",
    }
    assert [run(f"export {name} --format npz")[0] for name in ("run0.1", "run0.5", "run0.5")] == [0, 0, 1]
    assert sorted(map(str, Path().glob("run*.npz"))) == ["run0.1.npz", "run0.5.npz"]


@pytest.fixture
def files(run):
    """Data, a set, a model with its weights, a state and results."""
    write_folder(Path("pets"), *toy_data(), "abc")
    shiftplug.provide("random", toy_data(), ipc=1).save("set")
    Path("nets.py").write_text("from support import FIXTURES, Net\n")
    torch.save(Net().state_dict(), "best.pt")
    shiftplug.adapt("source", Net()).save("state")
    shutil.copy(FIXTURES / "results-v1.json", "r.json")


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *((f"{EVALUATE} toy.npz --{flag}", "mine") for flag in ("json", "csv", "markdown", "latex", "save-state")),
        (f"{EVALUATE} toy.npz --plot", "mine.png"),
        (PREDICT + " --out", "mine.csv"),
        (PREDICT + " --out new.csv --save-state", "mine"),
        (PREDICT + " --out new.csv --report", "mine.html"),
        (CONDENSE, "mine"),
        (CONDENSE + " new --json", "mine"),
        ("export set --format npz --out", "mine.npz"),
        ("score set --data pets --holdout 0.5 --arch mlp --epochs 1 --csv", "mine"),
        ("report r.json --json", "mine"),
        ("freeze state --model support:Net --size 8 --out", "mine.pt2"),
    ],
)
def test_an_existing_file_needs_overwrite(command, name, run, files):
    Path(name).write_text("a week of work")
    before = everything()
    status, _, err = run(f"{command} {name}")
    assert (status, err, everything()) == (
        1,
        f"error: {name} exists; choose another name, or add --overwrite\n",
        before,
    )
    if not command.startswith(("freeze", "score")):
        assert run(f"{command} {name} --overwrite")[0] == 0
        assert Path(name).read_bytes() != b"a week of work"


@pytest.mark.parametrize(
    "command",
    [
        f"{EVALUATE} toy.npz --csv ./pets/../toy.npz",
        f"{EVALUATE} toy.npz --checkpoint best.pt --save-state best.pt",
        f"{EVALUATE} toy.npz --checkpoint best.pt --save-state hard-link",
        f"{EVALUATE} toy.npz --checkpoint best.pt --save-state soft-link",
        f"{EVALUATE} toy.npz --model nets.py:Net --csv nets.py",
        f"{EVALUATE} toy.npz --model nets:Net --csv nets.py",
        f"{EVALUATE} toy.npz --model hf:pets --csv pets/config.json",
        f"{EVALUATE} toy.npz --load-state state --json state",
        f"{EVALUATE} toy.npz --load-state state --save-state state --json state",
        f"{EVALUATE} pets --method eata -o eata.calibrate=toy.npz --csv toy.npz",
        f"{EVALUATE} toy.npz --method eata -o calibrate=pets --plot pets/a/000.png",
        f"{EVALUATE} pets --csv pets/config.json",
        f"{EVALUATE} pets --plot linked.png",
        f"{CONDENSE} nets.py --provider dc-pretrained -o backbone=support:Net,nets.py:Net",
        f"{CONDENSE} best.pt --provider dc-pretrained -o backbone_checkpoint=best.pt",
        "score set --data toy.npz --arch mlp,nets.py:Net --csv nets.py",
        "export set --format npz --out set",
        "report r.json --json r.json",
    ],
)
def test_an_input_is_never_replaced(command, run, files):
    os.link("best.pt", "hard-link")
    Path("soft-link").symlink_to("best.pt")
    Path("pets/config.json").write_text("{}")
    photograph("linked.png")
    Path("pets/a/link.png").symlink_to("../../linked.png")
    before = everything()
    status, _, err = run(f"{command} --overwrite")
    assert (status, " input " in err, everything()) == (1, True, before)


def test_a_state_is_replaced_only_by_the_run_that_continues_it(run):
    command = "evaluate --model support:Net --method tent --data toy.npz --checkpoint best.pt --save-state state"
    torch.save(Net().state_dict(), "best.pt")
    assert [run(f"{command} {more}")[0] for more in ("", "", "--load-state ./state")] == [0, 1, 0]


def test_earlier_results_are_kept_beside_the_new_ones(run):
    command, earlier = f"{EVALUATE} toy.npz --json r.json", []
    for seed in range(3):
        assert run(f"{command} --seed {seed}")[0] == 0
        earlier.append(Path("r.json").read_bytes())
    assert run(f"{command} --model support:missing")[0] == 1
    assert run(f"{command} --overwrite")[0] == 0
    assert listing() == ["r.json", "r.json.1", "r.json.2"]
    assert [Path(f"r.json.{number}").read_bytes() for number in (1, 2)] == earlier[:2]


def test_an_empty_file_may_be_filled(run):
    Path("made-by-mktemp").touch()
    assert run(f"{EVALUATE} toy.npz --csv made-by-mktemp")[0] == 0


def test_a_picture_may_not_join_a_class(run):
    write_folder(Path("pets"), *toy_data(), "abc")
    status, _, err = run(f"{CONDENSE} pets/a/set.safetensors --data pets")
    assert (status, "among the data's images" in err) == (1, True)


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
def test_only_its_owner_can_read_a_private_file(tmp_path):
    write_atomically(tmp_path / "file", b"frames", private=True)
    assert (tmp_path / "file").stat().st_mode & 0o077 == 0


def test_the_demo_keeps_the_files_that_it_finds(run, monkeypatch):
    monkeypatch.setattr(_demo, "METHODS", ["source"])
    monkeypatch.setattr(_demo, "_EPOCHS", 0)
    monkeypatch.setattr(_demo, "score", lambda small, test, **_: shiftplug.score(small, test, arch="mlp", epochs=1))
    monkeypatch.setattr(_demo, "_FILMED_DIGITS", 2)
    monkeypatch.setattr(_demo, "write_frozen", lambda method, path, **_: path.touch())
    monkeypatch.delitem(DEMO_PROVIDERS, "dc-fast")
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
    holder = "from shiftplug._core.files import claimed\nwith claimed('set'): print(flush=True); input()"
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
