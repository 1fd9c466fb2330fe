"""What a checkpoint holds, how older formats are upgraded, and the model that a checkpoint rebuilds."""

import functools
import hashlib
from dataclasses import asdict
from pathlib import Path
from typing import Any, TypedDict, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from . import Refusal, data, files, hct, methods, processes, readers, spectral
from .methods import METHODS, Model, Settings, Weights
from .settings import RunSettings, Values

# ---- The format ------------------------------------------------------------------------------------

FORMAT = 4
CLASSIFIER_FORMAT = 2  # `examples.write_classifier` shows what that holds


class RunInfo(TypedDict):
    """How a run was started: the fields of its `RunSettings`, and where its inputs were."""

    seed: int
    way: int
    shot: tuple[int, ...]
    queries: int
    train_images: int
    val_images: int
    mirror: bool
    class_depth: int
    data: str | None  # None for imported weights
    data_dir: str
    init: str | None
    flags: Values  # the flags that were typed, which a resumed run remembers


class SeenData(TypedDict):
    """The data that a run uses, and all data that its weights have seen, also before --init."""

    images: int  # the size of the run's training set
    surveys: dict[str, data.Summary]  # a summary of each of the run's splits
    trained_on: list[str]  # every class that the weights were trained on
    chosen_on: list[str]  # every class that they were validated on
    digests: dict[str, Tensor]  # a hash of every image that they were trained ("train") or validated ("val") on
    outside_data: str | None  # the name of other data than the run's that they saw
    init_weights: str | None  # the `fingerprint` of --init's weights
    new_classes: bool  # whether --init was trained on other classes, so that the run goes through every phase


class RunRecord(SeenData):
    """What every checkpoint of a run says about that run."""

    format: int
    method: str
    settings: Values
    run: RunInfo
    classes: readers.SplitClasses
    source: str | None  # the `source_hash` of the code that trained it
    notes: list[str]  # what every result of these weights must say


class HistoryEntry(TypedDict):
    """How a phase was trained from `step` onwards."""

    batch_size: int
    lr: float
    processes: int
    accumulate: int
    precision: str
    source: str
    step: int


class _OptionalKeys(TypedDict, total=False):
    teacher: Weights
    training: dict[str, Any]  # in PHASE-last.pt: the state of the phase, its optimiser and its loss scaler
    probe: Tensor  # what the model computed when it was saved; see `code_has_changed`
    model_phase: str  # if the phase never beat its parent's model, "model" is that model, and this is the parent
    held_out: float  # DCAP's accuracy on held-out training images
    held_out_descriptors: float
    stage: int  # of an import: the stage and the classifier that its authors evaluate
    classifier: str
    path: Path  # the file that it was read from; this is not stored


class Checkpoint(RunRecord, _OptionalKeys):
    """One saved moment of one phase. It holds only plain data and tensors, and rebuilds its model alone."""

    phase: str
    model: Weights
    step: int
    steps: int  # the length of the phase's schedule
    validation: list[float] | None  # each stage's validation accuracy at this step
    best: float  # the phase's best mean of those so far, or -1
    seconds: float
    hardware: str
    history: dict[str, list[HistoryEntry]]  # by phase
    new_classifier: bool  # whether the phase began with a random classifier


# ---- Reading, and migrations -----------------------------------------------------------------------

# Every format has these keys.
REQUIRED_KEYS = set("format method phase settings run classes trained_on outside_data validation model".split())

# A setting that a checkpoint lacks had today's default, unless it is listed here.
_FORMER_DEFAULTS: dict[str, Values] = {
    "dcap": dict(regressor_kernel=1, epsilon="printed"),
    "hct": dict(surrogate_lr=1.0, surrogate_decay=1.0),
}
# These settings are gone, and the code behaves as if they had these values. None of them acted on a first phase.
_RETIRED: Values = dict(test_scales=(1.0,), finetune_window=1.0, smoothing_gradient=False)


def read_checkpoint(path: str | Path) -> Checkpoint:
    """Read a checkpoint of any released format, and upgrade it to today's."""
    return upgrade(files.load(Path(path)), Path(path))


def upgrade(stored: dict[str, Any], path: Path) -> Checkpoint:
    """Check what was read from `path`, and bring it to today's format."""
    if not stored.keys() >= REQUIRED_KEYS or stored["method"] not in METHODS:
        raise Refusal(f"{path} is not a checkpoint of this project (tools/import_vit.py imports other ViTs)")
    defaults = asdict(METHODS[stored["method"]].Settings())
    settings = defaults | _FORMER_DEFAULTS.get(stored["method"], {}) | stored["settings"]
    if settings.get("backbone") == "resnet12":  # this setting has a former default too, but no other backbone has it
        settings["resnet"] = stored["settings"].get("resnet", "printed")
    unknown = sorted(settings.keys() - defaults.keys() - _RETIRED.keys())
    if stored["format"] > FORMAT or unknown:
        raise Refusal(f"{path} is from a later or an altered version (format {stored['format']}, settings {unknown})")

    # Older formats and imports lack some keys.
    checkpoint: dict[str, Any] = dict(
        images=0, surveys={}, digests={}, chosen_on=stored["classes"].get("val", []), init_weights=None
    )
    checkpoint.update(new_classes=False, new_classifier=False, source=None, notes=[], history={})
    checkpoint.update(step=0, steps=0, best=-1.0, seconds=0.0, hardware="")
    checkpoint.update(stored, format=FORMAT, path=path)
    checkpoint["settings"] = {name: settings[name] for name in defaults}
    no_inputs: Values = dict(data=None, data_dir=data.DATA_DIR, init=None, flags={})
    checkpoint["run"] = asdict(RunSettings()) | no_inputs | stored["run"]

    lost = _lost_settings(stored, settings)
    if lost:
        checkpoint["notes"] = [f"it was trained with {lost}, which now acts differently or not at all (see changelog)"]
    return cast(Checkpoint, checkpoint)


def _lost_settings(stored: dict[str, Any], settings: Values) -> Values:
    """The retired or corrected settings that really shaped a stored model. Its results must mention them."""
    if stored["phase"] == METHODS[stored["method"]].first:
        return {}
    lost = {name: settings[name] for name, value in _RETIRED.items() if settings.get(name, value) != value}
    if settings.get("pooling") == "gap" or settings.get("base_loss") == "pooled":
        lost.pop("smoothing_gradient", None)  # DCAP's ε did not depend on the attention, so it had no gradient
    if stored["format"] < 3 and settings.get("pooling") == "released":
        lost["pooling"] = "released"
    return lost


def upgrade_classifier(stored: dict[str, Any], path: Path) -> dict[str, Any]:
    """Check a saved classifier that was read from `path`, and bring it to today's format."""
    if stored.get("classifier_format") not in range(1, CLASSIFIER_FORMAT + 1):
        raise Refusal(f"{path} is not a saved classifier, or is from a later version")
    checkpoint = upgrade(stored["checkpoint"], path)
    about = {"unfinished": [], "notes": checkpoint["notes"], **stored["about"]}
    upgraded = dict(stored, checkpoint=checkpoint, about=about)
    if stored["classifier_format"] == 1:
        # Its features are of the images' centres. It has no thumbnails, and digests only for its last examples.
        count, digests = len(stored["paths"]), list(stored.get("known", {}))
        upgraded["whole_image"] = False
        upgraded["digests"] = [""] * (count - len(digests)) + digests
        upgraded["thumbnails"] = torch.zeros(count, 256, dtype=torch.uint8)
    return upgraded


def imported(method: str, phase: str, settings: Settings, model: Weights, origin: str) -> Checkpoint:
    """A checkpoint for weights that were trained elsewhere. Its results will say that they saw the data of `origin`."""
    stored: dict[str, Any] = dict(
        format=FORMAT,
        method=method,
        phase=phase,
        settings=asdict(settings),
        model=model,
        run={},
        classes={"train": []},
        trained_on=[],
        outside_data=origin,
        validation=None,
    )
    return upgrade(stored, Path(origin))


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    """Write a checkpoint, without the path that it was read from."""
    files.write(path, {key: value for key, value in checkpoint.items() if key != "path"})


@functools.cache
def source_hash() -> str:
    """A short hash of the source code that is running."""
    patterns = *METHODS, "spectral", "data", "evaluate", "train", "harness/*", "readers/*"
    root = Path(__file__).parents[1]
    paths = sorted(path for pattern in patterns for path in root.glob(f"{pattern}.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()[:12]


def fingerprint(weights: Weights) -> str:
    """A short hash of these weights, which does not depend on the file that holds them."""
    content = b"".join(name.encode() + weights[name].numpy().tobytes() for name in sorted(weights))
    return hashlib.sha256(content).hexdigest()[:16]


# ---- From a checkpoint to a model ------------------------------------------------------------------


def settings_of(checkpoint: Checkpoint, one_view: bool = False) -> Settings:
    """The checkpoint's settings, as its method's dataclass. With `one_view`, mirror images are not averaged in."""
    changes: Values = dict(mirror_pooling=False) if one_view else {}
    return METHODS[checkpoint["method"]].Settings(**checkpoint["settings"] | changes)


def plan_of(checkpoint: Checkpoint) -> methods.Plan:
    """The records of the checkpoint's phase, and of the phases before and after it."""
    shot = methods.shot_of(checkpoint["phase"]) or 1
    return METHODS[checkpoint["method"]].plan(settings_of(checkpoint), RunSettings(shot=(shot,)))


def last_stage(checkpoint: Checkpoint) -> int:
    """How many stages the checkpoint's model has: up to 3 for a cascade, and 1 for DCAP."""
    return plan_of(checkpoint)[checkpoint["phase"]].stages


def chosen_stage(checkpoint: Checkpoint) -> int:
    """The stage that is evaluated by default: the one that did best on the validation classes."""
    if "stage" in checkpoint:
        return checkpoint["stage"]
    if not checkpoint["validation"]:
        return 1
    return int(np.argmax(checkpoint["validation"])) + 1


def build_model(
    checkpoint: Checkpoint, stage: int | None = None, teacher: bool = False, one_view: bool = False
) -> Model:
    """Rebuild a checkpoint's model, up to `stage`. It is in eval mode, so no image affects another's features."""
    path = checkpoint["path"]
    stage = stage or chosen_stage(checkpoint)
    weights = _weights_of(checkpoint, teacher)
    if not 1 <= stage <= last_stage(checkpoint):
        raise Refusal(f"{path} has no stage {stage}: its last is {last_stage(checkpoint)}")

    phase = checkpoint.get("model_phase", checkpoint["phase"])
    classes = max(len(checkpoint["classes"]["train"]), 1)  # an import has none
    model = METHODS[checkpoint["method"]].make_model(phase, settings_of(checkpoint, one_view), classes)
    try:
        model.load_state_dict(weights)
    except (KeyError, TypeError, RuntimeError):
        raise Refusal(f"{path} has weights that do not fit its model: it is damaged, or the code has changed") from None
    if isinstance(model, hct.Cascade):
        del model.sets[stage:]
    model.eval().requires_grad_(False)

    symptom = how_it_diverged(model)
    if symptom:  # such a model would still give labels, and with perfect scores
        raise Refusal(f"{path} cannot be used: {symptom}")
    return model


def _weights_of(checkpoint: Checkpoint, teacher: bool) -> Weights:
    if teacher and "teacher" not in checkpoint:
        raise Refusal(f"{checkpoint['path']} has no teacher: leave out --teacher")
    return checkpoint["teacher"] if teacher else checkpoint["model"]


def for_labelling(checkpoint: Checkpoint, teacher: bool) -> Checkpoint:
    """A checkpoint of only one model, the student or the teacher, which does not average in mirror images."""
    single: Checkpoint = {
        **checkpoint,
        "model": _weights_of(checkpoint, teacher),
        "settings": asdict(settings_of(checkpoint, one_view=True)),
    }
    single.pop("teacher", None)
    single.pop("training", None)
    single["probe"] = probe(build_model(single, stage=1))
    return single


# ---- Checking a model on fixed images --------------------------------------------------------------


@torch.no_grad()
def _fixed_features(model: Model) -> Tensor:
    """The features (3, stages, D) that a model in eval mode gives three very different images, always the same."""
    shape = 3, model.image_size, model.image_size
    noise = torch.from_numpy(np.random.RandomState(0).random_sample(shape))  # NumPy never changes these numbers
    ramp = torch.linspace(0, 1, noise.numel()).view(shape)
    images = data.normalise(torch.stack([ramp, 1 - ramp, noise.float()]))
    weight = next(model.parameters())
    with processes.computing_in(torch.float32, weight.device):
        return methods.stage_features(model, images.to(weight)).cpu()


def how_it_diverged(model: Model) -> str | None:
    """The sign that a model in eval mode has diverged, or None if it is healthy."""
    if not all(weight.isfinite().all() for weight in model.state_dict().values()):
        return "its weights are not finite"
    try:
        features = _fixed_features(model)
    except spectral.Refusal:  # pooling refuses attention that is not finite
        return "its features are not finite"
    if not features.norm(dim=-1).isfinite().all():
        return "its features are not finite"

    directions = F.normalize(features, dim=-1)
    spread_of_each_stage = (directions - directions[0]).norm(dim=-1).amax(dim=0)
    return "it gives every image the same feature" if spread_of_each_stage.min() < 1e-3 else None


def probe(model: Model) -> Tensor:
    """A record of what a model in eval mode computes, for `code_has_changed`.

    It covers only the first stage, because rounding alone can change the clusters of spectral pooling.
    """
    return _fixed_features(model)[:, 0].clone()


def code_has_changed(checkpoint: Checkpoint) -> bool:
    """Does today's code compute other features from these weights than the code that saved them did?"""
    if "probe" not in checkpoint:
        return False
    then, now = checkpoint["probe"], probe(build_model(checkpoint, stage=1))
    # Processors round differently, by about a hundredth of this tolerance.
    return then.shape != now.shape or bool((now - then).norm() > 1e-3 * then.norm())
