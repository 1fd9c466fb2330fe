"""Turn the weights of a DCAP backbone that was trained elsewhere into a run, for `evaluate.py` and `--init`.

    python -m tools.import_backbone NAME WEIGHTS.pth --image-size 224 --out runs/mine

NAME is a backbone that `dcap.make_backbone` knows. WEIGHTS.pth holds its state dict, perhaps under a prefix or among
other things. Every result of the run, and of any run that starts from it, says that the weights saw outside data.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor

from .outside import read_weights

if TYPE_CHECKING or __package__ == "tools":  # in a checkout
    import dcap
    from harness import Refusal, checkpoints, cli, recipes, runs, say
else:  # installed
    from .. import dcap
    from ..harness import Refusal, checkpoints, cli, recipes, runs, say


def _under_its_prefix(content: dict[str, Tensor], first_name: str, source: Path) -> dict[str, Tensor]:
    """Of a file's weights, those that share a prefix with the backbone's first weight, without that prefix."""
    # A longer name may happen to end in the same way, so only the shortest prefixes count.
    found = [name.removesuffix(first_name) for name in content if f".{name}".endswith(f".{first_name}")]
    prefixes = [prefix for prefix in found if not any(prefix != other and prefix.startswith(other) for other in found)]
    if not prefixes:
        raise Refusal(f"{source} has no weight {first_name}. It has {', '.join(list(content)[:5]) or 'none'}")
    if len(prefixes) > 1:
        raise Refusal(f"{source} holds several backbones, under {', '.join(prefixes[:5])}: save one of them alone")
    (prefix,) = prefixes
    return {name.removeprefix(prefix): weight for name, weight in content.items() if name.startswith(prefix)}


def import_backbone(name: str, weights: Path, image_size: int, out: Path) -> None:
    """Write the run `out`, with the backbone `name` and its `weights` as if DCAP had pretrained them."""
    if any(out.glob("*.pt")):
        raise Refusal(f"{out} already holds a run: choose another --out")
    first_name = next(iter(dcap.make_backbone(name).state_dict()), "")
    state = _under_its_prefix(read_weights(weights), first_name, weights)

    is_printed_resnet = name == "resnet12" and "4.0.weight" not in state  # it lacks the last batch norm
    settings = recipes.DcapSettings(
        backbone=name, image_size=image_size, resnet="printed" if is_printed_resnet else "released"
    )
    model = dcap.Learner(settings, classes=1, attentive=False)  # training replaces the classifier
    try:
        model.backbone.load_state_dict(state)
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
