"""A run's data: read once, checked against what the run needs and recorded, and cut into batches."""

import contextlib
from pathlib import Path

import numpy as np

from . import cli, data, processes
from .methods import Record, setting_of
from .planning import Run


def share_splits(run: Run, recorded: dict[str, list[str]] | None) -> dict[str, data.Split]:
    """Read the data once on each node, and hand it to the node's other processes in shared memory."""
    about = run.record["run"]
    processes.on_rank_zero(lambda: data.locate(about["data"], about["data_dir"]))  # it may be downloaded
    return processes.share_on_node(lambda: read_splits(run, recorded))


def read_splits(run: Run, recorded: dict[str, list[str]] | None) -> dict[str, data.Split]:
    """Read the splits, and refuse now whatever would stop the run later."""
    about, tasks = run.record["run"], run.tasks
    _check_exists(about["data"], is_remembered=run.args.data is None)

    def load(name: str) -> data.Split:
        return data.load_split(about["data"], name, about["data_dir"], recorded, tasks.class_depth)

    used = ["train", "val", "test"] if run.args.report == "test" else ["train", "val"]
    splits = {name: load(name) for name in used}
    for name in used[1:]:
        data.check_tasks(splits[name], name, tasks.way, max(tasks.shot) + tasks.queries, "--shot or --queries")
    for name in run.phases:
        _check_batches(run, name, splits["train"])

    # Keep no more pixels than the smallest crop of any phase needs.
    phases = run.method.phase_names(run.settings, tasks.shot)
    views = [data.View(**view) for name in phases for view in run.method.feed(name, run.settings)["views"]]
    size = max(max(view.size, view.within) for view in views)
    side = max(view.side_needed() for view in views)
    limit = None if run.args.cache_gb is None else int(run.args.cache_gb * 2**30)
    for name in used:
        split = splits[name] = splits[name].decoded(side, limit)
        data.say(f"{name}: {split.describe(size)}")
        if split.pixels is None and name != "test":
            needed = np.ceil(3 * (split.spans[:, 1] * split.spans[:, 2]).sum() / 2**30)
            data.say(f"note: {name} is read from its files each time; --cache-gb {needed:.0f} would keep it in memory")

    # An unused test split need not exist, but if it does, the run records it.
    if "test" not in splits:
        with contextlib.suppress(data.Refusal):
            splits["test"] = load("test")
    return splits


def _check_exists(source: str, is_remembered: bool) -> None:
    if is_remembered and source not in data.NAMED and not Path(source).exists():
        raise data.Refusal(f"the run's data is not at {source}: say where it is with --data")


def _check_batches(run: Run, name: str, train: data.Split) -> None:
    """Refuse a phase whose batches cannot be made."""
    feed = run.method.feed(name, run.settings)
    batch, world = feed["batch_size"], processes.ranks()[1]
    which = cli.flag(setting_of(run.method, name, "batch_size"))
    if batch % world:
        raise data.Refusal(f"{world} processes cannot share {name}'s batch of {batch}: change {which}")
    episode = _episode(run, feed)
    if episode and feed.get("way", 0) > len(train.classes):
        raise data.Refusal(f"there are only {len(train.classes)} train classes: lower --finetune-way")
    if episode:
        data.check_tasks(train, "train", *episode, "--shot or --finetune-queries")
    images = len(hold_out(train, feed)[0])
    if not episode and batch > images:
        raise data.Refusal(f"a batch of {batch} exceeds the {images} training images: lower {which}")


def note_data(run: Run, splits: dict[str, data.Split], earlier: Record | None) -> None:
    """Put the data in the run's record, and refuse data that has changed under the run."""
    train = splits["train"]
    classes = {name: split.classes for name, split in splits.items()}
    surveys: Record = {}

    def survey() -> None:
        for name, split in splits.items():
            with contextlib.suppress(data.Refusal):  # only an unused test split has not been read yet
                surveys[name] = split.surveyed()._asdict()

    processes.on_rank_zero(survey)
    surveys = processes.gather(surveys)[0]
    trained_on = {*train.classes, *(run.init["trained_on"] if run.init else [])}

    if earlier:
        has_changed = f"{run.record['run']['data']} has changed, or is other data than the run's"
        if (earlier["classes"]["train"], earlier["images"]) != (train.classes, len(train)):
            raise data.Refusal(
                f"{has_changed}: that had {earlier['images']} training images in "
                f"{len(earlier['classes']['train'])} classes; restore it, or choose another --out"
            )
        for name in earlier["surveys"].keys() - {"test"}:  # format 1 has none
            if earlier["surveys"][name]["fingerprint"] != surveys[name]["fingerprint"]:
                raise data.Refusal(f"{has_changed}: the {name} images differ; restore them, or choose another --out")
        classes = {**earlier["classes"], **classes}
        surveys = {**earlier["surveys"], **surveys}
        trained_on.update(earlier["trained_on"])
    run.record.update(classes=classes, surveys=surveys, images=len(train), trained_on=sorted(trained_on))


def hold_out(split: data.Split, feed: Record) -> tuple[data.Split, data.Split]:
    """The images that a phase trains on, and the share of each class that it keeps back."""
    held_of_class = (np.bincount(split.labels) * feed.get("held_out", 0)).astype(int)
    held = split.places() < held_of_class[split.labels]
    return split.subset(~held), split.subset(held)


def make_batches(run: Run, feed: Record, split: data.Split) -> data.Batches:
    """This process's share of the batches that a phase's `feed` asks for."""
    views = [data.View(**view, mirror=run.tasks.mirror) for view in feed["views"]]
    return data.Batches(split, views, feed["batch_size"], _episode(run, feed), run.tasks.seed, *processes.ranks())


def _episode(run: Run, feed: Record) -> tuple[int, int] | None:
    """The classes in a training task and the images of each, if the phase trains on tasks."""
    if "shot" not in feed:
        return None
    return feed.get("way") or run.tasks.way, feed["shot"] + feed["queries"]


def run_split(
    checkpoint: Record,
    name: str,
    source: str | None = None,
    data_dir: str | None = None,
    class_depth: int | None = None,
    recorded: dict[str, list[str]] | None = None,
) -> data.Split:
    """A split of `source`, or of the run's own data. Warns of classes that the model was trained on.

    `recorded` has the run's classes if `source` is known to be its data, wherever that now lies.
    """
    run = checkpoint["run"]
    if not source and run["data"] is None:
        raise data.Refusal(f"{checkpoint['path']} was imported and has no data of its own: give --data")
    _check_exists(source or run["data"], is_remembered=not source)
    source, data_dir = source or run["data"], data_dir or run["data_dir"]
    processes.on_rank_zero(lambda: data.locate(source, data_dir))

    is_own = run["data"] and data.identify(source) == data.identify(run["data"])
    if recorded or (is_own and class_depth in (None, run["class_depth"])):
        split = data.load_split(source, name, data_dir, recorded or checkpoint["classes"], run["class_depth"])
    else:
        split = data.load_split(source, name, data_dir, None, class_depth or 1)
    warn_of_overlap(checkpoint, split)
    return split


def warn_of_overlap(checkpoint: Record, split: data.Split) -> None:
    """Say so if the model was trained on some of the split's classes."""
    seen = set(map(data.key, split.classes)) & set(map(data.key, checkpoint["trained_on"]))
    if seen:
        data.say(
            f"warning: {len(seen)} of these {len(split.classes)} classes were trained on by {checkpoint['path']}, "
            f"so this is no few-shot result: {', '.join(sorted(seen)[:12])}"
        )
