"""Opt-in: the tiny recipe learns real clips, and the paper-size model fits in 24 GiB."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from mams_patches.data.manifest import read_manifest, write_manifest
from mams_patches.data.video import read_frames, write_video
from support.backbones import checkout_or_skip

pytestmark = pytest.mark.slow


@pytest.fixture
def manifest(real_data):
    checkout_or_skip("mplug2")
    return real_data / "msvd-16" / "manifest.jsonl"


@pytest.mark.parametrize("method", ["baseline", "mams", "mams-glance"])
def test_tiny_learns_the_training_clips(mams, manifest, tmp_path, method):
    run = tmp_path / "run"
    mams("train", "--backbone=mplug2", "--size=tiny", f"--method={method}", f"--data={manifest}", f"--out={run}")
    result = json.loads(mams("evaluate", run, "--split=train", "--metrics=cider", "--json").stdout)
    captions = {json.loads(row)["caption"] for row in (run / "predictions" / "train.jsonl").read_text().splitlines()}
    print(f"{method}: CIDEr {result['cider']:.1f}, {len(captions)} captions, {result['small_share']} small")
    assert result["cider"] > 90
    assert len(captions) >= 4

    avi = read_manifest(manifest)[0].video
    write_video(tmp_path / "copy.mp4", read_frames(avi, 16).pixels, 4)
    rows = json.loads(mams("caption", run, avi, tmp_path / "copy.mp4", "--json").stdout)["captions"]
    assert [bool(row["caption"]) for row in rows] == [True, True]


def measured(*arguments):
    """The command's output and peak memory in GiB."""
    start = time.monotonic()
    with subprocess.Popen([sys.executable, "-m", "mams_tools", *map(str, arguments)], stdout=subprocess.PIPE) as child:
        printed = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    assert status == 0
    peak = usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    print(
        f"{arguments[0]}: {time.monotonic() - start:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} CPU s, {peak:.1f} GiB"
    )
    return json.loads(printed), peak


def test_paper_size_takes_a_step_and_captions(manifest, tmp_path):
    clip = read_manifest(manifest)[0]
    write_manifest(one := tmp_path / "manifest.jsonl", [replace(clip, captions=clip.captions[:1])])
    settings = ("from_scratch=true", "batch_size=1", "checkpoint=last", "workers=0")
    options = ("--backbone=mplug2", "--size=paper", "--method=mams", "--steps=1", *(f"--set={s}" for s in settings))
    trained, training_peak = measured("train", *options, f"--data={one}", f"--out={tmp_path / 'run'}", "--json")
    captioned, captioning_peak = measured("caption", tmp_path / "run", clip.video, "--json")
    assert trained["steps"] == 1
    assert len(captioned["captions"][0]["significance"]) == 16
    assert max(training_peak, captioning_peak) < 24
