"""Splits that names and folders give, and the seeded split for data without any."""

import hashlib
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from mams_patches.data.fields import split_named
from mams_patches.errors import UserError
from mams_tools.prepare.sources import split_in_name


@dataclass(frozen=True)
class Draw:
    val_share: float
    test_share: float
    seed: int

    def splits(self, videos: Collection[str]) -> dict[str, str]:
        """Ordered by a hash, so that the split depends on neither the order of rows nor the Python version."""
        if self.val_share + self.test_share > 1:
            raise UserError("--val-share and --test-share add up to more than 1. Lower them.")
        order = sorted(videos, key=lambda video: hashlib.sha256(f"{self.seed}:{video}".encode()).digest())
        least = 1 if len(order) >= 3 else 0
        shares = (self.test_share, self.val_share)
        test, val = (max(least, round(share * len(order))) if share else 0 for share in shares)
        return {video: "test" if n < test else "val" if n < test + val else "train" for n, video in enumerate(order)}


def named_split(name: object) -> str | None:
    """Also ActivityNet's `val_1` and `val_2`."""
    return split_named(name.rstrip("0123456789 ")) if isinstance(name, str) else None


def own_folders(names: Sequence[str]) -> dict[str, str]:
    """Each file's folder, below the one that they all share."""
    folders = [_absolute(name).parent for name in names]
    shared = os.path.commonpath(folders)
    return {name: "/".join(folder.relative_to(shared).parts) for name, folder in zip(names, folders, strict=True)}


def _absolute(name: str) -> Path:
    # Not resolve(): in Hugging Face's cache, `train/metadata.csv` is a link to a file elsewhere.
    return Path(os.path.normpath(Path(name).absolute()))


def split_in_folders(folders: str) -> str | None:
    """That of the outermost folder which names one: `test/train_station` is in `test`."""
    return next(filter(None, map(split_in_name, PurePosixPath(folders).parts)), None)


def videofolder_split(name: str) -> str | None:
    """Hugging Face's `test/metadata.csv` states a split even when it is the only file."""
    path = _absolute(name)
    return named_split(path.parent.name) if path.stem.lower() == "metadata" else None


def splits_in_paths(videos: Collection[str]) -> dict[str, str]:
    """Empty unless each video lies in a folder such as `train/`, and there is more than one such split."""
    found = {video: split for video in videos for part in video.split("/")[:-1] if (split := named_split(part))}
    return found if len(found) == len(videos) and len(set(found.values())) > 1 else {}
