"""Sampling ordinary video files, and naming the bad ones."""

import pickle
import struct
import tracemalloc
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from mams_patches.data.video import BadVideo, Video, find_videos, read_frames, write_video
from mams_patches.data.video.finding import PassedOver
from mams_patches.errors import UserError
from support.videos import IN_ORDER, REORDERED, encode, halves, numbered, numbers


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi", ".mov", ".webm"])
@pytest.mark.parametrize("fps", [8, 30000 / 1001])
def test_lossless_round_trip_at_an_odd_size(tmp_path, suffix, fps):
    pixels = np.random.default_rng(0).integers(0, 256, (7, 23, 25, 3), dtype=np.uint8)
    write_video(tmp_path / f"a{suffix}", pixels, fps)
    frames = read_frames(tmp_path / f"a{suffix}", 7)
    np.testing.assert_array_equal(frames.pixels, pixels)
    np.testing.assert_allclose(frames.times, np.arange(7) / fps, atol=1e-3)


@pytest.mark.parametrize("name", ["a.mp4", "a.webm"])
@pytest.mark.parametrize("width", [48, 47])
def test_lossy_writing(tmp_path, name, width):
    write_video(tmp_path / name, numbered(5, width=width), 10, lossless=False)
    assert numbers(read_frames(tmp_path / name, 5)) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi", ".ts", ".flv", ".h264"])
@pytest.mark.parametrize("options", [IN_ORDER, REORDERED, {"qp": "1", "x264-params": "open-gop=1:keyint=6:b-adapt=0"}])
def test_frames_are_evenly_spaced_in_display_order(tmp_path, suffix, options):
    path = encode(tmp_path / f"a{suffix}", numbered(40), options=options)
    assert numbers(read_frames(path, 40)) == list(range(40))
    assert numbers(read_frames(path, 3)) == [6, 20, 33]
    segment = read_frames(path, 2, start=2.9, end=3.5)
    assert numbers(segment) == [30, 33]
    np.testing.assert_allclose(segment.times, [3.0, 3.3], atol=1e-3)


@pytest.mark.parametrize(("name", "codec"), [("a.avi", "mpeg4"), ("a.mpg", "mpeg2video"), ("a.mp4", "mpeg4")])
def test_older_codecs_with_reordering(tmp_path, name, codec):
    path = encode(tmp_path / name, numbered(30), codec, options={"bf": "2", "qmax": "2", "g": "9"})
    assert numbers(read_frames(path, 30)) == list(range(30))
    assert numbers(read_frames(path, 2)) == [7, 22]


def test_webm_without_a_frame_count_or_duration(tmp_path):
    path = encode(tmp_path / "a.webm", numbered(20), "libvpx-vp9", options={"lossless": "1"}, muxer={"live": "1"})
    with av.open(str(path)) as opened:
        assert opened.streams.video[0].frames == 0 and opened.duration is None
    assert numbers(read_frames(path, 4)) == [2, 7, 12, 17]


def test_header_that_counts_too_many_frames(tmp_path):
    data = bytearray(encode(path := tmp_path / "a.avi", numbered(20)).read_bytes())
    struct.pack_into("<I", data, data.index(b"avih") + 24, 500)
    struct.pack_into("<I", data, data.index(b"strh") + 40, 500)
    path.write_bytes(data)
    with av.open(str(path)) as opened:
        assert opened.streams.video[0].frames == 500
    assert numbers(read_frames(path, 4)) == [2, 7, 12, 17]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_variable_frame_rate_is_sampled_by_time(tmp_path, name):
    stamps = [*range(10), 30, 39]  # ten frames in the first second, then one that stays for two
    frames = read_frames(encode(tmp_path / name, numbered(12), stamps=stamps), 4)
    assert numbers(frames) == [5, 9, 9, 10]
    np.testing.assert_allclose(frames.times, [0.5, 0.9, 0.9, 3.0], atol=1e-3)


@pytest.mark.parametrize("options", [IN_ORDER, REORDERED])
def test_timestamps_that_go_backwards(tmp_path, options):
    parts = [encode(tmp_path / f"{n}.ts", numbered(40)[n : n + 20], options=options).read_bytes() for n in (0, 20)]
    (path := tmp_path / "joined.ts").write_bytes(b"".join(parts))
    with av.open(str(path)) as opened:
        stamps = [frame.pts for frame in opened.decode(video=0)]
    assert stamps[20] < stamps[19]
    frames = read_frames(path, 4)
    assert numbers(frames) == [5, 15, 25, 35]
    np.testing.assert_allclose(frames.times, [0.5, 1.5, 2.5, 3.5], atol=1e-3)


def test_frames_trimmed_by_an_edit_list_are_not_shown(tmp_path):
    path = encode(tmp_path / "a.mp4", numbered(20), options=REORDERED, stamps=list(range(-5, 15)))
    assert numbers(read_frames(path, 15)) == list(range(5, 20))


def test_recording_that_starts_between_keyframes(tmp_path):
    whole = encode(tmp_path / "whole.ts", numbered(24))
    with av.open(str(whole)) as source, av.open(str(tmp_path / "late.ts"), "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in [packet for packet in source.demux() if packet.size][3:]:
            packet.stream = stream
            output.mux(packet)
    assert numbers(read_frames(tmp_path / "late.ts", 16)) == list(range(8, 24))


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_rotation_metadata(tmp_path, degrees, mirrored):
    path = tmp_path / "a.mp4"
    encode(
        path, halves(), "libx264rgb", "rgb24", {"qp": "0"}, setup=lambda s: s.set_display_rotation(degrees, mirrored)
    )
    upright = np.rot90(halves()[0], degrees // 90)
    np.testing.assert_array_equal(read_frames(path, 1).pixels[0], upright[:, ::-1] if mirrored else upright)


@pytest.mark.parametrize("pix_fmt", ["gray", "gray16le", "yuv420p10le", "yuv444p10le", "yuv420p", "yuva420p"])
def test_pixel_formats_at_an_odd_size(tmp_path, pix_fmt):
    frames = read_frames(encode(tmp_path / "a.mkv", numbered(40, 17, 31), "ffv1", pix_fmt, {}), 40)
    assert frames.pixels.shape == (40, 17, 31, 3) and frames.pixels.dtype == np.uint8
    assert np.abs(frames.pixels.astype(int) - numbered(40, 17, 31)).max() <= 3


def test_ten_bit_colour(tmp_path):
    [picture] = read_frames(encode(tmp_path / "a.mp4", halves(), pix_fmt="yuv420p10le"), 1).pixels
    np.testing.assert_allclose(picture[20, [10, 40]], [[255, 0, 0], [0, 0, 255]], atol=6)


@pytest.mark.parametrize(("colour_range", "expected"), [(1, 0), (2, 16)])
def test_full_and_limited_range(tmp_path, colour_range, expected):
    with av.open(str(tmp_path / "a.mkv"), "w") as output:
        stream = output.add_stream("ffv1", rate=10, width=16, height=16, pix_fmt="yuv444p")
        planes = np.stack([np.full((16, 16), level, np.uint8) for level in (16, 128, 128)])
        frame = av.VideoFrame.from_ndarray(planes, format="yuv444p")
        frame.color_range = stream.codec_context.color_range = colour_range
        output.mux(stream.encode(frame) + stream.encode(None))
    assert np.unique(read_frames(tmp_path / "a.mkv", 1).pixels).tolist() == [expected]


def test_pixels_that_are_not_square(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    assert read_frames(encode(tmp_path / "a.mp4", halves(), setup=widen), 1).pixels.shape == (1, 32, 96, 3)


def test_size_scales_the_short_side_and_crops_the_centre(tmp_path):
    pixels = np.zeros((1, 32, 128, 3), np.uint8)
    pixels[:, :, 40:64, 0] = pixels[:, :, 64:88, 2] = 255
    write_video(tmp_path / "a.mp4", pixels, 10)
    [picture] = read_frames(tmp_path / "a.mp4", 1, size=16).pixels
    assert picture.shape == (16, 16, 3)
    np.testing.assert_allclose(picture[8, [0, 5, 10, 15]], [[255, 0, 0]] * 2 + [[0, 0, 255]] * 2, atol=3)


def test_frame_size_that_changes_midway(tmp_path):
    parts = [numbered(8)[:4], numbered(8, 64, 96)[4:]]
    data = b"".join(encode(tmp_path / "part.ts", part).read_bytes() for part in parts)
    (tmp_path / "a.ts").write_bytes(data)
    frames = read_frames(tmp_path / "a.ts", 8)
    assert frames.pixels.shape == (8, 32, 48, 3) and numbers(frames) == list(range(8))


@pytest.mark.parametrize(("length", "expected"), [(3, [0, 0, 1, 1, 2, 2]), (1, [0] * 6)])
def test_fewer_frames_than_asked_for_repeat(tmp_path, length, expected):
    assert numbers(read_frames(encode(tmp_path / "a.mp4", numbered(length)), 6)) == expected


def test_segment_that_ends_after_the_video(tmp_path):
    path = encode(tmp_path / "a.mp4", numbered(20))
    assert numbers(read_frames(path, 5, start=1.0, end=60.0)) == [11, 13, 15, 17, 19]
    with pytest.raises(BadVideo, match=r"a\.mp4 lasts 2\.00 s"):
        read_frames(path, 5, start=2.0, end=60.0)


@pytest.mark.parametrize(
    ("name", "muxer"),
    [
        ("a.mp4", {}),
        ("a.mp4", {"movflags": "faststart"}),
        ("a.mp4", {"movflags": "frag_keyframe+empty_moov"}),
        ("a.mkv", {}),
        ("a.mkv", {"live": "1"}),
        ("a.avi", {}),
        ("a.ts", {}),
        ("a.flv", {}),
    ],
)
def test_truncated_file_is_named(tmp_path, name, muxer):
    noise = np.random.default_rng(0).integers(0, 256, (24, 32, 48, 3), dtype=np.uint8)
    data = encode(path := tmp_path / name, noise, muxer=muxer).read_bytes()
    assert Video(path).duration == pytest.approx(2.4)
    path.write_bytes(data[: len(data) * 3 // 5 | 1])
    with pytest.raises(BadVideo, match=f"{name} is (truncated|damaged)"):
        read_frames(path, 4)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_download_that_left_zeros(tmp_path, name):
    noise = np.random.default_rng(0).integers(0, 256, (24, 32, 48, 3), dtype=np.uint8)
    data = encode(path := tmp_path / name, noise, muxer={"movflags": "faststart"}).read_bytes()
    path.write_bytes(data[: len(data) // 2].ljust(len(data), b"\0"))
    with pytest.raises(BadVideo, match=name):
        read_frames(path, 4)


def test_bytes_after_the_last_box_are_harmless(tmp_path):
    data = encode(path := tmp_path / "a.mp4", numbered(4)).read_bytes()
    path.write_bytes(data + b"trailer that a phone appended")
    assert numbers(read_frames(path, 4)) == [0, 1, 2, 3]


def test_audio_only_file_is_named(tmp_path):
    with av.open(str(tmp_path / "song.mp4"), "w") as output:
        stream = output.add_stream("aac", rate=8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), format="fltp", layout="mono")
        frame.sample_rate = 8000
        output.mux(stream.encode(frame) + stream.encode(None))
    with pytest.raises(BadVideo, match=r"song\.mp4 has only audio"):
        read_frames(tmp_path / "song.mp4", 4)


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("a.mp4", None, "does not exist"),
        ("a.mp4", b"", "is empty"),
        ("a.mp4", b"<html>404</html>", "is damaged or not a video"),
        ("a.txt", b"some notes\n" * 500, "not a video"),
    ],
)
def test_what_is_not_a_video(tmp_path, name, content, reason):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(BadVideo, match=f"{name} .*{reason}") as caught:
        read_frames(tmp_path / name, 4)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)  # as it crosses from a worker


def test_frame_size_limit(tmp_path):
    (tmp_path / "a.y4m").write_bytes(b"YUV4MPEG2 W8200 H8200 F1:1 Cmono\nFRAME\n" + bytes(100))
    with pytest.raises(BadVideo, match="8200 x 8200, above the limit"):
        read_frames(tmp_path / "a.y4m", 1)


def test_awkward_file_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "-take:1 é %d.mp4", numbered(2), 10)
    [path] = find_videos([tmp_path.relative_to(tmp_path)])
    assert numbers(read_frames(path, 2)) == [0, 1]


def test_only_the_chosen_frames_are_held(tmp_path):
    path = encode(tmp_path / "a.avi", numbered(1500), options=REORDERED)  # the way that decodes every frame
    tracemalloc.start()
    frames = read_frames(path, 4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * frames.pixels[0].nbytes


def test_find_videos(tmp_path):
    for name in ("b.MP4", "sub/a.webm", "._b.MP4", "notes.txt", "other/notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    assert find_videos([tmp_path, tmp_path / "b.MP4"]) == [tmp_path / "b.MP4", tmp_path / "sub/a.webm"]
    with pytest.raises(UserError, match="other holds no videos"):
        find_videos([tmp_path / "other"])
    with pytest.raises(UserError, match="gone does not exist"):
        find_videos([tmp_path / "gone"])


def test_real_clip_matches_a_plain_decode(real_data):
    path = real_data / "msvd-16/videos/BtQtRGI0F2Q_15_20.avi"
    with av.open(str(path)) as opened:
        every = [frame.to_ndarray(format="rgb24") for frame in opened.decode(video=0)]
    expected = [every[int((n + 0.5) * len(every) / 8)] for n in range(8)]
    np.testing.assert_allclose(read_frames(path, 8).pixels, expected, atol=2)


def test_only_the_systems_own_files_are_passed_over_in_silence(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    titles, hidden = ["...and then.mp4", "a.mp4", "...more/b.mp4"], [".NET basics.mp4", ".old/deep/c.mp4"]
    for name in (*titles, *hidden, "._a.mp4", ".DS_Store", ".git/d.mp4", ".mams/e.mp4", ".venv/f.py", ".tmp/._g.mp4"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    assert find_videos([Path()], passed := PassedOver()) == list(map(Path, titles))
    assert [message.rpartition(": ")[2] for message in caplog.messages] == [".NET basics.mp4, .old"]
    assert not passed.unknown_types
    assert find_videos([Path(hidden[0]), Path(".old")]) == list(map(Path, hidden))
