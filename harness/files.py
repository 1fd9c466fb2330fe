"""Reading and writing files safely: loading runs no code, and a failed write loses nothing."""

import io
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from . import Refusal


def load(path: Path) -> dict[str, Any]:
    """The plain data and tensors in one of our files. No code in it is ever run."""
    if not path.is_file():
        raise Refusal(f"there is no run, checkpoint or classifier at {path}")
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but does not check them
            is_intact = archive.testzip() is None
        if is_intact:
            return dict(torch.load(path, map_location="cpu", weights_only=True))
    except (PermissionError, MemoryError):
        raise
    except Exception:  # a damaged file can raise anything
        raise Refusal(f"{path} is cut off, or is not a checkpoint of this project") from None
    raise Refusal(f"{path} is damaged: its bytes do not match its checksums; copy it again")


def write(path: Path, content: bytes | Mapping[str, object]) -> None:
    """Write bytes, or a dict by `torch.save`. Whatever happens, `path` is the old file or the whole new one."""
    if not isinstance(content, bytes):
        buffer = io.BytesIO()
        torch.save(content, buffer)
        content = buffer.getvalue()
    if path.exists() and not path.is_file():  # a pipe or a device cannot be replaced
        path.write_bytes(content)
        return

    target = path.resolve()  # so that a link stays a link
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(target.name + ".partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file)
        partial.replace(target)
    except OSError as error:
        raise Refusal(f"cannot write {path} ({error.strerror}); what was saved before is kept") from None
    finally:
        partial.unlink(missing_ok=True)


def check_output(path: Path | None, entry: str) -> None:
    """An output may replace only a file of its own kind: an .npz or a saved classifier that has this `entry`."""
    if path is None or not path.is_file() or path.stat().st_size == 0:
        return
    try:
        content = load(path) if entry == "classifier_format" else np.load(path)
        is_same_kind = entry in content
    except Exception:  # a foreign file can raise anything
        is_same_kind = False
    if not is_same_kind:
        raise Refusal(f"{path} exists and is another kind of file, which would be lost: choose another name")
