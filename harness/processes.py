"""The machine: its device, the processes that share a run, their signals and workers."""

import contextlib
import ctypes
import os
import platform
import re
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist

from . import Refusal, data

# ---- The device ------------------------------------------------------------------------------------


def start(name: str | None = None, workers: int | None = None) -> tuple[torch.device, int]:
    """Choose this process's device and its number of loader workers. Under torchrun, join the others."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise Refusal(f"--device is cpu, cuda or cuda:N, not {name}")
    if name == "cpu":
        device = torch.device("cpu")
        if platform.libc_ver()[0] == "glibc":  # reuse large blocks, or each tensor pays the kernel for fresh pages
            ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX: take all memory from the heap
            ctypes.CDLL(None).mallopt(-1, -1)  # M_TRIM_THRESHOLD: and never shrink it
    else:  # a node's processes take the cards from N upwards
        index = int(name[5:] or 0) + int(os.getenv("LOCAL_RANK", 0))
        if index >= torch.cuda.device_count():
            raise Refusal(f"there is no cuda:{index}: this machine has {torch.cuda.device_count()} CUDA devices")
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    if int(os.getenv("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        # gloo carries what lives on the host. The others may wait long while rank 0 downloads.
        dist.init_process_group("gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl", timeout=timedelta(hours=2))
    if workers is None:  # on a CPU they would only take cores from the model
        workers = (
            0 if name == "cpu" else min(max(data.usable_cores() // int(os.getenv("LOCAL_WORLD_SIZE", 1)) - 1, 1), 12)
        )
    return device, workers


def hardware(device: torch.device) -> str:
    """What a run or a benchmark is running on."""
    one = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    return f"{ranks()[1]} x {one}"


def choose_precision(name: str, device: torch.device) -> torch.dtype:
    """The type of autocast's products. Emulated bfloat16 would be slower than float32."""
    if name == "auto" and device.type == "cuda":
        name = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    elif name == "auto":
        name = "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"
    return getattr(torch, name)


@contextlib.contextmanager
def true_float32(device: torch.device) -> Iterator[None]:
    """CUDA's "float32" may round to 10 bits (TF32), and the caller's autocast to 8. Not in here."""
    with torch.autocast(device.type, enabled=False), contextlib.ExitStack() as stack:
        # torch has an old switch, which may raise if it is so much as read, and new ones, which an old torch lacks.
        for owner in ("cudnn", "cudnn.conv", "cudnn.rnn", "cuda.matmul"):
            name, exact = ("allow_tf32", False) if owner == "cudnn" else ("fp32_precision", "ieee")
            with contextlib.suppress(AttributeError, RuntimeError):
                switch = attrgetter(owner)(torch.backends)
                stack.callback(setattr, switch, name, getattr(switch, name))
                setattr(switch, name, exact)
        yield


# ---- Ranks -----------------------------------------------------------------------------------------


def ranks() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def gather(value: Any) -> list[Any]:
    """Every process's `value`, by rank. It travels on the host, so the device is not waited for."""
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


# ---- Signals ---------------------------------------------------------------------------------------

# Ctrl-C, a scheduler, and a terminal that closes.
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)}


def _ignore_signals(_: int) -> None:
    """Ctrl-C reaches the loader's workers too, and they must outlive the step in progress."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextlib.contextmanager
def catching_signals() -> Iterator[Callable[[], int]]:
    """Note a signal to stop, for the loop to ask about between steps: the signal's number, or 0."""
    noted = [0]
    with contextlib.ExitStack() as stack:
        for number in _STOP_SIGNALS:
            # No other thread gets signals; and what nohup ignores stays ignored.
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) != signal.SIG_IGN:
                before = signal.signal(number, lambda number, _: noted.append(number))
                stack.callback(signal.signal, number, before)
        yield lambda: max(gather(noted[-1]))  # all processes must stop at the same step


# ---- Loader workers --------------------------------------------------------------------------------


@dataclass
class _Guarded(torch.utils.data.Dataset[Any]):
    """Batches, with an error handed over in a batch's place."""

    batches: data.Batches

    def __getitem__(self, step: int) -> data.Batch | Exception:
        try:
            batch = self.batches[step]
            if torch.utils.data.get_worker_info():
                # Left to the worker's queue, this would fail in another thread, and the batch would never come.
                for tensor in (batch.labels, *batch.crops, *batch.draws):
                    tensor.share_memory_()
            return batch
        except (ValueError, OSError, RuntimeError) as error:
            return error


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
