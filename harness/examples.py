"""The labelled examples that a classifier keeps: reading them, merging new ones in, and the classifier's file."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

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


class Found(NamedTuple):
    """One photo. A file is opened later; a Pillow image has already been copied."""

    path: str  # "" for a Pillow image that has no file
    source: str | Image.Image
    error: str = ""  # why a Pillow image could not be copied


def find_photos(images: Photos, are_queries: bool = False) -> Iterator[Found]:
    """One or many files, folders and Pillow images, one photo at a time. A query is never left out."""
    is_single = isinstance(images, Photo | np.ndarray | Tensor)
    for image in [images] if is_single else images:  # type: ignore[union-attr]
        if isinstance(image, Image.Image):
            yield _copy_of(image)  # at once, because an iterator of frames yields one object again and again
        elif isinstance(image, str | Path):
            yield from (Found(file, file) for file in readers.expand(image, keep_undecodable=are_queries))
        else:
            raise Refusal(f"an image must be a path or a Pillow image, not a {type(image).__name__}")


def _copy_of(image: Image.Image) -> Found:
    path = str(getattr(image, "filename", ""))
    try:
        return Found(path, readers.to_rgb(image))
    except (ValueError, OSError) as error:
        return Found(path, path, f"{path or 'an image'} cannot be read ({error})")


def in_blocks(photos: Iterable[Found]) -> Iterator[list[Found]]:
    """A few hundred photos at a time, or fewer if they are large Pillow images. This bounds the memory."""
    block: list[Found] = []
    pixels = 0
    for photo in photos:
        block.append(photo)
        if isinstance(photo.source, Image.Image):
            pixels += photo.source.width * photo.source.height
        if len(block) == 256 or pixels > 50_000_000:
            yield block
            block, pixels = [], 0
    if block:
        yield block


def as_split(photos: list[Found]) -> data.Split:
    """Photos as a split with no labels, for `evaluate.embed`."""
    sources = np.fromiter((photo.source for photo in photos), object)
    return data.Split(classes=[], labels=np.full(len(photos), -1), paths=sources)


class Example(NamedTuple):
    """A labelled photo that has not been embedded yet."""

    photo: Found
    label: str
    thumbnail: Tensor  # (256,) uint8: its brightness at 16 × 16 px


def read_support(support: Support, class_depth: int, known_classes: Collection[str] = ()) -> dict[str, Example]:
    """The examples in `support`, by a digest of their pixels, so that exact copies count once."""
    labelled = _labelled_photos(support, class_depth, known_classes)
    spelling = readers.spellings((label for _, label in labelled), known_classes, "the support")

    by_digest: dict[str, Example] = {}
    for photo, label in labelled:
        if photo.error:
            raise Refusal(photo.error)
        image = readers.open_image(photo.source, side=64) if isinstance(photo.source, str) else photo.source
        # Saved classifiers hold these digests, so the way in which they are computed must never change.
        digest = hashlib.sha256(image.tobytes()).hexdigest()[:16]
        thumbnail = torch.tensor(np.array(image.convert("L").resize((16, 16)))).flatten()
        first = by_digest.setdefault(digest, Example(photo, spelling[label], thumbnail))
        if first.label != spelling[label]:
            ours, theirs = photo.path or "an image", first.photo.path or "an image"
            raise Refusal(f"{ours} in {label} is a copy of {theirs} in {first.label}: remove one")
    return by_digest


def _labelled_photos(support: Support, class_depth: int, known_classes: Collection[str]) -> list[tuple[Found, str]]:
    if not isinstance(support, Mapping):
        split = data.from_rows(readers.read_examples(Path(support), class_depth, known_classes))
        files_and_numbers = zip(split.paths.tolist(), split.labels, strict=True)
        return [(Found(file, file), split.classes[number]) for file, number in files_and_numbers]

    labelled = []
    for label, images in support.items():
        photos = list(find_photos(images))
        if not photos:
            raise Refusal(f"the class {label} has no example")
        labelled += [(photo, str(label)) for photo in photos]
    return labelled


# ---- The examples that are kept --------------------------------------------------------------------


@dataclass(frozen=True)
class Examples:
    """Embedded examples. Example i has `features[i]`, the class `labels[i]`, and came from `paths[i]`."""

    features: Tensor = field(default_factory=Tensor)  # (N, D)
    labels: list[str] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    digests: list[str] = field(default_factory=list)  # "" where none is known
    thumbnails: Tensor = field(default_factory=lambda: torch.empty(0, 256, dtype=torch.uint8))  # blank likewise

    def merged(self, new: dict[str, Example], embed: Callable[[data.Split], Tensor]) -> "Examples":
        """These examples and the `new` ones. A photo that is here already is not doubled, but takes its new label."""
        places = {digest: [place] for place, digest in enumerate(self.digests)}
        unknown = [digest for digest in new if digest not in places]
        features = embed(as_split([new[digest].photo for digest in unknown])) if unknown else Tensor()

        # An example with no digest is recognised by its features.
        without_digest = np.flatnonzero(np.array(self.digests) == "").tolist()
        added_rows = {}
        for row, digest in enumerate(unknown):
            places[digest] = self._equal_to(features[row], without_digest)
            if not places[digest]:
                added_rows[digest] = row

        given_again = {place: example for digest, example in new.items() for place in places[digest]}
        added = {digest: new[digest] for digest in added_rows}
        return self._refiled(given_again)._extended(added, features[list(added_rows.values())])

    def _equal_to(self, feature: Tensor, places: list[int]) -> list[int]:
        """Those of `places` whose features equal `feature`, up to the rounding of another processor."""
        tolerance = 1e-4 * feature.norm()
        return [place for place in places if (self.features[place] - feature).norm() <= tolerance]

    def _extended(self, added: dict[str, Example], features: Tensor) -> "Examples":
        return Examples(
            features=torch.cat([self.features, features]),
            labels=self.labels + [example.label for example in added.values()],
            paths=self.paths + [example.photo.path for example in added.values()],
            digests=self.digests + list(added),
            thumbnails=torch.vstack([self.thumbnails, *(example.thumbnail for example in added.values())]),
        )

    def _refiled(self, given_again: dict[int, Example]) -> "Examples":
        labels, paths = list(self.labels), list(self.paths)
        for place, (photo, label, _) in given_again.items():
            if labels[place] != label:
                say(f"note: {photo.path or 'an image'} moves from the class {labels[place]} to {label}")
                labels[place], paths[place] = label, photo.path
        return replace(self, labels=labels, paths=paths)

    def same_picture(self, indices: Tensor) -> Tensor:
        """For each of these examples, which examples show the same picture, even resized or recompressed: (n, N)."""
        thumbnails = self.thumbnails.float()
        # Saving again changes a cell by a few of the 256 grey levels. In another picture, some cell differs by more.
        largest_difference = torch.cdist(thumbnails[indices], thumbnails, p=math.inf)
        contrast = thumbnails[indices].std(dim=1, keepdim=True)
        tolerance = (contrast / 2).clamp(max=14)  # faint pictures differ by less
        is_itself = indices[:, None] == torch.arange(len(thumbnails))
        return (largest_difference < tolerance) | is_itself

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


# ---- A saved classifier ----------------------------------------------------------------------------


class Saved(NamedTuple):
    """What a classifier's file holds."""

    checkpoint: Checkpoint
    info: results.ModelInfo
    kind: str  # one of `evaluate.CLASSIFIERS`
    whole_image: bool  # whether its features are of whole images, or of their centres
    classes: list[str]
    examples: Examples


def write_classifier(path: Path, saved: Saved) -> None:
    """Write a classifier in today's format."""
    files.check_output(path, "classifier_format")
    # Of the checkpoint, keep only what rebuilds the model. Its "run" would give away local paths.
    needed = {*checkpoints.REQUIRED_KEYS, "probe", "model_phase"}
    checkpoint = {key: value for key, value in saved.checkpoint.items() if key in needed} | {"run": {}}

    kept = saved.examples
    numbers = {name: number for number, name in enumerate(saved.classes)}
    content = {
        "classifier_format": checkpoints.CLASSIFIER_FORMAT,
        "classifier": saved.kind,
        "whole_image": saved.whole_image,
        "checkpoint": checkpoint,
        "about": saved.info,
        "classes": saved.classes,
        "paths": kept.paths,
        "labels": torch.tensor([numbers[name] for name in kept.labels]),
        "features": kept.features,
        "digests": kept.digests,
        "thumbnails": kept.thumbnails,
    }
    files.write(path, content)


def read_classifier(path: Path) -> Saved:
    """Read a classifier that any release wrote."""
    try:
        stored = checkpoints.upgrade_classifier(files.load(path), path)
        labels = [stored["classes"][number] for number in stored["labels"].tolist()]
        kept = Examples(stored["features"], labels, stored["paths"], stored["digests"], stored["thumbnails"])
        saved = Saved(
            stored["checkpoint"], stored["about"], stored["classifier"], stored["whole_image"], stored["classes"], kept
        )
    except KeyError as error:
        raise Refusal(f"{path} is damaged: it lacks {error}") from None
    if checkpoints.code_has_changed(saved.checkpoint) and results.CODE_HAS_CHANGED not in saved.info["notes"]:
        saved.info["notes"].append(results.CODE_HAS_CHANGED)
    return saved
