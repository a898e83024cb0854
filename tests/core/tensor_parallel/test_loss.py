import itertools

import pytest
import torch
from torch.nn import functional

from hyper_parallel.core.dtensor import Replicate, Shard
from hyper_parallel.core.tensor_parallel import loss_parallel
from hyper_parallel.testing import CommMode
from tests.core.dtensor.helpers import assert_like_plain, place, values

pytestmark = pytest.mark.ranks(4)


def targets(world, *rows):
    return torch.tensor(rows, device=world.device)


@pytest.mark.parametrize("placements", [[Shard(1)], [Shard(0), Shard(1)], [Shard(0)]], ids=str)
def test_losses_match_one_process(world, placements):
    mesh = world.mesh(tp=4) if len(placements) == 1 else world.mesh(dp=2, tp=2)
    scores, target = (values(world, 5, 6) * 3, *placements), targets(world, 5, -100, 0, 3, 3)
    with loss_parallel():
        for weight, reduction, smoothing in itertools.product(
            (None, values(world, 6).abs()), ("mean", "sum", "none"), (0.0, 0.2)
        ):
            options = {"weight": weight, "reduction": reduction, "label_smoothing": smoothing}
            assert_like_plain(
                lambda x, o=options: functional.cross_entropy(x, target, **o), mesh, scores
            )
        assert_like_plain(lambda x: functional.nll_loss(x.log_softmax(1), target), mesh, scores)
        soft = values(world, 5, 6).softmax(1)
        assert_like_plain(lambda x: functional.cross_entropy(x, soft), mesh, scores)


def test_other_ranks_of_scores(world):
    mesh = world.mesh(tp=4)
    with loss_parallel():
        for shape, dim, target in [
            ((2, 7, 3), 1, targets(world, [6, 0, 2], [1, 1, 4])),
            ((7,), 0, targets(world, 4)[0]),
        ]:
            scores = (values(world, *shape), Shard(dim))
            assert_like_plain(functional.cross_entropy, mesh, scores, (target, Replicate()))
        with pytest.raises(ValueError, match="target of shape"):
            functional.cross_entropy(place(values(world, 2, 7), mesh, Shard(1)), targets(world, 1))


def test_the_classes_are_never_gathered(world):
    scores = place((values(world, 5, 400) * 1000).requires_grad_(), world.mesh(tp=4), Shard(1))
    target = targets(world, 399, 0, 7, 200, 1)
    with loss_parallel(), CommMode() as comm:
        loss = functional.cross_entropy(scores, target)
        loss.backward()
    comm.assert_counts(all_reduce=2)
    comm.assert_bytes(all_reduce=3 * 5 * 4)
    assert scores.grad.placements == (Shard(1),)
    torch.testing.assert_close(
        loss.full_tensor(), functional.cross_entropy(scores.full_tensor(), target)
    )
    with pytest.raises(RuntimeError, match="mixed"):
        functional.cross_entropy(scores, target)
