"""Each feature as a program calls it. A job gets ready in an input's folder, and gives the work to be timed."""

import tempfile
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

import shiftplug
from benchmarks.floors import Work, onnx_by_frame
from benchmarks.speed import MODEL


def _source() -> shiftplug.Method:
    return shiftplug.adapt("source", shiftplug.load_model(MODEL))


def _predict(frames: str, report: str | None = None) -> Work:
    method = _source()
    return lambda: list(shiftplug.predict(method, frames, report=report))


predict_photos = partial(_predict, "photos")
predict_video = partial(_predict, "video.mp4")
drift_report = partial(_predict, "photos", "out/report.html")


def evaluate() -> Work:
    method = _source()
    return lambda: shiftplug.evaluate(method, shiftplug.load_domains("photos"), batch_size=16)


def lightning_test() -> Work:
    """With a worker, as a DataLoader decodes beside the model."""
    from lightning import Trainer

    from shiftplug.hosts.lightning import AdaptingModule

    method, trainer = _source(), Trainer(logger=False, enable_progress_bar=False, accelerator="cpu")
    data = shiftplug.load_data("photos").for_model(method.model.preprocessing)
    return lambda: trainer.test(AdaptingModule(method), DataLoader(data, 16, num_workers=1), verbose=False)


def pick() -> Work:
    return partial(shiftplug.pick, shiftplug.load_model(MODEL), "photos", count=8)


def _night() -> shiftplug.Method:
    return shiftplug.Method.load("../night.state", shiftplug.load_model(MODEL))


def _by_frame(answer: Callable[[Tensor], Tensor]) -> Work:
    frames = np.load("night.npy", mmap_mode="r")
    return torch.no_grad()(lambda: [answer(torch.tensor(frame[None]) / 255) for frame in frames])


def settled() -> Work:
    return _by_frame(_night())


def live() -> Work:
    def serve() -> None:
        with served:
            work()

    work = _by_frame(served := shiftplug.Live(_night()))
    return serve


def frozen() -> Work:
    return _by_frame(_night().freeze())


frozen_onnx = partial(onnx_by_frame, "../frozen.onnx")


def condense() -> Work:
    return lambda: shiftplug.provide("dc", shiftplug.load_data("photos", size=32), ipc=1, iterations=2)


def lightning_condense() -> Work:
    from shiftplug.hosts.lightning import CondensedDataModule

    def prepare() -> None:
        root = tempfile.mkdtemp(dir="out")
        module = CondensedDataModule("photos", "dc", size=32, ipc=1, options={"iterations": 2}, root=root)
        module.prepare_data()
        module.setup("fit")

    return prepare


def score() -> Work:
    small = shiftplug.CondensedSet.load("set.safetensors")
    return lambda: shiftplug.score(small, shiftplug.load_data("arrays.npz"), epochs=4, networks=1)


def export() -> Work:
    small = shiftplug.CondensedSet.load("set.safetensors")
    return lambda: small.export(tempfile.mkdtemp(dir="out"), "imagefolder")


def _read(source: str) -> Work:
    def read() -> None:
        data = shiftplug.load_data(source)
        for rows in torch.arange(len(data)).split(16):
            data.read(rows)

    return read


read_folders = partial(_read, "photos")
read_csv = partial(_read, "labels.csv")
read_parquet = partial(_read, "table.parquet")
