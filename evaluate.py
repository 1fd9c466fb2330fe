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

Sections: 1. one task; 2. many tasks at once; 3. embedding; 4. benchmarks; 5. a classifier that you keep;
6. the command.

Shapes: T tasks, S support images in a task, P prototypes, D features.
"""

from __future__ import annotations

import argparse
import hashlib
import itertools
import json
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

if TYPE_CHECKING or not (__spec__ and __spec__.parent):  # run or copied as loose files
    import data
    from harness import Record, Refusal, cli, planning, processes, results, runs
else:  # installed as a package
    from . import data
    from .harness import Record, Refusal, cli, planning, processes, results, runs

# ---- 1. One task -----------------------------------------------------------------------------------


def task_accuracy(support: Tensor, queries: Tensor) -> float:
    """One few-shot task, from features (way, shot, D) and (way, count, D) with a row for each class.

    This is all that a benchmark measures. Section 2 does the same for thousands of tasks at once.
    """
    prototypes = F.normalize(support.mean(dim=1), dim=-1)  # the direction of each class's mean, (way, D)
    predicted = (queries @ prototypes.T).argmax(dim=-1)  # (way, count)
    right = torch.arange(len(support), device=support.device)[:, None]  # a query's class is its row
    return (predicted == right).float().mean().item()


# ---- 2. Many tasks at once -------------------------------------------------------------------------

CLASSIFIERS = ("centroid", "nearest", "linear")
_BLOCK = 2**20  # numbers handled at once: few enough for a processor's cache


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
    raise Refusal(f"the classifier is one of {', '.join(CLASSIFIERS)}, not {classifier!r}")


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
    return length * F.normalize(row, dim=-1) @ basis.mT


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
        raise Refusal("tasks need a way of 2 or more, and 1 or more shots, queries and tasks")
    if features.ndim != 2 or labels.shape != features.shape[:1]:
        raise Refusal("features must be (N, D), with one row for each label")

    # With all queries, draw one that goes unused: it proves that each class has an image to spare.
    indices = data.sample_tasks(labels.cpu().numpy(), way, shot + (queries or 1), tasks, seed)
    drawn = torch.from_numpy(indices).to(features.device)  # (T, way, shot + queries)
    support_labels = torch.arange(way, device=features.device).repeat_interleave(shot)

    accuracies = []
    for images in _blocks(drawn, way * shot * features.shape[1] // 16):
        support = images[..., :shot]
        prototypes, _ = fit(F.embedding(support.flatten(1), features), support_labels, classifier)
        if queries:
            accuracies.append(_score_drawn(features, prototypes, images[..., shot:]))
        else:
            accuracies.append(_score_others(features, labels, prototypes, support))
    result = torch.cat(accuracies).mean(dim=1).cpu()
    if not result.isfinite().all():
        raise Refusal("features must be finite")
    return result


def _blocks(rows: Tensor, numbers_a_row: int) -> Sequence[Tensor]:
    return rows.split(max(_BLOCK // max(numbers_a_row, 1), 1))


def _shares(scores: Tensor, way: int) -> Tensor:
    """Scores (T, P, n) of n images to each class's share of the win, (T, way, n): 1 or 0, unless classes tie."""
    if scores.shape[1] > way:  # a class with several prototypes counts by its best
        scores = scores.unflatten(1, (way, -1)).amax(dim=2)
    margins = scores.sub_(scores.amax(dim=1, keepdim=True))  # 0 for the best
    wins = margins.sign().add_(1).add_(margins, alpha=0)  # cheaper than argmax; adding 0 × margins keeps a NaN
    return wins.div_(wins.sum(dim=1, keepdim=True))


def _score_drawn(features: Tensor, prototypes: Tensor, queries: Tensor) -> Tensor:
    """Accuracy (T, way) of prototypes (T, P, D) on the images `queries` (T, way, n), as in `task_accuracy`."""
    _, way, n = queries.shape
    size = way * n * features.shape[1]
    accuracies = []
    for its_prototypes, images in zip(_blocks(prototypes, size), _blocks(queries, size), strict=True):
        scores = its_prototypes @ F.embedding(images.flatten(1), features).mT  # (tasks, P, way × n)
        shares = _shares(scores, way).unflatten(2, (way, n))  # (tasks, predicted class, true class, n)
        accuracies.append(shares.diagonal(dim1=1, dim2=2).mean(dim=1))
    return torch.cat(accuracies)


def _score_others(features: Tensor, labels: Tensor, prototypes: Tensor, support: Tensor) -> Tensor:
    """Accuracy (T, way) of prototypes (T, P, D) on all images of each class but its `support` (T, way, shot).

    Task by task, the time would go to gathering the same images again and again. So loop over classes
    instead: one class's images meet the prototypes of all the tasks that hold it, in large products.
    """
    _, way, shot = support.shape
    accuracy = features.new_zeros(support.shape[:2])
    classes = labels[support[..., 0]]  # (T, way)
    for label in classes.unique():
        (images,) = (labels == label).nonzero(as_tuple=True)
        queries = F.embedding(images, features).T
        for pairs in _blocks((classes == label).nonzero(), len(images) * prototypes.shape[1]):
            task, place = pairs.unbind(1)  # each task that holds this class, and its place there
            shares = _shares(prototypes.index_select(0, task) @ queries, way)  # (tasks, way, images)
            right = shares[torch.arange(len(task), device=task.device), place]
            right.scatter_(1, torch.searchsorted(images, support[task, place]), 0)  # the support is no query
            accuracy[task, place] = right.sum(dim=1) / (len(images) - shot)
    return accuracy


def mean_and_interval(accuracies: Tensor) -> tuple[float, float]:
    """The mean over tasks and the half-width of its 95% interval, in percent."""
    percent = 100 * accuracies.double()
    spread = percent.std().item() if len(percent) > 1 else 0.0
    return round(percent.mean().item(), 4), round(1.96 * spread / math.sqrt(len(percent)), 4)


# ---- 3. Embedding ----------------------------------------------------------------------------------

read_checkpoint = runs.read_checkpoint


def load_model(run: str | Path, shot: int = 1, stage: int | None = None, teacher: bool = False) -> runs.Model:
    """A run's or a checkpoint's model, from images (B, 3, H, W) to features (B, D).

    `data.prepare(photos, model.image_size, model.test_crop)` makes its input from Pillow images.
    """
    return runs.build_model(runs.open_run(run, shot), stage, teacher)


@torch.no_grad()
def embed(
    model: runs.Model,
    split: data.Split,
    workers: int = 0,
    batch_size: int = 64,
    unreadable: dict[int, str] | None = None,
    function: Callable[[Tensor], Tensor] | None = None,
) -> Tensor:
    """Every image's features at every stage, (N, stages, D), on the CPU; or its row of `function(images)`.

    Under torchrun the processes share the work, and each gets the whole result. A bad image is
    refused, unless the dict `unreadable` is given to collect its index and the reason.
    """
    rank, world = processes.ranks()
    device = next(model.parameters()).device
    mine = np.array_split(np.arange(len(split)), world)[rank].tolist()
    batches = [mine[start : start + batch_size] for start in range(0, len(mine), batch_size)]
    split = replace(split, side=round(model.image_size / model.test_crop))  # no photo need be decoded larger
    failed: dict[int, str] = {}

    def crop(index: int) -> np.ndarray:
        try:
            return data.centre_crop(split.array(index), model.image_size, model.test_crop)
        except Refusal as refusal:
            failed[index] = str(refusal)
            return np.zeros((model.image_size, model.image_size, 3), np.uint8)

    outputs = []
    # Workers are threads: they start at once, and no signal can kill them.
    with ThreadPoolExecutor(workers or 1) as pool, processes.true_float32(device):
        for indices in data.progress(batches, len(batches), f"embedding {len(split):,} images"):
            crops = np.stack(list(pool.map(crop, indices)))
            images = data.normalise(data.to_float(torch.from_numpy(crops).to(device)))
            outputs.append((function or model.stages)(images).cpu())

    for theirs in filter(None, processes.gather(failed)):
        if unreadable is None:
            raise Refusal(min(theirs.values()))
        unreadable.update(theirs)
    return torch.cat(sum(processes.gather(outputs), []))


# ---- 4. Benchmarks ---------------------------------------------------------------------------------


def benchmark(
    run: Path, split: data.Split, protocol: Record, device: torch.device, workers: int = 0, batch_size: int = 64
) -> tuple[list[Record], Tensor, Tensor]:
    """Score a run on a decoded split, by a protocol from `planning.protocol_for`.

    Returns a row for each stage, shot and classifier; their tasks' accuracies; and the first row's features.
    """
    name, way, teacher = protocol["split"], protocol["way"], protocol["teacher"]
    queries = None if protocol["queries"] == "all" else protocol["queries"]
    planning.check_tasks(split, name, way, max(protocol["shot"]) + (queries or 1))
    latest = runs.open_run(run)
    stages = protocol["stage"] or [runs.chosen_stage(latest)]
    deepest = runs.last_stage(latest) if "joined" in stages else max(stages)
    of_shot = {shot: runs.open_run(run, shot) for shot in protocol["shot"]}  # DCAP has a model for each

    rows, accuracies, used, embedded = [], [], [], {}
    for stage, shot, classifier in itertools.product(stages, sorted(protocol["shot"]), protocol["classifier"]):
        checkpoint = of_shot[shot]
        row = protocol | results.describe(checkpoint, stage, teacher, split, name)
        path = checkpoint["path"]
        if path not in embedded:  # each image goes through each model once
            model = runs.build_model(checkpoint, deepest, teacher, protocol["one_view"])
            embedded[path] = embed(model.to(device), split, workers, batch_size)
        used.append(embedded[path].flatten(1) if stage == "joined" else embedded[path][:, stage - 1])

        how = way, shot, queries, protocol["tasks"], classifier, protocol["seed"]
        accuracies.append(task_accuracies(used[-1].to(device), split.labels, *how))
        row["accuracy"], row["ci95"] = mean_and_interval(accuracies[-1])
        rows.append(dict(row, shot=shot, classifier=classifier))
    return rows, torch.stack(accuracies), used[0]


def compare(row: Record, ours: Tensor, theirs: Tensor, name: str) -> None:
    """Put into `row` the mean of runs that differ only in their seed, (runs, tasks), and its lead over `theirs`.

    A hard task is hard for every model, so differences on the same tasks vary far less than accuracies
    do. But training is random too. Only the interval over seeds says whether a recipe is better.
    """
    by_run = row["by_run"] = [mean_and_interval(each)[0] for each in ours]
    row["accuracy"], row["ci95"] = mean_and_interval(ours.mean(dim=0))
    if len(theirs):
        others = [mean_and_interval(each)[0] for each in theirs]
        row["difference"], row["paired_ci95"] = mean_and_interval(ours.mean(dim=0) - theirs.mean(dim=0))
        row.update(
            against=name, against_by_run=others, difference_seeds_ci95=results.interval_over_seeds(by_run, others)
        )


# ---- 5. A classifier that you keep -----------------------------------------------------------------

Photo = str | Path | Image.Image
Photos = Photo | Iterable[Photo]
Support = str | Path | Mapping[str, Photos]


class Classifier:
    """A model with the features of some labelled examples, ready to label other images.

    classifier = Classifier.fit("runs/dinov2", "photos/known")
    classifier.predict("photos/new/1.jpg")
    """

    def __init__(self, state: Record, model: runs.Model, workers: int, batch_size: int) -> None:
        """Use `fit` or `load`."""
        self._state, self.model = state, model
        self._embed = partial(embed, model, workers=workers, batch_size=batch_size)

    @classmethod
    def fit(
        cls,
        run: str | Path,
        support: Support,
        classifier: str = "centroid",
        stage: int | None = None,
        teacher: bool = False,
        device: torch.device | str = "cpu",
        batch_size: int = 64,
        workers: int = 0,
        class_depth: int = 1,
    ) -> Classifier:
        """Embed the `support`: a folder with a folder or an image for each class, or {label: its images}."""
        examples = _read_examples(support, class_depth, {})
        sizes = Counter(label for _, label in examples.values())
        if len(sizes) < 2:
            raise Refusal("the support needs two or more classes: a folder or an image for each")
        checkpoint = runs.open_run(run, min(sizes.values()))
        about = results.provenance(checkpoint, stage or runs.chosen_stage(checkpoint), teacher)
        model = runs.build_model(checkpoint, stage, teacher).to(device)

        # Of the checkpoint, keep what rebuilds one model: nothing for resuming, and no path.
        kept = {name: checkpoint[name] for name in sorted(runs.REQUIRED)}
        kept.update(run={}, model=checkpoint["teacher" if teacher else "model"])
        state: Record = dict(classifier_format=1, classifier=classifier, checkpoint=kept, about=about)
        state.update(classes=[], paths=[], labels=torch.LongTensor(), features=Tensor(), known={})
        return cls(state, model, workers, batch_size)._learn(examples)

    def add(self, support: Support, class_depth: int = 1) -> Classifier:
        """Learn more examples, of known classes or of new ones, without the old photos. Returns itself."""
        return self._learn(_read_examples(support, class_depth, self._state["known"]))

    def _learn(self, examples: Record) -> Classifier:
        """Embed the `examples` that `_read_examples` found, and fit the prototypes to all."""
        state = self._state
        if examples:
            photos, names = zip(*examples.values(), strict=True)
            split, paths = _photos(photos)
            state["features"] = torch.cat([state["features"], self._embed(split)[:, -1]])
            state["classes"] = list(dict.fromkeys([*state["classes"], *names]))
            state["labels"] = torch.cat([state["labels"], torch.tensor([*map(state["classes"].index, names)])])
            state["paths"] += paths
            state["known"].update(zip(examples, zip(paths, names, strict=True), strict=True))  # to know copies later
        self.classes: list[str] = state["classes"]
        (self._prototypes,), self._owners = fit(state["features"][None], state["labels"], state["classifier"])
        return self

    def predict(
        self, images: Photos, min_score: float | None = None, save_features: Path | None = None
    ) -> list[Record]:
        """Label one image or many: files, folders or Pillow images. Returns a row for each.

        A row has the `path`, the `label`, its `score`, and all classes' `scores`, the best first. A
        score is the cosine to the class's prototype. Below `min_score` the label is None. An image
        that cannot be read gets a `path` and an `error` instead.
        """
        (queries, paths), state = _photos(images), self._state
        if not paths:
            return []
        unreadable: dict[int, str] = {}
        features = self._embed(queries, unreadable=unreadable)[:, -1]
        if save_features:
            read = [index for index in range(len(paths)) if index not in unreadable]
            results.save(
                save_features,
                state["about"],
                features=torch.cat([state["features"], features[read]]),
                labels=[*state["labels"].tolist(), *queries.labels[read]],
                paths=[*state["paths"], *np.array(paths)[read]],
                classes=self.classes,
            )

        rows = []
        verdicts = self._judge(features, self._prototypes, self._owners)
        for index, (path, verdict) in enumerate(zip(paths, verdicts, strict=True)):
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
        results.check_output(Path(path), "classifier_format")
        runs.write(Path(path), self._state)

    @classmethod
    def load(
        cls, path: str | Path, device: torch.device | str = "cpu", batch_size: int = 64, workers: int = 0
    ) -> Classifier:
        """Read what `save` wrote. No code in the file is ever run."""
        state: Record = {"known": {}} | runs.load(Path(path))
        if state.get("classifier_format") != 1:
            raise Refusal(f"{path} is no saved classifier, or is from a later version")
        try:
            checkpoint = runs.upgrade(state["checkpoint"], Path(path))
            state["about"].setdefault("notes", checkpoint["notes"])
            model = runs.build_model(checkpoint, state["about"]["stage"]).to(device)
            return cls(state, model, workers, batch_size)._learn({})
        except KeyError as error:
            raise Refusal(f"{path} is damaged: it lacks {error}") from None

    def _judge(self, features: Tensor, prototypes: Tensor, owners: Tensor) -> Iterator[Record]:
        """Each feature's label and scores, given prototypes (P, D) and the class that owns each."""

        def best_of_each_class(values: Tensor) -> Tensor:
            best = values.new_full((len(values), len(self.classes)), -math.inf)
            return best.scatter_reduce_(1, owners.expand_as(values), values, "amax")

        # Inner products decide. They rank as the cosines do, unless the linear classifier's rows differ in length.
        products = features @ prototypes.T
        lengths = features.norm(dim=1, keepdim=True) * prototypes.norm(dim=1)
        if not lengths.isfinite().all():
            raise Refusal("the model gives features that are not finite")
        rankings = best_of_each_class(products).argsort(dim=1, descending=True, stable=True)
        cosines = best_of_each_class(products / lengths.clamp(min=1e-12))
        for ranking, cosine in zip(rankings.tolist(), cosines.tolist(), strict=True):
            scores = {self.classes[label]: round(cosine[label], 4) for label in ranking}
            label = self.classes[ranking[0]]
            yield dict(label=label, score=scores[label], scores=scores, **self._state["about"])


def _photos(images: Photos) -> tuple[data.Split, list[str]]:
    """Files, folders and Pillow images as a split with no labels; and each one's path, if it has one."""
    photos: list[Any] = []
    for image in [images] if isinstance(images, Photo | np.ndarray | Tensor) else images:
        if not isinstance(image, Photo):
            raise Refusal(f"an image is a path or a Pillow image, not a {type(image).__name__}")
        photos += [image] if isinstance(image, Image.Image) else data.expand(image)
    paths = [str(getattr(photo, "filename", "") if isinstance(photo, Image.Image) else photo) for photo in photos]
    return data.Split([], np.full(len(photos), -1), np.fromiter(photos, object), side=64), paths


def _read_examples(support: Support, class_depth: int, known: Record) -> Record:
    """Each example's (photo, label), by a digest of its pixels. Copies count once, and `known` ones not at all."""
    if not isinstance(support, Mapping):
        support = data.read_examples(Path(support), class_depth)
    examples = dict(known)
    for label, images in support.items():
        split, paths = _photos(images)
        if not paths:
            raise Refusal(f"the class {label} has no example")
        for index, photo in enumerate(split.paths):
            digest = hashlib.sha256(split.array(index).data).hexdigest()[:16]
            other, its_label = examples.setdefault(digest, (photo, str(label)))
            if its_label != str(label):
                raise Refusal(f"{photo} in {label} is a copy of {other} in {its_label}: remove one")
    return {digest: example for digest, example in examples.items() if digest not in known}


def predict(run: str | Path, support: str | Path, queries: Photos, **options: Any) -> list[Record]:
    """`Classifier.fit`, with its `options`, and `predict` in one call, for a support that is used only once."""
    classifier = Classifier.fit(run, support, **options)
    return _check_queries(classifier, classifier.predict(queries))


def _check_queries(classifier: Classifier, rows: list[Record]) -> list[Record]:
    """New photos that lie in a folder of the support would be a class, and each would be labelled as itself.

    Asking about all the examples, or about one of them among other photos, is only a check.
    """
    queries = {Path(row["path"]).resolve() for row in rows}
    examples = classifier._state["known"].values()
    asked = [label for path, label in examples if Path(path).resolve() in queries]
    others = Counter(label for _, label in examples) - Counter(asked)
    whole = {*asked} - others.keys()
    if whole and others and (len(asked) > 1 or len(rows) == 1):
        raise Refusal(f"the queries are all of the class {min(whole)}: move them out of the support")
    return rows


# ---- 6. The command --------------------------------------------------------------------------------


def main(argv: Sequence[str] | None = None) -> None:
    """Run `evaluate.py`."""
    with cli.command():
        args = cli.evaluate_parser(__doc__, CLASSIFIERS).parse_args(argv)
        args.device, args.workers = processes.start(args.device, args.workers)
        results.check_output(args.save_features, "features")
        results.check_output(args.save_tasks, "accuracies")
        is_saved = not args.runs[0].is_dir() and "classifier_format" in runs.load(args.runs[0])
        if is_saved or args.support:
            _label_photos(args, is_saved)
        elif args.query or args.save_classifier:
            raise Refusal("--query and --save-classifier need a --support")
        else:
            _score_runs(args)


def _score_runs(args: argparse.Namespace) -> None:
    """Print the benchmark of one recipe's runs, and perhaps its lead over another's."""
    checkpoint = runs.open_run(args.runs[0])
    protocol = planning.protocol_for(checkpoint, vars(args))
    split = planning.split_to_score(checkpoint, protocol["split"], args.data, args.data_dir, args.class_depth)

    # Every run meets the same tasks. The first one's rows are the result, and take the others' notes too.
    count, folders = len(args.runs), args.runs + args.against
    scored = [benchmark(run, split, protocol, args.device, args.workers, args.batch_size) for run in folders]
    tables, accuracies, (features, *_) = zip(*scored, strict=True)
    rows = tables[0]
    by_row = torch.stack(accuracies, dim=1)  # (rows, runs, tasks)
    for index, row in enumerate(rows if folders[1:] else []):
        compare(row, by_row[index, :count], by_row[index, count:], " ".join(map(str, args.against)))
        for run, table in zip(folders[1:], tables[1:], strict=True):
            other = table[index]
            row["notes"] += [f"{run}: {note}" for note in other["notes"] if note not in row["notes"]]
            if other["outside_data"]:
                row["notes"].append(f"the weights of {run} saw outside data: {other['outside_data']}")

    if args.save_features:
        results.save(
            args.save_features,
            rows[0],
            features=features,
            labels=split.labels,
            paths=split.paths,
            classes=split.classes,
        )
    if args.save_tasks:
        columns = {name: [row[name] for row in rows] for name in ("stage", "shot", "classifier")}
        results.save(args.save_tasks, rows[0], accuracies=by_row[:, :count].mean(dim=1), **columns)
    if args.json:
        print(json.dumps(rows, indent=1))
    else:
        results.print_accuracies(rows)


def _label_photos(args: argparse.Namespace, is_saved: bool) -> None:
    """Label the queries or, with none, check the examples against each other."""
    run, *more = args.runs
    kind, *kinds = args.classifier or ["centroid"]
    stage, *stages = args.stage or [None]
    if more or kinds or stages or stage == "joined" or args.save_tasks or args.data or args.against:
        raise Refusal("labelling takes one RUN, --classifier and --stage; and no --data, --against, --save-tasks")
    if is_saved and (args.classifier or stage or args.teacher):
        raise Refusal(f"{run} is a saved classifier, so its --classifier, --stage and --teacher are fixed")
    machine, depth = (args.device, args.batch_size, args.workers), args.class_depth or 1
    if is_saved:
        classifier = Classifier.load(run, *machine).add(args.support or {}, depth)
    else:
        classifier = Classifier.fit(run, args.support, kind, stage, args.teacher, *machine, depth)

    if args.query:
        rows = classifier.predict(args.query, args.min_score, args.save_features)
        if args.support:
            _check_queries(classifier, rows)
    else:
        rows = classifier.leave_one_out()
    if args.save_classifier:
        processes.on_rank_zero(classifier.save, args.save_classifier)
        data.say(f"the classifier of {len(classifier.classes)} classes is in {args.save_classifier}")

    good = [row for row in rows if "error" not in row]
    for row in good:  # JSON has all the scores, and a table one, unless --top says otherwise
        row["scores"] = dict(itertools.islice(row["scores"].items(), args.top or (None if args.json else 1)))
    if not rows:
        data.say("note: with one example a class there is nothing to leave out; add examples, or give --query")
    if args.json:
        print(json.dumps(good, indent=1))
    elif good and args.query:
        results.print_labels(good)
    elif good:
        results.print_check(good, classifier.classes)
    if len(good) < len(rows):
        sys.exit("\n".join(data.printable(f"error: {row['error']}") for row in rows if "error" in row))


if __name__ == "__main__":
    main()
