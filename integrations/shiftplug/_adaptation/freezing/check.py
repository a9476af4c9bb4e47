"""Runs a file's content, and compares its answers with those of the module that it was made from."""

import io
from collections.abc import Callable

import torch
from torch import Tensor, nn

from shiftplug._adaptation.contract_stream import scenes
from shiftplug._adaptation.freezing.programs import INPUT
from shiftplug._core.errors import ShiftplugError
from shiftplug._core.random_state import new_generator
from shiftplug._models.deployed.opaque import opaque_format

IMAGES = 6
_TOLERANCE = 1e-3
_USUAL_LOGIT = 10  # larger ones round in proportion
_DEPLOYED_TOLERANCE = 0.05  # of the largest answer: in int8 or float16, the last bit of a pixel can move it by a step


def generated_images(shape: tuple[int, ...]) -> Tensor:
    """Plain, dark and noisy ones."""
    generator = new_generator(0)
    plain, dark, noisy = scenes(IMAGES, shape, generator)[0].chunk(3)
    return torch.cat([plain, 0.3 * dark, noisy + 0.1 * torch.randn(noisy.shape, generator=generator)]).clamp(0, 1)


def runner(content: bytes, suffix: str) -> Callable[[Tensor], Tensor]:
    if suffix == ".pt2":
        return torch.export.load(io.BytesIO(content)).module()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {INPUT: images.numpy()})[0])


@torch.no_grad()
def largest_difference(run: Callable[[Tensor], Tensor], module: nn.Module, images: Tensor) -> float:
    """In one batch, and for one image alone. Too large a one is refused."""
    expected = torch.cat([module(images), module(images[:1])])
    found = torch.cat([run(images), run(images[:1])])
    difference = float((found - expected).abs().masked_fill(found == expected, 0).max())  # a mask may be infinite
    largest = float(expected.abs().nan_to_num(0, 0, 0).amax(1).median())
    allowed = _DEPLOYED_TOLERANCE * largest if opaque_format(module) else _TOLERANCE * largest / _USUAL_LOGIT
    if not difference <= max(allowed, _TOLERANCE):
        raise ShiftplugError(
            f"the file's answers differ from the frozen module's by {difference:.2g}, so it was not written; "
            "if the model draws random numbers or chooses by the image's values, export cannot follow it"
        )
    return difference
