"""A small stand-in for a checkout of test-time-adaptation. It has the layout and the habits that the launcher meets."""

FILES = {
    "autoattack.py": "",
    "robustbench/__init__.py": "import autoattack",
    "cfgs/cifar10_c/source.yaml": "",
    # As in the real one, `datasets`, `models` and `utils` have no __init__.py.
    "datasets/data_loading.py": """
import random
import numpy as np
import torch

def batches(cfg, name):
    images, labels = (torch.tensor(np.load(f"{cfg.DATA_DIR}/CIFAR-10-C/{each}.npy")) for each in (name, "labels"))
    random.Random(cfg.RNG_SEED).shuffle(order := list(range(len(labels))))
    for rows in torch.tensor(order).split(cfg.TEST.BATCH_SIZE):
        yield images[rows].permute(0, 3, 1, 2) / 255, labels[rows]
""",
    "models/resnet26.py": """
from torch import nn

MEAN, STD = (0.0,), (1.0,)

def build_resnet26():
    layers = nn.Conv2d(3, 8, 3, 2), nn.GroupNorm(2, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8, 10))
""",
    "utils/registry.py": """
class Registry(dict):
    registered_names = dict.keys

    def _do_register(self, name, build):
        assert self.setdefault(name, build) is build, f"{name} is taken"

ADAPTATION_REGISTRY = Registry()
""",
    "methods/__init__.py": """
from utils.registry import ADAPTATION_REGISTRY

ADAPTATION_REGISTRY.update(source=lambda cfg, model, num_classes: model, tent=None)
""",
    "conf.py": """
class CfgNode(dict):
    __getattr__ = dict.__getitem__

cfg = CfgNode(
    MODEL=CfgNode(ADAPTATION="source", ARCH="", CKPT_PATH="", EPISODIC=False, RESET_AFTER_NUM_UPDATES=0),
    CORRUPTION=CfgNode(TYPE=[], SEVERITY=[]),
    TEST=CfgNode(BATCH_SIZE=0, NUM_WORKERS=0, WINDOW_LENGTH=1),
    OPTIM=CfgNode(STEPS=1),
    SETTING="continual", RNG_SEED=1, DATA_DIR="", SAVE_DIR="",
)
""",
    "test_time.py": """
import ast, contextlib, logging, pathlib, sys
import torch
import methods
from conf import cfg
from datasets.data_loading import batches
from models.resnet26 import build_resnet26
from utils.registry import ADAPTATION_REGISTRY

assert __name__ == "__main__" and sys.argv[1] == "--cfg" and pathlib.Path(sys.argv[2]).is_file()
for key, text in zip(sys.argv[3::2], sys.argv[4::2], strict=True):
    section, _, name = key.rpartition(".")
    node = cfg[section] if section else cfg
    node[name] = text if isinstance(node[name], str) else ast.literal_eval(text)  # an unknown key fails
(folder := pathlib.Path(cfg.SAVE_DIR, f"{cfg.MODEL.ADAPTATION}_cifar10_c_run")).mkdir(exist_ok=True)
logging.basicConfig(level=logging.INFO, filename=folder / "log.txt")

network = build_resnet26().eval()
network.load_state_dict(torch.load(cfg.MODEL.CKPT_PATH)["net"])
model = ADAPTATION_REGISTRY[cfg.MODEL.ADAPTATION](cfg=cfg, model=network, num_classes=10)
for index, name in enumerate(cfg.CORRUPTION.TYPE):
    if index == 0 or cfg.SETTING == "reset_each_shift":
        with contextlib.suppress(AttributeError):
            model.reset()
    with torch.no_grad():
        wrong = torch.cat([model(images).argmax(1) != labels for images, labels in batches(cfg, name)])
    logging.info(f"[#samples={len(wrong)}]: {wrong.float().mean():.2%}")
""",
}


def write_checkout(root):
    for name, text in FILES.items():
        (path := root / "classification" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return root
