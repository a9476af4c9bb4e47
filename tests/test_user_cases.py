"""Untidy folders, odd checkpoints and unusual sets, from end to end. Each reader's own cases are in its own file."""

import csv
import gc
import io
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import shiftplug
from support import METHODS, Net, assert_same, batches, drifting, scenes, taught, toy_data, write_folder

BRIEFLY = {"dc-fast": "-o iterations=1", "dc": "-o iterations=1 -o outer=2 -o inner=1"}
UNGUARDED = {  # an untrained network is sure of no image, and nothing can help it
    **{name: {"entropy_margin": 1} for name in ("eata", "rdumb", "sar")},
    "deyo": {"entropy_margin": 1, "plpd": -1},
    "rotta": {"update_every": 16},
    "vdp-plus": {"without": "guard", "window": 8},
}


def condensed(run, data, provider, flags):
    """The set, once it has also been scored."""
    assert (
        run(f"condense --data {data} --out set --overwrite --provider {provider} {BRIEFLY[provider]} {flags}")[0] == 0
    )
    small = shiftplug.CondensedSet.load("set")
    np.savez("=test.npz", images=torch.rand_like(small.images), labels=small.labels, classes=small.classes)
    status, out, _ = run("score set --data =test.npz --epochs 1 --json -")
    assert (status, len(json.loads(out)["score"])) == (0, 1)
    return small


def test_a_checkpoint_that_was_saved_from_a_gpu(model, tmp_path):
    torch.save(model.state_dict(), saved := io.BytesIO())
    with zipfile.ZipFile(saved) as cpu, zipfile.ZipFile(tmp_path / "gpu.pt", "w") as gpu:
        for name in cpu.namelist():
            gpu.writestr(name, cpu.read(name).replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:7"))
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load(tmp_path / "gpu.pt")
    loaded = shiftplug.load_model("support:Net", checkpoint=tmp_path / "gpu.pt")
    assert_same(loaded(*batches(1)), model(*batches(1)))


@pytest.mark.parametrize("name", [name for name in METHODS if name not in ("source", "tint")])
@pytest.mark.parametrize("norm", [lambda: nn.GroupNorm(2, 8), nn.Identity, lambda: nn.BatchNorm2d(8)])
def test_a_method_adapts_or_refuses_and_never_drops_out(name, norm):
    network = Net().train()
    network[1], network[7] = norm(), nn.Identity()
    network[5].register_forward_hook(lambda layer, given, made: assert_same(made, given[0]))
    stream = [0.3 * scenes(16, seed=seed)[0] for seed in range(4)]
    try:
        method = taught(shiftplug.adapt(name, network, **UNGUARDED.get(name, {})), stream[0])
    except shiftplug.ShiftplugError:
        assert not isinstance(network[1], nn.BatchNorm2d)
    else:
        assert not torch.equal([method(images) for images in stream][-1], network.eval()(stream[-1]))


def test_an_untidy_folder_gives_the_result_of_a_clean_one(run):
    images, labels = toy_data(4, (3, 16, 16))
    write_folder(Path("clean"), images, labels, ["ant", "bee", "café"])
    for index, file in enumerate(sorted(Path("clean").rglob("*.png"))):
        folder = Path("untidy", file.parent.name.replace("é", "e\u0301"))  # as macOS spells it
        folder.mkdir(parents=True, exist_ok=True)
        saved = folder / f"{file.stem}{['.JPG', '.jpeg', '.webp', '.PNG'][index % 4]}"
        Image.open(file).convert("RGBA" if index % 4 > 1 else "RGB").save(saved)
        Image.open(saved).convert("RGB").save(file)  # the clean one has what the lossy format kept
        (folder / f"._{saved.name}").write_bytes(b"\0\5\x16\7")
        (folder / "Thumbs.db").touch()
    shutil.copytree("clean/ant", "untidy/.ipynb_checkpoints")
    shutil.copytree("clean", "untidy/__MACOSX")

    def results(data):
        out = run(f"evaluate --method norm --model support:Net --data {data} --json -")[1]
        small = condensed(run, data, "dc-fast", "--ipc 1")
        return (
            json.loads(out)["evaluate"][0]["provenance"]["data"][data]["sha256"],
            small.images.tolist(),
            small.classes,
        )

    assert results("untidy") == results("clean")


def test_class_names_stay_text_and_exports_stay_inside(run):
    names = ["../x", "=1+1", "crème brûlée"]
    np.savez("=odd.npz", images=toy_data()[0], labels=toy_data()[1], classes=names)
    assert condensed(run, "=odd.npz", "dc-fast", "--ipc 1").classes == names
    assert run("export set --format imagefolder --out a/b")[0] == 0
    assert [str(path.parent) for path in sorted(Path("a").rglob("*.png"))] == [
        f"a/b/{name}" for name in ("0__._x", "1_=1+1", "2_crème brûlée")
    ]
    run("export set --format npz")
    assert np.load("set.npz")["classes"].tolist() == names
    rows = list(csv.DictReader(io.StringIO(run("score set --data =test.npz --epochs 1 --csv -")[1])))
    assert rows[0]["data"] == "'=test.npz"


@pytest.mark.parametrize("provider", BRIEFLY)
@pytest.mark.parametrize(
    "shape", [(3, 28, 28), (1, 28, 20), (1, 30, 30), (3, 32, 48), (1, 8, 8), (3, 128, 128)], ids=str
)
def test_any_shape_condenses_and_scores(provider, shape, run):
    images, labels = toy_data(1, shape, classes=2)
    np.savez("shaped.npz", images=images, labels=labels)
    assert condensed(run, "shaped.npz", provider, "--ipc 1").images.shape == (2, *shape)


@pytest.mark.parametrize("provider", BRIEFLY)
@pytest.mark.parametrize(
    ("counts", "ipc"), [((10,) * 10, 1), ((400, 2, 30), 2), ((7, 8), 7), ((100, 120), 100)], ids=str
)
def test_any_ipc_from_any_classes(provider, counts, ipc, run):
    labels = np.repeat(range(len(counts)), counts)
    np.savez("set.npz", images=torch.rand(len(labels), 8, 8), labels=labels)
    assert condensed(run, "set.npz", provider, f"--ipc {ipc}").labels.bincount().tolist() == [ipc] * len(counts)


def test_augmentation_at_one_image_a_class(run):
    assert condensed(run, "toy.npz", "dc", "--ipc 1 -o augment=dsa").provenance["options"]["augment"] == "dsa"
    assert run("score set --data =test.npz --epochs 2 --augment crop-scale-rotate")[0] == 0


@pytest.mark.parametrize("kind", ["regenerated", "files"])
def test_the_images_held_do_not_grow_with_the_domains(kind, tmp_path):
    images, labels = toy_data(20, (3, 9, 11))

    def held(count):
        """The images of that shape in memory, at the last batch."""
        for index in range(count):
            np.savez(tmp_path / f"{index}.npz", images=images, labels=labels)
        corrupt = "all" if count == 15 else "fog,snow"
        domains = shiftplug.load_domains(
            *([tmp_path] if kind == "files" else [(images, labels)]), corrupt=None if kind == "files" else corrupt
        )
        found = []

        def count_images(done, total):
            if done == total:
                gc.collect()
                tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
                found.append(sum(len(each) for each in tensors if each.shape[1:] in ((3, 9, 11), (9, 11, 3))))

        report = shiftplug.evaluate(shiftplug.adapt("norm", Net()), domains, progress=count_images)
        assert len(report.errors) == count
        return found[0]

    assert 0 < held(2) == held(15)


@pytest.mark.parametrize("name", ["vdp", "vdp-plus"])
def test_a_stream_repeated_20_times_does_not_decay(name):
    model, domains = drifting(200)
    report = shiftplug.evaluate(shiftplug.adapt(name, model), domains, protocol="recurring", rounds=20, batch_size=100)
    assert report.round_errors[0] < 70  # chance is 83
    assert np.mean(report.round_errors[-5:]) <= np.mean(report.round_errors[:2]) + 2
