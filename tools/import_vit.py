"""Turn a published ViT into a run that `evaluate.py` and `train.py hct --init` accept.

    python -m tools.import_vit facebook/dinov2-small --out runs/dinov2     by name, or a folder
    python -m tools.import_vit dino_deitsmall8_pretrain.pth --out runs/dino
    python -m tools.import_vit STAGE1.pth --cascade CASCADE.pth --out runs/hct     the HCTransformers authors' files

It reads ViTs with DINO's or DINOv2's names, however the file nests them. From the Hugging Face hub it
reads DINOv2 and plain ViT models, such as facebook/dino-vits8; that needs the `import` extra. A weight of the ViT
that is left over or missing is an error. A .pth file does not say how its images were normalised, so give
--mean and --std unless they were ImageNet's.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .outside import read_weights

if TYPE_CHECKING or __package__ == "tools":  # in a checkout
    import data
    import hct
    from harness import Refusal, checkpoints, cli, recipes, runs, say
    from harness.settings import Values
else:  # installed
    from .. import data, hct
    from ..harness import Refusal, checkpoints, cli, recipes, runs, say
    from ..harness.settings import Values

Weights = dict[str, Tensor]
_LEFT_OUT = re.compile(r"(head|classifier|fc|pooler)\..*|\w*mask\w*")  # heads and mask tokens, which we do not use
_NAMES = {  # other names for DINO's: the hub's, and last DINOv2's when its blocks are in chunks
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    r"embeddings.(\w+_token)": r"\1",
    r"encoder\.layer\.": "blocks.",
    "attention.output.dense": "attn.proj",
    r"layer_scale(\d).lambda1": r"ls\1.gamma",
    "layernorm_before": "norm1",
    "layernorm_after": "norm2",
    "intermediate.dense": "mlp.fc1",
    "output.dense": "mlp.fc2",
    "layernorm": "norm",
    r"blocks\.\d+(\.\d+\.)": r"blocks\1",
}


def find_vits(content: Weights, source: object) -> dict[str, Weights]:
    """Every ViT in a file's content, under DINO's names, by the prefix that its weights have there.

    Whatever wraps it, a ViT has one position embedding. Its other weights share that one's prefix.
    """
    flat = {_as_dino_names_it(name): x.float() for name, x in content.items()}
    prefixes = [
        name.removesuffix("pos_embed") for name, x in flat.items() if name.endswith("pos_embed") and x.ndim == 3
    ]
    vits = {}
    for prefix in prefixes:
        weights = {name.removeprefix(prefix): x for name, x in flat.items() if name.startswith(prefix)}
        if "blocks.0.norm1.weight" in weights:
            vits[prefix] = _fold(weights)
    if not vits:
        raise Refusal(f"{source} holds no ViT with DINO's or DINOv2's names, such as pos_embed and blocks.0.norm1")
    return vits


def _as_dino_names_it(name: str) -> str:
    for theirs, ours in _NAMES.items():
        name = re.sub(theirs, ours, name)
    return name


def _fold(weights: Weights) -> Weights:
    """DINOv2's blocks as DINO's. What does not fit stays, and is refused later."""
    for block in {name.partition(".norm1")[0] for name in weights if ".norm1" in name}:
        for kind in ("weight", "bias"):
            names = [f"{block}.attention.attention.{part}.{kind}" for part in ("query", "key", "value")]
            if weights.keys() >= {*names}:
                weights[f"{block}.attn.qkv.{kind}"] = torch.cat([weights.pop(name) for name in names])
        # LayerScale multiplies a linear layer's outputs by a vector, which is a linear layer again.
        for scale, layer in ((f"{block}.ls1.gamma", f"{block}.attn.proj"), (f"{block}.ls2.gamma", f"{block}.mlp.fc2")):
            if weights.keys() >= {scale, f"{layer}.weight", f"{layer}.bias"}:
                weights[f"{layer}.weight"] = weights[f"{layer}.weight"] * weights[scale][:, None]
                weights[f"{layer}.bias"] = weights[f"{layer}.bias"] * weights.pop(scale)
    return weights


def _choose(vits: dict[str, Weights], source: object) -> list[Weights]:
    """Of a file's versions of one transformer, take the trained one, and its teacher if there is one."""

    def is_moving_average(name: str) -> bool:
        return bool(re.search(r"teacher|momentum|(?<![a-z])ema(?![a-z])", name))

    trained, *others = sorted(vits, key=is_moving_average)
    teachers = [name for name in others if "teacher" in name]
    taken = [trained, *teachers[:1]]
    if any(vits):  # a bare state dict has one ViT with no name
        say(f"{source} has ViTs under {list(vits)}; the model is " + ", and its teacher ".join(map(repr, taken)))
    return [vits[name] for name in taken]


def _renormalise(weights: Weights, mean: Sequence[float], std: Sequence[float]) -> None:
    """Make a model that expects `mean` and `std` take our images instead. The patch embedding is linear, so it can."""
    ours_mean, ours_std, its_mean, its_std = (torch.tensor(x)[:, None, None] for x in (data.MEAN, data.STD, mean, std))
    kernel, bias = (f"sets.0.patch_embed.proj.{name}" for name in ("weight", "bias"))
    # Its input is (our input × our std + our mean - its mean) / its std.
    weights[bias] = weights[bias] + (weights[kernel] * (ours_mean - its_mean) / its_std).sum(dim=(1, 2, 3))
    weights[kernel] = weights[kernel] * (ours_std / its_std)


@dataclass(frozen=True)
class _Source:
    """A model's weights, with what its source says about it. A .pth file says nothing."""

    content: Weights
    heads: int | None = None
    mean: Sequence[float] = data.MEAN
    std: Sequence[float] = data.STD


def _hub_file(source: str, name: str) -> Path:
    """The file `name` of a model, which is given as a folder or by its name on the hub."""
    from huggingface_hub import hf_hub_download

    return Path(source, name) if Path(source).is_dir() else Path(hf_hub_download(source, name))


def _read_hub(source: str, needs_normalisation: bool) -> _Source:
    """A model in the format of the Hugging Face hub."""
    try:
        from huggingface_hub.errors import EntryNotFoundError
        from safetensors.torch import load_file

        config = json.loads(_hub_file(source, "config.json").read_bytes())
        _check_config(config, source)  # before the weights are downloaded
        mean, std = _hub_normalisation(source) if needs_normalisation else (data.MEAN, data.STD)
        try:
            weights = load_file(_hub_file(source, "model.safetensors"))
        except (
            FileNotFoundError,
            EntryNotFoundError,
        ):  # older models, such as facebook/dino-vits8, have only this file
            weights = read_weights(_hub_file(source, "pytorch_model.bin"))
    except Refusal:
        raise
    except ImportError:
        raise Refusal("this needs the import extra: pip install huggingface_hub safetensors") from None
    except Exception as error:  # the hub's client and safetensors each have errors of their own
        raise Refusal(f"cannot read {source} as a file, folder or model name ({str(error).splitlines()[0]})") from None

    if config["model_type"] == "vit":
        _match_layer_norm_epsilon(weights, config.get("layer_norm_eps", 1e-12))
    return _Source(weights, config["num_attention_heads"], mean, std)


def _check_config(config: dict[str, Any], source: str) -> None:
    kind = config.get("model_type")
    if kind not in ("dinov2", "vit"):
        raise Refusal(f"{source} has the model_type {kind}, and only dinov2 and vit can be imported")
    if config.get("hidden_act") != "gelu":
        raise Refusal(f"{source} has the activation {config.get('hidden_act')}, and only gelu can be imported")
    if kind == "dinov2" and config.get("layer_norm_eps") != 1e-6:
        raise Refusal(f"{source} has a LayerNorm epsilon other than DINOv2's 1e-6")


def _hub_normalisation(source: str) -> tuple[Sequence[float], Sequence[float]]:
    """The mean and deviation that the model's images were normalised by. Without a record, they are ImageNet's."""
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        preprocessor = json.loads(_hub_file(source, "preprocessor_config.json").read_bytes())
    except LocalEntryNotFoundError:  # the hub could not be asked, so the model may well have a record
        raise Refusal(
            f"the hub cannot be reached, and the cache lacks preprocessor_config.json of {source}, which says how its "
            "images are normalised: try again with a network, or give --mean and --std"
        ) from None
    except (FileNotFoundError, EntryNotFoundError):
        return data.MEAN, data.STD
    if not preprocessor.get("do_normalize", True):
        return (0, 0, 0), (1, 1, 1)
    return preprocessor["image_mean"], preprocessor["image_std"]


def _match_layer_norm_epsilon(weights: Weights, epsilon: float) -> None:
    """Make our ViT, whose LayerNorms have an epsilon of 1e-6, compute what one with another `epsilon` does.

    LayerNorm divides by √(variance + ε). So multiplying its input by c has the same effect as dividing ε by c².
    Every LayerNorm reads the residual stream, and this scales everything that is added to that stream.
    """
    scale = math.sqrt(1e-6 / epsilon)
    for name in weights:
        if re.search(r"embeddings\.|output\.dense\.", name):
            weights[name] = weights[name].float() * scale


def _depth(weights: Weights) -> int:
    return sum(name.endswith(".norm1.weight") for name in weights)


def _fill(settings: hct.Settings, vits: list[Weights]) -> Weights:
    """The weights of `vits` as those of a `Cascade`, if they fill it exactly."""
    wanted = hct.Cascade(settings, len(vits)).state_dict()
    kept = {
        f"sets.{i}.{name}": x for i, vit in enumerate(vits) for name, x in vit.items() if not _LEFT_OUT.fullmatch(name)
    }
    for problem, names in (
        ("left over", kept.keys() - wanted.keys()),
        ("missing", wanted.keys() - kept.keys()),
        ("of the wrong shape", {name for name in kept if kept[name].shape != wanted.get(name, kept[name]).shape}),
    ):
        if names:
            some = ", ".join(name[7:] for name in sorted(names)[:5])
            raise Refusal(f"weights are {problem}: {some} ({len(names)} in all)")
    return kept


def _first_transformer_sizes(vit: Weights, source: str, heads: int | None) -> Values:
    """The settings that the shapes of a ViT's weights give away."""
    kernel = vit.get("patch_embed.proj.weight", Tensor())
    if kernel.ndim != 4:
        raise Refusal(f"{source} has no patch embedding; if it holds the later transformers, give it as --cascade")
    width, _, _, patch = kernel.shape
    grid = math.isqrt(vit["pos_embed"].shape[1] - 1)
    return dict(patch=patch, width=width, depth=_depth(vit), heads=heads or max(width // 64, 1), position_grid=grid)


def _later_transformers(cascade: Path) -> tuple[list[Weights], list[Weights]]:
    """The second and the third transformer in the authors' file, each with its teacher. The second has more tokens."""
    by_token_count: dict[int, dict[str, Weights]] = defaultdict(dict)
    for name, vit in find_vits(read_weights(cascade), cascade).items():
        by_token_count[vit["pos_embed"].shape[1]][name] = vit
    if len(by_token_count) != 2:
        raise Refusal(f"{cascade} does not hold a second and a third transformer")
    fewer, more = sorted(by_token_count)
    return _choose(by_token_count[more], cascade), _choose(by_token_count[fewer], cascade)


def _make_checkpoint(
    phase: str, settings: recipes.HctSettings, cascades: list[list[Weights]], source: _Source, origin: str
) -> checkpoints.Checkpoint:
    """A checkpoint from the transformers of the student's cascade, and perhaps those of the teacher's."""
    models = [_fill(settings, vits) for vits in cascades]
    for model in models:
        _renormalise(model, source.mean, source.std)
    checkpoint = checkpoints.imported("hct", phase, settings, models[0], origin)
    if len(models) > 1:
        checkpoint["teacher"] = models[1]
    if phase == "stage2":  # the authors evaluate the second transformer, by the nearest support image
        checkpoint["stage"], checkpoint["classifier"] = 2, "nearest"
    return checkpoint


def _read_source(source: str, heads: int | None, mean: Sequence[float] | None, std: Sequence[float] | None) -> _Source:
    """Read a file or a model of the hub. The other arguments, where given, overrule what it says."""
    is_file = Path(source).is_file() or source.endswith((".pth", ".pt"))
    found = (
        _Source(read_weights(Path(source))) if is_file else _read_hub(source, needs_normalisation=not (mean and std))
    )
    found = _Source(found.content, found.heads or heads, mean or found.mean, std or found.std)
    if min(found.std) <= 0:
        raise Refusal("--std must be above 0")
    return found


def import_vit(
    source: str,
    out: Path,
    heads: int | None = None,
    image_size: int | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    cascade: Path | None = None,
) -> None:
    """Import `source`, and perhaps the rest of its `cascade`, as the run `out`."""
    if any(out.glob("*.pt")):
        raise Refusal(f"{out} already holds a run: choose another --out")
    found = _read_source(source, heads, mean, std)
    first = _choose(find_vits(found.content, source), source)  # the student, and perhaps its teacher
    sizes = _first_transformer_sizes(first[0], source, found.heads)
    sizes["image_size"] = image_size or 224
    cascades_by_phase = {"stage1": [[vit] for vit in first]}

    if cascade:  # the later students and teachers are all built on the first transformer's student
        second, third = _later_transformers(cascade)
        sizes["image_size"] = image_size or sizes["position_grid"] * sizes["patch"]
        sizes.update(stage2_depth=_depth(second[0]), pooling="released")
        cascades_by_phase["stage2"] = [[first[0], *later] for later in zip(second, third, strict=False)]

    settings = recipes.HctSettings(**sizes)
    origin = Path(source).resolve().name if Path(source).exists() else source
    made = [_make_checkpoint(phase, settings, each, found, origin) for phase, each in cascades_by_phase.items()]
    for checkpoint in made:  # write only once all have passed their checks
        checkpoints.write_checkpoint(runs.best_file(out, checkpoint["phase"]), checkpoint)
    say(f"imported as {out}, with {cli.as_flags(sizes)}")
    whose = " (ImageNet's)" if tuple(found.mean) == data.MEAN else ""
    say(f"it is taken to expect images normalised by a mean of {found.mean} and a deviation of {found.std}{whose}")


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    with cli.command():
        parser = cli.Parser(__doc__)
        add = parser.add_argument
        add("source", metavar="SOURCE", help="a .pth file, or the name or folder of a model on the Hugging Face hub")
        add("--cascade", type=Path, metavar="FILE", help="the HCTransformers authors' second and third transformers")
        add("--out", type=Path, default="runs/imported", metavar="RUN", help="the run to make (default: runs/imported)")
        add("--heads", type=cli.at_least(1), help="attention heads of a .pth file (default: one for 64 features)")
        add("--image-size", type=cli.at_least(1), help="side of an input in pixels (default: 224; a cascade's own)")
        colours: Values = dict(type=cli.at_least(0, float), nargs=3, metavar=("R", "G", "B"))
        default = "(default: the hub's record, or else ImageNet's)"
        add("--mean", **colours, help=f"mean that was subtracted from its images, on a scale of 0 to 1 {default}")
        add("--std", **colours, help=f"standard deviation that its images were divided by {default}")
        import_vit(**vars(parser.parse_args(argv)))


if __name__ == "__main__":
    main()
