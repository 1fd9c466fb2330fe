"""Labelling photos, and the classifier that can be kept."""

import itertools
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, Trap, methods, noise, photo, refusal, scored, write_classes, write_images
from PIL import Image, ImageOps, ImageSequence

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
        seen, to_float = [], data.to_float
        patch.setattr(data, "to_float", lambda x: seen.append(len(x)) or to_float(x))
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
        (torch.load(file) | {"classifier_format": 3}, "later version"),
        ({"classifier_format": 1}, "damaged"),
        (torch.load(run), "not a saved classifier"),
        (Trap(tmp_path / "ran"), "not a checkpoint"),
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
        classifier.add({first.parent.name: first, "owl": Image.open(first)})
    assert classifier.predict(photo()) == wanted


@cases("how", ["folder", "files"])
def test_queries_that_lie_in_the_support_are_not_made_a_class(how, runs, tmp_path):
    support = write_classes(tmp_path, "test", 3, 2)
    new = next(support.iterdir()).rename(support / "new")
    queries = [new] if how == "folder" else list(new.iterdir())
    assert "all of the class new" in refusal(evaluate.main, [runs / "dcap", "--support", support, "--query", *queries])


@cases("flags", [[], ["--one-view"]])
def test_mirror_images_are_told_apart(flags, tmp_path, capsys):
    (tmp_path / "known").mkdir()
    photo().save(tmp_path / "known/left.png")
    ImageOps.mirror(photo()).save(tmp_path / "known/right.png")
    file, query = tmp_path / "c.pt", ["--query", tmp_path / "known/right.png"]
    scored(capsys, ROOT / "weights/dcap-cifar-fs", "--support", tmp_path / "known", *flags, "--save-classifier", file)
    (row,) = scored(capsys, file, *query)
    assert row["label"] == "right" and row["scores"]["left"] < 0.99


@cases("is_tall", [False, True])
def test_labelling_sees_the_whole_image_as_it_is(is_tall, runs, tmp_path):
    """It gets the features of the same picture on a square page, however the run crops for benchmarks."""
    card, page = Image.new("RGB", (16, 8), "yellow"), Image.new("RGB", (16, 16), "yellow")
    card.paste(photo(3), (1, 2))
    page.paste(card, (0, 4))
    if is_tall:
        card, page = (image.rotate(90, expand=True) for image in (card, page))
    checkpoint = torch.load(runs / "hct/stage1-best.pt")
    checkpoint["settings"].update(test_crop=0.5)
    torch.save(checkpoint, tmp_path / "run.pt")
    evaluate.Classifier.fit(tmp_path / "run.pt", {"card": card, "other": photo()}).save(tmp_path / "c.pt")
    evaluate.Classifier.load(tmp_path / "c.pt").predict(card, save_features=tmp_path / "f.npz")
    example, _, query = np.load(tmp_path / "f.npz")["features"]
    wanted = evaluate.load_model(runs / "hct/stage1-best.pt")(data.prepare([page], 16))[0]
    assert np.allclose(example, wanted, atol=1e-5) and np.allclose(query, wanted, atol=1e-5)


def test_frames_are_read_as_they_are_yielded(runs, tmp_path):
    frames = [photo().rotate(90 * turns) for turns in range(3)]
    frames[0].save(tmp_path / "stack.tif", save_all=True, append_images=frames[1:])
    classifier = evaluate.Classifier.fit(runs / "dcap", dict(zip("abc", frames, strict=True)))
    with Image.open(tmp_path / "stack.tif") as stack:
        assert [row["label"] for row in classifier.predict(ImageSequence.Iterator(stack))] == ["a", "b", "c"]
        support = {"stack": ImageSequence.Iterator(stack), "other": Image.fromarray(noise())}
        assert len(evaluate.Classifier.fit(runs / "dcap", support).leave_one_out()) == 3


@cases("kind", evaluate.CLASSIFIERS)
@cases("side", [64, 48])
def test_a_picture_saved_twice_does_not_vouch_for_itself(kind, side, runs, tmp_path):
    support = {}
    for name, seed in itertools.product("ab", range(3)):
        image = Image.fromarray(noise(10 * ord(name) + seed, (6, 6, 3))).resize((64, 64))
        image.save(tmp_path / f"{name}{seed}.png")
        image.resize((side, side)).save(tmp_path / f"{name}{seed}.jpg", quality=70)
        support[name] = sorted(tmp_path.glob(f"{name}*"))
    run = runs / "dcap/pretrain-best.pt"
    rows = evaluate.Classifier.fit(run, support, kind).leave_one_out()
    assert len(rows) == 12
    for row in rows[::5]:
        rest = {
            name: [path for path in paths if path.stem != Path(row["path"]).stem] for name, paths in support.items()
        }
        (wanted,) = evaluate.Classifier.fit(run, rest, kind).predict(row["path"])
        assert row["scores"] == pytest.approx(wanted["scores"], abs=2e-4)


def test_every_query_has_a_row(runs, tiny, tmp_path, capsys):
    write_images(tmp_path, "good.png")
    (tmp_path / "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    (tmp_path / "cut.png").write_bytes((tmp_path / "good.png").read_bytes()[:200])
    message = "phone.HEIC is not an image"
    with pytest.raises(SystemExit, match=message):
        evaluate.main([str(runs / "dcap"), "--support", str(tiny / "val"), "--query", str(tmp_path), "--json"])
    rows = json.loads(capsys.readouterr().out)
    assert {Path(row["path"]).name: "error" in row for row in rows} == {"cut.png": 1, "good.png": 0, "phone.HEIC": 1}
    images = [Image.open(tmp_path / name) for name in ("cut.png", "good.png")]
    assert ["error" in row for row in evaluate.predict(runs / "dcap", tiny / "val", images)] == [True, False]


def test_queries_are_labelled_in_blocks_and_keep_only_their_top_scores(runs, tiny, monkeypatch):
    classifier, sizes, embed = evaluate.Classifier.fit(runs / "dcap", tiny / "val"), [], evaluate.embed
    (wanted,) = classifier.predict(photo(16))
    monkeypatch.setattr(
        evaluate, "embed", lambda m, split, *a, **k: sizes.append(len(split)) or embed(m, split, *a, **k)
    )
    rows = classifier.predict(itertools.repeat(photo(16), 300), top=2)
    assert sizes == [256, 44] and [list(row["scores"]) for row in rows] == 300 * [list(wanted["scores"])[:2]]


@cases("files", [["Cat/1.png"], ["CAT.png"], None])
def test_letter_case_never_makes_a_new_class(files, runs, tmp_path):
    write_images(tmp_path, *files or [])
    classifier = evaluate.Classifier.fit(runs / "dcap", {"cat": photo(), "dog": photo().rotate(90)})
    assert classifier.add(tmp_path if files else {"Cat": photo().rotate(180)}).classes == ["cat", "dog"]


@cases("files", [["owl/1.png", "Owl/2.png"], ["owl.png", "Owl.bmp"], None])
def test_two_spellings_side_by_side_are_refused(files, runs, tmp_path):
    write_images(tmp_path, *files or [])
    with pytest.raises(ValueError, match="differ only in letter case"):
        evaluate.Classifier.fit(runs / "dcap", tmp_path if files else {"owl": photo(), "Owl": photo().rotate(90)})
    classifier = evaluate.Classifier.fit(runs / "dcap", {"owl": photo(), "dog": photo().rotate(90)})
    with pytest.raises(ValueError, match="differ only in letter case"):
        classifier.add(tmp_path if files else {"owl": photo(), "Owl": photo().rotate(180)})


def test_photos_of_one_scene_with_small_differences_are_different_pictures(runs):
    def scene(place, colour):
        image = Image.new("RGB", (256, 256), "black")
        image.paste("white", (32, 32, 224, 224))
        image.paste(colour, (place, 74, place + 12, 86))
        return image

    support = {colour: [scene(place, colour) for place in (42, 90, 138)] for colour in ("red", "blue")}
    assert len(evaluate.Classifier.fit(runs / "dcap", support).leave_one_out()) == 6


def test_the_linear_classifier_weighs_classes_equally():
    """So repeating one class's examples changes nothing, once there are enough for the learning rate's limit."""
    labels = torch.arange(3).repeat_interleave(50)
    support = (torch.randn(3, 8)[labels] + torch.randn(150, 8)).double()
    repeated = torch.cat([torch.arange(150), torch.arange(50).repeat(5)])
    once, _ = evaluate.fit(support[None], labels, "linear")
    often, _ = evaluate.fit(support[None, repeated], labels[repeated], "linear")
    assert torch.allclose(once, often, atol=1e-8)


@cases(
    ("files", "given", "new_classes"),
    [
        (["owl/barn.png", "owl/snowy.png"], "owl", ["owl"]),
        (["owl/barn.png", "owl/snowy.png"], ".", ["owl"]),
        (["owl/monday/1.png", "owl/friday/2.png"], ".", ["owl"]),
        (["cat/cat.png", "cat/2.png"], "cat", []),
        (["cat.png", "owl.png"], ".", ["owl"]),
    ],
)
def test_adding_one_classs_folder_adds_one_class(files, given, new_classes, runs, tmp_path):
    write_images(tmp_path, *files)
    classifier = evaluate.Classifier.fit(runs / "dcap", {"cat": photo(), "dog": photo().rotate(90)})
    assert classifier.add(tmp_path / given).classes == ["cat", "dog", *new_classes]


@cases("has_digests", [True, False])
def test_examples_are_refiled_and_never_doubled(has_digests, runs, tmp_path):
    support, file = write_classes(tmp_path / "known", "test", 3, 3), tmp_path / "c.pt"
    run, (first, second, third) = runs / "dcap/pretrain-best.pt", sorted(support.iterdir())
    evaluate.Classifier.fit(run, support).save(file)
    if not has_digests:  # as the first release saved it
        torch.save(torch.load(file) | {"digests": 9 * [""]}, file)

    (first / "00.png").rename(second / "moved.png")
    third.rename(support / "renamed")
    write_images(first, "new.png")
    for _ in range(2):
        evaluate.Classifier.load(file).add(support).save(file)
    classifier, fresh = evaluate.Classifier.load(file), evaluate.Classifier.fit(run, support)
    assert len(classifier.leave_one_out()) == 10 and sorted(classifier.classes) == sorted(fresh.classes)
    assert classifier.predict(photo())[0]["scores"] == pytest.approx(fresh.predict(photo())[0]["scores"], abs=2e-4)


def test_saving_skips_the_check_and_only_the_linear_check_fits_again(runs, tiny, tmp_path, monkeypatch, capsys):
    fits, fit = [], evaluate.fit
    monkeypatch.setattr(evaluate, "fit", lambda *arguments: fits.append(arguments[2]) or fit(*arguments))
    command = [runs / "dcap", "--support", tiny / "val", "--classifier"]
    assert scored(capsys, *command, "linear", "--save-classifier", tmp_path / "c.pt") == []
    assert len(scored(capsys, *command, "nearest", "--save-features", tmp_path / "f.npz")) == 24
    assert fits == ["linear", "nearest"] and len(np.load(tmp_path / "f.npz")["features"]) == 24
