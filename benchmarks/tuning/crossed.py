"""Cross Eq. 3 and its reverse with top and evenly spaced frames, on SmolVLM. crossed.md says what decides.

    python benchmarks/tuning/crossed.py MANIFEST WORK [--confirm FRESH_MANIFEST] [--seeds 0 1] [--set KEY=VALUE ...]

It trains a baseline and one `mams` run for each seed, or takes those that `run.py` left in WORK. Each clip is captioned
once for each module and set of frames, and every row is mixed from those captions. It goes on where it stopped.
"""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import crossed_report
from crossed_report import CHOICE, FORMAT, METHODS, RULES, SELECTIONS, Entries, Row
from run import COMMON
from tqdm import tqdm

from mams.trained import RunModel
from mams_patches.data.manifest import Clip, digest, read_manifest
from mams_patches.errors import UserError, exit_on_error
from mams_patches.files import read_record, write_json
from mams_patches.logs import configure_logging
from mams_patches.models.options import Routing, Wording
from mams_patches.training.run import open_run
from mams_tools.options import parse_assignments
from mams_tools.train.planning import Request
from mams_tools.train.training import train

ROUTINGS = {"large": Routing("large"), **{name: Routing("small", selection=name) for name in SELECTIONS}}


def routed(model: RunModel, clips: Sequence[Clip]) -> Entries:
    """Without captions. Each clip is encoded once, and its tokens are cached for the captions."""
    if model.config is None:
        return {clip.id: {"modules": {}, "reads": {"large": "large"}, "captions": {}} for clip in clips}
    routes: dict[str, list] = {name: [] for name in (*RULES, *ROUTINGS)}
    with model.open() as captioner:
        captioner.model.eval()
        for batch in captioner.batches(clips):
            for name, routing in ({rule: Routing(rule=rule) for rule in RULES} | ROUTINGS).items():
                captioner.mams.config = model.routed(routing)
                with captioner.autocast():
                    routes[name] += captioner.mams.dispatch(batch)[0]
    return {
        clip.id: {
            "modules": {rule: routes[rule][row].module for rule in RULES},
            "reads": {way: f"{routes[way][row].module} {routes[way][row].frames}" for way in ROUTINGS},
            "captions": {},
        }
        for row, clip in enumerate(clips)
    }


def captioned(run: Path, clips: Sequence[Clip], file: Path) -> Entries:
    """`file` is written after each batch, and only what it lacks is made."""
    model = RunModel(open_run(run))
    record = read_record(file, FORMAT) if file.is_file() else {"format": FORMAT, **model.identity(), "clips": {}}
    if record["model"] != model.identity()["model"]:
        raise UserError(f"{file} has the captions of other weights than {run}; delete it, or use another WORK")
    entries: Entries = record["clips"]

    def in_batches(wanted: Sequence[Clip], doing: str) -> Any:
        batches = [wanted[start : start + model.batch_size] for start in range(0, len(wanted), model.batch_size)]
        for batch in tqdm(batches, f"{run.name}: {doing}", leave=False, disable=not batches):
            yield batch
            write_json(file, record)

    for batch in in_batches([clip for clip in clips if clip.id not in entries], "routing"):
        entries |= routed(model, batch)
    for way, routing in (ROUTINGS if model.config else {"large": Routing()}).items():
        missing = [clip for clip in clips if entries[clip.id]["reads"][way] not in entries[clip.id]["captions"]]
        for batch in in_batches(missing, way):
            for row in model.predictions([batch], model.routed(routing), Wording()):
                entries[row["id"]]["captions"][entries[row["id"]]["reads"][way]] = row["caption"]
    return entries


def rows_on(clips: Sequence[Clip], work: Path, seeds: Sequence[int]) -> dict[str, Row]:
    for method, seed in itertools.product(METHODS, seeds):
        file = crossed_report.captions_file(work / "crossed", clips, method, seed)
        captioned(work / f"{method}-seed{seed}", clips, file)
    return crossed_report.rows_on(clips, work / "crossed", seeds)


def main(manifest: Path, work: Path, fresh: Path | None, seeds: list[int], settings: dict[str, Any]) -> None:
    known, clips = read_manifest(manifest), crossed_report.val_clips(manifest)
    if fresh is not None and not fresh.is_file():
        raise UserError(f"--confirm {fresh} is no file; give a manifest")
    choice_file, basis = work / "crossed" / CHOICE, {"format": FORMAT, "clips": digest(known), "seeds": seeds}
    choice = read_record(choice_file, FORMAT) if choice_file.is_file() else None
    if choice is not None and not basis.items() <= choice.items():
        raise UserError(f"{choice_file} was made on other clips or seeds; give those, or use another WORK")

    for seed, method in itertools.product(seeds, METHODS):
        out = work / f"{method}-seed{seed}"
        train(Request(out, manifest, "smolvlm", method, "tiny", seed, resume=True, settings=COMMON | settings))
    rows = rows_on(clips, work, seeds)
    chosen = choice["variant"] if choice else crossed_report.best_variant(rows)
    print(crossed_report.tables(rows), f"Chosen: `{chosen}`", sep="\n\n")
    if fresh is None:
        return

    write_json(choice_file, basis | {"variant": chosen})  # Before the fresh clips are read, and for good.
    unseen = read_manifest(fresh)
    if shared := sorted({clip.id for clip in unseen} & {clip.id for clip in known}):
        raise UserError(f"{fresh} and {manifest} both have {shared[0]}; confirm on clips that had no part so far")
    rows = rows_on(unseen, work, seeds)
    print(crossed_report.tables(rows), crossed_report.verdicts(rows, chosen), sep="\n\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("manifest", type=Path, help="its train clips train, and its val clips choose")
    parser.add_argument("work", type=Path)
    parser.add_argument("--confirm", type=Path, metavar="FRESH_MANIFEST", help="fix the choice, and test it on these")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="for both runs, such as model=FOLDER")
    given = parser.parse_args()
    configure_logging()
    with exit_on_error():
        main(given.manifest, given.work, given.confirm, given.seeds, parse_assignments(given.set))
