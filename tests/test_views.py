"""Episodes, batches and views."""

import itertools

import numpy as np
import pytest
import torch
from conftest import CPU, noise, photo
from PIL import Image, ImageEnhance, ImageFilter, ImageOps
from torch.testing import assert_close

import data
import readers
from test_all import cases


def pillows_jitter(image, change, amount):
    """Pillow's change of brightness (0), contrast (1), saturation (2) or hue (3)."""
    if change < 3:
        return (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)[change](image).enhance(1 + amount)
    hue, *rest = image.convert("HSV").split()
    return Image.merge("HSV", [hue.point(lambda h: (h + round(255 * amount)) % 255), *rest]).convert("RGB")


# Against Pillow, in grey levels of 255: the largest error, and the mean.
@cases(
    ("operation", "largest", "mean"),
    [
        ("brightness", 1.01, 0.6),
        ("contrast", 1.5, 0.7),
        ("saturation", 1.5, 0.7),
        ("hue", 11, 1.5),
        ("grey", 0.51, 0.3),
        ("blur", 4, 1),
        ("solarise", 0.01, 0.01),
    ],
)
def test_colour_against_pillow(operation, largest, mean):
    image, changes = photo(), ["brightness", "contrast", "saturation", "hue"]
    x = data.to_float(torch.tensor(np.array(image))[None])
    for draw in (0.0, 0.3, 0.99):
        draws, order = torch.full((1, data.COLOUR_DRAWS), draw), []
        if operation in changes:
            order, view = [changes.index(operation)], data.View(64, jitter=1)
            wanted = pillows_jitter(image, order[0], (2 * draw - 1) * (0.4, 0.4, 0.2, 0.1)[order[0]])
        elif operation == "blur":
            view, wanted = data.View(64, blur=(1,)), image.filter(ImageFilter.GaussianBlur(0.1 + 1.9 * draw))
        elif operation == "grey":
            view, wanted = data.View(64, grey=1), image.convert("L").convert("RGB")
        else:
            view, wanted = data.View(64, solarise=(1,)), ImageOps.solarize(image)
        error = (255 * data.colour(x, view, draws, order)[0].permute(1, 2, 0) - torch.tensor(np.array(wanted))).abs()
        error = error[5:-5, 5:-5] if operation == "blur" else error  # Pillow repeats the border's pixels
        assert error.max() <= largest and error.mean() <= mean


def test_each_change_comes_with_its_chance():
    x, draws = torch.rand(1, 3, 4, 4).repeat(8000, 1, 1, 1), torch.rand(8000, data.COLOUR_DRAWS)
    for options, wanted in (
        (dict(jitter=0.8), [0.8, 0.8]),
        (dict(grey=0.2), [0.2, 0.2]),
        (dict(blur=(1, 0.1), sigma=(1, 2)), [1, 0.1]),
        (dict(solarise=(0, 0.2)), [0, 0.2]),
    ):
        changed = (data.colour(x, data.View(4, 2, **options), draws, range(4)) - x).abs().amax(dim=(1, 2, 3)) > 1e-4
        assert changed.view(-1, 2).float().mean(dim=0).tolist() == pytest.approx(wanted, abs=0.025)


@cases(("width", "size"), [(100, 24), (100, 224), (32, 24)])
def test_resizing_against_pillow(width, size):
    image = photo(100).crop((0, 0, width, 3 * width // 4))
    wanted = image.resize((size, size), Image.Resampling.BICUBIC)
    assert np.abs(readers.resize(np.array(image), size, size) - np.array(wanted).astype(int)).max() <= 2


def test_evaluation_resizes_to_256_and_crops_224():
    image = photo(200).crop((0, 0, 200, 100))
    wanted = np.array(image.resize((512, 256), Image.Resampling.BICUBIC).crop((144, 16, 368, 240))) / 255
    wanted = (wanted - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    assert np.abs(data.prepare([image], 224, 0.875)[0].permute(1, 2, 0).numpy() - wanted).max() < 0.04
    assert data.centre_crop(noise(0, (1, 100_000, 3)), 224).shape == (224, 224, 3)


def test_random_crops_cover_their_range(monkeypatch):
    monkeypatch.setattr(readers, "resize", lambda crop, *_: crop)
    image, view = np.dstack([*np.mgrid[:200, :200]] * 2), data.View(8, area=(0.05, 0.4))
    crops = [data.random_crop(image, view, row) for row in np.random.default_rng(0).random((3000, 32)).tolist()]
    h, w = np.array([crop.shape[:2] for crop in crops]).T
    assert np.quantile(h * w / 200**2, (0, 0.5, 1)) == pytest.approx([0.05, 0.225, 0.4], abs=0.01)
    assert np.quantile(w / h, (0, 0.5, 1)) == pytest.approx([3 / 4, 1, 4 / 3], abs=0.03)
    assert (min(map(np.min, crops)), max(map(np.max, crops))) == (0, 199)


def test_tasks_are_distinct_uniform_and_seeded():
    from scipy.stats import chisquare

    labels = np.random.default_rng(0).permutation(np.repeat([3, 10, 11, 40], [4, 5, 6, 7]))
    tasks = data.sample_tasks(labels, 3, 4, 6000, seed=1)
    assert all(len(set(task.flat)) == 12 and len(set(labels[task[:, 0]])) == 3 for task in tasks)
    assert (labels[tasks] == labels[tasks[..., :1]]).all()
    for way, place in ((0, 0), (2, 3)):  # each class is as likely in any place, and each of its images
        assert chisquare(np.bincount(tasks[:, way, place]), 6000 / 4 / np.bincount(labels)[labels]).pvalue > 0.001
    assert np.array_equal(data.sample_tasks(labels, 3, 4, 10, seed=1), tasks[:10])
    assert not np.array_equal(data.sample_tasks(labels, 3, 4, 10, seed=2), tasks[:10])


def test_an_epoch_sees_each_image_once_and_half_are_mirrored():
    split = data.load_split("demo", "val")
    batches = data.Batches(split, [data.View(32)], 100)
    first, second = (np.concatenate([batches.indices(step) for step in steps]) for steps in (range(6), range(6, 12)))
    assert sorted(first) == sorted(second) == list(range(600)) and not np.array_equal(first, second)
    seen = data.finish(batches[0], batches.views, CPU)[0][:, 0]
    originals = data.prepare(map(split.image, first[:100]), 32)
    same, mirrored = ((seen == x).flatten(1).all(dim=1) for x in (originals, originals.flip(-1)))
    assert (same ^ mirrored).all() and 35 < mirrored.sum() < 65
    assert batches[0].labels.tolist() == split.labels[first[:100]].tolist()


@cases("episode", [None, (3, 2)])
def test_processes_share_out_one_batch(episode):
    split, views = data.load_split("demo", "val"), [data.View(8, 2, (0.1, 1), 0.8, 0.2, (0.5,))]

    def batch(step, seed=0, rank=0, world=1):
        return data.finish(data.Batches(split, views, 6, episode, seed, rank, world)[step], views, CPU)[0]

    for rank in range(3):
        assert_close(batch(7, 0, rank, 3), batch(7)[rank::3])
    assert not torch.equal(batch(7), batch(8)) and not torch.equal(batch(7), batch(7, seed=1))


def test_the_smallest_crop_of_a_shrunk_photo_fills_its_view(monkeypatch):
    monkeypatch.setattr(readers, "resize", lambda crop, *_: crop)
    view = data.View(96, area=(0.05, 0.4))
    image = np.zeros((view.side_needed(), view.side_needed(), 3))
    assert min(data.random_crop(image, view, [0.0] * 23).shape[:2]) == 96


def test_a_window_is_cut_anywhere_and_not_resized():
    image, view = np.dstack([*np.mgrid[:12, :16], noise()[..., 0]]), data.View(8, within=12)
    crops = [data.random_crop(image, view, row) for row in np.random.default_rng(0).random((400, 23)).tolist()]
    assert {tuple(crop[0, 0, :2]) for crop in crops} == set(itertools.product(range(5), range(2, 7)))
    assert all((crop[-1, -1, :2] - crop[0, 0, :2] == 7).all() for crop in crops)


@cases("episode", [None, (3, 2)])
def test_each_step_and_seed_has_images_of_its_own(episode):
    split = data.load_split("demo", "val")
    drawn = [
        data.Batches(split, [], 4, episode, seed).indices(step).tobytes() for seed in (0, 1) for step in range(200)
    ]
    assert len(set(drawn)) == 400
