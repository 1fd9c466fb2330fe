"""What a method must offer. `train.py` and `evaluate.py` use a method through these alone.

To add one, write a module that fits `Method`, and list it in `METHODS`.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from . import dcap, hct

Record = dict[str, Any]  # a checkpoint, or a row of results: plain data and tensors
Model = dcap.Learner | hct.Cascade  # has `image_size`, `test_crop`, and `stages(images)` for (B, stages, D)


class Phase(Protocol):
    """One stretch of training: an `nn.Module` that owns all its state, its loss and its update."""

    steps: int  # in the whole phase
    epoch_steps: int  # between validations

    def forward(self, views: list[Tensor], labels: Tensor, step: int) -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and the terms to log, from the batch that `Method.feed` asked for."""

    def make_optimizer(self) -> torch.optim.Optimizer:
        """An optimiser of all that the phase trains."""

    def update(
        self, optimizer: torch.optim.Optimizer, step: int, take_step: Callable[[], object] | None = None
    ) -> None:
        """After `backward`: set the rates, call `take_step`, and do whatever follows a step."""

    def export(self) -> dict[str, Any]:
        """The `Model`s to save. The one under "model" is validated and evaluated."""

    def measure(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Scores from 0 to 1, (B,) each, on the training classes' held-out images."""

    def diagnose(self, terms: dict[str, float], step: int) -> list[str]:
        """Warnings about failures that look like success, from the logged terms."""

    # The rest comes with being an `nn.Module`.
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...  # noqa: D102
    def to(self, device: torch.device) -> Any: ...  # noqa: D102
    def train(self, mode: bool = True) -> Any: ...  # noqa: D102
    def compile(self) -> None: ...  # noqa: D102
    def parameters(self) -> Iterator[nn.Parameter]: ...  # noqa: D102
    def buffers(self) -> Iterator[Tensor]: ...  # noqa: D102


class Method(Protocol):
    """A module such as `dcap.py`."""

    PHASES: tuple[str, str]  # what --phase calls its first phase and its second
    PRESETS: dict[str, Record]  # the settings that each --preset changes
    DEMO: Record  # and what "small" changes again on the demo set
    TEST_TASKS: int  # its paper's protocol
    TEST_ALL_QUERIES: bool
    CLASS_WEIGHTS: tuple[str, ...]  # how the names of a model's weights start, if they have a row for each class

    @property
    def FirstSettings(self) -> Any:
        """A frozen dataclass: the model and the first phase, with `epochs`, `batch_size` and `lr`."""

    @property
    def Settings(self) -> Any:
        """Its subclass, which adds the second phase, with `{PHASES[1]}_epochs` and so on."""

    def phase_names(self, settings: Any, shots: tuple[int, ...], /) -> list[str]:
        """A run's phases, in order."""

    def parent(self, name: str, settings: Any, /) -> str | None:
        """The phase that the phase `name` starts from."""

    def serving_order(self, names: Collection[str], shot: int, /) -> list[str]:
        """Those of `names` that are this method's phases, the best for `shot` examples first."""

    def feed(self, name: str, settings: Any, /) -> Record:
        """A phase's batches: `batch_size`, and `views` as arguments of `data.View`.

        For tasks, also `shot`, `queries` and perhaps `way`. `held_out` is a share of each class to
        keep back for `Phase.measure`. `serves` limits the numbers of shots that validate the phase.
        """

    def make_model(self, name: str, settings: Any, classes: int, /) -> Model:
        """The model that the phase `name` exports, with random weights."""

    def make_phase(
        self, name: str, settings: Any, classes: int, images: int, start: dict[str, Tensor] | None = None, /
    ) -> Phase:
        """The phase `name`, for a training set of that size, from the model's weights `start`."""

    def architecture(self, settings: Any, /) -> Record:
        """The settings that the first phase's weights fix, and that `--init` therefore takes from them."""

    def unused(self, settings: Any, first_trained: bool, /) -> dict[str, str]:
        """The settings that have no effect, each with the reason."""


METHODS: dict[str, Method] = {"dcap": dcap, "hct": hct}


def setting_of(method: Method, phase: str, name: str) -> str:
    """What "epochs", "batch_size" or "lr" is called for `phase`."""
    first, second = method.PHASES
    return name if phase == first else f"{second}_{name}"
