"""Seeded properties of the readers, the saved formats and the method contract."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import shiftplug
from shiftplug import CondensedSet, ShiftplugError
from shiftplug._reports.results import read_results
from support import FIXTURES, METHODS, Net, assert_same, batches, briefly, snapshot, taught, toy_data, write_folder

NAMES = st.text(st.characters(categories=["L", "N"], include_characters=" =-+'"), min_size=1, max_size=8)


def saved(write):
    write(file := io.BytesIO())
    return file.getvalue()


def picture(format):
    return saved(lambda file: Image.fromarray(toy_data()[0][0].permute(1, 2, 0).numpy()).save(file, format))


def evaluated(path):
    return shiftplug.evaluate(shiftplug.adapt("source", Net()), shiftplug.load_domains(path.parents[1]))


def state(path):
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, 2))
    model[1].load_state_dict({"weight": (torch.arange(32.0).view(2, 16) % 5 - 2) / 4, "bias": torch.zeros(2)})
    return shiftplug.Method.load(path, model)


ARRAYS = dict(zip(["images", "labels"], toy_data(1, (1, 4, 4)), strict=True))
READERS = {
    "a.npz": (saved(lambda file: np.savez(file, **ARRAYS)), shiftplug.load_data),
    "compressed.npz": (saved(lambda file: np.savez_compressed(file, **ARRAYS)), shiftplug.load_data),
    "net.pt": (
        saved(lambda file: torch.save(Net().state_dict(), file)),
        lambda path: shiftplug.load_model("support:Net", checkpoint=path),
    ),
    **{f"a.{format}": (picture(format), evaluated) for format in ("png", "jpeg", "webp", "tiff", "gif")},
    **{
        name: ((FIXTURES / name).read_bytes(), read)
        for name, read in {
            "condensed-set-v1.safetensors": CondensedSet.load,
            "condensed-set-v2.safetensors": CondensedSet.load,
            "npz-export-v1.npz": CondensedSet.load,
            "dc-export-v1.pt": CondensedSet.load,
            "method-state-v1.safetensors": state,
            "results-v1.json": read_results,
        }.items()
    },
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", READERS)
@settings(max_examples=60)
@given(st.randoms(use_true_random=True), st.integers(0, 4), st.booleans())
def test_a_damaged_file_is_read_or_refused_in_one_line(name, tmp_path_factory, random, changes, cut):
    content, read = bytearray(READERS[name][0]), READERS[name][1]
    for _ in range(changes):
        content[random.randrange(len(content))] = random.choice([random.randrange(256), *b"019-"])
    path = tmp_path_factory.getbasetemp() / name / "0" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content[: random.randrange(len(content))] if cut else content)
    try:
        read(path)
    except ShiftplugError as error:
        assert changes or cut
        assert "\n" not in str(error)  # noqa: PT017


@given(st.lists(NAMES, min_size=2, max_size=4, unique=True), st.sampled_from([1, 3]), st.integers(4, 9))
def test_a_set_comes_back_from_every_export(tmp_path_factory, classes, channels, side):
    folder, labels = tmp_path_factory.mktemp("exports"), torch.arange(len(classes)).repeat_interleave(2)
    small = CondensedSet(torch.randint(256, (len(labels), channels, side, 5)) / 255, labels, classes)
    for format in ("imagefolder", "npz", "dc"):
        small.export(folder / format, format)
    for back in (CondensedSet.load(folder / "npz"), CondensedSet.load(folder / "dc")):
        torch.testing.assert_close([back.images, back.labels], [small.images, labels])
        assert back.classes == classes
    back = shiftplug.load_data(folder / "imagefolder")
    assert_same(
        [back.batch(torch.arange(len(back))), back.labels.unique(return_inverse=True)[1]], [small.images, labels]
    )


@given(st.lists(NAMES, min_size=3, max_size=3, unique=True), st.sets(st.integers(0, 2), max_size=2))
def test_a_split_that_lacks_classes_keeps_the_others_names(tmp_path_factory, names, lacking):
    folder, (images, labels) = tmp_path_factory.mktemp("splits"), toy_data(1)
    names, rows = [f"c{index}{name}" for index, name in zip("201", names, strict=True)], sorted({0, 1, 2} - lacking)
    write_folder(folder / "train", images, labels, names)
    write_folder(folder / "test", images[rows], labels[rows], names)
    train, test = (shiftplug.load_data(folder, split=split) for split in ("train", "test"))
    assert {(image.numpy().tobytes(), label) for image, label in test} <= {(x.numpy().tobytes(), y) for x, y in train}
    assert len(test) == len(rows)


@pytest.mark.parametrize("name", [name for name in METHODS if name != "tint"])
@settings(max_examples=6)
@given(st.lists(st.integers(1, 5) | st.sampled_from(["predict", "reset", "nan", "reload", "eval", "move"]), min_size=4))
def test_whatever_a_host_does_a_method_is_a_function_of_its_batches_since_the_last_reset(
    name, tmp_path_factory, actions
):
    model, (images,), file = Net().eval(), batches(1), tmp_path_factory.getbasetemp() / "state"

    def build():
        return taught(shiftplug.adapt(name, model, **briefly(name)), images)

    method, plain = build(), build()
    for step, action in enumerate([3, *actions[:8], 2]):
        batch = images.roll(step, 0)
        if isinstance(action, int):
            assert_same(method(batch[:action]), plain(batch[:action]))
        elif action == "predict":
            method.predict(batch)
        elif action == "reset":
            method.reset()
            plain = build()
        elif action == "nan":
            with pytest.raises(ValueError, match="NaN"):
                method(batch * torch.nan)
        elif action == "reload":
            method.save(file)
            method, whole = shiftplug.Method.load(file, model), method.state_dict()
            if name in ("rotta", "vdp-plus"):  # they learn from frames, which the file leaves out
                method.load_state_dict(whole)
        else:
            method = method.eval() if action == "eval" else method.double().float()
    assert_same(snapshot(method), snapshot(plain))
