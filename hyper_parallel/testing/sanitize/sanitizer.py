"""Check each tensor operation of a rank against the others that may still be running."""

import functools
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from hyper_parallel.testing._torch import dispatch_disabled, read_step_counter
from hyper_parallel.testing.findings import Evidence, Finding
from hyper_parallel.testing.sanitize import reports
from hyper_parallel.testing.sanitize.clocks import Moment, Step, Timeline, finish
from hyper_parallel.testing.sanitize.observer import Observer, results
from hyper_parallel.testing.sanitize.operators import Effect, Operator
from hyper_parallel.testing.sanitize.patching import Announced, apply_patches
from hyper_parallel.testing.sanitize.reports import HOST
from hyper_parallel.testing.sanitize.storages import Access, Block
from hyper_parallel.testing.sanitize.streams import STREAM_PATCHES, Device
from hyper_parallel.testing.sanitize.tensors import Region, around, region_of, storage_of
from hyper_parallel.testing.source import Site, is_user_file, user_site

# Methods that bring a tensor's values to the host without calling an operator.
_HOST_READS = ("tolist", "numpy", "cpu", "__repr__", "__reduce_ex__")
_TOOLS = ("/saferepr.py", "/pdb.py")
# `Step(...)` without its Python frame.
_new_step = functools.partial(tuple.__new__, Step)

Use = tuple[Block, bool, Region]


class Token(NamedTuple):
    """A posted operation. A wait for one with pinned buffers blocks the host, as gloo's does."""

    queue: Timeline
    done: Moment
    on_host: bool


class Sanitizer(Observer):
    """A context manager around one test. `report` gets the first finding, and raises."""

    def __init__(self, rank: int, report: Callable[[Finding], Any]) -> None:
        super().__init__()
        self._rank = rank
        self._report = report
        self._reported = False
        self._device = Device()
        self._storages = self._device.storages

    def __enter__(self) -> "Sanitizer":
        super().__enter__()
        patches = [
            *STREAM_PATCHES,
            (Device, "active", self._device),
            # Looked up now, because the fake backend wraps it too.
            (torch.cpu, "synchronize", Announced(torch.cpu.synchronize, self._device.synchronize)),
        ]
        for name in _HOST_READS:
            listener = functools.partial(self._host_reads, name)
            patches.append((torch.Tensor, name, Announced(getattr(torch.Tensor, name), listener)))
        apply_patches(self.cleanup, patches)
        # An accelerator's backward would leave this thread, the only one that is watched.
        self.cleanup.enter_context(torch.autograd.set_multithreading_enabled(False))
        return self

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        self._storages.blocks.clear()
        self._report_free()

    def posted(
        self,
        queue: Hashable,
        description: str,
        site: Site,
        reads: Sequence[torch.Tensor],
        writes: Sequence[torch.Tensor],
    ) -> Token | None:
        """An operation joins `queue`, behind all that the current stream holds."""
        device = self._device
        if threading.get_ident() != device.thread:
            return None
        timeline = device.queues.get(queue)
        if timeline is None:
            timeline = device.queues[queue] = Timeline("a communicator")
        timeline.wait(device.current.moment())
        timeline.now += 1
        step = Step(timeline, timeline.now, description, site, communicates=True)
        written = self._uses([(tensor, True) for tensor in writes])
        read = self._uses([(tensor, False) for tensor in reads])
        if description.startswith("all_gather"):  # In place, it only reads this rank's own share.
            for own, _, share in read:
                written = [
                    (block, True, rest)
                    for block, _, region in written
                    for rest in (around(region, share) if block is own else [region])
                ]
        uses = written + read
        # Until its own wait, a call is known by the stream that issued it.
        last_waiter, timeline.waiter = timeline.waiter, device.current
        self._access(step, uses)
        timeline.waiter = last_waiter
        return Token(timeline, timeline.moment(), any(block.pinned for block, _, _ in uses))

    def waited(self, token: Token | None) -> None:
        """The current stream waits for the operation, and so for those before it on its queue."""
        if token is None:
            return
        queue, done, on_host = token
        if on_host or threading.get_ident() != self._device.thread:
            finish(done)
        self._device.current.wait(done)
        queue.awaited = max(queue.awaited, done[queue])
        queue.waiter = self._device.current

    def completed(self, token: Token | None) -> None:
        """The host has learnt that the operation is done."""
        if token is not None:
            self.waited(token._replace(on_host=True))

    def run(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        device, effect = self._device, operator.effect
        if self._storages.fault:
            self._report_free()
        stream = device.current
        origin = None
        if device.autograd_left_default or stream is not device.default:
            origin = device.forward_stream()
            if origin:
                stream.wait(origin.moment())

        caller = sys._getframe(1)
        caller = caller.f_back or caller  # Autograd's own threads have no frame further out.
        if caller.f_code.co_name == "__call__":  # An operator's own, in `torch.ops`.
            caller = caller.f_back or caller
        stream.now += 1
        step = _new_step(
            (stream, stream.now, operator.name, user_site(), caller.f_code, caller.f_lineno, False)
        )
        uses = self._uses(operator.tensors(args, kwargs))
        blocks_host = effect is Effect.TO_HOST and not _reads_step_counter()
        on_host = False
        if pinned := [use for use in uses if use[0].pinned]:
            mixed = len(pinned) < len(uses)
            if effect is Effect.COPY and (mixed or operator.allocates):
                blocks_host = not operator.is_non_blocking(args, kwargs)
            else:
                self._access(step._replace(timeline=HOST), pinned)
                uses = [use for use in uses if not use[0].pinned]
                on_host, blocks_host = not mixed, blocks_host and mixed
        self._access(step, uses)

        result = operator.call(*args, **kwargs)

        if operator.allocates and not on_host:
            self._allocated(result, step, effect, home=None if origin else stream)
        # A real backend does not tell what it orders, so take it to order all that it could.
        if blocks_host or (effect is Effect.COMMUNICATE and not device.queues):
            finish(stream.moment())
        if origin:
            origin.wait(stream.moment())
        return result

    def _allocated(self, result: Any, step: Step, effect: str, home: Timeline | None) -> None:
        storages = self._storages
        for tensor in results(result):
            storage = storage_of(tensor)
            # A collective's result is known already, from `posted`. Any other known one is a view.
            if storage is None or (
                id(storage) in storages.blocks and effect is not Effect.COMMUNICATE
            ):
                continue
            block = storages.block(storage)
            if block.pinned:
                continue
            storages.allocate(block, home, storage.nbytes())
            if effect is not Effect.ALLOCATE and effect is not Effect.COMMUNICATE:
                self._access(step, [(block, True, None)])

    def resized(self, storage: torch.UntypedStorage, before: int, after: int) -> None:
        if dispatch_disabled():
            return
        block = self._storages.block(storage)
        action = f"resizes its storage to {after} bytes"
        if before:
            for owner in block.latest():
                if owner.step.in_flight:
                    resize = Evidence(self._rank, action, user_site())
                    self._fail(reports.resized_in_flight(self._rank, owner, resize))
            if after:
                self._access(self._step(self._device.current, "resize_"), [(block, False, None)])
        self._storages.release(block, action, outright=True)
        self._storages.allocate(block, self._device.current, after)
        self._report_free()

    def _host_reads(self, name: str, tensor: torch.Tensor, *args: object) -> None:
        if (
            threading.get_ident() != self._device.thread
            or dispatch_disabled()
            or _shown_by_a_tool()
        ):
            return
        # A wrapper decides for itself when to read: an asynchronous one waits first.
        for block, _, region in self._uses([(tensor, False)]):
            timeline = HOST if block.pinned else self._device.current
            if not (block.pinned and name == "cpu"):
                self._access(self._step(timeline, name), [(block, False, region)])
                finish(timeline.moment())

    def _step(self, timeline: Timeline, name: str) -> Step:
        timeline.now += 1
        return Step(timeline, timeline.now, name, user_site())

    def _uses(self, tensors: list[tuple[Any, bool]]) -> list[Use]:
        uses = []
        blocks = self._storages.blocks
        for tensor, written in tensors:
            storage = storage_of(tensor)
            if storage is not None:
                block = blocks.get(id(storage)) or self._storages.block(storage)
                uses.append((block, written, region_of(tensor)))
        return uses

    def _access(self, step: Step, uses: list[Use]) -> None:
        timeline = step.timeline
        for block, written, region in uses:
            history = block.history
            if len(history) > (timeline in history):
                earlier = block.conflict(timeline, written, region)
                if earlier:
                    later = Access(step, written)
                    self._fail(reports.clash(self._rank, earlier, later, region, block.pinned))
            for free in block.inherited:
                if written and not timeline.follows(free.use.step):
                    self._fail(reports.early_free(self._rank, free, Access(step, written)))
            if timeline is not HOST:  # The host's own accesses are over before it goes on.
                block.add(step, written, region)

    def _report_free(self) -> None:
        free, self._storages.fault = self._storages.fault, None
        if free:
            self._fail(reports.early_free(self._rank, free))

    def _fail(self, finding: Finding) -> None:
        if not self._reported:
            self._reported = True
            self._report(finding)


def _library_callers() -> Iterator[CodeType]:
    """The code between here and the user's own line."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        yield frame.f_code
        frame = frame.f_back


def _reads_step_counter() -> bool:
    """Torch's optimizers keep their counters on the host, so reading one waits for no stream."""
    return any(code is read_step_counter.__code__ for code in _library_callers())


def _shown_by_a_tool() -> bool:
    """A traceback or a debugger that prints a tensor is no part of the program."""
    return any(code.co_filename.endswith(_TOOLS) for code in _library_callers())
