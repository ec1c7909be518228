"""How `mams caption --out` scales with the number of videos and a video's length, and how long a rerun takes.

    python benchmarks/caption_scaling.py [OPTIONS of mams caption]

By default the model is a tiny GIT run, so that the work around the model is what is measured.
Each measurement runs in a process of its own. Its times start after one video has been captioned, to warm up.
"""

import contextlib
import io
import json
import logging
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

from data_scaling import in_own_process, peak_mib

TINY_RUN = Path(__file__).parents[1] / "tests" / "release" / "0.1" / "runs" / "git"
FPS, SHOT_SECONDS = 10, 5
CHECKED_VIDEOS, CHECKED_BYTES = 10_000, 2**26


def write_shots(path: Path, count: int) -> None:
    """Still pictures of 32 x 32, in H.264."""
    import numpy as np

    from mams_patches.data.video import write_video

    pictures = np.random.default_rng(0).integers(256, size=(count, 4, 4, 3), dtype=np.uint8).repeat(8, 1).repeat(8, 2)
    write_video(path, pictures.repeat(FPS * SHOT_SECONDS, 0), FPS, lossless=False)


def measure(clip: Path, videos: Path, options: list[str]) -> tuple[int, float, float, float]:
    from mams_tools.cli import app

    logging.disable(logging.WARNING)  # A tiny model says the same of many videos.
    with Path(os.devnull).open("w") as nowhere, contextlib.redirect_stdout(nowhere):
        app(["caption", str(clip), *options], standalone_mode=False)
        out, cpu, wall = videos.with_suffix(".jsonl"), time.process_time(), time.perf_counter()
        app(["caption", str(videos), "--out", str(out), *options], standalone_mode=False)
    cpu, wall, peak = time.process_time() - cpu, time.perf_counter() - wall, peak_mib()
    return len(out.read_text().splitlines()), cpu, wall, peak


def compare(clip: Path, inputs: dict[str, Path], options: list[str]) -> None:
    found = []
    for name, videos in inputs.items():
        found.append(in_own_process(measure, clip, videos, options))
        rows, cpu, wall, peak = found[-1]
        print(f"{name:>12}: {rows:4} captions, {cpu:5.1f} s CPU, {wall:5.1f} s wall, peak {peak:.1f} MiB", flush=True)
    _, cpu, wall, peak = (large / small for small, large in zip(*found, strict=True))
    print(f"ten times as much takes {cpu:.1f} times the CPU, {wall:.1f} the wall time and {peak:.3f} the memory")


def write_padded(clip: Path, folder: Path) -> None:
    """Copies that differ, made large by an MP4 box of padding. It is a hole, so it takes no room on most disks."""
    folder.mkdir()
    start = clip.read_bytes()
    for number in range(CHECKED_VIDEOS):
        with (folder / f"{number}.mp4").open("wb") as file:
            file.write(start + (CHECKED_BYTES - len(start)).to_bytes(4) + b"free" + number.to_bytes(4))
            file.truncate(CHECKED_BYTES)


def measure_rerun(clip: Path, arguments: list[str]) -> tuple[int, float, int]:
    """The captions made, the seconds and the bytes read. `clip` warms up."""
    import psutil

    from mams_tools.cli import app

    logging.disable(logging.WARNING)
    with contextlib.redirect_stdout(io.StringIO()):
        app(["caption", str(clip), *arguments[3:]], standalone_mode=False)
    with contextlib.redirect_stdout(printed := io.StringIO()):
        before, wall = psutil.Process().io_counters().read_chars, time.perf_counter()
        app(["caption", *arguments, "--json"], standalone_mode=False)
    wall, read = time.perf_counter() - wall, psutil.Process().io_counters().read_chars - before
    return len(json.loads(printed.getvalue())["captions"]), wall, read


def check_for_changes(clip: Path, folder: Path, options: list[str]) -> None:
    write_padded(clip, folder)
    for where in (["--out", f"{folder}.jsonl"], ["--sidecar", "txt"]):
        in_own_process(measure_rerun, clip, [str(folder), *where, *options])
        with (folder / "0.mp4").open("r+b") as file:
            file.seek(-16, os.SEEK_END)
            file.write(os.urandom(16))
        made, wall, read = in_own_process(measure_rerun, clip, [str(folder), *where, *options])
        each = read / CHECKED_VIDEOS / 1024
        print(f"{where[0]}, {CHECKED_VIDEOS} videos, one changed: {made} made, {wall:.1f} s, {each:.0f} KiB a video")


def main() -> None:
    options = ["--model", str(TINY_RUN), *sys.argv[1:]]
    with tempfile.TemporaryDirectory() as temporary:
        in_own_process(write_shots, clip := Path(temporary, "clip.mp4"), 2)
        folders = {}
        for count in (100, 1000):
            folders[f"{count} videos"] = folder = Path(temporary, f"{count}-videos")
            folder.mkdir()
            for number in range(count):
                shutil.copy(clip, folder / f"{number}.mp4")
        compare(clip, folders, options)
        long = {}
        for minutes in (6, 60):
            long[f"{minutes} minutes"] = video = Path(temporary, f"{minutes}-minutes.mp4")
            in_own_process(write_shots, video, 60 * minutes // SHOT_SECONDS)
        compare(clip, long, [*options, "--segments", "scenes"])
        check_for_changes(clip, Path(temporary, "checked"), options)


if __name__ == "__main__":
    main()
