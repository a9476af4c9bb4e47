"""In half precision, a method learns what it does in float32."""

import pytest
import torch

from shiftplug import Method, adapt
from shiftplug._adaptation.contract_stream import classifier, drifting_stream
from support import snapshot

LEARNERS = {
    "pseudo-label": {},
    "tent": {"preset": "imagenet"},  # whose steps are far below float16's spacing near 1
    "cotta": {"confidence": 1, "augmentations": 1},
    "roid": {},
    "vdp": {},
}


@pytest.mark.parametrize("name", LEARNERS)
@pytest.mark.parametrize("how", ["half", "half in mid-stream", "a model in half"])
def test_what_is_learned_in_float16_is_near_what_is_learned_in_float32(name, how, device):
    stream, changes = [images.to(device) for images in drifting_stream()[:4]], []
    for half in (False, True):
        model = classifier(3).to(device).half()
        method = adapt(name, model if half and how == "a model in half" else model.float(), **LEARNERS[name])
        method.to(torch.float16 if half and how != "half in mid-stream" else torch.float32)(stream[0])
        before = snapshot(method.half() if half else method)
        assert {method(images).dtype for images in stream[1:]} == {torch.float16 if half else torch.float32}
        trained = [key for key, weight in method.named_parameters() if weight.requires_grad]
        trained = [key for key in trained if not key.endswith(("0.bias", "3.bias", "9.bias"))]  # BatchNorm undoes them
        changes.append(torch.cat([(snapshot(method)[key] - before[key]).flatten() for key in trained]))
    assert (changes[1] - changes[0]).norm() < 0.25 * changes[0].norm()


def test_a_method_that_trains_nothing_really_is_in_half_precision():
    model, images = classifier(3).half(), drifting_stream()[0].half()
    method = adapt("source", classifier(3)).half()
    assert {weight.dtype for weight in method.parameters()} == {torch.float16}
    assert method(images).equal(model(images))


@pytest.mark.parametrize("name", ["source", "norm", "neo", "tent", "vdp-plus"])
@pytest.mark.parametrize("dtypes", [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)], ids=str)
def test_a_model_in_half_precision_ignores_autocast_to_the_other_kind(name, dtypes):
    own, hosts = dtypes
    plain, hosted = (adapt(name, classifier(3).to(own)) for _ in range(2))
    for images in drifting_stream()[:2]:
        with torch.autocast("cpu", hosts):
            logits = hosted(images)
        assert (logits.dtype, logits.equal(plain(images))) == (own, True)


@pytest.mark.parametrize("name", [*LEARNERS, "vdp-plus"])
def test_a_state_that_was_saved_in_half_precision_continues_identically(name, tmp_path):
    stream, first = drifting_stream()[:3], adapt(name, classifier(3), **LEARNERS.get(name, {})).half()
    for images in stream[:2]:
        first(images)
    first.save(tmp_path / "state")
    assert Method.load(tmp_path / "state", classifier(3)).half()(stream[2]).equal(first(stream[2]))
