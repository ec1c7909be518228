"""Telling a run's folder from any other, without importing torch."""

from pathlib import Path

from mams_patches.files import reading

RECORD = "run.json"
CHECKPOINT_RECORD = "checkpoint.json"


def is_run(folder: Path) -> bool:
    """Also of one that has lost its record, so that opening it can say so."""
    with reading(folder):
        return (folder / RECORD).is_file() or any(folder.glob(f"checkpoints/step-*/{CHECKPOINT_RECORD}"))
