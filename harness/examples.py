"""The labelled examples that a classifier keeps: reading them, merging new ones in, and the classifier's file."""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from . import Refusal, checkpoints, data, files, readers, results, say
from .checkpoints import Checkpoint

Photo = str | Path | Image.Image
Photos = Photo | Iterable[Photo]
Support = str | Path | Mapping[str, Photos]  # a folder, or each class's photos

# ---- Reading photos --------------------------------------------------------------------------------


def list_photos(images: Photos) -> list[str | Image.Image]:
    """One or many files, folders and Pillow images, as a flat list of files and Pillow images."""
    is_single = isinstance(images, Photo | np.ndarray | Tensor)
    photos: list[str | Image.Image] = []
    for image in [images] if is_single else images:  # type: ignore[union-attr]
        if isinstance(image, Image.Image):
            photos.append(image)
        elif isinstance(image, str | Path):
            photos += readers.expand(image)
        else:
            raise Refusal(f"an image must be a path or a Pillow image, not a {type(image).__name__}")
    return photos


def path_of(photo: str | Image.Image) -> str:
    """A photo's file, or "" for a Pillow image that has none."""
    return photo if isinstance(photo, str) else str(getattr(photo, "filename", ""))


def as_split(photos: list[str | Image.Image]) -> data.Split:
    """Photos as a split with no labels, for `evaluate.embed`."""
    return data.Split([], np.full(len(photos), -1), np.fromiter(photos, object))


class Example(NamedTuple):
    """A labelled photo that has not been embedded yet."""

    photo: str | Image.Image
    label: str


def read_support(support: Support, class_depth: int, known_classes: Collection[str] = ()) -> dict[str, Example]:
    """The examples in `support`, by a digest of their pixels, so that copies count once."""
    examples = []
    if isinstance(support, Mapping):
        for label, images in support.items():
            photos = list_photos(images)
            if not photos:
                raise Refusal(f"the class {label} has no example")
            examples += [Example(photo, str(label)) for photo in photos]
    else:
        split = data.from_rows(readers.read_examples(Path(support), class_depth, known_classes))
        for path, number in zip(split.paths.tolist(), split.labels, strict=True):
            examples.append(Example(path, split.classes[number]))

    by_digest: dict[str, Example] = {}
    for example in examples:
        first = by_digest.setdefault(_digest(example.photo), example)
        if first.label != example.label:
            raise Refusal(f"{example.photo} in {example.label} is a copy of {first.photo} in {first.label}: remove one")
    return by_digest


def _digest(photo: str | Image.Image) -> str:
    # Saved classifiers hold these digests, so the way in which they are computed must never change.
    image = readers.open_image(photo, side=64) if isinstance(photo, str) else readers.to_rgb(photo)
    return hashlib.sha256(image.tobytes()).hexdigest()[:16]


# ---- The examples that are kept --------------------------------------------------------------------


@dataclass(frozen=True)
class Examples:
    """Embedded examples. Example i has `features[i]`, the class `labels[i]`, and came from `paths[i]`."""

    features: Tensor = field(default_factory=Tensor)  # (N, D)
    labels: list[str] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    # The digests of the last examples. The first release stored none, so its examples come before these.
    digests: list[str] = field(default_factory=list)

    def merged(self, new: dict[str, Example], embed: Callable[[data.Split], Tensor]) -> "Examples":
        """These examples and the `new` ones. A photo that is here already is not doubled, but takes its new label."""
        without_digest = len(self.labels) - len(self.digests)
        places = {digest: [place] for place, digest in enumerate(self.digests, without_digest)}
        unknown = [digest for digest in new if digest not in places]
        features = embed(as_split([new[digest].photo for digest in unknown])) if unknown else Tensor()

        # An example with no digest is recognised by its features.
        added = []
        for row, digest in enumerate(unknown):
            places[digest] = _rows_equal_to(features[row], self.features[:without_digest])
            if not places[digest]:
                added.append(row)

        refiled = self._refiled({place: example for digest, example in new.items() for place in places[digest]})
        digests = [unknown[row] for row in added]
        return Examples(
            features=torch.cat([self.features, features[added]]),
            labels=refiled.labels + [new[digest].label for digest in digests],
            paths=refiled.paths + [path_of(new[digest].photo) for digest in digests],
            digests=self.digests + digests,
        )

    def _refiled(self, given_again: dict[int, Example]) -> "Examples":
        labels, paths = list(self.labels), list(self.paths)
        for place, (photo, label) in given_again.items():
            if labels[place] != label:
                say(f"note: {path_of(photo) or 'an image'} moves from the class {labels[place]} to {label}")
                labels[place], paths[place] = label, path_of(photo)
        return replace(self, labels=labels, paths=paths)

    def check_queries(self, query_paths: list[str]) -> None:
        """Refuse queries that make up a whole class: the folder of new photos was probably left inside the support.

        It is fine to ask about all examples, or about a single one among other photos.
        """
        queries = {Path(path).resolve() for path in query_paths}
        pairs = zip(self.paths, self.labels, strict=True)
        asked = Counter(label for path, label in pairs if Path(path).resolve() in queries)
        not_asked = Counter(self.labels) - asked
        whole_classes = asked.keys() - not_asked.keys()
        is_one_among_others = asked.total() == 1 and len(query_paths) > 1
        if whole_classes and not_asked and not is_one_among_others:
            raise Refusal(f"the queries are all of the class {min(whole_classes)}: move them out of the support")


def _rows_equal_to(feature: Tensor, rows: Tensor) -> list[int]:
    """The indices of the `rows` (N, D) that equal `feature` (D,), up to the rounding of another processor."""
    if len(rows) == 0:
        return []
    is_equal = (rows - feature).norm(dim=1) <= 1e-4 * feature.norm()
    return is_equal.nonzero()[:, 0].tolist()


# ---- A saved classifier ----------------------------------------------------------------------------


class Saved(NamedTuple):
    """What a classifier's file holds."""

    checkpoint: Checkpoint
    info: results.ModelInfo
    kind: str  # one of `evaluate.CLASSIFIERS`
    classes: list[str]
    examples: Examples


def write_classifier(path: Path, saved: Saved) -> None:
    """Write a classifier in format 1."""
    files.check_output(path, "classifier_format")
    # Of the checkpoint, keep only what rebuilds the model. Its "run" would give away local paths.
    needed = {*checkpoints.REQUIRED_KEYS, "probe", "model_phase"}
    checkpoint = {key: value for key, value in saved.checkpoint.items() if key in needed} | {"run": {}}

    kept = saved.examples
    numbers = {name: number for number, name in enumerate(saved.classes)}
    paths_and_labels = list(zip(kept.paths, kept.labels, strict=True))[len(kept.labels) - len(kept.digests) :]
    content = {
        "classifier_format": 1,
        "classifier": saved.kind,
        "checkpoint": checkpoint,
        "about": saved.info,
        "classes": saved.classes,
        "paths": kept.paths,
        "labels": torch.tensor([numbers[name] for name in kept.labels]),
        "features": kept.features,
        "known": dict(zip(kept.digests, paths_and_labels, strict=True)),
    }
    files.write(path, content)


def read_classifier(path: Path) -> Saved:
    """Read a classifier that any release wrote."""
    stored = files.load(path)
    if stored.get("classifier_format") != 1:
        raise Refusal(f"{path} is not a saved classifier, or is from a later version")
    try:
        checkpoint = checkpoints.upgrade(stored["checkpoint"], path)
        info = cast(results.ModelInfo, {"unfinished": [], "notes": checkpoint["notes"], **stored["about"]})
        labels = [stored["classes"][number] for number in stored["labels"].tolist()]
        kept = Examples(stored["features"], labels, stored["paths"], list(stored.get("known", {})))
        saved = Saved(checkpoint, info, stored["classifier"], stored["classes"], kept)
    except KeyError as error:
        raise Refusal(f"{path} is damaged: it lacks {error}") from None
    if checkpoints.code_has_changed(checkpoint) and results.CODE_HAS_CHANGED not in info["notes"]:
        info["notes"].append(results.CODE_HAS_CHANGED)
    return saved
