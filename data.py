"""From labelled images to batches: episodes, augmentation and `load_split`. Needs the folder `readers/` beside it.

Few-shot data is split by class, so a model is tested on classes that it never saw. A test is many
small tasks, or "episodes". A 5-way 1-shot task draws five classes and one labelled image of each,
the support, and asks for the classes of further images, the queries.

    files ─ load_split ─> Split ─ Batches ─> crops ─ finish ─> a model's input
                                in a worker       on the device

Bad input raises a `Refusal`, whose message is one line.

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

Sections: 1. episodes and batches; 2. augmentation; 3. a split of the data; 4. loading one.
"""

from __future__ import annotations

import hashlib
import json
import math
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypedDict

import numpy as np
import torch
from PIL import Image
from torch import Tensor

if TYPE_CHECKING or not (__spec__ and __spec__.parent):  # run or copied as loose files
    import readers
else:  # installed as a package
    from . import readers

Refusal = readers.Refusal

# ---- 1. Episodes and batches -----------------------------------------------------------------------


def sample_tasks(labels: np.ndarray, way: int, count: int, tasks: int, seed: int | Sequence[int]) -> np.ndarray:
    """Image indices (tasks, way, count): `way` different classes, and `count` different images of each.

    The first images of a class are its support. Asking for more tasks leaves the earlier ones as they are.
    """
    _, sizes = np.unique(labels, return_counts=True)
    if labels.ndim != 1 or len(sizes) < way or sizes.min() < count:
        raise Refusal(f"tasks need one label an image, and {way} classes of {count} images or more")
    # Draw all random numbers at once. Picking a class takes two of them, and so does picking each image.
    draws = np.random.default_rng(seed).random((tasks, way, 1 + count, 2))
    classes = _distinct(len(sizes), draws[:, :, 0])  # (tasks, way)
    places = _distinct(sizes[classes], draws[:, :, 1:])  # (tasks, way, count), each within its class

    sorted_by_class = labels.argsort(kind="stable")
    class_starts = sizes.cumsum() - sizes  # where each class begins in that order
    return sorted_by_class[class_starts[classes][..., None] + places]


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
    """The cropped images of one step, before `finish`. For episodes, B stands for three axes: (tasks, way, images)."""

    labels: Tensor  # (B,)
    crops: list[Tensor]  # for each View, (B, count, size, size, 3) uint8
    draws: list[Tensor]  # for each View, (B, count, 1 + COLOUR_DRAWS) random numbers: for flipping, then for colour
    order: list[int]  # the order of the four colour jitters, which is shuffled once a step


@dataclass
class Batches(torch.utils.data.Dataset[Batch]):
    """`batches[step]` is one process's part of that step's batch.

    It depends on the seed and the step alone. So resuming needs no sampler state, and the numbers
    of workers and processes do not change what is seen.
    """

    split: Split
    views: Sequence[View]
    batch_size: int  # images, or tasks, over all processes
    episode: tuple[int, int] | None = None  # classes in a task, and images of each
    seed: int = 0
    rank: int = 0  # this process's number
    world: int = 1  # the number of processes

    def indices(self, step: int) -> np.ndarray:
        """The images of the whole batch. An epoch leaves out the few that do not fill a batch."""
        # The seeds contain a 1 for tasks, a 2 for shuffling and a 3 for augmentation, to keep them independent.
        if self.episode:
            return sample_tasks(self.split.labels, *self.episode, self.batch_size, (self.seed, 1, step))
        epoch, place = divmod(step, len(self.split) // self.batch_size)
        shuffled = np.random.default_rng((self.seed, 2, epoch)).permutation(len(self.split))
        return shuffled[place * self.batch_size : (place + 1) * self.batch_size]

    def __getitem__(self, step: int) -> Batch:
        rng = np.random.default_rng((self.seed, 3, step))
        whole_batch = self.indices(step)
        our_part = slice(self.rank, None, self.world)
        indices = whole_batch[our_part]

        # Draw for the whole batch and keep our part, so that an image's views do not depend on the process.
        draws, crops = [], []
        for view in self.views:
            draws.append(rng.random((*whole_batch.shape, view.count, CROP_DRAWS + COLOUR_DRAWS))[our_part])
            shape = (*indices.shape, view.count, view.size, view.size, 3)
            crops.append(np.empty(shape, np.uint8))

        for place, index in np.ndenumerate(indices):
            image = self.split.array(index)  # read once for all its views
            for view, view_draws, view_crops in zip(self.views, draws, crops, strict=True):
                for number, crop_draws in enumerate(view_draws[place].tolist()):
                    view_crops[place][number] = random_crop(image, view, crop_draws)

        for_finish = [0, *range(CROP_DRAWS, CROP_DRAWS + COLOUR_DRAWS)]  # the flip's number, then the colours'
        return Batch(
            labels=torch.from_numpy(self.split.labels[indices]),
            crops=[torch.from_numpy(view_crops) for view_crops in crops],
            draws=[torch.from_numpy(view_draws[..., for_finish]).float() for view_draws in draws],
            order=rng.permutation(4).tolist(),
        )


def finish(batch: Batch, views: Sequence[View], device: torch.device | str) -> list[Tensor]:
    """On the device, flip, recolour and normalise a batch: (B, count, 3, size, size) for each View."""
    finished = []
    for view, crops, draws in zip(views, batch.crops, batch.draws, strict=True):
        x = to_float(crops.to(device, non_blocking=True).flatten(0, -4))  # (B * count, 3, size, size)
        draws = draws.to(device, non_blocking=True).flatten(0, -2)
        if view.mirror:
            is_flipped = draws[:, 0] < 0.5
            x = torch.where(is_flipped.view(-1, 1, 1, 1), x.flip(-1), x)
        x = normalise(colour(x, view, draws[:, 1:], batch.order))
        finished.append(x.unflatten(0, crops.shape[:-3]))
    return finished


# ---- 2. Augmentation -------------------------------------------------------------------------------
# A view is a random crop and recolouring of an image. Loader workers only crop, in uint8. Colour and
# blur cost more, so they run batched on the device. No function here draws a random number: each view
# comes with a row of "draws", which are uniform from 0 to 1.

CROP_DRAWS = 23  # whether to flip; the crop's top and left; ten tries for its area, and ten for its aspect ratio
COLOUR_DRAWS = 9  # four amounts of jitter; whether to jitter, grey and blur; the blur's width; whether to solarise
JITTER = (0.4, 0.4, 0.2, 0.1)  # DINO's largest changes of brightness, contrast, saturation and hue


@dataclass(frozen=True)
class View:
    """`count` random views of an image, `size` px square."""

    size: int
    count: int = 1
    area: tuple[float, float] | None = None  # least and greatest fraction of the image in a crop; None: the centre
    jitter: float = 0.0  # the probability of colour jitter
    grey: float = 0.0  # the probability of turning grey
    blur: tuple[float, ...] = (0.0,)  # the probability of a blur: one for all `count` views, or one for each
    solarise: tuple[float, ...] = (0.0,)  # the same, for solarising
    sigma: tuple[float, float] = (0.1, 2.0)  # the range of the blur's standard deviation, in pixels
    mirror: bool = True  # whether half of the views are flipped from left to right
    within: int = 0  # with no `area`: resize the centre square to this side, and cut the view from it at random

    def side_needed(self) -> int:
        """The shorter side, in pixels, of an image whose smallest crop just fills this view."""
        if self.area is None:
            return max(self.size, self.within)
        return math.ceil(self.size / math.sqrt(self.area[0] * 3 / 4))


def random_crop(image: np.ndarray, view: View, draws: list[float]) -> np.ndarray:
    """One crop of an image (H, W, 3), as `view` describes it, from a row of `CROP_DRAWS` uniform numbers."""
    top_draw, left_draw = draws[1:3]
    area_draws, aspect_draws = draws[3:13], draws[13:23]

    def cut_anywhere(x: np.ndarray, height: int, width: int) -> np.ndarray:
        top = int(top_draw * (x.shape[0] - height + 1))
        left = int(left_draw * (x.shape[1] - width + 1))
        return x[top : top + height, left : left + width]

    if view.area is not None:
        # A random resized crop, with an aspect ratio from 3/4 to 4/3. The first of ten tries that fits is taken.
        image_height, image_width, _ = image.shape
        low, high = view.area
        for area_draw, aspect_draw in zip(area_draws, aspect_draws, strict=True):
            area = image_height * image_width * (low + (high - low) * area_draw)
            aspect = (4 / 3) ** (2 * aspect_draw - 1)
            height = round(math.sqrt(area / aspect))
            width = round(math.sqrt(area * aspect))
            if 0 < height <= image_height and 0 < width <= image_width:
                return readers.resize(cut_anywhere(image, height, width), view.size, view.size)
    elif view.within:  # this crop is not resized, so objects look as large as they will at test time
        return cut_anywhere(centre_crop(image, view.within), view.size, view.size)
    return centre_crop(image, view.size)


def centre_crop(image: np.ndarray, size: int, share: float = 1.0) -> np.ndarray:
    """The view that a benchmark sees: the centre square that covers the fraction `share` of the shorter side."""

    def cut_centre(x: np.ndarray, side: int) -> np.ndarray:
        top = max(round((x.shape[0] - side) / 2), 0)
        left = max(round((x.shape[1] - side) / 2), 0)
        return x[top : top + side, left : left + side]

    image = cut_centre(image, 4 * min(image.shape[:2]))  # enlarging a long, thin strip would take too much memory
    image = readers.resize_shorter_side(image, round(size / share))
    return cut_centre(image, size)


def padded_square(image: np.ndarray, size: int) -> np.ndarray:
    """The view that labelling sees: all of the image, centred on a square of its border's usual colour."""
    scale = size / max(image.shape[:2])
    height, width = (max(round(scale * side), 1) for side in image.shape[:2])
    image = readers.resize(image, height, width)
    is_border = np.ones((height, width), bool)
    is_border[1:-1, 1:-1] = False
    background = np.median(image[is_border], axis=0)

    square = np.full((size, size, 3), background, np.uint8)
    top = (size - height) // 2
    left = (size - width) // 2
    square[top : top + height, left : left + width] = image
    return square


def colour(x: Tensor, view: View, draws: Tensor, order: Sequence[int]) -> Tensor:
    """DINO's colour changes on (B * count, 3, H, W) from 0 to 1, with `draws` (B * count, COLOUR_DRAWS)."""
    *amounts, jitter_draw, grey_draw, blur_draw, sigma_draw, solarise_draw = draws.T[..., None, None, None]

    def chosen(draw: Tensor, probabilities: tuple[float, ...]) -> Tensor:
        by_view = draw.view(-1, len(probabilities))  # a column for each of an image's views
        is_chosen = [by_view[:, i] < probability for i, probability in enumerate(probabilities)]
        return torch.stack(is_chosen, dim=1).view_as(draw)

    # Every change is applied to every image, with a strength of 0 where it was not drawn. So no
    # tensor's shape depends on the draws, and the CPU never has to wait for the GPU.
    if view.jitter:
        is_jittered = jitter_draw < view.jitter
        for change in order:
            from_minus_1_to_1 = 2 * amounts[change] - 1
            x = jitter(x, change, is_jittered * JITTER[change] * from_minus_1_to_1)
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
    """A Gaussian blur of square images, each with its own `sigma` (B, 1, 1, 1), as two matrix products."""
    index = torch.arange(x.shape[-1], device=x.device)
    exponent = -(((index[:, None] - index) / sigma) ** 2) / 2
    kernel = exponent.where(exponent > -20, -math.inf).softmax(dim=-1)  # tiny weights become 0, for speed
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
    channels = [(x[:, c] - MEAN[c]) / STD[c] for c in range(3)]
    return torch.stack(channels, dim=1)


def prepare(images: Iterable[Image.Image], size: int, share: float = 1.0) -> Tensor:
    """Pillow images of any mode to a model's input, (B, 3, size, size), as a benchmark prepares them."""
    arrays = (np.array(readers.to_rgb(image)) for image in images)
    crops = np.stack([centre_crop(array, size, share) for array in arrays])
    return normalise(to_float(torch.from_numpy(crops)))


# ---- 3. A split of the data ------------------------------------------------------------------------

SPLITS = readers.SPLITS
CACHE_BYTES = 4 << 30  # a split whose pixels fit in this is decoded only once


class Summary(TypedDict):
    """What a split holds, whichever folder it lies in. A checkpoint stores one for each split."""

    fingerprint: str  # a hash of all its images and labels
    smallest: int  # the least shorter side of any image, in pixels
    largest: int  # and the greatest


class _Decoded(NamedTuple):
    """What `Split.decoded` learns about one image."""

    pixels: np.ndarray
    checksum: bytes  # of its file
    digest: bytes  # eight bytes that are the same for copies of it
    shorter_side: int  # before any shrinking


@dataclass(frozen=True, eq=False, repr=False)
class Split:
    """Labelled images, in files or in memory. Image i belongs to `classes[labels[i]]`."""

    classes: list[str]
    labels: np.ndarray  # (N,) int64
    paths: np.ndarray  # (N,) files, names within an archive, or Pillow images
    # In memory, all pixels lie in one flat tensor. Loader workers share a tensor, where they would copy a list.
    pixels: Tensor | None = None
    spans: np.ndarray | None = None  # (N, 3): each image's offset in `pixels`, its height and its width
    side: int = 0  # an image with a longer shorter side is shrunk to this one when it is read; 0: never
    notes: Sequence[str] = ()  # what a result on this split should say about how it was read
    # `decoded` fills in these two.
    digests: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))  # (N,), equal for copies of an image
    summary: Summary = field(default_factory=lambda: Summary(fingerprint="", smallest=0, largest=0))

    def __len__(self) -> int:
        return len(self.labels)

    def array(self, index: int) -> np.ndarray:
        """Image `index` as (H, W, 3) uint8."""
        if self.pixels is not None and self.spans is not None:
            offset, height, width = self.spans[index].tolist()
            return self.pixels.numpy()[offset : offset + height * width * 3].reshape(height, width, 3)
        source = self.paths[index]
        if isinstance(source, Image.Image):
            return np.array(readers.to_rgb(source))
        return _shrink(np.array(readers.open_image(str(source), self.side)), self.side)

    def image(self, index: int) -> Image.Image:
        """Image `index` as an RGB Pillow image."""
        return Image.fromarray(self.array(index))

    def subset(self, chosen: np.ndarray) -> Split:
        """The images that a mask or a list of indices picks. No pixels are copied."""
        spans = None if self.spans is None else self.spans[chosen]
        digests = self.digests[chosen] if len(self.digests) else self.digests
        return replace(self, labels=self.labels[chosen], paths=self.paths[chosen], spans=spans, digests=digests)

    def places(self) -> np.ndarray:
        """Each image's position in a fixed shuffle of its class, (N,). `places() < 50` picks 50 images a class."""
        random_keys = np.random.default_rng(0).random(len(self))
        order = np.lexsort((random_keys, self.labels))  # by class, and at random within each
        sizes = np.bincount(self.labels)
        class_starts = sizes.cumsum() - sizes
        return order.argsort() - class_starts[self.labels]

    def decoded(self, side: int = 0, cache_bytes: float = CACHE_BYTES) -> Split:
        """Decode every file now, so that a bad one stops a run before it starts. Keep the pixels if they fit.

        If `side` is given, larger images shrink to that shorter side.
        """
        fingerprint = hashlib.sha256(json.dumps([self.classes, self.labels.tolist()]).encode())
        digests, cache = bytearray(), bytearray()
        spans, shorter_sides = [], []
        is_caching = self.pixels is None and cache_bytes > 0
        for image in readers.progress(self._decode_all(side), len(self), "reading images"):
            fingerprint.update(image.checksum)
            digests += image.digest
            shorter_sides.append(image.shorter_side)
            if is_caching:
                pixels = _shrink(image.pixels, side)
                spans.append((len(cache), *pixels.shape[:2]))
                cache += pixels.tobytes()
                is_caching = len(cache) <= cache_bytes

        summary = Summary(
            fingerprint=fingerprint.hexdigest()[:16], smallest=min(shorter_sides), largest=max(shorter_sides)
        )
        split = replace(self, side=side, digests=np.frombuffer(digests, "<i8"), summary=summary)
        if is_caching:
            split = replace(split, pixels=torch.frombuffer(cache, dtype=torch.uint8), spans=np.array(spans))
        return split

    def _decode_all(self, side: int) -> Iterator[_Decoded]:
        """Decode the images in order, in several threads. A few hundred go at a time, to bound the memory."""
        with ThreadPoolExecutor(min(usable_cores(), 8)) as pool:
            for start in range(0, len(self), 256):
                indices = range(start, min(start + 256, len(self)))
                yield from pool.map(lambda index: self._decode(index, side), indices)

    def _decode(self, index: int, side: int) -> _Decoded:
        if self.pixels is not None:
            pixels = self.array(index)
            checksum = hashlib.sha256(pixels.data).digest()
            return _Decoded(pixels, checksum, checksum[:8], min(pixels.shape[:2]))

        image = readers.open_image(str(self.paths[index]), side)
        pixels, shorter_side = np.array(image), image.info["shorter_side"]
        checksum = hashlib.sha256(Path(self.paths[index]).read_bytes()).digest()
        # Hashing the pixels finds a copy in another format. A large photo is not decoded whole, so its file is hashed.
        digest = checksum if shorter_side > readers.SMALL_SIDE else hashlib.sha256(pixels.data).digest()
        return _Decoded(pixels, checksum, digest[:8], shorter_side)


def _shrink(image: np.ndarray, side: int) -> np.ndarray:
    """Shrink an image (H, W, 3) to the shorter side `side`. A smaller one stays as it is, as do all if `side` is 0."""
    return readers.resize_shorter_side(image, side) if 0 < side < min(image.shape[:2]) else image


def usable_cores() -> int:
    """The cores that this process may run on, which on a cluster are fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def from_arrays(images: np.ndarray, names: np.ndarray) -> Split:
    """A split from images (N, H, W, 3) uint8 and each one's class name (N,)."""
    classes, labels = np.unique(names, return_inverse=True)
    count, height, width, _ = images.shape
    spans = np.array([(index * height * width * 3, height, width) for index in range(count)])
    paths = np.array([f"{name}/{index}" for index, name in enumerate(names)])
    return Split(classes.tolist(), labels, paths, torch.from_numpy(images.reshape(-1)), spans)


def from_rows(rows: Iterable[readers.Row]) -> Split:
    """A split of files. Classes and files are sorted, so their order on disk or in a table changes nothing."""

    def by_class_then_file(row: readers.Row) -> tuple[str, ...]:
        return readers.comparable(row.label), row.label, readers.comparable(row.file), row.file

    ordered = sorted(rows, key=by_class_then_file)
    class_sizes = Counter(row.label for row in ordered)
    labels = np.repeat(np.arange(len(class_sizes)), list(class_sizes.values()))
    return Split(list(class_sizes), labels, np.array([row.file for row in ordered]))


# ---- 4. Loading a split ----------------------------------------------------------------------------

NAMED = ("demo", "cifar-fs", "fc100")  # the built-in data sets; any other source is a path
DATA_DIR = "~/.cache/hct_dcap"  # where CIFAR-100 is downloaded to


def load_split(source: str | Path, name: str, data_dir: str | Path = DATA_DIR, class_depth: int = 1) -> Split:
    """The "train", "val" or "test" classes, or "all" classes, of "demo", "cifar-fs", "fc100" or a path.

    Class folders lie `class_depth` folders deep. If they come with no split, we draw one.
    """
    return open_dataset(source, [name], data_dir, class_depth).split(name)


@dataclass(frozen=True, eq=False, repr=False)
class Dataset:
    """All the labelled images of a source, and which of their classes are in which split."""

    source: str | Path
    images: np.ndarray  # (N,) files, or (N, H, W, 3) pixels
    names: np.ndarray  # (N,): each image's class
    classes: readers.SplitClasses
    class_depth: int = 1
    is_our_split: bool = False  # whether we drew the split, because the data came with none
    notes: Sequence[str] = ()

    def of_classes(self, classes: Collection[str]) -> Split:
        """The images of these classes."""
        chosen = np.isin(self.names, list(classes))
        images, names = self.images[chosen], self.names[chosen]
        if images.ndim == 4:
            return from_arrays(images, names)
        return from_rows(map(readers.Row, images.tolist(), names.tolist()))

    def split(self, name: str) -> Split:
        """The split "train", "val" or "test", or "all" classes."""
        present = set(self.names.tolist())
        wanted = present if name == "all" else set(self.classes[name])
        if not wanted:
            raise Refusal(
                f"{self.source} has {len(present)} classes, and no {name} classes among them. To score them all, use "
                "evaluate.py --split all; to label photos with them, which needs no training, use evaluate.py --support"
            )
        if wanted - present:
            raise Refusal(f"{self.source} no longer has the run's {name} class {min(wanted - present)}")

        notes = list(self.notes)
        if self.is_our_split:
            notes.insert(0, f"{len(wanted)} of {len(present)} classes, by our own draw: this is not a published split")
            unused = present.difference(*self.classes.values())
            if unused:
                notes.append(f"{len(unused)} classes are not in the run's split, and are left out")
        return replace(self.of_classes(wanted), notes=notes)

    def with_split(self, classes: readers.SplitClasses) -> Dataset:
        """The same, with an earlier run's split in the place of one that we drew. The data's own split always stays."""
        return replace(self, classes=classes) if self.is_our_split else self

    def without_missing_classes(self) -> Dataset:
        """The same, without the classes of an earlier run's split that have no images here."""
        present = set(self.names.tolist())
        classes = {split: [name for name in names if name in present] for split, names in self.classes.items()}
        return replace(self, classes=classes)


def open_dataset(
    source: str | Path,
    needed: Sequence[str],
    data_dir: str | Path = DATA_DIR,
    class_depth: int = 1,
    known_classes: Collection[str] = (),
) -> Dataset:
    """Find the images of `source`. Only those of the `needed` splits must be there. No file is decoded yet."""
    if not set(needed) <= {*SPLITS, "all"}:
        raise Refusal(f"the split must be train, val, test or all, and not {' '.join(needed)}")
    path = locate(source, data_dir)
    if source == "demo":
        images, names, classes = readers.demo.draw()
    elif not path.exists():
        raise Refusal(f"{source} is not demo, cifar-fs or fc100, and there is no such file or folder: check --data")
    elif readers.cifar.may_be_cifar(path):
        images, names, classes = readers.cifar.read(path, "fc100" if source == "fc100" else "cifar-fs")
    elif path.is_file():
        raise Refusal(f"{path} is a file: give the folder that holds the data, unpacked")
    else:
        found = readers.read_dataset(path, needed, class_depth, known_classes)
        files, names = np.array(list(found.labels)), np.array(list(found.labels.values()))
        return Dataset(path, files, names, found.classes, class_depth, found.is_our_split, found.notes)
    return Dataset(source, images, names, {name: sorted(classes[name]) for name in SPLITS})


def locate(source: str | Path, data_dir: str | Path = DATA_DIR) -> Path:
    """Where the files of `source` are. CIFAR-100 is downloaded if it is needed and is not in `data_dir`."""
    if source in readers.cifar.HELD_OUT_CLASSES:
        return readers.cifar.locate(Path(data_dir).expanduser())
    return Path(source).expanduser()
