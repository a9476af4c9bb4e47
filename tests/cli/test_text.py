"""Any name can be printed, under any encoding."""

import csv
import io
import json
import os
import shlex
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from torchvision.datasets import ImageFolder

import shiftplug
from shiftplug import CondensedSet, ShiftplugError
from shiftplug._core.errors import printable
from shiftplug.cli._app import main
from support import toy_data, toy_test, write_folder

SPELLINGS = {"caf\udce9": r"caf\xe9", "a\nb\tc": r"a\nb\tc", "\x1b[2Jd": r"\x1b[2Jd"}
EVALUATE = "evaluate --model support:Net --method source"


def test_printable_changes_only_what_cannot_be_shown():
    assert list(map(printable, SPELLINGS)) == list(SPELLINGS.values())
    assert printable("é 猫 \\ \0\x85\ud800") == r"é 猫 \ \x00\x85\ud800"
    assert str(ShiftplugError("no caf\udce9\n")) == r"no caf\xe9\n"


def test_odd_domain_names_are_text_in_every_report(run):
    for name in SPELLINGS:
        write_folder(Path("caf\udce9s", name), *toy_data(1), "abc")
    assert run(f"{EVALUATE} --data caf\udce9s --json r.json --plot r.png")[0] == 0
    assert set(json.loads(Path("r.json").read_text())["evaluate"][0]["errors"]) == set(SPELLINGS)
    status, out, _ = run("report r.json --csv r.csv --markdown r.md --latex r.tex --plot r.svg")
    assert (status, run("report r.json --plot r.pdf")[0]) == (0, 0)
    ElementTree.parse("r.svg")
    assert set(next(csv.reader(io.StringIO(Path("r.csv").read_text())))) > {r"caf\xe9", "a\nb\tc", r"\x1b[2Jd"}
    markdown = Path("r.md").read_text().replace("\\\\", "\\").replace("\\[", "[")
    latex = Path("r.tex").read_text().replace(r"\textbackslash{}", "\\").replace("{[}", "[")
    exact, spaced = list(SPELLINGS.values()), [r"caf\xe9", "a b c", r"\x1b[2Jd"]
    for text, names in ((out, exact), (Path("r.svg").read_text(), exact), (markdown, spaced), (latex, spaced)):
        assert [name for name in names if name not in text] == []
        assert "\x1b" not in text


def test_odd_class_names_survive_a_sheet_a_saved_set_and_each_export(run):
    write_folder(Path("d\udce9"), *toy_data(), list(SPELLINGS))
    status, out, _ = run("condense --data d\udce9 --ipc 1 --out s\udce9 -o iterations=1 --plot loss.svg")
    assert (status, r"s\xe9.png" in out, r"on d\xe9" in Path("loss.svg").read_text()) == (0, True, True)
    small = CondensedSet.load("s\udce9")
    assert set(small.classes) == set(SPELLINGS)
    for format in ("npz", "dc", "imagefolder"):
        assert run(f"export s\udce9 --format {format} --out {format}")[0] == 0
    assert CondensedSet.load("npz").classes == CondensedSet.load("dc").classes == small.classes
    assert ImageFolder("imagefolder").targets == small.labels.tolist()
    assert all(name.isprintable() for name in os.listdir("imagefolder"))  # noqa: PTH208
    shutil.rmtree("d\udce9")
    write_folder(Path("d\udce9"), *toy_test(), list(SPELLINGS))
    status, out, _ = run("score s\udce9 --data d\udce9 --epochs 1 --arch mlp --plot a.svg --json s.json")
    assert (status, r"d\xe9" in out, r"d\xe9" in run("report s.json")[1]) == (0, True, True)

    CondensedSet(small.images, small.labels, ["a", "a\0", "\0b"]).export("nul.npz", "npz")
    assert CondensedSet.load("nul.npz").classes == ["a", r"a\x00", "\0b"]


@pytest.mark.parametrize("encoding", ["ascii", "cp1252"])
def test_output_under_a_code_page_is_printed(encoding, run, monkeypatch):
    def printed(command):
        streams = [io.TextIOWrapper(io.BytesIO(), encoding, write_through=True) for _ in range(2)]
        with monkeypatch.context() as redirected:
            redirected.setattr(sys, "stdout", streams[0])
            redirected.setattr(sys, "stderr", streams[1])
            return main(shlex.split(command)), *(each.buffer.getvalue().decode(encoding, "replace") for each in streams)

    Path("toy.npz").rename("猫.npz")
    shiftplug.provide("random", toy_test(), ipc=1).save("猫")
    status, out, _ = printed(f"{EVALUATE} --data 猫.npz --seeds 2 --json r.json")
    assert (status, r"\u732b" in out, "-----" in out, r"\u25" in out) == (0, True, True, False)
    for flag in ("json", "csv", "markdown", "latex"):
        status, out, _ = printed(f"report r.json --{flag} -")
        assert (status, r"\u732b" in out) == (0, True)
    status, _, err = printed("score 猫 --data 猫.npz --epochs 1 --arch mlp")
    assert (status, r"Scoring \u732b" in err, r"\u25" in err) == (0, True, False)
    assert printed("report 犬")[2].startswith(r"error: cannot read \u72ac")
    assert [printed(command)[0] for command in ("--help", "condense --help", "plugins")] == [0, 0, 0]
