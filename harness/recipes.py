"""Our own recipes: all that is not in the two papers. docs/papers.md gives the reasons for them.

The papers train for hours or days on GPUs. These additions help small models to learn on a CPU. Each is behind
a setting that is off by default. With all of them off, the classes here do exactly what their base classes do.

Sections: 1. Muon; 2. DCAP; 3. HCTransformers; 4. the presets.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import Refusal, dcap, hct

setting = dcap.setting

# ---- 1. Muon ---------------------------------------------------------------------------------------
# Muon (Jordan et al., 2024) takes a step of momentum, and makes it orthogonal. A few directions dominate a
# matrix's gradient, and they limit the learning rate. With all of a step's singular values near 1, the rare
# directions learn as fast. Weights that are not matrices keep their paper's optimiser.


def _nesterov(gradient: Tensor, velocity: Tensor) -> Tensor:
    """Update `velocity` in place, and return the direction of a step with Nesterov momentum."""
    velocity.mul_(0.9).add_(gradient)
    return gradient + 0.9 * velocity


def orthogonalise(matrix: Tensor) -> Tensor:
    """Roughly U Vᵀ, for the matrix U S Vᵀ, by five Newton-Schulz steps."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalise(matrix.T).T.contiguous()
    x = matrix / (matrix.norm() + 1e-7)  # all singular values are now at most 1
    if torch.is_autocast_enabled(x.device.type):  # the result is rough anyway, and bfloat16 is four times as fast
        x = x.bfloat16()
    for _ in range(5):  # an odd polynomial acts on the singular values alone; this one drives them to about 1
        square = x @ x.T
        x = 3.4445 * x + (-4.775 * square + 2.0315 * square @ square) @ x
    return x.to(matrix.dtype)


class _MuonWithSgd(torch.optim.Optimizer):
    """For DCAP: Muon for the kernels in the group `network`, and SGD for all other weights."""

    def __init__(self, network: dict[str, Any], regressor: dict[str, Any], decay: float, fix_norms: bool) -> None:
        groups = [dict(network, orthogonal=True), dict(regressor, orthogonal=False)]
        super().__init__(groups, dict(lr=0.0, weight_decay=decay))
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
                direction = _nesterov(gradient, velocity)
                if is_kernel:  # the 0.4 lets one learning rate suit both the kernels and the other weights
                    direction = 0.4 * orthogonalise(direction.flatten(1)).view_as(weight)
                weight -= group["lr"] * direction


class _MuonWithAdamW(torch.optim.AdamW):
    """For HCTransformers: Muon for `matrices`, at a `multiple` of the learning rate, and AdamW for the rest."""

    def __init__(self, groups: list[dict[str, Any]], matrices: list[Tensor], multiple: float) -> None:
        super().__init__(groups)
        self.matrices, self.multiple = matrices, multiple

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        lr = self.multiple * self.param_groups[0]["lr"]
        decay = self.param_groups[0]["weight_decay"]
        for weight in self.matrices:
            if weight.grad is None:  # it is frozen
                continue
            if not self.state[weight]:  # AdamW's `load_state_dict` wants a step in every state
                self.state[weight] = dict(step=torch.zeros(()), velocity=torch.zeros_like(weight))
            direction = _nesterov(weight.grad, self.state[weight]["velocity"]).flatten(1)
            aspect_ratio = max(len(direction) / direction.shape[1], 1)  # a tall orthogonal matrix has short rows
            weight *= 1 - lr * decay
            weight -= lr * math.sqrt(aspect_ratio) * orthogonalise(direction).view_as(weight)
            weight.grad = None  # so that AdamW skips it
        super().step()


# ---- 2. DCAP ---------------------------------------------------------------------------------------


@dataclass(frozen=True)
class DcapFirstSettings(dcap.FirstSettings):
    """Our additions to pretraining, which are not in the paper"""

    window: float = setting(1.0, "pretrain on random crops whose side is this fraction of --image-size")
    recolour: bool = setting(
        False, "in pretraining, jitter the colours of four images in five, and make one in five grey"
    )
    turns: bool = setting(
        False,
        "in pretraining, rotate half of the images by 90°, 180° or 270°, and count each rotation of a class as a "
        "class of its own",
    )
    optimizer: Literal["sgd", "muon"] = setting("sgd", "the optimiser of both phases; muon learns faster")
    schedule: Literal["drops", "linear"] = setting(
        "drops",
        "how the learning rates fall in both phases: tenfold at --lr-drops and --finetune-lr-drops, or linearly to 0",
    )


@dataclass(frozen=True)
class DcapSettings(DcapFirstSettings, dcap.Settings):
    """Our additions to fine-tuning, which are not in the paper"""

    base_loss: Literal["dense", "pooled"] = setting(
        "dense",
        "input of fine-tuning's auxiliary loss. dense: every cell of the feature map, with a frozen classifier (Eq."
        " 11). pooled: the pooled vector, with a classifier that goes on training",
    )
    finetune_way: int = setting(0, "number of classes in a fine-tuning task; 0 means --way")
    finetune_shot: int = setting(
        0, "fine-tune a single model, on tasks with this many shots; 0 means one model for each --shot"
    )
    finetune_crop_area: float = setting(
        1.0, "smallest fraction of the image that a random resized crop covers in fine-tuning; 1 means no cropping"
    )
    coarse_map: int = setting(
        0, "shrink the feature map to N × N cells, and append it to the pooled vector; 0 turns this off"
    )
    mirror_pooling: bool = setting(
        False, "in benchmarks, average a fine-tuned model's features of an image and of its mirror image"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (0 < self.window <= 1 and 0 < self.finetune_crop_area <= 1):
            raise Refusal("--window and --finetune-crop-area must be above 0, and at most 1")
        if self.backbone in dcap.WIDTHS and round(self.image_size * self.window) < 2**self.poolings:
            raise Refusal(f"the crops cannot be halved {self.poolings} times: raise --image-size or --window")
        if not 0 <= self.coarse_map <= 8:
            raise Refusal("--coarse-map must be from 0 to 8")
        if self.finetune_way == 1:
            raise Refusal("--finetune-way must be 2 or more")


class Learner(dcap.Learner):
    """DCAP's fine-tuned model, with a longer embedding, a simpler loss on the base classes, and mirror averaging."""

    settings: DcapSettings

    def forward(self, images: Tensor) -> Tensor:
        """Average the features of an image and its mirror image: which way an object faces says little of its class."""
        features = super().forward(images)
        if self.settings.mirror_pooling:
            features = (features + super().forward(images.flip(-1))) / 2
        return features

    def pool(self, maps: Tensor) -> dcap.Pooled:
        """The paper's pooling, and then our two changes to what it gives."""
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


class _FasterDescent(dcap.Phase):
    """Muon and a linear schedule, for both of DCAP's phases."""

    settings: DcapSettings

    def make_optimizer(self) -> torch.optim.Optimizer:
        """A short run underfits, and Muon fits faster."""
        if self.settings.optimizer == "sgd":
            return super().make_optimizer()
        network, regressor = self.parameter_groups()
        return _MuonWithSgd(network, regressor, self.settings.weight_decay, fix_norms=self.model.has_papers_backbone)

    def lr_factor(self, step: int) -> float:
        """A high learning rate gains little in the long stretch before its drop, so let it fall linearly instead."""
        if self.settings.schedule == "drops":
            return super().lr_factor(step)
        return max(1 - step / self.steps, 0)


class Pretrain(_FasterDescent, dcap.Pretrain):
    """DCAP's pretraining, with rotated images as further classes."""

    def __init__(self, settings: DcapSettings, classes: int, images: int) -> None:
        super().__init__(settings, classes, images)
        if settings.turns:  # only this phase needs the further classes, so their weights are not part of the model
            self.turned_classifier = nn.Linear(self.model.classifier.in_features, 3 * classes)
            dcap.start_undecided(self.turned_classifier)

    def forward(self, views: list[Tensor], labels: Tensor, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        """To tell which way is up, the network must learn shapes and parts, which new classes have too."""
        if not self.settings.turns:
            return super().forward(views, labels, step)

        # The batch is shuffled, so an image's place in it can decide how it is rotated.
        images, labels = views[0].clone(), labels.clone()
        classes = self.model.classifier.out_features
        for quarter_turns in (1, 2, 3):
            a_sixth = slice(2 * quarter_turns - 1, None, 6)
            images[a_sixth] = images[a_sixth].rot90(quarter_turns, dims=(-2, -1))
            labels[a_sixth] += quarter_turns * classes
        return super().forward([images], labels, step)

    def base_logits(self, descriptors: Tensor) -> Tensor:
        """The logits of the C base classes, followed by those of the 3 C rotated ones."""
        logits = super().base_logits(descriptors)
        if self.settings.turns:
            logits = torch.cat([logits, self.turned_classifier(descriptors)], dim=-1)
        return logits


class Finetune(_FasterDescent, dcap.Finetune):
    """DCAP's fine-tuning, of our `Learner`."""

    model_class = Learner

    def __init__(self, settings: DcapSettings, classes: int, shot: int, start: dict[str, Tensor] | None = None) -> None:
        super().__init__(settings, classes, shot, start)
        if settings.base_loss == "pooled":
            # The classifier now sees other inputs than it was trained on, so it must train too. And the
            # paper's ε belongs to a single descriptor, so it does not apply.
            self.model.classifier.requires_grad_(True)
            self.settings = replace(settings, epsilon="fixed")


# ---- 3. HCTransformers -----------------------------------------------------------------------------


@dataclass(frozen=True)
class HctFirstSettings(hct.FirstSettings):
    """Our additions to the model and to stage 1, which are not in the paper"""

    position_start: Literal["noise", "waves"] = setting(
        "noise", "initial position embeddings: random noise, or sine-cosine waves"
    )
    stem: int = setting(0, "embed the patches with this many 3×3 convolutions; 0 means ViT's linear embedding")
    muon: float = setting(
        0.0,
        "train the first transformer's matrices with the Muon optimiser, at this multiple of --lr; 0 turns this off",
    )
    mirror_pooling: bool = setting(False, "in benchmarks, average the features of an image and of its mirror image")


@dataclass(frozen=True)
class HctSettings(HctFirstSettings, hct.Settings):
    """Our addition to stage 2, which is not in the paper"""

    stage2_start: Literal["model", "teacher"] = setting(
        "model",
        "which network from stage 1 becomes stage 2's frozen first transformer. model: the student, as in the "
        "authors' code. teacher: the teacher, unless the student has the higher validation accuracy",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stem and 2**self.stem % self.patch:
            raise Refusal("with --stem N, --patch must be a power of 2, up to 2^N")


class Cascade(hct.Cascade):
    """The cascade, with a convolutional stem, sine-cosine positions, and mirror averaging."""

    settings: HctSettings

    def make_transformer(self, index: int) -> hct.ViT:
        """Our changes are to the first transformer alone."""
        s, vit = self.settings, super().make_transformer(index)
        if index == 0 and s.stem:
            vit.patch_embed["proj"] = _make_stem(s)
        if index == 0 and s.position_start == "waves":
            side = math.isqrt(vit.pos_embed.shape[1] - 1)
            vit.pos_embed.data[0, 1:] = _sine_cosine_positions(side, s.width)
        return vit

    def stages(self, images: Tensor) -> Tensor:
        """Average the features of an image and its mirror image, as `Learner` does."""
        features = super().stages(images)
        if self.settings.mirror_pooling:
            features = (features + super().stages(images.flip(-1))) / 2
        return features


class HctPhase(hct.Phase):
    """A stage of HCTransformers' training, of our `Cascade`."""

    settings: HctSettings
    model_class = Cascade

    def make_optimizer(self) -> torch.optim.Optimizer:
        """Muon learns faster than AdamW in the first transformer, though not in the later ones."""
        if not self.settings.muon:
            return super().make_optimizer()
        layers = [layer for layer in self.student.sets[0].modules() if isinstance(layer, nn.Linear | nn.Conv2d)]
        return _MuonWithAdamW(self.parameter_groups(), [layer.weight for layer in layers], self.settings.muon)


def _make_stem(s: HctFirstSettings) -> nn.Module:
    """Small convolutions in the place of one large one (Xiao et al., 2021): images to a grid of tokens.

    A transformer needs many images to learn that near pixels belong together. A convolution knows it.
    """
    stem = nn.Sequential()
    channels, stride = 3, 1
    for index in range(1, s.stem + 1):  # halve the map until a cell is a patch, and widen it as it shrinks
        halve = nn.MaxPool2d(2) if stride < s.patch else nn.Identity()
        stride = min(2 * stride, s.patch)
        wider = s.width if index == s.stem else s.width * stride // (2 * s.patch)
        convolution = nn.Conv2d(channels, wider, 3, padding=1, bias=False)
        stem.extend([convolution, halve, nn.BatchNorm2d(wider), nn.GELU()])
        channels = wider
    return stem.to(memory_format=torch.channels_last)  # type: ignore[call-overload]  # the fastest layout


def _sine_cosine_positions(side: int, width: int) -> Tensor:
    """Sine-cosine position embeddings for a square grid, (side², width). Nearby patches get similar ones."""
    count = math.ceil(width / 4)
    # The highest frequency turns by 90° from one patch to the next, and the lowest by about 90° over the whole side.
    frequencies = side ** -(torch.arange(count) / count)
    angles = torch.arange(side)[:, None] * math.pi / 2 * frequencies
    line = torch.cat([angles.sin(), angles.cos()], dim=1) / 2  # (side, width / 2)
    of_row = line.repeat_interleave(side, dim=0)
    of_column = line.repeat(side, 1)
    return torch.cat([of_row, of_column], dim=1)[:, :width]


# ---- 4. The presets --------------------------------------------------------------------------------
# Each lists what differs from the defaults, which are the papers'.

# For minutes on a laptop. Chosen on CIFAR-FS's validation classes.
DCAP_SMALL: dict[str, Any] = dict(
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
DCAP_TUNED: dict[str, Any] = dict(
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

# For --init on a user's own classes, in a few minutes. Chosen on a held-out alphabet of Omniglot, and on
# held-out classes of Caltech-101.
DCAP_TRANSFER = dict(
    DCAP_TUNED,
    mirror=False,  # in drawings, a mirror image is often another class
    mirror_pooling=False,
    val_images=20,
    # Images that are unlike photos gain most from many large steps of pretraining, which small crops make cheap.
    # With so few classes, turned images and strong label smoothing keep the network from overfitting.
    epochs=7,
    batch_size=32,
    lr=0.08,
    window=0.5,
    crop_area=0.25,
    turns=True,
    smoothing=0.3,
    # On photos, validation usually prefers the starting weights to that pretraining. They gain from the tasks.
    finetune_epochs=0.025,
    finetune_way=24,
    finetune_queries=(1, 1),
    finetune_lr=0.01,
    finetune_crop_area=0.4,
)

# For minutes on a laptop, so the labels must teach fast. Chosen on CIFAR-FS's validation classes.
HCT_SMALL: dict[str, Any] = dict(
    # A tiny transformer, with a linear head.
    image_size=32,
    width=96,
    depth=4,
    heads=3,
    position_start="waves",
    drop_path=0.0,
    head_hidden=0,
    head_bottleneck=96,
    head_out=1024,
    teacher_momentum=0.99,
    # Few and mild views.
    local_scale=0.5,
    local_views=0,
    global_area=(0.6, 1.0),
    colour=0.25,
    test_crop=1.0,
    # Surrogates so sharp that Eq. 5 acts like cross-entropy. Their learning rate is low, or they would become alike.
    class_weight=2.0,
    surrogate_temperature=0.1,
    surrogate_std=20.0,
    surrogate_lr=0.03,
    surrogate_decay=0.0,
    # Short schedules.
    epochs=14,
    warmup_epochs=0.5,
    batch_size=64,
    lr=1.5e-3,
    stage2_depth=1,
    stage2_epochs=0.5,
    stage2_schedule=0,
    stage2_warmup_epochs=0.05,
    stage2_batch_size=64,
    stage2_lr=1e-3,
    val_images=200,
)

# For hours on a CPU. Chosen on those classes too.
HCT_TUNED: dict[str, Any] = dict(
    HCT_SMALL,
    # Convolutions make 64 tokens, for one wide block.
    patch=4,
    stem=4,
    width=192,
    depth=1,
    mirror_pooling=True,
    # The paper's soft surrogates, behind an MLP head. They learn slowly, but hardly overfit.
    head_hidden=256,
    head_bottleneck=192,
    class_weight=3.0,
    surrogate_temperature=1.0,
    surrogate_std=1.0,
    # The paper's views, with half as many local ones.
    local_views=4,
    global_area=(0.4, 1.0),
    colour=1.0,
    # A long schedule, with a faster optimiser.
    epochs=40,
    warmup_epochs=1,
    batch_size=128,
    muon=25,
    weight_decay=(0.05, 0.05),
    # Stage 2 builds on the teacher, which averages the student's last steps, and so does better on new classes.
    stage2_start="teacher",
    stage2_depth=2,
    stage2_epochs=2,
    stage2_batch_size=128,
    stage2_lr=3e-4,
)

# For --init on a user's own classes. Chosen as DCAP_TRANSFER was.
HCT_TRANSFER = dict(
    HCT_TUNED,
    mirror=False,
    mirror_pooling=False,
    val_images=20,
    colour=0.25,
    # The heads start anew. Sharp surrogates train them quickly, while a slow Muon spares what the transformer knows.
    surrogate_temperature=0.1,
    surrogate_std=20.0,
    muon=1.0,
    epochs=8,
    batch_size=32,
    lr=1e-3,
    stage2_epochs=1,
    stage2_batch_size=32,
)

PRESETS: dict[str, dict[str, dict[str, Any]]] = {
    "dcap": dict(paper={}, small=DCAP_SMALL, tuned=DCAP_TUNED, transfer=DCAP_TRANSFER),
    "hct": dict(paper={}, small=HCT_SMALL, tuned=HCT_TUNED, transfer=HCT_TRANSFER),
}
# On the demo set, `small` is shorter still.
DEMO: dict[str, dict[str, Any]] = {
    "dcap": dict(epochs=5, batch_size=64, finetune_epochs=0.08),
    "hct": dict(epochs=6),
}
