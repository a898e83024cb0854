import copy
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from _pytest._io.saferepr import saferepr
from torch.testing._internal.two_tensor import TwoTensor

from hyper_parallel.testing.source import UNKNOWN_SITE
from tests.testing.sanitize.helpers import finds, post, sanitizer, side_stream


def test_the_line_that_reads_through_a_view():
    with finds("in-flight", "float32[2] is read while all_reduce on world", "wait()") as active:
        flat = torch.ones(8)
        post(active, writes=[flat[:4]])  # here
        flat[4:].sum()
        flat[3:5].sum()  # here


@pytest.mark.parametrize(
    "use",
    [
        repr,
        np.asarray,
        copy.deepcopy,
        lambda x: x.tolist(),
        lambda x: torch.save(x, io.BytesIO()),
        lambda x: x.data.zero_(),
        lambda x: torch.cat([torch.ones(1), x]),
        lambda x: TwoTensor(torch.ones(4), x) + 1,
        lambda x: x.untyped_storage().resize_(0),
    ],
)
def test_each_way_to_use_a_buffer(use):
    with finds("in-flight") as active:
        x = torch.ones(4)
        post(active, writes=[x])  # here
        use(x)


def test_an_input_may_be_read_but_not_written():
    with finds("in-flight", "is written") as active:
        x = torch.ones(4)
        post(active, reads=[x])  # here
        post(active, "other", reads=[x])
        x.sum()
        x.add_(1)  # here


@pytest.mark.parametrize("other", [0, 2])
def test_gathering_in_place_writes_all_but_the_own_share(other):
    with finds("in-flight") as active:
        shares = torch.ones(3, 2)
        active.posted("world", "all_gather on [0-2]", UNKNOWN_SITE, [shares[1]], [shares])
        shares[1].sum()
        shares[other].sum()  # here


def test_a_buffer_handed_to_another_group():
    with finds("in-flight", "handed to all_reduce on other") as active:
        x = torch.ones(4)
        post(active, writes=[x])
        post(active, writes=[x])  # here
        post(active, "other", writes=[x])  # here


def test_a_wait_covers_earlier_calls_and_not_later_ones():
    with finds("in-flight") as active:
        first, second, third = torch.ones(3, 4)
        post(active, writes=[first])
        token = post(active, writes=[second])
        post(active, writes=[third])  # here
        active.waited(token)
        first + second
        third.sum()  # here


def test_a_wait_holds_back_only_the_current_stream():
    with finds("race", "held back only stream 1") as active:
        x = torch.ones(4)
        token = post(active, writes=[x])  # here
        with side_stream():
            active.waited(token)
        x.sum()  # here


def test_a_collective_waits_only_for_the_current_stream():
    with finds("race", "the default stream must wait for stream 1") as active:
        with side_stream():
            x = torch.ones(4)  # here
        post(active, writes=[x])  # here


def test_what_the_host_has_seen_complete_is_free_for_all():
    with sanitizer() as active:
        x, side = torch.ones(4), side_stream()
        active.completed(post(active, writes=[x]))
        with side:
            assert x.sum() == 4


def test_synchronising_the_device_covers_its_communicators():
    with sanitizer() as active:
        x = torch.ones(4)
        post(active, writes=[x])
        torch.cpu.synchronize()
        assert x.sum() == 4
        x.untyped_storage().resize_(0)


def test_a_buffer_that_is_dropped_in_flight_stays_with_the_backend():
    with sanitizer() as active:
        x = torch.ones(4)
        post(active, reads=[x])
        del x
        assert torch.ones(4).sum() == 4


def test_a_wait_for_pinned_buffers_blocks_the_host(pinning):
    with sanitizer() as active:
        x = torch.ones(4, pin_memory=True)
        active.waited(post(active, writes=[x]))
        assert x.sum() == 4


def test_calls_from_other_threads():
    with sanitizer() as active, ThreadPoolExecutor(1) as thread:
        x, y = torch.ones(2, 4)
        token = thread.submit(post, active, writes=[x]).result()
        active.waited(token)
        active.completed(token)
        thread.submit(active.waited, post(active, writes=[y])).result()
        assert (x + y).sum() == 8


def test_the_backend_s_own_operations_are_not_seen():
    with sanitizer() as active:
        x = torch.ones(4)
        post(active, writes=[x])
        with torch._C._DisableTorchDispatch():
            assert x.mul_(2).numpy().sum() == 8


def test_a_traceback_may_show_a_buffer():
    with sanitizer() as active:
        x = torch.ones(1)
        post(active, writes=[x])
        assert saferepr(x) == "tensor([1.])"
