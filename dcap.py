"""DCAP: Dense Classification and Attentive Pooling (He, Hong et al., arxiv.org/abs/2103.16009).

A convolutional network turns an image into a grid of local descriptors, and most few-shot methods
simply average them (global average pooling, GAP). DCAP changes that twice. First the network learns
to name an image's class from every descriptor alone, so that each means something (dense
classification). Then it is fine-tuned on few-shot tasks, while a small regressor learns which
descriptors to trust, so that the average leans towards the object and away from the background
(attentive pooling). The dense loss continues during fine-tuning.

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
    >>> images = torch.randn(1, 5, 3, 1, 3, 84, 84)  # (tasks, way, shot + queries, views, RGB, H, W)
    >>> labels = torch.tensor([7, 0, 63, 21, 4]).view(1, 5, 1).expand(1, 5, 3)
    >>> loss, terms = phase([images], labels, step=0)
    >>> loss.backward()
    >>> phase.update(optimizer, step=0)
    >>> phase.model.eval()(torch.randn(2, 3, 84, 84)).shape
    torch.Size([2, 64])

We depart from the paper in three places:

- The paper sums the dense loss (Eq. 7 and 11) over an image's descriptors. We average it, which
  gives losses of the size that the authors' log has.
- ResNet12 ends in a batch norm and a leaky ReLU, which the paper does not mention. This follows the authors' code.
- In fine-tuning, the paper's label smoothing is 1 minus the attention (Eq. 11). That grows to 0.9, so we keep
  it at 0.1. This is our own choice: the authors' code has no script that fine-tunes with attention.

Sections: 1. the equations (§III); 2. the model (§IV-B); 3. the two phases (§IV-C); 4. the paper's settings.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Refusal(ValueError):
    """Input that cannot be used. Its message is one line, and is meant for the user."""


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise Refusal(message)


def _check_shapes(*expected: tuple[Tensor, str]) -> None:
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


# ---- 1. The equations ------------------------------------------------------------------------------
# Eq. 1 and 2 state the problem. A task has `way` classes with `shot` labelled images each, the support.
# It asks for the class of other images, the queries. Eq. 3 is the usual classifier, which Eq. 5 replaces.


def centroid_logits(queries: Tensor, support: Tensor) -> Tensor:
    """Eq. 4 and 5: a query belongs to the class whose mean embedding points its way.

    queries (tasks, Q, d) and support (tasks, way, shot, d) give logits (tasks, Q, way).
    """
    _check_shapes((queries, "tasks, Q, d"), (support, "tasks, way, shot, d"))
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
    _check_shapes((logits, "B, r, C"), (labels, "B"))
    if isinstance(smoothing, Tensor) and smoothing.ndim:
        _check_shapes((logits, "B, r, C"), (smoothing, "B, r"))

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
        self.channels, self.kernel = channels, kernel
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
        _check_shapes((descriptors, f"B, r, {self.channels}"))
        scores = self.regress(descriptors, rows)  # (B, r)
        attention = scores.sigmoid()

        # Eq. 8. The weights are α = A / ΣA, which is the softmax of log A. In logarithms that is
        # safe even if all of A underflows.
        log_alpha = F.logsigmoid(scores).log_softmax(dim=1)
        embedding = (log_alpha.exp()[..., None] * descriptors).sum(dim=1)
        return embedding, attention, log_alpha

    def regress(self, descriptors: Tensor, rows: int | None) -> Tensor:
        """Figure 3: the attention before its sigmoid, (B, r), from each descriptor and the image's mean."""
        whole = descriptors.mean(dim=1, keepdim=True).expand_as(descriptors)  # the paper's f^GAP
        both = torch.cat([whole, descriptors], dim=-1)  # (B, r, 2d)
        if self.kernel == 1:
            hidden = F.relu(self.hidden(both))
        else:  # the authors' regressor, which has a leaky ReLU
            if rows is None:
                rows = math.isqrt(both.shape[1])
                _require(rows**2 == both.shape[1], f"descriptors {tuple(descriptors.shape)} fill no square: give rows")
            grid = both.mT.unflatten(2, (rows, -1))  # back on the map, (B, 2d, h, w)
            grid = F.leaky_relu(self.hidden(grid), 0.1)
            hidden = grid.flatten(2).mT  # (B, r, 8)
        return self.score(hidden)[..., 0]


def meta_loss(embeddings: Tensor, shot: int) -> Tensor:
    """Eq. 9: the test itself as a loss. Classify a task's queries by Eq. 5, and take the cross-entropy.

    embeddings are (tasks, way, shot + queries, d): a row for each class, with its support first.
    """
    _check_shapes((embeddings, "tasks, way, shot + queries, d"))
    _require(0 < shot < embeddings.shape[2], f"embeddings {tuple(embeddings.shape)} leave no query after {shot} shots")
    way = embeddings.shape[1]
    support = embeddings[:, :, :shot]
    queries = embeddings[:, :, shot:].flatten(1, 2)
    log_p = centroid_logits(queries, support).log_softmax(dim=-1)
    log_p = log_p.unflatten(1, (way, -1))  # (tasks, true class, queries, predicted class)
    # No labels are needed: a query's class is its row, so the right answers lie on a diagonal.
    return -log_p.diagonal(dim1=1, dim2=3).mean()


def entropy_loss(log_alpha: Tensor) -> Tensor:
    """Eq. 10: Σ α log α. It is least when attention is even, so it keeps one descriptor from taking all."""
    _check_shapes((log_alpha, "B, r"))
    return (log_alpha.exp() * log_alpha).sum(dim=-1).mean()


# ---- 2. The model ----------------------------------------------------------------------------------

WIDTHS = {  # channels of the four blocks: Table I, and §IV-B
    "conv4-32": (32, 32, 32, 32),
    "conv4-64": (64, 64, 64, 64),
    "conv4-128": (64, 64, 128, 128),
    "conv4-256": (64, 96, 128, 256),
    "resnet12": (64, 128, 256, 512),
}


def make_backbone(name: str, poolings: int = 4, resnet: str = "released") -> nn.Module:
    """f_θ: images (B, 3, H, W) to maps (B, d, h, w). Conv4-64 maps 84 px to 64 × 5 × 5.

    `resnet` chooses ResNet12's form: "released" is the authors' code's, and "printed" the paper's.
    To use your own backbone, return it here for a `name` of your choice. `--backbone NAME` then works everywhere.
    """
    if name not in WIDTHS:
        raise Refusal(f"there is no backbone {name}: choose from {', '.join(WIDTHS)}, or add it to dcap.make_backbone")
    widths = (3, *WIDTHS[name])
    is_residual = name == "resnet12"
    blocks = []
    for i in range(4):
        inputs, outputs = widths[i], widths[i + 1]
        body = Residual(inputs, outputs) if is_residual else conv_norm(inputs, outputs)
        halve = nn.MaxPool2d(2) if i < poolings else nn.Identity()
        activation = nn.LeakyReLU(0.1) if is_residual else nn.ReLU()
        # The paper pools after the activation. An increasing function and a maximum commute, so this
        # is the same, and the activation sees a quarter of the values.
        blocks.append(nn.Sequential(body, halve, activation))
    backbone = nn.Sequential(*blocks)

    # The authors' ResNet12 ends in one more batch norm. Without it the descriptors are large and share one
    # mean, and the first epoch learns far less. Their initial weights help a little too.
    if is_residual and resnet == "released":
        backbone.append(nn.Sequential(nn.BatchNorm2d(widths[-1]), nn.LeakyReLU(0.1)))
        for layer in backbone.modules():
            if isinstance(layer, nn.Conv2d):  # a variance of 2 / (kernel area × output channels)
                nn.init.kaiming_normal_(layer.weight, mode="fan_out")
    return backbone


def conv_norm(inputs: int, outputs: int, kernel: int = 3) -> nn.Sequential:
    """A convolution that keeps the map's size, and batch norm, which makes a bias unnecessary."""
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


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
    classified: Tensor  # what Eq. 11 classifies: each descriptor (B, r, d) or, with GAP, their mean (B, 1, d)
    attention: Tensor | None = None  # A, (B, r)
    log_alpha: Tensor | None = None  # log α, (B, r)


class Learner(nn.Module):
    """The backbone, the "global" classifier (W, b) over base classes, and perhaps attentive pooling.

    `backbone` may be any module from images (B, 3, H, W) to maps (B, d, h, w). By default, the settings name it.
    """

    def __init__(self, settings: Settings, classes: int, attentive: bool, backbone: nn.Module | None = None) -> None:
        super().__init__()
        s = self.settings = settings
        self.image_size, self.test_crop = s.image_size, 1.0  # evaluation sees the whole middle square
        self.backbone = make_backbone(s.backbone, s.poolings, s.resnet) if backbone is None else backbone
        self.has_papers_backbone = backbone is None and s.backbone in WIDTHS
        if self.has_papers_backbone:
            self.layout = torch.channels_last  # the memory layout in which convolutions are fastest
            channels = WIDTHS[s.backbone][-1]
        else:
            self.layout = torch.contiguous_format  # the one that any module can take
            channels = _count_channels(self.backbone, s.image_size)

        self.classifier = nn.Linear(channels, classes)
        if self.has_papers_backbone and (s.backbone, s.resnet) == ("resnet12", "released"):
            start_undecided(self.classifier)
        self.pooling = AttentivePooling(channels, s.attention_bias, s.regressor_kernel) if attentive else None

    def forward(self, images: Tensor) -> Tensor:
        """Normalised images (B, 3, H, W) to embeddings (B, d)."""
        return self.pool(self.maps(images)).embeddings

    def maps(self, images: Tensor) -> Tensor:
        """Normalised images (B, 3, H, W) to feature maps (B, d, h, w), in float32 at least."""
        _check_shapes((images, "B, 3, H, W"))
        maps = self.backbone(images.contiguous(memory_format=self.layout))
        return maps.to(self.classifier.weight.dtype)

    def descriptors(self, images: Tensor) -> Tensor:
        """Normalised images (B, 3, H, W) to local descriptors (B, r, d)."""
        return self.maps(images).flatten(2).mT

    def pool(self, maps: Tensor) -> Pooled:
        """Eq. 8, or the plain mean. Training and evaluation both come through here: change the pooling here."""
        descriptors = maps.flatten(2).mT  # (B, r, d)
        if self.pooling is None:  # global average pooling, or GAP, whose mean is classified as in Eq. 6
            embeddings = descriptors.mean(dim=1)
            return Pooled(embeddings, embeddings[:, None])
        embeddings, attention, log_alpha = self.pooling(descriptors, maps.shape[2])
        return Pooled(embeddings, descriptors, attention, log_alpha)

    def start_from(self, weights: dict[str, Tensor]) -> None:
        """Load `weights`. What they lack stays random, and a regressor that has no place here is left out."""
        own = self.state_dict()
        for name, weight in weights.items():
            if name in own or not name.startswith("pooling."):
                own[name] = weight
        self.load_state_dict(own)


def start_undecided(classifier: nn.Linear) -> None:
    """The authors' initial weights for a classifier. They are so small that all classes start about equally likely."""
    nn.init.normal_(classifier.weight, std=0.01)
    nn.init.zeros_(classifier.bias)


@torch.no_grad()
def _count_channels(backbone: nn.Module, size: int) -> int:
    """Pass a blank image through a copy of `backbone`, so that its batch norm learns nothing from it."""
    any_weight = next(backbone.parameters(), torch.empty(0))
    blank_image = any_weight.new_zeros(1, 3, size, size)  # on the backbone's device
    maps = copy.deepcopy(backbone).eval()(blank_image)
    if not isinstance(maps, Tensor) or maps.ndim != 4:
        given = tuple(maps.shape) if isinstance(maps, Tensor) else f"a {type(maps).__name__}"
        raise Refusal(f"a backbone must map images (B, 3, H, W) to one feature map (B, d, h, w), and not to {given}")
    _, channels, height, width = maps.shape
    if channels == height != width:  # a square image gives a square map, so this one is (B, h, w, d)
        raise Refusal(f"the backbone's map {tuple(maps.shape)} has its channels last: end it with permute(0, 3, 1, 2)")
    return channels


# ---- 3. The two phases -----------------------------------------------------------------------------
# A training step is `loss, terms = phase(...)`, then `loss.backward()`, then `phase.update(...)`.


class Phase(nn.Module):
    """What the two phases share (§IV-C): a model, SGD, and learning rates that drop tenfold late in training."""

    def __init__(
        self, settings: Settings, model: Learner, lr: float, epochs: float, epoch_steps: int, drops: tuple[float, ...]
    ) -> None:
        super().__init__()
        self.settings = settings
        self.model = model
        self.lr = lr
        self.epoch_steps = epoch_steps
        self.steps = math.ceil(epochs * epoch_steps)
        # The paper gives some drops as fractions of the phase, such as 0.8, and others as epochs, such as 50.
        at_fractions = [round(fraction * self.steps) for fraction in drops if fraction < 1]
        at_epochs = [round(epoch * epoch_steps) for epoch in drops if epoch >= 1]
        self.drop_steps = at_fractions + at_epochs

    def parameter_groups(self) -> list[dict[str, Any]]:
        """The weights that are trained, in two groups: the attention regressor has a learning rate of its own."""
        network, regressor = [], []
        for name, parameter in self.named_parameters():
            if name.startswith("model.pooling"):
                regressor.append(parameter)
            elif parameter.requires_grad:
                network.append(parameter)
        return [{"params": network}, {"params": regressor}]

    def make_optimizer(self) -> torch.optim.Optimizer:
        """SGD with Nesterov momentum."""
        groups, decay = self.parameter_groups(), self.settings.weight_decay
        optimizer = torch.optim.SGD(groups, momentum=0.9, nesterov=True, weight_decay=decay, fused=True)
        for group in groups:  # fused SGD would leave the momentum unset if a float16 overflow skipped step 0
            for parameter in group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer

    def lr_factor(self, step: int) -> float:
        """The factor on the learning rates at `step`."""
        drops_so_far = sum(step >= drop for drop in self.drop_steps)
        return 0.1**drops_so_far

    def update(
        self, optimizer: torch.optim.Optimizer, step: int, take_step: Callable[[], object] | None = None
    ) -> None:
        """After `backward`: set the learning rates, then step. A loss scaler passes its own step as `take_step`."""
        network, regressor = optimizer.param_groups
        network["lr"] = self.lr * self.lr_factor(step)
        regressor["lr"] = self.settings.regressor_lr * self.lr_factor(step)
        (take_step or optimizer.step)()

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
        images = only_view(views, labels, "B")
        descriptors = self.model.descriptors(images)  # (B, r, d)
        if self.settings.pretraining == "gap":
            descriptors = descriptors.mean(dim=1, keepdim=True)  # (B, 1, d)
        with torch.autocast(labels.device.type, enabled=False):  # only the backbone runs in half precision
            loss = dense_loss(self.base_logits(descriptors), labels, self.settings.smoothing)
        return loss, {"dense": loss.detach()}

    def base_logits(self, descriptors: Tensor) -> Tensor:
        """Each descriptor's logits over the base classes: (B, r, d) to (B, r, C)."""
        return self.model.classifier(descriptors)

    def classify(self, images: Tensor) -> Tensor:
        """The base class that the model predicts, (B, 1 + r): first for the mean descriptor, then for each."""
        logits = self.model.classifier(self.model.descriptors(images))  # (B, r, C)
        of_the_mean = logits.mean(dim=1, keepdim=True)
        return torch.cat([of_the_mean, logits], dim=1).argmax(dim=-1)

    def measure(self, predictions: Tensor, labels: Any) -> dict[str, float]:
        """`classify`'s accuracy on held-out images, in percent. For Conv4's descriptors, the paper reports 33.08."""
        right = 100.0 * (predictions == torch.as_tensor(labels)[:, None])
        return {
            "held_out": right[:, 0].mean().item(),
            "held_out_descriptors": right[:, 1:].mean().item(),
        }


class Finetune(Phase):
    """§III-D: learn from few-shot tasks of base classes, starting from a pretrained `Learner`'s weights, `start`."""

    model_class = Learner  # a subclass of this phase may train another

    def __init__(
        self,
        settings: Settings,
        classes: int,
        shot: int,
        start: dict[str, Tensor] | None = None,
        backbone: nn.Module | None = None,
    ) -> None:
        s = settings
        model = self.model_class(s, classes, attentive=s.pooling == "attentive", backbone=backbone)
        model.start_from(start or {})
        # (W, b) stay as pretraining left them, so that Eq. 11 makes the descriptors keep their meaning.
        # Without pretraining, as in the paper's "Zero" variants, they have to be trained.
        if start and "classifier.weight" in start and s.pretraining != "none":
            model.classifier.requires_grad_(False)

        epoch_steps = max(1000 // s.finetune_batch_size, 1)  # an "epoch" is 1,000 tasks
        super().__init__(s, model, s.finetune_lr, s.finetune_epochs, epoch_steps, s.finetune_lr_drops)
        self.shot = shot

    def forward(self, views: list[Tensor], labels: Tensor, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        """Eq. 12 and its terms, for a batch of tasks. `Phase.update` then takes the step.

        `views` holds one tensor of images, (tasks, way, shot + queries, 1, 3, H, W): each class's
        support images come first, and each image has 1 view. `labels` (tasks, way, shot + queries)
        are the images' base classes.
        """
        s, model = self.settings, self.model
        images = only_view(views, labels, "tasks, way, shot + queries")  # all in one batch, (B, 3, H, W)
        maps = model.maps(images)  # (B, d, h, w)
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

            # Eq. 10. Keep the attention from narrowing too far. Plain average pooling has none.
            if attention is not None and log_alpha is not None:
                losses["entropy"] = s.entropy_weight, entropy_loss(log_alpha.index_select(0, query_rows))
                diagnostics["attention_mean"] = attention.mean()
                diagnostics["attention_spread"] = attention.std(dim=1, correction=0).mean()  # at 0, this is GAP

            # Eq. 11. A task has only a few classes, so go on classifying its images among all base classes.
            # The classifier sees each of the r descriptors or, with GAP, only their mean.
            base_rows = {"queries": query_rows, "support": support_rows, "both": rows.flatten()}[s.base_images]
            logits = model.classifier(classifier_inputs.index_select(0, base_rows))  # (images, r, C)
            base_labels = labels.flatten()[base_rows]

            # The paper smooths a descriptor's label by ε = 1 - A, to spare those that get little
            # attention. But Eq. 8 uses only the ratios of A, so nothing keeps A high. A sinks to 0.1, and ε
            # then leaves almost no label. So we keep pretraining's ε, unless asked for ε as the paper prints it.
            smoothing: Tensor | float = s.smoothing
            if s.epsilon == "printed" and attention is not None:
                smoothing = 1 - attention.detach()[base_rows]
            losses["dense"] = s.dense_weight, dense_loss(logits, base_labels, smoothing)

        loss = torch.stack([weight * term for weight, term in losses.values()]).sum()  # Eq. 12
        terms = {name: term for name, (_, term) in losses.items()} | diagnostics
        return loss, {name: term.detach() for name, term in terms.items()}


def only_view(views: list[Tensor], labels: Tensor, axes: str) -> Tensor:
    """A phase's input as one batch of images, (B, 3, H, W). `axes` names the axes that `labels` must have.

    The input is a list with a tensor for each size of crop, as HCTransformers needs. DCAP has one size.
    """
    if isinstance(views, Tensor):
        raise Refusal(f"expected a list with one tensor ({axes}, 1, 3, H, W), but got a tensor {tuple(views.shape)}")
    _require(len(views) == 1, f"expected a list with one tensor, but got {len(views)}")
    _check_shapes((views[0], f"{axes}, 1, 3, H, W"), (labels, axes))
    return views[0].flatten(0, -4)


# ---- 4. The paper's settings-----------------------------------------------------------------------
# Each setting is a flag of `train.py dcap`. Its default is the paper's on miniImageNet, unless its help
# names another source. `FirstSettings` are those that shape pretraining; `Settings` adds the rest.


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
    resnet: Literal["released", "printed"] = setting(
        "released",
        "which ResNet12. released: with a last batch norm and leaky ReLU, and the initial weights of the authors' "
        "code. printed: only what §IV-B describes, which learns more slowly",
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

    def __post_init__(self) -> None:
        """Refuse what cannot be trained, before any work is done."""
        for name in "epochs batch_size lr finetune_epochs finetune_batch_size finetune_lr".split():
            _require(getattr(self, name) > 0, f"--{name.replace('_', '-')} must be above 0")
        _require(0 < self.crop_area <= 1, "--crop-area must be above 0, and at most 1")
        _require(
            self.backbone not in WIDTHS or (self.poolings <= 4 and self.image_size >= 2**self.poolings),
            f"{self.image_size} px cannot be halved {self.poolings} times in four blocks: "
            "raise --image-size, or lower --poolings",
        )
        _require(max(self.held_out, self.smoothing) < 1, "--held-out and --smoothing must be below 1")
        _require(min(self.finetune_queries) >= 1, "--finetune-queries must be above 0")
        _require(self.meta_weight + self.dense_weight > 0, "one of --meta-weight and --dense-weight must be above 0")
        _require(self.regressor_kernel % 2 == 1, "--regressor-kernel must be odd")
