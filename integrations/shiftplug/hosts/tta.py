"""Runs mariodoebler/test-time-adaptation's `test_time.py`, unedited, with every method in its registry."""

import contextlib
import importlib
import logging
import re
import runpy
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any

from torch import Tensor, nn

import shiftplug
from shiftplug._adaptation.method import class_scores
from shiftplug._core.errors import ShiftplugError, one_line
from shiftplug._core.files import PathLike
from shiftplug._core.plugins.options import list_options
from shiftplug._core.plugins.registry import Entry, methods, registry
from shiftplug._models.robustbench import import_robustbench
from shiftplug.hosts._shared import require_classifier

__all__ = ["launch"]

_SCRIPT, _CHOICE = "test_time.py", "MODEL.ADAPTATION"
_log = logging.getLogger(__name__)


def launch(repo: PathLike, arguments: Sequence[str], /, *, method: str | None = None, **options: Any) -> None:
    """Run test-time-adaptation's `test_time.py`, in its own folder, with every registered method in its registry.

    Args:
        repo: A checkout of mariodoebler/test-time-adaptation.
        arguments: The script's own, such as `["--cfg", "cfgs/cifar10_c/source.yaml"]`.
        method: One of ours. Left out, the host's configuration chooses.
        **options: That method's options.

    Example:
        >>> try:
        ...     launch("photos/", ["--cfg", "cfgs/cifar10_c/source.yaml"], method="tent", lr=0.01)
        ... except shiftplug.ShiftplugError as error:
        ...     print(error)
        photos/ is not a checkout of test-time-adaptation: it has no classification/test_time.py
    """
    folder, arguments = _script_folder(repo), [str(argument) for argument in arguments]
    chosen = None if method is None else registry().select("method", method)
    if chosen is None and options:
        raise ShiftplugError("options need a method; choose one with --method")
    if chosen is not None:
        chosen.check(options)
        if _CHOICE in arguments:
            raise ShiftplugError(f"--method and {_CHOICE} both choose the method; give one")
    if not arguments:
        raise ShiftplugError("the host needs its own arguments, after --, such as --cfg cfgs/cifar10_c/source.yaml")

    started_in = Path.cwd()
    with _as_script(folder):
        try:
            import_robustbench()  # the host's own fork, which has the same fault
            importlib.import_module("methods")
            importlib.import_module("datasets.data_loading")
            conf, known = importlib.import_module("conf"), importlib.import_module("utils.registry").ADAPTATION_REGISTRY
        except (ModuleNotFoundError, ShiftplugError) as error:
            cause = one_line(error.__cause__ or error)
            raise ShiftplugError(f'the host cannot be imported ({cause}); pip install "shiftplug[tta]"') from error
        for entry, alone in methods():
            free = alone and entry.name not in known.registered_names() and _node(entry.name) not in conf.cfg
            name = entry.name if free else entry.full_name.replace(":", "_")
            conf.cfg[_node(name)] = conf.CfgNode(_defaults(entry))
            build = partial(_Hosted, entry, _node(name), options if entry is chosen else {}, started_in)
            known._do_register(name, build)  # `register` would also take the name in lower case
            if entry is chosen:
                arguments += [_CHOICE, name]
        sys.argv = [_SCRIPT, *arguments]
        runpy.run_path(_SCRIPT, run_name="__main__")


class _Hosted(nn.Module):
    """A method as the script calls it. The host's base class would keep a prompt through a reset, and would skip the
    prompt for a batch of one, so this has the settings that apply and none of the rest."""

    def __init__(
        self, entry: Entry, node: str, given: Mapping[str, Any], folder: Path, cfg: Any, model: nn.Module, **_: Any
    ) -> None:
        super().__init__()
        if cfg.TEST.WINDOW_LENGTH > 1:
            raise ShiftplugError(
                f"{entry.full_name} cannot adapt on the host's window of earlier images; "
                "add TEST.WINDOW_LENGTH 1 to the host's arguments"
            )
        defaults, by_upper_case = _defaults(entry), {key.upper(): key for key in list_options(entry.options)}
        options = {by_upper_case[key]: value for key, value in cfg[node].items() if value != defaults[key]}
        with contextlib.chdir(folder):  # an option may be a path
            self.method = shiftplug.adapt(entry.full_name, model, seed=cfg.RNG_SEED or 0, **{**options, **given})
        self.cfg, self.updates = cfg, 0
        _log.info("%s has the options %s", entry.full_name, self.method.provenance["options"])

    def forward(self, images: Tensor | list[Tensor]) -> Tensor:
        if self.cfg.MODEL.EPISODIC:
            self.reset()
        for _ in range(max(1, self.cfg.OPTIM.STEPS)):
            logits = self.method(images[0] if isinstance(images, list) else images)
            require_classifier(self.method, "test-time-adaptation's script")
            self.updates += 1
            if (period := self.cfg.MODEL.RESET_AFTER_NUM_UPDATES) > 0 and self.updates % period == 0:
                self.reset()
        return class_scores(self.method, logits)

    def reset(self) -> None:
        try:
            self.method.reset()
        except AttributeError as error:  # the script would take it to mean "has no reset", and go on
            raise RuntimeError(f"the method's reset failed: {error}") from error


def _node(name: str) -> str:
    """A method's node in the host's configuration."""
    return re.sub(r"\W", "_", name).upper()


def _defaults(entry: Entry) -> dict[str, Any]:
    """Its options, as far as yacs can hold them. None there accepts any value."""
    options = list_options(entry.options).values()
    return {o.name.upper(): o.default if type(o.default) in (bool, int, float, str) else None for o in options}


def _script_folder(repo: PathLike) -> Path:
    root = Path(repo).expanduser().resolve()
    for folder in (root / "classification", root):
        if (folder / _SCRIPT).is_file() and (folder / "utils/registry.py").is_file():
            return folder
    raise ShiftplugError(f"{repo} is not a checkout of test-time-adaptation: it has no classification/{_SCRIPT}")


@contextlib.contextmanager
def _as_script(folder: Path) -> Iterator[None]:
    """Make `folder` the current one, and its modules the only ones of their names; then undo that."""
    tops = {file.stem for file in folder.glob("*.py")} | {file.parent.name for file in folder.glob("*/*.py")}

    def take_out() -> dict[str, Any]:
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in tops}

    displaced, argv = take_out(), sys.argv
    sys.path.insert(0, str(folder))
    for name in tops:
        # A folder without __init__.py would lose to an installed package, such as Hugging Face's `datasets`.
        if (folder / name).is_dir() and not (folder / name / "__init__.py").exists():
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = [str(folder / name)]
            sys.modules[name] = module_from_spec(spec)
    try:
        with contextlib.chdir(folder):
            yield
    finally:
        take_out()
        sys.modules.update(displaced)
        sys.path.remove(str(folder))
        sys.argv = argv
