import contextlib
import inspect

import pytest
import torch

from hyper_parallel.testing.findings import RankFailure
from hyper_parallel.testing.sanitize.sanitizer import Sanitizer
from hyper_parallel.testing.source import Site


def sanitizer():
    def report(finding):
        raise RankFailure(finding.kind, str(finding))

    return Sanitizer(0, report)


@contextlib.contextmanager
def finds(kind, *phrases):
    """The block gives a finding that names each line of the test that ends in `# here`."""
    frame = inspect.currentframe().f_back.f_back
    with pytest.raises(RankFailure) as failure, sanitizer() as active:
        yield active
    message = str(failure.value)
    assert message.startswith(f"{kind}: "), message
    lines, first = inspect.getsourcelines(frame.f_code)
    marked = [f".py:{n} " for n, line in enumerate(lines, first) if line.endswith("# here\n")]
    for phrase in (*phrases, *marked):
        assert phrase in message


def side_stream():
    """A new stream that has waited for the current one."""
    stream = torch.cpu.Stream()
    stream.wait_stream(torch.cpu.current_stream())
    return stream


def post(active, queue="world", reads=(), writes=()):
    caller = inspect.currentframe().f_back
    site = Site(caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_name)
    return active.posted(queue, f"all_reduce on {queue}", site, reads, writes)
