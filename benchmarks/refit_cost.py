"""The time and memory of the first round of `vdp-plus` with clean images, on RobustBench's architectures for CIFAR.

python benchmarks/refit_cost.py $D MODEL

The weights are random, with BatchNorm's statistics from the clean images. The frames are pixelated.
Such a model may reject its refit, so that is also made on its own, to time and weigh it.
"""

import resource
import sys
import time
from pathlib import Path

import torch
from timm.models.resnet import BasicBlock, Bottleneck
from torch import nn

import shiftplug
from plugin_vdp._plus.refit import refit
from plugin_vdp._plus.rounds import finished
from resnet20 import ResNet20

BATCH, PAIRS = 100, 128


def network(block: type[nn.Module], stem: int, widths: list[int], depth: int, **options: int) -> nn.Module:
    """Three stages of `depth` blocks. The convolutions have the sizes of RobustBench's."""
    layers, inputs = [nn.Conv2d(3, stem, 3, padding=1, bias=False), nn.BatchNorm2d(stem), nn.ReLU()], stem
    for stage, width in enumerate(widths):
        for index in range(depth):
            stride, outputs = 2 if stage and not index else 1, width * block.expansion
            shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs))
            layers.append(block(inputs, width, stride, None if index else shortcut, **options))
            inputs = outputs
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 10))


MODELS = {
    "resnet20": ResNet20,
    "wideresnet-28-10": lambda: network(BasicBlock, 16, [160, 320, 640], 4),
    "resnext-29": lambda: network(Bottleneck, 64, [64, 128, 256], 3, cardinality=4, base_width=32),
}


def peak_mb() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6  # Linux counts KiB


@torch.no_grad()
def main(root: Path, name: str) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    clean = shiftplug.load_data(root / "cifar10").batch(torch.arange(256))
    frames = shiftplug.load_data(root / "tuning/pixelate.npz").batch(torch.arange(BATCH))
    model = MODELS[name]()
    torch.optim.swa_utils.update_bn([clean[:32]], model)
    *_, head = (layer for layer in model.modules() if isinstance(layer, nn.Linear))
    head.bias -= model.eval()(clean[:32]).mean(0)  # or all images would get like logits, and no refit would be tried
    method = shiftplug.adapt("vdp-plus", model, calibrate=clean, work=100)  # so that one batch ends the round

    model(frames)  # the first pass is slower
    started = time.process_time()
    model(frames)
    plain, plain_mb = time.process_time() - started, peak_mb()
    method(frames)
    learning, round_mb = time.process_time() - started - 2 * plain, peak_mb()  # less the two plain passes

    details = method.inspect(frames)
    started = time.process_time()
    tensors = finished(refit(method.model, clean[:PAIRS], clean[:PAIRS] / 2, 2 * PAIRS, torch.Generator()))
    refitting = time.process_time() - started

    print("{}, on frames that are {fault}: {summary}".format(name, **details))
    for part, seconds in (("the round", learning), ("its refit", refitting)):
        print(f"{part}: {seconds:.1f} s, as long as {seconds / plain * BATCH:.0f} plain passes of an image")
    print(f"peak memory: {plain_mb:.0f} MB before the round, and {round_mb:.0f} MB with it")
    own, whole = (sum(each.nbytes for each in group) / 1e6 for group in (tensors.values(), model.parameters()))
    print(f"a domain holds {len(tensors) // 2} convolutions: {own:.1f} MB, of the model's {whole:.1f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
