"""What a result records, what is known against it, and how it is printed and saved."""

import contextlib
import io
import math
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from . import Record, Refusal, data, processes, runs

# ---- What a result records -------------------------------------------------------------------------


def provenance(checkpoint: Record, stage: int | str, teacher: bool) -> Record:
    """What every result says about the model that gave it."""
    notes = [*checkpoint["notes"]]
    if checkpoint["step"] == 0 < checkpoint["steps"]:
        notes.append(f"{checkpoint['phase']} never beat its starting point on validation, so these are those weights")
    return dict(
        method=checkpoint["method"],
        checkpoint=checkpoint["path"].name,
        stage=stage,
        chosen=stage == runs.chosen_stage(checkpoint),
        teacher=teacher,
        outside_data=checkpoint["outside_data"],
        notes=notes,
    )


def describe(checkpoint: Record, stage: int | str, teacher: bool, split: data.Split, name: str) -> Record:
    """All that a benchmark's row says beside its protocol and its figure."""
    row, run = provenance(checkpoint, stage, teacher), checkpoint["run"]
    row["notes"] += [*split.notes, *leaks(checkpoint, split, name)]
    if checkpoint["surveys"].get(name, split.survey) != split.survey and checkpoint["classes"][name] == split.classes:
        row["notes"].append(f"these are the run's {name} classes, but another copy of the images: figures will differ")

    # What may explain a gap between two runs of one recipe.
    training = dict(seed=run["seed"], init=run["init"] and Path(run["init"]).name, source=checkpoint["source"])
    training.update(source_size=source_size(checkpoint["surveys"].get("train")), phases=checkpoint["history"])
    row.update(classes=len(split.classes), fingerprint=split.survey["fingerprint"])
    return dict(row, source_size=source_size(split.survey), source=runs.source_hash(), training=training)


def source_size(survey: Record | None) -> str | None:
    """The shorter sides of a split's images, as in "84 px" or "80 to 400 px"."""
    return " to ".join(map(str, sorted({survey["smallest"], survey["largest"]}))) + " px" if survey else None


def leaks(checkpoint: Record, split: data.Split, name: str) -> list[str]:
    """What makes the split `name` less new to a model than it should be. Too many copies are refused."""
    notes = []
    # Names show a class that was trained on even if its images differ, or are saved in another way.
    trained_on = set(map(data.key, checkpoint["trained_on"]))
    is_old = np.array([data.key(label) in trained_on for label in split.classes])
    if is_old.any():
        some = ", ".join(np.array(split.classes)[is_old][:12])
        notes.append(f"{is_old.sum()} of the {name} classes were trained on, so this is no few-shot result: {some}")

    # Digests show a copy under any name: of an image that shaped the model, or of an earlier one of the split.
    is_copy = np.ones(len(split), bool)
    is_copy[np.unique(split.digests, return_index=True)[1]] = False
    for seen in ("train", "val") if name == "test" else ("train",):
        is_copy |= np.isin(split.digests, checkpoint["digests"].get(seen, []))
    if name in ("train", "all"):  # these do not claim to be held out, and the note above covers the old classes
        is_copy &= ~is_old[split.labels]
    if is_copy.any():
        copies, sizes = np.bincount(split.labels, is_copy), np.bincount(split.labels)
        example = split.paths[is_copy & (split.labels == (copies / sizes).argmax())][0]
        notes.append(
            f"{is_copy.sum():,} of the {len(split):,} {name} images are copies, of each other or of images "
            f"that shaped the model, such as {example}"
        )
        if is_copy.mean() > 0.1 or any(copies > np.maximum(sizes / 10, 1)):  # the real benchmarks have a few
            raise Refusal(f"{notes[-1]}. That is over a tenth of a class: remove them")
    return notes


def interval_over_seeds(ours: list[float], theirs: list[float]) -> float | None:
    """The 95% half-width of the difference between two recipes, from the accuracy of each of their runs.

    This is Student's interval, with one variance for both sides. It needs two runs a side.
    """
    m, n = len(ours), len(theirs)
    if min(m, n) < 2:
        return None
    freedom = m + n - 2
    variance = (m * np.var(ours) + n * np.var(theirs)) / freedom
    t = np.polyval([1.41, 0, 1.59, 2.56, 2.82, 2.37, 1.96], 1 / freedom)  # the 97.5% quantile, to within 0.3%
    return float(t * math.sqrt(variance / m + variance / n))


# ---- Files -----------------------------------------------------------------------------------------


def check_output(path: Path | None, name: str) -> None:
    """An output may replace only a file of its own kind: an .npz or a saved classifier with an entry `name`."""
    if path and path.is_file() and path.stat().st_size:
        with contextlib.suppress(Exception):  # a foreign file can raise anything
            if name in (runs.load(path) if name == "classifier_format" else np.load(path)):
                return
        raise Refusal(f"{path} exists and is another kind of file, which would be lost: choose another name")


def save(path: Path, row: Record, **arrays: Any) -> None:
    """Write arrays, and a result `row`'s notes, as an .npz under exactly this name. The first array is its kind."""
    check_output(path, next(iter(arrays)))
    buffer = io.BytesIO()
    np.savez(buffer, **arrays, outside_data=row["outside_data"] or "", notes=row["notes"])
    processes.on_rank_zero(runs.write, path, buffer.getvalue())


# ---- Tables ----------------------------------------------------------------------------------------


def print_accuracies(rows: list[Record]) -> None:
    """Print a benchmark's rows, for a person."""
    first = rows[0]
    _print("{method} on {data}, {split} classes: {tasks:,} tasks, {queries} queries a class".format(**first))
    if first["training"]["init"]:
        _print(f"Trained with --init {first['training']['init']}")
    lines = [["checkpoint", "stage", "way", "shot", "classifier", "accuracy", ""]]
    for row in rows:
        remarks = []
        if row.get("difference_seeds_ci95") is not None:
            remarks.append("{difference:+.2f} ± {difference_seeds_ci95:.2f} over seeds, against {against}")
        elif "difference" in row:  # another training seed can move it by far more
            remarks.append("{difference:+.2f} ± {paired_ci95:.2f} against {against} (over tasks only, not seeds)")
        if row["chosen"] and first["stage"] != rows[-1]["stage"]:
            remarks.append("(stage chosen on validation)")
        cells = [str(row[name]) for name in lines[0][:5]]
        lines.append([*cells, "{accuracy:.2f} ± {ci95:.2f}".format(**row), "  ".join(remarks).format(**row)])
    _print_columns(lines, rows)


def print_labels(rows: list[Record]) -> None:
    """Print predictions, with the runners-up that their `scores` still hold."""
    lines = [["path", "label", "score", "runners-up" if len(rows[0]["scores"]) > 1 else ""]]
    for row in rows:
        others = [f"{name} {score:.3f}" for name, score in row["scores"].items() if name != row["label"]]
        lines.append(
            [row["path"], row["label"] or "(none)", f"{row['score']:.3f}", ", ".join(others) if lines[0][3] else ""]
        )
    _print_columns(lines, rows)


def print_check(rows: list[Record], classes: list[str]) -> None:
    """Print what `Classifier.leave_one_out` found: each class's accuracy, the mistakes, and a threshold."""
    totals = Counter(row["filed_as"] for row in rows)
    wrong = [row for row in rows if row["label"] != row["filed_as"]]
    right = totals - Counter(row["filed_as"] for row in wrong)
    print("Each example, labelled by the others:")
    lines = [["class", "right", "accuracy"]]
    for name in classes:
        accuracy = f"{100 * right[name] / totals[name]:.1f}" if totals[name] else "one example, so none to leave out"
        lines.append([name, f"{right[name]} of {totals[name]}", accuracy])
    _print_columns(lines, rows)
    if wrong:
        print("\nThese look more like another class; they may be in the wrong folder:")
        lines = [[row["path"], row["filed_as"], row["label"], f"{row['score']:.3f}"] for row in wrong]
        _print_columns([["path", "filed as", "label", "score"], *lines], [])
    threshold = suggest_threshold(rows)
    print(f"\n95% of the examples score {threshold:.3f} or more. --min-score {threshold:.3f} labels no photo below it.")


def suggest_threshold(rows: list[Record]) -> float:
    """The score that 95% of `Classifier.leave_one_out`'s rows reach, rounded down."""
    scores = sorted(row["score"] for row in rows)
    return math.floor(1000 * scores[len(scores) // 20]) / 1000


def _print_columns(lines: list[list[str]], rows: list[Record]) -> None:
    """A table, and under it all that is known against its `rows`."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        _print("  ".join(map(str.ljust, line, widths)).rstrip())
    if rows and rows[0]["outside_data"]:
        _print(f"These weights saw outside data: {rows[0]['outside_data']}")
    for note in dict.fromkeys(note for row in rows for note in row["notes"]):
        _print(f"Note: {note}")


def _print(line: str) -> None:
    print(data.printable(line))
