import gzip
import hashlib
import struct
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import shiftplug
from shiftplug import ShiftplugError, load_data, load_domains
from shiftplug._data.arrays import from_arrays
from shiftplug._data.datasets import as_image_set
from shiftplug._data.layouts import folders
from shiftplug._data.parts import Part
from support import assert_same, toy_data, write_folder

CLASSES = ["ant", "bee", "cat"]


def contents(dataset):
    images, labels = zip(*dataset, strict=True)
    return torch.stack(images), torch.tensor(labels)


@given(
    st.sampled_from(["NCHW", "NHWC", "NHW"]),
    st.sampled_from([np.uint8, np.int64, np.float32, np.float64, ">f4"]),
    st.sampled_from([np.uint8, np.int64, np.float32]),
    st.booleans(),
)
def test_every_layout_gives_the_same_set(layout, pixel_type, label_type, column):
    images, labels = toy_data(2, (1 if layout == "NHW" else 3, 5, 7))
    array = {"NCHW": images, "NHWC": images.permute(0, 2, 3, 1), "NHW": images[:, 0]}[layout].numpy()
    array = (array / 255 if np.dtype(pixel_type).kind == "f" else array).astype(pixel_type)
    numbers = labels.numpy().astype(label_type).reshape((-1, 1) if column else -1)
    assert_same(contents(as_image_set((array, numbers))), (images / 255, labels))


GOOD = {"images": np.zeros((2, 8, 8), np.uint8), "labels": np.array([0, 1])}


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x": GOOD["images"]}, "must hold 'images' and 'labels'; it has x"),
        (GOOD | {"labels": np.array([0])}, "2 images but 1 labels"),
        (GOOD | {"images": np.zeros((0, 8, 8))}, "is empty"),
        (GOOD | {"images": np.zeros((2, 64))}, "give NHW, NHWC or NCHW"),
        (GOOD | {"images": np.zeros((2, 3, 8, 3))}, "could be NHWC or NCHW"),
        (GOOD | {"images": np.full((2, 8, 8), 200.0)}, "divide by 255"),
        (GOOD | {"images": np.full((2, 8, 8), -0.42)}, "look normalised"),
        (GOOD | {"images": np.full((2, 8, 8), np.nan)}, "NaN"),
        (GOOD | {"images": np.full((2, 8, 8), 300)}, "give bytes"),
        (GOOD | {"labels": np.array([0, -1])}, "label -1"),
        (GOOD | {"labels": np.array([0, 0.5])}, "label 0.5"),
        (GOOD | {"labels": np.array([0, 10**12])}, "from 0 to 99999"),
        (GOOD | {"labels": np.eye(2)}, "one class number for each image"),
        (GOOD | {"labels": np.array(["a", ""])}, "no label for image 1"),
        (GOOD | {"classes": np.array(["a"])}, "only 1 class names"),
        (GOOD | {"classes": np.array([{}, {}], dtype=object)}, "plain arrays"),
    ],
)
def test_a_bad_npz_is_refused_by_name(arrays, cause, tmp_path):
    np.savez(tmp_path / "bad.npz", **arrays)
    with pytest.raises(ShiftplugError, match=rf"bad\.npz.*{cause}"):
        load_data(tmp_path / "bad.npz")


def test_a_cut_npz_is_refused_by_name(npz):
    npz.write_bytes(npz.read_bytes()[:500])
    with pytest.raises(ShiftplugError, match=r"cannot read .*toy\.npz"):
        load_data(npz)


def test_a_folder_gives_its_images_and_ignores_clutter(tmp_path):
    images, labels = toy_data()
    write_folder(tmp_path, images, labels, CLASSES)
    write_folder(tmp_path, images[:2], [0, 1], [".ipynb_checkpoints", "__MACOSX"])
    for name in (".DS_Store", "notes.txt", "ant/Thumbs.db", "ant/._000.png"):
        (tmp_path / name).write_text("not an image")
    (tmp_path / "bee/001.png").rename(tmp_path / "bee/001.PNG")
    (tmp_path / "cat/more").mkdir()
    (tmp_path / "cat/017.png").rename(tmp_path / "cat/more/017.png")
    loaded, order = load_data(tmp_path), labels.argsort(stable=True)
    assert loaded.classes == CLASSES
    assert_same(contents(loaded), (images[order] / 255, labels[order]))


def test_images_of_every_mode_read_alike(tmp_path):
    grey = Image.fromarray(toy_data(1, (1, 6, 9))[0][0, 0].numpy())
    (tmp_path / "a").mkdir()
    for mode in ("L", "LA", "P", "RGB", "RGBA"):
        grey.convert(mode).save(tmp_path / f"a/{mode}.png")
    grey.convert("CMYK").save(tmp_path / "a/cmyk.tiff")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "a/deep.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    grey.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a/turned.png", exif=exif)
    assert_same(contents(load_data(tmp_path))[0], torch.tensor(np.array(grey)).expand(8, 3, 6, 9) / 255)


def test_mixed_sizes_become_the_commonest_or_the_one_asked_for(tmp_path):
    write_folder(tmp_path, *toy_data(2, (1, 8, 12)), CLASSES)
    Image.new("L", (50, 20), 51).save(tmp_path / "ant/0.png")
    assert_same(load_data(tmp_path)[0][0], torch.full((1, 8, 12), 0.2))
    assert contents(load_data(tmp_path, size=5))[0].shape == (7, 1, 5, 5)


def test_an_unreadable_image_is_named_before_any_batch_is_played(tmp_path, model):
    write_folder(tmp_path / "day1", *toy_data(), CLASSES)
    cut = write_folder(tmp_path / "day2", *toy_data(), CLASSES) / "bee/cut.jpg"
    Image.effect_noise((64, 64), 50).save(cut)
    cut.write_bytes(cut.read_bytes()[:-600])
    method = shiftplug.adapt("source", model)
    with pytest.raises(ShiftplugError, match=r"cannot read the image .*cut\.jpg"):
        shiftplug.evaluate(method, load_domains(tmp_path), batch_size=2)
    assert method.batches == 0


def test_domains_come_in_natural_order_and_share_their_labels(tmp_path):
    images, labels = toy_data()
    write_folder(tmp_path / "day10", images, labels, CLASSES)
    write_folder(tmp_path / "day2", images[labels > 0], labels[labels > 0], CLASSES)
    np.savez(tmp_path / "day9.npz", images=images, labels=labels)
    domains = load_domains(tmp_path)
    assert list(domains) == ["day2", "day9", "day10"]
    assert domains["day2"].labels.unique().tolist() == [1, 2]
    with pytest.raises(ShiftplugError, match="no split 'train'; it has day2, day9, day10"):
        load_data(tmp_path)


@pytest.mark.parametrize("test", ["test", "val", "Test"])
def test_a_folder_of_splits(tmp_path, test):
    write_folder(tmp_path / "train", *toy_data(4), CLASSES)
    write_folder(tmp_path / test, *toy_data(1), CLASSES)
    assert [len(load_data(tmp_path, split=split)) for split in ("train", "test")] == [12, 3]
    assert list(load_domains(tmp_path)) == [test]


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["0", "2", "10"], [0, 2, 10]),
        (["n01440764", "n01484850", "n15075141"], [0, 1, 2]),
        (["a", "b b", "é"], [0, 1, 2]),
    ],
)
def test_folder_names_give_the_labels(tmp_path, names, labels):
    loaded = load_data(write_folder(tmp_path, *toy_data(1), names))
    assert loaded.labels.tolist() == labels
    assert [loaded.classes[label] for label in labels] == names


def test_paths_that_hold_no_set_are_refused(tmp_path):
    with pytest.raises(ShiftplugError, match="neither a path that exists nor one of mnist"):
        load_data("minst")
    Image.new("L", (8, 8)).save(tmp_path / "loose.png")
    with pytest.raises(ShiftplugError, match="no images inside class folders"):
        load_data(tmp_path)


def test_a_torchvision_dataset_needs_no_transform(tmp_path):
    write_folder(tmp_path, *toy_data(), CLASSES)
    wrapped = as_image_set(torchvision.datasets.ImageFolder(tmp_path))
    assert wrapped.classes == CLASSES
    assert_same(contents(wrapped), contents(load_data(tmp_path)))


def test_a_users_dataset_is_checked():
    with pytest.raises(ShiftplugError, match=r"item 1 of the list.*look normalised"):
        as_image_set([(torch.zeros(3, 8, 8), 0), (-torch.ones(3, 8, 8), 1)])
    with pytest.raises(ShiftplugError, match=r"shape \(3, 8, 8\) and \(3, 9, 9\)"):
        shiftplug.provide("random", [(torch.zeros(3, 8, 8), 0), (torch.zeros(3, 9, 9), 1)], ipc=1)
    with pytest.raises(ShiftplugError, match="load_data reads names and paths"):
        as_image_set("mnist")


@pytest.fixture
def mirror_url(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/mirror/"
        server.shutdown()


@pytest.mark.parametrize(("name", "cls"), [("mnist", "MNIST"), ("fashion-mnist", "FashionMNIST")])
def test_named_data_is_fetched_once_or_refused_with_the_way_out(name, cls, tmp_path, monkeypatch, mirror_url):
    """The real download runs, against a mirror on loopback."""
    mirror, dataset = tmp_path / "mirror", getattr(torchvision.datasets, cls)
    monkeypatch.setattr(dataset, "mirrors", [mirror_url])
    with pytest.raises(ShiftplugError, match=f"put its four unpacked .* in {tmp_path / cls / 'raw'}"):
        load_data(name, root=tmp_path)

    mirror.mkdir()
    images, labels = toy_data(2, (1, 28, 28))
    resources = []
    for prefix, count in (("train", 6), ("t10k", 3)):
        for kind, values in (("images-idx3", images[:count, 0]), ("labels-idx1", labels[:count].byte())):
            header = struct.pack(f">{values.ndim + 1}I", 0x800 + values.ndim, *values.shape)
            (file := mirror / f"{prefix}-{kind}-ubyte.gz").write_bytes(gzip.compress(header + values.numpy().tobytes()))
            resources.append((file.name, hashlib.md5(file.read_bytes()).hexdigest()))
    monkeypatch.setattr(dataset, "resources", resources)
    train = load_data(name, root=tmp_path)
    assert_same(contents(train), (images / 255, labels))
    assert train.origin == {"source": name, "kind": "official"}
    mirror.rename(tmp_path / "gone")
    assert len(load_domains(name, root=tmp_path)[name]) == 3


def test_class_images_by_hand():
    images = torch.tensor([0, 255, 255, 255]).byte().view(4, 1, 1).expand(4, 2, 2)
    data = shiftplug.ClassImages((images, [5, 2, 5, 5]))
    assert (data.classes, data.counts, data.shape) == (["2", "5"], [1, 3], (1, 2, 2))
    assert (*data.mean, *data.std) == pytest.approx((0.75, 3**0.5 / 4))
    assert sorted(data.sample(1, 99)[:, 0, 0, 0].tolist()) == [0, 1, 1]


def test_a_new_format_needs_two_functions_and_one_line(tmp_path, monkeypatch):
    def read(path):
        table = np.loadtxt(path, int)
        return from_arrays(table[:, 1:].reshape(-1, 4, 4), table[:, 0], source=str(path))

    rows = SimpleNamespace(
        reads=lambda path: path.suffix == ".rows",
        parts=lambda paths, _: [Part(read=partial(read, path), name=path.stem) for path in paths],
    )
    monkeypatch.setattr(folders, "READERS", [*folders.READERS, rows])
    images, labels = toy_data(2, (1, 4, 4))
    np.savetxt(tmp_path / "day1.rows", np.c_[labels, images.flatten(1)], "%d")
    np.savez(tmp_path / "day2.npz", images=images, labels=labels)
    sets = [load_data(tmp_path / "day1.rows"), *load_domains(tmp_path).values()]
    assert [(each[5][0].tolist(), each[5][1]) for each in sets] == [((images[5] / 255).tolist(), 2)] * 3
