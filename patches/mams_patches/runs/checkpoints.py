"""The checkpoints of a run: each is a folder that appears whole or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mams_patches import ranks
from mams_patches.errors import UserError
from mams_patches.files import read_record, write_json
from mams_patches.runs.folder import Run

FORMAT = 1
WEIGHTS = "model.safetensors"
_RECORD = "checkpoint.json"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    val_score: float | None
    final: bool

    @property
    def weights(self) -> Path:
        return self.folder / WEIGHTS


def rank_file(folder: Path) -> Path:
    """This rank's optimiser, schedule and random generators."""
    return folder / f"rank-{ranks.rank()}.pt"


def list_checkpoints(run: Run) -> list[Checkpoint]:
    """Oldest first."""
    records = {folder: read_record(folder / _RECORD, FORMAT) for folder in sorted(run.checkpoints.glob("step-*"))}
    return [Checkpoint(folder, each["step"], each["val_score"], each["final"]) for folder, each in records.items()]


def is_finished(run: Run) -> bool:
    return any(checkpoint.final for checkpoint in list_checkpoints(run))


def best_checkpoint(checkpoints: list[Checkpoint]) -> Checkpoint:
    """The best on `val`. The latest wins a tie, and wins where none was scored."""
    return max(checkpoints, key=lambda each: (-1.0 if each.val_score is None else each.val_score, each.step))


def chosen_checkpoint(run: Run) -> Checkpoint:
    """The one to evaluate. Only runs with `checkpoint=best` score theirs, so for the others it is the last."""
    if not (checkpoints := list_checkpoints(run)):
        raise UserError(f"{run.folder} has no checkpoint yet; go on with `mams train --resume --out {run.folder}`")
    return best_checkpoint(checkpoints)


@contextmanager
def new_checkpoint(run: Run, step: int, val_score: float | None, final: bool) -> Iterator[Path]:
    """Yield a folder for all ranks to write into; then publish it, and drop all but the best and the last."""
    partial = run.checkpoints / f"partial-{step}"
    partial.mkdir(parents=True, exist_ok=True)
    try:
        yield partial
        ranks.gather(None)
        if ranks.rank() == 0:
            write_json(partial / _RECORD, {"format": FORMAT, "step": step, "val_score": val_score, "final": final})
            partial.rename(run.checkpoints / f"step-{step:09d}")
            prune(run)
    except OSError:
        shutil.rmtree(partial, ignore_errors=True)  # On a full disk, the room is needed.
        raise
    ranks.gather(None)


def amend(run: Run, checkpoint: Checkpoint) -> None:
    """Record the score of a checkpoint that was saved without one, and whether it ends the run."""
    record = {"format": FORMAT, "step": checkpoint.step, "val_score": checkpoint.val_score, "final": checkpoint.final}
    write_json(checkpoint.folder / _RECORD, record)
    if checkpoint.final:
        for state in list(checkpoint.folder.glob("rank-*.pt")):
            state.unlink()
    prune(run)


def prune(run: Run) -> None:
    """Also clears what a crash left half written or half deleted."""
    checkpoints = list_checkpoints(run)
    for checkpoint in checkpoints[:-1]:
        if checkpoint != best_checkpoint(checkpoints):
            checkpoint.folder.rename(run.checkpoints / f"partial-old-{checkpoint.step}")
        else:  # Only the last is ever resumed, and each rank's state can be thrice the weights.
            for state in list(checkpoint.folder.glob("rank-*.pt")):
                state.unlink()
    for leftover in list(run.checkpoints.glob("partial-*")):
        shutil.rmtree(leftover)
