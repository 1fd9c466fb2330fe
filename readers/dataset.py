"""Label the images of a folder, and split their classes into training, validation and test classes.

Labels can come from several sources: the names of folders, and any number of tables. Each source
gives rows of (file, class, split). All sources must agree, and images that none of them labels are
counted in a note. If no source gives a split, we draw one.
"""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from . import folders, matching, tables
from .folders import Tree
from .messages import Refusal, say
from .names import PICKLE_SUFFIXES, SPLITS, Row, SplitClasses, class_name, comparable, is_number, spellings, split_named


@dataclass(frozen=True)
class Labelled:
    """The labelled images of a folder."""

    labels: dict[str, str]  # each image file's class
    classes: SplitClasses
    is_our_split: bool  # whether we drew the split, because the data came with none
    notes: list[str]  # what a result should say about how the folder was read


def read_dataset(root: Path, wanted: Sequence[str], depth: int, known_classes: Collection[str] = ()) -> Labelled:
    """Read the folder `root`. `wanted` lists the splits that are needed; ["all"] means every class.

    Class folders lie `depth` folders deep. Labels that are among a run's `known_classes` stay exactly as they are.
    """
    every_class = "all" in wanted
    layout = _find_layout(Tree(root), depth)
    sources = _read_sources(layout, wanted, known_classes)
    labels = _agree_on_labels(sources, layout.tree)
    if not labels:
        raise _explain_missing_labels(layout)

    classes = _agree_on_splits(sources, labels, may_overlap=every_class)
    is_our_split = not classes and not every_class
    if is_our_split:
        classes = _draw_split(set(labels.values()))
        searched = "".join(f", nor a column called split in {path.name}" for path in layout.table_paths[:1])
        if searched or layout.unread():
            layout.notes.append(f"we found no split{searched}, so we drew one{layout.unread()}")
    elif not every_class:  # leave out the classes that are in no split
        in_a_split = set().union(*classes.values())
        labels = {file: label for file, label in labels.items() if label in in_a_split}

    in_order = {split: sorted(sorted(classes.get(split, [])), key=comparable) for split in SPLITS}
    return Labelled(labels, in_order, is_our_split, _report(layout, labels))


def read_examples(root: Path, depth: int = 1, known_classes: Collection[str] = ()) -> list[Row]:
    """Read the labelled examples of `--support`. They may be added to a classifier that has `known_classes`."""
    # If the folder holds just one subfolder, we normally look for the classes inside that, as in birds/birds/owl/.
    # But when adding to a classifier, that subfolder is the new class.
    layout = _find_layout(Tree(root), depth, may_be_wrapped=not known_classes)
    if len(layout.split_folders) > 1:
        raise Refusal(f"{root} holds splits, not classes: give one of them, such as {layout.split_folders[-1]}")
    labels = _agree_on_labels(_read_sources(layout, ["all"], known_classes), layout.tree)
    labels = labels or _label_loose_images(layout, known_classes)
    _report(layout, labels)
    return [Row(file, label) for file, label in labels.items()]


def _label_loose_images(layout: "_Layout", known_classes: Collection[str]) -> dict[str, str]:
    """Label images that have neither class folders nor a table."""
    top, files = layout.top, layout.tree.images_under[layout.top]
    if not files:
        raise Refusal(f"{top} holds no images{layout.unread()}")
    if top != layout.tree.root:  # the root holds a single folder, and that is a class
        folders.check_class_folders(layout.tree, top.parent, 1, [])
        return dict.fromkeys(files, class_name(top.name))

    by_file_name = {file: class_name(Path(file).stem) for file in files}
    folder_name = class_name(top.resolve().name)
    # For a new classifier, each file is a class. When adding to a classifier, the folder (owl/) is one class.
    # But if the folder's name is new and some file has a known class's name (cat.png), each file is a class.
    known = set(map(comparable, known_classes))
    files_are_named_by_class = any(comparable(name) in known for name in by_file_name.values())
    is_one_class = comparable(folder_name) in known or not files_are_named_by_class
    loose = f"note: {top} has no class folders, so"
    if known and is_one_class:
        say(f"{loose} its {len(files):,} images are added as one class, {folder_name}{layout.unread()}")
        return dict.fromkeys(files, folder_name)
    say(f"{loose} each of its {len(files):,} images is a class, named after its file{layout.unread()}")
    return by_file_name


# ---- 1. Find the sources of labels -----------------------------------------------------------------


@dataclass(frozen=True)
class _Layout:
    """Where a folder keeps its classes, its splits and its tables."""

    tree: Tree
    top: Path  # the folder that holds the class folders, or the split folders
    depth: int  # how many folders deep a class folder lies
    split_folders: list[Path]
    tables: list[tables.Table]
    notes: list[str] = field(default_factory=list)

    @property
    def table_paths(self) -> list[Path]:
        return [table.path for table in self.tables]

    def unread(self) -> str:
        return folders.name_unread(self.tree, self.table_paths)


def _find_layout(tree: Tree, depth: int, may_be_wrapped: bool = True) -> _Layout:
    has_split_lists = any(map(tables.is_named_after_a_split, tree.other_files))
    top = folders.find_top(tree, has_split_lists) if may_be_wrapped else tree.root
    split_folders = folders.find_split_folders(tree, top)
    return _Layout(tree, top, depth, split_folders, tables.read_tables(tree, top, bool(split_folders)))


# ---- 2. Read each source ---------------------------------------------------------------------------

_Sources = dict[str, list[Row]]  # the rows of each source, by the name that messages use for it


def _read_sources(layout: _Layout, wanted: Sequence[str], known_classes: Collection[str]) -> _Sources:
    """The rows that the folders' names give, and those that each table gives."""
    every_class = "all" in wanted
    folder_rows = _read_folders(layout, every_class)
    spellings((row.label for row in folder_rows), known_classes, layout.top)  # this refuses two spellings of a class
    if not layout.tables:
        return {"the folders": folder_rows}

    needed_splits = SPLITS if every_class else wanted
    rows_by_table = _read_image_tables(layout, folder_rows, needed_splits, known_classes)
    rows_by_table |= _read_class_tables(layout.tables, folder_rows)

    table_rows = [row for rows in rows_by_table.values() for row in rows]
    sources = {"the folders": _folder_rows_beside_tables(folder_rows, table_rows, every_class)}
    layout.notes.extend(_overruled_folders(folder_rows, sources["the folders"], rows_by_table))
    return sources | {str(path): rows for path, rows in rows_by_table.items()}


def _spelt_alike(rows: list[Row], classes: set[str], known_classes: Collection[str], source: object) -> list[Row]:
    """The rows, with each label spelt as in `classes`. A label that a run already knows stays as it is."""
    kept_as_they_are = _labels_of(rows).intersection(known_classes)
    spelling = spellings((row.label for row in rows), classes | kept_as_they_are, source)
    return [row._replace(label=spelling[row.label]) for row in rows]


def _read_folders(layout: _Layout, every_class: bool) -> list[Row]:
    """The rows of the class folders, which lie in the split folders if there are any."""
    tree = layout.tree
    if not layout.split_folders:
        rows = folders.class_rows(tree, layout.top, layout.depth)
        if not layout.tables:  # beside tables, the folders need not be classes at all
            folders.check_class_folders(tree, layout.top, layout.depth, [])
    else:
        # A folder such as holdout/ is in no split that we know, but its classes count among all classes.
        parents = tree.image_folders(layout.top) if every_class else layout.split_folders
        rows = []
        for parent in parents:
            folders.check_class_folders(tree, parent, layout.depth, layout.table_paths)
            rows += folders.class_rows(tree, parent, layout.depth, split_named(parent.name))

    if not layout.tables and folders.classes_seem_deeper(rows):
        layout.notes.append("the class folders hold only folders; if those are the classes, raise --class-depth")
    return rows


def _read_image_tables(
    layout: _Layout, folder_rows: list[Row], needed_splits: Collection[str], known_classes: Collection[str]
) -> dict[Path, list[Row]]:
    """The rows of each table that lists images."""
    index = matching.ImageIndex(layout.tree, has_class_folders=bool(folder_rows))
    folder_labels = {row.file: row.label for row in folder_rows}
    folder_splits = _split_of_each_image(layout)
    folder_classes = _labels_of(folder_rows)

    rows_by_table: dict[Path, list[Row]] = {}
    for table in layout.tables:
        rows = matching.match_images(table, index, needed_splits)
        named_rows = matching.name_numbered_classes(rows, table, folder_labels)
        # `rows` still has any numbers as its labels. If an earlier run recorded the classes as 0, 1, 2 and not
        # by name, keep the numbers, so that its split still matches.
        run_knows_numbers = _labels_of(rows).issubset(known_classes)
        run_knows_names = _labels_of(named_rows).issubset(known_classes)
        keep_numbers = run_knows_numbers and not run_knows_names
        rows = matching.complete_labels(rows if keep_numbers else named_rows, folder_labels)
        matching.check_labels(rows, table.path, folder_classes)
        rows = _spelt_alike(rows, folder_classes, known_classes, table.path)
        rows_by_table[table.path] = []
        for file, label, split in rows:
            rows_by_table[table.path].append(Row(file, label, split or folder_splits.get(file, "")))

    # Two tables must not spell one class in two ways, either.
    _spelt_alike(
        [row for rows in rows_by_table.values() for row in rows], folder_classes, known_classes, layout.tree.root
    )
    return rows_by_table


def _split_of_each_image(layout: _Layout) -> dict[str, str]:
    images_under = layout.tree.images_under
    return {file: split_named(folder.name) for folder in layout.split_folders for file in images_under[folder]}


def _labels_of(rows: list[Row]) -> set[str]:
    return {row.label for row in rows}


def _read_class_tables(contents: list[tables.Table], folder_rows: list[Row]) -> dict[Path, list[Row]]:
    """The rows of each table that lists classes: every image in those classes' folders, with the table's split."""
    class_tables = [table for table in contents if table.class_lines]
    rows_by_table = {}
    for path, classes in matching.match_classes(class_tables, _labels_of(folder_rows)).items():
        split = split_named(path.stem)
        rows_by_table[path] = [Row(file, label, split) for file, label, _ in folder_rows if label in classes]
    return rows_by_table


def _folder_rows_beside_tables(folder_rows: list[Row], table_rows: list[Row], every_class: bool) -> list[Row]:
    """The rows of the folders that still count when there are tables too.

    A row is dropped if a table labels its image and its folder is not a class, such as batch1/.
    It is also dropped if a table lists its class, but not its image.
    """
    listed_files = {row.file for row in table_rows}
    listed_classes = _labels_of(table_rows)
    folders_are_classes = bool(listed_classes & _labels_of(folder_rows))

    kept = []
    for row in folder_rows:
        if row.split:
            # In <split>/<class>/, a folder is always a class.
            kept.append(row)
        elif row.label in listed_classes and row.file in listed_files:
            # The folder and a table both label this image. Keep both rows, so that they can be compared.
            kept.append(row)
        elif row.label not in listed_classes and row.file not in listed_files:
            # No table has this class, so it is in no split. But `--split all` asks for every class.
            if every_class and folders_are_classes:
                kept.append(row)
    return kept


def _overruled_folders(folder_rows: list[Row], kept: list[Row], rows_by_table: dict[Path, list[Row]]) -> list[str]:
    """A note if a table gives an image another class than the folder that it lies in."""
    dropped = {row.file: row.label for row in set(folder_rows) - set(kept)}
    for path, rows in rows_by_table.items():
        for file, label, _ in rows:
            if dropped.get(file, label) != label:
                return [
                    f"the classes come from {path.name}, and not from the folders: it puts an image of "
                    f"{dropped[file]}/ in the class {label}. If the folders are the classes, move it out of the data"
                ]
    return []


# ---- 3. Make the sources agree ---------------------------------------------------------------------


def _agree_on_labels(sources: _Sources, tree: Tree) -> dict[str, str]:
    """Each image's class. An image that is given two classes is refused, even if a linked folder hides that."""
    labels: dict[str, str] = {}
    first_claims: dict[str, tuple[str, str]] = {}  # for each real path, the first label and its source
    for source, rows in sources.items():
        for file, label, _ in rows:
            first_label, first_source = first_claims.setdefault(tree.real_paths[file], (label, source))
            if first_label != label:
                raise Refusal(f"{file} is in two classes: {first_label} by {first_source}, and {label} by {source}")
            labels.setdefault(file, label)
    return labels


def _agree_on_splits(sources: _Sources, labels: dict[str, str], may_overlap: bool) -> SplitClasses:
    """Each split's classes. A class in two splits is refused, unless the splits `may_overlap`."""
    classes: dict[str, set[str]] = defaultdict(set)
    first_claims: dict[str, tuple[str, str]] = {}  # for each class, its first split and the source that said so
    for source, rows in sources.items():
        for file, _, split in rows:
            if not split:
                continue
            label = labels[file]
            classes[split].add(label)
            first_split, first_source = first_claims.setdefault(label, (split, source))
            if split == first_split:
                continue

            conflict = f"the class {label} is in both {first_split}, by {first_source}, and {split}, by {source}"
            if is_number(label) and source != first_source:
                raise Refusal(f"{conflict}, and its number may mean another class in each: give the classes names")
            if not may_overlap:
                raise Refusal(
                    f"{conflict}. Few-shot splits must not share classes: put each class in one split, "
                    "or score all classes together with evaluate.py --split all"
                )
    return {split: list(names) for split, names in classes.items()}


def _explain_missing_labels(layout: _Layout) -> Refusal:
    root = layout.tree.root
    for path in layout.tree.other_files:
        if comparable(path.suffix) in PICKLE_SUFFIXES:
            return Refusal(f'{path} is pickled data; convert it once: python -m tools.convert "{path.parent}" OUT')
    if layout.split_folders:
        return Refusal(
            f"{root} holds splits, not classes, and {layout.split_folders[0]} has no labels: "
            "put its images in one folder for each class, or add a table with the columns filename,label"
            f"{layout.unread()}"
        )
    return Refusal(
        f"{root} holds neither class folders, nor a table of its images with the columns filename,label"
        f"{layout.unread()}"
    )


def _report(layout: _Layout, labels: dict[str, str]) -> list[str]:
    for note in layout.notes:
        say(f"note: {note}")
    return layout.notes + folders.report_unused(layout.tree, labels, layout.table_paths)


# ---- 4. Draw a split, if the data has none ---------------------------------------------------------


def _draw_split(classes: set[str]) -> SplitClasses:
    # Sorting by a hash is a shuffle that is the same on every machine.
    shuffled = sorted(classes, key=lambda name: hashlib.sha256(name.encode(errors="surrogateescape")).digest())
    # The benchmarks split 64 : 16 : 20. If there are enough classes, each part gets five, for 5-way tasks.
    at_least = min(5, len(classes) // 3)
    val_end = max(round(0.16 * len(classes)), at_least)
    test_end = val_end + max(round(0.2 * len(classes)), at_least)
    return {"val": shuffled[:val_end], "test": shuffled[val_end:test_end], "train": shuffled[test_end:]}
