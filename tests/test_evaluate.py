"""`evaluate.py` on benchmarks."""

import contextlib
import json
import math
import os
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conftest import PHASES, Trap, full_disk, methods, python, refusal, scored, write_classes
from PIL import Image
from torch.testing import assert_close

import data
import evaluate
from harness import checkpoints
from test_all import cases
from tools import baselines


@methods
def test_batch_size_order_and_workers_change_nothing(method, runs, tiny, capsys):
    wanted = scored(capsys, runs / method, "--tasks", 200)
    for flags in (["--batch-size", 1], ["--workers", 2]):
        got = scored(capsys, runs / method, "--tasks", 200, *flags)
        assert [r["accuracy"] for r in got] == pytest.approx([r["accuracy"] for r in wanted], abs=0.1)
    model, split, order = (
        evaluate.load_model(runs / method),
        data.load_split(tiny, "test"),
        torch.randperm(24).numpy(),
    )
    assert_close(evaluate.embed(model, split.subset(order), batch_size=5), evaluate.embed(model, split)[order])


def test_each_papers_protocol_and_choice_of_model(runs, capsys):
    rows = scored(capsys, runs / "dcap", "--shot", 2, 1, 4)
    assert [(r["checkpoint"], r["tasks"], r["queries"]) for r in rows] == [
        (f"finetune-{shot}shot-best.pt", 1000, 3) for shot in (1, 2, 2)
    ]
    rows, scores = scored(capsys, runs / "hct"), evaluate.read_checkpoint(runs / "hct/stage2-best.pt")["validation"]
    assert {(r["stage"], r["tasks"], r["queries"]) for r in rows} == {(scores.index(max(scores)) + 1, 10_000, "all")}
    assert checkpoints.chosen_stage({"validation": [50, 52, 51]}) == 2
    final = json.loads((runs / "hct/results.json").read_text())
    assert [r["stage"] for r in final] == [1, 1, 2, 2, 3, 3] and [r for r in final if r["chosen"]] == rows


def test_stages_and_the_teacher(runs):
    images, run = torch.randn(2, 3, 16, 16), runs / "hct"
    features = [evaluate.load_model(run, stage=stage)(images) for stage in (1, 2, 3)]
    assert_close(torch.stack(features, dim=1), evaluate.load_model(run, stage=3).stages(images))
    assert_close(features[0], evaluate.load_model(run / "stage1-best.pt")(images))
    assert not torch.allclose(features[1], evaluate.load_model(run, stage=2, teacher=True)(images))


def test_a_checkpoint_with_no_validation_still_has_all_its_stages(runs):
    for path, stages in (("dcap/pretrain-last.pt", 1), ("hct/stage1-last.pt", 1), ("hct/stage2-last.pt", 3)):
        assert checkpoints.last_stage(evaluate.read_checkpoint(runs / path) | {"validation": None}) == stages


def test_saved_features_and_tasks(runs, tiny, tmp_path, capsys):
    (row,) = scored(
        capsys, runs / "dcap", "--shot", 2, "--save-features", tmp_path / "f", "--save-tasks", tmp_path / "t"
    )
    saved, model = np.load(tmp_path / "f"), evaluate.load_model(runs / "dcap", shot=2)
    assert_close(torch.tensor(saved["features"]), model(data.prepare(map(Image.open, saved["paths"]), 16)))
    assert [Path(path).parent.name for path in saved["paths"]] == saved["classes"][saved["labels"]].tolist()
    assert 100 * np.load(tmp_path / "t")["accuracies"].mean() == pytest.approx(row["accuracy"], abs=1e-3)


def test_one_view_scores_a_model_as_if_it_had_no_others(runs, tmp_path, capsys):
    def features(run, *flags):
        rows = scored(capsys, run, "--tasks", 2, "--save-features", tmp_path / "f", *flags)
        assert all(row["one_view"] == bool(flags) for row in rows)
        return np.load(tmp_path / "f")["features"]

    plain = runs / "dcap/finetune-1shot-best.pt"
    checkpoint = torch.load(plain)
    checkpoint["settings"].update(mirror_pooling=True)
    torch.save(checkpoint, tmp_path / "views.pt")
    assert not np.allclose(features(tmp_path / "views.pt"), features(plain), atol=1e-4)
    assert np.array_equal(features(tmp_path / "views.pt", "--one-view"), features(plain))
    assert np.array_equal(features(runs / "hct", "--one-view"), features(runs / "hct"))


def test_each_classifier_and_the_joined_stages_are_really_used(runs, tmp_path, capsys):
    flags = ["--shot", 2, "--tasks", 30, "--stage", "joined", "--save-features", tmp_path / "f"]
    rows = scored(capsys, runs / "hct", *flags, "--classifier", *evaluate.CLASSIFIERS)
    saved, model = np.load(tmp_path / "f"), evaluate.load_model(runs / "hct", stage=3)
    features = model.stages(data.prepare(map(Image.open, saved["paths"]), 16)).flatten(1)
    assert_close(torch.tensor(saved["features"]), features)
    labels, tasks = torch.tensor(saved["labels"]), torch.from_numpy(data.sample_tasks(saved["labels"], 3, 3, 30, 0))
    wanted = [
        100 * baselines.task_accuracies(features, labels, tasks, 2, True, kind).mean().item()
        for kind in evaluate.CLASSIFIERS
    ]
    assert [row["accuracy"] for row in rows] == pytest.approx(wanted, abs=0.01) and len(set(wanted)) == 3


@cases("queries", [None, 2])
def test_features_that_are_not_finite_are_refused(queries):
    features = torch.randn(40, 4)
    features[7, 1] = math.nan
    with pytest.raises(ValueError, match="finite"):
        evaluate.task_accuracies(features, torch.arange(40) % 4, 3, 1, queries, 50)


def test_scoring_a_few_queries_multiplies_no_more_than_a_plain_loop():
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        evaluate.task_accuracies(torch.randn(12_000, 8), torch.arange(12_000) % 20, way=20, queries=3, tasks=10)
    assert counter.get_total_flops() <= 1.5 * (2 * 10 * (20 * 3) * 20 * 8)


def test_bad_checkpoints_are_refused(runs, tmp_path):
    good, path = torch.load(runs / "hct/stage1-best.pt"), tmp_path / "x.pt"
    assert "no run, checkpoint or" in refusal(evaluate.main, [path])
    assert "no run, checkpoint or" in refusal(evaluate.main, [tmp_path])
    assert "x.pt" in refusal(evaluate.main, [path, "--query", tmp_path])
    path.write_bytes((runs / "hct/stage1-best.pt").read_bytes()[:5000])
    assert "cut off" in refusal(evaluate.main, [path])
    for content, message in (
        (good["model"], "not a checkpoint of"),
        (Trap(tmp_path / "ran"), "not a checkpoint of"),
        (good | {"format": 99}, "format 99"),
        (good | {"settings": {"mine": 1}}, "mine"),
        (good | {"model": {}}, "damaged"),
    ):
        torch.save(content, path)
        assert message in refusal(evaluate.main, [path])
    assert not (tmp_path / "ran").exists()


@cases(
    ("flags", "message"),
    [
        ("--way 4", "there are 3: lower --way.*--split all"),
        ("--queries 7", "8 images.*--queries"),
        ("--stage 2", "no stage 2"),
        ("--teacher", "no teacher"),
        ("--tasks 0", "--tasks"),
        ("--query x", "needs a --support"),
        ("--device tpu", "--device"),
        ("--data nowhere", "nowhere"),
    ],
)
def test_bad_flags(flags, message, runs):
    assert re.search(message, refusal(evaluate.main, [runs / "dcap", *flags.split()]))


@cases("classifier", evaluate.CLASSIFIERS)
def test_predictions_from_unequal_support(classifier, runs, tiny, tmp_path, capsys):
    support = write_classes(tmp_path, "test", 3, 3)
    for path in sorted(support.glob("*/*.png"))[1:4]:  # leaves 1, 2 and 3 examples
        path.unlink()
    rows = scored(capsys, runs / "dcap", "--support", support, "--query", tiny / "test", "--classifier", classifier)
    model, files = evaluate.load_model(runs / "dcap", shot=1), sorted(support.glob("*/*.png"))
    known, queries = (model(data.prepare(map(Image.open, paths), 16)) for paths in (files, [r["path"] for r in rows]))
    names, labels = sorted(os.listdir(support)), torch.tensor([0, 1, 1, 2, 2, 2])
    if classifier == "nearest":
        weights, names = F.normalize(known), [path.parent.name for path in files]
    elif classifier == "centroid":
        weights = F.normalize(torch.stack([known[labels == c].mean(dim=0) for c in range(3)]))
    else:
        weights = baselines.linear_classifier(known, labels)
    best = (queries @ weights.T).argmax(dim=1)
    assert len(rows) == 24 and [row["label"] for row in rows] == [names[i] for i in best]
    assert [row["score"] for row in rows] == pytest.approx(
        F.cosine_similarity(queries, weights[best]).tolist(), abs=1e-3
    )


def test_any_folder_and_a_second_run_on_the_same_tasks(runs, tiny, tmp_path, capsys):
    flags = ["--data", tiny / "train", "--split", "all", "--queries", 3, "--tasks", 50]
    alone = []
    for method in PHASES:
        scored(capsys, runs / method, *flags, "--save-tasks", tmp_path / method)
        alone.append(100 * np.load(tmp_path / method)["accuracies"])
    rows = scored(capsys, runs / "dcap", *flags, "--against", runs / "hct")
    gaps = alone[0] - alone[1]
    assert [row["classes"] for row in rows] == [6, 6]
    assert [row["difference"] for row in rows] == pytest.approx(gaps.mean(axis=1), abs=1e-3)
    assert [row["paired_ci95"] for row in rows] == pytest.approx(1.96 * gaps.std(axis=1, ddof=1) / 50**0.5, abs=1e-3)


def test_a_result_says_what_explains_a_gap(runs, tmp_path, capsys):
    source = write_classes(tmp_path, "test", 9, 8)
    evaluate.main([str(runs / "dcap"), "--data", str(source)])
    assert "3 of 9 classes, by our own draw" in capsys.readouterr().out
    row = scored(capsys, runs / "dcap", "--data", source)[0]
    machine = dict(step=0, source=checkpoints.source_hash(), processes=1, accumulate=1, precision="float32")
    phases = {
        "pretrain": [dict(machine, batch_size=16, lr=0.02)],
        "finetune-1shot": [dict(machine, batch_size=4, lr=0.01)],
    }
    assert row["training"] == dict(
        seed=0, init=None, source=checkpoints.source_hash(), source_size="32 px", phases=phases
    )
    assert row["source_size"] == "32 px"


def test_flipped_bytes_are_noticed(runs, tmp_path):
    path = Path(shutil.copy(runs / "dcap/pretrain-best.pt", tmp_path))
    weights = torch.load(path)["model"]["classifier.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weights, weights[::-1]))
    assert zipfile.is_zipfile(path) and "do not match its checksums" in refusal(evaluate.main, [path])


@cases(
    ("method", "name", "value", "message"),
    [
        ("dcap", "backbone.1.0.1.running_var", math.nan, "weights are not finite"),
        ("dcap", "backbone.3.0.1.weight", 1e30, "features are not finite"),
        ("dcap", "backbone.3.0.1.bias", 1e6, "the same feature"),
        ("hct", "sets.0.norm.weight", 0, "the same feature"),
    ],
)
def test_a_diverged_model_labels_nothing(method, name, value, message, runs, tiny, tmp_path):
    checkpoint = torch.load(runs / method / f"{PHASES[method][0]}-best.pt")
    checkpoint["model"][name].fill_(value)
    torch.save(checkpoint, tmp_path / "x.pt")
    for flags in ([], ["--support", tiny / "val", "--query", tiny / "val"]):
        assert message in refusal(evaluate.main, [tmp_path / "x.pt", *flags])


def test_a_failed_write_keeps_the_old_npz(runs, tmp_path, monkeypatch):
    np.savez(tmp_path / "t.npz", accuracies=[1])
    old = (tmp_path / "t.npz").read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    assert "No space" in refusal(evaluate.main, [runs / "dcap", "--save-tasks", tmp_path / "t.npz"])
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [old]


@cases("flag", ["--save-features", "--save-tasks", "--save-classifier"])
def test_an_output_replaces_only_its_own_kind(flag, runs, tiny, tmp_path, capsys):
    run, support = runs / "dcap", ["--support", tiny / "val"]
    scored(
        capsys,
        run,
        "--tasks",
        2,
        "--save-features",
        tmp_path / "--save-features",
        "--save-tasks",
        tmp_path / "--save-tasks",
    )
    scored(capsys, run, *support, "--save-classifier", tmp_path / "--save-classifier")
    for other in (run / "pretrain-best.pt", run / "log.jsonl", next(tiny.rglob("*.png"))):
        shutil.copy(other, tmp_path)
    for path in list(tmp_path.iterdir()):
        before, command = path.read_bytes(), [run, *(support if "classifier" in flag else ["--tasks", 2]), flag, path]
        if path.name == flag:
            scored(capsys, *command)
        else:
            assert "another kind of file" in refusal(evaluate.main, command) and path.read_bytes() == before


@cases("switch", ["pass", "backends.fp32_precision = 'tf32'"])
@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="needs torch's newer precision switches")
def test_embedding_is_in_true_float32_whatever_the_caller_has_set(switch, runs):
    script = f"""if True:
        import data, evaluate, torch
        from torch import backends
        {switch}
        model, seen = evaluate.load_model({str(runs / "dcap")!r}), []
        model.backbone.register_forward_hook(lambda _, x, y: seen.append((backends.cudnn.conv.fp32_precision, y.dtype)))
        with torch.autocast("cpu", torch.bfloat16):
            evaluate.embed(model, data.load_split("demo", "val"))
        assert set(seen) == {{("ieee", torch.float32)}} and backends.cudnn.conv.fp32_precision == "tf32"
        """
    python("-c", script)


@cases("where", ["query", "class", "run"])
def test_a_name_reaches_the_terminal_as_text(where, runs, tmp_path, capsys):
    name, support = "x\x1b[2J\n", write_classes(tmp_path / "known", "test", 2, 2)
    run, query = runs / "dcap", tmp_path / f"{name}.png"
    query.write_text("no image")
    if where == "class":
        query = shutil.copy(next(next(support.iterdir()).rename(support / name).iterdir()), tmp_path)
    with pytest.raises(SystemExit) if where != "class" else contextlib.nullcontext() as stop:
        evaluate.main(
            [
                str(tmp_path / name if where == "run" else run),
                "--support",
                str(support),
                "--query",
                str(query),
                "--top",
                "2",
            ]
        )
    said = "".join(capsys.readouterr()) + (stop.value.code if stop else "")
    assert "x\\x1b[2J\\n" in said and "\x1b" not in said


def test_bad_queries_and_support(runs, tmp_path, capsys):
    support = write_classes(tmp_path / "support", "test", 2, 1)
    (tmp_path / "notes.txt").write_text("no image")
    flags = [runs / "hct", "--support", support, "--query", tmp_path / "notes.txt", next(support.glob("*/*"))]
    assert "notes.txt is not an image" in refusal(evaluate.main, flags)
    _, bad, good = (line.split() for line in capsys.readouterr().out.splitlines())
    assert bad == [str(flags[-2]), "(unreadable)"] and good == [str(flags[-1]), flags[-1].parent.name, "1.000"]
    flags[-1].unlink()
    assert "holds no images" in refusal(evaluate.main, flags)
    flags[-1].parent.rmdir()
    assert "two or more classes" in refusal(evaluate.main, flags)


def test_an_empty_folder_of_queries(runs, tiny, tmp_path):
    assert "holds no images" in refusal(evaluate.main, [runs / "dcap", "--support", tiny / "val", "--query", tmp_path])


def test_any_module_can_be_embedded_and_is_left_as_it_was(tiny):
    split = data.load_split(tiny, "test")
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Flatten())
    features = evaluate.embed(model, split, batch_size=5, image_size=12)
    assert model[1].training and model[1].num_batches_tracked == 0
    images = data.prepare(map(split.image, range(len(split))), 12)
    assert_close(features, model.eval()(images))
    assert_close(evaluate.embed(torch.nn.Flatten(), split, image_size=12), images.flatten(1))
    exported = torch.export.export(model, (images,)).module()
    assert_close(evaluate.embed(exported, split, image_size=12), features)
    assert_close(evaluate.embed(model.double(), split, image_size=12).float(), features)
    with pytest.raises(ValueError, match="give image_size"):
        evaluate.embed(model, split)
