"""Time each job beside a plain baseline, and print the ratios, peak memory and the hardware.

    python -m tools.benchmark [pooling] [training] [data] [evaluation] [profile] [--attention FILE]

Each side of a comparison lives in a process of its own, so that its peak memory and its allocator
are its own. The sides take turns, and the median time counts. Run it on a quiet machine.
"""

import multiprocessing
import os
import platform
import resource
import statistics
import tempfile
import time
import warnings
from collections import Counter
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
    import spectral
    import train
else:  # installed
    from .. import data, evaluate, spectral, train

Job = Callable[[], object]
Side = Callable[[torch.device], Job]  # sets a job up, in the process that will run it

# ---- Timing ----------------------------------------------------------------------------------------


def clock(device: torch.device) -> float:
    """The time, once the device has caught up."""
    if device.type == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def serve(side: Side, device: torch.device, pipe: Connection) -> None:
    """Run a side's job whenever asked, and answer with its seconds, peak gigabytes and result."""
    warnings.simplefilter("ignore")
    job = side(device)
    while pipe.recv():
        began = clock(device)
        result = job()
        seconds = clock(device) - began
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if platform.system() == "Darwin" else 1024)
        peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else peak
        pipe.send((seconds, peak / 1e9, result if isinstance(result, str) else ""))


def compare(title: str, sides: dict[str, Side], device: torch.device, rounds: int = 5) -> None:
    """Print a row for each side, with its speed as a multiple of the first's. A job may return a remark."""
    context, pipes, results = multiprocessing.get_context("forkserver"), [], list[list[Any]]()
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


def ours(device: torch.device) -> None:
    """Set the process up as `train.py` and `evaluate.py` do."""
    evaluate.start(str(device))


# ---- Pooling ---------------------------------------------------------------------------------------


def attention(file: Path | None, n: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Tokens, logits and adjacency of 8 images at 784 tokens, or pooled once to 392."""
    if file:
        with np.load(file) as stored:
            tokens, logits = (torch.from_numpy(stored[name]).float() for name in ("tokens", "logits"))
    else:  # smooth random tokens, which attend to those like them
        tokens = F.interpolate(torch.randn(8, 384, 10, 10, generator=torch.manual_seed(0)), 28, mode="bicubic")
        tokens = tokens.flatten(2).mT.contiguous()
        logits = tokens @ tokens.mT / 64
    tokens, logits = (x[torch.arange(8) % len(x)].to(device) for x in (tokens, logits))
    adjacency = spectral.grid_adjacency(28, 28, device)
    if n == 392:  # a cluster's logits are the mean of its members'
        tokens, labels, adjacency = spectral.spectral_pool(tokens, logits, adjacency, n)
        logits = spectral.cluster_means(spectral.cluster_means(logits, labels, n).mT, labels, n).mT.contiguous()
    return tokens, logits, adjacency


def pooling_job(how: str, file: Path | None, n: int, device: torch.device) -> Job:
    """One way to halve `n` tokens."""
    ours(device)  # for every side, so that bare eigh is as fast as it can be
    tokens, logits, adjacency = attention(file, n, device)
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
    return lambda: (job(), f"normalised cut {cut:.1f}, variance kept {kept:.4f}")[1]


def pooling(args: Any, device: torch.device) -> None:
    """Both solvers against bare `eigh`, a loop over images, and scikit-learn."""
    names = {
        "bare `eigh`": "bare",
        "`eigh` solver": "eigh",
        "`filter` solver": "filter",
        "plain loop": "loop",
        "scikit-learn": "sklearn",
    }
    for n in (784, 392):
        sides: dict[str, Side] = {name: partial(pooling_job, how, args.attention, n) for name, how in names.items()}
        compare(f"Pool {n} → {n // 2}, 8 images", sides, device, rounds=3)


# ---- Training --------------------------------------------------------------------------------------


def training_job(command: str, how: str, device: torch.device) -> Job:
    """One step of the first phase that `train.py command` would train, on demo images."""
    run = train.plan([*command.split(), "--out", os.devnull])
    name, settings, split = run.phases[0], run.settings, data.load_split("demo", "train")
    phase = run.method.make_phase(name, settings, len(split.classes), len(split)).to(device)
    batches = train.make_batches(run, run.method.feed(name, settings), split)
    batch = batches[0]
    if how == "plain":  # its views are ready on the device; ours pays for colour and blur
        views, labels = data.finish(batch, batches.views, device), batch.labels.to(device)
        if name == "stage1":
            return partial(baselines.Stage1(phase.state_dict(), run.record["settings"]["heads"]), views, labels)
        weights = dict(phase.model.named_parameters())
        optimizer = torch.optim.SGD(weights.values(), 0.1, 0.9, weight_decay=5e-4, nesterov=True, foreach=False)

        def plain() -> None:
            optimizer.zero_grad()
            baselines.dense_loss(weights, views[0][:, 0], labels, run.record["settings"]["poolings"]).backward()
            optimizer.step()

        return plain
    ours(device)
    if how == "compiled":
        phase.compile()
    stepper, pool, pooled = (
        train.Stepper(phase, device, train.choose_precision(None, device)),
        spectral.spectral_pool,
        [0.0],
    )

    def timed_pool(*args: Any, **kwargs: Any) -> Any:
        began, result = clock(device), pool(*args, **kwargs)
        pooled[0] += clock(device) - began
        return result

    spectral.spectral_pool = timed_pool  # in this process alone
    workers = evaluate.default_workers(device)
    loader = iter(torch.utils.data.DataLoader(batches, None, sampler=range(10**6), num_workers=workers))

    def step() -> str:
        began, pooled[0] = clock(device), 0
        fresh = next(loader) if how == "fed" else batch
        waited = time.perf_counter() - began
        stepper(fresh, batches.views, 0)
        seconds = clock(device) - began
        return (
            f"{batch.labels.numel() / seconds:,.1f} images/s"
            + f", pooling {pooled[0] / seconds:.1%}" * (pooled[0] > 0)
            + f", waiting for data {waited / seconds:.1%}" * (how == "fed")
        )

    return step


def training(args: Any, device: torch.device) -> None:
    """A step of each method against plain PyTorch, and the share of stage 2 that is pooling."""
    few = 1 if device.type == "cpu" else 16  # the large models' batches, so that float32 baselines fit
    for title, command in {
        "DCAP Conv4-64, 32 px, batch 256": "dcap --preset small --batch-size 256",
        "DCAP Conv4-64, 84 px, batch 256": "dcap --preset paper --backbone conv4-64",
        f"DCAP ResNet12, 84 px, batch {16 * few}": f"dcap --preset paper --batch-size {16 * few}",
        "Stage 1, `small`": "hct --preset small",
        f"Stage 1, ViT-S/8, batch {few}": f"hct --preset paper --batch-size {few}",
    }.items():
        kinds = ["plain", "ours"] + ["compiled"] * args.compile
        compare(title, {how: partial(training_job, command, how) for how in kinds}, device, rounds=3)
    command = f"hct --preset paper --phase stage2 --batch-size {few} --solver "
    sides: dict[str, Side] = {f"`{s}`": partial(training_job, command + s, "fed") for s in ("eigh", "filter")}
    compare(f"Stage 2, `paper`, batch {few}", sides, device, rounds=2)


# ---- Data ------------------------------------------------------------------------------------------


def cropping_job(how: str, device: torch.device) -> Job:
    """A worker's share of the `paper` multi-crop: 32 JPEG files of 480 px, on one core."""
    torch.set_num_threads(1)
    folder, rng = tempfile.TemporaryDirectory(), np.random.default_rng(0)
    files = [f"{folder.name}/{index}.jpg" for index in range(32)]
    for file in files:
        Image.fromarray(rng.integers(256, size=(80, 80, 3), dtype=np.uint8)).resize((480, 480)).save(file, quality=90)
    if how == "plain":
        return lambda: (folder, [baselines.multi_crop(Image.open(file).convert("RGB")) for file in files])
    run = train.plan(["hct", "--preset", "paper", "--batch-size", "32"])
    batches = train.make_batches(run, run.method.feed("stage1", run.settings), data.from_files({"all": files}, ""))
    return lambda: (folder, batches[0])


def feeding(args: Any, device: torch.device) -> None:
    """The workers' cost against all-Pillow, and how long each preset's steps wait for data."""
    compare("Multi-crop of 32 JPEGs", {how: partial(cropping_job, how) for how in ("plain", "ours")}, device)
    for command in (
        "dcap --preset small",
        "dcap --preset small --phase finetune",
        "hct --preset small",
        "hct --preset small --phase stage2",
        "dcap --preset paper --batch-size 16",
        "hct --preset paper --batch-size 1",
    ):
        rounds = 20 if "small" in command else 2
        compare(f"`{command}`", {"ours": partial(training_job, command, "fed")}, device, rounds)


# ---- Evaluation ------------------------------------------------------------------------------------


def scoring_job(
    how: str, classes: int, images: int, tasks: int, shot: int, classifier: str, device: torch.device
) -> Job:
    """Score 5-way tasks on 384 features, with all remaining images as queries."""
    torch.manual_seed(0)
    labels = (torch.arange(images) % classes).sort().values
    features = torch.randn(images, 384).add_(torch.randn(classes, 384)[labels], alpha=0.25).to(device)
    if how == "plain":
        drawn = torch.from_numpy(data.sample_tasks(labels.numpy(), 5, shot + 1, tasks, 0)).to(device)
        score = partial(baselines.task_accuracies, features, labels.to(device), drawn, shot, True, classifier)
    else:
        ours(device)
        score = partial(evaluate.task_accuracies, features, labels, 5, shot, None, tasks, classifier)
    return lambda: f"accuracy {100 * score().mean():.3f}"


def evaluation(args: Any, device: torch.device) -> None:
    """The paper's protocol against a loop over tasks, and how the cost grows."""
    for shot, classifier, tasks in (
        (1, "centroid", 10_000),
        (5, "centroid", 10_000),
        (5, "nearest", 2000),
        (5, "linear", 500),
    ):
        sides: dict[str, Side] = {
            how: partial(scoring_job, how, 20, 12_000, tasks, shot, classifier) for how in ("plain", "ours")
        }
        compare(f"{tasks:,} tasks, {shot}-shot, {classifier}", sides, device, rounds=1)
    sizes = {
        "2,000 tasks, 12,000 images": (20, 12_000, 2000),
        "10 × the tasks": (20, 12_000, 20_000),
        "10 × the images": (20, 120_000, 2000),
        "tieredImageNet, 10,000 tasks": (160, 206_209, 10_000),
    }
    compare(
        "Growth", {name: partial(scoring_job, "ours", *size, 5, "centroid") for name, size in sizes.items()}, device, 1
    )


def profile(args: Any, device: torch.device) -> None:
    """Where the time goes in the jobs that gain least: each one's four costliest operations."""
    print("\n| Job | Costliest operations |\n| --- | --- |")
    for title, side in {
        "`filter`, 784 → 392": partial(pooling_job, "filter", args.attention, 784),
        "DCAP ResNet12": partial(training_job, "dcap --preset paper --batch-size 16", "ours"),
        "Stage 1, `small`": partial(training_job, "hct --preset small", "ours"),
        "Stage 1, ViT-S/8": partial(training_job, "hct --preset paper --batch-size 1", "ours"),
        "Scoring, centroid": partial(scoring_job, "ours", 20, 12_000, 10_000, 5, "centroid"),
        "Scoring, nearest": partial(scoring_job, "ours", 20, 12_000, 2000, 5, "nearest"),
    }.items():
        (job := side(device))()
        with torch.profiler.profile() as profiler:
            job()
        kind = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
        times = Counter({event.key.removeprefix("aten::"): getattr(event, kind) for event in profiler.key_averages()})
        shares = ", ".join(f"`{name}` {spent / times.total():.0%}" for name, spent in times.most_common(4))
        print(f"| {title} | {shares} |", flush=True)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    sections = {"pooling": pooling, "training": training, "data": feeding, "evaluation": evaluation, "profile": profile}
    with evaluate.command():
        parser = evaluate.Parser(__doc__)
        parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(sections)} (default: all)")
        parser.add_argument(
            "--attention",
            type=Path,
            metavar="FILE",
            help=".npz of real logits (B, 784, 784) and tokens (B, 784, D) (default: synthetic ones)",
        )
        parser.add_argument("--compile", action="store_true", help="also time training with torch.compile")
        parser.add_argument("--device", help="cpu or cuda (default: cuda if there is one)")
        args = parser.parse_args(argv)
        if unknown := set(args.sections) - sections.keys():
            parser.error(f"there is no section {min(unknown)}")
        device = evaluate.start(args.device)
        print(f"{train.hardware(device)}, torch {torch.__version__}, {train.choose_precision(None, device)}\n")
        print("| Job | Side | ms | Speed | Peak GB | Remark |\n| --- | --- | ---: | ---: | ---: | --- |")
        for name in args.sections or sections:
            sections[name](args, device)


if __name__ == "__main__":
    main()
