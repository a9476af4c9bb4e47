"""`few-labels` through `predict` and `freeze`."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

import shiftplug
from shiftplug._adaptation.prediction.predictor import Predictor
from support import Net, scenes, write_folder

MODEL = "--model support:Net --checkpoint net.pt"
PREDICT = f"predict --method few-labels {MODEL} --data frames --batch-size 8"
LABELS = "-o labelled=labelled.npz -o front=nothing"
IMAGES = scenes(48)[0]


@pytest.fixture(autouse=True)
def _files(run):
    """The labels are mostly of the class that the model likes least."""
    model = Net().eval()
    torch.save(model.state_dict(), "net.pt")
    labels = [0, 1, 2] + [int(model(IMAGES).mean(0).argmin())] * 21
    write_folder(Path("frames"), (255 * IMAGES[24:]).byte(), [0] * 24, [""])
    np.savez("labelled.npz", images=IMAGES[:24], labels=labels)


def test_a_run_resumes_only_with_the_same_labels_and_ends_with_the_same_gain(run, monkeypatch):
    status, _, whole = run(f"{PREDICT} {LABELS} --out whole.csv")
    assert (status, "24 labels chose a correction" in whole) == (0, True)
    with monkeypatch.context() as patch:
        predict = Predictor.predict
        patch.setattr(Predictor, "predict", lambda *given: signal.raise_signal(signal.SIGTERM) or predict(*given))
        assert run(f"{PREDICT} {LABELS} --out a.csv")[0] == 143
    shutil.move("labelled.npz", "kept.npz")
    np.savez("labelled.npz", images=IMAGES[:24], labels=[0, 1, 2] * 8)
    assert "differs in its options (or the files that they name)" in run(f"{PREDICT} {LABELS} --out a.csv")[2]
    shutil.move("kept.npz", "labelled.npz")
    assert run(f"{PREDICT} {LABELS} --out a.csv")[2].endswith(whole[whole.index("24 labels") :])
    assert Path("a.csv").read_text() == Path("whole.csv").read_text()


def test_a_state_needs_no_labelled_frames_and_refuses_others(run):
    run(f"{PREDICT} {LABELS} --out a.csv --save-state a.state")
    status, _, errors = run(f"{PREDICT} {LABELS} --load-state a.state --out -")
    assert (status, "which labelled and front would not change" in errors) == (1, True)
    Path("labelled.npz").unlink()
    assert run(f"{PREDICT} --load-state a.state --out -")[:2] == (0, Path("a.csv").read_text())


def test_without_labels_no_file_is_replaced(run):
    Path("a.csv").write_text("earlier")
    status, _, errors = run(f"{PREDICT} --out a.csv --overwrite")
    assert (status, "has no labels" in errors, Path("a.csv").read_text()) == (1, True, "earlier")


def test_a_file_that_was_frozen_before_any_batch_corrects_the_logits(run):
    model = shiftplug.load_model("support:Net", checkpoint="net.pt")
    method = shiftplug.adapt("few-labels", model, labelled="labelled.npz", front="nothing")
    method.save("a.state")
    status, _, errors = run(f"freeze a.state {MODEL} --size {IMAGES.shape[2]} --out a.pt2")
    assert (status, "nothing that was learned" in errors) == (0, False)
    logits = torch.export.load("a.pt2").module()(IMAGES[24:])
    torch.testing.assert_close(logits, method(IMAGES[24:]), atol=1e-3, rtol=1e-3)
    assert not logits.argmax(1).equal(model(IMAGES[24:]).argmax(1))
