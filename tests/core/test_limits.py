"""What cannot fit is refused at once, against a stated limit."""

import io
import shutil
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import shiftplug
from shiftplug import ShiftplugError
from support import toy_data

CONDENSE = "condense --data toy.npz --ipc 2 --out set.safetensors"


def refusal(run, command):
    before = set(Path().rglob("*"))
    status, out, errors = run(command)
    assert (status, out, errors.count("\n"), set(Path().rglob("*"))) == (1, "", 1, before)
    return errors


def claiming(key, shape, descr="|u1"):
    """toy.npz, with a header that claims `shape` for one array."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": descr, "fortran_order": False, "shape": shape})
    with zipfile.ZipFile("toy.npz") as whole, zipfile.ZipFile("absurd.npz", "w") as absurd:
        for name in whole.namelist():
            absurd.writestr(name, header.getvalue() if name == f"{key}.npy" else whole.read(name))


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"{CONDENSE} --ipc 10000000 --data nowhere", "ipc is 10,000,000, and the limit is 100,000"),
        (f"{CONDENSE} --size 100000", "the limit is 16,384"),
        (f"{CONDENSE} --size 16000", "1,024 pixels a side"),
        ("score --whole --data toy.npz --size 2000", "1,024 pixels a side"),
        ("evaluate --method norm --model support:Net --data toy.npz --size 10,99999", "the limit is 16,384"),
    ],
)
def test_a_request_past_a_limit(command, cause, run):
    assert cause in refusal(run, command)


@pytest.mark.parametrize(
    ("key", "shape", "descr"),
    [("images", (10**9, 224, 224, 3), "|u1"), ("labels", (10**13,), "<i8"), ("classes", (10**13,), "<U0")],
)
def test_an_absurd_header(key, shape, descr, run):
    claiming(key, shape, descr)
    assert f"absurd.npz is damaged: its {key!r} claims" in refusal(run, f"{CONDENSE} --data absurd.npz")


def test_views_that_are_larger_than_memory(tmp_path):
    class Endless(torch.utils.data.Dataset):
        def __len__(self):
            return 10**12

    with pytest.raises(ShiftplugError, match="the limit is 50,000,000"):
        shiftplug.provide("random", Endless(), ipc=1)
    with pytest.raises(ShiftplugError, match="the limit is 100,000"):
        shiftplug.provide("random", toy_data(), ipc=10**7)
    with pytest.raises(ShiftplugError, match="of this machine's memory"):
        shiftplug.provide("random", (np.broadcast_to(np.uint8(0), (10**7, 999, 999)), [0]), ipc=1)
    vast = torch.zeros(1).expand(10**7, 3, 999, 999)
    with pytest.raises(ShiftplugError, match="of this machine's memory"):
        shiftplug.CondensedSet(vast, [0])
    torch.save({"data": [[vast, torch.zeros(1)]]}, tmp_path / "CIFAR10.pt")
    with pytest.raises(ShiftplugError, match="of this machine's memory"):
        shiftplug.CondensedSet.load(tmp_path / "CIFAR10.pt")


def test_a_set_or_a_batch_past_the_machines_memory(run, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=4 * 4000))  # toy.npz has 3,456 bytes
    assert "a set of 6 images would take" in refusal(run, CONDENSE)
    evaluate = "evaluate --method source --model support:Net --data toy.npz"
    assert "a batch of 18 images" in refusal(run, evaluate)
    assert run(f"{evaluate} --batch-size 5")[0] == 0


def test_photographs_need_a_size(run):
    for side, folder in ((1100, "huge"), (130, "large")):
        for name in "ab":
            Path(folder, name).mkdir(parents=True)
            Image.new("RGB", (side, 40)).save(f"{folder}/{name}/0.jpg")
    assert "40 x 1100" in refusal(run, "condense --data huge --ipc 1 --out set")
    assert "40 x 130, and the time grows" in run("condense --provider random --data large --ipc 1 --out slow")[2]
    assert run("condense --provider random --data huge --ipc 1 --out set --size 16")[0] == 0


@pytest.mark.parametrize(("free", "cause"), [(0, "is full"), (10_000, "this needs")])
def test_a_full_disk_is_found_before_the_work(free, cause, run, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=10**9, free=free))
    monkeypatch.setattr("plugin_dc._ridge.provider.RidgeRecipe", None)
    assert cause in refusal(run, CONDENSE)


def test_a_large_set_needs_room_in_the_temporary_folder(npz, monkeypatch):
    monkeypatch.setattr("shiftplug._data.disk_array.MEMORY_BYTES", 100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(ShiftplugError, match="set TMPDIR"):
        shiftplug.load_data(npz)
