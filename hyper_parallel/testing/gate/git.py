"""What git knows: the project's Python files, the change's base, and the lines that changed."""

import ast
import itertools
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Collection
from pathlib import Path

from hyper_parallel.testing.gate.errors import CannotJudge

DEFAULT_BASES = ("origin/main", "origin/master")
INSTALLED = re.compile(r"(?:.*/)?(?:site|dist)-packages/(.+)")

# Spelled out, so that no git configuration or attribute can hide a line.
_DIFF = (
    *("-c", "core.quotePath=true", "diff", "--unified=0", "--inter-hunk-context=0", "--text"),
    *("--no-color", "--no-ext-diff", "--no-textconv", "--no-prefix", "--ignore-cr-at-eol"),
    *("--find-renames", "-l0"),
)
_NEW_NAME = re.compile(rb"^\+\+\+ (.*?)\t?$", re.MULTILINE)
_HUNK = re.compile(rb"^@@ \S+ \+(\d+)(?:,(\d+))? @@", re.MULTILINE)


class Repository:
    def __init__(self, directory: Path) -> None:
        self.root = directory
        top = self._git("rev-parse", "--show-toplevel")
        self.root = Path(os.fsdecode(top).removesuffix("\n")).resolve()

    def name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def python_files(self) -> list[Path]:
        """Tracked or not, but neither ignored, deleted, a link, nor installed in an environment."""
        listing = self._git("ls-files", "-z", "--cached", "--others", "--exclude-standard", "*.py")
        names = sorted(set(os.fsdecode(listing).split("\0")))
        paths = (self.root / name for name in names if not INSTALLED.fullmatch(name))
        return [path for path in paths if path.is_file() and not path.is_symlink()]

    def find_base(self, ref: str | None) -> tuple[str, str]:
        """The base's name, and the commit at which HEAD left it."""
        candidates = DEFAULT_BASES if ref is None else (ref,)
        for name in candidates:
            if commit := self._ask(
                "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}"
            ):
                break
        else:
            raise CannotJudge(
                f"the base {' or '.join(candidates)} is unknown in this repository.",
                "Fetch it with its history (git fetch origin BRANCH:refs/remotes/origin/BRANCH), "
                "or name another with --compare-branch.",
            )
        if fork := self._ask("merge-base", commit, "HEAD"):
            return name, fork
        if self._ask("rev-parse", "--is-shallow-repository") == "true":
            raise CannotJudge(
                f"this shallow clone holds no merge base of {name} and HEAD.",
                "Fetch the history with `git fetch --unshallow`, or clone without --depth.",
            )
        raise CannotJudge(
            f"{name} and HEAD have no merge base: they share no history.",
            "Name the branch that this one started from with --compare-branch.",
        )

    def changed_lines(self, base: str, files: Collection[Path]) -> dict[Path, set[int]]:
        """The lines of `files`, as they are on disk, that the commit `base` does not have.

        One diff covers committed, staged, unstaged and untracked work, and sees renames between
        them. Untracked files enter it through a scratch copy of the index.
        """
        index = self.root / self._ask("rev-parse", "--git-path", "index")
        untracked = self._git("ls-files", "-z", "--others", "--exclude-standard", "*.py")
        new = [name for name in untracked.split(b"\0") if self.root / os.fsdecode(name) in files]
        with tempfile.TemporaryDirectory() as scratch:
            copy = shutil.copy2(index, scratch)
            if new:
                add = ("add", "--intent-to-add", "--pathspec-from-file=-", "--pathspec-file-nul")
                self._git("--literal-pathspecs", *add, stdin=b"\0".join(new), index=copy)
            patch = self._git(*_DIFF, base, "--", "*.py", index=copy)

        changes = {}
        for section in patch.split(b"\ndiff --git "):
            if header := _NEW_NAME.search(section):
                quoted = header[1].startswith(b'"')
                name = ast.literal_eval(f"b{header[1].decode()}") if quoted else header[1]
                if (path := self.root / os.fsdecode(name)) in files:
                    changes[path] = _lines_of_hunks(path, _HUNK.findall(section))
        return changes

    def _run(
        self, *arguments: str, stdin: bytes = b"", index: str | None = None
    ) -> subprocess.CompletedProcess[bytes]:
        environment = {
            name: value
            for name, value in os.environ.items()
            if name != "GIT_DIFF_OPTS" and not name.endswith("_PATHSPECS")
        }
        if index:
            environment["GIT_INDEX_FILE"] = index
        return subprocess.run(
            ["git", *arguments], cwd=self.root, env=environment, input=stdin, capture_output=True
        )

    def _git(self, *arguments: str, stdin: bytes = b"", index: str | None = None) -> bytes:
        done = self._run(*arguments, stdin=stdin, index=index)
        if done.returncode:
            raise CannotJudge(
                f"git failed: {done.stderr.decode(errors='replace').strip()}",
                "Run the gate in a git checkout of the project.",
            )
        return done.stdout

    def _ask(self, *arguments: str) -> str:
        """One line, or nothing if git has no answer."""
        done = self._run(*arguments)
        return "" if done.returncode else os.fsdecode(done.stdout).strip()


def _lines_of_hunks(path: Path, hunks: list[tuple[bytes, bytes]]) -> set[int]:
    # A lone carriage return ends a line for Python and not for git.
    heights = (len(line.splitlines()) or 1 for line in path.read_bytes().split(b"\n"))
    starts = [0, *itertools.accumulate(heights, initial=1)]
    return {
        line
        for first, count in hunks
        for line in range(starts[int(first)], starts[int(first) + int(count or 1)])
    }
