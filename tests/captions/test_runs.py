"""A run streams to a file as a pretrained model does, whichever its backbone."""

import json
import os
import shutil
from pathlib import Path

import pytest

from mams_tools.caption import Report
from support.backbones import checkout_or_skip
from support.commands import refusal

RELEASE = Path(__file__).parents[1] / "release" / "0.1"


@pytest.mark.parametrize(
    "name", ["git", "univl", *(pytest.param(name, marks=pytest.mark.slow) for name in ("swinbert", "mplug2"))]
)
def test_each_row_is_in_the_file_when_it_is_shown_and_no_frame_is_cached(command, name, tmp_path, monkeypatch):
    if name != "git":
        checkout_or_skip(name)
    monkeypatch.chdir(tmp_path)
    cache = Path(os.environ["MAMS_CACHE_DIR"], "frames")
    cached, suffix = set(cache.rglob("*")), ".npy" if name == "univl" else ".mkv"
    files = [Path(shutil.copy(path, path.name)) for path in sorted(RELEASE.glob(f"data/clips/test-*{suffix}"))]
    (bad := Path(f"bad{suffix}")).write_text("neither frames nor features")
    out, counts = tmp_path / "out.jsonl", []
    monkeypatch.setattr(Report, "add", lambda *_: counts.append(out.read_text().count("\n")))
    given = (*files[:3], bad, files[3])
    assert "bad" in refusal(command, "caption", RELEASE / "runs" / name, *given, "--out", out.name)
    assert counts == [1, 2, 3, 3, 4]
    recorded = (RELEASE / "runs" / name / "predictions" / "test.jsonl").read_text()
    ours, expected = (
        [json.loads(line)["caption"] for line in text.splitlines()] for text in (out.read_text(), recorded)
    )
    assert ours == expected
    assert set(cache.rglob("*")) == cached


@pytest.mark.parametrize("destination", ["--sidecar=txt", "--out=all.csv"])
def test_all_that_a_shell_finds_in_a_folder_can_be_given_twice(command, tmp_path, monkeypatch, destination):
    monkeypatch.chdir(tmp_path)
    shutil.copy(next(RELEASE.glob("data/clips/test-*.mkv")), "clip.mkv")
    Path("a folder").mkdir()
    for _ in range(2):
        given = ("caption", RELEASE / "runs" / "git", *sorted(Path().glob("[!.]*")), destination)
        assert refusal(command, *given).startswith("could not read a folder; the rest is captioned")
    assert len(list(Path().glob("[!.]*"))) == 3


def test_a_typed_option_replaces_its_rival_in_a_file(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(next(RELEASE.glob("data/clips/test-*.mkv")), "clip.mkv")
    Path("c.toml").write_text('out = "all.csv"\nsmall_share = 1\n')
    typed = ("--config=c.toml", "--sidecar=txt", "--module=large", "--json")
    (row,) = json.loads(command("caption", RELEASE / "runs" / "git", "clip.mkv", *typed))["captions"]
    assert (row["module"], Path("clip.txt").exists(), Path("all.csv").exists()) == ("large", True, False)
