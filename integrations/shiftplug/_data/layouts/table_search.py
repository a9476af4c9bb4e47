"""Which of the files in a folder are tables of its labels."""

from collections.abc import Iterator
from pathlib import Path

from shiftplug._core.errors import ShiftplugError, short_list
from shiftplug._data.layouts.label_columns import LabelTable, NoLabelColumn, read_label_table
from shiftplug._data.layouts.labelled_files import Images, LabelledFiles
from shiftplug._data.layouts.listing import Folder
from shiftplug._data.parts import ReadOptions
from shiftplug._data.spellings import ending, lies_beside_images, split_in, words
from shiftplug._data.tables.rows import TABLE_ENDINGS

_MOST_TABLES = 30  # in a folder; more are one for each image, such as captions or boxes
_LABEL_WORDS = {"label", "labels", "annotation", "annotations", "metadata", "truth", "gt", "solution"}
_CLASS_LIST_WORDS = {"classes", "names", "map", "mapping", "categories", "wnids", "words", "synsets"}
_IGNORED_WORDS = {"submission", "predictions", "readme", "license", "licence"}  # a sample submission has made-up labels
SPREADSHEETS = ("xlsx", "xls", "ods", "numbers")


def _words(path: Path) -> set[str]:
    return set(words(path.stem))


def _name_suggests_labels(path: Path) -> bool:
    return bool(_words(path) & _LABEL_WORDS or split_in(path.stem))


def _candidates(folder: Folder) -> Iterator[Path]:
    """Also those in a folder beside the images, such as `annotations`."""
    for place in (
        folder,
        *(sub for sub in folder.entries.folders if not sub.has_images or lies_beside_images(sub.name)),
    ):
        found = [place.path / name for name in place.entries.others if ending(name) in (*TABLE_ENDINGS, *SPREADSHEETS)]
        if len(found) > _MOST_TABLES:
            found = [path for path in found if ending(path.name) != "txt" or _words(path) & _LABEL_WORDS][:_MOST_TABLES]
        yield from (path for path in found if not _words(path) & _IGNORED_WORDS)


def _opened(path: Path, images: Images, options: ReadOptions) -> LabelTable | None:
    if ending(path.name) in SPREADSHEETS:
        raise ShiftplugError(f'{path} is a spreadsheet; save it as "CSV UTF-8"')
    return read_label_table(path, lambda cell: images.index.find(cell) is not None, options)


def search_tables(folder: Folder, options: ReadOptions, *, only_sure: bool) -> tuple[LabelledFiles, list[str]]:
    """What its tables say, and why any that may be meant could not be read.

    A table is sure if its name or its header speaks of labels. Others are used only if nothing else gives any.
    """
    images, faults = Images(folder), []
    sure: list[LabelTable] = []
    others: list[LabelTable] = []
    for path in _candidates(folder):
        suggests_labels = _name_suggests_labels(path)
        try:
            is_wanted = suggests_labels or not (only_sure and ending(path.name) == "txt")
            each = _opened(path, images, options) if is_wanted else None
        except ShiftplugError as error:
            if suggests_labels and ending(path.name) not in SPREADSHEETS:  # a spreadsheet may have been saved as CSV
                raise
            is_named = _words(path) & {"label", "labels"} or split_in(path.stem)
            if is_named or not (only_sure or ending(path.name) == "txt"):
                faults.append(str(error))
            continue
        if each is not None and (each.has_endings or not _words(path) & _CLASS_LIST_WORDS):
            (sure if each.names_its_labels or suggests_labels else others).append(each)
        elif each is None and _words(path) & _LABEL_WORDS and not only_sure:
            faults.append(_names_no_image(path, images))

    found, own = LabelledFiles(images, options, takes_lists=only_sure), split_in(folder.real.name)
    for each in sorted(sure or ([] if only_sure else others), key=lambda each: not split_in(each.path.stem)):
        split = split_in(each.path.stem)
        found.add(each, "" if split is None or (split == own and len(sure) < 2) else split)
        if not (found.has_labels or only_sure):
            faults.append(_has_no_labels(each))
    return found, faults


def has_its_own_table(folder: Folder, options: ReadOptions) -> bool:
    """One whose labels are all the same only repeats the name of its class."""
    try:
        return len(set(search_tables(folder, options, only_sure=True)[0].labels.values()) - {None}) > 1
    except ShiftplugError as error:  # which is raised again when the folder is read
        return not isinstance(error, NoLabelColumn)


def given_table(path: Path, folder: Folder, options: ReadOptions) -> LabelledFiles:
    """One table that the user has named."""
    found = LabelledFiles(Images(folder), options)
    if (each := _opened(path, found.images, options)) is None:
        raise ShiftplugError(_names_no_image(path, found.images))
    found.add(each, "", within=split_in(path.stem))
    if not found.has_labels:
        raise ShiftplugError(_has_no_labels(each))
    return found


def _names_no_image(path: Path, images: Images) -> str:
    if ending(path.name) == "json":
        return f"{path} is not JSON Lines with an object for each image; save it as that, or as CSV"
    held = f"which has {short_list(images.index.files, 2)}" if images.index.files else "which has none"
    return (
        f"no column of {path} names an image in {images.folder.path}, {held}; if they are elsewhere, give their "
        "folder as the data, and the table as --labels"
    )


def _has_no_labels(each: LabelTable) -> str:
    columns = f"; its columns are {short_list(each.table.header, 10)}" if each.table.header else ""
    return f"{each.path} lists images but no labels{columns}; --label-column names the column that has them"
