"""Keep the copies of a tied weight equal: one start, and one summed gradient."""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn

from hyper_parallel.core.pipeline.channel import Port, Receiver, Sender
from hyper_parallel.core.pipeline.layers import tied_weights
from hyper_parallel.core.pipeline.packet import Packet, is_dtensor, local_part


class TiedWeights:
    """`holders` gives the ranks that hold each key, in order."""

    def __init__(
        self, module: nn.Module, holders: Mapping[str, Sequence[int]], rank: int, port: Port
    ) -> None:
        self.holders, self.rank, self.port = holders, rank, port
        found: dict[str, dict[int, Any]] = {}
        for key, weight in tied_weights(module):
            found.setdefault(key, {})[id(weight)] = weight
        # Autograd already sums for a weight that is one object on one rank.
        self.copies = {
            key: list(weights.values())
            for key, weights in sorted(found.items())
            if len(weights) > 1 or len(holders[key]) > 1
        }

    @torch.no_grad()
    def align(self) -> None:
        """Give every copy the value of the first, which alone counts in a gradient norm."""
        for key, copies in self.copies.items():
            first = self.holders[key][0]
            (value,) = self._exchange(key, [copies[0].detach()], sources=[first])
            for weight in copies[self.rank == first :]:
                weight.is_tied_copy = True
                local_part(weight).copy_(local_part(_placed_like(weight, value, key)))

    @contextmanager
    def summing(self) -> Iterator[None]:
        """Give every copy the sum of the gradients that the block gives to any of them."""
        earlier = [(weight, weight.grad) for copies in self.copies.values() for weight in copies]
        for weight, _ in earlier:
            weight.grad = None
        try:
            yield
            for key in self.copies:
                self._sum(key)
        finally:
            for weight, grad in earlier:
                if grad is not None:
                    weight.grad = grad if weight.grad is None else grad.add_(weight.grad)

    def _sum(self, key: str) -> None:
        copies = self.copies[key]
        own = [weight.grad for weight in copies if weight.grad is not None]
        own = [grad.to_dense() if grad.is_sparse else grad for grad in own]
        grads = self._exchange(key, own, sources=self.holders[key])
        for weight in copies if grads else ():
            parts = [_placed_like(weight, grad, key) for grad in grads]
            weight.grad = functools.reduce(operator.add, parts[1:], parts[0].clone())

    def _exchange(self, key: str, own: list[Tensor], sources: Sequence[int]) -> list[Tensor]:
        """The tensors of all `sources`, in rank order so that every holder rounds alike."""
        tensors = []
        for source in sources:
            if source == self.rank:
                tensors += own
                for peer in self.holders[key]:
                    if peer != self.rank:
                        sender = Sender(self.port, peer, key)
                        sender.send(0, Packet(own))
                        sender.retire(0)
            else:
                receiver = Receiver(self.port, source)
                receiver.post(0)
                tensors += cast(Packet, receiver.take(0)).leaves
        return tensors


def _placed_like(weight: Any, tensor: Any, key: str) -> Tensor:
    if tensor.shape != weight.shape or is_dtensor(tensor) != is_dtensor(weight):
        raise ValueError(
            f"the copies of tied weight {key!r} differ: one is a {type(weight).__name__} of shape "
            f"{tuple(weight.shape)}, another a {type(tensor).__name__} of shape "
            f"{tuple(tensor.shape)}. Shard all of them or none"
        )
    if is_dtensor(weight):
        tensor = tensor.redistribute(weight.device_mesh, weight.placements)
    return tensor.to(weight.device)
