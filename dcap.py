"""DCAP: "Revisiting Deep Local Descriptor for Improved Few-Shot Classification" (He, Hong et al.).

A convolutional network first learns to classify every cell of its feature map (Dense
Classification). It is then fine-tuned on few-shot tasks, with a learned weighted mean of the cells
(Attentive Pooling) as an image's embedding. This file needs only torch.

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

Sections: 1. settings; 2. backbones (§IV-B); 3. the equations (§III); 4. the learner; 5. the two
training phases (§IV-C).

Shapes: B images, d channels, r = h × w local descriptors, C base classes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# ---- 1. Settings -----------------------------------------------------------------------------------
# The defaults are the paper's, on miniImageNet. Each comment is also its flag's help.

Backbone = Literal["conv4-32", "conv4-64", "conv4-128", "conv4-256", "resnet12"]


@dataclass(frozen=True)
class FirstSettings:
    """The backbone, and pretraining"""

    backbone: Backbone = "resnet12"  # the embedding network (Tables I and II)
    poolings: int = 4  # how many of its four blocks halve the map; 3 suits 32 px (§IV-B)
    image_size: int = 84  # side of an input in pixels (§IV-A)
    pretraining: Literal["dense", "gap", "none"] = "dense"  # Eq. 7, Eq. 6, or none (Table IV's rows)
    crop_area: float = 1.0  # least share of the image in a random crop; 1: no crop (§IV-C)
    held_out: float = 0.1  # share of each class kept back to measure pretraining (§IV-C)
    smoothing: float = 0.1  # ε, the label smoothing (§III-C)
    weight_decay: float = 5e-4  # R of Eq. 6, 7 and 12, in both phases (§IV-C)
    epochs: float = 100  # length of pretraining (§IV-C)
    batch_size: int = 256  # images a step, over all processes (§IV-C)
    lr: float = 0.1  # SGD's learning rate (§IV-C)
    lr_drops: tuple[float, ...] = (0.8,)  # when it falls tenfold: epochs, or below 1 shares of them (§IV-C)


@dataclass(frozen=True)
class Settings(FirstSettings):
    """Meta-finetuning"""

    pooling: Literal["attentive", "gap"] = "attentive"  # Eq. 8, or the plain mean (Table IV's columns)
    meta_weight: float = 1.0  # η, weight of the few-shot loss, Eq. 9 (Table VI)
    entropy_weight: float = 0.1  # β, weight of the attention's entropy, Eq. 10 (§IV-C)
    dense_weight: float = 0.5  # γ, weight of the dense loss, Eq. 11 (§IV-C)
    smoothing_gradient: bool = False  # let Eq. 11 train the regressor through ε = 1 - A (the paper is silent)
    attention_bias: float = 2.2  # the regressor's last bias at first; 2.2 makes ε 0.1 (the paper is silent)
    finetune_queries: tuple[int, int] = (15, 10)  # queries a class in 1-shot tasks, and in others (§IV-C)
    finetune_epochs: float = 20  # length of fine-tuning, in thousands of tasks (§IV-C)
    finetune_batch_size: int = 4  # tasks a step, over all processes (§IV-C)
    finetune_lr: float = 0.001  # the backbone's learning rate (§IV-C)
    regressor_lr: float = 0.01  # the attention regressor's (§IV-C)
    finetune_lr_drops: tuple[float, ...] = (0.8,)  # when both fall tenfold, as --lr-drops (§IV-C)

    def __post_init__(self) -> None:
        """Refuse what cannot be trained, before any work is done."""
        for name in "crop_area epochs batch_size lr finetune_epochs finetune_batch_size finetune_lr".split():
            if not getattr(self, name) > 0:
                raise ValueError(f"--{name.replace('_', '-')} must be above 0")
        if self.poolings > 4 or self.image_size < 2**self.poolings:
            raise ValueError(f"{self.image_size} px cannot be halved {self.poolings} times in four blocks: "
                             "raise --image-size or lower --poolings")
        if self.crop_area > 1 or max(self.held_out, self.smoothing) >= 1:
            raise ValueError("--crop-area is at most 1, and --held-out and --smoothing are below 1")
        if min(self.finetune_queries) < 1 or self.meta_weight + self.dense_weight <= 0:
            raise ValueError("--finetune-queries, and one of --meta-weight and --dense-weight, must be above 0")


# What `--preset small` changes, chosen on CIFAR-FS's validation classes.
SMALL: dict[str, Any] = dict(
    backbone="conv4-64", poolings=3, image_size=32, epochs=12, batch_size=128, finetune_epochs=1, finetune_lr=0.01,
)
DEMO: dict[str, Any] = dict(epochs=5, batch_size=64, finetune_epochs=0.08)  # and again on the demo set
PHASES = ("pretrain", "finetune")
TEST_TASKS, TEST_ALL_QUERIES = 1_000, False  # §IV-C. It gives no number of queries; 15 is the custom.


def architecture(settings: Settings) -> dict[str, Any]:
    """The settings that pretrained weights fix, and that `--init` therefore takes from them."""
    return {name: getattr(settings, name) for name in ("backbone", "poolings", "pretraining")}


# ---- 2. Backbones ----------------------------------------------------------------------------------
# Both pool before the activation, where the paper pools after. A rising function and a maximum
# commute, so the result is the same, and the activation sees a quarter of the values.

WIDTHS = {  # Table I, and §IV-B
    "conv4-32": (32, 32, 32, 32),
    "conv4-64": (64, 64, 64, 64),
    "conv4-128": (64, 64, 128, 128),
    "conv4-256": (64, 96, 128, 256),
    "resnet12": (64, 128, 256, 512),
}


def conv_norm(inputs: int, outputs: int, kernel: int = 3) -> nn.Sequential:
    """A convolution that keeps the map's size, and batch norm, which makes a bias needless."""
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    """A block of ResNet12, up to its last activation: three 3×3 convolutions and a shortcut."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            conv_norm(inputs, outputs), nn.LeakyReLU(0.1, inplace=True),
            conv_norm(outputs, outputs), nn.LeakyReLU(0.1, inplace=True),
            conv_norm(outputs, outputs),
        )
        self.shortcut = conv_norm(inputs, outputs, kernel=1)

    def forward(self, x: Tensor) -> Tensor:
        """(B, inputs, h, w) to (B, outputs, h, w)."""
        return self.body(x).add_(self.shortcut(x))


def make_backbone(name: str, poolings: int = 4) -> nn.Sequential:
    """f_θ: images (B, 3, H, W) to maps (B, d, h, w). Conv4-64 maps 84 px to 64 × 5 × 5."""
    widths, residual = (3, *WIDTHS[name]), name == "resnet12"
    return nn.Sequential(*(
        nn.Sequential(
            (Residual if residual else conv_norm)(widths[i], widths[i + 1]),
            nn.MaxPool2d(2) if i < poolings else nn.Identity(),
            nn.LeakyReLU(0.1) if residual else nn.ReLU(),
        )
        for i in range(4)
    ))


# ---- 3. The equations ------------------------------------------------------------------------------
# Eq. 1 and 2 state the problem; Eq. 3 is the classifier that Eq. 5 replaces.


def centroid_logits(queries: Tensor, support: Tensor) -> Tensor:
    """Eq. 5: project each query onto the direction of each class centroid.

    queries (tasks, Q, d) and support (tasks, way, shot, d) give (tasks, Q, way).
    """
    centroids = support.mean(dim=2)  # Eq. 4
    # Only the centroids have unit length. The query's own length is the softmax's temperature,
    # in the place of Eq. 3's τ.
    return queries @ F.normalize(centroids, dim=-1).mT


def dense_loss(logits: Tensor, labels: Tensor, smoothing: Tensor | float) -> Tensor:
    """Eq. 7 and 11: every descriptor must predict its image's base class. With r = 1, Eq. 6.

    logits (B, r, C), labels (B,), and ε as a number or for each descriptor, (B, r).
    """
    log_p = logits.log_softmax(dim=-1)
    right = log_p.gather(2, labels[:, None, None].expand(-1, logits.shape[1], 1))[..., 0]
    # The soft label is 1 - ε on the right class, plus ε spread over all. The paper sums over
    # descriptors; at its learning rates that does harm, so this is the mean.
    return -((1 - smoothing) * right + smoothing * log_p.mean(dim=-1)).mean()


class AttentivePooling(nn.Module):
    """Eq. 8 and Figure 3: a mean of the descriptors, with weights that a small regressor gives."""

    def __init__(self, channels: int, bias: float = Settings.attention_bias) -> None:
        super().__init__()
        # §IV-B's two 1×1 convolutions, which are linear layers on each descriptor.
        self.hidden, self.score = nn.Linear(2 * channels, 8), nn.Linear(8, 1)
        nn.init.constant_(self.score.bias, bias)

    def forward(self, descriptors: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """descriptors (B, r, d) give the embedding (B, d), the attention A (B, r) and log α (B, r)."""
        whole = descriptors.mean(dim=1, keepdim=True).expand_as(descriptors)  # f^GAP
        scores = self.score(F.relu(self.hidden(torch.cat([whole, descriptors], dim=-1))))[..., 0]
        log_alpha = F.logsigmoid(scores).log_softmax(dim=1)  # α = A / ΣA, safe if all of A underflows
        return (log_alpha.exp()[..., None] * descriptors).sum(dim=1), scores.sigmoid(), log_alpha


def meta_loss(embeddings: Tensor, shot: int) -> Tensor:
    """Eq. 9: cross-entropy of Eq. 5 on the queries. embeddings are (tasks, way, shot + queries, d)."""
    logits = centroid_logits(embeddings[:, :, shot:].flatten(1, 2), embeddings[:, :, :shot])
    log_p = logits.log_softmax(dim=-1).unflatten(1, (embeddings.shape[1], -1))  # (tasks, way, queries, way)
    return -log_p.diagonal(dim1=1, dim2=3).mean()  # the queries in row i belong to class i


def entropy_loss(log_alpha: Tensor) -> Tensor:
    """Eq. 10: Σ α log α, least when attention is even, so that no one descriptor takes it all."""
    return (log_alpha.exp() * log_alpha).sum(dim=-1).mean()


# ---- 4. The learner --------------------------------------------------------------------------------


class Learner(nn.Module):
    """The backbone, the global classifier (W, b) over base classes, and perhaps attentive pooling."""

    def __init__(self, settings: Settings, classes: int, attentive: bool) -> None:
        super().__init__()
        self.image_size, self.test_crop = settings.image_size, 1.0
        channels = WIDTHS[settings.backbone][-1]
        self.backbone = make_backbone(settings.backbone, settings.poolings)
        self.classifier = nn.Linear(channels, classes)
        self.pooling = AttentivePooling(channels, settings.attention_bias) if attentive else None

    def descriptors(self, images: Tensor) -> Tensor:
        """Normalised images (B, 3, H, W) to local descriptors (B, r, d), in float32 at least."""
        # With channels last, convolution, batch norm and pooling all take their fast paths.
        maps: Tensor = self.backbone(images.contiguous(memory_format=torch.channels_last))
        return maps.flatten(2).mT.to(self.classifier.weight.dtype)

    def forward(self, images: Tensor) -> Tensor:
        """Normalised images (B, 3, H, W) to embeddings (B, d)."""
        descriptors = self.descriptors(images)
        return self.pooling.forward(descriptors)[0] if self.pooling else descriptors.mean(dim=1)

    def stages(self, images: Tensor) -> Tensor:
        """The embeddings as (B, 1, d), for code that also takes models with several stages."""
        return self.forward(images)[:, None]


# ---- 5. The two training phases --------------------------------------------------------------------


class Phase(nn.Module):
    """What the two phases share: SGD with Nesterov momentum, at rates that drop tenfold (§IV-C)."""

    def __init__(
        self, settings: Settings, model: Learner, lr: float, epochs: float, epoch_steps: int, drops: tuple[float, ...]
    ) -> None:
        super().__init__()
        self.settings, self.model, self.rates = settings, model, (lr, settings.regressor_lr)
        self.epoch_steps, self.steps = epoch_steps, math.ceil(epochs * epoch_steps)
        self.drops = [round(drop * (self.steps if drop < 1 else epoch_steps)) for drop in drops]

    def make_optimizer(self) -> torch.optim.Optimizer:
        """Two groups, since the attention regressor has a rate of its own."""
        trained = [(name, p) for name, p in self.model.named_parameters() if p.requires_grad]
        groups = [{"params": [p for name, p in trained if name.startswith("pooling") == own]} for own in (False, True)]
        optimizer = torch.optim.SGD(
            groups, momentum=0.9, nesterov=True, weight_decay=self.settings.weight_decay, fused=True
        )
        for _, parameter in trained:  # fused SGD leaves these unset if a float16 overflow skips step 0
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return optimizer

    def update(
        self, optimizer: torch.optim.Optimizer, step: int, take_step: Callable[[], object] | None = None
    ) -> None:
        """After `backward`: set the rates, then step (by `take_step` if given)."""
        for group, rate in zip(optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * 0.1 ** sum(step >= drop for drop in self.drops)
        (take_step or optimizer.step)()

    def export(self) -> dict[str, Learner]:
        """The model from images to features."""
        return {"model": self.model}

    def diagnose(self, terms: dict[str, float], step: int) -> list[str]:
        """Warnings about failures that look like success, from the logged terms."""
        sunk = terms.get("attention_mean", 1) < 0.2 and self.settings.dense_weight > 0
        return ["attention has sunk, so ε = 1 - A smooths the labels away: raise --attention-bias"] if sunk else []


class Pretrain(Phase):
    """§III-C: classify the base classes, densely (Eq. 7) or after global average pooling (Eq. 6)."""

    def __init__(self, settings: Settings, classes: int, images: int) -> None:
        s = settings
        epoch_steps = max(round(images * (1 - s.held_out)) // s.batch_size, 1)
        super().__init__(s, make_model("pretrain", s, classes), s.lr, s.epochs, epoch_steps, s.lr_drops)

    def forward(self, views: list[Tensor], labels: Tensor, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        """One view of each image, (B, 1, 3, H, W), and labels (B,) to the loss and its terms."""
        descriptors = self.model.descriptors(views[0].flatten(0, 1))
        if self.settings.pretraining == "gap":
            descriptors = descriptors.mean(dim=1, keepdim=True)
        with torch.autocast(labels.device.type, enabled=False):
            loss = dense_loss(self.model.classifier(descriptors), labels, self.settings.smoothing)
        return loss, {"dense": loss.detach()}


class Finetune(Phase):
    """§III-D: learn from few-shot tasks of base classes, starting from a pretrained `Learner`'s weights."""

    def __init__(self, settings: Settings, classes: int, shot: int, start: dict[str, Tensor] | None = None) -> None:
        s, model = settings, make_model("finetune", settings, classes)
        epoch_steps = max(1000 // s.finetune_batch_size, 1)
        super().__init__(s, model, s.finetune_lr, s.finetune_epochs, epoch_steps, s.finetune_lr_drops)
        self.shot = shot
        model.load_state_dict(model.state_dict() | (start or {}))  # the regressor stays random
        # Eq. 11's classifier is fixed. The "Zero" variants have no pretrained one, so they train it.
        model.classifier.requires_grad_(s.pretraining == "none")

    def forward(self, views: list[Tensor], labels: Tensor, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        """Eq. 12 and its terms, from images (tasks, way, shot + queries, 1, 3, H, W) and their base classes."""
        s, model = self.settings, self.model
        descriptors = model.descriptors(views[0].flatten(0, 3))

        def of_queries(x: Tensor) -> Tensor:  # Eq. 10 and 11 sum over D^test alone
            return x.unflatten(0, labels.shape)[:, :, self.shot :].flatten(0, 2)

        terms: dict[str, Tensor] = {}
        smoothing: Tensor | float = s.smoothing
        with torch.autocast(labels.device.type, enabled=False):
            if model.pooling:
                embeddings, attention, log_alpha = model.pooling(descriptors)  # Eq. 8
                terms["entropy"] = entropy_loss(of_queries(log_alpha))  # Eq. 10
                # A descriptor that earns little attention is not pressed to name the class.
                smoothing = 1 - of_queries(attention if s.smoothing_gradient else attention.detach())
                terms["attention_mean"] = attention.mean()
                terms["attention_spread"] = attention.std(dim=1, correction=0).mean()  # 0 is GAP again
            else:  # with GAP there is no Eq. 10, and Eq. 11 acts on the pooled embedding
                embeddings = descriptors.mean(dim=1)
                descriptors = embeddings[:, None]
            terms["meta"] = meta_loss(embeddings.unflatten(0, labels.shape), self.shot)  # Eq. 9
            logits = model.classifier(of_queries(descriptors))
            terms["dense"] = dense_loss(logits, of_queries(labels.flatten()), smoothing)  # Eq. 11
        eta, beta, gamma = s.meta_weight, s.entropy_weight, s.dense_weight
        loss = eta * terms["meta"] + beta * terms.get("entropy", 0) + gamma * terms["dense"]  # Eq. 12
        return loss, {name: term.detach() for name, term in terms.items()}


# `train.py` and `evaluate.py` know a method by the four functions below, and `hct.py` has the same.


def phase_names(settings: Settings, shots: tuple[int, ...]) -> list[str]:
    """A run's phases, in order. Each number of shots is fine-tuned separately, from one pretraining."""
    return ["pretrain"] * (settings.pretraining != "none") + [f"finetune-{shot}shot" for shot in shots]


def feed(name: str, settings: Settings) -> dict[str, Any]:
    """The batches that the phase `name` needs. `views` are the arguments of `data.View`."""
    s = settings
    if name == "pretrain":
        view = dict(size=s.image_size, area=(s.crop_area, 1.0) if s.crop_area < 1 else None)
        return dict(batch_size=s.batch_size, views=[view], held_out=s.held_out)
    shot = int(name.removeprefix("finetune-").removesuffix("shot"))
    queries = s.finetune_queries[shot > 1]
    return dict(batch_size=s.finetune_batch_size, views=[dict(size=s.image_size)], shot=shot, queries=queries)


def make_model(name: str, settings: Settings, classes: int) -> Learner:
    """The model that the phase `name` exports, with random weights."""
    return Learner(settings, classes, attentive=name != "pretrain" and settings.pooling == "attentive")


def make_phase(
    name: str, settings: Settings, classes: int, images: int, start: dict[str, Tensor] | None = None
) -> Phase:
    """The phase `name` for a training set of `images` images, from the weights `start` if given."""
    if name != "pretrain":
        return Finetune(settings, classes, feed(name, settings)["shot"], start)
    phase = Pretrain(settings, classes, images)
    phase.model.load_state_dict(start or phase.model.state_dict())
    return phase
