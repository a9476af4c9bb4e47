"""The states and checkpoints that a release saved open whole, and continue as they did."""

import json
import shutil

import pytest
import safetensors.torch
import torch

import release_cases as cases
import shiftplug
from support import FIXTURES, scenes

RELEASES = sorted(FIXTURES.glob("release-*"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


def following_logits(case, release):
    """The logits on the batches that follow a saved state, now and in the release."""
    method = shiftplug.Method.load(release / f"{case}.state", cases.classifier(release / "classifier.safetensors"))
    following = cases.stream()[cases.METHOD_CASES[case][2] :][: cases.FOLLOWING_BATCHES]
    expected = safetensors.torch.load_file(release / "following-logits.safetensors")[case]
    return torch.cat([method(images) for images in following]), expected


@pytest.mark.parametrize("case", [case for case, (name, *_) in cases.METHOD_CASES.items() if name != "vdp-plus"])
def test_a_saved_method_goes_on_as_it_did(case, release):
    torch.testing.assert_close(*following_logits(case, release), rtol=0, atol=2e-3)


@pytest.mark.parametrize(("case", "same"), [("vdp-plus-settled", 40), ("vdp-plus", 0)])
def test_a_saved_vdp_plus_keeps_its_settled_prompts_and_learns_the_rest_anew(case, same, release):
    """Its settled domain lasts for `same` more images. It learns otherwise than the release did, and as well."""
    logits, expected = following_logits(case, release)
    torch.testing.assert_close(logits[:same], expected[:same], rtol=0, atol=2e-3)
    labels = torch.cat([scenes(600, seed=seed)[1] for seed in (1, 2)])[20 * cases.METHOD_CASES[case][2] :]
    now, then = (int((each.argmax(1) != labels[: len(each)]).sum()) for each in (logits, expected))
    assert now <= then + 3


@pytest.mark.filterwarnings("ignore:too few images were forgotten")
@pytest.mark.parametrize("name", cases.PROVIDER_CASES)
def test_an_interrupted_provider_ends_as_it_did(name, release, tmp_path):
    path, (options, steps), seen = tmp_path / "checkpoint", cases.PROVIDER_CASES[name], []
    if name in cases.SAME_TENSORS_AS_HERDING:
        metadata = json.loads((release / f"{name}.checkpoint-metadata.json").read_text())
        safetensors.torch.save_file(safetensors.torch.load_file(release / "herding.checkpoint"), path, metadata)
    else:
        shutil.copy(release / f"{name}.checkpoint", path)
    run = {"ipc": 2, "seed": 5, "device": "cpu", "checkpoint": path, "progress": lambda done, _: seen.append(done)}
    resumed = shiftplug.provide(name, cases.provider_data(), **run, **options)
    assert seen[0] == steps + 1
    expected = shiftplug.CondensedSet.load(release / f"{name}.set")
    torch.testing.assert_close(resumed.images, expected.images, rtol=0, atol=2e-3)
