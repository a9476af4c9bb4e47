"""Frames without labels: videos, folders and iterables as people have them."""

import sys
import wave
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from shiftplug import ShiftplugError
from shiftplug._data.frames.frame import batches_of
from shiftplug._data.frames.sources import Playlist, frames_in
from shiftplug._data.preprocessing import Preprocessing
from support import assert_same
from videos import as_arrays, camera, write_video

pytestmark = pytest.mark.usefixtures("here")


def read(given, size=None, pixel_range=None, **to):
    """The batches, the places, and what was skipped."""
    skipped = []
    batches = list(
        batches_of(frames_in(given, Preprocessing(**to), pixel_range), size, lambda error, _: skipped.append(error))
    )
    return [batch.images for batch in batches], [p for batch in batches for p in batch.places], list(map(str, skipped))


def assert_near(batches, images):
    assert torch.cat(batches).shape == images.shape
    assert (torch.cat(batches) - images).abs().mean() < 0.02


@pytest.mark.parametrize(
    ("name", "codec", "pixels"),
    [
        ("a.mp4", "libx264", "yuv420p"),
        ("10:30 bits.mkv", "libx264", "yuv420p10le"),
        ("a.avi", "mjpeg", "yuvj420p"),
        ("a.ts", "libx264", "yuv420p"),
        ("a.h264", "libx264", "yuv420p"),
    ],
)
def test_a_video_gives_its_frames_and_their_times(name, codec, pixels):
    batches, places, skipped = read(write_video(Path(name).absolute(), camera(6), codec, pixels).name)
    assert_near(batches, camera(6))
    assert ([(p.file, p.number) for p in places], skipped) == ([(name, n) for n in range(6)], [])
    if name != "a.h264":  # it stores no times
        assert [p.seconds for p in places] == pytest.approx([n / 10 for n in range(6)])


def test_a_grey_video_suits_either_kind_of_model():
    grey = camera(3)[:, :1]
    write_video("a.mkv", grey.expand(-1, 3, -1, -1), "ffv1", "gray")
    assert_near(read("a.mkv", channels=1)[0], grey)
    assert_near(read("a.mkv", channels=3)[0], grey.expand(-1, 3, -1, -1))


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, -90, 180])
def test_a_phones_video_is_turned_upright_and_mirrored_as_it_says(degrees, mirror):
    images = camera(2)[:, :, :16]
    turned = images.rot90(degrees // 90, (2, 3))
    assert_near(read(write_video("a.mp4", images, rotation=degrees, mirror=mirror))[0], turned.flip([3] * mirror))


def test_wide_pixels_are_made_square():
    assert read(write_video("a.mp4", camera(2), aspect=Fraction(2)))[0][0].shape == (2, 3, 32, 64)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_a_variable_frame_rate_keeps_its_times_and_loses_nothing(name):
    _, places, skipped = read(write_video(name, camera(5), times=[0, 100, 200, 2000, 5500]))
    assert ([p.seconds for p in places], skipped) == (pytest.approx([0, 0.1, 0.2, 2, 5.5]), [])
    assert [p.number for p in places] == list(range(5))


@pytest.mark.parametrize(("name", "codec"), [("a.mkv", "libx264"), ("a.mkv", "ffv1"), ("a.ts", "libx264")])
@pytest.mark.parametrize("fill", [b"\0", b""])
def test_frames_after_a_damaged_stretch_keep_their_numbers_and_the_lost_are_counted(name, codec, fill):
    content = Path(write_video(name, camera(100), codec, cluster_time_limit="500")).read_bytes()
    start, end = len(content) // 3, len(content) // 2
    Path(name).write_bytes(content[:start] + fill * (end - start) + content[end:])
    skipped = []
    batches = batches_of(frames_in(name, Preprocessing()), None, lambda _, count: skipped.append(count))
    places = [p for batch in batches for p in batch.places]
    assert [p.number for p in places] == [round(10 * p.seconds) for p in places]
    assert (places[-1].number, len(places) < 90, len(places) + sum(skipped)) == (99, True, 100)


@pytest.mark.parametrize(("name", "codec"), [("a.ts", "libx264"), ("a.wmv", "wmv2")])
def test_a_long_damaged_stretch_is_passed_and_counted(name, codec):
    noise = torch.rand(100, 3, 64, 64, generator=torch.Generator().manual_seed(0))
    content = Path(write_video(name, noise, codec)).read_bytes()
    start, end = len(content) // 4, 3 * len(content) // 4  # in the TS, over 64 KB
    Path(name).write_bytes(content[:start] + bytes(end - start) + content[end:])
    _, places, skipped = read(name)
    assert (places[-1].number, len(places) < 70, "it is damaged there" in skipped[0]) == (99, True, True)


@pytest.mark.parametrize(("first", "sound"), [(0, 5), (600, 0)])
def test_a_whole_mkv_with_longer_sound_or_a_late_start_is_not_cut(first, sound):
    with av.open("a.mkv", "w") as container:
        video, audio = container.add_stream("ffv1", 10, width=8, height=8), container.add_stream("pcm_s16le", 8000)
        for number in range(5):
            frame = av.VideoFrame.from_ndarray(np.zeros((8, 8, 3), np.uint8))
            frame.pts = first + number
            container.mux(video.encode(frame))
        for _ in range(sound):
            samples = av.AudioFrame.from_ndarray(np.zeros((1, 16000), np.int16))
            samples.sample_rate = 8000
            container.mux(audio.encode(samples))
    _, places, skipped = read("a.mkv")
    assert ([p.seconds for p in places], skipped) == (pytest.approx([0, 0.1, 0.2, 0.3, 0.4]), [])


def write_deep_video(values, pixels, **tags):
    """A frame for each grey value."""
    with av.open("deep.mkv", "w") as container:
        stream = container.add_stream("ffv1", 10, width=8, height=8, pix_fmt=pixels, **tags)
        for value in values:
            if pixels.startswith("gray"):
                frame = av.VideoFrame.from_ndarray(np.full((8, 8), value, np.uint16), pixels)
            else:
                frame = av.VideoFrame.from_ndarray(np.full((8, 8, 3), value, np.uint16), "rgb48le")
            container.mux(stream.encode(frame))
    return "deep.mkv"


def greys(*given, **keywords):
    return torch.cat(read(*given, **keywords)[0]).mean((1, 2, 3)).tolist()


@pytest.mark.parametrize("pixels", ["gray16le", "gbrp16le"])
def test_a_video_of_16_bits_has_one_range_or_is_refused(pixels):
    assert greys(write_deep_video([257, 65535], pixels)) == pytest.approx([1 / 255, 1])
    with pytest.raises(ShiftplugError, match="--pixel-range 0,4095"):
        read(write_deep_video([819, 4095], pixels))
    assert greys("deep.mkv", pixel_range=(0, 4095)) == pytest.approx([0.2, 1])
    assert read("deep.mkv", pixel_range=(0, 4095))[0][0].shape == (2, 3, 8, 8)


def test_a_pixel_range_is_in_a_videos_own_bits():
    assert greys(write_deep_video([819], "gray12le")) == pytest.approx([0.2], abs=0.005)
    assert greys("deep.mkv", pixel_range=(0, 1023)) == pytest.approx([0.8], abs=0.005)


def test_hdr_is_converted():
    """PQ's signals for 0.1 and for 203 nits, which is reference white."""
    write_deep_video([round(65535 * signal) for signal in (0.062, 0.58)], "gbrp10le", color_trc=16, color_primaries=9)
    assert greys("deep.mkv") == pytest.approx([0, 1], abs=0.05)


@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.png", "a.tif"])
def test_each_frame_of_an_animation_or_page_of_a_tiff_is_played(name):
    first, *others = (Image.new("RGB", (8, 8), (grey,) * 3) for grey in (51, 102, 204))
    first.save(name, save_all=True, append_images=others, duration=[100, 300, 100], lossless=True)
    for given in (name, ".", [name], Image.open(name)):
        assert greys(given) == pytest.approx([0.2, 0.4, 0.8])
    times = [None] * 3 if name == "a.tif" else [0, 0.1, 0.4]
    assert [(p.number, p.seconds) for p in read(name)[1]] == list(enumerate(times))


def test_a_phones_preview_is_no_second_frame():
    Image.new("RGB", (8, 8)).save("a.jpg", "MPO", save_all=True, append_images=[Image.new("RGB", (4, 4))])
    assert len(read("a.jpg")[1]) == 1


@pytest.mark.parametrize("bright", [np.uint8(204), np.uint16(204 * 257)])
@pytest.mark.filterwarnings("ignore:.*read as dark")
def test_one_dim_image_of_16_bits_stops_no_run(bright):
    files = [f"{number}.png" for number in range(5)]
    for file in files:
        Image.fromarray(np.full((4, 4), np.uint16(2570) if file == "3.png" else bright)).save(file)
    for given in (".", files, Playlist(files), map(Image.open, files)):
        assert greys(given, channels=1) == pytest.approx([0.8, 0.8, 0.8, 10 / 255, 0.8])
    assert greys(files[3:] + files[:3], channels=1)[0] == pytest.approx(10 / 255)


def test_a_black_first_frame_does_not_settle_the_range():
    with pytest.raises(ShiftplugError, match="--pixel-range 0,4095"):
        read(Image.fromarray(np.full((4, 4), value, np.uint16)) for value in (0, 4000))


def test_an_empty_frame_is_skipped():
    empty = [np.zeros((0, 0, 3), np.uint8), np.array([]), torch.zeros(3, 0, 8), Image.new("RGB", (0, 0))]
    _, places, skipped = read([*empty, torch.zeros(3, 8, 8)])
    assert ([p.number for p in places], len(skipped)) == ([4], 4)


def test_a_change_of_size_ends_the_batch_or_is_resized_away():
    parts = [Path(write_video(f"{side}.h264", camera(3, side))).read_bytes() for side in (32, 48)]
    Path("both.h264").write_bytes(b"".join(parts))
    assert [tuple(batch.shape) for batch in read("both.h264")[0]] == [(3, 3, 32, 32), (3, 3, 48, 48)]
    assert [len(batch) for batch in batches_at("both.h264", (16, 16))] == [6]


def batches_at(given, size):
    return [batch.images for batch in batches_of(frames_in(given, Preprocessing(size=size)), None, print)]


def test_a_damaged_packet_is_skipped_and_later_frames_keep_their_numbers():
    content = bytearray(Path(write_video("a.mp4", camera(20))).read_bytes())
    with av.open("a.mp4") as container:
        start, size = [(packet.pos, packet.size) for packet in container.demux()][9]
    content[start : start + size] = b"\xff" * size
    Path("a.mp4").write_bytes(content)
    _, places, (why,) = read("a.mp4")
    assert why.startswith("cannot read frame 9 of a.mp4: it is damaged")
    assert [(p.number, round(10 * p.seconds)) for p in places] == [(n, n) for n in range(20) if n != 9]


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})])
def test_a_cut_file_gives_what_it_has_and_says_so(name, options):
    content = Path(write_video(name, camera(60), **options)).read_bytes()
    Path(name).write_bytes(content[: len(content) // 2])
    _, places, skipped = read(name)
    assert 15 < len(places) < 35
    assert "of the 6.0 s that it states; it may be cut" in skipped[-1]


def test_a_cut_avi_says_so():
    content = Path(write_video("a.avi", camera(60))).read_bytes()
    assert not read("a.avi")[2]
    Path("a.avi").write_bytes(content[: content.index(b"idx1") // 2])
    assert "of the 6.0 s that it states; it may be cut" in read("a.avi")[2][-1]


def test_what_is_no_video_is_refused_at_once(monkeypatch):
    Path("cut.mp4").write_bytes(Path(write_video("a.mp4", camera(20))).read_bytes()[:2000])
    with wave.open("sound.wav", "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(800))
    Path("notes.txt").write_text("a line of text\n" * 200)
    Path("set.npz").touch()
    Path("empty").mkdir()
    for name, why in {
        "cut.mp4": "has no index",
        "sound.wav": "has no video stream",
        "notes.txt": "give a video, an image or a folder",
        "set.npz": "holds arrays",
        "empty": "has no images or videos",
        "absent.mp4": "does not exist",
        "rtsp://127.0.0.1/camera": "only predict reads a URL",
    }.items():
        with pytest.raises(ShiftplugError, match=why):
            Playlist([name])
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ShiftplugError, match=r'pip install "shiftplug\[video\]"'):
        Playlist(["a.mp4"])


def test_folders_and_videos_play_in_natural_order():
    for folder in ("stills", "clips"):
        Path(folder).mkdir()
    for number in (10, 2, 1):
        Image.new("RGB", (32, 32)).save(f"stills/{number}.png")
        write_video(f"clips/part{number}.mp4", camera(1))
    Path("stills/3.png").write_text("not an image")
    Path("stills/.hidden.png").touch()
    _, places, (why,) = read(Playlist(["stills", "clips"]))
    stills = [("stills/1.png", 0), ("stills/2.png", 1), ("stills/10.png", 3)]
    assert [(p.file, p.number) for p in places] == stills + [(f"clips/part{n}.mp4", 0) for n in (1, 2, 10)]
    assert "stills/3.png" in why


def test_deep_images_share_one_range_or_are_refused():
    Path("deep").mkdir()
    for number, value in enumerate((800, 4000)):
        Image.fromarray(np.full((4, 4), value, np.uint16)).save(f"deep/{number}.png")
    with pytest.raises(ShiftplugError, match="--pixel-range 0,4095"):
        read("deep")
    with pytest.raises(ShiftplugError, match="--pixel-range 0,4095"):
        frames_in(Playlist([write_video("a.mp4", camera(1)), "deep"]), Preprocessing())
    assert read("deep", pixel_range=(0, 4000))[0][0][:, 0, 0, 0].tolist() == pytest.approx([0.2, 1])
    assert read([np.full((4, 4), 800, np.uint16)], pixel_range=(0, 4000))[0][0].max() == pytest.approx(0.2)


IMAGES = (255 * camera(6, 8)).round() / 255
LABELS = torch.arange(6)


def saved():
    for number, array in enumerate(as_arrays(IMAGES)):
        Image.fromarray(array).save(f"{number}.png")
        yield f"{number}.png"


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (saved, [6]),
        (lambda: [(path, "a cat") for path in saved()], [6]),
        (lambda: map(Image.fromarray, as_arrays(IMAGES)), [6]),
        (lambda: as_arrays(IMAGES), [6]),
        (lambda: np.stack(as_arrays(IMAGES)), [6]),
        (lambda: IMAGES, [6]),
        (lambda: (255 * IMAGES).round().byte(), [6]),
        (lambda: (IMAGES, LABELS), [6]),
        (lambda: IMAGES.split(4), [4, 2]),
        (lambda: [as_arrays(part) for part in IMAGES.split(2)], [2, 2, 2]),
        (lambda: TensorDataset(IMAGES, LABELS), [6]),
        (lambda: DataLoader(TensorDataset(IMAGES, LABELS), 4), [4, 2]),
        (lambda: DataLoader([{"image": image, "label": 1, "frame": 3} for image in IMAGES], 5), [5, 1]),
        (lambda: DataLoader([(path, 1) for path in saved()], 3), [3, 3]),
    ],
)
def test_any_iterable_gives_the_same_frames(make, sizes):
    batches, places, _ = read(make())
    assert_same(torch.cat(batches), IMAGES)
    assert (list(map(len, batches)), [p.number for p in places]) == (sizes, list(range(6)))
    assert list(map(len, read(make(), 5)[0])) == [5, 1]


def test_a_camera_may_lose_a_frame_and_fill_one_buffer_again():
    def capture():
        buffer = torch.empty(3, 8, 8)
        for value in (0.25, None, torch.nan, 0.5):
            yield value and buffer.fill_(value)

    (batch,), places, skipped = read(capture())
    assert (batch.mean((1, 2, 3)).tolist(), [p.number for p in places], len(skipped)) == ([0.25, 0.5], [0, 3], 2)


@pytest.mark.parametrize(
    ("given", "why"),
    [(3, "not a int"), ([3], "a frame is a int"), ([{"x": IMAGES}], "call its image"), (IMAGES - 2, "normalised")],
)
def test_what_is_no_frame_is_refused(given, why):
    with pytest.raises(ShiftplugError, match=why):
        read(given)


@pytest.mark.filterwarnings("error")
def test_a_video_with_a_title_in_another_encoding_is_read_without_a_warning():
    path = write_video(Path("a.mkv"), camera(3))
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"L\xe9vf"))
    assert len([frame.read() for frame in frames_in(path, Preprocessing())]) == 3
