"""Split MNIST in Avalanche, with a replay buffer from a provider. Needs the extra `avalanche`.

python examples/split_mnist.py --root $D

Five experiences of two classes, with one head and no task labels. The figure is the accuracy on all ten at the end.
"""

import argparse
import statistics
from typing import Any

import torch
from avalanche.benchmarks.classic import SplitMNIST
from avalanche.evaluation.metrics import accuracy_metrics
from avalanche.models import SimpleMLP
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin

from shiftplug.hosts.avalanche import CondensedBuffer


def final_accuracy(benchmark: Any, provider: str, options: dict[str, str], ipc: int, seed: int) -> float:
    torch.manual_seed(seed)
    model, buffer = SimpleMLP(num_classes=10), CondensedBuffer(10 * ipc, provider, ipc=ipc, options=options, seed=seed)
    strategy = Naive(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9),
        train_mb_size=128,
        train_epochs=1,
        eval_mb_size=1000,
        plugins=[ReplayPlugin(10 * ipc, storage_policy=buffer)],
        evaluator=EvaluationPlugin(accuracy_metrics(stream=True), loggers=[]),
    )
    for experience in benchmark.train_stream:
        strategy.train(experience)
    (accuracy,) = strategy.eval(benchmark.test_stream).values()
    return 100 * accuracy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", required=True)
    parser.add_argument("--provider", default="dc-fast")
    parser.add_argument("-o", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--ipc", type=int, default=1)
    parser.add_argument("--seeds", type=int, default=3, help="Each has its own order of classes")
    args = parser.parse_args()

    options = dict(pair.split("=", 1) for pair in args.o)
    found = [
        final_accuracy(SplitMNIST(5, seed=seed, dataset_root=args.root), args.provider, options, args.ipc, seed)
        for seed in range(args.seeds)
    ]
    each = ", ".join(f"{accuracy:.1f}" for accuracy in found)
    print(args.provider, *args.o, f"with {10 * args.ipc} images: {statistics.fmean(found):.1f} ({each})")


if __name__ == "__main__":
    main()
