"""Images with boxes. A warning that a test does not expect fails it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from annotated import coco, photo, save
from colours import ANIMALS, class_folders, right, seen
from shiftplug import ShiftplugError, load_data, load_domains

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings("error::UserWarning")]
KEYS = ("boxes", "labels", "iscrowd", "area")
RIGHT = [
    ([[1, 2, 4, 6.5], [4, 4, 14, 14]], [2, 7], [0, 1], [9.5, 70], (20, 30)),
    ([], [], [], [], (24, 16)),
    ([[0, 0, 5, 6]], [7], [0], [30], (20, 30)),
]


def boxes_of(data, **options):
    return {
        name: [(*(target[key].tolist() for key in KEYS), target["size"]) for _, target in domain]
        for name, domain in load_domains(data, **options).items()
    }


@pytest.mark.parametrize(
    ("file", "images", "prefix"),
    [
        ("instances.json", "images", ""),
        ("_annotations.coco.json", "", ""),
        ("annotations/instances_val2017.json", "val2017", ""),
        ("annotations/instances_default.json", "images/default", ""),
        ("labels.json", "data", ""),
        ("result.json", "images", "images\\"),
        ("mine.json", "photos", "C:/Users/me/"),
    ],
)
def test_a_file_or_its_folder(file, images, prefix):
    coco(f"d/{file}", f"d/{images}", prefix=prefix)
    assert list(boxes_of("d").values()) == list(boxes_of(f"d/{file}").values()) == [RIGHT]
    domain = load_domains("d")["d"]
    assert domain.annotations.classes == ["0", "1", "bicycle", "3", "4", "5", "6", "train"]
    assert (domain[1][0].shape, domain[1][1]["boxes"].shape) == ((3, 24, 16), (0, 4))


def test_coco_as_it_unpacks(run):
    for split, sizes in (("train", [(9, 9)] * 3), ("val", [(20, 30), (24, 16), (20, 30)])):
        content = coco(f"d/annotations/instances_{split}2017.json", f"d/{split}2017", sizes)
        for kind in ("captions", "person_keypoints"):
            Path(f"d/annotations/{kind}_{split}2017.json").write_text(json.dumps(content))
    assert boxes_of("d") == {"val2017": RIGHT}
    assert boxes_of("d", split="train")["train2017"][0][-1] == (9, 9)
    Path("d/train2017").rename("not downloaded")
    assert "3, of which 1 are crowds; 1 images have none" in run("inspect d")[1]


def test_splits_and_domains():
    for name in ("train", "valid", "test"):
        coco(f"roboflow/{name}/_annotations.coco.json", f"roboflow/{name}")
    assert (boxes_of("roboflow"), boxes_of("roboflow", split="val")) == ({"test": RIGHT}, {"valid": RIGHT})
    for name in ("rain", "fog"):
        coco(f"one/{name}/instances.json", f"one/{name}/images")
        coco(f"other/annotations/{name}.json", f"other/{name}")
    assert boxes_of("one") == {"fog": RIGHT, "rain": RIGHT}
    with pytest.raises(ShiftplugError, match=r"but boxes; .* need a class for each image"):
        load_data("one")
    assert boxes_of("other") == {"fog": RIGHT, "rain": RIGHT}


def test_class_folders_that_have_boxes_stay_classes():
    class_folders("d")
    coco("d/instances.json", "elsewhere")
    assert seen(load_data("d")) == seen(load_domains("d")["d"]) == right()
    for name in ("bicycle", "train"):
        coco(f"e/{name}/instances.json", f"e/{name}")
    assert load_data("e").classes == ["bicycle", "train"]
    for split in ("train", "val"):
        class_folders(f"f/{split}")
        coco(f"f/annotations/{split}.json", "elsewhere")
    assert load_domains("f")["val"].classes == ANIMALS


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_other_programs_save_it(encoding):
    content = coco("d/a.json", "d/images")
    for each in content["annotations"]:
        each.update(image_id=str(each["image_id"]), category_id=str(each["category_id"]), segmentation=[[0] * 20_000])
    del content["images"][0]["height"]
    Path("d/a.json").write_text(json.dumps(content, indent=1, sort_keys=True), encoding=encoding)
    assert boxes_of("d") == {"d": RIGHT}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda c: c.pop("annotations"), "has no list 'annotations'"),
        (lambda c: c["images"].clear(), "lists no images"),
        (lambda c: c["images"][1].pop("file_name"), "entry 1 of 'images' .* has no 'file_name'"),
        (lambda c: c["images"][1].update(id=50), "two images with the id 50"),
        (lambda c: c["images"][1].update(file_name="0.png"), "lists the file 0.png twice"),
        (lambda c: c["images"][1].update(file_name="gone.png"), "1 images that were not found: gone.png"),
        (lambda c: c["images"][1].update(width=99), "is 24 x 16, but .* has boxes for 24 x 99"),
        (lambda c: c["categories"][0].update(id=-4), "the category id -4"),
        (lambda c: c["annotations"][0].update(image_id=3), "image id 3, which it does not list"),
        (lambda c: c["annotations"][0].update(category_id=3), "0.png .* category id 3"),
        (lambda c: c["annotations"][0].pop("bbox"), "0.png .* no 'bbox'"),
        (lambda c: c["annotations"][0].update(bbox=[1, 2, 3]), "give x, y, width, height"),
        (lambda c: c["annotations"][0].update(bbox=[1, 2, -3, 4]), "negative width"),
        (lambda c: c["annotations"][0].update(bbox=[1, 2, None, 4]), "missing, NaN or infinite"),
        (lambda c: c["annotations"][0].update(bbox=[1, 2, "wide", 4]), "not numbers"),
        (lambda c: [each.update(bbox=[0.1, 0.2, 0.5, 0.5]) for each in c["annotations"]], "give them in pixels"),
    ],
)
def test_a_broken_file_is_refused(spoil, message):
    spoil(content := coco("d/instances.json", "d/images"))
    Path("d/instances.json").write_text(json.dumps(content))
    with pytest.raises(ShiftplugError, match=message):
        load_domains("d")["d"].check(torch.arange(3))


@pytest.mark.parametrize(("text", "message"), [('{"images": [{"id', "cut short"), ("[]", "no list 'images'")])
def test_a_file_that_is_not_coco_json(text, message):
    coco("d/instances.json", "d/images")
    Path("d/instances.json").write_text(text)
    for data in ("d", "d/instances.json"):
        with pytest.raises(ShiftplugError, match=message):
            load_domains(data)


def test_exif_rotation():
    coco("d/instances.json", "d/images")
    exif = Image.Exif()
    exif[274] = 6
    save("d/images/0.png", photo(size=(30, 20)), exif=exif)
    assert boxes_of("d") == {"d": RIGHT}
    save("d/images/0.png", photo(size=(20, 31)), exif=exif)
    with pytest.raises(ShiftplugError, match="use the images that were annotated"):
        boxes_of("d")
    exif[274] = 3
    save("d/images/0.png", photo(size=(20, 30)), exif=exif)
    with pytest.raises(ShiftplugError, match="upright image or of the stored one"):
        boxes_of("d")


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_boxes_of_the_stored_image_turn_with_it(orientation):
    coco("d/instances.json", "d/images")
    exif, stored = Image.Exif(), np.zeros((20, 30, 3), np.uint8)
    exif[274], stored[:6, :5] = orientation, 255
    save("d/images/2.png", stored, exif=exif)
    domain = load_domains("d")["d"]
    for image, target in (domain[2], domain[2]):
        left, top, right, bottom = target["boxes"][0].int().tolist()
        assert (target["size"], image[0, top:bottom, left:right].mean(), image[0].sum()) == ((30, 20), 1, 30)


def test_datasets_of_boxes():
    content = coco("d/instances.json", "d/images")
    items = list(load_domains("d")["d"])
    images = [image for image, _ in items]
    listed = [[each for each in content["annotations"] if each["image_id"] == 50 - row] for row in range(3)]
    for data in (items, (images, listed), [{"image": image, **target} for image, target in items]):
        assert boxes_of(data) == {"data": RIGHT}
    assert boxes_of([(images[2], {"boxes": np.array([[0, 0, 5, 6]]), "labels": [7]})]) == {"data": RIGHT[2:]}
    for target, message in (({"boxes": [[5, 5, 1, 1]], "labels": [1]}, "ends before"), ({"boxes": []}, "no 'labels'")):
        with pytest.raises(ShiftplugError, match=message):
            load_domains([(images[0], target)])


def test_the_reference_boxes_are_those_that_pycocotools_reads(reference):
    tools = pytest.importorskip("pycocotools.coco").COCO(reference("coco/instances.json"))
    domain = load_domains(reference("coco"))["coco"]
    for image in tools.imgs.values():
        target, objects = (
            domain.annotations.target(domain.files.index(image["file_name"])),
            tools.imgToAnns[image["id"]],
        )
        expected = [[x, y, x + w, y + h] for x, y, w, h in (each["bbox"] for each in objects)]
        torch.testing.assert_close(target["boxes"], torch.tensor(expected).view(-1, 4))
        assert target["labels"].tolist() == [each["category_id"] for each in objects]
