import gc
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

from shiftplug._core.plugins.registry import registry
from shiftplug.cli._app import main
from shiftplug.toolkit import seeded
from support import Net, toy_data, toy_test

if "PYTEST_XDIST_WORKER" in os.environ:  # a core each, for the commands that a test starts too
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


def pytest_configure():
    """TorchScript knows operators by their ids, but torch frees one that gains an overload, as in FX quantisation.

    A layer's attribute that is later given the same id is then taken for that operator. So they are kept alive.
    """
    register, kept = torch.jit._builtins._register_builtin, []
    torch.jit._builtins._register_builtin = lambda operator, name: kept.append(operator) or register(operator, name)


def pytest_collection_finish():
    gc.freeze()  # each run of a sweep collects garbage, which would walk all of PyTorch's objects every time


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(autouse=True)
def _seeded():
    with seeded(0):
        yield


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """No test writes to the user's own cache."""
    folder = Path(tempfile.mkdtemp(dir=tmp_path_factory.getbasetemp()))  # `mktemp` would list all the earlier ones
    monkeypatch.setenv("SHIFTPLUG_CACHE", str(folder))
    return folder


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return torch.empty(0, device=request.param).device


@pytest.fixture
def model():
    return Net().eval()


@pytest.fixture
def npz(tmp_path):
    """A small training set of three classes, as a file."""
    images, labels = toy_data()
    np.savez(tmp_path / "toy.npz", images=images.numpy(), labels=labels.numpy(), classes=["ant", "bee", "cat"])
    return tmp_path / "toy.npz"


@pytest.fixture
def other_npz(tmp_path):
    """`other.npz`, beside `toy.npz`: images to test on."""
    images, labels = toy_test()
    np.savez(tmp_path / "other.npz", images=images.numpy(), labels=labels.numpy(), classes=["ant", "bee", "cat"])


@pytest.fixture
def run(npz, capsys, monkeypatch):
    """The command, in the folder of `toy.npz`. Gives its status, output and errors."""
    monkeypatch.chdir(npz.parent)

    def run(command):
        status = main(shlex.split(command))
        return status, *capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def reference():
    """Gives the path of a part of the reference data, or skips. CI sets SHIFTPLUG_REQUIRE_DATA, and fails."""

    def find(part):
        root = os.environ.get("SHIFTPLUG_TEST_DATA")
        if root and (path := Path(root).expanduser() / part).exists():
            return path
        stop = pytest.fail if os.environ.get("SHIFTPLUG_REQUIRE_DATA") else pytest.skip
        stop(f"needs {part} of the reference data in $SHIFTPLUG_TEST_DATA; see docs/results/data-sets.md")

    return find


@pytest.fixture
def browser():
    if (program := shutil.which("chromium")) is None:
        (pytest.fail if os.environ.get("SHIFTPLUG_REQUIRE_DATA") else pytest.skip)("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    offline = ["--disable-quic", "--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu", "--no-first-run", *offline])


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lays out a distribution as pip would, with one plugin module, and makes the registry look again."""

    def install(distribution, source, entry_point="plugin"):
        module = f"{distribution}_{tmp_path.name}".replace("-", "_")
        info = tmp_path / f"{distribution.replace('-', '_')}-1.0.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {distribution}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[shiftplug]\n{entry_point} = {module}\n")
        (tmp_path / f"{module}.py").write_text(f"import shiftplug\n{source}")
        monkeypatch.syspath_prepend(tmp_path)
        registry.cache_clear()

    yield install
    registry.cache_clear()


@pytest.fixture(scope="session")
def _example_site(tmp_path_factory):
    source = shutil.copytree(Path(__file__).parents[1] / "examples/plugin", tmp_path_factory.mktemp("example") / "src")
    flags = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", source.with_name("site")]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, source], check=True)
    return source.with_name("site")


@pytest.fixture
def example(_example_site, install, monkeypatch):
    """The example plugin as pip installs it, beside a plugin that is broken."""
    monkeypatch.syspath_prepend(_example_site)
    install("broken", "raise ImportError('no such thing')")


@pytest.fixture
def here(tmp_path, monkeypatch):
    """Work in a folder of the test's own."""
    monkeypatch.chdir(tmp_path)
