"""A method works on a deployed model, or says at once why it cannot."""

import pytest
import torch
from deployed_models import IMAGES, deployed, network, write_onnx

from shiftplug import Method, ShiftplugError, adapt, load_model
from shiftplug._core.records import fingerprint

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")

METHODS = {
    "norm",
    "tent",
    "pseudo-label",
    "roid",
    "cotta",
    "vptta",
    "vdp",
    "eata",
    "rdumb",
    "sar",
    "deyo",
    "rotta",
    "lame",
}


@pytest.mark.parametrize(
    ("form", "named", "working"),
    [
        ("onnx", "an ONNX file", set()),
        ("static", "statically quantised", set()),
        ("traced-static", r"TorchScript \(quantised\)", set()),
        ("dynamic", "dynamically quantised", {"norm"}),
        ("scripted", "TorchScript", {"vdp"}),
        ("frozen", "TorchScript", {"vdp"}),
        ("exported", "an exported program", {"vdp", "cotta"}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*keep their stored statistics")
def test_each_method_works_or_names_the_format(tmp_path, form, named, working):
    model = load_model(write_onnx(tmp_path / "m.onnx")) if form == "onnx" else deployed(form, network())
    for name in METHODS - working:
        with pytest.raises(ShiftplugError, match=f"this model is {named}; choose .*source"):
            adapt(name, model)
    for name in working:
        method = adapt(name, model)
        method(IMAGES)
        assert not method(IMAGES).equal(model(IMAGES))


def test_batch_norm_that_cannot_be_switched_is_told():
    with pytest.warns(UserWarning, match="TorchScript, so BatchNorm layers in it keep their stored statistics"):
        adapt("vdp", deployed("scripted", network()))


def test_an_older_state_of_an_exported_model_loads(tmp_path):
    model = deployed("exported", network())
    method = adapt("source", model)
    method.provenance["model"]["sha256"] = fingerprint(model.state_dict().values())
    method.save(tmp_path / "state")
    assert Method.load(tmp_path / "state", model)(IMAGES).equal(model(IMAGES))


def test_cotta_trains_an_exported_program_that_has_a_free_batch_size():
    program = torch.export.export(network(), (IMAGES,), dynamic_shapes=({0: torch.export.Dim("images")},))
    with pytest.warns(UserWarning, match="keep their stored statistics"):
        method = adapt("cotta", program.module(), augmentations=1, ema=0.5)
    method(IMAGES)
    assert not method.model(IMAGES).equal(program.module()(IMAGES))
