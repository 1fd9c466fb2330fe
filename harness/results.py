"""What a result holds, and how it is printed and saved."""

import io
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

import numpy as np

from . import benchmarks, checkpoints, data, files, processes, provenance, readers, runs
from .benchmarks import Stage
from .checkpoints import Checkpoint, HistoryEntry

# ---- What a result holds ---------------------------------------------------------------------------

CODE_HAS_CHANGED = "the code has changed since these weights were saved, and now computes other features from them"


class ModelInfo(TypedDict):
    """What every result says about the model that gave it."""

    method: str
    checkpoint: str  # the file's name
    stage: Stage
    chosen: bool  # whether this is the stage that did best on the validation classes
    teacher: bool
    outside_data: str | None
    unfinished: list[str]  # a sentence for each phase that stopped before the end of its schedule
    notes: list[str]  # all else that a reader of the result should know


class TrainingInfo(TypedDict):
    """What may explain a gap between two runs of one recipe."""

    seed: int
    init: str | None
    source: str | None  # the hash of the code that trained it
    source_size: str | None  # the size of the training images
    phases: dict[str, list[HistoryEntry]]


class _Comparison(TypedDict, total=False):
    by_run: list[float]  # each run's accuracy, if several are averaged or compared
    against: str
    against_by_run: list[float]
    difference: float
    paired_ci95: float  # the difference's 95% interval over tasks
    difference_seeds_ci95: float | None  # and over training seeds, if each side has several


class Result(ModelInfo, _Comparison):
    """One row of a benchmark, as `evaluate.py --json` prints it."""

    data: str
    split: str
    way: int
    shot: int
    queries: int | Literal["all"]
    tasks: int
    classifier: str
    seed: int  # of the tasks
    one_view: bool
    classes: int  # how many the split has
    images: int
    fingerprint: str  # of the split
    source_size: str  # the size of its images
    source: str  # the hash of the code that scored it
    training: TrainingInfo
    accuracy: float
    ci95: float  # half the width of the 95% interval over tasks


class Prediction(TypedDict, total=False):
    """One labelled image. It also has the keys of `ModelInfo`, unless it has only a `path` and an `error`."""

    path: str
    label: str | None  # None if its score is below --min-score
    score: float
    scores: dict[str, float]  # of the best classes, or of all; the best comes first
    filed_as: str  # in a leave-one-out check, the class that the example was given as
    error: str  # why the image could not be read


def model_info(checkpoint: Checkpoint, run: str | Path, teacher: bool = False) -> ModelInfo:
    """Describe the default stage of a checkpoint, which was opened from the folder or file `run`."""
    notes = list(checkpoint["notes"])
    if checkpoint["step"] == 0 and checkpoint["validation"]:
        notes.append(f"{checkpoint['phase']} never beat its starting point on validation, so these are those weights")
    if checkpoints.code_has_changed(checkpoint):
        notes.append(CODE_HAS_CHANGED)
    return ModelInfo(
        method=checkpoint["method"],
        checkpoint=checkpoint["path"].name,
        stage=checkpoints.chosen_stage(checkpoint),
        chosen=True,
        teacher=teacher,
        outside_data=checkpoint["outside_data"],
        unfinished=runs.unfinished_phases(checkpoint, is_whole_run=Path(run).is_dir()),
        notes=notes,
    )


def at_stage(info: ModelInfo, stage: Stage) -> ModelInfo:
    """The `info` of a default stage, changed to describe `stage`."""
    return {**info, "stage": stage, "chosen": stage == info["stage"], "notes": list(info["notes"])}


def split_notes(checkpoint: Checkpoint, split: data.Split, name: str) -> list[str]:
    """What a reader should know about the split `name`, as a test of this checkpoint."""
    notes = [*split.notes, *provenance.leaks(checkpoint, split, name)]
    if provenance.is_another_copy(checkpoint, split, name) and checkpoint["classes"][name] == split.classes:
        notes.append(f"these are the run's {name} classes, but another copy of the images: figures will differ")
    return notes


def training_info(checkpoint: Checkpoint) -> TrainingInfo:
    """How a checkpoint was trained."""
    init = checkpoint["run"]["init"]
    summary = checkpoint["surveys"].get("train")
    return TrainingInfo(
        seed=checkpoint["run"]["seed"],
        init=Path(init).name if init else None,
        source=checkpoint["source"],
        source_size=benchmarks.source_size(summary) if summary else None,
        phases=checkpoint["history"],
    )


def add_caveats(row: Result, other: Result, name: object) -> None:
    """Add to `row` what is known against `other`, the same row of the run `name`, which it averages or compares."""
    caveats = [note for note in other["notes"] if note not in row["notes"]] + other["unfinished"]
    if other["outside_data"]:
        caveats.append(f"its weights saw outside data: {other['outside_data']}")
    if other["training"]["init"] != row["training"]["init"]:
        caveats.append(f"it started from {other['training']['init'] or 'random weights'}")
    if other["stage"] != row["stage"]:
        caveats.append(f"it is scored at stage {other['stage']}, its best on validation")
    row["notes"] += [f"{name}: {caveat}" for caveat in caveats]


def interval_over_seeds(ours: list[float], theirs: list[float]) -> float | None:
    """Half the width of the 95% interval of the difference between two recipes, from each run's accuracy.

    This is Student's interval, with one variance for both sides. It needs two runs on each side.
    """
    m, n = len(ours), len(theirs)
    if min(m, n) < 2:
        return None
    degrees_of_freedom = m + n - 2
    pooled_variance = (m * np.var(ours) + n * np.var(theirs)) / degrees_of_freedom
    # This polynomial gives the 97.5% quantile of Student's t to within 0.3%, which spares us SciPy.
    t = np.polyval([1.41, 0, 1.59, 2.56, 2.82, 2.37, 1.96], 1 / degrees_of_freedom)
    return float(t * math.sqrt(pooled_variance / m + pooled_variance / n))


def save_arrays(path: Path, info: ModelInfo, **arrays: Any) -> None:
    """Write `arrays`, and the notes of `info`, as an .npz under exactly this name. The first array is its kind."""
    files.check_output(path, next(iter(arrays)))
    buffer = io.BytesIO()
    np.savez(buffer, **arrays, outside_data=info["outside_data"] or "", notes=info["unfinished"] + info["notes"])
    processes.on_rank_zero(files.write, path, buffer.getvalue())


# ---- Printing --------------------------------------------------------------------------------------


def print_accuracies(rows: list[Result]) -> None:
    """Print a benchmark's rows as a table."""
    first = rows[0]
    _print("{method} on {data}, {split} classes: {tasks:,} tasks, {queries} queries per class".format(**first))
    if first["training"]["init"]:
        _print(f"Trained with --init {first['training']['init']}")

    has_several_stages = first["stage"] != rows[-1]["stage"]
    lines = [["checkpoint", "model stage", "way", "shot", "classifier", "accuracy", ""]]
    for row in rows:
        remarks = _comparison_remarks(row)
        if row["chosen"] and has_several_stages:
            remarks.append("the model's best stage on validation")
        protocol = [str(row["stage"]), str(row["way"]), str(row["shot"]), row["classifier"]]
        lines.append([row["checkpoint"], *protocol, f"{row['accuracy']:.2f} ± {row['ci95']:.2f}", "; ".join(remarks)])
    _print_columns(lines)
    _print(
        f"An accuracy's ± is a 95% interval over tasks drawn from the same {first['images']:,} images. "
        "It does not cover other images, or other training seeds."
    )
    print_caveats(rows)


def _comparison_remarks(row: Result) -> list[str]:
    def figures(accuracies: list[float]) -> str:
        return ", ".join(f"{accuracy:.2f}" for accuracy in accuracies)

    remarks = []
    by_run = row.get("by_run", [])
    if len(by_run) > 1:
        remarks.append(f"mean of {len(by_run)} runs ({figures(by_run)})")
    if "difference" in row:
        over_seeds = row["difference_seeds_ci95"]
        interval = f"{row['paired_ci95']:.2f} over tasks only" if over_seeds is None else f"{over_seeds:.2f} over seeds"
        others = f"{row['against']} ({figures(row['against_by_run'])})"
        remarks.append(f"{row['difference']:+.2f} ± {interval}, against {others}")
    return remarks


def print_labels(rows: list[Prediction]) -> None:
    """Print predictions, with the runners-up that their `scores` hold."""
    shows_runners_up = any(len(row.get("scores", {})) > 1 for row in rows)
    lines = [["path", "label", "score", "runners-up"]]
    for row in rows:
        if "error" in row:
            lines.append([row["path"], "(unreadable)", "", ""])
            continue
        runners_up = [f"{name} {score:.3f}" for name, score in row["scores"].items() if name != row["label"]]
        lines.append([row["path"], row["label"] or "(none)", f"{row['score']:.3f}", ", ".join(runners_up)])
    _print_columns(lines if shows_runners_up else [line[:3] for line in lines])


def print_check(rows: list[Prediction], classes: list[str]) -> None:
    """Print what `Classifier.leave_one_out` found: each class's accuracy, the mistakes, and a threshold."""
    totals = Counter(row["filed_as"] for row in rows)
    wrong = [row for row in rows if row["label"] != row["filed_as"]]
    right = totals - Counter(row["filed_as"] for row in wrong)
    print("Each example, labelled by the others:")
    lines = [["class", "right", "accuracy"]]
    for name in classes:
        accuracy = f"{100 * right[name] / totals[name]:.1f}" if totals[name] else "one picture, so none to leave out"
        lines.append([name, f"{right[name]} of {totals[name]}", accuracy])
    _print_columns(lines)

    if wrong:
        print("\nThese look more like another class; they may be in the wrong folder:")
        lines = [[row["path"], row["filed_as"], str(row["label"]), f"{row['score']:.3f}"] for row in wrong]
        _print_columns([["path", "filed as", "label", "score"], *lines])
    threshold = suggest_threshold(rows)
    print(f"\n95% of the examples score {threshold:.3f} or more. --min-score {threshold:.3f} labels no photo below it.")


def suggest_threshold(rows: list[Prediction]) -> float:
    """The score that 95% of `Classifier.leave_one_out`'s rows reach, rounded down."""
    scores = sorted(row["score"] for row in rows)
    return math.floor(1000 * scores[len(scores) // 20]) / 1000


def print_caveats(infos: Sequence[ModelInfo]) -> None:
    """Print all that is known against some results, each sentence once."""
    if infos[0]["outside_data"]:
        _print(f"These weights saw outside data: {infos[0]['outside_data']}")
    notes = [note for info in infos for note in info["unfinished"] + info["notes"]]
    for note in dict.fromkeys(notes):
        _print(f"Note: {note}")


def _print_columns(lines: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        _print("  ".join(map(str.ljust, line, widths)).rstrip())


def _print(line: str) -> None:
    print(readers.printable(line))
