import re
import sys
from dataclasses import replace
from unittest.mock import MagicMock

import pytest
import torch
from torch.utils.data import TensorDataset

import shiftplug
from shiftplug import ShiftplugError, evaluate
from shiftplug._reports.results import read_results
from support import FIXTURES, PAGES, Net, Recorder, numbered, random_state, toy_data, write_folder


def played(data, **keywords):
    method = Recorder()
    evaluate(method, {"one": data}, **keywords)
    return method.seen[0]


def test_errors_by_hand():
    method, ticks = Recorder(), []
    domains = {"[red]a": numbered([0, 1, 0, 0]), "b": numbered([1, 0, 2, 1, 2])}
    report = evaluate(method, domains, batch_size=3, progress=lambda *tick: ticks.append(tick))
    assert (report.errors, report.mean_error, report.images) == ({"[red]a": 25, "b": 80}, 52.5, {"[red]a": 4, "b": 5})
    assert method.seen == [[0, 1, 2], [3], [0, 1, 2], [3, 4]]
    assert ticks == [(1, 4), (2, 4), (3, 4), (4, 4)]
    header, _, row = str(report).splitlines()[1:4]
    assert (header.split()[:4], row.split()[:4]) == (
        ["method", "mean", "[red]a", "b"],
        ["Recorder", "52.5", "25.0", "80.0"],
    )


def test_arrays_play_in_their_own_order():
    assert played(numbered([0, 1, 2] * 10), seed=3) == list(range(30))
    assert played(numbered([0, 1, 2] * 10), limit=4) == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", ["arrays", "descending", "dataset", "folder"])
def test_folders_and_sorted_arrays_are_shuffled_with_the_seed(kind, tmp_path):
    images, labels = numbered(sorted([0, 1, 2] * 10, reverse=kind == "descending"))
    data = TensorDataset(images, labels) if kind == "dataset" else (images, labels)
    if kind == "folder":
        data = shiftplug.load_data(write_folder(tmp_path, images, labels, "abc"))
    before, order = random_state(), played(data, seed=1)
    assert random_state() == before
    assert sorted(order) == list(range(30)) != order
    assert order == played(data, seed=1) != played(data, seed=2)
    assert played(data, seed=1, limit=9) == order[:9]


def test_the_error_is_that_of_a_plain_loop(model, device):
    images, labels = toy_data(20)
    method = shiftplug.adapt("vdp", model, lr=0.1).to(device)
    wrong = [
        method(x.to(device) / 255).argmax(1).cpu() != y for x, y in zip(images.split(7), labels.split(7), strict=True)
    ]
    report = evaluate(shiftplug.adapt("vdp", model, lr=0.1), {"toy": (images, labels)}, batch_size=7, device=device)
    assert report.mean_error == pytest.approx(100 * torch.cat(wrong).float().mean().item())
    assert report.provenance["device"] == str(device)


def test_the_models_size_is_applied_to_the_data():
    method, shapes = shiftplug.adapt("source", shiftplug.load_model("support:Net", size=(10, 12))), set()
    method.register_forward_pre_hook(lambda _, inputs: shapes.add(inputs[0].shape[1:]))
    evaluate(method, {"small": toy_data(), "large": toy_data(2, (3, 30, 20))})
    assert shapes == {(3, 10, 12)}


def test_folders_are_labelled_for_the_models_classes(tmp_path):
    numbers = shiftplug.load_domains(write_folder(tmp_path / "numbers", *numbered([0, 0, 0, 1]), ["1", "2"]))
    assert evaluate(Recorder(2), numbers).mean_error == 25  # a model of just these two
    with pytest.raises(ShiftplugError, match="if the labels count from 1"):
        evaluate(Recorder(10), numbers)
    assert evaluate(Recorder(10), numbers, class_map="1=1,2=2").mean_error == 100


@pytest.mark.parametrize(
    ("second", "keywords", "cause"),
    [
        (toy_data(classes=4), {}, "the data's '3' .the model has only 3 classes"),
        (toy_data(shape=(1, 8, 8)), {}, "cannot take the 1 x 8 x 8 images of 'second'"),
        (toy_data(), {"batch_size": 0}, "batch size"),
        (toy_data(), {"limit": -1}, "limit"),
        (toy_data(), {"device": "cuda:99"}, "not available"),
    ],
)
def test_evaluate_refuses_before_the_first_batch(second, keywords, cause):
    method = shiftplug.adapt("vdp", Net())
    with pytest.raises(ShiftplugError, match=cause):
        evaluate(method, {"first": toy_data(), "second": second}, **keywords)
    assert method.batches == 0


def test_log_gets_each_batch_as_it_is_done_and_then_the_whole_run(model):
    method, logged = shiftplug.adapt("norm", model), []
    report = shiftplug.evaluate(
        method,
        {"day": toy_data(), "night": toy_data()},
        batch_size=9,
        log=lambda figures, step: logged.append((step, method.batches, figures)),
    )
    assert [entry[:2] for entry in logged] == [(1, 1), (2, 2), (3, 3), (4, 4), (4, 4)]
    *by_batch, last = (figures for _, _, figures in logged)
    pairs = zip(report.batch_errors, report.batch_seconds, strict=True)
    assert by_batch == [{"batch/error": error, "batch/seconds": seconds} for error, seconds in pairs]
    assert (last["error/night"], last["mean_error"]) == (report.errors["night"], report.mean_error)
    assert last.keys() == {"error/day", "error/night", "mean_error", "calibration_error", "log_loss", "seconds"}


def test_the_manuals_loggers_get_the_figures(model, monkeypatch):
    stand_in = MagicMock()
    for name in ("wandb", "torch.utils.tensorboard"):
        monkeypatch.setitem(sys.modules, name, stand_in)
    scope = {"shiftplug": shiftplug, "method": shiftplug.adapt("norm", model), "domains": {"day": toy_data()}}
    for code in re.findall(r"```python\n(.*?)```", PAGES["evaluate.md"].read_text(), re.DOTALL):
        exec(code, scope)
    error = scope["report"].mean_error
    assert scope["run"].log.call_args.args[0]["mean_error"] == error
    scope["writer"].add_scalar.assert_any_call("mean_error", error, 1)


def test_the_figures_of_masks_and_boxes_are_their_metrics_without_the_undefined():
    saved = read_results(FIXTURES / "results-v3.json")[0][0]
    metrics = {"mAP": {"fog": 40.0}, "mAP small": {"fog": None}}
    report = replace(saved, metrics=metrics, mean_metrics={"mAP": 40.0, "mAP small": None}, clean_errors=[])
    assert report.figures == {"mAP/fog": 40.0, "mean_mAP": 40.0, "seconds": saved.seconds}
