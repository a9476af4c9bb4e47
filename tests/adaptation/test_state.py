"""A method's state goes to a file, and continues from it."""

import json
import subprocess
import sys
from itertools import count, product

import pytest
import safetensors.torch
import torch
from torch import nn

import plugin_vdp
from shiftplug import Method, ShiftplugError, adapt, load_model
from shiftplug._adaptation.contract_stream import MODELS
from shiftplug._adaptation.method import served_tasks
from shiftplug._core.plugins.registry import registry
from shiftplug._data.preprocessing import Preprocessing
from shiftplug.toolkit import seeded
from support import BUILT_IN, TESTS, Net, assert_same, batches, briefly, scenes, snapshot, taught, write_folder

NAMES = BUILT_IN
WITHOUT_A_MEMORY = [name for name in NAMES if name not in ("rotta", "vdp-plus")]  # of frames, which no file holds


@pytest.mark.parametrize(
    ("name", "seen"), [*product(["eata", "rotta", "vdp-plus"], [0]), *product(WITHOUT_A_MEMORY, [3])]
)
def test_it_continues_identically_and_resets_to_the_source(name, seen, model, device, tmp_path):
    stream = batches(5, device=device)
    first = taught(adapt(name, model, seed=4, **briefly(name)), stream[0]).to(device)
    logits = [first(images) for images in stream[:seen]]
    first.save(tmp_path / "state")
    second = Method.load(tmp_path / "state", model).to(device)
    logits += [first(images) for images in stream[seen:]]
    assert_same([second(images) for images in stream[seen:]], logits[seen:])
    assert_same(snapshot(second), snapshot(first))
    second.reset()
    assert_same(second(stream[0]), logits[0])


def test_it_continues_in_another_process(tmp_path):
    model, stream = load_model("support:Net"), batches(4)
    expected = {}
    for name in WITHOUT_A_MEMORY:
        method = taught(adapt(name, model, **({"threshold": 0, "lr": 0.1} if name == "vdp" else {})), stream[0])
        for images in stream[:2]:
            method(images)
        method.save(tmp_path / name)
        expected[name] = torch.cat([method(images) for images in stream[2:]])
    program = f"""
import safetensors.torch, shiftplug, support, torch
model = shiftplug.load_model("support:Net")
methods = {{name: shiftplug.Method.load({str(tmp_path)!r} + "/" + name, model) for name in {WITHOUT_A_MEMORY}}}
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


@pytest.mark.parametrize("name", ["rotta", "vdp-plus"])
def test_a_state_holds_no_frame_at_any_time(name, tmp_path):
    """Each frame has a marked pixel. A thumbnail would lose that, so those are looked for by name."""
    marker, file = torch.tensor(0.123456), tmp_path / "state"
    for task in served_tasks(registry().select("method", name).load()):
        method = adapt(name, MODELS[task](3), **briefly(name))
        for images in scenes(60 if task == "classification" else 10)[0].chunk(10):
            images[..., 8, 8] = marker
            method(images)
            method.save(file)
            saved = safetensors.torch.load_file(file)
            assert not [key for key, tensor in saved.items() if (tensor == marker).any()]
            assert not [key for key, tensor in saved.items() if "thumbnail" in key and tensor.numel()]
        assert len(Method.load(file, MODELS[task](3))(images)) == len(images)


def test_rotta_keeps_its_teacher_and_fills_its_memory_again(model, tmp_path):
    method, stream = adapt("rotta", model, memory=8, update_every=8), batches(5)
    for images in stream[:3]:
        method(images)
    method.save(tmp_path / "state")
    loaded = Method.load(tmp_path / "state", model)
    assert_same(loaded(stream[3]), method.predict(stream[3]))
    assert_same(snapshot(loaded.teacher), snapshot(method.teacher))
    loaded(stream[4])
    assert not loaded.predict(stream[4]).equal(method.predict(stream[4]))


@pytest.mark.parametrize("name", ["eata", "vdp-plus"])
@pytest.mark.parametrize("seen", [0, 1])
def test_a_state_holds_neither_the_images_of_calibrate_nor_their_path(name, seen, model, tmp_path):
    folder = write_folder(tmp_path, (255 * batches(1)[0]).byte(), [0] * 6, ["clean"]) / "clean"
    for clean in (torch.full((4, 3, 12, 12), 0.1234), folder, str(folder)):
        method = adapt(name, model, calibrate=clean)
        for images in batches(seen):
            method(images)
        method.save(tmp_path / "state")
        assert not any(text.encode() in (tmp_path / "state").read_bytes() for text in ("0.1234", str(tmp_path)))
        loaded = Method.load(tmp_path / "state", model)
        if name == "vdp-plus":  # it learns from frames, which the file leaves out
            loaded.reset(), method.reset()
        assert_same(loaded.predict(batches(2)[1]), method.predict(batches(2)[1]))


@pytest.mark.parametrize(("name", "constant"), [("eata", "fisher"), ("vdp-plus", "reference")])
@pytest.mark.parametrize("pooled", [False, True])
def test_calibrate_is_brought_to_the_size_of_the_stream(name, constant, pooled, tmp_path):
    with seeded(0):
        pooling = nn.AdaptiveAvgPool2d(10) if pooled else nn.Identity()
        plain = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), pooling, nn.Flatten(), nn.Linear(400, 2)).eval()
    clean, (images,) = scenes(8, side=24)[0], batches(1)
    method, expected = (
        adapt(name, plain, calibrate=each) for each in (clean, Preprocessing(size=(12, 12)).resize(clean))
    )
    if not pooled:
        with pytest.raises(ShiftplugError, match="adapt on a batch, then save"):
            method.save(tmp_path / "state")
    assert_same(method(images), expected(images))
    method.reset()
    method.save(tmp_path / "state")
    assert_same(Method.load(tmp_path / "state", plain).get_buffer(constant), expected.get_buffer(constant))


def test_a_result_says_what_differs_from_the_published_method_also_after_a_load(model, tmp_path):
    method = adapt("eata", model, lr=1e-3, entropy_margin=0.5)
    method(batches(1)[0])
    method.save(tmp_path / "state")
    assert (method.provenance["nondefault"], method.provenance["variant"]) == (
        {"entropy_margin": 0.5},
        "without calibrate",
    )
    assert Method.load(tmp_path / "state", model, lr=0.5).provenance["nondefault"] == {"entropy_margin": 0.5, "lr": 0.5}


def test_a_constant_is_loaded_and_not_measured_again(model, tmp_path):
    calls = count(1)

    class Calibrated(Method):
        def __init__(self, model, *, seed=0):
            super().__init__(model, seed=seed)
            self.register_constant("level", lambda: torch.tensor(next(calls)))

    Calibrated(model).save(tmp_path / "state")
    assert Calibrated.load(tmp_path / "state", model).level == 1
    assert Calibrated(model).level == 2
