import sys

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dense_nets
import shiftplug
from colours import class_folders
from support import (
    METHODS,
    PROVIDERS,
    Net,
    assert_same,
    briefly,
    drifting,
    evaluated,
    host,
    snippets,
    taught,
    toy_data,
    write_folder,
)

ours = host("lightning")
lightning = sys.modules["lightning"]

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


class Learner(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.seen = nn.Sequential(nn.Flatten(), nn.Linear(192, 3)), {"train": [], "val": []}

    def forward(self, images):
        return self.net(images)

    def training_step(self, batch, index):
        self.seen["train"].append(batch[0])
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.seen["val"].append(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.fixture
def trainer():
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    return lightning.Trainer(accelerator="cpu", max_epochs=1, num_sanity_val_steps=0, **quiet)


@pytest.fixture
def photos(tmp_path):
    """The test split has another size, and lacks a class."""
    images, labels = toy_data(shape=(3, 16, 16))
    write_folder(tmp_path / "photos/train", *toy_data(), ["ant", "bee", "cat"])
    write_folder(tmp_path / "photos/test", images[labels > 0], labels[labels > 0], ["ant", "bee", "cat"])
    return tmp_path / "photos"


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("protocol", ["continual", "reset"])
def test_test_and_predict_give_the_error_of_evaluate(name, protocol, trainer, example):
    model, domains = drifting()
    report, expected = evaluated(name, model, domains, protocol)
    module = ours.AdaptingModule(taught(shiftplug.adapt(name, model), domains["dim"][0]), reset=protocol == "reset")
    results = trainer.test(module, [DataLoader(TensorDataset(*pair), 8) for pair in domains.values()], verbose=False)
    errors = [result[f"test_error/dataloader_idx_{index}"] for index, result in enumerate(results)]
    assert errors == pytest.approx(list(report.errors.values()), abs=1e-4)
    module.method.reset()
    first, second = trainer.predict(module, [DataLoader(images, 8) for images, _ in domains.values()])
    assert_same([*first, *second], expected)


@pytest.mark.parametrize("name", PROVIDERS)
def test_trains_on_what_provide_gives(name, trainer, example):
    module, learner = ours.CondensedDataModule(toy_data(), name, ipc=2, options=briefly(name), seed=1), Learner()
    trainer.fit(learner, module)
    plain = {"whiten": False} if name == "dc-plus" else {}
    expected = shiftplug.provide(name, toy_data(), ipc=2, seed=1, **briefly(name) | plain)
    assert module.condensed.whitening is None
    assert_same(torch.cat(learner.seen["train"]).unique(dim=0), expected.images.unique(dim=0))
    assert not learner.seen["val"]


def test_validates_on_the_real_test_split(photos, trainer):
    module = ours.CondensedDataModule(photos, "random", ipc=1, normalized=True, transform=torch.zeros_like)
    trainer.fit(learner := Learner(), module)
    ((images, labels),), small = learner.seen["val"], module.condensed
    real = shiftplug.load_data(photos, split="test", size=8)
    assert labels.tolist() == [1] * 6 + [2] * 6
    assert_same(images, shiftplug.toolkit.normalize(real.batch(torch.arange(12)), small.mean, small.std))
    assert_same(learner.seen["train"][0], shiftplug.toolkit.normalize(0 * small.images, small.mean, small.std))
    # A LightningModule that a Trainer has had is a model like any other.
    (result,) = trainer.test(ours.AdaptingModule(shiftplug.adapt("source", learner)), module, verbose=False)
    assert result["test_error"] == pytest.approx(100 * (learner(images).argmax(1) != labels).float().mean().item())


def test_condenses_once_and_again_only_when_something_differs(photos, cache, monkeypatch):
    def prepared(**given):
        ours.CondensedDataModule(photos, "dc-fast", **{"ipc": 1, "options": {"iterations": 1}} | given).prepare_data()
        return {file: file.stat().st_mtime_ns for file in (cache / "condensed").iterdir()}

    assert prepared() == prepared(batch_size=3, options={"iterations": "1", "pack": False})
    assert [
        len(prepared(**each)) for each in ({"ipc": 2}, {"seed": 1}, {"size": 4}, {"options": {"iterations": 2}})
    ] == [2, 3, 4, 5]
    (photos / "train/ant/000.png").write_bytes((photos / "train/ant/003.png").read_bytes())
    assert len(prepared()) == 6


def test_condenses_again_when_a_backbones_weights_change(photos, tmp_path, cache):
    for _ in range(2):
        torch.save(Net().state_dict(), tmp_path / "best.pt")
        options = {"backbone": "support:Net", "backbone_checkpoint": str(tmp_path / "best.pt")}
        ours.CondensedDataModule(photos, "central", ipc=1, options=options).prepare_data()
    assert [file.stat().st_mode & 0o077 for file in (cache / "condensed").iterdir()] == [0, 0]


def test_bad_input_is_refused_before_the_work(photos, cache, model):
    with pytest.raises(ValueError, match="unknown option 'steps'"):
        ours.CondensedDataModule(photos, ipc=1, options={"steps": 1})
    with pytest.raises(ValueError, match="'nowhere' is neither"):
        ours.CondensedDataModule(photos, ipc=1, val="nowhere").prepare_data()
    with pytest.raises(ValueError, match="are also in the training data"):
        ours.CondensedDataModule(photos, ipc=1, val=photos / "train").prepare_data()
    with pytest.raises(ValueError, match="takes a method"):
        ours.AdaptingModule(model)
    assert not list(cache.iterdir())


def test_the_manuals_snippet(photos, trainer, monkeypatch):
    monkeypatch.chdir(photos.parent)
    (code,) = snippets("hosts.md", "Lightning")
    scope = {
        "model": Learner(),
        "trainer": trainer,
        "drifting_loader": DataLoader(TensorDataset(toy_data()[0] / 255, toy_data()[1]), 8),
    }
    exec(code.replace("size=32, ipc=10", "size=8, ipc=1, options={'iterations': 2}"), scope)
    assert 0 <= trainer.callback_metrics["test_error"] <= 100


@pytest.mark.parametrize("classes", [3, 1])
def test_a_segmenter_logs_the_miou_of_each_loader(trainer, classes):
    (images, masks), model = dense_nets.scenes(4), dense_nets.segmenter(classes)
    masks, count = masks.clamp(max=max(classes - 1, 1)), max(classes, 2)
    masks[:, :3] = 255
    loaders = [DataLoader(TensorDataset(images * gain, masks), 3) for gain in (1, 0.4)]
    trainer.test(ours.AdaptingModule(shiftplug.adapt("source", model)), loaders, verbose=False)
    for index, gain in enumerate((1, 0.4)):
        logits = model(images * gain)
        found, truth = (logits.argmax(1) if classes > 1 else logits[:, 0] > 0)[:, 3:], masks[:, 3:]
        ious = [((found == c) & (truth == c)).sum() / ((found == c) | (truth == c)).sum() for c in range(count)]
        assert trainer.callback_metrics[f"test_miou/dataloader_idx_{index}"] == pytest.approx(100 * sum(ious) / count)


def test_a_detector_takes_frames_of_any_size_and_logs_its_map(trainer):
    pytest.importorskip("faster_coco_eval")
    model, images = dense_nets.detector(), [dense_nets.scenes(1, size)[0][0] for size in [(32, 48), (24, 64)]]
    own = [model(image[None])[0] for image in images]
    items = [
        (image, {"boxes": found["boxes"].detach(), "labels": found["labels"]})
        for image, found in zip(images, own, strict=True)
    ]
    for _, target in items:
        target["boxes"][1] += 100  # so one class of the two is never found
    loader = DataLoader(items, 2, collate_fn=lambda items: tuple(zip(*items, strict=True)))
    (result,) = trainer.test(ours.AdaptingModule(shiftplug.adapt("source", model)), loader, verbose=False)
    assert result == {"test_map": pytest.approx(50)}


def test_boxes_are_scored_at_cocos_own_recalls(trainer, model):
    """Six of ten objects reach 61 of its 101 recalls. In float32, 0.6 would fall short of the last."""
    pytest.importorskip("faster_coco_eval")
    boxes, labels = torch.tensor([[20.0 * i, 0, 20 * i + 10, 10] for i in range(10)]), torch.ones(10).long()
    module = ours.AdaptingModule(shiftplug.adapt("source", model))
    module.forward = lambda _: [{"boxes": boxes[:6], "scores": torch.linspace(0.9, 0.5, 6), "labels": labels[:6]}]
    loader = DataLoader([([torch.zeros(3, 8, 8)], [{"boxes": boxes, "labels": labels}])], batch_size=None)
    assert trainer.test(module, loader, verbose=False) == [{"test_map": pytest.approx(100 * 61 / 101)}]


def test_a_datasets_classes_are_matched_with_the_models_by_name(trainer, tmp_path):
    class_folders(tmp_path / "d", ["cow", "ant"])
    model = shiftplug.load_model("colours:twelve_colours", classes=["cow", "ant", *"abcdefghij"])
    loader = DataLoader(shiftplug.load_data(tmp_path / "d"), 2)
    (result,) = trainer.test(ours.AdaptingModule(shiftplug.adapt("source", model)), loader, verbose=False)
    assert result == {"test_error": 0}
