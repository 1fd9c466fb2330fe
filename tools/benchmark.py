"""Time each job beside a plain baseline, and print the ratios, peak memory and the hardware.

    python -m tools.benchmark [pooling] [training] [data] [evaluation] [--attention FILE]

Each side of a comparison lives in a process of its own, so that its peak memory is its own. Both get
the same allocator, precision and inputs. They take turns, and the median time counts. Run it on a
quiet machine.
"""

import math
import multiprocessing
import os
import platform
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from . import baselines

if TYPE_CHECKING or __package__ == "tools":  # in a checkout
    import data
    import evaluate
    import hct
    import spectral
    import train
    from harness import cli, phases, processes, readers
else:  # installed
    from .. import data, evaluate, hct, spectral, train
    from ..harness import cli, phases, processes, readers

Job = Callable[[], object]
Side = Callable[[torch.device], Job]  # sets a job up, in the process that will run it

# ---- Timing ----------------------------------------------------------------------------------------


def clock(device: torch.device) -> float:
    """The time, once the device has caught up."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def _peak_bytes(device: torch.device) -> float:
    """The most memory that this process has held on the device, or NaN where the system does not say."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    try:
        import resource
    except ImportError:  # Windows does not have it
        return math.nan
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if platform.system() == "Darwin" else 1024)


def serve(side: Side, device: torch.device, pipe: Connection) -> None:
    """Run a side's job whenever asked, and answer with its seconds, peak gigabytes and result."""
    warnings.simplefilter("ignore")
    processes.start(str(device))  # as `train.py` and `evaluate.py` do; every side gets this, the baselines too
    job = side(device)
    while pipe.recv():
        began = clock(device)
        result = job()
        seconds = clock(device) - began
        pipe.send((seconds, _peak_bytes(device) / 1e9, result if isinstance(result, str) else ""))


def compare(title: str, sides: dict[str, Side], device: torch.device, rounds: int = 5) -> None:
    """Print a row for each side, with its speed as a multiple of the first's. A job may return a remark."""
    context, pipes, results = multiprocessing.get_context("spawn"), [], list[list[Any]]()
    for side in sides.values():
        ours, theirs = context.Pipe()
        context.Process(target=serve, args=(side, device, theirs)).start()
        theirs.close()
        pipes.append(ours)
        results.append([])
    for _ in range(1 + rounds):  # the first round warms up
        for pipe, result in zip(pipes, results, strict=True):
            time.sleep(0.05)  # the last side's threads spin for a moment
            pipe.send(True)
            result.append(pipe.recv())
    times = [statistics.median(seconds for seconds, _, _ in result[1:]) for result in results]
    for name, pipe, seconds, result in zip(sides, pipes, times, results, strict=True):
        pipe.send(False)
        remark = sorted(result[1:])[(rounds - 1) // 2][2]  # of the median round
        print(
            f"| {title} | {name} | {1000 * seconds:,.0f} | {times[0] / seconds:.2f} | {result[-1][1]:.2f} | {remark} |",
            flush=True,
        )
        title = ""


# ---- Pooling ---------------------------------------------------------------------------------------


def attention(file: Path | None, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens, logits and adjacency of 8 images, at 784 tokens."""
    if file:
        with np.load(file) as stored:
            tokens, logits = (torch.from_numpy(stored[name]).float() for name in ("tokens", "logits"))
    else:  # smooth random tokens, which attend to those like them
        tokens = F.interpolate(torch.randn(8, 384, 10, 10, generator=torch.manual_seed(0)), 28, mode="bicubic")
        tokens = tokens.flatten(2).mT.contiguous()
        logits = tokens @ tokens.mT / 64
    tokens, logits = (x[torch.arange(8) % len(x)].to(device) for x in (tokens, logits))
    return tokens, logits, spectral.grid_adjacency(28, 28, device)


def pooling_job(how: str, file: Path | None, device: torch.device) -> Job:
    """One way to halve the tokens."""
    tokens, logits, adjacency = attention(file, device)
    n = tokens.shape[1]
    images = list(zip(logits, adjacency.expand(8, n, n), strict=True))
    weights = torch.stack([baselines.edge_weights(*image) for image in images])
    if how == "bare":
        scale = weights.sum(dim=2, keepdim=True).rsqrt()
        return partial(torch.linalg.eigh, scale * weights * scale.mT)
    if how == "sklearn":
        from sklearn.cluster import spectral_clustering

        return lambda: [spectral_clustering(w, n_clusters=n // 2, random_state=0) for w in weights.cpu().numpy()]
    if how == "loop":
        return lambda: [
            baselines.cluster_means(x, baselines.cluster(*image, n // 2))
            for x, image in zip(tokens, images, strict=True)
        ]
    job = partial(spectral.spectral_pool, tokens, logits, adjacency, n // 2, how)
    labels = job()[1]
    cut = np.mean([baselines.normalised_cut(*image, each) for image, each in zip(images, labels, strict=True)])
    kept = np.mean([baselines.variance_kept(x, each) for x, each in zip(tokens, labels, strict=True)])
    remark = f"normalised cut {cut:.1f}, variance kept {kept:.4f}"
    return lambda: (job(), remark)[1]


def pooling(args: Any, device: torch.device) -> None:
    """Both solvers against bare `eigh`, a loop over images, and scikit-learn."""
    names = {
        "eigendecomposition alone": "bare",
        "`eigh` solver": "eigh",
        "`filter` solver": "filter",
        "plain loop": "loop",
        "scikit-learn": "sklearn",
    }
    sides: dict[str, Side] = {name: partial(pooling_job, how, args.attention) for name, how in names.items()}
    compare("Pool 784 → 392, 8 images", sides, device, rounds=3)


# ---- Training --------------------------------------------------------------------------------------


def training_job(command: str, how: str, device: torch.device) -> Job:
    """One step of the first phase that `train.py command` would train, on demo images.

    `how` is "plain" PyTorch, "ours", or ours "compiled".
    """
    run = train.plan([*command.split(), "--out", os.devnull])
    name, split = run.phases[0], run.splits["train"]
    phase = run.method.make_phase(name, run.settings, len(split.classes), len(split), {}).to(device)
    batches, _ = phases.make_batches(run, name)
    batch, dtype = batches[0], run.dtype
    if how == "plain":
        return _plain_step(phase, run.settings, batch, batches.views, dtype, device)
    stepper = train.Stepper(phase, device, dtype)
    if how == "compiled":
        phase.compile()
    return partial(stepper, batch, batches.views, 0)


def _plain_step(
    phase: Any, settings: Any, batch: data.Batch, views: Sequence[data.View], dtype: torch.dtype, device: torch.device
) -> Job:
    """The same step as it is usually written, from the same weights and crops, under the same autocast."""
    labels = batch.labels.to(device)
    if not hasattr(settings, "poolings"):
        stage1 = baselines.Stage1(phase.state_dict(), settings.heads, dtype)
        return lambda: stage1(data.finish(batch, views, device), labels)
    weights = dict(phase.model.named_parameters())
    optimizer = torch.optim.SGD(weights.values(), 0.1, 0.9, weight_decay=5e-4, nesterov=True, fused=True)

    def step() -> None:
        images = data.finish(batch, views, device)[0][:, 0]
        optimizer.zero_grad()
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = baselines.dense_loss(weights, images, labels, settings.poolings)
        loss.backward()
        optimizer.step()

    return step


def training(args: Any, device: torch.device) -> None:
    """A step of each method against plain PyTorch, and stage 2 with each solver."""
    few = 1 if device.type == "cpu" else 16  # the large models' batches, so that float32 baselines fit
    commands = {
        "DCAP Conv4-64, 84 px, batch 256": "dcap --preset paper --backbone conv4-64",
        f"DCAP ResNet12, 84 px, batch {16 * few}": f"dcap --preset paper --batch-size {16 * few}",
        "Stage 1, `small`": "hct --preset small",
        f"Stage 1, ViT-S/8, batch {few}": f"hct --preset paper --batch-size {few}",
    }
    kinds = ["plain", "ours", "compiled"] if args.compile else ["plain", "ours"]
    for title, command in commands.items():
        sides: dict[str, Side] = {
            how: partial(training_job, f"{command} --precision {args.precision}", how) for how in kinds
        }
        compare(title, sides, device, rounds=3)
    command = f"hct --preset paper --phase stage2 --batch-size {few} --precision {args.precision} --solver "
    sides = {f"`{solver}`": partial(training_job, command + solver, "ours") for solver in ("eigh", "filter")}
    compare(f"Stage 2, `paper`, batch {few}", sides, device, rounds=2)


# ---- Data ------------------------------------------------------------------------------------------


def _photo_job(how: str, file: str, device: torch.device) -> Job:
    """One core decodes a large photo, either whole or at the size that HCTransformers' `paper` views need."""
    torch.set_num_threads(1)
    views = [data.View(**view) for view in hct.multi_crop(hct.Settings())]
    side = max(view.side_needed() for view in views) if how == "ours" else 0
    return partial(data.from_rows([readers.Row(file, "")]).decoded, side)


def decoding(args: Any, device: torch.device) -> None:
    """A large photo, against decoding it whole."""
    with tempfile.TemporaryDirectory() as folder:
        file = f"{folder}/photo.jpg"
        coarse = np.random.default_rng(0).integers(256, size=(500, 666, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize((4000, 3000)).save(file, quality=90)
        compare(
            "Decode a 12-megapixel JPEG", {how: partial(_photo_job, how, file) for how in ("whole", "ours")}, device
        )


# ---- Evaluation ------------------------------------------------------------------------------------


def scoring_job(how: str, tasks: int, classifier: str, device: torch.device) -> Job:
    """Score 5-way 5-shot tasks on 20 classes of 600 images with 384 features. All remaining images are queries."""
    torch.manual_seed(0)
    labels = torch.arange(20).repeat_interleave(600)
    features = (torch.randn(len(labels), 384) + torch.randn(20, 384)[labels] / 4).to(device)
    if how == "plain":
        drawn = torch.from_numpy(data.sample_tasks(labels.numpy(), 5, 5 + 1, tasks, 0)).to(device)
        score = partial(baselines.task_accuracies, features, labels.to(device), drawn, 5, True, classifier)
    else:
        score = partial(evaluate.task_accuracies, features, labels, 5, 5, None, tasks, classifier)
    return lambda: f"accuracy {100 * score().mean():.3f}"


def evaluation(args: Any, device: torch.device) -> None:
    """HCTransformers' protocol against a loop over tasks."""
    for tasks, classifier in ((10_000, "centroid"), (500, "linear")):
        sides: dict[str, Side] = {how: partial(scoring_job, how, tasks, classifier) for how in ("plain", "ours")}
        compare(f"{tasks:,} tasks, 5-way 5-shot, all queries, {classifier}", sides, device, rounds=1)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    sections = {"pooling": pooling, "training": training, "data": decoding, "evaluation": evaluation}
    with cli.command():
        parser = cli.Parser(__doc__)
        parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(sections)} (default: all)")
        parser.add_argument(
            "--attention",
            type=Path,
            metavar="FILE",
            help=".npz of real logits (B, 784, 784) and tokens (B, 784, D) (default: synthetic ones)",
        )
        parser.add_argument("--compile", action="store_true", help="also time training with torch.compile")
        precisions = ("float32", "bfloat16")
        parser.add_argument("--precision", choices=precisions, default="float32", help="of training (default: float32)")
        parser.add_argument("--device", help="cpu or cuda (default: cuda if there is one)")
        args = parser.parse_args(argv)
        if unknown := set(args.sections) - sections.keys():
            parser.error(f"there is no section {min(unknown)}")
        device, _ = processes.start(args.device)
        print(f"{processes.hardware(device)}, torch {torch.__version__}, {args.precision}\n")
        print("| Job | Version | ms | Speed | Peak GB | Remark |\n| --- | --- | ---: | ---: | ---: | --- |")
        for name in args.sections or sections:
            sections[name](args, device)


if __name__ == "__main__":
    main()
