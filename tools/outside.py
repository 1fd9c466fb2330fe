"""Read weights that were saved by other code, for `import_vit` and `import_backbone`. No code in a file is run."""

import argparse
import pickle
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING or __package__ == "tools":  # in a checkout
    from harness import Refusal
else:  # installed
    from ..harness import Refusal


def read_weights(path: Path) -> dict[str, Tensor]:
    """All the tensors in a file, however it nests them, by their dotted names."""
    return _flatten(_load(path), name="")


def _flatten(content: Any, name: str) -> dict[str, Tensor]:
    if isinstance(content, Tensor):
        return {name.removeprefix("."): content}
    if isinstance(content, list | tuple):
        content = dict(enumerate(content))
    weights = {}
    if isinstance(content, dict):
        for part, inner in content.items():
            weights.update(_flatten(inner, f"{name}.{part}"))
    return weights


def _load(path: Path) -> Any:
    """A file's tensors and plain data. A training checkpoint also has its flags and NumPy's numbers."""
    scalar: Any = np.float64(0).__reduce__()[0]
    array: Any = np.zeros(1).__reduce__()[0]
    types = [type(np.dtype(code)) for code in "?bhilqBHILQefd"]
    numbers = [scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype, *types]  # NumPy 1 had it there
    arrays = [array, (array, "numpy.core.multiarray._reconstruct"), np.ndarray]
    try:
        with torch.serialization.safe_globals([argparse.Namespace, *numbers, *arrays]):  # none of them runs code
            return torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # a damaged file can raise anything
        named = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if named:
            raise Refusal(
                f"{path} holds something other than weights and plain data, {named[1]}, and loading that could run "
                "code: save the state dict alone"
            ) from None
        reason = str(error).strip().partition("\n")[0][:100]
        raise Refusal(f"torch cannot read {path} ({type(error).__name__}: {reason})") from None
