"""Writes a model as an ONNX file that takes images on the [0, 1] scale, with a free batch size.

python benchmarks/export_onnx.py --model SPEC [--checkpoint F --mean M --std S --size N] [--int8 DATA] --out model.onnx
"""

import argparse
import json
import tempfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
import onnx
import torch
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quant_pre_process, quantize_static
from torch import Tensor, nn

import shiftplug


class Batches(CalibrationDataReader):
    def __init__(self, images: Tensor) -> None:
        self.batches = iter(images.split(16))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(({"images": batch.numpy()} for batch in self.batches), None)


def training_images(model: nn.Module, data: str, count: int) -> Tensor:
    images = shiftplug.load_data(data, split="train").for_model(model.preprocessing)
    return images.batch(torch.randperm(len(images), generator=torch.Generator().manual_seed(0))[:count])


def export(model: nn.Module, example: Tensor, file: Path) -> None:
    shapes = ({0: torch.export.Dim("batch")},)
    names = {"input_names": ["images"], "output_names": ["logits"]}
    torch.onnx.export(model, (example,), dynamo=True, dynamic_shapes=shapes, verbose=False, **names).save(file)


def quantise(file: Path, images: Tensor) -> None:
    """Static int8, with a scale for each channel of a weight. 7-bit weights do not overflow on a CPU without VNNI."""
    quant_pre_process(file, file, skip_symbolic_shape=True)
    types = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QInt8}
    quantize_static(file, file, Batches(images), QuantFormat.QDQ, per_channel=True, reduce_range=True, **types)


def metadata(model: nn.Module) -> dict[str, str]:
    """The graph normalises its own input, so the mean and std are left out."""
    resizing = {key: value for key, value in asdict(model.preprocessing).items() if key not in ("mean", "std")}
    values = {"classes": model.classes, "class_ids": model.class_ids, "preprocessing": resizing}
    return {key: json.dumps(value) for key, value in values.items() if value}


def main() -> None:
    def numbers(text: str) -> list[float]:
        return [float(number) for number in text.split(",")]

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", required=True)
    parser.add_argument("--checkpoint")
    parser.add_argument("--mean", type=numbers)
    parser.add_argument("--std", type=numbers)
    parser.add_argument("--size", type=lambda text: [int(side) for side in numbers(text)], help="N, or H,W")
    parser.add_argument("--int8", metavar="DATA", help="quantise, and calibrate on these training images")
    parser.add_argument("--calibration-images", type=int, default=512)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    model = shiftplug.load_model(args.model, checkpoint=args.checkpoint, mean=args.mean, std=args.std, size=args.size)
    if args.int8:
        images = training_images(model, args.int8, args.calibration_images)
    elif model.preprocessing.size:
        images = torch.rand(2, model.preprocessing.channels or 3, *model.preprocessing.size)
    else:
        parser.error("the model has no image size of its own; give --size")
    with tempfile.TemporaryDirectory() as folder:
        export(model, images[:2].contiguous(), file := Path(folder, "model.onnx"))
        if args.int8:
            quantise(file, images)
        written = onnx.load(file)
    onnx.helper.set_model_props(written, metadata(model))
    args.out.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(written, args.out)
    print(f"wrote {args.out} ({args.out.stat().st_size / 1e6:.1f} MB)")


if __name__ == "__main__":
    main()
