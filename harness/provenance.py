"""Which data a model has seen, and what that means for a split that it is scored on.

Data is recognised by its content, and never by its path: classes by their names, and images by their digests.
"""

import contextlib
import glob
from pathlib import Path

import numpy as np
import torch

from . import Refusal, checkpoints, data, processes, readers, say
from .checkpoints import Checkpoint, SeenData

Splits = dict[str, data.Split]

# ---- Is this the weights' own data? ----------------------------------------------------------------


def open_data(
    source: str, names: list[str], data_dir: str, class_depth: int | None, checkpoint: Checkpoint | None
) -> data.Dataset:
    """Open the data on which a checkpoint's weights will be trained or scored, for the splits in `names`."""
    processes.on_rank_zero(data.locate, source, data_dir)  # only one process may download the data
    if checkpoint is None:
        return data.open_dataset(source, names, data_dir, class_depth or 1)
    known_classes = {name for classes in checkpoint["classes"].values() for name in classes}
    return data.open_dataset(source, names, data_dir, class_depth or _class_depth_in(source, checkpoint), known_classes)


def _class_depth_in(source: str, checkpoint: Checkpoint) -> int:
    """The checkpoint's --class-depth if `source` has folders such as its Greek/alpha; otherwise 1."""
    depth = checkpoint["run"]["class_depth"]
    if depth == 1:
        return 1
    one_class = glob.escape(checkpoint["classes"]["train"][0])
    # Look a few folders down, past split folders and the like. Unlike "**", a "*" follows links.
    patterns = ["*/" * level + one_class for level in range(5)]
    return depth if any(any(Path(source).glob(pattern)) for pattern in patterns) else 1


def is_own_data(checkpoint: Checkpoint, dataset: data.Dataset) -> bool:
    """Were the weights trained on this data? It must have the same class names, and mostly the same images.

    Training and evaluation both ask this, and nothing else. A folder that has lost a few classes still counts.
    """
    their_classes = set(checkpoint["classes"]["train"])
    our_classes = set(dataset.with_split(checkpoint["classes"]).without_missing_classes().classes["train"])
    if not our_classes <= their_classes or len(our_classes) <= len(their_classes) / 2:
        return False
    if "train" not in checkpoint["digests"]:  # with no record of the images, the names must do
        return True

    # An even sample of the images is enough. Either side may be a small part of the other, as with --train-images.
    train = dataset.of_classes(our_classes)
    smaller_count = min(len(train), checkpoint["images"])
    stride = max(smaller_count // 50, 1)
    digests = []
    for index in range(0, len(train), stride):
        with contextlib.suppress(Refusal):  # a damaged training image must not stop the test classes from being scored
            image = train.subset(np.array([index])).decoded(side=64, cache_bytes=0)
            digests.append(image.digests[0])
    shared_count = stride * np.isin(digests, checkpoint["digests"]["train"]).sum()
    return bool(shared_count > smaller_count / 2)


# ---- What a run has seen ---------------------------------------------------------------------------


def of_new_run(splits: Splits, init: Checkpoint | None = None, is_own_data: bool = False) -> SeenData:
    """What the weights of a new run will have seen: its own data, and all that its `init` saw."""
    train, val = splits["train"], splits["val"]
    seen = SeenData(
        images=len(train),
        surveys={name: split.summary for name, split in splits.items()},
        trained_on=sorted(train.classes),
        chosen_on=sorted(val.classes),
        digests={name: torch.tensor(splits[name].digests).unique() for name in ("train", "val")},
        outside_data=None,
        init_weights=None,
        new_classes=False,
    )
    if init is None:
        return seen

    seen["trained_on"] = sorted({*train.classes, *init["trained_on"]})
    seen["chosen_on"] = sorted({*val.classes, *init["chosen_on"]})
    for name, digests in init["digests"].items():
        seen["digests"][name] = torch.cat([seen["digests"][name], digests]).unique()
    seen["init_weights"] = checkpoints.fingerprint(init["model"])

    # An imported ViT has learnt from far more data than any run here, so it takes the place of stage 1.
    is_imported_vit = init["method"] == "hct" and not init["trained_on"]
    has_same_classes = is_own_data and init["classes"]["train"] == train.classes
    seen["new_classes"] = not has_same_classes and not is_imported_vit

    seen["outside_data"] = init["outside_data"]
    saw_more_images = len(train) < 0.9 * init["images"]
    if not init["outside_data"] and (not has_same_classes or saw_more_images):
        seen["outside_data"] = Path(init["run"]["data"] or "").name
    return seen


def of_resumed_run(splits: Splits, previous: Checkpoint) -> SeenData:
    """What a run had seen by its `previous` checkpoint. Other training or validation images are refused."""
    train = splits["train"]
    changed = [name for name in ("train", "val") if is_another_copy(previous, splits[name], name)]
    if (previous["classes"]["train"], previous["images"]) != (train.classes, len(train)):
        changed.append("train")
    if changed:
        raise Refusal(
            f"the {changed[0]} images have changed, or are other data than the run's, which had "
            f"{previous['images']} training images: restore them, or choose another --out"
        )

    now = of_new_run(splits)
    return SeenData(
        images=now["images"],
        surveys=previous["surveys"] | now["surveys"],
        trained_on=sorted({*previous["trained_on"], *now["trained_on"]}),
        chosen_on=previous["chosen_on"],
        digests=previous["digests"] or now["digests"],
        outside_data=previous["outside_data"],
        init_weights=previous["init_weights"],
        new_classes=previous["new_classes"],
    )


def is_another_copy(checkpoint: Checkpoint, split: data.Split, name: str) -> bool:
    """Does `split` differ at all from the split `name` that the checkpoint's run recorded?"""
    return name in checkpoint["surveys"] and checkpoint["surveys"][name] != split.summary


# ---- Leaks -----------------------------------------------------------------------------------------


def leaks(seen: SeenData, split: data.Split, name: str) -> list[str]:
    """Notes on all that makes the split `name` less new to a model than it should be. Too many copies are refused."""
    # A class's name shows that the model has seen it, even if the images differ.
    uses = {"trained": ("train", seen["trained_on"])}
    if name in ("test", "all"):
        uses["validated"] = ("val", seen["chosen_on"])

    notes = []
    is_seen_image = np.zeros(len(split), bool)
    is_in_seen_class = np.zeros(len(split), bool)
    for verb, (use, class_names) in uses.items():
        is_seen_class = np.isin(_comparable(split.classes), _comparable(class_names))
        is_seen_image |= np.isin(split.digests, seen["digests"].get(use, []))
        is_in_seen_class |= is_seen_class[split.labels]
        if is_seen_class.any():
            copies = (is_seen_image & is_seen_class[split.labels]).sum()
            notes.append(_seen_classes_note(verb, np.array(split.classes)[is_seen_class], len(split.classes), copies))

    # A digest shows a copy under any name. The classes in the notes above are already accounted for.
    is_copy = (is_seen_image | _repeats_an_earlier_image(split)) & ~is_in_seen_class
    if is_copy.any():
        notes.append(_copies_note(split, name, is_copy))
    return notes


def _comparable(names: list[str]) -> list[str]:
    return [readers.comparable(name) for name in names]


def _seen_classes_note(verb: str, seen_classes: np.ndarray, all_classes: int, copies: int) -> str:
    note = f"the model was {verb} on {len(seen_classes)} of these {all_classes} classes"
    if copies:
        note += f", including copies of {copies:,} of these images"
    return f"{note}, so this is not a fair few-shot test: {', '.join(seen_classes[:12])}"


def _repeats_an_earlier_image(split: data.Split) -> np.ndarray:
    _, first_occurrences = np.unique(split.digests, return_index=True)
    is_repeat = np.ones(len(split), bool)
    is_repeat[first_occurrences] = False
    return is_repeat


def _copies_note(split: data.Split, name: str, is_copy: np.ndarray) -> str:
    """Count the copies. The real benchmarks have a few, but over a tenth of a class is refused."""
    copies_per_class = np.bincount(split.labels, weights=is_copy)
    class_sizes = np.bincount(split.labels)
    images = "images" if name == "all" else f"{name} images"
    note = f"{is_copy.sum():,} of the {len(split):,} {images} are copies, of each other or of images that the model saw"

    allowed_per_class = np.maximum(class_sizes / 10, 1)
    if is_copy.mean() > 0.1 or any(copies_per_class > allowed_per_class):
        for path in split.paths[is_copy]:
            say(f"copy: {path}")
        raise Refusal(f"{note}. That is over a tenth of a class: remove the files listed above")

    worst_class = (copies_per_class / class_sizes).argmax()
    example = split.paths[is_copy & (split.labels == worst_class)][0]
    return f"{note}, such as {example}"
