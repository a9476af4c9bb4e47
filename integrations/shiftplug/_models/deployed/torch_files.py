"""TorchScript and `torch.export` files. PyTorch may run code from either as it loads them."""

import io
import logging
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath

import torch

from shiftplug._core.errors import ShiftplugError, memory_failure, one_line
from shiftplug._core.files import file_digest
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._models.class_names import ClassNames
from shiftplug._models.deployed.metadata import read_metadata
from shiftplug._models.deployed.sealed import SealedNetwork

_LONGEST_METADATA = 2**24


def load_torchscript(path: Path) -> tuple[SealedNetwork, Preprocessing, ClassNames]:
    with _loading(path, "TorchScript") as file:
        module = torch.jit.load(file, map_location="cpu").eval()
    if not hasattr(module, "forward"):
        raise ShiftplugError("it has no forward method; script or trace a module that has one")
    return _with_metadata(SealedNetwork(module, file_digest(path)), path)


def load_exported(path: Path) -> tuple[SealedNetwork, Preprocessing, ClassNames]:
    with _loading(path, "an exported program") as file:
        module = torch.export.load(file).module()
    return _with_metadata(SealedNetwork(module, file_digest(path)).cpu(), path)


@contextmanager
def _loading(path: Path, kind: str) -> Iterator[io.BytesIO]:
    warnings.warn(f"{path.name} is {kind}, which can run code as it loads; load only files you trust", stacklevel=1)
    logged: list[BaseException] = []

    def keep(record: logging.LogRecord) -> bool:
        """`torch.export.load` logs the real cause with its traceback, and raises a vague one."""
        logged.extend(filter(None, (record.exc_info or ())[1:2]))
        return False

    log = logging.getLogger("torch.export")
    log.addFilter(keep)
    try:
        with warnings.catch_warnings(action="ignore"):  # of deprecation, which the user cannot act on
            yield io.BytesIO(path.read_bytes())
    except Exception as error:
        if memory_failure(error):
            raise
        raise ShiftplugError(
            f"PyTorch {torch.__version__} cannot read it; export it again with this release, or import the package "
            f"that has its custom operators first ({one_line(logged[0] if logged else error)})"
        ) from error
    finally:
        log.removeFilter(keep)


def _with_metadata(network: SealedNetwork, path: Path) -> tuple[SealedNetwork, Preprocessing, ClassNames]:
    """From its extra files, each under its name without the ending."""
    texts = {}
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            name = PurePosixPath(entry.filename)
            if name.parent.name in ("extra", "extra_files") and entry.file_size < _LONGEST_METADATA:
                texts[name.stem] = archive.read(entry).decode(errors="replace")
    own = network.takes.preprocessing()
    if own.channels is None and network.channels in (1, 3):
        own = replace(own, channels=network.channels)
    return network, *read_metadata(texts, own, network.faults)
