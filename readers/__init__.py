"""From files to labelled images. `data.py` imports this folder, and nobody has to read it to learn a method.

dataset.py      start here: labels the images of a folder from all sources, and splits their classes
folders.py      walks a folder, and reads labels from the names of its subfolders
tables.py       reads the files that list images or classes
matching.py     matches the names in such a list to the files and folders that exist
images.py       opens one image as 8-bit RGB
cifar.py        the built-in data sets CIFAR-FS and FC100
demo.py         the built-in demo set
names.py        the `Row` that every layout of data gives, and how names are compared
messages.py     errors, notes and progress, for the user
"""

from . import cifar, demo
from .dataset import read_dataset, read_examples
from .folders import expand
from .images import SMALL_SIDE, open_image, resize, resize_shorter_side, to_rgb
from .messages import Refusal, printable, progress, say
from .names import PICKLE_SUFFIXES, SPLITS, Row, SplitClasses, class_name, comparable, spellings, split_named

__all__ = [
    "PICKLE_SUFFIXES",
    "SMALL_SIDE",
    "SPLITS",
    "Refusal",
    "Row",
    "SplitClasses",
    "cifar",
    "class_name",
    "comparable",
    "demo",
    "expand",
    "open_image",
    "printable",
    "progress",
    "read_dataset",
    "read_examples",
    "resize",
    "resize_shorter_side",
    "say",
    "spellings",
    "split_named",
    "to_rgb",
]
