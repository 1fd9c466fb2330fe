"""The tests: one section for each file, then the tools, then the project as a whole. Run `pytest`.

Oracles are naive loops written here, `tools/baselines.py`, SciPy, scikit-learn, Pillow and
`transformers`. Tests that need real data, the network or a GPU skip with the reason; see
docs/development.md. `pytest -m slow` runs the rest.
"""

import argparse
import ast
import contextlib
import copy
import dataclasses
import errno
import functools
import hashlib
import http.server
import inspect
import io
import itertools
import json
import math
import os
import pickle
import random
import re
import shlex
import shutil
import signal
import sqlite3
import struct
import subprocess
import sys
import tarfile
import threading
import time
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageFilter, ImageOps
from torch.testing import assert_close

import data
import dcap
import evaluate
import hct
import spectral
import train
from harness import checkpoints, cli, processes
from tools import baselines, benchmark, convert, cost, export, figures, import_vit, mutate, photos, reproduce

ROOT = Path(__file__).parent
REAL = Path(os.environ.get("HCT_DCAP_DATA", "unset"))
real_data = pytest.mark.skipif(not REAL.is_dir(), reason="needs real data: set HCT_DCAP_DATA")
network = pytest.mark.skipif(not os.environ.get("HCT_DCAP_HUB"), reason="downloads DINOv2: set HCT_DCAP_HUB=1")
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
posix = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals and limits")
cases = pytest.mark.parametrize
CPU = torch.device("cpu")

TINY_HCT = dict(
    image_size=16,
    patch=4,
    width=16,
    depth=2,
    heads=2,
    head_hidden=24,
    head_bottleneck=8,
    head_out=20,
    local_scale=0.75,
    local_views=2,
    stage2_depth=2,
    drop_path=0.0,
    batch_size=4,
    stage2_batch_size=4,
)
TINY_DCAP = dict(backbone="conv4-32", image_size=16, poolings=2)
FLAGS = {
    "dcap": "--backbone conv4-32 --poolings 2 --epochs 2 --batch-size 16 --lr 0.02 --finetune-queries 2 2 "
    "--finetune-epochs 0.032 --finetune-batch-size 4",
    "hct": "--patch 4 --width 16 --heads 2 --depth 2 --head-hidden 24 --head-bottleneck 8 --head-out 20 --epochs 2 "
    "--batch-size 16 --drop-path 0.3 --colour 1 --local-views 2 --stage2-depth 2 --stage2-epochs 2 "
    "--stage2-batch-size 16",
}
PHASES = {"dcap": ["pretrain", "finetune-1shot", "finetune-2shot"], "hct": ["stage1", "stage2"]}  # 8 steps each
methods = cases("method", ["dcap", "hct"])
phases = cases(("method", "name"), [(method, name) for method in PHASES for name in PHASES[method][:2]])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def write_classes(folder, split, classes, count):
    """Write some of the demo's images as class folders."""
    source = data.load_split("demo", split)
    for label, name in enumerate(source.classes[:classes]):
        (folder / name).mkdir(parents=True)
        for n, index in enumerate(np.flatnonzero(source.labels == label)[:count]):
            source.image(index).save(folder / name / f"{n:02}.png")
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Split folders: 6 classes of 12 images to train on, and 3 of 8 to validate and to test."""
    root = tmp_path_factory.mktemp("tiny")
    for split, classes, count in (("train", 6, 12), ("val", 3, 8), ("test", 3, 8)):
        write_classes(root / split, split, classes, count)
    return root


def argv(method, source, out, extra=""):
    """The arguments of a run of a few seconds."""
    common = "--preset small --image-size 16 --way 3 --shot 1 2 --queries 3 --report none --device cpu"
    flags = f"{common} --precision float32 {FLAGS[method]} {extra}"
    return [method, "--data", str(source), "--out", str(out), *flags.split()]


@pytest.fixture(scope="session")
def runs(tiny, tmp_path_factory):
    """An unbroken run of each method."""
    root = tmp_path_factory.mktemp("runs")
    for method in PHASES:
        train.main(argv(method, tiny, root / method, "--log-every 1 --report test"))
    return root


def refusal(main, arguments):
    """The message with which a command refuses: one line, and a non-zero exit."""
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    assert isinstance(stop.value.code, str) and stop.value.code.startswith("error: ") and "\n" not in stop.value.code
    return stop.value.code


def scored(capsys, *arguments):
    """The rows that `evaluate.py --json` prints."""
    capsys.readouterr()
    evaluate.main([*map(str, arguments), "--json", "--device", "cpu"])
    return json.loads(capsys.readouterr().out)


def state(run, name, which="last"):
    """All the tensors of a phase's checkpoint."""
    checkpoint = evaluate.read_checkpoint(run / f"{name}-{which}.pt")
    return checkpoint["training"]["phase"] if which == "last" else checkpoint["model"]


def assert_same_run(one, other, method):
    for name, which in itertools.product(PHASES[method], ("last", "best")):
        assert_close(state(one, name, which), state(other, name, which), rtol=0, atol=0)


def python(*arguments, cwd=ROOT):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=900
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def same_partition(a, b):
    return torch.equal(a[:, None] == a, b[:, None] == b)


def squared_distances(points):
    return (points[..., None, :] - points[..., None, :, :]).square().sum(dim=-1)


# ---- spectral.py -----------------------------------------------------------------------------------


class TestSpectral:
    def inputs(self, height=5, width=7, batch=3, dtype=torch.float64):
        n = height * width
        tokens, logits = torch.randn(batch, n, 4, dtype=dtype), torch.randn(batch, n, n, dtype=dtype)
        return tokens, logits, spectral.grid_adjacency(height, width)

    @cases(("height", "width"), [(1, 1), (1, 4), (3, 5), (5, 3)])
    def test_grid_adjacency(self, height, width):
        cells = list(itertools.product(range(height), range(width)))
        wanted = [[max(abs(a - c), abs(b - d)) == 1 for c, d in cells] for a, b in cells]
        assert spectral.grid_adjacency(height, width).tolist() == wanted

    def test_eq8_and_the_laplacian_against_scipy(self):
        from scipy.sparse.csgraph import laplacian

        _, logits, adjacency = self.inputs(3, 4, 1)
        a, s = logits[0].numpy(), np.zeros((12, 12))
        for i, j in adjacency.nonzero().tolist():
            s[i, j] = math.exp(a[i, j] + a[j, i])
        s /= s.sum(axis=1, keepdims=True)
        near, real = spectral.neighbour_table(adjacency[None])
        dense = torch.zeros_like(logits).scatter_add(2, near, spectral.affinity(logits, near, real))
        assert_close(np.eye(12) - dense[0].numpy(), laplacian((s + s.T) / 2, normed=True))

    @cases("released", [False, True])
    @cases("k", [4, 9, 18])
    def test_algorithm_1_gives_the_plain_loops_partition(self, k, released):
        tokens, logits, adjacency = self.inputs()
        pooled, labels, joined = spectral.spectral_pool(tokens, logits, adjacency, k, released=released)
        for b in range(3):
            assert same_partition(labels[b], baselines.cluster(logits[b], adjacency, k, released))
            assert_close(pooled[b], torch.stack([tokens[b, labels[b] == c].mean(dim=0) for c in range(k)]))
            touching = {(labels[b, i].item(), labels[b, j].item()) for i, j in adjacency.nonzero()}
            assert set(map(tuple, joined[b].nonzero().tolist())) == {(c, d) for c, d in touching if c != d}
            assert list(dict.fromkeys(labels[b].tolist())) == list(range(k))  # in reading order

    @cases("power", [2, math.inf])
    @cases("k", [4, 9, 18])
    def test_the_fast_form_equals_algorithm_1_as_printed(self, k, power):
        tokens, logits, adjacency = self.inputs()
        for b in range(3):
            plain = spectral.algorithm_1(tokens[b], logits[b], adjacency, k, power, torch.manual_seed(b))
            one = (tokens[b : b + 1], logits[b : b + 1], adjacency, k)
            assert_close(spectral.spectral_pool(*one, power=power, generator=torch.manual_seed(b))[0][0], plain)

    @cases("k", [9, 12, 18])
    def test_the_filter_is_the_step_whose_trace_is_k(self, k):
        _, logits, adjacency = self.inputs(batch=1)
        near, real = spectral.neighbour_table(adjacency[None])
        weights = spectral.affinity(logits, near, real)
        values, vectors = np.linalg.eigh(spectral.to_dense(weights, near)[0].numpy())
        response = np.diag(vectors.T @ spectral.filter_projector(weights, near, k)[0].numpy() @ vectors)
        assert abs(response.sum() - k) < 1.5
        assert np.abs(response - (np.arange(35) >= 35 - k)).mean() < 0.15

    @cases("solver", ["eigh", "filter"])
    @cases("dtype", [torch.float32, torch.bfloat16, torch.float16])
    def test_a_mask_of_the_lowest_float_acts_as_any_low_number(self, solver, dtype):
        tokens, logits, adjacency = self.inputs(8, 8, 1, dtype)
        logits[..., 48:] = torch.finfo(dtype).min
        labels = spectral.spectral_pool(tokens, logits, adjacency, 32, solver)[1]
        assert labels[0].bincount().max() <= 8 and len(labels[0, :48].unique()) >= 20

    def test_grid_pooling_refuses_a_cls_token(self):
        with pytest.raises(spectral.Refusal, match="7 tokens do not fill a grid of 2 x 3"):
            spectral.grid_pool(torch.zeros(2, 7, 4), 2, 3)

    @cases("device", ["cpu", pytest.param("cuda", marks=cuda)])
    @cases("dtype", [torch.float32, torch.bfloat16])
    def test_grid_pooling_keeps_its_type_under_autocast(self, device, dtype):
        tokens = torch.randn(2, 6, 4, device=device).to(dtype)
        with torch.autocast(device, torch.bfloat16):
            pooled = spectral.grid_pool(tokens, 3, 2)[0]
        assert_close(pooled[:, 0], ((tokens[:, 0].float() + tokens[:, 2].float()) / 2).to(dtype))

    def test_seeding_takes_three_operators_a_centre(self):
        inputs = self.inputs(10, 10, 2, torch.float32)
        counts = [
            benchmark.count_operators(functools.partial(spectral.spectral_pool, *inputs, k, "filter")) for k in (30, 50)
        ]
        assert 0 < counts[1] - counts[0] <= 3 * 20

    def test_lloyd_against_scikit_learn(self):
        from sklearn.cluster import KMeans

        points, centres = torch.randn(4, 80, 2, dtype=torch.float64), torch.arange(6).expand(4, 6)
        for x, labels in zip(points.numpy(), spectral.kmeans(squared_distances(points), centres), strict=True):
            assert same_partition(labels, torch.tensor(KMeans(6, init=x[:6], n_init=1, tol=0).fit(x).labels_))

    def test_power_2_is_textbook_kmeans_plus_plus(self):
        distances = squared_distances(torch.tensor([[0.0], [1], [2], [4]])).repeat(20_000, 1, 1)
        centres = spectral.seed_centres(distances, torch.zeros(20_000, dtype=torch.long), 3, 2, torch.manual_seed(0))
        assert_close(centres[:, 1].bincount() / 20_000, torch.tensor([0, 1, 4, 16]) / 21, atol=0.01, rtol=0)
        third = centres[centres[:, 1] == 3, 2]  # now 1 is at distance 1, and 2 at distance 2 from both centres
        assert_close(third.bincount() / len(third), torch.tensor([0, 0.2, 0.8]), atol=0.015, rtol=0)

    @cases("power", [2, math.inf])
    def test_identical_points_leave_no_cluster_empty(self, power):
        distances = torch.zeros(1, 6, 6)
        labels = spectral.kmeans(distances, spectral.seed_centres(distances, torch.tensor([0]), 5, power))
        assert labels.unique().tolist() == [0, 1, 2, 3, 4]

    @cases("solver", ["eigh", "filter"])
    def test_invariants_on_random_graphs(self, solver):
        rng = random.Random(0)
        for _ in range(40):
            tokens, logits, adjacency = self.inputs(rng.randint(1, 6), rng.randint(2, 6), 2, torch.float32)
            n = len(adjacency)
            k = rng.randint(1, n) if solver == "eigh" else rng.randint(math.ceil(n / 4), math.ceil(n / 2))
            adjacency = adjacency & (torch.rand(2, n, n) < rng.choice([0.2, 1]))
            logits *= rng.choice([0, 1, 300])  # flat, usual and peaked attention
            pooled, labels, joined = spectral.spectral_pool(tokens, logits, adjacency, k, solver)
            sizes = F.one_hot(labels, k).sum(dim=1)
            assert sizes.min() >= 1 and torch.equal(joined, joined.mT)
            assert_close((sizes[..., None] * pooled).sum(dim=1), tokens.sum(dim=1))

    @cases("solver", ["eigh", "filter"])
    def test_an_image_pools_the_same_alone_shifted_and_with_junk_off_the_graph(self, solver):
        tokens, logits, adjacency = self.inputs()
        labels = spectral.spectral_pool(tokens, logits, adjacency, 9, solver)[1]
        changed = (logits[2:] - 50).masked_fill(~adjacency, math.nan)
        assert torch.equal(spectral.spectral_pool(tokens[2:], changed, adjacency, 9, solver)[1], labels[2:])

    @cases("solver", ["eigh", "filter"])
    def test_an_isolated_token_is_its_own_cluster(self, solver):
        tokens, logits, adjacency = self.inputs()
        adjacency[8] = adjacency[:, 8] = False
        labels = spectral.spectral_pool(tokens, logits, adjacency, 9, solver)[1]
        assert (labels == labels[:, 8:9]).sum(dim=1).tolist() == [1, 1, 1]

    def test_the_gradient_is_the_means(self):
        tokens, logits, adjacency = self.inputs(2, 3, 2)
        pool = functools.partial(spectral.spectral_pool, logits=logits, adjacency=adjacency, k=3)
        assert torch.autograd.gradcheck(lambda x: pool(x)[0], tokens.requires_grad_())

    def test_autocast_changes_nothing(self):
        inputs = self.inputs(dtype=torch.float32)
        with torch.autocast("cpu", torch.bfloat16):
            inside = spectral.spectral_pool(*inputs, 17)
        assert_close(inside, spectral.spectral_pool(*inputs, 17), rtol=0, atol=0)

    def test_refusals(self):
        tokens, logits, adjacency = self.inputs()
        for k, solver, message in (
            (0, "eigh", "k must"),
            (36, "eigh", "k must"),
            (8, "filter", "N/4"),
            (19, "filter", "N/2"),
            (5, "x", "solver"),
        ):
            with pytest.raises(ValueError, match=message):
                spectral.spectral_pool(tokens, logits, adjacency, k, solver)
        logits[1, 0, 1] = math.nan
        with pytest.raises(ValueError, match="not finite"):
            spectral.spectral_pool(tokens, logits, adjacency, 5)

    def test_grid_pooling(self):
        tokens, grid = torch.randn(2, 25, 3), (5, 5)
        for kernel in ((1, 2), (2, 1)):
            wanted = F.avg_pool2d(tokens.mT.unflatten(2, grid), kernel, ceil_mode=True)
            tokens, _, grid = spectral.grid_pool(tokens, *grid)
            assert_close(tokens.mT.unflatten(2, grid), wanted)

    @real_data
    @cases(("k", "cut_slack", "kept_slack"), [(392, 0.01, 0.005), (196, 0.015, 0.005)])
    def test_the_filter_is_as_good_as_eigh_on_real_attention(self, k, cut_slack, kept_slack):
        stored, adjacency, quality = np.load(REAL / "attention.npz"), spectral.grid_adjacency(28, 28), []
        tokens, logits = (torch.from_numpy(stored[name]).float() for name in ("tokens", "logits"))
        for solver in ("eigh", "filter"):
            labels = spectral.spectral_pool(tokens, logits, adjacency, k, solver)[1]
            quality.append(
                np.mean(
                    [
                        (baselines.normalised_cut(a, adjacency, each), baselines.variance_kept(x, each))
                        for x, a, each in zip(tokens, logits, labels, strict=True)
                    ],
                    axis=0,
                )
            )
        (cut, kept), (filter_cut, filter_kept) = quality
        assert filter_cut < cut * (1 + cut_slack) and filter_kept > kept - kept_slack

    @real_data
    def test_real_attention_gives_the_plain_loops_partition(self):
        logits, adjacency = (
            torch.from_numpy(np.load(REAL / "attention.npz")["logits"]).double(),
            spectral.grid_adjacency(28, 28),
        )
        labels = spectral.spectral_pool(logits[..., :1], logits, adjacency, 392)[1]
        assert all(same_partition(labels[b], baselines.cluster(logits[b], adjacency, 392)) for b in range(4))


# ---- dcap.py ---------------------------------------------------------------------------------------


def smoothed_cross_entropy(logits, label, epsilon):
    log_p = logits.log_softmax(0)
    return -sum(((1 - epsilon) * (c == label) + epsilon / len(logits)) * log_p[c] for c in range(len(logits)))


def assert_same_gradients(loss, wanted, parameters):
    assert_close(loss, wanted)
    ours, theirs = (torch.autograd.grad(x, parameters, retain_graph=True) for x in (loss, wanted))
    assert_close(ours, theirs, atol=2e-5, rtol=1e-3)


class TestDcap:
    @cases(
        ("name", "widths"),
        [
            ("conv4-32", [32] * 4),
            ("conv4-64", [64] * 4),
            ("conv4-128", [64, 64, 128, 128]),
            ("conv4-256", [64, 96, 128, 256]),
            ("resnet12", [64, 128, 256, 512]),
        ],
    )
    def test_backbones(self, name, widths):
        backbone, x = dcap.make_backbone(name), torch.randn(2, 3, 84, 84)
        maps = backbone(x)
        assert maps.shape == (2, widths[-1], 5, 5)
        assert [next(block.parameters()).shape[0] for block in backbone] == widths
        assert_close(
            maps, baselines.backbone(dict(backbone.named_parameters(prefix="backbone")), x, 4), atol=1e-4, rtol=0
        )

    @cases("pretraining", ["dense", "gap"])
    def test_eq6_and_eq7(self, pretraining):
        phase = dcap.Pretrain(dcap.Settings(**TINY_DCAP, pretraining=pretraining), 7, 100)
        images, labels = torch.randn(3, 3, 16, 16), torch.tensor([6, 0, 2])
        maps = phase.model.backbone(images)
        cells = maps.flatten(2).mT if pretraining == "dense" else maps.mean(dim=(2, 3))[:, None]
        losses = [
            smoothed_cross_entropy(phase.model.classifier(cell), labels[b], 0.1) for b in range(3) for cell in cells[b]
        ]
        assert_close(phase([images[:, None]], labels, 0)[0], sum(losses) / len(losses))

    @cases(("pooling", "gradient"), [("attentive", False), ("attentive", True), ("gap", False)])
    def test_eq4_5_and_8_to_12(self, pooling, gradient):
        settings = dcap.Settings(
            **TINY_DCAP, pooling=pooling, smoothing_gradient=gradient, attention_bias=0, meta_weight=0.7
        )
        phase = dcap.Finetune(settings, 7, shot=2).double()
        model, images = phase.model, torch.randn(2, 3, 4, 1, 3, 8, 8, dtype=torch.float64)
        labels = torch.tensor([[5, 1, 6], [0, 5, 3]])[..., None].expand(2, 3, 4)
        maps = model.backbone(images.flatten(0, 3)).flatten(2).mT.unflatten(0, (2, 3, 4))

        def pool(cells):
            if pooling == "gap":
                return cells.mean(0), None
            a = torch.cat(
                [
                    model.pooling.score(model.pooling.hidden(torch.cat([cells.mean(0), cell])).relu()).sigmoid()
                    for cell in cells
                ]
            )
            return sum(a[j] / a.sum() * cell for j, cell in enumerate(cells)), a

        total = 0
        for task, way, query in itertools.product(range(2), range(3), (2, 3)):
            centroids = [(pool(maps[task, c, 0])[0] + pool(maps[task, c, 1])[0]) / 2 for c in range(3)]
            cells, label = maps[task, way, query], labels[task, way, query]
            embedding, a = pool(cells)
            odds = [(embedding @ centroid / centroid.norm()).exp() for centroid in centroids]
            total = total - 0.7 * (odds[way] / sum(odds)).log()
            if a is None:
                total = total + 0.5 * smoothed_cross_entropy(model.classifier(embedding), label, 0.1)
                continue
            for j, cell in enumerate(cells):
                epsilon = 1 - (a[j] if gradient else a[j].item())
                total = total + 0.1 * a[j] / a.sum() * (a[j] / a.sum()).log()
                total = total + 0.5 * smoothed_cross_entropy(model.classifier(cell), label, epsilon) / len(cells)
        assert_same_gradients(
            phase([images], labels, 0)[0], total / 12, [p for p in model.parameters() if p.requires_grad]
        )
        assert_close(model(images.flatten(0, 3))[5], pool(maps[0, 1, 1])[0])  # evaluation pools the same way

    @cases("pretraining", ["dense", "gap", "none"])
    @cases("pooling", ["attentive", "gap"])
    def test_table_iv_variants(self, pretraining, pooling, tiny, tmp_path):
        train.main(
            argv("dcap", tiny, tmp_path, f"--pretraining {pretraining} --pooling {pooling} --shot 1 --max-steps 2")
        )
        tuned = state(tmp_path, "finetune-1shot")
        assert ("model.pooling.score.bias" in tuned) == (pooling == "attentive")
        assert (tmp_path / "pretrain-last.pt").exists() == (pretraining != "none")
        if pretraining == "none":
            torch.manual_seed(0)
            before = dcap.Finetune(dcap.Settings(**TINY_DCAP, pooling=pooling), 6, 1).state_dict()
        else:
            before = state(tmp_path, "pretrain")
        for name, frozen in (
            ("model.classifier.weight", pretraining != "none"),
            ("model.backbone.0.0.0.weight", False),
        ):
            assert torch.equal(tuned[name], before[name]) == frozen
            assert_close(tuned[name], before[name], atol=0.05, rtol=0)

    def test_a_3x3_regressor_sees_the_cells_around(self):
        pooling, cells = dcap.AttentivePooling(4, bias=0.3, kernel=3), torch.randn(2, 3, 4)
        padded = F.pad(torch.cat([cells.mean(dim=(0, 1)).expand(2, 3, 4), cells], dim=-1), (0, 0, 1, 1, 1, 1))
        wanted = []
        for row, column in itertools.product(range(2), range(3)):
            around = padded[row : row + 3, column : column + 3].permute(2, 0, 1)
            hidden = (pooling.hidden.weight * around).sum(dim=(1, 2, 3)) + pooling.hidden.bias
            wanted.append((pooling.score.weight[0] @ hidden.maximum(0.1 * hidden) + 0.3).sigmoid())
        assert_close(pooling(cells.view(1, 6, 4), rows=2)[1][0], torch.stack(wanted))

    @cases(("images", "places"), [("queries", [2, 3]), ("support", [0, 1]), ("both", [0, 1, 2, 3])])
    @cases("kind", ["dense", "pooled"])
    def test_what_the_base_loss_classifies(self, images, places, kind):
        weights = dict(meta_weight=0.3, entropy_weight=0.7, dense_weight=0.2, smoothing=0.25)
        phase = dcap.Finetune(dcap.Settings(**TINY_DCAP, **weights, base_images=images, base_loss=kind), 7, 2).eval()
        x, labels = torch.randn(1, 2, 4, 1, 3, 8, 8), torch.tensor([5, 1]).view(1, 2, 1).expand(1, 2, 4)
        losses = []
        for way, place in itertools.product(range(2), places):
            cells = phase.model.descriptors(x[0, way, place])
            embedding, attention, _ = phase.model.pooling(cells)
            pairs = zip(cells[0], 1 - attention[0], strict=True) if kind == "dense" else [(embedding[0], 0.25)]
            losses += [smoothed_cross_entropy(phase.model.classifier(f), labels[0, way, 0], e) for f, e in pairs]
        loss, terms = phase([x], labels, 0)
        assert_close(loss, 0.3 * terms["meta"] + 0.7 * terms["entropy"] + 0.2 * sum(losses) / len(losses))
        assert phase.model.classifier.weight.requires_grad == (kind == "pooled")

    @cases(("bias", "kind", "warns"), [(-3, "dense", True), (2.2, "dense", False), (-3, "pooled", False)])
    def test_sunken_attention_is_noticed_where_it_sets_epsilon(self, bias, kind, warns):
        phase = dcap.Finetune(dcap.Settings(**TINY_DCAP, attention_bias=bias, base_loss=kind), 7, 1)
        _, terms = phase([torch.randn(1, 2, 2, 1, 3, 8, 8)], torch.tensor([[[5, 5], [1, 1]]]), 0)
        warnings = phase.diagnose({name: term.item() for name, term in terms.items()}, 0)
        assert ("--base-loss pooled" in " ".join(warnings)) == warns

    def test_muon_against_a_singular_value_decomposition(self):
        phase = dcap.Pretrain(dcap.Settings(**TINY_DCAP, optimizer="muon", lr=0.05, weight_decay=0.1), 7, 100)
        optimizer, weights = phase.make_optimizer(), list(phase.parameters())
        velocities = [0] * len(weights)
        for step in range(2):
            before = [weight.detach().clone() for weight in weights]
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            phase.update(optimizer, step)
            for i, (old, weight) in enumerate(zip(before, weights, strict=True)):
                gradient = weight.grad + (0 if weight.ndim == 4 else 0.1 * old)
                velocities[i] = 0.9 * velocities[i] + gradient
                direction = gradient + 0.9 * velocities[i]
                if weight.ndim < 4:
                    assert_close(weight.detach(), old - 0.05 * direction)
                    continue
                u, _, v = torch.linalg.svd(direction.flatten(1), full_matrices=False)
                taken = (old * 32**0.5 / old.norm() - weight.detach()).flatten(1) / (0.4 * 0.05)
                assert_close(u.T @ taken @ v.T, 0.92 * torch.eye(len(v)), atol=0.3, rtol=0)

    @pytest.mark.parametrize("pooling", ["attentive", "gap"])
    def test_mirror_pooling_is_the_mean_of_an_image_and_its_mirror(self, pooling):
        plain = dcap.Settings(**TINY_DCAP, pooling=pooling)
        mirrored = dataclasses.replace(plain, mirror_pooling=True)
        single = dcap.make_model("finetune-1shot", plain, 7).eval()
        images = torch.randn(3, 3, 16, 16)
        wanted = (single(images) + single(images[..., list(range(15, -1, -1))])) / 2
        assert not torch.allclose(wanted, single(images))
        for model in (dcap.make_model("finetune-1shot", mirrored, 7), dcap.Finetune(mirrored, 7, 1).model):
            model.load_state_dict(single.state_dict())
            assert_close(model.eval()(images), wanted)
        assert not dcap.make_model("pretrain", mirrored, 7).mirror

    def test_test_scales_pool_the_sizes_that_pillow_makes(self):
        plain = dcap.Settings(**TINY_DCAP)
        scaled = dataclasses.replace(plain, test_scales=(1.5, 1.0, 1.25))
        single, model = (dcap.make_model("finetune-1shot", settings, 7).eval() for settings in (plain, scaled))
        model.load_state_dict(single.state_dict())
        image = torch.randn(3, 24, 24)
        wanted = 0
        for size in (16, 20, 24):
            planes = [np.array(Image.fromarray(plane.numpy()).resize((size, size), Image.BICUBIC)) for plane in image]
            wanted += single(torch.from_numpy(np.stack(planes))[None]) / 3
        assert model.image_size == 24 and not torch.allclose(wanted, single(image[None]), atol=1e-4)
        assert_close(model(image[None]), wanted)
        assert dcap.Finetune(scaled, 7, 1).model.image_size == 16  # training and its validation keep the one size
        for scales in ((), (0.5,), (1, 9), (math.nan,)):
            with pytest.raises(dcap.Refusal, match="--test-scales"):
                dataclasses.replace(plain, test_scales=scales)

    @cases("pooling", ["attentive", "gap"])
    def test_a_coarse_map_follows_the_embedding_into_eq9_alone(self, pooling):
        plain = dcap.Settings(**{**TINY_DCAP, "poolings": 2}, pooling=pooling, base_loss="pooled")
        mapped = dataclasses.replace(plain, coarse_map=2)
        without, phase = dcap.Finetune(plain, 7, 1).eval(), dcap.Finetune(mapped, 7, 1).eval()
        model = dcap.make_model("finetune-1shot", mapped, 7).eval()
        phase.load_state_dict(without.state_dict())
        model.load_state_dict(without.model.state_dict())
        images = 30 * torch.randn(4, 3, 16, 24)
        maps = model.backbone(images)  # (4, 32, 4, 6)
        quarters = [maps[:, :, y : y + 2, x : x + 3].mean(dim=(2, 3)) for y in (0, 2) for x in (0, 3)]
        wanted = torch.cat([without.model(images), torch.stack(quarters, dim=2).flatten(1) / 2], dim=1)
        assert_close(model(images), wanted)

        views, labels = [images.view(1, 2, 2, 1, 3, 16, 24)], torch.tensor([[[5, 5], [1, 1]]])
        terms, terms_without = phase(views, labels, 0)[1], without(views, labels, 0)[1]
        logits = wanted[1::2] @ (wanted[::2] / wanted[::2].norm(dim=1, keepdim=True)).T
        assert_close(terms["meta"], F.cross_entropy(logits, torch.arange(2)))
        assert not torch.allclose(terms["meta"], terms_without["meta"])
        assert_close(terms["dense"], terms_without["dense"])
        assert dcap.make_model("pretrain", mapped, 7)(images).shape == (4, 32)
        for side in (-1, 9):
            with pytest.raises(dcap.Refusal, match="--coarse-map"):
                dataclasses.replace(plain, coarse_map=side)

    def test_held_out_accuracy_pooled_and_by_descriptor(self):
        phase, images = dcap.Pretrain(dcap.Settings(**TINY_DCAP), 3, 100), torch.randn(30, 3, 16, 16)
        classify, labels, maps = phase.model.classifier, torch.arange(30) % 3, phase.model.backbone(images)
        found = phase.measure(images, labels)
        for b, cells in enumerate(maps.flatten(2).mT):
            assert found["held_out"][b] == (classify(cells.mean(dim=0)).argmax() == labels[b])
            assert found["held_out_descriptors"][b] == sum(classify(cell).argmax() == labels[b] for cell in cells) / 16

    def test_any_module_can_be_the_backbone(self):
        class Mine(torch.nn.Sequential):
            def forward(self, x):
                return super().forward(x.view(len(x), 12, 4, -1))  # `view` needs the usual layout

        mine = Mine(torch.nn.Conv2d(12, 5, 1), torch.nn.BatchNorm2d(5))
        settings = dcap.Settings(image_size=16, regressor_kernel=3)
        pretrain = dcap.Pretrain(settings, 7, 100, backbone=mine)
        assert mine[1].training and mine[1].num_batches_tracked == 0
        finetune = dcap.Finetune(settings, 7, 1, pretrain.model.state_dict(), backbone=mine)
        finetune([torch.randn(1, 2, 2, 1, 3, 16, 16)], torch.tensor([[[1, 1], [4, 4]]]), 0)[0].backward()
        assert mine[0].weight.grad.any() and finetune.model(torch.randn(3, 3, 16, 16)).shape == (3, 5)
        with pytest.raises(dcap.Refusal, match="one feature map"):
            dcap.Pretrain(settings, 7, 100, backbone=torch.nn.Flatten())

    def test_the_papers_schedules(self):
        def rates(phase, *steps):
            optimizer, found = phase.make_optimizer(), []
            assert [optimizer.defaults[k] for k in ("momentum", "nesterov", "weight_decay")] == [0.9, True, 5e-4]
            for step in steps:
                phase.update(optimizer, step)
                found += [group["lr"] for group in optimizer.param_groups if group["params"]]
            return pytest.approx(found)

        pretrain, finetune = (
            dcap.Pretrain(dcap.Settings(**TINY_DCAP), 64, 38_400),
            dcap.Finetune(dcap.Settings(**TINY_DCAP), 64, 1),
        )
        assert (pretrain.steps, finetune.steps) == (13_500, 5000)
        assert rates(pretrain, 0, 10_799, 10_800) == [0.1, 0.1, 0.01]
        assert rates(finetune, 3999, 4000) == [1e-3, 1e-2, 1e-4, 1e-3]
        tiered = dcap.Pretrain(dcap.Settings(**TINY_DCAP, epochs=120, lr_drops=(50, 90)), 64, 38_400)
        assert rates(tiered, 50 * 135 - 1, 50 * 135, 90 * 135) == [0.1, 0.01, 0.001]
        assert [dcap.feed(f"finetune-{shot}shot", dcap.Settings())["queries"] for shot in (1, 5)] == [15, 10]


# ---- hct.py ----------------------------------------------------------------------------------------


class TestHct:
    labels = torch.tensor([4, 0, 4])

    def phase(self, name="stage1", **changes):
        """A phase with lively weights, a teacher unlike its student, and 10 steps an epoch."""
        phase = hct.Phase(name, hct.Settings(**TINY_HCT | changes), 5, 40)
        for tensor in phase.state_dict().values():
            tensor += 0.1 * torch.randn_like(tensor)
        return phase, [torch.randn(3, 2, 3, 16, 16), torch.randn(3, 2, 3, 12, 12)]

    def test_vit_s_8_has_dinos_size_and_names(self):
        with torch.device("meta"):
            cascade = hct.Cascade(hct.Settings())
        assert round(sum(p.numel() for p in cascade.sets[0].parameters()) / 1e6, 1) == 21.7
        assert [vit.pos_embed.shape[1] - 1 for vit in cascade.sets] == [784, 392, 196]
        layers = ["patch_embed.proj", "norm"] + [
            f"blocks.{i}.{part}" for i in range(12) for part in "norm1 attn.qkv attn.proj norm2 mlp.fc1 mlp.fc2".split()
        ]
        names = {"cls_token", "pos_embed"} | {f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")}
        assert cascade.sets[0].state_dict().keys() == names

    def test_the_vit_and_its_attention(self):
        phase, _ = self.phase()
        vit, images = phase.student.sets[0], torch.randn(2, 3, 12, 20)
        tokens, logits = baselines.vit(phase.state_dict(), "student.sets.0", images, 2)
        assert_close(vit(images).tokens, tokens)
        assert_close(vit(images, cls_only=True).tokens, tokens[:, :1])
        assert_close(vit(images).patch_logits(), logits.sum(dim=1)[:, 1:, 1:], atol=1e-4, rtol=1e-4)

    def test_drop_path_rises_over_the_blocks_and_is_unbiased(self):
        phase, keeps = self.phase(depth=3, drop_path=0.4)[0].train(), []
        for block in [*phase.student.sets[0].blocks, *phase.teacher.sets[0].blocks]:
            block.register_forward_pre_hook(lambda _, inputs: keeps.append(inputs[1]))
        for model in (phase.student, phase.teacher):
            model(torch.randn(2000, 3, 4, 4))
        assert [keep is None for keep in keeps] == [True, False, False, True, True, True]
        measured = [value.item() for keep in keeps[1:3] for value in ((keep == 0).float().mean(), keep.mean())]
        assert measured == pytest.approx([0.2, 1, 0.4, 1], abs=0.04)

    @cases("reading", ["released", "paper"])
    def test_eq1_and_5_to_7_and_9(self, reading):
        phase, views = self.phase(surrogate_loss=reading)
        wanted, _ = baselines.stage1_loss(
            phase.state_dict(keep_vars=True), views, self.labels, 2, 0.055, reading == "released"
        )
        loss, _ = phase(views, self.labels, step=150)  # epoch 15: half-way through the temperature's rise
        assert_same_gradients(loss, wanted, [p for p in phase.parameters() if p.requires_grad])
        loss.backward()
        assert all(p.grad is None for name, p in phase.named_parameters() if "teacher" in name)

    def test_stage_1_gives_the_losses_of_the_authors_code(self):
        def draw(name, shape):
            return torch.tensor(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)).float()

        sizes = dict(image_size=32, patch=8, depth=2, stage2_depth=2, head_hidden=64, head_bottleneck=32, head_out=256)
        views = dict(local_views=2, local_scale=1.0, drop_path=0, teacher_temperature=(0.04, 0.04))
        rates = dict(teacher_momentum=0.9, epochs=6, warmup_epochs=0, batch_size=4, lr=1e-3)
        phase = hct.Phase("stage1", hct.Settings(**sizes, **views, **rates), classes=64, images=4)
        for name, parameter in phase.named_parameters():
            name = name.replace("teacher.", "student.").replace("teacher_head", "head")
            is_scale = "norm" in name and name.endswith("weight")
            parameter.data = (1 if "surrogates" in name else 0.05) * draw(name, parameter.shape) + is_scale
        batch, optimizer = [draw(name, (4, 2, 3, 32, 32)) for name in ("global", "local")], phase.make_optimizer()
        losses = []
        for step in range(6):
            optimizer.zero_grad()
            loss, _ = phase(batch, torch.tensor([0, 3, 3, 63]), step)
            loss.backward()
            phase.update(optimizer, step)
            losses.append(loss.item())
        # What the authors' unchanged loop gives on these weights and views.
        assert losses == pytest.approx([13.2719, 12.1690, 10.9473, 10.1604, 9.8933, 9.8651], abs=2.5e-4)

    def test_the_kl_divergence_runs_as_the_paper_writes_it(self):
        from scipy.special import softmax
        from scipy.stats import entropy

        image, surrogate = torch.randn(1, 1, 6), torch.randn(1, 6)
        p, z = softmax(image.flatten().numpy()), softmax(surrogate.flatten().numpy())
        assert hct.surrogate_loss(image, surrogate, released=False).item() == pytest.approx(entropy(p, z), rel=1e-4)
        assert hct.surrogate_loss(image, surrogate, released=True).item() == pytest.approx(entropy(z, p), rel=1e-4)

    def test_eq3_and_4_with_schedules_clipping_teacher_and_centre(self):
        phase, views = self.phase(epochs=4, warmup_epochs=1, teacher_momentum=0.5, lr=0.01)
        plain, optimizer = baselines.Stage1(phase.state_dict(), 2), phase.make_optimizer()
        for each in (plain.optimizer, optimizer):
            for group in each.param_groups:
                group["eps"] = 1e-3  # or Adam would blow rounding up where the true gradient is 0
        for step, lr in ((0, 0.001), (9, 0.01), (10, 0.01), (25, (0.01 + 1e-6) / 2)):
            wave = (1 + math.cos(math.pi * step / 40)) / 2
            plain(views, self.labels, lr, 0.4 - 0.36 * wave, 1 - 0.5 * wave, 0.04 + 0.03 * step / 300, step < 10)
            optimizer.zero_grad()
            phase(views, self.labels, step)[0].backward()
            phase.update(optimizer, step)
            assert_close(phase.state_dict(), plain.w, atol=5e-5, rtol=0)

    def test_sharp_surrogates_with_a_temperature_are_cross_entropy(self):
        phase, views = self.phase(surrogate_std=1e4, surrogate_temperature=0.1, head_hidden=0)
        head, z = phase.objectives[0].head, phase.objectives[0].surrogates["class"]
        features = F.linear(phase.student(views[0].flatten(0, 1)), *head.mlp.parameters())
        cosines = F.cosine_similarity(features[:, None], head.last_layer.weight, dim=-1)
        log = phase(views, self.labels, 0)[1]
        assert_close(log["class1"], F.cross_entropy(cosines / 0.1, z.argmax(dim=1)[self.labels].repeat_interleave(2)))
        assert 0.7 < log["class_spread1"] < 1.2

    def test_the_surrogates_have_their_own_rate(self):
        phase, views = self.phase(surrogate_lr=0.03, surrogate_decay=0, warmup_epochs=0, lr=0.1)
        optimizer, z = phase.make_optimizer(), phase.objectives[0].surrogates["class"]
        before = z.detach().clone()
        phase(views, self.labels, 0)[0].backward()
        phase.update(optimizer, 0)  # Adam's first step is its rate, and only the batch's classes move
        assert_close((z - before).abs().amax(dim=1), torch.tensor([0.003, 0, 0, 0, 0.003]))

    def test_eq10_through_the_cascade(self):
        phase, views = self.phase("stage2")
        phase, views = phase.double(), [view.double() for view in views]
        phase.objectives.float()
        w = phase.state_dict(keep_vars=True)

        def cascade(who, image):
            x, side, outputs = image[None], image.shape[-1] // 4, []
            adjacency = spectral.grid_adjacency(side, side)
            for index in range(3):
                tokens, logits = baselines.vit(w, f"{who}.sets.{index}", x, 2)
                outputs.append(tokens[0, 0].float())
                k = math.ceil((tokens.shape[1] - 1) / 2)
                pooled, _, adjacency = spectral.spectral_pool(
                    tokens[:, 1:], logits.mean(dim=1)[:, 1:, 1:].float(), adjacency, k
                )
                x = torch.cat([tokens[:, :1], pooled], dim=1)
            return torch.stack(outputs)

        every = [view[:, i] for view in views for i in range(2)]
        student, teacher = (
            [torch.stack([cascade(who, image) for image in view]) for view in every] for who in ("student", "teacher")
        )
        wanted = 0
        for i in range(2):
            s = [baselines.head(w, f"objectives.{i}.head", view[:, i + 1]) for view in student]
            t = [baselines.head(w, f"objectives.{i}.teacher_head", view[:, i + 1]) for view in teacher[:2]]
            wanted = wanted + baselines.dino_loss(s, t, w[f"objectives.{i}.centre"], 0.04)
            wanted = wanted + 30 * baselines.surrogate_loss(
                s[:2], w[f"objectives.{i}.surrogates.class"][self.labels], True
            )
        assert_same_gradients(
            phase(views, self.labels, 0)[0], wanted, [p for p in phase.parameters() if p.requires_grad]
        )

    @cases(("name", "one_by_one", "moving"), [("stage2", False, "12"), ("stage2", True, "1"), ("stage3", True, "2")])
    def test_frozen_transformers_stay_bit_identical_and_run_once(self, name, one_by_one, moving):
        phase, views = self.phase(name, one_by_one=one_by_one, drop_path=0.5, stage2_warmup_epochs=0)
        before, optimizer, calls = copy.deepcopy(phase.state_dict()), phase.make_optimizer(), []
        phase.student.sets[0].register_forward_hook(lambda vit, *_: calls.append(vit.training))
        phase.train()(views, self.labels, 0)[0].backward()
        phase.update(optimizer, 0)
        changed = {
            k.split(".")[2] for k, v in phase.state_dict().items() if ".sets." in k and not torch.equal(v, before[k])
        }
        assert changed == set(moving) and calls == [False, False]  # the global views, then the local ones

    @cases(
        ("weights", "terms"),
        [
            ((1, 0, 0, 0), "dino"),
            ((1, 0, 0, 1), "dino ce"),
            ((1, 0, 0.1, 0), "dino patch"),
            ((1, 1, 0, 0), "dino class"),
            ((1, 1, 0.1, 0), "dino class patch"),
            ((0, 0, 0, 1), "ce"),
        ],
    )
    def test_table_6_rows(self, weights, terms):
        names = ("dino", "class", "patch", "ce")
        phase, views = self.phase(**{f"{name}_weight": weight for name, weight in zip(names, weights, strict=True)})
        loss, log = phase(views, self.labels, step=2600)  # after epoch 250, when the patch loss has ended
        loss.backward()
        assert {name for name in names if f"{name}1" in log} == set(terms.split())
        assert all(p.grad is not None for p in phase.parameters() if p.requires_grad)  # as DDP demands
        assert_close(loss, log.get("dino1", 0) + 16 * log.get("class1", 0) + log.get("ce1", 0))
        if "ce" in terms:
            classify = phase.objectives[0].classifier
            wanted = sum(F.cross_entropy(classify(phase.student(views[0][:, i])), self.labels) for i in range(2)) / 2
            assert_close(log["ce1"], wanted)

    @cases(
        "changes", [{}, {"solver": "filter"}, {"pooling": "released"}, {"pooling": "grid"}, {"position_start": "waves"}]
    )
    def test_flat_images_and_odd_token_counts(self, changes):
        cascade = hct.Cascade(hct.Settings(**TINY_HCT | changes | {"image_size": 20})).eval()
        outputs, _ = cascade.run(hct.Flow(torch.zeros(2, 3, 20, 20)), 0, 3, patches=True)
        assert [out.tokens.shape[1] - 1 for out in outputs] == (
            [25, 15, 9] if "grid" in changes.values() else [25, 13, 7]
        )
        assert all(out.tokens.isfinite().all() for out in outputs)

    @cases(
        ("changes", "options"),
        [
            ({}, {}),
            ({"solver": "filter"}, {"solver": "filter"}),
            ({"pooling": "released"}, {"released": True}),
            ({"seeding": "kmeans++"}, {"power": 2}),
        ],
    )
    def test_the_cascade_pools_as_its_settings_say(self, changes, options):
        cascade = self.phase("stage2", image_size=32, **changes)[0].student.eval()
        images, adjacency = torch.randn(3, 3, 32, 32), spectral.grid_adjacency(8, 8)
        tokens, logits = baselines.vit(cascade.state_dict(), "sets.0", images, 2)
        logits = (logits.sum(dim=1) if "released" in options else logits.mean(dim=1))[:, 1:, 1:]
        labels = cascade.run(hct.Flow(images), 0, 1)[1].labels
        for b in range(3):
            one = (tokens[b : b + 1, 1:], logits[b : b + 1], adjacency, 32)
            assert torch.equal(labels[b], spectral.spectral_pool(*one, **options, generator=torch.manual_seed(0))[1][0])
            assert torch.equal(labels[b], spectral.spectral_pool(*one)[1][0]) == (not options)

    def test_waves_against_a_loop(self):
        table = hct.ViT(hct.Settings(**TINY_HCT, position_start="waves"), 1).pos_embed[0, 1:]
        for row, column in itertools.product(range(4), range(4)):
            rates = [math.pi / 2 / 4 ** (i / 4) for i in range(4)]
            wanted = [wave(x * rate) / 2 for x in (row, column) for wave in (math.sin, math.cos) for rate in rates]
            assert table[4 * row + column].tolist() == pytest.approx(wanted, abs=1e-6)

    @cases(("width", "std"), [(384, 0.02), (96, 0.04)])
    def test_first_weights_scale_with_the_width(self, width, std):
        block = hct.ViT(hct.Settings(width=width), 1).blocks[0]
        assert block.mlp["fc1"].weight.std().item() == pytest.approx(std, rel=0.03) and not block.mlp["fc1"].bias.any()

    def test_the_multi_crop_is_dinos(self):
        colours = dict(jitter=0.8, grey=0.2, sigma=(0.1, 2.0))
        assert [data.View(**view) for view in hct.feed("stage1", hct.Settings())["views"]] == [
            data.View(224, 2, (0.4, 1.0), blur=(1.0, 0.1), solarise=(0.0, 0.2), **colours),
            data.View(96, 8, (0.05, 0.4), blur=(0.5,), **colours),
        ]

    def test_the_drift_warning_spares_the_published_run(self):
        with torch.device("meta"):
            phase = hct.Phase("stage1", train.plan(["hct", "--preset", "paper"]).settings, 64, 38_400)
        assert (phase.settings.surrogate_lr, phase.settings.surrogate_decay) == (0.6, 1.67)

        def warned(spreads):
            return [bool(phase.diagnose({"class_spread1": s}, 300 * epoch)) for epoch, s in spreads.items()]

        assert not any(warned({12: 0.70, 16: 0.49, 20: 0.29, 30: 0.12, 400: 0.05}))  # eight copies, simulated
        assert warned({12: 0.43, 16: 0.19, 20: 0.13}) == [False, True, True]  # four, as in the run that failed

    def test_views_round_to_whole_patches(self):
        assert [view["size"] for view in hct.feed("stage1", hct.Settings())["views"]] == [224, 96]
        assert [view["size"] for view in hct.feed("stage1", hct.Settings(patch=14))["views"]] == [224, 98]
        assert hct.Settings(image_size=84).view_size() == 80
        with pytest.raises(ValueError, match="no multiple of the patch"):
            self.phase()[0].student(torch.zeros(1, 3, 18, 18))

    def test_collapse_is_noticed(self):
        phase, views = self.phase(epochs=4)
        for layer in phase.objectives[0].teacher_head.mlp[::2]:
            layer.bias.zero_()  # or the biases alone would decide a random teacher's output

        def warnings():
            return " ".join(phase.diagnose({k: v.item() for k, v in phase(views, self.labels, 30)[1].items()}, 30))

        assert warnings() == ""
        phase.objectives[0].surrogates["class"].data[:] = torch.randn(20)
        assert "--surrogate-lr" in warnings() and "teacher" not in warnings()
        phase.teacher.sets[0].norm.weight.zero_()
        assert "--teacher-temperature" in warnings()


# ---- data.py ---------------------------------------------------------------------------------------


def noise(seed=0, shape=(12, 16, 3)):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def photo(side=64):
    """A smooth, colourful image."""
    return Image.fromarray(noise(1, (8, 8, 3))).resize((side, side), Image.Resampling.BICUBIC)


def write_images(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise(sum(name.encode()))).save(root / name, "PNG")


def listing(split):
    return [(split.classes[label], Path(path).name) for label, path in zip(split.labels, split.paths, strict=True)]


@pytest.fixture(scope="session")
def cifar(tmp_path_factory):
    """A folder with CIFAR-100's archive in miniature: 2 + 1 images a class, whose red is their label."""
    named = {n for benchmark in data.CIFAR_CLASSES.values() for names in benchmark.values() for n in names.split()}
    parts = {"meta": {"fine_label_names": sorted(named | set(convert.OTHER_CIFAR_CLASSES.split()))}}
    for part, labels in (("train", [*range(100)] * 2), ("test", [*range(100)])):
        planes = noise(2, (len(labels), 3, 1024))
        planes[:, 0], planes[:, 1] = np.array(labels)[:, None], np.arange(1024) // 32
        parts[part] = {"data": planes.reshape(-1, 3072), "fine_labels": labels}
    folder = tmp_path_factory.mktemp("cifar")
    with tarfile.open(folder / "cifar-100-python.tar.gz", "w:gz") as archive:
        for name, content in parts.items():
            member, blob = tarfile.TarInfo(f"cifar-100-python/{name}"), pickle.dumps(content, 2)
            member.size = len(blob)
            archive.addfile(member, io.BytesIO(blob))
    return folder


class Trap:
    """Unpickling this the usual way would make a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


class TestData:
    @cases("kind", ["L", "P", "1", "CMYK", "RGBA", "LA", "transparent P", "16-bit", "rotated"])
    def test_photos_look_as_in_a_viewer(self, kind, tmp_path):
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
        seen = data.open_image(tmp_path / "photo")
        assert seen.mode == "RGB" and np.abs(np.array(seen).astype(float) - wanted).max() <= 1

    def test_a_messy_folder(self, tmp_path, capsys):
        write_images(
            tmp_path,
            "猫/b.PNG",
            "猫/A.JPG",
            "猫/no suffix",
            "猫/trip/c.png",
            "猫/._b.PNG",
            "猫/.cache/x.png",
            "cafe\u0301/é.png",
            "__MACOSX/猫/b.png",
            "猫/Thumbs.db",
        )
        (tmp_path / "猫/notes.txt").write_text("BMW and other notes")
        (tmp_path / "猫/IMG_1.HEIC").write_bytes(b"x")
        (tmp_path / "猫/IMG_2").write_bytes(b"\0\0\0\x18ftypheic")
        (tmp_path / "猫/trip/loop").symlink_to(tmp_path / "猫")
        (tmp_path / "linked").symlink_to(tmp_path / "cafe\u0301")
        split = data.from_folders(data.subfolders(tmp_path))
        assert listing(split) == [("café", "é.png"), ("linked", "é.png")] + [
            ("猫", name) for name in ("A.JPG", "b.PNG", "no suffix", "c.png")
        ]
        assert re.search(r"2 images cannot be decoded.*IMG_1.HEIC.*IMG_2", capsys.readouterr().err)

    @cases("names", [("train", "val", "test"), ("Meta-Train", "validation", "meta_test"), ("base", "VALID", "novel")])
    def test_split_folders(self, names, tmp_path):
        write_images(
            tmp_path / "unpacked",
            *(f"{folder}/{label}/1.png" for folder, label in zip(names, ("train", "b", "c"), strict=True)),
        )
        assert [data.load_split(tmp_path, split).classes for split in data.SPLITS] == [["train"], ["b"], ["c"]]

    def test_class_folders_get_a_seeded_split_that_a_run_can_pin(self, tmp_path):
        names = ["train", "test", "data", "splits", *(f"class{i}" for i in range(21))]
        write_images(tmp_path, *(f"{name}/1.png" for name in names))
        found = {split: data.load_split(tmp_path, split).classes for split in data.SPLITS}
        assert [len(classes) for classes in found.values()] == [15, 5, 5] and sorted(sum(found.values(), [])) == sorted(
            names
        )
        write_images(tmp_path, *(f"new{i}/1.png" for i in range(30)))
        assert data.load_split(tmp_path, "test", recorded=found).classes == found["test"]

    @cases(
        "text",
        ["cat\ndog\n", "\ufeffCat\r\n\r\n DOG \r\n", "Training classes\ncat\ndog", '"cat";;\n"dog";;\n;;', "dog,cat"],
    )
    def test_class_lists(self, text, tmp_path):
        write_images(tmp_path / "data", "cat/1.png", "dog/1.png", "eel/1.png", "fox, red/1.png")
        (lists := tmp_path / "splits/bertinetto").mkdir(parents=True)
        for name, content in (("Train.TXT", text), ("val.txt", "eel"), ("test.txt", "fox, red")):
            (lists / name).write_bytes(content.encode())
        assert [data.load_split(tmp_path, split).classes for split in data.SPLITS] == [
            ["cat", "dog"],
            ["eel"],
            ["fox, red"],
        ]
        (lists / "Train.TXT").write_text("catt\ndog")  # no title: it leaves a folder unaccounted for
        with pytest.raises(ValueError, match="'catt'"):
            data.load_split(tmp_path, "train")

    @cases(
        "text",
        [
            "filename,label\na.png,cat\nb.png,dog\nc.png,cat\n",
            "\ufeffFileName;Class\r\n\r\nC.PNG;cat\r\n;\r\nb.png;dog\r\na.png;CAT\r\n",
            'My split, 2026\n\n"class_name"\t"image_name"\n"cat"\t"a"\n"dog"\t"b"\n"cat"\t"c"\n',
            "sep=,\n,filename, label,\n0,images\\a.png, cat,\n1,b.png , dog,\n2,c.png, cat,\n3,c.png, cat,\n",
            pytest.param(f"file,notes,label\na.png,{20_000 * 'x'},cat\nb.png,,dog\nc.png,,cat", id="long note"),
        ],
    )
    @cases("place", ["train.csv", "split/Train.CSV"])
    def test_csv(self, text, place, tmp_path):
        write_images(tmp_path / "images", "a.png", "b.png", "c.png", "unlisted.png")
        (tmp_path / place).parent.mkdir(exist_ok=True)
        (tmp_path / place).write_bytes(text.encode())
        assert listing(data.load_split(tmp_path, "train")) == [("cat", "a.png"), ("cat", "c.png"), ("dog", "b.png")]

    @cases(
        ("content", "message"),
        [
            (b"a.png,cat", "no header"),
            (b"filename,label\nz.png,cat", "z.png"),
            (b"filename,label\n\na.png,", "line 3"),
            (b"filename,label\na.png,cat\na.png,dog", "two classes"),
            (b"filename,label\na.png,Eel", "in both"),
            ("filename,label".encode("utf-16"), "UTF-8"),
            (b"filename,label\na.png,fox,red\nc.png,cat", "line 2 has more cells"),
            (b"filename,label\nb.png,cat", "b.png in two splits"),
            (b'filename,label,note\na.png,cat,"seen\nonce, here"', "line 2: a quoted cell runs over"),
            pytest.param(b"filename,label\na.png," + 200_000 * b"x", "line 2 is longer than 100,000", id="long"),
        ],
    )
    def test_bad_csv(self, content, message, tmp_path):
        write_images(tmp_path / "images", "a.png", "b.png")
        (tmp_path / "train.csv").write_bytes(content)
        (tmp_path / "test.csv").write_text("filename,label\nb.png,eel")
        with pytest.raises(ValueError, match=message):
            data.load_split(tmp_path, "train")

    @cases(
        ("extra", "message"),
        [
            ("val/Cat", "class Cat is in both"),
            ("train/empty", "empty holds no images"),
            ("valid/x", "could be the val split"),
        ],
    )
    def test_bad_folders(self, extra, message, tmp_path):
        write_images(tmp_path, "train/cat/1.png", "val/dog/1.png")
        (tmp_path / extra).mkdir(parents=True)
        with pytest.raises(ValueError, match=message):
            data.load_split(tmp_path, "train")

    def test_small_images_are_decoded_once_into_one_tensor(self, tmp_path, monkeypatch):
        images = [noise(i, (5 + i, 9, 3)) for i in range(3)]
        for i, image in enumerate(images):
            Image.fromarray(image).save(tmp_path / f"{i}.png")
        split = data.from_folders({"a": tmp_path})
        kept = split.decoded()
        monkeypatch.setattr(data, "CACHE_BYTES", 200)
        assert split.decoded().pixels is None and np.array_equal(split.decoded().array(2), images[2])
        shutil.rmtree(tmp_path)
        part = kept.subset(np.array([2, 1]))
        assert part.pixels is kept.pixels and np.array_equal(part.image(0), images[2])
        assert "3 images of 5 to 7 px (2 enlarged to 7 px)" in kept.describe(7)

    @posix
    def test_a_huge_image_is_refused_from_its_header(self, tmp_path):
        for side in (9000, 30_000):
            (tmp_path / f"{side}.ppm").write_bytes(b"P6 %d %d 255\n" % (side, side))
        python(
            "-c",
            f"""if True:
            import data, pytest, resource
            used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + 10**8, -1))
            for side in (9000, 30000):
                with pytest.raises(ValueError, match="80,000,000 pixels"):
                    data.open_image(f"{tmp_path}/{{side}}.ppm")""",
        )

    @cases(("benchmark", "sizes"), [("cifar-fs", [64, 16, 20]), ("fc100", [60, 20, 20])])
    def test_cifar(self, benchmark, sizes, cifar):
        splits = [data.load_split(benchmark, name, cifar) for name in data.SPLITS]
        names = sorted(name for split in splits for name in split.classes)
        assert [len(split.classes) for split in splits] == sizes and len(set(names)) == 100
        for split in splits:
            assert np.bincount(split.labels).tolist() == [3] * len(split.classes)
            assert [names[split.array(i)[3, 5, 0]] for i in range(len(split))] == [
                split.classes[c] for c in split.labels
            ]
            assert split.image(0).getpixel((5, 3))[1] == 3  # green is the row
        assert [path.name for path in cifar.iterdir()] == ["cifar-100-python.tar.gz"]

    def test_cifar_by_path_unpacked_and_cut_off(self, cifar, tmp_path):
        archive = cifar / "cifar-100-python.tar.gz"
        shutil.unpack_archive(archive, tmp_path)
        wanted = data.load_split("cifar-fs", "val", cifar)
        for source in (archive, tmp_path / "cifar-100-python", "cifar-fs"):
            assert torch.equal(data.load_split(source, "val", tmp_path).pixels, wanted.pixels)
        for content in (archive.read_bytes()[: archive.stat().st_size // 2], b"<html>"):
            (tmp_path / archive.name).write_bytes(content)
            with pytest.raises(ValueError, match="cifar-100-python.tar.gz is cut off.*put it in its place"):
                data.load_split("cifar-fs", "val", tmp_path)

    @cases(("name", "wanted"), [("cifar-fs", "ac17a59c8e8d"), ("fc100", "13688fae5b65")])
    def test_the_splits_have_the_published_lists_checksum(self, name, wanted, cifar):
        classes = [data.load_split(name, split, cifar).classes for split in data.SPLITS]
        assert hashlib.sha256(json.dumps(classes).encode()).hexdigest()[:12] == wanted

    @real_data
    @cases("benchmark", ["cifar-fs", "fc100"])
    def test_the_splits_are_the_published_ones(self, benchmark, cifar):
        published = json.loads((REAL / "splits" / f"{benchmark}.json").read_text())
        assert {name: data.load_split(benchmark, name, cifar).classes for name in data.SPLITS} == published

    @cases("fault", [None, "checksum", "missing", "cut", "stalled"])
    def test_download(self, fault, cifar, tmp_path, monkeypatch):
        content, done = (cifar / "cifar-100-python.tar.gz").read_bytes(), threading.Event()

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(404 if fault == "missing" else 200)
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                with contextlib.suppress(OSError):
                    self.wfile.write(content[:1000] if fault in ("cut", "stalled") else content)
                done.wait(10 if fault == "stalled" else 0)

        with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.handle_request, daemon=True).start()
            monkeypatch.setenv("no_proxy", "127.0.0.1")
            monkeypatch.setattr(data, "CIFAR_URL", f"http://127.0.0.1:{server.server_port}/cifar")
            monkeypatch.setattr(data, "CIFAR_MD5", hashlib.md5(b"" if fault == "checksum" else content).hexdigest())
            monkeypatch.setattr(
                data, "download", functools.partial(data.download, timeout=0.3 if fault == "stalled" else 9)
            )
            if fault:
                with pytest.raises(ValueError, match="by hand and put it at .*cifar-100-python.tar.gz"):
                    data.load_split("fc100", "test", tmp_path)
            else:  # the server answers once
                assert [len(data.load_split("fc100", name, tmp_path)) for name in ("test", "train")] == [60, 180]
            done.set()
        assert len(list(tmp_path.iterdir())) == (not fault)

    def test_a_pickle_cannot_run_code(self, tmp_path):
        with pytest.raises(ValueError, match="asks to run .*mkdir"):
            data.unpickle(io.BytesIO(pickle.dumps(Trap(tmp_path / "ran"))), "x.pkl")
        assert not (tmp_path / "ran").exists()

    def test_the_demos_splits_share_no_class(self):
        classes = [data.load_split("demo", name).classes for name in data.SPLITS]
        assert len(set(sum(classes, []))) == sum(map(len, classes)) == 60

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
    def test_colour_against_pillow(self, operation, largest, mean):
        image, changes = photo(), ["brightness", "contrast", "saturation", "hue"]
        x = data.to_float(torch.tensor(np.array(image))[None])
        for draw in (0.0, 0.3, 0.99):
            draws, order = torch.full((1, data.COLOUR_DRAWS), draw), []
            if operation in changes:
                order, view = [changes.index(operation)], data.View(64, jitter=1)
                wanted = baselines.jitter(image, order[0], (2 * draw - 1) * (0.4, 0.4, 0.2, 0.1)[order[0]])
            elif operation == "blur":
                view, wanted = data.View(64, blur=(1,)), image.filter(ImageFilter.GaussianBlur(0.1 + 1.9 * draw))
            elif operation == "grey":
                view, wanted = data.View(64, grey=1), image.convert("L").convert("RGB")
            else:
                view, wanted = data.View(64, solarise=(1,)), ImageOps.solarize(image)
            error = (
                255 * data.colour(x, view, draws, order)[0].permute(1, 2, 0) - torch.tensor(np.array(wanted))
            ).abs()
            error = error[5:-5, 5:-5] if operation == "blur" else error  # Pillow repeats the border's pixels
            assert error.max() <= largest and error.mean() <= mean

    def test_each_change_comes_with_its_chance(self):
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
    def test_resizing_against_pillow(self, width, size):
        image = photo(100).crop((0, 0, width, 3 * width // 4))
        wanted = image.resize((size, size), Image.Resampling.BICUBIC)
        assert np.abs(data.resize(np.array(image), size, size) - np.array(wanted).astype(int)).max() <= 2

    def test_evaluation_resizes_to_256_and_crops_224(self):
        image = photo(200).crop((0, 0, 200, 100))
        wanted = np.array(image.resize((512, 256), Image.Resampling.BICUBIC).crop((144, 16, 368, 240))) / 255
        wanted = (wanted - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        assert np.abs(data.prepare([image], 224, 0.875)[0].permute(1, 2, 0).numpy() - wanted).max() < 0.04
        assert data.centre_crop(noise(0, (1, 100_000, 3)), 224).shape == (224, 224, 3)

    def test_random_crops_cover_their_range(self, monkeypatch):
        monkeypatch.setattr(data, "resize", lambda crop, *_: crop)
        image, view = np.dstack([*np.mgrid[:200, :200]] * 2), data.View(8, area=(0.05, 0.4))
        crops = [data.random_crop(image, view, row) for row in np.random.default_rng(0).random((3000, 32)).tolist()]
        h, w = np.array([crop.shape[:2] for crop in crops]).T
        assert np.quantile(h * w / 200**2, (0, 0.5, 1)) == pytest.approx([0.05, 0.225, 0.4], abs=0.01)
        assert np.quantile(w / h, (0, 0.5, 1)) == pytest.approx([3 / 4, 1, 4 / 3], abs=0.03)
        assert (min(map(np.min, crops)), max(map(np.max, crops))) == (0, 199)

    def test_tasks_are_distinct_uniform_and_seeded(self):
        from scipy.stats import chisquare

        labels = np.random.default_rng(0).permutation(np.repeat([3, 10, 11, 40], [4, 5, 6, 7]))
        tasks = data.sample_tasks(labels, 3, 4, 6000, seed=1)
        assert all(len(set(task.flat)) == 12 and len(set(labels[task[:, 0]])) == 3 for task in tasks)
        assert (labels[tasks] == labels[tasks[..., :1]]).all()
        for way, place in ((0, 0), (2, 3)):  # each class is as likely in any place, and each of its images
            assert chisquare(np.bincount(tasks[:, way, place]), 6000 / 4 / np.bincount(labels)[labels]).pvalue > 0.001
        assert np.array_equal(data.sample_tasks(labels, 3, 4, 10, seed=1), tasks[:10])
        assert not np.array_equal(data.sample_tasks(labels, 3, 4, 10, seed=2), tasks[:10])

    def test_an_epoch_sees_each_image_once_and_half_are_mirrored(self):
        split = data.load_split("demo", "val")
        batches = data.Batches(split, [data.View(32)], 100)
        first, second = (
            np.concatenate([batches.indices(step) for step in steps]) for steps in (range(6), range(6, 12))
        )
        assert sorted(first) == sorted(second) == list(range(600)) and not np.array_equal(first, second)
        seen = data.finish(batches[0], batches.views, CPU)[0][:, 0]
        originals = data.prepare(map(split.image, first[:100]), 32)
        same, mirrored = ((seen == x).flatten(1).all(dim=1) for x in (originals, originals.flip(-1)))
        assert (same ^ mirrored).all() and 35 < mirrored.sum() < 65
        assert batches[0].labels.tolist() == split.labels[first[:100]].tolist()

    @cases("episode", [None, (3, 2)])
    def test_processes_share_out_one_batch(self, episode):
        split, views = data.load_split("demo", "val"), [data.View(8, 2, (0.1, 1), 0.8, 0.2, (0.5,))]

        def batch(step, seed=0, rank=0, world=1):
            return data.finish(data.Batches(split, views, 6, episode, seed, rank, world)[step], views, CPU)[0]

        for rank in range(3):
            assert_close(batch(7, 0, rank, 3), batch(7)[rank::3])
        assert not torch.equal(batch(7), batch(8)) and not torch.equal(batch(7), batch(7, seed=1))


SHARES = {"train": ["ant", "bee 2"], "val": ["cat", "dog"], "test": ["eel", "fox"]}


def zoo(root):
    """Two images of each class in `SHARES`, under images/. Returns what a reader must find."""
    for name in itertools.chain(*SHARES.values()):
        write_images(root / "images", f"{name}/a {name}.png", f"{name}/b {name}.PNG")
    return {
        split: [(name, file) for name in names for file in (f"a {name}.png", f"b {name}.PNG")]
        for split, names in SHARES.items()
    }


def read_all(root, **options):
    return {name: listing(data.load_split(root, name, **options)) for name in data.SPLITS}


def numbered(rows):
    """Labels that start from 0 in every split."""
    return [sorted({name for name, _ in rows}).index(name) for name, _ in rows]


LAYOUTS = {  # a split's file, from its (class, file) rows
    "classes.json": lambda rows: json.dumps(
        {"class_names": ["x", "y"], "class_roots": [f"C:\\sets\\zoo\\{name}\\" for name, _ in rows[::2]]}
    ),
    "names.json": lambda rows: "\ufeff" + json.dumps([name.upper() for name, _ in rows[::2]], indent=1),
    "images.json": lambda rows: json.dumps(
        {
            "label_names": ["not", "in", "order"],
            "image_names": [f"/far/away/{name}/{file}" for name, file in rows],
            "image_labels": numbered(rows),
        }
    ),
    "numbers.txt": lambda rows: "".join(
        f"./images/{name}/{file} {n}\n" for (name, file), n in zip(rows, numbered(rows), strict=True)
    ),
    "titled.TXT": lambda rows: "path\tlabel\r\n\r\n" + "".join(f'"{file}"\t{name}\r\n' for name, file in rows),
    "paths.txt": lambda rows: "\n".join(f"{name}\\{file}" for name, file in rows),
    "extra.csv": lambda rows: "filename,label\n" + "".join(f"{file},{name},7,,1\n" for name, file in rows),
}


class TestReaders:
    @cases("layout", LAYOUTS)
    @cases("place", [".", "splits"])
    def test_files_named_after_the_splits_are_read(self, layout, place, tmp_path):
        wanted = zoo(tmp_path)
        (tmp_path / place).mkdir(exist_ok=True)
        for name, rows in zip(("base", "Val", "novel"), wanted.values(), strict=True):
            (tmp_path / place / (name + Path(layout).suffix)).write_bytes(LAYOUTS[layout](rows).encode())
        assert read_all(tmp_path) == wanted and not data.load_split(tmp_path, "test").drawn_from
        assert listing(data.load_split(tmp_path, "all")) == sum(wanted.values(), [])

    @cases(
        ("file", "content", "message"),
        [
            ("test.xlsx", "PK", "test.xlsx is named after a split"),
            ("test.json", "{", "not valid JSON"),
            ("test.json", '{"annotations": []}', "has no list of"),
            ("test.json", '{"image_names": ["a"], "image_labels": []}', "has no list of"),
            ("test.json", '["owl"]', "'owl', but no class folder"),
            ("test.txt", "eel/a eel.png 0\nnot a row", "line 2"),
            ("test.txt", "fox/a eel.png 0", "0 images"),
        ],
    )
    def test_or_refused(self, file, content, message, tmp_path):
        zoo(tmp_path)
        (tmp_path / file).write_text(content)
        with pytest.raises(data.Refusal, match=message):
            data.load_split(tmp_path, "test")

    @cases("inside", [".", "images"])
    def test_split_files_beside_split_folders_must_agree(self, inside, tmp_path, capsys):
        write_images(tmp_path / inside, "train/ant/1.png", "val/bee/1.png", "test/cat/1.png")
        (tmp_path / "train.py").write_text("print()")
        (tmp_path / "test.txt").write_text("cat/1.png 0")
        (tmp_path / "val.zip").write_text("PK")
        assert data.load_split(tmp_path, "test").classes == ["cat"]
        assert re.fullmatch(r"warning: \S*val.zip is not used.*\n", capsys.readouterr().err)
        (tmp_path / "test.json").write_text('["ant"]')
        with pytest.raises(data.Refusal, match="test.json lists ant, which is a train class"):
            data.load_split(tmp_path, "train")

    def test_an_old_run_keeps_its_recorded_split(self, tmp_path, capsys):
        zoo(tmp_path)
        for name, classes in SHARES.items():
            (tmp_path / f"{name}.json").write_text(json.dumps({"class_names": classes}))
        recorded = dict(SHARES, train=SHARES["test"], test=SHARES["train"])
        split = data.load_split(tmp_path, "test", recorded=recorded)
        assert (split.classes, split.count_classes()) == (SHARES["train"], "2 of 6 classes")
        assert "test.json has other test classes than the run recorded" in capsys.readouterr().err

    @cases("column", [False, True])
    def test_one_table_of_labels(self, column, tmp_path):
        wanted = zoo(tmp_path)
        drawn = read_all(tmp_path)  # from the class folders, which now go
        for folder in list((tmp_path / "images").iterdir()):
            for file in list(folder.iterdir()):
                file.rename(folder.parent / file.name)
            folder.rmdir()
        rows = [
            f"{i};{file};{name};{split.title()}" for split in wanted for i, (name, file) in enumerate(wanted[split])
        ]
        (tmp_path / "Labels.csv").write_text("\n".join([f"id;Image;Class;{'Split' if column else 'note'}", *rows]))
        assert read_all(tmp_path) == (wanted if column else drawn) and wanted != drawn
        assert data.load_split(tmp_path, "val").drawn_from == (0 if column else 6)

    @cases("name", ["train_test_split.txt", "metadata.csv"])
    def test_a_file_that_may_say_more_than_the_folders_is_mentioned(self, name, tmp_path, capsys):
        zoo(tmp_path)
        (tmp_path / name).write_text("file,label")
        assert data.load_split(tmp_path, "test").drawn_from == 6
        assert f"{name} is not used" in capsys.readouterr().err

    @cases("target", ["..", "../..", "../../test", "../../test/cat", "../../test/cat/1.png", "../bee"])
    def test_no_link_brings_in_another_classs_images(self, target, tmp_path, capsys):
        write_images(tmp_path, "set/train/ant/1.png", "set/train/bee/1.png", "set/test/cat/1.png", "more/2.png")
        (tmp_path / "set/train/ant/leak.png").symlink_to(target)
        (tmp_path / "set/train/ant/more").symlink_to(tmp_path / "more")
        assert listing(data.load_split(tmp_path / "set", "train")) == [
            ("ant", "1.png"),
            ("ant", "2.png"),
            ("bee", "1.png"),
        ]
        assert "leak.png" in capsys.readouterr().err

    @cases(
        ("link", "target", "message"),
        [
            ("owl", "nowhere", "owl is a link that leads nowhere"),
            ("owl", "../test/cat", "one folder, in two splits"),
            ("owl", "..", "link to a folder of other classes"),
            ("cafe\u0301", "caf\xe9", "different Unicode forms"),
        ],
    )
    def test_no_class_vanishes_or_doubles(self, link, target, message, tmp_path):
        write_images(tmp_path, "train/caf\xe9/1.png", "test/cat/1.png")
        (tmp_path / "train" / link).symlink_to(target)
        with pytest.raises(data.Refusal, match=message):
            data.load_split(tmp_path, "train")

    def test_class_depth(self, tmp_path, capsys):
        names = [f"{script}/{letter}" for script in ("greek", "latin", "runic") for letter in "ab"]
        write_images(tmp_path, *(f"{name}/1.png" for name in names))
        assert data.load_split(tmp_path, "all", class_depth=2).classes == names and not capsys.readouterr().err
        assert len(data.load_split(tmp_path, "all").classes) == 3 and "--class-depth" in capsys.readouterr().err
        with pytest.raises(data.Refusal, match="lower --class-depth"):
            data.load_split(tmp_path, "all", class_depth=3)

    def test_files_of_unknown_kinds_are_counted(self, tmp_path, capsys):
        zoo(tmp_path)
        for name in ("ant/1.dcm", "eel/2.DCM", "eel/notes.txt"):
            (tmp_path / "images" / name).write_text("?")
        assert len(data.load_split(tmp_path, "all")) == 12
        assert re.fullmatch(r"note: 3 files .*: 2 .dcm, 1 .txt\n", capsys.readouterr().err)

    def test_a_fingerprint_knows_contents_and_classes_but_no_place(self, tmp_path):
        def fingerprint(root):
            split = data.load_split(root, "all")
            assert split.surveyed() == split.decoded().surveyed()
            return split.surveyed().fingerprint

        zoo(tmp_path / "a")
        first = fingerprint(tmp_path / "a")
        root = (tmp_path / "a").rename(tmp_path / "b")
        assert fingerprint(root) == first
        (root / "images/fox").rename(root / "images/foxes")
        second = fingerprint(root)
        Image.fromarray(noise(9)).save(root / "images/ant/a ant.png")
        assert len({first, second, fingerprint(root)}) == 3


def twelve_bit_tiff(path, pairs):
    """One row of grey pixels, two in three bytes. Pillow cannot write this."""
    packed = b"".join((a << 12 | b).to_bytes(3, "big") for a, b in pairs)
    tags = {256: 2 * len(pairs), 257: 1, 258: 12, 259: 1, 262: 1, 273: 110, 278: 1, 279: len(packed)}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    path.write_bytes(b"II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4) + packed)


class TestPixels:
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
    def test_deep_grey_is_scaled_by_its_type_or_refused(self, values, dtype, wanted, tmp_path):
        Image.fromarray(np.array([values], dtype)).save(path := tmp_path / "scan.tif")
        if isinstance(wanted, str):
            with pytest.raises(data.Refusal, match=f"scan.tif has values.*{wanted}"):
                data.open_image(path)
        else:
            assert np.array(data.open_image(path))[0, :, 1].tolist() == wanted

    def test_twelve_bits_are_read_if_declared_and_pointed_out_if_not(self, tmp_path, capsys):
        twelve_bit_tiff(tmp_path / "declared.tif", [(0, 819), (1638, 4095)])
        assert np.array(data.open_image(tmp_path / "declared.tif"))[0, :, 0].tolist() == [0, 51, 102, 255]
        assert not capsys.readouterr().err
        Image.fromarray(np.array([[7, 3000]], np.uint16)).save(tmp_path / "hidden.png")
        assert np.array(data.open_image(tmp_path / "hidden.png")).max() == 12
        assert "hidden.png has values from 7 to 3000" in capsys.readouterr().err

    @cases("orientation", range(1, 9))
    @cases(("suffix", "mode"), [("tif", "L"), ("tif", "RGBA"), ("png", "RGB")])
    def test_every_orientation_by_name_and_through_prepare(self, orientation, suffix, mode, tmp_path):
        upright = noise()[..., 0]
        across = upright.T if orientation > 4 else upright  # EXIF says where the first row and column belong
        stored = {2: across[:, ::-1], 3: across[::-1, ::-1], 4: across[::-1], 6: across[::-1], 7: across[::-1, ::-1]}
        stored = {**stored, 8: across[:, ::-1]}.get(orientation, across)
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(stored).convert(mode).save(path := tmp_path / f"x.{suffix}", exif=exif)
        assert np.array_equal(np.array(data.open_image(path))[..., 0], upright)
        wanted = data.prepare([Image.fromarray(upright)], 8)
        assert all(torch.equal(data.prepare([image], 8), wanted) for image in (Image.open(path), data.open_image(path)))

    def test_a_bad_exif_block_is_passed_over(self, tmp_path):
        Image.fromarray(noise()).save(tmp_path / "x.png", exif=b"Exif\0\0not a TIFF header")
        assert np.array_equal(data.open_image(tmp_path / "x.png"), noise())

    @cases("kind", ["JPEG", "PNG"])
    def test_only_large_photos_shrink(self, kind, tmp_path):
        for name, size in (("large", (1500, 1000)), ("small", (700, 512))):
            photo().resize(size).save(tmp_path / name, kind)
        split = data.from_folders({"a": tmp_path}).decoded(side=100)
        assert np.array_equal(split.array(1), Image.open(tmp_path / "small"))
        wanted = Image.open(tmp_path / "large").resize((150, 100), Image.Resampling.BICUBIC)
        assert np.abs(split.array(0) - np.array(wanted).astype(int)).mean() < 2
        assert split.surveyed().sizes() == "512 to 1000 px"

    def test_the_smallest_crop_of_a_shrunk_photo_fills_its_view(self, monkeypatch):
        monkeypatch.setattr(data, "resize", lambda crop, *_: crop)
        view = data.View(96, area=(0.05, 0.4))
        image = np.zeros((view.side_needed(), view.side_needed(), 3))
        assert min(data.random_crop(image, view, [0.0] * 23).shape[:2]) == 96

    def test_a_window_is_cut_anywhere_and_not_resized(self):
        image, view = np.dstack([*np.mgrid[:12, :16], noise()[..., 0]]), data.View(8, within=12)
        crops = [data.random_crop(image, view, row) for row in np.random.default_rng(0).random((400, 23)).tolist()]
        assert {tuple(crop[0, 0, :2]) for crop in crops} == set(itertools.product(range(5), range(2, 7)))
        assert all((crop[-1, -1, :2] - crop[0, 0, :2] == 7).all() for crop in crops)


# ---- evaluate.py -----------------------------------------------------------------------------------


def blobs(sizes, width=12):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    labels = labels[torch.randperm(len(labels))]
    return (torch.randn(len(sizes), width)[labels] + 1.5 * torch.randn(len(labels), width)) * (
        0.5 + torch.rand(len(labels), 1)
    ), 3 * labels


class TestEvaluate:
    @cases("classifier", evaluate.CLASSIFIERS)
    @cases("queries", [None, 4])
    @cases(("shot", "width"), [(1, 12), (3, 12), (3, 4)])
    def test_batched_scoring_equals_a_loop_over_tasks(self, classifier, queries, shot, width, monkeypatch):
        monkeypatch.setattr(evaluate, "BLOCK", 100)  # so that the work comes in several blocks
        features, labels = blobs([9, 30, 14, 20, 11], width)
        tasks = torch.from_numpy(data.sample_tasks(labels.numpy(), 3, shot + (queries or 1), 12, 5))
        wanted = baselines.task_accuracies(features, labels, tasks, shot, queries is None, classifier)
        assert_close(evaluate.task_accuracies(features, labels, 3, shot, queries, 12, classifier, 5), wanted)

    def test_the_linear_classifier_scores_as_s2m2s_own(self):
        features, labels = blobs([60] * 8, 32)
        tasks = torch.from_numpy(data.sample_tasks(labels.numpy(), 5, 3, 8, 0))
        wanted = baselines.task_accuracies(features, labels, tasks, 2, True, "s2m2").mean()
        assert abs(evaluate.task_accuracies(features, labels, 5, 2, None, 8, "linear").mean() - wanted) < 0.02

    @cases("classifier", evaluate.CLASSIFIERS)
    @cases("queries", [None, 5])
    def test_shuffled_labels_and_constant_features_give_chance(self, classifier, queries):
        features, labels = blobs([12] * 100)
        score = functools.partial(evaluate.task_accuracies, shot=3, queries=queries, tasks=500, classifier=classifier)
        assert score(features, labels).mean() > 0.4
        assert abs(score(features, labels[torch.randperm(1200)]).mean() - 0.2) < 0.02
        assert abs(score(torch.ones(1200, 4), labels).mean() - 0.2) < 1e-6

    def test_the_interval(self):
        from scipy.stats import norm, sem

        accuracies = torch.rand(50)
        wanted = 100 * accuracies.mean().item(), 100 * norm.ppf(0.975) * sem(accuracies.numpy())
        assert evaluate.mean_and_interval(accuracies) == pytest.approx(wanted, abs=1e-3)

    @methods
    def test_batch_size_order_and_workers_change_nothing(self, method, runs, tiny, capsys):
        wanted = scored(capsys, runs / method, "--tasks", 200)
        for flags in (["--batch-size", 1], ["--workers", 2]):
            got = scored(capsys, runs / method, "--tasks", 200, *flags)
            assert [r["accuracy"] for r in got] == pytest.approx([r["accuracy"] for r in wanted], abs=0.1)
        model, split, order = (
            evaluate.load_model(runs / method),
            data.load_split(tiny, "test"),
            torch.randperm(24).numpy(),
        )
        assert_close(evaluate.embed(model, split.subset(order), 5), evaluate.embed(model, split)[order])

    def test_each_papers_protocol_and_choice_of_model(self, runs, capsys):
        rows = scored(capsys, runs / "dcap", "--shot", 2, 1, 4)
        assert [(r["checkpoint"], r["tasks"], r["queries"]) for r in rows] == [
            (f"finetune-{shot}shot-best.pt", 1000, 3) for shot in (1, 2, 2)
        ]
        rows, scores = scored(capsys, runs / "hct"), evaluate.read_checkpoint(runs / "hct/stage2-best.pt")["validation"]
        assert {(r["stage"], r["tasks"], r["queries"]) for r in rows} == {
            (scores.index(max(scores)) + 1, 10_000, "all")
        }
        assert evaluate.chosen_stage({"validation": [50, 52, 51]}) == 2
        final = json.loads((runs / "hct/results.json").read_text())
        assert [r["stage"] for r in final] == [1, 1, 2, 2, 3, 3] and [r for r in final if r["chosen"]] == rows

    def test_stages_and_the_teacher(self, runs):
        images, run = torch.randn(2, 3, 16, 16), runs / "hct"
        features = [evaluate.load_model(run, stage=stage)(images) for stage in (1, 2, 3)]
        assert_close(torch.stack(features, dim=1), evaluate.load_model(run, stage=3).stages(images))
        assert_close(features[0], evaluate.load_model(run / "stage1-best.pt")(images))
        assert not torch.allclose(features[1], evaluate.load_model(run, stage=2, teacher=True)(images))

    def test_a_checkpoint_with_no_validation_still_has_all_its_stages(self, runs):
        for path, stages in (("dcap/pretrain-last.pt", 1), ("hct/stage1-last.pt", 1), ("hct/stage2-last.pt", 3)):
            assert evaluate.last_stage(evaluate.read_checkpoint(runs / path) | {"validation": None}) == stages

    def test_saved_features_and_tasks(self, runs, tiny, tmp_path, capsys):
        (row,) = scored(
            capsys, runs / "dcap", "--shot", 2, "--save-features", tmp_path / "f", "--save-tasks", tmp_path / "t"
        )
        saved, model = np.load(tmp_path / "f"), evaluate.load_model(runs / "dcap", shot=2)
        assert_close(torch.tensor(saved["features"]), model(data.prepare(map(Image.open, saved["paths"]), 16)))
        assert [Path(path).parent.name for path in saved["paths"]] == saved["classes"][saved["labels"]].tolist()
        assert 100 * np.load(tmp_path / "t")["accuracies"].mean() == pytest.approx(row["accuracy"], abs=1e-3)

    def test_one_view_scores_a_model_as_if_it_had_no_others(self, runs, tmp_path, capsys):
        def features(run, *flags):
            rows = scored(capsys, run, "--tasks", 2, "--save-features", tmp_path / "f", *flags)
            assert all(row["one_view"] == bool(flags) for row in rows)
            return np.load(tmp_path / "f")["features"]

        plain = runs / "dcap/finetune-1shot-best.pt"
        checkpoint = torch.load(plain)
        checkpoint["settings"].update(mirror_pooling=True, test_scales=(1.0, 1.5))
        torch.save(checkpoint, tmp_path / "views.pt")
        assert not np.allclose(features(tmp_path / "views.pt"), features(plain), atol=1e-4)
        assert np.array_equal(features(tmp_path / "views.pt", "--one-view"), features(plain))
        assert np.array_equal(features(runs / "hct", "--one-view"), features(runs / "hct"))

    def test_overlap_and_unequal_classes_are_pointed_out(self, runs, cifar, tiny, tmp_path, capsys):
        checkpoint = torch.load(runs / "hct/stage1-best.pt")
        torch.save(checkpoint | {"trained_on": data.load_split("cifar-fs", "train", cifar).classes}, tmp_path / "c.pt")
        evaluate.main([str(tmp_path / "c.pt"), "--data", "fc100", "--data-dir", str(cifar), "--tasks", "5"])
        assert "11 of these 20 classes were trained on" in capsys.readouterr().err
        shutil.copytree(tiny, tmp_path / "data")
        next((tmp_path / "data/test").glob("*/00.png")).unlink()
        evaluate.main([str(runs / "dcap"), "--data", str(tmp_path / "data"), "--queries", "all"])
        sizes, copy = capsys.readouterr().err.splitlines()
        assert "the classes differ in size" in sizes and "another copy of the images" in copy

    def test_bad_checkpoints_are_refused(self, runs, tmp_path):
        good, path = torch.load(runs / "hct/stage1-best.pt"), tmp_path / "x.pt"
        assert "no run or checkpoint" in refusal(evaluate.main, [path])
        assert "holds no checkpoint" in refusal(evaluate.main, [tmp_path])
        path.write_bytes((runs / "hct/stage1-best.pt").read_bytes()[:5000])
        assert "cut off" in refusal(evaluate.main, [path])
        for content, message in (
            (good["model"], "no checkpoint of"),
            (Trap(tmp_path / "ran"), "no checkpoint of"),
            (good | {"format": 3}, "format 3"),
            (good | {"model": {}}, "damaged"),
        ):
            torch.save(content, path)
            assert message in refusal(evaluate.main, [path])
        assert not (tmp_path / "ran").exists()

    @cases(
        ("flags", "message"),
        [
            ("--way 4", "there are 3: lower --way"),
            ("--queries 7", "8 images.*--queries"),
            ("--stage 2", "no stage 2"),
            ("--teacher", "no teacher"),
            ("--tasks 0", "--tasks"),
            ("--query x", "go together"),
            ("--device tpu", "--device"),
            ("--data nowhere", "nowhere"),
        ],
    )
    def test_bad_flags(self, flags, message, runs):
        assert re.search(message, refusal(evaluate.main, [runs / "dcap", *flags.split()]))

    @cases("classifier", evaluate.CLASSIFIERS)
    def test_predictions_from_unequal_support(self, classifier, runs, tiny, tmp_path, capsys):
        support = write_classes(tmp_path, "test", 3, 3)
        for path in sorted(support.glob("*/*.png"))[1:4]:  # leaves 1, 2 and 3 examples
            path.unlink()
        rows = scored(capsys, runs / "dcap", "--support", support, "--query", tiny / "test", "--classifier", classifier)
        model, files = evaluate.load_model(runs / "dcap", shot=1), sorted(support.glob("*/*.png"))
        known, queries = (
            model(data.prepare(map(Image.open, paths), 16)) for paths in (files, [r["path"] for r in rows])
        )
        names, labels = sorted(os.listdir(support)), torch.tensor([0, 1, 1, 2, 2, 2])
        if classifier == "nearest":
            weights, names = F.normalize(known), [path.parent.name for path in files]
        elif classifier == "centroid":
            weights = F.normalize(torch.stack([known[labels == c].mean(dim=0) for c in range(3)]))
        else:
            weights = baselines.linear_classifier(known, labels)
        best = (queries @ weights.T).argmax(dim=1)
        assert len(rows) == 24 and [row["label"] for row in rows] == [names[i] for i in best]
        assert [row["score"] for row in rows] == pytest.approx(
            F.cosine_similarity(queries, weights[best]).tolist(), abs=1e-3
        )

    def test_any_folder_and_a_second_run_on_the_same_tasks(self, runs, tiny, tmp_path, capsys):
        flags = ["--data", tiny / "train", "--split", "all", "--queries", 3, "--tasks", 50]
        alone = []
        for method in PHASES:
            scored(capsys, runs / method, *flags, "--save-tasks", tmp_path / method)
            alone.append(100 * np.load(tmp_path / method)["accuracies"])
        rows = scored(capsys, runs / "dcap", *flags, "--against", runs / "hct")
        gaps = alone[0] - alone[1]
        assert [row["classes"] for row in rows] == [6, 6]
        assert [row["difference"] for row in rows] == pytest.approx(gaps.mean(axis=1), abs=1e-3)
        assert [row["paired_ci95"] for row in rows] == pytest.approx(
            1.96 * gaps.std(axis=1, ddof=1) / 50**0.5, abs=1e-3
        )

    def test_a_result_says_what_explains_a_gap(self, runs, tmp_path, capsys):
        source = write_classes(tmp_path, "train", 9, 8)
        evaluate.main([str(runs / "dcap"), "--data", str(source)])
        assert "3 of 9 classes, by our own draw" in capsys.readouterr().out
        row = scored(capsys, runs / "dcap", "--data", source)[0]
        machine = dict(step=0, processes=1, accumulate=1, precision="float32")
        phases = {
            "pretrain": [dict(machine, batch_size=16, lr=0.02)],
            "finetune-1shot": [dict(machine, batch_size=4, lr=0.01)],
        }
        assert row["training"] == dict(seed=0, source_size="32 px", phases=phases)
        assert (row["drawn_from"], row["source_size"]) == (9, "32 px")

    def test_flipped_bytes_are_noticed(self, runs, tmp_path):
        path = Path(shutil.copy(runs / "dcap/pretrain-best.pt", tmp_path))
        weights = torch.load(path)["model"]["classifier.weight"].numpy().tobytes()
        path.write_bytes(path.read_bytes().replace(weights, weights[::-1]))
        assert zipfile.is_zipfile(path) and "do not match its checksums" in refusal(evaluate.main, [path])

    @cases(
        ("method", "name", "value", "message"),
        [
            ("dcap", "backbone.1.0.1.running_var", math.nan, "weights that are not finite"),
            ("dcap", "backbone.3.0.1.weight", 1e30, "features are not finite"),
            ("dcap", "backbone.3.0.1.bias", 1e6, "the same feature"),
            ("hct", "sets.0.norm.weight", 0, "the same feature"),
        ],
    )
    def test_a_diverged_model_labels_nothing(self, method, name, value, message, runs, tiny, tmp_path):
        checkpoint = torch.load(runs / method / f"{PHASES[method][0]}-best.pt")
        checkpoint["model"][name].fill_(value)
        torch.save(checkpoint, tmp_path / "x.pt")
        for flags in ([], ["--support", tiny / "val", "--query", tiny / "val"]):
            assert message in refusal(evaluate.main, [tmp_path / "x.pt", *flags])

    def test_a_failed_write_keeps_the_old_npz(self, runs, tmp_path, monkeypatch):
        (tmp_path / "t.npz").write_bytes(b"old")
        monkeypatch.setattr(os, "fsync", full_disk)
        assert "No space" in refusal(evaluate.main, [runs / "dcap", "--save-tasks", tmp_path / "t.npz"])
        assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]

    @cases(
        ("flags", "useless"),
        [
            ("--support S --query S --shot 2 --seed=0 --top 2", ["--shot", "--seed"]),
            ("--support S --min-score 0.5", ["--min-score"]),
            ("--top 2 --data-dir x --tasks 5", ["--data-dir", "--top"]),
        ],
    )
    def test_flags_that_do_nothing_are_named(self, flags, useless, runs, tiny, capsys):
        evaluate.main([str(runs / "dcap"), *(str(tiny / "val") if word == "S" else word for word in flags.split())])
        assert re.findall(r"warning: (\S+) has no effect", capsys.readouterr().err) == useless

    def test_evaluation_turns_tf32_off(self, runs, tiny):
        model, seen = evaluate.load_model(runs / "dcap"), []
        model.backbone.register_forward_hook(lambda *_: seen.append(torch.backends.cudnn.allow_tf32))
        evaluate.embed(model, data.load_split(tiny, "val"))
        assert seen == [False] and torch.backends.cudnn.allow_tf32

    def test_bad_queries_and_support(self, runs, tmp_path, capsys):
        support = write_classes(tmp_path / "support", "test", 2, 1)
        (tmp_path / "notes.txt").write_text("no image")
        flags = [runs / "hct", "--support", support, "--query", tmp_path / "notes.txt", next(support.glob("*/*"))]
        assert "notes.txt is not an image" in refusal(evaluate.main, flags)
        assert capsys.readouterr().out.splitlines()[1].split() == [str(flags[-1]), flags[-1].parent.name, "1.000"]
        flags[-1].unlink()
        assert "holds no images" in refusal(evaluate.main, flags)
        flags[-1].parent.rmdir()
        assert "two or more, and has 1" in refusal(evaluate.main, flags)


def full_disk(_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class TestClassifier:
    @methods
    @cases("kind", evaluate.CLASSIFIERS)
    def test_a_saved_one_needs_nothing_else_and_embeds_only_the_query(self, method, kind, runs, tiny, tmp_path, capsys):
        run, support = (shutil.copytree(path, tmp_path / path.name) for path in (runs / method, tiny / "val"))
        query, file = next((tiny / "test").glob("*/00.png")), tmp_path / "kept/c.pt"
        flags = ["--support", support, "--classifier", kind, *["--teacher", "--stage", 2] * (method == "hct")]
        wanted = scored(capsys, run, *flags, "--query", query, "--save-classifier", file)
        shutil.rmtree(run)
        shutil.rmtree(support)
        with pytest.MonkeyPatch.context() as patch:
            seen, normalise = [], data.normalise
            patch.setattr(data, "normalise", lambda x: seen.append(len(x)) or normalise(x))
            assert scored(capsys, file, "--query", query) == wanted and seen == [1]
        assert evaluate.Classifier.load(file).predict(query) == wanted

    def test_paths_and_pillow_images_one_or_many(self, runs, tiny):
        files = {folder.name: sorted(folder.iterdir()) for folder in sorted((tiny / "val").iterdir())}
        mixed = {
            name: [paths[0], *(Image.open(path).convert("RGBA") for path in paths[1:])] for name, paths in files.items()
        }
        query = next((tiny / "test").glob("*/00.png"))
        (wanted,) = evaluate.predict(runs / "dcap", tiny / "val", str(query))
        classifier = evaluate.Classifier.fit(runs / "dcap", mixed)
        for images in (query, Image.open(query), [str(query)], iter([Image.open(query)])):
            assert classifier.predict(images) == [wanted]
        assert list(wanted["scores"].values()) == sorted(wanted["scores"].values(), reverse=True)
        assert wanted["scores"].keys() == files.keys() and classifier.predict([]) == []
        with pytest.raises(ValueError, match="not a ndarray"):
            classifier.predict(noise())
        with pytest.raises(ValueError, match="an image or more of each"):
            evaluate.Classifier.fit(runs / "dcap", {"a": query, "b": []})

    def test_loose_images_top_and_min_score(self, runs, tiny, tmp_path, capsys):
        for folder in (tiny / "val").iterdir():
            shutil.copy(folder / "00.png", tmp_path / f"{folder.name}.PNG")
        flags = [runs / "dcap", "--support", tmp_path]
        rows = scored(capsys, *flags, "--query", tiny / "val", "--top", 2, "--min-score", 0.99999)
        for row in rows:
            assert row["label"] == (Path(row["path"]).parent.name if row["path"].endswith("00.png") else None)
            assert len(row["scores"]) == 2
        evaluate.main([*map(str, flags), "--query", rows[0]["path"], "--top", "2"])
        assert "{} {:.3f}".format(*list(rows[0]["scores"].items())[1]) in capsys.readouterr().out
        evaluate.main(list(map(str, flags)))
        assert "nothing to leave out" in capsys.readouterr().err

    @cases("kind", evaluate.CLASSIFIERS)
    def test_leave_one_out_equals_fitting_without_each(self, kind, runs, tiny):
        folders = sorted((tiny / "val").iterdir())
        support = {
            folder.name: sorted(folder.iterdir())[:count] for folder, count in zip(folders, (1, 2, 3), strict=True)
        }
        run = runs / "dcap/pretrain-best.pt"
        rows = evaluate.Classifier.fit(run, support, kind).leave_one_out()
        assert [row["filed_as"] for row in rows] == [folders[1].name] * 2 + [folders[2].name] * 3
        for row in rows:
            rest = {name: [path for path in paths if str(path) != row["path"]] for name, paths in support.items()}
            (wanted,) = evaluate.Classifier.fit(run, rest, kind).predict(row["path"])
            assert row["label"] == wanted["label"] and row["scores"] == pytest.approx(wanted["scores"], abs=2e-4)

    def test_a_misfiled_example_is_found(self, runs, tmp_path, capsys):
        for name, i in itertools.product(("red", "blue"), range(20)):
            (tmp_path / name).mkdir(exist_ok=True)
            plain = Image.new("RGB", (16, 12), "blue" if i == 19 else name)
            Image.blend(plain, Image.fromarray(noise(i)), 0.2).save(tmp_path / name / f"{i}.png")
        scores = np.array([row["score"] for row in scored(capsys, runs / "dcap", "--support", tmp_path)])
        evaluate.main([str(runs / "dcap"), "--support", str(tmp_path)])
        out = capsys.readouterr().out
        assert re.search(r"blue +20 of 20 +100.0\nred +19 of 20 +95.0", out) and re.search(
            r"red/19.png +red +blue", out
        )
        threshold = float(re.search(r"--min-score (\S+)", out)[1])
        assert (scores >= threshold).mean() >= 0.95 > (scores >= threshold + 0.0011).mean()

    def test_refusals(self, runs, tiny, tmp_path):
        run, file = runs / "dcap/pretrain-best.pt", tmp_path / "c.pt"
        assert "holds splits, not classes" in refusal(evaluate.main, [run, "--support", tiny])
        assert "is no classifier" in refusal(evaluate.main, [run, "--support", tiny / "val", "--save-classifier", run])
        evaluate.Classifier.fit(run, tiny / "val").save(file)
        assert "has its own support" in refusal(evaluate.main, [file, "--support", tiny / "val"])
        for content, message in (
            (torch.load(file) | {"classifier_format": 2}, "format 2"),
            ({"classifier_format": 1}, "damaged"),
            (torch.load(run), "no saved classifier"),
            (Trap(tmp_path / "ran"), "no checkpoint"),
        ):
            torch.save(content, file)
            with pytest.raises(ValueError, match=message):
                evaluate.Classifier.load(file)
        assert not (tmp_path / "ran").exists()


# ---- train.py --------------------------------------------------------------------------------------


def set_up(method, name, source, extra="", device=CPU):
    """A phase on `device`, and its batches."""
    run, split = train.plan(argv(method, source, "unused", extra)), data.load_split(source, "train")
    torch.manual_seed(0)
    phase = run.method.make_phase(name, run.settings, len(split.classes), len(split)).to(device)
    return phase, train.make_batches(run, run.method.feed(name, run.settings), split)


def make_comparable(patch):
    """Batch norm in eval mode, and an Adam that does not blow rounding up where a gradient is 0."""
    patch.setattr(torch.nn.BatchNorm2d, "train", lambda self, mode=True: self)
    patch.setattr(
        dcap,
        "conv_norm",
        lambda *a, plain=dcap.conv_norm, **k: plain(*a, **k).apply(lambda m: setattr(m, "training", False)),
    )
    patch.setattr(torch.optim, "AdamW", functools.partial(torch.optim.AdamW, eps=1e-3))


COMPARABLE = {"dcap": "", "hct": "--drop-path 0"}


def two_ranks(source, out):
    """What each process of `test_two_processes` runs under torchrun."""
    rank, save = os.environ["RANK"], train.Recorder.save

    def save_everywhere(self, *arguments):
        torch.save(self.phase.state_dict(), self.run.folder / f"{self.name}.rank{rank}")
        save(self, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train.Recorder, "save", save_everywhere)
        for method in PHASES:  # as users run it: drop path on, batch norm on batch statistics
            train.train(argv(method, source, f"{out}/{method}-usual"))
        make_comparable(patch)
        for method in PHASES:
            train.train(argv(method, source, f"{out}/{method}", f"{COMPARABLE[method]} --accumulate 2 --report test"))
            for phase in evaluate.METHODS[method].PHASES:
                train.train(argv(method, source, f"{out}/{phase}", f"{COMPARABLE[method]} --max-steps 3"))
                if phase in ("finetune", "stage2"):  # the whole first phase, then part of the second
                    train.train(
                        argv(method, source, f"{out}/{phase}", f"{COMPARABLE[method]} --phase {PHASES[method][0]}")
                    )
                    train.train(argv(method, source, f"{out}/{phase}", f"{COMPARABLE[method]} --max-steps 3"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(reproduce.TABLES, "tiny", [reproduce.Row("row", " ".join(argv("dcap", source, "unused")))])
        patch.setattr(evaluate, "command", contextlib.nullcontext)  # which would part the processes
        if int(rank):
            patch.delattr(train, "write")  # rank 0 alone may write
        reproduce.main(["tiny", "--runs", out, "--results", out])
    splits = train.share_splits(train.plan(argv("dcap", source, "unused")), None)
    splits["train"].pixels[int(rank)] = 7 + int(rank)
    evaluate.gather(None)
    assert splits["train"].pixels[:2].tolist() == [7, 8]  # each sees the other's write: one copy in memory
    train.main(argv("dcap", source, f"{out}/odd", "--batch-size 15"))


def launch(arguments):
    return subprocess.Popen(
        [sys.executable, *arguments], cwd=ROOT, stderr=subprocess.PIPE, text=True, start_new_session=True
    )


def wait_for_step(process, folder, name, step):
    log, deadline = folder / "log.jsonl", time.monotonic() + 120
    while not (log.exists() and f'"{name}", "step": {step},' in log.read_text()):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.002)


class TestTrain:
    @phases
    def test_a_step_at_the_papers_true_shapes(self, method, name):
        run = train.plan([method, "--preset", "paper", "--batch-size", "1", "--way", "2"])
        feed = run.method.feed(name, run.settings) | {"batch_size": 1, "queries": 1}
        phase, shapes = run.method.make_phase(name, run.settings, 64, 38_400), set()
        for module in phase.modules():
            if isinstance(module, hct.Block | dcap.Residual):
                module.register_forward_pre_hook(lambda _, inputs: shapes.add(tuple(inputs[0].shape[1:])))
        batches = train.make_batches(run, feed, data.load_split("demo", "val"))
        weight = [p for p in phase.parameters() if p.requires_grad][0]
        before = weight.detach().clone()
        assert train.Stepper(phase, CPU, torch.float32)(batches[0], batches.views, phase.steps - 1)["loss"].isfinite()
        tokens = {"stage1": (784, 144), "stage2": (784, 392, 196, 144, 72, 36)}.get(name)
        assert shapes == (
            {(1 + n, 384) for n in tokens} if tokens else {(3, 84, 84), (64, 42, 42), (128, 21, 21), (256, 10, 10)}
        )
        assert not torch.equal(weight, before)

    @cases(("name", "images"), [("stage1", 128 // 8), ("stage2", 240 // 8)])
    def test_the_paper_preset_in_8_parts_should_fit_24_gb(self, name, images, monkeypatch):
        # Count what backward keeps, on tensors that have shapes but no memory. Pooling keeps next to nothing.
        monkeypatch.setattr(spectral, "spectral_pool", lambda x, logits, adjacency, k, **_: (x[:, :k], None, adjacency))
        phase, kept = hct.Phase(name, hct.Settings(), 64, 38_400), {}
        with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
            views = [torch.empty(images, 2, 3, 224, 224), torch.empty(images, 8, 3, 96, 96)]

            def keep(x):
                kept[x.untyped_storage()._cdata] = x
                return x

            with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x), torch.autocast("cpu", torch.bfloat16):
                phase(views, torch.zeros(images, dtype=torch.long), 0)
        activations = sum(x.untyped_storage().nbytes() for x in kept.values())
        weights = sum(4 * p.numel() * (4 if p.requires_grad else 1) for p in phase.parameters())  # with Adam's
        assert 4e9 < activations + weights < 16e9  # a third of the card is left for passing values

    @methods
    def test_the_log_and_the_best_checkpoint(self, method, runs):
        log = [json.loads(line) for line in (runs / method / "log.jsonl").read_text().splitlines()]
        wanted = {
            "dcap": "meta entropy dense attention_mean attention_spread held_out",
            "hct": "dino1 class1 patch1 teacher_entropy1 class_spread1 patch_spread1 dino3 class_spread2",
        }
        assert {"loss", "images_per_second", *wanted[method].split()} <= {term for entry in log for term in entry}
        for name in PHASES[method]:
            assert [e["step"] for e in log if e["phase"] == name and "loss" in e] == list(range(1, 9))
            best = max(
                (e for e in log[::-1] if e["phase"] == name and "validation" in e), key=lambda e: sum(e["validation"])
            )
            assert torch.load(runs / method / f"{name}-best.pt", weights_only=True)["step"] == best["step"]

    def test_the_best_is_kept_when_validation_falls(self, tiny, tmp_path, monkeypatch):
        scores = iter([50, 70, 99, 60])  # the third is an unscheduled one, at --max-steps
        monkeypatch.setattr(train, "validate", lambda *_: {"validation": [next(scores)]})
        for extra in ("--max-steps 9", ""):
            train.main(argv("dcap", tiny, tmp_path, f"--phase pretrain --epochs 3 {extra}"))
        assert evaluate.read_checkpoint(evaluate.find_checkpoint(tmp_path))["step"] == 8

    def test_training_never_sees_held_out_or_test_images(self, tiny, tmp_path, monkeypatch):
        trained, embedded, apply, fetch = set(), set(), evaluate.apply, data.Batches.__getitem__
        monkeypatch.setattr(
            evaluate, "apply", lambda f, m, split, *a, **k: embedded.update(split.paths) or apply(f, m, split, *a, **k)
        )
        monkeypatch.setattr(
            data.Batches, "__getitem__", lambda b, i: trained.update(b.split.paths[b.indices(i)]) or fetch(b, i)
        )
        train.main(argv("dcap", tiny, tmp_path, "--phase pretrain"))
        assert not trained & embedded and all(Path(path).parent.parent.name == "train" for path in trained)
        assert sorted(Path(path).parent.parent.name for path in embedded) == ["train"] * 6 + ["val"] * 24

    @methods
    @cases("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
    def test_resuming_is_bit_identical(self, method, workers, runs, tiny, tmp_path):
        first, second = evaluate.METHODS[method].PHASES
        for extra in ("--max-steps 3", f"--phase {first}", "--max-steps 5", ""):  # 3 and 5 are mid-epoch
            train.main(argv(method, tiny, tmp_path, f"{extra} --workers {workers} --log-every 1"))
            assert evaluate.load_model(tmp_path)(torch.zeros(1, 3, 16, 16)).isfinite().all()
        assert_same_run(tmp_path, runs / method, method)
        resumed, unbroken = (
            [
                (e["phase"], e["step"], e["loss"])
                for line in (run / "log.jsonl").read_text().splitlines()
                if "loss" in (e := json.loads(line))
            ]
            for run in (tmp_path, runs / method)
        )
        assert sorted(resumed) == sorted(unbroken)

    @pytest.mark.slow
    @posix
    @cases(("method", "number"), [("dcap", signal.SIGINT), ("hct", signal.SIGTERM)])
    def test_a_signal_saves_and_exits(self, method, number, runs, tiny, tmp_path):
        process = launch(["train.py", *argv(method, tiny, tmp_path, "--log-every 1 --workers 2")])
        wait_for_step(process, tmp_path, PHASES[method][0], 1)
        os.killpg(process.pid, number)  # the workers get it too, as from a terminal
        errors = process.communicate(timeout=60)[1]
        assert process.returncode == 128 + number and "stopped and saved" in errors and "Traceback" not in errors
        train.main(argv(method, tiny, tmp_path))
        assert_same_run(tmp_path, runs / method, method)

    @posix
    @pytest.mark.slow
    @phases
    def test_kill_9_at_five_moments(self, method, name, runs, tiny, tmp_path):
        rng = random.Random(name)
        for moment, step in enumerate(rng.sample(range(1, 8), 5)):
            out = tmp_path / str(moment)
            process = launch(["train.py", *argv(method, tiny, out, "--log-every 1 --save-every 1 --report test")])
            wait_for_step(process, out, name, step)
            time.sleep(rng.uniform(0, 0.02))  # a step, or its checkpoint, is under way
            process.kill()
            assert process.communicate() and process.returncode == -signal.SIGKILL
            train.main(argv(method, tiny, out))
            assert_same_run(out, runs / method, method)

    @pytest.mark.slow
    @posix
    def test_two_processes(self, tiny, tmp_path, monkeypatch, capsys):
        errors = launch([*torchrun(2), __file__, "two_ranks", str(tiny), str(tmp_path)]).communicate(timeout=280)[1]
        assert "2 processes cannot share pretrain's batch of 15: change --batch-size" in errors, errors
        assert json.loads((tmp_path / "tiny.json").read_text())["row"]["phases"]["pretrain"]["hardware"][:3] == "2 x"
        make_comparable(monkeypatch)
        for method, names in PHASES.items():
            one = tmp_path / f"{method}-one"
            train.main(argv(method, tiny, one, COMPARABLE[method]))
            for phase in evaluate.METHODS[method].PHASES:  # two processes began these
                train.main(argv(method, tiny, tmp_path / phase, COMPARABLE[method]))
            for name in names:
                for run in (method, f"{method}-usual"):
                    assert_close(*(torch.load(tmp_path / run / f"{name}.rank{r}") for r in (0, 1)), rtol=0, atol=0)
                for run in (method, *evaluate.METHODS[method].PHASES):
                    assert_close(state(tmp_path / run, name), state(one, name), atol=1e-4, rtol=0)
            together = [row for row in json.loads((tmp_path / method / "results.json").read_text()) if row["chosen"]]
            assert [r["accuracy"] for r in scored(capsys, tmp_path / method)] == pytest.approx(
                [r["accuracy"] for r in together], abs=0.1
            )

    @phases
    def test_accumulation_gives_the_same_update(self, method, name, tiny, monkeypatch):
        make_comparable(monkeypatch)
        results = []
        for parts in (1, 3):  # 3 divides neither batch
            phase, batches = set_up(method, name, tiny, COMPARABLE[method])
            stepper = train.Stepper(phase, CPU, torch.float32, parts)
            results.append(
                ([stepper(batches[step], batches.views, step)["loss"] for step in range(2)], phase.state_dict())
            )
        assert_close(*results, atol=1e-5, rtol=1e-5)

    @pytest.mark.slow
    @pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
    @cases(("method", "name"), [("dcap", "pretrain"), ("hct", "stage1")])
    def test_compiling_changes_neither_the_update_nor_the_names(self, method, name, tiny):
        results = []
        for compiled in (False, True):
            phase, batches = set_up(method, name, tiny, "--drop-path 0 --local-views 0 --depth 1" * (method == "hct"))
            if compiled:
                phase.compile()
            stepper = train.Stepper(phase, CPU, torch.float32)
            results.append(([stepper(batches[i], batches.views, i)["loss"] for i in range(2)], [*phase.state_dict()]))
        assert_close(results[0][0], results[1][0], rtol=1e-3, atol=0)
        assert results[0][1] == results[1][1]

    @pytest.mark.slow
    @phases
    def test_compiling_reaches_the_network(self, method, name, tiny):
        def backend(graph, inputs):
            traced.append(graph.code)
            return graph

        traced, (phase, batches) = [], set_up(method, name, tiny)
        torch.compiler.reset()
        phase.compile(backend=backend)
        stepper = train.Stepper(phase, CPU, torch.float32)
        stepper(batches[0], batches.views, 0)
        assert {"dcap": "conv2d", "hct": "layer_norm"}[method] in "".join(traced)
        traced.clear()
        stepper(batches[1], batches.views, 1)
        assert not traced  # once, and not again at each step

    def test_a_step_leaves_no_gradient_behind(self, tiny):
        phase, batches = set_up("dcap", "pretrain", tiny)
        twin = copy.deepcopy(phase)
        stepper = train.Stepper(phase, CPU, torch.float32)
        optimizer = torch.optim.SGD(twin.parameters(), 0.02, 0.9, weight_decay=5e-4, nesterov=True)
        for step in range(3):
            stepper(batches[step], batches.views, step)
            optimizer.zero_grad()
            twin(data.finish(batches[step], batches.views, CPU), batches[step].labels, step)[0].backward()
            optimizer.step()
        assert_close(phase.state_dict(), twin.state_dict())

    @phases
    @cases("dtype", [torch.bfloat16, torch.float16])
    def test_low_precision_keeps_the_loss_in_float32(self, method, name, dtype, tiny):
        losses = []
        for each in (torch.float32, dtype):
            phase, batches = set_up(method, name, tiny, COMPARABLE[method])
            losses.append(train.Stepper(phase, CPU, each)(batches[0], batches.views, 0)["loss"])
        assert_close(*losses, rtol=0.02, atol=0)
        assert all(p.isfinite().all() for p in phase.parameters())

    @phases
    def test_a_step_stays_on_the_device_and_never_reads_from_it(self, method, name, tiny, monkeypatch):
        # Meta tensors have no values, so .item() fails; and the mode below refuses to mix devices.
        monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
        phase, batches = set_up(method, name, tiny, "--pooling grid" * (method == "hct"), "meta")
        batch, optimizer = batches[0], phase.make_optimizer()

        class OneDevice(torch.utils._python_dispatch.TorchDispatchMode):
            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                tensors = [x for x in torch.utils._pytree.tree_leaves((args, kwargs)) if torch.is_tensor(x) and x.ndim]
                assert len({x.device for x in tensors}) <= 1, function
                return function(*args, **(kwargs or {}))

        with OneDevice():
            loss, terms = phase(data.finish(batch, batches.views, "meta"), batch.labels.to("meta"), 0)
            loss.backward()
            phase.update(optimizer, 0, take_step=lambda: None)
        assert loss.is_meta and all(term.is_meta for term in terms.values())

    @cases("solver", ["eigh", "filter"])
    def test_pooling_and_scoring_make_no_tensor_on_the_default_device(self, solver):
        cascade, images = hct.Cascade(hct.Settings(**TINY_HCT, solver=solver)).eval(), torch.randn(12, 3, 16, 16)
        labels = torch.arange(12) % 3

        def work():
            return [evaluate.task_accuracies(cascade(images), labels, 2, 2, q, 5, "linear") for q in (None, 1)]

        with torch.device("meta"):  # these need values, so turn the test round: the data is on the "other" device
            inside = work()
        assert_close(inside, work())

    @cuda
    @phases
    @cases("dtype", [torch.float32, torch.bfloat16, torch.float16])
    def test_cuda_agrees_with_the_cpu_and_never_synchronises(self, method, name, dtype, tiny):
        losses = []
        for device, each in ((CPU, torch.float32), (torch.device("cuda"), dtype)):
            phase, batches = set_up(method, name, tiny, COMPARABLE[method], device)
            stepper = train.Stepper(phase, device, each)
            losses.append(stepper(batches[0], batches.views, 0)["loss"].cpu())
        assert_close(*losses, rtol=0.02, atol=0)
        torch.cuda.set_sync_debug_mode("default" if name == "stage2" else "error")  # only pooling may wait
        try:
            stepper(batches[1], batches.views, 1)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    @cuda
    @methods
    def test_cuda_run_resumes_on_the_cpu(self, method, tiny, tmp_path):
        train.main(argv(method, tiny, tmp_path, "--device cuda --precision float16 --max-steps 3 --report test"))
        train.main(argv(method, tiny, tmp_path))
        assert evaluate.read_checkpoint(tmp_path / f"{PHASES[method][-1]}-last.pt")["step"] == 8

    @cuda
    @cases("solver", ["eigh", "filter"])
    def test_cuda_pooling_gives_the_cpus_partition(self, solver):
        inputs = TestSpectral().inputs()
        on_gpu = spectral.spectral_pool(*(x.cuda() for x in inputs), 9, solver)
        assert_close(on_gpu, spectral.spectral_pool(*inputs, 9, solver), check_device=False)

    @methods
    def test_a_finished_run_is_left_alone_and_a_changed_one_refused(self, method, runs, tiny, capsys):
        def files():
            return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in (runs / method).glob("[!.]*")}

        before = files()
        train.main(argv(method, tiny, runs / method, "--report test --accumulate 2"))
        assert "±" in capsys.readouterr().out
        assert "--seed was 0 and is now 1" in refusal(train.main, argv(method, tiny, runs / method, "--seed 1"))
        assert "other data than the run's" in refusal(train.main, argv(method, "demo", runs / method))
        second = evaluate.METHODS[method].PHASES[1]
        assert f"--{second}-lr was" in refusal(
            train.main, argv(method, tiny, runs / method, f"--phase {second} --lr 0.5")
        )
        assert "holds a run of" in refusal(
            train.main, argv({"hct": "dcap", "dcap": "hct"}[method], tiny, runs / method)
        )
        assert files() == before

    def test_a_finished_run_without_its_last_checkpoints_is_not_trained_again(self, runs, tiny, tmp_path):
        out = shutil.copytree(runs / "hct", tmp_path / "run", ignore=shutil.ignore_patterns("*-last.pt"))
        assert "finished run without stage1-last.pt" in refusal(train.main, argv("hct", tiny, out))

    def test_the_second_phase_remembers_the_firsts_flags(self, tiny, tmp_path):
        assert "no pretrain checkpoint" in refusal(
            train.main, argv("dcap", tiny, tmp_path, "--phase finetune --batch-size 2")
        )
        train.main(argv("dcap", tiny, tmp_path, "--phase pretrain --data-dir kept"))
        train.main(["dcap", "--out", str(tmp_path), "--phase", "finetune", "--lr", "0.005", "--max-steps", "1"])
        checkpoint = evaluate.read_checkpoint(tmp_path / "finetune-2shot-last.pt")
        settings = checkpoint["settings"]
        assert checkpoint["run"]["data_dir"] == str(Path("kept").resolve())
        assert (settings["lr"], settings["finetune_lr"], settings["backbone"]) == (0.02, 0.005, "conv4-32")

    def test_one_by_one(self, tiny, tmp_path):
        train.main(argv("hct", tiny, tmp_path, "--one-by-one --max-steps 2"))
        second, third = state(tmp_path, "stage2"), state(tmp_path, "stage3")
        assert all(torch.equal(third[name], value) for name, value in second.items() if name.startswith("student"))
        assert len(evaluate.load_model(tmp_path, stage=3).sets) == 3

    def test_two_runs_cannot_share_a_folder(self, tiny, tmp_path):
        with train.lock(tmp_path):
            assert "another run is using it" in refusal(train.main, argv("dcap", tiny, tmp_path))

    @cases(
        ("fault", "message"),
        [("loss", "not finite"), ("weights", "not finite"), ("disk", "No space left"), ("memory", "--accumulate")],
    )
    def test_a_fault_keeps_the_last_good_checkpoint(self, fault, message, runs, tiny, tmp_path, monkeypatch):
        update, fsync = dcap.Phase.update, os.fsync

        def faulty(self, optimizer, step, take_step):
            update(self, optimizer, step, take_step)
            if (fault, step) in (("loss", 5), ("weights", 7)):  # the last step's loss is still finite
                self.model.classifier.bias.data[0] = math.nan
            if fault == "memory" and step == 5:
                torch.empty(2**50)
            monkeypatch.setattr(os, "fsync", full_disk if fault == "disk" and step > 4 else fsync)

        monkeypatch.setattr(dcap.Phase, "update", faulty)
        assert message in refusal(train.main, argv("dcap", tiny, tmp_path))
        assert evaluate.read_checkpoint(tmp_path / "pretrain-last.pt")["step"] == 4 and not [
            *tmp_path.glob("*.partial")
        ]
        monkeypatch.undo()
        train.main(argv("dcap", tiny, tmp_path))
        assert_same_run(tmp_path, runs / "dcap", "dcap")

    @cases(
        ("method", "flags", "message"),
        [
            (
                "dcap",
                "--shot 5 --queries 4",
                "val class .* has 8 images, and a task needs 9: lower --shot or --queries",
            ),
            ("dcap", "--finetune-queries 12 2", "train class .* has 12 images.*--finetune-queries"),
            ("hct", "--way 4", "there are 3: lower --way"),
            ("hct", "--stage2-batch-size 73", "72 training.*--stage2-batch-size"),
            ("dcap", "--image-size 8 --poolings 4", "--image-size"),
            ("hct", "--image-size 4", "--image-size"),
            ("hct", "--heads 3", "multiple of --heads"),
            ("dcap", "--epochs 0", "--epochs"),
            ("hct", "--lr -1", "--lr"),
            ("hct", "--lr nan", "--lr"),
            ("dcap", "--batch-size 0", "--batch-size"),
            ("dcap", "--epoch 3", "--epoch"),
            ("dcap", "--backbone conv5", "conv5"),
            ("dcap", "--shot 0", "--shot"),
            ("dcap", "--device cuda:99", "cuda:99"),
        ],
    )
    def test_bad_settings_are_refused_before_training(self, method, flags, message, tiny, tmp_path):
        assert re.search(message, refusal(train.main, argv(method, tiny, tmp_path, flags)))
        assert not (tmp_path / "log.jsonl").exists()

    def test_fewer_epochs_than_warm_up_still_reach_the_peak_and_come_down(self):
        phase = hct.Phase("stage1", hct.Settings(**TINY_HCT, epochs=2), 5, 40)
        assert (phase.steps, phase.warmup_steps) == (20, 10)

    def test_a_cut_off_jpeg_or_changed_data_is_caught_before_training(self, tiny, tmp_path):
        source = shutil.copytree(tiny, tmp_path / "data")
        train.main(argv("dcap", source, tmp_path / "run", "--max-steps 1 --phase pretrain"))
        photo().save(bad := next((source / "train").iterdir()) / "bad.jpg")
        assert "has changed" in refusal(train.main, argv("dcap", source, tmp_path / "run"))
        bad.write_bytes(bad.read_bytes()[:900])
        assert f"{bad} cannot be read" in refusal(train.main, argv("dcap", source, tmp_path / "new"))

    def test_a_seeded_split_is_recorded_whole(self, tmp_path):
        source = write_classes(tmp_path / "data", "train", 9, 8)
        train.main(argv("dcap", source, tmp_path / "run", "--max-steps 1 --phase pretrain"))
        wanted = data.load_split(source, "test").classes
        write_images(source, *(f"new{i}/1.png" for i in range(9)))
        assert evaluate.run_split(evaluate.read_checkpoint(tmp_path / "run/pretrain-last.pt"), "test").classes == wanted

    @methods
    def test_every_flag_has_help_and_passes_through_torchrun(self, method):
        from torch.distributed.run import get_args_parser

        for parser in (train.make_parser(method), evaluate.make_parser()):
            flags = [flag for action in parser._actions[1:] for flag in action.option_strings]
            assert all(action.help for action in parser._actions) and "default" in parser.format_help()
            assert get_args_parser().parse_args(["train.py", *flags]).training_script_args == flags
        declared = {train.flag(f.name) for f in dataclasses.fields(evaluate.METHODS[method].Settings)}
        assert declared <= set(train.make_parser(method).format_help().replace(",", " ").split())


def quick(method, source, out, extra=""):
    """Two steps of the first phase."""
    return argv(method, source, out, f"--phase {PHASES[method][0]} --max-steps 2 {extra}")


class TestRuns:
    @methods
    def test_a_run_resumes_after_it_its_data_and_its_init_have_moved(self, method, runs, tiny, tmp_path):
        here, there = tmp_path / "here", tmp_path / "there"
        shutil.copytree(tiny, here / "data")
        shutil.copytree(runs / method, here / "init")
        same_rate = "--finetune-lr 0.01" if method == "dcap" else ""
        train.main(argv(method, here / "data", here / "run", f"--init {here / 'init'} --max-steps 3 {same_rate}"))
        export.export(here / "run", here / "small", resumable=True)
        assert not any(tmp_path.name.encode() in path.read_bytes() for path in (here / "small").iterdir())
        here.rename(there)

        flags = [method, "--precision", "float32", "--device", "cpu"]
        assert "--data" in refusal(train.main, [*flags, "--out", there / "run"])
        flags += ["--data", there / "data"]
        other = torch.load(there / "init" / f"{PHASES[method][0]}-best.pt")
        next(iter(other["model"].values())).add_(1)
        torch.save(other, tmp_path / "other.pt")
        assert "did not start from" in refusal(
            train.main, [*flags, "--out", there / "run", "--init", tmp_path / "other.pt"]
        )

        train.train([*flags, "--out", there / "run", "--init", there / "init"])
        train.train([*flags, "--out", there / "small"])  # its phases have begun, so it needs no --init
        for run, name in itertools.product(("run", "small"), PHASES[method][1:]):
            assert_close(state(there / run, name), state(runs / method, name), rtol=0, atol=0)

    def test_a_preset_can_change_under_a_run(self, tiny, tmp_path, monkeypatch, capsys):
        train.main(quick("dcap", tiny, tmp_path))
        monkeypatch.setitem(dcap.SMALL, "smoothing", 0.3)
        monkeypatch.setitem(dcap.SMALL, "regressor_lr", 0.5)
        train.main(quick("dcap", tiny, tmp_path, "--max-steps 3"))
        assert "the run keeps its own --smoothing 0.1" in capsys.readouterr().err
        settings = train.plan(["dcap", "--out", tmp_path, "--phase", "finetune"]).settings
        assert (settings.smoothing, settings.regressor_lr) == (0.1, 0.5)  # the second phase has not begun
        assert "holds another run" in refusal(train.main, quick("dcap", tiny, tmp_path, "--preset paper"))

    @cases("split", data.SPLITS)
    def test_changed_images_are_noticed(self, split, tiny, tmp_path):
        source = shutil.copytree(tiny, tmp_path / "data")
        command = quick("dcap", source, tmp_path / "run", "--report test")
        before = train.train(command)
        for path in next((source / split).iterdir()).iterdir():
            Image.fromarray(noise()).save(path)
        if split == "test":
            assert train.train(command)[0]["accuracy"] > before[0]["accuracy"]
        else:
            assert f"the {split} images differ" in refusal(train.main, command)

    @methods
    def test_a_second_phase_on_an_outdated_first_is_passed_over(self, method, tiny, tmp_path, capsys):
        first = PHASES[method][0]
        train.main(argv(method, tiny, tmp_path, "--max-steps 1"))
        assert first not in evaluate.find_checkpoint(tmp_path).name
        train.main(quick(method, tiny, tmp_path))
        assert evaluate.find_checkpoint(tmp_path).name == f"{first}-last.pt"
        assert "has trained on since" in capsys.readouterr().err

    def test_of_equal_validations_the_later_is_best(self, tiny, tmp_path, monkeypatch):
        monkeypatch.setattr(train, "validate", lambda *_: {"validation": [100]})
        train.main(argv("dcap", tiny, tmp_path, "--phase pretrain"))
        assert torch.load(tmp_path / "pretrain-best.pt")["step"] == 8

    def test_a_diverged_model_is_not_saved(self, tiny, tmp_path):
        assert "has diverged" in refusal(train.main, argv("dcap", tiny, tmp_path, "--lr 1e4 --save-every 1"))
        for path in tmp_path.glob("*.pt"):
            scores = [row["score"] for row in evaluate.predict(path, tiny / "val", tiny / "test")]
            assert 0 < min(scores) < 0.999

    def test_an_edited_log_keeps_its_lines(self, tiny, tmp_path):
        train.main(quick("dcap", tiny, tmp_path, "--log-every 1"))
        log, entries = tmp_path / "log.jsonl", checkpoints.read_log(tmp_path)
        edited = "\ufeffmy first run\r\n\r\n" + log.read_text().replace("\n", " \r\n") + '{"phase": "pre'
        log.write_bytes(edited.encode())
        train.main(quick("dcap", tiny, tmp_path, "--max-steps 3"))
        assert checkpoints.read_log(tmp_path)[:-2] == entries and log.read_text().startswith("my first run\n")

    @cases(
        ("flags", "useless"),
        [
            ("dcap --init RUN --lr-drops 0.5 --crop-area 0.5 --epochs 1", ["--crop-area", "--lr-drops"]),
            ("dcap --pooling gap --attention-bias 1 --data-dir x", ["--attention-bias", "--data-dir"]),
            ("dcap --phase finetune --lr 1 --finetune-lr 2", ["--lr"]),
            ("hct --pooling grid --solver filter --local-area 0.1 0.2", ["--local-area", "--solver"]),
            ("hct --lr 0.1 --solver filter", []),
        ],
    )
    def test_flags_that_do_nothing_are_named(self, flags, useless, runs, tiny):
        words = [runs / "dcap" if word == "RUN" else word for word in flags.split()]
        remarks = train.plan([*words, "--data", tiny, "--preset", "small", "--out", "unused"]).remarks
        assert sorted(remark.split()[1] for remark in remarks) == useless

    @cases("flag", ["--epochs 3", "--finetune-epochs 0.04"])
    def test_more_epochs_get_a_command_that_works(self, flag, runs, tiny, tmp_path):
        run = shutil.copytree(runs / "dcap", tmp_path / "my run")
        message = refusal(train.main, [*argv("dcap", tiny, run), *flag.split()])
        train.main(shlex.split(message.partition("python train.py ")[2]))
        more = checkpoints.latest_checkpoint(tmp_path / "my run-more")
        assert (more["phase"], more["step"]) == {"--epochs 3": ("pretrain", 4)}.get(flag, ("finetune-1shot", 10))
        assert more["init_weights"] == checkpoints.fingerprint(state(run, "pretrain", "best"))

    def test_init_from_other_data_pretrains_with_a_new_classifier(self, runs, tmp_path):
        source = write_classes(tmp_path / "data", "val", 10, 8)
        command = argv(
            "dcap", source, tmp_path / "run", f"--init {runs / 'dcap'} --lr 1e-5 --max-steps 1 --report test"
        )
        rows = train.train(command)
        theirs, ours = state(runs / "dcap", "pretrain", "best"), state(tmp_path / "run", "pretrain")
        assert_close(ours["model.backbone.2.0.0.weight"], theirs["backbone.2.0.0.weight"], atol=1e-3, rtol=0)
        assert len(ours["model.classifier.bias"]) == 4 and rows[0]["checkpoint"] == "finetune-1shot-last.pt"
        assert rows[0]["outside_data"].startswith("tiny") and train.train(command) == rows

    def test_training_from_another_thread_returns_its_rows(self, tiny, tmp_path, capsys):
        rows = []
        thread = threading.Thread(
            target=lambda: rows.extend(train.train(quick("dcap", tiny, tmp_path, "--report val")))
        )
        thread.start()
        thread.join()
        assert len(rows) == 2 and f"{rows[1]['accuracy']:.2f} ± {rows[1]['ci95']:.2f}" in capsys.readouterr().out

    def test_the_tuned_preset_trains_one_model_for_every_shot(self, tiny, tmp_path):
        flags = "--preset tuned --image-size 24 --way 3 --shot 1 2 --queries 3 --batch-size 16 --finetune-way 4"
        command = ["dcap", "--data", tiny, *flags.split(), "--device", "cpu", "--max-steps"]
        rows = train.train([*command, 3, "--out", tmp_path / "whole"])
        assert {row["checkpoint"] for row in rows} == {"finetune-1shot-last.pt"}
        for steps in (1, 3):
            train.train([*command, steps, "--out", tmp_path / "resumed"])
        assert_close(*(state(tmp_path / run, "finetune-1shot") for run in ("whole", "resumed")), rtol=0, atol=0)

    @pytest.mark.parametrize(
        ("flags", "pools"), [("", True), ("--no-mirror", False), ("--no-mirror --mirror-pooling", True)]
    )
    def test_no_mirror_also_stops_a_preset_from_pooling_mirror_images(self, tmp_path, flags, pools):
        run = train.plan(["dcap", "--preset", "tuned", "--out", tmp_path, *flags.split()])
        assert run.settings.mirror_pooling == pools

    def test_a_bug_keeps_its_traceback(self):
        with pytest.raises(ValueError, match="invalid literal"), cli.command():
            int("x")

    @methods
    def test_help_leads_with_ten_flags(self, method):
        leading = train.make_parser(method).format_help().partition("only these")[2].partition("\n\n")[0]
        assert len(re.findall(r"^  --", leading, re.MULTILINE)) == 10


class TestClusters:
    def test_a_later_phase_that_does_not_fit_is_refused_at_once(self, tiny, tmp_path, monkeypatch):
        forward = hct.Phase.forward

        def hungry(self, views, labels, step):
            if self.frozen and len(labels) > 5:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return forward(self, views, labels, step)

        monkeypatch.setattr(hct.Phase, "forward", hungry)
        assert re.search("stage2 .* fits with --accumulate 4", refusal(train.main, argv("hct", tiny, tmp_path)))
        assert not (tmp_path / "log.jsonl").exists()
        train.main(argv("hct", tiny, tmp_path, "--accumulate 4 --max-steps 1"))

    @cases("error", ["database is locked", "disk I/O error"])
    def test_a_file_system_without_locks(self, error, tiny, tmp_path, monkeypatch, capsys):
        class Lockless(sqlite3.Connection):
            def executescript(self, script):
                raise sqlite3.OperationalError(error)

        monkeypatch.setattr(sqlite3, "connect", functools.partial(sqlite3.connect, factory=Lockless))
        train.main(quick("dcap", tiny, tmp_path))
        assert "has no locks" in capsys.readouterr().err and (tmp_path / "pretrain-last.pt").exists()

    def test_each_rank_gets_its_own_card_and_its_share_of_the_jobs_cores(self, monkeypatch):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
        monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
        monkeypatch.setattr(os, "cpu_count", lambda: 128)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
        monkeypatch.setenv("LOCAL_RANK", "1")
        monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
        assert [processes.start(name).index for name in ("cuda", "cuda:4")] == [1, 5]
        assert processes.default_workers(torch.device("cuda")) == 3

    def test_embedding_starts_no_process(self, runs, tiny, monkeypatch):
        monkeypatch.delattr("multiprocessing.process.BaseProcess.start")
        model, split = evaluate.load_model(runs / "dcap"), data.load_split(tiny, "val")
        assert_close(evaluate.embed(model, split, 5, workers=2), evaluate.embed(model, split, 5))

    def test_the_cache_has_a_flag(self, tiny, monkeypatch):
        monkeypatch.setattr(data, "CACHE_BYTES", 100)
        for extra, kept in (("", False), ("--cache-gb 0.001", True), ("--cache-gb 0.0001", False)):
            splits = train.read_splits(train.plan(argv("dcap", tiny, "unused", extra)), None)
            assert (splits["train"].pixels is not None) == kept

    @pytest.mark.slow
    @posix
    @cases("ranks", [1, 2])
    @cases(
        ("fault", "message"),
        [("file", "cannot be read"), ("shm", "shared memory is full"), ("signal", "stopped and saved at step 4")],
    )
    def test_no_hang(self, fault, message, ranks, tiny, tmp_path):
        process = launch([*torchrun(ranks), __file__, "with_fault", str(tiny), str(tmp_path), fault])
        try:
            errors = process.communicate(timeout=90)[1]
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        assert process.returncode != 0 and message in errors and (ranks > 1 or "Traceback" not in errors), errors
        assert torch.load(tmp_path / "pretrain-last.pt")["step"] == 4

    @pytest.mark.slow
    def test_compiling_covers_every_variant_of_the_block(self, tiny):
        torch.compiler.reset()
        with torch._dynamo.config.patch(cache_size_limit=8, fail_on_recompile_limit_hit=True):
            graphs = []
            for name in PHASES["hct"]:
                phase, batches = set_up("hct", name, tiny, "--depth 3 --stage2-depth 3")
                phase.compile(backend=lambda graph, _, graphs=graphs: graphs.append(graph) or graph)
                train.Stepper(phase, CPU, torch.float32)(batches[0], batches.views, 0)
                phase.eval().student(torch.zeros(2, 3, 16, 16))
        assert len(graphs) > 8


def with_fault(source, out, fault):
    """What each process of `test_no_hang` runs: the last rank meets a fault after the first epoch."""
    fetch, validate = data.Batches.__getitem__, train.validate
    is_last = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1

    def full(_):
        raise RuntimeError("unable to allocate shared memory(shm) for file </torch_1>: No space left on device (28)")

    def faulty_fetch(batches, step):  # in a worker
        if is_last and step == 5 and fault == "file":
            data.open_image(f"{source}/gone.png")
        if is_last and step == 5 and fault == "shm":
            torch.Tensor.share_memory_ = torch.UntypedStorage._share_fd_cpu_ = full
        return fetch(batches, step)

    def interrupt(*_):
        if fault == "signal" and os.getpgrp() in (os.getpid(), os.getppid()):  # the group is this test's own
            # From outside, as a scheduler sends it: loader workers treat their parent's signal more kindly.
            subprocess.run(["sh", "-c", f"kill -TERM -{os.getpgrp()}"], start_new_session=True, check=True)
            time.sleep(0.3)

    def interrupted_validate(run, phase, *arguments):
        with phase.model.backbone.register_forward_hook(interrupt):
            return validate(run, phase, *arguments)

    data.Batches.__getitem__, train.validate = faulty_fetch, interrupted_validate
    train.main(argv("dcap", source, out, "--workers 2"))


def torchrun(ranks):
    """What stands between `python` and a script, to run it in `ranks` processes."""
    flags = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {free_port()} --nproc-per-node {ranks}"
    return flags.split() if ranks > 1 else []


class Probe:
    """What the flags of a tiny run make of one of its phases: 6 classes, 72 images."""

    def __init__(self, method, name, tiny, flags):
        self.phase, self.batches = set_up(method, name, tiny, flags)
        self.run = train.plan(argv(method, tiny, "unused", flags))
        self.views, self.weights = self.batches.views, self.phase.state_dict()
        self.model, self.feed = self.phase.export()["model"], self.run.method.feed(name, self.run.settings)

    def shape(self, name):
        return tuple(self.weights[name].shape)

    def groups(self, step, key="lr"):
        optimizer = self.phase.make_optimizer()
        for weight in self.phase.parameters():
            weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
        self.phase.update(optimizer, step)
        return [round(group[key], 7) for group in optimizer.param_groups]

    def images(self):
        return data.finish(self.batches[0], self.views, CPU)


# For each setting: flags, what to look at, and what its help promises. Settings that change an
# equation name the test that holds that equation to a loop.
SETTINGS = {
    ("dcap", "pretrain"): {
        "backbone": ("conv4-128", lambda p: p.shape("model.classifier.weight"), (6, 128)),
        "poolings": ("1", lambda p: p.model.descriptors(p.images()[0][:, 0]).shape[1], 64),
        "image_size": ("20", lambda p: (p.images()[0].shape[-1], p.model.image_size), (20, 20)),
        "crop_area": ("0.3", lambda p: p.views[0].area, (0.3, 1.0)),
        "window": ("0.75", lambda p: (p.views[0].size, p.views[0].within, p.model.image_size), (12, 16, 16)),
        "held_out": ("0.25", lambda p: (len(train.hold_out(p.batches.split, p.feed)[1]), p.phase.epoch_steps), (18, 3)),
        "weight_decay": ("0.2", lambda p: p.groups(0, "weight_decay"), [0.2, 0.2]),
        "epochs": ("3", lambda p: p.phase.steps, 12),
        "batch_size": ("8", lambda p: (len(p.images()[0]), p.phase.epoch_steps), (8, 8)),
        "lr": ("0.3", lambda p: p.groups(0)[0], 0.3),
        "lr_drops": ("0.25 1", lambda p: [p.groups(step)[0] for step in (1, 2, 4)], [0.02, 0.002, 0.0002]),
        "schedule": ("linear", lambda p: [p.groups(step)[0] for step in (0, 6)], [0.02, 0.005]),
        "seed": ("3", lambda p: p.batches.seed, 3),
        "mirror": (
            None,
            lambda p: {
                bool((x == data.finish(p.batches[0]._replace(draws=[torch.ones(16, 1, 10)]), p.views, CPU)[0][i]).all())
                for i, x in enumerate(p.images()[0])
            },
            {True},
        ),
        "pretraining": TestDcap.test_eq6_and_eq7,
        "optimizer": TestDcap.test_muon_against_a_singular_value_decomposition,
    },
    ("dcap", "finetune-2shot"): {
        "attention_bias": ("0.7", lambda p: round(p.model.pooling.score.bias.item(), 5), 0.7),
        "regressor_kernel": ("3", lambda p: p.shape("model.pooling.hidden.weight"), (8, 64, 3, 3)),
        "finetune_queries": ("9 4", lambda p: p.batches[0].labels.shape, (4, 3, 6)),
        "finetune_batch_size": ("2", lambda p: (len(p.images()[0]), p.phase.steps), (2, 16)),
        "finetune_epochs": ("0.1", lambda p: p.phase.steps, 25),
        "finetune_lr": ("0.3", lambda p: p.groups(0), [0.3, 0.01]),
        "regressor_lr": ("0.3", lambda p: p.groups(0), [0.01, 0.3]),
        "finetune_lr_drops": ("0.5", lambda p: p.groups(3) + p.groups(4), [0.01, 0.01, 0.001, 0.001]),
        "finetune_way": ("5", lambda p: p.batches[0].labels.shape, (4, 5, 4)),
        "finetune_shot": ("2", lambda p: (p.run.phases, "serves" in p.feed), (["pretrain", "finetune-2shot"], False)),
        "finetune_window": ("0.5", lambda p: (p.images()[0].shape[-1], p.views[0].within), (8, 16)),
        "finetune_crop_area": ("0.3", lambda p: p.views[0].area, (0.3, 1.0)),
        "coarse_map": TestDcap.test_a_coarse_map_follows_the_embedding_into_eq9_alone,
        "mirror_pooling": TestDcap.test_mirror_pooling_is_the_mean_of_an_image_and_its_mirror,
        "test_scales": TestDcap.test_test_scales_pool_the_sizes_that_pillow_makes,
        "way": ("2", lambda p: p.batches[0].labels.shape, (4, 2, 4)),
        "shot": ("2 3", lambda p: p.run.phases[1:], ["finetune-2shot", "finetune-3shot"]),
        **dict.fromkeys(("pooling", "smoothing_gradient", "meta_weight"), TestDcap.test_eq4_5_and_8_to_12),
        **dict.fromkeys(
            "smoothing entropy_weight dense_weight base_images base_loss".split(),
            TestDcap.test_what_the_base_loss_classifies,
        ),
    },
    ("hct", "stage1"): {
        "patch": ("2", lambda p: p.shape("student.sets.0.patch_embed.proj.weight"), (16, 3, 2, 2)),
        "width": ("24", lambda p: p.model(p.images()[0][:, 0]).shape[1], 24),
        "depth": ("3", lambda p: len(p.model.sets[0].blocks), 3),
        "heads": ("4", lambda p: p.model.sets[0](p.images()[0][:, 0]).q.shape[1], 4),
        "position_grid": ("7", lambda p: p.shape("student.sets.0.pos_embed"), (1, 50, 16)),
        "head_hidden": ("9", lambda p: p.shape("objectives.0.head.mlp.2.weight"), (9, 9)),
        "head_bottleneck": ("9", lambda p: p.shape("objectives.0.head.last_layer.weight"), (20, 9)),
        "head_out": ("9", lambda p: p.shape("objectives.0.surrogates.class"), (6, 9)),
        "image_size": ("25", lambda p: [x.shape[-1] for x in p.images()], [24, 12]),
        "local_scale": ("0.75", lambda p: p.images()[1].shape[-1], 12),
        "local_views": ("5", lambda p: p.images()[1].shape[1], 5),
        "global_area": ("0.2 0.3", lambda p: [view.area for view in p.views], [(0.2, 0.3), (0.05, 0.4)]),
        "local_area": ("0.2 0.3", lambda p: [view.area for view in p.views], [(0.6, 1.0), (0.2, 0.3)]),
        "colour": ("0.5", lambda p: dataclasses.astuple(p.views[0])[3:7], (0.4, 0.1, (0.5, 0.05), (0, 0.1))),
        "test_crop": (
            "0.5",
            lambda p: evaluate.embed(p.model, p.batches.split)[0, 0].allclose(
                p.model(data.prepare([p.batches.split.image(0)], 16, 0.5))[0], atol=1e-5
            ),
            True,
        ),
        "dino_weight": ("0.3", lambda p: p.phase.loss_weights(0)["dino"], 0.3),
        "class_weight": ("0.5", lambda p: p.phase.loss_weights(0)["class"], 8),
        "patch_weight": ("0.5", lambda p: [p.phase.loss_weights(epoch)["patch"] for epoch in (249, 250)], [8, 0]),
        "ce_weight": ("0.3", lambda p: p.phase.loss_weights(0)["ce"], 0.3),
        "surrogate_std": (
            "3 --head-out 900",
            lambda p: round(p.weights["objectives.0.surrogates.class"].std().item()),
            3,
        ),
        "surrogate_decay": ("2", lambda p: p.groups(0, "weight_decay"), [0.04, 0, 0.08]),
        "weight_decay": (
            "0.1 0.3",
            lambda p: [p.groups(step, "weight_decay")[0] for step in (0, 4, 8)],
            [0.1, 0.2, 0.3],
        ),
        "epochs": ("3", lambda p: p.phase.steps, 12),
        "warmup_epochs": ("0.75", lambda p: [p.groups(step)[0] for step in range(3)], [0.0005, 0.001, 0.0015]),
        "batch_size": ("8", lambda p: (len(p.images()[0]), p.phase.epoch_steps), (8, 9)),
        "lr": ("0.3", lambda p: p.groups(2)[:2], [0.3, 0.3]),
        "position_start": TestHct.test_waves_against_a_loop,
        "drop_path": TestHct.test_drop_path_rises_over_the_blocks_and_is_unbiased,
        "surrogate_loss": TestHct.test_eq1_and_5_to_7_and_9,
        "surrogate_temperature": TestHct.test_sharp_surrogates_with_a_temperature_are_cross_entropy,
        "surrogate_lr": TestHct.test_the_surrogates_have_their_own_rate,
        **dict.fromkeys(
            ("teacher_momentum", "teacher_temperature"), TestHct.test_stage_1_gives_the_losses_of_the_authors_code
        ),
    },
    ("hct", "stage2"): {
        "stage2_depth": ("3", lambda p: [len(vit.blocks) for vit in p.model.sets], [2, 3, 3]),
        "stage2_epochs": ("3", lambda p: p.phase.steps, 12),
        "stage2_schedule": ("4", lambda p: (p.phase.steps, p.groups(8, "weight_decay")[0]), (8, 0.22)),
        "stage2_warmup_epochs": ("0.5", lambda p: [p.groups(step)[0] for step in range(2)], [0.0005, 0.001]),
        "stage2_batch_size": ("8", lambda p: (len(p.images()[0]), p.phase.epoch_steps), (8, 9)),
        "stage2_lr": ("0.3", lambda p: p.groups(0)[0], 0.3),
        "one_by_one": TestTrain.test_one_by_one,
        **dict.fromkeys(("pooling", "solver", "seeding"), TestHct.test_the_cascade_pools_as_its_settings_say),
    },
}


class TestSettings:
    @cases(
        ("method", "name", "setting"),
        [(*phase, name) for phase, rows in SETTINGS.items() for name, row in rows.items() if isinstance(row, tuple)],
    )
    def test_it_does_what_its_help_says(self, method, name, setting, tiny):
        value, look, wanted = SETTINGS[method, name][setting]
        probe = Probe(method, name, tiny, f"{train.flag(setting)} {value}" if value else f"--no-{setting}")
        probe.phase.eval()
        assert look(probe) == wanted

    @methods
    def test_none_is_left_out(self, method):
        listed = {name for (owner, _), rows in SETTINGS.items() if owner == method for name in rows}
        assert {field.name for field in dataclasses.fields(evaluate.METHODS[method].Settings)} <= listed

    def test_validation_takes_its_sizes_and_class_depth_from_the_flags(self, tiny, tmp_path, monkeypatch):
        for split in data.SPLITS:
            shutil.copytree(tiny / split, tmp_path / "data" / split / "group")
        seen, score = [], evaluate.task_accuracies
        monkeypatch.setattr(
            evaluate, "task_accuracies", lambda f, y, *a: seen.append((len(f), *a[:3])) or score(f, y, *a)
        )
        train.main(
            quick(
                "dcap", tmp_path / "data", tmp_path / "run", "--class-depth 2 --val-images 7 --queries 4 --report test"
            )
        )
        assert seen == [(21, 3, 1, 4), (21, 3, 2, 4), (24, 3, 1, 4), (24, 3, 2, 4)]


def free_port():
    with http.server.HTTPServer(("127.0.0.1", 0), None) as server:
        return str(server.server_port)


# ---- tools/ ----------------------------------------------------------------------------------------


class TestTools:
    @real_data
    def test_the_four_look_alikes_convert_to_equal_pixels(self, tmp_path):
        pixels = []
        for layout in ("mini-gidaris", "mini-ren", "tiered-metaoptnet", "tiered-ren"):
            with pytest.raises(ValueError, match="python -m tools.convert"):
                data.load_split(REAL / "layouts" / layout, "test")
            convert.convert(REAL / "layouts" / layout, tmp_path / layout)
            splits = [data.load_split(tmp_path / layout, name).decoded() for name in data.SPLITS]
            assert all(split.labels.tolist() == np.arange(5).repeat(6).tolist() for split in splits)
            pixels.append(torch.cat([split.pixels for split in splits]))
        original = pickle.loads(
            (REAL / "layouts/mini-ren/mini-imagenet-cache-test.pkl").read_bytes(), encoding="latin1"
        )
        assert all(torch.equal(pixels[0], other) for other in pixels)
        assert np.array_equal(splits[2].pixels, original["image_data"].flatten())

    @real_data
    def test_cifar_pickles_get_their_class_names(self, tmp_path):
        convert.convert(REAL / "layouts/cifar-fs-metaoptnet", tmp_path / "out")
        published = json.loads((REAL / "splits/cifar-fs.json").read_text())
        assert {name: data.load_split(tmp_path / "out", name).classes for name in data.SPLITS} == published

    def test_converting_is_whole_or_nothing(self, tmp_path):
        images, out = noise(0, (3, 4, 4, 3)), tmp_path / "out"
        content = pickle.dumps({"data": images, "labels": [9, 2, 9], "catname2label": {"../up": 9, "b": 2}})
        for name in ("x_train_phase_train.pickle", "x_train_phase_val.pickle"):
            (tmp_path / name).write_bytes(content)
        for bad in (b"<!DOCTYPE html>", content[:99], pickle.dumps({"other": 1})):
            (tmp_path / "x_val.pkl").write_bytes(bad)
            assert "x_val.pkl is cut off" in refusal(convert.main, [tmp_path, out]) and len(os.listdir(tmp_path)) == 3
        (tmp_path / "x_val.pkl").unlink()
        convert.main([str(tmp_path), str(out)])
        split = data.load_split(out, "train").decoded()
        assert os.listdir(out) == ["train"] and split.classes == ["___up", "b"]
        assert np.array_equal(split.pixels, images[[0, 2, 1]].flatten())
        assert "not empty" in refusal(convert.main, [tmp_path, out])

    @cases("source", ["random", pytest.param("facebook/dinov2-small", marks=network)])
    def test_dinov2_matches_the_transformers_package(self, source, tmp_path):
        from transformers import Dinov2Config, Dinov2Model

        if source == "random":
            theirs = Dinov2Model(
                Dinov2Config(hidden_size=24, num_hidden_layers=2, num_attention_heads=3, image_size=70)
            )
            for parameter in theirs.parameters():
                parameter.data += 0.2 * torch.randn_like(parameter)
            theirs.save_pretrained(source := str(tmp_path / "hub"))
        import_vit.main([source, "--out", str(tmp_path / "run")])
        theirs, ours = Dinov2Model.from_pretrained(source).eval(), evaluate.load_model(tmp_path / "run")
        for size in (224, 98):
            images = data.prepare([photo(), photo().rotate(30)], size)
            assert_close(ours(images), theirs(pixel_values=images).pooler_output, atol=1e-4, rtol=0)

    def test_pth_files_import_strictly(self, tmp_path):
        student, teacher = (hct.ViT(hct.Settings(**TINY_HCT), 2).eval() for _ in range(2))
        weights, images, path = student.state_dict(), torch.randn(2, 3, 16, 16), tmp_path / "vit.pth"
        authors = {
            "student": {f"module.backbone.{k}": v for k, v in weights.items()}
            | {"module.head.mlp.0.bias": torch.ones(3)},
            "teacher": {f"backbone.{k}": v for k, v in teacher.state_dict().items()},
            "args": argparse.Namespace(lr=1),
        }
        for name, content in (("dino", weights), ("authors", authors)):
            torch.save(content, path)
            import_vit.main([str(path), "--out", str(tmp_path / name), "--heads", "2"])
            assert_close(evaluate.load_model(tmp_path / name)(images), student(images).tokens[:, 0])
        assert_close(evaluate.load_model(tmp_path / "authors", teacher=True)(images), teacher(images).tokens[:, 0])
        for content, message in (
            (weights | {"extra": torch.ones(1)}, "left over: extra"),
            (Trap(tmp_path / "ran"), "other than"),
            ({k: v for k, v in weights.items() if k != "norm.bias"}, "missing: norm.bias"),
        ):
            torch.save(content, path)
            assert message in refusal(import_vit.main, [path, "--out", tmp_path / "bad"])
        assert not (tmp_path / "ran").exists() and not (tmp_path / "bad").exists()
        assert "already holds a run" in refusal(import_vit.main, [path, "--out", tmp_path / "dino"])

    @cases("wrapper", ["model", "state_dict", "model_state_dict"])
    def test_a_training_checkpoint_with_another_normalisation(self, wrapper, tmp_path, capsys):
        vit, path = hct.ViT(hct.Settings(**TINY_HCT), 2).eval(), tmp_path / "vit.pth"
        weights = {f"_orig_mod.module.{name}": value for name, value in vit.state_dict().items()}
        torch.save({wrapper: weights, "epoch": np.int64(3), "best": np.float32(0.5)}, path)
        import_vit.main([str(path), "--out", str(tmp_path / "a"), "--heads", "2"])
        assert "ImageNet's" in capsys.readouterr().err
        import_vit.main(f"{path} --out {tmp_path / 'b'} --heads 2 --mean 0.5 0.1 0.3 --std 0.5 1 0.2".split())
        x = torch.rand(2, 3, 16, 16)
        theirs = (x - torch.tensor([0.5, 0.1, 0.3]).view(3, 1, 1)) / torch.tensor([0.5, 1, 0.2]).view(3, 1, 1)
        assert_close(evaluate.load_model(tmp_path / "b")(data.normalise(x)), vit(theirs).tokens[:, 0])
        torch.save({"mine": weights, "epoch": 3}, path)
        assert "it has mine, epoch" in refusal(import_vit.main, [path, "--out", tmp_path / "c"])

    @methods
    def test_an_exported_run_scores_the_same_and_is_never_overwritten(self, method, runs, tiny, tmp_path, capsys):
        export.main([str(runs / method), str(out := tmp_path / "out")])
        assert sorted(os.listdir(out)) == sorted(["log.jsonl", *(f"{name}-best.pt" for name in PHASES[method])])
        assert scored(capsys, out, "--data", tiny) == scored(capsys, runs / method)
        assert "say where it is with --data" in refusal(evaluate.main, [out])
        assert "finished run" in refusal(train.main, argv(method, tiny, out))
        assert "not empty" in refusal(export.main, [runs / method, out])

    def test_photos_counts_labels_and_rejections(self, runs, tmp_path, capsys):
        for name, i in itertools.product(("red", "lime", "blue"), range(8)):
            (tmp_path / name).mkdir(exist_ok=True)
            Image.new("RGB", (16, 16), name).save(tmp_path / name / f"{i}.png")
        photos.main([str(runs / "dcap"), str(tmp_path), "--known", "2"])
        assert re.findall(r"\d+ of \d+", capsys.readouterr().out) == ["6 of 6", "0 of 6", "0 of 0", "5 of 5"]

    def test_curves_of_a_run_in_its_first_epoch(self, runs, tmp_path):
        (tmp_path / "log.jsonl").write_text((runs / "hct/log.jsonl").read_text()[:1500])
        figures.main([str(tmp_path)])
        assert os.listdir(tmp_path / "figures") == ["curves.png"]

    def test_every_planted_mistake_still_fits_the_code(self):
        for file, mistakes in mutate.MISTAKES.items():
            source = (ROOT / file).read_text(encoding="utf-8")
            assert [right for right, _ in mistakes if source.count(right) != 1] == []

    @cases("phase", ["stage1", "stage2"])
    def test_training_from_imported_weights(self, phase, tiny, tmp_path, capsys):
        weights = hct.ViT(hct.Settings(**TINY_HCT | {"image_size": 24}), 2).state_dict()
        torch.save(weights, tmp_path / "vit.pth")
        import_vit.import_vit(str(tmp_path / "vit.pth"), tmp_path / "imported", heads=2)
        flags = f"--init {tmp_path / 'imported'} --max-steps 2 --report test" + " --phase stage1" * (phase == "stage1")
        train.main(argv("hct", tiny, tmp_path / "run", flags))
        assert "saw outside data: vit.pth" in capsys.readouterr().out
        first = evaluate.load_model(tmp_path / "run", stage=1).sets[0].state_dict()
        assert_close(first, weights, atol=0.01, rtol=0)
        assert torch.equal(first["pos_embed"], weights["pos_embed"]) == (phase == "stage2")
        for run, flags in itertools.product(
            ("run", "imported"), (["--data", tiny, "--way", 2], ["--support", tiny / "val", "--query", tiny / "val"])
        ):
            assert {row["outside_data"] for row in scored(capsys, tmp_path / run, "--tasks", 9, *flags)} == {"vit.pth"}

    @methods
    def test_figures(self, method, runs, tmp_path):
        figures.main([str(runs / method), "--out", str(tmp_path)])
        assert sorted(os.listdir(tmp_path)) == ["curves.png", "images.png", "tsne.png"]
        assert all(np.array(Image.open(path).convert("L")).std() > 10 for path in tmp_path.iterdir())

    def test_cost_against_a_count_by_hand(self, runs, tmp_path, capsys):
        unit = 9 * 64 * (3 * 84**2 + 64 * (42**2 + 21**2 + 10**2))  # products in the four convolutions
        backbone = 9 * 32 * (3 * 16**2 + 32 * (8**2 + 4**2 + 4**2))
        regressor = 4**2 * (64 * 8 + 8)
        epoch = 4 * 16 * backbone / unit
        finetunings = 8 * 4 * 3 * ((1 + 2) + (2 + 2)) * (backbone + regressor) / unit
        total, curve = cost.measure(runs / "dcap")
        assert total == pytest.approx(2 * epoch + finetunings)
        logged = [entry["validation"][0] for entry in checkpoints.read_log(runs / "dcap") if "validation" in entry]
        assert_close(curve, [(epoch, logged[0]), (2 * epoch, logged[1]), (total, (logged[2] + logged[3]) / 2)])

        cost.main([str(runs / "dcap"), "--plot", str(tmp_path / "cost.png")])
        assert f"{total / 1e6:.3g} million" in capsys.readouterr().out and Image.open(tmp_path / "cost.png").width
        assert "no run folder of DCAP" in refusal(cost.main, [runs / "hct"])

        checkpoint = checkpoints.read_checkpoint(runs / "dcap" / "finetune-1shot-last.pt")
        views = {**checkpoint["settings"], "mirror_pooling": True, "test_scales": (1, 2)}  # no part of training
        assert cost._step_cost({**checkpoint, "settings": views}) == cost._step_cost(checkpoint)

    def test_reproduce_runs_resumes_and_pairs(self, tiny, tmp_path, monkeypatch, capsys):
        flags = " ".join(argv("dcap", "D", "O", "--shot 1")[5:])
        rows = [reproduce.Row(name, f"dcap {flags} --pooling {name}", "", "1 / 2") for name in ("attentive", "gap")]
        rows.append(reproduce.Row("gap/pretrain", f"dcap {flags} --pooling gap --phase pretrain"))
        monkeypatch.setitem(reproduce.TABLES, "tiny", rows)
        command = ["tiny", "--data", str(tiny), "--runs", str(tmp_path), "--results", str(tmp_path)]
        reproduce.main([*command, "--rows", "attentive"])
        assert "not run" in capsys.readouterr().out
        reproduce.main(command)
        saved = json.loads((tmp_path / "tiny.json").read_text())
        one, other = (saved[name]["scores"][0] for name in ("attentive", "gap"))
        assert other["difference"] == pytest.approx(other["accuracy"] - one["accuracy"], abs=1e-3)
        assert saved["gap/pretrain"]["scores"] != saved["gap"]["scores"]  # one folder, two checkpoints
        assert f"{other['accuracy']:.2f}" in capsys.readouterr().out and str(tmp_path) not in json.dumps(saved)
        reproduce.main([*command, "--seed", "1"])  # another seed is paired with its own first row
        assert "from attentive-seed1 |" in capsys.readouterr().out

    def test_reproduce_pairs_only_lines_that_share_their_tasks(self):
        def record(source, *accuracies):
            lines = itertools.product((1, 2), (1, 5))
            scores = [dict(data=source, stage=a, shot=b, tasks=2, queries=3, classifier="c") for a, b in lines]
            return dict(scores=scores, tasks=torch.tensor(accuracies)[:, None].expand(4, 2) / 100)

        first, second, elsewhere = record("a", 10, 20, 13, 27), record("a", 11, 22, 16, 31), record("b", 1, 2, 3, 4)
        for each, wanted in ((first, [None, None, 3, 7]), (second, [1, 2, 3, 4]), (elsewhere, [None] * 4)):
            reproduce.compare(each, first, "first")
            assert [score.get("difference") for score in each["scores"]] == wanted

    def test_every_table_row_is_a_valid_command(self, runs):
        for row in (row for rows in reproduce.TABLES.values() for row in rows):
            words = row.train.split()
            train.make_parser(words[0]).parse_args(words)
            assert evaluate.make_parser().parse_args(["RUN", *row.evaluate.split()]).split == "test"


# ---- The project as a whole ------------------------------------------------------------------------

COPIED_ALONE = ("spectral", "hct", "dcap", "data")
IMPORTS = {
    "spectral": set(),
    "dcap": set(),
    "data": set(),
    "hct": {"spectral"},
    "evaluate": {"data", "harness"},
    "train": {"data", "dcap", "hct", "evaluate", "harness"},
}


FIXTURES = ROOT / "tools/fixtures"  # written by commit 4ec93d0, the first release


class TestReleased:
    released = json.loads((FIXTURES / "released.json").read_text())
    expected = json.loads((FIXTURES / "format-1/expected.json").read_text())

    def test_every_name_is_still_there_with_its_arguments(self):
        for name, arguments in self.released["arguments"].items():
            module, *path = name.split(".")
            found = functools.reduce(getattr, path, sys.modules[module])
            if arguments is not None:
                parameters, then = list(inspect.signature(found).parameters.values()), arguments.split()
                assert [p.name for p in parameters[: len(then)]] == then, name
                assert all(p.default is not p.empty for p in parameters[len(then) :]), name

    def test_every_flag_and_default_is_still_there(self):
        parsers = {name: train.make_parser(name) for name in PHASES} | {"evaluate": evaluate.make_parser()}
        for name, flags in self.released["flags"].items():
            assert set(flags.split()) <= parsers[name]._option_string_actions.keys()
        for name, defaults in self.released["defaults"].items():
            now = json.loads(json.dumps(dataclasses.asdict(evaluate.METHODS[name].Settings())))
            assert {key: now[key] for key in defaults} == defaults

    @methods
    def test_format_1_resumes_as_it_did_with_its_data_elsewhere(self, method, tiny, tmp_path, monkeypatch):
        # Some builds of torch hand `bernoulli_` to MKL, which draws other numbers. These are the recorded ones.
        monkeypatch.setattr(torch.Tensor, "bernoulli_", lambda x, p: x.copy_(torch.rand(x.shape, dtype=float) < p))
        run = shutil.copytree(FIXTURES / "format-1" / method, tmp_path / "run")
        flags = "--log-every 1 --precision float32 --device cpu"
        rows = train.train([method, "--out", run, "--data", tiny, *flags.split()])
        losses = [entry["loss"] for entry in checkpoints.read_log(run) if "loss" in entry]
        assert losses == pytest.approx(self.expected[method]["losses"], rel=1e-4)
        then, now = rows[0]["training"]["phases"][PHASES[method][1]]
        assert (then["step"], then["precision"], now["step"], now["precision"]) == (0, None, 3, "float32")

    @methods
    def test_format_1_evaluates_as_it_did(self, method, tiny, capsys):
        (row,) = scored(capsys, FIXTURES / "format-1" / method, "--data", tiny, "--tasks", 200)
        assert row["accuracy"] == pytest.approx(self.expected[method]["accuracy"], abs=0.1)


class TestProject:
    def imports(self, path):
        found = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                found |= {(getattr(node, "module", None) or alias.name).split(".")[0] for alias in node.names}
        return found - sys.stdlib_module_names - {"torch", "numpy", "PIL"}

    @cases("name", IMPORTS)
    def test_the_import_graph(self, name):
        assert self.imports(ROOT / f"{name}.py") == IMPORTS[name]

    def test_the_harness_imports_neither_command(self):
        files = list((ROOT / "harness").glob("*.py"))
        assert set().union(*map(self.imports, files)) - {file.stem for file in files} == set(COPIED_ALONE)

    @cases("name", IMPORTS)
    def test_a_copied_file_runs_its_example_and_imports_quietly(self, name, tmp_path):
        needed = {name} | IMPORTS[name] | (set(COPIED_ALONE) if "harness" in IMPORTS[name] else set())
        for folder in (tmp_path / "loose", tmp_path / "theirs"):
            folder.mkdir()
            for file in needed - {"harness"}:
                shutil.copy(ROOT / f"{file}.py", folder)
            if "harness" in needed:
                shutil.copytree(ROOT / "harness", folder / "harness")
        python(
            "-I",
            "-c",
            f"""if True:
            import doctest, sys, torch, PIL.Image
            def world():
                return torch.get_rng_state().tolist(), torch.get_num_threads(), PIL.Image.MAX_IMAGE_PIXELS
            before = world()
            sys.path.insert(0, ".")
            import theirs.{name}
            sys.path.insert(0, "loose")
            import {name}
            assert world() == before
            result = doctest.testmod({name})
            assert result.attempted and not result.failed""",
            cwd=tmp_path,
        )

    def test_the_examples_in_the_docs_run(self):
        examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/copying.md").read_text(encoding="utf-8"), re.DOTALL)
        assert len(examples) >= 2
        for example in examples:  # each ends with an assertion
            exec(example, {"__name__": "example"})

    def test_papers_md_names_real_functions(self):
        names = re.findall(
            r"`((?:spectral|hct|dcap|data|evaluate)\.(?!py)[\w.]+)`",
            (ROOT / "docs/papers.md").read_text(encoding="utf-8"),
        )
        assert len(names) > 20
        for module, *path in (name.split(".") for name in names):
            assert callable(functools.reduce(getattr, path, sys.modules[module]))

    @cases(
        ("name", "table"),
        [("dcap-mini-paper", "dcap-iii"), ("dcap-mini", "dcap-tuned"), ("dcap-cifar-fs", "dcap-tuned-cifar-fs")],
    )
    def test_the_shipped_weights_are_the_ones_that_the_docs_report(self, name, table, tmp_path):
        row = reproduce.TABLES[table][0]
        folder = ROOT / "weights" / name
        record = json.loads((ROOT / f"docs/results/{table}.json").read_bytes())[row.name]
        figures = " / ".join(f"{score['accuracy']:.2f}" for score in record["scores"])
        assert f"| {figures}" in (ROOT / "README.md").read_text(encoding="utf-8")

        # The row's command must still ask for the settings that made them, however the preset has changed.
        checkpoint = checkpoints.read_checkpoint(checkpoints.find_checkpoint(folder))
        today = train.plan([*row.train.split(), "--out", tmp_path]).settings
        assert dcap.Settings(**checkpoint["settings"]) == today
        stored = json.loads(json.dumps(checkpoint["settings"]))  # with defaults for settings that came later
        assert record["settings"].items() <= stored.items()

        for path in folder.glob("*.pt"):
            assert "'/" not in repr(checkpoints.read_checkpoint(path)["run"])  # no absolute path
        model = evaluate.load_model(folder)
        assert model(torch.randn(2, 3, model.image_size, model.image_size)).isfinite().all()

    @pytest.mark.slow
    @cases(("method", "flags"), [("dcap", "--phase pretrain --epochs 2"), ("hct", "--phase stage1 --epochs 3")])
    def test_training_on_the_demo_beats_random_weights(self, method, flags, tmp_path, capsys):
        train.main([method, "--out", str(tmp_path), "--report", "none", *flags.split()])
        split, run = data.load_split("demo", "test"), train.plan([method])
        untrained = run.method.make_model(run.phases[0], run.settings, 40).eval()
        before, after = (
            evaluate.task_accuracies(evaluate.embed(model, split)[:, 0], split.labels, tasks=500).mean()
            for model in (untrained, evaluate.load_model(tmp_path))
        )
        assert after > before + 0.12


if __name__ == "__main__":
    {"two_ranks": two_ranks, "with_fault": with_fault}[sys.argv[1]](*sys.argv[2:])
