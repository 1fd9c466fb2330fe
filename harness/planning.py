"""From the flags of `train.py`, the data and the run's folder to a `Run`. Read `settle` first.

A run has three dataclasses of settings: the method's own `Settings`, the `RunSettings` that all
methods share, and the `Machine`, which says only how it is carried out.

A new run's settings are its preset's, then those of `--init`, then the flags. A folder that already
holds checkpoints is resumed with the stored settings, so only --out has to be typed again.
"""

import argparse
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from . import Refusal, benchmarks, checkpoints, cli, data, phases, processes, provenance, recipes, runs, say
from .checkpoints import Checkpoint, RunInfo, RunRecord, SeenData
from .methods import METHODS, Method, Settings, shot_of
from .provenance import Splits
from .runs import Run
from .settings import Machine, RunSettings, Values, fill, names_in

_AIMED = ("epochs", "batch_size", "lr")  # these flags apply to the first phase that the command trains


@dataclass(frozen=True)
class _Command:
    """What was typed."""

    method_name: str
    only_phase: str | None  # the value of --phase
    folder: Path
    flags: Values  # those that define a run; flags such as --device do not
    machine: Machine
    device: torch.device
    workers: int

    @property
    def method(self) -> Method:
        return METHODS[self.method_name]

    @property
    def split_names(self) -> list[str]:
        return ["train", "val", "test"] if self.machine.report == "test" else ["train", "val"]


def settle(args: argparse.Namespace) -> Run:
    """Turn a command line into a run. Whatever is wrong with it is refused here, before any training."""
    device, workers = processes.start(args.device, args.workers)
    given = cli.given_flags(args)
    defining = ["preset", "data", "data_dir", "init", *names_in(METHODS[args.method].Settings, RunSettings)]
    flags = {name: value for name, value in given.items() if name in defining}
    folder = args.out or Path("runs", f"{args.method}-{Path(_data_of(flags)).name}-{_preset_of(flags)}")
    command = _Command(args.method, args.phase, folder, flags, fill(Machine, given), device, workers)

    previous = runs.latest_checkpoint(folder)
    if previous is None:
        run = _start(command)
    else:
        _check_folder(command, previous, was_named=bool(args.out))
        run = _resume(command, previous)
    _check(run)
    return run


def _data_of(flags: Values) -> str:
    return flags.get("data", "demo")


def _preset_of(flags: Values) -> str:
    return flags.get("preset", "small" if _data_of(flags) == "demo" else "paper")


# ---- 1. A new run ----------------------------------------------------------------------------------


def _start(command: _Command) -> Run:
    flags, method = command.flags, command.method
    init = _open_init(Path(flags["init"]), command.method_name) if "init" in flags else None
    source, data_dir = _data_of(flags), flags.get("data_dir", data.DATA_DIR)
    dataset = provenance.open_data(source, command.split_names, data_dir, flags.get("class_depth"), init)
    is_own_data = init is not None and provenance.is_own_data(init, dataset)
    if init and is_own_data:
        # Keep its split, or classes that it was trained on could become test classes.
        dataset = dataset.with_split(init["classes"]).without_missing_classes()

    # The settings, from the weakest source to the strongest.
    values = _preset_values(command) | {"class_depth": dataset.class_depth}
    if init:
        values |= _inherited(init, is_own_data)
    values |= {name: value for name, value in flags.items() if name not in _AIMED}
    if values.get("mirror") is False:  # a mirror image is another class, as with b and d, so it is not averaged in
        values["mirror_pooling"] = flags.get("mirror_pooling", False)
    settings, run_settings = fill(method.Settings, values), fill(RunSettings, values)

    splits = _decode(command, dataset, settings, run_settings)
    seen = provenance.of_new_run(splits, init, is_own_data)

    # Two things had to wait for the data: which phase is trained first, and whether a batch must shrink to fit.
    skips_first_phase = init is not None and not seen["new_classes"]
    names = _phase_names(command, settings, run_settings, skips_first_phase)
    flags = _aim_flags(command, names[0])
    changes = _shrunk_to_fit(method, settings, run_settings, splits["train"], flags)
    settings = fill(method.Settings, asdict(settings) | changes | flags)
    record = _make_record(command, flags, settings, run_settings, dataset, seen, notes=[])
    return _make_run(command, settings, run_settings, splits, names, init, record)


def _preset_values(command: _Command) -> Values:
    name = _preset_of(command.flags)
    values = recipes.PRESETS[command.method_name][name]
    if name == "small" and _data_of(command.flags) == "demo":
        return values | recipes.DEMO[command.method_name]
    return values


def _open_init(path: Path, method_name: str) -> Checkpoint:
    """Read --init. A run's folder means its first phase or, if it lacks that, its final model."""
    init = runs.open_run(runs.phase_file(path, METHODS[method_name].first) or path)
    if init["method"] != method_name:
        raise Refusal(f"--init needs weights of {method_name}, and {init['path']} holds weights of {init['method']}")
    return init


def _inherited(init: Checkpoint, is_own_data: bool) -> Values:
    """The settings that come with the weights of --init."""
    its_phase = checkpoints.plan_of(init)[init["phase"]]
    values = its_phase.architecture | its_phase.inherited
    if is_own_data and not init["run"]["mirror"]:
        values["mirror"] = False
    if not is_own_data and values.get("pretraining") == "none":  # on other data, the weights go through every phase
        del values["pretraining"]
    return values


def _shrunk_to_fit(
    method: Method, settings: Settings, run_settings: RunSettings, train: data.Split, flags: Values
) -> Values:
    """Smaller values for a preset's batches and tasks, where they exceed the data. What was typed never shrinks."""
    class_sizes = np.bincount(train.labels)
    _, process_count = processes.ranks()
    limits: Values = {}
    for name, phase in method.plan(settings, run_settings).items():
        if phase.episode is None:
            images = len(train) - int(phases.held_out_per_class(train, phase).sum())
            if phase.batch_size > images >= process_count:
                limits[f"{phase.prefix}batch_size"] = images - images % process_count
            continue
        way, images_per_class = phase.episode
        if way > len(class_sizes) > 1:
            limits["finetune_way"] = len(class_sizes)
        most_queries = int(class_sizes.min()) - shot_of(name)
        if images_per_class > class_sizes.min() and most_queries > 0:
            queries = limits.get("finetune_queries", asdict(settings)["finetune_queries"])
            limits["finetune_queries"] = tuple(min(count, most_queries) for count in queries)

    changes = {name: value for name, value in limits.items() if name not in flags}
    if changes:
        say(f"note: to fit the training set, the run has {cli.as_flags(changes)}")
    return changes


# ---- 2. A resumed run ------------------------------------------------------------------------------


def _check_folder(command: _Command, previous: Checkpoint, was_named: bool) -> None:
    """Refuse a folder whose run the command cannot have meant."""
    if previous["method"] != command.method_name:
        raise Refusal(f"{command.folder} holds a run of {previous['method']}: choose another --out")
    if was_named or command.only_phase:
        return
    # A command with fewer flags may mean a new run, which happens to have the same default folder.
    repeated = {name.removeprefix(f"{command.method.second}_") for name in command.flags} | {"data_dir", "preset"}
    omitted = {
        name: value
        for name, value in previous["run"]["flags"].items()
        if name.removeprefix(f"{command.method.second}_") not in repeated
    }
    if omitted:
        raise Refusal(f"{command.folder} holds a run with {cli.as_flags(omitted)}: give that too, or give --out")


def _resume(command: _Command, previous: Checkpoint) -> Run:
    method, earlier_flags = command.method, previous["run"]["flags"]
    settings, run_settings = checkpoints.settings_of(previous), fill(RunSettings, previous["run"])
    skips_first_phase = runs.skipped_first_phase(previous)
    typed = _aim_flags(command, _phase_names(command, settings, run_settings, skips_first_phase)[0])

    # No setting may change. But with --phase, those of the second phase may, until it has begun.
    is_second_phase_open = bool(command.only_phase) and previous["phase"] == method.first
    locked = runs.recipe(previous, first_phase_only=is_second_phase_open) | {"preset": _preset_of(earlier_flags)}
    differing = runs.differences(locked, typed)
    if differing:
        raise Refusal(
            f"{command.folder} holds another run, with {cli.as_flags(differing)}: choose another --out "
            f"(--init {command.folder} builds on its first phase)"
        )
    settings = fill(method.Settings, asdict(settings) | typed)
    names = _phase_names(command, settings, run_settings, skips_first_phase)
    init = _find_init_again(command, previous)

    flags = earlier_flags | typed
    source, data_dir = _data_of(flags), flags.get("data_dir", data.DATA_DIR)
    dataset = provenance.open_data(source, command.split_names, data_dir, run_settings.class_depth, previous)
    dataset = dataset.with_split(previous["classes"])
    splits = _decode(command, dataset, settings, run_settings)
    seen = provenance.of_resumed_run(splits, previous)
    record = _make_record(command, flags, settings, run_settings, dataset, seen, previous["notes"])
    return _make_run(command, settings, run_settings, splits, names, init, record)


def _find_init_again(command: _Command, previous: Checkpoint) -> Checkpoint | None:
    """The weights that a resumed run started from, whatever has become of the file that --init named."""

    def opened_if_unchanged(path: Path) -> Checkpoint | None:
        try:
            init = _open_init(path, command.method_name)
        except Refusal:
            return None
        is_unchanged = previous["init_weights"] in (None, checkpoints.fingerprint(init["model"]))
        return init if is_unchanged else None

    recorded, typed = previous["run"]["init"], command.flags.get("init")
    if typed not in (None, recorded) and not (recorded and opened_if_unchanged(Path(typed))):
        raise Refusal(f"{command.folder} did not start from {typed}: leave --init out, or choose another --out")
    if not recorded:
        return None

    # The run keeps a copy. If that is missing, the original will do.
    init = opened_if_unchanged(runs.init_file(command.folder)) or opened_if_unchanged(Path(typed or recorded))
    if init is None:
        say(f"note: {recorded} is gone or has changed, so the run goes on from its own checkpoints alone")
    return init


# ---- 3. What both paths share ----------------------------------------------------------------------


def _phase_names(command: _Command, settings: Settings, run_settings: RunSettings, skips_first: bool) -> list[str]:
    """The phases that the command trains. The second phase may have several parts, such as finetune-1shot."""
    first, second = command.method.first, command.method.second
    names = list(command.method.plan(settings, run_settings))
    if command.only_phase == first:
        if first not in names:
            raise Refusal(f"these settings have no {first} phase")
        return [first]
    if command.only_phase == second or skips_first:
        return [name for name in names if name != first]
    return names


def _aim_flags(command: _Command, phase: str) -> Values:
    """The flags, with those of `_AIMED` applying to `phase`. So --lr may become --finetune-lr, unless that is typed."""
    prefix = "" if phase == command.method.first else f"{command.method.second}_"
    aimed = {name: command.flags[name] for name in _AIMED if name in command.flags}
    if aimed:
        say(f"{cli.as_flags(aimed)}: for {phase}, which is the first phase that this command trains")
    others = {name: value for name, value in command.flags.items() if name not in aimed}
    return {prefix + name: value for name, value in aimed.items()} | others


def _decode(command: _Command, dataset: data.Dataset, settings: Settings, run_settings: RunSettings) -> Splits:
    """The splits that the run uses. Their images shrink as far as they can without blurring any crop."""
    splits = {name: dataset.split(name) for name in command.split_names}
    for name in command.split_names[1:]:
        benchmarks.check_tasks(splits[name], name, run_settings.way, run_settings.images_per_class)

    plan = command.method.plan(settings, run_settings).values()
    test_side = max(phase.test_side for phase in plan)
    crop_side = max(view.side_needed() for phase in plan for view in phase.views)
    for name, split in splits.items():
        side = max(crop_side, test_side) if name == "train" else test_side
        cache_gb = 0 if name == "test" else command.machine.cache_gb  # the test images are needed only at the end
        splits[name] = split.decoded(side, cache_gb * 2**30)
    if run_settings.train_images:
        splits["train"] = splits["train"].subset(splits["train"].places() < run_settings.train_images)
    return splits


def _make_run(
    command: _Command,
    settings: Settings,
    run_settings: RunSettings,
    splits: Splits,
    names: list[str],
    init: Checkpoint | None,
    record: RunRecord,
) -> Run:
    return Run(
        folder=command.folder,
        method=command.method,
        machine=command.machine,
        device=command.device,
        workers=command.workers,
        dtype=processes.choose_precision(command.machine.precision, command.device),
        settings=settings,
        run_settings=run_settings,
        splits=splits,
        phases=names,
        init=init,
        record=record,
    )


def _make_record(
    command: _Command,
    flags: Values,
    settings: Settings,
    run_settings: RunSettings,
    dataset: data.Dataset,
    seen: SeenData,
    notes: list[str],
) -> RunRecord:
    """What each of the run's checkpoints will say about it."""
    inputs: dict[str, Any] = dict(
        data=_data_of(flags), data_dir=flags.get("data_dir", data.DATA_DIR), init=flags.get("init")
    )
    return {
        **seen,
        "format": checkpoints.FORMAT,
        "method": command.method_name,
        "settings": asdict(settings),
        "run": cast(RunInfo, dict(asdict(run_settings), **inputs, flags=flags)),
        "classes": dataset.classes,
        "source": checkpoints.source_hash(),
        "notes": notes,
    }


# ---- 4. Last checks --------------------------------------------------------------------------------


def _check(run: Run) -> None:
    """Describe the data, and refuse a run that could not be trained, or whose test would be unfair."""
    for name, split in run.splits.items():
        say(f"{name}: {len(split.classes)} classes, {len(split):,} images of {benchmarks.source_size(split.summary)}")
        for note in provenance.leaks(run.record, split, name) if name != "train" else []:
            say(f"note: {note}")
    if run.splits["train"].pixels is None:
        say("note: images are read from their files at each step; a larger --cache-gb would keep them in memory")

    for name in run.phases:
        if run.init:
            _check_init_fits(run, name, run.init)
        _check_batches(run, name)
        last = runs.last_file(run.folder, name)
        if runs.best_file(run.folder, name).exists() and not last.exists():
            raise Refusal(f"{run.folder} has a result but no {last.name} to resume from: choose another --out")


def _check_init_fits(run: Run, name: str, init: Checkpoint) -> None:
    its_architecture = checkpoints.plan_of(init)[init["phase"]].architecture
    conflicts = runs.differences(its_architecture, run.plan[name].architecture)
    if conflicts:
        raise Refusal(f"the weights of --init have {cli.as_flags(conflicts)}: leave that flag out")


def _check_batches(run: Run, name: str) -> None:
    batches, _ = phases.make_batches(run, name)
    prefix = run.plan[name].prefix
    batch_flag = cli.flag(f"{prefix}batch_size")
    if batches.batch_size % batches.world:
        raise Refusal(f"{batches.world} processes cannot share a batch of {batches.batch_size}: change {batch_flag}")
    if batches.episode:
        benchmarks.check_tasks(batches.split, "train", *batches.episode, flag_prefix=prefix)
    elif batches.batch_size > len(batches.split):
        raise Refusal(f"a batch exceeds the {len(batches.split)} training images: lower {batch_flag}")
