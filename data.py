"""From files to batches: readers for the few-shot benchmarks and for photos, views, and episodes.

This file needs only torch, NumPy and Pillow. It refuses bad input with a one-line `ValueError`.

    >>> import data
    >>> split = data.load_split("demo", "train")  # or "cifar-fs", "fc100", or a path
    >>> len(split.classes), split.image(0).size
    (40, (32, 32))
    >>> views = [data.View(size=24, count=2, area=(0.4, 1.0), jitter=0.8)]
    >>> batch = data.Batches(split, views, batch_size=8)[0]  # step 0, cropped in a loader's worker
    >>> data.finish(batch, views, "cpu")[0].shape  # coloured and normalised on the device
    torch.Size([8, 2, 3, 24, 24])
    >>> data.sample_tasks(split.labels, way=5, count=16, tasks=100, seed=0).shape
    (100, 5, 16)

Sections: 1. images and splits; 2. folders and lists; 3. CIFAR-100; 4. the demo set;
5. `load_split`; 6. views; 7. episodes and batches.
"""

import csv
import hashlib
import http.client
import io
import itertools
import math
import os
import pickle
import re
import sys
import tarfile
import time
import unicodedata
import urllib.request
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

T = TypeVar("T")
SPLITS = ("train", "val", "test")
DATA_DIR = "~/.cache/hct_dcap"  # where named data sets are kept
MAX_PIXELS = 80_000_000  # larger images are refused from their headers
CACHE_BYTES = 4 << 30  # a split whose pixels fit in this is decoded only once


def say(message: str) -> None:
    """Tell the user something on stderr, which leaves stdout to results."""
    print(message, file=sys.stderr, flush=True)


def progress(items: Iterable[T], total: int, what: str) -> Iterator[T]:
    """Yield `items`, and say every few seconds how far `what` has come."""
    start = last = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        if now - last > 5 or (done == total and last > start):
            last, left = now, (now - start) * max(total - done, 0) / done
            say(f"{what}: {min(done / max(total, 1), 1):.0%}, {left:.0f} s left")


# ---- 1. Images and splits --------------------------------------------------------------------------

# Pillow knows more formats, but opens some of them (EPS) by running another program on the file.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
KINDS = {  # of files, by suffix
    **dict.fromkeys(".jpg .jpeg .png .webp .bmp .gif .tif .tiff .ppm .pgm".split(), "image"),
    **dict.fromkeys(".heic .heif .avif .jxl .jp2 .svg .psd .dng .cr2 .cr3 .nef .arw".split(), "undecodable"),
}


def open_image(file: str | Path | IO[bytes]) -> Image.Image:
    """The picture that a viewer would show, in RGB: upright, in 8 bits, and on white."""
    try:
        with Image.open(file, formats=FORMATS) as opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image = ImageOps.exif_transpose(opened)  # this decodes it
    except Image.DecompressionBombError:
        raise ValueError(f"{file} has more than {MAX_PIXELS:,} pixels: scale it down") from None
    except UnidentifiedImageError:
        raise ValueError(f"{file} is not an image that can be decoded ({', '.join(FORMATS)})") from None
    except Exception as error:  # a damaged file can raise anything
        raise ValueError(f"{file} cannot be read ({error}): replace or remove it") from None
    if image.mode[0] in "IF":  # 16-bit or floating-point grey, which `convert` would clip to white
        grey = np.asarray(image) * (255.0 if image.mode == "F" else 1 / 257)
        image = Image.fromarray(grey.round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@dataclass(frozen=True, eq=False)
class Split:
    """Labelled images, in files or in memory. Image i belongs to `classes[labels[i]]`."""

    classes: list[str]
    labels: np.ndarray  # (N,) int64
    paths: np.ndarray  # (N,) strings: files, or names within an archive
    layout: str = "files"
    # In memory, all pixels lie in one tensor, which processes share where they would copy a list.
    pixels: Tensor | None = field(default=None, repr=False)
    spans: np.ndarray = field(default_factory=lambda: np.zeros((0, 3)), repr=False)  # offset, height, width

    def __len__(self) -> int:
        return len(self.labels)

    def array(self, index: int) -> np.ndarray:
        """Image `index` as (H, W, 3) uint8."""
        if self.pixels is None:
            return np.array(open_image(str(self.paths[index])))
        offset, height, width = self.spans[index].tolist()
        return self.pixels.numpy()[offset : offset + height * width * 3].reshape(height, width, 3)

    def image(self, index: int) -> Image.Image:
        """Image `index` as an RGB Pillow image."""
        return Image.fromarray(self.array(index))

    def subset(self, chosen: np.ndarray) -> "Split":
        """The images that a mask or a list of indices picks, with no pixels copied."""
        spans = self.spans[chosen] if len(self.spans) else self.spans
        return replace(self, labels=self.labels[chosen], paths=self.paths[chosen], spans=spans)

    def places(self) -> np.ndarray:
        """Each image's place in a fixed shuffle of its class, (N,): `places() < 50` samples 50 a class."""
        order = np.lexsort((np.random.default_rng(0).random(len(self)), self.labels))
        sizes = np.bincount(self.labels)
        return np.asarray(order.argsort() - (sizes.cumsum() - sizes)[self.labels])

    def decoded(self) -> "Split":
        """Decode every file now, so that a bad one stops a run before it starts; keep them if they fit."""
        if self.pixels is not None:
            return self
        kept, spans, size = bytearray(), [], 0
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            for array in progress(pool.map(self.array, range(len(self))), len(self), "reading images"):
                spans.append((size, *array.shape[:2]))
                size += array.size
                kept += array.data if size <= CACHE_BYTES else b""
        pixels = torch.frombuffer(kept, dtype=torch.uint8) if size <= CACHE_BYTES else None
        return replace(self, pixels=pixels, spans=np.array(spans))

    def describe(self, size: int) -> str:
        """One line on a decoded split, for a model that takes `size` px."""
        sides = self.spans[:, 1:].min(axis=1)
        source = f"{sides.min()}" if sides.min() == sides.max() else f"{sides.min()} to {sides.max()}"
        return (f"{self.layout}, {len(self.classes)} classes, {len(self):,} images of {source} px "
                f"({(sides < size).sum():,} enlarged to {size} px)")


def from_arrays(images: np.ndarray, names: Sequence[str], layout: str) -> Split:
    """A split from images (N, H, W, 3) uint8 and each one's class name."""
    classes, labels = np.unique(names, return_inverse=True)
    n, height, width, _ = images.shape
    spans = np.stack([np.arange(n) * height * width * 3, np.full(n, height), np.full(n, width)], axis=1)
    paths = np.array([f"{name}/{index}" for index, name in enumerate(names)])
    return Split(classes.tolist(), labels, paths, layout, torch.from_numpy(images.reshape(-1)), spans)


def from_files(files: Mapping[str, Collection[str]], layout: str) -> Split:
    """A split from each class's image files. Both are sorted, so the order on disk changes nothing."""
    classes = sorted(files, key=lambda name: (key(name), name))
    labels = np.repeat(np.arange(len(classes)), [len(files[name]) for name in classes])
    paths = [path for name in classes for path in sorted(files[name], key=lambda path: (key(path), path))]
    return Split(classes, labels, np.array(paths), layout)


# ---- 2. Folders and lists --------------------------------------------------------------------------

ALIASES = {
    "train": "train", "training": "train", "base": "train", "test": "test", "testing": "test", "novel": "test",
    "val": "val", "valid": "val", "validation": "val",
}
LISTS, MAX_LINE = (".csv", ".tsv", ".txt"), 100_000
FILE_COLUMNS, CLASS_COLUMNS = {"filename", "imagename", "file", "image", "path"}, {"label", "class", "classname"}


def key(name: str) -> str:
    """A name without what differs between systems: letter case and width, and how accents are stored."""
    return unicodedata.normalize("NFKC", name).casefold().strip().replace("\\", "/")


def visible(name: str) -> bool:
    """Is this a file or folder of the user's, and not of their operating system's?"""
    return not name.startswith((".", "~$")) and key(name) not in ("__macosx", "thumbs.db", "@eadir")


def children(folder: Path) -> list[Path]:
    """What a person sees in a folder, in order."""
    return sorted(path for path in folder.iterdir() if visible(path.name))


def subfolders(folder: Path) -> dict[str, Path]:
    """A folder's folders, by name."""
    return {unicodedata.normalize("NFC", path.name): path for path in children(folder) if path.is_dir()}


def sniff(path: str) -> str:
    """What a file with no telling suffix holds: "image", "undecodable" or "other"."""
    if not os.path.isfile(path):
        return "other"
    with open(path, "rb") as file:
        start = file.read(12)
    if re.match(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|BM....\0\0|II\*\0|MM\0\*", start, re.DOTALL):
        return "image"
    return "undecodable" if re.match(rb"....ftyp(hei|mif|avif)", start, re.DOTALL) else "other"


def find_images(folder: Path) -> list[str]:
    """The images at any depth of a folder. Notes are passed over; undecodable images are named."""
    found: dict[str, list[str]] = {"image": [], "undecodable": [], "other": []}
    folders, seen = [str(folder)], {os.path.realpath(folder)}
    for parent in folders:  # which grows as the loop goes
        for entry in sorted((e for e in os.scandir(parent) if visible(e.name)), key=lambda e: e.name):
            if not entry.is_dir():
                found[KINDS.get(os.path.splitext(entry.name)[1].lower()) or sniff(entry.path)].append(entry.path)
            elif (real := os.path.realpath(entry)) not in seen:  # a link may lead back up
                seen.add(real)
                folders.append(entry.path)
    if left := found["undecodable"]:
        say(f"warning: {len(left)} images cannot be decoded and are left out; save them as JPEG: "
            + ", ".join(left[:20]) + (", ..." if len(left) > 20 else ""))
    return found["image"]


def expand(paths: Sequence[str | Path]) -> list[str]:
    """`paths` with each folder replaced by its images. One with none stays, and fails when it is opened."""
    return [file for path in paths for file in (os.path.isdir(path) and find_images(Path(path))) or [str(path)]]


def from_folders(folders: dict[str, Path], layout: str = "one folder a class") -> Split:
    """A split from each class's folder."""
    files = {name: find_images(folder) for name, folder in folders.items()}
    if empty := [name for name in files if not files[name]]:
        raise ValueError(f"the class folder {folders[empty[0]]} holds no images: add some, or remove it")
    return from_files(files, layout)


def by_split(paths: Iterable[Path]) -> dict[str, Path]:
    """Those of `paths` that are named after a split, as in `Val`, `meta-train` or `novel.csv`."""
    found: dict[str, Path] = {}
    for path in paths:
        name = ALIASES.get(re.sub(r"^meta[-_ ]?", "", key(path.stem)))
        if name and found.setdefault(name, path) != path:
            raise ValueError(f"both {found[name]} and {path} could be the {name} split: keep one")
    return found


def read_lines(path: Path) -> list[str]:
    """A text file's lines, with or without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def read_csv(path: Path) -> list[tuple[str, str]]:
    """A split's (file, class) pairs. The header, wherever it stands, gives away the separator."""
    lines = read_lines(path)
    for (start, line), separator in itertools.product(enumerate(lines[:50], 1), ",;\t|"):
        header = [re.sub(r"[\W_]", "", key(cell)) for cell in line.split(separator)]
        columns = [[i for i, cell in enumerate(header) if cell in names] for names in (FILE_COLUMNS, CLASS_COLUMNS)]
        if all(columns):
            if any(len(matches) > 1 for matches in columns):
                raise ValueError(f"{path}, line {start}: two columns could be the file or the class")
            break
    else:
        raise ValueError(f"{path} has no header that names the columns, such as filename,label")
    pairs = []
    for number, line in enumerate(lines[start:], start + 1):  # one by one, so a stray quote cannot swallow rows
        if len(line) > MAX_LINE:
            raise ValueError(f"{path}, line {number} is longer than {MAX_LINE:,} characters")
        row = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        file, label = (row[i].strip() if i < len(row) else "" for (i,) in columns)
        if bool(file) != bool(label) or any(cell.strip() for cell in row[len(header) :]):
            raise ValueError(f"{path}, line {number}: expected a file and its class")
        pairs += [(file, unicodedata.normalize("NFC", label))] if file else []
    return pairs


def from_csv(tables: dict[str, Path], split: str, folder: Path) -> Split:
    """One split from CSVs of the images under `folder`. The other CSVs are read to be sure that none overlaps."""
    rows = {name: read_csv(path) for name, path in tables.items()}
    check_disjoint({name: [label for _, label in pairs] for name, pairs in rows.items()}, split, folder)
    named = defaultdict(list)  # a row may name an image with up to two of its folders, and without its suffix
    for image in find_images(folder):
        parts = key(image).split("/")
        tails = {"/".join(parts[-depth:]) for depth in (1, 2, 3)}
        for name in tails | {os.path.splitext(tail)[0] for tail in tails}:
            named[name].append(image)
    counts = Counter(label for pairs in rows.values() for _, label in pairs)
    spelling = {key(label): label for label in sorted(counts, key=lambda c: (counts[c], c))}  # "Cat" joins "cat"
    owner, files = dict[str, tuple[str, str]](), defaultdict(set)  # each image's split and class; each class's images
    for name, file, label in ((part, f, spelling[key(c)]) for part, pairs in rows.items() for f, c in pairs):
        matches = named.get(key(f"{label}/{file}")) or named.get("/".join(key(file).split("/")[-3:]), [])
        if len(matches) == 1 and (other := owner.setdefault(matches[0], (name, label))) != (name, label):
            raise ValueError(f"{tables[name]} puts {file} in two {'classes' if other[0] == name else 'splits'}: "
                             f"as {label} and as {other[1]}")
        if name == split and len(matches) != 1:
            raise ValueError(f"{tables[name]} lists {file}, but {len(matches)} images under {folder} have that name")
        if name == split:
            files[label].add(matches[0])
    return from_files(files, "CSV")


def read_class_lists(lists: dict[str, Path], folders: dict[str, Path]) -> dict[str, list[str]]:
    """Each split's classes, from text files that name their folders."""
    known = {key(name): name for name in folders}
    classes: dict[str, list[str]] = {name: [] for name in lists}
    unknown = []  # with whether it stands above every class, as a title would
    for name, path in lists.items():
        for line in read_lines(path):
            whole = key(line).strip(",;\t\" ")
            for cell in [whole] if whole in known else (c.strip('" ') for c in re.split("[,;\t]", whole)):
                if cell in known:
                    classes[name].append(known[cell])
                elif cell:
                    unknown.append((not classes[name], f"{path} lists {cell!r}, but no class folder has that name"))
    # A title cannot be a misspelt class if every folder is accounted for.
    complete = set(folders) == {name for names in classes.values() for name in names}
    for is_title, message in sorted(unknown):
        if not (is_title and complete):
            raise ValueError(message)
    return classes


def seeded_split(names: Sequence[str]) -> dict[str, list[str]]:
    """Share classes out as the benchmarks do, 64 : 16 : 20, with 5 to validate and test if possible."""
    order = sorted(names, key=lambda name: hashlib.sha256(os.fsencode(name)).digest())  # a fixed shuffle
    val, test = (max(round(share * len(order)), min(5, len(order) // 3)) for share in (0.16, 0.2))
    return {"train": order[val + test :], "val": order[:val], "test": order[val : val + test]}


def check_disjoint(classes: dict[str, list[str]], name: str, root: Path) -> None:
    """Refuse a layout that lacks the split `name`, or whose splits share a class."""
    if not classes.get(name):
        raise ValueError(f"{root} has no {name} classes")
    home: dict[str, str] = {}
    for split, names in classes.items():
        for label in names:
            if home.setdefault(key(label), split) != split:
                raise ValueError(f"{root}: the class {label} is in both {home[key(label)]} and {split}; "
                                 "few-shot splits must not share a class")


def read_folder(root: Path, name: str, recorded: dict[str, list[str]] | None) -> Split:
    """Recognise how `root` is laid out, and read its split `name`."""
    folders = subfolders(root)
    # train/<class>/*. CIFAR has a class called "train" too, but that one holds no folders.
    if splits := by_split(p for p in folders.values() if by_split([p]) and subfolders(p)):
        inner = {split: subfolders(path) for split, path in splits.items()}
        check_disjoint({split: list(classes) for split, classes in inner.items()}, name, root)
        return from_folders(inner[name], "split folders")

    files = [path for path in children(root) if path.is_file()]
    for folder in [n for n in folders if key(n) in ("split", "splits")]:  # or a class of that name
        if listed := [p for p in folders[folder].rglob("*.*") if key(p.suffix) in LISTS and by_split([p])]:
            files += listed
            del folders[folder]
    images = next((path for n, path in folders.items() if key(n) in ("images", "data")), None)
    if tables := by_split(path for path in files if key(path.suffix) in (".csv", ".tsv")):
        return from_csv(tables, name, images or root)

    if any(key(path.suffix) in PICKLED for path in files) and len(folders) < 2:
        raise needs_converting(root)
    lists = by_split(path for path in files if key(path.suffix) == ".txt")
    if len(folders) == 1:  # data/<class>/*, or the one folder that an archive unpacked into
        (only,) = folders.values()
        if not lists and subfolders(only):
            return read_folder(only, name, recorded)
        folders = subfolders(only)
    if len(folders) < 2:
        raise ValueError(f"{root} holds no class folders, split folders or split CSVs (see docs/data.md)")
    classes = read_class_lists(lists, folders) if lists else recorded or seeded_split(list(folders))
    check_disjoint(classes, name, root)
    if missing := set(classes[name]) - set(folders):
        raise ValueError(f"{root} no longer has the run's {name} class {min(missing)}")
    layout = "class folders with split lists" if lists else "class folders, split by seed"
    return from_folders({label: folders[label] for label in classes[name]}, layout)


# ---- 3. CIFAR-100 ----------------------------------------------------------------------------------

CIFAR_URL = "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz"
CIFAR_MD5 = "eb9058c3a382ffc7106e4002c42a8d85"
# The classes of CIFAR-FS (Bertinetto et al. 2019) and FC100 (Oreshkin et al. 2018). The rest train.
CIFAR_CLASSES = {
    "cifar-fs": {
        "val": "beaver beetle butterfly camel cattle crab crocodile flatfish lamp maple_tree motorcycle otter "
        "sea shark television tractor",
        "test": "baby bed bicycle chimpanzee fox leopard man pickup_truck plain poppy rocket rose snail "
        "sweet_pepper table telephone wardrobe whale woman worm",
    },
    "fc100": {
        "val": "bear camel cattle chimpanzee crab elephant hamster kangaroo leopard lion lobster mouse rabbit "
        "shrew snail spider squirrel tiger wolf worm",
        "test": "baby beaver bee beetle boy butterfly caterpillar cockroach dolphin fox girl man otter "
        "porcupine possum raccoon seal skunk whale woman",
    },
}
PICKLED = (".pkl", ".pickle", ".npz")


def needs_converting(source: Path) -> ValueError:
    """The refusal of a pickled benchmark, with the command that makes it readable."""
    tools = f"{__package__}.tools" if __package__ else "tools"
    return ValueError(f'{source} is pickled data; convert it once: python -m {tools}.convert "{source}" OUT')


class ArrayUnpickler(pickle.Unpickler):
    """A pickle may name any function to call. This one finds only those that rebuild NumPy arrays."""

    ALLOWED = re.compile(r"numpy\.(ndarray|dtype)|_codecs\.encode"
                         r"|numpy\._?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer)")

    def find_class(self, module: str, name: str) -> Any:
        """Refuse every global that is not on the list."""
        if not self.ALLOWED.fullmatch(f"{module}.{name}"):
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def unpickle(file: IO[bytes], name: object) -> Any:
    """Read a pickle of plain data and arrays, also one that Python 2 wrote."""
    try:
        return ArrayUnpickler(file, encoding="latin1").load()
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(f"{name} is cut off, or is no pickle of arrays ({error}): fetch it again") from None


def download(url: str, md5: str, target: Path, timeout: float = 30) -> None:
    """Fetch `url`. The file appears at `target` whole and checked, or not at all."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial, digest = target.with_name(f".{target.name}.{os.getpid()}"), hashlib.md5(usedforsecurity=False)
    say(f"downloading {url} to {target}")
    try:
        with urllib.request.urlopen(url, timeout=timeout) as response, partial.open("wb") as file:
            blocks = math.ceil(int(response.headers.get("Content-Length", 0)) / 2**16)
            for block in progress(iter(lambda: response.read(2**16), b""), blocks, "downloading"):
                file.write(block)
                digest.update(block)
        if digest.hexdigest() != md5:
            raise OSError("its checksum is wrong")
        partial.replace(target)
    except (OSError, http.client.HTTPException) as error:
        raise ValueError(f"could not download {url} ({error}): fetch it by hand and put it at {target}") from None
    finally:
        partial.unlink(missing_ok=True)


def locate(source: str | Path, data_dir: str | Path = DATA_DIR) -> Path:
    """Where the files of `source` are. A named set is downloaded if it is not in `data_dir`."""
    if source not in CIFAR_CLASSES:
        return Path(source).expanduser()
    folder = Path(data_dir).expanduser()
    archive, unpacked = folder / "cifar-100-python.tar.gz", folder / "cifar-100-python"
    if folder.is_file():
        return folder
    if not archive.exists() and not unpacked.is_dir():
        download(CIFAR_URL, CIFAR_MD5, archive)
    return archive if archive.exists() else unpacked


def read_cifar(path: Path, benchmark: str, name: str) -> Split:
    """One split of CIFAR-FS or FC100, from CIFAR-100's archive (read as a stream) or its folder."""
    try:
        if path.is_dir():
            parts = {n: unpickle(io.BytesIO((path / n).read_bytes()), path / n) for n in ("train", "test", "meta")}
        else:
            with tarfile.open(path, "r|*") as archive:
                parts = {
                    Path(member.name).name: unpickle(file, path) for member in archive
                    if Path(member.name).name in ("train", "test", "meta") and (file := archive.extractfile(member))
                }
        # Both benchmarks pool CIFAR's own training and test images, and split by class.
        labels = np.concatenate([parts[part]["fine_labels"] for part in ("train", "test")])
        images = np.concatenate([parts[part]["data"] for part in ("train", "test")]).reshape(-1, 3, 32, 32)
        names = np.array(parts["meta"]["fine_label_names"], dtype=str)[labels]
    except (tarfile.TarError, EOFError, KeyError, TypeError, ValueError):
        raise ValueError(f"{path} is cut off, or is not CIFAR-100's archive: "
                         f"fetch {CIFAR_URL} and put it in its place") from None
    val, test = (np.isin(names, CIFAR_CLASSES[benchmark][split].split()) for split in ("val", "test"))
    chosen = {"train": ~(val | test), "val": val, "test": test}[name]
    return from_arrays(images[chosen].transpose(0, 2, 3, 1), names[chosen], f"{benchmark} from CIFAR-100")


# ---- 4. The demo set -------------------------------------------------------------------------------


def draw_demo(name: str, size: int = 32, per_class: int = 60) -> Split:
    """A class is a shape, a colour and a pattern. Place, size, tint and the background are noise.

    The splits hold different combinations, so what is learnt of the three carries over to new classes.
    """
    colours = {"red": (1, 0, 0), "yellow": (1, 1, 0), "green": (0, 1, 0), "cyan": (0, 1, 1), "blue": (0, 0, 1)}
    kinds = [(c, p, s) for c in colours for p in ("plain", "barred", "striped", "checked")
             for s in ("disc", "cross", "ring")]
    chosen = np.split(np.random.default_rng(0).permutation(len(kinds)), [40, 50])[SPLITS.index(name)]
    images, names = [], []
    for kind in chosen:
        (colour, pattern, shape), rng = kinds[kind], np.random.default_rng(kind)
        row, column = np.mgrid[:size, :size] / size - 0.5
        dy, dx, scale, phase = rng.uniform(-1, 1, (4, per_class, 1, 1))
        y, x = ((axis - 0.12 * shift) / (0.3 + 0.05 * scale) for axis, shift in ((row, dy), (column, dx)))
        radius = np.hypot(x, y)
        inside = {"disc": radius < 1, "ring": (radius < 1.15) & (radius > 0.6),
                  "cross": (np.minimum(abs(x), abs(y)) < 0.4) & (radius < 1.3)}[shape]
        bars, stripes = np.sin(9 * y + 3 * phase) > 0, np.sin(9 * x + 3 * phase) > 0
        lit = {"plain": inside, "barred": bars, "striped": stripes, "checked": bars ^ stripes}[pattern]
        base, down, across = rng.uniform(-1, 1, (3, per_class, 1, 1, 3))
        background = 0.5 + 0.3 * base + 0.4 * (down * row[..., None] + across * column[..., None])
        tint = np.array(colours[colour]) + rng.normal(0, 0.25, (per_class, 1, 1, 3))
        image = np.where(inside[..., None], lit[..., None] * tint, background)
        images.append((255 * (image + rng.normal(0, 0.15, image.shape)).clip(0, 1)).astype(np.uint8))
        names += [f"{colour}-{pattern}-{shape}"] * per_class
    return from_arrays(np.concatenate(images), names, "drawn by code")


# ---- 5. Loading a split ----------------------------------------------------------------------------


def absolute(path: str | Path) -> str:
    """A path as a run records it: whole, with `~` and links resolved."""
    return str(Path(path).expanduser().resolve())


def identify(source: str | Path) -> str:
    """`source` in a form that means the same from any working directory."""
    return str(source) if source in ("demo", *CIFAR_CLASSES) else absolute(source)


def load_split(
    source: str | Path, name: str, data_dir: str | Path = DATA_DIR, recorded: dict[str, list[str]] | None = None
) -> Split:
    """The "train", "val" or "test" classes of "demo", "cifar-fs", "fc100", or a path.

    Class folders that come with no split get a seeded one, or the one that a run has `recorded`.
    """
    if name not in SPLITS:
        raise ValueError(f"the split is train, val or test, not {name!r}")
    if source == "demo":
        return draw_demo(name)
    path = locate(source, data_dir)
    if not path.exists():
        raise ValueError(f"{source} is not demo, cifar-fs or fc100, and there is no such file or folder")
    if path.is_file() and key(path.suffix) in PICKLED:
        raise needs_converting(path.parent)
    if path.is_file() and not re.search(r"\.(tar|tgz|gz)$", key(path.name)):
        raise ValueError(f"{path} is a file: give the folder that holds the data, unpacked")
    if path.is_file() or (path / "meta").is_file():
        return read_cifar(path, "fc100" if source == "fc100" else "cifar-fs", name)
    return read_folder(path, name, recorded)


# ---- 6. Views --------------------------------------------------------------------------------------
# Loader workers only crop, in uint8. Colour and blur cost more, so they run batched on the device.
# Neither draws a random number: each view comes with a row of uniform ones.

CROP_DRAWS, COLOUR_DRAWS = 23, 9
JITTER = (0.4, 0.4, 0.2, 0.1)  # DINO's brightness, contrast, saturation and hue


@dataclass(frozen=True)
class View:
    """`count` random views of an image, `size` px square. Half of them are mirrored."""

    size: int
    count: int = 1
    area: tuple[float, float] | None = None  # share of the image in a random crop; None: the middle
    jitter: float = 0.0  # the chance of each change
    grey: float = 0.0
    blur: tuple[float, ...] = (0.0,)  # one chance for all views, or one for each
    solarise: tuple[float, ...] = (0.0,)
    sigma: tuple[float, float] = (0.1, 2.0)  # of the blur, in pixels


def resize(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Pillow's bicubic resize of (H, W, 3) uint8, by torch's vectorised and several times faster one."""
    if image.shape[:2] == (height, width):
        return image
    planes = torch.from_numpy(np.ascontiguousarray(image)[None].transpose(0, 3, 1, 2))
    resized: Tensor = F.interpolate(planes, (height, width), mode="bicubic", antialias=True)
    return resized.numpy()[0].transpose(1, 2, 0)


def centre_crop(image: np.ndarray, size: int, share: float = 1.0) -> np.ndarray:
    """The view that evaluation sees: resize the shorter side to size / share, then cut the middle."""

    def middle(x: np.ndarray, height: int, width: int) -> np.ndarray:
        top, left = max(round((x.shape[0] - height) / 2), 0), max(round((x.shape[1] - width) / 2), 0)
        return x[top : top + height, left : left + width]

    short = min(image.shape[:2])
    image = middle(image, 4 * short, 4 * short)  # or a thin strip would grow without bound
    height, width = (side * round(size / share) // short for side in image.shape[:2])
    return middle(resize(image, height, width), size, size)


def random_crop(image: np.ndarray, view: View, draws: list[float]) -> np.ndarray:
    """A crop of random area and of aspect 3/4 to 4/3, resized: the first of ten tries that fits."""
    if view.area is not None:
        (height, width, _), (low, high) = image.shape, view.area
        for share, shape in zip(draws[3:13], draws[13:23], strict=True):
            area, aspect = height * width * (low + (high - low) * share), (4 / 3) ** (2 * shape - 1)
            h, w = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < h <= height and 0 < w <= width:
                top, left = int(draws[1] * (height - h + 1)), int(draws[2] * (width - w + 1))
                return resize(image[top : top + h, left : left + w], view.size, view.size)
    return centre_crop(image, view.size)


def luma(x: Tensor) -> Tensor:
    """Pillow's grey: (B, 3, H, W) to (B, 1, H, W). Here and below, pixels are floats from 0 to 1."""
    return 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]


def shift_hue(x: Tensor, turns: Tensor) -> Tensor:
    """Turn each image's hue by `turns` (B, 1, 1, 1) of the colour circle, through HSV."""
    (r, g, b), value = x.split(1, dim=1), x.amax(dim=1, keepdim=True)
    chroma = value - x.amin(dim=1, keepdim=True)
    hue = torch.where(value == r, g - b, torch.where(value == g, b - r + 2 * chroma, r - g + 4 * chroma))
    hue = hue / chroma.clamp(min=1e-8) + 6 * turns  # in sixths: red is 0, green 2, blue 4
    # A channel is full within a sixth of its own hue, and falls by the chroma over the next sixth.
    apart = (hue - torch.arange(0, 6, 2, device=x.device)[:, None, None]) / 6
    return value - chroma * (6 * (apart - apart.round()).abs() - 1).clamp(0, 1)


def jitter(x: Tensor, change: int, amount: Tensor) -> Tensor:
    """Change brightness (0), contrast (1), saturation (2) or hue (3) by `amount`; 0 is no change."""
    if change == 3:
        return shift_hue(x, amount)
    # As Pillow does it: move away from black, from the image's mean grey, or from each pixel's grey.
    plain = x.new_zeros(()) if change == 0 else luma(x).mean(dim=(2, 3), keepdim=True) if change == 1 else luma(x)
    return torch.lerp(x, plain, -amount).clamp_(0, 1)


def blur(x: Tensor, sigma: Tensor) -> Tensor:
    """A Gaussian blur of square images, each with its own `sigma` (B, 1, 1, 1), as two products."""
    index = torch.arange(x.shape[-1], device=x.device)
    exponent = -(((index[:, None] - index) / sigma) ** 2) / 2
    kernel = exponent.where(exponent > -20, -math.inf).softmax(dim=-1)  # subnormal weights are slow
    return kernel @ x @ kernel.mT


def colour(x: Tensor, view: View, draws: Tensor, order: Sequence[int]) -> Tensor:
    """DINO's colour changes on (B * count, 3, H, W), with `draws` (B * count, COLOUR_DRAWS)."""
    u = draws.T[..., None, None, None]

    def chosen(draw: Tensor, chances: tuple[float, ...]) -> Tensor:
        each = draw.view(-1, len(chances))
        return torch.stack([each[:, i] < chance for i, chance in enumerate(chances)], dim=1).view_as(draw)

    # Every image takes every step, by an amount that may be nothing: no shape depends on the
    # draws, so the host never waits for the device.
    if view.jitter:
        for change in order:
            x = jitter(x, change, (u[4] < view.jitter) * JITTER[change] * (2 * u[change] - 1))
    if view.grey:
        x = torch.where(u[5] < view.grey, luma(x), x)
    if any(view.blur):
        low, high = view.sigma
        x = blur(x, torch.where(chosen(u[6], view.blur), low + (high - low) * u[7], 1e-3))
    if any(view.solarise):
        x = torch.where(chosen(u[8], view.solarise) & (x >= 0.5), 1 - x, x)
    return x


def to_float(images: Tensor) -> Tensor:
    """(B, H, W, 3) uint8 to (B, 3, H, W) from 0 to 1."""
    return images.permute(0, 3, 1, 2).contiguous() / 255


def normalise(x: Tensor) -> Tensor:
    """Standardise (B, 3, H, W) by ImageNet's channel means and deviations, as every model expects."""
    statistics = zip(x.unbind(1), (0.485, 0.456, 0.406), (0.229, 0.224, 0.225), strict=True)
    return torch.stack([(plane - mean) / std for plane, mean, std in statistics], dim=1)


def prepare(images: Iterable[Image.Image], size: int, share: float = 1.0) -> Tensor:
    """RGB Pillow images to a model's input, (B, 3, size, size), as evaluation prepares them."""
    crops = np.stack([centre_crop(np.array(image), size, share) for image in images])
    return normalise(to_float(torch.from_numpy(crops)))


# ---- 7. Episodes and batches -----------------------------------------------------------------------


def check_tasks(split: Split, name: str, way: int, count: int, flags: str) -> None:
    """Refuse a split that cannot supply `way` classes of `count` images; `flags` set that count."""
    if len(split.classes) < way:
        raise ValueError(f"{way}-way tasks need {way} {name} classes, and there are {len(split.classes)}: "
                         "lower --way")
    sizes = np.bincount(split.labels, minlength=len(split.classes))
    if sizes.min() < count:
        raise ValueError(f"the {name} class {split.classes[sizes.argmin()]} has {sizes.min()} images, and a "
                         f"task needs {count}: lower {flags}")


def distinct(sizes: np.ndarray | int, draws: np.ndarray) -> np.ndarray:
    """Turn uniform draws (..., count, 2) into `count` different numbers below `sizes` (...).

    Floyd's algorithm, for all rows at once; its cost does not grow with the sizes.
    """
    count = draws.shape[-2]
    picks = np.zeros(draws.shape[:-1], dtype=np.int64)
    for j in range(count):
        top = sizes - count + j
        pick = (draws[..., j, 0] * (top + 1)).astype(np.int64)
        picks[..., j] = np.where((picks[..., :j] == pick[..., None]).any(axis=-1), top, pick)
    return np.take_along_axis(picks, draws[..., 1].argsort(axis=-1), axis=-1)  # Floyd's order is not uniform


def sample_tasks(labels: np.ndarray, way: int, count: int, tasks: int, seed: int | Sequence[int]) -> np.ndarray:
    """Image indices (tasks, way, count): `way` different classes, and `count` different images of each.

    The first images of a class are its support. Asking for more tasks leaves the earlier ones as they are.
    """
    _, sizes = np.unique(labels, return_counts=True)
    if len(sizes) < way or sizes.min() < count:
        raise ValueError(f"tasks need {way} classes of {count} images; there are {len(sizes)} classes, "
                         f"the smallest of {sizes.min()}")
    draws = np.random.default_rng(seed).random((tasks, way, 1 + count, 2))
    classes = distinct(len(sizes), draws[:, :, 0])
    first = (sizes.cumsum() - sizes)[classes]  # where each class starts, once images are sorted by class
    return np.asarray(labels.argsort(kind="stable")[first[..., None] + distinct(sizes[classes], draws[:, :, 1:])])


class Batch(NamedTuple):
    """What a worker hands over. For episodes, B stands for three axes: (tasks, way, images)."""

    labels: Tensor  # (B,)
    crops: list[Tensor]  # for each View, (B, count, size, size, 3) uint8
    draws: list[Tensor]  # for each View, (B, count, 1 + COLOUR_DRAWS): the mirror's, then the colours'
    order: list[int]  # of the four jitters, shuffled once a step


@dataclass
class Batches(torch.utils.data.Dataset[Batch]):
    """`batches[step]` is one process's share of that step's batch.

    It depends on the seed and the step alone. So resuming needs no sampler state, and the numbers
    of workers and processes do not change what is seen.
    """

    split: Split
    views: Sequence[View]
    batch_size: int  # images, or tasks, over all processes
    episode: tuple[int, int] | None = None  # classes in a task, and images of each
    seed: int = 0
    rank: int = 0
    world: int = 1
    shuffle: tuple[int, np.ndarray] | None = field(default=None, repr=False)  # the last epoch's, to save time

    def indices(self, step: int) -> np.ndarray:
        """The images of the whole batch. An epoch leaves out the few that do not fill a batch."""
        if self.episode:
            return sample_tasks(self.split.labels, *self.episode, self.batch_size, (self.seed, 1, step))
        epoch, place = divmod(step, len(self.split) // self.batch_size)
        if self.shuffle is None or self.shuffle[0] != epoch:
            self.shuffle = epoch, np.random.default_rng((self.seed, 2, epoch)).permutation(len(self.split))
        return self.shuffle[1][place * self.batch_size : (place + 1) * self.batch_size]

    def __getitem__(self, step: int) -> Batch:
        rng, everyone = np.random.default_rng((self.seed, 3, step)), self.indices(step)
        mine = everyone[self.rank :: self.world]
        # Draw for the whole batch and keep our share: an image's views do not depend on who makes them.
        draws = [rng.random((*everyone.shape, v.count, CROP_DRAWS + COLOUR_DRAWS))[self.rank :: self.world]
                 for v in self.views]
        crops = [np.empty((*mine.shape, v.count, v.size, v.size, 3), np.uint8) for v in self.views]
        for place, index in np.ndenumerate(mine):
            image = self.split.array(index)
            for view, rows, out in zip(self.views, draws, crops, strict=True):
                for i, row in enumerate(rows[place].tolist()):
                    out[place][i] = random_crop(image, view, row)
        kept = [torch.from_numpy(rows[..., [0, *range(-COLOUR_DRAWS, 0)]]).float() for rows in draws]
        labels = torch.from_numpy(self.split.labels[mine])
        return Batch(labels, [torch.from_numpy(crop) for crop in crops], kept, rng.permutation(4).tolist())


def finish(batch: Batch, views: Sequence[View], device: torch.device | str) -> list[Tensor]:
    """On the device, mirror, colour and normalise a batch: (B, count, 3, size, size) for each View."""
    finished = []
    for view, crops, draws in zip(views, batch.crops, batch.draws, strict=True):
        x = to_float(crops.to(device, non_blocking=True).flatten(0, -4))
        draws = draws.to(device, non_blocking=True).flatten(0, -2)
        x = torch.where(draws[:, 0, None, None, None] < 0.5, x.flip(-1), x)
        finished.append(normalise(colour(x, view, draws[:, 1:], batch.order)).unflatten(0, crops.shape[:-3]))
    return finished
