"""The networks behind the results, as model files, and the commands that make their weights."""

import json
import tempfile
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

import shiftplug

FASHION_TRAINED_ON = 50_000  # the model has not seen the training images after these


class BasicBlock(nn.Module):
    """Where the width doubles, the shortcut skips every other pixel and gains channels of zeros."""

    def __init__(self, in_width: int, width: int) -> None:
        super().__init__()
        self.stride = width // in_width
        self.conv1, self.bn1 = nn.Conv2d(in_width, width, 3, self.stride, 1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = nn.Conv2d(width, width, 3, 1, 1, bias=False), nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        if self.stride > 1:
            x = F.pad(x[..., ::2, ::2], (0, 0, 0, 0, x.shape[1] // 2, x.shape[1] // 2))
        return (x + residual).relu()


class ResNet20(nn.Module):
    """For CIFAR-10 (He et al., 2016), with the layer names of Yerlan Idelbayev's weights, on normalised images."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16)
        self.layer1 = nn.Sequential(BasicBlock(16, 16), BasicBlock(16, 16), BasicBlock(16, 16))
        self.layer2 = nn.Sequential(BasicBlock(16, 32), BasicBlock(32, 32), BasicBlock(32, 32))
        self.layer3 = nn.Sequential(BasicBlock(32, 64), BasicBlock(64, 64), BasicBlock(64, 64))
        self.linear = nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(x)).relu())))
        return self.linear(x.mean(dim=(2, 3)))


def espnet() -> nn.Module:
    """ESPNetv2 (Mehta et al., 2019) for Cityscapes' 19 classes and void. It needs sacmehta/EdgeNets on PYTHONPATH."""
    from model.segmentation.espnetv2 import ESPNetv2Segmentation

    return ESPNetv2Segmentation(SimpleNamespace(s=1.0, channels=3, num_classes=1000), classes=20, dataset="city")


def fashion_net() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, stride in ((1, 16, 1), (16, 32, 2), (32, 32, 1), (32, 64, 2), (64, 64, 1)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def train_fashion_net(root: Path, out: Path) -> None:
    """Train a small BatchNorm network on Fashion-MNIST's first 50,000 training images."""
    torch.manual_seed(0)
    data, network, epochs, batch = shiftplug.load_data("fashion-mnist", root=root), fashion_net(), 2, 125
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=epochs * FASHION_TRAINED_ON // batch)
    for _ in range(epochs):
        for rows in torch.randperm(FASHION_TRAINED_ON).split(batch):
            optimizer.zero_grad()
            F.cross_entropy(network(data.batch(rows)), data.labels[rows]).backward()
            optimizer.step()
            schedule.step()
    safetensors.torch.save_file(network.state_dict(), out)


def linear_probe(folder: Path, out: Path) -> None:
    """Fit a head to one style of image, as a checkpoint for `--model timm:resnet18.a1_in1k --size 160`."""
    from sklearn.linear_model import LogisticRegression

    model = shiftplug.load_model("timm:resnet18.a1_in1k", size=160)
    data = shiftplug.load_data(folder).for_model(model.preprocessing)
    with torch.no_grad():
        features = torch.cat([model.features(images) for images, _ in DataLoader(data, 32)])
    probe = LogisticRegression(max_iter=1000).fit(features.numpy(), data.labels.numpy())
    head = {"fc.weight": probe.coef_, "fc.bias": probe.intercept_}
    weights = model.network.state_dict() | {
        name: torch.tensor(array).float().contiguous() for name, array in head.items()
    }
    safetensors.torch.save_file(weights, out)


def export_onnx(
    *,
    model: str,
    out: Path,
    checkpoint: Path | None = None,
    mean: str | None = None,
    std: str | None = None,
    size: str | None = None,
    int8: str | None = None,
) -> None:
    """Write a model as ONNX, for any batch on the [0, 1] scale. `--int8 DATA` quantises it on 512 training images."""
    import onnx

    given = {"mean": mean, "std": std, "size": size}
    numbers = {key: json.loads(f"[{text}]") for key, text in given.items() if text}
    loaded = shiftplug.load_model(model, checkpoint=checkpoint, **numbers)
    if int8:
        data = shiftplug.load_data(int8, split="train").for_model(loaded.preprocessing)
        images = data.batch(torch.randperm(len(data), generator=torch.Generator().manual_seed(0))[:512])
    elif loaded.preprocessing.size:
        images = torch.rand(2, loaded.preprocessing.channels or 3, *loaded.preprocessing.size)
    else:
        raise shiftplug.ShiftplugError("the model has no image size of its own; give --size")
    with tempfile.TemporaryDirectory() as folder:
        plain_export(loaded, images[:2].contiguous(), file := Path(folder, "model.onnx"))
        if int8:
            _quantise(file, images)
        written = onnx.load(file)
    # The graph normalises its own input, so the mean and std are left out.
    resizing = {key: value for key, value in asdict(loaded.preprocessing).items() if key not in ("mean", "std")}
    values = {"classes": loaded.classes, "class_ids": loaded.class_ids, "preprocessing": resizing}
    onnx.helper.set_model_props(written, {key: json.dumps(value) for key, value in values.items() if value})
    out.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(written, out)


def plain_export(model: nn.Module, example: Tensor, file: Path) -> None:
    shapes = ({0: torch.export.Dim("batch")},)
    names = {"input_names": ["images"], "output_names": ["logits"]}
    torch.onnx.export(model, (example,), dynamo=True, dynamic_shapes=shapes, verbose=False, **names).save(file)


def _quantise(file: Path, images: Tensor) -> None:
    """Static int8, with a scale for each channel of a weight. 7-bit weights do not overflow on a CPU without VNNI."""
    from onnxruntime.quantization import QuantFormat, QuantType, quant_pre_process, quantize_static

    batches = ({"images": batch.numpy()} for batch in images.split(16))
    reader = SimpleNamespace(get_next=lambda: next(batches, None))
    quant_pre_process(file, file, skip_symbolic_shape=True)
    types = {"activation_type": QuantType.QUInt8, "weight_type": QuantType.QInt8}
    quantize_static(file, file, reader, QuantFormat.QDQ, per_channel=True, reduce_range=True, **types)
