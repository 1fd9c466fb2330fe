"""HCTransformers (He et al., CVPR 2022, arxiv.org/abs/2203.09064). Needs `spectral.py` beside it.

A vision transformer has much to learn and, in few-shot learning, few images to learn it from.
Trained to name its classes, it keeps only what names them, and new classes need more. So this
method teaches it in richer ways. DINO's self-distillation makes all views of an image agree, with
no labels. Labels act only through a "surrogate": a learned description of each class. And between
three transformers in a row, spectral pooling merges patches into regions of the image.

    images            transformer 1               transformer 2               transformer 3
    (B, 3, 224, 224) ─> (B, 1 + 784, D) ─ pool ─> (B, 1 + 392, D) ─ pool ─> (B, 1 + 196, D)
                             │                           │                           │
                           [cls] (B, D)                [cls]                       [cls]
                             │                           │                           │
                           head (B, K)                 head                        head
                        └─ stage 1 trains ─┘        └──────────── stage 2 trains ────────────┘

Each of the 784 tokens is a patch of the image. The one more, [cls], belongs to no patch and sums them
all up. At test time the heads go, and one transformer's [cls] token is the image's feature.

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

Sections: 1. the losses (§3.2 and 3.3, Eq. 1 to 7); 2. one step of stage 1, plainly; 3. the vision
transformer; 4. the cascade (§3.4); 5. the two stages (§3.5, Eq. 9 and 10); 6. settings; 7. what
`train.py` asks of a method; 8. what is ours, and not the paper's.

Shapes: B images, V views of each, N patch tokens, D features, K attributes (the paper's D').
"Released" is what the authors' public code does, where the paper says otherwise or nothing.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or not (__spec__ and __spec__.parent):  # run or copied as loose files
    import spectral
else:  # installed as a package
    from . import spectral

# ---- 1. The losses ---------------------------------------------------------------------------------

STUDENT_TEMPERATURE = 0.1  # DINO's
CENTRE_MOMENTUM = 0.9  # DINO's


def dino_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Eq. 1: from any view of an image, predict what the teacher says about another view of it.

    A head describes a view as a distribution P over K learned "attributes". The teacher is a slow
    average of the student, and sees two large crops, the global views. The student also sees small
    ones, the local views. To agree with the teacher, it has to infer the whole image from a part.

    `student` is log P_s, (B, V, K), with the two global views first; `teacher` is P_t, (B, 2, K).
    """
    spectral.check_shapes(BVK=student, BGK=teacher)
    _require(student.shape[1] >= teacher.shape[1] == 2, "the teacher has 2 views, and the student 2 or more")

    # The loss is a cross-entropy, averaged over pairs of a teacher's view t and a student's view s:
    #     the mean over all s ≠ t of  -(teacher[:, t] * student[:, s]).sum(dim=1)
    # Summed over every pair, those products are a product of two sums. Then take the s = t out again.
    all_pairs = (teacher.sum(dim=1) * student.sum(dim=1)).sum(dim=1)
    same_view = (teacher * student[:, :2]).sum(dim=(1, 2))
    count = 2 * (student.shape[1] - 1)  # the paper's M: each of 2 global views with the V - 1 others
    return -(all_pairs - same_view).mean() / count


def surrogate_loss(logits: Tensor, surrogates: Tensor, released: bool) -> Tensor:
    """Eq. 5 and 7: pull an image's description towards that of its class.

    Cross-entropy would press every image of a class onto one label, and so throw away what the
    labels do not need. Here each class instead owns a free vector z(y), its surrogate (Eq. 2), whose
    softmax is a distribution like an image's. The gradient goes both ways: images move towards
    their surrogate, and it moves towards them. It ends as a soft portrait of the class, and two
    classes that are alike may share attributes.

    logits (B, 2, K) of the global views, and each image's surrogate (B, K), both before their softmax.
    Eq. 5 gives it the head's logits. Eq. 7 gives it `patch_feature`, with other surrogates and K = D.
    """
    spectral.check_shapes(BVK=logits, BK=surrogates)
    log_image = logits.log_softmax(dim=-1)
    log_class = surrogates.log_softmax(dim=-1)[:, None]  # one for both views
    if released:
        return _kl_divergence(log_class, log_image)  # the authors' code has it this way round
    return _kl_divergence(log_image, log_class)  # and their paper this way


def patch_feature(encoded: Encoded) -> Tensor:
    """Eq. 6, F_p(x) = A_c(x) f_p(x): one vector for all patch tokens, (B, D), which Eq. 7 supervises.

    A label says nothing about any one patch, which may be background. The [cls] token attends
    mostly to the object, so its attention chooses the patches that the label is to teach.
    """
    attention = encoded.cls_attention()[:, None]  # (B, 1, N)
    patch_tokens = encoded.tokens[:, 1:].float()  # (B, N, D)
    with _full_precision(attention):
        return (attention @ patch_tokens)[:, 0]


def _full_precision(x: Tensor) -> torch.autocast:
    """Under autocast, products round to 8 or 11 bits. That suits the transformers, but not the losses."""
    return torch.autocast(x.device.type, enabled=False)


def _kl_divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    """KL(p ‖ q) along the last axis, averaged over the others."""
    return (log_p.exp() * (log_p - log_q)).sum(dim=-1).mean()


def entropy(p: Tensor) -> Tensor:
    """The mean entropy of distributions along the last axis, in nats."""
    return -torch.xlogy(p, p).sum(dim=-1).mean()


class Head(nn.Module):
    """DINO's projection head (§3.2): a [cls] token (..., D) to the logits of K attributes."""

    def __init__(self, s: FirstSettings) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        if s.head_hidden:
            layers += [nn.Linear(s.width, s.head_hidden), nn.GELU()]
            layers += [nn.Linear(s.head_hidden, s.head_hidden), nn.GELU()]
        layers.append(nn.Linear(s.head_hidden or s.width, s.head_bottleneck))
        self.mlp = nn.Sequential(*layers)
        initialise(self.mlp)
        self.last_layer = nn.Linear(s.head_bottleneck, s.head_out, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        """An attribute is a direction, and its logit is a cosine. So only a temperature can sharpen P."""
        direction = F.normalize(self.mlp(x), dim=-1)
        attributes = F.normalize(self.last_layer.weight, dim=-1)
        return direction @ attributes.T


# ---- 2. One step of stage 1, plainly ---------------------------------------------------------------


def stage1_step(
    student: ViT,
    teacher: ViT,
    objective: Objective,
    optimizer: torch.optim.Optimizer,
    views: list[Tensor],
    labels: Tensor,
) -> Tensor:
    """Eq. 9 and its update, for `views` of (B, 3, H, W) each, the two global ones first. Returns the loss.

    `objective` holds the two heads, the centre and the surrogates. This is all there is to stage 1.
    `Phase` computes the same, and adds schedules, clipping, the ablations and the later stages.
    """
    # The teacher describes the two global views. Centred and sharpened, that is the student's target.
    with torch.no_grad():
        teacher_cls = torch.stack([teacher(view).tokens[:, 0] for view in views[:2]], dim=1)
        teacher_logits = objective.teacher_head(teacher_cls)  # (B, 2, K)
        target = ((teacher_logits - objective.centre) / 0.04).softmax(dim=-1)

    # The student describes every view by its [cls] token, and the global ones by their patches too.
    encoded = [student(view) for view in views]
    logits = objective.head(torch.stack([each.tokens[:, 0] for each in encoded], dim=1))  # (B, V, K)
    patches = torch.stack([patch_feature(each) for each in encoded[:2]], dim=1)  # Eq. 6, (B, 2, D)

    # Eq. 9 adds up Eq. 1, 5 and 7. The paper's α = 1 and β = 0.1 are 16 times as large in its code.
    z = objective.surrogates
    loss = dino_loss((logits / STUDENT_TEMPERATURE).log_softmax(dim=-1), target)
    loss = loss + 16 * surrogate_loss(logits[:, :2], z["class"][labels], released=True)
    loss = loss + 1.6 * surrogate_loss(patches, z["patch"][labels], released=True)

    # Eq. 3 and 4. The student, its head and the surrogates all follow the gradient.
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

    # The teacher gets none. It trails the student, as the centre trails the teacher's mean output.
    _move_towards(teacher, student, 0.004)
    _move_towards(objective.teacher_head, objective.head, 0.004)
    objective.centre.lerp_(teacher_logits.mean(dim=(0, 1)), 1 - CENTRE_MOMENTUM)
    return loss.detach()


def _move_towards(teacher: nn.Module, student: nn.Module, share: float) -> None:
    """teacher += share * (student - teacher), for all of their weights and running statistics."""
    its, theirs = ([x for x in each.state_dict().values() if x.is_floating_point()] for each in (teacher, student))
    torch._foreach_lerp_(its, theirs, share)  # a `_foreach` function does the same to each tensor of a list


# ---- 3. The vision transformer ---------------------------------------------------------------------
# An ordinary ViT. Its parameters have DINO's names, so published weights load as they are.


class Encoded(NamedTuple):
    """A transformer's output, with its last block's queries and keys.

    Fused attention never forms the paper's matrix A. Eq. 6 and 8 rebuild the parts that they need.
    """

    tokens: Tensor  # (B, 1 + N, D): the [cls] token f_c(x), then the patch tokens f_p(x)
    q: Tensor  # (B, heads, 1 + N, D / heads)
    k: Tensor

    def cls_attention(self) -> Tensor:
        """A_c of Eq. 6, (B, N): [cls]'s attention, summed over heads, as shares of the patches."""
        with _full_precision(self.q):
            logits = self.q[:, :, :1].float() @ self.k.float().mT / math.sqrt(self.q.shape[-1])
        attention = logits.softmax(dim=-1).sum(dim=1)  # (B, 1, 1 + N)
        to_patches = attention[:, 0, 1:]  # without [cls]'s attention to itself
        return to_patches / to_patches.sum(dim=-1, keepdim=True).clamp(min=1e-30)

    def patch_logits(self) -> Tensor:
        """A_p of Eq. 8 before its softmax, summed over heads: (B, N, N), in float32."""
        # With the heads side by side again, (B, N, D), one product sums over them.
        q = self.q[:, :, 1:].detach().float().transpose(1, 2).flatten(2)
        k = self.k[:, :, 1:].detach().float().transpose(1, 2).flatten(2)
        with _full_precision(q):
            return (q / math.sqrt(self.q.shape[-1])) @ k.mT


class Block(nn.Module):
    """A pre-norm transformer block: self-attention, then an MLP, each added to its input."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.attn = nn.ModuleDict({"qkv": nn.Linear(width, 3 * width), "proj": nn.Linear(width, width)})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, 4 * width), "fc2": nn.Linear(4 * width, width)})

    def forward(self, x: Tensor, keep: Tensor | None, cls_only: bool) -> Encoded:
        """x is (B, 1 + N, D); `keep` (2, B, 1, 1) scales the two branches, for drop path."""
        qkv = self.attn["qkv"](self.norm1(x))
        qkv = qkv.unflatten(2, (3, self.heads, -1))  # (B, 1 + N, 3, heads, D / heads)
        q, k, v = (part.transpose(1, 2) for part in qkv.unbind(2))
        if cls_only:  # nobody will read the patch tokens, so skip three quarters of the work
            x = x[:, :1]
            q = q[:, :, :1]

        # Tokens exchange information. The fused form saves memory, but on a CPU its bfloat16 gradient is slow.
        if q.is_cpu and q.dtype == torch.bfloat16 and k.shape[2] < 128:
            attended = (q / math.sqrt(q.shape[-1]) @ k.mT).softmax(dim=-1) @ v
        else:
            attended = F.scaled_dot_product_attention(q, k, v)
        branch = self.attn["proj"](attended.transpose(1, 2).flatten(2))
        x = x + (branch if keep is None else branch * keep[0])

        # Then each works on its own.
        hidden = F.gelu(self.mlp["fc1"](self.norm2(x)))
        branch = self.mlp["fc2"](hidden)
        x = x + (branch if keep is None else branch * keep[1])
        return Encoded(x, q, k)


class ViT(nn.Module):
    """One of the three transformers. The first reads images; the later ones read pooled tokens."""

    def __init__(self, settings: FirstSettings, depth: int, stage: int = 1) -> None:
        super().__init__()
        width = settings.width
        self.patch = settings.patch
        self.drop_path = settings.drop_path
        self.reads_images = stage == 1

        side = settings.view_size() // self.patch
        if self.reads_images:
            self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(3, width, self.patch, stride=self.patch)})
            self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
            positions = (settings.position_grid or side) ** 2
        else:
            positions = math.ceil(side**2 / 2 ** (stage - 1))  # §3.5: 784, 392, 196
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + positions, width))

        self.blocks = nn.ModuleList(Block(width, settings.heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width, eps=1e-6)
        # DINO's 0.02 at ViT-S's width; a narrower model needs more for the same signal.
        initialise(self, std=0.02 * math.sqrt(384 / width))

    def embed(self, x: Tensor) -> Tensor:
        """Images (B, 3, H, W), or tokens, to tokens (B, 1 + N, D) that know their positions."""
        # The positions were learned for a global view, and are resized to fit this one.
        positions = self.pos_embed[:, 1:].mT  # (1, D, positions)
        if self.reads_images:
            height, width = x.shape[2:]
            if height % self.patch or width % self.patch:
                raise spectral.Refusal(f"{width} x {height} px is no multiple of the patch, {self.patch} px")
            grid = self.patch_embed["proj"](x)  # (B, D, rows, columns)
            positions = positions.unflatten(2, (math.isqrt(positions.shape[2]), -1))
            if positions.shape[2:] != grid.shape[2:]:
                positions = F.interpolate(positions, grid.shape[2:], mode="bicubic")
            x = torch.cat([self.cls_token.expand(len(x), -1, -1), grid.flatten(2).mT], dim=1)
        else:  # clusters lie on no grid, so their positions are a line
            positions = F.interpolate(positions, x.shape[1] - 1, mode="linear")
        cls_position = self.pos_embed[:, :1]
        return x + torch.cat([cls_position, positions.flatten(2).mT], dim=1)

    def forward(self, x: Tensor, cls_only: bool = False) -> Encoded:
        """Encode images or tokens. With `cls_only`, the result holds the [cls] token alone."""
        x = self.embed(x)
        last = len(self.blocks) - 1
        for index, block in enumerate(self.blocks):
            # Drop path: an image skips a branch with a chance that rises over the blocks.
            # The branches that stay are scaled up, so that the mean is the same as at test time.
            chance = self.drop_path * index / max(last, 1)
            keep = None
            if self.training and chance > 0:
                keep = x.new_empty(2, len(x), 1, 1).bernoulli_(1 - chance) / (1 - chance)
            x, q, k = block(x, keep, cls_only and index == last)
        return Encoded(self.norm(x), q, k)


def initialise(module: nn.Module, std: float = 0.02) -> None:
    """DINO's start for every linear layer in `module`: small normal weights, and no bias."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=std)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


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
        self.settings = settings
        self.image_size = settings.view_size()
        self.test_crop = settings.test_crop
        depths = [settings.depth, settings.stage2_depth, settings.stage2_depth]
        self.sets = nn.ModuleList(_make_vit(settings, depths[i], i + 1) for i in range(stages))  # the paper's word

    def forward(self, images: Tensor) -> Tensor:
        """Normalised images (B, 3, H, W) to the last transformer's [cls] token, (B, D)."""
        return self.stages(images)[:, -1]

    def stages(self, images: Tensor) -> Tensor:
        """Normalised images (B, 3, H, W) to every transformer's [cls] token, (B, stages, D)."""
        spectral.check_shapes(BCHW=images)
        outputs, _ = self.run(Flow(images), 0, len(self.sets))
        return torch.stack([encoded.tokens[:, 0] for encoded in outputs], dim=1)

    def keep_stages(self, count: int) -> None:
        """Drop all transformers after the first `count`."""
        del self.sets[count:]

    def run(self, flow: Flow, start: int, stop: int, patches: bool = False) -> tuple[list[Encoded], Flow]:
        """Pass `flow` through transformers `start` to `stop` - 1: their outputs, and what flows on.

        The cascade's last transformer computes its patch tokens only if `patches` asks for them.
        """
        outputs = []
        for index in range(start, stop):
            is_last = index == len(self.sets) - 1
            encoded = self.sets[index](flow.x, cls_only=is_last and not patches)
            outputs.append(encoded)
            if not is_last:
                flow = self.pool(encoded, flow)
        return outputs, flow

    def pool(self, encoded: Encoded, flow: Flow) -> Flow:
        """§3.4: halve the patch tokens (rounding up). The [cls] token passes through (§4.2)."""
        s = self.settings
        cls, patches = encoded.tokens[:, :1], encoded.tokens[:, 1:]
        height, width = flow.grid
        if flow.x.ndim == 4:  # the transformer read images
            height, width = flow.x.shape[2] // s.patch, flow.x.shape[3] // s.patch

        if s.pooling == "grid":
            patches, labels, grid = spectral.grid_pool(patches, height, width)
            return Flow(torch.cat([cls, patches], dim=1), grid=grid, labels=labels)

        # Eq. 8's two inputs: the last block's attention, and which tokens touch.
        logits = encoded.patch_logits()
        if s.pooling != "released":  # that code sums over the heads, where we take their mean
            logits /= s.heads
        adjacency = flow.adjacency
        if adjacency is None:
            adjacency = spectral.grid_adjacency(height, width, cls.device)

        patches, labels, adjacency = self._algorithm_1(patches, logits, adjacency)
        return Flow(torch.cat([cls, patches], dim=1), adjacency=adjacency, labels=labels)

    def _algorithm_1(self, patches: Tensor, logits: Tensor, adjacency: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        s = self.settings
        options: dict[str, Any] = dict(
            k=math.ceil(patches.shape[1] / 2),
            solver=s.solver,
            released=s.pooling == "released",
            power=2 if s.seeding == "kmeans++" else math.inf,
        )
        if s.seeding == "farthest" or self.training:
            return spectral.spectral_pool(patches, logits, adjacency, **options)

        # k-means++ is random, and a test image's feature must not depend on its place in a batch.
        # So pool the images one by one, each with the same random numbers.
        results = []
        for image in zip(patches[:, None], logits[:, None], adjacency.expand_as(logits), strict=True):
            generator = torch.Generator(patches.device).manual_seed(0)
            results.append(spectral.spectral_pool(*image, **options, generator=generator))
        pooled, labels, joined = zip(*results, strict=True)
        return torch.cat(pooled), torch.cat(labels), torch.cat(joined)


# ---- 5. The two stages -----------------------------------------------------------------------------


class Objective(nn.Module):
    """All that trains one transformer: the student's and teacher's heads, the centre and the surrogates."""

    centre: Tensor

    def __init__(self, s: FirstSettings, classes: int, first: bool) -> None:
        super().__init__()
        # A loss with weight 0 gets nothing to train: DistributedDataParallel refuses unused parameters.
        self.settings, self.first = s, first
        self.head = Head(s).requires_grad_(s.dino_weight > 0 or s.class_weight > 0)
        self.teacher_head = copy.deepcopy(self.head).requires_grad_(False)
        self.register_buffer("centre", torch.zeros(s.head_out))  # the teacher's running mean output
        self.seen: list[Tensor] = []  # the teacher's outputs since the last update

        # Eq. 2. One surrogate a class, Gaussian at first, and trained like any other weight. A class
        # surrogate describes the head's output; a patch surrogate, in stage 1 alone, describes F_p.
        self.surrogates = nn.ParameterDict()
        if s.class_weight:
            self.surrogates["class"] = nn.Parameter(s.surrogate_std * torch.randn(classes, s.head_out))
        if s.patch_weight and first:
            self.surrogates["patch"] = nn.Parameter(torch.randn(classes, s.width))

        self.classifier = nn.Linear(s.width, classes) if s.ce_weight else None  # Table 6's baseline

    def forward(
        self, student: Tensor, teacher: Tensor | None, patches: Tensor | None, labels: Tensor, epoch: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Eq. 9 for the first transformer, or a later one's share of Eq. 10; and the terms to log.

        `student` (B, V, D) and `teacher` (B, 2, D) are [cls] tokens; `patches` is F_p, (B, 2, D).
        """
        s = self.settings
        released = s.surrogate_loss == "released"
        logits = self.head(student)  # (B, V, K)
        losses = {}  # each is (weight, term). Whatever is put here is trained, and logged
        watched = {}  # measures of health, which are only logged

        # The paper prints α = 1 and β = 0.1. Its code scales both, so stage 1 really uses 16 and 1.6.
        # In stage 2 it sums the class loss over the 30 images on one GPU, where we take the mean.
        alpha, beta = s.class_weight, s.patch_weight
        if released:
            alpha *= 16 if self.first else 30
            beta *= 16 if epoch < 250 else 0  # that code also ends the patch loss here

        # Eq. 1. Student and teacher could agree trivially, on one output for all images. Taking
        # away the centre keeps any one attribute from winning always. A temperature below the
        # student's keeps the outputs from going flat. DINO lives between the two.
        if teacher is not None:
            teacher_logits = self.teacher_head(teacher)
            if self.training:
                self.seen.append(teacher_logits)
            cold, warm = s.teacher_temperature  # a sharp start keeps the first epochs stable
            temperature = cold + (warm - cold) * min(epoch / 30, 1)
            target = ((teacher_logits - self.centre) / temperature).softmax(dim=-1)
            prediction = (logits / STUDENT_TEMPERATURE).log_softmax(dim=-1)
            losses["dino"] = s.dino_weight, dino_loss(prediction, target)
            watched["teacher_entropy"] = entropy(target)
            # In either collapse, an image's output says nothing about the image, and this is 0.
            watched["teacher_information"] = entropy(target.mean(dim=(0, 1))) - watched["teacher_entropy"]

        # Eq. 5, on the global views alone: a local one may miss the object that the label names.
        if "class" in self.surrogates:
            z = self.surrogates["class"]
            attributes = logits[:, :2] / (s.surrogate_temperature if released else STUDENT_TEMPERATURE)
            of_each_image = F.embedding(labels, z)  # z[labels], (B, K)
            losses["class"] = alpha, surrogate_loss(attributes, of_each_image, released)
            # This loss is also 0 if all classes share one surrogate, so watch how far apart they are.
            watched["class_spread"] = z.std(dim=0).mean() / s.surrogate_std

        # Eq. 7. The same for the patch tokens, which have no head: the softmax is over their D features.
        if patches is not None:
            z = self.surrogates["patch"]
            losses["patch"] = beta, surrogate_loss(patches, F.embedding(labels, z), released)
            watched["patch_spread"] = z.std(dim=0).mean()

        if self.classifier is not None:
            scores = self.classifier(student[:, :2]).flatten(0, 1)
            losses["ce"] = s.ce_weight, F.cross_entropy(scores, labels.repeat_interleave(2))

        loss = torch.stack([weight * term for weight, term in losses.values()]).sum()
        return loss, {name: term for name, (_, term) in losses.items()} | watched

    def move_centre(self) -> None:
        """Move the centre towards the teacher's mean output over all of a step's images."""
        if not self.seen:
            return
        mean = torch.cat(self.seen).mean(dim=(0, 1))
        if dist.is_available() and dist.is_initialized():  # each process saw a part of the batch
            dist.all_reduce(mean)
            mean /= dist.get_world_size()
        self.centre.lerp_(mean, 1 - CENTRE_MOMENTUM)
        self.seen.clear()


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
        # What `start` lacks stays random, and its transformers beyond this phase's are left out.
        surplus = tuple(f"sets.{index}." for index in range(len(self.student.sets), 3))
        usable = {key: weight for key, weight in (start or {}).items() if not key.startswith(surplus)}
        self.student.load_state_dict(self.student.state_dict() | usable)
        frozen = self.student.sets[: self.frozen].requires_grad_(False)

        # The teacher starts as a copy of the student. `memo` makes it share the frozen transformers.
        self.teacher = copy.deepcopy(self.student, memo={id(vit): vit for vit in frozen})
        self.teacher.requires_grad_(False)

        trained = range(self.frozen, len(self.student.sets))
        self.objectives: Any = nn.ModuleList(Objective(s, classes, first=index == 0) for index in trained)

        if self.frozen:  # stage 2 runs only the start of a longer schedule
            epochs, schedule, warmup = s.stage2_epochs, s.stage2_schedule, s.stage2_warmup_epochs
            batch_size, self.lr = s.stage2_batch_size, s.stage2_lr
        else:
            epochs, schedule, warmup = s.epochs, 0, s.warmup_epochs
            batch_size, self.lr = s.batch_size, s.lr
        self.epoch_steps = max(images // batch_size, 1)
        self.steps = math.ceil(epochs * self.epoch_steps)
        self.schedule_steps = max(self.steps, schedule * self.epoch_steps)
        self.warmup_steps = min(warmup * self.epoch_steps, self.schedule_steps / 2)
        self.train()

    def forward(self, views: list[Tensor], labels: Tensor, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        """Eq. 9 or 10, and its terms, from global views (B, 2, 3, H, W), local ones if any, and labels (B,)."""
        s = self.settings
        _require(views[0].shape[1] == 2, "the first tensor holds each image's two global views")
        batch = len(labels)
        epoch = step / self.epoch_steps
        start, stop = self.frozen, len(self.student.sets)  # the transformers in training
        with_patches = s.patch_weight > 0 and not self.frozen  # Eq. 10 has no patch loss

        # The frozen transformers and their pooling run once, for student and teacher alike. In
        # stage 1 there are none, so the flows are the images themselves.
        flows = []
        for view in views:
            spectral.check_shapes(BVCHW=view, B=labels)
            images = Flow(view.flatten(0, 1))  # (B × views, 3, H, W)
            with torch.no_grad():
                _, flow = self.student.run(images, 0, start)
            flows.append(flow)
        global_views, *local_views = flows

        # The teacher sees the global views, and gets no gradient. Each run gives a list, with an
        # output for each transformer in training.
        teacher = None
        if s.dino_weight:
            with torch.no_grad():
                teacher, _ = self.teacher.run(global_views, start, stop)

        # The student sees every view. The two sizes cannot share a batch.
        student_global, _ = self.student.run(global_views, start, stop, with_patches)
        student_local = [self.student.run(flow, start, stop)[0] for flow in local_views]

        patches = None
        if with_patches:
            patches = patch_feature(student_global[0]).unflatten(0, (batch, 2))  # Eq. 6

        def cls_tokens(encoded: Encoded) -> Tensor:
            return encoded.tokens[:, 0].float().unflatten(0, (batch, -1))  # (B, views, D)

        # Each transformer has heads and surrogates of its own, and their losses add up.
        losses = []
        log = {}
        for i, objective in enumerate(self.objectives):
            student_cls = torch.cat([cls_tokens(run[i]) for run in (student_global, *student_local)], dim=1)
            teacher_cls = cls_tokens(teacher[i]) if teacher else None
            with _full_precision(labels):
                loss, terms = objective(student_cls, teacher_cls, patches, labels, epoch)
            losses.append(loss)
            log.update({f"{name}{start + i + 1}": term.detach() for name, term in terms.items()})
        return torch.stack(losses).sum(), log

    def make_optimizer(self) -> torch.optim.Optimizer:
        """Eq. 3 and 4 by AdamW. `update` gives each of the three groups its rate and decay."""
        weights, biases, surrogates = [], [], []
        for name, parameter in self.named_parameters():
            if not parameter.requires_grad:
                continue
            if "surrogates" in name:
                surrogates.append(parameter)
            elif parameter.ndim == 1:  # biases and norms
                biases.append(parameter)
            else:
                weights.append(parameter)
        return _make_adamw([{"params": weights}, {"params": biases}, {"params": surrogates}], self.student)

    @torch.no_grad()
    def update(
        self, optimizer: torch.optim.Optimizer, step: int, take_step: Callable[[], object] | None = None
    ) -> None:
        """After `backward`: set the rates, clip, step, then move the teacher.

        A loss scaler passes its own step as `take_step`.
        """
        s = self.settings
        progress = step / self.schedule_steps

        # 1. DINO's schedules: the rate warms up and then falls, while the weight decay rises.
        if step < self.warmup_steps:
            lr = self.lr * min((step + 1) / self.warmup_steps, 1)
        else:
            since_warmup = (step - self.warmup_steps) / (self.schedule_steps - self.warmup_steps)
            lr = cosine(self.lr, min(1e-6, self.lr), since_warmup)
        decay = cosine(*s.weight_decay, progress)
        weights, biases, surrogates = optimizer.param_groups
        weights.update(lr=lr, weight_decay=decay)  # γ1 of Eq. 3
        biases.update(lr=lr, weight_decay=0.0)
        surrogates.update(lr=lr * s.surrogate_lr, weight_decay=decay * s.surrogate_decay)  # γ2 of Eq. 4

        # 2. The attributes stand still for the first epoch, while the features are still noise.
        if step < self.epoch_steps:
            for objective in self.objectives:
                objective.head.last_layer.weight.grad = None

        # 3. Clip each gradient to length 3 on its own, except the surrogates'.
        gradients = [p.grad for p in weights["params"] + biases["params"] if p.grad is not None]
        lengths = torch.stack(torch._foreach_norm(gradients))
        shrink = (3 / (lengths + 1e-6)).clamp(max=1)
        torch._foreach_mul_(gradients, shrink.unbind())

        # 4. Eq. 3 and 4.
        (take_step or optimizer.step)()

        # 5. The teacher moves a little towards the student, and ever less (§3.2).
        share = 1 - cosine(s.teacher_momentum, 1, progress)
        _move_towards(self.teacher.sets[self.frozen :], self.student.sets[self.frozen :], share)
        for objective in self.objectives:
            _move_towards(objective.teacher_head, objective.head, share)
            objective.move_centre()

    def export(self) -> dict[str, Cascade]:
        """The models from images to features. The paper evaluates the student."""
        return {"model": self.student, "teacher": self.teacher}

    def train(self, mode: bool = True) -> Phase:
        """The teacher, and the frozen transformers that it shares, never drop paths."""
        super().train(mode)
        self.teacher.eval()
        return self

    def compile(self, *args: Any, **kwargs: Any) -> None:
        """Compile the blocks alone: they are alike, so it is quick, and pooling stays outside."""
        # A block is compiled for each size of view, with and without gradients and drop path: about
        # 20 variants. Past its limit of 8, PyTorch would run the rest uncompiled.
        config = torch._dynamo.config
        config.cache_size_limit = max(config.cache_size_limit, 64)
        for module in self.modules():
            if isinstance(module, Block):
                module.compile(*args, **kwargs)


def cosine(start: float, end: float, progress: float) -> float:
    """Half a cosine wave from `start` to `end`, as `progress` goes from 0 to 1."""
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


# ---- 6. Settings -----------------------------------------------------------------------------------
# The defaults are the paper's. Each setting is a flag of `train.py hct`; its source is in brackets.
# `FirstSettings` are those that a finished stage 1 has fixed; `Settings` adds the rest.


def _setting(default: Any, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class FirstSettings:
    """The model, the views, the losses, and stage 1"""

    patch: int = _setting(8, "side of a patch in pixels (§4.2: ViT-S/8)")
    width: int = _setting(384, "features of a token (ViT-S; ViT-Ti has 192)")
    depth: int = _setting(12, "blocks of the first transformer (ViT-S)")
    heads: int = _setting(6, "attention heads (ViT-S; ViT-Ti has 3)")
    position_grid: int = _setting(0, "side of the position embedding; 0 fits a global view (DINO)")
    drop_path: float = _setting(0.1, "chance that the student skips a branch of its last block (DINO)")
    head_hidden: int = _setting(2048, "width of the projection head's MLP; 0: a linear layer instead (DINO)")
    head_bottleneck: int = _setting(256, "its output (DINO)")
    head_out: int = _setting(8192, "D', the number of attributes (§3.3)")

    image_size: int = _setting(224, "side of a global view, rounded to whole patches (§4.2)")
    local_scale: float = _setting(3 / 7, "side of a local view as a share of that (§4.2: 96 px)")
    local_views: int = _setting(8, "m, local views of each image (§4.2)")
    global_area: tuple[float, float] = _setting((0.4, 1.0), "share of the image in a global view (DINO)")
    local_area: tuple[float, float] = _setting((0.05, 0.4), "and in a local view (DINO)")
    colour: float = _setting(1.0, "scales the chances of jitter, grey, blur and solarising (DINO)")
    test_crop: float = _setting(0.875, "share of the shorter side that evaluation sees (released: 224/256)")

    dino_weight: float = _setting(1.0, "weight of Eq. 1; 0 with --ce-weight 1 is a plain supervised ViT")
    class_weight: float = _setting(1.0, "α, weight of the class surrogate loss, before the released scale (Eq. 9, 10)")
    patch_weight: float = _setting(0.1, "β, weight of the patch surrogate loss, before the released scale (Eq. 9)")
    ce_weight: float = _setting(0.0, 'weight of cross-entropy on the [cls] token (1 in Table 6\'s "CE")')
    surrogate_loss: Literal["released", "paper"] = _setting("released", "which reading of Eq. 5 and 7")
    surrogate_temperature: float = _setting(1.0, "of the head's output in the released Eq. 5 (released: none)")
    surrogate_std: float = _setting(1.0, "of the class surrogates at first; large ones are sharp targets (released)")
    # The authors' code never averages the surrogates' gradients, so each of their 8 GPUs has a copy, moved by
    # an eighth of the images. One shared copy at their rate draws the classes together much sooner. This
    # slower rate matches the drift of eight in a simulation, and keeps their rate × decay.
    surrogate_lr: float = _setting(
        0.6, "γ2 / γ1, the surrogates' rate over the weights' (Eq. 4; released: 1, 8 copies)"
    )
    surrogate_decay: float = _setting(1.67, "their weight decay over the weights' (released: 1)")

    teacher_momentum: float = _setting(0.996, "of the teacher's moving average, rising to 1 (DINO)")
    teacher_temperature: tuple[float, float] = _setting((0.04, 0.07), "at first and after 30 epochs (DINO)")
    weight_decay: tuple[float, float] = _setting((0.04, 0.4), "at the start and the end (DINO)")
    epochs: float = _setting(400, "length of stage 1 (Table 5)")
    warmup_epochs: float = _setting(40, "of the learning rate; at most half the schedule (released)")
    batch_size: int = _setting(128, "images a step, over all processes (released)")
    lr: float = _setting(2e-3, "γ1, AdamW's peak learning rate (released)")

    # These are section 8's, and are off by default.
    position_start: Literal["noise", "waves"] = _setting("noise", "the position embedding's first values (ours: waves)")
    stem: int = _setting(0, "3×3 convolutions in the place of the patch embedding, one or more a halving (ours)")
    muon: float = _setting(0.0, "train the first transformer by Muon, at this multiple of AdamW's rate (ours)")
    mirror_pooling: bool = _setting(False, "embed an image with its mirror image, except in training (ours)")

    def view_size(self, scale: float = 1.0) -> int:
        """The side of a view in pixels: `scale` of the image size, to the nearest whole patch."""
        return round(self.image_size * scale / self.patch) * self.patch


@dataclass(frozen=True)
class Settings(FirstSettings):
    """Stage 2: the pooling, and the second and third transformers"""

    pooling: Literal["spectral", "released", "grid"] = _setting("spectral", "Eq. 8, ours or released; or a grid")
    solver: Literal["eigh", "filter"] = _setting("eigh", "exact eigenvectors (Algorithm 1), or a faster approximation")
    seeding: Literal["farthest", "kmeans++"] = _setting(
        "farthest", "each new centre is the farthest point (released), or drawn at random (Algorithm 1)"
    )
    one_by_one: bool = _setting(False, "train the second transformer, then the third (Table 10)")
    stage2_start: Literal["model", "teacher"] = _setting(
        "model", "stage 2 freezes stage 1's student (released), or its teacher if that validates at least as well"
    )
    stage2_depth: int = _setting(12, "blocks of each later transformer (Table 4: ViT-S)")
    stage2_epochs: float = _setting(2, "length of stage 2 (Table 5)")
    stage2_schedule: float = _setting(50, "epochs of the schedules whose start it runs; 0: all (our guess)")
    stage2_warmup_epochs: float = _setting(10, "of the learning rate; at most half the schedule (released)")
    stage2_batch_size: int = _setting(240, "images a step, over all processes (released)")
    stage2_lr: float = _setting(2e-4, "AdamW's peak learning rate (released)")

    def __post_init__(self) -> None:
        """Refuse what cannot be trained, before any work is done."""
        positive = "patch width depth heads head_bottleneck head_out test_crop epochs batch_size lr "
        positive += "surrogate_temperature surrogate_std stage2_depth stage2_epochs stage2_batch_size stage2_lr"
        for name in positive.split():
            _require(getattr(self, name) > 0, f"--{name.replace('_', '-')} must be above 0")
        smallest_view = self.view_size(self.local_scale if self.local_views else 1)
        _require(self.width % self.heads == 0, "--width must be a multiple of --heads")
        _require(smallest_view >= 2 * self.patch, "views need 2 x 2 patches: raise --image-size or lower --patch")
        _require(self.drop_path < 1, "--drop-path must be below 1")
        shares = self.colour, self.local_scale, self.test_crop, self.teacher_momentum
        _require(max(shares) <= 1, "--colour, --local-scale, --test-crop and --teacher-momentum are at most 1")
        _require(min(self.teacher_temperature) > 0, "--teacher-temperature must be above 0")
        for low, high in (self.global_area, self.local_area):
            _require(0 < low <= high <= 1, "--global-area and --local-area must rise within 0 to 1")
        _require(
            self.dino_weight + self.class_weight + self.ce_weight > 0,
            "one of --dino-weight, --class-weight and --ce-weight must be above 0",
        )
        _require(self.pooling != "released" or self.solver == "eigh", "--pooling released needs --solver eigh")
        _require(not self.stem or 2**self.stem % self.patch == 0, "--stem must be able to halve --patch down to 1")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise spectral.Refusal(message)


# ---- 7. What `train.py` asks of a method -----------------------------------------------------------
# None of these names is needed to use the classes above. `dcap.py` has the same, and section 8
# has `make_model` and `PRESETS`.

PHASES = ("stage1", "stage2")  # what --phase calls the first and the second
TEST_TASKS = 10_000  # §4.2
TEST_ALL_QUERIES = True  # §4.2: every other image of a class is a query
CLASS_WEIGHTS = ()  # the surrogates are no part of the exported model


def phase_names(settings: Settings, shots: tuple[int, ...]) -> list[str]:
    """A run's phases, in order. One cascade serves any number of shots."""
    return ["stage1", "stage2", "stage3"] if settings.one_by_one else ["stage1", "stage2"]


def parent(name: str, settings: Settings) -> str | None:
    """The phase that the phase `name` starts from."""
    return {"stage2": "stage1", "stage3": "stage2"}.get(name)


def serving_order(names: Collection[str], shot: int) -> list[str]:
    """Those of `names` that are this method's phases, the one to evaluate first."""
    return [name for name in ("stage3", "stage2", "stage1") if name in names]


def feed(name: str, s: Settings) -> dict[str, Any]:
    """The batches that the phase `name` needs: §4.2's multi-crop, as the arguments of `data.View`."""
    c = s.colour
    scale = s.image_size / 224  # DINO's blur is in pixels of a 224 px view
    common = dict(jitter=0.8 * c, grey=0.2 * c, sigma=(0.1 * scale, 2 * scale))

    # The first global view is always blurred. The second seldom is, and it alone may be solarised.
    views = [dict(common, size=s.view_size(), count=2, area=s.global_area, blur=(c, 0.1 * c), solarise=(0, 0.2 * c))]
    if s.local_views and s.dino_weight:  # only Eq. 1 reads the local views
        size = s.view_size(s.local_scale)
        views.append(dict(common, size=size, count=s.local_views, area=s.local_area, blur=(0.5 * c,)))
    return dict(batch_size=s.batch_size if name == "stage1" else s.stage2_batch_size, views=views)


make_phase = Phase


def starting_candidates(name: str, settings: Settings) -> tuple[str, ...]:
    """Which models of an earlier checkpoint the phase `name` may start from. Validation chooses among them."""
    if name == "stage2" and settings.stage2_start == "teacher":
        return "teacher", "model"  # after a short stage 1, the teacher still lags far behind the student
    return ("model",)


def architecture(name: str, s: Settings) -> dict[str, Any]:
    """The settings that the weights of the phase `name` fix, and that `--init` therefore takes from them."""
    grid = s.position_grid or s.view_size() // s.patch
    fixed = dict(patch=s.patch, width=s.width, depth=s.depth, heads=s.heads, position_grid=grid, stem=s.stem)
    if name != "stage1":
        fixed["stage2_depth"] = s.stage2_depth
    return fixed


def stage_count(name: str, settings: Settings) -> int:
    """How many transformers the model of the phase `name` has."""
    return {"stage1": 1, "stage2": 2 if settings.one_by_one else 3, "stage3": 3}[name]


# ---- 8. Not in the paper: recipes for a CPU --------------------------------------------------------
# The paper trains ViT-S/8 for days on 8 GPUs. Its losses and its pooling stay as they are here, and
# a few things help a small transformer to learn in an hour.


def make_model(name: str, settings: Settings, classes: int = 0) -> Cascade:
    """The model that the phase `name` exports, with random weights: the paper's, unless the settings ask for more."""
    kind = _MirroredCascade if settings.mirror_pooling else Cascade
    return kind(settings, stage_count(name, settings))


class _MirroredCascade(Cascade):
    """Facing says little of a class, so average it away: embed an image and its mirror image."""

    def stages(self, images: Tensor) -> Tensor:
        return (super().stages(images) + super().stages(images.flip(-1))) / 2


def _make_vit(settings: FirstSettings, depth: int, stage: int) -> ViT:
    """The paper's `ViT`, unless the settings ask for a stem or for waves."""
    vit = ViT(settings, depth, stage)
    if stage == 1 and settings.stem:
        vit.patch_embed["proj"] = _make_stem(settings)
    if stage == 1 and settings.position_start == "waves":
        vit.pos_embed.data[0, 1:] = _waves(math.isqrt(vit.pos_embed.shape[1] - 1), settings.width)
    return vit


def _make_stem(s: FirstSettings) -> nn.Module:
    """Small convolutions in the place of one large one (Xiao et al., 2021): images to a grid of tokens.

    A transformer needs many images to learn that near pixels belong together. A convolution knows it.
    """
    stem = nn.Sequential()
    channels, stride = 3, 1
    for index in range(1, s.stem + 1):  # halve the map until a cell is a patch, and widen it as it shrinks
        halve = nn.MaxPool2d(2) if stride < s.patch else nn.Identity()
        stride = min(2 * stride, s.patch)
        wider = s.width if index == s.stem else s.width * stride // (2 * s.patch)
        stem.extend([nn.Conv2d(channels, wider, 3, padding=1, bias=False), halve, nn.BatchNorm2d(wider), nn.GELU()])
        channels = wider
    return stem.to(memory_format=torch.channels_last)  # type: ignore[call-overload]  # the fastest layout


def _waves(side: int, width: int) -> Tensor:
    """Sines and cosines of each patch's row and column, (side², width): near patches start alike."""
    count = math.ceil(width / 4)
    # The fastest wave turns a quarter a patch, and the slowest about a quarter over the whole side.
    angles = torch.arange(side)[:, None] * math.pi / 2 * side ** -(torch.arange(count) / count)
    line = torch.cat([angles.sin(), angles.cos()], dim=1) / 2  # (side, width / 2)
    of_row = line.repeat_interleave(side, dim=0)
    of_column = line.repeat(side, 1)
    return torch.cat([of_row, of_column], dim=1)[:, :width]


def _make_adamw(groups: list[dict[str, Any]], student: Cascade) -> torch.optim.AdamW:
    """The paper's AdamW, unless the settings ask for Muon."""
    if student.settings.muon:
        return _Muon(groups, student)
    return torch.optim.AdamW(groups, fused=True)


class _Muon(torch.optim.AdamW):
    """AdamW, but the first transformer's matrices and kernels take orthogonal steps (Jordan et al., 2024).

    A few directions dominate a matrix's gradient, and they limit the rate. With all of a step's
    singular values near 1, the rare directions learn as fast.
    """

    def __init__(self, groups: list[dict[str, Any]], student: Cascade) -> None:
        super().__init__(groups)
        self.multiple = student.settings.muon
        self.matrices = [x.weight for x in student.sets[0].modules() if isinstance(x, nn.Linear | nn.Conv2d)]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        rate, decay = self.multiple * self.param_groups[0]["lr"], self.param_groups[0]["weight_decay"]
        for weight in self.matrices:
            if weight.grad is None:  # it is frozen
                continue
            if not self.state[weight]:  # AdamW's `load_state_dict` wants a step in every state
                self.state[weight] = dict(step=torch.zeros(()), velocity=torch.zeros_like(weight))
            velocity = self.state[weight]["velocity"].mul_(0.9).add_(weight.grad)
            direction = (weight.grad + 0.9 * velocity).flatten(1)  # Nesterov's momentum
            tallness = max(len(direction) / direction.shape[1], 1)  # a tall matrix has shorter rows
            weight *= 1 - rate * decay
            weight -= rate * math.sqrt(tallness) * _orthogonalise(direction).view_as(weight)
            weight.grad = None  # so AdamW passes over it
        super().step()


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Roughly U Vᵀ, for the matrix U S Vᵀ, by five Newton-Schulz steps."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalise(matrix.T).T.contiguous()
    x = matrix / (matrix.norm() + 1e-7)  # all singular values are now at most 1
    for _ in range(5):  # an odd polynomial acts on the singular values alone; this one drives them to about 1
        square = x @ x.T
        x = 3.4445 * x + (-4.775 * square + 2.0315 * square @ square) @ x
    return x


# Chosen on CIFAR-FS's validation classes. With minutes to spend, labels must teach fast.
SMALL = dict(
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
    # Surrogates that are sharp, heavy and slow: at the weights' own rate they drift together.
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

# The same, for hours. Chosen on those classes too, in runs of three epochs; docs/papers.md gives the reasons.
TUNED = dict(
    SMALL,
    # Convolutions make 64 tokens, for one wide block.
    patch=4,
    stem=4,
    width=192,
    depth=1,
    head_bottleneck=192,
    mirror_pooling=True,
    # A faster optimiser, and a heavier patch loss.
    muon=25,
    weight_decay=(0.05, 0.05),
    patch_weight=1.0,
    epochs=12,
    batch_size=128,
    stage2_batch_size=128,
    # The teacher averages the student's last steps, and so does better on new classes.
    stage2_start="teacher",
    stage2_lr=3e-4,
)

PRESETS = {"paper": {}, "small": SMALL, "tuned": TUNED}  # what each changes of the defaults
DEMO = dict(epochs=6)  # and what `small` changes again on the demo set
ONE_VIEW = dict(mirror_pooling=False)  # what makes a model embed an image as it is, and only so
