"""Data in which a class is a colour, and a model written by hand that is never wrong on it."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn

COLOURS = np.array([[r, g, b] for r in (30, 220) for g in (30, 220) for b in (30, 125, 220)], np.uint8)
ANIMALS = ["ant", "bee", "cow"]


def patch(colour, number=0):
    """Its first pixel tells it from the others of its colour."""
    pixels = np.tile(COLOURS[colour], (8, 8, 1))
    pixels[0, 0] = number
    return Image.fromarray(pixels)


def put(path, colour=0, number=0):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    patch(colour, number).save(path, "PNG")


def class_folders(folder, names=ANIMALS, below="", count=2):
    for colour, name in enumerate(names):
        for number in range(count if name else 0):
            put(Path(folder, name, below, f"{number}.png"), colour, number)


def flat(folder, pattern="{}.png", count=6):
    """The names of its images, and their classes."""
    for number in range(count):
        put(Path(folder, pattern.format(number)), number % 3, number)
    return [(pattern.format(number), ANIMALS[number % 3]) for number in range(count)]


def write_table(path, rows, header="file,label", separator=","):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    lines = [*([header] if header else []), *(separator.join(map(str, row)) for row in rows)]
    Path(path).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def seen(data):
    """For each class's name, the colours of its images."""
    found = {}
    for image, label in data:
        colour = np.abs(COLOURS - 255 * image[:, 4, 4].numpy()).sum(1).argmin()
        found.setdefault(data.classes[label], []).append(int(colour))
    return found


def right(names=ANIMALS, count=2):
    return {name: [colour] * count for colour, name in enumerate(names) if name}


def nearest_colour(outputs=3, places=None):
    """Colour k has the output `places[k]`."""
    places = list(range(outputs) if places is None else places)
    centres, head = torch.tensor(COLOURS[: len(places)] / 255).float(), nn.Linear(3, outputs).requires_grad_(False)
    head.weight.zero_()[places], head.bias.fill_(-100)[places] = 2 * centres, -centres.square().sum(1)
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)


def twelve_colours():
    return nearest_colour(12)
