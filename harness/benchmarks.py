"""How runs are scored: the protocol, the split, and which runs may be averaged."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

import numpy as np

from . import Refusal, checkpoints, cli, data, provenance, runs
from .checkpoints import Checkpoint
from .methods import METHODS
from .settings import Values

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
    run = checkpoint["run"]
    # HCTransformers' §4.2 takes every other image of a class as a query. DCAP's §IV-C gives no number, and 15 is usual.
    tasks, queries = (10_000, "all") if checkpoint["method"] == "hct" else (1_000, run["queries"])
    return Protocol(
        data=flags.get("data") or run["data"] or "",
        split=flags.get("split", "test"),
        way=flags.get("way", run["way"]),
        shot=flags.get("shot", run["shot"]),
        queries=flags.get("queries", queries),
        tasks=flags.get("tasks", tasks),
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
    dataset = provenance.open_data(source, [name], data_dir, class_depth, checkpoint)
    if dataset.is_our_split and provenance.is_own_data(checkpoint, dataset):
        dataset = dataset.with_split(checkpoint["classes"])
    # This pass only checks and hashes the images, so any small side will do. Embedding reads them again.
    return dataset.split(name).decoded(side=64, cache_bytes=0)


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
            f"lower {cli.flag(flag_prefix + 'way')} to {classes}{alternative}"
        )
    sizes = np.bincount(split.labels)
    if sizes.min() < images_per_class:
        raise Refusal(
            f"the {kind}class {split.classes[sizes.argmin()]} has {sizes.min()} images, and a task needs "
            f"{images_per_class}: lower --shot or {cli.flag(flag_prefix + 'queries')}, or add images"
        )


def source_size(summary: data.Summary) -> str:
    """The shorter sides of a split's images, as in "84 px" or "80 to 400 px"."""
    smallest, largest = summary["smallest"], summary["largest"]
    return f"{smallest} px" if smallest == largest else f"{smallest} to {largest} px"


# ---- Averaging runs --------------------------------------------------------------------------------


def check_seeds_of_one_recipe(checkpoints_to_average: Sequence[Checkpoint]) -> None:
    """Refuse to average runs unless they are different seeds of the same method, phase, settings and data."""
    first = checkpoints_to_average[0]
    paths_by_seed: dict[int, Path] = {}
    for run in checkpoints_to_average:
        difference = _difference(first, run)
        if difference:
            raise Refusal(
                f"{first['path']} and {run['path']} cannot be averaged, since they differ in {difference}. "
                "To compare two recipes, put one after --against"
            )
        seed = run["run"]["seed"]
        if seed in paths_by_seed:
            raise Refusal(
                f"{paths_by_seed[seed]} and {run['path']} both have the seed {seed}, so they are not two seeds: "
                "put one after --against, or train it with another --seed"
            )
        paths_by_seed[seed] = run["path"]


def _difference(one: Checkpoint, other: Checkpoint) -> str | None:
    """The first way in which two checkpoints differ that another seed would not explain."""
    if one["method"] != other["method"]:
        return f"their method: {one['method']} and {other['method']}"
    if one["phase"] != other["phase"]:
        return f"their phase: {one['phase']} and {other['phase']}"

    ours, theirs = _recipe_without_seed(one), _recipe_without_seed(other)
    if runs.differences(ours, theirs):
        flags = cli.as_flags(runs.differences(ours, theirs)), cli.as_flags(runs.differences(theirs, ours))
        return "their settings: {}, and {}".format(*flags)
    for what in runs.differences(_data_seen(one), _data_seen(other)):
        return f"their data: they have other {what}"
    return None


def _recipe_without_seed(checkpoint: Checkpoint) -> Values:
    phase = checkpoint["phase"]
    recipe = runs.recipe(checkpoint, first_phase_only=phase == METHODS[checkpoint["method"]].first)
    # --init spells out parts of the architecture that a run from scratch leaves to be derived.
    recipe |= checkpoints.plan_of(checkpoint)[phase].architecture
    unused = ["epochs", "batch_size", "lr"] if runs.skipped_first_phase(checkpoint) else []
    return {name: value for name, value in recipe.items() if name not in ["seed", *unused]}


def _data_seen(checkpoint: Checkpoint) -> Values:
    """All that a checkpoint records of its data, except for the images' order."""
    classes = {f"{name} classes": checkpoint["classes"].get(name) for name in ("train", "val")}
    images = {f"{name} images": digests.tolist() for name, digests in checkpoint["digests"].items()}
    return classes | images
