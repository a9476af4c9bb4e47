"""`dc-fast`: its distances by hand, its step against a plain one, and packing."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

import shiftplug
from plugin_dc._head import RealBatch, head_loss
from plugin_dc._options import FastOptions
from plugin_dc._ridge.images import Inputs, centres, with_class_contrast
from plugin_dc._ridge.networks import Networks
from plugin_dc._ridge.presets import fast_settings
from plugin_dc._ridge.provider import RidgeRecipe, variation
from shiftplug import CondensedSet, ShiftplugError
from shiftplug.toolkit import Backprop, build_network, network_factory, normalize, pack, unpack
from support import assert_same, toy_data

CPU = torch.device("cpu")


def fast(data=None, **options):
    return shiftplug.provide("dc-fast", data or toy_data(), **{"ipc": 1, "iterations": 2} | options)


def test_every_class_counts_alike():
    real = RealBatch.of(torch.tensor([[0.0], [0.0], [0.0], [4.0]]), torch.tensor([0, 0, 0, 1]))
    assert (real.unit, real.means.tolist()) == (2, [[0], [2]])
    assert real.shares.tolist() == pytest.approx([1 / 6, 1 / 6, 1 / 6, 1 / 2])


def test_the_trained_loss_by_hand():
    """H = 2 + 18, so W = (1, -1) / 20, and each real image leads by a logit of 1."""
    features = torch.tensor([[1.0], [-1.0]])
    loss = head_loss(features[:, None], RealBatch.of(features, torch.arange(2)), untrained=0, trained=1, ridge=18)
    assert float(loss) == pytest.approx(0.31326, abs=1e-5)


def test_the_untrained_distance_is_that_of_the_gradients_at_zero_weights():
    synthetic, labels = torch.randn(3, 2, 5), torch.arange(3).repeat(4)
    real, weight = RealBatch.of(torch.randn(12, 5), labels), torch.zeros(5, 3, requires_grad=True)

    def gradient(features, label):
        return torch.autograd.grad(F.cross_entropy(features @ weight, torch.full((len(features),), label)), weight)[0]

    apart = sum((gradient(synthetic[c], c) - gradient(real.features[labels == c], c)).square().sum() for c in range(3))
    distance = head_loss(synthetic * real.unit, real, untrained=1, trained=0, ridge=1)
    torch.testing.assert_close(distance * 2 / 3, apart / 3)


def real_loss_after_training(synthetic, real, labels, ridge):
    classes, each, width = synthetic.shape
    features, targets = synthetic.flatten(0, 1), F.one_hot(torch.arange(classes).repeat_interleave(each)).to(real)
    hessian = features.T @ features + ridge * torch.eye(width).to(real)
    weights = torch.linalg.solve(hessian, features.T @ (targets - 1 / classes))
    return F.cross_entropy(10 * real @ weights, labels)


@given(st.integers(2, 5), st.integers(1, 4), st.integers(1, 12), st.sampled_from([0.01, 1, 30]))
def test_the_trained_loss_has_the_gradient_through_the_solve(classes, each, width, ridge):
    synthetic = torch.randn(classes, each, width, dtype=torch.float64, requires_grad=True)
    labels = torch.arange(classes).repeat(3)
    real = RealBatch.of(torch.randn(len(labels), width, dtype=torch.float64), labels)
    loss = head_loss(synthetic * real.unit, real, untrained=0, trained=1, ridge=ridge)
    plain = real_loss_after_training(synthetic, real.features, labels, ridge)
    torch.testing.assert_close(loss, plain)
    torch.testing.assert_close(*(torch.autograd.grad(value, synthetic)[0] for value in (loss, plain)))


def test_variation_by_hand():
    assert float(variation(torch.tensor([[0.0, 1.0], [2.0, 5.0]]))) == pytest.approx(3 + 2 - 0.02)
    assert variation(torch.tensor([[0.0, 0.01]])) == pytest.approx(0.01**2 / 2 / 0.02)


@pytest.mark.parametrize(("packed", "graph_pixels"), [(False, 2**18), (True, 2**18), (True, 5 * 64)])
def test_the_step_is_the_plain_one(packed, graph_pixels, device, monkeypatch):
    monkeypatch.setattr("plugin_dc._ridge.networks._GRAPH_PIXELS", graph_pixels)
    monkeypatch.setattr("torch.backends.cudnn.allow_tf32", False)
    on, o = torch.device(device), FastOptions(pack=packed, untrained=0.7, trained=1.3)
    data = shiftplug.ClassImages(toy_data()).to(on)
    run = shiftplug.Run(seed=0, device=on, progress=print, checkpoint=None)
    inputs, slots = Inputs(data, whiten=False, packed=packed, as_slots=True), torch.randn(3, 2, *data.shape).to(on)
    networks = Networks(inputs, network_factory(o.arch, data.shape, 3), fast_settings(o, 2), run)
    steps = RidgeRecipe(networks, slots.requires_grad_())
    network = steps.begin(0)[0]
    loss, gradient = steps.match(network, slots)

    images, labels = data.mixed(torch.arange(18))
    real = network[:-1](normalize(images, data.mean, data.std)).detach()
    synthetic = network[:-1](unpack(slots.flatten(0, 1)) if packed else slots.flatten(0, 1)).unflatten(0, (3, -1))
    unit = real.var(0, correction=0).sum().sqrt()
    real, synthetic = real / unit, synthetic / unit
    plain = 0.7 * (synthetic.mean(1) - real.view(3, 6, -1).mean(1)).square().sum() / 3 + o.smooth * variation(slots)
    plain = plain + 1.3 * real_loss_after_training(synthetic, real, labels, o.ridge)
    assert float(loss) == pytest.approx(3 * plain.item(), rel=1e-3)
    assert (gradient - torch.autograd.grad(plain, slots)[0]).norm() < 1e-2 * gradient.norm()


@pytest.mark.parametrize("arch", ["convnet", "convnet-narrow", "lenet"])
def test_features_are_differentiable_when_the_images_are(arch):
    network, images = build_network(arch, (3, 32, 32), 4).eval(), torch.randn(3, 3, 32, 32, requires_grad=True)
    found, plain = Backprop(chunk=2).features(network, images), network[:-1](images)
    torch.testing.assert_close(
        *(torch.autograd.grad(x.square().sum(), images)[0] for x in (found, plain)), atol=1e-3, rtol=1e-3
    )
    assert not Backprop().features(network, images.detach()).requires_grad


def test_the_default_effort_grows_with_the_images_up_to_a_limit():
    assert [fast_settings(FastOptions(), each).iterations for each in (1, 2, 4, 10, 50)] == [300, 600, 1000, 1000, 2000]


def test_centres_are_the_clusters_means():
    images = torch.tensor([0.0, 10, 2, 12]).repeat(8).view(32, 1, 1, 1)
    assert centres(images, 1).item() == 6
    assert sorted(centres(images, 2).flatten().tolist()) == [1, 11]
    assert centres(torch.ones(20, 1, 1, 1), 3).flatten().tolist() == [1, 1, 1]


def test_no_centre_is_one_image_or_the_mean_of_a_few():
    outlier = torch.tensor([0.0] * 30 + [160]).view(31, 1, 1, 1)
    assert sorted(centres(outlier, 2).flatten().tolist()) == [0, 10]  # with the 15 nearest
    for count in (3, 16, 40):  # each image has one bright pixel of its own
        images = torch.eye(144)[:count].view(count, 1, 12, 12)
        assert centres(images, count).max() < 1.01 / 16


@pytest.mark.parametrize("arch", ["timm:test_resnet", "timm:test_vit", "torchvision:mobilenet_v3_small", "mlp"])
def test_it_matches_on_anybodys_network(arch):
    data = toy_data(4, (3, 32, 32))
    start, once, again = (fast(data, iterations=count, outer=1, arch=arch, smooth=0).images for count in (0, 1, 1))
    assert (once - start).abs().mean() > 1e-3
    assert_same(again, once)


@pytest.mark.parametrize("packed", [False, True])
def test_blank_images_and_classes_of_one_image_stay_finite(packed):
    small = fast((torch.zeros(3, 1, 6, 6), torch.tensor([0, 0, 1])), pack=packed)
    assert small.labels.bincount().tolist() == [4 if packed else 1] * 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"trained": 0, "untrained": 0}, "nothing would be matched"),
        ({"arch": lambda: nn.Sequential(nn.Conv2d(3, 3, 8), nn.Flatten())}, "must end in an nn.Linear"),
        ({"arch": lambda: nn.Sequential(nn.Linear(8, 8), nn.Conv2d(3, 3, 8), nn.Flatten())}, "must end in an"),
        ({"data": toy_data(classes=1)}, "two classes or more"),
        ({"data": toy_data(shape=(1, 1, 9)), "pack": True}, "2 x 2 pixels"),
        ({"image_lr": 1e37}, "at iteration 1.*lower image_lr"),
    ],
)
def test_what_cannot_work_is_refused(options, cause):
    with pytest.raises(ShiftplugError, match=cause):
        fast(**options)


def test_unpacking_by_hand():
    images = unpack(torch.tensor([[[[0.0, 4, 8, 8], [1, 1, 2, 2]]]]))
    assert images[:, 0, 0].tolist() == [[0, 1, 3, 4], [8] * 4, [1] * 4, [2] * 4]


@given(st.integers(2, 9), st.integers(2, 9), st.integers(1, 3))
def test_flat_images_survive_packing_in_their_order(height, width, slots):
    images = torch.randn(4 * slots, 2, 1, 1).expand(-1, -1, height, width)
    assert pack(images).shape == (slots, 2, height, width)
    torch.testing.assert_close(unpack(pack(images)), images)


def test_a_packed_set_unpacks_itself_and_is_stored_packed(tmp_path):
    images, labels = toy_data(shape=(3, 32, 30))
    small, plain = (fast((images, 2 * labels), ipc=2, pack=packed) for packed in (True, False))
    assert (small.packed, plain.packed, small.slots.shape) == (True, False, plain.images.shape)
    assert_same(next(iter(DataLoader(small, batch_size=99))), [unpack(small.slots), plain.labels.repeat_interleave(4)])
    small.save(tmp_path / "packed")
    plain.save(tmp_path / "plain")
    assert (tmp_path / "packed").stat().st_size < 1.01 * (tmp_path / "plain").stat().st_size
    loaded = CondensedSet.load(tmp_path / "packed")
    assert_same([loaded.slots, loaded.images, loaded.labels], [small.slots, small.images, small.labels])


def test_it_is_the_default_and_packed_sets_are_reported_apart(run, other_npz):
    command = "condense --data toy.npz --ipc 1 -o iterations=1"
    assert "dc-fast packed" in run(f"{command} -o pack=true --out packed")[1]
    assert run(f"{command} --out plain")[0] == 0
    status, out, _ = run("score packed plain --data other.npz --epochs 1 --csv -")
    rows = [line.split(",") for line in out.splitlines()[1:]]
    assert (status, [(row[0], row[5]) for row in rows]) == (0, [("dc-fast packed", "12"), ("dc-fast", "3")])


def test_matching_improves_on_the_class_means_of_cifar10(reference, device):
    train = shiftplug.load_data(reference("cifar10"))
    train, held_out = ((train.images[rows], train.labels[rows]) for rows in (slice(10_000), slice(-1000, None)))
    means, matched = (
        shiftplug.score(small, held_out, arch="convnet-narrow", epochs=60, device=device).accuracy
        for small in (fast(train, iterations=count, real_batch=16, device=device) for count in (0, 60))
    )
    assert matched > means + 3


def test_the_images_get_their_classs_contrast():
    real = torch.tensor([0.0, 1.0]).repeat(4, 1, 8, 4)
    real[2:] = real[2:] / 2 + 0.25  # normalised, the classes' RMS are 2 and 1 over the root of 2.5
    data, faded = shiftplug.ClassImages((real, [0, 0, 1, 1])), 0.3 * torch.randn(2, 3, 1, 8, 8)
    restored = with_class_contrast(faded, data)
    torch.testing.assert_close(restored.square().mean((2, 3, 4)), torch.tensor([[4.0], [1.0]]).expand(2, 3) / 2.5)


@pytest.mark.parametrize(("darker", "ipc", "levelled"), [(0.02, 1, True), (0.3, 1, False), (0.02, 2, False)])
def test_single_images_of_about_equally_bright_classes_are_made_equally_bright(darker, ipc, levelled):
    real = torch.tensor([0.3, 1.0]).repeat(4, 1, 8, 4)
    real[2:] -= darker
    data, images = shiftplug.ClassImages((real, [0, 0, 1, 1])), torch.randn(2, ipc, 1, 8, 8)
    images[0] += 1
    brightness = with_class_contrast(images, data).mean((1, 2, 3, 4))
    assert (brightness.abs().max() < 1e-5) == levelled


@pytest.mark.parametrize(("arch", "is_blind"), [("convnet-narrow", True), ("mlp", False)])
def test_smoothing_fades_a_set_only_if_the_network_sees_its_scale(arch, is_blind):
    small = fast(toy_data(20, shape=(1, 8, 8)), iterations=30, smooth=10, arch=arch)
    assert (abs(small.normalized()[0].std() - 1) < 0.1) == is_blind


def test_a_new_network_and_real_batch_serve_later_iterations_too(monkeypatch):
    monkeypatch.setattr("plugin_dc._ridge.networks._KEPT_NETWORKS", 4)
    data, run = shiftplug.ClassImages(toy_data()), shiftplug.Run(seed=0, device=CPU, progress=print, checkpoint=None)
    inputs, settings = Inputs(data, whiten=False, packed=False), fast_settings(FastOptions(reuse=2), 1)
    networks = Networks(inputs, network_factory("mlp", data.shape, 3), settings, run)
    drawn = [networks.draw(iteration, torch.empty(0), torch.empty(0))[0] for iteration in range(10)]
    assert [drawn[::2].index(network) for network in drawn[1::2]] == [0, 1, 0, 1, 2]
    assert len(networks.turns) == 4


def test_a_start_keeps_no_fine_lines_of_one_large_image():
    images = torch.zeros(16, 1, 128, 128)
    images[0, :, :, ::2] = 16  # a fence, which the plain mean shows as stripes of 0 and 1
    assert torch.allclose(centres(images, 1), torch.tensor(0.5))
    assert centres(images[..., :32, :32], 1)[0, 0, 0, :4].tolist() == [1, 0, 1, 0]
