"""Print what DCAP runs cost to train, and plot their validation accuracy against that cost.

    python -m tools.cost RUN... [--plot FILE.png]

Seconds depend on the machine, so this counts operations. The unit is one 84 px image through the
paper's Conv4-64, and every training image of every phase counts by the products in its forward
pass. The plot needs the `figures` extra.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from .export import read_log

if TYPE_CHECKING or __package__ == "tools":  # in a checkout
    import dcap
    from harness import Record, Refusal, cli, runs
else:  # installed
    from .. import dcap
    from ..harness import Record, Refusal, cli, runs

Curve = list[tuple[float, float]]  # the cost so far, and the accuracy on validation classes


def measure(run: Path) -> tuple[float, Curve]:
    """A run's whole cost, and its way there.

    The paper fine-tunes a model for each number of shots. Those count as if trained side by side:
    epoch by epoch, their costs are added and their accuracies averaged.
    """
    if not run.is_dir() or runs.open_run(run)["method"] != "dcap":
        raise Refusal(f"{run} is no run folder of DCAP")
    step_costs = {name: _step_cost(runs.read_checkpoint(path)) for name, path in runs.phase_files(run).items()}

    spent = dict.fromkeys(step_costs, 0.0)
    points = defaultdict(list)  # by (whether it is fine-tuning, epoch)
    for entry in read_log(run):
        phase = entry["phase"]
        if phase not in spent:  # it has not saved yet
            continue
        spent[phase] = entry["step"] * step_costs[phase]
        if "validation" in entry and entry["step"]:
            points[phase != "pretrain", entry["epoch"]].append((spent[phase], entry["validation"][0]))

    curve = []
    finetunings = len(spent.keys() - {"pretrain"})
    for (is_finetuning, _), of_phases in sorted(points.items()):
        costs, accuracies = zip(*of_phases, strict=True)
        if not is_finetuning:
            curve.append((costs[0], accuracies[0]))
        elif len(costs) == finetunings:  # all have come this far
            curve.append((spent.get("pretrain", 0) + sum(costs), sum(accuracies) / finetunings))
    return sum(spent.values()), curve


def _step_cost(checkpoint: Record) -> float:
    """The cost of one step of a checkpoint's phase."""
    feed = dcap.feed(checkpoint["phase"], dcap.Settings(**checkpoint["settings"]))
    images = feed["batch_size"]
    if "shot" in feed:  # that was a number of tasks
        way = feed["way"] or checkpoint["run"]["way"]
        images *= way * (feed["shot"] + feed["queries"])
    unit = _operations(dcap.make_backbone("conv4-64"), 84)
    model = runs.build_model(checkpoint, one_view=True)  # as in training
    return images * _operations(model, feed["views"][0]["size"]) / unit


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
            print(f"{run}: {cost / 1e6:.3g} million images of 84 px")
        if args.plot:
            _plot(curves, args.plot)


if __name__ == "__main__":
    main()
