"""The series and the pins that the project ships, against the real upstream checkouts."""

import shutil
from pathlib import Path

import pytest

from mams_patches.errors import UserError
from mams_patches.upstream import checkouts
from mams_patches.upstream.checkouts import find_checkout, succeeds, upstream, upstream_names
from mams_patches.upstream.patching import apply_series, read_series, revert_series
from mams_patches.upstream.regenerating import regenerate_series
from support.series import contents, git, snapshot

PROJECT = Path(__file__).resolve().parents[2]


def test_pins_agree_with_the_submodules():
    if not (PROJECT / ".git").exists():
        pytest.skip("the project is not a git checkout")
    settings = dict(line.split("=", 1) for line in git(PROJECT, "config", "-f", ".gitmodules", "-l").splitlines())
    staged = [line.split() for line in git(PROJECT, "ls-files", "--stage", "upstream").splitlines()]
    sources = [upstream(name) for name in upstream_names()]
    assert sources
    assert sorted(staged) == sorted(["160000", source.commit, "0", f"upstream/{source.folder}"] for source in sources)
    assert settings == {
        f"submodule.{source.folder}.{key}": value
        for source in sources
        for key, value in dict(path=f"upstream/{source.folder}", url=source.url, update="none", ignore="dirty").items()
    }


@pytest.mark.parametrize("name", upstream_names())
def test_shipped_series(name, tmp_path, monkeypatch):
    if not (series := read_series(name)):
        pytest.skip(f"{name} has no patch series")
    try:
        original = find_checkout(name)
    except UserError:
        pytest.skip(f"{name} has no checkout; run `mams fetch {name}`")
    pinned = upstream(name).commit
    if not succeeds(original, "cat-file", "-e", pinned):
        pytest.skip(f"the {name} checkout has no git history; run `mams fetch {name} --checkout DIR`")
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    for copy in (ours, theirs):
        # A clone leaves out the edits, data and weights that a developer keeps in the checkout.
        git(tmp_path, "clone", "-q", "--no-checkout", "--no-hardlinks", "-c", "core.autocrlf=false", original, copy)
        git(copy, "reset", "-q", pinned)
        # Source only, because the history of some checkouts lacks the large videos.
        git(copy, "checkout", "-q", "--", "*.py", *(path for path, patch in series.items() if patch.entry.before))
    pristine = snapshot(ours)

    assert apply_series(name, ours) == list(series)
    git(theirs, "apply", "--unidiff-zero", *(patch.file for patch in series.values()))
    assert contents(ours) == contents(theirs)

    shipped = checkouts.series_folder(name)
    shutil.copytree(shipped.parent, tmp_path / "backbones" / name)
    monkeypatch.setattr(checkouts, "BACKBONES", tmp_path / "backbones")
    result = regenerate_series(name, ours)
    assert (result.written, result.removed) == ([], [])
    assert contents(checkouts.series_folder(name)) == contents(shipped)

    revert_series(name, ours)
    assert snapshot(ours) == pristine
