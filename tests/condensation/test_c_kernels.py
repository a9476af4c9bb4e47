"""The ConvNet's passes in C, against autograd in float64."""

import copy
import shutil
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shiftplug._condensation.kernels import native
from shiftplug.toolkit import Backprop, build_network
from support import assert_same

CPU = torch.device("cpu")

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a compiler")


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def worst_error(arch, shape, count):
    """Of the logits, and of the gradients of the weights and the images, each relative to its own size."""
    network = build_network(arch, shape, 5)
    for parameter in network.parameters():  # as after training: the norms' scales and shifts matter
        parameter.data += 0.5 * torch.randn_like(parameter) * (parameter.ndim == 1)
    images, targets = torch.randn(count, *shape), torch.randn(count, 5).softmax(1)
    plain, precise = copy.deepcopy(network).double(), images.double().requires_grad_()
    logits = plain(precise)
    expected = [logits, *torch.autograd.grad(F.cross_entropy(logits, targets.double()), [*plain.parameters(), precise])]

    assert Backprop().in_c(network, shape, CPU)
    gradients, ours = Backprop().gradients(network, images, targets)
    features = Backprop().features(network.requires_grad_(False), images.requires_grad_())
    found = [ours, *gradients, *torch.autograd.grad(F.cross_entropy(network[-1](features), targets), images)]
    return max(((a - b).norm() / (b.norm() + 1e-9)).item() for a, b in zip(found, expected, strict=True))


def assert_autograds(*case):
    """Now and then, rounding puts a value on the other side of a ReLU. That changes a gradient's third digit."""
    for _ in range(6):
        error = worst_error(*case)
        assert error < 0.05
        if error < 5e-5:
            return
    pytest.fail(f"the error is {error}")


@pytest.mark.parametrize(
    ("arch", "shape", "count", "thread_count"),
    [
        ("convnet", (3, 32, 32), 2, 1),
        ("convnet-narrow", (1, 28, 28), 7, 1),  # two groups
        ("convnet-narrow", (4, 32, 48), 4, 3),  # unequal shares
        ("convnet-narrow", (2, 96, 32), 1, 2),  # a thread to spare
    ],
)
def test_the_passes_are_autograds(arch, shape, count, thread_count, threads):
    threads(thread_count)
    assert_autograds(arch, shape, count)


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_they_are_with_the_vectors_of_other_cpus(lanes, monkeypatch):
    built = native.compile_library(f"-DLANES={lanes}", "-O1")
    monkeypatch.setattr(native, "library", lambda: built)
    assert_autograds("convnet-narrow", (3, 32, 32), 2)


def test_a_result_depends_neither_on_earlier_calls_nor_on_the_rest_of_the_batch():
    network, images, labels = (
        build_network("convnet-narrow", (1, 28, 28), 3),
        torch.randn(9, 1, 28, 28),
        torch.arange(9),
    )
    first = Backprop().gradients(network, images, labels % 3)
    native._per_thread.memory.fill_(torch.nan)
    assert_same(Backprop().gradients(network, images, labels % 3), first)
    assert_same(Backprop().features(network, images[4:5]), Backprop().features(network, images)[4:5])
    assert Backprop().features(network, images[:0]).shape == (0, 2048)


def test_flat_images_and_nan_come_out_as_from_autograd():
    network, images = build_network("convnet-narrow", (3, 32, 32), 3), torch.zeros(3, 3, 32, 32)
    images[1], images[2, 0, 5, 5] = 100, torch.nan
    found = Backprop().logits(network, images)
    torch.testing.assert_close(found, network.double()(images.double()).float(), atol=1e-3, rtol=0, equal_nan=True)


def test_weights_that_train_still_get_their_gradient_through_features():
    network, images = build_network("convnet-narrow", (3, 32, 32), 3), torch.randn(2, 3, 32, 32, requires_grad=True)
    Backprop().features(network, images).square().sum().backward()
    assert network[0].weight.grad.abs().sum() > 0
    features = Backprop().features(network.requires_grad_(False), images)
    network[0].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        features.sum().backward()


def test_what_c_would_misread_never_reaches_it():
    network, shape = build_network("convnet-narrow", (3, 32, 32), 3), (3, 32, 32)
    assert not any(Backprop().in_c(network, other, CPU) for other in [(1, 32, 32), (3, 64, 32), (3, 30, 30)])
    with pytest.raises(RuntimeError, match="expected float32"):
        Backprop().features(network, torch.zeros(1, *shape).half())
    with pytest.raises(RuntimeError, match="Class values"):
        Backprop().gradients(network, torch.zeros(1, *shape), torch.tensor([3]))
    assert not Backprop().in_c(copy.deepcopy(network).double(), shape, CPU)
    network[4] = nn.Conv2d(32, 64, 5, padding=2)
    assert not Backprop().in_c(network, shape, CPU)


@pytest.mark.parametrize(
    ("name", "value"), [("CC", "no-such-compiler"), ("CC", "false"), ("SHIFTPLUG_NO_C_KERNELS", "1")]
)
def test_without_it_the_values_are_the_same(name, value, monkeypatch):
    network, images, targets = build_network("convnet", (3, 32, 32), 3), torch.randn(2, 3, 32, 32), torch.eye(3)[:2] / 2
    targets[:, 2] = 0.5
    expected = Backprop().gradients(network, images, targets)
    monkeypatch.setenv(name, value)
    monkeypatch.setattr(native, "library", native.library.__wrapped__)
    assert not Backprop().in_c(network, (3, 32, 32), CPU)
    torch.testing.assert_close(Backprop().gradients(network, images, targets), expected, atol=2e-3, rtol=0)
