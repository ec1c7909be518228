"""Fine-tune SmolVLM with each method and control, and caption a split. `report.py` scores what this writes.

    python benchmarks/tuning/run.py MANIFEST WORK [--results DIR] [--split val] [--seeds 0 1] [--rows NAME...]
                                    [--modules NAME...]

It goes on where it stopped, so each manifest needs its own WORK. Each finished row is a file in `WORK/results`, which
holds each clip's module and caption. The `results/` beside this script holds the rows for MSR-VTT clips.
"""

import argparse
import json
import random
from pathlib import Path

from mams.model import Model, find_model
from mams.trained import RunModel
from mams_patches.data.manifest import Clip, read_manifest
from mams_patches.files import write_text
from mams_patches.logs import configure_logging
from mams_patches.models.options import Loading, Routing
from mams_patches.training.run import open_run
from mams_tools.evaluate.evaluation import predict_clips
from mams_tools.train.planning import Request
from mams_tools.train.training import train

COMMON = {"save_every": 20}
ALWAYS_SMALL = {"small_frames": 2, "coverage": -2, "glance_selection": "even"}
ROWS = {
    "baseline": ("baseline", {}),
    "mams-glance": ("mams-glance", {}),
    "even-2": ("mams-glance", ALWAYS_SMALL),
    "mams": ("mams", {}),
    "mams-shared": ("mams", {"share_weights": True}),
    # Two thirds of the videos on 1 frame and the rest on 4 make half of the baseline's.
    "mams-learned": ("mams-learned", {"small_frames": 1, "inference_share": 2 / 3}),
    "256-px": ("mams-glance", ALWAYS_SMALL | {"small_image_size": 256}),
}
ROUTED = {"mams-glance": Routing(budget=2), "mams": Routing(), "mams-learned": Routing()}

Captions = dict[str, list]
"""For each clip: its module, how many frames that read, and its caption."""


def clips_of(manifest: Path, split: str) -> list[Clip]:
    return [clip for clip in read_manifest(manifest) if clip.split == split]


def captioned(model: Model, clips: list[Clip], routing: Routing) -> Captions:
    (rows,) = predict_clips(model, clips, [routing])
    return {row["id"]: [row["module"], len(row["frames"]), row["caption"]] for row in rows}


def routed_at_random(model: RunModel, clips: list[Clip], routed: Captions, seed: int) -> Captions:
    """The same modules, as often, dealt to the clips by chance."""
    modules = [routed[clip.id][0] for clip in clips]
    random.Random(seed).shuffle(modules)
    result = dict(routed)
    for module in sorted(set(modules)):
        moved = [clip for clip, dealt in zip(clips, modules, strict=True) if routed[clip.id][0] != dealt == module]
        result |= captioned(model, moved, Routing(module)) if moved else {}
    return result


def run_untrained(manifest: Path, results: Path, split: str) -> None:
    if not (result := results / f"{split}-untrained.json").exists():
        captions = captioned(find_model(None, Loading()), clips_of(manifest, split), Routing())
        write_text(result, json.dumps(captions) + "\n")


def run_row(manifest: Path, work: Path, results: Path, name: str, seed: int, split: str) -> None:
    own, control = (results / f"{split}-{name}{suffix}-seed{seed}.json" for suffix in ("", "-random"))
    if (control if name in ROUTED else own).exists():
        return
    (method, settings), out = ROWS[name], work / f"{name}-seed{seed}"
    train(Request(out, manifest, "smolvlm", method, "tiny", seed, resume=True, settings=COMMON | settings))
    model, clips = RunModel(open_run(out)), clips_of(manifest, split)
    if not own.exists():
        write_text(own, json.dumps(captioned(model, clips, ROUTED.get(name, Routing()))) + "\n")
    if name in ROUTED:
        write_text(control, json.dumps(routed_at_random(model, clips, json.loads(own.read_bytes()), seed)) + "\n")


def run_one_module(manifest: Path, run: Path, result: Path, module: str, split: str) -> None:
    """Without routing, which tells a weak module from a weak router."""
    if not result.exists():
        captions = captioned(RunModel(open_run(run)), clips_of(manifest, split), Routing(module))
        write_text(result, json.dumps(captions) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--results", type=Path, help="where the rows go, in place of WORK/results")
    parser.add_argument("--split", choices=["val", "test"], default="test")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--rows", choices=["untrained", *ROWS], nargs="+", default=["untrained", *ROWS])
    parser.add_argument("--modules", nargs="+", default=[], help="also send every clip to each of these modules")
    given = parser.parse_args()
    configure_logging()
    rows_folder = given.results or given.work / "results"
    rows_folder.mkdir(parents=True, exist_ok=True)
    if "untrained" in given.rows:
        run_untrained(given.manifest, rows_folder, given.split)
    for each_seed in given.seeds:
        for row in (row for row in given.rows if row in ROWS):
            run_row(given.manifest, given.work, rows_folder, row, each_seed, given.split)
            for only in given.modules:
                file = rows_folder / f"{given.split}-{row}-{only}-seed{each_seed}.json"
                run_one_module(given.manifest, given.work / f"{row}-seed{each_seed}", file, only, given.split)
