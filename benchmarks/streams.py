"""Runs methods on a fixed set of streams, in several orders, and prints their errors and worst harms."""

import json
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from pathlib import Path
from statistics import fmean, stdev
from typing import Annotated, Any
from urllib.parse import quote

import numpy as np
import torch
from cyclopts import Parameter
from filelock import FileLock, Timeout
from torch import Tensor, nn

import shiftplug
from benchmarks.models import FASHION_TRAINED_ON
from shiftplug.toolkit import seeded

MODELS = Path(__file__).with_name("models.py")
STATELESS = ("source", "grey-world", "auto-contrast", "gamma", "clahe")  # one run serves every seed
TOLERATED_HARM = 1  # points, beyond two standard errors

SIX = "gaussian_noise,impulse_noise,defocus_blur,fog,contrast,jpeg_compression"
EIGHT = "gaussian_noise,impulse_noise,defocus_blur,motion_blur,brightness,contrast,pixelate,jpeg_compression"
FIRST_SEVEN = "gamma,colour_cast,speckle,lost_pixels,banding,oversharpen,fixed_pattern"
LAST_SEVEN = "low_light,gaussian_blur,interference,dead_lines,dither,vignette,overexposure"
CAMVID_CLASSES = [3, 4, 1, 1, 7, 2, 6, 6, 5, 5, 0, 9, 10, 8, 8, 8, 8, 10, 10]  # for each class of Cityscapes


@dataclass(frozen=True)
class Stream:
    model: str  # as `load_model` below names it
    data: str  # in $D
    batch_size: int
    clean: str  # training images, for the option calibrate
    tuning: str | None = None  # what --tuning reads in place of `data`; a real shift has no other images
    split: str | None = None
    domains: str | None = None  # those to take, in order, without their numbers
    corrupt: str | None = None
    severity: int | None = None
    limit: int | None = None
    protocol: str = "continual"
    keep_classes: str | None = None
    scene_frames: int = 1
    calibrate: bool = False
    amp: bool = False  # it is evaluated under bfloat16 autocast
    held_out: bool = False  # no default may be chosen on it


REFERENCE = Stream("resnet20", "stream", 100, "cifar10", "tuning", domains=EIGHT)
CLEAN = Stream("resnet20", "cifar10", 100, "cifar10", "cifar10", limit=4000)
FASHION = Stream("fashion_net", "FashionMNIST", 100, "FashionMNIST", "FashionMNIST", corrupt="all", limit=2000)
WOOF = Stream("resnet18", "imagewoof/val", 64, "imagewoof/train", "imagewoof/train", corrupt=SIX, severity=3, limit=128)
PHOTOS = Stream("resnet18", "photos", 64, "spare", corrupt="gaussian_noise,elastic_transform", limit=256, held_out=True)
VIT = Stream("vit", "photos", 64, "spare-222", corrupt="all", limit=128, amp=True, held_out=True)
STREET = Stream("espnet", "camvid/day", 1, "camvid/train/images", "camvid/train", limit=57)
COCO = Stream("detr", "coco", 1, "spare", held_out=True)
STREAMS = {
    "reference": REFERENCE,
    "mixed": replace(REFERENCE, protocol="mixed"),
    "correlated": replace(REFERENCE, protocol="correlated"),
    "reset": replace(REFERENCE, protocol="reset"),
    "recurring": replace(REFERENCE, protocol="recurring"),
    "gradual": replace(CLEAN, protocol="gradual", corrupt=EIGHT, limit=200, held_out=True),
    "two-classes": replace(REFERENCE, batch_size=50, keep_classes="3,8", held_out=True),
    "clean": CLEAN,
    "video": Stream(
        "resnet20", "video", 8, "cifar10", "tuning-video",
        domains="clean,noise,contrast,impulses,clean_again", scene_frames=24,
    ),
    "other-first": replace(REFERENCE, data="other", tuning="tuning-other", domains=FIRST_SEVEN),
    "other-last": replace(REFERENCE, data="other", domains=LAST_SEVEN, held_out=True),
    "later": replace(REFERENCE, data="later", domains=None, limit=1000, held_out=True),
    "fashion": FASHION,
    "fashion-runs": replace(FASHION, protocol="correlated", corrupt=EIGHT.replace("brightness", "snow"), held_out=True),
    "imagewoof-clean": replace(WOOF, corrupt=None, severity=None, limit=256),
    "imagewoof": WOOF,
    "photos": PHOTOS,
    "vit": VIT,
    "vit-base": replace(
        VIT, model="vit-base", batch_size=32, corrupt="gaussian_noise,defocus_blur", limit=64
    ),
    "cells-a": Stream("cells_a", "cells/2_lab_b", 50, "cells/1_lab_a"),
    "cells-b": Stream("cells_b", "cells/1_lab_a", 50, "cells/2_lab_b", held_out=True),
    "office31": Stream("office31", "office31/2_webcam", 50, "office31/1_amazon"),
    "office": Stream("office", "office/2_webcam", 50, "office/1_caltech", held_out=True),
    "pacs-art": Stream("pacs", "pacs/2_art", 50, "pacs/1_photo"),
    "pacs-sketch": Stream("pacs", "pacs/3_sketch", 50, "pacs/1_photo", held_out=True),
    "darkness": Stream("resnet18-160", "lol", 50, "spare"),
    "camvid-day": STREET,
    "camvid-dusk": replace(STREET, data="camvid/dusk", limit=None, held_out=True),
    "camvid": replace(STREET, corrupt=SIX, severity=3),
    "int8": replace(REFERENCE, model="int8"),
    "int8-clean": replace(CLEAN, model="int8", limit=3000),
    "resnet50": replace(WOOF, model="resnet50", batch_size=32, calibrate=True),
    "coco-clean": COCO,
    "coco": replace(COCO, corrupt="gaussian_noise,defocus_blur,fog", severity=3),
}  # fmt: skip
GROUPS = {
    "all": list(STREAMS),
    "tuned": [name for name, stream in STREAMS.items() if not stream.held_out],
    "held-out": [name for name, stream in STREAMS.items() if stream.held_out],
    "real": ["cells-a", "cells-b", "office31", "office", "pacs-art", "pacs-sketch"],
}
METRICS = {"espnet": "mIoU", "detr": "mAP"}  # the other models are classifiers


@lru_cache(maxsize=1)
def load_model(root: Path, name: str) -> nn.Module:
    imagenet = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
    weights, resnet18 = root / "weights", "timm:resnet18.a1_in1k"
    espnet = root / "EdgeNets/model/segmentation/model_zoo/espnetv2/espnetv2_s_1.0_city_512x256.pth"
    models: dict[str, tuple[str | Path, dict[str, Any]]] = {
        "resnet20": (f"{MODELS}:ResNet20", {"checkpoint": weights / "cifar10_resnet20.th", **imagenet}),
        "fashion_net": (f"{MODELS}:fashion_net", {"checkpoint": weights / "fashion_net.safetensors"}),
        "resnet18": (resnet18, {}),
        "resnet18-160": (resnet18, {"size": 160}),
        "vit": ("timm:vit_tiny_patch16_224.augreg_in21k_ft_in1k", {}),
        "vit-base": ("timm:vit_base_patch16_224.augreg2_in21k_ft_in1k", {}),
        "espnet": (f"{MODELS}:espnet", {"checkpoint": espnet, "size": (352, 480), **imagenet}),
        "int8": (weights / "int8.onnx", {}),
        "resnet50": (weights / "resnet50.onnx", {}),
        "detr": ("hf:facebook/detr-resnet-50", {}),
    }
    linear_probe = resnet18, {"checkpoint": weights / f"{name}.safetensors", "size": 160}
    spec, options = models.get(name, linear_probe)
    return shiftplug.load_model(spec, **options)


def darkness(root: Path, model: Any, limit: int | None) -> tuple[Tensor, Tensor]:
    """The dark shots. Each one's label is the model's prediction on the bright shot of its scene."""
    files = (sorted((root / "lol" / side).iterdir())[:limit] for side in ("low", "high"))
    dark, bright = (torch.stack([model.preprocess(file) for file in side]) for side in files)
    with torch.no_grad():
        return dark, torch.cat([model(batch).argmax(1) for batch in bright.split(50)])


def labelled_images(data: Any, model: Any, stream: Stream) -> tuple[Tensor, Tensor]:
    """The images that `evaluate` takes with seed 0, and labels that number the model's outputs."""
    with seeded(0, 0):
        rows = data.order()
    if (stream.data, stream.split) == ("FashionMNIST", "train"):
        rows = rows[FASHION_TRAINED_ON:]
    rows = rows[: stream.limit]
    images, labels = data.for_model(model.preprocessing).batch(rows), data.labels[rows]
    if model.class_ids and data.classes[0] in model.class_ids:
        labels = torch.tensor([model.class_ids.index(name) for name in data.classes])[labels]
    return images, labels


@lru_cache(maxsize=1)
def load_domains(root: Path, stream: Stream) -> dict[str, Any]:
    """For a classifier, images and labels. Corrupted ones are kept in $D/corrupted, which may be deleted."""
    model, shift = load_model(root, stream.model), {"corrupt": stream.corrupt, "severity": stream.severity}
    source = "fashion-mnist" if stream.data == "FashionMNIST" else root / stream.data
    if stream.model in METRICS:
        return shiftplug.load_domains(source, **shift)
    if stream.data == "lol":
        return {"dark": darkness(root, model, stream.limit)}
    if stream.protocol == "gradual":  # it needs every severity
        return shiftplug.load_domains(
            labelled_images(shiftplug.load_data(source, split="test"), model, stream), **shift
        )

    found = shiftplug.load_domains(source, root=root, split=stream.split, **shift)
    found = {name.lstrip("0123456789_"): data for name, data in found.items()}
    if not stream.corrupt:
        names = stream.domains.split(",") if stream.domains else found
        return {name: labelled_images(found[name], model, stream) for name in names}
    domains = {}
    (root / "corrupted").mkdir(exist_ok=True)
    for name, data in found.items():
        key = f"{stream.model}-{stream.data}-{stream.split}-{name}-{stream.severity}-{stream.limit}"
        file = root / "corrupted" / f"{key.replace('/', '-')}.pt"
        with FileLock(file.with_suffix(".lock")):
            if not file.exists():
                images, labels = labelled_images(data, model, stream)
                torch.save(((255 * images).round().byte(), labels), file.with_suffix(".part"))
                file.with_suffix(".part").replace(file)
        domains[name] = torch.load(file)
    return domains


def evaluate_classifier(method: nn.Module, domains: dict[str, Any], stream: Stream, seed: int) -> dict[str, Any]:
    """Each domain's error, and the errors of its images or scenes, in an order that no seed changes."""
    scenes = {}  # of each row
    if (frames := stream.scene_frames) > 1:
        domains = dict(domains)
        for index, (name, (images, labels)) in enumerate(domains.items()):
            count, random = len(labels) // frames, np.random.default_rng([seed, index])
            scenes[name] = (random.permutation(count) if seed else np.arange(count)).repeat(frames)
            rows = frames * scenes[name] + np.tile(np.arange(frames), count)
            domains[name] = images[rows], labels[rows]
    with tempfile.TemporaryDirectory() as folder:
        report = shiftplug.evaluate(
            method,
            domains,
            protocol="video" if scenes else stream.protocol,
            rounds=2 if stream.protocol == "recurring" else None,
            shuffle=seed > 0 and not scenes,
            batch_size=stream.batch_size,
            keep_classes=stream.keep_classes,
            predictions=Path(folder, "predictions.npz"),
            seed=seed,
        )
        saved = dict(np.load(Path(folder, "predictions.npz")))
    samples, wrong = {}, saved["predictions"] != saved["labels"]
    for index, name in enumerate(domains):
        rows = saved["row"][own := saved["domain"] == index]
        _, unit = np.unique(scenes[name][rows] if scenes else rows, return_inverse=True)
        samples[name] = (100 * np.bincount(unit, wrong[own]) / np.bincount(unit)).round().astype(int).tolist()
    return {"errors": report.errors, "samples": samples, "passes": [report.forward_passes, report.backward_passes]}


def evaluate_frames(method: nn.Module, domains: dict[str, Any], stream: Stream, seed: int) -> dict[str, Any]:
    """Errors are 100 less the mIoU or mAP, and samples are the jackknife's pseudo-values of ten blocks of frames."""
    street = {"class_map": CAMVID_CLASSES, "shuffle_domains": seed > 0}
    settings = street if stream.model == "espnet" else {"shuffle": seed > 0}
    report = shiftplug.evaluate(method, domains, limit=stream.limit, seed=seed, **settings)
    return {"errors": report.errors, "samples": report.block_errors}


@dataclass(frozen=True)
class Run:
    root: Path
    stream: Stream
    method: str
    options: dict[str, Any]
    seed: int
    file: Path

    def finish(self, wait: bool) -> None:
        """Unless it is done, or another process is on it."""
        self.file.parent.mkdir(parents=True, exist_ok=True)
        with suppress(Timeout), FileLock(self.file.with_suffix(".lock"), timeout=-1 if wait else 0):
            if not self.file.exists():
                self.file.with_suffix(".part").write_text(json.dumps(self.measure(), separators=(",", ":")))
                self.file.with_suffix(".part").replace(self.file)
                print(f"finished {self.file.parent.name}, {self.file.stem}", file=sys.stderr, flush=True)

    def measure(self) -> dict[str, Any]:
        stream, options = self.stream, dict(self.options)
        model, domains = load_model(self.root, stream.model), load_domains(self.root, stream)
        if self.method in ("dpcore", "foa") or (stream.calibrate and self.method == "vdp-plus"):
            options.setdefault("calibrate", self.root / stream.clean)
        method, clock = shiftplug.adapt(self.method, model, seed=self.seed, **options), []
        method.register_forward_pre_hook(lambda *_: clock.append(-time.process_time()))
        method.register_forward_hook(lambda *_: clock.append(time.process_time()))
        evaluate = evaluate_frames if stream.model in METRICS else evaluate_classifier
        with torch.autocast("cpu", torch.bfloat16, enabled=stream.amp):
            return evaluate(method, domains, stream, self.seed) | {"cpu_seconds": sum(clock)}

    def result(self) -> dict[str, Any]:
        return json.loads(self.file.read_text())


def worst_harm(results: list[dict[str, Any]], sources: list[dict[str, Any]]) -> str:
    """The largest rise in a domain's error on any seed. One that is beyond sampling error comes first."""
    harms = []
    for result, source in zip(results, sources, strict=True):
        for domain, error in result["errors"].items():
            paired = np.subtract(result["samples"][domain], source["samples"][domain]).tolist()
            standard_error = stdev(paired) / len(paired) ** 0.5 if len(paired) > 1 else float("nan")
            harm = error - source["errors"][domain]
            harms.append((harm - 2 * standard_error > TOLERATED_HARM, harm, standard_error, domain))
    is_clear, harm, standard_error, domain = max(harms)
    where = f" ({domain})" if harm > 0 and len(sources[0]["errors"]) > 1 else ""
    return f"{harm:+.1f} ± {standard_error:.1f}{' **!**' * is_clear}{where}"


def table_row(stream: Stream, runs: list[Run], source_runs: list[Run], by_domain: bool) -> list[str]:
    results, sources = [run.result() for run in runs], [run.result() for run in source_runs]

    def shown(errors: Any) -> float:
        return 100 - fmean(errors) if stream.model in METRICS else fmean(errors)

    means = [shown(result["errors"].values()) for result in results]
    seconds, source_seconds = (fmean(each["cpu_seconds"] for each in own) for own in (results, sources))
    cells = [f"{fmean(means):.1f}", f"{min(means):.1f} to {max(means):.1f}" if len(set(means)) > 1 else ""]
    if runs[0].method == "source":
        cells += ["", f"{seconds:.1f} s"]
    else:
        cells += [worst_harm(results, sources), f"{seconds / source_seconds:.2f}"]
    if by_domain:
        figures = {name: shown(result["errors"][name] for result in results) for name in sources[0]["errors"]}
        cells.append(", ".join(f"{name} {figure:.1f}" for name, figure in figures.items()))
    return cells


@Parameter(name="*")
@dataclass(frozen=True)
class Choice:
    """Which streams to run, and how."""

    root: Annotated[Path, Parameter(help="The folder of data; docs/results/data-sets.md says how to make it")]
    streams: Annotated[str, Parameter(help=f"Among {', '.join([*GROUPS, *STREAMS])}")] = ""
    seeds: str = "0,1,2"
    calibrate: Annotated[bool, Parameter(help="Give the method clean images on every stream")] = False
    tuning: Annotated[bool, Parameter(help="Use training images, where the stream has them")] = False
    limit: Annotated[int | None, Parameter(help="The most images in a domain")] = None
    out: Annotated[Path, Parameter(help="Keeps each run, so the command resumes")] = Path("stream-results")

    @property
    def seed_list(self) -> list[int]:
        return [int(seed) for seed in self.seeds.split(",")]

    def names(self, default: str) -> list[str]:
        asked = (self.streams or default).split(",")
        names = list(dict.fromkeys(name for each in asked for name in GROUPS.get(each, [each])))
        for name in names:
            if name not in STREAMS:
                raise shiftplug.ShiftplugError(f"there is no stream {name!r}; --help lists them")
            if self.tuning and STREAMS[name].held_out:
                raise shiftplug.ShiftplugError(f"{name} is held out of tuning")
        return names

    def stream(self, name: str) -> tuple[Stream, str]:
        """The stream as it is run, and the folder of its runs."""
        stream = STREAMS[name]
        if self.tuning and stream.tuning:
            split = "train" if stream.tuning == stream.data else None
            stream, name = replace(stream, data=stream.tuning, split=split), f"{name}-tuning"
        if self.limit:
            stream, name = replace(stream, limit=min(self.limit, stream.limit or self.limit)), f"{name}-{self.limit}"
        return replace(stream, calibrate=stream.calibrate or self.calibrate), name


def plan(args: Choice, name: str, methods: str, given: Sequence[str], label: str) -> dict[str, list[Run]]:
    """The runs on one stream, by the title of their method: one for each seed."""
    (stream, name), options = args.stream(name), {}
    for key, _, text in (option.partition("=") for option in given):
        options[key] = text
        with suppress(ValueError):
            options[key] = json.loads(text)
    runs = {}
    for method in dict.fromkeys(["source", *methods.split(",")]):
        title, own, seeds = method, {}, args.seed_list
        if method not in STATELESS:
            words = [method, *sorted(given), "calibrated" * args.calibrate, label]
            title, own = " ".join(filter(None, words)), options
        elif stream.model != "detr":  # whose blocks of frames follow the order
            seeds = [0] * len(seeds)
        files = [args.out / name / f"{quote(title, safe=' =')} seed {seed}.json" for seed in seeds]
        runs[title] = [Run(args.root, stream, method, own, *each) for each in zip(seeds, files, strict=True)]
    return runs


def main(
    args: Choice,
    *,
    methods: str = "source,vdp-plus",
    option: Annotated[tuple[str, ...], Parameter(alias="-o", help="KEY=VALUE, for the methods that adapt")] = (),
    label: Annotated[str, Parameter(help="Tells this code's results from those of other code")] = "",
    domains: Annotated[bool, Parameter(help="Print each domain's figure too")] = False,
) -> None:
    """Errors and worst harms on the fixed streams. After a change of code, give a new --label."""
    plans = {name: plan(args, name, methods, option, label) for name in args.names("tuned" if args.tuning else "all")}
    sys.path.append(str(args.root / "EdgeNets"))
    for wait, runs in product((False, True), plans.values()):
        for run in (run for own in runs.values() for run in own):
            run.finish(wait)

    print("| Stream | Method | Error (%) | Range | Worst harm | CPU time |" + " Domains |" * domains)
    print("|---|---|--:|--:|--:|--:|" + "---|" * domains)
    for name, runs in plans.items():
        stream = STREAMS[name]
        heading = name + "*" * stream.held_out + (f" ({METRICS[stream.model]})" if stream.model in METRICS else "")
        for title, own in runs.items():
            print("|", " | ".join([heading, f"`{title}`", *table_row(stream, own, runs["source"], domains)]), "|")
    print(f"\nSeeds {args.seeds}. *: held out of tuning. Higher is better for mIoU and mAP.")
    print(f"Harm has its paired standard error; **!** is over {TOLERATED_HARM} point beyond two of them.")
    print("CPU time is a multiple of that of `source`.")
