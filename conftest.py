"""Run the docs: the `python` blocks of a page, joined, are one test module."""

import re
import types

import hypothesis
import pytest

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25
)
hypothesis.settings.load_profile("seeded")


class DocsPage(pytest.Module):
    def _getobj(self):
        text = self.path.read_text(encoding="utf-8")
        source = ""
        for block in re.finditer(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            # Padding keeps the page's own line numbers in tracebacks.
            source += "\n" * (text.count("\n", 0, block.start(1)) - source.count("\n")) + block[1]
        module = types.ModuleType(self.path.stem)
        module.__file__ = str(self.path)
        exec(compile(source, str(self.path), "exec"), module.__dict__)
        return module


def pytest_collect_file(file_path, parent):
    if file_path.suffix == ".md":
        return DocsPage.from_parent(parent, path=file_path)
    return None
