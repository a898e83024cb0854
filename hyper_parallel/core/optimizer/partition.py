"""Cut work into parts of equal weight. Pure arithmetic."""

import heapq
import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

# Cuts fall on multiples of the widest stride of a CPU's vector loop. Each element then takes the
# same path through a kernel, vector or scalar, as in the whole tensor, and so rounds alike.
CUT_ELEMENTS = 64
# A CPU shares a longer tensor among its threads, and their shares end anywhere.
SERIAL_ELEMENTS = 32768
# A partition may exceed its share by this much, where that saves cutting a tensor.
SLACK = 0.01


class Item(NamedTuple):
    numel: int
    element_bytes: int
    cuttable: bool


class Span(NamedTuple):
    """The elements from `start` to `stop` of the item at index `item`."""

    item: int
    start: int
    stop: int


def assign(weights: Sequence[int], bins: int) -> list[int]:
    """The bin of each weight: heaviest first, each to the bin that is lightest so far."""
    loads = [(0, index) for index in range(bins)]
    homes = [0] * len(weights)
    for index in sorted(range(len(weights)), key=lambda index: -weights[index]):
        load, homes[index] = loads[0]
        heapq.heapreplace(loads, (load + weights[index], homes[index]))
    return homes


def partition(items: Sequence[Item], count: int) -> list[list[Span]]:
    """At most `count` partitions, balanced by bytes. The spans of one item come in order."""
    count = min(count, sum(-(-i.numel // CUT_ELEMENTS) if i.cuttable else 1 for i in items))
    sizes = [item.numel * item.element_bytes for item in items]
    spans = [Span(index, 0, item.numel) for index, item in enumerate(items)]

    def weigh(part: list[Span]) -> int:
        return sum((span.stop - span.start) * items[span.item].element_bytes for span in part)

    # Place what cannot be cut, then level the partitions with the rest.
    whole = [span for span in spans if not items[span.item].cuttable]
    parts: list[list[Span]] = [[] for _ in range(count)]
    for span, home in zip(whole, assign([sizes[s.item] for s in whole], count), strict=True):
        parts[home].append(span)
    parts.sort(key=weigh, reverse=True)

    waiting = deque(span for span in spans if items[span.item].cuttable)
    bytes_left = sum(sizes)
    for index, part in enumerate(parts):
        share = bytes_left / (count - index)
        room = share - weigh(part)
        while waiting and room > 0:
            span = waiting.popleft()
            if weigh([span]) > room + SLACK * share:
                blocks = math.ceil(room / items[span.item].element_bytes / CUT_ELEMENTS)
                if (cut := span.start + blocks * CUT_ELEMENTS) < span.stop:
                    waiting.appendleft(span._replace(start=cut))
                    span = span._replace(stop=cut)
            part.append(span)
            room -= weigh([span])
        bytes_left -= weigh(part)
    return [part for part in parts if part]
