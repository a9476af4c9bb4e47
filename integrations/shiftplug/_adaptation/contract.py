"""The contract of a method."""

import copy
import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from shiftplug._adaptation.contract_stream import BATCH_SIZE, CLASSES, MODELS, dense_stream, drifting_stream, scenes
from shiftplug._adaptation.freezing.module import CannotFreeze
from shiftplug._adaptation.method import Method, served_tasks
from shiftplug._adaptation.state import plain_attributes
from shiftplug._core.plugins.contract import (
    ContractViolation,
    Inconclusive,
    changes_since,
    global_state,
    require,
    require_refused,
    require_same,
    snapshot,
)
from shiftplug._core.random_state import new_generator, seeded
from shiftplug._data.image_set import as_float
from shiftplug._models.tasks.task import DETECTION_KEYS

_NOT_DECLARED = "is all that it learns in parameters, buffers and optimizers?"


@dataclass(frozen=True)
class MethodUnderTest:
    build: Callable[..., Any]  # from a model, and a seed
    device: torch.device
    task: str = "classification"

    def model(self, channels: int = 3) -> nn.Module:
        return MODELS[self.task](channels).to(self.device)

    def fresh(self, seed: int = 0) -> Any:
        return self.build(self.model(), seed=seed)

    def long_stream(self) -> list[Tensor]:
        batches = drifting_stream() if self.task == "classification" else dense_stream()
        return [images.to(self.device) for images in batches]

    def stream(self) -> list[Tensor]:
        """As much of the long stream as the method needs to learn, and two batches more."""
        return self.long_stream()[: max(self.learns_after or 0, 2) + 2]

    @cached_property
    def learns_after(self) -> int | None:
        """The batches after which its answer first differs from that of a method that has seen none."""
        method, unadapted = self.fresh(), self.fresh()
        for played, images in enumerate(self.long_stream()):
            if not _numbers(method(images)).equal(_numbers(unadapted(images))):
                return played
            unadapted.reset()
        return None

    def require_answer(self, answer: Any, images: Tensor, who: str = "it") -> None:
        """That `answer` has the form of the model's own for `images`."""
        if self.task == "detection":
            listed = isinstance(answer, list) and len(answer) == len(images) and all(map(_is_boxes, answer))
            require(listed, f"{who} did not return a dict of boxes, scores and labels for each image")
            return
        require(type(answer) is Tensor, f"{who} returned a {type(answer).__name__}")
        sides = [side // 2 for side in images.shape[2:] if self.task == "segmentation"]
        shape = (len(images), CLASSES, *sides)
        require(answer.shape == shape, f"{who} returned the shape {tuple(answer.shape)}, not {shape}")


def _is_boxes(found: Any) -> bool:
    if not (isinstance(found, dict) and all(type(found.get(key)) is Tensor for key in DETECTION_KEYS)):
        return False
    return bool(found["boxes"].shape == (*found["scores"].shape, 4) == (*found["labels"].shape, 4))


def _numbers(answer: Any) -> Tensor:
    """Logits as they are, or a row for each box: its corners and its score."""
    if isinstance(answer, Tensor):
        return answer
    return torch.cat([torch.cat([found["boxes"], found["scores"][:, None]], dim=1) for found in answer])


def _play(method: Any, stream: Sequence[Tensor]) -> list[Tensor]:
    return [_numbers(method(images)) for images in stream]


def logits(subject: MethodUnderTest) -> None:
    """It returns plain logits, and leaves the batch as it was"""
    images = subject.long_stream()[0]
    subject.require_answer(answer := subject.fresh()(images), images)
    answer = _numbers(answer)
    require(
        answer.isfinite().all() and answer.device == subject.device, "the logits are not finite, or on another device"
    )
    require(not answer.requires_grad, "the logits still hold their graph; detach them")
    require_same(images, subject.long_stream()[0], "it changed the batch")


def labels(subject: MethodUnderTest) -> None:
    """It takes images alone, and so never sees labels"""
    taken = inspect.signature(subject.fresh().forward).parameters
    require(len(taken) == 1, f"forward takes {', '.join(taken)}")


def learns(subject: MethodUnderTest) -> None:
    """It learns from a stream that drifts, so that the lines below test what it has learned"""
    if subject.learns_after is None:
        raise Inconclusive(
            f"the check could not make it learn: {BATCH_SIZE * len(subject.long_stream())} shifted images changed none "
            "of its answers. If it should learn, give it options with -o that make it start sooner"
        )


def hosts(subject: MethodUnderTest) -> None:
    """It adapts alike under no_grad and inference_mode, and after eval() or train()"""
    free = subject.fresh()
    expected = _play(free, subject.stream())
    for mode, training in product([torch.enable_grad, torch.no_grad, torch.inference_mode], [False, True]):
        where = f"under {mode.__name__}, after {'train' if training else 'eval'}()"
        with mode():  # a host may do all of this under its own mode
            hosted, stream = subject.build(subject.model().train(training), seed=0).train(training), subject.stream()
            require_same(_play(hosted, stream), expected, f"its logits differ {where}")
            require_same(snapshot(hosted), snapshot(free), f"it learns otherwise {where}")
            hosted.reset()
            answers = _play(hosted, stream[:-2])
            hosted.load_state_dict(snapshot(hosted))
            answers += _play(hosted.cpu().to(subject.device), stream[-2:])
        require_same(answers, expected, f"its logits differ after a reset, a load and a move {where}")


def moves(subject: MethodUnderTest) -> None:
    """It survives to(), before its first batch and after"""
    stream = subject.stream()
    expected = _play(subject.fresh(), stream)
    for played in (0, len(stream) - 2):
        moved = subject.fresh()
        _play(moved, stream[:played])
        answers = _play(moved.to(torch.float64), [images.double() for images in stream[played:]])
        require({answer.dtype for answer in answers} == {torch.float64}, "the logits are not float64 after to()")
        tolerance = 1e-3 if subject.device.type == "cpu" else 5e-2  # a GPU may multiply float32 to three digits
        near = answers[0].float().allclose(expected[played], atol=tolerance, rtol=0)  # later ones drift by rounding
        require(near, f"its logits differ in float64, when moved after {played} batches")
        moved.reset()
        require(_numbers(moved(stream[0].double())).dtype == torch.float64, "reset() undid to()")


def _plays_in_low_precision(method: Any, stream: Sequence[Tensor], where: str) -> list[Tensor] | None:
    """Its logits, or None if it refuses at once."""
    before = snapshot(method)
    try:
        answers = _play(method, stream[:1])
    except ValueError:
        require_same(snapshot(method), before, f"it refused to work {where}, but had changed its state")
        return None
    answers += _play(method, stream[1:])
    infinite_before = {name for name, tensor in before.items() if not tensor.isfinite().all()}
    spoilt = [
        name for name, tensor in snapshot(method).items() if name not in infinite_before and not tensor.isfinite().all()
    ]
    require(not spoilt, f"{where}, it left NaN or infinity in {', '.join(spoilt[:3])}")
    require(all(answer.isfinite().all() for answer in answers), f"{where}, its logits are not finite")
    return answers


def precision(subject: MethodUnderTest) -> None:
    """It works in float16 and under autocast, or refuses before it changes anything"""
    stream = subject.stream()
    _plays_in_low_precision(subject.fresh().half(), [images.half() for images in stream], "in float16")
    autocast, method = partial(torch.autocast, subject.device.type), subject.fresh()
    with autocast():
        answers = _plays_in_low_precision(method, stream, "under autocast")
    if answers is not None:
        method = subject.fresh()
        for images, answer in zip(stream, answers, strict=True):
            with autocast():
                require_same(
                    _numbers(method(images)), answer, "within one long autocast block, it used stale cached weights"
                )


def one_image(subject: MethodUnderTest) -> None:
    """It takes a batch of one, of any shape that the model takes"""
    for shape in [(3, 12, 12), (1, 8, 8), (3, 9, 20), (3, 70, 70)]:
        frames = scenes(3, shape, new_generator(1))[0].to(subject.device).split(1)
        _require_answers(subject, subject.build(subject.model(shape[0]), seed=0), frames)


def changing_size(subject: MethodUnderTest) -> None:
    """It takes frames whose size changes"""
    frames = [scenes(1, (3, *size), new_generator(1))[0] for size in [(12, 12), (9, 20), (31, 8), (12, 12)]]
    _require_answers(subject, subject.fresh(), [frame.to(subject.device) for frame in frames])


def _require_answers(subject: MethodUnderTest, method: Any, frames: Sequence[Tensor]) -> None:
    for frame in frames:
        subject.require_answer(answer := method(frame), frame, f"for one image of {tuple(frame.shape[1:])}, it")
        require(_numbers(answer).isfinite().all(), f"no finite logits for one image of {tuple(frame.shape[1:])}")


def callers_model(subject: MethodUnderTest) -> None:
    """It leaves the caller's model as it was"""
    model, stream = subject.model().train(), subject.stream()
    before, untouched = snapshot(model), copy.deepcopy(model)
    method = subject.build(model, seed=0)
    _play(method, stream)
    require_same(snapshot(model), before, "adapting changed the model's weights or statistics")
    method.double().eval().reset()
    require_same(snapshot(model), before, "to() or reset() changed the model")
    require(all(layer.training for layer in model.modules()), "it put the model in eval mode")
    require(all(p.requires_grad and p.grad is None for p in model.parameters()), "it froze it, or left gradients")
    require_same(model.eval()(stream[0]), untouched.eval()(stream[0]), "the model answers otherwise afterwards")


def randomness(subject: MethodUnderTest) -> None:
    """It neither changes the global random state nor depends on it"""
    stream, answers = subject.stream(), []
    for outside in (1, 2):
        with seeded(outside, device=subject.device):
            before, method = global_state(), subject.fresh(5)
            answers.append([*_play(method, stream), method.predict(stream[0])])
            method.reset()
            require(not (changed := changes_since(before)), f"it changed {changed}")
    require_same(answers[0], answers[1], "the same seed gave other logits under another global state")


def other_threads(subject: MethodUnderTest) -> None:
    """While it runs, other threads see the global random state and torch's flags as they were"""
    model, stream, seen = subject.model(), subject.stream(), set()
    before = global_state()
    model.register_forward_hook(lambda *_: seen.add(changes_since(before)))
    _play(method := subject.build(model, seed=0), stream)
    if (changed := max(seen, key=len, default="")) and isinstance(method, Method) and method._seeds_globals:
        raise Inconclusive(
            "the global generators are seeded for each of its calls. To leave them alone, give its class the keyword "
            "seed_globals=False, and draw from self.generator"
        )
    require(not changed, f"during a call, it had changed {changed}")


def threads(subject: MethodUnderTest) -> None:
    """Several threads may call it at once"""
    *earlier, images = subject.stream()
    shared, alone = subject.fresh(), subject.fresh()
    for method in (shared, alone):
        _play(method, earlier)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda call: call(images), [shared, shared.predict, shared.predict] * 4))
    _play(alone, [images] * 4)
    require_same(snapshot(shared), snapshot(alone), "it learned otherwise than from the same calls in one thread")


def reset(subject: MethodUnderTest) -> None:
    """After reset() it replays identically"""
    method, stream = subject.fresh(), subject.long_stream()
    fresh, first = snapshot(method), _play(method, stream)
    adapted = snapshot(method)
    method.reset()
    require_same(snapshot(method), fresh, "its state after reset() is not the one that it began with")
    require_same(_play(method, stream), first, f"the same batches gave other logits after reset(); {_NOT_DECLARED}")
    require_same(snapshot(method), adapted, "it learned otherwise after reset()")


def _plain_numbers(method: nn.Module) -> dict[str, str]:
    """The tensors, arrays and floats in plain attributes, each as text that tells its value exactly."""
    numbers = plain_attributes(method, Tensor | np.ndarray | float)
    return {name: repr(value if isinstance(value, float) else value.tolist()) for name, value in numbers}


def state(subject: MethodUnderTest) -> None:
    """After load_state_dict() it continues identically, from tensors alone; and save() writes no frames"""
    stream, learned, first = subject.long_stream(), len(subject.stream()) - 2, subject.fresh(1)
    expected, states, numbers = [], [snapshot(first)], []
    for images in stream:
        expected += _play(first, [images])
        states.append(snapshot(first))
        numbers.append(_plain_numbers(first))

    for saved_after, loaded_after in [(0, 2), (learned, 0), (len(stream) // 2 + 1, 2), (len(stream) - 3, 0)]:
        second, rest = subject.fresh(2), slice(saved_after, min(saved_after + 3, len(stream)))
        _play(second, stream[:loaded_after])
        tensors = {key: value.cpu().contiguous() for key, value in states[saved_after].items()}
        second.load_state_dict(safetensors.torch.load(safetensors.torch.save(tensors)))
        require_same(
            _play(second, stream[rest]), expected[rest], f"the loaded method gave other logits; {_NOT_DECLARED}"
        )
        require_same(snapshot(second), states[rest.stop], f"the loaded method learned otherwise; {_NOT_DECLARED}")
        if differing := numbers[rest.stop - 1].items() - _plain_numbers(second).items():
            _play(again := subject.fresh(1), stream[: rest.stop])  # a timing differs in this one too, and is no state
            lost = sorted(name for name, _ in differing & _plain_numbers(again).items())
            require(not lost, f"the plain attribute {', '.join(lost)} remembers earlier batches; use register_buffer")
    if isinstance(first, Method):
        _require_no_frames(first, torch.cat(stream).flatten(1).cpu())


def _require_no_frames(method: Method, frames: Tensor) -> None:
    for name, tensor in method.without_frames(method._learned_tensors()).items():
        if tensor.numel() and tensor.numel() % frames.shape[1] == 0:
            rows = as_float(tensor).reshape(-1, frames.shape[1])
            near = torch.cdist(rows, frames, p=torch.inf) < 0.01
            require(not near.any(), f"{name} holds images of the stream; leave them out in without_frames()")


def not_finite(subject: MethodUnderTest) -> None:
    """A batch with NaN or infinity raises ValueError, and changes no state"""
    stream = subject.stream()
    expected = _play(subject.fresh(), stream)
    for played in (0, len(stream) - 2):
        method, bad = subject.fresh(), stream[0].clone()
        _play(method, stream[:played])
        before = snapshot(method)
        for value in (torch.nan, torch.inf, -torch.inf):
            bad[1, 2, 3, 4] = value
            require_refused(partial(method, bad), f"a batch with {value}")
            require_same(snapshot(method), before, f"a batch with {value} changed its state")
        require_same(_play(method, stream[played:]), expected[played:], "a refused batch changed its later logits")


def predict(subject: MethodUnderTest) -> None:
    """predict() and inspect() answer without adapting"""
    method, stream = subject.fresh(), subject.stream()
    for images, expected in zip(stream, _play(subject.fresh(), stream), strict=True):
        before = snapshot(method)
        subject.require_answer(method.predict(images), images, "predict()")
        require(not hasattr(method, "inspect") or isinstance(method.inspect(images), dict), "inspect() gave no dict")
        require_same(snapshot(method), before, "predict() or inspect() changed its state")
        require_same(_numbers(method(images)), expected, "predict() or inspect() changed its later logits")


def freeze(subject: MethodUnderTest) -> None:
    """freeze() gives a copy that answers each image on its own, unless its class has no build_frozen()"""
    method, (*earlier, images) = subject.fresh(), subject.stream()
    if not isinstance(method, Method):
        return
    _play(method, earlier)
    before = snapshot(method)
    try:
        frozen = Method.freeze(method)  # a class may use that name for something else
    except CannotFreeze:
        return
    answer, tolerance = frozen(images), 1e-3 if subject.device.type == "cpu" else 5e-2
    subject.require_answer(answer, images, "the frozen module")
    alone, together = torch.cat(_play(frozen, images[:4].split(1))), _numbers(answer[:4])
    near = alone.shape == together.shape and alone.allclose(together, atol=tolerance, rtol=0)
    require(near, "a frozen answer depends on the rest of its batch")
    require_same(snapshot(method), before, "freezing changed its state")
    method(images)
    require_same(frozen.train()(images), answer, "the frozen module's answers change")


def _keeps_the_contract_in(task: str, subject: MethodUnderTest) -> None:
    """The lines that a task's own code could break."""
    if task not in served_tasks(subject.fresh()):
        return
    dense = replace(subject, task=task)
    for line in (logits, hosts, moves, precision, changing_size, randomness, reset, state, predict, freeze):
        try:
            line(dense)
        except ContractViolation as error:
            raise ContractViolation(f"{line.__doc__}: {error}") from None


def segmentation(subject: MethodUnderTest) -> None:
    """If it declares segmentation, it keeps the contract on a segmenter, whose frames may change size"""
    _keeps_the_contract_in("segmentation", subject)


def detection(subject: MethodUnderTest) -> None:
    """If it declares detection, it keeps the contract on a detector, whose frames may change size"""
    _keeps_the_contract_in("detection", subject)


LINES = (
    logits,
    labels,
    learns,
    hosts,
    moves,
    precision,
    one_image,
    callers_model,
    randomness,
    other_threads,
    threads,
    reset,
    state,
    not_finite,
    predict,
    freeze,
    segmentation,
    detection,
)
