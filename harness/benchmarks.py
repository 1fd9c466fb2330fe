"""How runs are scored: the protocol, the split, and which runs may be averaged."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

import numpy as np
import torch

from . import Refusal, checkpoints, cli, data, processes, provenance, runs
from .checkpoints import Checkpoint
from .methods import METHODS, Values
from .settings import RunSettings, names_in

Stage = int | Literal["joined"]  # one transformer of a cascade, or the features of all of them end to end


class Protocol(TypedDict):
    """How a run is scored. The keys are flags of `evaluate.py`, and a result has a row for each item of the lists."""

    data: str
    split: str
    way: int
    shot: Sequence[int]
    queries: int | Literal["all"]
    tasks: int
    classifier: Sequence[str]
    stage: Sequence[Stage] | None  # None: the stage that did best on the validation classes
    seed: int
    teacher: bool
    one_view: bool


def protocol_for(checkpoint: Checkpoint, flags: Mapping[str, Any]) -> Protocol:
    """How to score a run. What the `flags` do not say comes from the run, and from its paper's protocol."""
    method, run = METHODS[checkpoint["method"]], checkpoint["run"]
    return Protocol(
        data=flags.get("data") or run["data"] or "",
        split=flags.get("split", "test"),
        way=flags.get("way", run["way"]),
        shot=flags.get("shot", run["shot"]),
        queries=flags.get("queries", "all" if method.TEST_ALL_QUERIES else run["queries"]),
        tasks=flags.get("tasks", method.TEST_TASKS),
        classifier=flags.get("classifier", [checkpoint.get("classifier", "centroid")]),
        stage=flags.get("stage"),
        seed=flags.get("seed", 0),
        teacher=flags.get("teacher", False),
        one_view=flags.get("one_view", False),
    )


def split_to_score(
    checkpoint: Checkpoint, name: str, source: str | None, data_dir: str | None = None, class_depth: int | None = None
) -> data.Split:
    """The split `name` of `source`, or of the run's own data. If we drew the run's split, it is reused."""
    source = source or checkpoint["run"]["data"]
    data_dir = data_dir or checkpoint["run"]["data_dir"]
    if not source:
        raise Refusal(f"{checkpoint['path']} was imported and has no data of its own: give --data")
    if class_depth and source in data.NAMED:
        raise Refusal(f"--class-depth is for folders, and has no effect on {source}: leave it out")
    processes.on_rank_zero(data.locate, source, data_dir)  # only one process may download the data
    class_depth = class_depth or provenance.class_depth_in(source, checkpoint)
    split = data.load_split(source, name, data_dir, checkpoint["classes"], class_depth)
    # This pass only checks and hashes the images, so any small side will do. Embedding reads them again.
    return split.decoded(side=64, cache_bytes=0)


def check_tasks(split: data.Split, name: str, way: int, images_per_class: int, flag_prefix: str = "") -> None:
    """Refuse a split that is too small for its tasks. In the advice, the flags get the `flag_prefix`."""
    classes = len(split.classes)
    kind = "" if name == "all" else f"{name} "
    if classes < 2:
        raise Refusal(
            f"a task needs two {kind}classes or more, and there is only one, so add classes. A few classes need no "
            "training: label photos with evaluate.py RUN --support FOLDER, or score them with evaluate.py --split all"
        )
    if classes < way:
        alternative = "" if name == "all" else ", or score all classes together with evaluate.py --split all"
        raise Refusal(
            f"{way}-way tasks need {way} {kind}classes, and there are {classes}: "
            f"lower --{flag_prefix}way to {classes}{alternative}"
        )
    sizes = np.bincount(split.labels)
    if sizes.min() < images_per_class:
        raise Refusal(
            f"the {kind}class {split.classes[sizes.argmin()]} has {sizes.min()} images, and a task needs "
            f"{images_per_class}: lower --shot or --{flag_prefix}queries, or add images"
        )


def source_size(summary: data.Summary) -> str:
    """The shorter sides of a split's images, as in "84 px" or "80 to 400 px"."""
    smallest, largest = summary["smallest"], summary["largest"]
    return f"{smallest} px" if smallest == largest else f"{smallest} to {largest} px"


# ---- Averaging runs --------------------------------------------------------------------------------


def check_seeds_of_one_recipe(seeds: Sequence[Checkpoint]) -> None:
    """Refuse to average runs unless they are different weights of the same method, phase, settings and data."""
    first = seeds[0]
    paths_by_weights: dict[str, Path] = {}
    for run in seeds:
        difference = _difference(first, run)
        if difference:
            raise Refusal(
                f"{first['path']} and {run['path']} cannot be averaged, since they differ in {difference}. "
                "To compare two recipes, put one after --against"
            )
        weights = checkpoints.fingerprint(run["model"])
        if weights in paths_by_weights:
            raise Refusal(
                f"{paths_by_weights[weights]} and {run['path']} are the same weights, so they are not two seeds: "
                "leave one out, or train it with another --seed"
            )
        paths_by_weights[weights] = run["path"]


def _difference(one: Checkpoint, other: Checkpoint) -> str | None:
    """The first way in which two checkpoints differ that another seed would not explain."""
    if one["method"] != other["method"]:
        return f"their method: {one['method']} and {other['method']}"
    if one["phase"] != other["phase"]:
        return f"their phase: {one['phase']} and {other['phase']}"

    ours, theirs = _differing_settings(one, other)
    if ours:
        return f"their settings: {cli.as_flags(ours)}, and {cli.as_flags(theirs)}"
    for name in ("train", "val"):
        if not _have_same_split(one, other, name):
            return f"their data: they have other {name} images"
    return None


def _differing_settings(one: Checkpoint, other: Checkpoint) -> tuple[Values, Values]:
    """Each checkpoint's values of the settings in which the two differ."""
    ours, theirs = _recipe(one), _recipe(other)
    names = [name for name in ours if ours[name] != theirs[name]]
    if _skipped_first_phase(one) or _skipped_first_phase(other):  # then its settings for that phase were never used
        names = [name for name in names if name not in ("epochs", "batch_size", "lr")]
    return {name: ours[name] for name in names}, {name: theirs[name] for name in names}


def _skipped_first_phase(checkpoint: Checkpoint) -> bool:
    """Did the checkpoint's run take the weights of --init in the place of training its first phase?"""
    first_phase = METHODS[checkpoint["method"]].PHASES[0]
    if not checkpoint["run"]["init"] or checkpoint["new_classes"] or checkpoint["phase"] == first_phase:
        return False
    return runs.phase_file(checkpoint["path"].parent, first_phase) is None


def _recipe(checkpoint: Checkpoint) -> Values:
    """The settings that shaped a checkpoint, without its seed."""
    method, phase = METHODS[checkpoint["method"]], checkpoint["phase"]
    # --init spells out parts of the architecture that a run from scratch leaves to be derived.
    architecture = method.architecture(phase, checkpoints.settings_of(checkpoint))
    values = {**checkpoint["settings"], **architecture, **checkpoint["run"]}
    relevant = method.FirstSettings if phase == method.PHASES[0] else method.Settings
    return {name: values[name] for name in names_in(relevant, RunSettings) if name != "seed"}


def _have_same_split(one: Checkpoint, other: Checkpoint, name: str) -> bool:
    if one["classes"].get(name) != other["classes"].get(name):
        return False
    if name not in one["surveys"] or name not in other["surveys"]:  # format 1 knows only the classes
        return True
    if one["surveys"][name] == other["surveys"][name]:
        return True
    # Two copies of a data set may hold the same images in another order.
    have_digests = name in one["digests"] and name in other["digests"]
    return have_digests and torch.equal(one["digests"][name], other["digests"][name])
