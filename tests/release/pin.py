"""Saves the states and checkpoints of a release, as fixtures. Run it where that release is installed.

PYTHONPATH=tests python tests/release/pin.py tests/fixtures/release-COMMIT
"""

import json
import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import safetensors.torch
import torch

import release_cases as cases
import shiftplug
from support import scenes


def pin_methods(folder):
    torch.manual_seed(0)
    network = cases.classifier().train()
    adam = torch.optim.Adam(network.parameters(), 5e-3)
    for seed in range(100, 400):
        images, labels = scenes(32, seed=seed)
        adam.zero_grad()
        torch.nn.functional.cross_entropy(network(images), labels).backward()
        adam.step()
    safetensors.torch.save_file(network.eval().state_dict(), folder / "classifier.safetensors")

    stream, following = cases.stream(), {}
    for case, (name, options, played) in cases.METHOD_CASES.items():
        method = shiftplug.adapt(name, network, seed=5, **options)
        for images in stream[:played]:
            method(images)
        method.save(folder / f"{case}.state")
        following[case] = torch.cat([method(images) for images in stream[played:][: cases.FOLLOWING_BATCHES]])
    safetensors.torch.save_file(following, folder / "following-logits.safetensors")


def pin_providers(folder):
    for name, (options, steps) in cases.PROVIDER_CASES.items():

        def interrupt(done, total, steps=steps):
            if done == steps:
                raise KeyboardInterrupt

        with tempfile.TemporaryDirectory() as os.environ["SHIFTPLUG_CACHE"]:
            run, path = {"ipc": 2, "seed": 5, "device": "cpu", **options}, folder / f"{name}.checkpoint"
            with suppress(KeyboardInterrupt):
                shiftplug.provide(name, cases.provider_data(), checkpoint=path, progress=interrupt, **run)
            shiftplug.provide(name, cases.provider_data(), **run).save(folder / f"{name}.set")
        if name in cases.SAME_TENSORS_AS_HERDING:
            own, herding = (safetensors.torch.load_file(file) for file in (path, folder / "herding.checkpoint"))
            torch.testing.assert_close(own | {"seconds": 0}, herding | {"seconds": 0}, rtol=0, atol=0)
            with safetensors.safe_open(path, "pt") as file:
                path.with_suffix(".checkpoint-metadata.json").write_text(json.dumps(file.metadata()) + "\n")
            path.unlink()


if __name__ == "__main__":
    (out := Path(sys.argv[1])).mkdir(parents=True)  # what was pinned is never rewritten
    pin_methods(out)
    pin_providers(out)
