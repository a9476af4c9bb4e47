"""What `vdp-plus` has learned outlasts copying, saving, moving, errors and upgrades."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from dense_nets import detector, segmenter
from dense_nets import scenes as dense_scenes
from plugin_vdp._plus.memory import SETTLED, Domain, Memory
from plugin_vdp._plus.state import VERSION
from shifted_scenes import details, domain, error, network, passes_of, played, without_batch_norm
from shiftplug import Method, ShiftplugError, adapt
from shiftplug.toolkit import Domains, image_statistics
from support import FIXTURES, Net, assert_same, scenes, snapshot, write_folder

QUICK = {"steps": 2, "window": 8, "without": "guard"}  # so that fitted corrections come early, and are kept


def reloaded(method, model, path):
    method.save(path)
    return Method.load(path, model)


def from_state_dict(method, fresh):
    with torch.inference_mode():
        fresh.load_state_dict(method.state_dict())
    return fresh


@pytest.mark.parametrize(
    ("model", "options", "size"),
    [(network, {}, 6), (network, {"without": "gradients"}, 6), (segmenter, {}, 2), (detector, {}, 2)],
    ids=["logits", "black-box", "masks", "boxes"],
)
def test_a_state_dict_a_copy_and_a_pickle_go_on_identically_from_any_batch(model, options, size):
    dense = model is not network
    stream = 0.2 * dense_scenes(30)[0] if dense else torch.cat([domain("haze", 84)[0], domain("holes", 24)[0]])
    method, twin = (adapt("vdp-plus", model(), **QUICK | options) for _ in range(2))
    fresh, stages = copy.deepcopy(method), set()
    copiers = [lambda each: from_state_dict(each, fresh), copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))]
    for index, images in enumerate(stream.split(size)):
        twin = copiers[index % 3](twin)
        assert_same(twin(images), method(images))
        stages.add(method.inspect(images)["stage"])
    assert_same(snapshot(twin), snapshot(method))
    assert "learning" in stages


@pytest.mark.parametrize("fault", [RuntimeError, KeyboardInterrupt])
def test_an_exception_inside_learning_loses_nothing(fault):
    def fail(*_):
        left[0] -= 1
        if not left[0]:
            raise fault

    method, twin, left, faults = adapt("vdp-plus", network(), **QUICK), adapt("vdp-plus", network(), **QUICK), [0], 0
    first, *stream = domain("haze", 120)[0].split(6)
    method(first), twin(first)
    method.model.network[4].register_forward_hook(fail)  # in the middle of a pass
    for index, images in enumerate(stream):
        before, left[0] = snapshot(method), 1 + index % 3
        try:
            logits = method(images)
        except fault:
            assert_same(snapshot(method), before)
            logits, faults = method(images), faults + 1
        assert_same(logits, twin(images))
    assert_same(snapshot(method), snapshot(twin))
    assert faults > len(stream) / 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_round_under_way_follows_a_move(dtype, device):
    method, (images, labels) = adapt("vdp-plus", network(), steps=4, window=16, work=3), domain("haze", 200)
    method(images[:20])
    assert details(method, "haze")["stage"] == "learning"
    twin = copy.deepcopy(method.to(device, dtype))
    assert_same(played(method, images[20:150], 10), played(twin, images[20:150], 10))
    assert error(method, images[150:], labels[150:]) < 30


@pytest.mark.parametrize("count", [20, 100, 140, 260, 700])
def test_a_saved_domain_keeps_its_correction_and_no_image_and_then_settles(count, tmp_path):
    method = adapt("vdp-plus", network(), calibrate=scenes(8)[0], steps=4)
    played(method, domain("holes", count)[0], 20)
    before, loaded = snapshot(method), reloaded(method, network(), tmp_path / "state")
    assert_same(snapshot(method), before)
    saved = load_file(tmp_path / "state")
    assert not [key for key in saved if saved[key].numel() and ("images" in key or "thumbnails" in key)]
    assert_same(details(loaded, "holes")["prompted"], details(method, "holes")["prompted"])
    images, labels = domain("holes", 700, seed=1)
    played(loaded, images[:600], 100)
    assert [details(loaded, "holes")[key] for key in ("domain", "settled")] == [1, True]
    assert error(loaded, images[600:], labels[600:]) < 25


def test_a_loaded_domain_waits_for_a_window_of_new_images(tmp_path):
    method, images = adapt("vdp-plus", network(), window=32), domain("holes", 350)[0]
    method(images[:40])
    assert not details(method, "holes")["settled"]
    loaded = reloaded(method, network(), tmp_path / "state")
    passes = passes_of(loaded)
    loaded(images[300:320])
    assert sum(passes) == 20
    played(loaded, domain("holes", 200, seed=1)[0])
    assert sum(passes) > 2 * 220


def test_a_loaded_state_refuses_another_size_and_its_advice_works(run):
    write_folder(Path("frames"), (255 * scenes(8)[0]).byte(), [0] * 8, ["all"])
    command = "predict --model support:Net --mean 0 --std 1 --method vdp-plus --data frames --out -"
    assert run(f"{command} --size 12 --save-state small")[0] == 0
    for size in ("", "--size 20"):
        status, out, errors = run(f"{command} --load-state small {size}")
        assert (status, out, "give --size 12,12" in errors) == (1, "", True)
    assert run(f"{command} --load-state small --size 12,12")[0] == 0


@pytest.mark.parametrize("batches", [0, 1])
@pytest.mark.parametrize("model", [network, without_batch_norm])
def test_the_calibration_outlasts_a_load_and_a_reset_without_its_images(model, batches, tmp_path):
    first, images = adapt("vdp-plus", model(), calibrate=scenes(8)[0] ** 2, **QUICK), domain("haze", 20)[0]
    for _ in range(batches):
        first(images)
    others = [
        reloaded(first, model(), tmp_path / "state"),
        from_state_dict(first, adapt("vdp-plus", model(), calibrate=scenes(4)[0], **QUICK)),
    ]
    for method in (first, *others):
        method.reset()
        method(images)
        assert 0 in method.domains.numbers
    assert_same([snapshot(method) for method in others], [snapshot(first)] * 2)


def test_a_later_version_or_a_part_of_a_memory_is_refused():
    method = adapt("vdp-plus", network())
    method(scenes(2)[0])
    state = method.state_dict()
    with pytest.raises(ShiftplugError, match=rf"version {VERSION + 1}.*upgrade"):
        method.load_state_dict(state | {"memory.version": torch.tensor(VERSION + 1)})
    del state["memory.0.detector.means"]
    with pytest.raises(RuntimeError, match=r"Missing key.*detector\.means"):
        method.load_state_dict(state)


def fixed_net():
    model = Net().eval()
    for parameter in model.requires_grad_(False).parameters():
        parameter.copy_((torch.arange(parameter.numel()) * 7 % 11 - 5).view_as(parameter) / 8)
    return model


@pytest.mark.parametrize(("version", "side", "count"), [(1, 16, 2), (2, 16, 2), (3, 4, 7), (4, 4, 7)])
def test_an_earlier_version_keeps_its_prompts_goes_on_and_is_saved_without_frames(version, side, count, tmp_path):
    path, images = FIXTURES / f"vdp-plus-state-v{version}.safetensors", scenes(40, side=side)[0]
    method, saved = Method.load(path, fixed_net()), load_file(path)
    again = reloaded(method, fixed_net(), tmp_path / "again")
    assert not any(".images." in key for key in load_file(tmp_path / "again"))
    for index in range(count):
        at = f"memory.domains.{index}."
        theta = saved[at + ("prompt.theta" if version > 2 else "candidates.0.prompt.theta")]
        assert_same(again.state_dict()[f"memory.0.domains.{int(saved[at + 'number'])}.prompt.theta"], theta)
    assert again.inspect(images)["domains"] == count
    assert_same(again(images), method(images))


@pytest.mark.parametrize("name", ["vdp-plus.state", "vdp-plus-settled.state"])
def test_each_domain_of_a_released_state_gives_the_logits_that_it_did(name):
    path, pinned = FIXTURES / "release-33397c6" / name, load_file(FIXTURES / "vdp-plus-logits-v4.safetensors")
    method, saved = Method.load(path, network()), load_file(path)
    for index, logits in enumerate(pinned[name]):
        frozen = method.freeze(domain=int(saved[f"memory.domains.{index}.number"]))
        torch.testing.assert_close(frozen(pinned["images"]), logits, atol=1e-3, rtol=0)


def test_version_5_opens_whole():
    """It was calibrated, and has two shapes, a fitted prompt and BatchNorm's statistics."""
    path = FIXTURES / "vdp-plus-state-v5.safetensors"
    method, saved = Method.load(path, network()), load_file(path)
    assert_same({key: method.state_dict()[key] for key in saved}, saved)
    assert (saved["memory.version"], details(method, "clean")["domain"]) == (5, 0)
    assert error(method.freeze(domain=1), *domain("sharp", seed=1)) < error(network(), *domain("sharp", seed=1)) / 2
    assert method(domain("sharp", 100, seed=1)[0]).isfinite().all()


def test_a_migrated_domain_stays_settled_when_a_few_new_images_leave_it():
    known = 0.2 * scenes(256, seed=1)[0] + 0.7
    memory = Memory(Domains.known({1: image_statistics(known)}), {1: Domain(seen=SETTLED)})
    for batch in (0.88 * (0.2 * scenes(64, seed=2)[0] + 0.7)).split(8):
        memory, _ = memory.observe(batch, 0.5, 32, dense=False)
    assert len(memory.domains) > 1
    assert memory.domains[1].settled


def test_a_state_that_left_out_the_domain_agnostic_prompt_loads():
    path = FIXTURES / "release-33397c6" / "vdp-plus-settled.state"
    assert Method.load(path, network(), without="agnostic").options.without is None
