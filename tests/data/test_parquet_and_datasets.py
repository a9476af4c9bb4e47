"""Parquet files with the images inside, and Datasets, as the library `datasets` makes them."""

import io
import pickle
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import shiftplug
from colours import ANIMALS, nearest_colour, patch, right, seen
from shiftplug import ShiftplugError, load_data, load_domains

datasets = pytest.importorskip("datasets")
pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings("error::UserWarning")]
NAMES = ["zebra", "ant", "mole"]  # not in name order


def made(count=2, **columns):
    colours = list(range(3)) * count
    columns = columns or {"label": colours}
    features = {"img": datasets.Image()} | {name: datasets.ClassLabel(names=NAMES) for name in columns}
    images = [patch(colour).resize((9, 9) if at == 1 else (8, 8)) for at, colour in enumerate(colours)]
    return datasets.Dataset.from_dict({"img": images} | columns, datasets.Features(features))


@pytest.mark.parametrize("pattern", ["data/{}-0000{}-of-00002.parquet", "default/{}/000{}.parquet"])
def test_the_shards_of_a_repository(pattern):
    shards = [("train", 0, made()), ("train", 1, made(1)), ("validation", 0, made()), ("test", 0, made(label=[-1] * 6))]
    for split, number, data in shards:
        (path := Path("d", pattern.format(split, number))).parent.mkdir(parents=True, exist_ok=True)
        data.to_parquet(path)
    train = load_data("d")
    assert (seen(train), train.classes) == (right(NAMES, 3), NAMES)
    assert seen(pickle.loads(pickle.dumps(train))) == right(NAMES, 3)
    assert {name: seen(data) for name, data in load_domains("d").items()} == {"validation": right(NAMES)}
    with pytest.raises(ShiftplugError, match=r"has no labels: the column 'label' .* all -1"):
        load_data(path)


def test_plain_bytes_with_names_and_a_column_of_domains():
    def encoded(colour):
        patch(colour).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    rows = [{"photo": encoded(n % 3), "class": ANIMALS[n % 3], "domain": "ab"[n // 4]} for n in range(6)]
    pq.write_table(pa.Table.from_pylist([*rows, rows[0] | {"photo": b"?", "domain": "c"}]), "d.parquet")
    domains = load_domains("d.parquet")
    assert (seen(domains["b"]), domains["b"].labels.tolist()) == ({"bee": [1], "cow": [2]}, [1, 2])
    with pytest.raises(ShiftplugError, match=r"cannot read the image in row 6 of d\.parquet"):
        domains["c"][0]


def test_a_cut_file_and_a_missing_extra_are_named(monkeypatch):
    made().to_parquet("d.parquet")
    Path("cut.parquet").write_bytes(Path("d.parquet").read_bytes()[:-20])
    with pytest.raises(ShiftplugError, match=r"cannot read cut\.parquet as parquet"):
        load_data("cut.parquet")
    monkeypatch.setitem(sys.modules, "pyarrow.parquet", None)
    with pytest.raises(ShiftplugError, match=r'pip install "shiftplug\[parquet\]"'):
        load_data("d.parquet")


@pytest.mark.parametrize("change", [lambda data: data, lambda data: data.with_format("torch").shuffle(seed=1)])
def test_a_dataset_works_as_it_is(change):
    data = change(made())
    small = shiftplug.provide("random", data, ipc=2)
    assert (seen(small), small.classes) == (right(NAMES), NAMES)
    assert shiftplug.evaluate(shiftplug.adapt("source", nearest_colour()), {"day": data}).mean_error == 0


def test_a_datasets_transform_is_applied():
    def blacken(batch):
        return {"pixel_values": torch.zeros(len(batch["img"]), 3, 4, 4), "label": batch["label"]}

    small = shiftplug.provide("random", made().with_transform(blacken), ipc=1)
    assert (small.images.abs().max(), small.classes) == (0, NAMES)


def test_a_dataset_dict_and_a_choice_of_labels():
    both = datasets.DatasetDict(train=made(fine=[0, 1, 2] * 2, coarse=[0] * 6), test=made(1, fine=[0, 1, 2]))
    with pytest.raises(ShiftplugError, match="columns fine, coarse; choose with --label-column"):
        load_data(both)
    with pytest.raises(ShiftplugError, match=r"choose one, as in data\['train'\]"):
        shiftplug.provide("random", both, ipc=1)
    assert seen(load_data(both, split="test", label_column="fine", size=6)) == right(NAMES, 1)


@pytest.mark.parametrize(
    ("names", "sets"),
    [
        ("0-train 1-test", ["1-test"]),
        ("1-fog 2-snow", None),
        ("1 2", None),
        ("fog-2023 fog-2024", None),
        ("test-1 test-2", None),
        ("part-1-fog part-2-snow", None),
        ("train-0 train-1 test-0 test-1", ["test"]),
        ("fog-00000-of-00002-0123456789abcdef fog-00001-of-00002-fedcba9876543210", ["fog"]),
        ("part-00000-1b2c3d4e-c000.snappy part-00001-1b2c3d4e-c000.snappy", ["d"]),
        ("part.0 part.1", ["d"]),
        ("data_0 data_1", ["d"]),
    ],
)
def test_only_known_patterns_are_shards(names, sets):
    made().to_parquet("one.parquet")
    Path("d").mkdir()
    for name in names.split():
        Path(f"d/{name}.parquet").write_bytes(Path("one.parquet").read_bytes())
    domains = load_domains("d")
    assert list(domains) == (sets or names.split())
    assert sum(map(len, domains.values())) == (6 if sets == ["1-test"] else 12)
