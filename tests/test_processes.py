"""Several processes, signals, devices, and a machine that fails."""

import contextlib
import json
import math
import os
import random
import signal
import subprocess
import sys
import time

import pytest
import torch
from conftest import (
    COMPARABLE,
    CPU,
    PHASES,
    ROOT,
    argv,
    assert_same_run,
    free_port,
    full_disk,
    make_comparable,
    phases,
    posix,
    python,
    quick,
    refusal,
    scored,
    set_up,
    state,
    torchrun,
)
from torch.testing import assert_close

import data
import dcap
import evaluate
import hct
import readers
import train
from harness import cli, files, processes, recorder
from harness import runs as stored
from harness.methods import METHODS
from test_all import cases
from tools import reproduce


def launch(arguments):
    return subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a shell's background jobs ignore it
    )


def wait_for_step(process, folder, name, step):
    log, deadline = folder / "log.jsonl", time.monotonic() + 120
    while not (log.exists() and f'"{name}", "step": {step},' in log.read_text()):
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.002)


def two_ranks(source, out):
    """What each process of `test_two_processes` runs under torchrun."""
    rank, save = os.environ["RANK"], recorder.Recorder.save

    def save_everywhere(self, *arguments, **options):
        torch.save(self.phase.state_dict(), self.run.folder / f"{self.name}.rank{rank}")
        save(self, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(recorder.Recorder, "save", save_everywhere)
        for method in PHASES:  # as users run it: drop path on, batch norm on batch statistics
            train.train(argv(method, source, f"{out}/{method}-usual"))
        make_comparable(patch)
        for method in PHASES:
            train.train(argv(method, source, f"{out}/{method}", f"{COMPARABLE[method]} --accumulate 2 --report test"))
            for phase in (METHODS[method].first, METHODS[method].second):
                train.train(argv(method, source, f"{out}/{phase}", f"{COMPARABLE[method]} --max-steps 3"))
                if phase in ("finetune", "stage2"):  # the whole first phase, then part of the second
                    train.train(
                        argv(method, source, f"{out}/{phase}", f"{COMPARABLE[method]} --phase {PHASES[method][0]}")
                    )
                    train.train(argv(method, source, f"{out}/{phase}", f"{COMPARABLE[method]} --max-steps 3"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(
            reproduce.TABLES, "tiny", [reproduce.Row("row", "A row", " ".join(argv("dcap", source, "unused")))]
        )
        patch.setattr(cli, "command", contextlib.nullcontext)  # which would part the processes
        if int(rank):
            patch.setattr(files, "write", None)  # rank 0 alone may write
        reproduce.main(["tiny", "--runs", out, "--results", out])
    train.main(argv("dcap", source, f"{out}/odd", "--batch-size 15"))


@pytest.mark.slow
@posix
def test_two_processes(tiny, tmp_path, monkeypatch, capsys):
    errors = launch([*torchrun(2), __file__, "two_ranks", str(tiny), str(tmp_path)]).communicate(timeout=280)[1]
    assert "2 processes cannot share a batch of 15: change --batch-size" in errors, errors
    assert json.loads((tmp_path / "tiny.json").read_text())["row"]["phases"]["pretrain"]["hardware"][:3] == "2 x"
    make_comparable(monkeypatch)
    for method, names in PHASES.items():
        one = tmp_path / f"{method}-one"
        train.main(argv(method, tiny, one, COMPARABLE[method]))
        for phase in (METHODS[method].first, METHODS[method].second):  # two processes began these
            train.main(argv(method, tiny, tmp_path / phase, COMPARABLE[method]))
        for name in names:
            for run in (method, f"{method}-usual"):
                assert_close(*(torch.load(tmp_path / run / f"{name}.rank{r}") for r in (0, 1)), rtol=0, atol=0)
            for run in (method, *(METHODS[method].first, METHODS[method].second)):
                assert_close(state(tmp_path / run, name), state(one, name), atol=1e-4, rtol=0)
        together = [row for row in json.loads((tmp_path / method / "results.json").read_text()) if row["chosen"]]
        assert [r["accuracy"] for r in scored(capsys, tmp_path / method)] == pytest.approx(
            [r["accuracy"] for r in together], abs=0.1
        )


@pytest.mark.slow
@posix
@cases(("method", "number"), [("dcap", signal.SIGINT), ("hct", signal.SIGTERM)])
def test_a_signal_saves_and_exits(method, number, runs, tiny, tmp_path):
    process = launch(["train.py", *argv(method, tiny, tmp_path, "--log-every 1 --workers 2")])
    wait_for_step(process, tmp_path, PHASES[method][0], 1)
    os.killpg(process.pid, number)  # the workers get it too, as from a terminal
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + number and "stopped and saved" in errors and "Traceback" not in errors
    train.main(argv(method, tiny, tmp_path))
    assert_same_run(tmp_path, runs / method, method)


@posix
@cases("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2"])
def test_a_signal_saves_even_if_it_ends_the_reader_of_our_output(name, tiny, tmp_path, monkeypatch):
    """As through `| tee`, which dies first."""
    number, update = getattr(signal, name), dcap.Phase.update

    def interrupted(self, optimizer, step, take_step):
        update(self, optimizer, step, take_step)
        if step == 1:
            monkeypatch.setattr(sys, "stderr", type("Broken", (), {"write": lambda *_: full_disk(None)})())
            signal.raise_signal(number)

    monkeypatch.setattr(dcap.Phase, "update", interrupted)
    before = signal.signal(number, lambda *_: pytest.fail("the signal was not caught"))
    with pytest.raises(SystemExit) as stop:
        train.main(argv("dcap", tiny, tmp_path))
    signal.signal(number, before)
    assert stop.value.code == 128 + number and stored.open_run(tmp_path)["step"] == 2


@posix
@pytest.mark.slow
@phases
def test_kill_9_at_five_moments(method, name, runs, tiny, tmp_path):
    rng = random.Random(name)
    for moment, step in enumerate(rng.sample(range(1, 8), 5)):
        out = tmp_path / str(moment)
        process = launch(["train.py", *argv(method, tiny, out, "--log-every 1 --save-every 1 --report test")])
        wait_for_step(process, out, name, step)
        time.sleep(rng.uniform(0, 0.02))  # a step, or its checkpoint, is under way
        process.kill()
        assert process.communicate() and process.returncode == -signal.SIGKILL
        train.main(argv(method, tiny, out))
        assert_same_run(out, runs / method, method)


def test_two_runs_cannot_share_a_folder(tiny, tmp_path):
    with stored.lock(tmp_path):
        assert "another run is using it" in refusal(train.main, argv("dcap", tiny, tmp_path))


@cases(
    ("fault", "message"),
    [("loss", "not finite"), ("weights", "not finite"), ("disk", "No space left"), ("memory", "--accumulate")],
)
def test_a_fault_keeps_the_last_good_checkpoint(fault, message, runs, tiny, tmp_path, monkeypatch):
    update, fsync = dcap.Phase.update, os.fsync

    def faulty(self, optimizer, step, take_step):
        update(self, optimizer, step, take_step)
        if (fault, step) in (("loss", 5), ("weights", 7)):  # the last step's loss is still finite
            self.model.classifier.bias.data[0] = math.nan
        if fault == "memory" and step == 5:
            torch.empty(2**50)
        monkeypatch.setattr(os, "fsync", full_disk if fault == "disk" and step > 4 else fsync)

    monkeypatch.setattr(dcap.Phase, "update", faulty)
    assert message in refusal(train.main, argv("dcap", tiny, tmp_path))
    assert evaluate.read_checkpoint(tmp_path / "pretrain-last.pt")["step"] == 4 and not [*tmp_path.glob("*.partial")]
    monkeypatch.undo()
    train.main(argv("dcap", tiny, tmp_path))
    assert_same_run(tmp_path, runs / "dcap", "dcap")


def test_a_later_phase_that_does_not_fit_is_refused_at_once(tiny, tmp_path, monkeypatch):
    forward = hct.Phase.forward

    def hungry(self, views, labels, step):
        if self.frozen and len(labels) > 5:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return forward(self, views, labels, step)

    monkeypatch.setattr(hct.Phase, "forward", hungry)
    assert "raise --accumulate" in refusal(train.main, argv("hct", tiny, tmp_path))
    assert not (tmp_path / "log.jsonl").exists()
    train.main(argv("hct", tiny, tmp_path, "--accumulate 4 --max-steps 1"))


@posix
def test_a_file_system_without_locks(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("fcntl.flock", lambda *_: full_disk(None))
    train.main(quick("dcap", tiny, tmp_path))
    assert "has no locks" in capsys.readouterr().err and (tmp_path / "pretrain-last.pt").exists()


def test_each_rank_gets_its_own_card_and_its_share_of_the_jobs_cores(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert [processes.start(name)[0].index for name in ("cuda", "cuda:4")] == [1, 5]
    assert processes.start("cuda")[1] == 3


@posix
def test_workers_never_come_from_a_fork_server(tiny, monkeypatch):
    monkeypatch.setattr("multiprocessing.get_start_method", lambda allow_none=False: "forkserver")
    monkeypatch.setattr(data.Batches, "__getitem__", lambda *_: data.Batch(torch.tensor(os.getppid()), [], [], []))
    with processes.loading(set_up("dcap", "pretrain", tiny)[1], range(1), 1, CPU) as loader:
        assert next(loader).labels == os.getpid()


def test_embedding_starts_no_process(runs, tiny, monkeypatch):
    monkeypatch.delattr("multiprocessing.process.BaseProcess.start")
    model, split = evaluate.load_model(runs / "dcap"), data.load_split(tiny, "val")
    assert_close(evaluate.embed(model, split, 2, 5), evaluate.embed(model, split, 0, 5))


def test_the_cache_has_a_flag(tiny):
    for extra, kept in (("", True), ("--cache-gb 0.001", True), ("--cache-gb 0.00001", False)):
        splits = train.plan(argv("dcap", tiny, "unused", extra)).splits
        assert (splits["train"].pixels is not None) == kept


@pytest.mark.slow
@posix
@cases("ranks", [1, 2])
@cases(
    ("fault", "message"),
    [("file", "cannot be read"), ("shm", "shared memory is full"), ("signal", "stopped and saved at step 4")],
)
def test_no_hang(fault, message, ranks, tiny, tmp_path):
    process = launch([*torchrun(ranks), __file__, "with_fault", str(tiny), str(tmp_path), fault])
    try:
        errors = process.communicate(timeout=90)[1]
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode != 0 and message in errors and (ranks > 1 or "Traceback" not in errors), errors
    assert torch.load(tmp_path / "pretrain-last.pt")["step"] == 4


@pytest.mark.slow
def test_compiling_covers_every_variant_of_the_block(tiny):
    torch.compiler.reset()
    with torch._dynamo.config.patch(cache_size_limit=8, fail_on_recompile_limit_hit=True):
        graphs = []
        for name in PHASES["hct"]:
            phase, batches = set_up("hct", name, tiny, "--depth 3 --stage2-depth 3")
            phase.compile(backend=lambda graph, _, graphs=graphs: graphs.append(graph) or graph)
            train.Stepper(phase, CPU, torch.float32)(batches[0], batches.views, 0)
            phase.eval().student(torch.zeros(2, 3, 16, 16))
    assert len(graphs) > 8


def with_fault(source, out, fault):
    """What each process of `test_no_hang` runs: the last rank meets a fault after the first epoch."""
    fetch, validate = data.Batches.__getitem__, train.validate
    is_last = int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 1)) - 1

    def full(_):
        raise RuntimeError("unable to allocate shared memory(shm) for file </torch_1>: No space left on device (28)")

    def faulty_fetch(batches, step):  # in a worker
        if is_last and step == 5 and fault == "file":
            readers.open_image(f"{source}/gone.png")
        if is_last and step == 5 and fault == "shm":
            torch.Tensor.share_memory_ = torch.UntypedStorage._share_fd_cpu_ = full
        return fetch(batches, step)

    def interrupt(*_):
        if fault == "signal" and os.getpgrp() in (os.getpid(), os.getppid()):  # the group is this test's own
            # From outside, as a scheduler sends it: loader workers treat their parent's signal more kindly.
            subprocess.run(["sh", "-c", f"kill -TERM -{os.getpgrp()}"], start_new_session=True, check=True)
            time.sleep(0.3)

    def interrupted_validate(run, name, phase, *arguments):
        with phase.model.backbone.register_forward_hook(interrupt):
            return validate(run, name, phase, *arguments)

    data.Batches.__getitem__, train.validate = faulty_fetch, interrupted_validate
    train.main(argv("dcap", source, out, "--workers 2"))


@cases(
    ("variables", "flags"),
    [
        (dict(SLURM_STEP_NUM_TASKS="2", SLURM_PROCID="1"), []),
        (dict(OMPI_COMM_WORLD_SIZE="4"), []),
        (dict(WORLD_SIZE="2"), []),
        ({}, ["--local-rank=0"]),
        ({}, ["--local_rank", "0"]),
    ],
)
def test_another_launcher_is_sent_to_torchrun(variables, flags, tiny, tmp_path, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert "torchrun" in refusal(train.main, [*flags, *quick("dcap", tiny, tmp_path / "run")])
    assert not (tmp_path / "run").exists()


@cases("variables", [dict(RANK="3"), dict(SLURM_NTASKS="8"), dict(SLURM_STEP_NUM_TASKS="2", WORLD_SIZE="1")])
def test_a_process_that_is_alone_trains_and_speaks(variables, tiny, tmp_path, monkeypatch, capsys):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    train.main(quick("dcap", tiny, tmp_path))
    assert "pretrain 2/8" in capsys.readouterr().err


@pytest.mark.slow
@posix
def test_nodes_with_their_own_disks_are_refused_and_overwrite_nothing(tiny, tmp_path):
    train.main(quick("dcap", tiny, tmp_path / "0/run"))
    (tmp_path / "1").mkdir()
    before = (tmp_path / "0/run/pretrain-last.pt").read_bytes()
    job = os.environ | dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port(), GLOO_SOCKET_IFNAME="lo", WORLD_SIZE="2")
    command = [sys.executable, ROOT / "train.py", *quick("dcap", tiny, "run", "--max-steps 3")]
    nodes = [
        subprocess.Popen(command, cwd=tmp_path / rank, env=job | {"RANK": rank}, stderr=subprocess.PIPE, text=True)
        for rank in "01"
    ]
    assert all("must share --out" in node.communicate(timeout=120)[1] for node in nodes)
    assert (tmp_path / "0/run/pretrain-last.pt").read_bytes() == before


@pytest.mark.slow
@posix
def test_torchrun_restarts_the_run(tiny, tmp_path):
    process = launch([*torchrun(2), "--max-restarts", "1", __file__, "dying_once", str(tiny), str(tmp_path)])
    errors = process.communicate(timeout=200)[1]
    assert process.returncode == 0 and "steps 4 to 8" in errors, errors


def dying_once(source, out):
    """What each process of `test_torchrun_restarts_the_run` runs. Rank 1 dies, and is then late to come back."""
    update, place = dcap.Phase.update, (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"])
    time.sleep(3 * (place == ("1", "1")))
    dcap.Phase.update = lambda *arguments: (
        os._exit(1) if (place, arguments[2]) == (("1", "0"), 5) else update(*arguments)
    )
    train.main(argv("dcap", source, out, "--phase pretrain"))


@pytest.mark.slow
def test_a_script_without_a_main_guard_is_told_so(tiny, tmp_path):
    (tmp_path / "mine.py").write_text(
        "import multiprocessing, train\n"
        "multiprocessing.set_start_method('spawn', force=True)\n"
        f"train.main({quick('dcap', tiny, tmp_path / 'run', '--workers 1')})\n"
    )
    errors = launch([str(tmp_path / "mine.py")]).communicate(timeout=120)[1]
    assert '__name__ == "__main__"' in errors.splitlines()[-1] and "Traceback" not in errors


def test_nothing_needs_the_module_resource():
    modules = ", ".join(["tools.benchmark", *(path.stem for path in ROOT.glob("tests/test_*.py"))])
    script = f"import sys, torch, pytest; sys.modules['resource'] = None; sys.path.append('tests'); import {modules}"
    assert python("-c", f"{script}; print(tools.benchmark._peak_bytes(torch.device('cpu')))").stdout == "nan\n"


if __name__ == "__main__":
    {"two_ranks": two_ranks, "with_fault": with_fault, "dying_once": dying_once}[sys.argv[1]](*sys.argv[2:])
