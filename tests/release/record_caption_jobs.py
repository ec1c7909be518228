"""Leave a caption job of each format half done, and keep what the same job gives when it is finished.

    python tests/release/record_caption_jobs.py FOLDER

It ran once, with the packages of commit 07df5d4 on PYTHONPATH.
"""

import itertools
import shutil
import sys
from contextlib import chdir
from pathlib import Path
from unittest import mock

from mams_tools.cli import app

FIRST = Path(__file__).resolve().with_name("0.1")
JOBS = {
    "jsonl": "clips --out all.jsonl",
    "csv": "clips --out labels/all.csv",
    **{kind: f"clips/test-08.mkv --out film.{kind}" for kind in ("srt", "vtt")},
    **{f"sidecar-{kind}": f"clips --sidecar {kind}" for kind in ("txt", "srt", "vtt")},
}


def arguments(job):
    return ["caption", str(FIRST / "runs" / "git"), *JOBS[job].split(), "--segments", "0.5", "--prefix", "<é> &"]


def add_videos():
    Path("clips").mkdir(exist_ok=True)
    for number in ("08", "09", "10"):
        shutil.copyfile(FIRST / "data" / "clips" / f"test-{number}.mkv", f"clips/test-{number}.mkv")


def record(folder, job, stop):
    def add(*_):
        if next(counts) == stop:
            raise KeyboardInterrupt

    counts = itertools.count(1)
    folder.mkdir(parents=True)
    with chdir(folder), mock.patch("mams_tools.captions.report.Report.add", add):
        add_videos()
        app(arguments(job), standalone_mode=False)
    for path in [*folder.rglob("*.mkv"), *folder.rglob("*lock"), *([] if stop else folder.rglob("*.journal"))]:
        path.unlink()


if __name__ == "__main__":
    for name, line in JOBS.items():
        record(Path(sys.argv[1], "half", name), name, 2 if "film" in line else 6)
        record(Path(sys.argv[1], "whole", name), name, None)
