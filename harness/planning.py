"""From flags, and what a folder already holds, to one settled `Run`; and which flags make sense together."""

import argparse
import contextlib
import inspect
import io
import shlex
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from . import checkpoints, cli, data, processes
from .flags import SMALL, RunSettings
from .methods import METHODS, Method, Record, setting_of

_PLACES = ("data", "data_dir", "init")  # where things lie, which may change


@dataclass
class Run:
    """All that a command has decided before it reads any image."""

    args: argparse.Namespace  # what may change on resuming
    folder: Path
    method: Method
    settings: Any  # the method's
    tasks: RunSettings
    phases: list[str]  # to be trained by this command
    init: Record | None  # the checkpoint that --init names
    record: Record  # what each checkpoint says about the run
    remarks: list[str] = field(default_factory=list)  # for the user, before training starts


def settle(args: argparse.Namespace) -> Run:
    """Settle each setting. The later wins: its default, the preset, `--init`, the folder's run, a flag."""
    method = METHODS[args.method]
    first, second = method.PHASES
    typed = _typed_settings(args, method)
    source, preset = data_and_preset(typed)
    folder = args.out or Path("runs") / f"{args.method}-{Path(source).name}-{preset}"

    # A run that is resumed remembers its flags.
    earlier = checkpoints.latest_checkpoint(folder)
    if earlier and earlier["method"] != args.method:
        earlier = None  # `check_same_run` will refuse it
    remembered = earlier["run"]["flags"] if earlier else {}
    source, preset = data_and_preset({**remembered, **typed})
    has_first = checkpoints.phase_file(folder, first) is not None

    # Once all of its phases have begun, a run can do without the --init that it remembers.
    init, inherited = None, dict[str, Any]()
    if "init" in typed or ("init" in remembered and Path(remembered["init"]).exists()):
        init, inherited = read_init({**remembered, **typed}, method)
    new_classes = earlier["new_classes"] if earlier else _has_other_classes(init, method, typed)

    # A run with nothing to train in its first phase starts with the second.
    phase = args.phase
    builds_on_init = "init" in typed or ("init" in remembered and not has_first)
    if not phase and ((builds_on_init and not new_classes) or _lacks_first(method, {**remembered, **typed})):
        phase = second
    remarks = []
    if phase == second:  # --epochs, --batch-size and --lr belong to the first phase that the command trains
        for name in ("epochs", "batch_size", "lr"):
            if name in typed and f"{second}_{name}" in typed:
                remarks.append(cli.no_effect(name, f"{cli.flag(f'{second}_{name}')} is given too"))
            if name in typed:
                typed.setdefault(f"{second}_{name}", typed.pop(name))
    flags = {**remembered, **typed}

    values = {**_preset_values(method, preset, source), **inherited}
    if flags.get("mirror") is False:  # a mirror image is another class, so no preset may pool it with the image
        values["mirror_pooling"] = False
    if earlier and preset == data_and_preset(remembered)[1]:
        kept = _kept_settings(earlier, method, args.phase)
        remarks += _remark_on_kept(kept, values, typed, method)
        values.update({**remembered, **kept})
    values.update(typed)
    settings, tasks = _fill(method.Settings, values), _fill(RunSettings, values)

    phases = method.phase_names(settings, tasks.shot)
    if phase:
        phases = [name for name in phases if (name == first) == (phase == first)]
    if not phases:
        raise data.Refusal(f"these settings have no {phase} phase")

    unused = {**method.unused(settings, first in phases or has_first), **unused_by_data(source)}
    given = [*typed, "cache_gb"] if args.cache_gb is not None else list(typed)
    remarks += [cli.no_effect(name, unused[name]) for name in given if name in unused]

    about = dict(asdict(tasks), data=source, data_dir=flags.get("data_dir", data.DATA_DIR))
    record = dict(
        format=checkpoints.FORMAT,
        method=args.method,
        settings=asdict(settings),
        run=dict(about, init=flags.get("init"), flags=flags),
        new_classes=new_classes,
        **_origin(init, earlier, new_classes),
    )
    return Run(args, folder, method, settings, tasks, phases, init, record, remarks)


def _typed_settings(args: argparse.Namespace, method: Method) -> Record:
    """The flags of this command that are part of the recipe, and not of the machine."""
    recipe = {"preset", *_PLACES, *_names(method.Settings), *_names(RunSettings)}
    given = {name: value for name, value in vars(args).items() if name in recipe and value is not None}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}


def _names(kind: Any) -> list[str]:
    return [each.name for each in fields(kind)]


def _fill(kind: Any, values: Record) -> Any:
    return kind(**{name: values[name] for name in _names(kind) if name in values})


def data_and_preset(given: Record) -> tuple[str, str]:
    """`--data` and `--preset`, or their defaults."""
    source = given.get("data", "demo")
    return source, given.get("preset", "small" if source == "demo" else "paper")


def unused_by_data(source: str) -> dict[str, str]:
    """The flags that mean nothing for this `--data`, each with the reason."""
    reasons = {}
    if source not in data.CIFAR_CLASSES:
        reasons["data_dir"] = "it holds only cifar-fs and fc100"
    if source in data.NAMED:
        reasons["class_depth"] = reasons["cache_gb"] = f"{source} is not read from folders"
    return reasons


def _preset_values(method: Method, preset: str, source: str) -> Record:
    if preset != "small":
        return method.PRESETS[preset]
    return {**SMALL, **method.PRESETS["small"], **(method.DEMO if source == "demo" else {})}


def _lacks_first(method: Method, flags: Record) -> bool:
    """Do these flags leave the first phase out, as DCAP's `--pretraining none` does?"""
    choices = {name: value for name, value in flags.items() if isinstance(value, str)}
    return method.PHASES[0] not in method.phase_names(_fill(method.Settings, choices), (1,))


def _second_is_open(earlier: Record, method: Method, phase: str | None) -> bool:
    """With `--phase`, the second phase's settings may change until it has begun."""
    return phase is not None and earlier["phase"] == method.PHASES[0]


def _kept_settings(earlier: Record, method: Method, phase: str | None) -> Record:
    """The stored settings. They outrank the preset, so a preset can improve under a run."""
    names = _names(method.FirstSettings if _second_is_open(earlier, method, phase) else method.Settings)
    return {**{name: earlier["settings"][name] for name in names}, **asdict(_fill(RunSettings, earlier["run"]))}


def _remark_on_kept(kept: Record, values: Record, typed: Record, method: Method) -> list[str]:
    """A note, if the run differs from what this command would start in an empty folder."""
    fresh = {**asdict(method.Settings()), **asdict(RunSettings()), **values}
    others = {name: value for name, value in kept.items() if name not in typed and value != fresh[name]}
    return [f"note: the run keeps its own {_as_flags(others)}"] if others else []


def _as_flags(values: Record) -> str:
    words = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(cli.flag(name if value else f"no_{name}"))
        else:
            words += [cli.flag(name), shlex.quote(value) if isinstance(value, str) else cli.show(value)]
    return " ".join(words)


# ---- Building on another run -----------------------------------------------------------------------


def read_init(given: Record, method: Any) -> tuple[Record, Record]:
    """The first-phase checkpoint that `--init` points at, and the settings that come with its weights."""
    path, first = Path(given["init"]), method.PHASES[0]
    init = checkpoints.read_checkpoint(checkpoints.phase_file(path, first) or checkpoints.find_checkpoint(path))
    if init["phase"] != first:
        raise data.Refusal(f"--init needs a {first} checkpoint, and {init['path']} is of {init['phase']}")
    fixed = method.architecture(method.Settings(**init["settings"]))
    for name, value in fixed.items():
        if given.get(name, value) != value:
            raise data.Refusal(f"the weights of --init have {cli.flag(name)} {value}")
    return init, {**fixed, "image_size": init["settings"]["image_size"]}


def _has_other_classes(init: Record | None, method: Method, typed: Record) -> bool:
    """Do some of `init`'s weights belong to other classes than this run's? Then its first phase must run again."""
    if init is None or not method.CLASS_WEIGHTS:
        return False
    source, data_dir = data_and_preset(typed)[0], typed.get("data_dir", data.DATA_DIR)
    processes.on_rank_zero(lambda: data.locate(source, data_dir))
    with contextlib.redirect_stderr(io.StringIO()):  # its warnings will come when the run reads it
        split = data.load_split(source, "train", data_dir, None, typed.get("class_depth") or 1)
    return bool(split.classes != init["classes"]["train"])


def _origin(init: Record | None, earlier: Record | None, new_classes: bool) -> Record:
    """What a run records of the weights that it started from."""
    if init is None:
        return {name: earlier[name] if earlier else None for name in ("outside_data", "init_weights")}
    outside = init["outside_data"]
    if new_classes and not outside:
        outside = Path(init["run"]["data"]).name
    return dict(outside_data=outside, init_weights=checkpoints.fingerprint(init["model"]))


def starting_point(run: Run, name: str) -> tuple[Record | None, Record]:
    """The checkpoint that the phase `name` is built on, if any; and its own last one, or step 0's blanks."""
    last_path = run.folder / f"{name}-last.pt"
    last = checkpoints.read_checkpoint(last_path) if last_path.exists() else None
    best_path = checkpoints.phase_file(run.folder, name)
    if best_path and not last:  # unless the run died between its first two files, this would lose a result
        if (run.folder / "results.json").exists() or checkpoints.read_checkpoint(best_path).get("exported"):
            raise data.Refusal(f"{run.folder} holds a finished run without {last_path.name}: choose another --out")

    parent = run.method.parent(name, run.settings)
    parent_path = checkpoints.phase_file(run.folder, parent) if parent else None
    if parent_path:
        start = checkpoints.read_checkpoint(parent_path)
    elif run.init and not (parent and run.record["new_classes"]):
        start = dict(run.init)
        if run.record["new_classes"]:
            tied = run.method.CLASS_WEIGHTS
            start["model"] = {key: weight for key, weight in start["model"].items() if not key.startswith(tied)}
    elif run.record["run"]["init"] and not run.init:
        if last is None:
            raise data.Refusal(f"{name} starts from {run.record['run']['init']}, which is gone: give --init")
        return None, last
    elif parent:
        remedy = "train that phase first" if run.init else "train that phase first, or give --init"
        raise data.Refusal(f"{run.folder} has no {parent} checkpoint: {remedy}")
    else:
        start = None

    # If what this phase was built on has trained on since, the phase starts again.
    lineage = checkpoints.lineage_from(start)
    if last and last["lineage"] == lineage:
        return start, last
    history = start["history"] if start else {}
    return start, dict(phase=name, lineage=lineage, history=history, step=0, best=-1.0, seconds=0.0, training={})


# ---- Resuming --------------------------------------------------------------------------------------


def unfinished(run: Run) -> list[str]:
    """The command's phases, from the first that has steps left."""
    for index, name in enumerate(run.phases):
        path = run.folder / f"{name}-last.pt"
        last = checkpoints.read_checkpoint(path, check=False) if path.exists() else None
        if not last or last["step"] < min(last["steps"], run.args.max_steps or last["steps"]):
            return run.phases[index:]
    return []


def check_same_run(run: Run, earlier: Record) -> None:
    """Refuse to go on with a run whose recipe differs from the one in its folder."""
    if earlier["method"] != run.record["method"]:
        raise data.Refusal(f"{run.folder} holds a run of {earlier['method']}: choose another --out")
    _check_same_init(run, earlier)

    free = {"flags", *_PLACES}  # `run_data.note_data` knows the data by its contents
    if run.args.phase == run.method.PHASES[0] or _second_is_open(earlier, run.method, run.args.phase):
        free.update(inspect.get_annotations(run.method.Settings))
    then = {**earlier["settings"], **earlier["run"]}
    now = {**run.record["settings"], **run.record["run"]}
    changed = [name for name in now if name not in free and then[name] != now[name]]
    if not changed:
        return

    first, second = run.method.PHASES
    for phase in (first, second):
        length = setting_of(run.method, phase, "epochs")
        if changed == [length] and now[length] > then[length]:
            # The first phase can go on from its weights. The second starts again from the first.
            epochs = now[length] - then[length] if phase == first else now[length]
            flags = {name: value for name, value in now["flags"].items() if name != length}
            if checkpoints.phase_file(run.folder, first):
                flags["init"] = str(run.folder)
            flags.update({"phase": phase, length: epochs, "out": f"{run.folder}-more"})
            if phase == second:  # these would be taken for the second phase's
                flags = {name: value for name, value in flags.items() if name not in ("epochs", "batch_size", "lr")}
            raise data.Refusal(
                f"{run.folder} was scheduled for {cli.flag(length)} {then[length]:g}, and a schedule cannot be "
                f"stretched; to build on it: python train.py {earlier['method']} {_as_flags(flags)}"
            )
    changes = "; ".join(f"{cli.flag(name)} was {then[name]} and is now {now[name]}" for name in changed)
    raise data.Refusal(f"{run.folder} holds another run ({changes}): choose another --out")


def _check_same_init(run: Run, earlier: Record) -> None:
    """`--init` may have moved, or trained on where it lies. It may not be other weights."""
    if run.init is None:
        return
    lineage = checkpoints.lineage_from(run.init)
    same_steps = earlier["lineage"][: len(lineage)] == lineage
    same_place = earlier["run"]["init"] == run.record["run"]["init"]
    if earlier["init_weights"]:
        same_weights = earlier["init_weights"] == run.record["init_weights"]
    else:  # format 1 knows no more than this
        same_weights = earlier["run"]["init"] and same_steps and earlier["outside_data"] == run.init["outside_data"]
    if not same_weights and (same_steps or not same_place):
        raise data.Refusal(f"{run.folder} did not start from the weights of this --init: choose another --out")


# ---- Evaluating ------------------------------------------------------------------------------------


def check_evaluation(args: argparse.Namespace, argv: list[str], is_saved: bool) -> None:
    """Refuse flags of `evaluate.py` that contradict each other, and warn of those that will do nothing."""
    labelling = is_saved or args.support
    if not labelling and (args.query or args.save_classifier):
        raise data.Refusal(f"{'--query' if args.query else '--save-classifier'} and --support go together")
    if is_saved and args.support:
        raise data.Refusal(f"{args.run} is a saved classifier, and has its own support: give a run with --support")
    if labelling and (len(args.classifier) > 1 or len(args.stage or []) > 1 or args.save_tasks or args.data):
        raise data.Refusal("labelling takes one --classifier and one --stage, and no --data or --save-tasks")
    if args.save_classifier and args.save_classifier.is_file() and not checkpoints.is_classifier(args.save_classifier):
        raise data.Refusal(f"{args.save_classifier} exists and is no classifier: choose another name")

    if labelling:
        names = "split way shot queries tasks seed against one_view data_dir".split()
        unused = dict.fromkeys(names, "it is for benchmarks")
    else:
        unused = unused_by_data(args.data or checkpoints.describe_run(args.run)["run"]["data"])
        unused.update(dict.fromkeys(("top", "min_score"), "it is for --support and --query"))
    if labelling and not args.query:
        unused.update(dict.fromkeys(("min_score", "save_features"), "there is no --query"))
    if labelling and not args.query and not args.json:
        unused["top"] = "there is no --query"
    if is_saved:
        unused.update(dict.fromkeys(("classifier", "stage", "teacher", "class_depth"), "the saved classifier fixes it"))
    typed = {word.partition("=")[0] for word in argv}
    for name, reason in unused.items():
        if cli.flag(name) in typed:
            data.say(cli.no_effect(name, reason))
