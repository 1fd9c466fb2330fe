"""HCTransformers: "Attribute Surrogates Learning and Spectral Tokens Pooling in Transformers for
Few-shot Learning" (He et al., CVPR 2022). Needs `spectral.py` beside it.

Three vision transformers stand in a row, with spectral tokens pooling between them. Each learns
by DINO's self-distillation, and from labels through a learned "surrogate" vector for each class.

    >>> import torch, hct
    >>> settings = hct.Settings(image_size=32, patch=4, width=48, depth=2, heads=2, head_out=64)
    >>> phase = hct.Phase("stage1", settings, classes=10, images=1000)
    >>> optimizer = phase.make_optimizer()
    >>> views = [torch.randn(4, 2, 3, 32, 32), torch.randn(4, 8, 3, 16, 16)]  # global and local
    >>> loss, terms = phase(views, torch.tensor([0, 3, 3, 9]), step=0)
    >>> loss.backward()
    >>> phase.update(optimizer, step=0)
    >>> hct.Cascade(settings, stages=3).stages(torch.randn(4, 3, 32, 32)).shape
    torch.Size([4, 3, 48])

Sections: 1. settings; 2. the vision transformer; 3. the losses (§3.2 and 3.3, Eq. 1 to 7);
4. the cascade (§3.4, Eq. 8); 5. the two training stages (§3.5, Eq. 9 and 10).

Shapes: B images, V views of each, N patch tokens, D features, K head outputs (the paper's D').
"Released" is what the authors' public code does, where the paper says otherwise or nothing.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or not (__spec__ and __spec__.parent):  # run or copied as loose files
    import spectral
else:  # installed as a package
    from . import spectral

# ---- 1. Settings -----------------------------------------------------------------------------------
# The defaults are the paper's. Each comment is also its flag's help in `train.py hct --help`.


@dataclass(frozen=True)
class FirstSettings:
    """The model, the views, the losses, and stage 1"""

    patch: int = 8  # side of a patch in pixels (§4.2: ViT-S/8)
    width: int = 384  # features of a token (ViT-S; ViT-Ti has 192)
    depth: int = 12  # blocks of the first transformer (ViT-S)
    heads: int = 6  # attention heads (ViT-S; ViT-Ti has 3)
    position_grid: int = 0  # side of the position embedding; 0 fits a global view (DINO)
    position_start: Literal["noise", "waves"] = "noise"  # its first values; waves speed short runs (DINO: noise)
    drop_path: float = 0.1  # chance that the student skips a branch of its last block (DINO)
    head_hidden: int = 2048  # width of the projection head's MLP; 0: a linear layer instead (DINO)
    head_bottleneck: int = 256  # its output (DINO)
    head_out: int = 8192  # D', the number of attributes (§3.3)
    image_size: int = 224  # side of a global view, rounded to whole patches (§4.2)
    local_scale: float = 3 / 7  # side of a local view as a share of that (§4.2: 96 px)
    local_views: int = 8  # m, local views of each image (§4.2)
    global_area: tuple[float, float] = (0.4, 1.0)  # share of the image in a global view (DINO)
    local_area: tuple[float, float] = (0.05, 0.4)  # and in a local view (DINO)
    colour: float = 1.0  # scales the chances of jitter, grey, blur and solarising (DINO)
    test_crop: float = 0.875  # share of the shorter side that evaluation sees (released: 224/256)
    dino_weight: float = 1.0  # weight of Eq. 1; 0 with --ce-weight 1 is a plain supervised ViT
    class_weight: float = 1.0  # α, weight of the class surrogate loss (Eq. 9, 10)
    patch_weight: float = 0.1  # β, weight of the patch surrogate loss (Eq. 9)
    ce_weight: float = 0.0  # weight of cross-entropy on the [cls] token (1 in Table 6's "CE")
    surrogate_loss: Literal["released", "paper"] = "released"  # which reading of Eq. 5 and 7
    surrogate_temperature: float = 1.0  # of the head's output in the released Eq. 5 (released: none)
    surrogate_std: float = 1.0  # of the class surrogates at first; large ones are sharp targets (released)
    surrogate_lr: float = 1.0  # γ2 / γ1, the surrogates' rate over the weights' (Eq. 4; released)
    surrogate_decay: float = 1.0  # their weight decay over the weights' (released)
    teacher_momentum: float = 0.996  # of the teacher's moving average, rising to 1 (DINO)
    teacher_temperature: tuple[float, float] = (0.04, 0.07)  # at first and after 30 epochs (DINO)
    weight_decay: tuple[float, float] = (0.04, 0.4)  # at the start and the end (DINO)
    epochs: float = 400  # length of stage 1 (Table 5)
    warmup_epochs: float = 40  # of the learning rate; at most half the schedule (released)
    batch_size: int = 128  # images a step, over all processes (released)
    lr: float = 2e-3  # γ1, AdamW's peak learning rate (released)

    def view_size(self, scale: float = 1.0) -> int:
        """The side of a view in pixels: `scale` of the image size, to the nearest whole patch."""
        return round(self.image_size * scale / self.patch) * self.patch


@dataclass(frozen=True)
class Settings(FirstSettings):
    """Stage 2: the pooling, and the second and third transformers"""

    pooling: Literal["spectral", "released", "grid"] = "spectral"  # Eq. 8, ours or released; or a grid
    solver: Literal["eigh", "filter"] = "eigh"  # exact eigenvectors (Algorithm 1), or a faster filter
    one_by_one: bool = False  # train the second transformer, then the third (Table 10)
    stage2_depth: int = 12  # blocks of each later transformer (Table 4: ViT-S)
    stage2_epochs: float = 2  # length of stage 2 (Table 5)
    stage2_schedule: float = 50  # epochs of the schedules whose start it runs; 0: all (released)
    stage2_warmup_epochs: float = 10  # of the learning rate; at most half the schedule (released)
    stage2_batch_size: int = 240  # images a step, over all processes (released)
    stage2_lr: float = 2e-4  # AdamW's peak learning rate (released)

    def __post_init__(self) -> None:
        """Refuse what cannot be trained, before any work is done."""
        sizes = ("patch width depth heads head_bottleneck head_out test_crop epochs batch_size "
                 "lr surrogate_temperature surrogate_std stage2_depth stage2_epochs stage2_batch_size stage2_lr")
        for name in sizes.split():
            if not getattr(self, name) > 0:
                raise ValueError(f"--{name.replace('_', '-')} must be above 0")
        smallest = self.view_size(self.local_scale if self.local_views else 1)
        for wrong, message in (
            (self.width % self.heads, "--width must be a multiple of --heads"),
            (smallest < 2 * self.patch, "views need 2 x 2 patches: raise --image-size or lower --patch"),
            (self.drop_path >= 1, "--drop-path must be below 1"),
            (max(self.colour, self.local_scale) > 1, "--colour and --local-scale are at most 1"),
            (max(self.test_crop, self.teacher_momentum) > 1, "--test-crop and --teacher-momentum are at most 1"),
            (min(self.teacher_temperature) <= 0, "--teacher-temperature must be above 0"),
            (not 0 < self.global_area[0] <= self.global_area[1] <= 1, "--global-area must rise within 0 to 1"),
            (not 0 < self.local_area[0] <= self.local_area[1] <= 1, "--local-area must rise within 0 to 1"),
            (self.dino_weight + self.class_weight + self.ce_weight <= 0,
             "one of --dino-weight, --class-weight and --ce-weight must be above 0"),
            ((self.pooling, self.solver) == ("released", "filter"), "--pooling released needs --solver eigh"),
        ):
            if wrong:
                raise ValueError(message)


# What `--preset small` changes, chosen on CIFAR-FS's validation classes. With minutes to spend, labels
# must teach fast: the surrogates are sharp, heavy and slow (at the weights' own rate they drift
# together), the head is linear, and the views are few and mild.
SMALL: dict[str, Any] = dict(
    image_size=32, patch=8, width=96, depth=4, heads=3, position_start="waves", drop_path=0.0,
    head_hidden=0, head_bottleneck=96, head_out=1024, teacher_momentum=0.99,
    local_scale=0.5, local_views=0, global_area=(0.6, 1.0), colour=0.25, test_crop=1.0,
    class_weight=2.0, surrogate_temperature=0.1, surrogate_std=20.0, surrogate_lr=0.03, surrogate_decay=0.0,
    epochs=14, warmup_epochs=0.5, batch_size=64, lr=1.5e-3,
    stage2_depth=1, stage2_epochs=0.5, stage2_schedule=0, stage2_warmup_epochs=0.05, stage2_batch_size=64,
    stage2_lr=1e-3,
)
DEMO: dict[str, Any] = dict(epochs=6)  # and what it changes again on the demo set
PHASES = ("stage1", "stage2")
TEST_TASKS, TEST_ALL_QUERIES = 10_000, True  # §4.2: every other image of a class is a query


def architecture(s: Settings) -> dict[str, Any]:
    """The settings that a first transformer's weights fix, and that `--init` therefore takes from them."""
    grid = s.position_grid or s.view_size() // s.patch
    return dict(patch=s.patch, width=s.width, depth=s.depth, heads=s.heads, position_grid=grid)


# ---- 2. The vision transformer ---------------------------------------------------------------------
# Parameters have DINO's names, so its published weights load as they are.


class Encoded(NamedTuple):
    """A transformer's output, with its last block's queries and keys.

    Fused attention never forms the paper's matrix A. Eq. 6 and 8 rebuild the parts they need.
    """

    tokens: Tensor  # (B, 1 + N, D): f_c(x), then f_p(x)
    q: Tensor  # (B, heads, 1 + N, D / heads)
    k: Tensor

    def cls_attention(self) -> Tensor:
        """A_c of Eq. 6, (B, N): [cls]'s attention, summed over heads, as shares of the patches."""
        logits = self.q[:, :, :1] @ self.k.mT / math.sqrt(self.q.shape[-1])
        attention = logits.float().softmax(dim=-1).sum(dim=1)[:, 0, 1:]
        return attention / attention.sum(dim=-1, keepdim=True).clamp(min=1e-30)

    def patch_logits(self) -> Tensor:
        """A_p of Eq. 8 before its softmax, summed over heads: (B, N, N), in float32."""
        # With the heads side by side again, one product sums over them.
        q, k = (x[:, :, 1:].detach().float().transpose(1, 2).flatten(2) for x in (self.q, self.k))
        with torch.autocast(q.device.type, enabled=False):
            return (q / math.sqrt(self.q.shape[-1])) @ k.mT


class Block(nn.Module):
    """A pre-norm transformer block: self-attention, then an MLP, each added to its input."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width, eps=1e-6), nn.LayerNorm(width, eps=1e-6)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)})

    def forward(self, x: Tensor, keep: Tensor | None, cls_only: bool) -> Encoded:
        """x is (B, 1 + N, D); `keep` (2, B, 1, 1) scales the two branches, for drop path."""
        qkv = self.attn["qkv"](self.norm1(x)).unflatten(2, (3, self.heads, -1))
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
        if cls_only:  # nobody will read the patch tokens, so skip three quarters of the work
            x, q = x[:, :1], q[:, :, :1]
        branch = self.attn["proj"](F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        x = x + (branch if keep is None else branch * keep[0])
        branch = self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(x))))
        return Encoded(x + (branch if keep is None else branch * keep[1]), q, k)


def initialise(module: nn.Module, std: float = 0.02) -> None:
    """DINO's start for every linear layer in `module`: small normal weights, and no bias."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=std)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


def waves(side: int, width: int) -> Tensor:
    """Sines and cosines of each patch's row and column, (side², width): near patches start alike."""
    count = math.ceil(width / 4)
    angles = torch.arange(side)[:, None] * math.pi / 2 * side ** -(torch.arange(count) / count)
    line = torch.cat([angles.sin(), angles.cos()], dim=1) / 2
    return torch.cat([line.repeat_interleave(side, dim=0), line.repeat(side, 1)], dim=1)[:, :width]


class ViT(nn.Module):
    """One of the three transformers. Stage 1 reads images; the later ones read pooled tokens."""

    def __init__(self, settings: FirstSettings, depth: int, stage: int = 1) -> None:
        super().__init__()
        width, self.patch, self.drop_path = settings.width, settings.patch, settings.drop_path
        self.reads_images = stage == 1
        side = settings.view_size() // self.patch
        if self.reads_images:
            self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, width, self.patch, self.patch)})
            self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
            positions = (settings.position_grid or side) ** 2
        else:
            positions = math.ceil(side**2 / 2 ** (stage - 1))  # §3.5: 784, 392, 196
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + positions, width))
        if self.reads_images and settings.position_start == "waves":
            self.pos_embed.data[0, 1:] = waves(math.isqrt(positions), width)
        self.blocks = nn.ModuleList(Block(width, settings.heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width, eps=1e-6)
        # DINO's 0.02 at ViT-S's width; a narrower model needs more for the same signal.
        initialise(self, std=0.02 * math.sqrt(384 / width))

    def embed(self, x: Tensor) -> Tensor:
        """Images (B, 3, H, W), or tokens, to tokens (B, 1 + N, D) that know their positions."""
        table = self.pos_embed[:, 1:].mT  # (1, D, positions), to be resized to this view
        if self.reads_images:
            if x.shape[2] % self.patch or x.shape[3] % self.patch:
                raise ValueError(f"{x.shape[3]} x {x.shape[2]} px is no multiple of the patch, {self.patch} px")
            x = self.patch_embed["proj"](x)
            table = table.unflatten(2, (math.isqrt(table.shape[2]), -1))
            if table.shape[2:] != x.shape[2:]:
                table = F.interpolate(table, x.shape[2:], mode="bicubic")
            x = torch.cat([self.cls_token.expand(len(x), -1, -1), x.flatten(2).mT], dim=1)
        else:  # clusters lie on no grid, so their positions are a line
            table = F.interpolate(table, x.shape[1] - 1, mode="linear")
        return x + torch.cat([self.pos_embed[:, :1], table.flatten(2).mT], dim=1)

    def forward(self, x: Tensor, cls_only: bool = False) -> Encoded:
        """Encode images or tokens. With `cls_only`, the result holds the [cls] token alone."""
        x, last = self.embed(x), len(self.blocks) - 1
        for index, block in enumerate(self.blocks):
            # Drop path: an image skips a branch with a chance that rises over the blocks.
            chance = self.drop_path * index / max(last, 1) if self.training else 0
            keep = x.new_empty(2, len(x), 1, 1).bernoulli_(1 - chance) / (1 - chance) if chance else None
            x, q, k = block(x, keep, cls_only and index == last)
        return Encoded(self.norm(x), q, k)


# ---- 3. The losses ---------------------------------------------------------------------------------

STUDENT_TEMPERATURE, CENTRE_MOMENTUM = 0.1, 0.9  # DINO's


class Head(nn.Module):
    """DINO's projection head (§3.2): a [cls] token (..., D) to K cosines, the logits of P(x)."""

    def __init__(self, s: FirstSettings) -> None:
        super().__init__()
        wide = s.head_hidden
        hidden = [nn.Linear(s.width, wide), nn.GELU(), nn.Linear(wide, wide), nn.GELU()] if wide else []
        self.mlp = nn.Sequential(*hidden, nn.Linear(wide or s.width, s.head_bottleneck))
        initialise(self.mlp)
        self.last_layer = nn.Linear(s.head_bottleneck, s.head_out, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """Both the input of the last layer and its rows have unit length."""
        return F.normalize(self.mlp(x), dim=-1) @ F.normalize(self.last_layer.weight, dim=-1).T


def dino_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Eq. 1: each view's P_s must predict the P_t of each global view but its own.

    `student` is log P_s, (B, V, K), with the two global views first; `teacher` is P_t, (B, 2, K).
    """
    # The sum over all pairs is a product of two sums. Then take away each view's pair with itself.
    pairs = (teacher.sum(dim=1) * student.sum(dim=1)).sum(dim=1) - (teacher * student[:, :2]).sum(dim=(1, 2))
    return -pairs.mean() / (2 * (student.shape[1] - 1))  # M = 2 (m + 1)


def surrogate_loss(logits: Tensor, surrogates: Tensor, released: bool) -> Tensor:
    """Eq. 5 and 7: the KL divergence between each global view's attributes and its class's.

    logits (B, 2, K) and each image's surrogate z(y), (B, K), both before their softmax.
    """
    image, surrogate = logits.log_softmax(dim=-1), surrogates.log_softmax(dim=-1)[:, None]
    # The paper writes KL(image ‖ surrogate); the released code has it the other way round.
    p, q = (surrogate, image) if released else (image, surrogate)
    return (p.exp() * (p - q)).sum(dim=-1).mean()


def patch_feature(encoded: Encoded) -> Tensor:
    """Eq. 6, F_p(x) = A_c(x) f_p(x): the patch tokens weighted by [cls]'s attention, (B, D)."""
    return (encoded.cls_attention()[:, None] @ encoded.tokens[:, 1:])[:, 0]


def entropy(p: Tensor) -> Tensor:
    """The mean entropy of distributions along the last axis, in nats."""
    return -torch.xlogy(p, p).sum(dim=-1).mean()


class Objective(nn.Module):
    """All that trains one transformer: both heads, the teacher's centre, and the surrogates.

    A loss with weight 0 gets no parameters, since DistributedDataParallel refuses unused ones.
    """

    centre: Tensor

    def __init__(self, s: FirstSettings, classes: int, first: bool) -> None:
        super().__init__()
        self.settings = s
        self.head = Head(s).requires_grad_(s.dino_weight > 0 or s.class_weight > 0)
        self.teacher_head = copy.deepcopy(self.head).requires_grad_(False)
        self.register_buffer("centre", torch.zeros(s.head_out))
        self.seen: list[Tensor] = []  # the teacher's outputs since the last update
        # Eq. 2: a surrogate z(y) for each class, Gaussian at first. Only stage 1 has patch ones.
        self.surrogates = nn.ParameterDict()
        if s.class_weight:
            self.surrogates["class"] = nn.Parameter(s.surrogate_std * torch.randn(classes, s.head_out))
        if s.patch_weight and first:
            self.surrogates["patch"] = nn.Parameter(torch.randn(classes, s.width))
        self.classifier = nn.Linear(s.width, classes) if s.ce_weight else None

    def forward(
        self, student: Tensor, teacher: Tensor | None, patches: Tensor | None, labels: Tensor,
        temperature: float,
    ) -> dict[str, Tensor]:
        """The unweighted losses, and measures of their health.

        `student` (B, V, D) and `teacher` (B, 2, D) are [cls] tokens; `patches` is F_p, (B, 2, D).
        """
        s, terms = self.settings, {}
        released = s.surrogate_loss == "released"
        logits = self.head(student)
        if teacher is not None:
            # Centring keeps one output from taking every image; a temperature below the
            # student's keeps the outputs from going flat. DINO lives between the two.
            self.seen.append(self.teacher_head(teacher))
            target = ((self.seen[-1] - self.centre) / temperature).softmax(dim=-1)
            terms["dino"] = dino_loss((logits / STUDENT_TEMPERATURE).log_softmax(dim=-1), target)
            terms["teacher_entropy"] = entropy(target)
            # In either collapse, an image's output says nothing about the image, and this is 0.
            terms["teacher_information"] = entropy(target.mean(dim=(0, 1))) - terms["teacher_entropy"]
        # Global views only: a local one may miss the object. The paper's P_s has the student's temperature.
        attributes = {"class": logits[:, :2] / (s.surrogate_temperature if released else STUDENT_TEMPERATURE),
                      "patch": patches}
        for name, z in self.surrogates.items():
            image = attributes[name]
            assert image is not None
            terms[name] = surrogate_loss(image, F.embedding(labels, z), released)  # Eq. 5, Eq. 7
            at_first = s.surrogate_std if name == "class" else 1
            terms[f"{name}_spread"] = z.detach().std(dim=0).mean() / at_first  # between classes; starts at 1
        if self.classifier is not None:
            scores = self.classifier(student[:, :2]).flatten(0, 1)
            terms["ce"] = F.cross_entropy(scores, labels.repeat_interleave(2))
        return terms

    def move_centre(self) -> None:
        """Move the centre towards the teacher's mean output over all of a step's images."""
        if self.seen:
            mean = torch.cat(self.seen).mean(dim=(0, 1))
            if dist.is_available() and dist.is_initialized():
                dist.all_reduce(mean)
                mean /= dist.get_world_size()
            self.centre.lerp_(mean, 1 - CENTRE_MOMENTUM)
            self.seen.clear()


# ---- 4. The cascade --------------------------------------------------------------------------------


class Flow(NamedTuple):
    """What one transformer hands to the next."""

    x: Tensor  # images at first; then [cls] and the pooled tokens, (B, 1 + N, D)
    grid: tuple[int, int] = (0, 0)  # the tokens' grid, while they lie on one
    adjacency: Tensor | None = None  # H of Eq. 8, once they do not
    labels: Tensor | None = None  # the cluster that each former token joined


class Cascade(nn.Module):
    """Figure 1: one to three transformers, with a pooling that halves the tokens between them."""

    def __init__(self, settings: Settings, stages: int = 3) -> None:
        super().__init__()
        self.settings, self.image_size, self.test_crop = settings, settings.view_size(), settings.test_crop
        depths = [settings.depth, settings.stage2_depth, settings.stage2_depth]
        self.sets = nn.ModuleList(ViT(settings, depths[i], stage=i + 1) for i in range(stages))

    def pool(self, encoded: Encoded, flow: Flow) -> Flow:
        """§3.4: halve the patch tokens (rounding up). The [cls] token passes through (§4.2)."""
        s, cls, patches = self.settings, encoded.tokens[:, :1], encoded.tokens[:, 1:]
        height, width = (flow.x.shape[2] // s.patch, flow.x.shape[3] // s.patch) if flow.x.ndim == 4 else flow.grid
        if s.pooling == "grid":
            patches, labels, grid = spectral.grid_pool(patches, height, width)
            return Flow(torch.cat([cls, patches], dim=1), grid=grid, labels=labels)
        released = s.pooling == "released"  # which sums the heads' logits, where we average them
        patches, labels, adjacency = spectral.spectral_pool(
            patches,
            encoded.patch_logits().div_(1 if released else s.heads),
            spectral.grid_adjacency(height, width, cls.device) if flow.adjacency is None else flow.adjacency,
            k=math.ceil(patches.shape[1] / 2), solver=s.solver, released=released,
        )
        return Flow(torch.cat([cls, patches], dim=1), adjacency=adjacency, labels=labels)

    def run(self, flow: Flow, start: int, stop: int, patches: bool = False) -> tuple[list[Encoded], Flow]:
        """Pass `flow` through transformers `start` to `stop` - 1: their outputs, and what flows on.

        The cascade's last transformer computes its patch tokens only if `patches` asks for them.
        """
        outputs = []
        for index in range(start, stop):
            last = index == len(self.sets) - 1
            outputs.append(self.sets[index](flow.x, cls_only=last and not patches))
            if not last:
                flow = self.pool(outputs[-1], flow)
        return outputs, flow

    def stages(self, images: Tensor) -> Tensor:
        """Normalised images (B, 3, H, W) to every transformer's [cls] token, (B, stages, D)."""
        outputs, _ = self.run(Flow(images), 0, len(self.sets))
        return torch.stack([encoded.tokens[:, 0] for encoded in outputs], dim=1)

    def forward(self, images: Tensor) -> Tensor:
        """Normalised images (B, 3, H, W) to the last transformer's [cls] token, (B, D)."""
        return self.stages(images)[:, -1]


# ---- 5. The two training stages --------------------------------------------------------------------


def cosine(start: float, end: float, progress: float) -> float:
    """Half a cosine wave from `start` to `end`, as `progress` goes from 0 to 1."""
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


class Phase(nn.Module):
    """§3.5. "stage1" trains the first transformer; "stage2" freezes it and trains the other two.

    One by one, "stage2" trains only the second, and "stage3" the third. `images` is the size of
    the training set; `start` holds the weights of an earlier phase's `Cascade`.
    """

    def __init__(
        self, name: str, settings: Settings, classes: int, images: int, start: dict[str, Tensor] | None = None
    ) -> None:
        super().__init__()
        s = self.settings = settings
        self.frozen = int(name[-1]) - 1  # how many transformers are already trained
        self.student = make_model(name, s)
        self.student.load_state_dict(self.student.state_dict() | (start or {}))
        # The teacher starts as the student, and shares its frozen transformers.
        frozen = self.student.sets[: self.frozen].requires_grad_(False)
        self.teacher = copy.deepcopy(self.student, memo={id(vit): vit for vit in frozen}).requires_grad_(False)
        trained = range(self.frozen, len(self.student.sets))
        self.objectives = nn.ModuleList(Objective(s, classes, first=index == 0) for index in trained)

        epochs, schedule, warmup, batch_size, self.lr = (
            (s.stage2_epochs, s.stage2_schedule, s.stage2_warmup_epochs, s.stage2_batch_size, s.stage2_lr)
            if self.frozen else (s.epochs, 0, s.warmup_epochs, s.batch_size, s.lr)
        )
        self.epoch_steps = max(images // batch_size, 1)
        self.steps = math.ceil(epochs * self.epoch_steps)
        self.schedule_steps = max(self.steps, schedule * self.epoch_steps)
        self.warmup_steps = min(warmup * self.epoch_steps, self.schedule_steps / 2)
        self.train()

    def train(self, mode: bool = True) -> "Phase":
        """The teacher and the frozen transformers never drop paths."""
        super().train(mode)
        self.teacher.eval()
        return self

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile the blocks alone: they are alike, so it is quick, and pooling stays outside."""
        for module in self.modules():
            if isinstance(module, Block):
                module.compile(*args, **kwargs)

    def loss_weights(self, epoch: float) -> dict[str, float]:
        """The weights of Eq. 9 and Eq. 10."""
        s = self.settings
        alpha, beta = s.class_weight, s.patch_weight
        if s.surrogate_loss == "released":  # scaled up, and the patch loss ends at epoch 250
            alpha, beta = alpha * (30 if self.frozen else 16), beta * 16 * (epoch < 250)
        return {"dino": s.dino_weight, "class": alpha, "patch": beta, "ce": s.ce_weight}

    def forward(self, views: list[Tensor], labels: Tensor, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        """Global views (B, 2, 3, H, W), local ones if any, and labels (B,) to the loss and its terms."""
        s, epoch, batch = self.settings, step / self.epoch_steps, len(labels)
        trained = self.frozen, len(self.student.sets)
        with torch.no_grad():
            # The frozen transformers and their pooling run once, for student and teacher alike.
            flows = [self.student.run(Flow(view.flatten(0, 1)), 0, self.frozen)[1] for view in views]
            teacher = self.teacher.run(flows[0], *trained)[0] if s.dino_weight else None
        use_patches = s.patch_weight > 0 and not self.frozen  # Eq. 10 has no patch loss
        student = [self.student.run(flow, *trained, use_patches and flow is flows[0])[0] for flow in flows]
        patches = patch_feature(student[0][0]).float().unflatten(0, (batch, 2)) if use_patches else None

        def cls(encoded: Encoded) -> Tensor:
            return encoded.tokens[:, 0].float().unflatten(0, (batch, -1))  # (B, views, D)

        cold, warm = s.teacher_temperature
        temperature, weights = cold + (warm - cold) * min(epoch / 30, 1), self.loss_weights(epoch)
        losses, log = [], dict[str, Tensor]()
        with torch.autocast(labels.device.type, enabled=False):  # heads and losses in float32
            for i, objective in enumerate(self.objectives):
                tokens = torch.cat([cls(outputs[i]) for outputs in student], dim=1)
                terms = objective(tokens, cls(teacher[i]) if teacher else None, patches, labels, temperature)
                losses += [weights[name] * terms[name] for name in weights if name in terms]  # Eq. 9, 10
                log |= {f"{name}{self.frozen + i + 1}": term.detach() for name, term in terms.items()}
        return torch.stack(losses).sum(), log

    def make_optimizer(self) -> torch.optim.Optimizer:
        """Eq. 3 and 4 by AdamW, in three groups: weights; biases and norms; surrogates."""
        groups: list[list[Tensor]] = [[], [], []]
        for name, parameter in self.named_parameters():
            if parameter.requires_grad:
                groups[2 if "surrogates" in name else 1 if parameter.ndim == 1 else 0].append(parameter)
        return torch.optim.AdamW([{"params": group} for group in groups], fused=True)

    @torch.no_grad()
    def update(
        self, optimizer: torch.optim.Optimizer, step: int, take_step: Callable[[], object] | None = None
    ) -> None:
        """After `backward`: schedules, clipping, a step (by `take_step` if given), then the teacher."""
        s, progress, warmup = self.settings, step / self.schedule_steps, self.warmup_steps
        if step < warmup:
            lr = self.lr * min((step + 1) / warmup, 1)
        else:
            lr = cosine(self.lr, min(1e-6, self.lr), (step - warmup) / (self.schedule_steps - warmup))
        decay = cosine(*s.weight_decay, progress)
        weights, biases, surrogates = optimizer.param_groups
        weights.update(lr=lr, weight_decay=decay)  # γ1 of Eq. 3
        biases.update(lr=lr, weight_decay=0.0)
        surrogates.update(lr=lr * s.surrogate_lr, weight_decay=decay * s.surrogate_decay)  # γ2 of Eq. 4

        objectives = [module for module in self.objectives if isinstance(module, Objective)]
        if step < self.epoch_steps:  # DINO holds the head's last layer still for an epoch
            for objective in objectives:
                objective.head.last_layer.weight.grad = None
        # Each parameter's gradient is clipped to length 3 on its own; the surrogates' are not.
        grads = [p.grad for p in weights["params"] + biases["params"] if p.grad is not None]
        torch._foreach_mul_(grads, (3 / (torch.stack(torch._foreach_norm(grads)) + 1e-6)).clamp(max=1).unbind())
        (take_step or optimizer.step)()

        # §3.2: the teacher is a moving average of the student.
        pairs: list[tuple[nn.Module, nn.Module]] = [(o.teacher_head, o.head) for o in objectives]
        pairs.append((self.teacher.sets[self.frozen :], self.student.sets[self.frozen :]))
        for teacher, student in pairs:
            share = 1 - cosine(s.teacher_momentum, 1, progress)
            torch._foreach_lerp_([*teacher.parameters()], [*student.parameters()], share)
        for objective in objectives:
            objective.move_centre()

    def export(self) -> dict[str, Cascade]:
        """The models from images to features. The paper evaluates the student."""
        return {"model": self.student, "teacher": self.teacher}

    def diagnose(self, terms: dict[str, float], step: int) -> list[str]:
        """Warnings about failures that look like success, from the logged terms."""
        found = []
        for name, value in terms.items():
            if "spread" in name and value < 0.2:
                found.append("the classes' surrogates have drifted together, so labels teach little: "
                             "lower --surrogate-lr and --surrogate-decay")
            if "information" in name and value < 0.01 and step > max(self.warmup_steps, self.steps / 4):
                found.append("the teacher has collapsed and gives every image the same output: "
                             "lower --teacher-temperature or --lr")
        return found


# `train.py` and `evaluate.py` know a method by the four names below, and `dcap.py` has the same.


def phase_names(settings: Settings, shots: tuple[int, ...]) -> list[str]:
    """A run's phases, in order. One cascade serves any number of shots."""
    return ["stage1", "stage2", "stage3"] if settings.one_by_one else ["stage1", "stage2"]


def feed(name: str, s: Settings) -> dict[str, Any]:
    """The batches that the phase `name` needs: §4.2's multi-crop, as the arguments of `data.View`."""
    c, scale = s.colour, s.image_size / 224  # DINO's blur is in pixels of a 224 px view
    common = dict(jitter=0.8 * c, grey=0.2 * c, sigma=(0.1 * scale, 2 * scale))
    views = [dict(common, size=s.view_size(), count=2, area=s.global_area, blur=(c, 0.1 * c), solarise=(0, 0.2 * c))]
    if s.local_views and s.dino_weight:  # only Eq. 1 reads the local views
        size = s.view_size(s.local_scale)
        views.append(dict(common, size=size, count=s.local_views, area=s.local_area, blur=(0.5 * c,)))
    return dict(batch_size=s.batch_size if name == "stage1" else s.stage2_batch_size, views=views)


def make_model(name: str, settings: Settings, classes: int = 0) -> Cascade:
    """The model that the phase `name` exports, with random weights."""
    return Cascade(settings, {"stage1": 1, "stage2": 2 if settings.one_by_one else 3, "stage3": 3}[name])


make_phase = Phase
