"""Folders as they unpack. A warning that a test does not expect fails it."""

import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import shiftplug
from annotated import coco
from colours import ANIMALS, class_folders, flat, patch, put, right, seen, write_table
from shiftplug import ShiftplugError, load_data, load_domains
from shiftplug._data.spellings import splits_among

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings("error::UserWarning")]
WNIDS = ["n01443537", "n01629819", "n01641577"]


def played(data, **options):
    return {name: seen(domain) for name, domain in load_domains(data, **options).items()}


@pytest.mark.parametrize(
    ("above", "below"),
    [("images", ""), ("2750", ""), ("d/d", ""), ("", "images"), ("", "JPEGImages"), ("data/images", "img")],
)
def test_a_wrapper_above_or_below_the_classes(above, below):
    class_folders(Path("d", above), below=below)
    assert seen(load_data("d")) == right()
    assert list(played("d").values()) == [right()]


def test_classes_that_were_unzipped_into_their_own_names_or_have_masks():
    for colour, name in enumerate(ANIMALS):
        put(f"twice/{name}/{name}/0.png", colour)
        put(f"masked/{name}/images/0.png", colour)
        put(f"masked/{name}/masks/0.png", 9)
    assert seen(load_data("twice")) == seen(load_data("masked")) == right(count=1)
    Path("masked/ant").rename("masked/train")
    with pytest.raises(ShiftplugError, match="has no labels"):
        load_data("masked")


def test_tiny_imagenet():
    class_folders("tiny/train", WNIDS, below="images", count=3)
    for wnid in WNIDS:
        write_table(f"tiny/train/{wnid}/{wnid}_boxes.txt", [(f"{n}.png", n, 0, 7, 7) for n in range(3)], "", "\t")
    rows = [(name, WNIDS[ANIMALS.index(label)], 0, 0, 7, 7) for name, label in flat("tiny/val/images", "val_{}.JPEG")]
    write_table("tiny/val/val_annotations.txt", rows, "", "\t")
    flat("tiny/test/images")
    Path("tiny/wnids.txt").write_text("\n".join(WNIDS))
    assert seen(load_data("tiny")) == seen(load_data("tiny/train")) == right(WNIDS, 3)
    assert seen(load_data("tiny", split="test")) == seen(load_data("tiny/val")) == right(WNIDS)
    assert played("tiny") == {"val": right(WNIDS)}
    with pytest.raises(ShiftplugError, match="tiny/test has no labels"):
        load_domains("tiny/test")


@pytest.mark.parametrize("inside", ["", "images", "test", "unknown"])
def test_an_unlabelled_split_is_never_scored(inside):
    class_folders("d/train")
    flat(Path("d/test", inside))
    assert seen(load_data("d")) == right()
    for read in (load_domains, lambda data: load_data(data, split="test")):
        with pytest.raises(ShiftplugError, match=r"no labelled split 'test'; it has test \(no labels\).*--holdout"):
            read("d")


@pytest.mark.parametrize("folders", [[""], ["images"], ["train", "test"], ["train_images", "test1"], ["train/train"]])
def test_labels_are_never_invented(folders, model):
    for folder in folders:
        flat(Path("d", folder))
    for read in (load_data, load_domains):
        with pytest.raises(ShiftplugError, match="d has no labels"):
            read("d")
    assert len(shiftplug.toolkit.sample_images("d", model, 99)) == 6


@pytest.mark.parametrize(
    ("train", "test"),
    [("seg_train/seg_train", "seg_test/seg_test"), ("Training Set", "Validation Set"), ("w/train", "w/val")],
)
def test_splits_by_any_usual_name(train, test):
    class_folders(Path("d", train), count=3)
    class_folders(Path("d", test))
    assert (seen(load_data("d")), seen(load_data("d", split="test"))) == (right(count=3), right())
    assert list(played("d").values()) == [right()]


@pytest.mark.parametrize("names", [["bus", "car", "train"], ["bullet_train", "test_tube", "x"], ["invalid", "valid"]])
def test_a_class_may_sound_like_a_split(names):
    class_folders("d", names)
    class_folders("e/train", names)
    assert seen(load_data("d")) == seen(load_data("e")) == right(names)


def test_numbered_test_sets_are_domains():
    assert splits_among(["train", "test1", "test2", "test_night"]) == {"train": "train"}


def test_domains_that_each_have_splits():
    for domain in ("art", "photo"):
        class_folders(f"d/{domain}/train", count=3)
        class_folders(f"d/{domain}/test")
    assert played("d") == {"art/test": right(), "photo/test": right()}
    with pytest.raises(ShiftplugError, match="more than once; give one alone: art/train, photo/train"):
        load_data("d")
    assert seen(load_data("d", split="art/train")) == right(count=3)


def test_two_readings_ask_for_the_flag_that_decides():
    for colour, name in enumerate(ANIMALS):
        for clip in range(2):
            put(f"d/{name}/clip {colour}{clip}/0.png", colour)
    for read in (load_data, load_domains):
        with pytest.raises(ShiftplugError, match=r"may be domains, or classes.*--layout domains or --layout classes"):
            read("d")
    assert seen(load_data("d", layout="classes")) == right()
    assert list(played("d", layout="domains")) == ANIMALS


def test_a_mix_of_classes_and_sets_asks_too():
    class_folders("d/day")
    flat("d/night")
    with pytest.raises(ShiftplugError, match=r"mixes class folders, such as 'night', with whole sets.*--layout"):
        load_domains("d")
    with pytest.warns(UserWarning, match="have no labels.*: night"):
        assert played("d", layout="domains") == {"day": right()}


def test_classes_that_differ_between_domains_only_in_case():
    class_folders("d/day")
    class_folders("d/night", ["ant", "Bee", "COW"])
    assert played("d") == {"day": right(), "night": right()}
    class_folders("letters", ["A", "a"])
    assert seen(load_data("letters")) == right(["A", "a"])


@pytest.mark.parametrize(
    ("link", "target"),
    [("ant/up", ".."), ("ant/up", "../.."), ("ant/other", "../bee"), ("a", "bee"), ("all", "."), ("ant/self", ".")],
)
def test_a_link_counts_no_image_twice(link, target):
    class_folders("d")
    Path("d", link).symlink_to(target)
    with pytest.warns(UserWarning, match="1 links to folders that are read elsewhere"):
        found = load_data("d")
    assert (seen(found), found.classes) == (right(), ANIMALS)


def test_links_to_other_places_are_followed():
    class_folders("store")
    Path("d/train").mkdir(parents=True)
    for name in ANIMALS:
        Path("d/train", name).symlink_to(Path("store", name).resolve())
    Path("d/test").symlink_to("train")
    Path("d/loop").symlink_to("loop")
    assert seen(load_data("d")) == seen(load_data("d", split="test")) == right()


def test_a_folder_name_that_is_not_utf8_stays_text(run):
    names = ["a\x1b[2J\nb", os.fsdecode(b"caf\xe9")]
    class_folders("d", names)
    assert seen(load_data("d")) == right(names)
    assert r"2: 0=a\x1b[2J\nb, 1=caf\xe9" in run("inspect d")[1]


@pytest.mark.parametrize("keys", ["{}_images {}_labels", "x_{} y_{}", "X_{} Y_{}", "{}_data {}_targets"])
def test_an_npz_with_several_splits(keys):
    arrays = {}
    for split, count in (("train", 3), ("val", 2), ("test", 1)):
        images, labels = (key.format(split) for key in keys.split())
        arrays[images] = np.stack([patch(number % 3) for number in range(3 * count)])
        arrays[labels] = (np.arange(3 * count) % 3).astype(np.uint8)[:, None]
    np.savez("d.npz", **arrays)
    assert [seen(load_data("d.npz", split=split)) for split in ("train", "val", "test")] == [
        right("012", count) for count in (3, 2, 1)
    ]
    assert played("d.npz") == {"test": right("012", 1)}
    del arrays[labels]
    np.savez("d.npz", **arrays)
    assert played("d.npz") == {"val": right("012")}


def test_labels_that_are_names_are_numbered_as_folders_are():
    images, names = np.stack([patch(colour) for colour in (2, 0, 1)]), ["cow", "ant", "bee"]
    Path("d").mkdir()
    np.savez("d/day.npz", images=images, labels=np.array(names, "S"))
    np.savez("d/night.npz", images=images[:1], labels=names[:1])
    assert [domain.labels.tolist() for domain in load_domains("d").values()] == [[2, 0, 1], [2]]
    for data in ((images, names), list(zip(images, names, strict=True))):
        small = shiftplug.provide("random", data, ipc=1)
        assert (seen(small), small.classes) == (right(count=1), ANIMALS)
    np.savez("own.npz", images=images, labels=names, classes=["cow", "bee", "ant"])
    assert load_data("own.npz").labels.tolist() == [0, 2, 1]


@pytest.mark.parametrize(("name", "cause"), [("a.zip", "unpack it first"), ("a.png", "another kind"), ("a.pt", "")])
def test_a_file_of_another_kind_is_refused_with_the_kinds(name, cause):
    put("a.png")
    torch.save({"weight": torch.zeros(1)}, "a.pt")
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.write("a.png")
    with pytest.raises(ShiftplugError, match=f"{name} as data: .*{cause}.*a folder of images, an .npz, a parquet"):
        load_data(name)


def test_a_holdout_parts_the_training_images():
    class_folders("d", count=5)
    train, test = (load_data("d", split=split, holdout=0.4, size=8) for split in ("train", "test"))
    assert {name: seen(train).get(name, []) + seen(test).get(name, []) for name in train.classes} == right(count=5)
    assert len({(label, float(image[0, 0, 0])) for image, label in (*train, *test)}) == 15
    assert played("d", holdout=0.4) == {"held out": seen(test)}
    assert sorted(test.order().tolist()) == sorted(test.frame_order().tolist()) == list(range(len(test)))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"holdout": 20}, "a share above 0 and below 1"),
        ({"layout": "flat"}, "one of classes, domains, table"),
        ({"pixel_range": (9, 1)}, "black and white"),
        ({"labels": "none.csv"}, "none.csv is not a file"),
        ({"layout": "table"}, "no table"),
        ({"label_column": "kind"}, "no table"),
    ],
)
def test_an_option_that_cannot_be_followed_is_refused(options, cause):
    class_folders("d")
    with pytest.raises(ShiftplugError, match=cause):
        load_data("d", **options)


def test_a_test_split_that_holds_domains():
    for folder in ("train", "test/day", "test/night"):
        class_folders(Path("d", folder))
    assert (played("d"), load_data("d").classes) == ({"test/day": right(), "test/night": right()}, ANIMALS)


def test_a_lone_folder_of_folders_of_folders_is_not_guessed_at(model):
    class_folders("d/ours/day"), class_folders("d/ours/night")
    for read in (load_data, load_domains):
        with pytest.raises(ShiftplugError, match="may be domains, or classes; give --layout"):
            read("d")
    assert played("d", layout="domains") == {"day": right(), "night": right()}
    assert load_data("d", layout="classes").classes == ["day", "night"]
    assert len(shiftplug.toolkit.sample_images("d", model, 99)) == 12


@pytest.mark.parametrize("spoil", [lambda text: f"// ours\n{text}", lambda text: text[:90], lambda text: ""])
@pytest.mark.parametrize("file", ["result.json", "annotations/val.json"])
def test_coco_json_that_is_not_valid_is_named_even_beside_a_valid_file(spoil, file):
    coco(path := Path("d", file), "d/images")
    path.write_text(spoil(path.read_text()))
    with pytest.raises(ShiftplugError, match=f"cannot read .*{path.name} as JSON"):
        load_domains("d")
    coco(path.with_name("train.json"), "d/images")
    with pytest.raises(ShiftplugError, match=f"cannot read .*{path.name} as JSON"):
        load_domains("d")
