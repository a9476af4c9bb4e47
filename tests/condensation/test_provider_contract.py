"""Every registered provider keeps every line of the contract. What `provide` itself does is tested once."""

from functools import partial

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import shiftplug
from shiftplug._condensation.contract import LINES, ProviderUnderTest
from shiftplug._core.plugins.options import list_options
from shiftplug._core.plugins.registry import registry
from support import assert_same, briefly, random_state, toy_data, toy_test

NAMES = [entry.full_name for entry in registry().entries if entry.kind == "provider"]

pytestmark = pytest.mark.filterwarnings("ignore:too few images were forgotten")


def provide(data, name="random", **given):
    return shiftplug.provide(name, data, **{"ipc": 2} | briefly(name) | given)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("line", LINES, ids=lambda line: line.__name__)
def test_keeps_each_line_that_the_command_checks(name, line, device):
    line(ProviderUnderTest(partial(provide, name=name), device))


@pytest.mark.parametrize("name", NAMES)
def test_reports_progress_and_records_its_options_and_leaves_its_input(name, tmp_path):
    (images, labels), calls, before = toy_data(), [], random_state()
    small = provide((images, labels), name, progress=lambda done, total: calls.append((done, total)))
    assert (random_state(), calls[-1][0]) == (before, calls[-1][1])
    assert_same(images, toy_data()[0])
    small.save(tmp_path / "set")
    assert shiftplug.CondensedSet.load(tmp_path / "set").provenance == small.provenance
    assert small.provenance["options"].keys() >= list_options(registry().select("provider", name).options).keys()


@pytest.mark.parametrize("name", NAMES)
def test_options_are_typed_and_checked(name):
    with pytest.raises(ValueError, match="unknown option 'nonsense'") as refusal:
        provide(toy_data(), name, nonsense=1)
    for option in list_options(registry().select("provider", name).options):
        assert option in str(refusal.value)
        with pytest.raises(ValueError, match=f"option {option}="):
            provide(toy_data(), name, **{option: object()})


@pytest.mark.parametrize("shape", [(3, 32, 48), (1, 5, 4)])
def test_returns_a_dataset_that_can_be_scored(shape, device):
    small = provide(toy_data(3, shape), device=device)
    assert (small.images.dtype, small.images.is_cpu) == (torch.float32, True)
    assert_same(next(iter(DataLoader(small, batch_size=6))), [small.images, small.labels])
    assert len(shiftplug.score(small, toy_test(2, shape), epochs=1).accuracies) == 1


@pytest.mark.parametrize("name", ["shiftplug:random", "shiftplug:dc", "shiftplug:dc-fast"])
def test_another_seed_gives_another_set(name):
    options = {"iterations": 1} if "dc" in name else {}
    one, other = (shiftplug.provide(name, toy_data(20), ipc=1, seed=seed, **options) for seed in (0, 1))
    assert not torch.equal(one.images, other.images)


def test_takes_any_dataset_or_a_pair_of_arrays():
    images, labels = toy_data()
    given = images.clone()
    expected = provide((images, labels)).images
    assert_same(provide(TensorDataset(images / 255, labels)).images, expected)
    assert_same(provide((images.permute(0, 2, 3, 1).numpy(), labels.tolist())).images, expected)
    assert_same(images, given)


def test_labels_with_gaps_are_kept():
    images, labels = toy_data()
    dense, gapped = provide((images, labels)), provide((images, labels * 3 + 1))
    assert_same(gapped.images, dense.images)
    assert_same(gapped.labels, dense.labels * 3 + 1)


def test_refuses_a_class_smaller_than_ipc(npz):
    with pytest.raises(ValueError, match="class 'ant' has only 6 images; lower ipc"):
        provide(shiftplug.load_data(npz), ipc=7)


@pytest.mark.parametrize("ipc", [0, -1, 1.5, True, "2"])
def test_refuses_an_ipc_that_is_no_count(ipc):
    with pytest.raises(ValueError, match="ipc must be a whole number"):
        provide(toy_data(), ipc=ipc)


def test_a_saved_set_records_what_made_it(npz, tmp_path):
    small = provide(shiftplug.load_data(npz), seed=4)
    small.save(tmp_path / "set.safetensors")
    loaded = shiftplug.CondensedSet.load(tmp_path / "set.safetensors")
    assert_same([loaded.images, loaded.labels], [small.images, small.labels])
    assert (loaded.classes, loaded.mean, loaded.std) == (["ant", "bee", "cat"], small.mean, small.std)

    record = loaded.provenance
    assert record == small.provenance | {"data": small.provenance["data"] | {"source": "toy.npz"}}
    assert (record["provider"], record["ipc"], record["seed"]) == ("random", 2, 4)
    assert (record["data"]["source"], record["data"]["kind"], record["data"]["images"]) == ("toy.npz", "user", 18)
    assert record["data"]["sha256"] != provide(toy_data(7)).provenance["data"]["sha256"]
    assert torch.__version__.startswith(record["versions"]["torch"])


def test_a_score_is_the_same_under_a_hosts_autocast():
    small, test = (
        shiftplug.provide("random", toy_data(), ipc=1),
        (torch.rand(300, 3, 8, 8), torch.arange(3).repeat(100)),
    )
    with torch.autocast("cpu"):
        hosted = shiftplug.score(small, test, epochs=2, networks=2)
    assert hosted == shiftplug.score(small, test, epochs=2, networks=2)
