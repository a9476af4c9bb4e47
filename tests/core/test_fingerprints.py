"""The hashes that caches are keyed by, and records without absolute paths."""

import shutil
from pathlib import Path

import pytest
import torch

import shiftplug
from shiftplug._core.fingerprints import code_fingerprint, content_fingerprint
from shiftplug._core.paths import without_folders, without_paths
from shiftplug._core.plugins.registry import registry

PLUGIN = """
@shiftplug.hookimpl
def register_methods(register):
    register("mine", "fp_method:Mine")
"""


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def changes(digest, file):
    before = digest()
    write({file: Path(file).read_text() + "\n# edited\n"})
    return digest() != before


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_plugin_is_its_whole_distribution_and_what_that_imports(install, monkeypatch, tmp_path):
    own = {
        "fp_method.py": "def step():\n    from fp_space.inner import rate",
        "fp_space/inner.py": "import importlib\nimportlib.import_module('fp_late')",
        "fp_late.py": "",
        "fp_editable/rates.yaml": "",  # only top_level.txt tells of this one
        "fp_editable/__init__.py": "",
        "fp_listed/table.json": "",  # and only RECORD of this one
        "src/fp_on_path.py": "",  # and only a .pth file of this one
    }
    write(own | {"fp_unrelated.py": ""})
    install("mine", PLUGIN)
    write({"mine-1.0.dist-info/top_level.txt": "fp_editable", "mine.pth": str(tmp_path / "src")})
    write({"mine-1.0.dist-info/RECORD": "fp_listed/table.json,,\nmine.pth,,"})
    monkeypatch.syspath_prepend(tmp_path / "src")
    entry = registry().select("method", "mine")
    assert [file for file in [*own, "fp_unrelated.py"] if changes(lambda: code_fingerprint(entry), file)] == [*own]


def test_a_model_is_its_file_and_the_modules_that_it_imports_wherever_they_lie(tmp_path):
    own = {
        "a/nets.py": "import torch\ndef build(): return torch.nn.Flatten()\ndef later(): import fp_parts.head",
        "a/fp_parts/__init__.py": "",
        "a/fp_parts/head.py": "from . import neck",
        "a/fp_parts/neck.py": "from fp_common import *",
        "a/fp_common.py": "",
    }
    write(own | {"a/train.py": ""})
    model = shiftplug.load_model("a/nets.py:build")
    assert [file for file in [*own, "a/train.py"] if changes(lambda: code_fingerprint(model), file)] == [*own]
    shutil.copytree("a", "b")
    assert code_fingerprint(shiftplug.load_model(f"{tmp_path}/b/nets.py:build")) == code_fingerprint(model)


@pytest.mark.parametrize("value", ["clean", Path("clean"), "hf:clean", "timm:x,clean/cat/1.png", ["clean"]])
def test_an_option_is_the_content_of_what_it_names(value, tmp_path):
    write({"clean/cat/1.png": "", "clean/.DS_Store": ""})
    Path("clean/cat/up").symlink_to(tmp_path / "clean")
    assert changes(lambda: content_fingerprint({"calibrate": value}), "clean/cat/1.png")
    assert not changes(lambda: content_fingerprint({"calibrate": value}), "clean/.DS_Store")


def test_other_values_stay_and_tensors_count_in_full():
    plain = {"lr": 0.1, "name": "adam", "empty": "", "home": "~nobody-at-all", "long": "x" * 5000, "none": None}
    assert content_fingerprint(plain) == plain
    zeros = torch.zeros(5000)
    assert content_fingerprint(zeros) != content_fingerprint(zeros.index_fill(0, torch.tensor([2500]), 1))


def test_a_record_loses_its_paths_and_keeps_its_names():
    record = {"model": {"spec": "/a/nets.py:build"}, "all": [Path("/a/b"), "timm:x,hf:/a/m"], "classes": ["/m/01g317"]}
    short = {"model": {"spec": "nets.py:build"}, "all": ["b", "timm:x,hf:m"], "classes": ["/m/01g317"]}
    assert without_paths(record) == short
    assert without_paths({"calibrate": torch.rand(1, 1, 2, 2)}) == {"calibrate": "Tensor"}
    message = r"no '/home/ann/my data/1.png' or C:\Users\ann\2.png; 1/2 and/or https://a.org/b/c"
    assert without_folders(message) == "no '1.png' or 2.png; 1/2 and/or https://a.org/b/c"
