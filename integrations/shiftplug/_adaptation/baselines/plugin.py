"""The baselines register through the same hook as everybody else.

To add one, write its module in this folder, and give it a line in `BASELINES`. The module may define the dataclass
`Options`, and `QUICK_OPTIONS`, a dict of values that keep `shiftplug check` short.
"""

import ast
from importlib.resources import files
from typing import Any

from shiftplug._core.plugins.hooks import Register, hookimpl

BASELINES = [
    ("source", "source:Source", "The model as it is"),
    ("norm", "norm:Norm", "BatchNorm uses the test batch's statistics"),
    ("pseudo-label", "pseudo_label:PseudoLabel", "Trains the norm layers on its own hard labels"),
    ("tent", "tent:Tent", "Trains the norm layers on prediction entropy"),
    ("cotta", "cotta:CoTTA", "Trains all weights against a mean teacher"),
    ("roid", "roid:ROID", "Trains the norm layers on certain and diverse predictions"),
    ("eata", "eata:EATA", "Trains the norm layers on reliable and non-redundant images"),
    ("rdumb", "rdumb:RDumb", "The same, with a reset at fixed intervals"),
    ("sar", "sar:SAR", "Trains the norm layers toward flat minima of reliable entropy"),
    ("deyo", "deyo:DeYO", "Trains the norm layers on images whose prediction rests on shape"),
    ("rotta", "rotta:RoTTA", "Trains a mean teacher on a memory that is balanced over the classes"),
    ("lame", "lame:LAME", "Gives like answers to the images of a batch that lie close"),
    ("neo", "neo:NEO", "Re-centres the features, with forward passes only"),
    ("vptta", "vptta:VPTTA", "Trains a low-frequency prompt for each image to align BatchNorm"),
]

_PACKAGE = __name__.rpartition(".")[0]
_IMPORTS_FOR_OPTIONS = {"annotated_types", "collections.abc", "dataclasses", "pathlib", "typing", f"{_PACKAGE}.options"}


@hookimpl
def register_methods(register: Register) -> None:
    for name, factory, summary in BASELINES:
        declared = _declarations(factory.partition(":")[0])
        options, quick = declared.get("Options"), declared.get("QUICK_OPTIONS")
        register(name, f"{_PACKAGE}.{factory}", options=options, summary=summary, quick_options=quick)


def _declarations(module: str) -> dict[str, Any]:
    """Run only the statements of a baseline's module that declare its options. Importing it would import torch."""

    def declares(statement: ast.stmt) -> bool:
        match statement:
            case ast.ClassDef(name="Options") | ast.Assign(targets=[ast.Name(id="QUICK_OPTIONS")]):
                return True
        return isinstance(statement, ast.ImportFrom) and statement.module in _IMPORTS_FOR_OPTIONS

    file, names = files(_PACKAGE) / f"{module.replace('.', '/')}.py", {"__name__": __name__}
    statements = list(filter(declares, ast.parse(file.read_bytes()).body))
    exec(compile(ast.Module(statements, []), str(file), "exec"), names)
    return names
