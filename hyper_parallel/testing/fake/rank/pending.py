"""A call or batch, from when it is made until its results are in the user's buffers."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hyper_parallel.testing.calls import Call
from hyper_parallel.testing.fake.rank.ownership import Claim
from hyper_parallel.testing.fake.rank.plans import Plan
from hyper_parallel.testing.fake.request import Piece


class Pending:
    plan: Plan
    number = 0  # Until it is posted.
    # For each operation, where its result goes and, once it is matched, what that is.
    targets: Sequence[Sequence[Tensor]] = ()
    pieces: Sequence[Sequence[Piece]] | None = None
    claims: Sequence[Claim] = ()
    results: Sequence[Tensor] = ()
    # Its handle, which C++ alone may be holding.
    work: Any = None
    token: Any = None
    source: int | None = None
    lent = delivered = False

    def __init__(self, calls: list[Call]) -> None:
        self.calls = calls
