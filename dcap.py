"""DCAP: Dense Classification and Attentive Pooling (He, Hong et al., arxiv.org/abs/2103.16009).

A convolutional network turns an image into a grid of local descriptors, and most few-shot methods
simply average them (global average pooling, GAP). DCAP changes that twice. First the network learns
to name an image's class from every descriptor alone, so that each means something (dense
classification). Then it is fine-tuned on few-shot tasks, while a small regressor learns which
descriptors to trust, so that the average leans towards the object and away from the background
(attentive pooling). The dense loss continues during fine-tuning. We depart from the paper in one point:
that loss keeps pretraining's label smoothing ε, because the paper's ε = 1 - A erases the labels (see `Finetune`).

    images (B, 3, 84, 84) ─ backbone ─> descriptors (B, r, d)           r = 5 × 5 cells, d channels
                                          │               │
                         a linear classifier on each      a weight for each, A (B, r)
                                          │               │
                    base classes (B, r, C)                └─> embedding (B, d) ─> nearest centroid
                    pretraining and fine-tuning               fine-tuning, and the test

B is the number of images. The C "base" classes are those of the training set. This file needs only torch.

    >>> import torch, dcap
    >>> settings = dcap.Settings(backbone="conv4-64")
    >>> pretrained = dcap.Pretrain(settings, classes=64, images=38_400).model  # train this one first
    >>> phase = dcap.Finetune(settings, classes=64, shot=1, start=pretrained.state_dict())
    >>> optimizer = phase.make_optimizer()
    >>> images = torch.randn(1, 5, 3, 1, 3, 84, 84)  # a 5-way task: 1 + 2 images a class, 1 view of each
    >>> labels = torch.tensor([7, 0, 63, 21, 4]).view(1, 5, 1).expand(1, 5, 3)
    >>> loss, terms = phase([images], labels, step=0)
    >>> loss.backward()
    >>> phase.update(optimizer, step=0)
    >>> phase.model.eval()(torch.randn(2, 3, 84, 84)).shape
    torch.Size([2, 64])

Sections: 1. the equations (§III); 2. the backbones (§IV-B); 3. the two phases (§IV-C); 4. settings;
5. what `train.py` asks of a method; 6. what is ours, and not the paper's.
"""

from __future__ import annotations

import copy
import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Refusal(ValueError):
    """Input that cannot be used. Its message is one line, and is meant for the user."""


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise Refusal(message)


def _check_shapes(**tensors: Tensor) -> None:
    """Refuse shapes that would otherwise broadcast. `_check_shapes(Br=x, BrC=y)` wants x (B, r) and y (B, r, C)."""
    sizes: dict[str, int] = {}
    for letters, tensor in tensors.items():
        agree = [sizes.setdefault(letter, size) == size for letter, size in zip(letters, tensor.shape, strict=False)]
        if tensor.ndim != len(letters) or not all(agree):
            shapes = [f"({', '.join(name)}) is {tuple(each.shape)}" for name, each in tensors.items()]
            raise Refusal(f"the shapes do not fit: {'; '.join(shapes)}")


# ---- 1. The equations ------------------------------------------------------------------------------
# Eq. 1 and 2 state the problem. A task has `way` classes with `shot` labelled images each, the support.
# It asks for the class of other images, the queries. Eq. 3 is the usual classifier, which Eq. 5 replaces.


def centroid_logits(queries: Tensor, support: Tensor) -> Tensor:
    """Eq. 4 and 5: a query belongs to the class whose mean embedding points its way.

    queries (tasks, Q, d) and support (tasks, way, shot, d) give logits (tasks, Q, way).
    """
    _check_shapes(TQd=queries, TWSd=support)  # T tasks, W classes (the way), S shots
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
    _check_shapes(BrC=logits, B=labels)
    if isinstance(smoothing, Tensor) and smoothing.ndim:
        _check_shapes(BrC=logits, Br=smoothing)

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
    says how far that descriptor shows what the image is about. With `kernel` 1 it takes any set of
    descriptors. With 3, as in `Settings`, it is the authors' own, and sees the eight around each on a grid.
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
        _check_shapes(Brd=descriptors)
        whole = descriptors.mean(dim=1, keepdim=True).expand_as(descriptors)  # the paper's f^GAP
        both = torch.cat([whole, descriptors], dim=-1)  # (B, r, 2d)
        if self.kernel == 1:
            hidden = F.relu(self.hidden(both))
        else:
            _require(bool(rows) or math.isqrt(both.shape[1]) ** 2 == both.shape[1], "the grid is not square: give rows")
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
    _check_shapes(TWNd=embeddings)  # T tasks, W classes, N images of each
    _require(0 < shot < embeddings.shape[2], "each class needs a support image and a query")
    way = embeddings.shape[1]
    support = embeddings[:, :, :shot]
    queries = embeddings[:, :, shot:].flatten(1, 2)
    log_p = centroid_logits(queries, support).log_softmax(dim=-1)
    log_p = log_p.unflatten(1, (way, -1))  # (tasks, true class, queries, predicted class)
    # No labels are needed: a query's class is its row, so the right answers lie on a diagonal.
    return -log_p.diagonal(dim1=1, dim2=3).mean()


def entropy_loss(log_alpha: Tensor) -> Tensor:
    """Eq. 10: Σ α log α. It is least when attention is even, so it keeps one descriptor from taking all."""
    _check_shapes(Br=log_alpha)
    return (log_alpha.exp() * log_alpha).sum(dim=-1).mean()


# ---- 2. The backbones ------------------------------------------------------------------------------

WIDTHS = {  # channels of the four blocks: Table I, and §IV-B
    "conv4-32": (32, 32, 32, 32),
    "conv4-64": (64, 64, 64, 64),
    "conv4-128": (64, 64, 128, 128),
    "conv4-256": (64, 96, 128, 256),
    "resnet12": (64, 128, 256, 512),
}


def make_backbone(name: str, poolings: int = 4) -> nn.Module:
    """f_θ: images (B, 3, H, W) to maps (B, d, h, w). Conv4-64 maps 84 px to 64 × 5 × 5.

    To use your own backbone, return it here for a `name` of your choice. `--backbone NAME` then works everywhere.
    """
    if name not in WIDTHS:
        raise Refusal(f"there is no backbone {name}: choose from {', '.join(WIDTHS)}, or add it to dcap.make_backbone")
    widths = (3, *WIDTHS[name])
    is_residual = name == "resnet12"
    blocks = []
    for i in range(4):
        body = Residual(widths[i], widths[i + 1]) if is_residual else conv_norm(widths[i], widths[i + 1])
        halve = nn.MaxPool2d(2) if i < poolings else nn.Identity()
        activation = nn.LeakyReLU(0.1) if is_residual else nn.ReLU()
        # The paper pools after the activation. An increasing function and a maximum commute, so this
        # is the same, and the activation sees a quarter of the values.
        blocks.append(nn.Sequential(body, halve, activation))
    return nn.Sequential(*blocks)


def conv_norm(inputs: int, outputs: int, kernel: int = 3) -> nn.Sequential:
    """A convolution that keeps the map's size, and batch norm, which makes a bias unnecessary."""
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


class Pooled(NamedTuple):
    """What pooling makes of B feature maps."""

    embeddings: Tensor  # (B, d): what Eq. 9 and the test compare
    classified: Tensor  # the input of Eq. 11's classifier: the descriptors (B, r, d), or their pooling (B, 1, d)
    attention: Tensor | None = None  # A, (B, r)
    log_alpha: Tensor | None = None  # log α, (B, r)


class Learner(nn.Module):
    """The backbone, the "global" classifier (W, b) over base classes, and perhaps attentive pooling.

    `backbone` may be any module from images (B, 3, H, W) to maps (B, d, h, w). By default, the settings name it.
    """

    def __init__(self, settings: Settings, classes: int, attentive: bool, backbone: nn.Module | None = None) -> None:
        super().__init__()
        self.settings = settings
        self.image_size, self.test_crop = settings.image_size, 1.0  # evaluation sees the whole middle square
        self.backbone = make_backbone(settings.backbone, settings.poolings) if backbone is None else backbone
        self.has_papers_backbone = backbone is None and settings.backbone in WIDTHS
        if self.has_papers_backbone:
            self.layout = torch.channels_last  # the memory layout in which convolutions are fastest
            channels = WIDTHS[settings.backbone][-1]
        else:
            self.layout = torch.contiguous_format  # the one that any module can take
            channels = _count_channels(self.backbone, settings.image_size)
        self.classifier = nn.Linear(channels, classes)
        self.pooling = None
        if attentive:
            self.pooling = AttentivePooling(channels, settings.attention_bias, settings.regressor_kernel)

    def forward(self, images: Tensor) -> Tensor:
        """Normalised images (B, 3, H, W) to embeddings (B, d)."""
        return self.pool(self.maps(images)).embeddings

    def maps(self, images: Tensor) -> Tensor:
        """Normalised images (B, 3, H, W) to feature maps (B, d, h, w), in float32 at least."""
        _check_shapes(BCHW=images)
        maps = self.backbone(images.contiguous(memory_format=self.layout))
        return maps.to(self.classifier.weight.dtype)

    def pool(self, maps: Tensor) -> Pooled:
        """Eq. 8, or the plain mean. Training and evaluation both come through here: change the pooling here."""
        descriptors = maps.flatten(2).mT  # (B, r, d)
        if self.pooling is None:  # global average pooling, or GAP, whose mean is classified as in Eq. 6
            embeddings = descriptors.mean(dim=1)
            return Pooled(embeddings, embeddings[:, None])
        embeddings, attention, log_alpha = self.pooling(descriptors, maps.shape[2])
        return Pooled(embeddings, descriptors, attention, log_alpha)

    def descriptors(self, images: Tensor) -> Tensor:
        """Normalised images (B, 3, H, W) to local descriptors (B, r, d)."""
        return self.maps(images).flatten(2).mT

    def stages(self, images: Tensor) -> Tensor:
        """The embeddings as (B, 1, d), for code that also takes models with several stages."""
        return self.forward(images)[:, None]

    def keep_stages(self, count: int) -> None:
        """A cascade drops its later stages here. This model has only one."""

    # How the model learns (§IV-C). The phases call these.

    def freeze_classifier(self) -> None:
        """Keep (W, b) as pretraining left them, so that Eq. 11 makes the descriptors keep their meaning."""
        self.classifier.requires_grad_(False)

    def make_optimizer(self, network: list[nn.Parameter], regressor: list[nn.Parameter]) -> torch.optim.Optimizer:
        """SGD with Nesterov momentum, in two groups."""
        groups = [{"params": network}, {"params": regressor}]
        decay = self.settings.weight_decay
        optimizer = torch.optim.SGD(groups, momentum=0.9, nesterov=True, weight_decay=decay, fused=True)
        for parameter in network + regressor:  # fused SGD leaves these unset if a float16 overflow skips step 0
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer

    def lr_factor(self, step: int, steps: int, drops: list[int]) -> float:
        """The factor on the learning rates at `step` of `steps`. It falls tenfold at each of the steps `drops`."""
        return 0.1 ** sum(step >= drop for drop in drops)


@torch.no_grad()
def _count_channels(backbone: nn.Module, size: int) -> int:
    """Pass a blank image through a copy of `backbone`, so that its batch norm learns nothing from it."""
    any_weight = next(backbone.parameters(), torch.empty(0))
    blank_image = any_weight.new_zeros(1, 3, size, size)  # on the backbone's device
    maps = copy.deepcopy(backbone).eval()(blank_image)
    if not isinstance(maps, Tensor) or maps.ndim != 4:
        raise Refusal("a backbone must map images (B, 3, H, W) to one feature map (B, d, h, w)")
    return maps.shape[1]


# ---- 3. The two phases -----------------------------------------------------------------------------


class Phase(nn.Module):
    """What the two phases share: a model, its learning rates, and the length of their schedule (§IV-C)."""

    def __init__(
        self, settings: Settings, model: Learner, lr: float, epochs: float, epoch_steps: int, drops: tuple[float, ...]
    ) -> None:
        super().__init__()
        self.settings = settings
        self.model = model
        self.lr = lr
        self.epoch_steps = epoch_steps
        self.steps = math.ceil(epochs * epoch_steps)
        # The learning rates drop at these steps. A value below 1 is a fraction of the phase, and any other an epoch.
        self.drops = [round(drop * (self.steps if drop < 1 else epoch_steps)) for drop in drops]

    def make_optimizer(self) -> torch.optim.Optimizer:
        """Two groups, since the attention regressor has a learning rate of its own."""
        network, regressor = [], []
        for name, parameter in self.model.named_parameters():
            if name.startswith("pooling"):
                regressor.append(parameter)
            elif parameter.requires_grad:
                network.append(parameter)
        return self.model.make_optimizer(network, regressor)

    def update(
        self, optimizer: torch.optim.Optimizer, step: int, take_step: Callable[[], object] | None = None
    ) -> None:
        """After `backward`: set the learning rates, then step. A loss scaler passes its own step as `take_step`."""
        factor = self.model.lr_factor(step, self.steps, self.drops)
        network, regressor = optimizer.param_groups
        network["lr"] = self.lr * factor
        regressor["lr"] = self.settings.regressor_lr * factor
        (take_step or optimizer.step)()

    def classify(self, images: Tensor) -> Tensor:
        """The base class that the global classifier predicts, (B, 1 + r): for the mean descriptor, then for each."""
        logits = self.model.classifier(self.model.descriptors(images))  # (B, r, C)
        return torch.cat([logits.mean(dim=1, keepdim=True), logits], dim=1).argmax(dim=-1)

    def measure(self, predictions: Tensor, labels: Any) -> dict[str, float]:
        """`classify`'s accuracy on held-out images, in percent. The paper reports 33.08% for descriptors."""
        right = 100.0 * (predictions == torch.as_tensor(labels)[:, None])
        return {"held_out": right[:, 0].mean().item(), "held_out_descriptors": right[:, 1:].mean().item()}

    def export(self) -> dict[str, Learner]:
        """The model from images to features."""
        return {"model": self.model}


class Pretrain(Phase):
    """§III-C: classify the base classes, densely (Eq. 7) or after global average pooling (Eq. 6)."""

    def __init__(self, settings: Settings, classes: int, images: int, backbone: nn.Module | None = None) -> None:
        s = settings
        model = make_model("pretrain", s, classes, backbone)
        epoch_steps = max(round(images * (1 - s.held_out)) // s.batch_size, 1)
        super().__init__(s, model, s.lr, s.epochs, epoch_steps, s.lr_drops)

    def forward(self, views: list[Tensor], labels: Tensor, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        """One view of each image, [(B, 1, 3, H, W)], and labels (B,) to the loss and its terms."""
        _check_shapes(BVCHW=views[0], B=labels)
        descriptors = self.model.descriptors(views[0].flatten(0, 1))  # (B, r, d)
        if self.settings.pretraining == "gap":
            descriptors = descriptors.mean(dim=1, keepdim=True)  # (B, 1, d)
        with torch.autocast(labels.device.type, enabled=False):  # only the backbone runs in half precision
            logits = self.model.classifier(descriptors)
            loss = dense_loss(logits, labels, self.settings.smoothing)
        return loss, {"dense": loss.detach()}


class Finetune(Phase):
    """§III-D: learn from few-shot tasks of base classes, starting from a pretrained `Learner`'s weights, `start`."""

    def __init__(
        self,
        settings: Settings,
        classes: int,
        shot: int,
        start: dict[str, Tensor] | None = None,
        backbone: nn.Module | None = None,
    ) -> None:
        s = settings
        model = make_model(f"finetune-{shot}shot", s, classes, backbone)
        _start_from(model, start)  # the regressor stays random
        # Only a classifier that has learnt something is worth keeping. The paper's "Zero" variants have none.
        if start and "classifier.weight" in start and s.pretraining != "none":
            model.freeze_classifier()

        epoch_steps = max(1000 // s.finetune_batch_size, 1)  # an "epoch" is 1,000 tasks
        super().__init__(s, model, s.finetune_lr, s.finetune_epochs, epoch_steps, s.finetune_lr_drops)
        self.shot = shot

    def forward(self, views: list[Tensor], labels: Tensor, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        """Eq. 12 and its terms, for a batch of tasks.

        `views` holds one tensor of images, (tasks, way, shot + queries, 1, 3, H, W): each class's
        support images come first, and each image has 1 view. `labels` (tasks, way, shot + queries)
        are the images' base classes.
        """
        s, model = self.settings, self.model
        (images,) = views
        _require(
            images.ndim == 7 and images.shape[:3] == labels.shape,
            "images must be (tasks, way, shot + queries, 1, 3, H, W), and labels (tasks, way, shot + queries)",
        )
        maps = model.maps(images.flatten(0, 3))  # all images in one batch, (B, d, h, w)
        losses = {}  # each is (weight, term). Whatever is put here is trained, and logged
        diagnostics = {}  # these are only logged

        # Which rows of that batch are support images, and which are queries?
        rows = torch.arange(len(maps), device=maps.device).view(labels.shape)
        support_rows = rows[:, :, : self.shot].flatten()
        query_rows = rows[:, :, self.shot :].flatten()

        with torch.autocast(labels.device.type, enabled=False):  # only the backbone runs in half precision
            # Eq. 8 and 9. Pool each image, and solve each task.
            embeddings, classifier_inputs, attention, log_alpha = model.pool(maps)
            losses["meta"] = s.meta_weight, meta_loss(embeddings.unflatten(0, labels.shape), self.shot)

            # Eq. 10. Keep the attention from narrowing too far.
            if attention is not None and log_alpha is not None:
                losses["entropy"] = s.entropy_weight, entropy_loss(log_alpha.index_select(0, query_rows))
                diagnostics["attention_mean"] = attention.mean()
                diagnostics["attention_spread"] = attention.std(dim=1, correction=0).mean()  # at 0, this is GAP

            # Eq. 11. A task has only a few classes, so go on classifying its images among all base classes.
            base_rows = {"queries": query_rows, "support": support_rows, "both": rows.flatten()}[s.base_images]
            logits = model.classifier(classifier_inputs.index_select(0, base_rows))
            base_labels = labels.flatten()[base_rows]

            # The paper smooths a descriptor's label by ε = 1 - A, to spare those that get little
            # attention. But Eq. 8 uses only the ratios of A, so nothing keeps A high. It sinks to 0.1, and
            # ε then leaves almost no label. So we keep pretraining's ε, unless asked for the paper's.
            smoothing: Tensor | float = s.smoothing
            classifies_descriptors = classifier_inputs.shape[1] == maps.shape[2] * maps.shape[3]
            if s.epsilon == "printed" and attention is not None and classifies_descriptors:
                smoothing = 1 - attention.detach()[base_rows]
            losses["dense"] = s.dense_weight, dense_loss(logits, base_labels, smoothing)

        loss = torch.stack([weight * term for weight, term in losses.values()]).sum()  # Eq. 12
        terms = {name: term for name, (_, term) in losses.items()} | diagnostics
        return loss, {name: term.detach() for name, term in terms.items()}


def _start_from(model: Learner, weights: dict[str, Tensor] | None) -> None:
    """Load `weights`. What they lack stays random, and a regressor that `model` has no place for is left out."""
    own = model.state_dict()
    usable = {name: x for name, x in (weights or {}).items() if name in own or not name.startswith("pooling.")}
    model.load_state_dict(own | usable)


# ---- 4. Settings -----------------------------------------------------------------------------------
# The defaults are the paper's, on miniImageNet. Each setting is a flag of `train.py dcap`. The parentheses in
# its help say where its default comes from. `FirstSettings` are those that shape pretraining; `Settings` adds the rest.


def setting(default: Any, meaning: str) -> Any:
    """A field of a dataclass of settings, with the help of its flag."""
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class FirstSettings:
    """The backbone, and pretraining"""

    backbone: str = setting(
        "resnet12",
        "the network: conv4-32, conv4-64, conv4-128, conv4-256 or resnet12 (Tables I and II), or a name that you "
        "add to dcap.make_backbone",
    )
    poolings: int = setting(
        4, "how many of the backbone's four blocks halve the feature map; 3 suits images of 32 px (§IV-B)"
    )
    image_size: int = setting(84, "side of an input image, in pixels (§IV-A)")
    pretraining: Literal["dense", "gap", "none"] = setting(
        "dense",
        "what pretraining classifies: every cell of the feature map (dense, Eq. 7), or their global average (gap, "
        "Eq. 6); none skips pretraining",
    )
    crop_area: float = setting(
        1.0,
        "smallest fraction of the image that a random resized crop covers in pretraining; 1 means no cropping (§IV-C)",
    )
    held_out: float = setting(
        0.1, "fraction of each training class that pretraining holds back, to log its accuracy on (§IV-C)"
    )
    smoothing: float = setting(
        0.1, "label smoothing when classifying among all training classes, in both phases (ε in §III-C)"
    )
    weight_decay: float = setting(5e-4, "weight decay, in both phases (§IV-C)")
    epochs: float = setting(100, "number of epochs of pretraining (§IV-C)")
    batch_size: int = setting(256, "images per step in pretraining, over all processes (§IV-C)")
    lr: float = setting(0.1, "learning rate of pretraining (§IV-C)")
    lr_drops: tuple[float, ...] = setting(
        (0.8,),
        "epochs at which pretraining's learning rate falls tenfold; a value below 1 is a fraction of all epochs "
        "(§IV-C)",
    )

    # These are our own additions (section 6), and are off by default.
    window: float = setting(1.0, "pretrain on random crops whose side is this fraction of --image-size (our addition)")
    optimizer: Literal["sgd", "muon"] = setting(
        "sgd", "the optimiser of both phases; muon learns faster (our addition)"
    )
    schedule: Literal["drops", "linear"] = setting(
        "drops",
        "how the learning rates fall in both phases: tenfold at --lr-drops and --finetune-lr-drops, or linearly to "
        "0 (our addition)",
    )


@dataclass(frozen=True)
class Settings(FirstSettings):
    """Fine-tuning on few-shot tasks"""

    pooling: Literal["attentive", "gap"] = setting(
        "attentive",
        "how the feature map becomes one vector: attentive pooling (Eq. 8), or global average pooling (gap)",
    )
    meta_weight: float = setting(1.0, "weight of the few-shot classification loss (Eq. 9; η in Table VI)")
    entropy_weight: float = setting(0.1, "weight of the loss that keeps the attention spread out (Eq. 10; β in §IV-C)")
    dense_weight: float = setting(
        0.5,
        "weight of fine-tuning's auxiliary loss, which classifies among all training classes (Eq. 11; γ in §IV-C)",
    )
    epsilon: Literal["fixed", "printed"] = setting(
        "fixed",
        "label smoothing of fine-tuning's auxiliary loss. fixed: the constant --smoothing. printed: 1 minus each "
        "cell's attention, as in Eq. 11. That grows to about 0.9, which makes the targets almost uniform, so even "
        "the paper preset uses the constant",
    )
    base_images: Literal["queries", "support", "both"] = setting(
        "queries",
        "which of a task's images fine-tuning's auxiliary loss classifies (Eq. 11; the authors' code uses the support)",
    )
    regressor_kernel: int = setting(
        3, "kernel size of the first convolution in the network that predicts the attention (authors' code)"
    )
    attention_bias: float = setting(
        2.2, "initial bias of the attention's logit; with 2.2, the attention starts at 0.9 (our choice)"
    )
    finetune_queries: tuple[int, int] = setting(
        (15, 10),
        "query images per class in a fine-tuning task; the first number is for 1-shot tasks, and the second for all"
        " others (§IV-C)",
    )
    finetune_epochs: float = setting(20, "number of epochs of fine-tuning, of 1,000 tasks each (§IV-C)")
    finetune_batch_size: int = setting(4, "tasks per step in fine-tuning, over all processes (§IV-C)")
    finetune_lr: float = setting(0.001, "learning rate of the backbone in fine-tuning (§IV-C)")
    regressor_lr: float = setting(0.01, "learning rate of the network that predicts the attention (§IV-C)")
    finetune_lr_drops: tuple[float, ...] = setting(
        (0.8,),
        "epochs at which fine-tuning's learning rates fall tenfold; a value below 1 is a fraction of all epochs "
        "(§IV-C)",
    )

    # These are our own additions (section 6), and are off by default.
    base_loss: Literal["dense", "pooled"] = setting(
        "dense",
        "input of fine-tuning's auxiliary loss. dense: every cell of the feature map, with a frozen classifier (Eq."
        " 11). pooled: the pooled vector, with a classifier that goes on training (our addition)",
    )
    finetune_way: int = setting(0, "number of classes in a fine-tuning task; 0 means --way (§IV-C)")
    finetune_shot: int = setting(
        0, "fine-tune a single model, on tasks with this many shots; 0 means one model for each --shot (§IV-C)"
    )
    finetune_crop_area: float = setting(
        1.0,
        "smallest fraction of the image that a random resized crop covers in fine-tuning; 1 means no cropping (our "
        "addition)",
    )
    coarse_map: int = setting(
        0,
        "shrink the feature map to N × N cells, and append it to the pooled vector; 0 turns this off (our addition)",
    )
    mirror_pooling: bool = setting(
        False,
        "in evaluation, average a fine-tuned model's features of an image and of its mirror image (our addition)",
    )

    def __post_init__(self) -> None:
        """Refuse what cannot be trained, before any work is done."""
        for name in "epochs batch_size lr finetune_epochs finetune_batch_size finetune_lr".split():
            _require(getattr(self, name) > 0, f"--{name.replace('_', '-')} must be above 0")
        for name in "crop_area window finetune_crop_area".split():
            _require(0 < getattr(self, name) <= 1, f"--{name.replace('_', '-')} must be above 0, and at most 1")
        smallest = round(self.image_size * self.window)
        _require(
            self.backbone not in WIDTHS or (self.poolings <= 4 and smallest >= 2**self.poolings),
            f"{smallest} px cannot be halved {self.poolings} times in four blocks: "
            "raise --image-size or --window, or lower --poolings",
        )
        _require(max(self.held_out, self.smoothing) < 1, "--held-out and --smoothing must be below 1")
        _require(min(self.finetune_queries) >= 1, "--finetune-queries must be above 0")
        _require(self.meta_weight + self.dense_weight > 0, "one of --meta-weight and --dense-weight must be above 0")
        _require(self.regressor_kernel % 2 == 1, "--regressor-kernel must be odd")
        _require(0 <= self.coarse_map <= 8, "--coarse-map must be from 0 to 8")
        _require(self.finetune_way != 1, "--finetune-way must be 2 or more")


# ---- 5. What `train.py` asks of a method -----------------------------------------------------------
# None of these names is needed to use the classes above. `harness/methods.py` describes them
# all, and says how to add a method. Two more, `make_model` and `PRESETS`, are in section 6.

PHASES = ("pretrain", "finetune")  # what --phase calls the first and the second
TEST_TASKS = 1_000  # §IV-C
TEST_ALL_QUERIES = False  # the paper gives no number of queries, and 15 per class is usual
CLASS_WEIGHTS = ("classifier.",)  # the weights that have a row for each training class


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

    def preference(name: str) -> tuple[bool, int, str]:
        # The 1-shot model is for one example, and the others are for more. Among those, the nearest comes first.
        is_wrong_kind = (_shot_of(name) == 1) != (shot == 1)
        return is_wrong_kind, abs(_shot_of(name) - shot), name

    finetunings = sorted((name for name in names if re.fullmatch(r"finetune-\d+shot", name)), key=preference)
    return [*finetunings, "pretrain"] if "pretrain" in names else finetunings


def _shot_of(name: str) -> int:
    return int(name.removeprefix("finetune-").removesuffix("shot"))


def feed(name: str, settings: Settings) -> dict[str, Any]:
    """The batches that the phase `name` needs: images for pretraining, and tasks for fine-tuning."""
    s = settings
    window, area = (s.window, s.crop_area) if name == "pretrain" else (1, s.finetune_crop_area)
    # These are the arguments of `data.View`. With a crop area, the view is a random resized crop.
    # With only a window, it is cut from an image of the test size, and is not resized.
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


def make_phase(
    name: str, settings: Settings, classes: int, images: int, start: dict[str, Tensor] | None = None
) -> Phase:
    """The phase `name` for a training set of `images` images, from the weights `start` if given."""
    if name != "pretrain":
        return Finetune(settings, classes, _shot_of(name), start)
    phase = Pretrain(settings, classes, images)
    _start_from(phase.model, start)
    return phase


def starting_candidates(name: str, settings: Settings) -> tuple[str, ...]:
    """Which models of an earlier checkpoint the phase `name` may start from. DCAP's checkpoints hold only one."""
    return ("model",)


def architecture(name: str, settings: Settings) -> dict[str, Any]:
    """The settings that the weights of the phase `name` fix, and that `--init` therefore takes from them."""
    fixed = dict(backbone=settings.backbone, poolings=settings.poolings, pretraining=settings.pretraining)
    if name != "pretrain" and settings.pooling == "attentive":
        fixed["regressor_kernel"] = settings.regressor_kernel
    return fixed


def inherited(name: str, settings: Settings) -> dict[str, Any]:
    """Further settings that `--init` takes from a checkpoint of the phase `name`, unless a flag changes them."""
    if name == "pretrain":
        return dict(image_size=settings.image_size)
    return dict(image_size=settings.image_size, pooling=settings.pooling, coarse_map=settings.coarse_map)


def stage_count(name: str, settings: Settings) -> int:
    """How many features the model of the phase `name` gives an image. Only a cascade has more than one."""
    return 1


# ---- 6. Not in the paper: recipes for a CPU --------------------------------------------------------
# With these, `--preset tuned` is level with the paper's Conv4-64 at a tenth of its training cost.
# docs/papers.md gives the reasons.


def make_model(name: str, settings: Settings, classes: int, backbone: nn.Module | None = None) -> Learner:
    """The model of the phase `name`, with random weights: the paper's, unless the settings ask for more."""
    s = settings
    if name == "pretrain":  # these settings only apply from fine-tuning onwards
        s = replace(s, pooling="gap", coarse_map=0, mirror_pooling=False)
    is_plain = (s.optimizer, s.schedule, s.base_loss) == ("sgd", "drops", "dense")
    kind = Learner if is_plain and not s.coarse_map and not s.mirror_pooling else TunedLearner
    return kind(s, classes, s.pooling == "attentive", backbone)


class TunedLearner(Learner):
    """A `Learner` with our changes, each behind its own setting."""

    def forward(self, images: Tensor) -> Tensor:
        """Average the features of an image and its mirror image: which way an object faces says little of its class."""
        if self.settings.mirror_pooling:
            return (super().forward(images) + super().forward(images.flip(-1))) / 2
        return super().forward(images)

    def pool(self, maps: Tensor) -> Pooled:
        """The paper's pooling, with a simpler loss on the base classes and a longer embedding."""
        pooled = super().pool(maps)
        if self.settings.base_loss == "pooled":  # Eq. 6 in Eq. 11's place, so it too trains the attention
            pooled = pooled._replace(classified=pooled.embeddings[:, None])

        # Pooling forgets what lay where, so append a copy of the map at n × n cells. Together they
        # are about n times as long as one. Divided by n, the map counts as much as the pooled part.
        n = self.settings.coarse_map
        if n:
            cells = F.adaptive_avg_pool2d(maps, n).flatten(1)  # (B, d n²)
            pooled = pooled._replace(embeddings=torch.cat([pooled.embeddings, cells / n], dim=1))
        return pooled

    def freeze_classifier(self) -> None:
        """With the pooled loss the classifier sees other inputs than it was trained on, so it must train too."""
        self.classifier.requires_grad_(self.settings.base_loss == "pooled")

    def make_optimizer(self, network: list[nn.Parameter], regressor: list[nn.Parameter]) -> torch.optim.Optimizer:
        """So small a network underfits, and Muon fits it faster."""
        if self.settings.optimizer == "muon":
            groups: list[dict[str, Any]] = [{"params": network}, {"params": regressor, "orthogonal": False}]
            return _Muon(groups, self.settings.weight_decay, fix_norms=self.has_papers_backbone)
        return super().make_optimizer(network, regressor)

    def lr_factor(self, step: int, steps: int, drops: list[int]) -> float:
        """A high learning rate gains little in the long stretch before its drop, so let it fall linearly instead."""
        if self.settings.schedule == "linear":
            return 1 - step / steps
        return super().lr_factor(step, steps, drops)


class _Muon(torch.optim.Optimizer):
    """SGD with Nesterov momentum, but each convolution's step is made orthogonal (Jordan et al., 2024).

    A few directions dominate a kernel's gradient, and they limit SGD's learning rate. With all of a step's
    singular values near 1, the rare directions learn as fast.
    """

    def __init__(self, groups: list[dict[str, Any]], weight_decay: float, fix_norms: bool) -> None:
        super().__init__(groups, dict(lr=0.0, weight_decay=weight_decay, orthogonal=True))
        # Where batch norm follows a kernel, the kernel's norm has no effect on the output. Holding that norm
        # fixed then replaces weight decay, and the learning rate says how far the kernel turns in a step.
        self.fix_norms = fix_norms

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                is_kernel = group["orthogonal"] and weight.ndim == 4
                gradient = weight.grad
                if is_kernel and self.fix_norms:
                    weight *= math.sqrt(len(weight)) / weight.norm()
                else:
                    gradient = gradient + group["weight_decay"] * weight
                velocity = self.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
                velocity.mul_(0.9).add_(gradient)
                direction = gradient + 0.9 * velocity
                if is_kernel:  # the 0.4 lets one learning rate suit both the kernels and the other weights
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


# For minutes on a laptop. Chosen on CIFAR-FS's validation classes.
SMALL = dict(
    backbone="conv4-64",
    poolings=3,
    image_size=32,
    epochs=12,
    batch_size=128,
    finetune_epochs=1,
    finetune_lr=0.01,
    regressor_kernel=1,
    val_images=200,
)

# Chosen for a Conv4-64, on miniImageNet's validation classes.
TUNED = dict(
    # A smaller image with one pooling fewer, and a faster optimiser.
    backbone="conv4-64",
    image_size=64,
    poolings=3,
    optimizer="muon",
    schedule="linear",
    val_images=200,
    # Plain pretraining, on all the images.
    pretraining="gap",
    window=7 / 8,
    held_out=0.0,
    epochs=30,
    batch_size=128,
    lr=0.05,
    # One model for all shots, from tasks of many classes.
    finetune_way=32,
    finetune_shot=1,
    finetune_queries=(2, 2),
    finetune_batch_size=1,
    finetune_epochs=3,
    finetune_lr=0.02,
    base_loss="pooled",
    base_images="both",
    dense_weight=1.0,
    regressor_lr=0.1,
    attention_bias=0.0,
    # A longer embedding, of two views.
    coarse_map=4,
    mirror_pooling=True,
)

PRESETS = {"paper": {}, "small": SMALL, "tuned": TUNED}  # each lists what differs from the defaults
DEMO = dict(epochs=5, batch_size=64, finetune_epochs=0.08)  # what differs from `small` on the demo set
ONE_VIEW = dict(mirror_pooling=False)  # with these, a model embeds only the image itself
