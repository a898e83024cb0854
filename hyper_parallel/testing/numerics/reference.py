"""The reference of a parity check, with what is known of its tensors' sizes and steps."""

import functools
from collections import defaultdict

import torch

from hyper_parallel.testing.numerics.entries import Entry, Key
from hyper_parallel.testing.numerics.floors import Floors, root_mean_square
from hyper_parallel.testing.numerics.steps import History, history_of
from hyper_parallel.testing.numerics.tensors import gathered, is_dtensor, widened
from hyper_parallel.testing.numerics.updates import find_updates


def _kin(key: Key) -> tuple[str, str]:
    """Tensors of one kin have like magnitudes. Buffers go by their module's parameters."""
    return "value" if key.role == "buffer" else key.role, key.state_key


def _histories(entries: list[Entry], with_copies: bool) -> dict[str, History]:
    """A copy serves only if it is of the whole parameter."""
    histories = {}
    for key, _, owner in entries:
        if key.role == "value" and (history := history_of(owner)):
            whole = with_copies and not is_dtensor(owner)
            fits = all(copy is None or copy.shape == owner.shape for copy in history[1:])
            histories[key.name] = history if whole and fits else History(history.travel)
    return histories


class Reference:
    def __init__(self, wanted: list[Entry], held: list[Entry], rtol: float, turn: float) -> None:
        """`rtol` is the noise in its gradients, which flipped choices may also `turn`."""
        self._rtol = rtol
        self._tensors = {key: gathered(tensor) for key, tensor, _ in wanted if tensor is not None}
        kins: dict[tuple[str, str], dict[str, torch.Tensor]] = defaultdict(dict)
        for key, tensor in self._tensors.items():
            if key.role != "buffer":
                kins[_kin(key)][key.name] = tensor
        self._floors = {kin: Floors(named.items()) for kin, named in kins.items()}
        # A reference that was trained elsewhere is taken to have made the model's steps.
        histories = _histories(wanted, True) or _histories(held, False)
        values, gradients = kins["value", ""], kins["gradient", ""]
        self.updates = find_updates(values, gradients, histories, max(rtol, turn))

    def __contains__(self, key: Key) -> bool:
        return key in self._tensors

    def pair(self, entry: Entry) -> tuple[torch.Tensor, torch.Tensor]:
        """The model's tensor, gathered, and the reference's. A missing one is zeros."""
        actual = None if entry.tensor is None else gathered(entry.tensor)
        expected = self._tensors.get(entry.key)
        found = [tensor for tensor in (actual, expected) if tensor is not None]
        zeros = torch.zeros_like(found[0]) if len(found) == 1 else torch.zeros((), device="cpu")
        actual, expected = (zeros if tensor is None else tensor for tensor in (actual, expected))
        whole = actual.dtype == expected.dtype == torch.int64
        if whole and torch.equal(actual.double(), expected.double()):
            # Past 2**53, a difference shows only in the bits that float64 drops.
            actual, expected = actual % 2**32, expected % 2**32
        return widened(actual), widened(expected)

    def floor(self, key: Key) -> float:
        floor = self._floors[_kin(key)][key.name] if _kin(key) in self._floors else 0.0
        if key.state_key != "exp_avg":
            return floor
        # An average has its gradient's noise, also where Muon has the rest of the module.
        return max(floor, self._averaged_share * self.floor(Key(key.name, "gradient")))

    def cancelled(self, key: Key) -> float:
        floors = self._floors.get(_kin(key)) if key.role in ("gradient", "state") else None
        return floors.cancelled(key.name, self._rtol) if floors else 0.0

    @functools.cached_property
    def _averaged_share(self) -> float:
        """How large Adam's averages are beside the gradients that they average."""
        averaged = [key for key in self._tensors if key.state_key == "exp_avg"]
        averages, gradients = (
            root_mean_square(self._tensors[key] for key in keys if key in self)
            for keys in (averaged, [Key(key.name, "gradient") for key in averaged])
        )
        return min(averages / gradients, 1.0) if gradients else 0.0
