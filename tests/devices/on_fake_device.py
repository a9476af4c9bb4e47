"""Every method and provider on a device that is not the CPU. test_devices.py runs this in a process of its own."""

import fake_device
import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map

import shiftplug
from shifted_scenes import details, domain, error, network
from shiftplug._adaptation.contract_stream import MODELS, classifier, dense_stream, drifting_stream, vit
from shiftplug._adaptation.method import served_tasks
from shiftplug._core.plugins.registry import registry
from shiftplug.toolkit import Backprop, build_network, pack, seeded
from support import BUILT_IN, assert_same, briefly, taught, toy_data, toy_test

METHODS, PROVIDERS = BUILT_IN, [entry.name for entry in registry().entries if entry.kind == "provider"]

pytestmark = pytest.mark.filterwarnings("ignore:too few images were forgotten")


@pytest.fixture
def fake():
    with fake_device.available() as device:
        yield device


def test_the_fake_device_refuses_what_real_ones_do(fake):
    there = torch.ones(2, device=fake)
    assert (there + torch.tensor(1)).tolist() == there[torch.tensor([0, 1])].mul(2).tolist() == [2, 2]
    for wrong in (lambda: there + torch.ones(2), lambda: torch.ones(2)[there.long()], there.double, there.numpy):
        with pytest.raises((RuntimeError, TypeError)):
            wrong()
    image, grid = torch.ones(1, 1, 5, 5, device=fake, requires_grad=True), torch.zeros(1, 2, 2, 2, device=fake)
    for wrong in (
        lambda: F.adaptive_avg_pool2d(image.detach(), 2),
        lambda: F.grid_sample(image, grid, align_corners=False),
        lambda: there.index_add(0, there.long(), there),
        lambda: there.cumsum(0),
    ):
        with pytest.raises(RuntimeError, match=r"on (CUDA|MPS)"):
            wrong()


def test_odd_sides_are_packed_there(fake):
    images = torch.rand(4, 1, 5, 7)
    torch.testing.assert_close(pack(images.to(fake)).cpu()[:, :, :3, :4], F.adaptive_avg_pool2d(images[:1], (3, 4)))


@pytest.mark.parametrize("name", METHODS)
def test_a_method_learns_there_what_it_does_on_the_cpu(name, fake, tmp_path):
    options, stream = briefly(name), drifting_stream()[:4]
    here, there = (taught(shiftplug.adapt(name, classifier(3).to(on), **options), stream[0]) for on in ("cpu", fake))
    for images in stream[:2]:
        logits = there(images)
        assert logits.device == fake
        torch.testing.assert_close(logits.cpu(), here(images), atol=1e-2, rtol=0)
    there.save(tmp_path / "state")
    moved = shiftplug.Method.load(tmp_path / "state", classifier(3)).to(fake)
    if name in ("rotta", "vdp-plus"):  # they learn from frames, which the file leaves out
        moved.load_state_dict(there.state_dict())
    assert_same([moved(images).cpu() for images in stream[2:]], [there(images).cpu() for images in stream[2:]])
    there.reset()
    report = shiftplug.evaluate(there, {"one": (stream[0], [0] * len(stream[0]))})
    assert report.provenance["device"] == "fake:0"


@pytest.mark.parametrize("name", ["dpcore", "foa"])
def test_a_token_prompt_is_learned_there_as_on_the_cpu(name, fake):
    clean, *stream = drifting_stream()[:4]
    here, there = (shiftplug.adapt(name, vit(3).to(on), calibrate=clean, **briefly(name)) for on in ("cpu", fake))
    for images in stream:
        torch.testing.assert_close(there(images).cpu(), here(images), atol=1e-2, rtol=0)


@pytest.mark.parametrize("without", ["guard", "gradients"])
def test_vdp_plus_moves_there_in_the_middle_of_a_round_and_fits_there(without, fake):
    options = {"calibrate": domain("clean", 8, seed=1)[0], "window": 8, "steps": 2, "work": 8, "without": without}
    method, (images, labels) = shiftplug.adapt("vdp-plus", network(), **options), domain("haze", 100)
    method(images[:10])
    assert details(method, "haze")["stage"] == "learning"
    method.to(fake)(images[10:60])
    assert error(method, images[60:], labels[60:]) < 40


def test_vdp_plus_rehearses_and_refits_there(fake):
    images, labels = domain("noise", 200)
    method = shiftplug.adapt("vdp-plus", network().to(fake), calibrate=domain("clean", 96, seed=1)[0], work=20)
    method(images[:100])
    assert "refitted" in details(method, "noise")["summary"]
    assert error(method, images[100:], labels[100:]) < error(network(), images[100:], labels[100:]) - 20


@pytest.mark.parametrize("front", ["nothing", "clahe", "vdp-plus", "statistics"])
def test_few_labels_chooses_each_front_there_and_is_frozen_there(front, fake):
    (images, labels), clean = domain("haze", 96), domain("clean", 16, seed=1)[0]
    options = {"labelled": (images[:32], labels[:32]), "calibrate": clean, "front": front}
    method = shiftplug.adapt("few-labels", network().to(fake), **options)
    assert (method.gain.choice == "a correction of the logits") == (front == "nothing")
    assert error(method, images[32:], labels[32:]) < 60 < error(network(), images[32:], labels[32:])
    assert_same(method.freeze()(images.to(fake)).cpu(), method(images).cpu())


@pytest.mark.parametrize(
    ("name", "task"),
    [
        (name, task)
        for name in METHODS
        for task in served_tasks(registry().select("method", name).load())
        if task != "classification"
    ],
)
def test_a_method_finds_there_the_masks_and_boxes_that_it_does_on_the_cpu(name, task, fake):
    options = briefly(name) | {"vptta": {"neighbours": 2}, "cotta": {"augmentations": 3}}.get(name, {})
    stream = dense_stream()[:2]
    here, there = (taught(shiftplug.adapt(name, MODELS[task](3).to(on), **options), stream[0]) for on in ("cpu", fake))
    for images in stream:
        output = tree_map(torch.Tensor.cpu, there(images))
        torch.testing.assert_close(output, here(images), atol=1e-2, rtol=0)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in PROVIDERS),
        ("dc-fast", {"pack": True}),
        ("dc-plus", {"pack": True, "soft_labels": True, "flip": True, "image_lr": 0.01}),
        ("dsa", {"batched": True, "arch": "mlp"}),
        ("central", {"backbone": "shiftplug.toolkit:tiny_backbone"}),
    ],
)
def test_a_provider_makes_the_set_there_that_it_does_on_the_cpu(name, options, fake):
    options = briefly(name) | ({"iterations": 1} if "iterations" in briefly(name) else {}) | options
    here, there = (shiftplug.provide(name, toy_data(4), ipc=2, device=on, **options) for on in ("cpu", fake))
    torch.testing.assert_close(there.images, here.images, atol=0.02, rtol=0)


@pytest.mark.parametrize("augment", ["crop-scale-rotate", "dsa", "cutmix"])
def test_a_set_is_scored_there(augment, fake):
    small = shiftplug.provide("random", toy_data(), ipc=2)
    here, there = (shiftplug.score(small, toy_test(), augment=augment, epochs=6, device=on) for on in ("cpu", fake))
    assert there.accuracy == here.accuracy


@pytest.mark.filterwarnings("ignore:.*near chance")
@pytest.mark.parametrize("augment", ["none", "cutmix"])
def test_a_teacher_labels_a_set_there(augment, fake):
    small, how = shiftplug.provide("random", toy_data(), ipc=2), {"teacher": MODELS["classification"](3), "epochs": 2}
    here, there = (shiftplug.score(small, toy_test(), augment=augment, device=on, **how) for on in ("cpu", fake))
    assert there.accuracy == here.accuracy


def test_a_set_is_scored_there_with_its_own_training_and_beside_random_images(fake, monkeypatch):
    monkeypatch.setattr("shiftplug._condensation.training.MIN_STEPS", 2)
    small = shiftplug.provide("dc-plus", toy_data(), ipc=1, iterations=1, soft_labels=True)
    how = {"epochs": 6, "random_from": toy_data()}
    here, there = (shiftplug.score(small, toy_test(), device=on, **how) for on in ("cpu", fake))
    assert (there.accuracy, there.gain) == (here.accuracy, here.gain)


@pytest.mark.parametrize("how", [{}, {"training": "fine-tune", "steps": 2}])
def test_a_backbone_is_trained_there(how, fake):
    small, backbone = shiftplug.provide("random", toy_data(), ipc=2), shiftplug.toolkit.tiny_backbone()
    here, there = (shiftplug.score(small, toy_test(), backbone=backbone, device=on, **how) for on in ("cpu", fake))
    assert (there.accuracy, there.provenance["device"], backbone.device.type) == (here.accuracy, "fake:0", "cpu")


def test_sets_are_compared_there(fake):
    how = {"ipc": 2, "backbone": shiftplug.toolkit.tiny_backbone(), "provider": "herding", "draws": 1}
    here, there = (shiftplug.compare(toy_data(), toy_test(), device=on, **how) for on in ("cpu", fake))
    assert (there.verdict, there.scores[-1].provenance["set"]["device"]) == (here.verdict, "fake:0")


def test_its_generator_is_seeded_and_restored(fake):
    draws = []
    for outside in (1, 2):
        torch.fake.manual_seed(outside)
        before = torch.fake.get_rng_state()
        with seeded(0, device=fake):
            draws.append(torch.rand(3, device=fake).cpu())
        assert_same(torch.fake.get_rng_state(), before)
    assert_same(*draws)


def test_a_run_with_dropout_there_resumes_within_an_iteration(fake, tmp_path):
    def stop(done, total):
        raise KeyboardInterrupt

    run = {"ipc": 1, "device": fake, "arch": "support:Net", "iterations": 1, "outer": 3, "inner": 1}
    with pytest.raises(KeyboardInterrupt):
        shiftplug.provide("dc", toy_data(), checkpoint=tmp_path / "run", progress=stop, **run)
    resumed = shiftplug.provide("dc", toy_data(), checkpoint=tmp_path / "run", **run)
    assert_same(resumed.images, shiftplug.provide("dc", toy_data(), **run).images)


@pytest.mark.parametrize(("arch", "chunks"), [("convnet", [256, 512, 2048]), ("resnet18", [64, 128, 1024])])
def test_a_pass_is_sized_for_the_device_and_the_network(arch, chunks, fake, monkeypatch):
    """The ConvNet's layers hold 1.4 MB for an image, and ResNet-18's about 7. Twice that must fit in a quarter."""
    found = []
    for gigabytes in (4, 8, 80):
        network = build_network(arch, (3, 32, 32), 10).to(fake)  # a network remembers its chunk on a device
        monkeypatch.setattr(fake_device.Backend, "memory", gigabytes * 2**30)
        found.append(Backprop().chunk_for(network, (3, 32, 32), fake))
    assert found == chunks
    assert network.training
