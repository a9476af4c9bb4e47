"""The launcher, on the checkout of test-time-adaptation that $SHIFTPLUG_TTA_REPO names, or on a stand-in."""

import logging
import os
import random
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook
from tta_stand_in import write_checkout

import shiftplug
from shiftplug._data.preprocessing import Preprocessing
from shiftplug._models.classifier import Classifier
from support import METHODS, evaluated, made_up_labels, scenes, snippets

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


@pytest.fixture
def repo(tmp_path):
    if "SHIFTPLUG_TTA_REPO" not in os.environ:
        return write_checkout(tmp_path / "checkout")
    return Path(os.environ["SHIFTPLUG_TTA_REPO"]).resolve()


@pytest.fixture
def job(repo, tmp_path):
    """Files in its layouts. Gives its arguments, and the same model and batches for `evaluate`."""
    resnet = runpy.run_path(f"{repo}/classification/models/resnet26.py")
    network = resnet["build_resnet26"]().eval()
    torch.save({"net": network.state_dict()}, tmp_path / "net.pt")
    (folder := tmp_path / "CIFAR-10-C").mkdir()
    (images, labels), order, domains = scenes(25, side=32), list(range(25)), {}
    random.Random(1).shuffle(order)  # as it does, with its RNG_SEED
    np.save(folder / "labels.npy", labels.numpy())
    np.savez(tmp_path / "clean.npz", images=images, labels=labels)
    for name, scale in (("fog", 150), ("snow", 255)):
        np.save(folder / f"{name}.npy", (images * scale).byte().permute(0, 2, 3, 1).numpy())
        domains[name] = (images * scale).byte()[order], labels[order]
    arguments = (
        f"MODEL.ARCH resnet26_gn MODEL.CKPT_PATH {tmp_path}/net.pt DATA_DIR {tmp_path} SAVE_DIR {tmp_path} "
        """CORRUPTION.TYPE "['fog','snow']" CORRUPTION.SEVERITY [1] TEST.BATCH_SIZE 8 TEST.NUM_WORKERS 0"""
    )
    return arguments, Classifier(network, Preprocessing(mean=resnet["MEAN"], std=resnet["STD"])), domains


@pytest.fixture
def launch(repo, job, run, caplog):
    """Gives the errors that it logged, and what each of our methods predicted."""

    def launch(ours, theirs=""):
        logits = []
        caplog.clear()

        def note(module, images, output):
            logits.extend([output] if isinstance(module, shiftplug.Method) else [])

        with register_module_forward_hook(note), caplog.at_level(logging.INFO):
            status, _, errors = run(
                f"host tta --repo {repo} {ours} -- --cfg cfgs/cifar10_c/source.yaml {job[0]} {theirs}"
            )
        assert status == 0, errors
        return list(map(float, re.findall(r"samples=25\]: ([\d.]+)%", caplog.text))), logits

    return launch


def agree(launched, expected):
    assert launched[0] == pytest.approx(list(expected[0].errors.values()), abs=0.01)
    torch.testing.assert_close(launched[1], expected[1], atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", [name for name in METHODS if name not in ("norm", "vptta")])  # no BatchNorm
def test_gives_the_error_of_evaluate(name, launch, job, example):
    frames, labels = made_up_labels(job[2]["fog"][0])
    np.savez("labelled.npz", images=frames, labels=labels)  # in our folder, not the host's
    labelled = {"labelled": "labelled.npz", "front": "gamma"}  # trying vdp-plus would add its logits to the list
    options = {"vdp-plus": {"calibrate": "clean.npz"}, "few-labels": labelled}.get(name, {})
    given = " ".join(f"-o {key}={value}" for key, value in options.items())
    agree(launch(f"--method {name} {given}"), evaluated(name, *job[1:], seed=1, **options))


def test_its_resets_reset_the_prompt(launch, job):
    reset = evaluated("vdp", *job[1:], "reset", seed=1, lr=0.5)
    agree(launch("--method vdp -o lr=0.5", "SETTING reset_each_shift"), reset)
    agree(launch("--method vdp -o lr=0.5", "MODEL.RESET_AFTER_NUM_UPDATES 4"), reset)
    assert not torch.allclose(launch("--method vdp -o lr=0.5")[1][4], reset[1][4], atol=1e-3)
    fresh = [shiftplug.adapt("vdp", job[1], seed=1)(batch / 255) for batch in job[2]["fog"][0].split(8)]
    torch.testing.assert_close(launch("--method vdp -o lr=0.5", "MODEL.EPISODIC True")[1][:4], fresh, atol=1e-3, rtol=0)


def test_its_own_configuration_chooses_ours_and_sets_options(launch, job):
    expected = evaluated("vdp", *job[1:], seed=1, lr=0.5, size=3)
    agree(launch("", "MODEL.ADAPTATION vdp VDP.LR 0.5 VDP.SIZE 3"), expected)
    agree(launch("--method vdp -o lr=0.5", "VDP.LR 0.25 VDP.SIZE 3"), expected)


def test_its_window_of_earlier_images_is_refused(launch):
    with pytest.raises(AssertionError, match=r"add TEST\.WINDOW_LENGTH 1"):
        launch("--method source", "TEST.WINDOW_LENGTH 16")


def test_its_own_names_stay_its_own(launch, job):
    errors, ours = launch("", "MODEL.ADAPTATION source")
    assert (errors, ours) == (pytest.approx(list(evaluated("source", *job[1:])[0].errors.values())), [])
    assert len(launch("", "MODEL.ADAPTATION shiftplug_source")[1]) == 8


def test_the_manuals_command_beside_installed_packages_of_its_names(repo, job, tmp_path):
    for name in ("datasets", "models", "utils"):
        (tmp_path / "site" / name).mkdir(parents=True)
        (tmp_path / "site" / name / "__init__.py").touch()
    (command,) = snippets("hosts.md", "test-time-adaptation", "sh")
    words = shlex.split(f"{command.replace(chr(92), '')} {job[0]}".replace("test-time-adaptation", str(repo)))
    path = os.pathsep.join(filter(None, [str(tmp_path / "site"), os.environ.get("PYTHONPATH")]))
    ran = subprocess.run([sys.executable, "-m", *words], env=os.environ | {"PYTHONPATH": path}, capture_output=True)
    assert ran.returncode == 0, ran.stderr.decode()
    assert "shiftplug:vdp has the options" in next(tmp_path.glob("vdp_cifar10_c_*/*.txt")).read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--repo . --method vdp -- --cfg x", "not a checkout"),
        ("--repo . --method vpd -- --cfg x", "unknown method"),
        ("--repo . --method vdp -o speed=1 -- --cfg x", "unknown option"),
        ("--repo . -o lr=1 -- --cfg x", "-o needs --method"),
    ],
)
def test_bad_arguments_are_one_line(arguments, cause, run):
    status, _, errors = run(f"host tta {arguments}")
    assert (status, errors.count("\n")) == (1, 1)
    assert cause in errors


def test_host_alone_lists_the_hosts(run):
    status, out, _ = run("host")
    assert (status, "tta" in out) == (0, True)
