"""Parsers, flags made from settings, and refusals as one line."""

import argparse
import contextlib
import dataclasses
import inspect
import io
import os
import sys
import typing
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch.distributed as dist

from . import data, processes
from .methods import Record


class Parser(argparse.ArgumentParser):
    """An argument parser that refuses in one line, and never guesses at a misspelt flag."""

    def __init__(self, doc: str | None, **kwargs: Any) -> None:
        summary = "\n\n".join((doc or "").split("\n\n")[:2])  # of a script's docstring
        super().__init__(
            description=summary, allow_abbrev=False, formatter_class=argparse.RawDescriptionHelpFormatter, **kwargs
        )

    def error(self, message: str) -> NoReturn:
        """Leave out argparse's page of usage."""
        raise data.Refusal(f"{message} (see --help)")


def at_least(least: int, kind: Callable[[str], Any] = int) -> Callable[[str], Any]:
    """An argparse type for finite numbers from `least` upwards."""

    def parse(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if least <= kind(text) < 2**32:
                return kind(text)
        what = "whole number" if kind is int else "number"
        raise argparse.ArgumentTypeError(f"{text!r} is not a {what} from {least} to 2^32")

    return parse


def flag(name: str) -> str:
    """A setting's name on the command line."""
    return "--" + name.replace("_", "-")


def show(value: Any) -> str:
    """A setting's value on the command line."""
    return " ".join(map(str, value)) if isinstance(value, tuple | list) else str(value)


def add_settings(
    parser: argparse.ArgumentParser,
    settings: type,
    small: Record,
    presets: Mapping[str, Record] | None = None,
    elsewhere: Mapping[str, Any] | None = None,
) -> None:
    """A group of flags for the fields that a dataclass declares, with the help in their metadata.

    The help also gives the values in `small` and the other `presets`. `elsewhere` has other groups for some.
    """
    group = parser.add_argument_group(settings.__doc__)
    kinds = typing.get_type_hints(settings)
    for field in dataclasses.fields(settings):
        if field.name not in inspect.get_annotations(settings):  # it is inherited
            continue
        kind = kinds[field.name]
        inner = typing.get_args(kind)
        options: Record
        if kind is bool:
            options = dict(action=argparse.BooleanOptionalAction)
        elif typing.get_origin(kind) is typing.Literal:
            options = dict(choices=inner)
        elif inner:  # a tuple
            options = dict(type=at_least(0, inner[0]), nargs="+" if ... in inner else len(inner), metavar="V")
        else:
            options = dict(type=at_least(0, kind), metavar="V")

        values = [f"default: {show(field.default)}"]
        for preset, changes in {**(presets or {}), "small": small}.items():
            if field.name in changes:
                values.append(f"{preset}: {show(changes[field.name])}")
        meaning = f"{field.metadata.get('help', '')} [{'; '.join(values)}]"
        (elsewhere or {}).get(field.name, group).add_argument(flag(field.name), help=meaning, **options)


def no_effect(name: str, reason: str) -> str:
    """The warning for a flag that was given in vain. A refusal would break commands that work."""
    return f"warning: {flag(name)} has no effect: {reason}"


@contextlib.contextmanager
def command() -> Iterator[None]:
    """Around a command's work: only rank 0 speaks, and a refusal is one line and a non-zero exit.

    Any other error is a bug, and keeps its traceback.
    """
    warnings.filterwarnings("ignore", module="PIL")  # odd metadata; and large images are refused by name
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the terminal cannot show must not stop the table
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with contextlib.ExitStack() as stack:
            if int(os.environ.get("RANK", 0)):
                silence = stack.enter_context(open(os.devnull, "w", encoding="utf-8", errors="replace"))
                stack.enter_context(contextlib.redirect_stdout(silence))
                stack.enter_context(contextlib.redirect_stderr(silence))
            yield
    except processes.REFUSALS as error:
        sys.exit(f"error: {' '.join(str(error).splitlines())}")
    except (RuntimeError, MemoryError) as error:
        if not processes.is_out_of_memory(error):
            raise
        sys.exit("error: out of memory: lower --batch-size or, to train with the same batch, raise --accumulate")
    except KeyboardInterrupt:
        data.say("interrupted")
        sys.exit(130)
    if processes.ranks()[1] > 1:
        dist.destroy_process_group()
