"""Data as other tools export it. What we can read is read, and what we cannot is named."""

import json
import re
import shutil
import tarfile

import numpy as np
import pytest
from conftest import argv, listing, noise, quick, refusal, scored, write_classes, write_images
from PIL import Image

import data
import evaluate
import readers
import train
from test_all import cases

SPLIT_OF = {"ant": "train", "bee": "train", "cat": "val", "dog": "val", "eel": "test", "fox": "test"}
IMAGES = [(f"{label}{i}.png", label, number) for number, label in enumerate(SPLIT_OF) for i in range(2)]
WANTED = [(label, file) for file, label, _ in IMAGES]


def class_folders(root):
    write_images(root, *(f"{label}/{file}" for file, label, _ in IMAGES))


def split_folders(root):
    write_images(root, *(f"{SPLIT_OF[label]}/{label}/{file}" for file, label, _ in IMAGES))


def lines(header, row, images=IMAGES):
    """A table, from a format string for its rows."""
    rows = [row.format(file=file, label=label, number=n, split=SPLIT_OF[label]) for file, label, n in images]
    return "\n".join([header, *rows] if header else rows)


@cases(
    ("header", "row"),
    [
        ("image_path,label,split", "{label}/{file},{label},{split}"),
        ("FILE_NAME,CATEGORY,SUPER_CATEGORY,fold", "{file},{label},animals,{split}"),
        ("filename,label,class_name,split", "{file},{number},{label},{split}"),
        ("filename,label,split", "{file},{number}.0,{split}"),
        ("filename,label,category,split", "{file},{number},animals,{split}"),
    ],
)
@cases("place", ["labels.csv", "annotations/all/x.CSV", "ant/x.csv"])
def test_a_table_that_names_the_images_is_read_wherever_it_lies(header, row, place, tmp_path):
    class_folders(tmp_path)
    (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / place).write_text(lines(header, row))
    assert listing(data.load_split(tmp_path, "test")) == WANTED[8:]


@cases("has_table", [True, False])
def test_split_folders_of_loose_images_are_never_classes(has_table, tmp_path):
    for split in data.SPLITS:  # as Hugging Face has it; the same file names are in each folder
        labels = [label for label in SPLIT_OF if SPLIT_OF[label] == split]
        write_images(tmp_path / split, "0.png", "1.png")
        if has_table:
            (tmp_path / split / "metadata.csv").write_text("file_name,label\n0.png,{}\n1.png,{}".format(*labels))
    if has_table:
        assert listing(data.load_split(tmp_path, "test")) == [("eel", "0.png"), ("fox", "1.png")]
    else:
        with pytest.raises(data.Refusal, match="holds splits, not classes"):
            data.load_split(tmp_path, "all")


@cases(
    ("name", "content", "message"),
    [
        ("both.csv", lines("file,label,class", "{file},{label},{split}"), "columns label and class"),
        ("wide.csv", lines("filename,label", "{file},{label}").encode("utf-16"), "not UTF-8"),
    ],
    ids=["both", "wide"],
)
def test_or_it_is_refused_by_name(name, content, message, tmp_path):
    class_folders(tmp_path)
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(data.Refusal, match=f"{name}.*{message}"):
        data.load_split(tmp_path, "test")


@cases("name", ["CREDITS.txt", "export.csv", "coco.json", "sheet.xlsx", "train_test_split.txt"])
def test_a_file_in_no_layout_is_named_wherever_we_guess(name, tmp_path, capsys):
    for layout in ("folders", "loose"):
        (tmp_path / layout / name).parent.mkdir(parents=True)
        (tmp_path / layout / name).write_text(lines("id,breed", "{file},{label}"))
        for number in range(12):
            (tmp_path / layout / f"{number}.xml").touch()
    class_folders(tmp_path / "folders/images")
    write_images(tmp_path / "loose", *(file for file, _, _ in IMAGES))

    assert listing(data.load_split(tmp_path / "folders", "all")) == WANTED
    assert name in str(data.load_split(tmp_path / "folders", "test").notes)
    with pytest.raises(data.Refusal, match=f"neither class folders.*not read.*{name}"):
        data.load_split(tmp_path / "loose", "all")
    capsys.readouterr()
    readers.read_examples(tmp_path / "loose")
    assert re.search(f"each of its 12 images is a class.*{name}", capsys.readouterr().err)


@cases("encoding", ["utf-8", "cp1252", "utf-16"])
@cases("name", ["credits.csv", "test.csv", "train.txt", "train/ant/notes.json", "train/ant/test.txt"])
def test_a_table_of_other_images_is_left_alone(encoding, name, tmp_path):
    split_folders(tmp_path)
    (tmp_path / name).write_text("filename,label\nelsewhere.png,José\n0,1,2\nmore.png,", encoding)
    assert listing(data.load_split(tmp_path, "test")) == WANTED[8:]


def test_a_moved_photo_contradicts_a_table_of_numbers(tmp_path):
    class_folders(tmp_path)
    (tmp_path / "labels.csv").write_text(lines("filename,label", "{file},{number}"))
    (tmp_path / "ant/ant1.png").rename(tmp_path / "bee/ant1.png")
    with pytest.raises(data.Refusal, match="ant1.png is in two classes: bee by the folders, and ant by .*labels.csv"):
        readers.read_examples(tmp_path)


def test_a_table_never_overrules_the_folders_in_silence(tmp_path):
    write_images(tmp_path, *(f"batch{file[3]}/{file}" for file, _, _ in IMAGES))
    (tmp_path / "labels.csv").write_text(lines("filename,category", "{file},{label}"))
    split = data.load_split(tmp_path, "all")
    assert listing(split) == WANTED and "come from labels.csv, and not from the folders" in split.notes[0]


def test_a_table_may_spell_a_class_folder_in_another_case(tmp_path):
    class_folders(tmp_path)
    (tmp_path / "labels.csv").write_text(lines("filename,label", "{file},{label}").replace(",ant", ",Ant"))
    assert listing(data.load_split(tmp_path, "all")) == WANTED


def test_a_run_keeps_two_classes_that_differ_in_letter_case(tmp_path):
    write_images(tmp_path, "a/1.png", "A/2.png")
    assert data.open_dataset(tmp_path, ["all"], known_classes={"a", "A"}).split("all").classes == ["A", "a"]
    with pytest.raises(data.Refusal, match="only in letter case"):
        data.open_dataset(tmp_path, ["all"], known_classes={"a"})


def test_a_table_that_gives_no_split_is_named_when_we_draw_one(tmp_path):
    class_folders(tmp_path)
    (tmp_path / "labels.csv").write_text(lines("file,label,is_train", "{file},{label},1"))
    assert "nor a column called split in labels.csv" in str(data.load_split(tmp_path, "test").notes)


def test_a_caption_is_not_a_list_of_classes(tmp_path):
    write_images(tmp_path, "bus/bus.png", "car/car.png", "train/train.png")
    (tmp_path / "train/train.txt").write_text("train")
    assert len(data.load_split(tmp_path, "train").notes) == 2  # that we drew the split, and did not read that file


def test_numbers_in_a_table_stand_for_the_class_folders_unless_a_run_knows_them_as_numbers(tmp_path):
    class_folders(tmp_path)
    (tmp_path / "labels.csv").write_text(lines("filename,label", "{file},{number}"))
    assert listing(data.load_split(tmp_path, "all")) == WANTED
    recorded = dict(train=["0", "1"], val=["2", "3"], test=["4", "5"])
    dataset = data.open_dataset(tmp_path, ["test"], known_classes=set("012345"))
    assert dataset.with_split(recorded).split("test").classes == ["4", "5"]


def test_folders_named_by_numbers_are_not_looked_up_again(tmp_path):
    write_images(tmp_path, "1/a.png", "10/b.png", "2/c.png")
    content = dict(label_names=["1", "10", "2"], image_names=["10/b.png", "2/c.png"], image_labels=[1, 2])
    (tmp_path / "novel.json").write_text(json.dumps(content))
    assert listing(data.load_split(tmp_path, "test")) == [("10", "b.png"), ("2", "c.png")]


@cases("layout", ["an unknown split", "split by image", "a list of some classes", "a list of some images"])
def test_all_means_every_class(layout, tmp_path):
    if layout == "an unknown split":
        split_folders(tmp_path)
        (tmp_path / "val").rename(tmp_path / "holdout")
    elif layout == "split by image":
        write_images(tmp_path, *(f"{'train' if '0' in file else 'test'}/{label}/{file}" for file, label, _ in IMAGES))
        with pytest.raises(data.Refusal, match="must not share classes.*--split all"):
            data.load_split(tmp_path, "test")
    else:
        class_folders(tmp_path)
        (tmp_path / "test.txt").write_text(
            "eel\nfox" if "classes" in layout else lines("", "{file} {label}", IMAGES[8:])
        )
    assert sorted(listing(data.load_split(tmp_path, "all"))) == WANTED


def test_numbers_that_may_restart_in_each_split_are_not_merged(tmp_path):
    write_images(tmp_path / "images", "a.png", "b.png")
    (tmp_path / "train.txt").write_text("a.png 0")
    (tmp_path / "test.txt").write_text("b.png 0")
    with pytest.raises(data.Refusal, match="give the classes names"):
        data.load_split(tmp_path, "all")


def test_a_support_is_read_as_data_is(tmp_path, capsys):
    write_images(tmp_path, *(file for file, _, _ in IMAGES))
    assert len({row.label for row in readers.read_examples(tmp_path)}) == 12
    assert "each of its 12 images is a class" in capsys.readouterr().err
    (tmp_path / "labels.csv").write_text(lines("filename;label", "{file};{label}"))
    assert listing(data.from_rows(readers.read_examples(tmp_path))) == WANTED


def test_a_tiffs_other_pages_are_noted(tmp_path, capsys):
    class_folders(tmp_path)
    pages = [Image.fromarray(noise(seed)) for seed in range(2)]
    pages[0].save(tmp_path / "ant/one.tif")
    pages[0].save(tmp_path / "ant/two.TIF", save_all=True, append_images=pages[1:])
    (note,) = data.load_split(tmp_path, "all").notes
    assert "first page" in note and "1 TIFF" in note and "two.TIF" in note
    capsys.readouterr()
    readers.expand(tmp_path / "ant/two.TIF")
    assert "first page" in capsys.readouterr().err


def test_a_runs_folder_inside_the_data_is_not_a_class(tmp_path):
    source = write_classes(tmp_path, "train", 9, 8)
    train.main(quick("dcap", source, source / "runs/first"))
    write_images(source, "runs/first/figures/curves.png")
    train.main(quick("dcap", source, source / "runs/first", "--max-steps 3"))
    assert len(data.load_split(source, "all").classes) == 9


def test_an_archive_of_folders_is_to_be_unpacked(tmp_path):
    class_folders(tmp_path / "birds")
    with tarfile.open(tmp_path / "birds.tgz", "w:gz") as archive:
        archive.add(tmp_path / "birds", "birds")
    with pytest.raises(data.Refusal, match="unpack .*birds.tgz, and give the folder"):
        data.load_split(tmp_path / "birds.tgz", "all")


@cases("classes", [2, 4])
def test_too_few_classes_are_sent_to_support_which_works(classes, runs, tmp_path, capsys):
    source = write_classes(tmp_path / "data", "test", classes, 8)
    message = refusal(train.main, argv("dcap", source, tmp_path / "run", "--way 2"))
    assert "--support" in message and "lower --way" not in message
    assert len(scored(capsys, runs / "dcap", "--support", source)) == 8 * classes
    assert scored(capsys, runs / "dcap", "--data", source, "--split", "all", "--way", 2)


def test_all_copies_are_listed_and_removing_them_works(runs, tmp_path, capsys):
    source = write_classes(tmp_path, "test", 3, 8)
    for path in list(source.glob("*/0[01].png")):
        shutil.copy(path, path.with_stem(f"again{path.stem}"))
    command = [runs / "dcap", "--data", source, "--split", "all"]
    assert "remove the files listed above" in refusal(evaluate.main, command)
    listed = [line.removeprefix("copy: ") for line in capsys.readouterr().err.splitlines() if line.startswith("copy: ")]
    for path in listed:
        (source / path).unlink()
    assert len(listed) == 6 and not np.any(["copies" in note for note in scored(capsys, *command)[0]["notes"]])


def test_a_list_without_labels_keeps_classes_of_different_alphabets_apart(tmp_path):
    files = ["greek/a/1.png", "latin/a/1.png"]
    write_images(tmp_path, *files)
    (tmp_path / "test.txt").write_text("\n".join(files))
    assert data.load_split(tmp_path, "test", class_depth=2).classes == ["greek/a", "latin/a"]
