"""`mams cache`, on entries that the product itself writes."""

import json
import os
import time

import pytest
import torch

from mams_patches.data.frame_cache import FrameCache
from mams_patches.data.manifest import read_manifest
from mams_patches.files import CACHE_LOCK
from mams_patches.smolvlm.tuning.cache import TokenCache
from mams_patches.univl.assets import bert_folder
from mams_patches.upstream.patched_copy import patched_checkout
from mams_tools.cache import DAY
from mams_tools.reproduce.inputs import fingerprint_files
from support.backbones import checkout_or_skip
from support.commands import refusal
from support.series import in_a_fork, snapshot, write


@pytest.fixture
def root(manifests, tmp_path, monkeypatch):
    """Two entries of frames, one of tokens and one fingerprint."""
    monkeypatch.setenv("MAMS_CACHE_DIR", str(root := tmp_path / "cache"))
    clips = read_manifest(manifests("videos"))[:2]
    FrameCache(root / "frames", 2, 8).fill(clips, 1, False)
    tokens = TokenCache(root / "tokens", "encoder", "glance")
    tokens.remembered(tokens.entry(clips[0]), lambda: torch.zeros(4))
    fingerprint_files([clips[0].video])
    return root


@pytest.fixture
def cache(command):
    return lambda *arguments: json.loads(command("cache", "--json", *arguments))


def counts(report, key="entries"):
    return {name: each[key] for name, each in report["kinds"].items() if each[key]}


def files(folder):
    return {path: content for path, (_, content) in snapshot(folder).items() if content is not None}


def test_showing_counts_every_byte_and_removes_none(root, cache):
    before = files(root)
    report = cache()
    assert counts(report) == {"frames": 2, "tokens": 1, "fingerprints": 1}
    assert report["bytes"] == sum(map(len, before.values()))
    assert files(root) == before


def test_pruning_leaves_all_that_is_not_ours(root, cache, tmp_path):
    entry = f"{'a' * 32}.npz"
    theirs = ["upstream/UniVL/main.py", "notes.txt", "frames/aa/mine.npz", f"frames/holiday/{entry}", "patched/mine/a"]
    write(root, dict.fromkeys(theirs, b"mine"))
    write(tmp_path, {f"elsewhere/{entry}": b"mine"})
    (root / "frames" / "bb").symlink_to(tmp_path / "elsewhere")
    (root / "univl-bert").symlink_to(tmp_path)
    report = cache("--prune")
    assert counts(report, "removed_entries") == {"frames": 2, "tokens": 1, "fingerprints": 1}
    assert report["left_alone"] == ["notes.txt", "univl-bert", "upstream"]
    assert sorted(files(root)) == sorted(theirs) and (tmp_path / "elsewhere" / entry).exists()


def test_pruning_by_kind_and_age(root, cache, command):
    old, new = sorted(root.glob("frames/*/*"))
    killed, writing = (old.with_name(f".{old.name}.{pid}.partial") for pid in (1, 2))
    killed.touch()
    writing.touch()
    for path in (old, killed, *root.glob("tokens/*/*")):
        os.utime(path, (time.time() - 10 * DAY,) * 2)
    cache("--prune", "--kind=frames", "--older-than=9")
    assert set(root.glob("frames/*/*")) == {new, writing}
    assert counts(cache("--prune"), "removed_entries") == {"frames": 1, "tokens": 1, "fingerprints": 1}
    assert writing.exists()
    assert "choose from frames" in refusal(command, "cache", "--prune", "--kind=upstream")


def test_an_absent_cache_is_not_made(cache, tmp_path, monkeypatch):
    monkeypatch.setenv("MAMS_CACHE_DIR", str(tmp_path / "absent"))
    assert cache("--prune")["removed_bytes"] == 0 and not (tmp_path / "absent").exists()


@pytest.mark.parametrize("kind", ["patched", "univl-bert"])
def test_what_a_job_reads_is_pruned_only_after_it_has_ended(cache, tmp_path, monkeypatch, caplog, kind):
    monkeypatch.setenv("MAMS_CACHE_DIR", str(root := tmp_path / "cache"))
    original = checkout_or_skip("univl") if kind == "patched" else tmp_path / "bert"
    write(tmp_path / "bert", {"vocab.txt": b"a\n", "config.json": b"{}"})
    before = snapshot(original)

    def job():
        patched_checkout("univl") if kind == "patched" else bert_folder(str(original), tmp_path, with_weights=False)
        report = cache("--prune")
        assert counts(report).keys() == {kind} and report["removed_bytes"] == 0
        assert f"so {kind} is kept" in caplog.text

    assert in_a_fork(job)() == 0
    assert counts(cache("--prune"), "removed_entries").keys() == {kind}
    assert files(root).keys() == {CACHE_LOCK} and snapshot(original) == before
