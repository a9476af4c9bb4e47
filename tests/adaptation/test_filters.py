"""The one-line filters: each formula by hand, and each as a method."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms.v2.functional import autocontrast

import shiftplug
from dense_nets import detector, scenes, segmenter
from shiftplug._adaptation.freezing.job import write_frozen
from shiftplug.toolkit import FILTERS
from support import Net, assert_same


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("grey-world", [0.215, 0.645, 0.215, 0.645]),  # the channels' means are 1/8 and 3/8
        ("auto-contrast", [0, 1, 0, 1]),
        ("gamma", [0.25, 3**0.5 / 4, 3**0.5 / 4, 0.75]),  # the image's mean is 1/4, so it takes the square root
    ],
)
def test_a_filter_by_hand(name, expected):
    image = torch.tensor([1, 3, 3, 9]).view(1, 2, 1, 2) / 16
    assert FILTERS[name](image).flatten().tolist() == pytest.approx(expected)


def test_auto_contrast_is_torchvisions():
    images = 0.2 + 0.5 * torch.rand(2, 3, 5, 7)
    images[1, 2] = 0.3
    torch.testing.assert_close(FILTERS["auto-contrast"](images), autocontrast(images))


def test_clahe_clips_each_tiles_histogram_and_blends_the_tiles():
    """A flat tile keeps 2/256 at its level, and spreads the rest over all levels."""

    def curve(level, of_tile):
        return (level + 1) * 254 / 256**2 + 2 / 256 * (level >= of_tile)

    image = torch.tensor([50, 200]).repeat_interleave(16).expand(1, 1, 16, 32) / 255
    weight = 7.5 / 16  # of the right tile, in the left one's last column
    blended = (1 - weight) * curve(50, 50) + weight * curve(50, 200)
    for found in (FILTERS["clahe"](image)[0, 0, 3], FILTERS["clahe"](image.mT)[0, 0, :, 3]):
        assert found[[0, 15, 31]].tolist() == pytest.approx([curve(50, 50), blended, curve(200, 200)], abs=1e-5)


@pytest.mark.parametrize("name", FILTERS)
@given(st.integers(1, 4), st.integers(1, 40), st.integers(1, 40))
def test_each_image_is_filtered_on_its_own_and_black_stays_black(name, channels, height, width):
    images = torch.rand(3, channels, height, width, generator=torch.Generator().manual_seed(0))
    images = (255 * images * torch.tensor([0, 0.2, 1]).view(3, 1, 1, 1)).round() / 255
    filtered = FILTERS[name](images)
    torch.testing.assert_close(filtered, torch.cat([FILTERS[name](image) for image in images.split(1)]))
    assert filtered.min() >= 0
    assert filtered.max() <= 1
    assert filtered[0].max() < 0.012


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("build", [Net, segmenter, detector])
def test_the_method_is_the_model_behind_the_filter(name, build):
    model, images = build().eval(), 0.3 * scenes(2)[0]
    method, filtered = shiftplug.adapt(name, model), FILTERS[name](images)
    expected = shiftplug.adapt("source", model)(filtered)
    torch.testing.assert_close([method(images), method.freeze()(images)], [expected] * 2)
    assert_same([method.inspect(images)["prompted"], method.freeze(prompt_only=True)(images)], [filtered] * 2)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", FILTERS)
def test_the_filter_alone_is_exported_with_a_free_batch_size(name, tmp_path):
    method = shiftplug.adapt(name, Net())
    method(scenes(2)[0])
    written = write_frozen(method, tmp_path / "a.onnx", size=None, data=None, domain=None, prompt_only=True, note=print)
    assert (written.batch, written.outputs) == (None, {"prompted": (3, 32, 48)})
