"""What a phase starts from: its parent phase or --init. Good weights are never lost, nor is what they saw."""

import itertools
import os
import shutil

import pytest
import torch
from conftest import PHASES, ROOT, argv, methods, noise, quick, refusal, scored, state, write_classes
from PIL import Image
from torch import nn
from torch.testing import assert_close

import dcap
import evaluate
import train
from harness import runs as stored
from test_all import cases
from tools import import_backbone


def falling_validation(monkeypatch):
    scores = itertools.count(90, -1)
    monkeypatch.setattr(train, "validate", lambda *_: {"validation": [next(scores)]})


def test_if_fine_tunings_features_are_worse_the_run_ends_with_pretrainings(tiny, tmp_path, monkeypatch):
    falling_validation(monkeypatch)
    train.main(argv("dcap", tiny, tmp_path, "--shot 1 --coarse-map 2"))
    images = torch.randn(2, 3, 16, 16)
    wanted = evaluate.load_model(tmp_path / "pretrain-best.pt")(images)
    assert_close(evaluate.load_model(tmp_path)(images), wanted)
    evaluate.Classifier.fit(tmp_path, tiny / "val").save(tmp_path / "saved")
    assert_close(evaluate.Classifier.load(tmp_path / "saved").model(images), wanted)


@methods
@cases("writes", [1, 2, 3])
def test_a_kill_after_any_of_the_first_writes_loses_no_best_checkpoint(method, writes, tiny, tmp_path, monkeypatch):
    name = PHASES[method][0]
    monkeypatch.setattr(train, "validate", lambda *_: {"validation": [next(scores)]})
    scores, written, replace = iter([70, 50, 50]), [], os.replace

    def replace_then_die(old, new):
        replace(old, new)
        if str(new).endswith(".pt"):
            written.append(new)
            if len(written) == writes:
                raise KeyboardInterrupt

    monkeypatch.setattr(os, "replace", replace_then_die)
    with pytest.raises(SystemExit):
        train.main(argv(method, tiny, tmp_path, f"--phase {name}"))
    train.main(argv(method, tiny, tmp_path, f"--phase {name}"))
    best = torch.load(tmp_path / f"{name}-best.pt")
    assert (best["step"], best["validation"]) == (4, [70]) and "training" not in best


@methods
@cases("phase", [0, 1])
def test_init_takes_a_model_of_the_second_phase(method, phase, runs, tiny, tmp_path, monkeypatch):
    falling_validation(monkeypatch)
    name, init = PHASES[method][phase], runs / method / f"{PHASES[method][1]}-last.pt"
    flags = f"--init {init} --phase {name.partition('-')[0]} --shot 1 --batch-size 4 --max-steps 1"
    train.main(argv(method, tiny, tmp_path, flags))
    theirs, ours = torch.load(init)["model"], state(tmp_path, name, "best")
    assert_close(ours, {key: theirs[key] for key in ours}, rtol=0, atol=0)


def test_the_attention_of_init_survives_pretraining_on_other_classes(runs, tmp_path):
    source, init = write_classes(tmp_path / "data", "val", 10, 8), runs / "dcap/finetune-1shot-last.pt"
    command = argv("dcap", source, tmp_path / "run", "--shot 1 --max-steps 1 --regressor-lr 0")
    copy = shutil.copy(init, tmp_path)
    train.main([*command, "--init", copy, "--phase", "pretrain"])
    os.remove(copy)
    assert "which is gone: give --init" in refusal(train.main, command)
    train.main([*command, "--init", str(init)])
    key = "pooling.hidden.weight"
    assert torch.equal(state(tmp_path / "run", "finetune-1shot")[f"model.{key}"], torch.load(init)["model"][key])


def test_the_later_teachers_of_init_must_validate_better_than_its_students(runs, tiny, tmp_path, monkeypatch):
    scores = itertools.chain([[50, 40, 40], [50, 60, 60]], itertools.repeat([50, 0, 0]))
    monkeypatch.setattr(train, "validate", lambda *_: {"validation": [*next(scores)]})
    init = runs / "hct/stage2-last.pt"
    train.main(argv("hct", tiny, tmp_path, f"--init {init} --stage2-start teacher --max-steps 1 --lr 1e-30"))
    assert_close(state(tmp_path, "stage2", "best"), torch.load(init)["model"])


def test_init_refuses_another_method_or_architecture(runs, tiny, tmp_path):
    assert "holds weights of hct" in refusal(train.main, argv("dcap", tiny, tmp_path, f"--init {runs / 'hct'}"))
    flags = f"--init {runs}/hct/stage2-best.pt --stage2-depth 1"
    assert "--stage2-depth 2" in refusal(train.main, argv("hct", tiny, tmp_path, flags))


@pytest.mark.slow
def test_the_shipped_resnet12_trains_on_other_data_and_resumes(tiny, tmp_path, capsys):
    flags = "--preset tuned --image-size 16 --way 3 --shot 1 --queries 3 --batch-size 4 --finetune-way 2 --device cpu"
    command = ["dcap", "--init", ROOT / "weights/dcap-mini-resnet12", "--data", tiny, "--out", tmp_path, *flags.split()]
    train.train([*command, "--max-steps", 1, "--phase", "pretrain", "--report", "none"])
    rows = train.train([*command, "--max-steps", 2])
    assert "saw outside data: mini" in capsys.readouterr().out and rows[0]["checkpoint"].startswith("finetune")
    assert stored.open_run(tmp_path)["settings"]["backbone"] == "resnet12"


@cases("depth", [1, 2])
def test_init_keeps_our_split_when_the_folder_gains_and_loses_classes(depth, tmp_path):
    source = tmp_path / "data"
    folder = write_classes(source / ("group" * (depth - 1)), "train", 12, 8)
    write_classes(source / ("other" * (depth - 1)), "val", 1, 8)
    train.main(quick("dcap", source, tmp_path / "first", f"--class-depth {depth}"))
    classes = stored.open_run(tmp_path / "first")["classes"]

    write_classes(folder, "test", 5, 8)
    command = quick("dcap", source, tmp_path / "second", f"--init {tmp_path / 'first'}")
    record = train.plan(command).record
    assert record["classes"] == classes and not record["outside_data"]
    shutil.rmtree(source / classes["train"].pop())
    assert train.plan(command).record["classes"] == classes


def test_what_chose_the_weights_of_init_counts_through_a_chain_of_runs(runs, tiny, tmp_path, capsys):
    source = shutil.copytree(tiny, tmp_path / "data")
    for old, new in (("val", "x"), ("test", "val"), ("x", "test")):
        (source / old).rename(source / new)
    train.main(quick("dcap", source, tmp_path / "second", f"--init {runs / 'dcap'}"))
    rows = train.train(quick("dcap", source, tmp_path / "third", f"--init {tmp_path / 'second'} --report test"))
    assert "validated on 3 of these 3 classes, including copies of 24 of these images" in str(rows[0]["notes"])

    for number, folder in enumerate(list((source / "test").iterdir())):
        folder.rename(folder.with_name(f"renamed{number}"))
    assert "24 of the 24 test images are copies" in refusal(evaluate.main, [tmp_path / "third"])


@cases("change", ["--train-images 6", "other validation images"])
def test_init_that_saw_more_than_this_run_has_is_outside_data(change, runs, tiny, tmp_path):
    source = shutil.copytree(tiny, tmp_path / "data")
    flags = change if change.startswith("--") else ""
    for seed, path in enumerate([] if flags else source.glob("val/*/*")):
        Image.fromarray(noise(seed)).save(path)
    run = train.plan(quick("dcap", source, tmp_path / "run", f"--init {runs / 'dcap'} {flags}"))
    assert run.record["outside_data"] and len(run.splits["train"]) == (36 if flags else 72)


def test_no_mirror_is_inherited_on_the_same_data_only(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(dcap.SMALL, "mirror_pooling", True)
    train.main(quick("dcap", tiny, tmp_path / "first", "--no-mirror"))
    other = write_classes(tmp_path / "data", "val", 10, 8)
    for source, flags, mirrors in ((tiny, "", False), (tiny, "--mirror", True), (other, "", True)):
        run = train.plan(
            argv("dcap", source, tmp_path / "second", f"--init {tmp_path / 'first'} --batch-size 4 {flags}")
        )
        assert run.run_settings.mirror == run.settings.mirror_pooling == mirrors


@pytest.fixture
def own_backbone(monkeypatch):
    """`dcap.make_backbone`, with the edit that docs/copying.md shows."""
    edit = (ROOT / "docs/copying.md").read_text("utf-8").partition("```py\nif name ==")[2].partition("```")[0]
    lines = f"if name =={edit}return papers(name, poolings)".splitlines()
    names = dict(nn=nn, papers=dcap.make_backbone)
    exec("\n    ".join(["def make_backbone(name, poolings=4):", *lines]), names)
    monkeypatch.setattr(dcap, "make_backbone", names["make_backbone"])


@cases("optimizer", ["sgd", "muon"])
def test_an_own_backbone_trains_resumes_and_labels(optimizer, own_backbone, tiny, tmp_path, capsys):
    flags = f"--backbone mine --poolings 9 --optimizer {optimizer} --shot 1"
    train.main(argv("dcap", tiny, tmp_path / "whole", flags))
    for more in ("--max-steps 3", ""):
        train.main(argv("dcap", tiny, tmp_path / "resumed", f"{flags} {more}"))
    assert_close(*(state(tmp_path / run, "finetune-1shot") for run in ("whole", "resumed")), rtol=0, atol=0)
    assert scored(capsys, tmp_path / "whole")[0]["accuracy"] > 100 / 3
    assert len(scored(capsys, tmp_path / "whole", "--support", tiny / "val")) == 24


def test_an_own_backbone_starts_from_outside_weights(own_backbone, tiny, tmp_path, monkeypatch):
    weights = dcap.make_backbone("mine").state_dict()
    torch.save(weights, tmp_path / "mine.pth")
    import_backbone.main(["mine", str(tmp_path / "mine.pth"), "--image-size", "16", "--out", str(tmp_path / "start")])
    assert "not a state dict" in refusal(
        import_backbone.main, ["conv4-32", tmp_path / "mine.pth", "--out", tmp_path / "x"]
    )

    falling_validation(monkeypatch)
    flags = f"--backbone mine --poolings 4 --init {tmp_path / 'start'} --shot 1 --report test"
    (row,) = train.train(argv("dcap", tiny, tmp_path / "run", flags))
    assert row["outside_data"] == "mine.pth"
    assert_close(evaluate.load_model(tmp_path / "run").backbone.state_dict(), weights)

    monkeypatch.undo()
    assert "add it to dcap.make_backbone" in refusal(evaluate.main, [tmp_path / "run"])
