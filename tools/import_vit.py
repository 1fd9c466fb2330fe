"""Turn a published ViT into a stage-1 checkpoint that `evaluate.py` and `train.py hct --init` accept.

    python -m tools.import_vit facebook/dinov2-small --out runs/dinov2     by name, or a folder
    python -m tools.import_vit dino_deitsmall8_pretrain.pth --out runs/dino

It reads DINO's .pth files, the HCTransformers authors' stage-1 files, and DINOv2 as the Hugging
Face hub holds it (which needs the `import` extra). A weight left over or missing is an error.
Weights do not say how their images were normalised: give --mean and --std unless it was ImageNet's way.
"""

import argparse
import json
import math
import pickle
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING or __package__ == "tools":  # in a checkout
    import data
    import evaluate
    import hct
    import train
else:  # installed
    from .. import data, evaluate, hct, train

Weights = dict[str, Tensor]
LEFT_OUT = re.compile(r"head\..*|(embeddings\.)?mask_token")  # all that may be dropped
HUB_NAMES = {
    "embeddings.position_embeddings": "pos_embed",
    "embeddings.patch_embeddings.projection": "patch_embed.proj",
    "embeddings.": "",
    "encoder.layer": "blocks",
    "attention.output.dense": "attn.proj",
    "layernorm": "norm",
}


_WRAPPERS = ("student", "model", "state_dict", "model_state_dict", "model_state", "module", "net", "teacher")
_PREFIXES = re.compile(r"^((module|_orig_mod|model|backbone|encoder)\.)*")


def read_pth(path: Path) -> dict[str, Weights]:
    """A .pth file's "model" and perhaps its "teacher", without what training wrapped around them."""
    content = _load(path)
    found = {"model": _unwrap(content, path)}
    if "student" in content and "teacher" in content:
        found["teacher"] = _unwrap(content["teacher"], path)
    return found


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
            raise data.Refusal(
                f"{path} holds something other than weights and plain data, {named[1]}, and loading that could run "
                "code: save the state dict alone"
            ) from None
        reason = str(error).strip().partition("\n")[0][:100]
        raise data.Refusal(f"torch cannot read {path} ({type(error).__name__}: {reason})") from None


def _unwrap(content: Any, path: Path) -> Weights:
    if not isinstance(content, dict):
        raise data.Refusal(f"{path} holds a {type(content).__name__} where a state dict should be")
    for name in _WRAPPERS:
        if isinstance(content.get(name), dict):
            return _unwrap(content[name], path)
    others = [str(name) for name, value in content.items() if not isinstance(value, Tensor)]
    if others:
        raise data.Refusal(f"{path} has no state dict under a name that is known; it has {', '.join(others[:8])}")
    return {_PREFIXES.sub("", str(name)): value.float() for name, value in content.items()}


def _renormalise(weights: Weights, mean: Sequence[float], std: Sequence[float]) -> None:
    """Make a model that expects `mean` and `std` take our images instead. The patch embedding is linear, so it can."""
    ours_mean, ours_std, its_mean, its_std = (torch.tensor(x)[:, None, None] for x in (data.MEAN, data.STD, mean, std))
    kernel, bias = (f"sets.0.patch_embed.proj.{name}" for name in ("weight", "bias"))
    # Its input is (our input × our std + our mean - its mean) / its std.
    weights[bias] = weights[bias] + (weights[kernel] * (ours_mean - its_mean) / its_std).sum(dim=(1, 2, 3))
    weights[kernel] = weights[kernel] * (ours_std / its_std)


def read_hub(source: str) -> tuple[Weights, int]:
    """DINOv2's weights under DINO's names, and its number of heads, from a folder or by its name."""
    try:
        from huggingface_hub import hf_hub_download
        from safetensors.torch import load_file
    except ImportError:
        raise data.Refusal("this needs the import extra: pip install huggingface_hub safetensors") from None
    try:
        config_file, weights_file = (
            Path(source, name) if Path(source).is_dir() else Path(hf_hub_download(source, name))
            for name in ("config.json", "model.safetensors")
        )
        config, stored = json.loads(config_file.read_bytes()), load_file(weights_file)
    except Exception as error:  # the hub's client and safetensors each have errors of their own
        raise data.Refusal(
            f"cannot read {source} as a file, folder or model name ({str(error).splitlines()[0]})"
        ) from None
    if (config.get("model_type"), config.get("hidden_act"), config.get("layer_norm_eps")) != ("dinov2", "gelu", 1e-6):
        raise data.Refusal(f"{source} is not a DINOv2 model with GELU and a LayerNorm epsilon of 1e-6")
    weights = {}
    for name, value in stored.items():
        for theirs, ours in HUB_NAMES.items():
            name = name.replace(theirs, ours)
        weights[name] = value.float()
    try:
        for block in (f"blocks.{index}" for index in range(config["num_hidden_layers"])):
            for kind in ("weight", "bias"):
                parts = [
                    weights.pop(f"{block}.attention.attention.{part}.{kind}") for part in ("query", "key", "value")
                ]
                weights[f"{block}.attn.qkv.{kind}"] = torch.cat(parts)
            # LayerScale multiplies a linear layer's outputs by a vector, which is a linear layer again.
            for number, layer in ((1, "attn.proj"), (2, "mlp.fc2")):
                scale = weights.pop(f"{block}.layer_scale{number}.lambda1")
                weights[f"{block}.{layer}.weight"] *= scale[:, None]
                weights[f"{block}.{layer}.bias"] *= scale
    except KeyError as error:
        raise data.Refusal(f"{source} lacks the weight {error}") from None
    return weights, config["num_attention_heads"]


def measure(weights: Weights, heads: int | None, image_size: int) -> hct.Settings:
    """The settings of the ViT that has these weights."""
    if missing := {"patch_embed.proj.weight", "pos_embed"} - weights.keys():
        raise data.Refusal(f"these weights lack {min(missing)}, so they are no ViT's with DINO's names")
    if weights["patch_embed.proj.weight"].ndim != 4 or weights["pos_embed"].ndim != 3:
        raise data.Refusal("patch_embed.proj.weight or pos_embed has another number of axes than in DINO's ViT")
    width, _, _, patch = weights["patch_embed.proj.weight"].shape
    depth = len({name.split(".")[1] for name in weights if name.startswith("blocks.")})
    return hct.Settings(
        patch=patch,
        width=width,
        depth=depth,
        heads=heads or max(width // 64, 1),
        image_size=image_size,
        position_grid=math.isqrt(weights["pos_embed"].shape[1] - 1),
    )


def load_strictly(weights: Weights, settings: hct.Settings) -> Weights:
    """The weights as those of a one-stage `Cascade`, if they fill it exactly."""
    wanted = hct.ViT(settings, settings.depth).state_dict()
    kept = {name: value for name, value in weights.items() if not LEFT_OUT.fullmatch(name)}
    for problem, names in (
        ("left over", kept.keys() - wanted.keys()),
        ("missing", wanted.keys() - kept.keys()),
        (
            "of the wrong shape",
            {name for name in kept.keys() & wanted.keys() if kept[name].shape != wanted[name].shape},
        ),
    ):
        if names:
            raise data.Refusal(f"weights are {problem}: {', '.join(sorted(names)[:5])} ({len(names)} in all)")
    return {f"sets.0.{name}": value for name, value in kept.items()}


def import_vit(
    source: str,
    out: Path,
    heads: int | None = None,
    image_size: int = 224,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
) -> Path:
    """Import `source`, trained on images of `mean` and `std`, as the run `out`; return its checkpoint."""
    if std and min(std) <= 0:
        raise data.Refusal("--std must be above 0")
    if any(out.glob("*.pt")):
        raise data.Refusal(f"{out} already holds a run: choose another --out")
    if Path(source).is_file():
        found = read_pth(Path(source))
    elif source.endswith((".pth", ".pt")):
        raise data.Refusal(f"there is no file {source}")
    else:
        if heads:
            data.say("warning: --heads has no effect: the model's config.json states it")
        weights, heads = read_hub(source)
        found = {"model": weights}
    settings = measure(found["model"], heads, image_size)
    models = {kind: load_strictly(weights, settings) for kind, weights in found.items()}
    for weights in models.values():
        _renormalise(weights, mean or data.MEAN, std or data.STD)
    checkpoint: train.Record = dict(
        format=evaluate.FORMAT,
        method="hct",
        phase="stage1",
        settings=asdict(settings),
        run=dict(asdict(train.RunSettings()), data=None, data_dir=data.DATA_DIR, init=None, flags={}),
        outside_data=Path(source).resolve().name if Path(source).exists() else source,
        classes={"train": []},
        trained_on=[],
        images=0,
        step=0,
        steps=0,
        lineage=[],
        best=-1.0,
        seconds=0.0,
        hardware=None,
        validation=None,
        **models,
    )
    out.mkdir(parents=True, exist_ok=True)
    train.write(out / "stage1-best.pt", checkpoint)
    data.say(
        f"imported a ViT of width {settings.width}, depth {settings.depth}, {settings.heads} heads and patch "
        f"{settings.patch}, for {settings.view_size()} px, as {out}"
    )
    if not (mean and std):
        data.say(
            f"it is taken to expect a mean of {mean or data.MEAN} and a deviation of {std or data.STD}; "
            "the defaults are ImageNet's, and --mean and --std set others"
        )
    return out / "stage1-best.pt"


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command."""
    with evaluate.command():
        parser = evaluate.Parser(__doc__)
        parser.add_argument("source", metavar="SOURCE", help="a .pth file, or DINOv2's name or folder")
        parser.add_argument("--out", type=Path, required=True, metavar="RUN", help="the run folder to make")
        parser.add_argument("--heads", type=evaluate.at_least(1), help="of a .pth file (default: one for 64 features)")
        parser.add_argument("--image-size", type=evaluate.at_least(1), default=224, help="in pixels (default: 224)")
        share = dict[str, Any](type=evaluate.at_least(0, float), nargs=3, metavar=("R", "G", "B"))
        parser.add_argument("--mean", **share, help="subtracted from its images, of 0 to 1 (default: ImageNet's)")
        parser.add_argument("--std", **share, help="that they were then divided by (default: ImageNet's)")
        import_vit(**vars(parser.parse_args(argv)))


if __name__ == "__main__":
    main()
