"""What a run is, and what it stores: checkpoints and their migrations, the log, the lock."""

import contextlib
import functools
import hashlib
import io
import json
import os
import re
import time
import zipfile
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from . import Record, Refusal, data, dcap, hct, processes, spectral

# A method is a module with the names that section 5 of `dcap.py` has. To add one, list it here.
METHODS: Record = {"dcap": dcap, "hct": hct}
_setting = dcap.setting
Model = dcap.Learner | hct.Cascade  # has `image_size`, `test_crop`, and `stages(images)` for (B, stages, D)


def setting_of(method: Any, phase: str, name: str) -> str:
    """What a setting such as "batch_size" is called for `phase`: a later phase's has a prefix."""
    return name if phase == method.PHASES[0] else f"{method.PHASES[1]}_{name}"


@dataclass(frozen=True)
class RunSettings:
    """Tasks, data and randomness"""

    seed: int = _setting(0, "of the weights, the data's order and the views")
    way: int = _setting(5, "classes in a task (both papers)")
    shot: tuple[int, ...] = _setting((1, 5), "examples of each class; DCAP fine-tunes a model for each (both papers)")
    queries: int = _setting(15, "queries of each class in validation, and in DCAP's test (the custom)")
    train_images: int = _setting(0, "images of each class to train on; 0: all")
    val_images: int = _setting(0, "images of each class that validation looks at; 0: all")
    mirror: bool = _setting(True, "mirror half the views; turn it off if a mirror image is another class")
    class_depth: int = _setting(1, "how many folders deep a class's folder lies; 2 for Omniglot's alphabet/character")

    def __post_init__(self) -> None:
        if self.way < 2 or min(*self.shot, self.queries, self.class_depth) < 1 or len({*self.shot}) < len(self.shot):
            raise Refusal("--way is 2 or more; --shot, --queries and --class-depth 1 or more; no shot comes twice")
        if 0 < self.val_images < max(self.shot) + self.queries:
            raise Refusal(f"a task needs {max(self.shot) + self.queries} images a class: raise --val-images")


@dataclass(frozen=True)
class Machine:
    """How the run is carried out (these may change on resuming)"""

    report: Literal["test", "val", "none"] = _setting("test", "the classes to score at the end")
    max_steps: int = _setting(0, "stop each phase at this step of its schedule; 0: at its end")
    accumulate: int = _setting(1, "pass each batch in this many parts, to save memory; batch norm then sees one part")
    precision: Literal["auto", "float32", "bfloat16", "float16"] = _setting(
        "auto", "auto is bfloat16 where the processor has it; else float16 on a GPU, and float32 on a CPU"
    )
    compile: bool = _setting(False, "use torch.compile")
    cache_gb: float = _setting(4, "keep a split's pixels in memory if they fit in this many GiB")
    log_every: int = _setting(20, "steps a line of log")
    save_every: int = _setting(1000, "steps between checkpoints, besides one each epoch")

    def __post_init__(self) -> None:
        if not (self.accumulate and self.log_every and self.save_every):
            raise Refusal("--accumulate, --log-every and --save-every must be 1 or more")


@dataclass(frozen=True)
class Run:
    """All that a command has decided. `planning.settle` makes it, and nothing changes it afterwards."""

    folder: Path
    method: Any  # one of `METHODS`
    settings: Any  # its `Settings`
    tasks: RunSettings
    machine: Machine
    device: torch.device
    workers: int
    dtype: torch.dtype  # of autocast's products
    splits: dict[str, data.Split]
    phases: list[str]  # to be trained by this command
    init: Record | None  # the checkpoint that --init names
    record: Record  # what each checkpoint says about the run


# ---- The format ------------------------------------------------------------------------------------

FORMAT = 3  # docs/training.md lists what a checkpoint holds
REQUIRED = set("format method phase settings run classes trained_on outside_data validation model".split())

# Stored runs outlive settings. One that a checkpoint lacks had today's default, unless it is listed here.
_FORMER_DEFAULTS: Record = {
    "dcap": dict(regressor_kernel=1, epsilon="printed"),
    "hct": dict(surrogate_lr=1.0, surrogate_decay=1.0),
}
# What formats 2 and 3 added to a checkpoint.
_ADDED: Record = dict(
    surveys={}, init_weights=None, new_classes=False, history={}, digests={}, source=None, new_classifier=False
)
# These are gone, and the code behaves as if they had these values. None of them acted on a first phase.
_RETIRED: Record = dict(test_scales=(1.0,), finetune_window=1.0, smoothing_gradient=False)


def load(path: Path) -> Record:
    """The plain data and tensors in one of our files. No code in it is ever run."""
    if not path.is_file():
        raise Refusal(f"there is no run, checkpoint or classifier at {path}")
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but does not read them
            if not archive.testzip():
                return dict(torch.load(path, map_location="cpu", weights_only=True))
    except (PermissionError, MemoryError):
        raise
    except Exception:  # a damaged file can raise anything
        raise Refusal(f"{path} is cut off, or is no checkpoint of this project") from None
    raise Refusal(f"{path} is damaged: its bytes do not match its checksums; copy it again")


def read_checkpoint(path: str | Path) -> Record:
    """A checkpoint of any released format, in today's."""
    return upgrade(load(Path(path)), Path(path))


def upgrade(stored: Record, path: Path) -> Record:
    """Check what was read from `path`, and bring it to today's format."""
    if not stored.keys() >= REQUIRED or stored["method"] not in METHODS:
        raise Refusal(f"{path} is no checkpoint of a run (tools/import_vit.py imports other ViTs)")
    method, version = METHODS[stored["method"]], stored["format"]
    defaults = asdict(method.Settings())
    settings = defaults | _FORMER_DEFAULTS.get(stored["method"], {}) | stored["settings"]
    run = asdict(RunSettings()) | stored["run"]

    # A run that a retired or corrected setting really shaped still opens, and its results say what differs.
    lost = {name: value for name, plain in _RETIRED.items() if (value := settings.pop(name, plain)) != plain}
    if settings.get("pooling") == "gap" or settings.get("base_loss") == "pooled":  # then ε never depended on A
        lost.pop("smoothing_gradient", None)
    if version < 3 and settings.get("pooling") == "released":
        lost["pooling"] = "released"
    notes = stored.get("notes", [])
    if lost and stored["phase"] != method.PHASES[0]:
        notes = [f"it was made with {lost}, which now acts otherwise or not at all (see docs/changelog.md)"]

    unknown = settings.keys() - defaults.keys()
    if version > FORMAT or unknown:
        raise Refusal(f"{path} is from a later or an altered version (format {version}, settings {[*unknown]})")

    return _ADDED | stored | dict(format=FORMAT, settings=settings, run=run, notes=notes, path=path)


@functools.cache
def source_hash() -> str:
    """A name for the code that is running. Settings do not show that someone has edited a method; this does."""
    names = *METHODS, "spectral", "data", "evaluate", "train", "harness/*"
    files = sorted(path for name in names for path in Path(__file__).parents[1].glob(f"{name}.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:12]


def fingerprint(weights: dict[str, Tensor]) -> str:
    """A name for these weights that does not depend on where they are stored."""
    content = b"".join(name.encode() + weights[name].numpy().tobytes() for name in sorted(weights))
    return hashlib.sha256(content).hexdigest()[:16]


# ---- From a checkpoint to a model ------------------------------------------------------------------


def last_stage(checkpoint: Record) -> int:
    """How many transformers a cascade's checkpoint holds; 1 for DCAP."""
    return len({name.split(".")[1] for name in checkpoint["model"] if name.startswith("sets.")}) or 1


def chosen_stage(checkpoint: Record) -> int:
    """The stage that did best on the validation classes. With no validation: an import's own, or the first."""
    return checkpoint.get("stage") or int(np.argmax(checkpoint["validation"] or [0])) + 1


def build_model(checkpoint: Record, stage: int | None = None, teacher: bool = False, one_view: bool = False) -> Model:
    """Rebuild a checkpoint's model, up to `stage`, in eval mode: no image affects another."""
    method, path = METHODS[checkpoint["method"]], checkpoint["path"]
    stage = stage or chosen_stage(checkpoint)
    if teacher and "teacher" not in checkpoint:
        raise Refusal(f"{path} has no teacher: leave out --teacher")
    if not 1 <= stage <= last_stage(checkpoint):
        raise Refusal(f"{path} has no stage {stage}: its last is {last_stage(checkpoint)}")
    try:
        settings = method.Settings(**checkpoint["settings"] | (method.ONE_VIEW if one_view else {}))
        model: Model = method.make_model(checkpoint["phase"], settings, len(checkpoint["classes"]["train"]))
        model.load_state_dict(checkpoint["teacher" if teacher else "model"])
    except (KeyError, TypeError, RuntimeError):
        raise Refusal(f"{path} is damaged: its weights do not fit its settings") from None
    if isinstance(model, hct.Cascade):
        del model.sets[stage:]
    problem = ailment(model.eval())
    if problem:  # it would still give labels, and with perfect scores
        raise Refusal(f"{path} cannot be used: {problem}")
    return model.requires_grad_(False)


@torch.no_grad()
def ailment(model: Model) -> str | None:
    """What is wrong with a model in eval mode, if it has diverged."""
    if not all(weight.isfinite().all() for weight in model.state_dict().values()):
        return "its weights are not finite"

    # Finite weights can be dead too, so show it three very different images.
    shape = 3, model.image_size, model.image_size
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    ramp = torch.linspace(-2, 2, noise.numel()).view(shape)
    with contextlib.suppress(spectral.Refusal):  # pooling refuses logits that are not finite
        features = model.stages(torch.stack([ramp, -ramp, noise]).to(next(model.parameters())))
        if features.norm(dim=-1).isfinite().all():
            directions = F.normalize(features, dim=-1)
            apart = (directions - directions[0]).norm(dim=-1).amax(dim=0)  # for each stage
            return "it gives every image the same feature" if apart.min() < 1e-3 else None
    return "its features are not finite"


# ---- The run folder --------------------------------------------------------------------------------


def phase_file(run: Path, phase: str | None) -> Path | None:
    """A phase's best checkpoint, or its last if it stopped before its first scheduled validation."""
    return next(filter(Path.exists, [run / f"{phase}-best.pt", run / f"{phase}-last.pt"]), None)


def phase_files(run: Path, shot: int = 1) -> dict[str, Path]:
    """A checkpoint of each of a folder's phases, the best for `shot` examples first."""
    names = {path.stem.rpartition("-")[0] for path in run.glob("*-*.pt")}
    ordered = [name for method in METHODS.values() for name in method.serving_order(names, shot)]
    return {name: path for name in ordered if (path := phase_file(run, name))}


def open_run(run: str | Path, shot: int = 1) -> Record:
    """The checkpoint `run`; or, of a folder, that of its latest phase for `shot` examples a class."""
    return read_checkpoint([*phase_files(Path(run), shot).values(), run][0])


def restore_best(folder: Path, phase: str) -> None:
    """A phase's first save writes its last checkpoint before its best. Finish that save if a kill cut it short."""
    best, last = folder / f"{phase}-best.pt", folder / f"{phase}-last.pt"
    if last.exists() and not best.exists():
        checkpoint = load(last)
        if checkpoint["best"] >= 0:
            del checkpoint["training"]
            write(best, checkpoint)


def lock(folder: Path) -> IO[str]:
    """Keep other runs out until the returned file is closed, or the process ends in any way."""
    folder.mkdir(parents=True, exist_ok=True)
    file = (folder / ".lock").open("a")
    try:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.register_at_fork(after_in_child=file.close)  # a loader's worker may outlive a killed run
    except BlockingIOError:
        raise Refusal(f"cannot train in {folder}: another run is using it; choose another --out") from None
    except (OSError, ImportError):
        data.say(f"warning: the file system of {folder} has no locks, so take care that no other run uses it")
    return file


def write(path: Path, content: bytes | Record) -> None:
    """Write bytes or a checkpoint. Whatever happens, `path` is the old file or the whole new one."""
    if isinstance(content, dict):
        buffer = io.BytesIO()
        torch.save(content, buffer)
        content = buffer.getvalue()
    if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
        path.write_bytes(content)
        return
    target = path.resolve()  # a link stays a link
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(target.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file)
        partial.replace(target)
    except OSError as error:
        raise Refusal(f"cannot write {path} ({error.strerror}); what was saved before is kept") from None
    finally:
        partial.unlink(missing_ok=True)


# ---- What a phase leaves behind as it trains -------------------------------------------------------


class Recorder:
    """One phase's log, progress line and checkpoints. `stepper` is a `train.Stepper`; `last` is where it stood."""

    def __init__(self, run: Run, stepper: Any, last: Record, images: int) -> None:
        self.run, self.stepper, self.phase = run, stepper, stepper.phase
        self.log = run.folder / "log.jsonl"
        self.images = images  # in a step, over all processes
        self.name, self.best = last["phase"], last["best"]
        self.terms: list[dict[str, Tensor]] = []  # since the last line, still on the device
        self.since = time.monotonic()
        self.began = self.since - last["seconds"]

        # The history gains an entry whenever a phase goes on in another way than before.
        now = {name: getattr(run.settings, setting_of(run.method, self.name, name)) for name in ("batch_size", "lr")}
        precision = str(run.dtype).removeprefix("torch.")
        now.update(
            processes=processes.ranks()[1], accumulate=stepper.accumulate, precision=precision, source=source_hash()
        )
        entries = last["history"].get(self.name, []) if last["step"] else []
        if not entries or not entries[-1].items() >= now.items():
            entries = [*entries, dict(now, step=last["step"])]
        self.record = dict(run.record, phase=self.name, steps=self.phase.steps, new_classifier=last["new_classifier"])
        self.record.update(history=last["history"] | {self.name: entries}, hardware=processes.hardware(run.device))
        processes.on_rank_zero(self._rewind, last["step"])

    def _rewind(self, step: int) -> None:
        """Before training from `step`, take back what the folder says about later steps."""
        self.log.touch()
        kept = b""
        for line in self.log.read_bytes().splitlines():
            ours = re.match(f'{{"phase": "{self.name}", "step": (\\d+)'.encode(), line)
            if not ours or int(ours[1]) <= step > 0:
                kept += line + b"\n"
        write(self.log, kept)
        self.log.with_name("results.json").unlink(missing_ok=True)

    def _log(self, step: int, values: Record) -> None:
        """Add a line to the log, and restart the clock of the pace."""

        def append() -> None:
            with self.log.open("a") as file:
                entry = dict(phase=self.name, step=step, epoch=round(step / self.phase.epoch_steps, 4), **values)
                print(json.dumps(entry), file=file)

        processes.on_rank_zero(append)
        self.since = time.monotonic()

    def flush(self, step: int, limit: int, saving: bool) -> None:
        """Log the mean of the waiting terms. Stop if they, or a model about to be saved, have diverged."""
        mine = {name: torch.stack([terms[name] for terms in self.terms]).mean().item() for name in self.terms[0]}
        pace = (time.monotonic() - self.since) / len(self.terms)
        self.terms.clear()

        problem = None if np.isfinite(mine["loss"]) else "its loss is not finite"
        if saving and not problem:  # the last step's loss came before the weights changed
            problem = ailment(self.phase.eval().export()["model"])
            self.phase.train()
        for theirs in filter(None, processes.gather(problem)):
            raise Refusal(
                f"{self.name} has diverged by step {step}: {theirs}. The last good checkpoint, if any, is kept. "
                "Try a lower learning rate in a new --out, or --precision float32"
            )

        means = dict(zip(mine, np.mean(processes.gather([*mine.values()]), axis=0).tolist(), strict=True))
        self._log(step, dict(means, images_per_second=self.images / pace, seconds=time.monotonic() - self.began))
        left = timedelta(seconds=round(pace * (limit - step)))
        self._say(step, f"loss {means['loss']:.3f}, {self.images / pace:,.0f} images/s, {left} left")

    def save(self, step: int, scores: Record, scheduled: bool) -> None:
        """Log `validate`'s scores, if any, and write the last checkpoint, and the best if this is it."""
        checkpoint = dict(
            self.record, step=step, best=self.best, validation=None, seconds=time.monotonic() - self.began
        )
        checkpoint |= scores | {kind: model.state_dict() for kind, model in self.phase.export().items()}
        is_best = False
        if scores:
            self._log(step, scores)
            self._say(step, ", ".join(f"{name} {np.round(score, 2)}" for name, score in scores.items()))
            # A tie goes to the later: easy classes may score 100% long before the model has learnt much.
            score = float(np.mean(scores["validation"]))
            is_best = score >= self.best
            if scheduled:
                self.best = checkpoint["best"] = max(score, self.best)
            else:  # where a run is stopped must not decide its best, but it may beat the start
                is_best &= self.best >= 0 and step < self.phase.epoch_steps
        processes.on_rank_zero(self._write, checkpoint, is_best)

    def _write(self, checkpoint: Record, is_best: bool) -> None:
        run = self.run
        best, last = (run.folder / f"{self.name}-{which}.pt" for which in ("best", "last"))
        whole = dict(checkpoint, training=self.stepper.state_dict())

        # If later phases were built on what is now replaced, they must start again. Their files are kept.
        for name in phase_files(run.folder) if last.exists() and (is_best or not best.exists()) else []:
            if name == self.name:  # the later ones come first
                break
            if run.method.parent(name, run.settings) != run.method.parent(self.name, run.settings):
                for path in run.folder.glob(f"{name}-*.pt"):
                    old = path.rename(path.with_suffix(f".{time.time_ns()}.old"))
                    data.say(f"note: {self.name} has trained on, so {name} is out of date, and is kept as {old}")

        # The best goes first, so a run that dies in between comes here again. But it never lies there alone.
        if is_best:
            if not last.exists():
                write(last, whole)
            write(best, checkpoint)
        write(last, whole)

    def _say(self, step: int, message: str) -> None:
        data.say(f"{self.name} {step}/{self.phase.steps}: {message}")
