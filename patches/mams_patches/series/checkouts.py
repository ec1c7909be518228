"""Finding a backbone's checkout, and getting a patched one to run."""

import os
from pathlib import Path

from mams_patches.errors import UserError
from mams_patches.series import catalog
from mams_patches.series.catalog import Upstream, upstream, upstream_names
from mams_patches.series.locking import working_in
from mams_patches.series.mirror import list_items, patched_copy
from mams_patches.series.survey import survey

__all__ = ["Upstream", "find_checkout", "patched_checkout", "upstream", "upstream_names"]


def search_path(name: str) -> list[Path]:
    """Where a checkout is looked for, in order."""
    roots = [_chosen_root(), Path("upstream")]
    source_tree = catalog.BACKBONES.parents[1]
    if (source_tree / ".gitmodules").is_file():
        roots.append(source_tree / "upstream")
    roots.append(_default_root())
    return list(dict.fromkeys((root / upstream(name).folder).resolve() for root in roots if root))


def download_folder(name: str) -> Path:
    return ((_chosen_root() or _default_root()) / upstream(name).folder).resolve()


def is_populated(folder: Path) -> bool:
    """False for the empty folder of a submodule that was never fetched."""
    try:
        return any(not path.name.startswith(".") for path in folder.iterdir())
    except OSError:
        return False


def find_checkout(name: str, explicit: Path | None = None) -> Path:
    """The checkout's absolute path."""
    folder = upstream(name).folder
    places = search_path(name) if explicit is None else [explicit.expanduser().resolve()]
    for place in places:
        if is_populated(place):
            return place
    cure = (
        f"run `mams fetch {name}`, or name one with --checkout"
        if explicit is None
        else f"check the path, or run `mams fetch {name}` and leave --checkout out"
    )
    raise UserError(f"No {folder} checkout at {' or '.join(map(str, places))}; {cure}.")


def patched_checkout(name: str, explicit: Path | None = None) -> Path:
    """The checkout itself if it holds the current series, else a patched copy in the cache. Treat it as read-only."""
    checkout = find_checkout(name, explicit)
    with working_in(checkout):
        found = survey(name, checkout)
        found.require_patchable()
        if found.state == "patched":
            return checkout
        items = list_items(found)
    return patched_copy(found, items)


def _chosen_root() -> Path | None:
    root = os.environ.get("MAMS_UPSTREAM_DIR")
    return Path(root).expanduser() if root else None


def _default_root() -> Path:
    # Not under cache_dir(): a checkout is an input, and moving the cache must not hide it.
    return Path.home() / ".cache" / "mams" / "upstream"
