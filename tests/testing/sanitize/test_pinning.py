import copy
import pickle

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from hyper_parallel.testing.sanitize.memory import MemoryMeter
from hyper_parallel.testing.sanitize.pinning import simulated_pinning
from tests.testing.sanitize.helpers import sanitizer


@pytest.mark.parametrize(
    "make",
    [
        lambda **pin: torch.zeros(2, 3, **pin),
        lambda **pin: torch.full((2,), 7.0, requires_grad=True, **pin),
        lambda **pin: torch.tensor([1, 2], **pin),
        lambda **pin: torch.arange(5, device="cpu", **pin),
        lambda **pin: torch.ones_like(torch.empty(3), **pin),
        lambda **pin: torch.empty(3).new_ones(2, **pin),
    ],
)
def test_factories(pinning, make):
    pinned, plain = make(pin_memory=True), make(pin_memory=False)
    assert pinned.is_pinned() and not plain.is_pinned()
    assert torch.equal(pinned, plain) and pinned.requires_grad == plain.requires_grad


def test_pin_memory_copies_once_and_views_are_pinned(pinning):
    x = torch.arange(6.0).view(2, 3).t().requires_grad_()
    pinned = x.pin_memory()
    assert torch.equal(pinned, x) and pinned.stride() == x.stride() and not x.is_pinned()
    assert pinned.pin_memory() is pinned
    assert pinned[1:].is_pinned() and pinned.untyped_storage().is_pinned()
    assert not pinned.clone().is_pinned()
    pinned.sum().backward()
    assert torch.equal(x.grad, torch.ones(3, 2))


def test_wrapper_subclasses(pinning):
    pair = torch.empty_like(TwoTensor(torch.ones(2), torch.ones(2)), pin_memory=True)
    assert pair.a.is_pinned() and pair.b.is_pinned()


def test_only_cpu_tensors_can_be_pinned(pinning):
    with pytest.raises(RuntimeError, match="only CPU tensors"):
        torch.empty(2, device="meta", pin_memory=True)


def test_streams_work_without_the_sanitizer(pinning):
    start, side = torch.cpu.Event(enable_timing=True), torch.cpu.Stream(priority=-1)
    start.record()
    with side:
        assert torch.accelerator.current_stream() is side
        torch.ones(2).record_stream(side)
    side.synchronize()
    assert torch.cpu.current_stream() is torch.cpu.default_stream()
    assert start.elapsed_time(side.record_event()) > 0


def fill(x):
    return torch.zeros(3) + torch.ones_like(x) + x.new_full((3,), 2.0) + torch.tensor([1, 2, 3])


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_torch_still_knows_its_factories(pinning):
    x = torch.ones(3)
    with torch.device("meta"):
        assert torch.empty(2).is_meta
    assert torch.jit.script(fill)(x).tolist() == [4, 5, 6]
    assert torch.fx.symbolic_trace(fill)(x).tolist() == [4, 5, 6]
    assert pickle.loads(pickle.dumps(torch.zeros)) == copy.deepcopy(torch.zeros) == torch.zeros
    assert type("Holder", (), {"make": torch.ones})().make(2).tolist() == [1, 1]


def test_torch_function_tables_match(pinning):
    class Table(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            return {torch.zeros_like: "function", torch.Tensor.new_ones: "method"}[func]

    x = torch.ones(2).as_subclass(Table)
    assert (torch.zeros_like(x), x.new_ones(1)) == ("function", "method")


def test_torch_compile_still_compiles_whole_graphs(pinning):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    def with_breaks(x):
        return fill(x).cpu().tolist(), torch.ones(1, pin_memory=False)

    with sanitizer(), MemoryMeter("cpu"):
        x = torch.ones(3)
        assert torch.compile(fill, backend=backend, fullgraph=True)(x).tolist() == [4, 5, 6]
        assert len(graphs) == 1
        assert torch.compile(with_breaks, backend="aot_eager")(x)[0] == [4, 5, 6]


def test_unusual_tensors_pass_through_the_sanitizer():
    with sanitizer(), MemoryMeter("cpu"):
        assert (torch.eye(2).to_sparse() * 2).to_dense().sum() == 4
        assert (torch.ones(2, device="meta") + 1).is_meta
        assert torch.vmap(torch.func.grad(torch.sin))(torch.zeros(2)).tolist() == [1, 1]
        with torch._subclasses.FakeTensorMode():
            assert (torch.ones(2) + 1).shape == (2,)


@pytest.mark.parametrize("operator", [torch.linalg.pinv, torch.fft.hfft])
def test_kernels_that_conjugate_lazily_give_the_same_values(operator):
    x = torch.randn(3, 3, dtype=torch.complex64)
    with torch.inference_mode(), sanitizer():
        watched = operator(x)
    torch.testing.assert_close(watched, operator(x))


def test_nothing_stays_patched():
    owners = [torch, torch.Tensor, torch.UntypedStorage, torch.accelerator, torch.cpu]
    owners += [torch.cpu.Stream, torch.cpu.Event, torch.cpu.StreamContext]

    def members():
        return [{name: id(value) for name, value in vars(owner).items()} for owner in owners]

    before = members()
    with simulated_pinning(), sanitizer(), MemoryMeter("cpu"):
        pinned = torch.ones(2).pin_memory()
    assert members() == before
    assert not pinned.is_pinned()
