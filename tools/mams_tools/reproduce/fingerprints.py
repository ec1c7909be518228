"""Names for content, so that changed data or weights never find an old run, and moved ones still do."""

import contextlib
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from mams_patches.errors import UserError
from mams_patches.files import cache_dir, read_record, write_json

_FORMAT = 1


def fingerprint(value: Any) -> str:
    """Of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def fingerprint_files(paths: Sequence[Path], *, remember: bool = True) -> str:
    """Of their bytes. The cache spares a second reading of files that have not been touched."""
    record = cache_dir() / "fingerprints" / f"{fingerprint([_state(path) for path in paths])}.json"
    with contextlib.suppress(UserError, KeyError):
        return str(read_record(record, _FORMAT)["fingerprint"])
    digests = {}
    for path in tqdm(dict.fromkeys(paths), desc="reading the inputs", unit="file", leave=False, delay=2, disable=None):
        with path.open("rb") as file:
            digests[path] = hashlib.file_digest(file, "sha256").hexdigest()
    found = fingerprint([digests[path] for path in paths])
    if remember:
        with contextlib.suppress(OSError):
            write_json(record, {"format": _FORMAT, "fingerprint": found})
    return found


def _state(path: Path) -> tuple[str, int, int, int]:
    status = path.stat()
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns
