"""What the tests share: tiny data, a finished run of each method, and ways to call the commands."""

import errno
import functools
import http.server
import io
import itertools
import json
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

import data
import dcap
import evaluate
import readers
import train
from harness.phases import make_batches
from test_all import cases
from tools import convert


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


ROOT = Path(__file__).parents[1]


REAL = Path(os.environ.get("HCT_DCAP_DATA", "unset"))


real_data = pytest.mark.skipif(not REAL.is_dir(), reason="needs real data: set HCT_DCAP_DATA")


network = pytest.mark.skipif(not os.environ.get("HCT_DCAP_HUB"), reason="downloads DINOv2: set HCT_DCAP_HUB=1")


cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


posix = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's signals and limits")


CPU = torch.device("cpu")


FLAGS = {
    "dcap": "--backbone conv4-32 --poolings 2 --epochs 2 --batch-size 16 --lr 0.02 --finetune-queries 2 2 "
    "--finetune-epochs 0.032 --finetune-batch-size 4",
    "hct": "--patch 4 --width 16 --heads 2 --depth 2 --head-hidden 24 --head-bottleneck 8 --head-out 20 --epochs 2 "
    "--batch-size 16 --drop-path 0.3 --colour 1 --local-views 2 --stage2-depth 2 --stage2-epochs 2 "
    "--stage2-batch-size 16",
}


PHASES = {"dcap": ["pretrain", "finetune-1shot", "finetune-2shot"], "hct": ["stage1", "stage2"]}  # 8 steps each


methods = cases("method", ["dcap", "hct"])


phases = cases(("method", "name"), [(method, name) for method in PHASES for name in PHASES[method][:2]])


def write_classes(folder, split, classes, count):
    """Write some of the demo's images as class folders."""
    source = data.load_split("demo", split)
    for label, name in enumerate(source.classes[:classes]):
        (folder / name).mkdir(parents=True)
        for n, index in enumerate(np.flatnonzero(source.labels == label)[:count]):
            source.image(index).save(folder / name / f"{n:02}.png")
    return folder


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Split folders of demo images: 6 classes of 12 images to train on, and 3 of 8 to validate and to test.

    The runs in fixtures/ resume only on these very files. Another version of Pillow would write other bytes.
    """
    root = tmp_path_factory.mktemp("tiny")
    shutil.unpack_archive(ROOT / "tests/fixtures/tiny.zip", root)
    return root


@pytest.fixture
def embedded(monkeypatch):
    """A list that gains (is it the test split?, the dtype that the model computed in) for every split embedded."""
    embedded, embed = [], evaluate.embed

    def watched_embed(model, split, *arguments, **options):
        dtypes = set()
        first_convolution = next(module for module in model.modules() if isinstance(module, torch.nn.Conv2d))
        with first_convolution.register_forward_hook(lambda _, inputs, output: dtypes.add(output.dtype)):
            features = embed(model, split, *arguments, **options)
        embedded.extend(("/test/" in split.paths[0], dtype) for dtype in dtypes)
        return features

    monkeypatch.setattr(evaluate, "embed", watched_embed)
    return embedded


def argv(method, source, out, extra=""):
    """The arguments of a run of a few seconds."""
    common = "--preset small --image-size 16 --way 3 --shot 1 2 --queries 3 --report none --device cpu"
    flags = f"{common} --precision float32 {FLAGS[method]} {extra}"
    return [method, "--data", str(source), "--out", str(out), *flags.split()]


def quick(method, source, out, extra=""):
    """Two steps of the first phase."""
    return argv(method, source, out, f"--phase {PHASES[method][0]} --max-steps 2 {extra}")


@pytest.fixture(scope="session")
def runs(tiny, tmp_path_factory):
    """An unbroken run of each method."""
    root = tmp_path_factory.mktemp("runs")
    for method in PHASES:
        train.main(argv(method, tiny, root / method, "--log-every 1 --report test"))
    return root


def refusal(main, arguments):
    """The message with which a command refuses: one line, and a non-zero exit."""
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    assert isinstance(stop.value.code, str) and stop.value.code.startswith("error: ") and "\n" not in stop.value.code
    return stop.value.code


def scored(capsys, *arguments):
    """The rows that `evaluate.py --json` prints."""
    capsys.readouterr()
    evaluate.main([*map(str, arguments), "--json", "--device", "cpu"])
    return json.loads(capsys.readouterr().out)


def state(run, name, which="last"):
    """All the tensors of a phase's checkpoint."""
    checkpoint = evaluate.read_checkpoint(run / f"{name}-{which}.pt")
    return checkpoint["training"]["phase"] if which == "last" else checkpoint["model"]


def assert_same_run(one, other, method):
    for name, which in itertools.product(PHASES[method], ("last", "best")):
        assert_close(state(one, name, which), state(other, name, which), rtol=0, atol=0)


def python(*arguments, cwd=ROOT):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=900
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def noise(seed=0, shape=(12, 16, 3)):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def photo(side=64):
    """A smooth, colourful image."""
    return Image.fromarray(noise(1, (8, 8, 3))).resize((side, side), Image.Resampling.BICUBIC)


def write_images(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise(sum(name.encode()))).save(root / name, "PNG")


def listing(split):
    return [(split.classes[label], Path(path).name) for label, path in zip(split.labels, split.paths, strict=True)]


@pytest.fixture(scope="session")
def cifar(tmp_path_factory):
    """A folder with CIFAR-100's archive in miniature: 2 + 1 images a class, whose red is their label."""
    named = {
        n
        for benchmark in readers.cifar.HELD_OUT_CLASSES.values()
        for names in benchmark.values()
        for n in names.split()
    }
    parts = {"meta": {"fine_label_names": sorted(named | set(convert.OTHER_CIFAR_CLASSES.split()))}}
    for part, labels in (("train", [*range(100)] * 2), ("test", [*range(100)])):
        planes = noise(2, (len(labels), 3, 1024))
        planes[:, 0], planes[:, 1] = np.array(labels)[:, None], np.arange(1024) // 32
        parts[part] = {"data": planes.reshape(-1, 3072), "fine_labels": labels}
    folder = tmp_path_factory.mktemp("cifar")
    with tarfile.open(folder / "cifar-100-python.tar.gz", "w:gz") as archive:
        for name, content in parts.items():
            member, blob = tarfile.TarInfo(f"cifar-100-python/{name}"), pickle.dumps(content, 2)
            member.size = len(blob)
            archive.addfile(member, io.BytesIO(blob))
    return folder


class Trap:
    """Unpickling this the usual way would make a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def full_disk(_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def set_up(method, name, source, extra="", device=CPU):
    """A phase on `device`, and its batches."""
    run = train.plan(argv(method, source, "unused", extra))
    torch.manual_seed(0)
    phase = run.method.make_phase(name, run.settings, len(run.splits["train"].classes), len(run.splits["train"]), {})
    return phase.to(device), make_batches(run, name)[0]


def make_comparable(patch):
    """Batch norm in eval mode, and an Adam that does not blow rounding up where a gradient is 0."""
    patch.setattr(torch.nn.BatchNorm2d, "train", lambda self, mode=True: self)
    patch.setattr(
        dcap,
        "conv_norm",
        lambda *a, plain=dcap.conv_norm, **k: plain(*a, **k).apply(lambda m: setattr(m, "training", False)),
    )
    patch.setattr(torch.optim, "AdamW", functools.partial(torch.optim.AdamW, eps=1e-3))


COMPARABLE = {"dcap": "", "hct": "--drop-path 0"}


def torchrun(ranks):
    """What stands between `python` and a script, to run it in `ranks` processes."""
    flags = f"-m torch.distributed.run --master-addr 127.0.0.1 --master-port {free_port()} --nproc-per-node {ranks}"
    return flags.split() if ranks > 1 else []


def free_port():
    with http.server.HTTPServer(("127.0.0.1", 0), None) as server:
        return str(server.server_port)
