"""What any training script needs. Nobody has to read it to learn a method.

    recipes.py       all that is ours and not the papers': the presets, Muon, the stem and the like
    methods.py       each method's phases, as records
    cli.py           the flags of `train.py` and `evaluate.py`; errors as one line
    settings.py      the settings that all methods share
    planning.py      from flags, data and a folder to a new or a resumed `Run`
    phases.py        the batches that a phase gets, and the weights that it starts from
    recorder.py      what a phase writes as it trains
    runs.py          a run, and its folder: its files, its log and its lock
    checkpoints.py   what a checkpoint holds, its migrations, and the model that it rebuilds
    provenance.py    which data a model has seen, and what that means for a split
    benchmarks.py    how runs are scored, and which of them may be averaged
    examples.py      the labelled examples that a classifier keeps
    results.py       what a result holds, and how it is printed
    files.py         reading and writing files safely
    processes.py     the device, the processes of torchrun, signals and loader workers

Nothing here imports `train.py` or `evaluate.py`.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING or __name__ == "harness":  # beside loose files
    import data
    import dcap
    import hct
    import readers
    import spectral
else:  # inside a package
    from .. import data, dcap, hct, readers, spectral

Refusal = readers.Refusal
say = readers.say

# These use the names above, so they come last. With them, `import harness` is all that a script needs.
from . import (  # noqa: E402
    benchmarks,
    checkpoints,
    cli,
    examples,
    files,
    methods,
    phases,
    planning,
    processes,
    recorder,
    results,
    runs,
)

__all__ = ["Refusal", "data", "dcap", "hct", "readers", "say", "spectral"]
__all__ += ["benchmarks", "checkpoints", "cli", "examples", "files", "methods"]
__all__ += ["phases", "planning", "processes", "recorder", "results", "runs"]
