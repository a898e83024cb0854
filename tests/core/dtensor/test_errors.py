import numpy
import pytest
import torch
import torch.distributed.tensor as torch_dtensor

from hyper_parallel.core.dtensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    implicit_replication,
    zeros,
)
from tests.core.dtensor.helpers import assert_whole, place, values

pytestmark = pytest.mark.ranks(4)


def test_mixed_meshes(world):
    mesh, whole = world.mesh(dp=2, tp=2), values(world, 4, 4)
    x, y = place(whole, mesh["dp"], Shard(0)), place(whole, mesh["tp"], Shard(0))
    for function, name in [(torch.add, r"aten\.add"), (torch.nn.functional.linear, "linear")]:
        with pytest.raises(ValueError, match=f"{name}.*different meshes.*distribute_tensor"):
            function(x, y)
    with pytest.raises(ValueError, match=r"redistribute.*full_tensor"):
        x.redistribute(mesh["tp"], [Shard(0)])


@pytest.mark.parametrize(
    ("placements", "error", "remedy"),
    [
        ([Shard(0)], ValueError, "one placement per mesh axis"),
        ([Shard(2), Shard(0)], ValueError, "shard a dim that it has"),
        ([Partial(), Partial("max")], ValueError, "one kind of Partial"),
        ([torch_dtensor.Shard(0), Shard(0)], TypeError, "from hyper_parallel"),
        (Shard(0), TypeError, r"pass \[Shard\(0\)\]"),
    ],
)
def test_bad_placements(world, placements, error, remedy):
    mesh, whole = world.mesh(dp=2, tp=2), values(world, 4, 4)
    for name, call in {
        "distribute_tensor": lambda: distribute_tensor(whole, mesh, placements),
        "from_local": lambda: DTensor.from_local(whole, mesh, placements),
        "redistribute": lambda: zeros(4, 4, device_mesh=mesh).redistribute(mesh, placements),
        "zeros": lambda: zeros(4, 4, device_mesh=mesh, placements=placements),
    }.items():
        with pytest.raises(error, match=f"{name}.*{remedy}"):
            call()


def test_plain_tensors_are_refused_unless_declared_replicated(world):
    whole = values(world, 4, 4)
    x = place(whole, world.mesh(x=4), Shard(0))
    for call in (torch.mul, torch.nn.functional.linear, lambda a, b: torch._foreach_add([a], [b])):
        with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor.*from_local"):
            call(x, whole)
    plain, scale = whole.clone().requires_grad_(), whole.new_tensor(3.0).requires_grad_()
    with implicit_replication():
        product = x * plain
        assert_whole(x[:, torch.tensor([2, 0])], whole[:, [2, 0]])
    (product * scale).sum().backward()
    torch.testing.assert_close((plain.grad, scale.grad), (whole * 3, whole.square().sum()))


def test_mistakes_in_shape_raise_on_every_rank(world):
    mesh = world.mesh(x=4)
    x, y = (place(values(world, rows, 2), mesh, Shard(0)) for rows in (7, 8))
    for call in (
        lambda: x + y,
        lambda: x.t() @ y,
        lambda: x.view(3, 5),
        lambda: torch.stack([x, y]),
    ):
        with pytest.raises(RuntimeError):
            call()
    for call in (lambda: x.sum(2), lambda: x.unsqueeze(4), lambda: x[7]):
        with pytest.raises(IndexError):
            call()
    if world.device.type == "cpu":
        for rows in (6, 8):
            table = place(values(world, rows, 2), mesh, Shard(0))
            with pytest.raises(IndexError):
                torch.nn.functional.embedding(
                    place(torch.tensor([1, rows]), mesh, Replicate()), table
                )


def test_other_misuse(world):
    mesh, whole = world.mesh(x=4), values(world, 4, 4)
    x = place(whole, mesh, Shard(0))
    assert distribute_tensor(x, mesh, [Shard(0)]) is x
    for call, error, words in [
        (lambda: distribute_tensor(x, mesh, [Shard(1)]), ValueError, "use redistribute"),
        (lambda: distribute_tensor([1], mesh), TypeError, "takes a tensor"),
        (lambda: distribute_tensor(whole, mesh, src_data_rank=4), ValueError, "src_data_rank"),
        (lambda: distribute_tensor(whole, "cpu"), TypeError, "DeviceMesh"),
        (lambda: DTensor.from_local(x, mesh), TypeError, "plain tensor"),
        (lambda: zeros(-1, device_mesh=mesh), ValueError, "negative"),
        (lambda: setattr(x, "data", whole), TypeError, "must be a DTensor"),
        (lambda: distribute_tensor(whole.clone().requires_grad_() * 2, mesh), RuntimeError, "leaf"),
        (lambda: torch.distributed.all_reduce(x), NotImplementedError, "to_local"),
        (x.redistribute, ValueError, "needs placements"),
        (x.numpy, TypeError, "full_tensor"),
        (x.redistribute(mesh, [Replicate()]).to_sparse, NotImplementedError, "full_tensor"),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_printing(world):
    whole = values(world, 4, 4)
    x = place(whole, world.mesh(x=4), Shard(0))
    assert "placements=(Shard(0),)" in f"{x}"
    assert f"{x.sum():.2f}" == f"{whole.sum():.2f}"


@pytest.mark.ranks(2)
@pytest.mark.parametrize("export", [torch.from_dlpack, numpy.from_dlpack, numpy.asarray])
def test_other_libraries_get_no_pointer(world, export):
    tensor = distribute_tensor(torch.ones(4), world.mesh(x=2), [Shard(0)])
    with pytest.raises(TypeError, match="full_tensor"):
        export(tensor)
