import pytest
import torch
from torch import nn
from torch.nn import functional

from hyper_parallel.core import dtensor
from hyper_parallel.core.dtensor import InnerShard, Partial, Replicate, Shard
from tests.core.dtensor.helpers import assert_whole, place, values

pytestmark = pytest.mark.ranks(4)
PLACEMENTS = [
    (Shard(0), Shard(1)),
    (InnerShard(0), Shard(0)),
    (Replicate(), Shard(1)),
    (Partial(), Replicate()),
]
DRAWS = [
    nn.init.kaiming_uniform_,
    nn.init.xavier_normal_,
    nn.init.trunc_normal_,
    nn.init.orthogonal_,
    torch.randn_like,
    torch.Tensor.exponential_,
    lambda x: x.t().normal_(),
    lambda x: x[:, 2:].uniform_(),
    lambda x: torch.randint_like(x, 10),
    lambda x: torch.bernoulli(x.sigmoid()),
    lambda x: x.bernoulli_(x.sigmoid()),
    lambda x: torch.normal(x, 2.0),
    lambda x: functional.dropout(x, 0.3),
    lambda x: functional.dropout(torch.einsum("ij,ik->kj", x, x), 0.3),
    lambda x: functional.dropout(x.t().flip(0).sort().values, 0.3),
    lambda x: torch.native_dropout(x, 0.3, True)[0],
    lambda x: functional.dropout1d(x[None], 0.5),
    lambda x: functional.scaled_dot_product_attention(*[x[..., None]] * 3, dropout_p=0.5),
]


def seeded(function, *args, **kwargs):
    """The result, and what the generator gives next."""
    torch.manual_seed(3)
    return function(*args, **kwargs), torch.rand(1).item()


@pytest.mark.parametrize("placements", PLACEMENTS, ids=str)
def test_draws_equal_those_of_plain_torch(world, placements):
    mesh, whole = world.mesh(a=2, b=2), values(world, 3, 7)
    for draw in DRAWS:
        expected, following = seeded(draw, whole.clone())
        actual, ours = seeded(draw, place(whole, mesh, *placements))
        assert_whole(actual, expected)
        assert ours == following


@pytest.mark.parametrize("placements", PLACEMENTS, ids=str)
def test_factories(world, placements):
    where = {"device_mesh": world.mesh(a=2, b=2), "placements": placements}
    for name, args in [
        ("rand", (3, 7)),
        ("randn", [(3, 7)]),
        ("zeros", (3, 7)),
        ("ones", (3, 7)),
        ("full", ((3, 7), 2)),
    ]:
        actual, _ = seeded(getattr(dtensor, name), *args, **where)
        assert_whole(actual, seeded(getattr(torch, name), *args, device=world.device)[0])
    with where.pop("device_mesh"):
        made = dtensor.empty(3, 7, dtype=torch.float64, requires_grad=True, **where)
    assert (made.shape, made.dtype, made.requires_grad) == ((3, 7), torch.float64, True)
