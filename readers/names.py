"""The `Row` that every layout of data gives, and how the names of files, classes and splits are compared."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from typing import NamedTuple

from .messages import Refusal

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


def spellings(names: Iterable[str], known: Collection[str], source: object) -> dict[str, str]:
    """The class that each of `names` means. This is our one rule for letter case, wherever the names come from.

    Letter case never makes a new class, and nor does a final full stop: a name means the `known` class that is spelt
    like it. Two spellings among `names` may be a slip, or the letters a and A. They are refused, unless both are known.
    """

    def key(name: str) -> str:
        return comparable(name).rstrip(".")

    known_by_key = {key(name): name for name in known}
    first_spellings: dict[str, str] = {}
    classes = {}
    for name in dict.fromkeys(names):
        other = first_spellings.setdefault(key(name), name)
        if other != name and not (name in known and other in known):
            raise Refusal(
                f"{source} has the classes {other} and {name}, which differ only in letter case or a full stop: "
                "use one spelling or, if they are two classes, rename one"
            )
        classes[name] = name if name in known else known_by_key.get(key(name), name)
    return classes


def is_number(label: str) -> bool:
    """Is `label` a class's number, such as "7"? Spreadsheets and pandas may write that as "7.0"."""
    return bool(re.fullmatch(r"\d{1,30}(\.0)?", label))


def split_named(name: str) -> str:
    """The split that a name such as `Val`, `meta-train` or `novel` means, or "" if it means none."""
    word = re.sub(r"^meta[-_ ]?", "", comparable(name))
    return _SPLIT_OF_WORD.get(word, "")
