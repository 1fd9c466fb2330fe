"""The `Row` that every layout of data gives, and how the names of files, classes and splits are compared."""

import re
import unicodedata
from typing import NamedTuple

SPLITS = ("train", "val", "test")
SplitClasses = dict[str, list[str]]  # the classes of each of those
PICKLE_SUFFIXES = (".pkl", ".pickle", ".npz")  # of the benchmarks that `tools/convert.py` unpacks

_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training", "base"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "novel"), "test"),
}


class Row(NamedTuple):
    """What a folder's name or a table says about one image. `split` is empty if it does not say."""

    file: str
    label: str
    split: str = ""


def comparable(name: str) -> str:
    """A name without what differs between systems: letter case, the encoding of accents, and the kind of slash."""
    return unicodedata.normalize("NFKC", name).casefold().strip().replace("\\", "/")


def class_name(name: str) -> str:
    """A class's name as it is shown and stored. macOS stores an accent apart from its letter; this joins them."""
    return unicodedata.normalize("NFC", name)


def is_number(label: str) -> bool:
    """Is `label` a class's number, such as "7"? Spreadsheets and pandas may write that as "7.0"."""
    return bool(re.fullmatch(r"\d{1,30}(\.0)?", label))


def split_named(name: str) -> str:
    """The split that a name such as `Val`, `meta-train` or `novel` means, or "" if it means none."""
    word = re.sub(r"^meta[-_ ]?", "", comparable(name))
    return _SPLIT_OF_WORD.get(word, "")


def mentions_a_split(name: str) -> bool:
    """Does a name such as `train_list` or `my-splits` have a word that suggests a split?"""
    words = re.split(r"[\W_\d]", comparable(name))
    return any(split_named(word) or word in ("split", "splits") for word in words)
