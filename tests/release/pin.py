"""Records a release: its interface, and files that it saved. Run it where that release is installed.

PYTHONPATH=tests python tests/release/pin.py tests/fixtures/release-COMMIT
"""

import json
import os
import sys
import tempfile
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import griffe
import safetensors.torch
import torch

import release_cases as cases
import shiftplug
from support import scenes


def load_packages():
    """The three installed packages, read by griffe without importing the hosts."""
    folders = [Path(find_spec(name).origin).parents[1] for name in ("shiftplug", "plugin_dc", "plugin_vdp")]
    loader = griffe.GriffeLoader(search_paths=folders, allow_inspection=False)
    for name in ("shiftplug", "plugin_dc", "plugin_vdp"):
        loader.load(name)
    return loader.modules_collection


def signature(name, function):
    parameters = [parameter for parameter in function.parameters if parameter.name[0] != "_"]
    words, kinds = [], [parameter.kind.name for parameter in parameters]
    for place, (parameter, kind) in enumerate(zip(parameters, kinds, strict=True)):
        if kind == "keyword_only" and not {"keyword_only", "var_positional"} & set(kinds[:place]):
            words.append("*")
        stars = {"var_positional": "*", "var_keyword": "**"}.get(kind, "")
        words.append(stars + parameter.name + ("" if stars or parameter.default is None else f"={parameter.default}"))
        if kind == "positional_only" and "positional_only" not in kinds[place + 1 :]:
            words.append("/")
    return f"def {name}({', '.join(words)}): ..."


def stub(name, member):
    """Lines of Python with the member's public shape, and nothing else."""
    if member.is_function:
        return [signature(name, member)]
    if not member.is_class:
        return [f"{name}: object"]
    public = {key: each for key, each in member.all_members.items() if key[0] != "_" or key.endswith("__")}
    body = [line for key, each in public.items() for line in stub(key, each)]
    return [f"class {name}:", *(f"    {line}" for line in body or ["..."])]


def pin_interface(folder):
    packages = load_packages()
    stubs = {
        path: [line for name in map(str, packages[path].exports) for line in stub(name, packages[path][name])]
        for path in cases.PUBLIC_MODULES
    }
    interface = {"python": stubs, "flags": cases.flags(), "options": cases.options()}
    (folder / "interface.json").write_text(json.dumps(interface, indent=1) + "\n")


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
    pin_interface(out)
    pin_methods(out)
    pin_providers(out)
