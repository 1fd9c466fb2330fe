"""Data is known by what it holds: moved folders, copies between splits, and weights that saw other data."""

import shutil

import pytest
import torch
from conftest import PHASES, argv, methods, noise, quick, refusal, scored, write_classes
from PIL import Image

import data
import evaluate
import train
from harness import benchmarks
from test_all import cases


@pytest.fixture
def source(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "data")


def copy_into(source, giver, taker, count):
    """Replace images of `taker`'s first class by `giver`'s, under their own names and in another format."""
    theirs, ours = (sorted(min((source / name).iterdir()).iterdir()) for name in (giver, taker))
    for old, new in zip(ours[-count:], theirs, strict=False):
        Image.open(new).save(old, "BMP")


@cases(("giver", "taker"), [("train", "test"), ("train", "val"), ("val", "test"), ("test", "test")])
def test_one_copy_is_counted_with_every_result_and_more_are_refused(giver, taker, source, tmp_path, capsys):
    copy_into(source, giver, taker, 1)
    for _ in range(2):
        train.main(quick("dcap", source, tmp_path / "run", f"--report {taker}"))
        assert f"1 of the 24 {taker} images are copies" in capsys.readouterr().out
    copy_into(source, giver, taker, 2)
    assert "over a tenth" in refusal(evaluate.main, [tmp_path / "run", "--split", taker])
    assert "over a tenth" in refusal(train.main, quick("dcap", source, tmp_path / "new", "--report test"))
    assert not (tmp_path / "new").exists()


def test_training_images_under_other_names_are_no_test_set(runs, tiny, tmp_path, capsys):
    flags = [runs / "dcap", "--split", "all", "--tasks", 5, "--data"]
    (note,) = scored(capsys, *flags, tiny / "train")[0]["notes"]
    assert "trained on 6 of these 6 classes" in note
    for number, folder in enumerate((tiny / "train").iterdir()):
        shutil.copytree(folder, tmp_path / str(number))
    assert "72 of the 72" in refusal(evaluate.main, [*flags, tmp_path])


@cases("depth", [1, 2])
def test_moved_and_grown_data_keeps_its_drawn_split(depth, tmp_path, capsys):
    write_classes(tmp_path / "here" / ("group" * (depth - 1)), "train", 10, 8)
    write_classes(tmp_path / "here" / ("other" * (depth - 1)), "val", 2, 8)
    (before,) = train.train(
        quick("dcap", tmp_path / "here", tmp_path / "run", f"--class-depth {depth} --shot 1 --report test")
    )
    there = (tmp_path / "here").rename(tmp_path / "there")
    write_classes(there / ("more" * (depth - 1)), "test", 9, 8)
    (there / torch.load(tmp_path / "run/pretrain-last.pt")["classes"]["train"][0] / "00.png").write_text("damaged")
    (tmp_path / "linked").mkdir()
    (tmp_path / "linked/images").symlink_to(there)
    (after,) = scored(capsys, tmp_path / "run", "--data", tmp_path / "linked")
    assert (after["fingerprint"], after["accuracy"]) == (before["fingerprint"], before["accuracy"])


@methods
@cases("same", [True, False])
def test_weights_from_other_images_are_marked_whatever_the_classes_are_called(method, same, runs, source, tmp_path):
    for seed, path in enumerate([] if same else (source / "train").glob("*/*")):
        Image.fromarray(noise(seed)).save(path)
    flags = f"--init {runs / method} --max-steps 1 --batch-size 4 --report test"
    rows = train.train(argv(method, source, tmp_path / "run", flags))
    assert bool(rows[0]["outside_data"]) != same and rows[0]["training"]["init"] == method
    assert (tmp_path / f"run/{PHASES[method][0]}-last.pt").exists() != same


def test_what_the_starting_weights_saw_counts_too(runs, tiny, tmp_path, capsys):
    source = tmp_path / "data"
    write_classes(source / "train", "val", 6, 12)
    write_classes(source / "val", "test", 3, 8)
    write_classes(source / "test", "train", 3, 8)  # which the starting weights were trained on
    command = quick("dcap", source, tmp_path / "run", f"--init {runs / 'dcap'} --report test")
    assert "trained on 3 of these 3 classes, including copies of 24" in str(train.train(command)[0]["notes"])
    shutil.rmtree(tmp_path / "run")
    capsys.readouterr()

    demo = data.load_split("demo", "train")
    for path in (source / "test").glob("*/*"):  # other images of the same classes
        demo.image((demo.labels == demo.classes.index(path.parent.name)).argmax() + 20 + int(path.stem)).save(path)
    for _ in range(2):
        train.main(command)
        out, err = capsys.readouterr()
        assert "trained on 3 of these 3 classes, so" in out and "trained on" in err.partition("steps 0 to")[0]


def test_two_data_sets_with_the_same_folder_names_share_no_split(tmp_path):
    for name, split, count in (("first", "test", 9), ("second", "train", 20)):
        for number, folder in enumerate(sorted(write_classes(tmp_path / name, split, count, 8).iterdir())):
            folder.rename(folder.with_name(str(number)))
    train.main(quick("dcap", tmp_path / "first", tmp_path / "run"))
    wanted = {name: data.load_split(tmp_path / "second", name).classes for name in data.SPLITS}
    run = train.plan(quick("dcap", tmp_path / "second", tmp_path / "next", f"--init {tmp_path / 'run'}"))
    assert run.record["classes"] == wanted and run.record["new_classes"]
    assert benchmarks.split_to_score(run.init, "test", str(tmp_path / "second")).classes == wanted["test"]
