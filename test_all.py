"""The proof of the equations: each is held to an independent version of it. Then both methods, end to end.

An oracle is a loop written here from the paper, `tools/baselines.py`, SciPy, scikit-learn, or numbers
from the authors' own code; never our own output. `tests/` has the plumbing and the tools. Run `pytest`.

Sections: 1. spectral tokens pooling; 2. DCAP; 3. HCTransformers; 4. their authors' numbers; 5. scoring;
6. end to end.
"""

import copy
import functools
import itertools
import math
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import data
import dcap
import evaluate
import hct
import spectral
import train
from harness import recipes, results
from harness.methods import METHODS
from harness.settings import RunSettings
from tools import baselines

cases = pytest.mark.parametrize


TINY_HCT = dict(
    image_size=16,
    patch=4,
    width=16,
    depth=2,
    heads=2,
    head_hidden=24,
    head_bottleneck=8,
    head_out=20,
    local_scale=0.75,
    local_views=2,
    stage2_depth=2,
    drop_path=0.0,
    batch_size=4,
    stage2_batch_size=4,
)


TINY_DCAP = dict(backbone="conv4-32", image_size=16, poolings=2)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def assert_same_gradients(loss, wanted, parameters):
    assert_close(loss, wanted)
    ours, theirs = (torch.autograd.grad(x, parameters, retain_graph=True) for x in (loss, wanted))
    assert_close(ours, theirs, atol=2e-5, rtol=1e-3)


# ---- 1. Spectral tokens pooling ---------------------------------------------------------------------


def same_partition(a, b):
    return torch.equal(a[:, None] == a, b[:, None] == b)


def squared_distances(points):
    return (points[..., None, :] - points[..., None, :, :]).square().sum(dim=-1)


def pooling_inputs(height=5, width=7, batch=3, dtype=torch.float64):
    n = height * width
    tokens, logits = torch.randn(batch, n, 4, dtype=dtype), torch.randn(batch, n, n, dtype=dtype)
    return tokens, logits, spectral.grid_adjacency(height, width)


@cases(("height", "width"), [(1, 1), (1, 4), (3, 5), (5, 3)])
def test_grid_adjacency(height, width):
    """H of Eq. 8: a patch touches the eight around it."""
    cells = list(itertools.product(range(height), range(width)))
    wanted = [[max(abs(a - c), abs(b - d)) == 1 for c, d in cells] for a, b in cells]
    assert spectral.grid_adjacency(height, width).tolist() == wanted


def test_eq8_and_the_laplacian_against_scipy():
    """Eq. 8 entry by entry, and line 1 of Algorithm 1 by SciPy's normalised Laplacian."""
    from scipy.sparse.csgraph import laplacian

    _, logits, adjacency = pooling_inputs(3, 4, 1)
    a, s = logits[0].numpy(), np.zeros((12, 12))
    for i, j in adjacency.nonzero().tolist():
        s[i, j] = math.exp(a[i, j] + a[j, i])
    s /= s.sum(axis=1, keepdims=True)
    near, real = spectral.neighbour_table(adjacency[None])
    dense = torch.zeros_like(logits).scatter_add(2, near, spectral.affinity(logits, near, real))
    assert_close(np.eye(12) - dense[0].numpy(), laplacian((s + s.T) / 2, normed=True))


@cases("released", [False, True])
@cases("k", [4, 9, 18])
def test_algorithm_1_gives_the_plain_loops_partition(k, released):
    """The clusters, their means, and which of them touch, against one image at a time."""
    tokens, logits, adjacency = pooling_inputs()
    pooled, labels, joined = spectral.spectral_pool(tokens, logits, adjacency, k, released=released)
    for b in range(3):
        assert same_partition(labels[b], baselines.cluster(logits[b], adjacency, k, released))
        assert_close(pooled[b], torch.stack([tokens[b, labels[b] == c].mean(dim=0) for c in range(k)]))
        touching = {(labels[b, i].item(), labels[b, j].item()) for i, j in adjacency.nonzero()}
        assert set(map(tuple, joined[b].nonzero().tolist())) == {(c, d) for c, d in touching if c != d}
        if released:  # the clusters keep the order in which they were seeded
            assert torch.equal(labels[b], baselines.cluster(logits[b], adjacency, k, released))
        else:  # they stand in reading order
            assert list(dict.fromkeys(labels[b].tolist())) == list(range(k))


@cases("power", [2, math.inf])
@cases("k", [4, 9, 18])
def test_the_fast_form_equals_algorithm_1_as_printed(k, power):
    """With either seeding, from the same random numbers."""
    tokens, logits, adjacency = pooling_inputs()
    for b in range(3):
        plain = spectral.algorithm_1(tokens[b], logits[b], adjacency, k, power, torch.manual_seed(b))
        one = (tokens[b : b + 1], logits[b : b + 1], adjacency, k)
        assert_close(spectral.spectral_pool(*one, power=power, generator=torch.manual_seed(b))[0][0], plain)


def test_lloyd_against_scikit_learn():
    """Line 5's k-means, from the same first centres."""
    from sklearn.cluster import KMeans

    points, centres = torch.randn(4, 80, 2, dtype=torch.float64), torch.arange(6).expand(4, 6)
    for x, labels in zip(points.numpy(), spectral.kmeans(squared_distances(points), centres), strict=True):
        assert same_partition(labels, torch.tensor(KMeans(6, init=x[:6], n_init=1, tol=0).fit(x).labels_))


def test_power_2_is_textbook_kmeans_plus_plus():
    """A point becomes a centre with a chance in proportion to its squared distance from the nearest."""
    distances = squared_distances(torch.tensor([[0.0], [1], [2], [4]])).repeat(20_000, 1, 1)
    centres = spectral.seed_centres(distances, torch.zeros(20_000, dtype=torch.long), 3, 2, torch.manual_seed(0))
    assert_close(centres[:, 1].bincount() / 20_000, torch.tensor([0, 1, 4, 16]) / 21, atol=0.01, rtol=0)
    third = centres[centres[:, 1] == 3, 2]  # now 1 is at distance 1, and 2 at distance 2 from both centres
    assert_close(third.bincount() / len(third), torch.tensor([0, 0.2, 0.8]), atol=0.015, rtol=0)


@cases("k", [9, 12, 18])
def test_the_filter_is_the_step_whose_trace_is_k(k):
    """The approximate solver keeps about the k leading eigenvectors, by NumPy's decomposition."""
    _, logits, adjacency = pooling_inputs(batch=1)
    near, real = spectral.neighbour_table(adjacency[None])
    weights = spectral.affinity(logits, near, real)
    values, vectors = np.linalg.eigh(spectral.to_dense(weights, near)[0].numpy())
    response = np.diag(vectors.T @ spectral.filter_projector(weights, near, k)[0].numpy() @ vectors)
    assert abs(response.sum() - k) < 1.5
    assert np.abs(response - (np.arange(35) >= 35 - k)).mean() < 0.15


def test_the_gradient_is_the_means():
    """Against finite differences."""
    tokens, logits, adjacency = pooling_inputs(2, 3, 2)
    pool = functools.partial(spectral.spectral_pool, logits=logits, adjacency=adjacency, k=3)
    assert torch.autograd.gradcheck(lambda x: pool(x)[0], tokens.requires_grad_())


def test_grid_pooling():
    tokens, grid = torch.randn(2, 25, 3), (5, 5)
    for kernel in ((1, 2), (2, 1)):
        wanted = F.avg_pool2d(tokens.mT.unflatten(2, grid), kernel, ceil_mode=True)
        tokens, _, grid = spectral.grid_pool(tokens, *grid)
        assert_close(tokens.mT.unflatten(2, grid), wanted)


# ---- 2. DCAP ----------------------------------------------------------------------------------------


def smoothed_cross_entropy(logits, label, epsilon):
    log_p = logits.log_softmax(0)
    return -sum(((1 - epsilon) * (c == label) + epsilon / len(logits)) * log_p[c] for c in range(len(logits)))


@cases(
    ("name", "widths"),
    [
        ("conv4-32", [32] * 4),
        ("conv4-64", [64] * 4),
        ("conv4-128", [64, 64, 128, 128]),
        ("conv4-256", [64, 96, 128, 256]),
        ("resnet12", [64, 128, 256, 512]),
    ],
)
def test_backbones(name, widths):
    """Table I's widths, and the paper's order of activation and pooling."""
    backbone, x = dcap.make_backbone(name), torch.randn(2, 3, 84, 84)
    maps = backbone(x)
    assert maps.shape == (2, widths[-1], 5, 5)
    assert [next(block.parameters()).shape[0] for block in backbone[:4]] == widths
    assert_close(maps, baselines.backbone(dict(backbone.named_parameters(prefix="backbone")), x, 4), atol=1e-4, rtol=0)


def test_a_fresh_resnet12_has_the_scales_of_the_authors():
    """Their last batch norm and small classifier decide how fast the first epochs learn."""
    from scipy.stats import norm

    phase = dcap.Pretrain(dcap.Settings(image_size=32, smoothing=0), 64, 38_400)
    images, labels = torch.randn(16, 3, 32, 32), torch.arange(16)
    descriptors = phase.model.descriptors(images)
    # These are the moments of a leaky ReLU, of slope 0.1, of a standard normal.
    mean, mean_square = 0.9 * norm.pdf(0), (1 + 0.1**2) / 2
    assert descriptors.mean().item() == pytest.approx(mean, rel=0.1)
    assert descriptors.square().mean().item() == pytest.approx(mean_square, rel=0.2)
    logits = phase.model.classifier(descriptors)
    assert logits.std().item() == pytest.approx(0.01 * math.sqrt(512 * mean_square), rel=0.2)
    assert phase([images[:, None]], labels, 0)[0].item() == pytest.approx(math.log(64), abs=0.1)
    for layer in phase.model.backbone.modules():
        if isinstance(layer, torch.nn.Conv2d):
            variance = 2 / (layer.kernel_size[0] ** 2 * layer.out_channels)
            assert layer.weight.var().item() == pytest.approx(variance, rel=0.3)


@cases("pretraining", ["dense", "gap"])
def test_eq6_and_eq7(pretraining):
    """Pretraining's loss, descriptor by descriptor and class by class."""
    phase = dcap.Pretrain(dcap.Settings(**TINY_DCAP, pretraining=pretraining), 7, 100)
    images, labels = torch.randn(3, 3, 16, 16), torch.tensor([6, 0, 2])
    maps = phase.model.backbone(images)
    cells = maps.flatten(2).mT if pretraining == "dense" else maps.mean(dim=(2, 3))[:, None]
    losses = [
        smoothed_cross_entropy(phase.model.classifier(cell), labels[b], 0.1) for b in range(3) for cell in cells[b]
    ]
    assert_close(phase([images[:, None]], labels, 0)[0], sum(losses) / len(losses))


@cases(("pooling", "reading"), [("attentive", "fixed"), ("attentive", "printed"), ("gap", "fixed")])
def test_eq4_5_and_8_to_12(pooling, reading):
    """All of fine-tuning's loss and its gradients, query by query."""
    settings = dcap.Settings(
        **TINY_DCAP, pooling=pooling, epsilon=reading, regressor_kernel=1, attention_bias=0, meta_weight=0.7
    )
    phase = dcap.Finetune(settings, 7, shot=2).double()
    model, images = phase.model, torch.randn(2, 3, 4, 1, 3, 8, 8, dtype=torch.float64)
    labels = torch.tensor([[5, 1, 6], [0, 5, 3]])[..., None].expand(2, 3, 4)
    maps = model.backbone(images.flatten(0, 3)).flatten(2).mT.unflatten(0, (2, 3, 4))

    def pool(cells):
        if pooling == "gap":
            return cells.mean(0), None
        a = torch.cat(
            [
                model.pooling.score(model.pooling.hidden(torch.cat([cells.mean(0), cell])).relu()).sigmoid()
                for cell in cells
            ]
        )
        return sum(a[j] / a.sum() * cell for j, cell in enumerate(cells)), a

    total = 0
    for task, way, query in itertools.product(range(2), range(3), (2, 3)):
        centroids = [(pool(maps[task, c, 0])[0] + pool(maps[task, c, 1])[0]) / 2 for c in range(3)]
        cells, label = maps[task, way, query], labels[task, way, query]
        embedding, a = pool(cells)
        odds = [(embedding @ centroid / centroid.norm()).exp() for centroid in centroids]
        total = total - 0.7 * (odds[way] / sum(odds)).log()
        if a is None:
            total = total + 0.5 * smoothed_cross_entropy(model.classifier(embedding), label, 0.1)
            continue
        for j, cell in enumerate(cells):
            epsilon = 1 - a[j].item() if reading == "printed" else 0.1
            total = total + 0.1 * a[j] / a.sum() * (a[j] / a.sum()).log()
            total = total + 0.5 * smoothed_cross_entropy(model.classifier(cell), label, epsilon) / len(cells)
    assert_same_gradients(phase([images], labels, 0)[0], total / 12, [p for p in model.parameters() if p.requires_grad])
    assert_close(model(images.flatten(0, 3))[5], pool(maps[0, 1, 1])[0])  # evaluation pools the same way


def test_a_3x3_regressor_sees_the_cells_around():
    """Figure 3, cell by cell, on a map that is not square."""
    pooling, cells = dcap.AttentivePooling(4, bias=0.3, kernel=3), torch.randn(2, 3, 4)
    padded = F.pad(torch.cat([cells.mean(dim=(0, 1)).expand(2, 3, 4), cells], dim=-1), (0, 0, 1, 1, 1, 1))
    wanted = []
    for row, column in itertools.product(range(2), range(3)):
        around = padded[row : row + 3, column : column + 3].permute(2, 0, 1)
        hidden = (pooling.hidden.weight * around).sum(dim=(1, 2, 3)) + pooling.hidden.bias
        wanted.append((pooling.score.weight[0] @ hidden.maximum(0.1 * hidden) + 0.3).sigmoid())
    assert_close(pooling(cells.view(1, 6, 4), rows=2)[1][0], torch.stack(wanted))


@cases(("images", "places"), [("queries", [2, 3]), ("support", [0, 1]), ("both", [0, 1, 2, 3])])
@cases("kind", ["dense", "pooled"])
def test_what_the_base_loss_classifies(images, places, kind):
    """Eq. 11's images, and Eq. 12's three weights."""
    weights = dict(meta_weight=0.3, entropy_weight=0.7, dense_weight=0.2, smoothing=0.25)
    settings = recipes.DcapSettings(**TINY_DCAP, **weights, base_images=images, base_loss=kind)
    phase = recipes.Finetune(settings, 7, 2, start=dcap.Pretrain(settings, 7, 100).model.state_dict()).eval()
    x, labels = torch.randn(1, 2, 4, 1, 3, 8, 8), torch.tensor([5, 1]).view(1, 2, 1).expand(1, 2, 4)
    losses = []
    for way, place in itertools.product(range(2), places):
        cells = phase.model.descriptors(x[0, way, place])
        classified = cells[0] if kind == "dense" else phase.model.pooling(cells)[0]
        losses += [smoothed_cross_entropy(phase.model.classifier(f), labels[0, way, 0], 0.25) for f in classified]
    loss, terms = phase([x], labels, 0)
    assert_close(loss, 0.3 * terms["meta"] + 0.7 * terms["entropy"] + 0.2 * sum(losses) / len(losses))
    assert phase.model.classifier.weight.requires_grad == (kind == "pooled")


def test_the_papers_schedules():
    """§IV-C's rates, drops and lengths."""

    def rates(phase, *steps):
        optimizer, found = phase.make_optimizer(), []
        assert [optimizer.defaults[k] for k in ("momentum", "nesterov", "weight_decay")] == [0.9, True, 5e-4]
        for step in steps:
            phase.update(optimizer, step)
            found += [group["lr"] for group in optimizer.param_groups if group["params"]]
        return pytest.approx(found)

    pretrain, finetune = (
        dcap.Pretrain(dcap.Settings(**TINY_DCAP), 64, 38_400),
        dcap.Finetune(dcap.Settings(**TINY_DCAP), 64, 1),
    )
    assert (pretrain.steps, finetune.steps) == (13_500, 5000)
    assert rates(pretrain, 0, 10_799, 10_800) == [0.1, 0.1, 0.01]
    assert rates(finetune, 3999, 4000) == [1e-3, 1e-2, 1e-4, 1e-3]
    tiered = dcap.Pretrain(dcap.Settings(**TINY_DCAP, epochs=120, lr_drops=(50, 90)), 64, 38_400)
    assert rates(tiered, 50 * 135 - 1, 50 * 135, 90 * 135) == [0.1, 0.01, 0.001]
    plan = METHODS["dcap"].plan(recipes.DcapSettings(), RunSettings())
    assert [phase.episode for phase in plan.values()] == [None, (5, 1 + 15), (5, 5 + 10)]


# ---- 3. HCTransformers ------------------------------------------------------------------------------


LABELS = torch.tensor([4, 0, 4])


def lively_phase(name="stage1", **changes):
    """A phase with lively weights, a teacher unlike its student, and 10 steps an epoch."""
    phase = recipes.HctPhase(name, recipes.HctSettings(**TINY_HCT | changes), 5, 40)
    for tensor in phase.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.1 * torch.randn_like(tensor)
    return phase, [torch.randn(3, 2, 3, 16, 16), torch.randn(3, 2, 3, 12, 12)]


def test_vit_s_8_has_dinos_size_and_names():
    with torch.device("meta"):
        cascade = hct.Cascade(hct.Settings())
    assert round(sum(p.numel() for p in cascade.sets[0].parameters()) / 1e6, 1) == 21.7
    assert [vit.pos_embed.shape[1] - 1 for vit in cascade.sets] == [784, 392, 196]
    layers = ["patch_embed.proj", "norm"] + [
        f"blocks.{i}.{part}" for i in range(12) for part in "norm1 attn.qkv attn.proj norm2 mlp.fc1 mlp.fc2".split()
    ]
    names = {"cls_token", "pos_embed"} | {f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")}
    assert cascade.sets[0].state_dict().keys() == names


def test_the_vit_and_its_attention():
    """Against a ViT that forms its attention matrix."""
    phase, _ = lively_phase()
    vit, images = phase.student.sets[0], torch.randn(2, 3, 12, 20)
    tokens, logits = baselines.vit(phase.state_dict(), "student.sets.0", images, 2)
    assert_close(vit(images).tokens, tokens)
    assert_close(vit(images, cls_only=True).tokens, tokens[:, :1])
    assert_close(vit(images).patch_logits(), logits.sum(dim=1)[:, 1:, 1:], atol=1e-4, rtol=1e-4)


def test_drop_path_rises_over_the_blocks_and_is_unbiased():
    phase, keeps = lively_phase(depth=3, drop_path=0.4)[0].train(), []
    for block in [*phase.student.sets[0].blocks, *phase.teacher.sets[0].blocks]:
        block.register_forward_pre_hook(lambda _, inputs: keeps.append(inputs[1]))
    for model in (phase.student, phase.teacher):
        model(torch.randn(2000, 3, 4, 4))
    assert [keep is None for keep in keeps] == [True, False, False, True, True, True]
    measured = [value.item() for keep in keeps[1:3] for value in ((keep == 0).float().mean(), keep.mean())]
    assert measured == pytest.approx([0.2, 1, 0.4, 1], abs=0.04)


def test_the_multi_crop_is_dinos():
    colours = dict(jitter=0.8, grey=0.2, sigma=(0.1, 2.0))
    assert [data.View(**view) for view in hct.multi_crop(hct.Settings())] == [
        data.View(224, 2, (0.4, 1.0), blur=(1.0, 0.1), solarise=(0.0, 0.2), **colours),
        data.View(96, 8, (0.05, 0.4), blur=(0.5,), **colours),
    ]


def test_the_kl_divergence_runs_as_the_paper_writes_it():
    """Eq. 5, in both readings, by SciPy."""
    from scipy.special import softmax
    from scipy.stats import entropy

    image, surrogate = torch.randn(1, 1, 6), torch.randn(1, 6)
    p, z = softmax(image.flatten().numpy()), softmax(surrogate.flatten().numpy())
    assert hct.surrogate_loss(image, surrogate, released=False).item() == pytest.approx(entropy(p, z), rel=1e-4)
    assert hct.surrogate_loss(image, surrogate, released=True).item() == pytest.approx(entropy(z, p), rel=1e-4)


@cases("reading", ["released", "paper"])
def test_eq1_and_5_to_7_and_9(reading):
    """Stage 1's loss and its gradients, view by view."""
    phase, views = lively_phase(surrogate_loss=reading)
    wanted, _ = baselines.stage1_loss(phase.state_dict(keep_vars=True), views, LABELS, 2, 0.055, reading == "released")
    loss, _ = phase(views, LABELS, step=150)  # epoch 15: half-way through the temperature's rise
    assert_same_gradients(loss, wanted, [p for p in phase.parameters() if p.requires_grad])
    loss.backward()
    assert all(p.grad is None for name, p in phase.named_parameters() if "teacher" in name)


def stage1_step(student, teacher, objective, optimizer, views, labels):
    """Eq. 9 and its update, one view at a time, with no schedule and no ablation. Returns the loss."""
    # The teacher describes the two global views. Centred and sharpened, that is the student's target.
    with torch.no_grad():
        teacher_cls = torch.stack([teacher(view).tokens[:, 0] for view in views[:2]], dim=1)
        teacher_logits = objective.teacher_head(teacher_cls)
        target = ((teacher_logits - objective.centre) / 0.04).softmax(dim=-1)

    # The student describes every view by its [cls] token, and the global ones by their patches too.
    encoded = [student(view) for view in views]
    logits = objective.head(torch.stack([each.tokens[:, 0] for each in encoded], dim=1))
    patches = torch.stack([hct.patch_feature(each) for each in encoded[:2]], dim=1)

    # Eq. 9 adds up Eq. 1, 5 and 7. The paper's α = 1 and β = 0.1 are 16 times as large in its code.
    z = objective.surrogates
    loss = hct.dino_loss((logits / 0.1).log_softmax(dim=-1), target)
    loss = loss + 16 * hct.surrogate_loss(logits[:, :2], z["class"][labels], released=True)
    loss = loss + 1.6 * hct.surrogate_loss(patches, z["patch"][labels], released=True)
    loss.backward()
    for name, weight in [*student.named_parameters(), *objective.head.named_parameters(prefix="head")]:
        torch.nn.utils.clip_grad_norm_(weight, 0 if "last_layer" in name else 3)  # that layer is frozen at first
    optimizer.step()

    # The teacher is a moving average of the student, and the centre is one of the teacher's mean output.
    for follower, leader in ((teacher, student), (objective.teacher_head, objective.head)):
        for following, leading in zip(follower.parameters(), leader.parameters(), strict=True):
            following.data = 0.996 * following.data + 0.004 * leading.data
    objective.centre = 0.9 * objective.centre + 0.1 * teacher_logits.mean(dim=(0, 1))
    return loss


def test_stage_1_takes_the_plain_step():
    """The loss, and every weight after the update, with SGD in AdamW's place."""
    phase, views = lively_phase(lr=0.1, warmup_epochs=0, weight_decay=(0, 0), surrogate_lr=1)
    twin, each_view = copy.deepcopy(phase), [view[:, i] for view in views for i in range(2)]
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1)
    wanted = stage1_step(twin.student.sets[0], twin.teacher.sets[0], twin.objectives[0], optimizer, each_view, LABELS)

    loss, _ = phase(views, LABELS, step=0)
    loss.backward()
    phase.update(torch.optim.SGD(phase.parameter_groups()), step=0)
    assert_close(loss, wanted)
    assert_close(phase.state_dict(), twin.state_dict(), atol=1e-4, rtol=0)


def test_eq3_and_4_with_schedules_clipping_teacher_and_centre():
    """Every weight after each of four steps, from the warm-up to the cosine's middle."""
    phase, views = lively_phase(
        epochs=4, warmup_epochs=1, teacher_momentum=0.5, lr=0.01, surrogate_lr=1, surrogate_decay=1
    )
    plain, optimizer = baselines.Stage1(phase.state_dict(), 2), phase.make_optimizer()
    for each in (plain.optimizer, optimizer):
        for group in each.param_groups:
            group["eps"] = 1e-3  # or Adam would blow rounding up where the true gradient is 0
    for step, lr in ((0, 0.001), (9, 0.01), (10, 0.01), (25, (0.01 + 1e-6) / 2)):
        wave = (1 + math.cos(math.pi * step / 40)) / 2
        plain(views, LABELS, lr, 0.4 - 0.36 * wave, 1 - 0.5 * wave, 0.04 + 0.03 * step / 300, step < 10)
        optimizer.zero_grad()
        phase(views, LABELS, step)[0].backward()
        phase.update(optimizer, step)
        assert_close(phase.state_dict(), plain.w, atol=5e-5, rtol=0)


@cases(
    ("weights", "terms"),
    [
        ((1, 0, 0, 0), "dino"),
        ((1, 0, 0, 1), "dino ce"),
        ((1, 0, 0.1, 0), "dino patch"),
        ((1, 1, 0, 0), "dino class"),
        ((1, 1, 0.1, 0), "dino class patch"),
        ((0, 0, 0, 1), "ce"),
    ],
)
def test_table_6_rows(weights, terms):
    """Each ablation trains its own terms, and no other."""
    names = ("dino", "class", "patch", "ce")
    phase, views = lively_phase(**{f"{name}_weight": weight for name, weight in zip(names, weights, strict=True)})
    loss, log = phase(views, LABELS, step=2600)  # after epoch 250, when the patch loss has ended
    loss.backward()
    assert {name for name in names if f"{name}1" in log} == set(terms.split())
    assert all(p.grad is not None for p in phase.parameters() if p.requires_grad)  # as DDP demands
    assert_close(loss, log.get("dino1", 0) + 16 * log.get("class1", 0) + log.get("ce1", 0))
    if "ce" in terms:
        classify = phase.objectives[0].classifier
        wanted = sum(F.cross_entropy(classify(phase.student(views[0][:, i])), LABELS) for i in range(2)) / 2
        assert_close(log["ce1"], wanted)


@cases(
    ("changes", "options"),
    [
        ({}, {}),
        ({"solver": "filter"}, {"solver": "filter"}),
        ({"pooling": "released"}, {"released": True}),
        ({"seeding": "kmeans++"}, {"power": 2}),
    ],
)
def test_the_cascade_pools_as_its_settings_say(changes, options):
    cascade = lively_phase("stage2", image_size=32, **changes)[0].student.eval()
    images, adjacency = torch.randn(3, 3, 32, 32), spectral.grid_adjacency(8, 8)
    tokens, logits = baselines.vit(cascade.state_dict(), "sets.0", images, 2)
    logits = (logits.sum(dim=1) if "released" in options else logits.mean(dim=1))[:, 1:, 1:]
    labels = cascade.run(cascade.enter(images), range(1))[1].labels
    for b in range(3):
        one = (tokens[b : b + 1, 1:], logits[b : b + 1], adjacency, 32)
        assert torch.equal(labels[b], spectral.spectral_pool(*one, **options, generator=torch.manual_seed(0))[1][0])
        assert torch.equal(labels[b], spectral.spectral_pool(*one)[1][0]) == (not options)


def test_the_cascade_pools_along_the_rows_of_a_wide_image():
    """On a square grid, swapping height and width would go unseen."""
    cascade, images = lively_phase("stage2")[0].student.eval(), torch.randn(2, 3, 12, 28)
    tokens, logits = baselines.vit(cascade.state_dict(), "sets.0", images, 2)
    _, flow = cascade.run(cascade.enter(images), range(1))
    for b in range(2):
        wanted = baselines.cluster(logits[b].mean(dim=0)[1:, 1:], spectral.grid_adjacency(3, 7), 11)
        assert same_partition(flow.labels[b], wanted)


def test_eq10_through_the_cascade():
    """Stage 2's loss and its gradients, image by image."""
    phase, views = lively_phase("stage2")
    phase, views = phase.double(), [view.double() for view in views]
    phase.objectives.float()
    w = phase.state_dict(keep_vars=True)

    def cascade(who, image):
        x, side, outputs = image[None], image.shape[-1] // 4, []
        adjacency = spectral.grid_adjacency(side, side)
        for index in range(3):
            tokens, logits = baselines.vit(w, f"{who}.sets.{index}", x, 2)
            outputs.append(tokens[0, 0].float())
            k = math.ceil((tokens.shape[1] - 1) / 2)
            pooled, _, adjacency = spectral.spectral_pool(
                tokens[:, 1:], logits.mean(dim=1)[:, 1:, 1:].float(), adjacency, k
            )
            x = torch.cat([tokens[:, :1], pooled], dim=1)
        return torch.stack(outputs)

    every = [view[:, i] for view in views for i in range(2)]
    student, teacher = (
        [torch.stack([cascade(who, image) for image in view]) for view in every] for who in ("student", "teacher")
    )
    wanted = 0
    for i in range(2):
        s = [baselines.head(w, f"objectives.{i}.head", view[:, i + 1]) for view in student]
        t = [baselines.head(w, f"objectives.{i}.teacher_head", view[:, i + 1]) for view in teacher[:2]]
        wanted = wanted + baselines.dino_loss(s, t, w[f"objectives.{i}.centre"], 0.04)
        wanted = wanted + 30 * baselines.surrogate_loss(s[:2], w[f"objectives.{i}.surrogates.class"][LABELS], True)
    assert_same_gradients(phase(views, LABELS, 0)[0], wanted, [p for p in phase.parameters() if p.requires_grad])


@cases(("name", "one_by_one", "moving"), [("stage2", False, "12"), ("stage2", True, "1"), ("stage3", True, "2")])
def test_frozen_transformers_stay_bit_identical_and_run_once(name, one_by_one, moving):
    phase, views = lively_phase(name, one_by_one=one_by_one, drop_path=0.5, stage2_warmup_epochs=0)
    before, optimizer, calls = copy.deepcopy(phase.state_dict()), phase.make_optimizer(), []
    phase.student.sets[0].register_forward_hook(lambda vit, *_: calls.append(vit.training))
    phase.train()(views, LABELS, 0)[0].backward()
    phase.update(optimizer, 0)
    changed = {
        k.split(".")[2] for k, v in phase.state_dict().items() if ".sets." in k and not torch.equal(v, before[k])
    }
    assert changed == set(moving) and calls == [False, False]  # the global views, then the local ones


# ---- 4. The HCTransformers authors' own numbers -----------------------------------------------------


# Their loop and models were run, on one process, from weights and views that `draw` makes. These are its outputs.


def draw(name, shape):
    """Standard normal numbers that depend on `name` alone."""
    return torch.tensor(np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)).float()


def draw_weight(name, shape):
    is_scale = "norm" in name and name.endswith("weight")
    return (1 if "surrogates" in name else 0.05) * draw(name, shape) + is_scale


def train_on_one_batch(phase, views, labels, steps):
    optimizer, losses = phase.make_optimizer(), []
    for step in range(steps):
        optimizer.zero_grad()
        loss, _ = phase(views, labels, step)
        loss.backward()
        phase.update(optimizer, step)
        losses.append(loss.item())
    return losses


def test_stage_1_gives_the_losses_of_the_authors_code():
    sizes = dict(image_size=32, patch=8, depth=2, stage2_depth=2, head_hidden=64, head_bottleneck=32, head_out=256)
    views = dict(local_views=2, local_scale=1.0, drop_path=0, teacher_temperature=(0.04, 0.04))
    rates = dict(
        teacher_momentum=0.9, epochs=6, warmup_epochs=0, batch_size=4, lr=1e-3, surrogate_lr=1, surrogate_decay=1
    )
    phase = hct.Phase("stage1", hct.Settings(**sizes, **views, **rates), classes=64, images=4)
    for name, parameter in phase.named_parameters():
        name = name.replace("teacher.", "student.").replace("teacher_head", "head")
        parameter.data = draw_weight(name, parameter.shape)
    batch = [draw(name, (4, 2, 3, 32, 32)) for name in ("global", "local")]
    losses = train_on_one_batch(phase, batch, torch.tensor([0, 3, 3, 63]), 6)
    assert losses == pytest.approx([13.2719, 12.1690, 10.9473, 10.1604, 9.8933, 9.8651], abs=2.5e-4)


# For stage 2, their code was changed in two points (docs/papers.md): its first centre, and one weight decay.
THEIR_CASCADE = hct.Settings(
    **dict(image_size=48, patch=8, depth=2, stage2_depth=2, pooling="released", drop_path=0),
    **dict(head_hidden=64, head_bottleneck=32, head_out=256, local_views=2, local_scale=2 / 3),
    **dict(teacher_temperature=(0.04, 0.04), teacher_momentum=0.9, weight_decay=(4, 40)),
    **dict(stage2_epochs=4, stage2_schedule=0, stage2_warmup_epochs=0, stage2_batch_size=2),
    **dict(class_weight=2 / 30, surrogate_lr=1, surrogate_decay=1),
)
THEIR_NAMES = ["student", "student_392", "student_196"]
THEIR_FEATURES = [  # the first four of each stage, for images 0 and 3
    [[-0.4011, 1.1260, -1.0556, -0.2068], [-1.0074, 0.8238, -1.8892, 1.4504], [0.4609, -0.2158, -2.6784, -0.2261]],
    [[-0.1234, -0.3961, -0.7614, -0.3587], [-0.2581, -0.9180, -1.9798, 0.5535], [0.8055, -1.7728, -0.9034, -0.9081]],
]


def their_cascade():
    cascade = hct.Cascade(THEIR_CASCADE).eval()
    for owner, vit in zip(THEIR_NAMES, cascade.sets, strict=True):
        for name, parameter in vit.named_parameters():
            parameter.data = draw_weight(f"{owner}.backbone.{name}", parameter.shape)
    return cascade


def assert_their_features(cascade):
    features = cascade.stages(draw("images0", (4, 3, 48, 48)))
    assert_close(features[[0, 3], :, :4], torch.tensor(THEIR_FEATURES), atol=1e-3, rtol=0)


def test_the_cascade_gives_the_features_of_the_authors_code():
    assert_their_features(their_cascade())


def test_stage_2_gives_the_losses_of_the_authors_code():
    start = their_cascade().state_dict()
    start["sets.0.pos_embed"].zero_()  # they resize it for local views in another way
    phase = hct.Phase("stage2", THEIR_CASCADE, classes=64, images=2, start=start)
    for tokens, objective in zip((392, 196), phase.objectives, strict=True):
        objective.surrogates["class"].data = draw(f"surrogate_loss_{tokens}.surrogates", (64, 256))
        for head in (objective.head, objective.teacher_head):
            for name, parameter in head.named_parameters():
                name = name.replace("last_layer.weight", "last_layer.weight_v")
                parameter.data = draw_weight(f"student_{tokens}.head.{name}", parameter.shape)
    batch = [draw("global46", (2, 2, 3, 48, 48)), draw("local5", (2, 2, 3, 32, 32))]
    losses = train_on_one_batch(phase, batch, torch.tensor([3, 63]), 4)
    assert losses == pytest.approx([9.4836, 7.7563, 7.1717, 7.0935], abs=1e-3)


# ---- 5. Scoring -------------------------------------------------------------------------------------


def blobs(sizes, width=12):
    labels = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    labels = labels[torch.randperm(len(labels))]
    return (torch.randn(len(sizes), width)[labels] + 1.5 * torch.randn(len(labels), width)) * (
        0.5 + torch.rand(len(labels), 1)
    ), 3 * labels


def test_the_plain_task_and_its_general_form():
    """`task_accuracy` against a count, query by query; and `task_accuracies` against it."""
    features, labels = blobs([9, 30, 14, 20, 11])
    plain = []
    for task in data.sample_tasks(labels.numpy(), 3, 2 + 4, 10, seed=0):
        support, queries = features[task[:, :2]], features[task[:, 2:]]
        right = [
            F.cosine_similarity(query, support.mean(dim=1)).argmax() == c for c in range(3) for query in queries[c]
        ]
        plain.append(evaluate.task_accuracy(support, queries))
        assert plain[-1] == pytest.approx(sum(right) / 12)
    assert_close(evaluate.task_accuracies(features, labels, 3, 2, 4, 10), torch.tensor(plain))


@cases("classifier", evaluate.CLASSIFIERS)
@cases("queries", [None, 4])
@cases(("shot", "width"), [(1, 12), (3, 12), (3, 4)])
def test_batched_scoring_equals_a_loop_over_tasks(classifier, queries, shot, width, monkeypatch):
    """Every classifier and protocol, with classes of unequal sizes."""
    monkeypatch.setattr(evaluate, "_BLOCK", 100)  # so that the work comes in several blocks
    features, labels = blobs([9, 30, 14, 20, 11], width)
    tasks = torch.from_numpy(data.sample_tasks(labels.numpy(), 3, shot + (queries or 1), 12, 5))
    wanted = baselines.task_accuracies(features, labels, tasks, shot, queries is None, classifier)
    assert_close(evaluate.task_accuracies(features, labels, 3, shot, queries, 12, classifier, 5), wanted)


def test_the_linear_classifier_ends_near_where_s2m2s_own_descent_does():
    """The original starts from noise, so the two cannot coincide. But ours is far nearer to it than class means are."""
    support, labels = torch.randn(10, 384) + torch.randn(384) / 2, torch.arange(5).repeat_interleave(2)

    def log_odds(rows):
        return (2 * F.normalize(support) @ rows.T).log_softmax(dim=1)

    row = torch.nn.Linear(384, 5, bias=False).weight
    length = row.detach().norm(dim=1, keepdim=True).requires_grad_()
    optimizer = torch.optim.SGD([row, length], lr=0.01, momentum=0.9, dampening=0.9, weight_decay=1e-3)
    for batch in [batch for _ in range(300) for batch in torch.randperm(10).split(4)]:
        optimizer.zero_grad()
        F.nll_loss(log_odds(length * F.normalize(row))[batch], labels[batch]).backward()
        optimizer.step()
    theirs = log_odds(length * F.normalize(row)).detach()
    ours, means = (log_odds(evaluate.fit(support[None], labels, kind)[0][0]) for kind in ("linear", "centroid"))
    assert (ours - theirs).abs().mean() < 0.3 * (means - theirs).abs().mean()


@cases("classifier", evaluate.CLASSIFIERS)
@cases("queries", [None, 5])
def test_shuffled_labels_and_constant_features_give_chance(classifier, queries):
    features, labels = blobs([12] * 100)
    score = functools.partial(evaluate.task_accuracies, shot=3, queries=queries, tasks=500, classifier=classifier)
    assert score(features, labels).mean() > 0.4
    assert abs(score(features, labels[torch.randperm(1200)]).mean() - 0.2) < 0.02
    assert abs(score(torch.ones(1200, 4), labels).mean() - 0.2) < 1e-6


def test_the_interval():
    """The 95% interval over tasks, by SciPy."""
    from scipy.stats import norm, sem

    accuracies = torch.rand(50)
    wanted = 100 * accuracies.mean().item(), 100 * norm.ppf(0.975) * sem(accuracies.numpy())
    assert evaluate.mean_and_interval(accuracies) == pytest.approx(wanted, abs=1e-3)


@cases("sizes", [(2, 2), (2, 5), (4, 3), (20, 20)])
def test_the_interval_over_seeds(sizes):
    from scipy.stats import ttest_ind

    ours, theirs = (torch.rand(size).tolist() for size in sizes)
    low, high = ttest_ind(ours, theirs).confidence_interval()
    assert results.interval_over_seeds(ours, theirs) == pytest.approx((high - low) / 2, rel=0.003)
    assert results.interval_over_seeds(ours[:1], theirs) is None


# ---- 6. End to end ----------------------------------------------------------------------------------


@cases(("method", "stages"), [("dcap", 1), ("hct", 3)])
def test_a_run_from_flags_to_its_table(method, stages, tmp_path, capsys):
    """Every phase trains for two steps. The table that ends the run is then scored again here, by the plain loop."""
    flags = "--max-steps 2 --image-size 16 --val-images 20 --shot 1 --precision float32 --device cpu"
    rows = train.train([method, "--out", tmp_path, *flags.split()])
    assert len(rows) == stages and f"{rows[-1]['accuracy']:.2f}" in capsys.readouterr().out

    split, model = data.load_split("demo", "test"), evaluate.load_model(tmp_path, stage=stages)
    features = model(data.prepare(map(split.image, range(len(split))), 16))
    all_queries = method == "hct"
    tasks = torch.from_numpy(data.sample_tasks(split.labels, 5, 2 if all_queries else 16, 1000, seed=0))
    wanted = baselines.task_accuracies(features, torch.from_numpy(split.labels), tasks, 1, all_queries, "centroid")
    assert rows[-1]["accuracy"] == pytest.approx(100 * wanted.mean().item(), abs=0.5 if all_queries else 0.02)


@pytest.mark.slow
@cases(("method", "flags"), [("dcap", "--phase pretrain --epochs 2"), ("hct", "--phase stage1 --epochs 3")])
def test_training_on_the_demo_beats_random_weights(method, flags, tmp_path, capsys):
    train.main([method, "--out", str(tmp_path), "--report", "none", *flags.split()])
    split, run = data.load_split("demo", "test"), train.plan([method])
    untrained = run.method.make_model(run.phases[0], run.settings, 40).eval()
    before, after = (
        evaluate.task_accuracies(evaluate.embed(model, split), split.labels, tasks=500).mean()
        for model in (untrained, evaluate.load_model(tmp_path))
    )
    assert after > before + 0.12
