"""The flags of `train.py` and `evaluate.py`. A method's own come from its settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from . import data
from .cli import Parser, add_settings, at_least
from .methods import METHODS

_COUNT = at_least(1)
_DEPTH_HELP = "how many folders deep a class's folder lies; 2 for Omniglot's alphabet/character"


def _setting(default: Any, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class RunSettings:
    """Tasks, data and randomness"""

    seed: int = _setting(0, "of the weights, the data's order and the views")
    way: int = _setting(5, "classes in a task (both papers)")
    shot: tuple[int, ...] = _setting((1, 5), "examples of each class; DCAP fine-tunes a model for each (both papers)")
    queries: int = _setting(15, "queries of each class in validation, and in DCAP's test (the custom)")
    val_images: int = _setting(0, "images of each class that validation looks at; 0: all")
    mirror: bool = _setting(True, "mirror half the views; turn it off if a mirror image is another class")
    class_depth: int = _setting(1, _DEPTH_HELP)

    def __post_init__(self) -> None:
        if self.way < 2 or min(*self.shot, self.queries) < 1 or len(set(self.shot)) < len(self.shot):
            raise data.Refusal("--way must be 2 or more, and --shot and --queries 1 or more, with no shot twice")
        if 0 < self.val_images < max(self.shot) + self.queries:
            raise data.Refusal(f"a task needs {max(self.shot) + self.queries} images a class: raise --val-images")
        if self.class_depth < 1:
            raise data.Refusal("--class-depth must be 1 or more")


SMALL = {"val_images": 200}  # what `--preset small` changes, for either method


def train_parser(doc: str | None, name: str | None) -> Parser:
    """The flags of `train.py`, with those of the method `name`. Settings that are not given parse as None."""
    method = METHODS[name] if name else None
    presets = list(method.PRESETS) if method else ["paper", "small"]
    parser = Parser(doc, usage="%(prog)s [{dcap,hct}] [flags]")
    parser.add_argument("method", nargs="?", choices=METHODS, help="(default: one, then the other)")

    common = parser.add_argument_group("Most runs need only these")
    add = common.add_argument
    add("--data", type=data.identify, metavar="D", help="demo, cifar-fs, fc100 or a path (default: demo)")
    add("--preset", choices=presets, help="a recipe; small suits a laptop (default: paper; small on demo)")
    add("--out", type=Path, metavar="RUN", help="the run's folder (default: runs/METHOD-DATA-PRESET)")
    if method:
        add("--phase", choices=method.PHASES, help="train it alone, set by --epochs, --batch-size, --lr (default: all)")
        meaning = f"build on that run's first phase or, with --phase {method.PHASES[0]}, train it on (default: none)"
        add("--init", type=data.absolute, metavar="RUN", help=meaning)
    add("--report", choices=("test", "val", "none"), default="test", help="classes to score at the end (default: test)")

    machine = parser.add_argument_group("The machine (these may change on resuming)")
    add_machine_flags(machine)
    add = machine.add_argument
    add("--max-steps", type=_COUNT, metavar="N", help="stop each phase at this step of its schedule (default: its end)")
    meaning = "pass each batch in N parts, to save memory; DCAP's batch norm then sees one part (default: 1)"
    add("--accumulate", type=_COUNT, default=1, metavar="N", help=meaning)
    meaning = "(default: bfloat16 where the processor has it; else float16 on a GPU, float32 on a CPU)"
    add("--precision", choices=("float32", "bfloat16", "float16"), help=meaning)
    add("--compile", action="store_true", help="use torch.compile (default: off)")
    meaning = "keep a split's pixels in memory if they fit in this many GiB (default: 4)"
    add("--cache-gb", type=at_least(0, float), metavar="G", help=meaning)
    add("--log-every", type=_COUNT, default=20, metavar="N", help="steps a line of log (default: 20)")
    meaning = "steps between checkpoints, besides one each epoch (default: 1000)"
    add("--save-every", type=_COUNT, default=1000, metavar="N", help=meaning)

    add_settings(parser, RunSettings, SMALL, method.PRESETS if method else None)
    if method:
        leading = dict.fromkeys(("image_size", "epochs", "batch_size", "lr"), common)
        add_settings(parser, method.FirstSettings, method.PRESETS["small"], method.PRESETS, leading)
        add_settings(parser, method.Settings, method.PRESETS["small"], method.PRESETS)
    return parser


def evaluate_parser(doc: str | None, classifiers: Sequence[str]) -> Parser:
    """The flags of `evaluate.py`."""
    parser = Parser(doc, usage="%(prog)s RUN [flags]")
    parser.add_argument("run", type=Path, metavar="RUN", help="a run folder, one checkpoint, or a saved classifier")

    add = parser.add_argument_group("Benchmarks").add_argument
    add("--data", metavar="D", help="demo, cifar-fs, fc100 or a path (default: the run's)")
    add("--split", choices=(*data.SPLITS, "all"), default="test", help="which classes (default: test)")
    add("--way", type=at_least(2), metavar="N", help="classes in a task (default: the run's, usually 5)")
    add("--shot", type=_COUNT, nargs="+", metavar="N", help="examples of each (default: the run's, usually 1 5)")
    add("--against", type=Path, metavar="RUN", help="score this run on the same tasks, and give the difference")
    add("--one-view", action="store_true", help="ignore DCAP's --mirror-pooling and --test-scales (default: the run's)")

    add = parser.add_argument_group("Your own photos").add_argument
    meaning = "examples: a folder or an image for each class; with no --query, check them against each other"
    add("--support", type=Path, metavar="FOLDER", help=meaning)
    add("--query", type=Path, nargs="+", metavar="PATH", help="images to label, or folders of them")
    add("--save-classifier", type=Path, metavar="FILE", help="write the model and the support as one file")
    add("--top", type=_COUNT, metavar="K", help="show the K best classes (default: 1)")
    add("--min-score", type=at_least(-1, float), metavar="S", help="give no label below this score (default: none)")

    add = parser.add_argument_group("Models and tasks").add_argument
    meaning = "nearest class mean, nearest support image, or a linear layer after S2M2 (default: centroid)"
    add("--classifier", choices=classifiers, nargs="+", default=["centroid"], help=meaning)
    add("--stage", type=_COUNT, nargs="+", metavar="N", help="of the cascade (default: the best on validation classes)")
    add("--teacher", action="store_true", help="use HCTransformers' teacher (default: the student)")
    meaning = "queries of each class (default: 15 for DCAP, all for HCTransformers)"
    add("--queries", type=lambda text: text if text == "all" else _COUNT(text), metavar="N|all", help=meaning)
    add("--tasks", type=_COUNT, metavar="N", help="tasks to score (default: 1000 for DCAP, 10000 for HCTransformers)")
    add("--seed", type=at_least(0), default=0, metavar="S", help="picks the tasks (default: 0)")
    add("--class-depth", type=_COUNT, metavar="N", help=f"{_DEPTH_HELP} (default: 1; on its own data, the run's)")

    add = parser.add_argument_group("Output").add_argument
    add("--json", action="store_true", help="print a list of objects (default: a table)")
    add("--save-tasks", type=Path, metavar="FILE", help="write each task's accuracy as .npz")
    add("--save-features", type=Path, metavar="FILE", help="write features, labels and paths as .npz")

    machine = parser.add_argument_group("The machine")
    machine.add_argument("--batch-size", type=_COUNT, default=64, metavar="N", help="images at once (default: 64)")
    add_machine_flags(machine)
    return parser


def add_machine_flags(group: Any) -> None:
    """The flags that both commands have."""
    add = group.add_argument
    add("--device", help="cpu, cuda, or cuda:N for the cards from N upwards (default: cuda if there is one)")
    meaning = "loader workers of each process (default: 0 on a CPU, up to 12 on a GPU)"
    add("--workers", type=at_least(0), metavar="N", help=meaning)
    add("--data-dir", type=data.absolute, metavar="DIR", help=f"keeps cifar-fs and fc100 (default: {data.DATA_DIR})")
