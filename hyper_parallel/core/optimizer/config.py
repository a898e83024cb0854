"""The options of the swap optimizer."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral

ADAM_KEYS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
MUON_KEYS = ("momentum_buffer",)


def validate_state_keys(state_keys: Iterable[str] | None) -> tuple[str, ...] | None:
    """Return `state_keys` as a tuple of known keys. `None` means the optimizer family's own."""
    if state_keys is None:
        return None
    if isinstance(state_keys, str) or not isinstance(state_keys, Iterable):
        raise ValueError(f"state_keys must be None or a sequence of keys, not {state_keys!r}")
    keys, known = tuple(state_keys), ADAM_KEYS + MUON_KEYS
    if unknown := [key for key in keys if key not in known]:
        raise ValueError(f"unknown state_keys {unknown}; the known keys are {list(known)}")
    return keys


@dataclass(frozen=True)
class SwapOptimizerConfig:
    """How optimizer state moves between the host and the device.

    Attributes:
        swap_times: The number of partitions. Two of them are on the device at a time.
        state_keys: The state that is swapped; by default, all that the optimizer keeps per element.
        min_numel: State with fewer elements on this rank stays on the device.
        packed_swap: One transfer per partition and dtype, or else one per tensor.
    """

    swap_times: int = 16
    state_keys: Iterable[str] | None = None
    min_numel: int = 1024
    packed_swap: bool = True

    def __post_init__(self) -> None:
        for name, least in (("swap_times", 1), ("min_numel", 0)):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, Integral) or value < least:
                raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
        if not isinstance(self.packed_swap, bool):
            raise ValueError(f"packed_swap must be bool, not {self.packed_swap!r}")
        object.__setattr__(self, "state_keys", validate_state_keys(self.state_keys))
