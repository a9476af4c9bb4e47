"""Providers that have a backbone: what `provide` does for them, and selection in its features."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch.testing import assert_close

import shiftplug
from shiftplug import ShiftplugError
from shiftplug._condensation.contract import LINES, ProviderUnderTest
from shiftplug._condensation.coresets import class_features, farthest_first, herd
from shiftplug.toolkit import central_rows, load_backbone, tiny_backbone
from support import Net, assert_same, toy_data, write_folder

TINY = "shiftplug.toolkit:tiny_backbone"


def at_angles(*degrees):
    angles = torch.tensor(degrees, dtype=torch.float32).deg2rad()
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def enlarged(data, *, ipc, run, backbone):
    """A provider whose images have its backbone's size."""
    images = torch.cat([backbone[0].fit(data.sample(label, ipc)) for label in range(len(data))])
    return shiftplug.CondensedSet(images, torch.arange(len(data)).repeat_interleave(ipc))


def test_central_rows_by_hand():
    # The clusters lie about 11 and 101 degrees, and the mean at 49. A row's length does not count.
    features = at_angles(90, 0, 10, 101, 14, 20, 112) * torch.tensor([1, 50, 1, 2, 1, 1, 9])[:, None]
    assert central_rows(features, 2).tolist() == [2, 3]
    assert central_rows(features, 1).tolist() == [5]
    assert central_rows([at_angles(0, 10, 20), 100 * at_angles(0, 100, 51)], 1).tolist() == [2]


@pytest.mark.filterwarnings("error")
def test_central_rows_are_distinct_even_among_equal_images():
    assert sorted(central_rows(torch.ones(4, 2), 4).tolist()) == [0, 1, 2, 3]
    with pytest.raises(ShiftplugError, match="cannot take 5 different rows of 4"):
        central_rows(torch.ones(4, 2), 5)


def test_class_features_read_each_image_once_for_all_backbones(monkeypatch):
    monkeypatch.setattr("shiftplug._models.backbone._BATCH_PIXELS", 4 * 32 * 32)
    data, backbones, read = shiftplug.ClassImages(toy_data()), [tiny_backbone(), tiny_backbone(1, 8)], []
    expected, images = [each(data.images(1)) for each in backbones], data.images
    data.images = lambda label, rows: read.append(rows.tolist()) or images(label, rows)
    assert_close(class_features(backbones, data, 1), expected)
    assert read == [[0, 1, 2, 3], [4, 5]]


@pytest.mark.parametrize(("name", "pick"), [("central", central_rows), ("herding", herd), ("k-center", farthest_first)])
def test_a_coreset_picks_in_the_backbones_features_and_trains_nothing(name, pick, cache):
    (images, labels), network = toy_data(12), Net()
    small, backbone = shiftplug.provide(name, (images, labels), ipc=3, backbone=network), load_backbone(network)
    picked = [3 * pick(F.normalize(backbone(images[labels == label])), 3) + label for label in range(3)]
    assert small.provenance["selected"] == {"version": 1, "rows": torch.cat(picked).tolist()}
    assert_same(small.images, images[torch.cat(picked)] / 255)
    assert (small.provenance["backbones"], small.provenance["options"]["backbone"]) == ([backbone.record], "Net")
    assert not list(cache.iterdir())


@pytest.mark.parametrize("provider", ["central", enlarged])
@pytest.mark.parametrize("line", LINES, ids=lambda line: line.__name__)
def test_the_contract_holds_with_a_backbone(provider, line):
    line(ProviderUnderTest(partial(shiftplug.provide, provider, backbone=tiny_backbone()), torch.device("cpu")))


def test_a_small_class_joins_the_set_at_the_backbones_size():
    (images, labels), backbone = toy_data(), tiny_backbone()
    small = shiftplug.provide(enlarged, (images[:5], labels[:5]), ipc=2, backbone=backbone, keep_small_classes=True)
    assert small.labels.tolist() == [0, 0, 1, 1, 2]
    assert_same(small.images[4:], backbone.fit(images[2:3]))


@pytest.mark.parametrize(
    ("sizes", "given", "read"),
    [
        ([(12, 10)] * 3, None, (10, 12)),
        ([(12, 20)] * 3, None, (16, 16)),
        ([(12, 10), (12, 10), (10, 12)], None, (16, 16)),
        ([(1100, 30), (1100, 30), (40, 50)], None, (16, 16)),
        ([(12, 10), (30, 30), (40, 50)], 8, (8, 8)),
    ],
)
def test_the_data_keeps_its_size_only_if_that_is_uniform_and_small(sizes, given, read, tmp_path):
    for index, size in enumerate(sizes):
        (tmp_path / "ab"[index % 2]).mkdir(exist_ok=True)
        Image.effect_noise(size, 50).save(tmp_path / "ab"[index % 2] / f"{index}.png")
    data = shiftplug.load_data(tmp_path, size=given)
    origin = dict(data.origin)
    small = shiftplug.provide("central", data, ipc=1, backbone=TINY)
    assert small.images.shape == (2, 1, *read)
    assert small.provenance["data"].get("size") == (None if read == (10, 12) else list(read))
    assert data.origin == origin


def test_a_run_resumes_only_with_the_same_weights(tmp_path):
    def stop(done, total):
        if done == 2:
            raise KeyboardInterrupt

    run, seen = partial(shiftplug.provide, "herding", toy_data(), ipc=2, checkpoint=tmp_path / "run"), []
    with pytest.raises(KeyboardInterrupt):
        run(backbone=tiny_backbone(), progress=stop)
    with pytest.raises(ShiftplugError, match="the backbone's weights or preprocessing differ"):
        run(backbone=tiny_backbone(1))
    resumed = run(backbone=tiny_backbone(), progress=lambda done, _: seen.append(done))
    assert (seen, resumed.provenance["selected"]) == ([2, 3], run(backbone=tiny_backbone()).provenance["selected"])


def test_a_bad_backbone_is_refused_before_the_data_is_read():
    with pytest.raises(ShiftplugError, match="timm has no model 'resnet_18'"):
        shiftplug.provide("central", object(), ipc=1, backbone="timm:resnet_18")


def test_the_command_takes_lists_as_text(run):
    options = f"-o backbone={TINY},support:Net -o backbone_mean=0.1,0.2,0.3 -o backbone_std=0.5 -o backbone_size=12,10"
    assert run(f"condense --provider central --data toy.npz --ipc 1 --out s {options}")[0] == 0
    records = shiftplug.CondensedSet.load("s").provenance["backbones"]
    assert [each["spec"] for each in records] == [TINY, "support:Net"]
    assert records[1]["preprocessing"].items() >= {"mean": [0.1, 0.2, 0.3], "std": [0.5], "size": [12, 10]}.items()
    status, _, errors = run("condense --provider central --data toy.npz --ipc 1 --out t -o backbone_mean=0.1,x")
    assert (status, "option backbone_mean='0.1,x'" in errors) == (1, True)


PLUGIN = """
from dataclasses import dataclass

@dataclass(frozen=True, kw_only=True)
class Options(shiftplug.BackboneOptions):
    backbone: shiftplug.BackboneOptions.Specs = "shiftplug.toolkit:tiny_backbone"

def make(data, *, ipc, run, backbone):
    return shiftplug.CondensedSet(backbone[0].fit(data.images(0)[:1]), [0])

@shiftplug.hookimpl
def register_providers(register):
    register("a-new-one", make, options=Options)
"""


def test_the_command_advises_on_photographs_before_it_decodes_them(run, install, tmp_path, monkeypatch):
    install("newcomer", PLUGIN)
    write_folder(tmp_path / "my photos", *toy_data(2, (3, 64, 70)), "abc")
    command = "condense --data 'my photos' --ipc 1 --out s --overwrite"
    status, _, errors = run(f"{command} --provider a-new-one")
    assert (status, "this set is for a pretrained network" in errors) == (0, True)
    assert "photographs" not in run("condense --data toy.npz --ipc 1 --out t --provider random")[2]

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("shiftplug._condensation.class_images.decode_rows", interrupt)
    pretrained, scratch, verdict, compare = run(f"{command} --size 32")[2].split("the set:\n")[1].splitlines()[:4]
    assert "network  a-new-one" in pretrained
    assert "central, herding or k-center with -o backbone=" in pretrained
    assert ("dc-fast" in scratch, "dc-fast" in pretrained, "a-new-one" in scratch) == (True, False, False)
    assert verdict.startswith("dc-fast has no backbone here")
    assert compare.endswith("shiftplug compare --data 'my photos' --ipc 1")


def test_photographs_that_are_too_large_point_to_a_backbone(run, tmp_path):
    write_folder(tmp_path / "large", *toy_data(1, (3, 64, 1100)), "abc")
    status, _, errors = run("condense --data large --ipc 1 --out s")
    assert (status, errors.count("\n")) == (1, 1)
    assert "give a size, such as 64; or, for a pretrained network, choose" in errors
