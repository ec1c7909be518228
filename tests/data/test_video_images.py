"""Folders of frames and animated pictures."""

import numpy as np
import pytest
from PIL import Image

from mams_patches.data.video import BadVideo, Video, find_videos, is_video, read_frames, sample_frames
from support.videos import animate, halves, numbered, numbers, save_frames

ANIMATIONS = ["a.webp", "a.avif", "a.png", "a.gif"]


@pytest.mark.parametrize("pattern", ["frame_{}.jpg", "{}.PNG", "take 2 é ({:03}).webp", "{}_x.bmp"])
def test_folder_in_natural_order_without_its_strays(tmp_path, pattern):
    folder = save_frames(tmp_path / "walk.v2", [pattern.format(n) for n in range(1, 13)])
    save_frames(folder, ["cover.jpg", "poster_1080.png", ".hidden_1.jpg", ".hidden_2.jpg"])
    for name in ("._" + pattern.format(1), "Thumbs.db", "labels.txt"):
        (folder / name).write_text("no picture")
    (folder / "13.jpg").mkdir()
    frames = read_frames(folder, 12)
    assert numbers(frames) == list(range(12)) and is_video(folder)
    np.testing.assert_allclose(frames.times, np.arange(12) / 25)
    assert numbers(read_frames(folder, 2, start=0.2, end=0.44)) == [6, 9]
    assert sample_frames(folder, 20).pixels(range(12), 8).shape == (12, 8, 8, 3)


def test_frames_of_mixed_sizes_modes_and_orientations(tmp_path):
    upright, exif = halves()[0], Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / "1.png", exif=exif)
    Image.fromarray(numbered(2, 64, 64)[1]).convert("CMYK").save(tmp_path / "2.jpg")
    Image.fromarray(np.full((8, 8), 22 * 257, np.uint16)).save(tmp_path / "3.png")
    Image.new("LA", (8, 8)).save(tmp_path / "4.png")
    frames = read_frames(tmp_path, 4)
    np.testing.assert_array_equal(frames.pixels[0], upright)
    np.testing.assert_allclose(frames.pixels[1:].mean(axis=(1, 2, 3)), [16, 22, 255], atol=1)


@pytest.mark.parametrize("kept", [0, 0.5, 0.97])
def test_damaged_frame_is_named(tmp_path, kept):
    data = (save_frames(tmp_path, ["1.jpg", "2.jpg", "3.jpg"]) / "2.jpg").read_bytes()
    (tmp_path / "2.jpg").write_bytes(data[: int(len(data) * kept)])
    with pytest.raises(BadVideo, match=r"2\.jpg is damaged"):
        read_frames(tmp_path, 3)


def test_what_is_not_a_folder_of_frames(tmp_path):
    (save_frames(tmp_path / "thumbnails", ["1.jpg", "2.jpg"]) / "1.mp4").touch()
    (save_frames(save_frames(tmp_path / "above", ["1.jpg", "2.jpg"]) / "videos", []) / "1.mp4").touch()
    save_frames(save_frames(tmp_path / "covers", ["1.jpg", "2.jpg"]) / "1", ["1.jpg", "2.jpg", "3.jpg"])
    save_frames(tmp_path / "album", ["beach.jpg", "dog.jpg"])
    save_frames(tmp_path / "single", ["1.jpg"])
    save_frames(tmp_path / "empty", [])
    for name in ("1.webp", "2.webp"):
        animate(save_frames(tmp_path / "stickers", []) / name, numbered(2))
    assert [folder.name for folder in tmp_path.iterdir() if is_video(folder)] == []
    assert is_video(tmp_path / "covers" / "1") and is_video(tmp_path / "thumbnails" / "1.mp4")
    for name, reason in [("thumbnails", "holds videos"), ("stickers", "holds videos"), ("empty", "without frames")]:
        with pytest.raises(BadVideo, match=f"{name} .*{reason}"):
            read_frames(tmp_path / name, 1)


@pytest.mark.parametrize("suffix", [".webp", ".png", ".avif"])
@pytest.mark.parametrize("stills", [[1], [2], [1, 2, 4]])
def test_stills_beside_animations_do_not_make_the_folder_one_video(tmp_path, suffix, stills):
    save_frames(tmp_path, [f"{n}{suffix}" for n in stills])
    moving = [animate(tmp_path / f"{n}{suffix}", numbered(2)) for n in range(1, 5) if n not in stills]
    assert find_videos([tmp_path]) == moving
    with pytest.raises(BadVideo, match="holds videos"):
        read_frames(tmp_path, 1)


def test_an_animation_that_a_folder_of_frames_leaves_out_is_named(tmp_path, caplog):
    preview = animate(save_frames(tmp_path, ["1.png", "2.png"]) / "preview.webp", numbered(2))
    below = animate(save_frames(tmp_path / "more", []) / "loop.webp", numbered(2))
    assert find_videos([tmp_path]) == [tmp_path] and f"name them: {preview}, {below}" in caplog.text


@pytest.mark.parametrize("name", ANIMATIONS)
def test_animation_keeps_its_frames_durations(tmp_path, name):
    path = animate(tmp_path / name, numbered(4), duration=[100, 600, 100, 200], loop=0)
    frames = read_frames(path, 5)
    assert numbers(frames) == [1, 1, 1, 2, 3] and Video(path).duration == pytest.approx(1)
    np.testing.assert_allclose(frames.times, [0.1, 0.1, 0.1, 0.7, 0.8])
    assert is_video(path)


@pytest.mark.parametrize("name", ["a.webp", "a.png", "a.gif"])
def test_frames_without_a_duration_last_a_tenth_of_a_second(tmp_path, name):
    assert Video(animate(tmp_path / name, numbered(4), duration=0)).duration == pytest.approx(0.4)


@pytest.mark.parametrize("name", ANIMATIONS)
def test_transparency_is_white(tmp_path, name):
    frames = np.zeros((2, 32, 32, 4), np.uint8)
    frames[0, :, :16] = frames[1, :, 16:] = (90, 90, 90, 255)
    frames[:, 0] = 255  # An encoder drops transparency that it can trim off.
    path = animate(tmp_path / name, frames, duration=100, disposal=2 if name == "a.gif" else 0)
    np.testing.assert_allclose(read_frames(path, 2).pixels[:, 16, [4, 28], 0], [[90, 255], [255, 90]], atol=3)


def test_apng_still_is_no_frame(tmp_path):
    assert numbers(read_frames(animate(tmp_path / "a.png", numbered(3), default_image=True, duration=50), 2)) == [1, 2]


@pytest.mark.parametrize("name", ANIMATIONS[:3])
def test_truncated_animation_is_named(tmp_path, name):
    noise = np.random.default_rng(0).integers(0, 256, (4, 32, 32, 3), dtype=np.uint8)
    data = animate(path := tmp_path / name, noise, duration=100).read_bytes()
    path.write_bytes(data[: len(data) * 3 // 5])
    with pytest.raises(BadVideo, match=f"{name} is damaged"):
        read_frames(path, 4)


@pytest.mark.parametrize("name", ["a.webp", "a.avif", "a.png", "a.jpg"])
def test_still_is_read_but_not_searched_for(tmp_path, name):
    path = save_frames(tmp_path, [name]) / name
    assert not is_video(path) and numbers(read_frames(path, 2)) == [0, 0]
