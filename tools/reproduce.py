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
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

if TYPE_CHECKING or __package__ == "tools":  # in a checkout
    import evaluate
    from harness import Refusal, cli, files, methods, processes, results, runs
    from tools import experiments, surrogates
else:  # installed
    from .. import evaluate
    from ..harness import Refusal, cli, files, methods, processes, results, runs
    from . import experiments, surrogates


class Row(NamedTuple):
    """A row of a table: the arguments of its two commands, and the paper's figures beside it."""

    name: str  # of its run; RUN/PHASE means that phase of a run that another row finishes
    train: str  # `--init ROW` or `--init ROW/FILE` starts from another row's run, which is trained first
    evaluate: str | None = ""  # None keeps the row away from the test classes
    paper: str = ""  # 1-shot / 5-shot
    against: str = ""  # the earlier row that it is compared with, or itself for none; by default, the first


MINI = "dcap --data MINI --preset paper --backbone conv4-64"
FROM_DENSE = f"{MINI} --init mini-conv4-64"
FROM_GAP = f"{MINI} --init mini-gap-pretraining"
AT_32_PX = "--image-size 32 --window 1 --crop-area 0.5 --finetune-crop-area 0.5 --epochs 50 --finetune-epochs 6"
RESNET = "dcap --data MINI --preset tuned --backbone resnet12 --pretraining dense --val-images 100"
LEG = f"{RESNET} --crop-area 0.3 --batch-size 192"
HCT = "hct --data cifar-fs --preset tuned"
TABLES = {
    "dcap-iii": [
        Row("mini-conv4-64", MINI, paper="53.68 / 68.62"),
        Row("mini-conv4-64-printed", f"{FROM_DENSE} --epsilon printed"),
    ],
    "dcap-tuned": [Row("dcap-mini", "dcap --data MINI --preset tuned", paper="53.68 / 68.62")],
    "dcap-resnet12": [  # each leg goes on from the one before it, with larger crops and a lower learning rate
        Row(
            "resnet12-leg1",
            f"{LEG} --image-size 56 --window 0.72 --epochs 14 --lr 0.07 --finetune-epochs 0.3 --finetune-lr 0.01",
            evaluate=None,
        ),
        Row(
            "resnet12-leg2",
            f"{LEG} --init resnet12-leg1/finetune-1shot-best.pt --phase pretrain"
            " --image-size 64 --window 0.75 --epochs 5 --lr 0.03",
            evaluate=None,
        ),
        Row(
            "dcap-mini-resnet12",
            f"{RESNET} --init resnet12-leg2 --image-size 64 --finetune-epochs 0.12 --finetune-lr 0.01",
            paper="65.20 / 80.93",
            against="dcap-mini-resnet12",
        ),
        # A third leg and its fine-tuning validate no better than the row above, so that is the shipped model.
        Row(
            "resnet12-leg3",
            f"{LEG} --init dcap-mini-resnet12/finetune-1shot-best.pt --phase pretrain"
            " --image-size 72 --window 0.78 --epochs 6 --lr 0.02",
            evaluate=None,
        ),
        Row(
            "resnet12-leg3-finetuned",
            f"{RESNET} --init resnet12-leg3/pretrain-last.pt --image-size 72 --finetune-epochs 0.25 --finetune-lr 0.01",
            evaluate=None,
        ),
    ],
    "dcap-tuned-cifar-fs": [Row("dcap-cifar-fs", f"dcap --data cifar-fs --preset tuned {AT_32_PX}")],
    "dcap-iv": [  # the paper's figures in this table and the next are of ResNet12 on miniImageNet, 1-shot
        Row("mini-conv4-64/finetune-1shot", MINI, "--shot 1", paper="65.20"),  # the same run as in Table III
        Row("mini-conv4-64-gap", f"{FROM_DENSE} --pooling gap --shot 1", paper="64.13"),
        Row("mini-gap-attentive", f"{FROM_GAP} --shot 1", paper="63.57"),
        Row("mini-gap-gap", f"{FROM_GAP} --pooling gap --shot 1", paper="63.58", against="mini-gap-attentive"),
    ],
    "dcap-v": [  # these stop after pretraining
        Row("mini-conv4-64/pretrain", f"{MINI} --phase pretrain", paper="20.14"),
        Row("mini-gap-pretraining", f"{MINI} --pretraining gap --phase pretrain", paper="20.14"),
        Row(
            "mini-untrained",
            f"{MINI} --phase pretrain --lr 1e-30 --max-steps 1",
            paper="26.50",
            against="mini-untrained",
        ),
    ],
    "hct-tuned": [Row("hct-cifar-fs", HCT, paper="78.89 / 87.73")],
    "hct-pooling": [  # both rows freeze the same first transformer
        Row("hct-cifar-fs", HCT, "--stage 1 2 3"),
        Row("hct-grid", f"{HCT} --init hct-cifar-fs --pooling grid", "--stage 2 3"),
    ],
}
SURROGATES = "hct-surrogates"  # this table has no fixed rows, since a search chooses them: see `surrogates.py`


# ---- Running a row ---------------------------------------------------------------------------------


def run_row(row: Row, table: str, setup: experiments.Setup) -> experiments.Outcome:
    """Train and score one row of a table, unless that is done already."""
    name, _, phase = row.name.partition("/")
    folder = setup.folder(name)
    _train(row.train.split(), folder, setup)

    scores: list[results.Result] = []
    tasks = torch.empty(0)
    if row.evaluate is not None:
        run = runs.phase_file(folder, phase) or folder
        scores, tasks = experiments.score_once(run, row.evaluate, folder / f"{table}-{phase}.scores", setup)
    return experiments.Outcome(experiments.make_record(row.train, folder, scores, setup, phase), tasks)


def _train(words: list[str], folder: Path, setup: experiments.Setup) -> None:
    """Run `train.py words`, and before it whatever its --init needs."""
    if "--init" in words:
        place = words.index("--init") + 1
        words[place] = _train_init(words[place], setup)
    experiments.train_once(words, folder, setup)


def _train_init(init: str, setup: experiments.Setup) -> str:
    """If `init` names a row, train that row and return its path. Any other `init` is a path already."""
    rows = {row.name: row for table in TABLES.values() for row in table}
    name, _, file = init.partition("/")
    if name not in rows:
        return init
    words = rows[name].train.split()
    if not file:  # from a folder, --init takes only the first phase
        words += ["--phase", methods.METHODS[words[0]].PHASES[0]]
    _train(words, setup.folder(name), setup)
    return str(setup.folder(name) / file)


def compare(outcome: experiments.Outcome, reference: experiments.Outcome, name: str) -> None:
    """Add to each score its difference, task by task, from the same line of `reference`, which is called `name`.

    A row that is its own reference compares its later stages and classifiers with its first.
    """
    is_own_reference = outcome is reference

    def line_of(score: results.Result) -> tuple[object, ...]:
        tasks = score["fingerprint"], score["shot"], score["tasks"], score["queries"]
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


def print_table(rows: list[Row], records: Mapping[str, experiments.Record]) -> None:
    """Print a table in Markdown: a line for each row, seed, stage and classifier."""
    print("| Row | 1-shot | 5-shot | Paired difference | Minutes | The paper's |")
    print("| --- | --- | --- | --- | --- | --- |")
    for row in rows:
        names = [name for name in records if re.sub(r"-seed\d+$", "", name) == row.name]
        if not names:
            print(f"| {row.name} | not run | | | | {row.paper} |")
        for name in names:
            record = records[name]
            minutes = sum(phase["minutes"] for phase in record["phases"].values())
            if row.evaluate is None:
                print(f"| {name} | only validated | | | {minutes:.0f} | {row.paper} |")
            for title, scores in _lines(name, row.evaluate or "", record["scores"]).items():
                print(f"| {title} | {_cells(scores)} | {minutes:.0f} | {row.paper} |")


def _lines(name: str, flags: str, scores: list[results.Result]) -> dict[str, list[results.Result]]:
    """A run's scores by the title of their line. A line has a score for each number of shots."""
    lines = defaultdict(list)
    for score in scores:
        title = name
        if "--stage" in flags:
            title += f", stage {score['stage']}"
        if "--classifier" in flags:
            title += f", {score['classifier']}"
        lines[title].append(score)
    return lines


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
    tables = [*TABLES, SURROGATES]
    add("table", choices=tables, metavar="TABLE", help=f"one of {', '.join(tables)}")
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


def _reproduce_rows(args: argparse.Namespace, setup: experiments.Setup, path: Path) -> None:
    rows = TABLES[args.table]
    records = json.loads(path.read_bytes()) if path.exists() else {}
    outcomes = {}
    for row in [] if args.print else _rows_to_run(rows, args.rows):
        outcome = outcomes[row.name] = run_row(row, args.table, setup)
        reference = row.against or rows[0].name
        compare(outcome, outcomes[reference], experiments.run_name(reference, setup.seed))
        records[experiments.run_name(row.name, setup.seed)] = outcome.record
        _write_records(path, records)
    print_table(rows, records)


def _reproduce_surrogates(args: argparse.Namespace, setup: experiments.Setup, path: Path) -> None:
    if args.rows or args.seed:
        raise Refusal(f"{SURROGATES} chooses its own rows and seeds: leave out --rows and --seed")
    if args.print:
        records = json.loads(path.read_bytes())
    else:
        records = surrogates.run(setup)
        _write_records(path, records)
        processes.on_rank_zero(surrogates.plot, records, path.with_suffix(".png"))
    surrogates.print_tables(records)


def _write_records(path: Path, records: Mapping[str, experiments.Record]) -> None:
    processes.on_rank_zero(files.write, path, json.dumps(records, indent=1).encode() + b"\n")


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    with cli.command():
        args = _parse(argv)
        setup = experiments.Setup(args.runs, args.seed, args.data, args.data_dir)
        reproduce = _reproduce_surrogates if args.table == SURROGATES else _reproduce_rows
        reproduce(args, setup, args.results / f"{args.table}.json")


if __name__ == "__main__":
    main()
