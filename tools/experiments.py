"""Train a run and score it, each only once, and describe it for docs/results/. `tools.reproduce` is the command."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypedDict, cast

import torch
from torch import Tensor

if TYPE_CHECKING or __package__ == "tools":  # in a checkout
    import evaluate
    import train
    from harness import Refusal, benchmarks, checkpoints, cli, files, processes, results, runs
    from harness.settings import Values
else:  # installed
    from .. import evaluate, train
    from ..harness import Refusal, benchmarks, checkpoints, cli, files, processes, results, runs
    from ..harness.settings import Values


@dataclass(frozen=True)
class Setup:
    """What all the runs of a table share."""

    runs: Path  # the folder that holds their folders
    seed: int = 0
    data: str | None = None  # replaces each command's --data
    data_dir: str | None = None
    finished: set[tuple[str, ...]] = field(default_factory=set)  # the commands that `train_once` has run

    def folder(self, name: str) -> Path:
        """Where the run `name` is trained."""
        return self.runs / run_name(name, self.seed)


def run_name(name: str, seed: int) -> str:
    """The name of a run's folder, and of its record. It says the seed, unless that is 0."""
    return f"{name}-seed{seed}" if seed else name


class PhaseRecord(TypedDict):
    """How far one phase of a run came, and what that took."""

    steps: int
    minutes: float
    hardware: str
    last_validation: list[float] | None


class Record(TypedDict):
    """What RESULTS/TABLE.json holds for a run."""

    scores: list[results.Result]  # on the test classes
    command: str
    torch: str
    phases: dict[str, PhaseRecord]
    settings: Values


class Outcome(NamedTuple):
    """A run that has been trained and scored."""

    record: Record
    tasks: Tensor  # (scores, tasks): the accuracy of every task, for paired differences


def train_once(words: list[str], folder: Path, setup: Setup) -> None:
    """Run or resume `train.py words` in `folder`, without touching the test classes."""
    if "MINI" in words and not setup.data:
        raise Refusal("this table needs miniImageNet: give --data PATH")
    words = [*words, "--report", "none", "--seed", str(setup.seed)]
    if setup.data:
        words += ["--data", setup.data]
    if setup.data_dir:
        words += ["--data-dir", setup.data_dir]

    # Several rows may need the same run. Even a finished run reads all its images, so skip it the second time.
    command = (*words, "--out", str(folder))
    if command in setup.finished:
        return
    if runs.phase_files(folder):
        _check_stored_run(words, folder)
    train.train(command)
    setup.finished.add(command)


def _check_stored_run(words: list[str], folder: Path) -> None:
    """Refuse a run that the row's command would not make. `train.py` would resume it with its own settings."""
    fresh = train.plan([*words, "--out", folder / "none"])  # what the command means in an empty folder
    stored = runs.open_run(folder)
    if stored["method"] != fresh.record["method"]:
        return  # `train.py` refuses this itself

    # Only the settings of phases that both the row and the folder have can be wrong.
    first = fresh.method.first
    first_phase_only = stored["phase"] == first or fresh.phases == [first]
    differing = runs.differences(runs.recipe(stored, first_phase_only), runs.recipe(fresh.record, first_phase_only))
    if stored["run"]["init"] and not fresh.init:
        differing["init"] = stored["run"]["init"]
    if differing:
        raise Refusal(f"{folder} holds another run than its row's, with {cli.as_flags(differing)}: give a new --runs")


def score_once(run: Path, flags: str, path: Path, setup: Setup) -> tuple[list[results.Result], Tensor]:
    """The scores of `evaluate.py run flags`, and their tasks' accuracies.

    They are kept in `path`, so that a run is evaluated on the test classes only once.
    """
    if not path.exists():
        args = cli.evaluate_parser("", evaluate.CLASSIFIERS).parse_args(["RUN", *flags.split()])
        checkpoint = runs.open_run(run)
        split = benchmarks.split_to_score(checkpoint, "test", None, setup.data_dir)
        protocol = benchmarks.protocol_for(checkpoint, cli.given_flags(args))
        scored = evaluate.benchmark(run, split, protocol, *processes.start())
        processes.on_rank_zero(files.write, path, {"scores": scored.rows, "tasks": scored.accuracies})

    stored = files.load(path)
    scores = cast(list[results.Result], stored["scores"])
    for score in scores:  # the results are published, so leave out local paths
        score["data"] = Path(score["data"]).name
        score["notes"] = [note.partition(", such as")[0] for note in score["notes"]]
    return scores, stored["tasks"]


def make_record(command: str, folder: Path, scores: list[results.Result], setup: Setup, phase: str = "") -> Record:
    """Describe the run that `train.py command` made in `folder`, or only one `phase` of it."""
    latest = [checkpoints.read_checkpoint(path) for path in sorted(folder.glob(f"{phase or '*'}-last.pt"))]
    return Record(
        scores=scores,
        command=f"python train.py {command} --seed {setup.seed}",
        torch=str(torch.__version__),
        phases={checkpoint["phase"]: _phase_record(checkpoint) for checkpoint in latest},
        settings=runs.open_run(runs.phase_file(folder, phase) or folder)["settings"],
    )


def _phase_record(last: checkpoints.Checkpoint) -> PhaseRecord:
    minutes = round(last["seconds"] / 60, 1)
    return PhaseRecord(
        steps=last["step"], minutes=minutes, hardware=last["hardware"], last_validation=last["validation"]
    )
