"""How `vdp-plus` measures, judges and steps: each formula by hand, and each fast path against a plain one."""

import copy
import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from plugin_vdp._plus import acceptance, fitting, scores
from plugin_vdp._plus.acceptance import Comparison, Condition, passes
from plugin_vdp._plus.correction import Correction
from plugin_vdp._plus.layers import Layers, Source, moments, side_by_side, statistics_of
from plugin_vdp._plus.options import PRESETS
from plugin_vdp._plus.prompt import Prompt
from plugin_vdp._plus.rounds import Round
from plugin_vdp._plus.scores import Evidence, Scorer
from shiftplug import Method
from shiftplug.toolkit import use_batch_statistics
from support import assert_same, batches, snapshot


def scorer_of(model):
    layers = Layers(wrapped := Method(model).model)
    return Scorer(wrapped, layers, layers.stored(), "classification")


def finished(work):
    """What a generator returns."""
    try:
        while True:
            next(work)
    except StopIteration as stop:
        return stop.value


# The acceptance test.


@pytest.mark.parametrize(("errors", "bound"), [(1, 1.5), (2, 1), (0, 2), (-1, 2.5)])
def test_the_bound_by_hand(errors, bound, monkeypatch):
    # Weighted gains of 1, 1, 3 and 3 have squares of 4, and the usual images add 1. The error is sqrt(5 / 5 / 4).
    monkeypatch.setattr(acceptance, "_USUAL_IMAGES", 2)
    gains = torch.tensor([[2.0, 0, 9], [0, 0.5, -9], [4, 0.5, 0], [6, 0, 0]])
    conditions = [Condition(alignment=0.5, confidence=2, margin=bound + step) for step in (-0.01, 0.01)]
    assert [passes(gains, some, errors, 0.5**0.5) for some in (conditions[:1], conditions)] == [True, False]


def test_one_image_can_be_judged_and_a_tie_never_passes():
    assert [passes(torch.full((1, 3), gain), acceptance.BETTER.always, 1, 0.1) for gain in (1.0, 0.01)] == [True, False]
    for rule in (acceptance.REPAIR, acceptance.FILTER, acceptance.FITTED, acceptance.BETTER):
        assert not passes(torch.zeros(50, 3), rule.always, 0, 0.1)


@pytest.mark.parametrize("gains", [(0, 1, 1), (1, -1, 1), (1, 1, -1)], ids=str)
def test_a_fitted_candidate_must_gain_in_each_score(gains):
    assert passes(torch.ones(50, 3), acceptance.FITTED.always, 1, 0.1)
    assert not passes(torch.tensor([gains] * 50).float(), acceptance.FITTED.always, 1, 0.1)


# The layers.


@pytest.mark.parametrize("shape", [(5, 3), (4, 3, 6), (2, 3, 5, 4)])
def test_moments_give_var_mean_in_both_passes(shape, device):
    features, weights = (1 + torch.randn(shape, device=device)).requires_grad_(), torch.randn(2, 3, device=device)
    plain = torch.stack(torch.var_mean(features.transpose(0, 1).flatten(1), dim=1, correction=0)[::-1])
    found = statistics_of(moments(features).mean(0))
    torch.testing.assert_close(found, plain)
    torch.testing.assert_close(*(torch.autograd.grad(each, features, weights) for each in (found, plain)))


def test_the_distance_by_hand_and_each_layer_weighs_the_same(monkeypatch):
    # The floors are 0.04 and 0.01. In the first layer, one channel is a standard deviation away, and the other is
    # twice as wide. The second layer is as it was.
    monkeypatch.setattr("plugin_vdp._plus.layers._VARIANCE_FLOOR", 0.01)
    source = Source(torch.tensor([[1.0, 0, 0], [4, 4, 1]]), [2, 1])
    mean, variance = torch.tensor([[1 + 4.04**0.5, 0, 0], [4, 16.12, 1]])
    found = torch.stack([mean, variance + mean.square()])
    assert source.distance(found[:, :2], [0]).item() == pytest.approx((1 + math.log(2)) / 2, abs=1e-5)
    assert source.distance(found, [0, 1]).item() == pytest.approx((1 + math.log(2)) / 4, abs=1e-5)


def test_windows_in_the_batch_are_pooled_for_each_image():
    windows, shared = torch.arange(4.0).view(4, 1, 1).expand(4, 2, 1), torch.arange(3.0).view(3, 1, 1).expand(3, 2, 1)
    assert side_by_side({0: windows, 1: shared}, 2)[:, 0].tolist() == [[0.5, 1], [2.5, 1]]


def test_a_domains_own_statistics_are_those_of_norm_and_leave_no_trace(model, device):
    scorer, (images,) = scorer_of(model.to(device)), batches(1, device=device)
    before, norm = snapshot(scorer.model), copy.deepcopy(scorer.model)
    use_batch_statistics(norm)

    def statistics(piece, *without):
        settings = replace(PRESETS["cifar"], without=frozenset(without))
        return finished(fitting.Fitter(scorer, settings, images, piece, torch.Generator()).statistics(Prompt()))

    own, name = statistics(6, "blend"), "network.1.running_mean"
    torch.testing.assert_close(Correction(tensors=own).run(scorer.model, images), norm(images), atol=5e-3, rtol=0)
    blended = scorer.model.get_buffer(name).lerp(own[name], fitting._STATISTICS_SHARE)
    torch.testing.assert_close(statistics(4)[name], blended)  # in two pieces
    assert_same(snapshot(scorer.model), before)


# The scores.


def test_confidence_and_information_by_hand():
    sure = torch.tensor([[1.0, -1], [-1, 1]])
    p = 1 / (1 + math.exp(-2 * scores._LOGIT_STD))
    entropy = -p * math.log2(p) - (1 - p) * math.log2(1 - p)
    assert scores.of_logits(sure)[0].tolist() == pytest.approx([-entropy, 1 - entropy], abs=1e-5)
    assert scores.of_logits(sure[[0, 0]])[0].tolist() == pytest.approx([-entropy, 0], abs=1e-5)


@given(st.integers(2, 30), st.floats(0.1, 10), st.floats(-5, 5))
def test_larger_logits_gain_no_confidence(count, scale, offset):
    logits = torch.randn(20, count)
    both = (scores.of_logits(scores.centred(each)) for each in (logits, scale * logits + offset))
    torch.testing.assert_close(*both, atol=1e-3, rtol=0)


def test_a_masked_class_becomes_just_the_least_likely():
    assert scores.centred(torch.tensor([[3, -torch.inf, -1]])).tolist() == [[3, -2, -1]]


@pytest.mark.parametrize(
    ("counts", "varied"),
    [([7] * 10, True), ([14] * 5 + [0] * 5, False), ([32, 32], True), ([56, 8], False), ([1] * 60 + [0] * 940, True)],
    ids=range(5),
)
def test_varied_classes(counts, varied, model):
    logits = torch.eye(len(counts)).repeat_interleave(torch.tensor(counts), dim=0)
    assert Evidence(logits, logits[:, :0], []).is_varied(0.7, 50) == varied


def test_excitation_by_hand():
    # The rows' mean squares are 1 and 9, about a mean of 5. Each is 1 from the mean row, whose logarithm is 0.
    found = scores.excitation(torch.tensor([[1.0, -1], [3, -3]]))
    assert found.tolist() == pytest.approx([math.log(5) + 1 / 5 - 1, math.log(5) + 9 / 5 - 1])


def test_a_map_scores_its_pixels_information_at_any_size():
    halves = torch.tensor([[[1.0, -1]], [[-1, 1]]])
    information = scores.of_logits(halves.flatten(1).T)[0, 1]
    large = 50 * halves.repeat_interleave(200, 1).repeat_interleave(200, 2)
    for each in (halves, large):
        torch.testing.assert_close(scores.of_map(each), information.expand(2))
    assert scores.of_map(halves[..., :1]).tolist() == pytest.approx([0, 0], abs=1e-5)  # one class everywhere


def test_boxes_by_hand():
    found = [scores.of_boxes({"scores": torch.full((count,), 0.5)})[0].item() for count in (0, 1, 3)]
    assert found == pytest.approx([0, (1 / 16 / 0.55 + 0.5 / 3) / 4, (3 / 16 / 1.55 + 0.5) / 4])


# The steps.


def test_a_step_by_hand(monkeypatch):
    monkeypatch.setattr(fitting, "_MAX_GRADIENT", 2)
    monkeypatch.setattr(fitting, "_DAMPING", 1.5)
    gradients = fitting.clipped(torch.tensor([[1.0, 0], [1, 0], [9, 0]]))
    assert gradients[:, 0].tolist() == pytest.approx([1, 1, 2])
    # The second moments are 2 and 0, and their mean is 1.
    direction = fitting.preconditioned(gradients.mean(0), gradients)
    assert direction.tolist() == pytest.approx([4 / 3 / (2**0.5 + 1.5), 0])


def test_a_round_stops_at_its_budget_and_a_copy_replays_it():
    def work():
        starts.append(None)
        yield from (3, first, 4, 2, second)

    starts, first, second = [], Correction(), Correction()
    stopped, *rest = Round((), Correction(), 4).advanced(work, 5, "cpu")
    assert (stopped.next_cost, rest) == (4, [first, 2])
    assert (stopped.advanced(work, 7, "cpu"), len(starts)) == ((None, second, 1), 1)
    assert stopped.advanced(work, 5, "cpu")[1:] == (first, 1)  # having looked further has changed nothing
    assert (copy.deepcopy(stopped).advanced(work, 7, "cpu"), len(starts)) == ((None, second, 1), 2)
    assert (stopped.advanced(work, 7, "cuda"), len(starts)) == ((None, second, 1), 3)


@pytest.mark.parametrize(("rule", "among_few"), [("REPAIR", True), ("FILTER", False), ("FITTED", False)])
def test_a_moderate_gain_passes_among_few_classes_only_for_a_repair(rule, among_few, model, monkeypatch):
    scorer, candidate, rival = scorer_of(model), Correction(), Correction()
    monkeypatch.setattr(scorer, "scores", lambda evidence: evidence.moments)

    def passed(predictions):
        logits, gains = torch.eye(10)[predictions], torch.tensor([[0.3, 0.05, 0.05]] * 40)
        found = {candidate: Evidence(logits, gains, []), rival: Evidence(logits, 0 * gains, [])}
        return finished(Comparison(scorer, logits, 40, True, found).passes(candidate, rival, getattr(acceptance, rule)))

    assert (passed(torch.arange(40) % 10), passed(torch.arange(40) % 2)) == (True, among_few)


def test_a_layer_that_gets_no_rows_is_left_out():
    head = torch.nn.Linear(3, 2)
    with Layers(head).measuring() as found:
        head(torch.empty(0, 3))
    assert not found
