"""The error of frozen methods beside that of the live ones, on images that neither had met.

python benchmarks/frozen_error.py --model SPEC --checkpoint F --mean M --std S --data $D/stream

A method adapts to the first images of each domain in turn. The live error is that of `predict` on the next ones.
A method with domains is frozen once, at the end; any other is frozen after each domain.
"""

import argparse
from collections.abc import Callable

import torch
from torch import Tensor

import shiftplug


def error(classify: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor, batch_size: int) -> float:
    with torch.no_grad():
        predictions = torch.cat([classify(batch).argmax(1) for batch in images.split(batch_size)])
    return 100 * float((predictions != labels).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "checkpoint", "mean", "std", "data"):
        parser.add_argument(f"--{name}", required=True)
    parser.add_argument("--clean", help="clean images, which only the frozen modules are given")
    parser.add_argument("--methods", nargs="+", default=["norm", "tent", "vdp-plus"])
    parser.add_argument("--domains", type=int, default=8, help="how many, from the first")
    parser.add_argument("--adapt", type=int, default=600, help="images of each domain")
    parser.add_argument("--test", type=int, default=400, help="images of each domain")
    parser.add_argument("--batch-size", type=int, default=200)
    args = parser.parse_args()

    mean, std = ([float(number) for number in text.split(",")] for text in (args.mean, args.std))
    model = shiftplug.load_model(args.model, checkpoint=args.checkpoint, mean=mean, std=std)
    domains = dict(list(shiftplug.load_domains(args.data).items())[: args.domains])
    rows = torch.arange(args.adapt, args.adapt + args.test)
    tests = {name: (data.batch(rows), data.labels[rows], args.batch_size) for name, data in domains.items()}
    for name in args.methods:
        method, live, frozen = shiftplug.adapt(name, model), {}, {}
        for domain, data in domains.items():
            for batch in torch.arange(args.adapt).split(args.batch_size):
                method(data.batch(batch))
            live[domain], frozen[domain] = error(method.predict, *tests[domain]), method.freeze()
        for domain in domains:
            module = method.freeze() if name == "vdp-plus" else frozen[domain]
            print(
                f"{name:14}{domain:22} live {live[domain]:5.1f}  frozen {error(module, *tests[domain]):5.1f}",
                flush=True,
            )
        if args.clean:
            data = shiftplug.load_data(args.clean, split="test")
            clean = data.batch(last := torch.arange(len(data))[-5 * args.test :]), data.labels[last], args.batch_size
            print(
                f"{name:14}{'clean':22} model {error(model, *clean):4.1f}  frozen {error(method.freeze(), *clean):5.1f}"
            )


if __name__ == "__main__":
    main()
