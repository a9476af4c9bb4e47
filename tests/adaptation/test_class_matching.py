"""Which output each class of the data is scored against, for every task. A warning fails a test.

The models are never wrong, so a refusal's advice is followed to an error of 0, or to an mIoU or mAP of 100.
"""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from timm.data import ImageNetInfo
from torchvision.datasets import ImageFolder
from torchvision.ops import masks_to_boxes

import shiftplug
from annotated import save
from colours import ANIMALS, COLOURS, class_folders, nearest_colour, patch
from shiftplug import ShiftplugError
from shiftplug._data.class_matching import DataClasses, ModelClasses, as_outputs, match_classes
from shiftplug._models.class_names import ClassNames
from shiftplug._models.classifier import Classifier

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings("error::UserWarning")]
WNIDS = ["n01443537", "n01629819", "n01641577"]
NUMBERS = [str(number) for number in range(1, 13)]
SCENE = np.repeat([0, 1, 2], 8)[None].repeat(16, 0)  # a stripe of each of three colours


def report(model, data="d", mask_map=None, ignore=None, **settings):
    domains = data if isinstance(data, dict) else shiftplug.load_domains(data, mask_map=mask_map, ignore=ignore)
    return shiftplug.evaluate(shiftplug.adapt("source", model), domains, **settings)


def refusal(model, data="d", **settings):
    with pytest.raises(ShiftplugError) as caught:
        report(model, data, **settings)
    return str(caught.value)


def advice(message, reading):
    """The flags that a refusal gives after the words `reading`, as keywords."""
    given = message.partition(reading)[2].partition(";")[0].partition(", or ")[0]
    flags = {name.replace("-", "_"): value for name, value in re.findall(r"--([a-z-]+) '?([^ ']+)", given)}
    return flags | ({"ignore": json.loads(f"[{flags['ignore']}]")} if "ignore" in flags else {})


def with_names(network, names):
    """As a library or a file names the outputs."""
    return Classifier(network, names=ClassNames(list(names)))


def named(classes):
    return shiftplug.load_model("colours:twelve_colours", classes=classes)


def arrays(labels, classes=None, colours=None, path="d.npz"):
    images = np.stack([patch(colour) for colour in colours or labels])
    np.savez(path, images=images, labels=labels, **({"classes": classes} if classes else {}))
    return path


def test_arrays_that_name_their_classes_are_matched_by_name():
    model = with_names(nearest_colour(4, [3, 0, 1]), ["Bee", "cow, cattle", "eel", "ant"])
    assert report(model, arrays([0, 1, 2], ANIMALS)).mean_error == 0
    assert report(model, arrays([0, 1], ["ant", "bee", "unicorn"])).mean_error == 0  # no image needs that output


@pytest.mark.parametrize("key", ["class_names", "label_names"])
def test_arrays_may_keep_their_names_under_another_key(key):
    np.savez("d.npz", images=np.stack([patch(0), patch(1), patch(2), patch(2)]), labels=[0, 1, 2, 2], **{key: ANIMALS})
    assert report(with_names(nearest_colour(3, [1, 2, 0]), ["cow", "ant", "bee"]), "d.npz").mean_error == 0


def test_parquet_files_and_datasets_are_matched_by_name():
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=ANIMALS))
    data = datasets.Dataset.from_dict({"image": list(map(patch, range(3))), "label": [0, 1, 2]}, features)
    data.to_parquet("d.parquet")
    class_folders("d")
    model = with_names(nearest_colour(3, [1, 2, 0]), ["cow", "ant", "bee"])
    domains = {"parquet": shiftplug.load_data("d.parquet"), "hub": data, "torchvision": ImageFolder("d")}
    assert report(model, domains).errors == dict.fromkeys(domains, 0)


def test_labels_that_a_target_transform_has_moved_are_not_moved_again():
    class_folders("d")
    model = with_names(nearest_colour(3, [1, 2, 0]), ["cow", "ant", "bee"])
    assert report(model, {"d": ImageFolder("d", target_transform=[1, 2, 0].__getitem__)}).mean_error == 0


def test_names_that_differ_are_refused_and_a_class_map_or_a_list_decides():
    class_folders("d", ["cats", "dog"])
    model = with_names(nearest_colour(2, [1, 0]), ["dog", "cat"])
    message = refusal(model)
    assert "the data's 'cats' (the outputs are dog, cat)" in message
    assert report(model, class_map=advice(message, "as in")["class_map"].replace("OUTPUT", "cat")).mean_error == 0
    assert report(model, **advice(message, "unscored")).images == {"d": 2}
    assert report(named(["cats", "dog", *"abcdefghij"])).mean_error == 0


@pytest.mark.parametrize("data", ["d", "d.npz"])
def test_two_named_classes_do_not_say_which_of_ten_outputs_they_are(data):
    class_folders("d", ["cat", "dog"]), arrays([0, 1], ["cat", "dog"])
    model = nearest_colour(10, [3, 5])
    assert re.search("2 classes .* which of the 10 outputs.*'OUTPUT=cat,OUTPUT=dog'", refusal(model, data))
    assert report(model, data, class_map="3=cat,5=dog").mean_error == 0
    model[2].bias[9] = 100
    errors = [report(model, data, class_map="3=cat,5=dog", score_on=each).mean_error for each in (None, "present")]
    assert errors == [100, 0]
    assert "the class map gives none" in refusal(model, data, class_map="3=cat")


def test_several_outputs_may_have_one_class():
    data = arrays([0, 0, 1], ["dog", "cat"], colours=[0, 1, 2])
    found = report(nearest_colour(), data, class_map="0-1=dog,2=cat")
    assert (found.mean_error, found.provenance["protocol"]["class_map"]) == (0, [[1, 0]])
    assert report(nearest_colour(), data, class_map="0=dog,1-2=cat").mean_error == pytest.approx(100 / 3)


@pytest.mark.parametrize(
    ("names", "library"),
    [
        (sorted(NUMBERS), "ImageFolder (1, 10, 11"),
        (NUMBERS, "timm (1, 2, 3"),
        ([f"class{n}" for n in NUMBERS], "timm (class1, class2"),
        (list("aBcDeFgHiJkL"), "timm (a, B, c"),
    ],
)
def test_orders_that_differ_are_refused_and_a_class_map_or_a_list_decides(names, library):
    class_folders("d", names)
    assert report(nearest_colour(12), **advice(refusal(nearest_colour(12)), library)).mean_error == 0
    assert report(named(names)).mean_error == 0


@pytest.mark.parametrize("outputs", [3, 5])
def test_labels_that_count_from_one_are_refused(outputs):
    data, model = arrays([1, 2, 3], colours=[0, 1, 2]), nearest_colour(outputs)
    assert report(model, data, **advice(refusal(model, data), "count from 1")).mean_error == 0


@pytest.mark.parametrize(("stray", "cause"), [("#REF!", "image 3: the label '#REF!'"), ("nan", "no label for image 3")])
def test_a_word_among_numbers_in_an_array_is_refused(stray, cause):
    with pytest.raises(ShiftplugError, match=cause):
        shiftplug.load_data(arrays(["0", "1", "2", stray], colours=[0, 1, 2, 0]))


def test_labels_that_only_lack_class_0_are_kept():
    assert report(nearest_colour(5), arrays([1, 2, 3])).mean_error == 0


def test_a_model_whose_names_are_numbers():
    model = with_names(nearest_colour(3, [2, 0, 1]), "120")
    class_folders("d", "012")
    assert report(model).mean_error == 0
    assert "the data's '2'" in refusal(with_names(nearest_colour(), "015"))
    assert report(model, "d.npz", **advice(refusal(model, arrays([0, 1, 2])), "outputs' names")).mean_error == 0


def test_domains_that_list_their_classes_in_different_orders_need_the_models_names():
    Path("d").mkdir()
    arrays([0, 1, 2], ANIMALS, path="d/day.npz"), arrays([2, 1, 0], ANIMALS[::-1], [0, 1, 2], "d/night.npz")
    assert "--classes" in refusal(nearest_colour())
    assert report(with_names(nearest_colour(), ANIMALS)).errors == {"day": 0, "night": 0}


def test_imagenets_namesakes_keep_their_places_in_a_whole_list_and_are_refused_alone():
    info = ImageNetInfo()
    own = {label: info.index_to_description(label) for label in range(1000)} | {517: "crane2"}
    model = ModelClasses(1000, [info.index_to_description(label).partition(",")[0] for label in range(1000)])
    assert match_classes(DataClasses(own, lambda _: True), model) == {label: label for label in own}
    with pytest.raises(ShiftplugError, match="the data's 'crane'"):
        match_classes(DataClasses({0: "crane", 1: "tench"}, lambda _: True, from_names=True), model)


def test_the_flag_takes_a_file_and_its_names_are_shown(run):
    Path("classes.txt").write_text("\n".join(names := list("zyxwvutsrqpo")))
    np.savez("d.npz", images=np.stack([patch(0), patch(1)]), labels=[0, 1])
    class_folders("d", [name.upper() for name in names[:2]])
    command = "evaluate --method source --model colours:twelve_colours --classes classes.txt --json - --score-on all"
    for data, shown in (("d.npz --keep-classes z,y", "0=z, 1=y"), ("d", "0=Z, 1=Y")):
        _, out, err = run(f"{command} --data {data}")
        assert (json.loads(out)["evaluate"][0]["mean_error"], f"2: {shown}" in err) == (0, True)


def test_a_class_that_the_list_lacks_is_refused():
    class_folders("d", ["a", "unicorn"])
    with pytest.raises(ShiftplugError, match="no output stands for the data's 'unicorn'"):
        report(named(list("abcdefghijkl")))


def test_sets_that_were_opened_alone_share_their_labels():
    def data(*colours):
        return np.stack([patch(colour) for colour in colours]), ["abc"[colour] for colour in colours]

    assert report(nearest_colour(), {"day": data(0, 1), "night": data(2, 1)}).errors == {"day": 0, "night": 0}


@pytest.mark.parametrize("subset", ["imagenet-12k", "imagenet-21k-goog"])
def test_wnids_map_to_a_larger_head(subset):
    ids = list(ImageNetInfo(subset).label_names())
    class_folders("d", wnids := [WNIDS[0], ids[5000]])
    assert report(nearest_colour(len(ids), map(ids.index, wnids))).mean_error == 0


def test_wnids_are_imagenets_indices_only_for_an_imagenet_model():
    class_folders("d", WNIDS)
    small = shiftplug.provide("random", shiftplug.load_data("d"), ipc=1)
    assert (small.classes, small.labels.tolist()) == (WNIDS, [0, 1, 2])
    words = [ImageNetInfo().index_to_description(label) for label in range(1000)]
    imagenet = nearest_colour(1000, map(list(ImageNetInfo().label_names()).index, WNIDS))
    assert [report(model).mean_error for model in (nearest_colour(), imagenet, with_names(imagenet, words))] == [0] * 3
    assert "no output stands for" in refusal(with_names(imagenet, words[::-1]))
    assert "which of the 1001 outputs" in refusal(nearest_colour(1001, range(3)))


def test_some_of_the_classes_are_scored_either_way_and_the_report_says_which():
    class_folders("d", WNIDS)
    model = nearest_colour(1000, map(list(ImageNetInfo().label_names()).index, WNIDS))
    model[2].bias[999] = 100
    everything, present = report(model), report(model, score_on="present")
    assert (everything.mean_error, present.mean_error) == (100, 0)
    assert "scored on all 1000 outputs, with 3 classes present" in " ".join(str(everything).split())
    assert "scored on the 3 present classes of 1000 outputs" in " ".join(str(present).split())
    with pytest.raises(ShiftplugError, match="another stream"):
        present.compared_with(everything)


def test_the_extra_corruptions_are_played_when_named():
    Path("C").mkdir()
    np.save("C/labels.npy", np.arange(15) % 3)
    for name in ("fog", "spatter", "saturate"):
        np.save(f"C/{name}.npy", np.stack([patch(number % 3) for number in range(15)]))
    assert list(shiftplug.load_domains("C")) == ["fog"]
    extras = shiftplug.load_domains("C", corruptions="saturate,spatter")
    assert report(nearest_colour(), extras).errors == {"saturate": 0, "spatter": 0}


def test_a_sets_classes_are_matched_with_the_test_images():
    labels = torch.tensor([0, 1])
    assert as_outputs(labels, ["Cow", "ant"], ANIMALS, [0, 2]).tolist() == [1, 0]
    assert as_outputs(labels, ["0", "1"], ANIMALS, [0, 1, 2]).tolist() == [0, 1]
    released = [{1: WNIDS[0], 4: WNIDS[1]}.get(label, str(label)) for label in range(5)]  # by ImageNet index
    assert as_outputs(labels, WNIDS[:2], released, [1, 4]).tolist() == [0, 1]
    with pytest.raises(ShiftplugError, match="no image of these test classes: 'ants'"):
        as_outputs(labels, ["ants", "bee"], ANIMALS, [0, 1, 2])
    with pytest.raises(ShiftplugError, match=r"which of the 3 outputs they are; give the test images"):
        as_outputs(labels, ["ant", "cow"], ["0", "1", "2"], [0, 1, 2])


def segmenter(outputs=3, places=None):
    head, layer = nearest_colour(outputs, places)[2], torch.nn.Conv2d(3, outputs, 1).requires_grad_(False)
    layer.weight[:, :, 0, 0], layer.bias[:] = head.weight, head.bias
    return layer


def masks(values, unlabelled=None, names=()):
    mask = np.array(values, np.uint8)[SCENE]
    mask[0] = mask[0] if unlabelled is None else unlabelled
    save("d/images/0.png", COLOURS[SCENE]), save("d/masks/0.png", mask)
    if names:
        Path("d/classes.txt").write_text("\n".join(names))


def miou(model, **settings):
    return report(model, **settings).mean_metrics["mIoU"]


@pytest.mark.parametrize("ignore", [None, 0])
@pytest.mark.parametrize("outputs", [3, 4, 5])
def test_masks_that_count_from_one_are_refused(outputs, ignore):
    masks([1, 2, 3], unlabelled=0)
    model = segmenter(outputs)
    assert miou(model, ignore=ignore, **advice(refusal(model, ignore=ignore), "count from 1")) == 100


@pytest.mark.parametrize("absent", [[], ["dog"]])
def test_named_masks_that_count_from_one_are_refused(absent):
    masks([1, 2, 3], unlabelled=0, names=[*ANIMALS, *absent])
    model = with_names(segmenter(4, [3, 2, 1]), ["dog", *ANIMALS[::-1]])
    assert miou(model, **advice(refusal(model), "count from 1")) == 100


@pytest.mark.parametrize(
    ("values", "names", "settings"),
    [([1, 2, 3], (), {"class_map": "1,2,3"}), ([1, 2, 3], ["void", *ANIMALS], {}), ([0, 1, 2], (), {})],
)
def test_pixels_that_no_output_stands_for_are_refused(values, names, settings):
    masks(values, unlabelled=6 - sum(values), names=names)
    model = with_names(segmenter(), ANIMALS)
    assert miou(model, **settings, **advice(refusal(model, **settings), "unscored")) == 100


@pytest.mark.parametrize("ignore", [None, 0])
def test_masks_that_only_lack_some_classes_are_kept(ignore):
    masks([0, 1, 2])
    assert miou(segmenter(5), ignore=ignore) == 100


def test_a_model_that_reduces_labels_is_believed(monkeypatch, run):
    monkeypatch.setattr(Classifier, "reduces_labels", True)
    masks([1, 2, 3], unlabelled=0)
    model = with_names(segmenter(4), [*ANIMALS, "dog"])
    assert report(model).class_metrics["IoU"]["d"] == {"ant": 100, "bee": 100, "cow": 100, "dog": None}
    assert miou(model, mask_map="ignore,0,1,2") == 100
    command = "evaluate --method source --model test_class_matching:segmenter --data d --prediction-plot p.png"
    assert run(command)[0] == 0
    masks([0, 1, 2], unlabelled=255)  # reduced already
    assert miou(model, **advice(refusal(model), "count from 0")) == 100


def test_a_list_of_names_does_not_undo_reduced_labels(monkeypatch):
    masks([2, 2, 2], unlabelled=0, names=ANIMALS)
    network = segmenter()
    network.bias.data[1] = 100
    model = with_names(network, ANIMALS)
    monkeypatch.setattr(Classifier, "reduces_labels", True)
    assert miou(model, **advice(refusal(model), "count from 1")) == 100


def test_an_output_that_the_masks_lack_may_win():
    masks([0, 1, 1], names=["ant", "bee"])
    found = report(with_names(segmenter(3, [2, 1, 0]), ANIMALS[::-1]))
    assert found.class_metrics["IoU"]["d"] == {"ant": 100, "bee": 50, "cow": 0}


def test_black_and_white_masks_have_no_names_to_match():
    model = segmenter(2)
    model.weight[:, :, 0, 0], model.bias[:] = torch.tensor([[0.0, 0, 0], [0, 0, 1]]), torch.tensor([0.3, 0])
    masks([0, 255, 255])
    assert miou(with_names(model, ["skin", "polyp"])) == 100


class Detector(torch.nn.Module):
    """A box round each of the colours 1 and 2, with these labels."""

    def __init__(self, *labels):
        super().__init__()
        self.pixels, self.labels = segmenter(), torch.tensor(labels)

    def forward(self, images):
        found = []
        for mask in self.pixels(images).argmax(1):
            kept = torch.tensor([(mask == colour).any() for colour in (1, 2)])
            boxes = masks_to_boxes(torch.stack([mask == 1, mask == 2])[kept]) + torch.tensor([0, 0, 1, 1])
            found.append({"boxes": boxes, "labels": self.labels[kept], "scores": torch.ones(len(boxes))})
        return found


def boxes(ids=(1, 2), parent=None, colours=(1, 2)):
    save("d/0.png", COLOURS[SCENE * np.isin(SCENE, colours)])
    categories = [
        {"id": own, "name": name, "supercategory": parent} for own, name in zip(ids, ANIMALS[1:], strict=True)
    ]
    categories += [{"id": 0, "name": parent, "supercategory": "none"}] if parent else []
    objects = [{"image_id": 0, "category_id": ids[k - 1], "bbox": [8 * k, 0, 8, 16]} for k in colours]
    content = {"images": [{"id": 0, "file_name": "0.png"}], "categories": categories, "annotations": objects}
    Path("d/_annotations.coco.json").write_text(json.dumps(content))


def mean_ap(model, **settings):
    return report(model, **settings).mean_metrics["mAP"]


@pytest.mark.parametrize("parent", ["bee", "animals"])
def test_roboflows_empty_parent_is_no_class(parent):
    boxes(parent=parent)
    models = with_names(Detector(0, 1), ["bee", "cow"]), with_names(Detector(1, 2), [parent, "bee", "cow"])
    for model in (*models, Detector(1, 2)):
        assert report(model).class_metrics["AP"]["d"] == {"bee": 100, "cow": 100}


@pytest.mark.parametrize(
    ("data", "labels"),
    [
        ({"parent": "animals"}, (0, 1)),
        ({"parent": "animals", "colours": [2]}, (0, 1)),  # its label 1 is a category too
        ({"ids": (0, 1)}, (1, 2)),
        ({"ids": (3, 7)}, (0, 1)),
    ],
)
def test_a_detector_that_counts_otherwise_is_refused(data, labels):
    boxes(**data)
    model = Detector(*labels)
    assert mean_ap(model, **advice(refusal(model), f"from {labels[0]}")) == 100


def test_an_empty_first_category_does_not_hide_that_a_detector_counts_otherwise():
    boxes()
    content = json.loads((path := Path("d/_annotations.coco.json")).read_text())
    path.write_text(json.dumps(content | {"categories": [{"id": 0, "name": "all"}, *content["categories"]]}))
    assert mean_ap(Detector(0, 1), **advice(refusal(Detector(0, 1)), "from 0")) == 100


@pytest.mark.parametrize(("labels", "names"), [((1, 2), ["bee", "cow"]), ((0, 1), ["background", "bee", "cow"])])
def test_a_detector_whose_labels_are_one_off_from_its_names_is_refused(labels, names):
    boxes()
    model = with_names(Detector(*labels), names)
    assert mean_ap(model, **advice(refusal(model), "one off")) == 100


def test_objects_that_a_detector_has_no_name_for_are_refused_unless_a_class_map_leaves_them():
    boxes()
    model = with_names(Detector(0, 1), ["bee", "cattle"])
    class_map = advice(refusal(model), "as in")["class_map"]
    assert mean_ap(model, class_map=class_map.replace("OUTPUT", "cattle")) == 100
    assert mean_ap(model, **advice(refusal(model), "missed")) == 50
