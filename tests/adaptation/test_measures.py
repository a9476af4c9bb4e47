"""Calibration, forgetting, passes and saved predictions."""

import json
import math

import numpy as np
import pytest
import torch
from torch import nn
from torchmetrics.functional.classification import multiclass_calibration_error

import dense_nets
import shiftplug
from shiftplug import ShiftplugError, adapt, evaluate
from support import FIXTURES, Net, Recorder, drifting, numbered, scenes


def answers(probabilities, labels):
    """Logits between 0 and 1, as images, for a model that multiplies them by 10."""
    return (torch.tensor(probabilities).log() / 10 + 1)[:, None, None], torch.tensor(labels)


class Times10(nn.Module):
    def forward(self, images):
        return 10 * images.flatten(1)


@pytest.mark.parametrize("ending", [nn.Identity(), nn.Softmax(1)])
def test_calibration_and_likelihood_by_hand(ending):
    data = answers([[0.9, 0.1], [0.1, 0.9], [0.7, 0.3], [0.31, 0.69]], [0, 0, 0, 1])
    report = evaluate(adapt("source", nn.Sequential(Times10(), ending)), {"a": data}, batch_size=3)
    assert report.calibration_error == pytest.approx(100 * (abs(1.8 - 1) + abs(1.39 - 2)) / 4, abs=1e-3)
    assert report.log_loss == pytest.approx(-math.log(0.9 * 0.1 * 0.7 * 0.69) / 4, abs=1e-5)


@pytest.mark.filterwarnings("ignore:the data has")
def test_outputs_that_may_not_win_have_no_probability():
    data = answers([[0.2, 0.3, 0.2, 0.2, 0.1], [0.1, 0.4, 0.3, 0.1, 0.1]], [0, 2])
    report = evaluate(adapt("source", Times10()), {"a": data}, score_on="present")
    assert report.log_loss == pytest.approx(-math.log(0.5 * 0.75) / 2, abs=1e-5)


@pytest.mark.parametrize("protocol", ["continual", "mixed", "recurring", "dirichlet"])
def test_saved_predictions_give_the_reports_figures(protocol, tmp_path):
    (model, domains), file = drifting(), tmp_path / "new/run.npz"
    report = evaluate(adapt("tent", model), domains, protocol=protocol, batch_size=8, shuffle=True, predictions=file)
    saved = np.load(file)
    for index, name in enumerate(saved["domains"]):
        own = saved["domain"] == index
        logits, labels = torch.tensor(saved["logits"][own]), torch.tensor(saved["labels"][own])
        assert labels.equal(domains[name][1][saved["row"][own]])
        assert report.errors[name] == pytest.approx(100 * (saved["predictions"][own] != labels.numpy()).mean())
        assert report.log_losses[name] == pytest.approx(float(nn.functional.cross_entropy(logits, labels)), abs=1e-5)
        expected = 100 * float(multiclass_calibration_error(logits.softmax(1), labels, 6, n_bins=15))
        assert report.calibration_errors[name] == pytest.approx(expected, abs=1e-3)
    assert (saved["batch"][-1] + 1, saved["round"][-1] + 1) == (len(report.batch_errors), len(report.round_errors))
    assert json.loads(str(saved["provenance"])) | {"predictions": "run.npz"} == report.provenance


def test_version_1_predictions_are_what_is_written_today(tmp_path):
    domains = {"=day": numbered([0, 1, 2]), "night": numbered([2, 0])}
    evaluate(Recorder(), domains, batch_size=2, predictions=tmp_path / "now.npz")
    then, now = np.load(FIXTURES / "logits-v1.npz"), np.load(tmp_path / "now.npz")
    assert (then["format"], then["version"], then["batch"].tolist()) == ("shiftplug.logits", 1, [0, 0, 1, 2, 2])
    for name in set(then) - {"provenance"}:
        np.testing.assert_array_equal(now[name], then[name], strict=True)


def test_predictions_that_cannot_be_saved_are_refused_before_the_run(tmp_path):
    with pytest.raises(ShiftplugError, match="it is a folder"):
        evaluate(method := Recorder(), {"a": numbered([0, 1])}, predictions=tmp_path)
    assert not method.seen
    with pytest.raises(ShiftplugError, match="shiftplug predict saves masks"):
        evaluate(adapt("source", dense_nets.segmenter()), {"a": dense_nets.scenes(2)}, predictions=tmp_path / "a.npz")


def test_forgetting_is_the_clean_error_after_each_domain_and_changes_nothing():
    (model, domains), clean = drifting(), scenes(40, seed=5)
    report = evaluate(adapt("tent", model, lr=0.3), domains, batch_size=20, clean=clean)
    plain, expected = adapt("tent", model, lr=0.3), []
    for name, (images, _) in {"": (clean[0][:0], None), **domains}.items():
        list(map(plain, images.split(20) if name else ()))
        wrong = torch.cat(list(map(plain.predict, clean[0].split(20)))).argmax(1) != clean[1]
        expected.append([name, pytest.approx(100 * float(wrong.float().mean()))])
    assert report.clean_errors == expected
    assert report.forgetting == report.clean_errors[2][1] - report.clean_errors[0][1] > 0
    alone = evaluate(adapt("tent", model, lr=0.3), domains, batch_size=20)
    assert (report.log_losses, report.forward_passes, alone.forgetting) == (alone.log_losses, 1, None)
    assert "Clean error (%) after each domain" in str(report)


def test_clean_images_are_cut_as_the_domains_are():
    domains, clean = {"clean": numbered([0, 1, 2, 1, 0, 1])}, numbered([2, 1, 2, 0, 1, 1])
    report = evaluate(Recorder(), domains, clean=clean, keep_classes=[0, 1], limit=2)
    assert (report.clean_errors, report.images) == ([["", 50], ["clean", 50]], {"clean": 2})
    with pytest.raises(ShiftplugError, match="'clean' has no image of the classes"):
        evaluate(Recorder(), domains, clean=numbered([2, 2]), keep_classes=[0])


def test_a_segmenters_forgetting_is_in_its_own_metric():
    frames = dense_nets.scenes(2)
    report = evaluate(adapt("source", dense_nets.segmenter()), {"a": frames}, clean=frames)
    assert report.clean_errors == [["", report.mean_error], ["a", report.mean_error]]
    assert (report.calibration_error, "Clean mIoU" in str(report)) == (None, True)


class OnFeatures(shiftplug.Method):
    """Its loss never touches the logits, and its second pass has a graph that is not used."""

    def prepare(self, shape):
        self.model.count_classes(shape)
        self.model.requires_grad_()

    def step(self, images):
        self.model.features(images[:2]).sum().backward()
        return self.model(images)


@pytest.mark.parametrize(
    ("name", "options", "views", "passes"),
    [
        ("source", {}, 1, (1, 0)),
        ("norm", {}, 2, (2, 0)),
        ("tent", {}, 1, (1, 1)),
        ("eata", {"entropy_margin": 0}, 1, (1, 0)),
        ("sar", {"entropy_margin": 1}, 1, (2, 2)),
        ("cotta", {"confidence": 1, "augmentations": 3}, 1, (5, 1)),
        ("vptta", {}, 1, (2, 1)),
        ("neo", {}, 1, (1, 0)),
        (OnFeatures, {}, 1, (1.5, 0.5)),
    ],
)
def test_passes_for_each_image(name, options, views, passes):
    method = adapt(name, Net(), **options) if isinstance(name, str) else name(Net())
    report = evaluate(method, {"a": (torch.rand(8, 3, 8, 8), torch.arange(8) % 3)}, batch_size=4, views=views)
    assert (report.forward_passes, report.backward_passes) == passes


def test_passes_that_cannot_be_seen_are_not_reported_as_none_made():
    assert evaluate(Recorder(), {"a": numbered([0, 1])}).forward_passes is None
