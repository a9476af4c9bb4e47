import statistics
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import TensorDataset

import shiftplug
from shiftplug import ShiftplugError, evaluate, score
from shiftplug.toolkit import build_network, seeded
from support import Net, Recorder, assert_same, numbered, random_state, toy_data, write_folder


def played(data, **keywords):
    method = Recorder()
    evaluate(method, {"one": data}, **keywords)
    return method.seen[0]


def test_errors_by_hand():
    method, ticks = Recorder(), []
    domains = {"[red]a": numbered([0, 1, 0, 0]), "b": numbered([1, 0, 2, 1, 2])}
    report = evaluate(method, domains, batch_size=3, progress=lambda *tick: ticks.append(tick))
    assert (report.errors, report.mean_error, report.images) == ({"[red]a": 25, "b": 80}, 52.5, {"[red]a": 4, "b": 5})
    assert method.seen == [[0, 1, 2], [3], [0, 1, 2], [3, 4]]
    assert ticks == [(1, 4), (2, 4), (3, 4), (4, 4)]
    header, _, row = str(report).splitlines()[1:4]
    assert (header.split()[:4], row.split()[:4]) == (
        ["method", "mean", "[red]a", "b"],
        ["Recorder", "52.5", "25.0", "80.0"],
    )


def test_arrays_play_in_their_own_order():
    assert played(numbered([0, 1, 2] * 10), seed=3) == list(range(30))
    assert played(numbered([0, 1, 2] * 10), limit=4) == [0, 1, 2, 3]


@pytest.mark.parametrize("kind", ["arrays", "descending", "dataset", "folder"])
def test_folders_and_sorted_arrays_are_shuffled_with_the_seed(kind, tmp_path):
    images, labels = numbered(sorted([0, 1, 2] * 10, reverse=kind == "descending"))
    data = TensorDataset(images, labels) if kind == "dataset" else (images, labels)
    if kind == "folder":
        data = shiftplug.load_data(write_folder(tmp_path, images, labels, "abc"))
    before, order = random_state(), played(data, seed=1)
    assert random_state() == before
    assert sorted(order) == list(range(30)) != order
    assert order == played(data, seed=1) != played(data, seed=2)
    assert played(data, seed=1, limit=9) == order[:9]


def test_the_error_is_that_of_a_plain_loop(model, device):
    images, labels = toy_data(20)
    method = shiftplug.adapt("vdp", model, lr=0.1).to(device)
    wrong = [
        method(x.to(device) / 255).argmax(1).cpu() != y for x, y in zip(images.split(7), labels.split(7), strict=True)
    ]
    report = evaluate(shiftplug.adapt("vdp", model, lr=0.1), {"toy": (images, labels)}, batch_size=7, device=device)
    assert report.mean_error == pytest.approx(100 * torch.cat(wrong).float().mean().item())
    assert report.provenance["device"] == str(device)


def test_the_models_size_is_applied_to_the_data():
    method, shapes = shiftplug.adapt("source", shiftplug.load_model("support:Net", size=(10, 12))), set()
    method.register_forward_pre_hook(lambda _, inputs: shapes.add(inputs[0].shape[1:]))
    evaluate(method, {"small": toy_data(), "large": toy_data(2, (3, 30, 20))})
    assert shapes == {(3, 10, 12)}


def test_folders_are_labelled_for_the_models_classes(tmp_path):
    numbers = shiftplug.load_domains(write_folder(tmp_path / "numbers", *numbered([0, 0, 0, 1]), ["1", "2"]))
    assert evaluate(Recorder(2), numbers).mean_error == 25  # a model of just these two
    assert evaluate(Recorder(10), numbers).mean_error == 100
    words = shiftplug.load_domains(write_folder(tmp_path / "words", *numbered([0, 1]), ["cat", "dog"]))
    with pytest.warns(UserWarning, match="10 classes but the data has 2 class folders"):
        evaluate(Recorder(10), words)


@pytest.mark.parametrize(
    ("second", "keywords", "cause"),
    [
        (toy_data(classes=4), {}, "'second' has the label 3, but the model has only 3 classes"),
        (toy_data(shape=(1, 8, 8)), {}, "cannot take the 1 x 8 x 8 images of 'second'"),
        (toy_data(), {"batch_size": 0}, "batch size"),
        (toy_data(), {"limit": -1}, "limit"),
        (toy_data(), {"device": "cuda:99"}, "not available"),
    ],
)
def test_evaluate_refuses_before_the_first_batch(second, keywords, cause):
    method = shiftplug.adapt("vdp", Net())
    with pytest.raises(ShiftplugError, match=cause):
        evaluate(method, {"first": toy_data(), "second": second}, **keywords)
    assert method.batches == 0


@pytest.fixture
def small():
    return shiftplug.provide("random", toy_data(), ipc=2)


def test_score_is_the_papers_protocol_written_out(small, monkeypatch):
    built = []
    monkeypatch.setattr(
        "shiftplug.evaluation._score.build_network", lambda *a: built.append(build_network(*a)) or built[0]
    )
    images, labels = torch.rand(60, 3, 8, 8), torch.arange(3).repeat(20)
    result = score(small, (images, labels), epochs=4, seed=3, device="cpu")

    mean, std = torch.tensor([small.mean, small.std]).view(2, 3, 1, 1)
    with seeded(3, 1, 0):
        network = build_network("convnet", (3, 8, 8), 3)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.01, momentum=0.9, weight_decay=5e-4)
    for rate in (0.01, 0.01, 0.001, 0.001):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        F.cross_entropy(network((small.images - mean) / std), small.labels).backward()
        optimizer.step()
    torch.testing.assert_close(built[0].state_dict(), network.state_dict(), rtol=0, atol=1e-6)
    assert result.accuracy == pytest.approx(100 * (network((images - mean) / std).argmax(1) == labels).float().mean())


def test_score_is_seeded_and_names_its_protocol(small, device):
    test, before = (torch.rand(90, 3, 8, 8), torch.arange(3).repeat(30)), random_state()
    with torch.inference_mode():
        result = score(small, test, epochs=2, networks=3, augment="crop-scale-rotate", device=device)
    assert random_state() == before
    assert result == score(small, test, epochs=2, networks=3, augment="crop-scale-rotate", device=device)
    assert (result.accuracy, result.std) == (statistics.fmean(result.accuracies), statistics.stdev(result.accuracies))
    assert len(set(result.accuracies)) > 1
    assert "crop-scale-rotate" in str(result)
    assert result.provenance["set"]["provider"] == "random"


def test_only_mnist_is_augmented_by_default(small):
    assert score(small, toy_data(1)).protocol.items() >= {"augment": "none", "epochs": 300}.items()
    small.provenance["data"]["source"] = "mnist"
    assert score(small, toy_data(1), epochs=1).protocol["augment"] == "crop-scale-rotate"


def test_test_classes_are_paired_by_name_or_by_label(npz, tmp_path):
    small = shiftplug.provide("random", shiftplug.load_data(npz), ipc=3)
    images, labels = toy_data(9)
    lacking = write_folder(tmp_path / "test", images[labels > 0], labels[labels > 0], small.classes)
    assert score(small, shiftplug.load_data(lacking), epochs=10).accuracy == 100
    gapped = shiftplug.CondensedSet(small.images, small.labels * 4 + 1)
    assert score(gapped, (images, labels * 4 + 1), epochs=10).accuracy == 100


def test_a_resized_set_is_scored_on_resized_images(npz):
    small = shiftplug.provide("random", shiftplug.load_data(npz, size=6), ipc=3)
    assert_same(small.images.shape, (9, 3, 6, 6))
    assert score(small, toy_data(9), epochs=10).accuracy == 100


def test_scoring_on_the_training_images_is_pointed_out(small):
    with pytest.warns(UserWarning, match="those that the set was made from"):
        score(small, toy_data(), epochs=1)
    with warnings.catch_warnings(action="error"):
        score(small, toy_data(5), epochs=1)


@pytest.mark.parametrize(
    ("test", "keywords", "cause"),
    [
        (toy_data(shape=(1, 9, 9)), {}, "are 3 x 8 x 8, but those of the data are 1 x 9 x 9"),
        (toy_data(classes=4), {}, "no image of these test classes: 3"),
        (toy_data(), {"arch": "vgg99"}, "architectures: convnet"),
        (toy_data(), {"augment": "mixup"}, "augmentations: none"),
        (toy_data(), {"networks": 0}, "networks"),
    ],
)
def test_score_refuses_before_training(small, test, keywords, cause):
    with pytest.raises(ShiftplugError, match=cause):
        score(small, test, progress=lambda *_: pytest.fail("it trained"), **keywords)
