"""Run or resume the runs behind a table of docs/results.md, and print the table.

    python -m tools.reproduce TABLE [--rows NAME...] [--data PATH] [--print]
    torchrun --nproc-per-node 2 -m tools.reproduce TABLE

Each row's settings and final metrics go to RESULTS/TABLE.json. A row is scored on the test classes
once; its tasks' accuracies stay in its run folder, for paired comparisons.
"""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

if TYPE_CHECKING or __package__ == "tools":  # in a checkout
    import evaluate
    import train
    from harness import Record, Refusal, cli, planning, processes, runs
else:  # installed
    from .. import evaluate, train
    from ..harness import Record, Refusal, cli, planning, processes, runs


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


def run_row(row: Row, args: Any, suffix: str) -> Record:
    """Train and score one row unless that is done, and return its record with its tasks' accuracies."""
    name, _, phase = row.name.partition("/")  # RUN/PHASE is that phase of a run that another row finishes
    folder = args.runs / (name + suffix)
    words = row.train.split()
    for source in sum(TABLES.values(), []):
        if f"--init {source.name} " in f"{row.train} ":  # first train as much of that row as this one builds on
            source_folder = args.runs / (source.name + suffix)
            train_row([*source.train.split(), "--phase", runs.METHODS[words[0]].PHASES[0]], source_folder, args)
            words[words.index("--init") + 1] = source_folder
    train_row(words, folder, args)

    # The scores are kept, so that a row meets the test classes once.
    path = folder / f"{args.table}-{phase}.scores"
    if not path.exists():
        target = runs.phase_file(folder, phase) or folder
        flags = cli.evaluate_parser("", evaluate.CLASSIFIERS).parse_args(["RUN", *row.evaluate.split()])
        checkpoint = runs.open_run(target)
        split = planning.split_to_score(checkpoint, "test", None, args.data_dir)
        scores, tasks, _ = evaluate.benchmark(
            target, split, planning.protocol_for(checkpoint, vars(flags)), *processes.start()
        )
        processes.on_rank_zero(runs.write, path, {"scores": scores, "tasks": tasks})
    record = runs.load(path)
    for score in record["scores"]:
        score["data"] = Path(score["data"]).name
        score["notes"] = [note.partition(", such as")[0] for note in score["notes"]]  # without this machine's paths

    command = f"python train.py {row.train} --seed {args.seed}"
    record.update(command=command, torch=str(torch.__version__), phases={})
    for checkpoint in map(runs.read_checkpoint, sorted(folder.glob(f"{phase or '*'}-last.pt"))):
        record["settings"] = checkpoint["settings"]
        record["phases"][checkpoint["phase"]] = dict(
            steps=checkpoint["step"],
            minutes=round(checkpoint["seconds"] / 60, 1),
            hardware=checkpoint["hardware"],
            last_validation=checkpoint["validation"],
        )
    return record


def train_row(words: list[str], folder: Path, args: Any) -> None:
    """Run or resume `train.py words` in `folder`."""
    if "MINI" in words and not args.data:
        raise Refusal("this table needs miniImageNet: give --data PATH")
    extra = ["--out", folder, "--report", "none", "--seed", args.seed]
    for flag in ("data", "data_dir"):
        if getattr(args, flag):
            extra += [cli.flag(flag), getattr(args, flag)]
    train.train(words + extra)


def compare(record: Record, reference: Record, name: str) -> None:
    """Add to each score its difference, task by task, from the same line of `reference`.

    A row that is its own reference compares its later stages and classifiers with its first.
    """
    keys = ["data", "shot", "tasks", "queries"]
    if record is not reference:
        keys += ["stage", "classifier"]
    for score, tasks in zip(record["scores"], record["tasks"], strict=True):
        lines = zip(reference["scores"], reference["tasks"], strict=True)
        other, its_tasks = next((line for line in lines if all(line[0][k] == score[k] for k in keys)), (score, tasks))
        if other is not score:
            against = "the first line" if record is reference else name
            evaluate.compare(score, tasks[None], its_tasks[None], against)  # as `evaluate.py --against` does


def print_table(rows: list[Row], records: Record) -> None:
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


def _cells(scores: list[Record]) -> str:
    """A line's accuracies, and their paired differences."""
    ours = " | ".join(f"{s['accuracy']:.2f} ± {s['ci95']:.2f}" for s in scores)
    if len(scores) == 1:  # a row with no 5-shot model
        ours += " |"
    paired = [f"{s['difference']:+.2f} ± {s['paired_ci95']:.2f}" for s in scores if "difference" in s]
    against = f"{' / '.join(paired)} from {scores[0]['against']}" if paired else ""
    return f"{ours} | {against}"


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    with cli.command():
        parser = cli.Parser(__doc__)
        add = parser.add_argument
        add("table", choices=TABLES, metavar="TABLE", help=", ".join(TABLES))
        add("--rows", nargs="+", metavar="NAME", help="run only these, and what they are compared with (default: all)")
        add("--print", action="store_true", help="run nothing; print the saved results")
        add("--seed", type=cli.at_least(0), default=0, help="of the training runs (default: 0)")
        add("--data", metavar="PATH", help="miniImageNet for the tables that need it, or other data for any")
        add("--data-dir", metavar="DIR", help="where cifar-fs and fc100 are kept")
        add("--runs", type=Path, default=Path("runs"), metavar="DIR", help="for the run folders (default: runs)")
        add("--results", type=Path, default=Path("docs/results"), metavar="DIR", help="(default: docs/results)")
        args = parser.parse_args(argv)
        rows = TABLES[args.table]
        unknown = set(args.rows or []) - {row.name for row in rows}
        if unknown:
            parser.error(f"{args.table} has no row {min(unknown)}")

        # A paired difference needs the row that it is from, which always stands earlier.
        wanted = set() if args.print else set(args.rows or [row.name for row in rows])
        for row in reversed(rows):
            if row.name in wanted:
                wanted.add(row.against or rows[0].name)

        path = args.results / f"{args.table}.json"
        records = json.loads(path.read_bytes()) if path.exists() else {}
        suffix = f"-seed{args.seed}" if args.seed else ""
        done = {}
        for row in (row for row in rows if row.name in wanted):
            record = run_row(row, args, suffix)
            done[row.name] = record
            against = row.against or rows[0].name
            compare(record, done[against], against + suffix)
            records[row.name + suffix] = {key: value for key, value in record.items() if key != "tasks"}
            processes.on_rank_zero(runs.write, path, json.dumps(records, indent=1).encode() + b"\n")
        print_table(rows, records)


if __name__ == "__main__":
    main()
