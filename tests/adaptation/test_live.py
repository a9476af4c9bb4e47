"""`Live`. No test rests on timing: `wait` lets the learner finish, and events hold it up."""

import gc
import threading
import warnings
import weakref
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import shiftplug
from shiftplug import Live, ShiftplugError
from shiftplug._adaptation.contract_stream import classifier, scenes
from support import METHODS, Net, batches, briefly, made_up_labels, random_state, taught

pytestmark = pytest.mark.usefixtures("here")

FRAME = torch.full((1, 3, 8, 8), 0.5)


class Counter(shiftplug.Method):
    """Its logits are the sum of the first pixels that it has learned from. It seeds the global generators."""

    during_step = staticmethod(lambda method: None)

    def prepare(self, shape):
        self.register_buffer("total", torch.zeros(3))

    def classify(self, images):
        return self.total.expand(len(images), -1).clone()

    def step(self, images):
        type(self).during_step(self)
        self.total += images[:, 0, 0, 0].sum()
        return self.classify(images)


@pytest.fixture
def during_step(monkeypatch):
    return lambda action: monkeypatch.setattr(Counter, "during_step", action)


@pytest.fixture
def held(during_step):
    """The learner stops inside its step, until `go` is set."""
    inside, go = threading.Event(), threading.Event()
    during_step(lambda _: (inside.set(), go.wait(30)))
    yield inside, go
    go.set()


def fed(live, frames):
    """The first logit of each answer, with the learner keeping up."""
    answers = []
    for frame in frames:
        answers.append(float(live(frame)[0, 0]))
        live.wait()
    return answers


def test_it_answers_with_what_has_been_learned_so_far(model):
    with Live(method := Counter(model)) as live:
        assert fed(live, [FRAME] * 3) == [0, 0.5, 1]
    assert (live.frames, live.learned, live.errors, method.batches, float(method.total[0])) == (3, 3, 0, 3, 1.5)


def test_it_answers_while_the_method_is_learning_and_skips_those_frames(model, held):
    inside, go = held
    with Live(method := Counter(model)) as live:
        buffer = FRAME.clone()
        live(buffer)
        assert inside.wait(30)
        assert [float(live(buffer.fill_(1))[0, 0]) for _ in range(5)] == [0] * 5
        assert live.learned == 0
        go.set()
    assert (live.frames, live.learned, float(method.total[0])) == (6, 1, 0.5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name in METHODS if name not in ("tint", "vdp-plus")])
def test_every_method_answers_as_it_would_have_alone(name, model):
    stream = batches(3)
    alone, method = (taught(shiftplug.adapt(name, model, **briefly(name)), stream[0]) for _ in range(2))
    with Live(method, "a.state", allow_ordered=True) as live:
        for images in stream:
            assert_close(live(images), alone.predict(images), atol=1e-3, rtol=1e-3)
            live.wait()
            alone(images)
    assert (live.errors, shiftplug.Method.load("a.state", model).batches) == (0, 3)


def test_vdp_plus_corrects_with_one_pass_for_each_answer_and_goes_on_after_a_restart():
    model = classifier(3)
    day = scenes(80, (3, 16, 16), torch.Generator().manual_seed(0))[0].clamp(0, 1)
    night, alone, passes = 0.1 * day, shiftplug.adapt("vdp-plus", model), []
    with Live(shiftplug.adapt("vdp-plus", model), "a.state") as live:
        for images in night[:64].split(8):
            live(images), alone(images), live.wait()
        live._copy.model.register_forward_hook(lambda _, given, __: passes.append(len(given[0])))
        answers = live(night[64:])
    assert passes == [16]
    assert not answers.allclose(model(night[64:]), atol=0.1)
    by_domain = [alone.freeze(domain=number)(night[64:]) for number in alone.domains.numbers]
    assert ((torch.stack(by_domain) - answers).abs().amax(2).amin(0) < 1e-2).all()
    learned = live.method.copy_for_live(None).predict(night[64:])
    with Live(shiftplug.adapt("vdp-plus", model), "a.state") as live:
        assert_close(live(night[64:]), learned, atol=1e-3, rtol=1e-3)
        assert_close(live(day[:1]), model(day[:1]), atol=1e-3, rtol=1e-3)  # it has not met daylight


def test_it_saves_now_and_then_and_when_the_block_fails(model):
    with Live(Counter(model), "a.state", save_every=0) as live:
        fed(live, [FRAME] * 2)
        assert Counter.load("a.state", model).batches == 2
    with suppress(KeyboardInterrupt), Live(Counter(model), "a.state") as live:
        assert fed(live, [FRAME]) == [1]
        assert Counter.load("a.state", model).batches == 2
        raise KeyboardInterrupt
    assert Counter.load("a.state", model).batches == 3
    assert [path.name for path in Path().iterdir()] == ["a.state"]


def test_an_error_in_learning_is_reported_and_stops_nothing(model, during_step):
    with Live(Counter(model), "a.state") as live, warnings.catch_warnings(record=True, action="always") as caught:
        fed(live, [FRAME])
        during_step(lambda _: 1 / 0)
        assert fed(live, [FRAME] * 5) == [0.5] * 5
        warnings.simplefilter("error")
        assert fed(live, [FRAME] * 4) == [0.5] * 4
        during_step(lambda _: None)
        assert fed(live, [FRAME] * 2) == [0.5, 1]
    assert (live.errors, type(live.error), len(caught)) == (9, ZeroDivisionError, 3)
    assert "could not learn from a frame" in str(caught[0].message)


def test_a_step_that_ends_in_nan_is_undone(model, during_step):
    with Live(Counter(model), "a.state", save_every=0) as live:
        fed(live, [FRAME])
        during_step(lambda method: method.total.fill_(torch.nan))
        with pytest.warns(UserWarning, match="NaN after learning"):
            assert fed(live, [FRAME] * 2) == [0.5, 0.5]
    assert Counter.load("a.state", model).total.tolist() == [0.5] * 3


def test_a_disk_that_fills_is_reported_and_the_state_is_saved_once_it_has_room(model, monkeypatch):
    with Live(Counter(model), "a.state", save_every=0) as live, monkeypatch.context() as patch:
        patch.setattr("os.fsync", lambda _: Path("/").write_text(""))
        with pytest.warns(UserWarning, match="could not save"):
            assert fed(live, [FRAME] * 2) == [0, 0.5]
    assert Counter.load("a.state", model).batches == 2


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda model: shiftplug.adapt("norm", model), "saved from tent with its defaults"),
        (lambda model: shiftplug.adapt("tent", model, lr=0.5), "saved from tent with its defaults"),
        (lambda _: shiftplug.adapt("tent", Net()), "other weights"),
    ],
)
def test_the_state_of_something_else_is_refused_and_kept(model, other, message):
    shiftplug.adapt("tent", model).save("a.state")
    before, threads = Path("a.state").read_bytes(), torch.get_num_threads()
    with pytest.raises(ShiftplugError, match=message), Live(other(model), "a.state"):
        pass
    assert (Path("a.state").read_bytes(), torch.get_num_threads()) == (before, threads)


def test_corrected_labels_of_the_same_frames_are_not_replaced_by_those_of_the_state(model):
    frames, labels = made_up_labels(images := batches(1)[0])
    wrong, right = (shiftplug.adapt("few-labels", model, labelled=(frames, each)) for each in (2 - labels, labels))
    expected = right.predict(images)
    assert not wrong.predict(images).equal(expected)
    wrong.save("a.state")
    with Live(right, "a.state") as live:
        assert_close(live(images), expected)


def test_new_labels_are_not_replaced_by_those_of_the_state(model):
    first, second = batches(2)
    taught(shiftplug.adapt("few-labels", model), first).save("a.state")
    with Live(taught(shiftplug.adapt("few-labels", model), first), "a.state") as live:
        live(first)
    with pytest.raises(ShiftplugError, match="other labels"):
        Live(taught(shiftplug.adapt("few-labels", model), second), "a.state").__enter__()


def test_mistakes_are_refused_at_once(model):
    Path("notes.txt").write_text("mine")
    with pytest.raises(ShiftplugError, match=r"cannot read .*notes\.txt"):
        Live(Counter(model), "notes.txt").__enter__()
    with pytest.raises(ShiftplugError, match="adapt"):
        Live(model)
    with pytest.raises(ShiftplugError, match="only inside its block"):
        Live(Counter(model))(FRAME)
    with Live(shiftplug.adapt("tent", model)) as live, pytest.raises(ShiftplugError, match="needs shuffled batches"):
        live(FRAME)
    with Live(shiftplug.adapt("few-labels", model)) as live, pytest.raises(ShiftplugError, match="has no labels"):
        live(FRAME)
    with Live(method := Counter(model), "a.state") as live:
        for second, message in (Live(method), "already live"), (Live(Counter(model), "a.state"), "another run"):
            with pytest.raises(ShiftplugError, match=message):
                second.__enter__()
        with pytest.raises(ShiftplugError, match="NaN"):
            live(FRAME * torch.nan)
        assert fed(live, [FRAME] * 2) == [0, 0.5]


def test_a_first_frame_that_the_model_cannot_take_does_not_spoil_the_rest(model):
    with Live(shiftplug.adapt("source", model)) as live:
        with pytest.raises(ShiftplugError, match="channel"):
            live(FRAME[:, :1])
        assert live(FRAME).shape == (1, 3)


def test_the_callers_threads_and_random_draws_are_left_as_they_were(model, held, monkeypatch):
    inside, go = held
    counts, before = [], threading.active_count()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(torch, "set_num_threads", counts.append)
    with Live(Counter(model)) as live:
        live(FRAME)
        assert inside.wait(30)
        torch.rand(1)
        drawn = random_state()
        go.set()
    assert (counts, threading.active_count(), random_state()) == ([4, 8], before, drawn)


def test_old_copies_and_frames_are_let_go_without_the_garbage_collector(model):
    gc.disable()
    try:
        with Live(shiftplug.adapt("tent", model), allow_ordered=True) as live:
            fed(live, batches(2))
            weights = weakref.ref(next(live._copy.parameters()))
            fed(live, batches(2))
            assert weights() is None
    finally:
        gc.enable()
