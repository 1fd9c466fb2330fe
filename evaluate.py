"""From a checkpoint to few-shot accuracies, or to labels for your own photos.

    python evaluate.py RUN                                      the run's test classes
    python evaluate.py RUN --support FOLDER --query PATH...     one folder a class; files or folders

Neither method trains on the new classes. The model turns each image into a feature, once. A few
labelled features, the support, give each class a prototype, and a query goes to the nearest:

    >>> import torch, evaluate
    >>> labels = torch.arange(10).repeat_interleave(30)
    >>> features = torch.eye(10)[labels] + 0.05 * torch.randn(300, 10)  # ten well-separated classes
    >>> accuracies = evaluate.task_accuracies(features, labels, way=5, shot=1, tasks=100)
    >>> accuracies.shape, evaluate.mean_and_interval(accuracies)
    (torch.Size([100]), (100.0, 0.0))

Sections: 1. classifiers; 2. tasks; 3. embedding; 4. benchmarks; 5. a classifier that you keep;
6. the command.

Shapes: T tasks, S support images in a task, P prototypes, D features.
"""

from __future__ import annotations

import argparse
import itertools
import json
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

if TYPE_CHECKING or not (__spec__ and __spec__.parent):  # run or copied as loose files
    import data
    from harness import checkpoints, cli, flags, methods, planning, processes, results, run_data
else:  # installed as a package
    from . import data
    from .harness import checkpoints, cli, flags, methods, planning, processes, results, run_data

Record = methods.Record  # plain data and tensors, by name
Model = methods.Model

# ---- 1. Classifiers --------------------------------------------------------------------------------

CLASSIFIERS = ("centroid", "nearest", "linear")


def fit(support: Tensor, labels: Tensor, classifier: str) -> tuple[Tensor, Tensor]:
    """Support (T, S, D) with labels (S,) to prototypes (T, P, D) and each one's class (P,).

    In all three classifiers, a query goes to the prototype with the largest inner product.
    """
    members = F.one_hot(labels).T.to(support.dtype)  # (way, S): 1 where an image is of that class
    classes = torch.arange(len(members), device=labels.device)
    if classifier == "centroid":  # the direction of each class's mean: DCAP's Eq. 4 and 5
        return F.normalize(members @ support, dim=-1), classes
    if classifier == "nearest":  # each support image itself: what HCTransformers calls "Cosine"
        return F.normalize(support, dim=-1), labels
    if classifier == "linear":  # HCTransformers' "Classifier"
        return fit_linear(support, members), classes
    raise data.Refusal(f"the classifier is one of {', '.join(CLASSIFIERS)}, not {classifier!r}")


def fit_linear(support: Tensor, members: Tensor, steps: int = 100) -> Tensor:
    """The linear classifier after S2M2, for all tasks at once: (T, S, D) to its rows (T, way, D).

    S2M2 trains a bias-free layer on unit features, with a learned length for each row and scale 2,
    by SGD for 300 epochs in batches of 4. This is the same descent in fewer, full-batch steps, with
    the gradient written out. `members` (way, S) marks each class's support images.
    """
    # The rows start within the span of a task's support, and their gradients never leave it. So
    # work in S coordinates, not D: support = x basisᵀ.
    basis, coordinates = torch.linalg.qr(F.normalize(support, dim=-1).mT)
    x = coordinates.mT
    count = x.shape[1]

    # Start from each class's mean, as seen from the mean of all.
    class_means = (members / members.sum(dim=1, keepdim=True)) @ x
    start = class_means - x.mean(dim=1, keepdim=True)
    length = torch.full_like(start[..., :1], 3**-0.5)  # that of a fresh nn.Linear's rows
    row = length * F.normalize(start, dim=-1)

    rate = min(0.01 * 300 * math.ceil(count / 4) / steps, 1.0)  # so that the rates add up to S2M2's
    decay = 1e-3
    for _ in range(steps):
        norm = row.norm(dim=-1, keepdim=True).clamp(min=1e-6)
        direction = row / norm
        probabilities = (2 * length * direction @ x.mT).softmax(dim=1)  # (T, way, S)
        gradient = 2 * (probabilities - members) @ x / count  # cross-entropy's, for length * direction

        # Its part along a row changes the length, and the rest turns the row.
        along = (gradient * direction).sum(dim=-1, keepdim=True)
        across = gradient - along * direction
        row = row - rate * (length / norm * across + decay * row)
        length = length - rate * (along + decay * length)
    weights: Tensor = length * F.normalize(row, dim=-1) @ basis.mT
    return weights


# ---- 2. Tasks --------------------------------------------------------------------------------------

BLOCK = 2**21  # numbers handled at once: small enough for a processor's cache


@torch.no_grad()
def task_accuracies(
    features: Tensor | np.ndarray,
    labels: Tensor | np.ndarray,
    way: int = 5,
    shot: int = 1,
    queries: int | None = None,
    tasks: int = 10_000,
    classifier: str = "centroid",
    seed: int = 0,
) -> Tensor:
    """Each task's accuracy, (tasks,) in 0..1, from features (N, D) and labels (N,).

    `queries` is the number for each class; None means all of a class's remaining images. A task's
    accuracy is the mean of its classes' accuracies, so large classes weigh no more than small ones.
    The tasks depend on the labels and the seed, so two models can be compared on the same ones.
    """
    features = (features if isinstance(features, Tensor) else torch.from_numpy(features)).float()
    labels = torch.as_tensor(labels, device=features.device)
    if way < 2 or min(shot, tasks, 1 if queries is None else queries) < 1:
        raise data.Refusal("tasks need a way of 2 or more, and 1 or more shots, queries and tasks")
    if features.ndim != 2 or labels.shape != features.shape[:1] or not features.norm(dim=1).isfinite().all():
        raise data.Refusal("features must be finite, with one row for each label")

    # With all queries, draw one that goes unused: it proves that each class has an image to spare.
    indices = data.sample_tasks(labels.cpu().numpy(), way, shot + (queries or 1), tasks, seed)
    drawn = torch.from_numpy(indices).to(features.device)  # (T, way, shot + queries)
    support_labels = torch.arange(way, device=features.device).repeat_interleave(shot)

    accuracies = []
    tasks_at_once = max(8 * BLOCK // (way * shot * features.shape[1]), 1)
    for images in drawn.split(tasks_at_once):
        support = images[..., :shot]
        prototypes, _ = fit(F.embedding(support.flatten(1), features), support_labels, classifier)
        prototypes = prototypes.unflatten(1, (way, -1))
        if queries:
            accuracies.append(score(features, labels, prototypes, images[..., shot:], others=False))
        else:
            accuracies.append(score(features, labels, prototypes, support, others=True))
    return torch.cat(accuracies).mean(dim=1).cpu()


def score(features: Tensor, labels: Tensor, prototypes: Tensor, drawn: Tensor, others: bool) -> Tensor:
    """Accuracy (T, way) of prototypes (T, way, P, D) on the images `drawn` (T, way, n), or on their classes' `others`.

    Plainly, for each task: gather its queries, multiply by its prototypes, and count how often
    the right class wins. But that loop spends its time gathering. So loop over classes instead:
    one class's images meet the prototypes of all the tasks that hold it, in large matrix products.
    """
    accuracy = features.new_zeros(drawn.shape[:2])
    classes = labels[drawn[..., 0]]  # (T, way)
    n = drawn.shape[2]
    prototypes_a_task = prototypes.shape[1] * prototypes.shape[2]
    for label in classes.unique():
        (images,) = (labels == label).nonzero(as_tuple=True)
        queries = features[images].T
        tasks_at_once = max(BLOCK // 2 // (len(images) * prototypes_a_task), 1)
        for pairs in (classes == label).nonzero().split(tasks_at_once):
            task, place = pairs.unbind(1)  # each task that holds this class, and its place there
            scores = prototypes.index_select(0, task) @ queries  # (tasks, way, P, images)
            scores = scores.amax(dim=2) if scores.shape[2] > 1 else scores[:, :, 0]  # each class's best

            # Cheaper than argmax: 1 for each class that reaches the best score. A tie shares the credit.
            wins = scores.sub_(scores.amax(dim=1, keepdim=True)).sign_().add_(1)
            right = wins[torch.arange(len(task), device=task.device), place] / wins.sum(dim=1)  # (tasks, images)

            right_of_drawn = right.gather(1, torch.searchsorted(images, drawn[task, place])).sum(dim=1)
            if others:
                accuracy[task, place] = (right.sum(dim=1) - right_of_drawn) / (len(images) - n)
            else:
                accuracy[task, place] = right_of_drawn / n
    return accuracy


def mean_and_interval(accuracies: Tensor) -> tuple[float, float]:
    """The mean over tasks and the half-width of its 95% interval, in percent."""
    percent = 100 * accuracies.double()
    spread = percent.std().item() if len(percent) > 1 else 0.0
    return round(percent.mean().item(), 4), round(1.96 * spread / math.sqrt(len(percent)), 4)


def paired_difference(accuracies: Tensor, others: Tensor, name: str) -> Record:
    """How far one model leads another, called `name`, on the same tasks.

    A hard task is hard for both. So the differences vary far less than the accuracies do, and can
    show a gap that two overlapping intervals would hide.
    """
    difference, interval = mean_and_interval(accuracies - others)
    return dict(difference=difference, paired_ci95=interval, against=name)


# ---- 3. Embedding ----------------------------------------------------------------------------------


def embed(
    model: Model, split: data.Split, batch_size: int = 64, workers: int = 0, unreadable: dict[int, str] | None = None
) -> Tensor:
    """Every image's features at every stage, (N, stages, D), in float32 on the CPU.

    Under torchrun the processes share the work, and each gets the whole result. A bad image is
    refused, unless the dict `unreadable` is given to collect its index and the reason.
    """
    outputs = apply(lambda images, _: {"stages": model.stages(images)}, model, split, batch_size, workers, unreadable)
    return outputs["stages"]


@torch.no_grad()
def apply(
    function: Callable[[Tensor, Tensor], dict[str, Tensor]],
    model: Model,
    split: data.Split,
    batch_size: int = 64,
    workers: int = 0,
    unreadable: dict[int, str] | None = None,
) -> dict[str, Tensor]:
    """As `embed`, for any `function(images, labels)` that gives a row for each image."""
    rank, world = processes.ranks()
    device = next(model.parameters()).device
    mine = np.array_split(np.arange(len(split)), world)[rank].tolist()
    batches = [mine[start : start + batch_size] for start in range(0, len(mine), batch_size)]
    side = round(model.image_size / model.test_crop)  # a large photo need not be decoded beyond this
    crops = Crops(replace(split, side=side), model.image_size, model.test_crop)

    outputs, failed = [], {}
    loaded = data.progress(_load(crops, batches, workers), len(batches), f"embedding {len(split):,} images")
    for items, indices in zip(loaded, batches, strict=True):
        failed.update({index: problem for index, (_, problem) in zip(indices, items, strict=True) if problem})
        if failed and unreadable is None:
            break
        images = torch.stack([crop for crop, _ in items]).to(device)
        labels = torch.from_numpy(split.labels[indices]).to(device)
        with processes.true_float32():
            output = function(data.normalise(data.to_float(images)), labels)
        outputs.append({name: rows.cpu() for name, rows in output.items()})

    for theirs in processes.gather(failed):
        if theirs and unreadable is None:
            raise data.Refusal(theirs[min(theirs)])
        if unreadable is not None:
            unreadable.update(theirs)
    outputs = [output for theirs in processes.gather(outputs) for output in theirs]
    return {name: torch.cat([output[name] for output in outputs]) for name in outputs[0]}


@dataclass
class Crops(torch.utils.data.Dataset[tuple[Tensor, str]]):
    """Each image's centre crop, and why it could not be read, if so."""

    split: data.Split
    size: int
    share: float

    def __getitem__(self, index: int) -> tuple[Tensor, str]:
        try:
            return torch.from_numpy(data.centre_crop(self.split.array(index), self.size, self.share).copy()), ""
        except data.Refusal as refusal:
            return torch.zeros(self.size, self.size, 3, dtype=torch.uint8), str(refusal)


def _load(crops: Crops, batches: list[list[int]], workers: int) -> Iterator[list[tuple[Tensor, str]]]:
    """Each batch's crops. Workers are threads, a batch ahead: they start at once, and no signal can kill them."""
    if not workers:
        for indices in batches:
            yield [crops[index] for index in indices]
        return
    with ThreadPoolExecutor(workers) as pool:
        started = (pool.map(crops.__getitem__, indices) for indices in [*batches, []])
        for this_batch, _ in itertools.pairwise(started):
            yield list(this_batch)


def _sound_model(checkpoint: Record, stage: int | None, teacher: bool, device: torch.device | str) -> Model:
    """A checkpoint's model, unless its training diverged: it would still give labels, with perfect scores."""
    model = checkpoints.build_model(checkpoint, stage, teacher).to(device)
    problem = checkpoints.ailment(model)
    if problem:
        raise data.Refusal(f"{checkpoint['path']} cannot be used: {problem}")
    return model


# ---- 4. Benchmarks ---------------------------------------------------------------------------------


def benchmark(
    args: argparse.Namespace, device: torch.device, recorded: dict[str, list[str]] | None = None
) -> tuple[list[Record], Tensor]:
    """Score a run as the flags ask: a row for each stage, shot and classifier, and their tasks' accuracies."""
    defaults = make_parser().parse_args(["RUN"])
    args = argparse.Namespace(**{**vars(defaults), **vars(args)})

    # What no flag says comes from the run, and from its paper's protocol.
    checkpoint = checkpoints.describe_run(args.run)
    method, run = methods.METHODS[checkpoint["method"]], checkpoint["run"]
    shots = sorted(args.shot or run["shot"])
    protocol = dict(
        data=args.data or run["data"],
        split=args.split,
        way=args.way or run["way"],
        queries=args.queries or ("all" if method.TEST_ALL_QUERIES else run["queries"]),
        tasks=args.tasks or method.TEST_TASKS,
        seed=args.seed,
        one_view=args.one_view,
    )

    split = run_data.run_split(checkpoint, args.split, args.data, args.data_dir, args.class_depth, recorded)
    least_queries = 1 if protocol["queries"] == "all" else protocol["queries"]
    data.check_tasks(split, args.split, protocol["way"], max(shots) + least_queries, "--shot or --queries")
    if protocol["queries"] == "all" and np.ptp(np.bincount(split.labels)):
        data.say("note: the classes differ in size; each weighs the same in a task's accuracy")
    protocol.update(results.about_images(checkpoint, split, args.split))
    if args.against:
        run_data.warn_of_overlap(checkpoints.describe_run(args.against), split)

    rows, accuracies, features = _score_run(args.run, split, shots, protocol, args, device)
    if args.against:
        other_rows, other_accuracies, _ = _score_run(args.against, split, shots, protocol, args, device)
        theirs = {_line(row, args): (row, each) for row, each in zip(other_rows, other_accuracies, strict=True)}
        for row, each in zip(rows, accuracies, strict=True):
            other_row, others = theirs[_line(row, args)]
            row.update(paired_difference(each, others, str(args.against)))
            row.update(against_accuracy=other_row["accuracy"], against_outside_data=other_row["outside_data"])

    notes = dict(outside_data=checkpoint["outside_data"] or "", drawn_from=split.drawn_from)
    if args.save_features:
        arrays = dict(features=features, labels=split.labels, paths=split.paths, classes=split.classes)
        results.save(args.save_features, **arrays, **notes)
    if args.save_tasks:
        columns = {name: [row[name] for row in rows] for name in ("stage", "shot", "classifier")}
        results.save(args.save_tasks, accuracies=accuracies, **columns, **notes)
    return rows, accuracies


def _score_run(
    run: Path, split: data.Split, shots: list[int], protocol: Record, args: argparse.Namespace, device: torch.device
) -> tuple[list[Record], Tensor, Tensor]:
    """One run's rows, their tasks' accuracies, and the features behind the first row."""
    shots_of = defaultdict(list)  # DCAP has a model for each number of shots
    for shot in shots:
        shots_of[checkpoints.find_checkpoint(run, shot)].append(shot)
    way, tasks = protocol["way"], protocol["tasks"]
    queries = None if protocol["queries"] == "all" else protocol["queries"]

    rows, accuracies, first_features = [], [], []
    for path, its_shots in shots_of.items():
        checkpoint = checkpoints.read_checkpoint(path)
        if args.one_view:
            checkpoint = checkpoints.with_one_view(checkpoint)
        stages = args.stage or [checkpoints.chosen_stage(checkpoint)]
        model = _sound_model(checkpoint, max(stages), args.teacher, device)
        by_stage = embed(model, split, args.batch_size, args.workers or 0)
        first_features.append(by_stage[:, stages[0] - 1])
        for stage, shot, classifier in itertools.product(stages, its_shots, args.classifier):
            features = by_stage[:, stage - 1].to(device)
            accuracies.append(task_accuracies(features, split.labels, way, shot, queries, tasks, classifier, args.seed))
            accuracy, ci95 = mean_and_interval(accuracies[-1])
            row = dict(protocol, shot=shot, classifier=classifier, accuracy=accuracy, ci95=ci95)
            row.update(results.provenance(checkpoint, stage, args.teacher), training=results.circumstances(checkpoint))
            rows.append(row)
    return rows, torch.stack(accuracies), first_features[0]


def _line(row: Record, args: argparse.Namespace) -> tuple[Any, ...]:
    """What two runs' rows must share to be compared. Unless stages are asked for, each run has its best."""
    return row["shot"], row["classifier"], row["stage"] if args.stage else None


# ---- 5. A classifier that you keep -----------------------------------------------------------------

Photo = str | Path | Image.Image
_CLASSIFIER_FORMAT = 1


class Classifier:
    """A model with the features of some labelled examples, ready to label other images.

    classifier = Classifier.fit("runs/dinov2", "photos/known")
    classifier.predict("photos/new/1.jpg")
    """

    def __init__(self, state: Record, model: Model) -> None:
        """Use `fit` or `load`."""
        self._state = state
        self.model = model
        self.classes: list[str] = state["classes"]
        prototypes, self._owners = fit(state["features"][None], state["labels"], state["classifier"])
        self._prototypes = prototypes[0]

    @classmethod
    def fit(
        cls,
        run: str | Path,
        support: str | Path | Mapping[str, Photo | Iterable[Photo]],
        classifier: str = "centroid",
        stage: int | None = None,
        teacher: bool = False,
        device: torch.device | str = "cpu",
        batch_size: int = 64,
        workers: int = 0,
        class_depth: int = 1,
    ) -> Classifier:
        """Embed the `support`: a folder with a folder or an image for each class, or {label: its images}."""
        if isinstance(support, Mapping):
            examples = _Photos.labelled(support)
        else:
            examples = data.read_examples(Path(support), class_depth)
        fewest = int(np.bincount(examples.labels).min())
        checkpoint = checkpoints.read_checkpoint(checkpoints.find_checkpoint(run, fewest))
        stage = stage or checkpoints.chosen_stage(checkpoint)
        model = _sound_model(checkpoint, stage, teacher, device)
        state = dict(
            classifier_format=_CLASSIFIER_FORMAT,
            checkpoint=checkpoints.only_model(checkpoint, teacher),
            about=results.provenance(checkpoint, stage, teacher),
            classifier=classifier,
            classes=examples.classes,
            labels=torch.from_numpy(examples.labels),
            paths=examples.paths.tolist(),
            features=embed(model, examples, batch_size, workers)[:, -1].clone(),
        )
        return cls(state, model)

    def predict(
        self,
        images: Photo | Iterable[Photo],
        min_score: float | None = None,
        batch_size: int = 64,
        workers: int = 0,
        save_features: Path | None = None,
    ) -> list[Record]:
        """Label one image or many: files, folders or Pillow images. Returns a row for each.

        A row has the `path`, the `label`, its `score`, and all classes' `scores`, the best first. A
        score is the cosine to the class's prototype. Below `min_score` the label is None. An image
        that cannot be read gets a `path` and an `error` instead.
        """
        queries = _Photos.unlabelled(images)
        if not len(queries):
            return []
        unreadable: dict[int, str] = {}
        features = embed(self.model, queries, batch_size, workers, unreadable)[:, -1]
        if save_features:
            self._save_features(save_features, queries, features, unreadable)

        rows = []
        verdicts = self._judge(features, self._prototypes, self._owners)
        for index, (path, verdict) in enumerate(zip(queries.paths.tolist(), verdicts, strict=True)):
            if min_score is not None and verdict["score"] < min_score:
                verdict["label"] = None
            rows.append(dict(path=path, error=unreadable[index]) if index in unreadable else dict(path=path, **verdict))
        return rows

    def leave_one_out(self) -> list[Record]:
        """Label each example by all the others. Rows as `predict`'s, with the class that it is `filed_as`.

        A class's only example has no row: without it, the class would be gone.
        """
        features, labels, kind = self._state["features"], self._state["labels"], self._state["classifier"]
        tested = (labels.bincount()[labels] > 1).nonzero()[:, 0].tolist()
        rows = []
        for index in data.progress(tested, len(tested), "leaving each example out"):
            others = torch.arange(len(labels)) != index
            if kind == "centroid":  # only its own class's prototype changes
                prototypes, owners = self._prototypes.clone(), self._owners
                prototypes[labels[index]] = F.normalize(features[others & (labels == labels[index])].sum(dim=0), dim=0)
            else:
                (prototypes,), owners = fit(features[others][None], labels[others], kind)
            (verdict,) = self._judge(features[index, None], prototypes, owners)
            rows.append(dict(path=self._state["paths"][index], filed_as=self.classes[labels[index]], **verdict))
        return rows

    def save(self, path: str | Path) -> None:
        """Write one file that needs neither the run nor the support."""
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        checkpoints.write(Path(path), self._state)

    @classmethod
    def load(cls, path: str | Path, device: torch.device | str = "cpu") -> Classifier:
        """Read what `save` wrote. No code in the file is ever run."""
        state = checkpoints.load(Path(path))
        version = state.get("classifier_format")
        if not isinstance(version, int):
            raise data.Refusal(f"{path} is no saved classifier: --save-classifier writes one")
        if version > _CLASSIFIER_FORMAT:
            raise data.Refusal(f"{path} has format {version}, and this version reads {_CLASSIFIER_FORMAT}: upgrade")
        try:
            checkpoint = checkpoints.upgrade(state["checkpoint"], Path(path))
            return cls(state, checkpoints.build_model(checkpoint, state["about"]["stage"]).to(device))
        except KeyError as error:
            raise data.Refusal(f"{path} is damaged: it lacks {error}") from None

    def _judge(self, features: Tensor, prototypes: Tensor, owners: Tensor) -> Iterator[Record]:
        """Each feature's label and scores, given prototypes (P, D) and the class that owns each."""
        if not features.norm(dim=1).isfinite().all() or not prototypes.isfinite().all():
            raise data.Refusal("the model gives features that are not finite")

        def best_of_each_class(values: Tensor) -> Tensor:
            best = values.new_full((len(values), len(self.classes)), -math.inf)
            return best.scatter_reduce_(1, owners.expand_as(values), values, "amax")

        # Inner products decide. They rank as the cosines do, unless the linear classifier's rows differ in length.
        products = features @ prototypes.T
        lengths = features.norm(dim=1, keepdim=True) * prototypes.norm(dim=1)
        rankings = best_of_each_class(products).argsort(dim=1, descending=True, stable=True)
        cosines = best_of_each_class(products / lengths.clamp(min=1e-12))
        for ranking, cosine in zip(rankings.tolist(), cosines.tolist(), strict=True):
            scores = {self.classes[label]: round(cosine[label], 4) for label in ranking}
            label = self.classes[ranking[0]]
            yield dict(label=label, score=scores[label], scores=scores, **self._state["about"])

    def _save_features(self, path: Path, queries: data.Split, features: Tensor, unreadable: dict[int, str]) -> None:
        read = [index for index in range(len(queries)) if index not in unreadable]
        results.save(
            path,
            features=torch.cat([self._state["features"], features[read]]),
            labels=[*self._state["labels"].tolist(), *queries.labels[read]],
            paths=[*self._state["paths"], *queries.paths[read]],
            classes=self.classes,
            outside_data=self._state["about"]["outside_data"] or "",
        )


@dataclass(frozen=True, eq=False)
class _Photos(data.Split):
    """A split of files and Pillow images, mixed."""

    photos: Sequence[str | Image.Image] = ()

    def array(self, index: int) -> np.ndarray:
        photo = self.photos[index]
        return super().array(index) if isinstance(photo, str) else np.array(data.to_rgb(photo))

    @classmethod
    def unlabelled(cls, images: Photo | Iterable[Photo]) -> _Photos:
        photos: list[str | Image.Image] = []
        for image in [images] if isinstance(images, Photo | np.ndarray | Tensor) else images:
            if not isinstance(image, Photo):
                raise data.Refusal(f"an image is a path or a Pillow image, not a {type(image).__name__}")
            photos += [image] if isinstance(image, Image.Image) else data.expand(image)
        paths = [photo if isinstance(photo, str) else str(getattr(photo, "filename", "")) for photo in photos]
        return cls([], np.full(len(photos), -1), np.array(paths, dtype=str), photos=photos)

    @classmethod
    def labelled(cls, support: Mapping[str, Photo | Iterable[Photo]]) -> data.Split:
        parts = [cls.unlabelled(images) for images in support.values()]
        classes = [str(label) for label in support]
        if len(set(classes)) < max(len(classes), 2) or not all(parts):
            raise data.Refusal("the support needs two or more different classes, and an image or more of each")
        labels = np.repeat(np.arange(len(parts)), [len(part) for part in parts])
        paths = np.concatenate([part.paths for part in parts])
        return cls(classes, labels, paths, photos=[photo for part in parts for photo in part.photos])


def predict(
    run: str | Path,
    support: str | Path,
    queries: Sequence[str | Path] | str | Path,
    classifier: str = "centroid",
    stage: int | None = None,
    teacher: bool = False,
    device: torch.device | str = "cpu",
    batch_size: int = 64,
    workers: int = 0,
    save_features: Path | None = None,
) -> list[Record]:
    """`Classifier.fit` and its `predict` in one call, for a support that is used only once."""
    fitted = Classifier.fit(run, support, classifier, stage, teacher, device, batch_size, workers)
    return fitted.predict(queries, None, batch_size, workers, save_features)


# ---- 6. The command --------------------------------------------------------------------------------


def make_parser() -> cli.Parser:
    """The flags of `evaluate.py`."""
    return flags.evaluate_parser(__doc__, CLASSIFIERS)


def main(argv: Sequence[str] | None = None) -> None:
    """Run `evaluate.py`."""
    argv = list(sys.argv[1:] if argv is None else argv)
    with cli.command():
        args = make_parser().parse_args(argv)
        device = processes.start(args.device)
        if args.workers is None:
            args.workers = processes.default_workers(device)
        is_saved = checkpoints.is_classifier(args.run)
        planning.check_evaluation(args, argv, is_saved)

        if is_saved or args.support:
            _use_classifier(args, device, is_saved)
            return
        rows, _ = benchmark(args, device)
        if args.json:
            print(json.dumps(rows, indent=1))
        else:
            results.print_table(rows)


def _use_classifier(args: argparse.Namespace, device: torch.device, is_saved: bool) -> None:
    """Label the queries or, with none, check the examples against each other."""
    if is_saved:
        classifier = Classifier.load(args.run, device)
    else:
        stage = args.stage[0] if args.stage else None
        machine = (device, args.batch_size, args.workers)
        classifier = Classifier.fit(
            args.run, args.support, args.classifier[0], stage, args.teacher, *machine, args.class_depth or 1
        )
    if args.save_classifier:
        processes.on_rank_zero(lambda: classifier.save(args.save_classifier))
        data.say(f"the classifier of {len(classifier.classes)} classes is in {args.save_classifier}")

    if args.query:
        rows = classifier.predict(args.query, args.min_score, args.batch_size, args.workers, args.save_features)
    else:
        rows = classifier.leave_one_out()
    if not rows:
        data.say("note: with one example a class there is nothing to leave out; add examples, or give --query")
    good = [row for row in rows if "error" not in row]
    for row in good:
        row["scores"] = dict(itertools.islice(row["scores"].items(), args.top))

    if args.json:
        print(json.dumps(good, indent=1))
    elif good and args.query:
        results.print_table(good, args.top or 1)
    elif good:
        results.print_check(good, classifier.classes)
    if len(good) < len(rows):
        sys.exit("\n".join(f"error: {row['error']}" for row in rows if "error" in row))


# These names are also part of this module's interface. Their code is in `harness/`.
METHODS, FORMAT, REQUIRED = methods.METHODS, checkpoints.FORMAT, checkpoints.REQUIRED
read_checkpoint, find_checkpoint = checkpoints.read_checkpoint, checkpoints.find_checkpoint
phase_file, last_stage, chosen_stage = checkpoints.phase_file, checkpoints.last_stage, checkpoints.chosen_stage
build_model, load_model, run_split = checkpoints.build_model, checkpoints.load_model, run_data.run_split
ranks, gather, on_rank_zero = processes.ranks, processes.gather, processes.on_rank_zero
start, default_workers = processes.start, processes.default_workers
provenance, save, print_table = results.provenance, results.save, results.print_table
Parser, at_least, command, add_machine_flags = cli.Parser, cli.at_least, cli.command, flags.add_machine_flags

if __name__ == "__main__":
    main()
