"""Downloads, from a server on loopback that breaks as real ones do."""

import hashlib
import http.server
import io
import pickle
import random
import socket
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import numpy as np
import pytest
import scipy.io
import torchvision

from shiftplug import ShiftplugError, load_data
from shiftplug._data.readers import download as transfer
from shiftplug._data.readers.download import RemoteArchive, download, fetch_archive, partial_path

CONTENT = random.Random(0).randbytes(10_000)


def md5(content):
    return hashlib.md5(content).hexdigest()


class Handler(http.server.BaseHTTPRequestHandler):
    """Each request takes one of the server's `faults`: a status, or the share of the file at which to break."""

    def do_GET(self):
        host, asked = self.server, self.headers["Range"]
        host.requests.append((self.headers["User-Agent"], asked))
        fault, size = host.faults.pop(0) if host.faults else 1.0, len(host.content)
        start = int(asked[6:-1]) if asked and host.ranges else 0
        if isinstance(fault, int):
            return self.send_error(fault)
        self.send_response(416 if start >= size else 206 if start else 200)
        if start:
            self.send_header("Content-Range", f"bytes {'*' if start >= size else f'{start}-{size - 1}'}/{size}")
        self.send_header("Content-Length", str(max(size - start, 0)))
        self.end_headers()
        self.wfile.write(host.content[start : int(fault * size)])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setattr(transfer, "_BACKOFF", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.content, server.faults, server.ranges, server.requests = CONTENT, [], True, []
        server.url = f"http://127.0.0.1:{server.server_port}/file.tar"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def ranges(host):
    return [asked for _, asked in host.requests]


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def tar_of(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:") as tar:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


@pytest.mark.parametrize("honours_range", [True, False])
def test_a_break_at_95_percent_is_retried_from_there_under_our_name(honours_range, host, tmp_path):
    host.faults, host.ranges = [503, 0.95], honours_range
    download(host.url, tmp_path / "file")
    assert files(tmp_path) == {"file": CONTENT}
    assert ranges(host) == [None, None, "bytes=9500-"]
    assert {agent for agent, _ in host.requests} == {f"shiftplug/{version('shiftplug')}"}


def test_it_goes_on_while_it_gets_further_and_a_later_run_continues(host, tmp_path):
    host.faults = [share / 10 for share in range(1, 10)] + [0.9] * 4
    with pytest.raises(ShiftplugError, match="a new try continues from byte 9,000"):
        download(host.url, tmp_path / "file", md5(CONTENT))
    assert not (tmp_path / "file").exists()
    download(host.url, tmp_path / "file", md5(CONTENT))
    assert (files(tmp_path), ranges(host)[13:]) == ({"file": CONTENT}, ["bytes=9000-"])


@pytest.mark.parametrize(
    ("left", "expected"),
    [(b"wrong", ["bytes=5-", None]), (CONTENT, ["bytes=10000-"]), (CONTENT + b"x", ["bytes=10001-", None])],
    ids=["damaged", "whole", "too long"],
)
def test_whatever_an_earlier_run_left_gives_the_right_file(left, expected, host, tmp_path):
    partial_path(tmp_path / "file").write_bytes(left)
    download(host.url, tmp_path / "file", sha256=hashlib.sha256(CONTENT).hexdigest()[:8])
    assert (files(tmp_path), ranges(host)) == ({"file": CONTENT}, expected)


@pytest.mark.parametrize(
    ("faults", "cause", "requests"),
    [([], f"has the MD5 {md5(CONTENT)}, not 0", 1), ([404], "404", 1), ([503] * 9, "503", 5)],
)
def test_a_download_that_cannot_be_made_leaves_nothing(faults, cause, requests, host, tmp_path):
    host.faults = list(faults)
    with pytest.raises(ShiftplugError, match=cause):
        download(host.url, tmp_path / "new/file", "0" * 32)
    assert (files(tmp_path), len(host.requests)) == ({}, requests)


@pytest.mark.usefixtures("host")
def test_an_unreachable_host_is_tried_once_and_the_place_for_the_file_is_named(tmp_path, monkeypatch):
    tries, connect = [], socket.socket.connect
    monkeypatch.setattr(socket.socket, "connect", lambda *given: tries.append(1) or connect(*given))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/cifar.tar.gz"
        monkeypatch.setattr(torchvision.datasets.CIFAR10, "url", url)
        with pytest.raises(ShiftplugError, match=f"put {url} in {tmp_path}"):
            load_data("cifar10", root=tmp_path)
    assert (tries, files(tmp_path)) == ([1], {})


def test_of_several_ranks_one_fetches_an_archive(host, tmp_path):
    host.content, host.faults = tar_of({"C/fog.npy": CONTENT, "C/labels.npy": b"1"}), [0.5]

    def rank(_):
        fetch_archive(RemoteArchive(host.url, md5(host.content), 1e-5), tmp_path / "C", lacking="fog")
        return files(tmp_path / "C")

    with ThreadPoolExecutor(4) as ranks:
        assert list(ranks.map(rank, range(4))) == [{"fog.npy": CONTENT, "labels.npy": b"1"}] * 4
    assert (ranges(host), list(tmp_path.iterdir())) == ([None, f"bytes={len(host.content) // 2}-"], [tmp_path / "C"])


@pytest.mark.parametrize("name", ["cifar10", "svhn"])
def test_a_named_set_resumes_and_is_fetched_by_one_rank(name, host, tmp_path, monkeypatch):
    if name == "svhn":
        scipy.io.savemat(buffer := io.BytesIO(), {"X": np.zeros((32, 32, 3, 2), np.uint8), "y": [[1], [10]]})
        host.content = buffer.getvalue()
        monkeypatch.setitem(torchvision.datasets.SVHN.split_list, "train", [host.url, "train.mat", md5(host.content)])
    else:
        batch = pickle.dumps({"data": np.zeros((2, 3072), np.uint8), "labels": [1, 0], "names": ["a", "b"]})
        host.content, listed = tar_of({"cifar-10-batches-py/batch": batch}), [["batch", md5(batch)]]
        published = {"url": host.url, "filename": "c.tar", "tgz_md5": md5(host.content), "train_list": listed}
        meta = {"filename": "batch", "key": "names", "md5": md5(batch)}
        for key, value in (published | {"test_list": listed, "meta": meta}).items():
            monkeypatch.setattr(torchvision.datasets.CIFAR10, key, value)
    host.faults = [0.95]
    with ThreadPoolExecutor(3) as ranks:
        assert list(ranks.map(lambda _: load_data(name, root=tmp_path).labels.tolist(), range(3))) == [[1, 0]] * 3
    assert ranges(host) == [None, f"bytes={int(0.95 * len(host.content))}-"]
    assert list(tmp_path.glob(".*")) == []
