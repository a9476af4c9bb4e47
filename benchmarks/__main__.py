"""The one command. A module is imported only when it is run, so `speed` starts its processes from a small one."""

import sys

from cyclopts import App

from shiftplug import ShiftplugError

COMMANDS = {
    "Measure": {
        "speed": "speed:main",
        "streams": "streams:main",
        "few-labels": "few_labels:main",
        "live": "deployed:live",
        "frozen": "deployed:frozen",
        "likeness": "likeness:main",
        "device": "gpu:device_speed",
        "gpu": "gpu:main",
    },
    "Prepare": {
        "cifar-streams": "data:cifar_streams",
        "other-shifts": "data:other_shifts",
        "cut-folder": "data:cut_folder",
        "spare-photos": "data:spare_photos",
        "fashion-net": "models:train_fashion_net",
        "linear-probe": "models:linear_probe",
        "export-onnx": "models:export_onnx",
    },
}

app = App("python -m benchmarks", help="The measurements behind docs/results, and the data and models for them.")
for group, commands in COMMANDS.items():
    for name, function in commands.items():
        app.command(f"benchmarks.{function}", name=name, group=group)

if __name__ == "__main__":
    try:
        app()
    except ShiftplugError as error:
        sys.exit(f"error: {error}")
