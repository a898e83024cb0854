"""The private parts of `torch.distributed` that a rank process reads or replaces for good."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FakeProcessGroup
from torch.distributed import distributed_c10d as c10d

_REDUCING_METHODS = ("allreduce", "reduce", "_reduce_scatter")


def live_groups() -> list[dist.ProcessGroup]:
    return list(c10d._world.pg_names)


def show_backend_as(group: dist.ProcessGroup, name: str) -> None:
    """Set what `dist.get_backend` says."""
    c10d._world.pg_map[group] = (name, c10d._world.pg_map[group][1])


def wrap_group_creation(create: Callable[[Callable[..., Any], dict[str, Any]], Any]) -> None:
    """Every group, on members and others alike, is made by `create(original, arguments)`."""
    original = c10d._new_process_group_helper
    names = list(inspect.signature(original).parameters)

    def helper(*args: Any, **kwargs: Any) -> Any:
        return create(original, {**dict(zip(names, args, strict=False)), **kwargs})

    c10d._new_process_group_helper = helper


def replace_rendezvous(store: dist.Store, own_rank: int, own_size: int) -> None:
    """Whatever address `init_process_group` is given, the ranks meet in `store`."""

    def meet(url: str, rank: int = -1, world_size: int = -1, **_: Any) -> Any:
        yield store, own_rank if rank < 0 else rank, own_size if world_size < 0 else world_size

    c10d.rendezvous = meet


def forget_meshes() -> None:
    """Empty the caches of torch that hold meshes, and through them the names of groups."""
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor import DTensor, _redistribute

        propagator = DTensor._op_dispatcher.sharding_propagator
        propagator.propagate_op_sharding.cache_clear()
        torch._C._clear_DTensor_sharding_propagator_cache()
        _redistribute._gen_transform_infos.cache_clear()
        _redistribute.clear_redistribute_planner_cache()
        propagator._propagate_tensor_meta_cached.cache_clear()
    compiled = sys.modules.get("torch._dynamo.convert_frame")
    if compiled is not None and compiled.input_codes.seen:
        torch._dynamo.reset()


def register_inert_backend(name: str, batching: bool) -> None:
    """Register a backend that gives groups a rank and a size, and does nothing itself."""

    def create(options: Any, _: Any) -> Any:
        return FakeProcessGroup._create_internal(options.group_rank, options.group_size)

    devices = ["cpu", "cuda", *(["npu"] if hasattr(torch, "npu") else [])]
    dist.Backend.register_backend(name, create, extended_api=True, devices=devices)
    FakeProcessGroup.supports_coalescing = batching  # type: ignore[assignment]


def wrap_coalescing(start: Callable[[Any], bool], end: Callable[[Any], Any]) -> None:
    """The dispatcher sees no batch boundaries. A false result leaves the call to torch."""
    group: Any = dist.ProcessGroup
    own_start, own_end = group._start_coalescing, group._end_coalescing

    def start_coalescing(self: Any, device: torch.device) -> None:
        if not start(self):
            own_start(self, device)

    group._start_coalescing = start_coalescing
    group._end_coalescing = lambda self, device: end(self) or own_end(self, device)


def wrap_reducing_methods(thread: Any) -> None:
    """While such a method runs, `thread.reduce_op` is its `ReduceOp`.

    The dispatcher's boxed one is slow to read, and hides the factor of a PREMUL_SUM.
    """

    def wrap(method: Any) -> Any:
        def reducing(self: Any, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            for argument in (*args[1:], *kwargs.values()):
                op = getattr(argument, "reduceOp", argument)
                if type(op) is dist.ReduceOp:
                    thread.reduce_op = op
            try:
                return method(self, *args, **kwargs)
            finally:
                thread.reduce_op = None

        return reducing

    for name in dir(dist.ProcessGroup):
        if name.startswith(_REDUCING_METHODS):
            setattr(dist.ProcessGroup, name, wrap(getattr(dist.ProcessGroup, name)))


def premul_factor(op: Any) -> Any:
    return op.__getstate__()[1]


def before_shutdown(notify: Callable[[dist.ProcessGroup], None]) -> None:
    original = dist.ProcessGroup.shutdown

    def shutdown(self: dist.ProcessGroup) -> None:
        notify(self)
        original(self)

    dist.ProcessGroup.shutdown = shutdown  # type: ignore[method-assign]


def keep_join_handles() -> None:
    """DDP's reducer reads the handle of `Join`'s all-reduce for as long as it lives."""
    reducer: Any = dist.Reducer
    original = reducer._set_forward_pass_work_handle
    latest: dict[int, dist.Work] = {}

    def set_handle(self: Any, work: dist.Work, static_size: bool) -> None:
        latest[id(self)] = work
        original(self, work, static_size)

    reducer._set_forward_pass_work_handle = set_handle


def before_collecting_futures(prepare: Callable[[list[Any]], None]) -> None:
    """`torch.futures.wait_all` and `collect_all` look at futures from C++."""
    original = torch._C._collect_all

    def collect_all(futures: list[Any]) -> Any:
        prepare(futures)
        return original(futures)

    torch._C._collect_all = collect_all
