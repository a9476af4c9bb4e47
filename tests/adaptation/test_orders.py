"""Dirichlet label skew, simulated clips, and the shuffles that make seeds differ."""

import csv
import io
import itertools
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from shiftplug import ShiftplugError, evaluate
from support import Recorder, numbered

MODEL = "--model support:Net"


def played(domains, outputs=10, **settings):
    report = evaluate(method := Recorder(outputs), domains, batch_size=500, **settings)
    return method.seen, report


@given(st.lists(st.integers(0, 9), min_size=1, max_size=60), st.sampled_from([1e-6, 0.1, 1e6]), st.integers(0, 9))
def test_dirichlet_plays_each_image_once(labels, concentration, seed):
    (rows,), report = played({"a": numbered(labels)}, protocol="dirichlet", concentration=concentration, seed=seed)
    assert sorted(rows) == list(range(len(labels)))
    assert report.mean_error == pytest.approx(100 * sum(map(bool, labels)) / len(labels))


def test_a_lower_concentration_gives_longer_runs():
    def runs(concentration, seed):
        (rows,), _ = played(
            {"a": numbered([0, 1, 2, 3, 4] * 50)}, protocol="dirichlet", concentration=concentration, seed=seed
        )
        return [label for label, _ in itertools.groupby(row % 5 for row in rows)]

    counts = [sum(len(runs(concentration, seed)) for seed in range(5)) / 5 for concentration in (1e-6, 0.1, 1e6)]
    assert 5 == counts[0] < counts[1] < 15 < 21 < counts[2] <= 25  # at most a run for each class in each of five slots
    assert runs(0.1, 0) == runs(0.1, 0) != runs(0.1, 1)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"concentration": 1}, "is for the protocol dirichlet"),
        *(
            ({"protocol": "dirichlet", "concentration": bad}, "must be a number")
            for bad in (0, float("nan"), "1", True)
        ),
        ({"protocol": "video", "shuffle": True}, "cannot shuffle"),
    ],
)
def test_bad_settings_are_refused(settings, cause):
    with pytest.raises(ShiftplugError, match=cause):
        played({"a": numbered([0, 1])}, **settings)


def test_clips_hold_each_image_for_twelve_frames_that_move():
    (rows,), report = played({"a": numbered([0, 1, 0] * 10)}, protocol="clips")
    assert (rows, report.mean_error) == ([0] * 12 + [1] * 12 + [2] * 6, 40)

    class Frames(Recorder):
        def step(self, images):
            self.seen.append(images)
            return self.classify(images)

    stills = torch.rand(12, 1, 24, 24)
    evaluate(method := Frames(), {"a": (stills, torch.arange(12) % 3)}, protocol="clips")
    moves = [
        (down, across)
        for frame in method.seen[0]
        for down, across in itertools.product((-1, 0, 1), repeat=2)
        if frame.roll((down, across), (1, 2))[:, 2:-2, 2:-2].equal(stills[0, :, 2:-2, 2:-2])
    ]
    assert len(moves) == 12
    assert len(set(moves)) > 3


def test_shuffle_reorders_an_array_for_each_seed_before_the_limit():
    domains = {"a": numbered([0, 1, 2] * 10)}
    orders = [played(domains, shuffle=True, seed=seed)[0][0] for seed in (0, 0, 1)]
    assert orders[0] == orders[1] != orders[2]
    assert sorted(orders[2]) == played(domains, seed=1)[0][0] == list(range(30))
    assert played(domains, shuffle=True, limit=5)[0] == [orders[0][:5]]


@pytest.mark.parametrize("protocol", ["continual", "recurring"])
def test_shuffled_domains_keep_their_own_errors(protocol):
    domains = {name: numbered([0] * index + [1, 2], 10 * index) for index, name in enumerate("abcd")}
    orders = set()
    for seed in range(4):
        batches, report = played(domains, protocol=protocol, shuffle_domains=True, seed=seed)
        order = ["abcd"[batch[0] // 10] for batch in batches]
        assert order == report.provenance["protocol"]["domain_order"] * len(report.round_errors)
        assert list(report.errors.items()) == list(played(domains)[1].errors.items())
        orders.add(tuple(order))
    assert len(orders) > 2


def test_seeds_that_could_not_differ_have_no_deviation(run):
    command = f"evaluate --method source,norm {MODEL} --data toy.npz --batch-size 4 --seeds 5 --csv -"
    _, out, errors = run(command)
    assert "mean sd" not in out
    assert "+/-" not in errors
    assert "--shuffle gives each another order" in errors
    _, out, errors = run(f"{command} --shuffle")
    source, norm = csv.DictReader(io.StringIO(out))
    assert (source["mean sd"], float(norm["mean sd"]) > 0) == ("", True)  # only norm depends on the order


def test_the_seeds_of_shuffled_domains_share_a_row(run):
    orders = "--protocol dirichlet,drift --concentration 0.1,10 --shuffle-domains --seeds 3 --plot error.png"
    status, out, errors = run(
        f"evaluate --method source {MODEL} --data toy.npz --corrupt fog,snow,contrast {orders} --json -"
    )
    assert (status, len(json.loads(out)["evaluate"])) == (0, 9)
    rows = [line.split("  ")[0] for line in errors.splitlines() if line.startswith("source protocol")]
    assert rows == [
        f"source protocol={own}" for own in ("dirichlet concentration=0.1", "dirichlet concentration=10.0", "drift")
    ]
