"""The machine: its device, the processes that share a run, their signals, workers and memory."""

import contextlib
import ctypes
import multiprocessing
import os
import pickle
import platform
import re
import signal
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from . import data, dcap, spectral

# What is the user's to mend. Each file that can be copied alone has a `Refusal` of its own.
REFUSALS = (data.Refusal, dcap.Refusal, spectral.Refusal, OSError)
_T = TypeVar("_T")

# ---- The device ------------------------------------------------------------------------------------


def start(name: str | None) -> torch.device:
    """Choose this process's device and, under torchrun, join the others."""
    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", name):
        raise data.Refusal(f"--device is cpu, cuda or cuda:N, not {name}")
    if name == "cpu":
        device = torch.device("cpu")
        if platform.libc_ver()[0] == "glibc":  # reuse large blocks, or each tensor pays the kernel for fresh pages
            ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX: take all memory from the heap
            ctypes.CDLL(None).mallopt(-1, -1)  # M_TRIM_THRESHOLD: and never shrink it
    else:  # a node's processes take the cards from N upwards
        index = int(name.partition(":")[2] or 0) + _local_rank()
        if index >= torch.cuda.device_count():
            raise data.Refusal(f"there is no cuda:{index}: this machine has {torch.cuda.device_count()} CUDA devices")
        device = torch.device("cuda", index)
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        # gloo carries what lives on the host. The others may wait long while rank 0 reads the data.
        dist.init_process_group("gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl", timeout=timedelta(hours=2))
    return device


def hardware(device: torch.device) -> str:
    """What a run or a benchmark is running on."""
    one = torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    return f"{ranks()[1]} x {one}"


def choose_precision(name: str | None, device: torch.device) -> torch.dtype:
    """The type of autocast's products. Emulated bfloat16 would be slower than float32."""
    if name is None and device.type == "cuda":
        name = "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"
    elif name is None:
        name = "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"
    dtype: torch.dtype = getattr(torch, name)
    return dtype


@contextlib.contextmanager
def true_float32() -> Iterator[None]:
    """By default, CUDA's "float32" convolutions round their inputs to 10 bits (TF32). Not in here."""
    before = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    try:
        yield
    finally:
        torch.backends.cudnn.allow_tf32 = before


def is_out_of_memory(error: BaseException) -> bool:
    """Is this how the host or the device says that it is full?"""
    return isinstance(error, MemoryError) or bool(re.search("out of memory|allocate memory", str(error)))


def check_memory(name: str, attempt: Callable[[int], object], accumulate: int, batch: int) -> None:
    """Refuse a phase whose step does not fit. `attempt(parts)` takes one, with its `batch` in that many parts."""

    def fits(parts: int) -> bool:
        try:
            attempt(parts)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    parts = accumulate
    while not all(gather(fits(parts))):
        torch.cuda.empty_cache()
        if parts >= batch:
            raise data.Refusal(f"{name} is out of memory even with --accumulate {parts}: choose a smaller model")
        parts = min(2 * parts, batch)
    torch.cuda.empty_cache()
    if parts != accumulate:
        raise data.Refusal(f"a step of {name} is out of memory; it fits with --accumulate {parts}")


# ---- Ranks -----------------------------------------------------------------------------------------


def ranks() -> tuple[int, int]:
    """This process's rank, and the number of processes."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def _local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def _local_world() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def gather(value: Any) -> list[Any]:
    """Every process's `value`, by rank."""
    values = [value] * ranks()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def _largest(number: int) -> int:
    """The largest of every process's `number`. It travels on the host, so the device is not waited for."""
    if ranks()[1] == 1:
        return number
    shared = torch.tensor(number)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return int(shared)


def _stop_together(refusal: Exception | None) -> None:
    """If any process has a refusal, all raise it. Otherwise the rest would wait for that one for hours."""
    if _largest(int(refusal is not None)):
        raise next(other for other in gather(refusal) if other is not None)


def on_rank_zero(work: Callable[[], object], of_each_node: bool = False) -> None:
    """Do `work` once while the other processes wait. If it is refused, all of them stop."""
    rank = _local_rank() if of_each_node else ranks()[0]
    refusal = None
    try:
        if rank == 0:
            work()
    except (ValueError, OSError) as error:
        refusal = error
    _stop_together(refusal)


def share_on_node(make: Callable[[], _T]) -> _T:
    """Call `make` once on each node, and hand its tensors to the node's other processes in shared memory."""
    made: list[_T] = []
    handles: list[bytes] = []

    def make_and_pack() -> None:
        made.append(make())
        with _needing_shared_memory("lower --cache-gb"):
            # This pickler sends a tensor as a handle, which one process with the sender's key can open.
            handles.extend(bytes(ForkingPickler.dumps(made[0])) for _ in range(_local_world() - 1))

    on_rank_zero(make_and_pack, of_each_node=True)
    parcels = gather((bytes(multiprocessing.current_process().authkey), handles))
    if made:
        return made[0]
    multiprocessing.current_process().authkey, handles = parcels[ranks()[0] - _local_rank()]
    received: _T = pickle.loads(handles[_local_rank() - 1])
    return received


@contextlib.contextmanager
def _needing_shared_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not re.search(r"shared memory|shm|No space left|unable to (write|resize|mmap)", str(error)):
            raise
        raise data.Refusal(f"shared memory is full: enlarge /dev/shm (Docker: --shm-size), or {remedy}") from None


# ---- Signals ---------------------------------------------------------------------------------------

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def ignore_signals(worker: int) -> None:
    """Ctrl-C reaches the loader's workers too, and they must outlive the step in progress."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextlib.contextmanager
def catching_signals() -> Iterator[Callable[[], int]]:
    """Note Ctrl-C or SIGTERM, for the loop to ask about between steps: the signal's number, or 0."""
    noted = [0]
    before = {}
    if threading.current_thread() is threading.main_thread():  # no other thread gets signals
        for number in STOP_SIGNALS:
            before[number] = signal.signal(number, lambda number, _: noted.append(number))
    try:
        yield lambda: _largest(noted[-1])  # all processes must stop at the same step
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


# ---- Loader workers --------------------------------------------------------------------------------


def default_workers(device: torch.device) -> int:
    """Loader workers for a process. On a CPU they would only take cores from the model."""
    if device.type == "cpu":
        return 0
    cores = data.usable_cores() // _local_world()
    return min(max(cores - 1, 1), 12)


class _Guarded(torch.utils.data.Dataset[data.Batch | Exception]):
    """Batches, with a refusal handed over in a batch's place."""

    def __init__(self, batches: data.Batches) -> None:
        self.batches = batches

    def __getitem__(self, step: int) -> data.Batch | Exception:
        try:
            batch = self.batches[step]
            if torch.utils.data.get_worker_info():
                # Left to the worker's queue, this would fail in another thread, and the batch would never come.
                with _needing_shared_memory("lower --workers"):
                    for tensor in (batch.labels, *batch.crops, *batch.draws):
                        tensor.share_memory_()
            return batch
        except REFUSALS as refusal:
            return refusal


@contextlib.contextmanager
def loading(batches: data.Batches, steps: range, workers: int, device: torch.device) -> Iterator[Iterator[data.Batch]]:
    """The batches of `steps`, made ahead by workers. However the block ends, no worker is left."""
    loader = torch.utils.data.DataLoader(
        _Guarded(batches),
        batch_size=None,
        sampler=steps,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        worker_init_fn=ignore_signals,
    )

    def checked() -> Iterator[data.Batch]:
        with _needing_shared_memory("lower --workers"):  # an older torch lets the worker die of it
            for batch in iterator:
                _stop_together(batch if isinstance(batch, Exception) else None)
                yield batch

    with _needing_shared_memory("lower --workers or --cache-gb"):
        iterator: Any = iter(loader)
    try:
        yield checked()
    finally:
        if workers:  # at exit Python would send them SIGTERM, which they ignore, and then wait for ever
            iterator._shutdown_workers()
            for worker in iterator._workers:
                worker.kill()
