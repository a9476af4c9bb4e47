import argparse
import subprocess
import sys

import pytest

import shiftplug
from shiftplug.hosts.argparse import add_method_arguments
from support import METHODS, assert_same, drifting, evaluated, snippets, taught, watched


@pytest.mark.parametrize("name", METHODS)
def test_gives_the_error_of_evaluate(name, example):
    (model, domains), parser = drifting(), argparse.ArgumentParser()
    build = add_method_arguments(parser)
    method = taught(build(parser.parse_args(["--method", name]), model, seed=3), domains["dim"][0])
    logits, (report, expected) = watched(method), evaluated(name, model, domains, seed=3)
    assert shiftplug.evaluate(method, domains, batch_size=8).errors == report.errors
    assert_same(logits, expected)
    assert name in parser.format_help().replace("-\n", "-").replace(" ", "")


def test_flags_may_be_renamed_and_the_command_line_wins(model):
    parser = argparse.ArgumentParser()
    parser.add_argument("-o", "--method")
    build = add_method_arguments(parser, default="vdp", flag="--tta", option_flag="--tta-option")
    args = parser.parse_args(["-o", "out.txt", "--tta-option", "lr=0.5"])
    options = build(args, model, lr=0.1, size=3).provenance["options"]
    assert (args.method, args.tta, options["lr"], options["size"]) == ("out.txt", "vdp", 0.5, 3)


@pytest.mark.parametrize(
    ("line", "cause"),
    [("--method vpd", "unknown method 'vpd'"), ("-o lr=1", "source takes none"), ("--method vdp -o lr=1,2", "2 comb")],
)
def test_bad_arguments_end_as_argparse_ends_them(line, cause, model, capsys):
    parser = argparse.ArgumentParser()
    build = add_method_arguments(parser)
    with pytest.raises(SystemExit, match="2"):
        build(parser.parse_args(line.split()), model)
    assert cause in capsys.readouterr().err


def test_the_manuals_snippet(model, monkeypatch):
    monkeypatch.setattr("sys.argv", ["script.py", "--method", "vdp", "-o", "lr=0.1"])
    exec(*snippets("hosts.md", "Your own script"), scope := {"model": model})
    assert scope["method"].provenance["options"]["lr"] == 0.1


def test_importing_shiftplug_imports_no_host():
    code = "import sys, shiftplug.cli._app, shiftplug.hosts.argparse; print(*sys.modules); "
    code += "[getattr(shiftplug, name) for name in shiftplug.__all__]; print(*sys.modules)"
    light, whole = (
        set(line.split()) for line in subprocess.check_output([sys.executable, "-c", code], text=True).splitlines()
    )
    assert "torch" in whole - light
    assert not whole & {"avalanche", "lightning", "robustbench", "torch_ttt", "yacs"}


@pytest.mark.parametrize("name", ["avalanche", "lightning", "torch_ttt"])
def test_a_missing_host_names_its_extra(name, monkeypatch):
    for module in [name, *(module for module in sys.modules if module.startswith(f"{name}."))]:
        monkeypatch.setitem(sys.modules, module, None)
    monkeypatch.delitem(sys.modules, f"shiftplug.hosts.{name}", raising=False)
    with pytest.raises(ImportError, match=rf"shiftplug\[{name.replace('_', '-')}\]"):
        __import__(f"shiftplug.hosts.{name}")
