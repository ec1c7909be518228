import shutil

import pytest

from release.recorded import FOLDER


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of the release's files as the working folder, to which the recorded commands' paths are relative."""
    folder = shutil.copytree(FOLDER, tmp_path / "stored")
    (folder / "scratch").mkdir()
    monkeypatch.chdir(folder)
    return folder
