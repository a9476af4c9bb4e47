"""The parts of the record that every result keeps of what made it."""

import functools
import hashlib
import json
import platform
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor


def fingerprint(tensors: Iterable[Tensor]) -> str:
    """The SHA-256 of the tensors' bytes, in order."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def environment(device: torch.device) -> dict[str, Any]:
    """The hardware and the versions."""
    hardware = f"{platform.machine()}, {torch.get_num_threads()} threads"
    return {
        "device": str(device),
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else hardware,
        "versions": dict(_versions()),
    }


@functools.cache
def _versions() -> dict[str, str]:
    packages = ("shiftplug", "torch", "torchvision", "timm", "numpy")
    return {"python": platform.python_version()} | {name: version(name) for name in packages}


def plain(record: Any) -> Any:
    """A copy that JSON can hold. Anything else, such as a tensor given as an option, becomes its text."""
    return json.loads(json.dumps(record, default=str))
