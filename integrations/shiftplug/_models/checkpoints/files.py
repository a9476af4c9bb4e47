"""Reads a safetensors or `torch.save` file, whatever its name, without running any code from it."""

import argparse
import io
import pickle
import re
import warnings
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, Self

import safetensors.torch
import torch
from torch import Tensor

from shiftplug._core.errors import ShiftplugError, one_line
from shiftplug._core.files import PathLike

# Reads what `torch.save` wrote, and never imports or calls anything that the file names.


ZIP, PICKLE = b"PK\x03\x04", b"\x80"  # how the two formats begin

DAMAGED = "is cut short, or is not a PyTorch or safetensors file; fetch or save it again"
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


class Unread(dict[Any, Any]):
    """Stands in for any object but a tensor or a plain container. It keeps only items, as a dict's subclass has."""

    kind = ""  # the full name of what it stands in for

    def __new__(cls, *arguments: object, **keywords: object) -> Self:
        return super().__new__(cls)

    def __init__(self, *arguments: object) -> None:
        """Unpickling comes here only where the file asks for a call."""
        if not _MAKES_DATA.fullmatch(self.kind):
            raise _unsafe_error(f"a call of {self.kind}")

    def __call__(self, *arguments: object) -> None:
        raise _unsafe_error("a call of a method")

    def __setstate__(self, state: object) -> None:
        parameters = state.get("_parameters") if isinstance(state, dict) else None
        if isinstance(parameters, dict) and any(isinstance(each, Tensor) for each in parameters.values()):
            raise _unsafe_error("a whole model", _WHOLE_MODEL)

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)  # an Enum may be a key

    def append(self, item: object) -> None: ...

    def add(self, item: object) -> None: ...


def _unsafe_error(what: str, advice: str = "save only model.state_dict()") -> ShiftplugError:
    shown = "".join(filter(str.isprintable, what[:80]))
    return ShiftplugError(f"holds pickled objects, which could run code ({shown}); {advice}")


def _safe_constructors() -> dict[str, Callable[..., Any]]:
    """New functions for each file, since a pickle can set attributes on whatever it is handed."""
    utils: Any = torch._utils
    return {
        "collections.OrderedDict": lambda *items: OrderedDict(*items),
        "torch._utils._rebuild_tensor": lambda *layout: utils._rebuild_tensor(*layout),
        "torch._utils._rebuild_tensor_v2": lambda *given: utils._rebuild_tensor_v2(*given[:4], False, {}, *given[6:]),
        "torch._utils._rebuild_tensor_v3": lambda *given: utils._rebuild_tensor_v3(*given[:4], False, {}, *given[6:]),
        "torch._utils._rebuild_parameter": lambda data, *_: data,
        "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
        "torch._tensor._rebuild_from_type_v2": lambda make, _, arguments, *__: make(*arguments),
    }


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        kind = f"{module}.{name}"
        if _CODE.fullmatch(kind):
            raise _unsafe_error(kind)
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if kind == "torch.storage.UntypedStorage":
            return SimpleNamespace(dtype=torch.uint8)
        return _safe_constructors().get(kind) or type("Unread", (Unread,), {"kind": kind})

    def load(self) -> Any:
        if hasattr(self, "persistent_load"):
            load_storage = self.persistent_load
            # The legacy format keeps a layer's source here, and PyTorch may write a patch file from it.
            self.persistent_load = lambda pid: load_storage(pid) if pid[0] in ("storage", b"storage") else pid[1]  # type: ignore[method-assign]
        return super().load()


_PICKLE_MODULE = SimpleNamespace(
    __name__=__name__, Unpickler=_Unpickler, load=lambda file, **keywords: _Unpickler(file, **keywords).load()
)


def load_torch_file(file: IO[bytes]) -> Any:
    """All that the open `file` holds, on the CPU, with an `Unread` for each foreign object.

    A refusal's message has no subject, so that the caller can put the file's name before it.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            return _load(file)
    except ShiftplugError:
        raise
    except Exception as error:  # PyTorch's own message advises loading the file unsafely
        raise ShiftplugError(DAMAGED) from error


def _load(file: IO[bytes]) -> Any:
    head = file.read(len(ZIP))
    file.seek(0)
    if head == ZIP:
        # Without `weights_only`, PyTorch would hand such a file to `torch.jit.load`.
        if "constants.pkl" in torch._C.PyTorchFileReader(file).get_all_records():
            raise _unsafe_error("a TorchScript model", "if you trust it, give it as the model, with no checkpoint")
        file.seek(0)
    elif head.startswith(PICKLE):
        file = io.BytesIO(file.read())  # a real file would first be tried as a tar archive, and unpacked
    else:
        raise ShiftplugError(DAMAGED)
    try:
        # PyTorch's own safe reader knows more kinds of tensor, such as sparse and quantised ones.
        with torch.serialization.safe_globals([argparse.Namespace]):
            return torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        file.seek(0)
    return torch.load(file, map_location="cpu", weights_only=False, pickle_module=_PICKLE_MODULE, mmap=False)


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
