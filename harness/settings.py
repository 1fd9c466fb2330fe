"""The settings that all methods share. Each is a flag of `train.py`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeVar

from . import Refusal, dcap

Values = dict[str, Any]  # the values of settings or flags, by name
_setting = dcap.setting
_Dataclass = TypeVar("_Dataclass")


@dataclass(frozen=True)
class RunSettings:
    """Tasks, data and randomness"""

    seed: int = _setting(0, "random seed for the initial weights, the order of the data and the augmentation")
    way: int = _setting(5, "number of classes in a few-shot task")
    shot: tuple[int, ...] = _setting((1, 5), "numbers of labelled examples per class to validate and test with")
    queries: int = _setting(
        15, "query images per class in a task; HCTransformers' final test uses all remaining images"
    )
    train_images: int = _setting(0, "train on only this many images of each class; 0 means all")
    val_images: int = _setting(0, "validate on only this many images of each class; 0 means all")
    mirror: bool = _setting(True, "flip training images at random; turn this off if a mirror image is another class")
    class_depth: int = _setting(1, "how many folders deep the class folders lie; 2 for Omniglot's alphabet/character")

    def __post_init__(self) -> None:
        if self.way < 2:
            raise Refusal("--way must be 2 or more")
        if min(*self.shot, self.queries, self.class_depth) < 1:
            raise Refusal("--shot, --queries and --class-depth must be 1 or more")
        if len(set(self.shot)) < len(self.shot):
            raise Refusal("--shot has the same number twice")
        if 0 < self.val_images < self.images_per_class:
            raise Refusal(f"a task needs {self.images_per_class} images of each class: raise --val-images")

    @property
    def images_per_class(self) -> int:
        """How many images of each class the largest validation task takes."""
        return max(self.shot) + self.queries


@dataclass(frozen=True)
class Machine:
    """How the run is carried out (these may change when it is resumed)"""

    report: Literal["test", "val", "none"] = _setting("test", "which classes to score the finished run on")
    max_steps: int = _setting(0, "stop each phase after this many steps, with its schedule unchanged; 0 means no limit")
    accumulate: int = _setting(
        1, "split each batch into this many parts and add up their gradients, to save memory; batch norm sees one part"
    )
    precision: Literal["auto", "float32", "bfloat16", "float16"] = _setting(
        "auto", "precision of training; auto is bfloat16 if the hardware has it, else float16 (GPU) or float32 (CPU)"
    )
    compile: bool = _setting(False, "compile the network with torch.compile")
    cache_gb: float = _setting(4, "keep a split's decoded images in memory if they fit in this many GiB")
    log_every: int = _setting(20, "number of steps between two lines of the log")
    save_every: int = _setting(1000, "number of steps between two checkpoints; one is also saved after each epoch")

    def __post_init__(self) -> None:
        if min(self.accumulate, self.log_every, self.save_every) < 1:
            raise Refusal("--accumulate, --log-every and --save-every must be 1 or more")


def names_in(*kinds: Any) -> list[str]:
    """The names of the settings in these dataclasses."""
    return [field.name for kind in kinds for field in fields(kind)]


def fill(kind: type[_Dataclass], values: Mapping[str, object]) -> _Dataclass:
    """Make the dataclass `kind` from those of the `values` that it has. Its other fields keep their defaults."""
    return kind(**{name: values[name] for name in names_in(kind) if name in values})
