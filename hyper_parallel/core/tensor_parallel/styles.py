"""The styles that shard a module's parameters."""

import abc
import functools
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional

from hyper_parallel.core.dtensor import DTensor, Placement, Shard, distribute_tensor
from hyper_parallel.core.dtensor.dtensor import cross
from hyper_parallel.core.dtensor.placements import REPLICATE, SUM

from .region import Region, layout_of

_LAST = Shard(-1)


class ParallelStyle(abc.ABC):
    src_data_rank: int | None = 0

    def check(self, module: nn.Module, path: str) -> None:  # noqa: B027
        """Refuse a module that the style cannot take, before any module is changed."""

    @abc.abstractmethod
    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module: ...

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


def one_placement(name: str, value: Any, default: Placement) -> Placement:
    if isinstance(value, (list, tuple)) and len(value) == 1:
        value = value[0]
    if not isinstance(value or default, Placement):
        raise TypeError(f"{name} takes one placement from hyper_parallel, not {value!r}")
    return value or default


def _enter(
    region: Region,
    given: Placement,
    needed: Placement,
    module: nn.Module,
    args: tuple,
    kwargs: dict,
) -> tuple[tuple, dict]:
    first = next(iter((*args, *kwargs.values())), None)
    if not isinstance(first, Tensor):
        raise TypeError(f"a parallel {type(module).__name__} takes a tensor first, not {first!r}")
    source = region.layout(first, given, getattr(module, "in_features", None))
    first = region.convert(first, source, needed, to_plain=False)
    return ((first, *args[1:]), kwargs) if args else ((), {**kwargs, next(iter(kwargs)): first})


def _leave(
    region: Region, wanted: Placement | None, to_plain: bool, module: nn.Module, _: Any, output: Any
) -> Any:
    if not isinstance(output, DTensor):
        return output
    return region.convert(output, output._layout, wanted or output.placements[0], to_plain)


def _shard_of(parameter: Any, placement: Placement | None = None) -> Any:
    if parameter is None:
        return None
    layout = parameter._layout
    target = layout_of(layout.grid, placement, layout.shape) if placement else layout
    return cross(parameter, layout, target, to_plain=True)


class _MatrixStyle(ParallelStyle):
    """Shards the weight of a `Linear` or an `Embedding`."""

    _defaults: tuple[Placement, Placement]
    _linear_weight: Placement
    _linear_bias: Placement
    _linear_input: Placement
    _embedding_weight: Placement

    def __init__(
        self,
        *,
        input_layouts: Placement | None = None,
        output_layouts: Placement | None = None,
        use_local_output: bool = True,
    ) -> None:
        self.input_layouts = (one_placement("input_layouts", input_layouts, self._defaults[0]),)
        self.output_layouts = (one_placement("output_layouts", output_layouts, self._defaults[1]),)
        self.use_local_output = use_local_output

    def check(self, module: nn.Module, path: str) -> None:
        if not isinstance(module, (nn.Linear, nn.Embedding)):
            raise NotImplementedError(
                f"{type(self).__name__} takes nn.Linear and nn.Embedding, but {path!r} is a "
                f"{type(module).__name__}; name the layers inside it in the plan"
            )

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        region, is_linear = Region.of(device_mesh), isinstance(module, nn.Linear)
        placed = {"weight": self._linear_weight if is_linear else self._embedding_weight}
        for name, _ in list(module.named_parameters(recurse=False)):
            placement = placed.get(name, self._linear_bias if name == "bias" else REPLICATE)
            region.shard(module, name, placement, self.src_data_rank)
        if type(module) is nn.Linear and "forward" not in vars(module):
            # On plain shards throughout: three autograd functions, where hooks would take seven.
            module.forward = functools.partial(self._linear, region, module)  # type: ignore[method-assign]
            return module
        needed = self._linear_input if is_linear else REPLICATE
        enter = functools.partial(_enter, region, self.input_layouts[0], needed)
        module.register_forward_pre_hook(enter, with_kwargs=True)
        leave = functools.partial(_leave, region, self.output_layouts[0], self.use_local_output)
        module.register_forward_hook(leave)
        return module

    def _linear(self, region: Region, module: nn.Linear, input: Tensor) -> Tensor:
        weight = module.weight
        if not isinstance(weight, DTensor) or weight._layout.placements != (self._linear_weight,):
            raise RuntimeError(
                f"{type(self).__name__} needs a weight placed as {self._linear_weight} on its own "
                f"mesh, not {getattr(weight, 'placements', 'a plain tensor')}; call the module "
                "that fully_shard was applied to, or give it a DTensor like the old weight"
            )
        local, placement = self._multiply(region, module, input, weight)
        source = layout_of(region.grid, placement, (*local.shape[:-1], weight._layout.shape[0]))
        return region.convert(local, source, self.output_layouts[0], self.use_local_output)

    @abc.abstractmethod
    def _multiply(
        self, region: Region, module: nn.Linear, input: Tensor, weight: DTensor
    ) -> tuple[Tensor, Placement]: ...


class ColwiseParallel(_MatrixStyle):
    """Each rank makes some of the output features from the whole input."""

    _defaults = (REPLICATE, _LAST)
    _linear_weight = _linear_bias = Shard(0)
    _linear_input = REPLICATE
    _embedding_weight = Shard(1)

    def _multiply(
        self, region: Region, module: nn.Linear, input: Tensor, weight: DTensor
    ) -> tuple[Tensor, Placement]:
        whole = region.gather(input, self.input_layouts[0], module)
        return functional.linear(whole, _shard_of(weight), _shard_of(module.bias)), _LAST


class RowwiseParallel(_MatrixStyle):
    """Each rank makes a term of the output from part of the input or of the vocabulary."""

    _defaults = (_LAST, REPLICATE)
    _linear_weight = Shard(1)
    _linear_bias = REPLICATE
    _linear_input = _LAST
    _embedding_weight = Shard(0)

    def _multiply(
        self, region: Region, module: nn.Linear, input: Tensor, weight: DTensor
    ) -> tuple[Tensor, Placement]:
        region.forget()
        source = region.layout(input, self.input_layouts[0], weight._layout.shape[1])
        shard = region.convert(input, source, _LAST, to_plain=True)
        return functional.linear(shard, _shard_of(weight), _shard_of(module.bias, SUM)), SUM


class SequenceParallel(ParallelStyle):
    """Replicates a norm or a dropout, and runs it on a shard of the sequence."""

    def __init__(self, *, sequence_dim: int = 1, use_local_output: bool = False) -> None:
        self.sequence_sharding = (Shard(sequence_dim),)
        self.use_local_output = use_local_output

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        region, [sequence] = Region.of(device_mesh), self.sequence_sharding
        for child in module.modules():
            for name, _ in list(child.named_parameters(recurse=False)):
                region.shard(child, name, REPLICATE, self.src_data_rank)
            for name, buffer in list(child.named_buffers(recurse=False)):
                setattr(
                    child,
                    name,
                    distribute_tensor(buffer, device_mesh, src_data_rank=self.src_data_rank),
                )
        enter = functools.partial(_enter, region, sequence, sequence)
        module.register_forward_pre_hook(enter, with_kwargs=True)
        module.register_forward_hook(functools.partial(_leave, region, None, self.use_local_output))
        return module
