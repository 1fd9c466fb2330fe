"""Find the files that list images or classes, and read them. docs/data.md shows each layout.

We call all of them tables, whether they are CSV, text or JSON. To add a layout, write a function
that returns a `Table`, and call it in `read_table` and `_entries`.
"""

import csv
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from . import images
from .folders import Tree
from .messages import Refusal
from .names import Row, class_name, comparable, is_number, split_named

MAX_LINE = 100_000  # characters
_CSV_SUFFIXES = (".csv", ".tsv")


@dataclass(frozen=True)
class Table:
    """What one file lists, spelt as in the file. It lists either images or classes."""

    path: Path
    rows: Sequence[Row] = ()  # one for each image
    class_lines: Sequence[str] = ()  # lines that each name one class or several
    class_names: Sequence[str] = ()  # if the rows' labels are numbers: their names, if the file gives them


# ---- Finding tables --------------------------------------------------------------------------------


def is_named_after_a_split(path: Path) -> bool:
    """Is `path` a file such as train.txt or novel.json?"""
    return bool(split_named(path.stem)) and comparable(path.suffix) in (*_CSV_SUFFIXES, ".txt", ".json")


def read_tables(tree: Tree, top: Path, has_split_folders: bool) -> list[Table]:
    """The tables of a folder: files named after a split, and any CSV whose header names a file and a class."""
    image_names = set(map(_last_name, tree.real_paths))
    image_names |= {name.rpartition(".")[0] for name in image_names}  # a table may leave the suffix out
    folder_names = {comparable(folder.name) for folder in tree.subfolders}

    tables = []
    for path in filter(Path.is_file, tree.other_files):
        is_beside_the_classes = top.is_relative_to(path.parent) or not tree.images_under[path.parent]
        is_split_list = is_named_after_a_split(path) and is_beside_the_classes
        # If nothing else gives the split, a file such as splits/train.txt must do so. Any other table is
        # read only if it lists something that is here. Otherwise it belongs to other data.
        listed = set(map(_last_name, _entries(path)))
        is_needed = is_split_list and (not has_split_folders or listed & folder_names)
        if is_needed or listed & image_names:
            table = read_table(path)
            if is_needed or table.rows:  # among the images, a train.txt of plain words is a caption
                tables.append(table)
    return tables


def _last_name(path: str) -> str:
    return comparable(path).rstrip("/").rpartition("/")[2]


def _entries(path: Path) -> list[str]:
    """The files or classes that a table lists, even if it has faults. A file in none of our layouts has none."""
    suffix, split = comparable(path.suffix), split_named(path.stem)
    header = _find_header(path) if suffix in _CSV_SUFFIXES else None
    if header:
        column = header.columns(_FILE_HEADINGS)[0]
        rows = [_cells(line, header.separator) for line in _skim(path)[header.line_number :]]
        return [cells[column] for cells in rows if column < len(cells)]
    if split and suffix == ".txt":
        return [match["file"] if (match := _IMAGE_LINE.fullmatch(line.strip())) else line for line in _skim(path)]
    if split and suffix == ".json":
        table = _read_json(path, split)
        return [*table.class_lines, *(row.file for row in table.rows)]
    return []


def _skim(path: Path, characters: int = -1) -> list[str]:
    """A file's lines, with whatever is not UTF-8 left out. That is enough to tell whether it is a table of ours."""
    with path.open(encoding="utf-8-sig", errors="ignore") as file:
        lines = file.read(characters).replace("\0", "").splitlines()
    return [line[:MAX_LINE] for line in lines]


# ---- Reading a table -------------------------------------------------------------------------------


def read_table(path: Path) -> Table:
    """Read one of the files that `read_tables` chose, or refuse it."""
    suffix = comparable(path.suffix)
    split = split_named(path.stem)
    if suffix in _CSV_SUFFIXES:
        table = _read_csv(path, split)
    elif suffix == ".txt":
        table = _read_text(path, split)
    else:
        table = _read_json(path, split)
    if not table.rows and not any(table.class_lines):
        raise Refusal(
            f"{path} lists nothing that we can read: give it a layout of docs/data.md, such as a CSV with the header "
            "filename,label, or move it out of the data"
        )
    return table


def _read_lines(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise Refusal(f"{path} is not UTF-8 text: save it as UTF-8") from None
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE:
            raise Refusal(f"{path}, line {number} is longer than {MAX_LINE:,} characters")
    return lines


# ---- CSV -------------------------------------------------------------------------------------------

# What a header may call each column, without spaces and underscores. First the preferred headings, then any fallbacks.
_FILE_HEADINGS = ({"filename", "imagename", "file", "image", "path"}, {"filepath", "imagepath"})
_CLASS_HEADINGS = ({"label", "class", "classname"}, {"category"})
_SPLIT_HEADINGS = ({"split", "set", "subset", "partition"},)


class _Header(NamedTuple):
    line_number: int
    separator: str
    headings: list[str]

    def columns(self, known_headings: Sequence[set[str]]) -> list[int]:
        """The columns that have one of the `known_headings`."""
        headings = [re.sub(r"[\W_]", "", comparable(heading)) for heading in self.headings]
        for known in known_headings:
            if known.intersection(headings):
                return [column for column, heading in enumerate(headings) if heading in known]
        return []


_Body = dict[int, list[str]]  # the cells of each line below the header, by the line's number


def _read_csv(path: Path, split_of_file: str) -> Table:
    """Read a table with a column for the file, one for the class, and perhaps one for the split."""
    header = _find_header(path)
    if header is None:
        return Table(path)
    body = _read_body(path, _read_lines(path), header)
    file_column = _only_column(path, header, header.columns(_FILE_HEADINGS))
    class_column = _only_column(path, header, _class_columns(header, body))
    split_columns = _split_columns(header, body, class_column)
    split_column = _only_column(path, header, split_columns) if split_columns else None

    rows = []
    for number, cells in body.items():
        file, label = cells[file_column], cells[class_column]
        if not (file and label):
            raise Refusal(f"{path}, line {number}: expected a file and its label")
        split = split_of_file
        if split_column is not None:
            split = split_named(cells[split_column])
            if not split or split_of_file not in ("", split):
                expected = split_of_file or "train, val or test"
                raise Refusal(f"{path}, line {number}: the split is {cells[split_column]!r}, and not {expected}")
        rows.append(Row(file, label, split))
    return Table(path, rows)


def _cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    return [cell.strip() for cell in cells]


def _find_header(path: Path) -> _Header | None:
    """The first line that has a heading for the file and one for the class. A title may stand above it."""
    first_lines = _skim(path, MAX_LINE)[:50]
    for (number, line), separator in itertools.product(enumerate(first_lines, 1), ",;\t|"):
        header = _Header(number, separator, _cells(line, separator))
        if header.columns(_FILE_HEADINGS) and header.columns(_CLASS_HEADINGS):
            return header
    return None


def _read_body(path: Path, lines: list[str], header: _Header) -> _Body:
    """The cells of every line that has a file or a label. Short lines are padded with empty cells."""
    width = len(header.headings)
    wanted_columns = header.columns(_FILE_HEADINGS) + header.columns(_CLASS_HEADINGS)
    body = {}
    widths_seen = set()
    for number, line in enumerate(lines[header.line_number :], header.line_number + 1):
        if line.count('"') % 2:
            raise Refusal(f"{path}, line {number}: a quoted cell runs over several lines, or a quote is stray")
        cells = _cells(line, header.separator)
        padded = cells + [""] * (width - len(cells))
        if not any(padded[column] for column in wanted_columns):
            continue
        body[number] = padded

        # If every row has more cells than the header, those are unnamed columns. If only some do, a class
        # name may contain a comma, so refuse the file.
        widths_seen.add(len(cells))
        if len(widths_seen) > 1 and max(widths_seen) > width:
            raise Refusal(f"{path}, line {number}: the rows differ in length, and some have more cells than the header")
    return body


def _only_column(path: Path, header: _Header, columns: list[int]) -> int:
    if len(columns) > 1:
        headings = " and ".join(header.headings[column] for column in columns)
        raise Refusal(f"{path} has the columns {headings}, and we cannot tell which to read: rename all but one")
    return columns[0]


def _class_columns(header: _Header, body: _Body) -> list[int]:
    """The columns that could hold the class. If one has 0, 1, 2 where another has cat, dog, fox, take the names."""
    columns = header.columns(_CLASS_HEADINGS)
    combinations = {tuple(class_name(cells[column]) for column in columns) for cells in body.values()}
    do_correspond = all(len(set(values)) == len(combinations) for values in zip(*combinations, strict=True))
    if not do_correspond:
        return columns
    with_names = [column for column in columns if not all(is_number(cells[column]) for cells in body.values())]
    return with_names or columns[:1]


def _split_columns(header: _Header, body: _Body, class_column: int) -> list[int]:
    """The columns that could hold the split, judged by their headings or else by their cells."""

    def holds_splits(column: int) -> bool:
        return sum(bool(split_named(cells[column])) for cells in body.values()) > len(body) / 2

    others = [column for column in range(len(header.headings)) if column != class_column]
    return header.columns(_SPLIT_HEADINGS) or list(filter(holds_splits, others))


# ---- Text and JSON ---------------------------------------------------------------------------------

_IMAGE_LINE = re.compile(
    rf"""
    ["']? (?P<file> .+? (?:{"|".join(map(re.escape, images.SUFFIXES))}) ) ["']?     # a path, which may hold spaces
    (?: [\s,;|]+ ["']? (?P<label> .*? ) ["']? [\s,;]* )?                            # and perhaps a label
    """,
    re.IGNORECASE | re.VERBOSE,
)


def _read_text(path: Path, split: str) -> Table:
    """Read lines of `path label`, or lines of class names. An image with no label takes its folder's name."""
    lines = _read_lines(path)
    rows: list[Row] = []
    for number, line in enumerate(lines, 1):
        match = _IMAGE_LINE.fullmatch(line.strip())
        is_blank = not line.strip(",;\t ")
        if match:
            folder_name = Path(match["file"].replace("\\", "/")).parent.name
            rows.append(Row(match["file"], match["label"] or folder_name, split))
        elif rows and not is_blank:  # above the first row, other text is a title
            raise Refusal(f"{path}, line {number}: expected an image file and its class")
    return Table(path, rows) if rows else Table(path, class_lines=lines)


def _read_json(path: Path, split: str) -> Table:
    """Read images as CloserLookFewShot lists them, classes as easy-few-shot-learning does, or a list of classes."""
    try:
        content: Any = json.loads(path.read_bytes())
        if isinstance(content, list):
            classes = content
        elif "image_names" in content:
            pairs = zip(content["image_names"], content["image_labels"], strict=True)
            rows = [Row(file.strip(), str(label), split) for file, label in pairs]
            return Table(path, rows, class_names=[str(name).strip() for name in content.get("label_names", [])])
        else:
            classes = content.get("class_roots") or content["class_names"]
        return Table(path, class_lines=[name.strip() for name in classes])
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        return Table(path)
