import csv
import json
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.linear_model import LogisticRegression

import shiftplug
from shiftplug import CondensedSet, ShiftplugError, score
from shiftplug._condensation.scoring import backbone as fine_tune
from shiftplug._condensation.scoring.backbone import BackboneImages, BackboneRun, fit_probe
from shiftplug._condensation.scoring.run import warn_if_near_chance
from shiftplug._core.cache import TensorCache
from shiftplug._reports.results import read_results
from shiftplug.toolkit import load_backbone, seeded
from support import FIXTURES, assert_same, drifting, random_state, scenes, toy_data, write_folder

TRAIN, TEST = scenes(60, seed=1), scenes(90, seed=2)
NAMES = ["=ant", "bee", "cat", "dog", "eel", "fox"]

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*near chance")


def trained():
    """Has learned the classes of `scenes`, and has BatchNorm."""
    return drifting(1)[0]


@pytest.fixture
def backbone():
    return load_backbone(trained(), size=16)


@pytest.fixture
def small():
    return shiftplug.provide("random", TRAIN, ipc=2)


@pytest.fixture
def embedded(monkeypatch):
    """The number of real images in each batch whose features were computed."""
    counts, real = [], BackboneImages.embed

    def embed(images, backbone, places, advance):
        if images.source.origin["source"] != "CondensedSet":
            counts.append(len(places))
        return real(images, backbone, places, advance)

    monkeypatch.setattr(BackboneImages, "embed", embed)
    return counts


def cached_features(path):
    return TensorCache("features").read(path)["features"]


def plain_probe(backbone, train, test):
    ours, theirs = (F.normalize(backbone(images)).double().numpy() for images, _ in (train, test))
    return 100 * LogisticRegression(C=100, max_iter=1000).fit(ours, train[1]).score(theirs, test[1])


def test_the_probe_is_logistic_regression_on_unit_features(backbone, small, device):
    expected = [plain_probe(backbone, each, TEST) for each in ((small.images, small.labels), TRAIN)]
    results = [score(each, TEST, backbone=backbone, device=device) for each in (small, TRAIN)]
    assert [result.accuracy for result in results] == pytest.approx(expected, abs=0.01 if device.type == "cpu" else 3)
    assert 40 < expected[0] < expected[1]
    assert [result.provenance["set"]["provider"] for result in results] == ["random", "whole"]


@pytest.mark.parametrize("classes", [2, 30])
def test_the_head_gives_the_probes_probabilities(classes):
    values, outputs = torch.randn(classes, 5), torch.arange(classes)
    head, unit = fit_probe(values, outputs), F.normalize(values).double().numpy()
    with warnings.catch_warnings(action="ignore"):
        expected = LogisticRegression(C=100, max_iter=1000).fit(unit, outputs).predict_proba(unit)
    torch.testing.assert_close(head(7 * values).softmax(1), torch.from_numpy(expected).float())


def test_a_probe_has_a_spread_only_over_different_sets(backbone, small):
    with pytest.warns(UserWarning, match="fitted once, not 3 times"):
        assert score([small, small], TEST, backbone=backbone, networks=3).std is None
    other, calls = shiftplug.provide("random", TRAIN, ipc=2, seed=1), []
    backbones = [backbone, load_backbone(trained(), size=12)]
    results = score([small, other], TEST, backbone=backbones, progress=lambda *call: calls.append(call))
    each = [[score(made, TEST, backbone=one).accuracy for made in (small, other)] for one in backbones]
    assert [result.accuracies for result in results] == each
    assert (calls == sorted(calls), calls[-1]) == (True, (4 * 102, 4 * 102))


def test_the_fine_tune_is_its_recipe_written_out(backbone, small, monkeypatch):
    tuned, real = [], BackboneRun.fine_tune
    monkeypatch.setattr(BackboneRun, "fine_tune", lambda *given: tuned.append(real(*given)) or tuned[0])
    result = score(small, TEST, backbone=backbone, training="fine-tune", steps=3, seed=4, device="cpu")

    network, head = trained(), fit_probe(backbone(small.images), small.labels)
    adam = torch.optim.Adam([*network.parameters(), *head.parameters()])
    with seeded(4, 1, 0):
        order = torch.cat([torch.randperm(12), torch.randperm(12)])
        for rows, share in zip(order.split(8), (1, 0.75, 0.25), strict=True):
            adam.param_groups[0]["lr"] = share * fine_tune.LEARNING_RATE
            adam.zero_grad()
            batch = fine_tune.crop_and_flip(small.images[rows], flip=False)  # the classes are digits
            F.cross_entropy(head(network[:-1](batch)), small.labels[rows]).backward()
            adam.step()
    torch.testing.assert_close(tuned[0][0](TEST[0]), network[:-1](TEST[0]), rtol=0, atol=1e-5)
    assert (backbone(TEST[0]) - network[:-1](TEST[0])).abs().max() > 1e-3
    assert result.accuracy == pytest.approx(100 * (head(network[:-1](TEST[0])).argmax(1) == TEST[1]).float().mean())


def test_the_fine_tune_is_seeded_and_leaves_the_model_alone(small, device):
    model, before = trained().train(), random_state()
    how = {"backbone": model, "size": 16, "training": "fine-tune", "steps": 4, "networks": 2, "device": device}
    with torch.inference_mode():
        result = score(small, TEST, **how)
    assert (random_state(), score(small, TEST, **how)) == (before, result)
    assert (len(result.accuracies), result.protocol["augment"], "fine-tune 4 steps" in str(result)) == (2, "crop", True)
    assert_same(model.state_dict(), trained().state_dict())
    assert all(each.requires_grad for each in model.parameters())
    assert model.training


@pytest.mark.parametrize("flip", [False, True])
def test_a_crop_stays_inside_its_image(flip):
    ramps = torch.stack(torch.meshgrid(torch.arange(20.0), torch.arange(40.0), indexing="ij"))
    crops = fine_tune.crop_and_flip(ramps.expand(50, 2, 20, 40), flip)
    down, across = crops[:, 0, 1:-1, 0].diff(), crops[:, 1, 0, 1:-1].diff()
    assert 0.7 - 1e-4 < down.min() < 0.75 < 0.95 < down.max() < 1 + 1e-4  # a border would repeat, and give 0
    torch.testing.assert_close(across.abs(), down[:, :1].expand_as(across), atol=1e-4, rtol=0)
    assert bool((across < 0).any()) == flip


def test_real_features_are_cached_by_weights_preprocessing_and_pixels(backbone, small, embedded, monkeypatch):
    monkeypatch.setattr("shiftplug._condensation.scoring.backbone._ENTRY_ROWS", 50)
    first = score(TRAIN, TEST, backbone=backbone)
    assert (score(TRAIN, TEST, backbone=load_backbone(trained(), size=16)), embedded) == (first, [50, 10, 50, 40])

    def computed(test=TEST, model=None, **how):
        embedded.clear()
        score(small, test, backbone=model or trained(), **{"size": 16} | how)
        return sum(embedded)

    edited, other = TEST[0].clone(), trained()
    edited[TEST[1].argmin(), 0, 0, 0] = 0
    other[0].bias.data += 0.001
    assert [computed(), computed((edited, TEST[1])), computed(model=other), computed(std=0.9)] == [0, 50, 90, 90]


@pytest.mark.parametrize("damage", [lambda old: old[:100], lambda old: old[:-1] + bytes([old[-1] ^ 1]), lambda _: b""])
def test_a_damaged_entry_is_computed_again(damage, backbone, small, embedded, cache):
    first = score(small, TEST, backbone=backbone)
    (entry,) = (cache / "features").iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert ([score(small, TEST, backbone=backbone) for _ in range(2)], embedded) == ([first] * 2, [90, 90])


def test_a_cache_that_cannot_be_written_costs_one_warning(backbone, cache):
    (cache / "features").write_text("mine")
    with pytest.warns(UserWarning, match="not cached") as caught:
        result = score(TRAIN, TEST, backbone=backbone)
    assert (len(caught), result.accuracy) == (1, pytest.approx(plain_probe(backbone, TRAIN, TEST)))


def test_photographs_of_mixed_sizes_keep_their_detail_however_small_the_set(tmp_path, backbone, cache):
    sides = [(40, 64), (50, 40), (90, 120)]
    for index, (image, label) in enumerate(zip(*toy_data(2), strict=True)):
        (tmp_path / str(int(label))).mkdir(exist_ok=True)
        Image.fromarray(image.permute(1, 2, 0).numpy()).resize(sides[index % 3]).save(f"{tmp_path}/{label}/{index}.png")
    tiny = shiftplug.provide("random", toy_data(), ipc=2)
    with warnings.catch_warnings(record=True, action="always") as caught:
        score(tiny, shiftplug.load_data(tmp_path, size=8), backbone=backbone)
    assert "has images of only 8 x 8" in str(caught[0].message)
    model = shiftplug.load_model("support:Net", size=16)
    read = torch.stack([model.preprocess(file) for file in sorted(tmp_path.glob("*/*.png"))])
    torch.testing.assert_close(cached_features(*(cache / "features").iterdir()), backbone(read))


@pytest.mark.parametrize("names", [NAMES, ["zebra", "a/b", "a:b", "cat", "1_x", "Cat"], None])
def test_an_exported_folder_scores_as_its_set_does(names, backbone, tmp_path):
    train, test = (torch.utils.data.TensorDataset((255 * x).round().byte(), y) for x, y in (TRAIN, TEST))
    train.classes = test.classes = names
    small = shiftplug.provide("random", train, ipc=3)
    small.export(tmp_path / "out", "imagefolder")
    result = score(tmp_path / "out", test, backbone=backbone)
    assert result.accuracy == score(small, test, backbone=backbone).accuracy
    assert (result.provenance["set"]["file"], "\nout " in str(result)) == (str(tmp_path / "out"), True)


def test_a_set_for_the_other_kind_of_training_is_pointed_out(backbone, small):
    small.provenance["loss"] = [1.0]
    with pytest.warns(UserWarning, match="learned at 16 x 16 for networks trained from scratch"):
        score(small, TEST, backbone=backbone)
    small.provenance["backbones"] = [{"spec": "timm:mine"}]
    score(small, TEST, backbone=backbone)
    with pytest.warns(UserWarning, match="made for a pretrained model.* give --backbone timm:mine"):
        score(small, scenes(20, side=8), arch="mlp", epochs=1)  # the set has its backbone's size, not the data's


def test_every_class_counts_alike_however_many_images_it_has():
    features, outputs = torch.tensor([[1.0, 0.1], [1.0, -0.1]]), torch.tensor([0] * 99 + [1])
    logits = fit_probe(features[outputs], outputs)(torch.tensor([[1.0, 0.01], [1.0, -0.01]]))
    assert logits.argmax(1).tolist() == [0, 1]
    assert outputs[torch.cat(fine_tune.batches(outputs, 99))].bincount().tolist() == [396, 396]


def test_a_score_near_chance_says_so(backbone, small):
    shuffled = CondensedSet(small.images, small.labels.roll(2))
    for how in ({"backbone": backbone}, {"arch": "mlp", "epochs": 1}):
        with pytest.warns(UserWarning, match=r"near chance: guessing among 6 classes gives 16\.7%"):
            score(shuffled, TEST, **how)
    for classes, limit in ((2, 60), (10, 15), (100, 1.5)):
        warn_if_near_chance("set", "net", limit, classes)
        with pytest.warns(UserWarning, match="near chance"):
            warn_if_near_chance("set", "net", limit - 0.1, classes)


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({"training": "lora"}, "choose probe or fine-tune"),
        ({"steps": 3}, "a probe has none"),
        ({"training": "fine-tune", "steps": 0}, "steps must be"),
        ({"epochs": 3}, "epochs is for networks trained from scratch"),
        ({"backbone": None, "training": "probe"}, "training is for a pretrained model"),
        ({"backbone": []}, "one backbone or more"),
        ({"backbone": ["support:Net", "timm:x"], "checkpoint": "a.pt"}, "checkpoint fits one backbone"),
        ({"backbone": "support:Net,support:Net"}, "give them as a list"),
        ({"small": CondensedSet(TRAIN[0][:2], [0, 0])}, "two classes or more"),
        ({"small": CondensedSet(TRAIN[0][:5], range(5))}, "no image of these test classes: 5"),
    ],
)
def test_bad_input_is_refused_before_the_work(keywords, cause, backbone, small):
    with pytest.raises(ShiftplugError, match=cause):
        score(**{"small": small, "backbone": backbone} | keywords, test=TEST, progress=lambda *_: pytest.fail("it ran"))


def test_the_command_keeps_each_kind_of_training_apart(run):
    for split, (images, labels) in (("train", TRAIN), ("val", TEST)):
        write_folder(Path("photos", split), (255 * images).round().byte(), labels, NAMES)
    torch.save(trained().state_dict(), "best.pt")
    Path("nets.py").write_text(f"from {__name__} import trained as build")
    shiftplug.provide("random", small := shiftplug.load_data("photos"), ipc=2).save("a")
    CondensedSet.load("a").export("folder", "imagefolder")
    own = "--data photos --backbone nets.py:build --checkpoint best.pt --backbone-mean 0 --backbone-std 1"
    for name, how in {
        "probe": f"a folder --whole {own} --size 16",
        "again": f"a {own} --size 16 --seed 1",
        "smaller": f"a {own} --size 12",
        "tuned": f"a {own} --size 16 --training fine-tune --steps 2 --networks 2",
        "scratch": "folder --data photos --arch mlp --epochs 2",
    }.items():
        assert run(f"score {how} --json {name}.json")[0] == 0
    assert [json.loads(Path(f"{name}.json").read_text())["version"] for name in ("probe", "scratch")] == [2, 1]
    assert run(f"score a {own} --json best.pt")[2].startswith("error: best.pt is already an input")

    files = "probe.json again.json smaller.json tuned.json scratch.json"
    rows = list(csv.DictReader(run(f"report {files} --csv - --plot all.svg")[1].splitlines()))
    assert [[row[key] for key in ("provider", "arch", "training", "epochs", "images", "networks")] for row in rows] == [
        ["random", "nets.py:build size=[16, 16]", "probe", "", "12", "1"],
        ["folder", "nets.py:build size=[16, 16]", "probe", "", "12", "1"],
        ["whole", "nets.py:build size=[16, 16]", "probe", "", str(len(small)), "1"],
        ["random", "nets.py:build size=[12, 12]", "probe", "", "12", "1"],
        ["random", "nets.py:build size=[16, 16]", "fine-tune 2 steps", "", "12", "2"],
        ["folder", "mlp", "scratch", "2", "12", "1"],
    ]
    assert (rows[0]["accuracy"], rows[0]["sd"]) == (rows[1]["accuracy"], "")
    assert Path("all.svg").read_text().count('<g id="axes_') == 4
    assert r"\begin{tabular}{llllrrrr}" in run("report probe.json --latex -")[1]


def test_version_2_results_and_version_1_features_open_whole():
    _, (probed, tuned) = read_results(FIXTURES / "results-v2.json")
    assert (probed.protocol, tuned.protocol["steps"]) == ({"training": "probe", "C": 100}, 2)
    assert "fine-tune 2 steps" in str(tuned)
    assert_same(cached_features(FIXTURES / "cached-features-v1.safetensors"), torch.arange(6.0).view(2, 3))
