"""Getting a backbone's checkout: the one that is there, a patched one to run, or a download of the pinned commit."""

import logging
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from mams_patches.errors import UserError
from mams_patches.series import catalog
from mams_patches.series.catalog import Upstream, upstream, upstream_names
from mams_patches.series.git import GitError, git, head_commit
from mams_patches.series.locking import working_in
from mams_patches.series.mirror import patched_copy
from mams_patches.series.survey import surveyed

__all__ = ["Upstream", "fetch_checkout", "find_checkout", "patched_checkout", "upstream", "upstream_names"]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fetched:
    backbone: str
    checkout: Path
    commit: str | None  # None for a download without `.git` that was already there
    downloaded: bool


def _places(name: str, explicit: Path | None) -> tuple[list[Path], Path]:
    """Where a checkout is looked for, in order, and where a download goes."""
    folder, source_tree = upstream(name).folder, catalog.BACKBONES.parents[1]
    if explicit is not None:
        return [place := explicit.expanduser().resolve()], place
    chosen = os.environ.get("MAMS_UPSTREAM_DIR")
    submodules = source_tree / "upstream" if (source_tree / ".gitmodules").is_file() else None
    # Not under cache_dir(): a checkout is an input, and moving the cache must not hide it.
    roots = filter(None, [chosen, "upstream", submodules, "~/.cache/mams/upstream"])
    places = [Path(root, folder).expanduser().resolve() for root in roots]
    return list(dict.fromkeys(places)), places[0 if chosen else -1]


def is_populated(folder: Path) -> bool:
    """False for the empty folder of a submodule that was never fetched."""
    try:
        return any(not path.name.startswith(".") for path in folder.iterdir())
    except OSError:
        return False


def find_checkout(name: str, explicit: Path | None = None) -> Path:
    """The checkout's absolute path."""
    places, _ = _places(name, explicit)
    if checkout := next(filter(is_populated, places), None):
        return checkout
    cure = (
        f"run `mams fetch {name}`, or name one with --checkout"
        if explicit is None
        else f"check the path, or run `mams fetch {name}` and leave --checkout out"
    )
    raise UserError(f"No {upstream(name).folder} checkout at {' or '.join(map(str, places))}; {cure}.")


def patched_checkout(name: str, explicit: Path | None = None) -> Path:
    """The checkout itself if it holds the current series, else a patched copy in the cache. Treat it as read-only."""
    with surveyed(name, find_checkout(name, explicit)) as found:
        found.require_patchable()
        return found.checkout if found.state == "patched" else patched_copy(found)


def fetch_checkout(name: str, explicit: Path | None = None) -> Fetched:
    """A checkout that is already there is left as it is."""
    source = upstream(name)
    places, destination = _places(name, explicit)
    checkout = next(filter(is_populated, places), destination)
    with working_in(checkout.parent, create=True):
        if not checkout.exists() or (checkout.is_dir() and not any(checkout.iterdir())):
            _download(source, checkout)
            return Fetched(name, checkout, source.commit, downloaded=True)
    commit = head_commit(checkout)
    if not is_populated(checkout) or (commit is None and explicit is not None):
        raise UserError(f"{checkout} already holds something else; give --checkout a new or empty folder.")
    if commit not in (None, source.commit):
        raise UserError(
            f"{checkout} is at commit {commit}, expected {source.commit}; "
            f"run `git checkout {source.commit}` there, or give --checkout a new folder."
        )
    return Fetched(name, checkout, commit, downloaded=False)


def _download(source: Upstream, checkout: Path) -> None:
    """The checkout appears whole, by a rename, so a broken download is never mistaken for one."""
    log.info("Fetching %s at %s", source.url, source.commit)
    partial = checkout.with_name(f".{checkout.name}.mams-download")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir()
    try:
        git(partial, "init", "--quiet")
        git(partial, "remote", "add", "origin", source.url)
        git(partial, "fetch", "--quiet", "--depth=1", "origin", source.commit)
        git(partial, "checkout", "--quiet", "--detach", source.commit)
        partial.replace(checkout)
    except GitError as error:
        raise UserError(
            f"Could not fetch {source.url} ({error}); check git and the network, "
            f"or unpack {source.url}/archive/{source.commit}.zip as {checkout}."
        ) from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
