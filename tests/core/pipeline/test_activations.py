"""What may go into, between and out of the stages."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

from hyper_parallel.core import pipeline
from hyper_parallel.core.pipeline import PipelineStage, Schedule1F1B, ScheduleGPipe
from hyper_parallel.testing import CommMode
from tests.core.pipeline.helpers import (
    WIDTH,
    Apply,
    Case,
    blocks,
    data,
    every_schedule,
    whole_and_split,
)

pytestmark = pytest.mark.ranks(2, sanitize=True)


@whole_and_split
def test_shapes_change_between_steps(world, kind):
    case = Case(world, kind, blocks(4))
    for shape in [(8,), (9,), (10,), (4, 1, 2), (8,)]:
        case.check_step(*data(world, *shape))


@pytest.mark.parametrize(("width", "warm", "changed"), [(4, 4, 8), (1, 6, 6)])
def test_messages_of_a_warm_step_and_of_a_changed_one(world, width, warm, changed):
    """Two runs of microbatches. The narrow ones have no room for a mark, and so keep headers."""
    layers = [nn.Linear(WIDTH, width), nn.Linear(width, WIDTH)]
    case = Case(world, Schedule1F1B, layers)
    case.check_step(*data(world, 5))
    case.schedule.eval(data(world)[0])
    for rows, count in [(5, warm), (9, changed)]:
        with CommMode() as comm:
            case.check_step(*data(world, rows))
        comm.assert_counts(send=count, recv=count)


def test_what_a_stage_passes_on_may_change_while_its_input_does_not(world):
    def start(linear, x):
        return x > 0, linear(x).to(dtype), scale

    layers = [Apply(start), Apply(lambda linear, mask, h, scale: linear(mask * h.float() * scale))]
    case = Case(world, Schedule1F1B, layers, 2)
    for dtype, scale in [(torch.float32, 2), (torch.float32, 3), (torch.float64, 3)]:  # noqa: B007
        case.check_step(*data(world))


@whole_and_split
def test_tuples_of_every_sort_of_tensor(world, kind):
    def start(linear, x):
        h = linear(x)
        return h.t(), x.argmax(1), x > 0, h.detach(), h[:0], h.sum(), torch.complex(h, x).conj()

    def middle(linear, h, *others):
        return linear(h.t()).t(), *others

    def end(linear, h, index, mask, constant, empty, scalar, number):
        mixed = h.t() * mask * constant + index[:, None] + empty.sum() + scalar / 9 + number.imag
        return linear(mixed + number.real) / 9

    Case(world, kind, map(Apply, (start, middle, middle, end))).check_step(*data(world, 9))


@whole_and_split
def test_nested_activations_and_constants(world, kind):
    def start(linear, x):
        return {"h": [linear(x), None], "scale": 0.5, "note": "long " * 200}, x.shape

    def middle(linear, state, shape):
        return {**state, "h": [linear(state["h"][0]), None]}, shape

    def end(linear, state, shape):
        return linear(state["h"][0]).view(shape) * state["scale"]

    Case(world, kind, map(Apply, (start, middle, middle, end))).check_step(*data(world, 9))


@whole_and_split
def test_an_ignored_activation_leaves_its_weights_without_a_gradient(world, kind):
    functions = [
        lambda linear, x: (x, linear(x)),
        lambda linear, x, spare: (linear(x), spare),
        lambda linear, x, spare: linear(x),
        lambda linear, x: linear(x),
    ]
    case = Case(world, kind, map(Apply, functions))
    case.check_step(*data(world))
    assert case.reference[0].linear.weight.grad is None


@whole_and_split
def test_a_stage_may_change_its_input_in_place(world, kind):
    layers = [nn.Linear(WIDTH, WIDTH), *(Apply(lambda f, x: f(x.relu_())) for _ in range(3))]
    Case(world, kind, layers).check_step(*data(world))


@whole_and_split
def test_shapes_that_depend_on_the_data(world, kind):
    layers = [Apply(lambda linear, x: linear(x[x[:, 0] > 0])), *blocks(3)]
    case = Case(world, kind, layers, 4, lambda y, t: y.sum() * t.mean(), dynamic_shapes=True)
    x, target = data(world)
    x[:, 0] = torch.tensor([1, 1, -1, -1, 1, -1, 1, 1])
    case.check_step(x, target)


@every_schedule
def test_eval_between_steps(world, kind):
    case, (x, target) = Case(world, kind, blocks(4)), data(world, 7)
    for _ in range(2):
        losses = ["stale"]
        with CommMode() as comm:
            output = case.schedule.eval(x, target=target, losses=losses)
        assert {record.phase for record in comm.records} == {"forward"}
        case.check_gradients()
        if case.is_last:
            whole = case.reference(x)
            expected = list(map(mse_loss, whole.tensor_split(4), target.tensor_split(4)))
            torch.testing.assert_close((output, losses), (whole, expected))
            assert not output.requires_grad
        else:
            assert output is None
        torch.testing.assert_close(case.schedule.eval(x), output)
        case.check_step(*data(world))


class Masked(nn.Linear):
    def forward(self, x, mask, table, scale=1.0):
        return (super().forward(x) * mask + table) * scale


@whole_and_split
def test_keyword_arguments_go_to_the_layers_that_take_them(world, kind):
    layers = [nn.Linear(WIDTH, WIDTH), Masked(WIDTH, WIDTH), nn.Tanh(), Masked(WIDTH, WIDTH)]
    case = Case(world, kind, layers, kwargs_chunk_spec={"table": None})
    (x, target), (mask, tables) = data(world), data(world)
    options = {"mask": mask, "table": tables[0], "scale": 0.5}
    case.schedule.step(x, target=target, loss_kwargs={"reduction": "sum"}, **options)
    a, b, c, d = case.reference
    (mse_loss(d(c(b(a(x), **options)), **options), target, reduction="sum") / 4).backward()
    case.check_gradients()


@whole_and_split
def test_gradients_flow_on_to_what_made_the_input(world, kind):
    case, (x, target) = Case(world, kind, blocks(4)), data(world)
    ours, theirs = x.clone().requires_grad_(), x.clone().requires_grad_()
    case.reference_step(theirs.sin(), target)
    case.schedule.step(ours.sin(), target=target)
    torch.testing.assert_close(ours.grad, theirs.grad if world.rank == 0 else None)


def test_structured_inputs_targets_and_outputs(world):
    class Join(nn.Module):
        def forward(self, pair):
            return pair["a"] * pair["b"]

    head = Apply(lambda linear, x: {"y": linear(x), "size": x.sum(), "name": "head"})
    stage = PipelineStage([Join(), head][world.rank].to(world.device), world.rank, 2, world.device)
    schedule = ScheduleGPipe(
        stage=stage,
        n_microbatches=2,
        loss_fn=lambda output, target: (output["y"] * target[0] * target[1]).sum(),
        scale_grads=False,
    )
    a, b = data(world)
    output = schedule.step(pair={"a": a, "b": b}, target=(a, b))
    if world.rank == 1:
        assert output.pop("name") == "head"
        sizes = (a * b).view(2, -1).sum(1)
        torch.testing.assert_close(output, {"y": head.linear(a * b), "size": sizes})
        torch.testing.assert_close(head.linear.bias.grad, (a * b).sum(0))


@pytest.mark.parametrize(
    ("function", "spec"),
    [(lambda y: y, [1]), (lambda y: (y, y), (1, 1)), (lambda y: {"y": y}, {"y": 1})],
    ids=["tensor", "tuple", "dict"],
)
def test_inference_along_another_dim(world, function, spec):
    layers = [nn.Tanh(), Apply(lambda _, y: function(y))]
    stage = PipelineStage(layers[world.rank].to(world.device), world.rank, 2)
    x, _ = data(world, 1, 5)
    output = Schedule1F1B(stage, 3, args_chunk_spec=[1], output_merge_spec=spec).step(x)
    torch.testing.assert_close(output, function(x.tanh()) if world.rank else None)


def test_a_dataclass_output_and_keywords_that_broadcast_or_are_already_filled(world):
    @dataclass(frozen=True)
    class Output:
        y: torch.Tensor
        rows: int

    class Shift(nn.Module):
        def forward(self, x, shift):
            return Output(x + shift, len(x)) if world.rank else x * shift

    x, shifts = data(world, 5)
    stage = PipelineStage([Shift()], world.rank, 2, world.device)
    output = Schedule1F1B(stage, 2).eval(x=x, shift=shifts[:1])
    if world.rank:
        torch.testing.assert_close(output.y, x * shifts[0] + shifts[0])
        assert output.rows == [3, 2]


def test_a_schedule_simulates_and_draws_itself(world):
    schedule = Case(world, Schedule1F1B, blocks(2)).schedule
    assert schedule.simulate(forward=2).bubble == 4
    assert schedule.to_text() == pipeline.to_text(schedule.plan)
    assert "Schedule1F1B" in schedule.to_svg()
