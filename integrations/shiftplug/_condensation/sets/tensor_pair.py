"""A set saved as two tensors, `images_best.pt` and `labels_best.pt`, as the trajectory-matching (MTT) code does."""

from pathlib import Path
from typing import Any

from torch import Tensor

from shiftplug._condensation.sets.dc_file import load_tensors
from shiftplug._condensation.sets.paths import labels_path
from shiftplug._core.errors import ShiftplugError, WrongKindOfFile
from shiftplug._core.limits import check_memory
from shiftplug._core.provenance import SetRecord


def read_tensor_pair(images: Tensor, path: Path) -> tuple[list[tuple[Tensor, Tensor]], dict[str, Any]]:
    """As `read_dc_file`, for the `images` that `path` holds."""
    if not (images.is_floating_point() and images.ndim == 4):
        raise WrongKindOfFile(f"it holds one {images.dtype} tensor of shape {tuple(images.shape)}, not float NCHW")
    unwhitened = path.with_name(path.name.replace("images", "images_zca", 1))
    if "images_zca" in path.name or (unwhitened != path and unwhitened.is_file()):
        raise ShiftplugError(
            "it was learned under ZCA whitening, as its images_zca file shows. Test images would need the same "
            "whitening, which is not saved with it; give a set that was made without --zca"
        )
    if (beside := labels_path(path)) is None:
        raise ShiftplugError("it holds images alone; call it images_NAME.pt, and save its labels as labels_NAME.pt")
    if not beside.is_file():
        raise ShiftplugError(f"it holds images alone; put their labels beside it, as {beside.name}")
    try:
        labels = load_tensors(beside)
    except ShiftplugError as error:
        raise ShiftplugError(f"its labels are in {beside.name}, and {error}") from error
    if not isinstance(labels, Tensor):
        raise ShiftplugError(f"{beside.name} must hold one tensor, with a class number for each image")
    check_memory([images.numel() + labels.numel()], "its set", "use a smaller file")  # a view may outgrow its file
    if labels.ndim == 2 and labels.shape[1] > 1:
        if not (((labels == 0) | (labels == 1)).all() and (labels.sum(1) == 1).all()):
            raise ShiftplugError(
                f"{beside.name} holds soft labels, and a set has one class for each image; to go on without them, "
                "save labels.argmax(1) in their place"
            )
        labels = labels.byte().argmax(1)
    # The file counts as an option, so that the sets of two steps of a run do not share a row as if they were seeds.
    record = SetRecord(provider="tensor file", options={"file": str(path)})
    return [(images.detach(), labels.detach())], {"provenance": record}
