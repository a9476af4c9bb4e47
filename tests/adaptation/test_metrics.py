"""mIoU, Dice and mAP: against cases worked by hand, a plain loop, and the COCO evaluator."""

import copy
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torch import nn

import shiftplug
from dense_nets import scenes, segmenter
from shiftplug import adapt, evaluate


class Scripted(shiftplug.Method, tasks=("segmentation", "detection")):
    """Gives the next of its `answers` to each frame, whatever that shows."""

    def __init__(self, answers):
        super().__init__(nn.Identity())
        self.answers, self.given = answers, 0

    def _prepare_with_seed(self, shape):
        """It has no model whose task could be found."""

    def classify(self, images):
        answers = [self.answers[(self.given + index) % len(self.answers)] for index in range(len(images))]
        return torch.stack(answers) if isinstance(answers[0], torch.Tensor) else answers

    def step(self, images):
        answers = self.classify(images)
        self.given += len(images)
        return answers


def of_masks(predicted, truth, classes, **settings):
    predicted, truth = torch.as_tensor(predicted), torch.as_tensor(truth)
    logits = F.one_hot(predicted, classes).permute(0, 3, 1, 2).float()
    return evaluate(Scripted(logits), {"day": (torch.zeros(len(truth), 3, *truth.shape[1:]), truth)}, **settings)


def plain_scores(predicted, truth, classes):
    """Each class's IoU and Dice in percent, or NaN."""
    predicted, truth = (np.concatenate([np.ravel(mask) for mask in each]) for each in (predicted, truth))
    iou, dice = np.full((2, classes), np.nan)
    for label in range(classes):
        said, true = (predicted == label) & (truth != 255), truth == label
        if (said | true).any():
            iou[label] = 100 * (said & true).sum() / (said | true).sum()
            dice[label] = 200 * (said & true).sum() / (said.sum() + true.sum())
    return iou, dice


def test_masks_by_hand():
    truth = [[[0, 0], [1, 1]], [[0, 1], [255, 255]]]
    predicted = [[[0, 1], [1, 1]], [[0, 2], [3, 0]]]
    report = of_masks(predicted, truth, 4)
    # 0 has 2 right of 3, and 1 has 2 of 3 with one more said. 2 is only said, and 3 only where nothing is scored.
    assert report.class_metrics["IoU"]["day"] == pytest.approx({"0": 200 / 3, "1": 50, "2": 0, "3": None})
    assert report.class_metrics["Dice"]["day"] == pytest.approx({"0": 80, "1": 200 / 3, "2": 0, "3": None})
    assert report.mean_metrics == pytest.approx({"mIoU": 350 / 9, "Dice": 440 / 9})
    assert (report.task, report.images, report.provenance["protocol"]["batch_size"]) == ("segmentation", {"day": 2}, 1)
    assert (report.mean_error, report.batch_errors) == (pytest.approx(550 / 9), [41.67, 66.67])


@given(st.integers(0, 10**6), st.integers(3, 6), st.integers(1, 3))
@settings(max_examples=10)
def test_masks_agree_with_a_plain_loop(seed, classes, batch_size):
    rng = np.random.default_rng(seed)
    predicted, truth = rng.integers(classes - rng.integers(2), size=(2, 5, 4, 6))
    truth[rng.random(truth.shape) < 0.2], truth[0, 0, :2] = 255, (0, 1)
    report, (iou, dice) = (
        of_masks(predicted, truth, classes, batch_size=batch_size),
        plain_scores(predicted, truth, classes),
    )
    assert report.mean_metrics == pytest.approx({"mIoU": np.nanmean(iou), "Dice": np.nanmean(dice)})
    np.testing.assert_allclose(np.array([*report.class_metrics["IoU"]["day"].values()], float), iou)


@pytest.mark.parametrize("views", [1, 2])
def test_frames_of_any_size_are_scored_at_their_masks(views):
    model, frames = segmenter(stride=2), [scenes(1, size) for size in ((32, 48), (20, 28), (40, 24))]
    predicted = []
    for images, masks in frames:
        logits = (model(images) + model(images.flip(3)).flip(3)) / 2 if views == 2 else model(images)
        predicted.append(F.interpolate(logits, masks.shape[1:], mode="bilinear").argmax(1))
    data = torch.utils.data.ConcatDataset([torch.utils.data.TensorDataset(*frame) for frame in frames])
    report = evaluate(adapt("source", model), {"day": data}, views=views)
    iou, _ = plain_scores(predicted, [masks for _, masks in frames], 3)
    assert 50 < report.metrics["mIoU"]["day"] == pytest.approx(iou.mean())


@pytest.mark.parametrize("wrap", [None, torch.sigmoid])
def test_a_binary_model_reports_its_foreground(wrap):
    images, masks = scenes(3)
    report = evaluate(adapt("source", segmenter(1, wrap=wrap)), {"day": (images, 255 * (masks > 0))})
    iou, dice = plain_scores(segmenter(1)(images).detach() > 0, masks > 0, 2)
    expected = {"mIoU": iou.mean(), "Dice": dice.mean(), "foreground IoU": iou[1], "foreground Dice": dice[1]}
    assert report.mean_metrics == pytest.approx(expected)


def test_the_margin_is_the_jackknifes():
    rng = np.random.default_rng(0)
    truth = rng.integers(3, size=(20, 4, 4))
    good, bad = (np.where(rng.random(truth.shape) < noise, 0, truth) for noise in (0.1, 0.6))
    source, other = of_masks(good, truth, 3), of_masks(bad, truth, 3)
    source.provenance["method"] = "source"

    def difference(kept):
        return plain_scores(bad[kept], truth[kept], 3)[0].mean() - plain_scores(good[kept], truth[kept], 3)[0].mean()

    without = np.array([difference(np.arange(20) // 2 != block) for block in range(10)])
    error = np.sqrt(9 / 10 * np.square(without - without.mean()).sum())
    expected = {"difference": difference(slice(None)), "margin": 2.262 * error, "verdict": "worse"}
    assert other.compared_with(source).versus_source["day"] == pytest.approx(expected, abs=1e-3)


def write_coco(folder, sizes, objects, categories):
    """`objects` are each an image's id, a category's, a box, and whether it is a crowd. Masks fill 0.7 of a box."""
    (folder / "images").mkdir()
    images = [{"id": n, "file_name": f"{n}.png", "height": h, "width": w} for n, (h, w) in enumerate(sizes)]
    for image in images:
        Image.new("RGB", (image["width"], image["height"])).save(folder / "images" / image["file_name"])
    keys = "image_id", "category_id", "bbox", "iscrowd"
    annotations = [
        dict(zip(keys, each, strict=True), id=number, area=0.7 * each[2][2] * each[2][3])
        for number, each in enumerate(objects, start=1)
    ]
    names = [{"id": label, "name": name} for label, name in categories.items()]
    content = {"info": {}, "images": images, "annotations": annotations, "categories": names}
    (folder / "instances.json").write_text(json.dumps(content))
    return content


def as_answer(results, scale=(1, 1)):
    boxes = torch.tensor([each["bbox"] for each in results], dtype=torch.float64).view(-1, 4)
    return {
        "boxes": torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], dim=1) * boxes.new_tensor(2 * scale),
        "scores": torch.tensor([each["score"] for each in results]),
        "labels": torch.tensor([each["category_id"] for each in results], dtype=torch.long),
    }


def test_boxes_by_hand(tmp_path):
    objects = [(0, 3, [0, 0, 10, 10], 0), (0, 3, [20, 0, 10, 10], 0), (0, 3, [0, 20, 40, 20], 1)]
    write_coco(tmp_path, [(40, 40)], objects, {3: "cat", 7: "dog"})
    found = [([0, 0, 10, 10], 0.9), ([5, 25, 5, 5], 0.8), ([30, 10, 5, 5], 0.7), ([20, 0, 10, 7.2], 0.6)]
    answer = as_answer([{"bbox": box, "score": score, "category_id": 3} for box, score in found])
    report = evaluate(Scripted([answer]), {"day": next(iter(shiftplug.load_domains(tmp_path).values()))})
    # A hit, a box in the crowd, a miss, and a hit up to an IoU of 0.7. So precision is 1 at the 51 recalls up to 0.5,
    # and 2/3 at the other 50 under five of the ten thresholds.
    loose, strict = 100 * (51 + 50 * 2 / 3) / 101, 100 * 51 / 101
    mean = (loose + strict) / 2
    expected = {"mAP": mean, "mAP50": loose, "mAP75": strict, "mAP small": mean, "mAP medium": None, "mAP large": None}
    assert (report.task, report.mean_metrics) == ("detection", pytest.approx(expected))
    assert report.class_metrics["AP50"]["day"] == pytest.approx({"cat": loose, "dog": None})


def jittered(content, rng):
    """Near boxes, repeats, wrong classes and tied scores. The second image gets nothing."""
    labels, results = [each["id"] for each in content["categories"]], []
    for each in content["annotations"] * 2:
        box = np.array(each["bbox"]) + rng.normal(0, 0.08, 4) * (2 * each["bbox"][2:])
        label = each["category_id"] if rng.random() < 0.8 else int(rng.choice(labels))
        results.append({"image_id": each["image_id"], "category_id": label, "bbox": box.tolist()})
    results += [{"image_id": each["id"], "category_id": labels[0], "bbox": [1, 1, 9, 9]} for each in content["images"]]
    kept = [each for each in results if rng.random() < 0.7 and each["image_id"] != content["images"][1]["id"]]
    return [each | {"score": int(rng.integers(1, 64)) / 64} for each in kept]


def assert_as_coco(folder, size=None):
    content = json.loads((folder / "instances.json").read_text())
    results = jittered(content, np.random.default_rng(0))
    truth = COCO(folder / "instances.json")
    theirs = COCOeval(truth, truth.loadRes(copy.deepcopy(results)), "bbox")
    theirs.evaluate(), theirs.accumulate(), theirs.summarize()

    answers = []
    for image in sorted(content["images"], key=lambda image: image["id"]):
        scale = (size[1] / image["width"], size[0] / image["height"]) if size else (1, 1)
        answers.append(as_answer([each for each in results if each["image_id"] == image["id"]], scale))
    method = Scripted(answers)
    method.model.preprocessing = type(method.model.preprocessing)(size=size)
    report = evaluate(method, {"day": next(iter(shiftplug.load_domains(folder).values()))})
    assert 10 < report.mean_metrics["mAP"] < 90
    assert list(report.mean_metrics.values()) == pytest.approx(100 * theirs.stats[:6], abs=1e-4)
    precision = theirs.eval["precision"][..., 0, -1].mean(axis=(0, 1))
    names = [truth.cats[label]["name"] for label in theirs.params.catIds]
    by_class = {name: None if share < 0 else 100 * share for name, share in zip(names, precision, strict=True)}
    assert report.class_metrics["AP"]["day"] == pytest.approx(by_class, abs=1e-4)


@pytest.mark.parametrize("size", [None, (24, 40)])
def test_boxes_agree_with_the_coco_evaluator(size, tmp_path):
    rng = np.random.default_rng(1)
    objects = [
        (int(rng.integers(11)), (2, 5, 9)[n % 3], rng.uniform(4, (40, 40, 150, 150)).round(2).tolist(), int(n % 7 == 0))
        for n in range(36)
    ]
    write_coco(tmp_path, rng.integers(190, 220, (12, 2)).tolist(), objects, {2: "a", 5: "b", 9: "c", 11: "unseen"})
    assert_as_coco(tmp_path, size)


def test_real_annotations_agree_with_the_coco_evaluator(reference):
    assert_as_coco(reference("coco"), (32, 32))


def test_a_detector_that_finds_nothing_scores_nothing(tmp_path):
    write_coco(tmp_path, [(8, 8)] * 2, [(1, 1, [0, 0, 4, 4], 0)], {1: "cat"})
    report = evaluate(Scripted([as_answer([])]), shiftplug.load_domains(tmp_path))
    assert (report.mean_metrics["mAP"], report.batch_errors) == (0, [None, 100])
