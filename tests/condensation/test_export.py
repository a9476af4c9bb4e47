"""Condensed sets in other tools' formats."""

import io
import json
import os
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from timm.data import create_dataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import PILToTensor

import shiftplug
from shiftplug import CondensedSet, ShiftplugError
from shiftplug._condensation.sets.folder_export import folder_names
from support import FIXTURES, Net, assert_same, snippets, toy_data, toy_test, write_folder

CIFAR = (0.4914, 0.4822, 0.4465), (0.2023, 0.1994, 0.2010)


@pytest.fixture
def small():
    images = 3 * torch.rand(6, 3, 8, 8) - 1
    return CondensedSet(images, [0, 0, 1, 1, 2, 2], ["ant", "bee", "cat"], provenance={"provider": "mine"})


def theirs(path, repeats=1, **how):
    """As the authors' main.py saves it."""
    sets = [[torch.randn(6, 3, 8, 8), torch.arange(3).repeat_interleave(2)] for _ in range(repeats)]
    torch.save(
        {"data": sets, "accs_all_exps": {"ConvNet": [np.float64(0.3), np.float32(0.2), np.ones(2)]}}, path, **how
    )
    return sets


def test_normalized_by_hand():
    small = CondensedSet(torch.tensor([0.5, 1.0]).view(1, 2, 1, 1), [1], mean=[0.25, 0.5], std=[0.5, 0.125])
    assert [each.flatten().tolist() for each in small.normalized()] == [[0.5, 4.0], [1]]
    assert small.normalized([0.5], [2, 4])[0].flatten().tolist() == [0.0, 0.125]
    with pytest.raises(ShiftplugError, match="2 channels"):
        small.normalized([0, 0, 0])


@pytest.mark.parametrize("format", ["npz", "dc"])
@pytest.mark.parametrize("packed", [False, True])
def test_an_exported_file_comes_back_unpacked_under_any_name(small, format, packed, tmp_path):
    small = CondensedSet(small.images, small.labels, small.classes, provenance=small.provenance, packed=packed)
    small.export(tmp_path / "MNIST.safetensors", format)
    loaded = CondensedSet.load(tmp_path / "MNIST.safetensors")
    torch.testing.assert_close([loaded.images, loaded.labels], [small.images, small.labels])
    assert (loaded.classes, loaded.mean, loaded.std) == (small.classes, small.mean, small.std)
    assert (loaded.provenance, loaded.packed, len(loaded)) == (small.provenance, False, 24 if packed else 6)


@pytest.mark.parametrize("name", ["npz-export-v1.npz", "dc-export-v1.pt"])
def test_a_version_1_export_opens_whole(name):
    small = CondensedSet.load(FIXTURES / name)
    assert_same(small.images, (torch.arange(32.0).view(2, 1, 4, 4) - 8) / 16)
    assert (small.labels.tolist(), small.classes) == ([0, 2], ["=ant", "bee", "café"])
    assert (small.mean, small.std, small.provenance) == ((0.5,), (0.25,), {"provider": "fixture", "seed": 0})


def test_other_tools_read_the_files_without_us(small, tmp_path):
    small.export(tmp_path / "set.npz", "npz")
    small.export(tmp_path / "set.pt", "dc")
    with np.load(tmp_path / "set.npz") as arrays:
        assert_same(torch.from_numpy(arrays["images"]), small.images)
        assert (arrays["labels"].dtype, arrays["classes"].tolist()) == (np.int64, small.classes)
    assert_same(shiftplug.load_data(tmp_path / "set.npz").images, small.images)
    content = torch.load(tmp_path / "set.pt", weights_only=True)
    ((images, labels),) = content["data"]
    torch.testing.assert_close(
        [images.mean((0, 2, 3)), images.std((0, 2, 3), correction=0)], [torch.zeros(3), torch.ones(3)]
    )
    assert (images.dtype, labels.tolist(), content["accs_all_exps"]) == (torch.float32, small.labels.tolist(), {})


@pytest.mark.parametrize(
    ("classes", "folders"),
    [
        (["ant", "bee", "café"], ["ant", "bee", "café"]),
        (["zebra", "ant"], ["0_zebra", "1_ant"]),
        (["../up", "T-shirt/top"], ["0__._up", "1_T-shirt_top"]),
        (["Cat", "cat"], ["0_Cat", "1_cat"]),
        (list(map(str, range(12))), [f"{label:02}" for label in range(12)]),
    ],
)
@pytest.mark.parametrize("channels", [1, 3])
def test_a_folder_gives_each_reader_the_sets_labels(classes, folders, channels, tmp_path):
    images = torch.randint(256, (2 * len(classes), channels, 4, 5)).byte()
    small = CondensedSet(images / 255, torch.arange(len(classes)).repeat_interleave(2), classes)
    small.export(tmp_path / "out", "imagefolder")
    plain = ImageFolder(tmp_path / "out", PILToTensor())
    assert (plain.classes, os.listdir(tmp_path)) == (folders, ["out"])  # noqa: PTH208
    assert_same(torch.stack([image for image, _ in plain]), images.expand(-1, 3, -1, -1))
    ours, timms = shiftplug.load_data(tmp_path / "out"), create_dataset("", str(tmp_path / "out"))
    assert plain.targets == [label for _, label in timms] == ours.labels.tolist() == small.labels.tolist()


@given(
    st.dictionaries(st.integers(0, 200), st.text(max_size=300) | st.sampled_from(["..", "NUL", "@eaDir"]), min_size=1)
)
def test_any_classes_get_plain_folders_in_order(classes):
    names = list(folder_names(dict(sorted(classes.items()))).values())
    assert names == sorted(names)
    assert len({name.casefold() for name in names}) == len(classes)
    assert all(Path(name).name == name and name[0] not in "." and len(name.encode()) < 256 for name in names)


def test_pixels_that_ran_away_are_not_clipped_into_a_folder(small, tmp_path):
    far = CondensedSet(100 * small.images, small.labels)
    with pytest.raises(ShiftplugError, match="export it as npz"):
        far.export(tmp_path / "out", "imagefolder")
    far.export(tmp_path / "out", "npz")
    assert_same(CondensedSet.load(tmp_path / "out").images, far.images)


@pytest.mark.filterwarnings("ignore:.*(near chance|low score)")
def test_no_file_that_is_shared_has_an_absolute_path(run, tmp_path):
    write_folder(tmp_path / "private/photos/train", *toy_data(), "abc")
    (tmp_path / "private/nets.py").write_text("from support import Net")
    torch.save(Net().state_dict(), tmp_path / "private/best.pt")
    backbone = f"-o backbone={tmp_path}/private/nets.py:Net -o backbone_checkpoint={tmp_path}/private/best.pt"
    command = f"condense --provider central --data {tmp_path}/private/photos {backbone} --ipc 1"
    assert run(f"{command} --out {tmp_path}/out/s --json out/s.json")[0] == 0
    assert [run(f"export out/s --format {format}")[0] for format in ("imagefolder", "npz", "dc")] == [0] * 3
    assert "--data" in run("export out/s --format originals")[2]
    assert run("export out/s --format originals --data private/photos")[0] == 0
    write_folder(tmp_path / "private/test", *toy_test(), "abc")
    model = f"--backbone {tmp_path}/private/nets.py:Net --checkpoint private/best.pt"
    assert run(f"score out/s --data {tmp_path}/private/test {model} --csv out/s.csv --json out/r.json")[0] == 0
    for file in filter(Path.is_file, Path("out").rglob("*")):
        assert tmp_path.name.encode() not in file.read_bytes().replace(b"\0", b""), file


def test_a_folder_without_some_classes_warns(tmp_path):
    with pytest.warns(UserWarning, match="number its 2 folders anew"):
        CondensedSet.load(FIXTURES / "condensed-set-v2.safetensors").export(tmp_path, "imagefolder")
    assert ImageFolder(tmp_path).targets == [0] * 4 + [1] * 4


def test_the_command_names_its_outputs_and_reports_clipping(run, other_npz):
    CondensedSet(torch.tensor([-0.1, -0.001, 0.5, 1.0] * 2).view(2, 1, 2, 2), [0, 1]).save("set.safetensors")
    assert run("export set.safetensors --format imagefolder")[1].split()[-5:] == [
        "imagefolder",
        "set-images",
        "2",
        "2",
        "25.00%",
    ]
    assert run("export set.safetensors --format npz")[1].split()[-5:] == ["npz", "set.npz", "2", "2", "0.00%"]
    shutil.copytree("set-images", "my photos/train")
    run("condense --provider random --data 'my photos' --ipc 1 --out own.safetensors")
    assert "res_DC_my-photos_ConvNet_1ipc.pt" in run("export own.safetensors --format dc")[1]
    run("condense --provider random --data toy.npz --ipc 2 --out toy.safetensors")
    assert run("export toy.safetensors --format dc")[0] == 0
    out = run("score toy.safetensors res_DC_toy_ConvNet_2ipc.pt --data other.npz --epochs 3 --json -")[1]
    first, second = json.loads(out)["score"]
    assert first["accuracy"] == second["accuracy"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--format jpeg", "formats: imagefolder, npz, dc"),
        ("--format npz", "toy.npz exists"),
        ("--format npz --out toy.safetensors", "already an input"),
        ("--format imagefolder --out .", "not an empty folder"),
        ("--format imagefolder --out toy.npz", "not an empty folder"),
        ("--format imagefolder --out toy.npz/inside", "Not a directory"),
        ("--format dc --index 1", "no set 1"),
    ],
)
def test_the_command_refuses_and_loses_nothing(small, run, arguments, cause):
    small.save("toy.safetensors")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    status, _, errors = run(f"export toy.safetensors {arguments}")
    assert (status, errors.count("\n")) == (1, 1)
    assert cause in errors
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize("form", ["today's", "NumPy 1", "before zip"])
def test_reads_the_authors_results(form, tmp_path):
    path = tmp_path / "res_DC_CIFAR10_ConvNet_2ipc.pt"
    sets = theirs(path, 2, _use_new_zipfile_serialization=form != "before zip")
    if form == "NumPy 1":
        with zipfile.ZipFile(io.BytesIO(path.read_bytes())) as new, zipfile.ZipFile(path, "w") as old:
            for name in new.namelist():
                old.writestr(name, new.read(name).replace(b"numpy._core", b"numpy.core"))
    with pytest.raises(ShiftplugError, match="holds 2 sets; choose one with --index"):
        CondensedSet.load(path)
    first = CondensedSet.load(path, index=0)
    assert (first.mean, first.std) == CIFAR
    torch.testing.assert_close([first.normalized(), CondensedSet.load(path, index=1).normalized()], sets)


@pytest.mark.parametrize(
    ("name", "std", "augment"),
    [
        ("res_DSA_SVHN_ConvNet_2ipc.pt", 0.1980, "dsa-no-flip"),
        ("res_DSA_CIFAR100_ConvNet_2ipc.pt", 0.2673, "dsa"),
        ("cifar-10 (1).pt", 0.2023, "none"),
    ],
)
def test_the_files_name_gives_the_normalisation_and_the_protocol(name, std, augment, tmp_path):
    theirs(tmp_path / name)
    small = CondensedSet.load(tmp_path / name)
    assert (small.std[0], shiftplug.score(small, toy_data(), epochs=1).protocol["augment"]) == (std, augment)


def test_score_pools_a_files_repeats_and_needs_to_know_its_normalisation(run):
    theirs("mine.pt", 3)
    assert "give mean and std" in run("score mine.pt --data toy.npz")[2]
    assert "3 channels" in run("score mine.pt --data toy.npz --mean 0.5 --std 0.2")[2]
    shutil.copy("mine.pt", "other.pt")
    out = run("score mine.pt other.pt --data toy.npz --epochs 1 --mean .5,.5,.5 --std .2,.2,.2")[1]
    assert [line.split()[-6:-3] for line in out.splitlines() if "DC file" in line] == [["6", "3", "3"]] * 2


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("sprung"),)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"data": [[torch.ones(1, 3, 2, 2), torch.zeros(1)]], "accs_all_exps": Trap()}, "pickled objects"),
        ({"weight": torch.ones(1)}, "without {"),
        ({"data": []}, "without {"),
        ({"data": [[torch.ones(2, 3, 2, 2), torch.zeros(1)]]}, "2 images but 1 labels"),
        ({"data": [[torch.ones(1, 3, 2, 2), torch.zeros(1)]], "shiftplug": '{"version": 3}'}, "upgrade"),
        (None, "cut short"),
    ],
)
def test_other_pytorch_files_are_refused_and_run_no_code(content, cause, run):
    torch.save(content, path := Path("CIFAR10.pt"))
    path.write_bytes(path.read_bytes()[: None if content else 200])
    with pytest.raises(ShiftplugError, match=f"cannot read CIFAR10.pt .*{cause}"):
        CondensedSet.load(path)
    assert not Path("sprung").exists()


def test_the_manuals_snippet(small, run):
    small.save("small.safetensors")
    theirs("res_DC_CIFAR10_ConvNet_1ipc.pt")
    (code,) = snippets("hosts.md", "Files")
    exec(code, scope := {})
    assert len(scope["images"]) == len(ImageFolder("small/train")) == 6
    assert [
        run(line.partition(" #")[0].removeprefix("shiftplug"))[0]
        for line in snippets("hosts.md", "Files", "sh")[0].splitlines()
    ] == [0] * 3
