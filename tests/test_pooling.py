"""Spectral pooling on odd graphs, masks and types, and on real attention. Its equations are in `test_all.py`."""

import functools
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import REAL, cuda, real_data
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import spectral
from test_all import cases, pooling_inputs, same_partition
from tools import baselines


@cases("solver", ["eigh", "filter"])
@cases("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_mask_of_the_lowest_float_acts_as_any_low_number(solver, dtype):
    tokens, logits, adjacency = pooling_inputs(8, 8, 1, dtype)
    logits[..., 48:] = torch.finfo(dtype).min
    labels = spectral.spectral_pool(tokens, logits, adjacency, 32, solver)[1]
    assert labels[0].bincount().max() <= 8 and len(labels[0, :48].unique()) >= 20


def test_grid_pooling_refuses_a_cls_token():
    with pytest.raises(spectral.Refusal, match="7 tokens do not fill a grid of 2 x 3"):
        spectral.grid_pool(torch.zeros(2, 7, 4), 2, 3)


@cases("device", ["cpu", pytest.param("cuda", marks=cuda)])
@cases("dtype", [torch.float32, torch.bfloat16])
def test_grid_pooling_keeps_its_type_under_autocast(device, dtype):
    tokens = torch.randn(2, 6, 4, device=device).to(dtype)
    with torch.autocast(device, torch.bfloat16):
        pooled = spectral.grid_pool(tokens, 3, 2)[0]
    assert_close(pooled[:, 0], ((tokens[:, 0].float() + tokens[:, 2].float()) / 2).to(dtype))


def count_operators(job):
    """How many operators a job calls, views aside. On a GPU each costs a launch, however small it is."""
    operators = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            operators.append(operator)
            return operator(*args, **(kwargs or {}))

    with Counting():
        job()
    return sum(not operator.is_view for operator in operators)


def test_seeding_takes_three_operators_a_centre():
    inputs = pooling_inputs(10, 10, 2, torch.float32)
    counts = [count_operators(functools.partial(spectral.spectral_pool, *inputs, k, "filter")) for k in (30, 50)]
    assert 0 < counts[1] - counts[0] <= 3 * 20


@cases("power", [2, math.inf])
def test_identical_points_leave_no_cluster_empty(power):
    distances = torch.zeros(1, 6, 6)
    labels = spectral.kmeans(distances, spectral.seed_centres(distances, torch.tensor([0]), 5, power))
    assert labels.unique().tolist() == [0, 1, 2, 3, 4]


@cases("solver", ["eigh", "filter"])
def test_invariants_on_random_graphs(solver):
    rng = random.Random(0)
    for _ in range(40):
        tokens, logits, adjacency = pooling_inputs(rng.randint(1, 6), rng.randint(2, 6), 2, torch.float32)
        n = len(adjacency)
        k = rng.randint(1, n) if solver == "eigh" else rng.randint(math.ceil(n / 4), math.ceil(n / 2))
        adjacency = adjacency & (torch.rand(2, n, n) < rng.choice([0.2, 1]))
        logits *= rng.choice([0, 1, 300])  # flat, usual and peaked attention
        pooled, labels, joined = spectral.spectral_pool(tokens, logits, adjacency, k, solver)
        sizes = F.one_hot(labels, k).sum(dim=1)
        assert sizes.min() >= 1 and torch.equal(joined, joined.mT)
        assert_close((sizes[..., None] * pooled).sum(dim=1), tokens.sum(dim=1))


@cases("solver", ["eigh", "filter"])
def test_an_image_pools_the_same_alone_shifted_and_with_junk_off_the_graph(solver):
    tokens, logits, adjacency = pooling_inputs()
    labels = spectral.spectral_pool(tokens, logits, adjacency, 9, solver)[1]
    changed = (logits[2:] - 50).masked_fill(~adjacency, math.nan)
    assert torch.equal(spectral.spectral_pool(tokens[2:], changed, adjacency, 9, solver)[1], labels[2:])


@cases("solver", ["eigh", "filter"])
def test_an_isolated_token_is_its_own_cluster(solver):
    tokens, logits, adjacency = pooling_inputs()
    adjacency[8] = adjacency[:, 8] = False
    labels = spectral.spectral_pool(tokens, logits, adjacency, 9, solver)[1]
    assert (labels == labels[:, 8:9]).sum(dim=1).tolist() == [1, 1, 1]


def test_autocast_changes_nothing():
    inputs = pooling_inputs(dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        inside = spectral.spectral_pool(*inputs, 17)
    assert_close(inside, spectral.spectral_pool(*inputs, 17), rtol=0, atol=0)


def test_refusals():
    tokens, logits, adjacency = pooling_inputs()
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


@real_data
@cases(("k", "cut_slack", "kept_slack"), [(392, 0.01, 0.005), (196, 0.015, 0.005)])
def test_the_filter_is_as_good_as_eigh_on_real_attention(k, cut_slack, kept_slack):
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
def test_real_attention_gives_the_plain_loops_partition():
    logits, adjacency = (
        torch.from_numpy(np.load(REAL / "attention.npz")["logits"]).double(),
        spectral.grid_adjacency(28, 28),
    )
    labels = spectral.spectral_pool(logits[..., :1], logits, adjacency, 392)[1]
    assert all(same_partition(labels[b], baselines.cluster(logits[b], adjacency, 392)) for b in range(4))
