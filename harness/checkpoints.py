"""Checkpoints and their format; the run folder, with its lock and its log."""

import contextlib
import hashlib
import io
import json
import os
import shutil
import sqlite3
import zipfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from . import data, hct, spectral
from .flags import RunSettings
from .methods import METHODS, Model, Record, setting_of

# ---- The format ------------------------------------------------------------------------------------

FORMAT = 2  # docs/training.md lists what a checkpoint holds
REQUIRED = {"method", "phase", "settings", "run", "classes", "trained_on", "outside_data", "validation", "model"}


def load(path: Path, check: bool = True) -> Record:
    """The plain data and tensors in one of our files. No code in it is ever run.

    Without `check`, tensors are read only if they are used, and damage to them goes unnoticed.
    """
    if not path.is_file():
        raise data.Refusal(f"there is no run or checkpoint at {path}")
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but does not read them
            is_damaged = check and archive.testzip()
        content = None if is_damaged else torch.load(path, map_location="cpu", weights_only=True, mmap=not check)
    except (PermissionError, MemoryError):
        raise
    except Exception:  # a damaged file can raise anything
        raise data.Refusal(f"{path} is cut off, or is no checkpoint of this project") from None
    if is_damaged:
        raise data.Refusal(f"{path} is damaged: its bytes do not match its checksums; copy it again")
    return content if isinstance(content, dict) else {}


def is_classifier(path: Path) -> bool:
    """Is this a file that `evaluate.Classifier.save` wrote?"""
    try:
        return "classifier_format" in load(path, check=False)
    except data.Refusal:
        return False


def read_checkpoint(path: Path, check: bool = True) -> Record:
    """A checkpoint of any released format, in today's."""
    return upgrade(load(path, check), path)


def upgrade(checkpoint: Record, path: Path) -> Record:
    """Check what was read from `path`, and add what its format did not yet have."""
    if "classifier_format" in checkpoint:
        raise data.Refusal(f"{path} is a saved classifier, not a run: give it --query")
    version = checkpoint.get("format")
    if isinstance(version, int) and version > FORMAT:
        raise data.Refusal(f"{path} has format {version}, and this version reads up to {FORMAT}: upgrade")
    if version not in range(1, FORMAT + 1) or not checkpoint.keys() >= REQUIRED or checkpoint["method"] not in METHODS:
        raise data.Refusal(f"{path} is no checkpoint of this project (tools/import_vit.py imports other ViTs)")
    method = METHODS[checkpoint["method"]]

    # A new setting's default is how the code behaved before it had that setting.
    settings = {**asdict(method.Settings()), **checkpoint["settings"]}
    run = {**asdict(RunSettings()), **checkpoint["run"]}
    unknown = settings.keys() - asdict(method.Settings()).keys()
    if unknown:
        raise data.Refusal(f"{path} has the setting {min(unknown)}, which this version lacks: upgrade")

    # Format 2 added these. Of how a phase was trained, format 1 knows only a part.
    added: Record = dict(surveys={}, init_weights=None, new_classes=False, history={})
    if version == 1 and checkpoint.get("hardware"):
        phase = checkpoint["phase"]
        known = {name: settings[setting_of(method, phase, name)] for name in ("batch_size", "lr")}
        processes = int(checkpoint["hardware"].split()[0])
        added["history"] = {phase: [dict(step=0, **known, processes=processes, accumulate=None, precision=None)]}
    return {**added, **checkpoint, "format": FORMAT, "settings": settings, "run": run, "path": path}


def only_model(checkpoint: Record, teacher: bool) -> Record:
    """As much of a checkpoint as rebuilds one model: nothing for resuming, and no path."""
    kept = {name: checkpoint[name] for name in ("format", *sorted(REQUIRED))}
    return dict(kept, run={}, model=checkpoint["teacher" if teacher else "model"])


def fingerprint(weights: dict[str, Tensor]) -> str:
    """A name for these weights that does not depend on where they are stored."""
    digest = hashlib.sha256()
    for name in sorted(weights):
        digest.update(name.encode() + weights[name].numpy().tobytes())
    return digest.hexdigest()[:16]


def lineage_from(start: Record | None) -> list[int]:
    """The steps of all the checkpoints that a phase is built on, if it starts from `start`."""
    return [*start["lineage"], start["step"]] if start else []


# ---- From a checkpoint to a model ------------------------------------------------------------------


def last_stage(checkpoint: Record) -> int:
    """How many transformers a cascade's checkpoint holds; 1 for DCAP."""
    return len({name.split(".")[1] for name in checkpoint["model"] if name.startswith("sets.")}) or 1


def chosen_stage(checkpoint: Record) -> int:
    """The stage that did best on the validation classes; the first if none has been validated."""
    return int(np.argmax(checkpoint["validation"] or [0])) + 1


def build_model(checkpoint: Record, stage: int | None = None, teacher: bool = False) -> Model:
    """Rebuild a checkpoint's model, up to `stage`, in eval mode: no image affects another."""
    method, path = METHODS[checkpoint["method"]], checkpoint["path"]
    if teacher and "teacher" not in checkpoint:
        raise data.Refusal(f"{path} has no teacher: leave out --teacher")
    try:
        settings = method.Settings(**checkpoint["settings"])
        model = method.make_model(checkpoint["phase"], settings, len(checkpoint["classes"]["train"]))
        model.load_state_dict(checkpoint["teacher" if teacher else "model"])
    except (KeyError, TypeError, RuntimeError):
        raise data.Refusal(f"{path} is damaged: its weights do not fit its settings") from None
    if not all(weight.sum().isfinite() for weight in model.state_dict().values()):
        raise data.Refusal(f"{path} has weights that are not finite: its training diverged, or it is damaged")

    stage = chosen_stage(checkpoint) if stage is None else stage
    if not 1 <= stage <= last_stage(checkpoint):
        raise data.Refusal(f"{path} has no stage {stage}: its last is {last_stage(checkpoint)}")
    if isinstance(model, hct.Cascade):
        del model.sets[stage:]
    return model.eval().requires_grad_(False)


def with_one_view(checkpoint: Record) -> Record:
    """The checkpoint, set to embed an image from one view, as both papers do. Only DCAP can take more."""
    if checkpoint["method"] != "dcap":
        return checkpoint
    settings = {**checkpoint["settings"], "mirror_pooling": False, "test_scales": (1.0,)}
    return {**checkpoint, "settings": settings}


def load_model(run: str | Path, shot: int = 1, stage: int | None = None, teacher: bool = False) -> Model:
    """A run's or a checkpoint's model, from images (B, 3, H, W) to features (B, D).

    `data.prepare(photos, model.image_size, model.test_crop)` makes its input from Pillow images.
    """
    return build_model(read_checkpoint(find_checkpoint(run, shot)), stage, teacher)


@torch.no_grad()
def ailment(model: Model) -> str | None:
    """What is wrong with a model in eval mode, if it has diverged. Its weights may well be finite."""
    size = model.image_size
    ramp = torch.linspace(-2, 2, 3 * size * size).view(3, size, size)
    noise = torch.randn(3, size, size, generator=torch.Generator().manual_seed(0))
    images = torch.stack([ramp, -ramp, noise]).to(next(model.parameters()))
    try:
        features = model.stages(images).cpu()
    except spectral.Refusal:  # pooling has met a logit that is not finite
        return "its features are not finite"
    if not features.norm(dim=-1).isfinite().all():
        return "its features are not finite"
    directions = F.normalize(features.double(), dim=-1)
    apart = (directions - directions[0]).norm(dim=-1).amax(dim=0)  # for each stage
    return "it gives every image the same feature" if apart.min() < 1e-3 else None


# ---- The run folder --------------------------------------------------------------------------------


def phase_file(run: Path, phase: str) -> Path | None:
    """A phase's best checkpoint, or its last if it stopped before its first scheduled validation."""
    for path in (run / f"{phase}-best.pt", run / f"{phase}-last.pt"):
        if path.exists():
            return path
    return None


def phase_files(run: Path, shot: int = 1) -> list[Path]:
    """A checkpoint of each of a folder's phases, the best for `shot` examples first."""
    names = {path.stem.rpartition("-")[0] for path in run.glob("*-*.pt")}
    paths = [phase_file(run, name) for method in METHODS.values() for name in method.serving_order(names, shot)]
    return [path for path in paths if path]


def latest_checkpoint(folder: Path) -> Record | None:
    """The checkpoint of a folder's latest phase, if it holds a run."""
    paths = phase_files(folder)
    return read_checkpoint(paths[0]) if paths else None


def describe_run(run: str | Path) -> Record:
    """A checkpoint of a run, or the file `run`, to look up its settings and data in. Its weights are not read."""
    paths = phase_files(Path(run)) if Path(run).is_dir() else [Path(run)]
    if not paths:
        raise data.Refusal(f"{run} holds no checkpoint")
    return read_checkpoint(paths[0], check=False)


def find_checkpoint(run: str | Path, shot: int = 1) -> Path:
    """The checkpoint that a run offers for `shot` examples a class: that of its latest phase."""
    run = Path(run)
    if not run.is_dir():
        return run
    for path in phase_files(run, shot):
        if not _is_stale(path):
            return path
        data.say(f"warning: {path} is passed over: the phase before it has trained on since; train.py will renew it")
    raise data.Refusal(f"{run} holds no checkpoint")


def _is_stale(path: Path) -> bool:
    """Was this checkpoint built on an earlier state of a phase in its folder?"""
    checkpoint = read_checkpoint(path, check=False)
    method = METHODS[checkpoint["method"]]
    parent = method.parent(checkpoint["phase"], method.Settings(**checkpoint["settings"]))
    parent_path = phase_file(path.parent, parent) if parent else None
    if parent_path is None:
        return False
    return checkpoint["lineage"] != lineage_from(read_checkpoint(parent_path, check=False)) or _is_stale(parent_path)


def lock(folder: Path) -> contextlib.closing[sqlite3.Connection]:
    """Keep other runs out. SQLite's lock works on every system, and ends with the process, even killed."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(sqlite3.Error):
        return _locked(folder / ".lock")

    # Either another run holds it, or nothing can be locked here. A file of our own tells which.
    own = folder / f".lock-{os.getpid()}"
    own.touch()
    try:
        with _locked(own):
            raise data.Refusal(f"cannot train in {folder}: another run is using it; choose another --out")
    except sqlite3.Error:
        data.say(f"warning: the file system of {folder} has no locks, so take care that no other run uses it")
        return contextlib.closing(sqlite3.connect(":memory:"))
    finally:
        own.unlink()


def _locked(path: Path) -> contextlib.closing[sqlite3.Connection]:
    connection = sqlite3.connect(path, timeout=0)
    connection.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
    return contextlib.closing(connection)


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
    partial = target.with_name(target.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise data.Refusal(f"cannot write {path} ({error.strerror}); what was saved before is kept") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


@contextlib.contextmanager
def whole_folder(out: Path) -> Iterator[Path]:
    """A path at which to build a folder. It becomes `out` if the block ends well, and otherwise goes."""
    if out.exists() and any(out.iterdir()):
        raise data.Refusal(f"{out} is not empty: choose another OUT")
    partial = out.with_name(f".{out.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        yield partial
        partial.replace(out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def append_log(folder: Path, entry: Record) -> None:
    """Add a line to the run's log."""
    try:
        with (folder / "log.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")
    except OSError as error:
        raise data.Refusal(f"cannot write the log in {folder} ({error.strerror}); the checkpoints are kept") from None


def read_log(folder: Path) -> list[Record]:
    """The entries of a run's log, without a line that a crash cut short."""
    return [entry for entry in map(_entry, _log_lines(folder)) if entry]


def _log_lines(folder: Path) -> list[str]:
    path = folder / "log.jsonl"
    return data.read_lines(path) if path.exists() else []


def _entry(line: str) -> Record | None:
    with contextlib.suppress(json.JSONDecodeError):
        entry: Any = json.loads(line)
        if isinstance(entry, dict) and entry.keys() >= {"phase", "step"}:
            return entry
    return None


def rewind(folder: Path, name: str, step: int) -> None:
    """Before training `name` from `step`, take back what the folder says about later steps."""
    kept = []
    for line in _log_lines(folder):
        entry = _entry(line)
        is_cut_short = line.startswith("{") and not entry
        is_later = entry and entry["phase"] == name and entry["step"] > step
        if not is_cut_short and not is_later:
            kept.append(line + "\n")
    if (folder / "log.jsonl").exists():
        write(folder / "log.jsonl", "".join(kept).encode())
    (folder / "results.json").unlink(missing_ok=True)
    if step == 0:  # what lies here was built on a first phase that has trained on since
        for path in folder.glob(f"{name}-*.pt"):
            path.replace(path.with_suffix(".old"))
