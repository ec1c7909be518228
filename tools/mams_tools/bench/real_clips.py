"""A pretrained model on real clips, from file to text: as its publisher runs it, and with each of our levers added."""

import logging
import math
import multiprocessing
import resource
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from mams.glancing import GlancingModel
from mams_patches.data.manifest import Clip, read_manifest
from mams_patches.models.glance import FRAMES, THUMBNAIL
from mams_patches.models.options import Loading, Routing, Wording
from mams_patches.models.precision import choose_device, choose_precision
from mams_patches.models.writer import Prediction, Pretrained, Writer
from mams_tools.bench.meters import hardware, spread, timed

log = logging.getLogger(__name__)
Captions = list[tuple[str, int]]
"""Each clip's caption, and how many of its frames were encoded."""
Contender = Callable[[Sequence[Clip]], Captions]
LEVERS = ("fewer frames", "precision", "stopping at the sentence's end", "batches and overlap", "beam search")
_WARM_UP_SECONDS = 2


@dataclass(frozen=True)
class Variant:
    loading: Loading
    stock: bool = False
    module: str | None = None
    even_frames: float | None = None
    wording: Wording = field(default_factory=Wording)
    batches: bool = True


def run_bench(writer: Pretrained, manifest: Path, videos: int, repeats: int) -> dict[str, Any]:
    """On the manifest's first `videos` clips."""
    clips = GlancingModel(writer, writer.loading).readable(read_manifest(manifest)[:videos], skip_bad=False)
    device = choose_device(writer.loading.device)
    tuned = replace(writer.loading, precision=choose_precision(writer.loading.precision, device))
    plain = min(
        (replace(tuned, precision="fp32"), replace(tuned, precision="bf16")),
        key=lambda loading: _in_own_process(writer, Variant(loading, stock=True), [_opening(clips[0])])["seconds"],
    )
    blind = replace(tuned, glance=THUMBNAIL)  # These two controls should not pay for a glance that they ignore.
    variants = {
        "ours": Variant(tuned),
        "even": Variant(blind),
        "stock": Variant(plain, stock=True),
        "large": Variant(blind, module="large"),
        LEVERS[0]: Variant(plain, wording=writer.stock_wording, batches=False),
        LEVERS[1]: Variant(tuned, wording=writer.stock_wording, batches=False),
        LEVERS[2]: Variant(tuned, wording=Wording(beams=1), batches=False),
        LEVERS[3]: Variant(tuned, wording=Wording(beams=1)),
    }
    rounds: dict[str, list[dict[str, Any]]] = {name: [] for name in variants}
    for repeat in range(repeats):
        for name, variant in variants.items():
            log.info("round %d of %d: %s", repeat + 1, repeats, name)
            chosen = replace(variant, even_frames=rounds["ours"][0]["frames"]) if name == "even" else variant
            rounds[name].append(_in_own_process(writer, chosen, clips))
    found = {
        name: {
            **each[0],
            "seconds": spread([one["seconds"] for one in each]),
            "precision": variants[name].loading.precision,
        }
        for name, each in rounds.items()
    }
    speedups = [slow["seconds"] / quick["seconds"] for slow, quick in zip(rounds["stock"], rounds["ours"], strict=True)]
    return {
        "backbone": writer.backbone,
        "model": writer.name,
        "videos": len(clips),
        "repeats": repeats,
        "hardware": hardware()
        | ({} if device.type == "cuda" else {"gpu": None if device.type == "cpu" else device.type}),
        "speedup": spread(speedups)["median"],
        "speedup_spread": spread(speedups),
        "variants": {name: found[name] for name in ("stock", "large", "even", "ours")},
        "levers": lever_shares([found[name]["seconds"]["median"] for name in ("stock", *LEVERS[:-1], "ours")]),
    }


def lever_shares(seconds: Sequence[float]) -> dict[str, dict[str, float]]:
    """From the time with no lever and after each. The factors multiply to the speed-up, and the shares add to 1.

    Beam search buys quality with time, so its share is negative.
    """
    whole = math.log(seconds[0] / seconds[-1])
    return {
        name: {"seconds": after, "factor": before / after, "share": math.log(before / after) / whole}
        for name, (before, after) in zip(LEVERS, pairwise(seconds), strict=True)
    }


def _in_own_process(writer: Pretrained, variant: Variant, clips: Sequence[Clip]) -> dict[str, Any]:
    """So that the peak memory is this variant's alone."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, type(writer)(writer.name, variant.loading), variant, clips).result()


def measure(writer: Writer, variant: Variant, clips: Sequence[Clip]) -> dict[str, Any]:
    """Seconds and frames a video, for any writer. Loading the model and a short warm-up are not timed."""
    contender = _stock(writer) if variant.stock else _ours(GlancingModel(writer, variant.loading), variant)
    seconds: dict[str, float] = {}
    contender([_opening(clips[0])])
    with timed(seconds, "all"):
        captions, frames = zip(*contender(clips), strict=True)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return {
        "seconds": seconds["all"] / len(clips),
        "frames": sum(frames) / len(clips),
        "peak_memory_bytes": resident,
        "peak_gpu_memory_bytes": torch.cuda.max_memory_allocated() if torch.cuda.is_available() else None,
        "captions": list(captions),
    }


def _opening(clip: Clip) -> Clip:
    end = (clip.start or 0) + _WARM_UP_SECONDS
    return replace(clip, end=min(end, clip.end or end))


def _stock(writer: Writer) -> Contender:
    assert isinstance(writer, Pretrained)
    stock = writer.stock()
    return lambda clips: [stock(clip) for clip in clips]


def _ours(model: GlancingModel, variant: Variant) -> Contender:
    def caption(clips: Sequence[Clip]) -> Captions:
        groups, config = (
            [clips] if variant.batches else [[clip] for clip in clips],
            model.routed(Routing(variant.module)),
        )
        rows = [row for group in groups for row in model.predictions([group], config, variant.wording)]
        return [(row["caption"], len(row["frames"])) for row in rows]

    def caption_evenly(clips: Sequence[Clip]) -> Captions:
        """Some clips get a frame more than the others, so that the mean is ours."""
        assert variant.even_frames is not None
        fewer, with_more = divmod(round(variant.even_frames * len(clips)), len(clips))
        rows: list[Prediction] = []
        for count, group in ((fewer + 1, clips[:with_more]), (fewer, clips[with_more:])):
            even = {"module": "small", "small_frames": count, "glance_selection": "even"}
            config = model.config.updated(**even if count < FRAMES else {"module": "large"})
            rows += model.predictions([group], config, variant.wording)
        return [(row["caption"], len(row["frames"])) for row in rows]

    return caption if variant.even_frames is None else caption_evenly
