"""Print what DCAP runs cost to train, and plot their validation accuracy against that cost.

    python -m tools.cost RUN... [--plot FILE.png]

Seconds depend on the machine, so this counts operations. The unit is one 84 px image through the
paper's Conv4-64, and every training image of every phase counts by the products in its forward
pass. The plot needs the `figures` extra.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

if TYPE_CHECKING or __package__ == "tools":  # in a checkout
    import dcap
    from harness import Refusal, checkpoints, cli, methods, readers, runs
    from harness.settings import RunSettings, fill
else:  # installed
    from .. import dcap
    from ..harness import Refusal, checkpoints, cli, methods, readers, runs
    from ..harness.settings import RunSettings, fill

Curve = list[tuple[float, float]]  # the cost so far, and the accuracy on validation classes


def measure(run: Path) -> tuple[float, Curve]:
    """A run's whole cost, and its way there.

    The paper fine-tunes a model for each number of shots. Those count as if trained side by side:
    epoch by epoch, their costs are added and their accuracies averaged.
    """
    if not run.is_dir() or runs.open_run(run)["method"] != "dcap":
        raise Refusal(f"{run} is not a run folder of DCAP")
    checkpoint, log = runs.open_run(run), runs.read_log(run)
    steps = {entry["phase"]: entry["step"] for entry in log}  # how far each phase came
    _check_log_is_whole(run, checkpoint, steps)
    step_costs = {phase: _step_cost(phase, checkpoint) for phase in steps}
    costs = {phase: steps[phase] * step_costs[phase] for phase in steps}

    curve = []
    finetuning_points = defaultdict(list)  # by epoch: a point from each fine-tuning
    for entry in log:
        if "validation" in entry and entry["step"] > 0:
            point = entry["step"] * step_costs[entry["phase"]], entry["validation"][0]
            if entry["phase"] == "pretrain":
                curve.append(point)
            else:
                finetuning_points[entry["epoch"]].append(point)
    curve += _side_by_side(finetuning_points, len(steps.keys() - {"pretrain"}), costs.get("pretrain", 0))
    return sum(costs.values()), curve


def _side_by_side(points_by_epoch: dict[float, Curve], finetunings: int, pretraining_cost: float) -> Curve:
    """One curve for all fine-tunings, over the epochs that all of them have reached."""
    curve = []
    for _, points in sorted(points_by_epoch.items()):
        costs, accuracies = zip(*points, strict=True)
        if len(points) == finetunings:
            curve.append((pretraining_cost + sum(costs), sum(accuracies) / finetunings))
    return curve


def _check_log_is_whole(run: Path, latest: checkpoints.Checkpoint, logged: Collection[str]) -> None:
    """Refuse a folder that shows only a part of its run."""
    trained = list(runs.phase_files(run))
    if not latest["run"]["init"]:
        trained += methods.ancestors(checkpoints.plan_of(latest), latest["phase"])
    for phase in trained:
        if phase not in logged:
            raise Refusal(f"the log of {run} has nothing on {phase}, so the run's cost cannot be counted")
    if latest["phase"] == "pretrain" and len(logged) > 1:  # fine-tuning's settings may have changed since
        raise Refusal(f"{run} was fine-tuned, but has no checkpoint that says how, so its cost cannot be counted")


def _uncounted_init(run: Path) -> str:
    """What to add to the cost of a run that started from weights whose training its folder does not show."""
    latest, pretraining = runs.open_run(run), runs.phase_file(run, "pretrain")
    init = latest["run"]["init"]
    if not init:
        return ""
    if pretraining:  # the folder may hold the very pretraining that --init named
        pretrained = checkpoints.read_checkpoint(pretraining)
        if not pretrained["run"]["init"] and checkpoints.fingerprint(pretrained["model"]) == latest["init_weights"]:
            return ""
    return f", without the cost of its --init {Path(init).name}"


def _step_cost(phase: str, checkpoint: checkpoints.Checkpoint) -> float:
    """The cost of one step of `phase`, with the settings of a checkpoint of its run."""
    method = methods.METHODS["dcap"]
    settings = checkpoints.settings_of(checkpoint, one_view=True)  # training sees one view
    record = method.plan(settings, fill(RunSettings, checkpoint["run"]))[phase]
    images = record.batch_size * math.prod(record.episode or ())  # a batch of tasks has this many images in each
    unit = _operations(dcap.make_backbone("conv4-64"), 84)
    return images * _operations(method.make_model(phase, settings, 1), record.views[0].size) / unit


@torch.no_grad()
def _operations(model: nn.Module, size: int) -> int:
    with FlopCounterMode(display=False) as counter:
        model.eval()(torch.zeros(1, 3, size, size))
    return counter.get_total_flops()


def _plot(curves: dict[Path, Curve], path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise Refusal("--plot needs the figures extra: pip install matplotlib") from None
    figure = Figure((6.4, 3.6), layout="constrained")
    axis = figure.subplots()
    for run, curve in curves.items():
        millions = [cost / 1e6 for cost, _ in curve]
        accuracies = [accuracy for _, accuracy in curve]
        axis.plot(millions, accuracies, ".-", label=run.resolve().name.replace("$", r"\$"))
    axis.set(xscale="log", xlabel="training cost, in millions of 84 px images")
    axis.set(ylabel="validation accuracy, mean over shots (%)")
    axis.grid(alpha=0.3)
    axis.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=110)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    with cli.command():
        parser = cli.Parser(__doc__)
        parser.add_argument("runs", type=Path, nargs="+", metavar="RUN", help="run folders of DCAP")
        parser.add_argument("--plot", type=Path, metavar="FILE.png", help="also draw their curves")
        args = parser.parse_args(argv)
        if args.plot and args.plot.suffix.lower() != ".png":
            raise Refusal(f"--plot writes a .png file, not {args.plot.name}")

        curves = {}
        for run in args.runs:
            cost, curves[run] = measure(run)
            print(readers.printable(f"{run}: {cost / 1e6:.3g} million images of 84 px{_uncounted_init(run)}"))
        if args.plot:
            _plot(curves, args.plot)


if __name__ == "__main__":
    main()
