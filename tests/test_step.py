"""One training step: its sizes, accumulation, precision and compiling."""

import copy
import shutil

import pytest
import torch
from conftest import COMPARABLE, CPU, argv, make_comparable, phases, set_up
from torch.testing import assert_close

import data
import dcap
import hct
import spectral
import train
from harness.phases import make_batches
from test_all import (
    TINY_HCT,
    cases,
)


@pytest.mark.slow
@phases
def test_a_step_at_the_papers_true_shapes(method, name):
    few = "--finetune-batch-size 1 --finetune-queries 1 1" if method == "dcap" else "--stage2-batch-size 1"
    run = train.plan([method, *f"--preset paper --batch-size 1 --way 2 --out unused {few}".split()])
    phase, shapes = run.method.make_phase(name, run.settings, 64, 38_400, {}), set()
    for module in phase.modules():
        if isinstance(module, hct.Block | dcap.Residual):
            module.register_forward_pre_hook(lambda _, inputs: shapes.add(tuple(inputs[0].shape[1:])))
    batches = make_batches(run, name)[0]
    weight = [p for p in phase.parameters() if p.requires_grad][0]
    before = weight.detach().clone()
    assert train.Stepper(phase, CPU, torch.float32)(batches[0], batches.views, phase.steps - 1)["loss"].isfinite()
    tokens = {"stage1": (784, 144), "stage2": (784, 392, 196, 144, 72, 36)}.get(name)
    assert shapes == (
        {(1 + n, 384) for n in tokens} if tokens else {(3, 84, 84), (64, 42, 42), (128, 21, 21), (256, 10, 10)}
    )
    assert not torch.equal(weight, before)


@pytest.mark.slow
@cases(("name", "images"), [("stage1", 128 // 8), ("stage2", 240 // 8)])
def test_the_paper_preset_in_8_parts_should_fit_24_gb(name, images, monkeypatch):
    # Count what backward keeps, on tensors that have shapes but no memory. Pooling keeps next to nothing.
    monkeypatch.setattr(spectral, "spectral_pool", lambda x, logits, adjacency, k, **_: (x[:, :k], None, adjacency))
    phase, kept = hct.Phase(name, hct.Settings(), 64, 38_400), {}
    with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
        views = [torch.empty(images, 2, 3, 224, 224), torch.empty(images, 8, 3, 96, 96)]

        def keep(x):
            kept[x.untyped_storage()._cdata] = x
            return x

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x), torch.autocast("cpu", torch.bfloat16):
            phase(views, torch.zeros(images, dtype=torch.long), 0)
    activations = sum(x.untyped_storage().nbytes() for x in kept.values())
    weights = sum(4 * p.numel() * (4 if p.requires_grad else 1) for p in phase.parameters())  # with Adam's
    assert 4e9 < activations + weights < 16e9  # a third of the card is left for passing values


@phases
def test_accumulation_gives_the_same_update(method, name, tiny, monkeypatch):
    make_comparable(monkeypatch)
    results = []
    for parts in (1, 3):  # 3 divides neither batch
        phase, batches = set_up(method, name, tiny, COMPARABLE[method])
        stepper = train.Stepper(phase, CPU, torch.float32, parts)
        results.append(([stepper(batches[step], batches.views, step)["loss"] for step in range(2)], phase.state_dict()))
    assert_close(*results, atol=1e-5, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler")
@cases(("method", "name"), [("dcap", "pretrain"), ("hct", "stage1")])
def test_compiling_changes_neither_the_update_nor_the_names(method, name, tiny):
    results = []
    for compiled in (False, True):
        phase, batches = set_up(method, name, tiny, "--drop-path 0 --local-views 0 --depth 1" * (method == "hct"))
        if compiled:
            phase.compile()
        stepper = train.Stepper(phase, CPU, torch.float32)
        results.append(([stepper(batches[i], batches.views, i)["loss"] for i in range(2)], [*phase.state_dict()]))
    assert_close(results[0][0], results[1][0], rtol=1e-3, atol=0)
    assert results[0][1] == results[1][1]


@pytest.mark.slow
@phases
def test_compiling_reaches_the_network(method, name, tiny):
    def backend(graph, inputs):
        traced.append(graph.code)
        return graph

    traced, (phase, batches) = [], set_up(method, name, tiny)
    torch.compiler.reset()
    phase.compile(backend=backend)
    stepper = train.Stepper(phase, CPU, torch.float32)
    stepper(batches[0], batches.views, 0)
    assert {"dcap": "conv2d", "hct": "layer_norm"}[method] in "".join(traced)
    traced.clear()
    stepper(batches[1], batches.views, 1)
    assert not traced  # once, and not again at each step


def test_a_step_leaves_no_gradient_behind(tiny):
    phase, batches = set_up("dcap", "pretrain", tiny)
    twin = copy.deepcopy(phase)
    stepper = train.Stepper(phase, CPU, torch.float32)
    optimizer = torch.optim.SGD(twin.parameters(), 0.02, 0.9, weight_decay=5e-4, nesterov=True)
    for step in range(3):
        stepper(batches[step], batches.views, step)
        optimizer.zero_grad()
        twin(data.finish(batches[step], batches.views, CPU), batches[step].labels, step)[0].backward()
        optimizer.step()
    assert_close(phase.state_dict(), twin.state_dict())


@phases
@cases("dtype", [torch.bfloat16, torch.float16])
def test_low_precision_keeps_the_loss_in_float32(method, name, dtype, tiny):
    losses = []
    for each in (torch.float32, dtype):
        phase, batches = set_up(method, name, tiny, COMPARABLE[method])
        losses.append(train.Stepper(phase, CPU, each)(batches[0], batches.views, 0)["loss"])
    assert_close(*losses, rtol=0.02, atol=0)
    assert all(p.isfinite().all() for p in phase.parameters())


def test_a_cpu_validates_in_its_precision_and_reports_in_float32(tiny, tmp_path, embedded):
    train.train(argv("dcap", tiny, tmp_path, "--precision bfloat16 --phase pretrain --max-steps 1 --report test"))
    assert set(embedded) == {(False, torch.bfloat16), (True, torch.float32)}


def test_fewer_epochs_than_warm_up_still_reach_the_peak_and_come_down():
    phase = hct.Phase("stage1", hct.Settings(**TINY_HCT, epochs=2), 5, 40)
    assert (phase.steps, phase.warmup_steps) == (20, 10)


def test_under_a_loss_scaler_the_update_sees_true_gradients(tiny):
    """HCTransformers clips them, so scaled ones would give another step."""
    norms = []
    for scaled in (False, True):
        phase, batches = set_up("hct", "stage1", tiny)
        stepper, weight = train.Stepper(phase, CPU, torch.float32), phase.student.sets[0].norm.weight
        stepper.scaler = torch.amp.GradScaler("cpu", init_scale=1024, enabled=scaled)
        phase.update = lambda optimizer, step, take_step, weight=weight: (norms.append(weight.grad.norm()), take_step())
        stepper(batches[0], batches.views, 0)
    assert_close(*norms)


def test_the_whole_regressor_and_nothing_else_has_its_rate(tiny):
    phase, _ = set_up("dcap", "finetune-1shot", tiny, "--finetune-lr 0.001 --regressor-lr 0.5 --weight-decay 0")
    optimizer, before = phase.make_optimizer(), copy.deepcopy(phase.state_dict())
    for weight in phase.parameters():
        weight.grad = torch.ones_like(weight)
    phase.update(optimizer, 0)
    for name, weight in phase.named_parameters():  # Nesterov's first step is 1.9 gradients
        assert_close(weight.detach(), before[name] - 1.9 * (0.5 if ".pooling." in name else 0.001))
