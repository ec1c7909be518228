import os
import subprocess
import sys
from pathlib import Path

import pytest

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
