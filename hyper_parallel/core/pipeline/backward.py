"""Backward through one stage, whole or in two halves.

Note [Splitting backward]
The input path is the part of the graph that leads to the stage's inputs. A fork is a node on it
with an edge that leaves it, such as a matmul with its edge to the weight. The input half runs
the path alone, and keeps the gradient that reaches each fork. The weight half calls each fork
again for the edges that leave, and goes on from those. Nothing is computed twice, and since the
engine never re-enters the path, a weight used twice is counted right and no hook fires twice.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, Node

from hyper_parallel.core._torch import bare_apply, run_backward
from hyper_parallel.core.shards import local

Seed = tuple[GradientEdge, Tensor]
"""A place in the graph, and the gradient that enters there."""

# Reentrant checkpointing, torch.compile and torch's FSDP2 cannot take a partial backward.
UNSPLITTABLE = {
    "CheckpointFunctionBackward",
    "CompiledFunctionBackward",
    "RegisterPostBackwardFunctionBackward",
}

BATCHED_NUMEL = 8192  # weight gradients up to this size share one engine call


class Entrance(torch.autograd.Function):
    """Starts a stage's graph at the tensors in `box`, and leaves their gradients in `box`.

    Unlike leaves, the results may be changed in place, and are freed unless a node saves them.
    `anchor` is any leaf that requires grad.
    """

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, box: list[Any]) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.box, tensors = box, tuple(box)
        box[:] = [None] * len(box)
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, None]:
        ctx.box[:] = gradients
        return None, None


enter = bare_apply(Entrance)


class Exit(NamedTuple):
    """An edge that leaves the input path."""

    slot: int
    edge: GradientEdge
    is_private: bool  # it leads to one weight, which nothing else leads to


def backward_from(seeds: Sequence[Seed], **options: Any) -> None:
    if seeds:
        edges, gradients = zip(*seeds, strict=True)
        run_backward(edges, gradients, **options)


def separate_gradients(weights: Iterable[Tensor]) -> None:
    """Give each `.grad` memory of its own, before another microbatch is added to it in place.

    Autograd gives `a` and `b` in `x + a[None] + b[None]` the same memory if `x` has one row.
    """
    seen = set()
    for weight in weights:
        if (grad := weight.grad) is not None and not grad.is_sparse:
            address = local(grad).data_ptr()
            if address in seen:
                weight.grad = grad.clone()
            seen.add(address)


def input_half(seeds: list[Seed], entrance: Node | None, anchor: Tensor) -> Callable[[], None]:
    """Run backward as far as `entrance` needs, and return the function that runs the rest."""
    if entrance is None:
        return partial(backward_from, seeds)
    graph = Graph([edge.node for edge, _ in seeds], entrance)
    if any(type(node).__name__ in UNSPLITTABLE for node in graph.path):
        backward_from(seeds)
        return lambda: None
    weight_half = WeightHalf([seed for seed in seeds if seed[0].node not in graph.path])
    if on_path := [seed for seed in seeds if seed[0].node in graph.path]:
        hooks = [weight_half.watch(fork, exits) for fork, exits in graph.forks().items()]
        backward_from(on_path, keep_graph=True, inputs=(anchor,))
        for hook in hooks:
            hook.remove()
    return partial(weight_half.run, anchor)


class Graph:
    """The nodes below `roots`, of which `path` holds those that lead to `entrance`."""

    def __init__(self, roots: list[Node], entrance: Node) -> None:
        self.edges: dict[Node, Sequence[tuple[Any, int]]] = {entrance: ()}
        self.parents: dict[Node, list[Node]] = {node: [] for node in (*roots, entrance)}
        unvisited = [node for node in self.parents if node is not entrance]
        for node in unvisited:
            self.edges[node] = node.next_functions
            for child, _ in self.edges[node]:
                if child in self.parents:
                    self.parents[child].append(node)
                elif child is not None:
                    self.parents[child] = [node]
                    unvisited.append(child)
        self.path, unvisited = {entrance}, [entrance]
        for node in unvisited:
            for parent in self.parents[node]:
                if parent not in self.path:
                    self.path.add(parent)
                    unvisited.append(parent)

    def forks(self) -> dict[Node, list[Exit]]:
        forks: dict[Node, list[Exit]] = {}
        for node in self.path:
            for slot, (child, number) in enumerate(self.edges[node]):
                if child is not None and child not in self.path:
                    edge = GradientEdge(child, number, self._owner(child))
                    leaving = Exit(slot, edge, self._is_private(child))
                    forks.setdefault(node, []).append(leaving)
        return forks

    def _owner(self, node: Node) -> Node:
        """In torch 2.11 a Python function's node lives only while a built-in one above it does."""
        while isinstance(node, BackwardCFunction) and self.parents[node]:
            node = self.parents[node][0]
        return node

    def _is_private(self, node: Node) -> bool:
        # A Python function may communicate, so its turn must not depend on a shard's size.
        while len(self.parents[node]) == 1 and not isinstance(node, BackwardCFunction):
            edges = self.edges[node]
            if len(edges) != 1 or edges[0][0] is None:
                return not edges
            node = edges[0][0]
        return False


class WeightHalf:
    """What the input half leaves to do."""

    def __init__(self, seeds: list[Seed]) -> None:
        self.seeds = seeds
        self.reached: deque[tuple[Any, list[Exit], Sequence[Tensor | None]]] = deque()

    def watch(self, fork: Node, exits: list[Exit]) -> Any:
        if isinstance(fork, BackwardCFunction):
            # A Python function computes all its gradients at once, so keep its results.
            return fork.register_hook(lambda results, _: self.seeds.extend(_seeds(exits, results)))
        return fork.register_prehook(lambda grads: self.reached.append((fork, exits, grads)))

    def run(self, anchor: Tensor) -> None:
        if self.reached:
            # A node computes only the edges that the running engine call asks for, so call the
            # forks from inside one that asks for the exits, and that reaches none of them itself.
            wanted = [leaving.edge for _, exits, _ in self.reached for leaving in exits]
            trigger = torch.empty((), requires_grad=True)
            trigger.register_hook(self._call_forks)
            run_backward((trigger,), (anchor,), inputs=(trigger, *wanted), accumulate=False)
        backward_from(self.seeds)

    def _call_forks(self, _: Tensor) -> None:
        while self.reached:
            fork, exits, grads = self.reached.popleft()
            seeds = _seeds(exits, fork(*grads))
            is_large = any(grad.numel() > BATCHED_NUMEL for _, grad in seeds)
            if is_large and all(leaving.is_private for leaving in exits):
                backward_from(seeds)  # at once, so that one layer's gradients are live at a time
            else:
                self.seeds += seeds
            del seeds


def _seeds(exits: list[Exit], results: Sequence[Tensor | None]) -> list[Seed]:
    return [(edge, grad) for slot, edge, _ in exits if (grad := results[slot]) is not None]
