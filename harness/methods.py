"""The two methods, as the training loop sees them: their settings, models and phases.

Each method has a first phase, and later ones that start from its weights.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from . import data, dcap, hct, recipes
from .settings import RunSettings, Values

Weights = dict[str, Tensor]  # a model's state dict
Settings = recipes.DcapSettings | recipes.HctSettings
Model = dcap.Learner | hct.Cascade  # from images to features
Phase = dcap.Phase | hct.Phase  # it owns all state, returns its loss, and does its own update


@dataclass(frozen=True)
class PhaseRecord:
    """All that the harness knows about one phase of a run."""

    parent: str | None  # the phase whose best checkpoint this one starts from
    prefix: str  # of its `epochs`, `batch_size` and `lr` among the settings: "finetune_", or "" in the first phase

    batch_size: int  # images, or tasks, in a step
    views: list[data.View]
    test_side: int  # the shorter side, in pixels, of an image that is just large enough to evaluate
    shots: tuple[int, ...]  # the numbers of shots to validate with

    # What --init takes from a checkpoint of this phase.
    architecture: Values  # with other values, the weights would not fit, or would compute something else
    inherited: Values  # these a flag may change

    episode: tuple[int, int] | None = None  # if it trains on tasks: their classes, and the images of each
    held_out: float = 0.0  # the fraction of each training class that is held back
    stages: int = 1  # how many features its model gives an image: one for each transformer of a cascade
    starts_from: tuple[str, ...] = ("model",)  # the parent's models that it may start from; validation chooses


Plan = dict[str, PhaseRecord]  # all of a run's phases by name, in order


@dataclass(frozen=True)
class Method:
    """DCAP or HCTransformers, with our recipes."""

    Settings: type[Settings]
    FirstSettings: type[Any]  # the part of those that shapes the first phase
    first: str  # what --phase calls the first phase
    second: str  # and the later ones
    plan: Callable[[Any, RunSettings], Plan]
    make_model: Callable[[str, Any, int], Model]  # from a phase's name, the settings and the number of classes
    make_phase: Callable[[str, Any, int, int, Weights], Phase]  # also from the number of images, and starting weights


# ---- DCAP ------------------------------------------------------------------------------------------


def _dcap_plan(s: recipes.DcapSettings, run: RunSettings) -> Plan:
    """The paper fine-tunes a model for each number of shots, from one pretraining."""
    backbone: Values = dict(backbone=s.backbone, poolings=s.poolings)
    if s.backbone == "resnet12":
        backbone["resnet"] = s.resnet
    pretrain = PhaseRecord(
        parent=None,
        prefix="",
        batch_size=s.batch_size,
        views=[_dcap_view(s.image_size, s.window, s.crop_area, s.recolour, run.mirror)],
        test_side=s.image_size,
        shots=run.shot,
        architecture=backbone,
        inherited=dict(image_size=s.image_size, pretraining=s.pretraining),
        held_out=s.held_out,
    )
    plan = {} if s.pretraining == "none" else {"pretrain": pretrain}

    regressor = dict(regressor_kernel=s.regressor_kernel) if s.pooling == "attentive" else {}
    for shot in [s.finetune_shot] if s.finetune_shot else run.shot:
        queries = s.finetune_queries[0] if shot == 1 else s.finetune_queries[1]
        plan[f"finetune-{shot}shot"] = PhaseRecord(
            parent=None if s.pretraining == "none" else "pretrain",
            prefix="finetune_",
            batch_size=s.finetune_batch_size,
            views=[_dcap_view(s.image_size, 1.0, s.finetune_crop_area, False, run.mirror)],
            test_side=s.image_size,
            shots=run.shot if s.finetune_shot else (shot,),
            architecture=backbone | regressor,
            inherited=dict(pretrain.inherited, pooling=s.pooling, coarse_map=s.coarse_map),
            episode=(s.finetune_way or run.way, shot + queries),
        )
    return plan


def _dcap_view(image_size: int, window: float, area: float, recolour: bool, mirror: bool) -> data.View:
    """With an `area`, the view is a random resized crop. With only a `window`, it is cut out, and is not resized."""
    view = data.View(
        size=round(window * image_size),
        within=image_size if window < 1 else 0,
        area=(area, 1.0) if area < 1 else None,
        mirror=mirror,
    )
    return replace(view, jitter=0.8, grey=0.2) if recolour else view


def _dcap_model(name: str, settings: recipes.DcapSettings, classes: int) -> Model:
    if name == "pretrain":
        return dcap.Learner(settings, classes, attentive=False)
    return recipes.Learner(settings, classes, attentive=settings.pooling == "attentive")


def _dcap_phase(name: str, settings: recipes.DcapSettings, classes: int, images: int, start: Weights) -> Phase:
    if name != "pretrain":
        return recipes.Finetune(settings, classes, shot_of(name), start)
    phase = recipes.Pretrain(settings, classes, images)
    phase.model.start_from(start)
    return phase


def shot_of(name: str) -> int:
    """The number of shots in a name such as "finetune-5shot", or 0 for any other phase."""
    match = re.fullmatch(r"finetune-(\d+)shot", name)
    return int(match[1]) if match else 0


# ---- HCTransformers --------------------------------------------------------------------------------


def _hct_plan(s: recipes.HctSettings, run: RunSettings) -> Plan:
    """One cascade serves any number of shots."""
    grid = s.position_grid or s.view_size() // s.patch
    stage1 = PhaseRecord(
        parent=None,
        prefix="",
        batch_size=s.batch_size,
        views=[data.View(**view, mirror=run.mirror) for view in hct.multi_crop(s)],
        test_side=round(s.view_size() / s.test_crop),
        shots=run.shot,
        architecture=dict(
            patch=s.patch,
            width=s.width,
            depth=s.depth,
            heads=s.heads,
            position_grid=grid,
            stem=s.stem,
        ),
        inherited=dict(image_size=s.image_size),
    )
    stage2 = replace(
        stage1,
        parent="stage1",
        prefix="stage2_",
        batch_size=s.stage2_batch_size,
        # The image size fixes how many position embeddings the later transformers have.
        architecture=dict(stage1.architecture, stage2_depth=s.stage2_depth, image_size=s.view_size()),
        inherited=dict(image_size=s.image_size, pooling=s.pooling, solver=s.solver, seeding=s.seeding),
        stages=hct.trained_transformers("stage2", s).stop,
        # After a short stage 1, the teacher still lags far behind the student, so both are candidates.
        starts_from=("teacher", "model") if s.stage2_start == "teacher" else ("model",),
    )
    plan = {"stage1": stage1, "stage2": stage2}
    if s.one_by_one:
        plan["stage3"] = replace(stage2, parent="stage2", stages=3, starts_from=("model",))
    return plan


def _hct_model(name: str, settings: recipes.HctSettings, classes: int) -> Model:
    return recipes.Cascade(settings, stages=hct.trained_transformers(name, settings).stop)


# ---- Both ------------------------------------------------------------------------------------------

METHODS = {
    "dcap": Method(
        recipes.DcapSettings, recipes.DcapFirstSettings, "pretrain", "finetune", _dcap_plan, _dcap_model, _dcap_phase
    ),
    "hct": Method(
        recipes.HctSettings, recipes.HctFirstSettings, "stage1", "stage2", _hct_plan, _hct_model, recipes.HctPhase
    ),
}


def ancestors(plan: Plan, name: str) -> list[str]:
    """The phases that the phase `name` is built on, from its parent back to the first."""
    parent = plan[name].parent
    return [parent, *ancestors(plan, parent)] if parent else []


def serving_order(names: Collection[str], shot: int) -> list[str]:
    """Those of `names` that are phases. The first is the one to evaluate with `shot` examples a class."""

    def preference(name: str) -> tuple[bool, int, str]:
        # DCAP's 1-shot model is for one example, and the others are for more. Among those, the nearest comes first.
        is_wrong_kind = (shot_of(name) == 1) != (shot == 1)
        return is_wrong_kind, abs(shot_of(name) - shot), name

    finetunings = sorted(filter(shot_of, names), key=preference)
    return finetunings + [name for name in ("pretrain", "stage3", "stage2", "stage1") if name in names]


def stage_features(model: Model, images: Tensor) -> Tensor:
    """Normalised images (B, 3, H, W) to features (B, stages, D): one from each transformer, or DCAP's only one."""
    return model.stages(images) if isinstance(model, hct.Cascade) else model(images)[:, None]
