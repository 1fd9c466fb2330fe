"""What any training script needs, and nobody has to read to learn a method.

    methods.py      what a method must offer to the loop
    cli.py          parsers, and refusals as one line
    flags.py        the flags of `train.py` and `evaluate.py`
    planning.py     from flags and what a folder holds to one settled `Run`
    run_data.py     a run's data: read once, checked, and shared between processes
    processes.py    the device, ranks, signals, loader workers, memory
    checkpoints.py  the format and its migrations; the run folder, its lock and log
    recording.py    what a phase leaves behind as it trains
    results.py      what a result records, and how it is printed and saved

Nothing here imports `train.py` or `evaluate.py`.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING or __name__ == "harness":  # beside loose files
    import data
    import dcap
    import hct
    import spectral
else:  # inside a package
    from .. import data, dcap, hct, spectral

__all__ = ["data", "dcap", "hct", "spectral"]
