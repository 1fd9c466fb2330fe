"""From a checkpoint to few-shot accuracies, or to labels for your own photos.

    python evaluate.py RUN                                      the run's test classes
    python evaluate.py RUN --support FOLDER --query PATH...     one folder a class; files or folders

Each image is embedded once; tasks are then scored in batches, on the features alone:

    >>> import torch, evaluate
    >>> labels = torch.arange(10).repeat_interleave(30)
    >>> features = torch.eye(10)[labels] + 0.05 * torch.randn(300, 10)  # ten well-separated classes
    >>> accuracies = evaluate.task_accuracies(features, labels, way=5, shot=1, tasks=100)
    >>> accuracies.shape, evaluate.mean_and_interval(accuracies)
    (torch.Size([100]), (100.0, 0.0))

Sections: 1. classifiers; 2. tasks; 3. checkpoints; 4. devices and processes; 5. embedding;
6. benchmarks and predictions; 7. the command.

Shapes: T tasks, S support images in a task, D features.
"""

import argparse
import contextlib
import ctypes
import io
import itertools
import json
import math
import os
import platform
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

if TYPE_CHECKING or not (__spec__ and __spec__.parent):  # run or copied as loose files
    import data
    import dcap
    import hct
else:  # installed as a package
    from . import data, dcap, hct

METHODS = {"dcap": dcap, "hct": hct}
CLASSIFIERS = ("centroid", "nearest", "linear")
Model = dcap.Learner | hct.Cascade
Record = dict[str, Any]  # a checkpoint, or a row of results: plain data and tensors

# ---- 1. Classifiers --------------------------------------------------------------------------------


def fit_linear(support: Tensor, members: Tensor, steps: int = 100) -> Tensor:
    """The linear classifier after S2M2, for all tasks at once: (T, S, D) to its rows (T, way, D).

    S2M2 trains a bias-free layer on unit features, with a learned length for each row and scale 2,
    by SGD for 300 epochs in batches of 4. This is the same descent in fewer, full-batch steps.
    `members` (way, S) marks each class's support images.
    """
    # The rows start within the span of a task's support, and their gradients never leave it. So
    # work in S coordinates, not D: support = x basisᵀ.
    basis, coordinates = torch.linalg.qr(F.normalize(support, dim=-1).mT)
    x = coordinates.mT
    start = (members / members.sum(dim=1, keepdim=True)) @ x - x.mean(dim=1, keepdim=True)
    length = torch.full_like(start[..., :1], 3**-0.5)  # that of a fresh nn.Linear's rows
    row = length * F.normalize(start, dim=-1)
    rate = min(0.01 * 300 * math.ceil(x.shape[1] / 4) / steps, 1.0)
    for _ in range(steps):
        norm = row.norm(dim=-1, keepdim=True).clamp(min=1e-6)
        direction = row / norm
        # Cross-entropy's gradient for the weights length * direction, then for each factor.
        gradient = 2 * ((2 * length * direction @ x.mT).softmax(dim=1) - members) @ x / x.shape[1]
        along = (gradient * direction).sum(dim=-1, keepdim=True)
        row = row - rate * (length / norm * (gradient - along * direction) + 1e-3 * row)
        length = length - rate * (along + 1e-3 * length)
    weights: Tensor = length * F.normalize(row, dim=-1) @ basis.mT
    return weights


def fit(support: Tensor, labels: Tensor, classifier: str) -> tuple[Tensor, Tensor]:
    """Support (T, S, D) with labels (S,) to prototypes (T, P, D) and each one's class (P,).

    In all three classifiers, a query goes to the prototype with the largest inner product.
    """
    members = F.one_hot(labels).T.to(support.dtype)  # (way, S)
    classes = torch.arange(len(members), device=labels.device)
    if classifier == "centroid":  # the direction of the class mean: DCAP's Eq. 4 and 5
        return F.normalize(members @ support, dim=-1), classes
    if classifier == "nearest":  # the nearest support image: what HCTransformers calls "Cosine"
        return F.normalize(support, dim=-1), labels
    if classifier == "linear":  # HCTransformers' "Classifier"
        return fit_linear(support, members), classes
    raise ValueError(f"the classifier is one of {', '.join(CLASSIFIERS)}, not {classifier!r}")


# ---- 2. Tasks --------------------------------------------------------------------------------------

BLOCK = 2**21  # numbers handled at once: small enough for a processor's cache


def score(features: Tensor, labels: Tensor, prototypes: Tensor, drawn: Tensor, others: bool) -> Tensor:
    """Accuracy (T, way) of prototypes (T, way, P, D) on the images `drawn` (T, way, n), or on their classes' `others`.

    A loop over tasks would spend its time gathering thousands of queries. Loop over classes: one
    class's images meet the prototypes of all the tasks that hold it, in large matrix products.
    """
    accuracy, classes, n = features.new_zeros(drawn.shape[:2]), labels[drawn[..., 0]], drawn.shape[2]
    for label in classes.unique():
        (images,) = (labels == label).nonzero(as_tuple=True)
        queries = features[images].T
        step = max(BLOCK // 2 // (len(images) * prototypes[0, ..., 0].numel()), 1)
        for pairs in (classes == label).nonzero().split(step):
            task, own = pairs.unbind(1)  # each task that holds this class, and its place there
            scores = prototypes.index_select(0, task) @ queries  # (tasks, way, P, images)
            scores = scores.amax(dim=2) if scores.shape[2] > 1 else scores[:, :, 0]
            # Cheaper than argmax: 1 for each class that reaches the best score. A tie shares the credit.
            best = scores.sub_(scores.amax(dim=1, keepdim=True)).sign_().add_(1)
            right = best[torch.arange(len(own), device=own.device), own] / best.sum(dim=1)
            of_drawn = right.gather(1, torch.searchsorted(images, drawn[task, own])).sum(dim=1)
            accuracy[task, own] = (right.sum(dim=1) - of_drawn) / (len(images) - n) if others else of_drawn / n
    return accuracy


@torch.no_grad()
def task_accuracies(
    features: Tensor | np.ndarray, labels: Tensor | np.ndarray, way: int = 5, shot: int = 1,
    queries: int | None = None, tasks: int = 10_000, classifier: str = "centroid", seed: int = 0,
) -> Tensor:
    """Each task's accuracy, (tasks,) in 0..1, from features (N, D) and labels (N,).

    `queries` is the number for each class; None means all of a class's remaining images. A task's
    accuracy is the mean of its classes' accuracies, so large classes weigh no more than small ones.
    The tasks depend on the labels and the seed, so two models can be compared on the same ones.
    """
    features = (features if isinstance(features, Tensor) else torch.from_numpy(features)).float()
    labels = torch.as_tensor(labels, device=features.device)
    if way < 2 or min(shot, tasks, 1 if queries is None else queries) < 1:
        raise ValueError("tasks need a way of 2 or more, and 1 or more shots, queries and tasks")
    if features.ndim != 2 or labels.shape != features.shape[:1] or not features.sum().isfinite():
        raise ValueError("features must be finite, with one row for each label")
    # With all queries, draw one that goes unused: it proves that each class has an image to spare.
    drawn = torch.from_numpy(data.sample_tasks(labels.cpu().numpy(), way, shot + (queries or 1), tasks, seed))
    classes = torch.arange(way, device=features.device).repeat_interleave(shot)
    accuracies = []
    for images in drawn.to(features.device).split(max(8 * BLOCK // (way * shot * features.shape[1]), 1)):
        support = images[..., :shot]
        prototypes = fit(F.embedding(support.flatten(1), features), classes, classifier)[0].unflatten(1, (way, -1))
        accuracies.append(score(features, labels, prototypes, images[..., shot:] if queries else support, not queries))
    return torch.cat(accuracies).mean(dim=1).cpu()


def mean_and_interval(accuracies: Tensor) -> tuple[float, float]:
    """The mean over tasks and the half-width of its 95% interval, in percent."""
    percent = 100 * accuracies.double()
    spread = percent.std().item() if len(percent) > 1 else 0.0
    return round(percent.mean().item(), 4), round(1.96 * spread / math.sqrt(len(percent)), 4)


# ---- 3. Checkpoints --------------------------------------------------------------------------------

FORMAT = 1  # docs/training.md lists what a checkpoint holds
REQUIRED = {"method", "phase", "settings", "run", "classes", "trained_on", "outside_data", "validation", "model"}


def read_checkpoint(path: Path) -> Record:
    """Load a checkpoint's plain data and tensors. No code in the file is ever run."""
    if not path.is_file():
        raise ValueError(f"there is no run or checkpoint at {path}")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # a damaged file can raise anything
        raise ValueError(f"{path} is cut off, or is no checkpoint of this project") from None
    version = checkpoint.get("format") if isinstance(checkpoint, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise ValueError(f"{path} has format {version}, and this version reads up to {FORMAT}: upgrade")
    if version != FORMAT or not checkpoint.keys() >= REQUIRED or checkpoint["method"] not in METHODS:
        raise ValueError(f"{path} is no checkpoint of this project (tools/import_vit.py imports other ViTs)")
    return dict(checkpoint, path=path)


def phase_file(run: Path, phase: str) -> Path | None:
    """A phase's best checkpoint, or its last if it stopped before its first scheduled validation."""
    return next((p for p in (run / f"{phase}-best.pt", run / f"{phase}-last.pt") if p.exists()), None)


def find_checkpoint(run: str | Path, shot: int = 1) -> Path:
    """The checkpoint that a run offers for `shot` examples a class: that of its latest phase."""
    run = Path(run)
    if not run.is_dir():
        return run
    found = {m[1]: int(m[2]) for p in run.iterdir() if (m := re.fullmatch(r"(finetune-(\d+)shot)-\w+\.pt", p.name))}
    # DCAP's 1-shot model serves one example; otherwise take the nearest of the others.
    tuned = sorted(found, key=lambda name: ((found[name] == 1) != (shot == 1), abs(found[name] - shot), name))
    for phase in (*tuned, "pretrain", "stage3", "stage2", "stage1"):
        if path := phase_file(run, phase):
            return path
    raise ValueError(f"{run} holds no checkpoint")


def last_stage(checkpoint: Record) -> int:
    """How many transformers a cascade's checkpoint holds; 1 for DCAP."""
    return len({name.split(".")[1] for name in checkpoint["model"] if name.startswith("sets.")}) or 1


def chosen_stage(checkpoint: Record) -> int:
    """The stage that did best on the validation classes; the first if none has been validated."""
    return int(np.argmax(checkpoint["validation"] or [0])) + 1


def build_model(checkpoint: Record, stage: int | None = None, teacher: bool = False) -> Model:
    """Rebuild a checkpoint's model, up to `stage`, in eval mode: no image affects another."""
    method, path = METHODS[checkpoint["method"]], checkpoint["path"]
    if teacher and "teacher" not in checkpoint:
        raise ValueError(f"{path} has no teacher: leave out --teacher")
    try:
        settings = method.Settings(**checkpoint["settings"])
        model: Model = method.make_model(checkpoint["phase"], settings, len(checkpoint["classes"]["train"]))
        model.load_state_dict(checkpoint["teacher" if teacher else "model"])
    except (KeyError, TypeError, RuntimeError):
        raise ValueError(f"{path} is damaged: its weights do not fit its settings") from None
    stage = chosen_stage(checkpoint) if stage is None else stage
    if not 1 <= stage <= last_stage(checkpoint):
        raise ValueError(f"{path} has no stage {stage}: its last is {last_stage(checkpoint)}")
    if isinstance(model, hct.Cascade):
        del model.sets[stage:]
    return model.eval().requires_grad_(False)


def load_model(run: str | Path, shot: int = 1, stage: int | None = None, teacher: bool = False) -> Model:
    """A run's or a checkpoint's model, from images (B, 3, H, W) to features (B, D).

    `data.prepare(photos, model.image_size, model.test_crop)` makes its input from Pillow images.
    """
    return build_model(read_checkpoint(find_checkpoint(run, shot)), stage, teacher)


# ---- 4. Devices and processes ----------------------------------------------------------------------


def ranks() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else (0, 1)


def gather(value: Any) -> list[Any]:
    """Every process's `value`, by rank."""
    values = [value] * ranks()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def on_rank_zero(work: Callable[[], object], of_each_node: bool = False) -> None:
    """Do `work` once while the other processes wait. If it is refused, all of them stop."""
    refusal = None
    try:
        if (int(os.environ.get("LOCAL_RANK", 0)) if of_each_node else ranks()[0]) == 0:
            work()
    except (ValueError, OSError) as error:
        refusal = error
    if refusals := [*filter(None, gather(refusal))]:
        raise refusals[0]


def start(name: str | None) -> torch.device:
    """Choose this process's device and, under torchrun, join the others."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise ValueError(f"--device is cpu, cuda or cuda:N, not {name}")
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
    if device.type == "cuda":
        if device.index >= torch.cuda.device_count():
            raise ValueError(f"there is no {device}: this machine has {torch.cuda.device_count()} CUDA devices")
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    elif platform.libc_ver()[0] == "glibc":  # reuse large blocks, or each tensor pays the kernel for fresh pages
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX: take all memory from the heap
        ctypes.CDLL(None).mallopt(-1, -1)  # M_TRIM_THRESHOLD: and never shrink it
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        # gloo carries what lives on the host. The others may wait long while rank 0 reads the data.
        dist.init_process_group("gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl", timeout=timedelta(hours=2))
    return device


def default_workers(device: torch.device) -> int:
    """Loader workers for a process. On a CPU they would only take cores from the model."""
    cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return 0 if device.type == "cpu" else min(max(cores - 1, 1), 12)


# ---- 5. Embedding ----------------------------------------------------------------------------------


@dataclass
class Crops(torch.utils.data.Dataset[tuple[Tensor, str]]):
    """Each image's centre crop, and why it could not be read, if so."""

    split: data.Split
    size: int
    share: float

    def __getitem__(self, index: int) -> tuple[Tensor, str]:
        try:
            return torch.from_numpy(data.centre_crop(self.split.array(index), self.size, self.share).copy()), ""
        except ValueError as error:
            return torch.zeros(self.size, self.size, 3, dtype=torch.uint8), str(error)


@torch.no_grad()
def embed(
    model: Model, split: data.Split, batch_size: int = 64, workers: int = 0, unreadable: dict[int, str] | None = None
) -> Tensor:
    """Every image's features at every stage, (N, stages, D), in float32 on the CPU.

    Under torchrun the processes share the work, and each gets the whole result. A bad image is
    refused, unless the dict `unreadable` is given to collect its index and the reason.
    """
    (rank, world), device = ranks(), next(model.parameters()).device
    mine = np.array_split(np.arange(len(split)), world)[rank].tolist()
    crops = Crops(split, model.image_size, model.test_crop)
    loader = torch.utils.data.DataLoader(crops, batch_size, sampler=mine, num_workers=workers)
    features: list[Tensor] = []
    reasons: list[str] = []
    for images, problems in data.progress(loader, len(loader), f"embedding {len(split):,} images"):
        reasons += problems
        if unreadable is None and any(problems):
            break
        features.append(model.stages(data.normalise(data.to_float(images.to(device)))).cpu())
    failed = {index: reason for index, reason in enumerate(sum(gather(reasons), [])) if reason}
    if unreadable is not None:
        unreadable.update(failed)
    elif failed:
        raise ValueError(next(iter(failed.values())))
    return torch.cat(sum(gather(features), []))


# ---- 6. Benchmarks and predictions -----------------------------------------------------------------


def provenance(checkpoint: Record, stage: int, teacher: bool) -> Record:
    """What every result says about the model that gave it."""
    return dict(method=checkpoint["method"], checkpoint=checkpoint["path"].name, stage=stage,
                chosen=stage == chosen_stage(checkpoint), teacher=teacher, outside_data=checkpoint["outside_data"])


def run_split(checkpoint: Record, name: str, source: str | None = None, data_dir: str | None = None) -> data.Split:
    """A split of `source`, or of the run's own data. Warns of classes that the model was trained on."""
    run = checkpoint["run"]
    source, data_dir = source or run["data"], data_dir or run["data_dir"]
    if source is None:
        raise ValueError(f"{checkpoint['path']} was imported and has no data of its own: give --data")
    on_rank_zero(lambda: data.locate(source, data_dir))
    recorded = checkpoint["classes"] if data.identify(source) == run["data"] else None
    split = data.load_split(source, name, data_dir, recorded)
    if seen := {*map(data.key, split.classes)} & {*map(data.key, checkpoint["trained_on"])}:
        data.say(f"warning: {len(seen)} of these {len(split.classes)} classes were trained on, so this is no "
                 f"few-shot result: {', '.join(sorted(seen)[:12])}")
    return split


def benchmark(args: argparse.Namespace, device: torch.device) -> tuple[list[Record], Tensor]:
    """Score a run as the flags ask: a row for each stage, shot and classifier, and their tasks' accuracies."""
    checkpoint = read_checkpoint(find_checkpoint(args.run))
    method, run = METHODS[checkpoint["method"]], checkpoint["run"]
    way, shots, tasks = args.way or run["way"], args.shot or run["shot"], args.tasks or method.TEST_TASKS
    queries: Any = args.queries or ("all" if method.TEST_ALL_QUERIES else run["queries"])
    count, outside = None if queries == "all" else queries, checkpoint["outside_data"] or ""
    split = run_split(checkpoint, args.split, args.data, args.data_dir)
    data.check_tasks(split, args.split, way, max(shots) + (count or 1), "--shot or --queries")
    if count is None and np.ptp(np.bincount(split.labels)):
        data.say("note: the classes differ in size; each weighs the same in a task's accuracy")
    source = args.data or run["data"]
    protocol = dict(data=source, split=args.split, way=way, queries=queries, tasks=tasks, seed=args.seed)

    rows, accuracies = list[Record](), []
    for path, its_shots in itertools.groupby(sorted(shots), lambda shot: find_checkpoint(args.run, shot)):
        checkpoint = checkpoint if path == checkpoint["path"] else read_checkpoint(path)
        stages = args.stage or [chosen_stage(checkpoint)]
        model = build_model(checkpoint, max(stages), args.teacher).to(device)
        features = embed(model, split, args.batch_size, args.workers)
        if args.save_features and not rows:
            save(args.save_features, features=features[:, stages[0] - 1], labels=split.labels, paths=split.paths,
                 classes=split.classes, outside_data=outside)
        for stage, shot, classifier in itertools.product(stages, its_shots, args.classifier):
            accuracies.append(task_accuracies(features[:, stage - 1].to(device), split.labels, way, shot, count, tasks,
                                              classifier, args.seed))
            accuracy, ci95 = mean_and_interval(accuracies[-1])
            rows.append(dict(protocol, shot=shot, classifier=classifier, accuracy=accuracy, ci95=ci95,
                             **provenance(checkpoint, stage, args.teacher)))
    if args.save_tasks:
        save(args.save_tasks, accuracies=torch.stack(accuracies), outside_data=outside,
             **{name: [row[name] for row in rows] for name in ("stage", "shot", "classifier")})
    return rows, torch.stack(accuracies)


def predict(
    run: str | Path, support: str | Path, queries: Sequence[str | Path], classifier: str = "centroid",
    stage: int | None = None, teacher: bool = False, device: torch.device | str = "cpu", batch_size: int = 64,
    workers: int = 0, save_features: Path | None = None,
) -> list[Record]:
    """Label the images in `queries` (files or folders) from `support`, which has one folder a class.

    Returns each one's `path`, `label` and `score`: the cosine to the winning prototype. A query
    that cannot be read gets a `path` and an `error` instead.
    """
    folders = data.subfolders(Path(support))
    if len(folders) < 2:
        raise ValueError(f"{support} needs a folder for each class, two or more, and has {len(folders)}")
    examples, paths = data.from_folders(folders), data.expand(queries)
    checkpoint = read_checkpoint(find_checkpoint(run, int(np.bincount(examples.labels).min())))
    model = build_model(checkpoint, stage, teacher).to(device)
    about = provenance(checkpoint, stage or chosen_stage(checkpoint), teacher)

    known, unreadable = embed(model, examples, batch_size, workers)[:, -1], dict[int, str]()
    unlabelled = data.Split([], np.full(len(paths), -1), np.array(paths))
    features = embed(model, unlabelled, batch_size, workers, unreadable)[:, -1]
    prototypes, classes = fit(known[None], torch.from_numpy(examples.labels), classifier)
    winners = (features @ prototypes[0].T).argmax(dim=1)
    scores = F.cosine_similarity(features, prototypes[0, winners])
    if save_features:
        read = [i for i in range(len(paths)) if i not in unreadable]
        save(save_features, features=torch.cat([known, features[read]]), classes=examples.classes,
             labels=[*examples.labels, *unlabelled.labels[read]], paths=[*examples.paths, *unlabelled.paths[read]],
             outside_data=about["outside_data"] or "")
    return [
        dict(path=path, error=unreadable[i]) if i in unreadable else
        dict(path=path, label=examples.classes[classes[winners[i]]], score=round(scores[i].item(), 4), **about)
        for i, path in enumerate(paths)
    ]


def save(path: Path, **arrays: Any) -> None:
    """Write arrays as an .npz file, under exactly the name given."""
    if ranks()[0] == 0:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            np.savez(file, allow_pickle=False, **{name: np.asarray(array) for name, array in arrays.items()})


def print_table(rows: list[Record]) -> None:
    """Print accuracies or predictions for a person."""
    if "label" in rows[0]:
        lines = [["path", "label", "score"], *([r["path"], r["label"], f"{r['score']:.3f}"] for r in rows)]
    else:
        print("{method} on {data}, {split} classes: {tasks:,} tasks, {queries} queries a class".format(**rows[0]))
        several = len({row["stage"] for row in rows}) > 1
        lines = [["checkpoint", "stage", "way", "shot", "classifier", "accuracy", ""]] + [
            [r["checkpoint"], str(r["stage"]), str(r["way"]), str(r["shot"]), r["classifier"],
             f"{r['accuracy']:.2f} ± {r['ci95']:.2f}", "(stage chosen on validation)" * (several and r["chosen"])]
            for r in rows
        ]
    lines = [[cell if cell.isprintable() else ascii(cell) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())
    if rows[0]["outside_data"]:
        print(f"These weights saw outside data: {rows[0]['outside_data']}")


# ---- 7. The command --------------------------------------------------------------------------------


class Parser(argparse.ArgumentParser):
    """An argument parser that refuses in one line, and never guesses at a misspelt flag."""

    def __init__(self, doc: str | None, **kwargs: Any) -> None:
        summary = "\n\n".join((doc or "").split("\n\n")[:2])  # of a script's docstring
        super().__init__(description=summary, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter,
                         **kwargs)

    def error(self, message: str) -> NoReturn:
        """Leave out argparse's page of usage."""
        raise ValueError(f"{message} (see --help)")


def at_least(least: int, kind: Callable[[str], Any] = int) -> Callable[[str], Any]:
    """An argparse type for finite numbers from `least` upwards."""

    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if least <= kind(text) < 2**32:
                return kind(text)
        raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' * (kind is int)}number from {least} to 2^32")

    return parse


@contextlib.contextmanager
def command() -> Iterator[None]:
    """Around a command's work: only rank 0 speaks, and a refusal is one line and a non-zero exit."""
    warnings.filterwarnings("ignore", module="PIL")  # odd metadata; and large images are refused by name
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show must not stop the table
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with contextlib.ExitStack() as stack:
            if int(os.environ.get("RANK", 0)):
                silence = stack.enter_context(open(os.devnull, "w", encoding="utf-8", errors="replace"))
                stack.enter_context(contextlib.redirect_stdout(silence))
                stack.enter_context(contextlib.redirect_stderr(silence))
            yield
    except (ValueError, OSError) as error:
        # From a loader's worker, the message is the last line of a traceback.
        sys.exit(f"error: {str(error).strip().splitlines()[-1]}")
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, RuntimeError) and not re.search("out of memory|allocate memory", str(error)):
            raise
        sys.exit("error: out of memory: lower --batch-size or, to train with the same batch, raise --accumulate")
    except KeyboardInterrupt:
        data.say("interrupted")
        sys.exit(130)
    if ranks()[1] > 1:
        dist.destroy_process_group()


def add_machine_flags(group: Any) -> None:
    """The flags that `train.py` shares."""
    group.add_argument("--device", help="cpu, cuda or cuda:N (default: cuda if there is one)")
    group.add_argument("--workers", type=at_least(0), metavar="N",
                       help="loader workers of each process (default: 0 on a CPU, up to 12 on a GPU)")
    group.add_argument("--data-dir", type=data.absolute, metavar="DIR",
                       help=f"keeps cifar-fs and fc100 (default: {data.DATA_DIR})")


def make_parser() -> Parser:
    """The flags of `evaluate.py`."""
    parser, count = Parser(__doc__), at_least(1)
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder, or one checkpoint")
    add = parser.add_argument_group("Benchmarks").add_argument
    add("--data", metavar="D", help="demo, cifar-fs, fc100 or a path (default: the run's)")
    add("--split", choices=data.SPLITS, default="test", help="which classes (default: test)")
    add("--way", type=at_least(2), metavar="N", help="classes in a task (default: the run's, usually 5)")
    add("--shot", type=count, nargs="+", metavar="N", help="examples of each (default: the run's, usually 1 5)")
    add("--queries", type=lambda text: text if text == "all" else count(text), metavar="N|all",
        help="queries of each (default: 15 for DCAP, all for HCTransformers)")
    add("--tasks", type=count, metavar="N", help="tasks to score (default: 1000 for DCAP, 10000 for HCTransformers)")
    add("--seed", type=at_least(0), default=0, metavar="S", help="picks the tasks (default: 0)")
    add("--save-tasks", type=Path, metavar="FILE", help="write each task's accuracy as .npz")
    add = parser.add_argument_group("Your own photos").add_argument
    add("--support", type=Path, metavar="FOLDER", help="examples, in one folder a class")
    add("--query", type=Path, nargs="+", metavar="PATH", help="images to label, or folders of them")
    add = parser.add_argument_group("Both").add_argument
    add("--classifier", choices=CLASSIFIERS, nargs="+", default=["centroid"],
        help="nearest class mean, nearest support image, or a linear layer after S2M2 (default: centroid)")
    add("--stage", type=count, nargs="+", metavar="N", help="of the cascade (default: the best on validation classes)")
    add("--teacher", action="store_true", help="use HCTransformers' teacher (default: the student)")
    add("--json", action="store_true", help="print a list of objects (default: a table)")
    add("--save-features", type=Path, metavar="FILE", help="write features, labels and paths as .npz")
    machine = parser.add_argument_group("The machine")
    machine.add_argument("--batch-size", type=count, default=64, metavar="N", help="images at once (default: 64)")
    add_machine_flags(machine)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    """Run `evaluate.py`."""
    with command():
        args = make_parser().parse_args(argv)
        device = start(args.device)
        args.workers = default_workers(device) if args.workers is None else args.workers
        if not (args.support or args.query):
            rows, _ = benchmark(args, device)
        elif not (args.support and args.query):
            raise ValueError("--support and --query go together")
        elif len(args.classifier) > 1 or len(args.stage or []) > 1 or args.save_tasks or args.data:
            raise ValueError("--support takes one --classifier and one --stage, and no --data or --save-tasks")
        else:
            rows = predict(args.run, args.support, args.query, args.classifier[0], args.stage and args.stage[0],
                           args.teacher, device, args.batch_size, args.workers, args.save_features)
        good = [row for row in rows if "error" not in row]
        if args.json:
            print(json.dumps(good, indent=1))
        elif good:
            print_table(good)
        if len(good) < len(rows):
            sys.exit("\n".join(f"error: {row['error']}" for row in rows if "error" in row))


if __name__ == "__main__":
    main()
