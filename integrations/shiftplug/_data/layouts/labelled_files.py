"""Image files whose labels are in tables: which tables those are, and the splits and domains that they make."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from pathlib import Path

from shiftplug._core.errors import ShiftplugError
from shiftplug._data.class_lists import CLASS_LISTS, files_called, read_class_list
from shiftplug._data.image_set import Findings
from shiftplug._data.labels import class_name, is_label
from shiftplug._data.layouts.label_columns import Columns, LabelTable
from shiftplug._data.layouts.listing import NOT_CHOSEN, NOT_IMAGES, Folder
from shiftplug._data.parts import Part, ReadOptions
from shiftplug._data.readers.pictures import FileSet
from shiftplug._data.spellings import looks_like_a_file, split_in, split_name
from shiftplug._data.tables.cells import NO_LABEL, SEVERAL, ImageIndex, clean_labels, to_labels
from shiftplug._data.tables.rows import reading

_UNLISTED = "images that no table lists"

Group = tuple[str, str]  # a domain and a split, as they are spelt; either may be empty


class Images:
    """All the images below a folder, and the split that each one's folder puts it in."""

    def __init__(self, folder: Folder) -> None:
        self.folder, self.skipped = folder, Counter[str]()
        self._of_split: dict[str, ImageIndex] = {}

    @cached_property
    def index(self) -> ImageIndex:
        return ImageIndex(self.folder.path, self.folder.images(self.skipped))

    @cached_property
    def split_folders(self) -> dict[str, str]:
        """The name of each split, by the start of its images' paths."""
        folder, prefix = self.folder, ""
        while len(folder.subfolders) == 1 and not folder.splits:
            folder = folder.subfolders[0]
            prefix += f"{folder.name}/"
        return {f"{prefix}{name}/": name for name in folder.splits}

    def split_of(self, file: str) -> str:
        return next((name for prefix, name in self.split_folders.items() if file.startswith(prefix)), "")

    def find(self, cell: str, split: str | None) -> str | None:
        """A bare name is sought in its own split's folder, if there is one."""
        if split is None or "/" in cell or "\\" in cell:
            found = self.index.find(cell)
            if split is None or found != SEVERAL:
                return found
        if split not in self._of_split:
            own = tuple(prefix for prefix, name in self.split_folders.items() if split_in(name) == split)
            files = (file for file in self.index.files if file.startswith(own))
            self._of_split[split] = ImageIndex(self.folder.path, files) if own else self.index
        return self._of_split[split].find(cell)


@dataclass
class LabelledFiles:
    """What the tables of one folder say."""

    images: Images
    options: ReadOptions
    takes_lists: bool = False  # a list of a split's images, whose labels their class folders give
    groups: dict[Group, dict[str, str | None]] = field(default_factory=lambda: defaultdict(dict))  # labels, by file
    tables: dict[Group, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))  # how each was labelled
    names: dict[str, str] = field(default_factory=dict)  # of numbered classes
    labels: dict[str, str | None] = field(default_factory=dict)  # of all groups, by file

    def add(self, found: LabelTable, own_split: str, within: str | None = None) -> None:
        """`own_split` is given to its rows. A bare name that several images have means the one `within` that split."""
        columns, path = found.columns(self.options), found.path
        if not (columns.labels or self.takes_lists):
            return
        how = f"their folders, as {path.name} lists them"
        if columns.labels:
            how = f"{path.name}, " + (
                "one-hot" if columns.labels[1:] else f"column {found.table.names[columns.labels[0]]!r}"
            )
        with reading(str(path)):
            lines, files, groups, cells, names = zip(*self._rows(found, columns, own_split, within), strict=True)
            labels = clean_labels(cells, lambda at: f"line {lines[at]}")
        earlier = set() if own_split or columns.split is not None else set(self.labels)
        for line, file, group, label, name in zip(lines, files, groups, labels, names, strict=True):
            if (before := self.labels.get(file)) not in (None, label) and label is not None:
                raise ShiftplugError(
                    f"{path}, line {line}: {file} has the label {label!r}, and already had {before!r}; give each image "
                    "one label, or choose one table with --labels"
                )
            self.labels[file] = label = label or before
            if file not in earlier:
                self.groups[group][file], self.tables[group][how] = label, None
            if name and label:
                self.names.setdefault(label, name)

    def _rows(
        self, found: LabelTable, columns: Columns, own_split: str, within: str | None
    ) -> Iterator[tuple[int, str, Group, str, str]]:
        groups: dict[Group, Group] = {}  # one tuple for all of a group's rows
        name_of, kind_of = cache(split_name), cache(split_in)
        for line, cells in found.table.rows():
            split = own_split if columns.split is None else name_of(cells[columns.split])
            kind = kind_of(split)
            cell = cells[columns.file]
            file = self.images.find(cell, kind) if cell else None
            if file == SEVERAL and within:
                file = self.images.find(cell, within)
            if not file:
                raise ShiftplugError(f"line {line}: {self._fault(cell, file)}")
            group = "" if columns.domain is None else cells[columns.domain], split or self.images.split_of(file)
            name = "" if columns.names is None else cells[columns.names]
            label = cells[columns.labels[0]] if len(columns.labels) == 1 else found.label(columns.labels, cells, line)
            yield line, file, groups.setdefault(group, group), label, name

    def _fault(self, cell: str, file: str | None) -> str:
        if file == SEVERAL:
            return f"several images fit {cell!r}; write its folder and its ending too"
        advice = "correct or delete the row" if looks_like_a_file(cell) else "delete the row if it is a total or a note"
        return f"there is no readable image {cell!r} in {self.images.folder.path}; {advice}"

    @property
    def has_labels(self) -> bool:
        return any(self.labels.values())

    def defer_to(self, in_classes: Sequence[Folder]) -> bool:
        """Let class folders label the images in them. Returns whether the tables go on to part those into splits.

        A table that sorts them into other classes is refused.
        """
        splits = {split_in(split) for _, split in self.groups}
        gives_splits = len(in_classes) == 1 and not self.images.split_folders and "train" in splits and len(splits) > 1
        for place in in_classes:
            start = len(place.path.parts) - len(self.images.folder.path.parts)
            above = list(place.path.parts[len(self.images.folder.path.parts) :])
            paths = ((file, file.split("/")) for file in self.labels)
            folders = {file: path[start] for file, path in paths if path[:start] == above and path[start + 1 :]}
            pairs = {(name, label) for file, name in folders.items() if (label := self.labels[file]) is not None}
            if not len(pairs) == len(dict(pairs)) == len(set(dict(pairs).values())):
                table = next(how for hows in self.tables.values() for how in hows)
                raise ShiftplugError(
                    f"the folders in {place.path} and the table ({table}) give different classes; "
                    "give --layout table or --layout classes"
                )
            for labels in (self.labels, *self.groups.values()):
                for file in folders.keys() & labels.keys():
                    if gives_splits:
                        labels[file] = class_name(folders[file])
                    else:
                        del labels[file]
        return gives_splits and self.has_labels

    def parts_alone(self, source: Path) -> list[Part]:
        """Those of one table that the user has named, which may well list only some of the images."""
        skipped = Counter({NOT_CHOSEN: sum(file not in self.labels for file in self.images.index.files)})
        found = self._parts(source, skipped + self._other_files())
        return [replace(found[0], name="", split=None)] if len(found) == 1 else found

    def parts_beside(self, others: Sequence[Part]) -> list[Part]:
        """The tables' parts, and the folder's `others` that they leave: class folders, and unlabelled splits."""
        images = self.images
        listed = {images.split_of(file) for file, label in self.labels.items() if label is not None}
        unlisted = sum(file not in self.labels and images.split_of(file) in listed for file in images.index.files)
        counted_elsewhere = any(not part.unlabelled for part in others)
        skipped = Counter({_UNLISTED: unlisted}) + (Counter() if counted_elsewhere else self._other_files())
        found = self._parts(images.folder.path, skipped)
        taken = {part.name for part in found}
        if clash := [part.name for part in others if part.name in taken and not part.unlabelled]:
            raise ShiftplugError(
                f"{images.folder.path / clash[0]} has class folders and a table; give --layout classes or table"
            )
        left = [part for part in others if part.split and part.name.rpartition("/")[2] not in listed | taken]
        return found + [part for part in others if not part.unlabelled or part in left]

    def _other_files(self) -> Counter[str]:
        """What the folder's listing skipped, less the tables themselves."""
        return self.images.skipped - Counter({NOT_IMAGES: len({how for hows in self.tables.values() for how in hows})})

    def _parts(self, source: Path, skipped: Counter[str]) -> list[Part]:
        """One for each group that has a label. `skipped` is what belongs to none."""
        found: list[Part] = []
        for (domain, split), labels in self.groups.items():
            if files := sorted(file for file, label in labels.items() if label is not None):
                distinct = {label for label in labels.values() if label is not None}
                lost = Counter({NO_LABEL: len(labels) - len(files)}) + (Counter() if found else skipped)
                findings = Findings(f"images labelled by {' and '.join(self.tables[domain, split])}", lost)
                found.append(
                    Part(
                        read=partial(self._read, files, source, findings),
                        name="/".join(filter(None, (domain, split))),
                        split=split_in(split),
                        class_names=() if all(map(is_label, distinct)) else sorted(distinct),
                    )
                )
        return found

    def _listed_names(self) -> dict[str, str]:
        """Of numbered labels, from a class list beside them, if the labels show whether it counts from 0 or 1."""
        labels = set(filter(None, self.labels.values()))
        tables = {how.partition(", ")[0] for hows in self.tables.values() for how in hows}
        lists = [path for path in files_called(CLASS_LISTS, [self.images.folder.path]) if path.name not in tables]
        if not (lists and all(map(is_label, labels))):
            return {}
        names, _ = read_class_list(lists[0])
        if "0" not in labels and str(len(names)) not in labels:
            return {}
        return {str(label): name for label, name in enumerate(names, start=int("0" not in labels))}

    def _read(self, files: Sequence[str], source: Path, findings: Findings) -> FileSet:
        labels = to_labels([str(self.labels[file]) for file in files], self.names or self._listed_names())
        found = FileSet(self.images.folder.path, files, labels, self.options.black_and_white)
        found.origin["source"], found.findings = str(source), findings
        return found
