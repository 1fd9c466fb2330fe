"""The code on a GPU. Without one these skip, and `test_pretend_gpu.py` runs them on a pretend one."""

import json
import sys

import pytest
import torch
from conftest import COMPARABLE, CPU, PHASES, argv, cuda, methods, phases, python, set_up, torchrun
from torch.testing import assert_close

import evaluate
import spectral
import train
from test_all import cases, pooling_inputs

pytestmark = cuda
GPU = torch.device("cuda")
OUR_RECIPES = {"dcap": "--optimizer muon --base-loss pooled --coarse-map 2", "hct": "--muon 25 --stem 2"}


@phases
@cases("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_step_agrees_with_the_cpu(method, name, dtype, tiny):
    losses = []
    for device, precision in ((CPU, torch.float32), (GPU, dtype)):
        phase, batches = set_up(method, name, tiny, COMPARABLE[method], device)
        losses.append(train.Stepper(phase, device, precision)(batches[0], batches.views, 0)["loss"].cpu())
    assert_close(*losses, rtol=0.02, atol=0)


@phases
@cases(("dtype", "ours"), [(torch.bfloat16, False), (torch.float16, False), (torch.bfloat16, True)])
def test_a_step_never_waits_for_the_gpu(method, name, dtype, ours, tiny):
    flags = OUR_RECIPES[method] if ours else ""
    if method == "hct":  # spectral pooling's loops depend on the data, so it alone has to wait
        flags += " --pooling grid"
    phase, batches = set_up(method, name, tiny, flags, GPU)
    stepper = train.Stepper(phase, GPU, dtype, accumulate=2)
    stepper(batches[0], batches.views, 0)  # the first step sets the optimiser up
    torch.cuda.set_sync_debug_mode("error")
    try:
        log = stepper(batches[1], batches.views, 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(term.is_cuda for term in log.values())


@methods
@cases("precision", ["bfloat16", "float16"])
def test_a_whole_run_validates_in_its_precision_and_reports_in_float32(method, precision, tiny, tmp_path, embedded):
    flags = f"--device cuda --precision {precision} --epochs 1 --shot 1 --report test"
    rows = train.train(argv(method, tiny, tmp_path, flags))
    assert set(embedded) == {(False, getattr(torch, precision)), (True, torch.float32)}
    assert not rows[0]["unfinished"] and not any("code" in note for note in rows[0]["notes"])


@methods
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_a_whole_run_in_two_processes(method, tiny, tmp_path):
    wrapper = ["tests/pretend_gpu.py"] if "pretend_gpu" in sys.modules else []
    flags = "--device cuda --precision auto --epochs 1 --shot 1 --report test"
    python(*torchrun(2), *wrapper, "train.py", *argv(method, tiny, tmp_path, flags))
    history = json.loads((tmp_path / "results.json").read_text())[0]["training"]["phases"]
    assert [entries[0]["processes"] for entries in history.values()] == [2, 2]


@methods
def test_a_run_resumes_on_the_cpu(method, tiny, tmp_path):
    train.main(argv(method, tiny, tmp_path, "--device cuda --precision float16 --max-steps 3"))
    train.main(argv(method, tiny, tmp_path))
    assert evaluate.read_checkpoint(tmp_path / f"{PHASES[method][-1]}-last.pt")["step"] == 8


@cases("solver", ["eigh", "filter"])
def test_pooling_gives_the_cpus_partition(solver):
    inputs = pooling_inputs()
    on_gpu = spectral.spectral_pool(*(x.cuda() for x in inputs), 9, solver)
    assert_close(on_gpu, spectral.spectral_pool(*inputs, 9, solver), check_device=False)


@cases("classifier", evaluate.CLASSIFIERS)
@cases("queries", [None, 1])
def test_scoring_agrees_with_the_cpu(classifier, queries):
    features, labels = torch.randn(12, 8), torch.arange(12) % 3
    on_cpu, on_gpu = (
        evaluate.task_accuracies(x, labels, 2, 2, queries, 5, classifier) for x in (features, features.cuda())
    )
    assert_close(on_gpu, on_cpu)
