"""Downloading a backbone's checkout at its pinned commit."""

import logging
import shutil
from dataclasses import dataclass
from pathlib import Path

from mams_patches.errors import UserError
from mams_patches.series.catalog import Upstream, upstream
from mams_patches.series.checkouts import download_folder, is_populated, search_path
from mams_patches.series.git import GitError, git, head_commit
from mams_patches.series.locking import working_in

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Fetched:
    backbone: str
    checkout: Path
    commit: str | None  # None for a download without `.git` that was already there
    downloaded: bool


def fetch_checkout(name: str, explicit: Path | None = None) -> Fetched:
    """A checkout that is already there is left as it is."""
    source = upstream(name)
    if explicit is None:
        checkout = next(filter(is_populated, search_path(name)), download_folder(name))
    else:
        checkout = explicit.expanduser().resolve()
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
