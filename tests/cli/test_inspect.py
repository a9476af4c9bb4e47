"""What a command says that it understood, and `inspect`."""

import json
from pathlib import Path

import pytest
import torch

import shiftplug
from colours import class_folders, flat, put, write_table
from support import FIXTURES, Net, batches
from videos import camera, write_video

RELEASE = FIXTURES / "release-33397c6"


def rows(text):
    return dict(map(str.strip, line.strip().split("  ", 1)) for line in text.splitlines() if line.startswith("  "))


def test_the_summary_of_data(run):
    class_folders("d/train", count=4)
    write_table("d/val.csv", flat("d/val"))
    for number in range(6):
        put(f"d/val/{number}.png", number % 3, 10 + number)
    flat("d/test", count=2)
    for name in ("d/train/ant/.DS_Store", "d/train/bee/notes.doc"):
        Path(name).touch()
    status, out, err = run("inspect d")
    assert (status, err) == (0, "")
    assert rows(out) == {
        "layout": "class folders; images labelled by val.csv, column 'label'; images with no labels",
        "images": "train 12, val 6, test 2 (no labels)",
        "splits": "trains on train; tests on val",
        "classes": "3: 0=ant, 1=bee, 2=cow",
        "per class": "2 to 4 images in each set",
        "pixels": "3 x 8 x 8, uint8 from 0 to 220",
        "skipped": "1 hidden or system files; 1 files that are not images",
        "note": "d/test has no images inside class folders, and no table names their labels",
    }
    assert rows(run("condense --provider random --data d --ipc 1 --out s")[2])["images"] == "train 12"
    for command in ("score s --epochs 1", "evaluate --method source --model support:Net"):
        assert rows(run(f"{command} --data d")[2])["not used"] == "test (no labels), train"


def test_a_holdout_goes_from_condense_to_score(run):
    class_folders("d", count=5)
    run("condense --provider random --data d --holdout 0.4 --ipc 1 --out held")
    _, out, err = run("score held --data d --epochs 1 --json -")
    tested = json.loads(out)["score"][0]["provenance"]["data"]
    held = shiftplug.load_data("d", split="test", holdout=0.4)
    assert (tested["images"], tested["holdout"], "warning" in err) == (len(held), 0.4, False)
    assert "the held-out 40% of d" in run("evaluate --method source --model support:Net --data d --holdout .4")[1]


def test_our_own_files_and_checkpoints(run, model):
    run("condense --provider random --data toy.npz --ipc 2 --out set --json made.json")
    run("export set --format npz --out e.npz"), run("export set --format dc --out e.pt")
    for file in ("set", "e.npz", "e.pt"):
        out = run(f"inspect {file}")[1]
        assert (out.splitlines()[0], rows(out)["classes"]) == (f"Condensed set: {file}", "3: 0=ant, 1=bee, 2=cat")
    (method := shiftplug.adapt("tent", model))(*batches(1))
    method.save("state")
    assert rows(run("inspect state")[1]).items() >= {"method": "tent", "batches seen": "1"}.items()
    run("evaluate --method source --model support:Net --data toy.npz --json r.json")
    assert rows(run("inspect r.json")[1]) == {"evaluate": "source 66.7% error"}
    assert rows(run("inspect made.json")[1]) == {"condense": "set"}
    assert rows(run(f"inspect {RELEASE / 'dc.checkpoint'}")[1])["run"] == "provider=dc ipc=2 seed=5"
    torch.save({"model": Net().state_dict(), "epoch": 3}, "best.pth")
    torch.save(torch.zeros(2, 3, 8, 8), "images_best.pt"), torch.save(torch.arange(2), "labels_best.pt")
    assert run("inspect best.pth")[1].startswith("Checkpoint: best.pth")
    assert rows(run("inspect images_best.pt")[1])["images"].startswith("2 x 3 x 8 x 8, normalised")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<html>", "not a checkpoint, a model, a video, a file of ours, or data"),
        (b"", "not a checkpoint"),
        (b"PK\3\4", "cut short"),
    ],
)
def test_any_other_file_is_refused(run, content, cause):
    Path("x.pt").write_bytes(content)
    status, out, err = run("inspect x.pt")
    assert (status, out, cause in err, err.count("\n")) == (1, "", True, 1)


def test_evaluate_names_the_batch_size_when_memory_runs_out(run, monkeypatch):
    def full(self, images):
        if len(images) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return torch.zeros(len(images), 3)

    monkeypatch.setattr(Net, "forward", full)
    status, _, err = run("evaluate --method source --model support:Net --data toy.npz --batch-size 9")
    assert (status, "lower --batch-size from 9" in err.splitlines()[-1]) == (1, True)


def test_a_frozen_file_and_a_video(run):
    assert rows(run(f"inspect {FIXTURES / 'frozen-v1.onnx'}")[1]) == {
        "format": "ONNX",
        "input": "images (any, 1, 4, 4)",
        "output": "logits (any, 2)",
        "frozen from": "source",
    }
    assert "32 x 32" in rows(run(f"inspect {write_video(Path('a.mp4'), camera(4))}")[1])["reads"]
    assert "predict reads it" in run("evaluate --method source --model support:Net --data a.mp4")[2]
