"""A provider's unfinished work, and its file format."""

import json
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from time import perf_counter
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from shiftplug._core.errors import ShiftplugError, refusing
from shiftplug._core.files import PathLike, check_writable, claimed
from shiftplug._core.processes import ProcessGroup, current_processes
from shiftplug._core.random_state import RandomGenerator
from shiftplug._core.records import json_safe
from shiftplug._core.tensor_files import load_optimizer_state, read_tensors, write_tensors

FORMAT = "shiftplug.checkpoint"
VERSION = 1
SAVE_SECONDS = 10.0  # between writes

_TOO_LONG_TO_SHOW = {
    "data": "the data differs",
    "classes": "the names of the classes differ",
    "backbones": "the backbone's weights or preprocessing differ",
    "code": "the code of shiftplug, the provider or a network differs, or a file that an option names",
}

RunState = Tensor | nn.Module | torch.optim.Optimizer | RandomGenerator


def _tensors(part: RunState) -> Mapping[str, Tensor]:
    if isinstance(part, nn.Module):
        return part.state_dict()
    if isinstance(part, torch.optim.Optimizer):
        state = part.state_dict()["state"]
        return {f"{at}.{key}": value for at in state for key, value in state[at].items() if isinstance(value, Tensor)}
    return {"value": part if isinstance(part, Tensor) else part.get_state()}


def _fill(part: RunState, tensors: Mapping[str, Tensor]) -> None:
    if isinstance(part, nn.Module):
        part.load_state_dict(tensors)
    elif isinstance(part, torch.optim.Optimizer):
        load_optimizer_state(part, tensors)
    elif isinstance(part, Tensor):
        part.detach().copy_(tensors["value"].view_as(part))
    elif tensors:  # a run that began on another device has no state for this one's generator
        part.set_state(tensors["value"])


def differences(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> str:
    """What differs between two records of a run. An option that only one has was added or removed by a release."""
    found = [
        _TOO_LONG_TO_SHOW.get(key) or f"{key} was {value!r} and is {ours.get(key)!r}"
        for key, value in theirs.items()
        if key != "options" and value != ours.get(key)
    ]
    if "options" in theirs and theirs.get("provider") == ours.get("provider"):
        common = {name: value for name, value in theirs["options"].items() if name in ours["options"]}
        found.append(differences(common, ours["options"]))
    return ", ".join(filter(None, found))


@contextmanager
def claimed_checkpoint(path: PathLike | None) -> Iterator[None]:
    """Refuse if another run is using the file."""
    processes = current_processes()
    with ExitStack() as stack:
        with processes.refusing_together():
            if path is not None and processes.rank == 0:
                check_writable(path)
                stack.enter_context(claimed(path))
        yield


class RunCheckpoint:
    """The state of the run that `record` describes. Only the first process touches the file."""

    def __init__(self, path: Path | None, record: Mapping[str, Any], processes: ProcessGroup) -> None:
        self.path, self.record, self.processes = path, json_safe(record), processes
        self._saved: dict[str, Tensor] | None = None
        self._unwritten: dict[str, Tensor] = {}
        self._started = self._written = perf_counter()
        self._in_use = False  # a provider may also use the path in a way of its own

    @property
    def seconds(self) -> float:
        """Spent on the run, with the time before it was resumed."""
        return perf_counter() - self._started + float((self._saved or {}).get("seconds", 0))

    def restore(self, parts: Mapping[str, RunState]) -> int:
        if not (saved := self._open()):
            return 0
        with refusing(f"{self.path} does not fit this run; delete it to start anew"):
            for name, part in parts.items():
                prefix = f"{name}/"
                _fill(part, {key.removeprefix(prefix): saved[key] for key in saved if key.startswith(prefix)})
            return int(saved["step"])

    def keep(self, step: int, parts: Mapping[str, RunState]) -> None:
        self._open()
        if self._in_use:
            self._unwritten = {"step": torch.tensor(step), "seconds": torch.tensor(self.seconds)} | {
                f"{name}/{key}": value.detach().clone()
                for name, part in parts.items()
                for key, value in _tensors(part).items()
            }
            if perf_counter() - self._written >= SAVE_SECONDS:
                self.write()

    def write(self) -> None:
        if self._unwritten and self.path is not None:
            write_tensors(self.path, FORMAT, VERSION, self._unwritten, {"run": self.record}, private=True)
            self._unwritten, self._written = {}, perf_counter()

    @contextmanager
    def saved_on_failure(self) -> Iterator[None]:
        """If the block fails or is interrupted, write the last state. If it succeeds, delete the file."""
        try:
            yield
        except BaseException:
            self.write()
            raise
        if self._in_use and self.path is not None:
            self.path.expanduser().unlink(missing_ok=True)

    def _open(self) -> dict[str, Tensor]:
        if self._saved is None:
            self._in_use = self.path is not None and self.processes.rank == 0
            with self.processes.refusing_together():
                saved = self._read(self.path) if self.path is not None and self._in_use else {}
            self._saved = safetensors.torch.load(self.processes.broadcast(safetensors.torch.save(saved)))
        return self._saved

    def _read(self, path: Path) -> dict[str, Tensor]:
        if not path.expanduser().exists():
            return {}
        with read_tensors(path, FORMAT, VERSION, ["run"]) as (tensors, fields):
            differing = differences(fields["run"], self.record)
        if differing:
            raise ShiftplugError(f"{path} is of another run: {differing}; repeat that run, or delete the file")
        return tensors

    def check_same_run(self) -> None:
        """Refuse processes that were not all given the same run."""
        first = json.loads(self.processes.broadcast(json.dumps(self.record).encode()))
        differing = differences(first, self.record)
        if self.processes.total(torch.tensor(int(bool(differing)))):
            raise ShiftplugError(f"the processes were given different runs: {differing or 'see the others'}")
