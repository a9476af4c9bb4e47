"""The memories of versions 1 to 4, against the logits that the last release of version 4 gave for their domains."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import release_cases
from plugin_vdp._plus.migration import migrated
from shiftplug.toolkit import thaw_batch_norms
from support import FIXTURES, Net, assert_same

RELEASE = FIXTURES / "release-33397c6"
EVERY_PART = FIXTURES / "vdp-plus-state-v4-every-part.safetensors"


def memory_in(path):
    return {key.removeprefix("memory."): tensor for key, tensor in load_file(path).items()}


@pytest.mark.parametrize("path", [RELEASE / "vdp-plus.state", RELEASE / "vdp-plus-settled.state", EVERY_PART])
def test_each_domain_predicts_as_it_did(path):
    model = release_cases.classifier(RELEASE / "classifier.safetensors")
    pinned = load_file(FIXTURES / "vdp-plus-logits-v4.safetensors")
    logits = [domain.correction.run(model, pinned["images"]) for domain in migrated(memory_in(path), model).domains]
    torch.testing.assert_close(torch.stack(logits), pinned[path.name], atol=1e-3, rtol=0)


@pytest.mark.parametrize("version", [1, 2])
def test_an_early_version_gives_rows_with_the_saved_mean_and_variance(version):
    saved = memory_in(FIXTURES / f"vdp-plus-state-v{version}.safetensors")
    memory = migrated(saved, Net())
    assert (memory.domain_count, memory.shifts) == (2, 1)
    assert [(each.number, each.shape, each.settled) for each in memory.domains] == [
        (number, (3, 16, 16), False) for number in (2, 1)
    ]
    variance, mean = torch.var_mean(memory.domains[0].statistics, dim=0, correction=0)
    torch.testing.assert_close(mean[:25], saved["domains.0.signature.mean"])
    torch.testing.assert_close(variance[:25], saved["domains.0.signature.variance"])
    assert (len(mean), memory.domains[0].correction.tensors) == (26, {})


@pytest.mark.parametrize("version", [3, 4])
def test_a_later_version_keeps_its_rows_and_only_its_last_stage_is_settled(version):
    saved = memory_in(FIXTURES / f"vdp-plus-state-v{version}.safetensors")
    memory = migrated(saved, Net())
    assert (memory.domain_count, [each.settled for each in memory.domains]) == (7, [False] * 6 + [True])
    assert_same(memory.domains[6].statistics, saved["domains.6.members.signatures"])
    del saved["domains.3.prompt.theta"]
    with pytest.raises(KeyError):
        migrated(saved, Net())


@pytest.mark.parametrize(("widths", "layers"), [((8, 24), ["0", "1"]), ((8, 32), ["1"])])
def test_statistics_reach_thawed_layers_only_if_they_were_saved_for_them(widths, layers):
    model, saved = nn.Sequential(FrozenBatchNorm2d(widths[0]), nn.BatchNorm2d(widths[1])), memory_in(EVERY_PART)
    thaw_batch_norms(model)
    tensors = migrated(saved, model).domains[0].correction.tensors
    assert_same(torch.cat([tensors[f"{layer}.running_var"] for layer in layers]), saved["domains.0.statistics"][1])
    assert len(tensors) == 2 * len(layers)
