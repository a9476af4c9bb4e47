"""With clean images, `vdp-plus` imitates the stream's fault, checks the imitation, and refits."""

import copy
import shutil

import pytest
import torch
from safetensors.torch import load_file
from timm.models import VisionTransformer

import dense_nets
from plugin_vdp._plus.rehearsal import MIN_CLEAN, agreement
from shifted_scenes import error, network, passes_of, played, without_batch_norm
from shiftplug import Method, adapt
from shiftplug._adaptation.corruptions.faults import Fault
from support import FIXTURES, assert_same, scenes, snapshot, write_folder

CLEAN = (255 * scenes(96, seed=1)[0]).round() / 255


def faulty(images, **strengths):
    return Fault(strengths)(images, torch.Generator().manual_seed(0))


def stream(count, seed=2, **strengths):
    images, labels = scenes(count, seed=seed)
    return faulty(images, **strengths or {"pixelate": 2}), labels


FRAMES, LATER = stream(100)[0], stream(200, seed=3)


def adapted(model=None, frames=FRAMES, **options):
    """In one batch, with work enough for a whole round."""
    method = adapt("vdp-plus", model or network(), **{"calibrate": CLEAN, "work": 100} | options)
    method(frames)
    return method


def refit_of(method):
    return {key: value for key, value in method.state_dict().items() if ".tensors." in key and key.endswith("weight")}


def test_agreement_of_logits_is_their_correlation():
    logits = torch.tensor([[3.0, 2, 1], [1, 2, 3], [2, 0, 1], [2, 1, -torch.inf]])
    assert agreement([*logits], [torch.tensor([10.0, 8, 6])] * 4).tolist() == pytest.approx([1, -1, 0.5, 1])


@pytest.mark.parametrize(("strengths", "words"), [({"pixelate": 2}, "pixelated"), ({"noise": 0.15}, "noisy")])
def test_it_refits_and_leaves_clean_frames_the_model_and_the_random_state_alone(strengths, words):
    model, (images, labels), others = network(), stream(300, **strengths), scenes(50, seed=4)[0]
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    method = adapted(model, images[:100])
    assert method.inspect(images)["fault"] == words
    assert refit_of(method)
    assert error(method, images[100:], labels[100:]) < error(model, images[100:], labels[100:]) / 2
    assert_same(method(others), model(others))
    assert_same((model.state_dict(), torch.get_rng_state()), before)


@pytest.mark.parametrize("name", ["pattern", "banding", "black", "flat"])
def test_a_fault_that_it_cannot_imitate_is_not_rehearsed(name):
    images, rows = scenes(96, seed=2)[0], torch.randn(96, 1, 16, 1)
    frames = {
        "pattern": images + 0.1 * torch.randn(3, 16, 16),
        "banding": images + 0.15 * rows,
        "black": 0 * images,
        "flat": images.mean((2, 3), keepdim=True).expand_as(images),
    }[name].clamp(0, 1)
    method, without = (adapted(frames=frames, steps=0, without=part) for part in (None, "rehearsal"))
    assert method.inspect(frames)["fault"] is None
    assert_same(method(frames), without(frames))


@pytest.mark.parametrize("strengths", [{"fog": 30, "noise": 0.2}, {"noise": 0.1}])
def test_a_wrong_estimate_that_passes_the_first_check_is_not_used(strengths, monkeypatch):
    def explains(*_):
        yield 0
        return True

    monkeypatch.setattr("plugin_vdp._plus.learning.faults_in", lambda *_: [Fault(strengths)])
    monkeypatch.setattr("plugin_vdp._plus.rehearsal.Rehearsal.explains", explains)
    method = adapted(frames=(frames := stream(100, flatten=1.5)[0]))
    assert (method.inspect(frames)["fault"], refit_of(method)) == (None, {})


@pytest.mark.parametrize("count", [2, MIN_CLEAN - 1, MIN_CLEAN])
def test_it_needs_enough_clean_images(count):
    fault = adapted(calibrate=CLEAN[:count], frames=FRAMES[:40]).inspect(FRAMES)["fault"]
    assert (fault is None) == (count < MIN_CLEAN)


def test_clean_values_just_over_1_stay_white():
    method = adapted(calibrate=(CLEAN + 0.4).clamp(max=1.02), frames=FRAMES[:1])
    assert method._clean_images((3, 16, 16)).min() > 100


def masked():
    model = network()
    model[-1].bias.data[0] = -torch.inf
    return model


@pytest.mark.parametrize(
    "model",
    [without_batch_norm, masked, *(lambda to=to: network().to(to) for to in (torch.float64, torch.half))],
    ids=["no BatchNorm", "a masked class", "float64", "float16"],
)
def test_other_models_are_refitted_even_under_autocast_and_inference_mode(model):
    model = model()
    with torch.autocast("cpu", torch.half), torch.inference_mode():
        method = adapted(model)
    assert refit_of(method)
    assert error(method, *LATER) < 50 < error(network(), *LATER)


def test_a_black_box_gets_a_filter_and_no_refit():
    method = adapted(without="gradients")
    assert (method.inspect(FRAMES)["fault"], refit_of(method)) == ("pixelated", {})
    assert error(method, *LATER) < error(network(), *LATER) - 15


def test_a_binary_vision_transformer_rehearses_on_grey_images_of_an_odd_size():
    model = VisionTransformer((17, 21), 4, 1, 1, embed_dim=8, depth=2, num_heads=1).eval()
    clean, frames = (scenes(48, 1, 21, seed)[0][:, :, :17] for seed in (1, 2))
    frames = faulty(frames, noise=0.2)
    method = adapted(model, frames, calibrate=clean)
    assert method.inspect(frames)["fault"] == "noisy"
    assert method(frames).isfinite().all()


@pytest.mark.parametrize("model", [dense_nets.segmenter, dense_nets.detector])
def test_masks_and_boxes_get_no_rehearsal(model):
    method, without = (adapted(model(), FRAMES[:8], without=part) for part in (None, "rehearsal"))
    assert (method.inspect(FRAMES[:8])["fault"], refit_of(method)) == (None, {})
    assert_same(snapshot(method), snapshot(without))


def test_single_frames_cost_no_more_than_work_allows():
    method = adapt("vdp-plus", network(), calibrate=CLEAN[:48], work=12)
    method(FRAMES[:1])
    passes = passes_of(method)
    for frame in FRAMES[1:].split(1):
        passes.clear()
        method(frame)
        assert sum(passes) <= 1 + 12
    assert refit_of(method)


def test_a_round_replays_identically_after_a_reset_and_from_a_state_dict_at_any_batch():
    method, twin = (adapt("vdp-plus", network(), calibrate=CLEAN[:48], work=4) for _ in range(2))
    frames = LATER[0][:120]
    logits, stages = played(method, frames, 24), []
    for images, expected in zip(frames.split(24), logits.split(24), strict=True):
        assert_same(twin(images), expected)
        stages.append(twin.inspect(images)["stage"])
        twin.load_state_dict(twin.state_dict())
    assert refit_of(twin)
    assert "learning" in stages
    assert_same(snapshot(twin), snapshot(method))
    method.reset()
    assert not refit_of(method)
    assert_same(played(method, frames, 24), logits)


@pytest.mark.usefixtures("here")
@pytest.mark.parametrize("clean", ["present", "deleted", "replaced by frames", "in memory"])
def test_a_refit_outlasts_a_file_that_holds_no_image(clean, tmp_path):
    folder = write_folder(tmp_path / "photos", (255 * CLEAN).round().byte(), [0] * len(CLEAN), ["all"])
    method = adapted(calibrate=CLEAN if clean == "in memory" else folder)
    method.save("state")
    assert not [key for key, value in load_file("state").items() if value.numel() >= CLEAN[0].numel() * MIN_CLEAN]
    assert not [key for key, value in load_file("state").items() if value.numel() and "images" in key]
    if clean != "present":
        shutil.rmtree(folder)
    if clean == "replaced by frames":
        write_folder(folder, (255 * FRAMES).byte(), [0] * len(FRAMES), ["all"])
    loaded = Method.load("state", network())
    assert_same(loaded.predict(FRAMES), method.predict(FRAMES))
    played(loaded, stream(400, seed=6)[0], 200)
    assert loaded.inspect(FRAMES)["settled"]
    assert refit_of(loaded)
    assert_same(refit_of(loaded), refit_of(method))


def test_a_stored_refit_opens_whole():
    path = FIXTURES / "vdp-plus-state-v5-refit.safetensors"
    method, saved = Method.load(path, network()), load_file(path)
    assert_same({key: method.state_dict()[key] for key in saved}, saved)
    details = method.inspect(FRAMES)
    assert details["fault"] == "pixelated"
    assert details["summary"] == "domain 1; restores the spectrum; refitted convolutions"
    assert error(method, *LATER) < error(network(), *LATER) / 2
