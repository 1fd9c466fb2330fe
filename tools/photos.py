"""Measure how well a run labels photos, and what `--min-score` rejects, on any folder of classes.

    python -m tools.photos RUN FOLDER

Twenty random classes are known, from five random photos each. The queries are up to twenty other
photos of each, and five of every other class: strangers, which should get no label. The threshold
is the one that `evaluate.py RUN --support` suggests.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING or __package__ == "tools":  # in a checkout
    import data
    import evaluate
    from harness import Refusal, cli, processes, readers, results
else:  # installed
    from .. import data, evaluate
    from ..harness import Refusal, cli, processes, readers, results


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    with cli.command():
        parser = cli.Parser(__doc__)
        parser.add_argument("run", type=Path, metavar="RUN", help="a run folder, or one checkpoint")
        parser.add_argument("folder", type=Path, metavar="FOLDER", help="a folder with a subfolder for each class")
        parser.add_argument(
            "--known", type=cli.at_least(2), default=20, metavar="N", help="number of known classes (default: 20)"
        )
        args = parser.parse_args(argv)

        split = data.from_rows(readers.read_examples(args.folder))
        if len(split.classes) <= args.known:
            raise Refusal(f"{args.folder} has {len(split.classes)} classes, and none is left over: lower --known")
        if np.bincount(split.labels).min() < 6:
            raise Refusal(f"each class in {args.folder} needs 6 photos or more")
        known = np.random.default_rng(0).permutation(len(split.classes))[: args.known]
        is_known, places = np.isin(split.labels, known), split.places()
        support = {split.classes[c]: split.paths[(split.labels == c) & (places < 5)].tolist() for c in known}
        classifier = evaluate.Classifier.fit(args.run, support, device=processes.start()[0])
        threshold = results.suggest_threshold(classifier.leave_one_out(top=1))

        def label(photos: data.Split) -> tuple[np.ndarray, np.ndarray]:
            """Whether each photo's label is right, and whether the threshold rejects it."""
            rows = classifier.predict(photos.paths.tolist(), top=1)
            for row in rows:
                if "error" in row:
                    raise Refusal(row["error"])
            right = [row["label"] == photos.classes[c] for row, c in zip(rows, photos.labels, strict=True)]
            return np.array(right), np.array([row["score"] < threshold for row in rows])

        right, rejected = label(split.subset(is_known & (places >= 5) & (places < 25)))
        _, strangers_rejected = label(split.subset(~is_known & (places < 5)))
        print(f"--min-score {threshold:.3f}")
        for what, outcomes in (
            ("Known photos labelled correctly, with no threshold", right),
            ("Correct labels that it rejects", rejected[right]),
            ("Wrong labels that it rejects", rejected[~right]),
            ("Strangers that it rejects", strangers_rejected),
        ):
            print(f"{what}: {outcomes.sum()} of {len(outcomes)} ({outcomes.sum() / max(len(outcomes), 1):.1%})")


if __name__ == "__main__":
    main()
