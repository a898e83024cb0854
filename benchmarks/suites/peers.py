import torch.distributed as dist
from torch.testing._internal import common_distributed as peers

from benchmarks.suites import bodies


@bodies.with_tests(bodies.mixed)
class Threaded(peers.MultiThreadedTestCase):
    world_size = bodies.RANKS

    def setUp(self):
        super().setUp()
        self._spawn_threads()


@bodies.with_tests(bodies.mixed)
class Continuous(peers.MultiProcContinuousTest):
    world_size = bodies.RANKS

    @classmethod
    def backend_str(cls):
        return "gloo"


class _Spawned(peers.MultiProcessTestCase):
    world_size = bodies.RANKS

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    @classmethod
    def _run(cls, rank, test_name, file_name, *args, **kwargs):
        dist.init_process_group("gloo", f"file://{file_name}", rank=rank, world_size=bodies.RANKS)
        super()._run(rank, test_name, file_name, *args, **kwargs)


@bodies.with_tests(bodies.collectives)
class Spawned(_Spawned):
    pass
