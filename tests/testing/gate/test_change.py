"""Which lines are judged."""

import pytest

from tests.testing.gate.helpers import OLD, THREE_OF_FOUR

UNUSED = "\n\ndef unused():\n    return 2\n"


def test_committed_staged_unstaged_and_untracked_work_is_judged(project):
    project.write("pkg/committed.py", THREE_OF_FOUR)
    project.commit()
    project.write("pkg/staged.py", THREE_OF_FOUR)
    project.git("add", "pkg/staged.py")
    project.write("pkg/committed.py", "# Everything moves down.\n" + THREE_OF_FOUR)
    project.write("pkg/old.py", OLD + UNUSED)
    project.write("pkg/untracked.py", THREE_OF_FOUR)
    project.measure("pkg/committed.py", "pkg/staged.py", "pkg/old.py", "pkg/untracked.py")
    status = project.git("status", "--porcelain")
    outcome = project.gate()
    assert outcome.code == 1
    assert outcome.missing == {
        "pkg/committed.py": [5],
        "pkg/old.py": [9],
        "pkg/staged.py": [4],
        "pkg/untracked.py": [4],
    }
    assert "71.4% (10 of 14" in outcome.text
    assert project.git("status", "--porcelain") == status


def test_later_work_on_the_base_is_not_the_changes_fault(project):
    project.write("pkg/old.py", OLD + UNUSED)
    project.commit()
    fork = project.git("rev-parse", "HEAD")
    project.write("pkg/old.py", OLD)
    project.merge()
    project.git("checkout", "--detach", fork)
    project.measure("pkg/old.py")
    outcome = project.gate()
    assert (outcome.code, outcome.missing) == (0, {})


def test_docs_only_change_passes(project):
    project.configure("fail-under = 100", coverage_table="")
    project.measure("pkg/old.py")
    project.write("README.md", "# Words\n")
    project.write("docs/conf.py", "project = 'words'\n")
    outcome = project.gate()
    assert (outcome.code, outcome.missing) == (0, {})
    assert "not the project's source: docs/conf.py" in outcome.text


def test_comments_and_deletions_pass(project):
    project.write("pkg/gone.py", THREE_OF_FOUR)
    project.write("pkg/idle.py", "a = 1\nb = 2\n")
    project.merge()
    (project.root / "pkg/gone.py").unlink()
    project.write("pkg/idle.py", '"""Words."""\n# More words.\nb = 2\n')
    project.measure("pkg/old.py")
    outcome = project.gate("--fail-under=100")
    assert outcome.code == 0
    assert "pkg/idle.py (no statement changed)" in outcome.text


@pytest.mark.parametrize("committed", [True, False])
def test_a_renamed_file_is_judged_by_its_edits_alone(project, committed):
    body = "".join(f"value_{number} = {number}\n" for number in range(20))
    project.write("pkg/before.py", body)
    project.merge()
    project.git("config", "diff.renames", "false")
    (project.root / "pkg/before.py").unlink()
    project.write("pkg/après.py", body + "extra = 1\n")
    if committed:
        project.commit()
    project.measure("pkg/old.py")
    assert project.gate().missing == {"pkg/après.py": [21]}


def test_odd_paths(project):
    names = ["pkg/plan b/x y.py", "pkg/données/é.py", 'pkg/a"b.py', "pkg/[x]*.py", "pkg/-x.py"]
    for name in names:
        project.write(name, THREE_OF_FOUR)
    project.measure(*names)
    assert project.gate().missing == {name: [4] for name in names}


@pytest.mark.parametrize(
    "saved",
    [
        THREE_OF_FOUR.replace("\n", "\r\n").encode(),
        THREE_OF_FOUR.replace("\n", "\r").encode(),
        THREE_OF_FOUR.encode("utf-8-sig").rstrip(),
        THREE_OF_FOUR.replace("a = 1\nb = 2", "# coding: latin-1\na = b = 'é'").encode("latin-1"),
    ],
    ids=["crlf", "cr", "bom", "latin-1"],
)
def test_files_as_people_save_them(project, saved):
    project.write("pkg/new.py", saved)
    project.measure("pkg/new.py")
    assert project.gate().missing == {"pkg/new.py": [4]}


def test_new_line_endings_are_no_change(project):
    project.write("pkg/idle.py", THREE_OF_FOUR)
    project.merge()
    project.write("pkg/idle.py", (THREE_OF_FOUR + "d = 4\n").replace("\n", "\r\n").encode())
    project.measure("pkg/old.py")
    assert project.gate().missing == {"pkg/idle.py": [5]}


def test_a_change_inside_a_long_statement_counts(project):
    code = "def unused():\n    return max(\n        1,\n        {},\n    )\n"
    project.write("pkg/long.py", code.format(2))
    project.merge()
    project.write("pkg/long.py", code.format(3))
    project.measure("pkg/long.py")
    outcome = project.gate()
    assert (outcome.code, outcome.missing) == (1, {"pkg/long.py": [2]})


def test_git_settings_and_look_alike_text_hide_nothing(project, monkeypatch):
    project.write(".gitattributes", "*.py -diff\n")
    for key, value in {"color.ui": "always", "diff.external": "true", "diff.noprefix": "1"}.items():
        project.git("config", key, value)
    monkeypatch.setenv("GIT_DIFF_OPTS", "--unified=9")
    project.write("pkg/old.py", OLD + 's = """\n++ pkg/other.py\n@@ -1 +1,90 @@\n"""' + UNUSED)
    project.measure("pkg/old.py")
    outcome = project.gate()
    assert outcome.missing == {"pkg/old.py": [12]}
    assert outcome.document["total_num_lines"] == 3


def test_the_base_falls_back_to_master(project):
    project.git("update-ref", "refs/remotes/origin/master", "HEAD")
    project.git("update-ref", "-d", "refs/remotes/origin/main")
    project.measure("pkg/old.py")
    assert "origin/master...HEAD" in project.gate().text


@pytest.mark.parametrize("ref", ["origin/nowhere", "--all", "main:pkg"])
def test_unknown_base(project, ref):
    project.measure("pkg/old.py")
    outcome = project.gate(f"--compare-branch={ref}")
    assert outcome.code == 2
    assert f"{ref} is unknown" in outcome.text and "git fetch" in outcome.text


def test_shallow_clone_with_no_merge_base(project, tmp_path, monkeypatch):
    project.git("checkout", "-b", "feature")
    project.commit()
    clone = tmp_path / "clone"
    project.git("clone", "--depth=1", "--no-single-branch", project.root.as_uri(), str(clone))
    monkeypatch.chdir(clone)
    project.root = clone
    project.measure("pkg/old.py")
    outcome = project.gate()
    assert outcome.code == 2
    assert "shallow" in outcome.text and "git fetch --unshallow" in outcome.text
    project.git("fetch", "--unshallow")
    assert project.gate().code == 0


def test_unrelated_history(project):
    project.git("checkout", "--orphan", "other")
    project.write("README.md", "Another start.\n")
    project.commit()
    outcome = project.gate()
    assert outcome.code == 2 and "share no history" in outcome.text


def test_outside_a_repository(project, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    outcome = project.gate()
    assert outcome.code == 2 and "in a git checkout" in outcome.text
