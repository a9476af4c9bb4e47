"""`file.py:factory` and `package.module:factory`: a network from the user's own code."""

import importlib
import importlib.util
import operator
import sys
import zlib
from pathlib import Path
from types import ModuleType

from torch import nn

from shiftplug._errors import ShiftplugError, brief, some


def build_user(place: str, name: str) -> nn.Module:
    """Import `place`, and call its `name` with no arguments."""
    file = Path(place).expanduser().resolve() if place.endswith(".py") else None
    if file is not None and not file.is_file():
        raise ShiftplugError(f"model file {place} does not exist")
    # The code may import its neighbours, as it could when run as a script.
    folder = str(file.parent if file else Path.cwd())
    sys.path.insert(0, folder)
    try:
        return _call(_import(place, file), place, name)
    finally:
        sys.path.remove(folder)


def _import(place: str, file: Path | None) -> ModuleType:
    try:
        if file is None:
            return importlib.import_module(place)
        # Under its own name, a file called `models.py` could hide, or be hidden by, another module.
        spec = importlib.util.spec_from_file_location(f"_shiftplug_model_{zlib.crc32(bytes(file)):x}", file)
        assert spec is not None
        assert spec.loader is not None
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise ShiftplugError(f"cannot import {place}: {brief(error)}") from error
    return module


def _call(module: ModuleType, place: str, name: str) -> nn.Module:
    try:
        factory = operator.attrgetter(name)(module)
    except AttributeError:
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        raise ShiftplugError(f"{place} has no {name!r}; it defines {some(own, 10) or 'nothing'}") from None
    try:
        network = factory()
    except Exception as error:
        raise ShiftplugError(f"calling {place}:{name} with no arguments failed: {brief(error)}") from error
    if not isinstance(network, nn.Module):
        raise ShiftplugError(f"{place}:{name} returned {type(network).__name__}, not a torch.nn.Module")
    return network
