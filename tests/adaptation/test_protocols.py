"""The order in which each protocol plays images, and how they are scored."""

from itertools import groupby

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shiftplug
from shiftplug import ShiftplugError, adapt, evaluate, load_domains
from support import Recorder, assert_same, numbered, snapshot, toy_data

TWO = {"a": numbered([0, 1, 0, 2, 1, 0]), "b": numbered([1, 0, 1, 1], start=10)}
EVERY = [*range(6), *range(10, 14)]


def play(protocol, **keywords):
    method = Recorder()
    return method, evaluate(method, TWO, protocol=protocol, **keywords)


@given(st.sampled_from(["continual", "reset", "mixed", "correlated"]), st.integers(1, 11), st.integers(0, 99))
def test_each_image_is_played_once_and_scored_against_its_own_label(protocol, batch_size, seed):
    method, report = play(protocol, batch_size=batch_size, seed=seed)
    assert sorted(image for batch in method.seen for image in batch) == EVERY
    assert (report.errors, report.mean_error, report.provenance["protocol"]["name"]) == (
        {"a": 50, "b": 75},
        62.5,
        protocol,
    )
    wrong = [100 * sum(image not in (0, 2, 5, 11) for image in batch) / len(batch) for batch in method.seen]
    assert report.batch_errors == pytest.approx(wrong, abs=0.01)


@pytest.mark.parametrize("protocol", ["continual", "mixed"])
@pytest.mark.parametrize("batches_ahead", [0, 2])
def test_reading_ahead_changes_no_batch(protocol, batches_ahead, monkeypatch):
    whole, whole_report = play(protocol, batch_size=2)
    monkeypatch.setattr(
        "shiftplug._adaptation.evaluation.counting._READ_AHEAD", batches_ahead * TWO["a"][0][:2].numel()
    )
    parts, report = play(protocol, batch_size=2)
    assert (parts.seen, report.provenance["data"]) == (whole.seen, whole_report.provenance["data"])


def test_mixed_shuffles_the_domains_together_by_the_seed():
    first, again, other = (play("mixed", seed=seed)[0].seen for seed in (1, 1, 2))
    assert first == again != other
    assert len(list(groupby(image >= 10 for image in first[0]))) > 2


def test_correlated_plays_runs_of_one_class_in_a_seeded_order():
    runs = [[key for key, _ in groupby(TWO["a"][1][play("correlated", seed=s)[0].seen[0]].tolist())] for s in range(6)]
    assert all(sorted(run) == [0, 1, 2] for run in runs)
    assert len(set(map(tuple, runs))) > 1


def test_recurring_repeats_and_reports_each_round():
    class Tiring(Recorder):
        def step(self, images):
            return super().step(images).roll(int(self.batches >= 2), dims=1)  # then always class 1

    method = Tiring()
    report = evaluate(method, TWO, protocol="recurring", rounds=2)
    assert method.seen == [EVERY[:6], EVERY[6:]] * 2
    assert report.round_errors == pytest.approx([62.5, (400 / 6 + 25) / 2])
    assert (report.errors["b"], report.images) == (50, {"a": 12, "b": 8})


def test_reset_is_a_fresh_method_for_each_domain(model, device):
    domains = {"a": toy_data(), "b": toy_data(7)}
    methods = [adapt("tent", model, lr=0.1).to(device) for _ in range(3)]
    evaluate(methods[0], domains, protocol="reset", batch_size=4)
    evaluate(methods[1], {"b": domains["b"]}, batch_size=4)
    assert_same(snapshot(methods[0]), snapshot(methods[1]))
    evaluate(methods[2], domains, batch_size=4)
    assert (methods[0].batches, methods[2].batches) == (6, 11)


def test_gradual_rises_and_falls_within_each_corruption():
    method, black = Recorder(), (torch.zeros(1, 1, 4, 4), [0])
    report = evaluate(method, load_domains(black, corrupt="brightness"), protocol="gradual")
    rises = [0.05, 0.1, 0.15, 0.2, 0.3, 0.2, 0.15, 0.1, 0.05]
    assert [first / 255 for (first,) in method.seen] == pytest.approx(rises, abs=0.003)
    assert report.images == {"brightness": 9}


def test_two_views_average_the_logits_and_learn_from_one(model, device):
    images, labels = toy_data(40)
    plain, wrong = adapt("tent", model, lr=0.1).to(device), []
    for x, y in zip((images / 255).to(device).split(8), labels.split(8), strict=True):
        wrong.append((plain.predict(x.flip(3)) + plain(x)).argmax(1).cpu() != y)
    method = adapt("tent", model, lr=0.1)
    report = evaluate(method, {"toy": (images, labels)}, batch_size=8, views=2, device=device)
    assert report.batch_errors == [100 * float(batch.float().mean()) for batch in wrong]
    assert_same(snapshot(method), snapshot(plain))


def test_the_mirror_can_outvote_the_image():
    images = torch.tensor([0.5, 0.0, 0.4, 0.0, 0.0]).view(1, 1, 1, 5)
    method = shiftplug.Method(torch.nn.Flatten())
    assert [evaluate(method, {"one": (images, [2])}, views=views).mean_error for views in (1, 2)] == [100, 0]


def test_detected_shifts_are_recorded_by_batch(model):
    domains = {"a": toy_data(), "b": toy_data(2)}
    shifts = [
        evaluate(adapt(name, model, **options), domains, batch_size=6, protocol=protocol).shifts
        for name, options, protocol in [
            ("vdp", {"threshold": 0}, "continual"),
            ("vdp", {"threshold": 0}, "reset"),
            ("vdp", {}, "continual"),
            ("norm", {}, "continual"),
        ]
    ]
    assert shifts == [[1, 2, 3], [1, 2], [], None]


def test_domains_of_two_shapes_cannot_be_mixed(model):
    with pytest.raises(ShiftplugError, match="differ in image shape"):
        evaluate(adapt("source", model), {"a": toy_data(), "b": toy_data(shape=(3, 9, 9))}, protocol="mixed")
