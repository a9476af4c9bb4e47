"""Draws the README's picture: spoilt photographs and the model's answers, before and after vdp-plus.

python benchmarks/readme_picture.py $D/photos docs/pictures/before-and-after.jpg

For each corruption it takes the first two photographs whose answer was mended, and prints their files, for the credit.
"""

import argparse

import torch
from matplotlib.figure import Figure

import shiftplug

CORRUPTIONS = {"impulse_noise": "Dead pixels", "contrast": "Haze"}
IMAGES, SHOWN = 32, 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("out")
    args = parser.parse_args()

    model, files = shiftplug.load_model("timm:resnet18.a1_in1k"), shiftplug.load_data(args.photos).files
    figure = Figure(figsize=(10.4, 5.6), layout="constrained")
    columns = iter(figure.subplots(2, SHOWN * len(CORRUPTIONS)).T)
    for name, data in shiftplug.load_domains(args.photos, corrupt=list(CORRUPTIONS), severity=4).items():
        rows = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))[:IMAGES]
        images = data.for_model(model.preprocessing).batch(rows)
        labels = torch.tensor([model.class_ids.index(data.classes[label]) for label in data.labels[rows]])
        method = shiftplug.adapt("vdp-plus", model, steps=0)
        with torch.no_grad():
            before, after = model(images).argmax(1), method(images).argmax(1)
        prompted = method.inspect(images)["prompted"].clamp(0, 1)
        print(f"{name}: {(before == labels).sum()} right before, and {(after == labels).sum()} after, of {IMAGES}")
        for index in ((before != labels) & (after == labels)).nonzero()[:SHOWN, 0]:
            print(files[rows[index]])
            views = (images, before, "wrong", "firebrick"), (prompted, after, "right", "darkgreen")
            for axes, (shown, answers, verdict, colour) in zip(column := next(columns), views, strict=True):
                axes.imshow(shown[index].permute(1, 2, 0))
                axes.set(xticks=[], yticks=[])
                answer = model.classes[answers[index]].partition(",")[0]
                axes.set_xlabel(f"\N{LEFT DOUBLE QUOTATION MARK}{answer}\N{RIGHT DOUBLE QUOTATION MARK}: {verdict}")
                axes.xaxis.label.set(color=colour, fontsize=12)
            column[0].set_title(CORRUPTIONS[name], fontsize=12)
    for axes, text in zip(figure.axes[:: len(figure.axes) // 2], ("The model alone", "With vdp-plus"), strict=True):
        axes.set_ylabel(text, fontsize=14, fontweight="bold")
    figure.savefig(args.out, dpi=100, pil_kwargs={"quality": 88})


if __name__ == "__main__":
    main()
