"""Read a failure's traceback and source, to see which values the failing statement depended on."""

import ast
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from hyper_parallel.testing.source import Site, is_user_file, syntax_of

_METADATA = {"shape", "size", "dtype", "device", "numel", "ndim", "dim", "requires_grad"}
_SEARCH_DEPTH = 3


class Scene(NamedTuple):
    """One user frame of a failure. `statement` is None if its source is not to be had."""

    site: Site
    statement: ast.stmt | None
    local: dict[str, Any]
    scope: dict[str, Any]

    def values(self) -> list[Any]:
        """The tensors, arrays and numbers that the statement can have read."""
        if self.statement is None:
            return [leaf for value in self.local.values() for leaf in _leaves(value, set())]
        followed = {n.attr for n in ast.walk(self.statement) if isinstance(n, ast.Attribute)}
        names = _names_read(self.statement)
        return [leaf for name in names for leaf in _leaves(self.scope.get(name), followed)]

    def early_read(self, started: Site, waited: Site | None) -> Site | None:
        """The line of this function that read a call's output before its wait, if the failing
        statement uses what was computed there. This finds values that keep no trace of poison.
        """
        here = self.site._replace(line=0)
        if self.statement is None or started._replace(line=0) != here:
            return None
        if waited is not None and waited._replace(line=0) != here:
            return None
        call = _statement_at(started, None)
        buffer = _output_name(call) if call else None
        if call is None or buffer is None:
            return None
        wait_line = waited.line if waited else self.site.line
        read_at: dict[str, int] = {}
        assignments = (n for n in ast.walk(syntax_of(here.file)) if isinstance(n, ast.Assign))
        for assignment in sorted(assignments, key=lambda node: node.lineno):
            if not (call.end_lineno or 0) < assignment.lineno < self.statement.lineno:
                continue
            read = _names_read(assignment.value)
            lines = [read_at[name] for name in read & read_at.keys()]
            lines += [assignment.lineno] if buffer in read and assignment.lineno < wait_line else []
            for name in (n.id for n in assignment.targets if isinstance(n, ast.Name)):
                read_at.pop(name, None)
                if lines and not self._holds(name, buffer):
                    read_at[name] = min(lines)
        lines = [read_at[name] for name in _names_read(self.statement) & read_at.keys()]
        return here._replace(line=min(lines)) if lines else None

    def _holds(self, name: str, buffer: str) -> bool:
        """Whether a variable is a view or holder of the buffer, which reads nothing of it."""
        storages = [
            {
                leaf.untyped_storage().data_ptr()
                for leaf in _leaves(self.scope.get(each), set())
                if type(leaf) is Tensor and not leaf.is_sparse
            }
            for each in (name, buffer)
        ]
        return bool(storages[0] & storages[1])


def scenes(error: BaseException) -> Iterator[Scene]:
    """Innermost first."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    places = traceback.extract_tb(error.__traceback__, limit=len(frames))
    for frame, place in reversed(list(zip(frames, places, strict=True))):
        if is_user_file(place.filename):
            site = Site(place.filename, place.lineno or 0, place.name)
            statement = _statement_at(site, getattr(place, "colno", None))
            local = dict(frame.f_locals)
            yield Scene(site, statement, local, {**frame.f_globals, **local})


def _statement_at(site: Site, column: int | None) -> ast.stmt | None:
    place = (site.line, float("inf") if column is None else column)
    begun = [
        node
        for node in ast.walk(syntax_of(site.file))
        if isinstance(node, ast.stmt)
        and (node.lineno, node.col_offset) <= place
        and site.line <= (node.end_lineno or 0)
    ]
    return max(begun, key=lambda node: (node.lineno, node.col_offset), default=None)


def _output_name(statement: ast.stmt) -> str | None:
    """Every function of `torch.distributed` takes its output first."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Name):
            asynchronous = any(keyword.arg == "async_op" for keyword in node.keywords)
            if asynchronous or ast.unparse(node.func).endswith("irecv"):
                return node.args[0].id
    return None


def _names_read(tree: ast.AST) -> set[str]:
    """The variables whose contents are used, and not just their shape."""
    unread: set[ast.AST] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            if node.attr in _METADATA or node.attr.startswith("new_"):
                unread.add(node.value)
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("_like", "len")):
            unread.update(node.args[:1])
    return {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and n not in unread}


def _leaves(value: Any, attributes: set[str], depth: int = _SEARCH_DEPTH) -> Iterator[Any]:
    if isinstance(value, Tensor | numpy.ndarray | int | float | complex):
        yield value
    if not depth:
        return
    if isinstance(value, Tensor):
        inner = [value.grad] if "grad" in attributes and value.is_leaf else []
    elif isinstance(value, list | tuple | dict):
        inner = list(value.values() if isinstance(value, dict) else value)
    elif isinstance(value, torch.nn.Module):
        inner = [*value.parameters(), *value.buffers()]
    else:
        fields = getattr(value, "__dict__", {})
        inner = [fields[name] for name in attributes if name in fields]
    for item in inner:
        yield from _leaves(item, attributes, depth - 1)
