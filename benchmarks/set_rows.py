"""Draws sets of one image a class, a row for each.

python benchmarks/set_rows.py rows.jpg central.safetensors condensed.safetensors
"""

import argparse

import torch
import torch.nn.functional as F
from torchvision.utils import save_image

import shiftplug


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture")
    parser.add_argument("sets", nargs="+")
    args = parser.parse_args()
    rows = [F.interpolate(shiftplug.CondensedSet.load(name).images, 128, mode="area") for name in args.sets]
    save_image(torch.cat(rows), args.picture, nrow=len(rows[0]), pad_value=1)


if __name__ == "__main__":
    main()
