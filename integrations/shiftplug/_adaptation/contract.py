"""The contract of a method. Each line is a function, whose docstring `shiftplug check` prints."""

import copy
import inspect
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from shiftplug._adaptation.contract_stream import CLASSES, MODELS, dense_stream, drifting_stream, scenes
from shiftplug._adaptation.freezing.module import CannotFreeze
from shiftplug._adaptation.method import Method, served_tasks
from shiftplug._adaptation.state import plain_attributes
from shiftplug._core.plugins.contract import (
    ContractViolation,
    Inconclusive,
    changes_since,
    global_state,
    require,
    require_same,
    snapshot,
)
from shiftplug._core.random_state import new_generator, seeded
from shiftplug._data.image_set import as_float
from shiftplug._models.tasks import DETECTION_KEYS

_NOT_DECLARED = "is all that it learns in parameters, buffers and optimizers?"


@dataclass(frozen=True)
class MethodUnderTest:
    build: Callable[..., Any]  # from a model, and a seed
    device: torch.device
    task: str = "classification"
    network: Callable[[int], nn.Module] | None = None  # from the channels, in place of the task's own

    def model(self, channels: int = 3) -> nn.Module:
        return (self.network or MODELS[self.task])(channels).to(self.device)

    def adapted(self, batches: Sequence[Tensor] = (), seed: int = 0) -> Any:
        """A new method that has been given these `batches`."""
        method = self.build(self.model(), seed=seed)
        _outputs(method, batches)
        return method

    def long_stream(self) -> list[Tensor]:
        batches = drifting_stream() if self.task == "classification" else dense_stream()
        return [images.to(self.device) for images in batches]

    def stream(self) -> list[Tensor]:
        """As much of the long stream as the method needs to learn, and two batches more."""
        return self.long_stream()[: max(self.learns_after or 0, 2) + 2]

    @cached_property
    def expected(self) -> list[Tensor]:
        """A new method's outputs on `stream()`."""
        return _outputs(self.adapted(), self.stream())

    @cached_property
    def learns_after(self) -> int | None:
        """The batches after which its output first differs from that of a method that has seen none."""
        method, unadapted = self.adapted(), self.adapted()
        for seen, images in enumerate(self.long_stream()):
            if not _numbers(method(images)).equal(_numbers(unadapted(images))):
                return seen
            unadapted.reset()
        return None

    def require_close(self, actual: Tensor, expected: Tensor, otherwise: str) -> None:
        tolerance = 1e-3 if self.device.type == "cpu" else 5e-2  # a GPU may multiply float32 to three digits
        require(actual.shape == expected.shape and actual.allclose(expected, atol=tolerance, rtol=0), otherwise)

    def require_form(self, output: Any, images: Tensor, who: str = "it") -> None:
        """That `output` is finite, and has the form of the model's own for `images`."""
        if self.task == "detection":
            listed = isinstance(output, list) and len(output) == len(images) and all(map(_is_boxes, output))
            require(listed, f"{who} did not return a dict of boxes, scores and labels for each image")
        else:
            require(type(output) is Tensor, f"{who} returned a {type(output).__name__}")
            sides = [side // 2 for side in images.shape[2:] if self.task == "segmentation"]
            shape = (len(images), CLASSES, *sides)
            require(output.shape == shape, f"{who} returned the shape {tuple(output.shape)}, not {shape}")
        require(_numbers(output).isfinite().all(), f"{who} returned NaN or infinity")


def _is_boxes(found: Any) -> bool:
    if not (isinstance(found, dict) and all(type(found.get(key)) is Tensor for key in DETECTION_KEYS)):
        return False
    return bool(found["boxes"].shape == (*found["scores"].shape, 4) == (*found["labels"].shape, 4))


def _numbers(output: Any) -> Tensor:
    """Logits as they are, or a row for each box: its corners and its score."""
    if isinstance(output, Tensor):
        return output
    return torch.cat([torch.cat([found["boxes"], found["scores"][:, None]], dim=1) for found in output])


def _outputs(method: Any, stream: Sequence[Tensor]) -> list[Tensor]:
    return [_numbers(method(images)) for images in stream]


def logits(subject: MethodUnderTest) -> None:
    """It returns plain logits, and leaves the batch as it was"""
    images = subject.long_stream()[0]
    subject.require_form(output := subject.adapted()(images), images)
    require(_numbers(output).device == subject.device, "the logits are on another device")
    require(not _numbers(output).requires_grad, "the logits still hold their graph; detach them")
    require_same(images, subject.long_stream()[0], "it changed the batch")


def labels(subject: MethodUnderTest) -> None:
    """It takes images alone, and so never sees labels"""
    taken = [name for name in inspect.signature(subject.adapted().forward).parameters if name != "bgr"]
    require(len(taken) == 1, f"forward takes {', '.join(taken)}")


def learns(subject: MethodUnderTest) -> None:
    """It learns from a stream that drifts, so that the lines below test what it has learned"""
    if hasattr(method := subject.adapted(), "learn_labels"):
        images = subject.long_stream()[0]
        require(not method(images).equal(subject.model()(images)), "the labels changed none of its logits")
    elif subject.learns_after is None:
        raise Inconclusive(
            f"the check could not make it learn: {sum(map(len, subject.long_stream()))} shifted images changed none "
            "of its logits. If it should learn, give it options with -o that make it start sooner"
        )


def hosts(subject: MethodUnderTest) -> None:
    """It adapts alike under no_grad and inference_mode, and after eval() or train()"""
    expected, learned = subject.expected, snapshot(subject.adapted(subject.stream()))
    for mode, training in product([torch.enable_grad, torch.no_grad, torch.inference_mode], [False, True]):
        where = f"under {mode.__name__}, after {'train' if training else 'eval'}()"
        with mode():  # a host may do all of this under its own mode
            hosted, stream = subject.build(subject.model().train(training), seed=0).train(training), subject.stream()
            require_same(_outputs(hosted, stream), expected, f"its logits differ {where}")
            require_same(snapshot(hosted), learned, f"it learns otherwise {where}")
            hosted.reset()
            outputs = _outputs(hosted, stream[:-2])
            hosted.load_state_dict(snapshot(hosted))
            outputs += _outputs(hosted.cpu().to(subject.device), stream[-2:])
        require_same(outputs, expected, f"its logits differ after a reset, a load and a move {where}")


def moves(subject: MethodUnderTest) -> None:
    """It survives to(), before its first batch and after"""
    stream = subject.stream()
    for seen in (0, len(stream) - 2):
        moved = subject.adapted(stream[:seen]).to(torch.float64)
        outputs = _outputs(moved, [images.double() for images in stream[seen:]])
        require({output.dtype for output in outputs} == {torch.float64}, "the logits are not float64 after to()")
        differ = f"its logits differ in float64, when moved after {seen} batches"
        subject.require_close(outputs[0].float(), subject.expected[seen], differ)  # later ones drift by rounding
        moved.reset()
        require(_numbers(moved(stream[0].double())).dtype == torch.float64, "reset() undid to()")


def _low_precision_outputs(method: Any, stream: Sequence[Tensor], where: str) -> list[Tensor]:
    """Empty if it refuses at once."""
    before = snapshot(method)
    try:
        outputs = _outputs(method, stream[:1])
    except ValueError:
        require_same(snapshot(method), before, f"it refused to work {where}, but had changed its state")
        return []
    outputs += _outputs(method, stream[1:])
    broken = sorted(_not_finite(snapshot(method)) - _not_finite(before))
    require(not broken, f"{where}, it left NaN or infinity in {', '.join(broken[:3])}")
    require(all(output.isfinite().all() for output in outputs), f"{where}, its logits are not finite")
    return outputs


def _not_finite(state: dict[str, Tensor]) -> set[str]:
    return {name for name, tensor in state.items() if not tensor.isfinite().all()}


def precision(subject: MethodUnderTest) -> None:
    """It works in float16 and under autocast, or refuses before it changes anything"""
    stream, in_one_block, in_many = subject.stream(), subject.adapted(), subject.adapted()
    _low_precision_outputs(subject.adapted().half(), [images.half() for images in stream], "in float16")
    with torch.autocast(subject.device.type):
        outputs = _low_precision_outputs(in_one_block, stream, "under autocast")
    for images, output in zip(stream, outputs, strict=False):
        with torch.autocast(subject.device.type):
            require_same(_numbers(in_many(images)), output, "in one long autocast block, it used stale cached weights")


def one_image(subject: MethodUnderTest) -> None:
    """It takes a batch of one, of any shape that the model takes"""
    for shape in [(3, 12, 12), (1, 8, 8), (3, 9, 20), (3, 70, 70)]:
        _require_single_images(subject, [shape] * 3)


def changing_size(subject: MethodUnderTest) -> None:
    """It takes frames whose size changes"""
    _require_single_images(subject, [(3, 12, 12), (3, 9, 20), (3, 31, 8), (3, 12, 12)])


def _require_single_images(subject: MethodUnderTest, shapes: Sequence[tuple[int, int, int]]) -> None:
    method, generator = subject.build(subject.model(shapes[0][0]), seed=0), new_generator(1)
    for shape in shapes:
        image = scenes(1, shape, generator)[0].to(subject.device)
        subject.require_form(method(image), image, f"for one image of {shape}, it")


def callers_model(subject: MethodUnderTest) -> None:
    """It leaves the caller's model as it was"""
    model, stream = subject.model().train(), subject.stream()
    before, untouched = snapshot(model), copy.deepcopy(model)
    _outputs(method := subject.build(model, seed=0), stream)
    require_same(snapshot(model), before, "adapting changed the model's weights or statistics")
    method.double().eval().reset()
    require_same(snapshot(model), before, "to() or reset() changed the model")
    require(all(layer.training for layer in model.modules()), "it put the model in eval mode")
    require(all(p.requires_grad and p.grad is None for p in model.parameters()), "it froze it, or left gradients")
    require_same(model.eval()(stream[0]), untouched.eval()(stream[0]), "the model gives other logits afterwards")


def randomness(subject: MethodUnderTest) -> None:
    """It neither changes the global random state nor depends on it"""
    stream, outputs = subject.stream(), []
    for outside in (1, 2):
        with seeded(outside, device=subject.device):
            before, method = global_state(), subject.adapted(seed=5)
            outputs.append([*_outputs(method, stream), method.predict(stream[0])])
            method.reset()
            require(not (changed := changes_since(before)), f"it changed {changed}")
    require_same(outputs[0], outputs[1], "the same seed gave other logits under another global state")


def other_threads(subject: MethodUnderTest) -> None:
    """While it runs, other threads see the global random state and torch's flags as they were"""
    model, stream, seen, before = subject.model(), subject.stream(), set(), global_state()
    model.register_forward_hook(lambda *_: seen.add(changes_since(before)))
    _outputs(method := subject.build(model, seed=0), stream)
    if (changed := max(seen, key=len, default="")) and isinstance(method, Method) and method._seeds_globals:
        raise Inconclusive(
            "the global generators are seeded for each of its calls. To leave them alone, give its class the keyword "
            "seed_globals=False, and draw from self.generator"
        )
    require(not changed, f"during a call, it had changed {changed}")


def threads(subject: MethodUnderTest) -> None:
    """Several threads may call it at once"""
    *earlier, images = subject.stream()
    shared, alone = subject.adapted(earlier), subject.adapted(earlier + [images] * 4)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda call: call(images), [shared, shared.predict, shared.predict] * 4))
    require_same(snapshot(shared), snapshot(alone), "it learned otherwise than from the same calls in one thread")


def reset(subject: MethodUnderTest) -> None:
    """After reset() it replays identically"""
    method, stream = subject.adapted(), subject.long_stream()
    fresh, first, adapted = snapshot(method), _outputs(method, stream), snapshot(method)
    method.reset()
    require_same(snapshot(method), fresh, "its state after reset() is not the one that it began with")
    require_same(_outputs(method, stream), first, f"the same batches gave other logits after reset(); {_NOT_DECLARED}")
    require_same(snapshot(method), adapted, "it learned otherwise after reset()")


def _plain_numbers(method: nn.Module) -> set[tuple[str, str]]:
    """The tensors, arrays and floats in plain attributes: each one's name, and its exact value as text."""
    numbers = plain_attributes(method, Tensor | np.ndarray | float)
    return {(name, repr(value if isinstance(value, float) else value.tolist())) for name, value in numbers}


def state(subject: MethodUnderTest) -> None:
    """After load_state_dict() it continues identically, from tensors alone; and save() writes no frames"""
    stream, learned, first = subject.long_stream(), len(subject.stream()) - 2, subject.adapted(seed=1)
    expected, states, numbers = [], [snapshot(first)], []
    for images in stream:
        expected.append(_numbers(first(images)))
        states.append(snapshot(first))
        numbers.append(_plain_numbers(first))

    for start, loaded_after in [(0, 2), (learned, 0), (len(stream) // 2 + 1, 2), (len(stream) - 3, 0)]:
        second, end = subject.adapted(stream[:loaded_after], seed=2), min(start + 3, len(stream))
        tensors = {key: value.cpu().contiguous() for key, value in states[start].items()}
        second.load_state_dict(safetensors.torch.load(safetensors.torch.save(tensors)))
        outputs = _outputs(second, stream[start:end])
        require_same(outputs, expected[start:end], f"the loaded method gave other logits; {_NOT_DECLARED}")
        require_same(snapshot(second), states[end], f"the loaded method learned otherwise; {_NOT_DECLARED}")
        if differing := numbers[end - 1] - _plain_numbers(second):
            again = subject.adapted(stream[:end], seed=1)  # a timing differs in this one too, and is no state
            lost = ", ".join(sorted(name for name, _ in differing & _plain_numbers(again)))
            require(not lost, f"the plain attribute {lost} remembers earlier batches; use register_buffer")

    frames = torch.cat(stream).flatten(1).cpu()
    saved = first.without_frames(first._learned_tensors()) if isinstance(first, Method) else {}
    for name, tensor in saved.items():
        if tensor.numel() and tensor.numel() % frames.shape[1] == 0:
            distance = torch.cdist(as_float(tensor).reshape(-1, frames.shape[1]), frames, p=torch.inf)
            require(not (distance < 0.01).any(), f"{name} holds images of the stream; drop them in without_frames()")


def not_finite(subject: MethodUnderTest) -> None:
    """A batch with NaN or infinity raises ValueError, and changes no state"""
    stream = subject.stream()
    for seen in (0, len(stream) - 2):
        method, bad = subject.adapted(stream[:seen]), stream[0].clone()
        before = snapshot(method)
        for value in (torch.nan, torch.inf, -torch.inf):
            bad[1, 2, 3, 4] = value
            with suppress(ValueError):
                method(bad)
                raise ContractViolation(f"a batch with {value} was accepted")
            require_same(snapshot(method), before, f"a batch with {value} changed its state")
        later = _outputs(method, stream[seen:])
        require_same(later, subject.expected[seen:], "a refused batch changed its later logits")


def predict(subject: MethodUnderTest) -> None:
    """predict() and inspect() do not adapt"""
    method = subject.adapted()
    for images, expected in zip(subject.stream(), subject.expected, strict=True):
        before = snapshot(method)
        subject.require_form(method.predict(images), images, "predict()")
        require(not hasattr(method, "inspect") or isinstance(method.inspect(images), dict), "inspect() gave no dict")
        require_same(snapshot(method), before, "predict() or inspect() changed its state")
        require_same(_numbers(method(images)), expected, "predict() or inspect() changed its later logits")


def freeze(subject: MethodUnderTest) -> None:
    """freeze() gives a copy that predicts each image on its own, unless its class has no build_frozen()"""
    *earlier, images = subject.stream()
    if not isinstance(method := subject.adapted(earlier), Method):
        return
    before = snapshot(method)
    try:
        frozen = Method.freeze(method)  # a class may use that name for something else
    except CannotFreeze:
        return
    subject.require_form(output := frozen(images), images, "the frozen module")
    alone = torch.cat(_outputs(frozen, images[:4].split(1)))
    subject.require_close(alone, _numbers(output[:4]), "a frozen prediction depends on the rest of its batch")
    require_same(snapshot(method), before, "freezing changed its state")
    method(images)
    require_same(frozen.train()(images), output, "the frozen module's outputs change")


def _keeps_the_contract_in(task: str, subject: MethodUnderTest) -> None:
    """The lines that a task's own code could break."""
    if task not in served_tasks(subject.adapted()):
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


LINES = [logits, labels, learns, hosts, moves, precision, one_image, callers_model, randomness, other_threads, threads]
LINES += [reset, state, not_finite, predict, freeze, segmentation, detection]
