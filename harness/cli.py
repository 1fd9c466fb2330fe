"""Every flag of `train.py` and `evaluate.py`, and refusals as one line. A method's flags are its settings."""

import argparse
import contextlib
import dataclasses
import inspect
import io
import os
import re
import sys
import typing
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

from . import Record, Refusal, data, dcap, processes, runs, spectral


class Parser(argparse.ArgumentParser):
    """An argument parser that refuses in one line, and never guesses at a misspelt flag."""

    def __init__(self, doc: str | None, usage: str | None = None) -> None:
        summary = "\n\n".join(str(doc).split("\n\n")[:2])  # of a script's docstring
        super().__init__(None, usage, summary, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter)

    def error(self, message: str) -> NoReturn:
        """Leave out argparse's page of usage."""
        raise Refusal(f"{message} (see --help)")


@contextlib.contextmanager
def command() -> Iterator[None]:
    """Around a command's work: only rank 0 speaks, and a refusal is one line and a non-zero exit.

    Any other error is a bug, and keeps its traceback.
    """
    warnings.filterwarnings("ignore", module="PIL")  # odd metadata; and large images are refused by name
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show must not stop the table
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        mute = io.StringIO() if int(os.getenv("RANK", 0)) else None
        with contextlib.redirect_stdout(mute or sys.stdout), contextlib.redirect_stderr(mute or sys.stderr):
            yield
    except (Refusal, dcap.Refusal, spectral.Refusal, OSError) as error:  # each file that stands alone has its own
        sys.exit(data.printable(f"error: {error}"))
    except (RuntimeError, MemoryError) as error:
        if re.search("shared memory|shm|No space left|unable to (write|resize|mmap)", repr(error)):
            sys.exit(
                "error: shared memory is full: enlarge /dev/shm (Docker: --shm-size), or lower --cache-gb, --workers"
            )
        if re.search("MemoryError|out of memory|allocate memory", repr(error)):
            sys.exit("error: out of memory: lower --batch-size or, to train with the same batch, raise --accumulate")
        raise
    except KeyboardInterrupt:
        data.say("interrupted")
        sys.exit(130)
    if processes.ranks()[1] > 1:
        dist.destroy_process_group()


def at_least(least: int, kind: Any = int, word: str | None = None) -> Callable[[str], Any]:
    """An argparse type for finite numbers from `least` upwards, or else one `word`."""

    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if least <= kind(text) < 2**32:
                return kind(text)
        if text == word:
            return word
        raise argparse.ArgumentTypeError(f"{text!r} is no {kind.__name__} from {least} to 2^32")

    return parse


def _absolute(path: str) -> str:
    """A path as a run records it, so that it means the same from any working directory."""
    return str(Path(path).expanduser().resolve())


def flag(name: str) -> str:
    """A setting's name on the command line."""
    return "--" + name.replace("_", "-")


def as_flags(values: Record) -> str:
    """Settings as they would be typed."""
    return " ".join(
        flag(name if value else f"no_{name}") if isinstance(value, bool) else f"{flag(name)} {_show(value)}"
        for name, value in values.items()
    )


def _show(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _add_settings(group: Any, settings: type, presets: Record, leading: Any = None) -> None:
    """A flag for each field that a dataclass declares. The few that most runs need go to the group `leading`."""
    kinds = typing.get_type_hints(settings)
    for field in dataclasses.fields(settings):
        name, kind = field.name, kinds[field.name]
        inner = typing.get_args(kind)
        options: Record = dict(type=at_least(0, kind), metavar="V")
        if name not in inspect.get_annotations(settings):  # it is inherited
            continue
        if kind is bool:
            options = dict(action=argparse.BooleanOptionalAction)
        elif typing.get_origin(kind) is typing.Literal:
            options = dict(choices=inner)
        elif inner:  # a tuple
            options.update(type=at_least(0, inner[0]), nargs="+" if ... in inner else len(inner))

        values = [f"{preset}: {_show(changes[name])}" for preset, changes in presets.items() if name in changes]
        values.insert(0, f"default: {_show(field.default)}")
        place = leading if name in "report image_size epochs batch_size lr".split() else group
        place.add_argument(flag(name), help=f"{field.metadata.get('help', '')} [{'; '.join(values)}]", **options)


def _add_machine(parser: Parser) -> None:
    add = parser.add_argument_group("The machine").add_argument
    add("--device", help="cpu, cuda, or cuda:N for the cards from N upwards (default: cuda if there is one)")
    add("--workers", type=at_least(0), help="loaders a process (default: 0 on a CPU, up to 12 on a GPU)")
    add("--data-dir", type=_absolute, help=f"keeps cifar-fs and fc100 (default: {data.DATA_DIR})")


def train_parser(doc: str | None, name: str | None) -> Parser:
    """The flags of `train.py`, with those of the method `name`. Settings that are not given parse as None."""
    parser = Parser(doc, "%(prog)s [{dcap,hct}] [flags]    (the method comes first; with none, both run)")
    parser.set_defaults(method=name)
    common = parser.add_argument_group("Most runs need only these")
    add = common.add_argument
    add(
        "--data",
        type=lambda text: text if text in data.NAMED else _absolute(text),
        help="demo, cifar-fs, fc100 or a path (default: demo)",
    )
    add("--preset", choices=("paper", "small", "tuned"), help="small suits a laptop (default: paper; small on demo)")
    add("--out", type=Path, help="the run's folder (default: runs/METHOD-DATA-PRESET)")
    kinds, presets = [runs.Machine, runs.RunSettings], {}
    if name:
        method = runs.METHODS[name]
        kinds, presets = [*kinds, method.FirstSettings, method.Settings], method.PRESETS
        add("--phase", choices=method.PHASES, help="train it alone, set by --epochs, --batch-size, --lr (default: all)")
        meaning = f"build on that run's first phase or, with --phase {method.PHASES[0]}, train it on (default: none)"
        add("--init", type=_absolute, help=meaning)
    _add_machine(parser)
    for kind in kinds:
        _add_settings(parser.add_argument_group(kind.__doc__), kind, presets, common)
    return parser


def evaluate_parser(doc: str | None, classifiers: Sequence[str]) -> Parser:
    """The flags of `evaluate.py`."""
    count: Record = dict(type=at_least(1), metavar="N")
    file: Record = dict(type=Path, metavar="FILE")
    several: Record = dict(type=Path, nargs="+", metavar="RUN")
    parser = Parser(doc, "%(prog)s RUN [RUN ...] [flags]")
    meaning = "a run folder, a checkpoint or a saved classifier; several runs are one recipe's seeds, and are averaged"
    parser.add_argument("runs", **several, help=meaning)

    add = parser.add_argument_group("Benchmarks").add_argument
    add("--data", help="demo, cifar-fs, fc100 or a path (default: the run's)")
    add("--split", choices=(*data.SPLITS, "all"), help="which classes (default: test)")
    add("--way", **count, help="classes in a task (default: the run's, usually 5)")
    add("--shot", **count, nargs="+", help="examples of each (default: the run's, usually 1 5)")
    add("--queries", type=at_least(1, word="all"), metavar="N|all", help="of each (default: 15; HCTransformers: all)")
    add("--tasks", **count, help="tasks to score (default: 1000; HCTransformers: 10000)")
    add("--seed", type=at_least(0), help="picks the tasks (default: 0)")
    add("--against", **several, default=[], help="score these runs on the same tasks, and give the difference")
    add("--one-view", action="store_true", help="ignore a run's --mirror-pooling (default: as the run was trained)")

    add = parser.add_argument_group("Your own photos").add_argument
    meaning = "examples: a folder or an image for each class; with no --query, check them against each other"
    add("--support", type=Path, help=meaning)
    add("--query", type=Path, nargs="+", help="images to label, or folders of them")
    add("--save-classifier", **file, help="write the model and all its examples as one file")
    add("--top", **count, help="show this many classes (default: 1)")
    add("--min-score", type=at_least(-1, float), help="give no label below this score (default: none)")

    add = parser.add_argument_group("Either").add_argument
    meaning = "nearest class mean, nearest support image, or a linear layer after S2M2 (default: centroid)"
    add("--classifier", choices=classifiers, nargs="+", help=meaning)
    meaning = "of the cascade; benchmarks also take joined, for all end to end (default: the best on validation)"
    add("--stage", type=at_least(1, word="joined"), nargs="+", help=meaning)
    add("--teacher", action="store_true", help="use HCTransformers' teacher (default: the student)")
    add("--class-depth", **count, help="how many folders deep a class lies (default: 1; on its own data, the run's)")
    add("--batch-size", **count, default=64, help="images at once (default: 64)")
    add("--json", action="store_true", help="print a list of objects (default: a table)")
    add("--save-tasks", **file, help="write each task's accuracy as .npz")
    add("--save-features", **file, help="write features, labels and paths as .npz")
    _add_machine(parser)
    return parser
