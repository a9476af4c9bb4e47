"""The manual's code runs, shortened, on tiny files of the names that it uses. Its links lead somewhere.

The snippets of hosts.md and plugins.md are run by those subjects' own tests, and the walkthroughs by theirs.
"""

import functools
import json
import re
import runpy
import shlex
import struct
from pathlib import Path
from types import SimpleNamespace

import pytest
import timm
import torch

import dense_nets
import shiftplug
from annotated import save
from benchmarks.__main__ import COMMANDS
from shiftplug._core.plugins.options import list_options
from shiftplug._core.plugins.registry import registry
from shiftplug.cli._app import app
from shiftplug.toolkit import FILTERS
from support import PAGES, ROOT, Net, batches, scenes, toy_data, toy_test, write_folder

SHORTLY = {
    "evaluate": "--limit 4 --size 32 --seeds 1",
    "benchmark": "--limit 4 --size 32 --seeds 1 --method source --corruptions fog",
    "predict": "--limit 4 --size 32",
    "condense": "--ipc 1 -o iterations=1",
    "score": "--epochs 1 --networks 1 --limit 4",
    "compare": "--ipc 1 --size 32 --draws 1 --seeds 1 --limit 4 --provider herding",
}

pytestmark = pytest.mark.filterwarnings("ignore")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def commands(page):
    """The arguments of each call of the command."""
    text = "".join(blocks(page, "sh")).replace("\\\n", "").replace("$M", "--model M").replace("$p", "random")
    return [shlex.split(line, comments=True) for line in re.findall(r"(?:^|do |-m )shiftplug ([^;\n]*)", text, re.M)]


@pytest.fixture
def _files(run, cache, monkeypatch):
    wnids = ["n01440764", "n01443537", "n01484850"]
    for folder in ("photos/train", "photos/val", "val", "drift/day1", "drift/day2", "clean", "frames"):
        images = toy_test if folder == "photos/val" else toy_data
        write_folder(Path(folder), *images(2 + len(folder) // 3, (3, 32, 32)), wnids)
    night = (255 * scenes(60, side=32)[0].clamp(0, 1)).byte(), torch.arange(60) % 3  # `pick` needs distinct ones
    write_folder(Path("night"), *night, wnids)
    write_folder(Path("to-label"), *(each[:6] for each in night), wnids)
    Path("nets.py").write_text("from support import Net as build, Net as resnet20")
    for name in ("best.pt", "resnet20.pt"):
        torch.save(Net().state_dict(), name)
    (raw := cache / "MNIST/raw").mkdir(parents=True)
    monkeypatch.setattr("shiftplug._condensation.training.MIN_STEPS", 2)
    for prefix, (images, labels) in (("train", toy_data(3, (28, 28))), ("t10k", toy_test(2, (28, 28)))):
        for kind, values in (("images-idx3", images), ("labels-idx1", labels.byte())):
            header = struct.pack(f">{values.ndim + 1}I", 0x800 + values.ndim, *values.shape)
            (raw / f"{prefix}-{kind}-ubyte").write_bytes(header + values.numpy().tobytes())
    for name in ("dc-0", "dc-1", "random"):
        shiftplug.provide("random", shiftplug.load_data("mnist"), ipc=1).save(f"{name}.safetensors")
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained=False, **rest: create("resnet10t", **rest))


@pytest.mark.usefixtures("_files")
@pytest.mark.parametrize(
    "page",
    [
        "evaluate.md",
        "benchmark.md",
        "condense.md",
        "score.md",
        "compare.md",
        "dc-fast.md",
        "dc-plus.md",
        "dc-pretrained.md",
    ],
)
def test_the_commands_run(page, run):
    runnable = [words for words in commands(page) if "cifar10-c" not in words]  # that is a download
    assert runnable
    for words in runnable:
        line = shlex.join(words).replace("cifar10", "mnist").replace("--corrupt all", "--corrupt fog")
        shortly = SHORTLY.get(words[0], "")
        if words[0] == "score" and "--backbone" in words:
            shortly = "--size 32 --limit 4"
        if "labels=8,32" in words:
            shortly = "--size 32 --seeds 1"
        if "dc-pretrained" in words:
            shortly += " -o backbone_size=32 -o view_images=1"
        shortly += " --steps 1" * ("fine-tune" in words)
        status, _, errors = run(f"{re.sub(r'-o iterations=[0-9]+', '', line)} {shortly}")
        assert status == 0, (line, errors)


def test_the_page_on_masks_and_boxes_runs(run):
    page, (frames, masks) = "segmentation-detection.md", dense_nets.scenes(2)
    for number, (frame, mask) in enumerate(zip(frames, masks, strict=True)):
        save(f"street/images/{number}.png", (255 * frame).byte().permute(1, 2, 0).numpy())
        save(f"street/masks/{number}.png", mask.byte().numpy())
    Path("nets.py").write_text("from dense_nets import detector, segmenter")
    for words in commands(page):
        status, _, errors = run(shlex.join(words))
        assert status == 0, (words, errors)
    assert Path("masks.png").is_file()
    assert len(list(Path("masks").glob("*.png"))) == 2
    assert len(json.loads(Path("boxes.json").read_text())) == 4

    scope = {"shiftplug": shiftplug, "frame": frames[0]}
    scope |= {"segmenter": dense_nets.segmenter(), "detector": dense_nets.detector()}
    exec(*blocks(page, "python"), scope)
    assert (scope["mask"][0] == masks[0]).float().mean() > 0.95
    assert scope["found"]["labels"].tolist() == [1, 2]


@pytest.fixture
def python_of(_files, monkeypatch):
    """Runs a page's Python, shortened, and gives the names that it leaves."""

    def shortly(name, **settled):
        real = getattr(shiftplug, name)

        def shortened(*given, **more):
            on_backbone = name == "score" and "backbone" in more
            return real(*given, **more | ({"size": 32} if on_backbone else settled))

        monkeypatch.setattr(shiftplug, name, shortened, raising=False)

    shortly("provide", ipc=1, iterations=1)
    shortly("score", epochs=1)
    shortly("compare", ipc=1, size=32, draws=1, provider="herding", options={})
    shortly("evaluate", limit=2)
    monkeypatch.setattr(shiftplug, "load_model", functools.partial(shiftplug.load_model, size=32))
    vit = Net()
    vit[1], vit[7] = torch.nn.GroupNorm(1, 8), torch.nn.LayerNorm(8)
    scope = {"shiftplug": shiftplug, "model": Net(), "vit": vit, "images": batches(1, 32)[0], "train": toy_data()}
    scope["labels"] = torch.arange(32) % 3
    scope["test_images"] = toy_data()[0] / 255
    shiftplug.provide("dc-fast", toy_data()).save("small.safetensors")

    def run(page):
        for code in blocks(page, "python"):
            exec(code, scope)
        return SimpleNamespace(**scope)

    return run


def test_the_python_page_evaluates_resumes_and_scores(python_of, capsys):
    left, printed = python_of("python.md"), capsys.readouterr().out
    assert len(left.report.errors) == left.method.batches == 15  # a batch of each corruption, saved and loaded
    assert (len(left.result.accuracies), left.result.provenance["set"]["data"]["source"]) == (3, "mnist")
    assert all(f"{figure:.1f}" in printed for figure in (left.report.mean_error, left.result.accuracy))


def test_the_dc_plus_page_trains_a_network_in_its_own_loop(python_of, monkeypatch):
    monkeypatch.setattr(shiftplug, "Training", functools.partial(shiftplug.Training, epochs=2))
    left = python_of("dc-plus.md")
    assert (left.schedule.last_epoch, left.logits.shape) == (2, (18, 3))


def test_the_compare_page_prints_its_verdict(python_of, capsys):
    assert python_of("compare.md").found.verdict in capsys.readouterr().out
    assert Path("comparison.png").exists()


def test_the_vdp_plus_page_describes_its_first_domain(python_of, capsys):
    assert python_of("vdp-plus.md").method.provenance["options"]["calibrate"] == "clean/"
    assert capsys.readouterr().out.startswith("domain 1; ")


def test_the_few_labels_page_prints_the_gain(python_of, capsys):
    left = python_of("few-labels.md")
    assert capsys.readouterr().out.startswith(f"{len(left.rows)} labels ")


def test_the_condensation_page_shards_in_one_process_too(python_of):
    left = python_of("condense.md")
    assert (left.rank, left.small.provenance["processes"], left.small.labels.tolist()) == (0, 1, [0, 1, 2])


@pytest.mark.parametrize("words", commands("adaptation.md") + commands("condensation.md"), ids=" ".join)
def test_the_commands_behind_the_results_have_real_flags(words):
    flags = {flag for argument in app[words[0]].assemble_argument_collection() for flag in argument.names}
    assert {word for word in words if word.startswith("-")} <= flags


def test_the_generated_parts_are_current():
    filled = runpy.run_path(str(ROOT / "docs/_site/generate.py"))["filled"]
    stale = [page for page, path in PAGES.items() if filled(text := path.read_text("utf-8")) != text]
    assert not stale, "run python docs/_site/generate.py"


@pytest.mark.usefixtures("_files")
def test_the_config_file_runs(run):
    Path("run.toml").write_text(*blocks("commands.md", "toml"))
    status, out, errors = run("evaluate --config run.toml --limit 4")
    assert (status, "lr=0.01" in out) == (0, True), errors


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], anchor


def test_each_script_that_the_results_name_is_there():
    text = "".join(PAGES[page].read_text() for page in ("data-sets.md", "adaptation.md", "condensation.md"))
    scripts = {path.name for folder in ("benchmarks", "examples") for path in (ROOT / folder).glob("*.py")}
    assert {"models.py"} <= set(re.findall(r"\w+\.py\b", text)) <= scripts
    named = {name for path in PAGES.values() for name in re.findall(r"-m benchmarks ([a-z][\w-]*)", path.read_text())}
    assert named == {name for commands in COMMANDS.values() for name in commands}
    assert not [page for page, path in PAGES.items() if "../shared" in path.read_text()]


@pytest.mark.parametrize("entry", registry().entries, ids=lambda entry: entry.name)
def test_each_method_and_provider_has_a_page_with_its_options(entry):
    if (page := "filters.md" if entry.name in FILTERS else f"{entry.name}.md") not in PAGES:
        assert (entry.kind, f"| `{entry.name}` |" in PAGES["real-images.md"].read_text()) == ("provider", True)
    else:
        text = PAGES["dc.md" if page == "dsa.md" else page].read_text()
        assert [name for name in list_options(entry.options) if not re.search(f"`{name}[`=]", text)] == []
