"""How `mams prepare` scales with the annotations, and the video reader's memory with a video's length.

    python benchmarks/data_scaling.py [--msrvtt ANNOTATIONS...]

Each measurement runs in a process of its own. Times are CPU time, which a busy machine disturbs less.
"""

import argparse
import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

FPS, FRAMES_READ, SIZE = 30, 32, 224


def in_own_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Inputs are generated this way too: a child inherits its parent's peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def write_annotations(path: Path, copies: int, real: list[Path]) -> None:
    """MSR-VTT `copies` times over under new ids, or made-up annotations of its size."""
    from mams_tools.prepare import msrvtt
    from mams_tools.prepare.annotation_files import read_annotation_files

    if real:
        clips = [(entry.split, entry.captions) for entry in msrvtt.read(read_annotation_files(real, path)).entries]
    else:
        generator, words = random.Random(0), [f"w{n}" for n in range(5000)]
        clips = [("train", [" ".join(generator.choices(words, k=9)) for _ in range(20)]) for _ in range(10_000)]
    videos = [{"video_id": f"video{n}", "split": split} for n, (split, _) in enumerate(clips * copies)]
    rows = ((f"video{n}", caption) for n, (_, captions) in enumerate(clips * copies) for caption in captions)
    sentences = [{"caption": caption, "video_id": video, "sen_id": n} for n, (video, caption) in enumerate(rows)]
    path.write_text(json.dumps({"videos": videos, "sentences": sentences}))


def time_prepare(annotations: Path) -> tuple[float, float, int]:
    from mams_tools.prepare.pipeline import Request, prepare_manifest

    began = time.process_time()
    report = prepare_manifest(Request("msrvtt", [annotations], annotations.with_suffix(".jsonl")))
    return time.process_time() - began, peak_mib(), sum(counts["captions"] for counts in report.splits.values())


def write_long_video(path: Path, minutes: int) -> None:
    """Ten seconds of a drifting 320 x 240 pattern in H.264, with its packets repeated to the length."""
    import av
    import numpy as np

    from mams_patches.data.video import write_video

    piece = path.with_name("piece.mp4")
    if not piece.exists():
        pattern = np.random.default_rng(0).integers(0, 256, (15, 20, 3), dtype=np.uint8).repeat(16, 0).repeat(16, 1)
        write_video(piece, np.stack([np.roll(pattern, n, axis=1) for n in range(10 * FPS)]), FPS, lossless=False)
    with av.open(str(path), "w") as output:
        for repeat in range(6 * minutes):
            with av.open(str(piece)) as source:
                template = source.streams.video[0]
                stream = output.streams[0] if repeat else output.add_stream_from_template(template)
                shift = int(10 * repeat / template.time_base)
                for packet in source.demux(template):
                    if packet.size:
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        output.mux(packet)


def measure_read(path: Path) -> tuple[float, float, float]:
    from mams_patches.data.video import read_frames

    idle, began = peak_mib(), time.process_time()
    read_frames(path, FRAMES_READ, size=SIZE)
    return time.process_time() - began, peak_mib(), idle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--msrvtt", nargs="+", type=Path, default=[], help="default: made-up ones of the same size")
    parser.add_argument("--repeats", type=int, default=3, help="the fastest run is reported")
    arguments = parser.parse_args()

    def best(function: Callable[..., Any], path: Path) -> Any:
        return min(in_own_process(function, path) for _ in range(arguments.repeats))

    with tempfile.TemporaryDirectory() as folder:
        times = []
        for copies in (1, 10):
            in_own_process(write_annotations, path := Path(folder, "msrvtt.json"), copies, arguments.msrvtt)
            seconds, peak, captions = best(time_prepare, path)
            times.append(seconds)
            print(f"prepare {captions:>9,} captions: {seconds:6.2f} s CPU, peak {peak:5.0f} MiB", flush=True)
        print(f"ten times the annotations take {times[1] / times[0]:.1f} times as long")
        for suffix in ("mp4", "mkv"):
            peaks = []
            for minutes in (3, 30):
                in_own_process(write_long_video, path := Path(folder, f"long.{suffix}"), minutes)
                seconds, peak, idle = best(measure_read, path)
                peaks.append(peak)
                print(f"read {minutes:>2} min of {suffix}: {seconds:5.2f} s CPU, peak {peak:.1f} MiB ({idle:.1f} idle)")
            print(f"ten times the video takes {peaks[1] / peaks[0]:.3f} times the memory", flush=True)


if __name__ == "__main__":
    main()
