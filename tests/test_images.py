"""From a file to the picture that a viewer would show, or to a refusal."""

import hashlib
import math
import shutil
import struct

import numpy as np
import pytest
import torch
from conftest import noise, photo, posix, python
from PIL import Image

import data
import readers
from harness import benchmarks
from test_all import cases


@cases("kind", ["L", "P", "1", "CMYK", "RGBA", "LA", "transparent P", "16-bit", "rotated"])
def test_photos_look_as_in_a_viewer(kind, tmp_path):
    rgb, options = noise(), {}
    grey, image, wanted = rgb[..., :1].repeat(3, axis=2), Image.fromarray(rgb), rgb
    if kind in ("L", "16-bit"):
        image, wanted = Image.fromarray(rgb[..., 0] if kind == "L" else rgb[..., 0].astype(np.uint16) * 257), grey
    elif kind == "1":
        image, wanted = Image.fromarray(rgb[..., 0] > 127), 255 * (grey > 127)
    elif kind.endswith("P"):
        image, palette = Image.fromarray(rgb[..., 0] % 4), noise(3, (4, 3))
        image.putpalette(palette.tobytes())
        if kind != "P":
            options, palette[2] = {"transparency": 2}, 255
        wanted = palette[rgb[..., 0] % 4]
    elif kind == "CMYK":
        image = Image.frombytes("CMYK", image.size, np.dstack([255 - rgb, 0 * rgb[..., 0]]).tobytes())
    elif kind.endswith("A"):
        base, alpha = rgb if kind == "RGBA" else rgb[..., :1], noise(4, (12, 16, 1))
        image, wanted = Image.fromarray(np.dstack([base, alpha])), base * (alpha / 255) + (255 - alpha)
    else:
        image, options = Image.fromarray(np.rot90(rgb)), {"exif": Image.Exif()}
        options["exif"][0x0112] = 6  # "turn me a quarter clockwise"
    image.save(tmp_path / "photo", "TIFF" if kind == "CMYK" else "PNG", **options)
    seen = readers.open_image(tmp_path / "photo")
    assert seen.mode == "RGB" and np.abs(np.array(seen).astype(float) - wanted).max() <= 1


def test_small_images_are_decoded_once_into_one_tensor(tmp_path):
    images = [noise(i, (5 + i, 9, 3)) for i in range(3)]
    for i, image in enumerate(images):
        Image.fromarray(image).save(tmp_path / f"{i}.png")
    split = data.from_rows(readers.Row(str(path), "a") for path in tmp_path.iterdir())
    kept = split.decoded()
    on_disk = split.decoded(cache_bytes=200)
    assert on_disk.pixels is None and np.array_equal(on_disk.array(2), images[2])
    shutil.rmtree(tmp_path)
    part = kept.subset(np.array([2, 1]))
    assert part.pixels is kept.pixels and np.array_equal(part.image(0), images[2])
    assert benchmarks.source_size(kept.summary) == "5 to 7 px"


@posix
def test_a_huge_image_is_refused_from_its_header(tmp_path):
    for side in (9000, 30_000):
        (tmp_path / f"{side}.ppm").write_bytes(b"P6 %d %d 255\n" % (side, side))
    python(
        "-c",
        f"""if True:
        import pytest, readers, resource
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 10**8, -1))
        for side in (9000, 30000):
            with pytest.raises(ValueError, match="80,000,000 pixels"):
                readers.open_image(f"{tmp_path}/{{side}}.ppm")""",
    )


def twelve_bit_tiff(path, pairs):
    """One row of grey pixels, two in three bytes. Pillow cannot write this."""
    packed = b"".join((a << 12 | b).to_bytes(3, "big") for a, b in pairs)
    tags = {256: 2 * len(pairs), 257: 1, 258: 12, 259: 1, 262: 1, 273: 110, 278: 1, 279: len(packed)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    path.write_bytes(b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + packed)


@cases(
    ("values", "dtype", "wanted"),
    [
        ([0, 13107, 26214], np.uint16, [0, 51, 102]),
        ([0, 13107, 65535], np.int32, [0, 51, 255]),
        ([0, 0.2, 0.4], np.float32, [0, 51, 102]),
        ([0, 3, 70_000], np.int32, "from 0 to 70000"),
        ([-1000, 0, 400], np.int32, "from -1000 to 400"),
        ([0, 100, 255], np.float32, "from 0 to 255"),
        ([0, math.nan, 1], np.float32, "nan"),
    ],
)
def test_deep_grey_is_scaled_by_its_type_or_refused(values, dtype, wanted, tmp_path):
    Image.fromarray(np.array([values], dtype)).save(path := tmp_path / "scan.tif")
    if isinstance(wanted, str):
        with pytest.raises(data.Refusal, match=f"scan.tif has values.*{wanted}"):
            readers.open_image(path)
    else:
        assert np.array(readers.open_image(path))[0, :, 1].tolist() == wanted


def test_twelve_bits_are_read_if_declared_and_refused_if_not(tmp_path):
    twelve_bit_tiff(tmp_path / "declared.tif", [(0, 819), (1638, 4095)])
    assert np.array(readers.open_image(tmp_path / "declared.tif"))[0, :, 0].tolist() == [0, 51, 102, 255]
    Image.fromarray(np.array([[7, 3000]], np.uint16)).save(tmp_path / "hidden.png")
    with pytest.raises(data.Refusal, match="hidden.png has values from 7 to 3000"):
        readers.open_image(tmp_path / "hidden.png")


@cases("kind", ["8 bits in 16", "8 bits in 32", "a hot pixel", "a narrow band", "small floats"])
def test_a_picture_that_scaling_would_wipe_out_is_refused(kind, tmp_path):
    grey = noise()[..., 0]
    values = {
        "8 bits in 16": grey.astype(np.uint16),
        "8 bits in 32": grey.astype(np.int32),
        "a hot pixel": np.where(grey == grey.max(), 65535, grey.astype(int)).astype(np.uint16),
        "a narrow band": grey.astype(np.uint16) + 30_000,
        "small floats": grey.astype(np.float32) / 1e5,
    }[kind]
    Image.fromarray(values).save(tmp_path / "scan.tif")
    with pytest.raises(data.Refusal, match="picture would be lost"):
        readers.open_image(tmp_path / "scan.tif")


@cases("orientation", range(1, 9))
@cases(("suffix", "mode"), [("tif", "L"), ("tif", "RGBA"), ("png", "RGB")])
def test_every_orientation_by_name_and_through_prepare(orientation, suffix, mode, tmp_path):
    upright = noise()[..., 0]
    across = upright.T if orientation > 4 else upright  # EXIF says where the first row and column belong
    stored = {2: across[:, ::-1], 3: across[::-1, ::-1], 4: across[::-1], 6: across[::-1], 7: across[::-1, ::-1]}
    stored = {**stored, 8: across[:, ::-1]}.get(orientation, across)
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(stored).convert(mode).save(path := tmp_path / f"x.{suffix}", exif=exif)
    assert np.array_equal(np.array(readers.open_image(path))[..., 0], upright)
    wanted = data.prepare([Image.fromarray(upright)], 8)
    assert all(torch.equal(data.prepare([image], 8), wanted) for image in (Image.open(path), readers.open_image(path)))


def test_a_bad_exif_block_is_passed_over(tmp_path):
    Image.fromarray(noise()).save(tmp_path / "x.png", exif=b"Exif\0\0not a TIFF header")
    assert np.array_equal(readers.open_image(tmp_path / "x.png"), noise())


@cases(("colours", "background"), [(["white"], 128), (["white", "red"], 128), (["black", "red"], 255), ([], 128)])
def test_white_shapes_on_transparency_stay_visible_and_others_lie_on_white(colours, background):
    image = Image.new("RGBA", (64, 32))
    for place, colour in enumerate(colours):
        image.paste(colour, (4 + 32 * place, 4, 28 + 32 * place, 28))
    wanted = Image.new("RGB", image.size, (background,) * 3)
    wanted.paste(image, mask=image)
    assert np.array_equal(readers.to_rgb(image), wanted)


@cases("kind", ["JPEG", "PNG"])
def test_every_photo_shrinks_to_what_is_needed_and_keeps_its_digest(kind, tmp_path):
    sizes = {"a large": (1500, 1000), "b like ImageNet": (600, 400), "c small": (90, 60)}
    for name, size in sizes.items():
        photo().resize(size).save(tmp_path / name, kind)
    files = data.from_rows(readers.Row(str(path), "a") for path in tmp_path.iterdir())
    cached, uncached = files.decoded(side=100), files.decoded(side=100, cache_bytes=0)
    for index, name in enumerate(list(sizes)[:2]):
        wanted = Image.open(tmp_path / name).resize((150, 100), Image.Resampling.BICUBIC)
        assert np.abs(cached.array(index) - np.array(wanted).astype(int)).mean() < 2
        assert np.array_equal(cached.array(index), uncached.array(index))
    assert np.array_equal(cached.array(2), Image.open(tmp_path / "c small"))
    assert benchmarks.source_size(cached.summary) == "60 to 1000 px"

    # Stored runs hold these digests: of a large photo's file, and of any other's whole pixels.
    hashed = [(tmp_path / "a large").read_bytes(), *(Image.open(tmp_path / name).tobytes() for name in list(sizes)[1:])]
    assert cached.digests.tobytes() == b"".join(hashlib.sha256(content).digest()[:8] for content in hashed)
