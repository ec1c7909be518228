"""CIDEr against frames encoded, from the captions that `caption.py` wrote: a table, and a picture if one is named.

    python benchmarks/frames/report.py MANIFEST benchmarks/frames/test.json [docs/frames.png]

Random routing and evenly spaced frames are given as their means over all draws at our cost, so only the choice of
clips adds noise. The intervals are 95%, from a bootstrap over clips that is paired between the systems.
"""

import json
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from mams_patches.data.manifest import read_manifest
from mams_patches.models.glance import DINO_COVERAGE
from mams_patches.scoring import score

MODULES = {"small-1": 1, "small-2": 2, "small-4": 4, "large": 8}
EVEN = {"even-1": 1, "even-2": 2, "even-3": 3, "even-4": 4, "large": 8}
DEFAULT = DINO_COVERAGE
THRESHOLDS = sorted({0, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 1, DEFAULT})
COLOURS = {"mams-glance": "#0b7a63", "evenly spaced frames": "#b3541e", "random routing": "#6b7280"}


def systems_at(threshold: float, coverages: np.ndarray, ciders: dict[str, np.ndarray]) -> tuple[float, dict]:
    """The mean frames, and each system's CIDEr on each clip."""
    chosen = (coverages <= threshold).cumprod(0).sum(0)
    by_module = np.stack([ciders[name] for name in MODULES])
    shares = np.bincount(chosen, minlength=len(MODULES)) / len(chosen)
    frames = float(shares @ list(MODULES.values()))
    systems = {"mams-glance": by_module[chosen, np.arange(len(chosen))], "random routing": shares @ by_module}
    if EVEN.keys() <= ciders.keys():
        by_count = np.stack([ciders[name] for name in EVEN], axis=1)
        systems["evenly spaced frames"] = np.array([np.interp(frames, list(EVEN.values()), row) for row in by_count])
    return frames, systems


def gain(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float, float]:
    draws = np.random.default_rng(0).integers(len(ours), size=(10_000, len(ours)))
    return (ours - theirs).mean(), *np.percentile((ours - theirs)[draws].mean(1), [2.5, 97.5])


def draw(points: list[tuple[float, dict]], out: Path) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    frames, default = [each for each, _ in points], points[THRESHOLDS.index(DEFAULT)][0]
    for name, colour in COLOURS.items():
        left.plot(frames, [systems[name].mean() for _, systems in points], "o-", color=colour, markersize=3, label=name)
        if name != "mams-glance":
            middle, low, high = np.array([gain(each["mams-glance"], each[name]) for _, each in points]).T
            right.plot(frames, middle, "o-", color=colour, markersize=3, label=f"over {name}")
            right.fill_between(frames, low, high, color=colour, alpha=0.15, linewidth=0)
    right.axhline(0, color="black", linewidth=0.8)
    for axes, label in ((left, "CIDEr"), (right, "gain of mams-glance, 95% paired interval")):
        axes.axvline(default, color="black", linestyle=":", linewidth=0.8, label="the default")
        axes.set(xlabel="frames encoded, mean for a video", ylabel=label)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="lower right")
    figure.savefig(out, dpi=110)


def main(manifest: Path, captions: Path, picture: Path | None = None) -> None:
    results = json.loads(captions.read_bytes())
    references = {clip.id: clip.captions for clip in read_manifest(manifest) if clip.id in results["large"]}
    ciders = {}
    for name, rows in results.items():
        by_id = score({clip: caption for clip, (_, caption) in rows.items()}, references, ["cider"]).cider_by_id
        ciders[name] = np.array([by_id[clip] for clip in references])
        print(f"{name}: {ciders[name].mean():.1f}")
    coverages = np.array([[results[name][clip][0] for clip in references] for name in list(MODULES)[:-1]])
    points = [systems_at(threshold, coverages, ciders) for threshold in THRESHOLDS]
    for threshold, (frames, systems) in zip(THRESHOLDS, points, strict=True):
        ours, *_ = systems.values()
        others = {name: each for name, each in systems.items() if each is not ours} | {"large": ciders["large"]}
        gains = ("{}: {:+.1f} [{:+.1f}, {:+.1f}]".format(name, *gain(ours, each)) for name, each in others.items())
        print(f"λ {threshold:.2f}  {frames:.2f} frames  CIDEr {ours.mean():.1f}  gain over", "; ".join(gains))
    if picture is not None:
        draw(points, picture)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
