"""What the training loop asks of a method, of its phases and of its model; and the list of methods.

To add a method, write a module with the names that `Method` has, and add it to `METHODS`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import Field
from typing import Any, ClassVar, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from . import dcap, hct

Weights = dict[str, Tensor]  # a model's state dict
Values = dict[str, Any]  # the values of settings or flags, by name
_Self = TypeVar("_Self")


class Settings(Protocol):
    """A method's settings: a frozen dataclass, with a flag for each field.

    It has `epochs`, `batch_size` and `lr` for the first phase, and the same with the second phase's
    name in front, as in `finetune_lr`. The harness knows no other setting by name.
    """

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]


class _Module(Protocol):
    """The part of `nn.Module` that the harness uses. A protocol cannot inherit from a class."""

    def to(self: _Self, device: torch.device | str, /) -> _Self: ...
    def train(self: _Self, mode: bool = True) -> _Self: ...
    def eval(self: _Self) -> _Self: ...
    def requires_grad_(self: _Self, requires_grad: bool, /) -> _Self: ...
    def parameters(self) -> Iterator[nn.Parameter]: ...
    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]: ...
    def buffers(self) -> Iterator[Tensor]: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state_dict: Mapping[str, Any], /) -> object: ...
    def compile(self) -> None: ...


class Model(_Module, Protocol):
    """A module from images to features. A cascade has several stages, each with features of its own."""

    image_size: int  # the side of its input, in pixels
    test_crop: float  # the fraction of an image's shorter side that evaluation shows it

    def __call__(self, images: Tensor, /) -> Tensor:
        """Normalised images (B, 3, H, W) to the last stage's features (B, D)."""

    def stages(self, images: Tensor) -> Tensor:
        """Normalised images (B, 3, H, W) to every stage's features (B, stages, D)."""

    def keep_stages(self, count: int) -> None:
        """Drop all stages after the first `count`."""


class Phase(_Module, Protocol):
    """One phase of training: a module that owns all its state, returns its loss, and does its own update."""

    steps: int  # the length of the phase
    epoch_steps: int  # the steps between two validations
    lr: float  # the peak learning rate

    def __call__(self, views: list[Tensor], labels: Tensor, step: int, /) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and the terms to log, for a tensor of images for each size of view."""

    def make_optimizer(self) -> torch.optim.Optimizer:
        """A new optimiser for the weights that this phase trains."""

    def update(self, optimizer: torch.optim.Optimizer, step: int, take_step: Callable[[], object], /) -> None:
        """After `backward`: set the learning rates for `step`, perhaps clip, and call `take_step`."""

    def export(self) -> Mapping[str, Model]:
        """The models that a checkpoint stores: "model", and perhaps "teacher"."""


class PhaseWithHeldOut(Phase, Protocol):
    """A phase whose `Feed` holds training images back must also be able to score them."""

    def classify(self, images: Tensor) -> Tensor:
        """Its predictions for normalised images (B, 3, H, W), with a row for each image."""

    def measure(self, predictions: Tensor, labels: Any) -> dict[str, float]:
        """The scores to log, from the predictions for all held-out images."""


class Feed(NamedTuple):
    """The batches that a phase asks for. A method's `feed` returns these fields as a dict."""

    batch_size: int  # images, or tasks, in a step
    views: list[Values]  # the arguments of a `data.View`, for each size of view
    held_out: float = 0.0  # the fraction of each training class that is held back
    # A phase that trains on few-shot tasks also gives these.
    way: int = 0  # 0: the run's --way
    shot: int = 0
    queries: int = 0
    serves: Sequence[int] = ()  # the numbers of shots to validate with; by default, the run's --shot


class Method(Protocol):
    """A method is a module, such as `dcap.py`. In each function, `name` is a phase and `settings` its own."""

    @property
    def PHASES(self) -> tuple[str, str]:
        """What `--phase` calls its first and its second phase."""

    @property
    def CLASS_WEIGHTS(self) -> tuple[str, ...]:
        """The prefixes of the model's weights that have a row for each training class."""

    @property
    def PRESETS(self) -> Mapping[str, Mapping[str, object]]:
        """For "paper", "small" and "tuned", the settings that differ from the defaults."""

    @property
    def DEMO(self) -> Mapping[str, object]:
        """The settings that differ from "small" on the demo set."""

    @property
    def ONE_VIEW(self) -> Mapping[str, object]:
        """The settings with which a model does not average an image with its mirror image."""

    @property
    def Settings(self) -> type[Settings]:
        """All of its settings."""

    @property
    def FirstSettings(self) -> type[Any]:
        """The base class of `Settings`, with only the settings that shape the first phase."""

    TEST_TASKS: int  # how many tasks its paper scores
    TEST_ALL_QUERIES: bool  # whether its paper takes all other images of a class as queries

    def phase_names(self, settings: Any, shots: tuple[int, ...]) -> list[str]:
        """The phases of a run, in order."""

    def parent(self, name: str, settings: Any) -> str | None:
        """The phase whose best checkpoint this one starts from."""

    def starting_candidates(self, name: str, settings: Any) -> tuple[str, ...]:
        """Which of that checkpoint's models it may start from: "model" or "teacher"."""

    def serving_order(self, names: Collection[str], shot: int) -> list[str]:
        """Those of `names` that are its phases. The first is the one to evaluate with `shot` examples a class."""

    def feed(self, name: str, settings: Any) -> Values:
        """The fields of the phase's `Feed`."""

    def make_phase(self, name: str, settings: Any, classes: int, images: int, start: Weights) -> Phase:
        """The phase, for a training set of this size, from the weights `start`. What those lack is random."""

    def make_model(self, name: str, settings: Any, classes: int) -> Model:
        """The model that the phase exports, with random weights."""

    def stage_count(self, name: str, settings: Any) -> int:
        """How many stages that model has."""

    def architecture(self, name: str, settings: Any) -> Values:
        """The settings that the phase's weights fix. `--init` inherits them, and refuses flags that differ."""

    def inherited(self, name: str, settings: Any) -> Values:
        """Further settings that `--init` inherits, unless a flag changes them."""


METHODS: dict[str, Method] = {"dcap": dcap, "hct": hct}


def feed_of(method: Method, phase: str, settings: Settings) -> Feed:
    """The batches that `phase` asks for."""
    return Feed(**method.feed(phase, settings))


def ancestors(method: Method, phase: str, settings: Settings) -> list[str]:
    """The phases that `phase` is built on, from its parent back to the first."""
    parent = method.parent(phase, settings)
    return [parent, *ancestors(method, parent, settings)] if parent else []


def setting_of(method: Method, phase: str, name: str) -> str:
    """What a setting such as "batch_size" is called for `phase`, such as "finetune_batch_size"."""
    first, second = method.PHASES
    return name if phase == first else f"{second}_{name}"
