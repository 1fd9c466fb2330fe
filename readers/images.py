"""Open one image as the 8-bit RGB picture that a viewer would show."""

import contextlib
import re
from pathlib import Path
from typing import IO

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps, UnidentifiedImageError

from .messages import Refusal

MAX_PIXELS = 80_000_000  # a larger image is refused before it is decoded
SMALL_SIDE = 512  # an image up to this shorter side is always decoded at its full size
SUFFIXES = (".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")
# Pillow knows more formats, but opens some of them (EPS) by running another program on the file.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_TIFF_BITS_PER_SAMPLE = 258  # the number of that tag


def open_image(file: str | Path | IO[bytes], side: int = 0) -> Image.Image:
    """Open `file` as an upright 8-bit RGB image. Its `info["shorter_side"]` is that of the original.

    If `side` is given, a large photo is decoded with that shorter side, which for a JPEG is much faster.
    """
    try:
        with Image.open(file, formats=_FORMATS) as opened:
            if opened.width * opened.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            shorter_side = min(opened.size)
            is_large = shorter_side > SMALL_SIDE and shorter_side >= 2 * side
            shrinks = side > 0 and is_large
            if shrinks:
                opened.draft(None, (side, side))
            image = to_rgb(opened)
    except (Refusal, MemoryError):
        raise
    except IsADirectoryError:
        raise Refusal(f"the folder {file} holds no images") from None
    except Image.DecompressionBombError:
        raise Refusal(f"{file} has more than {MAX_PIXELS:,} pixels: scale it down") from None
    except UnidentifiedImageError:
        raise Refusal(f"{file} is not an image that can be decoded ({', '.join(_FORMATS)})") from None
    except Exception as error:  # a damaged file can raise anything
        raise Refusal(f"{file} cannot be read ({error}): replace or remove it") from None
    if shrinks:
        image = Image.fromarray(resize_shorter_side(np.array(image), side))
    image.info["shorter_side"] = shorter_side
    return image


def is_image(file: str) -> bool:
    """Does `file` have an image's suffix or, failing that, an image's header?"""
    if file.lower().endswith(SUFFIXES):
        return True
    if not Path(file).is_file():  # opening a named pipe would block for ever
        return False
    try:
        Image.open(file, formats=_FORMATS).close()
    except Exception:  # a file that only looks like an image can raise anything
        return False
    return True


def has_several_pages(file: str) -> bool:
    """Is `file` a TIFF with several pages? We read only the first."""
    if not file.lower().endswith((".tif", ".tiff")):
        return False
    try:
        with Image.open(file, formats=["TIFF"]) as image:
            return getattr(image, "is_animated", False)
    except Exception:  # a damaged file is refused later, when it is decoded
        return False


def to_rgb(image: Image.Image) -> Image.Image:
    """Convert a Pillow image of any mode to a new, upright RGB image. Refuse it if that would lose the picture."""
    filename = getattr(image, "filename", "")
    name = filename or "an image"
    # Pillow forgets how many bits the file had once it has decoded it, so look now, for a raw mode such as RGB;16B.
    has_16_bits = re.search(";16[BLN]", str(getattr(image, "tile", "")))
    tiff_bits = getattr(image, "tag_v2", {}).get(_TIFF_BITS_PER_SAMPLE)

    # If Pillow knows the file's name, it maps an uncompressed TIFF into memory, and scrambles a rotated one.
    # So hide the name while loading.
    vars(image)["filename"] = ""
    image.load()
    vars(image)["filename"] = filename
    with contextlib.suppress(Exception):  # a viewer shows the picture even if its metadata is broken
        image = ImageOps.exif_transpose(image) or image

    # Grey images of floats, or of 16 or 32 bits, need scaling: `convert` would clip them to white.
    if image.mode == "F":
        image = _to_8_bits(np.asarray(image), name, white=1)
    elif image.mode.startswith("I"):
        image = _to_8_bits(np.asarray(image), name, white=4095 if tiff_bits == (12,) else 65535)
    elif has_16_bits and np.asarray(image.convert("RGB")).max() < 16:
        # For a 16-bit colour image, Pillow has kept only the upper 8 bits.
        raise Refusal(f"{name} uses too few of its 16 bits, and would be black: save it in 8 bits")

    rgb = _on_background(image.convert("RGBA")) if image.has_transparency_data else image.convert("RGB")
    rgb.info = {}  # without its EXIF orientation, so that a second call does not rotate it again
    return rgb


def _to_8_bits(values: np.ndarray, name: str, white: int) -> Image.Image:
    """Scale grey `values` so that `white` becomes 255. Scaling by their own maximum would brighten a dim image."""
    exact = values * (255 / white)
    rounded = exact.round()

    # Contrast is a pixel's difference from the median. Refuse the image if rounding changes that by over 5%.
    exact_contrast = exact - np.median(exact)
    rounded_contrast = rounded - np.median(rounded)
    loses_contrast = np.abs(rounded_contrast - exact_contrast).mean() > np.abs(exact_contrast).mean() / 20
    is_nearly_black = 0 < exact.max() < 16
    is_in_range = rounded.min() >= 0 and rounded.max() <= 255
    if loses_contrast or is_nearly_black or not is_in_range:
        raise Refusal(
            f"{name} has values from {values.min():g} to {values.max():g}, where 0 is black and {white} is white, "
            "so most of the picture would be lost: scale it as it should look, and save it in 8 bits"
        )
    return Image.fromarray(rounded.astype(np.uint8))


def _on_background(image: Image.Image) -> Image.Image:
    """Lay an RGBA image on white or, if white would hide its shape, on grey."""

    def laid_on(colour: str) -> Image.Image:
        return Image.alpha_composite(Image.new("RGBA", image.size, colour), image).convert("RGB")

    on_white = laid_on("white")
    alpha = np.asarray(image)[..., 3]
    looks_white = np.asarray(on_white).min(axis=2) > 244
    return laid_on("grey") if _is_white_shape(alpha, looks_white) else on_white


def _is_white_shape(alpha: np.ndarray, looks_white: np.ndarray) -> bool:
    """Would a white background hide the whole picture, or over a tenth of its outline? Both arrays are (H, W)."""
    if looks_white.all():
        return bool(alpha.min() < 255)
    shape = alpha >= alpha.max() / 2
    if shape.mean() >= 0.9:  # it fills the frame, like a photo with rounded corners
        return False
    if looks_white[shape].mean() <= 0.05:  # a thin white fringe is no loss
        return False

    # A pixel of the shape is on its outline unless its upper-left and lower-right neighbours are in the shape too.
    interior = np.roll(shape, 1, axis=(0, 1)) & np.roll(shape, -1, axis=(0, 1))
    outline = shape & ~interior
    return bool(looks_white[outline].mean() > 0.1)


def resize(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize (H, W, 3) uint8 bicubically. torch gives Pillow's result, and is several times faster."""
    if image.shape[:2] == (height, width):
        return image
    channels_first = torch.from_numpy(np.ascontiguousarray(image)[None].transpose(0, 3, 1, 2))
    resized = F.interpolate(channels_first, (height, width), mode="bicubic", antialias=True)
    return resized.numpy()[0].transpose(1, 2, 0)


def resize_shorter_side(image: np.ndarray, side: int) -> np.ndarray:
    """Resize (H, W, 3) uint8 so that its shorter side is `side`, and keep its aspect ratio."""
    height, width, _ = image.shape
    shorter = min(height, width)
    return resize(image, height * side // shorter, width * side // shorter)
