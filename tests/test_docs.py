import re
from pathlib import Path

import torch

import shiftplug
from support import batches, toy_data

DOCS = Path(__file__).parents[1] / "docs"


def test_the_plugin_in_the_manual_works(install, tmp_path, model):
    plugin, work = re.findall(r"```python\n(.*?)```", (DOCS / "plugins.md").read_text(), re.DOTALL)
    (tmp_path / "my_package").mkdir()
    (tmp_path / "my_package/work.py").write_text(work)
    install("mine", plugin)

    method, (images,) = shiftplug.adapt("tint", model, lr="0.1"), batches(1)
    first, second = method(images), method(images)
    method.reset()
    assert torch.equal(method(images), first)
    assert not torch.equal(first, second)
    assert shiftplug.provide("means", toy_data(), ipc=2).labels.tolist() == [0, 0, 1, 1, 2, 2]
