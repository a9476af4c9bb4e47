import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import shiftplug
from plugin_vdp import VDP
from plugin_vdp._published.method import Homeostasis, Prompts, ShiftDetector
from shiftplug._adaptation import contract
from shiftplug._adaptation.baselines.options import CoTTAOptions
from support import Net, assert_same, batches, snapshot


def test_gradients_reach_only_the_prompts(model):
    method = VDP(model, restore=0)
    weights = snapshot(method.model)
    for images in batches(3):
        method(images.requires_grad_())
        assert images.grad is None
    reached = {name for name, parameter in method.named_parameters() if parameter.grad is not None}
    assert reached == {"student.specific", "student.agnostic"}
    assert all(prompt.abs().min() > 0 for prompt in [*method.student.parameters(), *method.teacher.parameters()])
    assert_same(snapshot(method.model), weights)  # the BatchNorm statistics too


@pytest.mark.parametrize("delta", ["domain", "step"])
def test_matches_the_equations_written_out(delta):
    model = Net().double().eval()
    lr, ema, alpha, xi = 0.5, 0.7, 3.0, 0.01
    options = {"size": 3, "placement": "top-left", "distance": 4, "augment": "flip", "optimizer": "sgd", "restore": 0}
    method = VDP(model, lr=lr, ema=ema, alpha=alpha, xi=xi, delta=delta, threshold=0.01, **options)

    backbone = copy.deepcopy(model)
    backbone[1].train(), backbone[7].train()

    def prompted(x, prompts):
        x = x.clone()
        x[:, :, :3, :3] += prompts[0]
        x[:, :, :3, 4:7] += prompts[1]
        return x

    student, teacher, velocity = torch.zeros(3, 2, 3, 3, 3).double()
    importance, eta, anchor, step = torch.zeros(4, 3, 3, 3).double()
    previous, shifts = None, 0
    for x in batches(12):
        x = x.double()
        with torch.no_grad():
            logits = backbone(prompted(x, teacher))
            target = backbone(prompted(x, teacher).flip(3)).softmax(1)
        torch.testing.assert_close(method(x), logits)

        confidence = logits.softmax(1).max(1).values.mean()
        if previous is not None and abs(confidence - previous) > 0.01:
            change = student[1] - anchor if delta == "domain" else step
            importance, anchor, eta = importance + eta.relu() / (change**2 + xi), student[1], 0 * eta
            shifts += 1
        previous = confidence
        live = student.clone().requires_grad_()
        loss = -(target * backbone(prompted(x, live)).log_softmax(1)).sum(1).mean()
        (gradient,) = torch.autograd.grad(loss, live)
        velocity = 0.9 * velocity + gradient + torch.stack([0 * anchor, 2 * alpha * importance * (student[1] - anchor)])
        student, step = student - lr * velocity, -lr * velocity[1]
        eta = eta - gradient[1] * step
        teacher = ema * teacher + (1 - ema) * student

    assert 1 < shifts < 11
    assert method.inspect(x)["shifts"] == shifts
    torch.testing.assert_close(torch.stack(list(method.student.parameters())), student)
    torch.testing.assert_close(method.homeostasis.Lambda, importance)


def test_the_prompts_lower_the_loss_that_they_are_trained_on(model):
    (images,) = batches(1, size=16)
    method = VDP(model, restore=0, augment="flip", placement="center", size=8, ema=1.0, lr=0.01, predictor="student")
    target = method.predict(images.flip(3)).softmax(1)
    divergences = [F.kl_div(method(images).log_softmax(1), target, reduction="batchmean") for _ in range(40)]
    assert divergences[-1] < 0.9 * divergences[0]


@pytest.mark.parametrize(("delta", "expected"), [("domain", [0.7 / 0.1, 0.0]), ("step", [0.7 / 0.02, 0.0])])
def test_lambda_by_hand(delta, expected):
    homeostasis = Homeostasis(torch.zeros(2), alpha=2.0, xi=0.01, delta=delta)
    homeostasis.record(gradient=torch.tensor([-2.0, 1.0]), step=torch.tensor([0.2, 0.5]))
    homeostasis.record(gradient=torch.tensor([-3.0, 1.0]), step=torch.tensor([0.1, 0.5]))
    theta = torch.tensor([0.3, 1.0])
    assert homeostasis.penalty(theta) == 0  # no domain has ended
    homeostasis.consolidate(theta)  # eta is (0.4 + 0.3, -1), and the second is clamped
    assert homeostasis.Lambda.tolist() == pytest.approx(expected)
    assert float(homeostasis.penalty(theta + 0.5)) == pytest.approx(2.0 * expected[0] * 0.25)

    homeostasis.record(gradient=torch.tensor([-1.0, -1.0]), step=torch.tensor([0.1, 0.3]))
    homeostasis.consolidate(torch.tensor([0.4, 1.3]))
    assert homeostasis.Lambda.tolist() == pytest.approx([expected[0] + 0.1 / 0.02, 0.3 / 0.1])


def test_shift_detection_by_hand():
    detector = ShiftDetector(0.25)
    seen = [detector(torch.tensor([[p, 1 - p], [1 - p, p]]).log()) for p in (0.9, 0.7, 0.55, 0.85, 0.59)]
    assert seen == [False, False, False, True, True]


def two_domains(**options):
    """Plays a confident domain, then one whose images the model can hardly tell apart."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 12 * 12, 3, bias=False))
    model[1].weight.data = 10 * (model[1].weight.data - model[1].weight.data.mean(1, keepdim=True))
    method = VDP(model, placement="center", augment="flip", lr=1e-3, restore=0, **options)
    stream = batches(40, size=64)
    for images in stream[:20]:
        method(images)
    assert (method.detector.shifts, method.homeostasis.Lambda.count_nonzero()) == (0, 0)
    at_shift = copy.deepcopy(method.student)
    for images in stream[20:]:
        method(0.01 * images)
    return method, at_shift


def test_a_shift_at_the_published_threshold_consolidates_lambda():
    method, at_shift = two_domains()
    assert method.detector.shifts == 1
    assert method.homeostasis.Lambda.min() >= 0
    assert method.homeostasis.Lambda.max() > 0
    assert_same(method.homeostasis.theta_star, at_shift.agnostic.detach())


def test_the_penalty_then_holds_back_the_agnostic_prompt_alone():
    def moved(alpha):
        method, at_shift = two_domains(alpha=alpha)
        pairs = zip(method.student.parameters(), at_shift.parameters(), strict=True)
        return [float((now - then).detach()[method.homeostasis.Lambda > 0].norm()) for now, then in pairs]

    (free_specific, free_agnostic), (held_specific, held_agnostic) = moved(0), moved(1000)
    assert held_agnostic < 0.2 * free_agnostic
    assert held_specific > 0.9 * free_specific


@given(st.integers(1, 5), st.integers(-4, 4), st.integers(0, 2**31))
def test_both_patches_always_lie_whole_inside_the_image(size, distance, seed):
    torch.manual_seed(seed)
    prompts, images = Prompts(1, size, distance, specific=True, agnostic=True), torch.zeros(1, 1, 6, 9)
    prompts.specific.data += 1
    prompts.agnostic.data += 2
    codes = prompts(images, prompts.place(images, "random"))[0, 0].long()
    specific, agnostic = (codes & 1).nonzero(), (codes & 2).nonzero()
    assert len(specific) == size**2
    assert_same(agnostic, specific + torch.tensor([0, distance]))


@pytest.mark.parametrize(
    ("placement", "corner"),
    [
        ("center", (3, 4)),
        ("top-left", (0, 0)),
        ("top-right", (0, 8)),
        ("bottom-left", (6, 0)),
        ("bottom-right", (6, 8)),
    ],
)
def test_fixed_placements(placement, corner):
    assert Prompts(1, 4, 0, specific=True, agnostic=True).place(torch.zeros(1, 1, 10, 12), placement) == corner


def test_random_placement_moves_between_batches(model):
    method, corners = VDP(model), set()
    for images in batches(8):
        method(images)
        corners.add(tuple(method.inspect(0 * images)["prompted"][0, 0].nonzero()[0].tolist()))
    assert len(corners) > 4


@pytest.mark.parametrize(("absent", "present"), [("specific", "agnostic"), ("agnostic", "specific")])
def test_either_prompt_may_be_left_out(model, absent, present):
    method = VDP(model, threshold=0, **{absent: False})
    for images in batches(3):
        method(images)
    assert [name for name, prompt in method.teacher.named_parameters() if prompt.any()] == [present]


@pytest.mark.parametrize(("statistics", "baseline"), [("batch", "norm"), ("stored", "source")])
def test_with_neither_prompt_it_is_a_baseline(model, statistics, baseline):
    bare, other = (VDP(model, specific=False, agnostic=False, statistics=statistics), shiftplug.adapt(baseline, model))
    assert_same([bare(x) for x in batches(3)], [other(x) for x in batches(3)])


@pytest.mark.parametrize("side", [12, 70], ids=["cifar", "imagenet"])
@pytest.mark.parametrize("options", [{"specific": False, "agnostic": False}, {"lr": 0}], ids=["absent", "at zero"])
def test_update_model_without_prompts_is_cotta_bit_for_bit(model, options, side):
    vdp, cotta = (
        shiftplug.adapt("vdp", model, seed=2, update="model", **options),
        shiftplug.adapt("cotta", model, seed=2),
    )
    stream = batches(3, 4, (3, side, side))
    assert_same([vdp(x) for x in stream], [cotta(x) for x in stream])
    assert_same((snapshot(vdp.model), snapshot(vdp.teacher)), (snapshot(cotta.model), snapshot(cotta.teacher)))
    assert_same(vdp.freeze()(stream[0]), cotta.freeze()(stream[0]))
    assert not vdp.teacher.network[0].weight.equal(model[0].weight)


def test_update_model_trains_weights_and_prompts_on_one_loss():
    """At the imagenet preset: the symmetric loss, Nesterov's SGD at 0.01, and with three classes no augmentation."""
    model = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 3, bias=False)).double()
    options = {"agnostic": False, "size": 70, "optimizer": "sgd", "lr": 50, "ema": 0.5, "restore": 0}
    method, (first, x) = VDP(model, update="model", **options), (each.double() for each in batches(2, 4, (3, 70, 70)))
    method(first)
    prompts, source = method.prompts, model[2].weight.detach()
    prompts.student.specific.data.fill_(0.5), prompts.teacher.specific.fill_(-0.25)
    for network, optimizer in ((method.model, method.optimizer), (method.teacher, prompts.optimizer)):
        network.load_state_dict(method.source.state_dict())
        optimizer.state.clear()
    omega, weight = torch.full((3, 70, 70), 0.5).double().requires_grad_(), source.clone().requires_grad_()
    target, logits = model(x - 0.25).detach(), model[:2](x + omega) @ weight.T
    loss = (F.cross_entropy(logits, target.softmax(1)) + F.cross_entropy(target, logits.softmax(1))) / 2
    loss.backward()

    torch.testing.assert_close(method(x), target)
    student, stepped = omega - 50 * omega.grad, weight - 0.01 * 1.9 * weight.grad
    torch.testing.assert_close(prompts.student.specific, student)
    torch.testing.assert_close(prompts.teacher.specific, (student - 0.25) / 2)
    torch.testing.assert_close(method.model.network[2].weight, stepped)
    torch.testing.assert_close(method.teacher.network[2].weight, source.lerp(stepped, 0.001), rtol=0, atol=1e-12)


def test_update_model_is_recorded_and_saved_with_the_prompts_options(model, tmp_path):
    method, stream = shiftplug.adapt("vdp", model, update="model", lr=1e-3), batches(3)  # which is cotta's rate too
    method(stream[0]), method(stream[1])
    assert method.provenance["nondefault"] == {"update": "model", "lr": 1e-3}
    method.save(tmp_path / "state")
    for kind in (shiftplug.Method, VDP):
        assert_same(kind.load(tmp_path / "state", model)(stream[2]), method.predict(stream[2]))
    with pytest.raises(ValueError, match="no prompt that stands apart"):
        method.freeze(prompt_only=True)


@pytest.mark.parametrize("line", ["hosts", "moves", "precision", "randomness", "reset", "state", "predict", "freeze"])
@pytest.mark.parametrize("task", ["classification", "segmentation"])
def test_update_model_keeps_the_contract(line, task, device, monkeypatch):
    monkeypatch.setitem(CoTTAOptions.__init__.__kwdefaults__, "augmentations", 1)  # for speed
    build = partial(shiftplug.adapt, "vdp", update="model", threshold=0)
    getattr(contract, line)(contract.MethodUnderTest(build, device, task))


@pytest.mark.parametrize("option", [{"augment": "flip"}, {"predictor": "student"}, {"statistics": "stored"}])
def test_update_model_refuses_the_options_that_it_would_ignore(model, option):
    with pytest.raises(ValueError, match="update=model takes cotta's"):
        shiftplug.adapt("vdp", model, update="model", **option)


def test_the_imagenet_preset_has_the_papers_size(model):
    method = VDP(model)
    method(torch.rand(2, 3, 224, 224))
    assert method.student.specific.shape == (3, 30, 30)
    assert method.provenance["options"].items() >= {"preset": "imagenet", "size": 30}.items()


@pytest.mark.parametrize("augment", ["cotta", "flip", "noise"])
def test_learns_without_batchnorm(augment):
    method = VDP(nn.Sequential(nn.Flatten(), nn.Linear(3 * 12 * 12, 3)), augment=augment)
    method(batches(1)[0])
    assert method.teacher.specific.all()


def test_prompts_that_do_not_fit_are_refused_before_any_change(model):
    method = VDP(model, size=8, distance=-8)
    before = snapshot(method)
    with pytest.raises(ValueError, match="size 8 at distance -8 do not fit in images of 12 x 12"):
        method(batches(1)[0])
    assert_same(snapshot(method), before)


@pytest.mark.filterwarnings("ignore:the batch has values")
def test_a_batch_that_overflows_the_model_teaches_nothing():
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 12 * 12, 3))
    nn.init.ones_(model[1].weight)
    method, stream = VDP(model, augment="flip"), batches(2)
    method(stream[0])
    before = snapshot(method)
    with pytest.raises(ValueError, match="not finite"):
        method(stream[1] * 3e38)
    assert_same(snapshot(method), before)


def test_the_class_is_the_registered_method(model):
    direct, registered = VDP(model, seed=3, lr=0.1), shiftplug.adapt("vdp", model, seed=3, lr=0.1)
    assert_same([direct(x) for x in batches(3)], [registered(x) for x in batches(3)])
    with pytest.raises(ValueError, match="valid options: preset"):
        VDP(model, rate=0.1)


def test_restoration_zeroes_its_share_of_the_student(model):
    method = VDP(model, size=12, restore=0.25)
    method(batches(1)[0])
    assert float((method.student.specific == 0).float().mean()) == pytest.approx(0.25, abs=0.07)
    assert method.teacher.specific.all()


@pytest.mark.parametrize("update", ["prompts", "model"])
def test_a_model_that_passes_no_gradient_is_refused(model, update):
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].detach())
    before = snapshot(method := VDP(model, update=update))
    with pytest.raises(ValueError, match="gradient is absent"):
        method(batches(1)[0])
    assert_same(snapshot(method), before)
