"""`--config FILE`, and how flags are read."""

import json
from pathlib import Path

import pytest

from shiftplug.cli._app import app

TOML = """
method = ["source", "tent"]
model = "support:Net"
data = "toy.npz"
mean = [0.1, 0.2, 0.3]
std = 0.5
batch_size = 6
shuffle = true
json = "-"

[option]
tent.lr = [1e-3, 1e-2]
"""
YAML = """
method: source,tent
model: support:Net
data: toy.npz
mean: [0.1, 0.2, 0.3]
std: 0.5
batch-size: 6
shuffle: true
limit:
json: "-"
option: [tent.lr=1e-3, tent.lr=1e-2]
"""
FLAGS = "--method source,tent --model support:Net --data toy.npz --mean 0.1,0.2,0.3 --std 0.5 --batch-size 6 --shuffle"

pytestmark = pytest.mark.usefixtures("here")


def parsed(line):
    return app.parse_args(line)[1].arguments


@pytest.mark.parametrize(("name", "text"), [("run.toml", TOML), ("run.yaml", YAML)], ids=["toml", "yaml"])
def test_a_file_gives_what_its_flags_give(name, text, run):
    def runs(command):
        status, out, err = run(f"evaluate {command}")
        assert status == 0, err
        return [(each["provenance"]["options"], each["provenance"]["protocol"]) for each in json.loads(out)["evaluate"]]

    Path(name).write_text(text)
    assert runs(f"--config {name}") == runs(f"{FLAGS} -o tent.lr=1e-3,1e-2 --json -")
    assert parsed(f"evaluate --config {name}")["model"] == parsed(f"evaluate {FLAGS}")["model"]


def test_flags_override_the_file_and_options_do_so_key_by_key():
    Path("run.toml").write_text(f"{TOML}steps = 2\nema = 0.5")
    given = parsed("evaluate --method vdp --config run.toml --mean 1 --shuffle=false -o lr=3 -o vdp.ema=0")
    assert (given["method"], given["shuffle"], given["batch_size"]) == (("vdp",), False, (6,))
    assert (given["model"].mean, given["model"].std) == ((1,), (0.5,))
    assert sorted(given["option"]) == ["ema=0.5", "lr=3", "steps=2", "vdp.ema=0"]  # a method's own value wins


def test_a_list_repeats_a_flag_and_a_key_may_be_a_commands_name():
    Path("run.yml").write_text("{method: vdp, model: m, data: ['a,b', c], out: '-', report: r.html, option: {x: null}}")
    given = parsed("predict --config run.yml")
    assert (given["data"], given["report"], given["option"]) == (["a,b", "c"], Path("r.html"), ["x=none"])
    assert parsed("predict --config run.yml --data d")["data"] == ["d"]


@pytest.mark.parametrize(("name", "text"), [("run.toml", TOML), ("run.yaml", YAML)], ids=["toml", "yaml"])
def test_a_file_from_a_windows_editor_is_read(name, text):
    Path(name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert parsed(f"evaluate --config {name}")["model"] == parsed(f"evaluate {FLAGS}")["model"]


def test_yaml_keeps_values_as_typed():
    Path("run.yaml").write_text("{seed: 010, corruptions: [01, 1.10, 2024_01], option: [{lr: 1e-3}, ema=0]}")
    given = parsed(f"evaluate {FLAGS} --config run.yaml")
    assert (given["run"].seed, given["stream"].corruptions) == (10, "01,1.10,2024_01")
    assert given["option"] == ["lr=1e-3", "ema=0"]


def test_a_stray_word_is_named(run):
    status, _, err = run(f"evaluate {FLAGS} --method source norm")
    assert (status, err.startswith("error: unexpected argument 'norm'")) == (2, True)


def test_the_last_flag_wins_and_values_are_taken_as_typed():
    given = parsed(f"evaluate {FLAGS} --method vdp --mean -1,2 --ignore none --split none --mask-map -1=ignore")
    assert (given["method"], given["model"].mean, given["stream"].split) == (("vdp",), (-1, 2), "none")
    assert (given["masks"].ignore, given["masks"].mask_map) == ((), "-1=ignore")
    assert app.parse_args("report a --csv - b")[1].args == (Path("a"), Path("b"))
    assert app.parse_args("host tta --repo r -- --cfg x --help")[1].args == ("--cfg", "x", "--help")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("run.toml", "limt = 3", "unknown key 'limt' in run.toml; evaluate takes method, "),
        ("run.toml", "[evaluate]\nlimit = 3", "unknown key 'evaluate'"),
        ("run.toml", "config = 'other.toml'", "unknown key 'config'"),
        ("run.toml", "limit = 2.5", "limit in run.toml takes a whole number"),
        ("run.toml", "overwrite = 'maybe'", "maybe"),
        ("run.toml", "[limit]\nmost = 3", "not a table"),
        ("run.toml", "csv = true", "csv in run.toml takes one path"),
        ("run.toml", "batch-size = 1\nbatch_size = 2", "gives batch-size twice"),
        ("~no-such-user/run.toml", None, "cannot read ~no-such-user"),
        ("run.toml", "option.rate = 1", "unknown option 'rate'"),
        ("run.toml", "csv = 'run.toml'\noverwrite = true", "already an input"),
        ("run.toml", "limit = ", "cannot read run.toml"),
        ("run.yaml", "limit: [", "cannot read run.yaml"),
        ("run.yaml", "- limit", "a value for each key"),
        ("run.yaml", "limit: !!python/object/apply:int [3]", "cannot read run.yaml"),
        ("run.json", "{}", "must end in .toml"),
        ("missing.toml", None, "cannot read missing.toml"),
    ],
)
def test_a_bad_file_is_one_line(name, text, cause, run):
    if text is not None:
        Path(name).write_text(text)
    status, out, err = run(f"evaluate {FLAGS} --config {name}")
    assert (status > 0, out, err.count("\n"), err.startswith("error: ")) == (True, "", 1, True)
    assert cause in err
