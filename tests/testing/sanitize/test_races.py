import contextlib
import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.cpu import Event, Stream, current_stream, stream

from hyper_parallel.testing.findings import RankFailure
from tests.testing.sanitize.helpers import finds, sanitizer, side_stream

pytestmark = pytest.mark.usefixtures("pinning")


def test_a_side_stream_must_wait_for_its_input():
    with finds("race", "stream 1 must wait for the default stream", "wait_stream", "float32[4]"):
        side = Stream()  # here
        x = torch.ones(4)  # here
        with stream(side):
            x * 2  # here


def test_waiting_on_the_wrong_stream():
    with finds("race", "the default stream must wait for stream 1"):
        right, wrong = side_stream(), side_stream()
        with right:
            x = torch.ones(4)  # here
        current_stream().wait_stream(wrong)
        x.sum()  # here


def test_an_event_covers_only_earlier_work():
    with finds("race"):
        with side_stream() as side:
            early = torch.ones(4)
            event = side.record_event()
            late = torch.ones(4)  # here
        event.wait()
        early.sum()
        late.sum()  # here


def test_a_buffer_refilled_while_it_is_read():
    with finds("race", "reads it in sum", "writes it in fill_"):
        x = torch.ones(4)
        side = side_stream()
        x.sum()  # here
        with side:
            x.sum()
            x.fill_(2)  # here


def recorded(side):
    event = Event(enable_timing=True)
    event.record(side)
    return event


def through_a_third(side):
    third = Stream()
    third.wait_stream(side)
    current_stream().wait_stream(third)


def on_it(read):
    def synchronise(side):
        with side:
            read(torch.ones(()))

    return synchronise


@pytest.mark.parametrize(
    "synchronise",
    [
        lambda side: current_stream().wait_stream(side),
        lambda side: current_stream().wait_event(side.record_event()),
        lambda side: torch.accelerator.current_stream().wait_stream(side),
        lambda side: recorded(side).wait(),
        lambda side: recorded(side).synchronize(),
        lambda side: recorded(side).query(),
        lambda side: side.synchronize(),
        lambda side: side.query(),
        lambda side: torch.cpu.synchronize(),
        lambda side: torch.accelerator.synchronize(),
        through_a_third,
        *map(on_it, (float, bool, repr, lambda x: x.tolist(), lambda x: x.cpu())),
    ],
)
def test_each_way_to_synchronise(synchronise):
    with sanitizer():
        with side_stream() as side:
            x = torch.ones(4)
        synchronise(side)
        assert x.sum() == 4


def test_an_event_that_was_never_recorded_orders_nothing():
    with finds("race"):
        with side_stream():
            x = torch.ones(4)
        current_stream().wait_event(Event())
        x.sum()


def test_a_stream_is_not_an_event():
    with pytest.raises(TypeError, match="Event, not Stream"):
        Stream().wait_event(Stream())
    with pytest.raises(TypeError, match="Stream, not Event"):
        Stream().wait_stream(Event())


slices = st.builds(slice, st.integers(0, 4), st.integers(0, 6), st.integers(1, 3))
views = st.tuples(st.sampled_from([torch.uint8, torch.int16, torch.int32]), slices, slices)


@settings(max_examples=150)
@given(views, views)
def test_two_views_race_exactly_when_they_share_a_byte(first, second):
    def view(buffer, dtype, rows, columns):
        return buffer.view(dtype)[rows, columns]

    masks = torch.zeros(2, 4, 12, dtype=torch.uint8)
    view(masks[0], *first).bitwise_not_()
    view(masks[1], *second).bitwise_not_()
    shared = (masks[0] & masks[1]).any()
    with pytest.raises(RankFailure) if shared else contextlib.nullcontext(), sanitizer():
        with side_stream():
            view(masks[0], *first).fill_(1)
        view(masks[0], *second).fill_(2)


def test_foreach_and_out_arguments_are_writes():
    for write in (lambda x: torch._foreach_mul_([x], 2), lambda x: torch.ones(4, out=x)):
        with finds("race"):
            x = torch.ones(4)
            with side_stream():
                write(x)
            x.sum()  # here


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_views_and_shapes_are_not_reads(mode):
    with mode(), finds("race"):
        with side_stream():
            x = torch.ones(2, 3)
        x.t(), x[0], x.reshape(6), x.contiguous(), x.detach(), x.chunk(2), x.to(torch.float32)
        torch.zeros_like(x), x.new_ones(2), x.is_pinned(), x.unsqueeze_(0), x.unsafe_chunk(1)
        x.mT.reshape(6)  # here


def test_deleting_a_tensor_that_another_stream_reads():
    with finds("race", "record_stream"):
        x = torch.ones(4)
        with side_stream():
            x.sum()  # here
        del x  # here


@pytest.mark.parametrize(
    "resize", [lambda x: x.untyped_storage().resize_(0), lambda x: x.resize_(9)]
)
def test_resizing_a_storage_that_another_stream_reads(resize):
    with finds("race", "record_stream", "resizes its storage"):
        x = torch.ones(4)
        with side_stream():
            x.sum()  # here
        resize(x)


def test_memory_allocated_out_of_sight_has_no_owner():
    with sanitizer():
        with side_stream():
            with torch._C._DisableTorchDispatch():  # As inside gloo, or an Inductor kernel.
                x = torch.ones(4)
            x.sum()
        del x
        assert torch.ones(4).sum() == 4


def prefetch(protect):
    side = Stream()
    for _ in range(3):
        with side:
            batch = torch.ones(4)
        current_stream().wait_stream(side)
        batch.sum()
        protect(batch, side)


def test_freed_memory_is_reused_by_the_stream_that_allocated_it():
    with finds("race", "record_stream", "may get the same memory for ones on stream 1"):
        prefetch(lambda batch, side: None)


@pytest.mark.parametrize(
    "protect",
    [
        lambda batch, side: batch.record_stream(current_stream()),
        lambda batch, side: side.wait_stream(current_stream()),
    ],
)
def test_freeing_safely(protect):
    with sanitizer():
        prefetch(protect)


def test_the_owner_may_wait_between_the_free_and_its_next_write():
    with sanitizer():
        with side_stream() as side:
            x = torch.ones(4)
        current_stream().wait_stream(side)
        x.sum()
        del x
        with side:
            y = torch.empty(4)
            side.wait_stream(torch.cpu.default_stream())
            assert y.fill_(1).sum() == 4


@pytest.mark.parametrize(
    "read",
    [
        torch.sum,
        repr,
        lambda host: host.tolist(),
        lambda host: host.numpy(),
        lambda host: host[0].item(),
        lambda host: host + torch.ones(4),
        lambda host: torch.empty(4, pin_memory=True).copy_(host),
    ],
)
def test_the_host_reads_a_copy_that_has_not_arrived(read):
    with finds("race", "the host must wait for the default stream", "pinned float32["):
        host = torch.empty(4, pin_memory=True)
        host.copy_(torch.ones(4), non_blocking=True)  # here
        read(host)


def test_a_wait_between_streams_does_not_hold_the_host_back():
    with finds("race", "synchronize()"):
        host = torch.ones(4).pin_memory()
        with side_stream() as side:
            torch.empty(4).copy_(host, non_blocking=True)  # here
        current_stream().wait_stream(side)
        host.zero_()  # here


def test_copies_that_are_ordered():
    with sanitizer():
        host, x = torch.empty(4, pin_memory=True), torch.ones(4)
        host.copy_(x)
        doubled = host * 2
        with Stream() as side:
            host.copy_(doubled, non_blocking=True)
            y = host.to("cpu", non_blocking=True, copy=True)
        side.synchronize()
        assert host.tolist() == y.tolist() == [2] * 4


def test_an_optimizer_s_step_counter_does_not_synchronise():
    weight = torch.ones(4, requires_grad=True)
    weight.grad = torch.ones(4)
    optimizer = torch.optim.Adam([weight])
    with finds("race"):
        host = torch.empty(4, pin_memory=True)
        host.copy_(weight.detach(), non_blocking=True)  # here
        optimizer.step()
        host.sum()  # here


@pytest.mark.parametrize("forward_on_side", [True, False])
def test_backward_follows_the_streams_of_forward(forward_on_side):
    with sanitizer():
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh(), torch.nn.Linear(3, 1))
        side = side_stream()
        for _ in range(3):
            side.wait_stream(current_stream())
            with stream(side if forward_on_side else None):
                loss = model(torch.ones(2, 3)).sum()
            with stream(None if forward_on_side else side):
                loss.backward()
            current_stream().wait_stream(side)
            model[0].weight.grad.sum()
            model.zero_grad()


def test_a_stream_chosen_in_a_backward_hook_is_checked():
    def hook(grad):
        with side:
            grad.sum()  # here

    with finds("race"):
        side = Stream()
        x = torch.ones(4, requires_grad=True)
        y = x * 2
        y.register_hook(hook)
        (y * y).sum().backward()


def test_another_thread_does_not_change_the_current_stream():
    with sanitizer():
        x = torch.ones(4)
        context = stream(Stream())
        thread = threading.Thread(target=context.__enter__)
        thread.start()
        thread.join()
        try:
            assert x.sum() == 4
        finally:
            context.__exit__(None, None, None)
