"""Deep, transparent, rotated and newer image files."""

import struct
import zlib
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import shiftplug
from colours import put, right, seen
from shiftplug import ShiftplugError, load_data
from shiftplug._data.preprocessing import Preprocessing
from support import Net

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings("error::UserWarning")]
RAMP = np.arange(256).reshape(8, 32)


def saved(values, name="0.tif", **settings):
    Path("d/a").mkdir(parents=True, exist_ok=True)
    (values if isinstance(values, Image.Image) else Image.fromarray(values)).save(f"d/a/{name}", **settings)


def levels(row=0, **options):
    return (255 * load_data("d", **options)[row][0]).round().long().squeeze(0).numpy()


def colour_png(values):
    """Of 16 bits a channel, which Pillow cannot write."""

    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", values.shape[1], values.shape[0], 16, 2, 0, 0, 0))
    Path("d/a").mkdir(parents=True, exist_ok=True)
    Path("d/a/0.png").write_bytes(
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    )


@pytest.mark.parametrize(
    ("values", "settings"),
    [
        ((RAMP / 255).astype(np.float32), {}),
        (RAMP.astype(np.float32), {"compression": "tiff_lzw"}),
        ((RAMP * 257).astype(">u2"), {}),
        ((RAMP * 257).astype(np.int32), {}),
    ],
)
def test_a_usual_range_needs_no_flag(values, settings):
    saved(values, **settings)
    assert (levels() == RAMP).all()


@pytest.mark.parametrize(
    ("values", "ends"),
    [
        ((RAMP * 4095 / 255).round().astype(np.uint16), (0, 4095)),
        ((RAMP * 16383 / 255).round().astype(np.uint16), (0, 16383)),
        (RAMP.astype(np.int32), (0, 255)),
        ((RAMP * 8 - 1000).astype(np.int32), (-1000, 1040)),
        ((RAMP * (2**24 - 1) / 255).round().astype(np.int32), (0, 2**24 - 1)),
        ((RAMP / 127.5 - 1).astype(np.float32), (-1, 1)),
        ((RAMP * 40).astype(np.float32), (0, 10200)),
    ],
)
def test_any_other_range_is_asked_for(values, ends):
    saved(values)
    with pytest.raises(ShiftplugError, match=f"pixels from {ends[0]} to .*--pixel-range {ends[0]},{ends[1]}"):
        levels()
    assert (levels(pixel_range=ends) == RAMP).all()


def test_twelve_bits_of_colour():
    colour = np.stack([RAMP, 255 - RAMP, RAMP // 2])
    colour_png((colour * 4095 / 255).round().transpose(1, 2, 0))
    with pytest.raises(ShiftplugError, match="uint16 pixels from 0 to 4095, which would be nearly black"):
        levels()
    assert (levels(pixel_range=(0, 4095)) == colour).all()
    colour_png(257 * colour.transpose(1, 2, 0))
    assert (levels() == colour).all()


@pytest.mark.parametrize("name", ["0.gif", "0.tif"])
def test_several_frames_under_one_label_are_refused(name):
    saved(RAMP.astype(np.uint8), name, save_all=True, append_images=[Image.new("L", (32, 8))])
    with pytest.raises(ShiftplugError, match=f"{name} has several frames or pages"):
        levels()


def test_a_dark_image_stays_dark_among_bright_ones():
    saved(np.full((8, 32), 257, np.uint16))
    saved((RAMP * 257).astype(np.uint16), "1.tif")
    assert (levels() == 1).all()


def test_the_range_is_refused_before_any_batch_and_serves_arrays_too():
    Path("d/b").mkdir(parents=True)
    saved(RAMP.astype(np.uint8), "0.png")
    saved((RAMP * 16).astype(np.uint16), "1.tif")
    method = shiftplug.adapt("source", Net(classes=2))
    with pytest.raises(ShiftplugError, match="--pixel-range 0,4095"):
        shiftplug.evaluate(method, shiftplug.load_domains("d"), batch_size=1, protocol="video", score_on="all")
    assert method.batches == 0
    np.savez("d.npz", images=np.full((1, 4, 4), 1000, np.uint16), labels=[0])
    assert load_data("d.npz", pixel_range=(0, 4000))[0][0].unique().tolist() == [0.25]


@pytest.mark.parametrize(("ink", "shown"), [(0, 255 - RAMP), (255, RAMP)])
@pytest.mark.parametrize("mode", ["LA", "RGBA"])
def test_a_drawing_on_a_transparent_ground(ink, shown, mode):
    saved(Image.fromarray(np.dstack([np.full_like(RAMP, ink), RAMP]).astype(np.uint8)).convert(mode), "0.png")
    assert (levels() == shown).all()


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_rotated_tiff(orientation, turns, scale, compression):
    saved(np.rot90(RAMP, turns).astype(scale.dtype) * scale, tiffinfo={274: orientation}, compression=compression)
    assert np.array_equal(levels(), RAMP)


def test_newer_endings_are_read_and_others_are_counted():
    pytest.importorskip("pillow_heif").register_heif_opener()
    for colour, (name, kind) in enumerate([("a.jfif", "JPEG"), ("b.HEIC", "HEIF"), ("c.avif", "AVIF")]):
        put(path := Path("d", name[0], name), colour)
        Image.open(path).copy().save(path, kind, quality=95)
    Path("d/a/scan.dcm").touch()
    with pytest.warns(UserWarning, match=r"skipped in d: 1 \.dcm images: convert them"):
        assert seen(load_data("d")) == right("abc", 1)


def test_without_the_extra_heic_is_counted_and_its_class_keeps_its_label(monkeypatch):
    put("d/a/0.heic")
    put("d/b/0.png")
    load_data("d")
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)
    with pytest.warns(UserWarning, match=r'1 \.heic images: pip install "shiftplug\[heic\]" reads them'):
        assert torch.equal(load_data("d").labels, torch.tensor([1]))


@pytest.mark.parametrize(("mode", "size"), [("center", (24, 24)), ("squash", (24, 24)), ("squash", (17, 30))])
def test_resizing_gives_the_pixels_of_timm(mode, size):
    from timm.data import create_transform

    random = np.random.default_rng(0)
    for crop, interpolation in product((1.0, 0.95, 0.875, 0.5), ("bilinear", "bicubic")):
        theirs = create_transform(
            (3, *size), interpolation=interpolation, crop_pct=crop, crop_mode=mode, normalize=False
        )
        ours = Preprocessing(size=size, crop=crop, crop_mode=mode, interpolation=interpolation)
        for height, width in random.integers(31, 90, (6, 2)).tolist():
            noise = Image.fromarray(random.integers(256, size=(height, width, 3), dtype=np.uint8))
            for image in (noise, noise.convert("L").resize((9, 13))):
                assert np.array_equal(np.atleast_3d(ours.resize(image)), theirs(image).permute(1, 2, 0))
