"""Generated distributed programs, and a model of what NCCL would make of them.

A program is one list of calls per rank. It is legal by construction: every rank takes its share
of one global sequence.
"""

import collections
import itertools
from typing import NamedTuple

import torch
import torch.distributed as dist
from hypothesis import strategies as st

ROOTED = ("broadcast", "reduce", "gather", "scatter")
REDUCING = ("all_reduce", "reduce", "reduce_scatter")
COLLECTIVES = (*ROOTED, "all_reduce", "reduce_scatter", "all_gather", "all_to_all")
DTYPES = (torch.float32, torch.int64, torch.int32)
OPS = {"SUM": torch.sum, "MAX": torch.amax, "MIN": torch.amin}


class Call(NamedTuple):
    kind: str  # A collective, "message" (root to peer), or "batch" (everyone to everyone else).
    group: tuple
    numel: int
    dtype: torch.dtype
    op: str
    root: int
    peer: int
    delay: int = 0  # How many later calls start before the wait. 0 is a blocking call.
    misuse: str = ""  # "read" or "write" the result before the wait.

    @property
    def members(self):
        return tuple(sorted((self.root, self.peer))) if self.kind == "message" else self.group

    @property
    def queue(self):
        return self.group, self.members, self.kind == "message"

    @property
    def signature(self):
        root = self.root if self.kind in (*ROOTED, "message") else None
        return self.kind, self.numel, self.dtype, self.kind in REDUCING and self.op, root


def groups_of(size):
    everyone = tuple(range(size))
    return list(dict.fromkeys([everyone, everyone[::2], everyone[1:], everyone[:2]]))


@st.composite
def programs(draw, size):
    program = [[] for _ in range(size)]
    for _ in range(draw(st.integers(2, 8))):
        group = draw(st.sampled_from(groups_of(size)))
        kinds = (*COLLECTIVES, *["message", "message", "batch"] * (len(group) > 1))
        kind = draw(st.sampled_from(kinds))
        root, peer, *_ = draw(st.permutations(group)) * 2
        numel = draw(st.sampled_from([3, 1, 2, 0, 17]))
        # A batch has a dtype of its own, so that it can never pass for a message.
        dtype = torch.float64 if kind == "batch" else draw(st.sampled_from(DTYPES))
        call = Call(kind, group, numel, dtype, draw(st.sampled_from(list(OPS))), root, peer)
        for rank in call.members:
            program[rank].append(call._replace(delay=draw(st.integers(0, 3))))
    return program


def mutants(calls, index):
    """Ways to get one of a rank's calls wrong, by name."""
    call, before, after = calls[index], calls[:index], calls[index + 1 :]
    changes = {
        "size": {"numel": call.numel + 1},
        "dtype": {"dtype": torch.int32 if call.dtype == torch.float32 else torch.float32},
    }
    if call.kind in REDUCING:
        changes["op"] = {"op": "MAX" if call.op == "SUM" else "SUM"}
    if call.kind in ROOTED:
        changes["root"] = {"root": call.peer}
    if call.kind == "message":
        changes["direction"] = {"root": call.peer, "peer": call.root}
    if call.kind in COLLECTIVES:
        changes["kind"] = {"kind": COLLECTIVES[COLLECTIVES.index(call.kind) - 1]}
    if call.numel and len(call.group) > 1 and call.kind in (*COLLECTIVES[4:], "batch"):
        changes |= {misuse: {"misuse": misuse, "delay": 1} for misuse in ("read", "write")}
    found = {name: [*before, call._replace(**new), *after] for name, new in changes.items()}
    found |= {"drop": before + after, "repeat": [*before, call, call, *after]}
    if after:
        found["swap"] = [*before, after[0], call, *after[1:]]
    return found


def schedule(calls):
    """A rank's actions in order: (call, its position on its queue, whether this is the wait)."""
    counts, actions = collections.defaultdict(itertools.count), []
    for index, call in enumerate(calls):
        turn = next(counts[call.queue])
        actions += [((index, 0), call, turn, False), ((index + call.delay, 1), call, turn, True)]
    return [action[1:] for action in sorted(actions, key=lambda action: action[0])]


def agree(program):
    """Whether the members of each queue make the same calls on it."""
    for call in itertools.chain(*program):
        queues = {
            tuple(other.signature for other in program[rank] if other.queue == call.queue)
            for rank in call.members
        }
        if len(queues) > 1:
            return False
    return True


def finishes(program):
    """Whether every wait returns, given that it needs each member to have started the call."""
    pending = [collections.deque(schedule(calls)) for calls in program]
    started = set()
    for _ in range(sum(map(len, pending))):
        for rank, actions in enumerate(pending):
            if actions:
                call, turn, is_wait = actions[0]
                started.add((rank, call.queue, turn))
                if not is_wait or all((m, call.queue, turn) in started for m in call.members):
                    actions.popleft()
    return not any(pending)


def collectives_in_one_order(program):
    """Whether any two ranks start the collectives that they share in the same order."""

    def shared(rank, other):
        return [c.group for c in program[rank] if c.kind in COLLECTIVES and other in c.group]

    pairs = itertools.combinations(range(len(program)), 2)
    return all(shared(a, b) == shared(b, a) for a, b in pairs)


def is_faulty(program):
    misused = any(call.misuse for calls in program for call in calls)
    return misused or not (
        agree(program) and finishes(program) and collectives_in_one_order(program)
    )


def is_harmless(program):
    """It would finish even if every call blocked, so some one global order explains it."""
    blocking = [[call._replace(delay=0) for call in calls] for calls in program]
    return not is_faulty(program) and finishes(blocking)


def start(call, turn, world, group):
    """Start `call`. Returns its works, the tensor that it fills, and what that should hold."""
    count, me, root = len(call.group), call.group.index(world.rank), call.group.index(call.root)
    # data[sender, receiver]: all distinct, and the extremes are not always on the same rank.
    data = torch.arange(count * count * call.numel, device=world.device) * 7919 % 1009 + turn
    data = data.view(count, count, call.numel).to(call.dtype)
    mine, row, rows = data[me].clone(), data[me, 0].clone(), torch.zeros_like(data[0])
    reduced = OPS[call.op](data, 0).to(call.dtype)
    options = {"group": group, "async_op": call.delay > 0}
    op, is_root = getattr(dist.ReduceOp, call.op), me == root
    match call.kind:
        case "all_reduce":
            return [dist.all_reduce(row, op, **options)], row, reduced[0]
        case "reduce":
            work = dist.reduce(row, call.root, op, **options)
            return [work], row, reduced[0] if is_root else None
        case "reduce_scatter":
            return [dist.reduce_scatter(row, list(mine), op, **options)], row, reduced[me]
        case "broadcast":
            return [dist.broadcast(row, call.root, **options)], row, data[root, 0]
        case "scatter":
            work = dist.scatter(row, list(mine) if is_root else None, call.root, **options)
            return [work], row, data[root, me]
        case "gather":
            work = dist.gather(row, list(rows) if is_root else None, call.root, **options)
            return [work], rows, data[:, 0] if is_root else None
        case "all_gather":
            return [dist.all_gather(list(rows), row, **options)], rows, data[:, 0]
        case "all_to_all":
            return [dist.all_to_all_single(rows, mine, **options)], rows, data[:, me]
        case "message":
            transfers = (dist.isend, dist.irecv) if call.delay else (dist.send, dist.recv)
            work = transfers[not is_root](row, call.peer if is_root else call.root, group)
            return [work if call.delay else None], row, data[root, 0]
    rows[me] = mine[me]
    batch = [
        dist.P2POp(transfer, tensors[index], peer, group)
        for index, peer in enumerate(call.group)
        for transfer, tensors in ((dist.isend, mine), (dist.irecv, rows))
        if index != me
    ]
    return dist.batch_isend_irecv(batch), rows, data[:, me]


def make_groups(world):
    return {ranks: dist.new_group(list(ranks)) for ranks in groups_of(world.size)}


def execute(world, program, groups=None):
    groups, running = groups or make_groups(world), {}
    for call, turn, is_wait in schedule(program[world.rank]):
        if is_wait:
            works, result, expected = running.pop((call.queue, turn))
            for work in filter(None, works):
                work.wait()
            assert expected is None or torch.equal(result, expected), call
            continue
        _, result, expected = running[call.queue, turn] = start(
            call, turn, world, groups[call.group]
        )
        if call.misuse == "read":
            assert torch.equal(result, expected)
        elif call.misuse == "write":
            result.fill_(1)
