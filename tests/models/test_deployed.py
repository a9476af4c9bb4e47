"""Quantised, scripted and exported models, in memory and in files."""

import copy

import pytest
import safetensors.torch
import torch
from deployed_models import FORMS, IMAGES, deployed, export, network
from torch import nn
from torch.testing import assert_close

from shiftplug import Method, ShiftplugError, adapt, load_model

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|can run code)")


@pytest.mark.parametrize("form", FORMS)
def test_source_keeps_the_contract(form, tmp_path):
    model = deployed(form, network(0, nn.Softmax(1)))
    expected = model(IMAGES).detach()
    method = adapt("source", model).to("cpu").eval()
    assert method.model.opaque
    with torch.inference_mode():
        assert_close(method(IMAGES), expected, atol=0.01, rtol=0)
    assert method.model.output_form.ending == "softmax"
    assert method(IMAGES[:1]).shape == (1, 3)
    method.save(tmp_path / "state")
    method.reset()
    for other in (method, copy.deepcopy(method), Method.load(tmp_path / "state", model)):
        assert_close(other(IMAGES), expected, atol=0.01, rtol=0)
    assert_close(method.bfloat16()(IMAGES).float(), expected, atol=0.03, rtol=0)
    assert_close(model(IMAGES), expected)

    changed = network(0, nn.Softmax(1))
    changed[4].weight.data = changed[4].weight.data.flip(1)
    with pytest.raises(ShiftplugError, match="other weights"):
        Method.load(tmp_path / "state", deployed(form, changed))


def test_a_plain_model_is_no_black_box_even_with_a_scripted_activation():
    net = network()
    net[2] = torch.jit.script(nn.ReLU())
    method = adapt("tent", net)
    assert (method.model.opaque, method(IMAGES).shape) == (False, (5, 3))


def test_tent_trains_the_layers_around_a_scripted_block():
    net = network()
    net[4] = torch.jit.script(net[4])
    method, plain = adapt("tent", net).double(), adapt("tent", network()).double()
    assert method.model.opaque
    assert_close([method(IMAGES), method(IMAGES)], [plain(IMAGES), plain(IMAGES)])


def test_norm_reaches_the_float_layers_of_a_dynamically_quantised_model():
    method = adapt("norm", deployed("dynamic", network()))
    assert_close(method(IMAGES), adapt("norm", network())(IMAGES), atol=0.05, rtol=0)
    assert (method(IMAGES) - network()(IMAGES)).abs().max() > 0.1


@pytest.mark.parametrize("form", ["scripted", "exported"])
def test_dropout_in_a_graph_is_seeded(form):
    class Noisy(nn.Module):
        def forward(self, x):
            return nn.functional.dropout(x, 0.5, True)

    method = adapt("source", deployed(form, network(0, Noisy())))
    before, first = torch.get_rng_state(), method(IMAGES)
    method.reset()
    assert method(IMAGES).equal(first)
    assert torch.get_rng_state().equal(before)


@pytest.mark.parametrize("name", ["model.pt", "model.torchscript", "model"])
@pytest.mark.parametrize("form", ["traced", "frozen", "traced-static"])
def test_torchscript_files(tmp_path, form, name):
    module = deployed(form, network())
    torch.jit.save(module, tmp_path / name, {"classes.json": '["a", "b", "c"]'})
    with pytest.warns(UserWarning, match="is TorchScript, which can run code"):
        model = load_model(tmp_path / name)
    assert (model.opaque, model.classes) == (True, ["a", "b", "c"])
    assert_close(adapt("source", model)(IMAGES), module(IMAGES))
    with pytest.raises(ShiftplugError, match=r"^[^\n]*failed on a batch of shape \(5, 3, 6, 8\)[^\n]*$"):
        model(IMAGES[:, :, :6])


@pytest.mark.parametrize(
    "program",
    [
        lambda: torch.export.export(network(), (IMAGES[:1],)),
        lambda: torch.export.export(network().half(), (IMAGES[:4].half(),)),
        lambda: export(network(), IMAGES[:3], min=3, max=4),
    ],
)
def test_a_pt2_file_takes_any_batch(tmp_path, program):
    torch.export.save(program(), tmp_path / "model.pt2")
    with pytest.warns(UserWarning, match="is an exported program, which can run code"):
        model = load_model(str(tmp_path / "model.pt2"))
    assert (model.opaque, model.preprocessing.size) == (True, (8, 8))
    assert_close(adapt("source", model)(IMAGES), network()(IMAGES), atol=0.01, rtol=0)


def test_an_exported_graph_moves_with_its_constants():
    class Shifted(nn.Module):
        shift = torch.ones(3)

        def forward(self, x):
            return x + self.shift + torch.arange(3, device=x.device)

    model = adapt("source", export(network(0, Shifted())).module()).model.to("meta")
    assert model(IMAGES.to("meta")).shape == (5, 3)


def test_programs_that_cannot_serve_are_refused():
    with pytest.raises(ShiftplugError, match="exported in training mode"):
        adapt("source", export(network().train()).module())
    with pytest.raises(ShiftplugError, match=r"give its \.module\(\)"):
        adapt("source", export(network()))


def test_files_that_are_no_model_are_told_apart(tmp_path):
    torch.save(network().state_dict(), tmp_path / "zip.pt")
    torch.save(network().state_dict(), tmp_path / "legacy.pth", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(network().state_dict(), tmp_path / "model.safetensors")
    for file in tmp_path.iterdir():
        with pytest.raises(ShiftplugError, match=r"such as a state dict.*give it as the checkpoint"):
            load_model(file)
    for content, cause in [((tmp_path / "zip.pt").read_bytes()[:500], "cut short"), (b"TFL3", "convert it")]:
        (tmp_path / "other").write_bytes(content)
        with pytest.raises(ShiftplugError, match=cause):
            load_model(tmp_path / "other")


@pytest.mark.parametrize("name", ["m.onnx", "m.ONNX", "m.safetensors", "m.onnx.bak"])
def test_a_format_that_runs_code_is_refused_under_another_name(name, tmp_path):
    file = tmp_path / name
    torch.jit.save(deployed("traced", network()), file)
    with pytest.raises(ShiftplugError, match=r"is TorchScript, which can run code.*rename it to end in \.pt$"):
        load_model(file)
    assert_close(load_model(file.rename(tmp_path / "m.pt"))(IMAGES), network()(IMAGES))
    torch.export.save(export(network()), tmp_path / "m.pt2")
    with pytest.raises(ShiftplugError, match="is an exported program, which can run code"):
        load_model((tmp_path / "m.pt2").rename(file))
