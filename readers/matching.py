"""Match the names in a table to the image files and class folders that exist."""

import os
import re
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from .folders import Tree
from .messages import Refusal
from .names import Row, class_name, comparable, is_number, split_named
from .tables import Table

_MISSING_LABELS = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "None", "null", "NULL", "-1")  # as programs write them

# ---- Tables of images ------------------------------------------------------------------------------


class ImageIndex:
    """Finds the image that a table means. Its paths may be another machine's, so only their ends are compared."""

    def __init__(self, tree: Tree, has_class_folders: bool) -> None:
        self.root = tree.root
        self.has_class_folders = has_class_folders
        # a/b/c.png is filed under "a/b/c.png", "b/c.png" and "c.png", and under the same without the suffix.
        self.files_by_ending: dict[str, list[str]] = defaultdict(list)
        folders_above_root = max(len(tree.root.parts) - 1, 0)  # a table's paths may start with the root's own name
        for file in tree.real_paths:
            for ending in _endings(comparable(file).split("/")[folders_above_root:]):
                for name in {ending, os.path.splitext(ending)[0]}:
                    self.files_by_ending[name].append(file)

    def find(self, row: Row, table: Path) -> list[str]:
        """The images that best fit a `row` of `table`. The row is clear only if there is exactly one."""
        endings = _endings(comparable(row.file).split("/"))
        if self.has_class_folders and len(endings) > 1:
            endings.pop()  # "fox/1.png" must not match eel/1.png by the file's name alone

        # A bare "1.png" may be in the table's own folder, in its class's folder, or in train/ if it is train.csv.
        folders = [row.label, table.stem]
        if table.parent != self.root:
            folders.insert(0, table.parent.relative_to(self.root).as_posix())
        in_folders = [comparable(f"{folder}/{row.file}") for folder in folders]

        for ending in in_folders + endings:
            if ending in self.files_by_ending:
                return self.files_by_ending[ending]
        return []


def _endings(parts: list[str]) -> list[str]:
    return ["/".join(parts[start:]) for start in range(len(parts))]


def match_images(table: Table, index: ImageIndex, needed_splits: Collection[str]) -> list[Row]:
    """The table's rows, with the paths of real files. Images may be missing only from splits that are not needed."""
    rows = []
    for row in table.rows:
        files = index.find(row, table.path)
        if len(files) == 1:
            rows.append(Row(files[0], class_name(row.label), row.split))
        elif not row.split or row.split in needed_splits:
            raise Refusal(f"{table.path} lists {row.file}, but {len(files)} images under {index.root} have that name")
    return rows


def name_numbered_classes(rows: list[Row], table: Table, folder_labels: dict[str, str]) -> list[Row]:
    """Replace labels that are numbers by names, where possible: the numbers often restart in each split.

    `folder_labels` has the name of the class folder that each image lies in, if it lies in one.
    """
    numbers = _class_numbers(rows, table)
    if not numbers:
        return rows

    class_folders = [folder_labels.get(row.file, "") for row in rows]
    parent_folders = [class_name(Path(row.file).parent.name) for row in rows]
    if _correspond(numbers, class_folders):
        names = class_folders
    elif _correspond(numbers, parent_folders) and len(set(numbers)) > 1:
        names = parent_folders
    elif table.class_names:
        if max(numbers) >= len(table.class_names):
            raise Refusal(f"{table.path} has image_labels beyond the end of its label_names")
        names = [class_name(table.class_names[number]) for number in numbers]
    else:
        return rows
    return [row._replace(label=name) for row, name in zip(rows, names, strict=True)]


def _class_numbers(rows: list[Row], table: Table) -> list[int]:
    """Each row's label as a number, or an empty list if the labels are names."""
    not_numbers = [row.label for row in rows if not is_number(row.label)]
    if not not_numbers:
        return [int(row.label.removesuffix(".0")) for row in rows]
    if table.class_names and len(not_numbers) < len(rows):
        raise Refusal(f"{table.path} has {not_numbers[0]!r} among the numbers in its image_labels")
    return []


def complete_labels(rows: list[Row], folder_labels: dict[str, str]) -> list[Row]:
    """With --class-depth 2, a table may say "alpha" for the class folder "Greek/alpha". Use the whole name."""
    completed = []
    for row in rows:
        folder_label = folder_labels.get(row.file, "")
        is_abbreviated = folder_label.endswith(f"/{row.label}")
        completed.append(row._replace(label=folder_label) if is_abbreviated else row)
    return completed


def _correspond(numbers: list[int], names: list[str]) -> bool:
    """Does each number go with exactly one name, and each name with one number?"""
    pairs = set(zip(numbers, names, strict=True))
    return all(names) and len(pairs) == len(set(numbers)) == len(set(names))


def check_labels(rows_by_table: dict[Path, list[Row]], folder_classes: set[str]) -> None:
    """Refuse labels that look like mistakes. A label that is also the name of a class folder is always accepted."""
    first_spelling: dict[str, str] = {}
    for table, rows in rows_by_table.items():
        for file, label, _ in rows:
            if label in _MISSING_LABELS and label not in folder_classes:
                raise Refusal(f"{table} has no label for {file} ({label!r}): give it one, or remove the row")
            other = first_spelling.setdefault(comparable(label).rstrip("."), label)
            if other != label and not {other, label} <= folder_classes:
                raise Refusal(
                    f"{table} has the labels {other} and {label}, which differ only in letter case or a full stop"
                )

        labels = {row.label for row in rows} - folder_classes
        if comparable(table.suffix) == ".txt" and _end_in_another_column(labels):
            raise Refusal(f"{table} seems to have a third column, as in {min(labels)!r}: keep only path and label")


def _end_in_another_column(labels: set[str]) -> bool:
    """In a text list, the label is all that follows the path. Do these labels really end in a further column?

    They do if they end in a split, as in "cat train". They also do if there are several names, and a name recurs
    with different numbers, as in "cat 0", "cat 1" and "dog 0". But "class 1" and "class 2" are ordinary labels.
    """
    matches = [re.fullmatch(r"(.+?)[\s,;|]+([^\s,;|]+)", label) for label in labels]
    pairs = [match.groups() for match in matches if match]
    if not pairs or len(pairs) < len(labels):
        return False
    beginnings, last_words = zip(*pairs, strict=True)
    if all(map(split_named, last_words)):
        return True
    are_numbers = all(re.fullmatch(r"[-\d.]+", word) for word in last_words)
    has_several_names = len(set(beginnings)) > 1
    a_name_recurs = len(set(beginnings)) < len(labels)
    return are_numbers and has_several_names and a_name_recurs


# ---- Tables of classes -----------------------------------------------------------------------------


def match_classes(tables: list[Table], folder_classes: set[str]) -> dict[Path, set[str]]:
    """The class folders that each table lists. A name that fits no folder is refused, unless it is a title."""
    find = _ClassIndex(folder_classes).find
    listed: dict[Path, set[str]] = {}
    possible_titles = []
    for table in tables:
        classes = listed[table.path] = set()
        for line in table.class_lines:
            # A line is one class, whose name may hold a comma, or else several classes.
            cells = [line] if find(line) else re.split("[,;\t]", line)
            for cell in filter(_is_filled, cells):
                name = find(cell)
                unknown = Refusal(f"{table.path} lists {cell!r}, but no class folder has that name")
                if name:
                    classes.add(name)
                elif classes or comparable(table.path.suffix) == ".json":
                    raise unknown
                else:
                    possible_titles.append(unknown)

    # Unknown text above the first class counts as a title only if the tables list every class folder.
    # If some class folder is in no list, that text is probably its name, misspelt.
    unlisted = folder_classes.difference(*listed.values())
    if possible_titles and (unlisted or not folder_classes):
        raise possible_titles[0]
    return listed


def _is_filled(cell: str) -> bool:
    return bool(cell.strip('" '))


class _ClassIndex:
    """Finds the class folder that a cell names, in any letter case, or as the end of a path."""

    def __init__(self, classes: set[str]) -> None:
        self.exact = classes
        self.by_comparable_name = {comparable(name): name for name in sorted(classes)}
        self.depth = 1 + max((name.count("/") for name in classes), default=0)

    def find(self, cell: str) -> str | None:
        path = cell.strip(',;\t" ').replace("\\", "/").rstrip("/")
        name = class_name("/".join(path.split("/")[-self.depth :]))
        return name if name in self.exact else self.by_comparable_name.get(comparable(name))
