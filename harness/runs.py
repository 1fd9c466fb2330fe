"""A run, and its folder: its checkpoint files, its log and its lock."""

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch

from . import Refusal, checkpoints, data, methods, say
from .checkpoints import Checkpoint, RunRecord
from .methods import METHODS, Method, Settings
from .settings import Machine, RunSettings


@dataclass(frozen=True)
class Run:
    """All that a command has decided. `planning.settle` makes it, and nothing changes it afterwards."""

    folder: Path
    method: Method
    settings: Settings  # the method's own
    run_settings: RunSettings  # those that all methods share
    machine: Machine
    device: torch.device
    workers: int
    dtype: torch.dtype  # the precision of training
    splits: dict[str, data.Split]
    phases: list[str]  # those that this command trains
    init: Checkpoint | None  # the checkpoint that --init names
    record: RunRecord


# ---- Checkpoint files ------------------------------------------------------------------------------


def best_file(folder: Path, phase: str) -> Path:
    """Where `phase` keeps the model that did best on the validation classes."""
    return folder / f"{phase}-best.pt"


def last_file(folder: Path, phase: str) -> Path:
    """Where `phase` keeps its latest model, with all that resuming needs."""
    return folder / f"{phase}-last.pt"


def phase_file(folder: Path, phase: str) -> Path | None:
    """A phase's best checkpoint, or its last if it has no best yet, or None if it has neither."""
    for path in (best_file(folder, phase), last_file(folder, phase)):
        if path.exists():
            return path
    return None


def phase_files(folder: Path, shot: int = 1) -> dict[str, Path]:
    """The `phase_file` of each phase in `folder`. The first is the one to evaluate with `shot` examples a class."""
    phases = {path.stem.rpartition("-")[0] for path in folder.glob("*-*.pt")}
    paths = {}
    for method in METHODS.values():
        for phase in method.serving_order(phases, shot):
            path = phase_file(folder, phase)
            if path:
                paths[phase] = path
    return paths


def file_to_evaluate(run: str | Path, shot: int = 1) -> Path:
    """The checkpoint file `run` itself or, of a run's folder, the one to evaluate with `shot` examples a class."""
    return next(iter(phase_files(Path(run), shot).values()), Path(run))


def open_run(run: str | Path, shot: int = 1) -> Checkpoint:
    """Read the `file_to_evaluate`."""
    return checkpoints.read_checkpoint(file_to_evaluate(run, shot))


# ---- The log ---------------------------------------------------------------------------------------

LogEntry = dict[str, Any]  # "phase", "step" and "epoch", and either losses or validation scores


def log_file(folder: Path) -> Path:
    """Where a run keeps its log, which has one JSON object on each line."""
    return folder / "log.jsonl"


def parse_log_line(line: bytes) -> LogEntry | None:
    """The entry on a line of the log, or None if a crash cut the line short or someone else wrote it."""
    with contextlib.suppress(ValueError):
        entry = json.loads(line)
        if isinstance(entry, dict) and entry.keys() >= {"phase", "step"}:
            return entry
    return None


def read_log(folder: Path) -> list[LogEntry]:
    """The entries of a run's log."""
    path = log_file(folder)
    lines = path.read_bytes().splitlines() if path.exists() else []
    return [entry for entry in map(parse_log_line, lines) if entry]


def unfinished_phases(checkpoint: Checkpoint, is_whole_run: bool) -> list[str]:
    """A sentence for each phase behind `checkpoint` that stopped before the end of its schedule.

    If the checkpoint stands for a whole run, the phases that should have followed it count too.
    """
    method, settings = METHODS[checkpoint["method"]], checkpoints.settings_of(checkpoint)
    path, phase = checkpoint["path"], checkpoint["phase"]
    # The best checkpoint may be from any step, so only the log shows how far a phase came.
    steps_reached = {entry["phase"]: entry["step"] for entry in read_log(path.parent)}
    if "training" in checkpoint and not is_whole_run:  # the user asked for PHASE-last.pt itself
        steps_reached[phase] = checkpoint["step"]

    steps_planned = {phase: checkpoint["steps"]}
    for ancestor in methods.ancestors(method, phase, settings):
        its_file = phase_file(path.parent, ancestor)
        if its_file:
            steps_planned = {ancestor: checkpoints.read_checkpoint(its_file)["steps"], **steps_planned}

    sentences = [
        f"{name} stopped at step {steps_reached[name]} of {planned}, before the end of its schedule"
        for name, planned in steps_planned.items()
        if steps_reached.get(name, planned) < planned
    ]
    is_import = checkpoint["steps"] == 0
    all_phases = method.phase_names(settings, checkpoint["run"]["shot"])
    is_built_on = any(method.parent(name, settings) == phase for name in all_phases)
    if is_whole_run and is_built_on and not is_import:
        sentences.append(f"the run ends with {phase}: the phase after it has not been trained")
    return sentences


# ---- The lock --------------------------------------------------------------------------------------


def lock(folder: Path) -> IO[str]:
    """Keep other runs out of `folder` until the returned file is closed, or the process ends in any way."""
    folder.mkdir(parents=True, exist_ok=True)
    file = (folder / ".lock").open("a")
    try:
        import fcntl  # Windows does not have it

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.register_at_fork(after_in_child=file.close)  # a loader's worker may outlive a killed run
    except BlockingIOError:
        raise Refusal(f"cannot train in {folder}: another run is using it; choose another --out") from None
    except (OSError, ImportError):
        say(f"warning: the file system of {folder} has no locks, so take care that no other run uses it")
    return file
