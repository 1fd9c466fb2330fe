"""A result says what it is made of, and a flag of `evaluate.py` takes effect or is refused."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from conftest import PHASES, argv, methods, noise, quick, refusal, scored
from PIL import Image
from scipy.stats import ttest_ind

import dcap
import evaluate
import hct
import train
from harness import cli, results
from test_all import cases
from tools import cost, export, reproduce

FEW = ["--shot", 1, "--queries", 3, "--tasks", 50]


@pytest.fixture(scope="module")
def seeds(tiny, tmp_path_factory):
    """Two recipes, a and b, with two seeds each."""
    root = tmp_path_factory.mktemp("seeds")
    for name, flags in dict(a0="", a1="--seed 1", b0="--lr 0.2", b1="--lr 0.2 --seed 1").items():
        train.main(argv("dcap", tiny, root / name, f"--phase pretrain {flags}"))
    return root


def printed(capsys, *arguments):
    capsys.readouterr()
    evaluate.main(list(map(str, arguments)))
    return capsys.readouterr().out


def test_seeds_are_averaged_and_shown_and_give_an_interval(seeds, capsys):
    ours, theirs = [seeds / "a0", seeds / "a1"], [seeds / "b0", seeds / "b1"]
    alone = [[scored(capsys, run, *FEW)[0]["accuracy"] for run in side] for side in (ours, theirs)]
    (row,) = scored(capsys, *ours, *FEW, "--against", *theirs)
    low, high = ttest_ind(*alone).confidence_interval()
    assert row["accuracy"] == pytest.approx(np.mean(alone[0]), abs=1e-3)
    assert [row["difference"], row["difference_seeds_ci95"]] == pytest.approx(
        [(low + high) / 2, (high - low) / 2], rel=0.01
    )

    table = printed(capsys, *ours, *FEW, "--against", *theirs)
    assert "mean of 2 runs ({:.2f}, {:.2f})".format(*alone[0]) in table and "over seeds" in table
    assert "({:.2f}, {:.2f})".format(*alone[1]) in table and "over tasks drawn from the same 24 images" in table
    assert "over tasks only" in printed(capsys, ours[0], *FEW, "--against", theirs[0])


@cases("side", [[], ["--against"]])
def test_unlike_runs_are_not_averaged(side, seeds, runs, tiny, tmp_path):
    shutil.copytree(seeds / "a0", tmp_path / "copy")
    source = shutil.copytree(tiny, tmp_path / "data")
    Image.fromarray(noise()).save(next(source.glob("train/*/00.png")))
    train.main(argv("dcap", source, tmp_path / "other", "--phase pretrain --seed 1"))
    for other, difference in (
        (runs / "hct", "their method: dcap and hct"),
        (runs / "dcap", "their phase: pretrain and finetune-1shot"),
        (seeds / "b1", "their settings: --lr 0.02, and --lr 0.2"),
        (tmp_path / "other", "their data"),
        (tmp_path / "copy", "both have the seed 0"),
    ):
        first = [seeds / "b0", *side] if side else []
        assert difference in refusal(evaluate.main, [*first, seeds / "a0", other, *FEW])


def test_a_first_phase_that_was_trained_on_from_init_counts_with_its_settings(runs, tiny, tmp_path):
    train.main(argv("dcap", tiny, tmp_path, f"--init {runs / 'dcap'} --phase pretrain --lr 0.001 --max-steps 1"))
    train.main(["dcap", "--out", str(tmp_path), "--max-steps", "1", "--report", "none"])
    assert "--lr 0.02, and --lr 0.001" in refusal(evaluate.main, [runs / "dcap", tmp_path, *FEW])


def test_runs_may_differ_in_their_init_but_a_shared_stage_is_not_a_second_seed(runs, tiny, tmp_path, capsys):
    train.main(argv("hct", tiny, tmp_path, f"--init {runs / 'hct'} --seed 1 --stage2-epochs 2 --stage2-batch-size 16"))
    both = [runs / "hct", tmp_path]
    shared, own = scored(capsys, *both, *FEW, "--stage", 1, 2, "--against", *both)
    assert shared["difference_seeds_ci95"] is None and "not separate seeds" in str(shared["notes"])
    assert own["difference_seeds_ci95"] > 0 and set(own["notes"]) == {f"{tmp_path}: it started from hct"}


@methods
def test_a_result_says_which_phase_stopped_early(method, runs, tiny, tmp_path, capsys):
    first, second = PHASES[method][:2]
    assert scored(capsys, runs / method, *FEW)[0]["unfinished"] == []
    train.main(quick(method, tiny, tmp_path / "run"))
    assert "has not been trained" in printed(capsys, tmp_path / "run", *FEW)
    train.main(argv(method, tiny, tmp_path / "run", "--max-steps 5 --shot 1 2"))
    export.export(tmp_path / "run", tmp_path / "copy")
    for run in ("run", "copy"):
        stopped = re.findall(r"(\S+) stopped at step 5 of 8", printed(capsys, tmp_path / run, *FEW, "--data", tiny))
        assert stopped == [first, second]


@methods
def test_edited_code_is_noted_in_every_result_and_rounded_weights_are_not(
    method, runs, tiny, tmp_path, monkeypatch, capsys
):
    def is_noted():
        by_job = [scored(capsys, run, *FEW, "--data", tiny) for run in (runs / method, tmp_path / "small")]
        by_job.append(scored(capsys, runs / method, "--support", tiny / "val", "--one-view"))
        by_job.append(scored(capsys, tmp_path / "saved.pt", "--query", tiny / "val"))
        return [results.CODE_HAS_CHANGED in rows[0]["notes"] for rows in by_job]

    export.export(runs / method, tmp_path / "small", small=True)
    evaluate.Classifier.fit(runs / method, tiny / "val", teacher=method == "hct").save(tmp_path / "saved.pt")
    assert is_noted() == [False] * 4

    monkeypatch.setattr(dcap.nn, "ReLU", lambda: torch.nn.LeakyReLU(0.05))
    monkeypatch.setattr(hct.F, "gelu", torch.relu)
    shutil.rmtree(tmp_path / "small")
    export.export(runs / method, tmp_path / "small", small=True)  # exporting must not hide the change
    assert is_noted() == [True] * 4

    checkpoint = torch.load(runs / method / f"{PHASES[method][0]}-best.pt")
    del checkpoint["probe"]
    torch.save(checkpoint, tmp_path / "old.pt")
    assert results.CODE_HAS_CHANGED not in scored(capsys, tmp_path / "old.pt", *FEW)[0]["notes"]


@cases("flags", ["--smoothing 0.3", "--epsilon printed", "--val-images 7"])
def test_reproduce_refuses_a_stored_run_with_other_settings(flags, tiny, tmp_path, monkeypatch):
    command = argv("dcap", tiny, tmp_path / "row", "--max-steps 1")
    train.main(command + flags.split())
    monkeypatch.setitem(reproduce.TABLES, "tiny", [reproduce.Row("row", "A row", " ".join(command))])
    assert flags in refusal(reproduce.main, ["tiny", "--runs", tmp_path, "--results", tmp_path])


def test_cost_counts_a_whole_run_or_says_what_is_missing(runs, tiny, tmp_path, capsys):
    run = shutil.copytree(runs / "dcap", tmp_path / "run", ignore=shutil.ignore_patterns("pretrain-*"))
    assert cost.measure(run) == cost.measure(runs / "dcap")
    lines = (run / "log.jsonl").read_text().splitlines(keepends=True)
    (run / "log.jsonl").write_text("".join(line for line in lines if json.loads(line)["phase"] != "pretrain"))
    assert "nothing on pretrain" in refusal(cost.main, [run])

    train.main(argv("dcap", tiny, tmp_path / "later", f"--init {runs / 'dcap'} --batch-size 4 --max-steps 1"))
    cost.main([str(tmp_path / "later")])
    assert "without the cost of its --init" in capsys.readouterr().out


def test_each_flag_of_the_other_job_is_refused_by_name(runs, tiny):
    other_job = {
        cli.BENCHMARK_FLAGS: ["--support", tiny / "val"],
        cli.PHOTO_FLAGS: [],
        cli.QUERY_FLAGS: ["--support", tiny / "val"],
    }
    refused = []
    for group in cli.evaluate_parser("", evaluate.CLASSIFIERS)._action_groups:
        for action in group._group_actions if group.title in other_job else []:
            flag, value = action.option_strings[0], action.choices[0] if action.choices else 2
            if flag != "--support":
                assert flag in refusal(evaluate.main, [runs / "dcap", *other_job[group.title], flag, value])
                refused.append(flag)
    assert {"--way", "--seed", "--save-tasks", "--query", "--top", "--min-score"} <= set(refused)


def test_two_runs_with_one_seed_are_not_two_seeds(seeds, tiny, tmp_path):
    for start in ("a0", "b0"):
        train.main(argv("dcap", tiny, tmp_path / start, f"--init {seeds / start} --batch-size 4 --max-steps 1"))
    assert "both have the seed 0" in refusal(evaluate.main, [tmp_path / "a0", tmp_path / "b0", *FEW])
