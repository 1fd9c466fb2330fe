"""Every flag of `train.py` and `evaluate.py`, and errors as one line. A method's flags come from its settings."""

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
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

from . import Refusal, data, dcap, processes, readers, recipes, say, spectral
from .methods import METHODS
from .settings import Machine, RunSettings, Values


class Parser(argparse.ArgumentParser):
    """An argument parser that refuses in one line, and never guesses at a misspelt flag."""

    def __init__(self, doc: str | None, usage: str | None = None) -> None:
        summary = "\n\n".join(str(doc).split("\n\n")[:2])  # the first two paragraphs of a script's docstring
        super().__init__(
            usage=usage, description=summary, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter
        )

    def error(self, message: str) -> NoReturn:
        """Leave out argparse's page of usage."""
        if re.search("--local.rank", message):
            raise Refusal("torch.distributed.launch passes --local-rank, which we do not take: use torchrun instead")
        raise Refusal(f"{message} (see --help)")


@contextlib.contextmanager
def command() -> Iterator[None]:
    """Wrap a command's work, so that only rank 0 prints, and a refusal is one line and a non-zero exit status.

    Any other error is a bug, and keeps its traceback.
    """
    warnings.filterwarnings("ignore", module="PIL")  # it warns of odd metadata, and of sizes that we check ourselves
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show must not stop the table
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with contextlib.ExitStack() as stack:
            if int(os.getenv("WORLD_SIZE", 1)) > 1 and int(os.getenv("RANK", 0)) > 0:
                stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
                stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
            yield
    except (Refusal, dcap.Refusal, spectral.Refusal, OSError) as error:  # files that can be copied alone have their own
        sys.exit(readers.printable(f"error: {error}"))
    except (RuntimeError, MemoryError) as error:
        if re.search("shared memory|shm|No space left|unable to (write|resize|mmap)", repr(error)):
            sys.exit(
                "error: shared memory is full: enlarge /dev/shm (Docker: --shm-size), or lower --cache-gb, --workers"
            )
        if re.search("MemoryError|out of memory|allocate memory", repr(error)):
            sys.exit("error: out of memory: lower --batch-size or, to train with the same batch, raise --accumulate")
        raise
    except KeyboardInterrupt:
        say("interrupted")
        sys.exit(130)
    if processes.ranks()[1] > 1:
        dist.destroy_process_group()


# ---- Flags and their values ------------------------------------------------------------------------


def at_least(least: int, kind: Any = int, word: str | None = None) -> Callable[[str], Any]:
    """An argparse type that takes a finite number of this `kind` from `least` upwards, or else one `word`."""

    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if least <= kind(text) < 2**32:
                return kind(text)
        if text == word:
            return word
        number = "whole number" if kind is int else "number"
        raise argparse.ArgumentTypeError(f"{text!r} is not a {number} from {least} to 2^32")

    return parse


def _absolute(path: str) -> str:
    """A path as a run records it, so that it means the same from any working directory."""
    return str(Path(path).expanduser().resolve())


def _data_source(text: str) -> str:
    return text if text in data.NAMED else _absolute(text)


def given_flags(args: argparse.Namespace) -> Values:
    """The flags that were given, by their settings' names. Lists become tuples, as settings hold them."""
    given = {name: value for name, value in vars(args).items() if value is not None}
    return {name: tuple(value) if isinstance(value, list) else value for name, value in given.items()}


def flag(name: str) -> str:
    """A setting's name on the command line."""
    return "--" + name.replace("_", "-")


def as_flags(values: Values) -> str:
    """Settings as they would be typed."""
    words = []
    for name, value in values.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            words.append(f"{flag(name)} {_show(value)}")
    return " ".join(words)


def _show(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _add_device_flags(group: Any) -> None:
    group.add_argument(
        "--device",
        help="cpu or cuda; with cuda:N, processes take the GPUs from number N upwards (default: cuda if there is one)",
    )
    group.add_argument(
        "--workers",
        type=at_least(0),
        metavar="N",
        help="number of workers that load images for each process (default: 0 on a CPU, up to 12 on a GPU)",
    )


_DATA_DIR_HELP = f"folder that CIFAR-100 is downloaded to, for cifar-fs and fc100 (default: {data.DATA_DIR})"

# ---- train.py --------------------------------------------------------------------------------------

_LEADING_SETTINGS = ("report", "image_size", "epochs", "batch_size", "lr")  # --help shows these first
_KEY_TO_HELP = """Square brackets give a flag's value in the paper preset, and in any preset that differs.
Parentheses say where that value comes from: a part of the paper, its authors' code, DINO, or us."""


def train_parser(doc: str | None, method_name: str | None) -> Parser:
    """The flags of `train.py`, with those of one method if it is named. A flag that is not given parses as None."""
    parser = Parser(doc, "%(prog)s [{dcap,hct}] [flags]    (the method comes first; with none, both are trained)")
    parser.set_defaults(method=method_name)
    if method_name:
        parser.description = f"{parser.description}\n\n{_KEY_TO_HELP}"
    leading = parser.add_argument_group("Most runs need only these")
    add = leading.add_argument
    add("--data", type=_data_source, help="the data set: demo, cifar-fs, fc100 or a folder (default: demo)")
    add(
        "--preset",
        choices=("paper", "small", "tuned", "transfer"),
        help="a set of settings. paper: the paper's. small: for minutes on a laptop. tuned: our own recipe, for hours "
        "on a CPU. transfer: a short schedule, for --init on your own classes (default: small on the demo set, "
        "otherwise paper)",
    )
    add(
        "--out",
        type=Path,
        metavar="FOLDER",
        help="folder for the checkpoints and the log; a run in it is resumed (default: runs/METHOD-DATA-PRESET)",
    )

    dataclasses_of_settings: list[type] = [Machine, RunSettings]
    presets: Mapping[str, Mapping[str, object]] = {}
    if method_name:
        method = METHODS[method_name]
        # The paper's settings come first, and then our additions. Each class of them is a group of flags.
        dataclasses_of_settings += filter(dataclasses.is_dataclass, reversed(method.Settings.__mro__))
        presets = recipes.PRESETS[method_name]
        add(
            "--phase",
            choices=(method.first, method.second),
            help="train only this phase; --epochs, --batch-size and --lr then apply to it (default: both phases)",
        )
        add(
            "--init",
            type=_absolute,
            metavar="RUN",
            help=f"start from the weights in this checkpoint file, or from the {method.first} weights in this run "
            f"folder (default: random weights). Weights that were trained here on other classes go through both "
            f"phases. On their own data, {method.first} is skipped unless you ask for it with --phase. "
            "--epochs, --batch-size and --lr apply to the first phase that is trained",
        )

    machine = parser.add_argument_group("The machine")
    _add_device_flags(machine)
    machine.add_argument("--data-dir", type=_absolute, metavar="FOLDER", help=_DATA_DIR_HELP)
    for settings in dataclasses_of_settings:
        _add_settings(settings, presets, parser.add_argument_group(settings.__doc__), leading)
    return parser


def _add_settings(settings: type, presets: Mapping[str, Mapping[str, object]], group: Any, leading: Any) -> None:
    """Add a flag for each field that the dataclass `settings` declares itself, and does not inherit."""
    types = typing.get_type_hints(settings)
    is_of_a_method = settings not in (Machine, RunSettings)
    for field in dataclasses.fields(settings):
        name = field.name
        if name not in inspect.get_annotations(settings):
            continue
        default = round(field.default, 4) if isinstance(field.default, float) else field.default
        values = [f"{'paper' if is_of_a_method else 'default'}: {_show(default)}"]
        values += [f"{preset}: {_show(changes[name])}" for preset, changes in presets.items() if name in changes]
        help_text = f"{field.metadata.get('help', '')} [{'; '.join(values)}]"
        its_group = leading if name in _LEADING_SETTINGS else group
        its_group.add_argument(flag(name), help=help_text.replace("%", "%%"), **_argparse_options(types[name]))


def _argparse_options(kind: Any) -> Values:
    """How argparse reads a setting of the type `kind`."""
    arguments = typing.get_args(kind)
    if kind is bool:
        return dict(action=argparse.BooleanOptionalAction)
    if kind is str:
        return dict(metavar="NAME")
    if typing.get_origin(kind) is typing.Literal:
        return dict(choices=arguments)
    if typing.get_origin(kind) is tuple:
        count = "+" if ... in arguments else len(arguments)
        return dict(_argparse_options(arguments[0]), nargs=count)
    return dict(type=at_least(0, kind), metavar="N" if kind is int else "X")


# ---- evaluate.py -----------------------------------------------------------------------------------

# `evaluate.py` has two jobs. These are the titles of the groups of flags that belong to only one of them.
BENCHMARK_FLAGS = "Scoring a benchmark"
PHOTO_FLAGS = "Labelling your own photos"
QUERY_FLAGS = "Labelling your own photos, with --query"


def refuse_group(parser: Parser, args: argparse.Namespace, title: str, reason: str) -> None:
    """Refuse any flag in the group with this `title`, because it would have no effect."""
    (group,) = [group for group in parser._action_groups if group.title == title]
    for action in group._group_actions:
        if vars(args)[action.dest] != action.default:
            raise Refusal(f"{action.option_strings[0]} {reason}")


def evaluate_parser(doc: str | None, classifiers: Sequence[str]) -> Parser:
    """The flags of `evaluate.py`."""
    count: Values = dict(type=at_least(1), metavar="N")
    file: Values = dict(type=Path, metavar="FILE")
    runs: Values = dict(type=Path, nargs="+", metavar="RUN")
    parser = Parser(doc, "%(prog)s RUN [RUN ...] [flags]")
    parser.add_argument(
        "runs",
        **runs,
        help="a run folder, a checkpoint file or a saved classifier. "
        "Several runs are averaged, and must be different seeds of the same settings",
    )

    add = parser.add_argument_group(BENCHMARK_FLAGS).add_argument
    add("--data", help="the data set: demo, cifar-fs, fc100 or a folder (default: the one that the run was trained on)")
    add("--data-dir", type=_absolute, metavar="FOLDER", help=_DATA_DIR_HELP)
    add("--split", choices=(*data.SPLITS, "all"), help="which of the data set's classes to score (default: test)")
    add("--way", **count, help="number of classes in a task (default: as the run was validated, usually 5)")
    add("--shot", **count, nargs="+", help="numbers of labelled examples per class (default: the run's, usually 1 5)")
    add(
        "--queries",
        type=at_least(1, word="all"),
        metavar="N|all",
        help="number of query images per class in a task (default: usually 15 for DCAP, and all for HCTransformers)",
    )
    add("--tasks", **count, help="number of random tasks (default: 1000 for DCAP, and 10000 for HCTransformers)")
    add("--seed", type=at_least(0), metavar="N", help="random seed for drawing the tasks (default: 0)")
    add("--against", **runs, default=[], help="also score these runs on the same tasks, and print the difference")
    add("--save-tasks", **file, help="write the accuracy of every task to this .npz file")

    add = parser.add_argument_group(PHOTO_FLAGS).add_argument
    add(
        "--support",
        type=Path,
        metavar="FOLDER",
        help="your labelled examples, usually with a subfolder for each class. If neither --query nor "
        "--save-classifier is given, the command reports their leave-one-out accuracy",
    )
    add("--query", type=Path, nargs="+", metavar="PATH", help="the images to label, or folders of them")
    add("--save-classifier", **file, help="write the model and its examples to this file, which can then be the RUN")

    add = parser.add_argument_group(QUERY_FLAGS).add_argument
    add("--top", **count, help="show this many of the best classes for each image (default: 1; with --json, all)")
    add(
        "--min-score",
        type=at_least(-1, float),
        metavar="X",
        help="leave an image unlabelled if its cosine similarity to the best class is below this (default: label all)",
    )

    group = parser.add_argument_group("Both jobs")
    add = group.add_argument
    add(
        "--classifier",
        choices=classifiers,
        nargs="+",
        help="how a query gets its class: by the nearest class mean (centroid), by the nearest example (nearest), "
        "or by a linear layer that is trained on the examples (linear). A benchmark can take several, and prints a "
        "row for each (default: centroid)",
    )
    add(
        "--stage",
        type=at_least(1, word="joined"),
        nargs="+",
        metavar="N|joined",
        help="which of HCTransformers' three transformers gives the features: 1, 2 or 3. This is not the training "
        "stage. 'joined' concatenates all three, and cannot be used to label photos "
        "(default: the one that did best on the validation classes)",
    )
    add("--teacher", action="store_true", help="use HCTransformers' teacher network (default: its student)")
    add(
        "--one-view",
        action="store_true",
        help="do not average an image's features with those of its mirror image, even if the run has "
        "--mirror-pooling. This is how the papers score, and how photos are always labelled",
    )
    add(
        "--class-depth",
        **count,
        help="how many folders deep the class folders lie (default: 1; for the run's own data, as in training)",
    )
    add("--batch-size", **count, default=64, help="number of images that are embedded at once (default: 64)")
    add("--json", action="store_true", help="print the results as JSON (default: as a table)")
    add("--save-features", **file, help="write the images' features, labels and paths to this .npz file")
    _add_device_flags(group)
    return parser
