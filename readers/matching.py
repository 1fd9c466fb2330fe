"""Match the names in a table to the image files and class folders that exist."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path

from .folders import Tree
from .messages import Refusal
from .names import Row, class_name, comparable, is_number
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
    if by_class_folder := _usual_folders(numbers, class_folders):
        names = by_class_folder
    elif len(set(numbers)) > 1 and (by_parent_folder := _usual_folders(numbers, parent_folders)):
        names = by_parent_folder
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


def _usual_folders(numbers: list[int], folders: list[str]) -> list[str]:
    """For each image, the folder that most images with its number lie in. Empty if the folders are not the classes.

    A photo that has been moved to another class's folder thus keeps its old name, and the conflict is refused later.
    """
    usual: dict[int, str] = {}
    for (number, folder), _ in Counter(zip(numbers, folders, strict=True)).most_common():
        usual.setdefault(number, folder)
    names = [usual[number] for number in numbers]
    in_usual_folder = sum(name == folder for name, folder in zip(names, folders, strict=True))
    each_has_its_own = all(names) and len(set(usual.values())) == len(usual)
    return names if each_has_its_own and in_usual_folder > 0.75 * len(names) else []


def check_labels(rows: list[Row], table: Path, folder_classes: set[str]) -> None:
    """Refuse a label that stands for a missing one, unless it is also the name of a class folder."""
    for file, label, _ in rows:
        if label in _MISSING_LABELS and label not in folder_classes:
            raise Refusal(f"{table} has no label for {file} ({label!r}): give it one, or remove the row")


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
