"""Run or resume the runs behind a table of docs/results.md, and print the table.

    python -m tools.reproduce TABLE [--rows NAME...] [--data PATH] [--print]
    torchrun --nproc-per-node 2 -m tools.reproduce TABLE

Each row's settings and final metrics go to RESULTS/TABLE.json. A row is scored on the test classes
once; its tasks' accuracies stay in its run folder, for paired comparisons.
"""

import argparse
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypedDict, cast

import torch
from torch import Tensor

if TYPE_CHECKING or __package__ == "tools":  # in a checkout
    import evaluate
    import train
    from harness import Refusal, benchmarks, checkpoints, cli, files, methods, processes, results, runs
    from harness.settings import RunSettings, names_in
else:  # installed
    from .. import evaluate, train
    from ..harness import Refusal, benchmarks, checkpoints, cli, files, methods, processes, results, runs
    from ..harness.settings import RunSettings, names_in


class Row(NamedTuple):
    """A row of a table: the arguments of its two commands, and the paper's figures beside it."""

    name: str
    train: str  # `--init NAME` names another row's run, which is trained first
    evaluate: str = ""
    paper: str = ""  # 1-shot / 5-shot
    against: str = ""  # the earlier row that it is compared with, or itself for none; by default, the first


DCAP = "dcap --data cifar-fs --preset small --epsilon printed"
ZERO = f"{DCAP} --pretraining none --finetune-lr 0.03 --finetune-epochs 5"
MINI = "dcap --data MINI --preset paper --backbone conv4-64"
FINETUNE = f"{MINI} --init mini-conv4-64"
AT_32_PX = "--image-size 32 --window 1 --crop-area 0.5 --finetune-crop-area 0.5 --epochs 50 --finetune-epochs 6"
RESNET = (
    "dcap --data MINI --preset tuned --backbone resnet12 --image-size 56 --window 0.72 --crop-area 0.3 --val-images 100"
    " --pretraining dense --epochs 14 --batch-size 192 --lr 0.07 --finetune-epochs 0.3 --finetune-lr 0.01"
)
HCT, STAGES = "hct --data cifar-fs --preset tuned", "--stage 1 2 3"
TABLES = {
    "dcap-iii": [
        Row("mini-conv4-64", MINI, paper="53.68 / 68.62"),
        Row("mini-conv4-64-printed", f"{FINETUNE} --epsilon printed"),
        Row("mini-conv4-64-gap", f"{FINETUNE} --pooling gap --shot 1", against="mini-conv4-64-printed"),
    ],
    "dcap-tuned": [Row("dcap-mini", "dcap --data MINI --preset tuned", paper="53.68 / 68.62")],
    "dcap-resnet12": [Row("dcap-mini-resnet12", RESNET, paper="65.20 / 80.93")],
    "dcap-tuned-cifar-fs": [Row("dcap-cifar-fs", f"dcap --data cifar-fs --preset tuned {AT_32_PX}")],
    "dcap-iv": [  # the paper's figures in this table and the next are of ResNet12 on miniImageNet, 1-shot
        Row("dc-attpool", DCAP, paper="65.20"),
        Row("dc-gap", f"{DCAP} --init dc-attpool --pooling gap", paper="64.13"),
        Row("gap-attpool", f"{DCAP} --pretraining gap", paper="63.57"),
        Row("gap-gap", f"{DCAP} --init gap-attpool --pooling gap", paper="63.58", against="gap-attpool"),
        Row("zero-attpool", ZERO, paper="56.69"),
        Row("zero-gap", f"{ZERO} --pooling gap", paper="59.25", against="zero-attpool"),
    ],
    "dcap-v": [  # these stop after the pretraining that they share with the table above
        Row("dc-attpool/pretrain", f"{DCAP} --phase pretrain", paper="20.14"),
        Row("gap-attpool/pretrain", f"{DCAP} --pretraining gap --phase pretrain", paper="20.14"),
        Row("untrained", f"{DCAP} --phase pretrain --lr 1e-30 --max-steps 1", paper="26.50"),
    ],
    "hct-tuned": [Row("hct-cifar-fs", HCT, STAGES, paper="78.89 / 87.73")],
}


class PhaseRecord(TypedDict):
    """How far one phase of a row's run came, and what that took."""

    steps: int
    minutes: float
    hardware: str
    last_validation: list[float] | None


class Record(TypedDict):
    """What RESULTS/TABLE.json holds for a row."""

    scores: list[results.Result]
    command: str
    torch: str
    phases: dict[str, PhaseRecord]
    settings: methods.Values


class Outcome(NamedTuple):
    """A row that has been run."""

    record: Record
    tasks: Tensor  # (scores, tasks): the accuracy of every task, for paired differences


# ---- Running a row ---------------------------------------------------------------------------------


def run_row(row: Row, args: argparse.Namespace) -> Outcome:
    """Train and score one row, unless that is done already."""
    name, _, phase = row.name.partition("/")  # RUN/PHASE is that phase of a run that another row finishes
    folder = args.runs / _with_seed(name, args.seed)
    words = row.train.split()
    if "--init" in words:
        place = words.index("--init") + 1
        words[place] = _train_first_phase(words[place], args)
    _train(words, folder, args)
    scores, tasks = _score_once(row, folder, phase, args)

    latest = [checkpoints.read_checkpoint(path) for path in sorted(folder.glob(f"{phase or '*'}-last.pt"))]
    record = Record(
        scores=scores,
        command=f"python train.py {row.train} --seed {args.seed}",
        torch=str(torch.__version__),
        phases={checkpoint["phase"]: _phase_record(checkpoint) for checkpoint in latest},
        settings=runs.open_run(runs.phase_file(folder, phase) or folder)["settings"],
    )
    return Outcome(record, tasks)


def _with_seed(name: str, seed: int) -> str:
    return f"{name}-seed{seed}" if seed else name


def _train_first_phase(init: str, args: argparse.Namespace) -> str:
    """If `init` names a row, train that row's first phase and return its folder. Any other `init` is a path."""
    rows = {row.name: row for table in TABLES.values() for row in table}
    if init not in rows:
        return init
    words = rows[init].train.split()
    first_phase = methods.METHODS[words[0]].PHASES[0]
    folder = args.runs / _with_seed(init, args.seed)
    _train([*words, "--phase", first_phase], folder, args)
    return str(folder)


def _train(words: list[str], folder: Path, args: argparse.Namespace) -> None:
    """Run or resume `train.py words` in `folder`."""
    if "MINI" in words and not args.data:
        raise Refusal("this table needs miniImageNet: give --data PATH")
    words = [*words, "--report", "none", "--seed", str(args.seed)]
    if args.data:
        words += ["--data", args.data]
    if args.data_dir:
        words += ["--data-dir", args.data_dir]
    if runs.phase_files(folder):
        _check_stored_run(words, folder)
    train.train([*words, "--out", folder])


def _check_stored_run(words: list[str], folder: Path) -> None:
    """Refuse a run that the row's command would not make. `train.py` would resume it with its own settings."""
    fresh = train.plan([*words, "--out", folder / "none"])  # what the command means in an empty folder
    stored = runs.open_run(folder)
    if stored["method"] != fresh.record["method"]:
        return  # `train.py` refuses this itself

    # Only the settings of phases that both the row and the folder have can be wrong.
    first_phase = fresh.method.PHASES[0]
    only_first_phase = stored["phase"] == first_phase or fresh.phases == [first_phase]
    relevant = names_in(fresh.method.FirstSettings if only_first_phase else fresh.method.Settings, RunSettings)
    wanted = {**asdict(fresh.settings), **asdict(fresh.run_settings)}
    found = {**stored["settings"], **stored["run"]}
    differing = {name: found[name] for name in relevant if found[name] != wanted[name]}
    if stored["run"]["init"] and not fresh.init:
        differing["init"] = stored["run"]["init"]
    if differing:
        raise Refusal(f"{folder} holds another run than its row's, with {cli.as_flags(differing)}: give a new --runs")


def _score_once(row: Row, folder: Path, phase: str, args: argparse.Namespace) -> tuple[list[results.Result], Tensor]:
    """A row's scores and their tasks' accuracies. They are kept, so that it is evaluated on the test classes once."""
    path = folder / f"{args.table}-{phase}.scores"
    if not path.exists():
        target = runs.phase_file(folder, phase) or folder
        flags = cli.evaluate_parser("", evaluate.CLASSIFIERS).parse_args(["RUN", *row.evaluate.split()])
        checkpoint = runs.open_run(target)
        split = benchmarks.split_to_score(checkpoint, "test", None, args.data_dir)
        protocol = benchmarks.protocol_for(checkpoint, cli.given_flags(flags))
        scored = evaluate.benchmark(target, split, protocol, *processes.start())
        processes.on_rank_zero(files.write, path, {"scores": scored.rows, "tasks": scored.accuracies})

    stored = files.load(path)
    scores = cast(list[results.Result], stored["scores"])
    for score in scores:  # the results are published, so leave out local paths
        score["data"] = Path(score["data"]).name
        score["notes"] = [note.partition(", such as")[0] for note in score["notes"]]
    return scores, stored["tasks"]


def _phase_record(last: checkpoints.Checkpoint) -> PhaseRecord:
    minutes = round(last["seconds"] / 60, 1)
    return PhaseRecord(
        steps=last["step"], minutes=minutes, hardware=last["hardware"], last_validation=last["validation"]
    )


def compare(outcome: Outcome, reference: Outcome, name: str) -> None:
    """Add to each score its difference, task by task, from the same line of `reference`, which is called `name`.

    A row that is its own reference compares its later stages and classifiers with its first.
    """
    is_own_reference = outcome is reference

    def line_of(score: results.Result) -> tuple[object, ...]:
        tasks = score["data"], score["shot"], score["tasks"], score["queries"]
        return tasks if is_own_reference else (*tasks, score["stage"], score["classifier"])

    reference_lines = [line_of(score) for score in reference.record["scores"]]
    for index, score in enumerate(outcome.record["scores"]):
        if line_of(score) not in reference_lines:
            continue
        other = reference_lines.index(line_of(score))
        if not is_own_reference or other != index:
            against = "the first line" if is_own_reference else name
            evaluate.compare(score, outcome.tasks[index, None], reference.tasks[other, None], against)


# ---- Printing a table ------------------------------------------------------------------------------


def print_table(rows: list[Row], records: dict[str, Record]) -> None:
    """Print a table in Markdown: a line for each row, seed, stage and classifier."""
    print("| Row | 1-shot | 5-shot | Paired difference | Minutes | The paper's |")
    print("| --- | --- | --- | --- | --- | --- |")
    for row in rows:
        names = [name for name in records if re.sub(r"-seed\d+$", "", name) == row.name]
        if not names:
            print(f"| {row.name} | not run | | | | {row.paper} |")
        for name in names:
            lines = defaultdict(list)  # each has a score for every number of shots
            for score in records[name]["scores"]:
                title = name
                if "--stage" in row.evaluate:
                    title += f", stage {score['stage']}"
                if "--classifier" in row.evaluate:
                    title += f", {score['classifier']}"
                lines[title].append(score)
            minutes = sum(phase["minutes"] for phase in records[name]["phases"].values())
            for title, scores in lines.items():
                print(f"| {title} | {_cells(scores)} | {minutes:.0f} | {row.paper} |")


def _cells(scores: list[results.Result]) -> str:
    """A line's accuracies, and their paired differences."""
    ours = " | ".join(f"{s['accuracy']:.2f} ± {s['ci95']:.2f}" for s in scores)
    if len(scores) == 1:  # a row with no 5-shot model
        ours += " |"
    paired = [f"{s['difference']:+.2f} ± {s['paired_ci95']:.2f}" for s in scores if "difference" in s]
    against = f"{' / '.join(paired)} from {scores[0]['against']}" if paired else ""
    return f"{ours} | {against}"


# ---- The command -----------------------------------------------------------------------------------


def _rows_to_run(rows: list[Row], names: list[str] | None) -> list[Row]:
    """The rows with these `names`, or all rows, and those that they are compared with."""
    all_names = {row.name for row in rows}
    wanted = set(names or all_names)
    if wanted - all_names:
        raise Refusal(f"this table has no row {min(wanted - all_names)}")
    for row in reversed(rows):  # a row is only ever compared with an earlier one
        if row.name in wanted:
            wanted.add(row.against or rows[0].name)
    return [row for row in rows if row.name in wanted]


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = cli.Parser(__doc__)
    add = parser.add_argument
    add("table", choices=TABLES, metavar="TABLE", help=f"one of {', '.join(TABLES)}")
    add("--rows", nargs="+", metavar="NAME", help="run only these rows, and those that they are compared with")
    add("--print", action="store_true", help="run nothing, and print the saved results")
    add("--seed", type=cli.at_least(0), default=0, help="random seed of the training runs (default: 0)")
    add("--data", metavar="PATH", help="miniImageNet's folder for the tables that need it, or other data for any table")
    add("--data-dir", metavar="DIR", help="folder that CIFAR-100 is downloaded to")
    add("--runs", type=Path, default="runs", metavar="DIR", help="folder for the runs (default: runs)")
    add(
        "--results",
        type=Path,
        default="docs/results",
        metavar="DIR",
        help="folder for the results (default: docs/results)",
    )
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    with cli.command():
        args = _parse(argv)
        rows = TABLES[args.table]
        path = args.results / f"{args.table}.json"
        records: dict[str, Record] = json.loads(path.read_bytes()) if path.exists() else {}

        outcomes = {}
        for row in [] if args.print else _rows_to_run(rows, args.rows):
            outcome = outcomes[row.name] = run_row(row, args)
            reference = row.against or rows[0].name
            compare(outcome, outcomes[reference], _with_seed(reference, args.seed))
            records[_with_seed(row.name, args.seed)] = outcome.record
            processes.on_rank_zero(files.write, path, json.dumps(records, indent=1).encode() + b"\n")
        print_table(rows, records)


if __name__ == "__main__":
    main()
