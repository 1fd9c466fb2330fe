"""The commands in `tools/`."""

import argparse
import itertools
import json
import os
import pickle
import re

import numpy as np
import pytest
import torch
from conftest import (
    PHASES,
    REAL,
    Trap,
    argv,
    methods,
    network,
    noise,
    photo,
    real_data,
    refusal,
    scored,
)
from PIL import Image
from torch.testing import assert_close

import data
import dcap
import evaluate
import hct
import train
from harness import checkpoints, cli
from harness import runs as stored
from test_all import (
    TINY_HCT,
    assert_their_features,
    cases,
    their_cascade,
)
from tools import convert, cost, experiments, export, figures, import_backbone, import_vit, photos, reproduce


@real_data
def test_the_four_look_alikes_convert_to_equal_pixels(tmp_path):
    pixels = []
    for layout in ("mini-gidaris", "mini-ren", "tiered-metaoptnet", "tiered-ren"):
        with pytest.raises(ValueError, match="python -m tools.convert"):
            data.load_split(REAL / "layouts" / layout, "test")
        convert.convert(REAL / "layouts" / layout, tmp_path / layout)
        splits = [data.load_split(tmp_path / layout, name).decoded() for name in data.SPLITS]
        assert all(split.labels.tolist() == np.arange(5).repeat(6).tolist() for split in splits)
        pixels.append(torch.cat([split.pixels for split in splits]))
    original = pickle.loads((REAL / "layouts/mini-ren/mini-imagenet-cache-test.pkl").read_bytes(), encoding="latin1")
    assert all(torch.equal(pixels[0], other) for other in pixels)
    assert np.array_equal(splits[2].pixels, original["image_data"].flatten())


@real_data
def test_cifar_pickles_get_their_class_names(tmp_path):
    convert.convert(REAL / "layouts/cifar-fs-metaoptnet", tmp_path / "out")
    published = json.loads((REAL / "splits/cifar-fs.json").read_text())
    assert {name: data.load_split(tmp_path / "out", name).classes for name in data.SPLITS} == published


def test_converting_is_whole_or_nothing(tmp_path):
    images, out = noise(0, (3, 4, 4, 3)), tmp_path / "out"
    content = pickle.dumps({"data": images, "labels": [9, 2, 9], "catname2label": {"../up": 9, "b": 2}})
    for name in ("x_train_phase_train.pickle", "x_train_phase_val.pickle"):
        (tmp_path / name).write_bytes(content)
    for bad in (b"<!DOCTYPE html>", content[:99], pickle.dumps({"other": 1})):
        (tmp_path / "x_val.pkl").write_bytes(bad)
        assert "x_val.pkl is cut off" in refusal(convert.main, [tmp_path, out]) and len(os.listdir(tmp_path)) == 3
    (tmp_path / "x_val.pkl").unlink()
    convert.main([str(tmp_path), str(out)])
    split = data.load_split(out, "train").decoded()
    assert os.listdir(out) == ["train"] and split.classes == ["___up", "b"]
    assert np.array_equal(split.pixels, images[[0, 2, 1]].flatten())
    assert "not empty" in refusal(convert.main, [tmp_path, out])


@cases("source", ["random", pytest.param("facebook/dinov2-small", marks=network)])
def test_dinov2_matches_the_transformers_package(source, tmp_path):
    from transformers import Dinov2Config, Dinov2Model

    if source == "random":
        theirs = Dinov2Model(Dinov2Config(hidden_size=24, num_hidden_layers=2, num_attention_heads=3, image_size=70))
        for parameter in theirs.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter)
        theirs.save_pretrained(source := str(tmp_path / "hub"))
    import_vit.main([source, "--out", str(tmp_path / "run")])
    theirs, ours = Dinov2Model.from_pretrained(source).eval(), evaluate.load_model(tmp_path / "run")
    for size in (224, 98):
        images = data.prepare([photo(), photo().rotate(30)], size)
        assert_close(ours(images), theirs(pixel_values=images).pooler_output, atol=1e-4, rtol=0)


@cases("source", ["safetensors", "bin", pytest.param("google/vit-base-patch16-224", marks=[network, pytest.mark.slow])])
def test_a_vit_model_matches_the_transformers_package(source, tmp_path):
    from safetensors.torch import load_file
    from transformers import ViTConfig, ViTModel

    mean, std, hub = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5), tmp_path / "hub"
    if "/" not in source:
        sizes = dict(hidden_size=24, intermediate_size=96, num_hidden_layers=2, num_attention_heads=3)
        theirs = ViTModel(ViTConfig(**sizes, image_size=224, patch_size=32))
        for name, parameter in theirs.named_parameters():  # tokens so small that LayerNorm's epsilon matters
            parameter.data += 0.2 * torch.randn_like(parameter)
            parameter.data *= 1e-3 if "embeddings" in name else 1
        theirs.save_pretrained(hub)
        mean, std = (0.1, 0.2, 0.3), (0.9, 0.5, 0.4)
        (hub / "preprocessor_config.json").write_text(json.dumps(dict(image_mean=mean, image_std=std)))
        if source == "bin":
            torch.save(load_file(hub / "model.safetensors"), hub / "pytorch_model.bin")
            (hub / "model.safetensors").unlink()
        source = str(hub)

    import_vit.main([source, "--out", str(tmp_path / "run")])
    theirs, ours = ViTModel.from_pretrained(source).eval(), evaluate.load_model(tmp_path / "run")
    images = data.to_float(torch.tensor(np.stack([photo(224), photo(224).rotate(30)])))
    their_input = (images - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)
    assert_close(ours(data.normalise(images)), theirs(their_input).last_hidden_state[:, 0], atol=1e-3, rtol=0)


def test_another_kind_of_model_is_refused_before_its_weights_are_read(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "swin"}')
    assert "model_type swin" in refusal(import_vit.main, [tmp_path, "--out", tmp_path / "run"])


def test_pth_files_import_strictly(tmp_path):
    student, teacher = (hct.ViT(hct.Settings(**TINY_HCT), 2).eval() for _ in range(2))
    weights, images, path = student.state_dict(), torch.randn(2, 3, 16, 16), tmp_path / "vit.pth"
    authors = {
        "student": {f"module.backbone.{k}": v for k, v in weights.items()} | {"module.head.mlp.0.bias": torch.ones(3)},
        "teacher": {f"backbone.{k}": v for k, v in teacher.state_dict().items()},
        "args": argparse.Namespace(lr=1),
    }
    for name, content in (("dino", weights), ("authors", authors)):
        torch.save(content, path)
        import_vit.main([str(path), "--out", str(tmp_path / name), "--heads", "2"])
        assert_close(evaluate.load_model(tmp_path / name)(images), student(images).tokens[:, 0])
    assert_close(evaluate.load_model(tmp_path / "authors", teacher=True)(images), teacher(images).tokens[:, 0])
    for content, message in (
        (weights | {"extra": torch.ones(1)}, "left over: extra"),
        (Trap(tmp_path / "ran"), "other than"),
        ({k: v for k, v in weights.items() if k != "norm.bias"}, "missing: norm.bias"),
    ):
        torch.save(content, path)
        assert message in refusal(import_vit.main, [path, "--out", tmp_path / "bad"])
    assert not (tmp_path / "ran").exists() and not (tmp_path / "bad").exists()
    assert "already holds a run" in refusal(import_vit.main, [path, "--out", tmp_path / "dino"])


@cases("wrapper", ["model", "state_dict", "model_state_dict"])
def test_a_training_checkpoint_with_another_normalisation(wrapper, tmp_path, capsys):
    vit, path = hct.ViT(hct.Settings(**TINY_HCT), 2).eval(), tmp_path / "vit.pth"
    weights = {f"_orig_mod.module.{name}": value for name, value in vit.state_dict().items()}
    torch.save({wrapper: weights, "epoch": np.int64(3), "best": np.float32(0.5)}, path)
    import_vit.main([str(path), "--out", str(tmp_path / "a"), "--heads", "2"])
    assert "ImageNet's" in capsys.readouterr().err
    import_vit.main(f"{path} --out {tmp_path / 'b'} --heads 2 --mean 0.5 0.1 0.3 --std 0.5 1 0.2".split())
    x = torch.rand(2, 3, 16, 16)
    theirs = (x - torch.tensor([0.5, 0.1, 0.3]).view(3, 1, 1)) / torch.tensor([0.5, 1, 0.2]).view(3, 1, 1)
    assert_close(evaluate.load_model(tmp_path / "b")(data.normalise(x)), vit(theirs).tokens[:, 0])
    torch.save({"mine": {"fc.weight": torch.ones(2, 2)}, "epoch": 3}, path)
    assert "holds no ViT" in refusal(import_vit.main, [path, "--out", tmp_path / "c"])


@methods
def test_an_exported_run_scores_the_same_and_is_never_overwritten(method, runs, tiny, tmp_path, capsys):
    export.main([str(runs / method), str(out := tmp_path / "out")])
    assert sorted(os.listdir(out)) == sorted(["log.jsonl", *(f"{name}-best.pt" for name in PHASES[method])])
    assert scored(capsys, out, "--data", tiny) == scored(capsys, runs / method)
    assert "check --data" in refusal(evaluate.main, [out])
    assert "to resume from" in refusal(train.main, argv(method, tiny, out))
    assert "not empty" in refusal(export.main, [runs / method, out])


def test_photos_counts_labels_and_rejections(runs, tmp_path, capsys):
    for name, i in itertools.product(("red", "lime", "blue"), range(8)):
        (tmp_path / name).mkdir(exist_ok=True)
        image = Image.new("RGB", (16, 16), name)
        image.putpixel((8, 4 + i), (255, 255, 255))  # another picture, with nearly the same feature
        image.save(tmp_path / name / f"{i}.png")
    photos.main([str(runs / "dcap"), str(tmp_path), "--known", "2"])
    right, _, wrong, strangers = re.findall(r"\d+ of \d+", capsys.readouterr().out)
    assert (right, wrong, strangers) == ("6 of 6", "0 of 0", "5 of 5")


def test_curves_of_a_run_in_its_first_epoch(runs, tmp_path):
    (tmp_path / "log.jsonl").write_text((runs / "hct/log.jsonl").read_text()[:1500])
    figures.main([str(tmp_path)])
    assert os.listdir(tmp_path / "figures") == ["curves.png"]


@cases("phase", ["stage1", "stage2"])
def test_training_from_imported_weights(phase, tiny, tmp_path, capsys):
    weights = hct.ViT(hct.Settings(**TINY_HCT | {"image_size": 24}), 2).state_dict()
    torch.save(weights, tmp_path / "vit.pth")
    import_vit.import_vit(str(tmp_path / "vit.pth"), tmp_path / "imported", heads=2)
    flags = f"--init {tmp_path / 'imported'} --max-steps 2 --report test" + " --phase stage1" * (phase == "stage1")
    train.main(argv("hct", tiny, tmp_path / "run", flags))
    assert "saw outside data: vit.pth" in capsys.readouterr().out
    first = evaluate.load_model(tmp_path / f"run/{phase}-last.pt", stage=1).sets[0].state_dict()
    assert_close(first, weights, atol=0.01, rtol=0)
    assert torch.equal(first["pos_embed"], weights["pos_embed"]) == (phase == "stage2")
    for run, flags in itertools.product(
        ("run", "imported"),
        (["--data", tiny, "--way", 2, "--tasks", 9], ["--support", tiny / "val", "--query", tiny / "val"]),
    ):
        assert {row["outside_data"] for row in scored(capsys, tmp_path / run, *flags)} == {"vit.pth"}


@methods
def test_figures(method, runs, tmp_path):
    figures.main([str(runs / method), "--out", str(tmp_path)])
    assert sorted(os.listdir(tmp_path)) == ["curves.png", "images.png", "tsne.png"]
    assert all(np.array(Image.open(path).convert("L")).std() > 10 for path in tmp_path.iterdir())


def test_cost_against_a_count_by_hand(runs, tmp_path, capsys):
    unit = 9 * 64 * (3 * 84**2 + 64 * (42**2 + 21**2 + 10**2))  # products in the four convolutions
    backbone = 9 * 32 * (3 * 16**2 + 32 * (8**2 + 4**2 + 4**2))
    regressor = 4**2 * (64 * 8 + 8)
    epoch = 4 * 16 * backbone / unit
    finetunings = 8 * 4 * 3 * ((1 + 2) + (2 + 2)) * (backbone + regressor) / unit
    total, curve = cost.measure(runs / "dcap")
    assert total == pytest.approx(2 * epoch + finetunings)
    logged = [
        entry["validation"][0] for entry in stored.read_log(runs / "dcap") if "validation" in entry and entry["step"]
    ]
    assert_close(curve, [(epoch, logged[0]), (2 * epoch, logged[1]), (total, (logged[2] + logged[3]) / 2)])

    cost.main([str(runs / "dcap"), "--plot", str(tmp_path / "cost.png")])
    assert f"{total / 1e6:.3g} million" in capsys.readouterr().out and Image.open(tmp_path / "cost.png").width
    assert "not a run folder of DCAP" in refusal(cost.main, [runs / "hct"])

    checkpoint = checkpoints.read_checkpoint(runs / "dcap" / "finetune-1shot-last.pt")
    views = {**checkpoint["settings"], "mirror_pooling": True}  # no part of training
    assert cost._step_cost("finetune-1shot", {**checkpoint, "settings": views}) == cost._step_cost(
        "finetune-1shot", checkpoint
    )


def test_reproduce_runs_resumes_and_pairs(tiny, tmp_path, monkeypatch, capsys):
    flags = " ".join(argv("dcap", "D", "O", "--shot 1")[5:])
    rows = [
        reproduce.Row(name, name.title(), f"dcap {flags} --pooling {name}", "", "1 / 2")
        for name in ("attentive", "gap")
    ]
    rows.append(reproduce.Row("gap/pretrain", "Pretrained", f"dcap {flags} --pooling gap --phase pretrain"))
    monkeypatch.setitem(reproduce.TABLES, "tiny", rows)
    command = ["tiny", "--data", str(tiny), "--runs", str(tmp_path), "--results", str(tmp_path)]
    reproduce.main([*command, "--rows", "attentive"])
    assert "not run" in capsys.readouterr().out
    reproduce.main(command)
    saved = json.loads((tmp_path / "tiny.json").read_text())
    one, other = (saved[name]["scores"][0] for name in ("attentive", "gap"))
    assert other["difference"] == pytest.approx(other["accuracy"] - one["accuracy"], abs=1e-3)
    assert saved["gap/pretrain"]["scores"] != saved["gap"]["scores"]  # one folder, two checkpoints
    assert f"{other['accuracy']:.2f}" in capsys.readouterr().out and str(tmp_path) not in json.dumps(saved)
    reproduce.main([*command, "--seed", "1"])  # another seed is paired with its own first row
    assert json.loads((tmp_path / "tiny.json").read_text())["gap-seed1"]["scores"][0]["against"] == "attentive-seed1"
    table = capsys.readouterr().out
    assert "| Gap, seed 1 |" in table and "5-shot" not in table


def test_reproduce_trains_the_first_phase_that_a_row_starts_from(tiny, tmp_path, monkeypatch, capsys):
    flags = " ".join(["dcap", *argv("dcap", "D", "O", "--shot 1 --max-steps 2")[5:]])
    rows = [reproduce.Row(name, name, f"{flags} --init one", against=name) for name in ("two", "three")]
    monkeypatch.setitem(reproduce.TABLES, "first", [reproduce.Row("one", "one", flags)])
    monkeypatch.setitem(reproduce.TABLES, "tiny", rows)
    reproduce.main(["tiny", "--data", str(tiny), "--runs", str(tmp_path), "--results", str(tmp_path)])
    start = stored.open_run(tmp_path / "one")
    assert start["phase"] == "pretrain" and not list(tmp_path.glob("one/*.scores"))
    assert stored.open_run(tmp_path / "three")["init_weights"] == checkpoints.fingerprint(start["model"])
    assert capsys.readouterr().err.count(f"the run is in {tmp_path / 'one'}") == 1  # and not once for each row


def test_reproduce_pairs_only_lines_that_share_their_tasks():
    def record(folder, images, *accuracies):
        shared = dict(data=folder, fingerprint=images, tasks=2, queries=3, classifier="c")
        scores = [dict(shared, stage=stage, shot=shot) for stage, shot in itertools.product((1, 2), (1, 5))]
        return experiments.Outcome(dict(scores=scores), torch.tensor(accuracies)[:, None].expand(4, 2) / 100)

    first = record("mini", "a", 10, 20, 13, 27)
    second = record("renamed", "a", 11, 22, 16, 31)
    elsewhere = record("mini", "b", 1, 2, 3, 4)
    for each, wanted in ((first, [None, None, 3, 7]), (second, [1, 2, 3, 4]), (elsewhere, [None] * 4)):
        reproduce.compare(each, first, "first")
        assert [score.get("difference") for score in each.record["scores"]] == wanted


def test_every_table_row_is_a_valid_command(runs):
    for row in (row for rows in reproduce.TABLES.values() for row in rows):
        words = row.train.split()
        cli.train_parser("", words[0]).parse_args(words[1:])
        assert not cli.evaluate_parser("", evaluate.CLASSIFIERS).parse_args(["RUN", *row.evaluate.split()]).split


def test_a_look_alike_of_the_authors_two_files_gives_their_features_by_their_protocol(tiny, tmp_path, capsys):
    def entry(vit, prefix, scale=1):
        return {f"{prefix}backbone.{name}": scale * x for name, x in vit.state_dict().items()} | {
            f"{prefix}head.mlp.0.bias": torch.ones(3)
        }

    first, second, third = their_cascade().sets
    extras = dict(optimizer={"state": {0: {"exp_avg": torch.ones(2)}}}, epoch=2, args=argparse.Namespace(lr=1))
    torch.save(dict(teacher=entry(first, "", 2), student=entry(first, "module."), **extras), tmp_path / "stage1.pth")
    later = {f"student_{n}": entry(vit, "module.") for n, vit in ((196, third), (392, second))}
    later |= {f"teacher_{n}": entry(vit, "") for n, vit in ((196, third), (392, second))}
    torch.save(later | extras, tmp_path / "cascade.pth")
    import_vit.main([f"{tmp_path}/stage1.pth", "--cascade", f"{tmp_path}/cascade.pth", "--out", f"{tmp_path}/run"])

    for teacher in (False, True):  # the teachers too stand on the first transformer's student
        model = evaluate.load_model(tmp_path / "run", stage=3, teacher=teacher)
        assert_their_features(model)
    assert (model.image_size, model.test_crop) == (48, 0.875)
    flags = [tmp_path / "run", "--data", tiny, "--way", 3, "--shot", 2]
    (row,) = scored(capsys, *flags)
    assert [row[name] for name in ("stage", "classifier", "tasks", "queries")] == [2, "nearest", 10_000, "all"]
    assert [row["stage"] for row in scored(capsys, *flags, "--stage", 1, 2, 3, "joined")] == [1, 2, 3, "joined"]
    assert "give it as --cascade" in refusal(import_vit.main, [tmp_path / "cascade.pth", "--out", tmp_path / "bad"])


@cases(
    "wrap",
    [
        lambda w, other: {f"encoder.{k}": x for k, x in w.items()} | {"classifier.weight": torch.ones(3, 16)},
        lambda w, other: w | {"head.weight": torch.ones(3, 16)},
        lambda w, other: {"anything": {"at all": [{f"net.trunk.{k}": x for k, x in w.items()}]}},
        lambda w, other: {"model_ema": other, "schema": w},
        lambda w, other: {
            f"{p}.{k}": x for p, each in (("momentum_encoder", other), ("base", w)) for k, x in each.items()
        },
        lambda w, other: {k.replace("blocks.", "blocks.0."): x for k, x in w.items()},
    ],
)
def test_a_vit_with_layer_scale_imports_in_any_wrapping(wrap, tmp_path, capsys):
    vit, other = (hct.ViT(hct.Settings(**TINY_HCT), 2).eval() for _ in range(2))
    weights = dict(vit.state_dict(), mask_token=torch.zeros(1, 16), masked_embed=torch.zeros(1, 16))
    for index, block in enumerate(vit.blocks):
        for number, layer in ((1, block.attn["proj"]), (2, block.mlp["fc2"])):
            scale = weights[f"blocks.{index}.ls{number}.gamma"] = 0.2 + torch.rand(16)
            layer.bias.data += torch.randn(16)
            layer.register_forward_hook(lambda _, x, y, scale=scale: scale * y)
    torch.save(wrapped := wrap(weights, other.state_dict()), tmp_path / "vit.pth")
    import_vit.main([f"{tmp_path}/vit.pth", "--out", f"{tmp_path}/run", "--heads", "2"])
    images = torch.randn(2, 3, 16, 16)
    assert_close(evaluate.load_model(tmp_path / "run")(images), vit(images).tokens[:, 0])
    assert ("the model is" in capsys.readouterr().err) == ("cls_token" not in wrapped)  # a bare ViT leaves no choice


@methods
def test_a_small_export_gives_nearly_the_same_features_and_can_be_built_on(method, runs, tiny, tmp_path):
    export.main([str(runs / method), str(tmp_path / "out"), "--small"])
    images, name = torch.randn(2, 3, 16, 16), f"{PHASES[method][0]}-best.pt"
    assert_close(
        *(evaluate.load_model(run, stage=1)(images) for run in (runs / method, tmp_path / "out")), atol=0.02, rtol=0.01
    )
    for kind in ["model", "teacher"] if method == "hct" else ["model"]:  # stage 2 may start from either
        assert torch.float32 not in {x.dtype for x in torch.load(tmp_path / "out" / name)[kind].values()}
    rows = train.train(
        argv(method, tiny, tmp_path / "run", f"--init {tmp_path}/out --max-steps 1 --report val --batch-size 4")
    )
    assert not rows[0]["outside_data"]


@cases("is_zip", [True, False])
@cases(
    "wrap",
    [
        lambda w: {"args": argparse.Namespace(lr=1), "best": np.zeros(2), "state_dict": w},
        lambda w: (w, 3),
        lambda w: {f"module.backbone.{name}": x for name, x in w.items()} | {"module.fc.weight": torch.ones(2)},
    ],
)
def test_a_backbone_imports_in_any_wrapping(wrap, is_zip, tmp_path):
    weights = dcap.make_backbone("conv4-32").state_dict()
    torch.save(wrap(weights), tmp_path / "theirs.pth", _use_new_zipfile_serialization=is_zip)
    import_backbone.main(["conv4-32", f"{tmp_path}/theirs.pth", "--out", f"{tmp_path}/run"])
    assert_close(evaluate.load_model(tmp_path / "run").backbone.state_dict(), weights)


@cases("form", ["released", "printed"])
def test_either_resnet12_imports(form, tmp_path):
    weights = dcap.make_backbone("resnet12", resnet=form).state_dict()
    torch.save(weights, tmp_path / "theirs.pth")
    import_backbone.main(["resnet12", f"{tmp_path}/theirs.pth", "--image-size", "16", "--out", f"{tmp_path}/run"])
    assert_close(evaluate.load_model(tmp_path / "run").backbone.state_dict(), weights)


def test_a_backbones_file_is_refused_by_its_cause(tmp_path):
    weights = dcap.make_backbone("conv4-32").state_dict()
    for content, message in (
        ({"student": weights, "teacher": weights}, "several backbones, under student., teacher."),
        (dcap.make_backbone("conv4-64").state_dict(), "not a state dict of the backbone conv4-32"),
        (Trap(tmp_path / "ran"), "could run code"),
    ):
        torch.save(content, tmp_path / "x.pth")
        assert message in refusal(import_backbone.main, ["conv4-32", tmp_path / "x.pth", "--out", tmp_path / "run"])
    assert os.listdir(tmp_path) == ["x.pth"]


def test_a_normalisation_that_is_not_in_the_cache_is_not_guessed(tmp_path, monkeypatch):
    from huggingface_hub.errors import LocalEntryNotFoundError
    from transformers import Dinov2Config, Dinov2Model

    def from_the_cache(source, name):
        if not (tmp_path / "cache" / name).exists():
            raise LocalEntryNotFoundError("offline")
        return tmp_path / "cache" / name

    Dinov2Model(Dinov2Config(hidden_size=24, num_hidden_layers=1, num_attention_heads=3)).save_pretrained(
        tmp_path / "cache"
    )
    monkeypatch.setattr("huggingface_hub.hf_hub_download", from_the_cache)
    command = ["some/model", "--out", str(tmp_path / "run")]
    assert "give --mean and --std" in refusal(import_vit.main, command) and not (tmp_path / "run").exists()
    import_vit.main([*command, *"--mean 0.5 0.5 0.5 --std 0.5 0.5 0.5".split()])
    assert (tmp_path / "run/stage1-best.pt").exists()
