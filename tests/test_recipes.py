"""The `paper` presets, held to the papers' and the authors' values; their schedules; and the optimisers."""

import dataclasses
import math

import pytest
import torch
from conftest import CPU, PHASES, methods, set_up
from torch.testing import assert_close

import dcap
import hct
import train
from harness import recipes
from test_all import LABELS, TINY_DCAP, TINY_HCT, cases, lively_phase

# Every default, by where it comes from. docs/papers.md gives the reasons for our choices.
DEFAULTS = {
    "dcap": {
        "§IV-A and IV-B": dict(backbone="resnet12", poolings=4, image_size=84),
        "§III": dict(pretraining="dense", pooling="attentive", smoothing=0.1, base_images="queries", meta_weight=1),
        "§IV-C, pretraining": dict(
            epochs=100, batch_size=256, lr=0.1, lr_drops=(0.8,), weight_decay=5e-4, held_out=0.1, crop_area=1
        ),
        "§IV-C, fine-tuning": dict(
            finetune_epochs=20,
            finetune_batch_size=4,
            finetune_lr=0.001,
            regressor_lr=0.01,
            finetune_lr_drops=(0.8,),
            finetune_queries=(15, 10),
            finetune_way=0,
            finetune_shot=0,
            entropy_weight=0.1,
            dense_weight=0.5,
        ),
        "the authors' code": dict(regressor_kernel=3, resnet="released"),
        "our choices": dict(attention_bias=2.2, epsilon="fixed"),
        "our additions, all off": dict(
            window=1,
            recolour=False,
            turns=False,
            optimizer="sgd",
            schedule="drops",
            base_loss="dense",
            finetune_crop_area=1,
            coarse_map=0,
            mirror_pooling=False,
        ),
    },
    "hct": {
        "ViT-S/8": dict(patch=8, width=384, depth=12, heads=6, stage2_depth=12, position_grid=0),
        "§3.3 and 4.2": dict(head_out=8192, image_size=224, local_scale=96 / 224, local_views=8),
        "Eq. 9": dict(dino_weight=1, class_weight=1, patch_weight=0.1, ce_weight=0),
        "Algorithm 1, Tables 5 and 10": dict(
            pooling="spectral", solver="eigh", epochs=400, stage2_epochs=2, one_by_one=False
        ),
        "DINO": dict(
            drop_path=0.1,
            head_hidden=2048,
            head_bottleneck=256,
            global_area=(0.4, 1),
            local_area=(0.05, 0.4),
            colour=1,
            teacher_momentum=0.996,
            teacher_temperature=(0.04, 0.07),
            weight_decay=(0.04, 0.4),
        ),
        "the authors' code": dict(
            test_crop=224 / 256,
            surrogate_loss="released",
            surrogate_temperature=1,
            surrogate_std=1,
            warmup_epochs=40,
            batch_size=128,
            lr=2e-3,
            seeding="farthest",
            stage2_start="model",
            stage2_warmup_epochs=10,
            stage2_batch_size=240,
            stage2_lr=2e-4,
        ),
        "our choices": dict(surrogate_lr=0.6, surrogate_decay=1.67, stage2_schedule=50),
        "our additions, all off": dict(position_start="noise", stem=0, muon=0, mirror_pooling=False),
    },
}


@methods
def test_every_default_is_the_papers(method, tmp_path):
    wanted = {name: value for values in DEFAULTS[method].values() for name, value in values.items()}
    run = train.plan([method, "--preset", "paper", "--out", tmp_path])
    assert dataclasses.asdict(run.settings) == dataclasses.asdict(run.method.Settings()) == wanted
    assert (run.run_settings.way, run.run_settings.shot, run.run_settings.queries) == (5, (1, 5), 15)


# ---- HCTransformers' schedules, on both sides of each turning point. An epoch has 10 steps. ---------


@cases(("epoch", "temperature"), [(0, 0.04), (29, 0.069), (30, 0.07), (31, 0.07), (399, 0.07)])
def test_the_teachers_temperature_rises_for_30_epochs(epoch, temperature):
    phase, views = lively_phase()
    objective = phase.objectives[0]
    logits = objective.teacher_head(phase.teacher(views[0].flatten(0, 1)))
    target = torch.distributions.Categorical(logits=(logits - objective.centre) / temperature)
    assert_close(phase(views, LABELS, 10 * epoch)[1]["teacher_entropy1"], target.entropy().mean())


@cases(("step", "weight"), [(0, 1.6), (2499, 1.6), (2500, 0), (3999, 0)])
def test_the_patch_loss_ends_at_epoch_250(step, weight):
    phase, views = lively_phase()
    loss, terms = phase(views, LABELS, step)
    assert_close(loss, terms["dino1"] + 16 * terms["class1"] + weight * terms["patch1"])


def update_without_gradients(phase, step):
    optimizer = phase.make_optimizer()
    for weight in phase.parameters():
        weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
    phase.update(optimizer, step, take_step=lambda: None)
    return optimizer.param_groups


@cases(("name", "peak", "warmup", "length"), [("stage1", 2e-3, 400, 4000), ("stage2", 2e-4, 100, 500)])
def test_learning_rate_weight_decay_and_teacher_momentum(name, peak, warmup, length):
    def falling_cosine(fraction):
        return (1 + math.cos(math.pi * fraction)) / 2

    for step in (0, warmup - 2, warmup - 1, warmup, warmup + 20, length // 2, length - 1):
        phase = hct.Phase(name, hct.Settings(**TINY_HCT), 5, 40).double()
        student, teacher = (model.sets[-1].norm.bias for model in (phase.student, phase.teacher))
        student.data.fill_(0)
        teacher.data.fill_(1)
        weights, biases, surrogates = update_without_gradients(phase, step)

        lr = peak * (step + 1) / warmup
        if step >= warmup:
            lr = 1e-6 + (peak - 1e-6) * falling_cosine((step - warmup) / (length - warmup))
        decay = 0.4 - 0.36 * falling_cosine(step / length)
        assert [group["lr"] for group in (weights, biases, surrogates)] == pytest.approx([lr, lr, 0.6 * lr])
        decays = [group["weight_decay"] for group in (weights, biases, surrogates)]
        assert decays == pytest.approx([decay, 0, 1.67 * decay])
        assert teacher[0].item() == pytest.approx(1 - 0.004 * falling_cosine(step / length), abs=1e-9)


@cases(("step", "is_frozen"), [(0, True), (9, True), (10, False)])
def test_the_heads_last_layer_is_frozen_for_one_epoch(step, is_frozen):
    phase, _ = lively_phase()
    update_without_gradients(phase, step)
    assert (phase.objectives[0].head.last_layer.weight.grad is None) == is_frozen


# ---- Muon, over several steps. `test_all.py` does the same for AdamW, and `test_step.py` for SGD. ---


def newton_schulz(matrix):
    """Jordan's five steps, applied to the singular values themselves."""
    u, values, v = torch.linalg.svd(matrix.flatten(1), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return ((u * values) @ v).reshape(matrix.shape)


def copy_of_trained_weights(module):
    return {name: x.detach().clone() for name, x in module.named_parameters() if x.requires_grad}


def set_random_gradients(module):
    gradients = {name: 0.01 * torch.randn_like(x) for name, x in copy_of_trained_weights(module).items()}
    for name, gradient in gradients.items():
        module.get_parameter(name).grad = gradient.clone()
    return gradients


@cases("name", ["stage1", "stage2"])
def test_hcts_muon_has_momentum_and_trains_only_the_first_transformers_matrices(name):
    constant = dict(warmup_epochs=0, stage2_warmup_epochs=0, lr=0.01, stage2_lr=0.01, weight_decay=(0.5, 0.5))
    phase = lively_phase(name, muon=5, stem=3, **constant)[0].double()
    optimizer, wanted = phase.make_optimizer(), copy_of_trained_weights(phase.student)
    velocities = {key: 0 for key, x in wanted.items() if key.startswith("sets.0.") and x.ndim in (2, 4)}
    adamw = torch.optim.AdamW([dict(params=[x], weight_decay=0.5 * (x.ndim > 1)) for x in wanted.values()], lr=0.01)
    assert bool(velocities) == (name == "stage1")

    for _ in range(3):
        for key, gradient in set_random_gradients(phase.student).items():
            if key in velocities:
                velocities[key] = 0.9 * velocities[key] + gradient
                rows, columns = gradient.flatten(1).shape
                step = math.sqrt(max(rows / columns, 1)) * newton_schulz(gradient + 0.9 * velocities[key])
                wanted[key].mul_(1 - 0.05 * 0.5).sub_(0.05 * step)
            else:
                wanted[key].grad = gradient
        adamw.step()
        phase.update(optimizer, step=0)
        assert_close(copy_of_trained_weights(phase.student), wanted, atol=1e-5, rtol=0)


@cases("has_own_backbone", [False, True])
def test_dcaps_muon_has_momentum_and_orthogonalises_only_the_backbones_kernels(has_own_backbone, monkeypatch):
    settings = recipes.DcapSettings(**TINY_DCAP, optimizer="muon", finetune_lr=0.05, regressor_lr=0.2, weight_decay=0.1)
    if has_own_backbone:
        monkeypatch.setattr(dcap, "make_backbone", lambda *_: torch.nn.Conv2d(3, 4, 3))
        settings = dataclasses.replace(settings, backbone="mine")
    phase = recipes.Finetune(settings, 7, shot=1).double()
    optimizer, wanted = phase.make_optimizer(), copy_of_trained_weights(phase.model)
    velocities = dict.fromkeys(wanted, 0)
    assert wanted["pooling.hidden.weight"].ndim == 4

    for step in range(3):
        for key, gradient in set_random_gradients(phase.model).items():
            weight = wanted[key]
            is_kernel = key.startswith("backbone") and weight.ndim == 4
            if is_kernel and not has_own_backbone:  # only the paper's backbones are known to have batch norm
                weight *= math.sqrt(len(weight)) / weight.norm()
            else:
                gradient = gradient + 0.1 * weight
            velocities[key] = 0.9 * velocities[key] + gradient
            direction = gradient + 0.9 * velocities[key]
            lr = 0.2 if key.startswith("pooling") else 0.05
            weight -= lr * (0.4 * newton_schulz(direction) if is_kernel else direction)
        phase.update(optimizer, step)
        assert_close(copy_of_trained_weights(phase.model), wanted, atol=1e-5, rtol=0)


@cases("dtype", [torch.float32, torch.bfloat16, torch.float16])
@cases(("method", "flags"), [("dcap", "--optimizer muon"), ("hct", "--muon 5")])
def test_muon_orthogonalises_in_bfloat16_only_in_such_a_run(method, flags, dtype, tiny, monkeypatch):
    calls, orthogonalise = [], recipes.orthogonalise
    monkeypatch.setattr(recipes, "orthogonalise", lambda x: calls.append((x, orthogonalise(x))) or calls[-1][1])
    phase, batches = set_up(method, PHASES[method][0], tiny, flags)
    stepper = train.Stepper(phase, CPU, dtype)
    stepper.scaler = torch.amp.GradScaler("cpu", enabled=False)  # an overflow would skip the step
    stepper(batches[0], batches.views, 0)
    matrix, result = calls[0]
    assert torch.equal(result, result.bfloat16().float()) == (dtype == torch.bfloat16)
    assert (result - newton_schulz(matrix)).norm() < 0.15 * result.norm()
