"""The private parts of pytest that the plugin uses, in one place."""

import functools
import os
import unittest
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
from _pytest._code import code
from _pytest.skipping import evaluate_skip_marks as evaluate_skip_marks
from _pytest.skipping import evaluate_xfail_marks as evaluate_xfail_marks
from _pytest.unittest import TestCaseFunction


def variant(item: pytest.Function, label: str) -> pytest.Function:
    """A copy of a collected test, with `label` added to its parameters' id."""
    callspec = getattr(item, "callspec", None)
    copy: Any = type(item).from_parent(
        item.parent,
        name=item.name,
        originalname=item.originalname,
        callspec=callspec,
        fixtureinfo=item._fixtureinfo,
    )
    copy.own_markers = list(item.own_markers)
    copy.keywords.update(item.keywords._markers)  # type: ignore[attr-defined]
    copy.name = f"{item.name[:-1]}-{label}]" if item.name.endswith("]") else f"{item.name}[{label}]"
    nodeid = item.nodeid.removesuffix(item.name) + copy.name
    if hasattr(copy, "_id"):  # Since pytest 9.2.
        copy._id = type(copy._id).parse(nodeid)
    else:
        copy._nodeid = nodeid
    return copy


def restore_method_name(item: pytest.Item) -> bool:
    """unittest finds a method by the item's name. Return whether this is such a test."""
    if isinstance(item, TestCaseFunction):
        item.name = item.originalname
    return isinstance(item, TestCaseFunction)


def before_unittest_tear_down(item: Any, notify: Callable[[BaseException], object]) -> None:
    """pytest tells its hooks of a unittest failure only after `tearDown`, which may communicate."""

    def watched(step: Callable[..., None], *args: Any) -> None:
        __tracebackhide__ = True
        try:
            step(*args)
        except unittest.SkipTest:
            raise
        except (Exception, pytest.fail.Exception) as error:
            notify(error)
            raise

    if any(getattr(part, "__unittest_expecting_failure__", False) for part in (item.obj, item.cls)):
        return
    for name in ("_callSetUp", "_callTestMethod"):
        setattr(item.instance, name, functools.partial(watched, getattr(item.instance, name)))


def tear_down_to(session: pytest.Session, item: pytest.Item | None) -> None:
    """Finalise the fixtures of every scope that `item` is not in."""
    session._setupstate.teardown_exact(item)


def _temp_factory(config: Any) -> pytest.TempPathFactory:
    if not hasattr(config, "_tmp_path_factory"):
        raise pytest.UsageError("ranks keep their files with pytest's: leave out -p no:tmpdir")
    return config._tmp_path_factory


def base_temp(config: pytest.Config) -> Path:
    return _temp_factory(config).getbasetemp()


def set_base_temp(config: pytest.Config, directory: Path) -> None:
    factory = _temp_factory(config)
    factory._basetemp, factory._given_basetemp = None, directory


def silence(config: pytest.Config, hook_name: str) -> None:
    hook = getattr(config.hook, hook_name)
    for plugin in {implementation.plugin for implementation in hook.get_hookimpls()}:
        hook._remove_plugin(plugin)


def capture_into(config: pytest.Config, out: Path, err: Path) -> None:
    """Give this process capture files of its own, which can still be read if it dies."""
    manager = config.pluginmanager.get_plugin("capturemanager")
    if manager is not None and config.getoption("capture") == "fd":
        capture = manager._global_capturing
        for stream, path in ((capture.out, out), (capture.err, err)):
            with path.open("w+b") as file:
                os.dup2(file.fileno(), stream.tmpfile.fileno(), inheritable=False)


def plain_failure(text: str, path: str, line: int) -> Any:
    """A `longrepr` that prints as `text`, and that xdist and the short summary understand."""
    body = code.ReprTraceback([code.ReprEntryNative([text + "\n"])], None, "native")
    return code.ReprExceptionInfo(
        reprtraceback=body, reprcrash=code.ReprFileLocation(path, line, text)
    )


def reword(longrepr: Any, heading: str, summary: str, footer: str) -> Any:
    """Put `heading` and `footer` around a rank's failure, and `summary` in the short summary."""
    if not isinstance(longrepr, code.ExceptionRepr):
        return f"{heading}\n{longrepr}\n{footer}"
    chain = getattr(longrepr, "chain", [(longrepr.reprtraceback, longrepr.reprcrash, None)])
    first = chain[0][0]
    first.reprentries = [code.ReprEntryNative([heading + "\n"]), *first.reprentries]
    longrepr.addsection("ranks", footer)
    for crash in (longrepr.reprcrash, chain[-1][1]):
        if crash is not None:
            crash.message = summary
    return longrepr
