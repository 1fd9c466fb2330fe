"""What a result records, and how results are printed and saved."""

import io
import json
import math
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from . import checkpoints, data, processes
from .methods import Record


def provenance(checkpoint: Record, stage: int, teacher: bool) -> Record:
    """What every result says about the model that gave it."""
    return dict(
        method=checkpoint["method"],
        checkpoint=checkpoint["path"].name,
        stage=stage,
        chosen=stage == checkpoints.chosen_stage(checkpoint),
        teacher=teacher,
        outside_data=checkpoint["outside_data"],
    )


def circumstances(checkpoint: Record) -> Record:
    """What may explain a gap between two runs of one recipe."""
    survey = checkpoint["surveys"].get("train")
    return dict(
        seed=checkpoint["run"]["seed"],
        source_size=data.Survey(**survey).sizes() if survey else None,
        phases=checkpoint["history"],
    )


def about_images(checkpoint: Record, split: data.Split, name: str) -> Record:
    """What a result says about the images that it was scored on. Notes if the run knew others."""
    survey = split.surveyed()
    known = checkpoint["surveys"].get(name)
    if known and known["fingerprint"] != survey.fingerprint and checkpoint["classes"].get(name) == split.classes:
        data.say(f"note: these are the run's {name} classes, but another copy of the images: figures will differ")
    return dict(
        classes=len(split.classes),
        drawn_from=split.drawn_from or None,
        fingerprint=survey.fingerprint,
        source_size=survey.sizes(),
    )


def read_rows(path: Path) -> list[Record]:
    """The rows of a `results.json`, or none if it is missing or damaged: they can be scored again."""
    try:
        rows = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return []
    return rows if isinstance(rows, list) and all(isinstance(row, dict) for row in rows) else []


def save(path: Path, **arrays: Any) -> None:
    """Write arrays as an .npz file, under exactly the name given."""
    if processes.ranks()[0] == 0:
        buffer = io.BytesIO()
        np.savez(buffer, allow_pickle=False, **{name: np.asarray(array) for name, array in arrays.items()})
        path.parent.mkdir(parents=True, exist_ok=True)
        checkpoints.write(path, buffer.getvalue())


def print_table(rows: list[Record], top: int = 1) -> None:
    """Print accuracies, or predictions with their `top` classes, for a person."""
    _print_columns(_predictions(rows, top) if "label" in rows[0] else _accuracies(rows))
    _mention_outside_data(rows[0])


def _predictions(rows: list[Record], top: int) -> list[list[str]]:
    lines = [["path", "label", "score", "runners-up" if top > 1 else ""]]
    for row in rows:
        best = list(row.get("scores", {}).items())[:top]
        others = ", ".join(f"{name} {score:.3f}" for name, score in best if name != row["label"] and top > 1)
        label = "(none)" if row["label"] is None else row["label"]
        lines.append([row["path"], label, f"{row['score']:.3f}", others])
    return lines


def _accuracies(rows: list[Record]) -> list[list[str]]:
    print("{method} on {data}, {split} classes: {tasks:,} tasks, {queries} queries a class".format(**rows[0]))
    if rows[0].get("drawn_from"):
        print("{classes} of {drawn_from} classes, by our own draw: this is no published split".format(**rows[0]))
    several = len({row["stage"] for row in rows}) > 1
    lines = [["checkpoint", "stage", "way", "shot", "classifier", "accuracy", ""]]
    for row in rows:
        remarks = []
        if "difference" in row:
            remarks.append("{difference:+.2f} ± {paired_ci95:.2f} against {against}".format(**row))
        if several and row["chosen"]:
            remarks.append("(stage chosen on validation)")
        cells = [str(row[name]) for name in lines[0][:5]]
        lines.append([*cells, "{accuracy:.2f} ± {ci95:.2f}".format(**row), "  ".join(remarks)])
    return lines


def print_check(rows: list[Record], classes: list[str]) -> None:
    """Print what `Classifier.leave_one_out` found: each class's accuracy, the mistakes, and a threshold."""
    verdicts = defaultdict(list)
    for row in rows:
        verdicts[row["filed_as"]].append(row["label"] == row["filed_as"])
    print("Each example, labelled by the others:")
    lines = [["class", "right", "accuracy"]]
    for name in classes:
        right, total = sum(verdicts[name]), len(verdicts[name])
        if total:
            lines.append([name, f"{right} of {total}", f"{100 * right / total:.1f}"])
        else:
            lines.append([name, "", "one example, so none to leave out"])
    _print_columns(lines)

    wrong = [row for row in rows if row["label"] != row["filed_as"]]
    if wrong:
        print("\nThese look more like another class; they may be in the wrong folder:")
        lines = [[row["path"], row["filed_as"], row["label"], f"{row['score']:.3f}"] for row in wrong]
        _print_columns([["path", "filed as", "label", "score"], *lines])

    threshold = suggest_threshold(rows)
    print(f"\n95% of the examples score {threshold:.3f} or more. --min-score {threshold:.3f} labels no photo below it.")
    _mention_outside_data(rows[0])


def suggest_threshold(rows: list[Record]) -> float:
    """The score that 95% of `Classifier.leave_one_out`'s rows reach, rounded down."""
    scores = sorted(row["score"] for row in rows)
    return math.floor(1000 * scores[len(scores) // 20]) / 1000


def _print_columns(lines: list[list[str]]) -> None:
    lines = [[cell if cell.isprintable() else ascii(cell) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def _mention_outside_data(row: Record) -> None:
    if row["outside_data"]:
        print(f"These weights saw outside data: {row['outside_data']}")
    if row.get("against_outside_data"):
        print(f"The weights of {row['against']} saw outside data: {row['against_outside_data']}")
