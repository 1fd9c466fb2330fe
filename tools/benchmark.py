"""Time each job beside a plain baseline, and print the ratios, peak memory and the hardware.

    python -m tools.benchmark [pooling] [training] [data] [evaluation] [profile] [--attention FILE]

Each side of a comparison lives in a process of its own, so that its peak memory is its own. Both get
the same allocator, precision and inputs. They take turns, and the median time counts. Run it on a
quiet machine.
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
from torch.utils._python_dispatch import TorchDispatchMode

from . import baselines

if TYPE_CHECKING or __package__ == "tools":  # in a checkout
    import data
    import dcap
    import evaluate
    import hct
    import spectral
    import train
    from harness import cli, phases, processes, readers
else:  # installed
    from .. import data, dcap, evaluate, hct, spectral, train
    from ..harness import cli, phases, processes, readers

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
    processes.start(str(device))  # as `train.py` and `evaluate.py` do; every side gets this, the baselines too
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


def count_operators(job: Job) -> int:
    """How many operators a job calls, views aside. On a GPU each costs a launch, however small it is."""
    count = 0

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            nonlocal count
            count += not operator.is_view
            return operator(*args, **(kwargs or {}))

    with Counting():  # type: ignore[no-untyped-call]
        job()
    return count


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
    remark = f"normalised cut {cut:.1f}, variance kept {kept:.4f}, {count_operators(job):,} operators"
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
    for n in (784, 392):
        sides: dict[str, Side] = {name: partial(pooling_job, how, args.attention, n) for name, how in names.items()}
        compare(f"Pool {n} → {n // 2}, 8 images", sides, device, rounds=3)


# ---- Training --------------------------------------------------------------------------------------


def training_job(command: str, how: str, device: torch.device) -> Job:
    """One step of the first phase that `train.py command` would train, on demo images.

    `how` is "plain" PyTorch, "ours", ours "compiled", or ours "fed" by the loader.
    """
    run = train.plan([*command.split(), "--out", os.devnull])
    name, split = run.phases[0], run.splits["train"]
    phase = run.method.make_phase(name, run.settings, len(split.classes), len(split), {}).to(device)
    batches, _ = phases.make_batches(run, name)
    batch, dtype = batches[0], run.dtype
    if how == "plain":
        return _plain_step(phase, run.settings, batch, batches.views, dtype, device)
    stepper = train.Stepper(phase, device, dtype)
    if how == "fed":
        return _fed_step(stepper, batches, device, run.workers)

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


def _fed_step(stepper: train.Stepper, batches: data.Batches, device: torch.device, workers: int) -> Job:
    """A step with its loading, and the share of it that goes to waiting for data."""
    loader = iter(torch.utils.data.DataLoader(batches, None, sampler=range(10**6), num_workers=workers))

    def step() -> str:
        began = clock(device)
        batch = next(loader)
        waited = time.perf_counter() - began
        stepper(batch, batches.views, 0)
        seconds = clock(device) - began
        return f"{batch.labels.numel() / seconds:,.1f} images/s, waiting for data {waited / seconds:.1%}"

    return step


def training(args: Any, device: torch.device) -> None:
    """A step of each method against plain PyTorch, and stage 2 with each solver."""
    few = 1 if device.type == "cpu" else 16  # the large models' batches, so that float32 baselines fit
    commands = {
        "DCAP Conv4-64, 32 px, batch 256": "dcap --preset small --batch-size 256",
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
    sides = {f"`{solver}`": partial(training_job, command + solver, "fed") for solver in ("eigh", "filter")}
    compare(f"Stage 2, `paper`, batch {few}", sides, device, rounds=2)


# ---- Data ------------------------------------------------------------------------------------------


def _write_photos(count: int, size: tuple[int, int]) -> tuple[Any, list[str]]:
    """JPEG files with detail at every scale, and the temporary folder that must live as long as they."""
    folder, rng = tempfile.TemporaryDirectory(), np.random.default_rng(0)
    files = [f"{folder.name}/{index}.jpg" for index in range(count)]
    for file in files:
        coarse = rng.integers(256, size=(size[1] // 6, size[0] // 6, 3), dtype=np.uint8)
        Image.fromarray(coarse).resize(size).save(file, quality=90)
    return folder, files


def _paper_views() -> list[data.View]:
    return [data.View(**view) for view in hct.feed("stage1", hct.Settings())["views"]]


def cropping_job(how: str, device: torch.device) -> Job:
    """The `paper` multi-crop of 32 JPEG files of 480 px, on one core, with its colour and blur."""
    torch.set_num_threads(1)
    folder, files = _write_photos(32, (480, 480))
    if how == "plain":
        return lambda: (folder, [baselines.multi_crop(Image.open(file).convert("RGB")) for file in files])
    batches = data.Batches(data.from_rows(readers.Row(file, "") for file in files), _paper_views(), batch_size=32)
    return lambda: (folder, data.finish(batches[0], batches.views, device))


def _photo_job(how: str, file: str, epochs: int, device: torch.device) -> Job:
    """What a large photo costs on one core: it is decoded once, and cropped for the `paper` views in each epoch."""
    torch.set_num_threads(1)
    views = _paper_views()
    side = max(view.side_needed() for view in views) if how == "ours" else 0

    def job() -> None:
        batches = data.Batches(data.from_rows([readers.Row(file, "")]).decoded(side), views, batch_size=1)
        for epoch in range(epochs):
            batches[epoch]

    return job


def _imagenet_job(how: str, files: list[str], device: torch.device) -> Job:
    """One core loads a batch for DCAP's `paper` pretraining, either from the cache or from the files."""
    torch.set_num_threads(1)
    feed = dcap.feed("pretrain", dcap.Settings())
    views = [data.View(**view) for view in feed["views"]]
    split = data.from_rows(readers.Row(file, "") for file in files)
    if how == "ours":
        split = split.decoded(views[0].side_needed())
    batches = data.Batches(split, views, feed["batch_size"])
    kilobytes = 0 if split.pixels is None else len(split.pixels) / len(split) / 1000
    return lambda: (batches[0], f"{kilobytes:.0f} kB of memory for each image")[1]


def feeding(args: Any, device: torch.device) -> None:
    """Views against all-Pillow, large photos against decoding them whole, and how long steps wait for data."""
    compare("Multi-crop of 32 JPEGs", {how: partial(cropping_job, how) for how in ("plain", "ours")}, device, 3)
    folder, (file,) = _write_photos(1, (4000, 3000))
    with folder:
        for title, epochs in (("Decode a 12-megapixel JPEG", 0), ("The same, and crop it for 10 epochs", 10)):
            compare(title, {how: partial(_photo_job, how, file, epochs) for how in ("whole", "ours")}, device)
    folder, files = _write_photos(256, (500, 375))
    with folder:
        sides: dict[str, Side] = {how: partial(_imagenet_job, how, files) for how in ("from files", "ours")}
        compare("Load DCAP's `paper` batch from JPEGs of 500 × 375", sides, device)
    for command in ("dcap --preset small", "dcap --preset small --phase finetune", "hct --preset small"):
        side = partial(training_job, f"{command} --precision {args.precision}", "fed")
        compare(f"`{command}`", {"ours": side}, device, rounds=10)


# ---- Evaluation ------------------------------------------------------------------------------------


def scoring_job(
    how: str, tasks: int, way: int, shot: int, queries: int | None, classifier: str, device: torch.device
) -> Job:
    """Score tasks on 20 classes of 600 images with 384 features. With no `queries`, all remaining images are."""
    torch.manual_seed(0)
    labels = torch.arange(20).repeat_interleave(600)
    features = (torch.randn(len(labels), 384) + torch.randn(20, 384)[labels] / 4).to(device)
    if how == "plain":
        drawn = torch.from_numpy(data.sample_tasks(labels.numpy(), way, shot + (queries or 1), tasks, 0)).to(device)
        score = partial(baselines.task_accuracies, features, labels.to(device), drawn, shot, not queries, classifier)
    else:
        score = partial(evaluate.task_accuracies, features, labels, way, shot, queries, tasks, classifier)
    return lambda: f"accuracy {100 * score().mean():.3f}"


def evaluation(args: Any, device: torch.device) -> None:
    """Both papers' protocols against a loop over tasks."""
    for job in (
        (10_000, 5, 5, None, "centroid"),
        (2000, 5, 5, None, "nearest"),
        (500, 5, 5, None, "linear"),
        (2000, 20, 1, 15, "centroid"),
    ):
        sides: dict[str, Side] = {how: partial(scoring_job, how, *job) for how in ("plain", "ours")}
        compare("{:,} tasks, {}-way {}-shot, {} queries, {}".format(*job).replace("None", "all"), sides, device, 1)


def profile(args: Any, device: torch.device) -> None:
    """Where the time goes in the jobs that gain least: each one's four costliest operations."""
    precision = f"--precision {args.precision}"
    print("\n| Job | Costliest operations |\n| --- | --- |")
    for title, side in {
        "`filter`, 784 → 392": partial(pooling_job, "filter", args.attention, 784),
        "DCAP ResNet12": partial(training_job, f"dcap --preset paper --batch-size 16 {precision}", "ours"),
        "Stage 1, `small`": partial(training_job, f"hct --preset small {precision}", "ours"),
        "Stage 1, ViT-S/8": partial(training_job, f"hct --preset paper --batch-size 1 {precision}", "ours"),
        "Scoring, centroid": partial(scoring_job, "ours", 10_000, 5, 5, None, "centroid"),
        "Scoring, nearest": partial(scoring_job, "ours", 2000, 5, 5, None, "nearest"),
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
