"""Sets that stay in a file, held to those that stay in memory; and the named sets, in their real layouts."""

import pickle
import zipfile

import numpy as np
import pytest
import scipy.io
import torch
from hypothesis import given
from hypothesis import strategies as st

import shiftplug
from shiftplug._data import disk_array as disk_array
from shiftplug._data.disk_array import DiskArray
from support import assert_same, toy_data, toy_test, write_folder


@given(st.lists(st.integers(-40, 39), max_size=30), st.sampled_from([torch.uint8, torch.float32]))
def test_a_shelf_reads_like_a_tensor(rows, dtype):
    values = (255 * torch.rand(40, 3, 11, 7)).to(dtype)
    on_disk, rows = DiskArray(values.split(9)), torch.tensor(rows + list(range(5, 25)), dtype=torch.long)
    assert_same(on_disk[rows], values[rows])
    assert_same(pickle.loads(pickle.dumps(on_disk))[rows], values[rows])
    assert on_disk[rows[:0]].shape == (0, 3, 11, 7)
    with pytest.MonkeyPatch.context() as as_on_windows:
        as_on_windows.setattr(disk_array, "_READ_BYTES", 0)
        assert_same(on_disk[rows], values[rows])
    for beyond in (40, -41):
        with pytest.raises(IndexError, match="among the 40"):
            on_disk[torch.tensor([3, beyond])]


def everything_is_large(monkeypatch):
    monkeypatch.setattr(disk_array, "MEMORY_BYTES", 100)
    monkeypatch.setattr(disk_array, "PIECE_VALUES", 800)  # four images


@pytest.mark.parametrize("form", ["npz", "compressed floats", "fortran", "folder", "resized", "dataset"])
def test_a_large_set_gives_what_it_would_in_memory(form, tmp_path, monkeypatch):
    images, labels = toy_data(7)
    pixels = images.permute(0, 2, 3, 1).contiguous().numpy()
    pixels = {"compressed floats": pixels / 255, "fortran": np.asfortranarray(pixels)}.get(form, pixels)
    (np.savez_compressed if "compressed" in form else np.savez)(
        path := tmp_path / "a.npz", images=pixels, labels=labels
    )
    if form == "folder":
        path = write_folder(tmp_path / "folder", images, labels, "abc")

    def results():
        data = shiftplug.load_data(path, size=6 if form == "resized" else None)
        data = torch.utils.data.Subset(data, range(20)) if form == "dataset" else data
        sets = [
            shiftplug.provide("dc", data, ipc=1, iterations=2, arch="mlp"),
            shiftplug.provide("k-center", data, ipc=3, epochs=2),
        ]
        test = torch.utils.data.TensorDataset(*toy_test())
        scored = shiftplug.score(sets[0], test, arch="mlp", epochs=2)
        hashes = sets[0].provenance["data"]["sha256"], scored.provenance["data"]["sha256"], scored.accuracy
        return shiftplug.ClassImages(data)._stored, [small.images for small in sets], hashes

    memory = results()
    everything_is_large(monkeypatch)
    file = results()
    assert (isinstance(memory[0], DiskArray), isinstance(file[0], DiskArray)) == (False, form != "fortran")
    assert file[0].dtype == (torch.uint8 if form in ("npz", "fortran", "folder") else torch.float32)
    torch.testing.assert_close(file[1], memory[1])
    assert file[2] == memory[2]


def test_a_large_npz_is_checked_to_its_end(tmp_path, monkeypatch):
    everything_is_large(monkeypatch)
    pixels = np.zeros((20, 8, 8, 3), np.float32)
    pixels[-1] = np.nan
    np.savez(tmp_path / "nan.npz", images=pixels, labels=np.arange(20))
    with pytest.raises(ValueError, match="NaN"):
        shiftplug.load_data(tmp_path / "nan.npz")
    with zipfile.ZipFile(tmp_path / "nan.npz") as whole, zipfile.ZipFile(tmp_path / "cut.npz", "w") as cut:
        cut.writestr("images.npy", whole.read("images.npy")[:-3000])
        cut.writestr("labels.npy", whole.read("labels.npy"))
    with pytest.raises(ValueError, match=r"cut\.npz is damaged"):
        shiftplug.load_data(tmp_path / "cut.npz")


def test_images_in_memory_are_not_copied():
    images, labels = toy_data()
    data = shiftplug.ClassImages((images, labels))
    assert data._stored.data_ptr() == images.data_ptr()
    assert_same(data.mixed(torch.tensor([7, 0])), (images[[4, 0]] / 255, torch.tensor([1, 0])))


@pytest.mark.parametrize(("name", "std"), [("svhn", 0.1980), ("cifar10", 0.2023), ("cifar100", 0.2673)])
def test_named_colour_sets_in_their_own_layouts(name, std, tmp_path, monkeypatch):
    for module in ("cifar", "svhn", "utils"):  # generated files have other checksums
        monkeypatch.setattr(f"torchvision.datasets.{module}.check_integrity", lambda *_: True)
    images, labels = toy_data(2, (3, 32, 32))
    if name == "svhn":  # which calls the digit 0 class 10
        arrays = {"X": images.permute(2, 3, 1, 0).numpy(), "y": labels.where(labels > 0, 10).byte().numpy()[:, None]}
        scipy.io.savemat(tmp_path / "test_32x32.mat", arrays)
    else:
        folder, test, meta, key = {
            "cifar10": ("cifar-10-batches-py", "test_batch", "batches.meta", "label"),
            "cifar100": ("cifar-100-python", "test", "meta", "fine_label"),
        }[name]
        (tmp_path / folder).mkdir()
        (tmp_path / folder / test).write_bytes(
            pickle.dumps({"data": images.flatten(1).numpy(), f"{key}s": labels.tolist()})
        )
        (tmp_path / folder / meta).write_bytes(pickle.dumps({f"{key}_names": ["a", "b", "c"]}))
    data = shiftplug.load_data(name, split="test", root=tmp_path)
    assert_same([data.images, data.labels], [images, labels])
    assert (data.classes, shiftplug.ClassImages(data).std[0]) == (list("012" if name == "svhn" else "abc"), std)
