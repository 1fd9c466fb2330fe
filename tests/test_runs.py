"""Whole runs: planning, resuming, the best checkpoint, and building on another run."""

import dataclasses
import itertools
import json
import re
import shutil
import threading
from pathlib import Path

import pytest
import torch
from conftest import (
    PHASES,
    ROOT,
    argv,
    assert_same_run,
    methods,
    noise,
    photo,
    quick,
    refusal,
    state,
    write_classes,
    write_images,
)
from PIL import Image
from torch.testing import assert_close

import data
import dcap
import evaluate
import train
from harness import benchmarks, checkpoints, cli, recipes
from harness import runs as stored
from harness.methods import METHODS
from test_all import cases
from tools import export


@methods
def test_the_log_and_the_best_checkpoint(method, runs):
    log = [json.loads(line) for line in (runs / method / "log.jsonl").read_text().splitlines()]
    wanted = {
        "dcap": "meta entropy dense attention_mean attention_spread held_out",
        "hct": "dino1 class1 patch1 teacher_entropy1 class_spread1 patch_spread1 dino3 class_spread2",
    }
    assert {"loss", "images_per_second", *wanted[method].split()} <= {term for entry in log for term in entry}
    for name in PHASES[method]:
        assert [e["step"] for e in log if e["phase"] == name and "loss" in e] == list(range(1, 9))
        best = max(
            (e for e in log[::-1] if e["phase"] == name and "validation" in e), key=lambda e: sum(e["validation"])
        )
        assert torch.load(runs / method / f"{name}-best.pt", weights_only=True)["step"] == best["step"]


def test_the_best_is_kept_when_validation_falls(tiny, tmp_path, monkeypatch):
    scores = iter([50, 70, 99, 60])  # the third is an unscheduled one, at --max-steps
    monkeypatch.setattr(train, "validate", lambda *_: {"validation": [next(scores)]})
    for extra in ("--max-steps 9", ""):
        train.main(argv("dcap", tiny, tmp_path, f"--phase pretrain --epochs 3 {extra}"))
    assert stored.open_run(tmp_path)["step"] == 8


def test_training_never_sees_held_out_or_test_images(tiny, tmp_path, monkeypatch):
    trained, embedded, embed, fetch = set(), set(), evaluate.embed, data.Batches.__getitem__
    monkeypatch.setattr(
        evaluate, "embed", lambda m, split, *a, **k: embedded.update(split.paths) or embed(m, split, *a, **k)
    )
    monkeypatch.setattr(
        data.Batches, "__getitem__", lambda b, i: trained.update(b.split.paths[b.indices(i)]) or fetch(b, i)
    )
    train.main(argv("dcap", tiny, tmp_path, "--phase pretrain"))
    assert not trained & embedded and all(Path(path).parent.parent.name == "train" for path in trained)
    assert sorted(Path(path).parent.parent.name for path in embedded) == ["train"] * 6 + ["val"] * 24


@methods
@cases("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_resuming_is_bit_identical(method, workers, runs, tiny, tmp_path):
    first = METHODS[method].first
    for extra in ("--max-steps 3", f"--phase {first}", "--max-steps 5", ""):  # 3 and 5 are mid-epoch
        train.main(argv(method, tiny, tmp_path, f"{extra} --workers {workers} --log-every 1"))
        assert evaluate.load_model(tmp_path)(torch.zeros(1, 3, 16, 16)).isfinite().all()
    assert_same_run(tmp_path, runs / method, method)
    resumed, unbroken = (
        [
            (e["phase"], e["step"], e["loss"])
            for line in (run / "log.jsonl").read_text().splitlines()
            if "loss" in (e := json.loads(line))
        ]
        for run in (tmp_path, runs / method)
    )
    assert sorted(resumed) == sorted(unbroken)


@methods
def test_a_finished_run_is_left_alone_and_a_changed_one_refused(method, runs, tiny, capsys):
    def files():
        return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in (runs / method).glob("[!.]*")}

    before = files()
    train.main(argv(method, tiny, runs / method, "--report test --accumulate 2"))
    assert "±" in capsys.readouterr().out
    assert "another run, with --seed 0" in refusal(train.main, argv(method, tiny, runs / method, "--seed 1"))
    assert "other data than the run's" in refusal(train.main, argv(method, "demo", runs / method))
    second = METHODS[method].second
    assert f"with --{second}-lr" in refusal(train.main, argv(method, tiny, runs / method, f"--phase {second} --lr 0.5"))
    assert "holds a run of" in refusal(train.main, argv({"hct": "dcap", "dcap": "hct"}[method], tiny, runs / method))
    assert files() == before


@cases("gone", ["*-last.pt", "stage2-last.pt"])
def test_best_checkpoints_alone_are_not_trained_over(gone, runs, tiny, tmp_path):
    out = shutil.copytree(runs / "hct", tmp_path / "run", ignore=shutil.ignore_patterns(gone, "*.json*"))
    assert "-last.pt to resume from" in refusal(train.main, argv("hct", tiny, out))


def test_the_second_phase_remembers_the_firsts_flags(tiny, tmp_path):
    assert "no pretrain checkpoint" in refusal(
        train.main, argv("dcap", tiny, tmp_path, "--phase finetune --batch-size 2")
    )
    train.main(argv("dcap", tiny, tmp_path, "--phase pretrain --data-dir kept"))
    train.main(["dcap", "--out", str(tmp_path), "--phase", "finetune", "--lr", "0.005", "--max-steps", "1"])
    checkpoint = evaluate.read_checkpoint(tmp_path / "finetune-2shot-last.pt")
    settings = checkpoint["settings"]
    assert checkpoint["run"]["data_dir"] == str(Path("kept").resolve())
    assert (settings["lr"], settings["finetune_lr"], settings["backbone"]) == (0.02, 0.005, "conv4-32")


@cases(
    ("start", "teachers_score", "frozen"),
    [("model", 60, "model"), ("teacher", 60, "teacher"), ("teacher", 40, "model")],
)
def test_stage_2_freezes_the_first_transformer_that_it_is_asked_for(
    start, teachers_score, frozen, runs, tiny, tmp_path, monkeypatch
):
    scores = itertools.chain([teachers_score], itertools.repeat(50))
    monkeypatch.setattr(train, "validate", lambda *_: {"validation": [next(scores)]})
    train.main(argv("hct", tiny, tmp_path, f"--init {runs}/hct --stage2-start {start} --max-steps 1"))
    first, cascade = evaluate.read_checkpoint(runs / "hct/stage1-best.pt"), state(tmp_path, "stage2")
    for kind in ("model", "teacher"):
        same = all(torch.equal(x, cascade[f"student.{name}"]) for name, x in first[kind].items())
        assert same == (kind == frozen)


def test_one_by_one(tiny, tmp_path):
    train.main(argv("hct", tiny, tmp_path, "--one-by-one --max-steps 2"))
    second, third = state(tmp_path, "stage2"), state(tmp_path, "stage3")
    assert all(torch.equal(third[name], value) for name, value in second.items() if name.startswith("student"))
    assert len(evaluate.load_model(tmp_path, stage=3).sets) == 3


@cases(
    ("method", "flags", "message"),
    [
        (
            "dcap",
            "--shot 5 --queries 4",
            "val class .* has 8 images, and a task needs 9: lower .*--shot or --queries",
        ),
        ("dcap", "--finetune-queries 12 2", "train class .* has 12 images.*--finetune-queries"),
        ("hct", "--way 4", "there are 3: lower --way"),
        ("hct", "--stage2-batch-size 73", "72 training.*--stage2-batch-size"),
        ("dcap", "--image-size 8 --poolings 4", "--image-size"),
        ("hct", "--image-size 4", "--image-size"),
        ("hct", "--heads 3", "multiple of --heads"),
        ("dcap", "--epochs 0", "--epochs"),
        ("hct", "--lr -1", "--lr"),
        ("hct", "--lr nan", "--lr"),
        ("dcap", "--batch-size 0", "--batch-size"),
        ("dcap", "--epoch 3", "--epoch"),
        ("dcap", "--backbone conv5", "conv5"),
        ("dcap", "--shot 0", "--shot"),
        ("dcap", "--device cuda:99", "cuda:99"),
    ],
)
def test_bad_settings_are_refused_before_training(method, flags, message, tiny, tmp_path):
    assert re.search(message, refusal(train.main, argv(method, tiny, tmp_path, flags)))
    assert not (tmp_path / "log.jsonl").exists()


def test_a_cut_off_jpeg_or_changed_data_is_caught_before_training(tiny, tmp_path):
    source = shutil.copytree(tiny, tmp_path / "data")
    train.main(argv("dcap", source, tmp_path / "run", "--max-steps 1 --phase pretrain"))
    photo().save(bad := next((source / "train").iterdir()) / "bad.jpg")
    assert "have changed" in refusal(train.main, argv("dcap", source, tmp_path / "run"))
    bad.write_bytes(bad.read_bytes()[:900])
    assert f"{bad} cannot be read" in refusal(train.main, argv("dcap", source, tmp_path / "new"))


def test_a_seeded_split_is_recorded_whole(tmp_path):
    source = write_classes(tmp_path / "data", "train", 9, 8)
    train.main(argv("dcap", source, tmp_path / "run", "--max-steps 1 --phase pretrain"))
    wanted = data.load_split(source, "test").classes
    write_images(source, *(f"new{i}/1.png" for i in range(9)))
    assert benchmarks.split_to_score(stored.open_run(tmp_path / "run"), "test", None).classes == wanted


@methods
def test_every_flag_has_help_and_passes_through_torchrun(method):
    from torch.distributed.run import get_args_parser

    for parser in (cli.train_parser("", method), cli.evaluate_parser("", evaluate.CLASSIFIERS)):
        flags = [flag for action in parser._actions[1:] for flag in action.option_strings]
        assert all(action.help for action in parser._actions) and "default" in parser.format_help()
        assert get_args_parser().parse_args(["train.py", *flags]).training_script_args == flags
    declared = {cli.flag(f.name) for f in dataclasses.fields(METHODS[method].Settings)}
    assert declared <= set(cli.train_parser("", method).format_help().replace(",", " ").split())


@methods
def test_a_run_resumes_after_it_its_data_and_its_init_have_moved(method, runs, tiny, tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    shutil.copytree(tiny, here / "data")
    shutil.copytree(runs / method, here / "init")
    same_rate = "--finetune-lr 0.01" if method == "dcap" else ""
    train.main(argv(method, here / "data", here / "run", f"--init {here / 'init'} --max-steps 3 {same_rate}"))
    export.export(here / "run", here / "small", resumable=True)
    assert not any(tmp_path.name.encode() in path.read_bytes() for path in (here / "small").iterdir())
    here.rename(there)

    flags = [method, "--precision", "float32", "--device", "cpu"]
    assert "--data" in refusal(train.main, [*flags, "--out", there / "run"])
    flags += ["--data", there / "data"]
    other = torch.load(there / "init" / f"{PHASES[method][0]}-best.pt")
    next(iter(other["model"].values())).add_(1)
    torch.save(other, tmp_path / "other.pt")
    assert "did not start from" in refusal(
        train.main, [*flags, "--out", there / "run", "--init", tmp_path / "other.pt"]
    )

    train.train([*flags, "--out", there / "run", "--init", there / "init"])
    train.train([*flags, "--out", there / "small"])  # it needs no --init
    for run, name in itertools.product(("run", "small"), PHASES[method][1:]):
        assert_close(state(there / run, name), state(runs / method, name), rtol=0, atol=0)


def test_a_preset_can_change_under_a_run(tiny, tmp_path, monkeypatch):
    train.main(quick("dcap", tiny, tmp_path))
    monkeypatch.setitem(recipes.DCAP_SMALL, "smoothing", 0.3)
    monkeypatch.setitem(recipes.DCAP_SMALL, "regressor_lr", 0.5)
    train.main(quick("dcap", tiny, tmp_path, "--max-steps 3"))
    assert stored.open_run(tmp_path)["settings"]["smoothing"] == 0.1
    settings = train.plan(["dcap", "--out", tmp_path, "--phase", "finetune"]).settings
    assert (settings.smoothing, settings.regressor_lr) == (0.1, 0.01)
    assert "holds another run" in refusal(train.main, quick("dcap", tiny, tmp_path, "--preset paper"))


@cases("split", data.SPLITS)
def test_changed_images_are_noticed(split, tiny, tmp_path):
    source = shutil.copytree(tiny, tmp_path / "data")
    command = quick("dcap", source, tmp_path / "run", "--report test")
    before = train.train(command)
    for seed, path in enumerate(next((source / split).iterdir()).iterdir()):
        Image.fromarray(noise(seed)).save(path)
    if split == "test":
        assert train.train(command)[0]["accuracy"] != before[0]["accuracy"]
    else:
        assert f"the {split} images have changed" in refusal(train.main, command)


@methods
def test_a_second_phase_on_an_outdated_first_is_set_aside(method, tiny, tmp_path):
    first, *later = PHASES[method]
    for steps in (1, 2):
        train.main(argv(method, tiny, tmp_path, f"--max-steps {steps}"))
        assert stored.open_run(tmp_path)["phase"] != first
        train.main(quick(method, tiny, tmp_path, f"--max-steps {steps + 1}"))
        assert list(stored.phase_files(tmp_path)) == [first]
        assert len(list(tmp_path.glob("*.old"))) == (2 if method == "dcap" else 1) * len(later) * steps  # none is lost


@cases(("method", "name"), [("dcap", "pretrain"), ("dcap", "finetune-1shot"), ("hct", "stage1")])
def test_the_starting_point_competes_and_a_result_says_if_it_won(
    method, name, runs, tiny, tmp_path, monkeypatch, capsys
):
    scores = itertools.count(90, -1)
    monkeypatch.setattr(train, "validate", lambda *_: {"validation": [next(scores)]})
    command = argv(
        method, tiny, tmp_path, f"--init {runs / method} --phase {name.partition('-')[0]} --shot 1 --report test"
    )
    for _ in range(2):
        train.main(command)
        assert "never beat its starting point" in capsys.readouterr().out
    start, best = state(runs / method, PHASES[method][0], "best"), state(tmp_path, name, "best")
    assert_close({key: best[key] for key in start}, start, rtol=0, atol=0)


def test_a_new_classifier_that_pretraining_did_not_keep_is_trained_in_fine_tuning(runs, tmp_path, monkeypatch):
    scores = itertools.count(90, -1)
    monkeypatch.setattr(train, "validate", lambda *_: {"validation": [next(scores)]})
    source = write_classes(tmp_path / "data", "val", 10, 8)
    for extra in ("--phase pretrain", "--max-steps 2", ""):
        train.main(argv("dcap", source, tmp_path / "run", f"--init {runs / 'dcap'} --shot 1 {extra}"))
    first, last = state(tmp_path / "run", "finetune-1shot", "best"), state(tmp_path / "run", "finetune-1shot")
    assert not torch.equal(first["classifier.weight"], last["model.classifier.weight"])


@cases("flag", ["--init", "--smoothing"])
def test_a_command_never_gets_the_table_of_one_with_more_flags(flag, runs, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = argv("dcap", tiny, "", "--max-steps 1")
    del command[3:5]  # --out
    more = [flag, str(runs / "dcap") if flag == "--init" else "0.2"]
    command = " ".join(command).replace("--epochs 2 --batch-size 16 --lr 0.02", "--batch-size 4").split()
    train.main(command + more)
    assert f"holds a run with {flag}" in refusal(train.main, command)


def test_a_result_says_when_the_code_has_changed(runs, tiny, tmp_path, monkeypatch, capsys):
    run = shutil.copytree(runs / "dcap", tmp_path / "run")
    assert len(checkpoints.source_hash()) == 12 and stored.open_run(run)["source"] == checkpoints.source_hash()
    train.main(argv("dcap", tiny, run))
    assert "code has changed" not in capsys.readouterr().out
    for folder in ("harness", "readers"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for path in ROOT.glob("*.py"):
        shutil.copy(path, tmp_path)
    monkeypatch.setattr(checkpoints, "__file__", str(tmp_path / "harness/checkpoints.py"))
    assert checkpoints.source_hash.__wrapped__() == checkpoints.source_hash()  # the place does not matter
    (tmp_path / "dcap.py").write_text((ROOT / "dcap.py").read_text("utf-8").replace("0.9", "0.8"), "utf-8")
    monkeypatch.setattr(checkpoints, "source_hash", checkpoints.source_hash.__wrapped__)
    train.main(argv("dcap", tiny, run))
    assert "code has changed" in capsys.readouterr().out


def test_of_equal_validations_the_later_is_best(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(train, "validate", lambda *_: {"validation": [100]})
    train.main(argv("dcap", tiny, tmp_path, "--phase pretrain"))
    assert torch.load(tmp_path / "pretrain-best.pt")["step"] == 8


def test_a_diverged_model_is_not_saved(tiny, tmp_path, monkeypatch):
    """Its weights and its loss stay finite, but from step 3 it gives all images one feature."""
    update = dcap.Phase.update

    def ruin(self, optimizer, step, take_step):
        update(self, optimizer, step, take_step)
        self.model.backbone[3][0][1].weight.data *= step < 2

    monkeypatch.setattr(dcap.Phase, "update", ruin)
    assert "by step 3: it gives every image" in refusal(train.main, argv("dcap", tiny, tmp_path, "--save-every 1"))
    assert stored.open_run(tmp_path)["step"] == 2


def test_an_edited_log_keeps_its_lines(tiny, tmp_path):
    train.main(quick("dcap", tiny, tmp_path, "--log-every 1"))
    log, entries = tmp_path / "log.jsonl", stored.read_log(tmp_path)
    edited = "\ufeffmy first run\r\n\r\n" + log.read_text().replace("\n", " \r\n") + '{"phase": "pre'
    log.write_bytes(edited.encode())
    train.main(quick("dcap", tiny, tmp_path, "--max-steps 3"))
    assert stored.read_log(tmp_path)[:-2] == entries and "my first run\n" in log.read_text("utf-8")


def test_init_from_other_data_pretrains_with_a_new_classifier(runs, tmp_path):
    source = write_classes(tmp_path / "data", "val", 10, 8)
    command = argv("dcap", source, tmp_path / "run", f"--init {runs / 'dcap'} --lr 1e-5 --max-steps 1 --report test")
    rows = train.train(command)
    theirs, ours = state(runs / "dcap", "pretrain", "best"), state(tmp_path / "run", "pretrain")
    assert_close(ours["model.backbone.2.0.0.weight"], theirs["backbone.2.0.0.weight"], atol=1e-3, rtol=0)
    assert len(ours["model.classifier.bias"]) == 4 and rows[0]["checkpoint"] == "finetune-1shot-best.pt"
    assert rows[0]["outside_data"].startswith("tiny") and train.train(command) == rows


def test_training_from_another_thread_returns_its_rows(tiny, tmp_path, capsys):
    rows = []
    thread = threading.Thread(target=lambda: rows.extend(train.train(quick("dcap", tiny, tmp_path, "--report val"))))
    thread.start()
    thread.join()
    assert len(rows) == 2 and f"{rows[1]['accuracy']:.2f} ± {rows[1]['ci95']:.2f}" in capsys.readouterr().out


def test_the_tuned_preset_trains_one_model_for_every_shot(tiny, tmp_path):
    flags = "--preset tuned --image-size 24 --way 3 --shot 1 2 --queries 3 --batch-size 16 --finetune-way 4"
    command = ["dcap", "--data", tiny, *flags.split(), "--device", "cpu", "--max-steps"]
    rows = train.train([*command, 3, "--out", tmp_path / "whole"])
    assert {row["checkpoint"] for row in rows} == {"finetune-1shot-best.pt"}
    for steps in (1, 3):
        train.train([*command, steps, "--out", tmp_path / "resumed"])
    assert_close(*(state(tmp_path / run, "finetune-1shot") for run in ("whole", "resumed")), rtol=0, atol=0)


@cases(("flags", "pools"), [("", True), ("--no-mirror", False), ("--no-mirror --mirror-pooling", True)])
def test_no_mirror_also_stops_a_preset_from_pooling_mirror_images(tmp_path, flags, pools):
    run = train.plan(["dcap", "--preset", "tuned", "--out", tmp_path, *flags.split()])
    assert run.settings.mirror_pooling == pools


def test_a_bug_keeps_its_traceback():
    with pytest.raises(ValueError, match="invalid literal"), cli.command():
        int("x")


@cases("pause", [1, 5])
def test_a_pause_never_changes_the_finished_model(pause, runs, tiny, tmp_path, monkeypatch):
    """Validation is at its highest at the pause, and otherwise falls."""
    steps, update = [0], dcap.Phase.update
    monkeypatch.setattr(dcap.Phase, "update", lambda *a: (steps.append(a[2] + 1), update(*a)))
    monkeypatch.setattr(train, "validate", lambda *_: {"validation": [99 if steps[-1] == pause else 50 - steps[-1]]})
    for extra in (f"--max-steps {pause}", ""):
        train.main(argv("dcap", tiny, tmp_path, f"--init {runs / 'dcap'} --phase pretrain {extra}"))
    assert stored.open_run(tmp_path)["step"] == 0


def test_the_run_says_which_phase_its_flags_apply_to(runs, tiny, tmp_path, capsys):
    run = train.plan(argv("dcap", tiny, tmp_path, f"--init {runs / 'dcap'}"))
    assert run.settings.finetune_lr == 0.02 and "--lr 0.02: for finetune-1shot" in capsys.readouterr().err
