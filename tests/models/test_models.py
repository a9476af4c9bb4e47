import argparse
import socket
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
from PIL import Image
from torch import nn

import shiftplug
from shiftplug import ShiftplugError, load_model
from support import TESTS, Net, assert_same, batches, random_state

SPEC = f"{TESTS / 'support.py'}:Net"

SAVERS = {
    "plain": torch.save,
    "old format": lambda weights, path: torch.save(weights, path, _use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save_file,
    "wrapped": lambda weights, path: torch.save({"model": weights, "args": argparse.Namespace(lr=1)}, path),
    "parallel": lambda weights, path: torch.save({"state_dict": {f"module.{k}": v for k, v in weights.items()}}, path),
}


@pytest.mark.parametrize("saver", SAVERS)
@pytest.mark.parametrize("spec", [SPEC, "support:Net"])
def test_a_checkpoint_loads_however_it_was_saved(saver, spec, model, tmp_path):
    SAVERS[saver](model.state_dict(), tmp_path / "weights.any")
    before, (images,) = random_state(), batches(1)
    loaded = load_model(spec, checkpoint=tmp_path / "weights.any", mean=(0.1, 0.2, 0.3), std=0.5)
    assert random_state() == before
    assert not any(module.training for module in loaded.modules())
    assert_same(loaded(images), model((images - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / 0.5))


def test_a_checkpoint_with_pickled_code_is_never_run(tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    torch.save({"state_dict": Touch()}, tmp_path / "code.pt")
    with pytest.raises(ShiftplugError, match=r"code\.pt holds pickled objects"):
        load_model(SPEC, checkpoint=tmp_path / "code.pt")
    assert not (tmp_path / "ran").exists()


def cut(path):
    torch.save(Net().state_dict(), path)
    path.write_bytes(path.read_bytes()[:900])


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: None, "is not a file"),
        (lambda path: path.write_text("<!DOCTYPE html><html>"), "not a PyTorch or safetensors file"),
        (lambda path: path.touch(), "cut short"),
        (cut, "cut short"),
        (lambda path: torch.save([1, 2], path), "holds no state dict"),
        (lambda path: torch.save(Net(classes=5).state_dict(), path), r"size mismatch for 8\.weight"),
        (lambda path: torch.save(nn.Sequential(*list(Net())[:7]).state_dict(), path), r"it lacks 7\.weight"),
        (lambda path: torch.save(Net().state_dict() | {"x": torch.ones(1)}, path), "the model has no x"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name(write, cause, tmp_path):
    write(tmp_path / "bad.pt")
    with pytest.raises(ShiftplugError, match=rf"bad\.pt.*{cause}"):
        load_model(SPEC, checkpoint=tmp_path / "bad.pt")


@pytest.mark.parametrize(
    ("spec", "keywords", "cause"),
    [
        ("resnet50", {}, "timm:resnet50"),
        ("nets.py", {}, "nets.py:FACTORY"),
        ("missing.py:net", {}, "missing.py does not exist"),
        ("no_such_package:net", {}, "cannot import no_such_package"),
        ("support:resnet", {}, "has no 'resnet'; it defines Net"),
        ("support:snapshot", {}, "with no arguments failed"),
        ("support:toy_data", {}, "returned tuple"),
        ("timm:resnet19", {}, "timm has no model 'resnet19'"),
        (SPEC, {"std": 0}, "std must be above 0"),
        (SPEC, {"mean": (0.5, 0.5)}, "one for each of three channels"),
        (SPEC, {"mean": (124, 116, 104)}, "by 255"),
    ],
)
def test_a_bad_spec_is_refused(spec, keywords, cause):
    with pytest.raises(ShiftplugError, match=cause):
        load_model(spec, **keywords)


def test_a_model_file_may_import_its_neighbour(tmp_path):
    (tmp_path / "my_layers.py").write_text("from torch.nn import Flatten")
    (tmp_path / "my net.py").write_text("from my_layers import Flatten\ndef net(): return Flatten()")
    assert load_model(f"{tmp_path / 'my net.py'}:net")(torch.zeros(2, 1, 2, 2)).shape == (2, 4)


@pytest.mark.parametrize("wrap", [lambda x: (x, None), lambda x: SimpleNamespace(logits=x), lambda x: {"logits": x}])
def test_wrapped_outputs_become_plain_logits(wrap, model):
    class Wrapping(nn.Sequential):
        def forward(self, images):
            return wrap(super().forward(images))

    (images,) = batches(1)
    assert_same(shiftplug.adapt("source", Wrapping(model))(images), model(images).detach())


def test_a_fine_tuned_timm_model_sees_what_timms_own_pipeline_gives(tmp_path):
    network = timm.create_model("resnet10t.c3_in1k", num_classes=2).eval()
    torch.save(network.state_dict(), tmp_path / "tuned.pt")
    loaded = load_model("timm:resnet10t.c3_in1k", checkpoint=tmp_path / "tuned.pt")
    config = timm.data.resolve_model_data_config(network)
    assert (loaded.preprocessing.size, loaded.preprocessing.crop) == (config["input_size"][1:], config["crop_pct"])

    photo, fitting = (Image.effect_noise(size, 60).convert("RGB") for size in [(300, 200), loaded.preprocessing.size])
    for name, image in (("a", photo), ("b", fitting)):
        (tmp_path / name).mkdir()
        image.save(tmp_path / name / "0.png")
    images = shiftplug.load_data(tmp_path).with_preprocessing(loaded.preprocessing)
    expected = network(timm.data.create_transform(**config)(photo)[None])
    torch.testing.assert_close(loaded(images[0][0][None]), expected)
    assert (images[1][0][0] * 255).round().byte().numpy().tobytes() == fitting.convert("L").tobytes()  # not resized


def test_a_timm_download_that_cannot_be_made_is_tried_once(monkeypatch, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/weights"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("huggingface_hub.hf_hub_url", lambda *_: url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(timm, "create_model", lambda *_, **__: pytest.fail("timm would retry"))
        with pytest.raises(ShiftplugError, match=r"fetch its weights by hand.*give the file as the checkpoint"):
            load_model("timm:resnet18.a1_in1k")


def test_preprocess_gives_a_frame_as_evaluate_reads_it(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "a").mkdir()
    Image.effect_noise((30, 20), 60).save(file := tmp_path / "a/0.png", exif=exif)
    loaded = load_model(SPEC, size=(8, 6))
    expected = shiftplug.load_data(tmp_path).with_preprocessing(loaded.preprocessing)[0][0]
    assert expected.shape == (3, 8, 6)
    upright = np.rot90(np.asarray(Image.open(file)), -1)
    assert_same([loaded.preprocess(each) for each in (file, str(file), Image.open(file), upright)], [expected] * 4)
    with pytest.raises(ShiftplugError, match=r"cannot read the image .*missing\.png"):
        loaded.preprocess(tmp_path / "missing.png")
    with pytest.raises(ShiftplugError, match="HW or HWC bytes"):
        loaded.preprocess(torch.rand(3, 8, 8))
