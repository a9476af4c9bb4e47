"""vdp-plus as a whole, on a small network trained on made-up scenes."""

import copy
import json
from dataclasses import fields, replace
from itertools import groupby
from pathlib import Path
from statistics import median

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import plugin_vdp
import shiftplug
from plugin_vdp._plus.backbone import Backbone
from plugin_vdp._plus.learning.descent import Descent
from plugin_vdp._plus.prompt.repair import find_pattern
from plugin_vdp._plus.prompt.transform import split
from plugin_vdp._plus.state import _SCHEMA
from shiftplug import Method, ShiftplugError, adapt
from shiftplug.toolkit import sample_images, seeded
from support import FIXTURES, Net, assert_same, batches, scenes, snapshot, write_folder

SHIFTS = {
    "clean": lambda images: images,
    "holes": lambda images: images * (torch.rand_like(images[:, :1]) > 0.3),
    "haze": lambda images: 0.1 * images + 0.8,
    "noise": lambda images: (images + 0.25 * torch.randn_like(images)).clamp(0, 1),
}


@pytest.fixture(scope="module")
def network():
    with seeded(0):
        layers = []
        for inputs, outputs, stride in ((3, 8, 1), (8, 16, 2), (16, 16, 1), (16, 16, 2)):
            layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)]
        network = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 6))
        optimizer = torch.optim.Adam(network.parameters(), 5e-3)
        for seed in range(100, 300):
            images, labels = scenes(32, seed=seed)
            optimizer.zero_grad()
            F.cross_entropy(network(images), labels).backward()
            optimizer.step()
    return network.eval()


@pytest.fixture(scope="module")
def without_batch_norm(network):
    folded = copy.deepcopy(network)
    for index in range(0, 12, 3):
        folded[index], folded[index + 1] = nn.utils.fuse_conv_bn_eval(network[index], network[index + 1]), nn.Identity()
    return folded


def domain(name, count=600, seed=0):
    images, labels = scenes(count, seed=seed)
    with seeded(seed):
        return SHIFTS[name](images), labels


def error(method, name, size=100, **given):
    images, labels = domain(name, **given)
    predicted = torch.cat([method(batch) for batch in images.split(size)]).argmax(1).cpu()
    return 100 * (predicted != labels).float().mean().item()


def details(method, name):
    return method.inspect(domain(name, 8, seed=7)[0])


def video(name, count, frames=12, seed=0):
    """Each scene wobbles by a pixel, and each frame has its own faults."""
    stills, labels = scenes(count, seed=seed)
    padded = F.pad(stills, (1, 1, 1, 1), mode="reflect")
    wobbling = torch.stack([padded[..., step % 2 :, step // 2 % 2 :][..., :16, :16] for step in range(frames)], dim=1)
    with seeded(seed):
        return SHIFTS[name](wobbling.flatten(0, 1)), labels.repeat_interleave(frames)


def mistakes(method, images, labels, size):
    return int((torch.cat([method(batch) for batch in images.split(size)]).argmax(1) != labels).sum())


@pytest.fixture
def passes(monkeypatch):
    """The images of each pass of the model, counted twice if it takes a gradient."""
    counts, run = [], Backbone._run
    monkeypatch.setattr(
        Backbone,
        "_run",
        lambda self, images: counts.append(len(images) * (1 + images.requires_grad)) or run(self, images),
    )
    return counts


def test_it_beats_norm_where_pixels_are_lost_and_changes_no_weight(network, device):
    method = adapt("vdp-plus", network).to(device)
    assert error(method, "holes") < error(adapt("norm", network), "holes") / 2
    assert "fills lost pixels" in details(method, "holes")["summary"]
    assert_same(snapshot(method.cpu().model.network), snapshot(network))


def mistakes_under(shift, network, **options):
    images, labels = scenes(600)
    return mistakes(adapt("vdp-plus", network, without="statistics", **options), shift(images), labels, 50)


def test_the_steps_lower_the_error(network):
    """Under a milder shift, the gain is so near the least that the guard accepts that rounding decides."""

    def oversharpen(images):
        return (9 * images - 8 * F.avg_pool2d(F.pad(images, (1, 1, 1, 1), mode="reflect"), 3, 1)).clamp(0, 1)

    learned = median(mistakes_under(oversharpen, network, seed=seed) for seed in range(3))
    assert learned < 0.5 * mistakes_under(oversharpen, network, steps=0)


def test_a_prompt_that_ends_a_collapse_onto_one_class_is_used_at_once(network):
    assert max(mistakes_under(lambda images: images**0.25, network, steps=steps) for steps in (16, 0)) <= 30


def test_the_guard_drops_a_harmful_prompt(network, monkeypatch):
    def bleached(descent):  # a huge lr harms only by luck of rounding
        theta = torch.zeros_like(descent.theta)
        split(theta)["offset"].fill_(5)
        return replace(descent.start, theta=theta)

    monkeypatch.setattr(Descent, "prompt", property(bleached))
    guarded, bare = (error(adapt("vdp-plus", network, without=part), "clean") for part in (None, "guard"))
    assert guarded <= error(adapt("source", network), "clean") + 1 < bare - 10


def test_a_settled_domain_costs_one_pass_and_is_recalled_on_its_first_frame(network, passes):
    method = adapt("vdp-plus", network)
    first = [error(method, name) for name in ("holes", "haze")]
    assert [details(method, "haze")[key] for key in ("domain", "shifts", "settled")] == [2, 1, True]

    passes.clear()
    again = [error(method, name) for name in ("holes", "haze", "holes")]
    assert passes == [100] * 18
    assert [details(method, "holes")[key] for key in ("domain", "shifts", "domains")] == [1, 4, 2]
    assert again[2] == again[0] <= first[0] + 1

    hazy = domain("haze", 50, seed=3)[0]
    torch.testing.assert_close(method.predict(hazy[:1]), method.predict(hazy)[:1], atol=1e-4, rtol=0)
    assert method.inspect(hazy[:1])["image_domains"] == [2]


def test_a_domain_goes_through_its_stages_in_order(network):
    method, stages = adapt("vdp-plus", network, window=64), []
    for images in domain("holes", 700)[0].split(4):
        method(images)
        stages.append(details(method, "holes")["stage"])
    order, each_round = [stage for stage, _ in groupby(stages)], ["learning", "comparing", "measuring"]
    assert set(order[:-8]) == {"collecting", "searching"}
    assert order[-8:] == [*each_round, "provisional", *each_round, "settled"]


@pytest.mark.parametrize(("work", "size"), [(3, 1), (6, 1), (4, 7)])
def test_no_frame_costs_more_than_work_allows(network, passes, work, size):
    method = adapt("vdp-plus", network, work=work, steps=2, window=8)
    for images in domain("holes", 56 * 10 // work)[0].split(size):
        passes.clear()
        method(images)
        assert sum(passes) <= (1 + work) * len(images)
    assert details(method, "holes")["stage"] in ("comparing", "measuring", "provisional")


def test_predict_gives_what_the_call_will(network):
    method = adapt("vdp-plus", network, steps=2)
    for images in torch.cat([domain("holes", 120)[0], domain("haze", 60)[0]]).split(18):
        assert_same(method.predict(images), method(images))


def test_each_image_of_a_mixed_batch_gets_its_own_domains_prompt(network):
    parts = [domain(name, 300, seed) for seed, name in enumerate(("holes", "haze", "clean"))]
    images, labels = (torch.stack(each, dim=1).flatten(0, 1) for each in zip(*parts, strict=True))
    method = adapt("vdp-plus", network)
    assert mistakes(method, images, labels, 90) < mistakes(adapt("source", network), images, labels, 90) / 3
    found = method.inspect(images[:30])
    assert [len(set(found["image_domains"][start::3])) for start in range(3)] == [1, 1, 1]
    assert (len(set(found["image_domains"])), found["shifts"]) == (3, 0)


def test_the_scenes_of_a_video_are_no_shifts(network):
    method, source = adapt("vdp-plus", network), adapt("source", network)
    clean, hazy = video("clean", 30), video("haze", 30, seed=1)
    assert mistakes(method, *clean, 8) <= mistakes(source, *clean, 8)
    assert mistakes(method, *hazy, 8) < mistakes(source, *hazy, 8) / 2
    assert details(method, "haze")["shifts"] == 1


@pytest.mark.parametrize("classes", [[0], [3], [1, 4]])
def test_clean_images_of_few_classes_are_answered_as_by_the_model_alone(network, classes):
    images, labels = scenes(1500)
    images, method = images[torch.isin(labels, torch.tensor(classes))], adapt("vdp-plus", network)
    torch.testing.assert_close(torch.cat([method(batch) for batch in images.split(50)]), network(images))
    assert method.inspect(images)["stage"] in ("provisional", "settled")


@pytest.mark.parametrize("noise", [0, 0.01])
def test_the_first_frame_after_a_lens_cap_is_answered_as_by_the_model_alone(network, noise):
    method, images = adapt("vdp-plus", network), scenes(12)[0]
    for _ in range(64):
        method(noise * torch.rand(1, 3, 16, 16))
    torch.testing.assert_close(torch.cat([method(frame) for frame in images.split(1)]), network(images))


def test_a_full_pool_forgets_the_domain_that_was_away_longest(network):
    method, numbers = adapt("vdp-plus", network, pool=2, steps=0), []
    for name in ("holes", "haze", "holes", "noise", "holes", "haze"):
        error(method, name, count=100)
        numbers.append(details(method, name)["domain"])
    assert (numbers, details(method, "haze")["domains"]) == ([1, 2, 1, 3, 1, 4], 2)


def test_one_frame_at_a_time(network):
    method = adapt("vdp-plus", network)
    assert details(method, "holes")["domain"] is None
    for name in ("holes", "haze"):
        assert error(method, name, size=1, count=320) < error(adapt("source", network), name, count=320) / 2


def test_one_class_at_a_time(network):
    images, labels = domain("holes", count=1200)
    order = labels.argsort(stable=True)
    errors = {}
    for name in ("source", "norm", "vdp-plus"):
        method = adapt(name, network)
        errors[name] = (torch.cat([method(x) for x in images[order].split(50)]).argmax(1) != labels[order]).sum()
    assert errors["vdp-plus"] < min(errors["source"], errors["norm"]) / 2


def test_each_image_size_is_a_domain_of_its_own(model):
    method = adapt("vdp-plus", model, window=4, steps=1)
    for size, side in ((6, 12), (2, 20), (3, 1), (6, 1), (6, 20), (1, 12), (6, 12)):
        assert method(batches(1, size, (3, side, side))[0]).isfinite().all()
    assert [found.members.images.shape[2] for found in method.memory.value.domains] == [12, 20, 1]


@pytest.mark.parametrize("value", [0.0, 0.5, 1.0])
def test_blank_frames_spoil_nothing(network, value):
    method = adapt("vdp-plus", network)
    assert all(method(torch.full((100, 3, 16, 16), value)).isfinite().all() for _ in range(2))
    assert error(method, "clean") <= error(adapt("source", network), "clean") + 1


@pytest.mark.parametrize("how", ["autocast", "bfloat16"])
def test_half_precision(network, how):
    method = adapt("vdp-plus", network).to(torch.bfloat16 if how == "bfloat16" else torch.float32)
    with torch.autocast("cpu", enabled=how == "autocast"):
        assert error(method, "haze", count=200) < 15
        assert method(domain("haze", 40)[0]).dtype == torch.bfloat16


def test_a_model_that_gives_no_gradient_is_refused_and_nothing_is_lost(network):
    class Detached(nn.Sequential):
        def forward(self, images):
            return super().forward(images.detach())

    method, images = adapt("vdp-plus", Detached(*network)), scenes(100)[0]
    method(images[:6])
    before = snapshot(method)
    with pytest.raises(ShiftplugError, match="gradient is absent"):
        method(images)
    assert_same(snapshot(method), before)


def test_without_batch_norm_it_needs_clean_images(without_batch_norm, device):
    with pytest.raises(ShiftplugError, match=r"no BatchNorm.*calibrate"):
        adapt("vdp-plus", without_batch_norm)
    method = plugin_vdp.VDPPlus(without_batch_norm, calibrate=scenes(64, seed=9)[0]).to(device)
    for name in ("holes", "haze"):
        assert error(method, name) < error(adapt("source", without_batch_norm), name) / 2


def test_clean_images_are_the_same_however_they_are_given(model, tmp_path):
    images, labels = scenes(12)
    images = (255 * images).byte()
    write_folder(tmp_path / "classes", images, labels, "abcdef")
    write_folder(tmp_path, images, 0 * labels, ["flat"])
    (tmp_path / "flat/.DS_Store").write_bytes(b"\0")
    np.savez(tmp_path / "clean.npz", images=images.numpy(), labels=labels.numpy())
    sources = [images / 255, images.permute(0, 2, 3, 1).numpy(), (images, labels), str(tmp_path / "flat")]
    sources += [torch.utils.data.TensorDataset(images, labels), tmp_path / "classes", tmp_path / "clean.npz"]
    for source in sources:
        torch.testing.assert_close(sample_images(source, model, 64).sum(0), images.sum(0) / 255)
        adapt("vdp-plus", model, calibrate=source)
    resizing = shiftplug.load_model("support:Net", size=8)
    assert sample_images(tmp_path / "flat", resizing, 5).shape == (5, 3, 8, 8)


@pytest.mark.parametrize(
    ("clean", "cause"),
    [
        ("nowhere", "neither a path"),
        (torch.rand(1, 3, 8, 8), "one image"),
        (torch.rand(4, 1, 8, 8), "channels"),
        (torch.full((4, 3, 8, 8), torch.nan), "NaN"),
        (torch.empty(0, 3, 8, 8), "empty"),
    ],
)
def test_bad_clean_images_are_refused_at_once(model, clean, cause):
    with pytest.raises(ShiftplugError, match=f"option calibrate.*{cause}"):
        adapt("vdp-plus", model, calibrate=clean)


@pytest.mark.parametrize("played", [20, 60, 140, 500])  # collecting, learning, comparing, settled
def test_a_saved_state_keeps_its_prompts_and_goes_on_learning(network, played, tmp_path):
    stream = domain("holes", 1100)[0].split(20)
    first = adapt("vdp-plus", network, calibrate=scenes(8)[0])
    for images in stream[: played // 20]:
        first(images)
    before, rest = snapshot(first), stream[played // 20 :]
    first.save(tmp_path / "state")
    assert_same(snapshot(first), before)
    loaded, twin = Method.load(tmp_path / "state", network), copy.deepcopy(first)
    assert_same(loaded.reference, first.reference)
    assert_same(loaded.inspect(rest[0])["prompted"], first.inspect(rest[0])["prompted"])
    assert_same([twin(images) for images in rest[:3]], [first(images) for images in rest[:3]])
    for images in rest:
        loaded(images)
    assert [details(loaded, "holes")[key] for key in ("domain", "settled")] == [1, True]
    assert error(loaded, "holes", seed=5) < error(adapt("source", network), "holes", seed=5) / 4


@pytest.mark.parametrize("played", [60, 380, 400])  # learning; provisional; learning again, with a full group
def test_a_loaded_domain_waits_for_a_window_of_images(network, played, passes, tmp_path):
    images, method = domain("holes", 440)[0], adapt("vdp-plus", network)
    for batch in images[:played].split(20):
        method(batch)
    method.save(tmp_path / "state")
    loaded = Method.load(tmp_path / "state", network)
    passes.clear()
    loaded(images[-40:-16])
    assert sum(passes) == 24
    loaded(images[-16:])
    assert sum(passes) > 40


def test_a_loaded_state_refuses_another_size_and_its_advice_works(run):
    write_folder(Path("frames"), (255 * scenes(8)[0]).byte(), [0] * 8, ["all"])
    command = "predict --model support:Net --mean 0 --std 1 --method vdp-plus --data frames --out -"
    assert run(f"{command} --size 12 --save-state small")[0] == 0
    for size in ("", "--size 20"):
        status, out, errors = run(f"{command} --load-state small {size}")
        assert (status, out, "give --size 12,12" in errors) == (1, "", True)
    assert run(f"{command} --load-state small --size 12,12")[0] == 0


def test_the_noise_of_large_frames_is_measured_in_little_memory():
    frames = torch.rand(8, 3, 135, 240)
    with torch.profiler.profile(profile_memory=True) as profile:
        find_pattern(frames)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < frames.nbytes


@pytest.mark.parametrize("version", [1, 2])
def test_an_earlier_version_of_the_saved_state_keeps_its_domains_and_prompts(version):
    fixture = FIXTURES / f"vdp-plus-state-v{version}.safetensors"
    method, saved = Method.load(fixture, fixed_net()), safetensors.torch.load_file(fixture)
    assert [method.inspect(scenes(1)[0])[key] for key in ("domains", "shifts")] == [2, 1]
    for index, found in enumerate(method.memory.value.domains):
        assert found.number == saved[f"memory.domains.{index}.number"]
        assert_same(found.prompt.theta, saved[f"memory.domains.{index}.candidates.0.prompt.theta"])
    assert method(scenes(40)[0]).isfinite().all()


@pytest.mark.parametrize("version", [3, 4])
def test_a_later_version_of_the_saved_state_opens_whole(version, tmp_path):
    fixture = FIXTURES / f"vdp-plus-state-v{version}.safetensors"
    method, saved = Method.load(fixture, fixed_net()), safetensors.torch.load_file(fixture)
    assert saved.pop("memory.version") == version
    assert len({type(found.stage) for found in method.memory.value.domains}) == 7
    assert_same({key: method.state_dict()[key] for key in saved}, saved)
    assert method(scenes(40, side=4)[0]).isfinite().all()
    Method.load(fixture, fixed_net()).save(tmp_path / "again")  # it has each stage that holds images
    again = safetensors.torch.load_file(tmp_path / "again")
    assert not any(again[key].numel() for key in again if key.endswith("images"))


def fixed_net():
    network = Net().eval()
    for parameter in network.requires_grad_(False).parameters():
        parameter.copy_((torch.arange(parameter.numel()) * 7 % 11 - 5).view_as(parameter) / 8)
    return network


def test_the_command_calibrates_and_draws_what_the_prompt_does(run, monkeypatch):
    figures = []
    monkeypatch.setattr("shiftplug._reports.plots.pictures.save_figure", lambda figure, *_: figures.append(figure))
    options = "-o calibrate=toy.npz -o window=4 -o without=none,guard --prompt-plot p.png --json -"
    status, out, _ = run(f"evaluate --model support:Net --data toy.npz --batch-size 6 --method vdp-plus {options}")
    recorded = [report["provenance"]["options"] for report in json.loads(out)["evaluate"]]
    assert (status, [(o["calibrate"], o["without"]) for o in recorded]) == (
        0,
        [("toy.npz", None), ("toy.npz", "guard")],
    )
    assert "\ndomain 1\n" in figures[0].axes[1].get_title()


@pytest.mark.parametrize("played", [0, 1])
@pytest.mark.parametrize("kind", ["network", "without_batch_norm"])
def test_the_calibration_outlasts_a_load_and_a_reset_without_its_images(kind, played, request, tmp_path):
    model, images = request.getfixturevalue(kind), domain("haze", 40)[0]
    first = adapt("vdp-plus", model, calibrate=scenes(8)[0] ** 2, steps=2)
    for _ in range(played):
        first(images)
    first.save(tmp_path / "state")
    loaded, other = Method.load(tmp_path / "state", model), adapt("vdp-plus", model, calibrate=scenes(4)[0], steps=2)
    other.load_state_dict(first.state_dict())
    for method in (first, loaded, other):
        method.reset()
        method(images)
    assert_same([snapshot(loaded), snapshot(other)], [snapshot(first)] * 2)


def test_the_schema_covers_every_field_and_refuses_a_later_version(network):
    for kind, entries in _SCHEMA.items():
        assert len(entries) == len(fields(kind))
    method = adapt("vdp-plus", network)
    method(scenes(2)[0])
    with pytest.raises(ShiftplugError, match=r"version 5.*upgrade"):
        method.load_state_dict(method.state_dict() | {"memory.version": torch.tensor(5)})


def test_a_large_frame_is_learned_from_its_middle_unless_the_state_had_whole_ones(network, monkeypatch, tmp_path):
    frames = SHIFTS["haze"](F.pad(scenes(32)[0], (4,) * 4, mode="reflect"))
    whole = adapt("vdp-plus", network)
    whole(frames)
    monkeypatch.setattr("plugin_vdp._plus.method._MAX_WHOLE_PIXELS", 16 * 16)
    monkeypatch.setattr("plugin_vdp._plus.method.view_size", lambda *_: (16, 16))
    cut = adapt("vdp-plus", network)
    cut(frames)
    for method, side in ((whole, 24), (cut, 16)):
        method.save(tmp_path / f"{side}.safetensors")
        loaded = Method.load(tmp_path / f"{side}.safetensors", network)
        prompted = loaded.inspect(frames)["prompted"]
        assert prompted.std() > 2 * frames.std()
        torch.testing.assert_close(loaded(frames), network(prompted))
        assert {domain.members.images.shape[2:] for domain in loaded.memory.value.domains} == {(side, side)}
