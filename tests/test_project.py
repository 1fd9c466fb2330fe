"""The project as a whole: files that stand alone, the docs, and the shipped weights."""

import ast
import dataclasses
import functools
import json
import re
import shutil
import sys
import types

import pytest
from conftest import COMPARABLE, PHASES, ROOT, python, set_up

import data
import evaluate
import train
from harness import checkpoints
from harness import runs as stored
from test_all import cases
from tools import reproduce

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


def test_the_examples_in_the_docs_run(monkeypatch):
    monkeypatch.chdir(ROOT)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/copying.md").read_text(encoding="utf-8"), re.DOTALL)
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
    owner = phase if method == "dcap" else phase.objectives[0]
    monkeypatch.setattr(type(owner), "forward", getattr(edited, type(owner).__name__).forward)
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
    for path in folder.glob("*.pt"):
        assert "'/" not in repr(checkpoints.read_checkpoint(path)["run"])  # no absolute path


@cases("table", ["hct-pooling", "hct-surrogates", "dcap-iv", "dcap-v"])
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
    features = evaluate.embed(evaluate.load_model(path), split)[:, -1]
    accuracy = 100 * evaluate.task_accuracies(features, split.labels, tasks=500).mean()
    expected = json.loads((ROOT / "tests/fixtures/shipped.json").read_text())
    assert accuracy == pytest.approx(expected[f"{path.parent.name}/{path.name}"], abs=0.1)


@pytest.mark.slow
def test_mypy_rejects_misspellings_at_the_seams(tmp_path):
    api = pytest.importorskip("mypy.api")
    misspelt = ["phase.epoch_stepz", "run.method.fead", 'checkpoint["stepz"]', 'result["acuracy"]', "run.settings.lr"]
    (tmp_path / "mine.py").write_text(
        "from harness import checkpoints, methods, results, runs\n"
        "def f(phase: methods.Phase, run: runs.Run, checkpoint: checkpoints.Checkpoint, "
        "result: results.Result) -> None:\n"
        + "".join(f"    {expression}\n" for expression in ["phase.epoch_steps", *misspelt])
    )
    report, _, _ = api.run(["--config-file", str(ROOT / "pyproject.toml"), str(tmp_path / "mine.py")])
    assert re.findall(r"mine.py:(\d+): error", report) == ["4", "5", "6", "7", "8"], report
