"""What a frozen prompt adds to the time of ResNet-18 at 224 pixels, in ONNX Runtime on one core.

python benchmarks/frozen_prompt.py --photos $D/photos

Each prompt is that of one domain among several in a file, so routing is included. The file takes turns with the plain
model, and the clock is the process's CPU time.
"""

import argparse
import statistics
import time
from collections.abc import Collection
from dataclasses import replace

import onnxruntime
import torch
from torch import Tensor

import shiftplug
from plugin_vdp._plus.learning.stages import Domain, Settled
from plugin_vdp._plus.prompt.transform import Prompt
from plugin_vdp._plus.routing.group import Group
from plugin_vdp._plus.routing.signature import signatures_of
from shiftplug._adaptation.freezing.export import quietly
from shiftplug._adaptation.freezing.onnx_export import as_onnx
from shiftplug.toolkit import batch_norms, sample_images

PARTS = ("lost", "pattern", "peaks", "denoise", "exposure", "levels", "numbers")
WITHOUT_STATISTICS = {
    "none": set(),
    **{part: {part} for part in PARTS},
    "lost+numbers": {"lost", "numbers"},
    "denoise+numbers": {"denoise", "numbers"},
    "every part": set(PARTS),
}
WITH_STATISTICS = {  # every image in such a file pays for them
    "statistics": {"statistics"},
    "numbers+statistics": {"numbers", "statistics"},
    "denoise+numbers+statistics": {"denoise", "numbers", "statistics"},
}


def prompt_with(parts: Collection[str], images: Tensor, seed: int = 0) -> Prompt:
    """Its numbers are drawn, since they do not change the time."""
    blank, generator = Prompt.blank(images), torch.Generator().manual_seed(seed)

    def drawn(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator)

    tensors = {
        "lost": torch.cat([0.9 * (drawn(32) > 0.7), torch.tensor([0.03])]),
        "pattern": 0.05 * (drawn(1, *images.shape[1:]) - 0.3),
        "peaks": (0.5 + 2 * drawn(*images.shape[1:])).clamp(max=1),
    }
    return replace(
        blank,
        **{part: tensor for part, tensor in tensors.items() if part in parts},
        **{part: True for part in ("denoise", "exposure", "levels") if part in parts},
        theta=0.4 * (drawn(len(blank.theta)) - 0.5) * ("numbers" in parts),
        mean=images.mean((0, 2, 3), keepdim=True),
    )


def method_with(model: torch.nn.Module, domains: list[tuple[Tensor, Collection[str]]]) -> shiftplug.Method:
    """A `vdp-plus` that has a settled domain for each set of images, whose prompt has the parts that go with them."""
    layers, made = batch_norms(model), []
    method = shiftplug.adapt("vdp-plus", model, **{} if layers else {"calibrate": domains[0][0]})
    method(domains[0][0][:1])
    for number, (images, parts) in enumerate(domains, start=1):
        members = Group(torch.arange(len(images)), signatures_of(images), images[:0])
        own = method.reference * (1 + 0.1 * number) if "statistics" in parts else torch.empty(0)
        made.append(Domain(number, members, 1 / len(domains), prompt_with(parts, images, number), own, Settled(), 2))
    method.memory.value = replace(method.memory.value, domains=tuple(made), count=len(made))
    return method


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


def added(plain: onnxruntime.InferenceSession, frozen: onnxruntime.InferenceSession, images: Tensor, runs: int) -> str:
    times = [(seconds(plain, images), seconds(frozen, images)) for _ in range(max(runs, 1) + 1)][1:]  # one warms up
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
    for cases in (WITHOUT_STATISTICS, WITH_STATISTICS):
        domains = [(shifted(photos, index), parts) for index, parts in enumerate(cases.values())]
        frozen = method_with(model, domains).freeze()
        session = session_of(frozen, photos)
        for place, (case, (images, _)) in enumerate(zip(cases, domains, strict=True)):
            own = images[frozen.module.filters[0].router(images) == place]
            cells = [added(plain, session, own[torch.arange(n) % len(own)], args.images // n) for n in args.batch_sizes]
            print(f"{case:28}" + "".join(f"{cell:>28}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
