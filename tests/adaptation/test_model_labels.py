"""Which output each class of the data is scored against. A warning that a test does not expect fails it."""

import json
from pathlib import Path

import numpy as np
import pytest
from timm.data import ImageNetInfo

import shiftplug
from colours import class_folders, nearest_colour, patch
from shiftplug import ShiftplugError

pytestmark = [pytest.mark.usefixtures("here"), pytest.mark.filterwarnings("error::UserWarning")]
WNIDS = ["n01443537", "n01629819", "n01641577"]
NUMBERS = [str(number) for number in range(1, 13)]


def report(model, data="d", **settings):
    domains = data if isinstance(data, dict) else shiftplug.load_domains(data)
    return shiftplug.evaluate(shiftplug.adapt("source", model), domains, **settings)


def named(classes):
    return shiftplug.load_model("colours:twelve_colours", classes=classes)


@pytest.mark.parametrize(
    ("names", "told"),
    [
        (sorted(NUMBERS), r"plain numbers and timm \(1, 2, 3, 4, ...\), but torchvision's .* \(1, 10, 11, 12, ...\)"),
        ([f"class{n}" for n in NUMBERS], r"ImageFolder \(class1, class10, .*timm would give \(class1, class2"),
        (list("aBcDeFgHiJkL"), r"ImageFolder \(B, D, F, H, ...\), but timm would give \(a, B, c, D, ...\)"),
    ],
)
def test_orders_that_differ_are_named_and_a_list_decides(names, told):
    class_folders("d", names)
    with pytest.warns(UserWarning, match=f"{told}.*--classes"):
        assert report(nearest_colour(12)).mean_error > 50
    assert report(named(names)).mean_error == 0


def test_the_flag_takes_a_file_and_its_names_are_shown(run):
    Path("classes.txt").write_text("\n".join(names := list("zyxwvutsrqpo")))
    np.savez("d.npz", images=np.stack([patch(0), patch(1)]), labels=[0, 1])
    class_folders("d", [name.upper() for name in names[:2]])
    command = "evaluate --method source --model colours:twelve_colours --classes classes.txt --json - --score-on all"
    for data, shown in (("d.npz --keep-classes z,y", "0=z, 1=y"), ("d", "0=Z, 1=Y")):
        _, out, err = run(f"{command} --data {data}")
        assert (json.loads(out)["evaluate"][0]["mean_error"], f"2: {shown}" in err) == (0, True)


def test_a_class_that_the_list_lacks_is_refused():
    class_folders("d", ["a", "unicorn"])
    with pytest.raises(ShiftplugError, match="list of classes lacks 'unicorn'"):
        report(named(list("abcdefghijkl")))


def test_sets_that_were_opened_alone_share_their_labels():
    def data(*colours):
        return np.stack([patch(colour) for colour in colours]), ["abc"[colour] for colour in colours]

    assert report(nearest_colour(), {"day": data(0, 1), "night": data(2, 1)}).errors == {"day": 0, "night": 0}


@pytest.mark.parametrize("subset", ["imagenet-12k", "imagenet-21k-goog"])
def test_wnids_map_to_a_larger_head(subset):
    ids = list(ImageNetInfo(subset).label_names())
    class_folders("d", wnids := [WNIDS[0], ids[5000]])
    with pytest.warns(UserWarning, match=f"taken for {subset}'s"):
        assert report(nearest_colour(len(ids), map(ids.index, wnids)), score_on="all").mean_error == 0


def test_wnids_with_a_head_of_no_known_size_are_a_warning():
    class_folders("d", WNIDS)
    with pytest.warns(UserWarning, match="1001 outputs, which no ImageNet head has"):
        report(nearest_colour(1001, range(3)), score_on="all")


def test_some_of_the_classes_are_scored_either_way_and_the_report_says_which():
    class_folders("d", WNIDS)
    model = nearest_colour(1000, map(list(ImageNetInfo().label_names()).index, WNIDS))
    model[2].bias[999] = 100
    with pytest.warns(UserWarning, match="3 of the model's 1,000 classes.*--score-on present"):
        everything = report(model)
    present = report(model, score_on="present")
    assert (everything.mean_error, present.mean_error) == (100, 0)
    assert "scored on all 1000 outputs, with 3 classes present" in " ".join(str(everything).split())
    assert "scored on the 3 present classes of 1000 outputs" in " ".join(str(present).split())
    with pytest.raises(ShiftplugError, match="another stream"):
        present.compared_with(everything)


def test_the_extra_corruptions_are_played_when_named():
    Path("C").mkdir()
    np.save("C/labels.npy", np.arange(15) % 3)
    for name in ("fog", "spatter", "saturate"):
        np.save(f"C/{name}.npy", np.stack([patch(number % 3) for number in range(15)]))
    assert list(shiftplug.load_domains("C")) == ["fog"]
    extras = shiftplug.load_domains("C", corruptions="saturate,spatter")
    assert report(nearest_colour(), extras).errors == {"saturate": 0, "spatter": 0}
