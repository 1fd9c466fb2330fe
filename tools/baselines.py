"""Plain versions of the project's fast paths, written from the papers: eager, one image or task at a time.

The benchmark times them, and the tests use them as oracles. So they import nothing of the project.
"""

import copy
import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# ---- Spectral tokens pooling -----------------------------------------------------------------------


def edge_weights(logits: Tensor, adjacency: Tensor, released: bool = False) -> Tensor:
    """S' of Eq. 8 for one image, as a dense symmetric matrix (N, N)."""
    if released:
        weights = (logits * adjacency).softmax(dim=1).fill_diagonal_(0)
    else:
        weights = (logits + logits.T).masked_fill(~adjacency, -math.inf).softmax(dim=1)
    return (weights + weights.T) / 2


def cluster(logits: Tensor, adjacency: Tensor, k: int, released: bool = False) -> Tensor:
    """Algorithm 1, lines 1 to 5, for one image: each token's cluster."""
    weights = edge_weights(logits, adjacency, released)
    degree = weights.sum(dim=1)
    laplacian = torch.eye(len(weights)).to(weights) - weights / (degree[:, None] * degree).sqrt()
    rows = torch.linalg.eigh(laplacian).eigenvectors[:, :k].contiguous()
    if released:
        rows = rows / degree.sqrt()[:, None]
    seeds, nearest = [int(rows.norm(dim=1).argmax())], torch.full_like(degree, math.inf)
    while len(seeds) < k:
        nearest = nearest.minimum((rows - rows[seeds[-1]]).square().sum(dim=1))
        seeds.append(int(nearest.argmax()))
    labels = torch.cdist(rows, rows[seeds]).argmin(dim=1)
    for _ in range(30):
        moved = torch.cdist(rows, cluster_means(rows, labels)).argmin(dim=1)
        if torch.equal(moved, labels) or len(moved.unique()) < k:
            break
        labels = moved
    return labels


def cluster_means(tokens: Tensor, labels: Tensor) -> Tensor:
    """Line 6 for one image."""
    members = F.one_hot(labels).T.to(tokens.dtype)
    return members @ tokens / members.sum(dim=1, keepdim=True)


def normalised_cut(logits: Tensor, adjacency: Tensor, labels: Tensor) -> float:
    """What spectral clustering minimises: the sum over clusters of the share of their weight that leaves."""
    weights, members = edge_weights(logits, adjacency), F.one_hot(labels).T.to(logits.dtype)
    outgoing = members @ weights
    total = outgoing.sum(dim=1)
    inside = (outgoing * members).sum(dim=1)
    return float((1 - inside / total).sum())


def variance_kept(tokens: Tensor, labels: Tensor) -> float:
    """The share of one image's token variance that survives pooling."""
    lost = (tokens - cluster_means(tokens, labels)[labels]).square().sum()
    return float(1 - lost / (tokens - tokens.mean(dim=0)).square().sum())


# ---- Evaluation ------------------------------------------------------------------------------------


def linear_classifier(support: Tensor, labels: Tensor) -> Tensor:
    """One task's linear classifier (way, D), by autograd."""
    x, way = F.normalize(support, dim=1), int(labels.max()) + 1
    means = torch.stack([x[labels == c].mean(dim=0) for c in range(way)])
    row = F.normalize(means - means.mean(dim=0)) / 3**0.5
    length = row.norm(dim=1, keepdim=True)
    lr = min(0.03 * math.ceil(len(x) / 4), 1)
    optimizer = torch.optim.SGD([row.requires_grad_(), length.requires_grad_()], lr, weight_decay=1e-3)
    class_weights = 1 / labels.bincount()  # so that every class counts the same
    for _ in range(100):
        optimizer.zero_grad()
        F.cross_entropy(2 * x @ (length * F.normalize(row)).T, labels, class_weights).backward()
        optimizer.step()
    weights: Tensor = (length * F.normalize(row)).detach()
    return weights


def task_accuracies(
    features: Tensor, labels: Tensor, tasks: Tensor, shot: int, all_queries: bool, classifier: str
) -> Tensor:
    """Score tasks (T, way, shot + queries) one by one."""
    members = {int(label): (labels == label).nonzero()[:, 0] for label in labels.unique()}
    classes = torch.arange(tasks.shape[1], device=features.device)
    support_labels, accuracies = classes.repeat_interleave(shot), features.new_empty(len(tasks))
    for index, task in enumerate(tasks):
        support, queries = features[task[:, :shot]], list(task[:, shot:])
        if all_queries:
            pools = [members[int(labels[row[0]])] for row in task]
            queries = [pool[~torch.isin(pool, row[:shot])] for pool, row in zip(pools, task, strict=True)]
        if classifier == "nearest":
            weights, names = F.normalize(support.flatten(0, 1)), support_labels
        elif classifier == "centroid":
            weights, names = F.normalize(support.mean(dim=1)), classes
        else:
            weights, names = linear_classifier(support.flatten(0, 1), support_labels), classes
        scores = features[torch.cat(queries)] @ weights.T
        guesses = names[scores.argmax(dim=1)]
        guesses_by_class = guesses.split([len(images) for images in queries])
        by_class = [(guess == label).float().mean() for label, guess in enumerate(guesses_by_class)]
        accuracies[index] = torch.stack(by_class).mean()
    return accuracies.cpu()


# ---- Models and their training steps ---------------------------------------------------------------
# Each is a function of a dict of weights with the project's names, so both can start from the same.

Weights = dict[str, Tensor]


def backbone(w: Weights, x: Tensor, poolings: int) -> Tensor:
    """DCAP's Conv4 or ResNet12 on batch statistics, each block's activation before its pooling."""

    def layer(x: Tensor, name: str) -> Tensor:
        x = F.conv2d(x, w[f"{name}.0.weight"], padding="same")
        return F.batch_norm(x, None, None, w[f"{name}.1.weight"], w[f"{name}.1.bias"], training=True)

    for i in range(4):
        name = f"backbone.{i}.0"
        if f"{name}.0.weight" in w:
            x = F.relu(layer(x, name))
        else:
            y = F.leaky_relu(layer(x, f"{name}.body.0"), 0.1)
            y = F.leaky_relu(layer(y, f"{name}.body.2"), 0.1)
            x = F.leaky_relu(layer(y, f"{name}.body.4") + layer(x, f"{name}.shortcut"), 0.1)
        x = F.max_pool2d(x, 2) if i < poolings else x
    if "backbone.4.0.weight" in w:  # the end of the authors' ResNet12
        x = F.batch_norm(x, None, None, w["backbone.4.0.weight"], w["backbone.4.0.bias"], training=True)
        x = F.leaky_relu(x, 0.1)
    return x


def dense_loss(w: Weights, images: Tensor, labels: Tensor, poolings: int) -> Tensor:
    """DCAP's Eq. 7, as a mean."""
    maps = backbone(w, images, poolings)
    logits = F.conv2d(maps, w["classifier.weight"][..., None, None], w["classifier.bias"])
    return F.cross_entropy(logits, labels[:, None, None].expand(-1, *maps.shape[2:]), label_smoothing=0.1)


def linear(w: Weights, name: str, x: Tensor) -> Tensor:
    """The linear layer called `name`."""
    return F.linear(x, w[f"{name}.weight"], w[f"{name}.bias"])


def vit(w: Weights, name: str, x: Tensor, heads: int) -> tuple[Tensor, Tensor]:
    """A ViT on images or tokens: its output tokens, and its last attention logits (B, heads, 1 + N, 1 + N)."""
    position = w[f"{name}.pos_embed"]
    width = position.shape[-1]
    if x.ndim == 4:
        kernel, side = w[f"{name}.patch_embed.proj.weight"], math.isqrt(position.shape[1] - 1)
        x = F.conv2d(x, kernel, w[f"{name}.patch_embed.proj.bias"], stride=kernel.shape[-1])
        grid = position[:, 1:].mT.reshape(1, width, side, side)
        table = F.interpolate(grid, x.shape[2:], mode="bicubic").flatten(2)
        cls_tokens = w[f"{name}.cls_token"].repeat(len(x), 1, 1)
        x = torch.cat([cls_tokens, x.flatten(2).mT], dim=1)
    else:
        table = F.interpolate(position[:, 1:].mT, x.shape[1] - 1, mode="linear")
    x = x + torch.cat([position[:, :1], table.mT], dim=1)

    def norm(layer: str, x: Tensor) -> Tensor:
        return F.layer_norm(x, [width], w[f"{layer}.weight"], w[f"{layer}.bias"], 1e-6)

    for block in [key.removesuffix(".norm1.bias") for key in w if key.startswith(name) and key.endswith("norm1.bias")]:
        qkv = linear(w, f"{block}.attn.qkv", norm(f"{block}.norm1", x))
        q, k, v = qkv.reshape(len(x), -1, 3, heads, width // heads).permute(2, 0, 3, 1, 4)
        logits = q @ k.mT * (width // heads) ** -0.5
        attended = logits.softmax(dim=-1) @ v
        attended = attended.transpose(1, 2).reshape(x.shape)
        x = x + linear(w, f"{block}.attn.proj", attended)
        hidden = linear(w, f"{block}.mlp.fc1", norm(f"{block}.norm2", x))
        x = x + linear(w, f"{block}.mlp.fc2", F.gelu(hidden))
    return norm(f"{name}.norm", x), logits


def head(w: Weights, name: str, x: Tensor) -> Tensor:
    """DINO's projection head."""
    x = linear(w, f"{name}.mlp.0", x)
    if f"{name}.mlp.4.bias" in w:
        x = linear(w, f"{name}.mlp.4", F.gelu(linear(w, f"{name}.mlp.2", F.gelu(x))))
    return F.linear(F.normalize(x), F.normalize(w[f"{name}.last_layer.weight"]))


def dino_loss(student: Sequence[Tensor], teacher: Sequence[Tensor], centre: Tensor, temperature: float) -> Tensor:
    """HCTransformers' Eq. 1, from each view's head output (B, K)."""
    targets = [((t - centre) / temperature).softmax(dim=1) for t in teacher]
    pairs = []
    for i, target in enumerate(targets):
        for j, logits in enumerate(student):
            if i != j:
                pairs.append(F.cross_entropy(logits / 0.1, target))
    return torch.stack(pairs).mean()


def surrogate_loss(views: Sequence[Tensor], surrogates: Tensor, released: bool) -> Tensor:
    """Eq. 5 and 7, from each global view's logits (B, K)."""
    pairs = [(surrogates, view) if released else (view, surrogates) for view in views]
    divergences = []
    for p, q in pairs:
        divergences.append(F.kl_div(q.log_softmax(1), p.softmax(1), reduction="batchmean"))
    return torch.stack(divergences).mean()


def stage1_loss(
    w: Weights, views: Sequence[Tensor], labels: Tensor, heads: int, temperature: float = 0.04, released: bool = True
) -> tuple[Tensor, Tensor]:
    """Eq. 9, from global and local views (B, V, 3, H, W); and the teacher's mean output."""
    batch, name = len(labels), "objectives.0"
    stacked = [view.transpose(0, 1).flatten(0, 1) for view in views]
    with torch.no_grad():
        teacher_tokens, _ = vit(w, "teacher.sets.0", stacked[0], heads)
        teacher = head(w, f"{name}.teacher_head", teacher_tokens[:, 0])
    outputs = [vit(w, "student.sets.0", x, heads) for x in stacked]
    cls_tokens = torch.cat([tokens[:, 0] for tokens, _ in outputs])
    student = head(w, f"{name}.head", cls_tokens).split(batch)
    tokens, logits = outputs[0]
    attention = logits[:, :, 0].softmax(dim=-1)[:, :, 1:].sum(dim=1)
    weighted = attention[..., None] * tokens[:, 1:]
    patches = weighted.sum(dim=1) / attention.sum(dim=1, keepdim=True)  # Eq. 6
    attributes = [view if released else view / 0.1 for view in student[:2]]
    surrogates = surrogate_loss(attributes, w[f"{name}.surrogates.class"][labels], released)
    surrogates = surrogates + 0.1 * surrogate_loss(
        patches.split(batch), w[f"{name}.surrogates.patch"][labels], released
    )
    loss = dino_loss(student, teacher.split(batch), w[f"{name}.centre"], temperature)
    return loss + (16 if released else 1) * surrogates, teacher.mean(dim=0)


class Stage1:
    """Stage 1's training step, at given rates."""

    def __init__(self, weights: Weights, heads: int, dtype: torch.dtype = torch.float32) -> None:
        self.w, self.heads, self.dtype = copy.deepcopy(weights), heads, dtype
        self.trained = {k: v.requires_grad_() for k, v in self.w.items() if "teacher" not in k and "centre" not in k}
        groups = [[p for p in self.trained.values() if (p.ndim > 1) == decayed] for decayed in (True, False)]
        self.optimizer = torch.optim.AdamW([{"params": group} for group in groups], weight_decay=0, fused=True)

    def __call__(
        self,
        views: Sequence[Tensor],
        labels: Tensor,
        lr: float = 1e-3,
        decay: float = 0.04,
        momentum: float = 0.996,
        temperature: float = 0.04,
        first_epoch: bool = False,
    ) -> Tensor:
        """Take one step, and return its loss."""
        with torch.autocast(labels.device.type, self.dtype, enabled=self.dtype != torch.float32):
            loss, mean = stage1_loss(self.w, views, labels, self.heads, temperature)
        self.optimizer.zero_grad()
        loss.backward()
        for name, parameter in self.trained.items():
            if first_epoch and "last_layer" in name:
                parameter.grad = None
            elif "surrogates" not in name:
                nn.utils.clip_grad_norm_(parameter, 3)
        self.optimizer.param_groups[0].update(lr=lr, weight_decay=decay)
        self.optimizer.param_groups[1].update(lr=lr)
        self.optimizer.step()
        with torch.no_grad():
            for name in [name for name in self.w if "teacher" in name]:
                student = self.w[name.replace("teacher_", "").replace("teacher", "student")]
                self.w[name].mul_(momentum).add_((1 - momentum) * student)
            self.w["objectives.0.centre"].mul_(0.9).add_(0.1 * mean)
        return loss
