"""From the flags of `train.py`, the data and the run's folder to a `Run`. Read `settle` first.

A run has three dataclasses of settings: the method's own `Settings`, the `RunSettings` that all
methods share, and the `Machine`, which says only how it is carried out.

A folder that already holds checkpoints is resumed. It remembers its flags, so only --out has to be
typed again. `--init` is different: it starts a new run from another run's weights.
"""

import argparse
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import cast

import torch

from . import Refusal, benchmarks, checkpoints, cli, data, methods, phases, processes, provenance, readers, runs, say
from .checkpoints import Checkpoint, RunInfo, RunRecord, SeenData
from .methods import METHODS, Method, Settings, Values
from .provenance import Splits
from .runs import Run
from .settings import Machine, RunSettings, fill, names_in


def settle(args: argparse.Namespace) -> Run:
    """Turn a command line into a run. Whatever is wrong with it is refused here, before any training."""
    device, workers = processes.start(args.device, args.workers)
    machine = fill(Machine, cli.given_flags(args))
    request = _read_request(args)

    # Loading the data needs the settings, for the size of the images and of the tasks.
    draft_settings, draft_run_settings = _resolve_settings(request)
    splits, classes = _load_data(request, draft_settings, draft_run_settings, machine)
    seen = _record_seen_data(request, splits, classes)

    # With --init, the first phase is skipped unless the data has new classes. --epochs, --batch-size and --lr apply
    # to the first phase that is trained. So resolve the settings again, now that we know which phase that is.
    phase_names = _choose_phases(request, draft_settings, draft_run_settings, seen)
    request = _aim_flags_at(phase_names[0], request)
    request = _inherit_no_mirror(request, splits["train"])
    settings, run_settings = _resolve_settings(request)

    run = Run(
        folder=request.folder,
        method=request.method,
        settings=settings,
        run_settings=run_settings,
        machine=machine,
        device=device,
        workers=workers,
        dtype=processes.choose_precision(machine.precision, device),
        splits=splits,
        phases=phase_names,
        init=request.init,
        record=_make_record(request, settings, run_settings, classes, seen),
    )
    if request.previous:
        _check_same_run(request, request.previous, run)
    for name in phase_names:
        _check_phase(run, name)
    return run


# ---- 1. What was asked for -------------------------------------------------------------------------


@dataclass(frozen=True)
class _Request:
    """The command line, with the checkpoints that it points at."""

    method_name: str
    only_phase: str | None  # the value of --phase
    folder: Path
    folder_was_named: bool  # whether --out was given
    previous: Checkpoint | None  # the latest checkpoint in the folder, if the run is being resumed
    init: Checkpoint | None  # the checkpoint that --init names
    typed: Values  # the flags of this command that define a run; flags such as --device do not
    earlier_flags: Values  # the defining flags that earlier commands gave for this run
    inherited: Values  # the settings that come with the weights of --init

    @property
    def method(self) -> Method:
        return METHODS[self.method_name]

    @property
    def flags(self) -> Values:
        return self.earlier_flags | self.typed


def _read_request(args: argparse.Namespace) -> _Request:
    method = METHODS[args.method]
    defining = ["preset", "data", "data_dir", "init", *names_in(method.Settings, RunSettings)]
    typed = _select(cli.given_flags(args), defining)

    folder = args.out or Path("runs", f"{args.method}-{Path(_data_of(typed)).name}-{_preset_of(typed)}")
    previous = _previous_checkpoint(folder, args.method)
    earlier_flags = _select(previous["run"].get("flags", {}), defining) if previous else {}

    # The --init of an earlier command may have been deleted since. An --init that is typed now must exist.
    flags = earlier_flags | typed
    init = None
    if "init" in typed or ("init" in earlier_flags and Path(earlier_flags["init"]).exists()):
        init = _init_checkpoint(Path(flags["init"]), args.method)
    inherited = _inherited_settings(init, flags) if init else {}
    return _Request(args.method, args.phase, folder, bool(args.out), previous, init, typed, earlier_flags, inherited)


def _select(values: Values, names: list[str]) -> Values:
    return {name: value for name, value in values.items() if name in names}


def _data_of(flags: Values) -> str:
    return flags.get("data", "demo")


def _preset_of(flags: Values) -> str:
    return flags.get("preset", "small" if _data_of(flags) == "demo" else "paper")


def _previous_checkpoint(folder: Path, method_name: str) -> Checkpoint | None:
    if not runs.phase_files(folder):
        return None
    previous = runs.open_run(folder)
    if previous["method"] != method_name:
        raise Refusal(f"{folder} holds a run of {previous['method']}: choose another --out")
    return previous


def _init_checkpoint(path: Path, method_name: str) -> Checkpoint:
    """Read --init. A run's folder means its first phase or, if it lacks that, its final model."""
    first_phase = METHODS[method_name].PHASES[0]
    init = runs.open_run(runs.phase_file(path, first_phase) or path)
    if init["method"] != method_name:
        raise Refusal(f"--init needs weights of {method_name}, and {init['path']} holds weights of {init['method']}")
    return init


def _inherited_settings(init: Checkpoint, flags: Values) -> Values:
    """The settings that come with the weights of --init. A flag that contradicts their architecture is refused."""
    method, settings = METHODS[init["method"]], checkpoints.settings_of(init)
    architecture = method.architecture(init["phase"], settings)
    for name, value in architecture.items():
        if name in flags and flags[name] != value:
            raise Refusal(f"the weights of --init have {cli.as_flags({name: value})}: leave that flag out")
    class_depth = provenance.class_depth_in(_data_of(flags), init)
    return method.inherited(init["phase"], settings) | architecture | {"class_depth": class_depth}


# ---- 2. The settings -------------------------------------------------------------------------------


def _resolve_settings(request: _Request) -> tuple[Settings, RunSettings]:
    """Combine the sources of settings. From weakest to strongest: defaults, preset, --init, the folder, flags."""
    method = request.method
    overrides = request.inherited | _settings_from_folder(request) | request.typed

    preset_name = _preset_of(request.flags)
    preset = dict(method.PRESETS[preset_name])
    if preset_name == "small" and _data_of(request.flags) == "demo":
        preset |= method.DEMO
    if overrides.get("mirror") is False:
        # --no-mirror says that a mirror image is another class, as with b and d. So turn --mirror-pooling off too.
        preset |= method.ONE_VIEW

    values = preset | overrides
    return fill(method.Settings, values), fill(RunSettings, values)


def _settings_from_folder(request: _Request) -> Values:
    """The settings that a resumed run keeps, even if a newer version of the code has changed its preset."""
    if request.previous is None:
        return {}
    if _preset_of(request.flags) != _preset_of(request.earlier_flags):
        # --preset has changed. Use the new preset's values, so that `_check_same_run` sees the difference and refuses.
        return {}
    return request.earlier_flags | _locked_settings(request, request.previous)


def _locked_settings(request: _Request, previous: Checkpoint) -> Values:
    """The settings that a resumed run may not change, with their values in its `previous` checkpoint.

    Normally that is all of them. If --phase is given, the second phase's settings may change until it begins.
    """
    method = request.method
    second_phase_has_begun = previous["phase"] != method.PHASES[0]
    locked = method.FirstSettings if request.only_phase and not second_phase_has_begun else method.Settings
    return _select({**previous["settings"], **previous["run"]}, names_in(locked, RunSettings))


def _aim_flags_at(phase: str, request: _Request) -> _Request:
    """Make --epochs, --batch-size and --lr apply to `phase`. For fine-tuning, --lr becomes --finetune-lr.

    If --finetune-lr was typed too, it wins.
    """
    typed = dict(request.typed)
    for name in ("epochs", "batch_size", "lr"):
        if name in typed:
            value = typed.pop(name)
            typed.setdefault(methods.setting_of(request.method, phase, name), value)
    return replace(request, typed=typed)


def _inherit_no_mirror(request: _Request, train: data.Split) -> _Request:
    """If --init was trained on these images with --no-mirror, this run takes that flag too."""
    init = request.init
    if init and not init["run"]["mirror"] and provenance.was_trained_on(init, train):
        return replace(request, inherited=request.inherited | {"mirror": False})
    return request


# ---- 3. The data -----------------------------------------------------------------------------------


def _load_data(
    request: _Request, settings: Settings, run_settings: RunSettings, machine: Machine
) -> tuple[Splits, readers.SplitClasses]:
    """The splits that the run uses, decoded; and the classes of all three splits."""
    sides = _sides_needed(request.method, settings, run_settings)
    names = ["train", "val", "test"] if machine.report == "test" else ["train", "val"]
    source = _data_of(request.flags)
    data_dir = request.flags.get("data_dir", data.DATA_DIR)
    processes.on_rank_zero(data.locate, source, data_dir)  # only one process may download the data

    # For data that comes with no split, we choose the training, validation and test classes ourselves. Reuse the
    # earlier run's choice, or classes that the weights were trained on could become test classes. If some of
    # those classes are gone, a new run goes on without them, but a resumed run is refused.
    earlier = request.previous or request.init
    earlier_split = earlier["classes"] if earlier else None
    splits, classes = data.load_splits(
        source,
        names,
        data_dir,
        earlier_split,
        run_settings.class_depth,
        classes_may_be_missing=request.previous is None,
    )
    for name in names[1:]:
        benchmarks.check_tasks(splits[name], name, run_settings.way, run_settings.images_per_class)

    for name in names:
        cache_bytes = 0 if name == "test" else machine.cache_gb * 2**30  # the test images are needed only at the end
        splits[name] = splits[name].decoded(sides[name], cache_bytes)
    if run_settings.train_images:
        splits["train"] = splits["train"].subset(splits["train"].places() < run_settings.train_images)
    _describe(splits)
    return splits, classes


def _sides_needed(method: Method, settings: Settings, run_settings: RunSettings) -> dict[str, int]:
    """For each split, the shorter side to which its images can shrink without blurring any crop of them."""
    phase_names = method.phase_names(settings, run_settings.shot)
    with torch.random.fork_rng(devices=[]):  # planning must not use up the caller's random numbers
        model = method.make_model(phase_names[0], settings, classes=1)
    test_side = round(model.image_size / model.test_crop)

    views = [data.View(**view) for name in phase_names for view in methods.feed_of(method, name, settings).views]
    train_side = max(view.side_needed() for view in views)
    return {"train": max(train_side, test_side), "val": test_side, "test": test_side}


def _describe(splits: Splits) -> None:
    for name, split in splits.items():
        say(f"{name}: {len(split.classes)} classes, {len(split):,} images of {benchmarks.source_size(split.summary)}")
    if splits["train"].pixels is None:
        say("note: images are read from their files at each step; a larger --cache-gb would keep them in memory")


def _record_seen_data(request: _Request, splits: Splits, classes: readers.SplitClasses) -> SeenData:
    """Record all the data that the weights will have seen, and check the held-out splits against it."""
    if request.previous:
        seen = provenance.of_resumed_run(splits, request.previous)
    else:
        seen = provenance.of_new_run(splits, classes, request.init)
    for name, split in splits.items():
        if name != "train":
            for note in provenance.leaks(seen, split, name):
                say(f"note: {note}")
    return seen


# ---- 4. The phases ---------------------------------------------------------------------------------


def _choose_phases(request: _Request, settings: Settings, run_settings: RunSettings, seen: SeenData) -> list[str]:
    """The phases that this command trains. The second phase may have several parts, such as finetune-1shot."""
    first, second = request.method.PHASES
    all_phases = request.method.phase_names(settings, run_settings.shot)
    later_phases = [name for name in all_phases if name != first]
    if request.only_phase == first:
        if first not in all_phases:
            raise Refusal(f"these settings have no {first} phase")
        return [first]
    if request.only_phase == second or _init_replaces_first_phase(request, seen):
        return later_phases
    return all_phases


def _init_replaces_first_phase(request: _Request, seen: SeenData) -> bool:
    """Is the first phase skipped, because the weights of --init take its place?"""
    if "init" not in request.flags:
        return False
    if seen["new_classes"]:  # DCAP's first phase has to train a classifier for these classes
        return False
    if "init" in request.typed:
        return True
    # We are resuming a run that began with --init. If its folder has a first-phase checkpoint, it
    # trained that phase itself, so the phase must not be skipped.
    has_own_first_phase = runs.phase_file(request.folder, request.method.PHASES[0]) is not None
    return not has_own_first_phase


def _make_record(
    request: _Request, settings: Settings, run_settings: RunSettings, classes: readers.SplitClasses, seen: SeenData
) -> RunRecord:
    """What each of the run's checkpoints will say about it."""
    flags = request.flags
    inputs = dict(data=_data_of(flags), data_dir=flags.get("data_dir", data.DATA_DIR), init=flags.get("init"))
    return {
        **seen,
        "format": checkpoints.FORMAT,
        "method": request.method_name,
        "settings": asdict(settings),
        "run": cast(RunInfo, dict(asdict(run_settings), **inputs, flags=flags)),
        "classes": classes,
        "source": checkpoints.source_hash(),
        "notes": request.previous["notes"] if request.previous else [],
    }


# ---- 5. Last checks --------------------------------------------------------------------------------


def _check_same_run(request: _Request, previous: Checkpoint, run: Run) -> None:
    """Refuse to resume if the command describes another run than the one in its folder."""
    # Without --out or --phase, resume only if the command repeats the earlier flags. Otherwise the user may
    # have meant a new run, which happens to have the same default folder.
    if not request.folder_was_named and not request.only_phase:
        repeated_or_exempt = [*request.typed, "data_dir", "preset"]
        omitted = {name: value for name, value in request.earlier_flags.items() if name not in repeated_or_exempt}
        if omitted:
            raise Refusal(f"{run.folder} holds a run with {cli.as_flags(omitted)}: give that too, or give --out")

    now = asdict(run.settings) | asdict(run.run_settings)
    differing = {name: value for name, value in _locked_settings(request, previous).items() if now[name] != value}
    if differing:
        raise Refusal(
            f"{run.folder} holds another run, with {cli.as_flags(differing)}: choose another --out "
            f"(--init {run.folder} builds on its first phase)"
        )
    if request.init and not _started_from(previous, request.init):
        raise Refusal(f"{run.folder} did not start from the weights that --init now has: choose another --out")


def _started_from(previous: Checkpoint, init: Checkpoint) -> bool:
    if not previous["run"]["init"]:
        return False
    if previous["init_weights"] is None:  # the oldest checkpoints have no hash to check, so assume that it did
        return True
    return previous["init_weights"] == checkpoints.fingerprint(init["model"])


def _check_phase(run: Run, name: str) -> None:
    """Refuse a phase whose batches cannot be made, whose --init is gone, or whose result would be overwritten."""
    batches, _ = phases.make_batches(run, name)
    batch_flag = cli.flag(methods.setting_of(run.method, name, "batch_size"))
    if batches.batch_size % batches.world:
        raise Refusal(f"{batches.world} processes cannot share a batch of {batches.batch_size}: change {batch_flag}")
    if batches.episode:
        way, images_per_class = batches.episode
        flag_prefix = f"{run.method.PHASES[1]}-"  # so that an error names --finetune-way, and not --way
        benchmarks.check_tasks(batches.split, "train", way, images_per_class, flag_prefix)
    elif batches.batch_size > len(batches.split):
        raise Refusal(f"a batch exceeds the {len(batches.split)} training images: lower {batch_flag}")

    # If --init is a second-phase checkpoint, some of its weights, such as DCAP's attention, are not in this run's
    # first-phase checkpoint. So that file is needed until this phase has saved its own.
    needs_init = run.record["init_phase"] not in (None, run.method.PHASES[0])
    if needs_init and run.init is None and not runs.phase_file(run.folder, name):
        raise Refusal(f"{name} starts from {run.record['run']['init']}, which is gone: give --init")

    last = runs.last_file(run.folder, name)
    if runs.best_file(run.folder, name).exists() and not last.exists():
        raise Refusal(f"{run.folder} has a result but no {last.name} to resume from: choose another --out")
