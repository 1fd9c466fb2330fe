"""The built-in demo set, which is drawn by code and so needs no download.

A class is a colour, a pattern and a shape. Position, size, tint and background vary at random. The
splits hold different combinations of the three, so what a model learns carries over to new classes.
"""

import itertools

import numpy as np

from .names import SplitClasses

_SIZE = 32  # pixels
_IMAGES_PER_CLASS = 60
_COLOURS = {"red": (1, 0, 0), "yellow": (1, 1, 0), "green": (0, 1, 0), "cyan": (0, 1, 1), "blue": (0, 0, 1)}
_PATTERNS = ("plain", "barred", "striped", "checked")
_SHAPES = ("disc", "cross", "ring")


def draw() -> tuple[np.ndarray, np.ndarray, SplitClasses]:
    """Draw the whole set: images (N, 32, 32, 3), their classes (N,), and the split of the classes."""
    combinations = list(itertools.product(_COLOURS, _PATTERNS, _SHAPES))
    order = np.random.default_rng(0).permutation(len(combinations))
    images = [_draw_class(index, *combinations[index]) for index in order]
    classes = ["-".join(combinations[index]) for index in order]
    split = {"train": classes[:40], "val": classes[40:50], "test": classes[50:]}
    return np.concatenate(images), np.repeat(classes, _IMAGES_PER_CLASS), split


def _draw_class(seed: int, colour: str, pattern: str, shape: str) -> np.ndarray:
    """All the images of one class, (images, 32, 32, 3) uint8."""
    rng = np.random.default_rng(seed)
    row, column = np.mgrid[:_SIZE, :_SIZE] / _SIZE - 0.5

    # In the coordinates x and y, each image's shape is centred and has radius 1.
    dy, dx, scale, phase = rng.uniform(-1, 1, (4, _IMAGES_PER_CLASS, 1, 1))
    y = (row - 0.12 * dy) / (0.3 + 0.05 * scale)
    x = (column - 0.12 * dx) / (0.3 + 0.05 * scale)
    radius = np.hypot(x, y)
    inside = {
        "disc": radius < 1,
        "ring": (radius < 1.15) & (radius > 0.6),
        "cross": (np.minimum(abs(x), abs(y)) < 0.4) & (radius < 1.3),
    }[shape]

    # Inside the shape, the pattern says which pixels have the colour. The others are black.
    bars = np.sin(9 * y + 3 * phase) > 0
    stripes = np.sin(9 * x + 3 * phase) > 0
    coloured = {"plain": inside, "barred": bars, "striped": stripes, "checked": bars ^ stripes}[pattern]

    # The background is a random colour gradient, and noise lies over everything.
    base, down, across = rng.uniform(-1, 1, (3, _IMAGES_PER_CLASS, 1, 1, 3))
    background = 0.5 + 0.3 * base + 0.4 * (down * row[..., None] + across * column[..., None])
    tint = np.array(_COLOURS[colour]) + rng.normal(0, 0.25, (_IMAGES_PER_CLASS, 1, 1, 3))
    images = np.where(inside[..., None], coloured[..., None] * tint, background)
    images += rng.normal(0, 0.15, images.shape)
    return (255 * images.clip(0, 1)).astype(np.uint8)
