"""A pretend GPU for a CPU build of torch: its tensors say that they are on "cuda", and hold CPU data.

    PYTHONPATH=tests pytest -p pretend_gpu -k cuda
    python tests/pretend_gpu.py train.py dcap --device cuda

torch's own CUDA code paths then run: autocast's rules, GradScaler, fused optimisers and DDP. As on a real
GPU, these are errors: mixing devices, `.numpy()`, a CPU generator, a fused optimiser's tensors with different
strides, and waiting for the device under `torch.cuda.set_sync_debug_mode("error")`.

No CUDA kernel, NCCL call or Triton code runs. Importing this file changes torch for the whole process.
It uses torch's internals, so it needs g++ and the version in `test_pretend_gpu.py`.
"""

# ruff: noqa: E402

import ctypes
import importlib.util
import os
import runpy
import subprocess
import sys
import tempfile
import types
from pathlib import Path

# ---- 1. Before torch is imported, tell its C++ side that CUDA is built in --------------------------

HOOKS = b"""
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  bool isBuilt() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  void init() const override {}
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}

// Eight devices, whose streams and events do nothing.
struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::DeviceIndex deviceCount() const noexcept override { return 8; }
  c10::Stream getStream(c10::Device d) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, d); }
  c10::Stream getDefaultStream(c10::Device d) const override { return getStream(d); }
  c10::Stream getStreamFromGlobalPool(c10::Device d, bool) const override { return getStream(d); }
  c10::Stream exchangeStream(c10::Stream s) const noexcept override { return s; }
  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};
static c10::impl::DeviceGuardImplRegistrar guard(c10::kCUDA, new Guard);
"""


def compile_hooks(folder):
    """Compile `HOOKS` against the installed torch, and return the library's path."""
    root = Path(importlib.util.find_spec("torch").origin).parent
    library = f"{folder}/hooks.so"
    source_flags = ["-std=c++20", "-shared", "-fPIC", "-xc++", "-", f"-I{root}/include"]
    link_flags = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-lc10", "-ltorch_cpu"]
    subprocess.run(["g++", *source_flags, *link_flags, "-o", library], input=HOOKS, check=True)
    return library


if "PRETEND_GPU_HOOKS" not in os.environ:  # child processes reuse their parent's library
    build_folder = tempfile.TemporaryDirectory()
    os.environ["PRETEND_GPU_HOOKS"] = compile_hooks(build_folder.name)
ctypes.CDLL(os.environ["PRETEND_GPU_HOOKS"])

import torch
import torch._dynamo  # this must look at torch.cuda before we replace its functions
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

# ---- 2. A tensor that says "cuda" ------------------------------------------------------------------

state = types.SimpleNamespace(current_device=0, sync_debug_mode="default")


class CudaTensor(torch.Tensor):
    """A wrapper with a CUDA device and no memory of its own. The values are in the CPU tensor `inner`."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, index):
        self = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), inner.storage_offset(), dtype=inner.dtype, device=f"cuda:{index}"
        )
        self.inner = inner
        return self

    def __repr__(self):
        return f"cuda({self.inner})"

    def __reduce_ex__(self, protocol):
        return self.inner.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        return memo.setdefault(id(self), self.detach().clone().requires_grad_(self.requires_grad))

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, **_):
        raise TypeError("can't convert cuda device type tensor to numpy")

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {})


class CatchNewTensors(TorchDispatchMode):
    """Operators such as `torch.zeros(device="cuda")` have no `CudaTensor` among their inputs, so catch them all."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {})


class Generator(torch.Generator):
    """Makes CPU generators, and remembers which of them were asked for on "cuda"."""

    on_cuda = set()

    def __new__(cls, device="cpu"):
        generator = torch._C.Generator()
        if torch.device(device).type == "cuda":
            cls.on_cuda.add(generator._cdata)
        else:
            cls.on_cuda.discard(generator._cdata)  # a freed generator's address may be reused
        return generator


# ---- 3. Running an operator ------------------------------------------------------------------------


def dispatch(operator, args, kwargs):
    """Check an operator's call as CUDA would, and run it on the CPU tensors inside its arguments."""
    arguments = tree_leaves((args, kwargs))
    on_gpu = [x for x in arguments if isinstance(x, CudaTensor)]
    asked_device = kwargs.get("device")
    if not on_gpu and (asked_device is None or asked_device.type != "cuda"):
        return operator(*args, **kwargs)

    name = operator.overloadpacket.__name__
    device = asked_device or on_gpu[0].device  # of the result
    if name == "copy_":
        device = args[0].device
        check_copy(args[1].device, device, non_blocking=kwargs.get("non_blocking") or args[2:] == (True,))
    elif name == "_to_copy":
        check_copy(args[0].device, device, non_blocking=kwargs.get("non_blocking"))
    else:
        check_devices(operator, args, arguments)
        check_waiting(name, args)
    check_generators(arguments)
    if name in ("_fused_sgd_", "_fused_adamw_"):
        check_strides(args[:3] if name == "_fused_sgd_" else args[:4])

    cpu_args, cpu_kwargs = tree_map(lambda x: x.inner if isinstance(x, CudaTensor) else x, (args, kwargs))
    if asked_device:
        cpu_kwargs["device"] = torch.device("cpu")
    if name in ("_softmax", "_log_softmax") and cpu_args[2]:  # only CUDA's kernel can turn half into float
        cpu_args = cpu_args[0].float(), cpu_args[1], False
    result = operator(*cpu_args, **cpu_kwargs)
    if device.type != "cuda":
        return result

    result = wrap(result, operator, on_gpu, state.current_device if device.index is None else device.index)
    if operator.is_view or torch.Tag.inplace_view in operator.tags:
        return return_and_correct_aliasing(operator, args, kwargs, result)
    return result


def wrap(result, operator, inputs, index):
    """Put the tensors in `result` on the GPU. An operator that works in place returns the wrappers it was given."""
    works_in_place = operator._schema.is_mutable or operator.namespace == "c10d"
    wrappers = {id(x.inner): x for x in inputs} if works_in_place else {}

    def wrap_one(x):
        if not isinstance(x, torch.Tensor):
            return x
        return wrappers[id(x)] if id(x) in wrappers else CudaTensor(x, index)

    return tree_map(wrap_one, result)


# ---- 4. What a real GPU would refuse ---------------------------------------------------------------

# These operators hand a value or a shape back to the CPU, which must wait for the GPU to compute it.
WAITING = "_local_scalar_dense nonzero equal bincount _unique2 masked_select _linalg_eigh _linalg_check_errors".split()


def wait(reason):
    if state.sync_debug_mode == "error":
        raise RuntimeError(f"called a synchronizing CUDA operation: {reason}")


def is_indexing(name):
    return name == "index" or name.startswith(("index_put", "_index_put"))


def check_copy(source, target, non_blocking):
    if source.type != target.type and not non_blocking:
        wait(f"copy to {target.type}")


def check_waiting(name, args):
    indexes_by_mask = is_indexing(name) and any(x is not None and x.dtype == torch.bool for x in args[1])
    if name in WAITING or indexes_by_mask:
        wait(name)


def check_devices(operator, args, arguments):
    """All tensors must be on one GPU. Only scalars may be on the CPU, and indices, at the price of a wait."""
    tensors = [x for x in arguments if isinstance(x, torch.Tensor)]
    gpus = {x.device for x in tensors if isinstance(x, CudaTensor)}
    on_cpu = [x for x in tensors if not isinstance(x, CudaTensor) and x.ndim]
    if not gpus:
        return

    if on_cpu and is_indexing(operator.overloadpacket.__name__) and isinstance(args[0], CudaTensor):
        values_are_on_cpu = any(x is value for x in on_cpu for value in args[2:])
        if not values_are_on_cpu:
            wait("an index on the CPU")
            return
    writes_to_cpu = operator._schema.is_mutable and not isinstance(tensors[0], CudaTensor)
    if len(gpus) > 1 or on_cpu or writes_to_cpu:
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")


def check_generators(arguments):
    if any(isinstance(x, torch._C.Generator) and x._cdata not in Generator.on_cuda for x in arguments):
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")


def check_strides(tensor_lists):
    """A fused optimiser needs a weight, its gradient and its moments to have one memory layout."""

    def layout(x):
        return tuple(stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1)

    for tensors in zip(*tensor_lists, strict=False):
        if len(set(map(layout, tensors))) > 1:
            raise RuntimeError("a fused optimiser got tensors with different strides")


# ---- 5. Replacing torch's own functions ------------------------------------------------------------


def do_nothing(*_, **__):
    pass


def install():
    vars(torch.cuda).update(
        _lazy_init=do_nothing,
        synchronize=do_nothing,
        is_available=lambda: True,
        is_bf16_supported=lambda including_emulation=True: True,
        is_current_stream_capturing=lambda: False,
        device_count=lambda: 8,
        current_device=lambda: state.current_device,
        set_device=lambda device: setattr(state, "current_device", device.index),
        set_sync_debug_mode=lambda mode: setattr(state, "sync_debug_mode", mode),
        get_device_name=lambda _=None: "pretend GPU",
        get_device_capability=lambda _=None: (9, 0),
        max_memory_allocated=lambda: 0,
    )
    vars(torch.accelerator).update(
        is_available=lambda: True,
        current_accelerator=lambda **_: torch.device("cuda"),
        current_device_index=lambda: 0,
        set_device_index=do_nothing,
    )
    torch.Generator = Generator
    torch.Tensor.pin_memory = lambda self, *_: self.clone()

    torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor(..., device="cuda")` then copies from the CPU
    torch.autograd.set_multithreading_enabled(False)  # a backward thread for the GPU would not have our mode
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # a parameter cannot change its class in place
    sys.modules["torch.optim.optimizer"]._foreach_supported_types.append(CudaTensor)

    dist.Logger.set_runtime_stats_and_log = do_nothing  # it times DDP with CUDA events
    init_process_group = dist.init_process_group
    dist.init_process_group = lambda backend, **options: init_process_group(backend.replace("nccl", "gloo"), **options)
    CatchNewTensors().__enter__()


install()

if __name__ == "__main__":  # run the script that follows on the command line
    sys.argv = sys.argv[1:]
    sys.modules["pretend_gpu"] = sys.modules["__main__"]
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    runpy.run_path(sys.argv[0], run_name="__main__")
