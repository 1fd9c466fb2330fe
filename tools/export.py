"""Copy a run for others to use: small, and with no path of this machine inside.

    python -m tools.export RUN OUT               each phase's best checkpoint, and a thinned log
    python -m tools.export RUN OUT --resumable   also all that training needs to go on

`evaluate.py` and `--init` take OUT as they take RUN. A path inside becomes `./NAME`, so give `--data`.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__ == "tools":  # in a checkout
    import data
    from harness import checkpoints, cli, methods
else:  # installed
    from .. import data
    from ..harness import checkpoints, cli, methods

_LINES = 100  # of losses, at most, for each phase


def export(run: Path, out: Path, resumable: bool = False) -> None:
    """Write the copy. `out` appears whole, or not at all."""
    with checkpoints.whole_folder(out) as partial:
        paths = set(checkpoints.phase_files(run))
        if not paths:
            raise data.Refusal(f"{run} is no run folder")
        if resumable:
            paths.update(run.glob("*-last.pt"))

        partial.mkdir(parents=True)
        for path in sorted(paths):
            checkpoint = checkpoints.read_checkpoint(path)
            del checkpoint["path"]
            checkpoint["run"] = _without_paths(checkpoint["run"])
            name = path.name
            if not resumable:  # a phase with no scheduled validation has only a last checkpoint
                checkpoint.pop("training", None)
                checkpoint["exported"] = True
                name = f"{checkpoint['phase']}-best.pt"
            checkpoints.write(partial / name, checkpoint)
        entries = _thinned(checkpoints.read_log(run))
        checkpoints.write(partial / "log.jsonl", "".join(json.dumps(entry) + "\n" for entry in entries).encode())


def _without_paths(about: methods.Record) -> methods.Record:
    """A checkpoint's "run", or its flags, with each path cut down to its last name."""
    about = dict(about)
    for name in ("data", "init"):
        if about.get(name) and about[name] not in data.NAMED:
            about[name] = f"./{Path(about[name]).name}"
    about.pop("data_dir", None)
    if "flags" in about:
        about.update(flags=_without_paths(about["flags"]), data_dir=data.DATA_DIR)
    return about


def _thinned(entries: list[methods.Record]) -> list[methods.Record]:
    """Every validation, and evenly spaced losses up to each phase's last."""
    dropped = set()
    for phase in {entry["phase"] for entry in entries}:
        losses = [index for index, entry in enumerate(entries) if entry["phase"] == phase and "loss" in entry]
        stride = len(losses) // (_LINES + 1) + 1
        dropped |= set(losses) - set(losses[::-stride])
    return [entry for index, entry in enumerate(entries) if index not in dropped]


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    with cli.command():
        parser = cli.Parser(__doc__)
        parser.add_argument("run", type=Path, metavar="RUN", help="a run folder")
        parser.add_argument("out", type=Path, metavar="OUT", help="a new folder")
        parser.add_argument("--resumable", action="store_true", help="keep the last checkpoints and their optimisers")
        args = parser.parse_args(argv)
        export(args.run, args.out.resolve(), args.resumable)


if __name__ == "__main__":
    main()
