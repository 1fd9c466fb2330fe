"""Turn a published ViT into a run that `evaluate.py` and `train.py hct --init` accept.

    python -m tools.import_vit facebook/dinov2-small --out runs/dinov2     by name, or a folder
    python -m tools.import_vit dino_deitsmall8_pretrain.pth --out runs/dino
    python -m tools.import_vit STAGE1.pth --cascade CASCADE.pth --out runs/hct     the HCTransformers authors' files

It reads ViTs with DINO's or DINOv2's names, in any wrapping, and DINOv2 as the Hugging Face hub holds
it (which needs the `import` extra). A weight of the ViT that is left over or missing is an error.
Weights do not say how their images were normalised: give --mean and --std unless it was ImageNet's way.
"""

import argparse
import json
import math
import pickle
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING or __package__ == "tools":  # in a checkout
    import data
    import hct
    from harness import Record, Refusal, cli, runs
else:  # installed
    from .. import data, hct
    from ..harness import Record, Refusal, cli, runs

Weights = dict[str, Tensor]
_LEFT_OUT = re.compile(r"(head|classifier|fc)\..*|mask_token")  # all of a ViT's own that may be dropped
_NAMES = {  # other names for DINO's: the hub's, and last DINOv2's when its blocks are in chunks
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    r"embeddings.(\w+_token)": r"\1",
    r"encoder\.layer\.": "blocks.",
    "attention.output.dense": "attn.proj",
    r"layer_scale(\d).lambda1": r"ls\1.gamma",
    "layernorm": "norm",
    r"blocks\.\d+(\.\d+\.)": r"blocks\1",
}


def find_vits(content: Any, source: object) -> dict[str, Weights]:
    """Every ViT in a file's content, under DINO's names, by the prefix that its weights have there.

    Whatever wraps it, a ViT has one position embedding. Its other weights share that one's prefix.
    """
    flat = _flatten(content, "")
    prefixes = [name[:-9] for name, x in flat.items() if name.endswith("pos_embed") and x.ndim == 3]
    vits = {}
    for prefix in prefixes:
        weights = {name.removeprefix(prefix): x for name, x in flat.items() if name.startswith(prefix)}
        if "blocks.0.norm1.weight" in weights:
            vits[prefix] = _fold(weights)
    if not vits:
        raise Refusal(f"{source} holds no ViT with DINO's or DINOv2's names, such as pos_embed and blocks.0.norm1")
    return vits


def _flatten(content: Any, name: str) -> Weights:
    """All the tensors in nested dicts and lists, by their dotted names."""
    if isinstance(content, Tensor):
        for theirs, ours in _NAMES.items():
            name = re.sub(theirs, ours, name)
        return {name[1:]: content.float()}
    parts = content.items() if isinstance(content, dict) else enumerate(content) if isinstance(content, list) else ()
    return {key: x for part, inner in parts for key, x in _flatten(inner, f"{name}.{part}").items()}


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
    """Of one transformer's versions, the trained one and its teacher, if there is one. It says which it takes."""
    names = sorted(vits, key=lambda name: bool(re.search(r"teacher|momentum|(?<![a-z])ema(?![a-z])", name)))
    taken = [names[0], *[name for name in names[1:] if "teacher" in name][:1]]
    if any(names):
        data.say(f"{source} has ViTs under {names}; the model is " + ", and its teacher ".join(map(repr, taken)))
    return [vits[name] for name in taken]


def _load(path: Path) -> Any:
    """A file's tensors and plain data. A training checkpoint also has its flags and NumPy's numbers."""
    scalar: Any = np.float64(0).__reduce__()[0]
    types = [type(np.dtype(code)) for code in "?bhilqBHILQefd"]
    numbers = [scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype, *types]  # NumPy 1 had it there
    try:
        with torch.serialization.safe_globals([argparse.Namespace, *numbers]):  # none of them runs code
            return torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, MemoryError):
        raise
    except Exception as error:  # a damaged file can raise anything
        named = re.search(r"GLOBAL (\S+)", str(error)) if isinstance(error, pickle.UnpicklingError) else None
        if named:
            raise Refusal(
                f"{path} holds something other than weights and plain data, {named[1]}, and loading that could run "
                "code: save the state dict alone"
            ) from None
        reason = str(error).strip().partition("\n")[0][:100]
        raise Refusal(f"torch cannot read {path} ({type(error).__name__}: {reason})") from None


def _renormalise(weights: Weights, mean: Sequence[float], std: Sequence[float]) -> None:
    """Make a model that expects `mean` and `std` take our images instead. The patch embedding is linear, so it can."""
    ours_mean, ours_std, its_mean, its_std = (torch.tensor(x)[:, None, None] for x in (data.MEAN, data.STD, mean, std))
    kernel, bias = (f"sets.0.patch_embed.proj.{name}" for name in ("weight", "bias"))
    # Its input is (our input × our std + our mean - its mean) / its std.
    weights[bias] = weights[bias] + (weights[kernel] * (ours_mean - its_mean) / its_std).sum(dim=(1, 2, 3))
    weights[kernel] = weights[kernel] * (ours_std / its_std)


def read_hub(source: str) -> tuple[Weights, int]:
    """DINOv2's weights, and its number of heads, from a folder or by its name."""
    try:
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file
    except ImportError:
        raise Refusal("this needs the import extra: pip install huggingface_hub safetensors") from None
    try:
        config_file, weights_file = (
            Path(source, name) if Path(source).is_dir() else Path(hf_hub_download(source, name))
            for name in ("config.json", "model.safetensors")
        )
        config, stored = json.loads(config_file.read_bytes()), load_file(weights_file)
    except Exception as error:  # the hub's client and safetensors each have errors of their own
        raise Refusal(f"cannot read {source} as a file, folder or model name ({str(error).splitlines()[0]})") from None
    if (config.get("model_type"), config.get("hidden_act"), config.get("layer_norm_eps")) != ("dinov2", "gelu", 1e-6):
        raise Refusal(f"{source} is not a DINOv2 model with GELU and a LayerNorm epsilon of 1e-6")
    return stored, config["num_attention_heads"]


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


def import_vit(
    source: str,
    out: Path,
    heads: int | None = None,
    image_size: int | None = None,
    mean: Sequence[float] = data.MEAN,
    std: Sequence[float] = data.STD,
    cascade: Path | None = None,
) -> None:
    """Import `source`, trained on images of `mean` and `std`, and perhaps the rest of a `cascade`, as the run `out`."""
    if min(std) <= 0:
        raise Refusal("--std must be above 0")
    if any(out.glob("*.pt")):
        raise Refusal(f"{out} already holds a run: choose another --out")
    if Path(source).is_file() or source.endswith((".pth", ".pt")):
        content = _load(Path(source))
    else:
        content, heads = read_hub(source)
    first = _choose(find_vits(content, source), source)

    kernel = first[0].get("patch_embed.proj.weight", Tensor())
    if kernel.ndim != 4:
        raise Refusal(f"{source} has no patch embedding; if it holds the later transformers, give it as --cascade")
    width, _, _, patch = kernel.shape
    grid = math.isqrt(first[0]["pos_embed"].shape[1] - 1)
    sizes: Record = dict(patch=patch, width=width, depth=_depth(first[0]), heads=heads or max(width // 64, 1))
    sizes.update(position_grid=grid, image_size=image_size or (grid * patch if cascade else 224))
    phases = {"stage1": [[vit] for vit in first]}  # each has the model's transformers, and perhaps the teacher's

    if cascade:  # its transformers differ in their number of tokens, and stand on the first one's student
        by_tokens: dict[int, Record] = defaultdict(dict)
        for name, vit in find_vits(_load(cascade), cascade).items():
            by_tokens[-vit["pos_embed"].shape[1]][name] = vit
        if len(by_tokens) != 2:
            raise Refusal(f"{cascade} does not hold a second and a third transformer")
        second, third = (_choose(vits, cascade) for _, vits in sorted(by_tokens.items()))
        sizes.update(stage2_depth=_depth(second[0]), pooling="released")
        phases["stage2"] = [[first[0], *later] for later in zip(second, third, strict=False)]

    settings = hct.Settings(**sizes)
    run: Record = dict(asdict(runs.RunSettings()), data=None, data_dir=data.DATA_DIR, init=None, flags={})
    record: Record = dict(format=runs.FORMAT, method="hct", settings=asdict(settings), run=run, classes={"train": []})
    record.update(outside_data=Path(source).resolve().name if Path(source).exists() else source, trained_on=[])
    record.update(images=0, step=0, steps=0, validation=None)
    checkpoints: list[Record] = [
        dict(record, phase="stage1"),
        dict(record, phase="stage2", stage=2, classifier="nearest"),
    ]
    for checkpoint, models in zip(checkpoints, phases.values(), strict=False):
        for kind, vits in zip(("model", "teacher"), models, strict=False):
            checkpoint[kind] = _fill(settings, vits)
            _renormalise(checkpoint[kind], mean, std)
    for checkpoint, phase in zip(checkpoints, phases, strict=False):
        runs.write(out / f"{phase}-best.pt", checkpoint)
    data.say(f"imported as {out}, with {cli.as_flags(sizes)}")
    data.say(f"it is taken to expect a mean of {mean} and a deviation of {std}; the defaults are ImageNet's")


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    with cli.command():
        parser = cli.Parser(__doc__)
        add = parser.add_argument
        add("source", metavar="SOURCE", help="a .pth file, or DINOv2's name or folder")
        add("--cascade", type=Path, metavar="FILE", help="the HCTransformers authors' second and third transformers")
        add("--out", type=Path, default="runs/imported", metavar="RUN", help="the run to make (default: runs/imported)")
        add("--heads", type=cli.at_least(1), help="of a .pth file (default: one for 64 features)")
        add("--image-size", type=cli.at_least(1), help="in pixels (default: 224; a cascade's own)")
        share: Record = dict(type=cli.at_least(0, float), nargs=3, metavar=("R", "G", "B"))
        add("--mean", **share, default=data.MEAN, help="subtracted from its images, of 0 to 1 (default: ImageNet's)")
        add("--std", **share, default=data.STD, help="that they were then divided by (default: ImageNet's)")
        import_vit(**vars(parser.parse_args(argv)))


if __name__ == "__main__":
    main()
