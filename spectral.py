"""Spectral tokens pooling: Eq. 8 and Algorithm 1 of HCTransformers (He et al., CVPR 2022).

A vision transformer cuts an image into square patches, whatever the image shows. This pooling
merges neighbouring patches that attend to each other, so that the next transformer sees regions of
the image. It treats the tokens as a graph, and cuts that graph where its edges are weakest.

    attention logits (N, N) ──┐
    adjacency (N, N) ─────────┴─> edge weights (N, N) ─> eigenvectors (N, k) ─> k-means ─> labels (N,)
                                                                                             │
    tokens (N, D) ───────────────────────────────────> the mean of each cluster (k, D) <─────┘

`algorithm_1` is the whole method for one image. Read it first. The rest of the file computes the
same for a batch, much faster, as `spectral_pool`. It needs only torch and NumPy.

    >>> import torch, spectral
    >>> tokens = torch.randn(2, 48, 16)  # 2 images of 6 x 8 tokens
    >>> logits = tokens @ tokens.mT / 4  # attention before its softmax, averaged over heads
    >>> adjacency = spectral.grid_adjacency(6, 8)
    >>> spectral.algorithm_1(tokens[0], logits[0], adjacency, k=24).shape
    torch.Size([24, 16])
    >>> pooled, labels, adjacency = spectral.spectral_pool(tokens, logits, adjacency, k=24)
    >>> pooled.shape, labels.shape, adjacency.shape
    (torch.Size([2, 24, 16]), torch.Size([2, 48]), torch.Size([2, 24, 24]))

Sections: 1. Algorithm 1 as printed. Then for a batch: 2. the pooling; 3. its graph; 4. its
eigenvectors; 5. its k-means.

Shapes: B images, N tokens, D features, k clusters (the paper's N'), M neighbours at most.
"""

import contextlib
import functools
import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


class Refusal(ValueError):
    """Input that cannot be used. Its message is one line, and is meant for the user."""


def check_shapes(*expected: tuple[Tensor, str]) -> None:
    """Refuse shapes that would otherwise broadcast. In `(x, "B, 3"), (y, "B")`, both must have the same size B."""
    sizes: dict[str, int] = {}

    def size_of(axis: str, size: int) -> int:
        if axis.isdigit():
            return int(axis)
        return sizes.setdefault(axis, size)  # the first tensor with this axis decides

    for tensor, shape in expected:
        axes = shape.split(", ")
        wanted_sizes = tuple(map(size_of, axes, tensor.shape))
        if tensor.ndim != len(axes) or tensor.shape != wanted_sizes:
            wanted = " and ".join(f"({shape})" for _, shape in expected)
            given = " and ".join(str(tuple(tensor.shape)) for tensor, _ in expected)
            raise Refusal(f"expected the shapes {wanted}, but got {given}")


# ---- 1. Algorithm 1, as printed --------------------------------------------------------------------


def algorithm_1(
    tokens: Tensor,
    logits: Tensor,
    adjacency: Tensor,
    k: int,
    power: float = math.inf,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Spectral tokens pooling for one image, line by line: tokens (N, D) become (k, D).

    `logits` (N, N) is the attention before its softmax. `adjacency` (N, N) says which tokens are
    neighbours, and each must have one. `power` and `generator` go to `kmeans_plus_plus`.
    """
    check_shapes((tokens, "N, D"), (logits, "N, N"), (adjacency, "N, N"))

    # Eq. 8. An edge joins two tokens only if they are neighbours, which keeps a cluster in one piece.
    # Its weight is how strongly they attend to each other. We take logits: attention's probabilities
    # are of the order of 1/N, and a second softmax would turn them all into the same weight.
    mutual = logits + logits.T
    between_neighbours = mutual.masked_fill(~adjacency, -math.inf)
    edge_weights = between_neighbours.softmax(dim=1)
    edge_weights = (edge_weights + edge_weights.T) / 2  # a softmax of rows is not symmetric, and edge weights must be

    # Line 1. The normalised Laplacian: L = I - D^(-1/2) S D^(-1/2), for the edge weights S and their row
    # sums D, the degrees. For a vector x with a number for each token, xᵀ L x adds up the squared changes
    # of x (scaled likewise) across all edges. So it is small if x changes little across strong ones.
    scale = edge_weights.sum(dim=1).rsqrt()
    identity = torch.eye(len(edge_weights)).to(edge_weights)
    laplacian = identity - scale[:, None] * edge_weights * scale

    # Line 2. An eigenvector's xᵀ L x is its eigenvalue. So the first ones are the smoothest: nearly
    # constant within a strongly connected group of tokens, they change only between groups.
    eigenvectors = torch.linalg.eigh(laplacian).eigenvectors  # columns, by rising eigenvalue

    # Line 3. Keep the first k.
    u = eigenvectors[:, :k]  # (N, k)

    # Line 4. Row i of U is token i's place in a new space, where strongly connected tokens lie close together.
    points = u.contiguous()

    # Line 5. There, k-means finds the groups. Algorithm 1 does not say how to seed it, so we follow the authors' code.
    labels = kmeans_plus_plus(points, k, power, generator)  # (N,)

    # Line 6. Each cluster becomes one token. The clusters stand in the order of their first
    # members, so that the next transformer's position embedding has something to learn.
    in_reading_order = dict.fromkeys(labels.tolist())
    members = [tokens[labels == cluster] for cluster in in_reading_order]
    return torch.stack([each.mean(dim=0) for each in members])


def kmeans_plus_plus(
    points: Tensor, k: int, power: float = math.inf, generator: torch.Generator | None = None
) -> Tensor:
    """Each point's cluster, (N,), by k-means++ (Arthur and Vassilvitskii, 2007) on points (N, d).

    Power 2 is the textbook's. An infinite power always takes the farthest point, which is what the authors' code
    calls k-means++. It needs no random numbers and, with half as many clusters as points, finds much tighter ones.
    """
    # Seeding. Spread the centres out: draw each with odds of (distance to those so far)^power.
    if power == math.inf:
        seeds = [int(points.norm(dim=1).argmax())]
    else:
        even_odds = torch.ones_like(points[:, 0])
        seeds = [int(even_odds.multinomial(1, generator=generator))]
    distance = torch.full_like(points[:, 0], math.inf)
    while len(seeds) < k:
        newest_centre = points[seeds[-1]]
        to_newest = (points - newest_centre).norm(dim=1)
        distance = distance.minimum(to_newest)
        if power == math.inf:
            seeds.append(int(distance.argmax()))
        else:
            odds = distance**power
            seeds.append(int(odds.multinomial(1, generator=generator)))

    # Lloyd's algorithm. Points join the nearest centre, and each centre moves to its points' mean.
    labels = torch.cdist(points, points[seeds]).argmin(dim=1)
    for _ in range(30):
        members = [points[labels == cluster] for cluster in range(k)]
        centres = torch.stack([each.mean(dim=0) for each in members])
        moved = torch.cdist(points, centres).argmin(dim=1)
        if torch.equal(moved, labels) or len(moved.unique()) < k:  # settled, or a cluster would be empty
            break
        labels = moved
    return labels


def grid_adjacency(height: int, width: int, device: torch.device | None = None) -> Tensor:
    """H of Eq. 8, (N, N) bool: each token of a row-major grid is joined to the 8 around it."""
    rows = torch.arange(height, device=device)
    columns = torch.arange(width, device=device)
    close_rows = (rows[:, None] - rows).abs() <= 1
    close_columns = (columns[:, None] - columns).abs() <= 1
    close = torch.kron(close_rows, close_columns)  # true where both are
    return close.fill_diagonal_(False)


# ---- 2. The same for a batch, fast -----------------------------------------------------------------
# Three facts save the time. A token has about 8 neighbours, so the graph is a short table and not an
# N × N matrix (section 3). k-means needs only the distances between the rows of U, which the
# projector U Uᵀ gives (section 4). And with all distances at hand, a new centre is a look-up (section 5).


def spectral_pool(
    tokens: Tensor,
    logits: Tensor,
    adjacency: Tensor,
    k: int,
    solver: str = "eigh",
    *,
    released: bool = False,
    power: float = math.inf,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Algorithm 1 for a batch: merge N tokens into k.

    tokens (B, N, D), attention logits (B, N, N) and adjacency (N, N) or (B, N, N) give the pooled
    tokens (B, k, D), each old token's cluster (B, N), and the clusters' adjacency (B, k, k).

    solver:   "eigh" is exact. "filter" approximates it, several times faster, for k from N/4 to N/2.
    released: as the authors' code does it: their Eq. 8 (see `released_projector`), and their order of clusters.
    power:    as in `kmeans_plus_plus`. By default an image's result depends on that image alone.
    """
    adjacency_shape = "B, N, N" if adjacency.ndim == 3 else "N, N"
    check_shapes((tokens, "B, N, D"), (logits, "B, N, N"), (adjacency, adjacency_shape))
    batch, n, _ = tokens.shape
    if not 1 <= k <= n:
        raise Refusal(f"cannot pool {n} tokens into {k}: k must be from 1 to {n}")
    if solver not in ("eigh", "filter"):
        raise Refusal(f"the solver is 'eigh' or 'filter', not {solver!r}")
    if solver == "filter" and (released or not n / 4 <= k <= math.ceil(n / 2)):
        raise Refusal("the filter needs k from N/4 to N/2 and our reading of Eq. 8: use solver 'eigh'")

    # Which tokens merge is a discrete choice. It has no gradient, and half precision would blur it.
    with torch.no_grad(), torch.autocast(tokens.device.type, enabled=False):
        logits = _at_least_float32(logits)
        neighbours, is_edge = neighbour_table(adjacency.bool().reshape(-1, n, n))
        neighbours = neighbours.expand(batch, -1, -1)  # (B, N, M): each token's neighbours
        is_edge = is_edge.expand(batch, -1, -1)  # (B, N, M): false where that list is only padded
        edge_logits = logits.gather(2, neighbours).where(is_edge, 0)
        if not edge_logits.isfinite().all():
            raise Refusal("an attention logit between neighbouring tokens is not finite")

        # Eq. 8 and lines 1 to 4 give U Uᵀ, the inner products between the tokens' new places.
        if released:
            projector = released_projector(logits, neighbours, is_edge, k)
        elif solver == "eigh":
            projector = eigh_projector(affinity(logits, neighbours, is_edge), neighbours, k)
        else:
            projector = filter_projector(affinity(logits, neighbours, is_edge), neighbours, k)

        distances, lengths = _squared_distances(projector, isolated=~is_edge[..., 0])

        # Line 5. The filter is approximate anyway, and Lloyd's later steps move few tokens.
        if power == math.inf:
            first = lengths.argmax(dim=1)
        else:
            first = torch.ones_like(lengths).multinomial(1, generator=generator)[:, 0]
        centres = seed_centres(distances, first, k, power, generator)
        labels = kmeans(distances, centres, steps=30 if solver == "eigh" else 1)

        # The authors leave the clusters in the order of their seeding, and trained their position embeddings on it.
        if not released:
            labels = _in_reading_order(labels, k)

        # For the next pooling: two clusters are neighbours if any of their members are.
        pairs = k * labels[..., None] + at_neighbours(labels, neighbours)  # places in a flat k × k table
        table = is_edge.new_zeros(batch, k * k)
        table.scatter_(1, pairs.flatten(1), True)
        joined = table.view(batch, k, k)
        joined.diagonal(dim1=1, dim2=2).fill_(False)

    # Line 6. The paper copies a cluster's gradient to each member; this has the mean's true gradient.
    return _pool(tokens, labels, k), labels, joined


def _squared_distances(products: Tensor, isolated: Tensor) -> tuple[Tensor, Tensor]:
    """The inner products (B, N, N) of points give their squared distances (B, N, N) and squared lengths (B, N)."""
    # A token with no neighbour is `isolated`. It moves far out along an axis of its own, and so stays alone.
    lengths = products.diagonal(dim1=1, dim2=2)
    lengths = lengths + isolated * 8 * lengths.amax(dim=1, keepdim=True)

    # |a - b|² = |a|² + |b|² - 2 a·b. This overwrites `products`, since these are the largest tensors here.
    distances = torch.add(lengths[:, :, None], products, alpha=-2, out=products)
    distances += lengths[:, None, :]
    distances.diagonal(dim1=1, dim2=2).zero_()
    return distances, lengths


def grid_pool(tokens: Tensor, height: int, width: int) -> tuple[Tensor, Tensor, tuple[int, int]]:
    """The baseline that ignores the image: merge fixed pairs along the grid's longer side.

    tokens (B, height * width, D) give the pooled tokens, each old token's cluster, and the new grid.
    """
    check_shapes((tokens, "B, N, D"))
    batch, n, _ = tokens.shape
    if n != height * width:
        raise Refusal(f"{n} tokens do not fill a grid of {height} x {width}: leave any [cls] token out")
    down, across = (1, 2) if width >= height else (2, 1)
    rows, columns = math.ceil(height / down), math.ceil(width / across)
    index = torch.arange(n, device=tokens.device).expand(batch, -1)
    new_row = index // width // down
    new_column = index % width // across
    labels = new_row * columns + new_column
    return _pool(tokens, labels, rows * columns), labels, (rows, columns)


def _pool(tokens: Tensor, labels: Tensor, k: int) -> Tensor:
    """The clusters' means, summed in full precision and returned in the tokens' own."""
    with torch.autocast(tokens.device.type, enabled=False):
        return cluster_means(_at_least_float32(tokens), labels, k).to(tokens.dtype)


def _at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


# ---- 3. The graph ----------------------------------------------------------------------------------


def neighbour_table(adjacency: Tensor) -> tuple[Tensor, Tensor]:
    """List each token's neighbours, so that the work grows with the edges and not with N².

    adjacency (B, N, N) gives indices (B, N, M) and a mask of the real ones: a token with fewer
    than M neighbours is padded with itself. Edges have no direction, and self-loops are ignored.
    """
    batch, n, _ = adjacency.shape
    edges = adjacency | adjacency.mT
    edges.diagonal(dim1=1, dim2=2).fill_(False)
    edges_by_token = edges.reshape(batch * n, n)
    token, neighbour = edges_by_token.nonzero().unbind(1)  # sorted by token

    # A token with d neighbours fills the first d places of its row.
    degree = token.bincount(minlength=batch * n).view(batch, n, 1)
    most_neighbours = max(int(degree.max()), 1)
    places = torch.arange(most_neighbours, device=edges.device)
    is_edge = places < degree
    itself = torch.arange(n, device=edges.device)[:, None].expand_as(is_edge)
    return itself.masked_scatter(is_edge, neighbour), is_edge


def at_neighbours(values: Tensor, neighbours: Tensor) -> Tensor:
    """Look up a value for each token, (B, N), at each token's neighbours, (B, N, M)."""
    return values.gather(1, neighbours.flatten(1)).view_as(neighbours)


def to_dense(values: Tensor, neighbours: Tensor) -> Tensor:
    """Values on the edges, (B, N, M), as matrices (B, N, N) with 0 elsewhere."""
    batch, n, _ = neighbours.shape
    return values.new_zeros(batch, n, n).scatter_add_(2, neighbours, values)


def affinity(logits: Tensor, neighbours: Tensor, is_edge: Tensor) -> Tensor:
    """Eq. 8 and line 1 on the graph's edges, (B, N, M): the normalised edge weights W = I - L.

    The Laplacian's first eigenvectors are this matrix's last.
    """
    # Other models mask a logit with the lowest float. Two of those would overflow, and one would
    # swallow whatever is added to it. -10⁵ masks as well.
    outgoing = logits.gather(2, neighbours).clamp(-1e5, 1e5)
    incoming = logits.mT.gather(2, neighbours).clamp(-1e5, 1e5)
    mutual = (outgoing + incoming).where(is_edge, 0)

    # Padding gets no weight. An isolated token keeps one edge, to itself, so that it has a softmax.
    has_weight = is_edge.clone()
    has_weight[..., 0] = True
    mutual = mutual.where(has_weight, -math.inf)

    # The softmax of each row, averaged with its transpose: the same score over the other end's total.
    log_total = mutual.logsumexp(dim=2)
    from_here = (mutual - log_total[..., None]).exp()
    from_there = (mutual - at_neighbours(log_total, neighbours)).exp()
    edge_weights = (from_here + from_there) / 2

    scale = edge_weights.sum(dim=2).rsqrt()
    return scale[..., None] * edge_weights * at_neighbours(scale, neighbours)


# ---- 4. The eigenvectors ---------------------------------------------------------------------------
# Each function here returns the projector U Uᵀ, (B, N, N): the inner products between the rows of U.


def eigh_projector(weights: Tensor, neighbours: Tensor, k: int) -> Tensor:
    """Lines 2 to 4, exactly. `weights` are `affinity`'s."""
    eigenvectors = _eigenvectors(to_dense(weights, neighbours))
    u = eigenvectors[..., -k:]
    return u @ u.mT


def _eigenvectors(matrices: Tensor) -> Tensor:
    """The eigenvectors of symmetric matrices (B, N, N), as columns, by rising eigenvalue."""
    with contextlib.suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]
        eigenvectors = torch.linalg.eigh(matrices).eigenvectors
        if eigenvectors.sum().isfinite():
            return eigenvectors
    # A GPU's solver can fail on repeated eigenvalues, which flat images have. A resumed run would meet the
    # same batch again, so solve this one with another library, in double precision.
    _, exact = np.linalg.eigh(matrices.cpu().double().numpy())
    return torch.from_numpy(exact).to(matrices)


def released_projector(logits: Tensor, neighbours: Tensor, is_edge: Tensor, k: int) -> Tensor:
    """Eq. 8 and lines 1 to 4 as the authors' code computes them, on head-summed logits."""
    # Logits off the graph become 0, not -∞, so each non-neighbour still weighs exp(0).
    edge_logits = logits.gather(2, neighbours).where(is_edge, 0)
    masked = to_dense(edge_logits, neighbours)
    edge_weights = masked.softmax(dim=2)
    edge_weights = (edge_weights + edge_weights.mT) / 2
    edge_weights.diagonal(dim1=1, dim2=2).zero_()  # after the softmax, in which self-loops took part
    scale = edge_weights.sum(dim=2, keepdim=True).rsqrt()
    eigenvectors = _eigenvectors(scale * edge_weights * scale.mT)
    u = scale * eigenvectors[..., -k:]  # it also divides each row by √degree
    return u @ u.mT


def filter_projector(weights: Tensor, neighbours: Tensor, k: int) -> Tensor:
    """Lines 2 to 4, approximately, with no eigendecomposition.

    A function of a matrix keeps its eigenvectors and acts on its eigenvalues. So U Uᵀ is f(W), for
    the step f that is 1 on W's k largest eigenvalues and 0 on the rest. A polynomial can stand in
    for the step, and needs only products with the sparse W.
    """
    batch, n, _ = neighbours.shape
    polynomials = torch.from_numpy(step_polynomials()).to(weights)  # (places of the step, degree + 1)
    degree = polynomials.shape[1] - 1
    first_rows = n * torch.arange(batch, device=neighbours.device)  # of each image, with all in one table
    rows = (neighbours + first_rows[:, None, None]).flatten(0, 1)

    def times_w(x: Tensor) -> Tensor:
        # Each row of W x is a weighted sum of a few rows of x, which is what an embedding bag is.
        table = x.flatten(0, 1)
        factors = weights.flatten(0, 1)
        summed = F.embedding_bag(rows, table, mode="sum", per_sample_weights=factors)
        return summed.view_as(x)

    # Where does the step go? The trace of f(W) counts the eigenvalues above it, and should be k.
    # A trace is the mean of zᵀ f(W) z over vectors z of random signs. Ours are fixed, to be repeatable.
    rng = np.random.default_rng(0)
    random_signs = rng.choice([-1.0, 1.0], (n, 32))
    signs = torch.from_numpy(random_signs).to(weights)
    powers = [signs.repeat(batch, 1, 1)]  # z, W z, W² z, ...
    for _ in range(degree):
        powers.append(times_w(powers[-1]))
    products = [(power * signs).sum(dim=1) for power in powers]  # zᵀ Wⁱ z, for each z
    traces = torch.stack(products, dim=1).mean(dim=2)
    counts = traces @ polynomials.T  # (B, places of the step)
    coefficients = polynomials[(counts - k).abs().argmin(dim=1)]  # (B, degree + 1)

    # Horner's rule: f(W) = c₀ I + W (c₁ I + W (c₂ I + ...)), from the inside out.
    projector = to_dense(coefficients[:, degree, None, None] * weights, neighbours)
    for power in reversed(range(degree)):
        projector.diagonal(dim1=1, dim2=2).add_(coefficients[:, power, None])
        if power > 0:
            projector = times_w(projector)
    return projector


@functools.cache
def step_polynomials(degree: int = 7, steps: int = 257) -> np.ndarray:
    """Steps on [-1, 1], one a row, as the coefficients of 1, x, x², ...

    Row i is about 1 where x > cos θ_i and about 0 below, for θ from 0 to π: the step's Chebyshev
    series, cut short. Damping its ripples would blur the step, and need twice the degree.
    """
    theta = np.linspace(0, np.pi, steps)[:, None]
    j = np.arange(degree + 1)
    # The series has θ / π for T_0, and 2 sin(jθ) / (jπ) for T_j.
    fraction = theta / np.pi
    doubling = np.where(j == 0, 1, 2)
    series = doubling * fraction * np.sinc(j * fraction)
    to_powers = np.zeros((degree + 1, degree + 1))
    for i in range(degree + 1):
        to_powers[i, : i + 1] = np.polynomial.chebyshev.cheb2poly([0] * i + [1])  # T_i
    return series @ to_powers


# ---- 5. k-means ------------------------------------------------------------------------------------


def seed_centres(
    distances: Tensor, first: Tensor, k: int, power: float = math.inf, generator: torch.Generator | None = None
) -> Tensor:
    """The seeding of `kmeans_plus_plus`, for a batch.

    Squared distances (B, N, N) and the first centres (B,) give k different points, (B, k).
    """
    # A centre is at -∞ from itself, so it is never taken twice, even if all other points coincide with it.
    distances = distances.clone()
    distances.diagonal(dim1=1, dim2=2).fill_(-math.inf)
    images = torch.arange(len(distances), device=first.device)
    nearest = torch.full_like(distances[:, 0], math.inf)  # (B, N): each point's distance to the centres

    # Each centre depends on the one before, so this loop cannot be batched: keep its body short.
    centres = [first]
    for _ in range(k - 1):
        nearest.clamp_(max=distances[images, centres[-1]])
        if power == math.inf:
            centres.append(nearest.max(dim=1).indices)  # of equal ones, the first
        else:
            log_odds = nearest.clamp(min=1e-30).log() * power / 2
            odds = log_odds.where(nearest > -math.inf, -math.inf).softmax(dim=1)
            centres.append(odds.multinomial(1, generator=generator)[:, 0])
    return torch.stack(centres, dim=1)


def kmeans(distances: Tensor, centres: Tensor, steps: int = 30) -> Tensor:
    """Line 5: Lloyd's algorithm on squared distances (B, N, N), from the points `centres` (B, k).

    Returns labels (B, N). No cluster is empty, and each has the number of its centre.
    """
    batch, k = centres.shape
    first_rows = distances.shape[1] * torch.arange(batch, device=centres.device)

    to_centres = F.embedding(centres + first_rows[:, None], distances.flatten(0, 1))  # (B, k, N)
    labels = to_centres.min(dim=1).indices
    cluster_numbers = torch.arange(k, device=centres.device).expand(batch, k)
    labels.scatter_(1, centres, cluster_numbers)  # a centre stays in its own cluster, even if another coincides with it

    for _ in range(steps):
        # |x - mean of C|² is x's mean squared distance to C's members, less half of their mean
        # squared distance to each other. So the means themselves are never formed.
        to_members = cluster_means(distances, labels, k)  # (B, k, N)
        to_own_members = to_members.gather(1, labels[:, None]).mT  # (B, N, 1)
        within = cluster_means(to_own_members, labels, k)  # (B, k, 1)
        moved = to_members.sub_(within / 2).min(dim=1).indices

        # An image whose step would empty a cluster stays as it is.
        none_empty = cluster_sizes(moved, k).all(dim=1, keepdim=True)
        moved = moved.where(none_empty, labels)
        if torch.equal(moved, labels):
            break
        labels = moved
    return labels


def _in_reading_order(labels: Tensor, k: int) -> Tensor:
    """Labels (B, N) again, with the clusters numbered by their first members."""
    cluster_numbers = torch.arange(k, device=labels.device)
    is_member = labels[:, None] == cluster_numbers[:, None]  # (B, k, N)
    first_member = is_member.byte().argmax(dim=2)  # (B, k); of equal values, argmax takes the first
    new_number = first_member.argsort(dim=1).argsort(dim=1)  # each cluster's rank
    return new_number.gather(1, labels)


def cluster_sizes(labels: Tensor, k: int) -> Tensor:
    """How many points each cluster has: labels (B, N) give (B, k)."""
    sizes = labels.new_zeros(len(labels), k)
    return sizes.scatter_add_(1, labels, torch.ones_like(labels))


def cluster_means(rows: Tensor, labels: Tensor, k: int) -> Tensor:
    """The mean of each cluster's rows: (B, N, D) and labels (B, N) give (B, k, D). Differentiable."""
    # Number the clusters through the whole batch, and line the rows up cluster by cluster.
    first_clusters = k * torch.arange(len(rows), device=rows.device)
    batch_labels = labels + first_clusters[:, None]
    cluster, order = batch_labels.flatten().sort(stable=True)
    sizes = cluster_sizes(labels, k).flatten()
    starts = sizes.cumsum(0) - sizes

    # An embedding bag then sums each run of rows, without a (k, N) matrix of memberships.
    fractions = 1 / sizes[cluster].to(rows.dtype)
    means = F.embedding_bag(order, rows.flatten(0, 1), starts, mode="sum", per_sample_weights=fractions)
    return means.view(len(rows), k, -1)
