"""Turn a pickled benchmark into class folders of PNG files, with every pixel unchanged.

    python -m tools.convert SOURCE OUT        writes OUT/{train,val,test}/<class>/<n>.png

docs/data.md lists the layouts. The pickles are read by an unpickler that runs no code.
"""

import io
import re
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from .export import whole_folder

if TYPE_CHECKING or __package__ == "tools":  # in a checkout
    from harness import Refusal, cli, readers, say
else:  # installed
    from ..harness import Refusal, cli, readers, say

# CIFAR-100 numbers its classes in alphabetical order. These are the ones that readers/cifar.py does not name.
OTHER_CIFAR_CLASSES = (
    "apple aquarium_fish bottle bowl bridge bus can castle chair clock cloud couch cup dinosaur forest house keyboard "
    "lawn_mower lizard mountain mushroom oak_tree orange orchid palm_tree pear pine_tree plate ray road skyscraper "
    "snake streetcar sunflower tank train trout tulip turtle willow_tree"
)


def find_files(source: Path) -> dict[str, dict[str, Path]]:
    """Each split's files, by what they hold: "images" and "labels", or "both"."""
    found: dict[str, dict[str, Path]] = {}
    for path in sorted(source.glob("[!.]*")):
        stem = readers.comparable(path.stem)
        # ...train_phase_val and ...train_phase_test hold more images of the training classes.
        if readers.comparable(path.suffix) not in readers.PICKLE_SUFFIXES or re.search("train_phase_(val|test)", stem):
            continue
        splits_named = filter(None, map(readers.split_named, re.split(r"[\W_]", stem)))
        split = next(splits_named, None)
        if split:
            role = "images" if "_images" in stem else "labels" if "_labels" in stem else "both"
            other = found.setdefault(split, {}).setdefault(role, path)
            if other != path:
                raise Refusal(f"both {other} and {path} could be the {split} split: keep one")
    if not found:
        raise Refusal(f"{source} holds no pickled benchmark (see docs/data.md)")
    return found


def load(path: Path) -> Any:
    """A pickle's content."""
    with path.open("rb") as file:
        return readers.cifar.unpickle(file, path)


def stream_bgr(path: Path, count: int) -> Iterator[np.ndarray]:
    """The images of an .npz, one at a time, since tieredImageNet's training array is 9.5 GB."""
    with zipfile.ZipFile(path) as archive, archive.open("images.npy") as file:
        version = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if version == (1, 0) else np.lib.format.read_array_header_2_0
        shape, column_major, dtype = read_header(file)
        if column_major or dtype != np.uint8 or len(shape) != 4 or shape[0] != count:
            raise TypeError(f"expected {count} uint8 images")
        for _ in range(count):  # OpenCV wrote them, so the channels are in reverse
            content = file.read(int(np.prod(shape[1:])))
            bgr = np.frombuffer(content, np.uint8).reshape(shape[1:])
            yield bgr[..., ::-1]


def numbered_names(labels: Sequence[int], split: str) -> list[str]:
    """Names for classes that have only numbers: CIFAR's if they are a CIFAR benchmark's, else `val_007`."""
    benchmarks = [readers.cifar.HELD_OUT_CLASSES[name] for name in ("cifar-fs", "fc100")]
    held_out = " ".join(benchmark[part] for benchmark in benchmarks for part in ("val", "test"))
    cifar_classes = sorted({*OTHER_CIFAR_CLASSES.split(), *held_out.split()})
    guess = [cifar_classes[label] if 0 <= label < 100 else "" for label in labels]
    for benchmark in benchmarks:
        val, test = set(benchmark["val"].split()), set(benchmark["test"].split())
        classes = {"train": set(cifar_classes) - val - test, "val": val, "test": test}
        if set(guess) == classes[split]:
            return guess
    return [f"{split}_{label:03}" for label in labels]


def read_split(files: dict[str, Path], split: str) -> tuple[Iterable[np.ndarray], list[str]]:
    """One split's RGB images, and each one's class."""
    content = load(files.get("both") or files["labels"])
    if "class_dict" in content:  # Ren's miniImageNet
        names = {index: name for name, indices in content["class_dict"].items() for index in indices}
        return content["image_data"], [names[index] for index in range(len(content["image_data"]))]
    if "label_specific" in content:  # tieredImageNet, each image a PNG file's bytes
        decoded = (np.asarray(readers.open_image(io.BytesIO(png.tobytes()))) for png in load(files["images"]))
        return decoded, [content["label_specific_str"][label] for label in content["label_specific"]]
    labels = content["labels"]
    images = content["data"] if "both" in files else stream_bgr(files["images"], len(labels))
    if "catname2label" in content:
        names = {label: name for name, label in content["catname2label"].items()}
        return images, [names[label] for label in labels]
    return images, numbered_names(labels, split)


def write_split(files: dict[str, Path], split: str, out: Path) -> None:
    """Write one split as `out`/<class>/<n>.png."""
    try:
        images, names = read_split(files, split)
        # A class's name comes from the file, so it must not be able to act as a path.
        folders = {name: re.sub(r"[^\w ,'()-]", "_", str(name))[:120].strip() or "_" for name in set(names)}
        if len(set(map(readers.comparable, folders.values()))) < len(folders):
            raise TypeError("two classes would share a folder name")
        for folder in folders.values():
            (out / folder).mkdir(parents=True)
        for index, (image, name) in enumerate(readers.progress(zip(images, names, strict=True), len(names), split)):
            if image.dtype != np.uint8 or image.shape[2:] != (3,):
                raise TypeError(f"images of {image.dtype}, {image.shape}")
            Image.fromarray(image).save(out / folders[name] / f"{index:07}.png", compress_level=1)
    except (LookupError, TypeError, AttributeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise Refusal(
            f"{' with '.join(map(str, files.values()))} is cut off, incomplete, or in no layout of "
            f"docs/data.md ({error})"
        ) from None
    say(f"{split}: {len(names):,} images in {len(folders)} classes")


def convert(source: Path, out: Path) -> None:
    """Convert every split in the folder `source`. `out` appears whole, or not at all."""
    with whole_folder(out) as partial:
        for split, files in find_files(source.parent if source.is_file() else source).items():
            write_split(files, split, partial / split)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    with cli.command():
        parser = cli.Parser(__doc__)
        parser.add_argument("source", type=Path, metavar="SOURCE", help="the folder that holds the pickles")
        parser.add_argument("out", type=Path, metavar="OUT", help="a new folder, for --data")
        args = parser.parse_args(argv)
        convert(args.source, args.out.resolve())


if __name__ == "__main__":
    main()
