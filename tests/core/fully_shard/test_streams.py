"""Every wait is needed: without any one of them, the sanitizer finds a race."""

import inspect
import re
import textwrap
from pathlib import Path

import pytest
import torch

from hyper_parallel import CPUOffloadPolicy, OffloadPolicy
from hyper_parallel.core import _torch
from hyper_parallel.core import fully_shard as package
from hyper_parallel.core.device import current_stream
from hyper_parallel.core.fully_shard import streams
from hyper_parallel.core.fully_shard.streams import Streams
from tests.core.fully_shard.helpers import Net, batch, shard_blocks

WAIT = re.compile(r"^ +(\S+\.(?:wait_stream|wait_event|synchronize|record_stream)\(.*\))$", re.M)
WAITS = [
    (name, wait)
    for name, method in vars(Streams).items()
    if inspect.isfunction(method)
    for wait in WAIT.findall(inspect.getsource(method))
]


def train(world, offload):
    policy = CPUOffloadPolicy() if offload else OffloadPolicy()
    mesh = world.mesh(replicate=-1, shard=2)
    model = shard_blocks(Net(1).to(world.device), mesh=mesh, offload_policy=policy)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x = batch(world)
    for _ in range(2):
        for _ in range(2):
            model(x).sum().backward()
        optimizer.step()
        with torch.no_grad():
            model(x)
        optimizer.step()
        optimizer.zero_grad()


def test_every_wait_of_the_package_is_listed():
    folder = inspect.getfile(package).removesuffix("__init__.py")
    sources = "".join(path.read_text() for path in Path(folder).glob("*.py"))
    calls = re.findall(r"\.(?:wait_stream|wait_event|synchronize|record_stream)\(", sources)
    assert len(calls) == len(WAITS) == 10


@pytest.mark.ranks(2, 4, sanitize=True)
@pytest.mark.parametrize("offload", [False, True])
def test_with_every_wait_there_is_no_race(world, offload):
    train(world, offload)


@pytest.mark.ranks(4)
def test_each_kind_of_collective_has_a_side_stream(world, monkeypatch):
    seen = {}

    def watch(owner, name):
        def call(*args, **kwargs):
            seen.setdefault(name, set()).add(current_stream(world.device))
            return collective(*args, **kwargs)

        collective = getattr(owner, name)
        monkeypatch.setattr(owner, name, call)

    watch(_torch, "all_gather_into")
    watch(_torch, "reduce_scatter_into")
    watch(torch.distributed, "all_reduce")
    train(world, offload=False)
    assert [len(used) for used in seen.values()] == [1, 1, 1]
    assert len(set.union({current_stream(world.device)}, *seen.values())) == 4


def racing(name, wait):
    size = 4 if name == "finishing" else 2  # Only HSDP makes those two waits.
    marker = pytest.mark.ranks(size, sanitize=True, expect="race", backends=["fake"])
    return pytest.param(name, wait, marks=marker)


@pytest.mark.parametrize(("name", "wait"), [racing(*wait) for wait in WAITS])
def test_without_one_wait_there_is_a_race(world, monkeypatch, name, wait):
    source = textwrap.dedent(inspect.getsource(getattr(Streams, name))).replace(wait, "pass")
    namespace = dict(vars(streams))
    exec(source, namespace)
    monkeypatch.setattr(Streams, name, namespace[name])
    train(world, offload="synchronize" in wait)
