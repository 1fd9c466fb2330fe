"""Errors, notes and progress, for the user."""

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")


class Refusal(ValueError):
    """Input that cannot be used. Its message is one line, and is meant for the user."""


def say(message: str) -> None:
    """Tell the user something on stderr, which leaves stdout to results."""
    # In `train.py | tee`, Ctrl-C also closes the pipe. Printing then fails, but the run must still be saved.
    with contextlib.suppress(OSError):
        print(printable(message), file=sys.stderr, flush=True)


def printable(text: str) -> str:
    """`text` with its control characters escaped, so that a file's name cannot send commands to the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def progress(items: Iterable[_Item], total: int | None, activity: str) -> Iterator[_Item]:
    """Yield `items`, and every five seconds print what fraction of `total` is done or, without one, how many."""
    last_printed = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last_printed > 5:
            last_printed = time.monotonic()
            say(f"{activity}: {done / total:.0%}" if total else f"{activity}: {done:,}")
        yield item
