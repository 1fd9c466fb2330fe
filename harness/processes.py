"""The machine: its device, the processes that share a run, their signals and workers."""

import contextlib
import ctypes
import multiprocessing
import os
import platform
import re
import signal
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from . import Refusal, data

# ---- The device ------------------------------------------------------------------------------------


def start(name: str | None = None, workers: int | None = None) -> tuple[torch.device, int]:
    """Choose this process's device and its number of loader workers. Under torchrun, connect to the others."""
    _check_launcher()
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise Refusal(f"--device must be cpu, cuda or cuda:N, and not {name}")
    device = _start_cpu() if name == "cpu" else _start_cuda(first_card=int(name.partition(":")[2] or 0))

    if int(os.getenv("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        _connect(device)
    return device, _default_workers(device) if workers is None else workers


def _check_launcher() -> None:
    """Refuse to be one of several processes that do not know of each other."""
    if getattr(multiprocessing.current_process(), "_inheriting", False):  # a new worker is importing the user's script
        sys.exit(1)  # `check_workers_can_start` tells the user why
    for variable in ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"):  # srun's and mpirun's
        if os.getenv(variable, "1") != "1" and "WORLD_SIZE" not in os.environ:
            raise Refusal(
                f"several processes were started without torchrun ({variable} is {os.environ[variable]}): start one "
                "torchrun on each node, as docs/training.md shows, or set WORLD_SIZE=1 if these are separate runs"
            )


def _connect(device: torch.device) -> None:
    missing = [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]
    if missing:
        raise Refusal(f"WORLD_SIZE is set, but {missing[0]} is not: start the processes with torchrun")
    timeout = timedelta(hours=2)  # the others wait while rank 0 downloads
    store, rank, world = next(dist.rendezvous("env://", timeout=timeout))  # type: ignore[attr-defined]

    # torchrun's store outlives a dead attempt, and still has its addresses, so each attempt gets its own prefix.
    # But nodes that meet by an --rdzv-id count their restarts separately, and would not agree on one.
    if os.getenv("GROUP_WORLD_SIZE") == "1" or os.getenv("TORCHELASTIC_RUN_ID") == "none":
        attempt = os.getenv("TORCHELASTIC_RESTART_COUNT")
        store = dist.PrefixStore(f"attempt {attempt}", store)  # type: ignore[attr-defined]
    backend = "gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl"  # gloo carries the CPU's tensors
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=timeout)


def _start_cpu() -> torch.device:
    # Make glibc keep the memory that is freed. Otherwise the kernel must supply fresh pages for each large tensor.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX: take all memory from the heap
        ctypes.CDLL(None).mallopt(-1, -1)  # M_TRIM_THRESHOLD: and never shrink the heap
    return torch.device("cpu")


def _start_cuda(first_card: int) -> torch.device:
    index = first_card + int(os.getenv("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise Refusal(f"there is no cuda:{index}: this machine has {torch.cuda.device_count()} CUDA devices")
    device = torch.device("cuda", index)
    torch.cuda.set_device(device)
    torch.backends.cudnn.benchmark = True
    return device


def _default_workers(device: torch.device) -> int:
    if device.type == "cpu":  # workers would only take cores from the model
        return 0
    cores_per_process = data.usable_cores() // int(os.getenv("LOCAL_WORLD_SIZE", 1))
    return min(max(cores_per_process - 1, 1), 12)


def hardware(device: torch.device) -> str:
    """What a run or a benchmark is running on."""
    one = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    return f"{ranks()[1]} x {one}"


def choose_precision(name: str, device: torch.device) -> torch.dtype:
    """The dtype that `--precision` means on this device. Emulated bfloat16 would be slower than float32."""
    if name == "auto" and device.type == "cuda":
        name = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    elif name == "auto":
        name = "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"
    return getattr(torch, name)


# An old torch has only the first of these switches, and a new one may raise an error if that one is even read.
_TF32_SWITCHES = (
    ("cudnn", "allow_tf32", False),
    ("cudnn.conv", "fp32_precision", "ieee"),
    ("cudnn.rnn", "fp32_precision", "ieee"),
    ("cuda.matmul", "fp32_precision", "ieee"),
)


@contextlib.contextmanager
def computing_in(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Compute in `dtype`, whatever the caller has set. float32 is then exact, though CUDA would use TF32."""
    if dtype != torch.float32:
        with torch.autocast(device.type, dtype):
            yield
        return

    with torch.autocast(device.type, enabled=False), contextlib.ExitStack() as stack:
        for owner_name, switch, exact in _TF32_SWITCHES:
            with contextlib.suppress(AttributeError, RuntimeError):
                owner = attrgetter(owner_name)(torch.backends)
                stack.callback(setattr, owner, switch, getattr(owner, switch))  # restore it afterwards
                setattr(owner, switch, exact)
        yield


# ---- Ranks -----------------------------------------------------------------------------------------


def ranks() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def gather(value: Any) -> list[Any]:
    """Every process's `value`, by rank. It travels between the CPUs, so nothing waits for a GPU."""
    values = [value] * ranks()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def stop_together(error: Exception | None) -> None:
    """If any process has an error, all raise it. Otherwise the rest would wait for that one for hours."""
    for theirs in filter(None, gather(error)):
        raise error or theirs  # our own has its traceback


def on_rank_zero(work: Callable[..., object], *arguments: Any) -> None:
    """Do `work(*arguments)` once while the other processes wait. If it fails, all of them stop."""
    failure = None
    try:
        if ranks()[0] == 0:
            work(*arguments)
    except Exception as error:
        failure = error
    stop_together(failure)


def check_shared_folder(folder: Path) -> None:
    """Refuse processes that do not all see the same `folder`. They would start from different checkpoints."""
    if ranks()[1] == 1:
        return
    folder.mkdir(parents=True, exist_ok=True)
    marker = folder / gather(f".{uuid.uuid4().hex}")[0]
    on_rank_zero(marker.touch)
    seen_by = gather(marker.exists())
    on_rank_zero(marker.unlink)
    if not all(seen_by):
        raise Refusal(
            f"process {seen_by.index(False)} sees another {folder} than process 0: all nodes must share --out"
        )


# ---- Signals ---------------------------------------------------------------------------------------

# These are sent by Ctrl-C, by a terminal that closes, and by a cluster's scheduler, before its time limit or at it.
_STOP_NAMES = "SIGINT", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGTERM"
_STOP_SIGNALS = [getattr(signal, name) for name in _STOP_NAMES if hasattr(signal, name)]


def _ignore_signals(_: int) -> None:
    """Ctrl-C reaches the loader's workers too, and they must outlive the step in progress."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextlib.contextmanager
def catching_signals() -> Iterator[Callable[[], int]]:
    """Catch the signals to stop. Yields a function for the loop to call between steps: a signal's number, or 0."""
    caught = [0]
    is_main_thread = threading.current_thread() is threading.main_thread()  # no other thread gets signals
    with contextlib.ExitStack() as stack:
        for number in _STOP_SIGNALS:
            is_ignored = signal.getsignal(number) == signal.SIG_IGN  # as under nohup; it must stay so
            if is_main_thread and not is_ignored:
                previous_handler = signal.signal(number, lambda number, _: caught.append(number))
                stack.callback(signal.signal, number, previous_handler)
        yield lambda: max(gather(caught[-1]))  # all processes must stop at the same step


# ---- Loader workers --------------------------------------------------------------------------------


@dataclass
class _Guarded(torch.utils.data.Dataset[Any]):
    """Batches that return an error and do not raise it, so that all processes can stop together."""

    batches: data.Batches

    def __getitem__(self, step: int) -> data.Batch | Exception:
        try:
            batch = self.batches[step]
            if torch.utils.data.get_worker_info():
                # The worker's queue would do this in another thread, where a full /dev/shm would hang the run.
                for tensor in (batch.labels, *batch.crops, *batch.draws):
                    tensor.share_memory_()
            return batch
        except (ValueError, OSError, RuntimeError) as error:
            return error


def _start_method() -> str:
    """How workers are started. Python 3.14's default is a fork server, which a SIGTERM to the job would kill."""
    user_wants_spawn = multiprocessing.get_start_method(allow_none=True) == "spawn"
    return "fork" if sys.platform == "linux" and not user_wants_spawn else "spawn"


def check_workers_can_start(workers: int) -> None:
    """Try one worker that does nothing. If a real one died while starting, the loader could wait for it for ever."""
    if workers and _start_method() == "spawn":
        trial = multiprocessing.get_context("spawn").Process()
        trial.start()
        trial.join()
        if trial.exitcode:
            raise Refusal(
                "loader workers cannot start, because each runs your script again: put its work under "
                '`if __name__ == "__main__":`, or give --workers 0'
            )


@contextlib.contextmanager
def loading(batches: data.Batches, steps: range, workers: int, device: torch.device) -> Iterator[Iterator[data.Batch]]:
    """The batches of `steps`, made ahead by workers. However the block ends, no worker is left."""
    loader = torch.utils.data.DataLoader(
        _Guarded(batches),
        batch_size=None,
        sampler=steps,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        worker_init_fn=_ignore_signals,
        multiprocessing_context=_start_method() if workers else None,
    )

    iterator: Any = iter(loader)

    def checked() -> Iterator[data.Batch]:
        for batch in iterator:
            stop_together(batch if isinstance(batch, Exception) else None)
            yield batch

    try:
        yield checked()
    finally:
        if workers:  # at exit Python would send them SIGTERM, which they ignore, and then wait for ever
            iterator._shutdown_workers()
            for worker in iterator._workers:
                worker.kill()
