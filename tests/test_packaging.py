"""What `pip install .` installs."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

PROJECT = Path(__file__).parents[1]


def test_the_wheel_holds_the_source_and_nothing_of_an_earlier_build(tmp_path):
    source = set()
    for root in ("mams_core", "patches", "tools"):
        copy = shutil.copytree(PROJECT / root, tmp_path / root, ignore=shutil.ignore_patterns("__pycache__", ".*"))
        base = tmp_path if root == "mams_core" else copy
        source |= {path.relative_to(base).as_posix() for path in copy.rglob("*") if path.is_file()}
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(PROJECT / name, tmp_path)
    (stale := tmp_path / "build/lib/mams_patches/data/segments/__init__.py").parent.mkdir(parents=True)
    stale.touch()
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == source
