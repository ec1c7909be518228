"""The checkpoints of a run: each is a folder that appears whole or not at all."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Self

from mams_patches import ranks
from mams_patches.errors import UserError
from mams_patches.files import CHECKPOINT_RECORD, read_record, reading, write_json
from mams_patches.training.run import Checksums, Run, checksums_of, parse_record, verify

FORMAT = 1
WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    val_score: float | None
    final: bool
    checksums: Checksums = field(default_factory=dict)

    @property
    def weights(self) -> Path:
        return self.folder / WEIGHTS

    def with_checksums(self) -> Self:
        """Of the files in its folder as they are now."""
        files = (path for path in self.folder.glob("[!.]*") if path.name != CHECKPOINT_RECORD)
        return replace(self, checksums=checksums_of(self.folder, files))

    def save(self) -> None:
        record = {name: value for name, value in asdict(self).items() if name != "folder"}
        write_json(self.folder / CHECKPOINT_RECORD, {"format": FORMAT, **record})

    def verify(self, rank_count: int = 0) -> None:
        """The weights, and the states of so many ranks."""
        verify(self.folder, [WEIGHTS, *(rank_file(Path(), rank).name for rank in range(rank_count))], self.checksums)


def rank_file(folder: Path, rank: int | None = None) -> Path:
    """A rank's optimiser, schedule and random generators; by default this one's."""
    return folder / f"rank-{ranks.rank() if rank is None else rank}.pt"


def list_checkpoints(run: Run) -> list[Checkpoint]:
    """Oldest first."""
    with reading(run.checkpoints):  # Not `glob`, to which a folder that may not be read is empty.
        folders = sorted(run.checkpoints.iterdir()) if run.checkpoints.exists() else []
    records = (folder / CHECKPOINT_RECORD for folder in folders if folder.name.startswith("step-"))
    return [parse_record(Checkpoint, read_record(path, FORMAT) | {"folder": path.parent}, path) for path in records]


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
            Checkpoint(partial, step, val_score, final).with_checksums().save()
            partial.rename(run.checkpoints / f"step-{step:09d}")
            prune(run)
    except OSError:
        shutil.rmtree(partial, ignore_errors=True)  # On a full disk, the room is needed.
        raise
    ranks.gather(None)


@contextmanager
def amended(run: Run, checkpoint: Checkpoint, val_score: float | None, final: bool) -> Iterator[Path]:
    """Yield the weights of a checkpoint that a stop left unmeasured, to be replaced; then record the rest."""
    # Until then the weights have no checksum, so that a crash in between does not make them look damaged.
    others = {name: value for name, value in checkpoint.checksums.items() if name != WEIGHTS}
    replace(checkpoint, checksums=others).save()
    yield checkpoint.weights
    checksums = others | checksums_of(checkpoint.folder, [checkpoint.weights])
    replace(checkpoint, val_score=val_score, final=final, checksums=checksums).save()
    if final:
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
