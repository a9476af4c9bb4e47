import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import shiftplug
from support import METHODS, assert_same, drifting, evaluated, host, snippets, taught, watched

ours = host("robustbench")
robustbench = sys.modules["robustbench"]

pytestmark = pytest.mark.filterwarnings("ignore:.*not the size of the official")


@pytest.fixture
def data(tmp_path, monkeypatch):
    """Two corruptions in the official layout, under ./data."""
    monkeypatch.chdir(tmp_path)
    (model, domains), folder = drifting(), tmp_path / "data/CIFAR-10-C"
    folder.mkdir(parents=True)
    images, labels = domains["noisy"]
    np.save(folder / "labels.npy", labels.byte().repeat(2000).numpy())
    for name, scale in (("fog", 200), ("snow", 255)):
        np.save(folder / f"{name}.npy", (images * scale).byte().permute(0, 2, 3, 1).repeat(2000, 1, 1, 1).numpy())
    return model


def test_one_import_makes_robustbench_importable():
    code = "import shiftplug.hosts.robustbench; from robustbench.eval import benchmark; import robustbench.loaders"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("name", METHODS)
def test_clean_accuracy_gives_the_error_of_evaluate(name, example):
    model, domains = drifting()
    method = taught(shiftplug.adapt(name, model), domains["dim"][0])
    report, expected = evaluated(name, model, domains)
    logits = watched(method)
    errors = {key: 100 - 100 * robustbench.utils.clean_accuracy(method, *pair, 8) for key, pair in domains.items()}
    assert errors == pytest.approx(report.errors)
    assert_same(logits, expected)


def test_benchmark_is_the_continual_loop_on_robustbenchs_own_loader(data):
    looped, method = shiftplug.adapt("tent", data, lr=0.1), shiftplug.adapt("tent", data, lr=0.1)
    method(torch.rand(4, 3, 16, 16))
    expected, logits, errors = watched(looped), watched(method), {}
    for name in ("snow", "fog"):
        x, y = robustbench.data.load_cifar10c(20, 3, "./data", False, [name])
        errors[name] = 100 - 100 * robustbench.utils.clean_accuracy(looped, x, y, 8)
    dataset = robustbench.model_zoo.enums.BenchmarkDataset.cifar_10
    report = ours.benchmark(method, 20, dataset, batch_size=8, severity=3, corruptions=["snow", "fog"])
    assert (report.errors, report.provenance["protocol"]["name"]) == (pytest.approx(errors), "continual")
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    assert ours.benchmark(data, 8, corruptions=["fog"]).method == "source"
    with pytest.raises(ValueError, match="datasets: cifar10, cifar100, imagenet"):
        ours.benchmark(data, dataset="mnist")


def test_the_manuals_snippet(data):
    x, y = robustbench.data.load_cifar10c(20, 5, "./data", False, ["fog"])
    exec(*snippets("hosts.md", "RobustBench"), scope := {"model": data, "x": x, "y": y})
    assert 0 <= scope["accuracy"] <= 1
    assert scope["report"].images == {"snow": 1000, "fog": 1000}


def test_the_lines_for_tents_script(model):
    scope = {"base_model": model, "cfg": SimpleNamespace(RNG_SEED=1, MODEL=SimpleNamespace(ADAPTATION="vdp"))}
    exec(*snippets("hosts.md", "Tent's and CoTTA's scripts"), scope)
    assert (scope["model"].provenance["method"], scope["model"].seed) == ("vdp", 1)
