"""`evaluate` on segmentation and detection: matching classes, protocols, and what is refused."""

import json
from types import SimpleNamespace

import pytest
import torch

import shiftplug
from dense_nets import boxes_of, detector, scenes, segmenter
from shiftplug import ShiftplugError, adapt, evaluate
from shiftplug._adaptation.evaluation.counting import MetricCounter
from shiftplug._adaptation.evaluation.metrics import ClassMap, MaskScoring
from shiftplug._data.class_matching import DataClasses, ModelClasses, match_classes
from support import Net

IMAGES, MASKS = scenes(4)
DAY = {"day": (IMAGES, MASKS)}


class Frames(torch.utils.data.Dataset):
    def __init__(self, sizes, target=lambda mask: mask):
        self.pairs = [(images[0], target(masks[0])) for images, masks in (scenes(1, size) for size in sizes)]

    def __len__(self):
        return len(self.pairs)

    def __getitem__(self, index):
        return self.pairs[index]


def matched(data, model, count, asked, task="segmentation"):
    names = {label: name for label, name in enumerate(data.split(",")) if name}
    return match_classes(DataClasses(names, lambda _: True, task), ModelClasses(count, model.split()), asked)


@pytest.mark.parametrize(
    ("data", "model", "count", "asked", "outputs"),
    [
        ("road,car", "", 2, None, {0: 0, 1: 1}),
        ("road,car", "LABEL_0 LABEL_1", 2, None, {0: 0, 1: 1}),
        ("0,1", "road car sky", 3, None, {0: 0, 1: 1, 2: 2}),
        ("road,Traffic Light", "traffic_light road", 2, None, {0: 1, 1: 0}),
        ("road,car", "void car road", 3, None, {1: 1, 2: 0}),
        ("road,car", "", 4, "1,0,1", {0: 1, 1: 0, 2: 1}),
        ("road,car", "", 3, ["car", None, "road"], {0: 1, 2: 0}),
        ("road,car", "bus van lane", 3, "bus=car,van=car,lane=road", {0: 1, 1: 1, 2: 0}),
        ("road,car", "", 3, [0, 255, 1], {0: 0, 2: 1}),
    ],
)
def test_a_segmenters_classes_are_matched(data, model, count, asked, outputs):
    assert matched(data, model, count, asked) == outputs


@pytest.mark.parametrize(
    ("data", "model", "count", "asked", "cause"),
    [
        ("road,car", "", 3, None, "the data has 2 classes .* which of the 3 outputs.*--class-map"),
        ("0,1,2", "", 2, None, "the data's '2' .the model has only 2 classes"),
        ("road,auto", "car road", 2, None, "the data's 'auto'"),
        ("road,auto", "road car", 2, None, "the data's 'auto'.*--class-map 0-1=0-1 if both are in one order"),
        ("road,car", "", 3, [0, 255, 0], "the data's 'car' .the class map gives none"),
        ("road,car", "", 2, "0,1,1", "the output 2, but the model has only 2"),
        ("road,car", "", 2, "0,2", "the class 2, and the data's are 0 road, 1 car"),
        ("road,car", "", 2, "road,bus", "'bus'"),
        ("road,car", "", 2, "255,255", "leaves out every output"),
    ],
)
def test_classes_that_disagree_are_refused(data, model, count, asked, cause):
    with pytest.raises(ShiftplugError, match=cause):
        matched(data, model, count, asked)


def test_a_detectors_labels_are_matched():
    coco = ",person,,motorcycle,dining table"
    assert matched(coco, "person motorbike diningtable N/A", 4, None, "detection") == {0: 1, 1: 3, 2: 4}
    assert matched(coco, "", None, None, "detection") == {1: 1, 3: 3, 4: 4}
    assert matched(coco, "", None, "person,4", "detection") == {0: 1, 1: 4}
    with pytest.raises(ShiftplugError, match="no output stands for the data's 'person'"):
        matched(coco, "cat dog", 2, None, "detection")


def test_the_class_map_follows_the_argmax_and_an_output_left_out_never_wins():
    scoring = MaskScoring(ClassMap({0: "a", 1: "b"}, matched("a,b", "", 4, "0,1,1")))
    probabilities = torch.tensor([[0.4, 0.3, 0.3, 0.0], [0.1, 0.0, 0.2, 0.7]]).T.view(4, 1, 2)
    assert scoring.prediction(probabilities.log(), (1, 2), torch.zeros(1, 2)).tolist() == [[0, 1]]
    assert scoring.prediction(probabilities.log(), (1, 2), torch.zeros(2, 2)).tolist() == [[0, 1]] * 2


def test_a_class_map_is_scored_and_recorded():
    source = adapt("source", segmenter())
    plain, swapped = evaluate(source, DAY), evaluate(source, {"day": (IMAGES, -MASKS % 3)}, class_map=[0, 2, 1])
    assert 90 < plain.mean_metrics["mIoU"] == pytest.approx(swapped.mean_metrics["mIoU"])
    assert [each.provenance["protocol"]["class_map"] for each in (plain, swapped)] == [None, [[0, 0], [1, 2], [2, 1]]]
    assert "torchmetrics" in plain.provenance["versions"]
    with pytest.raises(ShiftplugError, match="another stream"):
        evaluate(source, DAY, class_map=[0, 2, 1]).compared_with(plain)


@pytest.mark.parametrize("protocol", ["reset", "mixed", "recurring", "video", "drift"])
@pytest.mark.parametrize(("model", "target"), [(segmenter, lambda mask: mask), (detector, boxes_of)])
def test_the_order_of_play_does_not_change_what_source_scores(protocol, model, target):
    domains = {"a": Frames([(32, 48), (16, 24)], target), "b": Frames([(20, 20)], target)}
    expected = evaluate(adapt("source", model()), domains)
    report = evaluate(
        adapt("source", model()), domains, protocol=protocol, rounds=2 if protocol == "recurring" else None
    )
    main = next(iter(report.metrics))
    assert report.round_metrics[main] == [expected.metrics[main]] * len(report.round_errors)
    assert 50 < report.mean_metrics[main] == pytest.approx(expected.mean_metrics[main], abs=1)


@pytest.mark.parametrize(("protocol", "played"), [("gradual", 12), ("drift", 4)])
def test_corrupted_frames_keep_their_masks(protocol, played):
    domains = shiftplug.load_domains(DAY["day"], corrupt="pixelate,jpeg_compression", severity=2)
    report = evaluate(adapt("source", segmenter()), domains, protocol=protocol, batch_size=3)
    assert (set(report.images.values()), report.mean_metrics["mIoU"] > 70) == ({played}, True)


def test_each_round_has_its_own_figures():
    class Fading(shiftplug.Method, tasks=["segmentation"]):
        def classify(self, images):
            return self.model(images) * (self.batches < 4)

    report = evaluate(Fading(segmenter()), DAY, protocol="recurring", rounds=2)
    first, last = (each["day"] for each in report.round_metrics["mIoU"])
    assert first > 90 > report.mean_metrics["mIoU"] > last == pytest.approx(25)  # 75 for the background alone
    assert report.round_errors == pytest.approx([100 - first, 75])


@pytest.mark.parametrize(
    ("model", "domains", "settings", "cause"),
    [
        (segmenter, DAY, {"protocol": "correlated"}, "correlated needs one class for each image"),
        (segmenter, DAY, {"protocol": "few-classes"}, "few-classes needs one class"),
        (segmenter, DAY, {"keep_classes": 2}, "keep_classes needs one class"),
        (segmenter, DAY, {"score_on": "present"}, "score_on needs one class"),
        (segmenter, {"a": Frames([(8, 8), (8, 12)])}, {"batch_size": 2}, "'a' differ in size"),
        (segmenter, {"a": (IMAGES, torch.full_like(MASKS, -1))}, {}, "have no labelled pixel"),
        (segmenter, {"a": (IMAGES, [0, 1, 2, 0])}, {}, "is scored on masks, but 'a' has a class for each image"),
        (detector, DAY, {}, "is scored on boxes, but 'day' has masks"),
        (detector, {"a": Frames([(8, 8)], boxes_of)}, {"views": 2}, "views must be 1 for a detector"),
        (Net, DAY, {}, "the model's task is classification"),
    ],
)
def test_what_cannot_be_scored_is_refused_before_the_first_batch(model, domains, settings, cause):
    method = adapt("source", model())
    with pytest.raises(ShiftplugError, match=cause):
        evaluate(method, domains, **settings)
    assert method.batches == 0


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr("shiftplug._adaptation.evaluation.metrics.find_spec", lambda name: None)
    with pytest.raises(ShiftplugError, match=r'needs torchmetrics; pip install "shiftplug\[metrics\]"'):
        evaluate(adapt("source", segmenter()), DAY)


def test_a_later_frame_that_the_model_cannot_take_is_named():
    def skip_connection(logits):
        return logits + logits[..., ::2].repeat_interleave(2, dim=3)

    with pytest.raises(ShiftplugError, match=r"the 3 x 8 x 9 images of 'a'.*give a --size"):
        evaluate(adapt("source", segmenter(wrap=skip_connection)), {"a": Frames([(8, 8), (8, 9)])})


@pytest.mark.parametrize(("model", "target"), [(segmenter, lambda mask: mask), (detector, boxes_of)])
def test_no_tensor_is_kept_of_a_frame(model, target, monkeypatch):
    kept, figures = [], MetricCounter.figures
    monkeypatch.setattr(MetricCounter, "figures", lambda self: kept.extend(self.frames["a"]) or figures(self))
    evaluate(adapt("source", model()), {"a": Frames([(64, 64)] * 2, target)})
    assert [len(json.dumps(frame.tally)) < 600 for frame in kept] == [True, True]


def test_nan_is_not_scored():
    with pytest.raises(ShiftplugError, match="NaN in 'day'"):
        evaluate(adapt("source", segmenter(wrap=torch.sqrt)), DAY)


def test_scoring_is_not_the_methods_time(monkeypatch):
    clock, tally = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now), MaskScoring.tally

    def slow(*arguments):
        clock.now += 100
        return tally(*arguments)

    monkeypatch.setattr("shiftplug._adaptation.inference.time", clock)
    monkeypatch.setattr(MaskScoring, "tally", slow)
    assert (evaluate(adapt("source", segmenter()), DAY).seconds, clock.now) == (0, 400)
