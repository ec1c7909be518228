"""`mams cache`."""

import contextlib
import logging
import time
from pathlib import Path
from typing import Annotated

import typer
from tabulate import tabulate
from tqdm import tqdm

from mams_patches.data.fields import some_of
from mams_patches.errors import UserError, printable
from mams_patches.files import cache_dir
from mams_patches.series.locking import CACHE_LOCK, cache_if_idle
from mams_tools.cache import DAY, KINDS, entries
from mams_tools.output import JsonFlag, emit

log = logging.getLogger(__name__)


def cache(
    prune: Annotated[bool, typer.Option("--prune", help="Remove what is listed. It is made again at need.")] = False,
    kind: Annotated[list[str] | None, typer.Option(metavar="NAME", help=f"Only these of {', '.join(KINDS)}.")] = None,
    older_than: Annotated[
        int | None, typer.Option(min=0, max=10**5, metavar="DAYS", help="Only what was not used for so long.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what the cache holds, or prune it."""
    for name in (name for name in kind or () if name not in KINDS):
        raise UserError(f"mams caches nothing of the kind {name!r}; choose from {', '.join(KINDS)}")
    root = cache_dir()
    latest = float("inf") if older_than is None else time.time() - older_than * DAY
    kinds = {name: _tally(root, name, latest, prune) for name in dict.fromkeys(kind or KINDS)}
    present = [path for path in sorted(root.iterdir()) if path.name != CACHE_LOCK] if root.is_dir() else []
    others = [path.name for path in present if path.name not in KINDS or path.is_symlink()]
    totals = {key: sum(each[key] for each in kinds.values()) for key in ("bytes", "removed_bytes")}

    rows = [(name, each["entries"], _size(each["bytes"]), KINDS[name].holds) for name, each in kinds.items()]
    table = tabulate(rows, ("kind", "entries", "size", ""), "plain", colalign=("left", "right", "right", "left"))
    lines = [printable(str(root)), table]
    if others:
        lines.append(printable(f"Not counted, and never pruned: {some_of(others)}"))
    lines.append(
        f"Removed {_size(totals['removed_bytes'])}."
        if prune
        else f"{_size(totals['bytes'])} in all, which --prune removes."
    )
    emit({"folder": str(root), "kinds": kinds, **totals, "left_alone": others}, "\n".join(lines), as_json)


def _tally(root: Path, name: str, latest: float, prune: bool) -> dict[str, int]:
    tally = dict.fromkeys(("entries", "bytes", "removed_entries", "removed_bytes"), 0)
    needs_lock = prune and KINDS[name].needed_while_running and any(entries(root, name))
    with cache_if_idle() if needs_lock else contextlib.nullcontext(not KINDS[name].needed_while_running) as is_free:
        if needs_lock and not is_free:
            log.warning("warning: a running job uses the cache, so %s is kept; prune again when it has ended", name)
        for entry in (entry for entry in entries(root, name) if entry.used <= latest):
            tally["entries"] += 1
            tally["bytes"] += entry.size
            if prune and is_free:
                entry.remove()
                tally["removed_entries"] += 1
                tally["removed_bytes"] += entry.size
    return tally


def _size(count: int) -> str:
    return tqdm.format_sizeof(count, "B") if count >= 1000 else f"{count}B"
