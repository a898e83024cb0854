"""Let one rank at a time use the terminal for pdb."""

from typing import Any

import pytest

from hyper_parallel.testing.ranks.runtime import Rank


class Debugger:
    def __init__(self, config: pytest.Config, rank: Rank) -> None:
        self._rank = rank
        # pytest's `--pdb` would open a prompt in every rank, the stranded ones too.
        self._invoker = config.pluginmanager.get_plugin("pdbinvoke")
        if self._invoker is not None:
            config.pluginmanager.unregister(self._invoker)
        config.pluginmanager.register(self, "ranks-debugger")

    def _take_turn(self, post_mortem: bool) -> bool:
        self._rank.link.tell("prompt", post_mortem)
        return self._rank.link.receive() is True

    def post_mortem(self, node: Any, call: pytest.CallInfo[None], report: Any) -> None:
        if self._invoker is not None and self._take_turn(post_mortem=True):
            self._invoker.pytest_exception_interact(node, call, report)
            self.pytest_leave_pdb()

    def pytest_enter_pdb(self, pdb: Any) -> None:
        interact = pdb.interaction

        def interaction(*args: Any) -> None:
            if self._take_turn(post_mortem=False):
                interact(*args)

        pdb.interaction = interaction
        pdb.prompt = f"[rank {self._rank.world.rank}] {pdb.prompt}"

    def pytest_leave_pdb(self) -> None:
        self._rank.link.tell("prompt_left")
