import functools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from mams_tools.cli import app
from support.backbones import NO_CHECKOUT
from support.data import make_manifest

# The models are tiny, and several processes run at once; more threads only wait for each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

DATA = Path(os.environ.get("MAMS_TEST_DATA") or Path(__file__).resolve().parents[2] / "shared" / "data")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MAMS_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def real_data():
    if not DATA.is_dir():
        pytest.skip("no real data; set MAMS_TEST_DATA")
    return DATA


@pytest.fixture(scope="session")
def mams():
    """Run the `mams` command in its own process, and check its exit status."""

    def run(*arguments, status=0, **options):
        command = [sys.executable, "-m", "mams_tools", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=900, **options)
        assert done.returncode == status, done.stderr[-6000:]
        return done

    return run


@pytest.fixture
def command(capsys):
    """Runs a command in this process, and returns what it printed."""

    def invoke(*arguments):
        capsys.readouterr()
        app(list(map(str, arguments)), standalone_mode=False)
        return capsys.readouterr().out

    return invoke


@pytest.fixture(scope="session")
def manifests(tmp_path_factory):
    """`manifests("features")` or `manifests("videos")`. Tests share them, and must not change them."""
    return functools.cache(lambda kind: make_manifest(tmp_path_factory.mktemp(kind), kind))


def pytest_configure(config):
    if config.option.markexpr != "gpu":  # The other tests start more ranks than a machine may have GPUs.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_terminal_summary(terminalreporter):
    reasons = (str(report.longrepr[-1]) for report in terminalreporter.stats.get("skipped", ()))
    names = sorted({reason.split(NO_CHECKOUT)[1].split(";")[0] for reason in reasons if NO_CHECKOUT in reason})
    if names:
        terminalreporter.write_line(f"BACKBONES SKIPPED for want of a checkout: {', '.join(names)}", yellow=True)
