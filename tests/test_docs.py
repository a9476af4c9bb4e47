"""The manual's code runs, shortened, on tiny files of the names that it uses. Its links lead somewhere.

The snippets of hosts.md and plugins.md are run by those subjects' own tests.
"""

import functools
import json
import re
import shlex
import shutil
import struct
from pathlib import Path
from types import SimpleNamespace

import pytest
import timm
import torch
import typer

import dense_nets
import shiftplug
from annotated import save
from shiftplug.cli._app import app
from support import ROOT, Net, batches, drifting, scenes, toy_data, write_folder
from videos import write_video

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
SHORTLY = {
    "evaluate": "--limit 4 --size 32",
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
        write_folder(Path(folder), *toy_data(2 + len(folder) // 3, (3, 32, 32)), wnids)
    Path("nets.py").write_text("from support import Net as build, Net as resnet20")
    for name in ("best.pt", "resnet20.pt"):
        torch.save(Net().state_dict(), name)
    (raw := cache / "MNIST/raw").mkdir(parents=True)
    for prefix, count in (("train", 3), ("t10k", 2)):
        images, labels = toy_data(count, (28, 28))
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
        "README.md",
        "cli.md",
        "benchmark.md",
        "ranking.md",
        "dc-fast.md",
        "dc-plus.md",
        "dc-pretrained.md",
        "scoring.md",
        "compare.md",
        "condensation.md",
    ],
)
def test_the_commands_run(page, run):
    # RobustBench's weights and the official corruptions are downloads. The walkthrough's test runs `freeze`.
    runnable = [words for words in commands(page) if "cifar10-c" not in words and words[0] != "freeze"]
    assert runnable
    for words in runnable:
        line = shlex.join(words).replace("cifar10", "mnist").replace("--corrupt all", "--corrupt fog")
        shortly = SHORTLY.get(words[0], "")
        if words[0] == "score" and "--backbone" in words:
            shortly = "--size 32 --limit 4"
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
    scope["frames"] = sorted(Path("val").rglob("*.png"))[:2]
    scope["test_images"] = toy_data()[0] / 255
    shiftplug.provide("dc-fast", toy_data()).save("small.safetensors")

    def run(page):
        for code in blocks(page, "python"):
            exec(code, scope)
        return SimpleNamespace(**scope)

    return run


def test_the_readme_adapts_on_each_frame_and_normalises_a_set(python_of):
    left = python_of("README.md")
    assert (left.method.batches, left.logits.shape) == (2, (1, 1000))
    mean, std = torch.tensor([left.small.mean, left.small.std]).view(2, 3, 1, 1)
    torch.testing.assert_close(left.images * std + mean, left.small.images)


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


def test_the_walkthrough_goes_from_a_video_to_a_served_model(run):
    model, (images, labels) = drifting(1)[0], scenes(120)
    torch.onnx.export(model, (images[:2],), "model.onnx", dynamic_shapes=({0: torch.export.Dim("n")},), verbose=False)
    spoilt = torch.where(torch.rand_like(images) < 0.1, 0, images)
    write_video("camera.mp4", torch.cat([images[:40], spoilt]), "libx264rgb", "rgb24")
    write_folder(Path("labelled"), (255 * spoilt).round().byte(), labels, "012345")
    predict, *rest = map(shlex.join, commands("deploy.md"))
    assert [run(line)[0] for line in (f"{predict} -o without=denoise", *rest)] == [0, 0, 0]  # it is slow to export

    served = []
    for file in sorted(Path("labelled").rglob("*.png"))[::4]:
        shutil.copy(file, "frame.png")
        exec(*blocks("deploy.md", "python"), left := {"print": lambda label: None})
        served.append(int(left["logits"].argmax()) == int(file.parent.name))
    assert sum(served) / len(served) > float((model(spoilt).argmax(1) == labels).float().mean()) + 0.3


def test_the_condensation_page_shards_in_one_process_too(python_of):
    left = python_of("condensation.md")
    assert (left.rank, left.small.provenance["processes"], left.small.labels.tolist()) == (0, 1, [0, 1, 2])


@pytest.mark.parametrize("words", [words for words in commands("results.md") if "..." not in words], ids=" ".join)
def test_the_commands_behind_the_results_have_real_flags(words):
    command = typer.main.get_command(app).commands[words[0]]
    flags = {flag for parameter in command.params for flag in parameter.opts}
    assert {word for word in words if word.startswith("-")} <= flags


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], anchor
