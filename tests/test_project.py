"""The project as a whole: files that stand alone, the docs, and the shipped weights."""

import ast
import dataclasses
import functools
import json
import re
import shutil
import sys
import types

import numpy as np
import pytest
import torch
from conftest import COMPARABLE, PHASES, ROOT, python, scored, set_up

import data
import evaluate
import train
from harness import checkpoints
from harness import runs as stored
from test_all import cases
from tools import experiments, reproduce

COPIED_ALONE = ("spectral", "hct", "dcap", "data")


IMPORTS = {
    "spectral": set(),
    "dcap": set(),
    "data": {"readers"},
    "hct": {"spectral"},
    "evaluate": {"data", "harness"},
    "train": {"data", "evaluate", "harness"},
}


def imports(path):
    found = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            found |= {(getattr(node, "module", None) or alias.name).split(".")[0] for alias in node.names}
    return found - sys.stdlib_module_names - {"torch", "numpy", "PIL"}


@cases("name", IMPORTS)
def test_the_import_graph(name):
    assert imports(ROOT / f"{name}.py") == IMPORTS[name]


def test_the_harness_imports_neither_command():
    files = list((ROOT / "harness").glob("*.py"))
    assert set().union(*map(imports, files)) - {file.stem for file in files} == {
        *COPIED_ALONE,
        "readers",
        "Refusal",
        "say",
    }


def test_the_readers_import_nothing_else_of_the_project():
    files = list((ROOT / "readers").glob("*.py"))
    assert set().union(*map(imports, files)) <= {file.stem for file in files}


@cases("name", IMPORTS)
def test_a_copied_file_runs_its_example_and_imports_quietly(name, tmp_path):
    needed = {name} | IMPORTS[name] | ({*COPIED_ALONE, "readers"} if "harness" in IMPORTS[name] else set())
    for folder in (tmp_path / "loose", tmp_path / "theirs"):
        folder.mkdir()
        for part in needed:
            if (ROOT / part).is_dir():
                shutil.copytree(ROOT / part, folder / part)
            else:
                shutil.copy(ROOT / f"{part}.py", folder)
    python(
        "-I",
        "-c",
        f"""if True:
        import doctest, sys, torch, PIL.Image
        def world():
            return torch.get_rng_state().tolist(), torch.get_num_threads(), PIL.Image.MAX_IMAGE_PIXELS
        before = world()
        sys.path.insert(0, ".")
        import theirs.{name}
        sys.path.insert(0, "loose")
        import {name}
        assert world() == before
        result = doctest.testmod({name})
        assert result.attempted and not result.failed""",
        cwd=tmp_path,
    )


def examples_in(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)


@cases(("method", "flags"), [("dcap", ["--queries", 15]), ("hct", ["--classifier", "nearest"])])
def test_the_manuals_scoring_of_any_model_draws_the_commands_tasks(method, flags, runs, capsys):
    example, names = examples_in("evaluation.md")[0], {"model": evaluate.load_model(runs / method, shot=5)}
    exec(example, {})
    exec(example.replace("nn.Flatten(), split, image_size=8", "model, split"), names)
    (row,) = scored(capsys, runs / method, "--data", "demo", "--way", 5, "--shot", 5, *flags)
    assert evaluate.mean_and_interval(names[f"as_{method}"])[0] == pytest.approx(row["accuracy"], abs=0.01)


def test_the_manuals_errors_by_class(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    labels = np.arange(2).repeat(9)
    features = np.eye(2)[labels]
    features[8] = 0, 1  # one of the first class's four queries
    np.savez("features.npz", features=features, labels=labels, classes=["ant", "bee"])
    exec(examples_in("evaluation.md")[1], {})
    assert capsys.readouterr().out == "ant 25% wrong\nbee 0% wrong\n"


@pytest.mark.slow
@cases("run", ["dcap-mini", "dcap-mini-resnet12", "hct-cifar-fs"])
def test_onnx_takes_any_batch_size(run, tmp_path):
    pytest.importorskip("onnxscript")
    runtime = pytest.importorskip("onnxruntime")
    model = evaluate.load_model(ROOT / "weights" / run, stage=1)
    images = torch.randn(3, 3, model.image_size, model.image_size)
    exported = torch.export.export(model, (images[:2],), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    torch.onnx.export(exported, f=tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    for batch in (images[:1], images):
        assert np.allclose(session.run(None, {"images": batch.numpy()})[0], model(batch), atol=1e-3)


def test_the_examples_in_the_docs_run(monkeypatch):
    monkeypatch.chdir(ROOT)
    examples = examples_in("copying.md")
    assert len(examples) >= 2
    for example in examples:  # each ends with an assertion
        exec(example, {"__name__": "example"})


@cases(("method", "features"), [("hct", "student"), ("dcap", "embeddings")])
def test_the_one_line_that_the_docs_add_is_trained_and_logged(method, features, tiny, monkeypatch):
    (line,) = re.findall(r"```py\n(losses.*)\n", (ROOT / "docs/copying.md").read_text(encoding="utf-8"))
    source, anchor = (ROOT / f"{method}.py").read_text(encoding="utf-8"), "loss = torch.stack([weight * term"
    edited = types.ModuleType(f"edited_{method}")
    monkeypatch.setitem(sys.modules, edited.__name__, edited)
    exec(source.replace(anchor, f"{line.replace('student', features)}\n        {anchor}"), vars(edited))

    phase, batches = set_up(method, PHASES[method][method == "dcap"], tiny, COMPARABLE[method])
    inputs = data.finish(batches[0], batches.views, "cpu"), batches[0].labels, 0
    before, _ = phase(*inputs)
    owner = "Finetune" if method == "dcap" else "Objective"
    monkeypatch.setattr(getattr(sys.modules[method], owner), "forward", getattr(edited, owner).forward)
    after, terms = phase(*inputs)
    (term,) = [value for name, value in terms.items() if name.startswith("length")]
    assert (after - before).item() == pytest.approx(0.01 * term.item(), rel=0.02)


def test_papers_md_names_real_functions():
    names = re.findall(
        r"`((?:spectral|hct|dcap|data|evaluate)\.(?!py)[\w.]+)`",
        (ROOT / "docs/papers.md").read_text(encoding="utf-8"),
    )
    assert len(names) > 20
    for module, *path in (name.split(".") for name in names):
        assert callable(functools.reduce(getattr, path, sys.modules[module]))


@cases(
    ("name", "table"),
    [
        ("dcap-mini-paper", "dcap-iii"),
        ("dcap-mini", "dcap-tuned"),
        ("dcap-mini-resnet12", "dcap-resnet12"),
        ("dcap-cifar-fs", "dcap-tuned-cifar-fs"),
        ("hct-cifar-fs", "hct-tuned"),
    ],
)
def test_the_shipped_weights_are_the_ones_that_the_docs_report(name, table, tmp_path):
    rows = reproduce.TABLES[table]
    row = next((row for row in rows if row.name == name), rows[0])
    folder = ROOT / "weights" / name
    record = json.loads((ROOT / f"docs/results/{table}.json").read_bytes())[row.name]
    readme = (ROOT / "README.md").read_text("utf-8")
    shown = re.search(rf"\| ([\d.]+) / ([\d.]+) \|.*`python evaluate.py weights/{name}( --data MINI)?`", readme)
    figures = [f"{score['accuracy']:.2f}" for score in record["scores"] if score.get("chosen", True)]
    assert [shown[1], shown[2]] == figures

    # The row's command must still ask for the settings that made them, however the preset has changed.
    checkpoint = stored.open_run(folder)
    words = re.sub(r"--init \S+", "", re.sub("MINI|cifar-fs", "demo", row.train)).split()
    today = dataclasses.asdict(train.plan([*words, "--way", 2, "--out", tmp_path]).settings)
    if today.get("base_loss") == "pooled":  # then ε has no part
        today["epsilon"] = checkpoint["settings"]["epsilon"]
    assert checkpoint["settings"] == today
    assert checkpoint["surveys"]["test"]["fingerprint"] == record["scores"][0]["fingerprint"]  # to notice another copy
    for path in folder.glob("*.pt"):
        assert checkpoints.read_checkpoint(path)["surveys"] == checkpoint["surveys"]
        assert "'/" not in repr(checkpoints.read_checkpoint(path)["run"])  # no absolute path


@cases("table", ["hct-pooling", "dcap-iv", "dcap-v"])
def test_the_docs_have_these_tables_as_the_command_prints_them(table, capsys):
    reproduce.main([table, "--print", "--results", str(ROOT / "docs/results")])
    docs = (ROOT / "docs/results.md").read_text("utf-8")
    for printed in capsys.readouterr().out.split("\n\n"):
        assert printed in docs and "not run" not in printed


@cases("path", sorted(ROOT.glob("weights/*/*.pt")), ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_shipped_weights_tell_drawn_shapes_apart_as_they_did_when_shipped(path):
    """Any change of the weights, or of the code that runs them, moves these figures, as it would the README's."""
    split = data.load_split("demo", "test")
    split = split.subset(split.places() < 10)
    features = evaluate.embed(evaluate.load_model(path), split)
    accuracy = 100 * evaluate.task_accuracies(features, split.labels, tasks=500).mean()
    expected = json.loads((ROOT / "tests/fixtures/shipped.json").read_text())
    assert accuracy == pytest.approx(expected[f"{path.parent.name}/{path.name}"], abs=0.1)


def test_the_surrogates_table_has_the_means_of_its_seeds():
    records = json.loads((ROOT / "docs/results/hct-surrogates.json").read_bytes())
    for row in reproduce.TABLES["hct-surrogates"]:
        seeds = [records[experiments.run_name(row.name, seed)] for seed in range(3)]
        assert seeds[0]["command"] == f"python train.py {row.train} --seed 0"
        means = np.mean([[score["accuracy"] for score in record["scores"]] for record in seeds], axis=0)
        assert "| {:.2f} / {:.2f} |".format(*means) in (ROOT / "docs/results.md").read_text("utf-8")


@cases("method", ["dcap", "hct"])
def test_a_new_setting_in_a_methods_file_is_a_flag(method, tmp_path):
    for part in ("harness", "readers"):
        shutil.copytree(ROOT / part, tmp_path / part)
    for path in ROOT.glob("*.py"):
        shutil.copy(path, tmp_path)
    field = '    mine: float = field(default=0.0, metadata={"help": "my weight"})\n\n    def __post_init__'
    source = (ROOT / f"{method}.py").read_text("utf-8").replace("    def __post_init__", field)
    (tmp_path / f"{method}.py").write_text(source, "utf-8")
    script = f"import train; print(train.plan(['{method}', '--mine', 2]).settings.mine)"
    assert python("-c", script, cwd=tmp_path).stdout == "2.0\n"
