"""DCAP: Dense Classification and Attentive Pooling (He, Hong et al., arxiv.org/abs/2103.16009).

A convolutional network turns an image into a grid of local descriptors, and most few-shot methods
simply average them (global average pooling, GAP). DCAP changes that twice. First the network learns
to name an image's class from every descriptor alone, so that each means something (dense
classification). Then it is fine-tuned on few-shot tasks, while a small regressor learns which
descriptors to trust, so that the average leans towards the object and away from the background
(attentive pooling). The first loss goes on meanwhile, with a label softened by ε where trust is low.

    images (B, 3, 84, 84) ─ backbone ─> descriptors (B, r, d)           r = 5 × 5 cells, d channels
                                          │               │
                         a linear classifier on each      a weight for each, A (B, r)
                                          │               │
                    base classes (B, r, C) <── ε = 1 - A ─┴─> embedding (B, d) ─> nearest centroid
                    pretraining and fine-tuning               fine-tuning, and the test

B is the number of images. The C "base" classes are those of the training set. This file needs only torch.

    >>> import torch, dcap
    >>> settings = dcap.Settings(backbone="conv4-64")
    >>> phase = dcap.Finetune(settings, classes=64, shot=1)
    >>> optimizer = phase.make_optimizer()
    >>> images = torch.randn(1, 5, 3, 1, 3, 84, 84)  # a 5-way task: 1 + 2 images a class, 1 view of each
    >>> labels = torch.tensor([7, 0, 63, 21, 4]).view(1, 5, 1).expand(1, 5, 3)
    >>> loss, terms = phase([images], labels, step=0)
    >>> loss.backward()
    >>> phase.update(optimizer, step=0)
    >>> phase.model.eval()(torch.randn(2, 3, 84, 84)).shape
    torch.Size([2, 64])

Sections: 1. the equations (§III); 2. the backbones (§IV-B); 3. the two phases (§IV-C); 4. an
optimiser that is not the paper's; 5. settings; 6. what `train.py` asks of a method.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Refusal(ValueError):
    """Input that cannot be used. Its message is one line, and is meant for the user."""


# ---- 1. The equations ------------------------------------------------------------------------------
# Eq. 1 and 2 state the problem. A task has `way` classes with `shot` labelled images each, the support.
# It asks for the class of other images, the queries. Eq. 3 is the usual classifier, which Eq. 5 replaces.


def centroid_logits(queries: Tensor, support: Tensor) -> Tensor:
    """Eq. 4 and 5: a query belongs to the class whose mean embedding points its way.

    queries (tasks, Q, d) and support (tasks, way, shot, d) give logits (tasks, Q, way).
    """
    centroids = support.mean(dim=2)  # Eq. 4
    # A cosine (Eq. 3) would make both sides unit vectors, and need a temperature τ. Eq. 5 leaves the
    # query its length, so the network can say how sure it is of each image.
    directions = F.normalize(centroids, dim=-1)
    return queries @ directions.mT


def dense_loss(logits: Tensor, labels: Tensor, smoothing: Tensor | float) -> Tensor:
    """Eq. 7 and 11: every descriptor must name its image's base class. With r = 1, Eq. 6.

    If only their mean is classified (Eq. 6), a few telling descriptors can carry an image while
    the rest stay noise. A new class may differ just where those others look. So here each is
    classified alone. Some show only background, which is why the label is softened by ε.

    logits (B, r, C), labels (B,), and ε as one number or one for each descriptor, (B, r).
    """
    log_p = logits.log_softmax(dim=-1)
    label_of_descriptor = labels[:, None, None].expand(-1, logits.shape[1], 1)
    log_p_right = log_p.gather(2, label_of_descriptor)[..., 0]  # (B, r)
    log_p_any = log_p.mean(dim=-1)  # (B, r)

    # Cross-entropy with a label that puts 1 - ε on the right class, and spreads ε over all.
    losses = -((1 - smoothing) * log_p_right + smoothing * log_p_any)
    # The paper sums over the descriptors. At its learning rates that does harm, so this is the mean.
    return losses.mean()


class AttentivePooling(nn.Module):
    """Eq. 8 and Figure 3: a mean of the descriptors, with weights that a small regressor gives.

    The regressor compares each descriptor with the whole image's mean. Its output A, from 0 to 1,
    says how far that descriptor shows what the image is about. With `kernel` 3 it is the authors'
    own regressor, which also sees the eight descriptors around.
    """

    def __init__(self, channels: int, bias: float = 2.2, kernel: int = 1) -> None:
        super().__init__()
        self.kernel = kernel
        # §IV-B: two convolutions, with 8 channels between. A 1×1 convolution is a linear layer on each cell.
        self.hidden: nn.Module
        if kernel == 1:
            self.hidden = nn.Linear(2 * channels, 8)
        else:
            self.hidden = nn.Conv2d(2 * channels, 8, kernel, padding=kernel // 2)
        self.score = nn.Linear(8, 1)
        nn.init.constant_(self.score.bias, bias)  # A starts near sigmoid(bias) everywhere: a plain mean

    def forward(self, descriptors: Tensor, rows: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """descriptors (B, r, d) give the embedding (B, d), the attention A (B, r) and log α (B, r).

        A kernel above 1 needs the grid's number of `rows`, unless it is square.
        """
        whole = descriptors.mean(dim=1, keepdim=True).expand_as(descriptors)  # the paper's f^GAP
        both = torch.cat([whole, descriptors], dim=-1)  # (B, r, 2d)
        if self.kernel == 1:
            hidden = F.relu(self.hidden(both))
        else:
            rows = rows or math.isqrt(both.shape[1])
            grid = both.mT.unflatten(2, (rows, -1))  # back on the map, (B, 2d, h, w)
            grid = F.leaky_relu(self.hidden(grid), 0.1)
            hidden = grid.flatten(2).mT  # (B, r, 8)
        scores = self.score(hidden)[..., 0]  # (B, r)
        attention = scores.sigmoid()

        # Eq. 8. The weights are α = A / ΣA, which is the softmax of log A. In logarithms that is
        # safe even if all of A underflows.
        log_alpha = F.logsigmoid(scores).log_softmax(dim=1)
        embedding = (log_alpha.exp()[..., None] * descriptors).sum(dim=1)
        return embedding, attention, log_alpha


def meta_loss(embeddings: Tensor, shot: int) -> Tensor:
    """Eq. 9: the test itself as a loss. Classify a task's queries by Eq. 5, and take the cross-entropy.

    embeddings are (tasks, way, shot + queries, d): a row for each class, with its support first.
    """
    way = embeddings.shape[1]
    support = embeddings[:, :, :shot]
    queries = embeddings[:, :, shot:].flatten(1, 2)
    log_p = centroid_logits(queries, support).log_softmax(dim=-1)
    log_p = log_p.unflatten(1, (way, -1))  # (tasks, true class, queries, predicted class)
    # No labels are needed: a query's class is its row, so the right answers lie on a diagonal.
    return -log_p.diagonal(dim1=1, dim2=3).mean()


def entropy_loss(log_alpha: Tensor) -> Tensor:
    """Eq. 10: Σ α log α. It is least when attention is even, so it keeps one descriptor from taking all."""
    return (log_alpha.exp() * log_alpha).sum(dim=-1).mean()


# ---- 2. The backbones ------------------------------------------------------------------------------

Backbone = Literal["conv4-32", "conv4-64", "conv4-128", "conv4-256", "resnet12"]
WIDTHS = {  # channels of the four blocks: Table I, and §IV-B
    "conv4-32": (32, 32, 32, 32),
    "conv4-64": (64, 64, 64, 64),
    "conv4-128": (64, 64, 128, 128),
    "conv4-256": (64, 96, 128, 256),
    "resnet12": (64, 128, 256, 512),
}


def make_backbone(name: str, poolings: int = 4) -> nn.Sequential:
    """f_θ: images (B, 3, H, W) to maps (B, d, h, w). Conv4-64 maps 84 px to 64 × 5 × 5."""
    widths = (3, *WIDTHS[name])
    is_residual = name == "resnet12"
    blocks = []
    for i in range(4):
        body = Residual(widths[i], widths[i + 1]) if is_residual else conv_norm(widths[i], widths[i + 1])
        halve = nn.MaxPool2d(2) if i < poolings else nn.Identity()
        activation = nn.LeakyReLU(0.1) if is_residual else nn.ReLU()
        # The paper pools after the activation. A rising function and a maximum commute, so this
        # is the same, and the activation sees a quarter of the values.
        blocks.append(nn.Sequential(body, halve, activation))
    return nn.Sequential(*blocks)


def conv_norm(inputs: int, outputs: int, kernel: int = 3) -> nn.Sequential:
    """A convolution that keeps the map's size, and batch norm, which makes a bias needless."""
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    """A block of ResNet12, up to its last activation: three 3×3 convolutions and a shortcut."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            conv_norm(inputs, outputs),
            nn.LeakyReLU(0.1, inplace=True),
            conv_norm(outputs, outputs),
            nn.LeakyReLU(0.1, inplace=True),
            conv_norm(outputs, outputs),
        )
        self.shortcut = conv_norm(inputs, outputs, kernel=1)

    def forward(self, x: Tensor) -> Tensor:
        """(B, inputs, h, w) to (B, outputs, h, w)."""
        return self.body(x).add_(self.shortcut(x))


class Learner(nn.Module):
    """The backbone, the "global" classifier (W, b) over base classes, and perhaps attentive pooling.

    `backbone` may be any module from images (B, 3, H, W) to maps (B, d, h, w), in the settings' place.
    The arguments after it are not the paper's. `mirror` and `scales` make an embedding the mean over
    several views, and a `coarse_map` of n lengthens it from d to (1 + n²) d.
    """

    def __init__(
        self,
        settings: Settings,
        classes: int,
        attentive: bool,
        backbone: nn.Module | None = None,
        mirror: bool = False,
        scales: tuple[float, ...] = (1.0,),
        coarse_map: int = 0,
    ) -> None:
        super().__init__()
        self.mirror = mirror
        self.coarse_map = coarse_map
        sizes = sorted(round(scale * settings.image_size) for scale in scales)
        # How evaluation is to prepare an image: the whole middle square, at the largest size.
        self.image_size = sizes[-1]
        self.smaller_sizes = sizes[:-1]
        self.test_crop = 1.0
        if backbone is None:
            self.backbone: nn.Module = make_backbone(settings.backbone, settings.poolings)
            self.layout = torch.channels_last  # in which convolution, batch norm and pooling are fastest
            channels = WIDTHS[settings.backbone][-1]
        else:
            self.backbone = backbone
            self.layout = torch.contiguous_format  # which any module can take
            channels = _count_channels(backbone, settings.image_size)
        self.classifier = nn.Linear(channels, classes)
        self.pooling = None
        if attentive:
            self.pooling = AttentivePooling(channels, settings.attention_bias, settings.regressor_kernel)

    def forward(self, images: Tensor) -> Tensor:
        """Normalised images (B, 3, H, W) to embeddings (B, d)."""
        # The paper has the one view. Size and facing say little of a class, so more views average them away.
        views = [images]
        for size in self.smaller_sizes:
            views.append(F.interpolate(images, size, mode="bicubic", antialias=True))
        if self.mirror:
            views += [view.flip(-1) for view in views]
        embeddings = [self._pool(view) for view in views]
        return torch.stack(embeddings).mean(dim=0)

    def _pool(self, images: Tensor) -> Tensor:
        descriptors, rows = self._cells(images)
        if self.pooling is None:
            embeddings = descriptors.mean(dim=1)  # global average pooling, or GAP
        else:
            embeddings, _, _ = self.pooling(descriptors, rows)
        return self._with_coarse_map(embeddings, descriptors, rows)

    def _with_coarse_map(self, embeddings: Tensor, descriptors: Tensor, rows: int) -> Tensor:
        """Not in the paper. Pooling forgets what lay where, so this can append a small copy of the map."""
        n = self.coarse_map
        if n == 0:
            return embeddings
        maps = descriptors.mT.unflatten(2, (rows, -1))  # (B, d, h, w)
        cells = F.adaptive_avg_pool2d(maps, n).flatten(1)  # (B, d n²)
        # n² cells are about n times as long as one. Divided by n, the map counts as much as the pooled part.
        return torch.cat([embeddings, cells / n], dim=1)

    def descriptors(self, images: Tensor) -> Tensor:
        """Normalised images (B, 3, H, W) to local descriptors (B, r, d), in float32 at least."""
        return self._cells(images)[0]

    def _cells(self, images: Tensor) -> tuple[Tensor, int]:
        """The descriptors, and the number of rows in their grid."""
        maps: Tensor = self.backbone(images.contiguous(memory_format=self.layout))
        return maps.flatten(2).mT.to(self.classifier.weight.dtype), maps.shape[2]

    def stages(self, images: Tensor) -> Tensor:
        """The embeddings as (B, 1, d), for code that also takes models with several stages."""
        return self.forward(images)[:, None]


@torch.no_grad()
def _count_channels(backbone: nn.Module, size: int) -> int:
    """Pass a blank image through `backbone`, in eval mode so that batch norm learns nothing from it."""
    modes = [(module, module.training) for module in backbone.modules()]
    maps = backbone.eval()(next(backbone.parameters(), torch.empty(0)).new_zeros(1, 3, size, size))
    for module, mode in modes:
        module.training = mode
    if not isinstance(maps, Tensor) or maps.ndim != 4:
        raise Refusal("a backbone must map images (B, 3, H, W) to one feature map (B, d, h, w)")
    return maps.shape[1]


# ---- 3. The two phases -----------------------------------------------------------------------------


class Phase(nn.Module):
    """What the two phases share: SGD with Nesterov momentum, at rates that drop tenfold (§IV-C)."""

    def __init__(
        self, settings: Settings, model: Learner, lr: float, epochs: float, epoch_steps: int, drops: tuple[float, ...]
    ) -> None:
        super().__init__()
        self.settings = settings
        self.model = model
        self.rates = (lr, settings.regressor_lr)
        self.epoch_steps = epoch_steps
        self.steps = math.ceil(epochs * epoch_steps)
        # A drop below 1 is a share of the whole phase; any other is an epoch.
        self.drops = [round(drop * (self.steps if drop < 1 else epoch_steps)) for drop in drops]

    def make_optimizer(self) -> torch.optim.Optimizer:
        """Two groups, since the attention regressor has a rate of its own."""
        network, regressor = [], []
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad and name.startswith("pooling"):
                regressor.append(parameter)
            elif parameter.requires_grad:
                network.append(parameter)
        decay = self.settings.weight_decay
        if self.settings.optimizer == "muon":
            return _Muon([{"params": network}, {"params": regressor, "orthogonal": False}], decay)

        groups = [{"params": network}, {"params": regressor}]
        optimizer = torch.optim.SGD(groups, momentum=0.9, nesterov=True, weight_decay=decay, fused=True)
        for parameter in network + regressor:  # fused SGD leaves these unset if a float16 overflow skips step 0
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer

    def update(
        self, optimizer: torch.optim.Optimizer, step: int, take_step: Callable[[], object] | None = None
    ) -> None:
        """After `backward`: set the rates, then step. A loss scaler passes its own step as `take_step`."""
        if self.settings.schedule == "linear":
            scale = 1 - step / self.steps
        else:
            drops_so_far = sum(step >= drop for drop in self.drops)
            scale = 0.1**drops_so_far
        for group, rate in zip(optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * scale
        (take_step or optimizer.step)()

    def measure(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """How often the global classifier is right on held-out images: pooled, and descriptor by descriptor."""
        logits = self.model.classifier(self.model.descriptors(images))  # (B, r, C)
        pooled = logits.mean(dim=1).argmax(dim=-1) == labels  # it is linear, so this is the mean descriptor's
        each = logits.argmax(dim=-1) == labels[:, None]  # what the paper's 33.08% counts
        return {"held_out": pooled.float(), "held_out_descriptors": each.float().mean(dim=1)}

    def diagnose(self, terms: dict[str, float], step: int) -> list[str]:
        """Warnings about failures that look like success, from the logged terms."""
        # Eq. 8 uses only A's ratios, so nothing holds A itself up. The paper's own recipe ends this way.
        uses_epsilon = self.settings.base_loss == "dense" and self.settings.dense_weight > 0
        if uses_epsilon and terms.get("attention_mean", 1) < 0.2:
            return ["attention has sunk, so ε = 1 - A smooths the labels away: --base-loss pooled has a fixed ε"]
        return []

    def export(self) -> dict[str, Learner]:
        """The model from images to features."""
        return {"model": self.model}


class Pretrain(Phase):
    """§III-C: classify the base classes, densely (Eq. 7) or after global average pooling (Eq. 6)."""

    def __init__(self, settings: Settings, classes: int, images: int, backbone: nn.Module | None = None) -> None:
        s = settings
        model = Learner(s, classes, attentive=False, backbone=backbone)
        epoch_steps = max(round(images * (1 - s.held_out)) // s.batch_size, 1)
        super().__init__(s, model, s.lr, s.epochs, epoch_steps, s.lr_drops)

    def forward(self, views: list[Tensor], labels: Tensor, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        """One view of each image, [(B, 1, 3, H, W)], and labels (B,) to the loss and its terms."""
        descriptors = self.model.descriptors(views[0].flatten(0, 1))  # (B, r, d)
        if self.settings.pretraining == "gap":
            descriptors = descriptors.mean(dim=1, keepdim=True)  # (B, 1, d)
        with torch.autocast(labels.device.type, enabled=False):  # only the backbone runs in half precision
            logits = self.model.classifier(descriptors)
            loss = dense_loss(logits, labels, self.settings.smoothing)
        return loss, {"dense": loss.detach()}


class Finetune(Phase):
    """§III-D: learn from few-shot tasks of base classes, starting from a pretrained `Learner`'s weights."""

    def __init__(
        self,
        settings: Settings,
        classes: int,
        shot: int,
        start: dict[str, Tensor] | None = None,
        backbone: nn.Module | None = None,
    ) -> None:
        s = settings
        attentive = s.pooling == "attentive"
        model = Learner(s, classes, attentive, backbone, mirror=s.mirror_pooling, coarse_map=s.coarse_map)
        _start_from(model, start)  # the regressor stays random
        # Eq. 11's classifier is frozen, so it ties the descriptors to what pretraining taught them.
        # The paper's "Zero" variants have no pretrained one, and our pooled loss needs it to follow.
        model.classifier.requires_grad_(s.pretraining == "none" or s.base_loss == "pooled")

        epoch_steps = max(1000 // s.finetune_batch_size, 1)  # an "epoch" is 1,000 tasks
        super().__init__(s, model, s.finetune_lr, s.finetune_epochs, epoch_steps, s.finetune_lr_drops)
        self.shot = shot

    def forward(self, views: list[Tensor], labels: Tensor, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        """Eq. 12 and its terms, from images [(tasks, way, shot + queries, 1, 3, H, W)] and their base classes."""
        s, model = self.settings, self.model
        descriptors, rows = model._cells(views[0].flatten(0, 3))  # all images in one batch, (B, r, d)

        def pick(x: Tensor, which: str) -> Tensor:
            """Of a tensor with a row for each image, the rows of the "support", the "queries" or "both"."""
            places = {"support": slice(self.shot), "queries": slice(self.shot, None), "both": slice(None)}
            return x.unflatten(0, labels.shape)[:, :, places[which]].flatten(0, 2)

        terms: dict[str, Tensor] = {}
        with torch.autocast(labels.device.type, enabled=False):  # only the backbone runs in half precision
            # Eq. 8 and 10. Pool each image, and keep its attention from narrowing too far.
            if model.pooling:
                embeddings, attention, log_alpha = model.pooling(descriptors, rows)
                terms["entropy"] = entropy_loss(pick(log_alpha, "queries"))
                terms["attention_mean"] = attention.mean()
                terms["attention_spread"] = attention.std(dim=1, correction=0).mean()  # 0 is GAP again
            else:
                embeddings = descriptors.mean(dim=1)

            # Eq. 9. Solve each task.
            compared = model._with_coarse_map(embeddings, descriptors, rows)  # in the paper, the embeddings alone
            terms["meta"] = meta_loss(compared.unflatten(0, labels.shape), self.shot)

            # Eq. 11. A task has only a few classes, so go on classifying all base classes too. Now
            # ε = 1 - A: a descriptor that earns little attention is not pressed to name the class.
            smoothing: Tensor | float
            if model.pooling and s.base_loss == "dense":
                classified = descriptors
                trust = attention if s.smoothing_gradient else attention.detach()
                smoothing = 1 - pick(trust, s.base_images)
            else:  # as in Eq. 6
                classified = embeddings[:, None]
                smoothing = s.smoothing
            logits = model.classifier(pick(classified, s.base_images))
            terms["dense"] = dense_loss(logits, pick(labels.flatten(), s.base_images), smoothing)

        eta, beta, gamma = s.meta_weight, s.entropy_weight, s.dense_weight
        loss = eta * terms["meta"] + beta * terms.get("entropy", 0) + gamma * terms["dense"]  # Eq. 12
        return loss, {name: term.detach() for name, term in terms.items()}


def _start_from(model: Learner, weights: dict[str, Tensor] | None) -> None:
    """Load `weights`. What they lack stays random."""
    if weights:
        model.load_state_dict({**model.state_dict(), **weights})


# ---- 4. An optimiser that is not the paper's -------------------------------------------------------


class _Muon(torch.optim.Optimizer):
    """SGD with Nesterov momentum, but each convolution's step is made orthogonal (Jordan et al., 2024).

    A few directions dominate a kernel's gradient, and they limit SGD's rate. With all of a step's
    singular values near 1, the rare directions learn as fast. Only `--preset tuned` uses this.
    """

    def __init__(self, groups: list[dict[str, Any]], weight_decay: float) -> None:
        super().__init__(groups, dict(lr=0.0, weight_decay=weight_decay, orthogonal=True))

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                is_kernel = group["orthogonal"] and weight.ndim == 4
                gradient = weight.grad if is_kernel else weight.grad + group["weight_decay"] * weight
                velocity = self.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
                velocity.mul_(0.9).add_(gradient)
                direction = gradient + 0.9 * velocity
                if is_kernel:
                    # Batch norm follows, so a kernel's length means nothing. Fix it, in the place of
                    # weight decay: the rate then says how far the kernel turns. The 0.4 lets one
                    # rate suit both the kernels and the other weights.
                    weight *= math.sqrt(len(weight)) / weight.norm()
                    direction = 0.4 * _orthogonalise(direction.flatten(1)).view_as(weight)
                weight -= group["lr"] * direction


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Roughly U Vᵀ, for the matrix U S Vᵀ, by five Newton-Schulz steps."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalise(matrix.T).T.contiguous()
    x = matrix / (matrix.norm() + 1e-7)  # all singular values are now at most 1
    for _ in range(5):  # an odd polynomial acts on the singular values alone; this one drives them to about 1
        square = x @ x.T
        x = 3.4445 * x + (-4.775 * square + 2.0315 * square @ square) @ x
    return x


# ---- 5. Settings -----------------------------------------------------------------------------------
# The defaults are the paper's, on miniImageNet. Each setting is a flag of `train.py dcap`; its source
# is in brackets. `FirstSettings` are those that a finished pretraining has fixed; `Settings` adds the rest.


def _setting(default: Any, meaning: str, kw_only: bool = False) -> Any:
    return field(default=default, metadata={"help": meaning}, kw_only=kw_only)


@dataclass(frozen=True)
class FirstSettings:
    """The backbone, and pretraining"""

    backbone: Backbone = _setting("resnet12", "the embedding network (Tables I and II)")
    poolings: int = _setting(4, "how many of its four blocks halve the map; 3 suits 32 px (§IV-B)")
    image_size: int = _setting(84, "side of an input in pixels (§IV-A)")
    pretraining: Literal["dense", "gap", "none"] = _setting("dense", "Eq. 7, Eq. 6, or none (Table IV's rows)")
    crop_area: float = _setting(1.0, "least share of the image in a random, resized crop; 1: no crop (§IV-C)")
    held_out: float = _setting(0.1, "share of each class kept back to measure pretraining (§IV-C)")
    smoothing: float = _setting(0.1, "ε, the label smoothing (§III-C)")
    weight_decay: float = _setting(5e-4, "R of Eq. 6, 7 and 12, in both phases (§IV-C)")
    epochs: float = _setting(100, "length of pretraining (§IV-C)")
    batch_size: int = _setting(256, "images a step, over all processes (§IV-C)")
    lr: float = _setting(0.1, "the learning rate (§IV-C)")
    lr_drops: tuple[float, ...] = _setting((0.8,), "when it falls tenfold: epochs, or below 1 shares of them (§IV-C)")

    window: float = _setting(1.0, "train on squares of this share of the side, at random (ours)", kw_only=True)
    optimizer: Literal["sgd", "muon"] = _setting("sgd", "of both phases; muon learns faster (§IV-C: sgd)", kw_only=True)
    schedule: Literal["drops", "linear"] = _setting(
        "drops", "both phases' rates drop, or fall evenly to 0", kw_only=True
    )


@dataclass(frozen=True)
class Settings(FirstSettings):
    """Meta-finetuning"""

    pooling: Literal["attentive", "gap"] = _setting("attentive", "Eq. 8, or the plain mean (Table IV's columns)")
    meta_weight: float = _setting(1.0, "η, weight of the few-shot loss, Eq. 9 (Table VI)")
    entropy_weight: float = _setting(0.1, "β, weight of the attention's entropy, Eq. 10 (§IV-C)")
    dense_weight: float = _setting(0.5, "γ, weight of the base classes' loss, Eq. 11 (§IV-C)")
    smoothing_gradient: bool = _setting(False, "let Eq. 11 train the regressor through ε = 1 - A (not stated)")
    attention_bias: float = _setting(2.2, "the regressor's last bias at first; 2.2 makes ε 0.1 (not stated)")
    finetune_queries: tuple[int, int] = _setting((15, 10), "queries a class in 1-shot tasks, and in others (§IV-C)")
    finetune_epochs: float = _setting(20, "length of fine-tuning, in thousands of tasks (§IV-C)")
    finetune_batch_size: int = _setting(4, "tasks a step, over all processes (§IV-C)")
    finetune_lr: float = _setting(0.001, "the backbone's learning rate (§IV-C)")
    regressor_lr: float = _setting(0.01, "the attention regressor's (§IV-C)")
    finetune_lr_drops: tuple[float, ...] = _setting((0.8,), "when both fall tenfold, as --lr-drops (§IV-C)")

    regressor_kernel: int = _setting(
        1, "side of the regressor's first convolution (the authors' code: 3)", kw_only=True
    )
    base_images: Literal["queries", "support", "both"] = _setting(
        "queries", "which of a task's images Eq. 11 classifies (the authors' code: support)", kw_only=True
    )
    base_loss: Literal["dense", "pooled"] = _setting(
        "dense", "Eq. 11; or Eq. 6 on the embedding, with a classifier that trains (ours)", kw_only=True
    )
    finetune_way: int = _setting(0, "classes in a training task; 0: as --way (§IV-C)", kw_only=True)
    finetune_shot: int = _setting(
        0, "train one model, with this many shots; 0: one for each --shot (§IV-C)", kw_only=True
    )
    finetune_window: float = _setting(1.0, "as --window (ours)", kw_only=True)
    finetune_crop_area: float = _setting(1.0, "as --crop-area (ours)", kw_only=True)
    coarse_map: int = _setting(0, "append the map to the embedding, at this many cells a side (ours)", kw_only=True)
    mirror_pooling: bool = _setting(False, "once fine-tuned, embed an image with its mirror image (ours)", kw_only=True)
    test_scales: tuple[float, ...] = _setting(
        (1.0,), "after training, embed an image at these multiples of --image-size (ours)", kw_only=True
    )

    def __post_init__(self) -> None:
        """Refuse what cannot be trained, before any work is done."""
        for name in "epochs batch_size lr finetune_epochs finetune_batch_size finetune_lr".split():
            _require(getattr(self, name) > 0, f"--{name.replace('_', '-')} must be above 0")
        for name in "crop_area window finetune_crop_area finetune_window".split():
            _require(0 < getattr(self, name) <= 1, f"--{name.replace('_', '-')} must be above 0, and at most 1")
        _require(len(self.test_scales) > 0, "--test-scales needs a value")
        _require(all(1 <= scale <= 4 for scale in self.test_scales), "--test-scales must be from 1 to 4")
        smallest = round(self.image_size * min(self.window, self.finetune_window))
        _require(
            self.poolings <= 4 and smallest >= 2**self.poolings,
            f"{smallest} px cannot be halved {self.poolings} times in four blocks: "
            "raise --image-size or the windows, or lower --poolings",
        )
        _require(max(self.held_out, self.smoothing) < 1, "--held-out and --smoothing must be below 1")
        _require(min(self.finetune_queries) >= 1, "--finetune-queries must be above 0")
        _require(self.meta_weight + self.dense_weight > 0, "one of --meta-weight and --dense-weight must be above 0")
        _require(self.regressor_kernel % 2 == 1, "--regressor-kernel must be odd")
        _require(0 <= self.coarse_map <= 8, "--coarse-map must be from 0 to 8")
        _require(self.finetune_way != 1, "--finetune-way must be 2 or more")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise Refusal(message)


# The paper gives no kernel size for the regressor, and its authors' code has 3.
PAPER: dict[str, Any] = dict(regressor_kernel=3)

# For minutes on a laptop. Chosen on CIFAR-FS's validation classes.
SMALL: dict[str, Any] = dict(
    backbone="conv4-64", poolings=3, image_size=32, epochs=12, batch_size=128, finetune_epochs=1, finetune_lr=0.01
)

# Our own recipe for a Conv4-64, chosen on miniImageNet's validation classes. docs/papers.md gives the reasons.
TUNED: dict[str, Any] = {
    **dict(backbone="conv4-64", image_size=64, poolings=3, optimizer="muon", schedule="linear", val_images=200),
    **dict(pretraining="gap", window=7 / 8, held_out=0.0, epochs=30, batch_size=128, lr=0.05),
    **dict(finetune_way=32, finetune_shot=1, finetune_queries=(2, 2), finetune_batch_size=1),
    **dict(finetune_epochs=3, finetune_lr=0.02, base_loss="pooled", base_images="both", dense_weight=1.0),
    **dict(regressor_kernel=3, regressor_lr=0.1, attention_bias=0.0, coarse_map=4, mirror_pooling=True),
}

# ---- 6. What `train.py` asks of a method -----------------------------------------------------------
# `harness/methods.py` describes these names. None of them is needed to use the classes above.

PRESETS = {"paper": PAPER, "small": SMALL, "tuned": TUNED}
DEMO: dict[str, Any] = dict(epochs=5, batch_size=64, finetune_epochs=0.08)
PHASES = ("pretrain", "finetune")
TEST_TASKS = 1_000  # §IV-C
TEST_ALL_QUERIES = False  # it gives no number of queries, and 15 is the custom
CLASS_WEIGHTS: tuple[str, ...] = ("classifier.",)


def phase_names(settings: Settings, shots: tuple[int, ...]) -> list[str]:
    """A run's phases, in order. The paper fine-tunes a model for each number of shots, from one pretraining."""
    if settings.finetune_shot:
        shots = (settings.finetune_shot,)
    finetunings = [f"finetune-{shot}shot" for shot in shots]
    return finetunings if settings.pretraining == "none" else ["pretrain", *finetunings]


def parent(name: str, settings: Settings) -> str | None:
    """The phase that the phase `name` starts from."""
    return None if name == "pretrain" or settings.pretraining == "none" else "pretrain"


def serving_order(names: Collection[str], shot: int) -> list[str]:
    """Those of `names` that are this method's phases, the best for `shot` examples first."""

    def unfitness(name: str) -> tuple[bool, int, str]:
        # The 1-shot model serves one example; otherwise take the nearest of the others.
        return (_shot_of(name) == 1) != (shot == 1), abs(_shot_of(name) - shot), name

    finetunings = sorted((name for name in names if re.fullmatch(r"finetune-\d+shot", name)), key=unfitness)
    return [*finetunings, "pretrain"] if "pretrain" in names else finetunings


def _shot_of(name: str) -> int:
    return int(name.removeprefix("finetune-").removesuffix("shot"))


def feed(name: str, settings: Settings) -> dict[str, Any]:
    """The batches that the phase `name` needs. `views` are the arguments of `data.View`."""
    s = settings
    window, area = (s.window, s.crop_area) if name == "pretrain" else (s.finetune_window, s.finetune_crop_area)
    # A window is cut at the scale of a test image. With a crop area too, it is filled by a resized crop.
    view = dict(
        size=round(window * s.image_size),
        within=s.image_size if window < 1 else 0,
        area=(area, 1.0) if area < 1 else None,
    )
    if name == "pretrain":
        return dict(batch_size=s.batch_size, views=[view], held_out=s.held_out)

    shot = _shot_of(name)
    queries = s.finetune_queries[0] if shot == 1 else s.finetune_queries[1]
    tasks = dict(batch_size=s.finetune_batch_size, views=[view], way=s.finetune_way, shot=shot, queries=queries)
    return tasks if s.finetune_shot else dict(tasks, serves=(shot,))


def make_model(name: str, settings: Settings, classes: int) -> Learner:
    """The model that the phase `name` exports, with random weights."""
    if name == "pretrain":
        return Learner(settings, classes, attentive=False)
    s = settings
    attentive = s.pooling == "attentive"
    return Learner(s, classes, attentive, mirror=s.mirror_pooling, scales=s.test_scales, coarse_map=s.coarse_map)


def make_phase(
    name: str, settings: Settings, classes: int, images: int, start: dict[str, Tensor] | None = None
) -> Phase:
    """The phase `name` for a training set of `images` images, from the weights `start` if given."""
    if name != "pretrain":
        return Finetune(settings, classes, _shot_of(name), start)
    phase = Pretrain(settings, classes, images)
    _start_from(phase.model, start)
    return phase


def architecture(settings: Settings) -> dict[str, Any]:
    """The settings that pretrained weights fix, and that `--init` therefore takes from them."""
    return dict(backbone=settings.backbone, poolings=settings.poolings, pretraining=settings.pretraining)


def unused(s: Settings, first_trained: bool) -> dict[str, str]:
    """Why settings have no effect, given the others and whether the run pretrains for itself."""
    reasons = {}
    if s.schedule == "linear":
        reasons["lr_drops finetune_lr_drops"] = "--schedule is linear"
    if not first_trained:
        reasons["epochs batch_size lr lr_drops crop_area window held_out"] = "this run does not pretrain"
    if not first_trained and s.pooling == "attentive" and s.base_loss == "dense":
        reasons["smoothing"] = "this run does not pretrain, and Eq. 11 has ε = 1 - A"
    if s.pooling == "gap":
        reasons["entropy_weight smoothing_gradient attention_bias regressor_lr regressor_kernel"] = "--pooling is gap"
    if s.base_loss == "pooled":
        reasons["smoothing_gradient"] = "--base-loss is pooled"
    if not s.dense_weight:
        reasons["smoothing_gradient base_images base_loss"] = "--dense-weight is 0"
    return {name: reason for names, reason in reasons.items() for name in names.split()}
