import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.utils.checkpoint import checkpoint

from hyper_parallel.testing import CommMode

pytestmark = pytest.mark.usefixtures("lone_rank")


class Talk(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(torch.ones(1))
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        dist.broadcast(torch.ones(1), 0)
        return grad


class Talker(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)

    def forward(self, x):
        return super().forward(Talk.apply(x))


class Net(nn.Module):
    def __init__(self, run_block=lambda block, x: block(x)):
        super().__init__()
        self.shared = Talker()
        self.block = nn.Sequential(Talker(), nn.ReLU())
        self.run_block = run_block

    def forward(self, x):
        return self.shared(Talk.apply(self.run_block(self.block, self.shared(x))))


def batch():
    return torch.ones(2, requires_grad=True)


def modules(log):
    return [record.module for record in log.records]


def test_both_phases_with_a_module_called_twice():
    model = Net()
    with CommMode(model) as comm:
        Talk.apply(model(batch())).sum().backward()
    order = ["shared", "block.0", "", "shared", None]
    assert modules(comm.where(phase="forward")) == order
    assert modules(comm.where(phase="backward")) == order[::-1]
    comm.where(module="shared").assert_counts(all_reduce=2, broadcast=2)
    comm.where(module=model.block, phase="backward").assert_counts(broadcast=1)
    comm.where(module="bl*").assert_counts(all_reduce=1, broadcast=1)
    comm.where(module="").assert_counts(all_reduce=4, broadcast=4)
    with pytest.raises(ValueError, match=r"'blok' is no module of the model.*shared, block"):
        comm.where(module="blok")


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_backward_and_in_its_module(reentrant):
    model = Net(lambda block, x: checkpoint(block, x, use_reentrant=reentrant))
    with CommMode(model) as comm:
        model(batch()).sum().backward()
    backward = comm.where(phase="backward")
    assert modules(backward.where(kind="all_reduce")) == ["block.0"]
    assert modules(backward.where(kind="broadcast")) == ["shared", "", "block.0", "shared"]


def test_forward_and_backward_in_separate_modes():
    model = Net()
    with CommMode(model):
        loss = model(batch()).sum()
    with CommMode(model) as comm, CommMode(model.block) as inner:
        loss.backward()
    assert modules(comm) == ["shared", "", "block.0", "shared"]
    assert modules(inner) == [None] * 4


def test_hooks_belong_to_their_module():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[0].register_forward_hook(lambda *_: dist.barrier())
    model[1].register_forward_pre_hook(lambda *_: dist.barrier())
    model[0].weight.register_post_accumulate_grad_hook(lambda _: dist.barrier())
    with CommMode(model) as comm:
        model(batch()).sum().backward()
    assert modules(comm) == ["0", "1", "0"]


def test_a_copy_made_inside_is_its_own_model():
    model = Net()
    with CommMode(model) as comm:
        copy.deepcopy(model)(batch())
    assert modules(comm) == [None] * 4


class Reducing(nn.Linear):
    def forward(self, x):
        return funcol.all_reduce(super().forward(x), "sum", dist.group.WORLD) * 2


@pytest.mark.parametrize("in_place", [False, True])
def test_compiled_code_counts_once_and_is_compiled_once(in_place):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch._dynamo.reset()
    model = run = nn.Sequential(Reducing(2, 2))
    if in_place:
        model[0].compile(backend=backend, fullgraph=True)
    else:
        run = torch.compile(model, backend=backend, fullgraph=True)
    for _ in range(2):
        with CommMode(run) as comm, torch.no_grad():
            run(batch())
        assert comm.get_comm_counts() == {torch.ops.c10d_functional.all_reduce: 1}
        assert modules(comm) == ["0" if in_place else ""]
        assert comm.records[0].location.startswith("test_modules.py:")
    with torch.no_grad():
        run(batch())
    assert len(graphs) == 1


def test_compiled_modules_with_hooks_and_a_graph_break():
    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    graphs = []
    torch._dynamo.reset()
    model = nn.Sequential(nn.Sequential(Reducing(2, 2)), nn.Identity())
    model[0][0].register_forward_hook(lambda _module, _args, output: output + 1)
    whole = torch.compile(model[0], backend=backend, fullgraph=True)
    model[1].forward = torch.compiler.disable(Talk.apply)
    broken = torch.compile(model, backend="eager")
    for _ in range(3):
        with CommMode(model) as comm, torch.no_grad():
            whole(batch())
            broken(batch())
        comm.assert_counts(all_reduce=3)
        assert modules(comm)[-1] == "1"
    assert len(graphs) == 1
