"""Tells the format of a model's file by its content, since `.pt` may name any of three."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from shiftplug._core.errors import ShiftplugError, describe_error
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._models.checkpoints.files import PICKLE, ZIP, read_file
from shiftplug._models.class_names import ClassNames
from shiftplug._models.deployed.network import DeployedNetwork
from shiftplug._models.deployed.onnx_file import load_onnx
from shiftplug._models.deployed.torch_files import load_exported, load_torchscript

Loaded = tuple[DeployedNetwork, Preprocessing, ClassNames]

_TORCH_ENDINGS = (".pt2", ".pt", ".pth", ".ptl", ".ts", ".jit", ".torchscript")
_ENDINGS = (*_TORCH_ENDINGS, ".onnx", ".safetensors", ".ckpt")
_ONNX = b"\x08"  # the tag of its first field, the version


def names_a_file(spec: str) -> bool:
    """Whether or not the file exists."""
    try:
        exists = Path(spec).expanduser().is_file()
    except (OSError, RuntimeError):  # too long for a name, or of an unknown user
        return False
    return not spec.endswith(".py") if exists else spec.lower().endswith(_ENDINGS)


def load_file(spec: str, *, dense: bool = False) -> Loaded:
    """With `dense`, a map is taken from an ONNX file that also gives rows."""
    path, loader = Path(spec).expanduser(), check_model_file(spec)
    with _naming(spec):
        return load_onnx(path, dense=dense) if loader is load_onnx else loader(path)


def check_model_file(spec: str) -> Callable[[Path], Loaded]:
    """Its loader. A format that can run code must have a name that says so."""
    path = Path(spec).expanduser()
    if not path.is_file():
        raise ShiftplugError(f"model file {spec} does not exist")
    with _naming(spec):
        if (loader := loader_of(path)) is None:
            read_file(path)  # a pickled model is refused here, since it is no checkpoint either
            raise ShiftplugError(
                "it is a checkpoint, such as a state dict, and not an exported model; give it as the checkpoint, "
                "and name the architecture as the model, such as timm:NAME or FILE.py:FACTORY"
            )
        if loader is not load_onnx and path.suffix.lower() not in ("", *_TORCH_ENDINGS):
            kind, ending = ("TorchScript", ".pt") if loader is load_torchscript else ("an exported program", ".pt2")
            raise ShiftplugError(
                f"its name ends in {path.suffix}, but it is {kind}, which can run code as it loads; "
                f"if you trust it, rename it to end in {ending}"
            )
        return loader


@contextmanager
def _naming(spec: str) -> Iterator[None]:
    try:
        yield
    except (ShiftplugError, OSError) as error:
        raise ShiftplugError(f"cannot load the model {spec}: {describe_error(error)}") from error


def loader_of(path: Path) -> Callable[[Path], Loaded] | None:
    """None for what `torch.save` or safetensors wrote."""
    with path.open("rb") as file:
        head = file.read(64)
    records = _records(path) if head.startswith(ZIP) else set()
    if "constants.pkl" in records:
        return load_torchscript
    if any(name.startswith("data/aotinductor/") for name in records):
        raise ShiftplugError("it is an AOTInductor package of compiled code; give the file from torch.export.save")
    if records & {"archive_format", "serialized_exported_program.json"}:
        return load_exported
    if head.startswith(b"version https://git-lfs"):
        raise ShiftplugError("it is a Git LFS pointer; fetch the real file with git lfs pull")
    if "data.pkl" in records or (path.suffix.lower() != ".onnx" and (head.startswith(PICKLE) or head[8:9] == b"{")):
        return None
    if path.suffix.lower() == ".onnx" or head.startswith(_ONNX):
        return load_onnx
    raise ShiftplugError("it is not ONNX, an exported program (.pt2) or TorchScript; convert it to one of those")


def _records(path: Path) -> set[str]:
    """The names in the archive, without the one folder that holds them."""
    try:
        with zipfile.ZipFile(path) as archive:
            return {name.split("/", 1)[-1] for name in archive.namelist()}
    except zipfile.BadZipFile as error:
        raise ShiftplugError("it is cut short; fetch or export it again") from error
