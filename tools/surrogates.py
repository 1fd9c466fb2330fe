"""The table `hct-surrogates` of `tools.reproduce`: do HCTransformers' surrogates beat cross-entropy?

Each loss is added to DINO's, and gets the same search on the validation classes: three weights in
a short run, and then the best weight in longer runs. Only the winner is evaluated on the test
classes, with three seeds. Its best checkpoint shows how far a loss gets, and its last how much it overfits.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np

if TYPE_CHECKING or __package__ == "tools":  # in a checkout
    from harness import results, runs, say
    from tools import experiments
else:  # installed
    from ..harness import results, runs, say
    from . import experiments


class Loss(NamedTuple):
    """One of the losses that are compared."""

    name: str  # begins the names of its runs
    title: str
    flags: str  # W stands for its weight
    weights: tuple[float, ...]


# The paper's preset gives the views and the losses. These flags shrink the model, the data and the schedule to
# minutes on a CPU. With only 60 images of each class, a loss has time to overfit.
RECIPE = (
    "hct --data cifar-fs --preset paper --phase stage1 --train-images 60 --val-images 100 --image-size 32"
    " --test-crop 1 --patch 4 --stem 2 --width 96 --depth 1 --heads 3 --position-start waves --drop-path 0"
    " --head-hidden 256 --head-bottleneck 96 --head-out 1024 --local-views 4 --local-scale 0.5 --batch-size 64"
    " --lr 0.0015 --muon 25 --warmup-epochs 1 --weight-decay 0.05 0.05 --teacher-momentum 0.99"
    " --surrogate-lr 0.03 --surrogate-decay 0"
)
LOSSES = [  # the others are compared with the first
    Loss("ce", "Cross-entropy", "--ce-weight W --class-weight 0 --patch-weight 0", (2, 8, 32)),
    Loss("sharp", "Sharp surrogates", "--class-weight W --surrogate-std 20 --surrogate-temperature 0.1", (0.5, 2, 8)),
    Loss("soft", "Soft surrogates", "--class-weight W", (1, 3, 10)),
]
LENGTHS = (25, 50)  # in epochs; the weights are tried at the first
SEEDS = (0, 1, 2)  # the search uses the first


class Trial(NamedTuple):
    """A loss with one weight and one length."""

    loss: Loss
    weight: float
    epochs: int

    @property
    def name(self) -> str:
        """The name of its run."""
        return f"{self.loss.name}-w{self.weight}-e{self.epochs}"


class TrialRecord(experiments.Record):
    """A run's record, with its accuracy on the validation classes after each epoch."""

    curve: list[float]


Records = dict[str, TrialRecord]  # by the name of the run's folder


# ---- Running ---------------------------------------------------------------------------------------


def search(loss: Loss, curve_of: Callable[[Trial], list[float]]) -> tuple[Trial, dict[Trial, float]]:
    """The best trial of a loss, and the highest validation accuracy of each trial that was made."""
    short, *longer = LENGTHS
    peaks: dict[Trial, float] = {}

    def best_after(trials: list[Trial]) -> Trial:
        peaks.update({trial: max(curve_of(trial)) for trial in trials})
        return max(peaks, key=lambda trial: peaks[trial])

    best_short = best_after([Trial(loss, weight, short) for weight in loss.weights])
    best = best_after([Trial(loss, best_short.weight, epochs) for epochs in longer])
    return best, peaks


def run(setup: experiments.Setup) -> Records:
    """Train and score whatever is not done yet, and return every run's record."""
    records: Records = {}

    def record_of(trial: Trial, seed: int) -> TrialRecord:
        name = experiments.run_name(trial.name, seed)
        if name not in records:  # the search has already made the winner's first seed
            records[name] = _train(trial, replace(setup, seed=seed))
        return records[name]

    for loss in LOSSES:
        winner, _ = search(loss, lambda trial: record_of(trial, SEEDS[0])["curve"])
        for seed in SEEDS:
            record = record_of(winner, seed)
            folder = replace(setup, seed=seed).folder(winner.name)
            for checkpoint in runs.best_file(folder, "stage1"), runs.last_file(folder, "stage1"):
                scores, _ = experiments.score_once(checkpoint, "", checkpoint.with_suffix(".scores"), setup)
                record["scores"] += scores
    return records


def _train(trial: Trial, setup: experiments.Setup) -> TrialRecord:
    command = f"{RECIPE} {trial.loss.flags.replace('W', str(trial.weight))} --epochs {trial.epochs}"
    folder = setup.folder(trial.name)
    experiments.train_once(command.split(), folder, setup)

    validations = [entry for entry in runs.read_log(folder) if "validation" in entry]
    curve = [entry["validation"][0] for entry in validations if entry["epoch"] % 1 == 0]
    return cast(TrialRecord, {**experiments.make_record(command, folder, [], setup), "curve": curve})


# ---- Printing and plotting -------------------------------------------------------------------------


def print_tables(records: Records) -> None:
    """Print in Markdown the search, and then the winners' accuracies on the test classes."""
    _print_search(records)
    print()
    _print_test(records)


def _print_search(records: Records) -> None:
    _print_header(["Loss", "`FLAGS`", *(f"{epochs} epochs" for epochs in LENGTHS)])
    for loss in LOSSES:
        winner, peaks = _saved_search(loss, records)
        texts_by_length = defaultdict(list)
        for trial, peak in peaks.items():
            text = f"{peak:.2f} ({trial.weight})"
            texts_by_length[trial.epochs].append(f"**{text}**" if trial == winner else text)
        _print_row([loss.title, f"`{loss.flags}`", *(", ".join(texts) for texts in texts_by_length.values())])


def _print_test(records: Records) -> None:
    baseline = LOSSES[0]
    _print_header(["Loss", "Checkpoint", "1-shot / 5-shot", f"Against {baseline.title.lower()}"])
    for which in ("best", "last"):
        baseline_accuracies = _accuracies(_winning_runs(baseline, records), which)
        for loss in LOSSES:
            accuracies = _accuracies(_winning_runs(loss, records), which)
            means = " / ".join(f"{np.mean(by_seed):.2f}" for by_seed in accuracies)
            leads = "" if loss is baseline else " / ".join(map(_lead, accuracies, baseline_accuracies))
            _print_row([loss.title, which, means, leads])


def _print_header(titles: list[str]) -> None:
    _print_row(titles)
    _print_row(["---"] * len(titles))


def _print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |")


def _saved_search(loss: Loss, records: Records) -> tuple[Trial, dict[Trial, float]]:
    return search(loss, lambda trial: records[trial.name]["curve"])


def _winning_runs(loss: Loss, records: Records) -> list[TrialRecord]:
    winner, _ = _saved_search(loss, records)
    return [records[experiments.run_name(winner.name, seed)] for seed in SEEDS]


def _accuracies(seeds: list[TrialRecord], which: str) -> list[list[float]]:
    """For each number of shots, each seed's test accuracy with its "best" or its "last" checkpoint."""
    by_shot = defaultdict(list)
    for record in seeds:
        for score in record["scores"]:
            if score["checkpoint"] == f"stage1-{which}.pt":
                by_shot[score["shot"]].append(score["accuracy"])
    return list(by_shot.values())


def _lead(ours: list[float], theirs: list[float]) -> str:
    """The difference of two means, with its 95% interval over seeds."""
    return f"{np.mean(ours) - np.mean(theirs):+.2f} ± {results.interval_over_seeds(ours, theirs):.2f}"


def plot(records: Records, path: Path) -> None:
    """Draw validation accuracy against epochs: each winner's seeds, and its weight at the other lengths."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        say("note: the table's plot needs the figures extra: pip install matplotlib")
        return
    figure = Figure((6.4, 3.6), layout="constrained")
    axis = figure.subplots()
    for index, loss in enumerate(LOSSES):
        colour = f"C{index}"
        winner, _ = _saved_search(loss, records)
        curves = np.array([record["curve"] for record in _winning_runs(loss, records)])  # (seeds, epochs)
        epochs = range(1, winner.epochs + 1)
        axis.plot(epochs, curves.mean(axis=0), color=colour, label=loss.title)
        axis.fill_between(epochs, curves.min(axis=0), curves.max(axis=0), color=colour, alpha=0.2, linewidth=0)
        for length in set(LENGTHS) - {winner.epochs}:
            curve = records[winner._replace(epochs=length).name]["curve"]
            axis.plot(range(1, length + 1), curve, ":", color=colour)

    _, top = axis.get_ylim()
    axis.set_ylim(bottom=top - 10)  # the first epochs lie far below, and would flatten the rest
    axis.set(xlabel="epochs", ylabel="validation accuracy, mean over shots (%)")
    axis.grid(alpha=0.3)
    axis.legend()
    figure.savefig(path, dpi=110)
