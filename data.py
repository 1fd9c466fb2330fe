"""From files to batches: episodes, views, and readers for the few-shot benchmarks and for photos.

Few-shot data is split by class, so a model is tested on classes that it never saw. A test is many
small tasks, or "episodes". A 5-way 1-shot task draws five classes and one labelled image of each,
the support, and asks for the classes of further images, the queries.

    files ─ readers ─> (file, class) pairs ─> Split ─ Batches ─> crops, uint8 ─ finish ─> a model's input
                                                      in a worker               on the device

This file needs only torch, NumPy and Pillow. It refuses bad input with a one-line `Refusal`.

    >>> import data
    >>> split = data.load_split("demo", "train")  # or "cifar-fs", "fc100", or a path
    >>> len(split.classes), split.image(0).size
    (40, (32, 32))
    >>> data.sample_tasks(split.labels, way=5, count=16, tasks=100, seed=0).shape
    (100, 5, 16)
    >>> views = [data.View(size=24, count=2, area=(0.4, 1.0), jitter=0.8)]
    >>> batch = data.Batches(split, views, batch_size=8)[0]  # step 0
    >>> data.finish(batch, views, "cpu")[0].shape
    torch.Size([8, 2, 3, 24, 24])

Sections: 1. episodes and batches; 2. views; 3. splits. Then the readers, which nobody needs to read
to learn a method: 4. images; 5. `load_split` and the layouts; 6. folders; 7. lists; 8. CIFAR-100;
9. the demo set.
"""

from __future__ import annotations

import contextlib
import csv
import hashlib
import http.client
import io
import itertools
import json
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
from PIL import Image, UnidentifiedImageError
from torch import Tensor


class Refusal(ValueError):
    """Input that cannot be used. Its message is one line, and is meant for the user."""


# ---- 1. Episodes and batches -----------------------------------------------------------------------


def sample_tasks(labels: np.ndarray, way: int, count: int, tasks: int, seed: int | Sequence[int]) -> np.ndarray:
    """Image indices (tasks, way, count): `way` different classes, and `count` different images of each.

    The first images of a class are its support. Asking for more tasks leaves the earlier ones as they are.
    """
    _, sizes = np.unique(labels, return_counts=True)
    if len(sizes) < way or sizes.min() < count:
        raise Refusal(
            f"tasks need {way} classes of {count} images; there are {len(sizes)} classes, the smallest of {sizes.min()}"
        )
    # All random numbers at once: for each class of a task, a pair to pick it and a pair for each image.
    draws = np.random.default_rng(seed).random((tasks, way, 1 + count, 2))
    classes = distinct(len(sizes), draws[:, :, 0])  # (tasks, way)
    places = distinct(sizes[classes], draws[:, :, 1:])  # (tasks, way, count), each within its class

    by_class = labels.argsort(kind="stable")
    starts = sizes.cumsum() - sizes  # of each class in that order
    return np.asarray(by_class[starts[classes][..., None] + places])


def distinct(sizes: np.ndarray | int, draws: np.ndarray) -> np.ndarray:
    """Turn uniform draws (..., count, 2) into `count` different numbers below `sizes` (...).

    Floyd's algorithm, for all rows at once. Unlike a shuffle, its cost does not grow with the sizes.
    """
    count = draws.shape[-2]
    picks = np.zeros(draws.shape[:-1], dtype=np.int64)
    for j in range(count):
        # Draw from a range that grows by one each time. If the number is taken, take the range's new top.
        top = sizes - count + j
        pick = (draws[..., j, 0] * (top + 1)).astype(np.int64)
        taken = (picks[..., :j] == pick[..., None]).any(axis=-1)
        picks[..., j] = np.where(taken, top, pick)
    shuffle = draws[..., 1].argsort(axis=-1)  # the set is uniform, but its order is not yet
    return np.take_along_axis(picks, shuffle, axis=-1)


def check_tasks(split: Split, name: str, way: int, count: int, flags: str) -> None:
    """Refuse a split that cannot supply `way` classes of `count` images; `flags` set that count."""
    if len(split.classes) < way:
        raise Refusal(f"{way}-way tasks need {way} {name} classes, and there are {len(split.classes)}: lower --way")
    sizes = np.bincount(split.labels, minlength=len(split.classes))
    if sizes.min() < count:
        smallest = split.classes[sizes.argmin()]
        raise Refusal(f"the {name} class {smallest} has {sizes.min()} images, and a task needs {count}: lower {flags}")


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
        # The 1, 2 and 3 in the seeds of this class keep its three uses of randomness apart.
        if self.episode:
            return sample_tasks(self.split.labels, *self.episode, self.batch_size, (self.seed, 1, step))
        epoch, place = divmod(step, len(self.split) // self.batch_size)
        if self.shuffle is None or self.shuffle[0] != epoch:
            self.shuffle = epoch, np.random.default_rng((self.seed, 2, epoch)).permutation(len(self.split))
        return self.shuffle[1][place * self.batch_size : (place + 1) * self.batch_size]

    def __getitem__(self, step: int) -> Batch:
        rng = np.random.default_rng((self.seed, 3, step))
        everyone = self.indices(step)
        share = slice(self.rank, None, self.world)
        mine = everyone[share]

        # Draw for the whole batch and keep our share: an image's views do not depend on who makes them.
        draws = [rng.random((*everyone.shape, view.count, CROP_DRAWS + COLOUR_DRAWS))[share] for view in self.views]

        crops = [np.empty((*mine.shape, view.count, view.size, view.size, 3), np.uint8) for view in self.views]
        for place, index in np.ndenumerate(mine):
            image = self.split.array(index)  # read once for all its views
            for view, its_draws, its_crops in zip(self.views, draws, crops, strict=True):
                for i, row in enumerate(its_draws[place].tolist()):
                    its_crops[place][i] = random_crop(image, view, row)

        for_finish = [0, *range(-COLOUR_DRAWS, 0)]
        return Batch(
            labels=torch.from_numpy(self.split.labels[mine]),
            crops=[torch.from_numpy(each) for each in crops],
            draws=[torch.from_numpy(each[..., for_finish]).float() for each in draws],
            order=rng.permutation(4).tolist(),
        )


def finish(batch: Batch, views: Sequence[View], device: torch.device | str) -> list[Tensor]:
    """On the device, mirror, colour and normalise a batch: (B, count, 3, size, size) for each View."""
    finished = []
    for view, crops, draws in zip(views, batch.crops, batch.draws, strict=True):
        x = to_float(crops.to(device, non_blocking=True).flatten(0, -4))  # (B * count, 3, size, size)
        draws = draws.to(device, non_blocking=True).flatten(0, -2)
        if view.mirror:
            x = torch.where(draws[:, 0, None, None, None] < 0.5, x.flip(-1), x)
        x = normalise(colour(x, view, draws[:, 1:], batch.order))
        finished.append(x.unflatten(0, crops.shape[:-3]))
    return finished


# ---- 2. Views --------------------------------------------------------------------------------------
# A view is a random crop and recolouring of an image. Loader workers only crop, in uint8. Colour and
# blur cost more, so they run batched on the device. No function here draws a random number: each view
# comes with a row of uniform ones.

CROP_DRAWS = 23  # the mirror, the top, the left; ten areas; ten aspects
COLOUR_DRAWS = 9  # four amounts of jitter; whether to jitter, grey and blur; the blur's width; whether to solarise
JITTER = (0.4, 0.4, 0.2, 0.1)  # DINO's brightness, contrast, saturation and hue


@dataclass(frozen=True)
class View:
    """`count` random views of an image, `size` px square."""

    size: int
    count: int = 1
    area: tuple[float, float] | None = None  # share of the image in a random crop; None: the middle
    jitter: float = 0.0  # the chance of each change
    grey: float = 0.0
    blur: tuple[float, ...] = (0.0,)  # one chance for all views, or one for each
    solarise: tuple[float, ...] = (0.0,)
    sigma: tuple[float, float] = (0.1, 2.0)  # of the blur, in pixels
    mirror: bool = True  # whether half of them are mirrored
    within: int = 0  # with no `area`: cut the view at random from the middle square, at this size

    def side_needed(self) -> int:
        """The shorter side, in pixels, of an image whose smallest crop just fills this view."""
        if self.area is None:
            return max(self.size, self.within)
        return math.ceil(self.size / math.sqrt(self.area[0] * 3 / 4))


def random_crop(image: np.ndarray, view: View, draws: list[float]) -> np.ndarray:
    """One crop of an image (H, W, 3), as `view` describes it, from a row of `CROP_DRAWS` uniform numbers."""

    def somewhere(x: np.ndarray, height: int, width: int) -> np.ndarray:
        top = int(draws[1] * (x.shape[0] - height + 1))
        left = int(draws[2] * (x.shape[1] - width + 1))
        return x[top : top + height, left : left + width]

    if view.area is not None:  # a random area, and an aspect from 3/4 to 4/3: the first of ten tries that fits
        height, width, _ = image.shape
        low, high = view.area
        for area_draw, aspect_draw in zip(draws[3:13], draws[13:23], strict=True):
            area = height * width * (low + (high - low) * area_draw)
            aspect = (4 / 3) ** (2 * aspect_draw - 1)
            h, w = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
            if 0 < h <= height and 0 < w <= width:
                return resize(somewhere(image, h, w), view.size, view.size)
    elif view.within:  # not resized again, so things look as large as they will at test time
        return somewhere(centre_crop(image, view.within), view.size, view.size)
    return centre_crop(image, view.size)


def centre_crop(image: np.ndarray, size: int, share: float = 1.0) -> np.ndarray:
    """The view that evaluation sees: resize the shorter side to size / share, then cut the middle."""

    def middle(x: np.ndarray, height: int, width: int) -> np.ndarray:
        top = max(round((x.shape[0] - height) / 2), 0)
        left = max(round((x.shape[1] - width) / 2), 0)
        return x[top : top + height, left : left + width]

    short = min(image.shape[:2])
    image = middle(image, 4 * short, 4 * short)  # or a thin strip would grow without bound
    return middle(_to_shorter_side(image, round(size / share)), size, size)


def _to_shorter_side(image: np.ndarray, side: int) -> np.ndarray:
    height, width, _ = image.shape
    short = min(height, width)
    return resize(image, height * side // short, width * side // short)


def resize(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Pillow's bicubic resize of (H, W, 3) uint8, by torch's vectorised and several times faster one."""
    if image.shape[:2] == (height, width):
        return image
    planes = torch.from_numpy(np.ascontiguousarray(image)[None].transpose(0, 3, 1, 2))
    resized: Tensor = F.interpolate(planes, (height, width), mode="bicubic", antialias=True)
    return resized.numpy()[0].transpose(1, 2, 0)


def colour(x: Tensor, view: View, draws: Tensor, order: Sequence[int]) -> Tensor:
    """DINO's colour changes on (B * count, 3, H, W) from 0 to 1, with `draws` (B * count, COLOUR_DRAWS)."""
    *amounts, jitter_draw, grey_draw, blur_draw, sigma_draw, solarise_draw = draws.T[..., None, None, None]

    def chosen(draw: Tensor, chances: tuple[float, ...]) -> Tensor:
        each = draw.view(-1, len(chances))  # a column for each of an image's views
        return torch.stack([each[:, i] < chance for i, chance in enumerate(chances)], dim=1).view_as(draw)

    # Every image takes every step, by an amount that may be nothing. So no shape depends on the
    # draws, and the host never waits for the device.
    if view.jitter:
        is_jittered = jitter_draw < view.jitter
        for change in order:
            x = jitter(x, change, is_jittered * JITTER[change] * (2 * amounts[change] - 1))
    if view.grey:
        x = torch.where(grey_draw < view.grey, luma(x), x)
    if any(view.blur):
        low, high = view.sigma
        sigma = low + (high - low) * sigma_draw
        x = blur(x, torch.where(chosen(blur_draw, view.blur), sigma, 1e-3))
    if any(view.solarise):  # invert the bright half of the range
        x = torch.where(chosen(solarise_draw, view.solarise) & (x >= 0.5), 1 - x, x)
    return x


def jitter(x: Tensor, change: int, amount: Tensor) -> Tensor:
    """Change brightness (0), contrast (1), saturation (2) or hue (3) by `amount`; 0 is no change."""
    if change == 3:
        return shift_hue(x, amount)
    # As Pillow does it: move away from a version of the image that has none of that quality.
    if change == 0:
        without = x.new_zeros(())
    elif change == 1:
        without = luma(x).mean(dim=(2, 3), keepdim=True)
    else:
        without = luma(x)
    return torch.lerp(x, without, -amount).clamp_(0, 1)


def luma(x: Tensor) -> Tensor:
    """Pillow's grey: (B, 3, H, W) to (B, 1, H, W)."""
    return 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]


def shift_hue(x: Tensor, turns: Tensor) -> Tensor:
    """Turn each image's hue by `turns` (B, 1, 1, 1) of the colour circle, through HSV."""
    r, g, b = x.split(1, dim=1)
    value = x.amax(dim=1, keepdim=True)
    chroma = value - x.amin(dim=1, keepdim=True)
    hue = torch.where(value == g, b - r + 2 * chroma, r - g + 4 * chroma)
    hue = torch.where(value == r, g - b, hue)
    hue = hue / chroma.clamp(min=1e-8) + 6 * turns  # in sixths: red is 0, green 2, blue 4

    # A channel is full within a sixth of its own hue, and falls by the chroma over the next sixth.
    own_hues = torch.arange(0, 6, 2, device=x.device)[:, None, None]
    apart = (hue - own_hues) / 6
    sixths_apart = 6 * (apart - apart.round()).abs()  # the shorter way round
    return value - chroma * (sixths_apart - 1).clamp(0, 1)


def blur(x: Tensor, sigma: Tensor) -> Tensor:
    """A Gaussian blur of square images, each with its own `sigma` (B, 1, 1, 1), as two products."""
    index = torch.arange(x.shape[-1], device=x.device)
    exponent = -(((index[:, None] - index) / sigma) ** 2) / 2
    kernel = exponent.where(exponent > -20, -math.inf).softmax(dim=-1)  # subnormal weights are slow
    return kernel @ x @ kernel.mT  # down, then across


def to_float(images: Tensor) -> Tensor:
    """(B, H, W, 3) uint8 to (B, 3, H, W) from 0 to 1."""
    return images.permute(0, 3, 1, 2).contiguous() / 255


MEAN = (0.485, 0.456, 0.406)  # of ImageNet's channels
STD = (0.229, 0.224, 0.225)


def normalise(x: Tensor) -> Tensor:
    """Standardise (B, 3, H, W) by ImageNet's channel means and deviations, as every model expects."""
    return torch.stack([(x[:, c] - MEAN[c]) / STD[c] for c in range(3)], dim=1)


def prepare(images: Iterable[Image.Image], size: int, share: float = 1.0) -> Tensor:
    """Pillow images of any mode to a model's input, (B, 3, size, size), as evaluation prepares them."""
    crops = np.stack([centre_crop(np.array(to_rgb(image)), size, share) for image in images])
    return normalise(to_float(torch.from_numpy(crops)))


# ---- 3. Splits -------------------------------------------------------------------------------------

SPLITS = ("train", "val", "test")
CACHE_BYTES = 4 << 30  # a split whose pixels fit in this is decoded only once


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
    drawn_from: int = 0  # if we drew these classes ourselves, how many there were to draw from
    side: int = 0  # large photos are read with this shorter side; 0: whole
    survey: Survey | None = field(default=None, repr=False)  # kept by `decoded`, which reads every file anyway

    def __len__(self) -> int:
        return len(self.labels)

    def array(self, index: int) -> np.ndarray:
        """Image `index` as (H, W, 3) uint8."""
        if self.pixels is None:
            return np.array(open_image(str(self.paths[index]), self.side))
        offset, height, width = self.spans[index].tolist()
        return self.pixels.numpy()[offset : offset + height * width * 3].reshape(height, width, 3)

    def image(self, index: int) -> Image.Image:
        """Image `index` as an RGB Pillow image."""
        return Image.fromarray(self.array(index))

    def subset(self, chosen: np.ndarray) -> Split:
        """The images that a mask or a list of indices picks, with no pixels copied."""
        spans = self.spans[chosen] if len(self.spans) else self.spans
        return replace(self, labels=self.labels[chosen], paths=self.paths[chosen], spans=spans, survey=None)

    def places(self) -> np.ndarray:
        """Each image's place in a fixed shuffle of its class, (N,): `places() < 50` samples 50 a class."""
        order = np.lexsort((np.random.default_rng(0).random(len(self)), self.labels))
        sizes = np.bincount(self.labels)
        starts = sizes.cumsum() - sizes
        return np.asarray(order.argsort() - starts[self.labels])

    def decoded(self, side: int = 0, cache_bytes: int | None = None) -> Split:
        """Decode every file now, so that a bad one stops a run before it starts; keep them if they fit.

        Large photos shrink to a shorter side of `side`, if that is given.
        """
        if self.pixels is not None:
            return replace(self, survey=self.surveyed())
        limit = CACHE_BYTES if cache_bytes is None else cache_bytes

        def read(path: str) -> tuple[np.ndarray, tuple[bytes, int]]:
            return np.asarray(open_image(path, side)), _look_at(path)

        kept = bytearray()
        spans, looks = [], []
        size = 0
        with _threads() as pool:
            for array, look in progress(pool.map(read, self.paths.tolist()), len(self), "reading images"):
                spans.append((size, *array.shape[:2]))
                looks.append(look)
                size += array.size
                if size <= limit:
                    kept += array.data
        pixels = torch.frombuffer(kept, dtype=torch.uint8) if size <= limit else None
        return replace(self, pixels=pixels, spans=np.array(spans), side=side, survey=self._survey_of(looks))

    def surveyed(self) -> Survey:
        """This split's fingerprint and source sizes. It reads every file, but decodes none."""
        if self.survey is not None:
            return self.survey
        if self.pixels is not None:
            arrays = (self.array(index) for index in range(len(self)))
            return self._survey_of([(hashlib.sha256(a.data).digest(), min(a.shape[:2])) for a in arrays])
        with _threads() as pool:
            return self._survey_of(list(pool.map(_look_at, self.paths.tolist())))

    def _survey_of(self, looks: list[tuple[bytes, int]]) -> Survey:
        digests, sides = zip(*looks, strict=True)
        whole = hashlib.sha256(json.dumps([self.classes, self.labels.tolist()]).encode() + b"".join(digests))
        return Survey(whole.hexdigest()[:16], min(sides), max(sides))

    def describe(self, size: int) -> str:
        """One line on a decoded split, for a model that takes `size` px."""
        enlarged = (self.spans[:, 1:].min(axis=1) < size).sum()
        return (
            f"{self.layout}, {self.count_classes()}, {len(self):,} images of {self.surveyed().sizes()} "
            f"({enlarged:,} enlarged to {size} px)"
        )

    def count_classes(self) -> str:
        """As in "20 classes" or, if we drew them, "5 of 20 classes"."""
        if self.drawn_from:
            return f"{len(self.classes)} of {self.drawn_from} classes"
        return f"{len(self.classes)} classes"


class Survey(NamedTuple):
    """What a run or a result records of its images."""

    fingerprint: str  # of the class names, and of the images' contents in order; not of where they lie
    smallest: int  # of the images' shorter sides, in pixels
    largest: int

    def sizes(self) -> str:
        """As in "84 px" or "80 to 400 px"."""
        if self.smallest == self.largest:
            return f"{self.smallest} px"
        return f"{self.smallest} to {self.largest} px"


def from_arrays(images: np.ndarray, names: Sequence[str], layout: str) -> Split:
    """A split from images (N, H, W, 3) uint8 and each one's class name."""
    classes, labels = np.unique(names, return_inverse=True)
    n, height, width, _ = images.shape
    spans = np.stack([np.arange(n) * height * width * 3, np.full(n, height), np.full(n, width)], axis=1)
    paths = np.array([f"{name}/{index}" for index, name in enumerate(names)])
    return Split(classes.tolist(), labels, paths, layout, torch.from_numpy(images.reshape(-1)), spans)


def from_files(files: Mapping[str, Collection[str]], layout: str) -> Split:
    """A split from each class's image files. Both are sorted, so the order on disk changes nothing."""

    def in_order(names: Iterable[str]) -> list[str]:
        return sorted(names, key=lambda name: (key(name), name))

    classes = in_order(files)
    labels = np.repeat(np.arange(len(classes)), [len(files[name]) for name in classes])
    paths = [path for name in classes for path in in_order(files[name])]
    return Split(classes, labels, np.array(paths), layout)


def from_pairs(pairs: Iterable[tuple[str, str]], layout: str) -> Split:
    """A split from (file, class) pairs, which is all that a reader has to yield."""
    files = defaultdict(set)
    for file, name in pairs:
        files[name].add(file)
    return from_files(files, layout)


def seeded_split(names: Sequence[str]) -> dict[str, list[str]]:
    """Share classes out as the benchmarks do, 64 : 16 : 20, with 5 to validate and test if possible."""
    # Sorting by a hash is a shuffle that is the same on every machine.
    order = sorted(names, key=lambda name: hashlib.sha256(name.encode(errors="surrogateescape")).digest())
    least = min(5, len(order) // 3)
    val = max(round(0.16 * len(order)), least)
    test = max(round(0.2 * len(order)), least)
    return {"train": order[val + test :], "val": order[:val], "test": order[val : val + test]}


def check_disjoint(classes: dict[str, list[str]], name: str, root: Path) -> None:
    """Refuse a layout that lacks the split `name`, or whose splits share a class."""
    if name != "all" and not classes.get(name):
        raise Refusal(f"{root} has no {name} classes")
    home: dict[str, str] = {}
    for split, labels in classes.items():
        for label in labels:
            first = home.setdefault(key(label), split)
            if first != split:
                raise Refusal(
                    f"{root}: the class {label} is in both {first} and {split}; few-shot splits must not share a class"
                )


# ---- 4. Images -------------------------------------------------------------------------------------

MAX_PIXELS = 80_000_000  # larger images are refused from their headers
_SMALL_SIDE = 512  # images up to this shorter side always keep their exact pixels
# Pillow knows more formats, but opens some of them (EPS) by running another program on the file.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_TURNS = {  # that make an image upright, by its EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_dark_folders: set[str] = set()  # of which the user has been warned


def open_image(file: str | Path | IO[bytes], side: int = 0) -> Image.Image:
    """The picture that a viewer would show, in RGB: upright, in 8 bits, and on white.

    If `side` is given, a large photo shrinks to that shorter side. A JPEG is then never decoded whole.
    """
    with _opening(file) as opened:
        shorter = min(opened.size)
        shrinks = side > 0 and shorter > _SMALL_SIDE and shorter >= 2 * side
        if shrinks:
            opened.draft(None, (side, side))
        image = to_rgb(opened)
    if shrinks:
        return Image.fromarray(_to_shorter_side(np.array(image), side))
    return image


@contextlib.contextmanager
def _opening(file: str | Path | IO[bytes]) -> Iterator[Image.Image]:
    """An image whose header has been read. Whatever goes wrong with it becomes a refusal."""
    try:
        with Image.open(file, formats=FORMATS) as opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield opened
    except (Refusal, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise Refusal(f"{file} has more than {MAX_PIXELS:,} pixels: scale it down") from None
    except UnidentifiedImageError:
        raise Refusal(f"{file} is not an image that can be decoded ({', '.join(FORMATS)})") from None
    except Exception as error:  # a damaged file can raise anything
        raise Refusal(f"{file} cannot be read ({error}): replace or remove it") from None


def _look_at(path: str) -> tuple[bytes, int]:
    """A file's checksum, and its image's shorter side."""
    with _opening(path) as opened:
        return hashlib.sha256(Path(path).read_bytes()).digest(), min(opened.size)


def to_rgb(image: Image.Image) -> Image.Image:
    """A Pillow image of any mode as a new RGB one, by the rules of docs/data.md."""
    name = str(getattr(image, "filename", ""))
    is_deep = ";16B" in str(getattr(image, "tile", ""))  # which Pillow forgets once it has decoded
    bits = getattr(image, "tag_v2", {}).get(258)  # a TIFF's bits per sample

    # Given a file's name, Pillow maps an uncompressed TIFF into memory, and scrambles it if it is rotated.
    if name and image.format == "TIFF":
        vars(image)["filename"] = ""
        image.load()
        vars(image)["filename"] = name
    image.load()
    try:
        turn = _TURNS.get(image.getexif().get(0x0112, 1))
    except Exception:  # a viewer shows the picture whatever is wrong with its metadata
        turn = None
    if turn is not None:
        image = image.transpose(turn)

    if image.mode[0] in "IF":  # deep grey, which `convert` would clip to white
        image = _to_8_bits(image, name, white=4095 if bits == (12,) else 65535)
    elif is_deep and image.mode == "RGB" and 0 < np.asarray(image).max() < 16:  # Pillow kept the upper 8 bits
        _warn_of_darkness(name, "values below 4096")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}  # or a second call would turn it again
    return image


def _to_8_bits(image: Image.Image, name: str, white: int) -> Image.Image:
    """Scale by the type's range. Scaling by an image's own range would make a dim one bright."""
    values = np.asarray(image)
    white = 1 if image.mode == "F" else white
    low, high = values.min(), values.max()
    found = f"values from {low:g} to {high:g}"
    if not -0.002 * white <= low <= high <= 1.002 * white:  # less than a grey level is rounding
        raise Refusal(f"{name or 'an image'} has {found}, where its type runs from 0 to {white}: save it in 8 bits")
    if white == 65535 and 0 < high < 4096:
        _warn_of_darkness(name, found)
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def _warn_of_darkness(name: str, found: str) -> None:
    folder = os.path.dirname(os.path.abspath(name))
    if not name or folder not in _dark_folders:
        _dark_folders.add(folder)
        say(
            f"warning: {name or 'an image'} has {found} of 65535, so it is read as nearly black; if it holds 8 "
            "or 12 bits, save it in 8 (others in its folder will not be named)"
        )


# ---- 5. Loading a split ----------------------------------------------------------------------------

DATA_DIR = "~/.cache/hct_dcap"  # where named data sets are kept
ALIASES = {
    **dict.fromkeys(("train", "training", "base"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing", "novel"), "test"),
}
_TABLES = (".csv", ".tsv")
LISTS = (*_TABLES, ".txt")
PICKLED = (".pkl", ".pickle", ".npz")
_CODE = (".py", ".pyc", ".sh", ".bat", ".ipynb", ".m", ".log")  # `train.py` names no split

_Pairs = list[tuple[str, str]]  # of a file and its class
_Classes = dict[str, list[str]]  # by split


def load_split(
    source: str | Path,
    name: str,
    data_dir: str | Path = DATA_DIR,
    recorded: _Classes | None = None,
    class_depth: int = 1,
) -> Split:
    """The "train", "val" or "test" classes, or "all", of "demo", "cifar-fs", "fc100", or a path.

    Class folders lie `class_depth` folders deep. If they come with no split they get a seeded one,
    or the one that a run has `recorded`.
    """
    if name not in (*SPLITS, "all"):
        raise Refusal(f"the split is train, val, test or all, not {name!r}")
    if source == "demo":
        return draw_demo(name)
    path = locate(source, data_dir)
    if not path.exists():
        raise Refusal(f"{source} is not demo, cifar-fs or fc100, and there is no such file or folder")
    if path.is_file() and key(path.suffix) in PICKLED:
        raise needs_converting(path.parent)
    if path.is_file() and not re.search(r"\.(tar|tgz|gz)$", key(path.name)):
        raise Refusal(f"{path} is a file: give the folder that holds the data, unpacked")
    if path.is_file() or (path / "meta").is_file():
        return read_cifar(path, "fc100" if source == "fc100" else "cifar-fs", name)
    return read_folder(path, name, recorded, class_depth)


def read_folder(root: Path, name: str, recorded: _Classes | None, class_depth: int = 1) -> Split:
    """Recognise how `root` is laid out, and read its split `name`."""
    folders = subfolders(root)
    files = [path for path in children(root) if path.is_file()]
    for folder in [folder for folder in folders if key(folder) in ("split", "splits")]:
        inside = [path for path in sorted(folders[folder].rglob("*")) if path.is_file() and _split_of(path)]
        if any(_kind(str(path)) != "image" for path in inside):  # otherwise it is a class of that name
            files += inside
            del folders[folder]
    lists = [path for path in files if _split_of(path) and key(path.suffix) not in _CODE]
    lists = [path for path in lists if _kind(str(path)) != "image"]

    # An archive often unpacks into one folder, and class folders often lie in one such as data/.
    only = next(iter(folders.values())) if len(folders) == 1 else None
    has_tables = any(key(path.suffix) in _TABLES for path in lists)

    # train/<class>/*. CIFAR has a class called "train" too, but that one holds no folders.
    split_folders = _split_folders(folders)
    if only and lists and not has_tables and not split_folders:
        split_folders = _split_folders(subfolders(only))
    if split_folders:
        inner = {split: _class_folders(path, class_depth) for split, path in split_folders.items()}
        classes = {split: list(its_classes) for split, its_classes in inner.items()}
        check_disjoint(classes, name, root)
        _cross_check(lists, classes, "the split folders")
        return _from_class_folders(
            {label: path for each in inner.values() for label, path in each.items()}, classes, name, "split folders"
        )

    has_pickles = any(key(path.suffix) in PICKLED for path in files)
    if has_pickles and len(folders) < 2 and not any(key(path.suffix) in (*LISTS, ".json") for path in lists):
        raise needs_converting(root)

    if only and not lists and subfolders(only):
        _mention_near_misses(files)
        return read_folder(only, name, recorded, class_depth)
    images = next((path for folder, path in folders.items() if key(folder) in ("images", "data")), root)
    if lists:
        return _read_listed(root, lists, images, only, folders, name, recorded, class_depth)

    if len(folders) < 2:
        return _read_one_table(root, files, images, name, recorded)
    _mention_near_misses(files)
    classes_here = _class_folders(root, class_depth, folders)
    return _read_drawn(root, classes_here, name, recorded)


def _split_folders(folders: dict[str, Path]) -> dict[str, Path]:
    return by_split(path for path in folders.values() if _split_of(path) and subfolders(path))


def _read_drawn(root: Path, folders: dict[str, Path], name: str, recorded: _Classes | None) -> Split:
    """One split of class folders, by our own draw or a run's record of it."""
    if name == "all":
        return _from_class_folders(folders, {name: list(folders)}, name, "class folders")
    classes = _draw(root, list(folders), name, recorded)
    split = _from_class_folders(folders, classes, name, "class folders, split by seed")
    return replace(split, drawn_from=len(folders))


def _draw(root: Path, available: list[str], name: str, recorded: _Classes | None) -> _Classes:
    classes = recorded or seeded_split(available)
    check_disjoint(classes, name, root)
    missing = set(classes[name]) - set(available)
    if missing:
        raise Refusal(f"{root} no longer has the run's {name} class {min(missing)}")
    return classes


def _read_listed(
    root: Path,
    lists: list[Path],
    images: Path,
    only: Path | None,
    folders: dict[str, Path],
    name: str,
    recorded: _Classes | None,
    depth: int,
) -> Split:
    """One split, as the files `lists` define it. They name either images or class folders."""

    def class_folders() -> dict[str, Path]:
        holder = only or (images if images != root and subfolders(images) else None)
        return _class_folders(holder, depth) if holder else _class_folders(root, depth, folders)

    def is_on_record() -> bool:
        return bool(recorded and recorded.get(name) and set(recorded[name]) <= class_folders().keys())

    # The first kind of file decides, and the others must not contradict it.
    kinds = (_TABLES, (".txt",), (".json",))
    by_kind = [by_split(path for path in lists if key(path.suffix) in kind) for kind in kinds]
    chosen = next((paths for paths in by_kind if paths), None)
    if chosen is None:
        problem = f"{lists[0]} is named after a split, but is no CSV, text or JSON file"
        if not is_on_record():
            raise Refusal(f"{problem}: save it as one, or move it away")
        say(f"warning: {problem}; the run keeps the split that it recorded")
        return _read_drawn(root, class_folders(), name, recorded)

    first = next(iter(chosen.values()))
    rows = {split: _image_rows(path) for split, path in chosen.items()}
    if any(rows.values()) or key(first.suffix) in _TABLES:
        classes, split = _from_rows(chosen, rows, name, images)
    else:
        known = class_folders()
        classes = read_class_lists(chosen, known)
        check_disjoint(classes, name, root)
        split = _from_class_folders(known, classes, name, "class folders with split lists")
    _cross_check([path for path in lists if path not in chosen.values()], classes, str(first))

    if recorded and name in recorded and set(recorded[name]) != set(split.classes) and is_on_record():
        say(f"warning: {chosen[name]} has other {name} classes than the run recorded; the run keeps its own")
        return _read_drawn(root, class_folders(), name, recorded)
    return split


def _read_one_table(root: Path, files: list[Path], images: Path, name: str, recorded: _Classes | None) -> Split:
    """One split of a flat folder of images, with one table of all their labels."""
    tables = [path for path in files if key(path.suffix) in _TABLES]
    if len(tables) > 1:
        tables = [path for path in tables if _has_header(path)]
    if not tables:
        raise Refusal(f"{root} holds no class folders, split folders or table of labels (see docs/data.md)")
    if len(tables) > 1:
        raise Refusal(f"both {tables[0]} and {tables[1]} could hold the labels: keep one")

    rows: dict[str, _Pairs] = defaultdict(list)
    for file, label, split_name in _read_table(tables[0]):
        rows[split_name].append((file, label))
    if not rows:
        raise Refusal(f"{tables[0]} has a header, but no rows")
    if rows.keys() != {""}:  # it has a column of splits
        unknown = rows.keys() - ALIASES.keys()
        if unknown:
            raise Refusal(f"{tables[0]} names the split {min(unknown)!r}, which is not train, val or test")
        by_name = {split: [row for alias in rows if ALIASES[alias] == split for row in rows[alias]] for split in SPLITS}
        return _from_rows(dict.fromkeys(SPLITS, tables[0]), by_name, name, images)[1]

    everything = _from_rows({"all": tables[0]}, {"all": rows[""]}, "all", images)[1]
    if name == "all":
        return everything
    wanted = set(_draw(root, everything.classes, name, recorded)[name])
    labels = [everything.classes[label] for label in everything.labels]
    pairs = [pair for pair in zip(everything.paths.tolist(), labels, strict=True) if pair[1] in wanted]
    return replace(from_pairs(pairs, "one table, split by seed"), drawn_from=len(everything.classes))


def _cross_check(lists: list[Path], classes: _Classes, authority: str) -> None:
    """Refuse if a file that is named after a split puts a class elsewhere than `authority` does."""
    home = {key(label): split for split, labels in classes.items() for label in labels}
    for path in lists:
        named: set[str] = set()
        if key(path.suffix) in (*LISTS, ".json"):
            with contextlib.suppress(Refusal):
                rows = _by_folder(_image_rows(path))
                named = {key(label) for _, label in rows} or {key(line).strip(',;"') for line in _class_lines(path)}
        known = sorted(named & home.keys())
        if not known:
            say(f"warning: {path} is not used: the split is that of {authority}")
        for label in known:
            if home[label] != _split_of(path):
                raise Refusal(f"{path} lists {label}, which is a {home[label]} class in {authority}: remove one")


def _mention_near_misses(files: list[Path]) -> None:
    """Warn of files such as `train_list.txt` or `labels.csv`, which may say more than the folders do."""
    for path in files:
        words = set(re.split(r"[\W_\d]", key(path.stem)))
        sounds_like_one = key(path.suffix) in (*LISTS, ".json") and words & {*ALIASES, "split", "splits", "labels"}
        if sounds_like_one or (key(path.suffix) in _TABLES and _has_header(path)):
            say(f"warning: {path} is not used: folders give the classes, and only train, val and test files a split")


def by_split(paths: Iterable[Path]) -> dict[str, Path]:
    """Those of `paths` that are named after a split, as in `Val`, `meta-train` or `novel.csv`."""
    found: dict[str, Path] = {}
    for path in paths:
        name = _split_of(path)
        if name in found:
            raise Refusal(f"both {found[name]} and {path} could be the {name} split: keep one")
        if name:
            found[name] = path
    return found


def _split_of(path: Path) -> str | None:
    return ALIASES.get(re.sub(r"^meta[-_ ]?", "", key(path.stem)))


def absolute(path: str | Path) -> str:
    """A path as a run records it: whole, with `~` and links resolved."""
    return str(Path(path).expanduser().resolve())


def identify(source: str | Path) -> str:
    """`source` in a form that means the same from any working directory."""
    return str(source) if source in NAMED else absolute(source)


# ---- 6. Folders ------------------------------------------------------------------------------------

KINDS = {  # of files, by suffix
    **dict.fromkeys(".jpg .jpeg .png .webp .bmp .gif .tif .tiff .ppm .pgm".split(), "image"),
    **dict.fromkeys(".heic .heif .avif .jxl .jp2 .svg .psd .dng .cr2 .cr3 .nef .arw".split(), "undecodable"),
}


def read_examples(folder: Path, class_depth: int = 1) -> Split:
    """Labelled examples: a folder for each class, or else loose images, each named after its class."""
    folders = subfolders(folder)
    splits = [path for path in folders.values() if _split_of(path)]
    if len(splits) > 1 and (len(splits) == len(folders) or all(map(subfolders, splits))):
        raise Refusal(f"{folder} holds splits, not classes: give one of them, such as {splits[-1]}")
    loose = [path for path in children(folder) if path.is_file() and _kind(str(path)) == "image"]
    if folders:
        if loose:
            say(f"warning: {len(loose)} images in {folder} are in no class folder, and are left out")
        split = from_folders(_class_folders(folder, class_depth))
    else:
        pairs = [(file, unicodedata.normalize("NFC", Path(file).stem)) for file in find_images(folder)]
        split = from_pairs(pairs, "one image a class")
    if len(split.classes) < 2:
        raise Refusal(f"{folder} needs a folder or an image for each class, two or more, and has {len(split.classes)}")
    return split


def from_folders(folders: dict[str, Path], layout: str = "one folder a class") -> Split:
    """A split from each class's folder."""
    return _from_class_folders(folders, {"all": list(folders)}, "all", layout)


def _from_class_folders(folders: dict[str, Path], classes: _Classes, name: str, layout: str) -> Split:
    """The split `name`, given every class's folder, so that no link can bring in another class's images."""
    real = {label: Path(os.path.realpath(folder)) for label, folder in folders.items()}
    above = {parent for path in real.values() for parent in path.parents}
    owner: dict[Path, tuple[str, str]] = {}
    for split, labels in classes.items():
        for label in real.keys() & labels:
            if real[label] in above and folders[label].is_symlink():
                raise Refusal(f"the class folder {folders[label]} is a link to a folder of other classes: remove it")
            its_split, other = owner.setdefault(real[label], (split, label))
            if its_split != split:
                raise Refusal(f"{folders[label]} and {folders[other]} are one folder, in two splits: remove one")

    wanted = [label for split in classes if name in (split, "all") for label in classes[split]]
    pairs: _Pairs = []
    left_out: dict[str, list[str]] = defaultdict(list)
    all_classes = set(real.values())
    for label in wanted:
        images = _walk(folders[label], left_out, all_classes, above)
        if not images:
            _report(left_out)
            raise Refusal(f"the class folder {folders[label]} holds no images: add some, or remove it")
        pairs += [(image, label) for image in images]
    _report(left_out)

    # Omniglot has a folder for each alphabet, and only inside those one for each class.
    no_direct_images = all(os.path.dirname(image) != str(folders[label]) for image, label in pairs)
    if no_direct_images and any(len(subfolders(folders[label])) > 1 for label in wanted):
        say(f"warning: class folders such as {folders[wanted[0]]} hold only folders; if those are the classes, "
            "raise --class-depth")  # fmt: skip
    return from_pairs(pairs, layout)


def _class_folders(parent: Path, depth: int, folders: dict[str, Path] | None = None) -> dict[str, Path]:
    """The folders `depth` levels below `parent`, by names such as "Greek/alpha"; `folders` is the first level."""
    for path in children(parent):
        is_file = re.search(r"\.[a-z]{2,4}$", path.name)
        if not path.exists() and not is_file:
            raise Refusal(f"{path} is a link that leads nowhere, so a class would be missing: mend or remove it")
    folders = subfolders(parent) if folders is None else folders
    if depth == 1:
        return folders
    deeper = {}
    for name, folder in folders.items():
        inside = _class_folders(folder, depth - 1)
        if not inside:
            raise Refusal(f"{folder} holds no class folders: lower --class-depth")
        deeper.update({f"{name}/{inner}": path for inner, path in inside.items()})
    return deeper


def subfolders(folder: Path) -> dict[str, Path]:
    """A folder's folders, by name."""
    found: dict[str, Path] = {}
    for path in children(folder):
        if path.is_dir():
            name = unicodedata.normalize("NFC", path.name)
            if name in found:
                raise Refusal(f"{folder} has two folders called {name}, in different Unicode forms: merge them")
            found[name] = path
    return found


def children(folder: Path) -> list[Path]:
    """What a person sees in a folder, in order."""
    return sorted(path for path in folder.iterdir() if visible(path.name))


def visible(name: str) -> bool:
    """Is this a file or folder of the user's, and not of their operating system's?"""
    return not name.startswith((".", "~$")) and key(name) not in ("__macosx", "thumbs.db", "desktop.ini", "@eadir")


def key(name: str) -> str:
    """A name without what differs between systems: letter case and width, and how accents are stored."""
    return unicodedata.normalize("NFKC", name).casefold().strip().replace("\\", "/")


def expand(paths: Sequence[str | Path] | str | Path) -> list[str]:
    """`paths` with each folder replaced by its images. One with none stays, and fails when it is opened."""
    if isinstance(paths, str | Path):
        paths = [paths]
    files = []
    for path in paths:
        inside = find_images(Path(path)) if os.path.isdir(path) else []
        files += inside or [str(path)]
    return files


def find_images(folder: Path) -> list[str]:
    """The images at any depth of a folder. The user is told of whatever else is there."""
    left_out: dict[str, list[str]] = defaultdict(list)
    images = _walk(folder, left_out, set(), set())
    _report(left_out)
    return images


def _walk(folder: Path, left_out: dict[str, list[str]], classes: set[Path], above: set[Path]) -> list[str]:
    """The images under `folder`. No link is followed up from it, into other `classes`, or to what is `above` those."""
    own = Path(os.path.realpath(folder))
    images: list[str] = []
    folders, seen = [str(folder)], {own}
    for parent in folders:  # which grows as the loop goes
        for entry in sorted(os.scandir(parent), key=lambda entry: entry.name):
            if not visible(entry.name):
                continue
            if entry.is_symlink():
                target = Path(os.path.realpath(entry))
                leads_up = target in own.parents or target in above
                leads_across = not target.is_relative_to(own) and not classes.isdisjoint([target, *target.parents])
                if leads_up or leads_across:
                    left_out["link"].append(entry.path)
                    continue
            if not entry.is_dir():
                kind = _kind(entry.path)
                (images if kind == "image" else left_out[kind]).append(entry.path)
            elif Path(os.path.realpath(entry)) not in seen:
                seen.add(Path(os.path.realpath(entry)))
                folders.append(entry.path)
    return images


def _report(left_out: dict[str, list[str]]) -> None:
    """Say what `_walk` has left out."""
    for kind, what in (
        ("undecodable", "images cannot be decoded and are left out; save them as JPEG"),
        ("link", "links lead to a parent folder or to another class, and are not followed"),
    ):
        paths = left_out[kind]
        if paths:
            say(f"warning: {len(paths)} {what}: {', '.join(paths[:20])}{', ...' if len(paths) > 20 else ''}")
    suffixes = Counter(os.path.splitext(path)[1].lower() or "with no suffix" for path in left_out["other"])
    if suffixes:
        counts = ", ".join(f"{count:,} {suffix}" for suffix, count in suffixes.most_common(10))
        say(f"note: {suffixes.total():,} files are not images of a known kind, and are left out: {counts}")


def _kind(path: str) -> str:
    return KINDS.get(os.path.splitext(path)[1].lower()) or sniff(path)


def sniff(path: str) -> str:
    """What a file with no telling suffix holds: "image", "undecodable" or "other"."""
    if not os.path.isfile(path):
        return "other"
    with open(path, "rb") as file:
        start = file.read(12)
    if re.match(rb"\xff\xd8\xff|\x89PNG|GIF8|RIFF....WEBP|BM....\0\0|II\*\0|MM\0\*", start, re.DOTALL):
        return "image"
    return "undecodable" if re.match(rb"....ftyp(hei|mif|avif)", start, re.DOTALL) else "other"


# ---- 7. Lists --------------------------------------------------------------------------------------

MAX_LINE = 100_000
FILE_COLUMNS = {"filename", "imagename", "file", "image", "path"}
CLASS_COLUMNS = {"label", "class", "classname"}
_SPLIT_COLUMNS = {"split", "set", "subset", "partition"}
_IMAGE_LINE = re.compile(  # a path that may hold spaces, and perhaps a label
    rf"""["']?(.+?(?:{"|".join(map(re.escape, KINDS))}))["']?(?:[\s,;|]+["']?(.*?)["']?[\s,;]*)?""", re.IGNORECASE
)


def _image_rows(path: Path) -> _Pairs:
    """The (file, class) rows of a split's file, as they are written; none if it lists classes instead."""
    suffix = key(path.suffix)
    if suffix == ".json":
        return _read_json(path)[0]
    if suffix == ".txt":
        return _read_path_list(path)
    return read_csv(path)


def read_csv(path: Path) -> _Pairs:
    """A table's (file, class) pairs."""
    return [(file, label) for file, label, _ in _read_table(path)]


def _read_table(path: Path) -> list[tuple[str, str, str]]:
    """Each row's file, class and, if there is such a column, split."""
    lines = read_lines(path)
    start, separator, header = _find_header(path, lines)
    columns = []
    for names in (FILE_COLUMNS, CLASS_COLUMNS, _SPLIT_COLUMNS):
        matches = [i for i, cell in enumerate(header) if cell in names]
        if len(matches) > 1 and names is not _SPLIT_COLUMNS:
            raise Refusal(f"{path}, line {start}: two columns could be the file or the class")
        columns.append(matches[0] if matches else MAX_LINE)

    rows, widths, overlong = [], set(), []
    for number, line in enumerate(lines[start:], start + 1):  # one by one, so a stray quote cannot swallow rows
        if len(line) > MAX_LINE:
            raise Refusal(f"{path}, line {number} is longer than {MAX_LINE:,} characters")
        cells = next(csv.reader([line + "\n"], delimiter=separator, skipinitialspace=True))
        if cells and cells[-1].endswith("\n") and any(later.count('"') % 2 for later in lines[number : number + 50]):
            raise Refusal(f"{path}, line {number}: a quoted cell runs over several lines; remove its line breaks")
        cells = [cell.strip() for cell in cells]
        file, label, split = (cells[i] if i < len(cells) else "" for i in columns)
        if bool(file) != bool(label):
            raise Refusal(f"{path}, line {number}: expected a file and its class")
        if file:
            rows.append((file, unicodedata.normalize("NFC", label), key(split)))
            widths.add(len(cells))
        if any(cells[len(header) :]):
            overlong.append(number)

    # Extra cells in every row are unnamed columns. In only some, they may be a class name with a comma.
    if overlong and len(widths) > 1:
        raise Refusal(f"{path}, line {overlong[0]} has more cells than the header, and the rows differ in length")
    if overlong:
        say(f"note: each row of {path} has more cells than its header names; the rest are not read")
    return rows


def _find_header(path: Path, lines: list[str]) -> tuple[int, str, list[str]]:
    """The header's line number and cells. Wherever it stands, it gives away the separator."""
    for (number, line), separator in itertools.product(enumerate(lines[:50], 1), ",;\t|"):
        header = [re.sub(r"[\W_]", "", key(cell)) for cell in line.split(separator)]
        if FILE_COLUMNS.intersection(header) and CLASS_COLUMNS.intersection(header):
            return number, separator, header
    raise Refusal(f"{path} has no header that names the columns, such as filename,label")


def _has_header(path: Path) -> bool:
    try:
        return bool(_find_header(path, read_lines(path)))
    except Refusal:
        return False


def _read_path_list(path: Path) -> _Pairs:
    """Lines of `path label`. A line with no label takes its folder's name."""
    rows: _Pairs = []
    for number, line in enumerate(read_lines(path), 1):
        if len(line) > MAX_LINE:
            raise Refusal(f"{path}, line {number} is longer than {MAX_LINE:,} characters")
        match = _IMAGE_LINE.fullmatch(line.strip())
        label = match and (match[2] or _folder_of(match[1]))
        if match and label:
            rows.append((match[1], unicodedata.normalize("NFC", label)))
        elif match or (rows and line.strip(",;\t ")):  # what stands above the first row is a title
            raise Refusal(f"{path}, line {number}: expected an image file and its class")
    return rows


def _read_json(path: Path) -> tuple[_Pairs, list[str]]:
    """A JSON file's (file, class) rows, or else its classes' folders."""
    try:
        content = json.loads("\n".join(read_lines(path)))
    except (json.JSONDecodeError, RecursionError) as error:
        raise Refusal(f"{path} is not valid JSON ({error})") from None
    with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):
        if isinstance(content, list):
            return [], [name.strip() for name in content]
        if "image_names" in content:  # as CloserLookFewShot writes it; its `label_names` are not always in order
            pairs = zip(content["image_names"], content["image_labels"], strict=True)
            rows = _by_folder([(file.strip(), str(label)) for file, label in pairs])
            if "label_names" in content and all(label.isdigit() for _, label in rows):
                rows = [(file, str(content["label_names"][int(label)])) for file, label in rows]
            return rows, []
        folders = content.get("class_roots") or content["class_names"]  # as easy-few-shot-learning writes it
        return [], [folder.strip() for folder in folders]
    raise Refusal(f"{path} has no list of class_names or class_roots, nor image_names with their image_labels")


def _by_folder(rows: _Pairs) -> _Pairs:
    """Name numbered classes after their folders, if each has its own: the numbers may restart in each split."""
    found = {(label, _folder_of(file)) for file, label in rows}
    labels = {label for label, _ in found}
    folders = {folder for _, folder in found}
    if all(label.isdigit() for label in labels) and len(found) == len(labels) == len(folders) and all(folders):
        return [(file, _folder_of(file)) for file, _ in rows]
    return rows


def _folder_of(file: str) -> str:
    parts = unicodedata.normalize("NFC", file).replace("\\", "/").split("/")
    return parts[-2] if len(parts) > 1 and parts[-2] != "." else ""


def from_csv(tables: dict[str, Path], split: str, folder: Path) -> Split:
    """One split from CSVs of the images under `folder`."""
    return _from_rows(tables, {name: read_csv(path) for name, path in tables.items()}, split, folder)[1]


def _from_rows(lists: dict[str, Path], rows: dict[str, _Pairs], name: str, folder: Path) -> tuple[_Classes, Split]:
    """Every split's classes, and the split `name`, with each row's file found under `folder`."""
    suffix = key(next(iter(lists.values())).suffix)
    if suffix == ".txt":
        rows = {split: _by_folder(pairs) for split, pairs in rows.items()}
    classes = {split: list(dict.fromkeys(label for _, label in pairs)) for split, pairs in rows.items()}
    check_disjoint(classes, name, folder)

    # "Cat" joins "cat": the commonest spelling names the class.
    counts = Counter(label for pairs in rows.values() for _, label in pairs)
    spelling = {key(label): label for label in sorted(counts, key=lambda label: (counts[label], label))}

    # All splits' rows are looked up, to be sure that no image is in two.
    index = _Index(folder)
    owner: dict[str, tuple[str, str]] = {}
    pairs = []
    for split, its_rows in rows.items():
        for file, label in its_rows:
            label = spelling[key(label)]
            matches = index.find(file, label)
            if len(matches) == 1:
                other_split, other_label = owner.setdefault(matches[0], (split, label))
                if (other_split, other_label) != (split, label):
                    what = "classes" if other_split == split else "splits"
                    raise Refusal(f"{lists[split]} puts {file} in two {what}: as {label} and as {other_label}")
            if name in (split, "all"):
                if len(matches) != 1:
                    raise Refusal(
                        f"{lists[split]} lists {file}, but {len(matches)} images under {folder} have that name"
                    )
                pairs.append((matches[0], label))
    return classes, from_pairs(pairs, {".txt": "lists of images", ".json": "JSON"}.get(suffix, "CSV"))


class _Index:
    """Finds the images that a list names. Its paths may be another machine's, so only their ends count."""

    def __init__(self, folder: Path) -> None:
        self.by_end: dict[str, list[str]] = defaultdict(list)
        self.by_path: dict[str, list[str]] = defaultdict(list)  # from `folder`
        for image in find_images(folder):
            parts = key(image).split("/")
            ends = {"/".join(parts[-depth:]) for depth in (1, 2, 3)}
            for end in ends | {os.path.splitext(end)[0] for end in ends}:  # the suffix may be left out
                self.by_end[end].append(image)
            self.by_path[key(os.path.relpath(image, folder))].append(image)

    def find(self, file: str, label: str) -> list[str]:
        parts = key(file).split("/")
        matches = self.by_end.get(key(f"{label}/{file}")) or self.by_end.get("/".join(parts[-3:]), [])
        if len(matches) == 1:
            return matches
        for start in range(len(parts)):  # the longest end that is a whole path here
            whole = self.by_path.get("/".join(parts[start:]))
            if whole:
                return whole
        return matches


def read_class_lists(lists: dict[str, Path], folders: dict[str, Path]) -> _Classes:
    """Each split's classes, from text or JSON files that name their folders."""
    by_key = {key(name): name for name in folders}

    def find(cell: str) -> str | None:
        return cell if cell in folders else by_key.get(key(cell))

    classes: _Classes = {name: [] for name in lists}
    unknown = []  # with whether it stands above every class, as a title would
    for name, path in lists.items():
        for line in _class_lines(path, depth=1 + max((folder.count("/") for folder in folders), default=0)):
            whole = unicodedata.normalize("NFKC", line).strip(',;\t" ')
            cells = [whole] if find(whole) else [cell.strip('" ') for cell in re.split("[,;\t]", whole)]
            for cell in filter(None, cells):
                found = find(cell)
                if found:
                    classes[name].append(found)
                else:
                    may_be_title = not classes[name] and key(path.suffix) != ".json"
                    unknown.append((may_be_title, f"{path} lists {cell!r}, but no class folder has that name"))

    # A title cannot be a misspelt class if every folder is accounted for.
    complete = set(folders) == {label for labels in classes.values() for label in labels}
    for may_be_title, message in sorted(unknown):
        if not (may_be_title and complete):
            raise Refusal(message)
    return classes


def _class_lines(path: Path, depth: int = 1) -> list[str]:
    if key(path.suffix) != ".json":
        return read_lines(path)
    # These paths start from wherever their author ran, so only their ends count.
    return ["/".join(re.split(r"[\\/]+", folder.rstrip("\\/"))[-depth:]) for folder in _read_json(path)[1]]


def read_lines(path: Path) -> list[str]:
    """A text file's lines, with or without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise Refusal(f"{path} is not UTF-8 text: save it as UTF-8") from None


# ---- 8. CIFAR-100 ----------------------------------------------------------------------------------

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
NAMED = ("demo", *CIFAR_CLASSES)  # the sources that are no path


def read_cifar(path: Path, benchmark: str, name: str) -> Split:
    """One split of CIFAR-FS or FC100, from CIFAR-100's archive (read as a stream) or its folder."""
    wanted = ("train", "test", "meta")
    parts = {}
    try:
        if path.is_dir():
            for part in wanted:
                parts[part] = unpickle(io.BytesIO((path / part).read_bytes()), path / part)
        else:
            with tarfile.open(path, "r|*") as archive:
                for member in archive:
                    file = archive.extractfile(member) if Path(member.name).name in wanted else None
                    if file:
                        parts[Path(member.name).name] = unpickle(file, path)
        # Both benchmarks pool CIFAR's own training and test images, and split by class.
        labels = np.concatenate([parts["train"]["fine_labels"], parts["test"]["fine_labels"]])
        images = np.concatenate([parts["train"]["data"], parts["test"]["data"]]).reshape(-1, 3, 32, 32)
        names = np.array(parts["meta"]["fine_label_names"], dtype=str)[labels]
    except (tarfile.TarError, EOFError, KeyError, TypeError, ValueError):
        raise Refusal(
            f"{path} is cut off, or is not CIFAR-100's archive: fetch {CIFAR_URL} and put it in its place"
        ) from None
    val = np.isin(names, CIFAR_CLASSES[benchmark]["val"].split())
    test = np.isin(names, CIFAR_CLASSES[benchmark]["test"].split())
    chosen = {"train": ~(val | test), "val": val, "test": test, "all": np.ones_like(val)}[name]
    return from_arrays(images[chosen].transpose(0, 2, 3, 1), names[chosen], f"{benchmark} from CIFAR-100")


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


def download(url: str, md5: str, target: Path, timeout: float = 30) -> None:
    """Fetch `url`. The file appears at `target` whole and checked, or not at all."""
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{os.getpid()}")
    digest = hashlib.md5(usedforsecurity=False)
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
        raise Refusal(f"could not download {url} ({error}): fetch it by hand and put it at {target}") from None
    finally:
        partial.unlink(missing_ok=True)


class ArrayUnpickler(pickle.Unpickler):
    """A pickle may name any function to call. This one finds only those that rebuild NumPy arrays."""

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
        return ArrayUnpickler(file, encoding="latin1").load()
    except Exception as error:  # a damaged pickle can raise anything
        raise Refusal(f"{name} is cut off, or is no pickle of arrays ({error}): fetch it again") from None


def needs_converting(source: Path) -> ValueError:
    """The refusal of a pickled benchmark, with the command that makes it readable."""
    tools = f"{__package__}.tools" if __package__ else "tools"
    return Refusal(f'{source} is pickled data; convert it once: python -m {tools}.convert "{source}" OUT')


# ---- 9. The demo set -------------------------------------------------------------------------------


def draw_demo(name: str, size: int = 32, per_class: int = 60) -> Split:
    """A class is a shape, a colour and a pattern. Place, size, tint and the background are noise.

    The splits hold different combinations, so what is learnt of the three carries over to new classes.
    """
    colours = {"red": (1, 0, 0), "yellow": (1, 1, 0), "green": (0, 1, 0), "cyan": (0, 1, 1), "blue": (0, 0, 1)}
    kinds = list(itertools.product(colours, ("plain", "barred", "striped", "checked"), ("disc", "cross", "ring")))
    order = np.random.default_rng(0).permutation(len(kinds))
    chosen = {"train": order[:40], "val": order[40:50], "test": order[50:], "all": order}[name]
    row, column = np.mgrid[:size, :size] / size - 0.5

    images, names = [], []
    for kind in chosen:  # all images of a class at once
        colour, pattern, shape = kinds[kind]
        rng = np.random.default_rng(kind)

        # Coordinates in which the shape is centred, and has radius 1.
        dy, dx, scale, phase = rng.uniform(-1, 1, (4, per_class, 1, 1))
        y = (row - 0.12 * dy) / (0.3 + 0.05 * scale)
        x = (column - 0.12 * dx) / (0.3 + 0.05 * scale)
        radius = np.hypot(x, y)
        inside = {
            "disc": radius < 1,
            "ring": (radius < 1.15) & (radius > 0.6),
            "cross": (np.minimum(abs(x), abs(y)) < 0.4) & (radius < 1.3),
        }[shape]
        bars = np.sin(9 * y + 3 * phase) > 0
        stripes = np.sin(9 * x + 3 * phase) > 0
        lit = {"plain": inside, "barred": bars, "striped": stripes, "checked": bars ^ stripes}[pattern]

        base, down, across = rng.uniform(-1, 1, (3, per_class, 1, 1, 3))
        background = 0.5 + 0.3 * base + 0.4 * (down * row[..., None] + across * column[..., None])
        tint = np.array(colours[colour]) + rng.normal(0, 0.25, (per_class, 1, 1, 3))
        image = np.where(inside[..., None], lit[..., None] * tint, background)
        image += rng.normal(0, 0.15, image.shape)
        images.append((255 * image.clip(0, 1)).astype(np.uint8))
        names += [f"{colour}-{pattern}-{shape}"] * per_class
    return from_arrays(np.concatenate(images), names, "drawn by code")


# ---- Progress, for long reads ----------------------------------------------------------------------

T = TypeVar("T")


def say(message: str) -> None:
    """Tell the user something on stderr, which leaves stdout to results."""
    print(message, file=sys.stderr, flush=True)


def progress(items: Iterable[T], total: int, what: str) -> Iterator[T]:
    """Yield `items`, and say every few seconds how far `what` has come."""
    start = spoke = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        now = time.monotonic()
        if now - spoke > 5 or (done == total and spoke > start):
            spoke = now
            left = (now - start) * max(total - done, 0) / done
            say(f"{what}: {min(done / max(total, 1), 1):.0%}, {left:.0f} s left")


def usable_cores() -> int:
    """The cores that this process may run on, which on a cluster are fewer than the machine has."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(usable_cores(), 8))
