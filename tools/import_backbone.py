"""Turn the weights of a DCAP backbone that was trained elsewhere into a run, for `evaluate.py` and `--init`.

    python -m tools.import_backbone NAME WEIGHTS.pth --image-size 224 --out runs/mine

NAME is a backbone that `dcap.make_backbone` knows, and WEIGHTS.pth is its state dict. Every result of
the run, and of any run that starts from it, says that the weights saw outside data.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__ == "tools":  # in a checkout
    import dcap
    from harness import Refusal, checkpoints, cli, files, runs, say
else:  # installed
    from .. import dcap
    from ..harness import Refusal, checkpoints, cli, files, runs, say


def import_backbone(name: str, weights: Path, image_size: int, out: Path) -> None:
    """Write the run `out`, with the backbone `name` and its `weights` as if DCAP had pretrained them."""
    if any(out.glob("*.pt")):
        raise Refusal(f"{out} already holds a run: choose another --out")
    settings = dcap.Settings(backbone=name, image_size=image_size)
    model = dcap.make_model("pretrain", settings, classes=1)  # training replaces the classifier
    try:
        model.backbone.load_state_dict(files.load(weights))
    except RuntimeError as error:
        reason = " ".join(str(error).split())[:300]
        raise Refusal(f"{weights} is not a state dict of the backbone {name}: {reason}") from None

    checkpoint = checkpoints.imported("dcap", "pretrain", settings, model.state_dict(), origin=weights.name)
    checkpoint["probe"] = checkpoints.probe(model.eval())
    checkpoints.write_checkpoint(runs.best_file(out, "pretrain"), checkpoint)
    say(f"imported as {out}")


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    with cli.command():
        parser = cli.Parser(__doc__)
        add = parser.add_argument
        add("name", metavar="NAME", help="the backbone's name in dcap.make_backbone")
        add("weights", type=Path, metavar="WEIGHTS", help="a file with the backbone's state dict")
        add("--image-size", type=cli.at_least(1), default=84, help="side of an input in pixels (default: 84)")
        add("--out", type=Path, default="runs/imported", metavar="RUN", help="the run to make (default: runs/imported)")
        import_backbone(**vars(parser.parse_args(argv)))


if __name__ == "__main__":
    main()
