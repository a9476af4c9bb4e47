"""The contract of a method."""

import copy
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from shiftplug._runtime import seeded
from shiftplug.contract._lines import random_state, refused, require, same, same_random_state, snapshot

_CLASSES = 3


@dataclass(frozen=True)
class MethodUnderTest:
    build: Callable[..., Any]  # from a model, and a seed
    device: torch.device

    def model(self, channels: int = 3) -> nn.Module:
        """Has what trips methods up: BatchNorm2d, BatchNorm1d and dropout. Takes any image size."""
        with seeded(0):
            features = nn.Conv2d(channels, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)
            head = nn.Flatten(), nn.Dropout(0.5), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, _CLASSES)
            return nn.Sequential(*features, *head).to(self.device).eval()

    def fresh(self, seed: int = 0) -> Any:
        return self.build(self.model(), seed=seed)

    def batches(self, count: int, size: int = 6, shape: Sequence[int] = (3, 12, 12)) -> list[Tensor]:
        generator = torch.Generator().manual_seed(1)
        return [torch.rand(size, *shape, generator=generator).to(self.device) for _ in range(count)]


def _play(method: Any, stream: Sequence[Tensor]) -> list[Tensor]:
    return [method(images) for images in stream]


def logits(it: MethodUnderTest) -> None:
    """It returns plain logits, and leaves the batch as it was"""
    (images,) = it.batches(1)
    answer = it.fresh()(images)
    require(type(answer) is Tensor, f"it returned a {type(answer).__name__}")
    require(answer.shape == (6, _CLASSES), f"it returned the shape {tuple(answer.shape)}, not {(6, _CLASSES)}")
    require(answer.isfinite().all() and answer.device == it.device, "the logits are not finite, or on another device")
    require(not answer.requires_grad, "the logits still hold their graph; detach them")
    same([images], it.batches(1), "it changed the batch")


def labels(it: MethodUnderTest) -> None:
    """It takes images alone, and so never sees labels"""
    taken = inspect.signature(it.fresh().forward).parameters
    require(len(taken) == 1, f"forward takes {', '.join(taken)}")


def hosts(it: MethodUnderTest) -> None:
    """It adapts alike under no_grad and inference_mode, and after eval() or train()"""
    free = it.fresh()
    expected = _play(free, it.batches(4))
    for mode, training in product([torch.enable_grad, torch.no_grad, torch.inference_mode], [False, True]):
        where = f"under {mode.__name__}, after {'train' if training else 'eval'}()"
        with mode():  # a host may do all of this under its own mode
            hosted, stream = it.build(it.model().train(training), seed=0).train(training), it.batches(4)
            same(_play(hosted, stream), expected, f"its logits differ {where}")
            same(snapshot(hosted), snapshot(free), f"it learns otherwise {where}")
            hosted.reset()
            answers = _play(hosted, stream[:2])
            hosted.load_state_dict(snapshot(hosted))
            answers += _play(hosted.cpu().to(it.device), stream[2:])
        same(answers, expected, f"its logits differ after a reset, a load and a move {where}")


def moves(it: MethodUnderTest) -> None:
    """It survives to(), before its first batch and after"""
    stream = it.batches(4)
    for played in (0, 2):
        moved, expected = it.fresh(), _play(it.fresh(), stream)[played:]
        _play(moved, stream[:played])
        answers = _play(moved.to(torch.float64), [images.double() for images in stream[played:]])
        require({answer.dtype for answer in answers} == {torch.float64}, "the logits are not float64 after to()")
        compared = None if it.device.type == "cpu" else 1  # a GPU draws other noise in each precision
        near = [a.float().allclose(b, atol=1e-3, rtol=0) for a, b in zip(answers, expected, strict=True)]
        require(all(near[:compared]), f"its logits differ in float64, when moved after {played} batches")
        moved.reset()
        require(moved(stream[0].double()).dtype == torch.float64, "reset() undid to()")


def one_image(it: MethodUnderTest) -> None:
    """It takes a batch of one, of any shape that the model takes"""
    for shape in [(3, 12, 12), (1, 8, 8), (3, 9, 20), (3, 70, 70)]:
        for answer in _play(it.build(it.model(shape[0]), seed=0), it.batches(3, 1, shape)):
            require(answer.shape == (1, _CLASSES) and answer.isfinite().all(), f"no finite row of logits for {shape}")


def callers_model(it: MethodUnderTest) -> None:
    """It leaves the caller's model as it was"""
    model, stream = it.model().train(), it.batches(3)
    before, untouched = snapshot(model), copy.deepcopy(model)
    method = it.build(model, seed=0)
    _play(method, stream)
    same(snapshot(model), before, "adapting changed the model's weights or statistics")
    method.double().eval().reset()
    same(snapshot(model), before, "to() or reset() changed the model")
    require(all(layer.training for layer in model.modules()), "it put the model in eval mode")
    require(all(p.requires_grad and p.grad is None for p in model.parameters()), "it froze it, or left gradients")
    same(model.eval()(stream[0]), untouched.eval()(stream[0]), "the model answers otherwise afterwards")


def randomness(it: MethodUnderTest) -> None:
    """It neither changes the global random state nor depends on it"""
    stream, answers = it.batches(3), []
    for outside in (1, 2):
        with seeded(outside, device=it.device):
            before, method = random_state(), it.fresh(5)
            answers.append([*_play(method, stream), method.predict(stream[0])])
            method.reset()
            same_random_state(before)
    same(answers[0], answers[1], "the same seed gave other logits under another global state")


def reset(it: MethodUnderTest) -> None:
    """After reset() it replays identically"""
    method, stream = it.fresh(), it.batches(4)
    fresh, first = snapshot(method), _play(method, stream)
    adapted = snapshot(method)
    for _ in range(2):
        method.reset()
        same(snapshot(method), fresh, "its state after reset() is not the one that it began with")
        same(_play(method, stream), first, "the same batches gave other logits after reset()")
        same(snapshot(method), adapted, "it learned otherwise after reset()")


def state(it: MethodUnderTest) -> None:
    """After load_state_dict() it continues identically, from tensors alone"""
    stream = it.batches(6)
    for saved_after, loaded_after in product([0, 3], [0, 2]):
        first, second = it.fresh(1), it.fresh(2)
        _play(first, stream[:saved_after])
        _play(second, stream[:loaded_after])
        tensors = {key: value.contiguous() for key, value in snapshot(first).items()}
        second.load_state_dict(safetensors.torch.load(safetensors.torch.save(tensors)))
        rest, missing = stream[saved_after:], "is all that it learns in parameters, buffers and optimizers?"
        same(_play(second, rest), _play(first, rest), f"the loaded method gave other logits; {missing}")
        same(snapshot(second), snapshot(first), f"the loaded method learned otherwise; {missing}")


def not_finite(it: MethodUnderTest) -> None:
    """A batch with NaN or infinity raises ValueError, and changes no state"""
    stream = it.batches(4)
    expected = _play(it.fresh(), stream)
    for value, played in product([torch.nan, torch.inf, -torch.inf], [0, 2]):
        method, bad = it.fresh(), stream[0].clone()
        _play(method, stream[:played])
        before, bad[1, 2, 3, 4] = snapshot(method), value
        refused(partial(method, bad), f"a batch with {value}")
        same(snapshot(method), before, f"a batch with {value} changed its state")
        same(_play(method, stream[played:]), expected[played:], f"a batch with {value} changed its later logits")


def predict(it: MethodUnderTest) -> None:
    """predict() and inspect() answer without adapting"""
    method, stream = it.fresh(), it.batches(3)
    for images, expected in zip(stream, _play(it.fresh(), stream), strict=True):
        before = snapshot(method)
        require(method.predict(images).shape == expected.shape, "predict() did not return logits")
        require(not hasattr(method, "inspect") or isinstance(method.inspect(images), dict), "inspect() gave no dict")
        same(snapshot(method), before, "predict() or inspect() changed its state")
        same(method(images), expected, "predict() or inspect() changed its later logits")


LINES = (logits, labels, hosts, moves, one_image, callers_model, randomness, reset, state, not_finite, predict)
