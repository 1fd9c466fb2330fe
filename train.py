"""Train DCAP or HCTransformers, and score the result on classes that it never saw.

    python train.py                                         both methods on the demo set
    python train.py dcap --data cifar-fs --preset small     `train.py dcap --help` lists its settings
    torchrun --nproc-per-node 8 train.py hct --data PATH    the same command again resumes

One loop trains every phase of both methods. A phase is a module that returns its loss and does its
own update; the loop owns the device, the processes, the log, validation and checkpoints.

    >>> import train
    >>> run = train.plan(["dcap", "--phase", "finetune", "--lr", "0.01", "--out", "example"])
    >>> run.phases, run.settings.backbone, run.settings.finetune_lr
    (['finetune-1shot', 'finetune-5shot'], 'conv4-64', 0.01)

Sections: 1. flags; 2. the plan of a run; 3. its data; 4. its folder; 5. the loop; 6. the command.
"""

import argparse
import contextlib
import inspect
import io
import json
import math
import multiprocessing
import os
import pickle
import re
import signal
import sqlite3
import sys
import time
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

if TYPE_CHECKING or not (__spec__ and __spec__.parent):  # run or copied as loose files
    import data
    import dcap
    import evaluate
    import hct
else:  # installed as a package
    from . import data, dcap, evaluate, hct

Phase = dcap.Phase | hct.Phase
Record = evaluate.Record

# ---- 1. Flags --------------------------------------------------------------------------------------


@dataclass(frozen=True)
class RunSettings:
    """Tasks and randomness"""

    seed: int = 0  # of the weights, the data's order and the views
    way: int = 5  # classes in a task (both papers)
    shot: tuple[int, ...] = (1, 5)  # examples of each class; DCAP fine-tunes a model for each (both papers)
    queries: int = 15  # queries of each class in validation, and in DCAP's test (the custom)
    val_images: int = 0  # images of each class that validation looks at; 0: all

    def __post_init__(self) -> None:
        if self.way < 2 or min(*self.shot, self.queries) < 1 or len(set(self.shot)) < len(self.shot):
            raise ValueError("--way must be 2 or more, and --shot and --queries 1 or more, with no shot twice")
        if 0 < self.val_images < max(self.shot) + self.queries:
            raise ValueError(f"a task needs {max(self.shot) + self.queries} images a class: raise --val-images")


SMALL = {"val_images": 200}


def flag(name: str) -> str:
    """A setting's name on the command line."""
    return "--" + name.replace("_", "-")


def add_settings(parser: argparse.ArgumentParser, settings: type, small: Record) -> None:
    """A group of flags for the fields that a dataclass declares. The help is each field's comment."""
    group = parser.add_argument_group(settings.__doc__)
    comments = dict(re.findall(r"^    (\w+):.*?  # (.*)$", inspect.getsource(settings), re.MULTILINE))

    def show(value: Any) -> str:
        return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)

    for name, kind in inspect.get_annotations(settings).items():
        options: Record
        inner = typing.get_args(kind)
        if kind is bool:
            options = dict(action=argparse.BooleanOptionalAction)
        elif inner and isinstance(inner[0], str):  # a Literal
            options = dict(choices=inner)
        elif inner:  # a tuple
            options = dict(type=evaluate.at_least(0, inner[0]), nargs="+" if ... in inner else len(inner), metavar="V")
        else:
            options = dict(type=evaluate.at_least(0, kind), metavar="V")
        defaults = show(getattr(settings, name)) + (f"; small: {show(small[name])}" if name in small else "")
        group.add_argument(flag(name), help=f"{comments[name]} [default: {defaults}]", **options)


def make_parser(name: str | None) -> evaluate.Parser:
    """The flags of `train.py`, with those of the method `name`. Settings that are not given parse as None."""
    parser, count = evaluate.Parser(__doc__, usage="%(prog)s [{dcap,hct}] [flags]"), evaluate.at_least(1)
    parser.add_argument("method", nargs="?", choices=evaluate.METHODS, help="(default: one, then the other)")
    add = parser.add_argument_group("The run").add_argument
    add("--data", type=data.identify, metavar="D", help="demo, cifar-fs, fc100 or a path (default: demo)")
    add("--preset", choices=("paper", "small"), help="the papers' recipe or a laptop's (default: paper; small on demo)")
    add("--out", type=Path, metavar="RUN", help="the run's folder (default: runs/METHOD-DATA-PRESET)")
    add("--max-steps", type=count, metavar="N", help="stop each phase at this step of its schedule (default: its end)")
    add("--report", choices=("test", "val", "none"), default="test", help="classes to score at the end (default: test)")
    machine = parser.add_argument_group("The machine (these may change on resuming)")
    evaluate.add_machine_flags(machine)
    machine.add_argument("--accumulate", type=count, default=1, metavar="N",
                         help="pass each batch in N parts, to save memory (default: 1)")
    machine.add_argument("--precision", choices=("float32", "bfloat16", "float16"),
                         help="(default: bfloat16 where the processor has it; else float16 on a GPU, float32 on a CPU)")
    machine.add_argument("--compile", action="store_true", help="use torch.compile (default: off)")
    machine.add_argument("--log-every", type=count, default=20, metavar="N", help="steps a line of log (default: 20)")
    machine.add_argument("--save-every", type=count, default=1000, metavar="N",
                         help="steps between checkpoints, besides one each epoch (default: 1000)")
    add_settings(parser, RunSettings, SMALL)
    if name:
        method = evaluate.METHODS[name]
        add("--phase", choices=method.PHASES, help="train it alone, set by --epochs, --batch-size, --lr (default: all)")
        add("--init", type=data.absolute, metavar="RUN",
            help=f"build on that run's first phase or, with --phase {method.PHASES[0]}, fine-tune it (default: none)")
        add_settings(parser, method.FirstSettings, method.SMALL)
        add_settings(parser, method.Settings, method.SMALL)
    return parser


# ---- 2. The plan of a run --------------------------------------------------------------------------


@dataclass
class Run:
    """All that a command has decided before it reads any image."""

    args: argparse.Namespace  # what may change on resuming
    folder: Path
    method: Any  # the module `dcap` or `hct`
    settings: dcap.Settings | hct.Settings
    tasks: RunSettings
    phases: list[str]  # to be trained by this command
    init: Record | None  # the checkpoint that --init names
    record: Record  # what each checkpoint says about the run


def latest_checkpoint(folder: Path) -> Record | None:
    """The checkpoint of a folder's latest phase, if it holds a run."""
    holds_run = any(folder.glob("*-last.pt")) or any(folder.glob("*-best.pt"))
    return evaluate.read_checkpoint(evaluate.find_checkpoint(folder)) if holds_run else None


def read_init(given: Record, method: Any) -> tuple[Record, Record]:
    """The first-phase checkpoint that `--init` points at, and the settings that come with its weights."""
    path, first = Path(given["init"]), method.PHASES[0]
    init = evaluate.read_checkpoint(evaluate.phase_file(path, first) or evaluate.find_checkpoint(path))
    if init["phase"] != first:
        raise ValueError(f"--init needs a {first} checkpoint, and {init['path']} is of {init['phase']}")
    fixed = method.architecture(method.Settings(**init["settings"]))
    if clash := [k for k in fixed if given.get(k, fixed[k]) != fixed[k]]:
        raise ValueError(f"the weights of --init have {flag(clash[0])} {fixed[clash[0]]}")
    return init, fixed | {"image_size": init["settings"]["image_size"]}


def data_and_preset(given: Record) -> tuple[str, str]:
    """`--data` and `--preset`, or their defaults."""
    source = given.get("data", "demo")
    return source, given.get("preset", "small" if source == "demo" else "paper")


def plan(argv: Sequence[str]) -> Run:
    """Settle a run's settings: the paper's, then the preset's, then `--init`'s, then the flags."""
    name, method, args = argv[0], evaluate.METHODS[argv[0]], make_parser(argv[0]).parse_args(argv)
    first, second = method.PHASES
    kinds: list[Any] = [method.Settings, RunSettings]
    recipe = {"data", "data_dir", "preset", "init", *(f.name for kind in kinds for f in fields(kind))}
    given = {k: tuple(v) if isinstance(v, list) else v for k, v in vars(args).items() if k in recipe and v is not None}
    source, preset = data_and_preset(given)
    folder = args.out or Path("runs") / f"{name}-{Path(source).name}-{preset}"

    phase = args.phase or (second if args.init or given.get("pretraining") == "none" else None)
    if phase == second:  # these three flags belong to the first phase that the command trains
        given = {f"{second}_{k}" if k in ("epochs", "batch_size", "lr") else k: v for k, v in given.items()}
    if args.phase == second and (earlier := latest_checkpoint(folder)) and earlier["method"] == name:
        given = earlier["run"]["flags"] | given  # so the first phase's flags need no repeating
        source, preset = data_and_preset(given)

    values = SMALL | method.SMALL | (method.DEMO if source == "demo" else {}) if preset == "small" else {}
    init, inherited = read_init(given, method) if "init" in given else (None, {})
    values = values | inherited | given
    settings, tasks = (kind(**{f.name: values[f.name] for f in fields(kind) if f.name in values}) for kind in kinds)
    phases = [p for p in method.phase_names(settings, tasks.shot) if phase in (None, first if p == first else second)]
    if not phases:
        raise ValueError(f"these settings have no {phase} phase")
    about = dict(asdict(tasks), data=source, init=given.get("init"), flags=given,
                 data_dir=given.get("data_dir", data.DATA_DIR))
    record = dict(format=evaluate.FORMAT, method=name, settings=asdict(settings), run=about,
                  outside_data=init["outside_data"] if init else None)
    return Run(args, folder, method, settings, tasks, phases, init, record)


def check_same_run(run: Run, earlier: Record) -> None:
    """Refuse to go on with a run whose recipe differs from the one in its folder."""
    if earlier["method"] != run.record["method"]:
        raise ValueError(f"{run.folder} holds a run of {earlier['method']}: choose another --out")
    free = {"flags", "data_dir"}
    if run.args.phase and run.method.PHASES[0] in (run.args.phase, earlier["phase"]):
        free |= inspect.get_annotations(run.method.Settings).keys()  # the second phase's: not yet in play
    then, now = (record["settings"] | record["run"] for record in (earlier, run.record))
    if changes := [f"{flag(k)} was {then[k]} and is now {now[k]}" for k in now if k not in free and then[k] != now[k]]:
        raise ValueError(f"{run.folder} holds another run ({'; '.join(changes)}): choose another --out")


# ---- 3. The data -----------------------------------------------------------------------------------


def read_splits(run: Run, recorded: dict[str, list[str]] | None) -> dict[str, data.Split]:
    """Read the splits, and refuse now whatever would stop the run later."""
    about, tasks, splits = run.record["run"], run.tasks, {}
    used = ["train", "val", *["test"] * (run.args.report == "test")]
    for name in data.SPLITS:
        # An unused test split need not exist, but if it does, the run records its classes.
        with contextlib.nullcontext() if name in used else contextlib.suppress(ValueError):
            split = splits[name] = data.load_split(about["data"], name, about["data_dir"], recorded)
        if name in used[1:]:
            data.check_tasks(split, name, tasks.way, max(tasks.shot) + tasks.queries, "--shot or --queries")
    for name in run.phases:
        feed, world = run.method.feed(name, run.settings), evaluate.ranks()[1]
        which = flag("batch_size" if name == run.method.PHASES[0] else f"{run.method.PHASES[1]}_batch_size")
        if feed["batch_size"] % world:
            raise ValueError(f"{world} processes cannot share {name}'s batch of {feed['batch_size']}: change {which}")
        if "shot" in feed:
            count = feed["shot"] + feed["queries"]
            data.check_tasks(splits["train"], "train", tasks.way, count, "--shot or --finetune-queries")
        elif feed["batch_size"] > (images := len(hold_out(splits["train"], feed)[0])):
            raise ValueError(f"a batch of {feed['batch_size']} exceeds the {images} training images: lower {which}")
    for name in used:
        splits[name] = splits[name].decoded()
        data.say(f"{name}: {splits[name].describe(run.method.feed(run.phases[0], run.settings)['views'][0]['size'])}")
    return splits


def share_splits(run: Run, recorded: dict[str, list[str]] | None) -> dict[str, data.Split]:
    """Read the data once on each node, and hand it to the node's other processes in shared memory."""
    evaluate.on_rank_zero(lambda: data.locate(run.record["run"]["data"], run.record["run"]["data_dir"]))
    splits: dict[str, data.Split] = {}
    evaluate.on_rank_zero(lambda: splits.update(read_splits(run, recorded)), of_each_node=True)
    # This pickler sends a tensor as a handle, which one process with the sender's key can open.
    local, neighbours = int(os.environ.get("LOCAL_RANK", 0)), int(os.environ.get("LOCAL_WORLD_SIZE", 1)) - 1
    handles = [bytes(ForkingPickler.dumps(splits)) for _ in range(neighbours)]
    parcels = evaluate.gather((bytes(multiprocessing.current_process().authkey), handles))
    multiprocessing.current_process().authkey, handles = parcels[evaluate.ranks()[0] - local]
    return pickle.loads(handles[local - 1]) if local else splits


def hold_out(split: data.Split, feed: Record) -> tuple[data.Split, data.Split]:
    """The images that a phase trains on, and the share of each class that it keeps back."""
    held = split.places() < (np.bincount(split.labels) * feed.get("held_out", 0)).astype(int)[split.labels]
    return split.subset(~held), split.subset(held)


def make_batches(run: Run, feed: Record, split: data.Split) -> data.Batches:
    """This process's share of the batches that a phase's `feed` asks for."""
    views = [data.View(**view) for view in feed["views"]]
    episode = (run.tasks.way, feed["shot"] + feed["queries"]) if "shot" in feed else None
    return data.Batches(split, views, feed["batch_size"], episode, run.tasks.seed, *evaluate.ranks())


def note_data(run: Run, splits: dict[str, data.Split], earlier: Record | None) -> None:
    """Put the classes in the run's record, and refuse data that has changed under the run."""
    about, train = run.record["run"], splits["train"]
    classes = {name: split.classes for name, split in splits.items()}
    run.record |= dict(classes=(earlier["classes"] if earlier else {}) | classes, images=len(train),
                       trained_on=sorted({*train.classes, *(run.init["trained_on"] if run.init else [])}))
    if earlier and (earlier["classes"]["train"], earlier["images"]) != (train.classes, len(train)):
        raise ValueError(f"{about['data']} has changed: it had {earlier['images']} training images in "
                         f"{len(earlier['classes']['train'])} classes; restore them, or choose another --out")
    if run.init and run.method is dcap and run.init["classes"]["train"] != train.classes:
        raise ValueError("DCAP's global classifier knows only its own base classes: --init needs the same --data")


# ---- 4. The run's folder ---------------------------------------------------------------------------


def lock(folder: Path) -> contextlib.closing[sqlite3.Connection]:
    """Keep other runs out. SQLite's lock works on every system, and ends with the process, even killed."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        connection = sqlite3.connect(folder / ".lock", timeout=0)
        connection.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
    except sqlite3.Error as error:
        reason = "another run is using it" if "locked" in str(error) else error
        raise ValueError(f"cannot train in {folder}: {reason}; choose another --out") from None
    return contextlib.closing(connection)


def write(path: Path, content: bytes | Record) -> None:
    """Write bytes or a checkpoint. Whatever happens, `path` is the old file or the whole new one."""
    if isinstance(content, dict):
        torch.save(content, buffer := io.BytesIO())
        content = buffer.getvalue()
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise ValueError(f"cannot write {path} ({error.strerror}); the last good checkpoint is kept, "
                         "and the same command resumes from it") from None


def append_log(folder: Path, entry: Record) -> None:
    """Add a line to the run's log."""
    try:
        with (folder / "log.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry) + "\n")
    except OSError as error:
        raise ValueError(f"cannot write the log in {folder} ({error.strerror}); the checkpoints are kept") from None


def rewind(folder: Path, name: str, step: int) -> None:
    """Before training `name` from `step`, take back what the folder says about later steps."""
    (folder / "results.json").unlink(missing_ok=True)
    if step == 0:  # what lies here was built on a first phase that --max-steps had cut short
        for path in folder.glob(f"{name}-*.pt"):
            path.replace(path.with_suffix(".old"))
    if (log := folder / "log.jsonl").exists():
        lines = [line for line in log.read_bytes().splitlines(keepends=True) if line.endswith(b"}\n")]
        write(log, b"".join(line for line in lines if (e := json.loads(line))["phase"] != name or e["step"] <= step))


def starting_point(run: Run, name: str) -> tuple[Record | None, Record]:
    """The checkpoint that the phase `name` is built on, if any; and its own last one, or step 0's blanks."""
    names, start = run.method.phase_names(run.settings, run.tasks.shot), run.init
    # DCAP's fine-tunings are siblings: each starts from the pretraining.
    before = [other for other in names[: names.index(name)] if other.split("-")[0] != name.split("-")[0]]
    if before and (path := evaluate.phase_file(run.folder, before[-1])):
        start = evaluate.read_checkpoint(path)
    elif before and not start:
        raise ValueError(f"{run.folder} has no {before[-1]} checkpoint: train that phase first, or give --init")
    # `lineage` holds the steps of the checkpoints that this phase is built on. If one of them has
    # trained on since, after --max-steps, this phase starts again.
    lineage = [*start["lineage"], start["step"]] if start else []
    blank = dict(phase=name, lineage=lineage, step=0, best=-1.0, seconds=0.0, training={})
    if (path := run.folder / f"{name}-last.pt").exists():
        return start, last if (last := evaluate.read_checkpoint(path))["lineage"] == lineage else blank
    if evaluate.phase_file(run.folder, name) and (run.folder / "results.json").exists():
        raise ValueError(f"{run.folder} holds a finished run without {path.name}: choose another --out")
    return start, blank


# ---- 5. The loop -----------------------------------------------------------------------------------


def hardware(device: torch.device) -> str:
    """What a run or a benchmark is running on."""
    one = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    return f"{evaluate.ranks()[1]} x {one}"


def choose_precision(name: str | None, device: torch.device) -> torch.dtype:
    """The type of autocast's products. Emulated bfloat16 would be slower than float32."""
    if name is None and device.type == "cuda":
        name = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    dtype: torch.dtype = getattr(torch, name or ("bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"))
    return dtype


class Stepper:
    """One optimiser step of any phase. Nothing in it makes the host wait for the device."""

    def __init__(self, phase: Phase, device: torch.device, dtype: torch.dtype, accumulate: int = 1, seed: int = 0):
        self.phase, self.device, self.dtype, self.accumulate, self.seed = phase, device, dtype, accumulate, seed
        self.optimizer = phase.make_optimizer()
        self.scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
        self.parallel = nn.parallel.DistributedDataParallel(phase) if evaluate.ranks()[1] > 1 else None

    def __call__(self, batch: data.Batch, views: Sequence[data.View], step: int) -> dict[str, Tensor]:
        """Train on `batch`, and return the loss and its terms."""
        # Drop path's random numbers, like the data's, are a function of the step.
        torch.manual_seed(np.random.SeedSequence((self.seed, step, evaluate.ranks()[0])).generate_state(1)[0])
        images, labels = data.finish(batch, views, self.device), batch.labels.to(self.device, non_blocking=True)
        parts, log = min(self.accumulate, len(labels)), dict[str, Tensor]()
        for i, (part, *crops) in enumerate(zip(*(x.tensor_split(parts) for x in (labels, *images)), strict=True)):
            share = len(part) / len(labels)
            # The processes average their gradients once, with the last part.
            with self.parallel.no_sync() if self.parallel and i < parts - 1 else contextlib.nullcontext():
                with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
                    loss, terms = (self.parallel or self.phase)(crops, part, step)
                torch.autograd.backward(self.scaler.scale(share * loss))
            log = {name: log.get(name, 0) + share * term for name, term in {"loss": loss.detach(), **terms}.items()}
        self.scaler.unscale_(self.optimizer)  # the phase may clip the gradients
        self.phase.update(self.optimizer, step, lambda: self.scaler.step(self.optimizer))
        self.scaler.update()
        self.optimizer.zero_grad()
        return log

    def state_dict(self) -> Record:
        """All that resuming needs. Schedules and the data's order follow from the step."""
        return {name: getattr(self, name).state_dict() for name in ("phase", "optimizer", "scaler")}

    def load_state_dict(self, state: Record) -> None:
        """Restore `state_dict`. A scaler that was off has no state."""
        for name in filter(state.get, state):
            getattr(self, name).load_state_dict(state[name])


STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def ignore_signals(worker: int) -> None:
    """Ctrl-C reaches the loader's workers too, and they must outlive the step in progress."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextlib.contextmanager
def catching_signals() -> Iterator[Callable[[], int]]:
    """Note Ctrl-C or SIGTERM, for the loop to ask about between steps: the signal's number, or 0."""
    noted = torch.zeros((), dtype=torch.int64)
    before = {number: signal.signal(number, lambda n, _: noted.fill_(n)) for number in STOP_SIGNALS}

    def caught() -> int:
        number = noted.clone()
        if evaluate.ranks()[1] > 1:  # all must stop at the same step. On the host, so the device is not waited for.
            dist.all_reduce(number, dist.ReduceOp.MAX)
        return int(number)

    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def validate(run: Run, phase: Phase, feed: Record, val: data.Split, held: data.Split) -> Record:
    """Each stage's accuracy on the same 1,000 tasks of validation classes, averaged over the shots."""
    if evaluate.ranks()[1] > 1:
        for buffer in phase.buffers():  # batch norm's running statistics: rank 0's are the ones saved
            dist.broadcast(buffer, 0)
    model, t = phase.eval().export()["model"], run.tasks
    val = val.subset(val.places() < (t.val_images or len(val)))
    shots = [feed["shot"]] if "shot" in feed else t.shot
    scores: Record = {"validation": [
        evaluate.mean_and_interval(torch.cat([
            evaluate.task_accuracies(features, val.labels, t.way, shot, t.queries, 1000) for shot in shots
        ]))[0]
        for features in evaluate.embed(model, val, workers=run.args.workers).unbind(1)
    ]}
    if len(held):  # the model's own classifier, on base-class images that it has not seen
        features = evaluate.embed(model, held, workers=run.args.workers)[:, 0].to(next(model.parameters()).device)
        guesses = model.get_submodule("classifier")(features).argmax(dim=1).cpu().numpy()
        scores["held_out"] = round(100 * float(np.mean(guesses == held.labels)), 4)
    phase.train()
    return scores


class Recorder:
    """All that a phase leaves behind: the log, the progress line, warnings and checkpoints."""

    def __init__(self, run: Run, stepper: Stepper, last: Record, images: int) -> None:
        self.run, self.stepper, self.phase, self.images = run, stepper, stepper.phase, images
        self.name, self.lineage, self.best = last["phase"], last["lineage"], last["best"]
        self.terms: list[dict[str, Tensor]] = []  # since the last line, still on the device
        self.warned: set[str] = set()
        self.since = self.spoke = time.monotonic()
        self.began = self.since - last["seconds"]

    def log(self, step: int, values: Record) -> None:
        """Add a line to the log, and restart the clock of the pace."""
        entry = {"phase": self.name, "step": step, "epoch": round(step / self.phase.epoch_steps, 4), **values}
        evaluate.on_rank_zero(lambda: append_log(self.run.folder, entry))
        self.since = time.monotonic()

    def flush(self, step: int, limit: int, saving: bool) -> None:
        """Log the mean of the waiting terms, and stop if they, or weights about to be saved, are not finite."""
        means = {name: torch.stack([terms[name] for terms in self.terms]).mean().item() for name in self.terms[0]}
        if saving and not all(parameter.isfinite().all() for parameter in self.phase.parameters()):
            means["loss"] = math.nan
        everyone, now = evaluate.gather(means), time.monotonic()
        means = {name: float(np.mean([other[name] for other in everyone])) for name in means}
        if not math.isfinite(means["loss"]):
            raise ValueError(f"the loss of {self.name} is not finite by step {step}; the last good checkpoint is kept. "
                             "Try a lower learning rate in a new --out, or --precision float32")
        pace = (now - self.since) / len(self.terms)
        self.log(step, means | {"images_per_second": self.images / pace, "seconds": now - self.began})
        if now - self.spoke > 5 or step == limit:
            self.spoke, left = now, timedelta(seconds=round(pace * (limit - step)))
            data.say(f"{self.name} {step}/{self.phase.steps}: loss {means['loss']:.3f}, "
                     f"{self.images / pace:,.0f} images/s, {left} left")
        for warning in set(self.phase.diagnose(means, step)) - self.warned:
            self.warned.add(warning)
            data.say(f"warning: {warning}")
        self.terms.clear()

    def save(self, step: int, scores: Record, scheduled: bool) -> None:
        """Log `validate`'s scores, if any, and write the last checkpoint, and the best if this is it."""
        if scores:
            self.log(step, scores)
            stages = " / ".join(f"{accuracy:.2f}" for accuracy in scores["validation"])
            held_out = f", held-out images {scores['held_out']:.2f}" if "held_out" in scores else ""
            data.say(f"{self.name} {step}/{self.phase.steps}: validation {stages}{held_out}")
        # Only scheduled validations compete, so where a run was stopped cannot change its best.
        is_best = scheduled and np.mean(scores["validation"]) > self.best
        self.best = float(np.mean(scores["validation"])) if is_best else self.best
        checkpoint = self.run.record | dict(
            phase=self.name, step=step, steps=self.phase.steps, lineage=self.lineage, best=self.best, validation=None,
            hardware=hardware(self.stepper.device), seconds=time.monotonic() - self.began,
        ) | scores | {kind: model.state_dict() for kind, model in self.phase.export().items()}
        if is_best:  # first: if the process dies in between, resuming arrives here again
            evaluate.on_rank_zero(lambda: write(self.run.folder / f"{self.name}-best.pt", checkpoint))
        checkpoint["training"] = self.stepper.state_dict()  # which only resuming needs
        evaluate.on_rank_zero(lambda: write(self.run.folder / f"{self.name}-last.pt", checkpoint))


def train_phase(run: Run, name: str, splits: dict[str, data.Split], device: torch.device) -> None:
    """Train the phase `name` from wherever its last checkpoint left it."""
    args, feed, (start, last) = run.args, run.method.feed(name, run.settings), starting_point(run, name)
    torch.manual_seed(run.tasks.seed)
    phase: Phase = run.method.make_phase(name, run.settings, len(splits["train"].classes), len(splits["train"]),
                                         start["model"] if start else None).to(device)
    first, limit = last["step"], min(phase.steps, args.max_steps or phase.steps)
    if first >= limit:
        return data.say(f"{name} is already at step {first} of {phase.steps}")
    if args.compile:
        phase.compile()
    stepper = Stepper(phase, device, choose_precision(args.precision, device), args.accumulate, run.tasks.seed)
    stepper.load_state_dict(last.pop("training"))
    evaluate.on_rank_zero(lambda: rewind(run.folder, name, first))
    data.say(f"{name}: steps {first} to {limit} of {phase.steps}, on {hardware(device)}, {stepper.dtype}")

    train, held = hold_out(splits["train"], feed)
    batches = make_batches(run, feed, train)
    loader = torch.utils.data.DataLoader(batches, None, sampler=range(first, limit), num_workers=args.workers,
                                         pin_memory=device.type == "cuda", worker_init_fn=ignore_signals)
    recorder = Recorder(run, stepper, last, batches.indices(0).size)
    with catching_signals() as caught:
        for step, batch in enumerate(loader, first + 1):  # `step` counts the steps done
            recorder.terms.append(stepper(batch, batches.views, step - 1))
            scheduled = step % phase.epoch_steps == 0 or step == phase.steps
            saving = bool(caught()) or scheduled or step == limit or step % args.save_every == 0
            if saving or step % args.log_every == 0:
                recorder.flush(step, limit, saving)
            if saving:
                scores = validate(run, phase, feed, splits["val"], held) if scheduled or step == limit else {}
                recorder.save(step, scores, scheduled)
                if number := caught():
                    data.say(f"stopped and saved at step {step} of {name}; the same command resumes")
                    sys.exit(128 + number)


# ---- 6. The command --------------------------------------------------------------------------------


def report(run: Run, device: torch.device) -> None:
    """Score the run by its paper's protocol, at every stage. A finished run prints what it found before."""
    path = run.folder / "results.json"
    rows = evaluate.gather(json.loads(path.read_bytes()) if path.exists() else [])[0]
    if not rows or rows[0]["split"] != run.args.report:
        args = evaluate.make_parser().parse_args([str(run.folder.resolve()), "--split", run.args.report])
        args.workers, args.data_dir = run.args.workers, run.record["run"]["data_dir"]
        stages = evaluate.last_stage(evaluate.read_checkpoint(evaluate.find_checkpoint(run.folder)))
        args.stage = list(range(1, stages + 1))
        rows, _ = evaluate.benchmark(args, device)
        evaluate.on_rank_zero(lambda: write(path, json.dumps(rows, indent=1).encode()))
    evaluate.print_table(rows)


def train(argv: Sequence[str]) -> None:
    """Train one method as `argv` asks: its name, then flags."""
    run = plan(argv)
    device = evaluate.start(run.args.device)
    if run.args.workers is None:
        run.args.workers = evaluate.default_workers(device)
    with contextlib.ExitStack() as stack:
        evaluate.on_rank_zero(lambda: stack.enter_context(lock(run.folder)))
        if earlier := latest_checkpoint(run.folder):
            check_same_run(run, earlier)
        splits = share_splits(run, earlier["classes"] if earlier else None)
        note_data(run, splits, earlier)
        data.say(f"the run is in {run.folder}")
        for name in run.phases:
            train_phase(run, name, splits, device)
        if run.args.report != "none":
            report(run, device)


def main(argv: Sequence[str] | None = None) -> None:
    """Run `train.py`."""
    argv = list(sys.argv[1:] if argv is None else argv)
    with evaluate.command():
        if argv and argv[0] in evaluate.METHODS:
            return train(argv)
        args = make_parser(None).parse_args(argv)
        if args.method:
            raise ValueError(f"the method comes first: train.py {args.method} ...")
        for name in evaluate.METHODS:
            train([name, *argv, *(["--out", str(args.out / name)] if args.out else [])])


if __name__ == "__main__":
    main()
