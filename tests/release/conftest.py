import shutil

import pytest
from huggingface_hub import constants

from release.programs import put_in_cache
from release.recorded import FOLDER, LATER_FOLDER


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of the release's files as the working folder, to which the recorded commands' paths are relative."""
    folder = shutil.copytree(FOLDER, tmp_path / "stored")
    (folder / "scratch").mkdir()
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def stored_later(tmp_path, monkeypatch):
    """The same for 07df5d4, with the models that its runs name where they expect them."""
    folder = shutil.copytree(LATER_FOLDER, tmp_path / "stored")
    record = folder / "runs" / "smolvlm" / "run.json"
    record.write_text(record.read_text().replace("/elsewhere", folder.as_posix()))
    put_in_cache(folder / "base", tmp_path / "hub")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.chdir(folder)
    return folder
