"""`dc-plus`: its step against a plain one, its pool of networks, and the sets that it gives."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import shiftplug
from plugin_dc._head import ridge_weights
from plugin_dc._options import PlusOptions
from plugin_dc._ridge.images import Inputs, explained_share
from plugin_dc._ridge.networks import NetworkPool, Networks
from plugin_dc._ridge.presets import blank_share, faces_one_way, facing_agreement, plus_settings
from plugin_dc._ridge.provider import RidgeRecipe
from shiftplug import ShiftplugError, Training
from shiftplug.toolkit import network_factory, normalize, unpack
from support import assert_same, scenes, toy_data, toy_test

CPU = torch.device("cpu")


def plus(data=None, **options):
    return shiftplug.provide("dc-plus", data or toy_data(), **{"ipc": 1, "iterations": 2} | options)


def plain_weights(features, targets, ridge):
    hessian = features.T @ features + ridge * torch.eye(features.shape[1]).to(features)
    return torch.linalg.solve(hessian, features.T @ targets).T


def test_ridge_regression_by_hand():
    """(1 * 3 + 2 * 1) / (1 + 4 + 5)"""
    assert ridge_weights(torch.tensor([[1.0], [2.0]]), torch.tensor([[3.0], [1.0]]), 5).item() == pytest.approx(0.5)


@given(st.integers(1, 8), st.integers(1, 8), st.sampled_from([0.01, 1, 30]))
def test_its_gradient_is_that_through_the_solve(images, width, ridge):
    inputs = [torch.randn(images, size, dtype=torch.float64, requires_grad=True) for size in (width, 3)]
    ours, plain, slope = ridge_weights(*inputs, ridge), plain_weights(*inputs, ridge), torch.randn(3, width).double()
    torch.testing.assert_close(ours, plain)
    torch.testing.assert_close(*(torch.autograd.grad(weights, inputs, slope) for weights in (ours, plain)))


@pytest.mark.parametrize(("shape", "each", "pack"), [((3, 8, 8), 2, False), ((3, 32, 32), 8, True)])
def test_the_step_is_the_plain_one(shape, each, pack, device, monkeypatch):
    monkeypatch.setattr("torch.backends.cudnn.allow_tf32", False)
    on, options = (
        torch.device(device),
        PlusOptions(pack=pack, flip=True, soft_labels=True, amp=False, means=0.7, ridge=0.3),
    )
    data = shiftplug.ClassImages(toy_data(shape=shape)).to(on)
    run, inputs = (
        shiftplug.Run(seed=0, device=on, progress=print, checkpoint=None),
        Inputs(data, whiten=True, packed=pack),
    )
    synthetic, fresh = torch.randn(3, each, *shape).to(on), network_factory(options.arch, shape, 3)
    recipe = RidgeRecipe(
        Networks(inputs, fresh, replace(plus_settings(options, data, each), shift=False), run), synthetic
    )
    monkeypatch.setattr("torch.rand", torch.ones)  # so that the real batch is not mirrored
    network = recipe.begin(0)[0]
    loss, gradient = recipe.match(network, synthetic)

    leaves = [each.clone().requires_grad_() for each in (synthetic, recipe.labels, recipe.log_scale)]
    images, labels = data.mixed(torch.arange(18))
    real = network[:-1](inputs.whitening(normalize(images, data.mean, data.std)))
    seen, targets = inputs.whitening(inputs.whitening.invert(leaves[0].flatten(0, 1))), leaves[1] - 1 / 3
    seen, targets = torch.cat([seen, seen.flip(3)]), torch.cat([targets, targets])
    unit = real.var(0, correction=0).sum().sqrt()
    features = network[:-1](seen) / unit
    weights = plain_weights(features.double(), targets.double(), 0.3).float()
    apart = features.view(-1, 3, each, features.shape[1]).mean((0, 2)) - real.view(3, 6, -1).mean(1) / unit
    plain = F.cross_entropy(leaves[2].exp() * real / unit @ weights.T, labels) + 0.7 * apart.square().sum() / 3
    assert float(loss) == pytest.approx(3 * plain.item(), rel=1e-2)
    found = gradient, recipe.labels.grad, recipe.log_scale.grad
    for ours, expected in zip(found, torch.autograd.grad(plain, leaves), strict=True):
        assert (ours - expected).norm() < 3e-2 * expected.norm()


@pytest.mark.parametrize(("whiten", "pack"), [(True, False), (True, True), (False, True), (False, False)])
def test_a_network_is_given_the_inputs_that_were_learned(whiten, pack):
    data = shiftplug.ClassImages(toy_data(shape=(3, 9, 8)))
    inputs, learned = Inputs(data, whiten=whiten, packed=pack), torch.randn(8, 3, 9, 8)
    read = normalize((unpack if pack else torch.clone)(inputs.stored(learned)), data.mean, data.std)
    torch.testing.assert_close(inputs.whitening(read) if whiten else read, inputs.synthetic(learned), atol=1e-3, rtol=0)


def test_the_explained_share_by_hand():
    """The means 1 and 5 lie 2 from the middle, and each value 1 from its mean."""
    assert explained_share(torch.tensor([[0.0], [2], [4], [6]]), torch.tensor([0, 0, 2, 2])) == pytest.approx(4 / 5)


@pytest.mark.parametrize("telling", [False, True])
def test_whitening_keeps_the_mean_colour_where_it_tells_the_classes_apart(telling):
    images, labels = scenes(120)
    brightness = (labels if telling else torch.arange(120) % 6).view(-1, 1, 1, 1) / 10
    gains = plus((images / 2 + brightness, labels), iterations=0).whitening.gains
    assert (gains[:, 0, 0].min() >= 0.2499 * gains.max()) == telling


def test_the_blank_share_by_hand():
    """The median colour is (1, 5). The third pixel has it in one channel only."""
    assert blank_share(torch.tensor([[1.0, 1, 1, 0, 1], [5, 5, 2, 9, 5]]).view(1, 2, 1, 5)) == pytest.approx(3 / 5)


@pytest.mark.parametrize("paper", [(0, 0, 0), (255, 250, 220)])
def test_strokes_on_a_blank_background_get_no_cutmix_and_whitening_only_if_it_is_asked_for(paper):
    images, labels = toy_data()
    images[:, :, 2:] = torch.tensor(paper).view(3, 1, 1)
    made = (
        plus((images, labels), ipc=2, pack=True),
        plus((images, labels), ipc=2, pack=True, whiten=True),
        plus(ipc=2, pack=True),
    )
    assert [each.provenance["training"]["augment"] for each in made] == ["dsa", "dsa", "cutmix"]
    assert [each.whitening is not None for each in made] == [False, True, True]
    assert [each.provenance["options"]["whiten"] for each in made] == [False, True, True]


@pytest.mark.parametrize(
    ("each", "pack", "expected"),
    [
        (1, False, (5000, 60)),
        (10, False, (4000, 60)),
        (40, True, (4000, 80)),
        (40, False, (2000, 80)),
        (100, False, (2000, 200)),
    ],
)
def test_the_defaults_follow_the_stored_images(each, pack, expected):
    data = shiftplug.ClassImages(toy_data(classes=10))
    settings = plus_settings(PlusOptions(pack=pack, flip=True), data, each)
    assert (settings.iterations, settings.real_batch) == expected


@pytest.mark.parametrize(
    ("side", "each", "expected"), [(64, 1, (5000, 200)), (128, 1, (2500, 100)), (128, 10, (1000, 100))]
)
def test_large_images_get_less_effort(side, each, expected):
    settings = plus_settings(PlusOptions(), shiftplug.ClassImages(toy_data(2, (3, side, side))), each)
    assert (settings.iterations, settings.real_batch) == expected


@pytest.mark.parametrize(
    ("side", "options", "strength"),
    [(64, {}, 0.1), (32, {}, 1), (64, {"init": "real"}, 1), (64, {"arch": "mlp"}, 1)],
)
def test_a_blurred_start_is_faint_if_the_network_cannot_tell(side, options, strength, monkeypatch):
    starts = []
    monkeypatch.setattr(RidgeRecipe, "learn", lambda _, synthetic, *args, **state: starts.append(synthetic))
    plus(toy_data(2, (3, side, side)), **options)
    assert starts[0].square().mean().sqrt().item() == pytest.approx(strength, rel=1e-3)


@pytest.mark.parametrize(("few", "offsets"), [(19, {-1, 0, 1}), (18, {0})])
def test_real_batches_are_shifted_by_up_to_a_tenth_only_where_there_are_few_images(few, offsets, monkeypatch):
    monkeypatch.setattr("plugin_dc._ridge.presets._FEW_REAL_IMAGES", few)
    images, labels = torch.rand(18, 1, 10, 10) / 2, torch.arange(18) % 2
    images[..., 4, 4] = 1
    data, run = (
        shiftplug.ClassImages((images, labels)),
        shiftplug.Run(seed=0, device=CPU, progress=print, checkpoint=None),
    )
    settings, inputs = plus_settings(PlusOptions(reuse=1), data, 1), Inputs(data, whiten=False, packed=False)
    networks = Networks(inputs, lambda: torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(100, 2)), settings, run)
    peaks = [int(networks.draw(turn, images[:2], torch.eye(2))[1].means[0].argmax()) for turn in range(40)]
    assert {peak // 10 - 4 for peak in peaks} == {peak % 10 - 4 for peak in peaks} == offsets


@pytest.mark.parametrize(("rows", "expected"), [([[3, 1], [2, 0]], 1), ([[3, 1], [0, 1]], -0.8), ([[3, 1]], 0)])
def test_the_agreement_in_facing_by_hand(rows, expected):
    """In the second, mirroring changes (2, -2) and (-1, 1): a product of -4, over a mean square of 5."""
    assert facing_agreement(torch.tensor(rows).float().view(-1, 1, 1, 2)) == pytest.approx(expected)


@pytest.mark.parametrize("mixed", [False, True])
def test_named_classes_are_mirrored_only_if_they_face_either_way(mixed):
    images = torch.rand(32, 1, 8, 8) / 4 + torch.linspace(0, 0.7, 8)
    images[::2] = images[::2].flip(3) if mixed else images[::2]
    data = shiftplug.ClassImages(shiftplug.CondensedSet(images, torch.arange(32) // 16, ["boot", "sandal"]))
    assert faces_one_way(data) != mixed
    assert [plus_settings(PlusOptions(flip=flip), data, 1).flip for flip in (None, True)] == [mixed, True]


def test_cached_real_images_are_those_whitened_anew(monkeypatch):
    data, rows = shiftplug.ClassImages(toy_data()), torch.tensor([7, 0, 17])
    cached = Inputs(data, whiten=True, packed=False).real(rows)
    monkeypatch.setattr("plugin_dc._ridge.images._CACHED_VALUES", 0)
    torch.testing.assert_close(cached, Inputs(data, whiten=True, packed=False).real(rows), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("cutmix", [False, True])
def test_only_the_network_whose_turn_it_is_trains_and_they_start_anew_at_different_times(cutmix, monkeypatch):
    monkeypatch.setattr("plugin_dc._ridge.networks._RESET_STEPS", 12)
    fresh, made, iteration = network_factory("mlp", (1, 4, 4), 2), [], -1
    settings = replace(plus_settings(PlusOptions(networks=2), shiftplug.ClassImages(toy_data()), 1), cutmix=cutmix)
    pool = NetworkPool(lambda: made.append(iteration) or fresh(), settings, CPU)
    for iteration in range(14):
        before = [network[1].weight.clone() for network in pool.networks]
        pool.train(iteration, torch.randn(2, 1, 4, 4), torch.eye(2))
        pool.networks.requires_grad_(False)
        same = [network[1].weight.equal(old) for network, old in zip(pool.networks, before, strict=True)]
        assert same == [iteration % 2 == 1, iteration % 2 == 0]
    assert made == [-1, -1, 5, 8, 13]


@pytest.mark.parametrize(("networks", "reuse"), [(2, 1), (2, 3), (0, 3)])
def test_a_run_that_stops_within_a_turn_or_at_a_reset_gives_the_unbroken_set(networks, reuse, monkeypatch, tmp_path):
    monkeypatch.setattr("plugin_dc._ridge.networks._RESET_STEPS", 6)
    options = {
        "iterations": 7 * reuse,
        "networks": networks,
        "reuse": reuse,
        "soft_labels": True,
        "arch": "support:Net",
    }
    for last in (1, 3 * reuse, 4 * reuse, 5 * reuse + 1):

        def stop(done, total, last=last):
            if done == last:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            plus(checkpoint=tmp_path / "run", progress=stop, **options)
    resumed, unbroken = plus(checkpoint=tmp_path / "run", **options), plus(**options)
    assert_same([resumed.images, resumed.soft_labels], [unbroken.images, unbroken.soft_labels])


def test_labels_are_hard_unless_they_are_asked_for_and_keep_the_datas_numbers():
    images, labels = toy_data()
    images[::3][:3] = images[1]  # half of one class is like another
    hard, soft = (plus((images, 2 * labels), soft_labels=each, iterations=5) for each in (False, True))
    assert (hard.soft_labels, "soft_labels" in Training(hard).settings) == (None, False)
    assert (soft.soft_labels.argmax(1).tolist(), soft.soft_labels[:, 1::2].sum()) == ([0, 2, 4], 0)
    assert [Training(each).settings.get("plain_finish") for each in (hard, soft)] == [0.1, None]
    assert soft.soft_labels.max(1).values.min() < 1
    clean = plus((toy_data(20)[0], 2 * toy_data(20)[1]), soft_labels=True)
    assert shiftplug.score(clean, (toy_test()[0], 2 * toy_test()[1]), epochs=30).accuracy > 80


def test_a_small_class_keeps_its_real_images_and_hard_labels():
    images, labels = toy_data()
    rows = (labels != 1) | (torch.arange(18) == 1)
    small = plus((images[rows], labels[rows]), ipc=2, keep_small_classes=True, soft_labels=True)
    assert_same([small.images[2], small.soft_labels[2]], [images[1] / 255, torch.eye(3)[1]])
    assert (len(small), small.whitening.gains.shape) == (5, (3, 8, 8))


def test_digits_are_not_mirrored_and_whitening_can_be_left_out():
    small = plus(ipc=6, pack=True, whiten=False)
    assert (small.whitening, Training(small).settings["augment"]) == (None, "cutmix-no-flip")
    assert Training(plus(flip=True)).settings["augment"] == "cutmix"


@pytest.mark.parametrize("arch", ["timm:test_resnet", "timm:test_vit", "mlp"])
def test_it_learns_on_anybodys_network(arch):
    data = toy_data(4, (3, 32, 32))
    start, once, again = (plus(data, iterations=count, networks=1, arch=arch).images for count in (0, 1, 1))
    assert (once - start).abs().mean() > 1e-3
    assert_same(again, once)


@pytest.mark.parametrize("whiten", [None, True])
@pytest.mark.parametrize("pack", [False, True])
def test_blank_images_and_classes_of_one_image_stay_blank(pack, whiten):
    small = plus((torch.zeros(3, 1, 6, 6), torch.tensor([0, 0, 1])), pack=pack, whiten=whiten)
    assert small.images.abs().max() < 1e-3


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"data": toy_data(classes=1)}, "two classes or more"),
        ({"data": toy_data(shape=(1, 1, 9)), "pack": True}, "2 x 2 pixels"),
        ({"image_lr": 1e37}, "at iteration .*lower image_lr"),
    ],
)
def test_what_cannot_work_is_refused(options, cause):
    with pytest.raises(ShiftplugError, match=cause):
        plus(**options)


@pytest.mark.parametrize("name", ["dc-fast", "dc-plus"])
def test_bfloat16_is_used_only_on_request_and_changes_little(name):
    run = {"ipc": 1, "iterations": 1, "device": "cpu"}
    plain, halved = (shiftplug.provide(name, toy_data(4, (3, 34, 34)), **run, amp=amp) for amp in (None, True))
    assert [each.provenance["options"]["amp"] for each in (plain, halved)] == [False, True]
    assert not halved.images.equal(plain.images)
    assert halved.provenance["loss"] == pytest.approx(plain.provenance["loss"], rel=0.1, abs=0.01)


def test_it_beats_random_images_treated_alike_on_cifar10(reference, device):
    train = shiftplug.load_data(reference("cifar10"))
    train, held_out = ((train.images[rows], train.labels[rows]) for rows in (slice(5000), slice(-1000, None)))
    small = plus(train, iterations=80, real_batch=12, image_lr=0.2, device=device)
    assert shiftplug.score(small, held_out, arch="convnet-narrow", epochs=80, random_from=train, device=device).gain > 6
