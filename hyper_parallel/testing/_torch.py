"""The private parts of torch that the harness uses, in one place."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.distributed import distributed_c10d as c10d
from torch.jit._builtins import _find_builtin, _register_builtin
from torch.optim.optimizer import _get_value
from torch.utils import _device, _python_dispatch

from hyper_parallel.testing.source import RUN_BACKWARD

Function = TypeVar("Function", bound=Callable[..., Any])

TRACING_TENSORS = (FakeTensor, FunctionalTensor)
HigherOrderOperator = torch._ops.HigherOrderOperator
read_step_counter = _get_value
without_torch_function = torch._C.DisableTorchFunction
current_autograd_node = torch._C._current_autograd_node
current_backward_id = torch._C._current_graph_task_id
next_node_number = torch._C._autograd._get_sequence_nr
no_dispatch = torch._C._DisableTorchDispatch

_DDP_MODULES = ("torch.nn.parallel.", "torch.distributed.algorithms.")
_META = torch.DispatchKey.Meta
_BELOW_BACKEND_SELECT = torch._C._dispatch_keyset_full_after(torch.DispatchKey.BackendSelect)


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A mode under which `torch.compile` still compiles. Hide its handler from Dynamo."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch's way to skip costs a microsecond a call.


def hidden_from_dynamo(function: Function) -> Function:
    """Dynamo compiles neither `function` nor what it calls. This costs nothing per call."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def passed_over_by_dynamo(function: Function) -> Function:
    """Dynamo leaves `function` alone, and still compiles what it calls."""
    strategy = eval_frame._FrameExecStrategy(
        eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
    )
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def wrap_module_call(module: Any, wrap: Callable[..., Any], *first: Any) -> Callable[[], None]:
    """Run `module`, with its hooks, as `wrap(*first, call, ...)`, and return how to undo that.

    This takes the slot of `Module.compile`, which `deepcopy` and `pickle` leave out.
    """
    slots, slot = vars(module), "_compiled_call_impl"
    before = slots.get(slot)
    slots[slot] = wrapper = functools.partial(wrap, *first, before or module._call_impl)

    def unwrap() -> None:
        if slots.get(slot) is wrapper:
            del slots[slot]
            if before:
                slots[slot] = before

    return unwrap


def inside_backward_call() -> bool:
    """Whether this very thread called `backward`, and is not only a worker of the engine."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != RUN_BACKWARD:
        frame = frame.f_back
    return frame is not None


def functional_collective_keys() -> dict[Any, Any]:
    """Each functional collective's op packet, and the one that `CommDebugMode` counts it under."""
    importlib.import_module("torch.distributed._functional_collectives")
    keys = {torch.ops._dtensor.shard_dim_alltoall: torch.ops._dtensor.shard_dim_alltoall}
    for space in (torch.ops._c10d_functional, torch.ops._c10d_functional_autograd):
        for plain in (
            *("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor"),
            *("all_to_all_single", "broadcast", "isend", "irecv"),
        ):
            for suffix in ("", "_", "_out", "_coalesced", "_coalesced_"):
                name = plain + ("_coalesced" if "coalesced" in suffix else "")
                if hasattr(space, plain + suffix) and hasattr(torch.ops.c10d_functional, name):
                    keys[getattr(space, plain + suffix)] = getattr(torch.ops.c10d_functional, name)
    return keys


def dispatch_disabled() -> bool:
    """Whether this thread is inside `_DisableTorchDispatch`."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)


def has_own_dispatch(cls: type[torch.Tensor]) -> bool:
    return cls.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def node_number(node: Any) -> int:
    """Autograd numbers its nodes in the order in which the forward pass made them."""
    return node._sequence_nr()


def operator_schema(operator: Any) -> torch.FunctionSchema:
    return operator._schema


def operator_entry(operator: Any) -> Callable[..., Any]:
    """What calling `operator` calls, less one Python frame."""
    return operator._op


def composite_kernel(operator: Any) -> Callable[..., Any] | None:
    """The kernel that does `operator` by calling other operators, if it has one."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    if not torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key):
        return None
    return lambda *args, **kwargs: operator._op_dk(key, *args, **kwargs)


def with_lazy_views(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """Inside a dispatch mode torch ignores the lazy `conj()` views that a kernel makes itself."""
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard

    def call(*args: Any, **kwargs: Any) -> Any:
        with exclude(keys.Conjugate, False), exclude(keys.Negative, False):
            return kernel(*args, **kwargs)

    return call


def unregister(library: torch.library.Library) -> None:
    library._destroy()


def treat_as_builtin(stand_in: Callable[..., Any], original: Callable[..., Any]) -> None:
    """Have TorchScript and `with torch.device(...)` go on knowing a function that is replaced."""
    _device._device_constructors()
    if name := _find_builtin(original):
        _register_builtin(stand_in, name)


def is_meta(keys: Any) -> bool:
    return keys.has(_META)


def redispatch(packet: Any, keys: Any, args: tuple[Any, ...], **kwargs: Any) -> Any:
    return packet.default._handle.redispatch_boxed(keys & _BELOW_BACKEND_SELECT, *args, **kwargs)


def result_count(packet: Any) -> int:
    return len(packet.default._schema.returns)


def inside_blocking_p2p() -> bool:
    """Whether `dist.send` or `dist.recv` made this call: the operator does not say."""
    frame: Any = sys._getframe(2)
    while frame is not None and frame.f_globals is not c10d.__dict__:
        frame = frame.f_back
    while frame is not None and frame.f_globals is c10d.__dict__:
        if frame.f_code.co_name in ("send", "recv"):
            return True
        frame = frame.f_back
    return False


def may_be_read_by_ddp() -> bool:
    """Whether a future made now can reach DDP's reducer, which waits for it in C++."""
    frame: Any = sys._getframe(1)
    while frame is not None and not frame.f_globals.get("__name__", "").startswith(_DDP_MODULES):
        frame = frame.f_back
    return frame is not None or current_backward_id() >= 0


def version(tensor: torch.Tensor) -> int:
    return tensor._version


def unwaited_functional_calls() -> int:
    return torch._C._distributed_c10d._get_work_registry_size()


def inside_pipelining_warm_up() -> bool:
    """Whether torch 2.11's pipelining is connecting the stages, with values that nobody reads."""
    frame: Any = sys._getframe(1)
    while frame is not None and not frame.f_code.co_name.startswith("_initialize_stage"):
        frame = frame.f_back
    return frame is not None and frame.f_globals["__name__"].startswith("torch.")
