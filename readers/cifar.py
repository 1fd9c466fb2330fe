"""The built-in data sets CIFAR-FS and FC100, which are two splits of CIFAR-100's classes."""

import hashlib
import http.client
import os
import pickle
import re
import shutil
import tarfile
import urllib.request
from pathlib import Path
from typing import IO, Any

import numpy as np

from .images import SUFFIXES
from .messages import Refusal, say
from .names import SplitClasses

URL = "https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz"
MD5 = "eb9058c3a382ffc7106e4002c42a8d85"
# The splits of CIFAR-FS (Bertinetto et al. 2019) and FC100 (Oreshkin et al. 2018). All other classes are for training.
HELD_OUT_CLASSES = {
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
_PARTS = ("train", "test", "meta")  # the pickles in CIFAR-100's archive


def may_be_cifar(path: Path) -> bool:
    """Is `path` a tar archive, or a folder like the one that CIFAR-100's archive unpacks to?"""
    return (path / "meta").is_file() or path.suffix.lower() in (".tar", ".tgz", ".gz")


def read(path: Path, benchmark: str) -> tuple[np.ndarray, np.ndarray, SplitClasses]:
    """Read CIFAR-100's archive or folder: images (N, 32, 32, 3), their classes (N,), and the `benchmark`'s split."""
    try:
        parts = _read_folder(path) if path.is_dir() else _read_archive(path)
        # Both benchmarks pool CIFAR's own training and test images, and split by class.
        labels = np.concatenate([parts["train"]["fine_labels"], parts["test"]["fine_labels"]])
        images = np.concatenate([parts["train"]["data"], parts["test"]["data"]]).reshape(-1, 3, 32, 32)
        names = np.array(parts["meta"]["fine_label_names"], dtype=str)[labels]
    except (tarfile.TarError, EOFError, KeyError, TypeError, ValueError):
        if path.is_file() and "cifar" not in path.name.lower():
            raise Refusal(f"only CIFAR-100's archive is read directly: unpack {path}, and give the folder") from None
        raise Refusal(
            f"{path} is cut off, or is not CIFAR-100's archive: fetch {URL} and put it in its place. "
            "If it holds image files, unpack it and give the folder"
        ) from None

    val = HELD_OUT_CLASSES[benchmark]["val"].split()
    test = HELD_OUT_CLASSES[benchmark]["test"].split()
    train = sorted(set(names.tolist()).difference(val, test))
    return images.transpose(0, 2, 3, 1), names, {"train": train, "val": val, "test": test}


def _read_folder(path: Path) -> dict[str, Any]:
    parts = {}
    for name in _PARTS:
        with (path / name).open("rb") as file:
            parts[name] = unpickle(file, path)
    return parts


def _read_archive(path: Path) -> dict[str, Any]:
    parts = {}
    with tarfile.open(path, "r|*") as archive:  # as a stream, so nothing is unpacked to disk
        for member in archive:
            name = Path(member.name).name
            if name.lower().endswith(SUFFIXES):  # CIFAR-100 has no image files, so there is no need to read on
                break
            file = archive.extractfile(member) if name in _PARTS else None
            if file:
                parts[name] = unpickle(file, path)
    return parts


def locate(data_dir: Path) -> Path:
    """CIFAR-100's archive or its unpacked folder in `data_dir`. If neither is there, it is downloaded."""
    if data_dir.is_file():  # the user gave the archive itself
        return data_dir
    archive = data_dir / "cifar-100-python.tar.gz"
    unpacked = data_dir / "cifar-100-python"
    if not archive.exists() and not unpacked.is_dir():
        download(URL, MD5, archive)
    return archive if archive.exists() else unpacked


def download(url: str, md5: str, target: Path, timeout: float = 30) -> None:
    """Download `url`. The file appears at `target` only once it is complete and has the right checksum."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    say(f"downloading {url} to {target}")
    try:
        with urllib.request.urlopen(url, timeout=timeout) as response, partial.open("wb") as file:
            shutil.copyfileobj(response, file)
        if hashlib.md5(partial.read_bytes(), usedforsecurity=False).hexdigest() != md5:
            raise OSError("its checksum is wrong")
        partial.replace(target)
    except (OSError, http.client.HTTPException) as error:
        raise Refusal(f"could not download {url} ({error}): fetch it by hand and put it at {target}") from None
    finally:
        partial.unlink(missing_ok=True)


class _ArrayUnpickler(pickle.Unpickler):
    """A pickle can call any function that it names. This unpickler allows only those that rebuild NumPy arrays."""

    ALLOWED = re.compile(
        r"numpy\.(ndarray|dtype)|_codecs\.encode|numpy\._?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer)"
    )

    def find_class(self, module: str, name: str) -> Any:
        """Refuse every global that is not on the list."""
        if not self.ALLOWED.fullmatch(f"{module}.{name}"):
            raise pickle.UnpicklingError(f"it asks to run {module}.{name}")
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def unpickle(file: IO[bytes], name: object) -> Any:
    """Read a pickle of plain data and arrays, also one that Python 2 wrote."""
    try:
        return _ArrayUnpickler(file, encoding="latin1").load()
    except Exception as error:  # a damaged pickle can raise anything
        raise Refusal(f"{name} is cut off, or is not a pickle of arrays ({error}): fetch it again") from None
