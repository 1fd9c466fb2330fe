"""Copy a run for others to use: small, and with no path of this machine inside.

    python -m tools.export RUN OUT               each phase's best checkpoint, and a thinned log
    python -m tools.export RUN OUT --resumable   also all that training needs to go on
    python -m tools.export RUN OUT --small       in half precision, and with no teacher but stage 1's

`evaluate.py` and `--init` take OUT as they take RUN. A path inside becomes `./NAME`, so give `--data`.
"""

import contextlib
import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

if TYPE_CHECKING or __package__ == "tools":  # in a checkout
    import data
    from harness import Refusal, checkpoints, cli, files, runs
else:  # installed
    from .. import data
    from ..harness import Refusal, checkpoints, cli, files, runs

_LINES = 100  # the most lines of losses that the log keeps for each phase


def export(run: Path, out: Path, resumable: bool = False, small: bool = False) -> None:
    """Write the copy. `out` appears whole, or not at all."""
    with whole_folder(out) as partial:
        paths = set(runs.phase_files(run).values())
        if not paths:
            raise Refusal(f"{run} is no run folder")
        if resumable:
            paths.update(run.glob("*-last.pt"), run.glob(runs.init_file(run).name))

        for path in sorted(paths):
            checkpoint = checkpoints.read_checkpoint(path)
            checkpoint["run"] = cast(checkpoints.RunInfo, _without_paths(dict(checkpoint["run"])))
            name = path.name
            if not resumable:  # a phase that was stopped in its first epoch has only a last checkpoint
                checkpoint.pop("training", None)
                name = f"{checkpoint['phase']}-best.pt"
            if small:
                _make_small(checkpoint)
            checkpoints.write_checkpoint(partial / name, checkpoint)
        lines = [json.dumps(entry) + "\n" for entry in _thinned(runs.read_log(run))]
        files.write(runs.log_file(partial), "".join(lines).encode())


def _make_small(checkpoint: checkpoints.Checkpoint) -> None:
    """Round the weights to half precision, and drop a teacher that no later phase could start from."""
    probe_was_right = "probe" in checkpoint and not checkpoints.code_has_changed(checkpoint)
    if checkpoint["phase"] != "stage1":
        checkpoint.pop("teacher", None)
    for weights in checkpoint["model"], checkpoint.get("teacher", {}):
        weights.update({name: weight.half() for name, weight in weights.items() if weight.is_floating_point()})
    if probe_was_right:  # rounded weights give slightly other features, which must not look like changed code
        checkpoint["probe"] = checkpoints.probe(checkpoints.build_model(checkpoint, stage=1))


@contextlib.contextmanager
def whole_folder(out: Path) -> Iterator[Path]:
    """A path at which to build a folder. It is renamed to `out` if the block succeeds, and otherwise removed."""
    if out.exists() and any(out.iterdir()):
        raise Refusal(f"{out} is not empty: choose another OUT")
    partial = out.with_name(f".{out.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        yield partial
        partial.replace(out)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _without_paths(about: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's "run", or its flags, with each path cut down to its last name."""
    about = dict(about)
    for name in ("data", "init"):
        if about.get(name) and about[name] not in data.NAMED:
            about[name] = f"./{Path(about[name]).name}"
    about.pop("data_dir", None)
    if "flags" in about:
        about.update(flags=_without_paths(about["flags"]), data_dir=data.DATA_DIR)
    return about


def _thinned(entries: list[runs.LogEntry]) -> list[runs.LogEntry]:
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
        add = parser.add_mutually_exclusive_group().add_argument
        add("--resumable", action="store_true", help="keep the last checkpoints and their optimisers")
        add("--small", action="store_true", help="keep only what evaluation and --init need, in half precision")
        args = parser.parse_args(argv)
        export(args.run, args.out.resolve(), args.resumable, args.small)


if __name__ == "__main__":
    main()
