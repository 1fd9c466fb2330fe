"""Each setting does what its help says."""

import dataclasses
import shutil

import torch
from conftest import CPU, argv, quick, set_up

import data
import evaluate
import train
from harness import cli
from harness.phases import make_batches
from test_all import cases


class Probe:
    """What the flags of a tiny run make of one of its phases: 6 classes, 72 images."""

    def __init__(self, method, name, tiny, flags):
        self.phase, self.batches = set_up(method, name, tiny, flags)
        self.run = train.plan(argv(method, tiny, "unused", flags))
        self.views, self.weights = self.batches.views, self.phase.state_dict()
        self.model, self.record = self.phase.export()["model"], self.run.plan[name]

    def shape(self, name):
        return tuple(self.weights[name].shape)

    def groups(self, step, key="lr"):
        optimizer = self.phase.make_optimizer()
        for weight in self.phase.parameters():
            weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
        self.phase.update(optimizer, step)
        return [round(group[key], 7) for group in optimizer.param_groups]

    def weight_of(self, name, others):
        loss, terms = self.phase(self.images(), self.batches[0].labels, 0)
        return round(((loss - sum(weight * terms[other] for other, weight in others.items())) / terms[name]).item(), 2)

    def images(self):
        return data.finish(self.batches[0], self.views, CPU)


# For each setting: flags, what to look at, and what its help promises. Settings that change an
# equation are tested with that equation.
SETTINGS = {
    ("dcap", "pretrain"): {
        "backbone": ("conv4-128", lambda p: p.shape("model.classifier.weight"), (6, 128)),
        "poolings": ("1", lambda p: p.model.descriptors(p.images()[0][:, 0]).shape[1], 64),
        "image_size": ("20", lambda p: (p.images()[0].shape[-1], p.model.image_size), (20, 20)),
        "crop_area": ("0.3", lambda p: p.views[0].area, (0.3, 1.0)),
        "window": ("0.75", lambda p: (p.views[0].size, p.views[0].within, p.model.image_size), (12, 16, 16)),
        "recolour": ("--seed 0", lambda p: (p.views[0].jitter, p.views[0].grey), (0.8, 0.2)),
        "held_out": (
            "0.25",
            lambda p: (len(make_batches(p.run, "pretrain")[1]), p.phase.epoch_steps),
            (18, 3),
        ),
        "weight_decay": ("0.2", lambda p: p.groups(0, "weight_decay"), [0.2, 0.2]),
        "epochs": ("3", lambda p: p.phase.steps, 12),
        "batch_size": ("8", lambda p: (len(p.images()[0]), p.phase.epoch_steps), (8, 8)),
        "lr": ("0.3", lambda p: p.groups(0)[0], 0.3),
        "lr_drops": ("0.25 1", lambda p: [p.groups(step)[0] for step in (1, 2, 4)], [0.02, 0.002, 0.0002]),
        "schedule": ("linear", lambda p: [p.groups(step)[0] for step in (0, 6)], [0.02, 0.005]),
        "seed": ("3", lambda p: p.batches.seed, 3),
        "mirror": (
            None,
            lambda p: {
                bool((x == data.finish(p.batches[0]._replace(draws=[torch.ones(16, 1, 10)]), p.views, CPU)[0][i]).all())
                for i, x in enumerate(p.images()[0])
            },
            {True},
        ),
    },
    ("dcap", "finetune-2shot"): {
        "attention_bias": ("0.7", lambda p: round(p.model.pooling.score.bias.item(), 5), 0.7),
        "regressor_kernel": ("3", lambda p: p.shape("model.pooling.hidden.weight"), (8, 64, 3, 3)),
        "finetune_queries": ("9 4", lambda p: p.batches[0].labels.shape, (4, 3, 6)),
        "finetune_batch_size": ("2", lambda p: (len(p.images()[0]), p.phase.steps), (2, 16)),
        "finetune_epochs": ("0.1", lambda p: p.phase.steps, 25),
        "finetune_lr": ("0.3", lambda p: p.groups(0), [0.3, 0.01]),
        "regressor_lr": ("0.3", lambda p: p.groups(0), [0.01, 0.3]),
        "finetune_lr_drops": ("0.5", lambda p: p.groups(3) + p.groups(4), [0.01, 0.01, 0.001, 0.001]),
        "finetune_way": ("5", lambda p: p.batches[0].labels.shape, (4, 5, 4)),
        "finetune_shot": ("2", lambda p: (p.run.phases, p.record.shots), (["pretrain", "finetune-2shot"], (1, 2))),
        "finetune_crop_area": ("0.3", lambda p: p.views[0].area, (0.3, 1.0)),
        "way": ("2", lambda p: p.batches[0].labels.shape, (4, 2, 4)),
        "shot": ("2 3", lambda p: p.run.phases[1:], ["finetune-2shot", "finetune-3shot"]),
    },
    ("hct", "stage1"): {
        "patch": ("2", lambda p: p.shape("student.sets.0.patch_embed.proj.weight"), (16, 3, 2, 2)),
        "width": ("24", lambda p: p.model(p.images()[0][:, 0]).shape[1], 24),
        "depth": ("3", lambda p: len(p.model.sets[0].blocks), 3),
        "heads": ("4", lambda p: p.model.sets[0](p.images()[0][:, 0]).q.shape[1], 4),
        "position_grid": ("7", lambda p: p.shape("student.sets.0.pos_embed"), (1, 50, 16)),
        "head_hidden": ("9", lambda p: p.shape("objectives.0.head.mlp.2.weight"), (9, 9)),
        "head_bottleneck": ("9", lambda p: p.shape("objectives.0.head.last_layer.weight"), (20, 9)),
        "head_out": ("9", lambda p: p.shape("objectives.0.surrogates.class"), (6, 9)),
        "image_size": ("25", lambda p: [x.shape[-1] for x in p.images()], [24, 12]),
        "local_scale": ("0.75", lambda p: p.images()[1].shape[-1], 12),
        "local_views": ("5", lambda p: p.images()[1].shape[1], 5),
        "global_area": ("0.2 0.3", lambda p: [view.area for view in p.views], [(0.2, 0.3), (0.05, 0.4)]),
        "local_area": ("0.2 0.3", lambda p: [view.area for view in p.views], [(0.6, 1.0), (0.2, 0.3)]),
        "colour": ("0.5", lambda p: dataclasses.astuple(p.views[0])[3:7], (0.4, 0.1, (0.5, 0.05), (0, 0.1))),
        "test_crop": (
            "0.5",
            lambda p: evaluate.embed(p.model, p.batches.split)[0].allclose(
                p.model(data.prepare([p.batches.split.image(0)], 16, 0.5))[0], atol=1e-5
            ),
            True,
        ),
        "dino_weight": ("0.3", lambda p: p.weight_of("dino1", {"class1": 32, "patch1": 1.6}), 0.3),
        "class_weight": ("0.5", lambda p: p.weight_of("class1", {"dino1": 1, "patch1": 1.6}), 8),
        "patch_weight": ("0.5", lambda p: p.weight_of("patch1", {"dino1": 1, "class1": 32}), 8),
        "ce_weight": ("0.3", lambda p: p.weight_of("ce1", {"dino1": 1, "class1": 32, "patch1": 1.6}), 0.3),
        "surrogate_std": (
            "3 --head-out 900",
            lambda p: round(p.weights["objectives.0.surrogates.class"].std().item()),
            3,
        ),
        "surrogate_decay": ("2", lambda p: p.groups(0, "weight_decay"), [0.04, 0, 0.08]),
        "weight_decay": (
            "0.1 0.3",
            lambda p: [p.groups(step, "weight_decay")[0] for step in (0, 4, 8)],
            [0.1, 0.2, 0.3],
        ),
        "epochs": ("3", lambda p: p.phase.steps, 12),
        "warmup_epochs": ("0.75", lambda p: [p.groups(step)[0] for step in range(3)], [0.0005, 0.001, 0.0015]),
        "batch_size": ("8", lambda p: (len(p.images()[0]), p.phase.epoch_steps), (8, 9)),
        "lr": ("0.3", lambda p: p.groups(2)[:2], [0.3, 0.3]),
    },
    ("hct", "stage2"): {
        "stage2_depth": ("3", lambda p: [len(vit.blocks) for vit in p.model.sets], [2, 3, 3]),
        "stage2_epochs": ("3", lambda p: p.phase.steps, 12),
        "stage2_schedule": ("4", lambda p: (p.phase.steps, p.groups(8, "weight_decay")[0]), (8, 0.22)),
        "stage2_warmup_epochs": ("0.5", lambda p: [p.groups(step)[0] for step in range(2)], [0.0005, 0.001]),
        "stage2_batch_size": ("8", lambda p: (len(p.images()[0]), p.phase.epoch_steps), (8, 9)),
        "stage2_lr": ("0.3", lambda p: p.groups(0)[0], 0.3),
    },
}


@cases(
    ("method", "name", "setting"),
    [(*phase, name) for phase, rows in SETTINGS.items() for name in rows],
)
def test_it_does_what_its_help_says(method, name, setting, tiny):
    value, look, wanted = SETTINGS[method, name][setting]
    probe = Probe(method, name, tiny, f"{cli.flag(setting)} {value}" if value else f"--no-{setting}")
    probe.phase.eval()
    assert look(probe) == wanted


def test_validation_takes_its_sizes_and_class_depth_from_the_flags(tiny, tmp_path, monkeypatch):
    for split in data.SPLITS:
        shutil.copytree(tiny / split, tmp_path / "data" / split / "group")
    seen, score = [], evaluate.task_accuracies
    monkeypatch.setattr(evaluate, "task_accuracies", lambda f, y, *a: seen.append((len(f), *a[:3])) or score(f, y, *a))
    train.main(
        quick("dcap", tmp_path / "data", tmp_path / "run", "--class-depth 2 --val-images 7 --queries 4 --report test")
    )
    assert seen == [(21, 3, 1, 4), (21, 3, 2, 4), (24, 3, 1, 4), (24, 3, 2, 4)]
