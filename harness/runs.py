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
from .settings import Machine, RunSettings, Values, names_in


@dataclass(frozen=True)
class Run:
    """All that a command has decided. `planning.settle` makes it, and nothing changes it afterwards."""

    folder: Path
    method: Method
    machine: Machine
    device: torch.device
    workers: int
    dtype: torch.dtype  # the precision of training
    settings: Settings  # the method's own
    run_settings: RunSettings  # those that all methods share
    splits: dict[str, data.Split]
    phases: list[str]  # those that this command trains
    init: Checkpoint | None  # the checkpoint that --init named
    record: RunRecord

    @property
    def plan(self) -> methods.Plan:
        """The records of all the run's phases, whether or not this command trains them."""
        return self.method.plan(self.settings, self.run_settings)


# ---- Checkpoint files ------------------------------------------------------------------------------


def best_file(folder: Path, phase: str) -> Path:
    """Where `phase` keeps the model that did best on the validation classes."""
    return folder / f"{phase}-best.pt"


def last_file(folder: Path, phase: str) -> Path:
    """Where `phase` keeps its latest model, with all that resuming needs."""
    return folder / f"{phase}-last.pt"


def init_file(folder: Path) -> Path:
    """Where a run keeps a copy of its --init, so that it no longer depends on that file."""
    return folder / "init.pt"


def keep_init(run: Run) -> None:
    """When a run begins, write its `init_file`."""
    if run.init and not phase_files(run.folder):
        copy = run.init.copy()
        copy.pop("training", None)
        checkpoints.write_checkpoint(init_file(run.folder), copy)


def phase_file(folder: Path, phase: str) -> Path | None:
    """A phase's best checkpoint, or its last if it has no best yet, or None if it has neither."""
    for path in (best_file(folder, phase), last_file(folder, phase)):
        if path.exists():
            return path
    return None


def phase_files(folder: Path, shot: int = 1) -> dict[str, Path]:
    """The `phase_file` of each phase in `folder`. The first is the one to evaluate with `shot` examples a class."""
    names = {path.stem.rpartition("-")[0] for path in folder.glob("*-*.pt")}
    paths = {name: phase_file(folder, name) for name in methods.serving_order(names, shot)}
    return {name: path for name, path in paths.items() if path}


def file_to_evaluate(run: str | Path, shot: int = 1) -> Path:
    """The checkpoint file `run` itself or, of a run's folder, the one to evaluate with `shot` examples a class."""
    return next(iter(phase_files(Path(run), shot).values()), Path(run))


def open_run(run: str | Path, shot: int = 1) -> Checkpoint:
    """Read the `file_to_evaluate`."""
    return checkpoints.read_checkpoint(file_to_evaluate(run, shot))


def latest_checkpoint(folder: Path) -> Checkpoint | None:
    """The most recent word on the run in `folder`, or None if it holds no run."""
    for name, path in phase_files(folder).items():
        last = last_file(folder, name)
        return checkpoints.read_checkpoint(last if last.exists() else path)
    return None


def skipped_first_phase(checkpoint: Checkpoint) -> bool:
    """Did the checkpoint's run take the weights of --init in the place of training its first phase?"""
    first = METHODS[checkpoint["method"]].first
    if not checkpoint["run"]["init"] or checkpoint["phase"] == first:
        return False
    return phase_file(checkpoint["path"].parent, first) is None


# ---- Are two runs the same? ------------------------------------------------------------------------
# Resuming, averaging seeds and `tools.reproduce` all ask this in one way: by the `differences` of two recipes.


def recipe(record: RunRecord, first_phase_only: bool) -> Values:
    """The settings that shape a run, or only those that shape its first phase."""
    method = METHODS[record["method"]]
    values: Values = {**record["settings"], **record["run"]}
    names = names_in(method.FirstSettings if first_phase_only else method.Settings, RunSettings)
    return {name: values[name] for name in names}


def differences(ours: Values, theirs: Values) -> Values:
    """Our values, wherever both sides have one and the two differ."""
    return {name: value for name, value in ours.items() if theirs.get(name, value) != value}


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
    plan, folder, phase = checkpoints.plan_of(checkpoint), checkpoint["path"].parent, checkpoint["phase"]
    earlier_files = [phase_file(folder, name) for name in reversed(methods.ancestors(plan, phase))]
    behind = [checkpoints.read_checkpoint(path) for path in earlier_files if path] + [checkpoint]
    logged_steps = {entry["phase"]: entry["step"] for entry in read_log(folder)}

    sentences = []
    for each in behind:
        name, planned = each["phase"], each["steps"]
        # A best checkpoint may be from any step, so only the log shows how far its phase came.
        reached = each["step"] if "training" in each else logged_steps.get(name, planned)
        if reached < planned:
            sentences.append(f"{name} stopped at step {reached} of {planned}, before the end of its schedule")

    is_import = checkpoint["steps"] == 0
    is_built_on = any(record.parent == phase for record in plan.values())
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
