"""Times are those of a player's clock, and a segment of a long video costs no more than one of a short video."""

import numpy as np
import pytest

from mams_patches.data.video import Video, read_frames, sample_frames, streams
from mams_patches.upstream.stand_ins import VideoReader
from support.videos import IN_ORDER, REORDERED, encode, numbered, numbers

MPEG2 = {"bf": "2", "qmax": "2", "g": "9", "sc_threshold": "1000000000"}
STREAMS = [("a.ts", "libx264", IN_ORDER), ("a.m2ts", "libx264", REORDERED), ("a.ts", "mpeg2video", MPEG2)]
HOUR, WRAP = 36_000, 2**33 // 9000  # in tenths of a second


def noisy(count):
    """Frames so large that each has its own timestamp in MPEG-PS."""
    return (numbered(count, 64, 96) + np.random.default_rng(0).integers(-9, 10, (count, 64, 96, 1))).astype(np.uint8)


@pytest.mark.parametrize(("name", "codec", "options"), [*STREAMS, ("a.mpg", "mpeg2video", MPEG2)])
@pytest.mark.parametrize(
    "starts", [(0, HOUR), (0, 150), (HOUR, 0), (0, HOUR, 2 * HOUR, 3 * HOUR), (0, HOUR, 20, 30), (WRAP - 10, WRAP + 10)]
)
def test_clock_that_jumps_or_wraps(tmp_path, name, codec, options, starts):
    parts = zip(np.split(noisy(40), len(starts)), starts, strict=True)
    files = (encode(tmp_path / name, p, codec, options=options, stamps=range(t + 5, t + 45)) for p, t in parts)
    (path := tmp_path / f"joined-{name}").write_bytes(b"".join(file.read_bytes() for file in files))
    frames = read_frames(path, 4)
    assert numbers(frames) == [5, 15, 25, 35]
    np.testing.assert_allclose(frames.times, [0.5, 1.5, 2.5, 3.5], atol=1e-3)
    assert numbers(read_frames(path, 2, start=2.9, end=3.5)) == [30, 33]


@pytest.mark.parametrize(("name", "sound"), [("a.mp4", ()), ("a.mkv", ()), ("a.flv", ()), ("a.ts", range(320))])
def test_long_still_stays_long(tmp_path, name, sound):
    path = encode(tmp_path / name, numbered(20), stamps=[*range(10), *range(310, 320)], sound=sound)
    assert Video(path).duration == pytest.approx(32) and numbers(read_frames(path, 4)) == [9] * 4


def test_jump_of_both_picture_and_sound(tmp_path):
    stamps = [*range(20), *range(HOUR, HOUR + 20)]
    path = encode(tmp_path / "a.ts", numbered(40), options=REORDERED, stamps=stamps, sound=stamps)
    assert numbers(read_frames(path, 4)) == [5, 15, 25, 35]


def test_time_lapse_has_no_jumps(tmp_path):
    path = encode(tmp_path / "a.ts", numbered(4), stamps=[0, 200, 400, 700])
    np.testing.assert_allclose(Video(path).frame_times, [0, 20, 40, 70])


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        *((name, "libx264", REORDERED) for name in ("a.mp4", "a.mkv", "a.ts", "a.flv")),
        ("a.mpg", "mpeg2video", MPEG2),
        ("a.webm", "libvpx-vp9", {"lossless": "1", "cpu-used": "8"}),
    ],
)
def test_picture_that_starts_after_the_sound(tmp_path, name, codec, options):
    path = encode(tmp_path / name, noisy(40), codec, options=options, stamps=range(20, 60), sound=range(60))
    segment = read_frames(path, 2, start=3.08, end=5.08)
    assert numbers(segment) == [15, 25]
    np.testing.assert_allclose(segment.times, [3.5, 4.5], atol=0.07)  # the sound's encoder starts a little early
    assert numbers(read_frames(path, 4)) == [5, 15, 25, 35]
    assert numbers(read_frames(path, 2, start=0, end=1)) == numbers(read_frames(path, 2, end=1)) == [0, 0]
    assert sample_frames(path, 4).segment == pytest.approx((2, 6), abs=0.07)


@pytest.mark.parametrize(("first", "sound"), [(1, range(20)), (20, ()), (20, range(30, 40))])
def test_picture_that_starts_the_clock(tmp_path, first, sound):
    path = encode(tmp_path / "a.mkv", numbered(20), stamps=range(first, first + 20), sound=sound)
    np.testing.assert_allclose(Video(path).frame_times, np.arange(20) / 10)


@pytest.mark.parametrize(
    ("name", "codec", "options", "copies"),
    [
        *((f"a.{suffix}", "libx264", REORDERED, 1) for suffix in ("mp4", "mkv", "ts", "m2ts", "flv", "avi", "h264")),
        ("a.ts", "libx264", REORDERED, 2),  # its clock goes back
        ("a.avi", "mpeg4", MPEG2, 1),
        ("a.mpg", "mpeg2video", MPEG2, 1),
    ],
)
def test_segment_of_a_long_video_is_sought(tmp_path, monkeypatch, name, codec, options, copies):
    pixels = noisy(40) if name == "a.mpg" else numbered(40, 16, 16)
    path = encode(tmp_path / name, np.tile(pixels, (15 // copies, 1, 1, 1)), codec, options=options)
    path.write_bytes(path.read_bytes() * copies)
    read_frames(path, 1)
    read, packets_of = [], streams.packets_of
    monkeypatch.setattr(streams, "packets_of", lambda *opened: (read.append(0) or p for p in packets_of(*opened)))
    for start in (52, 0, 28, 40):
        read.clear()
        assert numbers(read_frames(path, 2, start=start, end=start + 2)) == [5, 15]
        np.testing.assert_allclose(sample_frames(path, 2, start=start, end=start + 2).times - start, [0.5, 1.5])
        assert numbers(Video(path).frames_at(np.array([start + 0.5]))) == [5]
        assert 0 < len(read) < 200


def test_long_video_that_is_replaced_is_scanned_again(tmp_path):
    assert Video(encode(tmp_path / "a.mp4", numbered(300, 16, 16))).duration == pytest.approx(30)
    assert Video(encode(tmp_path / "a.mp4", numbered(400, 16, 16))).duration == pytest.approx(40)


def test_seek_that_misses_falls_back_on_reading_from_the_start(tmp_path, monkeypatch):
    path = encode(tmp_path / "a.mkv", numbered(200, 16, 16))
    monkeypatch.setattr(streams, "mark_of", lambda packet: None)
    assert numbers(read_frames(path, 2, start=16, end=18)) == [5, 15]


def test_decord_counts_a_late_picture_from_its_start(tmp_path):
    reader = VideoReader(str(encode(tmp_path / "a.mkv", numbered(20), stamps=range(20, 40), sound=range(40))))
    assert len(reader) == 20 and reader.get_avg_fps() == pytest.approx(10)
    np.testing.assert_allclose(reader.get_batch([0, 1, 19]), numbered(20)[[0, 1, 19]].astype(int), atol=2)
