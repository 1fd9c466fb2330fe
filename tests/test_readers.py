"""From a folder or an archive to splits, in every layout."""

import contextlib
import functools
import hashlib
import http.server
import io
import itertools
import json
import pickle
import random
import re
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import REAL, Trap, listing, noise, real_data, write_images
from PIL import Image

import data
import readers
from test_all import cases


def test_a_messy_folder(tmp_path, capsys):
    write_images(
        tmp_path,
        "猫/b.PNG",
        "猫/A.JPG",
        "猫/no suffix",
        "猫/trip/c.png",
        "猫/._b.PNG",
        "猫/.cache/x.png",
        "cafe\u0301/é.png",
        "__MACOSX/猫/b.png",
        "猫/Thumbs.db",
    )
    (tmp_path / "猫/notes.txt").write_text("BMW and other notes")
    (tmp_path / "猫/IMG_1.HEIC").write_bytes(b"x")
    (tmp_path / "猫/IMG_2").write_bytes(b"\0\0\0\x18ftypheic")
    (tmp_path / "猫/trip/loop").symlink_to(tmp_path / "猫")
    found = listing(data.from_rows(readers.read_examples(tmp_path)))
    assert found == [("café", "é.png"), ("猫", "A.JPG"), ("猫", "b.PNG"), ("猫", "no suffix"), ("猫", "c.png")]
    assert re.search(r"1 images cannot be decoded.*IMG_1.HEIC\n.*4 other files.*IMG_2", capsys.readouterr().err)


@cases("names", [("train", "val", "test"), ("Meta-Train", "validation", "meta_test"), ("base", "VALID", "novel")])
def test_split_folders(names, tmp_path):
    write_images(
        tmp_path / "unpacked",
        *(f"{folder}/{label}/1.png" for folder, label in zip(names, ("train", "b", "c"), strict=True)),
    )
    assert [data.load_split(tmp_path, split).classes for split in data.SPLITS] == [["train"], ["b"], ["c"]]


def test_class_folders_get_a_seeded_split_that_a_run_can_pin(tmp_path):
    names = ["train", "test", "data", "splits", *(f"class{i}" for i in range(21))]
    write_images(tmp_path, *(f"{name}/1.png" for name in names))
    found = {split: data.load_split(tmp_path, split).classes for split in data.SPLITS}
    assert [len(classes) for classes in found.values()] == [15, 5, 5] and sorted(sum(found.values(), [])) == sorted(
        names
    )
    write_images(tmp_path, *(f"new{i}/1.png" for i in range(30)))
    assert data.open_dataset(tmp_path, ["test"]).with_split(found).split("test").classes == found["test"]


@cases(
    "text",
    ["cat\ndog\n", "\ufeffCat\r\n\r\n DOG \r\n", "Training classes\ncat\ndog", '"cat";;\n"dog";;\n;;', "dog,cat"],
)
def test_class_lists(text, tmp_path):
    write_images(tmp_path / "data", "cat/1.png", "dog/1.png", "eel/1.png", "fox, red/1.png")
    (lists := tmp_path / "splits/bertinetto").mkdir(parents=True)
    for name, content in (("Train.TXT", text), ("val.txt", "eel"), ("test.txt", "fox, red")):
        (lists / name).write_bytes(content.encode())
    assert [data.load_split(tmp_path, split).classes for split in data.SPLITS] == [
        ["cat", "dog"],
        ["eel"],
        ["fox, red"],
    ]
    (lists / "Train.TXT").write_text("catt\ndog")  # no title: it leaves a folder unaccounted for
    with pytest.raises(ValueError, match="'catt'"):
        data.load_split(tmp_path, "train")


@cases(
    "text",
    [
        "filename,label\na.png,cat\nb.png,dog\nc.png,cat\n",
        "\ufeffFileName;Class\r\n\r\nC.PNG;cat\r\n;\r\nb.png;dog\r\na.png;cat\r\n",
        'My split, 2026\n\n"class_name"\t"image_name"\n"cat"\t"a"\n"dog"\t"b"\n"cat"\t"c"\n',
        "sep=,\n,filename, label,\n0,images\\a.png, cat,\n1,b.png , dog,\n2,c.png, cat,\n3,c.png, cat,\n",
        pytest.param(f"file,notes,label\na.png,{20_000 * 'x'},cat\nb.png,,dog\nc.png,,cat", id="long note"),
    ],
)
@cases("place", ["train.csv", "split/Train.CSV"])
def test_csv(text, place, tmp_path):
    write_images(tmp_path / "images", "a.png", "b.png", "c.png", "unlisted.png")
    (tmp_path / place).parent.mkdir(exist_ok=True)
    (tmp_path / place).write_bytes(text.encode())
    assert listing(data.load_split(tmp_path, "train")) == [("cat", "a.png"), ("cat", "c.png"), ("dog", "b.png")]


@cases(
    ("content", "message"),
    [
        (b"a.png,cat", "train.csv lists nothing that we can read"),
        (b"filename,label\nz.png,cat", "z.png"),
        (b"filename,label\n\na.png,", "line 3"),
        (b"filename,label\na.png,cat\na.png,dog", "two classes"),
        (b"filename,label\na.png,eel", "in both"),
        (b"filename,label\na.png,Eel", "only in letter case"),
        (b"filename,label\na.png,N/A", "has no label"),
        (b"filename,label,class\na.png,cat,dog", "columns label and class"),
        (b"filename,label,split\na.png,cat,test", "the split is 'test'"),
        ("filename,label".encode("utf-16"), "UTF-8"),
        (b"filename,label\na.png,fox,red\nc.png,cat", "more cells than the header"),
        (b"filename,label\nb.png,cat", "b.png is in two classes"),
        (b'filename,label,note\na.png,cat,"seen\nonce, here"', "line 2: a quoted cell runs over"),
        pytest.param(b"filename,label\na.png," + 200_000 * b"x", "line 2 is longer than 100,000", id="long"),
    ],
)
def test_bad_csv(content, message, tmp_path):
    write_images(tmp_path / "images", "a.png", "b.png")
    (tmp_path / "train.csv").write_bytes(content)
    (tmp_path / "test.csv").write_text("filename,label\nb.png,eel")
    with pytest.raises(ValueError, match=message):
        data.load_split(tmp_path, "train")


@cases(
    ("extra", "message"),
    [
        ("val/Cat", "cat and Cat, which differ only in letter case"),
        ("train/empty", "empty holds no images"),
        ("valid/x", "could be the val split"),
    ],
)
def test_bad_folders(extra, message, tmp_path):
    write_images(tmp_path, "train/cat/1.png", "val/dog/1.png")
    (tmp_path / extra).mkdir(parents=True)
    write_images(tmp_path, *[f"{extra}/1.png"] * ("empty" not in extra))
    with pytest.raises(ValueError, match=message):
        data.load_split(tmp_path, "train")


@cases(("benchmark", "sizes"), [("cifar-fs", [64, 16, 20]), ("fc100", [60, 20, 20])])
def test_cifar(benchmark, sizes, cifar):
    splits = [data.load_split(benchmark, name, cifar) for name in data.SPLITS]
    names = sorted(name for split in splits for name in split.classes)
    assert [len(split.classes) for split in splits] == sizes and len(set(names)) == 100
    for split in splits:
        assert np.bincount(split.labels).tolist() == [3] * len(split.classes)
        assert [names[split.array(i)[3, 5, 0]] for i in range(len(split))] == [split.classes[c] for c in split.labels]
        assert split.image(0).getpixel((5, 3))[1] == 3  # green is the row
    assert [path.name for path in cifar.iterdir()] == ["cifar-100-python.tar.gz"]


def test_cifar_by_path_unpacked_and_cut_off(cifar, tmp_path):
    archive = cifar / "cifar-100-python.tar.gz"
    shutil.unpack_archive(archive, tmp_path)
    wanted = data.load_split("cifar-fs", "val", cifar)
    for source in (archive, tmp_path / "cifar-100-python", "cifar-fs"):
        assert torch.equal(data.load_split(source, "val", tmp_path).pixels, wanted.pixels)
    for content in (archive.read_bytes()[: archive.stat().st_size // 2], b"<html>"):
        (tmp_path / archive.name).write_bytes(content)
        with pytest.raises(ValueError, match="cifar-100-python.tar.gz is cut off.*put it in its place"):
            data.load_split("cifar-fs", "val", tmp_path)


@cases(("name", "wanted"), [("cifar-fs", "ac17a59c8e8d"), ("fc100", "13688fae5b65")])
def test_the_splits_have_the_published_lists_checksum(name, wanted, cifar):
    classes = [data.load_split(name, split, cifar).classes for split in data.SPLITS]
    assert hashlib.sha256(json.dumps(classes).encode()).hexdigest()[:12] == wanted


@real_data
@cases("benchmark", ["cifar-fs", "fc100"])
def test_the_splits_are_the_published_ones(benchmark, cifar):
    published = json.loads((REAL / "splits" / f"{benchmark}.json").read_text())
    assert {name: data.load_split(benchmark, name, cifar).classes for name in data.SPLITS} == published


@cases("fault", [None, "checksum", "missing", "cut", "stalled"])
def test_download(fault, cifar, tmp_path, monkeypatch):
    content, done = (cifar / "cifar-100-python.tar.gz").read_bytes(), threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404 if fault == "missing" else 200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(content[:1000] if fault in ("cut", "stalled") else content)
            done.wait(10 if fault == "stalled" else 0)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(readers.cifar, "URL", f"http://127.0.0.1:{server.server_port}/cifar")
        monkeypatch.setattr(readers.cifar, "MD5", hashlib.md5(b"" if fault == "checksum" else content).hexdigest())
        monkeypatch.setattr(
            readers.cifar,
            "download",
            functools.partial(readers.cifar.download, timeout=0.3 if fault == "stalled" else 9),
        )
        if fault:
            with pytest.raises(ValueError, match="by hand and put it at .*cifar-100-python.tar.gz"):
                data.load_split("fc100", "test", tmp_path)
        else:  # the server answers once
            assert [len(data.load_split("fc100", name, tmp_path)) for name in ("test", "train")] == [60, 180]
        done.set()
    assert len(list(tmp_path.iterdir())) == (not fault)


def test_a_pickle_cannot_run_code(tmp_path):
    with pytest.raises(ValueError, match="asks to run .*mkdir"):
        readers.cifar.unpickle(io.BytesIO(pickle.dumps(Trap(tmp_path / "ran"))), "x.pkl")
    assert not (tmp_path / "ran").exists()


def test_the_demos_splits_share_no_class():
    classes = [data.load_split("demo", name).classes for name in data.SPLITS]
    assert len(set(sum(classes, []))) == sum(map(len, classes)) == 60


SHARES = {"train": ["ant", "bee 2"], "val": ["cat", "dog"], "test": ["eel", "fox"]}


def zoo(root):
    """Two images of each class in `SHARES`, under images/. Returns what a reader must find."""
    for name in itertools.chain(*SHARES.values()):
        write_images(root / "images", f"{name}/a {name}.png", f"{name}/b {name}.PNG")
    return {
        split: [(name, file) for name in names for file in (f"a {name}.png", f"b {name}.PNG")]
        for split, names in SHARES.items()
    }


def read_all(root, **options):
    return {name: listing(data.load_split(root, name, **options)) for name in data.SPLITS}


def numbered(rows):
    """Labels that start from 0 in every split."""
    return [sorted({name for name, _ in rows}).index(name) for name, _ in rows]


LAYOUTS = {  # a split's file, from its (class, file) rows
    "classes.json": lambda rows: json.dumps(
        {"class_names": ["x", "y"], "class_roots": [f"C:\\sets\\zoo\\{name}\\" for name, _ in rows[::2]]}
    ),
    "names.json": lambda rows: "\ufeff" + json.dumps([name.upper() for name, _ in rows[::2]], indent=1),
    "images.json": lambda rows: json.dumps(
        {
            "label_names": ["not", "in", "order"],
            "image_names": [f"/far/away/{name}/{file}" for name, file in rows],
            "image_labels": numbered(rows),
        }
    ),
    "numbers.txt": lambda rows: "".join(
        f"./images/{name}/{file} {n}\n" for (name, file), n in zip(rows, numbered(rows), strict=True)
    ),
    "titled.TXT": lambda rows: "path\tlabel\r\n\r\n" + "".join(f'"{file}"\t{name}\r\n' for name, file in rows),
    "paths.txt": lambda rows: "\n".join(f"{name}\\{file}" for name, file in rows),
    "extra.csv": lambda rows: "filename,label\n" + "".join(f"{file},{name},7,,1\n" for name, file in rows),
}


@cases("layout", LAYOUTS)
@cases("place", [".", "splits"])
def test_files_named_after_the_splits_are_read(layout, place, tmp_path):
    wanted = zoo(tmp_path)
    (tmp_path / place).mkdir(exist_ok=True)
    for name, rows in zip(("base", "Val", "novel"), wanted.values(), strict=True):
        (tmp_path / place / (name + Path(layout).suffix)).write_bytes(LAYOUTS[layout](rows).encode())
    assert read_all(tmp_path) == wanted and not data.load_split(tmp_path, "test").notes
    assert listing(data.load_split(tmp_path, "all")) == sum(wanted.values(), [])


@cases(
    ("file", "content", "message"),
    [
        ("test.json", "{", "lists nothing that we can read"),
        ("test.json", '{"annotations": []}', "lists nothing that we can read"),
        ("test.json", '{"image_names": ["a"], "image_labels": []}', "lists nothing that we can read"),
        (
            "test.json",
            '{"label_names": ["x"], "image_names": ["a eel.png", "a fox.png"], "image_labels": [0, "?"]}',
            "among the numbers",
        ),
        ("test.json", '["owl"]', "'owl', but no class folder"),
        ("test.txt", "eel/a eel.png 0\nnot a row", "line 2"),
        ("test.txt", "fox/a eel.png 0", "0 images"),
        ("test.txt", "\n", "lists nothing"),
        ("test.csv", "filename,label", "lists nothing"),
        ("test.json", '{"image_names": ["eel/a eel.png"], "image_labels": [null]}', "has no label"),
    ],
)
def test_or_refused(file, content, message, tmp_path):
    zoo(tmp_path)
    (tmp_path / file).write_text(content)
    with pytest.raises(data.Refusal, match=message):
        data.load_split(tmp_path, "test")


@cases("inside", [".", "images"])
def test_split_files_beside_split_folders_must_agree(inside, tmp_path, capsys):
    write_images(tmp_path / inside, "train/ant/1.png", "val/bee/1.png", "test/cat/1.png")
    (tmp_path / "train.py").write_text("print()")
    (tmp_path / "test.txt").write_text("cat/1.png 0")
    (tmp_path / "val.zip").write_text("PK")
    assert data.load_split(tmp_path, "test").classes == ["cat"]
    assert "2 other files" in capsys.readouterr().err
    (tmp_path / "test.json").write_text('["ant"]')
    with pytest.raises(data.Refusal, match="ant is in both train, by the folders, and test, by .*test.json"):
        data.load_split(tmp_path, "train")


@cases("column", [False, True])
def test_one_table_of_labels(column, tmp_path):
    wanted = zoo(tmp_path)
    drawn = read_all(tmp_path)  # from the class folders, which now go
    for folder in list((tmp_path / "images").iterdir()):
        for file in list(folder.iterdir()):
            file.rename(folder.parent / file.name)
        folder.rmdir()
    rows = [f"7;{file};{name};{split.title() if column else ''}" for split in wanted for name, file in wanted[split]]
    (tmp_path / "Labels.csv").write_text("\n".join([f"id;Image;Class;{'Split' if column else 'note'}", *rows]))
    assert read_all(tmp_path) == (wanted if column else drawn) and wanted != drawn
    assert ("2 of 6 classes, by our own draw" in str(data.load_split(tmp_path, "val").notes)) != column


@cases("header", ['filename,"size (w, h)",label,split', "filename;size (w, h);label;split"])
def test_a_table_beside_class_folders_gives_their_split(header, tmp_path):
    wanted, separator = zoo(tmp_path), header[8]
    rows = [separator.join([file, "3 x 4", name, split]) for split in wanted for name, file in wanted[split]]
    (tmp_path / "labels.csv").write_text("\n".join([header, *rows]))
    assert read_all(tmp_path) == wanted
    (tmp_path / "labels.csv").write_text(
        "\n".join([header, *rows[1:], rows[0].replace("ant" + separator, "fox" + separator)])
    )
    with pytest.raises(data.Refusal, match="two classes: ant by the folders, and fox by .*labels.csv"):
        read_all(tmp_path)


def test_every_image_is_used_or_counted(tmp_path):
    """In seeded trees of split folders, classes, and strays at every level."""
    rng = random.Random(0)
    for number in range(40):
        root = tmp_path / str(number)
        holders = rng.choice([["."], ["train", "val", "test"], ["train", "test", "extra"], ["images"]])
        names = {
            f"{holder}/{holder[0]}{c}x/{i}.png".replace("/.", "/")
            for holder in holders
            for c in "abc"
            for i in range(2)
        }
        names |= {f"{rng.choice([*holders, '.', 'train/more'])}/stray{i}.png" for i in range(rng.randrange(3))}
        write_images(root, *names)
        with contextlib.suppress(data.Refusal):
            split = data.load_split(root, "all")
            left_out = sum(int(note.split()[0]) for note in split.notes if "left out" in note)
            assert len(split) + left_out == len(names)


def test_a_folder_called_train_among_classes_is_not_guessed_at(tmp_path):
    write_images(tmp_path, "bus/1.png", "car/1.png", "train/steam/1.png", "train/metro/1.png")
    with pytest.raises(data.Refusal, match="train could be a split, or a class"):
        data.load_split(tmp_path, "all")


@cases("target", ["..", "../..", "../../test", "../../test/cat", "../bee"])
def test_no_link_brings_in_another_classs_images(target, tmp_path):
    write_images(tmp_path, "set/train/ant/1.png", "set/train/bee/1.png", "set/test/cat/1.png", "more/2.png")
    (tmp_path / "set/train/ant/leak").symlink_to(target)
    (tmp_path / "set/train/ant/more").symlink_to(tmp_path / "more")
    if target.endswith(".."):  # a link that leads up is left out
        assert listing(data.load_split(tmp_path / "set", "train")) == [
            ("ant", "1.png"),
            ("ant", "2.png"),
            ("bee", "1.png"),
        ]
    else:
        with pytest.raises(data.Refusal, match="is in two classes"):
            data.load_split(tmp_path / "set", "train")


@cases(("target", "message"), [("nowhere", "owl is a link that leads nowhere"), ("../test/cat", "in two classes")])
def test_no_class_vanishes_or_doubles(target, message, tmp_path):
    write_images(tmp_path, "train/ant/1.png", "test/cat/1.png")
    (tmp_path / "train/owl").symlink_to(target)
    with pytest.raises(data.Refusal, match=message):
        data.load_split(tmp_path, "train")


def test_class_depth(tmp_path, capsys):
    names = [f"{script}/{letter}" for script in ("greek", "latin", "runic") for letter in "ab"]
    write_images(tmp_path, *(f"{name}/1.png" for name in names))
    assert data.load_split(tmp_path, "all", class_depth=2).classes == names and not capsys.readouterr().err
    assert len(data.load_split(tmp_path, "all").classes) == 3 and "--class-depth" in capsys.readouterr().err
    with pytest.raises(data.Refusal, match="lower --class-depth"):
        data.load_split(tmp_path, "all", class_depth=3)


def test_files_of_unknown_kinds_are_counted(tmp_path, capsys):
    zoo(tmp_path)
    for name in ("ant/1.dcm", "eel/2.DCM", "eel/notes.txt"):
        (tmp_path / "images" / name).write_text("?")
    assert len(data.load_split(tmp_path, "all")) == 12
    assert re.fullmatch(r"note: 3 other files .*: 2 .dcm, 1 .txt\n", capsys.readouterr().err)


def test_a_fingerprint_knows_contents_and_classes_but_no_place(tmp_path):
    def fingerprint(root):
        return data.load_split(root, "all").decoded().summary["fingerprint"]

    zoo(tmp_path / "a")
    first = fingerprint(tmp_path / "a")
    root = (tmp_path / "a").rename(tmp_path / "b")
    assert fingerprint(root) == first
    (root / "images/fox").rename(root / "images/foxes")
    second = fingerprint(root)
    Image.fromarray(noise(9)).save(root / "images/ant/a ant.png")
    assert len({first, second, fingerprint(root)}) == 3
