"""What a set may need in training: whitening, CutMix, soft labels and a rate; and random images treated alike."""

import json
import math
from pathlib import Path

import pytest
import scipy.fft
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import shiftplug
from shiftplug import CondensedSet, ShiftplugError, Training, score
from shiftplug._condensation.provide import providing
from shiftplug._condensation.scoring.scratch import RandomImages
from shiftplug._data.datasets import as_classified
from shiftplug.toolkit import Whitening, build_network, pack, seeded, unpack, warp_cutmix
from support import assert_same, scenes, toy_data, toy_test

OWN = {"augment": "cutmix", "flip": True, "epochs": 3, "batch_size": 4, "lr": 0.02, "schedule": "cosine"}
NOISE = torch.rand(90, 3, 8, 8, generator=torch.Generator().manual_seed(0)), torch.arange(3).repeat(30)


def own_set(packed=False, soft=False, **training):
    images, labels = toy_data(2)
    whitening = Whitening.fit(images / 255 - 0.5, half_size=packed)
    soft_labels = 0.7 * F.one_hot(labels.repeat_interleave(4 if packed else 1)) + 0.1 if soft else None
    record = {"provider": "mine", "training": OWN | training}
    return CondensedSet(
        images / 255, labels, provenance=record, packed=packed, whitening=whitening, soft_labels=soft_labels
    )


def test_whitening_by_hand():
    """The mean and the difference of two pixels have the variances 18 and 2, so the ridge is 1."""
    images = torch.tensor([[4.0, 2], [2, 4]]).view(2, 1, 1, 2)
    scale = math.sqrt((18 / 19 + 2 / 3) / 2)
    mean, difference = 3 / math.sqrt(19) / scale, 1 / math.sqrt(3) / scale
    assert Whitening.fit(images)(images)[0].flatten().tolist() == pytest.approx([mean + difference, mean - difference])


def test_whitening_evens_out_the_spectrum():
    images = scenes(200)[0] - 0.5
    whitened = Whitening.fit(images)(images)
    before, after = (scipy.fft.dctn(each.numpy(), axes=(2, 3), norm="ortho").var(0) for each in (images, whitened))
    assert whitened.square().mean().item() == pytest.approx(1, rel=1e-4)
    assert after.max() / after.mean() < before.max() / before.mean() / 4


@given(st.integers(1, 4), st.integers(2, 9), st.integers(2, 9))
def test_sharp_packing_keeps_all_that_a_half_size_whitening_sees(channels, height, width):
    images = torch.randn(8, channels, height, width)
    whole, half = Whitening.fit(images), Whitening.fit(images, half_size=True)
    torch.testing.assert_close(whole.invert(whole(images)), images, atol=1e-3, rtol=0)
    torch.testing.assert_close(half(unpack(pack(images, sharp=True))), half(images), atol=1e-3, rtol=0)


def test_cutmix_mixes_the_targets_as_it_does_the_pixels(monkeypatch):
    monkeypatch.setattr("shiftplug._condensation.networks.augment.warp", lambda images, *_: images)
    targets = torch.eye(2).repeat(200, 1)
    images, mixed = warp_cutmix(targets.view(-1, 2, 1, 1).expand(-1, -1, 12, 20), targets)
    torch.testing.assert_close(images.mean((2, 3)), mixed)
    assert 0.25 < (mixed * (1 - targets)).sum(1).mean() < 0.4  # half the area, less what hangs over the edge


@pytest.mark.parametrize("flip", [False, True])
def test_cutmix_mirrors_only_if_it_may(flip):
    images = torch.linspace(-1, 1, 16).expand(50, 1, 16, 16)
    mixed, _ = warp_cutmix(images, torch.ones(50, 1), flip=flip)
    assert ((mixed * images).sum((1, 2, 3)) < 0).any() == flip


@pytest.mark.parametrize("soft", [False, True])
def test_score_and_a_users_loop_are_the_sets_recipe_written_out(soft, monkeypatch):
    small, built = own_set(soft=soft), []
    monkeypatch.setattr("shiftplug._condensation.scoring.scratch.check_trained", lambda net, _: built.append(net))
    result, training = score(small, NOISE, seed=3, device="cpu"), Training(small)
    with seeded(3, 1, 0):
        users = build_network("convnet", (3, 8, 8), 3)
        optimizer, schedule = training.optimizer(users)
        for inputs, targets in training.batches(users):
            optimizer.zero_grad()
            F.cross_entropy(users(inputs), targets).backward()
            optimizer.step()
            schedule.step()

    inputs, targets = small.whitening(small.normalized()[0]), small.soft_labels if soft else torch.eye(3)[small.labels]
    with seeded(3, 1, 0):
        plain = build_network("convnet", (3, 8, 8), 3)
        optimizer = torch.optim.SGD(plain.parameters(), momentum=0.9, weight_decay=5e-4)
        for step, rows in enumerate(rows for _ in range(3) for rows in torch.randperm(6).split(4)):
            optimizer.param_groups[0]["lr"] = 0.01 * (1 + math.cos(math.pi * step / 6))
            optimizer.zero_grad()
            mixed, mixed_targets = warp_cutmix(inputs[rows], targets[rows])
            F.cross_entropy(plain(mixed), mixed_targets).backward()
            optimizer.step()
    for network in (built[0], users):
        torch.testing.assert_close(network.state_dict(), plain.state_dict(), rtol=0, atol=1e-5)
    right = plain(training.preprocess(NOISE[0])).argmax(1) == NOISE[1]
    assert result.accuracy == pytest.approx(100 * right.float().mean())
    assert result.protocol == training.settings
    assert (result.protocol["whitening"], "soft_labels" in result.protocol) == (True, soft)


def test_the_papers_protocol_leaves_all_of_it_out():
    small = own_set(soft=True)
    ours, plain = (
        score(each, NOISE, protocol="paper", epochs=3) for each in (small, CondensedSet(small.images, small.labels))
    )
    assert (ours.accuracy, ours.protocol) == (plain.accuracy, plain.protocol)
    assert Training(small, protocol="paper").settings["epochs"] == 300
    assert Training(own_set(flip=False)).settings["augment"] == "cutmix-no-flip"
    assert Training(small, augment="none", epochs=7).settings.items() >= {"lr": 0.02, "epochs": 7}.items()


@pytest.mark.parametrize("flip", [False, True])
def test_a_plain_finish_gives_the_last_epochs_the_images_themselves(flip):
    small = own_set(epochs=20, batch_size=6, plain_finish=0.26, flip=flip)
    training = Training(small)
    stored, batches = training.preprocess(small.images), [inputs for inputs, _ in training.batches(nn.Linear(1, 1))]

    def among(inputs, images):
        return (inputs[:, None] == images).flatten(2).all(2).any(1)

    assert [bool(among(each, torch.cat([stored, stored.flip(3)])).all()) for each in batches] == [False] * 15 + [
        True
    ] * 5
    assert among(torch.cat(batches[15:]), stored).all() != flip
    assert "plain_finish" not in Training(small, augment="dsa").settings


def test_batch_norm_never_gets_one_image_and_the_rate_still_ends_at_zero():
    network, training = nn.Sequential(nn.BatchNorm2d(3)), Training(own_set(batch_size=5))
    optimizer, schedule = training.optimizer(network)
    sizes = [(optimizer.step(), schedule.step(), len(inputs))[2] for inputs, _ in training.batches(network)]
    assert (sizes, schedule.get_last_lr()) == ([6] * 3, [0])


@pytest.mark.parametrize(
    ("attempt", "cause"),
    [
        (lambda: Training(own_set(lr=-1)), "trained with lr -1"),
        (lambda: Training(own_set(lr=math.inf)), "trained with lr inf"),
        (lambda: Training(own_set(schedule="linear")), "schedule 'linear'.*protocol paper"),
        (lambda: Training(own_set(augment=["dsa"])), "unknown augmentation"),
        (lambda: Training(own_set(), protocol="mine"), "protocols: set, paper"),
        (lambda: Training(own_set(), epochs=0), "epochs"),
        (lambda: Training("small.safetensors"), "CondensedSet.load"),
        (lambda: Training(own_set()).preprocess(torch.zeros(1, 3, 9, 9)), r"\(N, 3, 8, 8\)"),
        (lambda: Training(own_set()).preprocess(toy_data()[0]), "divide bytes by 255"),
        (lambda: Whitening(torch.eye(2), torch.ones(3, 4, 4)), "colours"),
        (lambda: CondensedSet(torch.rand(1, 3, 4, 4), [0], whitening=own_set().whitening), "its own shape"),
        (lambda: CondensedSet(torch.rand(1, 3, 4, 4), [1], soft_labels=torch.ones(1, 2)), "sum to 1"),
        (lambda: CondensedSet(torch.rand(1, 3, 4, 4), [1], soft_labels=torch.ones(1, 1)), "2 classes"),
        (lambda: score(own_set(), NOISE, random_from=toy_data(classes=2)), "none of the set's class '2'"),
        (lambda: score(own_set(), NOISE, random_from=toy_data(shape=(3, 9, 9))), "at random are 3 x 9 x 9"),
        (lambda: score(own_set(), NOISE, random_from=NOISE, backbone="timm:x"), "random_from is for networks trained"),
    ],
)
def test_what_cannot_work_is_refused(attempt, cause):
    with pytest.raises(ShiftplugError, match=cause):
        attempt()


@pytest.mark.parametrize("format", ["imagefolder", "npz", "dc"])
def test_a_set_that_other_tools_would_train_worse_on_is_not_exported(format, tmp_path):
    with pytest.raises(ShiftplugError, match="without this set's whitening and soft labels"):
        own_set(soft=True).export(tmp_path / "out", format)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", ["imagefolder", "npz", "dc"])
def test_an_export_is_trained_on_as_its_set_is(format, tmp_path):
    images, labels = toy_data(2)
    rows = labels.argsort(stable=True)
    small = CondensedSet(images[rows] / 255, labels[rows], mean=[0.1] * 3, std=[2] * 3, provenance={"training": OWN})
    small.export(out := tmp_path / "out", format)
    ours, theirs = (score(each, NOISE, arch="mlp") for each in (small, out if out.is_dir() else CondensedSet.load(out)))
    assert (ours.protocol, ours.provenance["preprocessing"]) == (theirs.protocol, theirs.provenance["preprocessing"])


def test_a_host_gets_a_set_without_whitening_or_is_refused():
    def made(provider, **options):
        with providing(provider, toy_data(), options, 1, 0, "cpu", None, None, plain=True) as small:
            return small

    assert made("dc-plus", iterations=1).whitening is None
    with pytest.raises(ShiftplugError, match="leave out whiten and soft_labels"):
        made("dc-plus", soft_labels=True)
    with pytest.raises(ShiftplugError, match="this host would train without this set's whitening"):
        made(lambda *_, **__: own_set())


def test_the_training_is_saved_with_the_set(tmp_path):
    small, path = own_set(packed=True, soft=True), tmp_path / "set"
    small.save(path)
    loaded = CondensedSet.load(path)
    assert_same([loaded.soft_labels, vars(loaded.whitening)], [small.soft_labels, vars(small.whitening)])
    assert Training(loaded).settings == Training(small).settings


@pytest.mark.parametrize("packed", [False, True])
def test_random_images_are_real_ones_treated_as_the_sets_are(packed):
    small, (images, labels) = own_set(packed), toy_data(9)
    source = RandomImages(as_classified((images, labels)), (3, 8, 8), False)
    drawn, other = (source.draw(small, False, 0, index, torch.device("cpu")) for index in (0, 1))
    assert (drawn.packed, Training(drawn).settings) == (packed, Training(small).settings)
    seen, real = (Training(each).preprocess(x).flatten(1) for each, x in ((drawn, drawn.images), (small, images / 255)))
    distance, nearest = (seen[:, None] - real).norm(dim=2).min(1)
    assert distance.max() < 1e-3
    assert (labels[nearest].tolist(), len(nearest.unique())) == (small.labels.tolist(), len(small))
    assert not drawn.images.equal(other.images)


def test_random_images_get_a_teachers_soft_labels(monkeypatch):
    monkeypatch.setattr("shiftplug._condensation.training.MIN_STEPS", 40)
    source = RandomImages(as_classified(toy_data()), (3, 8, 8), False)
    drawn = source.draw(own_set(soft=True), True, 0, 0, torch.device("cpu"))
    assert drawn.soft_labels.argmax(1).equal(drawn.labels)
    assert 0.9 < drawn.soft_labels.max(1).values.min() < drawn.soft_labels.max()


def test_the_gain_of_useless_images_is_negative():
    useless, seen = CondensedSet(NOISE[0][:6], NOISE[1][:6], provenance={"training": OWN}), []
    how = {"arch": "mlp", "epochs": 40, "networks": 2}
    result = score(useless, toy_test(), random_from=toy_data(), progress=lambda *step: seen.append(step), **how)
    assert (result.random_accuracies, result.gain) == ([100, 100], result.accuracy - 100)
    assert result.accuracies == score(useless, toy_test(), **how).accuracies
    assert result.gain < -20
    assert seen == [(done, 164) for done in range(1, 165)]


def test_the_command_shows_the_gain_and_report_keeps_it(run, other_npz, monkeypatch):
    monkeypatch.setattr("shiftplug._condensation.training.MIN_STEPS", 2)
    Path("toy").mkdir()
    Path("toy.npz").rename("toy/train.npz")
    Path("other.npz").rename("toy/test.npz")
    own_set(soft=True).save("own")
    shiftplug.provide("random", toy_data(), ipc=2).save("plain")
    status, out, _ = run("score own plain --data toy --epochs 1 --random --csv - --json scores.json")
    header, own, plain = (line.split(",") for line in out.replace(", ", "+").splitlines())
    assert (status, header[4], header[-2:]) == (0, "with", ["random", "gain"])
    assert (own[4], plain[4]) == ('"whitening+soft labels+own rate"', "")
    assert float(own[-4]) - float(own[-2]) == pytest.approx(float(own[-1]), abs=1e-3)
    assert run("report scores.json --csv -")[1] == out
    assert run("score own --data toy --epochs 1 --recipe paper --json paper.json")[0] == 0
    assert [json.loads(Path(name).read_text())["version"] for name in ("scores.json", "paper.json")] == [4, 1]


def test_bfloat16_is_used_and_named():
    kinds = set()

    def arch():
        network = nn.Sequential(nn.Flatten(), nn.Linear(192, 3))
        network.register_forward_hook(lambda module, _, out: kinds.add((module.training, out.dtype)))
        return network

    result = score(own_set(), toy_test(), arch=arch, amp=True, device="cpu")
    assert kinds == {(True, torch.bfloat16), (False, torch.float32)}
    assert "bfloat16" in str(result)
