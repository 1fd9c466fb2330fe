"""What users stored with a released version opens, scores and resumes as it did."""

import json
import shutil

import pytest
import torch
from conftest import PHASES, ROOT, argv, methods, photo, scored, state

import evaluate
import train
from harness import runs as stored
from test_all import cases

FIXTURES = ROOT / "tests/fixtures"  # the commits 4ec93d0, af934be, 3bf8e6f and c185704 wrote formats 1 to 4
EXPECTED = json.loads((FIXTURES / "format-1/expected.json").read_text())


@methods
def test_format_1_resumes_as_it_did_with_its_data_elsewhere(method, tiny, tmp_path, monkeypatch):
    # Some builds of torch hand `bernoulli_` to MKL, which draws other numbers. These are the recorded ones.
    monkeypatch.setattr(torch.Tensor, "bernoulli_", lambda x, p: x.copy_(torch.rand(x.shape, dtype=float) < p))
    run = shutil.copytree(FIXTURES / "format-1" / method, tmp_path / "run")
    flags = "--log-every 1 --precision float32 --device cpu"
    rows = train.train([method, "--out", run, "--data", tiny, *flags.split()])
    losses = [entry["loss"] for entry in stored.read_log(run) if "loss" in entry]
    assert losses == pytest.approx(EXPECTED[method]["losses"], rel=1e-4)
    assert rows[0]["training"]["phases"][PHASES[method][1]][-1]["step"] == 3


@methods
def test_format_1_evaluates_as_it_did(method, tiny, capsys):
    (row,) = scored(capsys, FIXTURES / "format-1" / method, "--data", tiny, "--tasks", 200)
    assert row["accuracy"] == pytest.approx(EXPECTED[method]["accuracy"], abs=0.1)


def test_format_2_resumes_with_the_printed_epsilon_that_it_was_trained_with(tiny, tmp_path):
    run, expected = shutil.copytree(FIXTURES / "format-2/dcap", tmp_path / "run"), FIXTURES / "format-2/expected.json"
    train.train(["dcap", "--out", run, "--data", tiny, *"--log-every 1 --precision float32 --device cpu".split()])
    losses = [entry["loss"] for entry in stored.read_log(run) if "loss" in entry]
    assert losses == pytest.approx(json.loads(expected.read_text())["losses"], rel=1e-4)
    assert stored.open_run(run)["settings"]["epsilon"] == "printed"


def test_a_classifier_in_format_1_labels_as_it_did_and_can_grow():
    classifier = evaluate.Classifier.load(FIXTURES / "format-2/classifier.pt")
    expected = json.loads((FIXTURES / "format-2/expected.json").read_text())["scores"]
    assert classifier.predict(photo())[0]["scores"] == pytest.approx(expected, abs=2e-4)
    (row,) = classifier.add({"new": photo()}).predict(photo())
    assert row["label"] == "new" and row["scores"] == pytest.approx(expected | {"new": 1}, abs=2e-4)


def test_format_3_resumes_as_it_did_without_its_init(tiny, tmp_path):
    run, expected = shutil.copytree(FIXTURES / "format-3/dcap", tmp_path / "run"), FIXTURES / "format-3/expected.json"
    train.train(["dcap", "--out", run, "--data", tiny, *"--log-every 1 --precision float32 --device cpu".split()])
    losses = [entry["loss"] for entry in stored.read_log(run) if "loss" in entry]
    assert losses == pytest.approx(json.loads(expected.read_text())["losses"], rel=1e-4)


def test_a_classifier_with_digests_labels_as_it_did_and_knows_its_examples(tiny):
    classifier = evaluate.Classifier.load(FIXTURES / "format-3/classifier.pt").add(tiny / "val")
    expected = json.loads((FIXTURES / "format-3/expected.json").read_text())["scores"]
    assert classifier.predict(photo())[0]["scores"] == pytest.approx(expected, abs=2e-4)
    assert len(classifier.leave_one_out()) == 24


@cases(
    ("file", "settings", "noted"),
    [
        ("format-2/dcap/finetune-1shot-last.pt", {}, None),
        ("format-2/dcap/finetune-1shot-last.pt", {"test_scales": (1.0, 1.5)}, "test_scales"),
        ("format-2/dcap/finetune-1shot-last.pt", {"smoothing_gradient": True}, "smoothing_gradient"),
        ("format-2/dcap/finetune-1shot-last.pt", {"smoothing_gradient": True, "base_loss": "pooled"}, None),
        ("format-2/dcap/pretrain-last.pt", {"test_scales": (1.0, 1.5)}, None),
        ("format-1/hct/stage2-last.pt", {"pooling": "released"}, "released"),
        ("format-1/hct/stage1-last.pt", {"pooling": "released"}, None),
    ],
)
def test_a_retired_setting_is_mentioned_only_where_it_shaped_a_run(file, settings, noted, tiny, tmp_path, capsys):
    checkpoint = torch.load(FIXTURES / file)
    checkpoint["settings"].update(settings)
    torch.save(checkpoint, tmp_path / "x.pt")
    notes = scored(capsys, tmp_path / "x.pt", "--data", tiny, "--tasks", 2)[0]["notes"]
    assert [noted in note for note in notes] == ([True] if noted else [])


def test_a_setting_that_a_run_lacks_takes_its_former_default():
    settings = evaluate.read_checkpoint(FIXTURES / "format-1/dcap/finetune-1shot-last.pt")["settings"]
    assert (settings["regressor_kernel"], settings["epsilon"]) == (1, "printed")


def test_format_4_resumes_as_it_did_with_our_recipes(tiny, tmp_path):
    run, expected = shutil.copytree(FIXTURES / "format-4/dcap", tmp_path / "run"), FIXTURES / "format-4/expected.json"
    flags = "--phase finetune --log-every 1 --precision float32 --device cpu"
    train.train(["dcap", "--out", run, "--data", tiny, *flags.split()])
    losses = [entry["loss"] for entry in stored.read_log(run) if "loss" in entry]
    assert losses == pytest.approx(json.loads(expected.read_text())["losses"], rel=1e-3)


def test_an_older_classifier_goes_on_cropping_and_mirroring_when_saved_again(tmp_path):
    evaluate.Classifier.load(FIXTURES / "format-4/classifier.pt").save(tmp_path / "again.pt")
    expected = json.loads((FIXTURES / "format-4/expected.json").read_text())["scores"]
    (row,) = evaluate.Classifier.load(tmp_path / "again.pt").predict(photo().resize((96, 32)))
    assert row["scores"] == pytest.approx(expected, abs=2e-4)


def test_a_resnet12_with_no_last_batch_norm_resumes_and_serves_as_init(tiny, tmp_path):
    flags = "--backbone resnet12 --poolings 4 --phase pretrain --batch-size 4 --max-steps"
    train.train(argv("dcap", tiny, tmp_path / "old", f"--resnet printed {flags} 1"))
    checkpoint = torch.load(tmp_path / "old/pretrain-last.pt")
    del checkpoint["settings"]["resnet"], checkpoint["run"]["flags"]["resnet"]  # as it was stored before that setting
    torch.save(checkpoint, tmp_path / "old/pretrain-last.pt")

    train.train(argv("dcap", tiny, tmp_path / "old", f"{flags} 2"))
    run = train.plan(argv("dcap", tiny, tmp_path / "new", f"--init {tmp_path / 'old'} {flags} 1"))
    assert run.settings.resnet == "printed" and "model.backbone.4.0.weight" not in state(tmp_path / "old", "pretrain")
