"""The command that picks frames to label."""

# ruff: noqa: B008 - a group of flags is immutable, so it may be a default

import shlex
from pathlib import Path
from typing import Annotated

from shiftplug._core.errors import ShiftplugError, short_list
from shiftplug._reports.own_files import check_outside_data
from shiftplug.cli import _flags as flags
from shiftplug.cli._flags import Model, Run, as_typed, flag, output, switch
from shiftplug.cli._output import note, progress_bar, show_summary
from shiftplug.cli._overwriting import claim


def pick(
    *,
    data: Annotated[list[str], flag("PATH", "A video or a folder of frames. Repeat it for more.")],
    pixel_range: flags.PixelRange = None,
    out: Annotated[Path, output("DIR", "A new folder for the frames, labels.csv and the page.")],
    count: Annotated[int, flags.count("Frames to pick.")] = 32,
    add: Annotated[bool, switch("Pick more frames into --out, and keep its labels.")] = False,
    batch_size: Annotated[int | None, flags.count("[16; 1 for masks or boxes]")] = None,
    limit: Annotated[int | None, flags.count("The most frames to read.")] = None,
    config: Annotated[Path | None, flag("FILE", "Read flags from a TOML or YAML file.")] = None,
    model: Model,
    run: Run = Run(),
) -> None:
    """Choose the frames that are most worth labelling, and write a page to label them on.

    Near-duplicates are skipped. A folder that holds anything is never replaced.
    """
    check_outside_data(out, data)

    from shiftplug._adaptation.labelling.folder import IMAGES, PAGE, TABLE, Folder
    from shiftplug._adaptation.labelling.pick import Picker
    from shiftplug._adaptation.prediction.predictor import PredictOptions
    from shiftplug._core.runtime import choose_device
    from shiftplug._data.frames.iterables import frames_in
    from shiftplug._data.frames.paths import Playlist
    from shiftplug._data.parts import ReadOptions
    from shiftplug._models.tasks import CLASSIFICATION, SEGMENTATION

    folder = Folder(out, add=add)
    claim(out)
    playlist = Playlist(data, ReadOptions(pixel_range=pixel_range).black_and_white)
    on, classifier = choose_device(run.device), model.load(run.root)
    picker = Picker(classifier, count, run.seed, PredictOptions(limit=limit, batch_size=batch_size), on)
    to, total = picker.predictor.preprocessing, min(filter(None, (playlist.count, limit)), default=None)

    show_summary(f"Data: {short_list(data)}", playlist.summary())
    if classifier.assumed:
        note(classifier.assumed)
    with progress_bar("pick") as advance:
        earlier = frames_in(folder.earlier, to)
        picked = picker.choose(playlist.frames(to), earlier, lambda done, _: advance(done, total))  # type: ignore[arg-type]
    if not picked:
        raise ShiftplugError(f"every frame repeats one in {out}, so none was added; give other --data")
    folder.write(picked, playlist, to, picker.predictor.classes)

    note(f"Picked {len(picked):,} {'more ' * add}frame{'s' * (len(picked) > 1)} into {out / IMAGES}")
    if picker.predictor.task == CLASSIFICATION:
        note(f"Open {out / PAGE} to label them, and save its file as {out / TABLE}; or fill in that column `label`.")
    elif picker.predictor.task == SEGMENTATION:
        note(f"Save a PNG of class numbers for each, of the same name and size, such as {out / 'masks' / '001.png'}.")
    else:
        note(f"Save their boxes in COCO's format, as {out / 'annotations.json'}.")
    given = [*vars(model).items(), *(("data", each) for each in data), ("pixel-range", pixel_range), ("root", run.root)]
    same = [word for name, value in given if value is not None for word in (f"--{name}", as_typed(value))]
    command = ["shiftplug", "predict", "--method", "few-labels", "-o", f"labelled={out}", *same]
    note(f"Then: {shlex.join(command)} --out predictions.csv --report drift.html")
