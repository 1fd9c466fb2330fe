"""Labelling photos, and the classifier that can be kept."""

import itertools
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import Trap, methods, noise, photo, refusal, scored, write_classes
from PIL import Image

import data
import evaluate
from test_all import cases


@methods
@cases("kind", evaluate.CLASSIFIERS)
def test_a_saved_one_needs_nothing_else_and_embeds_only_the_query(method, kind, runs, tiny, tmp_path, capsys):
    run, support = (shutil.copytree(path, tmp_path / path.name) for path in (runs / method, tiny / "val"))
    query, file = next((tiny / "test").glob("*/00.png")), tmp_path / "kept/c.pt"
    flags = ["--support", support, "--classifier", kind, *["--teacher", "--stage", 2] * (method == "hct")]
    wanted = scored(capsys, run, *flags, "--query", query, "--save-classifier", file)
    shutil.rmtree(run)
    shutil.rmtree(support)
    with pytest.MonkeyPatch.context() as patch:
        seen, normalise = [], data.normalise
        patch.setattr(data, "normalise", lambda x: seen.append(len(x)) or normalise(x))
        assert scored(capsys, file, "--query", query) == wanted and seen == [1]
    assert evaluate.Classifier.load(file).predict(query) == wanted


def test_paths_and_pillow_images_one_or_many(runs, tiny):
    files = {folder.name: sorted(folder.iterdir()) for folder in sorted((tiny / "val").iterdir())}
    mixed = {
        name: [paths[0], *(Image.open(path).convert("RGBA") for path in paths[1:])] for name, paths in files.items()
    }
    query = next((tiny / "test").glob("*/00.png"))
    (wanted,) = evaluate.predict(runs / "dcap", tiny / "val", str(query))
    classifier = evaluate.Classifier.fit(runs / "dcap", mixed)
    for images in (query, Image.open(query), [str(query)], iter([Image.open(query)])):
        assert classifier.predict(images) == [wanted]
    assert list(wanted["scores"].values()) == sorted(wanted["scores"].values(), reverse=True)
    assert wanted["scores"].keys() == files.keys() and classifier.predict([]) == []
    with pytest.raises(ValueError, match="not a ndarray"):
        classifier.predict(noise())
    with pytest.raises(ValueError, match="b has no example"):
        evaluate.Classifier.fit(runs / "dcap", {"a": query, "b": []})


def test_loose_images_top_and_min_score(runs, tiny, tmp_path, capsys):
    for folder in (tiny / "val").iterdir():
        shutil.copy(folder / "00.png", tmp_path / f"{folder.name}.PNG")
    flags = [runs / "dcap", "--support", tmp_path]
    rows = scored(capsys, *flags, "--query", tiny / "val", "--top", 2, "--min-score", 0.99999)
    for row in rows:
        assert row["label"] == (Path(row["path"]).parent.name if row["path"].endswith("00.png") else None)
        assert len(row["scores"]) == 2
    evaluate.main([*map(str, flags), "--query", rows[0]["path"], "--top", "2"])
    assert "{} {:.3f}".format(*list(rows[0]["scores"].items())[1]) in capsys.readouterr().out
    evaluate.main(list(map(str, flags)))
    assert "nothing to leave out" in capsys.readouterr().err


@cases("kind", evaluate.CLASSIFIERS)
def test_leave_one_out_equals_fitting_without_each(kind, runs, tiny):
    folders = sorted((tiny / "val").iterdir())
    support = {folder.name: sorted(folder.iterdir())[:count] for folder, count in zip(folders, (1, 2, 3), strict=True)}
    run = runs / "dcap/pretrain-best.pt"
    rows = evaluate.Classifier.fit(run, support, kind).leave_one_out()
    assert [row["filed_as"] for row in rows] == [folders[1].name] * 2 + [folders[2].name] * 3
    for row in rows:
        rest = {name: [path for path in paths if str(path) != row["path"]] for name, paths in support.items()}
        (wanted,) = evaluate.Classifier.fit(run, rest, kind).predict(row["path"])
        assert row["label"] == wanted["label"] and row["scores"] == pytest.approx(wanted["scores"], abs=2e-4)


def test_a_misfiled_example_is_found(runs, tmp_path, capsys):
    for name, i in itertools.product(("red", "blue"), range(20)):
        (tmp_path / name).mkdir(exist_ok=True)
        plain = Image.new("RGB", (16, 12), "blue" if i == 19 else name)
        Image.blend(plain, Image.fromarray(noise(i + 20 * len(name))), 0.2).save(tmp_path / name / f"{i}.png")
    scores = np.array([row["score"] for row in scored(capsys, runs / "dcap", "--support", tmp_path)])
    evaluate.main([str(runs / "dcap"), "--support", str(tmp_path)])
    out = capsys.readouterr().out
    assert re.search(r"blue +20 of 20 +100.0\nred +19 of 20 +95.0", out) and re.search(r"red/19.png +red +blue", out)
    threshold = float(re.search(r"--min-score (\S+)", out)[1])
    assert (scores >= threshold).mean() >= 0.95 > (scores >= threshold + 0.0011).mean()


def test_refusals(runs, tiny, tmp_path):
    run, file = runs / "dcap/pretrain-best.pt", tmp_path / "c.pt"
    assert "holds splits, not classes" in refusal(evaluate.main, [run, "--support", tiny])
    assert "another kind of file" in refusal(evaluate.main, [run, "--support", tiny / "val", "--save-classifier", run])
    evaluate.Classifier.fit(run, tiny / "val").save(file)
    assert "are fixed" in refusal(evaluate.main, [file, "--classifier", "nearest"])
    for content, message in (
        (torch.load(file) | {"classifier_format": 2}, "later version"),
        ({"classifier_format": 1}, "damaged"),
        (torch.load(run), "no saved classifier"),
        (Trap(tmp_path / "ran"), "no checkpoint"),
    ):
        torch.save(content, file)
        with pytest.raises(ValueError, match=message):
            evaluate.Classifier.load(file)
    assert not (tmp_path / "ran").exists()


@cases("kind", evaluate.CLASSIFIERS)
def test_a_saved_one_gains_classes_and_examples_without_its_old_photos(kind, runs, tiny, tmp_path, capsys):
    run, file, queries = runs / "dcap/pretrain-best.pt", tmp_path / "c.pt", ["--query", tiny / "test"]
    wanted = scored(capsys, run, "--support", tiny / "val", "--classifier", kind, *queries)
    old, new = (shutil.copytree(tiny / "val", tmp_path / name) for name in ("old", "new"))
    shutil.rmtree(sorted(old.iterdir())[1])
    for path in [*old.glob("*/0[0-3].png"), *new.glob("*/07.png")]:  # 04 to 06 are in both
        if (old / path.parent.name).exists():
            path.unlink()
    scored(capsys, run, "--support", old, "--classifier", kind, "--save-classifier", file)
    shutil.rmtree(old)
    scored(capsys, file, "--support", new, "--save-classifier", file)
    for row, other in zip(scored(capsys, file, *queries), wanted, strict=True):
        assert row["label"] == other["label"] and row["scores"] == pytest.approx(other["scores"], abs=1e-3)


def test_copies_count_once_in_any_format(runs, tmp_path, capsys):
    support = write_classes(tmp_path, "test", 3, 1)
    first, second, third = sorted(support.glob("*/00.png"))
    wanted = evaluate.Classifier.fit(runs / "dcap", support).predict(photo())
    for path in (first, second, third):
        Image.open(path).save(path.with_name("again.bmp"))
    classifier = evaluate.Classifier.fit(runs / "dcap", support)
    assert classifier.predict(photo()) == wanted and classifier.leave_one_out() == []  # still the 1-shot model
    with pytest.raises(ValueError, match=f"in owl is a copy of .* in {first.parent.name}"):
        classifier.add({"owl": Image.open(first)})
    assert classifier.predict(photo()) == wanted


@cases("how", ["folder", "files"])
def test_queries_that_lie_in_the_support_are_not_made_a_class(how, runs, tmp_path):
    support = write_classes(tmp_path, "test", 3, 2)
    new = next(support.iterdir()).rename(support / "new")
    queries = [new] if how == "folder" else list(new.iterdir())
    assert "all of the class new" in refusal(evaluate.main, [runs / "dcap", "--support", support, "--query", *queries])
