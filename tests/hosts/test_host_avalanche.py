import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import shiftplug
from support import (
    METHODS,
    PROVIDERS,
    assert_same,
    briefly,
    drifting,
    evaluated,
    host,
    snippets,
    taught,
    toy_data,
    watched,
)

CondensedBuffer = host("avalanche").CondensedBuffer

from avalanche.benchmarks import benchmark_from_datasets, class_incremental_benchmark, nc_benchmark  # noqa: E402
from avalanche.benchmarks.utils import as_classification_dataset  # noqa: E402
from avalanche.evaluation.metrics import accuracy_metrics  # noqa: E402
from avalanche.training import Naive  # noqa: E402
from avalanche.training.plugins import EvaluationPlugin, ReplayPlugin  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:too few images", "ignore:No loggers")


def dataset(images, labels):
    made = TensorDataset(images, labels)
    made.targets = labels.tolist()
    return made


def experience(images, labels):
    return SimpleNamespace(dataset=as_classification_dataset(dataset(images, labels)))


def split(classes=4, experiences=2, tasks=False):
    images, labels = toy_data(12, classes=classes)
    data = dataset((images / 255 - 0.5) / 0.2, labels)
    return nc_benchmark(data, data, experiences, tasks, shuffle=False, class_ids_from_zero_in_each_exp=tasks)


def naive(model, *plugins):
    evaluator = EvaluationPlugin(accuracy_metrics(experience=True, stream=True), loggers=[])
    sizes = {"train_mb_size": 8, "eval_mb_size": 8, "train_epochs": 3}
    sgd = torch.optim.SGD(model.parameters(), 0.05)
    return Naive(model=model, optimizer=sgd, plugins=list(plugins), evaluator=evaluator, **sizes)


def kept(buffer):
    return torch.stack([item[0] for item in buffer.buffer]), [tuple(map(int, item[1:])) for item in buffer.buffer]


@pytest.mark.parametrize("name", PROVIDERS)
def test_the_buffer_holds_what_provide_gives(name, example):
    images, labels = toy_data()
    buffer = CondensedBuffer(7, name, options=briefly(name), seed=1)
    buffer.post_adapt(None, experience(images / 255, 2 * labels + 3))
    plain = {"whiten": False} if name == "dc-plus" else {}  # a host trains on the images as they are
    expected = shiftplug.provide(name, (images / 255, 2 * labels + 3), ipc=2, seed=1, **briefly(name) | plain)
    assert_same(kept(buffer)[0], expected.images)
    assert list(buffer.buffer.targets) == expected.labels.tolist()


@pytest.mark.parametrize("name", METHODS)
def test_a_strategy_evaluates_a_method_to_the_error_of_evaluate(name, example):
    model, domains = drifting()
    method = taught(shiftplug.adapt(name, model), domains["dim"][0])
    report, expected = evaluated(name, model, domains)
    stream = benchmark_from_datasets(test=[experience(*pair).dataset for pair in domains.values()]).test_stream
    logits, results = watched(method), naive(method).eval(stream)
    errors = [100 - 100 * value for key, value in results.items() if key.startswith("Top1_Acc_Exp")]
    assert errors == pytest.approx(list(report.errors.values()))
    assert_same(logits, expected)


@pytest.mark.parametrize("kind", ["classes", "one class at a time", "tasks", "without task labels"])
def test_replay_trains_within_its_memory(kind):
    benchmark = split(experiences=4 if kind.startswith("one") else 2, tasks=kind == "tasks")
    if kind == "without task labels":
        data = experience(toy_data(12, classes=4)[0] / 255, toy_data(12, classes=4)[1]).dataset
        benchmark = class_incremental_benchmark(
            {"train": data, "test": data}, num_experiences=2, class_order=[0, 1, 2, 3]
        )
    buffer = CondensedBuffer(8, options={"iterations": 2})
    plugin = ReplayPlugin(8, storage_policy=buffer, task_balanced_dataloader=kind == "tasks")
    strategy = naive(nn.Sequential(nn.Flatten(), nn.Linear(192, 4)), plugin)
    for each in benchmark.train_stream:
        strategy.train(each)
        assert len(buffer.buffer) in (6, 8)
    expected = {"tasks": [(0, 0), (1, 0), (0, 1), (1, 1)], "without task labels": [(0,), (1,), (2,), (3,)]}
    assert kept(buffer)[1] == [each for each in expected.get(kind, [(label, 0) for label in range(4)]) for _ in "12"]
    assert_same(kept(pickle.loads(pickle.dumps(buffer))), kept(buffer))  # as Avalanche's checkpoints do


def test_normalised_images_come_back_on_their_own_scale():
    first, buffer = split().train_stream[0], CondensedBuffer(100, "random", ipc=3, transform=torch.neg)
    buffer.post_adapt(None, first)
    real = torch.stack([item[0] for item in first.dataset])
    assert (-kept(buffer)[0][:, None] - real).abs().amax((2, 3, 4)).amin(1).tolist() == pytest.approx([0] * 6, abs=1e-5)
    assert_same(buffer.buffer.eval()[0][0], -buffer.buffer[0][0])


def test_shares_shrink_small_classes_stay_and_slots_count():
    images, labels = toy_data(12)
    rows = (labels > 0) | (torch.arange(36) == 0)
    buffer = CondensedBuffer(9, options={"iterations": 1, "pack": True})
    buffer.post_adapt(None, experience(images[rows] / 255, labels[rows]))
    assert torch.tensor(list(buffer.buffer.targets)).bincount().tolist() == [1, 12, 12]
    assert_same(buffer.buffer[0][0], images[0] / 255)
    buffer.resize(None, 3)
    assert (buffer.max_size, len(buffer.buffer)) == (3, 9)
    with pytest.raises(ValueError, match="3 images cannot hold 5 classes"):
        buffer.post_adapt(None, experience(images[labels < 2] / 255, labels[labels < 2] + 7))
    assert set(buffer.buffer.targets) == {0, 1, 2}


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match="unknown provider"):
        CondensedBuffer(10, "nothing")
    with pytest.raises(ValueError, match="float CHW images"):
        CondensedBuffer(10).post_adapt(None, experience(torch.rand(4, 784), torch.arange(4)))


def test_the_manuals_snippet():
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 4))
    scope = {"benchmark": split(), "model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)}
    exec(snippets("hosts.md", "Avalanche")[0].replace('"dc-fast"', '"dc-fast", options={"iterations": 2}'), scope)
    assert list(scope["buffer"].buffer.targets) == [0, 1, 2, 3]
