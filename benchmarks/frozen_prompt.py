"""What a frozen prompt adds to the time of ResNet-18 at 224 pixels, in ONNX Runtime on one core.

python benchmarks/frozen_prompt.py --photos $D/photos

Each prompt is that of one domain among several in a file, so routing is included. The file takes turns with the plain
model, and the clock is the process's CPU time.
"""

import argparse
import math
import statistics
import time
from collections.abc import Collection

import onnxruntime
import torch
from torch import Tensor

import shiftplug
from plugin_vdp._plus.correction import Correction
from plugin_vdp._plus.frozen import frozen
from plugin_vdp._plus.prompt import Prompt
from plugin_vdp._plus.prompt.adjust import zero_theta
from shiftplug._adaptation.freezing.export import quietly
from shiftplug._adaptation.freezing.onnx_export import as_onnx
from shiftplug.toolkit import FILTERS, Domains, image_statistics, sample_images

ONE_LINE = ("exposure", "levels", *FILTERS)
PARTS = ("impulses", "pattern", "peaks", "wiener", "denoise", *ONE_LINE, "theta")
WITHOUT_STATISTICS = {
    "none": set(),
    **{part: {part} for part in PARTS},
    "impulses+theta": {"impulses", "theta"},
    "denoise+theta": {"denoise", "theta"},
    "every part": set(PARTS),
}
WITH_STATISTICS = {  # every image in such a file pays for them
    "statistics": {"statistics"},
    "theta+statistics": {"theta", "statistics"},
    "denoise+theta+statistics": {"denoise", "theta", "statistics"},
}
WITH_REFIT = {"no refit": set(), "refit": {"refit"}, "wiener+refit": {"wiener", "refit"}}  # likewise


def prompt_with(parts: Collection[str], images: Tensor, seed: int = 0) -> Prompt:
    """Its numbers are drawn, since they do not change the time. It has only the first one-line filter of `parts`."""
    generator = torch.Generator().manual_seed(seed)

    def drawn(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator)

    values = {
        "impulses": torch.cat([0.9 * (drawn(32) > 0.7), torch.tensor([0.03])]),
        "pattern": 0.05 * (drawn(1, *images.shape[1:]) - 0.3),
        "peaks": (0.5 + 2 * drawn(*images.shape[1:])).clamp(max=1),
        "denoise": True,
        "theta": 0.4 * (drawn(len(zero_theta(images))) - 0.5),
        "wiener": 0.7 + 0.6 * drawn(*images.shape[1:]),
    }
    return Prompt(
        **{part: value for part, value in values.items() if part in parts},
        filter=next((name for name in ONE_LINE if name in parts), None),
        mean=images.mean((0, 2, 3), keepdim=True),
    )


def drawn_refit(model: torch.nn.Module, seed: int) -> dict[str, Tensor]:
    """Other weights, and biases, for the first 70% of the convolutions."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, torch.nn.Conv2d)]
    for name, layer in layers[: math.ceil(0.7 * len(layers))]:
        tensors[f"{name}.weight"] = layer.weight * (0.8 + 0.4 * torch.rand(layer.weight.shape, generator=generator))
        tensors[f"{name}.bias"] = 0.1 * torch.randn(layer.out_channels, generator=generator)
    return tensors


class Settled(shiftplug.Method, seed_globals=False, tasks=("classification", "segmentation", "detection")):
    """It freezes as a `vdp-plus` that has a domain for each set of images, with the parts that go with them."""

    def __init__(self, model: torch.nn.Module, domains: list[tuple[Tensor, Collection[str]]]) -> None:
        super().__init__(model)
        stored = {name: value for name, value in self.model.named_buffers() if ".running_" in name}
        self.corrections, rows = {}, {}
        for number, (images, parts) in enumerate(domains, start=1):
            tensors = {name: value * (1 + 0.1 * number) for name, value in stored.items() if "statistics" in parts}
            tensors |= drawn_refit(self.model, number) if "refit" in parts else {}
            self.corrections[number] = Correction(prompt_with(parts, images, number), tensors)
            rows.setdefault(tuple(images.shape[1:]), {})[number] = image_statistics(images)
        self.memory = {
            shape: (Domains.known(own), {number: self.corrections[number] for number in own})
            for shape, own in rows.items()
        }
        self(domains[0][0][:1])

    def build_frozen(self, *, domain: int | None = None, prompt_only: bool = False) -> torch.nn.Module:
        return frozen(self.model, self.memory, domain=domain, prompt_only=prompt_only)


def session_of(module: torch.nn.Module, images: Tensor) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with quietly():
        content = as_onnx(module, images[:2], ["logits"], {})
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


def seconds(session: onnxruntime.InferenceSession, images: Tensor) -> float:
    started = time.process_time()
    session.run(None, {"images": images.numpy()})
    return time.process_time() - started


def added(plain: onnxruntime.InferenceSession, other: onnxruntime.InferenceSession, images: Tensor, runs: int) -> str:
    times = [(seconds(plain, images), seconds(other, images)) for _ in range(max(runs, 1) + 1)][1:]  # one warms up
    share = statistics.median(prompted / alone - 1 for alone, prompted in times)
    return f"{share:+.0%}, {1000 * statistics.median(alone for alone, _ in times) / len(images):.0f} ms"


def shifted(photos: Tensor, index: int) -> Tensor:
    """Each index has a noise and a brightness of its own."""
    noise = torch.randn(photos.shape, generator=torch.Generator().manual_seed(index))
    return 0.5 ** (index // 3) * (photos + 0.03 * 3 ** (index % 3) * noise).clamp(0, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", required=True)
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 8])
    parser.add_argument("--images", type=int, default=24, help="that are timed at each batch size")
    args = parser.parse_args()

    model = shiftplug.load_model("timm:resnet18.a1_in1k")
    photos = sample_images(args.photos, model, 16)
    plain = session_of(shiftplug.adapt("source", model).freeze(), photos)
    print(f"{'prompt':28}" + "".join(f"{f'batch {size}: added, model':>28}" for size in args.batch_sizes))
    for cases in (WITHOUT_STATISTICS, WITH_STATISTICS, WITH_REFIT):
        domains = [(shifted(photos, index), parts) for index, parts in enumerate(cases.values())]
        method = Settled(model, domains)
        session, router = session_of(method.freeze(), photos), method.memory[photos.shape[1:]][0].router()
        for number, (case, (images, _)) in enumerate(zip(cases, domains, strict=True), start=1):
            own = images[router(image_statistics(images)) == number]
            cells = [added(plain, session, own[torch.arange(n) % len(own)], args.images // n) for n in args.batch_sizes]
            print(f"{case:28}" + "".join(f"{cell:>28}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
