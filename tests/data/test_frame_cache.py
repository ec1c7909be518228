import hashlib
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from mams_patches.data.frame_cache import FrameCache, check_videos
from mams_patches.data.manifest import Clip
from mams_patches.data.video import BadVideo, write_video
from mams_patches.errors import UserError
from support.faults import file_size_limit


def flat(levels):
    return np.broadcast_to(np.array(levels, np.uint8)[:, None, None, None], (len(levels), 16, 16, 3))


def levels(frames):
    return frames.pixels[:, 0, 0, 0].tolist()


def entries(cache):
    return {path: path.stat().st_ino for path in cache.folder.rglob("*.npz")}


@pytest.fixture
def clips(tmp_path):
    for n in range(6):
        write_video(tmp_path / f"{n}.mp4", flat([n, 10 + n, 20 + n, 30 + n]), 2)
    return [Clip(str(n), "train", ("a",), tmp_path / f"{n}.mp4") for n in range(6)]


@pytest.fixture
def cache(tmp_path):
    return FrameCache(tmp_path / "cache", 4, None)


def test_filled_cache_is_read_without_decoding(cache, clips, monkeypatch):
    assert cache.fill(clips, workers=3, skip_bad=False) == []
    monkeypatch.delattr("av.open")
    assert [levels(cache.read(clip)) for clip in clips] == [[n, 10 + n, 20 + n, 30 + n] for n in range(6)]
    assert cache.read(clips[0]).times.tolist() == [0, 0.5, 1, 1.5]


def test_fill_resumes(cache, clips):
    cache.fill(clips[:2], 1, False)
    before = entries(cache)
    cache.fill(clips, 2, False)
    assert len(entries(cache)) == 6 and before.items() <= entries(cache).items()


def test_clips_that_share_a_video(cache, clips):
    assert cache.fill([replace(clips[0], id=str(n)) for n in range(40)], 8, False) == []
    assert len(entries(cache)) == 1 and levels(cache.read(clips[0])) == [0, 10, 20, 30]


def test_changed_video_is_not_served_stale(cache, clips):
    cache.read(clips[0])
    before = clips[0].video.stat()
    clips[0].video.write_bytes(clips[1].video.read_bytes())
    os.utime(clips[0].video, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert levels(cache.read(clips[0])) == [1, 11, 21, 31]


def test_segment_count_and_size_are_kept_apart(cache, clips):
    cache.read(clips[0])
    assert levels(cache.read(replace(clips[0], start=1.0))) == [20, 20, 30, 30]
    assert levels(FrameCache(cache.folder, 2, None).read(clips[0])) == [10, 30]
    assert FrameCache(cache.folder, 4, 8).read(clips[0]).pixels.shape == (4, 8, 8, 3)


@pytest.mark.parametrize("kept", [0, 0.5])
def test_damaged_entry_is_made_again(cache, clips, kept):
    cache.read(clips[0])
    [entry] = entries(cache)
    entry.write_bytes(entry.read_bytes()[: int(entry.stat().st_size * kept)])
    assert levels(cache.read(clips[0])) == [0, 10, 20, 30]


@pytest.mark.parametrize("cached", [True, False])
def test_bad_videos_stop_the_work_unless_skipped(cache, clips, cached, caplog):
    run = cache.fill if cached else check_videos
    clips[1].video.write_bytes(b"")
    clips[4].video.unlink()
    with pytest.raises(BadVideo, match=r"1\.mp4 is empty.*--skip-bad"):
        run(clips, 2, False)
    assert run(clips, 2, True) == [clips[1], clips[4]]
    assert "1.mp4" in caplog.text and "4.mp4" in caplog.text


def test_cache_that_cannot_be_written_is_done_without(cache, clips, caplog):
    cache.folder.write_text("a file")
    assert cache.fill(clips, 1, skip_bad=True) == [] and "cannot write to the frame cache" in caplog.text
    assert levels(cache.read(clips[0])) == [0, 10, 20, 30]


def test_full_cache_is_not_a_bad_video(cache, clips):
    with file_size_limit(100), pytest.raises(UserError, match="cannot write to the frame cache"):
        cache.fill(clips, 1, skip_bad=True)


def test_frames_that_would_fill_the_disk_are_refused_but_cached_ones_need_no_room(cache, clips, monkeypatch):
    small, usage = FrameCache(cache.folder, 4, 8), shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=2 * 4 * 8 * 8 * 3))
    with pytest.raises(UserError, match="frames=4 needs"):
        small.fill(clips[:3], 1, skip_bad=False)
    assert not entries(cache)
    assert small.fill(clips[:2], 1, skip_bad=False) == small.fill(clips[:4], 1, skip_bad=False) == []


def test_frame_that_changes_in_its_folder_is_not_served_stale(cache, tmp_path):
    (folder := tmp_path / "walk").mkdir()
    clip = Clip("walk", "train", ("a",), folder)
    for name, level, expected in [
        ("1.bmp", 10, [10] * 4),
        ("2.bmp", 20, [10, 10, 20, 20]),
        ("1.bmp", 5, [5, 5, 20, 20]),
    ]:
        Image.fromarray(flat([level])[0]).save(folder / name)
        assert check_videos([clip], 1, False) == [] and levels(cache.read(clip)) == expected


def test_entry_of_the_first_reader_is_not_served(cache, clips):
    status = clips[0].video.stat()
    identity = (str(clips[0].video.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns, None, None)
    key = hashlib.sha256(repr((identity, (1, 4, None))).encode()).hexdigest()[:32]
    (cache.folder / key[:2]).mkdir(parents=True)
    np.savez(cache.folder / key[:2] / key, pixels=flat([99] * 4), times=np.arange(4))
    assert levels(cache.read(clips[0])) == [0, 10, 20, 30]
