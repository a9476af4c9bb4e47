"""The cache of finished work."""

import shutil

import pytest
import torch

from shiftplug._core.cache import TensorCache
from support import TESTS


def test_an_item_is_made_once_for_each_key_and_again_if_it_is_damaged():
    made = []

    def get(key):
        return TensorCache("features").get(key, lambda: made.append(key) or {"features": torch.ones(4)})

    for key in ("a", "a", "b"):
        assert get(key)["features"].tolist() == [1] * 4
    path = TensorCache("features").path("a")
    assert path.stat().st_mode & 0o077 == 0
    path.write_bytes(path.read_bytes()[:-1] + b"\0")
    assert get("a")["features"].tolist() == [1] * 4
    assert made == ["a", "b", "a"]


def test_a_cache_that_cannot_be_written_warns_once(tmp_path):
    (tmp_path / "file").touch()
    cache = TensorCache("features", tmp_path / "file")
    with pytest.warns(UserWarning, match="not cached") as said:
        assert [cache.get(key, lambda: {"x": torch.ones(1)})["x"].item() for key in "ab"] == [1, 1]
    assert len(said) == 1


def test_released_features_are_read(tmp_path):
    cache = TensorCache("features", tmp_path)
    shutil.copy(TESTS / "fixtures" / "cached-features-v1.safetensors", cache.path("key"))
    assert cache.find("key").keys() == {"features"}
