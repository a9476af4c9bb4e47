"""Reads a safetensors or `torch.save` file, whatever its name, without running any code from it."""

from pathlib import Path
from typing import Any

import safetensors.torch

from shiftplug._core.errors import ShiftplugError, one_line
from shiftplug._core.files import PathLike
from shiftplug._models.checkpoints.unpickling import DAMAGED, ZIP, load_torch_file


def file_format(path: PathLike) -> str:
    """By its first bytes. Reading it tells whether it really is one."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise ShiftplugError(f"checkpoint {path} is not a file")
    with path.open("rb") as file:
        head = file.read(9)
    if head[8:] == b"{":  # eight bytes of length, then the JSON header
        return "safetensors"
    return "torch.save (zip)" if head.startswith(ZIP) else "torch.save (legacy)"


def read_file(path: PathLike) -> Any:
    """All that the file holds."""
    path, is_safetensors = Path(path).expanduser(), file_format(path) == "safetensors"
    with path.open("rb") as file:
        try:
            return safetensors.torch.load(file.read()) if is_safetensors else load_torch_file(file)
        except ShiftplugError as error:
            raise ShiftplugError(f"checkpoint {path} {error}") from error
        except Exception as error:
            raise ShiftplugError(f"checkpoint {path} {DAMAGED} ({one_line(error)})") from error
