"""Spectral tokens pooling: Eq. 8 and Algorithm 1 of HCTransformers (He et al., CVPR 2022).

Neighbouring tokens that attend to each other are merged, so that a transformer's next stage sees
regions of the image where the last one saw patches. This file needs only torch and NumPy.

    >>> import torch, spectral
    >>> tokens = torch.randn(2, 48, 16)  # 2 images of 6 x 8 tokens
    >>> logits = tokens @ tokens.mT / 4  # attention before its softmax, averaged over heads
    >>> adjacency = spectral.grid_adjacency(6, 8)
    >>> pooled, labels, adjacency = spectral.spectral_pool(tokens, logits, adjacency, k=24)
    >>> pooled.shape, labels.shape, adjacency.shape
    (torch.Size([2, 24, 16]), torch.Size([2, 48]), torch.Size([2, 24, 24]))

Sections: 1. the graph (Eq. 8); 2. its eigenvectors (Algorithm 1, lines 1 to 4); 3. k-means
(line 5); 4. pooling (line 6, and the whole algorithm).

Shapes: B images, N tokens, D features, k clusters (the paper's N'), M neighbours at most.
"""

import functools
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# ---- 1. The graph ----------------------------------------------------------------------------------


def grid_adjacency(height: int, width: int, device: torch.device | None = None) -> Tensor:
    """H of Eq. 8, (N, N) bool: each token of a row-major grid is joined to the 8 around it."""
    rows, columns = torch.arange(height, device=device), torch.arange(width, device=device)
    close = torch.kron((rows[:, None] - rows).abs() <= 1, (columns[:, None] - columns).abs() <= 1)
    return close.fill_diagonal_(False)


def neighbour_table(adjacency: Tensor) -> tuple[Tensor, Tensor]:
    """List each token's neighbours, so that the work grows with the edges and not with N².

    adjacency (B, N, N) gives indices (B, N, M) and a mask of the real ones: a token with fewer
    than M neighbours is padded with itself. Edges have no direction, and self-loops are ignored.
    """
    batch, n, _ = adjacency.shape
    edges = adjacency | adjacency.mT
    edges.diagonal(dim1=1, dim2=2).fill_(False)
    token, neighbour = edges.reshape(batch * n, n).nonzero().unbind(1)  # sorted by token
    degree = token.bincount(minlength=batch * n).view(batch, n, 1)
    real = torch.arange(max(int(degree.max()), 1), device=edges.device) < degree
    itself = torch.arange(n, device=edges.device)[:, None].expand_as(real)
    return itself.masked_scatter(real, neighbour), real


def at_neighbours(values: Tensor, near: Tensor) -> Tensor:
    """Look up a value for each token, (B, N), at each token's neighbours, (B, N, M)."""
    return values.gather(1, near.flatten(1)).view_as(near)


def to_dense(values: Tensor, near: Tensor) -> Tensor:
    """Values on the edges, (B, N, M), as matrices (B, N, N) with 0 elsewhere."""
    batch, n, _ = near.shape
    return values.new_zeros(batch, n, n).scatter_add_(2, near, values)


def affinity(logits: Tensor, near: Tensor, real: Tensor) -> Tensor:
    """Eq. 8 and line 1: the normalised affinity D^-½ S' D^-½ on the graph's edges, (B, N, M).

    The Laplacian is I minus this, so its first eigenvectors are this matrix's last.
    """
    # Eq. 8, S = A ⊙ H + Aᵀ ⊙ Hᵀ. We take A before attention's own softmax: probabilities are of
    # the order of 1/N, and a second softmax would turn them all into the same weight.
    scores = logits.gather(2, near) + logits.mT.gather(2, near)
    # An isolated token gets one edge, to itself, so that its row too has a softmax.
    edge = real.clone()
    edge[..., 0] = True
    scores = scores.where(real, 0).where(edge, -math.inf)
    # S' is the softmax of each row over its neighbours alone. It is not symmetric, as spectral
    # clustering needs, so average it with its transpose: the same score, the other end's total.
    total = scores.logsumexp(dim=2)
    weights = ((scores - total[..., None]).exp() + (scores - at_neighbours(total, near)).exp()) / 2
    scale = weights.sum(dim=2).rsqrt()
    return scale[..., None] * weights * at_neighbours(scale, near)


# ---- 2. The eigenvectors ---------------------------------------------------------------------------
# Line 5 clusters the rows of U, the (N, k) matrix of eigenvectors. k-means needs only the inner
# products between rows, so each function here returns the projector U Uᵀ, (B, N, N).


def eigh_projector(weights: Tensor, near: Tensor, k: int) -> Tensor:
    """Lines 2 to 4, exactly. `weights` are `affinity`'s."""
    u = torch.linalg.eigh(to_dense(weights, near)).eigenvectors[..., -k:]  # eigenvalues come in rising order
    return u @ u.mT


def released_projector(logits: Tensor, near: Tensor, real: Tensor, k: int) -> Tensor:
    """Eq. 8 and lines 1 to 4 as the authors' released code reads them, on head-summed logits."""
    masked = to_dense(logits.gather(2, near).where(real, 0), near)
    weights = masked.softmax(dim=2)  # over the whole row, so each non-neighbour weighs exp(0)
    weights = (weights + weights.mT) / 2
    scale = weights.sum(dim=2, keepdim=True).rsqrt()
    u = scale * torch.linalg.eigh(scale * weights * scale.mT).eigenvectors[..., -k:]
    return u @ u.mT


@functools.cache
def step_polynomials(degree: int = 7, steps: int = 257) -> np.ndarray:
    """Steps on [-1, 1], one a row, as the coefficients of 1, x, x², ...

    Row i is about 1 where x > cos θ_i and about 0 below, for θ from 0 to π: the step's Chebyshev
    series, cut short. Damping its ripples would blur the step, and need twice the degree.
    """
    theta, j = np.linspace(0, np.pi, steps)[:, None], np.arange(degree + 1)
    series = np.where(j == 0, 1, 2) * theta / np.pi * np.sinc(j * theta / np.pi)
    to_powers = [np.pad(np.polynomial.chebyshev.cheb2poly([0] * i + [1]), (0, degree - i)) for i in j.tolist()]
    return np.asarray(series @ np.stack(to_powers))


def filter_projector(weights: Tensor, near: Tensor, k: int) -> Tensor:
    """Lines 2 to 4 with no eigendecomposition.

    U Uᵀ is f(W) for the affinity W and a step f that is 1 on the k largest eigenvalues. A
    polynomial stands in for the step, and needs only products with the sparse W.
    """
    batch, n, _ = near.shape
    polynomials = torch.from_numpy(step_polynomials()).to(weights)
    rows = (near + n * torch.arange(batch, device=near.device)[:, None, None]).flatten(0, 1)

    def times_w(x: Tensor) -> Tensor:
        # Each row of W x is a weighted sum of a few rows of x, which is what an embedding bag is.
        summed = F.embedding_bag(rows, x.flatten(0, 1), mode="sum", per_sample_weights=weights.flatten(0, 1))
        return summed.view_as(x)

    # Where does the step go? trace f(W) counts the eigenvalues above it, and is the mean of
    # zᵀ f(W) z over vectors z of random signs. The signs are fixed, so the result is repeatable.
    signs = torch.from_numpy(np.random.default_rng(0).choice([-1.0, 1.0], (n, 32))).to(weights)
    powers = [signs.repeat(batch, 1, 1)]
    for _ in range(polynomials.shape[1] - 1):
        powers.append(times_w(powers[-1]))
    traces = torch.stack([(power * signs).sum(dim=1).mean(dim=1) for power in powers], dim=1)
    coefficients = polynomials[(traces @ polynomials.T - k).abs().argmin(dim=1)]  # (B, degree + 1)

    projector = to_dense(coefficients[:, -1, None, None] * weights, near)
    for power in reversed(range(coefficients.shape[1] - 1)):  # Horner's rule
        projector.diagonal(dim1=1, dim2=2).add_(coefficients[:, power, None])
        projector = times_w(projector) if power else projector
    return projector


# ---- 3. k-means ------------------------------------------------------------------------------------


def seed_centres(
    distances: Tensor, first: Tensor, k: int, power: float = math.inf,
    generator: torch.Generator | None = None,
) -> Tensor:
    """k-means++: draw each centre with odds of (its distance to the nearest centre so far)^power.

    Squared distances (B, N, N) and the first centres (B,) give k different points, (B, k).
    Power 2 is the textbook's. The limit, always the farthest point, needs no random numbers and
    leaves a far lower objective when there are half as many clusters as points.
    """
    batch, n, _ = distances.shape
    rows, offset = distances.flatten(0, 1), n * torch.arange(batch, device=first.device)
    nearest = distances.new_full((batch, n), math.inf)
    centres, flat = [first + offset], nearest.view(-1)
    for _ in range(k - 1):
        nearest.clamp_(max=rows.index_select(0, centres[-1]))
        flat.index_fill_(0, centres[-1], -math.inf)  # never the same point twice
        if power == math.inf:
            centres.append(nearest.argmax(dim=1).add_(offset))  # ties go to the lowest index
        else:
            odds = (nearest.clamp(min=1e-30).log() * power / 2).where(nearest > -math.inf, -math.inf)
            centres.append(odds.softmax(dim=1).multinomial(1, generator=generator)[:, 0] + offset)
    return torch.stack(centres, dim=1) - offset[:, None]


def cluster_sizes(labels: Tensor, k: int) -> Tensor:
    """How many points each cluster has: labels (B, N) give (B, k)."""
    return labels.new_zeros(len(labels), k).scatter_add_(1, labels, torch.ones_like(labels))


def cluster_means(rows: Tensor, labels: Tensor, k: int) -> Tensor:
    """The mean of each cluster's rows: (B, N, D) and labels (B, N) give (B, k, D). Differentiable."""
    sizes = cluster_sizes(labels, k).flatten()
    cluster, order = (labels + k * torch.arange(len(rows), device=rows.device)[:, None]).flatten().sort(stable=True)
    shares = 1 / sizes[cluster].to(rows.dtype)
    starts = sizes.cumsum(0) - sizes
    means = F.embedding_bag(order, rows.flatten(0, 1), starts, mode="sum", per_sample_weights=shares)
    return means.view(len(rows), k, -1)


def kmeans(distances: Tensor, centres: Tensor, steps: int = 30) -> Tensor:
    """Line 5: Lloyd's algorithm on squared distances (B, N, N), from the points `centres` (B, k).

    Returns labels (B, N). No cluster is empty, and they are numbered by their first members.
    """
    (batch, k), n = centres.shape, distances.shape[1]
    index = torch.arange(n, device=centres.device).expand(batch, n)
    images = torch.arange(batch, device=centres.device)
    labels = F.embedding(centres + n * images[:, None], distances.flatten(0, 1)).min(dim=1).indices
    labels.scatter_(1, centres, index[:, :k])  # a centre that has a twin still keeps itself
    for _ in range(steps):
        # |x - mean of C|² is x's mean squared distance to C's members, less half of their mean
        # squared distance to each other. So the means themselves are never formed.
        to_members = cluster_means(distances, labels, k)  # (B, k, N)
        within = cluster_means(to_members.gather(1, labels[:, None]).mT, labels, k)  # (B, k, 1)
        moved = to_members.sub_(within / 2).min(dim=1).indices
        # An image whose step would empty a cluster stays as it is.
        moved = moved.where(cluster_sizes(moved, k).all(dim=1, keepdim=True), labels)
        if torch.equal(moved, labels):
            break
        labels = moved
    # In reading order, the next transformer's position embedding has something to learn.
    first_member = torch.full_like(centres, n).scatter_reduce_(1, labels, index, "amin")
    return first_member.argsort(dim=1).argsort(dim=1).gather(1, labels)


# ---- 4. Pooling ------------------------------------------------------------------------------------


def spectral_pool(
    tokens: Tensor, logits: Tensor, adjacency: Tensor, k: int, solver: str = "eigh", *,
    released: bool = False, power: float = math.inf, generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Algorithm 1: merge N tokens into k.

    tokens (B, N, D), attention logits (B, N, N) and adjacency (N, N) or (B, N, N) give the pooled
    tokens (B, k, D), each old token's cluster (B, N), and the clusters' adjacency (B, k, k).

    solver:   "eigh" is exact; "filter" is several times faster, for k from N/4 to N/2.
    released: read Eq. 8 as the authors' code does (see `released_projector`).
    power:    of `seed_centres`. By default an image's result depends on that image alone.
    """
    batch, n, _ = tokens.shape
    if logits.shape != (batch, n, n) or adjacency.shape not in ((n, n), (batch, n, n)):
        raise ValueError(f"{n} tokens need logits ({batch}, {n}, {n}) and an adjacency ({n}, {n})")
    if not 1 <= k <= n:
        raise ValueError(f"cannot pool {n} tokens into {k}: k must be from 1 to {n}")
    if solver not in ("eigh", "filter"):
        raise ValueError(f"the solver is 'eigh' or 'filter', not {solver!r}")
    if solver == "filter" and (released or not n / 4 <= k <= math.ceil(n / 2)):
        raise ValueError("the filter needs k from N/4 to N/2 and our reading of Eq. 8: use solver 'eigh'")
    precise = torch.promote_types(logits.dtype, torch.float32)

    # Which tokens merge is a discrete choice, with no gradient.
    with torch.no_grad(), torch.autocast(tokens.device.type, enabled=False):
        logits = logits.to(precise)
        near, real = (x.expand(batch, -1, -1) for x in neighbour_table(adjacency.bool().reshape(-1, n, n)))
        if not logits.gather(2, near).where(real, 0).isfinite().all():
            raise ValueError("an attention logit between neighbouring tokens is not finite")
        if released:
            projector = released_projector(logits, near, real, k)
        else:
            project = eigh_projector if solver == "eigh" else filter_projector
            projector = project(affinity(logits, near, real), near, k)

        # Move each isolated token far out along an axis of its own: it is then its own cluster.
        diagonal = projector.diagonal(dim1=1, dim2=2)
        lengths = diagonal.add_(~real[..., 0] * 8 * diagonal.amax(dim=1, keepdim=True)).clone()
        distances = projector.mul_(-2).add_(lengths[:, :, None]).add_(lengths[:, None, :])
        centres = seed_centres(distances, lengths.argmax(dim=1), k, power, generator)
        labels = kmeans(distances, centres, steps=30 if solver == "eigh" else 1)  # later steps move few tokens

        # Two clusters are neighbours if any of their members are.
        pairs = (k * labels[..., None] + at_neighbours(labels, near)).flatten(1)
        joined = real.new_zeros(batch, k * k).scatter_(1, pairs, True).view(batch, k, k)
        joined.diagonal(dim1=1, dim2=2).fill_(False)

    # Line 6. The paper copies a cluster's gradient to each member; this is the mean's true gradient.
    return cluster_means(tokens.to(precise), labels, k).to(tokens.dtype), labels, joined


def grid_pool(tokens: Tensor, height: int, width: int) -> tuple[Tensor, Tensor, tuple[int, int]]:
    """The baseline that ignores the image: merge fixed pairs along the grid's longer side.

    tokens (B, height * width, D) give the pooled tokens, each old token's cluster, and the new grid.
    """
    down, across = (1, 2) if width >= height else (2, 1)
    rows, columns = math.ceil(height / down), math.ceil(width / across)
    index = torch.arange(height * width, device=tokens.device).expand(len(tokens), -1)
    labels = index // width // down * columns + index % width // across
    return cluster_means(tokens, labels, rows * columns), labels, (rows, columns)
