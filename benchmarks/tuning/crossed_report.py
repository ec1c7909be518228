"""The tables and the verdict of the experiment in crossed.md, from the captions that `crossed.py` has stored.

    python benchmarks/tuning/crossed_report.py MANIFEST CAPTIONS [--confirm FRESH_MANIFEST]

CAPTIONS is a finished experiment's WORK/crossed, or benchmarks/tuning/results/crossed.
"""

import argparse
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from report import paired_interval
from tabulate import tabulate

from mams_patches.data.manifest import Clip, digest, read_manifest
from mams_patches.errors import UserError, exit_on_error
from mams_patches.files import read_record
from mams_patches.scoring import score_many
from mams_tools.evaluate.evaluation import references_of

FORMAT, CHOICE = 1, "choice.json"
METHODS, RULES, SELECTIONS = ("baseline", "mams"), ("paper", "reversed"), ("top", "even")
WAYS, MEASURES = ("large", *SELECTIONS), ("CIDEr", "Meaning")
CELLS = [f"{rule}-{selection}" for rule, selection in itertools.product(RULES, SELECTIONS)]
PAPERS = "paper-top"
DECIDING_LEVEL = 97.5  # Either of two measures may decide, so each gets half of the 5%.

Entries = dict[str, dict[str, Any]]
"""For each clip: its `modules` by rule, what each of `WAYS` `reads`, and the `captions` by what was read."""


@dataclass(frozen=True)
class Row:
    scores: np.ndarray
    """[measures, seeds, clips]"""
    small_share: float


def captions_file(folder: Path, clips: Sequence[Clip], method: str, seed: int) -> Path:
    return folder / f"{digest(clips)[:8]}-{method}-seed{seed}.json"


def captions_by(entries: Entries, way: str) -> dict[str, str]:
    return {clip: entry["captions"][entry["reads"][way]] for clip, entry in entries.items()}


def rows_on(clips: Sequence[Clip], folder: Path, seeds: Sequence[int]) -> dict[str, Row]:
    def stored(method: str, seed: int) -> Entries:
        file = captions_file(folder, clips, method, seed)
        entries: Entries = read_record(file, FORMAT)["clips"] if file.is_file() else {}
        finished = [each for each in entries.values() if each["captions"].keys() >= set(each["reads"].values())]
        if len(finished) < len(clips):
            raise UserError(f"{folder} lacks captions of these {len(clips)} clips; let crossed.py finish on them")
        return entries

    baselines, runs = ([stored(method, seed) for seed in seeds] for method in METHODS)
    systems = [captions_by(each, "large") for each in baselines]
    systems += [captions_by(each, way) for way in WAYS for each in runs]
    scored = score_many(systems, references_of(clips), ["cider", "meaning"])
    if scored[0].values["meaning"] is None:
        raise UserError(f"the captions are kept, but cannot be judged. {' '.join(scored[0].notes)}")
    print(f"\n{len(clips)} clips, seeds {list(seeds)}, CIDEr with the {scored[0].tokenizer} tokenizer\n")
    values = np.array([[[by[clip.id] for clip in clips] for by in (s.cider_by_id, s.meaning_by_id)] for s in scored])
    by_way = values.reshape(-1, len(seeds), len(MEASURES), len(clips)).swapaxes(1, 2)
    goes_small = {
        rule: np.array([[each[clip.id]["modules"][rule] != "large" for clip in clips] for each in runs])
        for rule in RULES
    }
    return mixed(dict(zip(("baseline", *WAYS), by_way, strict=True)), goes_small)


def mixed(scores: Mapping[str, np.ndarray], goes_small: Mapping[str, np.ndarray]) -> dict[str, Row]:
    """From the `scores` of the baseline and of each of `WAYS`, and each rule's routes [seeds, clips].

    Random routing is the mean over all the ways to send as many clips small, so it has no noise of its own.
    """
    rows = {"baseline": Row(scores["baseline"], 0)}
    for rule, selection in itertools.product(RULES, SELECTIONS):
        small, share = goes_small[rule], goes_small[rule].mean(1, keepdims=True)
        for suffix, weight in (("", small), ("-random", share)):
            mix = weight * scores[selection] + (1 - weight) * scores["large"]
            rows[f"{rule}-{selection}{suffix}"] = Row(mix, share.mean())
    return rows | {f"always-{way}": Row(scores[way], float(way != "large")) for way in WAYS}


def table(rows: Mapping[str, Row], measure: int) -> str:
    def cells(name: str, row: Row) -> list[str]:
        others = (rows.get(other) for other in ("baseline", PAPERS, f"{name}-random"))
        gains = (_gain((row.scores - o.scores)[measure], 95) if o and o is not row else "" for o in others)
        by_seed = ", ".join(f"{each:.1f}" for each in row.scores[measure].mean(1))
        return [f"`{name}`", f"{100 * row.small_share:.0f}", f"{row.scores[measure].mean():.1f}", by_seed, *gains]

    header = ["Row", "Small, %", MEASURES[measure], "By seed", "Over baseline", f"Over {PAPERS}", "Over random routing"]
    return tabulate([cells(name, row) for name, row in rows.items()], header, "github", disable_numparse=True)


def tables(rows: Mapping[str, Row]) -> str:
    return "\n\n".join(table(rows, measure) for measure in range(len(MEASURES)))


def best_variant(rows: Mapping[str, Row]) -> str:
    return max((cell for cell in CELLS if cell != PAPERS), key=lambda cell: rows[cell].scores.mean())


def holds(gains: np.ndarray) -> bool:
    """Of `gains` [measures, seeds, clips]: both measures gain, and one of them clearly and in every seed."""
    clear = [paired_interval(each.mean(0), DECIDING_LEVEL)[1] > 0 and (each.mean(1) > 0).all() for each in gains]
    return bool(any(clear) and (gains.mean((1, 2)) > 0).all())


def verdicts(rows: Mapping[str, Row], chosen: str) -> str:
    def over_random(cell: str) -> np.ndarray:
        return rows[cell].scores - rows[f"{cell}-random"].scores

    of_reverse = np.mean([over_random(f"reversed-{selection}") for selection in SELECTIONS], axis=0)
    comparisons = {
        "A: the reverse over random routing": of_reverse,
        f"B: `{chosen}` over `{PAPERS}`": rows[chosen].scores - rows[PAPERS].scores,
        f"C: `{chosen}` over random routing": over_random(chosen),
    }
    held = [holds(gains) for gains in comparisons.values()]
    lines = [
        [name, *(_gain(each, DECIDING_LEVEL) for each in gains), "yes" if is_held else "no"]
        for (name, gains), is_held in zip(comparisons.items(), held, strict=True)
    ]
    header = ["Comparison", *(f"{measure}, {DECIDING_LEVEL}% interval" for measure in MEASURES), "Holds"]
    sign = "Eq. 3 points the wrong way." if held[0] else "Eq. 3 is not shown to point the wrong way."
    winner = f"`{chosen}` wins." if held[1] and held[2] else "No variant wins."
    return f"{tabulate(lines, header, 'github', disable_numparse=True)}\n\n{sign} {winner}"


def _gain(gains: np.ndarray, level: float) -> str:
    return "{:+.1f} [{:+.1f}, {:+.1f}]".format(*paired_interval(gains.mean(0), level))


def val_clips(manifest: Path) -> list[Clip]:
    if not (clips := [clip for clip in read_manifest(manifest) if clip.split == "val"]):
        raise UserError(f"{manifest} has no val clips to choose on")
    return clips


def main(manifest: Path, folder: Path, fresh: Path | None) -> None:
    if not (folder / CHOICE).is_file():
        raise UserError(f"{folder} has no {CHOICE}; run crossed.py with --confirm first")
    choice = read_record(folder / CHOICE, FORMAT)
    print(tables(rows_on(val_clips(manifest), folder, choice["seeds"])), f"Chosen: `{choice['variant']}`", sep="\n\n")
    if fresh is not None:
        rows = rows_on(read_manifest(fresh), folder, choice["seeds"])
        print(tables(rows), verdicts(rows, choice["variant"]), sep="\n\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("captions", type=Path)
    parser.add_argument("--confirm", type=Path, metavar="FRESH_MANIFEST", help="the clips that decided")
    given = parser.parse_args()
    with exit_on_error():
        main(given.manifest, given.captions, given.confirm)
