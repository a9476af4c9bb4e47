"""What users saved must open for ever. The files in fixtures/ are never rewritten; a new version adds its own."""

import errno
import json

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from shiftplug import CondensedSet, Method, Report, Score, ShiftplugError, Training, load_model
from support import FIXTURES, assert_same


def test_a_version_1_set_opens_whole():
    small = CondensedSet.load(FIXTURES / "condensed-set-v1.safetensors")
    assert_same(small.images, (torch.arange(32.0).view(2, 1, 4, 4) - 8) / 16)
    assert (small.labels.tolist(), small.classes) == ([0, 2], ["=ant", "bee", "café"])
    assert (small.mean, small.std, small.provenance) == ((0.5,), (0.25,), {"provider": "fixture", "seed": 0})


def test_a_version_2_set_opens_whole():
    small = CondensedSet.load(FIXTURES / "condensed-set-v2.safetensors")
    assert_same(small.slots, (torch.arange(32.0).view(2, 1, 4, 4) - 8) / 16)
    assert (16 * small.images[1, 0, 0]).tolist() == [-6, -5.75, -5.25, -5]
    assert (small.packed, small.labels.tolist(), small.classes) == (True, [0] * 4 + [2] * 4, ["=ant", "bee", "café"])
    assert (small.mean, small.std, small.provenance) == ((0.5,), (0.25,), {"provider": "fixture", "seed": 0})


@pytest.mark.parametrize("file", ["condensed-set-v3.safetensors", "npz-export-v2.npz", "dc-export-v2.pt"])
def test_a_set_with_a_training_of_its_own_opens_whole(file):
    small = CondensedSet.load(FIXTURES / file)
    assert_same(small.images, (torch.arange(32.0).view(2, 1, 4, 4) - 8) / 16)
    assert (small.soft_labels.tolist(), small.classes) == ([[0.75, 0.25, 0], [0, 0, 1]], ["=ant", "bee", "café"])
    training = Training(small)
    assert training.preprocess(torch.ones(1, 1, 4, 4)).flatten().tolist() == pytest.approx([6] * 16)  # a gain of 3
    assert training.settings.items() >= {"augment": "cutmix", "epochs": 7, "lr": 0.5, "schedule": "cosine"}.items()


def test_version_4_results_open_whole(run):
    (saved,) = json.loads((FIXTURES / "results-v4.json").read_text())["score"]
    status, out, _ = run(f"report '{FIXTURES / 'results-v4.json'}' --json -")
    assert (status, json.loads(out)["score"], saved["gain"]) == (0, [saved], -100)
    assert "whitening, own rate" in str(Score(**saved))


def test_a_version_1_method_state_opens_whole():
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 2))
    model[1].load_state_dict({"weight": (torch.arange(32.0).view(2, 16) % 5 - 2) / 4, "bias": torch.zeros(2)})
    method = Method.load(FIXTURES / "method-state-v1.safetensors", model)
    saved = safetensors.torch.load_file(FIXTURES / "method-state-v1.safetensors")
    assert_same({key: method.state_dict()[key] for key in saved}, saved)
    assert (method.seed, method.batches, method.options.size, method.options.lr) == (7, 3, 2, 0.1)
    assert method(torch.ones(1, 1, 4, 4))[0].tolist() == pytest.approx([-0.5061, -0.25], abs=1e-4)


def test_version_1_results_open_whole(run):
    results = json.loads((FIXTURES / "results-v1.json").read_text())
    assert (results["format"], results["version"]) == ("shiftplug.results", 1)
    assert "source" in str(Report(**results["evaluate"][0]))
    assert "random" in str(Score(**results["score"][0]))
    status, out, _ = run(f"report '{FIXTURES / 'results-v1.json'}' --json -")
    assert status == 0
    assert json.loads(out)["evaluate"][0].items() >= results["evaluate"][0].items()


@given(st.lists(st.text(), min_size=1, max_size=4), st.floats(-1e6, 1e6))
def test_any_set_comes_back_as_it_was(tmp_path_factory, classes, scale):
    path = tmp_path_factory.mktemp("sets") / "any name"
    small = CondensedSet(scale * torch.randn(len(classes), 3, 4, 2).transpose(2, 3), range(len(classes)), classes)
    small.save(path)
    loaded = CondensedSet.load(path)
    assert_same([loaded.images, loaded.labels], [small.images, small.labels])
    assert (loaded.classes, loaded.mean, loaded.std) == (classes, small.mean, small.std)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": "4"}, "version is 4, and this shiftplug reads up to 3"),
        ({"format": "pt"}, "other tensors"),
        ({"std": "[0]"}, "positive std"),
        ({"classes": "["}, "JSONDecodeError"),
    ],
)
def test_a_set_that_cannot_be_trusted_is_refused(change, cause, tmp_path):
    source = FIXTURES / "condensed-set-v1.safetensors"
    with safetensors.safe_open(source, "pt") as file:
        safetensors.torch.save_file(safetensors.torch.load_file(source), tmp_path / "x", file.metadata() | change)
    with pytest.raises(ShiftplugError, match=cause):
        CondensedSet.load(tmp_path / "x")


def test_a_full_disk_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "set").write_text("old")
    monkeypatch.setattr("os.fsync", full)
    with pytest.raises(ShiftplugError, match="No space left"):
        CondensedSet(torch.rand(1, 1, 2, 2), [0]).save(tmp_path / "set")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_version_1_frozen_file_opens_whole():
    model = load_model(str(FIXTURES / "frozen-v1.onnx"))
    assert (model.classes, model.preprocessing.size) == (["dark", "light"], (4, 4))
    assert model(torch.tensor([0.0, 1.0]).view(2, 1, 1, 1).expand(2, 1, 4, 4)).tolist() == [[0.5, -0.5], [-0.5, 0.5]]
