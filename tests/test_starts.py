"""What a phase starts from: its parent phase or --init. Good weights are never lost, nor is what they saw."""

import itertools
import os
import shutil
from pathlib import Path

import pytest
import torch
from conftest import PHASES, ROOT, argv, methods, quick, refusal, scored, state, write_classes
from torch import nn
from torch.testing import assert_close

import dcap
import evaluate
import train
from harness import recipes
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
@cases("writes", [1, 2, 3, 4])
def test_a_kill_after_any_of_the_first_writes_loses_no_best_checkpoint(method, writes, tiny, tmp_path, monkeypatch):
    name = PHASES[method][0]
    steps, written, replace, take_step = [], [], os.replace, train.Stepper.__call__
    monkeypatch.setattr(train.Stepper, "__call__", lambda *a: steps.append(a[-1] + 1) or take_step(*a))
    monkeypatch.setattr(train, "validate", lambda *_: {"validation": [70 if steps[-1] == 4 else 50]})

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
    train.main(command)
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
    assert "--heads 2" in refusal(train.main, argv("hct", tiny, tmp_path, f"--init {runs / 'hct'} --heads 4"))


@cases(("method", "flags"), [("dcap", "--pretraining gap"), ("hct", "--position-grid 0"), ("hct", "--image-size 24")])
def test_a_flag_that_the_weights_do_not_depend_on_is_no_conflict(method, flags, runs, tiny, tmp_path):
    name, value = flags[2:].replace("-", "_").split()
    run = train.plan(argv(method, tiny, tmp_path, f"--init {runs / method} --batch-size 4 {flags}"))
    assert str(getattr(run.settings, name)) == value


@methods
@cases("fate", ["changed", "damaged", "gone"])
def test_a_run_resumes_whatever_has_become_of_its_init(method, fate, runs, tiny, tmp_path):
    init = Path(shutil.copy(runs / method / f"{PHASES[method][1]}-last.pt", tmp_path / "init.pt"))
    source, flags = write_classes(tmp_path / "data", "val", 10, 8), f"--init {init} --shot 1 --epochs 1 --max-steps 2"
    train.main(argv(method, source, tmp_path / "whole", flags))
    train.main(argv(method, source, tmp_path / "paused", f"{flags} --phase {PHASES[method][0]} --max-steps 1"))
    shutil.copy(runs / method / f"{PHASES[method][0]}-best.pt", init)
    if fate != "changed":
        init.unlink() if fate == "gone" else init.write_text("?")
    train.main(argv(method, source, tmp_path / "paused", flags))
    assert_close(*(state(tmp_path / run, PHASES[method][1]) for run in ("whole", "paused")), rtol=0, atol=0)


def test_a_run_with_no_copy_of_its_changed_init_goes_on_from_its_own_weights(runs, tmp_path, capsys):
    init = shutil.copy(runs / "dcap/finetune-1shot-last.pt", tmp_path)
    source = write_classes(tmp_path / "data", "val", 10, 8)
    command = argv("dcap", source, tmp_path / "run", f"--init {init} --shot 1 --max-steps 1")
    train.main([*command, "--phase", "pretrain"])
    stored.init_file(tmp_path / "run").unlink()
    shutil.copy(runs / "dcap/finetune-2shot-last.pt", init)
    train.main(command)
    assert "gone or has changed" in capsys.readouterr().err and (tmp_path / "run/finetune-1shot-last.pt").exists()


@methods
def test_transfer_needs_no_further_flag_on_15_classes_of_20(method, tmp_path):
    source = write_classes(tmp_path / "data", "train", 15, 20)
    command = [method, "--data", source, "--init", ROOT / f"weights/{method}-cifar-fs", "--preset", "transfer"]
    command += ["--out", tmp_path / "run", "--max-steps", 1, "--report", "none", "--precision", "float32"]
    run = train.plan(command)
    assert run.phases == PHASES[method][:2] and not run.settings.mirror_pooling
    assert not any(view.mirror for phase in run.plan.values() for view in phase.views)
    assert all(phase.views[0].mirror for phase in train.plan([*command, "--mirror"]).plan.values())
    train.train(command)
    assert train.plan(command).settings == run.settings


@cases(
    ("method", "wanted"),
    [("dcap", dict(batch_size=72, finetune_way=6)), ("hct", dict(batch_size=72, stage2_batch_size=72))],
)
def test_a_presets_batches_and_tasks_shrink_to_fit_but_typed_ones_do_not(method, wanted, tiny, tmp_path):
    command = [method, "--data", tiny, "--out", tmp_path, *"--preset tuned --way 3 --shot 1 --queries 3".split()]
    assert wanted.items() <= vars(train.plan(command).settings).items()
    assert "lower --batch-size" in refusal(train.main, [*command, "--batch-size", 128])


def test_a_tasks_queries_shrink_to_the_smallest_class(tiny, tmp_path):
    command = ["dcap", "--data", tiny, "--out", tmp_path, *"--preset small --way 3 --shot 1 5 --queries 3".split()]
    assert [phase.episode for phase in train.plan(command).plan.values()] == [None, (3, 1 + 7), (3, 5 + 7)]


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


def test_init_that_saw_more_than_this_run_has_is_outside_data(runs, tiny, tmp_path):
    run = train.plan(quick("dcap", tiny, tmp_path / "run", f"--init {runs / 'dcap'} --train-images 6"))
    assert run.record["outside_data"] and len(run.splits["train"]) == 36


def test_no_mirror_is_inherited_on_the_same_data_only(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(recipes.DCAP_SMALL, "mirror_pooling", True)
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
    lines = f"if name =={edit}return papers(name, *rest)".splitlines()
    names = dict(nn=nn, papers=dcap.make_backbone)
    exec("\n    ".join(["def make_backbone(name, *rest):", *lines]), names)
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
    assert "has no weight 0.0.0.weight. It has 0.weight" in refusal(
        import_backbone.main, ["conv4-32", tmp_path / "mine.pth", "--out", tmp_path / "x"]
    )

    falling_validation(monkeypatch)
    flags = f"--backbone mine --poolings 4 --init {tmp_path / 'start'} --shot 1 --report test"
    (row,) = train.train(argv("dcap", tiny, tmp_path / "run", flags))
    assert row["outside_data"] == "mine.pth"
    assert_close(evaluate.load_model(tmp_path / "run").backbone.state_dict(), weights)

    monkeypatch.undo()
    assert "add it to dcap.make_backbone" in refusal(evaluate.main, [tmp_path / "run"])


@methods
def test_a_run_that_skipped_its_first_phase_on_other_data_resumes_without_it(method, runs, tmp_path):
    source, second = write_classes(tmp_path / "data", "val", 10, 8), PHASES[method][1]
    flags = f"--init {runs / method} --phase {second.partition('-')[0]} --shot 1 --batch-size 4 --max-steps 1"
    train.main(argv(method, source, tmp_path / "run", flags))
    assert train.plan([method, "--out", tmp_path / "run"]).phases == [second]


def test_weights_that_had_no_pretraining_get_it_on_other_data(tiny, tmp_path):
    train.main(argv("dcap", tiny, tmp_path / "zero", "--pretraining none --shot 1 --batch-size 4 --max-steps 1"))
    source = write_classes(tmp_path / "data", "val", 10, 8)
    assert train.plan(argv("dcap", source, tmp_path / "run", f"--init {tmp_path / 'zero'}")).phases[0] == "pretrain"
