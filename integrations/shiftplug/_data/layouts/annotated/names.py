"""How people name the folders and files of masks."""

import re

from shiftplug._data.spellings import compact_name, is_wrapper, split_in, words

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
