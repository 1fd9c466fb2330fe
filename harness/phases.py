"""The batches that a phase gets, and the weights that it starts from."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import Refusal, checkpoints, data, methods, processes, runs
from .checkpoints import Checkpoint, HistoryEntry
from .methods import Weights
from .runs import Run


def held_out_per_class(train: data.Split, phase: methods.PhaseRecord) -> np.ndarray:
    """How many images of each training class the phase holds back."""
    return (np.bincount(train.labels) * phase.held_out).astype(int)


def make_batches(run: Run, name: str) -> tuple[data.Batches, data.Split]:
    """This process's batches for the phase `name`, and the training images that the phase holds back."""
    phase, train = run.plan[name], run.splits["train"]
    is_held_out = train.places() < held_out_per_class(train, phase)[train.labels]
    rank, world = processes.ranks()
    batches = data.Batches(
        train.subset(~is_held_out), phase.views, phase.batch_size, phase.episode, run.run_settings.seed, rank, world
    )
    return batches, train.subset(is_held_out)


@dataclass
class Start:
    """Where a phase starts or resumes. The fields after the first are as in a `Checkpoint`."""

    candidates: list[Weights]  # the weights that it may be built with; validation chooses if there are several
    history: dict[str, list[HistoryEntry]] = field(default_factory=dict)
    new_classifier: bool = False
    step: int = 0
    best: float = -1.0
    seconds: float = 0.0
    training: dict[str, Any] = field(default_factory=dict)


def find_start(run: Run, name: str) -> Start:
    """Resume the phase `name` from its last checkpoint or, if it has taken no step, start it."""
    path = runs.last_file(run.folder, name)
    last = checkpoints.read_checkpoint(path) if path.exists() else None
    if last and last["step"] > 0:
        return _resume(last)

    parent = run.plan[name].parent
    parent_file = runs.phase_file(run.folder, parent) if parent else None
    if parent_file:
        return _start_from_parent(run, name, checkpoints.read_checkpoint(parent_file))

    init_path = run.record["run"]["init"]
    if init_path:
        init = run.init or last  # a checkpoint of step 0 still has the weights of --init
        if init is None:
            raise Refusal(f"{name} starts from {init_path}, which is gone or has changed: give --init")
        return _start_from(run, name, init, run.record["new_classes"])
    if parent:
        raise Refusal(f"{run.folder} has no {parent} checkpoint: train that, or give --init")
    return Start(candidates=[{}])


def _resume(last: Checkpoint) -> Start:
    # The state in "training" replaces all weights. A phase is still built as it was at first, because
    # which weights it is given can decide which of them it freezes.
    weights = _without_classifier(last["model"]) if last["new_classifier"] else last["model"]
    return Start(
        [weights],
        last["history"],
        last["new_classifier"],
        last["step"],
        last["best"],
        last["seconds"],
        last["training"],
    )


def _start_from_parent(run: Run, name: str, parent: Checkpoint) -> Start:
    start = _start_from(run, name, parent, has_other_classes=False)
    if run.init:  # it may have weights that the parent phase had no place for, such as DCAP's attention
        from_init = _without_classifier(run.init["model"])
        start.candidates = [from_init | weights for weights in start.candidates]
    return start


def _start_from(run: Run, name: str, checkpoint: Checkpoint, has_other_classes: bool) -> Start:
    models = {"model": checkpoint["model"], "teacher": checkpoint.get("teacher", {})}
    candidates = [models[kind] for kind in run.plan[name].starts_from if models[kind]]

    classifier_is_untrained = checkpoint["new_classifier"] and checkpoint["step"] == 0
    new_classifier = has_other_classes or classifier_is_untrained
    if new_classifier:
        candidates = [_without_classifier(weights) for weights in candidates]
    return Start(candidates, checkpoint["history"], new_classifier)


def _without_classifier(weights: Weights) -> Weights:
    """Leave out DCAP's classifier, which has a row for each training class. A cascade has no such weights."""
    return {name: weight for name, weight in weights.items() if not name.startswith("classifier.")}
