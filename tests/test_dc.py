import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import plain_dc
import plugin_dc
import shiftplug
from plugin_dc._distance import distance, layer_distance
from plugin_dc._matching import image_gradient
from plugin_dc._options import schedule
from shiftplug.toolkit import build_network, seeded
from support import assert_same, toy_data


def test_distance_by_hand():
    a = torch.tensor([[1.0, 0.0], [3.0, 4.0], [1.0, 1.0], [0.0, 0.0]])
    b = torch.tensor([[0.0, 2.0], [4.0, 3.0], [-1.0, -1.0], [1.0, 1.0]])
    expected = 1 + (1 - 24 / 25) + 2 + 1  # at right angles, close, opposed, and zero
    assert float(layer_distance(a, b)) == pytest.approx(expected, abs=1e-5)
    assert float(distance([a, a.view(4, 1, 2, 1)], [b, b.view(4, 1, 2, 1)])) == pytest.approx(2 * expected, abs=1e-5)


@given(st.integers(0, 2**31), st.floats(0.1, 100))
def test_distance_sees_only_each_rows_direction(seed, scale):
    a, b = torch.randn(2, 5, 3, 3, 3, generator=torch.Generator().manual_seed(seed))
    assert float(layer_distance(a, scale * a)) == pytest.approx(0, abs=1e-4)
    torch.testing.assert_close(layer_distance(scale * a, b), layer_distance(b, a))


@pytest.mark.parametrize(
    ("ipc", "expected"),
    {1: (1, 1), 10: (10, 50), 20: (20, 25), 30: (30, 20), 40: (40, 15), 50: (50, 10)}.items()
    | {2: (2, 50), 7: (7, 50), 15: (15, 35), 100: (50, 10)}.items(),
)
def test_the_schedule_is_the_published_table_and_covers_the_rest(ipc, expected):
    assert schedule(ipc) == expected


@pytest.mark.parametrize(("shape", "ipc", "chunk"), [((3, 32, 32), 1, 4), ((1, 28, 28), 2, 1), ((1, 28, 28), 1, 99)])
def test_the_tuned_step_gives_the_plain_image_gradient(shape, ipc, chunk, device):
    network, stock = build_network("convnet", shape, 3), plain_dc.convnet(shape[0], 3)
    stock.load_state_dict(network.state_dict())
    real = [torch.randn(count, *shape).to(device, torch.float64) for count in (9, 4, 1)]
    synthetic = torch.randn(3, ipc, *shape).to(device, torch.float64)
    tuned = image_gradient(network.to(synthetic), real, synthetic, chunk)
    torch.testing.assert_close(
        tuned, plain_dc.image_gradient(stock.to(synthetic), real, synthetic), rtol=1e-9, atol=1e-9
    )


def test_the_loop_is_the_recipe_written_out():
    """Two networks, with two image steps on each and training between them, from the same random draws."""
    images, labels = toy_data(5, (1, 28, 28), classes=2)
    small = plugin_dc.condense((images, labels), ipc=2, seed=4, iterations=2, inner=3, real_batch=3, device="cpu")

    mean, std = (images / 255).mean(), (images / 255).std(correction=0)
    real = [(images[labels == label] / 255 - mean) / std for label in range(2)]
    with seeded(4, 0):
        start = torch.randn(2, 2, 1, 28, 28)
    synthetic, velocity = start, 0
    for iteration in range(2):
        with seeded(4, 1, iteration):
            network = plain_dc.convnet(1, 2)
            optimizer = torch.optim.SGD(network.parameters(), lr=0.01, momentum=0.5)
            for step in range(2):
                drawn = [each[torch.randperm(5)[:3]] for each in real]
                velocity = 0.5 * velocity + plain_dc.image_gradient(network, drawn, synthetic)[1]
                synthetic = synthetic - 0.1 * velocity
                for _ in range(3 if step == 0 else 0):
                    torch.randperm(4)  # the shuffle, which cannot matter within one batch
                    optimizer.zero_grad()
                    F.cross_entropy(network(synthetic.flatten(0, 1)), torch.tensor([0, 0, 1, 1])).backward()
                    optimizer.step()

    learned = ((small.images - mean) / std).view_as(start)
    assert (learned - synthetic).norm() < 0.02 * (synthetic - start).norm()  # rounding can flip a ReLU
    assert small.images.min() < 0 < 1 < small.images.max()  # never clamped


def test_real_images_can_be_the_start():
    images, labels = toy_data()
    small = plugin_dc.condense((images, labels), ipc=2, init="real", iterations=0)
    nearest = torch.cdist(small.images.flatten(1), images.flatten(1) / 255).min(1)
    assert nearest.values.max() < 1e-3
    assert_same(labels[nearest.indices], small.labels)


def test_condense_is_the_registered_provider():
    direct = plugin_dc.condense(toy_data(), ipc=1, seed=2, iterations=2)
    registered = shiftplug.provide("dc", toy_data(), ipc=1, seed=2, iterations=2)
    assert_same(direct.images, registered.images)
    assert direct.provenance["options"] == registered.provenance["options"]
    assert direct.provenance["options"].items() >= {"outer": 1, "inner": 1, "real_batch": 256}.items()


def test_divergence_names_its_step():
    with pytest.raises(ValueError, match=r"diverged at iteration 1, step \d"):
        plugin_dc.condense(toy_data(), ipc=2, iterations=3, inner=3, network_lr=1e30)


def test_one_class_is_refused():
    with pytest.raises(ValueError, match="two classes or more"):
        plugin_dc.condense(toy_data(classes=1), ipc=1)
