"""From a checkpoint to few-shot accuracies, or to labels for your own photos.

    python evaluate.py RUN                                      score a run on its test classes
    python evaluate.py RUN --support FOLDER --query PATH...     label images, from examples in class folders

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
import contextlib
import functools
import itertools
import json
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

if TYPE_CHECKING or not (__spec__ and __spec__.parent):  # run or copied as loose files
    import data
    import harness
else:  # installed as a package
    from . import data, harness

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
_BLOCK = 2**20  # how many numbers are handled at once: few enough to stay in a processor's cache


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
    raise data.Refusal(f"the classifier must be one of {', '.join(CLASSIFIERS)}, and not {classifier!r}")


def fit_linear(support: Tensor, members: Tensor, steps: int = 100) -> Tensor:
    """The linear classifier of S2M2 (Mangla et al., 2020), for all tasks at once: (T, S, D) to its rows (T, way, D).

    S2M2 trains a bias-free layer on unit features, with a learned length for each row and scale 2,
    by SGD for 300 epochs in batches of 4. This is the same descent in fewer, full-batch steps, with
    the gradient written out. `members` (way, S) marks each class's support images. Every class
    weighs the same in the loss, so that one with few examples is not crowded out.
    """
    # The rows start within the span of a task's support, and their gradients never leave it. So
    # work in S coordinates, not D: support = x basisᵀ.
    basis, coordinates = torch.linalg.qr(F.normalize(support, dim=-1).mT)
    x = coordinates.mT
    count = x.shape[1]

    # Each row starts as its class's mean, minus the mean of all classes.
    within_class = members / members.sum(dim=1, keepdim=True)  # (way, S): each row sums to 1
    example_weights = within_class.mean(dim=0)  # (S,): these sum to 1, and every class has an equal part
    class_means = within_class @ x
    start = class_means - class_means.mean(dim=1, keepdim=True)
    length = torch.full_like(start[..., :1], 3**-0.5)  # that of a fresh nn.Linear's rows
    row = length * F.normalize(start, dim=-1)

    s2m2_steps = 300 * math.ceil(count / 4)
    lr = min(0.01 * s2m2_steps / steps, 1.0)  # summed over all steps, the learning rate equals S2M2's
    decay = 1e-3
    for _ in range(steps):
        norm = row.norm(dim=-1, keepdim=True).clamp(min=1e-6)
        direction = row / norm
        probabilities = (2 * length * direction @ x.mT).softmax(dim=1)  # (T, way, S)
        gradient = 2 * (probabilities - members) * example_weights @ x  # of cross-entropy, by length * direction

        # Its part along a row changes the length, and the rest turns the row.
        along = (gradient * direction).sum(dim=-1, keepdim=True)
        across = gradient - along * direction
        row = row - lr * (length / norm * across + decay * row)
        length = length - lr * (along + decay * length)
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
        raise data.Refusal("tasks need a way of 2 or more, and 1 or more shots, queries and tasks")
    if features.ndim != 2 or labels.shape != features.shape[:1]:
        raise data.Refusal(
            f"expected features (N, D) and labels (N,), but got {tuple(features.shape)}, {tuple(labels.shape)}"
        )

    # If all remaining images are queries, still draw one. That checks that each class has an image left over.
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
        raise data.Refusal("features must be finite")
    return result


def _blocks(rows: Tensor, numbers_per_row: int) -> Sequence[Tensor]:
    """Split `rows` so that the work on each block handles about `_BLOCK` numbers."""
    return rows.split(max(_BLOCK // max(numbers_per_row, 1), 1))


def _wins(scores: Tensor, way: int) -> Tensor:
    """Which class wins each of n images: scores (T, P, n) give (T, way, n) of 1 or 0. Tied classes share the 1."""
    if scores.shape[1] > way:  # a class with several prototypes counts by its best
        scores = scores.unflatten(1, (way, -1)).amax(dim=2)
    # This is several times faster than argmax. It works in place, since `scores` is large.
    margins = scores.sub_(scores.amax(dim=1, keepdim=True))  # 0 for the best class, and negative for the others
    wins = margins.sign().add_(1)
    wins.add_(margins, alpha=0)  # `sign` turns NaN into 0. Adding 0 × margins brings it back, to be refused later
    return wins.div_(wins.sum(dim=1, keepdim=True))


def _score_drawn(features: Tensor, prototypes: Tensor, queries: Tensor) -> Tensor:
    """Accuracy (T, way) of prototypes (T, P, D) on the images `queries` (T, way, n), as in `task_accuracy`."""
    _, way, n = queries.shape
    size = way * n * features.shape[1]
    accuracies = []
    for its_prototypes, images in zip(_blocks(prototypes, size), _blocks(queries, size), strict=True):
        scores = its_prototypes @ F.embedding(images.flatten(1), features).mT  # (tasks, P, way × n)
        wins = _wins(scores, way).unflatten(2, (way, n))  # (tasks, predicted class, true class, n)
        accuracies.append(wins.diagonal(dim1=1, dim2=2).mean(dim=1))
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
            wins = _wins(prototypes.index_select(0, task) @ queries, way)  # (tasks, way, images)
            right = wins[torch.arange(len(task), device=task.device), place]
            right.scatter_(1, torch.searchsorted(images, support[task, place]), 0)  # the support images do not count
            accuracy[task, place] = right.sum(dim=1) / (len(images) - shot)
    return accuracy


def mean_and_interval(accuracies: Tensor) -> tuple[float, float]:
    """The mean over tasks and the half-width of its 95% interval, in percent."""
    percent = 100 * accuracies.double()
    spread = percent.std().item() if len(percent) > 1 else 0.0
    half_width = 1.96 * spread / math.sqrt(len(percent))
    return round(percent.mean().item(), 4), round(half_width, 4)


# ---- 3. Embedding ----------------------------------------------------------------------------------

read_checkpoint = harness.checkpoints.read_checkpoint


def load_model(
    run: str | Path, shot: int = 1, stage: int | None = None, teacher: bool = False
) -> harness.methods.Model:
    """A run's or a checkpoint's model, from images (B, 3, H, W) to features (B, D).

    `data.prepare(photos, model.image_size, model.test_crop)` makes its input from Pillow images.
    """
    checkpoint = harness.runs.open_run(run, shot)
    if harness.checkpoints.code_has_changed(checkpoint):
        harness.say(f"note: {harness.results.CODE_HAS_CHANGED}")
    return harness.checkpoints.build_model(checkpoint, stage, teacher)


@torch.no_grad()
def embed(
    model: nn.Module,
    split: data.Split,
    workers: int = 0,
    batch_size: int = 64,
    *,
    image_size: int | None = None,
    whole_image: bool = False,
    function: Callable[[Tensor], Tensor] | None = None,
    unreadable: dict[int, str] | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Every image's features (N, D), on the CPU, from any module that takes normalised images (B, 3, H, W).

    The model runs in eval mode. It sees the centre square, or else the `whole_image`, at `image_size` pixels. Our
    models know their own size. A `function` of the images may take the place of the model's `forward`.

    Under torchrun the processes share the work, and each gets the whole result. A bad image is
    refused, unless the dict `unreadable` is given to collect its index and the reason.
    """
    size: int = image_size or vars(model).get("image_size", 0)
    share: float = 1.0 if whole_image else vars(model).get("test_crop", 1.0)
    if not size:
        raise data.Refusal("give image_size: the side, in pixels, of the images that this model takes")
    split = replace(split, side=round(size / share))  # no photo need be decoded larger
    failures: dict[int, str] = {}

    def crop(index: int) -> np.ndarray:
        try:
            image = split.array(index)
        except data.Refusal as refusal:
            failures[index] = str(refusal)
            return np.zeros((size, size, 3), np.uint8)
        return data.padded_square(image, size) if whole_image else data.centre_crop(image, size, share)

    rank, process_count = harness.processes.ranks()
    our_indices = np.array_split(np.arange(len(split)), process_count)[rank].tolist()
    batches = [our_indices[start : start + batch_size] for start in range(0, len(our_indices), batch_size)]
    any_weight = next(model.parameters(), torch.empty(0))
    device = any_weight.device

    outputs = []
    # The workers are threads, so they start at once, and no signal can kill them.
    with ThreadPoolExecutor(workers or 1) as pool, _in_eval_mode(model), harness.processes.computing_in(dtype, device):
        for indices in harness.readers.progress(batches, len(batches), f"embedding {len(split):,} images"):
            crops = np.stack(list(pool.map(crop, indices)))
            images = data.normalise(data.to_float(torch.from_numpy(crops).to(device)))
            outputs.append((function or model)(images.to(any_weight.dtype)).cpu())

    for its_failures in filter(None, harness.processes.gather(failures)):
        if unreadable is None:
            raise data.Refusal(min(its_failures.values()))
        unreadable.update(its_failures)
    outputs_by_process = harness.processes.gather(outputs)
    return torch.cat(list(itertools.chain(*outputs_by_process)))


@contextlib.contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    """In training mode, batch norm would let the test images affect each other, and would learn from them."""
    modes = {module: module.training for module in model.modules()}
    for module in modes:
        module.training = False  # unlike `model.eval()`, this also works on an exported model
    try:
        yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training


# ---- 4. Benchmarks ---------------------------------------------------------------------------------


class Benchmark(NamedTuple):
    """The scores of one run."""

    rows: list[harness.results.Result]  # one for each stage, number of shots and classifier
    accuracies: Tensor  # (rows, tasks)
    features: Tensor  # (images, D): the features behind the first row


def benchmark(
    run: Path,
    split: data.Split,
    protocol: harness.benchmarks.Protocol,
    device: torch.device,
    workers: int = 0,
    batch_size: int = 64,
) -> Benchmark:
    """Score a run on a decoded split, by a protocol from `benchmarks.protocol_for`."""
    shots = sorted(protocol["shot"])
    queries = None if protocol["queries"] == "all" else protocol["queries"]
    harness.benchmarks.check_tasks(split, protocol["split"], protocol["way"], max(shots) + (queries or 1))

    # DCAP may have a model for each number of shots. Each image goes through each model only once.
    paths = {shot: harness.runs.file_to_evaluate(run, shot) for shot in shots}
    embedded = {}
    for path in dict.fromkeys(paths.values()):
        checkpoint = harness.checkpoints.read_checkpoint(path)
        info = harness.results.model_info(checkpoint, run, protocol["teacher"])
        info["notes"] += harness.results.split_notes(checkpoint, split, protocol["split"])
        stages = protocol["stage"] or [info["stage"]]
        deepest = max(harness.checkpoints.last_stage(checkpoint) if stage == "joined" else stage for stage in stages)
        model = harness.checkpoints.build_model(checkpoint, deepest, protocol["teacher"], protocol["one_view"])
        every_stage = functools.partial(harness.methods.stage_features, model.to(device))
        features = embed(model, split, workers, batch_size, function=every_stage)  # (N, stages, D)
        embedded[path] = info, harness.results.training_info(checkpoint), features

    rows, accuracies, features_of_rows = [], [], []
    for stage, shot, classifier in itertools.product(stages, shots, protocol["classifier"]):
        info, training, all_stages = embedded[paths[shot]]
        features = all_stages.flatten(1) if stage == "joined" else all_stages[:, stage - 1]
        by_task = task_accuracies(
            features.to(device),
            split.labels,
            protocol["way"],
            shot,
            queries,
            protocol["tasks"],
            classifier,
            protocol["seed"],
        )
        accuracy, ci95 = mean_and_interval(by_task)
        row: harness.results.Result = {
            "data": protocol["data"],
            "split": protocol["split"],
            "way": protocol["way"],
            "shot": shot,
            "queries": protocol["queries"],
            "tasks": protocol["tasks"],
            "classifier": classifier,
            "seed": protocol["seed"],
            "one_view": protocol["one_view"],
            **harness.results.at_stage(info, stage),  # type: ignore[typeddict-item]  # with **, mypy wants optional keys too
            "classes": len(split.classes),
            "images": len(split),
            "fingerprint": split.summary["fingerprint"],
            "source_size": harness.benchmarks.source_size(split.summary),
            "source": harness.checkpoints.source_hash(),
            "training": training,
            "accuracy": accuracy,
            "ci95": ci95,
        }
        rows.append(row)
        accuracies.append(by_task)
        features_of_rows.append(features)
    return Benchmark(rows, torch.stack(accuracies), features_of_rows[0])


def compare(row: harness.results.Result, ours: Tensor, theirs: Tensor, name: str) -> None:
    """Put into `row` the mean of `ours`, and its lead over `theirs`, which is called `name`. Both are (seeds, tasks).

    A hard task is hard for every model, so differences on the same tasks vary far less than accuracies
    do. But training is random too. Only the interval over seeds says whether a recipe is better.
    """
    row["by_run"] = [mean_and_interval(by_task)[0] for by_task in ours]
    row["accuracy"], row["ci95"] = mean_and_interval(ours.mean(dim=0))
    # Different runs can still share a stage, such as a transformer that both took from one --init and froze.
    are_independent = all(len(side.unique(dim=0)) == len(side) for side in (ours, theirs) if len(side))
    if not are_independent:
        row["notes"].append(f"at stage {row['stage']}, some runs agree on every task, so they are not separate seeds")
    if len(theirs):
        row["against"] = name
        row["against_by_run"] = [mean_and_interval(by_task)[0] for by_task in theirs]
        row["difference"], row["paired_ci95"] = mean_and_interval(ours.mean(dim=0) - theirs.mean(dim=0))
        over_seeds = harness.results.interval_over_seeds(row["by_run"], row["against_by_run"])
        row["difference_seeds_ci95"] = over_seeds if are_independent else None


# ---- 5. A classifier that you keep -----------------------------------------------------------------


class Classifier:
    """A model with the features of some labelled examples, ready to label other images.

    Unlike a benchmark, it sees all of an image, and never its mirror image: either may be what tells two classes apart.

    classifier = Classifier.fit("runs/dinov2", "photos/known")
    classifier.predict("photos/new/1.jpg")
    """

    def __init__(
        self,
        checkpoint: harness.checkpoints.Checkpoint,
        info: harness.results.ModelInfo,
        kind: str,
        whole_image: bool,
        device: torch.device | str,
        batch_size: int,
        workers: int,
    ) -> None:
        """Make a classifier with no examples yet. Use `fit` or `load` instead."""
        self.model = harness.checkpoints.build_model(checkpoint, int(info["stage"])).to(device)
        self.classes: list[str] = []
        self._checkpoint, self._info, self._kind = checkpoint, info, kind
        self._whole_image, self._batch_size, self._workers = whole_image, batch_size, workers
        self._examples = harness.examples.Examples()

    @classmethod
    def fit(
        cls,
        run: str | Path,
        support: harness.examples.Support,
        classifier: str = "centroid",
        stage: int | None = None,
        teacher: bool = False,
        device: torch.device | str = "cpu",
        batch_size: int = 64,
        workers: int = 0,
        class_depth: int = 1,
    ) -> Classifier:
        """Embed the `support`: a folder of labelled images, or {label: its images}."""
        new = harness.examples.read_support(support, class_depth)
        class_sizes = Counter(example.label for example in new.values())
        checkpoint = harness.runs.open_run(run, shot=min(class_sizes.values(), default=1))
        info = harness.results.model_info(checkpoint, run, teacher)
        info = harness.results.at_stage(info, stage or info["stage"])
        checkpoint = harness.checkpoints.for_labelling(checkpoint, teacher)
        self = cls(
            checkpoint, info, classifier, whole_image=True, device=device, batch_size=batch_size, workers=workers
        )
        return self._learn(self._examples.merged(new, self._embed))

    def add(self, support: harness.examples.Support, class_depth: int = 1) -> Classifier:
        """Learn more examples, of known classes or of new ones. The old photos are not needed. Returns itself.

        A photo that the classifier already has is not doubled. If it now has another label, it moves to that class.
        """
        new = harness.examples.read_support(support, class_depth, self.classes)
        return self._learn(self._examples.merged(new, self._embed))

    def _embed(self, split: data.Split, unreadable: dict[int, str] | None = None) -> Tensor:
        return embed(
            self.model, split, self._workers, self._batch_size, whole_image=self._whole_image, unreadable=unreadable
        )

    def _learn(self, kept: harness.examples.Examples) -> Classifier:
        """Fit the prototypes to the examples `kept`, which replace the earlier ones."""
        remaining = set(kept.labels)  # a class can lose its last example to another
        classes = [name for name in dict.fromkeys(self.classes + kept.labels) if name in remaining]
        if len(classes) < 2:
            raise data.Refusal("the support needs two or more classes: a folder or an image for each")
        numbers = {name: number for number, name in enumerate(classes)}
        self.classes, self._examples = classes, kept
        self._labels = torch.tensor([numbers[name] for name in kept.labels])
        (self._prototypes,), self._owners = fit(kept.features[None], self._labels, self._kind)
        return self

    def predict(
        self,
        images: harness.examples.Photos,
        min_score: float | None = None,
        save_features: Path | None = None,
        top: int | None = None,
    ) -> list[harness.results.Prediction]:
        """Label one image or many: files, folders or Pillow images. Returns a row for each.

        A row has the `path`, the `label`, its `score`, and the `scores` of all classes or of the `top` few, the best
        first. A score is the cosine to the class's prototype. Below `min_score` the label is None. An image
        that cannot be read gets a `path` and an `error` instead.
        """
        rows: list[harness.results.Prediction] = []
        features_to_save = [Tensor()]
        photos = harness.readers.progress(
            harness.examples.find_photos(images, are_queries=True), None, "photos labelled"
        )
        for block in harness.examples.in_blocks(photos):
            block_rows, features = self._predict_block(block, top)
            rows += block_rows
            if save_features:
                features_to_save.append(features)

        labelled = [row for row in rows if "error" not in row]
        for row in labelled:
            if min_score is not None and row["score"] < min_score:
                row["label"] = None
        if save_features:
            self._save_features(save_features, torch.cat(features_to_save), [row["path"] for row in labelled])
        return rows

    def _predict_block(
        self, photos: list[harness.examples.Found], top: int | None
    ) -> tuple[list[harness.results.Prediction], Tensor]:
        """A row for each of some photos, and the features of those that could be read."""
        errors: dict[int, str] = {}
        features = self._embed(harness.examples.as_split(photos), errors)
        errors |= {index: photo.error for index, photo in enumerate(photos) if photo.error}

        rows = self._rank([photo.path for photo in photos], *_similarities(features, self._prototypes), top)
        for index, error in errors.items():
            rows[index] = {"path": photos[index].path, "error": error}
        return rows, features[[index for index in range(len(photos)) if index not in errors]]

    def leave_one_out(self, top: int | None = None) -> list[harness.results.Prediction]:
        """Label each example by all the others. The rows are as `predict`'s, with the class that it is `filed_as`.

        If a class has the same picture twice, both are left out together, or each would vouch for the other.
        A class's only picture has no row: without it, the class would be gone.
        """
        # Only the linear classifier has to be fitted again for each example.
        blocks = torch.arange(len(self._labels)).split(1 if self._kind == "linear" else 256)
        rows = []
        for indices in harness.readers.progress(blocks, len(blocks), "leaving each example out"):
            is_classmate = self._labels[indices, None] == self._labels  # (n, N)
            is_left_out = is_classmate & self._examples.same_picture(indices)
            class_remains = (is_classmate & ~is_left_out).any(dim=1)
            tested = indices[class_remains]
            if len(tested):
                paths = [self._examples.paths[index] for index in tested]
                block_rows = self._rank(paths, *self._similarities_without(tested, is_left_out[class_remains]), top)
                for row, index in zip(block_rows, tested.tolist(), strict=True):
                    row["filed_as"] = self._examples.labels[index]
                rows += block_rows
        return rows

    def _similarities_without(self, indices: Tensor, is_left_out: Tensor) -> tuple[Tensor, Tensor]:
        """The `_similarities` of n examples, each to the prototypes of all but its row of `is_left_out` (n, N)."""
        all_features, labels = self._examples.features, self._labels
        features = all_features[indices]
        if self._kind == "linear":
            is_kept = ~is_left_out[0]
            (prototypes,), _ = fit(all_features[is_kept][None], labels[is_kept], "linear")
            return _similarities(features, prototypes)

        products, cosines = _similarities(features, self._prototypes)
        if self._kind == "nearest":  # each example is a prototype itself
            products[is_left_out] = cosines[is_left_out] = -math.inf
        else:  # only the mean of the example's own class changes
            rows, own_class = torch.arange(len(indices)), labels[indices]
            is_kept_classmate = (labels == own_class[:, None]) & ~is_left_out
            own_prototypes = F.normalize(is_kept_classmate.float() @ all_features, dim=1)
            products[rows, own_class] = (features * own_prototypes).sum(dim=1)
            cosines[rows, own_class] = F.cosine_similarity(features, own_prototypes)
        return products, cosines

    def _rank(
        self, paths: list[str], products: Tensor, cosines: Tensor, top: int | None
    ) -> list[harness.results.Prediction]:
        """Each image's label and its `top` scores, from its `_similarities` to the prototypes."""

        def best_of_each_class(values: Tensor) -> Tensor:
            best = values.new_full((len(values), len(self.classes)), -math.inf)
            return best.scatter_reduce_(1, self._owners.expand_as(values), values, "amax")

        # Inner products decide. They rank as the cosines do, unless the linear classifier's rows differ in length.
        rankings = best_of_each_class(products).argsort(dim=1, descending=True, stable=True)[:, :top]
        ranked_cosines = best_of_each_class(cosines).gather(1, rankings)
        rows = []
        for path, ranking, its_cosines in zip(paths, rankings.tolist(), ranked_cosines.tolist(), strict=True):
            scores = {self.classes[number]: round(x, 4) for number, x in zip(ranking, its_cosines, strict=True)}
            label = self.classes[ranking[0]]
            row = dict(path=path, label=label, score=scores[label], scores=scores, **self._info)
            rows.append(cast(harness.results.Prediction, row))
        return rows

    def _save_features(self, path: Path, query_features: Tensor, query_paths: list[str]) -> None:
        """Write the features of the examples, and after them those of some queries, which get the label -1."""
        harness.results.save_arrays(
            path,
            self._info,
            features=torch.cat([self._examples.features, query_features]),
            labels=self._labels.tolist() + [-1] * len(query_paths),
            paths=self._examples.paths + query_paths,
            classes=self.classes,
        )

    def save(self, path: str | Path) -> None:
        """Write one file that needs neither the run nor the support."""
        saved = harness.examples.Saved(
            self._checkpoint, self._info, self._kind, self._whole_image, self.classes, self._examples
        )
        harness.examples.write_classifier(Path(path), saved)

    @classmethod
    def load(
        cls, path: str | Path, device: torch.device | str = "cpu", batch_size: int = 64, workers: int = 0
    ) -> Classifier:
        """Read what `save` wrote. No code in the file is ever run."""
        saved = harness.examples.read_classifier(Path(path))
        self = cls(saved.checkpoint, saved.info, saved.kind, saved.whole_image, device, batch_size, workers)
        self.classes = saved.classes
        return self._learn(saved.examples)


def _similarities(features: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor]:
    """The inner products and the cosines, both (N, P), of features (N, D) with prototypes (P, D)."""
    products = features @ prototypes.T
    lengths = features.norm(dim=1, keepdim=True) * prototypes.norm(dim=1)
    if not lengths.isfinite().all():
        raise data.Refusal("the model gives features that are not finite")
    return products, products / lengths.clamp(min=1e-12)


def predict(
    run: str | Path, support: str | Path, queries: harness.examples.Photos, **options: Any
) -> list[harness.results.Prediction]:
    """`Classifier.fit`, with its `options`, and `predict` in one call, for a support that is used only once."""
    classifier = Classifier.fit(run, support, **options)
    rows = classifier.predict(queries)
    classifier._examples.check_queries([row["path"] for row in rows])
    return rows


# ---- 6. The command --------------------------------------------------------------------------------


def main(argv: Sequence[str] | None = None) -> None:
    """Run `evaluate.py`."""
    with harness.cli.command():
        parser = harness.cli.evaluate_parser(__doc__, CLASSIFIERS)
        args = parser.parse_args(argv)
        args.device, args.workers = harness.processes.start(args.device, args.workers)
        harness.files.check_output(args.save_features, "features")
        harness.files.check_output(args.save_tasks, "accuracies")

        is_saved_classifier = not args.runs[0].is_dir() and "classifier_format" in harness.files.load(args.runs[0])
        if is_saved_classifier or args.support:
            harness.cli.refuse_group(
                parser, args, harness.cli.BENCHMARK_FLAGS, "is for benchmarks, and has no effect on labelling"
            )
            if not args.query:
                harness.cli.refuse_group(parser, args, harness.cli.QUERY_FLAGS, "has no effect without --query")
            _label_photos(_make_classifier(args, is_saved_classifier), args)
        else:
            for group in (harness.cli.PHOTO_FLAGS, harness.cli.QUERY_FLAGS):
                harness.cli.refuse_group(parser, args, group, "is for labelling photos, which needs a --support")
            _score_runs(args)


def _score_runs(args: argparse.Namespace) -> None:
    """Print the benchmark of one recipe's runs, and perhaps its lead over another recipe's."""
    checkpoint = harness.runs.open_run(args.runs[0])
    protocol = harness.benchmarks.protocol_for(checkpoint, harness.cli.given_flags(args))
    for seeds, shot in itertools.product((args.runs, args.against), protocol["shot"]):
        if len(seeds) > 1:
            harness.benchmarks.check_seeds_of_one_recipe([harness.runs.open_run(run, shot) for run in seeds])
    split = harness.benchmarks.split_to_score(checkpoint, protocol["split"], args.data, args.data_dir, args.class_depth)

    # Every run gets the same tasks. The first run's rows become the result.
    all_runs = args.runs + args.against
    scored = [benchmark(run, split, protocol, args.device, args.workers, args.batch_size) for run in all_runs]
    rows = scored[0].rows
    accuracies = torch.stack([each.accuracies for each in scored], dim=1)  # (rows, runs, tasks)
    ours, theirs = accuracies.tensor_split([len(args.runs)], dim=1)
    if len(all_runs) > 1:
        for index, row in enumerate(rows):
            compare(row, ours[index], theirs[index], " ".join(map(str, args.against)))
            for run, other in zip(all_runs[1:], scored[1:], strict=True):
                harness.results.add_caveats(row, other.rows[index], run)

    if args.save_features:
        arrays = dict(features=scored[0].features, labels=split.labels, paths=split.paths, classes=split.classes)
        harness.results.save_arrays(args.save_features, rows[0], **arrays)
    if args.save_tasks:
        _save_tasks(args.save_tasks, rows, ours.mean(dim=1))
    if args.json:
        print(json.dumps(rows, indent=1))
    else:
        harness.results.print_accuracies(rows)


def _save_tasks(path: Path, rows: list[harness.results.Result], accuracies: Tensor) -> None:
    stages = [row["stage"] for row in rows]
    shots = [row["shot"] for row in rows]
    classifiers = [row["classifier"] for row in rows]
    harness.results.save_arrays(path, rows[0], accuracies=accuracies, stage=stages, shot=shots, classifier=classifiers)


def _make_classifier(args: argparse.Namespace, is_saved: bool) -> Classifier:
    """Fit a classifier to --support, or else load a saved one and add --support to it."""
    run = _only(args.runs, "RUN")
    machine = dict(device=args.device, batch_size=args.batch_size, workers=args.workers)
    class_depth = args.class_depth or 1
    if not is_saved:
        kind = _only(args.classifier or ["centroid"], "--classifier")
        stage = _only(args.stage or [None], "--stage")
        if stage == "joined":
            raise data.Refusal("--stage joined is only for benchmarks: choose one stage")
        return Classifier.fit(run, args.support, kind, stage, args.teacher, class_depth=class_depth, **machine)

    if any([args.classifier, args.stage, args.teacher, args.one_view]):
        raise data.Refusal(
            f"{run} is a saved classifier, so its --classifier, --stage, --teacher and --one-view are fixed"
        )
    if args.class_depth and not args.support:
        raise data.Refusal("--class-depth has no effect without --support")
    return Classifier.load(run, **machine).add(args.support or {}, class_depth)


def _only(values: list[Any], name: str) -> Any:
    if len(values) > 1:
        raise data.Refusal(f"labelling photos takes only one {name}")
    return values[0]


def _label_photos(classifier: Classifier, args: argparse.Namespace) -> None:
    """Label the queries, or save the classifier, or both. If neither is asked for, check the examples."""
    rows = []
    top = args.top or (None if args.json else 1)
    if args.query:
        rows = classifier.predict(args.query, args.min_score, args.save_features, top)
        if args.support:
            classifier._examples.check_queries([row["path"] for row in rows])
    elif not args.save_classifier:
        rows = classifier.leave_one_out(top)
        if not rows:
            harness.say("note: with one picture per class there is nothing to leave out; add examples, or give --query")

    if args.save_features and not args.query:
        classifier._save_features(args.save_features, Tensor(), [])
    if args.save_classifier:
        harness.processes.on_rank_zero(classifier.save, args.save_classifier)
        harness.say(f"the classifier of {len(classifier.classes)} classes is in {args.save_classifier}")

    _print_predictions(rows, classifier, args)
    _exit_if_any_is_unreadable(rows)


def _exit_if_any_is_unreadable(rows: list[harness.results.Prediction]) -> None:
    errors = [f"error: {row['error']}" for row in rows if "error" in row]
    if errors:
        sys.exit("\n".join(map(harness.readers.printable, errors)))


def _print_predictions(
    rows: list[harness.results.Prediction], classifier: Classifier, args: argparse.Namespace
) -> None:
    if args.json:
        json.dump(rows, sys.stdout, indent=1)
        print()
        return
    if rows and args.query:
        harness.results.print_labels(rows)
    elif rows:
        harness.results.print_check(rows, classifier.classes)
    harness.results.print_caveats([classifier._info])


if __name__ == "__main__":
    main()
