"""The batches that a phase gets, and the weights that it starts from."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from . import Refusal, checkpoints, data, methods, processes, runs
from .checkpoints import Checkpoint, HistoryEntry
from .methods import Weights
from .runs import Run


def make_batches(run: Run, name: str) -> tuple[data.Batches, data.Split]:
    """This process's batches for the phase `name`, and the training images that the phase holds back."""
    feed = methods.feed_of(run.method, name, run.settings)
    train = run.splits["train"]
    held_out_per_class = (np.bincount(train.labels) * feed.held_out).astype(int)
    is_held_out = train.places() < held_out_per_class[train.labels]

    views = [data.View(**view, mirror=run.run_settings.mirror) for view in feed.views]
    episode = None
    if feed.shot:
        episode = (feed.way or run.run_settings.way, feed.shot + feed.queries)
    rank, world = processes.ranks()
    batches = data.Batches(
        train.subset(~is_held_out), views, feed.batch_size, episode, run.run_settings.seed, rank, world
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
        return _resume(run, last)

    parent = run.method.parent(name, run.settings)
    parent_file = runs.phase_file(run.folder, parent) if parent else None
    if parent_file:
        return _start_from_parent(run, name, checkpoints.read_checkpoint(parent_file))

    # A checkpoint of step 0 still has the weights of --init, so it can stand in if that is gone.
    init = run.init or last
    has_other_classes = run.record["new_classes"]
    if init is None and run.record["run"]["init"]:
        raise Refusal(f"{name} starts from {run.record['run']['init']}, which is gone: give --init")
    if parent and (init is None or has_other_classes):
        raise Refusal(f"{run.folder} has no {parent} checkpoint: train that, or give an --init of these classes")
    if init is None:
        return Start(candidates=[{}])
    return _start_from(run, name, init, has_other_classes)


def _resume(run: Run, last: Checkpoint) -> Start:
    # The state in "training" replaces all weights. A phase is still built as it was at first, because
    # which weights it is given can decide which of them it freezes.
    weights = _without_classifier(run, last["model"]) if last["new_classifier"] else last["model"]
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
        from_init = _without_classifier(run, run.init["model"])
        start.candidates = [from_init | weights for weights in start.candidates]
    return start


def _start_from(run: Run, name: str, checkpoint: Checkpoint, has_other_classes: bool) -> Start:
    models = {"model": checkpoint["model"], "teacher": checkpoint.get("teacher", {})}
    candidates = [models[kind] for kind in run.method.starting_candidates(name, run.settings) if models[kind]]

    classifier_is_untrained = checkpoint["new_classifier"] and checkpoint["step"] == 0
    new_classifier = has_other_classes or classifier_is_untrained
    if new_classifier:
        candidates = [_without_classifier(run, weights) for weights in candidates]
    return Start(candidates, checkpoint["history"], new_classifier)


def _without_classifier(run: Run, weights: Weights) -> Weights:
    return {name: weight for name, weight in weights.items() if not name.startswith(run.method.CLASS_WEIGHTS)}
