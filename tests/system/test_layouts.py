"""The Llama example over random layouts. Another `--ranks-seed` draws other ones."""

import copy
import random
from typing import NamedTuple

import fsspec  # noqa: F401  Each rank would import it for itself, at its first checkpoint.
import pytest

from examples.llama_3d.model import Llama
from examples.llama_3d.training import ParallelTrainer, PlainTrainer, random_tokens
from hyper_parallel.testing import assert_parity
from tests.core.pipeline.helpers import STAGES_PER_RANK, unwatched


class Layout(NamedTuple):
    axes: dict
    schedule: type
    microbatches: int

    @property
    def stages(self):
        return self.axes["pp"] * STAGES_PER_RANK[self.schedule]

    def trainer(self, world, model):
        chunks, mesh = STAGES_PER_RANK[self.schedule], world.mesh(**self.axes)
        return ParallelTrainer(model, mesh, self.schedule, chunks, self.microbatches)

    def tokens(self, world):
        replicas = self.axes.get("replicate", 1) * self.axes["dp"]
        return random_tokens(replicas * self.microbatches, world.device)


def draw_layout(size, replicate):
    """The more techniques a layout combines, the likelier it is."""
    options = [
        {"pp": pp, **replicate, "dp": dp, "tp": tp}
        for pp in (1, 2, 3, 4)
        for tp in (1, 2, 4)
        for dp in range(1, size + 1)
        if pp * replicate.get("replicate", 1) * dp * tp == size
    ]
    odds = [5 ** sum(axis > 1 for axis in axes.values()) for axes in options]
    (axes,) = random.choices(options, odds)
    schedules = [kind for kind, chunks in STAGES_PER_RANK.items() if axes["pp"] * chunks <= 6]
    return Layout(axes, random.choice(schedules), random.randint(1, 3))


def step_both(plain, parallel, tokens):
    norm = parallel.step(tokens).item()
    with unwatched():  # the oracle is not under test
        assert norm == pytest.approx(plain.step(tokens).item(), rel=1e-3)
        assert_parity(plain.model, parallel.model, optimizers=(plain.optimizer, parallel.optimizer))


@pytest.mark.ranks(4, 6, 16, sanitize=True)
def test_training_matches_one_process_across_a_change_of_layout(world):
    random.seed(random.random() + world.size)
    layouts = [draw_layout(world.size, {}), draw_layout(world.size, {"replicate": 2})]
    first, second = random.sample(layouts, 2)
    print(first, "resumes as", second)
    depth = max(1, first.stages - 3, second.stages - 3)

    with unwatched():
        model, untrained = (Llama(depth).to(world.device) for _ in range(2))
        plain = PlainTrainer(copy.deepcopy(model))
    parallel = first.trainer(world, model)
    step_both(plain, parallel, first.tokens(world))
    parallel.save(world.tmp_path)

    resumed = second.trainer(world, untrained)
    resumed.load(world.tmp_path)
    step_both(plain, resumed, second.tokens(world))
