"""A model that knows one style of image: timm's ResNet-18 under a linear head that is fitted on that style alone.

python benchmarks/linear_probe.py $D/pacs/1_photo $D/weights/pacs.safetensors

The file is a checkpoint for `--model timm:resnet18.a1_in1k --size 160`.
"""

import argparse

import safetensors.torch
import torch
from sklearn.linear_model import LogisticRegression
from torch.utils.data import DataLoader

import shiftplug


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("out")
    args = parser.parse_args()

    model = shiftplug.load_model("timm:resnet18.a1_in1k", size=160)
    data = shiftplug.load_data(args.data).for_model(model.preprocessing)
    with torch.no_grad():
        features = torch.cat([model.features(images) for images, _ in DataLoader(data, 32)])
    probe = LogisticRegression(max_iter=1000).fit(features.numpy(), data.labels.numpy())
    head = {"fc.weight": probe.coef_, "fc.bias": probe.intercept_}
    weights = model.network.state_dict() | {
        name: torch.tensor(array).float().contiguous() for name, array in head.items()
    }
    safetensors.torch.save_file(weights, args.out)


if __name__ == "__main__":
    main()
