"""The wheel, unpacked away from the checkout, as pip installs it."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

from hatchling.build import build_wheel

ROOT = Path(__file__).parents[2]


def test_the_wheel_has_every_file_and_both_entry_points(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    with zipfile.ZipFile(tmp_path / build_wheel(str(tmp_path))) as wheel:
        wheel.extractall(tmp_path / "site")
        packed = {name for name in wheel.namelist() if name.startswith("hyper_parallel/")}
    files = (path for path in (ROOT / "hyper_parallel").rglob("*") if path.is_file())
    assert packed == {str(path.relative_to(ROOT)) for path in files if path.suffix != ".pyc"}

    program = """
import importlib.metadata, sys
(package,) = importlib.metadata.distributions(path=["site"])
for point in package.entry_points:
    point.load()
    print(point.group, sys.modules[point.module].__file__)
print("torch" in sys.modules)
"""
    environment = {"PATH": os.environ["PATH"], "PYTHONPATH": "site"}
    output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment)
    assert output.decode().splitlines() == [
        f"console_scripts {tmp_path}/site/hyper_parallel/cli/__init__.py",
        f"pytest11 {tmp_path}/site/hyper_parallel/testing/plugin/__init__.py",
        "False",
    ]
