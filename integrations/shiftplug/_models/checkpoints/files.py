"""Reads a safetensors or `torch.save` file, whatever its name, without running any code from it.

`torch.load(weights_only=True)` reads most files. Even with `safe_globals`, it cannot read pickle protocol 4 or 5, or a
subclass of dict, as most configs are. Such a file is read with the `find_class` below, which imports nothing.
"""

import argparse
import io
import pickle
import re
import shlex
import warnings
import zipfile
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, Self

import safetensors.torch
import torch
from torch import Tensor

from shiftplug._core.errors import ShiftplugError, refusing
from shiftplug._core.files import PathLike

ZIP, PICKLE = b"PK\x03\x04", b"\x80"  # how the two formats of `torch.save` begin

_DAMAGED = "is cut short, or is not a PyTorch or safetensors file; fetch or save it again"
_WHOLE_MODEL = (
    "if you trust it, write a function that returns torch.load(FILE, weights_only=False), and give that as the model, "
    "FILE.py:FACTORY, with no checkpoint"
)

# Nothing runs whatever these say. They only tell a file of settings, which is read, from one of code, which is refused.
_CODE = re.compile(
    r"(os|posix|nt|sys|subprocess|socket|shutil|runpy|importlib|pty|ctypes|marshal|_?pickle|code|commands)\..*"
    r"|(builtins|__builtin__)\.(eval|exec|execfile|compile|open|__import__)|types\.(Code|Function)Type|_?io\..*"
)
_MAKES_DATA = re.compile(
    r".*\._*[A-Z]\w*"  # a class
    r"|(builtins|__builtin__)\.(bool|int|long|float|complex|str|unicode|bytes|bytearray|object|slice|x?range|getattr)"
    r"|(builtins|__builtin__)\.(list|tuple|dict|set|frozenset)|(collections|datetime|copyreg|copy_reg|array)\.\w+"
    r"|_codecs\.encode|_?functools\.partial|_?operator\.(getitem|itemgetter|attrgetter)|logging\.getLogger"
    r"|.*\._*(reconstruct|rebuild|unpickle|pyx_unpickle|restore|new_)\w*"
    r"|(numpy|torch|re|pandas)\.(.*\.)?(dtype|scalar|device|_frombuffer|_get_layout|_compile|__\w+_ctor|_\w+_unpickle)"
)


class StandIn(dict[Any, Any]):
    """Takes the place of any object but a tensor or a plain container. It keeps only items, as a dict does."""

    kind = ""  # the full name of what it replaces

    def __new__(cls, *arguments: object, **keywords: object) -> Self:
        return super().__new__(cls)

    def __init__(self, *arguments: object) -> None:
        """Unpickling comes here only where the file asks for a call."""
        if not _MAKES_DATA.fullmatch(self.kind):
            raise _unsafe(f"a call of {self.kind}")

    def __call__(self, *arguments: object) -> None:
        raise _unsafe("a call of a method")

    def __setstate__(self, state: object) -> None:
        parameters = state.get("_parameters") if isinstance(state, dict) else None
        if isinstance(parameters, dict) and any(isinstance(each, Tensor) for each in parameters.values()):
            raise _unsafe("a whole model", _WHOLE_MODEL)

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)  # an Enum may be a key

    def append(self, item: object) -> None: ...

    def add(self, item: object) -> None: ...


def _unsafe(what: str, advice: str = "save only model.state_dict()") -> ShiftplugError:
    return ShiftplugError(f"holds pickled objects, which could run code ({what[:80]}); {advice}")


def _tensor(storage: Any, offset: int, size: tuple[int, ...], stride: tuple[int, ...], *rest: object) -> Tensor:
    dtype = next((each for each in rest if isinstance(each, torch.dtype)), storage.dtype)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage.untyped(), offset, size, stride)


class _TensorsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Each function is new, since a pickle can set attributes on whatever it is handed."""
        kind = f"{module}.{name}"
        if _CODE.fullmatch(kind):
            raise _unsafe(kind)
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return {
            "collections.OrderedDict": lambda *items: OrderedDict(*items),
            "torch.storage.UntypedStorage": SimpleNamespace(dtype=torch.uint8),
            **{f"torch._utils._rebuild_tensor{end}": lambda *given: _tensor(*given) for end in ("", "_v2", "_v3")},
            **{f"torch._utils._rebuild_parameter{end}": lambda data, *_: data for end in ("", "_with_state")},
            "torch._tensor._rebuild_from_type_v2": lambda make, _, arguments, *__: make(*arguments),
        }.get(kind) or type("StandIn", (StandIn,), {"kind": kind})

    def load(self) -> Any:
        if hasattr(self, "persistent_load"):
            load_storage = self.persistent_load
            # The legacy format keeps a layer's source here, and PyTorch may write a patch file from it.
            self.persistent_load = lambda pid: load_storage(pid) if pid[0] in ("storage", b"storage") else pid[1]  # type: ignore[method-assign]
        return super().load()


_PICKLE_MODULE = SimpleNamespace(
    __name__=__name__, Unpickler=_TensorsOnly, load=lambda file, **keywords: _TensorsOnly(file, **keywords).load()
)


def load_torch_file(file: IO[bytes]) -> Any:
    """All that the open `file` holds, on the CPU, with a `StandIn` for each foreign object.

    A refusal's message has no subject, so that the caller can put the file's name before it.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            file.seek(0)
            if (head := file.read(len(ZIP))).startswith(PICKLE):
                file = io.BytesIO(head + file.read())  # a real file would first be tried as a tar archive, and unpacked
            elif head != ZIP:
                raise ShiftplugError(_DAMAGED)
            elif "constants.pkl" in zip_records(file):
                raise _unsafe("a TorchScript model", "if you trust it, give it as the model, with no checkpoint")
            # This must stay first: it refuses TorchScript, which the second would run, and reads quantised tensors.
            with suppress(pickle.UnpicklingError), torch.serialization.safe_globals([argparse.Namespace]):
                file.seek(0)
                return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=False, mmap=False, pickle_module=_PICKLE_MODULE)
    except ShiftplugError:
        raise
    except Exception as error:  # PyTorch's own message advises loading the file unsafely
        raise ShiftplugError(_DAMAGED) from error


def zip_records(file: Path | IO[bytes]) -> set[str]:
    """The names in a PyTorch archive, without the one folder that holds them."""
    with zipfile.ZipFile(file) as archive:
        return {name.split("/", 1)[-1] for name in archive.namelist()}


def file_format(path: PathLike) -> str | None:
    """By its first bytes. Reading it tells whether it really is one."""
    with Path(path).expanduser().open("rb") as file:
        head = file.read(9)
    if head[7:] == b"\0{":  # the last of eight bytes of length, then the JSON header
        return "safetensors"
    return "torch.save (zip)" if head.startswith(ZIP) else "torch.save (legacy)" if head.startswith(PICKLE) else None


def _is_from_ultralytics(path: Path) -> bool:
    """By the pickle's instruction to import a model's class. Nothing is unpickled."""
    with suppress(Exception), zipfile.ZipFile(path) as archive:  # reading it reports any damage
        pickles = (archive.read(name) for name in archive.namelist() if name.endswith("/data.pkl"))
        return any(b"cultralytics.nn.tasks\n" in each for each in pickles)
    return False


def read_file(path: PathLike) -> Any:
    """All that the file holds."""
    if not (path := Path(path).expanduser()).is_file():
        raise ShiftplugError(f"checkpoint {path} is not a file")
    if file_format(path) == "safetensors":
        with refusing(f"checkpoint {path} {_DAMAGED}"):
            return safetensors.torch.load(path.read_bytes())
    if _is_from_ultralytics(path):
        raise ShiftplugError(
            f"{path.name} is a pickled Ultralytics model; run `yolo export model={shlex.quote(str(path))} "
            "format=onnx`, and give the .onnx file as the model, with no checkpoint"
        )
    with path.open("rb") as file:
        try:
            return load_torch_file(file)
        except ShiftplugError as error:
            raise ShiftplugError(f"checkpoint {path} {error}") from error
