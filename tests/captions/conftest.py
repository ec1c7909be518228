import pytest

import mams
from support.shades import Shades


@pytest.fixture
def model():
    return mams.load(Shades(), glance="thumbnail")


@pytest.fixture
def clips(tmp_path, monkeypatch):
    """An empty folder in the working folder."""
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path.relative_to(tmp_path) / "clips").mkdir()
    return folder
