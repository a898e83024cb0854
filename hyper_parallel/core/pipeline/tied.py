"""Keep the copies of a tied weight equal: one start, and one summed gradient."""

import functools
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch import Tensor

from hyper_parallel.core.pipeline.channel import Receiver, Sender
from hyper_parallel.core.pipeline.packet import Packet
from hyper_parallel.core.pipeline.port import Port
from hyper_parallel.core.pipeline.tie_watch import Site
from hyper_parallel.core.shards import is_distributed, local, placed_like


class TiedWeights:
    """For each key, `sites` gives this rank's uses, and `holders` the ranks with any, in order."""

    def __init__(
        self,
        sites: Mapping[str, Sequence[Site]],
        holders: Mapping[str, Sequence[int]],
        rank: int,
        port: Port,
    ) -> None:
        self.sites, self.holders, self.rank = sites, holders, rank
        self._is_aligned = False
        links = [(key, peer) for key in sites for peer in holders[key] if peer != rank]
        self._senders = {(key, peer): Sender(port, peer, key) for key, peer in links}
        self._receivers = {(key, peer): Receiver(port, peer) for key, peer in links}

    def _copies(self) -> dict[str, list[Any]]:
        copies = {}
        for key, sites in sorted(self.sites.items()):
            weights = list({id(w): w for w in itertools.starmap(getattr, sites)}.values())
            # Autograd already sums for a weight that is one object on one rank.
            if len(weights) > 1 or len(self.holders[key]) > 1:
                copies[key] = weights
        return copies

    @torch.no_grad()
    def align(self) -> None:
        """Once, give every copy the value of the first, which alone counts in a gradient norm."""
        if self._is_aligned:
            return
        for key, copies in self._copies().items():
            first = self.holders[key][0]
            value: Any = self._exchange(key, [copies[0].detach()], sources=[first])[0]
            for weight in copies[self.rank == first :]:
                weight.is_tied_copy = True
                local(weight).copy_(local(_fitted_to(weight, value, key)))
                if is_distributed(weight):
                    weight.is_placed_apart = weight.placements != value.placements
        self._is_aligned = True

    @contextmanager
    def summing(self) -> Iterator[None]:
        """Give every copy the sum of the gradients that the block gives to any of them."""
        tied = self._copies()
        earlier = [(weight, weight.grad) for copies in tied.values() for weight in copies]
        for weight, _ in earlier:
            weight.grad = None
        try:
            yield
            for key, copies in tied.items():
                self._sum(key, copies)
        finally:
            for weight, grad in earlier:
                if grad is not None:
                    weight.grad = grad if weight.grad is None else grad.add_(weight.grad)

    def _sum(self, key: str, copies: list[Any]) -> None:
        own = [weight.grad for weight in copies if weight.grad is not None]
        own = [grad.to_dense() if grad.is_sparse else grad for grad in own]
        grads = self._exchange(key, own, sources=self.holders[key])
        for weight in copies if grads else ():
            parts = [_fitted_to(weight, grad, key) for grad in grads]
            weight.grad = functools.reduce(operator.add, parts[1:], parts[0].clone())

    def _exchange(self, key: str, own: list[Tensor], sources: Sequence[int]) -> list[Tensor]:
        """The tensors of all `sources`, in rank order so that every holder rounds alike."""
        tensors = []
        for source in sources:
            if source == self.rank:
                tensors += own
                for peer in self.holders[key]:
                    if peer != self.rank:
                        sender = self._senders[key, peer]
                        sender.begin_step()
                        sender.send(0, Packet(own))
                        sender.retire(0)
            else:
                receiver = self._receivers[key, source]
                receiver.begin_step()
                receiver.post(0)
                tensors += cast(Packet, receiver.take(0)).leaves
        return tensors


def _fitted_to(weight: Any, tensor: Any, key: str) -> Tensor:
    if tensor.shape != weight.shape or is_distributed(tensor) != is_distributed(weight):
        raise ValueError(
            f"the copies of tied weight {key!r} differ: one is a {type(weight).__name__} of shape "
            f"{tuple(weight.shape)}, another a {type(tensor).__name__} of shape "
            f"{tuple(tensor.shape)}. Shard all of them or none"
        )
    return placed_like(weight, tensor).to(weight.device)
