"""Draw the papers' figures from a run, for any images. Needs the `figures` extra.

    python -m tools.figures RUN [--images PATH...] [--compare RUN] [--out FOLDER]

HCTransformers gives the clusters after each pooling (its Figure 2) and [cls]'s attention. DCAP
gives the attention map (its Figure 7) and the descriptors' similarity (Figure 1). Both give a
t-SNE of validation classes, and the training curves.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

if TYPE_CHECKING or __package__ == "tools":  # in a checkout
    import data
    import dcap
    import evaluate
    import hct
    import spectral
    from harness import Refusal, benchmarks, checkpoints, cli, methods, readers, runs, say
else:  # installed
    from .. import data, dcap, evaluate, hct, spectral
    from ..harness import Refusal, benchmarks, checkpoints, cli, methods, readers, runs, say

Rows = dict[str, Any]  # a figure's rows by name: a picture (H, W, 3) or a heat map (h, w) for each image


def cascade_rows(model: hct.Cascade, pictures: Tensor) -> Rows:
    """[cls]'s attention, and after each pooling every cluster in its mean colour, with its outline."""
    side = model.image_size // model.settings.patch
    patch_colours = F.avg_pool2d(pictures, model.settings.patch).flatten(2).mT  # (B, N, 3)
    clusters = torch.arange(side**2).expand(len(pictures), -1)  # (B, N): at first, each patch is its own
    flow = model.enter(data.normalise(pictures))
    rows: Rows = {}
    for index, vit in enumerate(list(model.sets)[:2]):
        encoded = vit(flow.x)
        if index == 0:
            rows["[cls] attention"] = encoded.cls_attention().view(-1, side, side)
        flow = model.pool(encoded, flow)  # pooling needs only the transformer before it
        assert flow.labels is not None
        clusters = flow.labels.gather(1, clusters)
        count = flow.x.shape[1] - 1
        rows[f"pooling {index + 1}: {count} tokens"] = _paint_clusters(patch_colours, clusters, count, side)
    return rows


def _paint_clusters(patch_colours: Tensor, clusters: Tensor, count: int, side: int) -> Tensor:
    """Pictures (B, H, W, 3) with each cluster in its mean colour, and white lines between the clusters."""
    cluster_colours = spectral.cluster_means(patch_colours, clusters, count)  # (B, count, 3)
    zoom = max(448 // side, 1)
    pixel_clusters = clusters.view(-1, side, side).repeat_interleave(zoom, 1).repeat_interleave(zoom, 2)
    painted = cluster_colours[torch.arange(len(clusters))[:, None, None], pixel_clusters]
    border = (pixel_clusters != pixel_clusters.roll(1, 1)) | (pixel_clusters != pixel_clusters.roll(1, 2))
    thick_border = border | border.roll((1, 1), (1, 2))
    return painted.masked_fill(thick_border[..., None], 1)


def learner_rows(model: dcap.Learner, pictures: Tensor, pretrained: list[Path]) -> Rows:
    """The attention A, and for each pretrained model the cosine between every two descriptors."""
    images, rows = data.normalise(pictures), {}
    attention = model.pool(model.maps(images)).attention
    if attention is not None:
        rows["attention"] = attention.unflatten(1, (round(attention.shape[1] ** 0.5), -1))
    for path in pretrained:
        checkpoint = runs.open_run(path)
        other = checkpoints.build_model(checkpoint)
        if not isinstance(other, dcap.Learner):
            raise Refusal(f"--compare takes a run of DCAP, and {path} is not one")
        unit = F.normalize(other.descriptors(images), dim=-1)
        rows[f"cosines, {checkpoint['settings']['pretraining']}\n({checkpoint['path'].parent.name})"] = unit @ unit.mT
    return rows


def draw_rows(figure: Any, rows: Rows) -> None:
    """A grid with an image in each column. The heat maps of a row share their scale."""
    columns = len(rows["image"])
    figure.set_size_inches(1.9 * columns + 1, 1.9 * len(rows))
    for axes, (name, row) in zip(figure.subplots(len(rows), columns, squeeze=False), rows.items(), strict=True):
        low, high = (0, 1) if name.startswith("cosines") else np.quantile(row.numpy(), (0, 0.995))
        for axis, picture in zip(axes, row, strict=True):
            shown = axis.imshow(picture.clamp(0, 1).numpy(), cmap="inferno", vmin=low, vmax=high)
            axis.set(xticks=[], yticks=[])
        axes[0].set_ylabel(name, fontsize=9, parse_math=False)
        if row.ndim == 3:
            figure.colorbar(shown, cax=axes[-1].inset_axes((1.04, 0, 0.06, 1)))


def draw_tsne(figure: Any, model: methods.Model, split: data.Split) -> None:
    """The features of ten classes, 60 images each, laid out in a plane."""
    from sklearn.manifold import TSNE

    split = split.subset((split.labels < 10) & (split.places() < 60))
    features = F.normalize(evaluate.embed(model, split)).numpy()
    points, axis = TSNE(perplexity=min(30, len(split) / 3), random_state=0).fit_transform(features), figure.subplots()
    for label, name in enumerate(split.classes[:10]):
        axis.scatter(*points[split.labels == label].T, s=10, label=name.replace("$", r"\$"))
    axis.set(xticks=[], yticks=[], title="t-SNE of validation classes")
    figure.legend(loc="outside right center", fontsize=8)


def draw_curves(figure: Any, folder: Path) -> None:
    """A row for each phase of the log, and a panel for each of its terms."""
    curves: dict[str, dict[str, list[tuple[int, Any]]]] = {}
    for entry in runs.read_log(folder):
        for term in entry.keys() - {"phase", "step", "epoch", "seconds", "images_per_second"}:
            # The cascade's terms end in their stage's number; the stages share a panel.
            curves.setdefault(entry["phase"], {}).setdefault(term, []).append((entry["step"], entry[term]))
    if not curves:
        return
    panels = {phase: sorted({term.rstrip("123") for term in terms}) for phase, terms in curves.items()}
    columns = max(map(len, panels.values()))
    figure.set_size_inches(2.3 * columns, 2.2 * len(panels))
    for axes, (phase, names) in zip(figure.subplots(len(panels), columns, squeeze=False), panels.items(), strict=True):
        for term, points in sorted(curves[phase].items()):
            axis = axes[names.index(term.rstrip("123"))]
            steps, values = zip(*points, strict=True)
            for i, line in enumerate(np.array(values).reshape(len(steps), -1).T):
                stage = int(term[-1]) if term[-1].isdigit() else i + 1
                axis.plot(steps, line, ".-", markersize=3, color=f"C{stage - 1}", label=f"stage {stage}")
            axis.set(title=term.rstrip("123"), xlabel="step")
            if "spread" in term:  # what matters is its distance from 0
                axis.set_ylim(0, 1.1 * max(max(values), 1e-6))
            if len(axis.lines) > 1:
                axis.legend(fontsize=7)
        axes[0].set_ylabel(phase)
        for axis in axes[len(names) :]:
            axis.remove()


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    with cli.command():
        parser = cli.Parser(__doc__)
        parser.add_argument("run", type=Path, metavar="RUN", help="a run folder, or one checkpoint")
        parser.add_argument(
            "--images",
            type=Path,
            nargs="+",
            default=[],
            metavar="PATH",
            help="files or folders; the first 8 are drawn (default: from the validation classes)",
        )
        parser.add_argument(
            "--data", metavar="DATA", help="data set whose validation classes the t-SNE shows (default: the run's)"
        )
        parser.add_argument(
            "--compare", type=Path, metavar="RUN", help="a second DCAP run, such as one pretrained by GAP"
        )
        parser.add_argument(
            "--out", type=Path, metavar="FOLDER", help="where to write the figures (default: RUN/figures)"
        )
        args = parser.parse_args(argv)
        try:
            import sklearn  # noqa: F401
            from matplotlib.figure import Figure
        except ImportError:
            raise Refusal("this needs the figures extra: pip install matplotlib scikit-learn") from None

        figures = {name: Figure(layout="constrained") for name in ("images", "tsne", "curves")}
        folder, outside_data = args.run if args.run.is_dir() else args.run.parent, None
        if args.run.is_dir() and runs.read_log(folder) and not any(folder.glob("*.pt")):
            say("note: the run has no checkpoint yet, so only its curves are drawn")
        else:
            checkpoint = runs.open_run(args.run)
            outside_data = checkpoint["outside_data"]
            _draw_model(figures, checkpoint, args)
        draw_curves(figures["curves"], folder)

        out = args.out or folder / "figures"
        out.mkdir(parents=True, exist_ok=True)
        for name, figure in figures.items():
            if figure.axes:
                if outside_data:
                    figure.supxlabel(f"These weights saw outside data: {outside_data}", fontsize=8, parse_math=False)
                figure.savefig(out / f"{name}.png", dpi=110)
                print(readers.printable(f"{out / name}.png"))


def _draw_model(figures: dict[str, Any], checkpoint: checkpoints.Checkpoint, args: argparse.Namespace) -> None:
    """The figures that need a model: what it sees in some images, and a t-SNE of its features."""
    image_files = [file for path in args.images for file in readers.expand(path)]
    photos = [readers.open_image(file) for file in image_files[:8]]
    if args.data or _has_its_data(checkpoint) or not photos:
        split = benchmarks.split_to_score(checkpoint, "val", args.data)
        draw_tsne(figures["tsne"], checkpoints.build_model(checkpoint), split)
        if not photos:
            one_of_each_class = np.flatnonzero(split.places() == 0)[:6]
            photos = [replace(split, side=0).image(index) for index in one_of_each_class]  # at full size
    draw_rows(figures["images"], _image_rows(checkpoint, photos, args))


def _has_its_data(checkpoint: checkpoints.Checkpoint) -> bool:
    source = checkpoint["run"]["data"]
    return source is not None and (source in data.NAMED or Path(source).exists())


def _image_rows(checkpoint: checkpoints.Checkpoint, photos: list[Image.Image], args: argparse.Namespace) -> Rows:
    """The photos as the model gets them, and what the model makes of them."""
    model = checkpoints.build_model(checkpoint, checkpoints.last_stage(checkpoint))
    crops = [data.centre_crop(np.array(photo), model.image_size, model.test_crop) for photo in photos]
    pictures = data.to_float(torch.from_numpy(np.stack(crops)))
    if isinstance(model, hct.Cascade):
        rows = cascade_rows(model, pictures)
    else:
        pretrained = [runs.phase_file(run, "pretrain") or run for run in (args.run, args.compare) if run]
        rows = learner_rows(model, pictures, pretrained)
    return {"image": pictures.permute(0, 2, 3, 1), **rows}


if __name__ == "__main__":
    main()
