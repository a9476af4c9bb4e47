"""A method's state goes to a file, and continues from it."""

import json
import subprocess
import sys

import pytest
import safetensors.torch
import torch

import plugin_vdp
from shiftplug import Method, ShiftplugError, adapt, load_model
from shiftplug._core.plugins.registry import registry
from support import TESTS, Net, assert_same, batches, briefly, snapshot

NAMES = [entry.name for entry in registry().entries if entry.kind == "method"]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("played", [0, 3])
def test_it_continues_identically_and_resets_to_the_source(name, played, model, device, tmp_path):
    stream, first = batches(5, device=device), adapt(name, model, seed=4, **briefly(name)).to(device)
    logits = [first(images) for images in stream[:played]]
    first.save(tmp_path / "state")
    second = Method.load(tmp_path / "state", model).to(device)
    logits += [first(images) for images in stream[played:]]
    assert_same([second(images) for images in stream[played:]], logits[played:])
    assert_same(snapshot(second), snapshot(first))
    second.reset()
    assert_same(second(stream[0]), logits[0])


@pytest.mark.slow
def test_it_continues_in_another_process(tmp_path):
    model, stream = load_model("support:Net"), batches(4)
    expected = {}
    for name in NAMES:
        method = adapt(name, model, **({"threshold": 0, "lr": 0.1} if name == "vdp" else {}))
        for images in stream[:2]:
            method(images)
        method.save(tmp_path / name)
        expected[name] = torch.cat([method(images) for images in stream[2:]])
    program = f"""
import safetensors.torch, shiftplug, support, torch
model = shiftplug.load_model("support:Net")
methods = {{name: shiftplug.Method.load({str(tmp_path)!r} + "/" + name, model) for name in {NAMES}}}
logits = {{name: torch.cat([method(x) for x in support.batches(4)[2:]]) for name, method in methods.items()}}
safetensors.torch.save_file(logits, {str(tmp_path / "logits")!r})
"""
    subprocess.run([sys.executable, "-c", program], cwd=TESTS, check=True)
    assert_same(safetensors.torch.load_file(tmp_path / "logits"), expected)


def test_a_frozen_backbone_is_left_out_and_options_can_be_replaced(model, tmp_path):
    method = plugin_vdp.VDP(model, size=2)
    method(batches(1)[0])
    method.save(tmp_path / "state")
    assert not any(key.startswith("model.") for key in safetensors.torch.load_file(tmp_path / "state"))
    for loader in (Method, plugin_vdp.VDP):
        loaded = loader.load(tmp_path / "state", model, lr=0.25)
        assert (loaded.optimizer.param_groups[0]["lr"], loaded.options.size, loaded.batches) == (0.25, 2, 1)


def test_a_state_that_does_not_belong_is_refused(tmp_path):
    model = load_model("support:Net")
    method = adapt("vdp", model)
    method(batches(1)[0])
    method.save(tmp_path / "state")
    for other, options, cause in [
        (Net(classes=4), {}, "learned on other weights"),
        (load_model("support:Net", mean=0.5), {}, "learned with the mean"),
        (model, {"size": 3}, "size mismatch"),
    ]:
        with pytest.raises(ShiftplugError, match=cause):
            Method.load(tmp_path / "state", other, **options)


def test_the_command_continues_where_it_stopped(run):
    command = "evaluate --model support:Net --data toy.npz --batch-size 5 --method tent"
    run(f"{command} -o lr=0.1 --save-state halves")
    _, out, _ = run(f"{command} --load-state halves --save-state halves --json -")
    run(f"{command} -o lr=0.1 --protocol recurring --rounds 2 --save-state whole")
    assert_same(safetensors.torch.load_file("halves"), safetensors.torch.load_file("whole"))
    assert json.loads(out)["evaluate"][0]["provenance"]["protocol"]["earlier_batches"] == 4
    assert "which --method does not name" in run(f"{command} --method vdp --load-state halves")[2]
    assert "would forget" in run(f"{command} --protocol reset --load-state halves")[2]
