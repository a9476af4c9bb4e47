"""DPCore, FOA, and the tokens that they add to a ViT."""

import math
import pickle

import numpy as np
import pytest
import torch
from timm.models import VisionTransformer, VisionTransformerDistilled
from torch import nn

import shiftplug
from shiftplug import Method, ShiftplugError
from shiftplug._adaptation.baselines.token_prompts import Search, distance, statistics
from shiftplug._check import check
from shiftplug._core.plugins.registry import registry
from shiftplug._models.vit import class_tokens_and_logits
from shiftplug.toolkit import seeded
from support import Net, assert_same, batches, briefly, entropy, snapshot

CLEAN, *STREAM = batches(5)
both = pytest.mark.parametrize("name", ["dpcore", "foa"])
near = torch.testing.assert_close


def vit(kind=VisionTransformer, **changes):
    with seeded(0):
        model = kind(12, 4, **{"num_classes": 3, "embed_dim": 8, "depth": 3, "num_heads": 2} | changes)
        for weight in model.parameters():  # large enough for the images and the prompt to matter
            weight.data += 0.3 * torch.randn_like(weight)
    return model.eval().requires_grad_(False)


def adapt(name, model=None, **options):
    return shiftplug.adapt(name, model or vit(), **{"calibrate": CLEAN} | briefly(name) | options)


def by_hand(model, images, prompt):
    """As the papers have it, with the prompt behind the class token."""
    tokens, found = model._pos_embed(model.patch_embed(images)), []
    tokens = torch.cat([tokens[:, :1], prompt.expand(len(images), -1, -1), tokens[:, 1:]], dim=1)
    for block, norm in zip(model.blocks, [*(block.norm1 for block in model.blocks[1:]), model.norm], strict=True):
        found.append(norm((tokens := block(tokens))[:, 0]))
    return torch.stack(found, dim=1), model.head(found[-1])


def test_the_distance_of_two_batches():
    one, other = statistics(torch.tensor([[-3.0, -4], [0, 0], [3, 4]])), statistics(torch.tensor([[5.0, 12]] * 2))
    near(one, torch.tensor([[3.0, 4], [0, 0]]))
    near(distance(torch.stack([one, other]), other), torch.tensor([5.0 + 13, 0]))


@pytest.mark.parametrize("changes", [{}, {"reg_tokens": 2}, {"depth": 12}])
def test_tokens_are_added_as_in_the_papers(changes):
    model, prompt = vit(**changes).double(), torch.arange(16.0).double().view(2, 8).sin()
    near(class_tokens_and_logits(model, CLEAN.double(), prompt), by_hand(model, CLEAN.double(), prompt))
    assert not any(layer._forward_hooks or layer._forward_pre_hooks for layer in model.modules())


@both
@pytest.mark.parametrize("kind", ["ViT", "DeiT"])
def test_it_takes_hugging_faces(name, kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 8}
    config = getattr(transformers, f"{kind}Config")(image_size=12, patch_size=4, initializer_range=0.3, **sizes)
    with seeded(0):
        model = getattr(transformers, f"{kind}ForImageClassification")(config).eval()
    method = adapt(name, model)
    tokens, logits = class_tokens_and_logits(method.model, CLEAN)
    assert tokens.shape == (6, 3, 8)
    near(model.classifier(tokens[:, -1]), logits)
    assert not method(STREAM[0]).allclose(model(STREAM[0]).logits, atol=1e-3)
    near(method.freeze()(CLEAN[:1]), method.predict(CLEAN[:1]))


def test_dpcore_trains_a_new_prompt_from_the_start_or_refines_the_mixture():
    model, images = vit().double(), [each.double() for each in STREAM]
    method, nothing = adapt("dpcore", model, ratio=0, steps=3, alpha=0.5), torch.empty(0, 8)
    source, *keys = (statistics(by_hand(model, each, nothing)[0][:, -1]) for each in (CLEAN.double(), *images))

    def trained(prompt, batch, steps):
        optimizer = torch.optim.AdamW([prompt := prompt.detach().clone().requires_grad_()], 0.1)
        for _ in range(steps):
            optimizer.zero_grad()
            tokens, logits = by_hand(model, batch, prompt)
            distance(found := statistics(tokens[:, -1]), source).backward()
            optimizer.step()
        return logits, found, prompt

    for index in (0, 1):
        output = method(images[index])
        logits, _, prompt = trained(method.start, images[index], 3)
        near((output, method.keys[index], method.prompts[index]), (logits, keys[index], prompt))

    lenient, before = adapt("dpcore", model, ratio=100, alpha=0.5), snapshot(method)
    lenient.load_state_dict(before)
    weights = torch.stack([(-distance(key, keys[2]) / 3).exp() for key in keys[:2]])
    weights = (weights / weights.sum()).view(2, 1, 1)
    logits, found, prompt = trained((weights * before["prompts"]).sum(0), images[2], 1)
    near(lenient(images[2]), logits)
    near(lenient.prompts, before["prompts"].lerp(prompt, weights / 2))
    moved = before["keys"].lerp(found, weights / 2)
    near(lenient.keys, torch.stack([moved[:, 0].maximum(before["keys"][:, 0]), moved[:, 1]], dim=1))


def test_dpcore_measures_only_the_clean_images_that_the_model_is_confident_of():
    tokens, logits = by_hand(vit(), CLEAN, torch.empty(0, 8))
    fractions, order = (entropy(logits) / math.log(3)).sort()
    near(adapt("dpcore", entropy_margin=float(fractions[2:4].mean())).source, statistics(tokens[order[:3], -1]))
    with pytest.raises(ShiftplugError, match="confident of fewer than 2 images"):
        adapt("dpcore", entropy_margin=0)


def test_foa_predicts_with_the_fittest_prompt_and_shifts_the_features():
    model = vit().double()
    method, history = adapt("foa", model, discrepancy=8), None
    std, mean = torch.std_mean(by_hand(model, CLEAN.double(), torch.empty(0, 8))[0], dim=0)
    for images in (each.double() for each in STREAM):
        output = method(images)
        prompts = torch.tensor(np.stack(method.search.candidates)).view(7, 3, 8)
        passes = [by_hand(model, images, prompt) for prompt in prompts]
        gaps = [((tokens.std(0) - std) ** 2 + (tokens.mean(0) - mean) ** 2).sum() for tokens, _ in passes]
        best = min(range(7), key=lambda index: entropy(passes[index][1]).sum() + 8 * 6 / 64 * gaps[index])
        near(output, model.head(passes[best][0][:, -1] + (0 if history is None else mean[-1] - history)))
        near(method.prompt, prompts[best])
        latest = torch.cat([tokens[:, -1] for tokens, _ in passes]).mean(0)
        history = latest if history is None else 0.9 * history + 0.1 * latest


@pytest.mark.parametrize("size", [5, 320])  # `cma` has another rule for its step size from 300 on
def test_the_search_keeps_its_best_candidate_improves_and_is_given_again_by_its_ranks(size):
    search, ranks, least = Search(torch.zeros(size) + 9, 12, 3), torch.empty(0, 13, dtype=torch.long), []
    for _ in range(20):
        losses = (search.after(ranks) - 2).square().sum(1)
        ranks = torch.cat([ranks, losses.argsort().argsort()[None]])
        least.append(float(losses.min()))
    assert least == sorted(least, reverse=True)
    assert least[-1] < 0.9 * least[0]
    assert_same(Search(torch.zeros(size) + 9, 12, 3).after(ranks), search.after(ranks))


@both
def test_it_keeps_the_contract(name, device):
    verdicts = check(registry().select("method", name), briefly(name), device)
    assert [verdict for verdict in verdicts if verdict.outcome != "ok"] == []


@both
@pytest.mark.parametrize("seen", [0, 2])
def test_it_continues_from_a_file_without_the_clean_images(name, seen, tmp_path):
    first = adapt(name, seed=4)
    for images in STREAM[:seen]:
        first(images)
    first.save(tmp_path / "state")
    second = Method.load(tmp_path / "state", vit())
    assert_same([second(images) for images in STREAM], [first(images) for images in STREAM])


@both
def test_one_image_gets_the_latest_prompt_as_when_frozen_and_teaches_nothing(name):
    method = adapt(name, model := vit(VisionTransformerDistilled))
    with pytest.warns(UserWarning, match="learns nothing from a batch of one"):
        near(method(CLEAN[:1]), model(CLEAN[:1]))
    predicted = method.predict(STREAM[0])
    assert_same(method(STREAM[0]), predicted)
    before, frozen = snapshot(method), pickle.loads(pickle.dumps(method.freeze()))
    near(torch.cat([method(image) for image in CLEAN.split(1)]), frozen(CLEAN))
    assert_same(snapshot(method) | {"position": 0}, before | {"position": 0})
    assert not frozen(CLEAN).allclose(model(CLEAN), atol=1e-3)
    near(torch.export.export(frozen, (CLEAN,)).module()(CLEAN), frozen(CLEAN))
    assert_same(method.copy_for_live(None).predict(CLEAN), method.predict(CLEAN))


@both
def test_a_model_that_ends_in_a_softmax_or_has_one_output_keeps_its_form(name):
    plain, ended = adapt(name), adapt(name, nn.Sequential(vit(), nn.Softmax(1)))
    binary = adapt(name, vit(num_classes=1))
    for images in STREAM[:2]:
        near(ended(images), plain(images).softmax(1), atol=1e-4, rtol=0)
        assert binary(images).shape == (6, 1)


@pytest.mark.filterwarnings("ignore")
def test_only_foa_takes_a_quantised_vit():
    model = torch.ao.quantization.quantize_dynamic(vit(), {nn.Linear})
    assert not adapt("foa", model)(CLEAN).allclose(model(CLEAN), atol=1e-3)
    with pytest.raises(ShiftplugError, match="choose foa"):
        adapt("dpcore", model)


@pytest.mark.parametrize(("name", "passes"), [("dpcore", (3, 2)), ("foa", (7, 0))])
def test_a_report_counts_its_passes(name, passes):
    report = shiftplug.evaluate(adapt(name), {"one": (STREAM[0], [0, 1, 2] * 2)})
    assert (report.forward_passes, report.backward_passes) == passes


@both
def test_refusals(name):
    for model in (Net(), vit(global_pool="avg")):
        with pytest.raises(ShiftplugError, match=f"{name} needs a timm or Hugging Face ViT"):
            adapt(name, model)
    with pytest.raises(ShiftplugError, match=f"{name} needs clean images"):
        adapt(name, calibrate=None)
    with pytest.raises(ShiftplugError, match=r"calibrate: .*at least 2 images"):
        adapt(name, calibrate=CLEAN[:1])
    with pytest.raises(ShiftplugError, match="task is segmentation"):
        adapt(name, nn.Sequential(vit(num_classes=432), nn.Unflatten(1, (3, 12, 12))))

    (method := adapt(name))(STREAM[0])
    method.model.network.norm.bias.fill_(math.inf)
    before = method.prompt
    with pytest.raises(ShiftplugError, match="not finite"):
        method(STREAM[1])
    assert_same(method.prompt, before)
