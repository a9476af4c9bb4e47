"""The parts of the record that every result keeps of what made it. Imports no torch until it is used."""

import functools
import hashlib
import json
import platform
import re
from collections.abc import Iterable
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


def fingerprint(tensors: Iterable["torch.Tensor"]) -> str:
    """The SHA-256 of the tensors' bytes, in order."""
    import torch

    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().reshape(-1).contiguous()[:, None].view(torch.uint8).numpy().data)
    return digest.hexdigest()


def environment(device: "torch.device") -> dict[str, Any]:
    """The hardware and the versions."""
    import torch

    threads = torch.get_num_threads()
    hardware = f"{platform.machine()}, {threads} thread{'' if threads == 1 else 's'}"
    return {
        "device": str(device),
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else hardware,
        "versions": dict(_versions()),
    }


@functools.cache
def _versions() -> dict[str, str]:
    packages = ("shiftplug", "torch", "torchvision", "timm", "numpy")
    return {"python": platform.python_version()} | {name: version(name) for name in packages}


def json_safe(record: Any) -> Any:
    """A copy that JSON can hold. Anything else, such as a tensor given as an option, becomes its text.

    A function's text loses its address, so that a record is the same in every process.
    """
    return json.loads(json.dumps(record, default=lambda value: re.sub(r" at 0x[0-9a-fA-F]+", "", str(value))))
