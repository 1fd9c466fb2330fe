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
    import data
    import evaluate
    import train
else:  # installed
    from .. import data, evaluate, train


class Row(NamedTuple):
    """A row of a table: the arguments of its two commands, and the paper's figures beside it."""

    name: str
    train: str  # `--init NAME` names another row's run, which is trained first
    evaluate: str = ""
    paper: str = ""  # 1-shot / 5-shot
    against: str = ""  # the earlier row that it is compared with, or itself for none; by default, the first


DCAP, HCT = "dcap --data cifar-fs --preset small", "hct --data cifar-fs --preset small"
ZERO = f"{DCAP} --pretraining none --finetune-lr 0.03 --finetune-epochs 5"
STAGE1, STAGES = f"{HCT} --phase stage1 --epochs 7", "--stage 1 2 3"
CE = "--class-weight 0 --patch-weight 0 --ce-weight 1"  # cross-entropy in the surrogates' place
SOFT = f"{STAGE1} --surrogate-std 1 --surrogate-temperature 1 --class-weight 10"  # the paper's Gaussian surrogates
MINI = "dcap --data MINI --preset paper --backbone conv4-64"
SHORT = "dcap --data MINI --preset small --image-size 84 --poolings 4 --finetune-epochs 0.5"
RESIZED_CROPS = "--window 1 --crop-area 0.5 --finetune-crop-area 0.5"
AT_32_PX = f"--image-size 32 {RESIZED_CROPS} --epochs 50 --finetune-epochs 6"
TABLES = {
    "dcap-iii": [
        Row("mini-conv4-64", MINI, paper="53.68 / 68.62"),
        Row("mini-conv4-64-gap", f"{MINI} --init mini-conv4-64 --pooling gap --shot 1"),
    ],
    "dcap-tuned": [Row("dcap-mini", "dcap --data MINI --preset tuned", paper="53.68 / 68.62")],
    "dcap-tuned-cifar-fs": [Row("dcap-cifar-fs", f"dcap --data cifar-fs --preset tuned {AT_32_PX}")],
    "dcap-iii-short": [
        Row("mini-short", f"{SHORT} --epochs 10", paper="53.68 / 68.62"),
        Row("mini-short/pretrain", f"{SHORT} --epochs 10 --phase pretrain"),
        Row("mini-short-gap", f"{SHORT} --init mini-short --pooling gap"),
        Row("mini-short-bias", f"{SHORT} --init mini-short --attention-bias 0"),
    ],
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
    "dcap-more": [
        Row("dcap-fc100", "dcap --data fc100 --preset small"),
        Row("dcap-60-epochs", f"{DCAP} --epochs 60 --crop-area 0.6 --finetune-epochs 3", against="dcap-60-epochs"),
        Row(
            "dcap-120-epochs",
            f"{DCAP} --epochs 120 --lr-drops 0.6 0.85 --crop-area 0.6 --held-out 0 --finetune-epochs 8",
            against="dcap-60-epochs",
        ),
        Row("resnet12", "dcap --data cifar-fs --preset paper --image-size 32 --poolings 3", against="resnet12"),
    ],
    "hct-6": [  # the paper's figures in the next tables are of ViT-S/8 on miniImageNet
        Row("both", STAGE1, paper="71.27 / 84.68"),
        Row("dino", f"{STAGE1} --class-weight 0 --patch-weight 0", paper="61.57 / 75.51"),
        Row("dino-ce", f"{STAGE1} {CE}", paper="66.81 / 80.27"),
        Row("dino-patch", f"{STAGE1} --class-weight 0", paper="63.17 / 78.59"),
        Row("dino-class", f"{STAGE1} --patch-weight 0", paper="68.95 / 82.83"),
        Row("supervised", f"{STAGE1} --dino-weight 0 {CE}", paper="52.92 / 65.04"),
    ],
    "hct-surrogates": [
        Row("both", STAGE1),
        Row("soft", SOFT),
        Row("soft-fast", f"{SOFT} --surrogate-lr 1 --surrogate-decay 1", against="soft"),
        Row("soft-paper", f"{SOFT} --surrogate-loss paper", against="soft"),
    ],
    "hct-pooling": [
        Row("hct", HCT, STAGES, paper="71.27, 74.74, 72.66 by stage"),
        Row("pool-grid", f"{HCT} --init hct --pooling grid", STAGES),
        Row("pool-released", f"{HCT} --init hct --pooling released", STAGES),
        Row("pool-filter", f"{HCT} --init hct --solver filter", STAGES),
    ],
    "hct-classifiers": [Row("hct", HCT, "--classifier centroid nearest linear")],
    "hct-long": [
        Row("hct-long", f"{HCT} {CE} --epochs 36", STAGES),
        Row("hct-long-grid", f"{HCT} {CE} --init hct-long --pooling grid", STAGES),
    ],
}


def run_row(row: Row, args: Any, suffix: str) -> dict[str, Any]:
    """Train and score one row unless that is done, and return its record with its tasks' accuracies."""
    name, _, phase = row.name.partition("/")  # RUN/PHASE is that phase of a run that another row finishes
    folder = args.runs / (name + suffix)
    words = row.train.split()
    if "--init" in words:  # first train as much of that other row as this one builds on
        place = words.index("--init") + 1
        source = next(other for rows in TABLES.values() for other in rows if other.name == words[place])
        source_folder = args.runs / (source.name + suffix)
        first = evaluate.METHODS[words[0]].PHASES[0]
        train_row([*source.train.split(), "--phase", first], source_folder, args)
        words[place] = str(source_folder)
    train_row(words, folder, args)

    # The scores are kept, so that a row meets the test classes once.
    path = folder / (f"{args.table}-{phase}.scores" if phase else f"{args.table}.scores")
    if not path.exists():
        target = evaluate.phase_file(folder, phase) if phase else folder
        flags = evaluate.make_parser().parse_args([str(target), *row.evaluate.split(), "--workers", "0"])
        flags.data_dir = args.data_dir
        scores, tasks = evaluate.benchmark(flags, evaluate.start(None))
        evaluate.on_rank_zero(lambda: train.write(path, {"scores": scores, "tasks": tasks}))
    record: dict[str, Any] = torch.load(path, weights_only=True)
    for score in record["scores"]:
        score["data"] = Path(score["data"]).name

    command = f"python train.py {row.train}"
    if args.seed:
        command += f" --seed {args.seed}"
    checkpoints = [evaluate.read_checkpoint(last) for last in sorted(folder.glob(f"{phase or '*'}-last.pt"))]
    record.update(command=command, settings=checkpoints[0]["settings"], torch=str(torch.__version__), phases={})
    for checkpoint in checkpoints:
        record["phases"][checkpoint["phase"]] = dict(
            steps=checkpoint["step"],
            minutes=round(checkpoint["seconds"] / 60, 1),
            hardware=checkpoint["hardware"],
            last_validation=checkpoint["validation"],
            held_out=checkpoint.get("held_out"),
        )
    return record


def train_row(words: list[str], folder: Path, args: Any) -> None:
    """Run or resume `train.py words` in `folder`."""
    if "MINI" in words and not args.data:
        raise data.Refusal("this table needs miniImageNet: give --data PATH")
    extra = ["--out", folder, "--report", "none", "--seed", args.seed]
    for flag in ("data", "data_dir"):
        if getattr(args, flag):
            extra += [train.flag(flag), getattr(args, flag)]
    train.train([*words, *map(str, extra)])


def compare(record: dict[str, Any], reference: dict[str, Any], name: str) -> None:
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
            score.update(evaluate.paired_difference(tasks, its_tasks, against))  # as `evaluate.py --against` does


def print_table(rows: list[Row], records: dict[str, Any]) -> None:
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


def _cells(scores: list[dict[str, Any]]) -> str:
    """A line's accuracies, and their paired differences."""
    ours = " | ".join(f"{s['accuracy']:.2f} ± {s['ci95']:.2f}" for s in scores)
    if len(scores) == 1:  # a row with no 5-shot model
        ours += " |"
    paired = [f"{s['difference']:+.2f} ± {s['paired_ci95']:.2f}" for s in scores if "difference" in s]
    against = f"{' / '.join(paired)} from {scores[0]['against']}" if paired else ""
    return f"{ours} | {against}"


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    with evaluate.command():
        parser = evaluate.Parser(__doc__)
        add = parser.add_argument
        add("table", choices=TABLES, metavar="TABLE", help=", ".join(TABLES))
        add("--rows", nargs="+", metavar="NAME", help="run only these, and what they are compared with (default: all)")
        add("--print", action="store_true", help="run nothing; print the saved results")
        add("--seed", type=evaluate.at_least(0), default=0, help="of the training runs (default: 0)")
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
            args.results.mkdir(parents=True, exist_ok=True)
            evaluate.on_rank_zero(lambda: train.write(path, json.dumps(records, indent=1).encode() + b"\n"))
        print_table(rows, records)


if __name__ == "__main__":
    main()
