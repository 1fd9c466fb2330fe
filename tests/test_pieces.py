"""The methods' pieces in someone else's loop, and what our own recipes add to them."""

import copy
import dataclasses
import itertools
import math
import re
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import argv, state
from torch.testing import assert_close

import data
import dcap
import hct
import spectral
import train
from harness import recipes
from harness.methods import METHODS
from test_all import LABELS, TINY_DCAP, TINY_HCT, cases, lively_phase, pooling_inputs


@cases("pretraining", ["dense", "gap", "none"])
@cases("pooling", ["attentive", "gap"])
def test_table_iv_variants(pretraining, pooling, tiny, tmp_path):
    train.main(argv("dcap", tiny, tmp_path, f"--pretraining {pretraining} --pooling {pooling} --shot 1 --max-steps 2"))
    tuned = state(tmp_path, "finetune-1shot")
    assert ("model.pooling.score.bias" in tuned) == (pooling == "attentive")
    assert (tmp_path / "pretrain-last.pt").exists() == (pretraining != "none")
    if pretraining == "none":
        torch.manual_seed(0)
        before = dcap.Finetune(dcap.Settings(**TINY_DCAP, pooling=pooling), 6, 1).state_dict()
    else:
        before = state(tmp_path, "pretrain")
    for name, frozen in (
        ("model.classifier.weight", pretraining != "none"),
        ("model.backbone.0.0.0.weight", False),
    ):
        assert torch.equal(tuned[name], before[name]) == frozen
        assert_close(tuned[name], before[name], atol=0.05, rtol=0)


def test_dcaps_muon_against_a_singular_value_decomposition():
    phase = recipes.Pretrain(recipes.DcapSettings(**TINY_DCAP, optimizer="muon", lr=0.05, weight_decay=0.1), 7, 100)
    optimizer, weights = phase.make_optimizer(), list(phase.parameters())
    velocities = [0] * len(weights)
    for step in range(2):
        before = [weight.detach().clone() for weight in weights]
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        phase.update(optimizer, step)
        for i, (old, weight) in enumerate(zip(before, weights, strict=True)):
            gradient = weight.grad + (0 if weight.ndim == 4 else 0.1 * old)
            velocities[i] = 0.9 * velocities[i] + gradient
            direction = gradient + 0.9 * velocities[i]
            if weight.ndim < 4:
                assert_close(weight.detach(), old - 0.05 * direction)
                continue
            u, _, v = torch.linalg.svd(direction.flatten(1), full_matrices=False)
            taken = (old * 32**0.5 / old.norm() - weight.detach()).flatten(1) / (0.4 * 0.05)
            assert_close(u.T @ taken @ v.T, 0.92 * torch.eye(len(v)), atol=0.3, rtol=0)


@cases("pooling", ["attentive", "gap"])
def test_mirror_pooling_is_the_mean_of_an_image_and_its_mirror(pooling):
    plain = recipes.DcapSettings(**TINY_DCAP, pooling=pooling)
    mirrored = dataclasses.replace(plain, mirror_pooling=True)
    single = METHODS["dcap"].make_model("finetune-1shot", plain, 7).eval()
    images = torch.randn(3, 3, 16, 16)
    wanted = (single(images) + single(images[..., list(range(15, -1, -1))])) / 2
    assert not torch.allclose(wanted, single(images))
    for model in (METHODS["dcap"].make_model("finetune-1shot", mirrored, 7), recipes.Finetune(mirrored, 7, 1).model):
        model.load_state_dict(single.state_dict())
        assert_close(model.eval()(images), wanted)
    pretrained = METHODS["dcap"].make_model("pretrain", mirrored, 7).eval()
    assert_close(pretrained(images), pretrained.descriptors(images).mean(dim=1))


@cases("pooling", ["attentive", "gap"])
def test_a_coarse_map_follows_the_embedding_into_eq9_alone(pooling):
    plain = recipes.DcapSettings(**{**TINY_DCAP, "poolings": 2}, pooling=pooling, base_loss="pooled")
    mapped = dataclasses.replace(plain, coarse_map=2)
    without, phase = recipes.Finetune(plain, 7, 1).eval(), recipes.Finetune(mapped, 7, 1).eval()
    model = METHODS["dcap"].make_model("finetune-1shot", mapped, 7).eval()
    phase.load_state_dict(without.state_dict())
    model.load_state_dict(without.model.state_dict())
    images = 30 * torch.randn(4, 3, 16, 24)
    maps = model.backbone(images)  # (4, 32, 4, 6)
    quarters = [maps[:, :, y : y + 2, x : x + 3].mean(dim=(2, 3)) for y in (0, 2) for x in (0, 3)]
    wanted = torch.cat([without.model(images), torch.stack(quarters, dim=2).flatten(1) / 2], dim=1)
    assert_close(model(images), wanted)

    views, labels = [images.view(1, 2, 2, 1, 3, 16, 24)], torch.tensor([[[5, 5], [1, 1]]])
    terms, terms_without = phase(views, labels, 0)[1], without(views, labels, 0)[1]
    logits = wanted[1::2] @ (wanted[::2] / wanted[::2].norm(dim=1, keepdim=True)).T
    assert_close(terms["meta"], F.cross_entropy(logits, torch.arange(2)))
    assert not torch.allclose(terms["meta"], terms_without["meta"])
    assert_close(terms["dense"], terms_without["dense"])
    assert METHODS["dcap"].make_model("pretrain", mapped, 7)(images).shape == (4, 32)
    for side in (-1, 9):
        with pytest.raises(ValueError, match="--coarse-map"):
            dataclasses.replace(plain, coarse_map=side)


def test_held_out_accuracy_pooled_and_by_descriptor():
    phase, images = dcap.Pretrain(dcap.Settings(**TINY_DCAP), 3, 100), torch.randn(30, 3, 16, 16)
    classify, labels, maps = phase.model.classifier, torch.arange(30) % 3, phase.model.backbone(images)
    cells = maps.flatten(2).mT
    pooled = [classify(cells[b].mean(dim=0)).argmax() == labels[b] for b in range(30)]
    each = [classify(cell).argmax() == labels[b] for b in range(30) for cell in cells[b]]
    wanted = {"held_out": 100 * np.mean(pooled), "held_out_descriptors": 100 * np.mean(each)}
    assert phase.measure(phase.classify(images), labels) == pytest.approx(wanted)


def test_any_module_can_be_the_backbone():
    class Mine(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x.view(len(x), 12, 4, -1))  # `view` needs the usual layout

    mine = Mine(torch.nn.Conv2d(12, 5, 1), torch.nn.BatchNorm2d(5))
    settings = dcap.Settings(image_size=16, regressor_kernel=3)
    pretrain = dcap.Pretrain(settings, 7, 100, backbone=mine)
    assert mine[1].training and mine[1].num_batches_tracked == 0
    finetune = dcap.Finetune(settings, 7, 1, pretrain.model.state_dict(), backbone=mine)
    finetune([torch.randn(1, 2, 2, 1, 3, 16, 16)], torch.tensor([[[1, 1], [4, 4]]]), 0)[0].backward()
    assert mine[0].weight.grad.any() and finetune.model(torch.randn(3, 3, 16, 16)).shape == (3, 5)
    with pytest.raises(dcap.Refusal, match="one feature map"):
        dcap.Pretrain(settings, 7, 100, backbone=torch.nn.Flatten())


def test_sharp_surrogates_with_a_temperature_are_cross_entropy():
    phase, views = lively_phase(surrogate_std=1e4, surrogate_temperature=0.1, head_hidden=0)
    head, z = phase.objectives[0].head, phase.objectives[0].surrogates["class"]
    features = F.linear(phase.student(views[0].flatten(0, 1)), *head.mlp.parameters())
    cosines = F.cosine_similarity(features[:, None], head.last_layer.weight, dim=-1)
    log = phase(views, LABELS, 0)[1]
    assert_close(log["class1"], F.cross_entropy(cosines / 0.1, z.argmax(dim=1)[LABELS].repeat_interleave(2)))
    assert 0.7 < log["class_spread1"] < 1.2


def test_the_surrogates_have_their_own_rate():
    phase, views = lively_phase(surrogate_lr=0.03, surrogate_decay=0, warmup_epochs=0, lr=0.1)
    optimizer, z = phase.make_optimizer(), phase.objectives[0].surrogates["class"]
    before = z.detach().clone()
    phase(views, LABELS, 0)[0].backward()
    phase.update(optimizer, 0)  # Adam's first step is its rate, and only the batch's classes move
    assert_close((z - before).abs().amax(dim=1), torch.tensor([0.003, 0, 0, 0, 0.003]))


@cases("changes", [{}, {"solver": "filter"}, {"pooling": "released"}, {"pooling": "grid"}, {"position_start": "waves"}])
def test_flat_images_and_odd_token_counts(changes):
    cascade, counts = recipes.Cascade(recipes.HctSettings(**TINY_HCT | changes | {"image_size": 20})).eval(), []
    for vit in cascade.sets:
        vit.register_forward_hook(lambda _, inputs, encoded: counts.append(encoded.k.shape[2] - 1))
    assert cascade.stages(torch.zeros(2, 3, 20, 20)).isfinite().all()
    assert counts == ([25, 15, 9] if "grid" in changes.values() else [25, 13, 7])


def test_waves_against_a_loop():
    table = recipes.Cascade(recipes.HctSettings(**TINY_HCT, position_start="waves")).sets[0].pos_embed[0, 1:]
    for row, column in itertools.product(range(4), range(4)):
        rates = [math.pi / 2 / 4 ** (i / 4) for i in range(4)]
        wanted = [wave(x * rate) / 2 for x in (row, column) for wave in (math.sin, math.cos) for rate in rates]
        assert table[4 * row + column].tolist() == pytest.approx(wanted, abs=1e-6)


@cases(("width", "std"), [(384, 0.02), (96, 0.04)])
def test_first_weights_scale_with_the_width(width, std):
    block = hct.ViT(hct.Settings(width=width), 1).blocks[0]
    assert block.mlp["fc1"].weight.std().item() == pytest.approx(std, rel=0.03) and not block.mlp["fc1"].bias.any()


def test_views_round_to_whole_patches():
    assert [view["size"] for view in hct.multi_crop(hct.Settings())] == [224, 96]
    assert [view["size"] for view in hct.multi_crop(hct.Settings(patch=14))] == [224, 98]
    assert hct.Settings(image_size=84).view_size() == 80
    with pytest.raises(ValueError, match="not a multiple of the patch"):
        lively_phase()[0].student(torch.zeros(1, 3, 18, 18))


def test_hcts_muon_against_a_singular_value_decomposition():
    """Matrices and kernels step along U Vᵀ of their momentum; everything else takes AdamW's first step, its rate."""
    phase, _ = lively_phase(muon=5, stem=3, lr=0.01, warmup_epochs=0, weight_decay=(0.5, 0.5))
    optimizer, before = phase.make_optimizer(), copy.deepcopy(phase.student.state_dict())
    gradients = {name: 0.01 * torch.randn_like(weight) for name, weight in phase.student.named_parameters()}
    for name, weight in phase.student.named_parameters():
        weight.grad = gradients[name].clone()
    phase.update(optimizer, 0)
    for name, weight in phase.student.named_parameters():
        if weight.ndim == 1:
            assert_close(weight.detach(), before[name] - 0.01 * gradients[name].sign(), atol=1e-3, rtol=0)
        elif weight.ndim != 3:
            u, s, v = torch.linalg.svd(gradients[name].flatten(1), full_matrices=False)
            taken = (
                (before[name] * (1 - 0.05 * 0.5) - weight.detach()).flatten(1)
                / 0.05
                / max(len(u) / v.shape[1], 1) ** 0.5
            )
            strong = s > s[0] / 50
            assert_close((u.T @ taken @ v.T)[strong], 0.92 * torch.eye(len(v))[strong], atol=0.3, rtol=0)


def test_a_stem_gives_a_token_a_patch_and_its_teacher_follows_its_statistics():
    phase = recipes.HctPhase("stage1", recipes.HctSettings(**TINY_HCT, stem=4, teacher_momentum=0.5), 5, 40)
    stem, teachers = (each.sets[0].patch_embed["proj"] for each in (phase.student, phase.teacher))
    assert [layer.out_channels for layer in stem[::4]] == [4, 8, 8, 16]
    phase([torch.randn(3, 2, 3, 16, 16)], LABELS, 0)[0].backward()
    phase.update(phase.make_optimizer(), 0)
    assert_close(teachers[2].running_mean, stem[2].running_mean / 2)
    assert stem[2].running_mean.any() and stem(torch.randn(1, 3, 16, 24)).shape == (1, 16, 4, 6)


def test_a_cascades_mirror_pooling_is_no_part_of_its_training():
    (plain, views), (mirrored, _) = lively_phase("stage2"), lively_phase("stage2", mirror_pooling=True)
    mirrored.load_state_dict(plain.state_dict())
    images = views[0][:, 0]
    wanted = (plain.student.stages(images) + plain.student.stages(images[..., list(range(15, -1, -1))])) / 2
    assert_close(mirrored.student.stages(images), wanted)
    assert_close(mirrored(views, LABELS, 0), plain(views, LABELS, 0))


X = torch.zeros


@cases(
    "call",
    [
        lambda: hct.surrogate_loss(X(8, 16), X(8, 16), True),
        lambda: hct.surrogate_loss(X(8, 2, 16), X(1, 16), True),
        lambda: hct.dino_loss(X(8, 4, 16), X(8, 1, 16)),
        lambda: hct.dino_loss(X(8, 4, 16), X(1, 2, 16)),
        lambda: lively_phase()[0]([X(3, 2, 3, 16, 16)], X(1).long(), 0),
        lambda: lively_phase()[0]([X(2, 3, 3, 16, 16)], X(2).long(), 0),
        lambda: dcap.dense_loss(X(8, 4, 5), X(1).long(), 0.1),
        lambda: dcap.dense_loss(X(4, 4, 5), X(4).long(), X(4)),
        lambda: dcap.centroid_logits(X(1, 6, 4), X(2, 3, 1, 4)),
        lambda: dcap.meta_loss(X(3, 2, 4), 1),
        lambda: dcap.meta_loss(X(1, 3, 2, 4), 2),
        lambda: dcap.entropy_loss(X(2, 3, 1)),
        lambda: dcap.AttentivePooling(4)(X(2, 4, 4, 4)),
        lambda: dcap.AttentivePooling(4, kernel=3)(X(2, 6, 4)),
        lambda: spectral.spectral_pool(X(2, 6, 4), X(1, 6, 6), spectral.grid_adjacency(2, 3), 3),
        lambda: spectral.spectral_pool(X(2, 7, 4), X(2, 6, 6), spectral.grid_adjacency(2, 3), 3),
        lambda: data.normalise(X(2, 8, 8, 3)),
    ],
)
def test_shapes_that_would_broadcast_are_refused(call):
    with pytest.raises((spectral.Refusal, dcap.Refusal, data.Refusal)):
        call()


@cases("name", ["stage1", "stage2"])
def test_a_loss_in_eval_mode_changes_no_state(name):
    phase, views = lively_phase(name, stem=2)
    twin = copy.deepcopy(phase)
    twin.eval()([view + 3 for view in views], LABELS, 0)
    for each in (phase, twin):
        each.train()(views, LABELS, 0)[0].backward()
        each.update(each.make_optimizer(), 0)
    assert_close(phase.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_the_plain_and_the_fast_pooling_have_the_same_defaults():
    tokens, logits, adjacency = pooling_inputs()
    assert_close(
        spectral.algorithm_1(tokens[0], logits[0], adjacency, 17),
        spectral.spectral_pool(tokens, logits, adjacency, 17)[0][0],
    )


@cases(("given", "trains"), [("nothing", True), ("backbone", True), ("", False)])
def test_fine_tuning_freezes_only_a_classifier_that_it_is_given(given, trains):
    settings = dcap.Settings(**TINY_DCAP)
    start = {
        name: x for name, x in dcap.Pretrain(settings, 7, 100).model.state_dict().items() if name.startswith(given)
    }
    assert dcap.Finetune(settings, 7, 1, start).model.classifier.weight.requires_grad == trains


def test_eq6_stays_in_float32_under_autocast():
    phase, views = lively_phase()
    encoded = phase.student.sets[0](views[0][:, 0])
    with torch.autocast("cpu", torch.bfloat16):
        inside = hct.patch_feature(encoded)
    assert_close(inside, hct.patch_feature(encoded), rtol=0, atol=0)


@cases(
    ("call", "shape"),
    [
        (lambda x: dcap.Pretrain(dcap.Settings(**TINY_DCAP), 7, 100)(x, X(4).long(), 0), (4, 3, 16, 16)),
        (lambda x: dcap.Pretrain(dcap.Settings(**TINY_DCAP), 7, 100)([x], X(4).long(), 0), (4, 2, 3, 16, 16)),
        (lambda x: dcap.Finetune(dcap.Settings(**TINY_DCAP), 7, 1)([x], X(1, 2, 2).long(), 0), (1, 2, 2, 3, 16, 16)),
        (lambda x: dcap.Learner(dcap.Settings(**TINY_DCAP), 7, True)(x), (4, 16, 16, 3)),
        (lambda x: dcap.AttentivePooling(4)(x), (2, 4, 9)),
        (lambda x: lively_phase()[0](x, LABELS, 0), (3, 2, 3, 16, 16)),
        (lambda x: lively_phase()[0]([x], LABELS, 0), (3, 3, 16, 16)),
        (lambda x: lively_phase()[0].student(x), (4, 16, 16, 3)),
        (lambda x: spectral.spectral_pool(X(2, 6, 4), X(2, 6, 6), x, 3), (5, 5)),
    ],
)
def test_a_wrong_shape_is_reported_as_it_was_passed(call, shape):
    with pytest.raises(ValueError, match=re.escape(str(shape))):
        call(X(shape))


def test_a_map_with_its_channels_last_is_refused():
    class ChannelsLast(torch.nn.Conv2d):
        def forward(self, images):
            return super().forward(images).permute(0, 2, 3, 1)

    with pytest.raises(dcap.Refusal, match=r"\(1, 4, 4, 5\) has its channels last"):
        dcap.Pretrain(dcap.Settings(image_size=16), 7, 100, backbone=ChannelsLast(3, 5, 4, stride=4))


def test_a_schedule_stays_at_its_end():
    linear = recipes.Pretrain(recipes.DcapSettings(**TINY_DCAP, schedule="linear"), 7, 100)
    for phase, wanted in ((linear, 0), (lively_phase()[0], 1e-6)):
        optimizer = phase.make_optimizer()
        for weight in phase.parameters():
            weight.grad = torch.zeros_like(weight)
        phase.update(optimizer, 2 * phase.steps)
        assert optimizer.param_groups[0]["lr"] == pytest.approx(wanted)


def test_turns_against_a_loop():
    phase = recipes.Pretrain(recipes.DcapSettings(**TINY_DCAP, turns=True), 7, 100).eval()
    images, labels = torch.randn(6, 3, 16, 16), torch.tensor([6, 0, 2, 2, 5, 1])
    weight, bias = (
        torch.cat([getattr(layer, name) for layer in (phase.model.classifier, phase.turned_classifier)])
        for name in ("weight", "bias")
    )
    losses = []
    for image, label, turns in zip(images, labels, (0, 1, 0, 2, 0, 3), strict=True):
        turned = torch.tensor(np.rot90(image.numpy(), turns, axes=(1, 2)).copy())
        for cell in phase.model.descriptors(turned[None])[0]:
            losses.append(F.cross_entropy(weight @ cell + bias, label + 7 * turns, label_smoothing=0.1))
    assert_close(phase([images[:, None]], labels, 0)[0], torch.stack(losses).mean())
    assert any(x is phase.turned_classifier.weight for x in phase.make_optimizer().param_groups[0]["params"])


@cases("failure", ["error", "nan"])
@cases("released", [False, True])
def test_a_failed_eigendecomposition_is_solved_another_way(failure, released, monkeypatch):
    inputs = pooling_inputs()
    wanted = spectral.spectral_pool(*inputs, 9, released=released)

    def fail(matrices):
        if failure == "error":
            raise torch.linalg.LinAlgError("The algorithm failed to converge")
        return types.SimpleNamespace(eigenvectors=matrices * math.nan)

    monkeypatch.setattr(torch.linalg, "eigh", fail)
    assert_close(spectral.spectral_pool(*inputs, 9, released=released), wanted)
