import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import plugin_dc
import shiftplug
from benchmarks import plain_dc
from plugin_dc._published import Pair, batched_gradients, distance, image_gradients, layer_distance, schedule
from shiftplug.toolkit import Backprop, build_network, draw_dsa, seeded
from support import Net, assert_same, toy_data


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


def tuned(network, real, synthetic, chunk=2, batched=False, amp=False):
    pairs = [Pair(label, *each) for label, each in enumerate(zip(real, synthetic, strict=True))]
    if batched:
        found = batched_gradients(network, pairs, Backprop(chunk=chunk, amp=amp), max(map(len, real)))
    else:
        found = image_gradients(network, pairs, Backprop(chunk=chunk, amp=amp))
    distances, gradients = map(torch.stack, zip(*found, strict=True))
    return distances.sum(), gradients


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(("shape", "ipc", "chunk"), [((3, 32, 32), 1, 2), ((1, 28, 28), 2, 1), ((1, 28, 28), 1, 7)])
def test_the_tuned_step_gives_the_plain_image_gradient(shape, ipc, chunk, batched, device):
    network, stock = build_network("convnet", shape, 3), plain_dc.convnet(shape[0], 3)
    stock.load_state_dict(network.state_dict())
    real = [torch.randn(count, *shape).to(device, torch.float64) for count in (3, 2, 1)]
    synthetic = torch.randn(3, ipc, *shape).to(device, torch.float64)
    plain = plain_dc.image_gradient(stock.to(synthetic), real, synthetic)
    torch.testing.assert_close(
        tuned(network.to(synthetic), real, synthetic, chunk, batched), plain, rtol=1e-8, atol=1e-8
    )


@pytest.mark.parametrize("arch", ["mlp", "lenet", "alexnet", "vgg11", "vgg11-bn", "resnet18", "resnet18-bn"])
def test_every_network_matches_as_the_plain_step_does(arch, device):
    network = build_network(arch, (1, 8, 8), 2).to(device).eval()
    real, synthetic = list(torch.randn(1, 2, 1, 8, 8).to(device)), torch.randn(1, 1, 1, 8, 8).to(device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        loss, gradient = plain_dc.image_gradient(network, real, synthetic)
        for batched in (False, True):
            ours = tuned(network, real, synthetic, chunk=1, batched=batched)
            assert float(ours[0]) == pytest.approx(float(loss), rel=1e-3)
            assert (ours[1] - gradient).norm() < 0.05 * gradient.norm()  # float32: rounding can flip a ReLU


@pytest.mark.parametrize("batched", [False, True])
def test_mixed_precision_is_near_the_plain_step(batched, device):
    network = build_network("convnet", (3, 8, 8), 3).to(device)
    real, synthetic = list(torch.randn(3, 4, 3, 8, 8).to(device)), torch.randn(3, 1, 3, 8, 8).to(device)
    plain = plain_dc.image_gradient(network, real, synthetic)[1]
    exact, rounded = (tuned(network, real, synthetic, 8, batched, amp)[1] for amp in (False, True))
    assert rounded.dtype == torch.float32
    assert (exact - plain).norm() < (rounded - plain).norm() < 0.25 * plain.norm()


def test_a_batched_run_gives_the_set_of_a_plain_one():
    images, labels = toy_data()
    data, options = (images[:-2], labels[:-2]), {"ipc": 2, "iterations": 2, "inner": 1, "arch": "mlp"}
    start = shiftplug.provide("dsa", data, **(options | {"iterations": 0})).images
    plain, ours = (shiftplug.provide("dsa", data, **options, batched=each).images for each in (False, True))
    assert (ours - plain).norm() < 0.01 * (plain - start).norm()


def test_the_loop_is_the_recipe_written_out():
    """Two networks, with two image steps on each and training between them, from the same random draws."""
    images, labels = toy_data(5, (1, 8, 8), classes=2)
    small = plugin_dc.condense((images, labels), ipc=2, seed=4, iterations=2, inner=3, real_batch=3, device="cpu")

    mean, std = (images / 255).mean(), (images / 255).std(correction=0)
    real = [(images[labels == label] / 255 - mean) / std for label in range(2)]
    with seeded(4, 0):
        start = torch.randn(2, 2, 1, 8, 8)
    synthetic, velocity = start, 0
    for iteration in range(2):
        with seeded(4, 1, iteration):
            network = build_network("convnet", (1, 8, 8), 2)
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


@pytest.mark.parametrize(("arch", "rate"), [("mlp", 0.01), ("support:Net", 0.1)])
def test_a_step_of_dsa_written_out(arch, rate):
    """One augmentation for both of a class's batches. BatchNorm sees 16 images of each class, and is then frozen."""
    images, labels = toy_data(20)
    small = shiftplug.provide(
        "dsa", (images, labels), ipc=1, seed=1, iterations=1, real_batch=5, arch=arch, device="cpu"
    )
    mean, std = torch.tensor([small.mean, small.std]).view(2, 3, 1, 1)
    real = [(images[labels == label] / 255 - mean) / std for label in range(3)]

    def draw(count):
        return [each[torch.randperm(20)[:count]] for each in real]

    with seeded(1, 0):
        start = torch.stack(draw(1)).requires_grad_()
    with seeded(1, 1, 0):
        network = build_network(arch, (3, 8, 8), 3)
        if arch != "mlp":
            network(torch.cat(draw(16)))
        drawn, augment = draw(5), [draw_dsa((3, 8, 8), flip=False) for _ in range(3)]
    seen = torch.stack([apply(own) for apply, own in zip(augment, start, strict=True)])
    loss, slope = plain_dc.image_gradient(network.eval(), [f(x) for f, x in zip(augment, drawn, strict=True)], seen)
    step = -rate * torch.autograd.grad(seen, start, slope)[0]
    assert (((small.images - mean) / std).view_as(start) - start - step).norm() < 1e-2 * step.norm()
    assert small.provenance["loss"] == pytest.approx([float(loss) / 3], abs=2e-3)


class Odd(torch.nn.Module):
    """Attention, a lazy layer, a frozen weight, a weight that is never used, and logits in a tuple."""

    def __init__(self, num_classes, in_chans):
        super().__init__()
        self.embed, self.unused = torch.nn.Conv2d(in_chans, 8, 4, 4).requires_grad_(False), torch.nn.Linear(2, 2)
        self.attend = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        self.head = torch.nn.LazyLinear(num_classes)

    def forward(self, x):
        return self.head(self.attend(self.embed(x).flatten(2).mT).flatten(1)), None


@pytest.mark.parametrize("arch", [Odd, "timm:test_resnet", "timm:test_vit"])
def test_matching_on_anybodys_network(arch):
    data, options = toy_data(4, (1, 32, 32)), {"ipc": 2, "inner": 1, "arch": arch}
    start, once, again = (plugin_dc.condense(data, iterations=count, **options) for count in (0, 1, 1))
    assert not torch.allclose(once.images, start.images)
    assert_same(again.images, once.images)
    assert " at 0x" not in str(once.provenance)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"arch": "resnet50"}, "unknown architecture 'resnet50'.*timm:NAME"),
        ({"arch": lambda: torch.nn.Sequential(torch.nn.Flatten(), torch.nn.BatchNorm1d(192))}, "nothing to match"),
        ({"arch": lambda: torch.nn.Sequential(Net(), torch.nn.Hardsigmoid())}, "each layer's second derivative"),
        ({"cuda_graphs": True}, "cuda_graphs"),
    ],
)
def test_what_cannot_work_is_refused(options, cause):
    with pytest.raises(shiftplug.ShiftplugError, match=cause):
        plugin_dc.condense(toy_data(), ipc=1, iterations=1, **options)


def test_without_a_compiler_a_run_that_asked_for_one_says_so(monkeypatch):
    def fail(*_):
        raise torch._dynamo.exc.TorchDynamoException("no working C++ compiler")

    monkeypatch.setattr("shiftplug._condensation.networks.backprop._compiled", lambda: fail)
    with pytest.raises(shiftplug.ShiftplugError, match="set compile=false"):
        plugin_dc.condense(toy_data(shape=(1, 32, 32)), ipc=1, chunk=2, compile=True, device="cpu")


def test_a_long_runs_losses_are_averaged_in_groups(monkeypatch):
    each = plugin_dc.condense(toy_data(), ipc=1, iterations=4, arch="mlp").provenance["loss"]
    monkeypatch.setattr("plugin_dc._loop._MAX_RECORDED_LOSSES", 2)
    grouped = plugin_dc.condense(toy_data(), ipc=1, iterations=4, arch="mlp").provenance["loss"]
    assert grouped == pytest.approx([sum(each[:2]) / 2, sum(each[2:]) / 2], abs=2e-3)
