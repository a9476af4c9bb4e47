"""`shiftplug freeze`, and its files in a process that has no shiftplug."""

import json
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import quantization
from torch import nn

import shiftplug
from plugin_vdp._plus.prompt import STEPS
from settled import ONE_LINE, PARTS, Settled
from shiftplug._adaptation.contract_stream import classifier, scenes
from shiftplug._adaptation.freezing import job
from shiftplug._adaptation.freezing.job import write_frozen
from support import ROOT, Net, batches, write_folder
from videos import write_video

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

SERVER = """
import sys, numpy as np
sys.modules.update(shiftplug=None, plugin_vdp=None)
images = np.load("images.npy")
for file in sys.argv[1:]:
    if file.endswith(".onnx"):
        import onnxruntime
        session = onnxruntime.InferenceSession(file)
        run = lambda batch: session.run(None, {"images": batch})[0]
    else:
        import torch
        program = torch.export.load(file).module()
        run = lambda batch: program(torch.from_numpy(batch)).detach().numpy()
    np.save(file, np.stack([run(images), np.concatenate([run(image[None]) for image in images])]))
"""


def assert_served(expected, images, atol=1e-3):
    """`expected` has each file's outputs. They are asked for in one batch, and one by one."""
    np.save("images.npy", images.numpy())
    subprocess.run([sys.executable, "-c", SERVER, *expected], check=True)
    for file, outputs in expected.items():
        torch.testing.assert_close(
            torch.tensor(np.load(f"{file}.npy")), outputs.expand(2, *outputs.shape), rtol=0, atol=atol
        )


def succeeds(run, command):
    status, out, errors = run(f"freeze {command}")
    assert status == 0, errors
    return out, errors


def model_file(channels=3):
    Path("nets.py").write_text(
        f"from shiftplug._adaptation.contract_stream import classifier\nbuild = lambda: classifier({channels})"
    )
    return shiftplug.load_model("nets.py:build")


def conditions(shape, count=16):
    """Day, night and noise; and a batch with two of each, and two that are like none."""
    generator = torch.Generator().manual_seed(0)
    day, night, noisy, other = scenes(4 * count, shape, generator)[0].clamp(0, 1).chunk(4)
    night, noisy = 0.1 * night, (noisy + 0.2 * torch.randn(noisy.shape, generator=generator)).clamp(0, 1)
    return day, night, noisy, torch.cat([day[:2], night[:2], noisy[:2], (other[:2] > 0.5).float()])


@pytest.mark.parametrize("name", ["tent", pytest.param("norm", marks=pytest.mark.slow)])
def test_norm_and_tent_are_served_with_their_metadata(name, run):
    Path("classes.txt").write_text("ant\nbee\ncat")
    model, (*stream, images), expected = shiftplug.load_model("support:Net", mean=0.4, std=0.3), batches(3), {}
    for file in ("frozen.onnx", "frozen.pt2"):
        method = shiftplug.adapt(name, model)
        for batch in stream:
            method(batch)
        method.save("state")
        out, errors = succeeds(run, f"state --model support:Net --mean .4 --std .3 --classes classes.txt --out {file}")
        assert (len(errors.splitlines()), "images (N, 3, 12, 12)" in out, "logits (N, 3)" in out) == (1, True, True)
        assert str(ROOT).encode() not in Path(file).read_bytes()
        expected[file] = method.freeze()(images)
    assert sorted(path.name for path in Path().glob("*frozen*") if "lock" not in path.name) == [
        "frozen.onnx",
        "frozen.pt2",
    ]
    assert_served(expected, images)

    session, extra = onnxruntime.InferenceSession("frozen.onnx"), {"shiftplug.json": ""}
    ends = [(each.name, each.shape) for each in (*session.get_inputs(), *session.get_outputs())]
    assert ends == [("images", ["batch", 3, 12, 12]), ("logits", ["batch", 3])]
    torch.export.load("frozen.pt2", extra_files=extra)
    texts, fields = session.get_modelmeta().custom_metadata_map, json.loads(extra["shiftplug.json"])
    assert (texts["format"], texts["version"], texts["method"]) == ("shiftplug.frozen", "1", name)
    assert json.loads(texts["classes"]) == fields["classes"] == ["ant", "bee", "cat"]
    assert json.loads(texts["preprocessing"])["size"] == fields["preprocessing"]["size"] == [12, 12]


def write(method, file, **choices):
    return write_frozen(
        method, Path(file), **{"size": None, "data": None, "domain": None, "prompt_only": False} | choices, note=print
    )


def serves_routed(shape, night_parts, noise_parts, files):
    day, night, noisy, images = conditions(shape)
    model = model_file(shape[0])
    method = Settled(model, [(day, ()), (night, night_parts), (noisy, noise_parts)])
    for file in files:
        write(method, file)
    expected = method.freeze()(images)
    assert ((expected - model(images)).abs().amax(1) > 0.01).tolist() == [False] * 2 + [True] * 4 + [False] * 2
    assert_served(dict.fromkeys(files, expected), images)


@pytest.mark.usefixtures("run")
def test_a_routed_vdp_plus_is_served():
    serves_routed((3, 9, 14), {"exposure", "statistics"}, {"pattern"}, ["plus.onnx"])


@pytest.mark.usefixtures("run")
@pytest.mark.parametrize("file", ["a.onnx", pytest.param("a.pt2", marks=pytest.mark.slow)])
def test_refits_are_served_beside_statistics(file):
    serves_routed((3, 9, 14), {"refit", "statistics"}, {"refit", "wiener"}, [file])


@pytest.mark.usefixtures("run")
@pytest.mark.parametrize("file", ["x.pt2", "x.onnx"])
def test_each_refit_is_checked_without_data(file, monkeypatch):
    """The file lacks a refit, which no generic image reaches."""
    day, *_ = conditions((3, 9, 14))
    method = Settled(model_file(), [(day, ()), (0.8 + 0.05 * day, {"refit"})])
    monkeypatch.setattr("plugin_vdp._plus.frozen._ConvolutionsByRoute", lambda *_: nullcontext())
    with pytest.raises(shiftplug.ShiftplugError, match="outputs differ"):
        write(method, file)


@pytest.mark.usefixtures("run")
@pytest.mark.parametrize("file", ["a.onnx", pytest.param("a.pt2", marks=pytest.mark.slow)])
@pytest.mark.filterwarnings("ignore:every condition")
def test_each_one_line_filter_can_be_a_branch_of_a_file(file):
    day, *_ = conditions((3, 9, 14))
    domains = [(day * 0.6**index, {name}) for index, name in enumerate(ONE_LINE)]
    assert write(Settled(model_file(), domains), file, prompt_only=True).difference < 1e-4


@pytest.mark.slow
@pytest.mark.usefixtures("run")
@pytest.mark.parametrize(("shape", "name"), [((1, 7, 9), "levels"), ((3, 75, 520), "clahe")], ids=str)
def test_every_part_is_served_routed_at_any_size(shape, name):
    night, noise = {"pattern", "exposure", "theta", "statistics"}, {*PARTS} - {*ONE_LINE} | {name}
    serves_routed(shape, night, noise, ["plus.onnx", "plus.pt2"])


@pytest.mark.usefixtures("run")
def test_the_filter_of_one_domain_with_every_part_is_served():
    *_, noisy, images = conditions((1, 11, 16))
    method = Settled(model_file(1), [(noisy, PARTS)])
    assert write(method, "filter.onnx", domain=1, prompt_only=True).outputs == {"prompted": (1, 11, 16)}
    assert_served({"filter.onnx": method.corrections[1].prompt(images)}, images)


@pytest.mark.usefixtures("run")
@pytest.mark.parametrize("file", ["x.pt2", "x.onnx"])
def test_each_prompt_is_checked_without_data(file, monkeypatch):
    """The file is wrong in one prompt alone, which no generic image reaches."""
    day, *_ = conditions((3, 9, 14))
    method = Settled(model_file(), [(day, ()), (0.8 + 0.05 * day, {"levels"})])
    monkeypatch.setitem(STEPS, "levels", (lambda x: x * (0.5 if torch.compiler.is_compiling() else 0.7), ""))
    with pytest.raises(shiftplug.ShiftplugError, match="outputs differ"):
        write(method, file)
    monkeypatch.setattr(job, "forced_routes", lambda module: [])
    write(method, file)


def test_the_check_of_prompted_images_lets_one_value_in_a_thousand_differ():
    images, other = torch.zeros(2, 1, 40, 40), torch.zeros(2, 1, 40, 40)
    other[1, 0, 0, 0] = 1
    assert job.image_difference(lambda batch: other[: len(batch)], nn.Identity(), images) == 0
    other[1, 0, 0, 1] = 0.5
    with pytest.raises(shiftplug.ShiftplugError, match=r"by 0\.5"):
        job.image_difference(lambda batch: other[: len(batch)], nn.Identity(), images)


def test_data_may_be_a_video_or_frames_of_any_size_and_the_file_holds_no_path(run, tmp_path):
    model_file()
    Path("clips").mkdir()
    frames = (255 * scenes(20, (3, 32, 48), torch.Generator().manual_seed(0))[0].clamp(0, 1)).byte()
    write_video(Path("clips/camera.mp4"), frames / 255)
    write_folder(Path(), frames, [0] * 20, ["frames"])
    method = shiftplug.adapt(
        "eata", shiftplug.load_model(spec := f"{tmp_path}/nets.py:build"), calibrate=tmp_path / "frames"
    )
    method(batches(1)[0])
    method.save("state")
    for data in ("clips/camera.mp4", "clips", "frames"):
        succeeds(run, f"state --model '{spec}' --data {data} --out x.pt2 --overwrite")
    assert all(str(tmp_path).encode() not in Path(file).read_bytes() for file in ("state", "x.pt2"))
    drawn = shiftplug.toolkit.sample_images("clips", nn.Identity(), 6)
    assert (drawn.shape, len(drawn.unique(dim=0))) == ((6, 3, 32, 48), 6)


class Bytes(nn.Module):
    """As a phone's model is: NHWC bytes in, and probabilities out."""

    def __init__(self):
        super().__init__()
        self.network = classifier(3)

    def forward(self, pixels):
        return self.network(pixels.permute(0, 3, 1, 2).float() / 255).softmax(1)


def export(model, example, file, *, free=True, opset=13):
    axes = {"x": {0: "n"}} if free else None
    torch.onnx.export(
        model.eval(), (example,), file, input_names=["x"], dynamic_axes=axes, opset_version=opset, dynamo=False
    )


@pytest.mark.parametrize("kind", ["int8", "bytes, one at a time", "new"])
def test_the_prompt_is_joined_to_an_onnx_model(kind, run, monkeypatch):
    day, night, _, images = conditions((3, 12, 12))
    flags, scale = "--mean .1 --std .9", {"mean": 0.1, "std": 0.9}
    if kind == "int8":
        export(classifier(3), day, "float.onnx")
        samples = iter([{"x": day.numpy()}])
        reader = type("Reader", (), {"get_next": lambda _: next(samples, None)})()
        quantization.quantize_static("float.onnx", "model.onnx", reader)
    elif kind == "new":
        export(classifier(3), day, "model.onnx", opset=20)
    else:
        flags, scale = "", {}
        export(Bytes(), torch.zeros(1, 12, 12, 3, dtype=torch.uint8), "model.onnx", free=False, opset=11)
    model = shiftplug.load_model("model.onnx", **scale)
    method = shiftplug.adapt("source", model)
    monkeypatch.setattr(type(method), "build_frozen", lambda self: nn.Sequential(nn.Hardtanh(0.3, 1), self.model))
    method(night)
    method.save("state")
    out, _ = succeeds(run, f"state --model model.onnx {flags} --out joined.onnx")
    assert "write an .onnx, or use --prompt-only" in run(f"freeze state --model model.onnx {flags} --out x.pt2")[2]
    assert ("probabilities" in out) == kind.startswith("bytes")
    onnx.checker.check_model("joined.onnx")
    assert_served({"joined.onnx": model(images.clamp(min=0.3))}, images, atol=1e-3)


@pytest.mark.filterwarnings("ignore:.*can run code")
@pytest.mark.parametrize("file", ["frozen.pt2", "frozen.onnx"])
def test_an_exported_program_is_frozen_and_torchscript_is_refused(file, run):
    *_, images = conditions((3, 12, 12))
    free = ({0: torch.export.Dim("n")},)
    torch.export.save(torch.export.export(classifier(3), (images,), dynamic_shapes=free), "model.pt2")
    torch.jit.trace(classifier(3), images).save("model.pt")
    for name in ("model.pt2", "model.pt"):
        shiftplug.adapt("source", shiftplug.load_model(name)).save(f"{name}.state")
    succeeds(run, f"model.pt2.state --model model.pt2 --out {file}")
    with torch.no_grad():
        torch.testing.assert_close(shiftplug.load_model(file)(images), classifier(3)(images), rtol=0, atol=1e-3)
    assert "give it as ONNX, or use --prompt-only" in run(f"freeze model.pt.state --model model.pt --out x{file}")[2]


class Noisy(Net):
    def forward(self, images):
        return super().forward(images) + torch.rand_like(images[:, :, 0, 0])


class Choosy(Net):
    def forward(self, images):
        return super().forward(images if images.mean() > 0.5 else 1 - images)


@pytest.mark.parametrize(("model", "cause"), [("Noisy", "outputs differ"), ("Choosy", "cannot be exported as .pt2")])
def test_a_file_that_fails_replaces_nothing(model, cause, run):
    shiftplug.adapt("source", shiftplug.load_model(f"{__name__}:{model}")).save("state")
    Path("old.pt2").write_text("kept")
    status, out, errors = run(f"freeze state --model {__name__}:{model} --size 8 --out old.pt2 --overwrite")
    assert (status, out, len(errors.splitlines()), Path("old.pt2").read_text()) == (1, "", 3, "kept")
    assert cause in errors


def test_bad_input_is_refused_in_one_line_before_the_export(run):
    day, night, *_ = conditions((3, 12, 12))
    method = shiftplug.adapt("vdp-plus", model := model_file(), steps=0)
    method(day), method(night)
    method.save("plus")
    shiftplug.adapt("norm", model).save("fresh")
    export(classifier(3), day[:4], "four.onnx", free=False)
    shiftplug.adapt("source", shiftplug.load_model("four.onnx")).save("of-four")
    for command, cause in [
        ("plus --out x.pt", "end in .onnx or .pt2"),
        ("absent --out x.onnx", "cannot read absent"),
        ("plus --out x.onnx --mean 0.5", "learned with the mean"),
        ("plus --out x.onnx --domain 99", "choose one of 1, 2"),
        ("plus --out x.onnx --data absent.mp4", "does not exist"),
        ("fresh --out x.onnx", "give --size"),
        ("fresh --out x.onnx --prompt-only", "norm has no prompt"),
        ("of-four --model four.onnx --out x.onnx", "batches of exactly 4"),
        ("of-four --model four.onnx --out four.onnx", "already an input"),
    ]:
        status, _, errors = run(f"freeze --model nets.py:build {command}")
        assert (status, len(errors.splitlines()), cause in errors) == (1, 1, True), errors
    assert "learned on images of 3 x 12 x 12" in run("freeze plus --model nets.py:build --out x.onnx --size 16")[2]
    assert not Path("x.onnx").exists()
