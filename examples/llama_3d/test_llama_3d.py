"""The whole system on 8 ranks: `pytest examples/llama_3d`."""

import copy

import pytest
import torch

from examples.llama_3d.model import Llama
from examples.llama_3d.training import ParallelTrainer, PlainTrainer, random_tokens
from hyper_parallel import Schedule1F1B, ScheduleZBVZeroBubble
from hyper_parallel.testing import CommMode, assert_parity


def step_both(plain, parallel, tokens):
    torch.testing.assert_close(parallel.step(tokens), plain.step(tokens), rtol=1e-3, atol=0)
    assert_parity(plain.model, parallel.model, optimizers=(plain.optimizer, parallel.optimizer))


@pytest.mark.ranks(8, sanitize=True)
def test_llama_matches_one_process_and_resumes_under_another_layout(world):
    model = Llama(depth=2).to(world.device)
    plain = PlainTrainer(copy.deepcopy(model))
    parallel = ParallelTrainer(model, world.mesh(pp=2, dp=2, tp=2), ScheduleZBVZeroBubble, 2, 2)
    step_both(plain, parallel, random_tokens(8, world.device))

    tokens = random_tokens(8, world.device)
    plain.step(tokens)
    with CommMode() as comm:
        parallel.step(tokens)
    comm.assert_snapshot()
    parallel.save(world.tmp_path)

    untrained = Llama(depth=2).to(world.device)
    resumed = ParallelTrainer(untrained, world.mesh(pp=4, dp=2, tp=1), Schedule1F1B, 1, 4)
    resumed.load(world.tmp_path)
    step_both(plain, resumed, random_tokens(8, world.device))
