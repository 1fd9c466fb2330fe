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

if TYPE_CHECKING or __package__ == "tools":  # in a checkout
    import evaluate
    from harness import Refusal, cli, files, methods, processes, results, runs
    from tools import experiments
else:  # installed
    from .. import evaluate
    from ..harness import Refusal, cli, files, methods, processes, results, runs
    from . import experiments


class Row(NamedTuple):
    """A row of a table: the arguments of its two commands, and the paper's figures beside it."""

    name: str  # of its run; RUN/PHASE means that phase of a run that another row finishes
    title: str  # what it is, for a reader
    train: str  # `--init ROW` starts from the first phase of another row's run, which is trained first
    evaluate: str = ""
    paper: str = ""  # 1-shot / 5-shot
    against: str = ""  # the earlier row that it is compared with, or itself for none; by default, the first


MINI = "dcap --data MINI --preset paper --backbone conv4-64"
FROM_DENSE = f"{MINI} --init mini-conv4-64"
FROM_GAP = f"{MINI} --init mini-gap-pretraining"
AT_32_PX = "--image-size 32 --window 1 --crop-area 0.5 --finetune-crop-area 0.5 --epochs 50 --finetune-epochs 6"
RESNET = (
    "dcap --data MINI --preset tuned --backbone resnet12 --pretraining dense --recolour --turns --image-size 80"
    " --window 0.7 --crop-area 0.2 --epochs 20 --batch-size 192 --lr 0.06 --finetune-epochs 0.15 --finetune-lr 0.01"
    " --val-images 60"
)
HCT = "hct --data cifar-fs --preset tuned"
# The paper's preset gives the views and the losses. These flags shrink the model, the data and the schedule to
# minutes on a CPU. With only 60 images of each class, a loss has time to overfit.
TINY_HCT = (
    "hct --data cifar-fs --preset paper --phase stage1 --train-images 60 --val-images 100 --image-size 32"
    " --test-crop 1 --patch 4 --stem 2 --width 96 --depth 1 --heads 3 --position-start waves --drop-path 0"
    " --head-hidden 256 --head-bottleneck 96 --head-out 1024 --local-views 4 --local-scale 0.5 --batch-size 64"
    " --lr 0.0015 --muon 25 --warmup-epochs 1 --weight-decay 0.05 0.05 --teacher-momentum 0.99"
    " --surrogate-lr 0.03 --surrogate-decay 0"
)
SHARP = "--surrogate-std 20 --surrogate-temperature 0.1"
TABLES = {
    "dcap-iii": [
        Row("mini-conv4-64", "Constant ε", MINI, paper="53.68 / 68.62"),
        Row("mini-conv4-64-printed", "The paper's ε", f"{FROM_DENSE} --epsilon printed"),
    ],
    "dcap-tuned": [Row("dcap-mini", "Conv4-64", "dcap --data MINI --preset tuned", paper="53.68 / 68.62")],
    "dcap-resnet12": [Row("dcap-mini-resnet12", "ResNet12", RESNET, paper="65.20 / 80.93")],
    "dcap-tuned-cifar-fs": [Row("dcap-cifar-fs", "Conv4-64", f"dcap --data cifar-fs --preset tuned {AT_32_PX}")],
    "dcap-iv": [  # the first row is the same run as in Table III
        Row("mini-conv4-64/finetune-1shot", "Dense pretraining, attentive pooling", MINI, "--shot 1", paper="65.20"),
        Row("mini-conv4-64-gap", "Dense pretraining, GAP", f"{FROM_DENSE} --pooling gap --shot 1", paper="64.13"),
        Row("mini-gap-attentive", "GAP pretraining, attentive pooling", f"{FROM_GAP} --shot 1", paper="63.57"),
        Row(
            "mini-gap-gap",
            "GAP pretraining, GAP",
            f"{FROM_GAP} --pooling gap --shot 1",
            paper="63.58",
            against="mini-gap-attentive",
        ),
    ],
    "dcap-v": [  # these stop after pretraining
        Row("mini-conv4-64/pretrain", "Dense pretraining", f"{MINI} --phase pretrain", paper="20.14"),
        Row("mini-gap-pretraining", "GAP pretraining", f"{MINI} --pretraining gap --phase pretrain", paper="20.14"),
        Row(
            "mini-untrained",
            "Random weights",
            f"{MINI} --phase pretrain --lr 1e-30 --max-steps 1",
            paper="26.50",
            against="mini-untrained",
        ),
    ],
    "hct-tuned": [Row("hct-cifar-fs", "A small ViT", HCT, paper="78.89 / 87.73")],
    "hct-pooling": [  # both rows freeze the same first transformer
        Row("hct-cifar-fs", "Spectral pooling", HCT, "--stage 1 2 3"),
        Row("hct-grid", "Fixed pairs", f"{HCT} --init hct-cifar-fs --pooling grid", "--stage 2 3"),
    ],
    "hct-surrogates": [  # each loss has the weight and the length that did best on the validation classes
        Row("ce-w2-e25", "Cross-entropy", f"{TINY_HCT} --ce-weight 2 --class-weight 0 --patch-weight 0 --epochs 25"),
        Row("sharp-w0.5-e25", "Sharp surrogates", f"{TINY_HCT} --class-weight 0.5 {SHARP} --epochs 25"),
        Row("soft-w3-e50", "Soft surrogates", f"{TINY_HCT} --class-weight 3 --epochs 50"),
    ],
}
# In these tables, the paper's figures are of a larger model than ours.
PAPERS_MODEL = {"dcap-iv": "ResNet12, 1-shot", "dcap-v": "ResNet12, 1-shot", "hct-tuned": "ViT-S/8"}


# ---- Running a row ---------------------------------------------------------------------------------


def run_row(row: Row, table: str, setup: experiments.Setup) -> experiments.Outcome:
    """Train and score one row of a table, unless that is done already."""
    name, _, phase = row.name.partition("/")
    folder = setup.folder(name)
    _train(row.train.split(), folder, setup)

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
    """Train the first phase of the row that is called `init`, and return its folder."""
    rows = {row.name: row for table in TABLES.values() for row in table}
    method, *flags = rows[init].train.split()
    _train([method, *flags, "--phase", methods.METHODS[method].first], setup.folder(init), setup)
    return str(setup.folder(init))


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


def print_table(table: str, records: Mapping[str, experiments.Record]) -> None:
    """Print a table in Markdown: a line for each row, seed and transformer. Empty columns are left out."""
    rows = TABLES[table]
    papers_heading = f"The paper's {PAPERS_MODEL.get(table, '')}".strip()
    lines = []
    for row in rows:
        names = [name for name in records if re.sub(r"-seed\d+$", "", name) == row.name]
        if not names:
            lines.append({"Model": row.title, "1-shot": "not run"})
        for name in names:
            for title, scores in _lines(row, name, records[name]["scores"]).items():
                lines.append({"Model": title, **_cells(scores, rows), papers_heading: row.paper})
    _print_markdown(lines, ["Model", "1-shot", "5-shot", "Paired difference", "Compared with", papers_heading])


def _print_markdown(lines: list[dict[str, str]], headings: list[str]) -> None:
    filled = [heading for heading in headings if any(line.get(heading) for line in lines)]
    table = [filled, ["---"] * len(filled)]
    for line in lines:
        table.append([line.get(heading, "") for heading in filled])
    for cells in table:
        print(f"| {' | '.join(cells)} |")


def _lines(row: Row, name: str, scores: list[results.Result]) -> dict[str, list[results.Result]]:
    """The scores of a row's run `name`, by the title of their line. A line has a score for each number of shots."""
    title = row.title + name.removeprefix(row.name).replace("-seed", ", seed ")
    lines = defaultdict(list)
    for score in scores:
        lines[f"{title}, transformer {score['stage']}" if "--stage" in row.evaluate else title].append(score)
    return lines


def _cells(scores: list[results.Result], rows: list[Row]) -> dict[str, str]:
    """A line's accuracies, and their paired differences, by their headings."""
    cells = {f"{score['shot']}-shot": f"{score['accuracy']:.2f} ± {score['ci95']:.2f}" for score in scores}
    paired = [f"{score['difference']:+.2f} ± {score['paired_ci95']:.2f}" for score in scores if "difference" in score]
    if paired:
        titles = {row.name: row.title for row in rows}
        against = re.sub(r"-seed\d+$", "", scores[0]["against"])
        cells["Paired difference"] = " / ".join(paired)
        cells["Compared with"] = titles.get(against, "The first line")
    return cells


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
        setup = experiments.Setup(args.runs, args.seed, args.data, args.data_dir)
        rows, path = TABLES[args.table], args.results / f"{args.table}.json"
        records = json.loads(path.read_bytes()) if path.exists() else {}
        outcomes = {}
        for row in [] if args.print else _rows_to_run(rows, args.rows):
            outcome = outcomes[row.name] = run_row(row, args.table, setup)
            reference = row.against or rows[0].name
            compare(outcome, outcomes[reference], experiments.run_name(reference, setup.seed))
            records[experiments.run_name(row.name, setup.seed)] = outcome.record
            processes.on_rank_zero(files.write, path, json.dumps(records, indent=1).encode() + b"\n")
        print_table(args.table, records)


if __name__ == "__main__":
    main()
