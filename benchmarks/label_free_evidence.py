"""How well each figure that needs no labels predicts what adapting truly gains.

python benchmarks/label_free_evidence.py $D --model SPEC --checkpoint F --mean M --std S

A case is one method on one stream. Margins are chosen on the tuning streams, and judged on the others. It reads
`other/`, which other_shifts.py writes.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from scipy.stats import entropy, spearmanr
from torch import Tensor, nn

import shiftplug
from shiftplug._reports.drift.evidence import Agreement, joint_rise, second_view

METHODS = ("norm", "tent", "vdp-plus")
FRAMES, VIDEO_FRAMES, PHOTOGRAPHS = 256, 384, 96
SCENE = 24  # frames, as in the reference video

Stream = tuple[str, Tensor, Tensor, int]  # its name, images, labels and batch size
Answers = dict[str, np.ndarray]


def read(path: Path) -> tuple[Tensor, Tensor]:
    with np.load(path) as file:
        return torch.from_numpy(file["images"][-2000:]).permute(0, 3, 1, 2) / 255, torch.tensor(file["labels"][-2000:])


def varied(path: Path) -> Stream:
    images, labels = read(path)
    return path.stem, images[:FRAMES], labels[:FRAMES], 32


def few_classes(path: Path, first: int) -> Stream:
    images, labels = read(path)
    kept = (labels == first) | (labels == (first + 3) % 10)
    return f"{path.stem}, two classes", images[kept][:FRAMES], labels[kept][:FRAMES], 32


def wobbling(path: Path) -> Stream:
    images, labels = (each[: VIDEO_FRAMES // SCENE] for each in read(path))
    padded = nn.functional.pad(images, (2, 2, 2, 2), mode="reflect")
    corners = np.random.default_rng(0).integers(-1, 2, (len(images), SCENE, 2)).cumsum(1).clip(-2, 2) + 2
    frames = [scene[:, y : y + 32, x : x + 32] for scene, path in zip(padded, corners, strict=True) for y, x in path]
    return f"{path.stem}, video", torch.stack(frames), labels.repeat_interleave(SCENE), 16


def tuning_streams(data: Path) -> Iterator[Stream]:
    paths = [data / "cifar10/train.npz", *sorted(data.glob("other/*.npz"))]
    yield from map(varied, paths[::2])
    yield from (few_classes(path, index) for index, path in enumerate([paths[0], *paths[1::3]]))
    yield from map(wobbling, paths[::4])


def test_streams(data: Path) -> Iterator[Stream]:
    paths = [data / "cifar10/test.npz", *sorted(data.glob("stream/*.npz"))]
    yield from map(varied, paths)
    yield from (few_classes(path, index) for index, path in enumerate([paths[0], *paths[1::2], paths[6]]))
    for path in sorted(data.glob("video/*.npz")):
        images, labels = read(path)
        yield f"{path.stem}, video", images[:VIDEO_FRAMES], labels[:VIDEO_FRAMES], 16


def photographs(data: Path, model: nn.Module) -> Iterator[Stream]:
    files = sorted(data.glob("imagewoof/val/*/*"))
    files = [files[row] for row in np.random.default_rng(0).permutation(len(files))[:PHOTOGRAPHS]]
    images = torch.stack([model.preprocess(file) for file in files])
    labels = torch.tensor([model.class_ids.index(file.parent.name) for file in files])
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(0))
    yield "imagewoof", images, labels, 16
    yield "imagewoof, dark and noisy", (images / 4 + 0.03 * noise).clamp(0, 1), labels, 16


def play(name: str, model: nn.Module, images: Tensor, batch_size: int) -> Answers:
    """As `predict` does it: the second view is answered first, and is not learned from."""
    method, plain, other = shiftplug.adapt(name, model), [], []
    for batch in images.split(batch_size):
        other.append(method.predict(second_view(batch)))
        plain.append(method(batch))
    confidence, labels = torch.cat(plain).softmax(1).max(1)
    return {"label": labels.numpy(), "confidence": confidence.numpy(), "view": torch.cat(other).argmax(1).numpy()}


def measure(streams: Iterator[Stream], model: nn.Module) -> list[dict]:
    cases = []
    for stream, images, labels, batch_size in streams:
        source = play("source", model, images, batch_size)
        for name in METHODS:
            answers = play(name, model, images, batch_size)
            cases.append({"stream": stream, "name": name, "truth": labels.numpy(), "source": source, "method": answers})
        print(f"played {stream}", flush=True)
    return cases


def kappa(answers: Answers) -> float:
    agreement = Agreement()
    for pair in zip(answers["label"].tolist(), answers["view"].tolist(), strict=True):
        agreement.add(*pair)
    return agreement.kappa


def rise(figure: Callable[[Answers], float]) -> Callable[[dict], float]:
    return lambda case: float(figure(case["method"]) - figure(case["source"]))


def changed(case: dict) -> float:
    return float((case["method"]["label"] != case["source"]["label"]).mean())


def true_gain(case: dict) -> float:
    """In points of error."""
    return 100 * rise(lambda answers: (answers["label"] == case["truth"]).mean())(case)


confidence_rise, kappa_rise = rise(lambda answers: answers["confidence"].mean()), rise(kappa)

CANDIDATES = {
    "answers changed from the plain model": changed,
    "steadiness between frames": rise(lambda answers: (np.diff(answers["label"]) == 0).mean()),
    "confidence": confidence_rise,
    "spread over the classes": rise(lambda answers: entropy(np.bincount(answers["label"]))),
    "two views, share that agree": rise(lambda answers: (answers["label"] == answers["view"]).mean()),
    "two views, kappa": kappa_rise,
    "confidence and kappa, the lesser": lambda case: joint_rise(confidence_rise(case), kappa_rise(case)),
}


def verdicts(cases: list[dict], figure: Callable[[dict], float], margin: float) -> tuple[np.ndarray, np.ndarray]:
    """The true gains of the cases that are said to help, and of those that are said to harm."""
    values, gains = np.array(list(map(figure, cases))), np.array(list(map(true_gain, cases)))
    return gains[values >= margin], gains[values <= -margin]


def choose_margin(cases: list[dict], figure: Callable[[dict], float]) -> float:
    return max((step / 100 for step in range(50, 0, -1)), key=lambda margin: score(*verdicts(cases, figure, margin)))


def score(helps: np.ndarray, harms: np.ndarray) -> int:
    """The right verdicts, less four for each wrong one."""
    return int(np.where(np.concatenate([helps, -harms]) > 0, 1, -4).sum())


def show(tuning: list[dict], tests: dict[str, list[dict]]) -> None:
    """A case in which hardly an answer changed needs no evidence, and would flatter every candidate."""
    tuning = [case for case in tuning if changed(case) > 0.01]
    for title, played in tests.items():
        cases = [case for case in played if changed(case) > 0.01]
        gains = np.array(list(map(true_gain, cases)))
        print(f"\n{title}: {len(cases)} of {len(played)} cases; {sum(gains > 0)} helped, {sum(gains < 0)} harmed")
        for name, figure in CANDIDATES.items():
            margin, rank = choose_margin(tuning, figure), spearmanr(list(map(figure, cases)), gains).statistic
            helps, harms = verdicts(cases, figure, margin)
            right = f"'helps' right in {sum(helps > 0)} of {len(helps)}, 'harms' in {sum(harms < 0)} of {len(harms)}"
            print(f"  {name:<38} rank {rank:5.2f}, margin {margin:.2f}: {right}; {score(helps, harms)}")
        for case in cases:
            rises = f"confidence {confidence_rise(case):+.2f}, kappa {kappa_rise(case):+.2f}"
            print(f"    {case['stream']:<32} {case['name']:<9} gain {true_gain(case):6.1f}, {rises}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", required=True, help="for CIFAR-10")
    parser.add_argument("--checkpoint")
    for flag in ("--mean", "--std"):
        parser.add_argument(flag, type=lambda text: [float(number) for number in text.split(",")])
    parser.add_argument("--large-model", default="timm:resnet18.a1_in1k", help="for ImageNet; it runs at 160 pixels")
    args = parser.parse_args()

    model = shiftplug.load_model(args.model, checkpoint=args.checkpoint, mean=args.mean, std=args.std)
    large = shiftplug.load_model(args.large_model, size=160)
    tuning, tests = measure(tuning_streams(args.data), model), measure(test_streams(args.data), model)
    show(tuning, {"Tuning streams": tuning, "Test streams": tests + measure(photographs(args.data, large), large)})


if __name__ == "__main__":
    main()
