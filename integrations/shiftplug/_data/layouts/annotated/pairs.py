"""Sets of images and masks: how people name them, which mask is whose, and what the values mean."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from natsort import natsorted

from shiftplug._core.errors import ShiftplugError, short_list
from shiftplug._data.annotations.mapping import labelmap_classes
from shiftplug._data.class_lists import CLASS_LISTS, files_called, read_class_list
from shiftplug._data.image_set import Findings, ImageSet
from shiftplug._data.layouts.listing import Folder
from shiftplug._data.parts import Part, ReadOptions
from shiftplug._data.readers.annotated import AnnotatedFiles, MaskFiles
from shiftplug._data.readers.image_files import open_image
from shiftplug._data.spellings import compact_name, is_wrapper, split_in, words

# How people name the folders and files of masks.


# Where a folder has several kinds of masks, an earlier group wins.
_MASK_WORDS = (
    ("segmentationclass", "semantic", "masks", "mask", "msk", "segmentationmasks", "segmaps", "trimaps"),
    ("segmentations", "segmentation", "segs", "seg", "labels", "label", "lbl", "groundtruth", "gts", "gt"),
    ("annotations", "annotation", "annots", "annot", "anns", "anno", "ann", "segmentationclassaug", "manual"),
)
_RANKS = {word: rank for rank, group in enumerate(_MASK_WORDS) for word in group}
_IMAGE_WORDS = ("images", "image", "imgs", "img", "rgb", "sat", "input", "inputs")
_ALSO_BESIDE = ("depth", "instance", "instances", "overlay", "overlays", "vis", "visualizations", "thumbnails")
_FILLERS = ("dir", "png", "pngs")
_MARKS = "|".join([*_RANKS, *_IMAGE_WORDS, "l", "p", "labelids", "labeltrainids"])
_MARKED = re.compile(rf"^(?:(?:{_MARKS})(?:[ _.-]+|(?=\d)))?(.+?)(?:[ _.-]+(?:{_MARKS}))*$")
_MASK_SUFFIX = re.compile(r".+[ _.-](?:mask|seg|segmentation|gt|label)")


def _without_fillers(name: str) -> str:
    return "".join(word for word in words(name) if word not in _FILLERS) or compact_name(name)


def mask_rank(images: str, masks: str) -> int | None:
    """Whether a folder is named as the masks of another, and if so how surely, 0 being the surest.

    `masks` goes with `images`, and `train_masks` with `train_images` or `train`. `face_mask` and `face` are classes.
    """
    own, other = _without_fillers(images), _without_fillers(masks)
    rests = {own.removesuffix(word) for word in _IMAGE_WORDS} | {own.removeprefix(word) for word in _IMAGE_WORDS}
    rests = (rests - {own}) | ({""} if is_wrapper(images) else set()) | ({own} if split_in(images) else set())
    return min(
        (rank for word, rank in _RANKS.items() for rest in rests if other in (rest + word, word + rest)), default=None
    )


def belongs_to_a_set(name: str) -> bool:
    """Whether a folder's name is usual beside those of images and masks. `button` beside `image` and `label` is not."""
    known = {*_RANKS, *_IMAGE_WORDS, *_ALSO_BESIDE}
    return (
        is_wrapper(name) or _without_fillers(name) in known or bool(split_in(name) or known.intersection(words(name)))
    )


def without_image_words(name: str) -> str:
    """`train_images` is train, and `images` is nothing."""
    if is_wrapper(name) or _without_fillers(name) in _IMAGE_WORDS:
        return ""
    return re.sub(rf"(?i)^({'|'.join(_IMAGE_WORDS)})[ _.-]+|[ _.-]*({'|'.join(_IMAGE_WORDS)})$", "", name)


def stem(file: str) -> str:
    return file.rpartition(".")[0]


def loose_stem(file: str) -> str:
    """What an image shares with its mask: `a/7.JPG`, `a/7_mask.png`, `a/mask_7.png` and `a/7.jpg.png` agree."""
    folder, slash, name = stem(file).casefold().rpartition("/")
    name = re.sub(r"\.(jpe?g|png|tiff?|bmp)$", "", name)
    return folder + slash + _MARKED.sub(r"\1", name)


def has_mask_suffix(file: str) -> bool:
    return _MASK_SUFFIX.fullmatch(stem(file).casefold()) is not None


@dataclass
class Found:
    parts: list[Part] = field(default_factory=list)
    used: list[Folder] = field(default_factory=list)  # the subfolders that the parts account for
    mask_folders: list[Path] = field(default_factory=list)  # that hold only masks
    coco_files: list[Path] = field(default_factory=list)
    official: bool = False  # a benchmark's own layout, which has no other reading


# One set of images and masks: which mask is whose, and what the classes are called.


NO_IMAGE = "masks that have no image"


@dataclass(frozen=True)
class Pairs:
    """`files` are paths from `folder`, and `masks` from `mask_folder`."""

    folder: Path
    files: Sequence[str]
    mask_folder: Path
    masks: Sequence[str]
    skipped: Counter[str] = field(default_factory=Counter)
    key: Callable[[str], str] = loose_stem  # pairs those whose names differ

    def candidates(self) -> dict[str, list[str]]:
        """The masks that each image may have: those of its own name, or else of a name like it."""
        exact: dict[str, list[str]] = defaultdict(list)
        alike: dict[str, list[str]] = defaultdict(list)
        stems = set(map(stem, self.files))
        for mask in self.masks:
            (exact[stem(mask)] if stem(mask) in stems else alike[self.key(mask)]).append(mask)
        return {file: exact.get(stem(file)) or alike.get(self.key(file), []) for file in natsorted(self.files)}

    def paired(self) -> dict[str, str]:
        """Each image's mask, in natural order."""
        found = self.candidates()
        if missing := [file for file, masks in found.items() if not masks]:
            raise ShiftplugError(
                f"{len(missing):,} of the {len(found):,} images in {self.folder} have no mask in {self.mask_folder}: "
                f"{short_list(missing, 3)}; give each a mask of its own name, or move it away"
            )
        if several := [file for file, masks in found.items() if len(masks) > 1]:
            masks = short_list(found[several[0]])
            raise ShiftplugError(f"{self.folder / several[0]} has several masks, {masks}; keep one of them")
        owners: dict[str, str] = {}
        for file, (mask,) in found.items():
            if owners.setdefault(mask, file) != file:
                raise ShiftplugError(f"{owners[mask]} and {file} in {self.folder} have one mask, {mask}; rename one")
        return {file: mask for mask, file in owners.items()}

    def read(
        self, names: Sequence[str], options: ReadOptions, layout: str, kind: type[MaskFiles] = MaskFiles
    ) -> ImageSet:
        paired = self.paired()
        images, masks = [self.folder / file for file in paired], [self.mask_folder / mask for mask in paired.values()]
        annotations = kind(images, masks, names, options.masks)
        annotations.target(0)  # what is wrong with one is usually wrong with all
        found = AnnotatedFiles(self.folder, list(paired), annotations, options.black_and_white)
        found.origin |= annotations.record
        skipped = self.skipped + Counter({NO_IMAGE: len(self.masks) - len(paired)})
        found.findings = Findings(layout, skipped, notes=annotations.notes)
        return found

    def needs(self, labelmap: Path) -> bool:
        """Whether the masks have its colours, and not the numbers of its lines."""
        colours = list(labelmap_classes(labelmap).values())
        with open_image(self.mask_folder / next(iter(self.paired().values()))) as mask:
            if mask.mode == "P":
                return (mask.getpalette() or [])[: 3 * len(colours)] != [each for rgb in colours for each in rgb]
            return mask.mode in ("RGB", "RGBA") or (mask.mode == "L" and all(len(set(rgb)) == 1 for rgb in colours))


def find_labelmap(places: Sequence[Path]) -> Path | None:
    """CVAT's. Other programs have other files of that name."""
    return next(filter(labelmap_classes, files_called(["labelmap.txt"], places)), None)


def class_list(places: Sequence[Path]) -> Path | None:
    """The first in those folders."""
    found = (next(files_called(CLASS_LISTS, [place]), None) or find_labelmap([place]) for place in places)
    return next(filter(None, found), None)


def class_names(path: Path | None) -> list[str]:
    return [] if path is None else read_class_list(path)[0]
