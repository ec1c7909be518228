"""Videos of one shade of grey, and a writer that names it. So a caption shows which video it was made for."""

import csv
import functools
import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import mams
from mams_patches.data.video import write_video


class Shades(mams.Writer):
    def write(self, videos, wording):
        return [f"shade {video.pixels.max()} é {wording.prompt or ''}".strip() for video in videos]


@functools.cache
def _video(shade, seconds):
    with tempfile.TemporaryDirectory() as folder:
        write_video(path := Path(folder, "a.mkv"), np.full((seconds, 8, 8, 3), shade, np.uint8), 1)
        return path.read_bytes()


def put(path, shade, seconds=2):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(_video(shade, seconds))
    return Path(path)


def read_rows(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file) if Path(path).suffix == ".csv" else map(json.loads, file))


def write_rows(path, rows, columns=("video", "start", "end", "caption", "module", "times")):
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        if Path(path).suffix == ".csv":
            csv.writer(file).writerows([columns, *([row.get(name) for name in columns] for row in rows)])
        else:
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


class Killed(BaseException):
    """Nothing that writes caption files handles it, so it leaves them as SIGKILL would."""


@contextmanager
def killed_after(steps):
    """At that many writes, renames or removals. The list that it yields is empty if the block got to its end."""
    left, killed = iter(range(steps)), []

    def step(original):
        def counted(*arguments, **options):
            if next(left, None) is None:
                raise Killed
            return original(*arguments, **options)

        return counted

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("os.fsync", step(lambda file: None))
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, step(getattr(Path, name)))
        try:
            yield killed
        except Killed:
            killed.append(True)
