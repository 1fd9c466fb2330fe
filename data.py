"""From files to batches: episodes, views, and readers for the few-shot benchmarks and for photos.

Few-shot data is split by class, so a model is tested on classes that it never saw. A test is many
small tasks, or "episodes". A 5-way 1-shot task draws five classes and one labelled image of each,
the support, and asks for the classes of further images, the queries.

    files ─ layouts ─> rows of (file, class, split) ─> Split ─ Batches ─> crops ─ finish ─> a model's input
                                                               in a worker        on the device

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
to learn a method: 4. images; 5. from a folder to splits; 6. the layouts; 7. CIFAR-100; 8. the demo set.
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
import shutil
import sys
import tarfile
import time
import unicodedata
import urllib.request
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor


class Refusal(ValueError):
    """Input that cannot be used. Its message is one line, and is meant for the user."""


# ---- 1. Episodes and batches -----------------------------------------------------------------------


def sample_tasks(labels: np.ndarray, way: int, count: int, tasks: int, seed: int | Sequence[int]) -> np.ndarray:
    """Image indices (tasks, way, count): `way` different classes, and `count` different images of each.

    The first images of a class are its support. Asking for more tasks leaves the earlier ones as they are.
    """
    _, sizes = np.unique(labels, return_counts=True)
    if labels.ndim != 1 or len(sizes) < way or sizes.min() < count:
        raise Refusal(f"tasks need one label an image, and {way} classes of {count} images or more")
    # All random numbers at once: for each class of a task, a pair to pick it and a pair for each image.
    draws = np.random.default_rng(seed).random((tasks, way, 1 + count, 2))
    classes = _distinct(len(sizes), draws[:, :, 0])  # (tasks, way)
    places = _distinct(sizes[classes], draws[:, :, 1:])  # (tasks, way, count), each within its class

    by_class = labels.argsort(kind="stable")
    starts = sizes.cumsum() - sizes  # of each class in that order
    return by_class[starts[classes][..., None] + places]


def _distinct(sizes: np.ndarray | int, draws: np.ndarray) -> np.ndarray:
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

    def indices(self, step: int) -> np.ndarray:
        """The images of the whole batch. An epoch leaves out the few that do not fill a batch."""
        # The 1, 2 and 3 in the seeds of this class keep its three uses of randomness apart.
        if self.episode:
            return sample_tasks(self.split.labels, *self.episode, self.batch_size, (self.seed, 1, step))
        epoch, place = divmod(step, len(self.split) // self.batch_size)
        shuffled = np.random.default_rng((self.seed, 2, epoch)).permutation(len(self.split))
        return shuffled[place * self.batch_size : (place + 1) * self.batch_size]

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
    resized = F.interpolate(planes, (height, width), mode="bicubic", antialias=True)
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
    if x.ndim != 4 or x.shape[1] != 3 or not x.is_floating_point():
        raise Refusal(f"images must be floats (B, 3, H, W), and these are {x.dtype} {tuple(x.shape)}")
    return torch.stack([(x[:, c] - MEAN[c]) / STD[c] for c in range(3)], dim=1)


def prepare(images: Iterable[Image.Image], size: int, share: float = 1.0) -> Tensor:
    """Pillow images of any mode to a model's input, (B, 3, size, size), as evaluation prepares them."""
    crops = np.stack([centre_crop(np.array(to_rgb(image)), size, share) for image in images])
    return normalise(to_float(torch.from_numpy(crops)))


# ---- 3. Splits -------------------------------------------------------------------------------------

SPLITS = ("train", "val", "test")
CACHE_BYTES = 4 << 30  # a split whose pixels fit in this is decoded only once


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """Labelled images, in files or in memory. Image i belongs to `classes[labels[i]]`."""

    classes: list[str]
    labels: np.ndarray  # (N,) int64
    paths: np.ndarray  # (N,) files, names within an archive, or Pillow images
    # In memory, all pixels lie in one tensor, which a loader's workers share where they would copy a list.
    pixels: Tensor | None = None
    spans: Any = None  # (N, 3): each image's offset there, its height and its width
    side: int = 0  # large photos are read with this shorter side; 0: whole
    notes: Sequence[str] = ()  # what a result on this split has to say about how it was read
    # `decoded` reads every image, and so learns what the split holds, wherever it lies.
    digests: Any = None  # (N,) int64, equal for copies
    survey: Any = None  # a `fingerprint` of it all; the `smallest` and `largest` side

    def __len__(self) -> int:
        return len(self.labels)

    def array(self, index: int) -> np.ndarray:
        """Image `index` as (H, W, 3) uint8."""
        if self.pixels is None:
            source = self.paths[index]
            return np.array(to_rgb(source) if isinstance(source, Image.Image) else open_image(str(source), self.side))
        offset, height, width = self.spans[index].tolist()
        return self.pixels.numpy()[offset : offset + height * width * 3].reshape(height, width, 3)

    def image(self, index: int) -> Image.Image:
        """Image `index` as an RGB Pillow image."""
        return Image.fromarray(self.array(index))

    def subset(self, chosen: np.ndarray) -> Split:
        """The images that a mask or a list of indices picks, with no pixels copied."""
        spans = None if self.pixels is None else self.spans[chosen]
        digests = None if self.digests is None else self.digests[chosen]
        return replace(self, labels=self.labels[chosen], paths=self.paths[chosen], spans=spans, digests=digests)

    def places(self) -> np.ndarray:
        """Each image's place in a fixed shuffle of its class, (N,): `places() < 50` samples 50 a class."""
        order = np.lexsort((np.random.default_rng(0).random(len(self)), self.labels))
        sizes = np.bincount(self.labels)
        starts = sizes.cumsum() - sizes
        return order.argsort() - starts[self.labels]

    def decoded(self, side: int = 0, cache_bytes: float = CACHE_BYTES) -> Split:
        """Decode every file now, so that a bad one stops a run before it starts; keep them if they fit.

        Large photos shrink to a shorter side of `side`, if that is given.
        """

        def read(index: int) -> tuple[np.ndarray, bytes, int]:
            """An image's pixels, the checksum of how it is stored, and its shorter side before any shrinking."""
            if self.pixels is not None:
                array = self.array(index)
                return array, hashlib.sha256(array.data).digest(), min(array.shape[:2])
            image = open_image(str(self.paths[index]), side)
            checksum = hashlib.sha256(Path(self.paths[index]).read_bytes()).digest()
            return np.asarray(image), checksum, image.info["shorter_side"]

        whole = hashlib.sha256(json.dumps([self.classes, self.labels.tolist()]).encode())
        kept, digests = bytearray(), bytearray()
        spans, sides = [], []
        size = 0
        with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
            # A thousand at a time, so that decoded images never pile up.
            chunks = (pool.map(read, range(len(self))[i : i + 1000]) for i in range(0, len(self), 1000))
            for array, checksum, shorter in progress(
                itertools.chain.from_iterable(chunks), len(self), "reading images"
            ):
                whole.update(checksum)
                sides.append(shorter)
                # A picture is known by its pixels, whatever its format. A large one may have shrunk, so by its file.
                digests += (checksum if shorter > _SMALL_SIDE else hashlib.sha256(array.data).digest())[:8]
                spans.append((size, *array.shape[:2]))
                size += array.size
                if self.pixels is None and size <= cache_bytes:
                    kept += array.data

        survey = dict(fingerprint=whole.hexdigest()[:16], smallest=min(sides), largest=max(sides))
        known = replace(self, digests=np.frombuffer(digests, "<i8"), survey=survey)
        if self.pixels is not None:
            return known
        pixels = torch.frombuffer(kept, dtype=torch.uint8) if size <= cache_bytes else None
        return replace(known, pixels=pixels, spans=np.array(spans), side=side)


def from_arrays(images: np.ndarray, names: Sequence[str]) -> Split:
    """A split from images (N, H, W, 3) uint8 and each one's class name."""
    classes, labels = np.unique(names, return_inverse=True)
    spans = np.array([(index * image.size, *image.shape[:2]) for index, image in enumerate(images)])
    paths = np.array([f"{name}/{index}" for index, name in enumerate(names)])
    return Split(classes.tolist(), labels, paths, torch.from_numpy(images.reshape(-1)), spans)


class Row(NamedTuple):
    """What a layout says of one image. `split` is empty if it does not say."""

    file: str
    label: str
    split: str = ""


def from_rows(rows: Iterable[Row]) -> Split:
    """A split of files. Classes and files are sorted, so the order on disk or in a list changes nothing."""
    ordered = sorted((key(label), label, key(file), file) for file, label, _ in rows)
    classes = Counter(label for _, label, *_ in ordered)
    labels = np.repeat(np.arange(len(classes)), list(classes.values()))
    return Split(list(classes), labels, np.array([file for *_, file in ordered]))


# ---- 4. Images -------------------------------------------------------------------------------------

MAX_PIXELS = 80_000_000  # larger images are refused from their headers
_SMALL_SIDE = 512  # images up to this shorter side always keep their exact pixels
# Pillow knows more formats, but opens some of them (EPS) by running another program on the file.
FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")


def open_image(file: str | Path | IO[bytes], side: int = 0) -> Image.Image:
    """The picture that a viewer would show, in RGB: upright, in 8 bits, and on white.

    If `side` is given, a large photo shrinks to that shorter side. A JPEG is then never decoded whole.
    """
    try:
        with Image.open(file, formats=FORMATS) as opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            shorter = min(opened.size)
            shrinks = side > 0 and shorter > _SMALL_SIDE and shorter >= 2 * side
            if shrinks:
                opened.draft(None, (side, side))
            image = to_rgb(opened)
    except (Refusal, MemoryError):
        raise
    except Image.DecompressionBombError:
        raise Refusal(f"{file} has more than {MAX_PIXELS:,} pixels: scale it down") from None
    except UnidentifiedImageError:
        raise Refusal(f"{file} is not an image that can be decoded ({', '.join(FORMATS)})") from None
    except Exception as error:  # a damaged file can raise anything
        raise Refusal(f"{file} cannot be read ({error}): replace or remove it") from None
    if shrinks:
        image = Image.fromarray(_to_shorter_side(np.array(image), side))
    image.info["shorter_side"] = shorter
    return image


def to_rgb(image: Image.Image) -> Image.Image:
    """A Pillow image of any mode as a new RGB one. If that would wipe out the picture, it is refused."""
    name = getattr(image, "filename", "")
    is_deep = re.search(";16[BLN]", str(getattr(image, "tile", "")))  # which Pillow forgets once it has decoded
    bits = getattr(image, "tag_v2", {}).get(258)  # a TIFF's bits per sample

    # Given a file's name, Pillow maps an uncompressed TIFF into memory, and scrambles it if it is rotated.
    vars(image)["filename"] = ""
    image.load()
    vars(image)["filename"] = name
    name = name or "an image"
    with contextlib.suppress(Exception):  # a viewer shows the picture whatever is wrong with its metadata
        image = ImageOps.exif_transpose(image) or image

    if image.mode[0] in "IF":  # deep grey, which `convert` would clip to white
        image = _to_8_bits(np.asarray(image), name, 1 if image.mode == "F" else 4095 if bits == (12,) else 65535)
    elif is_deep and np.asarray(image.convert("RGB")).max() < 16:  # Pillow has kept only the upper 8 bits
        raise Refusal(f"{name} uses too few of its 16 bits, and would be black: save it in 8 bits")
    image = _on_white(image.convert("RGBA"), name) if image.has_transparency_data else image.convert("RGB")
    image.info = {}  # or a second call would turn it again
    return image


def _to_8_bits(values: np.ndarray, name: str, white: int) -> Image.Image:
    """Scale by the type's range. Scaling by an image's own range would make a dim one bright."""
    exact = values * (255 / white)
    levels = exact.round()
    # The picture is how its pixels differ. Rounding may take a twentieth of that, and no more.
    contrast = exact - np.median(exact)
    lost = np.abs(levels - np.median(levels) - contrast).mean() > np.abs(contrast).mean() / 20
    if lost or 0 < exact.max() < 16 or not 0 <= levels.min() <= levels.max() <= 255:
        raise Refusal(
            f"{name} has values from {values.min():g} to {values.max():g}, where 0 is black and {white} is white, "
            "so most of the picture would be lost: scale it as it should look, and save it in 8 bits"
        )
    return Image.fromarray(levels.astype(np.uint8))


def _on_white(image: Image.Image, name: str) -> Image.Image:
    """Lay an RGBA image on white, unless that hides what it shows: all of it, or a tenth of its outline."""
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    alpha = np.asarray(image)[..., 3]
    shape = alpha >= alpha.max() / 2
    outline = shape & ~(np.roll(shape, 1, (0, 1)) & np.roll(shape, -1, (0, 1)))
    is_white = np.asarray(flat).min(axis=2) > 244
    # Rounded corners are no shape, and a thin white fringe is no loss.
    in_part = shape.mean() < 0.9 and is_white[shape].mean() > 0.05 and is_white[outline].mean() > 0.1
    if in_part or (is_white.all() and alpha.min() < 255):
        raise Refusal(f"{name} is white on transparency, which is laid on white: save it with a background")
    return flat


# ---- 5. From a folder to splits --------------------------------------------------------------------
# Whatever can say where images belong is a source: the folders, and each list or table (section 6). A
# source gives rows, and one rule joins them. All sources must agree, and every image that none of
# them names is counted. Where they give no split, we draw one.

DATA_DIR = "~/.cache/hct_dcap"  # where named data sets are kept
ALIASES = {
    **dict.fromkeys(("train", "training", "base"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing", "novel"), "test"),
}
PICKLED = (".pkl", ".pickle", ".npz")
_IMAGES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
_UNDECODABLE = (".heic", ".heif", ".avif", ".jxl", ".jp2", ".svg", ".psd", ".dng", ".cr2", ".cr3", ".nef", ".arw")
_TABLES = (".csv", ".tsv")
_LISTS = (*_TABLES, ".txt", ".json")

_Classes = dict[str, Any]  # each split's classes


def load_split(
    source: str | Path,
    name: str,
    data_dir: str | Path = DATA_DIR,
    recorded: _Classes | None = None,
    class_depth: int = 1,
) -> Split:
    """The "train", "val" or "test" classes, or "all", of "demo", "cifar-fs", "fc100", or a path.

    Class folders lie `class_depth` folders deep. If they come with no split they get a seeded one,
    or the one that a run has `recorded` for these classes.
    """
    return load_splits(source, [name], data_dir, recorded, class_depth)[0][name]


def load_splits(
    source: str | Path, names: Sequence[str], data_dir: str | Path, recorded: _Classes | None, class_depth: int
) -> tuple[dict[str, Split], _Classes]:
    """As `load_split`, for several `names` at once; and the classes of every split."""
    if not {*names} <= {*SPLITS, "all"}:
        raise Refusal(f"the split is train, val, test or all, not {' '.join(names)}")
    path = locate(source, data_dir)
    if source == "demo":
        splits = {name: draw_demo(name) for name in {*names, *SPLITS}}
    elif not path.exists():
        raise Refusal(f"{source} is not demo, cifar-fs or fc100, and there is no such file or folder: check --data")
    elif (path / "meta").is_file() or key(path.suffix) in (".tar", ".tgz", ".gz"):
        splits = read_cifar(path, "fc100" if source == "fc100" else "cifar-fs", {*names, *SPLITS})
    elif path.is_file():
        raise Refusal(f"{path} is a file: give the folder that holds the data, unpacked")
    else:
        return _read_folder(path, names, recorded or {}, class_depth)
    return {name: splits[name] for name in names}, {name: splits[name].classes for name in SPLITS}


def _read_folder(root: Path, names: Sequence[str], recorded: _Classes, depth: int) -> tuple[dict[str, Split], _Classes]:
    found = _Found(root)
    top = _top_folder(found)

    # Lists lie on the way to the top folder, or in a folder called split or splits.
    beside = [path for path in found.others if top.is_relative_to(path.parent) or _holds_lists(path.relative_to(root))]
    lists = [path for path in beside if key(path.suffix) in _LISTS and (_split_of(path.stem) or _header_of(path))]
    unread = [path for path in beside if path not in lists]
    in_folders = _folder_rows(found, top, depth, _split_folders(found, top), strict=not lists)
    sources = _list_rows(lists, found, in_folders, names)

    # Beside lists, folders may be mere storage. They have a say if they are splits, or have the lists' class names.
    listed = {row.file for rows in sources.values() for row in rows}
    labels = {row.label for rows in sources.values() for row in rows}
    in_folders = [row for row in in_folders if row.split or not lists or (row.file in listed and row.label in labels)]
    label_of, classes = _agree({"the folders": in_folders, **sources}, found)
    if not label_of:
        for path in unread:
            if key(path.suffix) in PICKLED:
                raise Refusal(f'{path} is pickled data; convert it once: python -m tools.convert "{path.parent}" OUT')
        raise Refusal(f"{root} holds no class folders, or table with a header such as filename,label")

    usable = set().union(*classes.values()) or set(label_of.values())
    is_drawn = not classes
    classes = classes or _draw(usable, recorded, [] if "all" in names else unread)
    classes = {name: sorted(sorted(classes.get(name, [])), key=key) for name in SPLITS}  # as `from_rows` sorts them
    notes = found.account([file for file, label in label_of.items() if label in usable], lists)

    splits = {}
    for name in names:
        wanted = usable if name == "all" else set(classes[name])
        if not wanted:
            raise Refusal(
                f"{root} has no {name} classes, of {len(usable)} in all (evaluate.py --split all takes those)"
            )
        if wanted - usable:
            raise Refusal(f"{root} no longer has the run's {name} class {min(wanted - usable)}")
        split = from_rows(Row(file, label) for file, label in label_of.items() if label in wanted)
        drawn = f"{len(wanted)} of {len(usable)} classes, by our own draw: this is no published split"
        splits[name] = replace(split, notes=[drawn, *notes] if is_drawn and name != "all" else notes)
    return splits, classes


def _agree(sources: dict[str, list[Row]], found: _Found) -> tuple[dict[str, str], _Classes]:
    """Each image's class and each split's classes, if no two rows contradict each other."""
    label_of: dict[str, str] = {}
    classes = defaultdict(set)
    first_label: dict[str, tuple[str, str]] = {}  # by image, with its source; a link to a folder makes no new images
    first_split: dict[str, tuple[str, str]] = {}  # by class
    for source, rows in sources.items():
        for file, label, split in rows:
            other, theirs = first_label.setdefault(found.images[file], (label, source))
            if key(other) != key(label):
                raise Refusal(f"{file} is in two classes: {other} by {theirs}, and {label} by {source}")
            label = label_of.setdefault(file, label)
            if split:
                other, theirs = first_split.setdefault(key(label), (split, source))
                if other != split:
                    raise Refusal(f"the class {label} is in both {other}, by {theirs}, and {split}, by {source}")
                classes[split].add(label)
    return label_of, classes


def _draw(available: set[str], recorded: _Classes, unread: list[Path]) -> _Classes:
    """Splits for classes that come with none: a run's, if these are mostly its classes, or else a seeded draw."""
    known = {label for labels in recorded.values() for label in labels}
    if len(known & available) > len(known) / 2:
        return recorded
    for path in unread:
        may_be_a_list = key(path.suffix) in (*_LISTS, *PICKLED, ".xls", ".xlsx", ".ods", ".yaml", ".yml", ".mat")
        if may_be_a_list and {*ALIASES, "split", "splits"} & set(re.split(r"[\W_\d]", key(path.stem))):
            raise Refusal(
                f"{path} may hold a split, but is no list such as train.txt or val.csv: make it one, or move it"
            )

    # The benchmarks' shares are 64 : 16 : 20. Sorting by a hash is a shuffle that is the same on every machine.
    order = sorted(available, key=lambda name: hashlib.sha256(name.encode(errors="surrogateescape")).digest())
    least = min(5, len(order) // 3)  # enough for 5-way tasks, if possible
    val = max(round(0.16 * len(order)), least)
    test = max(round(0.2 * len(order)), least)
    return {"train": order[val + test :], "val": order[:val], "test": order[val : val + test]}


def read_examples(folder: Path, class_depth: int = 1) -> dict[str, list[str]]:
    """Each class's files, from a folder for each class, or else loose images, each named after its class."""
    found = _Found(folder)
    inner = found.image_folders(folder)
    splits = [path for path in inner if _split_of(path.name)]
    if len(splits) > 1 and (splits == inner or all(map(found.image_folders, splits))):
        raise Refusal(f"{folder} holds splits, not classes: give one of them, such as {splits[-1]}")
    rows = _folder_rows(found, folder, class_depth, [], strict=True)
    rows = rows or [Row(file, _label(Path(file).stem)) for file in found.images]
    found.account([row.file for row in rows], [])
    split = from_rows(rows)
    return {label: split.paths[split.labels == i].tolist() for i, label in enumerate(split.classes)}


def expand(path: str | Path) -> list[str]:
    """The images at any depth of a folder. Anything else stays as it is, and fails when it is opened."""
    if not os.path.isdir(path):
        return [str(path)]
    found = _Found(Path(path))
    found.account(list(found.images), [])
    return list(found.images) or [str(path)]


class _Found:
    """All that a person sees under a folder, from one walk."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.images: dict[str, str] = {}  # each one's path, and where it really is if a link leads to its folder
        self.others: list[Path] = []
        self.folders: dict[Path, list[str]] = {}  # with the images at any depth of each
        self.notes: list[str] = []
        self._walk(root, [root.resolve()])

    def _walk(self, folder: Path, way: list[Path]) -> list[str]:
        """`way` has the real place of every folder from the root to this one."""
        images = self.folders[folder] = []
        for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
            name = entry.name.lower()
            if name.startswith((".", "~$")) or name in ("__macosx", "thumbs.db", "desktop.ini", "@eadir"):
                continue
            # A link that leads up would never end, so it counts among the other files.
            if entry.is_dir() and not any(place.is_relative_to(Path(entry).resolve()) for place in way):
                images += self._walk(Path(entry), [*way, Path(entry).resolve()])
            elif not entry.is_dir() and (name.endswith(_IMAGES) or _opens(entry)):
                images.append(entry.path)
                self.images[entry.path] = f"{way[-1]}/{entry.name}"
            elif "." not in name and not os.path.exists(entry):
                raise Refusal(
                    f"{entry.path} is a link that leads nowhere, so a class may be missing: mend or remove it"
                )
            else:
                self.others.append(Path(entry))
        return images

    def image_folders(self, parent: Path) -> list[Path]:
        """The folders in `parent` that hold images, at any depth."""
        return [path for path, images in self.folders.items() if images and path.parent == parent != path]

    def account(self, used: list[str], lists: list[Path]) -> list[str]:
        """Say what is neither `used` nor one of the `lists`. Returns the notes that belong in a result."""
        unused = sorted(self.images.keys() - used)
        if unused:
            self.notes.append(f"{len(unused):,} images are in no class or split, and are left out, such as {unused[0]}")
        undecodable = [str(path) for path in self.others if key(path.suffix) in _UNDECODABLE]
        if undecodable:
            names = ", ".join(undecodable[:5])
            self.notes.append(
                f"{len(undecodable):,} images cannot be decoded, and are left out (save as JPEG): {names}"
            )
        for note in self.notes:
            say(f"note: {note}")
        suffixes = Counter(key(path.suffix) or path.name for path in self.others if path not in lists)
        if suffixes:
            counts = ", ".join(f"{count:,} {suffix}" for suffix, count in suffixes.most_common(10))
            say(f"note: {suffixes.total():,} other files under {self.root} are not read: {counts}")
        return self.notes


def _opens(entry: os.DirEntry[str]) -> bool:
    """Is a file with no telling suffix an image?"""
    with contextlib.suppress(Exception):  # a file that only looks like one can raise anything
        if entry.is_file():  # a pipe would never answer
            Image.open(entry.path, formats=FORMATS).close()
            return True
    return False


def key(name: str) -> str:
    """A name without what differs between systems: letter case and width, and how accents are stored."""
    return unicodedata.normalize("NFKC", name).casefold().strip().replace("\\", "/")


def _label(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores an accent apart from its letter


def _split_of(name: str) -> str:
    """The split that a name such as `Val`, `meta-train` or `novel` means, if any."""
    return ALIASES.get(re.sub(r"^meta[-_ ]?", "", key(name)), "")


# ---- 6. The layouts --------------------------------------------------------------------------------
# docs/data.md shows each. To add one, write a function that gives its rows, and call it in `_list_rows`.

MAX_LINE = 100_000
_COLUMNS = (  # what a table's header may call the file, the class and the split
    {"filename", "imagename", "file", "image", "path"},
    {"label", "class", "classname"},
    {"split", "set", "subset", "partition"},
)
_NO_LABEL = ("", "NA", "N/A", "#N/A", "NaN", "nan", "None", "null", "NULL", "-1")  # as programs write a missing one
_IMAGE_LINE = re.compile(  # a path that may hold spaces, and perhaps a label
    rf"""["']?(.+?(?:{"|".join(map(re.escape, _IMAGES))}))["']?(?:[\s,;|]+["']?(.*?)["']?[\s,;]*)?""", re.IGNORECASE
)


def _top_folder(found: _Found) -> Path:
    """Where the classes or splits begin. An archive often unpacks into one folder, or keeps them in images/."""
    top = found.root
    has_lists = any(_split_of(path.stem) and key(path.suffix) in _LISTS for path in found.others)
    while True:
        inner = found.image_folders(top)
        if has_lists and not _split_folders(found, top):
            inner = [
                path for path in inner if key(path.name) in ("images", "data") and found.image_folders(path)
            ] or inner
        if len(inner) != 1 or _split_of(inner[0].name):
            return top
        top = inner[0]


def _holds_lists(path: Path) -> bool:
    return any(key(part) in ("split", "splits") for part in path.parts)


def _split_folders(found: _Found, top: Path) -> list[Path]:
    """Those of `top`'s folders that are splits. CIFAR has a class called "train" too, but that holds no folders."""
    inner = found.image_folders(top)
    splits = [path for path in inner if _split_of(path.name) and found.image_folders(path)]
    for one, other in itertools.combinations(splits, 2):
        if _split_of(one.name) == _split_of(other.name):
            raise Refusal(f"both {one} and {other} could be the {_split_of(one.name)} split: keep one")
    others = [path for path in inner if not _split_of(path.name)]
    if splits and len(others) >= len(splits):
        raise Refusal(f"{splits[0]} could be a split, or a class like {others[0]} beside it: rename or move one")
    return splits


def _folder_rows(found: _Found, top: Path, depth: int, splits: list[Path], strict: bool) -> list[Row]:
    """<class>/*, under `top` or each of its `splits`. If `strict`, nothing else says what the classes are."""
    rows = []
    for holder in splits or [top]:
        split = _split_of(holder.name) if splits else ""
        below = {path: path.relative_to(holder) for path in found.folders if path.is_relative_to(holder)}
        for path, name in below.items():
            if len(name.parts) == depth:  # at depth 2, a class is called "Greek/alpha"
                rows += [Row(file, _label(name.as_posix()), split) for file in found.folders[path]]
            if not (strict or splits) or not 0 < len(name.parts) <= depth or _holds_lists(name):
                continue
            if not found.folders[path]:
                raise Refusal(f"the class folder {path} holds no images that can be decoded: add some, or remove it")
            if len(name.parts) < depth and not found.image_folders(path):
                raise Refusal(f"{path} holds no class folders: lower --class-depth")

    # Omniglot has a folder for each alphabet, and only inside those one for each class.
    are_deeper = all(not key(os.path.dirname(row.file)).endswith(key(row.label)) for row in rows)
    if strict and are_deeper and len({os.path.dirname(row.file) for row in rows}) > len({row.label for row in rows}):
        found.notes.append("the class folders hold only folders; if those are the classes, raise --class-depth")
    return rows


def _list_rows(lists: list[Path], found: _Found, in_folders: list[Row], names: Sequence[str]) -> dict[str, list[Row]]:
    """Each list's rows, with the files that they mean. Only the splits `names` need have all of theirs."""
    sources, of_classes = {}, {}
    index = _index(found) if lists else {}
    for path in lists:
        rows, of_classes[path] = {".txt": _read_text, ".json": _read_json}.get(key(path.suffix), _read_table)(path)
        if not rows and not any(of_classes[path]):  # or we would draw a split in its place
            raise Refusal(f"{path} lists nothing: fill it, or remove it")
        sources[str(path)] = resolved = list[Row]()
        for file, label, split in rows:
            # A path may be another machine's, so only its end counts. The last name alone will do
            # only if the list has no more, or if there are no class folders.
            parts = key(file).split("/")
            shortest = 2 if in_folders and len(parts) > 1 else 1
            ends = ["/".join(parts[start:]) for start in range(len(parts) - shortest + 1)]
            ends = [key(f"{label}/{file}"), key(f"{path.stem}/{file}"), *ends]
            matches = next((index[end] for end in ends if end in index), [])
            if len(matches) == 1:
                resolved.append(Row(matches[0], _label(label), split))
            elif not split or split in names or "all" in names:
                raise Refusal(f"{path} lists {file}, but {len(matches)} images under {found.root} have that name")

    # A label that no folder confirms may be a gap in the list, or another's misspelling.
    spelling: dict[str, str] = {}
    folders = {row.label for row in in_folders}
    for source, file, label in ((source, *row[:2]) for source, rows in sources.items() for row in rows):
        other = spelling.setdefault(key(label).rstrip("."), label)
        if label in _NO_LABEL and label not in folders:
            raise Refusal(f"{source} has no label for {file} ({label!r}): give it one, or remove the row")
        if other != label and not {other, label} <= folders:
            raise Refusal(
                f"{source} has the labels {other} and {label}, which differ only in letter case or a full stop"
            )

    for path, classes in _listed_classes(of_classes, folders).items():
        sources[str(path)] += [row._replace(split=_split_of(path.stem)) for row in in_folders if row.label in classes]
    return sources


def _index(found: _Found) -> dict[str, list[str]]:
    """The images by every end of their paths, with the suffix and without."""
    index = defaultdict(list)
    for file in found.images:
        parts = key(file).split("/")[max(len(found.root.parts) - 1, 0) :]
        for start in range(len(parts)):
            end = "/".join(parts[start:])
            for name in {end, os.path.splitext(end)[0]}:
                index[name].append(file)
    return index


def _listed_classes(lists: dict[Path, list[str]], folders: set[str]) -> dict[Path, set[str]]:
    """The class `folders` that each list's lines name, one a line or several."""
    by_name = {key(name): name for name in folders} | {name: name for name in folders}
    depth = 1 + max((name.count("/") for name in folders), default=0)

    def find(cell: str) -> str | None:
        cell = cell.strip(',;\t" ').replace("\\", "/").rstrip("/")
        end = "/".join(cell.split("/")[-depth:])  # a path may start anywhere
        return by_name.get(_label(end)) or by_name.get(key(end))

    classes: dict[Path, set[str]] = {path: set() for path in lists}
    unknown = []  # with whether it stands above every class, as a title would
    for path, lines in lists.items():
        for line in lines:
            for cell in [line] if find(line) else re.split("[,;\t]", line):
                name = find(cell)
                if name:
                    classes[path].add(name)
                elif cell.strip('" '):
                    may_be_title = not classes[path] and key(path.suffix) != ".json"
                    unknown.append((may_be_title, f"{path} lists {cell!r}, but no class folder has that name"))

    # A title cannot be a misspelt class if every folder is accounted for.
    for may_be_title, message in sorted(unknown):
        if not may_be_title or folders != set().union(*classes.values()):
            raise Refusal(message)
    return classes


# Each of the next three reads one list: its rows as they are written, or else its lines of class names.


def _read_table(path: Path) -> tuple[list[Row], list[str]]:
    """A CSV file with a column for the file, one for the class, and perhaps one for the split."""
    start, separator, header = _header_of(path) or (0, "", [])
    columns = [[i for i, cell in enumerate(header) if cell in names] for names in _COLUMNS]
    if not header or max(map(len, columns)) > 1:
        raise Refusal(f"{path} needs a header that names each column once, such as filename,label")

    rows, widths = [], set()
    own = _split_of(path.stem)
    for number, line in enumerate(_read_lines(path)[start:], start + 1):
        cells = _cells(line, separator)
        file, label, split = (cells[i[0]].strip() if i and i[0] < len(cells) else "" for i in columns)
        if line.count('"') % 2:
            raise Refusal(f"{path}, line {number}: a quoted cell runs over several lines, or a quote is stray")
        if bool(file) != bool(label):
            raise Refusal(f"{path}, line {number}: expected a file and its label")
        if file and columns[2] and _split_of(split) not in ([own] if own else SPLITS):
            raise Refusal(f"{path}, line {number}: the split is {split!r}, and not {own or 'train, val or test'}")
        if file:
            rows.append(Row(file, label, own or _split_of(split)))
            widths.add(len(cells))
        # Extra cells in every row are unnamed columns. In only some, they may be a class name with a comma.
        if len(widths) > 1 and max(widths) > len(header):
            raise Refusal(f"{path}, line {number}: the rows differ in length, and some have more cells than the header")
    return rows, []


def _header_of(path: Path) -> tuple[int, str, list[str]] | None:
    """A table's header: its line number, its separator and its cells. A title may stand above it."""
    lines = _read_lines(path)[:50] if key(path.suffix) in _TABLES else []
    for (number, line), separator in itertools.product(enumerate(lines, 1), ",;\t|"):
        header = [re.sub(r"[\W_]", "", key(cell)) for cell in _cells(line, separator)]
        if _COLUMNS[0].intersection(header) and _COLUMNS[1].intersection(header):
            return number, separator, header
    return None


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def _read_text(path: Path) -> tuple[list[Row], list[str]]:
    """Lines of `path label`, where a line with no label takes its folder's name; or lines of class names."""
    pairs: list[tuple[str, str]] = []
    lines = _read_lines(path)
    for number, line in enumerate(lines, 1):
        match = _IMAGE_LINE.fullmatch(line.strip())
        if match:
            pairs.append((match[1], match[2] or _folder_of(match[1])))
        elif pairs and line.strip(",;\t "):  # what stands above the first row is a title
            raise Refusal(f"{path}, line {number}: expected an image file and its class")
    return _named_rows(pairs, path), [] if pairs else lines


def _read_json(path: Path) -> tuple[list[Row], list[str]]:
    """Images as CloserLookFewShot lists them, or classes as easy-few-shot-learning does, or a plain list."""
    try:
        content = json.loads(path.read_bytes())
        if isinstance(content, dict) and "image_names" in content:
            pairs = zip(content["image_names"], content["image_labels"], strict=True)
            rows = _named_rows([(file.strip(), str(label)) for file, label in pairs], path)
            if "label_names" in content and all(row.label.isdigit() for row in rows):
                rows = [row._replace(label=str(content["label_names"][int(row.label)])) for row in rows]
            return rows, []
        classes = content if isinstance(content, list) else content.get("class_roots") or content["class_names"]
        return [], [name.strip() for name in classes]
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        raise Refusal(f"{path} is no JSON with class_names, class_roots, or image_names and image_labels") from None


def _named_rows(pairs: list[tuple[str, str]], path: Path) -> list[Row]:
    """Name numbered classes after their folders, if each has its own: the numbers may restart in each split."""
    both = {(label, _folder_of(file)) for file, label in pairs}
    labels, folders = {label for label, _ in both}, {folder for _, folder in both}
    rename = all(label.isdigit() for label in labels) and len(both) == len(labels) == len(folders) and all(folders)
    return [Row(file, _folder_of(file) if rename else label, _split_of(path.stem)) for file, label in pairs]


def _folder_of(file: str) -> str:
    return Path(file.replace("\\", "/")).parent.name


def _read_lines(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise Refusal(f"{path} is not UTF-8 text: save it as UTF-8") from None
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE:
            raise Refusal(f"{path}, line {number} is longer than {MAX_LINE:,} characters")
    return lines


# ---- 7. CIFAR-100 ----------------------------------------------------------------------------------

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


def read_cifar(path: Path, benchmark: str, splits: Iterable[str]) -> dict[str, Split]:
    """Splits of CIFAR-FS or FC100, from CIFAR-100's archive (read as a stream) or its folder."""
    wanted = ("train", "test", "meta")
    parts = {}
    try:
        if path.is_dir():
            for part in wanted:
                parts[part] = unpickle(io.BytesIO((path / part).read_bytes()), path)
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
    chosen = {"train": ~(val | test), "val": val, "test": test, "all": np.ones_like(val)}
    images = images.transpose(0, 2, 3, 1)
    return {name: from_arrays(images[chosen[name]], names[chosen[name]]) for name in splits}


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
        return _ArrayUnpickler(file, encoding="latin1").load()
    except Exception as error:  # a damaged pickle can raise anything
        raise Refusal(f"{name} is cut off, or is no pickle of arrays ({error}): fetch it again") from None


# ---- 8. The demo set -------------------------------------------------------------------------------


def draw_demo(name: str) -> Split:
    """A class is a shape, a colour and a pattern. Place, size, tint and the background are noise.

    The splits hold different combinations, so what is learnt of the three carries over to new classes.
    """
    size, per_class = 32, 60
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
    return from_arrays(np.concatenate(images), names)


# ---- Speaking to the user -------------------------------------------------------------------------


def say(message: str) -> None:
    """Tell the user something on stderr, which leaves stdout to results."""
    with contextlib.suppress(OSError):  # Ctrl-C also ends the reader of a pipe, and the work must still be saved
        print(printable(message), file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """`text` with its control characters spelt out, so that a file's name cannot command the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def progress(items: Iterable[Any], total: int, what: str) -> Iterator[Any]:
    """Yield `items`, and say every few seconds how far `what` has come."""
    spoke = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - spoke > 5:
            spoke = time.monotonic()
            say(f"{what}: {done / total:.0%}")
        yield item


def usable_cores() -> int:
    """The cores that this process may run on, which on a cluster are fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
