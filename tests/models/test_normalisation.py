"""A checkpoint that is given without its mean and std."""

import pytest
import timm
import torch
from torch import nn

from shiftplug import ShiftplugError, load_model
from shiftplug.toolkit import load_backbone

pytestmark = pytest.mark.filterwarnings("error")


class Plain(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Normalising(Plain):
    def forward(self, images):
        return super().forward(images.sub_(0.5).div_(0.25))


class Standardising(Plain):
    def forward(self, images):
        return super().forward(nn.functional.instance_norm(images))


class Rectified(Plain):
    def forward(self, images):
        return self[3](self[2](self[1](8 * self[0](images).relu())))


def trained(folder, kind, change=lambda images: images, steps=40):
    """The keywords that load it, with the statistics of smooth images after `change`."""
    torch.manual_seed(0)
    network, images = kind(), nn.functional.interpolate(torch.rand(8, 3, 4, 4), 16, mode="bilinear")
    with torch.no_grad():
        for _ in range(steps):
            network(change(images.clone()))
    torch.save(network.state_dict(), folder / "w.pt")
    return {"spec": f"{__file__}:{kind.__name__}", "checkpoint": folder / "w.pt"}


@pytest.mark.parametrize(("mean", "std"), [(0.5, 0.22), (0.5, 0.4), (0, 0.00392157)])
def test_statistics_of_another_scale_are_refused_until_it_is_stated(mean, std, tmp_path):
    files = trained(tmp_path, Plain, lambda images: (images - mean) / std)
    with pytest.raises(ShiftplugError, match="trained on another scale; give the --mean and --std"):
        load_model(**files)
    with pytest.raises(ShiftplugError, match="give the backbone's mean and std"):
        load_backbone(**files)
    assert load_model(**files, mean=mean, std=std).assumed is None
    assert load_model(**files, mean=0, std=1).assumed is None


@pytest.mark.parametrize(
    ("kind", "change", "steps"),
    [
        (Plain, lambda images: images, 0),
        (Plain, lambda images: images, 2),
        (Plain, lambda images: images, 40),
        (Plain, lambda images: images / 50, 40),
        (Plain, lambda images: 1 - images / 50, 40),
        (Plain, lambda images: (images > 0.7).float(), 40),
        (Plain, lambda images: images / 10 + torch.randn_like(images) / 5, 40),
        *((kind, lambda images: images, 40) for kind in (Normalising, Standardising, Rectified)),
    ],
)
def test_a_model_that_takes_0_to_1_loads_and_says_so(kind, change, steps, tmp_path):
    assumed = load_model(**trained(tmp_path, kind, change, steps)).assumed
    assert assumed == "No --mean or --std was given, so the model gets images from 0 to 1"


def test_a_librarys_normalisation_is_named_for_a_checkpoint(tmp_path):
    torch.save(timm.create_model("resnet10t").state_dict(), tmp_path / "w.pt")
    assert "mean 0.485,0.456,0.406 and std" in load_model("timm:resnet10t", checkpoint=tmp_path / "w.pt").assumed
