"""A small BatchNorm network for Fashion-MNIST. Run as a script, this trains it on the first 50,000 training images.

python benchmarks/fashion_net.py $D $D/weights/fashion_net.safetensors
"""

import argparse

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import shiftplug

TRAINED_ON, EPOCHS, BATCH = 50_000, 2, 125


def fashion_net() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((1, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root")
    parser.add_argument("out")
    args = parser.parse_args()

    torch.manual_seed(0)
    data, network = shiftplug.load_data("fashion-mnist", root=args.root), fashion_net()
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=EPOCHS * TRAINED_ON // BATCH)
    for _ in range(EPOCHS):
        for rows in torch.randperm(TRAINED_ON).split(BATCH):
            optimizer.zero_grad()
            F.cross_entropy(network(data.batch(rows)), data.labels[rows]).backward()
            optimizer.step()
            schedule.step()
    safetensors.torch.save_file(network.state_dict(), args.out)


if __name__ == "__main__":
    main()
