"""A strict stand-in for an accelerator, made of the CPU's kernels.

Its tensors are plain `Tensor`s with real values. As on CUDA, they mix only with 0-D tensors and
indices from the CPU, and their backward pass runs on a thread of its own. Each wait for the host is
logged. `install` cannot be undone and memory is never freed, so it needs a process of its own.
"""

import contextlib
import functools
import traceback
import types

import torch
from torch.utils import _pytree as pytree
from torch.utils import backend_registration

NAME = "standin"
CAN_INSTALL = hasattr(backend_registration, "_setup_privateuseone_for_python_backend")

aten = torch.ops.aten
_state = types.SimpleNamespace(waits=[], has_float64=True, kept=[], pinned=set(), library=None)

# These only describe memory, so the CPU's kernels serve any device.
_VIEWS = """as_strided as_strided_ view _reshape_alias unfold view_as_real view_as_complex set_
    is_set_to""".split()
_INDEXING = ("index", "index_put_", "_index_put_impl_")
# Python is handed a number where these have a tensor, and must choose the overload again.
_TAKE_NUMBERS = "remainder fmod bitwise_and bitwise_or bitwise_xor xlogy copysign".split()
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@contextlib.contextmanager
def counting_waits():
    """Give a list, which gains the cause and the place of each wait inside the block."""
    _state.waits = []
    try:
        yield _state.waits
    finally:
        _state.waits = []


@contextlib.contextmanager
def no_waits():
    with counting_waits() as waits:
        yield
    assert not waits, f"{len(waits)} waits for the host: {sorted(set(waits))}"


@contextlib.contextmanager
def no_float64():
    """Refuse float64 on the device, as Apple's MPS does."""
    _state.has_float64 = False
    try:
        yield
    finally:
        _state.has_float64 = True


def _wait(cause):
    places = (
        f"{frame.f_globals.get('__name__')}:{line}" for frame, line in traceback.walk_stack(None)
    )
    place = next((x for x in places if x.startswith("treetensor")), "the caller")
    _state.waits.append(f"{cause} in {place}")


def _memory_of(tensor, device):
    """The arguments of `set_` that put a tensor of `device` on the memory of `tensor`."""
    storage = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device(device), storage.nbytes()
    )
    return storage, tensor.storage_offset(), tensor.shape, tensor.stride()


def _point_at(tensor, host):
    if not _state.has_float64 and host.dtype in (torch.float64, torch.complex128):
        raise TypeError("This device has no float64.")
    _state.kept.append(host.untyped_storage())
    _cpu_kernel(aten.set_.source_Storage_storage_offset, tensor, *_memory_of(host, f"{NAME}:0"))
    return tensor


def _cpu_kernel(operator, *args, **kwargs):
    return operator._op_dk(torch._C.DispatchKey.CPU, *args, **kwargs)


def _as_device(value):
    if not isinstance(value, torch.Tensor):
        return value
    return _point_at(torch._C._acc.create_empty_tensor((0,), value.dtype), value)


def _as_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not isinstance(value, torch.Tensor) or value.is_cpu:
        return value
    if not value.numel():
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="cpu")
    host = torch.empty(0, dtype=value.dtype, device="cpu").set_(*_memory_of(value, "cpu"))
    torch._C._set_conj(host, value.is_conj())
    torch._C._set_neg(host, value.is_neg())
    return host


def _check_call(operator, args, kwargs):
    """Refuse what CUDA would refuse, and log where it would wait."""
    name = operator._opname
    tensors = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    if any(x.is_cpu and x.ndim for x in tensors):
        if name not in _INDEXING or args[0].is_cpu:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {operator}")
        _wait("an index from the host")
    if name in _INDEXING:
        if any(x is not None and x.dtype == torch.bool for x in args[1]):
            _wait("a mask as an index")
    elif _READS_VALUES.intersection(operator.tags):
        _wait(name)


def _run(operator, *args, **kwargs):
    name = operator._opname
    if name in _VIEWS:
        return _cpu_kernel(operator, *args, **kwargs)
    if name == "_efficientzerotensor":
        return _as_device(torch.zeros(args[0], dtype=kwargs.get("dtype"), device="cpu"))
    if name == "resize_":
        host = torch.empty(args[1], dtype=args[0].dtype, device="cpu")
        return args[0] if host.shape == args[0].shape else _point_at(args[0], host)

    _check_call(operator, args, kwargs)
    given, structure = pytree.tree_flatten((args, kwargs))
    hosts = [_as_host(x) for x in given]
    args, kwargs = pytree.tree_unflatten(hosts, structure)
    if name in _TAKE_NUMBERS and not kwargs:
        operator = operator.overloadpacket
    with torch._C._AutoDispatchBelowAutograd():
        result = operator(*args, **kwargs)

    def back(value):  # an argument that was written to comes back as itself
        for tensor, host in zip(given, hosts):
            if host is value and isinstance(tensor, torch.Tensor) and not tensor.is_cpu:
                return tensor if tensor.shape == host.shape else _point_at(tensor, host)
        return _as_device(value)

    return pytree.tree_map(back, result)


def _copy_from(source, target, non_blocking=False):
    if source.is_cpu != target.is_cpu and not non_blocking:
        _wait("a copy to the host" if target.is_cpu else "a copy to the device")
    _as_host(target).copy_(_as_host(source))
    return target


def _fused_lstm_cell(inputs, hiddens, cell, input_bias=None, hidden_bias=None):
    """torch picks this kernel on CUDA and here. It has no forward mode."""
    total = sum(_as_host(x) for x in (inputs, hiddens, input_bias, hidden_bias) if x is not None)
    enter, keep, new, leave = total.chunk(4, 1)
    enter, keep, new, leave = gates = enter.sigmoid(), keep.sigmoid(), new.tanh(), leave.sigmoid()
    cell = keep * _as_host(cell) + enter * new
    return _as_device(leave * cell.tanh()), _as_device(cell), _as_device(torch.cat(gates, 1))


def _pin_memory(tensor, device=None):
    """As in torch, the copy has the same strides, so an expanded tensor is refused."""
    pinned = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)
    _state.kept.append(pinned)
    _state.pinned.add(pinned.untyped_storage().data_ptr())
    return pinned


def _is_pinned(tensor, device=None):
    return tensor.untyped_storage().data_ptr() in _state.pinned


def _borrowed_operators():
    """The operators that need a kernel for each device."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        if not full_name.startswith("aten::") or name == "_fused_sdp_choice":
            continue
        if name in ("convolution", "convolution_backward") or (
            has_kernel(full_name, "CPU") and not has_kernel(full_name, "CompositeImplicitAutograd")
        ):
            yield getattr(getattr(aten, name), overload or "default")


def install():
    """Register the device with torch, and return it."""
    module = types.SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        current_device=lambda: 0,
        device_count=lambda: 1,
        get_amp_supported_dtype=lambda: [torch.bfloat16],
        # It draws from the CPU's stream, so both give the same numbers.
        _is_in_bad_fork=lambda: False,
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=0: torch.get_rng_state(),
        set_rng_state=lambda state, device=0: torch.set_rng_state(state),
    )
    backend_registration._setup_privateuseone_for_python_backend(NAME, backend_module=module)
    _state.library = torch.library.Library("aten", "IMPL")

    def register(operator, kernel, key="PrivateUse1"):
        def unseen(*args, **kwargs):
            with torch._C.DisableTorchFunction():
                return kernel(*args, **kwargs)

        _state.library.impl(operator, unseen, key)

    for operator in _borrowed_operators():
        register(operator, functools.partial(_run, operator))
    register("_copy_from", _copy_from)
    register("_thnn_fused_lstm_cell", _fused_lstm_cell)
    register("_pin_memory", _pin_memory, "CPU")
    register("is_pinned", _is_pinned, "CPU")
    return torch.device(NAME, 0)
