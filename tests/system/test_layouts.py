"""The Llama example over random layouts. Another `--ranks-seed` draws other ones."""

import copy
import random
from typing import NamedTuple

import pytest

from examples.llama_3d.model import Llama
from examples.llama_3d.test_llama_3d import step_both
from examples.llama_3d.training import ParallelTrainer, PlainTrainer, random_tokens
from tests.core.pipeline.helpers import STAGES_PER_RANK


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


@pytest.mark.ranks(4, 6, 16, sanitize=True)
def test_training_matches_one_process_across_a_change_of_layout(world):
    random.seed(random.random() + world.size)
    layouts = [draw_layout(world.size, {}), draw_layout(world.size, {"replicate": 2})]
    first, second = random.sample(layouts, 2)
    print(first, "resumes as", second)
    depth = max(1, first.stages - 3, second.stages - 3)

    model = Llama(depth).to(world.device)
    plain = PlainTrainer(copy.deepcopy(model))
    parallel = first.trainer(world, model)
    step_both(plain, parallel, first.tokens(world))
    parallel.save(world.tmp_path)

    resumed = second.trainer(world, Llama(depth).to(world.device))
    resumed.load(world.tmp_path)
    step_both(plain, resumed, second.tokens(world))
