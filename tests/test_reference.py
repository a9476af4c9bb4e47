"""Both jobs on real data. These skip without the reference data."""

import shutil

import numpy as np
import pytest
import timm
import torch
import torchvision

import shiftplug
from benchmarks import data as cifar_streams
from benchmarks import plain_dc
from plugin_dc._published import Pair, image_gradients
from shiftplug.toolkit import Backprop, build_network, normalize
from support import ROOT


@pytest.fixture(scope="module")
def resnet20(reference):
    checkpoint = reference("weights/cifar10_resnet20.th")
    spec = f"{ROOT}/benchmarks/models.py:ResNet20"
    return shiftplug.load_model(spec, checkpoint=checkpoint, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


@pytest.mark.parametrize(
    ("chosen", "limit", "source", "norm", "tent", "levels"),
    [
        ("2_impulse_noise", 300, 79.00, 44.67, 44.67, 0.003),
        pytest.param(None, None, 51.69, 28.59, 26.8, 1, marks=pytest.mark.slow),
    ],
)
def test_the_stream_errors(chosen, limit, source, norm, tent, levels, resnet20, reference, device):
    domains = shiftplug.load_domains(reference("stream"), corruptions=chosen)
    methods = {name: shiftplug.adapt(name, resnet20) for name in ("source", "norm", "tent", "vdp", "vdp-plus")}
    error = {
        name: shiftplug.evaluate(method, domains, batch_size=100, limit=limit, device=device).mean_error
        for name, method in methods.items()
    }
    assert (error["source"], error["norm"]) == pytest.approx((source, norm), abs=0.4 if limit else 0.06)
    assert error["tent"] == pytest.approx(tent, abs=0.7 if limit else 0.3)
    assert error["vdp"] <= error["norm"] + (1 if limit else 0.5)
    assert error["vdp-plus"] <= 20
    # Not by standing still: the teacher adds some grey levels to the image.
    assert sum(methods["vdp"].teacher.parameters()).square().mean().sqrt() > levels / 255


def test_the_benchmarks_script_makes_the_reference_streams(reference):
    test = np.load(reference("cifar10/test.npz"))
    for folder, make in (("stream", cifar_streams.stream), ("video", cifar_streams.video)):
        for number, (name, images, labels) in enumerate(make(test["images"], test["labels"], 0), start=1):
            saved = np.load(reference(f"{folder}/{number}_{name}.npz"))
            assert np.array_equal(images, saved["images"]), name
            assert np.array_equal(labels, saved["labels"])


def test_vdp_plus_spares_clean_images_and_bears_runs_of_one_class(resnet20, reference):
    clean = shiftplug.load_domains(reference("cifar10"))
    noisy = shiftplug.load_domains(reference("stream"), corruptions="1_gaussian_noise")
    for domains, protocol, allowed in ((clean, "continual", 0.7), (noisy, "correlated", -20)):
        source, plus = (
            shiftplug.evaluate(shiftplug.adapt(name, resnet20), domains, protocol=protocol, batch_size=100, limit=300)
            for name in ("source", "vdp-plus")
        )
        assert plus.mean_error <= source.mean_error + allowed


@pytest.mark.parametrize(
    ("name", "folder", "mean", "std"),
    [("mnist", "MNIST", 0.1307, 0.3081), ("fashion-mnist", "FashionMNIST", 0.2861, 0.3530)],
)
def test_named_data_has_the_published_statistics(reference, name, folder, mean, std):
    root = reference(folder).parent
    train = shiftplug.load_data(name, root=root)
    small, measured = shiftplug.provide("random", train, ipc=1), shiftplug.ClassImages((train.images, train.labels))
    assert (*small.mean, *small.std) == (mean, std)
    assert (*measured.mean, *measured.std) == pytest.approx((mean, std), abs=1e-4)
    assert (small.provenance["data"]["images"], len(shiftplug.load_data(name, split="test", root=root))) == (
        60_000,
        10_000,
    )


@pytest.mark.slow
def test_a_short_condensation_and_the_coresets_of_mnist_beat_random(reference, device):
    root = reference("MNIST").parent
    train, test = (shiftplug.load_data("mnist", split=split, root=root) for split in ("train", "test"))
    train = train.images[:1500], train.labels[:1500]
    providers = {"random": {}, "herding": {"epochs": 1}, "dc": {"iterations": 20, "real_batch": 16, "init": "real"}}
    sets = [shiftplug.provide(name, train, ipc=1, device=device, **options) for name, options in providers.items()]
    random, *others = (
        shiftplug.score(s, test, augment="none", epochs=40, limit=500, device=device).accuracy for s in sets
    )
    assert min(others) > random + 15


def test_the_tuned_step_is_the_plain_one_on_cifar10(reference):
    data = shiftplug.ClassImages(shiftplug.load_data(reference("cifar10"), split="test"))
    network, stock = build_network("convnet", data.shape, 10), plain_dc.convnet(3, 10)
    stock.load_state_dict(network.state_dict())
    real = [normalize(data.sample(label, 20), data.mean, data.std) for label in range(10)]
    synthetic = torch.randn(10, 1, *data.shape)
    found = image_gradients(network, map(Pair, range(10), real, synthetic), Backprop())
    tuned = torch.stack([gradient for _, gradient in found])
    plain = plain_dc.image_gradient(stock, real, synthetic)[1]
    assert (tuned - plain).norm() < 1e-2 * plain.norm()  # float32: rounding can flip a ReLU


def test_photographs_have_a_class_for_each_folder(reference):
    photos = shiftplug.load_data(reference("photos"))
    assert (len(photos), len(photos.classes), photos.labels.unique().tolist()) == (1000, 430, list(range(430)))


def test_source_is_a_plain_timm_loop_on_the_photographs(reference, tmp_path):
    folder, name = tmp_path, "resnet18.a1_in1k"
    for photographs in sorted(reference("photos").glob("n*"))[::25]:
        shutil.copytree(photographs, folder / photographs.name)
    network = timm.create_model(name, pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    photos, wnids = torchvision.datasets.ImageFolder(folder, transform), timm.data.ImageNetInfo().label_names()
    with torch.no_grad():
        wrong = sum(
            wnids[predicted] != photos.classes[label]
            for images, labels in torch.utils.data.DataLoader(photos, 20)
            for predicted, label in zip(network(images).argmax(1), labels, strict=True)
        )
    source = shiftplug.adapt("source", shiftplug.load_model(f"timm:{name}"))
    error = shiftplug.evaluate(source, shiftplug.load_domains(folder), batch_size=20).mean_error
    assert error == pytest.approx(100 * wrong / len(photos), abs=0.01)
    assert error < 25
