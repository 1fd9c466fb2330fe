"""From flags, data and what a folder already holds to one settled `Run`. Every refusal of a run is here."""

import argparse
import glob
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np
import torch

from . import Record, Refusal, cli, data, processes, results, runs
from .runs import Run, RunSettings


def settle(args: argparse.Namespace) -> Run:
    """Settle a run: first its settings, then its data, then its phases."""
    method = runs.METHODS[args.method]
    first, second = method.PHASES
    device, workers = processes.start(args.device, args.workers)
    given: Record = {name: tuple(x) if isinstance(x, list) else x for name, x in vars(args).items() if x is not None}
    machine = _fill(runs.Machine, given)

    # 1. The folder. A run that lies there remembers its flags, so only --out has to be typed again.
    recipe = {"preset", "data", "data_dir", "init", *_names(method.Settings), *_names(RunSettings)}
    typed = {name: value for name, value in given.items() if name in recipe}
    source, preset = _data_and_preset(typed)
    folder = args.out or Path("runs", f"{args.method}-{Path(source).name}-{preset}")
    earlier = runs.open_run(folder) if runs.phase_files(folder) else {}
    if earlier and earlier["method"] != args.method:
        raise Refusal(f"{folder} holds a run of {earlier['method']}: choose another --out")
    stored = earlier["settings"] | earlier["run"] if earlier else {}
    remembered = {name: value for name, value in stored.get("flags", {}).items() if name in recipe}
    flags = remembered | typed

    # 2. The settings. The later wins: a default, the preset, --init, the folder's run, a flag.
    source, preset = _data_and_preset(flags)
    values = method.PRESETS[preset] | (method.DEMO if (source, preset) == ("demo", "small") else {})
    if flags.get("mirror") is False:  # a mirror image is another class, so no preset may pool it with the image
        values |= method.ONE_VIEW
    init = None
    if "init" in typed or ("init" in flags and Path(flags["init"]).exists()):  # a begun phase can do without
        init, inherited = _read_init(flags, method)
        values |= inherited
    # With --phase, the second phase's settings may change until it has begun.
    is_open = args.phase and earlier.get("phase") == first
    fixed = _names(method.FirstSettings if is_open else method.Settings) + _names(RunSettings)
    if earlier and preset == _data_and_preset(remembered)[1]:  # so a preset can improve under a run
        values |= remembered | {name: stored[name] for name in fixed}
    settings, tasks = _fill(method.Settings, values | typed), _fill(RunSettings, values | typed)

    # 3. The data, and how it relates to what the starting weights have seen.
    about = dict(asdict(tasks), data=source, data_dir=flags.get("data_dir", data.DATA_DIR), init=flags.get("init"))
    processes.on_rank_zero(data.locate, source, about["data_dir"])  # only one process may download it
    splits, classes = _read_splits(about, (earlier or init or {}).get("classes"), method, settings, machine)
    record = _describe_data(splits, init, earlier, method)
    is_same_data = init and init["outside_data"] == record["outside_data"] and not record["new_classes"]
    if init and is_same_data and not init["run"]["mirror"] and "mirror" not in flags:
        values |= dict(method.ONE_VIEW, mirror=False)
        settings, tasks = _fill(method.Settings, values | typed), _fill(RunSettings, values | typed)
        about.update(mirror=False)

    # 4. The phases. A run with nothing to train in its first phase starts with the second.
    names, phase = method.phase_names(settings, tasks.shot), args.phase
    builds_on_init = "init" in typed or ("init" in flags and not runs.phase_file(folder, first))
    if not phase and (first not in names or (builds_on_init and not record["new_classes"])):
        phase = second
    if phase == second:  # --epochs, --batch-size and --lr belong to the first phase that the command trains
        for name in typed.keys() & {"epochs", "batch_size", "lr"}:
            typed.setdefault(f"{second}_{name}", typed.pop(name))
        settings = _fill(method.Settings, values | typed)
    phases = [name for name in names if not phase or (name == first) == (phase == first)]
    if not phases:
        raise Refusal(f"these settings have no {phase} phase")

    record.update(format=runs.FORMAT, method=args.method, source=runs.source_hash(), settings=asdict(settings))
    record.update(run=dict(about, flags=remembered | typed), classes=classes, notes=earlier.get("notes", []))
    dtype = processes.choose_precision(machine.precision, device)
    run = Run(folder, method, settings, tasks, machine, device, workers, dtype, splits, phases, init, record)

    # 5. All that can be refused is refused now, and not after days of the first phase.
    forgotten = {name: x for name, x in remembered.items() if name not in [*typed, "data_dir", "preset"]}
    if forgotten and not (args.out or args.phase):  # the folder's name alone does not show that it is the same run
        raise Refusal(f"{folder} holds a run with {cli.as_flags(forgotten)}: give that too, or give --out")
    if earlier:
        _check_same_run(run, earlier, fixed)
    for name in phases:
        _check_phase(run, name)
    return run


def _names(kind: Any) -> list[str]:
    return [each.name for each in fields(kind)]


def _fill(kind: Any, values: Record) -> Any:
    return kind(**{name: values[name] for name in _names(kind) if name in values})


def _data_and_preset(flags: Record) -> tuple[str, str]:
    source = flags.get("data", "demo")
    return source, flags.get("preset", "small" if source == "demo" else "paper")


def _read_init(flags: Record, method: Any) -> tuple[Record, Record]:
    """The checkpoint that `--init` points at, and the settings that come with its weights."""
    path = Path(flags["init"])
    init = runs.open_run(runs.phase_file(path, method.PHASES[0]) or path)
    if runs.METHODS[init["method"]] is not method:
        raise Refusal(f"--init needs weights of the same method, and {init['path']} is of {init['method']}")
    fixed = method.architecture(init["phase"], method.Settings(**init["settings"]))
    for name, value in fixed.items():
        if flags.get(name, value) != value:
            raise Refusal(f"the weights of --init have {cli.as_flags({name: value})}: leave that flag out")
    return init, dict(fixed, image_size=init["settings"]["image_size"])


def _check_same_run(run: Run, earlier: Record, fixed: list[str]) -> None:
    """Refuse to go on with a run if its `fixed` settings, or its --init, differ from those in its folder."""
    then, now = (each["settings"] | each["run"] for each in (earlier, run.record))
    changes = {name: then[name] for name in fixed if then[name] != now[name]}
    if changes:
        raise Refusal(
            f"{run.folder} holds another run, with {cli.as_flags(changes)}: choose another --out "
            f"(--init {run.folder} builds on its first phase)"
        )
    # --init may have moved, but it may not be other weights. Format 1 knows only whether there was one.
    if run.init and not (then["init"] and earlier["init_weights"] in (None, run.record["init_weights"])):
        raise Refusal(f"{run.folder} did not start from the weights that --init now has: choose another --out")


# ---- Data ------------------------------------------------------------------------------------------


def _read_splits(about: Record, recorded: Any, method: Any, settings: Any, machine: runs.Machine) -> Any:
    """The splits that a run uses, decoded; and the classes of every split."""
    used = data.SPLITS if machine.report == "test" else data.SPLITS[:2]
    splits, classes = data.load_splits(about["data"], used, about["data_dir"], recorded, about["class_depth"])
    for name in used[1:]:
        check_tasks(splits[name], name, about["way"], max(about["shot"]) + about["queries"])

    # Keep no more pixels than the smallest crop of any phase needs. The test images wait on disk.
    feeds = [method.feed(name, settings) for name in method.phase_names(settings, about["shot"])]
    side = max(data.View(**view).side_needed() for feed in feeds for view in feed["views"])
    for name in used:
        split = splits[name] = splits[name].decoded(side, 0 if name == "test" else machine.cache_gb * 2**30)
        if name == "train" and about["train_images"]:
            split = splits[name] = split.subset(split.places() < about["train_images"])
        data.say(f"{name}: {len(split.classes)} classes, {len(split):,} images of {results.source_size(split.survey)}")
    if splits["train"].pixels is None:
        data.say("note: images are read from their files at each step; a larger --cache-gb would keep them in memory")
    return splits, classes


def _describe_data(splits: Record, init: Record | None, earlier: Record, method: Any) -> Record:
    """What a run records of its data, and of what its weights saw before. Data is known by what it holds."""
    train = splits["train"]
    surveys = {name: split.survey for name, split in splits.items()}
    digests = {name: torch.tensor(splits[name].digests).unique() for name in ("train", "val")}
    record: Record = dict(outside_data=None, init_weights=None, new_classes=False, trained_on=[])

    if init:
        # The same names may hide other images. A run without digests can only go by the names.
        seen = init["digests"].get("train", digests["train"])
        shared = len(np.intersect1d(seen, train.digests)) / min(len(seen), len(digests["train"]))
        is_other = init["classes"]["train"] != train.classes or shared < 0.9
        digests["train"] = torch.cat([digests["train"], seen]).unique()  # all that the weights will have seen
        digests["val"] = torch.cat([digests["val"], init["digests"].get("val", digests["val"])]).unique()
        record = dict(
            outside_data=init["outside_data"] or (Path(init["run"]["data"]).name if is_other else None),
            init_weights=runs.fingerprint(init["model"]),
            new_classes=is_other and bool(method.CLASS_WEIGHTS),  # then the first phase has to run again
            trained_on=init["trained_on"],
        )
    if earlier:
        # Format 1 has no surveys, and knows its data by the classes and their size.
        changed = [name for name in ("train", "val") if earlier["surveys"].get(name, surveys[name]) != surveys[name]]
        if changed or (earlier["classes"]["train"], earlier["images"]) != (train.classes, len(train)):
            raise Refusal(
                f"the {[*changed, 'train'][0]} images have changed, or are other data than the run's, which had "
                f"{earlier['images']} training images: restore them, or choose another --out"
            )
        record |= {name: earlier[name] for name in record if name != "init_weights" or not init}
        surveys, digests = earlier["surveys"] | surveys, earlier["digests"] or digests

    trained_on = sorted({*record["trained_on"], *train.classes})
    record |= dict(surveys=surveys, digests=digests, images=len(train), trained_on=trained_on)
    for name in [*splits][1:]:
        for note in results.leaks(record, splits[name], name):
            data.say(f"note: {note}")
    return record


def check_tasks(split: data.Split, name: str, way: int, count: int, prefix: str = "") -> None:
    """Refuse a split that cannot supply `way` classes of `count` images. A phase's flags have a `prefix`."""
    if len(split.classes) < way:
        raise Refusal(
            f"{way}-way tasks need {way} {name} classes, and there are {len(split.classes)}: lower --{prefix}way, "
            "or score the classes of all splits together, by evaluate.py --split all"
        )
    sizes = np.bincount(split.labels)
    if sizes.min() < count:
        smallest = split.classes[sizes.argmin()]
        raise Refusal(
            f"the {name} class {smallest} has {sizes.min()} images, and a task needs {count}: "
            f"lower --shot or --{prefix}queries"
        )


def protocol_for(checkpoint: Record, given: Record) -> Record:
    """How to score a run. What is not `given` comes from the run, and from its paper's protocol."""
    method, run = runs.METHODS[checkpoint["method"]], checkpoint["run"]
    protocol = dict(
        data=run["data"],
        split="test",
        way=run["way"],
        shot=run["shot"],
        queries="all" if method.TEST_ALL_QUERIES else run["queries"],
        tasks=method.TEST_TASKS,
        classifier=[checkpoint.get("classifier", "centroid")],  # an import may name its own
        stage=None,
        seed=0,
        teacher=False,
        one_view=False,
    )
    return {name: given.get(name) or default for name, default in protocol.items()}


def split_to_score(
    checkpoint: Record, name: str, source: str | None, data_dir: str | None = None, class_depth: int | None = None
) -> data.Split:
    """A split of `source`, or of the run's own data. Wherever that now lies, it keeps the run's classes."""
    run, classes = checkpoint["run"], checkpoint["classes"]
    place, data_dir = source or run["data"], data_dir or run["data_dir"]
    if not place:
        raise Refusal(f"{checkpoint['path']} was imported and has no data of its own: give --data")
    processes.on_rank_zero(data.locate, place, data_dir)
    is_own = run["class_depth"] > 1 and any(Path(place).rglob(glob.escape(classes["train"][0])))
    depth = class_depth or (run["class_depth"] if is_own else 1)
    # This reads every image for its digest. Embedding will read them again, at its model's size.
    return data.load_split(place, name, data_dir, classes, depth).decoded(64, 0)


# ---- Phases ----------------------------------------------------------------------------------------


def make_batches(run: Run, name: str) -> tuple[data.Batches, data.Split]:
    """This process's share of the batches that the phase `name` asks for; and the images that it keeps back."""
    feed, train = run.method.feed(name, run.settings), run.splits["train"]
    held_of_class = (np.bincount(train.labels) * feed.get("held_out", 0)).astype(int)
    held = train.places() < held_of_class[train.labels]
    views = [data.View(**view, mirror=run.tasks.mirror) for view in feed["views"]]
    episode = (feed["way"] or run.tasks.way, feed["shot"] + feed["queries"]) if "shot" in feed else None
    batches = data.Batches(train.subset(~held), views, feed["batch_size"], episode, run.tasks.seed, *processes.ranks())
    return batches, train.subset(held)


def _check_phase(run: Run, name: str) -> None:
    """Refuse a phase whose batches cannot be made, or that would start again over a result."""
    batches, _ = make_batches(run, name)
    batch = cli.flag(runs.setting_of(run.method, name, "batch_size"))
    if batches.batch_size % batches.world:
        raise Refusal(f"{batches.world} processes cannot share a batch of {batches.batch_size}: change {batch}")
    if batches.episode:
        check_tasks(batches.split, "train", *batches.episode, f"{run.method.PHASES[1]}-")
    elif batches.batch_size > len(batches.split):
        raise Refusal(f"a batch exceeds the {len(batches.split)} training images: lower {batch}")
    if runs.phase_file(run.folder, name) and not (run.folder / f"{name}-last.pt").exists():
        raise Refusal(f"{run.folder} has a result but no {name}-last.pt to go on from: choose another --out")


def starting_point(run: Run, name: str) -> tuple[list[Record], Record]:
    """The weights that the phase `name` may be built with; and its last checkpoint, or step 0's blanks."""
    path = run.folder / f"{name}-last.pt"
    start = last = runs.read_checkpoint(path) if path.exists() else {}
    if not last.get("step"):
        parent = run.method.parent(name, run.settings)
        parent_path = runs.phase_file(run.folder, parent)
        start = runs.read_checkpoint(parent_path) if parent_path else run.init or last
        has_other_classes = run.record["new_classes"] and not parent_path
        if not start and run.record["run"]["init"]:
            raise Refusal(f"{name} starts from {run.record['run']['init']}, which is gone: give --init")
        if parent and (not start or has_other_classes):
            raise Refusal(f"{run.folder} has no {parent} checkpoint: train that, or give an --init of these classes")

        # A classifier is new if it is for other classes, or if its own phase kept the weights of step 0.
        is_new = has_other_classes or (start.get("new_classifier", False) and start["step"] == 0)
        history = start.get("history", {})
        last = dict(phase=name, step=0, best=-1.0, seconds=0.0, training={}, history=history, new_classifier=is_new)
    dropped = run.method.CLASS_WEIGHTS if last["new_classifier"] else ()
    kinds = ("model",) if last["step"] else run.method.starting_candidates(name, run.settings)
    candidates = [start[kind] for kind in kinds if kind in start] or [{}]
    return [{key: x for key, x in each.items() if not key.startswith(dropped)} for each in candidates], last
