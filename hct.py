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

Each of the 784 tokens is a patch of the image. One extra token, [cls], belongs to no patch and summarises
them all. At test time the heads are dropped, and one transformer's [cls] token is the image's feature.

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

We depart from the paper in four places:

- The surrogate losses (Eq. 5 and 7) follow the authors' code. It reverses the KL divergence, uses larger weights
  and a temperature of 1, and ends the patches' loss at epoch 250.
- The pooling's graph (Eq. 8) is built from attention logits, as in the authors' code. Unlike that code, we take
  the softmax over a token's neighbours alone.
- The paper copies a cluster's gradient to each of its tokens. We use the true gradient of their mean, which
  reproduces the losses of the authors' code.
- In the authors' code each GPU has its own surrogates. We share one set, at a lower learning rate.

Sections: 1. the losses (§3.2 and 3.3, Eq. 1 to 7); 2. the vision transformer; 3. the cascade (§3.4);
4. the two stages of training (§3.5, Eq. 9 and 10); 5. the paper's settings.

Shapes: B images, V views of each, N patch tokens, D features, K attributes (the paper's D').
In names and settings, "released" means "as in the authors' public code". "Stage 1" and "stage 2" are the two
phases of training. Only in `Cascade`'s `stages`, as in `evaluate.py --stage`, does the word mean a transformer.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or not (__spec__ and __spec__.parent):  # run or copied as loose files
    import spectral
else:  # installed as a package
    from . import spectral

# ---- 1. The losses ---------------------------------------------------------------------------------

# These are DINO's.
STUDENT_TEMPERATURE = 0.1
TEMPERATURE_WARMUP_EPOCHS = 30  # the teacher's temperature rises for this long
CENTRE_MOMENTUM = 0.9


def dino_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Eq. 1: from any view of an image, predict what the teacher says about another view of it.

    A head describes a view as a distribution P over K learned "attributes". The teacher is a slow
    average of the student, and sees two large crops, the global views. The student also sees small
    ones, the local views. To agree with the teacher, it has to infer the whole image from a part.

    `student` is log P_s, (B, V, K), with the two global views first; `teacher` is P_t, (B, 2, K).
    """
    spectral.check_shapes((student, "B, V, K"), (teacher, "B, 2, K"))

    # Each of the teacher's views is the target for every other view of the student.
    cross_entropies = []
    for teachers_view, target in enumerate(teacher.unbind(1)):
        for students_view, log_prediction in enumerate(student.unbind(1)):
            if students_view != teachers_view:
                cross_entropies.append(-(target * log_prediction).sum(dim=-1))  # (B,)
    return torch.stack(cross_entropies).mean()  # over the paper's M pairs, and over the images


def surrogate_loss(logits: Tensor, surrogates: Tensor, released: bool) -> Tensor:
    """Eq. 5 and 7: pull an image's description towards that of its class.

    Cross-entropy would press every image of a class onto one label, and so throw away what the
    labels do not need. Here each class instead owns a free vector z(y), its surrogate (Eq. 2), whose
    softmax is a distribution like an image's. The gradient goes both ways: images move towards
    their surrogate, and it moves towards them. It ends as a soft label for the class, and two
    classes that are alike may share attributes.

    logits (B, 2, K) of the global views, and each image's surrogate (B, K), both before their softmax.
    Training calls this twice: on the head's output (Eq. 5), and on pooled patch tokens, which have a second
    set of surrogates (Eq. 7).
    """
    spectral.check_shapes((logits, "B, V, K"), (surrogates, "B, K"))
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
    """Turn autocast off. Half precision suits the transformers, but not the losses."""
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
        """Each logit is the cosine between the token's projection and one attribute's weight vector."""
        direction = F.normalize(self.mlp(x), dim=-1)
        attributes = F.normalize(self.last_layer.weight, dim=-1)
        return direction @ attributes.T


# ---- 2. The vision transformer ---------------------------------------------------------------------
# An ordinary ViT. Its parameters have DINO's names, so published weights load as they are.


class Encoded(NamedTuple):
    """A transformer's output, with its last block's queries and keys.

    Fused attention never forms the paper's matrix A. Eq. 6 and 8 rebuild the parts that they need.
    """

    tokens: Tensor  # (B, 1 + N, D): the [cls] token f_c(x), then the patch tokens f_p(x)
    q: Tensor  # (B, heads, 1 + N, D / heads)
    k: Tensor

    def cls_attention(self) -> Tensor:
        """A_c of Eq. 6, (B, N): [cls]'s attention, summed over heads, and scaled to sum to 1 over the patches."""
        cls_query = self.q[:, :, :1].float()
        keys = self.k.float()
        with _full_precision(keys):
            logits = cls_query @ keys.mT / math.sqrt(keys.shape[-1])
        attention = logits.softmax(dim=-1).sum(dim=1)  # (B, 1, 1 + N)
        to_patches = attention[:, 0, 1:]  # without [cls]'s attention to itself
        return to_patches / to_patches.sum(dim=-1, keepdim=True).clamp(min=1e-30)

    def patch_logits(self) -> Tensor:
        """A_p of Eq. 8 before its softmax, summed over heads: (B, N, N), in float32."""

        def heads_side_by_side(x: Tensor) -> Tensor:
            of_patches = x[:, :, 1:].detach().float()
            return of_patches.transpose(1, 2).flatten(2)  # (B, N, D), so that one product sums over the heads

        q = heads_side_by_side(self.q)
        k = heads_side_by_side(self.k)
        with _full_precision(q):
            return (q / math.sqrt(self.q.shape[-1])) @ k.mT


class Block(nn.Module):
    """A pre-norm transformer block: self-attention, then an MLP, each added to its input."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.attn = nn.ModuleDict()
        self.attn["qkv"] = nn.Linear(width, 3 * width)
        self.attn["proj"] = nn.Linear(width, width)
        self.mlp = nn.ModuleDict()
        self.mlp["fc1"] = nn.Linear(width, 4 * width)
        self.mlp["fc2"] = nn.Linear(4 * width, width)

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
            logits = q / math.sqrt(q.shape[-1]) @ k.mT
            attended = logits.softmax(dim=-1) @ v
        else:
            attended = F.scaled_dot_product_attention(q, k, v)
        branch = self.attn["proj"](attended.transpose(1, 2).flatten(2))
        x = x + (branch if keep is None else branch * keep[0])

        # Then the MLP transforms each token on its own.
        hidden = F.gelu(self.mlp["fc1"](self.norm2(x)))
        branch = self.mlp["fc2"](hidden)
        x = x + (branch if keep is None else branch * keep[1])
        return Encoded(x, q, k)


class ViT(nn.Module):
    """One of the three transformers. The first reads images; a later one reads tokens after 1 or 2 `poolings`."""

    def __init__(self, settings: FirstSettings, depth: int, poolings: int = 0) -> None:
        super().__init__()
        width = settings.width
        self.patch = settings.patch
        self.drop_path = settings.drop_path
        self.reads_images = poolings == 0

        side = settings.view_size() // self.patch
        if self.reads_images:
            self.patch_embed = nn.ModuleDict()
            self.patch_embed["proj"] = nn.Conv2d(3, width, self.patch, stride=self.patch)
            self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
            positions = (settings.position_grid or side) ** 2
        else:
            positions = math.ceil(side**2 / 2**poolings)  # §3.5: 784, 392, 196
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + positions, width))

        self.blocks = nn.ModuleList(Block(width, settings.heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width, eps=1e-6)
        # DINO's standard deviation is 0.02 at ViT-S's width. A narrower model needs larger weights for the same signal.
        initialise(self, std=0.02 * math.sqrt(384 / width))

    def embed(self, x: Tensor) -> Tensor:
        """Images (B, 3, H, W), or tokens, to tokens (B, 1 + N, D) with position embeddings added."""
        # The position embeddings were learned for a global view, and are resized to fit this one.
        positions = self.pos_embed[:, 1:].mT  # (1, D, positions)
        if self.reads_images:
            height, width = x.shape[2:]
            if height % self.patch or width % self.patch:
                raise spectral.Refusal(f"{width} x {height} px is not a multiple of the patch size, {self.patch} px")
            grid = self.patch_embed["proj"](x)  # (B, D, rows, columns)
            positions = positions.unflatten(2, (math.isqrt(positions.shape[2]), -1))
            if positions.shape[2:] != grid.shape[2:]:
                positions = F.interpolate(positions, grid.shape[2:], mode="bicubic")
            cls_tokens = self.cls_token.expand(x.shape[0], -1, -1)
            patch_tokens = grid.flatten(2).mT
            x = torch.cat([cls_tokens, patch_tokens], dim=1)
        else:  # clusters lie on no grid, so their position embeddings are resized in one dimension
            positions = F.interpolate(positions, x.shape[1] - 1, mode="linear")
        cls_position = self.pos_embed[:, :1]
        return x + torch.cat([cls_position, positions.flatten(2).mT], dim=1)

    def forward(self, x: Tensor, cls_only: bool = False) -> Encoded:
        """Encode images or tokens. With `cls_only`, the result holds the [cls] token alone."""
        x = self.embed(x)
        last = len(self.blocks) - 1
        for index, block in enumerate(self.blocks):
            # Drop path: an image skips a branch with a probability that rises over the blocks.
            # The branches that stay are scaled up, so that the mean is the same as at test time.
            probability = self.drop_path * index / max(last, 1)
            keep = None
            if self.training and probability > 0:
                survival = 1 - probability
                survives = x.new_empty(2, len(x), 1, 1).bernoulli_(survival)
                keep = survives / survival
            x, q, k = block(x, keep, cls_only and index == last)
        return Encoded(self.norm(x), q, k)


def initialise(module: nn.Module, std: float = 0.02) -> None:
    """DINO's initialisation for every linear layer in `module`: small normal weights, and no bias."""
    for layer in module.modules():
        if isinstance(layer, nn.Linear):
            nn.init.normal_(layer.weight, std=std)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)


# ---- 3. The cascade --------------------------------------------------------------------------------


class Flow(NamedTuple):
    """What one transformer hands to the next."""

    x: Tensor  # images at first; then [cls] and the pooled tokens, (B, 1 + N, D)
    grid: tuple[int, int] = (0, 0)  # the tokens' rows and columns, while they lie on a grid
    adjacency: Tensor | None = None  # H of Eq. 8, once they do not
    labels: Tensor | None = None  # the cluster that each former token joined


class Cascade(nn.Module):
    """Figure 1: one to three transformers, its `stages`, with a pooling that halves the tokens between them."""

    def __init__(self, settings: Settings, stages: int = 3) -> None:
        super().__init__()
        self.settings = settings
        self.image_size = settings.view_size()
        self.test_crop = settings.test_crop
        # The paper calls each transformer a "set" of blocks.
        self.sets = nn.ModuleList(self.make_transformer(index) for index in range(stages))

    def make_transformer(self, index: int) -> ViT:
        """Transformer 0, 1 or 2, with random weights."""
        depth = self.settings.depth if index == 0 else self.settings.stage2_depth
        return ViT(self.settings, depth, poolings=index)

    def forward(self, images: Tensor) -> Tensor:
        """Normalised images (B, 3, H, W) to the last transformer's [cls] token, (B, D)."""
        return self.stages(images)[:, -1]

    def stages(self, images: Tensor) -> Tensor:
        """Normalised images (B, 3, H, W) to every transformer's [cls] token, (B, stages, D)."""
        spectral.check_shapes((images, "B, 3, H, W"))
        cls_tokens, _ = self.run(self.enter(images), range(len(self.sets)))
        return cls_tokens

    def enter(self, images: Tensor) -> Flow:
        """The first transformer's input: images (B, 3, H, W), and their grid of patches."""
        height, width = images.shape[2:]
        return Flow(images, grid=(height // self.settings.patch, width // self.settings.patch))

    def run(self, flow: Flow, indices: range) -> tuple[Tensor, Flow]:
        """Pass `flow` through some transformers: their [cls] tokens (B, transformers, D), and the next one's input."""
        cls_tokens = []
        for index in indices:
            is_last = index == len(self.sets) - 1
            encoded = self.sets[index](flow.x, cls_only=is_last)
            cls_tokens.append(encoded.tokens[:, 0])
            if not is_last:
                flow = self.pool(encoded, flow)
        return torch.stack(cls_tokens, dim=1), flow

    def pool(self, encoded: Encoded, flow: Flow) -> Flow:
        """§3.4: halve the patch tokens (rounding up). The [cls] token passes through (§4.2)."""
        s = self.settings
        cls, patches = encoded.tokens[:, :1], encoded.tokens[:, 1:]
        height, width = flow.grid

        if s.pooling == "grid":
            patches, labels, grid = spectral.grid_pool(patches, height, width)
            return Flow(torch.cat([cls, patches], dim=1), grid=grid, labels=labels)

        # Eq. 8's two inputs: the last block's attention, and which tokens touch.
        logits = encoded.patch_logits()
        if s.pooling != "released":  # the authors' code sums over the heads, where we take their mean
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
        adjacency = adjacency.expand_as(logits)
        for image in zip(patches[:, None], logits[:, None], adjacency, strict=True):
            generator = torch.Generator(patches.device).manual_seed(0)
            results.append(spectral.spectral_pool(*image, **options, generator=generator))
        pooled, labels, joined = zip(*results, strict=True)
        return torch.cat(pooled), torch.cat(labels), torch.cat(joined)


# ---- 4. The two stages of training -----------------------------------------------------------------
# A training step is `loss, terms = phase(...)`, then `loss.backward()`, then `phase.update(...)`. For stage 1,
# read `Phase.stage1_loss`, which encodes the views; `Objective.forward`, which scores them; and `Phase.update`.


class Phase(nn.Module):
    """§3.5. "stage1" trains the first transformer; "stage2" freezes it and trains the other two.

    With `one_by_one`, "stage2" trains only the second, and "stage3" the third. `images` is the size of
    the training set; `start` holds the weights of an earlier phase's `Cascade`.
    """

    model_class = Cascade  # a subclass of this phase may train another

    def __init__(
        self, name: str, settings: Settings, classes: int, images: int, start: dict[str, Tensor] | None = None
    ) -> None:
        super().__init__()
        s = self.settings = settings
        self.name = name
        self.trained = trained_transformers(name, s)  # their indices; all before them are frozen
        self.frozen = range(self.trained.start)

        # What `start` lacks stays random, and its transformers beyond this phase's are left out.
        self.student = self.model_class(s, stages=self.trained.stop)
        surplus = tuple(f"sets.{index}." for index in range(self.trained.stop, 3))
        weights = self.student.state_dict()
        for key, weight in (start or {}).items():
            if not key.startswith(surplus):
                weights[key] = weight
        self.student.load_state_dict(weights)

        # The teacher starts as a copy of the student. The two share any frozen transformers.
        self.teacher = copy.deepcopy(self.student)
        for index in self.frozen:
            self.teacher.sets[index] = self.student.sets[index]
        self.teacher.requires_grad_(False)

        # Each transformer in training has heads and surrogates of its own.
        objectives = [Objective(s, classes, first=index == 0) for index in self.trained]
        self.objectives = cast(list[Objective], nn.ModuleList(objectives))

        if name == "stage1":
            epochs = planned_epochs = s.epochs
            warmup_epochs = s.warmup_epochs
            batch_size = s.batch_size
            self.lr = s.lr
        else:  # stage 2 runs only the start of a longer schedule
            epochs, planned_epochs = s.stage2_epochs, s.stage2_schedule
            warmup_epochs = s.stage2_warmup_epochs
            batch_size = s.stage2_batch_size
            self.lr = s.stage2_lr
        self.epoch_steps = max(images // batch_size, 1)
        self.steps = math.ceil(epochs * self.epoch_steps)
        self.schedule_steps = max(self.steps, planned_epochs * self.epoch_steps)
        self.warmup_steps = min(warmup_epochs * self.epoch_steps, self.schedule_steps / 2)
        self.train()

    def forward(self, views: list[Tensor], labels: Tensor, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss and its terms, from a list of global views (B, 2, 3, H, W) and any local ones, and labels (B,)."""
        if isinstance(views, Tensor):
            raise spectral.Refusal(f"expected a list of tensors (B, V, 3, H, W), but got a tensor {tuple(views.shape)}")
        spectral.check_shapes((views[0], "B, 2, 3, H, W"), (labels, "B"))
        for local_views in views[1:]:
            spectral.check_shapes((local_views, "B, V, 3, H, W"), (labels, "B"))

        batches = [view.flatten(0, 1) for view in views]  # one for each size of view, (B × views, 3, H, W)
        stage_loss = self.stage1_loss if self.name == "stage1" else self.stage2_loss
        return stage_loss(batches, labels, epoch=step / self.epoch_steps)

    def stage1_loss(self, batches: list[Tensor], labels: Tensor, epoch: float) -> tuple[Tensor, dict[str, Tensor]]:
        """Eq. 9 and its terms. `batches` holds the global views (B × 2, 3, H, W), and then any local ones."""
        s = self.settings
        student = self.student.sets[0]
        teacher = self.teacher.sets[0]
        objective = self.objectives[0]
        global_views, *local_views = batches

        # The teacher describes the two global views by their [cls] tokens. It gets no gradient.
        teacher_cls = None
        if s.dino_weight:
            with torch.no_grad():
                teacher_tokens = teacher(global_views, cls_only=True).tokens
            teacher_cls = _by_image(teacher_tokens[:, 0], labels)  # (B, 2, D)

        # The student describes every view by its [cls] token. Views of two sizes cannot share a batch.
        needs_patches = s.patch_weight > 0  # without them, the last block can skip the patch tokens
        encoded_global = student(global_views, cls_only=not needs_patches)
        encoded_local = [student(views, cls_only=True) for views in local_views]
        cls_by_size = []
        for encoded in (encoded_global, *encoded_local):
            cls_by_size.append(_by_image(encoded.tokens[:, 0], labels))
        student_cls = torch.cat(cls_by_size, dim=1)  # (B, V, D)

        # The student also pools each global view's patch tokens (Eq. 6).
        patches = None
        if needs_patches:
            patches = _by_image(patch_feature(encoded_global), labels)  # (B, 2, D)

        # Eq. 9 adds up Eq. 1, 5 and 7. In the log, a term ends in its transformer's number.
        with _full_precision(labels):
            loss, terms = objective(student_cls, teacher_cls, patches, labels, epoch)
        return loss, {f"{name}1": term for name, term in terms.items()}

    def stage2_loss(self, batches: list[Tensor], labels: Tensor, epoch: float) -> tuple[Tensor, dict[str, Tensor]]:
        """Eq. 10 and its terms: stage 1's loss without the patches, for each of the later transformers."""
        # The frozen transformers and their pooling run once, for student and teacher alike.
        flows = []
        for views in batches:
            with torch.no_grad():
                _, flow = self.student.run(self.student.enter(views), self.frozen)
            flows.append(flow)

        # The teacher goes on with the global views.
        teacher_cls = None
        if self.settings.dino_weight:
            with torch.no_grad():
                cls_tokens, _ = self.teacher.run(flows[0], self.trained)
            teacher_cls = _by_image(cls_tokens, labels)  # (B, 2, transformers, D)

        # The student goes on with all views.
        cls_by_size = []
        for flow in flows:
            cls_tokens, _ = self.student.run(flow, self.trained)
            cls_by_size.append(_by_image(cls_tokens, labels))
        student_cls = torch.cat(cls_by_size, dim=1)  # (B, V, transformers, D)

        # The transformers' losses add up.
        losses, log = [], {}
        for place, objective in enumerate(self.objectives):
            its_teacher_cls = None if teacher_cls is None else teacher_cls[:, :, place]
            with _full_precision(labels):
                loss, terms = objective(student_cls[:, :, place], its_teacher_cls, None, labels, epoch)
            losses.append(loss)
            number = self.trained[place] + 1
            log.update({f"{name}{number}": term for name, term in terms.items()})
        return torch.stack(losses).sum(), log

    def parameter_groups(self) -> list[dict[str, Any]]:
        """The weights that are trained, in three groups. `update` gives each its learning rate and weight decay."""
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
        return [{"params": weights}, {"params": biases}, {"params": surrogates}]

    def make_optimizer(self) -> torch.optim.Optimizer:
        """AdamW, for Eq. 3 and 4."""
        return torch.optim.AdamW(self.parameter_groups(), fused=True)

    @torch.no_grad()
    def update(
        self, optimizer: torch.optim.Optimizer, step: int, take_step: Callable[[], object] | None = None
    ) -> None:
        """After `backward`: set the learning rates, clip, step, then update the teacher.

        A loss scaler passes its own step as `take_step`.
        """
        s = self.settings
        progress = step / self.schedule_steps

        # 1. DINO's schedules: the learning rate warms up and then falls, while the weight decay rises.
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

        # 2. The head's last layer is frozen for the first epoch, while the features are still noise.
        if step < self.epoch_steps:
            for objective in self.objectives:
                objective.head.last_layer.weight.grad = None

        # 3. Clip each parameter's gradient to a norm of 3, except the surrogates'.
        gradients = [p.grad for p in weights["params"] + biases["params"] if p.grad is not None]
        norms = torch.stack(torch._foreach_norm(gradients))
        shrink = (3 / (norms + 1e-6)).clamp(max=1)
        torch._foreach_mul_(gradients, shrink.unbind())

        # 4. Eq. 3 and 4. The student, its head and the surrogates all follow the gradient.
        (take_step or optimizer.step)()

        # 5. The teacher is an exponential moving average (EMA) of the student, with a momentum that rises to 1 (§3.2).
        momentum = cosine(s.teacher_momentum, 1, progress)
        for index, objective in zip(self.trained, self.objectives, strict=True):
            _ema_update(self.teacher.sets[index], self.student.sets[index], momentum)
            _ema_update(objective.teacher_head, objective.head, momentum)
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


class Objective(nn.Module):
    """One transformer's loss, with its heads and surrogates. To change what is trained, edit `forward`."""

    centre: Tensor

    def __init__(self, s: FirstSettings, classes: int, first: bool) -> None:
        super().__init__()
        self.settings = s
        # A loss with weight 0 gets no trainable parameters, because DistributedDataParallel refuses unused ones.
        self.head = Head(s).requires_grad_(s.dino_weight > 0 or s.class_weight > 0)
        self.teacher_head = copy.deepcopy(self.head).requires_grad_(False)
        self.register_buffer("centre", torch.zeros(s.head_out))  # the running mean of the teacher's output
        self.teacher_outputs: list[Tensor] = []  # since the last update, for the centre

        # Eq. 2. There is one surrogate for each class, Gaussian at first, and trained by its gradient. A class
        # surrogate describes the head's output. A patch surrogate describes F_p, for the `first` transformer only.
        self.surrogates = nn.ParameterDict()
        if s.class_weight:
            self.surrogates["class"] = nn.Parameter(s.surrogate_std * torch.randn(classes, s.head_out))
        if s.patch_weight and first:
            self.surrogates["patch"] = nn.Parameter(torch.randn(classes, s.width))
        self.classifier = nn.Linear(s.width, classes) if s.ce_weight else None  # Table 6's baseline

        # The weights α of Eq. 5 and β of Eq. 7 are 1 and 0.1 in the paper. The authors' code, which we follow by
        # default, multiplies both by 16.
        self.released = s.surrogate_loss == "released"
        if self.released:
            # In stage 2 that code sums Eq. 5 over the 30 images on one GPU, where we take the mean.
            self.alpha = s.class_weight * (16 if first else 30)
            self.beta = s.patch_weight * 16
            self.class_temperature = s.surrogate_temperature
            self.patch_epochs: float = 250  # Eq. 7 then ends
        else:  # as the paper prints them
            self.alpha = s.class_weight
            self.beta = s.patch_weight
            self.class_temperature = STUDENT_TEMPERATURE
            self.patch_epochs = math.inf

    def forward(
        self, student: Tensor, teacher: Tensor | None, patches: Tensor | None, labels: Tensor, epoch: float
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Eq. 9 for the first transformer, or a later one's part of Eq. 10; and the terms to log.

        `student` (B, V, D) and `teacher` (B, 2, D) are [cls] tokens; `patches` is F_p, (B, 2, D).
        """
        s = self.settings
        logits = self.head(student)  # (B, V, K)
        losses = {}  # each is (weight, term). Whatever is put here is trained, and logged
        diagnostics = {}  # these are only logged

        # Eq. 1. From every view, the student predicts what the teacher says.
        if teacher is not None:
            target = self.teachers_target(teacher, epoch)  # (B, 2, K)
            prediction = (logits / STUDENT_TEMPERATURE).log_softmax(dim=-1)
            losses["dino"] = s.dino_weight, dino_loss(prediction, target)
            diagnostics["teacher_entropy"] = entropy(target)
            # The mutual information between an image and its output. It is 0 if the teacher has collapsed.
            diagnostics["teacher_information"] = entropy(target.mean(dim=(0, 1))) - diagnostics["teacher_entropy"]

        # Eq. 5, on the global views alone: a local one may miss the object that the label names.
        if "class" in self.surrogates:
            z = self.surrogates["class"]
            global_logits = logits[:, :2] / self.class_temperature
            surrogates = F.embedding(labels, z)  # z[labels], (B, K)
            losses["class"] = self.alpha, surrogate_loss(global_logits, surrogates, self.released)
            # This loss is also 0 if all classes share one surrogate, so watch how far apart they are.
            diagnostics["class_spread"] = z.std(dim=0).mean() / s.surrogate_std

        # Eq. 7. The same for the patch tokens, which have no head: the softmax is over their D features.
        if patches is not None:
            z = self.surrogates["patch"]
            surrogates = F.embedding(labels, z)  # (B, D)
            weight = self.beta if epoch < self.patch_epochs else 0
            losses["patch"] = weight, surrogate_loss(patches, surrogates, self.released)
            diagnostics["patch_spread"] = z.std(dim=0).mean()

        # Table 6's baseline, which is off by default: plain cross-entropy on the global views.
        if self.classifier is not None:
            scores = self.classifier(student[:, :2]).flatten(0, 1)
            losses["ce"] = s.ce_weight, F.cross_entropy(scores, labels.repeat_interleave(2))

        loss = torch.stack([weight * term for weight, term in losses.values()]).sum()
        terms = {name: term for name, (_, term) in losses.items()} | diagnostics
        return loss, {name: term.detach() for name, term in terms.items()}

    def teachers_target(self, teacher: Tensor, epoch: float) -> Tensor:
        """P_t of Eq. 1, (B, 2, K), from the teacher's [cls] tokens (B, 2, D).

        Student and teacher could agree trivially, on one output for all images. DINO prevents that collapse
        in two ways. Subtracting the centre keeps any one attribute from always winning. A temperature below
        the student's keeps the outputs from becoming uniform.
        """
        logits = self.teacher_head(teacher)
        if self.training:
            self.teacher_outputs.append(logits)
        initial, final = self.settings.teacher_temperature  # it starts low, for stability
        temperature = initial + (final - initial) * min(epoch / TEMPERATURE_WARMUP_EPOCHS, 1)
        return ((logits - self.centre) / temperature).softmax(dim=-1)

    def move_centre(self) -> None:
        """Move the centre towards the teacher's mean output over all of a step's images."""
        if not self.teacher_outputs:
            return
        mean = torch.cat(self.teacher_outputs).mean(dim=(0, 1))
        if dist.is_available() and dist.is_initialized():  # each process saw a part of the batch
            dist.all_reduce(mean)
            mean /= dist.get_world_size()
        self.centre.lerp_(mean, 1 - CENTRE_MOMENTUM)
        self.teacher_outputs.clear()


def trained_transformers(name: str, settings: Settings) -> range:
    """The indices of the transformers that the phase `name` trains."""
    in_stage2 = range(1, 2) if settings.one_by_one else range(1, 3)
    by_name = {"stage1": range(0, 1), "stage2": in_stage2, "stage3": range(2, 3)}
    _require(name in by_name, f"the phase must be stage1, stage2 or stage3, and not {name}")
    return by_name[name]


def _by_image(rows: Tensor, labels: Tensor) -> Tensor:
    """Group a row for each view by image, in float32: (B × views, ...) to (B, views, ...), for labels (B,)."""
    return rows.float().unflatten(0, (len(labels), -1))


def _ema_update(teacher: nn.Module, student: nn.Module, momentum: float) -> None:
    """teacher = momentum * teacher + (1 - momentum) * student, for all weights and running statistics."""
    teacher_weights = [x for x in teacher.state_dict().values() if x.is_floating_point()]
    student_weights = [x for x in student.state_dict().values() if x.is_floating_point()]
    torch._foreach_lerp_(teacher_weights, student_weights, 1 - momentum)  # `lerp_` on each tensor of a list


def cosine(start: float, end: float, progress: float) -> float:
    """A cosine schedule from `start` to `end`, as `progress` goes from 0 to 1. After that it stays at `end`."""
    angle = math.pi * min(progress, 1)
    return end + (start - end) * (1 + math.cos(angle)) / 2


def multi_crop(s: FirstSettings) -> list[dict[str, Any]]:
    """§4.2's views, which are DINO's: the arguments of a `data.View` for the global ones, and for the local ones."""
    strength = s.colour
    scale = s.image_size / 224  # DINO's blur is in pixels of a 224 px view
    common = dict(jitter=0.8 * strength, grey=0.2 * strength, sigma=(0.1 * scale, 2 * scale))

    # The first global view is always blurred. The second seldom is, and it alone may be solarised.
    global_views = dict(
        common,
        size=s.view_size(),
        count=2,
        area=s.global_area,
        blur=(strength, 0.1 * strength),
        solarise=(0, 0.2 * strength),
    )
    local_views = dict(
        common,
        size=s.view_size(s.local_scale),
        count=s.local_views,
        area=s.local_area,
        blur=(0.5 * strength,),
    )
    if s.local_views and s.dino_weight:  # only Eq. 1 reads the local views
        return [global_views, local_views]
    return [global_views]


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise spectral.Refusal(message)


# ---- 5. The paper's settings-----------------------------------------------------------------------
# Each setting is a flag of `train.py hct`. Its default is the paper's, unless the parentheses in its help
# name another source. `FirstSettings` are those that shape stage 1; `Settings` adds the rest.


def _setting(default: Any, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class FirstSettings:
    """The model, and training stage 1"""

    patch: int = _setting(8, "side of an image patch, in pixels (§4.2: ViT-S/8)")
    width: int = _setting(384, "number of features in a token (ViT-S; ViT-Ti has 192)")
    depth: int = _setting(12, "number of blocks in the first transformer (ViT-S)")
    heads: int = _setting(6, "number of attention heads (ViT-S; ViT-Ti has 3)")
    position_grid: int = _setting(
        0, "side of the grid of position embeddings; 0 gives one to each patch of a global crop (DINO)"
    )
    drop_path: float = _setting(0.1, "stochastic depth: the probability of skipping a branch of the last block (DINO)")
    head_hidden: int = _setting(2048, "hidden width of the projection head's MLP; 0 makes it a linear layer (DINO)")
    head_bottleneck: int = _setting(256, "output width of the projection head's MLP (DINO)")
    head_out: int = _setting(
        8192, "number of outputs of the projection head, which the paper calls attributes (D' in §3.3)"
    )

    image_size: int = _setting(224, "side of a global (large) crop in pixels, rounded to whole patches (§4.2)")
    local_scale: float = _setting(3 / 7, "side of a local (small) crop, as a fraction of --image-size (§4.2: 96 px)")
    local_views: int = _setting(8, "number of local crops of each image, beside its two global crops (m in §4.2)")
    global_area: tuple[float, float] = _setting(
        (0.4, 1.0), "smallest and largest fraction of the image that a global crop covers (DINO)"
    )
    local_area: tuple[float, float] = _setting(
        (0.05, 0.4), "smallest and largest fraction of the image that a local crop covers (DINO)"
    )
    colour: float = _setting(
        1.0, "multiply the probabilities of colour jitter, greyscale, blur and solarisation by this (DINO)"
    )
    test_crop: float = _setting(
        0.875, "fraction of an image's shorter side that evaluation sees (authors' code: 224/256)"
    )

    dino_weight: float = _setting(1.0, "weight of DINO's self-distillation loss (Eq. 1)")
    class_weight: float = _setting(
        1.0,
        "weight of the loss that pulls an image's [cls] output towards its class's surrogate, which is a learned "
        "target vector (α in Eq. 9 and 10)",
    )
    patch_weight: float = _setting(
        0.1,
        "weight of the loss that pulls an image's patch tokens towards a second learned target of its class (β in "
        "Eq. 9)",
    )
    ce_weight: float = _setting(
        0.0, "weight of a cross-entropy loss on the [cls] token (the baseline in Table 6 has 1)"
    )
    surrogate_loss: Literal["released", "paper"] = _setting(
        "released",
        "form of the losses that --class-weight and --patch-weight weigh. paper: exactly Eq. 5 and 7. released: as "
        "in the authors' code, which reverses the KL divergence and multiplies both weights by 16 (by 30 in stage "
        "2). The paper preset follows their code",
    )
    surrogate_temperature: float = _setting(
        1.0,
        "softmax temperature of the head's output in the loss that --class-weight weighs; it applies only with "
        "--surrogate-loss released (authors' code)",
    )
    surrogate_std: float = _setting(
        1.0,
        "standard deviation of the initial class surrogates, each class's learned target; a large one makes them "
        "nearly one-hot (authors' code)",
    )
    # The authors' code never averages the surrogates' gradients, so each of their 8 GPUs has its own copy, which an
    # eighth of the images train. Our single copy would draw the classes together much sooner at their learning rate.
    # This lower one matches eight copies in a simulation, and the weight decay keeps their product the same.
    surrogate_lr: float = _setting(
        0.6,
        "learning rate of the surrogates, each class's learned targets, as a multiple of --lr (matches the authors'"
        " code on 8 GPUs)",
    )
    surrogate_decay: float = _setting(
        1.67,
        "weight decay of the surrogates, each class's learned targets, as a multiple of --weight-decay (matches the"
        " authors' code on 8 GPUs)",
    )

    teacher_momentum: float = _setting(0.996, "initial momentum of the teacher's moving average; it rises to 1 (DINO)")
    teacher_temperature: tuple[float, float] = _setting(
        (0.04, 0.07), "softmax temperature of the teacher, at the start and from epoch 30 onwards (DINO)"
    )
    weight_decay: tuple[float, float] = _setting(
        (0.04, 0.4), "AdamW's weight decay at the start and at the end of the schedule (DINO)"
    )
    epochs: float = _setting(400, "number of epochs in stage 1 (Table 5)")
    warmup_epochs: float = _setting(
        40, "epochs of learning rate warm-up in stage 1, up to half its length (authors' code)"
    )
    batch_size: int = _setting(128, "images per step in stage 1, over all processes (authors' code)")
    lr: float = _setting(2e-3, "peak learning rate in stage 1 (authors' code)")

    def view_size(self, scale: float = 1.0) -> int:
        """The side of a view in pixels: `scale` times the image size, to the nearest whole patch."""
        return round(self.image_size * scale / self.patch) * self.patch


@dataclass(frozen=True)
class Settings(FirstSettings):
    """Training stage 2: the pooling, and the second and third transformers"""

    pooling: Literal["spectral", "released", "grid"] = _setting(
        "spectral",
        "how tokens are merged between transformers. spectral: by spectral clustering of neighbours (Eq. 8). "
        "released: by spectral clustering as in the authors' code, which takes the softmax over all tokens and not "
        "only over neighbours. grid: in fixed pairs",
    )
    solver: Literal["eigh", "filter"] = _setting(
        "eigh",
        "how spectral pooling gets its eigenvectors: eigh is exact (Algorithm 1), and filter is a faster approximation",
    )
    seeding: Literal["farthest", "kmeans++"] = _setting(
        "farthest",
        "how spectral pooling's k-means picks each initial centre: the farthest point, or at random by textbook "
        "k-means++ (the authors' code takes the farthest point, and calls that k-means++)",
    )
    one_by_one: bool = _setting(False, "train the second transformer, and only then the third (Table 10)")
    stage2_depth: int = _setting(12, "number of blocks in the second and in the third transformer (Table 4: ViT-S)")
    stage2_epochs: float = _setting(2, "number of epochs in stage 2 (Table 5)")
    stage2_schedule: float = _setting(
        50,
        "plan stage 2's cosine schedules for this many epochs, but stop after --stage2-epochs; 0 means "
        "--stage2-epochs. The paper preset thus stops during its warm-up (our reading of the authors' code)",
    )
    stage2_warmup_epochs: float = _setting(
        10, "epochs of learning rate warm-up in stage 2, up to half its schedule (authors' code)"
    )
    stage2_batch_size: int = _setting(240, "images per step in stage 2, over all processes (authors' code)")
    stage2_lr: float = _setting(2e-4, "peak learning rate in stage 2 (authors' code)")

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
        fractions = self.colour, self.local_scale, self.test_crop, self.teacher_momentum
        _require(max(fractions) <= 1, "--colour, --local-scale, --test-crop and --teacher-momentum cannot exceed 1")
        _require(min(self.teacher_temperature) > 0, "--teacher-temperature must be above 0")
        for low, high in (self.global_area, self.local_area):
            _require(
                0 < low <= high <= 1, "--global-area and --local-area need two fractions, with 0 < first <= second <= 1"
            )
        _require(
            self.dino_weight + self.class_weight + self.ce_weight > 0,
            "one of --dino-weight, --class-weight and --ce-weight must be above 0",
        )
        _require(self.pooling != "released" or self.solver == "eigh", "--pooling released needs --solver eigh")
