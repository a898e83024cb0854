"""Every use that `core` makes of torch's private API."""

import types
from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import forward_ad
from torch.distributed import _functional_collectives, device_mesh
from torch.optim.adam import _fused_adam, _multi_tensor_adam, _single_tensor_adam
from torch.optim.optimizer import _foreach_supported_types as _optimizer_types
from torch.optim.optimizer import _get_value
from torch.utils import _foreach_utils, _pytree

from hyper_parallel.core._imports import when_imported

functional_collectives = torch.ops._c10d_functional
make_wrapper = torch.Tensor._make_wrapper_subclass
no_torch_function = torch._C.DisableTorchFunctionSubclass
any_requires_grad = torch._C._any_requires_grad
call_without_torch_function: Any = torch._C._disabled_torch_function_impl
increment_version = torch._C._increment_version
is_autocast_on = torch._C._is_any_autocast_enabled
is_torch_function_on = torch._C._is_torch_function_enabled
read_step_counter = _get_value
OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
tree_map = _pytree.tree_map


def current_mesh() -> device_mesh.DeviceMesh:
    return device_mesh._mesh_resources.get_current_mesh()


def root_mesh(mesh: device_mesh.DeviceMesh) -> device_mesh.DeviceMesh:
    return mesh._get_root_mesh()


def live_groups() -> dict[dist.ProcessGroup, dict[int, int]]:
    """This rank's groups, oldest first, each with its global ranks."""
    return dist.distributed_c10d._world.pg_group_ranks


def prefer_foreach_for(tensor_type: Any) -> None:
    """Let torch's optimizers and clipping batch this type as they do plain tensors."""
    _optimizer_types.append(tensor_type)
    _foreach_utils._foreach_supported_types.append(tensor_type)


def step_without_hooks(optimizer_type: type[torch.optim.Optimizer]) -> Callable[..., object]:
    """A class's `step` as it was written. Making an instance wraps it in the step hooks."""
    step = optimizer_type.step
    while getattr(step, "hooked", False):
        step = step.__wrapped__  # type: ignore[attr-defined]
    return step


def share_optimizer_hooks(wrapper: torch.optim.Optimizer, wrapped: torch.optim.Optimizer) -> None:
    vars(wrapper).update({k: v for k, v in vars(wrapped).items() if k.endswith("_hooks")})


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Tell the schedulers made for `optimizer` that its step has run."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


@cache
def defaults_to_foreach(device: torch.device) -> bool:
    """Whether an optimizer given neither `foreach` nor `fused` batches tensors on `device`."""
    return device.type in _foreach_utils._get_foreach_kernels_supported_devices()


# What `torch.optim.adam.adam` chooses among, and the kernels that the last of them calls.
single_tensor_adam, foreach_adam, fused_adam = _single_tensor_adam, _multi_tensor_adam, _fused_adam
fused_adam_kernel, fused_adamw_kernel = torch._fused_adam_, torch._fused_adamw_


def run_backward(
    roots: tuple,
    gradients: tuple,
    keep_graph: bool = False,
    inputs: tuple = (),
    accumulate: bool = True,
) -> None:
    """The engine itself: unlike `autograd.backward`, it reduces a broadcast gradient at a root."""
    torch.autograd.graph._engine_run_backward(
        roots,
        gradients,
        keep_graph,
        False,
        inputs,
        allow_unreachable=True,
        accumulate_grad=accumulate,
    )


def group_device(group: dist.ProcessGroup | None) -> torch.device:
    """A device whose tensors `group` can send: the CPU if it can."""
    return torch.device(dist.distributed_c10d._get_object_coll_device(group) if group else "cpu")


def can_batch(group: Any, device: torch.device) -> bool:
    return group._get_backend(device).supports_coalescing


def post_together(group: Any, device: torch.device, calls: list[tuple]) -> list[list[Any]]:
    """`batch_isend_irecv` without its checks, which cost as much as a small layer.

    `calls` are (`group.send` or `group.recv`, tensor, peer). Returns, for each, a list that holds
    its work. If the backend batches, they are all the same list.
    """
    if not can_batch(group, device):
        return [[call([tensor], peer, 0)] for call, tensor, peer in calls]
    group._start_coalescing(device)
    for call, tensor, peer in calls:
        call([tensor], peer, 0)
    return [[group._end_coalescing(device)]] * len(calls)


def schema_of(op: OpOverload) -> Any:
    return op._schema


def fastest_call(op: OpOverload) -> Callable:
    """The operator's Python binding if it surely takes the same arguments: it is twice as fast."""
    name, arguments = op._schema.name.removeprefix("aten::"), op._schema.arguments
    simple = all(a.kwarg_only or str(a.type) == "Tensor" for a in arguments)
    if name in ("t", "transpose", "permute", "view", "unsqueeze", "mm", "bmm", "addmm", "cat") or (
        simple and torch.Tag.pointwise in op.tags
    ):
        return getattr(torch._C._VariableFunctions, name, None) or getattr(
            torch.Tensor, name, op._op
        )
    return op._op


def is_composite(op: OpOverload) -> bool:
    """Whether torch defines the operator only through other operators."""
    return op._can_decompose() and not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU)


def copy_lazy_flags(source: torch.Tensor, target: torch.Tensor) -> None:
    with no_torch_function():
        torch._C._set_conj(target, source.is_conj())
        torch._C._set_neg(target, source.is_neg())


def heeding_lazy_flags(kernel: Callable) -> Callable:
    """Inside `__torch_dispatch__`, the conjugations that a kernel makes would be ignored."""
    exclude, keys = torch._C._SetExcludeDispatchKeyGuard, torch._C.DispatchKey

    def run(*args: Any, **kwargs: Any) -> Any:
        with exclude(keys.Conjugate, False), exclude(keys.Negative, False):
            return kernel(*args, **kwargs)

    return run


def is_shared_gradient(grad: torch.Tensor) -> bool:
    """In a `Function.backward`: whether the engine holds `grad` for another node too."""
    return grad._use_count() > 1  # type: ignore[attr-defined]


def in_forward_ad() -> bool:
    return forward_ad._current_level >= 0


def is_watched() -> bool:
    """Whether a dispatch mode or forward-mode autograd must see each operator."""
    return torch._C._len_torch_dispatch_stack() > 0 or forward_ad._current_level >= 0


def bare_apply(function: type[torch.autograd.Function]) -> Callable:
    """`function.apply` without its set-up for `torch.func`, which takes as long as the rest."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


@cache
def skipping_override_check(function: Any) -> Callable:
    """A Python function of torch's that does not ask `__torch_function__`, while its callees do."""
    checks = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    names = {**function.__globals__, **checks}
    return types.FunctionType(function.__code__, names, None, function.__defaults__)


# Collectives on flat buffers. Torch 2.13 renamed these two.
all_gather_into = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_into = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
AsyncCollectiveTensor = _functional_collectives.AsyncCollectiveTensor
chunk_cat = torch._chunk_cat
foreach_add_ = torch._foreach_add_
flatten_tensors = torch._C._nn.flatten_dense_tensors
unflatten_tensors = torch._C._nn.unflatten_dense_tensors
foreach_copy_ = torch._foreach_copy_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm


def start_all_to_all(
    data: torch.Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup | None
) -> torch.Tensor:
    """An all-to-all whose result waits for it when first used."""
    name = (group or dist.group.WORLD).group_name  # type: ignore[union-attr]
    result = functional_collectives.all_to_all_single(data.contiguous(), received, sent, name)
    return AsyncCollectiveTensor(result)


def join_meshes(*meshes: device_mesh.DeviceMesh) -> device_mesh.DeviceMesh:
    """One mesh with the axes of all. They are disjoint slices of one root."""
    return device_mesh.DeviceMesh._concatenate(list(meshes))


# Autograd's engine, as fully_shard follows it. Nodes are numbered in the order they are made.
current_backward_id = torch._C._current_graph_task_id  # -1 outside backward.
next_node_number = torch._C._autograd._get_sequence_nr
backward_reaches_all_leaves = torch.autograd._is_checkpoint_valid
call_after_backward = torch.autograd.Variable._execution_engine.queue_callback
hidden_from_dynamo = torch._disable_dynamo
MODULE_CALL = torch.nn.Module._call_impl.__code__


def will_run_in_backward(node: torch.autograd.graph.Node) -> bool:
    """The engine's own answer leaves out the node that a backward starts from."""
    return node is torch._C._current_autograd_node() or torch._C._will_engine_execute_node(node)


def passed_over_by_dynamo(function: Any) -> Any:
    """As with torch's own `_call_impl`, what it calls is compiled and its own frame is not."""
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def wrap_compiled_call(module: torch.nn.Module, wrap: Callable[[Callable], Callable]) -> None:
    """`module.compile()` keeps the `_call_impl` of the class that the module had then."""
    if module._compiled_call_impl is not None:
        module._compiled_call_impl = wrap(module._compiled_call_impl)


def node_number(node: torch.autograd.graph.Node) -> int:
    return node._sequence_nr()


def checkpoint_frames() -> list[Any]:
    """The frames of the non-reentrant checkpoints that this forward runs in, outermost first."""
    autograd, stack = torch._C._autograd, []
    while hooks := autograd._top_saved_tensors_default_hooks(True):  # Only the top can be read.
        stack.append(hooks)
        autograd._pop_saved_tensors_default_hooks()
    frames = []
    for pack, unpack in reversed(stack):
        autograd._push_saved_tensors_default_hooks(pack, unpack)
        if getattr(pack, "__qualname__", "").startswith("_checkpoint_hook."):
            cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
            frames.append(cells["frame"].cell_contents)
    return frames


def placeholders_of(frame: Any) -> list[Any]:
    """Grows by a weak reference for each tensor that the checkpoint will have to recompute."""
    return frame.weak_holders


def call_before_recomputation(frame: Any, callback: Callable[[], None]) -> None:
    recompute = frame.recompute_fn

    def call_and_recompute(*args: Any) -> Any:
        callback()
        return recompute(*args)

    frame.recompute_fn = call_and_recompute


def may_be_in_function_forward() -> bool:
    """`autograd.Function` turns forward-mode gradients off too, which `no_grad` does not."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def shares_memory(tensor: torch.Tensor) -> bool:
    """Whether the storage has a user beside `tensor` and its own Python object."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    return tensor._base


def write_count(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def post_accumulate_hooks(param: torch.Tensor) -> dict | None:
    return param._post_accumulate_grad_hooks


def own_parameters(module: torch.nn.Module) -> dict:
    """The dict in which `module` keeps its parameters, for swapping them without its checks."""
    return module._parameters


def own_modules(module: torch.nn.Module) -> dict:
    """`module`'s children by name. Unlike `named_children`, it keeps one that is there twice."""
    return module._modules


def watch_unhooked_changes(on_parameters: Callable, on_children: Callable) -> None:
    """Show the callbacks each module that may have got some without the registration hooks."""

    def follow(owner: type, name: str, *callbacks: Callable) -> None:
        method = getattr(owner, name)

        @wraps(method)
        def followed(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            result = method(module, *args, **kwargs)
            for callback in callbacks:
                callback(module)
            return result

        setattr(owner, name, followed)

    follow(torch.nn.Module, "__setstate__", on_parameters, on_children)  # copying and loading
    follow(torch.nn.Module, "_apply", on_parameters)  # `to` and `to_empty`
    follow(torch.nn.Sequential, "insert", on_children)
    follow(torch.nn.ModuleList, "insert", on_children)


def rename_flat_optimizer_state(on_get: Callable, on_set: Callable) -> None:
    """Pass (model, flattened state) through these in torch's `get_` and `set_state_dict`."""

    def wrap(module: Any) -> None:
        get, load = module._get_optim_state_dict, module._load_optim_state_dict

        def renaming_get(model: Any, optimizers: Any, info: Any) -> dict:
            return on_get(model, get(model, optimizers, info))

        def renaming_load(model: Any, optimizers: Any, state: dict, info: Any) -> None:
            load(model, optimizers, on_set(model, state), info)

        module._get_optim_state_dict, module._load_optim_state_dict = renaming_get, renaming_load

    _extend_state_dict(wrap)


def wrap_full_state_dict_option(gather: Callable, distribute: Callable) -> None:
    """Pass each function behind `StateDictOptions(full_state_dict=True)` through a wrapper."""

    def wrap(module: types.ModuleType) -> None:
        functions = vars(module)
        functions["_gather_state_dict"] = partial(gather, functions["_gather_state_dict"])
        for name in ("_distribute_state_dict", "_broadcast_state_dict"):
            functions[name] = partial(distribute, functions[name])

    _extend_state_dict(wrap)


# Importing it here would take most of a second, and bring in torch's DTensor and FSDP.
_extend_state_dict = partial(when_imported, "torch.distributed.checkpoint.state_dict")
