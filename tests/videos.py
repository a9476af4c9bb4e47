"""Small videos for tests."""

from fractions import Fraction

import av
import numpy as np
import torch

from support import scenes


def camera(count, side=32, seed=0):
    """One scene that sways, as float images."""
    scene = scenes(1, side=side + 4, seed=seed)[0][0]
    return torch.stack([scene[:, 2 : 2 + side, n // 4 % 3 :][:, :, :side] for n in range(count)])


def as_arrays(images):
    return list((255 * images).round().byte().permute(0, 2, 3, 1).contiguous().numpy())


def write_video(
    path, images, codec="libx264", pixels="yuv420p", *, times=None, rotation=0, mirror=False, aspect=None, **options
):
    """Ten frames a second, or at `times` in milliseconds."""
    arrays = as_arrays(images)
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(codec, 10, width=arrays[0].shape[1], height=arrays[0].shape[0], pix_fmt=pixels)
        stream.codec_context.time_base, stream.cctx.thread_count = Fraction(1, 1000), 1
        stream.cctx.options = (
            {"crf": "5", "g": "5", "bf": "0"} if codec == "libx264" else {"crf": "0"} if "264rgb" in codec else {}
        )
        if rotation or mirror:
            stream.set_display_rotation(rotation, hflip=mirror)
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        for number, array in enumerate(arrays):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(array))
            frame.pts, frame.time_base = times[number] if times else 100 * number, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
