"""What any training script needs, and nobody has to read to learn a method.

    cli.py          every flag; refusals as one line
    planning.py     from flags, data and what a folder holds to one settled `Run`
    runs.py         what is stored: checkpoints and their migrations, the log, the lock
    results.py      what a result records, and how it is printed
    processes.py    the device, ranks, signals, loader workers

Nothing here imports `train.py` or `evaluate.py`.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING or __name__ == "harness":  # beside loose files
    import data
    import dcap
    import hct
    import spectral
else:  # inside a package
    from .. import data, dcap, hct, spectral

Record = dict[str, Any]  # a checkpoint, or a row of results: plain data and tensors, by name
Refusal = data.Refusal

__all__ = ["Record", "Refusal", "data", "dcap", "hct", "spectral"]
