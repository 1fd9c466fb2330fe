"""Find the files that list images or classes, and read them. docs/data.md shows each layout.

We call all of them tables, whether they are CSV, text or JSON. To add a layout, write a function
that returns a `Table`, and call it in `read_table`.
"""

import contextlib
import csv
import itertools
import json
import re
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from . import images
from .folders import Tree
from .messages import Refusal
from .names import PICKLE_SUFFIXES, Row, class_name, comparable, is_number, mentions_a_split, split_named

MAX_LINE = 100_000  # characters
_SEARCHED_BYTES = 16 << 20  # how much of a file is searched for the names of images

_CSV_SUFFIXES = (".csv", ".tsv")
_READABLE_SUFFIXES = (*_CSV_SUFFIXES, ".txt", ".json")
# We cannot read these formats. They are searched all the same, so that labels in them are not overlooked.
_FOREIGN_SUFFIXES = (".jsonl", ".ndjson", ".xml", ".yaml", ".yml", ".lst", ".xls", ".xlsx", ".ods", ".parquet", ".mat")
_TABLE_SUFFIXES = (*_READABLE_SUFFIXES, *_FOREIGN_SUFFIXES, *PICKLE_SUFFIXES)


@dataclass(frozen=True)
class Table:
    """What one file lists, spelt as in the file. It lists either images or classes."""

    path: Path
    rows: Sequence[Row] = ()  # one for each image
    class_lines: Sequence[str] = ()  # lines that each name one class or several
    class_names: Sequence[str] = ()  # if the rows' labels are numbers: their names, if the file gives them


# ---- Finding tables --------------------------------------------------------------------------------


def could_be_a_table(path: Path) -> bool:
    """Does `path` have a format in which people keep labels or splits?"""
    return comparable(path.suffix) in _TABLE_SUFFIXES and path.is_file()


def is_named_after_a_split(path: Path) -> bool:
    """Is `path` a file such as train.txt or novel.json?"""
    return bool(split_named(path.stem)) and comparable(path.suffix) in _READABLE_SUFFIXES


def find_tables(tree: Tree, top: Path, has_split_folders: bool) -> list[Path]:
    """The files that must be read, because they name the images or the classes. Other files are left alone."""
    candidates = list(filter(could_be_a_table, tree.other_files))
    image_names = {last_word(file) for file in tree.real_paths}
    image_stems = {name.rpartition(".")[0] for name in image_names}
    all_names = image_names | {last_word(folder.name) for folder in tree.subfolders}

    tables = []
    for path in candidates:
        words = words_in(path)
        # A table may name images without their suffix. But "12" or "cat" can match by chance. So such names count
        # only if the file mentions over half of the images in that way, and never in a .txt file, which may be prose.
        has_most_stems = len(words & image_stems) > len(tree.real_paths) / 2 and comparable(path.suffix) != ".txt"
        if has_most_stems or _are_many(words & image_names, image_names):
            tables.append(path)
        elif is_named_after_a_split(path) and is_outside_the_classes(path, tree, top):
            # This may be a list of classes, such as train.txt. If nothing else gives the split, it is read
            # whatever it holds. Beside split folders, it is read only if it mentions an image or a folder.
            if not has_split_folders or words & all_names:
                tables.append(path)
    return tables


def _are_many(mentioned: set[str], image_names: set[str]) -> bool:
    """Does a file mention enough images to be a table? A README may mention one, or a few among hundreds."""
    if len(image_names) == 1:
        return len(mentioned) == 1
    a_tenth = len(image_names) / 10
    return len(mentioned) >= 2 and len(mentioned) >= min(a_tenth, 20)


def is_outside_the_classes(path: Path, tree: Tree, top: Path) -> bool:
    """Does the file `path` lie in `top` or above it, or else in a folder without images, such as splits/?"""
    return top.is_relative_to(path.parent) or not tree.images_under[path.parent]


# A word is a run of ASCII letters, digits, dots, dashes and underscores. Those look the same in every
# common encoding, so a file can be searched without knowing its encoding or its format. Any run of non-ASCII
# characters, or of JSON's escapes for them, becomes one underscore: "José.png" is the word "jos_.png".
_WORD = re.compile(r"[a-z0-9_.-]+")
_NOT_ASCII = re.compile(r"(?:[^\x00-\x7f]|\\u[0-9a-fA-F]{4})+")


def _words(text: str) -> list[str]:
    return _WORD.findall(_NOT_ASCII.sub("_", text).lower())


def words_in(path: Path) -> set[str]:
    """The words in a file of any format, in lower case."""
    with path.open("rb") as file:
        content = file.read(_SEARCHED_BYTES)
    # A spreadsheet is a zip archive, which keeps its text in one of these members.
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        for member in {"xl/sharedStrings.xml", "xl/worksheets/sheet1.xml", "content.xml"} & set(archive.namelist()):
            content += archive.open(member).read(_SEARCHED_BYTES)

    text = content.replace(b"\0", b"").decode("latin-1")  # UTF-16 pads ASCII with zero bytes
    words = set(_words(text))
    without_prefix = {word.partition("-")[2] for word in words}  # Label Studio puts "HASH-" before a file's name
    return (words | without_prefix) - {""}


def last_word(name: str) -> str:
    """The word by which `words_in` would find a file or a folder: "ant.png" for "photos/red ant.png"."""
    words = _words(class_name(name))
    return words[-1] if words else ""


# ---- Reading a table -------------------------------------------------------------------------------


def read_table(path: Path) -> Table:
    """Read one of the files that `find_tables` found, or refuse it."""
    suffix = comparable(path.suffix)
    split = split_named(path.stem)
    if suffix in _CSV_SUFFIXES:
        table = _read_csv(path, split)
    elif suffix == ".txt" and split:
        table = _read_text(path, split)
    elif suffix == ".json" and split:
        table = _read_json(path, split)
    else:
        raise Refusal(
            f"{path} names the images, so it may hold labels or a split, but it is in no layout of docs/data.md: "
            "save it as CSV with the columns filename,label and perhaps split, or move it out of the data"
        )
    if not table.rows and not any(table.class_lines):
        raise Refusal(f"{path} lists nothing: fill it, or remove it")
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
    lines = _read_lines(path)
    header = _find_header(path, lines)
    body = _read_body(path, lines, header)
    file_column = _only_column(path, header, header.columns(_FILE_HEADINGS))
    class_column = _only_column(path, header, _class_columns(path, header, body))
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


def _find_header(path: Path, lines: list[str]) -> _Header:
    """The first line that has a heading for the file and one for the class. A title may stand above it."""
    for (number, line), separator in itertools.product(enumerate(lines[:50], 1), ",;\t|"):
        header = _Header(number, separator, _cells(line, separator))
        if header.columns(_FILE_HEADINGS) and header.columns(_CLASS_HEADINGS):
            return header
    first_line = next((line for line in lines if re.search(r"\w[\"' ]*[,;\t|]", line)), "".join(lines[:1]))
    raise Refusal(
        f"{path} has the columns {first_line[:200]!r}, and needs a header with one called filename and one called "
        "label: rename or add them or, if it holds no labels, move it out of the data"
    )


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


def _class_columns(path: Path, header: _Header, body: _Body) -> list[int]:
    """The columns that could hold the class. If one has 0, 1, 2 where another has cat, dog, fox, take the names."""
    columns = header.columns(_CLASS_HEADINGS)
    for one, other in itertools.permutations(columns, 2):
        _check_columns_correspond(path, header, body, one, other)
    with_names = [column for column in columns if not all(is_number(cells[column]) for cells in body.values())]
    return with_names or columns[:1]


def _check_columns_correspond(path: Path, header: _Header, body: _Body, one: int, other: int) -> None:
    """Two columns for the class must agree: each value in `one` always goes with the same value in `other`."""
    first_line_of: dict[str, int] = {}
    for number, cells in body.items():
        first_line = first_line_of.setdefault(class_name(cells[one]), number)
        expected = body[first_line][other]
        if class_name(cells[other]) != class_name(expected):
            raise Refusal(
                f"{path}, line {number}: {header.headings[one]} {cells[one]!r} has {header.headings[other]} "
                f"{cells[other]!r}, but {expected!r} on line {first_line}: correct it, or rename one of the two columns"
            )


def _split_columns(header: _Header, body: _Body, class_column: int) -> list[int]:
    """The columns that could hold the split, judged by their headings or else by their cells."""
    columns = header.columns(_SPLIT_HEADINGS)
    if columns:
        return columns
    for column, heading in enumerate(header.headings):
        split_names = sum(bool(split_named(cells[column])) for cells in body.values())
        # Count a yes/no column such as is_train as the split column. `_read_csv` then refuses its values,
        # which is safer than ignoring a split.
        is_yes_or_no = len({cells[column] for cells in body.values()}) == 2
        if split_names > len(body) / 2 or (is_yes_or_no and mentions_a_split(heading)):
            columns.append(column)
    return [column for column in columns if column != class_column]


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
        raise Refusal(f"{path} is not JSON with class_names, class_roots, or image_names and image_labels") from None
